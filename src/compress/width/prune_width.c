/* Removing heads and MLP channels, along the axes that the family's table gives each tensor. */
#include "compress/width/prune_width.h"

#include "compress/width/shape.h"
#include "model/config.h"

typedef TSR_VEC(uint64_t) positions;

/* The dims that a cut leaves. */
static tsr_dims target_of(const tsr_model *model, const tsr_compress_spec *spec)
{
    tsr_dims target = model->dims;
    target.heads = spec->heads ? spec->heads : target.heads;
    target.kv_heads = spec->heads ? spec->kv_heads : target.kv_heads;
    *tsr_ffn_of(&target) = spec->ffn ? spec->ffn : *tsr_ffn_of(&target);
    return target;
}

/* A tensor's dims before the cut, and after. */
typedef struct {
    tsr_dims before, after;
} narrowing;

static narrowing narrowing_of(const tsr_model *model, const tsr_compress_spec *spec,
                              tsr_tensor_id id)
{
    tsr_dims target = target_of(model, spec);
    return (narrowing){tsr_dims_for(model, &model->dims, id), tsr_dims_for(model, &target, id)};
}

static bool narrows(const narrowing *n, tsr_axis axis)
{
    return tsr_dims_width(&n->before, axis) != tsr_dims_width(&n->after, axis);
}

bool tsr_keep_spec_for(const tsr_model *model, const tsr_compress_spec *spec,
                       tsr_tensor_id out_proj, tsr_keep_spec *keep)
{
    narrowing n = narrowing_of(model, spec, out_proj);
    tsr_axis axis = tsr_module_inputs(out_proj.spec);
    *keep = (tsr_keep_spec){0};
    if (narrows(&n, axis) && out_proj.group == TSR_GROUP_ATTN)
        *keep = (tsr_keep_spec){tsr_dims_width(&n.before, axis) / n.before.heads, n.before.kv_heads,
                                spec->kv_heads, .kept_units = spec->heads / spec->kv_heads};
    else if (narrows(&n, axis))
        *keep = (tsr_keep_spec){1, 1, 1, .kept_units = tsr_dims_width(&n.after, axis)};
    return keep->kept_units;
}

/* One for each routed expert, and one for any other MLP. */
static size_t most_branches(const tsr_model *model)
{
    return model->dims.experts + 1;
}

tsr_kept tsr_kept_new(tsr_scope *sc, const tsr_model *model)
{
    size_t count = model->dims.layers * TSR_SUBLAYERS_PER_BLOCK * most_branches(model);
    return (tsr_kept){TSR_ARRAY(sc, const bool *, count), count};
}

size_t tsr_kept_index(const tsr_model *model, tsr_tensor_id id)
{
    tsr_sublayer_kind kind = id.group == TSR_GROUP_ATTN ? TSR_ATTENTION : TSR_MLP;
    return tsr_sublayer_index(id.layer, kind) * most_branches(model) +
           (tsr_group_is_routed(id.group) ? id.expert : model->dims.experts);
}

/* ---- Taking them out ------------------------------------------------------------------------ */

/* A run of units along an axis: heads, or an MLP's channels. */
typedef struct {
    uint64_t count, wanted;
    uint64_t width;  /* of each, along this axis */
    uint64_t inputs; /* that each has in the output projection */
} units;

/* A unit stays if any of its inputs does. Where nothing was chosen, the sublayer is dropped, and
 * the first will do. Returns the offset after them. */
static uint64_t add_units(tsr_scope *sc, positions *p, const bool *kept, units u, uint64_t offset)
{
    for (uint64_t unit = 0; unit < u.count; unit++, offset += u.width) {
        bool stays =
            kept ? memchr(kept + unit * u.inputs, true, u.inputs) != NULL : unit < u.wanted;
        for (uint64_t i = 0; stays && i < u.width; i++)
            TSR_PUSH(sc, p, offset + i);
    }
    return offset;
}

static positions heads_along(tsr_scope *sc, const narrowing *n, tsr_axis axis, const bool *kept)
{
    const tsr_dims *d = &n->before;
    uint64_t inputs = d->mla.v_dim ? d->mla.v_dim : d->head_dim, width = tsr_dims_width(d, axis);
    units queries = {d->heads, n->after.heads,
                     axis == TSR_AXIS_QKV ? d->head_dim : width / d->heads, inputs},
          keys = {d->kv_heads, n->after.kv_heads, d->head_dim, d->heads / d->kv_heads * inputs};
    positions p = {0};
    for (uint64_t offset = axis == TSR_AXIS_KV ? 0 : add_units(sc, &p, kept, queries, 0);
         offset < width;)
        offset = add_units(sc, &p, kept, keys, offset);
    return p;
}

/* Gate and up follow each other in a matrix that has both, or else alternate. */
static positions channels_along(tsr_scope *sc, const tsr_model *model, const narrowing *n,
                                tsr_axis axis, const bool *kept)
{
    uint64_t width = tsr_dims_width(&n->before, axis),
             copies = axis == TSR_AXIS_FFN_2 || axis == TSR_AXIS_EXPERT_FFN_2 ? 2 : 1;
    units channels = {width / copies, tsr_dims_width(&n->after, axis) / copies,
                      model->family->interleaves_gate ? copies : 1, 1};
    positions p = {0};
    for (uint64_t offset = 0; offset < width;)
        offset = add_units(sc, &p, kept, channels, offset);
    return p;
}

/* None if the axis stays whole. */
static positions positions_along(tsr_scope *sc, const tsr_model *model,
                                 const tsr_compress_spec *spec, tsr_tensor_id id, tsr_axis axis,
                                 const bool *kept)
{
    narrowing n = narrowing_of(model, spec, id);
    if (!narrows(&n, axis))
        return (positions){0};
    return id.group == TSR_GROUP_ATTN ? heads_along(sc, &n, axis, kept)
                                      : channels_along(sc, model, &n, axis, kept);
}

static const tsr_tensor *keep_along(tsr_scope *sc, const tsr_tensor *t, size_t axis, positions p)
{
    return p.count
               ? tsr_tensor_gather(sc, t, axis, tsr_clone(sc, p.at, p.count, sizeof *p.at), p.count)
               : t;
}

static bool is_narrowed(const tsr_model *model, const tsr_compress_spec *spec, tsr_tensor_id id)
{
    if (!id.spec || !(spec->heads || spec->ffn))
        return false;
    narrowing n = narrowing_of(model, spec, id);
    return narrows(&n, tsr_module_outputs(id.spec)) || narrows(&n, tsr_module_inputs(id.spec));
}

const tsr_tensor *tsr_keep_outputs(tsr_scope *sc, const tsr_model *model,
                                   const tsr_compress_spec *spec, tsr_tensor_id id,
                                   const tsr_tensor *rows, const bool *kept)
{
    if (!is_narrowed(model, spec, id))
        return rows;
    tsr_scope *tmp = tsr_scope_child(sc);
    rows = keep_along(sc, rows, 0,
                      positions_along(tmp, model, spec, id, tsr_module_outputs(id.spec), kept));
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
        t = keep_along(sc, t, i, positions_along(tmp, model, spec, id, axes[i], kept));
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
        if (id.group != TSR_GROUP_STACKED) {
            entry->tensor = keep_channels(sc, model, spec, id, entry->tensor, *flags);
            continue;
        }
        const tsr_tensor **experts = TSR_ARRAY(sc, const tsr_tensor *, model->dims.experts);
        for (size_t i = 0; i < model->dims.experts; i++)
            experts[i] = keep_channels(sc, model, spec, id,
                                       tsr_tensor_slice(sc, entry->tensor, 0, i, 1), flags[i]);
        entry->tensor = tsr_tensor_concat(sc, experts, model->dims.experts, 0);
    }
    tsr_dims target = target_of(model, spec);
    return tsr_config_resize(sc, model, &target);
}
