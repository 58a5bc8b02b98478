/* The tables. The defaults are those of transformers' config classes. */
#include "model/family.h"

#define HIDDEN TSR_AXIS_HIDDEN
#define VOCAB TSR_AXIS_VOCAB
#define Q TSR_AXIS_Q
#define KV TSR_AXIS_KV
#define FFN TSR_AXIS_FFN
#define EXPERTS TSR_AXIS_EXPERTS
#define EXPERT_FFN TSR_AXIS_EXPERT_FFN
#define NEVER NULL
#define ALWAYS ""

/* clang-format off */

/* ---- Llama and its descendants -------------------------------------------------------------- */

static const tsr_row llama_outer[] = {
    {TSR_EMBEDDING,  "embed_tokens", {VOCAB, HIDDEN}, NEVER},
    {TSR_FINAL_NORM, "norm",         {HIDDEN},        NEVER},
    {TSR_HEAD,       "lm_head",      {VOCAB, HIDDEN}, NEVER},
    {0},
};

#define ATTENTION(qkv_bias, out_bias)                                  \
    {TSR_ATTN_NORM, "input_layernorm",  {HIDDEN},     NEVER},          \
    {TSR_Q,         "self_attn.q_proj", {Q, HIDDEN},  qkv_bias},       \
    {TSR_K,         "self_attn.k_proj", {KV, HIDDEN}, qkv_bias},       \
    {TSR_V,         "self_attn.v_proj", {KV, HIDDEN}, qkv_bias},       \
    {TSR_ATTN_OUT,  "self_attn.o_proj", {HIDDEN, Q},  out_bias}
#define OPTIONAL_BIAS_ATTENTION ATTENTION("attention_bias", "attention_bias")
#define QK_NORMS                                                       \
    {TSR_Q_NORM, "self_attn.q_norm", {TSR_AXIS_HEAD}, NEVER},          \
    {TSR_K_NORM, "self_attn.k_norm", {TSR_AXIS_HEAD}, NEVER}
#define OUT_NORM {TSR_ATTN_OUT_NORM, "post_attention_layernorm", {HIDDEN}, NEVER}

static const tsr_row llama_attn[] = {OPTIONAL_BIAS_ATTENTION, {0}};
static const tsr_row mistral_attn[] = {ATTENTION(NEVER, NEVER), {0}};
static const tsr_row qwen2_attn[] = {ATTENTION(ALWAYS, NEVER), {0}};
static const tsr_row qwen3_attn[] = {OPTIONAL_BIAS_ATTENTION, QK_NORMS, {0}};
static const tsr_row gemma2_attn[] = {OPTIONAL_BIAS_ATTENTION, OUT_NORM, {0}};
static const tsr_row gemma3_attn[] = {OPTIONAL_BIAS_ATTENTION, QK_NORMS, OUT_NORM, {0}};
static const tsr_row phi3_attn[] = {
    {TSR_ATTN_NORM, "input_layernorm",    {HIDDEN},               NEVER},
    {TSR_QKV,       "self_attn.qkv_proj", {TSR_AXIS_QKV, HIDDEN}, NEVER},
    {TSR_ATTN_OUT,  "self_attn.o_proj",   {HIDDEN, Q},            NEVER},
    {0},
};

static const tsr_row llama_norms[] = {
    {TSR_MLP_NORM, "post_attention_layernorm", {HIDDEN}, NEVER},
    {0},
};
static const tsr_row gemma_norms[] = {
    {TSR_MLP_NORM,     "pre_feedforward_layernorm",  {HIDDEN}, NEVER},
    {TSR_MLP_OUT_NORM, "post_feedforward_layernorm", {HIDDEN}, NEVER},
    {0},
};

#define GATED_MLP(bias)                                                \
    {TSR_GATE, "mlp.gate_proj", {FFN, HIDDEN}, bias},                  \
    {TSR_UP,   "mlp.up_proj",   {FFN, HIDDEN}, bias},                  \
    {TSR_DOWN, "mlp.down_proj", {HIDDEN, FFN}, bias}

static const tsr_row llama_mlp[] = {GATED_MLP("mlp_bias"), {0}};
static const tsr_row gated_mlp[] = {GATED_MLP(NEVER), {0}};
static const tsr_row phi3_mlp[] = {
    {TSR_GATE_UP, "mlp.gate_up_proj", {TSR_AXIS_FFN_2, HIDDEN}, NEVER},
    {TSR_DOWN,    "mlp.down_proj",    {HIDDEN, FFN},            NEVER},
    {0},
};

/* ---- Mixtures of experts -------------------------------------------------------------------- */

static const tsr_row mixtral_router[] = {
    {TSR_ROUTER, "block_sparse_moe.gate", {EXPERTS, HIDDEN}, NEVER},
    {0},
};
static const tsr_row mixtral_experts[] = {
    {TSR_EXPERT_GATE, "block_sparse_moe.experts.#.w1", {FFN, HIDDEN}, NEVER},
    {TSR_EXPERT_UP,   "block_sparse_moe.experts.#.w3", {FFN, HIDDEN}, NEVER},
    {TSR_EXPERT_DOWN, "block_sparse_moe.experts.#.w2", {HIDDEN, FFN}, NEVER},
    {0},
};
static const tsr_row qwen_router[] = {
    {TSR_ROUTER, "mlp.gate", {EXPERTS, HIDDEN}, NEVER},
    {0},
};
static const tsr_row qwen_experts[] = {
    {TSR_EXPERT_GATE, "mlp.experts.#.gate_proj", {EXPERT_FFN, HIDDEN}, NEVER},
    {TSR_EXPERT_UP,   "mlp.experts.#.up_proj",   {EXPERT_FFN, HIDDEN}, NEVER},
    {TSR_EXPERT_DOWN, "mlp.experts.#.down_proj", {HIDDEN, EXPERT_FFN}, NEVER},
    {0},
};

/* As transformers 5 holds them, and saves them with save_original_format=False. */
#define STACKED(width, twice)                                                            \
    {TSR_ROUTER,          "mlp.gate",                 {EXPERTS, HIDDEN},        NEVER},  \
    {TSR_STACKED_GATE_UP, "mlp.experts.gate_up_proj", {EXPERTS, twice, HIDDEN}, NEVER},  \
    {TSR_STACKED_DOWN,    "mlp.experts.down_proj",    {EXPERTS, HIDDEN, width}, NEVER}

static const tsr_row mixtral_stacked[] = {STACKED(FFN, TSR_AXIS_FFN_2), {0}};
static const tsr_row qwen_stacked[] = {STACKED(EXPERT_FFN, TSR_AXIS_EXPERT_FFN_2), {0}};

/* ---- GPT-NeoX and GPT-2 --------------------------------------------------------------------- */

static const tsr_row neox_outer[] = {
    {TSR_EMBEDDING,  "embed_in",         {VOCAB, HIDDEN}, NEVER},
    {TSR_FINAL_NORM, "final_layer_norm", {HIDDEN},        ALWAYS},
    {TSR_HEAD,       "embed_out",        {VOCAB, HIDDEN}, NEVER},
    {0},
};
static const tsr_row neox_attn[] = {
    {TSR_ATTN_NORM, "input_layernorm",           {HIDDEN},               ALWAYS},
    {TSR_QKV,       "attention.query_key_value", {TSR_AXIS_QKV, HIDDEN}, "attention_bias"},
    {TSR_ATTN_OUT,  "attention.dense",           {HIDDEN, Q},            "attention_bias"},
    {0},
};
static const tsr_row neox_norms[] = {
    {TSR_MLP_NORM, "post_attention_layernorm", {HIDDEN}, ALWAYS},
    {0},
};
static const tsr_row neox_mlp[] = {
    {TSR_UP,   "mlp.dense_h_to_4h", {FFN, HIDDEN}, ALWAYS},
    {TSR_DOWN, "mlp.dense_4h_to_h", {HIDDEN, FFN}, ALWAYS},
    {0},
};

static const tsr_row gpt2_outer[] = {
    {TSR_EMBEDDING,  "wte",     {VOCAB, HIDDEN},              NEVER},
    {TSR_POSITIONS,  "wpe",     {TSR_AXIS_POSITIONS, HIDDEN}, NEVER},
    {TSR_FINAL_NORM, "ln_f",    {HIDDEN},                     ALWAYS},
    {TSR_HEAD,       "lm_head", {VOCAB, HIDDEN},              NEVER},
    {0},
};
static const tsr_row gpt2_attn[] = {
    {TSR_ATTN_NORM, "ln_1",        {HIDDEN},               ALWAYS},
    {TSR_QKV,       "attn.c_attn", {HIDDEN, TSR_AXIS_QKV}, ALWAYS},
    {TSR_ATTN_OUT,  "attn.c_proj", {Q, HIDDEN},            ALWAYS},
    {0},
};
static const tsr_row gpt2_norms[] = {
    {TSR_MLP_NORM, "ln_2", {HIDDEN}, ALWAYS},
    {0},
};
static const tsr_row gpt2_mlp[] = {
    {TSR_UP,   "mlp.c_fc",   {HIDDEN, FFN}, ALWAYS},
    {TSR_DOWN, "mlp.c_proj", {FFN, HIDDEN}, ALWAYS},
    {0},
};

/* ---- The families --------------------------------------------------------------------------- */

#define JSON(...) "{" #__VA_ARGS__ "}"
#define SPELLINGS(...) (const char *const[]){__VA_ARGS__, NULL}
#define LLAMA_NAMES .prefix = "model.", .block = "layers.#."

static const tsr_family families[] = {
    {"llama", "LlamaForCausalLM", LLAMA_NAMES, .plain_llama = true,
     .rows = {llama_outer, llama_attn, llama_norms, llama_mlp},
     .defaults = JSON("hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
                      "rope_scaling": null, "max_position_embeddings": 2048)},
    {"mistral", "MistralForCausalLM", LLAMA_NAMES, .plain_llama = true,
     .rows = {llama_outer, mistral_attn, llama_norms, gated_mlp},
     .defaults = JSON("hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
                      "rope_scaling": null, "sliding_window": 4096, "num_key_value_heads": 8,
                      "max_position_embeddings": 131072)},
    {"qwen2", "Qwen2ForCausalLM", LLAMA_NAMES,
     .rows = {llama_outer, qwen2_attn, llama_norms, gated_mlp},
     .defaults = JSON("hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
                      "rope_scaling": null, "use_sliding_window": false, "sliding_window": 4096,
                      "max_window_layers": 28, "num_key_value_heads": 32)},
    {"qwen3", "Qwen3ForCausalLM", LLAMA_NAMES,
     .rows = {llama_outer, qwen3_attn, llama_norms, gated_mlp},
     .defaults = JSON("hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
                      "rope_scaling": null, "use_sliding_window": false, "sliding_window": 4096,
                      "max_window_layers": 28, "num_key_value_heads": 32, "head_dim": 128)},
    {"gemma2", "Gemma2ForCausalLM", LLAMA_NAMES, .gemma = true,
     .rows = {llama_outer, gemma2_attn, gemma_norms, gated_mlp},
     .defaults = JSON("hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-06,
                      "rope_theta": 10000.0, "rope_scaling": null, "sliding_window": 4096,
                      "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0,
                      "final_logit_softcapping": 30.0, "num_key_value_heads": 4, "head_dim": 256,
                      "tie_word_embeddings": true)},
    {"gemma3_text", "Gemma3ForCausalLM", LLAMA_NAMES, .gemma = true,
     .rows = {llama_outer, gemma3_attn, gemma_norms, gated_mlp},
     .defaults = JSON("hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-06,
                      "rope_theta": 1000000.0, "rope_local_base_freq": 10000.0,
                      "rope_scaling": null, "sliding_window": 4096, "sliding_window_pattern": 6,
                      "query_pre_attn_scalar": 256, "attn_logit_softcapping": null,
                      "final_logit_softcapping": null, "use_bidirectional_attention": false,
                      "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4,
                      "head_dim": 256, "tie_word_embeddings": true)},
    {"phi3", "Phi3ForCausalLM", LLAMA_NAMES,
     .rows = {llama_outer, phi3_attn, llama_norms, phi3_mlp},
     .defaults = JSON("hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 10000.0,
                      "rope_scaling": null, "partial_rotary_factor": 1.0, "sliding_window": null,
                      "original_max_position_embeddings": 4096)},
    {"mixtral", "MixtralForCausalLM", LLAMA_NAMES, .plain_llama = true,
     .rows = {llama_outer, mistral_attn, llama_norms, NULL, mixtral_router, mixtral_experts,
              mixtral_stacked},
     .defaults = JSON("hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 1000000.0,
                      "rope_scaling": null, "sliding_window": null, "num_key_value_heads": 8,
                      "num_local_experts": 8, "num_experts_per_tok": 2,
                      "max_position_embeddings": 131072)},
    {"qwen3_moe", "Qwen3MoeForCausalLM", LLAMA_NAMES,
     .rows = {llama_outer, qwen3_attn, llama_norms, gated_mlp, qwen_router, qwen_experts,
              qwen_stacked},
     .defaults = JSON("hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
                      "rope_scaling": null, "use_sliding_window": false, "sliding_window": 4096,
                      "num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 8,
                      "norm_topk_prob": false),
     .spellings = SPELLINGS("num_local_experts", "num_experts")},
    {"gpt_neox", "GPTNeoXForCausalLM", .prefix = "gpt_neox.", .block = "layers.#.",
     .qkv_by_head = true, .ungrouped = true,
     .rows = {neox_outer, neox_attn, neox_norms, neox_mlp},
     .defaults = JSON("hidden_act": "gelu", "layer_norm_eps": 1e-05, "rope_theta": 10000.0,
                      "rope_scaling": null, "partial_rotary_factor": 0.25,
                      "use_parallel_residual": true, "attention_bias": true),
     .spellings = SPELLINGS("rope_theta", "rotary_emb_base", "partial_rotary_factor", "rotary_pct")},
    {"gpt2", "GPT2LMHeadModel", .prefix = "transformer.", .block = "h.#.", .transposed = true,
     .ungrouped = true,
     .rows = {gpt2_outer, gpt2_attn, gpt2_norms, gpt2_mlp},
     .defaults = JSON("activation_function": "gelu_new", "layer_norm_epsilon": 1e-05,
                      "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
                      "vocab_size": 50257, "max_position_embeddings": 1024,
                      "intermediate_size": null, "tie_word_embeddings": true),
     .spellings = SPELLINGS("hidden_size", "n_embd", "num_hidden_layers", "n_layer",
                            "num_attention_heads", "n_head", "intermediate_size", "n_inner",
                            "max_position_embeddings", "n_positions")},
};

/* clang-format on */

const tsr_family *tsr_family_at(size_t index)
{
    return index < TSR_COUNT(families) ? &families[index] : NULL;
}
