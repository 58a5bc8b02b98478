/* OLMo 2 and 3, which norm only what a sublayer gives; and OLMoE, which has Llama's norms. All
 * three norm their queries, and their keys, across all the heads together. */
#include "model/families/families.h"

/* clang-format off */
#define WHOLE_QK_NORMS                              \
    {TSR_Q_NORM, "self_attn.q_norm", {Q},  NEVER},  \
    {TSR_K_NORM, "self_attn.k_norm", {KV}, NEVER}

static const tsr_module_spec olmo_attn[] = {
    PROJECTIONS(OPTIONAL_BIAS, OPTIONAL_BIAS),
    WHOLE_QK_NORMS,
    {TSR_ATTN_OUT_NORM, "post_attention_layernorm", {HIDDEN}, NEVER},
    {0},
};
static const tsr_module_spec olmo_norms[] = {
    {TSR_MLP_OUT_NORM, "post_feedforward_layernorm", {HIDDEN}, NEVER},
    {0},
};
static const tsr_module_spec olmoe_attn[] = {OPTIONAL_BIAS_ATTENTION, WHOLE_QK_NORMS, {0}};
static const tsr_module_spec olmoe_experts[] = {GATED_MLP(EXPERT_, "mlp.experts.#", FFN, NEVER), {0}};
static const tsr_module_spec olmoe_stacked[] = {STACKED("mlp.experts", FFN, TSR_AXIS_FFN_2), {0}};
/* clang-format on */

static void describe_olmo3(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    tsr_use_local_rope(sc, model, arch);
}

static bool olmo3_slides(const tsr_model *model, uint64_t layer)
{
    (void)model;
    return layer % 4 != 3;
}

static void describe_olmoe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    if (tsr_config_get(model, "clip_qkv"))
        arch->unsupported = "clip_qkv";
}

/* clang-format off */
const tsr_family tsr_olmo2_family = {
    .model_type = "olmo2", .architecture = "Olmo2ForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, olmo_attn, olmo_norms, tsr_unbiased_mlp},
    .describe = tsr_llama_describe,
    .rope = {.used = true},
    DEFAULTS(50304, 4096, 11008, 32, 32, 2048,
             "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 10000.0,
             "rope_scaling": null),
    .fields = "attention_bias attention_dropout head_dim", .nullable = "num_key_value_heads",
};

const tsr_family tsr_olmo3_family = {
    .model_type = "olmo3", .architecture = "Olmo3ForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, olmo_attn, olmo_norms, tsr_unbiased_mlp},
    .describe = describe_olmo3, .list_layers = tsr_list_layer_types, .needs = tsr_needs_window,
    .rope = {.used = true, .local = true},
    .window = {.used = true, .listed = true, .slides = olmo3_slides},
    DEFAULTS(50304, 4096, 11008, 32, 32, 2048,
             "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 500000.0,
             "rope_local_base_freq": 500000.0, "rope_scaling": null, "sliding_window": 4096),
    .fields = "attention_bias attention_dropout head_dim",
    .nullable = "num_key_value_heads layer_types",
};

const tsr_family tsr_olmoe_family = {
    .model_type = "olmoe", .architecture = "OlmoeForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, olmoe_attn, tsr_llama_norms, NULL, tsr_qwen_router,
                olmoe_experts, olmoe_stacked},
    .describe = describe_olmoe, .fixed_head_size = true,
    .rope = {.used = true},
    DEFAULTS(50304, 2048, 2048, 16, 16, 4096,
             "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 10000.0,
             "rope_scaling": null, "num_local_experts": 64, "num_experts_per_tok": 8,
             "norm_topk_prob": false, "clip_qkv": null),
    .fields = "attention_bias attention_dropout output_router_logits router_aux_loss_coef",
    .nullable = "num_key_value_heads clip_qkv",
    KEY_ALIASES({"num_local_experts", "num_experts", "num_local_experts"}),
};
/* clang-format on */
