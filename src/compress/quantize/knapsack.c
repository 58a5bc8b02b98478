/* Dynamic programming over the room that the smallest options leave, measured in cells. Sizes are
 * rounded up to whole cells, and a greedy pass then spends what that left over.
 *
 * The greedy pass alone would not do: an embedding can be a fifth of a model, and taking items by
 * their gain for each byte may be off by as much as the largest. */
#include "compress/quantize/knapsack.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/checked.h"

enum { TABLE_BYTES = 8 << 20, MOST_CELLS = 64 << 10 };

size_t tsr_knapsack_cells(size_t item_count)
{
    return tsr_min(MOST_CELLS, tsr_ceil_div(TABLE_BYTES, tsr_max(item_count, 1)));
}

static uint64_t common_divisor(uint64_t a, uint64_t b)
{
    return b ? common_divisor(b, a % b) : a;
}

static uint64_t least_size(const tsr_knapsack_item *item)
{
    uint64_t least = UINT64_MAX;
    for (size_t i = 0; i < item->count; i++)
        least = tsr_min(least, item->options[i].size);
    return least;
}

static uint64_t extra_size(const tsr_knapsack_item *item, size_t option)
{
    return item->options[option].size - least_size(item);
}

static uint64_t cell_size(const tsr_knapsack_item *items, size_t count, uint64_t room)
{
    uint64_t divisor = 0;
    for (const tsr_knapsack_item *item = items; item < items + count; item++)
        for (size_t i = 0; i < item->count; i++)
            divisor = common_divisor(extra_size(item, i), divisor);
    divisor = tsr_max(divisor, 1);
    return divisor * tsr_max(1, tsr_ceil_div(room / divisor, tsr_knapsack_cells(count)));
}

/* costs[c] is the least cost of the items so far in at most c cells, for c up to `cells`. */
static void add_item(const tsr_knapsack_item *item, uint64_t cell, size_t cells,
                     const double *before, double *costs, uint8_t *choices)
{
    assert(item->count && item->count <= UINT8_MAX + 1);
    for (size_t c = 0; c <= cells; c++)
        costs[c] = INFINITY;
    for (size_t i = 0; i < item->count; i++) {
        uint64_t taken = tsr_ceil_div(extra_size(item, i), cell);
        for (uint64_t c = taken; c <= cells; c++) {
            double cost = before[c - taken] + item->options[i].cost;
            if (cost < costs[c]) {
                costs[c] = cost;
                choices[c] = (uint8_t)i;
            }
        }
    }
}

/* Returns the room that is left. */
static uint64_t choose_by_cells(tsr_scope *sc, tsr_knapsack_item *items, size_t count,
                                uint64_t room)
{
    uint64_t cell = cell_size(items, count, room);
    size_t cells = room / cell, width = cells + 1;
    double *costs = TSR_ARRAY(sc, double, 2 * width);
    uint8_t *choices = tsr_alloc(sc, count, width);
    for (size_t i = 0; i < count; i++)
        add_item(&items[i], cell, cells, costs + i % 2 * width, costs + (i + 1) % 2 * width,
                 choices + i * width);
    for (size_t i = count; i--;) {
        items[i].chosen = choices[i * width + cells];
        uint64_t extra = extra_size(&items[i], items[i].chosen);
        cells -= tsr_ceil_div(extra, cell);
        room -= extra;
    }
    return room;
}

/* Makes the change that fits and gains most for what it adds, if there is one. */
static bool improve(tsr_knapsack_item *items, size_t count, uint64_t *room)
{
    tsr_knapsack_item *best = NULL;
    size_t best_option = 0;
    double best_rate = 0;
    for (tsr_knapsack_item *item = items; item < items + count; item++) {
        tsr_knapsack_option now = item->options[item->chosen];
        for (size_t i = 0; i < item->count; i++) {
            tsr_knapsack_option other = item->options[i];
            uint64_t added = other.size > now.size ? other.size - now.size : 0;
            double rate = (now.cost - other.cost) / (double)tsr_max(added, 1);
            if (added <= *room && rate > best_rate) {
                best = item;
                best_option = i;
                best_rate = rate;
            }
        }
    }
    if (best) {
        *room = *room + best->options[best->chosen].size - best->options[best_option].size;
        best->chosen = best_option;
    }
    return best;
}

bool tsr_knapsack_solve(tsr_scope *sc, tsr_knapsack_item *items, size_t count, uint64_t capacity)
{
    uint64_t least = 0;
    for (size_t i = 0; i < count; i++)
        least = tsr_add(least, least_size(&items[i]));
    if (least > capacity)
        return false;
    tsr_scope *tmp = tsr_scope_child(sc);
    uint64_t room = choose_by_cells(tmp, items, count, capacity - least);
    tsr_scope_free(tmp);
    while (improve(items, count, &room)) {
    }
    return true;
}

/* ---- The linear relaxation ------------------------------------------------------------------ */

/* From one of an item's options to a larger one. */
typedef struct {
    uint64_t size;
    double rate; /* the cost that it saves, over that size */
} upgrade;

typedef TSR_VEC(upgrade) upgrades;

static tsr_knapsack_option smallest_option(const tsr_knapsack_item *item)
{
    tsr_knapsack_option best = {least_size(item), INFINITY};
    for (size_t i = 0; i < item->count; i++)
        if (item->options[i].size == best.size)
            best.cost = fmin(best.cost, item->options[i].cost);
    return best;
}

/* Along the lower convex hull, so that their rates fall. */
static void add_upgrades(tsr_scope *sc, upgrades *all, const tsr_knapsack_item *item,
                         tsr_knapsack_option from)
{
    upgrade best = {0};
    const tsr_knapsack_option *next = NULL;
    for (const tsr_knapsack_option *to = item->options; to < item->options + item->count; to++) {
        double rate =
            to->size > from.size ? (from.cost - to->cost) / (double)(to->size - from.size) : 0;
        if (rate > best.rate) {
            best = (upgrade){to->size - from.size, rate};
            next = to;
        }
    }
    if (!next)
        return;
    TSR_PUSH(sc, all, best);
    add_upgrades(sc, all, item, *next);
}

static int by_falling_rate(const void *a, const void *b)
{
    double first = ((const upgrade *)a)->rate, second = ((const upgrade *)b)->rate;
    return (first < second) - (first > second);
}

double tsr_knapsack_bound(tsr_scope *sc, const tsr_knapsack_item *items, size_t count,
                          uint64_t capacity)
{
    double cost = 0;
    for (size_t i = 0; i < count; i++) {
        tsr_knapsack_option smallest = smallest_option(&items[i]);
        if (smallest.size > capacity)
            return INFINITY;
        capacity -= smallest.size;
        cost += smallest.cost;
    }
    tsr_scope *tmp = tsr_scope_child(sc);
    upgrades all = {0};
    for (size_t i = 0; i < count; i++)
        add_upgrades(tmp, &all, &items[i], smallest_option(&items[i]));
    if (all.count)
        qsort(all.at, all.count, sizeof *all.at, by_falling_rate);
    TSR_EACH(const upgrade, each, &all) {
        uint64_t taken = tsr_min(each->size, capacity);
        capacity -= taken;
        cost -= each->rate * (double)taken;
    }
    tsr_scope_free(tmp);
    return cost;
}
