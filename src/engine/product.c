/* Matrix products. The weights are in panels already, and the rows are used where they lie.
 *
 * A task is a band of rows times a few panels. It goes down the depth in steps, so that the band's
 * part, the panel's part and the next panel's all stay in L2. Each output's sum is taken in the
 * same order whichever task it falls in, so the thread count changes no bit. */
#include "engine/weights.h"

#include "base/checked.h"

enum { BAND_ROWS = 43 * TSR_PASS_ROWS, DEPTH_STEP = 256, MOST_PANELS = 8, TASKS_PER_WORKER = 12 };

typedef struct {
    const tsr_math *math;
    const tsr_weight *w;
    tsr_rows out, x;
    size_t rows, band_rows, bands, task_panels, depth_step;
} product;

static bool multiply_part(tsr_scope *sc, void *arg, size_t index)
{
    (void)sc;
    const product *p = arg;
    const tsr_weight *w = p->w;
    size_t row = index % p->bands * p->band_rows, rows = tsr_min(p->band_rows, p->rows - row);
    size_t first = index / p->bands * p->task_panels,
           end = tsr_min(first + p->task_panels, tsr_panels(w->outputs));
    for (size_t k = 0; k < w->inputs; k += p->depth_step) {
        for (size_t panel = first; panel < end; panel++) {
            bool last = panel + 1 == end;
            size_t next =
                last ? first * w->inputs + k + p->depth_step : (panel + 1) * w->inputs + k;
            p->math->multiply(&(tsr_product){
                .out = tsr_row_at(p->out, row) + panel * TSR_PANEL,
                .out_stride = p->out.stride,
                .x = tsr_row_at(p->x, row) + k,
                .x_stride = p->x.stride,
                .panel = w->values + (panel * w->inputs + k) * TSR_PANEL,
                .rows = rows,
                .depth = tsr_min(p->depth_step, w->inputs - k),
                .accumulate = k > 0,
                .next =
                    last && k + p->depth_step >= w->inputs ? NULL : w->values + next * TSR_PANEL,
            });
        }
    }
    size_t column = first * TSR_PANEL, columns = tsr_min(end * TSR_PANEL, w->outputs) - column;
    for (size_t i = 0; w->bias && i < rows; i++)
        p->math->mix(tsr_row_at(p->out, row + i) + column, 1, w->bias + column, 1, columns);
    return true;
}

/* The size of the fewest equal parts, each a multiple of `unit` and at most `most`. */
static size_t even_share(size_t total, size_t most, size_t unit)
{
    return tsr_ceil_div(tsr_ceil_div(total, tsr_ceil_div(total, most)), unit) * unit;
}

bool tsr_multiply(tsr_pool *pool, const tsr_math *math, tsr_rows out, tsr_rows x, size_t count,
                  const tsr_weight *w)
{
    product p = {.math = math, .w = w, .out = out, .x = x, .rows = count};
    p.band_rows = even_share(count, BAND_ROWS, TSR_PASS_ROWS);
    p.bands = tsr_ceil_div(count, p.band_rows);
    p.depth_step = even_share(w->inputs, DEPTH_STEP, 16);
    size_t panels = tsr_panels(w->outputs);
    p.task_panels = tsr_max(
        1, tsr_min(MOST_PANELS, p.bands * panels / (TASKS_PER_WORKER * tsr_pool_size(pool))));
    return tsr_pool_run(pool, p.bands * tsr_ceil_div(panels, p.task_panels), multiply_part, &p);
}
