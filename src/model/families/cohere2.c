/* Cohere's Command R7B and Command A. Attention and the MLP run side by side from one LayerNorm,
 * and only the layers with a window have RoPE. */
#include "model/families/families.h"

static const tsr_module_spec cohere_attn[] = {PROJECTIONS(OPTIONAL_BIAS, OPTIONAL_BIAS), {0}};
static const tsr_module_spec cohere_norm[] = {INPUT_NORM, {0}};

static bool rotates(const tsr_model *model, uint64_t layer)
{
    return tsr_config_layer_window(model, layer) != 0;
}

static void describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    arch->norm.kind = TSR_LAYER_NORM;
    arch->norm.epsilon = (float)tsr_config_real(model, "layer_norm_eps", 0);
    arch->parallel_residual = arch->shares_norm = true;
    arch->logit_scale = (float)tsr_config_real(model, "logit_scale", 1);
}

/* clang-format off */
const tsr_family tsr_cohere2_family = {
    .model_type = "cohere2", .architecture = "Cohere2ForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, cohere_attn, NULL, tsr_unbiased_mlp,
                [TSR_GROUP_BLOCK] = cohere_norm},
    .describe = describe, .list_layers = tsr_list_layer_types, .needs = tsr_needs_window,
    .rope = {.used = true, .adjacent = true, .rotates = rotates},
    .window = {.used = true, .listed = true, .slides = tsr_slides_by_pattern},
    DEFAULTS(256000, 8192, 22528, 40, 64, 8192,
             "hidden_act": "silu", "layer_norm_eps": 1e-05, "rope_theta": 10000.0,
             "rope_scaling": null, "sliding_window": 4096, "sliding_window_pattern": 4,
             "logit_scale": 0.0625, "tie_word_embeddings": true),
    .fields = "attention_bias attention_dropout head_dim",
    .nullable = "num_key_value_heads layer_types",
};
/* clang-format on */
