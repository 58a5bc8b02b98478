/* Laying out a case's operands, and comparing what comes back with what was expected. */
#include "backend/check/case.h"

#include <assert.h>

enum {
    ALIGNED_FLOATS = TSR_ALIGNMENT / sizeof(float),
    GUARD_FLOATS = 4 * ALIGNED_FLOATS, /* of canaries on each side of an operand */
    MOST_PADDED_ROWS = 4096,           /* a taller matrix is always packed, to fit the arena */
};

/* The last has more rows than the second dimension of a CUDA grid has blocks. */
const tsr_case_size tsr_matrix_sizes[] = {
    {5, 65, 0},   {1, 1, 0},   {63, 5, 0},   {65, 130, 0},  {130, 63, 0},
    {64, 256, 0}, {300, 1, 0}, {3, 4099, 0}, {66000, 2, 0}, {0},
};

/* ---- Setting up ----------------------------------------------------------------------------- */

/* The high bits of Knuth's linear congruential generator. */
static uint32_t random_bits(tsr_case *t)
{
    t->seed = t->seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(t->seed >> 32);
}

size_t tsr_case_index(tsr_case *t, size_t limit)
{
    return (uint64_t)random_bits(t) * limit >> 32;
}

float tsr_case_random(tsr_case *t, float low, float high)
{
    return (float)(low + (high - low) * (random_bits(t) * 0x1p-32));
}

/* Each half is a NaN in f16 and bf16. The whole is a signalling NaN, so that any arithmetic changes
 * it, and it differs from its neighbours, so that a copy does too. */
static void add_canaries(tsr_case *t, size_t end)
{
    assert(end <= t->arena.floats);
    for (; t->used < end; t->used++) {
        uint32_t bits = 0x7FA57F81 + (uint32_t)(t->used % 127);
        memcpy(&t->arena.image[t->used], &bits, sizeof bits);
        t->arena.tolerances[t->used] = -1;
    }
}

/* `m.address` is its offset from an aligned one. */
static tsr_matrix place(tsr_case *t, const char *name, tsr_matrix m)
{
    size_t start = t->used + GUARD_FLOATS;
    size_t floats = m.address / sizeof(float) + (m.rows - 1) * m.stride + m.columns;
    add_canaries(t, start + (tsr_ceil_div(floats, GUARD_FLOATS) + 1) * GUARD_FLOATS);
    m.address += t->arena.address + start * sizeof(float);
    TSR_PUSH(t->sc, &t->operands, (tsr_operand){name, m});
    return m;
}

tsr_matrix tsr_case_output(tsr_case *t, const char *name, size_t rows, size_t columns)
{
    tsr_matrix m = tsr_matrix_at(0, rows, columns);
    if (t->layout == TSR_PACKED_ROWS || rows > MOST_PADDED_ROWS) {
        m.stride = columns;
    } else if (t->layout != TSR_ALIGNED_ROWS) {
        size_t odd = 2 * t->operands.count + 1;
        m.address = odd * sizeof(float);
        m.stride = (columns + odd) | 1;
    }
    return place(t, name, m);
}

tsr_matrix tsr_case_in_place(tsr_case *t, const char *name, size_t rows, size_t columns)
{
    tsr_matrix m = tsr_case_output(t, name, rows, columns);
    tsr_case_fill(t, m, -1, 1);
    return m;
}

tsr_matrix tsr_case_input(tsr_case *t, const char *name, size_t rows, size_t columns)
{
    if (t->layout == TSR_REPEATED_ROWS)
        return tsr_matrix_repeat(tsr_case_in_place(t, name, 1, columns), rows);
    return tsr_case_in_place(t, name, rows, columns);
}

tsr_matrix tsr_case_matrix_of(tsr_case *t, const char *name, const float *values, size_t rows,
                              size_t columns)
{
    tsr_matrix m = tsr_case_output(t, name, rows, columns);
    TSR_EACH_ENTRY(r, c, m)
        *tsr_case_at(t, m, r, c) = values[r * columns + c];
    return m;
}

tsr_address tsr_case_buffer(tsr_case *t, const char *name, uint64_t bytes)
{
    size_t floats = bytes / sizeof(float);
    tsr_matrix m = place(t, name, (tsr_matrix){0, 1, floats, floats});
    tsr_case_expect_anything(t, m);
    return m.address;
}

void *tsr_case_lend(tsr_case *t, size_t count, size_t item_bytes)
{
    tsr_host_array array = {tsr_alloc(t->sc, count, item_bytes), count * item_bytes};
    TSR_PUSH(t->sc, &t->lent, array);
    return array.at;
}

float *tsr_case_lend_random(tsr_case *t, size_t count, float low, float high)
{
    float *values = tsr_case_lend(t, count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = tsr_case_random(t, low, high);
    return values;
}

void tsr_case_fill(tsr_case *t, tsr_matrix m, float low, float high)
{
    TSR_EACH_ENTRY(r, c, m)
        *tsr_case_at(t, m, r, c) = tsr_case_random(t, low, high);
}

void tsr_case_fill_ties(tsr_case *t, tsr_matrix m, float low, float step, size_t levels)
{
    TSR_EACH_ENTRY(r, c, m)
        *tsr_case_at(t, m, r, c) = low + step * (float)tsr_case_index(t, levels);
}

void tsr_case_plant(tsr_case *t, tsr_matrix m, size_t row, float value)
{
    *tsr_case_at(t, m, row, tsr_case_index(t, m.columns)) = value;
}

static float random_value_of(tsr_case *t, tsr_dtype dtype)
{
    float x = tsr_case_random(t, -1, 1);
    if (dtype == TSR_F16) /* An eighth or more of these lie halfway between two of bf16's. */
        return roundf(x * 0x1p11F) * 0x1p-11F;
    return dtype == TSR_BF16 ? (float)tsr_as_factor(x, TSR_PRECISION_BF16) : x;
}

tsr_weight_values tsr_case_weight(tsr_case *t, tsr_weight *w, tsr_dtype dtype, bool has_bias)
{
    size_t count = w->outputs * tsr_max(w->inputs, 1);
    float *values = tsr_case_lend(t, count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = random_value_of(t, dtype);
    tsr_shape shape = w->inputs ? TSR_MATRIX(w->outputs, w->inputs) : TSR_VECTOR(w->outputs);
    w->values = tsr_tensor_cast(t->sc, tsr_tensor_memory(t->sc, TSR_F32, shape, values), dtype, "");
    if (w->transposed)
        w->values = tsr_tensor_transpose(t->sc, w->values);

    float bound = has_bias ? 1 : 0, *bias = tsr_case_lend_random(t, w->outputs, -bound, bound);
    if (has_bias)
        w->bias = tsr_tensor_memory(t->sc, TSR_F32, TSR_VECTOR(w->outputs), bias);
    return (tsr_weight_values){values, bias};
}

tsr_segment *tsr_case_segments(tsr_case *t, size_t rows, size_t *count)
{
    *count = tsr_min(*count, rows);
    tsr_segment *segments = tsr_case_lend(t, *count, sizeof *segments);
    for (size_t i = 0, row = 0; i < *count; i++) {
        size_t spare = rows - row - (*count - i);
        segments[i].first_row = row;
        segments[i].rows = 1 + (i + 1 == *count ? spare : tsr_case_index(t, spare + 1));
        row += segments[i].rows;
    }
    return segments;
}

static tsr_matrix used_arena(const tsr_case *t)
{
    return (tsr_matrix){t->arena.address, t->used / GUARD_FLOATS, GUARD_FLOATS, GUARD_FLOATS};
}

void tsr_case_upload(tsr_case *t)
{
    tsr_upload(t->be, used_arena(t), t->arena.image);
}

/* ---- Judging -------------------------------------------------------------------------------- */

double tsr_as_factor(double x, tsr_precision precision)
{
    enum { BF16_DIGITS = 8 };
    if (precision == TSR_PRECISION_F32)
        return x;
    int exponent;
    double fraction = frexp(x, &exponent);
    return ldexp(nearbyint(ldexp(fraction, BF16_DIGITS)), exponent - BF16_DIGITS);
}

void tsr_case_expect(tsr_case *t, tsr_matrix m, size_t row, size_t column, double value,
                     double tolerance)
{
    size_t offset = tsr_case_offset(t, m, row, column);
    t->arena.expected[offset] = value;
    t->arena.tolerances[offset] = isfinite(value) ? (float)tolerance : 0;
}

void tsr_case_expect_more(tsr_case *t, tsr_matrix m, size_t row, size_t column, double term,
                          double tolerance)
{
    size_t offset = tsr_case_offset(t, m, row, column);
    t->arena.expected[offset] += term;
    t->arena.tolerances[offset] += (float)tolerance;
}

void tsr_case_expect_anything(tsr_case *t, tsr_matrix m)
{
    TSR_EACH_ENTRY(r, c, m)
        t->arena.tolerances[tsr_case_offset(t, m, r, c)] = INFINITY;
}

/* Takes note of a result, and says whether it is the case's first wrong one. */
static bool is_first_failure(tsr_case *t, double found, double expected, double tolerance)
{
    bool same = found == expected || (isnan(found) && isnan(expected));
    double error = same ? 0 : fabs(found - expected) / tolerance;
    if (isnan(error))
        error = INFINITY;
    t->worst_error = fmax(t->worst_error, error);

    uint64_t bits = 0;
    if (!isnan(found))
        memcpy(&bits, &found, sizeof bits);
    t->digest = (t->digest ^ t->digest >> 32 ^ bits) * 0x100000001B3;
    return error > 1 && !t->failure;
}

static void fail(tsr_case *t, const char *what, double found, double expected, double tolerance)
{
    t->failure = tsr_format(t->sc, "%s is %.9g, and should be %.9g", what, found, expected);
    if (tolerance > 0)
        t->failure = tsr_format(t->sc, "%s within %.2g", t->failure, tolerance);
}

void tsr_case_compare(tsr_case *t, const char *name, size_t index, double found, double expected,
                      double tolerance)
{
    if (is_first_failure(t, found, expected, tolerance))
        fail(t, tsr_format(t->sc, "%s[%zu]", name, index), found, expected, tolerance);
}

void tsr_case_require(tsr_case *t, bool holds, const char *claim)
{
    if (is_first_failure(t, holds, true, 0))
        t->failure = tsr_format(t->sc, "it is not true that %s", claim);
}

/* "out[3, 4]", which may lie outside the operand. */
static const char *place_text(const tsr_case *t, size_t offset)
{
    const tsr_operand *nearest = t->operands.at;
    TSR_EACH(const tsr_operand, each, &t->operands)
        if (tsr_case_offset(t, each->m, 0, 0) <= offset + GUARD_FLOATS)
            nearest = each;
    size_t start = tsr_case_offset(t, nearest->m, 0, 0);
    if (offset < start)
        return tsr_format(t->sc, "%s[0, -%zu]", nearest->name, start - offset);
    return tsr_format(t->sc, "%s[%zu, %zu]", nearest->name, (offset - start) / nearest->m.stride,
                      (offset - start) % nearest->m.stride);
}

static bool same_bits(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(float)) == 0;
}

void tsr_case_finish(tsr_case *t)
{
    const tsr_arena *a = &t->arena;
    TSR_EACH(tsr_host_array, array, &t->lent)
        memset(array->at, 0, array->bytes);
    if (!tsr_download(t->be, a->found, used_arena(t)))
        return;
    for (size_t i = 0; i < t->used; i++) {
        float tolerance = a->tolerances[i];
        if (tolerance < 0) {
            if (!same_bits(&a->found[i], &a->image[i]) && is_first_failure(t, false, true, 0))
                t->failure =
                    tsr_format(t->sc, "%s is no output, and has changed", place_text(t, i));
        } else if (!isinf(tolerance) &&
                   is_first_failure(t, a->found[i], a->expected[i], tolerance)) {
            fail(t, place_text(t, i), a->found[i], a->expected[i], tolerance);
        }
    }
}
