/* Values go through the host a few rows at a time. */
#include "engine/weight_io.h"

#include <math.h>

#include "base/checked.h"

enum { CHUNK_VALUES = TSR_WEIGHT_IO_BYTES / (2 * sizeof(double)) };

static size_t chunk_rows(tsr_matrix m)
{
    return tsr_min(m.rows, tsr_ceil_div(CHUNK_VALUES, m.columns));
}

bool tsr_matrix_read(tsr_scope *sc, tsr_backend *be, tsr_matrix to, const tsr_tensor *t,
                     uint64_t first, uint64_t *zeros)
{
    t = tsr_tensor_cast(sc, t, TSR_F32, "of weights");
    size_t step = chunk_rows(to);
    uint64_t found = 0;
    float *values = tsr_scratch(sc, step * to.columns * sizeof *values);
    bool ok = true;
    for (size_t row = 0; row < to.rows; row += step) {
        tsr_matrix part = tsr_matrix_rows(to, row, tsr_min(step, to.rows - row));
        size_t count = part.rows * part.columns;
        ok = tsr_tensor_read(sc, t, first + row * to.columns, count, values);
        if (!ok)
            break;
        for (size_t i = 0; zeros && i < count; i++)
            found += values[i] == 0;
        tsr_upload(be, part, values);
    }
    tsr_scratch_release(sc, values);
    if (zeros)
        *zeros += found;
    return ok && tsr_backend_ok(be);
}

bool tsr_matrix_append(tsr_scope *sc, tsr_scope *overflows, tsr_backend *be, tsr_file *file,
                       tsr_matrix values, const tsr_entry *entry)
{
    size_t step = chunk_rows(values), most = step * values.columns;
    float *wide = tsr_scratch(sc, most * sizeof *wide);
    const tsr_tensor *cast =
        tsr_tensor_cast(sc, tsr_tensor_memory(sc, TSR_F32, TSR_VECTOR(most), wide),
                        entry->tensor->dtype, entry->name);
    void *stored = tsr_scratch(sc, tsr_tensor_bytes(cast));
    bool ok = true;
    for (size_t row = 0; ok && row < values.rows; row += step) {
        tsr_matrix part = tsr_matrix_rows(values, row, tsr_min(step, values.rows - row));
        size_t count = part.rows * part.columns;
        ok = tsr_download(be, wide, part) && tsr_tensor_read(overflows, cast, 0, count, stored);
        if (ok)
            ok = tsr_scratch_write(sc, file, file->size, stored, count * tsr_element_bytes(cast));
    }
    tsr_scratch_release(sc, wide);
    return ok;
}

double tsr_sum_of_squares(tsr_scope *sc, tsr_backend *be, tsr_matrix m)
{
    float *squares = tsr_scratch(sc, m.rows * sizeof *squares);
    bool ok = tsr_row_dots(be, squares, m, m);
    double sum = 0;
    for (size_t row = 0; ok && row < m.rows; row++)
        sum += squares[row];
    tsr_scratch_release(sc, squares);
    return ok ? sum : NAN;
}
