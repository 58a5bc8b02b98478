/* Operations in which each output is made of an element or two. */
#include "backend/cuda/launch.cuh"
#include "backend/cuda/ops.cuh"
#include "backend/cuda/transpose.cuh"

namespace tsr
{

void clear(gpu &g, tsr_matrix m)
{
    fill(g, use(g, m), [] __device__(size_t, size_t) { return 0.0F; });
}

void copy_rows(gpu &g, const tsr_row_copy *copy)
{
    matrix to = use(g, copy->to), from = use(g, copy->from);
    const uint32_t *to_rows = send(g, copy->to_rows, copy->count);
    const uint32_t *from_rows = send(g, copy->from_rows, copy->count);
    auto source = [=] __device__(size_t i, size_t c) {
        return from(from_rows ? from_rows[i] : i, c);
    };
    if (to_rows)
        each(g, copy->count, to.columns,
             [=] __device__(size_t i, size_t c) { to(to_rows[i], c) = source(i, c); });
    else
        fill(g, matrix{to.at, copy->count, to.columns, to.stride}, source);
}

void transpose(gpu &g, tsr_matrix to, tsr_matrix from)
{
    launch_transpose(g, use(g, to), use(g, from), false);
}

void mirror(gpu &g, tsr_matrix m)
{
    matrix square = use(g, m);
    launch_transpose(g, square, square, true);
}

constexpr float SQRT_HALF = 0.70710678F, SQRT_2_OVER_PI = 0.79788456F, CUBIC = 0.044715F;

template <tsr_activation F> static __device__ float activation(float x)
{
    switch (F) {
    case TSR_SILU: return x / (1 + expf(-x));
    case TSR_GELU: return x * (1 + erff(x * SQRT_HALF)) / 2;
    case TSR_GELU_TANH: return x * (1 + tanhf(SQRT_2_OVER_PI * (x + CUBIC * x * x * x))) / 2;
    case TSR_SIGMOID: return sigmoid(x);
    case TSR_CLAMPED_SWIGLU:
        x = x > TSR_SWIGLU_LIMIT ? TSR_SWIGLU_LIMIT : x;
        return x * sigmoid(TSR_SWIGLU_SLOPE * x);
    default: return x < 0 ? 0 : x;
    }
}

template <tsr_activation F> static __device__ bool is_clamped(float up)
{
    return F == TSR_CLAMPED_SWIGLU && fabsf(up) > TSR_SWIGLU_LIMIT;
}

/* What the activation is multiplied by. */
template <tsr_activation F> static __device__ float factor_of(float up)
{
    up = is_clamped<F>(up) ? copysignf(TSR_SWIGLU_LIMIT, up) : up;
    return F == TSR_CLAMPED_SWIGLU ? up + 1 : up;
}

template <tsr_activation F> static void activate_with(gpu &g, matrix x, matrix up)
{
    fill(g, x, [=] __device__(size_t r, size_t c) {
        float factor = up.at ? factor_of<F>(up(r, c)) : 1;
        return activation<F>(x(r, c)) * factor;
    });
}

void activate(gpu &g, tsr_matrix x, tsr_matrix up, tsr_activation f)
{
    switch (f) {
    case TSR_SILU: return activate_with<TSR_SILU>(g, use(g, x), use(g, up));
    case TSR_GELU: return activate_with<TSR_GELU>(g, use(g, x), use(g, up));
    case TSR_GELU_TANH: return activate_with<TSR_GELU_TANH>(g, use(g, x), use(g, up));
    case TSR_RELU: return activate_with<TSR_RELU>(g, use(g, x), use(g, up));
    case TSR_SIGMOID: return activate_with<TSR_SIGMOID>(g, use(g, x), use(g, up));
    case TSR_CLAMPED_SWIGLU: return activate_with<TSR_CLAMPED_SWIGLU>(g, use(g, x), use(g, up));
    }
}

/* The slope of x * sigmoid(y). (1 + tanh y) / 2 is the sigmoid of 2y. */
static __device__ float gated_slope(float x, float y, float y_slope)
{
    return (1 + x * y_slope / (1 + expf(y))) / (1 + expf(-y));
}

template <tsr_activation F> static __device__ float activation_slope(float x)
{
    switch (F) {
    case TSR_SILU: return gated_slope(x, x, 1);
    case TSR_GELU: return (1 + erff(x * SQRT_HALF) + x * SQRT_2_OVER_PI * expf(-x * x / 2)) / 2;
    case TSR_GELU_TANH:
        return gated_slope(x, 2 * SQRT_2_OVER_PI * (x + CUBIC * x * x * x),
                           2 * SQRT_2_OVER_PI * (1 + 3 * CUBIC * x * x));
    case TSR_SIGMOID: return sigmoid(x) * sigmoid(-x);
    case TSR_CLAMPED_SWIGLU:
        return x > TSR_SWIGLU_LIMIT ? 0 : gated_slope(x, TSR_SWIGLU_SLOPE * x, TSR_SWIGLU_SLOPE);
    default: return isnan(x) ? x : float(x > 0);
    }
}

template <tsr_activation F>
static void activate_backward_with(gpu &g, const tsr_activation_gradients *args)
{
    matrix x = use(g, args->x), up = use(g, args->up), d_out = use(g, args->d_out);
    each(g, x.rows, x.columns, [=] __device__(size_t r, size_t c) {
        float value = x(r, c), d = d_out(r, c), factor = up.at ? factor_of<F>(up(r, c)) : 1;
        x(r, c) = d * activation_slope<F>(value) * factor;
        if (up.at)
            up(r, c) = is_clamped<F>(up(r, c)) ? 0 : d * activation<F>(value);
    });
}

void activate_backward(gpu &g, const tsr_activation_gradients *args)
{
    switch (args->f) {
    case TSR_SILU: return activate_backward_with<TSR_SILU>(g, args);
    case TSR_GELU: return activate_backward_with<TSR_GELU>(g, args);
    case TSR_GELU_TANH: return activate_backward_with<TSR_GELU_TANH>(g, args);
    case TSR_RELU: return activate_backward_with<TSR_RELU>(g, args);
    case TSR_SIGMOID: return activate_backward_with<TSR_SIGMOID>(g, args);
    case TSR_CLAMPED_SWIGLU: return activate_backward_with<TSR_CLAMPED_SWIGLU>(g, args);
    }
}

void soft_cap(gpu &g, tsr_matrix x, float cap)
{
    matrix m = use(g, x);
    fill(g, m, [=] __device__(size_t r, size_t c) { return cap * tanhf(m(r, c) / cap); });
}

void combine(gpu &g, tsr_matrix y, float a, const tsr_term *term)
{
    matrix out = use(g, y), x = use(g, term->x);
    const float *row_scales = send(g, term->row_scales, y.rows);
    const float *column_scales = send(g, term->column_scales, y.columns);
    float scale = term->scale;
    bool absolute = term->absolute;
    fill(g, out, [=] __device__(size_t r, size_t c) {
        float value = absolute ? fabsf(x(r, c)) : x(r, c);
        value *= row_scales ? scale * row_scales[r] : scale;
        if (column_scales)
            value *= column_scales[c];
        return a == 0 ? value : a * out(r, c) + value;
    });
}

void where(gpu &g, const tsr_where_args *args)
{
    matrix mask = use(g, args->mask), x = use(g, args->x);
    tsr_affine masked = args->masked, unmasked = args->unmasked;
    fill(g, use(g, args->out), [=] __device__(size_t r, size_t c) {
        tsr_affine f = mask(r, c) == TSR_MASKED ? masked : unmasked;
        return f.scale == 0 ? f.offset : f.scale * x(r, c) + f.offset;
    });
}

} // namespace tsr
