/* What the families' files share. Each has a lineage's tables, with the defaults of transformers'
 * config classes, and the functions that say what its config means. */
#ifndef TSR_MODEL_FAMILIES_FAMILIES_H
#define TSR_MODEL_FAMILIES_FAMILIES_H

#include "model/arch.h"
#include "model/config.h"

/* Llama's tables and arithmetic, from which most others start. */
extern const tsr_module_spec tsr_llama_outer[], tsr_llama_attn[], tsr_llama_norms[],
    tsr_llama_mlp[], tsr_unbiased_attn[], tsr_unbiased_mlp[], tsr_fused_mlp[];
void tsr_llama_describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch);

/* The names that most mixtures have from Qwen's, whose experts have a width of their own, and the
 * rule for which of Qwen's layers are dense. */
extern const tsr_module_spec tsr_qwen3_attn[], tsr_qwen_router[], tsr_qwen_experts[],
    tsr_qwen_stacked[], tsr_qwen_shared[];
bool tsr_qwen_is_dense(const tsr_model *model, uint64_t layer);
void tsr_qwen_list_dense_layers(tsr_scope *sc, tsr_model *model);

/* DeepSeek-V3's mixture, which GLM has too. */
extern const tsr_module_spec tsr_deepseek_v3_router[], tsr_deepseek_shared[];
bool tsr_deepseek_is_dense(const tsr_model *model, uint64_t layer);
void tsr_deepseek_list_layers(tsr_scope *sc, tsr_model *model);
void tsr_deepseek_v3_route(const tsr_model *model, tsr_arch *arch);

/* ---- Rules for kinds of layer that several have (layer_kinds.c) ----------------------------- */

bool tsr_is_even_layer(const tsr_model *model, uint64_t layer);

/* All but the last of each sliding_window_pattern. */
bool tsr_slides_by_pattern(const tsr_model *model, uint64_t layer);
void tsr_list_layer_types(tsr_scope *sc, tsr_model *model);

/* For those that make a window's mask even if no layer uses it. */
bool tsr_needs_window(tsr_scope *sc, const tsr_model *model, const char *key);

/* By no_rope_layers, or else no_rope_layer_interval. */
bool tsr_rotates_as_listed(const tsr_model *model, uint64_t layer);
void tsr_list_rotating_layers(tsr_scope *sc, tsr_model *model);
bool tsr_check_rotating_layers(tsr_scope *sc, const tsr_model *model);

/* Gives the layers with a window the family's second RoPE. */
void tsr_use_local_rope(tsr_scope *sc, const tsr_model *model, tsr_arch *arch);

/* ---- Shorthand for the tables --------------------------------------------------------------- */

#define HIDDEN TSR_AXIS_HIDDEN
#define VOCAB TSR_AXIS_VOCAB
#define Q TSR_AXIS_Q
#define KV TSR_AXIS_KV
#define FFN TSR_AXIS_FFN
#define EXPERTS TSR_AXIS_EXPERTS
#define EXPERT_FFN TSR_AXIS_EXPERT_FFN

/* Whether a module has a bias. */
#define NEVER .bias = NULL
#define ALWAYS .bias = ""
#define IF(key) .bias = key

#define BARE .is_bare = true
#define IN_OUT .transposed = true
#define WHERE(test) .is_in = test

/* clang-format off */
#define EACH_LAYER(layer, arch)                                        \
    for (tsr_layer_spec *(layer) = (arch)->layers;                     \
         (layer) < (arch)->layers + (arch)->layer_count; (layer)++)

#define PROJECTIONS(qkv_bias, out_bias)                                \
    {TSR_Q,         "self_attn.q_proj", {Q, HIDDEN},  qkv_bias},       \
    {TSR_K,         "self_attn.k_proj", {KV, HIDDEN}, qkv_bias},       \
    {TSR_V,         "self_attn.v_proj", {KV, HIDDEN}, qkv_bias},       \
    {TSR_ATTN_OUT,  "self_attn.o_proj", {HIDDEN, Q},  out_bias}
#define INPUT_NORM {TSR_ATTN_NORM, "input_layernorm", {HIDDEN}, NEVER}
#define ATTENTION(qkv_bias, out_bias) INPUT_NORM, PROJECTIONS(qkv_bias, out_bias)
#define OPTIONAL_BIAS IF("attention_bias")
#define OPTIONAL_BIAS_ATTENTION ATTENTION(OPTIONAL_BIAS, OPTIONAL_BIAS)
#define QK_NORMS(where)                                                \
    {TSR_Q_NORM, "self_attn.q_norm", {TSR_AXIS_HEAD}, WHERE(where)},   \
    {TSR_K_NORM, "self_attn.k_norm", {TSR_AXIS_HEAD}, WHERE(where)}

/* `kind` is nothing, EXPERT_ or SHARED_. */
#define GATED_MLP(kind, name, width, ...)                                     \
    {TSR_##kind##GATE, name ".gate_proj", {width, HIDDEN}, __VA_ARGS__},      \
    {TSR_##kind##UP,   name ".up_proj",   {width, HIDDEN}, __VA_ARGS__},      \
    {TSR_##kind##DOWN, name ".down_proj", {HIDDEN, width}, __VA_ARGS__}

/* Experts as transformers 5 holds them, and saves them with save_original_format=False. */
#define STACKED(name, width, twice)                                                \
    {TSR_STACKED_GATE_UP, name ".gate_up_proj", {EXPERTS, twice, HIDDEN}, BARE},   \
    {TSR_STACKED_DOWN,    name ".down_proj",    {EXPERTS, HIDDEN, width}, BARE}

#define SIZES(vocab, hidden, ffn, layers, heads, positions)                                \
    "{\"vocab_size\": " #vocab ", \"hidden_size\": " #hidden ", \"intermediate_size\": " #ffn \
    ", \"num_hidden_layers\": " #layers ", \"num_attention_heads\": " #heads               \
    ", \"max_position_embeddings\": " #positions ", "
#define JSON(...) #__VA_ARGS__
#define DEFAULTS(vocab, hidden, ffn, layers, heads, positions, ...)                        \
    .defaults = SIZES(vocab, hidden, ffn, layers, heads, positions) #__VA_ARGS__ "}"
#define KEY_ALIASES(...) .key_aliases = (const tsr_key_alias[]){__VA_ARGS__, {0}}
#define LLAMA_NAMES .prefix = "model.", .block = "layers.#."
/* clang-format on */

#endif
