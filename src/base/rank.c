/* Floats that are not negative order as their bits do, so a quantile is found a digit at a time, by
 * counting. */
#include "base/rank.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/float_bits.h"

uint32_t tsr_digit_at(const uint64_t *counts, uint64_t *position)
{
    uint32_t digit = 0;
    while (*position >= counts[digit])
        *position -= counts[digit++];
    return digit;
}

float tsr_quantile(const float *values, size_t count, size_t position, float *work)
{
    static const unsigned shifts[] = {23, 15, 7, 0};
    uint64_t left = position;
    for (size_t pass = 0; pass < TSR_COUNT(shifts) && count > 1; pass++, values = work) {
        uint64_t counts[256] = {0};
        for (size_t i = 0; i < count; i++)
            counts[tsr_bits_of_magnitude(values[i]) >> shifts[pass] & 0xFF]++;
        uint32_t digit = tsr_digit_at(counts, &left);
        size_t kept = 0;
        for (size_t i = 0; i < count; i++) {
            float value = work[kept] = values[i];
            kept += (tsr_bits_of_magnitude(value) >> shifts[pass] & 0xFF) == digit;
        }
        count = kept;
    }
    return values[0];
}

typedef struct {
    double value;
    size_t position;
} entry;

static int by_value(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    if (a->value != b->value)
        return a->value > b->value ? -1 : 1;
    return (a->position > b->position) - (a->position < b->position);
}

size_t *tsr_ranking(tsr_scope *sc, const double *values, size_t count)
{
    size_t *order = TSR_ARRAY(sc, size_t, count);
    entry *entries = tsr_scratch(sc, count * sizeof *entries);
    for (size_t i = 0; i < count; i++)
        entries[i] = (entry){isnan(values[i]) ? -INFINITY : values[i], i};
    qsort(entries, count, sizeof *entries, by_value);
    for (size_t i = 0; i < count; i++)
        order[i] = entries[i].position;
    tsr_scratch_release(sc, entries);
    return order;
}
