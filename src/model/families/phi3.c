/* Phi-3: a Llama with fused matrices, and RoPE of its own. */
#include "model/families/families.h"

/* clang-format off */
static const tsr_module_spec phi3_attn[] = {
    {TSR_ATTN_NORM, "input_layernorm",    {HIDDEN},               NEVER},
    {TSR_QKV,       "self_attn.qkv_proj", {TSR_AXIS_QKV, HIDDEN}, NEVER},
    {TSR_ATTN_OUT,  "self_attn.o_proj",   {HIDDEN, Q},            NEVER},
    {0},
};

const tsr_family tsr_phi3_family = {
    .model_type = "phi3", .architecture = "Phi3ForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, phi3_attn, tsr_llama_norms, tsr_fused_mlp},
    .describe = tsr_llama_describe,
    .rope = {.used = true, .partial = true, .only_longrope = true}, .window = {.used = true},
    DEFAULTS(32064, 3072, 8192, 32, 32, 4096,
             "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 10000.0,
             "rope_scaling": null, "partial_rotary_factor": 1.0, "sliding_window": null,
             "original_max_position_embeddings": 4096),
    .fields = "attention_dropout resid_pdrop embd_pdrop head_dim",
    .nullable = "num_key_value_heads",
    .own_code = "*modeling_phi3.Phi3ForCausalLM *modeling_phi3.Phi3Model "
                "*configuration_phi3.Phi3Config",
};
/* clang-format on */
