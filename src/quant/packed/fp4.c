/* E2M1, the 4-bit float, and two formats that hold nothing else. Bytes have the first code low.
 *
 * NVIDIA ModelOpt's NVFP4:  weight          u8 [out, in / 2]
 *                           weight_scale    f8_e4m3 [out, in / 16]
 *                           weight_scale_2  f32, one for all
 * gpt-oss's MXFP4, for an   X_blocks        u8 [experts, out, in / 32, 16]
 * X of [experts, in, out]:  X_scales        u8 [experts, out, in / 32], powers of two */
#include "quant/packed/formats.h"

#include "base/checked.h"
#include "kernel/codes.h"
#include "model/in_memory.h"
#include "tensor/recipe.h"

enum { NVFP4_GROUP = 16, MXFP4_GROUP = 32, WORD_CODES = 8 };

static const float e2m1[] = {0.0F,  0.5F,  1,  1.5F,  2,  3,  4,  6,
                             -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

const tsr_tensor *tsr_fp4_decode(const tsr_parts *p, const tsr_tensor *words,
                                 const tsr_tensor *scales, uint64_t group_size)
{
    tsr_shape shape =
        TSR_MATRIX(words->shape.dims[0], 2 * words->shape.dims[1] * tsr_element_bytes(words));
    return tsr_parts_decode(
        p, (tsr_grouped){.codes = tsr_bits_unpack(p->sc, words, (tsr_bit_layout){.bits = 4}, shape),
                         .bits = 4,
                         .group_size = group_size,
                         .scales = scales,
                         .table =
                             tsr_tensor_memory(p->sc, TSR_F32, TSR_VECTOR(TSR_COUNT(e2m1)), e2m1)});
}

/* ---- ModelOpt ------------------------------------------------------------------------------- */

static bool recognise_modelopt(tsr_scope *sc, const tsr_model *model, const tsr_entry *entry,
                               const tsr_tensor **weight)
{
    const tsr_tensor *bytes = entry->tensor;
    tsr_parts p;
    if (bytes->dtype != TSR_U8 || !tsr_parts_start(&p, sc, model, &tsr_modelopt, entry, "weight") ||
        !tsr_model_is_quantized_by(model, "modelopt"))
        return true;
    const tsr_tensor *scales = tsr_parts_require(&p, "weight_scale"),
                     *global = scales ? tsr_parts_require(&p, "weight_scale_2") : NULL;
    if (!global)
        return false;
    bool fit = tsr_part_has_rank(bytes, 2) && global->count == 1 &&
               tsr_dtype_is_wide_float(global->dtype) &&
               tsr_part_is(scales, "f8_e4m3",
                           TSR_MATRIX(bytes->shape.dims[0],
                                      tsr_ceil_div(2 * bytes->shape.dims[1], NVFP4_GROUP)));
    if (!tsr_parts_check(&p, fit, "NVFP4 has a matrix with a scale for 16 codes, and a global one"))
        return false;
    scales = tsr_tensor_scale(sc, scales, tsr_tensor_reshape(sc, global, TSR_MATRIX(1, 1)),
                              scales->shape.dims[0], scales->shape.dims[1]);
    *weight = tsr_parts_weight(&p, tsr_fp4_decode(&p, bytes, scales, NVFP4_GROUP));
    return true;
}

const tsr_encoding tsr_modelopt = {.name = "NVFP4", .recognise = recognise_modelopt};

/* ---- gpt-oss -------------------------------------------------------------------------------- */

/* One expert's [in, out], from its words [in / 8, out] and its scales [in / 32, out]. It is those
 * that are transposed, being an eighth of the values' bytes. */
typedef struct {
    tsr_tensor tensor;
    const tsr_decoders *decode;
} expert_decoding;

static bool read_expert(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    uint64_t columns = t->shape.dims[1];
    uint32_t *words = tsr_scratch(sc, tsr_min(count, columns) * sizeof *words);
    float *scales = tsr_scratch(sc, tsr_min(count, columns) * sizeof *scales);
    bool ok = true;
    for (size_t done = 0, run, above = 0; ok && done < count; done += run, above = run) {
        uint64_t row = (first + done) / columns, column = (first + done) % columns;
        run = tsr_min(count - done, columns - column);
        bool follows = above == columns; /* a whole row, whose words and scales are at hand */
        if (!follows || row % WORD_CODES == 0)
            ok = tsr_tensor_read(sc, t->inputs[0], row / WORD_CODES * columns + column, run, words);
        if (ok && (!follows || row % MXFP4_GROUP == 0))
            ok = tsr_read_floats(sc, t->inputs[1], TSR_F8_E8M0,
                                 row / MXFP4_GROUP * columns + column, run, scales);
        if (ok)
            ((const expert_decoding *)t)
                ->decode->field((float *)out + done, words, row % WORD_CODES * 4, run, scales,
                                e2m1);
    }
    tsr_scratch_release(sc, words);
    return ok;
}

static const tsr_tensor *expert_values(tsr_scope *sc, const tsr_tensor *blocks,
                                       const tsr_tensor *scales, uint64_t expert)
{
    uint64_t outputs = scales->shape.dims[1], inputs = scales->shape.dims[2] * MXFP4_GROUP;
    const tsr_tensor *words = tsr_bits_as_words(sc, tsr_tensor_slice(sc, blocks, 0, expert, 1),
                                                TSR_MATRIX(outputs, inputs / WORD_CODES));
    const tsr_tensor *turned[] = {tsr_tensor_transpose(sc, words),
                                  tsr_tensor_transpose(sc, tsr_stack_matrix(sc, scales, expert))};
    expert_decoding *e = tsr_recipe_new(sc, sizeof *e, "mxfp4", read_expert, TSR_F32,
                                        TSR_MATRIX(inputs, outputs), turned, TSR_COUNT(turned));
    e->decode = tsr_decoders_best();
    return &e->tensor;
}

static bool recognise_mxfp4(tsr_scope *sc, const tsr_model *model, const tsr_entry *entry,
                            const tsr_tensor **weight)
{
    if (!tsr_ends_with(entry->name, "_blocks") || !tsr_model_is_quantized_by(model, "mxfp4"))
        return true;
    const tsr_tensor *blocks = entry->tensor;
    tsr_parts p =
        tsr_parts_new(sc, model, &tsr_mxfp4,
                      tsr_substring(sc, entry->name, strlen(entry->name) - strlen("_blocks")));
    p.ending = "";
    tsr_parts_add(&p, "_blocks", blocks);
    const tsr_tensor *scales = tsr_parts_require(&p, "_scales");
    if (!scales)
        return false;
    const uint64_t *dims = scales->shape.dims;
    bool fit =
        tsr_part_has_rank(scales, 3) && scales->dtype == TSR_U8 && dims[0] <= TSR_MAX_EXPERTS &&
        tsr_part_is(blocks, "u8", (tsr_shape){4, {dims[0], dims[1], dims[2], MXFP4_GROUP / 2}});
    if (!tsr_parts_check(
            &p, fit,
            "each expert's rows should have blocks of 16 bytes, and a byte of scale for each"))
        return false;
    tsr_tensors experts = {0};
    for (uint64_t expert = 0; expert < dims[0]; expert++)
        TSR_PUSH(sc, &experts, expert_values(sc, blocks, scales, expert));
    *weight = tsr_parts_weight(
        &p,
        tsr_stack_join(sc, &experts, (tsr_shape){3, {dims[0], dims[2] * MXFP4_GROUP, dims[1]}}));
    return true;
}

const tsr_encoding tsr_mxfp4 = {.name = "MXFP4", .recognise = recognise_mxfp4};
