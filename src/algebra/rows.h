/* Rows of floats, laid out for the kernels, and their products with panels. */
#ifndef TSR_ALGEBRA_ROWS_H
#define TSR_ALGEBRA_ROWS_H

#include "base/parallel.h"
#include "kernel/math.h"

/* They are wide enough for whole panels, and an odd number of cache lines apart, so that those of
 * one tile do not evict each other. */
typedef struct {
    float *at;
    size_t stride;
} tsr_rows;

size_t tsr_panels(size_t columns);
size_t tsr_row_stride(size_t width);

static inline float *tsr_row_at(tsr_rows rows, size_t index)
{
    return rows.at + index * rows.stride;
}

/* Zeroed, and aligned for any vector. */
float *tsr_floats(tsr_scope *sc, size_t count);

tsr_rows tsr_rows_new(tsr_scope *sc, size_t width, size_t count);
uint64_t tsr_rows_bytes(size_t width, size_t count);
void tsr_rows_copy(tsr_rows to, tsr_rows from, size_t count, size_t width);

/* out[rows, columns] (+)= x[rows, depth] times the panels, plus the bias (product.c). Whole panels
 * of `out` are written. */
typedef struct {
    tsr_rows out, x;
    const float *panels; /* [panels, depth, TSR_PANEL] */
    const float *bias;   /* [columns], or NULL */
    size_t rows, depth, columns;
    bool accumulate;
    bool upper; /* what lies below the diagonal is not wanted */
} tsr_panel_product;

bool tsr_panels_multiply(tsr_pool *pool, const tsr_math *math, const tsr_panel_product *of);

#endif
