/* Layer-major evaluation: a group of sequences goes through one block, then the next, so each block
 * is loaded once for the whole group. A group is large enough that loading costs next to nothing,
 * and no larger, so that memory does not grow with the text either. */
#include "eval/evaluate.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/team.h"
#include "eval/evaluator.h"

enum { GROUP_BATCHES = 32 };

static tsr_runner runner_of(const tsr_evaluator *ev, const tsr_eval_side *s)
{
    return (tsr_runner){s->engine, &s->hidden, ev->batches};
}

/* Progress counts whole tokens' worth of work. */
static bool count_pass(tsr_evaluator *ev)
{
    ev->passes += tsr_sequences_tokens(ev->group);
    uint64_t whole = ev->passes / (ev->layers + 1);
    ev->passes %= ev->layers + 1;
    return !whole || tsr_progress_advance(ev->sc, whole);
}

/* ---- Blocks --------------------------------------------------------------------------------- */

static bool measure_hidden_error(const tsr_evaluator *ev, float *worst)
{
    size_t hidden = ev->sides[0].net->arch->hidden;
    TSR_EACH(const tsr_batch, batch, &ev->batches) {
        tsr_matrix x = tsr_hidden_states_get(&ev->sides[0].hidden, batch),
                   base = tsr_hidden_states_get(&ev->sides[1].hidden, batch);
        if (!tsr_row_errors(ev->backend, ev->errors, tsr_matrix_columns(x, 0, hidden),
                            tsr_matrix_columns(base, 0, hidden)))
            return false;
        for (const tsr_error *e = ev->errors; e < ev->errors + batch->rows; e++)
            if (e->max_abs_diff > 0)
                *worst = fmaxf(*worst,
                               isfinite(e->max_abs_diff) ? e->max_abs_diff / e->max_abs : INFINITY);
    }
    return true;
}

static void apply_final_norm(const tsr_evaluator *ev, const tsr_eval_side *s)
{
    TSR_EACH(const tsr_batch, batch, &ev->batches) {
        tsr_engine_final_norm(s->engine, tsr_hidden_states_get(&s->hidden, batch));
        tsr_hidden_states_put(&s->hidden, batch);
    }
}

/* To where `depth` blocks have been passed: through the embedding for 0, and else one block. */
static bool run_to_depth(const tsr_evaluator *ev, size_t depth)
{
    const tsr_eval_side *end = ev->sides + ev->side_count;
    for (const tsr_eval_side *s = ev->sides; s < end; s++) {
        bool ok = true;
        if (depth == 0)
            ok = tsr_run_embedding(runner_of(ev, s), ev->group.tokens);
        else if (depth <= s->net->arch->layer_count)
            ok = tsr_run_sublayers(runner_of(ev, s), s->net->block_starts[depth - 1],
                                   s->net->block_starts[depth]);
        if (!ok)
            return false;
    }
    tsr_eval_result *result = ev->result;
    if (depth < result->hidden_error_count &&
        !measure_hidden_error(ev, &result->hidden_errors[depth]))
        return false;
    for (const tsr_eval_side *s = ev->sides; s < end; s++)
        if (depth == s->net->arch->layer_count)
            apply_final_norm(ev, s);
    return tsr_backend_ok(ev->backend);
}

/* ---- Groups --------------------------------------------------------------------------------- */

static size_t group_size(const tsr_evaluator *ev)
{
    return tsr_ceil_div(GROUP_BATCHES * ev->backend->batch_rows, ev->own.length);
}

static size_t units_of_group(const tsr_evaluator *ev)
{
    return 1 + ev->layers + tsr_evaluator_head_parts(ev);
}

static bool run_unit(const tsr_evaluator *ev, size_t unit)
{
    if (unit <= ev->layers)
        return run_to_depth(ev, unit);
    if (!tsr_evaluator_run_head_part(ev, unit - ev->layers - 1))
        return false;
    return unit + 1 < units_of_group(ev) || tsr_evaluator_add_group(ev);
}

static bool run_group(tsr_evaluator *ev)
{
    size_t tokens = tsr_sequences_tokens(ev->group);
    for (size_t i = 0; i + 1 < tokens; i++) /* a sequence's last has one that is not counted */
        ev->targets[i] = ev->group.tokens[i + 1];
    for (size_t unit = 0; unit < units_of_group(ev); unit++, ev->unit++) {
        bool is_due = ev->unit >= ev->step->done;
        if (is_due && !run_unit(ev, unit))
            return false;
        /* The embedding is not worth saving. */
        if (is_due && unit > 0 && !tsr_step_save(ev->step, ev->unit + 1))
            return false;
        if (unit > 0 && unit <= ev->layers && !count_pass(ev))
            return false;
    }
    return count_pass(ev);
}

/* Ranks meet after each group, so that none works on for long after another has failed. */
static bool run_groups(tsr_evaluator *ev)
{
    size_t longest_share = tsr_ceil_div(ev->job->sequences.count, tsr_team_size(ev->sc));
    tsr_scope *tmp = tsr_scope_child(ev->sc);
    for (size_t first = 0; first < longest_share; first += group_size(ev)) {
        ev->group = tsr_sequences_part(ev->own, tsr_min(first, ev->own.count), group_size(ev));
        ev->batches = tsr_batches_of(tmp, ev->backend, ev->group);
        bool ok = !ev->group.count || (tsr_sequences_load(tmp, &ev->group) && run_group(ev));
        if (!tsr_team_agree(ev->sc, ok))
            return false;
        tsr_scope_free(tmp);
    }
    return true;
}

static bool take_means(tsr_scope *sc, tsr_sequences all, tsr_eval_result *result)
{
    double sums[] = {result->loss, result->base_loss, result->divergence, result->agreement,
                     result->acceptance},
           predictions = (double)(tsr_sequences_tokens(all) - all.count);
    if (!tsr_team_sum(sc, sums, TSR_COUNT(sums)))
        return false;
    result->loss = sums[0] / predictions;
    result->base_loss = sums[1] / predictions;
    result->divergence = sums[2] / predictions;
    result->agreement = sums[3] / predictions;
    result->acceptance = sums[4] / predictions;
    return true;
}

/* ---- Setting up ----------------------------------------------------------------------------- */

static bool describe(tsr_scope *sc, const tsr_evaluation *job, bool is_full, tsr_evaluator *ev)
{
    const tsr_model *model = job->model, *base = job->base ? job->base : model;
    *ev = (tsr_evaluator){.sc = sc,
                          .job = job,
                          .is_full = is_full,
                          .backend = job->resources.backend,
                          .own = tsr_sequences_share(sc, job->sequences),
                          .side_count = job->base ? 2 : 1,
                          .layers = tsr_max(model->dims.layers, base->dims.layers),
                          .vocab = tsr_min(model->dims.vocab, base->dims.vocab)};
    for (size_t i = 0; i < ev->side_count; i++) {
        ev->sides[i].net =
            tsr_network_new(sc, i ? base : model, ev->own.length, i ? NULL : job->skipped);
        if (!ev->sides[i].net)
            return false;
    }
    if (model->dims.vocab != base->dims.vocab && !is_full)
        return tsr_fail(sc, "config-mismatch", base->path,
                        "this model has %" PRIu64 " tokens and the other %" PRIu64
                        ", so their logits cannot be compared",
                        base->dims.vocab, model->dims.vocab);
    return true;
}

static tsr_engine_plan plan_for(tsr_scope *sc, const tsr_evaluator *ev, const tsr_network *net)
{
    /* The host's memory is not spent to save a reading of the weights, but a device's is. */
    bool keeps = ev->backend->memory_bytes && ev->own.count > group_size(ev);
    tsr_engine_plan plan = {.residency = keeps ? TSR_KEEP_WHAT_FITS : TSR_KEEP_NONE,
                            .has_head = true};
    tsr_scope *tmp = tsr_scope_child(sc);
    for (size_t first = 0; first < ev->own.count; first += group_size(ev)) {
        tsr_sequences group = tsr_sequences_part(ev->own, first, group_size(ev));
        tsr_engine_plan_for(&plan, net, ev->backend, tsr_batches_of(tmp, ev->backend, group));
        tsr_scope_free(tmp);
    }
    return plan;
}

static void allocate(tsr_allocator *a, void *arg)
{
    tsr_evaluator *ev = arg;
    size_t rows = 0;
    for (tsr_eval_side *s = ev->sides; s < ev->sides + ev->side_count; s++) {
        tsr_engine_plan plan = plan_for(a->sc, ev, s->net);
        ev->most_tokens = plan.tokens;
        rows = tsr_min(plan.tokens, ev->backend->batch_rows);
        tsr_hidden_states_allocate(a, &s->hidden, plan.tokens, s->net->width);
        s->logits =
            tsr_allocate_matrix(a, rows, tsr_min(ev->backend->head_rows, s->net->arch->vocab));
        s->engine = tsr_engine_allocate(a, s->net, plan);
        if (s->net->arch->vocab > ev->vocab)
            s->padding = tsr_allocate_host(a, plan.tokens, sizeof *s->padding);
    }
    ev->stats = tsr_allocate_host(a, ev->most_tokens, sizeof *ev->stats);
    ev->targets = tsr_allocate_host(a, ev->most_tokens, sizeof *ev->targets);
    ev->errors = tsr_allocate_host(a, rows, sizeof *ev->errors);
    ev->overlaps = tsr_allocate_host(a, rows, sizeof *ev->overlaps);
    size_t held = ev->own.file ? ev->most_tokens : tsr_sequences_tokens(ev->job->sequences);
    tsr_allocator_count_host(a, held * sizeof(uint32_t));
}

bool tsr_evaluation_footprint(tsr_scope *sc, const tsr_evaluation *job, tsr_footprint *footprint)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_evaluator ev;
    bool ok = describe(tmp, job, false, &ev);
    if (ok)
        *footprint = tsr_footprint_of(tmp, job->resources, allocate, &ev);
    tsr_scope_free(tmp);
    return ok;
}

static bool resume(tsr_evaluator *ev, tsr_work *work, const char *name)
{
    size_t groups = tsr_ceil_div(ev->own.count, group_size(ev));
    tsr_step *step = tsr_step_new(ev->sc, work, name, groups * units_of_group(ev), "stages");
    ev->step = step;
    step->is_own = true;
    tsr_eval_result *result = ev->result;
    double *sums[] = {&result->loss, &result->base_loss, &result->divergence, &result->agreement};
    for (size_t i = 0; i < TSR_COUNT(sums); i++)
        tsr_step_add_result(step, sums[i], sizeof *sums[i]);
    tsr_step_add_state(step,
                       (tsr_region){.at = ev->stats, .bytes = ev->most_tokens * sizeof *ev->stats});
    for (size_t i = 0; i < ev->side_count; i++)
        tsr_hidden_states_keep(&ev->sides[i].hidden, step);
    return tsr_step_resume(step);
}

static bool evaluate(tsr_evaluator *ev, tsr_work *work, const char *name)
{
    if (!tsr_allocate_all(ev->sc, ev->job->resources, allocate, ev))
        return false;
    for (size_t i = 0; i < ev->side_count; i++)
        if (!tsr_engine_start(ev->sides[i].engine, ev->own.length))
            return false;
    if (!resume(ev, work, name))
        return false;
    tsr_progress_start(ev->sc, TSR_TASK_RUNNING, tsr_sequences_tokens(ev->own));
    return run_groups(ev) && take_means(ev->sc, ev->job->sequences, ev->result);
}

static bool run(tsr_scope *sc, const tsr_evaluation *job, bool is_full, tsr_work *work,
                const char *name, tsr_eval_result *result)
{
    const tsr_dims *dims = &job->model->dims;
    *result = (tsr_eval_result){.hidden_errors = TSR_ARRAY(sc, float, dims->layers + 1)};
    if (job->base && job->base->dims.hidden == dims->hidden)
        result->hidden_error_count = tsr_min(dims->layers, job->base->dims.layers) + 1;

    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_evaluator ev;
    bool ok = describe(tmp, job, is_full, &ev);
    ev.result = result;
    ok = ok && evaluate(&ev, work, name);
    tsr_scope_free(tmp);
    return ok;
}

bool tsr_evaluate(tsr_scope *sc, const tsr_evaluation *job, tsr_eval_result *result)
{
    return run(sc, job, false, NULL, NULL, result);
}

bool tsr_evaluate_in_full(tsr_scope *sc, const tsr_evaluation *job, tsr_eval_result *result)
{
    return run(sc, job, true, NULL, NULL, result);
}

bool tsr_evaluate_as_step(tsr_scope *sc, const tsr_evaluation *job, tsr_work *work,
                          const char *name, tsr_eval_result *result)
{
    return run(sc, job, false, work, name, result);
}
