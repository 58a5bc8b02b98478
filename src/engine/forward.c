/* The forward pass from top to bottom: embedding, block, final norm, logits. */
#include "engine/engine.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"

enum { TASK_ROWS = 16 };

typedef struct {
    const tsr_engine *e;
    size_t count;
    tsr_row_fn *visit;
    const void *arg;
} row_loop;

static bool visit_rows(tsr_scope *sc, void *arg, size_t index)
{
    (void)sc;
    const row_loop *loop = arg;
    for (size_t row = index * TASK_ROWS; row < tsr_min((index + 1) * TASK_ROWS, loop->count); row++)
        loop->visit(loop->e, loop->arg, row);
    return true;
}

bool tsr_each_row(const tsr_engine *e, size_t count, tsr_row_fn *visit, const void *arg)
{
    return tsr_pool_run(e->pool, tsr_ceil_div(count, TASK_ROWS), visit_rows,
                        &(row_loop){e, count, visit, arg});
}

static size_t rows_of(const tsr_span *spans, size_t span_count)
{
    return spans[span_count - 1].first_row + spans[span_count - 1].rows;
}

/* ---- Embedding ------------------------------------------------------------------------------ */

typedef struct {
    const tsr_engine *e;
    tsr_rows x;
    const uint32_t *tokens;
    const tsr_span *spans;
} embedding;

static bool embed_row(tsr_scope *sc, void *arg, size_t row)
{
    const embedding *job = arg;
    const tsr_engine *e = job->e;
    const tsr_span *span = job->spans;
    while (row >= span->first_row + span->rows)
        span++;
    size_t hidden = e->dims.hidden, position = span->position + row - span->first_row;
    float *x = tsr_row_at(job->x, row),
          *place = e->position_embedding ? tsr_row_at(e->normed, row) : x;
    if (job->tokens[row] >= e->dims.vocab)
        return tsr_fail(sc, "token-out-of-range", e->model->path,
                        "the text has token %" PRIu32 ", and the embedding only %" PRIu64
                        " rows" TSR_FIX "pass the model's own tokenizer with --tokenizer",
                        job->tokens[row], e->dims.vocab);
    if (!tsr_tensor_read(sc, e->embedding, job->tokens[row] * hidden, hidden, x) ||
        (place != x &&
         !tsr_tensor_read(sc, e->position_embedding, position * hidden, hidden, place)))
        return false;
    e->math->mix(x, e->embedding_scale, place, place == x ? 0 : 1, hidden);
    return true;
}

bool tsr_engine_embed(tsr_engine *e, tsr_rows x, const uint32_t *tokens, const tsr_span *spans,
                      size_t span_count)
{
    return tsr_pool_run(e->pool, rows_of(spans, span_count), embed_row,
                        &(embedding){e, x, tokens, spans});
}

/* ---- Blocks --------------------------------------------------------------------------------- */

void tsr_norm_row(const tsr_engine *e, float *out, const float *x, const tsr_weight *norm)
{
    if (!norm->source)
        return;
    double mean = 0, width = (double)norm->outputs;
    if (e->centers_norms) {
        for (size_t i = 0; i < norm->outputs; i++)
            mean += x[i];
        mean /= width;
    }
    double variance = e->math->dot(x, x, norm->outputs) / width - mean * mean;
    if (variance < mean * mean) { /* the short way has cancelled */
        variance = 0;
        for (size_t i = 0; i < norm->outputs; i++)
            variance += (x[i] - mean) * (x[i] - mean) / width;
    }
    e->math->normalize(out, x, (float)mean, (float)(1 / sqrt(variance + e->epsilon)), norm->values,
                       norm->outputs);
    if (norm->bias)
        e->math->mix(out, 1, norm->bias, 1, norm->outputs);
}

/* A norm between two sets of rows; or, for a sublayer's output, the norm and a sum. */
typedef struct {
    tsr_rows to, from;
    const tsr_weight *norm;
} step;

static void norm_step(const tsr_engine *e, const void *arg, size_t row)
{
    const step *s = arg;
    tsr_norm_row(e, tsr_row_at(s->to, row), tsr_row_at(s->from, row), s->norm);
}

static void add_step(const tsr_engine *e, const void *arg, size_t row)
{
    const step *s = arg;
    float *update = tsr_row_at(s->norm->source ? e->normed : s->from, row);
    tsr_norm_row(e, update, tsr_row_at(s->from, row), s->norm);
    e->math->mix(tsr_row_at(s->to, row), 1, update, 1, e->dims.hidden);
}

/* From e->normed to e->update. */
static bool self_attend(const tsr_engine *e, const tsr_block *block, const tsr_span *spans,
                        size_t span_count, const tsr_probe *probe)
{
    const tsr_weight *w = block->weights.at;
    size_t rows = rows_of(spans, span_count);
    if (!tsr_probe_see(probe, TSR_W_QKV, e->normed, rows, NULL))
        return false;
    if (probe->reach == TSR_AT_READERS)
        return true;
    return tsr_multiply(e->pool, e->math, e->wide, e->normed, rows, &w[TSR_W_QKV]) &&
           tsr_attend(e, block, spans, span_count) &&
           tsr_probe_see(probe, TSR_W_ATTN_OUT, e->attended, rows, NULL) &&
           (probe->reach == TSR_AT_WRITERS ||
            tsr_multiply(e->pool, e->math, e->update, e->attended, rows, &w[TSR_W_ATTN_OUT]));
}

bool tsr_engine_sublayer(tsr_engine *e, size_t sublayer, tsr_rows x, const tsr_span *spans,
                         size_t span_count, const tsr_probe *probe)
{
    static const tsr_probe blind = {0};
    const tsr_block *block = &e->blocks[sublayer / 2];
    bool mlp = sublayer % 2;
    const tsr_weight *norm = &block->weights.at[mlp ? TSR_W_MLP_NORM : TSR_W_ATTN_NORM],
                     *out_norm = &block->weights.at[mlp ? TSR_W_MLP_OUT_NORM : TSR_W_ATTN_OUT_NORM];
    size_t rows = rows_of(spans, span_count);
    tsr_rows input = {x.at + e->width - e->dims.hidden, x.stride};
    if (!mlp && e->parallel_residual)
        tsr_rows_copy(input, x, rows, e->dims.hidden);
    if (!tsr_engine_branches(e, sublayer))
        return true;
    probe = probe ? probe : &blind;
    return tsr_each_row(e, rows, norm_step, &(step){e->normed, input, norm}) &&
           (mlp ? tsr_feed_forward(e, block, rows, probe)
                : self_attend(e, block, spans, span_count, probe)) &&
           (probe->reach != TSR_THROUGH ||
            tsr_each_row(e, rows, add_step, &(step){x, e->update, out_norm}));
}

bool tsr_engine_block(tsr_engine *e, size_t layer, tsr_rows x, const tsr_span *spans,
                      size_t span_count)
{
    return tsr_engine_sublayer(e, 2 * layer, x, spans, span_count, NULL) &&
           tsr_engine_sublayer(e, 2 * layer + 1, x, spans, span_count, NULL);
}

/* ---- Logits --------------------------------------------------------------------------------- */

bool tsr_engine_finish(tsr_engine *e, tsr_rows x, size_t count)
{
    return tsr_each_row(e, count, norm_step, &(step){x, x, e->final_norm.at});
}

typedef struct {
    tsr_rows rows;
    size_t width;
} logit_rows;

static void cap_step(const tsr_engine *e, const void *arg, size_t row)
{
    const logit_rows *logits = arg;
    e->math->soft_cap(tsr_row_at(logits->rows, row), e->logit_cap, logits->width);
}

bool tsr_engine_logits(tsr_engine *e, size_t part, tsr_rows x, size_t count, tsr_rows logits)
{
    const tsr_weight *w = e->head[part].at;
    return tsr_multiply(e->pool, e->math, logits, x, count, w) &&
           (e->logit_cap == 0 ||
            tsr_each_row(e, count, cap_step, &(logit_rows){logits, w->outputs}));
}
