/* Whether two models' logits are about the same tokens. */
#ifndef TSR_EVAL_VOCABULARIES_H
#define TSR_EVAL_VOCABULARIES_H

#include "model/model.h"

/* Warns if a few ids are one text to one model and another to the other, and fails if many are.
 * What only the larger has must be padding or special tokens. Without two tokenizers to compare,
 * the sizes must be equal. `fix` is that of a failure. */
bool tsr_vocabularies_match(tsr_scope *sc, const tsr_model *model, const tsr_model *base,
                            const char *fix);

#endif
