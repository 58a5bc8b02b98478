/* Causal attention, in tiles, so that memory does not grow with the square of the length. It is in
 * f32 whatever the precision, since its factors are too short-lived to be worth rounding.
 *
 * The cache is laid out as panels, so both of attention's products use the GEMM kernel. For each KV
 * head it has
 *
 *     keys    [positions / TSR_PANEL, qk_dim, TSR_PANEL]
 *     values  [v_dim / TSR_PANEL, positions, TSR_PANEL] */
#include "backend/cpu/cpu.h"

#include <math.h>

enum { QUERY_ROWS = 8 * TSR_TILE_HEIGHT, KEY_TILE = 8 * TSR_PANEL };

static size_t whole_panels(size_t columns)
{
    return tsr_panels(columns) * TSR_PANEL;
}

static uint64_t head_floats(const tsr_attention_spec *spec, size_t capacity)
{
    return tsr_mul(whole_panels(capacity), spec->qk_dim + whole_panels(spec->v_dim));
}

uint64_t tsr_cpu_kv_cache_bytes(const tsr_backend *be, const tsr_attention_spec *spec,
                                size_t capacity)
{
    (void)be;
    return tsr_mul(spec->kv_heads * sizeof(float), head_floats(spec, capacity));
}

static float *key_panel(const tsr_attention_spec *spec, const tsr_segment *segment, size_t head,
                        size_t position)
{
    return tsr_cpu_floats(segment->cache) + head * head_floats(spec, segment->capacity) +
           position / TSR_PANEL * TSR_PANEL * spec->qk_dim;
}

static float *values_at(const tsr_attention_spec *spec, const tsr_segment *segment, size_t head,
                        size_t position, size_t channel)
{
    size_t positions = whole_panels(segment->capacity);
    return key_panel(spec, segment, head, positions) + channel * positions + position * TSR_PANEL;
}

static void cache_row(const tsr_math *math, const void *arg, size_t row)
{
    (void)math;
    const tsr_attention_args *args = arg;
    const tsr_attention_spec *spec = args->spec;
    const tsr_segment *segment = tsr_segment_of(args->segments, row);
    size_t position = segment->position + row - segment->first_row;
    for (size_t head = 0; head < spec->kv_heads; head++) {
        const float *key = tsr_cpu_row(args->keys, row) + head * spec->qk_dim,
                    *value = tsr_cpu_row(args->values, row) + head * spec->v_dim;
        float *column = key_panel(spec, segment, head, position) + position % TSR_PANEL;
        for (size_t i = 0; i < spec->qk_dim; i++)
            column[i * TSR_PANEL] = key[i];
        for (size_t i = 0; i < spec->v_dim; i += TSR_PANEL)
            memcpy(values_at(spec, segment, head, position, i), value + i,
                   tsr_min(TSR_PANEL, spec->v_dim - i) * sizeof *value);
    }
}

/* ---- Attending ------------------------------------------------------------------------------ */

/* Some queries of one head, and their online softmax. */
typedef struct {
    const tsr_math *math;
    const tsr_attention_spec *spec;
    const tsr_segment *segment;
    size_t kv_head, position;
    float slope;                      /* ALiBi's */
    tsr_matrix queries, scores, sums; /* sums: of values, weighted by exp(score - max) */
    float max[QUERY_ROWS], total[QUERY_ROWS];
} tile;

/* Turns a row's scores for keys [start, end) into weights, and rescales what came before if one of
 * them is the highest yet. */
static void softmax_row(tile *t, size_t row, size_t start, size_t end)
{
    const tsr_math *math = t->math;
    size_t to = tsr_max(start, tsr_min(end, t->position + row + 1)) - start;
    size_t from =
        tsr_min(to, tsr_max(start, tsr_first_visible(t->spec, t->position + row)) - start);
    float *scores = tsr_cpu_row(t->scores, row), *sums = tsr_cpu_row(t->sums, row);
    if (t->spec->cap != 0)
        math->soft_cap(scores + from, t->spec->cap, to - from);
    for (size_t i = from; t->slope != 0 && i < to; i++)
        scores[i] -= t->slope * (float)(t->position + row - start - i);
    float max = math->largest(scores + from, to - from);
    if (max > t->max[row]) {
        float shrink = t->total[row] == 0 ? 1 : expf(t->max[row] - max);
        if (shrink != 1)
            math->axpby(sums, shrink, sums, 0, t->spec->v_dim);
        t->total[row] *= shrink;
        t->max[row] = max;
    }
    t->total[row] += math->exponentiate(scores + from, scores + from, t->max[row], to - from);
    memset(scores, 0, from * sizeof *scores);
    memset(scores + to, 0, (end - start - to) * sizeof *scores);
}

static void attend_to_keys(tile *t, size_t start, size_t end, bool accumulate)
{
    for (size_t key = start; key < end; key += TSR_PANEL)
        t->math->gemm_f32(&(tsr_tile_args){.out = tsr_cpu_row(t->scores, 0) + (key - start),
                                           .out_stride = t->scores.stride,
                                           .x = tsr_cpu_row(t->queries, 0),
                                           .x_stride = t->queries.stride,
                                           .panel = key_panel(t->spec, t->segment, t->kv_head, key),
                                           .rows = t->queries.rows,
                                           .depth = t->spec->qk_dim});
    for (size_t row = 0; row < t->queries.rows; row++)
        softmax_row(t, row, start, end);
    for (size_t channel = 0; channel < t->spec->v_dim; channel += TSR_PANEL)
        t->math->gemm_f32(
            &(tsr_tile_args){.out = tsr_cpu_row(t->sums, 0) + channel,
                             .out_stride = t->sums.stride,
                             .x = tsr_cpu_row(t->scores, 0),
                             .x_stride = t->scores.stride,
                             .panel = values_at(t->spec, t->segment, t->kv_head, start, channel),
                             .rows = t->queries.rows,
                             .depth = end - start,
                             .accumulate = accumulate});
}

typedef struct {
    const tsr_math *math;
    const tsr_attention_args *args;
    tsr_matrix out;
    size_t tiles; /* of queries, in all segments */
} attention;

static void scale_into(float *restrict out, const float *restrict x, float scale, size_t count)
{
    for (size_t i = 0; i < count; i++)
        out[i] = scale * x[i];
}

static bool attend_tile(tsr_scope *sc, void *arg, size_t index)
{
    const attention *a = arg;
    const tsr_attention_spec *spec = a->args->spec;

    /* The longest first, so that the shortest end the run. */
    size_t head = index / a->tiles, number = a->tiles - 1 - index % a->tiles;
    const tsr_segment *segment = a->args->segments.at;
    for (; number >= tsr_ceil_div(segment->rows, QUERY_ROWS); segment++)
        number -= tsr_ceil_div(segment->rows, QUERY_ROWS);
    size_t first_row = segment->first_row + number * QUERY_ROWS,
           rows = tsr_min(QUERY_ROWS, segment->rows - number * QUERY_ROWS);

    tile t = {a->math,
              spec,
              segment,
              .kv_head = head / (spec->heads / spec->kv_heads),
              .position = segment->position + number * QUERY_ROWS,
              .slope = tsr_alibi_slope(spec, head)};
    t.queries = tsr_cpu_scratch(sc, rows, spec->qk_dim);
    t.scores = tsr_cpu_scratch(sc, rows, KEY_TILE);
    t.sums = tsr_cpu_scratch(sc, rows, spec->v_dim);
    for (size_t row = 0; row < rows; row++) {
        scale_into(tsr_cpu_row(t.queries, row),
                   tsr_cpu_row(a->args->queries, first_row + row) + head * spec->qk_dim,
                   spec->scale, spec->qk_dim);
        t.max[row] = -INFINITY;
    }
    size_t begin = tsr_first_visible(spec, t.position) / TSR_PANEL * TSR_PANEL,
           end = t.position + rows;
    for (size_t start = begin; start < end; start += KEY_TILE)
        attend_to_keys(&t, start, tsr_min(start + KEY_TILE, end), start > begin);
    for (size_t row = 0; a->args->sinks.address && row < rows; row++)
        t.total[row] += expf(tsr_cpu_row(a->args->sinks, 0)[head] - t.max[row]);
    for (size_t row = 0; row < rows; row++)
        scale_into(tsr_cpu_row(a->out, first_row + row) + head * spec->v_dim,
                   tsr_cpu_row(t.sums, row), 1 / t.total[row], spec->v_dim);
    tsr_scratch_release(sc, tsr_cpu_row(t.queries, 0));
    return true;
}

bool tsr_cpu_attend(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args)
{
    attention a = {&tsr_cpu_of(be)->math, args, out, 0};
    TSR_EACH(const tsr_segment, segment, &args->segments)
        a.tiles += tsr_ceil_div(segment->rows, QUERY_ROWS);
    return tsr_cpu_for_rows(be, args->keys, cache_row, args) &&
           tsr_pool_run(be->pool, args->spec->heads * a.tiles, attend_tile, &a);
}
