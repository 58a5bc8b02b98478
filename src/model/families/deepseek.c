/* DeepSeek's mixtures. The first has shared experts beside the routed ones, V2 adds latent
 * attention and routing by groups, and V3 scores its experts by a sigmoid. */
#include "model/families/families.h"

#include <math.h>

#include "base/context.h"

static bool has_q_latent(const tsr_model *model, uint64_t layer)
{
    (void)layer;
    return tsr_config_get(model, "q_lora_rank") != NULL;
}

static bool has_no_q_latent(const tsr_model *model, uint64_t layer)
{
    return !has_q_latent(model, layer);
}

static bool has_shared(const tsr_model *model, uint64_t layer)
{
    (void)layer;
    return tsr_config_count(model, "n_shared_experts", 0) > 0;
}

/* clang-format off */
#define Q_LATENT TSR_AXIS_Q_LATENT
#define KV_LATENT TSR_AXIS_KV_LATENT
#define SHARED(bias) \
    GATED_MLP(SHARED_, "mlp.shared_experts", TSR_AXIS_SHARED_EXPERTS_FFN, bias, WHERE(has_shared))

static const tsr_module_spec latent_attn[] = {
    INPUT_NORM,
    {TSR_Q,              "self_attn.q_proj",         {TSR_AXIS_MLA_Q, HIDDEN},   WHERE(has_no_q_latent)},
    {TSR_Q_DOWN,         "self_attn.q_a_proj",       {Q_LATENT, HIDDEN}, OPTIONAL_BIAS, WHERE(has_q_latent)},
    {TSR_Q_LATENT_NORM,  "self_attn.q_a_layernorm",  {Q_LATENT},                 WHERE(has_q_latent)},
    {TSR_Q_UP,           "self_attn.q_b_proj",       {TSR_AXIS_MLA_Q, Q_LATENT}, WHERE(has_q_latent)},
    {TSR_KV_DOWN,        "self_attn.kv_a_proj_with_mqa", {TSR_AXIS_KV_LATENT_ROPE, HIDDEN}, OPTIONAL_BIAS},
    {TSR_KV_LATENT_NORM, "self_attn.kv_a_layernorm", {KV_LATENT},                  NEVER},
    {TSR_KV_UP,          "self_attn.kv_b_proj",      {TSR_AXIS_MLA_KV, KV_LATENT}, NEVER},
    {TSR_ATTN_OUT,       "self_attn.o_proj",         {HIDDEN, TSR_AXIS_MLA_V},     OPTIONAL_BIAS},
    {0},
};
const tsr_module_spec tsr_deepseek_v3_router[] = {
    {TSR_ROUTER_BIAS, "mlp.gate.e_score_correction_bias", {EXPERTS},         BARE},
    {TSR_ROUTER,      "mlp.gate",                         {EXPERTS, HIDDEN}, NEVER},
    {0},
};
const tsr_module_spec tsr_deepseek_shared[] = {SHARED(NEVER), {0}};
static const tsr_module_spec v2_shared[] = {SHARED(IF("mlp_bias")), {0}};
/* clang-format on */

/* ---- The first layers are dense ------------------------------------------------------------- */

bool tsr_deepseek_is_dense(const tsr_model *model, uint64_t layer)
{
    return layer < tsr_config_count(model, "first_k_dense_replace", 0);
}

void tsr_deepseek_list_layers(tsr_scope *sc, tsr_model *model)
{
    tsr_config_set(sc, model, "first_k_dense_replace",
                   tsr_config_get(model, "first_k_dense_replace"));
}

/* transformers does not read moe_layer_freq for the later two. */
static bool first_is_dense(const tsr_model *model, uint64_t layer)
{
    uint64_t step = tsr_config_count(model, "moe_layer_freq", 1);
    return !tsr_config_get(model, "num_local_experts") || tsr_deepseek_is_dense(model, layer) ||
           !step || layer % step;
}

/* ---- Routing -------------------------------------------------------------------------------- */

static void route(const tsr_model *model, tsr_router_spec *router, size_t ranked_by)
{
    router->scale = (float)tsr_config_real(model, "routed_scaling_factor", 1);
    router->ranked_by = ranked_by;
    router->groups = ranked_by ? tsr_config_count(model, "n_group", 0) : 0;
    router->top_groups = tsr_config_count(model, "topk_group", 0);
}

/* transformers passes over the key, but a model that sets it was trained as it says. */
static void require_scoring(const tsr_model *model, tsr_arch *arch, const char *usual)
{
    const char *function = tsr_json_as_text(tsr_config_get(model, "scoring_func"));
    if (function && !tsr_equal(function, usual))
        arch->unsupported = "a scoring_func other than its family's";
}

void tsr_deepseek_v3_route(const tsr_model *model, tsr_arch *arch)
{
    EACH_LAYER(layer, arch) {
        route(model, &layer->mlp.router, 2);
        layer->mlp.router.sigmoid = true;
    }
}

static void describe_first(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    require_scoring(model, arch, "softmax");
    EACH_LAYER(layer, arch)
        layer->mlp.router.normalizes &= layer->mlp.router.top_k > 1;
}

/* ---- Latent attention ----------------------------------------------------------------------- */

static void describe_latent(tsr_scope *sc, const tsr_model *model, tsr_arch *arch, bool adjacent)
{
    tsr_llama_describe(sc, model, arch);
    const tsr_dims *d = &model->dims;
    const tsr_json *scaling = tsr_config_rope_scaling(sc, model);
    double sharpening = 1 + 0.1 * tsr_json_get_real(scaling, "mscale_all_dim", 0) *
                                log(fmax(1, tsr_json_get_real(scaling, "factor", 1)));
    EACH_LAYER(layer, arch) {
        tsr_attention_spec *a = &layer->attention;
        layer->kind = TSR_LATENT;
        layer->heads.adjacent_rope = adjacent;
        a->qk_dim += d->mla.plain_dim;
        a->v_dim = d->mla.v_dim;
        a->scale = (float)(sharpening * sharpening / sqrt((double)a->qk_dim));
    }
    if (!d->mla.q_rank && tsr_config_flag(model, "attention_bias"))
        arch->unsupported = "attention_bias and no q_lora_rank";
}

/* transformers passes over norm_topk_prob, and the publishers' code obeys it. */
static void describe_v2(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    describe_latent(sc, model, arch, true);
    require_scoring(model, arch, "softmax");
    if (tsr_config_flag(model, "norm_topk_prob") && tsr_json_get(model->config, "auto_map"))
        arch->unsupported = "norm_topk_prob and an auto_map, whose code obeys that key although "
                            "transformers does not";
    const char *method = tsr_json_as_text(tsr_config_get(model, "topk_method"));
    if (!tsr_is_one_of(method, "greedy group_limited_greedy"))
        arch->unsupported = "a topk_method other than greedy or group_limited_greedy";
    EACH_LAYER(layer, arch) {
        route(model, &layer->mlp.router, tsr_equal(method, "greedy") ? 0 : 1);
        layer->mlp.router.normalizes = false;
    }
}

static void describe_v3(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    describe_latent(sc, model, arch, tsr_config_flag(model, "rope_interleave"));
    require_scoring(model, arch, "sigmoid");
    tsr_deepseek_v3_route(model, arch);
}

static bool check_latent(tsr_scope *sc, const tsr_model *model)
{
    const tsr_dims *d = &model->dims;
    return d->kv_heads == d->heads ||
           tsr_fail(sc, "config-mismatch", model->path,
                    "num_key_value_heads is %" PRIu64
                    ", but latent attention gives each of the %" PRIu64
                    " heads keys of its own" TSR_FIX "pass --set num_key_value_heads=%" PRIu64,
                    d->kv_heads, d->heads, d->heads);
}

/* clang-format off */
#define DEEPSEEK                                                                           \
    LLAMA_NAMES, .list_layers = tsr_deepseek_list_layers, .rope = {.used = true},          \
    .own_code = "*modeling_deepseek.Deepseek* *configuration_deepseek.Deepseek*"
#define LATENT_ALIAS {"head_dim", "qk_rope_head_dim", NULL}

const tsr_family tsr_deepseek_family = {
    .model_type = "deepseek", .architecture = "DeepseekForCausalLM", DEEPSEEK,
    .modules = {tsr_llama_outer, tsr_llama_attn, tsr_llama_norms, tsr_unbiased_mlp,
                tsr_qwen_router, tsr_qwen_experts, NULL, tsr_deepseek_shared},
    .describe = describe_first, .is_dense = first_is_dense, .fixed_head_size = true,
    .only_own_code = true,
    DEFAULTS(102400, 4096, 11008, 30, 32, 2048,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
             "rope_scaling": null, "num_key_value_heads": 32, "moe_intermediate_size": 1407,
             "num_local_experts": null, "n_shared_experts": null, "num_experts_per_tok": null,
             "first_k_dense_replace": 0, "moe_layer_freq": 1, "norm_topk_prob": false),
    .fields = "attention_bias", .nullable = "",
    KEY_ALIASES({"num_local_experts", "n_routed_experts", NULL}),
};

const tsr_family tsr_deepseek_v2_family = {
    .model_type = "deepseek_v2", .architecture = "DeepseekV2ForCausalLM", DEEPSEEK,
    .modules = {tsr_llama_outer, latent_attn, tsr_llama_norms, tsr_llama_mlp,
                tsr_qwen_router, tsr_qwen_experts, tsr_qwen_stacked, v2_shared},
    .describe = describe_v2, .is_dense = tsr_deepseek_is_dense, .check = check_latent,
    DEFAULTS(102400, 4096, 11008, 32, 32, 2048,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
             "rope_scaling": null, "head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
             "kv_lora_rank": 512, "q_lora_rank": 1536, "moe_intermediate_size": 1407,
             "num_local_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": null,
             "first_k_dense_replace": 0, "routed_scaling_factor": 1.0, "topk_method": "greedy",
             "n_group": null, "topk_group": null),
    .fields = "attention_bias mlp_bias",
    .nullable = "num_key_value_heads pretraining_tp attention_dropout q_lora_rank n_group "
                "topk_group topk_method norm_topk_prob num_experts_per_tok",
    .ignored = "norm_topk_prob", .heads_divide_hidden = true,
    KEY_ALIASES({"num_local_experts", "n_routed_experts", "num_experts"}, LATENT_ALIAS),
};

const tsr_family tsr_deepseek_v3_family = {
    .model_type = "deepseek_v3", .architecture = "DeepseekV3ForCausalLM", DEEPSEEK,
    .other_type = "kimi_k2",
    .modules = {tsr_llama_outer, latent_attn, tsr_llama_norms, tsr_unbiased_mlp,
                tsr_deepseek_v3_router, tsr_qwen_experts, tsr_qwen_stacked, tsr_deepseek_shared},
    .describe = describe_v3, .is_dense = tsr_deepseek_is_dense, .check = check_latent,
    .has_predictors = true,
    DEFAULTS(129280, 7168, 18432, 61, 128, 4096,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
             "rope_scaling": null, "rope_interleave": true, "num_key_value_heads": 128,
             "head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "kv_lora_rank": 512,
             "q_lora_rank": 1536, "moe_intermediate_size": 2048, "num_local_experts": 256,
             "n_shared_experts": 1, "num_experts_per_tok": 8, "first_k_dense_replace": 3,
             "routed_scaling_factor": 2.5, "norm_topk_prob": true, "n_group": 8, "topk_group": 4),
    .fields = "attention_bias num_mtp_layers",
    .nullable = "num_key_value_heads pretraining_tp attention_dropout q_lora_rank v_head_dim "
                "n_group topk_group norm_topk_prob num_experts_per_tok first_k_dense_replace "
                "rope_interleave",
    KEY_ALIASES({"num_local_experts", "n_routed_experts", "num_local_experts"}, LATENT_ALIAS),
};
/* clang-format on */
