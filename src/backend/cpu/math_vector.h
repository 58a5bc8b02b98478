/* The row kernels for any width of vector. See vector.h for what an instruction set defines, to
 * which this adds:
 *
 *     LARGER    of two vectors, lane by lane; the second where the first is NaN
 *     SUM_OF    a vector's lanes, and MAX_OF them, of which none is NaN
 *     SQRT      of each lane
 *     MATH      the name of the set */
#include "backend/cpu/gemm_vector.h"

TARGET static void gemm_f32(const tsr_tile_args *args)
{
    gemm_panel(args, F32_BY_F32);
}

TARGET static void gemm_transposed(const tsr_tile_args *args)
{
    gemm_panel(args, TRANSPOSED_BY_F32);
}

TARGET static void gemm_widening(const tsr_tile_args *args)
{
    gemm_panel(args, F32_BY_BF16);
}

TARGET static void gemm_bf16(const tsr_tile_args *args)
{
    gemm_panel(args, BF16_BY_BF16);
}

TARGET static void widen_panel(float *panel, const void *pairs, size_t depth)
{
    const char *from = pairs;
    for (size_t k = 0; k < depth; k += 2, panel += 2 * (size_t)TSR_PANEL) {
        for (size_t i = 0; i < TSR_PANEL; i += LANES, from += sizeof(uvec)) {
            store(panel + i, LANES, first_of_pairs(load_bits(from)));
            store(panel + TSR_PANEL + i, LANES, second_of_pairs(load_bits(from)));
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
 * the last place. It is for an x from -80 to 80. */
INLINE vec exp_in_range(vec x)
{
    const vec rounder = splat(0x1.8p23F);
    vec rounded = FMA(x, splat((float)M_LOG2E), rounder), n = rounded - rounder;
    vec r = FMA(n, splat(2.12194440e-4F), FMA(n, splat(-0.693359375F), x)); /* ln 2, in two parts */
    static const float terms[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1, 1};
    vec series = splat(1.0F / 5040);
    TSR_UNROLLED
    for (size_t i = 0; i < sizeof terms / sizeof *terms; i++)
        series = FMA(series, r, splat(terms[i]));
    vec power = (vec)((((ivec)rounded + 127) & 0xFF) << 23);
    return series * power;
}

/* Results that would be subnormal, and slow everything after them, are zero. */
INLINE vec exp_of(vec x)
{
    const vec low = splat(-80), high = splat(80);
    ivec vanishes = x < low;
    x = choose(vanishes, low, choose(x > high, high, x));
    return choose(vanishes, splat(0), exp_in_range(x));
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

/* The normal distribution's share below x, by Abramowitz and Stegun's 7.1.26, good to 1e-7. */
INLINE vec normal_below(vec x)
{
    static const float terms[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F, 0};
    vec z = choose(x < 0, -x, x) * (float)M_SQRT1_2;
    vec t = 1 / FMA(z, splat(0.3275911F), splat(1)), series = splat(1.061405429F);
    TSR_UNROLLED
    for (size_t i = 0; i < sizeof terms / sizeof *terms; i++)
        series = FMA(series, t, splat(terms[i]));
    vec tail = series * exp_of(-z * z) / 2;
    return choose(x < 0, tail, 1 - tail);
}

INLINE vec at_most_limit(vec x)
{
    return choose(x > TSR_SWIGLU_LIMIT, splat(TSR_SWIGLU_LIMIT), x);
}

/* What the activation is multiplied by. */
INLINE vec factor_of(tsr_activation f, vec up)
{
    return f == TSR_CLAMPED_SWIGLU ? 1 - at_most_limit(-at_most_limit(up)) : up;
}

TARGET static void activate(float *x, const float *up, tsr_activation f, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        vec v = load(x + i, count - i, 0);
        if (f == TSR_SILU)
            v = times_sigmoid(v, v);
        else if (f == TSR_SIGMOID)
            v = times_sigmoid(splat(1), v);
        else if (f == TSR_CLAMPED_SWIGLU)
            v = times_sigmoid(at_most_limit(v), TSR_SWIGLU_SLOPE * at_most_limit(v));
        else if (f == TSR_GELU_TANH) /* (1 + tanh y) / 2 is the sigmoid of 2y */
            v = times_sigmoid(v, 2 * TSR_GELU_SLOPE * FMA(TSR_GELU_CUBIC * v * v, v, v));
        else
            v = f == TSR_GELU ? v * normal_below(v) : choose(v < 0, splat(0), v);
        store(x + i, count - i, up ? v * factor_of(f, load(up + i, count - i, 0)) : v);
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

TARGET static void axpby(float *out, float a, const float *x, float b, size_t count)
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

TARGET static void rope(float *x, const float *cosines, const float *sines, size_t half)
{
    for (size_t i = 0; i < half; i += LANES) {
        vec a = load(x + i, half - i, 0), b = load(x + half + i, half - i, 0);
        vec cosine = load(cosines + i, half - i, 0), sine = load(sines + i, half - i, 0);
        store(x + i, half - i, a * cosine - b * sine);
        store(x + half + i, half - i, b * cosine + a * sine);
    }
}

/* ---- The delta rule ------------------------------------------------------------------------- */

enum { DELTA_VECTORS = 4 }; /* of a state's columns at once, which are independent */

INLINE void delta_columns(tsr_delta_step s, size_t first, size_t vectors, size_t lanes)
{
    vec change[DELTA_VECTORS] = {0}, out[DELTA_VECTORS] = {0};
    for (size_t i = 0, at = first; i < s.key_dim; i++, at += s.stride) {
        TSR_UNROLLED
        for (size_t v = 0; v < vectors; v++)
            change[v] = FMA(splat(s.key[i]), load(s.before + at + v * LANES, lanes, 0), change[v]);
    }
    for (size_t v = 0; v < vectors; v++)
        change[v] = s.beta * (load(s.value + first + v * LANES, lanes, 0) - s.decay * change[v]);
    for (size_t i = 0, at = first; i < s.key_dim; i++, at += s.stride) {
        vec key = splat(s.key[i]), query = splat(s.query[i]);
        TSR_UNROLLED
        for (size_t v = 0; v < vectors; v++) {
            vec state = FMA(key, change[v], s.decay * load(s.before + at + v * LANES, lanes, 0));
            store(s.after + at + v * LANES, lanes, state);
            out[v] = FMA(query, state, out[v]);
        }
    }
    for (size_t v = 0; v < vectors; v++)
        store(s.out + first + v * LANES, lanes, out[v]);
}

TARGET static void delta_step(const tsr_delta_step *step)
{
    size_t first = 0, run = (size_t)DELTA_VECTORS * LANES;
    for (; first + run <= step->value_dim; first += run)
        delta_columns(*step, first, DELTA_VECTORS, LANES);
    for (; first < step->value_dim; first += LANES)
        delta_columns(*step, first, 1, step->value_dim - first);
}

#include "backend/cpu/gradients_vector.h"

const tsr_math MATH = {gemm_f32,
                       gemm_transposed,
                       gemm_widening,
                       gemm_bf16,
                       widen_panel,
                       dot,
                       largest,
                       exponentiate,
                       axpby,
                       normalize,
                       rope,
                       activate,
                       soft_cap,
                       norm_backward,
                       activate_backward,
                       softmax_of_columns,
                       softmax_backward,
                       softmax_difference,
                       adamw,
                       delta_step};
