/* Between tensors and the solvers' matrices. */
#include "compress/cutter.h"

#include <assert.h>

#include "base/checked.h"

enum { CHUNK_VALUES = 64 << 10 };

bool tsr_store_read(tsr_scope *sc, const tsr_tensor *t, uint64_t first, tsr_matrix rows)
{
    assert(rows.stride == rows.columns);
    return tsr_tensor_read(sc, tsr_tensor_cast(sc, t, TSR_F32, "of weights"), first,
                           rows.rows * rows.columns, rows.at);
}

bool tsr_store_append(tsr_scope *sc, tsr_scope *overflows, tsr_file *file, tsr_matrix values,
                      tsr_dtype dtype, const char *name)
{
    for (size_t row = 1; values.stride != values.columns && row < values.rows; row++)
        memmove(values.at + row * values.columns, tsr_matrix_row(values, row),
                values.columns * sizeof(float));
    const tsr_tensor *t = tsr_tensor_cast(
        sc, tsr_tensor_memory(sc, TSR_F32, TSR_MATRIX(values.rows, values.columns), values.at),
        dtype, name);
    void *chunk = tsr_scratch(sc, CHUNK_VALUES * tsr_element_bytes(t));
    bool ok = true;
    for (uint64_t first = 0; ok && first < t->count; first += CHUNK_VALUES) {
        size_t count = tsr_min(CHUNK_VALUES, t->count - first);
        ok = tsr_tensor_read(overflows, t, first, count, chunk) &&
             tsr_scratch_write(sc, file, file->size, chunk, count * tsr_element_bytes(t));
    }
    tsr_scratch_release(sc, chunk);
    return ok;
}
