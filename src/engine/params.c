/* From a model's tensors to loaded weights. Recipes do the rearranging: fused or separate, stacked
 * or quantised, the back end sees the same. */
#include "engine/params.h"

#include <assert.h>

#include "backend/training.h"
#include "base/checked.h"
#include "model/stock.h"

/* ---- Tensors -------------------------------------------------------------------------------- */

static bool is_bias(tsr_weight_ref ref)
{
    return tsr_equal(ref.id.suffix, "bias");
}

tsr_weight_ref tsr_weight_ref_bias(tsr_weight_ref ref)
{
    ref.id.suffix = "bias";
    return ref;
}

bool tsr_weight_ref_is_fixed(const tsr_arch *arch, tsr_weight_ref ref)
{
    switch (ref.id.spec->role) {
    case TSR_ROUTER_BIAS:
    case TSR_BLOCK_SCALE:
    case TSR_PLE_PROJECTION:
    case TSR_PLE_NORM: return true;
    case TSR_HEAD: return arch->unit_head;
    default: return false;
    }
}

const tsr_tensor *tsr_weight_ref_get(tsr_scope *sc, const tsr_model *model, tsr_weight_ref ref)
{
    if (is_bias(ref) && !tsr_module_takes_bias(model, ref.id.spec))
        return NULL;
    const tsr_tensor *t = tsr_model_get(sc, model, ref.id);
    if (!t && !is_bias(ref) && ref.id.spec->role == TSR_HEAD && tsr_model_is_tied(model))
        t = tsr_model_outer(sc, model, TSR_EMBEDDING);
    if (t && ref.id.spec->role == TSR_DELTA_CONV)
        return tsr_tensor_reshape(sc, t, TSR_VECTOR(t->count));
    if (!t || !ref.count)
        return t;
    t = tsr_tensor_slice(sc, t, 0, ref.first, ref.count);
    if (ref.id.group != TSR_GROUP_STACKED)
        return t;
    return tsr_tensor_reshape(sc, t,
                              is_bias(ref) ? TSR_VECTOR(t->count)
                                           : TSR_MATRIX(t->shape.dims[1], t->shape.dims[2]));
}

size_t tsr_param_group_add(tsr_scope *sc, const tsr_model *model, tsr_param_group *group,
                           const tsr_weight_ref *parts, size_t part_count)
{
    assert(part_count <= TSR_MOST_PARTS);
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_param param = {.part_count = part_count};
    for (size_t i = 0; i < part_count; i++) {
        tsr_shape shape = tsr_weight_ref_get(tmp, model, parts[i])->shape;
        bool transposed = tsr_is_transposed(parts[i].id);
        param.parts[i] = parts[i];
        param.inputs = shape.rank == 2 ? shape.dims[!transposed] : 0;
        param.part_outputs[i] = shape.dims[transposed];
        param.outputs += shape.dims[transposed];
        param.widest_part = tsr_max(param.widest_part, shape.dims[transposed]);
    }
    tsr_scope_free(tmp);
    TSR_PUSH(sc, &group->params, param);
    return group->params.count - 1;
}

size_t tsr_param_group_find(const tsr_param_group *group, tsr_role role)
{
    for (size_t i = 0; i < group->params.count; i++)
        if (group->params.at[i].parts[0].id.spec->role == role)
            return i;
    return TSR_NO_PARAM;
}

/* ---- Weights -------------------------------------------------------------------------------- */

/* Where a group is loaded, and what is there now. */
typedef struct {
    tsr_address buffer;
    tsr_scope *sc; /* holds the weights and their recipes */
    const tsr_param_group *group;
    tsr_weight *weights;
    const tsr_master
        *masters; /* if they were supplied; each weight is then loaded when it is asked for */
} slot;

/* A back end with memory of its own loads into one slot while it computes from another. */
typedef struct {
    slot slots[2];
    size_t count, latest;
} slot_ring;

struct tsr_params {
    tsr_backend *backend;
    const tsr_model *model;
    const tsr_arch *arch;
    tsr_precision precision;
    slot **own; /* by the group's number; NULL where it takes turns in a ring */
    slot_ring small, large;
    bool keeps_all, are_supplied;
};

/* The parts, or their biases, as one tensor. Matrices that are all in f16 or bf16 stay so. */
static const tsr_tensor *join(tsr_scope *sc, const tsr_model *model, const tsr_param *param,
                              bool biases)
{
    const tsr_tensor *parts[TSR_MOST_PARTS];
    bool is_half = param->inputs && !biases;
    for (size_t i = 0; i < param->part_count; i++) {
        tsr_weight_ref ref = biases ? tsr_weight_ref_bias(param->parts[i]) : param->parts[i];
        parts[i] = tsr_weight_ref_get(sc, model, ref);
        if (!parts[i])
            return NULL;
        parts[i] = tsr_row_order_apply(sc, ref.order, parts[i],
                                       !biases && tsr_is_transposed(ref.id), false);
        is_half &= parts[i]->dtype == parts[0]->dtype &&
                   (parts[i]->dtype == TSR_F16 || parts[i]->dtype == TSR_BF16);
    }
    for (size_t i = 0; !is_half && i < param->part_count; i++)
        parts[i] =
            tsr_tensor_cast(sc, parts[i], TSR_F32, tsr_model_name(sc, model, param->parts[i].id));
    return tsr_tensor_concat(sc, parts, param->part_count, 0);
}

static const tsr_tensor *arrange(tsr_scope *sc, const tsr_model *model, const tsr_arch *arch,
                                 const tsr_param *param, bool of_bias)
{
    const tsr_tensor *t = join(sc, model, param, of_bias);
    tsr_tensor_id id = param->parts[0].id;
    if (!of_bias && id.spec->role == TSR_HEAD && arch->unit_head)
        return tsr_tensor_unit_rows(sc, t);
    float offset = of_bias ? 0 : tsr_gain_offset(model, id);
    return offset != 0 ? tsr_tensor_offset(sc, t, offset) : t;
}

const tsr_tensor *tsr_param_tensor(tsr_scope *sc, const tsr_model *model, const tsr_arch *arch,
                                   const tsr_param *param, bool of_bias)
{
    const tsr_tensor *t = arrange(sc, model, arch, param, of_bias);
    if (!t)
        return NULL;
    t = tsr_tensor_cast(sc, t, TSR_F32, tsr_model_name(sc, model, param->parts[0].id));
    return !of_bias && tsr_is_transposed(param->parts[0].id) ? tsr_tensor_transpose(sc, t) : t;
}

static tsr_weight *make_weights(tsr_scope *sc, const tsr_params *p, const tsr_param_group *group)
{
    const tsr_model *model = p->model;
    tsr_weight *weights = TSR_ARRAY(sc, tsr_weight, group->params.count), *w = weights;
    TSR_EACH(const tsr_param, param, &group->params) {
        tsr_role role = param->parts[0].id.spec->role;
        *w = (tsr_weight){.values = arrange(sc, model, p->arch, param, false),
                          .bias = arrange(sc, model, p->arch, param, true),
                          .inputs = param->inputs,
                          .outputs = param->outputs,
                          .transposed = tsr_is_transposed(param->parts[0].id),
                          /* A rounding in a router would send a token to other experts. */
                          .precision = role == TSR_ROUTER || role == TSR_SHARED_ROUTER
                                           ? TSR_PRECISION_F32
                                           : p->precision};
        if (p->are_supplied)
            w->values = tsr_tensor_zeros(sc, TSR_F32, w->values->shape);
        w++;
    }
    return weights;
}

/* ---- Allocating ----------------------------------------------------------------------------- */

static uint64_t group_bytes(tsr_allocator *a, const tsr_params *p, const tsr_param_group *group)
{
    tsr_scope *tmp = tsr_scope_child(a->sc);
    const tsr_weight *weights = make_weights(tmp, p, group);
    uint64_t bytes = 0;
    for (const tsr_weight *w = weights; w < weights + group->params.count; w++) {
        bytes = tsr_add(bytes, tsr_weight_bytes(p->backend, w));
        tsr_allocator_count_side(a, tsr_max(w->inputs, w->outputs));
    }
    tsr_scope_free(tmp);
    return bytes;
}

static slot_ring allocate_ring(tsr_allocator *a, uint64_t bytes)
{
    slot_ring ring = {.count = a->backend->memory_bytes ? 2 : 1};
    for (size_t i = 0; i < ring.count; i++)
        ring.slots[i] = (slot){tsr_allocate(a, bytes), .sc = tsr_scope_child(a->sc)};
    return ring;
}

static uint64_t room_to_keep(const tsr_allocator *a, tsr_residency residency)
{
    if (residency == TSR_KEEP_NONE)
        return 0;
    return residency == TSR_KEEP_ALL ? UINT64_MAX : a->placement.spare_bytes;
}

tsr_params *tsr_params_allocate(tsr_allocator *a, const tsr_model *model, const tsr_arch *arch,
                                const tsr_param_groups *groups, tsr_residency residency,
                                bool are_supplied)
{
    tsr_params *p = TSR_NEW(a->sc, tsr_params);
    *p = (tsr_params){a->backend,
                      model,
                      arch,
                      a->precision,
                      TSR_ARRAY(a->sc, slot *, groups->count),
                      .keeps_all = true,
                      .are_supplied = are_supplied};
    uint64_t largest[2] = {0}; /* of the large groups, and of the small */
    uint64_t kept = 0, room = room_to_keep(a, residency);
    for (size_t i = 0; i < groups->count; i++) {
        const tsr_param_group *group = groups->at[i];
        uint64_t bytes = group_bytes(a, p, group);
        largest[group->is_small] = tsr_max(largest[group->is_small], bytes);
        if (bytes && tsr_add(kept, bytes) <= room) {
            p->own[i] = tsr_clone(a->sc, &(slot){kept, .sc = a->sc}, 1, sizeof(slot));
            kept = tsr_add(kept, bytes);
        } else if (residency == TSR_KEEP_WHAT_FITS) {
            tsr_allocator_count_optional(a, bytes);
        }
        p->keeps_all &= p->own[i] || !bytes;
    }

    /* Those that stay share a buffer. A card rounds each allocation up to pages of 2 MiB, which for
     * thousands of experts would be gigabytes that no budget has counted. */
    tsr_address buffer =
        residency == TSR_KEEP_ALL ? tsr_allocate(a, kept) : tsr_allocate_optional(a, kept);
    for (size_t i = 0; i < groups->count; i++)
        if (p->own[i])
            p->own[i]->buffer += buffer;
    p->large = allocate_ring(a, largest[0]);
    p->small = allocate_ring(a, largest[1]);
    return p;
}

bool tsr_params_keep_all(const tsr_params *params)
{
    return params->keeps_all;
}

/* ---- Loading -------------------------------------------------------------------------------- */

static slot_ring *ring_for(tsr_params *p, const tsr_param_group *group)
{
    return group->is_small ? &p->small : &p->large;
}

/* The slot that has the group, or NULL. */
static slot *find(tsr_params *p, const tsr_param_group *group)
{
    slot *own = p->own[group->number];
    if (own)
        return own->group ? own : NULL;
    slot_ring *ring = ring_for(p, group);
    for (slot *s = ring->slots; s < ring->slots + ring->count; s++)
        if (s->group == group)
            return s;
    return NULL;
}

static slot *take_slot(tsr_params *p, const tsr_param_group *group)
{
    slot *s = p->own[group->number];
    if (!s) {
        slot_ring *ring = ring_for(p, group);
        ring->latest = (ring->latest + 1) % ring->count;
        s = &ring->slots[ring->latest];
        tsr_scope_free(s->sc);
    }
    s->group = group;
    s->weights = make_weights(s->sc, p, group);
    return s;
}

static void load_master(const tsr_params *p, const slot *s, size_t index)
{
    tsr_weight *w = &s->weights[index];
    w->address = s->buffer;
    for (size_t i = 0; i < index; i++)
        w->address += tsr_weight_bytes(p->backend, &s->weights[i]);
    tsr_weight_set(p->backend, w, s->masters[index].values, s->masters[index].bias);
}

const tsr_weight *tsr_params_get(tsr_params *params, const tsr_param_group *group, size_t index)
{
    slot *s = find(params, group);
    assert(s || !params->are_supplied);
    if (!s) {
        s = take_slot(params, group);
        tsr_weights_load(params->backend, s->weights, group->params.count, s->buffer);
    } else if (params->are_supplied && !s->weights[index].address) {
        load_master(params, s, index);
    }
    return &s->weights[index];
}

void tsr_params_supply(tsr_params *params, const tsr_param_group *group, const tsr_master *masters)
{
    tsr_params_unload(params, group);
    take_slot(params, group)->masters = masters;
}

const tsr_master *tsr_params_masters(tsr_params *params, const tsr_param_group *group)
{
    return find(params, group)->masters;
}

void tsr_params_unload(tsr_params *params, const tsr_param_group *group)
{
    slot *s = find(params, group);
    if (s)
        s->group = NULL;
}
