/* The architectures, and how GGUF's tensors differ from the canonical ones: in their names, in the
 * order of rows, in having the experts stacked, and in Gemma's norms and GPT-2's matrices. */
#include "layout/gguf/gguf.h"

#include "base/context.h"
#include "layout/composer/composer.h"
#include "layout/naming.h"
#include "quant/blocks.h"

#define SILU TSR_SILU
#define GELU TSR_GELU_TANH
#define QKV "attn_q attn_k attn_v"
#define LLAMA_BIASES QKV " attn_output ffn_gate ffn_up ffn_down"
#define GPT_BIASES "output_norm attn_norm attn_qkv attn_output ffn_norm ffn_up ffn_down"

/* clang-format off */
static const tsr_architecture architectures[] = {
    {"llama",    "llama mistral mixtral ministral",
                                SILU, LLAMA_BIASES, "llama3 longrope", .interleaved = true},
    {"granite",  "granite",     SILU, LLAMA_BIASES, "llama3 longrope", .interleaved = true,
                                                      .scale = TSR_SCALE_STATED},
    {"smollm3",  "smollm3",     SILU, QKV,        "", .interleaved = true, .no_rope_period = 4},
    {"qwen2",    "qwen2",       SILU, QKV " output", "", .square_attention = true},
    {"qwen3",    "qwen3",       SILU, QKV,        .rope_tensors = ""},
    {"qwen3moe", "qwen3_moe",   SILU, QKV,        .rope_tensors = ""},
    {"gemma2",   "gemma2",      GELU, QKV,        "", .window_period = 2, .largest_layers = 46,
                                                      .ties_head = true, .always_caps = true,
                                                      .scale = TSR_SCALE_DERIVED},
    {"gemma3",   "gemma3_text", GELU, QKV,        "", .window_period = 6, .largest_layers = 62,
                                                      .optional_window = true,
                                                      .scale = TSR_SCALE_DERIVED},
    {"phi3",     "phi3",        SILU, "",         "longrope", .square_attention = true},
    {"gptneox",  "gpt_neox",    GELU, GPT_BIASES, "", .square_attention = true, .needs_head = true},
    {"gpt2",     "gpt2",        GELU, GPT_BIASES, "", .square_attention = true},
};
/* clang-format on */

/* Every expert has the name of the stack that it is in. */
static const tsr_naming naming = {
    .title = "GGUF's",
    .prefix = "",
    .block = "blk.#.",
    .modules =
        {
            [TSR_EMBEDDING] = "token_embd",
            [TSR_POSITIONS] = "position_embd",
            [TSR_FINAL_NORM] = "output_norm",
            [TSR_HEAD] = "output",
            [TSR_ATTN_NORM] = "attn_norm",
            [TSR_Q] = "attn_q",
            [TSR_K] = "attn_k",
            [TSR_V] = "attn_v",
            [TSR_QKV] = "attn_qkv",
            [TSR_Q_NORM] = "attn_q_norm",
            [TSR_K_NORM] = "attn_k_norm",
            [TSR_ATTN_OUT] = "attn_output",
            [TSR_ATTN_OUT_NORM] = "post_attention_norm",
            [TSR_MLP_NORM] = "ffn_norm",
            [TSR_GATE] = "ffn_gate",
            [TSR_UP] = "ffn_up",
            [TSR_GATE_UP] = "ffn_up",
            [TSR_DOWN] = "ffn_down",
            [TSR_MLP_OUT_NORM] = "post_ffw_norm",
            [TSR_ROUTER] = "ffn_gate_inp",
            [TSR_EXPERT_GATE] = "ffn_gate_exps",
            [TSR_EXPERT_UP] = "ffn_up_exps",
            [TSR_EXPERT_DOWN] = "ffn_down_exps",
        },
};

const tsr_architecture *tsr_architecture_named(const char *name)
{
    for (size_t i = 0; i < TSR_COUNT(architectures); i++)
        if (tsr_equal(name, architectures[i].name))
            return &architectures[i];
    return NULL;
}

const tsr_architecture *tsr_architecture_of(const tsr_family *family)
{
    for (size_t i = 0; family && i < TSR_COUNT(architectures); i++)
        if (tsr_is_one_of(family->model_type, architectures[i].families))
            return &architectures[i];
    return NULL;
}

uint64_t tsr_architecture_query_scalar(const tsr_architecture *architecture, const tsr_dims *dims)
{
    return dims->layers == architecture->largest_layers ? dims->hidden / dims->heads
                                                        : dims->head_dim;
}

tsr_tensor_id tsr_gguf_identify(const tsr_model *model, const char *name)
{
    return tsr_naming_identify(&naming, model, name);
}

uint64_t tsr_gguf_row_length(const tsr_model *model, tsr_tensor_id id)
{
    bool is_transposed = tsr_is_transposed(id);
    return tsr_dims_width(&model->dims,
                          id.spec->axes[is_transposed ? 0 : tsr_module_rank(id.spec) - 1]);
}

/* No family's head has a bias, but a GGUF file can give it one where llama.cpp applies it. */
static bool may_have_bias(const tsr_model *model, const tsr_module_spec *spec)
{
    return spec->bias || (spec->role == TSR_HEAD &&
                          tsr_is_one_of("output", tsr_architecture_of(model->family)->biases));
}

/* Where a config can switch it off, and in Qwen 2's attention. */
static bool may_lack_bias(const tsr_module_spec *spec)
{
    return *spec->bias || spec->role == TSR_Q || spec->role == TSR_K || spec->role == TSR_V;
}

void tsr_gguf_add_biases(tsr_scope *sc, tsr_model *model)
{
    for (size_t i = 0, count = model->tensors.count; i < count; i++) {
        tsr_entry weight = model->tensors.at[i];
        tsr_tensor_id id = tsr_model_identify(model, weight.name);
        if (!tsr_equal(id.suffix, "weight") || !tsr_module_has_bias(model, id.spec) ||
            !may_lack_bias(id.spec) || weight.tensor->shape.rank != 2)
            continue;
        id.suffix = "bias";
        tsr_table_add(
            sc, &model->tensors, tsr_model_name(sc, model, id),
            tsr_tensor_zeros(sc, weight.tensor->dtype, TSR_VECTOR(weight.tensor->shape.dims[0])));
    }
}

/* ---- Either way ----------------------------------------------------------------------------- */

/* GPT-NeoX has each head's query, key and value together. GGUF has all the queries first. */
static const tsr_tensor *reorder_qkv(tsr_scope *sc, const tsr_dims *d, const tsr_tensor *t,
                                     bool to_gguf)
{
    uint64_t third = tsr_dims_width(d, TSR_AXIS_Q);
    if (!t->shape.rank || t->shape.dims[0] != 3 * third)
        return t; /* the check will say so */
    uint64_t *rows = TSR_ARRAY(sc, uint64_t, 3 * third);
    for (uint64_t stored = 0; stored < 3 * third; stored++) {
        uint64_t head = stored % third / d->head_dim,
                 by_head = (3 * head + stored / third) * d->head_dim + stored % d->head_dim;
        rows[to_gguf ? stored : by_head] = to_gguf ? by_head : stored;
    }
    return tsr_tensor_gather(sc, t, 0, rows, 3 * third);
}

/* Each of these undoes itself without a trace, so what comes from GGUF goes back as it was. */
static void rearrange(tsr_scope *sc, const tsr_model *model, tsr_table *canonical, bool to_gguf)
{
    const tsr_family *family = model->family;
    const tsr_dims *d = &model->dims;
    TSR_EACH(tsr_entry, entry, canonical) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        const tsr_tensor *t = entry->tensor;
        if (!id.spec)
            continue;
        if (family->transposed && id.in_block && t->shape.rank == 2)
            entry->tensor = tsr_tensor_transpose(sc, t);
        else if (family->qkv_by_head && id.spec->role == TSR_QKV)
            entry->tensor = reorder_qkv(sc, d, t, to_gguf);
        else if (family->gain_offset != 0 && tsr_module_rank(id.spec) == 1)
            entry->tensor =
                tsr_tensor_offset(sc, t, to_gguf ? family->gain_offset : -family->gain_offset);
    }
    if (tsr_architecture_of(family)->interleaved && d->head_dim % 2 == 0 &&
        d->kv_heads <= d->heads &&
        tsr_model_observed_dims(model).widths[TSR_AXIS_Q] == tsr_dims_width(d, TSR_AXIS_Q))
        tsr_rope_reorder(sc, model, canonical, to_gguf);
}

/* ---- From GGUF ------------------------------------------------------------------------------ */

const char *tsr_gguf_first_unmapped(const tsr_model *model, const tsr_table *stored)
{
    TSR_EACH(const tsr_entry, entry, stored) {
        const tsr_tensor *t = entry->tensor;
        tsr_tensor_id id = tsr_gguf_identify(model, entry->name);
        bool placed = id.spec && (tsr_equal(id.suffix, "weight") ||
                                  (tsr_equal(id.suffix, "bias") && may_have_bias(model, id.spec)));
        bool has_values =
            t->count && (tsr_dtype_is_wide_float(t->dtype) || tsr_dtype_is_blocks(t->dtype));
        if (!has_values || !(placed || tsr_is_one_of(entry->name, TSR_ROPE_TENSORS)) ||
            (placed && id.group == TSR_GROUP_EXPERTS && t->shape.rank != 3))
            return entry->name;
    }
    return NULL;
}

static bool add_experts(tsr_scope *sc, tsr_model *model, tsr_tensor_id id, const tsr_tensor *stack)
{
    const uint64_t *dims = stack->shape.dims;
    if (dims[0] > TSR_MAX_EXPERTS || model->tensors.count + dims[0] > TSR_MAX_TENSORS)
        return tsr_fail(sc, "limit", model->path,
                        "the model has more than %d experts or %d tensors", TSR_MAX_EXPERTS,
                        TSR_MAX_TENSORS);
    for (id.expert = 0; id.expert < dims[0]; id.expert++)
        tsr_model_put(sc, model, id,
                      tsr_tensor_reshape(sc, tsr_tensor_slice(sc, stack, 0, id.expert, 1),
                                         TSR_MATRIX(dims[1], dims[2])));
    return true;
}

bool tsr_gguf_import(tsr_scope *sc, tsr_model *model, const tsr_table *stored)
{
    TSR_EACH(const tsr_entry, entry, stored) {
        tsr_tensor_id id = tsr_gguf_identify(model, entry->name);
        if (!id.spec)
            continue; /* RoPE's factors, which are in the config by now */
        if (tsr_model_get(sc, model, id))
            return tsr_fail(sc, "duplicate-tensor", model->path,
                            "tensor %s is there under two names", entry->name);
        const tsr_tensor *values = tsr_blocks_decode(sc, entry->tensor, entry->name);
        if (tsr_equal(entry->name, "output.bias") &&
            !tsr_shape_equal(values->shape, TSR_VECTOR(model->dims.vocab)))
            return tsr_fail(sc, "shape-mismatch", model->path,
                            "tensor output.bias should have shape [%" PRIu64 "], and has %s",
                            model->dims.vocab, tsr_shape_text(sc, values->shape));
        if (id.group != TSR_GROUP_EXPERTS)
            tsr_model_put(sc, model, id, values);
        else if (!add_experts(sc, model, id, values))
            return false;
        if (tsr_equal(id.suffix, "bias") && id.spec->bias && *id.spec->bias)
            tsr_config_set(sc, model, id.spec->bias, tsr_json_bool(sc, true));
    }
    tsr_gguf_add_biases(sc, model); /* llama.cpp lets each module have one or not */
    rearrange(sc, model, &model->tensors, false);
    return true;
}

/* ---- To GGUF -------------------------------------------------------------------------------- */

static const tsr_tensor *stack_experts(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    tsr_tensors experts = {0};
    bool alike = true;
    for (id.expert = 0; id.expert < model->dims.experts; id.expert++) {
        const tsr_tensor *t = tsr_model_get(sc, model, id);
        TSR_PUSH(
            sc, &experts,
            tsr_tensor_reshape(sc, t, (tsr_shape){3, {1, t->shape.dims[0], t->shape.dims[1]}}));
        alike &= t->dtype == experts.at[0]->dtype;
    }
    for (size_t i = 0; !alike && i < experts.count; i++)
        experts.at[i] = tsr_tensor_cast(sc, experts.at[i], TSR_F32, "of an expert");
    return tsr_tensor_concat(sc, experts.at, experts.count, 0);
}

tsr_strings tsr_gguf_names(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    static const struct {
        tsr_role first, last;
    } pieces[TSR_ROLE_COUNT] = {
        [TSR_QKV] = {TSR_Q, TSR_V},
        [TSR_GATE_UP] = {TSR_GATE, TSR_UP},
        [TSR_STACKED_GATE_UP] = {TSR_EXPERT_GATE, TSR_EXPERT_UP},
        [TSR_STACKED_DOWN] = {TSR_EXPERT_DOWN, TSR_EXPERT_DOWN},
    };
    tsr_role first = id.spec->role, last = first;
    if (pieces[first].first && (id.group == TSR_GROUP_STACKED || tsr_gguf_becomes_llama(model))) {
        last = pieces[first].last;
        first = pieces[first].first;
    }
    const char *block = id.in_block ? tsr_fill(sc, naming.block, &id.layer) : "";
    tsr_strings names = {0};
    for (tsr_role role = first; role <= last; role++)
        TSR_PUSH(sc, &names, tsr_format(sc, "%s%s.%s", block, naming.modules[role], id.suffix));
    return names;
}

static void export_one(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id, const tsr_tensor *t,
                       tsr_table *stored)
{
    if (id.expert > 0)
        return;
    tsr_strings names = tsr_gguf_names(sc, model, id);
    if (id.spec->role == TSR_STACKED_GATE_UP) {
        uint64_t half = t->shape.dims[1] / 2;
        for (size_t i = 0; i < names.count; i++)
            tsr_table_add(sc, stored, names.at[i], tsr_tensor_slice(sc, t, 1, i * half, half));
    } else {
        tsr_table_add(sc, stored, names.at[0],
                      id.group == TSR_GROUP_EXPERTS ? stack_experts(sc, model, id) : t);
    }
}

/* A checkpoint may hold more than its config uses, such as an MLP beside the experts. */
static bool is_in_use(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    if (id.group < TSR_GROUP_DENSE)
        return true;
    tsr_group mlp = tsr_model_mlp_group(sc, model, id.layer);
    return id.spec->role == TSR_ROUTER ? mlp != TSR_GROUP_DENSE : id.group == mlp;
}

bool tsr_gguf_export(tsr_scope *sc, const tsr_model *model, tsr_table *stored)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    tsr_table tensors = model->tensors;
    tensors.at = tsr_clone(sc, tensors.at, tensors.count, sizeof *tensors.at);
    rearrange(sc, model, &tensors, true);
    tsr_strings placeless = {0};
    TSR_EACH(const tsr_entry, entry, &tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        bool is_bias = tsr_equal(id.suffix, "bias") &&
                       (tsr_gguf_origin(model) ? may_have_bias(model, id.spec) : !!id.spec->bias);
        if (id.spec && is_in_use(sc, model, id) &&
            (is_bias ? tsr_is_one_of(naming.modules[id.spec->role], architecture->biases)
                     : tsr_equal(id.suffix, "weight")))
            export_one(sc, model, id, entry->tensor, stored);
        else if (!tsr_is_derived_buffer(entry->name) &&
                 !(is_bias && tsr_tensor_is_zeros(entry->tensor)))
            TSR_PUSH(sc, &placeless, entry->name);
    }
    if (tsr_has_masks(model))
        return tsr_fail(sc, "cannot-express", model->path,
                        "GGUF has no place for %s" TSR_FIX TSR_MASKS_FIX,
                        tsr_join_some(sc, &placeless));
    return !placeless.count || tsr_gguf_cannot_have(sc, model, tsr_join_some(sc, &placeless));
}
