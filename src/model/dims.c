/* A model's sizes: as its config gives them, and as its tensors show them. */
#include "model/config.h"

#include <stddef.h>

#include "base/checked.h"
#include "base/context.h"
#include "model/specs.h"

enum { MAX_WIDTH = 1 << 28 }; /* keeps every product of two widths in range */

/* A `fallback` of 0 makes the key required. */
static bool read_size(tsr_scope *sc, const tsr_model *model, const char *key, uint64_t fallback,
                      uint64_t most, uint64_t *size)
{
    const tsr_json *value = tsr_config_get(model, key);
    key = tsr_config_key(model, key);
    *size = value ? 0 : fallback;
    tsr_json_as_count(value, size);
    if (*size == 0)
        return tsr_fail(sc, "bad-config", model->path,
                        "the config needs a positive whole number for %s, and has %s" TSR_FIX
                        "correct the config, or pass --set %s=N",
                        key, value ? tsr_json_dump(sc, value, 0) : "none", key);
    return *size <= most ||
           tsr_fail(sc, "limit", model->path,
                    "the config's %s is %" PRIu64 "; the limit is %" PRIu64, key, *size, most);
}

/* The sizes that only some families have, each with an axis that shows the need for it. */
#define SIZE(axis, key, field)                                                                     \
    {                                                                                              \
        TSR_AXIS_##axis, key, offsetof(tsr_dims, field)                                            \
    }
static const struct size {
    tsr_axis axis;
    const char *key;
    size_t offset;
} sizes[] = {
    SIZE(EXPERTS, "num_local_experts", experts),
    SIZE(EXPERT_FFN, "moe_intermediate_size", expert_ffn),
    SIZE(SHARED_EXPERTS_FFN, "n_shared_experts", shared_experts),
    SIZE(SHARED_FFN, "shared_expert_intermediate_size", shared_ffn),
    SIZE(DENSE_FFN, "intermediate_size_mlp", dense_ffn),
    SIZE(EMBEDDING, "word_embed_proj_dim", embedding),
    SIZE(PLE, "hidden_size_per_layer_input", ple),
    SIZE(PLE_VOCAB, "vocab_size_per_layer_input", ple_vocab),
    SIZE(Q_LATENT, "q_lora_rank", mla.q_rank),
    SIZE(KV_LATENT, "kv_lora_rank", mla.kv_rank),
    SIZE(MLA_KV, "qk_nope_head_dim", mla.plain_dim),
    SIZE(MLA_V, "v_head_dim", mla.v_dim),
    SIZE(DELTA_QKV, "linear_num_key_heads", delta.key_heads),
    SIZE(DELTA_QKV, "linear_key_head_dim", delta.key_dim),
    SIZE(DELTA_HEADS, "linear_num_value_heads", delta.value_heads),
    SIZE(DELTA_HEAD, "linear_value_head_dim", delta.value_dim),
    SIZE(DELTA_TAPS, "linear_conv_kernel_dim", delta.taps),
};

static void find_axes(const tsr_model *model, uint64_t layer, bool *used)
{
    bool has_experts = tsr_layer_has_experts(model, layer);
    for (tsr_group group = 0; group < TSR_GROUP_COUNT; group++) {
        if (group >= TSR_GROUP_ROUTER && group <= TSR_GROUP_SHARED && !has_experts)
            continue;
        for (const tsr_module_spec *spec = model->family->modules[group]; spec && spec->role;
             spec++)
            for (size_t i = tsr_module_is_in(model, spec, layer) ? tsr_module_rank(spec) : 0; i--;)
                used[spec->axes[i]] = true;
    }
}

static bool read_other_sizes(tsr_scope *sc, tsr_model *model)
{
    bool used[TSR_AXIS_COUNT] = {0}, ok = true;
    for (uint64_t layer = 0; layer < model->dims.layers; layer++)
        find_axes(model, layer, used);
    for (const struct size *s = sizes; s < sizes + TSR_COUNT(sizes); s++)
        if (used[s->axis])
            ok &=
                read_size(sc, model, s->key, s->axis == TSR_AXIS_EMBEDDING ? model->dims.hidden : 0,
                          s->axis == TSR_AXIS_EXPERTS      ? TSR_MAX_EXPERTS
                          : s->axis == TSR_AXIS_DELTA_TAPS ? TSR_MAX_TAPS
                                                           : MAX_WIDTH,
                          (uint64_t *)((char *)&model->dims + s->offset));
    return ok;
}

static uint64_t stored_predictors(const tsr_model *model)
{
    uint64_t stored = 0, layer;
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        const char *rest = tsr_after(entry->name, model->prefix);
        if (rest && tsr_match_start(rest, model->family->block, &layer) && layer < TSR_MAX_LAYERS)
            stored = tsr_max(stored, layer + 1);
    }
    return tsr_are_prediction_layers(model, tsr_decoder_config(model), model->dims.layers, stored)
               ? stored - model->dims.layers
               : 0;
}

bool tsr_dims_read(tsr_scope *sc, tsr_model *model)
{
    const tsr_family *family = model->family;
    tsr_dims *d = &model->dims;
    *d = (tsr_dims){.first_position = family->first_position};
    model->predictors = 0;
    bool ok = read_size(sc, model, "num_hidden_layers", 0, TSR_MAX_LAYERS, &d->layers);
    ok &= read_size(sc, model, "hidden_size", 0, MAX_WIDTH, &d->hidden);
    ok &= read_size(sc, model, "num_attention_heads", 0, MAX_WIDTH, &d->heads);
    ok &= read_size(sc, model, "vocab_size", 0, MAX_WIDTH, &d->vocab);
    if (!ok)
        return false;
    if (family->settle)
        family->settle(sc, model);

    uint64_t usual_ffn = tsr_json_get(model->defaults, "intermediate_size") ? 0 : 4 * d->hidden;
    ok &= read_size(sc, model, "intermediate_size", usual_ffn, MAX_WIDTH, &d->ffn);
    d->kv_heads = d->heads;
    if (!family->ungrouped)
        ok &= read_size(sc, model, "num_key_value_heads", d->heads, MAX_WIDTH, &d->kv_heads);
    ok &= read_size(sc, model, "head_dim", d->hidden / d->heads, MAX_WIDTH, &d->head_dim);
    d->positions = tsr_config_count(model, "max_position_embeddings", 0);
    if (family->has_predictors)
        model->predictors = stored_predictors(model);
    return read_other_sizes(sc, model) && ok;
}

uint64_t tsr_dims_width(const tsr_dims *d, tsr_axis axis)
{
    uint64_t delta_qk = 2 * d->delta.key_heads * d->delta.key_dim,
             delta_v = d->delta.value_heads * d->delta.value_dim;
    switch (axis) {
    case TSR_AXIS_HIDDEN: return d->hidden;
    case TSR_AXIS_VOCAB: return d->vocab;
    case TSR_AXIS_POSITIONS: return d->first_position + d->positions;
    case TSR_AXIS_EMBEDDING: return d->embedding;
    case TSR_AXIS_ONE: return 1;
    case TSR_AXIS_HEAD: return d->head_dim;
    case TSR_AXIS_HEADS: return d->heads;
    case TSR_AXIS_Q: return d->heads * d->head_dim;
    case TSR_AXIS_Q_2: return 2 * d->heads * d->head_dim;
    case TSR_AXIS_KV: return d->kv_heads * d->head_dim;
    case TSR_AXIS_QKV: return (d->heads + 2 * d->kv_heads) * d->head_dim;
    case TSR_AXIS_Q_LATENT: return d->mla.q_rank;
    case TSR_AXIS_KV_LATENT: return d->mla.kv_rank;
    case TSR_AXIS_KV_LATENT_ROPE: return d->mla.kv_rank + d->head_dim;
    case TSR_AXIS_MLA_Q: return d->heads * (d->mla.plain_dim + d->head_dim);
    case TSR_AXIS_MLA_KV: return d->heads * (d->mla.plain_dim + d->mla.v_dim);
    case TSR_AXIS_MLA_V: return d->heads * d->mla.v_dim;
    case TSR_AXIS_DELTA_HEAD: return d->delta.value_dim;
    case TSR_AXIS_DELTA_HEADS: return d->delta.value_heads;
    case TSR_AXIS_DELTA_HEADS_2: return 2 * d->delta.value_heads;
    case TSR_AXIS_DELTA_V: return delta_v;
    case TSR_AXIS_DELTA_QKV: return delta_qk + delta_v;
    case TSR_AXIS_DELTA_QKVZ: return delta_qk + 2 * delta_v;
    case TSR_AXIS_DELTA_TAPS: return d->delta.taps;
    case TSR_AXIS_FFN: return d->ffn;
    case TSR_AXIS_FFN_2: return 2 * d->ffn;
    case TSR_AXIS_DENSE_FFN: return d->dense_ffn;
    case TSR_AXIS_EXPERTS: return d->experts;
    case TSR_AXIS_EXPERT_FFN: return d->expert_ffn;
    case TSR_AXIS_EXPERT_FFN_2: return 2 * d->expert_ffn;
    case TSR_AXIS_SHARED_FFN: return d->shared_ffn;
    case TSR_AXIS_SHARED_EXPERTS_FFN: return d->shared_experts * d->expert_ffn;
    case TSR_AXIS_PLE: return d->ple;
    case TSR_AXIS_PLE_LAYERS: return d->layers * d->ple;
    case TSR_AXIS_PLE_VOCAB: return d->ple_vocab;
    default: return 0;
    }
}

tsr_dims tsr_dims_for(const tsr_model *model, const tsr_dims *dims, tsr_tensor_id id)
{
    tsr_dims own = *dims;
    if (id.in_block && model->family->resize_layer)
        model->family->resize_layer(model, id.layer, &own);
    return own;
}

const char *tsr_axis_key(const tsr_model *model, tsr_axis axis, uint64_t *unit)
{
    const tsr_dims *d = &model->dims;
    const struct {
        const char *key;
        uint64_t unit;
    } products[TSR_AXIS_COUNT] = {
        [TSR_AXIS_HIDDEN] = {"hidden_size", 1},
        [TSR_AXIS_VOCAB] = {"vocab_size", 1},
        [TSR_AXIS_POSITIONS] = {model->family->first_position ? NULL : "max_position_embeddings",
                                1},
        [TSR_AXIS_HEAD] = {"head_dim", 1},
        [TSR_AXIS_HEADS] = {"num_attention_heads", 1},
        [TSR_AXIS_Q] = {"num_attention_heads", d->head_dim},
        [TSR_AXIS_Q_2] = {"num_attention_heads", 2 * d->head_dim},
        [TSR_AXIS_KV] = {"num_key_value_heads", d->head_dim},
        [TSR_AXIS_MLA_V] = {"v_head_dim", d->heads},
        [TSR_AXIS_FFN] = {"intermediate_size", 1},
        [TSR_AXIS_FFN_2] = {"intermediate_size", 2},
        [TSR_AXIS_EXPERT_FFN_2] = {"moe_intermediate_size", 2},
        [TSR_AXIS_SHARED_EXPERTS_FFN] = {"n_shared_experts", d->expert_ffn},
        [TSR_AXIS_MLA_KV] = {NULL, 1},
        [TSR_AXIS_DELTA_QKV] = {NULL, 1},
    };
    *unit = tsr_max(1, products[axis].unit);
    for (const struct size *s = sizes; !products[axis].unit && s < sizes + TSR_COUNT(sizes); s++)
        if (s->axis == axis)
            return s->key;
    return products[axis].key;
}

size_t tsr_tensor_id_axes(const tsr_model *model, tsr_tensor_id id, const tsr_tensor *t,
                          tsr_axis *axes)
{
    const tsr_module_spec *spec = id.spec;
    if (!spec || tsr_dtypes[t->dtype].class != TSR_FLOAT)
        return 0;
    if (tsr_equal(id.suffix, "bias") && spec->bias) {
        bool is_stack = tsr_module_rank(spec) == 3;
        axes[0] = spec->axes[0];
        axes[is_stack] = tsr_module_outputs(spec);
        return 1 + (size_t)is_stack;
    }
    /* bitsandbytes can keep its packed codes in a float column. */
    bool packed = t->shape.rank == 2 && t->shape.dims[1] == 1 &&
                  tsr_json_get(model->config, "quantization_config");
    if (!tsr_equal(id.suffix, "weight") || packed)
        return 0;
    memcpy(axes, spec->axes, sizeof spec->axes);
    return tsr_module_rank(spec);
}

tsr_shape tsr_tensor_id_shape(const tsr_model *model, const tsr_dims *dims, tsr_tensor_id id,
                              const tsr_tensor *t)
{
    tsr_axis axes[TSR_COUNT(id.spec->axes)];
    tsr_dims own = tsr_dims_for(model, dims, id);
    tsr_shape shape = {.rank = tsr_tensor_id_axes(model, id, t, axes)};
    for (size_t i = 0; i < shape.rank; i++)
        shape.dims[i] = tsr_dims_width(&own, axes[i]);
    return shape;
}

tsr_observed_dims tsr_model_observed_dims(const tsr_model *model)
{
    tsr_observed_dims observed = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        tsr_axis axes[TSR_COUNT(id.spec->axes)];
        size_t rank = tsr_tensor_id_axes(model, id, entry->tensor, axes);
        if (id.in_block && model->family->resize_layer) /* so its widths may be only its own */
            rank = 0;
        for (size_t i = 0; rank == entry->tensor->shape.rank && i < rank; i++)
            if (!observed.widths[axes[i]])
                observed.widths[axes[i]] = entry->tensor->shape.dims[i];
        if (id.spec && id.in_block)
            observed.layers = tsr_max(observed.layers, id.layer + 1);
        if (id.group == TSR_GROUP_EXPERTS)
            observed.experts = tsr_max(observed.experts, id.expert + 1);
    }
    return observed;
}
