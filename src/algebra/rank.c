/* Order statistics. Floats that are not negative order as their bits do, so a quantile is found a
 * digit at a time, by counting. */
#include "algebra/matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits & INT32_MAX;
}

/* The digit that *position falls in, which becomes a position among those with that digit. */
static uint32_t digit_at(const uint64_t *counts, uint64_t *position)
{
    uint32_t digit = 0;
    while (*position >= counts[digit])
        *position -= counts[digit++];
    return digit;
}

float tsr_quantile(const float *values, size_t count, size_t position, float *room)
{
    static const unsigned shifts[] = {23, 15, 7, 0};
    uint64_t left = position;
    for (size_t pass = 0; pass < TSR_COUNT(shifts) && count > 1; pass++, values = room) {
        uint64_t counts[256] = {0};
        for (size_t i = 0; i < count; i++)
            counts[bits_of(values[i]) >> shifts[pass] & 0xFF]++;
        uint32_t digit = digit_at(counts, &left);
        size_t kept = 0;
        for (size_t i = 0; i < count; i++) {
            float value = room[kept] = values[i];
            kept += (bits_of(value) >> shifts[pass] & 0xFF) == digit;
        }
        count = kept;
    }
    return values[0];
}

enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

typedef struct {
    tsr_matrix m;
    size_t share;               /* of the rows, for each count */
    uint64_t (*counts)[DIGITS]; /* [workers] */
    uint32_t known, mask;       /* the digits so far, and where they are */
    unsigned shift;
} census;

static void count_digits(tsr_scope *sc, const void *arg, size_t first, size_t end)
{
    (void)sc;
    const census c = *(const census *)arg;
    uint64_t *counts = c.counts[first / c.share];
    for (size_t row = first; row < end; row++) {
        const float *values = tsr_matrix_row(c.m, row);
        for (size_t i = 0; i < c.m.columns; i++)
            if ((bits_of(values[i]) & c.mask) == c.known)
                counts[bits_of(values[i]) >> c.shift & (DIGITS - 1)]++;
    }
}

bool tsr_matrix_quantile(tsr_scope *sc, const tsr_algebra *al, tsr_matrix m, uint64_t position,
                         float *value)
{
    static const unsigned shifts[] = {20, 9, 0};
    size_t workers = tsr_pool_size(al->pool), bytes = workers * DIGITS * sizeof(uint64_t);
    census c = {.m = m, .share = tsr_ceil_div(m.rows, workers), .counts = tsr_scratch(sc, bytes)};
    bool ok = true;
    for (size_t pass = 0; pass < TSR_COUNT(shifts); pass++) {
        c.shift = shifts[pass];
        memset(c.counts, 0, bytes);
        if (!(ok = tsr_each_range(al, m.rows, c.share, count_digits, &c)))
            break;
        for (size_t worker = 1; worker < workers; worker++)
            for (size_t digit = 0; digit < DIGITS; digit++)
                c.counts[0][digit] += c.counts[worker][digit];
        c.known |= digit_at(c.counts[0], &position) << c.shift;
        c.mask = UINT32_MAX << c.shift;
    }
    tsr_scratch_release(sc, c.counts);
    memcpy(value, &c.known, sizeof *value);
    return ok;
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
