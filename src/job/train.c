/* train: continued pre-training, or distillation from a teacher. */
#include <math.h>

#include "base/clock.h"
#include "base/context.h"
#include "base/path.h"
#include "base/team.h"
#include "edit/sparsity.h"
#include "eval/vocabularies.h"
#include "job/job.h"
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

/* A matrix of nothing but zeros is one that has yet to be trained. */
static const tsr_tuning *keep_zeros(tsr_scope *sc, const tsr_compress_job *c,
                                    const tsr_model *student)
{
    const tsr_zeros *counts = tsr_zeros_count(sc, student, false);
    if (!counts)
        return NULL;
    tsr_tuning *tunings = TSR_ARRAY(sc, tsr_tuning, student->tensors.count);
    size_t sparse = 0;
    for (size_t i = 0; i < student->tensors.count; i++) {
        const tsr_entry *entry = &student->tensors.at[i];
        tsr_tensor_id id = tsr_model_identify(student, entry->name);
        tunings[i].rate = 1;
        tunings[i].keeps_zeros =
            tsr_is_block_matrix(id) && counts[i].zeros < counts[i].elements &&
            tsr_was_pruned(id, entry->tensor, counts[i].zeros, counts[i].elements);
        sparse += tunings[i].keeps_zeros;
    }
    tsr_json_set_count(sc, c->result, "sparse_matrices", sparse);
    return tunings;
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

static void set_figure(tsr_scope *sc, const tsr_compress_job *c, const char *key, double value)
{
    tsr_json_set(sc, c->result, key, tsr_json_finite(sc, value < 0 ? 0 : value));
}

/* As it will be written. */
static bool judge_result(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model,
                         const tsr_eval_result *before, tsr_eval_result *after)
{
    tsr_saved saved;
    if (!tsr_save_foresee(sc, &c->output, model, &saved) || !evaluate(sc, c, saved.model, after))
        return false;
    set_figure(sc, c, "perplexity_before", exp(before->loss));
    set_figure(sc, c, "perplexity_after", exp(after->loss));
    if (!c->setup.teacher)
        return true;
    set_figure(sc, c, "perplexity_teacher", exp(after->base_loss));
    set_figure(sc, c, "kl_divergence_before", before->divergence);
    set_figure(sc, c, "kl_divergence", after->divergence);
    set_figure(sc, c, "top1_agreement", after->agreement);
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

/* ---- A run that failed ---------------------------------------------------------------------- */

/* A free name beside the destination: "out.step-120", or "out.step-120.gguf" for a file. */
static const char *path_for_step(tsr_scope *sc, const tsr_compress_job *c, uint64_t step)
{
    const char *path = tsr_path_trim(sc, c->destination), *dot = strrchr(tsr_path_name(path), '.'),
               *ending = dot && !c->layout->is_folder ? dot : "",
               *stem = tsr_format(sc, "%.*s.step-%" PRIu64, (int)(strlen(path) - strlen(ending)),
                                  path, step);
    path = tsr_format(sc, "%s%s", stem, ending);
    for (unsigned copy = 2; tsr_path_exists(path); copy++)
        path = tsr_format(sc, "%s-%u%s", stem, copy, ending);
    return tsr_team_broadcast(sc, path);
}

/* The destination is left as it was, so that nothing takes these weights for the whole run's. */
static bool keep_last_good(tsr_scope *sc, tsr_compress_job *c, const tsr_training *run,
                           const tsr_trained *trained, tsr_json *report)
{
    const tsr_history *h = &trained->history;
    const char *path = h->steps ? path_for_step(sc, c, h->steps) : NULL;
    c->output = (tsr_saving){path, c->write, .stage = NULL};
    c->output.options.layout = c->layout->name;
    bool is_kept = path && tsr_compress_job_save(sc, c, trained->model, NULL, report) &&
                   tsr_team_agree(sc, true);
    return tsr_fail(
        sc, "not-finite", NULL,
        "the loss or its gradients stopped being finite at step %" PRIu64 "; %s" TSR_FIX
        "train again with a lower --lr than %g",
        h->failed_step,
        is_kept    ? tsr_format(sc, "the last good weights, after step %" PRIu64 ", are in %s",
                                h->steps, path)
        : h->steps ? "the last good weights could not be written"
                   : "no checkpoint came before that, so the last good weights are the source's",
        run->optimizer.rate);
}

/* ---- The job -------------------------------------------------------------------------------- */

static bool run_and_save(tsr_scope *sc, tsr_compress_job *c, tsr_training *run, tsr_json *report)
{
    tsr_eval_result before, after;
    tsr_trained trained;
    run->resources = c->setup.calibration.resources;
    run->trainer.tunings = keep_zeros(sc, c, run->trainer.model);
    if (!run->trainer.tunings || !judge_source(sc, c, &before) ||
        !tsr_train_as_step(sc, run, c->setup.calibration.work, "training", &trained))
        return false;
    tsr_history_describe(sc, &trained.history, c->result);
    tsr_json_set(sc, c->result, "domains", tsr_domains_describe(sc, &run->domains));
    if (trained.history.failed_step)
        return keep_last_good(sc, c, run, &trained, report);

    if (c->training.is_bound || c->training.is_dynamic || !tsr_has_data(&c->setup.engine))
        tsr_domains_note_repeats(sc, &run->domains, 0);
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
        !tsr_compress_job_begin(sc, c, (tsr_workload){.trainings = {&s->run}}, report))
        return false;
    describe_data(sc, c, report);
    return take_domains(sc, c, s) && (c->write.dry_run || run_and_save(sc, c, &s->run, report));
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
