/* The arithmetic for any width of vector. A file for each instruction set includes this once, after
 * defining:
 *
 *     LANES     floats in a vector
 *     COLUMNS   vectors across a tile; TSR_PASS_ROWS times as many sums must fit the registers
 *     TARGET    the attribute that allows its instructions
 *     FMA       a * b + c, in one rounding
 *     LARGER    of two vectors, lane by lane; the second where the first is NaN
 *     MATH      the name of the set
 *     SUM_OF    a vector's lanes, and MAX_OF them, of which none is NaN
 *
 * and, if it has masked moves, LOAD_PART(at, count, padding) and STORE_PART(at, count, v). It may
 * define DEPTH_LOOP as a pragma for the product's innermost loop.
 *
 * A ragged end goes through the same instructions as the rest, in a vector that is padded. */
#include <math.h>
#include <string.h>

#include "kernel/sets.h"

#define INLINE TARGET static inline __attribute__((always_inline))

#ifndef DEPTH_LOOP
#define DEPTH_LOOP
#endif

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t ivec __attribute__((vector_size(LANES * sizeof(float))));

INLINE vec splat(float x)
{
    return x - (vec){0};
}

#ifndef LOAD_PART
INLINE vec LOAD_PART(const float *at, size_t count, vec v)
{
    for (size_t i = 0; i < count; i++)
        v[i] = at[i];
    return v;
}

INLINE void STORE_PART(float *at, size_t count, vec v)
{
    for (size_t i = 0; i < count; i++)
        at[i] = v[i];
}
#endif

/* The first `count` floats, or a whole vector if there are that many; `padding` fills the rest. */
INLINE vec load(const float *at, size_t count, float padding)
{
    vec v;
    if (__builtin_expect(count < LANES, 0))
        return LOAD_PART(at, count, splat(padding));
    memcpy(&v, at, sizeof v);
    return v;
}

INLINE void store(float *at, size_t count, vec v)
{
    if (__builtin_expect(count < LANES, 0))
        STORE_PART(at, count, v);
    else
        memcpy(at, &v, sizeof v);
}

INLINE vec choose(ivec condition, vec yes, vec no)
{
    return (vec)((condition & (ivec)yes) | (~condition & (ivec)no));
}

/* ---- Products ------------------------------------------------------------------------------- */

/* Inlined for each count of rows, so that the sums live in registers. */
INLINE void multiply_tile(const tsr_product *p, size_t rows, size_t first_row, size_t column,
                          const char *ahead, size_t ahead_step)
{
    vec sums[TSR_PASS_ROWS][COLUMNS] = {0};
    const float *x = p->x + first_row * p->x_stride, *panel = p->panel + column;
    float *out = p->out + first_row * p->out_stride + column;
    size_t x_stride = p->x_stride, out_stride = p->out_stride;
    bool accumulate = p->accumulate;
    TSR_UNROLLED
    for (size_t r = 0; r < rows; r++) {
        TSR_UNROLLED
        for (size_t c = 0; c < COLUMNS; c++)
            __builtin_prefetch(out + r * out_stride + c * LANES, 1);
    }
    DEPTH_LOOP
    for (const float *end = x + p->depth; x < end; x++, panel += TSR_PANEL, ahead += ahead_step) {
        vec weights[COLUMNS];
        __builtin_prefetch(ahead, 0, 2);
        TSR_UNROLLED
        for (size_t c = 0; c < COLUMNS; c++)
            weights[c] = load(panel + c * LANES, LANES, 0);
        TSR_UNROLLED
        for (size_t r = 0; r < rows; r++) {
            vec input = splat(x[r * x_stride]);
            TSR_UNROLLED
            for (size_t c = 0; c < COLUMNS; c++)
                sums[r][c] = FMA(input, weights[c], sums[r][c]);
        }
    }
    TSR_UNROLLED
    for (size_t r = 0; r < rows; r++) {
        TSR_UNROLLED
        for (size_t c = 0; c < COLUMNS; c++) {
            float *at = out + r * out_stride + c * LANES;
            store(at, LANES, accumulate ? load(at, LANES, 0) + sums[r][c] : sums[r][c]);
        }
    }
}

TARGET static void multiply(const tsr_product *p)
{
    /* Every tile fetches its share of the next panel, a little at each step. */
    enum { WIDTH = COLUMNS * LANES, LINE_BYTES = 64 };
    size_t tiles = (p->rows + TSR_PASS_ROWS - 1) / TSR_PASS_ROWS * (TSR_PANEL / WIDTH);
    size_t step = p->next && tiles ? TSR_PANEL * sizeof(float) / tiles : 0;
    step = step < LINE_BYTES ? step : LINE_BYTES;
    const char *ahead = (const char *)(p->next ? p->next : p->panel);
    for (size_t row = 0; row < p->rows; row += TSR_PASS_ROWS) {
        for (size_t column = 0; column < TSR_PANEL; column += WIDTH, ahead += step * p->depth) {
            switch (p->rows - row) {
            case 1: multiply_tile(p, 1, row, column, ahead, step); break;
            case 2: multiply_tile(p, 2, row, column, ahead, step); break;
            case 3: multiply_tile(p, 3, row, column, ahead, step); break;
            case 4: multiply_tile(p, 4, row, column, ahead, step); break;
            case 5: multiply_tile(p, 5, row, column, ahead, step); break;
            default: multiply_tile(p, TSR_PASS_ROWS, row, column, ahead, step);
            }
        }
    }
}

TARGET static float dot(const float *a, const float *b, size_t count)
{
    vec sum = {0};
    for (size_t i = 0; i < count; i += LANES)
        sum = FMA(load(a + i, count - i, 0), load(b + i, count - i, 0), sum);
    return SUM_OF(sum);
}

/* ---- Exponentials --------------------------------------------------------------------------- */

/* exp(x) = 2^n exp(r) with |r| <= ln 2 / 2, where seven terms of the series are good to a unit in
 * the last place. Results that would be subnormal, and slow everything after them, are zero. */
INLINE vec exp_of(vec x)
{
    const vec low = splat(-80), high = splat(80), rounder = splat(0x1.8p23F);
    ivec vanishes = x < low;
    x = choose(vanishes, low, choose(x > high, high, x));
    vec rounded = FMA(x, splat((float)M_LOG2E), rounder), n = rounded - rounder;
    vec r = FMA(n, splat(2.12194440e-4F), FMA(n, splat(-0.693359375F), x)); /* ln 2, in two parts */
    static const float terms[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1, 1};
    vec series = splat(1.0F / 5040);
    TSR_UNROLLED
    for (size_t i = 0; i < sizeof terms / sizeof *terms; i++)
        series = FMA(series, r, splat(terms[i]));
    vec power = (vec)((((ivec)rounded + 127) & 0xFF) << 23);
    return choose(vanishes, splat(0), series * power);
}

TARGET static float largest(const float *x, size_t count)
{
    vec most = splat(-INFINITY);
    for (size_t i = 0; i < count; i += LANES) {
        vec v = load(x + i, count - i, -INFINITY);
        most = LARGER(v, most);
    }
    return MAX_OF(most);
}

TARGET static float exponentiate(float *out, const float *x, float shift, size_t count)
{
    vec sum = {0};
    for (size_t i = 0; i < count; i += LANES) {
        vec v = exp_of(load(x + i, count - i, -INFINITY) - shift);
        store(out + i, count - i, v);
        sum += v;
    }
    return SUM_OF(sum);
}

INLINE vec times_sigmoid(vec x, vec argument)
{
    return x / (1 + exp_of(-argument));
}

/* The normal distribution's tail by Abramowitz and Stegun's 7.1.26, good to 1e-7. */
INLINE vec gelu_of(vec x)
{
    static const float terms[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F, 0};
    vec z = choose(x < 0, -x, x) * (float)M_SQRT1_2;
    vec t = 1 / FMA(z, splat(0.3275911F), splat(1)), series = splat(1.061405429F);
    TSR_UNROLLED
    for (size_t i = 0; i < sizeof terms / sizeof *terms; i++)
        series = FMA(series, t, splat(terms[i]));
    vec tail = series * exp_of(-z * z) / 2;
    return x * choose(x < 0, tail, 1 - tail);
}

TARGET static void activate(float *x, const float *up, tsr_activation f, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        vec v = load(x + i, count - i, 0);
        if (f == TSR_SILU)
            v = times_sigmoid(v, v);
        else if (f == TSR_GELU_TANH) /* (1 + tanh y) / 2 is the sigmoid of 2y */
            v = times_sigmoid(v, 2 * TSR_GELU_SLOPE * FMA(TSR_GELU_CUBIC * v * v, v, v));
        else
            v = f == TSR_GELU ? gelu_of(v) : choose(v < 0, splat(0), v);
        store(x + i, count - i, up ? v * load(up + i, count - i, 0) : v);
    }
}

/* Most values are far below the cap, where 1 - exp(-2y) cancels, so there the series is used. */
TARGET static void soft_cap(float *x, float cap, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        vec v = load(x + i, count - i, 0), y = v / cap, square = y * y, e = exp_of(-2 * y);
        vec near =
            FMA(FMA(FMA(splat(-17.0F / 315), square, splat(2.0F / 15)), square, splat(-1.0F / 3)),
                square, splat(1));
        store(x + i, count - i, choose(square < 0.04F, v * near, cap * ((1 - e) / (1 + e))));
    }
}

/* ---- Element by element --------------------------------------------------------------------- */

TARGET static void mix(float *out, float a, const float *x, float b, size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        store(out + i, count - i, a * load(out + i, count - i, 0) + b * load(x + i, count - i, 0));
}

TARGET static void normalize(float *out, const float *x, float mean, float scale, const float *gain,
                             size_t count)
{
    for (size_t i = 0; i < count; i += LANES)
        store(out + i, count - i,
              (load(x + i, count - i, 0) - mean) * scale * load(gain + i, count - i, 0));
}

TARGET static void rotate(float *x, const float *cosines, const float *sines, size_t half)
{
    for (size_t i = 0; i < half; i += LANES) {
        vec a = load(x + i, half - i, 0), b = load(x + half + i, half - i, 0);
        vec cosine = load(cosines + i, half - i, 0), sine = load(sines + i, half - i, 0);
        store(x + i, half - i, a * cosine - b * sine);
        store(x + half + i, half - i, b * cosine + a * sine);
    }
}

const tsr_math MATH = {multiply,  dot,    largest,  exponentiate, mix,
                       normalize, rotate, activate, soft_cap,     false};
