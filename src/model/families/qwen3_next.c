/* Qwen3-Next and Qwen3.5. Most layers have linear attention, and the others gate their heads. */
#include "model/families/families.h"

#include "base/context.h"

static bool is_linear(const tsr_model *model, uint64_t layer)
{
    const tsr_json *types = tsr_config_get(model, "layer_types");
    uint64_t interval = tsr_config_count(model, "full_attention_interval", 0);
    if (types)
        return tsr_is_one_of(tsr_json_as_text(tsr_json_at(types, layer)), "linear_attention mamba");
    return !interval || (layer + 1) % interval != 0;
}

static bool is_full(const tsr_model *model, uint64_t layer)
{
    return !is_linear(model, layer);
}

/* clang-format off */
#define FULL WHERE(is_full)
#define LINEAR WHERE(is_linear)
#define V_HEADS TSR_AXIS_DELTA_HEADS

#define BOTH_KINDS                                                                                  \
    INPUT_NORM,                                                                                     \
    {TSR_Q,             "self_attn.q_proj",     {TSR_AXIS_Q_2, HIDDEN}, OPTIONAL_BIAS, FULL},       \
    {TSR_K,             "self_attn.k_proj",     {KV, HIDDEN},           OPTIONAL_BIAS, FULL},       \
    {TSR_V,             "self_attn.v_proj",     {KV, HIDDEN},           OPTIONAL_BIAS, FULL},       \
    {TSR_ATTN_OUT,      "self_attn.o_proj",     {HIDDEN, Q},            OPTIONAL_BIAS, FULL},       \
    QK_NORMS(is_full),                                                                              \
    {TSR_DELTA_CONV,    "linear_attn.conv1d",   {TSR_AXIS_DELTA_QKV, TSR_AXIS_ONE,                  \
                                                 TSR_AXIS_DELTA_TAPS},      LINEAR},                \
    {TSR_DELTA_A_LOG,   "linear_attn.A_log",    {V_HEADS},            BARE, LINEAR},                \
    {TSR_DELTA_DT_BIAS, "linear_attn.dt_bias",  {V_HEADS},            BARE, LINEAR},                \
    {TSR_DELTA_NORM,    "linear_attn.norm",     {TSR_AXIS_DELTA_HEAD},      LINEAR},                \
    {TSR_ATTN_OUT,      "linear_attn.out_proj", {HIDDEN, TSR_AXIS_DELTA_V}, LINEAR}

static const tsr_module_spec next_attn[] = {
    BOTH_KINDS,
    {TSR_DELTA_QKVZ, "linear_attn.in_proj_qkvz", {TSR_AXIS_DELTA_QKVZ, HIDDEN},    LINEAR},
    {TSR_DELTA_BA,   "linear_attn.in_proj_ba",   {TSR_AXIS_DELTA_HEADS_2, HIDDEN}, LINEAR},
    {0},
};
static const tsr_module_spec qwen3_5_attn[] = {
    BOTH_KINDS,
    {TSR_DELTA_QKV, "linear_attn.in_proj_qkv", {TSR_AXIS_DELTA_QKV, HIDDEN}, LINEAR},
    {TSR_DELTA_Z,   "linear_attn.in_proj_z",   {TSR_AXIS_DELTA_V, HIDDEN},   LINEAR},
    {TSR_DELTA_B,   "linear_attn.in_proj_b",   {V_HEADS, HIDDEN},            LINEAR},
    {TSR_DELTA_A,   "linear_attn.in_proj_a",   {V_HEADS, HIDDEN},            LINEAR},
    {0},
};
/* clang-format on */

static void describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    const tsr_dims *d = &model->dims;
    tsr_llama_describe(sc, model, arch);
    for (size_t i = 0; i < arch->layer_count; i++) {
        tsr_layer_spec *layer = &arch->layers[i];
        layer->kind = is_linear(model, i) ? TSR_GATED_DELTA : TSR_MULTI_HEAD;
        layer->heads.gated = true;
        layer->delta = (tsr_delta_spec){d->delta.key_heads, d->delta.value_heads, d->delta.key_dim,
                                        d->delta.value_dim, d->delta.taps};
    }
}

static void list_layers(tsr_scope *sc, tsr_model *model)
{
    tsr_json *types = tsr_json_array(sc);
    for (uint64_t layer = 0; layer < model->dims.layers; layer++)
        tsr_json_push(
            sc, types,
            tsr_json_text(sc, is_linear(model, layer) ? "linear_attention" : "full_attention"));
    tsr_config_set(sc, model, "layer_types", types);
    if (model->family->is_dense)
        tsr_qwen_list_dense_layers(sc, model);
}

static bool check(tsr_scope *sc, const tsr_model *model)
{
    uint64_t keys = model->dims.delta.key_heads, values = model->dims.delta.value_heads;
    return !keys || values % keys == 0 ||
           tsr_fail(sc, "config-mismatch", model->path,
                    "linear_num_value_heads is %" PRIu64
                    ", which is not a multiple of linear_num_key_heads, %" PRIu64,
                    values, keys);
}

static const char *why_needed(const tsr_model *model, tsr_group group, uint64_t layer,
                              const bool *gone)
{
    if (group != TSR_GROUP_BLOCK || is_linear(model, layer))
        return NULL;
    for (uint64_t other = 0; other < model->dims.layers; other++)
        if (other != layer && is_full(model, other) && !(gone && gone[other]))
            return NULL;
    return "has full attention, and transformers cannot generate unless one such block is left";
}

/* clang-format off */
#define HYBRID(vocab, hidden, ffn, layers, ...)                                                \
    LLAMA_NAMES, .gain_offset = 1, .describe = describe, .list_layers = list_layers,           \
    .check = check, .why_needed = why_needed,                                                  \
    .rope = {.used = true, .partial = true, .rotates = is_full},                               \
    .defaults = SIZES(vocab, hidden, ffn, layers, 16, 32768)                                   \
        JSON("hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,               \
             "rope_scaling": null, "partial_rotary_factor": 0.25, "head_dim": 256,             \
             "layer_types": null, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,   \
             "linear_num_key_heads": 16, "linear_key_head_dim": 128,                           \
             "linear_num_value_heads": 32, "linear_value_head_dim": 128,) #__VA_ARGS__ "}"
#define MIXTURE tsr_qwen_router, tsr_qwen_experts, tsr_qwen_stacked, tsr_qwen_shared

const tsr_family tsr_qwen3_next_family = {
    .model_type = "qwen3_next", .architecture = "Qwen3NextForCausalLM",
    .modules = {tsr_llama_outer, next_attn, tsr_llama_norms, tsr_unbiased_mlp, MIXTURE},
    .is_dense = tsr_qwen_is_dense,
    HYBRID(151936, 2048, 5632, 48,
           "num_key_value_heads": 2, "num_local_experts": 512, "num_experts_per_tok": 10,
           "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
           "norm_topk_prob": true),
    .fields = "attention_bias attention_dropout decoder_sparse_step output_router_logits "
              "router_aux_loss_coef",
    .nullable = "layer_types mlp_only_layers",
    KEY_ALIASES({"num_local_experts", "num_experts", NULL}),
};

const tsr_family tsr_qwen3_5_family = {
    .model_type = "qwen3_5_text", .architecture = "Qwen3_5ForCausalLM", .may_be_nested = true,
    .modules = {tsr_llama_outer, qwen3_5_attn, tsr_llama_norms, tsr_unbiased_mlp},
    HYBRID(248320, 4096, 12288, 32, "num_key_value_heads": 4),
    .fields = "attention_bias attention_dropout", .nullable = "layer_types",
};

const tsr_family tsr_qwen3_5_moe_family = {
    .model_type = "qwen3_5_moe_text", .architecture = "Qwen3_5MoeForCausalLM", .may_be_nested = true,
    .modules = {tsr_llama_outer, qwen3_5_attn, tsr_llama_norms, NULL, MIXTURE},
    HYBRID(248320, 2048, null, 40,
           "num_key_value_heads": 2, "num_local_experts": 256, "num_experts_per_tok": 8,
           "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512),
    .fields = "attention_bias attention_dropout output_router_logits router_aux_loss_coef",
    .nullable = "layer_types intermediate_size",
    KEY_ALIASES({"num_local_experts", "num_experts", NULL}),
};
/* clang-format on */
