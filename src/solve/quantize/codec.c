/* What differs between GGUF's blocks, a scheme's integers and FP8, but for choosing scales. */
#include "solve/quantize/codec.h"

#include <assert.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "model/in_memory.h"
#include "quant/blocks.h"
#include "quant/packed/grouped.h"
#include "quant/retype.h"

bool tsr_quant_type_is_fine(const tsr_quant_type *type)
{
    const tsr_dtype_info *info = &tsr_dtypes[type->dtype];
    return type->dtype == TSR_U8 ? type->scheme.bits >= CHAR_BIT : info->bytes >= info->values;
}

bool tsr_quant_type_holds_zero(const tsr_quant_type *type)
{
    const tsr_block_type *blocks = tsr_block_type_of(type->dtype);
    return !blocks || !blocks->levels;
}

/* ---- Levels --------------------------------------------------------------------------------- */

static void describe_blocks(tsr_scope *sc, tsr_codec *codec)
{
    const tsr_block_type *blocks = codec->blocks;
    codec->block = blocks->values;
    codec->group = blocks->sub_values;
    codec->lowest = -blocks->zero;
    codec->highest = blocks->codes - 1 - blocks->zero;
    if (!blocks->levels)
        return;
    float *levels = TSR_ARRAY(sc, float, (size_t)blocks->codes);
    for (int code = 0; code < blocks->codes; code++)
        levels[codec->level_count++] = tsr_block_level(blocks, code);
    codec->levels = levels;
}

static void describe_integers(tsr_codec *codec)
{
    const tsr_scheme *scheme = &codec->type->scheme;
    int codes = 1 << scheme->bits;
    codec->block = codec->group = scheme->group_size ? scheme->group_size : codec->inputs;
    codec->lowest = scheme->symmetric ? -codes / 2 : 0;
    codec->highest = codec->lowest + codes - 1;
}

static void describe_fp8(tsr_scope *sc, tsr_codec *codec)
{
    enum { LARGEST = 0x7E, SIGN = 0x80, FINITE_VALUES = 2 * LARGEST + 1 };
    uint8_t codes[FINITE_VALUES];
    for (int i = 0; i < FINITE_VALUES; i++)
        codes[i] = (uint8_t)(i < LARGEST ? SIGN | (LARGEST - i) : i - LARGEST);
    float *levels = TSR_ARRAY(sc, float, FINITE_VALUES);
    codec->casts->from_f8_e4m3(levels, codes, FINITE_VALUES);
    codec->block = codec->group = codec->inputs;
    codec->levels = levels;
    codec->level_count = FINITE_VALUES;
}

tsr_codec tsr_codec_of(tsr_scope *sc, const tsr_quant_type *type, size_t inputs)
{
    tsr_codec codec = {type, tsr_block_type_of(type->dtype), tsr_kernels_best(), .inputs = inputs};
    if (codec.blocks)
        describe_blocks(sc, &codec);
    else if (type->dtype == TSR_U8)
        describe_integers(&codec);
    else
        describe_fp8(sc, &codec);
    assert(inputs % codec.block == 0);
    return codec;
}

/* ---- Storing -------------------------------------------------------------------------------- */

enum { CODES, SCALES, ZEROS }; /* the arrays; GGUF's blocks are only the first */

typedef struct {
    tsr_dtype dtype;
    size_t columns; /* 0 if the type has no such array */
} array;

static array array_of(const tsr_codec *codec, size_t index)
{
    const tsr_quant_type *type = codec->type;
    size_t blocks = codec->inputs / codec->block;
    if (index == CODES)
        return (array){type->dtype, codec->blocks ? blocks : codec->inputs};
    if (index == SCALES)
        return (array){TSR_F32, codec->blocks ? 0 : blocks};
    return (array){TSR_U8, type->dtype == TSR_U8 && !type->scheme.symmetric ? blocks : 0};
}

/* Of a row of one array. */
static uint64_t offset_of(const tsr_codec *codec, size_t outputs, size_t index, size_t output)
{
    uint64_t offset = 0;
    for (size_t i = 0; i <= index; i++) {
        array a = array_of(codec, i);
        offset += (i < index ? outputs : output) * a.columns * tsr_dtypes[a.dtype].bytes;
    }
    return offset;
}

uint64_t tsr_codes_bytes(const tsr_codec *codec, size_t outputs)
{
    return offset_of(codec, outputs, ZEROS, outputs);
}

static void store_blocks(const tsr_codec *codec, uint8_t *row, const tsr_block_scales *scales,
                         const float *values)
{
    for (size_t i = 0; i < codec->inputs / codec->block; i++) {
        uint8_t codes[TSR_MOST_BLOCK_VALUES];
        tsr_blocks_round(codec->blocks, codes, &scales[i], values + i * codec->block, 1);
        tsr_blocks_pack(codec->blocks, row + i * codec->blocks->bytes, &scales[i], codes, 1);
    }
}

/* Returns the code of 0. */
static uint8_t store_integers(const tsr_codec *codec, uint8_t *codes,
                              const tsr_block_scales *scales, const float *values)
{
    float inverse = 1 / scales->d, most = (float)(codec->highest - codec->lowest),
          zero = roundf(-scales->m * inverse) - (float)codec->lowest;
    for (size_t i = 0; i < codec->block; i++) {
        float code = values[i] * inverse + zero + 0.5F;
        codes[i] = (uint8_t)(code > 0 ? (code < most ? code : most) : 0);
    }
    return (uint8_t)zero;
}

static void store_fp8(const tsr_codec *codec, uint8_t *codes, float scale, float *values)
{
    for (size_t i = 0; i < codec->inputs; i++)
        values[i] /= scale;
    tsr_to_f8_e4m3(codes, values, codec->inputs);
}

void tsr_codes_store(const tsr_codec *codec, uint8_t *stored, size_t outputs, size_t output,
                     const tsr_block_scales *scales, float *values)
{
    uint8_t *rows[TSR_MOST_CODE_ARRAYS];
    for (size_t i = 0; i < TSR_COUNT(rows); i++)
        rows[i] = stored + offset_of(codec, outputs, i, output);
    if (codec->blocks) {
        store_blocks(codec, rows[CODES], scales, values);
        return;
    }
    for (size_t i = 0, first = 0; first < codec->inputs; i++, first += codec->block) {
        memcpy(rows[SCALES] + i * sizeof(float), &scales[i].d, sizeof(float));
        if (codec->type->dtype != TSR_U8) {
            store_fp8(codec, rows[CODES], scales->d, values);
            continue;
        }
        uint8_t zero = store_integers(codec, rows[CODES] + first, &scales[i], values + first);
        if (!codec->type->scheme.symmetric)
            rows[ZEROS][i] = zero;
    }
}

tsr_codes tsr_codes_view(tsr_scope *sc, const tsr_codec *codec, size_t outputs,
                         const tsr_file *file, uint64_t offset)
{
    tsr_codes codes = {0};
    for (size_t i = 0; i < TSR_MOST_CODE_ARRAYS; i++) {
        array a = array_of(codec, i);
        if (a.columns)
            codes.arrays[codes.count++] =
                tsr_tensor_view(sc, a.dtype, TSR_MATRIX(outputs, a.columns), file,
                                offset + offset_of(codec, outputs, i, 0), NULL);
    }
    return codes;
}

/* ---- As tensors ----------------------------------------------------------------------------- */

const tsr_tensor *tsr_codes_weight(tsr_scope *sc, const tsr_quant_type *type,
                                   const tsr_model *model, const char *name, tsr_codes codes)
{
    const tsr_tensor *const *arrays = codes.arrays;
    if (type->dtype == TSR_U8)
        return tsr_scheme_pack(sc, &type->scheme, model, name,
                               (tsr_integers){arrays[CODES], arrays[SCALES], arrays[ZEROS]});
    if (!tsr_block_type_of(type->dtype))
        return tsr_fp8_pack(sc, name, arrays[CODES], arrays[SCALES]);
    return tsr_weight_flip(sc, tsr_model_identify(model, name),
                           tsr_blocks_decode(sc, arrays[CODES], name));
}

const tsr_tensor *tsr_weight_rounded(tsr_scope *sc, const tsr_quant_type *type,
                                     const tsr_model *model, const tsr_entry *entry)
{
    const char *name = entry->name;
    if (type->dtype == TSR_U8)
        return tsr_scheme_round(sc, &type->scheme, model, entry);
    tsr_tensor_id id = tsr_model_identify(model, name);
    return tsr_weight_flip(
        sc, id, tsr_tensor_retype(sc, tsr_weight_flip(sc, id, entry->tensor), type->dtype, name));
}

static tsr_codes codes_of(tsr_scope *sc, const tsr_quant_type *type, const tsr_model *model,
                          const tsr_entry *entry)
{
    if (type->dtype == TSR_U8) {
        const tsr_grouped *integers = tsr_grouped_of(entry->tensor);
        return (tsr_codes){{integers->codes, integers->scales, integers->zeros},
                           2 + !!integers->zeros};
    }
    const tsr_packing *packing = tsr_tensor_packing(
        tsr_weight_flip(sc, tsr_model_identify(model, entry->name), entry->tensor));
    tsr_codes codes = {0};
    for (; codes.count < packing->part_count; codes.count++)
        codes.arrays[codes.count] = packing->parts[codes.count].tensor;
    return codes;
}

const tsr_tensor *tsr_weight_rescaled(tsr_scope *sc, const tsr_quant_type *type,
                                      const tsr_model *model, const tsr_entry *entry,
                                      const tsr_tensor *factors)
{
    tsr_codes codes = codes_of(sc, type, model, entry);
    if (tsr_block_type_of(type->dtype))
        codes.arrays[CODES] = tsr_blocks_rescale(sc, codes.arrays[CODES], factors, entry->name);
    else
        codes.arrays[SCALES] = tsr_tensor_scale(sc, codes.arrays[SCALES], factors, 1, 1);
    return tsr_codes_weight(sc, type, model, entry->name, codes);
}

uint64_t tsr_weight_stored_bytes(tsr_scope *sc, const tsr_quant_type *type, const tsr_model *model,
                                 const tsr_entry *entry)
{
    const tsr_dtype_info *info = &tsr_dtypes[type->dtype];
    if (!type->dtype) /* Blocks that are given no type are decoded. */
        return tsr_tensor_has_parts(entry->tensor) ? tsr_tensor_stored_bytes(entry->tensor)
                                                   : tsr_tensor_bytes(entry->tensor);
    if (tsr_block_type_of(type->dtype) || !tsr_quant_type_has_codes(type))
        return entry->tensor->count / info->values * info->bytes;
    return tsr_tensor_stored_bytes(tsr_weight_rounded(sc, type, model, entry));
}
