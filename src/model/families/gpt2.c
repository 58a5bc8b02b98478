/* GPT-2. */
#include "model/families/families.h"

#include <math.h>

/* clang-format off */
static const tsr_module_spec gpt2_outer[] = {
    {TSR_EMBEDDING,  "wte",     {VOCAB, HIDDEN},              NEVER},
    {TSR_POSITIONS,  "wpe",     {TSR_AXIS_POSITIONS, HIDDEN}, NEVER},
    {TSR_FINAL_NORM, "ln_f",    {HIDDEN},                     ALWAYS},
    {TSR_HEAD,       "lm_head", {VOCAB, HIDDEN},              NEVER},
    {0},
};
static const tsr_module_spec gpt2_attn[] = {
    {TSR_ATTN_NORM, "ln_1",        {HIDDEN},               ALWAYS},
    {TSR_QKV,       "attn.c_attn", {HIDDEN, TSR_AXIS_QKV}, ALWAYS, IN_OUT},
    {TSR_ATTN_OUT,  "attn.c_proj", {Q, HIDDEN},            ALWAYS, IN_OUT},
    {0},
};
static const tsr_module_spec gpt2_norms[] = {
    {TSR_MLP_NORM, "ln_2", {HIDDEN}, ALWAYS},
    {0},
};
static const tsr_module_spec gpt2_mlp[] = {
    {TSR_UP,   "mlp.c_fc",   {HIDDEN, FFN}, ALWAYS, IN_OUT},
    {TSR_DOWN, "mlp.c_proj", {FFN, HIDDEN}, ALWAYS, IN_OUT},
    {0},
};
/* clang-format on */

static void describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    (void)sc;
    arch->norm.kind = TSR_LAYER_NORM;
    arch->norm.epsilon = (float)tsr_config_real(model, "layer_norm_epsilon", 0);
    arch->learned_positions = true;
    double scale =
        tsr_config_flag(model, "scale_attn_weights") ? 1 / sqrt((double)model->dims.head_dim) : 1;
    bool by_depth = tsr_config_flag(model, "scale_attn_by_inverse_layer_idx");
    for (size_t i = 0; i < arch->layer_count; i++)
        arch->layers[i].attention.scale = (float)(by_depth ? scale / (double)(i + 1) : scale);
}

/* clang-format off */
const tsr_family tsr_gpt2_family = {
    .model_type = "gpt2", .architecture = "GPT2LMHeadModel",
    .prefix = "transformer.", .block = "h.#.", .transposed = true,
    .modules = {gpt2_outer, gpt2_attn, gpt2_norms, gpt2_mlp},
    .describe = describe, .ungrouped = true, .activation_key = "activation_function",
    DEFAULTS(50257, 768, null, 12, 12, 1024,
             "activation_function": "gelu_new", "layer_norm_epsilon": 1e-05,
             "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
             "tie_word_embeddings": true),
    .fields = "resid_pdrop embd_pdrop attn_pdrop reorder_and_upcast_attn add_cross_attention "
              "summary_type summary_use_proj summary_proj_to_labels summary_first_dropout",
    .nullable = "intermediate_size summary_activation",
    .heads_divide_hidden = true,
    KEY_ALIASES({"hidden_size", "n_embd", "hidden_size"},
                {"num_hidden_layers", "n_layer", "num_hidden_layers"},
                {"num_attention_heads", "n_head", "num_attention_heads"},
                {"max_position_embeddings", "n_positions", "max_position_embeddings"},
                {"intermediate_size", "n_inner", NULL}),
};
/* clang-format on */
