/* Gemma 4. The layers without a window have larger heads. The small models have an embedding for
 * each layer, and their last layers borrow keys and values; the mixture has its experts beside a
 * dense MLP. */
#include "model/families/families.h"

#include <math.h>

#include "base/context.h"
#include "model/dropped.h"

/* ---- Kinds of layer ------------------------------------------------------------------------- */

static bool slides(const tsr_model *model, uint64_t layer)
{
    return layer % 6 != 5 && layer + 1 != model->dims.layers;
}

static uint64_t first_borrower(const tsr_model *model)
{
    uint64_t layers = model->dims.layers,
             shared = tsr_config_count(model, "num_kv_shared_layers", 0);
    return shared <= layers ? layers - shared : layers;
}

static bool has_keys(const tsr_model *model, uint64_t layer)
{
    return layer < first_borrower(model);
}

static bool k_is_v(const tsr_model *model, uint64_t layer)
{
    return tsr_config_flag(model, "attention_k_eq_v") && !tsr_config_layer_slides(model, layer);
}

static bool has_values(const tsr_model *model, uint64_t layer)
{
    return has_keys(model, layer) && !k_is_v(model, layer);
}

/* The last layer of the same type that has keys; UINT64_MAX if there is none. */
static uint64_t lender_to(const tsr_model *model, uint64_t layer)
{
    uint64_t lender = first_borrower(model);
    while (lender-- &&
           tsr_config_layer_slides(model, lender) != tsr_config_layer_slides(model, layer))
        continue;
    return lender;
}

static bool has_ple(const tsr_model *model, uint64_t layer)
{
    (void)layer;
    return tsr_config_count(model, "hidden_size_per_layer_input", 0) > 0;
}

static bool is_dense(const tsr_model *model, uint64_t layer)
{
    (void)layer;
    return !tsr_config_flag(model, "enable_moe_block");
}

/* transformers saves the published global_* keys as a per_layer_config, which then outranks them.
 */
static void resize_layer(const tsr_model *model, uint64_t layer, tsr_dims *dims)
{
    const tsr_json *listed = tsr_config_get(model, "per_layer_config");
    if (!listed && !tsr_config_layer_slides(model, layer)) {
        dims->head_dim = tsr_config_count(model, "global_head_dim", dims->head_dim);
        if (k_is_v(model, layer))
            dims->kv_heads = tsr_config_count(model, "num_global_key_value_heads", dims->kv_heads);
    }
    TSR_EACH_MEMBER(own, listed) {
        uint64_t number;
        if (!tsr_match(own.key, "#", &number) || number != layer)
            continue;
        dims->head_dim = tsr_json_get_count(own.value, "head_dim", dims->head_dim);
        dims->kv_heads = tsr_json_get_count(own.value, "num_key_value_heads", dims->kv_heads);
    }
    if (!has_keys(model, layer) && tsr_config_flag(model, "use_double_wide_mlp"))
        dims->ffn *= 2;
}

/* clang-format off */
#define PLE TSR_AXIS_PLE
#define PLE_LAYERS TSR_AXIS_PLE_LAYERS

static const tsr_module_spec gemma4_outer[] = {
    {TSR_EMBEDDING,      "embed_tokens",               {VOCAB, HIDDEN},      NEVER},
    {TSR_PLE_EMBEDDING,  "embed_tokens_per_layer",     {TSR_AXIS_PLE_VOCAB, PLE_LAYERS}, WHERE(has_ple)},
    {TSR_PLE_PROJECTION, "per_layer_model_projection", {PLE_LAYERS, HIDDEN}, WHERE(has_ple)},
    {TSR_PLE_NORM,       "per_layer_projection_norm",  {PLE},                WHERE(has_ple)},
    {TSR_FINAL_NORM,     "norm",                       {HIDDEN},             NEVER},
    {TSR_HEAD,           "lm_head",                    {VOCAB, HIDDEN},      NEVER},
    {0},
};
static const tsr_module_spec gemma4_attn[] = {
    INPUT_NORM,
    {TSR_Q,             "self_attn.q_proj",         {Q, HIDDEN},     OPTIONAL_BIAS},
    {TSR_K,             "self_attn.k_proj",         {KV, HIDDEN},    OPTIONAL_BIAS, WHERE(has_keys)},
    {TSR_V,             "self_attn.v_proj",         {KV, HIDDEN},    OPTIONAL_BIAS, WHERE(has_values)},
    {TSR_Q_NORM,        "self_attn.q_norm",         {TSR_AXIS_HEAD}, NEVER},
    {TSR_K_NORM,        "self_attn.k_norm",         {TSR_AXIS_HEAD}, WHERE(has_keys)},
    {TSR_ATTN_OUT,      "self_attn.o_proj",         {HIDDEN, Q},     OPTIONAL_BIAS},
    {TSR_ATTN_OUT_NORM, "post_attention_layernorm", {HIDDEN},        NEVER},
    {0},
};
static const tsr_module_spec gemma4_norms[] = {
    {TSR_MLP_NORM,     "pre_feedforward_layernorm",  {HIDDEN}, NEVER},
    {TSR_MLP_OUT_NORM, "post_feedforward_layernorm", {HIDDEN}, NEVER},
    {0},
};
static const tsr_module_spec gemma4_router[] = {
    {TSR_ROUTER,           "router.proj",                  {EXPERTS, HIDDEN}, NEVER},
    {TSR_ROUTER_NORM,      "router.scale",                 {HIDDEN},          BARE},
    {TSR_EXPERT_SCALES,    "router.per_expert_scale",      {EXPERTS},         BARE},
    {TSR_DENSE_OUT_NORM,   "post_feedforward_layernorm_1", {HIDDEN},          NEVER},
    {TSR_EXPERTS_NORM,     "pre_feedforward_layernorm_2",  {HIDDEN},          NEVER},
    {TSR_EXPERTS_OUT_NORM, "post_feedforward_layernorm_2", {HIDDEN},          NEVER},
    {0},
};
static const tsr_module_spec gemma4_stacked[] = {
    STACKED("experts", EXPERT_FFN, TSR_AXIS_EXPERT_FFN_2),
    {0},
};
static const tsr_module_spec gemma4_block[] = {
    {TSR_PLE_GATE,     "per_layer_input_gate",      {PLE, HIDDEN},  WHERE(has_ple)},
    {TSR_PLE_OUT,      "per_layer_projection",      {HIDDEN, PLE},  WHERE(has_ple)},
    {TSR_PLE_OUT_NORM, "post_per_layer_input_norm", {HIDDEN},       WHERE(has_ple)},
    {TSR_BLOCK_SCALE,  "layer_scalar",              {TSR_AXIS_ONE}, BARE},
    {0},
};
/* clang-format on */

/* ---- The arithmetic ------------------------------------------------------------------------- */

static const char *unsupported(const tsr_model *model)
{
    enum { EXACT_IN_F32 = 1 << 24 }; /* as the engine carries a token's id */
    const tsr_dims *d = &model->dims;
    TSR_EACH_MEMBER(layer, tsr_config_get(model, "per_layer_config"))
        TSR_EACH_MEMBER(own, layer.value)
            if (!tsr_is_one_of(own.key, "head_dim num_key_value_heads"))
                return "more than the heads' size and the KV heads in its per_layer_config";
    return d->ple && (d->ple_vocab < d->vocab || d->vocab > EXACT_IN_F32)
               ? "tokens that have no per-layer embedding"
               : NULL;
}

static void describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    arch->embedding_scale = sqrtf((float)arch->hidden);
    arch->logit_cap = (float)tsr_config_real(model, "final_logit_softcapping", 0);
    arch->unsupported = unsupported(model);
    const tsr_rope_spec *rope =
        tsr_rope_for_heads(sc, model, arch->layers[arch->layer_count - 1].attention.qk_dim);
    for (size_t i = 0; i < arch->layer_count; i++) {
        tsr_layer_spec *layer = &arch->layers[i];
        layer->attention.scale = 1;
        layer->attention.rope = rope;
        layer->heads = (tsr_head_spec){.v_norm = true, .k_is_v = k_is_v(model, i)};
        layer->mlp.router.logit_scale = 1 / arch->embedding_scale;
        if (has_keys(model, i))
            continue;
        layer->heads.kv = TSR_BORROWS_KV;
        layer->heads.lender = lender_to(model, i);
        arch->layers[layer->heads.lender].heads.kv = TSR_LENDS_KV;
    }
    tsr_use_local_rope(sc, model, arch);
}

/* RoPE is made for each type of layer, and keys are lent within one. So a type has one shape. */
static const char *fault_of(const tsr_model *model, uint64_t layer)
{
    enum { MOST_CHANNELS = 1 << 16 };
    tsr_dims own = model->dims, like = own;
    resize_layer(model, layer, &own);
    if (!tsr_config_layer_slides(model, layer))
        resize_layer(model, like.layers - 1, &like);
    else if (layer + 1 == like.layers)
        return "is the last, and so must be of type full_attention";
    if (own.head_dim != like.head_dim || own.kv_heads != like.kv_heads)
        return "has other heads than the rest of its type";
    if (!own.head_dim || own.head_dim % 2 || own.head_dim > MOST_CHANNELS || !own.kv_heads ||
        own.heads % own.kv_heads)
        return "has a head size that is not even, or KV heads that do not divide its heads";
    return has_keys(model, layer) || lender_to(model, layer) != UINT64_MAX
               ? NULL
               : "is among the num_kv_shared_layers, and no other of its type has keys to lend";
}

static bool check(tsr_scope *sc, const tsr_model *model)
{
    for (uint64_t layer = model->dims.layers; layer--;)
        if (fault_of(model, layer))
            return tsr_fail(sc, "config-mismatch", model->path,
                            "by the config, layer %" PRIu64 " %s" TSR_FIX
                            "correct the config, or use --set",
                            layer, fault_of(model, layer));
    return true;
}

/* ---- Dropping ------------------------------------------------------------------------------- */

static bool lends(const tsr_model *model, tsr_group group, uint64_t layer, const bool *gone)
{
    for (uint64_t other = first_borrower(model); other < model->dims.layers; other++) {
        bool is_left = !(gone && gone[other]) &&
                       !(group == TSR_GROUP_ATTN && tsr_model_is_dropped(model, group, other));
        if (is_left && lender_to(model, other) == layer)
            return true;
    }
    return false;
}

static const char *why_needed(const tsr_model *model, tsr_group group, uint64_t layer,
                              const bool *gone)
{
    if (group != TSR_GROUP_DENSE && lends(model, group, layer, gone))
        return "lends its keys and values to the later layers of its type";
    uint64_t last = model->dims.layers - 1;
    while (gone && last && gone[last])
        last--;
    bool ends_badly = !gone || tsr_config_layer_slides(model, last);
    return group == TSR_GROUP_BLOCK && layer + 1 == model->dims.layers && ends_badly
               ? "is the last, and the model must end in a block with full attention"
               : NULL;
}

/* clang-format off */
const tsr_family tsr_gemma4_family = {
    .model_type = "gemma4_text", .architecture = "Gemma4ForCausalLM", LLAMA_NAMES,
    .modules = {gemma4_outer, gemma4_attn, gemma4_norms, tsr_unbiased_mlp, gemma4_router, NULL,
                gemma4_stacked, NULL, gemma4_block},
    .spare = "self_attn.k_proj.* self_attn.v_proj.* self_attn.k_norm.*",
    .describe = describe, .check = check, .resize_layer = resize_layer,
    .is_dense = is_dense, .keeps_dense = true, .list_layers = tsr_list_layer_types,
    .why_needed = why_needed,
    .rope = {.used = true, .local = true, .only_newer = true},
    .window = {.used = true, .listed = true, .slides = slides},
    .activation_key = "hidden_activation", .bidirectional_key = "use_bidirectional_attention",
    DEFAULTS(262144, 2304, 9216, 30, 8, 131072,
             "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-06,
             "sliding_window": 512, "num_key_value_heads": 4, "head_dim": 256,
             "global_head_dim": 512, "num_global_key_value_heads": null,
             "attention_k_eq_v": false, "num_kv_shared_layers": 0, "use_double_wide_mlp": false,
             "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
             "enable_moe_block": false, "num_local_experts": null, "num_experts_per_tok": null,
             "moe_intermediate_size": null, "final_logit_softcapping": null,
             "use_bidirectional_attention": null, "tie_word_embeddings": true,
             "rope_theta": 1000000.0, "rope_local_base_freq": 10000.0,
             "rope_parameters": {
                 "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
                 "full_attention": {"rope_type": "proportional", "rope_theta": 1000000.0,
                                    "partial_rotary_factor": 0.25}}),
    .fields = "attention_bias",
    .nullable = "attention_dropout layer_types final_logit_softcapping num_local_experts "
                "num_experts_per_tok moe_intermediate_size use_bidirectional_attention "
                "num_global_key_value_heads",
    KEY_ALIASES({"num_local_experts", "num_experts", NULL},
                {"num_experts_per_tok", "top_k_experts", NULL}),
};
/* clang-format on */
