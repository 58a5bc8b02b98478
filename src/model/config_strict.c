/* What transformers 5 refuses in a config. Its classes hold each field to a type, in which 30 is no
 * float and 2048.0 no integer. A value whose meaning is plain is mended as it is written. */
#include "model/config_rope.h"

#include "base/context.h"
#include "model/stock.h"

/* ---- Types ---------------------------------------------------------------------------------- */

typedef enum {
    FLAG,
    FLOAT,
    NUMBER,
    TEXT,
    TEXTS,
    INTEGERS,
    ONE_OR_MORE,
    OBJECT,
    INTEGER
} field_type;

/* A key has the same type in nearly every family that has it. The first that matches applies. */
static const struct {
    const char *keys, *name;
} types[] = {
    [FLAG] = {"use_* tie_* is_* output_* scale_attn_* *_bias *_attn norm_topk_prob return_dict "
              "add_cross_attention summary_use_proj summary_proj_to_labels rope_interleave "
              "qk_layernorm do_layer_norm_before _remove_final_layer_norm *_affine enable_* "
              "attention_k_eq_v attn_temperature_tuning",
              "true or false"},
    [FLOAT] = {"*_eps *_epsilon *_softcapping initializer_range router_* init_std "
               "routed_scaling_factor logit_scale attn_scale clip_qkv",
               "a number with a decimal point"},
    [NUMBER] = {"*dropout *_pdrop *_multiplier logits_scaling layerdrop", "a number"},
    [TEXT] = {"hidden_act* activation_function summary_* topk_method", "a name"},
    [TEXTS] = {"architectures layer_types", "a list of names"},
    [INTEGERS] = {"mlp_only_layers no_rope_layers moe_layers", "a list of whole numbers"},
    [ONE_OR_MORE] = {"eos_token_id", "a whole number, or a list of them"},
    [OBJECT] = {"rope_scaling rope_parameters", "an object"},
    [INTEGER] = {"*", "a whole number"},
};

/* Every family has these, beside its own and those with defaults. */
#define COMMON_FIELDS                                                                              \
    "use_cache tie_word_embeddings initializer_range is_encoder_decoder chunk_size_feed_forward"
#define COMMON_NULLABLE                                                                            \
    "architectures return_dict output_hidden_states pad_token_id bos_token_id eos_token_id "       \
    "rope_scaling rope_parameters sliding_window"

/* These have defaults and are no fields. */
#define UNTYPED                                                                                    \
    "rope_theta rope_local_base_freq partial_rotary_factor sliding_window_pattern "                \
    "full_attention_interval global_head_dim"

/* Without a table, these are the keys whose type is the same wherever they are fields. */
#define USUAL_FIELDS                                                                               \
    "max_position_embeddings hidden_size num_hidden_layers num_attention_heads vocab_size "        \
    "num_key_value_heads head_dim sliding_window final_logit_softcapping attn_logit_softcapping "  \
    "use_cache tie_word_embeddings"

static bool is_of(const tsr_model *model, const char *family)
{
    return model->family && tsr_equal(model->family->model_type, family);
}

static bool is_nullable(const tsr_model *model, const char *key)
{
    if (!model->family)
        return !tsr_equal(key, "use_cache");
    if (is_of(model, "gemma4_text") && tsr_equal(key, "sliding_window"))
        return false;
    return tsr_is_one_of(key, COMMON_NULLABLE) || tsr_is_one_of(key, model->family->nullable);
}

bool tsr_config_is_field(const tsr_model *model, const char *key)
{
    if (!model->family)
        return tsr_is_one_of(key, USUAL_FIELDS);
    if (tsr_match_any(key, "rope_* sliding_window") && !tsr_config_has_default(model, key))
        return tsr_equal(key, "rope_parameters") && model->family->rope.used;
    return is_nullable(model, key) || tsr_is_one_of(key, COMMON_FIELDS) ||
           tsr_is_one_of(key, model->family->fields) ||
           (tsr_config_has_default(model, key) && !tsr_is_one_of(key, UNTYPED));
}

/* Gemma 4's use_bidirectional_attention names the inputs that it holds for. */
static field_type type_of(const tsr_model *model, const char *key)
{
    if (is_of(model, "gemma4_text") && tsr_equal(key, "use_bidirectional_attention"))
        return TEXT;
    if (is_of(model, "deepseek_v2") && tsr_equal(key, "attention_dropout"))
        return FLOAT;
    field_type t = 0;
    while (!tsr_match_any(key, types[t].keys))
        t++;
    return t;
}

static tsr_json *as_type(tsr_scope *sc, field_type t, tsr_json *value);

static tsr_json *as_list(tsr_scope *sc, field_type t, tsr_json *value)
{
    if (!json_object_is_type(value, json_type_array))
        return NULL;
    tsr_json *list = tsr_json_array(sc);
    bool same = true;
    for (size_t i = 0; i < tsr_json_count(value); i++) {
        tsr_json *item = as_type(sc, t, tsr_json_at(value, i));
        if (!item)
            return NULL;
        same &= tsr_json_push(sc, list, item) == tsr_json_at(value, i);
    }
    return same ? value : list;
}

/* The value itself if it has the type, else one of the type that means the same, else NULL. */
static tsr_json *as_type(tsr_scope *sc, field_type t, tsr_json *value)
{
    uint64_t count;
    switch (t) {
    case FLAG:
        if (tsr_json_as_count(value, &count)) /* Llama 4 was published with a 4 for true */
            return tsr_json_bool(sc, count);
        return json_object_is_type(value, json_type_boolean) ? value : NULL;
    case FLOAT:
        if (json_object_is_type(value, json_type_int))
            return tsr_json_real(sc, json_object_get_double(value));
        return json_object_is_type(value, json_type_double) ? value : NULL;
    case NUMBER: return tsr_json_is_number(value) ? value : NULL;
    case TEXT: return tsr_json_as_text(value) ? value : NULL;
    case TEXTS: return as_list(sc, TEXT, value);
    case INTEGERS: return as_list(sc, INTEGER, value);
    case ONE_OR_MORE:
        return as_type(sc, json_object_is_type(value, json_type_array) ? INTEGERS : INTEGER, value);
    case OBJECT: return json_object_is_type(value, json_type_object) ? value : NULL;
    default:
        if (json_object_is_type(value, json_type_int))
            return value;
        return tsr_json_as_count(value, &count) ? tsr_json_int(sc, (int64_t)count) : NULL;
    }
}

/* What transformers 4 made of a null, or NULL if nothing. */
static tsr_json *in_place_of_null(tsr_scope *sc, const tsr_model *model, const char *key)
{
    if (tsr_equal(key, "head_dim") && model->dims.head_dim)
        return tsr_json_int(sc, (int64_t)model->dims.head_dim);
    if (tsr_equal(key, "num_key_value_heads"))
        return tsr_config_get(model, "num_attention_heads");
    return type_of(model, key) == FLAG ? tsr_json_bool(sc, tsr_equal(key, "use_cache")) : NULL;
}

/* ---- Reviewing ------------------------------------------------------------------------------ */

typedef struct {
    tsr_scope *sc;
    tsr_model *model;      /* or its text_config */
    const char *prefix;    /* of the keys, for messages */
    tsr_severity severity; /* an error, unless other code than Tonsor knows will read the config */
    bool mends;
    bool mended, refused;
} review;

static void refuse(review *r, const char *why, const char *fix)
{
    tsr_say(r->sc, r->severity, "bad-config", r->model->path,
            "transformers 5 refuses this config: %s" TSR_FIX "%s", why, fix);
    r->refused |= r->severity == TSR_ERROR;
}

/* With NULL for `right`, the key must go. */
static void correct(review *r, const char *key, tsr_json *right)
{
    tsr_scope *sc = r->sc;
    tsr_json *config = r->model->config;
    const char *found =
        tsr_json_has(config, key) ? tsr_json_dump(sc, tsr_json_get(config, key), 0) : "absent";
    const char *wanted = right ? tsr_json_dump(sc, right, 0) : "left out";
    if (!r->mends) {
        refuse(
            r, tsr_format(sc, "%s%s is %.100s, and must be %.100s", r->prefix, key, found, wanted),
            tsr_format(sc, "correct it, or write a copy that has it right: tonsor convert %s OUT",
                       tsr_shell_word(sc, r->model->path)));
        return;
    }
    tsr_note(sc, "retyped", r->model->path,
             "%s%s is %.100s, which transformers 5 refuses, so it is %s%.100s", r->prefix, key,
             found, right ? "written as " : "", wanted);
    if (right)
        tsr_json_set(sc, config, key, right);
    else
        tsr_json_remove(config, key);
    r->mended = true;
}

static void review_field(review *r, const char *own_key, tsr_json *value)
{
    tsr_scope *sc = r->sc;
    const char *key = tsr_config_usual_key(r->model, own_key);
    if (!tsr_config_is_field(r->model, key) || (!value && is_nullable(r->model, key)))
        return;
    tsr_json *right =
        value ? as_type(sc, type_of(r->model, key), value) : in_place_of_null(sc, r->model, key);
    bool is_idle_null = !value && !tsr_config_has_default(r->model, key); /* in no arithmetic */
    if (right ? right != value : is_idle_null)
        correct(r, own_key, right);
    else if (!right && r->model->family)
        refuse(r,
               tsr_format(sc, "%s%s is %.100s, and must be %s", r->prefix, own_key,
                          tsr_json_dump(sc, value, 0), types[type_of(r->model, key)].name),
               tsr_format(sc, "correct it, or pass --set %s%s=VALUE", r->prefix, own_key));
}

/* It is looked up among torch's names. */
static void review_dtype(review *r, const char *key)
{
    const char *name = tsr_json_get_text(r->model->config, key);
    tsr_dtype dtype = name ? tsr_dtype_parse(name) : TSR_NO_DTYPE;
    if (tsr_dtype_is_wide_float(dtype) && !tsr_equal(name, tsr_dtypes[dtype].torch) &&
        !tsr_is_one_of(name, "half float double"))
        correct(r, key, tsr_json_text(r->sc, tsr_dtypes[dtype].torch));
}

static bool needs(const review *r, const char *key)
{
    return r->model->family->needs && r->model->family->needs(r->sc, r->model, key);
}

/* Qwen makes no mask for a window that is switched off, and still looks for it. */
static void review_layer_types(review *r)
{
    tsr_scope *sc = r->sc;
    const tsr_json *listed = tsr_json_get(r->model->config, "layer_types");
    bool has_window = tsr_config_window(r->model) || needs(r, "sliding_window"), same = true;
    const char *windowed = tsr_config_window_type(r->model);
    tsr_json *right = tsr_json_array(sc);
    for (size_t i = 0; i < tsr_json_count(listed); i++) {
        const char *type = tsr_json_as_text(tsr_json_at(listed, i));
        if (type && !tsr_equal(type, "full_attention") && !tsr_equal(type, windowed)) {
            refuse(r,
                   tsr_format(sc,
                              "%slayer_types has %.100s, and this family knows only "
                              "full_attention and %s",
                              r->prefix, type, windowed),
                   "correct it, or change it with --set");
            return;
        }
        same &= has_window || !tsr_equal(type, windowed);
        tsr_json_push(sc, right, tsr_json_text(sc, "full_attention"));
    }
    if (!same)
        correct(r, "layer_types", right);
}

/* These pass the config's class, and fail when the model is built or run. A later transformers may
 * know more activations, and doctor has its own check of token ids. */
static void review_values(review *r)
{
    static const char activations[] =
        "gelu gelu_10 gelu_accurate gelu_fast gelu_new gelu_python gelu_python_tanh "
        "gelu_pytorch_tanh hardswish laplace leaky_relu linear mish prelu quick_gelu relu relu2 "
        "relu6 sigmoid silu sqrtsoftplus swish tanh xielu";
    tsr_scope *sc = r->sc;
    const tsr_model *model = r->model;
    TSR_EACH_MEMBER(member, model->config) {
        const char *name = tsr_json_as_text(member.value);
        if (name && tsr_match_any(member.key, "hidden_act* activation_function") &&
            tsr_config_is_field(model, member.key) && !tsr_is_one_of(name, activations))
            tsr_warn(sc, "bad-config", model->path,
                     "%s%s is %.100s, an activation that transformers 5.17 does not have" TSR_FIX
                     "correct it, or change it with --set",
                     r->prefix, member.key, name);
    }
    uint64_t chosen = tsr_config_count(model, "num_experts_per_tok", 0);
    if (model->dims.experts && chosen > model->dims.experts)
        refuse(r,
               tsr_format(sc,
                          "%snum_experts_per_tok is %" PRIu64 ", and there are only %" PRIu64
                          " experts",
                          r->prefix, chosen, model->dims.experts),
               "correct it, or change it with --set");
    uint64_t pad = tsr_json_get_count(model->config, "pad_token_id", 0);
    if (r->mends && model->dims.vocab && pad >= model->dims.vocab)
        tsr_warn(sc, "token-out-of-range", model->path,
                 "%spad_token_id is %" PRIu64 ", but the embedding has only %" PRIu64
                 " rows, which stops most models from loading" TSR_FIX
                 "pass --set pad_token_id=null, or the id that the tokenizer gives that token",
                 r->prefix, pad, model->dims.vocab);
}

static void review_family(review *r)
{
    tsr_scope *sc = r->sc;
    const tsr_model *model = r->model;
    const tsr_dims *d = &model->dims;
    if (d->head_dim && !tsr_config_get(model, "head_dim") && needs(r, "head_dim"))
        correct(r, "head_dim", tsr_json_int(sc, (int64_t)d->head_dim));
    /* A window as long as the context hides nothing. */
    if (d->positions && !tsr_config_get(model, "sliding_window") && needs(r, "sliding_window"))
        correct(r, "sliding_window", tsr_json_int(sc, (int64_t)d->positions));
    if (model->family->window.listed)
        review_layer_types(r);
    review_values(r);
    const tsr_json *older = tsr_json_get(model->config, "rope_scaling");
    if (tsr_equal(tsr_json_get_text(older, "type"), "su") && !tsr_json_has(older, "rope_theta"))
        correct(r, "rope_scaling", tsr_rope_older_scaling(sc, model));
    const char *objection = tsr_rope_objection(sc, model);
    if (objection)
        refuse(r, objection, "correct it, or change it with --set");
    if (d->heads && d->hidden % d->heads && model->family->heads_divide_hidden)
        refuse(r,
               tsr_format(sc,
                          "%shidden_size, %" PRIu64 ", is not a multiple of the %" PRIu64 " heads",
                          r->prefix, d->hidden, d->heads),
               model->family->plain_llama
                   ? "a Llama without biases is a Mistral, which has no such rule: pass --set "
                     "model_class=MistralForCausalLM --set sliding_window=null"
                   : "keep it as GGUF, or cut the model to a head count that divides it");
}

static void review_part(review *r, tsr_model *part, const char *prefix, bool has_own_code)
{
    r->model = part;
    r->prefix = prefix;
    r->severity = part->family && !has_own_code ? TSR_ERROR : TSR_WARNING;
    if (part->family && !part->config_missing)
        tsr_dims_read(tsr_scope_muted(r->sc), part); /* whose failure opening has reported */
    TSR_EACH_MEMBER(member, tsr_json_copy(r->sc, part->config))
        review_field(r, member.key, member.value);
    if (tsr_json_has(part->config, "auto_map") && !tsr_json_get(part->config, "auto_map"))
        correct(r, "auto_map", NULL);
    review_dtype(r, "dtype");
    review_dtype(r, "torch_dtype");
    if (part->family)
        review_family(r);
}

static void review_all(review *r, tsr_model *model)
{
    if (model->family && model->family->only_own_code)
        return;
    bool has_own_code = tsr_model_own_code(model);
    tsr_model *text = tsr_config_text_part(r->sc, model);
    tsr_model outer = tsr_config_outer_part(model);
    review_part(r, text ? &outer : model, "", has_own_code);
    if (text)
        review_part(r, text, "text_config.", has_own_code);
    r->model = model;
}

void tsr_config_diagnose(tsr_scope *sc, const tsr_model *model)
{
    tsr_model copy = *model;
    if (model->own_config && tsr_table_get(&model->files, "config.json"))
        review_all(&(review){.sc = sc}, &copy);
}

bool tsr_config_make_loadable(tsr_scope *sc, tsr_model *model)
{
    review r = {.sc = sc, .mends = true};
    review_all(&r, model);
    if (r.mended) /* or else it would be kept, as equal in value */
        tsr_table_remove(sc, &model->files, "config.json");
    tsr_config_make_portable(sc, model);
    return !r.refused;
}
