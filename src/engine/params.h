/* The weights that the engine runs: which of the model's tensors each is made of, and which are
 * loaded. A weight names its tensors and holds none, so the model's may be replaced at any time. */
#ifndef TSR_ENGINE_PARAMS_H
#define TSR_ENGINE_PARAMS_H

#include "backend/allocator.h"
#include "engine/row_order.h"
#include "model/arch.h"

/* A tensor of the model, or a run along its first axis: one expert of a stack, or a part of the
 * head. */
typedef struct {
    tsr_tensor_id id;
    uint64_t first, count;      /* a count of 0 is all */
    const tsr_row_order *order; /* of its outputs, or NULL. Only the engine's own copy is sorted. */
} tsr_weight_ref;

/* As a matrix or a vector, in its stored dtype. A tied head is the embedding. NULL if the model has
 * no such tensor, or for a bias, if its config gives it none. */
const tsr_tensor *tsr_weight_ref_get(tsr_scope *sc, const tsr_model *model, tsr_weight_ref ref);
tsr_weight_ref tsr_weight_ref_bias(tsr_weight_ref ref);

/* Whether no cut and no training may change it: a buffer, a slice of a tensor that other layers
 * share, or a head that the engine normalises. */
bool tsr_weight_ref_is_fixed(const tsr_arch *arch, tsr_weight_ref ref);

enum { TSR_MOST_PARTS = 4 };

/* A vector, such as a gain, or a matrix. Those that share an input, as gate and up do, are parts of
 * one. */
typedef struct {
    tsr_weight_ref parts[TSR_MOST_PARTS]; /* their outputs follow each other */
    size_t part_count, part_outputs[TSR_MOST_PARTS];
    size_t inputs, outputs;
    size_t widest_part; /* in outputs */
} tsr_param;

/* Those that are loaded together. */
typedef struct {
    TSR_VEC(tsr_param) params;
    size_t number; /* among a network's groups, from 0 */
    bool is_small; /* norms and a router, which stay loaded beside a larger group */
} tsr_param_group;

/* Returns the new one's index. */
size_t tsr_param_group_add(tsr_scope *sc, const tsr_model *model, tsr_param_group *group,
                           const tsr_weight_ref *parts, size_t part_count);

#define TSR_NO_PARAM SIZE_MAX

/* The index of the one whose first part has the role, or TSR_NO_PARAM. */
size_t tsr_param_group_find(const tsr_param_group *group, tsr_role role);

typedef TSR_VEC(const tsr_param_group *) tsr_param_groups;

/* A weight's values, or its bias, in f32 and as the engine has them: [outputs, inputs], or a
 * vector. NULL if it has no bias. */
const tsr_tensor *tsr_param_tensor(tsr_scope *sc, const tsr_model *model, const tsr_arch *arch,
                                   const tsr_param *param, bool of_bias);

/* A weight that is being trained. Its values are [outputs, inputs]; a gain or a bias is one row.
 * The gradients are added to. What it lacks, or is not to be trained, has no address. */
typedef struct {
    tsr_matrix values, bias;
    tsr_matrix d_values, d_bias;
} tsr_master;

/* ---- Loading -------------------------------------------------------------------------------- */

typedef struct tsr_params tsr_params;

typedef enum {
    TSR_KEEP_NONE,      /* a small group and a large one are loaded at a time */
    TSR_KEEP_WHAT_FITS, /* and as many more as the budget can spare */
    TSR_KEEP_ALL,
} tsr_residency;

/* `groups` are in the order of their numbers. If they `are_supplied`, no tensor is read. */
tsr_params *tsr_params_allocate(tsr_allocator *a, const tsr_model *model, const tsr_arch *arch,
                                const tsr_param_groups *groups, tsr_residency residency,
                                bool are_supplied);

bool tsr_params_keep_all(const tsr_params *params);

/* One of the group's weights, until another group of its size is loaded. */
const tsr_weight *tsr_params_get(tsr_params *params, const tsr_param_group *group, size_t index);

/* Has the group's weights come from these, which are borrowed for as long. */
void tsr_params_supply(tsr_params *params, const tsr_param_group *group, const tsr_master *masters);
const tsr_master *tsr_params_masters(tsr_params *params, const tsr_param_group *group);

/* After some of its tensors were replaced by others of the same shape and dtype. */
void tsr_params_unload(tsr_params *params, const tsr_param_group *group);

#endif
