/* llama.cpp's architectures. One whose arithmetic the others' keys can say is only a row here. */
#include "layout/gguf/keys.h"

#define SILU TSR_SILU
#define GELU TSR_GELU_TANH
#define QKV "attn_q attn_k attn_v"
#define LLAMA_BIASES QKV " attn_output ffn_gate ffn_up ffn_down"
#define GPT_BIASES "output_norm attn_norm attn_qkv attn_output ffn_norm ffn_up ffn_down"
#define PHI_BIASES QKV " attn_norm attn_output ffn_up ffn_down output_norm output"
#define OSS_BIASES QKV " attn_output ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"

#define TENTATIVE .is_tentative = true
#define SQUARE .square_attention = true
#define HEADED .needs_head = true
#define INTERLEAVED .interleaved = true
#define OWN(name) .own_keys = (&tsr_gguf_##name##_keys)
#define LEADING_DENSE .has_leading_dense = true
#define POST_ATTENTION .mlp_norm = "post_attention_norm"
#define DELTA SILU, "", "", TENTATIVE, POST_ATTENTION, OWN(delta)

/* clang-format off */
static const tsr_architecture architectures[] = {
    {"llama",     "llama mistral mixtral ministral",
                                 SILU, LLAMA_BIASES, "llama3 longrope", INTERLEAVED},
    {"granite",   "granite",     SILU, LLAMA_BIASES, "llama3 longrope", INTERLEAVED,
                                                 .scale = TSR_SCALE_STATED},
    {"smollm3",   "smollm3",     SILU, QKV,  "", INTERLEAVED, .no_rope_period = 4},
    {"qwen2",     "qwen2",       SILU, QKV " output", "", SQUARE, .is_like_llama = true},
    {"qwen3",     "qwen3",       SILU, QKV,  .rope_tensors = ""},
    {"qwen3moe",  "qwen3_moe",   SILU, QKV,  .rope_tensors = ""},
    {"gemma2",    "gemma2",      GELU, QKV,  "", .window_period = 2, .largest_layers = 46,
                                                 .ties_head = true, .always_caps = true,
                                                 .scale = TSR_SCALE_DERIVED},
    {"gemma3",    "gemma3_text", GELU, QKV,  "", .window_period = 6, .largest_layers = 62,
                                                 .optional_window = true,
                                                 .scale = TSR_SCALE_DERIVED},
    {"phi3",      "phi3",        SILU, "",   "longrope", SQUARE, .is_like_llama = true},
    {"gptneox",   "gpt_neox",    GELU, GPT_BIASES, "", SQUARE, HEADED},
    {"gpt2",      "gpt2",        GELU, GPT_BIASES, "", SQUARE},

    {"baichuan",  "baichuan",    SILU, "",   "", TENTATIVE, SQUARE, HEADED, OWN(baichuan),
                                                 .is_like_llama = true, .splits_qkv = true},
    {"cohere2",   "cohere2",     SILU, QKV,  "", TENTATIVE, SQUARE, OWN(cohere2),
                                                 .window_period = 4, .ties_head = true},
    {"deepseek",  "deepseek",    SILU, QKV,  "", TENTATIVE, SQUARE, INTERLEAVED, LEADING_DENSE,
                                                 .routing = TSR_ROUTING_UNNORMALIZED},
    {"deepseek2", "deepseek_v3 deepseek_v2",
                                 SILU, "",   "", TENTATIVE, LEADING_DENSE, OWN(latent),
                                                 .routing = TSR_ROUTING_STATED,
                                                 .scale = TSR_SCALE_OWN},
    {"gemma4",    "gemma4_text", GELU, "",   "", TENTATIVE, OWN(gemma4), .scale = TSR_SCALE_OWN,
                                                 .lists_layers = true, .fuses_experts = true},
    {"glm4",      "glm4",        SILU, QKV,  "", TENTATIVE},
    {"glm4moe",   "glm4_moe",    SILU, QKV,  "", TENTATIVE, POST_ATTENTION, LEADING_DENSE,
                                                 OWN(glm4moe), .routing = TSR_ROUTING_STATED},
    {"gpt-oss",   "gpt_oss",     SILU, OSS_BIASES, "", TENTATIVE, POST_ATTENTION, HEADED,
                                                 .window_period = 2},
    {"llama4",    "llama4_text", SILU, QKV,  "llama3", TENTATIVE, OWN(llama4),
                                                 .window_period = 4, .no_rope_period = 4,
                                                 .routing = TSR_ROUTING_UNNORMALIZED},
    {"mistral3",  "ministral3",  SILU, "",   "llama3 longrope", TENTATIVE, INTERLEAVED, OWN(mistral3)},
    {"olmo2",     "olmo2 olmo3", SILU, "",   "", TENTATIVE, SQUARE, HEADED,
                                                 .window_period = 4, .optional_window = true},
    {"olmoe",     "olmoe",       SILU, "",   "", TENTATIVE, SQUARE, HEADED, .is_ungrouped = true,
                                                 .routing = TSR_ROUTING_UNNORMALIZED},
    {"phi2",      "phi",         GELU, PHI_BIASES, "", TENTATIVE, SQUARE, HEADED, OWN(phi2)},
    {"qwen2moe",  "qwen2_moe",   SILU, QKV,  "", TENTATIVE, SQUARE, HEADED,
                                                 .routing = TSR_ROUTING_UNNORMALIZED},
    {"qwen2vl",   "qwen2_5_vl_text",
                                 SILU, QKV,  "", TENTATIVE, SQUARE, .mrope = TSR_MROPE_IN_RUNS},
    {"qwen3vl",   "qwen3_vl_text",
                                 SILU, QKV,  "", TENTATIVE, OWN(qwen3vl),
                                                 .mrope = TSR_MROPE_INTERLEAVED},
    {"qwen3next", "qwen3_next",       DELTA},
    {"qwen35",    "qwen3_5_text",     DELTA, .mrope = TSR_MROPE_INTERLEAVED, .tiles_heads = true},
    {"qwen35moe", "qwen3_5_moe_text", DELTA, .mrope = TSR_MROPE_INTERLEAVED, .tiles_heads = true},
};
/* clang-format on */

const tsr_architecture *tsr_architecture_named(const char *name)
{
    for (size_t i = 0; i < TSR_COUNT(architectures); i++)
        if (tsr_equal(name, architectures[i].name))
            return &architectures[i];
    return NULL;
}

const tsr_architecture *tsr_architecture_of(const tsr_family *family)
{
    for (size_t i = 0; family && i < TSR_COUNT(architectures); i++)
        if (tsr_is_one_of(family->model_type, architectures[i].families))
            return &architectures[i];
    return NULL;
}

uint64_t tsr_architecture_query_scalar(const tsr_architecture *architecture, const tsr_dims *dims)
{
    return dims->layers == architecture->largest_layers ? dims->hidden / dims->heads
                                                        : dims->head_dim;
}
