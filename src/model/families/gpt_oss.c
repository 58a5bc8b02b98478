/* gpt-oss: a mixture with attention sinks, biases everywhere, and an activation of its own. */
#include "model/families/families.h"

/* clang-format off */
static const tsr_module_spec oss_attn[] = {
    OPTIONAL_BIAS_ATTENTION,
    {TSR_SINKS, "self_attn.sinks", {TSR_AXIS_HEADS}, BARE},
    {0},
};
static const tsr_module_spec oss_router[] = {
    {TSR_ROUTER, "mlp.router", {EXPERTS, HIDDEN}, ALWAYS},
    {0},
};
static const tsr_module_spec oss_experts[] = {
    {TSR_STACKED_GATE_UP, "mlp.experts.gate_up_proj", {EXPERTS, HIDDEN, TSR_AXIS_FFN_2}, ALWAYS, BARE, IN_OUT},
    {TSR_STACKED_DOWN,    "mlp.experts.down_proj",    {EXPERTS, FFN, HIDDEN},            ALWAYS, BARE, IN_OUT},
    {0},
};
/* clang-format on */

static void describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    EACH_LAYER(layer, arch)
        layer->mlp.activation = TSR_CLAMPED_SWIGLU;
}

/* clang-format off */
const tsr_family tsr_gpt_oss_family = {
    .model_type = "gpt_oss", .architecture = "GptOssForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, oss_attn, tsr_llama_norms, NULL, oss_router, NULL, oss_experts},
    .interleaves_gate = true,
    .describe = describe, .list_layers = tsr_list_layer_types, .needs = tsr_needs_window,
    .rope = {.used = true},
    .window = {.used = true, .listed = true, .slides = tsr_is_even_layer},
    DEFAULTS(201088, 2880, 2880, 36, 64, 131072,
             "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 150000.0,
             "rope_scaling": null, "sliding_window": 128, "num_key_value_heads": 8,
             "head_dim": 64, "attention_bias": true, "num_local_experts": 128,
             "num_experts_per_tok": 4,
             "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0,
                                 "beta_slow": 1.0, "truncate": false,
                                 "original_max_position_embeddings": 4096}),
    .fields = "attention_dropout output_router_logits router_aux_loss_coef",
    .nullable = "layer_types", .ignored = "hidden_act",
    KEY_ALIASES({"num_local_experts", "num_local_experts", "num_experts"}),
};
/* clang-format on */
