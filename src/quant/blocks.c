/* GGUF's blocks as an encoding. A new type is a row here, and another in kernel/blocks.c. */
#include "quant/blocks.h"

#include <assert.h>

#include "base/checked.h"
#include "base/context.h"
#include "kernel/kernel.h"
#include "quant/encoding.h"
#include "tensor/recipe.h"

enum { PACKED_AT_ONCE = 16 << 10 }; /* values, which stay in L2 from the cast to the packing */

/* A type with no row can only be copied. */
static const tsr_block_type *const types[TSR_DTYPE_COUNT] = {
    [TSR_Q4_0] = &tsr_q4_0, [TSR_Q4_1] = &tsr_q4_1,     [TSR_Q5_0] = &tsr_q5_0,
    [TSR_Q5_1] = &tsr_q5_1, [TSR_Q8_0] = &tsr_q8_0,     [TSR_Q2_K] = &tsr_q2_k,
    [TSR_Q3_K] = &tsr_q3_k, [TSR_Q4_K] = &tsr_q4_k,     [TSR_Q5_K] = &tsr_q5_k,
    [TSR_Q6_K] = &tsr_q6_k, [TSR_IQ4_NL] = &tsr_iq4_nl, [TSR_IQ4_XS] = &tsr_iq4_xs,
};

const tsr_block_type *tsr_block_type_of(tsr_dtype dtype)
{
    return types[dtype];
}

/* ---- Decoding ------------------------------------------------------------------------------- */

tsr_unpack_fn *tsr_blocks_unpacker(tsr_dtype dtype)
{
    return types[dtype] ? types[dtype]->decode : dtype == TSR_MXFP4 ? tsr_from_mxfp4 : NULL;
}

static bool decode(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    const tsr_tensor *blocks = tsr_tensor_stored(t);
    tsr_unpack_fn *unpack = tsr_blocks_unpacker(blocks->dtype);
    size_t width = tsr_dtypes[blocks->dtype].values, bytes = tsr_element_bytes(blocks),
           skipped = first % width, block_count = tsr_ceil_div(skipped + count, width);
    uint8_t *in = tsr_scratch(sc, block_count * bytes), *block = in;
    bool ok = tsr_tensor_read(sc, blocks, first / width, block_count, in);
    for (size_t done = 0, run; ok && done < count; done += run, block += bytes, skipped = 0) {
        float *to = (float *)out + done, whole[TSR_MOST_BLOCK_VALUES];
        run = tsr_min(width - skipped, count - done);
        unpack(run == width ? to : whole, block);
        if (run < width)
            memcpy(to, whole + skipped, run * sizeof *to);
    }
    tsr_scratch_release(sc, in);
    return ok;
}

const tsr_tensor *tsr_blocks_decode(tsr_scope *sc, const tsr_tensor *t, const char *name)
{
    if (!tsr_dtype_is_blocks(t->dtype))
        return t;
    tsr_packing packing = {.encoding = tsr_blocks.name,
                           .decode = tsr_blocks_unpacker(t->dtype) ? tsr_blocks.decode : NULL,
                           .name = name,
                           .ending = "",
                           .parts = &(tsr_part){"", t, .by_row = true},
                           .part_count = 1};
    return tsr_tensor_encoded(sc, tsr_tensor_value_shape(t), &packing);
}

/* ---- Encoding ------------------------------------------------------------------------------- */

typedef struct {
    tsr_tensor tensor;
    const char *name;
    tsr_pack_fn *pack; /* Q8_0's, which needs no search; or NULL */
} packed;

/* The importances, if any, are the second input. They have a row for each matrix of a stack. */
static bool read_importance(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                            float *out)
{
    const tsr_tensor *values = t->inputs[0], *importance = t->inputs[1];
    uint64_t columns = values->shape.dims[values->shape.rank - 1],
             matrix = values->count / (importance->count / columns);
    for (uint64_t at = first, run; at < first + count; at += run) {
        run = tsr_min(columns - at % columns, first + count - at);
        if (at >= first + columns && at % matrix >= columns) /* as in the row above */
            memcpy(out + (at - first), out + (at - first - columns), run * sizeof *out);
        else if (!tsr_tensor_read(sc, importance, at / matrix * columns + at % columns, run,
                                  out + (at - first)))
            return false;
    }
    return true;
}

static bool pack_by_search(tsr_scope *sc, const tsr_block_type *type, uint8_t *out,
                           const float *values, const float *importance, size_t count)
{
    tsr_block_scales *scales = tsr_scratch(sc, count * sizeof *scales);
    uint8_t *codes = tsr_scratch(sc, count * type->values);
    bool fits = tsr_blocks_fit(type, scales, values, count,
                               (tsr_importance){importance, count * type->values, 0});
    if (fits) {
        tsr_blocks_round(type, codes, scales, values, count);
        tsr_blocks_pack(type, out, scales, codes, count);
    }
    tsr_scratch_release(sc, scales);
    return fits;
}

static bool refuse_value(tsr_scope *sc, const tsr_tensor *t)
{
    return tsr_fail(sc, "overflow", NULL,
                    "tensor %s has NaN, infinity or a value too large for %s" TSR_FIX
                    "run `tonsor doctor --deep` on the source, or keep its dtype",
                    ((const packed *)t)->name, tsr_dtypes[t->dtype].name);
}

static bool read_packed(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    const packed *p = (const packed *)t;
    const tsr_block_type *type = types[t->dtype];
    float *values = tsr_scratch(sc, PACKED_AT_ONCE * sizeof *values),
          *importance =
              t->input_count > 1 ? tsr_scratch(sc, PACKED_AT_ONCE * sizeof *values) : NULL;
    bool ok = true;
    for (size_t done = 0, run; ok && done < count; done += run) {
        run = tsr_min(PACKED_AT_ONCE / type->values, count - done);
        uint64_t at = (first + done) * type->values;
        uint8_t *to = (uint8_t *)out + done * type->bytes;
        ok = tsr_tensor_read(sc, t->inputs[0], at, run * type->values, values) &&
             (!importance || read_importance(sc, t, at, run * type->values, importance));
        if (ok && !(p->pack ? p->pack(to, values, run)
                            : pack_by_search(sc, type, to, values, importance, run)))
            ok = refuse_value(sc, t);
    }
    tsr_scratch_release(sc, values);
    return ok;
}

const tsr_tensor *tsr_blocks_encode(tsr_scope *sc, const tsr_tensor *values, tsr_dtype codes,
                                    const tsr_tensor *importance, const char *name)
{
    if (tsr_tensor_stored(values)->dtype == codes)
        return values;
    tsr_shape shape = values->shape;
    assert(shape.rank && shape.dims[shape.rank - 1] % tsr_dtypes[codes].values == 0);
    shape.dims[shape.rank - 1] /= tsr_dtypes[codes].values;
    const tsr_tensor *inputs[] = {tsr_tensor_cast(sc, values, TSR_F32, name), importance};
    packed *p = tsr_recipe_new(sc, sizeof *p, "pack", read_packed, codes, shape, inputs,
                               importance ? 2 : 1);
    p->name = name;
    if (codes == TSR_Q8_0 && !importance)
        p->pack = tsr_kernels_best()->has_avx2 ? TSR_IF_X86(tsr_to_q8_0_avx2) : tsr_to_q8_0;
    return tsr_blocks_decode(sc, &p->tensor, name);
}

static bool read_rescaled(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                          void *out)
{
    const tsr_block_type *type = types[t->dtype];
    float *factors = tsr_scratch(sc, count * sizeof *factors);
    bool ok = tsr_tensor_read(sc, t->inputs[0], first, count, out) &&
              tsr_tensor_read(sc, t->inputs[1], first, count, factors);
    for (size_t i = 0; ok && i < count; i++) {
        uint8_t *block = (uint8_t *)out + i * type->bytes, codes[TSR_MOST_BLOCK_VALUES];
        tsr_block_scales scales = {0};
        type->unpack(&scales, codes, block);
        scales.d *= factors[i];
        scales.m *= factors[i];
        ok = tsr_block_scales_narrow(&scales, 1) || refuse_value(sc, t);
        if (ok)
            tsr_blocks_pack(type, block, &scales, codes, 1);
    }
    tsr_scratch_release(sc, factors);
    return ok;
}

const tsr_tensor *tsr_blocks_rescale(tsr_scope *sc, const tsr_tensor *blocks,
                                     const tsr_tensor *factors, const char *name)
{
    assert(factors->count == blocks->count);
    const tsr_tensor *inputs[] = {blocks, factors};
    packed *p = tsr_recipe_new(sc, sizeof *p, "rescale", read_rescaled, blocks->dtype,
                               blocks->shape, inputs, TSR_COUNT(inputs));
    p->name = name;
    return &p->tensor;
}

static const char *option(tsr_dtype codes)
{
    return types[codes] ? tsr_dtypes[codes].name : NULL;
}

static const tsr_tensor *encode(tsr_scope *sc, const tsr_tensor *values, tsr_dtype codes,
                                const char *name)
{
    return tsr_blocks_encode(sc, values, codes, NULL, name);
}

const tsr_encoding tsr_blocks = {
    .name = "GGUF blocks",
    .layouts = "gguf",
    .decode = decode,
    .option = option,
    .encode = encode,
};
