/* Reading and changing a config across families and across transformers 4 and 5.
 *
 * Version 5 gathers rope_theta, rope_scaling and partial_rotary_factor into one object,
 * rope_parameters; Gemma 3 has one such object for each layer type. It still reads the older keys,
 * and version 4 reads only those, so a change to any of them moves the config to the older form. */
#include "model/config.h"

#include "base/context.h"

static const char *const rope_keys[] = {"rope_theta", "rope_local_base_freq",
                                        "partial_rotary_factor", "rope_scaling"};

static const char *own_spelling(const tsr_model *model, const char *key)
{
    for (const char *const *pair = model->family ? model->family->spellings : NULL; pair && *pair;
         pair += 2)
        if (tsr_equal(pair[0], key))
            return pair[1];
    return key;
}

const char *tsr_config_key(const tsr_model *model, const char *key)
{
    const char *own = own_spelling(model, key);
    return tsr_json_has(model->config, key) && !tsr_json_has(model->config, own) ? key : own;
}

static const char *rope_type(const tsr_json *rope)
{
    const char *type = tsr_json_get_text(rope, "rope_type");
    type = type ? type : tsr_json_get_text(rope, "type");
    return tsr_equal(type, "default") ? NULL : type;
}

/* The value that rope_parameters gives for an older key, or NULL. */
static tsr_json *from_rope_parameters(const tsr_model *model, const char *key)
{
    tsr_json *rope = tsr_json_get(model->config, "rope_parameters");
    if (tsr_equal(key, "rope_local_base_freq"))
        return tsr_json_get(tsr_json_get(rope, "sliding_attention"), "rope_theta");
    if (tsr_json_has(rope, "full_attention"))
        rope = tsr_json_get(rope, "full_attention");
    if (tsr_equal(key, "rope_scaling"))
        return rope_type(rope) && !tsr_json_get(model->config, key) ? rope : NULL;
    return tsr_is_one_of(key, "rope_theta partial_rotary_factor") ? tsr_json_get(rope, key) : NULL;
}

bool tsr_config_has(const tsr_model *model, const char *key)
{
    return from_rope_parameters(model, key) ||
           tsr_json_has(model->config, tsr_config_key(model, key));
}

tsr_json *tsr_config_get(const tsr_model *model, const char *key)
{
    tsr_json *value = from_rope_parameters(model, key);
    if (value)
        return value;
    return tsr_config_has(model, key) ? tsr_json_get(model->config, tsr_config_key(model, key))
                                      : tsr_json_get(model->defaults, key);
}

uint64_t tsr_config_count(const tsr_model *model, const char *key, uint64_t fallback)
{
    tsr_json_as_count(tsr_config_get(model, key), &fallback);
    return fallback;
}

double tsr_config_real(const tsr_model *model, const char *key, double fallback)
{
    const tsr_json *value = tsr_config_get(model, key);
    return tsr_json_is_number(value) ? json_object_get_double(value) : fallback;
}

bool tsr_config_flag(const tsr_model *model, const char *key)
{
    return json_object_get_boolean(tsr_config_get(model, key));
}

static tsr_json *scaling_alone(tsr_scope *sc, const tsr_json *rope)
{
    if (!rope_type(rope))
        return NULL;
    tsr_json *scaling = tsr_json_object(sc);
    tsr_json_set_text(sc, scaling, "rope_type", rope_type(rope));
    TSR_EACH_MEMBER(member, rope)
        if (!tsr_is_one_of(member.key, "rope_type type rope_theta partial_rotary_factor"))
            tsr_json_set(sc, scaling, member.key, member.value);
    return scaling;
}

tsr_json *tsr_config_rope_scaling(tsr_scope *sc, const tsr_model *model)
{
    return scaling_alone(sc, tsr_config_get(model, "rope_scaling"));
}

uint64_t tsr_config_window(const tsr_model *model)
{
    bool switched_off = tsr_json_has(model->defaults, "use_sliding_window") &&
                        !tsr_config_flag(model, "use_sliding_window");
    return switched_off || !tsr_json_has(model->defaults, "sliding_window")
               ? 0
               : tsr_config_count(model, "sliding_window", 0);
}

static bool derived_sliding(const tsr_model *model, uint64_t layer)
{
    uint64_t period = tsr_equal(model->family->model_type, "gemma2") ? 2 : 0;
    if (tsr_json_has(model->defaults, "sliding_window_pattern"))
        period = tsr_config_count(model, "sliding_window_pattern", 0);
    if (period)
        return (layer + 1) % period != 0;
    return tsr_config_window(model) && (!tsr_json_has(model->defaults, "max_window_layers") ||
                                        layer >= tsr_config_count(model, "max_window_layers", 0));
}

tsr_json *tsr_config_layer_types(tsr_scope *sc, const tsr_model *model)
{
    tsr_json *types = tsr_json_get(model->config, "layer_types");
    if (tsr_json_count(types))
        return types;
    types = tsr_json_array(sc);
    for (uint64_t layer = 0; layer < model->dims.layers; layer++)
        tsr_json_push(sc, types,
                      tsr_json_text(sc, derived_sliding(model, layer) ? "sliding_attention"
                                                                      : "full_attention"));
    return types;
}

/* Writes out in the older keys whatever rope_parameters says, or only what is not the default. */
static void spell_rope_out(tsr_scope *sc, tsr_model *model, bool defaults_too)
{
    for (size_t i = 0; i < TSR_COUNT(rope_keys); i++) {
        tsr_json *value = from_rope_parameters(model, rope_keys[i]);
        if (value && tsr_equal(rope_keys[i], "rope_scaling")) {
            value = scaling_alone(sc, value);
            if (tsr_equal(tsr_json_get_text(model->config, "model_type"),
                          "phi3")) { /* it insists on exactly three keys */
                tsr_json *strict = tsr_json_object(sc);
                tsr_json_set_text(sc, strict, "type", rope_type(value));
                tsr_json_set(sc, strict, "short_factor", tsr_json_get(value, "short_factor"));
                tsr_json_set(sc, strict, "long_factor", tsr_json_get(value, "long_factor"));
                value = tsr_json_has(value, "factor") || tsr_json_has(value, "attention_factor")
                            ? value
                            : strict;
            }
        }
        if (value &&
            (defaults_too || !tsr_json_equal(value, tsr_json_get(model->defaults, rope_keys[i]))))
            tsr_json_set(sc, model->config, own_spelling(model, rope_keys[i]), value);
    }
}

void tsr_config_set(tsr_scope *sc, tsr_model *model, const char *key, tsr_json *value)
{
    for (const char *const *pair = model->family ? model->family->spellings : NULL; pair && *pair;
         pair += 2)
        if (tsr_equal(pair[1], key))
            key = pair[0];
    bool same =
        tsr_equal(key, "rope_scaling")
            ? tsr_json_equal(scaling_alone(sc, value), tsr_config_rope_scaling(sc, model))
            : tsr_config_has(model, key) && tsr_json_equal(value, tsr_config_get(model, key));
    if (same)
        return;
    for (size_t i = 0; i < TSR_COUNT(rope_keys); i++) {
        if (model->family && tsr_equal(key, rope_keys[i])) {
            spell_rope_out(sc, model, true);
            tsr_json_remove(model->config, "rope_parameters");
        }
        if (tsr_equal(key, "rope_parameters"))
            tsr_json_remove(model->config, own_spelling(model, rope_keys[i]));
    }
    if (tsr_json_has(model->config, key))
        tsr_json_set(sc, model->config, key, value);
    tsr_json_set(sc, model->config, tsr_config_key(model, key), value);
}

void tsr_config_set_count(tsr_scope *sc, tsr_model *model, const char *key, uint64_t value)
{
    tsr_config_set(sc, model, key, tsr_json_int(sc, (int64_t)value));
}

void tsr_config_name_class(tsr_scope *sc, tsr_json *config, const char *name)
{
    tsr_json *architectures = tsr_json_set(sc, config, "architectures", tsr_json_array(sc));
    tsr_json_push(sc, architectures, tsr_json_text(sc, name));
}

void tsr_config_name_family(tsr_scope *sc, tsr_model *model)
{
    tsr_config_name_class(sc, model->config, model->family->architecture);
    tsr_json_set_text(sc, model->config, "model_type", model->family->model_type);
}

static bool is_known_key(const tsr_model *model, const char *key)
{
    return !model->family || tsr_config_has(model, key) || tsr_json_has(model->defaults, key) ||
           tsr_match_any(key,
                         "_* *_token_id *_bias *dtype head_dim num_attention_heads "
                         "num_key_value_heads layer_types rope_parameters "
                         "max_position_embeddings tie_word_embeddings sliding_window use_cache");
}

void tsr_config_apply(tsr_scope *sc, tsr_model *model, const tsr_json *settings)
{
    TSR_EACH_MEMBER(setting, settings) {
        const char *dot = strchr(setting.key, '.'), *key = setting.key;
        tsr_json *value = setting.value;
        if (dot) {
            key = tsr_substring(sc, key, (size_t)(dot - key));
            value = tsr_config_get(model, key);
            /* A base that came along from rope_parameters would outrank rope_theta. */
            value = tsr_equal(key, "rope_scaling") ? scaling_alone(sc, value)
                                                   : tsr_json_copy(sc, value);
            value = json_object_is_type(value, json_type_object) ? value : tsr_json_object(sc);
            tsr_json_set(sc, value, dot + 1, setting.value);
        }
        if (!is_known_key(model, key))
            tsr_warn(
                sc, "unknown-key", model->path,
                "%s is not a key that this %s config has; it is added, but may be a typing error",
                key, model->family->model_type);
        tsr_config_set(sc, model, key, value);
    }
}

static void set_dtype(tsr_scope *sc, tsr_json *config, const char *name, bool top)
{
    if (tsr_json_has(config, "dtype"))
        tsr_json_set_text(sc, config, "dtype", name);
    if (tsr_json_has(config, "torch_dtype") || (top && !tsr_json_has(config, "dtype")))
        tsr_json_set_text(sc, config, "torch_dtype", name);
    TSR_EACH_MEMBER(member, config) /* text_config, vision_config and the like */
        if (tsr_json_has(member.value, "model_type"))
            set_dtype(sc, member.value, name, false);
}

void tsr_config_set_dtype(tsr_scope *sc, tsr_model *model, tsr_dtype dtype)
{
    if (dtype && json_object_object_length(model->config))
        set_dtype(sc, model->config, tsr_dtypes[dtype].torch, true);
}

void tsr_config_make_portable(tsr_scope *sc, tsr_model *model)
{
    if (!model->family)
        return;
    spell_rope_out(sc, model, false);
    for (const char *const *pair = model->family->spellings; pair && *pair; pair += 2)
        if (tsr_json_has(model->config, pair[0]) && !tsr_json_has(model->config, pair[1]))
            tsr_json_set(sc, model->config, pair[1], tsr_json_get(model->config, pair[0]));
}
