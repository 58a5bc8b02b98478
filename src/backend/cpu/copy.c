/* Moving values without changing them: copies, gathers and transposes. */
#include "backend/cpu/cpu.h"

static void copy_row(const tsr_math *math, const void *arg, size_t index)
{
    (void)math;
    const tsr_row_copy *c = arg;
    memcpy(tsr_cpu_row(c->to, c->to_rows ? c->to_rows[index] : index),
           tsr_cpu_row(c->from, c->from_rows ? c->from_rows[index] : index),
           c->to.columns * sizeof(float));
}

bool tsr_cpu_copy_rows(tsr_backend *be, const tsr_row_copy *copy)
{
    return tsr_cpu_for_rows(be, tsr_matrix_rows(copy->to, 0, copy->count), copy_row, copy);
}

void tsr_cpu_copy_here(tsr_matrix to, tsr_matrix from)
{
    for (size_t row = 0; row < to.rows; row++)
        memcpy(tsr_cpu_row(to, row), tsr_cpu_row(from, row), to.columns * sizeof(float));
}

/* These two stay off the pool, so that a cancelled job can still finish saving its work. */
bool tsr_cpu_upload(tsr_backend *be, tsr_matrix to, const float *from)
{
    (void)be;
    tsr_cpu_copy_here(to, tsr_cpu_matrix(from, to.rows, to.columns, to.columns));
    return true;
}

bool tsr_cpu_download(tsr_backend *be, float *to, tsr_matrix from)
{
    (void)be;
    tsr_cpu_copy_here(tsr_cpu_matrix(to, from.rows, from.columns, from.columns), from);
    return true;
}

static void clear_row(const tsr_math *math, const void *arg, size_t row)
{
    (void)math;
    const tsr_matrix *m = arg;
    memset(tsr_cpu_row(*m, row), 0, m->columns * sizeof(float));
}

bool tsr_cpu_clear(tsr_backend *be, tsr_matrix m)
{
    return tsr_cpu_for_rows(be, m, clear_row, &m);
}

/* ---- Transposing ---------------------------------------------------------------------------- */

typedef uint32_t quad
    __attribute__((vector_size(4 * sizeof(float)), aligned(sizeof(float)), may_alias));

static void transpose_4_by_4(float *to, size_t to_stride, const float *from, size_t from_stride)
{
    quad a = *(const quad *)from, b = *(const quad *)(from + from_stride),
         c = *(const quad *)(from + 2 * from_stride), d = *(const quad *)(from + 3 * from_stride);
    quad ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]},
         cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    *(quad *)to = (quad){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
    *(quad *)(to + to_stride) = (quad){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
    *(quad *)(to + 2 * to_stride) = (quad){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
    *(quad *)(to + 3 * to_stride) = (quad){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

/* It fills a whole line of each of `to`'s rows at a time. The CPU does not foresee such strides, so
 * each step asks for four lines of either matrix that the next pass will need. */
void tsr_cpu_transpose_thin(tsr_matrix to, tsr_matrix from)
{
    size_t rows = to.rows / 4 * 4, columns = to.columns / 4 * 4;
    for (size_t first = 0; first < columns; first += TSR_LINE_FLOATS) {
        size_t next = first + TSR_LINE_FLOATS, end = tsr_min(next, columns);
        for (size_t row = 0; row < rows; row += 4) {
            for (size_t i = row; i < row + 4; i++) {
                tsr_cpu_prefetch(from, next + i % TSR_LINE_FLOATS, row - row % TSR_LINE_FLOATS);
                tsr_cpu_prefetch(to, i, next);
            }
            for (size_t column = first; column < end; column += 4)
                transpose_4_by_4(tsr_cpu_row(to, row) + column, to.stride,
                                 tsr_cpu_row(from, column) + row, from.stride);
        }
    }
    for (size_t row = 0; row < to.rows; row++)
        for (size_t column = row < rows ? columns : 0; column < to.columns; column++)
            memcpy(tsr_cpu_row(to, row) + column, tsr_cpu_row(from, column) + row, sizeof(float));
}

static void transpose_rows(tsr_scope *sc, const tsr_math *math, const void *arg, size_t first,
                           size_t end)
{
    (void)sc, (void)math;
    const tsr_matrix *to = arg, *from = to + 1;
    tsr_cpu_transpose_thin(tsr_matrix_rows(*to, first, end - first),
                           tsr_matrix_columns(*from, first, end - first));
}

bool tsr_cpu_transpose(tsr_backend *be, tsr_matrix to, tsr_matrix from)
{
    return tsr_cpu_for(be, to.rows, TSR_PANEL, transpose_rows, (tsr_matrix[]){to, from});
}

static void mirror_rows(tsr_scope *sc, const tsr_math *math, const void *arg, size_t first,
                        size_t end)
{
    (void)sc, (void)math;
    const tsr_matrix *m = arg;
    tsr_cpu_transpose_thin(tsr_matrix_part(*m, first, end - first, 0, first),
                           tsr_matrix_part(*m, 0, first, first, end - first));
    for (size_t row = first; row < end; row++)
        for (size_t column = first; column < row; column++)
            tsr_cpu_row(*m, row)[column] = tsr_cpu_row(*m, column)[row];
}

bool tsr_cpu_mirror(tsr_backend *be, tsr_matrix m)
{
    return tsr_cpu_for(be, m.rows, TSR_PANEL, mirror_rows, &m);
}
