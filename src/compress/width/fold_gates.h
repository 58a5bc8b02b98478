/* Making a smaller model of one that runs under gates. */
#ifndef TSR_COMPRESS_WIDTH_FOLD_GATES_H
#define TSR_COMPRESS_WIDTH_FOLD_GATES_H

#include "compress/width/prune_width.h"
#include "engine/backward.h"

/* What the model has that gates do not fit, to follow "it has"; NULL if they do. */
const char *tsr_gates_obstacle(tsr_scope *sc, const tsr_model *model);

/* `gates` are those of each sublayer and then the final norm's, as tsr_l0_settle leaves them. */

/* A flag for each sublayer whose output they shut, or NULL if there is none. */
const bool *tsr_gates_dropped(tsr_scope *sc, const tsr_dims *dims, const tsr_gates *gates);

/* The heads and MLP channels that they leave open. */
tsr_kept tsr_gates_kept(tsr_scope *sc, const tsr_model *model, const tsr_gates *gates);

/* The model, in f32, that computes the same with the target's widths, which they must leave. Its
 * dropped sublayers are left for the caller to skip or remove. It borrows the gates. NULL on
 * failure. */
tsr_model *tsr_gates_fold(tsr_scope *sc, const tsr_model *model, const tsr_gates *gates,
                          const tsr_dims *target);

#endif
