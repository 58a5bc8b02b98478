/* Sorting a model's matrices by block and role. */
#include "compress/quantize/matrix_groups.h"

#include "engine/network.h"
#include "model/config.h"

static bool is_listed(const tsr_model *model, tsr_tensor_id id)
{
    if (!id.spec || !tsr_equal(id.suffix, "weight"))
        return false;
    tsr_role role = id.spec->role;
    return tsr_is_block_linear(id) || role == TSR_EMBEDDING ||
           (role == TSR_HEAD && !tsr_model_is_tied(model));
}

/* The embedding and the head stand for blocks of their own. Within one, roles are in order. */
static size_t place_of(const tsr_model *model, tsr_tensor_id id)
{
    size_t depth = id.in_block                 ? 1 + id.layer
                   : id.spec->role == TSR_HEAD ? 1 + model->dims.layers
                                               : 0;
    return depth * TSR_ROLE_COUNT + id.spec->role;
}

tsr_matrix_groups tsr_matrix_groups_of(tsr_scope *sc, const tsr_model *model)
{
    size_t places = (model->dims.layers + 2) * TSR_ROLE_COUNT;
    tsr_matrix_group *all = TSR_ARRAY(sc, tsr_matrix_group, places);
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (!is_listed(model, id) || (id.in_block && id.layer >= model->dims.layers))
            continue;
        tsr_matrix_group *group = &all[place_of(model, id)];
        group->id = group->names.count ? group->id : id;
        TSR_PUSH(sc, &group->names, entry->name);
    }
    tsr_matrix_groups groups = {0};
    for (size_t i = 0; i < places; i++)
        if (all[i].names.count)
            TSR_PUSH(sc, &groups, all[i]);
    return groups;
}

uint64_t tsr_matrix_group_weights(const tsr_model *model, const tsr_matrix_group *group)
{
    return group->names.count * tsr_table_get(&model->tensors, group->names.at[0])->count;
}

size_t tsr_matrix_group_count_after(const tsr_matrix_group *group, const tsr_cut_shape *cut)
{
    tsr_tensor_id id = group->id;
    if (id.in_block && cut->dropped && cut->dropped[tsr_sublayer_index(id.layer, TSR_ATTENTION)])
        return 0;
    return id.group == TSR_GROUP_EXPERTS ? cut->dims.experts : group->names.count;
}

tsr_shape tsr_matrix_group_shape_after(const tsr_model *model, const tsr_matrix_group *group,
                                       const tsr_cut_shape *cut)
{
    const tsr_tensor *first = tsr_table_get(&model->tensors, group->names.at[0]);
    tsr_shape shape = tsr_tensor_id_shape(model, &cut->dims, group->id, first);
    return shape.rank ? shape : first->shape;
}

uint64_t tsr_matrix_group_weights_after(const tsr_model *model, const tsr_matrix_group *group,
                                        const tsr_cut_shape *cut)
{
    tsr_shape shape = tsr_matrix_group_shape_after(model, group, cut);
    uint64_t weights = tsr_matrix_group_count_after(group, cut);
    for (size_t i = 0; i < shape.rank; i++)
        weights *= shape.dims[i];
    return weights;
}
