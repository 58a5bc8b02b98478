/* The CPU's kernels, on plain buffers. The scalar set is the definition; the vector ones agree with
 * it to rounding, and each gives the same bits however the work is shared out. */
#ifndef TSR_BACKEND_CPU_MATH_H
#define TSR_BACKEND_CPU_MATH_H

#include <stdint.h>
#include <string.h>

#include "backend/adamw.h"
#include "base/float_bits.h"
#include "model/specs.h"
#include "tensor/tensor.h"

/* The right-hand factor of a GEMM is packed in panels of this many columns:
 *
 *     f32    [depth, TSR_PANEL]
 *     bf16   [depth / 2, TSR_PANEL, 2], with zeros to make an odd depth even
 *
 * A kernel takes TSR_TILE_HEIGHT rows of the left-hand factor through a panel at a time. */
enum { TSR_PANEL = 64, TSR_TILE_HEIGHT = 6 };

/* out[rows, TSR_PANEL] (+)= x[rows, depth] * panel. Strides count 32 bits, whatever the type. */
typedef struct {
    float *out;
    const void *x, *panel; /* an x in bf16 has zeros to make an odd depth even, as a panel does */
    size_t out_stride, x_stride, rows, depth;
    bool accumulate;
    const void *next; /* a panel of the same size to bring into the cache meanwhile, or NULL */
} tsr_tile_args;

typedef void tsr_gemm_fn(const tsr_tile_args *args);

/* A run of values that were normed together, as (x - mean) * scale * gain. */
typedef struct {
    float *d_x;             /* may be `d_out` */
    float *d_gain, *d_bias; /* are added to */
    const float *x, *d_out, *gain;
    float mean, scale;
    bool is_centered; /* so the mean is x's own, and not just 0 */
    size_t count;
} tsr_norm_run;

/* scale * exp(x - max) */
typedef struct {
    float max, scale;
} tsr_softmax;

/* The same for each column of a panel. */
typedef struct {
    float max[TSR_PANEL], scale[TSR_PANEL];
    float mean[TSR_PANEL]; /* of the probabilities' gradients, weighted by the probabilities */
} tsr_column_softmax;

/* One token of the gated delta rule, for one head. The states are [key_dim, value_dim]. */
typedef struct {
    const float *before;
    float *after; /* may be `before` */
    size_t stride, key_dim, value_dim;
    const float *query, *key, *value;
    float decay, beta;
    float *out;
} tsr_delta_step;

typedef struct {
    tsr_gemm_fn *gemm_f32;
    tsr_gemm_fn *gemm_transposed; /* of an x that lies as [depth, rows], to gemm_f32's bits */
    tsr_gemm_fn *gemm_widening;   /* of x in f32 and a panel in bf16, to gemm_f32's bits */
    tsr_gemm_fn *gemm_bf16;       /* of both in bf16 */

    /* A panel in bf16 as one in f32, which needs room for an even depth. */
    void (*widen_panel)(float *panel, const void *pairs, size_t depth);

    float (*dot)(const float *a, const float *b, size_t count);
    float (*largest)(const float *x, size_t count); /* passes over NaN */

    /* out = exp(x - shift), where no x is above the shift. Returns the sum. `out` may be `x`. */
    float (*exponentiate)(float *out, const float *x, float shift, size_t count);

    /* out = a * out + b * x. `x` may be `out`. */
    void (*axpby)(float *out, float a, const float *x, float b, size_t count);

    /* out = (x - mean) * scale * gain. `out` may be `x`. */
    void (*normalize)(float *out, const float *x, float mean, float scale, const float *gain,
                      size_t count);

    /* Rotates each pair (x[i], x[half + i]) by its angle. */
    void (*rope)(float *x, const float *cosines, const float *sines, size_t half);

    /* x = f(x) * up, or f(x) if `up` is NULL. */
    void (*activate)(float *x, const float *up, tsr_activation f, size_t count);

    /* x = cap * tanh(x / cap) */
    void (*soft_cap)(float *x, float cap, size_t count);

    void (*norm_backward)(const tsr_norm_run *run);

    /* Turns activate's inputs into their gradients. */
    void (*activate_backward)(float *x, float *up, const float *d_out, tsr_activation f,
                              size_t count);

    /* Sets `max` and `scale` from a panel of scores. */
    void (*softmax_of_columns)(tsr_column_softmax *softmax, const float *scores, size_t rows);

    /* Turns some of those rows into probabilities, and `d` from the gradient of those into that of
     * the scores before their cap, if it is not 0. A score of -infinity has none. */
    void (*softmax_backward)(const tsr_column_softmax *softmax, float *scores, float *d, float cap,
                             size_t rows);

    /* x = its softmax, less the base's unless that is NULL, times the slope of x's cap if any. */
    void (*softmax_difference)(float *x, tsr_softmax of_x, const float *base, tsr_softmax of_base,
                               float cap, size_t count);

    void (*adamw)(float *values, const float *gradient, float *first, float *second,
                  const tsr_adamw_factors *factors, size_t count);

    /* after = decay before + beta key (value - decay before' key)', and out = after' query. */
    void (*delta_step)(const tsr_delta_step *step);
} tsr_math;

/* A set exists only on its own architecture. */
extern const tsr_math tsr_math_scalar, tsr_math_avx2, tsr_math_avx512, tsr_math_neon;
tsr_gemm_fn tsr_gemm_avx512_bf16;

/* The set that goes with a set of casts, by its name. */
tsr_math tsr_math_named(const char *name);

/* Whether its gemm_bf16 is the CPU's own instruction, and no emulation. */
bool tsr_math_has_native_bf16(const tsr_math *math);

/* GELU's tanh form has tanh(slope * (x + cubic * x^3)). */
#define TSR_GELU_SLOPE 0.7978845608F
#define TSR_GELU_CUBIC 0.044715F

#define TSR_NORMAL_PEAK 0.3989422804F /* the normal distribution's density at 0 */

/* A backward pass may take a lower probability as 0. Its products with gradients would be
 * subnormal, and slow the GEMMs after it. */
#define TSR_LEAST_LOG_PROBABILITY (-45.0F)

/* To nearest even, in the high 16 bits. A NaN stays one. */
static inline uint32_t tsr_bf16_bits(float x)
{
    uint32_t bits = tsr_bits_of_float(x);
    return (x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x00400000) & 0xFFFF0000;
}

#endif
