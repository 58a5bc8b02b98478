/* FP8: the tensor X holds a code for each value, and X_scale (or X_scale_inv) is a grid of factors
 * that multiply them: one for all, one for each row, one for each row of each of Meta's ranks, or
 * one for each block. That covers Meta's form, fbgemm_fp8, fp8 and compressed-tensors'. */
#include "quant/encoding.h"

#include <assert.h>
#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/float_bits.h"
#include "kernel/kernel.h"
#include "model/config.h"
#include "model/in_memory.h"
#include "tensor/compare.h"
#include "tensor/recipe.h"

#define FP8_MAX 448.0F
#define LEAST_MAGNITUDE 1e-12F  /* so that a row of zeros still has a scale to divide by */
#define ACTIVATION_BOUND 1200.0 /* Meta's; it lives in their code, not in any file */

enum { USUAL_BLOCK = 128 }; /* of weight_scale_inv, where no config says */
enum { CODES, SCALES };     /* the parts */

static const tsr_json *quantization_config(const tsr_model *model)
{
    return tsr_json_get(model->config, "quantization_config");
}

/* Stacked experts are one tall matrix, so all of a grid's axes but the last count as its rows. */
static tsr_grid grid_of(const tsr_tensor *scales, uint64_t block_rows, uint64_t block_columns)
{
    return (tsr_grid){.factors = scales,
                      /* Scales that are powers of two (ue8m0) are often stored as plain bytes. */
                      .dtype = scales->dtype == TSR_U8 ? TSR_F8_E8M0 : scales->dtype,
                      .columns =
                          scales->shape.rank > 1 ? scales->shape.dims[scales->shape.rank - 1] : 1,
                      .block_rows = block_rows,
                      .block_columns = block_columns};
}

static tsr_grid grid_of_weight(const tsr_tensor *weight)
{
    const tsr_packing *packing = tsr_tensor_packing(weight);
    return grid_of(packing->parts[SCALES].tensor, packing->block_rows, packing->block_columns);
}

static const tsr_tensor *weight_of(tsr_scope *sc, const char *name, const tsr_tensor *codes,
                                   const char *scale_ending, tsr_grid grid)
{
    tsr_shape by_row = codes->shape;
    by_row.dims[by_row.rank - 1] = grid.columns;
    bool is_by_row = grid.block_rows == 1 && tsr_shape_equal(grid.factors->shape, by_row);
    const tsr_part parts[] = {[CODES] = {"", codes, .by_row = true},
                              [SCALES] = {scale_ending, grid.factors, .by_row = is_by_row}};
    tsr_packing packing = {.encoding = tsr_fp8.name,
                           .decode = tsr_fp8.decode,
                           .name = name,
                           .ending = "",
                           .parts = parts,
                           .part_count = TSR_COUNT(parts),
                           .zeroing_part = CODES,
                           .block_rows = grid.block_rows,
                           .block_columns = grid.block_columns};
    return tsr_tensor_encoded(sc, codes->shape, &packing);
}

/* ---- Reading -------------------------------------------------------------------------------- */

static uint64_t stated_block_size(const tsr_model *model, const char *ending, size_t axis)
{
    const tsr_json *config = quantization_config(model),
                   *stated = tsr_json_get(config, "weight_block_size");
    TSR_EACH_MEMBER(group, tsr_json_get(config, "config_groups"))
        if (!stated)
            stated = tsr_json_get(tsr_json_get(group.value, "weights"), "block_structure");
    uint64_t size = tsr_ends_with(ending, "_inv") ? USUAL_BLOCK : 0;
    tsr_json_as_count(tsr_json_at(stated, axis), &size);
    return size;
}

/* The stated size if it gives that many blocks, the last perhaps short; else that of equal ones. */
static uint64_t block_size(uint64_t stated, uint64_t length, uint64_t blocks)
{
    if (stated && tsr_ceil_div(length, stated) == blocks)
        return tsr_min(stated, length);
    return blocks && length % blocks == 0 ? length / blocks : 0;
}

/* Sets the grid's block sizes, or returns false if none make it cover the codes. No block may
 * straddle two stacked experts. */
static bool fit_grid(const tsr_model *model, const tsr_tensor *codes, const char *ending,
                     tsr_grid *grid)
{
    const tsr_shape *shape = &codes->shape;
    if (!shape->rank || !codes->count || !grid->factors->count ||
        tsr_dtypes[grid->dtype].class != TSR_FLOAT)
        return false;
    uint64_t columns = shape->dims[shape->rank - 1];
    uint64_t rows = shape->rank > 1 ? shape->dims[shape->rank - 2] : 1;
    uint64_t matrices = codes->count / rows / columns,
             grid_rows = grid->factors->count / grid->columns;
    if (grid_rows % matrices)
        return false;
    grid->block_rows = block_size(stated_block_size(model, ending, 0), rows, grid_rows / matrices);
    grid->block_columns = block_size(stated_block_size(model, ending, 1), columns, grid->columns);
    return grid->block_rows && grid->block_columns &&
           (matrices == 1 || rows % grid->block_rows == 0);
}

static const tsr_tensor *scales_of(tsr_scope *sc, const tsr_model *model, const char *codes,
                                   const char *ending)
{
    return tsr_table_get(&model->tensors, tsr_format(sc, "%s%s", codes, ending));
}

static bool recognise(tsr_scope *sc, const tsr_model *model, const tsr_entry *entry,
                      const tsr_tensor **weight)
{
    const char *name = entry->name;
    const tsr_tensor *codes = entry->tensor;
    if (!tsr_dtype_is_fp8(codes->dtype) || tsr_is_scale(name) || model->unknown_packing)
        return true;
    const char *ending = scales_of(sc, model, name, "_scale") ? "_scale" : "_scale_inv";
    const tsr_tensor *scales = scales_of(sc, model, name, ending);
    if (!scales)
        return tsr_fail(
            sc, "no-scales", model->path,
            "tensor %s holds FP8 codes, and its scales are not there; a plain cast of the "
            "codes would give wrong weights" TSR_FIX
            "get the scales that were published with it (%s_scale, or Meta's fp8_scales_N.pt)",
            name, name);
    tsr_grid grid = grid_of(scales, 0, 0);
    if (!fit_grid(model, codes, ending, &grid))
        return tsr_fail(sc, "shape-mismatch", model->path,
                        "the scales %s%s, %s %s, do not fit their codes, %s", name, ending,
                        tsr_dtypes[grid.dtype].name, tsr_shape_text(sc, scales->shape),
                        tsr_shape_text(sc, codes->shape));
    *weight = weight_of(sc, name, codes, ending, grid);
    return true;
}

static bool decode(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    const tsr_tensor *codes = tsr_tensor_stored(t);
    return tsr_read_floats(sc, codes, codes->dtype, first, count, out) &&
           tsr_grid_apply(sc, grid_of_weight(t), t->shape, first, count, out);
}

/* ---- Rescaling ------------------------------------------------------------------------------ */

/* Pairs of grid columns that must be equal for a rescaling to be exact. */
typedef struct {
    tsr_tensors firsts, others;
} conditions;

static const tsr_tensor *with_scales_by_row(tsr_scope *sc, const tsr_entry *weight, uint64_t shares,
                                            conditions *c)
{
    const tsr_tensor *codes = tsr_tensor_stored(weight->tensor);
    tsr_grid old = grid_of_weight(weight->tensor);
    const tsr_tensor *matrix =
        tsr_tensor_reshape(sc, tsr_tensor_reinterpret(sc, old.factors, old.dtype),
                           TSR_MATRIX(old.factors->count / old.columns, old.columns));
    uint64_t rows = codes->shape.dims[0], width = codes->shape.dims[1] / shares;
    const tsr_tensor **columns = tsr_alloc(sc, shares, sizeof(void *));
    for (uint64_t share = 0; share < shares; share++) {
        uint64_t first = share * width / old.block_columns,
                 last = ((share + 1) * width - 1) / old.block_columns;
        columns[share] = tsr_tensor_slice(sc, matrix, 1, first, 1);
        for (uint64_t other = first + 1; other <= last; other++) {
            TSR_PUSH(sc, &c->firsts, columns[share]);
            TSR_PUSH(sc, &c->others, tsr_tensor_slice(sc, matrix, 1, other, 1));
        }
    }
    const tsr_tensor *scales = tsr_tensor_concat(sc, columns, shares, 1);
    if (old.block_rows > 1) {
        uint64_t *blocks = TSR_ARRAY(sc, uint64_t, rows);
        for (uint64_t row = 0; row < rows; row++)
            blocks[row] = row / old.block_rows;
        scales = tsr_tensor_gather(sc, scales, 0, blocks, rows);
    }
    scales = tsr_tensor_cast(sc, scales, TSR_F32, weight->name);
    return weight_of(sc, weight->name, codes, "_scale", grid_of(scales, 1, width));
}

/* The loaders of scales by row take E4M3 matrices and f32 scales, and no scales for activations. */
static bool can_rescale(const tsr_model *model, const tsr_entry *entry)
{
    if (tsr_is_scale(entry->name))
        return strstr(entry->name, ".weight_scale") != NULL; /* which no weight uses */
    if (!tsr_is_codes(entry))
        return true;
    const tsr_tensor *t = entry->tensor;
    return tsr_tensor_has_parts(t) && tsr_model_identify(model, entry->name).spec &&
           t->shape.rank == 2 && tsr_tensor_stored(t)->dtype == TSR_F8_E4M3 &&
           grid_of_weight(t).dtype != TSR_F64;
}

static bool rescale(tsr_scope *sc, tsr_model *model, const uint64_t *shares, bool *exact)
{
    tsr_table rescaled = {0};
    conditions c = {0};
    *exact = false;
    for (size_t i = 0; i < model->tensors.count; i++) {
        const tsr_entry *entry = &model->tensors.at[i];
        if (!can_rescale(model, entry))
            return true;
        if (tsr_is_codes(entry))
            tsr_table_add(sc, &rescaled, entry->name, with_scales_by_row(sc, entry, shares[i], &c));
        else if (!tsr_is_scale(entry->name))
            tsr_table_add(sc, &rescaled, entry->name, entry->tensor);
    }
    /* No true scale is zero, so blank files do not pass for equal ones. */
    if (!tsr_tensors_identical(sc, &c.firsts, &c.others, true, exact))
        return false;
    if (*exact && !tsr_tensors_identical(sc, &c.firsts, &c.others, false, exact))
        return false;
    if (*exact)
        model->tensors = rescaled;
    return true;
}

/* ---- Quantising ----------------------------------------------------------------------------- */

typedef struct {
    tsr_tensor tensor;
    const char *name;
} row_scales;

static uint32_t largest_magnitude(uint32_t largest, const float *values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = tsr_bits_of_magnitude(values[i]);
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
    float *values = tsr_scratch(sc, step * sizeof *values);
    bool ok = true;
    for (size_t row = 0; ok && row < count; row++) {
        uint32_t bits = 0;
        for (uint64_t at = 0; ok && at < columns; at += step) {
            size_t run = tsr_min(step, columns - at);
            ok = tsr_tensor_read(sc, matrix, (first + row) * columns + at, run, values);
            bits = ok ? largest_magnitude(bits, values, run) : 0;
        }
        float magnitude = tsr_float_of_bits(bits);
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

static const char *option(tsr_dtype codes)
{
    return codes == TSR_F8_E4M3 ? "fp8" : NULL;
}

const tsr_tensor *tsr_fp8_pack(tsr_scope *sc, const char *name, const tsr_tensor *codes,
                               const tsr_tensor *scales)
{
    return weight_of(sc, name, codes, "_scale", grid_of(scales, 1, codes->shape.dims[1]));
}

/* A matrix gets an f32 scale for each row. */
static const tsr_tensor *encode(tsr_scope *sc, const tsr_tensor *values, tsr_dtype codes,
                                const char *name)
{
    tsr_shape shape = values->shape;
    assert(shape.rank == 2);
    values = tsr_tensor_cast(sc, values, TSR_F32, name);
    row_scales *s = tsr_recipe_new(sc, sizeof *s, "row scales", read_row_scales, TSR_F32,
                                   TSR_MATRIX(shape.dims[0], 1), &values, 1);
    s->name = name;
    const tsr_tensor *inputs[] = {values, &s->tensor};
    const tsr_tensor *t = tsr_recipe_new(sc, sizeof *t, "quantize", read_codes, codes, shape,
                                         inputs, TSR_COUNT(inputs));
    return tsr_fp8_pack(sc, name, t, &s->tensor);
}

/* ---- The config ----------------------------------------------------------------------------- */

/* In this format, transformers holds Llama 4's experts as stacks, and takes those for codes unless
 * their module is listed. */
static tsr_json *unconverted_modules(tsr_scope *sc, tsr_model *model)
{
    if (!model->family || !model->family->stacks_floats)
        return tsr_unconverted_modules(sc, model);
    tsr_model_stack_experts(sc, model);
    tsr_json *modules = tsr_unconverted_modules(sc, model);
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        const tsr_module_spec *spec = tsr_model_identify(model, entry->name).spec;
        if (!spec || spec->role != TSR_STACKED_DOWN || tsr_is_codes(entry))
            continue;
        size_t length = (size_t)(strrchr(entry->name, '.') - entry->name);
        tsr_json_push(sc, modules, tsr_json_text(sc, tsr_substring(sc, entry->name, length)));
    }
    return modules;
}

static void write_config(tsr_scope *sc, tsr_model *model)
{
    tsr_json *config = tsr_json_object(sc);
    tsr_json_set_text(sc, config, "quant_method", "fbgemm_fp8");
    tsr_json_set_real(
        sc, config, "activation_scale_ub",
        tsr_json_get_real(quantization_config(model), "activation_scale_ub", ACTIVATION_BOUND));
    tsr_json_set(sc, config, "modules_to_not_convert", unconverted_modules(sc, model));
    tsr_config_set(sc, model, "quantization_config", config);
}

const tsr_encoding tsr_fp8 = {
    .name = "FP8",
    .layouts = "hf hf-bin meta safetensors torch",
    .loss = "each weight keeps 4 significant bits, with a scale for each row",
    .recognise = recognise,
    .decode = decode,
    .option = option,
    .encode = encode,
    .rescale = rescale,
    .write_config = write_config,
};
