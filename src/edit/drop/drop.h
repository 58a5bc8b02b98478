/* Dropping whole blocks, or attention and MLP sublayers. Both write LLM-Drop's JSON files. */
#ifndef TSR_EDIT_DROP_DROP_H
#define TSR_EDIT_DROP_DROP_H

#include "edit/drop/layer_list.h"
#include "model/model.h"

/* The model's blocks: tensors named <stem>N.<rest>, for N below `count`. */
typedef struct {
    const char *pattern; /* "model.layers.#." */
    uint64_t count;
    tsr_json *config;       /* the object that holds their number: the config or a part; or NULL */
    const char *count_key;  /* in that object */
    uint64_t predictors;    /* layers that predict further tokens, numbered on from the blocks */
    bool counts_predictors; /* that key does, as in GGUF */
} tsr_stack;

/* For a model of no known family, fails unless exactly one series of names fits (stack.c). */
bool tsr_stack_find(tsr_scope *sc, const tsr_model *model, tsr_stack *stack);

/* The new number of each block, or TSR_DROPPED, and then of each prediction layer. */
#define TSR_DROPPED UINT64_MAX
const uint64_t *tsr_stack_renumbering(tsr_scope *sc, const tsr_stack *stack, const bool *dropped);

/* Whether a kept block would move to a position whose block has other tensors. */
bool tsr_stack_changes_kinds(tsr_scope *sc, const tsr_model *model, const tsr_stack *stack,
                             const bool *dropped);

/* Fails, with the cause, if the model needs one of the flagged blocks (TSR_GROUP_BLOCK), or the
 * group's sublayer in one of them. `dropped` may be NULL. */
bool tsr_drop_is_allowed(tsr_scope *sc, const tsr_model *model, tsr_group group,
                         const bool *dropped);

/* `dropped` has a flag for each block, not all of them set. */
bool tsr_drop_blocks(tsr_scope *sc, tsr_model *model, const tsr_stack *stack, const bool *dropped);

/* Keeps true all that the config says about single layers, or fails (renumber.c). *described says
 * whether it has anything that tells one kind of layer from another. */
bool tsr_config_drop_blocks(tsr_scope *sc, tsr_model *model, const tsr_stack *stack,
                            const bool *dropped, bool *described);

/* Adds to the config's lists of dropped sublayers; either array may be NULL. reserved_layers.json
 * counts attention and then MLPs if both are given. The tensors are left to the next call. */
void tsr_drop_sublayers(tsr_scope *sc, tsr_model *model, const bool *attn, const bool *mlp);

/* Leaves out the tensors of dropped sublayers, and adds the loader that runs what is left. */
bool tsr_model_compact(tsr_scope *sc, tsr_model *model);

#endif
