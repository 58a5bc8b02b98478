/* A loss on hidden states, for a model that is a cut of its teacher and so has the same blocks and
 * the same residual stream. It is a mean over the inputs of the blocks and of the final norm, of
 *
 *     |ours - the teacher's|^2 / |the teacher's|^2
 *
 * for each token. The first block is left out, and so is one without attention. An `index` is a
 * sublayer's, or one more for the final norm. A zeroed loss does nothing. */
#ifndef TSR_TRAIN_HIDDEN_LOSS_H
#define TSR_TRAIN_HIDDEN_LOSS_H

#include "backend/offload.h"
#include "engine/network.h"

typedef struct {
    tsr_backend *backend;
    size_t hidden;       /* of the columns, those of the residual stream */
    float weight;        /* of each input in the sum */
    tsr_stored *targets; /* by index */
    tsr_matrix work;
    float *row_scales;
} tsr_hidden_loss;

/* `weight` is the mean's, beside the loss on the logits. The caller places `activations`. */
tsr_hidden_loss tsr_hidden_loss_allocate(tsr_allocator *a, const tsr_network *net, float weight,
                                         tsr_offload *activations, size_t rows);

/* With the teacher's hidden states, as they are before that sublayer. */
void tsr_hidden_loss_keep(const tsr_hidden_loss *loss, size_t index, tsr_matrix target);

/* With the model's. Adds to their gradient, in which each row counts by its weight. */
void tsr_hidden_loss_backward(const tsr_hidden_loss *loss, size_t index, tsr_matrix d_hidden,
                              tsr_matrix hidden, const float *row_weights);

#endif
