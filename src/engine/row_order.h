/* Families order a matrix's outputs in many ways: by head, with gates in between, with RoPE's pairs
 * side by side. The engine has one order for each kind of sublayer, and sorts them as it loads. */
#ifndef TSR_ENGINE_ROW_ORDER_H
#define TSR_ENGINE_ROW_ORDER_H

#include "tensor/tensor.h"

typedef struct {
    size_t first, count, step;
} tsr_row_run;

/* The stored outputs come in equal periods, such as heads. The runs list the outputs of one. */
typedef struct {
    const tsr_row_run *runs;
    size_t run_count, period;
    bool is_across; /* a run is taken from every period before the next run; or else within one */
} tsr_row_order;

const tsr_row_order *tsr_row_order_new(tsr_scope *sc, const tsr_row_run *runs, size_t count,
                                       bool is_across);

/* For periods that have parts of these widths: all the first parts, then all the second... */
const tsr_row_order *tsr_row_order_by_parts(tsr_scope *sc, const size_t *widths, size_t count);

/* From the stored order to the engine's along an axis, or back. `order` may be NULL. */
const tsr_tensor *tsr_row_order_apply(tsr_scope *sc, const tsr_row_order *order,
                                      const tsr_tensor *t, size_t axis, bool inverse);

#endif
