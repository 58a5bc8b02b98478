/* A GGUF file holds one language model, and nothing around it or after it. */
#include "layout/gguf/gguf.h"

#include "base/context.h"
#include "layout/text_only.h"
#include "model/dropped.h"
#include "model/predictors.h"

const tsr_family *tsr_gguf_causal_family(const tsr_family *family)
{
    static const char *const wrappers[] = {"qwen2_5_vl", "qwen3_vl"};
    for (size_t i = 0; i < TSR_COUNT(wrappers); i++)
        if (tsr_wrapper_named(wrappers[i])->decoder == family)
            return tsr_wrapper_named(wrappers[i])->alone;
    return family;
}

/* llama.cpp's qwen2vl norms with an epsilon of 0, whatever the file says. On text it is a qwen2. */
static bool unwrap(tsr_scope *sc, tsr_model *model)
{
    const tsr_family *family = model->family;
    if (tsr_equal(tsr_architecture_of(family)->name, "qwen2vl"))
        family = tsr_gguf_causal_family(family);
    const char *type = tsr_model_type(model);
    uint64_t deepstack = tsr_deepstack_blocks(model);
    size_t before = model->tensors.count;
    if (!tsr_model_keep_decoder(sc, model, family))
        return false;
    tsr_config_name_class(sc, model->config, tsr_gguf_causal_family(family)->architecture);
    if (deepstack)
        tsr_json_set_count(sc, model->config, TSR_DEEPSTACK_KEY, deepstack);
    if (model->tensors.count < before)
        tsr_warn(sc, "left-out", model->path,
                 "the file has only the language model of this %s, and no vision tower, so by "
                 "itself it takes only text" TSR_FIX
                 "llama.cpp keeps a tower in a file of its own, which its convert_hf_to_gguf.py "
                 "--mmproj makes",
                 type);
    return true;
}

bool tsr_gguf_keep_decoder(tsr_scope *sc, tsr_model *model)
{
    if (!tsr_architecture_of(model->family))
        return tsr_fail(sc, "cannot-express", model->path,
                        "llama.cpp has no architecture for a model that is %s" TSR_FIX
                        "keep Hugging Face's layout",
                        model->family->model_type);
    if (tsr_model_forget_predictors(sc, model))
        tsr_note(
            sc, "left-out", model->path,
            "the layers that predict further tokens are not written; no logit depends on them");
    return !tsr_model_is_wrapped(model) || unwrap(sc, model);
}
