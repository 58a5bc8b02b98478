/* GLM-4, which norms what a sublayer gives as well as what it takes; and GLM-4.5, which does not,
 * and has DeepSeek-V3's mixture. */
#include "model/families/families.h"

static bool has_qk_norms(const tsr_model *model, uint64_t layer)
{
    (void)layer;
    return tsr_config_flag(model, "use_qk_norm");
}

/* clang-format off */
static const tsr_module_spec glm4_attn[] = {
    ATTENTION(OPTIONAL_BIAS, NEVER),
    {TSR_ATTN_OUT_NORM, "post_self_attn_layernorm", {HIDDEN}, NEVER},
    {0},
};
static const tsr_module_spec glm4_norms[] = {
    {TSR_MLP_NORM,     "post_attention_layernorm", {HIDDEN}, NEVER},
    {TSR_MLP_OUT_NORM, "post_mlp_layernorm",       {HIDDEN}, NEVER},
    {0},
};
static const tsr_module_spec moe_attn[] = {
    ATTENTION(OPTIONAL_BIAS, NEVER),
    QK_NORMS(has_qk_norms),
    {0},
};
/* clang-format on */

static void describe_moe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    tsr_deepseek_v3_route(model, arch);
}

/* clang-format off */
const tsr_family tsr_glm4_family = {
    .model_type = "glm4", .architecture = "Glm4ForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, glm4_attn, glm4_norms, tsr_fused_mlp},
    .describe = tsr_llama_describe,
    .rope = {.used = true, .partial = true, .adjacent = true},
    DEFAULTS(151552, 4096, 13696, 40, 32, 131072,
             "hidden_act": "silu", "rms_norm_eps": 1.5625e-07, "rope_theta": 10000.0,
             "rope_scaling": null, "partial_rotary_factor": 0.5, "num_key_value_heads": 2,
             "head_dim": 128, "attention_bias": true),
    .fields = "attention_dropout", .nullable = "",
};

const tsr_family tsr_glm4_moe_family = {
    .model_type = "glm4_moe", .architecture = "Glm4MoeForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, moe_attn, tsr_llama_norms, tsr_unbiased_mlp,
                tsr_deepseek_v3_router, tsr_qwen_experts, tsr_qwen_stacked, tsr_deepseek_shared},
    .describe = describe_moe, .is_dense = tsr_deepseek_is_dense,
    .list_layers = tsr_deepseek_list_layers, .has_predictors = true,
    .rope = {.used = true, .partial = true},
    DEFAULTS(151552, 4096, 10944, 46, 96, 131072,
             "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 10000.0,
             "rope_scaling": null, "partial_rotary_factor": 0.5, "num_key_value_heads": 8,
             "use_qk_norm": false, "moe_intermediate_size": 1408, "num_local_experts": 128,
             "n_shared_experts": 1, "num_experts_per_tok": 8, "first_k_dense_replace": 1,
             "routed_scaling_factor": 1.0, "norm_topk_prob": true, "n_group": 1, "topk_group": 1),
    .fields = "attention_bias attention_dropout head_dim num_mtp_layers", .nullable = "",
    KEY_ALIASES({"num_local_experts", "n_routed_experts", "num_local_experts"}),
};
/* clang-format on */
