/* Phi-1 and Phi-2. Attention and the MLP run side by side from one LayerNorm. */
#include "model/families/families.h"

static bool has_qk_norms(const tsr_model *model, uint64_t layer)
{
    (void)layer;
    return tsr_config_flag(model, "qk_layernorm");
}

/* clang-format off */
static const tsr_module_spec phi_outer[] = {
    {TSR_EMBEDDING,  "embed_tokens",    {VOCAB, HIDDEN}, NEVER},
    {TSR_FINAL_NORM, "final_layernorm", {HIDDEN},        ALWAYS},
    {TSR_HEAD,       "lm_head",         {VOCAB, HIDDEN}, ALWAYS},
    {0},
};
static const tsr_module_spec phi_attn[] = {
    {TSR_Q,        "self_attn.q_proj",      {Q, HIDDEN},     ALWAYS},
    {TSR_K,        "self_attn.k_proj",      {KV, HIDDEN},    ALWAYS},
    {TSR_V,        "self_attn.v_proj",      {KV, HIDDEN},    ALWAYS},
    {TSR_Q_NORM,   "self_attn.q_layernorm", {TSR_AXIS_HEAD}, ALWAYS, WHERE(has_qk_norms)},
    {TSR_K_NORM,   "self_attn.k_layernorm", {TSR_AXIS_HEAD}, ALWAYS, WHERE(has_qk_norms)},
    {TSR_ATTN_OUT, "self_attn.dense",       {HIDDEN, Q},     ALWAYS},
    {0},
};
static const tsr_module_spec phi_mlp[] = {
    {TSR_UP,   "mlp.fc1", {FFN, HIDDEN}, ALWAYS},
    {TSR_DOWN, "mlp.fc2", {HIDDEN, FFN}, ALWAYS},
    {0},
};
static const tsr_module_spec phi_norm[] = {
    {TSR_ATTN_NORM, "input_layernorm", {HIDDEN}, ALWAYS},
    {0},
};
/* clang-format on */

static void describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    (void)sc;
    arch->norm.kind = TSR_LAYER_NORM;
    arch->norm.epsilon = (float)tsr_config_real(model, "layer_norm_eps", 0);
    arch->parallel_residual = arch->shares_norm = true;
}

/* clang-format off */
const tsr_family tsr_phi_family = {
    .model_type = "phi", .architecture = "PhiForCausalLM", LLAMA_NAMES,
    .modules = {phi_outer, phi_attn, NULL, phi_mlp, [TSR_GROUP_BLOCK] = phi_norm},
    .describe = describe, .fixed_head_size = true,
    .rope = {.used = true, .partial = true},
    DEFAULTS(51200, 2048, 8192, 24, 32, 2048,
             "hidden_act": "gelu_new", "layer_norm_eps": 1e-05, "rope_theta": 10000.0,
             "rope_scaling": null, "partial_rotary_factor": 0.5, "qk_layernorm": false),
    .fields = "resid_pdrop embd_pdrop", .nullable = "num_key_value_heads attention_dropout",
    .own_code = "*modeling_phi.PhiForCausalLM *modeling_phi.PhiModel *configuration_phi.PhiConfig",
};
/* clang-format on */
