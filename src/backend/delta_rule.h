/* The back end's operations for linear attention by the gated delta rule (Yang et al., 2024), and
 * their backward passes. What backend.h and training.h say of operations holds for these.
 *
 * A segment's cache has the last inputs of the convolution, and then a state for each value head.
 * Its size does not depend on the length. Unlike a KV cache it cannot forget: a segment either
 * starts at position 0, which reads nothing from it, or just where the one before ended. */
#ifndef TSR_BACKEND_DELTA_RULE_H
#define TSR_BACKEND_DELTA_RULE_H

#include "backend/backend.h"

/* Of the convolution: all queries, all keys and all values. */
static inline size_t tsr_delta_channels(const tsr_delta_spec *spec)
{
    return 2 * spec->key_heads * spec->key_dim + spec->value_heads * spec->value_dim;
}

uint64_t tsr_delta_cache_bytes(const tsr_delta_spec *spec);

/* Where a cache has [taps - 1, channels] inputs, the latest last; and [value_heads * key_dim,
 * value_dim] states. */
static inline tsr_matrix tsr_delta_history(const tsr_delta_spec *spec, tsr_address cache)
{
    return tsr_matrix_at(cache, spec->taps - 1, tsr_delta_channels(spec));
}

static inline tsr_matrix tsr_delta_states(const tsr_delta_spec *spec, tsr_address cache)
{
    tsr_matrix after = tsr_matrix_rows(tsr_delta_history(spec, cache), spec->taps - 1, 0);
    return tsr_matrix_at(after.address, spec->value_heads * spec->key_dim, spec->value_dim);
}

typedef struct {
    tsr_matrix x;    /* [rows, channels] */
    tsr_matrix taps; /* [spec->taps, channels] */
    const tsr_delta_spec *spec;
    tsr_segments segments;
} tsr_convolution_args;

/* Causal, and each channel by itself: out[t] = the sum over k of taps[k] * x[t - (taps - 1) + k],
 * where x is 0 before position 0. */
void tsr_convolve(tsr_backend *be, tsr_matrix out, const tsr_convolution_args *args);

typedef struct {
    tsr_matrix d_out, d_x; /* the second is set */
    tsr_matrix d_taps;     /* is added to; or it has no address */
} tsr_convolution_gradients;

void tsr_convolve_backward(tsr_backend *be, const tsr_convolution_gradients *gradients,
                           const tsr_convolution_args *args);

/* Each row has one head after another; `b` and `a` have one number for each value head. */
typedef struct {
    tsr_matrix queries, keys, values, b, a;
} tsr_delta_inputs;

typedef struct {
    tsr_delta_inputs in;
    tsr_matrix a_log; /* [1, value_heads] */
    const tsr_delta_spec *spec;
    tsr_segments segments;
} tsr_delta_args;

/* In f32 whatever the precision. For each value head and each token in turn:
 *
 *     S   = S exp(-exp(a_log) softplus(a))
 *     S  += sigmoid(b) k (v - S'k)'
 *     out = S'q */
void tsr_delta_rule(tsr_backend *be, tsr_matrix out, const tsr_delta_args *args);

typedef struct {
    tsr_matrix d_out;
    tsr_delta_inputs d_in; /* are set */
    tsr_matrix d_a_log;    /* likewise: [rows, value_heads], to be summed over the rows */
    tsr_address work;      /* of tsr_delta_backward_bytes */
} tsr_delta_gradients;

/* The CPU's backward pass keeps a head's state before every so many tokens, and finds those in
 * between again. */
enum { TSR_DELTA_RUN = 32 };

/* For each key head: the kept states, those of a run and the one before it, and a gradient. */
static inline size_t tsr_delta_backward_states(size_t longest)
{
    return (longest + TSR_DELTA_RUN - 1) / TSR_DELTA_RUN + TSR_DELTA_RUN + 1;
}

/* Room for those states, or for a matrix of the output's shape, which a GPU keeps instead.
 * `longest` is the rows of the longest segment. */
uint64_t tsr_delta_backward_bytes(const tsr_delta_spec *spec, size_t rows, size_t longest);

/* The gradient of a token's decay may be found as a sum over the earlier tokens. So the rounding
 * errors in d_in.a and d_a_log need not be small where the state decays to nothing. */
void tsr_delta_rule_backward(tsr_backend *be, const tsr_delta_gradients *gradients,
                             const tsr_delta_args *args);

#endif
