/* Dense matrices of f32, and what the solvers need done with them. All of it runs on a pool, and
 * gives the same bits whatever the pool's size. A result of false means that the caller cancelled
 * or memory ran out. */
#ifndef TSR_ALGEBRA_MATRIX_H
#define TSR_ALGEBRA_MATRIX_H

#include "algebra/rows.h"

/* A view. One that a product writes must begin at a multiple of TSR_PANEL columns, and end at one
 * or where its rows do. */
typedef struct {
    float *at;
    size_t stride, rows, columns;
} tsr_matrix;

static inline float *tsr_matrix_row(tsr_matrix m, size_t row)
{
    return m.at + row * m.stride;
}

static inline tsr_matrix tsr_matrix_of(tsr_rows rows, size_t count, size_t width)
{
    return (tsr_matrix){rows.at, rows.stride, count, width};
}

/* Lays a matrix over room for tsr_matrix_floats of them. */
static inline tsr_matrix tsr_matrix_in(float *room, size_t rows, size_t columns)
{
    return (tsr_matrix){room, tsr_row_stride(columns), rows, columns};
}

static inline tsr_matrix tsr_matrix_part(tsr_matrix m, size_t row, size_t rows, size_t column,
                                         size_t columns)
{
    return (tsr_matrix){tsr_matrix_row(m, row) + column, m.stride, rows, columns};
}

uint64_t tsr_matrix_floats(size_t rows, size_t columns);
tsr_matrix tsr_matrix_new(tsr_scope *sc, size_t rows, size_t columns); /* of zeros */
void tsr_matrix_clear(tsr_matrix m);
void tsr_matrix_copy(tsr_matrix to, tsr_matrix from);

/* On this thread, for a matrix so thin that the cache holds a line of each of its rows or columns.
 */
void tsr_transpose(tsr_matrix to, tsr_matrix from);

/* Room to multiply matrices of up to `longest` rows or columns. */
typedef struct {
    tsr_pool *pool;
    const tsr_math *math;
    float *panels, *transposed;
} tsr_algebra;

tsr_algebra tsr_algebra_new(tsr_scope *sc, tsr_pool *pool, size_t longest);
uint64_t tsr_algebra_bytes(size_t longest);

/* Calls `visit` on all workers, for runs of `grain` of the numbers below `count`. */
typedef void tsr_range_fn(tsr_scope *sc, const void *arg, size_t first, size_t end);
bool tsr_each_range(const tsr_algebra *al, size_t count, size_t grain, tsr_range_fn *visit,
                    const void *arg);

bool tsr_matrix_transpose(const tsr_algebra *al, tsr_matrix to, tsr_matrix from);

/* Copies a square matrix's upper triangle to its lower. */
bool tsr_matrix_mirror(const tsr_algebra *al, tsr_matrix m);

enum {
    TSR_A_T = 1,   /* take the transpose of a */
    TSR_B_T = 2,   /* of b */
    TSR_ADD = 4,   /* add to `out` */
    TSR_UPPER = 8, /* what ends up below the diagonal does not matter */
};

/* out = scale * a * b, or as the flags in `how` say. */
bool tsr_matrix_multiply(const tsr_algebra *al, tsr_matrix out, float scale, tsr_matrix a,
                         tsr_matrix b, unsigned how);

/* Turns the upper triangle of a symmetric H into the upper triangular U, zeros and all, for which
 * the inverse of H is U'U. Clears *definite, and leaves rubbish, if H is not positive definite as
 * far as f32 can tell (inverse.c). */
bool tsr_matrix_inverse_factor(const tsr_algebra *al, tsr_matrix h, bool *definite);

/* Turns a symmetric positive definite matrix, whole, into its eigenvectors: rows of length 1, from
 * the largest eigenvalue down (eigen.c). */
bool tsr_matrix_eigenvectors(tsr_scope *sc, const tsr_algebra *al, tsr_matrix m);

/* ---- Order (rank.c) ------------------------------------------------------------------------- */

/* The value that would be at `position` if the entries, none below zero, were sorted. NaN is last.
 */
bool tsr_matrix_quantile(tsr_scope *sc, const tsr_algebra *al, tsr_matrix m, uint64_t position,
                         float *value);

/* The same for a vector, on one thread. `room` is for as many values. */
float tsr_quantile(const float *values, size_t count, size_t position, float *room);

/* The positions of the values from the largest down; equals stay in order, and NaN is last. */
size_t *tsr_ranking(tsr_scope *sc, const double *values, size_t count);

#endif
