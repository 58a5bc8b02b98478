/* transformers does not hold every model as its files do. It renames tensors as it loads them,
 * differently from one release to the next, stacks the experts, and ties the head. Adapters and
 * state dicts are written from memory, so their tensors must be matched with the stored ones. */
#ifndef TSR_MODEL_IN_MEMORY_H
#define TSR_MODEL_IN_MEMORY_H

#include "model/model.h"

/* ---- Names (renames.c) ---------------------------------------------------------------------- */

typedef struct tsr_renames tsr_renames;

/* Those for the config's model_type, and for the types of the models that it nests. */
const tsr_renames *tsr_renames_of(tsr_scope *sc, const tsr_json *config);

/* What all spellings of one tensor's name have in common, on disk and in memory, with or without
 * the prefixes of the classes around it. Two tensors of one model may share a key. */
const char *tsr_name_key(tsr_scope *sc, const tsr_renames *renames, const char *name);

/* Whether transformers rearranges this model further than keys and stacks can follow. */
bool tsr_renames_are_partial(const tsr_renames *renames);

/* For a language model of no known family that stores no head, being tied: the name that its head
 * would have. Otherwise NULL. */
const char *tsr_unstored_head(const tsr_model *model);

/* For the others that store none, such as BERT and T5, where more than a name would have to be
 * known to untie it: the embedding that is their head too. Otherwise NULL. */
const tsr_entry *tsr_inseparable_embedding(const tsr_model *model);

/* ---- Experts (expert_stacks.c) -------------------------------------------------------------- */

/* A stack, "mlp.experts.down_proj", has a matrix for each expert, "mlp.experts.0.down_proj.weight".
 * That of "gate_up_proj" is two matrices: gate_proj above up_proj. */
enum { TSR_MAX_STACK_PARTS = 2 };

/* Sets the names of one expert's matrices, and returns how many; 0 if `stack` names none. */
size_t tsr_expert_names(tsr_scope *sc, const char *stack, uint64_t expert,
                        const char *names[TSR_MAX_STACK_PARTS]);

/* One expert's matrix from a tensor of three axes, and such a tensor from its rows, in order. */
const tsr_tensor *tsr_stack_matrix(tsr_scope *sc, const tsr_tensor *stack, uint64_t expert);
const tsr_tensor *tsr_stack_join(tsr_scope *sc, const tsr_tensors *matrices, tsr_shape shape);

/* With each of its matrices transposed. */
const tsr_tensor *tsr_stack_transpose(tsr_scope *sc, const tsr_tensor *stack);

/* Between a weight as the model has it, and with a row for each output. It may be a stack. */
const tsr_tensor *tsr_weight_flip(tsr_scope *sc, tsr_tensor_id id, const tsr_tensor *t);

bool tsr_has_single_experts(const tsr_table *tensors);

/* Takes the stacks among `tensors` apart if `other` has its experts one by one, and transposes
 * those that it holds the other way round. Returns whether any stack was taken apart. */
bool tsr_experts_conform(tsr_scope *sc, tsr_table *tensors, const tsr_model *other);

/* Puts together again the stacks that `tensors` had when they were `before`, unless their
 * matrices have been renamed since. */
void tsr_experts_restack(tsr_scope *sc, tsr_table *tensors, const tsr_table *before);

/* Gives each expert matrices of its own, as loaders want them if they are quantised. Nothing
 * changes in a family that has no names for those, or unless the stacks are in floats. */
void tsr_model_unstack_experts(tsr_scope *sc, tsr_model *model);

/* The reverse. Nothing changes unless the experts are in floats. */
void tsr_model_stack_experts(tsr_scope *sc, tsr_model *model);

#endif
