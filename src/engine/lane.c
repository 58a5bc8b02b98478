/* Taking windows of tokens through an engine, a batch at a time. */
#include "engine/lane.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "base/team.h"

tsr_windows tsr_windows_part(tsr_windows windows, size_t first, size_t most)
{
    return (tsr_windows){windows.tokens ? windows.tokens + first * windows.length : NULL,
                         tsr_min(most, windows.count - first), windows.length};
}

tsr_windows tsr_windows_share(const tsr_scope *sc, tsr_windows windows)
{
    tsr_share share = tsr_team_share(sc, windows.count);
    return tsr_windows_part(windows, share.first, share.end - share.first);
}

static size_t batch_windows(tsr_windows windows)
{
    return tsr_max(
        1, tsr_min(tsr_min(TSR_BATCH_WINDOWS, windows.count), TSR_BATCH_ROWS / windows.length));
}

bool tsr_batch_next(tsr_batch *b)
{
    b->first += b->rows;
    b->rows = b->span_count = 0;
    while (b->span_count < batch_windows(b->of) && b->first + b->rows < tsr_windows_tokens(b->of)) {
        size_t position = (b->first + b->rows) % b->of.length,
               rows = tsr_min(b->of.length - position, TSR_BATCH_ROWS);
        b->spans[b->span_count++] =
            (tsr_span){.first_row = b->rows, .rows = rows, .position = position};
        b->rows += rows;
    }
    return b->rows > 0;
}

/* ---- Setting up ----------------------------------------------------------------------------- */

bool tsr_lane_describe(tsr_scope *sc, tsr_lane *lane, const tsr_model *model, tsr_windows windows,
                       const bool *skipped)
{
    *lane = (tsr_lane){.engine = tsr_engine_new(sc, model, windows.length)};
    for (size_t i = 0; lane->engine && skipped && i < 2 * model->dims.layers; i++)
        if (skipped[i])
            tsr_engine_skip(lane->engine, i);
    return lane->engine;
}

uint64_t tsr_lane_bytes(const tsr_engine *e, tsr_windows windows, size_t workers)
{
    return tsr_add(tsr_add(tsr_engine_bytes(e, workers), tsr_rows_bytes(e->width, TSR_BATCH_ROWS)),
                   tsr_mul(tsr_cache_floats(e), batch_windows(windows) * sizeof(float)));
}

uint64_t tsr_stream_bytes(const tsr_engine *e, tsr_windows windows)
{
    return tsr_rows_bytes(e->width,
                          tsr_max(tsr_windows_tokens(windows), TSR_BATCH_ROWS) - TSR_BATCH_ROWS);
}

bool tsr_streams_place(tsr_scope *sc, tsr_resources resources, uint64_t needed, uint64_t streams,
                       const char **spill)
{
    uint64_t spare;
    if (!tsr_budget_spare(sc, resources.memory_bytes, needed, &spare))
        return false;
    *spill = streams <= spare    ? NULL
             : resources.scratch ? resources.scratch
                                 : tsr_temporary_folder();
    if (*spill)
        tsr_note(sc, "spilling", *spill,
                 "%s of activations do not fit in --memory, and are kept here",
                 tsr_size_text(sc, streams));
    return true;
}

bool tsr_lane_start(tsr_scope *sc, tsr_lane *lane, tsr_pool *pool, tsr_windows windows,
                    const char *spill)
{
    lane->caches = tsr_floats(sc, batch_windows(windows) * tsr_cache_floats(lane->engine));
    return tsr_engine_start(sc, lane->engine, pool, windows.length, 0) &&
           tsr_stream_open(sc, &lane->stream, lane->engine->width, tsr_windows_tokens(windows),
                           spill);
}

/* ---- Running -------------------------------------------------------------------------------- */

bool tsr_lane_embed(tsr_scope *sc, tsr_lane *lane, tsr_batch *b)
{
    return tsr_stream_get(sc, &lane->stream, b->first, 0, &lane->x) &&
           tsr_engine_embed(lane->engine, lane->x, b->of.tokens + b->first, b->spans,
                            b->span_count);
}

bool tsr_lane_get(tsr_scope *sc, tsr_lane *lane, tsr_batch *b)
{
    for (size_t i = 0; i < b->span_count; i++)
        b->spans[i].cache = lane->caches + i * tsr_cache_floats(lane->engine);
    return tsr_stream_get(sc, &lane->stream, b->first, b->rows, &lane->x);
}

bool tsr_lane_put(tsr_scope *sc, tsr_lane *lane, const tsr_batch *b)
{
    return tsr_stream_put(sc, &lane->stream, b->first, b->rows);
}

bool tsr_lane_run(tsr_scope *sc, tsr_lane *lane, tsr_batch *b, size_t sublayer,
                  const tsr_probe *probe)
{
    tsr_engine *e = lane->engine;
    return tsr_engine_load(e, &e->blocks[sublayer / 2].weights) && tsr_lane_get(sc, lane, b) &&
           tsr_engine_sublayer(e, sublayer, lane->x, b->spans, b->span_count, probe) &&
           ((probe && probe->reach != TSR_THROUGH) || tsr_lane_put(sc, lane, b));
}

bool tsr_lane_embed_all(tsr_scope *sc, tsr_lane *lane, tsr_windows windows)
{
    TSR_EACH_BATCH(b, windows)
        if (!tsr_lane_embed(sc, lane, &b) || !tsr_lane_put(sc, lane, &b))
            return false;
    return true;
}

bool tsr_lane_advance(tsr_scope *sc, tsr_lane *lane, tsr_windows windows, size_t first, size_t end)
{
    for (size_t sublayer = first; sublayer < end; sublayer++)
        TSR_EACH_BATCH(b, windows)
            if (!tsr_lane_run(sc, lane, &b, sublayer, NULL))
                return false;
    return true;
}

bool tsr_lane_progress(tsr_scope *sc, tsr_windows windows, size_t step, size_t steps)
{
    uint64_t tokens = tsr_windows_tokens(windows);
    return tsr_progress_advance(sc, tokens * (step + 1) / steps - tokens * step / steps);
}
