/* Llama. */
#include "model/families/families.h"

/* clang-format off */
const tsr_module_spec tsr_llama_outer[] = {
    {TSR_EMBEDDING,  "embed_tokens", {VOCAB, HIDDEN}, NEVER},
    {TSR_FINAL_NORM, "norm",         {HIDDEN},        NEVER},
    {TSR_HEAD,       "lm_head",      {VOCAB, HIDDEN}, NEVER},
    {0},
};
const tsr_module_spec tsr_llama_attn[] = {OPTIONAL_BIAS_ATTENTION, {0}};
const tsr_module_spec tsr_llama_norms[] = {
    {TSR_MLP_NORM, "post_attention_layernorm", {HIDDEN}, NEVER},
    {0},
};
const tsr_module_spec tsr_llama_mlp[] = {GATED_MLP(, "mlp", FFN, IF("mlp_bias")), {0}};

const tsr_module_spec tsr_unbiased_attn[] = {ATTENTION(NEVER, NEVER), {0}};
const tsr_module_spec tsr_unbiased_mlp[] = {GATED_MLP(, "mlp", FFN, NEVER), {0}};
const tsr_module_spec tsr_fused_mlp[] = {
    {TSR_GATE_UP, "mlp.gate_up_proj", {TSR_AXIS_FFN_2, HIDDEN}, NEVER},
    {TSR_DOWN,    "mlp.down_proj",    {HIDDEN, FFN},            NEVER},
    {0},
};
/* clang-format on */

void tsr_llama_describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    (void)sc;
    arch->norm.kind = TSR_RMS_NORM;
    arch->norm.epsilon = (float)tsr_config_real(model, "rms_norm_eps", 0);
    EACH_LAYER(layer, arch)
        layer->mlp.gated = true;
}

/* clang-format off */
const tsr_family tsr_llama_family = {
    .model_type = "llama", .architecture = "LlamaForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, tsr_llama_attn, tsr_llama_norms, tsr_llama_mlp},
    .describe = tsr_llama_describe, .plain_llama = true,
    .rope = {.used = true},
    DEFAULTS(32000, 4096, 11008, 32, 32, 2048,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
             "rope_scaling": null),
    .fields = "attention_bias mlp_bias",
    .nullable = "num_key_value_heads head_dim attention_dropout pretraining_tp",
    .heads_divide_hidden = true,
};
/* clang-format on */
