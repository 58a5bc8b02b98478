/* The multiple-choice knapsack: one option for each item, within a size, at the least cost. */
#ifndef TSR_COMPRESS_QUANTIZE_KNAPSACK_H
#define TSR_COMPRESS_QUANTIZE_KNAPSACK_H

#include "base/scope.h"

typedef struct {
    uint64_t size;
    double cost; /* finite */
} tsr_knapsack_option;

typedef struct {
    const tsr_knapsack_option *options; /* from 1 to 256 of them, in any order */
    size_t count;
    size_t chosen;
} tsr_knapsack_item;

/* Sets each item's choice, or returns false if even the smallest options are too large.
 *
 * The cost is the least there is if the room, in multiples of the sizes' common divisor, is no more
 * than tsr_knapsack_cells. Otherwise it is no more than the least in a room that is smaller by one
 * part in that many for each item. Either way, no item has a cheaper option that would still fit.
 */
bool tsr_knapsack_solve(tsr_scope *sc, tsr_knapsack_item *items, size_t count, uint64_t capacity);

size_t tsr_knapsack_cells(size_t item_count);

/* The least cost if one item could be shared between two of its options. It is a little under the
 * true least, and found far sooner. Infinite if even the smallest options are too large. */
double tsr_knapsack_bound(tsr_scope *sc, const tsr_knapsack_item *items, size_t count,
                          uint64_t capacity);

#endif
