/* The matrices that are given a type together: those of one role in one block. That is a single
 * matrix, unless it is the experts', which GGUF stacks in one tensor. */
#ifndef TSR_COMPRESS_QUANTIZE_MATRIX_GROUPS_H
#define TSR_COMPRESS_QUANTIZE_MATRIX_GROUPS_H

#include "model/model.h"

typedef struct {
    tsr_tensor_id id; /* of the first */
    tsr_strings names;
} tsr_matrix_group;

typedef TSR_VEC(tsr_matrix_group) tsr_matrix_groups;

/* In the order in which tokens meet them. A tied head is not listed apart from the embedding.
 * Routers and tables of positions, which stay in floats, are left out. */
tsr_matrix_groups tsr_matrix_groups_of(tsr_scope *sc, const tsr_model *model);

/* Of all its matrices together. */
uint64_t tsr_matrix_group_weights(const tsr_model *model, const tsr_matrix_group *group);

/* What a cut would leave of a model. */
typedef struct {
    tsr_dims dims;
    const bool *dropped; /* a flag for each of the model's sublayers, by whole blocks; or NULL */
} tsr_cut_shape;

/* How many matrices it then has, which is 0 if its block is dropped; the shape of each; and all
 * their weights. */
size_t tsr_matrix_group_count_after(const tsr_matrix_group *group, const tsr_cut_shape *cut);
tsr_shape tsr_matrix_group_shape_after(const tsr_model *model, const tsr_matrix_group *group,
                                       const tsr_cut_shape *cut);
uint64_t tsr_matrix_group_weights_after(const tsr_model *model, const tsr_matrix_group *group,
                                        const tsr_cut_shape *cut);

#endif
