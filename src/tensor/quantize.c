/* Recipes that make FP8 codes of a matrix, and the scale of each of its rows. */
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
