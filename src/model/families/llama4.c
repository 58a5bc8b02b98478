/* Llama 4. Layers with RoPE attend within chunks, and the others to everything. Its experts'
 * weights scale their inputs. */
#include "model/families/families.h"

#include "model/dropped.h"

/* clang-format off */
static const tsr_module_spec llama4_mlp[] = {
    GATED_MLP(, "feed_forward", TSR_AXIS_DENSE_FFN, NEVER),
    {0},
};
static const tsr_module_spec llama4_router[] = {
    {TSR_ROUTER, "feed_forward.router", {EXPERTS, HIDDEN}, NEVER},
    {0},
};
static const tsr_module_spec llama4_experts[] = { /* as quantisers save them */
    GATED_MLP(EXPERT_, "feed_forward.experts.#", FFN, NEVER),
    {0},
};
static const tsr_module_spec llama4_stacked[] = {
    {TSR_STACKED_GATE_UP, "feed_forward.experts.gate_up_proj", {EXPERTS, HIDDEN, TSR_AXIS_FFN_2}, BARE, IN_OUT},
    {TSR_STACKED_DOWN,    "feed_forward.experts.down_proj",    {EXPERTS, FFN, HIDDEN},            BARE, IN_OUT},
    {0},
};
static const tsr_module_spec llama4_shared[] = {
    GATED_MLP(SHARED_, "feed_forward.shared_expert", FFN, NEVER),
    {0},
};
/* clang-format on */

static bool is_dense(const tsr_model *model, uint64_t layer)
{
    const tsr_json *listed = tsr_config_get(model, "moe_layers");
    uint64_t step = tsr_config_count(model, "interleave_moe_layer_step", 0);
    return listed ? !tsr_lists_layer(listed, layer) : !step || (layer + 1) % step;
}

static void list_layers(tsr_scope *sc, tsr_model *model)
{
    tsr_json *with_experts = tsr_json_array(sc);
    for (uint64_t layer = 0; layer < model->dims.layers; layer++)
        if (!is_dense(model, layer))
            tsr_json_push(sc, with_experts, tsr_json_int(sc, (int64_t)layer));
    tsr_config_set(sc, model, "moe_layers", with_experts);
    tsr_list_rotating_layers(sc, model);
}

/* Its norm of queries and keys comes after RoPE. That is the same as before, but that it undoes the
 * amplitude. */
static void describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    EACH_LAYER(layer, arch) {
        const tsr_rope_spec *rope = layer->attention.rope;
        layer->attention.qk_norm = rope && tsr_config_flag(model, "use_qk_norm");
        if (rope && layer->attention.qk_norm)
            layer->attention.scale /= (float)(rope->amplitude * rope->amplitude);
        if (!rope && tsr_config_flag(model, "attn_temperature_tuning")) {
            layer->heads.temperature.beta = tsr_config_real(model, "attn_scale", 0);
            layer->heads.temperature.period = tsr_config_count(model, "floor_scale", 0);
            layer->heads.temperature.lead = 1;
        }
        layer->mlp.router.sigmoid = layer->mlp.router.weights_inputs = true;
        layer->mlp.router.normalizes = false;
    }
}

/* clang-format off */
const tsr_family tsr_llama4_family = {
    .model_type = "llama4_text", .architecture = "Llama4ForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, tsr_llama_attn, tsr_llama_norms, llama4_mlp, llama4_router,
                llama4_experts, llama4_stacked, llama4_shared},
    .describe = describe, .is_dense = is_dense, .list_layers = list_layers,
    .stacks_floats = true, .check = tsr_check_rotating_layers,
    .rope = {.used = true, .adjacent = true, .rotates = tsr_rotates_as_listed},
    .window = {.used = true, .listed = true, .chunked = true, .slides = tsr_rotates_as_listed},
    DEFAULTS(202048, 5120, 8192, 48, 40, 131072,
             "hidden_act": "silu", "rms_norm_eps": 1e-05, "rope_theta": 500000.0,
             "rope_scaling": null, "sliding_window": 8192, "no_rope_layers": null,
             "no_rope_layer_interval": 4, "num_key_value_heads": 8, "head_dim": 128,
             "use_qk_norm": true, "attn_temperature_tuning": true, "floor_scale": 8192,
             "attn_scale": 0.1, "intermediate_size_mlp": 16384, "num_local_experts": 16,
             "num_experts_per_tok": 1, "interleave_moe_layer_step": 1),
    .fields = "attention_bias attention_dropout output_router_logits router_aux_loss_coef "
              "router_jitter_noise",
    .nullable = "layer_types no_rope_layers moe_layers",
    KEY_ALIASES({"sliding_window", "attention_chunk_size", NULL}),
};
/* clang-format on */
