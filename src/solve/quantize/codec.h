/* The types to which a solver can round a matrix, seen alike. In each of them
 *
 *     value = scale * level + offset
 *
 * and a group of one output's inputs shares a scale and an offset. One or more groups make a block,
 * whose scales are chosen together and held as tsr_block_scales, whatever the type. */
#ifndef TSR_SOLVE_QUANTIZE_CODEC_H
#define TSR_SOLVE_QUANTIZE_CODEC_H

#include "kernel/block_types.h"
#include "kernel/kernel.h"
#include "quant/scheme.h"

/* How a tensor is to be stored. */
typedef struct {
    tsr_dtype dtype; /* floats, GGUF's blocks, FP8, or TSR_U8 for the scheme's integers; or none */
    tsr_scheme scheme;
} tsr_quant_type;

static inline bool tsr_quant_type_has_codes(const tsr_quant_type *type)
{
    return type->dtype && !tsr_dtype_is_wide_float(type->dtype);
}

/* Whether it has eight bits or more, so that how it is rounded hardly matters. */
bool tsr_quant_type_is_fine(const tsr_quant_type *type);

/* Whether its scales can be chosen so that 0 is among its values. */
bool tsr_quant_type_holds_zero(const tsr_quant_type *type);

/* A type with codes, for rows of so many inputs, which must be whole blocks. */
typedef struct {
    const tsr_quant_type *type;
    const tsr_block_type *blocks; /* or NULL */
    const tsr_kernels *casts;
    size_t inputs, block, group;
    int lowest, highest; /* the levels are these integers, */
    const float *levels; /* unless there is this rising table */
    size_t level_count;
} tsr_codec;

tsr_codec tsr_codec_of(tsr_scope *sc, const tsr_quant_type *type, size_t inputs);

/* ---- Choosing scales (fit.c). Any thread may call. ------------------------------------------ */

typedef struct {
    tsr_importance importance;
    bool by_range;   /* a scheme's scales just span the values, as in the published methods */
    bool holds_zero; /* some values are zeros, and must stay so */
} tsr_fit;

/* For `count` blocks of values, end to end. False if one is not finite, or too large. */
bool tsr_codec_fit(const tsr_codec *codec, tsr_block_scales *scales, const float *values,
                   size_t count, const tsr_fit *fit);

/* ---- Storing -------------------------------------------------------------------------------- */

/* A matrix is stored as up to three arrays, one after another, each with a row for every output. */
enum { TSR_MOST_CODE_ARRAYS = 3 };

typedef struct {
    const tsr_tensor *arrays[TSR_MOST_CODE_ARRAYS];
    size_t count;
} tsr_codes;

uint64_t tsr_codes_bytes(const tsr_codec *codec, size_t outputs);

/* Stores one of the outputs, with the codes that are nearest to its values, which are used up. */
void tsr_codes_store(const tsr_codec *codec, uint8_t *stored, size_t outputs, size_t output,
                     const tsr_block_scales *scales, float *values);

/* Of such bytes in a file. */
tsr_codes tsr_codes_view(tsr_scope *sc, const tsr_codec *codec, size_t outputs,
                         const tsr_file *file, uint64_t offset);

/* As the encoded weight of that name: a matrix, transposed if the model has it so. */
const tsr_tensor *tsr_codes_weight(tsr_scope *sc, const tsr_quant_type *type,
                                   const tsr_model *model, const char *name, tsr_codes codes);

/* The entry's values as such a weight, each rounded to the nearest code when it is read. */
const tsr_tensor *tsr_weight_rounded(tsr_scope *sc, const tsr_quant_type *type,
                                     const tsr_model *model, const tsr_entry *entry);

/* Such a weight with the same codes, and each block's values multiplied by a factor as nearly as
 * its scales allow. The factors are f32: [the outputs of all its matrices, blocks]. */
const tsr_tensor *tsr_weight_rescaled(tsr_scope *sc, const tsr_quant_type *type,
                                      const tsr_model *model, const tsr_entry *entry,
                                      const tsr_tensor *factors);

/* What the entry takes in a file, once it has the type. */
uint64_t tsr_weight_stored_bytes(tsr_scope *sc, const tsr_quant_type *type, const tsr_model *model,
                                 const tsr_entry *entry);

#endif
