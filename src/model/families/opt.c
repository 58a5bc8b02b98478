/* OPT. The one of 350M parameters norms each residual sum in place of each input, and has an
 * embedding that is narrower than its hidden states. */
#include "model/families/families.h"

static bool is_projected(const tsr_model *model, uint64_t layer)
{
    (void)layer;
    return tsr_config_count(model, "word_embed_proj_dim", model->dims.hidden) != model->dims.hidden;
}

static bool has_gains(const tsr_model *model, uint64_t layer)
{
    (void)layer;
    return tsr_config_flag(model, "layer_norm_elementwise_affine");
}

static bool has_final_norm(const tsr_model *model, uint64_t layer)
{
    return has_gains(model, layer) && tsr_config_flag(model, "do_layer_norm_before") &&
           !tsr_config_flag(model, "_remove_final_layer_norm");
}

/* clang-format off */
#define EMBEDDING TSR_AXIS_EMBEDDING
#define BIAS IF("enable_bias")

static const tsr_module_spec opt_outer[] = {
    {TSR_EMBEDDING,   "decoder.embed_tokens",     {VOCAB, EMBEDDING},           NEVER},
    {TSR_POSITIONS,   "decoder.embed_positions",  {TSR_AXIS_POSITIONS, HIDDEN}, NEVER},
    {TSR_PROJECT_IN,  "decoder.project_in",       {HIDDEN, EMBEDDING}, WHERE(is_projected)},
    {TSR_FINAL_NORM,  "decoder.final_layer_norm", {HIDDEN}, ALWAYS,    WHERE(has_final_norm)},
    {TSR_PROJECT_OUT, "decoder.project_out",      {EMBEDDING, HIDDEN}, WHERE(is_projected)},
    {TSR_HEAD,        "lm_head",                  {VOCAB, EMBEDDING},           NEVER},
    {0},
};
static const tsr_module_spec opt_attn[] = {
    {TSR_ATTN_NORM, "self_attn_layer_norm", {HIDDEN},     ALWAYS, WHERE(has_gains)},
    {TSR_Q,         "self_attn.q_proj",     {Q, HIDDEN},  BIAS},
    {TSR_K,         "self_attn.k_proj",     {KV, HIDDEN}, BIAS},
    {TSR_V,         "self_attn.v_proj",     {KV, HIDDEN}, BIAS},
    {TSR_ATTN_OUT,  "self_attn.out_proj",   {HIDDEN, Q},  BIAS},
    {0},
};
static const tsr_module_spec opt_norms[] = {
    {TSR_MLP_NORM, "final_layer_norm", {HIDDEN}, ALWAYS, WHERE(has_gains)},
    {0},
};
static const tsr_module_spec opt_mlp[] = {
    {TSR_UP,   "fc1", {FFN, HIDDEN}, BIAS},
    {TSR_DOWN, "fc2", {HIDDEN, FFN}, BIAS},
    {0},
};
/* clang-format on */

static void describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    (void)sc;
    arch->norm = (tsr_norm_spec){TSR_LAYER_NORM, .epsilon = 1e-5F};
    arch->norms_sums = !tsr_config_flag(model, "do_layer_norm_before");
    arch->learned_positions = true;
    if (arch->embedding_width > arch->hidden)
        arch->unsupported = "an embedding that is wider than its hidden states";
    if (!has_gains(model, 0))
        arch->unsupported = "norms that have no gains";
}

static const char *why_needed(const tsr_model *model, tsr_group group, uint64_t layer,
                              const bool *gone)
{
    (void)layer, (void)gone;
    return group == TSR_GROUP_BLOCK || tsr_config_flag(model, "do_layer_norm_before")
               ? NULL
               : "norms the whole residual sum (do_layer_norm_before is false), so no zeros can "
                 "stand in for it";
}

/* clang-format off */
const tsr_family tsr_opt_family = {
    .model_type = "opt", .architecture = "OPTForCausalLM",
    .prefix = "model.", .block = "decoder.layers.#.", .first_position = 2,
    .modules = {opt_outer, opt_attn, opt_norms, opt_mlp},
    .describe = describe, .why_needed = why_needed,
    .ungrouped = true, .activation_key = "activation_function",
    DEFAULTS(50272, 768, 3072, 12, 12, 2048,
             "activation_function": "relu", "do_layer_norm_before": true, "enable_bias": true,
             "_remove_final_layer_norm": false, "layer_norm_elementwise_affine": true,
             "word_embed_proj_dim": null, "tie_word_embeddings": true),
    .fields = "dropout attention_dropout layerdrop init_std", .nullable = "word_embed_proj_dim",
    .heads_divide_hidden = true,
    KEY_ALIASES({"intermediate_size", "ffn_dim", NULL}),
};
/* clang-format on */
