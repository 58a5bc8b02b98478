/* Recipes between values and GGUF's quantised blocks. */
#include "tensor/recipe.h"

#include <assert.h>

#include "base/checked.h"
#include "base/context.h"
#include "kernel/kernel.h"

enum {
    MOST_BLOCK_VALUES = 256,
    PACKED_AT_ONCE = 1024, /* blocks, whose values stay in L2 between the cast and the packing */
};

static tsr_unpack_fn *const unpackers[TSR_DTYPE_COUNT] = {
    [TSR_Q4_0] = tsr_from_q4_0, [TSR_Q4_1] = tsr_from_q4_1, [TSR_Q5_0] = tsr_from_q5_0,
    [TSR_Q5_1] = tsr_from_q5_1, [TSR_Q8_0] = tsr_from_q8_0, [TSR_Q2_K] = tsr_from_q2_k,
    [TSR_Q3_K] = tsr_from_q3_k, [TSR_Q4_K] = tsr_from_q4_k, [TSR_Q5_K] = tsr_from_q5_k,
    [TSR_Q6_K] = tsr_from_q6_k,
};

typedef struct {
    tsr_tensor tensor;
    const char *name;
    tsr_pack_fn *pack;
} recoding;

/* ---- Decoding ------------------------------------------------------------------------------- */

tsr_unpack_fn *tsr_unpacker(tsr_dtype dtype)
{
    return unpackers[dtype];
}

bool tsr_tensor_is_opaque(const tsr_tensor *t)
{
    return tsr_tensor_stored(t) != t && !unpackers[t->inputs[0]->dtype];
}

bool tsr_tensor_require_values(tsr_scope *sc, const tsr_tensor *t, const char *purpose)
{
    const tsr_tensor *blocks = tsr_tensor_stored(t);
    return !tsr_tensor_is_opaque(t) ||
           tsr_fail(sc, "quantized", blocks->file ? blocks->file->path : NULL,
                    "cannot %s: tensor %s is %s, which Tonsor can list, compare and copy, but not "
                    "decode" TSR_FIX "start from a file in 16 bits, Q8_0 or one of the K types",
                    purpose, ((const recoding *)t)->name, tsr_dtypes[blocks->dtype].name);
}

static bool read_decoded(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                         void *out)
{
    if (!tsr_tensor_require_values(sc, t, "read its values"))
        return false;
    const tsr_tensor *blocks = t->inputs[0];
    size_t width = tsr_dtypes[blocks->dtype].values, bytes = tsr_element_bytes(blocks),
           skipped = first % width, block_count = tsr_ceil_div(skipped + count, width);
    uint8_t *in = tsr_scratch(sc, block_count * bytes), *block = in;
    bool ok = tsr_tensor_read(sc, blocks, first / width, block_count, in);
    for (size_t done = 0, run; ok && done < count; done += run, block += bytes, skipped = 0) {
        float *to = (float *)out + done, whole[MOST_BLOCK_VALUES];
        run = tsr_min(width - skipped, count - done);
        unpackers[blocks->dtype](run == width ? to : whole, block);
        if (run < width)
            memcpy(to, whole + skipped, run * sizeof *to);
    }
    tsr_scratch_release(sc, in);
    return ok;
}

const tsr_tensor *tsr_tensor_decode(tsr_scope *sc, const tsr_tensor *t, const char *name)
{
    if (!tsr_dtype_is_blocks(t->dtype))
        return t;
    recoding *r = tsr_recipe_new(sc, sizeof *r, "decode", read_decoded, TSR_F32,
                                 tsr_tensor_value_shape(t), &t, 1);
    r->name = name;
    return &r->tensor;
}

const tsr_tensor *tsr_tensor_stored(const tsr_tensor *t)
{
    return t->read == read_decoded ? t->inputs[0] : t;
}

const tsr_tensor *tsr_decode_like(tsr_scope *sc, const tsr_tensor *blocks,
                                  const tsr_tensor *decoded)
{
    assert(decoded->read == read_decoded);
    return tsr_tensor_decode(sc, blocks, ((const recoding *)decoded)->name);
}

/* ---- Encoding ------------------------------------------------------------------------------- */

static bool read_q8_0(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    const recoding *r = (const recoding *)t;
    float *values = tsr_scratch(sc, PACKED_AT_ONCE * TSR_Q8_0_VALUES * sizeof *values);
    bool ok = true;
    for (size_t done = 0, run; ok && done < count; done += run) {
        run = tsr_min(PACKED_AT_ONCE, count - done);
        ok = tsr_tensor_read(sc, t->inputs[0], (first + done) * TSR_Q8_0_VALUES,
                             run * TSR_Q8_0_VALUES, values) &&
             (r->pack((uint8_t *)out + done * TSR_Q8_0_BYTES, values, run) ||
              tsr_fail(sc, "overflow", NULL,
                       "tensor %s has NaN, infinity or a value too large for q8_0" TSR_FIX
                       "run `tonsor doctor --deep` on the source, or keep its dtype",
                       r->name));
    }
    tsr_scratch_release(sc, values);
    return ok;
}

const tsr_tensor *tsr_tensor_q8_0(tsr_scope *sc, const tsr_tensor *t, const char *name)
{
    if (tsr_tensor_stored(t)->dtype == TSR_Q8_0)
        return tsr_tensor_stored(t);
    tsr_shape shape = t->shape;
    assert(shape.rank && shape.dims[shape.rank - 1] % TSR_Q8_0_VALUES == 0);
    shape.dims[shape.rank - 1] /= TSR_Q8_0_VALUES;
    t = tsr_tensor_cast(sc, t, TSR_F32, name);
    recoding *r = tsr_recipe_new(sc, sizeof *r, "q8_0", read_q8_0, TSR_Q8_0, shape, &t, 1);
    r->name = name;
    r->pack = tsr_kernels_best()->to_q8_0;
    return &r->tensor;
}
