/* The arithmetic, written plainly. */
#include <math.h>
#include <string.h>

#include "backend/cpu/math.h"

static float f32_at(const void *values, size_t index)
{
    return ((const float *)values)[index];
}

static float bf16_at(const void *values, size_t index)
{
    uint16_t half;
    memcpy(&half, (const char *)values + index * sizeof half, sizeof half);
    return tsr_float_of_bits((uint32_t)half << 16);
}

static inline void gemm(const tsr_tile_args *args, bool x_is_bf16, bool panel_is_bf16,
                        bool x_is_transposed)
{
    for (size_t row = 0; row < args->rows; row++) {
        float *out = args->out + row * args->out_stride, sums[TSR_PANEL] = {0};
        for (size_t k = 0; k < args->depth; k++) {
            float x = x_is_bf16         ? bf16_at(args->x, 2 * row * args->x_stride + k)
                      : x_is_transposed ? f32_at(args->x, k * args->x_stride + row)
                                        : f32_at(args->x, row * args->x_stride + k);
            for (size_t i = 0; i < TSR_PANEL; i++)
                sums[i] +=
                    x * (panel_is_bf16 ? bf16_at(args->panel, (k / 2 * TSR_PANEL + i) * 2 + k % 2)
                                       : f32_at(args->panel, k * TSR_PANEL + i));
        }
        for (size_t i = 0; i < TSR_PANEL; i++)
            out[i] = args->accumulate ? out[i] + sums[i] : sums[i];
    }
}

static void gemm_f32(const tsr_tile_args *args)
{
    gemm(args, false, false, false);
}

static void gemm_transposed(const tsr_tile_args *args)
{
    gemm(args, false, false, true);
}

static void gemm_widening(const tsr_tile_args *args)
{
    gemm(args, false, true, false);
}

static void gemm_bf16(const tsr_tile_args *args)
{
    gemm(args, true, true, false);
}

static void widen_panel(float *panel, const void *pairs, size_t depth)
{
    for (size_t k = 0; k < depth; k++)
        for (size_t i = 0; i < TSR_PANEL; i++)
            panel[k * TSR_PANEL + i] = bf16_at(pairs, (k / 2 * TSR_PANEL + i) * 2 + k % 2);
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

static void axpby(float *out, float a, const float *x, float b, size_t count)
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

static void rope(float *x, const float *cosines, const float *sines, size_t half)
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
    case TSR_SIGMOID: return 1 / (1 + expf(-x));
    case TSR_CLAMPED_SWIGLU:
        x = x > TSR_SWIGLU_LIMIT ? TSR_SWIGLU_LIMIT : x;
        return x / (1 + expf(-TSR_SWIGLU_SLOPE * x));
    default: return x < 0 ? 0 : x;
    }
}

static bool is_clamped(tsr_activation f, float up)
{
    return f == TSR_CLAMPED_SWIGLU && fabsf(up) > TSR_SWIGLU_LIMIT;
}

/* What the activation is multiplied by. */
static float factor(tsr_activation f, float up)
{
    up = is_clamped(f, up) ? copysignf(TSR_SWIGLU_LIMIT, up) : up;
    return f == TSR_CLAMPED_SWIGLU ? up + 1 : up;
}

static void activate(float *x, const float *up, tsr_activation f, size_t count)
{
    for (size_t i = 0; i < count; i++)
        x[i] = activation(f, x[i]) * (up ? factor(f, up[i]) : 1);
}

static void soft_cap(float *x, float cap, size_t count)
{
    for (size_t i = 0; i < count; i++)
        x[i] = cap * tanhf(x[i] / cap);
}

/* ---- Training ------------------------------------------------------------------------------- */

static void norm_backward(const tsr_norm_run *run)
{
    double shift = 0, slope = 0, width = (double)run->count;
    for (size_t i = 0; i < run->count; i++) {
        float normed = (run->x[i] - run->mean) * run->scale,
              d_normed = run->d_out[i] * run->gain[i];
        shift += run->is_centered ? d_normed / width : 0;
        slope += d_normed * normed / width;
        run->d_gain[i] += run->d_out[i] * normed;
        run->d_bias[i] += run->d_out[i];
    }
    for (size_t i = 0; i < run->count; i++) {
        float normed = (run->x[i] - run->mean) * run->scale;
        run->d_x[i] = (float)(run->d_out[i] * run->gain[i] - shift - normed * slope) * run->scale;
    }
}

static float activation_slope(tsr_activation f, float x)
{
    switch (f) {
    case TSR_SILU: return (1 + x / (1 + expf(x))) / (1 + expf(-x));
    case TSR_GELU: return erfcf(-x * (float)M_SQRT1_2) / 2 + x * TSR_NORMAL_PEAK * expf(-x * x / 2);
    case TSR_GELU_TANH: {
        float y = 2 * TSR_GELU_SLOPE * (x + TSR_GELU_CUBIC * x * x * x),
              y_slope = 2 * TSR_GELU_SLOPE * (1 + 3 * TSR_GELU_CUBIC * x * x);
        return (1 + x * y_slope / (1 + expf(y))) / (1 + expf(-y));
    }
    case TSR_SIGMOID: return activation(f, x) * activation(f, -x);
    case TSR_CLAMPED_SWIGLU:
        return x > TSR_SWIGLU_LIMIT ? 0 : activation_slope(TSR_SILU, TSR_SWIGLU_SLOPE * x);
    default: return isnan(x) ? x : (float)(x > 0);
    }
}

static void activate_backward(float *x, float *up, const float *d_out, tsr_activation f,
                              size_t count)
{
    for (size_t i = 0; i < count; i++) {
        float d_x = d_out[i] * activation_slope(f, x[i]) * (up ? factor(f, up[i]) : 1);
        if (up)
            up[i] = is_clamped(f, up[i]) ? 0 : d_out[i] * activation(f, x[i]);
        x[i] = d_x;
    }
}

static float cap_slope(float capped, float cap)
{
    return cap != 0 ? 1 - capped / cap * (capped / cap) : 1;
}

static void softmax_of_columns(tsr_column_softmax *softmax, const float *scores, size_t rows)
{
    for (size_t column = 0; column < TSR_PANEL; column++) {
        float most = -INFINITY;
        double sum = 0;
        for (size_t i = column; i < rows * TSR_PANEL; i += TSR_PANEL)
            most = scores[i] > most ? scores[i] : most;
        for (size_t i = column; i < rows * TSR_PANEL; i += TSR_PANEL)
            sum += expf(scores[i] - most);
        softmax->max[column] = most;
        softmax->scale[column] = (float)(1 / sum);
    }
}

static void softmax_backward(const tsr_column_softmax *softmax, float *scores, float *d, float cap,
                             size_t rows)
{
    for (size_t i = 0; i < rows * TSR_PANEL; i++) {
        size_t column = i % TSR_PANEL;
        float p = expf(scores[i] - softmax->max[column]) * softmax->scale[column];
        d[i] = p == 0 ? 0 : p * (d[i] - softmax->mean[column]) * cap_slope(scores[i], cap);
        scores[i] = p;
    }
}

static void softmax_difference(float *x, tsr_softmax of_x, const float *base, tsr_softmax of_base,
                               float cap, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        float theirs = base ? expf(base[i] - of_base.max) * of_base.scale : 0;
        x[i] = (expf(x[i] - of_x.max) * of_x.scale - theirs) * cap_slope(x[i], cap);
    }
}

static void adamw(float *values, const float *gradient, float *first, float *second,
                  const tsr_adamw_factors *factors, size_t count)
{
    for (size_t i = 0; i < count; i++)
        tsr_adamw_update(factors, gradient[i], &values[i], &first[i], &second[i]);
}

static void delta_step(const tsr_delta_step *s)
{
    for (size_t column = 0; column < s->value_dim; column++) {
        double recalled = 0, out = 0;
        for (size_t i = 0; i < s->key_dim; i++)
            recalled += (double)s->key[i] * s->before[i * s->stride + column];
        float change = s->beta * (s->value[column] - s->decay * (float)recalled);
        for (size_t i = 0; i < s->key_dim; i++) {
            size_t at = i * s->stride + column;
            s->after[at] = s->decay * s->before[at] + s->key[i] * change;
            out += (double)s->query[i] * s->after[at];
        }
        s->out[column] = (float)out;
    }
}

const tsr_math tsr_math_scalar = {gemm_f32,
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
