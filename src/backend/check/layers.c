/* Cases for the layers that treat each token by itself: norms, RoPE, activations and caps. */
#include "backend/check/case.h"

/* Rows, the channels of a head, and heads. */
static const tsr_case_size head_sizes[] = {
    {5, 22, 3}, {1, 2, 1}, {63, 6, 5}, {65, 130, 1}, {130, 64, 2}, {4, 256, 7}, {3, 4099, 1}, {0},
};

/* ---- Norms ---------------------------------------------------------------------------------- */

/* A run is normed to (x - mean) * scale. The mean's rounding errors grow with `mean_magnitude`. */
typedef struct {
    double mean, mean_magnitude, scale;
} spread;

static spread spread_of(const float *x, size_t length, const tsr_norm_spec *spec)
{
    spread s = {0};
    double count = (double)length, variance = 0;
    for (size_t c = 0; c < length && spec->kind == TSR_LAYER_NORM; c++) {
        s.mean += x[c] / count;
        s.mean_magnitude += fabsf(x[c]) / count;
    }
    for (size_t c = 0; c < length; c++)
        variance += pow(x[c] - s.mean, 2) / count;
    s.scale = 1 / sqrt(variance + spec->epsilon);
    return s;
}

static void expect_norm(tsr_case *t, tsr_matrix out, tsr_matrix x, const tsr_norm_spec *spec,
                        tsr_weight_values gain)
{
    for (size_t r = 0; r < x.rows; r++) {
        spread s = spread_of(tsr_case_at(t, x, r, 0), x.columns, spec);
        for (size_t c = 0; c < x.columns; c++) {
            double value = tsr_case_get(t, x, r, c), bias = gain.bias[c];
            double scale = gain.values[c] * s.scale;
            double magnitude = (fabs(value) + s.mean_magnitude) * fabs(scale) + fabs(bias);
            tsr_case_expect(t, out, r, c, (value - s.mean) * scale + bias,
                            tsr_sum_tolerance(x.columns) * magnitude);
        }
    }
}

/* A norm's operands. Its output may take the place of `input`. */
typedef struct {
    tsr_norm_spec spec;
    tsr_matrix input, out;
    tsr_weight gain;
    tsr_weight_values stored;
} norm;

static norm make_norm(tsr_case *t, const char *input, const char *output)
{
    bool is_in_place = t->variant & 1, has_bias = t->variant & 2, is_centered = t->variant & 4;
    norm n = {.spec = {is_centered ? TSR_LAYER_NORM : TSR_RMS_NORM, 1e-5F, .gain_offset = 1},
              .gain = {.outputs = t->size.columns}};
    t->options = tsr_format(t->sc, "%s%s%s", is_centered ? "LayerNorm" : "RMSNorm",
                            has_bias ? ", with a bias" : "", is_in_place ? ", in place" : "");
    size_t rows = t->size.rows, columns = t->size.columns * t->size.depth;
    n.input = (is_in_place ? tsr_case_in_place : tsr_case_input)(t, input, rows, columns);
    n.out = is_in_place ? n.input : tsr_case_output(t, output, rows, columns);
    n.stored = tsr_case_weight(t, &n.gain, TSR_F32, has_bias);
    n.gain.address = tsr_case_buffer(t, "gain", tsr_weight_bytes(t->be, &n.gain));
    return n;
}

/* In one row epsilon counts, and in one the mean dwarfs the deviations. */
static void add_hard_rows(tsr_case *t, tsr_matrix x, float mean)
{
    if (x.rows > 2) {
        tsr_case_fill(t, tsr_matrix_rows(x, 1, 1), -0.003F, 0.003F);
        tsr_case_fill(t, tsr_matrix_rows(x, 2, 1), mean - 1, mean + 1);
    }
}

static void run_norm(tsr_case *t, const norm *n)
{
    tsr_norm(t->be, n->out, n->input, &n->spec, &n->gain);
    for (size_t first = 0, run = n->gain.outputs; first < n->out.columns; first += run)
        expect_norm(t, tsr_matrix_columns(n->out, first, run),
                    tsr_matrix_columns(n->input, first, run), &n->spec, n->stored);
}

static void check_norm(tsr_case *t)
{
    norm n = make_norm(t, "x", "out");
    add_hard_rows(t, n.input, 1000);
    tsr_case_upload(t);
    tsr_weights_load(t->be, &n.gain, 1, n.gain.address);
    run_norm(t, &n);
}

/* A loaded vector is a row, and any row will serve as a gain. */
static void check_gain_as_row(tsr_case *t)
{
    norm n = make_norm(t, "x", "out");
    tsr_matrix copy = tsr_case_output(t, "copy", 1, n.gain.outputs);
    tsr_weight bare = {.outputs = n.gain.outputs};
    bare.address = tsr_case_buffer(t, "row", tsr_matrix_bytes(1, bare.outputs));
    tsr_case_upload(t);
    tsr_weights_load(t->be, &n.gain, 1, n.gain.address);
    tsr_copy(t->be, copy, tsr_weight_row(&n.gain));
    TSR_EACH_ENTRY(r, c, copy)
        tsr_case_expect(t, copy, r, c, n.stored.values[c], 0);
    tsr_copy(t->be, tsr_weight_row(&bare), copy);
    n.gain = bare;
    run_norm(t, &n);
}

static void check_gain_set(tsr_case *t)
{
    norm n = make_norm(t, "x", "out");
    tsr_matrix values = tsr_case_matrix_of(t, "values", n.stored.values, 1, n.gain.outputs);
    tsr_matrix bias = tsr_case_matrix_of(t, "bias", n.stored.bias, 1, n.gain.outputs);
    tsr_case_upload(t);
    tsr_weight_set(t->be, &n.gain, values, n.gain.bias ? bias : (tsr_matrix){0});
    run_norm(t, &n);
}

/* Of the run of one row that starts at `first`. */
static void expect_norm_gradients(tsr_case *t, const norm *n, const tsr_norm_gradients *args,
                                  size_t r, size_t first)
{
    size_t run = n->gain.outputs;
    const float *x = tsr_case_at(t, args->x, r, first), *d_out = tsr_case_at(t, n->input, r, first);
    spread s = spread_of(x, run, &n->spec);
    double tolerance = tsr_sum_tolerance(run),
           sum_tolerance = tolerance + tsr_sum_tolerance(t->size.rows * t->size.depth);
    double shift = 0, slope = 0, shift_magnitude = 0, slope_magnitude = 0;
    for (size_t c = 0; c < run; c++) {
        double share = (double)d_out[c] * n->stored.values[c] / (double)run;
        shift += n->spec.kind == TSR_LAYER_NORM ? share : 0;
        slope += share * (x[c] - s.mean) * s.scale;
        shift_magnitude += fabs(share);
        slope_magnitude += fabs(share) * (fabsf(x[c]) + s.mean_magnitude) * s.scale;
    }
    for (size_t c = 0; c < run; c++) {
        double normed = (x[c] - s.mean) * s.scale,
               size = (fabsf(x[c]) + s.mean_magnitude) * s.scale,
               d_normed = (double)d_out[c] * n->stored.values[c];
        double magnitude =
            fabs(d_normed) + shift_magnitude + fabs(normed) * slope_magnitude + size * fabs(slope);
        tsr_case_expect(t, n->out, r, first + c, (d_normed - shift - normed * slope) * s.scale,
                        tolerance * magnitude * s.scale);
        if (args->d_gain.address)
            tsr_case_expect_more(t, args->d_gain, 0, c, d_out[c] * normed,
                                 sum_tolerance * fabsf(d_out[c]) * size);
        if (args->d_bias.address)
            tsr_case_expect_more(t, args->d_bias, 0, c, d_out[c], sum_tolerance * fabsf(d_out[c]));
    }
}

/* A row that is added to, if it is wanted. */
static tsr_matrix running_sums(tsr_case *t, const char *name, bool is_wanted)
{
    tsr_matrix sums = is_wanted ? tsr_case_in_place(t, name, 1, t->size.columns) : (tsr_matrix){0};
    TSR_EACH_ENTRY(r, c, sums)
        tsr_case_expect(t, sums, r, c, tsr_case_get(t, sums, r, c),
                        tsr_sum_tolerance(t->size.rows));
    return sums;
}

static void check_norm_backward(tsr_case *t)
{
    norm n = make_norm(t, "d_out", "d_x");
    tsr_norm_gradients args = {.x = tsr_case_input(t, "x", n.out.rows, n.out.columns),
                               .d_out = n.input,
                               .spec = &n.spec,
                               .gain = &n.gain};
    add_hard_rows(t, args.x, 30);
    args.d_gain = running_sums(t, "d_gain", t->variant % 3 != 1);
    args.d_bias = running_sums(t, "d_bias", n.gain.bias != NULL);
    tsr_case_upload(t);
    tsr_weights_load(t->be, &n.gain, 1, n.gain.address);
    tsr_norm_backward(t->be, n.out, &args);
    for (size_t r = 0; r < n.out.rows; r++)
        for (size_t first = 0; first < n.out.columns; first += n.gain.outputs)
            expect_norm_gradients(t, &n, &args, r, first);
}

/* ---- RoPE ----------------------------------------------------------------------------------- */

/* Of one token's head, by one row of the table. */
static void expect_rotation(tsr_case *t, tsr_matrix head, tsr_matrix angles)
{
    size_t half = angles.columns / 2;
    for (size_t i = 0; i < half; i++) {
        double cosine = tsr_case_get(t, angles, 0, i), sine = tsr_case_get(t, angles, 0, half + i);
        double a = tsr_case_get(t, head, 0, i), b = tsr_case_get(t, head, 0, half + i);
        double tolerance = tsr_sum_tolerance(2) * (fabs(a) + fabs(b));
        tsr_case_expect(t, head, 0, i, a * cosine - b * sine, tolerance);
        tsr_case_expect(t, head, 0, half + i, b * cosine + a * sine, tolerance);
    }
}

static void check_rope(tsr_case *t)
{
    enum { LATEST_START = 9 };
    size_t rows = t->size.rows, head_dim = t->size.columns;
    size_t half = t->variant & 1 ? tsr_ceil_div(head_dim, 8) : head_dim / 2;
    size_t count = t->variant & 2 ? 3 : 1;
    tsr_segment *segments = tsr_case_segments(t, rows, &count);
    t->options = tsr_format(t->sc, "%zu pairs, %zu segments", half, count);
    for (size_t i = 0; i < count; i++) {
        segments[i].position = tsr_case_index(t, LATEST_START + 1);
        segments[i].capacity = segments[i].position + segments[i].rows;
    }
    tsr_matrix x = tsr_case_in_place(t, "x", rows, head_dim * t->size.depth);
    tsr_matrix table = tsr_case_input(t, "table", LATEST_START + rows, 2 * half);
    tsr_case_upload(t);
    tsr_apply_rope(t->be, x, head_dim, table, (tsr_segments){segments, count});
    for (const tsr_segment *s = segments; s < segments + count; s++)
        for (size_t r = 0; r < s->rows; r++)
            for (size_t first = 0; first < x.columns; first += head_dim)
                expect_rotation(t, tsr_matrix_part(x, s->first_row + r, 1, first, head_dim),
                                tsr_matrix_rows(table, s->position + r, 1));
}

/* ---- Activations and caps ------------------------------------------------------------------- */

/* From -bound to bound, with a few values at which exp overflows, and a NaN, which must survive. */
static tsr_matrix wide_values(tsr_case *t, float bound)
{
    static const float extremes[] = {0, TSR_SWIGLU_LIMIT, 100, -100, 1e6F, -1e6F, NAN};
    tsr_matrix x = tsr_case_output(t, "x", t->size.rows, t->size.columns);
    tsr_case_fill(t, x, -bound, bound);
    for (size_t i = 0; i < TSR_COUNT(extremes) && x.rows > 1; i++)
        tsr_case_plant(t, x, tsr_case_index(t, x.rows), extremes[i]);
    return x;
}

static double activation(tsr_activation f, double x)
{
    switch (f) {
    case TSR_SILU: return x / (1 + exp(-x));
    case TSR_GELU: return x / 2 * (1 + erf(x / sqrt(2)));
    case TSR_GELU_TANH: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case TSR_SIGMOID: return 1 / (1 + exp(-x));
    case TSR_CLAMPED_SWIGLU: return x / (1 + exp(-TSR_SWIGLU_SLOPE * x));
    case TSR_RELU: break;
    }
    return x < 0 ? 0 : x;
}

/* Each function without `up` and with it, but the last only with it. */
enum { ACTIVATION_VARIANTS = 2 * TSR_CLAMPED_SWIGLU + 1 };

typedef struct {
    tsr_activation f;
    tsr_matrix x, up;
} gating;

static gating make_gating(tsr_case *t, bool changes_up)
{
    static const char *const names[] = {
        [TSR_SILU] = "SiLU", [TSR_GELU] = "GELU",       [TSR_GELU_TANH] = "tanh GELU",
        [TSR_RELU] = "ReLU", [TSR_SIGMOID] = "sigmoid", [TSR_CLAMPED_SWIGLU] = "clamped SwiGLU"};
    bool clamps = t->variant / 2 == TSR_CLAMPED_SWIGLU;
    gating g = {(tsr_activation)(t->variant / 2), .x = wide_values(t, clamps ? 9 : 6)};
    if (t->variant & 1 || clamps)
        g.up = (changes_up ? tsr_case_in_place : tsr_case_input)(t, "up", g.x.rows, g.x.columns);
    if (clamps) {
        tsr_case_fill_ties(t, g.up, -9, 0.25F, 73); /* some are just at the limits */
        tsr_case_plant(t, g.up, 0, NAN);
    }
    t->options = tsr_format(t->sc, "%s%s", names[g.f], g.up.address ? ", gated" : "");
    return g;
}

/* The result is activation(x) * factor. That activation is `size` times something from 0 to 1, and
 * the tolerance is of that. */
typedef struct {
    double x, factor, size;
    bool x_is_clamped, up_is_clamped;
} gated_entry;

static gated_entry entry_of(const tsr_case *t, const gating *g, size_t r, size_t c)
{
    gated_entry e = {tsr_case_get(t, g->x, r, c),
                     .factor = g->up.address ? tsr_case_get(t, g->up, r, c) : 1};
    if (g->f == TSR_CLAMPED_SWIGLU) {
        e.x_is_clamped = e.x > TSR_SWIGLU_LIMIT;
        e.up_is_clamped = fabs(e.factor) > TSR_SWIGLU_LIMIT;
        e.x = e.x_is_clamped ? TSR_SWIGLU_LIMIT : e.x;
        e.factor = 1 + (e.up_is_clamped ? copysign(TSR_SWIGLU_LIMIT, e.factor) : e.factor);
    }
    e.size = g->f == TSR_SIGMOID ? 1 : fabs(e.x);
    return e;
}

static void check_activate(tsr_case *t)
{
    gating g = make_gating(t, false);
    tsr_case_upload(t);
    tsr_activate(t->be, g.x, g.up, g.f);
    TSR_EACH_ENTRY(r, c, g.x) {
        gated_entry e = entry_of(t, &g, r, c);
        tsr_case_expect(t, g.x, r, c, activation(g.f, e.x) * e.factor,
                        tsr_sum_tolerance(0) * e.size * fabs(e.factor));
    }
}

/* By differences, so that no derivative is written twice. At 0, ReLU's is 0 as in PyTorch. */
static double activation_slope(tsr_activation f, double x)
{
    const double step = 0x1p-16;
    if (f == TSR_RELU && !isnan(x))
        return x > 0;
    return (activation(f, x + step) - activation(f, x - step)) / (2 * step);
}

static void check_activate_backward(tsr_case *t)
{
    gating g = make_gating(t, true);
    tsr_matrix d_out = tsr_case_input(t, "d_out", g.x.rows, g.x.columns);
    tsr_case_upload(t);
    tsr_activate_backward(t->be, g.x, g.up, d_out, g.f);
    TSR_EACH_ENTRY(r, c, g.x) {
        gated_entry e = entry_of(t, &g, r, c);
        double d = tsr_case_get(t, d_out, r, c),
               slope = e.x_is_clamped ? 0 : activation_slope(g.f, e.x);
        if (g.up.address)
            tsr_case_expect(t, g.up, r, c, e.up_is_clamped ? 0 : d * activation(g.f, e.x),
                            tsr_sum_tolerance(0) * fabs(d) * e.size);
        tsr_case_expect(t, g.x, r, c, d * e.factor * slope,
                        2 * tsr_sum_tolerance(0) * fabs(d * e.factor));
    }
}

static void check_soft_cap(tsr_case *t)
{
    float cap = t->variant ? 30 : 0.7F;
    t->options = tsr_format(t->sc, "at %g", cap);
    tsr_matrix x = wide_values(t, 3 * cap);
    tsr_case_upload(t);
    tsr_soft_cap(t->be, x, cap);
    TSR_EACH_ENTRY(r, c, x)
        tsr_case_expect(t, x, r, c, cap * tanh(tsr_case_get(t, x, r, c) / cap),
                        tsr_sum_tolerance(0) * cap);
}

const tsr_check tsr_layer_checks[] = {
    {"norm", check_norm, 8, head_sizes},
    {"norm", check_gain_as_row, 1, head_sizes},
    {"rope", check_rope, 4, head_sizes},
    {"activate", check_activate, ACTIVATION_VARIANTS, tsr_matrix_sizes},
    {"soft_cap", check_soft_cap, 2, tsr_matrix_sizes},
    {"weight_set", check_gain_set, 4, head_sizes},
    {"activate_backward", check_activate_backward, ACTIVATION_VARIANTS, tsr_matrix_sizes},
    {0},
};

/* The last has more runs than a small part holds. */
static const tsr_case_size backward_sizes[] = {
    {5, 22, 3}, {1, 2, 1}, {65, 130, 1}, {4, 256, 7}, {3, 4099, 1}, {67, 3, 62}, {0},
};

const tsr_check tsr_norm_backward_checks[] = {
    {"norm_backward", check_norm_backward, 8, backward_sizes},
    {0},
};
