/* An expert is either tensors of its own, or one position along an axis of a tensor. */
#include "compress/experts/remove.h"

#include "base/checked.h"
#include "base/context.h"
#include "compress/width/shape.h"
#include "tensor/recipe.h"

/* ---- How many can stay ---------------------------------------------------------------------- */

/* The counts that fit are the multiples of `step` from `least` up. */
typedef struct {
    uint64_t step, least;
} counts;

static counts counts_for(const tsr_router_spec *r)
{
    if (!r->groups)
        return (counts){1, r->top_k};
    return (counts){r->groups,
                    r->groups * tsr_max(r->ranked_by, tsr_ceil_div(r->top_k, r->top_groups))};
}

const tsr_router_spec *tsr_arch_router(const tsr_arch *arch)
{
    for (size_t layer = 0; arch && layer < arch->layer_count; layer++)
        if (arch->layers[layer].mlp.router.experts)
            return &arch->layers[layer].mlp.router;
    return NULL;
}

bool tsr_experts_fit(const tsr_router_spec *router, uint64_t count)
{
    counts fitting = counts_for(router);
    return count >= fitting.least && count % fitting.step == 0;
}

static const char *nearest_counts(tsr_scope *sc, const tsr_router_spec *router, uint64_t count)
{
    counts fitting = counts_for(router);
    uint64_t fewer = count - count % fitting.step,
             more = tsr_max(fewer + fitting.step, fitting.least);
    tsr_strings choices = {0};
    if (fewer >= fitting.least)
        TSR_PUSH(sc, &choices, tsr_format(sc, "--experts %" PRIu64, fewer));
    if (more < router->experts)
        TSR_PUSH(sc, &choices, tsr_format(sc, "--experts %" PRIu64, more));
    return choices.count ? tsr_format(sc, "pass %s", tsr_join(sc, &choices, " or "))
                         : "no fewer will do, so narrow them with --ffn instead";
}

bool tsr_experts_check(tsr_scope *sc, const tsr_model *model, uint64_t count)
{
    const tsr_arch *arch = tsr_arch_of(sc, model);
    const tsr_router_spec *r = tsr_arch_router(arch);
    if (!r)
        return arch && tsr_fail(sc, "impossible", model->path,
                                "this %s model has no experts" TSR_FIX "cut --ffn instead",
                                tsr_model_type(model));
    if (count > r->experts)
        return tsr_fail(sc, "impossible", model->path,
                        "--experts %" PRIu64 " is more than the model's %zu" TSR_FIX
                        "ask for fewer",
                        count, r->experts);
    if (tsr_experts_fit(r, count))
        return true;
    const char *need =
        r->groups > 1
            ? tsr_format(sc, "the router needs %zu equal groups of at least %" PRIu64 " experts",
                         r->groups, counts_for(r).least / r->groups)
            : tsr_format(sc, "the router needs at least %" PRIu64 " experts to choose from",
                         counts_for(r).least);
    return tsr_fail(sc, "impossible", model->path, "%s, so it cannot do with %" PRIu64 TSR_FIX "%s",
                    need, count, nearest_counts(sc, r, count));
}

/* ---- Taking the others out ------------------------------------------------------------------ */

/* Gives the id its expert's new number. False if that one goes. */
static bool renumber(tsr_kept_experts kept, tsr_tensor_id *id)
{
    for (uint64_t expert = 0; expert < kept.count; expert++) {
        if (tsr_kept_expert(kept, id->layer, expert) == id->expert) {
            id->expert = expert;
            return true;
        }
    }
    return false;
}

static const tsr_tensor *rows_of(tsr_scope *sc, const tsr_tensor *t, tsr_kept_experts kept,
                                 uint64_t layer)
{
    return kept.numbers ? tsr_tensor_gather(sc, t, 0, kept.numbers + layer * kept.count, kept.count)
                        : tsr_tensor_slice(sc, t, 0, 0, kept.count);
}

/* Whether it is an encoded stack, each of whose parts is a stack too. */
static bool is_packed_by_expert(const tsr_tensor *t)
{
    const tsr_packing *packing = tsr_tensor_packing(t);
    bool is = packing && t->shape.rank == 3;
    for (size_t i = 0; is && i < packing->part_count; i++) {
        tsr_shape shape = packing->parts[i].tensor->shape;
        is = shape.rank >= 3 && shape.dims[0] == t->shape.dims[0];
    }
    return is;
}

/* Every module that has an axis of experts has it first, and so has its bias. */
static const tsr_tensor *keep_rows(tsr_scope *sc, const tsr_model *model, tsr_kept_experts kept,
                                   tsr_tensor_id id, const tsr_tensor *t)
{
    if (!id.spec || id.spec->axes[0] != TSR_AXIS_EXPERTS || !t->shape.rank ||
        t->shape.dims[0] != model->dims.experts)
        return t;
    if (!is_packed_by_expert(t))
        return rows_of(sc, t, kept, id.layer);
    tsr_packing packing = *tsr_tensor_packing(t);
    const tsr_tensor *parts[TSR_MAX_PARTS];
    for (size_t i = 0; i < packing.part_count; i++)
        parts[i] = rows_of(sc, packing.parts[i].tensor, kept, id.layer);
    if (packing.values)
        packing.values = rows_of(sc, packing.values, kept, id.layer);
    tsr_shape shape = t->shape;
    shape.dims[0] = kept.count;
    return tsr_encoded_with(sc, shape, &packing, parts);
}

bool tsr_experts_keep_codes(tsr_scope *sc, const tsr_model *model)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    bool keep = true;
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        if (tsr_tensor_packing(entry->tensor))
            keep &= tsr_tensor_packing(keep_rows(tmp, model, (tsr_kept_experts){.count = 1},
                                                 tsr_model_identify(model, entry->name),
                                                 entry->tensor)) != NULL;
    }
    tsr_scope_free(tmp);
    return keep;
}

tsr_model *tsr_model_keep_experts(tsr_scope *sc, const tsr_model *model, tsr_kept_experts kept)
{
    tsr_model *fewer = tsr_model_copy(sc, model);
    if (!kept.count || kept.count == model->dims.experts)
        return fewer;
    fewer->tensors = (tsr_table){0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (!id.spec || id.group != TSR_GROUP_EXPERTS)
            tsr_table_add(sc, &fewer->tensors, entry->name,
                          keep_rows(sc, model, kept, id, entry->tensor));
        else if (renumber(kept, &id))
            tsr_table_add(sc, &fewer->tensors, tsr_model_name(sc, model, id), entry->tensor);
    }
    tsr_dims target = model->dims;
    target.experts = kept.count;
    return tsr_config_resize(sc, fewer, &target) ? fewer : NULL;
}
