/* Making, transposing and multiplying matrices. For a product, a slab of the depth at a time is
 * brought into the form that tsr_panels_multiply takes. */
#include "algebra/matrix.h"

#include <assert.h>
#include <string.h>

#include "base/checked.h"
#include "kernel/kernel.h"

enum { SLAB_DEPTH = 512 };

uint64_t tsr_matrix_floats(size_t rows, size_t columns)
{
    return tsr_mul(rows, tsr_row_stride(columns));
}

tsr_matrix tsr_matrix_new(tsr_scope *sc, size_t rows, size_t columns)
{
    return tsr_matrix_in(tsr_floats(sc, tsr_matrix_floats(rows, columns)), rows, columns);
}

void tsr_matrix_clear(tsr_matrix m)
{
    for (size_t row = 0; row < m.rows; row++)
        memset(tsr_matrix_row(m, row), 0, m.columns * sizeof(float));
}

void tsr_matrix_copy(tsr_matrix to, tsr_matrix from)
{
    tsr_rows_copy((tsr_rows){to.at, to.stride}, (tsr_rows){from.at, from.stride}, to.rows,
                  to.columns);
}

tsr_algebra tsr_algebra_new(tsr_scope *sc, tsr_pool *pool, size_t longest)
{
    return (tsr_algebra){pool, tsr_kernels_best()->math,
                         tsr_floats(sc, tsr_matrix_floats(SLAB_DEPTH, longest)),
                         tsr_floats(sc, tsr_matrix_floats(longest, SLAB_DEPTH))};
}

uint64_t tsr_algebra_bytes(size_t longest)
{
    return tsr_rows_bytes(longest, SLAB_DEPTH) + tsr_rows_bytes(SLAB_DEPTH, longest);
}

typedef struct {
    size_t count, grain;
    tsr_range_fn *visit;
    const void *arg;
} ranges;

static bool visit_range(tsr_scope *sc, void *arg, size_t index)
{
    const ranges *r = arg;
    r->visit(sc, r->arg, index * r->grain, tsr_min((index + 1) * r->grain, r->count));
    return true;
}

bool tsr_each_range(const tsr_algebra *al, size_t count, size_t grain, tsr_range_fn *visit,
                    const void *arg)
{
    return tsr_pool_run(al->pool, tsr_ceil_div(count, grain), visit_range,
                        &(ranges){count, grain, visit, arg});
}

/* ---- Transposing ---------------------------------------------------------------------------- */

typedef float quad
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

void tsr_transpose(tsr_matrix to, tsr_matrix from)
{
    size_t rows = to.rows / 4 * 4, columns = to.columns / 4 * 4;
    for (size_t column = 0; column < columns; column += 4)
        for (size_t row = 0; row < rows; row += 4)
            transpose_4_by_4(tsr_matrix_row(to, row) + column, to.stride,
                             tsr_matrix_row(from, column) + row, from.stride);
    for (size_t row = 0; row < to.rows; row++)
        for (size_t column = row < rows ? columns : 0; column < to.columns; column++)
            tsr_matrix_row(to, row)[column] = tsr_matrix_row(from, column)[row];
}

static void transpose_rows(tsr_scope *sc, const void *arg, size_t first, size_t end)
{
    (void)sc;
    const tsr_matrix *to = arg, *from = to + 1;
    tsr_transpose(tsr_matrix_part(*to, first, end - first, 0, to->columns),
                  tsr_matrix_part(*from, 0, from->rows, first, end - first));
}

bool tsr_matrix_transpose(const tsr_algebra *al, tsr_matrix to, tsr_matrix from)
{
    assert(to.rows == from.columns && to.columns == from.rows);
    return tsr_each_range(al, to.rows, TSR_PANEL, transpose_rows, (tsr_matrix[]){to, from});
}

static void mirror_rows(tsr_scope *sc, const void *arg, size_t first, size_t end)
{
    (void)sc;
    const tsr_matrix *m = arg;
    tsr_transpose(tsr_matrix_part(*m, first, end - first, 0, first),
                  tsr_matrix_part(*m, 0, first, first, end - first));
    for (size_t row = first; row < end; row++)
        for (size_t column = first; column < row; column++)
            tsr_matrix_row(*m, row)[column] = tsr_matrix_row(*m, column)[row];
}

bool tsr_matrix_mirror(const tsr_algebra *al, tsr_matrix m)
{
    return tsr_each_range(al, m.rows, TSR_PANEL, mirror_rows, &m);
}

/* ---- Multiplying ---------------------------------------------------------------------------- */

typedef struct {
    const tsr_algebra *al;
    tsr_matrix b; /* the slab */
    size_t depth;
    bool transposed;
    float scale;
} packing;

static void pack_panel(tsr_scope *sc, const void *arg, size_t first, size_t end)
{
    (void)sc;
    const packing *p = arg;
    tsr_matrix panel = {p->al->panels + first * p->depth, TSR_PANEL, p->depth, end - first};
    if (panel.columns < TSR_PANEL)
        memset(panel.at, 0, p->depth * TSR_PANEL * sizeof(float));
    for (size_t k = 0; p->transposed && k < p->depth; k += TSR_PANEL) {
        size_t rows = tsr_min(TSR_PANEL, p->depth - k);
        tsr_transpose(tsr_matrix_part(panel, k, rows, 0, panel.columns),
                      tsr_matrix_part(p->b, first, panel.columns, k, rows));
    }
    for (size_t k = 0; !p->transposed && k < p->depth; k++)
        memcpy(tsr_matrix_row(panel, k), tsr_matrix_row(p->b, k) + first,
               panel.columns * sizeof(float));
    if (p->scale != 1)
        p->al->math->mix(panel.at, p->scale, panel.at, 0, p->depth * TSR_PANEL);
}

/* The rows from `first` on, or the columns. */
static tsr_matrix slab_of(tsr_matrix m, bool of_rows, size_t first, size_t depth)
{
    return of_rows ? tsr_matrix_part(m, first, depth, 0, m.columns)
                   : tsr_matrix_part(m, 0, m.rows, first, depth);
}

bool tsr_matrix_multiply(const tsr_algebra *al, tsr_matrix out, float scale, tsr_matrix a,
                         tsr_matrix b, unsigned how)
{
    bool a_t = how & TSR_A_T, b_t = how & TSR_B_T;
    size_t whole = a_t ? a.rows : a.columns;
    assert(out.rows == (a_t ? a.columns : a.rows) && out.columns == (b_t ? b.rows : b.columns) &&
           whole == (b_t ? b.columns : b.rows) && whole > 0);
    size_t step = tsr_ceil_div(whole, tsr_ceil_div(whole, SLAB_DEPTH));
    for (size_t k = 0; k < whole; k += step) {
        size_t depth = tsr_min(step, whole - k);
        tsr_matrix slab = slab_of(a, a_t, k, depth),
                   x = a_t ? tsr_matrix_in(al->transposed, out.rows, depth) : slab;
        tsr_panel_product product = {.out = {out.at, out.stride},
                                     .x = {x.at, x.stride},
                                     .panels = al->panels,
                                     .rows = out.rows,
                                     .depth = depth,
                                     .columns = out.columns,
                                     .accumulate = k > 0 || how & TSR_ADD,
                                     .upper = how & TSR_UPPER};
        if ((a_t && !tsr_matrix_transpose(al, x, slab)) ||
            !tsr_each_range(al, out.columns, TSR_PANEL, pack_panel,
                            &(packing){al, slab_of(b, !b_t, k, depth), depth, b_t, scale}) ||
            !tsr_panels_multiply(al->pool, al->math, &product))
            return false;
    }
    return true;
}
