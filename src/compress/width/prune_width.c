/* Removing heads and MLP channels, along the axes that the family's table gives each tensor. */
#include "compress/width/prune_width.h"

#include "base/checked.h"
#include "compress/width/shape.h"
#include "model/config.h"

typedef TSR_VEC(uint64_t) positions;

/* Whether an MLP of this group has the width that --ffn speaks of: the experts', if there are any.
 */
static bool ffn_applies(const tsr_model *model, tsr_group group)
{
    return group == TSR_GROUP_EXPERTS || group == TSR_GROUP_STACKED ||
           (group == TSR_GROUP_DENSE && !model->dims.experts);
}

bool tsr_keep_spec_for(const tsr_model *model, const tsr_compress_spec *spec,
                       tsr_tensor_id out_proj, tsr_keep_spec *keep)
{
    const tsr_dims *d = &model->dims;
    *keep = (tsr_keep_spec){0};
    if (out_proj.group == TSR_GROUP_ATTN && spec->heads)
        *keep = (tsr_keep_spec){d->head_dim, d->kv_heads, spec->kv_heads,
                                .kept_units = spec->heads / spec->kv_heads};
    else if (ffn_applies(model, out_proj.group))
        *keep = (tsr_keep_spec){1, 1, 1, .kept_units = spec->ffn};
    return keep->kept_units;
}

static size_t most_branches(const tsr_model *model)
{
    return tsr_max(1, model->dims.experts);
}

tsr_kept tsr_kept_new(tsr_scope *sc, const tsr_model *model)
{
    size_t count = model->dims.layers * TSR_SUBLAYERS_PER_BLOCK * most_branches(model);
    return (tsr_kept){TSR_ARRAY(sc, const bool *, count), count};
}

size_t tsr_kept_index(const tsr_model *model, tsr_tensor_id id)
{
    tsr_sublayer_kind kind = id.group == TSR_GROUP_ATTN ? TSR_ATTENTION : TSR_MLP;
    return tsr_sublayer_index(id.layer, kind) * most_branches(model) + id.expert;
}

/* ---- Taking them out ------------------------------------------------------------------------ */

/* Where nothing was chosen, the sublayer is dropped, and the first will do. */
static void add_channels(tsr_scope *sc, positions *p, const bool *kept, uint64_t width,
                         uint64_t wanted, uint64_t offset)
{
    for (uint64_t i = 0; i < width; i++)
        if (kept ? kept[i] : i < wanted)
            TSR_PUSH(sc, p, offset + i);
}

/* A KV head stays if any of its queries does. */
static void add_kv_channels(tsr_scope *sc, positions *p, const bool *kept, const tsr_dims *d,
                            uint64_t wanted, uint64_t offset)
{
    uint64_t group = d->heads / d->kv_heads;
    for (uint64_t head = 0; head < d->kv_heads; head++) {
        bool stays = !kept && head < wanted;
        for (uint64_t i = 0; kept && i < group; i++)
            stays |= kept[(head * group + i) * d->head_dim];
        add_channels(sc, p, NULL, d->head_dim, stays ? d->head_dim : 0,
                     offset + head * d->head_dim);
    }
}

static positions positions_along(tsr_scope *sc, const tsr_dims *d, const tsr_compress_spec *spec,
                                 tsr_axis axis, const bool *kept)
{
    positions p = {0};
    uint64_t width = tsr_dims_width(d, axis), q = tsr_dims_width(d, TSR_AXIS_Q),
             kv = tsr_dims_width(d, TSR_AXIS_KV);
    if (axis == TSR_AXIS_Q || axis == TSR_AXIS_QKV)
        add_channels(sc, &p, kept, q, spec->heads * d->head_dim, 0);
    if (axis == TSR_AXIS_KV)
        add_kv_channels(sc, &p, kept, d, spec->kv_heads, 0);
    for (uint64_t offset = q; axis == TSR_AXIS_QKV && offset < width; offset += kv)
        add_kv_channels(sc, &p, kept, d, spec->kv_heads, offset);
    if (axis == TSR_AXIS_FFN || axis == TSR_AXIS_EXPERT_FFN)
        add_channels(sc, &p, kept, width, spec->ffn, 0);
    for (uint64_t half = 0; (axis == TSR_AXIS_FFN_2 || axis == TSR_AXIS_EXPERT_FFN_2) && half < 2;
         half++)
        add_channels(sc, &p, kept, width / 2, spec->ffn, half * width / 2);
    return p;
}

static const tsr_tensor *keep_along(tsr_scope *sc, const tsr_tensor *t, size_t axis, positions p)
{
    return p.count
               ? tsr_tensor_gather(sc, t, axis, tsr_clone(sc, p.at, p.count, sizeof *p.at), p.count)
               : t;
}

static bool is_narrowed(const tsr_model *model, const tsr_compress_spec *spec, tsr_tensor_id id)
{
    return id.spec &&
           (id.group == TSR_GROUP_ATTN ? spec->heads : spec->ffn && ffn_applies(model, id.group));
}

const tsr_tensor *tsr_keep_outputs(tsr_scope *sc, const tsr_model *model,
                                   const tsr_compress_spec *spec, tsr_tensor_id id,
                                   const tsr_tensor *rows, const bool *kept)
{
    if (!is_narrowed(model, spec, id))
        return rows;
    tsr_axis axis = id.spec->axes[tsr_module_rank(id.spec) - (model->family->transposed ? 1 : 2)];
    tsr_scope *tmp = tsr_scope_child(sc);
    rows = keep_along(sc, rows, 0, positions_along(tmp, &model->dims, spec, axis, kept));
    tsr_scope_free(tmp);
    return rows;
}

static const tsr_tensor *keep_channels(tsr_scope *sc, const tsr_model *model,
                                       const tsr_compress_spec *spec, tsr_tensor_id id,
                                       const tsr_tensor *t, const bool *kept)
{
    tsr_axis axes[TSR_COUNT(id.spec->axes)];
    size_t rank = tsr_tensor_id_axes(model, id, t, axes);
    for (size_t i = 0; i < rank; i++) {
        tsr_scope *tmp = tsr_scope_child(sc);
        t = keep_along(sc, t, i, positions_along(tmp, &model->dims, spec, axes[i], kept));
        tsr_scope_free(tmp);
    }
    return t;
}

bool tsr_model_prune_width(tsr_scope *sc, tsr_model *model, const tsr_compress_spec *spec,
                           tsr_kept kept)
{
    if (!spec->heads && !spec->ffn)
        return true;
    TSR_EACH(tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (!is_narrowed(model, spec, id))
            continue;
        const bool **flags = &kept.flags[tsr_kept_index(model, id)];
        if (tsr_module_rank(id.spec) < 3) {
            entry->tensor = keep_channels(sc, model, spec, id, entry->tensor, *flags);
            continue;
        }
        const tsr_tensor **experts = TSR_ARRAY(sc, const tsr_tensor *, most_branches(model));
        for (size_t i = 0; i < most_branches(model); i++)
            experts[i] = keep_channels(sc, model, spec, id,
                                       tsr_tensor_slice(sc, entry->tensor, 0, i, 1), flags[i]);
        entry->tensor = tsr_tensor_concat(sc, experts, most_branches(model), 0);
    }
    tsr_dims target = model->dims;
    target.heads = spec->heads ? spec->heads : target.heads;
    target.kv_heads = spec->heads ? spec->kv_heads : target.kv_heads;
    *tsr_ffn_of(&target) = spec->ffn ? spec->ffn : *tsr_ffn_of(&target);
    return tsr_config_resize(sc, model, &target);
}
