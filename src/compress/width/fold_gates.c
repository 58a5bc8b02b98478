/* Each gate multiplies the one weight that it stood next to, and then what is 0 is taken out. A
 * gated norm already averages over the open channels only, so its gain needs no correction. */
#include "compress/width/fold_gates.h"

#include "base/context.h"
#include "compress/width/shape.h"
#include "model/config.h"

const char *tsr_gates_obstacle(tsr_scope *sc, const tsr_model *model)
{
    const tsr_arch *arch = tsr_arch_of(tsr_scope_muted(sc), model);
    for (size_t i = 0; arch && i < arch->layer_count; i++)
        if (arch->layers[i].kind != TSR_MULTI_HEAD)
            return arch->layers[i].kind == TSR_LATENT ? "latent attention" : "linear attention";
    if (model->family->resize_layer)
        return "blocks of different widths";
    return arch && arch->norms_sums ? "norms after its residual additions" : NULL;
}

static size_t sublayer_count(const tsr_dims *dims)
{
    return dims->layers * TSR_SUBLAYERS_PER_BLOCK;
}

static size_t count_open(const float *gates, size_t count)
{
    size_t open = 0;
    for (size_t i = 0; i < count; i++)
        open += gates[i] != 0;
    return open;
}

const bool *tsr_gates_dropped(tsr_scope *sc, const tsr_dims *dims, const tsr_gates *gates)
{
    bool *dropped = TSR_ARRAY(sc, bool, sublayer_count(dims)), any = false;
    for (size_t i = 0; i < sublayer_count(dims); i++)
        any |= dropped[i] = gates[i].output && !count_open(gates[i].output, dims->hidden);
    return any ? dropped : NULL;
}

tsr_kept tsr_gates_kept(tsr_scope *sc, const tsr_model *model, const tsr_gates *gates)
{
    tsr_kept kept = tsr_kept_new(sc, model);
    for (size_t i = 0; i < sublayer_count(&model->dims); i++) {
        if (!gates[i].channels)
            continue;
        bool is_mlp = tsr_sublayer_kind_of(i) == TSR_MLP;
        size_t width = tsr_dims_width(&model->dims, is_mlp ? TSR_AXIS_FFN : TSR_AXIS_Q);
        bool *flags = TSR_ARRAY(sc, bool, width);
        for (size_t channel = 0; channel < width; channel++)
            flags[channel] = gates[i].channels[channel] != 0;
        tsr_tensor_id out_proj =
            tsr_model_role(model, is_mlp ? TSR_DOWN : TSR_ATTN_OUT, tsr_sublayer_layer(i));
        kept.flags[tsr_kept_index(model, out_proj)] = flags;
    }
    return kept;
}

/* ---- One tensor ----------------------------------------------------------------------------- */

/* Along one of its last two axes. */
static const tsr_tensor *times(tsr_scope *sc, const tsr_tensor *t, size_t axis, const float *gates)
{
    if (!gates)
        return t;
    uint64_t length = t->shape.dims[axis], columns = t->shape.dims[t->shape.rank - 1],
             rows = t->count / columns;
    if (axis + 1 == t->shape.rank)
        return tsr_tensor_scale(sc, t, tsr_tensor_memory(sc, TSR_F32, TSR_MATRIX(1, length), gates),
                                rows, 1);
    const tsr_tensor *column = tsr_tensor_memory(sc, TSR_F32, TSR_MATRIX(length, 1), gates),
                     **copies = TSR_ARRAY(sc, const tsr_tensor *, rows / length);
    for (size_t i = 0; i < rows / length; i++) /* for each expert of a stack */
        copies[i] = column;
    return tsr_tensor_scale(sc, t, tsr_tensor_concat(sc, copies, rows / length, 0), 1, columns);
}

static const tsr_tensor *gain_times(tsr_scope *sc, const tsr_arch *arch, const tsr_tensor *t,
                                    const float *gates)
{
    float offset = arch->norm.gain_offset;
    if (!gates || offset == 0)
        return times(sc, t, 0, gates);
    return tsr_tensor_offset(sc, times(sc, tsr_tensor_offset(sc, t, offset), 0, gates), -offset);
}

/* For its weight or its bias. An output that is normed has its gates after the norm. */
static const tsr_tensor *out_proj_times(tsr_scope *sc, const tsr_arch *arch, const tsr_tensor *t,
                                        const tsr_axis *axes, const tsr_gates *gates)
{
    for (size_t i = 0; i < t->shape.rank; i++)
        if (axes[i] == TSR_AXIS_Q || axes[i] == TSR_AXIS_FFN)
            t = times(sc, t, i, gates->channels);
        else if (axes[i] == TSR_AXIS_HIDDEN && !arch->post_norms)
            t = times(sc, t, i, gates->output);
    return t;
}

static const tsr_tensor *multiply(tsr_scope *sc, const tsr_arch *arch, tsr_role role,
                                  const tsr_tensor *t, const tsr_axis *axes, const tsr_gates *gates)
{
    switch (role) {
    case TSR_ATTN_NORM:
    case TSR_MLP_NORM:
    case TSR_FINAL_NORM: return gain_times(sc, arch, t, gates->hidden);
    case TSR_ATTN_OUT_NORM:
    case TSR_MLP_OUT_NORM: return gain_times(sc, arch, t, gates->output);
    case TSR_ATTN_OUT:
    case TSR_DOWN:
    case TSR_EXPERT_DOWN:
    case TSR_SHARED_DOWN:
    case TSR_STACKED_DOWN: return out_proj_times(sc, arch, t, axes, gates);
    default: return t;
    }
}

/* ---- The model ------------------------------------------------------------------------------ */

static const uint64_t *open_channels(tsr_scope *sc, const float *gates, size_t count)
{
    TSR_VEC(uint64_t) open = {0};
    for (size_t i = 0; gates && i < count; i++)
        if (gates[i] != 0)
            TSR_PUSH(sc, &open, i);
    return open.at;
}

tsr_model *tsr_gates_fold(tsr_scope *sc, const tsr_model *model, const tsr_gates *gates,
                          const tsr_dims *target)
{
    const tsr_arch *arch = tsr_arch_of(sc, model);
    if (!arch)
        return NULL;
    const tsr_gates *last = &gates[sublayer_count(&model->dims)];
    const uint64_t *hidden = open_channels(sc, last->hidden, model->dims.hidden);
    tsr_model *folded = tsr_model_copy(sc, model);
    if (hidden)
        tsr_model_materialize_head(sc, folded);
    TSR_EACH(tsr_entry, entry, &folded->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        tsr_axis axes[TSR_COUNT(id.spec->axes)];
        size_t rank = tsr_tensor_id_axes(model, id, entry->tensor, axes);
        if (!rank)
            continue;
        size_t sublayer =
            tsr_sublayer_index(id.layer, id.group == TSR_GROUP_ATTN ? TSR_ATTENTION : TSR_MLP);
        entry->tensor = multiply(sc, arch, id.spec->role, entry->tensor, axes,
                                 id.in_block ? &gates[sublayer] : last);
        for (size_t i = 0; hidden && i < rank; i++)
            if (axes[i] == TSR_AXIS_HIDDEN)
                entry->tensor = tsr_tensor_gather(sc, entry->tensor, i, hidden, target->hidden);
    }
    tsr_dims narrower = model->dims;
    narrower.hidden = target->hidden;
    tsr_compress_spec widths = tsr_spec_of_widths(model, target);
    return tsr_config_resize(sc, folded, &narrower) &&
                   tsr_model_prune_width(sc, folded, &widths, tsr_gates_kept(sc, model, gates))
               ? folded
               : NULL;
}
