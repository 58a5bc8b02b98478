/* Recipes that scale, divide, offset and blend. */
#include "tensor/recipe.h"

#include <assert.h>
#include <math.h>

#include "base/checked.h"

typedef struct {
    tsr_tensor tensor;
    uint64_t block_rows, block_columns;
} scaling;

enum { VECTOR = 8 }; /* a fixed length, which the compiler vectorises */

static void multiply(float *restrict values, const float *restrict factors, size_t count)
{
    for (; count >= VECTOR; count -= VECTOR, values += VECTOR, factors += VECTOR)
        for (size_t i = 0; i < VECTOR; i++)
            values[i] *= factors[i];
    for (size_t i = 0; i < count; i++)
        values[i] *= factors[i];
}

static void multiply_all(float *values, float factor, size_t count)
{
    for (; count >= VECTOR; count -= VECTOR, values += VECTOR)
        for (size_t i = 0; i < VECTOR; i++)
            values[i] *= factor;
    for (size_t i = 0; i < count; i++)
        values[i] *= factor;
}

/* Scales `count` values of one row, from `column` on; `factors` starts at that column's block. */
static void scale_row(float *values, size_t count, uint64_t column, uint64_t block_columns,
                      const float *factors)
{
    if (block_columns == 1) {
        multiply(values, factors, count);
        return;
    }
    size_t run = block_columns - column % block_columns;
    for (size_t at = 0; at < count; at += run, run = block_columns)
        multiply_all(values + at, *factors++, tsr_min(run, count - at));
}

bool tsr_grid_apply(tsr_scope *sc, tsr_grid grid, tsr_shape shape, uint64_t first, size_t count,
                    float *values)
{
    /* A window on the grid, which rows move through without ever needing more than `count`. */
    size_t capacity = tsr_min(grid.factors->count, count);
    float *window = tsr_scratch(sc, capacity * sizeof *window);
    uint64_t columns = shape.dims[shape.rank - 1];
    uint64_t start = 0, held = 0, last_row = (first + count - 1) / columns / grid.block_rows;
    bool ok = true;
    for (size_t done = 0, run; ok && done < count; done += run) {
        uint64_t row = (first + done) / columns, column = (first + done) % columns;
        run = tsr_min(count - done, columns - column);
        uint64_t line = row / grid.block_rows * grid.columns;
        uint64_t from = line + column / grid.block_columns;
        if (from < start || line + (column + run - 1) / grid.block_columns >= start + held) {
            start = from;
            held = tsr_min(capacity, (last_row + 1) * grid.columns - from);
            ok = tsr_read_floats(sc, grid.factors, grid.dtype, start, held, window);
        }
        if (ok)
            scale_row(values + done, run, column, grid.block_columns, window + (from - start));
    }
    tsr_scratch_release(sc, window);
    return ok;
}

static bool read_scaled(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    const scaling *s = (const scaling *)t;
    const tsr_tensor *factors = t->inputs[1];
    tsr_grid grid = {factors, TSR_F32, factors->shape.dims[1], s->block_rows, s->block_columns};
    return tsr_tensor_read(sc, t->inputs[0], first, count, out) &&
           tsr_grid_apply(sc, grid, t->shape, first, count, out);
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

static bool read_quotients(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                           void *out)
{
    uint64_t period = t->inputs[1]->count;
    float *values = out, *divisors = tsr_scratch(sc, period * sizeof *divisors);
    bool ok = tsr_tensor_read(sc, t->inputs[0], first, count, values) &&
              tsr_tensor_read(sc, t->inputs[1], 0, period, divisors);
    for (size_t i = 0, at = first % period; ok && i < count; i++, at = at + 1 < period ? at + 1 : 0)
        values[i] /= divisors[at];
    tsr_scratch_release(sc, divisors);
    return ok;
}

const tsr_tensor *tsr_tensor_divide(tsr_scope *sc, const tsr_tensor *t, const tsr_tensor *divisors)
{
    assert(divisors->count == 1 || divisors->count == t->shape.dims[t->shape.rank - 1]);
    const tsr_tensor *inputs[] = {tsr_tensor_cast(sc, t, TSR_F32, "to be divided"),
                                  tsr_tensor_cast(sc, divisors, TSR_F32, "of scales")};
    return tsr_recipe_new(sc, sizeof *t, "divide", read_quotients, TSR_F32, t->shape, inputs, 2);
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
    float share;
} blending;

static bool read_blend(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    float *from = out, *to = tsr_scratch(sc, count * sizeof *to),
          share = ((const blending *)t)->share;
    bool ok = tsr_tensor_read(sc, t->inputs[0], first, count, from) &&
              tsr_tensor_read(sc, t->inputs[1], first, count, to);
    for (size_t i = 0; ok && i < count; i++)
        from[i] += share * (to[i] - from[i]);
    tsr_scratch_release(sc, to);
    return ok;
}

const tsr_tensor *tsr_tensor_blend(tsr_scope *sc, const tsr_tensor *from, const tsr_tensor *to,
                                   float share)
{
    assert(tsr_shape_equal(from->shape, to->shape));
    const tsr_tensor *inputs[] = {tsr_tensor_cast(sc, from, TSR_F32, "to be blended"),
                                  tsr_tensor_cast(sc, to, TSR_F32, "to be blended")};
    blending *b = tsr_recipe_new(sc, sizeof *b, "blend", read_blend, TSR_F32, to->shape, inputs, 2);
    b->share = share;
    tsr_recipe_mix(&b->tensor, &share, sizeof share);
    return &b->tensor;
}

static bool length_of_row(tsr_scope *sc, const tsr_tensor *t, uint64_t row, float *buffer,
                          float *length)
{
    double squares = 0;
    for (uint64_t done = 0, width = t->shape.dims[1]; done < width; done += TSR_READ_ELEMENTS) {
        size_t count = tsr_min(TSR_READ_ELEMENTS, width - done);
        if (!tsr_tensor_read(sc, t, row * width + done, count, buffer))
            return false;
        for (size_t i = 0; i < count; i++)
            squares += (double)buffer[i] * buffer[i];
    }
    *length =
        fmaxf((float)sqrt(squares), 1e-12F); /* as PyTorch's normalize leaves a row of zeros */
    return true;
}

static bool read_unit_rows(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                           void *out)
{
    uint64_t width = t->shape.dims[1];
    float *values = out, length = 1,
          *buffer = tsr_scratch(sc, tsr_min(TSR_READ_ELEMENTS, width) * sizeof *buffer);
    bool ok = tsr_tensor_read(sc, t->inputs[0], first, count, values);
    for (size_t done = 0, end; ok && done < count; done = end) {
        end = tsr_min(count, done + width - (first + done) % width);
        ok = length_of_row(sc, t->inputs[0], (first + done) / width, buffer, &length);
        for (size_t i = done; i < end; i++)
            values[i] /= length;
    }
    tsr_scratch_release(sc, buffer);
    return ok;
}

const tsr_tensor *tsr_tensor_unit_rows(tsr_scope *sc, const tsr_tensor *t)
{
    assert(t->shape.rank == 2);
    t = tsr_tensor_cast(sc, t, TSR_F32, "to be normalised");
    return tsr_recipe_new(sc, sizeof *t, "unit rows", read_unit_rows, TSR_F32, t->shape, &t, 1);
}
