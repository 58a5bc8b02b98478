/* Matrix products. One factor is in panels already, and the other's rows are used where they lie.
 *
 * A task is a band of rows times a few panels. It goes down the depth in steps, so that the band's
 * part, the panel's part and the next panel's all stay in L2. Each output's sum is taken in the
 * same order whichever task it falls in, so the thread count changes no bit. */
#include "algebra/rows.h"

#include "base/checked.h"

enum { BAND_ROWS = 43 * TSR_PASS_ROWS, DEPTH_STEP = 256, MOST_PANELS = 8, TASKS_PER_WORKER = 12 };

typedef struct {
    const tsr_math *math;
    const tsr_panel_product *of;
    size_t band_rows, bands, task_panels, depth_step;
} product;

static bool multiply_part(tsr_scope *sc, void *arg, size_t index)
{
    (void)sc;
    const product *p = arg;
    const tsr_panel_product *of = p->of;
    size_t row = index % p->bands * p->band_rows, rows = tsr_min(p->band_rows, of->rows - row);
    size_t first = index / p->bands * p->task_panels,
           end = tsr_min(first + p->task_panels, tsr_panels(of->columns));
    first = of->upper ? tsr_max(first, row / TSR_PANEL) : first;
    for (size_t k = 0; k < of->depth; k += p->depth_step) {
        for (size_t panel = first; panel < end; panel++) {
            bool last = panel + 1 == end;
            size_t next =
                last ? first * of->depth + k + p->depth_step : (panel + 1) * of->depth + k;
            p->math->multiply(&(tsr_product){
                .out = tsr_row_at(of->out, row) + panel * TSR_PANEL,
                .out_stride = of->out.stride,
                .x = tsr_row_at(of->x, row) + k,
                .x_stride = of->x.stride,
                .panel = of->panels + (panel * of->depth + k) * TSR_PANEL,
                .rows = of->upper ? tsr_min(rows, (panel + 1) * TSR_PANEL - row) : rows,
                .depth = tsr_min(p->depth_step, of->depth - k),
                .accumulate = of->accumulate || k > 0,
                .next =
                    last && k + p->depth_step >= of->depth ? NULL : of->panels + next * TSR_PANEL,
            });
        }
    }
    size_t column = first * TSR_PANEL, columns = tsr_min(end * TSR_PANEL, of->columns) - column;
    for (size_t i = 0; of->bias && i < rows; i++)
        p->math->mix(tsr_row_at(of->out, row + i) + column, 1, of->bias + column, 1, columns);
    return true;
}

/* The size of the fewest equal parts, each a multiple of `unit` and at most `most`. */
static size_t even_share(size_t total, size_t most, size_t unit)
{
    return tsr_ceil_div(tsr_ceil_div(total, tsr_ceil_div(total, most)), unit) * unit;
}

bool tsr_panels_multiply(tsr_pool *pool, const tsr_math *math, const tsr_panel_product *of)
{
    product p = {.math = math, .of = of};
    p.band_rows = even_share(of->rows, BAND_ROWS, TSR_PASS_ROWS);
    p.bands = tsr_ceil_div(of->rows, p.band_rows);
    p.depth_step = even_share(of->depth, DEPTH_STEP, 16);
    size_t panels = tsr_panels(of->columns);
    p.task_panels = tsr_max(
        1, tsr_min(MOST_PANELS, p.bands * panels / (TASKS_PER_WORKER * tsr_pool_size(pool))));
    return tsr_pool_run(pool, p.bands * tsr_ceil_div(panels, p.task_panels), multiply_part, &p);
}
