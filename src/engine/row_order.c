/* Sorting a weight's outputs. */
#include "engine/row_order.h"

const tsr_row_order *tsr_row_order_new(tsr_scope *sc, const tsr_row_run *runs, size_t count,
                                       bool is_across)
{
    tsr_row_order *order = TSR_NEW(sc, tsr_row_order);
    *order = (tsr_row_order){tsr_clone(sc, runs, count, sizeof *runs), count, 0, is_across};
    for (size_t i = 0; i < count; i++)
        order->period += runs[i].count;
    return order;
}

const tsr_row_order *tsr_row_order_by_parts(tsr_scope *sc, const size_t *widths, size_t count)
{
    tsr_row_run *runs = TSR_ARRAY(sc, tsr_row_run, count);
    for (size_t i = 0, first = 0; i < count; first += widths[i++])
        runs[i] = (tsr_row_run){first, widths[i], 1};
    return tsr_row_order_new(sc, runs, count, true);
}

const tsr_tensor *tsr_row_order_apply(tsr_scope *sc, const tsr_row_order *order,
                                      const tsr_tensor *t, size_t axis, bool inverse)
{
    if (!order)
        return t;
    uint64_t length = t->shape.dims[axis], periods = length / order->period, before = 0,
             *places = TSR_ARRAY(sc, uint64_t, length);
    for (const tsr_row_run *run = order->runs; run < order->runs + order->run_count; run++) {
        for (uint64_t i = 0; i < periods * run->count; i++) {
            uint64_t start = i / run->count * order->period, within = i % run->count,
                     stored = start + run->first + within * run->step,
                     sorted = order->is_across ? before * periods + i : start + before + within;
            places[inverse ? stored : sorted] = inverse ? sorted : stored;
        }
        before += run->count;
    }
    return tsr_tensor_gather(sc, t, axis, places, length);
}
