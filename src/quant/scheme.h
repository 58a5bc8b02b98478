/* Quantising linear layers to integers, in the formats that vLLM and transformers load.
 *
 * Whoever has chosen a weight's codes puts tsr_scheme_pack's result in the model. A save whose
 * options name the same scheme keeps such weights, rounds the others, and writes the config. */
#ifndef TSR_QUANT_SCHEME_H
#define TSR_QUANT_SCHEME_H

#include "model/model.h"

enum { TSR_USUAL_GROUP_SIZE = 128, TSR_LEAST_USUAL_GROUP_SIZE = 32 };

typedef enum { TSR_COMPRESSED_TENSORS, TSR_GPTQ, TSR_AWQ } tsr_scheme_format;

/* A value is scale * (code - zero), with one scale and zero for each group of a row's inputs. */
typedef struct {
    tsr_scheme_format format;
    unsigned bits;
    uint64_t group_size;   /* divides the inputs of every weight that is taken; 0: whole rows */
    bool symmetric;        /* every zero is 2^(bits - 1); a scale may then be negative */
    unsigned least_zero;   /* otherwise they lie from this to 2^bits - 1 */
    tsr_dtype scale_dtype; /* to which scales are rounded before codes are chosen */
    bool outer;            /* it also takes the head, unless that is tied */
} tsr_scheme;

/* Whether the text is w2a16, w3a16, w4a16 or w8a16, in any case, perhaps followed by _asym. */
bool tsr_is_scheme(const char *type);

/* Whether the options have such a dtype or, with none, one of the three formats. */
bool tsr_scheme_is_asked_for(const tsr_write_options *options);

/* Checks what can be checked without a model of the options' dtype, format and group size. */
bool tsr_scheme_options_check(tsr_scope *sc, const tsr_write_options *options);

/* The scheme that the options' dtype, format, group_size and pure ask for, fitted to the model.
 * Fails if a loader could not take the result. Notes a group size that is not the usual one. */
bool tsr_scheme_choose(tsr_scope *sc, const tsr_model *model, const tsr_write_options *options,
                       tsr_scheme *scheme);

/* Whether the scheme quantises this tensor of the model's. */
bool tsr_scheme_takes(const tsr_scheme *scheme, const tsr_model *model, const tsr_entry *entry);

/* A weight's numbers, with a row for each output even where the family stores it transposed. */
typedef struct {
    const tsr_tensor *codes;  /* u8 [out, in] */
    const tsr_tensor *scales; /* [out, groups], in any wide float type; cast to the scheme's */
    const tsr_tensor *zeros;  /* u8 [out, groups]; NULL if the scheme is symmetric */
} tsr_integers;

/* The model's weight of that name as an encoded tensor, transposed if the family stores it so.
 * Nothing is read. Its values are read straight from the integers. */
const tsr_tensor *tsr_scheme_pack(tsr_scope *sc, const tsr_scheme *scheme, const tsr_model *model,
                                  const char *name, tsr_integers integers);

/* The same from its values, rounded to the nearest code. NaN and infinity fail the read. */
const tsr_tensor *tsr_scheme_round(tsr_scope *sc, const tsr_scheme *scheme, const tsr_model *model,
                                   const tsr_entry *entry);

/* Tells loaders, in the config, how the model's weights are packed. A save with no dtype then
 * copies them as they are. Only in compressed-tensors may they differ in bits and group size. */
void tsr_scheme_write_config(tsr_scope *sc, tsr_model *model, const tsr_scheme *scheme);

/* Describes FP8 weights as compressed-tensors. Those that were `kept` from the source may have to
 * stay as their own config has them, and it fails if that is another format's. */
bool tsr_fp8_as_compressed_tensors(tsr_scope *sc, tsr_model *model, bool kept);

/* All of that for a save (repack.c). What the options leave open is taken from the weights that are
 * integers already, so that those are repacked without loss. */
bool tsr_scheme_apply(tsr_scope *sc, tsr_model *model, const tsr_write_options *options);

#endif
