/* Casting, quantising and dequantising whole models. */
#include "quant/retype.h"

#include "base/checked.h"
#include "base/context.h"
#include "model/config.h"
#include "quant/scheme.h"

/* ---- To floats ------------------------------------------------------------------------------ */

static tsr_dtype float_type(const tsr_model *model, const tsr_entry *entry, tsr_dtype wanted)
{
    bool is_kept =
        entry->tensor->dtype != wanted && tsr_model_keeps_f32(model, entry->name, wanted);
    return is_kept ? TSR_F32 : wanted;
}

/* Gives each tensor the type that is chosen for it, if any; other weights with parts get `dtype`.
 */
static bool retype_tensors(tsr_scope *sc, tsr_model *model, tsr_dtype dtype,
                           const tsr_choice *choices)
{
    for (size_t i = 0; i < model->tensors.count; i++) {
        tsr_entry *entry = &model->tensors.at[i];
        const tsr_tensor *t = entry->tensor;
        if (!tsr_codes_check(sc, model, entry))
            return false;
        if (choices && choices[i].dtype)
            t = tsr_tensor_retype(sc, t, choices[i].dtype, entry->name);
        else if (tsr_tensor_has_parts(t))
            t = tsr_tensor_dequantize(sc, t, float_type(model, entry, dtype), entry->name);
        entry->tensor = t;
    }
    tsr_model_remove_scales(sc, model);
    return true;
}

bool tsr_model_dequantize(tsr_scope *sc, tsr_model *model, tsr_dtype dtype)
{
    tsr_weights_collapse(sc, model);
    if (!tsr_model_has_codes(model))
        return true;
    if (!retype_tensors(sc, model, dtype, NULL))
        return false;
    tsr_model_forget_quantizer(model);
    return true;
}

bool tsr_model_cast(tsr_scope *sc, tsr_model *model, tsr_dtype dtype)
{
    if (!tsr_weights_require_values(sc, model, "change the dtype") ||
        !tsr_model_dequantize(sc, model, dtype))
        return false;
    /* Rounding the rotary frequencies would move distant positions by whole turns. */
    TSR_EACH(tsr_entry, entry, &model->tensors)
        if (tsr_dtype_is_wide_float(entry->tensor->dtype) &&
            !tsr_match_any(entry->name, "*.inv_freq *rope.freqs"))
            entry->tensor =
                tsr_tensor_cast(sc, entry->tensor, float_type(model, entry, dtype), entry->name);
    tsr_config_set_dtype(sc, model, dtype);
    return true;
}

/* ---- To codes ------------------------------------------------------------------------------- */

const tsr_tensor *tsr_tensor_retype(tsr_scope *sc, const tsr_tensor *t, tsr_dtype dtype,
                                    const char *name)
{
    const tsr_encoding *encoding = tsr_encoding_for(dtype);
    return encoding ? encoding->encode(sc, t, dtype, name)
                    : tsr_tensor_dequantize(sc, t, dtype, name);
}

/* transformers 5 stacks experts as it loads them, and would then take their codes for values. */
tsr_choice tsr_choose_linear(const tsr_model *model, const tsr_request *request,
                             const tsr_entry *entry)
{
    tsr_tensor_id id = tsr_model_identify(model, entry->name);
    bool is_linear = tsr_equal(id.suffix, "weight") && entry->tensor->shape.rank == 2 &&
                     tsr_is_block_linear(id) && tsr_module_rank(id.spec) == 2 &&
                     id.group != TSR_GROUP_EXPERTS && !model->family->transposed;
    return (tsr_choice){.dtype = is_linear ? request->dtype : TSR_NO_DTYPE, .may_keep = true};
}

static bool quantize(tsr_scope *sc, tsr_model *model, const tsr_request *request)
{
    const tsr_encoding *encoding = tsr_encoding_for(request->dtype);
    if (!tsr_weights_require_values(sc, model, tsr_format(sc, "quantise to %s", encoding->name)))
        return false;
    tsr_choice *choices = TSR_ARRAY(sc, tsr_choice, model->tensors.count);
    bool any = false;
    for (size_t i = 0; i < model->tensors.count; i++) {
        choices[i] = request->choose(model, request, &model->tensors.at[i]);
        any |= tsr_encoding_for(choices[i].dtype) != NULL;
    }
    if (!retype_tensors(sc, model, TSR_BF16, choices))
        return false;
    if (!any)
        return tsr_fail(sc, "cannot-express", model->path,
                        "this model has no matrix that the layout's loaders read in %s" TSR_FIX
                        "choose another --dtype",
                        encoding->name);
    tsr_model_forget_quantizer(model);
    if (encoding->write_config)
        encoding->write_config(sc, model);
    if (encoding->loss)
        tsr_warn(sc, "lossy", NULL, "quantising to %s is lossy: %s", encoding->name,
                 encoding->loss);
    return true;
}

/* ---- Keeping codes -------------------------------------------------------------------------- */

/* One config describes all the quantised weights, so either all stay or none does. */
static bool try_to_keep(tsr_scope *sc, tsr_model *model, tsr_request request, bool *kept)
{
    const tsr_encoding *encoding = tsr_model_encoding(model);
    *kept = request.choose != NULL;
    if (request.dtype && encoding)
        *kept &= tsr_encoding_for(request.dtype) == encoding;

    uint64_t *shares = TSR_ARRAY(sc, uint64_t, model->tensors.count);
    bool must_rescale = false;

    /* Codes that a cut has made have no config yet, and loaders would take them for values. */
    bool is_undescribed = request.dtype && model->family && !tsr_quantizer_settings(model);
    request.dtype = TSR_NO_DTYPE;
    for (size_t i = 0; *kept && i < model->tensors.count; i++) {
        const tsr_entry *entry = &model->tensors.at[i];
        tsr_choice choice = request.choose(model, &request, entry);
        bool wants_codes = tsr_encoding_for(choice.dtype) != NULL;
        *kept = choice.may_keep || wants_codes == tsr_is_codes(entry);
        shares[i] = tsr_max(choice.shares, is_undescribed);
        must_rescale |= shares[i] != 0;
    }
    if (!*kept || !must_rescale)
        return true;
    *kept = encoding && encoding->rescale;
    if (*kept && !encoding->rescale(sc, model, shares, kept))
        return false;
    if (*kept && encoding->write_config)
        encoding->write_config(sc, model);
    return true;
}

static uint64_t stored_bytes(const tsr_model *model)
{
    uint64_t bytes = 0;
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        bytes = tsr_add(bytes, tsr_tensor_stored_bytes(entry->tensor));
    return bytes;
}

/* The --dtype that would quantise to the encoding again, if the layout takes it. */
static const char *advice(tsr_scope *sc, const tsr_encoding *encoding, const char *layout)
{
    for (tsr_dtype dtype = TSR_NO_DTYPE; dtype < TSR_DTYPE_COUNT; dtype++)
        if (tsr_encoding_for(dtype) == encoding && tsr_is_one_of(layout, encoding->layouts))
            return tsr_format(sc, "; --dtype %s would keep them small, at a further loss",
                              encoding->option(dtype));
    return "";
}

static bool fall_back_to_floats(tsr_scope *sc, tsr_model *model, const char *layout)
{
    const tsr_encoding *encoding = tsr_model_encoding(model);
    uint64_t before = stored_bytes(model);
    if (!tsr_model_dequantize(sc, model, TSR_BF16))
        return false;
    if (encoding)
        tsr_warn(sc, "dequantized", model->path,
                 "these %s scales have no exact form in the %s output, so the weights are "
                 "dequantised to bf16 and grow from %s to %s%s",
                 encoding->name, layout, tsr_size_text(sc, before),
                 tsr_size_text(sc, stored_bytes(model)), advice(sc, encoding, layout));
    return true;
}

bool tsr_model_retype(tsr_scope *sc, tsr_model *model, const tsr_request *request)
{
    if (request->options && tsr_scheme_is_asked_for(request->options))
        return tsr_scheme_apply(sc, model, request->options);
    if (tsr_dtype_is_wide_float(request->dtype))
        return tsr_model_cast(sc, model, request->dtype);
    bool has_codes = tsr_model_has_codes(model), kept = false;
    if (has_codes && !try_to_keep(sc, model, *request, &kept))
        return false;
    if (!kept && !request->dtype)
        return !has_codes || fall_back_to_floats(sc, model, request->layout);
    if (!kept && !quantize(sc, model, request))
        return false;
    bool has_format = request->dtype == TSR_F8_E4M3 && request->options && request->options->format;
    return !has_format || tsr_fp8_as_compressed_tensors(sc, model, kept);
}
