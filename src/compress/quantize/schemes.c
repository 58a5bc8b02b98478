/* Each number of bits in each size of group. More bits are better than smaller groups. */
#include "compress/quantize/schemes.h"

#include <limits.h>
#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "layout/gguf/gguf.h"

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
    *choices = (tsr_scheme_choices){0};
    for (size_t i = 0; i < TSR_COUNT(types) * size_count; i++) {
        tsr_scheme_choice choice = {.options = *options};
        choice.options.dtype = types[i / size_count];
        choice.options.group_size = sizes[i % size_count];
        if (try_choice(sc, model, &choice))
            TSR_PUSH(sc, choices, choice);
    }
    if (!choices->count) /* which says why */
        tsr_scheme_choose(sc, model, options, &(tsr_scheme){0});
    return choices->count;
}

const tsr_scheme_choice *tsr_scheme_choice_within(const tsr_scheme_choices *choices, uint64_t bytes)
{
    TSR_EACH(const tsr_scheme_choice, choice, choices)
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

/* What is not sure to go with a weight is taken to stay, so the size is never too small. */
static double bits_for_each(const tsr_scheme *scheme)
{
    double scale = CHAR_BIT * tsr_dtypes[scheme->scale_dtype].bytes;
    return scheme->bits + (scheme->group_size ? scale / (double)scheme->group_size : 0);
}

static tsr_quantizing_cost estimate(const tsr_scheme_choice *choice, const tsr_model *model,
                                    const tsr_matrix_groups *groups, const tsr_by_type *harms,
                                    const tsr_cut_shape *cut)
{
    const tsr_scheme *scheme = &choice->scheme;
    tsr_model resized = *model;
    resized.dims = cut->dims;
    tsr_quantizing_cost cost = {choice->bytes, 0};
    for (size_t i = 0; i < groups->count; i++) {
        const tsr_matrix_group *group = &groups->at[i];
        const char *name = group->names.at[0];
        tsr_entry first = {.name = name, .tensor = tsr_table_get(&model->tensors, name)};
        bool is_taken = tsr_scheme_takes(scheme, model, &first);
        uint64_t after = tsr_matrix_group_weights_after(model, group, cut),
                 inputs = tsr_gguf_row_length(&resized, group->id),
                 size = scheme->group_size ? scheme->group_size : inputs;
        if (is_taken && inputs % size)
            return (tsr_quantizing_cost){UINT64_MAX, INFINITY};
        double bits =
            is_taken ? bits_for_each(scheme) : CHAR_BIT * tsr_dtypes[first.tensor->dtype].bytes;
        cost.bytes -=
            (uint64_t)((double)(tsr_matrix_group_weights(model, group) - after) * bits / CHAR_BIT);
        if (is_taken && after)
            cost.harm += harms[i].of[TSR_Q4_0] * relative_harm(scheme->bits, size);
    }
    return cost;
}

tsr_quantizing_cost tsr_scheme_choices_estimate(const tsr_scheme_choices *choices,
                                                const tsr_model *model,
                                                const tsr_matrix_groups *groups,
                                                const tsr_by_type *harms, const tsr_cut_shape *cut,
                                                uint64_t bytes)
{
    uint64_t least = UINT64_MAX;
    TSR_EACH(const tsr_scheme_choice, choice, choices) {
        tsr_quantizing_cost cost = estimate(choice, model, groups, harms, cut);
        if (cost.bytes <= bytes && isfinite(cost.harm))
            return cost;
        least = tsr_min(least, cost.bytes);
    }
    return (tsr_quantizing_cost){least, INFINITY};
}
