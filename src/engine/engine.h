/* The forward pass, in f32, one block at a time.
 *
 * An engine holds the weights of one block, unless it is given room to keep more. Its callers own
 * the residual stream and the KV caches, and decide the order: evaluation takes every window
 * through one block before the next, and generation takes one token through all. Everything outside
 * this folder goes through these block-level calls, which is where another back end would fit. */
#ifndef TSR_ENGINE_ENGINE_H
#define TSR_ENGINE_ENGINE_H

#include "engine/rope.h"
#include "engine/weights.h"

enum {
    TSR_BATCH_ROWS = 512,         /* tokens that a block takes at once, at most */
    TSR_HEAD_ROWS = 4096,         /* logits of a token that are computed at once */
    TSR_PROGRAM_BYTES = 40 << 20, /* the program, its libraries and the model's description */
};

/* The places in a block's weights. Queries, keys and values are one matrix, as are gate and up.
 * The last two repeat for each expert. Those of a dropped sublayer have no source. */
enum {
    TSR_W_ATTN_NORM,
    TSR_W_QKV,
    TSR_W_Q_NORM,
    TSR_W_K_NORM,
    TSR_W_ATTN_OUT,
    TSR_W_ATTN_OUT_NORM,
    TSR_W_MLP_NORM,
    TSR_W_MLP_OUT_NORM,
    TSR_W_ROUTER,
    TSR_W_MLP_IN,
    TSR_W_MLP_OUT,
};

typedef struct {
    tsr_weights weights;
    size_t window; /* how far back attention sees, or 0 for all the way */
    float query_scale;
} tsr_block;

/* Consecutive tokens of one sequence, as rows of a batch. */
typedef struct {
    size_t first_row, rows;
    size_t position; /* of the first; the cache has all before it */
    float *cache;    /* the sequence's, for this block: tsr_cache_floats of them */
} tsr_span;

/* Sublayers are numbered in the order in which they run: block n has 2n and 2n + 1. Each has a
 * reader, the matrix that takes the normed stream, and a writer, whose output is added to it. */
static inline size_t tsr_matrix_place(size_t sublayer, bool writer, size_t expert)
{
    if (sublayer % 2)
        return (writer ? TSR_W_MLP_OUT : TSR_W_MLP_IN) + 2 * expert;
    return writer ? TSR_W_ATTN_OUT : TSR_W_QKV;
}

/* A look at the inputs of a sublayer's matrices. For an expert, `rows` says which of the batch's
 * they are; otherwise it is NULL. */
typedef struct {
    bool (*see)(void *arg, size_t place, tsr_rows inputs, size_t count, const size_t *rows);
    void *arg;

    /* Where to stop. All but TSR_THROUGH leave the stream as it was. */
    enum { TSR_THROUGH, TSR_AT_READERS, TSR_AT_WRITERS, TSR_AT_UPDATE } reach;
} tsr_probe;

typedef struct {
    const tsr_model *model;
    tsr_dims dims;
    size_t positions; /* that a sequence may have */

    /* The family's arithmetic. */
    tsr_activation activation;
    float epsilon, embedding_scale, attention_cap, logit_cap; /* a cap of 0 is none */
    bool centers_norms, parallel_residual, normalizes_routing;
    size_t experts_per_token;

    /* Of the stream's rows: the hidden size, or twice that with a parallel residual, whose MLP
     * finds the block's input in the second half. */
    size_t width;

    const tsr_tensor *embedding, *position_embedding;
    tsr_block *blocks; /* [dims.layers] */
    tsr_weights final_norm;
    tsr_weights *head; /* [head_parts], each of up to TSR_HEAD_ROWS rows */
    size_t head_parts;

    /* From tsr_engine_start on. */
    tsr_pool *pool;
    const tsr_math *math; /* the best, unless it was set before */
    tsr_rope rope, local_rope;
    float *shared_room;
    const tsr_weights *tenant;                               /* of that room */
    tsr_rows normed, wide, attended, update, routed, routes; /* each [TSR_BATCH_ROWS] */
} tsr_engine;

/* ---- Setting up (describe.c, engine.c) ------------------------------------------------------ */

/* Fails, saying why, unless the model has a family, a whole config and weights that we can decode.
 */
bool tsr_model_is_runnable(tsr_scope *sc, const tsr_model *model);

/* Works out how to run the model on sequences of up to `positions` tokens, or says why it cannot.
 * Reads and allocates next to nothing. */
tsr_engine *tsr_engine_new(tsr_scope *sc, const tsr_model *model, size_t positions);

/* Has the engine pass over a sublayer, as if it were dropped. */
void tsr_engine_skip(tsr_engine *e, size_t sublayer);

/* How many readers a sublayer has, and as many writers: 1, one for each expert, or 0 if dropped. */
size_t tsr_engine_branches(const tsr_engine *e, size_t sublayer);

/* Looks a block's tensors up again, after some were replaced by others of the same shape. */
bool tsr_engine_reread(tsr_scope *sc, tsr_engine *e, size_t layer);

/* What tsr_engine_start will take, with what that many workers need to load weights. */
uint64_t tsr_engine_bytes(const tsr_engine *e, size_t workers);
uint64_t tsr_engine_weight_bytes(const tsr_engine *e); /* to keep them all loaded */
size_t tsr_cache_floats(const tsr_engine *e);

/* Up to `spare_bytes` go to keeping weights loaded. `first_length` is for tsr_rope_make. */
bool tsr_engine_start(tsr_scope *sc, tsr_engine *e, tsr_pool *pool, size_t first_length,
                      uint64_t spare_bytes);

/* Makes the tables again, for sequences that have outgrown e->rope.limit. Caches are then stale. */
bool tsr_engine_make_ropes(tsr_scope *sc, tsr_engine *e, size_t first_length);

/* What is left of the caller's memory budget (0: half of what this process may use, split among a
 * machine's ranks) after `needed` and an allowance for the program itself. Fails, saying the least
 * that would do, if that is less than nothing. */
bool tsr_budget_spare(tsr_scope *sc, uint64_t budget, uint64_t needed, uint64_t *spare);

/* ---- Running. `x` is the residual stream of up to TSR_BATCH_ROWS tokens. -------------------- */

/* Must come before a block or a part of the head is run, and may unload the last. */
bool tsr_engine_load(tsr_engine *e, tsr_weights *weights);

bool tsr_engine_embed(tsr_engine *e, tsr_rows x, const uint32_t *tokens, const tsr_span *spans,
                      size_t span_count);
bool tsr_engine_block(tsr_engine *e, size_t layer, tsr_rows x, const tsr_span *spans,
                      size_t span_count);

/* Half a block. `probe` may be NULL. As far as it gets, it leaves the readers' input in e->normed
 * and, in e->update, what is then added to the stream, before any norm. */
bool tsr_engine_sublayer(tsr_engine *e, size_t sublayer, tsr_rows x, const tsr_span *spans,
                         size_t span_count, const tsr_probe *probe);

/* Applies the final norm in place. */
bool tsr_engine_finish(tsr_engine *e, tsr_rows x, size_t count);

/* The logits of finished rows for the tokens from part * TSR_HEAD_ROWS on. */
bool tsr_engine_logits(tsr_engine *e, size_t part, tsr_rows x, size_t count, tsr_rows logits);

/* ---- Between the engine's own files --------------------------------------------------------- */

/* Calls `visit` for each of `count` rows, on all workers. */
typedef void tsr_row_fn(const tsr_engine *e, const void *arg, size_t row);
bool tsr_each_row(const tsr_engine *e, size_t count, tsr_row_fn *visit, const void *arg);

/* Leaves a row as it is if there is no such norm. `out` may be `x`. */
void tsr_norm_row(const tsr_engine *e, float *out, const float *x, const tsr_weight *norm);

static inline bool tsr_probe_see(const tsr_probe *probe, size_t place, tsr_rows inputs,
                                 size_t count, const size_t *rows)
{
    return !probe->see || probe->see(probe->arg, place, inputs, count, rows);
}

/* From queries, keys and values in e->wide to e->attended (attention.c). */
bool tsr_attend(const tsr_engine *e, const tsr_block *block, const tsr_span *spans,
                size_t span_count);

/* From e->normed to e->update (mlp.c). */
bool tsr_feed_forward(const tsr_engine *e, const tsr_block *block, size_t count,
                      const tsr_probe *probe);

#endif
