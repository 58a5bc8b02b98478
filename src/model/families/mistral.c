/* Mistral, Ministral and Mixtral: Llamas with a sliding window, or with experts. */
#include "model/families/families.h"

/* clang-format off */
static const tsr_module_spec mixtral_router[] = {
    {TSR_ROUTER, "block_sparse_moe.gate", {EXPERTS, HIDDEN}, NEVER},
    {0},
};
static const tsr_module_spec mixtral_experts[] = {
    {TSR_EXPERT_GATE, "block_sparse_moe.experts.#.w1", {FFN, HIDDEN}, NEVER},
    {TSR_EXPERT_UP,   "block_sparse_moe.experts.#.w3", {FFN, HIDDEN}, NEVER},
    {TSR_EXPERT_DOWN, "block_sparse_moe.experts.#.w2", {HIDDEN, FFN}, NEVER},
    {0},
};
static const tsr_module_spec mixtral_stacked[] = {
    {TSR_ROUTER, "mlp.gate", {EXPERTS, HIDDEN}, NEVER},
    STACKED("mlp.experts", FFN, TSR_AXIS_FFN_2),
    {0},
};
/* clang-format on */

/* Ministral 3 sharpens attention at distant positions, as Llama 4 does. */
static void describe_ministral3(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    const tsr_json *scaling = tsr_config_get(model, "rope_scaling");
    uint64_t period = tsr_json_get_count(scaling, "original_max_position_embeddings", 0);
    EACH_LAYER(layer, arch) {
        layer->heads.temperature.beta = tsr_json_get_real(scaling, "llama_4_scaling_beta", 0);
        layer->heads.temperature.period = period;
    }
}

/* It derives no head size, and makes a window's mask even if no layer uses it. */
static bool ministral_needs(tsr_scope *sc, const tsr_model *model, const char *key)
{
    (void)sc, (void)model;
    return tsr_is_one_of(key, "head_dim sliding_window");
}

/* transformers takes a Mistral that lists its layers' types for a Ministral. */
static bool mistral_needs(tsr_scope *sc, const tsr_model *model, const char *key)
{
    return tsr_json_has(model->config, "layer_types") && ministral_needs(sc, model, key);
}

/* Under most scalings, its RoPE derives no head size. */
static bool mixtral_needs(tsr_scope *sc, const tsr_model *model, const char *key)
{
    const char *scaling = tsr_json_get_text(tsr_config_rope_scaling(sc, model), "rope_type");
    return tsr_equal(key, "head_dim") && tsr_is_one_of(scaling, "dynamic yarn longrope");
}

/* clang-format off */
#define MISTRAL                                                                            \
    LLAMA_NAMES,                                                                           \
    .modules = {tsr_llama_outer, tsr_unbiased_attn, tsr_llama_norms, tsr_unbiased_mlp},    \
    .describe = tsr_llama_describe, .plain_llama = true,                                   \
    .rope = {.used = true}, .window = {.used = true, .listed = true},                      \
    DEFAULTS(32000, 4096, 14336, 32, 32, 131072,                                           \
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,           \
             "rope_scaling": null, "sliding_window": 4096, "num_key_value_heads": 8),      \
    .fields = "attention_dropout", .nullable = "head_dim layer_types"

const tsr_family tsr_mistral_family = {
    .model_type = "mistral", .architecture = "MistralForCausalLM", MISTRAL,
    .needs = mistral_needs,
};

const tsr_family tsr_ministral_family = {
    .model_type = "ministral", .architecture = "MinistralForCausalLM", MISTRAL,
    .needs = ministral_needs,
};

const tsr_family tsr_ministral3_family = {
    .model_type = "ministral3", .architecture = "Ministral3ForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, tsr_unbiased_attn, tsr_llama_norms, tsr_unbiased_mlp},
    .describe = describe_ministral3,
    .rope = {.used = true, .only_newer = true}, .window = {.used = true},
    DEFAULTS(131072, 4096, 14336, 34, 32, 262144,
             "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 10000.0,
             "rope_scaling": null, "sliding_window": null, "num_key_value_heads": 8,
             "head_dim": 128,
             "rope_parameters": {"rope_type": "yarn", "rope_theta": 1000000.0, "factor": 16.0,
                                 "original_max_position_embeddings": 16384, "beta_fast": 32.0,
                                 "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
                                 "llama_4_scaling_beta": 0.1}),
    .fields = "attention_dropout", .nullable = "",
};

const tsr_family tsr_mixtral_family = {
    .model_type = "mixtral", .architecture = "MixtralForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, tsr_unbiased_attn, tsr_llama_norms, NULL, mixtral_router,
                mixtral_experts, mixtral_stacked},
    .describe = tsr_llama_describe, .plain_llama = true,
    .rope = {.used = true}, .window = {.used = true},
    DEFAULTS(32000, 4096, 14336, 32, 32, 131072,
             "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 1000000.0,
             "rope_scaling": null, "sliding_window": null, "num_key_value_heads": 8,
             "num_local_experts": 8, "num_experts_per_tok": 2),
    .fields = "attention_dropout output_router_logits router_aux_loss_coef router_jitter_noise",
    .nullable = "head_dim", .needs = mixtral_needs,
    KEY_ALIASES({"num_local_experts", "num_local_experts", "num_experts"}),
};
/* clang-format on */
