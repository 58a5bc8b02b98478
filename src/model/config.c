/* Reading and changing a config, across families and across transformers 4 and 5. */
#include "model/config_rope.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"

#define TIE "tie_word_embeddings"
#define OF_THE_WHOLE "quantization_config" /* and so never a decoder's alone */

tsr_json *tsr_decoder_config(const tsr_model *model)
{
    tsr_json *text = model->wrapper ? tsr_json_get(model->config, "text_config") : NULL;
    return json_object_is_type(text, json_type_object) ? text : model->config;
}

/* By any of its names; NULL if the family spells the key as usual. */
static const tsr_key_alias *spelling_of(const tsr_model *model, const char *key)
{
    for (const tsr_key_alias *s = model->family ? model->family->key_aliases : NULL; s && s->key;
         s++)
        if (tsr_equal(key, s->key) || tsr_equal(key, s->own) || tsr_equal(key, s->alias))
            return s;
    return NULL;
}

const char *tsr_config_key(const tsr_model *model, const char *key)
{
    const tsr_key_alias *s = spelling_of(model, key);
    if (!s)
        return key;
    return s->alias && tsr_json_has(tsr_decoder_config(model), s->alias) ? s->alias : s->own;
}

const char *tsr_config_usual_key(const tsr_model *model, const char *key)
{
    const tsr_key_alias *s = spelling_of(model, key);
    return s ? s->key : key;
}

/* A wrapper decides the tie, and may have token ids that its decoder lacks. */
static const tsr_json *object_with(const tsr_model *model, const char *key)
{
    const tsr_json *inner = tsr_decoder_config(model);
    if (tsr_equal(key, OF_THE_WHOLE))
        return model->config;
    if (model->wrapper && tsr_equal(key, TIE))
        return model->wrapper->honours_inner_tie && tsr_json_get_bool(inner, TIE, false)
                   ? inner
                   : model->config;
    return tsr_ends_with(key, "_token_id") && !tsr_json_get(inner, key) ? model->config : inner;
}

static bool look_up(const tsr_model *model, const char *key, tsr_json **value)
{
    if (tsr_rope_lookup(model, key, value))
        return true;
    const tsr_json *object = object_with(model, key);
    *value = tsr_json_get(object, tsr_config_key(model, key));
    return tsr_json_has(object, tsr_config_key(model, key));
}

bool tsr_config_has(const tsr_model *model, const char *key)
{
    tsr_json *value;
    return look_up(model, key, &value);
}

bool tsr_config_has_default(const tsr_model *model, const char *key)
{
    return tsr_json_has(model->defaults, key);
}

tsr_json *tsr_config_get(const tsr_model *model, const char *key)
{
    tsr_json *value;
    return look_up(model, key, &value) ? value : tsr_json_get(model->defaults, key);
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

tsr_model *tsr_config_text_part(tsr_scope *sc, const tsr_model *model)
{
    tsr_json *config = tsr_json_get(model->config, "text_config");
    if (!json_object_is_type(config, json_type_object))
        return NULL;
    tsr_model *text = tsr_model_new(sc, model->path);
    text->config = config;
    tsr_model_set_family(
        sc, text,
        model->wrapper ? model->family : tsr_family_named(tsr_json_get_text(config, "model_type")));
    return text;
}

tsr_model tsr_config_outer_part(const tsr_model *model)
{
    tsr_model outer = *model;
    if (tsr_decoder_config(model) != model->config) {
        outer.family = NULL;
        outer.wrapper = NULL;
        outer.defaults = NULL;
    }
    return outer;
}

const char *tsr_config_activation_key(const tsr_model *model)
{
    return model->family->activation_key ? model->family->activation_key : "hidden_act";
}

/* ---- Attention ------------------------------------------------------------------------------ */

double tsr_config_rope_share(const tsr_model *model)
{
    return fmin(fmax(tsr_config_real(model, "partial_rotary_factor", 1), 0), 1);
}

uint64_t tsr_config_rope_channels(const tsr_model *model)
{
    if (!model->family->rope.used)
        return 0;
    double share = model->family->rope.partial ? tsr_config_rope_share(model) : 1;
    return (uint64_t)((double)model->dims.head_dim * share);
}

bool tsr_config_layer_rotates(const tsr_model *model, uint64_t layer)
{
    tsr_layer_test *rotates = model->family->rope.rotates;
    return rotates ? rotates(model, layer) : model->family->rope.used;
}

tsr_json *tsr_config_rotating_layers(tsr_scope *sc, const tsr_model *model)
{
    tsr_json *list = tsr_json_array(sc);
    for (uint64_t layer = 0; layer < model->dims.layers; layer++)
        tsr_json_push(sc, list, tsr_json_int(sc, tsr_config_layer_rotates(model, layer)));
    return list;
}

bool tsr_config_is_causal(const tsr_model *model)
{
    const char *bidirectional = model->family ? model->family->bidirectional_key : NULL;
    if (bidirectional && tsr_config_flag(model, bidirectional) &&
        !tsr_equal(tsr_json_as_text(tsr_config_get(model, bidirectional)), "vision"))
        return false;
    return !tsr_config_has(model, "is_causal") || tsr_config_flag(model, "is_causal");
}

uint64_t tsr_config_window(const tsr_model *model)
{
    if (!model->family || !model->family->window.used)
        return 0;
    if (model->family->window.switched && !tsr_config_flag(model, "use_sliding_window"))
        return 0;
    return tsr_config_count(model, "sliding_window", 0);
}

const char *tsr_config_window_type(const tsr_model *model)
{
    return model->family->window.chunked ? "chunked_attention" : "sliding_attention";
}

static bool derived_sliding(const tsr_model *model, uint64_t layer)
{
    tsr_layer_test *slides = model->family->window.slides;
    return slides ? slides(model, layer) : tsr_config_window(model) != 0;
}

tsr_json *tsr_config_layer_types(tsr_scope *sc, const tsr_model *model)
{
    tsr_json *types = tsr_json_get(tsr_decoder_config(model), "layer_types");
    if (tsr_json_count(types))
        return types;
    types = tsr_json_array(sc);
    for (uint64_t layer = 0; layer < model->dims.layers; layer++)
        tsr_json_push(sc, types,
                      tsr_json_text(sc, derived_sliding(model, layer)
                                            ? tsr_config_window_type(model)
                                            : "full_attention"));
    return types;
}

bool tsr_config_layer_slides(const tsr_model *model, uint64_t layer)
{
    const tsr_json *types = tsr_json_get(tsr_decoder_config(model), "layer_types");
    if (model->family->window.listed && tsr_json_count(types))
        return tsr_equal(tsr_json_as_text(tsr_json_at(types, layer)),
                         tsr_config_window_type(model));
    return derived_sliding(model, layer);
}

uint64_t tsr_config_layer_window(const tsr_model *model, uint64_t layer)
{
    return tsr_config_layer_slides(model, layer) ? tsr_config_window(model) : 0;
}

uint64_t tsr_config_window_in_use(const tsr_model *model)
{
    uint64_t layers = tsr_min(tsr_config_count(model, "num_hidden_layers", 0), TSR_MAX_LAYERS),
             window = 0;
    for (uint64_t layer = 0; !window && layer < layers; layer++)
        window = tsr_config_layer_window(model, layer);
    return window;
}

/* ---- Changing ------------------------------------------------------------------------------- */

void tsr_config_set(tsr_scope *sc, tsr_model *model, const char *key, tsr_json *value)
{
    key = tsr_config_usual_key(model, key);
    if (tsr_rope_set(sc, model, key, value))
        return;
    if (tsr_equal(key, OF_THE_WHOLE) && model->wrapper) {
        tsr_json_set(sc, model->config, key, value);
        return;
    }
    bool is_repeated = tsr_equal(key, TIE) || tsr_json_has(model->config, key);
    if (is_repeated && tsr_decoder_config(model) != model->config)
        tsr_json_set(sc, model->config, key, value);
    const tsr_key_alias *s = spelling_of(model, key);
    const char *names[] = {key, s ? s->own : key, tsr_config_key(model, key)};
    for (size_t i = 0; i < TSR_COUNT(names); i++) {
        bool stated = tsr_json_has(tsr_decoder_config(model), names[i]);
        if (stated ? !tsr_json_equal(value, tsr_json_get(tsr_decoder_config(model), names[i]))
                   : tsr_equal(names[i], tsr_config_key(model, key)))
            tsr_json_set(sc, tsr_decoder_config(model), names[i], value);
    }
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
    if (model->family->rope.used)
        tsr_rope_add_older_keys(sc, model);
    for (const tsr_key_alias *s = model->family->key_aliases; s && s->key; s++)
        if (s->alias && tsr_json_has(tsr_decoder_config(model), s->alias) &&
            !tsr_json_has(tsr_decoder_config(model), s->own))
            tsr_json_set(sc, tsr_decoder_config(model), s->own,
                         tsr_json_get(tsr_decoder_config(model), s->alias));
}

void tsr_config_warn_of_conflicts(tsr_scope *sc, const tsr_model *model)
{
    const char *conflict = tsr_rope_conflict(sc, model);
    for (const tsr_key_alias *s = model->family ? model->family->key_aliases : NULL; s && s->key;
         s++) {
        const tsr_json *said = tsr_json_get(tsr_decoder_config(model), s->own),
                       *taken = tsr_config_get(model, s->key);
        if (!conflict && said && !tsr_json_equal(said, taken))
            conflict = tsr_format(sc, "%s is %.100s, but transformers 5 takes %s, %.100s", s->own,
                                  tsr_json_dump(sc, said, 0), tsr_config_key(model, s->key),
                                  tsr_json_dump(sc, taken, 0));
    }
    if (conflict)
        tsr_warn(
            sc, "config-mismatch", model->path,
            "the config disagrees with itself: %s. So does Tonsor; other loaders may not" TSR_FIX
            "remove the key that is wrong, or say which value holds with --set",
            conflict);
}
