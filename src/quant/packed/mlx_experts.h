/* MLX stacks a layer's experts, as "switch_mlp.up_proj.weight" [experts, out, in], and their scales
 * likewise. A model of a known family has them one by one, under Hugging Face's names. */
#ifndef TSR_QUANT_PACKED_MLX_EXPERTS_H
#define TSR_QUANT_PACKED_MLX_EXPERTS_H

#include "model/model.h"

/* MLX's name for the stack that holds this tensor of one expert; NULL for any other name. */
const char *tsr_mlx_stack_name(tsr_scope *sc, const tsr_model *model, const char *name);

/* On opening, before weights are collapsed. Fails if a stack is damaged. */
bool tsr_mlx_unstack(tsr_scope *sc, tsr_model *model);

/* Whether the source's files have such stacks. */
bool tsr_mlx_was_stacked(const tsr_model *model);

/* The model's tensors, whose weights must not be collapsed, with the experts stacked. */
tsr_table tsr_mlx_stacked(tsr_scope *sc, const tsr_model *model);

#endif
