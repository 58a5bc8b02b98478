/* Between a config and the keys that GGUF has under its architecture's name. */
#include "layout/gguf/keys.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"

/* Each is for the families whose config has the key. */
static const struct pairing {
    const char *key, *config_key;
    tsr_gguf_type type;
    bool optional;
} pairings[] = {
    /* clang-format off */
    {"block_count",                      "num_hidden_layers",       TSR_GGUF_U32,  false},
    {"context_length",                   "max_position_embeddings", TSR_GGUF_U32,  false},
    {"embedding_length",                 "hidden_size",             TSR_GGUF_U32,  false},
    {"feed_forward_length",              "intermediate_size",       TSR_GGUF_U32,  false},
    {"attention.head_count",             "num_attention_heads",     TSR_GGUF_U32,  false},
    {"expert_count",                     "num_local_experts",       TSR_GGUF_U32,  false},
    {"expert_used_count",                "num_experts_per_tok",     TSR_GGUF_U32,  false},
    {"expert_feed_forward_length",       "moe_intermediate_size",   TSR_GGUF_U32,  false},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size", TSR_GGUF_U32, false},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps",            TSR_GGUF_F32,  false},
    {"attention.layer_norm_epsilon",     "layer_norm_eps",          TSR_GGUF_F32,  false},
    {"attention.layer_norm_epsilon",     "layer_norm_epsilon",      TSR_GGUF_F32,  false},
    {"use_parallel_residual",            "use_parallel_residual",   TSR_GGUF_BOOL, false},
    {"rope.freq_base",                   "rope_theta",              TSR_GGUF_F32,  true},
    {"rope.freq_base_swa",               "rope_local_base_freq",    TSR_GGUF_F32,  true},
    {"attn_logit_softcapping",           "attn_logit_softcapping",  TSR_GGUF_F32,  true},
    {"final_logit_softcapping",          "final_logit_softcapping", TSR_GGUF_F32,  true},
    /* clang-format on */
};

/* Granite's. llama.cpp takes one that is 0 for one that is absent. */
static const struct multiplier {
    const char *key, *config_key;
} multipliers[] = {{"embedding_scale", "embedding_multiplier"},
                   {"residual_scale", "residual_multiplier"},
                   {"attention.scale", "attention_multiplier"},
                   {"logit_scale", "logits_scaling"}};

static size_t multiplier_count(const tsr_architecture *architecture)
{
    return architecture->scale == TSR_SCALE_STATED ? TSR_COUNT(multipliers) : 0;
}

/* A family with a dense MLP beside its experts may have none of those. */
static bool applies(const struct pairing *p, const tsr_model *model)
{
    return tsr_config_has_default(model, p->config_key) &&
           (!tsr_after(p->key, "expert_") || !model->family->keeps_dense ||
            tsr_layer_has_experts(model, 0));
}

bool tsr_gguf_config_owns(const tsr_architecture *architecture, const char *key)
{
    key = tsr_gguf_key_under(architecture->name, key);
    for (size_t i = 0; i < TSR_COUNT(pairings); i++)
        if (tsr_equal(key, pairings[i].key))
            return true;
    for (size_t i = 0; i < multiplier_count(architecture); i++)
        if (tsr_equal(key, multipliers[i].key))
            return true;
    if ((architecture->own_keys && tsr_is_one_of(key, architecture->own_keys->names)) ||
        (architecture->has_leading_dense && tsr_is_one_of(key, TSR_GGUF_LEADING_KEYS)) ||
        (architecture->routing == TSR_ROUTING_STATED && tsr_is_one_of(key, TSR_GGUF_ROUTING_KEYS)))
        return true;
    if (tsr_equal(key, "attention.sliding_window"))
        return architecture->window_period; /* in any other, llama.cpp ignores it */
    return tsr_is_one_of(key, "vocab_size attention.head_count_kv attention.key_length "
                              "attention.value_length attention.causal "
                              "attention.sliding_window_pattern rope.dimension_count "
                              "rope.scale_linear rope.scaling.type rope.scaling.factor "
                              "rope.scaling.attn_factor rope.scaling.original_context_length");
}

/* ---- Reading -------------------------------------------------------------------------------- */

tsr_json *tsr_gguf_reading_value(tsr_gguf_reading *r, const char *name)
{
    tsr_json *value = tsr_json_get(r->plain, name);
    for (size_t i = 1; i < tsr_json_count(value); i++)
        if (!tsr_json_equal(tsr_json_at(value, i), tsr_json_at(value, 0)))
            r->obstacle = tsr_format(r->sc, "layers that differ in %s", name);
    return tsr_json_count(value) ? tsr_json_at(value, 0) : value;
}

uint64_t tsr_gguf_reading_count(tsr_gguf_reading *r, const char *name, uint64_t fallback)
{
    tsr_json_as_count(tsr_gguf_reading_value(r, name), &fallback);
    return fallback;
}

uint64_t tsr_gguf_reading_layers(tsr_gguf_reading *r)
{
    return tsr_min(tsr_gguf_reading_count(r, "block_count", 0), TSR_MAX_LAYERS);
}

/* What llama.cpp takes for a width that the file leaves out, or has no use for; or NULL. */
static tsr_json *derived_width(tsr_gguf_reading *r, const char *key)
{
    uint64_t width = tsr_gguf_reading_count(r, "feed_forward_length", 0);
    if (tsr_equal(key, "expert_feed_forward_length"))
        width /= tsr_max(tsr_gguf_reading_count(r, "expert_used_count", 1), 1);
    else if (tsr_equal(key, "feed_forward_length") && r->architecture->is_tentative)
        width = tsr_gguf_reading_count(r, "expert_feed_forward_length", 0);
    else if (!tsr_equal(key, "expert_shared_feed_forward_length"))
        return NULL;
    return tsr_json_int(r->sc, (int64_t)width);
}

static void read_pairings(tsr_gguf_reading *r)
{
    tsr_model *model = r->model;
    if (model->family->rope.used)
        tsr_config_set(r->sc, model, "rope_theta", tsr_json_real(r->sc, 10000)); /* llama.cpp's */
    for (const struct pairing *p = pairings; p < pairings + TSR_COUNT(pairings); p++) {
        if (!applies(p, model))
            continue;
        tsr_json *value = tsr_gguf_reading_value(r, tsr_gguf_plain_name(r->sc, p->key));
        value = value ? value : derived_width(r, p->key);
        if (value)
            tsr_config_set(r->sc, model, p->config_key, value);
        else if (!p->optional)
            r->obstacle = tsr_format(r->sc, "no key %s.%s", r->architecture->name, p->key);
    }
    if (!r->architecture->always_caps && tsr_config_real(model, "final_logit_softcapping", 1) == 0)
        tsr_config_set(r->sc, model, "final_logit_softcapping", NULL);
}

static void read_heads(tsr_gguf_reading *r)
{
    tsr_model *model = r->model;
    uint64_t hidden = tsr_gguf_reading_count(r, "embedding_length", 0),
             heads = tsr_max(tsr_gguf_reading_count(r, "attention_head_count", 1), 1),
             kv_heads = tsr_gguf_reading_count(r, "attention_head_count_kv", heads),
             head_dim = tsr_gguf_reading_count(r, "attention_key_length", hidden / heads);
    if (head_dim != tsr_gguf_reading_count(r, "attention_value_length", hidden / heads))
        r->obstacle = "keys and values of different widths";
    if (model->family->ungrouped && kv_heads != heads)
        r->obstacle = "grouped KV heads";
    if (!model->family->ungrouped)
        tsr_config_set_count(r->sc, model, "num_key_value_heads", kv_heads);
    if (tsr_mul(heads, head_dim) != hidden || tsr_config_has_default(model, "head_dim"))
        tsr_config_set_count(r->sc, model, "head_dim", head_dim);
}

static void read_multipliers(tsr_gguf_reading *r)
{
    for (size_t i = 0; i < multiplier_count(r->architecture); i++) {
        const struct multiplier *m = &multipliers[i];
        double value =
            json_object_get_double(tsr_gguf_reading_value(r, tsr_gguf_plain_name(r->sc, m->key)));
        if (value == 0 && tsr_equal(m->key, "logit_scale"))
            r->obstacle = tsr_format(r->sc, "no key %s.%s", r->architecture->name, m->key);
        if (value == 0)
            value = tsr_equal(m->key, "attention.scale") ? 1 / sqrt((double)r->model->dims.head_dim)
                                                         : 1;
        tsr_config_set(r->sc, r->model, m->config_key, tsr_json_real(r->sc, value));
    }
}

/* Only pooling or an embedded config tells what such a model is for, and so which class it is. A
 * window in llama.cpp ends only behind a token, and in transformers on both sides. */
static void read_direction(tsr_gguf_reading *r)
{
    if (tsr_json_get_bool(r->plain, "attention_causal", true))
        return;
    uint64_t window = tsr_config_window(r->model);
    if ((!r->pooling && !r->has_config) || (window && window < r->model->dims.positions))
        r->obstacle = "attention that looks both ways";
    tsr_json_set_bool(r->sc, r->model->config, "is_causal", false);
}

/* llama.cpp acts on these keys, and no config has them. Each may say what is so anyway. */
static void look_for_other_arithmetic(tsr_gguf_reading *r)
{
    const tsr_dims *d = &r->model->dims;
    bool has_windows = r->architecture->window_period;
    const struct {
        const char *name;
        bool matters;
        uint64_t harmless;
    } keys[] = {
        {"embedding_length_out", true, d->hidden},
        {"expert_group_count", d->experts > 0, 1},
        {"attention_key_length_swa", has_windows, d->head_dim},
        {"attention_value_length_swa", has_windows, d->head_dim},
        {"rope_dimension_count_swa", has_windows, d->head_dim},
    };
    for (size_t i = 0; i < TSR_COUNT(keys); i++) {
        uint64_t value = tsr_gguf_reading_count(r, keys[i].name, 0);
        if (keys[i].matters && value && value != keys[i].harmless)
            r->obstacle = tsr_format(r->sc, "%s %" PRIu64, keys[i].name, value);
    }
    if (tsr_equal(r->architecture->name, "granite") &&
        !tsr_json_get_bool(r->plain, "rope_scaling_finetuned", true))
        r->obstacle = "its RoPE switched off (rope.scaling.finetuned)";
}

/* A family's cuts would not know to shorten a list that it does not read. */
static void look_for_lists(tsr_gguf_reading *r)
{
    TSR_EACH_MEMBER(member, r->plain)
        if (tsr_json_count(member.value) == r->model->dims.layers &&
            !tsr_match_any(member.key,
                           "feed_forward_length attention_head_count* rope_dimension_sections"))
            r->obstacle = tsr_format(r->sc, "a value of %s for each layer", member.key);
}

/* Of the architecture's families. */
static const char *model_type_of(tsr_gguf_reading *r)
{
    const char *families = r->architecture->families;
    if (tsr_is_one_of("mixtral", families) && tsr_gguf_reading_count(r, "expert_count", 0))
        return "mixtral";
    if (tsr_is_one_of("olmo3", families) &&
        tsr_gguf_reading_count(r, "attention_sliding_window", 0))
        return "olmo3";
    if (tsr_is_one_of("deepseek_v2", families) && !tsr_gguf_routes_by_sigmoid(r))
        return "deepseek_v2";
    return tsr_substring(r->sc, families, strcspn(families, " "));
}

bool tsr_gguf_config_read(tsr_gguf_reading *r)
{
    tsr_scope *sc = r->sc;
    tsr_model *model = r->model;
    const tsr_gguf_own_keys *own = r->architecture->own_keys;
    tsr_model_set_family(sc, model, tsr_family_named(model_type_of(r)));
    tsr_config_name_family(sc, model);
    tsr_config_name_class(sc, model->config, tsr_gguf_causal_family(model->family)->architecture);
    if (own && own->read)
        own->read(r);
    read_pairings(r);
    read_heads(r);
    tsr_gguf_routing_read(r);
    if (tsr_gguf_reading_count(r, "nextn_predict_layers", 0) && r->architecture->is_tentative)
        r->obstacle = "layers that predict further tokens";
    if (r->obstacle)
        return true;

    const tsr_tensor *embedding = tsr_table_get(r->stored, "token_embd.weight");
    tsr_config_set_count(sc, model, "vocab_size",
                         embedding && embedding->shape.rank
                             ? embedding->shape.dims[0]
                             : tsr_gguf_reading_count(r, "vocab_size", 1));
    if (!tsr_dims_read(sc, model))
        return false;
    const char *unmapped = tsr_gguf_first_unmapped(model, r->stored);
    if (unmapped) {
        r->obstacle = tsr_format(sc, "the tensor %s", unmapped);
        return true;
    }
    if (tsr_config_has_default(model, "query_pre_attn_scalar"))
        tsr_config_set_count(sc, model, "query_pre_attn_scalar",
                             tsr_architecture_query_scalar(r->architecture, &model->dims));
    read_multipliers(r);
    tsr_gguf_windows_read(r);
    tsr_gguf_pooling_read(r);
    read_direction(r);
    look_for_other_arithmetic(r);
    look_for_lists(r);
    return r->architecture->lists_layers || tsr_gguf_rope_read(r);
}

/* ---- Writing -------------------------------------------------------------------------------- */

void tsr_gguf_set_list(const tsr_gguf_writing *w, const char *key, tsr_gguf_type type,
                       const uint64_t *values, size_t count)
{
    size_t size = tsr_gguf_item_bytes(type);
    uint8_t *items = TSR_ARRAY(w->sc, uint8_t, count * size);
    for (size_t i = 0; i < count * size; i++)
        items[i] = (uint8_t)(values[i / size] >> 8 * (i % size));
    tsr_gguf_set(w->sc, w->keys, (tsr_gguf_value){key, type, true, count, {items, count * size}});
}

static bool write_pairings(tsr_scope *sc, const tsr_model *model, tsr_gguf *keys)
{
    for (const struct pairing *p = pairings; p < pairings + TSR_COUNT(pairings); p++) {
        const tsr_json *value =
            tsr_equal(p->config_key, "intermediate_size")
                ? tsr_json_int(sc, (int64_t)model->dims.ffn) /* GPT-2's is null */
                : tsr_config_get(model, p->config_key);
        uint64_t count;
        if (!applies(p, model) || (!value && p->optional))
            continue;
        if (p->type == TSR_GGUF_BOOL)
            tsr_gguf_set_flag(sc, keys, p->key, json_object_get_boolean(value));
        else if (p->type == TSR_GGUF_F32 && tsr_json_is_number(value))
            tsr_gguf_set_real(sc, keys, p->key, json_object_get_double(value));
        else if (tsr_json_as_count(value, &count) && count)
            tsr_gguf_set_count(sc, keys, p->key, count);
        else
            return tsr_fail(sc, "bad-config", model->path,
                            "GGUF needs a number for %s, and the config has %s" TSR_FIX
                            "pass --set %s=N",
                            p->config_key, tsr_json_dump(sc, value, 0), p->config_key);
    }
    /* These two want the key even though their experts are as wide as any MLP. */
    if (model->dims.experts && !model->dims.expert_ffn &&
        tsr_is_one_of(tsr_architecture_of(model->family)->name, "gpt-oss llama4"))
        tsr_gguf_set_count(sc, keys, "expert_feed_forward_length", model->dims.ffn);
    return true;
}

static bool write_multipliers(tsr_scope *sc, const tsr_model *model, tsr_gguf *keys)
{
    for (size_t i = 0; i < multiplier_count(tsr_architecture_of(model->family)); i++) {
        const struct multiplier *m = &multipliers[i];
        double value = tsr_config_real(model, m->config_key, 0);
        if ((float)value == 0)
            return tsr_gguf_cannot_have(sc, model, tsr_format(sc, "%s 0", m->config_key));
        tsr_gguf_set_real(sc, keys, m->key, value);
    }
    return true;
}

bool tsr_gguf_config_write(tsr_scope *sc, const tsr_model *model, tsr_gguf *keys, tsr_table *stored)
{
    const tsr_dims *d = &model->dims;
    tsr_gguf own = {0};
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    const tsr_arch *arch = tsr_arch_outline(sc, model, architecture->activation);
    tsr_gguf_writing w = {sc, architecture, model, arch, &own, stored};
    if (!tsr_gguf_routing_write(&w) || !write_pairings(sc, model, &own) ||
        !write_multipliers(sc, model, &own))
        return false;
    if (!architecture->lists_layers && !(tsr_gguf_windows_write(&w) && tsr_gguf_rope_write(&w)))
        return false;
    tsr_gguf_set_count(sc, &own, "attention.head_count_kv", d->kv_heads);
    tsr_gguf_set_count(sc, &own, "attention.key_length", d->head_dim);
    tsr_gguf_set_count(sc, &own, "attention.value_length", d->head_dim);
    tsr_gguf_set_count(sc, &own, "vocab_size", d->vocab);
    if (!tsr_config_is_causal(model))
        tsr_gguf_set_flag(sc, &own, "attention.causal", false);
    const tsr_gguf_own_keys *others = architecture->own_keys;
    if (others && others->write && !others->write(&w))
        return false;

    const char *name = architecture->name;
    tsr_gguf_set_text(sc, keys, "general.architecture", name);
    TSR_EACH(tsr_gguf_value, value, &own) {
        value->key = tsr_format(sc, "%s.%s", name, value->key);
        tsr_gguf_set(sc, keys, *value);
    }
    return true;
}
