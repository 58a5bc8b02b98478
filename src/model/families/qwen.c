/* Qwen 2, a Llama with biases; Qwen 3, which norms its queries and keys; their mixtures of experts;
 * and the decoders of their multimodal models, which on text differ only in their defaults. */
#include "model/families/families.h"

#include "model/dropped.h"

/* clang-format off */
static const tsr_module_spec qwen2_attn[] = {ATTENTION(ALWAYS, NEVER), {0}};
static const tsr_module_spec qwen2_moe_attn[] = {ATTENTION(IF("qkv_bias"), NEVER), {0}};
const tsr_module_spec tsr_qwen3_attn[] = {OPTIONAL_BIAS_ATTENTION, QK_NORMS(NULL), {0}};
const tsr_module_spec tsr_qwen_router[] = {
    {TSR_ROUTER, "mlp.gate", {EXPERTS, HIDDEN}, NEVER},
    {0},
};
const tsr_module_spec tsr_qwen_experts[] = {
    GATED_MLP(EXPERT_, "mlp.experts.#", EXPERT_FFN, NEVER),
    {0},
};
const tsr_module_spec tsr_qwen_stacked[] = {
    STACKED("mlp.experts", EXPERT_FFN, TSR_AXIS_EXPERT_FFN_2),
    {0},
};
const tsr_module_spec tsr_qwen_shared[] = {
    GATED_MLP(SHARED_, "mlp.shared_expert", TSR_AXIS_SHARED_FFN, NEVER),
    {TSR_SHARED_ROUTER, "mlp.shared_expert_gate", {TSR_AXIS_ONE, HIDDEN}, NEVER},
    {0},
};
/* clang-format on */

/* ---- The window spares the first layers ----------------------------------------------------- */

static bool slides(const tsr_model *model, uint64_t layer)
{
    return tsr_config_window(model) && layer >= tsr_config_count(model, "max_window_layers", 0);
}

static void list_window_layers(tsr_scope *sc, tsr_model *model)
{
    if (tsr_config_window(model))
        tsr_config_set(sc, model, "max_window_layers", tsr_config_get(model, "max_window_layers"));
}

/* ---- Only some layers may have experts ------------------------------------------------------ */

bool tsr_qwen_is_dense(const tsr_model *model, uint64_t layer)
{
    uint64_t step = tsr_config_count(model, "decoder_sparse_step", 1);
    return tsr_lists_layer(tsr_config_get(model, "mlp_only_layers"), layer) || !step ||
           (layer + 1) % step;
}

void tsr_qwen_list_dense_layers(tsr_scope *sc, tsr_model *model)
{
    if (tsr_config_count(model, "decoder_sparse_step", 1) <= 1)
        return;
    tsr_json *dense = tsr_json_array(sc);
    for (uint64_t layer = 0; layer < model->dims.layers; layer++)
        if (tsr_qwen_is_dense(model, layer))
            tsr_json_push(sc, dense, tsr_json_int(sc, (int64_t)layer));
    tsr_config_set(sc, model, "mlp_only_layers", dense);
    tsr_config_set_count(sc, model, "decoder_sparse_step", 1);
}

/* Qwen 2's mixture has the window in the even ones of those first layers, and in no others. */
static bool qwen2_moe_slides(const tsr_model *model, uint64_t layer)
{
    return tsr_config_window(model) && layer % 2 == 0 && !slides(model, layer);
}

static void list_qwen2_moe_layers(tsr_scope *sc, tsr_model *model)
{
    if (tsr_config_window(model))
        tsr_list_layer_types(sc, model);
    tsr_qwen_list_dense_layers(sc, model);
}

/* clang-format off */
const tsr_family tsr_qwen2_family = {
    .model_type = "qwen2", .architecture = "Qwen2ForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, qwen2_attn, tsr_llama_norms, tsr_unbiased_mlp},
    .describe = tsr_llama_describe, .list_layers = list_window_layers,
    .rope = {.used = true},
    .window = {.used = true, .switched = true, .listed = true, .slides = slides},
    DEFAULTS(151936, 4096, 22016, 32, 32, 32768,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
             "rope_scaling": null, "use_sliding_window": false, "sliding_window": 4096,
             "max_window_layers": 28, "num_key_value_heads": 32),
    .fields = "attention_dropout head_dim", .nullable = "num_key_value_heads layer_types",
};

const tsr_family tsr_qwen3_family = {
    .model_type = "qwen3", .architecture = "Qwen3ForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, tsr_qwen3_attn, tsr_llama_norms, tsr_unbiased_mlp},
    .describe = tsr_llama_describe, .list_layers = list_window_layers,
    .rope = {.used = true},
    .window = {.used = true, .switched = true, .listed = true, .slides = slides},
    DEFAULTS(151936, 4096, 22016, 32, 32, 32768,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
             "rope_scaling": null, "use_sliding_window": false, "sliding_window": 4096,
             "max_window_layers": 28, "num_key_value_heads": 32, "head_dim": 128),
    .fields = "attention_dropout attention_bias", .nullable = "num_key_value_heads layer_types",
};

const tsr_family tsr_qwen3_moe_family = {
    .model_type = "qwen3_moe", .architecture = "Qwen3MoeForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, tsr_qwen3_attn, tsr_llama_norms, tsr_unbiased_mlp,
                tsr_qwen_router, tsr_qwen_experts, tsr_qwen_stacked},
    .describe = tsr_llama_describe, .list_layers = tsr_qwen_list_dense_layers,
    .is_dense = tsr_qwen_is_dense,
    .rope = {.used = true}, .window = {.used = true, .switched = true},
    DEFAULTS(151936, 2048, 6144, 24, 32, 32768,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
             "rope_scaling": null, "use_sliding_window": false, "sliding_window": 4096,
             "num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 8,
             "moe_intermediate_size": 768, "norm_topk_prob": false),
    .fields = "attention_dropout attention_bias head_dim decoder_sparse_step "
              "output_router_logits router_aux_loss_coef",
    .nullable = "mlp_only_layers",
    KEY_ALIASES({"num_local_experts", "num_experts", "num_local_experts"}),
};

const tsr_family tsr_qwen2_moe_family = {
    .model_type = "qwen2_moe", .architecture = "Qwen2MoeForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, qwen2_moe_attn, tsr_llama_norms, tsr_unbiased_mlp,
                tsr_qwen_router, tsr_qwen_experts, tsr_qwen_stacked, tsr_qwen_shared},
    .describe = tsr_llama_describe, .list_layers = list_qwen2_moe_layers,
    .is_dense = tsr_qwen_is_dense,
    .rope = {.used = true},
    .window = {.used = true, .switched = true, .listed = true, .slides = qwen2_moe_slides},
    DEFAULTS(151936, 2048, 5632, 24, 16, 32768,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
             "rope_scaling": null, "use_sliding_window": false, "sliding_window": 4096,
             "max_window_layers": 28, "num_key_value_heads": 16, "qkv_bias": true,
             "num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
             "shared_expert_intermediate_size": 5632, "norm_topk_prob": false),
    .fields = "attention_dropout head_dim decoder_sparse_step output_router_logits "
              "router_aux_loss_coef",
    .nullable = "num_key_value_heads mlp_only_layers layer_types",
    KEY_ALIASES({"num_local_experts", "num_experts", NULL}),
};

const tsr_family tsr_qwen2_5_vl_family = {
    .model_type = "qwen2_5_vl_text", .architecture = "Qwen2_5_VLTextModel", LLAMA_NAMES,
    .modules = {tsr_llama_outer, qwen2_attn, tsr_llama_norms, tsr_unbiased_mlp},
    .describe = tsr_llama_describe, .list_layers = list_window_layers, .fixed_head_size = true,
    .rope = {.used = true},
    .window = {.used = true, .switched = true, .listed = true, .slides = slides},
    DEFAULTS(152064, 8192, 29568, 80, 64, 32768,
             "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 1000000.0,
             "rope_scaling": null, "use_sliding_window": false, "sliding_window": 4096,
             "max_window_layers": 80, "num_key_value_heads": 8),
    .fields = "",
    .nullable = "num_key_value_heads layer_types use_sliding_window max_window_layers "
                "attention_dropout",
};

const tsr_family tsr_qwen3_vl_family = {
    .model_type = "qwen3_vl_text", .architecture = "Qwen3VLTextModel", LLAMA_NAMES,
    .modules = {tsr_llama_outer, tsr_qwen3_attn, tsr_llama_norms, tsr_unbiased_mlp},
    .describe = tsr_llama_describe,
    .rope = {.used = true},
    DEFAULTS(151936, 4096, 22016, 32, 32, 128000,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 500000.0,
             "rope_scaling": null, "num_key_value_heads": 32, "head_dim": 128),
    .fields = "attention_dropout attention_bias", .nullable = "num_key_value_heads",
};
/* clang-format on */
