/* Causal attention, in tiles, so that memory does not grow with the square of the length.
 *
 * The cache is laid out as panels, so both of attention's products use the matrix kernel. For each
 * KV head it has
 *
 *     keys    [positions / TSR_PANEL, head_dim, TSR_PANEL]
 *     values  [head_dim / TSR_PANEL, positions, TSR_PANEL] */
#include "engine/engine.h"

#include <math.h>

#include "base/checked.h"

enum { QUERY_ROWS = 8 * TSR_PASS_ROWS, KEY_TILE = 8 * TSR_PANEL };

static size_t capacity(const tsr_engine *e)
{
    return tsr_panels(e->positions) * TSR_PANEL;
}

static size_t head_floats(const tsr_engine *e)
{
    return tsr_mul(capacity(e), e->dims.head_dim + tsr_panels(e->dims.head_dim) * TSR_PANEL);
}

size_t tsr_cache_floats(const tsr_engine *e)
{
    return tsr_mul(e->dims.kv_heads, head_floats(e));
}

static float *key_panel(const tsr_engine *e, const tsr_span *span, size_t head, size_t position)
{
    return span->cache + head * head_floats(e) +
           position / TSR_PANEL * TSR_PANEL * e->dims.head_dim;
}

static float *values_at(const tsr_engine *e, const tsr_span *span, size_t head, size_t position,
                        size_t channel)
{
    return key_panel(e, span, head, capacity(e)) + channel * capacity(e) + position * TSR_PANEL;
}

typedef struct {
    const tsr_engine *e;
    const tsr_block *block;
    const tsr_span *spans;
    size_t tiles; /* of queries, in all spans */
} attention;

/* ---- Into the cache ------------------------------------------------------------------------- */

static void turn(const tsr_engine *e, const tsr_block *block, float *head, const tsr_weight *norm,
                 size_t position)
{
    const tsr_rope *rope = block->window ? &e->local_rope : &e->rope;
    tsr_norm_row(e, head, head, norm);
    if (rope->half)
        e->math->rotate(head, rope->table + 2 * position * rope->half,
                        rope->table + (2 * position + 1) * rope->half, rope->half);
}

static void remember_row(const tsr_engine *e, const void *arg, size_t row)
{
    const attention *a = arg;
    const tsr_span *span = a->spans;
    while (row >= span->first_row + span->rows)
        span++;
    size_t head_dim = e->dims.head_dim, position = span->position + row - span->first_row;
    for (size_t head = 0; head < e->dims.kv_heads; head++) {
        float *key = tsr_row_at(e->wide, row) + (e->dims.heads + head) * head_dim;
        const float *value = key + e->dims.kv_heads * head_dim;
        turn(e, a->block, key, &a->block->weights.at[TSR_W_K_NORM], position);
        float *column = key_panel(e, span, head, position) + position % TSR_PANEL;
        for (size_t i = 0; i < head_dim; i++)
            column[i * TSR_PANEL] = key[i];
        for (size_t i = 0; i < head_dim; i += TSR_PANEL)
            memcpy(values_at(e, span, head, position, i), value + i,
                   tsr_min(TSR_PANEL, head_dim - i) * sizeof *value);
    }
}

/* ---- Out of it ------------------------------------------------------------------------------ */

/* Some queries of one head, and their softmax so far. */
typedef struct {
    const tsr_span *span;
    size_t kv_head, position, rows;
    tsr_rows queries, scores, sums; /* sums: of values, weighted by exp(score - top) */
    float top[QUERY_ROWS], total[QUERY_ROWS];
} tile;

static size_t first_visible(const tsr_block *block, size_t position)
{
    return block->window && position >= block->window ? position + 1 - block->window : 0;
}

/* Turns a row's scores for keys [start, end) into weights, and rescales what came before if one of
 * them is the highest yet. */
static void weigh_row(const attention *a, tile *t, size_t row, size_t start, size_t end)
{
    const tsr_math *math = a->e->math;
    size_t to = tsr_max(start, tsr_min(end, t->position + row + 1)) - start;
    size_t from = tsr_min(to, tsr_max(start, first_visible(a->block, t->position + row)) - start);
    float *scores = tsr_row_at(t->scores, row);
    if (a->e->attention_cap != 0)
        math->soft_cap(scores + from, a->e->attention_cap, to - from);
    float top = math->largest(scores + from, to - from);
    if (top > t->top[row]) {
        float shrink = t->total[row] == 0 ? 1 : expf(t->top[row] - top);
        if (shrink != 1)
            math->mix(tsr_row_at(t->sums, row), shrink, tsr_row_at(t->sums, row), 0,
                      a->e->dims.head_dim);
        t->total[row] *= shrink;
        t->top[row] = top;
    }
    t->total[row] += math->exponentiate(scores + from, scores + from, t->top[row], to - from);
    memset(scores, 0, from * sizeof *scores);
    memset(scores + to, 0, (end - start - to) * sizeof *scores);
}

static void attend_to_keys(const attention *a, tile *t, size_t start, size_t end, bool first)
{
    const tsr_engine *e = a->e;
    for (size_t key = start; key < end; key += TSR_PANEL)
        e->math->multiply(&(tsr_product){.out = t->scores.at + (key - start),
                                         .out_stride = t->scores.stride,
                                         .x = t->queries.at,
                                         .x_stride = t->queries.stride,
                                         .panel = key_panel(e, t->span, t->kv_head, key),
                                         .rows = t->rows,
                                         .depth = e->dims.head_dim});
    for (size_t row = 0; row < t->rows; row++)
        weigh_row(a, t, row, start, end);
    for (size_t channel = 0; channel < e->dims.head_dim; channel += TSR_PANEL)
        e->math->multiply(&(tsr_product){.out = t->sums.at + channel,
                                         .out_stride = t->sums.stride,
                                         .x = t->scores.at,
                                         .x_stride = t->scores.stride,
                                         .panel = values_at(e, t->span, t->kv_head, start, channel),
                                         .rows = t->rows,
                                         .depth = end - start,
                                         .accumulate = !first});
}

static tsr_rows scratch_rows(tsr_scope *sc, size_t width)
{
    return (tsr_rows){tsr_scratch(sc, QUERY_ROWS * tsr_row_stride(width) * sizeof(float)),
                      tsr_row_stride(width)};
}

static bool attend_tile(tsr_scope *sc, void *arg, size_t index)
{
    const attention *a = arg;
    const tsr_engine *e = a->e;
    size_t head_dim = e->dims.head_dim, head = index / a->tiles;
    size_t number =
        a->tiles - 1 - index % a->tiles; /* the longest first, so that the shortest end the run */
    const tsr_span *span = a->spans;
    for (; number >= tsr_ceil_div(span->rows, QUERY_ROWS); span++)
        number -= tsr_ceil_div(span->rows, QUERY_ROWS);
    size_t first_row = span->first_row + number * QUERY_ROWS;

    tile t = {.span = span,
              .kv_head = head / (e->dims.heads / e->dims.kv_heads),
              .position = span->position + number * QUERY_ROWS,
              .rows = tsr_min(QUERY_ROWS, span->rows - number * QUERY_ROWS),
              .queries = {tsr_row_at(e->wide, first_row) + head * head_dim, e->wide.stride}};
    t.scores = scratch_rows(sc, KEY_TILE);
    t.sums = scratch_rows(sc, head_dim);
    for (size_t row = 0; row < t.rows; row++) {
        float *query = tsr_row_at(t.queries, row);
        turn(e, a->block, query, &a->block->weights.at[TSR_W_Q_NORM], t.position + row);
        e->math->mix(query, a->block->query_scale, query, 0, head_dim);
        t.top[row] = -INFINITY;
    }
    size_t begin = first_visible(a->block, t.position) / TSR_PANEL * TSR_PANEL,
           end = t.position + t.rows;
    for (size_t start = begin; start < end; start += KEY_TILE)
        attend_to_keys(a, &t, start, tsr_min(start + KEY_TILE, end), start == begin);
    for (size_t row = 0; row < t.rows; row++) {
        float *sums = tsr_row_at(t.sums, row);
        e->math->mix(sums, 1 / t.total[row], sums, 0, head_dim);
        memcpy(tsr_row_at(e->attended, first_row + row) + head * head_dim, sums,
               head_dim * sizeof *sums);
    }
    tsr_scratch_release(sc, t.scores.at);
    return true;
}

bool tsr_attend(const tsr_engine *e, const tsr_block *block, const tsr_span *spans,
                size_t span_count)
{
    attention a = {e, block, spans, 0};
    size_t rows = 0;
    for (size_t i = 0; i < span_count; i++) {
        a.tiles += tsr_ceil_div(spans[i].rows, QUERY_ROWS);
        rows += spans[i].rows;
    }
    return tsr_each_row(e, rows, remember_row, &a) &&
           tsr_pool_run(e->pool, e->dims.heads * a.tiles, attend_tile, &a);
}
