/* Recognising quantised weights, by the config and by the tensors' names and dtypes. */
#include "model/quantized.h"

#include "base/context.h"

/* ---- Settings ------------------------------------------------------------------------------- */

const tsr_json *tsr_quantizer_settings(const tsr_model *model)
{
    const tsr_json *const places[] = {
        tsr_json_get(model->config, "quantization"), /* MLX's, which it repeats in the next */
        tsr_json_get(model->config, "quantization_config"),
        tsr_json_get(tsr_json_get(model->config, "text_config"), "quantization_config"),
        tsr_json_get(model->config, "compression_config")};
    if (!tsr_json_has(places[0], "bits") && places[1])
        return places[1];
    for (size_t i = 0; i < TSR_COUNT(places); i++)
        if (places[i])
            return places[i];
    return model->quantizer;
}

const char *tsr_model_quantization(const tsr_model *model)
{
    const tsr_json *settings = tsr_quantizer_settings(model);
    const char *method = tsr_json_get_text(settings, "quant_method");
    if (method || !settings)
        return method;
    if (tsr_json_has(settings, "load_in_8bit"))
        return "bitsandbytes";
    if (tsr_json_has(settings, "sparsity_config") || tsr_json_has(settings, "config_groups"))
        return tsr_json_has(settings, "quant_algo") ? "modelopt" : "compressed-tensors";
    if (tsr_json_has(settings, "quant_algo"))
        return "modelopt";
    if (tsr_json_has(settings, "desc_act"))
        return "gptq";
    return tsr_json_has(settings, "bits") && tsr_json_has(settings, "group_size")
               ? "mlx"
               : "an unnamed scheme";
}

/* AutoGPTQ's, AutoAWQ's or ModelOpt's file, in the keys that a config would have. */
static const tsr_json *as_in_config(tsr_scope *sc, const tsr_json *file)
{
    if (tsr_json_has(tsr_json_get(file, "quantization"), "quant_algo"))
        return tsr_json_get(file, "quantization");
    tsr_json *settings = tsr_json_copy(sc, file);
    bool is_awq = tsr_json_has(file, "w_bit");
    if (is_awq) {
        tsr_json_set(sc, settings, "bits", tsr_json_get(file, "w_bit"));
        tsr_json_set(sc, settings, "group_size", tsr_json_get(file, "q_group_size"));
    }
    if (!tsr_json_get(file, "quant_method") && tsr_json_has(settings, "bits"))
        tsr_json_set_text(sc, settings, "quant_method", is_awq ? "awq" : "gptq");
    return settings;
}

/* The values that Tonsor knows of each setting that changes what the tensors mean. */
static const struct {
    const char *methods, *keys, *values;
} known[] = {
    {"gptq", "checkpoint_format format", "gptq gptq_v2"},
    {"gptq", "pack_dtype", "int32"},
    {"gptq", "is_marlin_format", "false"},
    {"gptq awq", "rotation adapter", ""},
    {"awq", "version format checkpoint_format", "gemm"},
    {"compressed-tensors", "format",
     "dense pack-quantized int-quantized float-quantized naive-quantized mixed-precision "
     "nvfp4-pack-quantized mxfp4-pack-quantized mxfp8-quantized sparse-bitmask sparse-24-bitmask"},
    {"compressed-tensors", "transform_config", "{}"},
    {"modelopt", "quant_algo", "fp8 fp8_per_channel_per_token nvfp4 w4a16_nvfp4 mixed_precision"},
    {"mlx", "mode", "affine mxfp4 mxfp8 nvfp4"},
};

static const char *unknown_value(tsr_scope *sc, const char *method, tsr_json_member setting)
{
    for (size_t i = 0; setting.value && i < TSR_COUNT(known); i++) {
        if (!tsr_is_one_of(method, known[i].methods) || !tsr_is_one_of(setting.key, known[i].keys))
            continue;
        const char *text = tsr_json_as_text(setting.value);
        const char *value = tsr_lowercase(sc, text ? text : tsr_json_dump(sc, setting.value, 0));
        if (tsr_is_one_of(value, known[i].values))
            return NULL;
        return text ? tsr_format(sc, "its %s %s", setting.key, text)
               : tsr_equal(setting.key, "transform_config")
                   ? "a transform_config, which rotates them"
                   : tsr_format(sc, "%s set", setting.key);
    }
    return NULL;
}

/* Groups of modules may have settings of their own. */
static const char *unknown_setting(tsr_scope *sc, const char *method, const tsr_json *settings)
{
    TSR_EACH_MEMBER(setting, settings) {
        const char *found = unknown_value(sc, method, setting);
        if (!found && !tsr_equal(setting.key, "meta"))
            found = unknown_setting(sc, method, setting.value);
        if (found)
            return found;
    }
    return NULL;
}

void tsr_quantizer_adopt(tsr_scope *sc, tsr_model *model, const tsr_json *own_file)
{
    model->quantizer = own_file ? as_in_config(sc, own_file) : NULL;
    const char *method = tsr_model_quantization(model);
    model->unknown_packing =
        method ? unknown_setting(sc, method, tsr_quantizer_settings(model)) : NULL;
}

bool tsr_model_is_quantized_by(const tsr_model *model, const char *method)
{
    return !model->unknown_packing && tsr_equal(tsr_model_quantization(model), method);
}

bool tsr_model_has_gptq_v2(const tsr_model *model)
{
    const tsr_json *settings = tsr_quantizer_settings(model);
    const char *format = tsr_json_get_text(settings, "checkpoint_format");
    return tsr_equal(format ? format : tsr_json_get_text(settings, "format"), "gptq_v2");
}

/* Any other difference shows in the tensors' names or shapes. */
bool tsr_quantizers_agree(const tsr_model *a, const tsr_model *b)
{
    return !tsr_quantizer_settings(a) || !tsr_quantizer_settings(b) ||
           (tsr_model_has_gptq_v2(a) == tsr_model_has_gptq_v2(b) &&
            tsr_equal(a->unknown_packing, b->unknown_packing));
}

void tsr_model_forget_quantizer(tsr_model *model)
{
    tsr_json_remove(model->config, "quantization");
    tsr_json_remove(model->config, "quantization_config");
    tsr_json_remove(model->config, "compression_config");
    tsr_json_remove(tsr_json_get(model->config, "text_config"), "quantization_config");
    model->quantizer = NULL;
    model->unknown_packing = NULL;
    model->requantized = true;
}

/* ---- Tensors -------------------------------------------------------------------------------- */

bool tsr_is_scale(const char *name)
{
    if (strstr(name, "_zero_point"))
        return tsr_match_any(
            name, "*.input_zero_point *.output_zero_point *.k_zero_point *.v_zero_point");
    return strstr(name, "_scale") &&
           tsr_match_any(
               name, "*weight_scale *weight_scale_inv *_proj_scale *_proj_scale_inv *.input_scale "
                     "*.input_scale_ub *.input_global_scale *.output_scale *.activation_scale "
                     "*.k_scale *.v_scale *.kv_scale");
}

void tsr_model_remove_scales(tsr_scope *sc, tsr_model *model)
{
    tsr_table_remove_if(sc, &model->tensors, tsr_is_scale);
}

tsr_dtype tsr_model_float_dtype(const tsr_model *model)
{
    tsr_dtype dtype = tsr_model_dtype(model);
    return dtype ? dtype : TSR_BF16;
}

bool tsr_is_codes(const tsr_entry *entry)
{
    return tsr_tensor_has_parts(entry->tensor) ||
           (tsr_dtype_is_fp8(entry->tensor->dtype) && !tsr_is_scale(entry->name));
}

bool tsr_model_has_codes(const tsr_model *model)
{
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (tsr_is_codes(entry))
            return true;
    return false;
}

bool tsr_model_has_parts(const tsr_model *model)
{
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (tsr_tensor_has_parts(entry->tensor))
            return true;
    return false;
}

/* A tensor of a packed weight that no encoded tensor has for a part. */
static const tsr_entry *first_packed(const tsr_model *model)
{
    bool configured = tsr_model_quantization(model) != NULL;
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        if (tsr_match_any(entry->name,
                          "*.qweight *.weight_packed *.W_q *.absmax *.SCB *.weight_scale_2"))
            return entry;
        bool is_float = tsr_dtypes[entry->tensor->dtype].class == TSR_FLOAT;
        if (configured &&
            tsr_match_any(entry->name, is_float ? "*.pre_quant_scale *.global_scale *.act.scales"
                                                : "*.weight *.codes *_blocks *.B *.bitmask *g_idx"))
            return entry;
    }
    return NULL;
}

bool tsr_has_quantized_tensors(const tsr_model *model)
{
    return tsr_model_has_codes(model) || first_packed(model);
}

bool tsr_model_is_packed(const tsr_model *model)
{
    return tsr_model_quantization(model) || first_packed(model);
}

bool tsr_model_require_values(tsr_scope *sc, const tsr_model *model, const char *purpose)
{
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (!tsr_tensor_require_values(sc, entry->tensor, purpose))
            return false;
    const tsr_entry *packed = first_packed(model);
    const char *scheme = tsr_model_quantization(model);
    if (model->unknown_packing && (packed || tsr_model_has_codes(model)))
        return tsr_fail(sc, "quantized", model->path,
                        "cannot %s: the weights are quantised with %s and %s, which Tonsor can "
                        "list, compare and copy, but not decode" TSR_FIX
                        "start from the unquantised model, or from another packing of it",
                        purpose, scheme, model->unknown_packing);
    if (packed && !scheme)
        return tsr_fail(
            sc, "quantized", model->path,
            "cannot %s: the weights are quantised with GPTQ, AWQ or the like (see tensor "
            "%s), and nothing says how" TSR_FIX
            "put its config.json, with a quantization_config, or its "
            "quantize_config.json beside the weights",
            purpose, packed->name);
    return !packed ||
           tsr_fail(sc, "quantized", model->path,
                    "cannot %s: the weights are quantised with %s (see tensor %s), in a form that "
                    "Tonsor can list, compare and copy, but not decode" TSR_FIX
                    "start from the unquantised model",
                    purpose, scheme, packed->name);
}

void tsr_warn_of_requantising(tsr_scope *sc, const tsr_model *model)
{
    tsr_warn(sc, "lossy", model->path,
             "these weights are quantised already, and quantising them again adds a second "
             "error to the first" TSR_FIX "start from the model in 16 bits, if you can");
}
