/* A network's weights in f32, with their gradients and the optimiser's moments. As much of that as
 * the budget allows stays in the back end's memory, the weights first and the moments last. */
#ifndef TSR_TRAIN_MASTERS_H
#define TSR_TRAIN_MASTERS_H

#include "backend/offload.h"
#include "engine/backward.h"

/* How one of the model's tensors is trained. */
typedef struct {
    float rate;       /* as a share of the schedule's; 0 leaves the tensor as it is */
    bool keeps_zeros; /* a weight that is 0 stays so */

    /* Unless this is 0, the values stay as well, and what is trained is a factor for each run of so
     * many of an output's inputs. That keeps a quantised matrix's codes. */
    size_t group;
} tsr_tuning;

/* For each of the model's tensors. All are trained, and those that `sparse` names keep their zeros.
 */
const tsr_tuning *tsr_tunings_keeping_zeros(tsr_scope *sc, const tsr_model *model,
                                            const tsr_table *sparse);

/* What the optimiser updates at once: a tensor, one expert of a stack, or a part of a table. */
typedef struct {
    size_t tensor; /* among the model's */
    tsr_tuning tuning;
    const tsr_param *param;
    size_t part, first_output; /* among the param's */
    bool is_bias;
    tsr_stored values, gradient, first, second; /* the first are the factors, if there are groups */
    float magnitude;                            /* the root mean square of those, at the start */
} tsr_trainable;

static inline bool tsr_trainable_is_vector(const tsr_trainable *t)
{
    return t->is_bias || !t->param->inputs;
}

typedef struct {
    tsr_backend *backend;
    const tsr_network *net;
    tsr_param_groups head, embedding, positions; /* in parts; a tied embedding's are the head's */
    TSR_VEC(tsr_trainable) trainables;
    tsr_workspace work; /* free while no group is open */

    /* The rest is masters.c's. */
    const tsr_tuning *tunings;
    TSR_VEC(struct tsr_held_group) groups;
    tsr_offload weights, gradients, moments;
    tsr_workspace small_work;
} tsr_masters;

/* `tunings` has one for each of the model's tensors, or is NULL to train them all alike. Of a tied
 * pair, the embedding's counts. Room is found for the weights and the gradients, and then by
 * tsr_masters_place_moments, so that what is read more often can come in between. */
tsr_masters *tsr_masters_allocate(tsr_allocator *a, const tsr_network *net, const tsr_engine *e,
                                  const tsr_tuning *tunings);
void tsr_masters_place_moments(tsr_allocator *a, tsr_masters *m);

/* Of all that is on disk. */
uint64_t tsr_masters_offloaded_bytes(const tsr_masters *m);

/* From the model's tensors. */
bool tsr_masters_read(tsr_scope *sc, tsr_masters *m);

/* Makes all that training changes a part of the step's state. */
void tsr_masters_keep(tsr_masters *m, tsr_step *step);

/* One small group and one large may be open at a time. One that is opened `with_gradients` must be
 * closed, which keeps what was added to those. */
const tsr_master *tsr_masters_open(tsr_masters *m, const tsr_param_group *group,
                                   bool with_gradients);
void tsr_masters_close(tsr_masters *m, const tsr_param_group *group);

/* After the last backward pass of a step. The next one's gradients start from zero. */
void tsr_masters_finish_gradients(tsr_masters *m);

/* ---- Back to tensors (export.c) ------------------------------------------------------------- */

/* Appends the trainables' values, or for a test their gradients. */
bool tsr_masters_write(tsr_scope *sc, const tsr_masters *m, tsr_file *file, bool gradients);

/* What was written at the start of the file, in f32 and under the model's names. A tensor has the
 * model's shape and order, and a gain has the architecture's offset in it. Factors are [the outputs
 * of all its matrices, groups]. */
tsr_table tsr_masters_view(tsr_scope *sc, const tsr_masters *m, const tsr_file *file);

/* The model with such values in its own dtypes. Tensors that have factors are left as they were. */
tsr_model *tsr_masters_model(tsr_scope *sc, const tsr_masters *m, const tsr_table *trained);

#endif
