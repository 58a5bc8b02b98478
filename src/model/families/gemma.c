/* Gemma 2 and 3. They norm what a sublayer gives as well as what it takes, and alternate layers
 * with a window and without. */
#include "model/families/families.h"

#include <math.h>

/* clang-format off */
#define OUT_NORM {TSR_ATTN_OUT_NORM, "post_attention_layernorm", {HIDDEN}, NEVER}

static const tsr_module_spec gemma2_attn[] = {OPTIONAL_BIAS_ATTENTION, OUT_NORM, {0}};
static const tsr_module_spec gemma3_attn[] = {OPTIONAL_BIAS_ATTENTION, QK_NORMS(NULL), OUT_NORM, {0}};
static const tsr_module_spec gemma_norms[] = {
    {TSR_MLP_NORM,     "pre_feedforward_layernorm",  {HIDDEN}, NEVER},
    {TSR_MLP_OUT_NORM, "post_feedforward_layernorm", {HIDDEN}, NEVER},
    {0},
};
/* clang-format on */

static void describe_gemma(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    arch->embedding_scale = sqrtf((float)arch->hidden);
    arch->logit_cap = (float)tsr_config_real(model, "final_logit_softcapping", 0);
    float scale = (float)(1 / sqrt(tsr_config_real(model, "query_pre_attn_scalar", 1)));
    for (size_t i = 0; i < arch->layer_count; i++)
        arch->layers[i].attention.scale = scale;
}

static void describe_gemma2(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    describe_gemma(sc, model, arch);
    for (size_t i = 0; i < arch->layer_count; i++)
        arch->layers[i].attention.cap = (float)tsr_config_real(model, "attn_logit_softcapping", 0);
}

static void describe_gemma3(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    describe_gemma(sc, model, arch);
    tsr_use_local_rope(sc, model, arch);
}

/* clang-format off */
#define GEMMA                                                                              \
    LLAMA_NAMES, .gain_offset = 1, .list_layers = tsr_list_layer_types,                       \
    .activation_key = "hidden_activation", .bidirectional_key = "use_bidirectional_attention", \
    .fields = "attention_bias",                                                            \
    .nullable = "attention_dropout layer_types attn_logit_softcapping "                    \
                "final_logit_softcapping use_bidirectional_attention",                     \
    .needs = tsr_needs_window, .heads_divide_hidden = true

const tsr_family tsr_gemma2_family = {
    .model_type = "gemma2", .architecture = "Gemma2ForCausalLM", GEMMA,
    .modules = {tsr_llama_outer, gemma2_attn, gemma_norms, tsr_unbiased_mlp},
    .describe = describe_gemma2,
    .rope = {.used = true},
    .window = {.used = true, .listed = true, .slides = tsr_is_even_layer},
    DEFAULTS(256000, 2304, 9216, 26, 8, 8192,
             "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-06,
             "rope_theta": 10000.0, "rope_scaling": null, "sliding_window": 4096,
             "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0,
             "final_logit_softcapping": 30.0, "use_bidirectional_attention": null,
             "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true),
};

const tsr_family tsr_gemma3_family = {
    .model_type = "gemma3_text", .architecture = "Gemma3ForCausalLM", GEMMA,
    .modules = {tsr_llama_outer, gemma3_attn, gemma_norms, tsr_unbiased_mlp},
    .describe = describe_gemma3,
    .rope = {.used = true, .local = true},
    .window = {.used = true, .listed = true, .slides = tsr_slides_by_pattern},
    DEFAULTS(262208, 2304, 9216, 26, 8, 131072,
             "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-06,
             "rope_theta": 1000000.0, "rope_local_base_freq": 10000.0, "rope_scaling": null,
             "sliding_window": 4096, "sliding_window_pattern": 6, "query_pre_attn_scalar": 256,
             "attn_logit_softcapping": null, "final_logit_softcapping": null,
             "use_bidirectional_attention": false, "num_key_value_heads": 4, "head_dim": 256,
             "tie_word_embeddings": true),
    .ignored = "attn_logit_softcapping",
};
/* clang-format on */
