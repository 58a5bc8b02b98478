/* The file has the layout that the memory would, gaps and all, so a run of rows is one read. */
#include "backend/offload.h"

#include <assert.h>
#include <string.h>

#include "base/checked.h"

tsr_stored tsr_offload_add(tsr_allocator *a, tsr_offload *o, size_t rows, size_t columns)
{
    tsr_stored s = {o, tsr_matrix_at(o->bytes, rows, columns)};
    o->bytes = tsr_add(o->bytes, tsr_matrix_bytes(rows, columns));
    TSR_PUSH(a->sc, &o->ends, o->bytes);
    return s;
}

void tsr_offload_place(tsr_allocator *a, tsr_offload *o)
{
    o->backend = a->backend;
    TSR_EACH(const uint64_t, end, &o->ends)
        if (*end <= a->placement.spare_bytes)
            o->resident_bytes = *end;
    if (o->resident_bytes)
        o->resident = tsr_allocate_optional(a, o->resident_bytes);
    uint64_t rest = tsr_offloaded_bytes(o);
    tsr_allocator_count_optional(a, rest);
    if (a->is_dry || !rest)
        return;
    o->file = tsr_scratch_file(a->sc, a->folder);
    if (!o->file || !tsr_scratch_write(a->sc, o->file, rest - 1, "", 1))
        a->backend->failed = true;
}

static bool is_resident(tsr_stored s)
{
    return s.place.address < s.offload->resident_bytes;
}

static tsr_matrix resident_matrix(tsr_stored s)
{
    s.place.address += s.offload->resident;
    return s.place;
}

/* ---- Between the file and the host ---------------------------------------------------------- */

static size_t rows_at_once(tsr_stored s)
{
    return tsr_max(1, TSR_OFFLOAD_BYTES / (s.place.stride * sizeof(float)));
}

static tsr_stored rows_from(tsr_stored s, size_t first)
{
    return tsr_stored_rows(s, first, tsr_min(rows_at_once(s), s.place.rows - first));
}

/* A lone row may be a part of a wider one, so it goes without its gap. */
static size_t moved_columns(tsr_stored s)
{
    return s.place.rows == 1 ? s.place.columns : s.place.stride;
}

static bool move(tsr_scope *sc, tsr_stored s, float *buffer, bool is_reading)
{
    const tsr_offload *o = s.offload;
    uint64_t offset = s.place.address - o->resident_bytes,
             bytes = s.place.rows * moved_columns(s) * sizeof *buffer;
    return is_reading ? tsr_file_read(sc, o->file, offset, bytes, buffer)
                      : tsr_scratch_write(sc, o->file, offset, buffer, bytes);
}

/* ---- To and from the back end --------------------------------------------------------------- */

static void exchange(tsr_stored s, tsr_matrix m, bool is_reading)
{
    tsr_backend *be = s.offload->backend;
    assert(m.rows == s.place.rows && m.columns == s.place.columns);
    assert(m.rows == 1 || m.stride == s.place.stride);
    float *buffer = tsr_scratch(be->sc, rows_at_once(s) * s.place.stride * sizeof *buffer);
    for (size_t row = 0; row < m.rows && tsr_backend_ok(be); row += rows_at_once(s)) {
        tsr_stored part = rows_from(s, row);
        tsr_matrix rows = tsr_matrix_part(m, row, part.place.rows, 0, moved_columns(part));
        if (is_reading || tsr_download(be, buffer, rows))
            be->failed = !move(be->sc, part, buffer, is_reading);
        if (is_reading)
            tsr_upload(be, rows, buffer);
    }
    tsr_scratch_release(be->sc, buffer);
}

tsr_matrix tsr_stored_claim(tsr_stored s, tsr_workspace *work)
{
    if (!s.offload)
        return (tsr_matrix){0};
    return is_resident(s) ? resident_matrix(s)
                          : tsr_workspace_take(work, s.place.rows, s.place.columns);
}

tsr_matrix tsr_stored_get(tsr_stored s, tsr_workspace *work)
{
    tsr_matrix m = tsr_stored_claim(s, work);
    tsr_stored_read(s, m);
    return m;
}

void tsr_stored_read(tsr_stored s, tsr_matrix to)
{
    if (s.offload && !is_resident(s))
        exchange(s, to, true);
    else if (s.offload && to.address != resident_matrix(s).address)
        tsr_copy(s.offload->backend, to, resident_matrix(s));
}

void tsr_stored_put(tsr_stored s, tsr_matrix from)
{
    if (s.offload && !is_resident(s))
        exchange(s, from, false);
    else if (s.offload && from.address != resident_matrix(s).address)
        tsr_copy(s.offload->backend, resident_matrix(s), from);
}

/* ---- To and from the host, without gaps ----------------------------------------------------- */

static bool transfer(tsr_scope *sc, void *arg, tsr_row_range range, void *buffer, bool is_saving)
{
    tsr_stored s = tsr_stored_rows(*(const tsr_stored *)arg, range.first, range.count);
    tsr_backend *be = s.offload->backend;
    float *values = buffer;
    if (is_resident(s) && is_saving)
        return tsr_download(be, values, resident_matrix(s));
    if (is_resident(s)) {
        tsr_upload(be, resident_matrix(s), values);
        return tsr_backend_ok(be);
    }
    for (size_t row = 0; row < range.count; row++)
        if (!move(sc, tsr_stored_rows(s, row, 1), values + row * s.place.columns, is_saving))
            return false;
    return true;
}

bool tsr_stored_append(tsr_scope *sc, tsr_stored s, tsr_file *file)
{
    size_t row_bytes = s.place.columns * sizeof(float);
    void *buffer = tsr_scratch(sc, rows_at_once(s) * row_bytes);
    bool ok = true;
    for (size_t row = 0; ok && row < s.place.rows; row += rows_at_once(s)) {
        tsr_row_range range = {row, rows_from(s, row).place.rows};
        ok = transfer(sc, &s, range, buffer, true) &&
             tsr_scratch_write(sc, file, file->size, buffer, range.count * row_bytes);
    }
    tsr_scratch_release(sc, buffer);
    return ok;
}

void tsr_stored_keep(tsr_stored *s, tsr_step *step)
{
    size_t row_bytes = s->place.columns * sizeof(float);
    tsr_step_add_state(step, (tsr_region){s, s->place.rows * row_bytes, transfer, row_bytes});
}
