/* In a GGUF file each matrix gets a type of its own, and in a folder all get one scheme. Nothing
 * else in shrink tells the two apart. */
#include "job/shrink.h"

#include <limits.h>
#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "compress/quantize/harm.h"
#include "compress/quantize/padding.h"
#include "job/shapes.h"
#include "layout/gguf/gguf.h"
#include "layout/side_files/side_files.h"
#include "quant/blocks.h"
#include "quant/retype.h"

static bool is_gguf(const tsr_shrinker *s)
{
    return s->job.layout == &tsr_gguf_layout;
}

/* ---- Opening -------------------------------------------------------------------------------- */

static tsr_quantizing_cost estimate(tsr_scope *sc, const void *arg, const tsr_cut_shape *cut,
                                    uint64_t bytes)
{
    const tsr_shrinker *s = arg;
    return is_gguf(s) ? tsr_type_budget_estimate(sc, &s->bits.budget, s->harms, cut, bytes)
                      : tsr_scheme_choices_estimate(sc, &s->schemes, s->harms, cut, bytes);
}

static bool open_file(tsr_scope *sc, tsr_shrinker *s)
{
    tsr_compress_job *c = &s->job;
    c->bits = CHAR_BIT * (double)c->most_bytes / (double)tsr_model_parameters(sc, c->model);
    if (!tsr_bits_ready_model(sc, c))
        return false;
    s->whole = tsr_model_copy(sc, c->model);
    return tsr_bits_open(sc, c, s->whole, &s->bits);
}

/* A folder's embedding stays in floats, so those had better be of 16 bits. */
static bool open_folder(tsr_scope *sc, tsr_shrinker *s)
{
    tsr_compress_job *c = &s->job;
    tsr_model_omit_buffers(sc, c->model);
    s->narrows_floats = tsr_dtypes[tsr_model_float_dtype(c->model)].bytes > 2;
    if (!tsr_compress_job_find_zeros(sc, c) ||
        (s->narrows_floats && !tsr_model_cast(sc, c->model, TSR_BF16)))
        return false;
    if (c->model->family->transposed && !c->write.format) {
        c->write.format = "gptq";
        tsr_note(sc, "assumed", c->model->path,
                 "only GPTQ's loaders take this model's Conv1D layers, so that is the format");
    }
    s->whole = tsr_model_copy(sc, c->model);
    return tsr_scheme_choices_of(sc, s->whole, &c->write, &s->schemes);
}

bool tsr_shrink_open(tsr_scope *sc, tsr_shrinker *s)
{
    tsr_compress_job *c = &s->job;
    if (!(is_gguf(s) ? open_file : open_folder)(sc, s))
        return false;
    tsr_shape_limits limits = tsr_save_limits(c->layout, s->whole, &c->write);
    tsr_cut_rules rules = {is_gguf(s) ? tsr_q4_k.values : limits.group_size, limits.periodic,
                           .keeps_width = c->zeros_pattern != NULL};
    s->groups = tsr_matrix_groups_of(sc, s->whole);
    s->harms = tsr_harms_guess(sc, s->whole, &s->groups);
    s->cuts = tsr_cuts_of(sc, s->whole, rules);
    s->search = (tsr_search){&s->cuts, estimate, s};
    return true;
}

uint64_t tsr_shrink_record_bytes(tsr_scope *sc, const tsr_compress_job *c)
{
    enum { USUAL = 8 << 10, CURVE = 16 << 10, FOR_EACH_NUMBER = 16 };
    enum { FOR_EACH_PATH = 400, COPIES_OF_A_PATH = 4 };
    if (c->layout == &tsr_gguf_layout)
        return 0;
    tsr_strings paths = {0};
    tsr_data_list_options(sc, &c->setup.engine, &paths);
    TSR_PUSH(sc, &paths, c->source);
    const tsr_tensor *earlier = tsr_table_get(&c->model->files, TSR_CUT_RECORD);
    uint64_t fixed = tsr_recovers(&c->recovery) ? USUAL + CURVE : USUAL;
    return fixed + FOR_EACH_NUMBER * c->model->dims.layers * (1 + c->model->dims.experts) +
           FOR_EACH_PATH * paths.count + COPIES_OF_A_PATH * strlen(tsr_join(sc, &paths, " ")) +
           (earlier ? earlier->count : 0);
}

/* ---- Planning ------------------------------------------------------------------------------- */

static bool can_hold(tsr_scope *sc, const tsr_shrinker *s, tsr_cut_choice choice)
{
    tsr_scope *muted = tsr_scope_muted(sc);
    tsr_saving in_floats = {s->job.destination, {.layout = s->job.layout->name}, .stage = NULL};
    tsr_compress_spec spec = tsr_cuts_spec(muted, &s->cuts, choice);
    tsr_dims target = tsr_cuts_shape(&s->cuts, choice).dims;
    tsr_model *model = tsr_shape_after_cut(muted, s->whole, &spec, &target);
    bool can = model && tsr_save_bytes(muted, &in_floats, model);
    tsr_scope_free(muted);
    return can;
}

bool tsr_shrink_admit(tsr_scope *sc, tsr_shrinker *s, tsr_cut_choice choice)
{
    tsr_cut_choice part = {0};
    for (tsr_cut_kind kind = 0; kind < TSR_CUT_KINDS; kind++) {
        part.of[kind] = choice.of[kind];
        if (choice.of[kind] && !can_hold(sc, s, part)) {
            tsr_cuts_rule_out(&s->cuts, kind, choice.of[kind]);
            return false;
        }
    }
    return true;
}

static bool refuse(tsr_scope *sc, const tsr_compress_job *c)
{
    return tsr_fail(sc, "impossible", c->model->path,
                    "the smallest types leave this model just over %s" TSR_FIX "raise --size",
                    tsr_size_text(sc, c->most_bytes));
}

static const tsr_by_type *harms_that_stay(tsr_scope *sc, const tsr_shrinker *s,
                                          const tsr_cut_shape *cut)
{
    tsr_by_type *harms = TSR_ARRAY(sc, tsr_by_type, s->groups.count), *next = harms;
    for (size_t i = 0; i < s->groups.count; i++)
        if (tsr_matrix_group_weights_after(s->whole, &s->groups.at[i], cut))
            *next++ = s->harms[i];
    return harms;
}

static bool plan_file(tsr_scope *sc, const tsr_shrinker *s, tsr_compress_job *c, uint64_t room,
                      tsr_shrink_plan *plan)
{
    tsr_cut_shape cut = tsr_cuts_shape(&s->cuts, plan->choice);
    if (!tsr_bits_open(sc, c, plan->outline, &plan->budget))
        return false;
    if (c->spec.ffn) /* and so is not padded */
        plan->budget.budget.model_count = 1;
    plan->budget.bytes = room;
    uint64_t parameters = tsr_cut_count(plan->choice) /* or else dropped sublayers do not count */
                              ? tsr_model_parameters(sc, plan->outline)
                              : tsr_model_parameters(sc, c->setup.source);
    plan->bits = CHAR_BIT * (double)(room + plan->budget.added_bytes) / (double)parameters;
    plan->harms = harms_that_stay(sc, s, &cut);
    plan->allocation = tsr_bits_allocate(sc, c, &plan->budget, plan->harms);
    if (isinf(plan->allocation.harm))
        return refuse(sc, c);
    plan->outline = tsr_bits_outline(sc, c, &plan->allocation);
    uint64_t width = tsr_ffn_width(plan->outline->dims);
    if (width > tsr_ffn_width(cut.dims))
        c->model = tsr_model_pad_mlps(sc, s->whole, width);
    return c->model;
}

static bool plan_folder(tsr_scope *sc, const tsr_shrinker *s, tsr_compress_job *c, uint64_t room,
                        const tsr_shrink_plan *plan)
{
    tsr_write_options options = c->write;
    tsr_scheme_choices choices;
    options.group_size = s->asked.group_size;
    if (!tsr_scheme_choices_of(sc, plan->outline, &options, &choices))
        return false;
    const tsr_scheme_choice *best = tsr_scheme_choice_within(&choices, room);
    if (!best)
        return refuse(sc, c);
    c->write = c->output.options = best->options;
    return tsr_compress_job_plan_types(sc, c, plan->outline);
}

static bool plan_within(tsr_scope *sc, const tsr_shrinker *s, tsr_compress_job *c, uint64_t room,
                        tsr_shrink_plan *plan)
{
    tsr_dims target = tsr_cuts_shape(&s->cuts, plan->choice).dims;
    c->model = tsr_model_copy(sc, s->whole);
    c->spec = tsr_cuts_spec(sc, &s->cuts, plan->choice);
    plan->outline = tsr_shape_after_cut(sc, s->whole, &c->spec, &target);
    if (!plan->outline ||
        !(is_gguf(s) ? plan_file(sc, s, c, room, plan) : plan_folder(sc, s, c, room, plan)))
        return false;
    c->output_dims = plan->outline->dims;
    uint64_t bytes = tsr_save_bytes(sc, &c->output, tsr_model_copy(sc, plan->outline));
    plan->bytes = bytes + tsr_shrink_record_bytes(sc, c);
    return bytes || tsr_save_preflight(sc, &c->output, tsr_model_copy(sc, plan->outline),
                                       tsr_json_object(sc)); /* which says why */
}

/* The overhead depends a little on the cut and on the types: on the tensors' count and padding, and
 * on any second copy of a tied head. So a plan may be made again, once in more room, and then in
 * less until it fits. */
bool tsr_shrink_plan_make(tsr_scope *sc, const tsr_shrinker *s, tsr_compress_job *c,
                          tsr_cut_choice choice, tsr_shrink_plan *plan)
{
    enum { WORTH_SPENDING = 500 }; /* one part in so many of the size */
    uint64_t room = tsr_shrink_room(s), margin = c->most_bytes / WORTH_SPENDING;
    *plan = (tsr_shrink_plan){.choice = choice};
    for (bool may_grow = true; plan_within(sc, s, c, room, plan); may_grow = false) {
        uint64_t weights = tsr_type_plan_bytes(sc, &c->types, plan->outline);
        if (plan->bytes > c->most_bytes)
            room = weights - tsr_min(weights, plan->bytes - c->most_bytes);
        else if (may_grow && weights + (c->most_bytes - plan->bytes) > room + 2 * margin)
            room = weights + (c->most_bytes - plan->bytes) - margin;
        else
            return true;
    }
    return false;
}

/* Those of the uncut model, in the types that come nearest to the size. */
bool tsr_shrink_weigh_files(tsr_scope *sc, tsr_shrinker *s)
{
    enum { ALIGNMENT = 32 }; /* of a GGUF file's tensors */
    tsr_scope *muted = tsr_scope_muted(sc);
    tsr_compress_job trial = s->job;
    tsr_shrink_plan plan = {0};
    trial.result = tsr_json_object(muted);
    uint64_t room = tsr_search_estimate(sc, &s->search, plan.choice, trial.most_bytes).bytes;
    bool ok = plan_within(muted, s, &trial, room, &plan);
    if (ok) {
        uint64_t weights = tsr_type_plan_bytes(muted, &trial.types, plan.outline);
        s->overhead = plan.bytes - tsr_min(plan.bytes, weights) + ALIGNMENT * s->groups.count;
    }
    tsr_scope_free(muted);
    return ok || plan_within(sc, s, &s->job, room, &plan); /* which says why */
}
