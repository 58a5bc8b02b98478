/* Recipes that apply scales and offsets, and the quantisation that makes them. */
#include "tensor/recipe.h"

#include <assert.h>
#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/str.h"
#include "kernel/kernel.h"

#define FP8_MAX 448.0F
#define LEAST_MAGNITUDE 1e-12F /* so that a row of zeros still has a scale to divide by */

typedef struct {
    tsr_tensor tensor;
    uint64_t block_rows, block_columns;
} scaling;

/* Scales `count` values of one row, from `column` on; `factors` starts at that column's block. */
static void scale_row(float *values, size_t count, uint64_t column, uint64_t block_columns,
                      const float *factors)
{
    for (size_t at = 0, run; at < count; at += run, factors++) {
        run = block_columns == 1
                  ? 1
                  : tsr_min(count - at, block_columns - (column + at) % block_columns);
        float factor = *factors;
        for (size_t i = at; i < at + run; i++)
            values[i] *= factor;
    }
}

static bool read_scaled(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    const scaling *s = (const scaling *)t;
    const tsr_tensor *grid = t->inputs[1];
    uint64_t columns = t->shape.dims[t->shape.rank - 1];
    bool ok = tsr_tensor_read(sc, t->inputs[0], first, count, out);

    /* A window on the grid, which rows move through without ever needing more than `count`. */
    size_t capacity = tsr_min(grid->count, count);
    float *window = tsr_scratch(sc, capacity * sizeof *window);
    uint64_t start = 0, held = 0, last_row = (first + count - 1) / columns / s->block_rows;
    for (size_t done = 0, run; ok && done < count; done += run) {
        uint64_t row = (first + done) / columns, column = (first + done) % columns;
        run = tsr_min(count - done, columns - column);
        uint64_t line = row / s->block_rows * grid->shape.dims[1];
        uint64_t from = line + column / s->block_columns;
        if (from < start || line + (column + run - 1) / s->block_columns >= start + held) {
            start = from;
            held = tsr_min(capacity, (last_row + 1) * grid->shape.dims[1] - from);
            ok = tsr_tensor_read(sc, grid, start, held, window);
        }
        if (ok)
            scale_row((float *)out + done, run, column, s->block_columns, window + (from - start));
    }
    tsr_scratch_release(sc, window);
    return ok;
}

const tsr_tensor *tsr_tensor_scale(tsr_scope *sc, const tsr_tensor *t, const tsr_tensor *grid,
                                   uint64_t block_rows, uint64_t block_columns)
{
    if (t->count == 0)
        return tsr_tensor_zeros(sc, TSR_F32, t->shape);
    assert(t->shape.rank > 0 && grid->shape.rank == 2);
    uint64_t columns = t->shape.dims[t->shape.rank - 1];
    assert(tsr_shape_equal(grid->shape, TSR_MATRIX(tsr_ceil_div(t->count / columns, block_rows),
                                                   tsr_ceil_div(columns, block_columns))));
    const tsr_tensor *inputs[] = {tsr_tensor_cast(sc, t, TSR_F32, "to be scaled"),
                                  tsr_tensor_cast(sc, grid, TSR_F32, "of scales")};
    scaling *s = tsr_recipe_new(sc, sizeof *s, "scale", read_scaled, TSR_F32, t->shape, inputs, 2);
    s->block_rows = block_rows;
    s->block_columns = block_columns;
    tsr_recipe_mix(&s->tensor, (uint64_t[]){block_rows, block_columns}, 2 * sizeof block_rows);
    return &s->tensor;
}

typedef struct {
    tsr_tensor tensor;
    float addend;
} offsetting;

static bool read_offset(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    bool ok = tsr_tensor_read(sc, t->inputs[0], first, count, out);
    for (size_t i = 0; ok && i < count; i++)
        ((float *)out)[i] += ((const offsetting *)t)->addend;
    return ok;
}

const tsr_tensor *tsr_tensor_offset(tsr_scope *sc, const tsr_tensor *t, float addend)
{
    if (t->read == read_offset && ((const offsetting *)t)->addend == -addend)
        return t->inputs[0];
    t = tsr_tensor_cast(sc, t, TSR_F32, "to be offset");
    offsetting *o = tsr_recipe_new(sc, sizeof *o, "offset", read_offset, TSR_F32, t->shape, &t, 1);
    o->addend = addend;
    tsr_recipe_mix(&o->tensor, &addend, sizeof addend);
    return &o->tensor;
}

typedef struct {
    tsr_tensor tensor;
    const char *name;
} row_scales;

/* Floats order as their bits do, once the sign is gone; NaN and infinity come out on top. */
static uint32_t largest_magnitude(uint32_t largest, const float *values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        bits &= 0x7FFFFFFF;
        largest = bits > largest ? bits : largest;
    }
    return largest;
}

static bool read_row_scales(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                            void *out)
{
    const tsr_tensor *matrix = t->inputs[0];
    uint64_t columns = matrix->shape.dims[1];
    size_t step = tsr_min(columns, TSR_READ_ELEMENTS);
    float *values = tsr_scratch(sc, step * sizeof *values), magnitude;
    bool ok = true;
    for (size_t row = 0; ok && row < count; row++) {
        uint32_t bits = 0;
        for (uint64_t at = 0; ok && at < columns; at += step) {
            size_t run = tsr_min(step, columns - at);
            ok = tsr_tensor_read(sc, matrix, (first + row) * columns + at, run, values);
            bits = ok ? largest_magnitude(bits, values, run) : 0;
        }
        memcpy(&magnitude, &bits, sizeof bits);
        ((float *)out)[row] = fmaxf(magnitude, LEAST_MAGNITUDE) / FP8_MAX;
        if (!isfinite(magnitude))
            ok =
                tsr_fail(sc, "not-finite", NULL,
                         "tensor %s has NaN or infinity in row %" PRIu64 ", so it has no FP8 scale",
                         ((const row_scales *)t)->name, first + row);
    }
    tsr_scratch_release(sc, values);
    return ok;
}

static bool read_codes(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    uint64_t columns = t->shape.dims[1], first_row = first / columns;
    size_t rows = (first + count - 1) / columns - first_row + 1;
    float *values = tsr_scratch(sc, count * sizeof *values);
    float *scales = tsr_scratch(sc, rows * sizeof *scales);
    bool ok = tsr_tensor_read(sc, t->inputs[0], first, count, values) &&
              tsr_tensor_read(sc, t->inputs[1], first_row, rows, scales);
    for (size_t done = 0, run, row = 0; ok && done < count; done += run, row++) {
        run = tsr_min(count - done, columns - (first + done) % columns);
        for (size_t i = done; i < done + run; i++)
            values[i] /= scales[row];
    }
    /* No quotient is more than a rounding error past FP8_MAX, so each fits. */
    if (ok)
        tsr_to_f8_e4m3(out, values, count);
    tsr_scratch_release(sc, values);
    return ok;
}

const tsr_tensor *tsr_tensor_quantize(tsr_scope *sc, const tsr_tensor *t, const char *name,
                                      const tsr_tensor **scales)
{
    assert(t->shape.rank == 2);
    t = tsr_tensor_cast(sc, t, TSR_F32, name);
    row_scales *s = tsr_recipe_new(sc, sizeof *s, "row scales", read_row_scales, TSR_F32,
                                   TSR_MATRIX(t->shape.dims[0], 1), &t, 1);
    s->name = name;
    *scales = &s->tensor;
    return tsr_recipe_new(sc, sizeof *t, "quantize", read_codes, TSR_F8_E4M3, t->shape,
                          (const tsr_tensor *[]){t, *scales}, 2);
}
