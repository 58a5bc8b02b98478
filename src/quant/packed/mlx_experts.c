/* Taking MLX's stacks of experts apart, and putting them together again. */
#include "quant/packed/mlx_experts.h"

#include "base/context.h"
#include "model/in_memory.h"
#include "quant/encoding.h"

#define STACKS "switch_mlp."
#define STACKED_PARTS "weight scales biases"

static const char *const projections[TSR_ROLE_COUNT] = {
    [TSR_EXPERT_GATE] = "gate_proj", [TSR_EXPERT_UP] = "up_proj", [TSR_EXPERT_DOWN] = "down_proj"};

static bool has_experts(const tsr_model *model)
{
    return model->family && model->family->modules[TSR_GROUP_EXPERTS];
}

const char *tsr_mlx_stack_name(tsr_scope *sc, const tsr_model *model, const char *name)
{
    tsr_tensor_id id = tsr_model_identify(model, name);
    if (!id.spec || !projections[id.spec->role] || !tsr_is_one_of(id.suffix, STACKED_PARTS))
        return NULL;
    return tsr_format(sc, "%.*s" STACKS "%s.%s", (int)(strstr(id.rest, "experts.") - name), name,
                      projections[id.spec->role], id.suffix);
}

/* ---- Taking apart --------------------------------------------------------------------------- */

/* What the stack's first matrix is to the family. The spec is NULL unless it is a stack. */
static tsr_tensor_id identify_stack(tsr_scope *sc, const tsr_model *model, const char *name)
{
    const char *suffix = strstr(name, STACKS) ? strrchr(name, '.') + 1 : NULL;
    for (tsr_role role = TSR_EXPERT_GATE; suffix && role <= TSR_EXPERT_DOWN; role++) {
        tsr_tensor_id id = tsr_model_role(model, role, tsr_model_identify(model, name).layer);
        id.suffix = suffix;
        if (tsr_equal(name, tsr_mlx_stack_name(sc, model, tsr_model_name(sc, model, id))))
            return id;
    }
    return (tsr_tensor_id){0};
}

static bool take_apart(tsr_scope *sc, const tsr_model *model, const tsr_entry *stack,
                       tsr_tensor_id id, tsr_table *apart)
{
    const tsr_tensor *t = stack->tensor;
    if (t->shape.rank != 3 || !t->count)
        return tsr_fail(sc, "shape-mismatch", model->path,
                        "tensor %s has shape %s, but should have a matrix for each expert" TSR_FIX
                        "download or convert the model again",
                        stack->name, tsr_shape_text(sc, t->shape));
    if (t->shape.dims[0] > TSR_MAX_EXPERTS || apart->count + t->shape.dims[0] > TSR_MAX_TENSORS)
        return tsr_fail(sc, "limit", model->path,
                        "tensor %s has %" PRIu64 " experts; the limits are %d in a layer, and %d "
                        "tensors in all",
                        stack->name, t->shape.dims[0], TSR_MAX_EXPERTS, TSR_MAX_TENSORS);
    if (!tsr_codes_check(sc, model, stack)) /* while messages have the names that the file has */
        return false;
    for (id.expert = 0; id.expert < t->shape.dims[0]; id.expert++) {
        const char *name = tsr_model_name(sc, model, id);
        if (tsr_table_get(&model->tensors, name))
            return tsr_fail(sc, "duplicate-tensor", model->path,
                            "tensor %s is there both alone and in %s" TSR_FIX
                            "the files come from different saves: get one whole set",
                            name, stack->name);
        tsr_table_add(sc, apart, name, tsr_stack_matrix(sc, t, id.expert));
    }
    return true;
}

static bool has_stacks(const tsr_table *tensors)
{
    TSR_EACH(const tsr_entry, entry, tensors)
        if (strstr(entry->name, STACKS))
            return true;
    return false;
}

bool tsr_mlx_unstack(tsr_scope *sc, tsr_model *model)
{
    if (!has_experts(model) || !has_stacks(&model->tensors))
        return true;
    tsr_table apart = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = identify_stack(sc, model, entry->name);
        if (!id.spec)
            tsr_table_add(sc, &apart, entry->name, entry->tensor);
        else if (!take_apart(sc, model, entry, id, &apart))
            return false;
    }
    model->tensors = apart;
    return true;
}

/* ---- Putting together ----------------------------------------------------------------------- */

bool tsr_mlx_was_stacked(const tsr_model *model)
{
    for (size_t i = 0; i < model->containers.count; i++)
        if (has_stacks(&model->containers.at[i]->tensors))
            return true;
    return false;
}

/* The stack that starts with this matrix; NULL unless every expert has one like it. */
static const tsr_tensor *join(tsr_scope *sc, const tsr_model *model, const tsr_entry *first)
{
    tsr_tensor_id id = tsr_model_identify(model, first->name);
    tsr_shape shape = first->tensor->shape;
    tsr_tensors matrices = {0};
    for (id.expert = 0; id.expert < model->dims.experts; id.expert++) {
        const tsr_tensor *t = tsr_model_get(sc, model, id);
        if (!t || t->dtype != first->tensor->dtype || !tsr_shape_equal(t->shape, shape))
            return NULL;
        TSR_PUSH(sc, &matrices, t);
    }
    if (!matrices.count || shape.rank != 2)
        return NULL;
    return tsr_stack_join(sc, &matrices,
                          (tsr_shape){3, {matrices.count, shape.dims[0], shape.dims[1]}});
}

tsr_table tsr_mlx_stacked(tsr_scope *sc, const tsr_model *model)
{
    tsr_table stacked = {0};
    tsr_map tried = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        const char *name = tsr_mlx_stack_name(sc, model, entry->name);
        const tsr_tensor *stack =
            name && tsr_map_enter(sc, &tried, tsr_bytes_of(name)) ? join(sc, model, entry) : NULL;
        if (stack)
            tsr_table_add(sc, &stacked, name, stack);
        else if (!name || !tsr_table_get(&stacked, name))
            tsr_table_add(sc, &stacked, entry->name, entry->tensor);
    }
    return stacked;
}
