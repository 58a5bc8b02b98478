/* Taking a decoder out of its wrapper: its tensors, its config and its files. */
#include "layout/text_only.h"

#include "base/context.h"
#include "layout/side_files/side_files.h"
#include "model/config.h"
#include "model/predictors.h"
#include "model/quantized.h"

/* ---- Names ---------------------------------------------------------------------------------- */

#define TOWERS "*vision* *visual* *audio* *multi_modal_projector* *mm_projector* *image_newline*"

/* Of a tensor, a module or a pattern of modules, as it is stored or as transformers holds it. NULL
 * for a tower's. A pattern for any name stays as it is. */
static const char *name_alone(tsr_scope *sc, const char *name)
{
    static const struct {
        const char *wrapped, *alone;
    } spellings[] = {
        {"language_model.lm_head", "lm_head"}, {"language_model\\.lm_head", "lm_head"},
        {"model.language_model", "model"},     {"model\\.language_model", "model"},
        {"language_model.model", "model"},     {"language_model\\.model", "model"},
        {"language_model.mtp", "mtp"},         {"language_model", "model"},
    };
    if (tsr_match_any(name, TOWERS) && !strchr(name, '|'))
        return NULL;
    for (size_t i = 0; i < TSR_COUNT(spellings); i++) {
        const char *at = strstr(name, spellings[i].wrapped);
        if (at)
            return name_alone(sc,
                              tsr_format(sc, "%.*s%s%s", (int)(at - name), name, spellings[i].alone,
                                         at + strlen(spellings[i].wrapped)));
    }
    return name;
}

/* A quantiser's settings name modules in their lists, and as keys. */
static tsr_json *settings_alone(tsr_scope *sc, tsr_json *settings)
{
    bool is_object = json_object_is_type(settings, json_type_object);
    if (!is_object && !json_object_is_type(settings, json_type_array))
        return settings;
    tsr_json *alone = is_object ? tsr_json_object(sc) : tsr_json_array(sc);
    TSR_EACH_MEMBER(member, settings)
        if (name_alone(sc, member.key))
            tsr_json_set(sc, alone, name_alone(sc, member.key), settings_alone(sc, member.value));
    for (size_t i = 0; i < tsr_json_count(settings); i++) {
        tsr_json *item = tsr_json_at(settings, i);
        const char *text = tsr_json_as_text(item);
        if (!text)
            tsr_json_push(sc, alone, settings_alone(sc, item));
        else if (name_alone(sc, text))
            tsr_json_push(sc, alone, tsr_json_text(sc, name_alone(sc, text)));
    }
    return alone;
}

static bool is_of_decoder(const tsr_model *model, const char *name)
{
    return tsr_model_identify(model, name).spec || tsr_is_of_predictor(model, name) ||
           (tsr_after(name, model->prefix) && !tsr_match_any(name, TOWERS));
}

/* ---- The config ----------------------------------------------------------------------------- */

/* On text, the three axes of Qwen's RoPE are one. */
static void remove_mrope(tsr_scope *sc, tsr_json *config, const char *key)
{
    tsr_json *rope = tsr_json_get(config, key);
    TSR_EACH_MEMBER(member, tsr_json_copy(sc, rope)) {
        if (tsr_after(member.key, "mrope_"))
            tsr_json_remove(rope, member.key);
        else if (tsr_equal(tsr_json_as_text(member.value), "mrope"))
            tsr_json_set_text(sc, rope, member.key, "default");
    }
}

/* States all that the other family would otherwise read differently. */
static void change_family(tsr_scope *sc, const tsr_model *wrapped, tsr_model *alone)
{
    remove_mrope(sc, alone->config, "rope_scaling");
    remove_mrope(sc, alone->config, "rope_parameters");
    TSR_EACH_MEMBER(member, wrapped->defaults) {
        tsr_json *value = tsr_config_get(wrapped, member.key);
        if (!tsr_equal(member.key, "rope_scaling") &&
            !tsr_json_equal(value, tsr_config_get(alone, member.key)))
            tsr_config_set(sc, alone, member.key, value);
    }
    if (!wrapped->family->window.used) {
        tsr_json_remove(alone->config, "use_sliding_window");
        tsr_json_remove(alone->config, "layer_types");
    }
}

static tsr_json *config_alone(tsr_scope *sc, const tsr_model *model)
{
    tsr_json *config = tsr_json_object(sc);
    TSR_EACH_MEMBER(member, tsr_json_copy(sc, tsr_decoder_config(model)))
        if (!tsr_match_any(member.key, "vision_* image_* video_* auto_map _name_or_path") ||
            (tsr_equal(member.key, "auto_map") && tsr_decoder_config(model) != model->config))
            tsr_json_set(sc, config, member.key, member.value);
    TSR_EACH_MEMBER(member, tsr_json_copy(sc, model->config)) {
        if (tsr_is_one_of(member.key, "quantization_config compression_config quantization"))
            tsr_json_set(sc, config, member.key, settings_alone(sc, member.value));
        else if (member.value &&
                 tsr_is_one_of(member.key, "bos_token_id eos_token_id pad_token_id dtype "
                                           "torch_dtype transformers_version"))
            tsr_json_set(sc, config, member.key, member.value);
    }
    tsr_json_set_bool(sc, config, "tie_word_embeddings", tsr_model_is_tied(model));
    return config;
}

/* ---- The files ------------------------------------------------------------------------------ */

/* A processor may be the only one to have the chat template, and the tokenizer does not look there.
 */
static bool files_alone(tsr_scope *sc, const tsr_model *model, tsr_table *alone)
{
    tsr_json *tokenizer, *processor;
    if (!tsr_side_json(sc, &model->files, "tokenizer_config.json", &tokenizer) ||
        !tsr_side_json(sc, &model->files, "chat_template.json", &processor))
        return false;
    TSR_EACH(const tsr_entry, file, &model->files) {
        tsr_json *settings = NULL;
        if (tsr_match_any(file->name, "*processor_config.json chat_template.json"))
            continue;
        tsr_table_add(sc, alone, file->name, file->tensor);
        if (tsr_is_one_of(file->name, TSR_QUANTIZER_FILES) &&
            !(tsr_side_json(sc, alone, file->name, &settings) &&
              tsr_side_json_set(sc, alone, file->name, settings_alone(sc, settings))))
            return false;
    }
    const char *template = tsr_json_get_text(processor, "chat_template");
    if (template && !tsr_json_get(tokenizer, "chat_template"))
        tsr_table_add(sc, alone, "chat_template.jinja", tsr_tensor_of_text(sc, template));
    if (!tsr_json_has(tokenizer, "processor_class"))
        return true;
    tsr_json_remove(tokenizer, "processor_class");
    return tsr_side_json_set(sc, alone, "tokenizer_config.json", tokenizer);
}

/* ---- The whole ------------------------------------------------------------------------------ */

static bool check(tsr_scope *sc, const tsr_model *model)
{
    if (!model->family)
        return tsr_fail(
            sc, "unsupported", model->path,
            "Tonsor knows of no decoder in a model that is %s, as it is stored here" TSR_FIX
            "leave out --text-only",
            tsr_model_type(model));
    return tsr_model_is_tied(model) || tsr_model_outer(sc, model, TSR_HEAD) ||
           tsr_model_wants_head(model) ||
           tsr_fail(sc, "cannot-express", model->path,
                    "the model has no language-model head, and a causal model's loader would fill "
                    "one with random values" TSR_FIX "leave out --text-only");
}

bool tsr_model_is_wrapped(const tsr_model *model)
{
    return model->wrapper || strstr(model->prefix, "language_model.");
}

bool tsr_model_keep_decoder(tsr_scope *sc, tsr_model *model, const tsr_family *family)
{
    const tsr_model wrapped = *model;
    model->tensors = model->files = (tsr_table){0};
    TSR_EACH(const tsr_entry, entry, &wrapped.tensors)
        if (is_of_decoder(&wrapped, entry->name))
            tsr_table_add(sc, &model->tensors, name_alone(sc, entry->name), entry->tensor);
    model->config = config_alone(sc, &wrapped);
    tsr_json_remove(model->config, "model_type");
    tsr_model_set_family(sc, model, family);
    tsr_config_name_family(sc, model);
    if (family != wrapped.family)
        change_family(sc, &wrapped, model);
    return files_alone(sc, &wrapped, &model->files);
}

bool tsr_model_extract_decoder(tsr_scope *sc, tsr_model *model)
{
    if (model->family && !tsr_model_is_wrapped(model)) {
        tsr_warn(sc, "no-change", model->path,
                 "--text-only changes nothing: a %s model is a decoder, with nothing around it",
                 tsr_model_type(model));
        return true;
    }
    const tsr_family *other = model->wrapper ? model->wrapper->alone : NULL;
    return check(sc, model) && tsr_model_keep_decoder(sc, model, other ? other : model->family) &&
           tsr_model_check(sc, model);
}
