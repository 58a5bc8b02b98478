/* Taking a model from GGUF on to another layout, which has neither its blocks nor its rule that
 * vectors are f32. */
#include "layout/gguf/gguf.h"

#include "base/checked.h"
#include "base/context.h"
#include "layout/text_only.h"
#include "model/dropped.h"
#include "tensor/compare.h"

/* llama.cpp wants norms, biases and routers in f32. Where the bytes show that they were only
 * widened for it, they join the rest of the model again. */
static bool narrow_again(tsr_scope *sc, tsr_model *model)
{
    tsr_dtype dtype = tsr_model_dtype(model);
    tsr_tensors wide = {0}, rounded = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        if (entry->tensor->dtype != TSR_F32 || tsr_dtypes[dtype].bytes != 2)
            continue;
        const tsr_tensor *narrow = tsr_tensor_cast(sc, entry->tensor, dtype, entry->name);
        TSR_PUSH(sc, &wide, entry->tensor);
        TSR_PUSH(sc, &rounded, tsr_tensor_cast(sc, narrow, TSR_F32, entry->name));
    }
    tsr_scope *quiet = tsr_scope_muted(sc);
    bool exact = false;
    if (wide.count && !tsr_tensors_identical(quiet, &wide, &rounded, false, &exact)) {
        const tsr_finding *error = tsr_context_error(tsr_scope_context(quiet));
        return tsr_equal(error->code, "overflow") || /* which is an answer too */
               tsr_fail(sc, error->code, error->path, "%s" TSR_FIX "%s", error->message,
                        error->fix);
    }
    TSR_EACH(tsr_entry, entry, &model->tensors)
        if (exact && entry->tensor->dtype == TSR_F32)
            entry->tensor = tsr_tensor_cast(sc, entry->tensor, dtype, entry->name);
    return true;
}

/* transformers would pass over a bias of the head, which is right only if it is all zeros. */
static bool drop_head_bias(tsr_scope *sc, tsr_model *model, const tsr_layout *layout)
{
    tsr_tensor_id id = tsr_model_role(model, TSR_HEAD, 0);
    id.suffix = "bias";
    const tsr_tensor *bias = tsr_model_get(sc, model, id);
    if (!bias || id.spec->bias)
        return true;
    const tsr_tensor *zeros = tsr_tensor_zeros(sc, bias->dtype, bias->shape);
    bool is_zero;
    if (!tsr_tensors_identical(sc, &(tsr_tensors){&bias, 1, 1}, &(tsr_tensors){&zeros, 1, 1}, false,
                               &is_zero))
        return false;
    if (!is_zero)
        return tsr_fail(sc, "cannot-express", model->path,
                        "llama.cpp adds the tensor output.bias to the logits, and a %s in the %s "
                        "layout has no such bias" TSR_FIX
                        "write GGUF again, or one file with the bias in it: --to safetensors",
                        tsr_model_type(model), layout->name);
    tsr_table_remove(sc, &model->tensors, tsr_model_name(sc, model, id));
    return true;
}

bool tsr_gguf_prepare_for_layout(tsr_scope *sc, tsr_model *model, const tsr_layout *layout,
                                 bool retyped)
{
    if (!model->family && !layout->is_plain)
        return tsr_fail(sc, "cannot-express", model->path,
                        "Tonsor does not know the names and the config that a model that is %s has "
                        "in the %s layout" TSR_FIX
                        "write GGUF again, or one file with the names unchanged: --to safetensors",
                        tsr_model_type(model), layout->name);
    if (!tsr_model_require_values(sc, model, tsr_format(sc, "write the %s layout", layout->name)))
        return false;
    if (!layout->is_plain && !drop_head_bias(sc, model, layout))
        return false;
    const tsr_family *causal = tsr_gguf_causal_family(model->family);
    if (causal != model->family) {
        tsr_json_remove(model->config, TSR_DEEPSTACK_KEY);
        if (!tsr_model_keep_decoder(sc, model, causal))
            return false;
    }
    const char *type = tsr_source_quantization(model);
    if (type && !retyped)
        tsr_warn(sc, "dequantized", model->path,
                 "%s blocks have no form in the %s output, so their values are written exactly, in "
                 "f32, and take %s" TSR_FIX "--dtype bf16 or f16 would halve that",
                 type, layout->name,
                 tsr_size_text(sc, tsr_mul(tsr_model_parameters(sc, model), sizeof(float))));
    if (retyped)
        return true;
    return type ? tsr_model_cast(sc, model, TSR_F32) : narrow_again(sc, model);
}
