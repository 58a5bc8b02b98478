/* The loop of steps, and its checkpoints. */
#include "train/train.h"

#include <math.h>
#include <stdio.h>

#include "base/checked.h"
#include "base/clock.h"
#include "base/context.h"
#include "base/team.h"

enum {
    BATCHES_PER_MICRO_BATCH = 4, /* so that packing and streaming the weights cost little */
    CHECKPOINT_SHARE = 50,       /* of the time, one part in so many goes to checkpoints */
    TASK_BYTES = 64,
};

typedef struct {
    tsr_scope *sc, *step_scope;
    const tsr_training *job;
    tsr_trainer *trainer;
    size_t micro_windows;
    tsr_history *history;

    tsr_step *step;
    uint64_t saved_steps;                 /* as of the last checkpoint */
    double saved_seconds, saving_seconds; /* into the run, then; and that it took */
    const tsr_domain *first_domains;      /* as they were at the start */
    char *task;                           /* [TASK_BYTES], for the progress */
} run;

/* ---- Setting up ----------------------------------------------------------------------------- */

static tsr_trainer *new_trainer(tsr_scope *sc, const tsr_training *job, size_t windows)
{
    tsr_trainer_plan plan = job->trainer;
    plan.windows = windows;
    plan.gate_bytes = job->masks ? job->masks->bytes : 0;
    return tsr_trainer_new(sc, &plan);
}

/* This does not depend on the budget, and so neither do the sums of the gradients. */
static size_t micro_windows(const tsr_scope *sc, const tsr_training *job)
{
    size_t share = tsr_ceil_div(job->batch_windows, tsr_team_size(sc)),
           tokens = BATCHES_PER_MICRO_BATCH * job->resources.backend->batch_rows,
           most = tsr_max(1, tokens / job->trainer.length);
    return tsr_ceil_div(share, tsr_ceil_div(share, most));
}

bool tsr_training_footprint(tsr_scope *sc, const tsr_training *job, tsr_footprint *footprint)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_trainer *trainer = new_trainer(tmp, job, micro_windows(sc, job));
    if (trainer)
        *footprint = tsr_footprint_of(tmp, job->resources, tsr_trainer_allocate, trainer);
    tsr_scope_free(tmp);
    return trainer;
}

static uint64_t master_bytes(tsr_scope *sc, const tsr_training *job)
{
    return tsr_mul(tsr_model_parameters(sc, job->trainer.model), sizeof(float));
}

/* The result, and what is offloaded of the weights, their gradients, both moments and the inputs of
 * the sublayers. */
uint64_t tsr_training_scratch_bytes(tsr_scope *sc, const tsr_training *job, uint64_t spare_bytes)
{
    const tsr_dims *dims = &job->trainer.model->dims;
    uint64_t inputs = (2 * dims->layers + 1) *
                      tsr_matrix_bytes(micro_windows(sc, job) * job->trainer.length, dims->hidden),
             state = 4 * master_bytes(sc, job) + inputs;
    return master_bytes(sc, job) + state - tsr_min(state, spare_bytes);
}

/* Two, each of the weights and both moments. */
uint64_t tsr_training_checkpoint_bytes(tsr_scope *sc, const tsr_training *job)
{
    return master_bytes(sc, job) * 2 * 3;
}

/* ---- Losses --------------------------------------------------------------------------------- */

/* So must its perplexity be. A run that is past that has diverged, and will not come back. */
static bool is_finite_loss(double loss)
{
    return isfinite(loss) && isfinite(exp(loss));
}

static double predictions_in(const run *r, size_t windows)
{
    return (double)(windows * (r->job->trainer.length - 1));
}

/* Between the micro-batches of a step, by this rank's share of it. */
static bool advance(const run *r, size_t own, size_t all)
{
    return tsr_progress_advance(r->sc, r->micro_windows * r->job->trainer.length * all / own);
}

/* A weight of 0 asks for no gradients. `place` is that of the first window in the whole batch. */
static bool run_micro_batch(const run *r, tsr_sequences windows, size_t place, float weight,
                            tsr_losses *sums)
{
    tsr_l0 *masks = r->job->masks;
    if (masks && weight == 0)
        tsr_l0_settle(r->sc, masks, false);
    else if (masks)
        tsr_l0_sample(masks, r->history->steps * r->job->batch_windows + place);
    if (!tsr_trainer_forward(r->trainer, windows, masks ? masks->gates : NULL, sums) ||
        (weight != 0 && !tsr_trainer_backward(r->trainer, weight)))
        return false;
    if (masks && weight != 0)
        tsr_l0_backward(masks);
    return true;
}

/* The means over all ranks' windows, of which this one has `own`. */
static bool run_windows(const run *r, tsr_sequences own, size_t all, float weight,
                        tsr_losses *means)
{
    tsr_losses sums = {0};
    bool ok = true;
    for (size_t first = 0; ok && first < own.count; first += r->micro_windows)
        ok = (!first || weight == 0 || advance(r, own.count, all)) &&
             run_micro_batch(r, tsr_sequences_part(own, first, r->micro_windows),
                             tsr_team_share(r->sc, all).first + first, weight, &sums);
    double values[] = {sums.loss, sums.teacher_loss, sums.divergence},
           count = predictions_in(r, all);
    ok = ok && tsr_team_sum(r->sc, values, TSR_COUNT(values));
    *means = (tsr_losses){values[0] / count, values[1] / count, values[2] / count};
    return ok;
}

static bool measure(const run *r, tsr_sequences windows, tsr_losses *means)
{
    return run_windows(r, tsr_sequences_share(r->sc, windows), windows.count, 0, means);
}

/* Clears *finite if a loss is not. */
static bool measure_domains(const run *r, bool *finite)
{
    TSR_EACH(tsr_domain, domain, &r->job->domains) {
        tsr_losses losses;
        if (!domain->validation.count)
            continue;
        if (!measure(r, domain->validation, &losses))
            return false;
        domain->state.loss = losses.loss;
        if (r->job->trainer.teacher && isnan(domain->state.reference_loss))
            domain->state.reference_loss = losses.teacher_loss;
        *finite &= is_finite_loss(losses.loss);
    }
    return true;
}

static void add_to_curve(tsr_history *h, double loss)
{
    if (h->steps == h->curve_steps * TSR_CURVE_POINTS) {
        for (size_t i = 0; i < TSR_CURVE_POINTS / 2; i++)
            h->curve[i] = (h->curve[2 * i] + h->curve[2 * i + 1]) / 2;
        h->curve_steps *= 2;
    }
    double *mean = &h->curve[h->steps / h->curve_steps];
    uint64_t earlier = h->steps % h->curve_steps;
    *mean = earlier ? *mean + (loss - *mean) / (double)(earlier + 1) : loss;
}

/* ---- One step ------------------------------------------------------------------------------- */

/* For a run that is set by time, as many as there is time for at the pace so far. */
static uint64_t planned_steps(const run *r)
{
    const tsr_history *h = r->history;
    if (r->job->steps)
        return r->job->steps;
    return h->steps ? (uint64_t)((double)h->steps * fmax(1, r->job->seconds / h->seconds))
                    : r->job->optimizer.warmup_steps + 1;
}

/* Clears *finite, and changes no weight, if the loss or the gradients are not. */
static bool take_step(const run *r, bool *finite)
{
    const tsr_training *job = r->job;
    tsr_history *h = r->history;
    tsr_masters *masters = tsr_trainer_masters(r->trainer);
    tsr_share share = tsr_team_share(r->sc, job->batch_windows);
    tsr_sequences own;
    tsr_losses losses;
    double squares;
    tsr_scope_free(r->step_scope);
    if (!tsr_domains_draw(r->step_scope, &job->domains, job->batch_windows, share.first, share.end,
                          &own) ||
        !run_windows(r, own, job->batch_windows, (float)(1 / predictions_in(r, job->batch_windows)),
                     &losses) ||
        !tsr_optimizer_gather(r->sc, masters, &squares))
        return false;
    if (job->masks && !tsr_l0_gather(r->sc, job->masks, h->steps, planned_steps(r), &squares))
        return false;
    double loss = job->trainer.teacher ? losses.divergence : losses.loss;
    *finite = is_finite_loss(loss) && isfinite(squares);
    if (!*finite)
        return true;

    tsr_adamw_step step = tsr_optimizer_step(&job->optimizer, h->steps, planned_steps(r), squares);
    if (job->masks)
        tsr_l0_update(job->masks, step,
                      tsr_optimizer_schedule(&job->optimizer, h->steps, planned_steps(r)));
    add_to_curve(h, loss);
    h->steps++;
    h->tokens += job->batch_windows * job->trainer.length;
    return tsr_optimizer_update(&job->optimizer, masters, step);
}

static bool is_due(const run *r, uint64_t interval)
{
    return interval && r->history->steps % interval == 0;
}

static bool evaluate_if_due(const run *r, bool *finite)
{
    if (!is_due(r, r->job->domains.interval))
        return true;
    if (!measure_domains(r, finite))
        return false;
    if (*finite)
        tsr_domains_update(&r->job->domains, r->history->steps);
    return true;
}

/* ---- Checkpoints ---------------------------------------------------------------------------- */

/* The leader's clock counts, so that all ranks decide alike. */
static bool seconds_since(const run *r, double start, double *seconds)
{
    *seconds = tsr_team_leads(r->sc) ? tsr_seconds() - start : 0;
    return tsr_team_sum(r->sc, seconds, 1);
}

/* The work counts steps or seconds, and one more for writing the result. */
static uint64_t units_of(const tsr_training *job, uint64_t steps, double seconds)
{
    return job->steps ? steps : (uint64_t)ceil(fmin(seconds, job->seconds));
}

static bool save_if_due(run *r)
{
    const tsr_history *h = r->history;
    uint64_t done = units_of(r->job, h->steps, h->seconds);
    bool is_time = r->job->checkpoint_steps
                       ? h->steps - r->saved_steps >= r->job->checkpoint_steps
                       : h->seconds - r->saved_seconds >= CHECKPOINT_SHARE * r->saving_seconds;
    if (!is_time || done <= r->step->done)
        return true;
    double start = tsr_seconds();
    r->saved_steps = h->steps;
    r->saved_seconds = h->seconds;
    return tsr_step_save(r->step, done) && seconds_since(r, start, &r->saving_seconds);
}

static bool go_back_to_start(const run *r)
{
    *r->history = (tsr_history){.curve_steps = 1};
    for (size_t i = 0; i < r->job->domains.count; i++)
        r->job->domains.at[i].state = r->first_domains[i].state;
    return tsr_masters_read(r->sc, tsr_trainer_masters(r->trainer));
}

/* A checkpoint of the present weights is as bad as they are. */
static bool go_back(const run *r)
{
    tsr_history *h = r->history;
    uint64_t failed_step = h->steps + 1;
    if (!tsr_step_revert(r->step, r->step->done + (r->saved_steps < h->steps)) ||
        (!r->step->done && !go_back_to_start(r)))
        return false;
    h->failed_step = failed_step;
    bool finite = true;
    return measure_domains(r, &finite);
}

/* ---- The run -------------------------------------------------------------------------------- */

/* Of the last few points of the curve. */
static double recent_loss(const tsr_history *h)
{
    size_t points = tsr_history_points(h), count = tsr_min(points, 4);
    double sum = 0;
    for (size_t i = points - count; i < points; i++)
        sum += h->curve[i];
    return sum / (double)count;
}

static bool show_progress(const run *r)
{
    const tsr_history *h = r->history;
    if (h->steps)
        snprintf(r->task, TASK_BYTES, TSR_TASK_RUNNING " to train, loss %#.4g", recent_loss(h));
    tsr_progress_set(r->sc, h->steps ? r->task : TSR_TASK_RUNNING " to train", h->tokens,
                     planned_steps(r) * r->job->batch_windows * r->job->trainer.length);
    return tsr_keep_going(r->sc);
}

/* The last update is checked too, on one window if there are none for validation. */
static bool check_result(const run *r, bool *finite)
{
    tsr_losses losses;
    if (!measure(r, tsr_sequences_part(r->job->domains.at->windows, 0, 1), &losses))
        return false;
    *finite = is_finite_loss(losses.loss);
    return is_due(r, r->job->domains.interval) || measure_domains(r, finite);
}

static bool take_steps(run *r)
{
    tsr_history *h = r->history;
    bool finite = true;
    r->saved_steps = h->steps;
    r->saved_seconds = h->seconds;
    while (finite && h->steps < planned_steps(r)) {
        double start = tsr_seconds(), seconds;
        if (!show_progress(r) || !take_step(r, &finite) ||
            (finite && !evaluate_if_due(r, &finite)) || !seconds_since(r, start, &seconds))
            return false;
        h->seconds += seconds;
        if (finite && h->steps < planned_steps(r) && !save_if_due(r))
            return false;
    }
    if (finite && !check_result(r, &finite))
        return false;
    return finite ? show_progress(r) : go_back(r);
}

static bool resume(run *r, tsr_scope *keeper, tsr_work *work, const char *name)
{
    const tsr_training *job = r->job;
    r->step = tsr_step_new(r->sc, work, name, units_of(job, job->steps, job->seconds) + 1,
                           job->steps ? "steps" : "seconds");
    tsr_step_add_result(r->step, r->history, sizeof *r->history);
    tsr_domains_keep(&job->domains, r->step);
    if (job->masks)
        tsr_l0_keep(job->masks, r->step);
    tsr_masters_keep(tsr_trainer_masters(r->trainer), r->step);
    return tsr_step_add_log(r->step, keeper) && tsr_step_resume(r->step);
}

static bool train(run *r, tsr_scope *keeper, tsr_work *work, const char *name, tsr_trained *trained)
{
    if (!tsr_allocate_all(r->sc, r->job->resources, tsr_trainer_allocate, r->trainer) ||
        !tsr_trainer_start(r->trainer) || !resume(r, keeper, work, name))
        return false;
    const tsr_masters *masters = tsr_trainer_masters(r->trainer);
    tsr_step *step = r->step;
    if (step->done < step->total &&
        !(take_steps(r) && tsr_masters_write(r->sc, masters, step->log, false) &&
          tsr_step_save(step, step->total)))
        return false;
    trained->tensors = tsr_masters_view(keeper, masters, step->log);
    trained->model = tsr_masters_model(keeper, masters, &trained->tensors);
    return true;
}

bool tsr_train_as_step(tsr_scope *sc, const tsr_training *job, tsr_work *work, const char *name,
                       tsr_trained *trained)
{
    *trained = (tsr_trained){.history.curve_steps = 1};
    tsr_scope *tmp = tsr_scope_child(sc);
    run r = {tmp,
             tsr_scope_child(tmp),
             job,
             .micro_windows = micro_windows(sc, job),
             .history = &trained->history,
             .task = tsr_alloc(sc, TASK_BYTES, 1)};
    r.first_domains = tsr_clone(tmp, job->domains.at, job->domains.count, sizeof *job->domains.at);
    r.trainer = new_trainer(tmp, job, r.micro_windows);
    bool ok = r.trainer && train(&r, sc, work, name, trained);
    tsr_scope_free(tmp);
    return ok;
}
