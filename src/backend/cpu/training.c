/* Training's operations on each row by itself: the backward passes of norms, activations and the
 * loss, sums of rows and of groups, and the optimiser. */
#include "backend/cpu/cpu.h"

enum { LEAST_SHARE_ROWS = 32, TASK_COLUMNS = 256 };

/* ---- Norms ---------------------------------------------------------------------------------- */

/* The rows are divided into shares by their count alone. Each share has its own sums for the gain
 * and the bias, and those are then added in order. */
typedef struct {
    tsr_matrix d_x;
    const tsr_norm_gradients *of;
    size_t share_rows;
    tsr_matrix d_gains, d_biases; /* [shares, width] */
} norm_args;

static void norm_share(tsr_scope *sc, const tsr_math *math, const void *arg, size_t first,
                       size_t end)
{
    (void)sc;
    const norm_args *args = arg;
    const tsr_norm_gradients *of = args->of;
    tsr_norm_run run = {.gain = tsr_cpu_floats(of->gain->address),
                        .d_gain = tsr_cpu_row(args->d_gains, first / args->share_rows),
                        .d_bias = tsr_cpu_row(args->d_biases, first / args->share_rows),
                        .is_centered = of->spec->kind == TSR_LAYER_NORM,
                        .count = of->gain->outputs};
    memset(run.d_gain, 0, run.count * sizeof(float));
    memset(run.d_bias, 0, run.count * sizeof(float));
    for (size_t row = first; row < end; row++) {
        for (size_t column = 0; column < of->x.columns; column += run.count) {
            run.x = tsr_cpu_row(of->x, row) + column;
            run.d_out = tsr_cpu_row(of->d_out, row) + column;
            run.d_x = tsr_cpu_row(args->d_x, row) + column;
            run.scale = tsr_cpu_norm_scale(math, of->spec, run.x, run.count, &run.mean);
            math->norm_backward(&run);
        }
    }
}

static void add_shares(const tsr_math *math, tsr_matrix total, tsr_matrix shares)
{
    for (size_t i = 0; total.address && i < shares.rows; i++)
        math->axpby(tsr_cpu_row(total, 0), 1, tsr_cpu_row(shares, i), 1, shares.columns);
}

bool tsr_cpu_norm_backward(tsr_backend *be, tsr_matrix d_x, const tsr_norm_gradients *args)
{
    tsr_cpu *cpu = tsr_cpu_of(be);
    size_t share_rows = tsr_max(LEAST_SHARE_ROWS, tsr_ceil_div(d_x.rows, TSR_SLAB_DEPTH / 2)),
           shares = tsr_ceil_div(d_x.rows, share_rows), width = args->gain->outputs;
    tsr_matrix sums =
        tsr_matrix_at((uintptr_t)tsr_cpu_reserve(&cpu->panels, tsr_matrix_bytes(2 * shares, width)),
                      2 * shares, width);
    norm_args all = {d_x, args, share_rows, tsr_matrix_rows(sums, 0, shares),
                     tsr_matrix_rows(sums, shares, shares)};
    if (!tsr_cpu_for(be, d_x.rows, share_rows, norm_share, &all))
        return false;
    add_shares(&cpu->math, args->d_gain, all.d_gains);
    add_shares(&cpu->math, args->d_bias, all.d_biases);
    return true;
}

/* ---- Activations and the loss --------------------------------------------------------------- */

static void activation_row(const tsr_math *math, const void *arg, size_t row)
{
    const tsr_activation_gradients *args = arg;
    math->activate_backward(tsr_cpu_row(args->x, row),
                            args->up.address ? tsr_cpu_row(args->up, row) : NULL,
                            tsr_cpu_row(args->d_out, row), args->f, args->x.columns);
}

bool tsr_cpu_activate_backward(tsr_backend *be, const tsr_activation_gradients *args)
{
    return tsr_cpu_for_rows(be, args->x, activation_row, args);
}

typedef struct {
    const tsr_logit_part *part;
    const tsr_logit_loss *loss;
} loss_args;

static tsr_softmax weighted_softmax(const tsr_logit_loss *loss, size_t row, size_t model)
{
    const tsr_logit_stats *stats = &loss->stats[row];
    return (tsr_softmax){stats->of[model].max, (float)(loss->weights[row] / stats->of[model].sum)};
}

static void loss_row(const tsr_math *math, const void *arg, size_t row)
{
    const tsr_logit_part *part = ((const loss_args *)arg)->part;
    const tsr_logit_loss *loss = ((const loss_args *)arg)->loss;
    float *logits = tsr_cpu_row(part->logits, row), cap = loss->cap;
    size_t count = part->logits.columns;
    tsr_softmax ours = weighted_softmax(loss, row, 0);
    if (part->base_logits.address) {
        math->softmax_difference(logits, ours, tsr_cpu_row(part->base_logits, row),
                                 weighted_softmax(loss, row, 1), cap, count);
        return;
    }
    size_t target = part->targets[row] - part->first_token; /* an earlier one wraps around */
    float share = target < count && cap != 0 ? logits[target] / cap : 0;
    math->softmax_difference(logits, ours, NULL, ours, cap, count);
    if (target < count)
        logits[target] -= loss->weights[row] * (1 - share * share);
}

bool tsr_cpu_logits_backward(tsr_backend *be, const tsr_logit_part *part,
                             const tsr_logit_loss *loss)
{
    return tsr_cpu_for_rows(be, part->logits, loss_row, &(loss_args){part, loss});
}

/* ---- Rows and groups ------------------------------------------------------------------------ */

static void add_columns(tsr_scope *sc, const tsr_math *math, const void *arg, size_t first,
                        size_t end)
{
    (void)sc;
    const tsr_row_sums *sums = arg;
    for (size_t i = 0; i < sums->count; i++)
        math->axpby(tsr_cpu_row(sums->to, sums->to_rows[i]) + first, 1,
                    tsr_cpu_row(sums->from, sums->from_rows[i]) + first, 1, end - first);
}

bool tsr_cpu_add_rows(tsr_backend *be, const tsr_row_sums *sums)
{
    return tsr_cpu_for(be, sums->to.columns, TASK_COLUMNS, add_columns, sums);
}

/* Groups of one, in a loop that the compiler can vectorise. */
static void multiply(float *out, const float *a, const float *b, size_t count)
{
    for (size_t i = 0; i < count; i++)
        out[i] = a[i] * b[i];
}

static void dot_groups(const tsr_math *math, const void *arg, size_t row)
{
    const tsr_group_args *args = arg;
    const float *a = tsr_cpu_row(args->a, row), *b = tsr_cpu_row(args->b, row);
    float *dots = tsr_cpu_row(args->out, row);
    size_t count = args->a.columns;
    if (args->group == 1) {
        multiply(dots, a, b, count);
        return;
    }
    for (size_t first = 0; first < count; first += args->group)
        *dots++ = math->dot(a + first, b + first, tsr_min(args->group, count - first));
}

bool tsr_cpu_group_dots(tsr_backend *be, const tsr_group_args *args)
{
    return tsr_cpu_for_rows(be, args->a, dot_groups, args);
}

static void scale_groups(const tsr_math *math, const void *arg, size_t row)
{
    (void)math;
    const tsr_group_args *args = arg;
    const float *x = tsr_cpu_row(args->a, row), *scales = tsr_cpu_row(args->b, row);
    float *out = tsr_cpu_row(args->out, row);
    size_t count = args->a.columns, group = args->group;
    if (group == 1) {
        multiply(out, x, scales, count);
        return;
    }
    for (size_t first = 0; first < count; first += group) {
        float scale = *scales++;
        for (size_t i = first, end = tsr_min(first + group, count); i < end; i++)
            out[i] = x[i] * scale;
    }
}

bool tsr_cpu_scale_groups(tsr_backend *be, const tsr_group_args *args)
{
    return tsr_cpu_for_rows(be, args->a, scale_groups, args);
}

/* ---- The optimiser -------------------------------------------------------------------------- */

typedef struct {
    const tsr_adamw_state *state;
    const tsr_adamw_factors *factors;
} adamw_args;

static void adamw_row(const tsr_math *math, const void *arg, size_t row)
{
    const adamw_args *args = arg;
    const tsr_adamw_state *s = args->state;
    math->adamw(tsr_cpu_row(s->values, row), tsr_cpu_row(s->gradient, row),
                tsr_cpu_row(s->first, row), tsr_cpu_row(s->second, row), args->factors,
                s->values.columns);
}

bool tsr_cpu_adamw(tsr_backend *be, const tsr_adamw_state *state, const tsr_adamw_factors *factors)
{
    return tsr_cpu_for_rows(be, state->values, adamw_row, &(adamw_args){state, factors});
}
