/* A run of training: steps until the tokens or the time are spent. It is a step of some work, and
 * one that is set by tokens resumes to the same bytes. Under MPI each rank takes its share of every
 * batch, and all hold the same weights. */
#ifndef TSR_TRAIN_TRAIN_H
#define TSR_TRAIN_TRAIN_H

#include "train/domains.h"
#include "train/l0.h"
#include "train/optimizer.h"
#include "train/trainer.h"

typedef struct {
    tsr_trainer_plan trainer; /* the run chooses the windows of a micro-batch */
    tsr_optimizer optimizer;
    tsr_domains domains;  /* which the run changes */
    size_t batch_windows; /* of a step, over all ranks */
    uint64_t steps;       /* or 0, and */
    double seconds;       /* how long to go on for */
    tsr_resources resources;

    uint64_t checkpoint_steps; /* between two; 0: as often as takes little of the time */
    tsr_l0 *masks; /* to learn with the weights, or NULL; of no use if no step is kept */
} tsr_training;

enum { TSR_CURVE_POINTS = 256 };

typedef struct {
    uint64_t steps, tokens;
    double seconds; /* of those steps */

    /* The mean training loss of each run of so many steps. The last run may be short. */
    uint64_t curve_steps;
    double curve[TSR_CURVE_POINTS];

    /* The step, from 1, at which the loss or the gradients stopped being finite; or 0. The run then
     * ends, and the rest is of the last checkpoint before that, which may be the start. */
    uint64_t failed_step;
} tsr_history;

static inline size_t tsr_history_points(const tsr_history *h)
{
    return h->steps ? (h->steps - 1) / h->curve_steps + 1 : 0;
}

typedef struct {
    tsr_history history;
    tsr_table tensors; /* as from tsr_masters_view */
    tsr_model *model;  /* as from tsr_masters_model */
} tsr_trained;

/* The domains need have no tokens yet. */
bool tsr_training_footprint(tsr_scope *sc, const tsr_training *job, tsr_footprint *footprint);

/* Of one rank's scratch folder: what it cannot do without, if the back end has so many bytes to
 * spare, and what its checkpoints take besides. */
uint64_t tsr_training_scratch_bytes(tsr_scope *sc, const tsr_training *job, uint64_t spare_bytes);
uint64_t tsr_training_checkpoint_bytes(tsr_scope *sc, const tsr_training *job);

/* Collective. `name` is as for tsr_step_new. The weights lie in the work's files, which stay open
 * until the scope ends. */
bool tsr_train_as_step(tsr_scope *sc, const tsr_training *job, tsr_work *work, const char *name,
                       tsr_trained *trained);

#endif
