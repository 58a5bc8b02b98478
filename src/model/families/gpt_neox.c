/* GPT-NeoX, which is also Pythia. */
#include "model/families/families.h"

/* clang-format off */
static const tsr_module_spec neox_outer[] = {
    {TSR_EMBEDDING,  "embed_in",         {VOCAB, HIDDEN}, NEVER},
    {TSR_FINAL_NORM, "final_layer_norm", {HIDDEN},        ALWAYS},
    {TSR_HEAD,       "embed_out",        {VOCAB, HIDDEN}, NEVER},
    {0},
};
static const tsr_module_spec neox_attn[] = {
    {TSR_ATTN_NORM, "input_layernorm",           {HIDDEN},               ALWAYS},
    {TSR_QKV,       "attention.query_key_value", {TSR_AXIS_QKV, HIDDEN}, OPTIONAL_BIAS},
    {TSR_ATTN_OUT,  "attention.dense",           {HIDDEN, Q},            OPTIONAL_BIAS},
    {0},
};
static const tsr_module_spec neox_norms[] = {
    {TSR_MLP_NORM, "post_attention_layernorm", {HIDDEN}, ALWAYS},
    {0},
};
static const tsr_module_spec neox_mlp[] = {
    {TSR_UP,   "mlp.dense_h_to_4h", {FFN, HIDDEN}, ALWAYS},
    {TSR_DOWN, "mlp.dense_4h_to_h", {HIDDEN, FFN}, ALWAYS},
    {0},
};
/* clang-format on */

static void describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    (void)sc;
    arch->norm.kind = TSR_LAYER_NORM;
    arch->norm.epsilon = (float)tsr_config_real(model, "layer_norm_eps", 0);
    arch->parallel_residual = tsr_config_flag(model, "use_parallel_residual");
}

/* clang-format off */
const tsr_family tsr_gpt_neox_family = {
    .model_type = "gpt_neox", .architecture = "GPTNeoXForCausalLM",
    .prefix = "gpt_neox.", .block = "layers.#.", .qkv_by_head = true,
    .modules = {neox_outer, neox_attn, neox_norms, neox_mlp},
    .describe = describe, .ungrouped = true,
    .rope = {.used = true, .partial = true},
    DEFAULTS(50432, 6144, 24576, 44, 64, 2048,
             "hidden_act": "gelu", "layer_norm_eps": 1e-05, "rope_theta": 10000.0,
             "rope_scaling": null, "partial_rotary_factor": 0.25, "use_parallel_residual": true,
             "attention_bias": true),
    .fields = "attention_dropout hidden_dropout classifier_dropout is_decoder", .nullable = "",
    .heads_divide_hidden = true,
    KEY_ALIASES({"rope_theta", "rotary_emb_base", NULL},
                {"partial_rotary_factor", "rotary_pct", NULL}),
};
/* clang-format on */
