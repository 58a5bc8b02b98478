/* Attention's backward pass, in f32 as the forward pass is.
 *
 * It takes a panel's width of one head's queries at a time, against just the keys that they see.
 * Their scores S have a row for each key. So S is itself a panel, its softmax P runs down the
 * columns, and the keys and values are used where they lie:
 *
 *     S  = K Q'          dV += P dO
 *     dP = V dO'         dK += dS Q         dQ' = K' dS
 *
 * A task is a sequence's KV head, whose sums over the queries therefore have one order. If that
 * would leave workers idle, dQ is found first, by blocks of queries, and then dK and dV, by tiles
 * of keys. That finds S and dP twice, but takes every sum in the same order. */
#include "backend/cpu/cpu.h"

#include <math.h>

enum { KEY_TILE = 20 * TSR_TILE_HEIGHT };

/* A sequence's rows of one head, and their gradient. */
typedef struct {
    tsr_matrix x, d_x;
} operand;

/* Up to TSR_PANEL rows as right-hand factors. */
typedef struct {
    float *transposed; /* one panel */
    float *panels;     /* of the rows as they are, each TSR_PANEL deep */
} factors;

typedef struct {
    const tsr_attention_gradients *gradients;
    const tsr_attention_args *args;
    const tsr_segment *segment;
    tsr_column_softmax *softmaxes; /* [blocks, heads], from the first pass of two */
} sequence;

typedef struct {
    const tsr_math *math;
    const tsr_attention_spec *spec;
    const sequence *of;
    operand keys, values;
    size_t position, count; /* of the queries */
    float slope;            /* their head's, for ALiBi */
    factors queries, d_out;
    tsr_column_softmax softmax;
    tsr_matrix scores;    /* a panel: [keys, queries] */
    tsr_matrix d_scores;  /* a panel: [KEY_TILE, queries] */
    tsr_matrix d_queries; /* a panel: [qk_dim, queries] */
    tsr_matrix edge;      /* [KEY_TILE, TSR_PANEL] */
} block;

static tsr_matrix new_panel(tsr_scope *sc, size_t depth)
{
    return tsr_cpu_matrix(tsr_scratch(sc, depth * sizeof(float[TSR_PANEL])), depth, TSR_PANEL,
                          TSR_PANEL);
}

static factors new_factors(tsr_scope *sc, size_t columns)
{
    return (factors){tsr_cpu_row(new_panel(sc, columns), 0),
                     tsr_cpu_row(new_panel(sc, tsr_panels(columns) * TSR_PANEL), 0)};
}

static tsr_matrix head_of(const sequence *s, tsr_matrix m, size_t head, size_t dim)
{
    return tsr_matrix_part(m, s->segment->first_row, s->segment->rows, head * dim, dim);
}

/* Its scratch memory starts with the scores. */
static block new_block(tsr_scope *sc, const tsr_math *math, const sequence *s, size_t kv_head)
{
    const tsr_attention_spec *spec = s->args->spec;
    block b = {math, spec, s,
               .keys = {head_of(s, s->args->keys, kv_head, spec->qk_dim),
                        head_of(s, s->gradients->d_keys, kv_head, spec->qk_dim)},
               .values = {head_of(s, s->args->values, kv_head, spec->v_dim),
                          head_of(s, s->gradients->d_values, kv_head, spec->v_dim)}};
    b.scores = new_panel(sc, s->segment->rows);
    b.d_scores = new_panel(sc, KEY_TILE);
    b.d_queries = new_panel(sc, spec->qk_dim);
    b.edge = new_panel(sc, KEY_TILE);
    b.queries = new_factors(sc, spec->qk_dim);
    b.d_out = new_factors(sc, spec->v_dim);
    return b;
}

/* ---- A block of queries --------------------------------------------------------------------- */

static tsr_matrix rows_of(const block *b, tsr_matrix m, size_t head, size_t dim)
{
    return tsr_matrix_rows(head_of(b->of, m, head, dim), b->position, b->count);
}

static void pack(const tsr_math *math, factors to, tsr_matrix from, float scale)
{
    tsr_panel_pack(to.transposed, from, true);
    math->axpby(to.transposed, scale, to.transposed, 0, from.columns * TSR_PANEL);
    for (size_t column = 0; column < from.columns; column += TSR_PANEL) {
        float *panel = to.panels + column * TSR_PANEL;
        tsr_panel_pack(panel,
                       tsr_matrix_columns(from, column, tsr_min(TSR_PANEL, from.columns - column)),
                       false);
        math->axpby(panel, scale, panel, 0, from.rows * TSR_PANEL);
    }
}

static void take_queries(block *b, size_t head, size_t position)
{
    b->position = position;
    b->count = tsr_min(TSR_PANEL, b->of->segment->rows - position);
    b->slope = tsr_alibi_slope(b->spec, head);
    pack(b->math, b->queries, rows_of(b, b->of->args->queries, head, b->spec->qk_dim),
         b->spec->scale);
    pack(b->math, b->d_out, rows_of(b, b->of->gradients->d_out, head, b->spec->v_dim), 1);
}

static void multiply(const tsr_math *math, tsr_matrix out, tsr_matrix x, const float *panel,
                     bool accumulate)
{
    math->gemm_f32(&(tsr_tile_args){.out = tsr_cpu_row(out, 0),
                                    .out_stride = out.stride,
                                    .x = tsr_cpu_row(x, 0),
                                    .x_stride = x.stride,
                                    .panel = panel,
                                    .rows = x.rows,
                                    .depth = x.columns,
                                    .accumulate = accumulate});
}

/* out += weights times the block's rows. The kernel writes whole panels, so a ragged last one goes
 * by way of a buffer. */
static void add_weighted(const block *b, tsr_matrix out, tsr_matrix weights, factors rows)
{
    weights.columns = b->count;
    size_t column = 0;
    for (; column + TSR_PANEL <= out.columns; column += TSR_PANEL)
        multiply(b->math, tsr_matrix_columns(out, column, TSR_PANEL), weights,
                 rows.panels + column * TSR_PANEL, true);
    if (column == out.columns)
        return;
    multiply(b->math, b->edge, weights, rows.panels + column * TSR_PANEL, false);
    for (size_t row = 0; row < out.rows; row++)
        b->math->axpby(tsr_cpu_row(out, row) + column, 1, tsr_cpu_row(b->edge, row), 1,
                       out.columns - column);
}

/* Of the keys from `begin` on. A key is seen by the queries from its own position, for a window. */
static void score(block *b, size_t begin, size_t count)
{
    float *scores = tsr_cpu_row(b->scores, 0);
    multiply(b->math, b->scores, tsr_matrix_rows(b->keys.x, begin, count), b->queries.transposed,
             false);
    if (b->spec->cap != 0)
        b->math->soft_cap(scores, b->spec->cap, count * TSR_PANEL);
    for (size_t key = begin; key < begin + count; key++) {
        float *row = tsr_cpu_row(b->scores, key - begin);
        for (size_t i = 0; b->slope != 0 && i < TSR_PANEL; i++)
            row[i] += b->slope * ((float)key - (float)(b->position + i));
        for (size_t query = b->position; query < key; query++)
            row[query - b->position] = -INFINITY;
        for (size_t i = b->spec->window ? tsr_first_blind(b->spec, key) - b->position : b->count;
             i < b->count; i++)
            row[i] = -INFINITY;
    }
}

/* Turns the scores of a tile of keys into P, and sets dS. */
static void differentiate(const block *b, tsr_matrix scores, size_t first)
{
    multiply(b->math, b->d_scores, tsr_matrix_rows(b->values.x, first, scores.rows),
             b->d_out.transposed, false);
    b->math->softmax_backward(&b->softmax, tsr_cpu_row(scores, 0), tsr_cpu_row(b->d_scores, 0),
                              b->spec->cap, scores.rows);
}

static void add_to_keys(const block *b, tsr_matrix weights, size_t first)
{
    size_t count = weights.rows;
    add_weighted(b, tsr_matrix_rows(b->values.d_x, first, count), weights, b->d_out);
    add_weighted(b, tsr_matrix_rows(b->keys.d_x, first, count),
                 tsr_matrix_rows(b->d_scores, 0, count), b->queries);
}

/* A sink takes its share from the keys. Its probability's gradient is 0, since it has no value. */
static void add_sink(block *b, size_t head)
{
    float sink = tsr_cpu_row(b->of->args->sinks, 0)[head];
    tsr_matrix d_sinks = rows_of(b, b->of->gradients->d_sinks, head, 1);
    for (size_t i = 0; i < b->count; i++) {
        float odds = expf(sink - b->softmax.max[i]) * b->softmax.scale[i];
        b->softmax.scale[i] /= 1 + odds;
        *tsr_cpu_row(d_sinks, i) = -b->softmax.mean[i] / (1 + 1 / odds);
    }
}

/* Sets the softmax and dQ, and adds to dK and dV unless a second pass will. */
static void pass_over_keys(block *b, size_t head)
{
    const tsr_attention_spec *spec = b->spec;
    const tsr_attention_gradients *g = b->of->gradients;
    size_t begin = tsr_first_visible(spec, b->position), end = b->position + b->count;
    score(b, begin, end - begin);
    b->math->softmax_of_columns(&b->softmax, tsr_cpu_row(b->scores, 0), end - begin);
    tsr_matrix out = rows_of(b, g->out, head, spec->v_dim),
               d_out = rows_of(b, g->d_out, head, spec->v_dim);
    for (size_t i = 0; i < b->count; i++)
        b->softmax.mean[i] = b->math->dot(tsr_cpu_row(out, i), tsr_cpu_row(d_out, i), spec->v_dim);
    if (b->of->args->sinks.address)
        add_sink(b, head);

    float *d_queries = tsr_cpu_row(b->d_queries, 0);
    for (size_t key = begin; key < end; key += KEY_TILE) {
        tsr_matrix tile = tsr_matrix_rows(b->scores, key - begin, tsr_min(KEY_TILE, end - key));
        differentiate(b, tile, key);
        if (!b->of->softmaxes)
            add_to_keys(b, tile, key);
        b->math->gemm_transposed(&(tsr_tile_args){.out = d_queries,
                                                  .out_stride = TSR_PANEL,
                                                  .x = tsr_cpu_row(b->keys.x, key),
                                                  .x_stride = b->keys.x.stride,
                                                  .panel = tsr_cpu_row(b->d_scores, 0),
                                                  .rows = spec->qk_dim,
                                                  .depth = tile.rows,
                                                  .accumulate = key > begin});
    }
    b->math->axpby(d_queries, spec->scale, d_queries, 0, spec->qk_dim * TSR_PANEL);
    tsr_cpu_transpose_thin(rows_of(b, g->d_queries, head, spec->qk_dim),
                           tsr_matrix_columns(b->d_queries, 0, b->count));
}

/* ---- Tasks ---------------------------------------------------------------------------------- */

static void run_kv_head(tsr_scope *sc, const tsr_math *math, const void *arg, size_t index,
                        size_t next)
{
    (void)next;
    sequence s = *(const sequence *)arg;
    const tsr_attention_spec *spec = s.args->spec;
    size_t kv_head = index % spec->kv_heads, group = spec->heads / spec->kv_heads;
    s.segment += index / spec->kv_heads;
    block b = new_block(sc, math, &s, kv_head);
    for (size_t position = 0; position < s.segment->rows; position += TSR_PANEL) {
        for (size_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            take_queries(&b, head, position);
            pass_over_keys(&b, head);
        }
    }
    tsr_scratch_release(sc, tsr_cpu_row(b.scores, 0));
}

/* The longest first, so that the shortest end the run. */
static void run_queries(tsr_scope *sc, const tsr_math *math, const void *arg, size_t index,
                        size_t next)
{
    (void)next;
    const sequence *s = arg;
    const tsr_attention_spec *spec = s->args->spec;
    size_t head = index % spec->heads,
           number = tsr_panels(s->segment->rows) - 1 - index / spec->heads;
    block b = new_block(sc, math, s, head / (spec->heads / spec->kv_heads));
    take_queries(&b, head, number * TSR_PANEL);
    pass_over_keys(&b, head);
    s->softmaxes[number * spec->heads + head] = b.softmax;
    tsr_scratch_release(sc, tsr_cpu_row(b.scores, 0));
}

static void run_keys(tsr_scope *sc, const tsr_math *math, const void *arg, size_t index,
                     size_t next)
{
    (void)next;
    const sequence *s = arg;
    const tsr_attention_spec *spec = s->args->spec;
    size_t kv_head = index % spec->kv_heads, group = spec->heads / spec->kv_heads,
           first = index / spec->kv_heads * KEY_TILE, rows = s->segment->rows;
    block b = new_block(sc, math, s, kv_head);
    for (size_t number = first / TSR_PANEL; number < tsr_panels(rows); number++) {
        size_t position = number * TSR_PANEL,
               begin = tsr_max(first, tsr_first_visible(spec, position)),
               end = tsr_min(first + KEY_TILE, tsr_min(position + TSR_PANEL, rows));
        for (size_t head = kv_head * group; begin < end && head < (kv_head + 1) * group; head++) {
            tsr_matrix tile = tsr_matrix_rows(b.scores, 0, end - begin);
            take_queries(&b, head, position);
            b.softmax = s->softmaxes[number * spec->heads + head];
            score(&b, begin, tile.rows);
            differentiate(&b, tile, begin);
            add_to_keys(&b, tile, begin);
        }
    }
    tsr_scratch_release(sc, tsr_cpu_row(b.scores, 0));
}

static bool run_two_passes(tsr_backend *be, sequence s)
{
    const tsr_attention_spec *spec = s.args->spec;
    size_t blocks = tsr_panels(s.segment->rows) * spec->heads,
           tiles = tsr_ceil_div(s.segment->rows, KEY_TILE) * spec->kv_heads;
    s.softmaxes = tsr_cpu_reserve(&tsr_cpu_of(be)->panels, blocks * sizeof *s.softmaxes);
    return tsr_cpu_for(be, blocks, 1, run_queries, &s) && tsr_cpu_for(be, tiles, 1, run_keys, &s);
}

bool tsr_cpu_attend_backward(tsr_backend *be, const tsr_attention_gradients *gradients,
                             const tsr_attention_args *args)
{
    if (!tsr_cpu_clear(be, gradients->d_keys) || !tsr_cpu_clear(be, gradients->d_values))
        return false;

    /* Two passes are half as much work again. */
    size_t tasks = args->segments.count * args->spec->kv_heads, workers = tsr_pool_size(be->pool);
    if (2 * tsr_ceil_div(tasks, workers) * workers < 3 * tasks)
        return tsr_cpu_for(be, tasks, 1, run_kv_head,
                           &(sequence){gradients, args, args->segments.at, NULL});
    TSR_EACH(const tsr_segment, segment, &args->segments)
        if (!run_two_passes(be, (sequence){gradients, args, segment, NULL}))
            return false;
    return true;
}
