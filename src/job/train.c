/* train: continued pre-training, or distillation from a teacher. */
#include <math.h>

#include "base/clock.h"
#include "base/context.h"
#include "eval/vocabularies.h"
#include "job/job.h"
#include "job/outcome.h"
#include "job/train_settings.h"
#include "layout/locate.h"
#include "layout/open.h"
#include "quant/retype.h"

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_train_options *options;
} arguments;

/* ---- The models ----------------------------------------------------------------------------- */

static bool check_headers(tsr_scope *sc, const tsr_compress_job *c, tsr_model *model,
                          const void *options)
{
    (void)c, (void)options;
    return tsr_model_is_runnable(sc, model);
}

/* --from and --set are about the model, not its teacher. */
static bool open_teacher(tsr_scope *sc, tsr_compress_job *c, const char *source)
{
    if (!source)
        return true;
    const tsr_model *teacher =
        tsr_model_open(sc, source, &(tsr_read_options){.like = c->read.like});
    if (!teacher || !tsr_model_is_runnable(sc, teacher) ||
        !tsr_vocabularies_match(sc, c->model, teacher,
                                "take a teacher that has this model's tokenizer"))
        return false;
    tsr_model_add_inputs(sc, c->model, teacher);
    c->setup.teacher = teacher;
    return true;
}

/* With a --dtype it starts from the source's own values, and only saving rounds them. */
static const tsr_model *student_of(tsr_scope *sc, const tsr_compress_job *c)
{
    if (!c->write.dtype)
        return c->model;
    tsr_model *student = tsr_model_copy(sc, c->setup.source);
    tsr_model_add_inputs(sc, student, c->model);
    return tsr_model_cast(sc, student, TSR_F32) ? student : NULL;
}

/* ---- The text ------------------------------------------------------------------------------- */

/* What a cut reports as its `calibration`, less the windows for that. */
static void describe_data(tsr_scope *sc, const tsr_compress_job *c, tsr_json *report)
{
    tsr_json *data = tsr_json_get(report, "calibration"), *sources = tsr_json_get(data, "sources");
    tsr_json_set(sc, report, "text", tsr_json_set(sc, c->result, "text", data));
    tsr_json_remove(report, "calibration");
    tsr_json_remove(c->result, "calibration");
    tsr_json_remove(data, "windows");
    tsr_json_remove(data, "validation_windows");
    tsr_json_remove(data, "tokens_hash");
    tsr_json_remove(data, "shuffled");
    tsr_json_remove(tsr_json_get(data, "repeats"), "calibration");
    for (size_t i = 0; i < tsr_json_count(sources); i++) {
        tsr_json_remove(tsr_json_at(sources, i), "windows");
        tsr_json_remove(tsr_json_at(sources, i), "documents");
        tsr_json_remove(tsr_json_at(sources, i), "validation_windows");
    }
}

static bool take_domains(tsr_scope *sc, const tsr_compress_job *c, tsr_train_settings *s)
{
    tsr_domains *domains = &s->run.domains, planned = *domains;
    *domains = c->setup.splits.domains;
    domains->interval = planned.interval;
    domains->is_fixed = planned.is_fixed;
    return !domains->interval || tsr_domains_set_references(sc, domains, s->references);
}

/* ---- Judging -------------------------------------------------------------------------------- */

static bool evaluate(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model,
                     tsr_eval_result *result)
{
    tsr_evaluation job = {model, c->setup.teacher, NULL, c->setup.splits.held_out,
                          c->setup.calibration.resources};
    job.resources.precision = TSR_PRECISION_F32;
    double start = tsr_seconds();
    bool ok = (job.base ? tsr_evaluate_in_full : tsr_evaluate)(sc, &job, result);
    c->judging_seconds += tsr_seconds() - start;
    return ok;
}

static bool judge_source(tsr_scope *sc, tsr_compress_job *c, tsr_eval_result *before)
{
    if (!evaluate(sc, c, c->setup.source, before))
        return false;
    const tsr_model *broken = !isfinite(before->loss)        ? c->setup.source
                              : !isfinite(before->base_loss) ? c->setup.teacher
                                                             : NULL;
    return !broken || tsr_fail(sc, "not-finite", broken->path,
                               "the model's loss is NaN or infinite before any training" TSR_FIX
                               "look for the cause with `tonsor doctor --deep`");
}

/* As it will be written. */
static bool judge_result(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model,
                         const tsr_eval_result *before, tsr_eval_result *after)
{
    tsr_saved saved;
    if (!tsr_save_foresee(sc, &c->output, model, &saved) || !evaluate(sc, c, saved.model, after))
        return false;
    tsr_figure_set(sc, c->result, "perplexity_before", exp(before->loss));
    tsr_figure_set(sc, c->result, "perplexity_after", exp(after->loss));
    if (!c->setup.teacher)
        return true;
    tsr_figure_set(sc, c->result, "perplexity_teacher", exp(after->base_loss));
    tsr_figure_set(sc, c->result, "kl_divergence_before", before->divergence);
    tsr_figure_set(sc, c->result, "kl_divergence", after->divergence);
    tsr_figure_set(sc, c->result, "top1_agreement", after->agreement);
    return true;
}

static bool check_gain(tsr_scope *sc, const tsr_compress_job *c, const tsr_training *run,
                       const tsr_eval_result *before, const tsr_eval_result *after)
{
    if (!isfinite(exp(after->loss)))
        return tsr_fail(sc, "not-finite", NULL,
                        "training has diverged: the loss on held-out text is %g, too large for a "
                        "perplexity" TSR_FIX "pass a lower --lr than %g",
                        after->loss, run->optimizer.rate);
    double from = c->setup.teacher ? before->divergence : exp(before->loss),
           to = c->setup.teacher ? after->divergence : exp(after->loss);
    if (to > from)
        tsr_warn(sc, "no-gain", NULL,
                 "training has raised the %s on held-out text from %.5g to %.5g" TSR_FIX
                 "pass a lower --lr than %g, or give text that the model has more to learn from",
                 c->setup.teacher ? "KL divergence" : "perplexity", from, to, run->optimizer.rate);
    return true;
}

/* Only a run that is set by time can end too soon for its settings. */
static void warn_of_unreached(tsr_scope *sc, const tsr_train_options *given,
                              const tsr_training *run, uint64_t steps)
{
    const char *option =
        given->warmup && run->optimizer.warmup_share == 0 && run->optimizer.warmup_steps > steps
            ? "--warmup"
        : (uint64_t)given->eval_interval > steps ? "--eval-interval"
                                                 : NULL;
    if (option)
        tsr_warn(sc, "no-change", NULL,
                 "the time ran out after %" PRIu64 " steps, which is fewer than %s" TSR_FIX
                 "give more --time, or a smaller %s",
                 steps, option, option);
}

/* ---- The job -------------------------------------------------------------------------------- */

static bool run_and_save(tsr_scope *sc, tsr_compress_job *c, tsr_train_settings *s,
                         tsr_json *report)
{
    tsr_training *run = &s->run;
    tsr_eval_result before, after;
    tsr_trained trained;
    run->resources = c->setup.calibration.resources;
    if (!tsr_compress_job_find_zeros(sc, c))
        return false;
    run->trainer.tunings = tsr_tunings_keeping_zeros(sc, run->trainer.model, &c->sparse);
    tsr_json_set_count(sc, c->result, "sparse_matrices", c->sparse.count);
    if (!judge_source(sc, c, &before) ||
        !tsr_train_as_step(sc, run, c->setup.calibration.work, "training", &trained))
        return false;
    tsr_history_describe(sc, &trained.history, c->result);
    tsr_json_set(sc, c->result, "domains", tsr_domains_describe(sc, &run->domains));
    if (trained.history.failed_step)
        return tsr_compress_job_keep_last_good(sc, c, trained.model, &trained.history,
                                               run->optimizer.rate, report);

    if (c->training.is_bound || c->training.is_dynamic || !tsr_has_data(&c->setup.engine))
        tsr_domains_note_repeats(sc, &run->domains, 0);
    warn_of_unreached(sc, &s->options, run, trained.history.steps);
    tsr_history_describe_speed(sc, &trained.history, report);
    return judge_result(sc, c, trained.model, &before, &after) &&
           check_gain(sc, c, run, &before, &after) &&
           tsr_compress_job_save(sc, c, trained.model, NULL, report);
}

static bool train_model(tsr_scope *sc, tsr_compress_job *c, tsr_train_settings *s, tsr_json *report)
{
    tsr_trainer_plan *trainer = &s->run.trainer;
    if (!tsr_compress_job_open(sc, c, true) || !open_teacher(sc, c, s->options.teacher) ||
        !tsr_train_settings_plan(sc, c, s))
        return false;
    trainer->teacher = c->setup.teacher;
    trainer->model = student_of(sc, c);
    if (!trainer->model ||
        !tsr_compress_job_preflight(sc, c, tsr_model_copy(sc, c->model), report) ||
        !tsr_compress_job_begin(sc, c, (tsr_workload){.trainings[TSR_OF_WEIGHTS] = &s->run},
                                report))
        return false;
    describe_data(sc, c, report);
    return take_domains(sc, c, s) && (c->write.dry_run || run_and_save(sc, c, s, report));
}

static tsr_status train(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_train_settings s = {0};
    tsr_compress_job c = {
        .name = "train", .only_trains = true, .source = a->source, .destination = a->destination};
    if (!TSR_TAKE(sc, &s.options, a->options))
        return TSR_FAILED;
    tsr_calibration_options options = {sizeof options, .engine = s.options.engine};

    /* A mistyped teacher should not wait for the model's download. */
    if (!tsr_compress_job_take(sc, &c, a->read, a->write, &options) ||
        !tsr_train_settings_check(sc, &c, &s) ||
        (s.options.teacher && !tsr_source_locate(sc, s.options.teacher, NULL, false)) ||
        !tsr_compress_job_fetch(sc, &c, check_headers, NULL))
        return TSR_FAILED;
    return tsr_compress_job_end(sc, &c, train_model(sc, &c, &s, report));
}

tsr_status tsr_train(tsr_context *context, const char *source, const char *destination,
                     const tsr_read_options *read, const tsr_write_options *write,
                     const tsr_train_options *options)
{
    return tsr_job_run(context, train, &(arguments){source, destination, read, write, options});
}
