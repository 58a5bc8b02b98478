/* Rounding a few rows to every type, with the encoders that make the file. */
#include "compress/quantize/distortion.h"

#include <limits.h>
#include <math.h>

#include "base/checked.h"
#include "compress/quantize/padding.h"
#include "model/in_memory.h"
#include "quant/blocks.h"

/* Only ratios between types are taken from the sample, and those vary little from row to row. */
enum { SAMPLED_ROWS = 32 };

#define RESCALING 0.25F   /* the most that an input's weights are changed by */
#define LITTLE_CHANGE 2.0 /* of a distortion, as a factor */

/* ---- Rounding ------------------------------------------------------------------------------- */

static const tsr_tensor *rows_of(tsr_scope *sc, const tsr_model *model, const char *name)
{
    const tsr_tensor *t = tsr_table_get(&model->tensors, name);
    return tsr_weight_flip(sc, tsr_model_identify(model, name),
                           tsr_tensor_dequantize(sc, t, TSR_F32, name));
}

static const tsr_tensor *rounded(tsr_scope *sc, const tsr_tensor *rows,
                                 const tsr_tensor *importance, tsr_dtype dtype, const char *name)
{
    size_t axis = rows->shape.rank - 1;
    uint64_t inputs = rows->shape.dims[axis], block = tsr_dtypes[dtype].values,
             padded = tsr_ceil_div(inputs, block) * block;
    const tsr_tensor *blocks =
        tsr_blocks_encode(sc, tsr_tensor_pad(sc, rows, axis, padded), dtype,
                          importance ? tsr_tensor_pad(sc, importance, 1, padded) : NULL, name);
    return tsr_tensor_slice(sc, tsr_tensor_dequantize(sc, blocks, TSR_F32, name), axis, 0, inputs);
}

const tsr_tensor *tsr_matrix_distorted(tsr_scope *sc, const tsr_model *model,
                                       const tsr_type_plan *plan, const char *name, tsr_dtype dtype)
{
    const tsr_tensor *rows = rounded(sc, rows_of(sc, model, name),
                                     tsr_type_plan_get(plan, name)->importance, dtype, name);
    return tsr_tensor_cast(sc, tsr_weight_flip(sc, tsr_model_identify(model, name), rows),
                           tsr_table_get(&model->tensors, name)->dtype, name);
}

/* ---- The sample ----------------------------------------------------------------------------- */

typedef struct {
    size_t inputs;
    float *values, *importance; /* [SAMPLED_ROWS, inputs] */
    bool has_importance;
} sample;

/* To a mean of 1, so that every expert counts, even one that saw no token. */
static void normalize(float *importance, size_t inputs)
{
    double sum = 0;
    for (size_t i = 0; i < inputs; i++)
        sum += importance[i];
    for (size_t i = 0; i < inputs; i++)
        importance[i] = sum > 0 ? (float)(importance[i] / sum * (double)inputs) : 1;
}

/* The rows are evenly spaced over all the matrices. */
static bool take_sample(tsr_scope *sc, const tsr_model *model, const tsr_type_plan *plan,
                        const tsr_matrix_group *group, sample *s)
{
    const tsr_tensor *t = rows_of(sc, model, group->names.at[0]);
    size_t inputs = t->shape.dims[t->shape.rank - 1], outputs = t->shape.dims[t->shape.rank - 2],
           rows = t->count / inputs, matrix = 0;
    *s = (sample){inputs, TSR_ARRAY(sc, float, SAMPLED_ROWS *inputs),
                  TSR_ARRAY(sc, float, SAMPLED_ROWS *inputs), false};
    for (size_t i = 0; i < SAMPLED_ROWS; i++) {
        uint64_t row = (2 * i + 1) * rows * group->names.count / (2 * (uint64_t)SAMPLED_ROWS);
        const char *name = group->names.at[row / rows];
        t = row / rows == matrix ? t : rows_of(sc, model, name);
        matrix = row / rows;
        row %= rows;
        const tsr_tensor *sums = tsr_type_plan_get(plan, name)->importance;
        float *importance = s->importance + i * inputs;
        if (!tsr_tensor_read(sc, t, row * inputs, inputs, s->values + i * inputs) ||
            (sums && !tsr_tensor_read(sc, sums, row / outputs * inputs, inputs, importance)))
            return false;
        normalize(importance, inputs);
        s->has_importance |= sums != NULL;
    }
    return true;
}

/* Each row is rounded as a matrix of its own, since each has its own importances. */
static bool read_rounded(tsr_scope *sc, const sample *s, tsr_dtype dtype, const char *name,
                         float *out)
{
    tsr_shape shape = TSR_MATRIX(SAMPLED_ROWS, s->inputs);
    const tsr_tensor *t =
        rounded(sc, tsr_tensor_memory(sc, TSR_F32, shape, s->values),
                s->has_importance ? tsr_tensor_memory(sc, TSR_F32, shape, s->importance) : NULL,
                dtype, name);
    return tsr_tensor_read(sc, t, 0, t->count, out);
}

static double squared_distance(const sample *s, const float *from)
{
    double sum = 0;
    for (size_t i = 0; i < SAMPLED_ROWS * s->inputs; i++) {
        double difference = (double)s->values[i] - from[i];
        sum += s->importance[i] * difference * difference;
    }
    return sum;
}

static bool measure(tsr_scope *sc, const sample *s, const char *name, tsr_by_type *distortions)
{
    float *values = TSR_ARRAY(sc, float, SAMPLED_ROWS * s->inputs);
    double whole = squared_distance(s, values);
    *distortions = tsr_nominal_distortions();
    for (tsr_dtype dtype = 0; whole != 0 && dtype < TSR_DTYPE_COUNT; dtype++) {
        if (!tsr_block_type_of(dtype))
            continue;
        if (!read_rounded(sc, s, dtype, name, values))
            return false;
        distortions->of[dtype] = squared_distance(s, values) / whole;
    }
    return true;
}

/* The sample is rescaled to take it off any grid. Where that changes little, it was on none. */
static bool measure_moved(tsr_scope *sc, sample *s, const char *name, tsr_by_type unmoved,
                          tsr_by_type *moved)
{
    for (size_t i = 0; i < SAMPLED_ROWS * s->inputs; i++)
        s->values[i] *= 1 + RESCALING * sinf((float)(i % s->inputs));
    if (!measure(sc, s, name, moved))
        return false;
    for (tsr_dtype dtype = 0; dtype < TSR_DTYPE_COUNT; dtype++)
        if (moved->of[dtype] < LITTLE_CHANGE * unmoved.of[dtype])
            moved->of[dtype] = unmoved.of[dtype];
    return true;
}

bool tsr_distortions_sample(tsr_scope *sc, const tsr_model *model, const tsr_type_plan *plan,
                            const tsr_matrix_group *group, tsr_by_type *distortions,
                            tsr_by_type *moved)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    const char *name = group->names.at[0];
    sample s;
    bool ok = take_sample(tmp, model, plan, group, &s) && measure(tmp, &s, name, distortions) &&
              (!moved || measure_moved(tmp, &s, name, *distortions, moved));
    tsr_scope_free(tmp);
    return ok;
}

tsr_by_type tsr_nominal_distortions(void)
{
    tsr_by_type nominal = {0};
    for (tsr_dtype dtype = 0; dtype < TSR_DTYPE_COUNT; dtype++)
        if (tsr_block_type_of(dtype))
            nominal.of[dtype] =
                exp2(-2.0 * CHAR_BIT * tsr_dtypes[dtype].bytes / tsr_dtypes[dtype].values);
    return nominal;
}
