/* Working out the config of a source that has none. */
#include "model/config.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/context.h"
#include "model/dropped.h"
#include "model/quantized.h"

void tsr_config_adopt(tsr_scope *sc, tsr_model *model, tsr_json *config, const tsr_hints *hints)
{
    const char *type = tsr_json_get_text(hints->settings, "model_type");
    model->config = config;
    model->own_config = true;
    tsr_model_set_type(sc, model, type ? type : tsr_json_get_text(config, "model_type"));
    if (type && !model->family && tsr_family_named(tsr_json_get_text(config, "model_type")))
        tsr_warn(sc, "unknown-key", model->path,
                 "%s is not a model_type that Tonsor knows; it is set, but may be a typing error",
                 type);
    tsr_config_note_repeats(sc, model, hints->settings);
    tsr_config_apply(sc, model, hints->settings);
}

bool tsr_config_is_inferable(const tsr_model *model)
{
    for (size_t i = 0; !model->wrapper && i < tsr_guessable_families(); i++)
        if (tsr_family_at(i) == model->family)
            return true;
    return false;
}

static void warn_if_blind(tsr_scope *sc, const tsr_model *model)
{
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (!tsr_model_identify(model, entry->name).spec && !tsr_is_derived_buffer(entry->name))
            return;
    tsr_warn(
        sc, "assumed", model->path,
        "--like names a %s model, but the tensors are only its decoder's, so loaders will fill "
        "its towers with random values" TSR_FIX "write the decoder with convert --text-only",
        tsr_model_type(model));
}

void tsr_config_borrow(tsr_scope *sc, tsr_model *model, const tsr_hints *hints)
{
    const char *type = tsr_json_get_text(hints->settings, "model_type");
    if (hints->like)
        model->config = tsr_json_copy(sc, hints->like->config);
    model->like_config = hints->like && !hints->like_is_source;
    if (hints->like)
        tsr_model_set_type(sc, model, type ? type : tsr_json_get_text(model->config, "model_type"));
    if (model->family && model->like_config) {
        tsr_dropped_keep_absent(sc, model);
        tsr_config_set_dtype(sc, model, tsr_model_dtype(model));
        if (!tsr_has_quantized_tensors(model))
            tsr_model_forget_quantizer(model);
        if (model->wrapper)
            warn_if_blind(sc, model);
    }
    tsr_config_apply(sc, model, hints->settings);
}

const tsr_family *tsr_family_guess(const tsr_table *tensors)
{
    const tsr_family *best = NULL;
    size_t most = 0;
    for (size_t i = 0; i < tsr_guessable_families(); i++) {
        const tsr_family *family = tsr_family_at(i);
        size_t claimed = 0;
        bool embedding = false, block = false;
        TSR_EACH(const tsr_entry, entry, tensors) {
            tsr_tensor_id id = tsr_family_identify(family, entry->name);
            if (!id.spec || (tsr_equal(id.suffix, "bias") && !id.spec->bias))
                continue;
            /* A bias that is always there is better evidence than one that may be. */
            claimed += tsr_equal(id.suffix, "bias") && !*id.spec->bias ? 2 : 1;
            embedding |= id.spec->role == TSR_EMBEDDING;
            block |= id.in_block;
        }
        if (embedding && block && claimed > most) {
            best = family;
            most = claimed;
        }
    }
    return best;
}

/* ---- Rotary buffers ------------------------------------------------------------------------- */

/* Frequency i of a head is base^(-i / count). */
static bool frequencies_fit(const double *frequencies, size_t count, double base, double tolerance)
{
    for (size_t i = 0; i < count; i++) {
        double expected = pow(base, -(double)i / (double)count);
        if (!(fabs(frequencies[i] - expected) <= tolerance * expected + 1e-7))
            return false;
    }
    return true;
}

/* The buffer may have been rounded to bf16, so prefer the base that is expected, then the roundest
 * one that fits. Returns 0 if none does, as under RoPE scaling. */
static double base_of(const double *frequencies, size_t count, double expected, double tolerance)
{
    if (frequencies_fit(frequencies, count, expected, tolerance))
        return expected;
    size_t middle = count / 2;
    double estimate = pow(frequencies[middle], -(double)count / (double)middle);
    for (int digits = 0; isfinite(estimate) && digits < 8; digits++) {
        char text[32];
        snprintf(text, sizeof text, "%.*e", digits, estimate);
        if (frequencies_fit(frequencies, count, strtod(text, NULL), tolerance))
            return strtod(text, NULL);
    }
    return 0;
}

bool tsr_facts_from_rotary(tsr_scope *sc, const tsr_model *model, const tsr_hints *hints,
                           tsr_json *facts)
{
    const tsr_tensor *buffer = NULL;
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (!buffer && tsr_match_any(entry->name, "*rotary_emb.inv_freq *rope.freqs"))
            buffer = entry->tensor;
    if (!buffer || buffer->count < 2 || buffer->count > 4096 ||
        !tsr_dtype_is_wide_float(buffer->dtype))
        return true;
    double *frequencies = TSR_ARRAY(sc, double, buffer->count);
    if (!tsr_tensor_read(sc, tsr_tensor_cast(sc, buffer, TSR_F64, ""), 0, buffer->count,
                         frequencies))
        return false;

    /* Where only part of a head is rotated, the buffer does not give the head's size. */
    if (!model->family || !model->family->rope.partial)
        tsr_json_set_count(sc, facts, "head_dim", 2 * buffer->count);
    double from_like = hints->like ? tsr_config_real(hints->like, "rope_theta", 10000) : 10000;
    double base = base_of(frequencies, buffer->count, from_like,
                          tsr_element_bytes(buffer) == 2 ? 0x1p-7 : 1e-5);
    if (base == 0)
        return true;
    tsr_json_set_real(sc, facts, "rope_theta", base);
    if (hints->like && base != from_like) {
        tsr_json_set(sc, facts, "rope_scaling", NULL);
        tsr_warn(sc, "assumed", model->path,
                 "the rotary buffers show a RoPE base of %.10g, which is used in place of the "
                 "%.10g of --like",
                 base, from_like);
    }
    return true;
}

/* ---- Sizes ---------------------------------------------------------------------------------- */

/* Sets a size unless the --like config implies it already, so that an unchanged one stays so. */
static void set_size(tsr_scope *sc, tsr_model *model, const char *key, uint64_t size,
                     uint64_t implied)
{
    bool may_default = model->like_config || tsr_config_has(model, key);
    if (size && size != (may_default ? tsr_config_count(model, key, implied) : implied))
        tsr_config_set_count(sc, model, key, size);
}

static uint64_t head_size_in(const tsr_json *values, uint64_t q_width)
{
    uint64_t heads =
        tsr_json_get_count(values, "num_attention_heads", tsr_json_get_count(values, "n_head", 0));
    return tsr_json_get_count(values, "head_dim", heads ? q_width / heads : 0);
}

static uint64_t head_size(const tsr_observed_dims *s, const tsr_json *facts, const tsr_hints *hints)
{
    uint64_t from_like = hints->like ? hints->like->dims.head_dim : 0;
    uint64_t sources[] = {s->widths[TSR_AXIS_HEAD],
                          tsr_json_get_count(facts, "head_dim", 0),
                          hints->like_is_source ? from_like : 0,
                          head_size_in(hints->settings, s->widths[TSR_AXIS_Q]),
                          head_size_in(facts, s->widths[TSR_AXIS_Q]),
                          from_like};
    for (size_t i = 0; i < TSR_COUNT(sources); i++)
        if (sources[i])
            return sources[i];
    return 0;
}

/* Several head counts fit the same matrices, so the shapes alone would not show a wrong one. */
static bool check_head_size(tsr_scope *sc, const tsr_model *model, const tsr_observed_dims *s,
                            uint64_t head_dim, const tsr_hints *hints)
{
    uint64_t q = s->widths[TSR_AXIS_Q], kv = s->widths[TSR_AXIS_KV];
    uint64_t asked = head_size_in(hints->settings, q);
    if (asked && asked != head_dim && !tsr_json_has(hints->settings, "head_dim"))
        return tsr_fail(sc, "config-mismatch", model->path,
                        "num_attention_heads is set to make heads of size %" PRIu64
                        ", but the files say that there are %" PRIu64
                        " heads of size %" PRIu64 TSR_FIX
                        "leave the setting out or, if the files are wrong, set head_dim as well",
                        asked, q / head_dim, head_dim);
    if (!asked && hints->like && head_dim == hints->like->dims.head_dim &&
        (q % head_dim || kv % head_dim))
        return tsr_fail(
            sc, "config-mismatch", model->path,
            "the heads of %s have size %" PRIu64 ", which does not divide the %" PRIu64
            " channels of this model's attention" TSR_FIX
            "give --like the model that this one came from, or pass --set num_attention_heads=N",
            hints->like->path, head_dim, q % head_dim ? q : kv);
    return true;
}

static void set_heads(tsr_scope *sc, tsr_model *model, const tsr_observed_dims *s,
                      uint64_t head_dim, bool fresh)
{
    uint64_t q = s->widths[TSR_AXIS_Q], qkv = s->widths[TSR_AXIS_QKV];
    uint64_t heads = q / head_dim,
             kv_heads = (qkv > q ? (qkv - q) / 2 : s->widths[TSR_AXIS_KV]) / head_dim;
    bool explicit = fresh && !qkv;
    set_size(sc, model, "num_attention_heads", heads, 0);
    if (explicit)
        tsr_config_set_count(sc, model, "num_key_value_heads", kv_heads);
    set_size(sc, model, "num_key_value_heads", kv_heads, heads);
    set_size(sc, model, "head_dim", head_dim,
             !explicit && heads * head_dim == s->widths[TSR_AXIS_HIDDEN] ? head_dim : 0);
}

static void set_widths(tsr_scope *sc, tsr_model *model, const tsr_observed_dims *s)
{
    for (tsr_axis axis = TSR_AXIS_HIDDEN; axis < TSR_AXIS_COUNT; axis++) {
        uint64_t unit;
        const char *key = tsr_axis_key(model, axis, &unit);
        if (key && !tsr_is_one_of(key, "num_attention_heads num_key_value_heads v_head_dim "
                                       "n_shared_experts"))
            set_size(sc, model, key, s->widths[axis] / unit, 0);
    }
    set_size(sc, model, "num_hidden_layers", s->layers, 0);

    /* The --like model's layer types can follow another layer count if they are all alike. */
    const tsr_json *types = tsr_json_get(model->config, "layer_types");
    bool uniform =
        tsr_json_count(types) && tsr_json_count(types) != s->layers && s->layers <= TSR_MAX_LAYERS;
    for (size_t i = 1; i < tsr_json_count(types); i++)
        uniform &= tsr_json_equal(tsr_json_at(types, i), tsr_json_at(types, 0));
    if (uniform) {
        tsr_json *resized = tsr_json_array(sc);
        while (tsr_json_count(resized) < s->layers)
            tsr_json_push(sc, resized, tsr_json_at(types, 0));
        tsr_config_set(sc, model, "layer_types", resized);
    }
}

static void set_biases(tsr_scope *sc, tsr_model *model)
{
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (tsr_equal(id.suffix, "bias") && id.spec->bias && *id.spec->bias &&
            !tsr_config_flag(model, id.spec->bias))
            tsr_config_set(sc, model, id.spec->bias, tsr_json_bool(sc, true));
    }
}

/* Two names on one storage are tied. Two copies may be, which is left for when bytes are read. */
static void set_tie(tsr_scope *sc, tsr_model *model, const tsr_hints *hints)
{
    const tsr_tensor *head = tsr_model_outer(sc, model, TSR_HEAD);
    const tsr_tensor *embedding = tsr_model_outer(sc, model, TSR_EMBEDDING);
    if (!head || !embedding || tsr_json_has(hints->settings, "tie_word_embeddings"))
        return;
    model->maybe_tied = !hints->like_is_source || tsr_model_is_tied(model);
    bool shared = head->identity == embedding->identity;
    if (!hints->like || shared != tsr_model_is_tied(model))
        tsr_config_set(sc, model, "tie_word_embeddings", tsr_json_bool(sc, shared));
}

/* ---- The whole ------------------------------------------------------------------------------ */

static void describe_missing(tsr_scope *sc, tsr_model *model, const tsr_observed_dims *s)
{
    model->config_missing = tsr_format(
        sc,
        "there is no config. The shapes give a %s model with %" PRIu64
        " layers, hidden size %" PRIu64 " and %" PRIu64
        " tokens, but not the number of attention heads, the norm epsilon or the tokenizer",
        model->family->model_type, s->layers, s->widths[TSR_AXIS_HIDDEN],
        s->widths[TSR_AXIS_VOCAB]);
    model->config_missing_fix =
        "pass --like MODEL (the model that this one came from), or --set num_attention_heads=N";
}

static void assume(tsr_scope *sc, tsr_model *model, const tsr_json *assumed)
{
    tsr_strings said = {0};
    TSR_EACH_MEMBER(member, assumed) {
        if (!tsr_config_has(model, member.key)) {
            tsr_config_set(sc, model, member.key, member.value);
            TSR_PUSH(sc, &said,
                     tsr_format(sc, "%s=%s", tsr_config_key(model, member.key),
                                tsr_json_dump(sc, member.value, 0)));
        }
    }
    if (said.count)
        tsr_warn(sc, "assumed", model->path,
                 "the files do not say, so this %s model is taken to have %s" TSR_FIX
                 "if that is wrong, pass --like MODEL or --set KEY=VALUE",
                 model->family->model_type, tsr_join(sc, &said, ", "));
}

bool tsr_config_infer(tsr_scope *sc, tsr_model *model, const tsr_json *assumed,
                      const tsr_json *facts, const tsr_hints *hints)
{
    const tsr_model *like = hints->like;
    model->config = like ? tsr_json_copy(sc, like->config) : tsr_json_object(sc);
    model->like_config = like != NULL;
    if (like && !hints->like_is_source)
        tsr_dropped_keep_absent(sc, model);
    if (!like || like->family != model->family)
        tsr_config_name_family(sc, model);
    TSR_EACH_MEMBER(fact, facts)
        if (!tsr_is_one_of(fact.key, "head_dim num_attention_heads") &&
            !(like && tsr_json_equal(fact.value, tsr_config_get(model, fact.key))))
            tsr_config_set(sc, model, fact.key, fact.value);

    tsr_observed_dims observed = tsr_model_observed_dims(model);
    uint64_t head_dim = head_size(&observed, facts, hints);
    if (head_dim && !check_head_size(sc, model, &observed, head_dim, hints))
        return false;
    set_widths(sc, model, &observed);
    if (head_dim)
        set_heads(sc, model, &observed, head_dim, !like);
    else
        describe_missing(sc, model, &observed);
    if (like) /* any more than the --like model's may be repeats, which the bytes will show */
        model->least_kv_heads = like->dims.kv_heads;
    set_biases(sc, model);
    set_tie(sc, model, hints);
    if (!tsr_has_quantized_tensors(model)) /* whatever the --like model has */
        tsr_json_remove(model->config, "quantization_config");
    if (!hints->like_is_source)
        tsr_config_set_dtype(sc, model, tsr_model_dtype(model));
    tsr_config_apply(sc, model, hints->settings);
    if (!like && head_dim)
        assume(sc, model, assumed);
    return true;
}
