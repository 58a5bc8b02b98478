/* A knapsack for each width of the MLPs, and the best of them. */
#include "compress/quantize/budget.h"

#include <math.h>

#include "base/checked.h"
#include "compress/quantize/knapsack.h"
#include "compress/quantize/padding.h"
#include "compress/width/shape.h"
#include "layout/gguf/gguf.h"
#include "quant/blocks.h"

/* A wider model is also a slower one, so it must do better by more than the harms are sure of. */
#define WORTH_PADDING 0.98

/* ---- What a group may have ------------------------------------------------------------------ */

typedef struct {
    tsr_dtype dtypes[TSR_DTYPE_COUNT];
    tsr_knapsack_option options[TSR_DTYPE_COUNT];
    size_t count;
    uint64_t least_bytes, most_bytes;
} menu;

static void add_option(menu *m, tsr_dtype dtype, uint64_t weights, double harm)
{
    uint64_t bytes = weights / tsr_dtypes[dtype].values * tsr_dtypes[dtype].bytes;
    m->dtypes[m->count] = dtype;
    m->options[m->count++] = (tsr_knapsack_option){bytes, harm};
    m->least_bytes = tsr_min(m->least_bytes, bytes);
    m->most_bytes = tsr_max(m->most_bytes, bytes);
}

/* For so many weights, whose blocks must divide `inputs`. `harms` may be NULL. */
static menu menu_for(const tsr_type_budget *b, uint64_t weights, uint64_t inputs,
                     const tsr_by_type *harms)
{
    menu m = {.least_bytes = UINT64_MAX};
    for (tsr_dtype dtype = 0; dtype < TSR_DTYPE_COUNT; dtype++)
        if (tsr_block_type_of(dtype) && inputs % tsr_dtypes[dtype].values == 0 &&
            (!b->keeps_zeros || tsr_quant_type_holds_zero(&(tsr_quant_type){.dtype = dtype})))
            add_option(&m, dtype, weights, harms ? harms->of[dtype] : 0);
    if (!m.count)
        add_option(&m, TSR_F16, weights, 0);
    return m;
}

static menu menu_of(const tsr_type_budget *b, const tsr_model *model, size_t index,
                    const tsr_by_type *harms)
{
    const tsr_matrix_group *group = &b->groups.at[index];
    return menu_for(b, tsr_matrix_group_weights(model, group), tsr_gguf_block_run(model, group->id),
                    harms ? &harms[index] : NULL);
}

static uint64_t extreme_bytes(const tsr_type_budget *b, size_t width, bool most)
{
    uint64_t bytes = b->other_bytes[width];
    for (size_t i = 0; i < b->groups.count; i++) {
        menu m = menu_of(b, b->models[width], i, NULL);
        bytes += most ? m.most_bytes : m.least_bytes;
    }
    return bytes;
}

/* ---- The widths ----------------------------------------------------------------------------- */

static void add_model(tsr_scope *sc, tsr_type_budget *b, const tsr_model *model,
                      const tsr_type_plan *plan)
{
    uint64_t bytes = tsr_type_plan_bytes(sc, plan, model);
    TSR_EACH(const tsr_matrix_group, group, &b->groups) {
        TSR_EACH(const char *const, name, &group->names) {
            tsr_entry entry = {.name = *name, .tensor = tsr_table_get(&model->tensors, *name)};
            bytes -=
                tsr_weight_stored_bytes(sc, &tsr_type_plan_get(plan, *name)->type, model, &entry);
        }
    }
    size_t width = b->model_count++;
    b->models[width] = model;
    b->other_bytes[width] = bytes;
    b->least_bytes = tsr_min(b->least_bytes, extreme_bytes(b, width, false));
}

bool tsr_type_budget_open(tsr_scope *sc, const tsr_model *model, const tsr_type_plan *plan,
                          bool keeps_zeros, tsr_type_budget *budget)
{
    *budget =
        (tsr_type_budget){tsr_matrix_groups_of(sc, model), keeps_zeros, .least_bytes = UINT64_MAX};
    add_model(sc, budget, model, plan);
    budget->most_bytes = extreme_bytes(budget, 0, true);

    const uint64_t blocks[TSR_MOST_MLP_WIDTHS - 1] = {tsr_q4_0.values, tsr_q4_k.values};
    uint64_t width = tsr_ffn_width(model->dims);
    for (size_t i = 0; i < TSR_COUNT(blocks); i++) {
        if (width % blocks[i] == 0)
            continue;
        width = tsr_ceil_div(width, blocks[i]) * blocks[i];
        const tsr_model *padded = tsr_model_pad_mlps(sc, model, width);
        if (!padded)
            return false;
        add_model(sc, budget, padded, plan);
    }
    return true;
}

const tsr_model *tsr_type_budget_widest(const tsr_type_budget *budget, uint64_t bytes)
{
    size_t width = budget->model_count - 1;
    while (width && extreme_bytes(budget, width, false) > bytes)
        width--;
    return budget->models[width];
}

/* ---- Spending ------------------------------------------------------------------------------- */

/* Its harm is infinite if it cannot fit. */
static tsr_allocation spend_at(tsr_scope *sc, const tsr_type_budget *b, size_t width,
                               const tsr_by_type *harms, uint64_t bytes)
{
    size_t count = b->groups.count;
    tsr_allocation a = {b->models[width], TSR_ARRAY(sc, tsr_dtype, count), 0};
    tsr_scope *tmp = tsr_scope_child(sc);
    menu *menus = TSR_ARRAY(tmp, menu, count);
    tsr_knapsack_item *items = TSR_ARRAY(tmp, tsr_knapsack_item, count);
    for (size_t i = 0; i < count; i++) {
        menus[i] = menu_of(b, a.model, i, harms);
        items[i] = (tsr_knapsack_item){menus[i].options, .count = menus[i].count};
    }
    if (bytes < b->other_bytes[width] ||
        !tsr_knapsack_solve(tmp, items, count, bytes - b->other_bytes[width]))
        a.harm = INFINITY;
    for (size_t i = 0; i < count; i++) {
        a.dtypes[i] = menus[i].dtypes[items[i].chosen];
        a.harm += items[i].options[items[i].chosen].cost;
    }
    tsr_scope_free(tmp);
    return a;
}

tsr_allocation tsr_type_budget_spend(tsr_scope *sc, const tsr_type_budget *budget,
                                     const tsr_by_type *harms, uint64_t bytes)
{
    tsr_allocation best = spend_at(sc, budget, 0, harms, bytes);
    for (size_t width = 1; width < budget->model_count; width++) {
        tsr_allocation padded = spend_at(sc, budget, width, harms, bytes);
        best = padded.harm < WORTH_PADDING * best.harm ? padded : best;
    }
    return best;
}

void tsr_allocation_plan(tsr_scope *sc, const tsr_type_budget *budget,
                         const tsr_allocation *allocation, tsr_type_plan *plan)
{
    for (size_t i = 0; i < budget->groups.count; i++) {
        const tsr_matrix_group *group = &budget->groups.at[i];
        uint64_t inputs = tsr_gguf_row_length(allocation->model, group->id);
        TSR_EACH(const char *const, name, &group->names) {
            const tsr_tensor *importance = tsr_type_plan_get(plan, *name)->importance;
            tsr_type_plan_set(
                sc, plan,
                (tsr_planned_type){*name,
                                   {.dtype = allocation->dtypes[i]},
                                   importance ? tsr_tensor_pad(sc, importance, 1, inputs) : NULL});
        }
    }
}

/* ---- After a cut ---------------------------------------------------------------------------- */

/* The tensors that are in no group are taken to stay as they are, so the size is never too small.
 */
static tsr_quantizing_cost estimate_at(tsr_scope *sc, const tsr_type_budget *b, size_t width,
                                       const tsr_by_type *harms, const tsr_cut_shape *cut,
                                       uint64_t bytes)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    menu *menus = TSR_ARRAY(tmp, menu, b->groups.count);
    tsr_knapsack_item *items = TSR_ARRAY(tmp, tsr_knapsack_item, b->groups.count);
    tsr_model resized = *b->models[0];
    resized.dims = cut->dims;
    uint64_t other = b->other_bytes[width], least = other, most = other;
    for (size_t i = 0; i < b->groups.count; i++) {
        const tsr_matrix_group *group = &b->groups.at[i];
        uint64_t weights = tsr_matrix_group_weights_after(b->models[0], group, cut);
        menus[i] = menu_for(b, weights, tsr_gguf_block_run(&resized, group->id),
                            weights ? &harms[i] : NULL);
        items[i] = (tsr_knapsack_item){menus[i].options, .count = menus[i].count};
        least += menus[i].least_bytes;
        most += menus[i].most_bytes;
    }
    tsr_quantizing_cost cost = {least, INFINITY};
    if (bytes >= least)
        cost = (tsr_quantizing_cost){
            tsr_min(bytes, most),
            fmax(0, tsr_knapsack_bound(tmp, items, b->groups.count, bytes - other))};
    tsr_scope_free(tmp);
    return cost;
}

tsr_quantizing_cost tsr_type_budget_estimate(tsr_scope *sc, const tsr_type_budget *budget,
                                             const tsr_by_type *harms, const tsr_cut_shape *cut,
                                             uint64_t bytes)
{
    tsr_quantizing_cost best = estimate_at(sc, budget, 0, harms, cut, bytes);
    bool may_pad = tsr_ffn_width(cut->dims) == tsr_ffn_width(budget->models[0]->dims);
    for (size_t width = 1; may_pad && width < budget->model_count; width++) {
        tsr_cut_shape padded = *cut;
        *tsr_ffn_of(&padded.dims) = tsr_ffn_width(budget->models[width]->dims);
        tsr_quantizing_cost other = estimate_at(sc, budget, width, harms, &padded, bytes);
        if (other.harm < WORTH_PADDING * best.harm ||
            (isinf(best.harm) && other.bytes < best.bytes))
            best = other;
    }
    return best;
}
