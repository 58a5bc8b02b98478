/* SmolLM3: a Llama in which some layers have no RoPE. Those may have a window instead. */
#include "model/families/families.h"

/* Where layer_types is given, transformers' masks follow it whatever use_sliding_window says. */
static bool slides(const tsr_model *model, uint64_t layer)
{
    return tsr_config_flag(model, "use_sliding_window") && tsr_config_window(model) &&
           !tsr_rotates_as_listed(model, layer);
}

/* clang-format off */
const tsr_family tsr_smollm3_family = {
    .model_type = "smollm3", .architecture = "SmolLM3ForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, tsr_llama_attn, tsr_llama_norms, tsr_llama_mlp},
    .describe = tsr_llama_describe, .list_layers = tsr_list_rotating_layers,
    .check = tsr_check_rotating_layers,
    .rope = {.used = true, .rotates = tsr_rotates_as_listed},
    .window = {.used = true, .listed = true, .slides = slides},
    DEFAULTS(128256, 2048, 11008, 36, 16, 32768,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 2000000.0,
             "rope_scaling": null, "use_sliding_window": false, "sliding_window": null,
             "no_rope_layers": null, "no_rope_layer_interval": 4, "num_key_value_heads": 4,
             "tie_word_embeddings": true),
    .fields = "attention_bias mlp_bias attention_dropout head_dim",
    .nullable = "num_key_value_heads layer_types no_rope_layers",
};
/* clang-format on */
