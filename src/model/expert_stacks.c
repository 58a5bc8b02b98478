/* Experts one by one, as most files hold them, and stacked, as transformers 5 does. */
#include "model/in_memory.h"

/* The first release of these stored [experts, in, out], and transformers 5 transposes them. */
#define TRANSPOSED_TYPES "qwen3_vl_moe qwen3_vl_moe_text"

size_t tsr_expert_names(tsr_scope *sc, const char *stack, uint64_t expert,
                        const char *names[TSR_MAX_STACK_PARTS])
{
    static const struct {
        const char *stack, *parts[TSR_MAX_STACK_PARTS];
    } kinds[] = {
        {"gate_up_proj", {"gate_proj", "up_proj"}},
        {"up_proj", {"up_proj"}},
        {"down_proj", {"down_proj"}},
    };
    const char *dot = strrchr(stack, '.');
    size_t count = 0;
    if (!tsr_match(stack, "*.experts.*_proj", NULL))
        return 0;
    for (size_t i = 0; i < TSR_COUNT(kinds); i++) {
        if (!tsr_equal(dot + 1, kinds[i].stack))
            continue;
        for (; count < TSR_MAX_STACK_PARTS && kinds[i].parts[count]; count++)
            names[count] = tsr_format(sc, "%.*s.%" PRIu64 ".%s.weight", (int)(dot - stack), stack,
                                      expert, kinds[i].parts[count]);
    }
    return count;
}

const tsr_tensor *tsr_stack_matrix(tsr_scope *sc, const tsr_tensor *stack, uint64_t expert)
{
    return tsr_tensor_reshape(sc, tsr_tensor_slice(sc, stack, 0, expert, 1),
                              TSR_MATRIX(stack->shape.dims[1], stack->shape.dims[2]));
}

const tsr_tensor *tsr_stack_join(tsr_scope *sc, const tsr_tensors *matrices, tsr_shape shape)
{
    return tsr_tensor_reshape(sc, tsr_tensor_concat(sc, matrices->at, matrices->count, 0), shape);
}

/* How many matrices each expert has in this tensor; 0 unless it is a stack. */
static size_t parts_of(tsr_scope *sc, const tsr_entry *entry)
{
    const tsr_tensor *t = entry->tensor;
    const char *names[TSR_MAX_STACK_PARTS];
    if (t->shape.rank != 3 || !t->count || t->shape.dims[0] > TSR_MAX_EXPERTS)
        return 0;
    size_t parts = tsr_expert_names(sc, entry->name, 0, names);
    return parts && t->shape.dims[1] % parts == 0 ? parts : 0;
}

/* The stack's matrices in the order of its rows, by name. */
static tsr_table take_apart(tsr_scope *sc, const tsr_entry *stack)
{
    tsr_table matrices = {0};
    for (uint64_t expert = 0; expert < stack->tensor->shape.dims[0]; expert++) {
        const char *names[TSR_MAX_STACK_PARTS];
        size_t parts = tsr_expert_names(sc, stack->name, expert, names);
        const tsr_tensor *whole = tsr_stack_matrix(sc, stack->tensor, expert);
        for (size_t i = 0; i < parts; i++) {
            uint64_t rows = whole->shape.dims[0] / parts;
            tsr_table_add(sc, &matrices, names[i], tsr_tensor_slice(sc, whole, 0, i * rows, rows));
        }
    }
    return matrices;
}

bool tsr_has_single_experts(const tsr_table *tensors)
{
    TSR_EACH(const tsr_entry, entry, tensors)
        if (tsr_match(entry->name, "*.experts.#.*", NULL))
            return true;
    return false;
}

/* Leaves the table alone if it would grow too long, or hold an expert in both forms. */
static bool unstack(tsr_scope *sc, tsr_table *tensors)
{
    tsr_table apart = {0};
    bool any = false;
    TSR_EACH(const tsr_entry, entry, tensors) {
        tsr_table matrices = {0};
        if (parts_of(sc, entry)) {
            matrices = take_apart(sc, entry);
            any = true;
        } else {
            tsr_table_add(sc, &matrices, entry->name, entry->tensor);
        }
        TSR_EACH(const tsr_entry, matrix, &matrices)
            if (apart.count == TSR_MAX_TENSORS ||
                !tsr_table_add(sc, &apart, matrix->name, matrix->tensor))
                return false;
    }
    if (any)
        *tensors = apart;
    return any;
}

static bool is_held_transposed(tsr_scope *sc, const tsr_entry *stack, const tsr_model *other)
{
    const uint64_t *dims = stack->tensor->shape.dims;
    const char *block_end = stack->name + tsr_block_name_length(stack->name, NULL);
    TSR_EACH(const tsr_entry, entry, &other->tensors)
        if (tsr_ends_with(entry->name, block_end) && parts_of(sc, entry))
            return dims[1] != dims[2] &&
                   tsr_shape_equal(entry->tensor->shape,
                                   (tsr_shape){3, {dims[0], dims[2], dims[1]}});
    return false;
}

const tsr_tensor *tsr_stack_transpose(tsr_scope *sc, const tsr_tensor *stack)
{
    const uint64_t *dims = stack->shape.dims;
    tsr_tensors matrices = {0};
    for (uint64_t expert = 0; expert < dims[0]; expert++)
        TSR_PUSH(sc, &matrices, tsr_tensor_transpose(sc, tsr_stack_matrix(sc, stack, expert)));
    return tsr_stack_join(sc, &matrices, (tsr_shape){3, {dims[0], dims[2], dims[1]}});
}

const tsr_tensor *tsr_weight_flip(tsr_scope *sc, tsr_tensor_id id, const tsr_tensor *t)
{
    if (!tsr_is_transposed(id))
        return t;
    return t->shape.rank == 3 ? tsr_stack_transpose(sc, t) : tsr_tensor_transpose(sc, t);
}

bool tsr_experts_conform(tsr_scope *sc, tsr_table *tensors, const tsr_model *other)
{
    if (tsr_has_single_experts(&other->tensors))
        return unstack(sc, tensors);
    if (!tsr_is_one_of(tsr_model_type(other), TRANSPOSED_TYPES))
        return false;
    TSR_EACH(tsr_entry, entry, tensors)
        if (entry->tensor->shape.rank == 3 && entry->tensor->count &&
            is_held_transposed(sc, entry, other))
            entry->tensor = tsr_stack_transpose(sc, entry->tensor);
    return false;
}

void tsr_experts_restack(tsr_scope *sc, tsr_table *tensors, const tsr_table *before)
{
    tsr_table stacked = {0}, used = {0};
    TSR_EACH(const tsr_entry, entry, before) {
        const tsr_tensor *now = tsr_table_get(tensors, entry->name);
        if (parts_of(sc, entry)) {
            tsr_table old = take_apart(sc, entry);
            tsr_tensors matrices = {0};
            TSR_EACH(const tsr_entry, matrix, &old) {
                const tsr_tensor *t = tsr_table_get(tensors, matrix->name);
                if (!t)
                    return;
                TSR_PUSH(sc, &matrices, t);
                tsr_table_add(sc, &used, matrix->name, matrix->tensor);
            }
            now = tsr_stack_join(sc, &matrices, entry->tensor->shape);
        }
        if (now)
            tsr_table_add(sc, &stacked, entry->name, now);
    }
    TSR_EACH(const tsr_entry, entry, tensors)
        if (!tsr_table_get(&used, entry->name))
            tsr_table_add(sc, &stacked, entry->name, entry->tensor);
    *tensors = stacked;
}

/* ---- By a family's names -------------------------------------------------------------------- */

/* The roles of the matrices that an expert has in a stack, from its first output on. */
typedef struct {
    size_t count;
    tsr_role at[TSR_MAX_STACK_PARTS];
} stack_roles;

static stack_roles roles_in(tsr_role stack)
{
    return stack == TSR_STACKED_DOWN ? (stack_roles){1, {TSR_EXPERT_DOWN}}
                                     : (stack_roles){2, {TSR_EXPERT_GATE, TSR_EXPERT_UP}};
}

static const char *expert_name(tsr_scope *sc, const tsr_model *model, tsr_role role, uint64_t layer,
                               uint64_t expert)
{
    tsr_tensor_id id = tsr_model_role(model, role, layer);
    id.expert = expert;
    return tsr_model_name(sc, model, id);
}

static void add_apart(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id,
                      const tsr_tensor *stack, tsr_table *apart)
{
    stack_roles roles = roles_in(id.spec->role);
    for (uint64_t expert = 0; expert < stack->shape.dims[0]; expert++) {
        const tsr_tensor *whole = tsr_stack_matrix(sc, stack, expert);
        if (tsr_is_transposed(id))
            whole = tsr_tensor_transpose(sc, whole);
        uint64_t rows = whole->shape.dims[0] / roles.count;
        for (size_t i = 0; i < roles.count; i++)
            tsr_table_add(sc, apart, expert_name(sc, model, roles.at[i], id.layer, expert),
                          tsr_tensor_slice(sc, whole, 0, i * rows, rows));
    }
}

void tsr_model_unstack_experts(tsr_scope *sc, tsr_model *model)
{
    if (!model->family || !model->family->modules[TSR_GROUP_EXPERTS])
        return;
    tsr_table apart = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (!id.spec || id.group != TSR_GROUP_STACKED) {
            tsr_table_add(sc, &apart, entry->name, entry->tensor);
        } else if (id.spec->role == TSR_ROUTER) { /* which has another name beside a stack */
            id = tsr_model_role(model, TSR_ROUTER, id.layer);
            tsr_table_add(sc, &apart, tsr_model_name(sc, model, id), entry->tensor);
        } else if (entry->tensor->shape.rank == 3 &&
                   tsr_dtype_is_wide_float(entry->tensor->dtype)) {
            add_apart(sc, model, id, entry->tensor, &apart);
        } else {
            return;
        }
    }
    model->tensors = apart;
}

static const tsr_tensor *joined(tsr_scope *sc, const tsr_model *model, tsr_tensor_id stack,
                                tsr_shape matrix)
{
    stack_roles roles = roles_in(stack.spec->role);
    tsr_tensors matrices = {0};
    for (uint64_t expert = 0; expert < model->dims.experts; expert++)
        for (size_t i = 0; i < roles.count; i++)
            TSR_PUSH(sc, &matrices,
                     tsr_table_get(&model->tensors,
                                   expert_name(sc, model, roles.at[i], stack.layer, expert)));
    const uint64_t *dims = matrix.dims;
    const tsr_tensor *whole = tsr_stack_join(
        sc, &matrices, (tsr_shape){3, {model->dims.experts, roles.count * dims[0], dims[1]}});
    return tsr_is_transposed(stack) ? tsr_stack_transpose(sc, whole) : whole;
}

void tsr_model_stack_experts(tsr_scope *sc, tsr_model *model)
{
    tsr_table stacked = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (!id.spec || id.group != TSR_GROUP_EXPERTS) {
            tsr_table_add(sc, &stacked, entry->name, entry->tensor);
        } else if (!tsr_dtype_is_wide_float(entry->tensor->dtype)) {
            return;
        } else if (id.expert == 0 && id.spec->role != TSR_EXPERT_UP) {
            tsr_role role =
                id.spec->role == TSR_EXPERT_DOWN ? TSR_STACKED_DOWN : TSR_STACKED_GATE_UP;
            id = tsr_model_role(model, role, id.layer);
            tsr_table_add(sc, &stacked, tsr_model_name(sc, model, id),
                          joined(sc, model, id, entry->tensor->shape));
        }
    }
    model->tensors = stacked;
}
