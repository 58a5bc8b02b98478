/* Memory for rows of floats. */
#include "algebra/rows.h"

#include <string.h>
#include <sys/mman.h>

#include "base/checked.h"

enum { LINE_FLOATS = 16, HUGE_PAGE_BYTES = 2 << 20 };

size_t tsr_panels(size_t columns)
{
    return tsr_ceil_div(columns, TSR_PANEL);
}

size_t tsr_row_stride(size_t width)
{
    return tsr_panels(width) * TSR_PANEL + LINE_FLOATS;
}

float *tsr_floats(tsr_scope *sc, size_t count)
{
    char *memory = tsr_alloc(sc, tsr_add(count, LINE_FLOATS), sizeof(float));
    memory += -(uintptr_t)memory % (LINE_FLOATS * sizeof(float));

    /* Panels stream past faster than small pages can be looked up. */
    size_t bytes = count * sizeof(float), skip = -(uintptr_t)memory % HUGE_PAGE_BYTES;
    if (bytes >= skip + HUGE_PAGE_BYTES)
        madvise(memory + skip, (bytes - skip) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    return (float *)(void *)memory;
}

tsr_rows tsr_rows_new(tsr_scope *sc, size_t width, size_t count)
{
    return (tsr_rows){tsr_floats(sc, tsr_mul(count, tsr_row_stride(width))), tsr_row_stride(width)};
}

uint64_t tsr_rows_bytes(size_t width, size_t count)
{
    return tsr_mul(count, tsr_row_stride(width) * sizeof(float));
}

void tsr_rows_copy(tsr_rows to, tsr_rows from, size_t count, size_t width)
{
    for (size_t row = 0; row < count; row++)
        memcpy(tsr_row_at(to, row), tsr_row_at(from, row), width * sizeof(float));
}
