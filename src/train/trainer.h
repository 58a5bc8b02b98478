/* The loss of a micro-batch, and its gradients. A micro-batch is as many whole windows as go
 * through the network together. */
#ifndef TSR_TRAIN_TRAINER_H
#define TSR_TRAIN_TRAINER_H

#include "train/masters.h"

typedef struct {
    const tsr_model *model;
    const bool *skipped;       /* [sublayers] of the model, or NULL */
    const tsr_tuning *tunings; /* as for tsr_masters_allocate */

    /* With one, the loss is the KL divergence from it, and otherwise the cross-entropy. Logits that
     * only one of the two has are left out. */
    const tsr_model *teacher;
    float hidden_weight; /* of the loss in hidden_loss.h, which is added to the divergence; or 0 */

    size_t length, windows; /* of a window, and of a micro-batch at most */
    uint64_t gate_bytes; /* that its gates take, with all that they are made from; or 0 for none */
} tsr_trainer_plan;

/* Sums over the predictions of all but each window's first token. */
typedef struct {
    double loss;
    double teacher_loss, divergence; /* if there is a teacher */
} tsr_losses;

typedef struct tsr_trainer tsr_trainer;

/* Says why, if the models cannot be trained. It has no memory yet. */
tsr_trainer *tsr_trainer_new(tsr_scope *sc, const tsr_trainer_plan *plan);

/* Its argument is the trainer. */
tsr_allocate_fn tsr_trainer_allocate;

/* Reads the weights. */
bool tsr_trainer_start(tsr_trainer *t);

tsr_masters *tsr_trainer_masters(const tsr_trainer *t);

/* Adds to the losses. `gates` is NULL, or has those of each sublayer and then the final norm's. */
bool tsr_trainer_forward(tsr_trainer *t, tsr_sequences windows, const tsr_gates *gates,
                         tsr_losses *losses);

/* Adds the gradients of the last forward pass's loss, in which each prediction counts `weight`. */
bool tsr_trainer_backward(tsr_trainer *t, float weight);

#endif
