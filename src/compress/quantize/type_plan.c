/* Types by the names of tensors. */
#include "compress/quantize/type_plan.h"

#include "base/checked.h"
#include "engine/network.h"

void tsr_type_plan_set(tsr_scope *sc, tsr_type_plan *plan, tsr_planned_type planned)
{
    size_t index = tsr_map_add(sc, &plan->by_name, tsr_bytes_of(planned.name), plan->all.count);
    if (index == plan->all.count)
        TSR_PUSH(sc, &plan->all, planned);
    plan->all.at[index] = planned;
}

void tsr_type_plan_integers(tsr_scope *sc, tsr_type_plan *plan, const tsr_model *model,
                            const tsr_scheme *scheme)
{
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (tsr_scheme_takes(scheme, model, entry))
            tsr_type_plan_set(sc, plan,
                              (tsr_planned_type){.name = entry->name, .type = {TSR_U8, *scheme}});
}

const tsr_planned_type *tsr_type_plan_get(const tsr_type_plan *plan, const char *name)
{
    static const tsr_planned_type as_it_is;
    size_t index = tsr_map_get(&plan->by_name, tsr_bytes_of(name));
    return index == TSR_ABSENT ? &as_it_is : &plan->all.at[index];
}

tsr_type_plan tsr_type_plan_renumber(tsr_scope *sc, const tsr_type_plan *plan,
                                     const tsr_model *original, const bool *dropped)
{
    TSR_VEC(uint64_t) layers = {0};
    for (uint64_t layer = 0; layer < original->dims.layers; layer++)
        if (!dropped[tsr_sublayer_index(layer, TSR_ATTENTION)] ||
            !dropped[tsr_sublayer_index(layer, TSR_MLP)])
            TSR_PUSH(sc, &layers, layer);
    tsr_type_plan renumbered = {0};
    TSR_EACH(const tsr_planned_type, each, &plan->all) {
        tsr_planned_type planned = *each;
        tsr_tensor_id id = tsr_model_identify(original, planned.name);
        if (id.spec && id.in_block && id.layer < layers.count) {
            id.layer = layers.at[id.layer];
            planned.name = tsr_model_name(sc, original, id);
        }
        tsr_type_plan_set(sc, &renumbered, planned);
    }
    return renumbered;
}

tsr_model *tsr_type_plan_outline(tsr_scope *sc, const tsr_type_plan *plan, const tsr_model *model)
{
    tsr_model *outline = tsr_model_copy(sc, model);
    if (plan->all.count)
        tsr_model_omit_tied_head(sc, outline);
    TSR_EACH(tsr_entry, entry, &outline->tensors) {
        const tsr_quant_type *type = &tsr_type_plan_get(plan, entry->name)->type;
        if (!type->dtype)
            continue;
        tsr_tensor_id id = tsr_model_identify(outline, entry->name);
        bool has_codes = tsr_quant_type_has_codes(type),
             is_table = has_codes &&
                        (id.spec->role == TSR_POSITIONS || id.spec->role == TSR_PLE_EMBEDDING ||
                         (id.spec->role == TSR_EMBEDDING && !tsr_model_is_tied(model)));
        entry->tensor = is_table
                            ? tsr_weight_rounded(sc, type, outline, entry)
                            : tsr_tensor_dequantize(sc, entry->tensor,
                                                    has_codes ? TSR_F32 : type->dtype, entry->name);
    }
    return outline;
}

uint64_t tsr_type_plan_bytes(tsr_scope *sc, const tsr_type_plan *plan, const tsr_model *model)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_model *stored = tsr_model_copy(tmp, model);
    tsr_model_omit_tied_head(tmp, stored);
    uint64_t bytes = 0;
    TSR_EACH(const tsr_entry, entry, &stored->tensors) {
        const tsr_quant_type *type = &tsr_type_plan_get(plan, entry->name)->type;
        bytes = tsr_add(bytes, tsr_weight_stored_bytes(tmp, type, stored, entry));
    }
    tsr_scope_free(tmp);
    return bytes;
}
