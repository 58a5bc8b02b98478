/* The decoder of a multimodal model, as a causal language model of its own. */
#ifndef TSR_EDIT_TEXT_ONLY_H
#define TSR_EDIT_TEXT_ONLY_H

#include "model/model.h"

/* A model that is a decoder already stays as it is, with a warning. */
bool tsr_model_extract_decoder(tsr_scope *sc, tsr_model *model);

#endif
