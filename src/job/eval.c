/* eval: perplexity, accuracy on tasks, and how far a model is from its base. */
#include <math.h>

#include "base/clock.h"
#include "base/context.h"
#include "data/sources.h"
#include "engine/engine.h"
#include "eval/vocabularies.h"
#include "eval/windows.h"
#include "job/engine_options.h"
#include "job/eval_tasks.h"
#include "job/job.h"
#include "layout/locate.h"
#include "layout/open.h"
#include "model/unchanged.h"

typedef struct {
    const char *source;
    const tsr_read_options *read;
    const tsr_engine_options *engine;
    const tsr_eval_options *options;
} arguments;

static bool take_options(tsr_scope *sc, const arguments *a, tsr_read_options *read,
                         tsr_engine_options *engine, tsr_eval_options *options)
{
    if (!TSR_TAKE(sc, read, a->read) || !TSR_TAKE(sc, options, a->options) ||
        !tsr_engine_options_take(sc, engine, a->engine))
        return false;
    if (!tsr_has_data(engine) && !(options->tasks && options->tasks[0]))
        return tsr_fail(sc, "usage", NULL,
                        "eval needs text or a task to run on" TSR_FIX
                        "pass --data FILE, or --task NAME=FILE");
    if (!tsr_has_data(engine) && engine->samples)
        return tsr_fail(sc, "usage", NULL,
                        "--samples counts the windows of --data" TSR_FIX
                        "for the first items of a task, pass --limit");

    /* A mistyped base should not wait for the model's download. */
    return !options->against || tsr_source_locate(sc, options->against, NULL, false);
}

static bool open_models(tsr_scope *sc, const char *source, const char *base,
                        const tsr_read_options *read, tsr_evaluation *job)
{
    job->model = tsr_model_open(sc, source, read);
    if (!job->model || !tsr_model_is_runnable(sc, job->model))
        return false;
    if (!base)
        return true;
    /* --from and --set are about the model, not its base. */
    job->base = tsr_model_open(sc, base, &(tsr_read_options){.like = read->like});
    return job->base && tsr_model_is_runnable(sc, job->base);
}

static bool ranks_agree(tsr_scope *sc, const tsr_evaluation *job, const char *data)
{
    return tsr_ranks_agree_on_model(sc, job->model) &&
           (!job->base || tsr_ranks_agree_on_model(sc, job->base)) &&
           (!job->sequences.count || tsr_ranks_agree_on_tokens(sc, job->sequences, data));
}

static bool choose_text(tsr_scope *sc, const tsr_engine_options *engine, tsr_evaluation *job,
                        tsr_json *report)
{
    static const char fix[] = "compare the two on tasks alone: pass --task, and no --data";
    return (!job->base || tsr_vocabularies_match(sc, job->model, job->base, fix)) &&
           tsr_windows_choose(sc, engine, job, report);
}

static bool are_unchanged(tsr_scope *sc, const tsr_evaluation *job)
{
    return tsr_model_unchanged(sc, job->model) &&
           (!job->base || tsr_model_unchanged(sc, job->base));
}

static bool run_text(tsr_scope *sc, const tsr_evaluation *job, tsr_json *report)
{
    tsr_eval_result result;
    if (!tsr_evaluate_in_full(sc, job, &result) || !are_unchanged(sc, job))
        return false;
    const tsr_model *broken = !isfinite(exp(result.loss))        ? job->model
                              : !isfinite(exp(result.base_loss)) ? job->base
                                                                 : NULL;
    if (broken)
        return tsr_fail(sc, "not-finite", broken->path,
                        "the model's loss is NaN, or too large for a perplexity" TSR_FIX
                        "look for the cause with `tonsor doctor --deep`");

    tsr_json_set_real(sc, report, "perplexity", exp(result.loss));
    tsr_json_set_real(sc, report, "loss", result.loss);
    tsr_json_set_count(sc, report, "windows", job->sequences.count);
    tsr_json_set_count(sc, report, "seq_len", job->sequences.length);
    if (job->base) {
        tsr_json_set_real(sc, report, "base_perplexity", exp(result.base_loss));
        tsr_json_set_real(sc, report, "kl_divergence", fmax(result.divergence, 0));
        tsr_json_set_real(sc, report, "top1_agreement", result.agreement);
        tsr_json_set_real(sc, report, "acceptance_rate", fmin(result.acceptance, 1));
    }
    return true;
}

static tsr_status eval(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_read_options read;
    tsr_engine_options engine;
    tsr_eval_options options;
    tsr_evaluation job = {0};
    if (!take_options(sc, a, &read, &engine, &options) ||
        !tsr_resources_open(sc, &engine, &job.resources))
        return TSR_FAILED;
    tsr_task_job tasks = {&engine, &options, .memory.resources = job.resources};
    if (!tsr_task_job_read(sc, &tasks) ||
        !open_models(sc, a->source, options.against, &read, &job) ||
        !tsr_task_job_claim(sc, &tasks, &job))
        return TSR_FAILED;
    bool has_text = tsr_has_data(&engine);
    if ((has_text && !choose_text(sc, &engine, &job, report)) ||
        !ranks_agree(sc, &job, tsr_data_path(sc, &engine)))
        return TSR_FAILED;

    double start = tsr_seconds();
    uint64_t tokens = tsr_sequences_tokens(job.sequences);
    if (!tsr_task_job_run(sc, &tasks, &job, &tokens, report) || !are_unchanged(sc, &job) ||
        (has_text && !run_text(sc, &job, report)))
        return TSR_FAILED;
    double seconds = tsr_seconds() - start;
    tsr_json_set_real(sc, report, "seconds", seconds);
    tsr_json_set_real(sc, report, "tokens_per_second", (double)tokens / seconds);
    tsr_resources_describe(sc, job.resources, report);
    return tsr_task_job_publish(sc, &tasks) ? TSR_OK : TSR_FAILED;
}

tsr_status tsr_eval(tsr_context *context, const char *source, const tsr_read_options *read,
                    const tsr_engine_options *engine, const tsr_eval_options *options)
{
    return tsr_job_run(context, eval, &(arguments){source, read, engine, options});
}
