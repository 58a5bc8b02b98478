/* Keeping activations between sublayers. */
#include "engine/hidden_states.h"

#include "base/checked.h"

static uint64_t bytes_of(const tsr_hidden_states *h, size_t rows)
{
    return tsr_mul(rows, h->all.columns * sizeof(float));
}

static bool open_file(tsr_allocator *a, tsr_hidden_states *h)
{
    /* It has its whole size at once, since it may be saved before all of it has been put. */
    h->file = tsr_scratch_file(a->sc, a->folder);
    return h->file && tsr_scratch_write(a->sc, h->file, bytes_of(h, h->all.rows) - 1, "", 1);
}

void tsr_hidden_states_allocate_batch(tsr_allocator *a, tsr_hidden_states *h, size_t tokens,
                                      size_t width)
{
    *h = (tsr_hidden_states){a->backend, TSR_ON_BACKEND, tsr_allocate_matrix(a, tokens, width),
                             .staging = tsr_allocate_matrix(a, tokens, width)};
}

void tsr_hidden_states_allocate(tsr_allocator *a, tsr_hidden_states *h, size_t tokens, size_t width)
{
    size_t batch_rows = a->backend->batch_rows;
    if (tokens <= batch_rows) {
        tsr_hidden_states_allocate_batch(a, h, tokens, width);
        return;
    }
    *h = (tsr_hidden_states){a->backend, TSR_ON_BACKEND, tsr_matrix_at(0, tokens, width),
                             .staging = tsr_allocate_matrix(a, batch_rows, width)};
    uint64_t bytes = tsr_matrix_bytes(tokens, width);
    a->footprint.spillable_bytes = tsr_add(a->footprint.spillable_bytes, bytes);
    tsr_allocator_count_host(a, bytes_of(h, batch_rows));
    if (a->is_dry)
        return;
    h->tier = a->placement.tier;
    if (h->tier != TSR_ON_BACKEND && bytes <= a->placement.spare_bytes) {
        a->placement.spare_bytes -= bytes;
        h->tier = TSR_ON_BACKEND;
    }
    if (h->tier == TSR_ON_BACKEND) {
        h->all.address = tsr_backend_alloc(a->sc, a->backend, bytes);
        return;
    }
    h->buffer = tsr_alloc(a->sc, 1, bytes_of(h, batch_rows));
    if (h->tier == TSR_ON_HOST)
        h->host = tsr_alloc(a->sc, 1, bytes_of(h, tokens));
    else if (!open_file(a, h))
        a->backend->failed = true;
}

/* ---- Between where they are spilled and a buffer of the host's ------------------------------ */

static bool move_rows(tsr_scope *sc, const tsr_hidden_states *h, size_t first, size_t rows,
                      float *buffer, bool is_reading)
{
    uint64_t offset = bytes_of(h, first), bytes = bytes_of(h, rows);
    if (h->tier == TSR_ON_DISK && is_reading)
        return tsr_file_read(sc, h->file, offset, bytes, buffer);
    if (h->tier == TSR_ON_DISK)
        return tsr_scratch_write(sc, h->file, offset, buffer, bytes);
    float *spilled = h->host + first * h->all.columns;
    memcpy(is_reading ? buffer : spilled, is_reading ? spilled : buffer, bytes);
    return true;
}

static void move_batch(const tsr_hidden_states *h, const tsr_batch *batch, bool is_reading)
{
    tsr_backend *be = h->backend;
    size_t run = batch->tokens ? 1 : batch->rows;
    for (size_t row = 0; row < batch->rows && tsr_backend_ok(be); row += run)
        if (!move_rows(be->sc, h, tsr_batch_token(batch, row), run,
                       h->buffer + row * h->all.columns, is_reading))
            be->failed = true;
}

/* ---- Batches -------------------------------------------------------------------------------- */

tsr_matrix tsr_hidden_states_claim(const tsr_hidden_states *h, const tsr_batch *batch)
{
    if (h->tier == TSR_ON_BACKEND && !batch->tokens)
        return tsr_matrix_rows(h->all, batch->first, batch->rows);
    return tsr_matrix_rows(h->staging, 0, batch->rows);
}

tsr_matrix tsr_hidden_states_get(const tsr_hidden_states *h, const tsr_batch *batch)
{
    tsr_matrix rows = tsr_hidden_states_claim(h, batch);
    if (h->tier != TSR_ON_BACKEND) {
        move_batch(h, batch, true);
        tsr_upload(h->backend, rows, h->buffer);
    } else if (batch->tokens) {
        tsr_gather(h->backend, rows, h->all, batch->tokens);
    }
    return rows;
}

void tsr_hidden_states_put(const tsr_hidden_states *h, const tsr_batch *batch)
{
    tsr_matrix rows = tsr_hidden_states_claim(h, batch);
    if (h->tier != TSR_ON_BACKEND) {
        tsr_download(h->backend, h->buffer, rows);
        move_batch(h, batch, false);
    } else if (batch->tokens) {
        tsr_scatter(h->backend, h->all, rows, batch->tokens);
    }
}

bool tsr_hidden_states_copy(const tsr_hidden_states *to, const tsr_hidden_states *from,
                            tsr_batches batches)
{
    TSR_EACH(const tsr_batch, batch, &batches) {
        tsr_copy(to->backend, tsr_hidden_states_claim(to, batch),
                 tsr_hidden_states_get(from, batch));
        tsr_hidden_states_put(to, batch);
    }
    return tsr_backend_ok(to->backend);
}

/* ---- Saving --------------------------------------------------------------------------------- */

static bool transfer(tsr_scope *sc, void *arg, tsr_row_range range, void *buffer, bool is_saving)
{
    const tsr_hidden_states *h = arg;
    if (h->tier != TSR_ON_BACKEND)
        return move_rows(sc, h, range.first, range.count, buffer, is_saving);
    tsr_matrix rows = tsr_matrix_rows(h->all, range.first, range.count);
    if (is_saving)
        return tsr_download(h->backend, buffer, rows);
    tsr_upload(h->backend, rows, buffer);
    return tsr_backend_ok(h->backend);
}

void tsr_hidden_states_keep(tsr_hidden_states *h, tsr_step *step)
{
    tsr_step_add_state(step, (tsr_region){h, bytes_of(h, h->all.rows), transfer, bytes_of(h, 1)});
}
