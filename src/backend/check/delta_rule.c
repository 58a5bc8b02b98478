/* Cases for the gated delta rule, the convolution before it, and their backward passes.
 *
 * Going forward, two sequences are fed in five batches, and change places each time. Some segments
 * are shorter than the convolution's history. One sequence meets a NaN, and then starts again. */
#include "backend/delta_rule.h"

#include "backend/check/case.h"

/* The tokens of the longest segment, key_dim and value_dim. */
static const tsr_case_size sizes[] = {
    {3, 4, 3},   {1, 1, 1},    {70, 7, 18},  {33, 16, 9}, {5, 131, 3},
    {5, 3, 131}, {3, 128, 17}, {3, 17, 128}, {0},
};

/* Key heads, value heads and taps. */
static const tsr_delta_spec kinds[] = {
    {1, 1, .taps = 4},
    {2, 4, .taps = 4},
    {1, 2, .taps = 1},
    {1, 1, .taps = TSR_MAX_TAPS},
};

enum { SEQUENCES = 2, BATCHES = 5, RESTART = 3 /* the batch in which the second starts again */ };

static tsr_delta_spec describe(tsr_case *t)
{
    tsr_delta_spec spec = kinds[t->variant];
    spec.key_dim = t->size.columns;
    spec.value_dim = t->size.depth;
    t->options = tsr_format(t->sc, "%zu key heads, %zu value heads, %zu taps", spec.key_heads,
                            spec.value_heads, spec.taps);
    return spec;
}

/* ---- Segments ------------------------------------------------------------------------------- */

/* The batches lie one after another in a case's matrices. */
typedef struct {
    struct {
        size_t first, rows;
        tsr_segments segments;
    } batches[BATCHES];
    size_t rows;
    TSR_VEC(size_t) before; /* for each row, that of the token before it; or NONE */
    size_t spoilt_row;      /* for the NaN */
} feed;

#define NONE SIZE_MAX

/* The part of each cache that is the other operation's must keep its NaNs. */
static feed make_feed(tsr_case *t, const tsr_delta_spec *spec,
                      tsr_matrix (*other_part)(const tsr_delta_spec *, tsr_address))
{
    const size_t tokens[BATCHES][SEQUENCES] = {
        {t->size.rows, 1}, {1, t->size.rows / 2 + 1}, {2, 2}, {1, 1}, {1, 2}};
    tsr_segment next[SEQUENCES] = {0};
    size_t last[SEQUENCES];
    for (tsr_segment *s = next; s < next + SEQUENCES; s++) {
        s->cache = tsr_case_buffer(t, "cache", tsr_delta_cache_bytes(spec));
        tsr_matrix other = other_part(spec, s->cache);
        TSR_EACH_ENTRY(r, c, other)
            tsr_case_expect(t, other, r, c, NAN, 0);
    }
    feed f = {0};
    for (size_t batch = 0; batch < BATCHES; batch++) {
        tsr_segment *segments = tsr_case_lend(t, SEQUENCES, sizeof *segments);
        if (batch == RESTART) {
            next[1].position = 0;
            f.spoilt_row = last[1] - 1;
        }
        for (size_t i = 0; i < SEQUENCES; i++) {
            size_t which = (batch + i) % SEQUENCES;
            tsr_segment *s = &next[which];
            s->first_row = f.before.count - f.rows;
            s->rows = tokens[batch][which];
            s->capacity = s->position + s->rows;
            for (segments[i] = *s; s->position < s->capacity; s->position++) {
                TSR_PUSH(t->sc, &f.before, s->position ? last[which] : NONE);
                last[which] = f.before.count - 1;
            }
        }
        f.batches[batch].first = f.rows;
        f.batches[batch].rows = f.before.count - f.rows;
        f.batches[batch].segments = (tsr_segments){segments, SEQUENCES};
        f.rows = f.before.count;
    }
    return f;
}

static tsr_matrix in_batch(const feed *f, size_t batch, tsr_matrix m)
{
    return tsr_matrix_rows(m, f->batches[batch].first, f->batches[batch].rows);
}

/* For a backward pass. Sets `rows` to their total. */
static tsr_segments whole_sequences(tsr_case *t, size_t *rows)
{
    const size_t lengths[] = {2, t->size.rows, 1};
    tsr_segment *segments = tsr_case_lend(t, TSR_COUNT(lengths), sizeof *segments);
    *rows = 0;
    for (size_t i = 0; i < TSR_COUNT(lengths); *rows += lengths[i++])
        segments[i] = (tsr_segment){.first_row = *rows, .rows = lengths[i]};
    return (tsr_segments){segments, TSR_COUNT(lengths)};
}

/* ---- The convolution ------------------------------------------------------------------------ */

/* Of sums that have no terms yet, but for what is there if they are `added` to. */
static void expect_sums(tsr_case *t, tsr_matrix m, bool added)
{
    TSR_EACH_ENTRY(r, c, m)
        tsr_case_expect(t, m, r, c, added ? tsr_case_get(t, m, r, c) : 0,
                        added ? tsr_sum_tolerance(t->size.rows) : 0);
}

/* sums[row] += a[a_row] * b[b_row] */
static void expect_products(tsr_case *t, tsr_matrix sums, size_t row, tsr_matrix a, size_t a_row,
                            tsr_matrix b, size_t b_row)
{
    for (size_t c = 0; c < sums.columns; c++) {
        double term = tsr_case_get(t, a, a_row, c) * tsr_case_get(t, b, b_row, c);
        tsr_case_expect_more(t, sums, row, c, term,
                             isnan(term) ? 0 : tsr_sum_tolerance(t->size.rows) * fabs(term));
    }
}

static void check_convolve(tsr_case *t)
{
    tsr_delta_spec spec = describe(t);
    feed f = make_feed(t, &spec, tsr_delta_states);
    tsr_matrix x = tsr_case_input(t, "x", f.rows, tsr_delta_channels(&spec)),
               taps = tsr_case_input(t, "taps", spec.taps, x.columns),
               out = tsr_case_output(t, "out", x.rows, x.columns);
    tsr_case_plant(t, x, f.spoilt_row, NAN);
    tsr_case_upload(t);
    for (size_t i = 0; i < BATCHES; i++)
        tsr_convolve(
            t->be, in_batch(&f, i, out),
            &(tsr_convolution_args){in_batch(&f, i, x), taps, &spec, f.batches[i].segments});
    expect_sums(t, out, false);
    for (size_t row = 0; row < f.rows; row++)
        for (size_t tap = spec.taps, from = row; tap-- && from != NONE; from = f.before.at[from])
            expect_products(t, out, row, taps, tap, x, from);
}

static void check_convolve_backward(tsr_case *t)
{
    tsr_delta_spec spec = describe(t);
    size_t rows, channels = tsr_delta_channels(&spec);
    tsr_convolution_args args = {.spec = &spec, .segments = whole_sequences(t, &rows)};
    args.x = tsr_case_input(t, "x", rows, channels);
    args.taps = tsr_case_input(t, "taps", spec.taps, channels);
    tsr_convolution_gradients g = {.d_out = tsr_case_input(t, "d_out", rows, channels)};
    g.d_x = tsr_case_output(t, "d_x", rows, channels);
    if (t->variant)
        g.d_taps = tsr_case_in_place(t, "d_taps", spec.taps, channels);
    tsr_case_upload(t);
    tsr_convolve_backward(t->be, &g, &args);
    expect_sums(t, g.d_x, false);
    expect_sums(t, g.d_taps, true);
    TSR_EACH(const tsr_segment, s, &args.segments) {
        for (size_t row = s->first_row; row < s->first_row + s->rows; row++) {
            for (size_t delay = 0; delay < spec.taps && s->first_row + delay <= row; delay++) {
                size_t tap = spec.taps - 1 - delay;
                expect_products(t, g.d_x, row - delay, args.taps, tap, g.d_out, row);
                expect_products(t, g.d_taps, tap, args.x, row - delay, g.d_out, row);
            }
        }
    }
}

/* ---- The rule ------------------------------------------------------------------------------- */

static tsr_delta_inputs make_operands(tsr_case *t, const tsr_delta_spec *spec, size_t rows,
                                      bool are_gradients)
{
    tsr_matrix (*make)(tsr_case *, const char *, size_t, size_t) =
        are_gradients ? tsr_case_output : tsr_case_input;
    size_t keys = spec->key_heads * spec->key_dim, heads = spec->value_heads;
    tsr_delta_inputs in;
    in.queries = make(t, are_gradients ? "d_queries" : "queries", rows, keys);
    in.keys = make(t, are_gradients ? "d_keys" : "keys", rows, keys);
    in.values = make(t, are_gradients ? "d_values" : "values", rows, heads * spec->value_dim);
    in.b = make(t, are_gradients ? "d_b" : "b", rows, heads);
    in.a = make(t, are_gradients ? "d_a" : "a", rows, heads);
    return in;
}

/* No query or key is longer than 1, so errors do not grow and each output is near 1 at most. There
 * is an `a` at which exp overflows, and which wipes the state. */
static tsr_delta_args make_rule(tsr_case *t, const tsr_delta_spec *spec, size_t rows)
{
    tsr_delta_args args = {make_operands(t, spec, rows, false), .spec = spec};
    args.a_log = tsr_case_output(t, "a_log", 1, spec->value_heads);
    float bound = 1 / sqrtf((float)spec->key_dim);
    tsr_case_fill(t, args.in.queries, -bound, bound);
    tsr_case_fill(t, args.in.keys, -bound, bound);
    tsr_case_fill(t, args.in.b, -3, 3);
    tsr_case_fill(t, args.in.a, -5, 2);
    tsr_case_fill(t, args.a_log, -2, 1);
    if (spec->value_heads > 1)
        tsr_case_plant(t, args.in.a, 1, 100);
    return args;
}

/* One token's inputs to one value head. */
typedef struct {
    size_t key_column, value_column;
    const float *query, *key, *value;
    double beta, log_decay;
} token;

static token token_at(const tsr_case *t, const tsr_delta_args *args, size_t row, size_t head)
{
    const tsr_delta_spec *spec = args->spec;
    size_t key = head * spec->key_heads / spec->value_heads * spec->key_dim,
           value = head * spec->value_dim;
    return (token){key,
                   value,
                   tsr_case_at(t, args->in.queries, row, key),
                   tsr_case_at(t, args->in.keys, row, key),
                   tsr_case_at(t, args->in.values, row, value),
                   1 / (1 + exp(-tsr_case_get(t, args->in.b, row, head))),
                   -exp(tsr_case_get(t, args->a_log, 0, head)) *
                       log1p(exp(tsr_case_get(t, args->in.a, row, head)))};
}

static double dot(const double *column, const float *vector, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += column[i] * vector[i];
    return sum;
}

/* Column `c` of the state after a token, from that before it. Returns v - S'k. */
static double advance(double *after, const double *before, size_t key_dim, const token *in,
                      size_t c)
{
    double decay = exp(in->log_decay), error = in->value[c] - decay * dot(before, in->key, key_dim);
    for (size_t i = 0; i < key_dim; i++)
        after[i] = decay * before[i] + in->beta * in->key[i] * error;
    return error;
}

static void check_delta_rule(tsr_case *t)
{
    tsr_delta_spec spec = describe(t);
    feed f = make_feed(t, &spec, tsr_delta_history);
    tsr_delta_args all = make_rule(t, &spec, f.rows);
    tsr_matrix out = tsr_case_output(t, "out", f.rows, all.in.values.columns);
    tsr_case_plant(t, all.in.values, f.spoilt_row, NAN);
    tsr_case_upload(t);
    for (size_t i = 0; i < BATCHES; i++) {
        tsr_delta_inputs in = {in_batch(&f, i, all.in.queries), in_batch(&f, i, all.in.keys),
                               in_batch(&f, i, all.in.values), in_batch(&f, i, all.in.b),
                               in_batch(&f, i, all.in.a)};
        tsr_delta_rule(t->be, in_batch(&f, i, out),
                       &(tsr_delta_args){in, all.a_log, &spec, f.batches[i].segments});
    }

    /* One column of the state after each row, and then zeros. */
    size_t dim = spec.key_dim;
    double *states = TSR_ARRAY(t->sc, double, (f.rows + 1) * dim);
    for (size_t c = 0; c < out.columns; c++) {
        for (size_t row = 0; row < f.rows; row++) {
            token in = token_at(t, &all, row, c / spec.value_dim);
            advance(states + row * dim, states + tsr_min(f.before.at[row], f.rows) * dim, dim, &in,
                    c % spec.value_dim);
            tsr_case_expect(t, out, row, c, dot(states + row * dim, in.query, dim),
                            tsr_sum_tolerance(dim + f.rows));
        }
    }
}

/* ---- The rule's backward pass --------------------------------------------------------------- */

/* Of one column of one head's state in one sequence. */
typedef struct {
    const tsr_delta_args *args;
    const tsr_delta_gradients *g;
    size_t head, column;
    double *states, *errors; /* before each token and after the last; and of each token */
    double *d_state;
    double largest; /* the greatest length that d_state has had, or 1 */
} column_pass;

/* Undoes the three lines of the definition, from the last to the first. */
static void step_back(tsr_case *t, column_pass *p, size_t row, size_t position)
{
    const tsr_delta_inputs *d = &p->g->d_in;
    token in = token_at(t, p->args, row, p->head);
    size_t dim = p->args->spec->key_dim, column = in.value_column + p->column;
    const double *before = p->states + position * dim, *after = before + dim;
    double d_out = tsr_case_get(t, p->g->d_out, row, column), error = p->errors[position],
           decay = exp(in.log_decay), squares = 0, d_log_decay = 0;
    for (size_t i = 0; i < dim; i++) {
        p->d_state[i] += in.query[i] * d_out;
        squares += p->d_state[i] * p->d_state[i];
    }
    p->largest = fmax(p->largest, sqrt(squares));

    double tolerance = tsr_sum_tolerance(dim + t->size.rows) * p->largest,
           d_change = dot(p->d_state, in.key, dim), d_value = in.beta * d_change;
    for (size_t i = 0; i < dim; i++) {
        tsr_case_expect_more(t, d->queries, row, in.key_column + i, after[i] * d_out, tolerance);
        tsr_case_expect_more(t, d->keys, row, in.key_column + i,
                             p->d_state[i] * in.beta * error - decay * before[i] * d_value,
                             tolerance);
        p->d_state[i] = decay * (p->d_state[i] - in.key[i] * d_value);
        d_log_decay += p->d_state[i] * before[i];
    }
    double a = tsr_case_get(t, p->args->in.a, row, p->head),
           slope = -exp(tsr_case_get(t, p->args->a_log, 0, p->head)) / (1 + exp(-a));
    tsr_case_expect(t, d->values, row, column, d_value, tolerance);
    tsr_case_expect_more(t, d->b, row, p->head, d_value * error * (1 - in.beta), tolerance);
    tsr_case_expect_more(t, d->a, row, p->head, d_log_decay * slope, tolerance * fabs(slope));
    tsr_case_expect_more(t, p->g->d_a_log, row, p->head, d_log_decay * in.log_decay,
                         tolerance * fabs(in.log_decay));
}

static void expect_column(tsr_case *t, column_pass p, const tsr_segment *s)
{
    size_t dim = p.args->spec->key_dim;
    for (size_t i = 0; i < s->rows; i++) {
        token in = token_at(t, p.args, s->first_row + i, p.head);
        p.errors[i] = advance(p.states + (i + 1) * dim, p.states + i * dim, dim, &in, p.column);
    }
    memset(p.d_state, 0, dim * sizeof *p.d_state);
    for (size_t i = s->rows; i--;)
        step_back(t, &p, s->first_row + i, i);
}

static void check_delta_rule_backward(tsr_case *t)
{
    tsr_delta_spec spec = describe(t);
    size_t rows;
    tsr_segments segments = whole_sequences(t, &rows);
    tsr_delta_args args = make_rule(t, &spec, rows);
    args.segments = segments;
    tsr_delta_gradients g = {.d_out = tsr_case_input(t, "d_out", rows, args.in.values.columns)};
    g.d_in = make_operands(t, &spec, rows, true);
    g.d_a_log = tsr_case_output(t, "d_a_log", rows, spec.value_heads);
    g.work =
        tsr_case_buffer(t, "work", tsr_delta_backward_bytes(&spec, rows, tsr_max(t->size.rows, 2)));
    tsr_case_upload(t);
    tsr_delta_rule_backward(t->be, &g, &args);

    const tsr_matrix sums[] = {g.d_in.queries, g.d_in.keys, g.d_in.b, g.d_in.a, g.d_a_log};
    for (size_t i = 0; i < TSR_COUNT(sums); i++)
        expect_sums(t, sums[i], false);
    column_pass p = {&args, &g, .largest = 1};
    p.states = TSR_ARRAY(t->sc, double, (rows + 1) * spec.key_dim);
    p.errors = TSR_ARRAY(t->sc, double, rows);
    p.d_state = TSR_ARRAY(t->sc, double, spec.key_dim);
    TSR_EACH(const tsr_segment, s, &segments)
        for (p.head = 0; p.head < spec.value_heads; p.head++)
            for (p.column = 0; p.column < spec.value_dim; p.column++)
                expect_column(t, p, s);
}

const tsr_check tsr_delta_checks[] = {
    {"convolve", check_convolve, TSR_COUNT(kinds), sizes},
    {"convolve_backward", check_convolve_backward, TSR_COUNT(kinds), sizes},
    {"delta_rule", check_delta_rule, TSR_COUNT(kinds), sizes},
    {"delta_rule_backward", check_delta_rule_backward, TSR_COUNT(kinds), sizes},
    {0},
};
