/* GGUF's names for the canonical tensors. A tensor that it holds in pieces has one for each. */
#include "layout/gguf/tensors.h"

#define BLOCK "blk.#."

typedef struct {
    const char *modules[TSR_GGUF_MAX_PIECES];
    const char *ending; /* in place of ".weight", or NULL */
} naming;

/* Every expert has the name of the stack that it is in. */
/* clang-format off */
static const char *const modules[TSR_ROLE_COUNT][TSR_GGUF_MAX_PIECES] = {
    [TSR_EMBEDDING]        = {"token_embd"},
    [TSR_POSITIONS]        = {"position_embd"},
    [TSR_FINAL_NORM]       = {"output_norm"},
    [TSR_HEAD]             = {"output"},

    [TSR_ATTN_NORM]        = {"attn_norm"},
    [TSR_Q]                = {"attn_q"},
    [TSR_K]                = {"attn_k"},
    [TSR_V]                = {"attn_v"},
    [TSR_QKV]              = {"attn_qkv"},
    [TSR_Q_NORM]           = {"attn_q_norm"},
    [TSR_K_NORM]           = {"attn_k_norm"},
    [TSR_SINKS]            = {"attn_sinks"},
    [TSR_ATTN_OUT]         = {"attn_output"},
    [TSR_ATTN_OUT_NORM]    = {"post_attention_norm"},

    [TSR_Q_DOWN]           = {"attn_q_a"},
    [TSR_Q_LATENT_NORM]    = {"attn_q_a_norm"},
    [TSR_Q_UP]             = {"attn_q_b"},
    [TSR_KV_DOWN]          = {"attn_kv_a_mqa"},
    [TSR_KV_LATENT_NORM]   = {"attn_kv_a_norm"},
    [TSR_KV_UP]            = {"attn_k_b", "attn_v_b"},

    [TSR_DELTA_QKV]        = {"attn_qkv"},
    [TSR_DELTA_Z]          = {"attn_gate"},
    [TSR_DELTA_B]          = {"ssm_beta"},
    [TSR_DELTA_A]          = {"ssm_alpha"},
    [TSR_DELTA_QKVZ]       = {"attn_qkv", "attn_gate"},
    [TSR_DELTA_BA]         = {"ssm_ba"},
    [TSR_DELTA_CONV]       = {"ssm_conv1d"},
    [TSR_DELTA_A_LOG]      = {"ssm_a"},
    [TSR_DELTA_DT_BIAS]    = {"ssm_dt"},
    [TSR_DELTA_NORM]       = {"ssm_norm"},

    [TSR_MLP_NORM]         = {"ffn_norm"},
    [TSR_GATE]             = {"ffn_gate"},
    [TSR_UP]               = {"ffn_up"},
    [TSR_GATE_UP]          = {"ffn_up"},
    [TSR_DOWN]             = {"ffn_down"},
    [TSR_MLP_OUT_NORM]     = {"post_ffw_norm"},

    [TSR_ROUTER]           = {"ffn_gate_inp"},
    [TSR_ROUTER_NORM]      = {"ffn_gate_inp"},
    [TSR_ROUTER_BIAS]      = {"exp_probs_b"},
    [TSR_EXPERT_SCALES]    = {"ffn_down_exps"},
    [TSR_EXPERT_GATE]      = {"ffn_gate_exps"},
    [TSR_EXPERT_UP]        = {"ffn_up_exps"},
    [TSR_EXPERT_DOWN]      = {"ffn_down_exps"},
    [TSR_STACKED_GATE_UP]  = {"ffn_gate_exps", "ffn_up_exps"},
    [TSR_STACKED_DOWN]     = {"ffn_down_exps"},
    [TSR_SHARED_GATE]      = {"ffn_gate_shexp"},
    [TSR_SHARED_UP]        = {"ffn_up_shexp"},
    [TSR_SHARED_DOWN]      = {"ffn_down_shexp"},
    [TSR_SHARED_ROUTER]    = {"ffn_gate_inp_shexp"},

    [TSR_DENSE_OUT_NORM]   = {"post_ffw_norm_1"},
    [TSR_EXPERTS_NORM]     = {"pre_ffw_norm_2"},
    [TSR_EXPERTS_OUT_NORM] = {"post_ffw_norm_2"},

    [TSR_PLE_EMBEDDING]    = {"per_layer_token_embd"},
    [TSR_PLE_PROJECTION]   = {"per_layer_model_proj"},
    [TSR_PLE_NORM]         = {"per_layer_proj_norm"},
    [TSR_PLE_GATE]         = {"inp_gate"},
    [TSR_PLE_OUT]          = {"proj"},
    [TSR_PLE_OUT_NORM]     = {"post_norm"},
    [TSR_BLOCK_SCALE]      = {"layer_output_scale"},
};

static const char *const endings[TSR_ROLE_COUNT] = {
    [TSR_DELTA_A_LOG]      = "",
    [TSR_DELTA_DT_BIAS]    = ".bias",
    [TSR_ROUTER_NORM]      = ".scale",
    [TSR_ROUTER_BIAS]      = ".bias",
    [TSR_EXPERT_SCALES]    = ".scale",
};
/* clang-format on */

static naming naming_of(const tsr_model *model, const tsr_module_spec *spec)
{
    static const tsr_architecture none = {0};
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    architecture = architecture ? architecture : &none;
    if (spec->role == TSR_QKV && (architecture->splits_qkv || tsr_gguf_becomes_llama(model)))
        return (naming){.modules = {"attn_q", "attn_k", "attn_v"}};
    if (spec->role == TSR_GATE_UP && tsr_gguf_becomes_llama(model))
        return (naming){.modules = {"ffn_gate", "ffn_up"}};
    if (spec->role == TSR_STACKED_GATE_UP && architecture->fuses_experts)
        return (naming){.modules = {"ffn_gate_up_exps"}};
    if (spec->role == TSR_MLP_NORM && architecture->mlp_norm)
        return (naming){.modules = {architecture->mlp_norm}};
    if (spec->role == TSR_ATTN_OUT && tsr_module_inputs(spec) == TSR_AXIS_DELTA_V)
        return (naming){.modules = {"ssm_out"}};
    const char *const *usual = modules[spec->role];
    return (naming){{usual[0], usual[1], usual[2]}, endings[spec->role]};
}

const char *tsr_gguf_module(const tsr_model *model, const tsr_module_spec *spec, size_t piece)
{
    return piece < TSR_GGUF_MAX_PIECES ? naming_of(model, spec).modules[piece] : NULL;
}

tsr_strings tsr_gguf_names(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    naming n = naming_of(model, id.spec);
    const char *block = id.in_block ? tsr_fill(sc, BLOCK, &id.layer) : "",
               *ending = n.ending ? n.ending : tsr_format(sc, ".%s", id.suffix);
    tsr_strings names = {0};
    for (size_t i = 0; i < TSR_GGUF_MAX_PIECES && n.modules[i]; i++)
        TSR_PUSH(sc, &names, tsr_format(sc, "%s%s%s", block, n.modules[i], ending));
    return names;
}

/* The canonical suffix if `rest` is the name of one of the module's pieces, or else NULL. */
static const char *suffix_in(const naming *n, const char *rest, size_t *piece)
{
    for (*piece = 0; *piece < TSR_GGUF_MAX_PIECES && n->modules[*piece]; ++*piece) {
        const char *ending = tsr_after(rest, n->modules[*piece]);
        if (n->ending ? tsr_equal(ending, n->ending) : tsr_is_one_of(ending, ".weight .bias"))
            return n->ending ? "weight" : ending + 1;
    }
    return NULL;
}

/* Experts are read one by one, unless transformers knows them only as stacks. */
static bool is_read_as(const tsr_family *family, tsr_group group)
{
    const tsr_module_spec *stacks = family->modules[TSR_GROUP_STACKED];
    bool as_stacks = !family->modules[TSR_GROUP_EXPERTS] || (stacks && stacks->transposed);
    return group != (as_stacks ? TSR_GROUP_EXPERTS : TSR_GROUP_STACKED);
}

tsr_tensor_id tsr_gguf_identify_piece(const tsr_model *model, const char *name, size_t *piece)
{
    uint64_t layer = 0;
    const char *inside = tsr_match_start(name, BLOCK, &layer);
    for (tsr_group group = 0; model->family && group < TSR_GROUP_COUNT; group++) {
        if ((group == TSR_GROUP_OUTER) == (inside != NULL) || !is_read_as(model->family, group))
            continue;
        for (const tsr_module_spec *spec = model->family->modules[group]; spec && spec->role;
             spec++) {
            naming n = naming_of(model, spec);
            const char *suffix = suffix_in(&n, inside ? inside : name, piece);
            if (suffix && tsr_module_is_in(model, spec, layer))
                return (tsr_tensor_id){spec, group, inside != NULL, layer, .suffix = suffix};
        }
    }
    return (tsr_tensor_id){0};
}

tsr_tensor_id tsr_gguf_identify(const tsr_model *model, const char *name)
{
    return tsr_gguf_identify_piece(model, name, &(size_t){0});
}
