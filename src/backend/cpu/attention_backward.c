/* Attention's backward pass, in f32 as the forward pass is.
 *
 * It takes a panel's width of one head's queries at a time, against just the keys that they see.
 * Their scores S have a row for each key. So S is itself a panel, its softmax P runs down the
 * columns, and the keys and values are used where they lie:
 *
 *     S  = K Q'          dV += P dO
 *     dP = V dO'         dK += dS Q         dQ' = K' dS
 *
 * A task is a sequence's KV head, whose sums over the queries therefore have one order. */
#include "backend/cpu/cpu.h"

#include <math.h>

enum { KEY_TILE = 20 * TSR_TILE_HEIGHT };

/* One head's part of some rows, and of their gradient. */
typedef struct {
    tsr_matrix x, d_x;
} operand;

/* Up to TSR_PANEL rows as right-hand factors. */
typedef struct {
    float *transposed; /* one panel */
    float *panels;     /* of the rows as they are, each TSR_PANEL deep */
} factors;

typedef struct {
    const tsr_math *math;
    const tsr_attention_spec *spec;
    operand keys, values;
    size_t position, count; /* of the queries */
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
        for (size_t query = b->position; query < key; query++)
            row[query - b->position] = -INFINITY;
        for (size_t i = key + b->spec->window - b->position; b->spec->window && i < b->count; i++)
            row[i] = -INFINITY;
    }
    b->math->softmax_of_columns(&b->softmax, scores, count);
}

static void add_keys(const block *b, tsr_matrix scores, size_t first, bool accumulate)
{
    size_t count = scores.rows;
    tsr_matrix d_scores = tsr_matrix_rows(b->d_scores, 0, count);
    multiply(b->math, d_scores, tsr_matrix_rows(b->values.x, first, count), b->d_out.transposed,
             false);
    b->math->softmax_backward(&b->softmax, tsr_cpu_row(scores, 0), tsr_cpu_row(d_scores, 0),
                              b->spec->cap, count);
    add_weighted(b, tsr_matrix_rows(b->values.d_x, first, count), scores, b->d_out);
    add_weighted(b, tsr_matrix_rows(b->keys.d_x, first, count), d_scores, b->queries);
    b->math->gemm_transposed(&(tsr_tile_args){.out = tsr_cpu_row(b->d_queries, 0),
                                              .out_stride = TSR_PANEL,
                                              .x = tsr_cpu_row(b->keys.x, first),
                                              .x_stride = b->keys.x.stride,
                                              .panel = tsr_cpu_row(d_scores, 0),
                                              .rows = b->spec->qk_dim,
                                              .depth = count,
                                              .accumulate = accumulate});
}

static void add_queries(block *b, operand queries, operand out)
{
    const tsr_attention_spec *spec = b->spec;
    pack(b->math, b->queries, queries.x, spec->scale);
    pack(b->math, b->d_out, out.d_x, 1);
    for (size_t i = 0; i < b->count; i++)
        b->softmax.mean[i] =
            b->math->dot(tsr_cpu_row(out.x, i), tsr_cpu_row(out.d_x, i), spec->v_dim);

    size_t begin = tsr_first_visible(spec, b->position), count = b->position + b->count - begin;
    score(b, begin, count);
    for (size_t done = 0; done < count; done += KEY_TILE)
        add_keys(b, tsr_matrix_rows(b->scores, done, tsr_min(KEY_TILE, count - done)), begin + done,
                 done > 0);

    float *d_queries = tsr_cpu_row(b->d_queries, 0);
    b->math->axpby(d_queries, spec->scale, d_queries, 0, spec->qk_dim * TSR_PANEL);
    tsr_cpu_transpose_thin(queries.d_x, tsr_matrix_columns(b->d_queries, 0, b->count));
}

typedef struct {
    const tsr_attention_gradients *gradients;
    const tsr_attention_args *args;
} attention;

static operand part_of(tsr_matrix x, tsr_matrix d_x, size_t row, size_t rows, size_t head,
                       size_t dim)
{
    return (operand){tsr_matrix_part(x, row, rows, head * dim, dim),
                     tsr_matrix_part(d_x, row, rows, head * dim, dim)};
}

static void add_kv_head(tsr_scope *sc, const tsr_math *math, const void *arg, size_t index,
                        size_t end)
{
    (void)end;
    const tsr_attention_gradients *g = ((const attention *)arg)->gradients;
    const tsr_attention_args *args = ((const attention *)arg)->args;
    const tsr_attention_spec *spec = args->spec;
    const tsr_segment *segment = &args->segments.at[index / spec->kv_heads];
    size_t kv_head = index % spec->kv_heads, group = spec->heads / spec->kv_heads,
           first = segment->first_row, rows = segment->rows;

    block b = {math, spec, part_of(args->keys, g->d_keys, first, rows, kv_head, spec->qk_dim),
               .values = part_of(args->values, g->d_values, first, rows, kv_head, spec->v_dim)};
    b.scores = new_panel(sc, rows);
    b.edge = new_panel(sc, KEY_TILE);
    b.d_scores = new_panel(sc, KEY_TILE);
    b.d_queries = new_panel(sc, spec->qk_dim);
    b.queries = new_factors(sc, spec->qk_dim);
    b.d_out = new_factors(sc, spec->v_dim);
    for (; b.position < rows; b.position += TSR_PANEL) {
        size_t row = first + b.position;
        b.count = tsr_min(TSR_PANEL, rows - b.position);
        for (size_t head = kv_head * group; head < (kv_head + 1) * group; head++)
            add_queries(&b, part_of(args->queries, g->d_queries, row, b.count, head, spec->qk_dim),
                        part_of(g->out, g->d_out, row, b.count, head, spec->v_dim));
    }
    tsr_scratch_release(sc, tsr_cpu_row(b.scores, 0));
}

bool tsr_cpu_attend_backward(tsr_backend *be, const tsr_attention_gradients *gradients,
                             const tsr_attention_args *args)
{
    return tsr_cpu_clear(be, gradients->d_keys) && tsr_cpu_clear(be, gradients->d_values) &&
           tsr_cpu_for(be, args->segments.count * args->spec->kv_heads, 1, add_kv_head,
                       &(attention){gradients, args});
}
