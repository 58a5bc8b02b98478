/* The kernels of training for any width of vector, as a part of math_vector.h. */

/* exp(x), for the logarithm of a probability. */
INLINE vec probability_of(vec x)
{
    return choose(x < TSR_LEAST_LOG_PROBABILITY, splat(0), exp_in_range(x));
}

/* The derivative of a soft cap, from its output over the cap. */
INLINE vec cap_slope(vec share)
{
    return FMA(-share, share, splat(1));
}

TARGET static void norm_backward(const tsr_norm_run *run)
{
    const tsr_norm_run a = *run;
    vec sum = {0}, along = {0};
    for (size_t i = 0; i < a.count; i += LANES) {
        size_t left = a.count - i;
        vec normed = (load(a.x + i, left, a.mean) - a.mean) * a.scale,
            d_out = load(a.d_out + i, left, 0), d_normed = d_out * load(a.gain + i, left, 0);
        sum += d_normed;
        along = FMA(d_normed, normed, along);
        store(a.d_gain + i, left, FMA(d_out, normed, load(a.d_gain + i, left, 0)));
        store(a.d_bias + i, left, d_out + load(a.d_bias + i, left, 0));
    }
    float shift = a.is_centered ? SUM_OF(sum) / (float)a.count : 0,
          slope = SUM_OF(along) / (float)a.count;
    for (size_t i = 0; i < a.count; i += LANES) {
        size_t left = a.count - i;
        vec normed = (load(a.x + i, left, 0) - a.mean) * a.scale,
            d_normed = load(a.d_out + i, left, 0) * load(a.gain + i, left, 0);
        store(a.d_x + i, left, (d_normed - shift - normed * slope) * a.scale);
    }
}

/* Every activation but the sigmoid is x times a gate. */
typedef struct {
    vec value, slope;
} gate;

INLINE gate sigmoid_gate(vec argument, vec its_slope)
{
    vec e = exp_of(-argument), sigmoid = 1 / (1 + e);
    return (gate){sigmoid, e * sigmoid * sigmoid * its_slope};
}

INLINE gate gate_of(tsr_activation f, vec x)
{
    switch (f) {
    case TSR_SIGMOID:
    case TSR_SILU: return sigmoid_gate(x, splat(1));
    case TSR_CLAMPED_SWIGLU: return sigmoid_gate(TSR_SWIGLU_SLOPE * x, splat(TSR_SWIGLU_SLOPE));
    case TSR_GELU: return (gate){normal_below(x), TSR_NORMAL_PEAK * exp_of(-x * x / 2)};
    case TSR_GELU_TANH:
        return sigmoid_gate(2 * TSR_GELU_SLOPE * FMA(TSR_GELU_CUBIC * x * x, x, x),
                            2 * TSR_GELU_SLOPE * FMA(3 * TSR_GELU_CUBIC * x, x, splat(1)));
    default: return (gate){choose(x > 0, splat(1), splat(0)), splat(0)};
    }
}

TARGET static void activate_backward(float *x, float *up, const float *d_out, tsr_activation f,
                                     size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        vec v = load(x + i, count - i, 0), d = load(d_out + i, count - i, 0);
        ivec clamps = (ivec){0} - (f == TSR_CLAMPED_SWIGLU),
             is_over = clamps & (v > TSR_SWIGLU_LIMIT);
        v = choose(is_over, splat(TSR_SWIGLU_LIMIT), v);
        gate g = gate_of(f, v);
        vec value = f == TSR_SIGMOID ? g.value : v * g.value,
            slope = f == TSR_SIGMOID ? g.slope : (vec)FMA(v, g.slope, g.value),
            d_x = choose(is_over, splat(0), d * slope);
        if (up) {
            vec u = load(up + i, count - i, 0);
            ivec is_outside = clamps & ((u > TSR_SWIGLU_LIMIT) | (u < -TSR_SWIGLU_LIMIT));
            d_x *= factor_of(f, u);
            store(up + i, count - i, choose(is_outside, splat(0), d * value));
        }
        store(x + i, count - i, d_x);
    }
}

TARGET static void softmax_of_columns(tsr_column_softmax *softmax, const float *scores, size_t rows)
{
    enum { VECTORS = TSR_PANEL / LANES };
    vec most[VECTORS], sums[VECTORS] = {0};
    for (size_t c = 0; c < VECTORS; c++)
        most[c] = splat(-INFINITY);
    const float *end = scores + rows * TSR_PANEL;
    for (const float *row = scores; row < end; row += TSR_PANEL) {
        TSR_UNROLLED
        for (size_t c = 0; c < VECTORS; c++)
            most[c] = LARGER(load(row + c * LANES, LANES, 0), most[c]);
    }
    for (const float *row = scores; row < end; row += TSR_PANEL)
        for (size_t c = 0; c < VECTORS; c++)
            sums[c] += probability_of(load(row + c * LANES, LANES, 0) - most[c]);
    for (size_t c = 0; c < VECTORS; c++) {
        store(softmax->max + c * LANES, LANES, most[c]);
        store(softmax->scale + c * LANES, LANES, 1 / sums[c]);
    }
}

TARGET static void softmax_backward(const tsr_column_softmax *softmax, float *scores, float *d,
                                    float cap, size_t rows)
{
    float inverse_cap = cap != 0 ? 1 / cap : 0;
    for (size_t i = 0; i < rows * TSR_PANEL; i += LANES) {
        size_t column = i % TSR_PANEL;
        vec score = load(scores + i, LANES, 0),
            p = probability_of(score - load(softmax->max + column, LANES, 0)) *
                load(softmax->scale + column, LANES, 0),
            d_score = p * (load(d + i, LANES, 0) - load(softmax->mean + column, LANES, 0));
        if (cap != 0)
            d_score = choose(p == 0, p, d_score * cap_slope(score * inverse_cap));
        store(scores + i, LANES, p);
        store(d + i, LANES, d_score);
    }
}

TARGET static void softmax_difference(float *x, tsr_softmax of_x, const float *base,
                                      tsr_softmax of_base, float cap, size_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        vec v = load(x + i, count - i, 0), d = probability_of(v - of_x.max) * of_x.scale;
        if (base)
            d -= probability_of(load(base + i, count - i, 0) - of_base.max) * of_base.scale;
        store(x + i, count - i, cap != 0 ? d * cap_slope(v / cap) : d);
    }
}

INLINE vec kept_moment(vec moment)
{
    vec magnitude = (vec)((ivec)moment & INT32_MAX);
    return choose(magnitude < TSR_LEAST_MOMENT, splat(0), moment);
}

TARGET static void adamw(float *values, const float *gradient, float *first, float *second,
                         const tsr_adamw_factors *factors, size_t count)
{
    const tsr_adamw_factors f = *factors;
    for (size_t i = 0; i < count; i += LANES) {
        size_t left = count - i;
        vec value = load(values + i, left, 0), g = load(gradient + i, left, 0) * f.gradient_scale,
            old_m = load(first + i, left, 0), old_v = load(second + i, left, 0);
        vec m = f.beta1 * old_m + (1 - f.beta1) * g, v = f.beta2 * old_v + (1 - f.beta2) * g * g;
        vec step = f.rate * m / (SQRT(v) * f.root_scale + f.epsilon);
        ivec stays = f.keeps_zeros ? value == 0 : (ivec){0};
        store(values + i, left, choose(stays, value, value * f.decay - step));
        store(first + i, left, choose(stays, old_m, kept_moment(m)));
        store(second + i, left, choose(stays, old_v, kept_moment(v)));
    }
}
