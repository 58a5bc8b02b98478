/* The user's settings: making them, and saying which of them change nothing. */
#include "model/config_rope.h"

#include "base/context.h"

enum { MAX_DEPTH = 8 };

/* ---- Settings without effect ---------------------------------------------------------------- */

static bool is_known_key(const tsr_model *model, const char *key)
{
    return !model->family || tsr_config_has(model, key) || tsr_config_is_field(model, key) ||
           tsr_json_has(model->config, key) || tsr_config_has_default(model, key) ||
           tsr_match_any(key, "_* *_token_id *_bias *dtype head_dim num_key_value_heads "
                              "layer_types rope_parameters sliding_window is_causal auto_map");
}

static bool has_module_with_bias(const tsr_family *family, const char *key)
{
    for (tsr_group group = 0; group < TSR_GROUP_COUNT; group++)
        for (const tsr_module_spec *spec = family->modules[group]; spec && spec->role; spec++)
            if (tsr_equal(spec->bias, key))
                return true;
    return false;
}

/* Of the keys that change the arithmetic in some family, whether this one passes it over. */
static bool is_unread(const tsr_model *model, const char *key)
{
    if (tsr_is_one_of(key, "attention_bias mlp_bias"))
        return !has_module_with_bias(model->family, key);
    if (tsr_is_one_of(key, "head_dim num_key_value_heads"))
        return model->family->ungrouped;
    if (tsr_equal(key, "layer_types"))
        return !model->family->window.listed && !tsr_config_has_default(model, key);
    if (model->family->ignored && tsr_is_one_of(key, model->family->ignored))
        return true;
    return !tsr_config_has_default(model, key) &&
           tsr_match_any(key, "hidden_act* *norm_eps* rope_theta rope_scaling rope_local_* "
                              "partial_rotary_factor *sliding_window* max_window_layers "
                              "*_softcapping query_pre_attn_scalar num_experts_per_tok "
                              "*_multiplier logits_scaling no_rope_*");
}

static const char *why_no_window(const tsr_model *model, const char *key, const tsr_json *value)
{
    bool listed = tsr_json_count(tsr_json_get(model->config, "layer_types"));
    if (listed && tsr_is_one_of(key, "max_window_layers sliding_window_pattern"))
        return "layer_types says which layers have the window";
    if (!tsr_is_one_of(key, "sliding_window use_sliding_window") ||
        !json_object_get_boolean(value) || tsr_config_window_in_use(model))
        return NULL;
    if (tsr_config_has_default(model, "use_sliding_window") &&
        !tsr_config_flag(model, "use_sliding_window"))
        return "use_sliding_window is false";
    if (!tsr_config_window(model))
        return "sliding_window is null";
    if (listed)
        return "layer_types gives no layer the window";
    return model->family->rope.rotates
               ? "only layers without RoPE get the window, and there are none"
               : "max_window_layers or sliding_window_pattern gives no layer the window";
}

/* Checked once all the settings are made, since one may need another. */
static const char *why_idle(tsr_scope *sc, const tsr_model *model, const char *key,
                            const tsr_json *value)
{
    if (tsr_after(key, "rope_scaling."))
        return tsr_rope_why_unread(sc, model, tsr_after(key, "rope_scaling."));
    if (tsr_is_one_of(key, "rope_scaling rope_parameters") && tsr_json_has(value, "factor"))
        return tsr_rope_why_unread(sc, model, "factor");
    if (tsr_equal(key, "torch_dtype") && tsr_json_get(model->config, "dtype") &&
        !tsr_json_equal(value, tsr_json_get(model->config, "dtype")))
        return "the config's dtype outranks it";
    if (!model->family)
        return NULL;
    if (tsr_equal(key, "rope_parameters.sliding_attention.factor") &&
        !tsr_config_local_rope_scaling(sc, model))
        return "RoPE is not scaled there without a rope_type, such as linear or yarn";
    if (is_unread(model, key) && json_object_get_boolean(value))
        return tsr_format(sc, "a %s model does not read it", model->family->model_type);
    if (tsr_equal(key, "no_rope_layer_interval") && tsr_config_get(model, "no_rope_layers"))
        return "no_rope_layers says which layers have RoPE";
    return why_no_window(model, key, value);
}

/* ---- Making them ---------------------------------------------------------------------------- */

/* A path into RoPE's objects is another name for an older key, or for a field of rope_scaling. */
static const char *usual_name(tsr_scope *sc, const tsr_model *model, const char *key)
{
    if (tsr_equal(key, "rope_parameters.sliding_attention.rope_theta"))
        return "rope_local_base_freq";
    const char *field = tsr_after(key, "rope_parameters.full_attention.");
    field = field ? field : tsr_after(key, "rope_parameters.");
    field = field ? field : tsr_after(key, "rope_scaling.");
    if (!field || strchr(field, '.') || tsr_ends_with(field, "_attention"))
        return tsr_config_usual_key(model, key);
    if (tsr_is_one_of(field, "rope_theta partial_rotary_factor"))
        return field;
    return tsr_format(sc, "rope_scaling.%s", tsr_equal(field, "type") ? "rope_type" : field);
}

/* Takes the first key off a dotted path. */
static const char *next_key(tsr_scope *sc, const char **path)
{
    const char *dot = strchr(*path, '.'), *key = *path;
    *path = dot ? dot + 1 : NULL;
    return dot ? tsr_substring(sc, key, (size_t)(dot - key)) : key;
}

static void set_inside(tsr_scope *sc, tsr_json *object, const char *path, tsr_json *value)
{
    const char *key = next_key(sc, &path);
    for (int depth = 1; path && depth < MAX_DEPTH; depth++) {
        if (!json_object_is_type(tsr_json_get(object, key), json_type_object))
            tsr_json_set(sc, object, key, tsr_json_object(sc));
        object = tsr_json_get(object, key);
        key = next_key(sc, &path);
    }
    key = path ? tsr_format(sc, "%s.%s", key, path) : key; /* deeper than any config goes */
    if (tsr_equal(key, "rope_type") && tsr_json_has(object, "type"))
        tsr_json_set(sc, object, "type", value);
    tsr_json_set(sc, object, key, value);
}

/* A copy of the object under a key, to be changed and set again. */
static tsr_json *draft_of(tsr_scope *sc, const tsr_model *model, const char *key)
{
    tsr_json *value = tsr_equal(key, "rope_scaling") ? tsr_rope_older_scaling(sc, model)
                                                     : tsr_config_get(model, key);
    return json_object_is_type(value, json_type_object) ? tsr_json_copy(sc, value)
                                                        : tsr_json_object(sc);
}

/* Says so if the key is out of place, and returns whether it is. */
static bool warn_if_misplaced(tsr_scope *sc, const tsr_model *model, const char *key)
{
    const tsr_model *text = tsr_config_text_part(sc, model);
    if (text && !tsr_json_has(model->config, key) && tsr_config_has(text, key) &&
        !tsr_match_any(key, "*dtype *_token_id tie_word_embeddings use_cache architectures"))
        tsr_warn(sc, "no-change", model->path,
                 "setting %s changes nothing: the language model reads its own text_config" TSR_FIX
                 "pass --set text_config.%s",
                 key, key);
    else if (!is_known_key(model, key))
        tsr_warn(sc, "unknown-key", model->path,
                 "%s is not a key that this %s config has; it is added, but may be a typing error",
                 key, model->family->model_type);
    else
        return false;
    return true;
}

static void apply_own(tsr_scope *sc, tsr_model *model, const tsr_json *settings)
{
    /* The fields of one object are set together, since half of a scaling is none. */
    tsr_json *drafts = tsr_json_object(sc), *made = tsr_json_object(sc);
    TSR_EACH_MEMBER(setting, settings) {
        const char *name = usual_name(sc, model, setting.key), *path = name,
                   *key = next_key(sc, &path);
        if (!warn_if_misplaced(sc, model, key))
            tsr_json_set(sc, made, name, setting.value);
        if (!path) {
            tsr_json_remove(drafts, key);
            tsr_config_set(sc, model, key, tsr_json_copy(sc, setting.value));
            continue;
        }
        if (!tsr_json_has(drafts, key))
            tsr_json_set(sc, drafts, key, draft_of(sc, model, key));
        set_inside(sc, tsr_json_get(drafts, key), path, setting.value);
    }
    TSR_EACH_MEMBER(draft, drafts)
        tsr_config_set(sc, model, draft.key, draft.value);
    TSR_EACH_MEMBER(setting, made) {
        const char *why = why_idle(sc, model, setting.key, setting.value);
        if (why)
            tsr_warn(sc, "no-change", model->path, "setting %s changes nothing: %s", setting.key,
                     why);
    }
}

void tsr_config_apply(tsr_scope *sc, tsr_model *model, const tsr_json *settings)
{
    bool has_text = tsr_config_text_part(sc, model);
    tsr_json *own = tsr_json_object(sc), *for_text = tsr_json_object(sc);
    TSR_EACH_MEMBER(setting, settings) {
        const char *inner = has_text ? tsr_after(setting.key, "text_config.") : NULL;
        tsr_json_set(sc, inner ? for_text : own, inner ? inner : setting.key, setting.value);
    }
    tsr_model outer = tsr_config_outer_part(model);
    apply_own(sc, &outer, own);
    tsr_model *text = tsr_config_text_part(sc, model);
    if (text)
        apply_own(sc, text, for_text);
}

void tsr_config_note_repeats(tsr_scope *sc, const tsr_model *model, const tsr_json *settings)
{
    tsr_strings repeats = {0};
    const tsr_model outer = tsr_config_outer_part(model);
    model = &outer;
    TSR_EACH_MEMBER(setting, settings) {
        const char *path = usual_name(sc, model, setting.key), *key = next_key(sc, &path);
        const tsr_json *value = path ? draft_of(sc, model, key) : tsr_config_get(model, key);
        while (path)
            value = tsr_json_get(value, next_key(sc, &path));
        if (tsr_json_equal(value, setting.value))
            TSR_PUSH(sc, &repeats, setting.key);
    }
    if (repeats.count)
        tsr_note(sc, "no-change", model->path, "the model already has the value that is set for %s",
                 tsr_join_some(sc, &repeats));
}
