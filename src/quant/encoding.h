/* Encodings: the ways of storing a weight in few bits. A new one is a file and a row in encoding.c.
 *
 * In its files a quantised weight may be several tensors, such as X.weight and X.weight_scale.
 * Opening collapses them into one encoded tensor (tensor/encoded.h), which has the weight's real
 * name, shape and values. Saving expands it again, so untouched parts are copied byte for byte. */
#ifndef TSR_QUANT_ENCODING_H
#define TSR_QUANT_ENCODING_H

#include "model/quantized.h"

/* Any of the functions may be NULL. */
typedef struct {
    const char *name;    /* as messages have it */
    const char *layouts; /* those that --dtype can write in it, by name */
    const char *loss;    /* for a warning on quantising to it, or NULL */

    /* If the entry holds this encoding's codes, sets *weight to them and their other parts as one
     * encoded tensor. Fails if those are missing or do not fit. The parts must be the model's own
     * tensors, the entry's first. */
    bool (*recognise)(tsr_scope *sc, const tsr_model *model, const tsr_entry *entry,
                      const tsr_tensor **weight);

    /* Reads the values of such a tensor. */
    tsr_read_fn *decode;

    /* How --dtype spells that type of codes, or NULL if `encode` does not make it. */
    const char *(*option)(tsr_dtype codes);

    /* The values as an encoded tensor. One that the codes cannot hold fails the read. */
    const tsr_tensor *(*encode)(tsr_scope *sc, const tsr_tensor *values, tsr_dtype codes,
                                const char *name);

    /* Gives each row of the model's i-th tensor, if it is encoded, a scale for each of shares[i]
     * equal ranges of columns. If that would change a value, changes nothing and clears *exact. */
    bool (*rescale)(tsr_scope *sc, tsr_model *model, const uint64_t *shares, bool *exact);

    /* Tells loaders, in the config, what `encode` or `rescale` has made. */
    void (*write_config)(tsr_scope *sc, tsr_model *model);
} tsr_encoding;

extern const tsr_encoding tsr_fp8, tsr_blocks;

/* Those in packed/, which only quant/scheme.h writes. */
extern const tsr_encoding tsr_gptq, tsr_awq, tsr_compressed_tensors, tsr_bitsandbytes, tsr_mlx,
    tsr_modelopt, tsr_mxfp4;

/* A weight from its E4M3 codes [out, in] and a scale for each row, f32 [out, 1]. */
const tsr_tensor *tsr_fp8_pack(tsr_scope *sc, const char *name, const tsr_tensor *codes,
                               const tsr_tensor *scales);

/* ---- The table ------------------------------------------------------------------------------ */

/* Ends with NULL. */
extern const tsr_encoding *const tsr_encodings[];

/* The encoding that makes codes of that type, or NULL. */
const tsr_encoding *tsr_encoding_for(tsr_dtype codes);

/* The first in the table of those that the model's weights with parts have, or NULL. */
const tsr_encoding *tsr_model_encoding(const tsr_model *model);

/* What --dtype can quantise to. */
tsr_strings tsr_encoding_options(tsr_scope *sc);

/* ---- Between stored tensors and weights (weights.c) ----------------------------------------- */

/* Fails if the entry holds codes whose other parts are missing or do not fit. */
bool tsr_codes_check(tsr_scope *sc, const tsr_model *model, const tsr_entry *entry);

/* The same for every weight that the model's family knows, and then for their shapes. Other models
 * spell their scales in too many ways, so their codes are refused only when values are needed. */
bool tsr_weights_check(tsr_scope *sc, const tsr_model *model);

/* tsr_model_require_values, but saying what is wrong with any codes that could not be collapsed. */
bool tsr_weights_require_values(tsr_scope *sc, const tsr_model *model, const char *purpose);

/* Replaces the parts of each weight by one encoded tensor. Codes that would fail the check stay as
 * they are. */
void tsr_weights_collapse(tsr_scope *sc, tsr_model *model);
void tsr_weights_collapse_by(tsr_scope *sc, tsr_model *model, const tsr_encoding *const *encodings);

/* For a look at the weights of a model that must keep its tensors as they are stored. */
const tsr_model *tsr_weights_collapsed(tsr_scope *sc, const tsr_model *model);

/* The reverse: the model's tensors with every part under its own name, where the source had it. */
tsr_table tsr_weights_expand(tsr_scope *sc, const tsr_model *model);

/* For a config: the linear modules that are not quantised, with a tied head among them. */
tsr_json *tsr_unconverted_modules(tsr_scope *sc, const tsr_model *model);

/* Adds to such a list the names that loaders have for that weight's module. */
void tsr_list_module(tsr_scope *sc, const tsr_model *model, tsr_json *modules, const char *weight);

/* The name of a part of the weight of that name. */
const char *tsr_part_name(tsr_scope *sc, const char *weight, const tsr_packing *packing,
                          size_t part);

#endif
