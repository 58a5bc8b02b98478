/* What a config says about single layers, and how each kind of statement follows a renumbering. */
#include "edit/drop/drop.h"

#include "base/context.h"
#include "layout/side_files/side_files.h"
#include "model/config.h"
#include "model/dropped.h"

typedef struct {
    tsr_scope *sc;
    const tsr_model *model;
    const tsr_stack *stack;
    const uint64_t *new_numbers; /* from tsr_stack_renumbering */
    bool moves;                  /* some kept block gets a new number */
} renumbering;

/* Each gives the key's new value, or returns false if there is none that would be true. */
typedef bool rule_fn(const renumbering *r, const char *key, tsr_json **value);

static uint64_t new_number(const renumbering *r, uint64_t layer)
{
    return layer < r->stack->count + r->stack->predictors ? r->new_numbers[layer] : TSR_DROPPED;
}

static bool leave(const renumbering *r, const char *key, tsr_json **value)
{
    (void)r, (void)key, (void)value;
    return true;
}

static bool one_for_each(const renumbering *r, const char *key, tsr_json **value)
{
    (void)key;
    if (tsr_json_count(*value) < r->stack->count)
        return false;
    tsr_json *kept = tsr_json_array(r->sc);
    for (uint64_t layer = 0; layer < tsr_json_count(*value); layer++)
        if (new_number(r, layer) != TSR_DROPPED)
            tsr_json_push(r->sc, kept, tsr_json_at(*value, layer));
    *value = kept;
    return true;
}

static bool layer_numbers(const renumbering *r, const char *key, tsr_json **value)
{
    if (json_object_is_type(tsr_json_at(*value, 0), json_type_boolean))
        return one_for_each(r, key, value);
    tsr_json *kept = tsr_json_array(r->sc);
    for (size_t i = 0; i < tsr_json_count(*value); i++) {
        uint64_t layer;
        if (!tsr_json_as_count(tsr_json_at(*value, i), &layer))
            return false;
        if (new_number(r, layer) != TSR_DROPPED)
            tsr_json_push(r->sc, kept, tsr_json_int(r->sc, (int64_t)new_number(r, layer)));
    }
    bool is_list = json_object_is_type(*value, json_type_array);
    *value = kept;
    return is_list;
}

static bool keyed_by_layer(const renumbering *r, const char *key, tsr_json **value)
{
    if (!json_object_is_type(*value, json_type_object))
        return one_for_each(r, key, value);
    tsr_json *kept = tsr_json_object(r->sc);
    TSR_EACH_MEMBER(member, *value) {
        uint64_t layer;
        if (!tsr_match(member.key, "#", &layer))
            return false;
        if (new_number(r, layer) != TSR_DROPPED)
            tsr_json_set(r->sc, kept, tsr_format(r->sc, "%" PRIu64, new_number(r, layer)),
                         member.value);
    }
    *value = kept;
    return true;
}

static bool count_from_start(const renumbering *r, const char *key, tsr_json **value)
{
    (void)key;
    uint64_t first, kept = 0;
    if (!tsr_json_as_count(*value, &first))
        return false;
    for (uint64_t layer = 0; layer < first && layer < r->stack->count; layer++)
        kept += r->new_numbers[layer] != TSR_DROPPED;
    *value = tsr_json_int(r->sc, (int64_t)kept);
    return true;
}

/* Of Gemma 4's layers that borrow keys and values, whose lenders the family looks after. */
static bool count_from_end(const renumbering *r, const char *key, tsr_json **value)
{
    (void)key;
    uint64_t last, kept = 0;
    if (!r->model->family || !tsr_json_as_count(*value, &last))
        return false;
    for (uint64_t layer = 0; layer < r->stack->count; layer++)
        kept += r->stack->count - layer <= last && r->new_numbers[layer] != TSR_DROPPED;
    *value = tsr_json_int(r->sc, (int64_t)kept);
    return true;
}

/* True as it stands if every kept block moves by whole periods, and of no account if a list
 * says the same thing. */
static bool period(const renumbering *r, const char *key, tsr_json **value)
{
    uint64_t length;
    bool holds = tsr_json_as_count(*value, &length);
    for (uint64_t layer = 0; holds && length && layer < r->stack->count; layer++)
        holds =
            r->new_numbers[layer] == TSR_DROPPED || (layer - r->new_numbers[layer]) % length == 0;
    if (holds || !r->moves)
        return true;
    const char *list = strstr(key, "no_rope") ? "no_rope_layers"
                       : strstr(key, "moe")   ? "moe_layers"
                       : strstr(key, "attn") || strstr(key, "window") || strstr(key, "attention")
                           ? "layer_types"
                           : "";
    *value = NULL;
    const tsr_json *listed = tsr_json_get(r->stack->config, list);
    return r->model->family ? listed != NULL : tsr_json_count(listed) > 0;
}

/* GGUF has one value for all blocks, or one for each. */
static bool one_or_each(const renumbering *r, const char *key, tsr_json **value)
{
    return !json_object_is_type(*value, json_type_array) || one_for_each(r, key, value);
}

static bool period_or_each(const renumbering *r, const char *key, tsr_json **value)
{
    return (json_object_is_type(*value, json_type_array) ? one_for_each : period)(r, key, value);
}

static bool only_in_place(const renumbering *r, const char *key, tsr_json **value)
{
    (void)key, (void)value;
    return !r->moves;
}

static bool impossible(const renumbering *r, const char *key, tsr_json **value)
{
    (void)r, (void)key, (void)value;
    return false;
}

/* ---- Module names in a quantization_config -------------------------------------------------- */

static bool starts_numbers(const char *regex)
{
    return *regex && strchr("[(0123456789", *regex);
}

/* The text with its layer's new number; NULL if that layer is gone. Clears *ok for a regular
 * expression that picks layers in some cleverer way. */
static const char *rename_module(const renumbering *r, const char *text, bool *ok)
{
    const char *pattern = r->stack->pattern, *word = pattern + strlen(pattern) - strlen(".#.");
    size_t length = 0;
    for (; word > pattern && word[-1] != '.'; word--)
        length++;
    word = tsr_substring(r->sc, word, length);
    for (const char *at = text; (at = strstr(at, word)); at++) {
        const char *number = at + length + (at[length] == '\\');
        if (*number++ != '.' || (at > text && !strchr(".*:^", at[-1])))
            continue;
        if (tsr_match_any(tsr_substring(r->sc, text, (size_t)(at - text)), TSR_SIDE_STACKS) &&
            !tsr_match_any(pattern, TSR_SIDE_STACKS))
            return text;
        uint64_t layer;
        const char *rest = tsr_match_start(number, "#", &layer);
        if (!rest || (*rest && !strchr(".\\$", *rest))) {
            *ok &= !starts_numbers(number) || tsr_after(number, "[0-9]+") ||
                   tsr_after(number, "(\\d+)");
            continue;
        }
        if (new_number(r, layer) == TSR_DROPPED)
            return NULL;
        return tsr_format(r->sc, "%.*s%" PRIu64 "%s", (int)(number - text), text,
                          new_number(r, layer), rest);
    }
    const char *bare = strstr(text, ".*\\."); /* a number with no word before it */
    *ok &= !r->moves || !bare || !starts_numbers(bare + 4);
    return text;
}

static bool module_names(const renumbering *r, const char *key, tsr_json **value)
{
    bool ok = true, is_object = json_object_is_type(*value, json_type_object);
    if (!is_object && !json_object_is_type(*value, json_type_array))
        return true;
    tsr_json *kept = is_object ? tsr_json_object(r->sc) : tsr_json_array(r->sc);
    TSR_EACH_MEMBER(member, *value) {
        const char *name = rename_module(r, member.key, &ok);
        ok &= module_names(r, key, &member.value);
        if (name)
            tsr_json_set(r->sc, kept, name, member.value);
    }
    for (size_t i = 0; i < tsr_json_count(*value); i++) {
        tsr_json *item = tsr_json_at(*value, i);
        const char *text = tsr_json_as_text(item),
                   *name = text ? rename_module(r, text, &ok) : NULL;
        ok &= module_names(r, key, &item);
        if (name || !text)
            tsr_json_push(r->sc, kept, text ? tsr_json_text(r->sc, name) : item);
    }
    *value = kept;
    return ok;
}

/* Some quantisers keep their lists in a file of their own. */
static bool follow_file(const renumbering *r, tsr_table *files, const char *name)
{
    tsr_json *json;
    if (!tsr_side_json(r->sc, files, name, &json))
        return false;
    if (!module_names(r, name, &json))
        return tsr_fail(r->sc, "unsure", r->model->path,
                        "%s picks layers by a pattern that Tonsor cannot renumber" TSR_FIX
                        "name each module there in full",
                        name);
    return !json || tsr_side_json_set(r->sc, files, name, json);
}

/* ---- The rules ------------------------------------------------------------------------------ */

/* The first that matches applies. Those that are guesses at a key's meaning are not applied to a
 * known family, whose code reads no such key. */
static const struct {
    const char *keys;
    rule_fn *apply;
    bool tells_kinds, is_guess;
} rules[] = {
    {"*nextn_predict_layers num_mtp_* mtp_num_* mtp_*layer_types mtp_layers_block_type "
     "mtp_transformer_layers mtp_hybrid_override_pattern mtp_local_layer_ids",
     leave, false, false},
    {"layer_types mlp_layer_types no_rope_layers layer_rope_theta layers_block_type *_per_layer "
     "activation_sparsity_pattern",
     one_for_each, true, false},
    {"mlp_only_layers moe_layers cross_attention_layers full_attn_idxs attn_layer_indices "
     "drop_attn_list drop_mlp_list",
     layer_numbers, true, false},
    {"per_layer_config pruned_heads", keyed_by_layer, true, false},
    {"attention_head_count attention_head_count_kv *feed_forward_length swiglu_clamp_* xielu_*",
     one_or_each, true, false},
    {"attention_sliding_window_pattern", period_or_each, true, false},
    {"max_window_layers first_k_dense_replace num_dense_layers leading_dense_block_count",
     count_from_start, true, false},
    {"num_kv_shared_layers", count_from_end, true, false},
    {"*sliding_window_pattern decoder_sparse_step interleave_moe_layer_step no_rope_layer_interval "
     "*_layer_period moe_every_n_layers "
     "moe_layer_freq full_attention_interval global_attn_every_n_layers",
     period, false, false},
    {"quantization_config compression_config quantization", module_names, false, false},
    {"scale_attn_by_inverse_layer_idx", only_in_place, false, false},
    {"*layer_norm* *layernorm* *layerdrop* *layer_scale* *_layer_offset *_token_id *_tokens "
     "architectures",
     leave, false, true},
    {"*layer* *every* *interval* *period* *depth* *pattern* attention_types", impossible, false,
     true},
};

static bool is_unset(const tsr_json *value)
{
    if (json_object_is_type(value, json_type_array))
        return tsr_json_count(value) == 0;
    return !json_object_is_type(value, json_type_object) && !json_object_get_boolean(value);
}

static const char *remedy(const renumbering *r, const char *key, rule_fn *rule)
{
    uint64_t length = tsr_json_get_count(r->stack->config, key, 0);
    if ((rule == period || rule == period_or_each) && length)
        return tsr_format(r->sc, "drop only the last blocks, or %" PRIu64 " in a row", length);
    if (rule == module_names)
        return "name each module there in full";
    if (r->model->family)
        return "drop only the last blocks, or keep the numbering with --attn and --mlp";
    return tsr_format(r->sc, "if it does not matter, remove it with --set %s%s=null",
                      r->stack->config == r->model->config ? "" : "text_config.", key);
}

static bool follow(const renumbering *r, tsr_json *config, const char *key, bool *described)
{
    tsr_json *value = tsr_json_get(config, key);
    size_t i = 0;
    while (i < TSR_COUNT(rules) && !tsr_match_any(key, rules[i].keys))
        i++;
    bool ruled = i < TSR_COUNT(rules);
    if (is_unset(value) || tsr_equal(key, r->stack->count_key) ||
        (r->model->family && (!ruled || rules[i].is_guess)))
        return true;

    /* A list of just the right length may be a coincidence or may not. */
    if (ruled ? !rules[i].apply(r, key, &value) : tsr_json_count(value) == r->stack->count)
        return tsr_fail(
            r->sc, "unsure", r->model->path,
            "the config's %s, %.200s, may depend on the blocks' numbers, and Tonsor cannot keep it "
            "true" TSR_FIX "%s",
            key, tsr_json_dump(r->sc, tsr_json_get(config, key), 0),
            remedy(r, key, ruled ? rules[i].apply : NULL));
    bool is_same_for_all = ruled &&
                           (rules[i].apply == one_or_each || rules[i].apply == period_or_each) &&
                           !tsr_json_count(value);
    *described |= ruled && rules[i].tells_kinds && !is_same_for_all;
    if (value)
        tsr_json_set(r->sc, config, key, value);
    else
        tsr_json_remove(config, key);
    return true;
}

/* ---- What the config leaves to the model's code --------------------------------------------- */

/* Many types give a window to every second or fourth layer unless a list says otherwise, and the
 * tensors do not show it. */
static bool may_hide_windows(const tsr_json *config, const char *type)
{
    TSR_EACH_MEMBER(member, config)
        if (!is_unset(member.value) &&
            tsr_match_any(member.key, "layer_types layers_block_type *sliding_window_pattern "
                                      "global_attn_every_n_layers"))
            return false;
    return (!is_unset(tsr_json_get(config, "sliding_window")) ||
            !is_unset(tsr_json_get(config, "local_attention"))) &&
           tsr_json_get_bool(config, "use_sliding_window", true) &&
           !tsr_is_one_of(type, "phimoe starcoder2");
}

/* The same in GGUF, where only some architectures read a key for it. Others leave RoPE out of every
 * fourth block. */
static bool gguf_hides_kinds(const tsr_json *config, const char *architecture)
{
    return tsr_is_one_of(architecture, "smollm3 llama4 smallthinker afmoe exaone4") ||
           (!is_unset(tsr_json_get(config, "attention_sliding_window")) &&
            !tsr_json_get(config, "attention_sliding_window_pattern"));
}

/* Lists what would otherwise be derived from the new numbers, or fails if that is not known. The
 * language model inside a larger one may be of a known family. */
static bool make_explicit(const renumbering *r, tsr_model *model)
{
    tsr_model *text = model;
    if (r->stack->config != model->config) {
        text = tsr_config_text_part(r->sc, model);
        text->dims.layers = r->stack->count;
    }
    if (text->family) {
        if (text->family->list_layers)
            text->family->list_layers(r->sc, text);
        return true;
    }
    const char *type = tsr_model_type(text);
    if (tsr_is_one_of(type, "diffllama esmc gguf/minicpm gguf/minicpm3 gguf/gemma2 gguf/gemma3"))
        return tsr_fail(r->sc, "unsure", model->path,
                        "a %s block computes with its own number or with the number of blocks, so "
                        "the kept ones would change" TSR_FIX "drop them with the model's own code",
                        type);
    const char *architecture = tsr_after(type, "gguf/");
    if (architecture && r->moves && gguf_hides_kinds(text->config, architecture))
        return tsr_fail(r->sc, "unsure", model->path,
                        "llama.cpp tells the kinds of attention in a %s model apart by the blocks' "
                        "numbers, which would change" TSR_FIX "drop only the last blocks",
                        architecture);
    return !r->moves || !may_hide_windows(text->config, type) ||
           tsr_fail(r->sc, "unsure", model->path,
                    "the config has a sliding window, but no layer_types to say which blocks use "
                    "it" TSR_FIX "drop only the last blocks, or save the config again with a "
                    "current transformers, which lists them");
}

/* transformers 4 repeats some of a text_config's keys beside it. */
static void update_repeats(tsr_scope *sc, tsr_json *outer, const tsr_json *before,
                           const tsr_json *after)
{
    TSR_EACH_MEMBER(member, before) {
        tsr_json *value = tsr_json_get(after, member.key);
        if (!member.value || !tsr_json_equal(tsr_json_get(outer, member.key), member.value))
            continue;
        if (value)
            tsr_json_set(sc, outer, member.key, value);
        else
            tsr_json_remove(outer, member.key);
    }
}

bool tsr_config_drop_blocks(tsr_scope *sc, tsr_model *model, const tsr_stack *stack,
                            const bool *dropped, bool *described)
{
    renumbering r = {sc, model, stack, tsr_stack_renumbering(sc, stack, dropped), false};
    uint64_t kept = stack->counts_predictors ? stack->predictors : 0;
    for (uint64_t layer = 0; layer < stack->count; layer++) {
        kept += !dropped[layer];
        r.moves |= !dropped[layer] && r.new_numbers[layer] != layer;
    }
    *described = false;
    if (!stack->config)
        return true;
    if (!make_explicit(&r, model))
        return false;

    bool ok = follow_file(&r, &model->files, "hf_quant_config.json") &&
              follow_file(&r, &model->files, "quantize_config.json") &&
              follow_file(&r, &model->files, "quant_config.json");
    if (stack->config != model->config)
        ok &= follow(&r, model->config, "quantization_config", described) &&
              follow(&r, model->config, "compression_config", described) &&
              follow(&r, model->config, "quantization", described);
    const tsr_json *before = tsr_json_copy(sc, stack->config);
    TSR_EACH_MEMBER(member, before)
        ok &= follow(&r, stack->config, member.key, described);
    if (model->family)
        tsr_config_set_count(sc, model, "num_hidden_layers", kept);
    tsr_json_set_count(sc, stack->config, stack->count_key, kept);
    if (stack->config != model->config)
        update_repeats(sc, model->config, before, stack->config);
    return ok;
}
