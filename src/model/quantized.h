/* Telling whether a model's weights are quantised, and how. */
#ifndef TSR_MODEL_QUANTIZED_H
#define TSR_MODEL_QUANTIZED_H

#include "model/model.h"

/* Its quantization_config, under whichever key or in whichever file it is; or NULL. */
const tsr_json *tsr_quantizer_settings(const tsr_model *model);

/* Their quant_method, or NULL. */
const char *tsr_model_quantization(const tsr_model *model);

/* On opening: takes a quantiser's own file for the settings if the config has none, and looks in
 * them for a packing that Tonsor does not know. `own_file` may be NULL. */
void tsr_quantizer_adopt(tsr_scope *sc, tsr_model *model, const tsr_json *own_file);

/* Whether that is the method, in a packing that Tonsor knows. */
bool tsr_model_is_quantized_by(const tsr_model *model, const char *method);

/* GPTQ's second version stores zero points as they are, and its first stores them less 1. */
bool tsr_model_has_gptq_v2(const tsr_model *model);

/* Whether the same packed tensors mean the same in both, as far as their settings say. */
bool tsr_quantizers_agree(const tsr_model *a, const tsr_model *b);

/* For when the weights are no longer stored as the settings say. */
void tsr_model_forget_quantizer(tsr_model *model);

/* Whether the name is that of a scale or its zero point. An open model has none of those that
 * belong to a weight that Tonsor decodes, but it may have those for activations. */
bool tsr_is_scale(const char *name);

/* Removes those that are no part of a weight, which are for rounding activations. */
void tsr_model_remove_scales(tsr_scope *sc, tsr_model *model);

/* The type that its weights get if they are dequantised unasked: that of the rest, or bf16. */
tsr_dtype tsr_model_float_dtype(const tsr_model *model);

/* Whether the entry is a weight with parts, or one-byte floats, which mean nothing without them. */
bool tsr_is_codes(const tsr_entry *entry);
bool tsr_model_has_codes(const tsr_model *model);
bool tsr_model_has_parts(const tsr_model *model);

/* Whether it has codes, or packed integers. */
bool tsr_has_quantized_tensors(const tsr_model *model);

/* Whether weights may be packed integers: the config names a scheme or, as in older saves that keep
 * its settings in a file of their own, the tensors' names give one away. */
bool tsr_model_is_packed(const tsr_model *model);

/* Fails, naming the scheme, if the model's weights are packed in a way that Tonsor does not
 * decode, or their parts have not been collapsed. `purpose` completes "cannot ...". */
bool tsr_model_require_values(tsr_scope *sc, const tsr_model *model, const char *purpose);

void tsr_warn_of_requantising(tsr_scope *sc, const tsr_model *model);

#endif
