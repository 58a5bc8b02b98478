/* shear: cut a model to a smaller shape, chosen from data or by masks: a pruning run's, or new
 * ones. */
#include "base/context.h"
#include "compress/width/shape.h"
#include "edit/masks/masks.h"
#include "job/compress_job.h"
#include "job/job.h"
#include "job/shapes.h"
#include "job/shear_experts.h"
#include "job/shear_learn.h"
#include "layout/composer/composer.h"
#include "layout/side_files/changes.h"

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_shear_options *options;
} arguments;

/* The share of --keep or the number of --parameters; 0 if it is neither. */
static double parse_amount(tsr_scope *sc, const tsr_shear_options *o)
{
    static const char units[] = "KkMmBbTt";
    const char *text = o->keep ? o->keep : o->parameters;
    size_t digits = strcspn(text, o->keep ? "" : units);
    const char *unit = text[digits] && !text[digits + 1] ? strchr(units, text[digits]) : NULL;
    double amount;
    if (!tsr_parse_share(unit ? tsr_substring(sc, text, digits) : text, &amount) ||
        (!o->keep && strchr(text, '%')))
        return 0;
    for (const char *step = units; unit && step <= unit; step += 2)
        amount *= 1000;
    return amount;
}

/* `model` may be NULL. */
static bool refuse_amount(tsr_scope *sc, const tsr_shear_options *o, const tsr_model *model)
{
    const char *whole = model ? tsr_format(sc, " %" PRIu64, tsr_model_parameters(sc, model)) : "";
    return tsr_fail(sc, "usage", model ? model->path : NULL,
                    "%s %s does not come to fewer than the model's%s parameters" TSR_FIX "pass %s",
                    o->keep ? "--keep" : "--parameters", o->keep ? o->keep : o->parameters, whole,
                    o->keep ? "a share, such as 0.75, or 75% with its sign"
                            : "a number such as 350M or 1.3B");
}

static bool check_options(tsr_scope *sc, const tsr_shear_options *o, const tsr_compress_job *job)
{
    if (o->layers < 0 || o->heads < 0 || o->kv_heads < 0 || o->ffn < 0 || o->hidden < 0)
        return tsr_fail(sc, "usage", NULL, "a target size cannot be negative");
    bool sized = o->layers || o->heads || o->kv_heads || o->ffn || o->hidden || o->experts;
    if ((sized || o->masks) + !!o->keep + !!o->parameters != 1)
        return tsr_fail(sc, "usage", NULL,
                        "shear needs one target" TSR_FIX
                        "pass --keep 75%%, or --parameters 1.3B, or sizes such as --layers and "
                        "--ffn, or --masks");
    if (!tsr_experts_options_check(sc, o))
        return false;
    double amount = o->keep || o->parameters ? parse_amount(sc, o) : 1;
    if (amount == 0 || (o->keep && amount >= 1))
        return refuse_amount(sc, o, NULL);
    if (o->upstream_export && !o->masks)
        return tsr_fail(sc, "usage", NULL,
                        "--upstream-export is a way to fold masks" TSR_FIX "pass --masks");
    const char *idle = o->kv_heads                        ? "--kv-heads"
                       : job->options.heal                ? "--heal"
                       : job->options.recover             ? "--recover"
                       : tsr_has_data(&job->setup.engine) ? "--data"
                                                          : NULL;
    return !o->masks || !idle ||
           tsr_fail(
               sc, "usage", NULL,
               "%s does not go with --masks, which give exactly the model that was trained" TSR_FIX
               "leave it out",
               idle);
}

static tsr_dims sizes_of(const tsr_shear_options *o)
{
    return (tsr_dims){.layers = (uint64_t)o->layers,
                      .heads = (uint64_t)o->heads,
                      .kv_heads = (uint64_t)o->kv_heads,
                      .ffn = (uint64_t)o->ffn,
                      .hidden = (uint64_t)o->hidden};
}

/* ---- By masks ------------------------------------------------------------------------------- */

static bool check_source(tsr_scope *sc, const tsr_model *model)
{
    if (!tsr_has_masks(model))
        return tsr_fail(sc, "missing-tensor", model->path,
                        "there are no L0 masks (" TSR_MASK_PREFIX
                        "masks.*) in this checkpoint" TSR_FIX
                        "give a checkpoint of a pruning run; one that was exported already needs "
                        "only `tonsor convert`");
    if (!model->family || !model->family->plain_llama)
        return tsr_fail(sc, "unsupported", model->path,
                        "masks are folded into Llama models only, and this one is %s",
                        tsr_model_type(model));
    return tsr_model_require_config(sc, model, TSR_ERROR);
}

static bool shear_by_masks(tsr_scope *sc, tsr_compress_job *job, const tsr_dims *wanted,
                           bool as_upstream, tsr_json *report)
{
    tsr_model *model = job->model;
    tsr_mask masks[TSR_MASK_COUNT];
    if (!check_source(sc, model) || !tsr_masks_read(sc, model, wanted, masks))
        return false;

    tsr_dims before = model->dims;
    tsr_json_set_count(sc, report, "parameters_before", tsr_model_parameters(sc, model));
    if (!tsr_masks_fold(sc, model, masks, as_upstream) ||
        !tsr_shape_explain(sc, model, &before, &model->dims) || !tsr_model_check(sc, model))
        return false;
    if (as_upstream && masks[TSR_MASK_HIDDEN].trained)
        tsr_warn(sc, "lossy", NULL,
                 "like LLM-Shearing's export, this scales the embedding and the head by the hidden "
                 "mask, so it does not compute what the trained model did");
    tsr_shape_describe(sc, report, "shape_before", before);
    tsr_shape_describe(sc, report, "shape", model->dims);
    return tsr_model_note_change(sc, model, job->name, report) &&
           tsr_model_save(sc, model, job->destination, &job->write, report);
}

/* ---- From data ------------------------------------------------------------------------------ */

/* The shape that is asked for or, for a budget, one that stands in until the trials. Where sizes
 * are given, budget->parameters is 0. */
static bool read_target(tsr_scope *sc, const tsr_compress_job *job, const tsr_model *model,
                        const tsr_shear_options *o, tsr_shape_budget *budget, tsr_dims *target,
                        size_t *trials)
{
    tsr_shape_limits limits = tsr_save_limits(job->layout, model, &job->write);
    *budget = (tsr_shape_budget){.heads_fill_hidden =
                                     limits.heads_fill_hidden || tsr_heads_must_fill(sc, model),
                                 .ranks = limits.ranks,
                                 .group_size = limits.group_size,
                                 .periodic = limits.periodic,
                                 .keeps_zeros = job->sparse.count > 0};
    *target = model->dims;
    *trials = 0;
    if (!tsr_learning_check(sc, job, model, o))
        return false;
    if (!o->keep && !o->parameters) {
        tsr_dims wanted = sizes_of(o);
        return tsr_experts_options_read(sc, model, o, &wanted.experts) &&
               tsr_shape_resolve(sc, model, &wanted, target) &&
               tsr_drop_check(sc, model,
                              &(tsr_drop_choice){.count = model->dims.layers - target->layers,
                                                 .periodic = limits.periodic});
    }
    double whole = (double)tsr_model_parameters(sc, model),
           amount = parse_amount(sc, o) * (o->keep ? whole : 1);
    if (!(amount >= 1 && amount < whole))
        return refuse_amount(sc, o, model);
    budget->parameters = (uint64_t)(amount + 0.5);
    return tsr_shape_choose(sc, model, *budget, NULL, false, target, trials);
}

static void note_options(tsr_scope *sc, tsr_compress_job *job, const tsr_shear_options *o)
{
    tsr_compress_job_note_count(sc, job, "--layers", (uint64_t)o->layers);
    tsr_compress_job_note_count(sc, job, "--heads", (uint64_t)o->heads);
    tsr_compress_job_note_count(sc, job, "--kv-heads", (uint64_t)o->kv_heads);
    tsr_compress_job_note_count(sc, job, "--ffn", (uint64_t)o->ffn);
    tsr_compress_job_note_count(sc, job, "--hidden", (uint64_t)o->hidden);
    tsr_compress_job_note(sc, job, "--keep", o->keep);
    tsr_compress_job_note(sc, job, "--parameters", o->parameters);
}

static bool preflight(tsr_scope *sc, tsr_compress_job *job, const tsr_dims *target,
                      tsr_json *report)
{
    tsr_model *shape_only = tsr_shape_after_cut(sc, job->model, &job->spec, target);
    return shape_only && tsr_compress_job_preflight(sc, job, shape_only, report);
}

/* Until the cut is chosen, one of the right kinds stands in for it. */
static void stand_in(tsr_scope *sc, tsr_compress_job *job, const tsr_dims *target, bool periodic)
{
    const tsr_dims *d = &job->model->dims;
    tsr_drop_choice last = {.count = d->layers - target->layers, .periodic = periodic};
    job->spec = tsr_spec_of_widths(job->model, target);
    job->spec.hidden = target->hidden < d->hidden ? target->hidden : 0;
    job->spec.dropped = last.count ? tsr_drop_last(sc, job->model, &last) : NULL;
}

static bool prepare(tsr_scope *sc, tsr_compress_job *job, const tsr_shear_options *o,
                    const tsr_dims *target, size_t trials, bool periodic, tsr_json *report)
{
    stand_in(sc, job, target, periodic);
    if (trials == tsr_kinds_of_cut(job->model))
        job->spec.hidden = target->hidden;
    tsr_workload workload = {.passes = (job->spec.dropped || job->spec.experts.count || trials) +
                                       (job->spec.hidden > 0)};
    if (job->heals)
        workload.healings = (double)trials / 2;
    else
        workload.cuts = (double)trials / 2;
    return tsr_learning_plan(sc, job, o, target, &workload) && preflight(sc, job, target, report) &&
           tsr_compress_job_begin(sc, job, workload, report) && tsr_learning_take_text(sc, job, o);
}

static bool shear_from_data(tsr_scope *sc, tsr_compress_job *job, const tsr_shear_options *o,
                            tsr_json *report)
{
    const tsr_model *original = job->model;
    tsr_shape_budget budget;
    size_t trials;
    tsr_dims target;
    bool masks_choose_alone = job->learning && job->learning->is_published;
    tsr_expert_method method = tsr_expert_method_named(o->method);
    job->heals = job->may_guard_cheaply = !masks_choose_alone && !method;
    bool changes_weights = !o->experts || o->heads || o->kv_heads || o->ffn || o->hidden ||
                           !tsr_experts_keep_codes(sc, original);
    if (!tsr_compress_job_open(sc, job, changes_weights) ||
        (changes_weights && !tsr_compress_job_find_zeros(sc, job)) ||
        !read_target(sc, job, original, o, &budget, &target, &trials))
        return false;
    note_options(sc, job, o);
    tsr_experts_options_note(sc, job, o, target.experts);
    tsr_shape_describe(sc, job->result, "shape_before", original->dims);
    tsr_shape_describe(sc, job->result, "shape", target);
    if (!prepare(sc, job, o, &target, trials, budget.periodic, report))
        return false;
    if (job->write.dry_run && budget.parameters)
        tsr_note(sc, "forecast", NULL,
                 "the shape is only one of the right size; a real run chooses by trials");
    if (job->write.dry_run)
        return true;

    tsr_importance_cache cache = {.calibration = &job->setup.calibration,
                                  .periodic = budget.periodic,
                                  .may_cut_experts =
                                      original->dims.experts && (o->experts || budget.parameters),
                                  .expert_method = method};
    if (budget.parameters &&
        !tsr_shape_choose(sc, original, budget, &cache, job->heals, &target, &trials))
        return false;
    if (budget.parameters)
        tsr_shape_trials_describe(sc, job->result, &cache);
    if (job->learning)
        job->learning->target = target;
    if (masks_choose_alone)
        stand_in(sc, job, &target, false);
    else if (!tsr_spec_for_shape(sc, sc, original, &target, &cache, &job->spec))
        return false;
    if (!preflight(sc, job, &target, report))
        return false;
    tsr_model *model = tsr_compress_job_make(sc, job);
    if (!model)
        return false;
    tsr_shape_describe(sc, job->result, "shape", target);
    tsr_experts_describe(sc, job);
    if (!tsr_remove_blocks(sc, model, job->spec.dropped, job->result))
        return false;
    return job->has_diverged ? tsr_compress_job_keep_last_good(sc, job, model, &job->history,
                                                               job->learning->rate, report)
                             : tsr_compress_job_save(sc, job, model, NULL, report);
}

static bool check_headers(tsr_scope *sc, const tsr_compress_job *job, tsr_model *model,
                          const void *options)
{
    const tsr_shear_options *o = options;
    if (o->masks)
        return check_source(sc, model);
    return tsr_model_is_runnable(sc, model) &&
           read_target(sc, job, model, o, &(tsr_shape_budget){0}, &(tsr_dims){0}, &(size_t){0});
}

static tsr_status shear(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_shear_options o;
    tsr_compress_job job = {.name = "shear", .source = a->source, .destination = a->destination};
    if (!TSR_TAKE(sc, &o, a->options) ||
        !tsr_compress_job_take(sc, &job, a->read, a->write, o.calibration) ||
        !check_options(sc, &o, &job) || !tsr_learning_take(sc, &job, &o) ||
        !tsr_compress_job_fetch(sc, &job, check_headers, &o))
        return TSR_FAILED;
    tsr_dims wanted = sizes_of(&o);
    bool ok = o.masks ? shear_by_masks(sc, &job, &wanted, o.upstream_export, report)
                      : shear_from_data(sc, &job, &o, report);
    return tsr_compress_job_end(sc, &job, ok);
}

tsr_status tsr_shear(tsr_context *context, const char *source, const char *destination,
                     const tsr_read_options *read, const tsr_write_options *write,
                     const tsr_shear_options *options)
{
    return tsr_job_run(context, shear, &(arguments){source, destination, read, write, options});
}
