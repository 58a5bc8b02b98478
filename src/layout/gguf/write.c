/* Planning a GGUF file: what is refused, and which keys it gets. */
#include "layout/gguf/gguf.h"

#include "base/context.h"
#include "layout/gguf/mix.h"
#include "model/dropped.h"
#include "quant/packed/to_blocks.h"

static bool accept(tsr_scope *sc, tsr_model *model, const tsr_write_options *options)
{
    const tsr_gguf *origin = tsr_gguf_origin(model);
    if (model->family && !tsr_gguf_keep_decoder(sc, model))
        return false;
    if (!model->family && !origin)
        return tsr_fail(sc, "cannot-express", model->path,
                        "Tonsor does not know how llama.cpp has a model that is %s" TSR_FIX
                        "write Hugging Face's layout, and give that to llama.cpp's "
                        "convert_hf_to_gguf.py",
                        tsr_model_type(model));
    if (!model->family && options->dtype)
        return tsr_fail(sc, "cannot-express", model->path,
                        "Tonsor does not know which tensors of a model that is %s llama.cpp needs "
                        "in f32" TSR_FIX "change the type with llama-quantize",
                        tsr_model_type(model));
    if (!options->dtype && !origin && tsr_model_dtype(model) == TSR_F64)
        return tsr_fail(sc, "cannot-express", model->path,
                        "llama.cpp does not run f64 weights" TSR_FIX "pass --dtype f32");
    if ((options->dtype || !origin) && !tsr_model_require_values(sc, model, "write it as GGUF"))
        return false;
    const tsr_mix *mix = tsr_mix_named(options->dtype);
    if ((mix || !options->dtype) &&
        !tsr_model_repack_as_blocks(sc, model, mix ? mix->dtype : TSR_NO_DTYPE))
        return false;
    if ((mix || !options->dtype) && !options->pure)
        tsr_model_repack_mxfp4(sc, model);
    if (mix && tsr_model_has_codes(model))
        tsr_warn_of_requantising(sc, model);
    if (options->dtype && !tsr_model_dequantize(sc, model, TSR_F32))
        return false;
    /* llama.cpp wants a head even where it only embeds, and will take the embedding for one. */
    if (model->family && tsr_model_embeds(model) && !tsr_model_outer(sc, model, TSR_HEAD))
        tsr_config_set(sc, model, "tie_word_embeddings", tsr_json_bool(sc, true));
    /* What was dropped before a GGUF file was written is zeros there already. */
    return (origin && !tsr_dropped_loader(model)) || tsr_model_make_whole(sc, model, "llama.cpp's");
}

/* ---- Keys ----------------------------------------------------------------------------------- */

/* Whether a key of the source's that is not set anew is still true. */
static bool still_stands(tsr_scope *sc, const tsr_model *model, const char *key, bool same_size)
{
    if (tsr_after(key, "tokenizer."))
        return tsr_gguf_tokens_stand(model);
    if (tsr_is_one_of(key, "general.size_label general.parameter_count"))
        return same_size;
    if (tsr_match_any(key, "general.* quantize.*"))
        return true;
    const char *before = tsr_gguf_get_text(sc, tsr_gguf_origin(model), "general.architecture");
    if (!model->family)
        return !before;
    return !tsr_gguf_config_owns(tsr_architecture_named(before), key);
}

static uint64_t value_count(const tsr_table *stored)
{
    uint64_t count = 0;
    TSR_EACH(const tsr_entry, entry, stored)
        count += tsr_shape_count(tsr_tensor_value_shape(entry->tensor));
    return count;
}

/* The source's keys in their order, then the new ones. */
static tsr_gguf merged_keys(tsr_scope *sc, const tsr_model *model, const tsr_gguf *fresh,
                            const tsr_table *stored)
{
    tsr_gguf keys = {0};
    const tsr_gguf *origin = tsr_gguf_origin(model);
    tsr_table before = tsr_gguf_stored(sc, model);
    bool same_size = value_count(&before) == value_count(stored);
    for (size_t i = 0; origin && i < origin->count; i++)
        if (tsr_gguf_get(fresh, origin->at[i].key) ||
            still_stands(sc, model, origin->at[i].key, same_size))
            tsr_gguf_set(sc, &keys, origin->at[i]);
    TSR_EACH(const tsr_gguf_value, value, fresh)
        tsr_gguf_set(sc, &keys, *value);
    return keys;
}

static void embed_config(tsr_scope *sc, tsr_model *model, tsr_gguf *keys)
{
    tsr_config_make_portable(sc, model);
    tsr_json_remove(model->config, "auto_map"); /* whose code does not come along */
    tsr_json_remove(model->config, "dtype"); /* which the tensors say, even after llama-quantize */
    tsr_json_remove(model->config, "torch_dtype");
    tsr_gguf_set_text(sc, keys, TSR_GGUF_CONFIG, tsr_json_dump(sc, model->config, 0));
}

static bool translate_family(tsr_scope *sc, tsr_model *model, tsr_gguf *keys, tsr_table *stored)
{
    if (!tsr_gguf_recast(sc, model))
        return false;
    if (!tsr_gguf_config_write(sc, model, keys, stored))
        return false;
    if (!tsr_gguf_pooling_write(sc, model, keys))
        return false;
    return tsr_gguf_export(sc, model, stored);
}

bool tsr_gguf_translate(tsr_scope *sc, tsr_model *model, const tsr_write_options *options,
                        tsr_gguf *keys, tsr_table *stored)
{
    *stored = model->family ? (tsr_table){0} : model->tensors;
    if (model->family ? !translate_family(sc, model, keys, stored)
                      : !tsr_gguf_plain_keys(sc, model, keys))
        return false;
    return tsr_gguf_apply_types(sc, model, options, stored, keys);
}

static bool plan_model(tsr_scope *sc, tsr_model *model, const tsr_write_options *options,
                       tsr_plan *plan)
{
    tsr_gguf fresh = {0};
    tsr_table stored;
    if (!tsr_gguf_translate(sc, model, options, &fresh, &stored))
        return false;

    tsr_gguf keys = merged_keys(sc, model, &fresh, &stored);
    if (!tsr_gguf_origin(model) && !tsr_gguf_describe(sc, model, &keys))
        return false;
    if (!tsr_gguf_tokens_write(sc, model, options, &keys))
        return false;
    if (model->family)
        embed_config(sc, model, &keys);
    return tsr_gguf_plan(sc, tsr_plan_add(sc, plan, "model.gguf"), &stored, &keys);
}

const tsr_layout tsr_gguf_layout = {
    .name = "gguf",
    .find = tsr_gguf_find,
    .read = tsr_file_model_read,
    .accept = accept,
    .choose = tsr_gguf_choose,
    .plan = plan_model,
};
