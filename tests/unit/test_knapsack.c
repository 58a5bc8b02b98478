/* The multiple-choice knapsack, against trying every choice. */
#include "unit.h"

#include <math.h>

#include "compress/quantize/knapsack.h"

enum { MOST_ITEMS = 6, MOST_OPTIONS = 5 };

static uint64_t draw(uint64_t *state, uint64_t below)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (*state >> 24) % below;
}

/* Costs are whole numbers, so that their sums are exact, and few, so that some tie. */
static tsr_knapsack_item *draw_items(tsr_scope *sc, uint64_t *state, size_t count,
                                     uint64_t most_size, uint64_t unit)
{
    tsr_knapsack_item *items = TSR_ARRAY(sc, tsr_knapsack_item, count);
    for (size_t i = 0; i < count; i++) {
        tsr_knapsack_option *options = TSR_ARRAY(sc, tsr_knapsack_option, MOST_OPTIONS);
        for (size_t j = 0; j < MOST_OPTIONS; j++) {
            options[j].size = unit * draw(state, most_size);
            options[j].cost = (double)draw(state, 50);
        }
        items[i] = (tsr_knapsack_item){options, .count = 1 + draw(state, MOST_OPTIONS)};
    }
    return items;
}

static double least_cost(const tsr_knapsack_item *items, size_t count, uint64_t capacity)
{
    double least = count ? INFINITY : 0;
    for (size_t i = 0; count && i < items->count; i++)
        if (items->options[i].size <= capacity)
            least =
                fmin(least, items->options[i].cost + least_cost(items + 1, count - 1,
                                                                capacity - items->options[i].size));
    return least;
}

/* Also holds the choice to its capacity, and to having no cheaper option that fits. */
static double cost_of_solving(tsr_scope *sc, tsr_knapsack_item *items, size_t count,
                              uint64_t capacity)
{
    if (!tsr_knapsack_solve(sc, items, count, capacity))
        return INFINITY;
    uint64_t size = 0;
    double cost = 0;
    for (const tsr_knapsack_item *item = items; item < items + count; item++) {
        assert_true(item->chosen < item->count);
        size += item->options[item->chosen].size;
        cost += item->options[item->chosen].cost;
    }
    assert_true(size <= capacity);
    for (const tsr_knapsack_item *item = items; item < items + count; item++) {
        tsr_knapsack_option chosen = item->options[item->chosen];
        for (const tsr_knapsack_option *o = item->options; o < item->options + item->count; o++)
            assert_true(o->cost >= chosen.cost || size - chosen.size + o->size > capacity);
    }
    return cost;
}

static void is_exact_where_sizes_share_a_divisor(tsr_scope *sc)
{
    size_t refused = 0;
    for (uint64_t seed = 0; seed < 1000; seed++) {
        uint64_t state = seed, unit = seed % 2 ? 1 : 3000000019;
        size_t count = draw(&state, MOST_ITEMS + 1);
        tsr_knapsack_item *items = draw_items(sc, &state, count, 40, unit);
        uint64_t capacity = draw(&state, 30 * count * unit + 1);
        double least = least_cost(items, count, capacity);
        assert_true(cost_of_solving(sc, items, count, capacity) == least);
        refused += isinf(least) != 0;
    }
    assert_in_range(refused, 100, 700);
}

/* The capacity is just the size of some choice, which rounding to cells puts out of reach. */
static void loses_at_most_a_cell_for_each_item(tsr_scope *sc)
{
    for (uint64_t seed = 0; seed < 20; seed++) {
        uint64_t state = seed, capacity = 0;
        tsr_knapsack_item *items = draw_items(sc, &state, MOST_ITEMS, UINT64_C(1) << 36, 1);
        for (size_t i = 0; i < MOST_ITEMS; i++)
            capacity += items[i].options[draw(&state, items[i].count)].size;
        uint64_t lost = MOST_ITEMS * (capacity / tsr_knapsack_cells(MOST_ITEMS) + 1);
        double cost = cost_of_solving(sc, items, MOST_ITEMS, capacity);
        assert_true(isfinite(cost) && cost >= least_cost(items, MOST_ITEMS, capacity));
        assert_true(cost <= least_cost(items, MOST_ITEMS, capacity - lost));
    }
}

static void spends_what_the_cells_leave(tsr_scope *sc)
{
    const tsr_knapsack_option first[] = {{0, 1}, {1000003, 0}}, second[] = {{0, 1}, {1000033, 0}};
    tsr_knapsack_item items[] = {{first, .count = 2}, {second, .count = 2}};
    assert_true(cost_of_solving(sc, items, 2, 2000036) == 0);
    assert_true(cost_of_solving(sc, items, 2, 2000035) == 1);
}

static void the_bound_is_never_above_the_least_cost(tsr_scope *sc)
{
    for (uint64_t seed = 0; seed < 1000; seed++) {
        uint64_t state = seed;
        size_t count = draw(&state, MOST_ITEMS + 1);
        tsr_knapsack_item *items = draw_items(sc, &state, count, 40, 1);
        uint64_t capacity = draw(&state, 30 * count + 1);
        double least = least_cost(items, count, capacity),
               bound = tsr_knapsack_bound(sc, items, count, capacity);
        assert_true(isinf(least) ? isinf(bound) : bound <= least + 1e-9);
        assert_true(fabs(tsr_knapsack_bound(sc, items, count, UINT64_MAX) -
                         least_cost(items, count, UINT64_MAX)) < 1e-9);
    }
}

/* The first item's middle option lies above the line between its others. */
static void the_bound_shares_one_item(tsr_scope *sc)
{
    const tsr_knapsack_option first[] = {{10, 9}, {12, 8.5}, {18, 1}}, second[] = {{4, 0}, {0, 12}};
    const tsr_knapsack_item items[] = {{first, .count = 3}, {second, .count = 2}};
    assert_true(tsr_knapsack_bound(sc, items, 2, 12) == 9 + 6);
    assert_true(tsr_knapsack_bound(sc, items, 2, 17) == 6 + 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(is_exact_where_sizes_share_a_divisor), SCOPED(loses_at_most_a_cell_for_each_item),
        SCOPED(spends_what_the_cells_leave), SCOPED(the_bound_is_never_above_the_least_cost),
        SCOPED(the_bound_shares_one_item)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
