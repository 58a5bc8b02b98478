/* The tokenizer that a model's side files describe. */
#ifndef TSR_LAYOUT_MODEL_TOKENIZER_H
#define TSR_LAYOUT_MODEL_TOKENIZER_H

#include "model/model.h"
#include "text/tokenizer.h"

/* Fails, with the flag that would help, if there is none or it is not supported. */
const tsr_tokenizer *tsr_model_tokenizer(tsr_scope *sc, const tsr_model *model);

#endif
