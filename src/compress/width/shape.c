/* Target shapes: which are possible, and what a model of one looks like. */
#include "compress/width/shape.h"

#include "base/context.h"
#include "model/config.h"
#include "model/predictors.h"

/* ---- Taking a shape ------------------------------------------------------------------------- */

bool tsr_config_resize(tsr_scope *sc, tsr_model *model, const tsr_dims *target)
{
    const tsr_dims *d = &model->dims;
    if (!tsr_same_widths(target, d))
        tsr_model_remove_predictors(sc, model);
    if (target->heads != d->heads || target->hidden != d->hidden) {
        tsr_config_set_count(sc, model, "head_dim", d->head_dim);
        tsr_config_set_count(sc, model, "hidden_size", target->hidden);
        tsr_config_set_count(sc, model, "num_attention_heads", target->heads);
        tsr_config_set_count(sc, model, "num_key_value_heads", target->kv_heads);
    }
    if (target->hidden != d->hidden)
        tsr_config_set(sc, model, "tie_word_embeddings", tsr_json_bool(sc, false));
    if (target->ffn != d->ffn)
        tsr_config_set_count(sc, model, "intermediate_size", target->ffn);
    if (target->expert_ffn != d->expert_ffn)
        tsr_config_set_count(sc, model, "moe_intermediate_size", target->expert_ffn);
    if (target->experts != d->experts)
        tsr_config_set_count(sc, model, "num_local_experts", target->experts);
    return tsr_dims_read(sc, model);
}

tsr_model *tsr_shape_only_model(tsr_scope *sc, const tsr_model *model, const tsr_dims *target)
{
    tsr_model *shape_only =
        tsr_model_keep_experts(sc, model, (tsr_kept_experts){.count = target->experts});
    if (!shape_only)
        return NULL;
    tsr_dims widths = *target;
    widths.layers = model->dims.layers;
    if (target->hidden != model->dims.hidden)
        tsr_model_materialize_head(sc, shape_only);
    TSR_EACH(tsr_entry, entry, &shape_only->tensors) {
        tsr_shape shape = tsr_tensor_id_shape(
            model, &widths, tsr_model_identify(model, entry->name), entry->tensor);
        if (shape.rank && !tsr_shape_equal(shape, entry->tensor->shape))
            entry->tensor = tsr_tensor_zeros(sc, entry->tensor->dtype, shape);
    }
    return tsr_config_resize(sc, shape_only, target) ? shape_only : NULL;
}

/* ---- What is possible ----------------------------------------------------------------------- */

uint64_t tsr_width_grain(const tsr_model *model)
{
    return !model->dims.experts ? 1 : tsr_model_dtype(model) == TSR_F32 ? 4 : 8;
}

bool tsr_heads_must_fill(tsr_scope *sc, const tsr_model *model)
{
    return model->family && model->family->rope.only_longrope && tsr_config_rope_scaling(sc, model);
}

const char *tsr_heads_obstacle(const tsr_model *model)
{
    const tsr_family *family = model->family;
    const tsr_module_spec *q_norm = tsr_family_module(family, TSR_Q_NORM, NULL);
    if (family->ungrouped || family->fixed_head_size)
        return "config has no head size apart from the hidden size";
    if (q_norm && q_norm->axes[0] == TSR_AXIS_Q)
        return "model norms all its heads together";
    return family->resize_layer ? "model has heads of two kinds, which layers may share" : NULL;
}

bool tsr_shape_is_loadable(const tsr_model *model, const tsr_dims *d)
{
    return d->hidden % d->heads == 0 || !model->family->heads_divide_hidden;
}

bool tsr_shape_explain(tsr_scope *sc, const tsr_model *model, const tsr_dims *before,
                       const tsr_dims *after)
{
    uint64_t hidden = after->hidden, heads = after->heads, fewer = heads, more = heads;
    if (tsr_shape_is_loadable(model, after))
        return true;
    while (hidden % fewer)
        fewer--;
    while (more <= before->heads && hidden % more)
        more++;
    uint64_t narrower = hidden - hidden % heads;
    tsr_strings choices = {0};
    TSR_PUSH(sc, &choices, tsr_format(sc, "--heads %" PRIu64, fewer));
    if (more <= before->heads)
        TSR_PUSH(sc, &choices, tsr_format(sc, "--heads %" PRIu64, more));
    bool can_narrow = !tsr_rotation_obstacle(sc, model);
    if (can_narrow && narrower)
        TSR_PUSH(sc, &choices, tsr_format(sc, "--hidden %" PRIu64, narrower));
    if (can_narrow && narrower + heads <= before->hidden)
        TSR_PUSH(sc, &choices, tsr_format(sc, "--hidden %" PRIu64, narrower + heads));
    return tsr_fail(sc, "impossible", model->path,
                    "transformers rejects a %s model whose hidden size, %" PRIu64
                    ", is not a multiple of its %" PRIu64 " heads" TSR_FIX
                    "the nearest shapes are %s",
                    tsr_model_type(model), hidden, heads, tsr_join(sc, &choices, " or "));
}

static bool take_size(tsr_scope *sc, const tsr_model *model, const char *option, uint64_t wanted,
                      uint64_t *size)
{
    if (wanted > *size)
        return tsr_fail(sc, "impossible", model->path,
                        "%s %" PRIu64 " is more than the model's %" PRIu64 TSR_FIX
                        "ask for that many or fewer",
                        option, wanted, *size);
    *size = wanted ? wanted : *size;
    return true;
}

/* Query heads stay with their KV head, and every KV head that stays keeps as many. */
static bool heads_fit(const tsr_dims *before, uint64_t heads, uint64_t kv_heads)
{
    return heads % kv_heads == 0 && heads / kv_heads <= before->heads / before->kv_heads;
}

static bool resolve_heads(tsr_scope *sc, const tsr_model *model, const tsr_dims *wanted,
                          tsr_dims *t)
{
    const tsr_dims *d = &model->dims;
    uint64_t group = d->heads / d->kv_heads;
    if (!wanted->heads)
        t->heads = t->kv_heads * group;
    while (!wanted->kv_heads && t->kv_heads > 1 && !heads_fit(d, t->heads, t->kv_heads))
        t->kv_heads--;
    if (!heads_fit(d, t->heads, t->kv_heads))
        return tsr_fail(
            sc, "impossible", model->path,
            "the model has %" PRIu64 " KV heads with %" PRIu64 " heads each, and %" PRIu64
            " heads cannot be drawn evenly from %s of them" TSR_FIX
            "make --heads the product of --kv-heads and a number up to %" PRIu64,
            d->kv_heads, group, t->heads,
            wanted->kv_heads ? tsr_format(sc, "%" PRIu64, t->kv_heads) : "any number", group);
    return t->heads == d->heads || !tsr_heads_obstacle(model) ||
           tsr_fail(sc, "cannot-express", model->path,
                    "this %s %s, so it cannot have fewer heads" TSR_FIX
                    "cut --layers or --ffn instead",
                    tsr_model_type(model), tsr_heads_obstacle(model));
}

bool tsr_shape_resolve(tsr_scope *sc, const tsr_model *model, const tsr_dims *wanted, tsr_dims *t)
{
    *t = model->dims;
    t->experts = wanted->experts ? wanted->experts : t->experts;
    if (!take_size(sc, model, "--layers", wanted->layers, &t->layers) ||
        !take_size(sc, model, "--heads", wanted->heads, &t->heads) ||
        !take_size(sc, model, "--kv-heads", wanted->kv_heads, &t->kv_heads) ||
        !take_size(sc, model, "--ffn", wanted->ffn, tsr_ffn_of(t)) ||
        !take_size(sc, model, "--hidden", wanted->hidden, &t->hidden) ||
        !resolve_heads(sc, model, wanted, t))
        return false;
    if (t->hidden != model->dims.hidden && tsr_rotation_obstacle(sc, model))
        return tsr_fail(sc, "cannot-express", model->path,
                        "the hidden size of this %s model cannot be cut: %s" TSR_FIX
                        "leave out --hidden",
                        tsr_model_type(model), tsr_rotation_obstacle(sc, model));
    if (t->heads * t->head_dim != t->hidden && tsr_heads_must_fill(sc, model))
        return tsr_fail(sc, "cannot-express", model->path,
                        "transformers rejects a Phi-3 with scaled RoPE whose heads do not fill its "
                        "hidden size" TSR_FIX "make --hidden %" PRIu64 " times --heads",
                        t->head_dim);
    if (memcmp(t, &model->dims, sizeof *t) == 0)
        return tsr_fail(sc, "usage", model->path,
                        "the model has that shape already" TSR_FIX "ask for less of something");
    uint64_t grain = tsr_width_grain(model);
    if (t->hidden % grain || *tsr_ffn_of(t) % grain)
        tsr_warn(sc, "cannot-express", model->path,
                 "transformers 5 will run experts of this shape only with "
                 "experts_implementation=\"eager\"" TSR_FIX
                 "make --hidden and --ffn multiples of %" PRIu64,
                 grain);
    tsr_param_count params = tsr_param_count_of(sc, model, NULL);
    double before = tsr_param_count_for(&params, &model->dims),
           after = tsr_param_count_for(&params, t);
    return tsr_shape_explain(sc, model, &model->dims, t) &&
           (after < before || tsr_fail(sc, "impossible", model->path,
                                       "a new hidden size unties the head from the embedding, and "
                                       "the model would grow from %.0f to %.0f "
                                       "parameters" TSR_FIX "leave out --hidden, or cut more",
                                       before, after));
}
