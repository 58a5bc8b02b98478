/* Cases for attention, its KV caches and its backward pass.
 *
 * Two sequences are fed in four batches: a start, a continuation in which they change places, one
 * token of each, and other tokens from further back, as in a prefix tree. In bf16, queries, keys
 * and values are exact in that type, so that it does not matter whether a back end rounds them. The
 * tolerance then allows for rounded probabilities. */
#include "backend/check/case.h"

/* The tokens of the longer sequence, qk_dim and v_dim. */
static const tsr_case_size sizes[] = {
    {9, 10, 6},   {3, 1, 1},      {63, 5, 65},    {130, 64, 64}, {70, 128, 128},
    {35, 80, 80}, {20, 192, 128}, {37, 256, 256}, {300, 16, 8},  {11, 270, 130},
    {0},
};

enum { SINKS = 1, ALIBI = 2, CHUNKED = 4 };

static const struct {
    size_t heads, kv_heads, window;
    float cap;
    float sharpness; /* the spread of the scores */
    unsigned traits;
} kinds[] = {
    {2, 2, 0, 0, 1, 0},
    {6, 2, 0, 2.5F, 3, 0},
    {3, 1, 4, 0, 1, 0},
    {2, 1, 67, 50, 2, SINKS},
    {1, 1, 1, 0, 1, 0},
    {1, 1, 0, 0, 100, 0}, /* exp overflows unless the highest score is taken off */
    {3, 1, 0, 0, 1, ALIBI},
    {1, 1, 5, 0, 1, CHUNKED | SINKS},

};

enum { SEQUENCES = 2, BATCHES = 4 };

typedef struct {
    tsr_attention_spec spec;
    tsr_precision precision;
    tsr_matrix out, queries, keys, values; /* of all batches, one after another */
    tsr_matrix sinks;
    size_t used_rows;
    struct {
        tsr_segment next;
        size_t *rows; /* [capacity]: where each position is in the matrices */
    } sequences[SEQUENCES];
} attention;

static void describe(tsr_case *t, attention *a)
{
    size_t kind = t->variant / 2;
    a->precision = t->variant & 1 ? TSR_PRECISION_BF16 : TSR_PRECISION_F32;
    a->spec =
        (tsr_attention_spec){.heads = kinds[kind].heads,
                             .kv_heads = kinds[kind].kv_heads,
                             .qk_dim = t->size.columns,
                             .v_dim = t->size.depth,
                             .window = kinds[kind].window,
                             .scale = 3 * kinds[kind].sharpness / sqrtf((float)t->size.columns),
                             .cap = kinds[kind].cap,
                             .chunked = kinds[kind].traits & CHUNKED,
                             .alibi = kinds[kind].traits & ALIBI};
    if (kinds[kind].traits & SINKS) {
        a->sinks = tsr_case_output(t, "sinks", 1, a->spec.heads);
        tsr_case_fill(t, a->sinks, -2, 4);
    }
    t->options = tsr_format(t->sc, "%s, %zu heads, %zu KV heads, %s %zu, cap %g%s%s",
                            tsr_precision_name(a->precision), a->spec.heads, a->spec.kv_heads,
                            a->spec.chunked ? "chunks of" : "window", a->spec.window, a->spec.cap,
                            a->spec.alibi ? ", ALiBi" : "", a->sinks.address ? ", sinks" : "");
}

static tsr_matrix exact_input(tsr_case *t, const attention *a, const char *name, size_t columns)
{
    tsr_matrix m = tsr_case_input(t, name, a->out.rows, columns);
    TSR_EACH_ENTRY(r, c, m)
        *tsr_case_at(t, m, r, c) = (float)tsr_as_factor(tsr_case_get(t, m, r, c), a->precision);
    return m;
}

static void add_inputs(tsr_case *t, attention *a)
{
    a->queries = exact_input(t, a, "queries", a->spec.heads * a->spec.qk_dim);
    a->keys = exact_input(t, a, "keys", a->spec.kv_heads * a->spec.qk_dim);
    a->values = exact_input(t, a, "values", a->spec.kv_heads * a->spec.v_dim);
}

/* As Press et al. (2022) have it: n heads take the powers of 2^(-8 / n) if n is a power of two. Any
 * further heads take the odd powers of what twice as many would. */
static double alibi_slope(const tsr_attention_spec *spec, size_t head)
{
    double n = exp2(floor(log2((double)spec->heads))), index = (double)head;
    if (!spec->alibi)
        return 0;
    return index < n ? pow(exp2(-8 / n), index + 1) : pow(exp2(-8 / (2 * n)), 2 * (index - n) + 1);
}

/* `seen` is the rows of the positions that the token sees, its own last. Sets their capped scores
 * and their probabilities, and returns the relative tolerance of a sum that is weighted by those.
 */
static double weigh(tsr_case *t, const attention *a, size_t head, const size_t *seen, size_t count,
                    double *scores, double *weights)
{
    const tsr_attention_spec *spec = &a->spec;
    size_t kv_head = head / (spec->heads / spec->kv_heads);
    const float *query = tsr_case_at(t, a->queries, seen[count - 1], head * spec->qk_dim);
    double highest = -INFINITY, score_magnitude = 0, slope = alibi_slope(spec, head);
    for (size_t i = 0; i < count; i++) {
        const float *key = tsr_case_at(t, a->keys, seen[i], kv_head * spec->qk_dim);
        double score = -slope * (double)(count - 1 - i), magnitude = spec->cap - score;
        for (size_t k = 0; k < spec->qk_dim; k++) {
            double term = (double)spec->scale * query[k] * key[k];
            score += term;
            magnitude += fabs(term);
        }
        scores[i] = spec->cap > 0 ? spec->cap * tanh(score / spec->cap) : score;
        highest = fmax(highest, scores[i]);
        score_magnitude = fmax(score_magnitude, magnitude);
    }
    double total = a->sinks.address ? exp(tsr_case_get(t, a->sinks, 0, head) - highest) : 0;
    for (size_t i = 0; i < count; i++)
        total += weights[i] = exp(scores[i] - highest);
    for (size_t i = 0; i < count; i++)
        weights[i] /= total;

    /* An error in a score is a relative one in its probability. */
    return tsr_sum_tolerance(spec->qk_dim) * score_magnitude + tsr_sum_tolerance(count);
}

static void expect_head(tsr_case *t, const attention *a, size_t head, const size_t *seen,
                        size_t count)
{
    const tsr_attention_spec *spec = &a->spec;
    size_t row = seen[count - 1], kv_head = head / (spec->heads / spec->kv_heads);
    double *scores = tsr_scratch(t->sc, 2 * count * sizeof *scores), *weights = scores + count;
    double tolerance = weigh(t, a, head, seen, count, scores, weights);

    /* Rounding to bf16 may move both a probability and the total by 2^-8. */
    if (a->precision == TSR_PRECISION_BF16)
        tolerance += 0x1p-7;
    for (size_t c = 0; c < spec->v_dim; c++) {
        double sum = 0, magnitude = 0;
        for (size_t i = 0; i < count; i++) {
            double term =
                weights[i] * tsr_case_get(t, a->values, seen[i], kv_head * spec->v_dim + c);
            sum += term;
            magnitude += fabs(term);
        }
        tsr_case_expect(t, a->out, row, head * spec->v_dim + c, sum,
                        tolerance * magnitude + FLT_EPSILON);
    }
    tsr_scratch_release(t->sc, scores);
}

static size_t count_seen(const attention *a, size_t position)
{
    if (a->spec.chunked)
        return position % a->spec.window + 1;
    return a->spec.window ? tsr_min(a->spec.window, position + 1) : position + 1;
}

static void expect_token(tsr_case *t, const attention *a, const size_t *rows, size_t position)
{
    size_t count = count_seen(a, position);
    for (size_t head = 0; head < a->spec.heads; head++)
        expect_head(t, a, head, rows + position + 1 - count, count);
}

/* Continues each sequence by so many tokens, from sequence `first` on. */
static void run_batch(tsr_case *t, attention *a, const size_t tokens[SEQUENCES], size_t first)
{
    tsr_segment *segments = tsr_case_lend(t, SEQUENCES, sizeof *segments);
    size_t start = a->used_rows;
    for (size_t i = 0; i < SEQUENCES; i++) {
        size_t sequence = (first + i) % SEQUENCES, *rows = a->sequences[sequence].rows;
        tsr_segment *next = &a->sequences[sequence].next;
        next->first_row = a->used_rows - start;
        next->rows = tokens[sequence];
        segments[i] = *next;
        for (size_t token = 0; token < next->rows; token++) {
            rows[next->position] = a->used_rows++;
            expect_token(t, a, rows, next->position++);
        }
    }
    size_t count = a->used_rows - start;
    tsr_attend(t->be, tsr_matrix_rows(a->out, start, count),
               &(tsr_attention_args){.queries = tsr_matrix_rows(a->queries, start, count),
                                     .keys = tsr_matrix_rows(a->keys, start, count),
                                     .values = tsr_matrix_rows(a->values, start, count),
                                     .spec = &a->spec,
                                     .segments = {segments, SEQUENCES},
                                     .precision = a->precision,
                                     .sinks = a->sinks});
}

static void check_attend(tsr_case *t)
{
    attention a = {0};
    describe(t, &a);
    size_t longer = t->size.rows, start = longer * 2 / 3 - 1, shorter = longer / 4 + 3;
    const size_t tokens[BATCHES][SEQUENCES] = {
        {start, 1}, {longer - start - 1, shorter - 2}, {1, 1}, {1, 2}};
    a.out = tsr_case_output(t, "out", longer + shorter + 3, a.spec.heads * a.spec.v_dim);
    add_inputs(t, &a);

    /* One cache ends up full, and one has room to spare. */
    const size_t capacities[SEQUENCES] = {longer, shorter + 5};
    for (size_t i = 0; i < SEQUENCES; i++) {
        uint64_t bytes = tsr_kv_cache_bytes(t->be, &a.spec, capacities[i]);
        a.sequences[i].next =
            (tsr_segment){.cache = tsr_case_buffer(t, "cache", bytes), .capacity = capacities[i]};
        a.sequences[i].rows = TSR_ARRAY(t->sc, size_t, capacities[i]);
    }
    tsr_case_upload(t);
    for (size_t batch = 0; batch < BATCHES; batch++) {
        for (size_t i = 0; batch + 1 == BATCHES && i < SEQUENCES; i++)
            a.sequences[i].next.position /= 2;
        run_batch(t, &a, tokens[batch], batch);
    }
}

/* Fills a cache in one go. The canaries tell if its size is too small. */
static void check_kv_cache_bytes(tsr_case *t)
{
    attention a = {0};
    describe(t, &a);
    size_t rows = t->size.rows;
    uint64_t bytes = tsr_kv_cache_bytes(t->be, &a.spec, rows);
    tsr_case_require(t, bytes % TSR_ALIGNMENT == 0, "the size is aligned");
    tsr_segment whole = {
        .rows = rows, .cache = tsr_case_buffer(t, "cache", bytes), .capacity = rows};
    tsr_attention_args args = {.spec = &a.spec, .segments = {&whole, 1}, .precision = a.precision};
    tsr_matrix out = tsr_case_output(t, "out", rows, a.spec.heads * a.spec.v_dim);
    args.queries = tsr_case_input(t, "queries", rows, a.spec.heads * a.spec.qk_dim);
    args.keys = tsr_case_input(t, "keys", rows, a.spec.kv_heads * a.spec.qk_dim);
    args.values = tsr_case_input(t, "values", rows, a.spec.kv_heads * a.spec.v_dim);
    tsr_case_upload(t);
    tsr_attend(t->be, out, &args);
    tsr_case_expect_anything(t, out);
}

const tsr_check tsr_attention_checks[] = {
    {"attend", check_attend, 2 * TSR_COUNT(kinds), sizes},
    {"kv_cache_bytes", check_kv_cache_bytes, 2, sizes},
    {0},
};

/* ---- The backward pass ---------------------------------------------------------------------- */

static const tsr_case_size backward_sizes[] = {
    {6, 10, 6}, {1, 1, 1}, {33, 5, 65}, {66, 64, 64}, {9, 80, 130}, {150, 4, 3}, {5, 270, 17}, {0},
};

/* One head's channels of one row. */
static tsr_matrix head_of(tsr_matrix m, size_t row, size_t head, size_t dim)
{
    return tsr_matrix_part(m, row, 1, head * dim, dim);
}

/* sum += factor * x, where the factor may be off by `error`. */
static void expect_multiple(tsr_case *t, tsr_matrix sum, double factor, double error, tsr_matrix x)
{
    const float *values = tsr_case_at(t, x, 0, 0);
    for (size_t c = 0; c < sum.columns; c++)
        tsr_case_expect_more(t, sum, 0, c, factor * values[c], error * fabsf(values[c]));
}

/* Sets the head's output, which is an input here, and adds its terms to the gradients. */
static void expect_gradients(tsr_case *t, const attention *a, const tsr_attention_gradients *g,
                             size_t head, const size_t *seen, size_t count)
{
    const tsr_attention_spec *spec = &a->spec;
    size_t row = seen[count - 1], kv_head = head / (spec->heads / spec->kv_heads),
           qk_dim = spec->qk_dim, v_dim = spec->v_dim;
    double *scores = tsr_scratch(t->sc, 4 * count * sizeof *scores), *weights = scores + count,
           *d_weights = weights + count, *magnitudes = d_weights + count;
    double tolerance = weigh(t, a, head, seen, count, scores, weights) + tsr_sum_tolerance(v_dim) +
                       tsr_sum_tolerance(t->size.rows * spec->heads),
           rounding = a->precision == TSR_PRECISION_BF16 ? 0x1p-8 : 0, mean = 0, mean_magnitude = 0;

    tsr_matrix d_out = head_of(g->d_out, row, head, v_dim);
    memset(d_weights, 0, 2 * count * sizeof *d_weights);
    for (size_t c = 0; c < v_dim; c++) {
        double out = 0, d = tsr_case_get(t, d_out, 0, c);
        for (size_t i = 0; i < count; i++) {
            double value = tsr_case_get(t, a->values, seen[i], kv_head * v_dim + c);
            out += weights[i] * value;
            d_weights[i] += d * value;
            magnitudes[i] += fabs(d * value);
            mean_magnitude += weights[i] * fabs(d * value);
        }
        *tsr_case_at(t, a->out, row, head * v_dim + c) = (float)out;
        mean += d * out;
    }
    if (a->sinks.address) {
        double share = 1;
        for (size_t i = 0; i < count; i++)
            share -= weights[i];
        tsr_case_expect(t, g->d_sinks, row, head, -share * mean,
                        tolerance * share * mean_magnitude);
    }
    for (size_t i = 0; i < count; i++) {
        double slope = spec->cap > 0 ? 1 - pow(scores[i] / spec->cap, 2) : 1,
               d_score = spec->scale * slope * weights[i] * (d_weights[i] - mean),
               error = tolerance * spec->scale * weights[i] * (magnitudes[i] + mean_magnitude) +
                       rounding * fabs(d_score);
        expect_multiple(t, head_of(g->d_queries, row, head, qk_dim), d_score, error,
                        head_of(a->keys, seen[i], kv_head, qk_dim));
        expect_multiple(t, head_of(g->d_keys, seen[i], kv_head, qk_dim), d_score, error,
                        head_of(a->queries, row, head, qk_dim));
        expect_multiple(t, head_of(g->d_values, seen[i], kv_head, v_dim), weights[i],
                        (tolerance + rounding) * weights[i], d_out);
    }
    tsr_scratch_release(t->sc, scores);
}

/* Its first tolerance is for probabilities so small that they are taken as 0. */
static tsr_matrix empty_gradient(tsr_case *t, const char *name, tsr_matrix of)
{
    tsr_matrix m = tsr_case_output(t, name, of.rows, of.columns);
    TSR_EACH_ENTRY(r, c, m)
        tsr_case_expect(t, m, r, c, 0, 1e-14);
    return m;
}

static void check_attend_backward(tsr_case *t)
{
    attention a = {0};
    describe(t, &a);
    const size_t lengths[] = {t->size.rows / 4 + 2, t->size.rows / 4 + 2, t->size.rows, 1};
    tsr_segment *segments = tsr_case_lend(t, TSR_COUNT(lengths), sizeof *segments);
    size_t rows = 0;
    for (size_t i = 0; i < TSR_COUNT(lengths); rows += lengths[i++])
        segments[i] = (tsr_segment){.first_row = rows, .rows = lengths[i]};
    a.out = tsr_case_output(t, "out", rows, a.spec.heads * a.spec.v_dim);
    add_inputs(t, &a);
    tsr_attention_gradients g = {a.out, .d_out = exact_input(t, &a, "d_out", a.out.columns)};
    g.d_queries = empty_gradient(t, "d_queries", a.queries);
    g.d_keys = empty_gradient(t, "d_keys", a.keys);
    g.d_values = empty_gradient(t, "d_values", a.values);
    if (a.sinks.address)
        g.d_sinks = tsr_case_output(t, "d_sinks", rows, a.spec.heads);

    size_t *all = TSR_ARRAY(t->sc, size_t, rows);
    for (const tsr_segment *s = segments; s < segments + TSR_COUNT(lengths); s++) {
        for (size_t position = 0; position < s->rows; position++) {
            size_t row = s->first_row + position, count = count_seen(&a, position);
            all[row] = row;
            for (size_t head = 0; head < a.spec.heads; head++)
                expect_gradients(t, &a, &g, head, all + row + 1 - count, count);
        }
    }
    tsr_case_upload(t);
    tsr_attention_args args = {a.queries,       a.keys, a.values, &a.spec, .precision = a.precision,
                               .sinks = a.sinks};
    args.segments = (tsr_segments){segments, TSR_COUNT(lengths)};
    tsr_attend_backward(t->be, &g, &args);
}

const tsr_check tsr_attention_backward_checks[] = {
    {"attend_backward", check_attend_backward, 2 * TSR_COUNT(kinds), backward_sizes},
    {0},
};
