/* The back end's operations for training: the backward passes of its layers, and the optimiser.
 * What backend.h says of operations holds for these. A name that begins with d_ is the gradient of
 * the loss with respect to what the rest names. */
#ifndef TSR_BACKEND_TRAINING_H
#define TSR_BACKEND_TRAINING_H

#include "backend/backend.h"

/* Loads a weight, at its address, from matrices in place of its tensors, which say only what form
 * it takes. `values` are [outputs, inputs] whatever w->transposed says; a gain is one row, and so
 * is `bias`, which has an address if the weight has a bias. The values may be rounded to their
 * tensor's type. */
void tsr_weight_set(tsr_backend *be, const tsr_weight *w, tsr_matrix values, tsr_matrix bias);

/* ---- Backward passes ------------------------------------------------------------------------ */

typedef struct {
    tsr_matrix x, d_out; /* tsr_norm's input, and its output's gradient */
    const tsr_norm_spec *spec;
    const tsr_weight *gain;
    tsr_matrix d_gain, d_bias; /* one row each, which is added to; either may have no address */
} tsr_norm_gradients;

/* `d_x` may be `d_out`. */
void tsr_norm_backward(tsr_backend *be, tsr_matrix d_x, const tsr_norm_gradients *args);

/* Turns tsr_activate's inputs into their gradients. `up` may have no address. */
void tsr_activate_backward(tsr_backend *be, tsr_matrix x, tsr_matrix up, tsr_matrix d_out,
                           tsr_activation f);

typedef struct {
    tsr_matrix out, d_out;                  /* tsr_attend's output, and its gradient */
    tsr_matrix d_queries, d_keys, d_values; /* are set */
    tsr_matrix d_sinks; /* likewise if there are sinks: [rows, heads], to be summed over the rows */
} tsr_attention_gradients;

/* Each segment is a whole sequence, so its position is 0, and its cache is not used. Memory does
 * not grow with the square of the length, which counts as a side for tsr_backend_overhead. */
void tsr_attend_backward(tsr_backend *be, const tsr_attention_gradients *gradients,
                         const tsr_attention_args *args);

typedef struct {
    const tsr_logit_stats *stats; /* [rows], of the whole vocabulary */
    const float *weights;         /* [rows]: of each one's loss in the sum */
    float cap;                    /* that tsr_soft_cap gave the logits, or 0 */
} tsr_logit_loss;

/* Turns the part's logits into the gradient of the loss with respect to what they were before the
 * cap. The loss is the KL divergence from the base if the part has its logits, which may be used
 * up, and otherwise the cross-entropy of the targets. */
void tsr_logits_backward(tsr_backend *be, const tsr_logit_part *part, const tsr_logit_loss *loss);

/* to[to_rows[i]] += from[from_rows[i]], for each i below `count` in turn. Either list may repeat.
 */
typedef struct {
    tsr_matrix to, from;
    const uint32_t *to_rows, *from_rows;
    size_t count;
} tsr_row_sums;

void tsr_add_rows(tsr_backend *be, const tsr_row_sums *sums);

/* ---- Groups: runs of `group` columns, of which a row's last may be short -------------------- */

/* dots[r, g] = the sum over group g of a[r, c] * b[r, c] */
void tsr_group_dots(tsr_backend *be, tsr_matrix dots, tsr_matrix a, tsr_matrix b, size_t group);

/* out[r, c] = x[r, c] * scales[r, c / group]. `out` may be `x`. */
void tsr_scale_groups(tsr_backend *be, tsr_matrix out, tsr_matrix x, tsr_matrix scales,
                      size_t group);

/* ---- The optimiser -------------------------------------------------------------------------- */

/* One step of AdamW, as PyTorch takes it. */
typedef struct {
    float rate, beta1, beta2, epsilon, weight_decay;
    uint64_t step;        /* from 1 */
    float gradient_scale; /* which clips it */
    bool keeps_zeros;     /* a value that is 0 stays so, and its moments are left alone */
} tsr_adamw_step;

typedef struct {
    tsr_matrix values, gradient;
    tsr_matrix first, second; /* the gradient's moments */
} tsr_adamw_state;

void tsr_adamw(tsr_backend *be, const tsr_adamw_state *state, const tsr_adamw_step *step);

#endif
