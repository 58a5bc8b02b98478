/* Writes the engine's logits, for test_engine.py to check.
 *
 *     logits SOURCE LENGTH TOKENS OUT
 *
 * TOKENS is a JSON array, of whole windows of LENGTH. OUT gets [tokens, vocabulary] floats. Batches
 * are filled to the brim, so they begin and end in the middle of windows. */
#include <stdio.h>
#include <stdlib.h>

#include "base/checked.h"
#include "base/context.h"
#include "driver.h"
#include "engine/engine.h"
#include "layout/open.h"

typedef struct {
    const tsr_network *net;
    size_t tokens;
    tsr_engine *engine;
    tsr_address caches; /* [windows, layers] */
    tsr_hidden_states hidden;
    tsr_matrix logits;
} run;

static uint64_t window_cache_bytes(const run *r, const tsr_backend *be)
{
    return r->net->arch->layer_count * tsr_network_cache_bytes(r->net, be, r->net->positions);
}

static void allocate(tsr_allocator *a, void *arg)
{
    run *r = arg;
    size_t rows = a->backend->batch_rows;
    r->caches = tsr_allocate(a, r->tokens / r->net->positions * window_cache_bytes(r, a->backend));
    tsr_hidden_states_allocate(a, &r->hidden, rows, r->net->width);
    r->logits = tsr_allocate_matrix(a, rows, r->net->arch->vocab);
    r->engine = tsr_engine_allocate(a, r->net, (tsr_engine_plan){rows, rows, .has_head = true});
}

static bool run_batch(tsr_scope *sc, const run *r, const tsr_json *all, size_t first,
                      tsr_matrix logits)
{
    tsr_backend *be = r->hidden.backend;
    size_t length = r->net->positions, count = 0;
    uint32_t *tokens = TSR_ARRAY(sc, uint32_t, logits.rows);
    tsr_segment *segments = TSR_ARRAY(sc, tsr_segment, logits.rows);
    tsr_address *caches = TSR_ARRAY(sc, tsr_address, logits.rows);
    for (size_t row = 0, token = first; row < logits.rows; row++, token++) {
        tokens[row] = (uint32_t)json_object_get_int(tsr_json_at(all, token));
        if (row == 0 || token % length == 0) {
            caches[count] = r->caches + token / length * window_cache_bytes(r, be);
            segments[count++] = (tsr_segment){row, 0, token % length, .capacity = length};
        }
        segments[count - 1].rows++;
    }
    tsr_batch batch = {logits.rows, .segments = {segments, count}, .caches = caches};
    tsr_runner runner = {r->engine, &r->hidden, {&batch, 1}};
    if (!tsr_run_embedding(runner, tokens) ||
        !tsr_run_sublayers(runner, 0, r->net->sublayers.count))
        return false;
    tsr_matrix normed = tsr_engine_final_norm(r->engine, tsr_hidden_states_get(&r->hidden, &batch));
    for (size_t part = 0, column = 0; column < logits.columns; part++, column += be->head_rows)
        tsr_engine_logits(r->engine, part,
                          tsr_matrix_columns(logits, column, logits.columns - column), normed);
    return true;
}

static bool write_logits(tsr_scope *sc, void *arg)
{
    char **argv = arg;
    const tsr_model *model = tsr_model_open(sc, argv[1], &(tsr_read_options){0});
    const tsr_json *tokens = tsr_json_load(sc, argv[3], json_type_array);
    if (!model || !tokens)
        return false;
    tsr_backend *be = tsr_backend_open(sc, &(tsr_engine_options){0});
    run r = {tsr_network_new(sc, model, strtoull(argv[2], NULL, 10), NULL),
             .tokens = tsr_json_count(tokens)};
    if (!r.net || !tsr_allocate_all(sc, (tsr_resources){.backend = be}, allocate, &r) ||
        !tsr_engine_start(r.engine, r.net->positions))
        return false;

    size_t vocab = model->dims.vocab;
    float *values = TSR_ARRAY(sc, float, be->batch_rows *vocab);
    FILE *out = fopen(argv[4], "wb");
    bool ok = out;
    for (size_t first = 0; ok && first < r.tokens; first += be->batch_rows) {
        tsr_matrix logits = tsr_matrix_rows(r.logits, 0, tsr_min(be->batch_rows, r.tokens - first));
        ok = run_batch(sc, &r, tokens, first, logits) && tsr_download(be, values, logits);
        ok = ok && fwrite(values, vocab * sizeof *values, logits.rows, out) == logits.rows;
    }
    return out && fclose(out) == 0 && ok;
}

int main(int argc, char **argv)
{
    return argc == 5 ? run_driver(write_logits, argv) : 2;
}
