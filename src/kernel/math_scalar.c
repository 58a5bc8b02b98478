/* The arithmetic, written plainly. */
#include <math.h>
#include <string.h>

#include "kernel/sets.h"

static void multiply(const tsr_product *p)
{
    for (size_t row = 0; row < p->rows; row++) {
        float *out = p->out + row * p->out_stride, sums[TSR_PANEL] = {0};
        for (size_t k = 0; k < p->depth; k++)
            for (size_t i = 0; i < TSR_PANEL; i++)
                sums[i] += p->x[row * p->x_stride + k] * p->panel[k * TSR_PANEL + i];
        for (size_t i = 0; i < TSR_PANEL; i++)
            out[i] = p->accumulate ? out[i] + sums[i] : sums[i];
    }
}

static float dot(const float *a, const float *b, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return (float)sum;
}

static float largest(const float *x, size_t count)
{
    float most = -INFINITY;
    for (size_t i = 0; i < count; i++)
        most = x[i] > most ? x[i] : most;
    return most;
}

static float exponentiate(float *out, const float *x, float shift, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += out[i] = expf(x[i] - shift);
    return (float)sum;
}

static void mix(float *out, float a, const float *x, float b, size_t count)
{
    for (size_t i = 0; i < count; i++)
        out[i] = a * out[i] + b * x[i];
}

static void normalize(float *out, const float *x, float mean, float scale, const float *gain,
                      size_t count)
{
    for (size_t i = 0; i < count; i++)
        out[i] = (x[i] - mean) * scale * gain[i];
}

static void rotate(float *x, const float *cosines, const float *sines, size_t half)
{
    for (size_t i = 0; i < half; i++) {
        float a = x[i], b = x[half + i];
        x[i] = a * cosines[i] - b * sines[i];
        x[half + i] = b * cosines[i] + a * sines[i];
    }
}

static float activation(tsr_activation f, float x)
{
    switch (f) {
    case TSR_SILU: return x / (1 + expf(-x));
    case TSR_GELU: return x * (1 + erff(x * (float)M_SQRT1_2)) / 2;
    case TSR_GELU_TANH:
        return x * (1 + tanhf(TSR_GELU_SLOPE * (x + TSR_GELU_CUBIC * x * x * x))) / 2;
    default: return x < 0 ? 0 : x;
    }
}

static void activate(float *x, const float *up, tsr_activation f, size_t count)
{
    for (size_t i = 0; i < count; i++)
        x[i] = activation(f, x[i]) * (up ? up[i] : 1);
}

static void soft_cap(float *x, float cap, size_t count)
{
    for (size_t i = 0; i < count; i++)
        x[i] = cap * tanhf(x[i] / cap);
}

const tsr_math tsr_math_scalar = {multiply,  dot,    largest,  exponentiate, mix,
                                  normalize, rotate, activate, soft_cap,     false};

/* Four by four, which the compiler does in registers, and in strips whose output stays in L1. */
void tsr_panel_pack(float *panel, const float *rows, size_t outputs, size_t depth)
{
    enum { SQUARE = 4, STRIP = 64 };
    size_t squared = outputs == TSR_PANEL ? depth / SQUARE * SQUARE : 0;
    for (size_t strip = 0; strip < squared; strip += STRIP) {
        for (size_t i = 0; i < TSR_PANEL; i += SQUARE) {
            for (size_t k = strip; k < strip + STRIP && k < squared; k += SQUARE) {
                float in[SQUARE][SQUARE];
#pragma GCC unroll 4
                for (size_t a = 0; a < SQUARE; a++)
                    memcpy(in[a], rows + (i + a) * depth + k, sizeof in[a]);
#pragma GCC unroll 4
                for (size_t b = 0; b < SQUARE; b++)
                    memcpy(panel + (k + b) * TSR_PANEL + i,
                           (float[]){in[0][b], in[1][b], in[2][b], in[3][b]}, sizeof in[b]);
            }
        }
    }
    for (size_t k = squared; k < depth; k++)
        for (size_t i = 0; i < TSR_PANEL; i++)
            panel[k * TSR_PANEL + i] = i < outputs ? rows[i * depth + k] : 0;
}
