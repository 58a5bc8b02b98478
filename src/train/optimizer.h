/* AdamW on master weights, with its schedule and with clipping. */
#ifndef TSR_TRAIN_OPTIMIZER_H
#define TSR_TRAIN_OPTIMIZER_H

#include "train/masters.h"

typedef struct {
    double rate;      /* at the peak */
    bool is_relative; /* so each tensor's is that times the root mean square of its values */
    double beta1, beta2, epsilon;
    double weight_decay; /* of matrices */
    double clip;         /* the gradients' greatest norm, or 0 */

    /* The rate rises to the peak for so many steps, and then falls toward a share of it. */
    uint64_t warmup_steps;
    enum { TSR_DECAY_COSINE, TSR_DECAY_LINEAR } decay;
    double final_share;
    double warmup_share; /* of the steps, if that makes more than `warmup_steps` */
} tsr_optimizer;

/* The share of the peak rate that a step has, counting from 0. */
double tsr_optimizer_schedule(const tsr_optimizer *o, uint64_t step, uint64_t steps);

/* Collective: makes each rank's gradients the sum of all ranks', and sets their sum of squares. */
bool tsr_optimizer_gather(tsr_scope *sc, tsr_masters *m, double *squares);

/* The update of that step, for gradients of that sum of squares. */
tsr_adamw_step tsr_optimizer_step(const tsr_optimizer *o, uint64_t step, uint64_t steps,
                                  double squares);

bool tsr_optimizer_update(const tsr_optimizer *o, const tsr_masters *m, tsr_adamw_step step);

#endif
