/* Baichuan: a Llama with one matrix for queries, keys and values. The 13B models have ALiBi in
 * place of RoPE, and version 2 scales each row of its head to length 1. No published config says
 * which it is, so Tonsor has two keys of its own for that, whose defaults it works out. */
#include "model/families/families.h"

#include "base/context.h"
#include "model/dropped.h"

enum { HIDDEN_7B = 4096, HIDDEN_13B = 5120, VOCAB_2 = 125696, MOST_CODE_BYTES = 1 << 20 };

static const tsr_module_spec baichuan_attn[] = {
    INPUT_NORM,
    {TSR_QKV, "self_attn.W_pack", {TSR_AXIS_QKV, HIDDEN}, NEVER},
    {TSR_ATTN_OUT, "self_attn.o_proj", {HIDDEN, Q}, NEVER},
    {0},
};

/* The modelling code that came with it, or NULL. LLM-Drop's may lie beside the publishers'. */
static const char *own_code(tsr_scope *sc, const tsr_model *model)
{
    tsr_bytes code;
    const tsr_tensor *file =
        tsr_table_get(&model->files, tsr_dropped_loader(model) ? "modeling_dropped_baichuan.py"
                                                               : "modeling_baichuan.py");
    return file && file->count <= MOST_CODE_BYTES &&
                   tsr_tensor_load(tsr_scope_muted(sc), file, &code)
               ? (const char *)code.at
               : NULL;
}

/* The code decides. Without it, the sizes of the published models do; and only the config of the 7B
 * ones has a max_position_embeddings. */
static void settle(tsr_scope *sc, tsr_model *model)
{
    const char *code = own_code(sc, model);
    uint64_t hidden = model->dims.hidden;
    bool is_13b = hidden == HIDDEN_13B ||
                  (hidden != HIDDEN_7B && !tsr_config_has(model, "max_position_embeddings"));
    tsr_json_set_bool(sc, model->defaults, "alibi", code ? strstr(code, "alibi") != NULL : is_13b);
    tsr_json_set_bool(sc, model->defaults, "norm_head",
                      code ? strstr(code, "NormHead") != NULL : model->dims.vocab >= VOCAB_2);
}

static bool rotates(const tsr_model *model, uint64_t layer)
{
    (void)layer;
    return !tsr_config_flag(model, "alibi");
}

static void describe(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    tsr_llama_describe(sc, model, arch);
    arch->unit_head = tsr_config_flag(model, "norm_head");
    EACH_LAYER(layer, arch)
        layer->attention.alibi = !layer->attention.rope;
    if (tsr_config_get(model, "rope_scaling"))
        arch->unsupported = "a rope_scaling, which its publishers' code passes over";
}

/* clang-format off */
const tsr_family tsr_baichuan_family = {
    .model_type = "baichuan", .architecture = "BaichuanForCausalLM", LLAMA_NAMES,
    .modules = {tsr_llama_outer, baichuan_attn, tsr_llama_norms, tsr_unbiased_mlp},
    .describe = describe, .settle = settle, .ungrouped = true,
    .rope = {.used = true, .rotates = rotates},
    DEFAULTS(64000, 4096, 11008, 32, 32, 4096,
             "hidden_act": "silu", "rms_norm_eps": 1e-06, "rope_theta": 10000.0,
             "alibi": false, "norm_head": false),
    .fields = "", .nullable = "", .only_own_code = true,
    .own_code = "*modeling_baichuan.Bai*huan* *configuration_baichuan.Bai*huanConfig",
};
/* clang-format on */
