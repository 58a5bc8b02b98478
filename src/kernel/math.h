/* The forward pass's arithmetic on f32 buffers. The scalar set is the definition; the vector ones
 * agree with it to rounding, and each gives the same bits however the work is shared out. */
#ifndef TSR_KERNEL_MATH_H
#define TSR_KERNEL_MATH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A matrix that is multiplied by is kept in panels: [depth, TSR_PANEL], this many outputs side by
 * side. A kernel takes TSR_PASS_ROWS rows through a panel at a time. */
enum { TSR_PANEL = 64, TSR_PASS_ROWS = 6 };

/* out[rows, TSR_PANEL] (+)= x[rows, depth] * panel. Strides are in floats. */
typedef struct {
    float *out;
    const float *x, *panel;
    size_t out_stride, x_stride, rows, depth;
    bool accumulate;
    const float *next; /* a panel of the same depth to bring into the cache meanwhile, or NULL */
} tsr_product;

typedef enum { TSR_SILU, TSR_GELU, TSR_GELU_TANH, TSR_RELU } tsr_activation;

typedef struct tsr_math {
    void (*multiply)(const tsr_product *product);
    float (*dot)(const float *a, const float *b, size_t count);
    float (*largest)(const float *x, size_t count); /* passes over NaN */

    /* out = exp(x - shift), where no x is above the shift. Returns the sum. `out` may be `x`. */
    float (*exponentiate)(float *out, const float *x, float shift, size_t count);

    /* out = a * out + b * x. `x` may be `out`. */
    void (*mix)(float *out, float a, const float *x, float b, size_t count);

    /* out = (x - mean) * scale * gain. `out` may be `x`. */
    void (*normalize)(float *out, const float *x, float mean, float scale, const float *gain,
                      size_t count);

    /* Turns each pair (x[i], x[half + i]) by its angle. */
    void (*rotate)(float *x, const float *cosines, const float *sines, size_t half);

    /* x = f(x) * up, or f(x) if `up` is NULL. */
    void (*activate)(float *x, const float *up, tsr_activation f, size_t count);

    /* x = cap * tanh(x / cap) */
    void (*soft_cap)(float *x, float cap, size_t count);

    bool is_rough; /* `multiply` rounds its factors to bf16, to nearest */
} tsr_math;

/* For work that can bear it: the rough set where this CPU runs that twice as fast, unless
 * TONSOR_KERNELS names a set. Otherwise the best set's. */
const tsr_math *tsr_math_rough(void);

/* A factor as the rough set sees it. */
static inline float tsr_roughly(float x)
{
    union {
        float value;
        uint32_t bits;
    } as = {x};
    as.bits = (as.bits + 0x7FFF + (as.bits >> 16 & 1)) & 0xFFFF0000;
    return x == x ? as.value : x;
}

/* Makes a panel of `outputs` rows of `depth` floats each; the rest of its width is zeros. */
void tsr_panel_pack(float *panel, const float *rows, size_t outputs, size_t depth);

#endif
