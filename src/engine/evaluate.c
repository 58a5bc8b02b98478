/* Layer-major evaluation: a group of windows goes through one block, then the next, so each block
 * is loaded once for the whole group. A group is large enough that loading costs next to nothing,
 * and no larger, so that memory does not grow with the text either. */
#include "engine/evaluate.h"

#include <assert.h>
#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "engine/stream.h"
#include "engine/tally.h"

enum { GROUP_TOKENS = 16 << 10, BATCH_WINDOWS = 16 };

typedef struct {
    tsr_engine *engine;
    tsr_stream stream;
    float *caches;      /* [batch_windows, cache floats] */
    tsr_rows x, logits; /* of the batch in hand */
} lane;

typedef struct {
    tsr_scope *sc;
    tsr_verdict *verdict;
    lane lanes[2]; /* the model's and the base's */
    size_t lane_count;
    size_t length, batch_windows, group_windows;
    uint64_t stages; /* that a token passes: the blocks of the deeper model, and the head */
    uint64_t passes; /* of a token through a stage, not yet counted as progress */

    const uint32_t *tokens; /* of the group */
    size_t rows;
    tsr_tally *tallies; /* [rows] */
} run;

/* Several short windows, or a part of a long one. */
typedef struct {
    size_t first, rows, span_count;
    tsr_span spans[BATCH_WINDOWS];
} batch;

/* Moves a zeroed batch to the group's first, and any other to the next. False past the last. */
static bool next_batch(const run *r, batch *b)
{
    b->first += b->rows;
    b->rows = b->span_count = 0;
    while (b->span_count < r->batch_windows && b->first + b->rows < r->rows) {
        size_t position = (b->first + b->rows) % r->length,
               rows = tsr_min(r->length - position, TSR_BATCH_ROWS);
        b->spans[b->span_count++] =
            (tsr_span){.first_row = b->rows, .rows = rows, .position = position};
        b->rows += rows;
    }
    return b->rows > 0;
}

/* Progress counts whole tokens' worth of work. */
static bool passed_stage(run *r, size_t tokens)
{
    assert(r->stages > 0);
    r->passes += tokens;
    uint64_t whole = r->passes / r->stages;
    r->passes %= r->stages;
    return !whole || tsr_progress_advance(r->sc, whole);
}

/* ---- Blocks --------------------------------------------------------------------------------- */

/* Stage 0 is the embedding, and stage n block n - 1. */
static bool advance(const run *r, lane *l, size_t stage, batch *b)
{
    for (size_t i = 0; i < b->span_count; i++)
        b->spans[i].cache = l->caches + i * tsr_cache_floats(l->engine);
    return tsr_stream_get(r->sc, &l->stream, b->first, stage ? b->rows : 0, &l->x) &&
           (stage
                ? tsr_engine_block(l->engine, stage - 1, l->x, b->spans, b->span_count)
                : tsr_engine_embed(l->engine, l->x, r->tokens + b->first, b->spans, b->span_count));
}

static void measure_drift(const run *r, size_t rows, float *drift)
{
    for (size_t row = 0; row < rows; row++) {
        tsr_gap g = {0};
        tsr_widest_gap(tsr_row_at(r->lanes[0].x, row), tsr_row_at(r->lanes[1].x, row),
                       r->lanes[0].engine->dims.hidden, &g.gap, &g.magnitude);
        if (g.gap > 0)
            *drift = fmaxf(*drift, isfinite(g.gap) ? g.gap / g.magnitude : INFINITY);
    }
}

static bool run_stage(run *r, size_t stage)
{
    lane *active[2];
    size_t count = 0;
    for (size_t i = 0; i < r->lane_count; i++) {
        tsr_engine *e = r->lanes[i].engine;
        if (stage > e->dims.layers)
            continue;
        active[count++] = &r->lanes[i];
        if (stage && !tsr_engine_load(e, &e->blocks[stage - 1].weights))
            return false;
    }
    for (batch b = {0}; next_batch(r, &b);) {
        for (size_t i = 0; i < count; i++)
            if (!advance(r, active[i], stage, &b))
                return false;
        if (stage < r->verdict->stage_count)
            measure_drift(r, b.rows, &r->verdict->drifts[stage]);
        for (size_t i = 0; i < count; i++)
            if ((stage == active[i]->engine->dims.layers &&
                 !tsr_engine_finish(active[i]->engine, active[i]->x, b.rows)) ||
                !tsr_stream_put(r->sc, &active[i]->stream, b.first, b.rows))
                return false;
        if (stage && !passed_stage(r, b.rows))
            return false;
    }
    return true;
}

/* ---- Logits --------------------------------------------------------------------------------- */

typedef struct {
    const run *r;
    size_t first_row, part;
} tallying;

static void tally_row(const tsr_engine *e, const void *arg, size_t row)
{
    const tallying *t = arg;
    const run *r = t->r;
    size_t at = t->first_row + row;
    float *logits[2] = {tsr_row_at(r->lanes[0].logits, row),
                        tsr_row_at(r->lanes[r->lane_count - 1].logits, row)};
    tsr_tally_add(e->math, &r->tallies[at], logits, r->lane_count, t->part * TSR_HEAD_ROWS,
                  e->head[t->part].at->outputs, r->tokens[at + 1 < r->rows ? at + 1 : at]);
}

static bool run_head_part(run *r, size_t part)
{
    for (lane *l = r->lanes; l < r->lanes + r->lane_count; l++)
        if (!tsr_engine_load(l->engine, &l->engine->head[part]))
            return false;
    for (size_t first = 0; first < r->rows; first += TSR_BATCH_ROWS) {
        size_t rows = tsr_min(TSR_BATCH_ROWS, r->rows - first);
        for (lane *l = r->lanes; l < r->lanes + r->lane_count; l++)
            if (!tsr_stream_get(r->sc, &l->stream, first, rows, &l->x) ||
                !tsr_engine_logits(l->engine, part, l->x, rows, l->logits))
                return false;
        if (!tsr_each_row(r->lanes[0].engine, rows, tally_row, &(tallying){r, first, part}))
            return false;
    }
    return true;
}

static void sum_up(const run *r)
{
    tsr_verdict *v = r->verdict;
    for (size_t row = 0; row < r->rows; row++) {
        const tsr_tally *t = &r->tallies[row];
        v->logits =
            (tsr_gap){t->gap > v->logits.gap ? t->gap : v->logits.gap,
                      t->magnitude > v->logits.magnitude ? t->magnitude : v->logits.magnitude};
        if ((row + 1) % r->length == 0)
            continue;
        v->loss += tsr_tally_loss(t, 0);
        if (r->lane_count == 2) {
            v->base_loss += tsr_tally_loss(t, 1);
            v->divergence += tsr_tally_divergence(t);
            v->agreement += t->of[0].best == t->of[1].best;
        }
    }
}

static bool run_group(run *r)
{
    for (size_t stage = 0; stage < r->stages; stage++)
        if (!run_stage(r, stage))
            return false;
    memset(r->tallies, 0, r->rows * sizeof *r->tallies);
    for (size_t part = 0; part < r->lanes[0].engine->head_parts; part++)
        if (!run_head_part(r, part))
            return false;
    sum_up(r);
    return passed_stage(r, r->rows);
}

/* ---- Setting up ----------------------------------------------------------------------------- */

static bool start(run *r, const tsr_evaluation *job)
{
    tsr_scope *sc = r->sc;
    tsr_pool *pool = tsr_pool_new(sc, SIZE_MAX);
    size_t rows = r->group_windows * r->length,
           logit_width = tsr_min(TSR_HEAD_ROWS, job->model->dims.vocab);
    uint64_t needed = rows * sizeof *r->tallies + job->windows * r->length * sizeof *job->tokens,
             streams = 0, spare;
    for (const lane *l = r->lanes; l < r->lanes + r->lane_count; l++) {
        needed = tsr_add(needed, tsr_engine_bytes(l->engine, tsr_pool_size(pool)));
        needed =
            tsr_add(needed, tsr_mul(tsr_cache_floats(l->engine), r->batch_windows * sizeof(float)));
        needed = tsr_add(needed, tsr_rows_bytes(logit_width, TSR_BATCH_ROWS) +
                                     tsr_rows_bytes(l->engine->dims.hidden, TSR_BATCH_ROWS));
        streams = tsr_add(
            streams, tsr_rows_bytes(l->engine->dims.hidden, rows - tsr_min(rows, TSR_BATCH_ROWS)));
    }
    if (!tsr_budget_spare(sc, job->memory_bytes, needed, &spare))
        return false;

    const char *spill = streams <= spare ? NULL
                        : job->scratch   ? job->scratch
                                         : tsr_temporary_folder();
    r->tallies = TSR_ARRAY(sc, tsr_tally, rows);
    for (lane *l = r->lanes; l < r->lanes + r->lane_count; l++) {
        l->caches = tsr_floats(sc, r->batch_windows * tsr_cache_floats(l->engine));
        l->logits = tsr_rows_new(sc, logit_width, TSR_BATCH_ROWS);
        if (!tsr_engine_start(sc, l->engine, pool, r->length, 0) ||
            !tsr_stream_open(sc, &l->stream, l->engine->dims.hidden, rows, spill))
            return false;
    }
    return true;
}

bool tsr_evaluate(tsr_scope *sc, const tsr_evaluation *job, tsr_verdict *verdict)
{
    const tsr_model *model = job->model, *base = job->base ? job->base : model;
    run r = {.sc = tsr_scope_child(sc),
             .verdict = verdict,
             .lane_count = job->base ? 2 : 1,
             .length = job->length,
             .group_windows = tsr_min(job->windows, tsr_ceil_div(GROUP_TOKENS, job->length)),
             .stages = tsr_max(model->dims.layers, base->dims.layers) + 1};
    r.batch_windows =
        tsr_max(1, tsr_min(tsr_min(BATCH_WINDOWS, job->windows), TSR_BATCH_ROWS / job->length));
    for (size_t i = 0; i < r.lane_count; i++)
        if (!(r.lanes[i].engine = tsr_engine_new(r.sc, i ? base : model, job->length)))
            return false;
    if (model->dims.vocab != base->dims.vocab)
        return tsr_fail(sc, "config-mismatch", base->path,
                        "this model has %" PRIu64 " tokens and the other %" PRIu64
                        ", so their logits cannot be compared",
                        base->dims.vocab, model->dims.vocab);
    *verdict = (tsr_verdict){.drifts = TSR_ARRAY(sc, float, r.stages)};
    if (job->base && model->dims.hidden == base->dims.hidden)
        verdict->stage_count = tsr_min(model->dims.layers, base->dims.layers) + 1;

    bool ok = start(&r, job);
    tsr_progress_start(sc, TSR_TASK_RUNNING, job->windows * job->length);
    for (size_t window = 0; ok && window < job->windows; window += r.group_windows) {
        r.tokens = job->tokens + window * r.length;
        r.rows = tsr_min(r.group_windows, job->windows - window) * r.length;
        ok = run_group(&r);
    }
    tsr_scope_free(r.sc);
    double predictions = (double)(job->windows * (job->length - 1));
    verdict->loss /= predictions;
    verdict->base_loss /= predictions;
    verdict->divergence /= predictions;
    verdict->agreement /= predictions;
    return ok;
}
