/* Each number of bits in each size of group. More bits are better than smaller groups. */
#include "compress/quantize/schemes.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"

static bool try_choice(tsr_scope *sc, const tsr_model *model, tsr_scheme_choice *choice)
{
    tsr_scope *muted = tsr_scope_muted(sc);
    tsr_type_plan plan = {0};
    bool ok = tsr_scheme_choose(muted, model, &choice->options, &choice->scheme);
    if (ok) {
        tsr_type_plan_integers(muted, &plan, model, &choice->scheme);
        choice->bytes = tsr_type_plan_bytes(muted, &plan, model);
    }
    tsr_scope_free(muted);
    return ok;
}

bool tsr_scheme_choices_of(tsr_scope *sc, const tsr_model *model, const tsr_write_options *options,
                           tsr_scheme_choices *choices)
{
    static const char *const types[] = {"w8a16", "w4a16", "w3a16", "w2a16"};
    static const int64_t usual_sizes[] = {32, 64, 128, -1};
    const int64_t *sizes = options->group_size ? &options->group_size : usual_sizes;
    size_t size_count = options->group_size ? 1 : TSR_COUNT(usual_sizes);
    *choices = (tsr_scheme_choices){model, .groups = tsr_matrix_groups_of(sc, model)};
    for (size_t i = 0; i < TSR_COUNT(types) * size_count; i++) {
        tsr_scheme_choice choice = {.options = *options};
        choice.options.dtype = types[i / size_count];
        choice.options.group_size = sizes[i % size_count];
        if (try_choice(sc, model, &choice))
            TSR_PUSH(sc, &choices->all, choice);
    }
    if (!choices->all.count) /* which says why */
        tsr_scheme_choose(sc, model, options, &(tsr_scheme){0});
    return choices->all.count;
}

const tsr_scheme_choice *tsr_scheme_choice_within(const tsr_scheme_choices *choices, uint64_t bytes)
{
    TSR_EACH(const tsr_scheme_choice, choice, &choices->all)
        if (choice->bytes <= bytes)
            return choice;
    return NULL;
}

/* ---- After a cut ---------------------------------------------------------------------------- */

/* Over that of Q4_0, which is four bits in groups of 32. The square of the largest of n normal
 * values, which sets their scale, grows as log n. */
static double relative_harm(unsigned bits, uint64_t group_size)
{
    return exp2(2 * (4.0 - bits)) * log((double)group_size) / log(32);
}

/* One of a group's matrices. Blocks are mostly alike, so the last of each role is remembered. */
typedef struct {
    tsr_shape shape;
    bool is_taken;
    uint64_t bytes;
} stored;

typedef struct {
    tsr_scope *sc;
    const tsr_model *model;
    tsr_quant_type type;
} sizer;

static const stored *store(const sizer *s, const char *name, tsr_shape shape, stored *last)
{
    if (tsr_shape_equal(shape, last->shape))
        return last;
    tsr_dtype dtype = tsr_table_get(&s->model->tensors, name)->dtype;
    tsr_entry entry = {.name = name, .tensor = tsr_tensor_zeros(s->sc, dtype, shape)};
    bool is_taken = tsr_scheme_takes(&s->type.scheme, s->model, &entry);
    *last = (stored){shape, is_taken,
                     is_taken ? tsr_weight_stored_bytes(s->sc, &s->type, s->model, &entry)
                              : tsr_tensor_bytes(entry.tensor)};
    return last;
}

/* The tensors that are in no group are taken to stay as they are, so the size is never too small.
 */
static tsr_quantizing_cost estimate(const sizer *s, const tsr_matrix_groups *groups,
                                    const tsr_by_type *harms, const tsr_cut_shape *cut,
                                    uint64_t whole_bytes)
{
    const tsr_scheme *scheme = &s->type.scheme;
    stored *last = TSR_ARRAY(s->sc, stored, 2 * (size_t)TSR_ROLE_COUNT);
    tsr_quantizing_cost cost = {whole_bytes, 0};
    for (size_t i = 0; i < groups->count; i++) {
        const tsr_matrix_group *group = &groups->at[i];
        const char *name = group->names.at[0];
        tsr_shape shape = tsr_matrix_group_shape_after(s->model, group, cut);
        stored *memory = last + 2 * (size_t)group->id.spec->role;
        const stored *before =
                         store(s, name, tsr_table_get(&s->model->tensors, name)->shape, memory),
                     *after = store(s, name, shape, memory + 1);
        size_t count = tsr_matrix_group_count_after(group, cut);
        if (before->is_taken && !after->is_taken)
            return (tsr_quantizing_cost){UINT64_MAX, INFINITY};
        cost.bytes += count * after->bytes - group->names.count * before->bytes;
        uint64_t inputs = shape.dims[!tsr_is_transposed(group->id)];
        if (count && after->is_taken)
            cost.harm +=
                harms[i].of[TSR_Q4_0] *
                relative_harm(scheme->bits, scheme->group_size ? scheme->group_size : inputs);
    }
    return cost;
}

tsr_quantizing_cost tsr_scheme_choices_estimate(tsr_scope *sc, const tsr_scheme_choices *choices,
                                                const tsr_by_type *harms, const tsr_cut_shape *cut,
                                                uint64_t bytes)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_quantizing_cost best = {UINT64_MAX, INFINITY};
    for (size_t i = 0; i < choices->all.count && isinf(best.harm); i++) {
        const tsr_scheme_choice *choice = &choices->all.at[i];
        sizer s = {tmp, choices->model, {TSR_U8, choice->scheme}};
        tsr_quantizing_cost cost = estimate(&s, &choices->groups, harms, cut, choice->bytes);
        best.bytes = tsr_min(best.bytes, cost.bytes);
        best.harm = cost.bytes <= bytes ? cost.harm : INFINITY;
    }
    tsr_scope_free(tmp);
    return best;
}
