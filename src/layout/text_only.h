/* The decoder of a multimodal model, as a causal language model of its own. */
#ifndef TSR_LAYOUT_TEXT_ONLY_H
#define TSR_LAYOUT_TEXT_ONLY_H

#include "model/model.h"

/* Whether the decoder lies within a multimodal model, or under the names that it had there. */
bool tsr_model_is_wrapped(const tsr_model *model);

/* Leaves only the decoder, as one of that family, which is its own or computes the same. */
bool tsr_model_keep_decoder(tsr_scope *sc, tsr_model *model, const tsr_family *family);

/* The same for --text-only. A model that is a decoder already stays as it is, with a warning. */
bool tsr_model_extract_decoder(tsr_scope *sc, tsr_model *model);

#endif
