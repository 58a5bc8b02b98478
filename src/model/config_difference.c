/* Comparing configs. For a known family the keys that matter are those of its table; for any other,
 * all but the ones known not to. */
#include "model/difference.h"

#include "base/context.h"
#include "model/config.h"

#define NOTED "*_token_id max_position_embeddings n_positions n_ctx max_length"
#define BOOKKEEPING "_* *dtype transformers_* use_cache tie_word_embeddings architectures auto_map"

/* The shapes show these, or the window and the lists of layers stand for them. */
#define SHOWN_ELSEWHERE                                                                            \
    "vocab_size intermediate_size num_key_value_heads num_attention_heads head_dim "               \
    "num_local_experts hidden_size num_hidden_layers moe_intermediate_size "                       \
    "rope_scaling sliding_window* use_sliding_window max_window_layers attention_bias "            \
    "use_bidirectional_attention no_rope_* rope_parameters layer_types *global_* "                 \
    "full_attention_interval word_embed_proj_dim"

/* What a wrapper's config says of its towers. */
#define OF_TOWERS "vision_* audio_* image_* video_* mm_* *projector* spatial_*"

typedef struct {
    tsr_scope *sc;
    tsr_json *differences;
    tsr_strings notes;
} comparison;

static void compare(comparison *c, const char *key, tsr_json *a, tsr_json *b)
{
    tsr_scope *sc = c->sc;
    bool both_off =
        !json_object_get_boolean(a) && !json_object_get_boolean(b) &&
        (json_object_is_type(a, json_type_boolean) || json_object_is_type(b, json_type_boolean));
    if (both_off || tsr_json_equal(a, b) || tsr_match_any(key, BOOKKEEPING))
        return;
    const char *values = tsr_format(sc, "%.200s in A, %.200s in B", tsr_json_dump(sc, a, 0),
                                    tsr_json_dump(sc, b, 0));
    if (tsr_match_any(key, NOTED)) {
        TSR_PUSH(sc, &c->notes, tsr_format(sc, "%s is %s", key, values));
        return;
    }
    tsr_json *difference = tsr_difference_add(sc, c->differences, "config", key, values);
    tsr_json_set(sc, difference, "a", a);
    tsr_json_set(sc, difference, "b", b);
}

static void compare_counts(comparison *c, const char *key, uint64_t a, uint64_t b)
{
    compare(c, key, a ? tsr_json_int(c->sc, (int64_t)a) : NULL,
            b ? tsr_json_int(c->sc, (int64_t)b) : NULL);
}

static void compare_all(comparison *c, const char *prefix, const tsr_json *a, const tsr_json *b)
{
    TSR_EACH_MEMBER(member, a) {
        tsr_json *other = tsr_json_get(b, member.key);
        const char *key = tsr_format(c->sc, "%s%s", prefix, member.key);
        if (tsr_json_has(member.value, "model_type") &&
            json_object_is_type(other, json_type_object))
            compare_all(c, tsr_format(c->sc, "%s.", key), member.value, other);
        else if (!tsr_match_any(member.key, BOOKKEEPING " quantization_config"))
            compare(c, key, member.value, other);
    }
    TSR_EACH_MEMBER(member, b)
        if (!tsr_json_has(a, member.key) &&
            !tsr_match_any(member.key, BOOKKEEPING " quantization_config"))
            compare(c, tsr_format(c->sc, "%s%s", prefix, member.key), NULL, member.value);
}

static tsr_json *tower_settings(tsr_scope *sc, const tsr_model *model)
{
    tsr_json *settings = tsr_json_object(sc);
    TSR_EACH_MEMBER(member, model->config)
        if (tsr_match_any(member.key, OF_TOWERS))
            tsr_json_set(sc, settings, member.key, member.value);
    TSR_EACH_MEMBER(rope, tsr_decoder_config(model))
        if (tsr_json_has(rope.value, "mrope_section"))
            tsr_json_set(sc, settings, "mrope_section", tsr_json_get(rope.value, "mrope_section"));
    return settings;
}

static void compare_by_family(comparison *c, const tsr_model *a, const tsr_model *b)
{
    tsr_scope *sc = c->sc;
    if (a->family != b->family && !(a->family->plain_llama && b->family->plain_llama))
        compare(c, "model_type", tsr_json_get(a->config, "model_type"),
                tsr_json_get(b->config, "model_type"));
    compare_counts(c, "num_attention_heads", a->dims.heads, b->dims.heads);
    compare_counts(c, "head_dim", a->dims.head_dim, b->dims.head_dim);
    compare(c, "rope_scaling", tsr_config_rope_scaling(sc, a), tsr_config_rope_scaling(sc, b));
    compare(c, "rope_parameters.sliding_attention", tsr_config_local_rope_scaling(sc, a),
            tsr_config_local_rope_scaling(sc, b));
    if (a->family->rope.only_newer && b->family->rope.only_newer)
        compare(c, "partial_rotary_factor", tsr_json_real(sc, tsr_config_rope_share(a)),
                tsr_json_real(sc, tsr_config_rope_share(b)));
    if (a->wrapper && b->wrapper)
        compare_all(c, "", tower_settings(sc, a), tower_settings(sc, b));
    compare(c, "is_causal", tsr_json_bool(sc, tsr_config_is_causal(a)),
            tsr_json_bool(sc, tsr_config_is_causal(b)));
    compare_counts(c, "sliding_window", tsr_config_window_in_use(a), tsr_config_window_in_use(b));
    if (tsr_config_window_in_use(a) && tsr_config_window_in_use(b) &&
        a->dims.layers == b->dims.layers)
        compare(c, "layer_types", tsr_config_layer_types(sc, a), tsr_config_layer_types(sc, b));
    if (a->family->rope.rotates && b->family->rope.rotates && a->dims.layers == b->dims.layers)
        compare(c, "no_rope_layers", tsr_config_rotating_layers(sc, a),
                tsr_config_rotating_layers(sc, b));
    TSR_EACH_MEMBER(member, a->defaults)
        if (tsr_config_has_default(b, member.key) &&
            !tsr_match_any(member.key, SHOWN_ELSEWHERE " " NOTED))
            compare(c, member.key, tsr_config_get(a, member.key), tsr_config_get(b, member.key));

    static const char *const noted[] = {"bos_token_id", "eos_token_id", "pad_token_id",
                                        "max_position_embeddings"};
    for (size_t i = 0; i < TSR_COUNT(noted); i++)
        compare(c, noted[i], tsr_config_get(a, noted[i]), tsr_config_get(b, noted[i]));
}

void tsr_configs_compare(tsr_scope *sc, const tsr_model *a, const tsr_model *b,
                         tsr_json *differences)
{
    bool a_has = !a->config_missing && json_object_object_length(a->config),
         b_has = !b->config_missing && json_object_object_length(b->config);
    comparison c = {.sc = sc, .differences = differences};
    if (a_has != b_has)
        tsr_note(sc, "no-config", (a_has ? b : a)->path,
                 "there is no config here, so only the tensors are compared");
    else if (a_has && a->family && b->family)
        compare_by_family(&c, a, b);
    else if (a_has)
        compare_all(&c, "", a->config, b->config);
    if (c.notes.count)
        tsr_note(sc, "not-a-difference", NULL, "these change no logits: %s",
                 tsr_join(sc, &c.notes, "; "));
}
