/* A lane is one model's way through some windows of tokens: its engine, and the residual stream of
 * them all. Two lanes go side by side when their batches are taken in step. */
#ifndef TSR_ENGINE_LANE_H
#define TSR_ENGINE_LANE_H

#include "engine/stream.h"

typedef struct {
    const uint32_t *tokens; /* [count, length] */
    size_t count, length;
} tsr_windows;

static inline size_t tsr_windows_tokens(tsr_windows windows)
{
    return windows.count * windows.length;
}

/* Up to `most` of them, from `first` on. */
tsr_windows tsr_windows_part(tsr_windows windows, size_t first, size_t most);

/* This rank's run of them, which may be empty. What it shows is then summed over the team. */
tsr_windows tsr_windows_share(const tsr_scope *sc, tsr_windows windows);

typedef struct {
    uint64_t memory_bytes; /* 0: the default */
    const char *scratch;   /* the folder to spill in; NULL: the default */
} tsr_resources;

enum { TSR_BATCH_WINDOWS = 16 };

/* Several short windows, or a part of a long one. */
typedef struct {
    tsr_windows of;
    size_t first, rows, span_count;
    tsr_span spans[TSR_BATCH_WINDOWS];
} tsr_batch;

bool tsr_batch_next(tsr_batch *batch);

/* NOLINTBEGIN(bugprone-macro-parentheses): a declared name takes none */
#define TSR_EACH_BATCH(batch, windows)                                                             \
    for (tsr_batch batch = {.of = (windows)}; tsr_batch_next(&batch);)
/* NOLINTEND(bugprone-macro-parentheses) */

typedef struct {
    tsr_engine *engine;
    tsr_stream stream;
    float *caches; /* for the windows of one batch */
    tsr_rows x;    /* the batch in hand */
} tsr_lane;

/* ---- Setting up ----------------------------------------------------------------------------- */

/* Makes the engine. `skipped` has a flag for each sublayer, or is NULL. */
bool tsr_lane_describe(tsr_scope *sc, tsr_lane *lane, const tsr_model *model, tsr_windows windows,
                       const bool *skipped);

/* What a lane takes with its stream spilled, and how much more with it in memory. */
uint64_t tsr_lane_bytes(const tsr_engine *e, tsr_windows windows, size_t workers);
uint64_t tsr_stream_bytes(const tsr_engine *e, tsr_windows windows);

/* Fails unless `needed` bytes fit. *spill is NULL if the streams' do too, and else their folder. */
bool tsr_streams_place(tsr_scope *sc, tsr_resources resources, uint64_t needed, uint64_t streams,
                       const char **spill);

bool tsr_lane_start(tsr_scope *sc, tsr_lane *lane, tsr_pool *pool, tsr_windows windows,
                    const char *spill);

/* ---- A batch: it is embedded or got, worked on as lane->x, and put back if it was changed -----
 */

bool tsr_lane_embed(tsr_scope *sc, tsr_lane *lane, tsr_batch *batch);
bool tsr_lane_get(tsr_scope *sc, tsr_lane *lane, tsr_batch *batch);
bool tsr_lane_put(tsr_scope *sc, tsr_lane *lane, const tsr_batch *batch);

/* Gets the batch, loads the block, and runs a sublayer as far as the probe, which may be NULL,
 * allows. Puts the batch back if that is all the way. */
bool tsr_lane_run(tsr_scope *sc, tsr_lane *lane, tsr_batch *batch, size_t sublayer,
                  const tsr_probe *probe);

/* ---- All batches ---------------------------------------------------------------------------- */

bool tsr_lane_embed_all(tsr_scope *sc, tsr_lane *lane, tsr_windows windows);

/* Through the sublayers from `first` up to `end`. */
bool tsr_lane_advance(tsr_scope *sc, tsr_lane *lane, tsr_windows windows, size_t first, size_t end);

/* Counts the windows' tokens as progress, a share for each of `steps`. */
bool tsr_lane_progress(tsr_scope *sc, tsr_windows windows, size_t step, size_t steps);

#endif
