/* shrink: the best model within a size. A model that fits in floats is only converted. Otherwise:
 *
 *     measure   what each matrix's type costs, and what each kind of cut does
 *     search    for the cuts and types whose costs have the least sum
 *     try       those that are too close to call, each healed on part of the text
 *     make      the best, in one walk */
#include "job/shrink.h"

#include <math.h>

#include "base/checked.h"
#include "base/clock.h"
#include "base/context.h"
#include "compress/trial.h"
#include "job/engine_options.h"
#include "job/job.h"
#include "job/shapes.h"
#include "job/shear_experts.h"
#include "job/train_options.h"
#include "layout/gguf/gguf.h"

enum { TRIAL_PARTS = 3 };   /* a trial is calibrated on one in so many of the windows */
enum { LEAST_SIZE = 1000 }; /* less is a number that lacks its unit */

#define RUINOUS_DIVERGENCE 1.0 /* nats: the perplexity is then nearly three times what it was */
#define HEALING_LEAVES 0.5     /* of a divergence, usually */
#define RUINOUS_CUT 0.35       /* of the blocks' weights, with the rest in the smallest types */

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_shrink_options *options;
} arguments;

static const tsr_cut_choice no_cut;

/* ---- Options -------------------------------------------------------------------------------- */

static bool check_size(tsr_scope *sc, const tsr_shrink_options *o)
{
    if (!o->max_bytes == (o->share == 0))
        return tsr_fail(sc, "usage", NULL,
                        "shrink needs one size" TSR_FIX "pass --size 4GB, or --size 25%%");
    if (o->max_bytes && o->max_bytes < LEAST_SIZE)
        return tsr_fail(sc, "usage", NULL,
                        "--size counts bytes, and no model fits in %" PRIu64 TSR_FIX
                        "add a unit, as in 4GB, or give a share, as in 25%%",
                        o->max_bytes);
    return o->max_bytes || (o->share > 0 && o->share <= 1) ||
           tsr_fail(sc, "usage", NULL, "--size is %g%% of the model, and the most is 100%%",
                    100 * o->share);
}

static bool take_types(tsr_scope *sc, const char *destination, tsr_write_options *write)
{
    const char *idle = write->dtype     ? "--dtype"
                       : write->pure    ? "--pure"
                       : write->imatrix ? "--imatrix"
                                        : NULL;
    if (idle)
        return tsr_fail(sc, "usage", NULL,
                        "shrink chooses the types and how to round to them, so it has no use for "
                        "%s" TSR_FIX "leave it out, or run `tonsor quantize`",
                        idle);
    const tsr_layout *layout = tsr_save_layout(sc, destination, write);
    if (!layout)
        return false;
    write->size = sizeof *write;
    write->dtype = tsr_stand_in_type(layout);
    return write->dtype || tsr_fail(sc, "usage", NULL,
                                    "shrink does not write the %s layout" TSR_FIX
                                    "write a .gguf file, or a folder for transformers",
                                    layout->name);
}

static bool take_time(tsr_scope *sc, tsr_compress_job *c, const char *text)
{
    tsr_budget time = {0};
    if (text && c->options.recover)
        return tsr_fail(sc, "usage", NULL,
                        "--time and --recover both say how long to distil" TSR_FIX
                        "leave out one of them");
    if (text && !tsr_budget_parse(sc, "--time", text, TSR_IN_TIME, &time))
        return false;
    if (text)
        c->recovery =
            (tsr_recovery){.seconds = time.seconds, .deadline = tsr_seconds() + time.seconds};
    return true;
}

static uint64_t size_for(tsr_scope *sc, const tsr_model *model, const tsr_shrink_options *o)
{
    if (o->max_bytes)
        return o->max_bytes;
    return tsr_max(1, (uint64_t)(o->share * (double)tsr_model_weight_bytes(sc, model)));
}

static void note_options(tsr_scope *sc, tsr_compress_job *c)
{
    tsr_compress_job_note_count(sc, c, "--size", c->most_bytes);
    if (c->recovery.deadline > 0)
        tsr_compress_job_note(sc, c, "--time",
                              tsr_budget_text(sc, (tsr_budget){.seconds = c->recovery.seconds}));
    tsr_json_set_count(sc, c->result, "max_bytes", c->most_bytes);
    tsr_shape_describe(sc, c->result, "shape_before", c->model->dims);
    tsr_shape_describe(sc, c->result, "shape", c->model->dims);
    TSR_EACH(const char *const, path, &c->tasks->inputs)
        TSR_PUSH(sc, &c->model->inputs, *path);
}

/* ---- A model that fits in floats ------------------------------------------------------------ */

/* If it does, as it is or in 16 bits, that becomes the job's. */
static bool fits_in_floats(tsr_scope *sc, tsr_shrinker *s)
{
    tsr_compress_job *c = &s->job;
    const char *dtypes[] = {NULL, c->layout == &tsr_gguf_layout ? "f16" : "bf16"};
    if (tsr_scheme_is_asked_for(&s->asked) || s->asked.group_size)
        return false;
    for (size_t i = 0; i < TSR_COUNT(dtypes); i++) {
        tsr_saving saving = {c->destination, s->asked, .stage = NULL};
        saving.options.dtype = dtypes[i];
        uint64_t bytes = tsr_save_bytes(sc, &saving, tsr_model_copy(sc, c->model));
        if (bytes && bytes + tsr_shrink_record_bytes(sc, c) <= c->most_bytes) {
            c->write = c->output.options = saving.options;
            return true;
        }
    }
    return false;
}

static bool only_convert(tsr_scope *sc, tsr_shrinker *s, tsr_json *report)
{
    tsr_compress_job *c = &s->job;
    tsr_note(sc, "no-smaller", c->model->path, "the model fits in %s %s, so it is only converted%s",
             tsr_size_text(sc, c->most_bytes),
             c->write.dtype ? tsr_format(sc, "as %s", c->write.dtype) : "as it is",
             tsr_recovers(&c->recovery) ? ", and there is nothing to distil" : "");
    c->options = (tsr_calibration_options){.no_heal = true};
    c->recovery = (tsr_recovery){0};
    c->quantizer = NULL;
    if (!tsr_compress_job_open(sc, c, false))
        return false;
    note_options(sc, c);
    if (!tsr_compress_job_preflight(sc, c, tsr_model_copy(sc, c->model), report) ||
        !tsr_compress_job_begin(sc, c, (tsr_workload){0}, report))
        return false;
    tsr_shrink_describe_steps(sc, s, NULL, report);
    if (c->write.dry_run)
        return true;
    tsr_model *model = tsr_compress_job_make(sc, c);
    if (!model || !tsr_compress_job_save(sc, c, model, NULL, report))
        return false;
    tsr_shrink_describe_candidates(sc, s, no_cut, report);
    return true;
}

/* ---- What the headers tell ------------------------------------------------------------------ */

/* Rounded up, so that it can be given as a size. */
static const char *size_with(tsr_scope *sc, const tsr_shrinker *s, uint64_t weight_bytes)
{
    return tsr_size_text(sc, (uint64_t)(1.005 * (double)(weight_bytes + s->overhead)));
}

static const char *uncut_size(tsr_scope *sc, const tsr_shrinker *s)
{
    return size_with(sc, s, tsr_search_estimate(sc, &s->search, no_cut, 0).bytes);
}

static bool refuse_size(tsr_scope *sc, tsr_shrinker *s)
{
    while (!tsr_shrink_admit(sc, s, tsr_cuts_deepest(&s->cuts))) {
    }
    uint64_t least = tsr_search_estimate(sc, &s->search, tsr_cuts_deepest(&s->cuts), 0).bytes;
    bool cuts_help = least < tsr_search_estimate(sc, &s->search, no_cut, 0).bytes;
    return tsr_fail(sc, "impossible", s->whole->path,
                    "this model cannot be brought down to %s: in the smallest types it takes "
                    "%s%s%s" TSR_FIX "raise --size, or start from a smaller model%s",
                    tsr_size_text(sc, s->job.most_bytes), uncut_size(sc, s),
                    cuts_help ? ", and with the deepest cuts, which would ruin it, still " : "",
                    cuts_help ? size_with(sc, s, least) : "",
                    s->job.layout == &tsr_gguf_layout
                        ? ""
                        : "; a .gguf file is smaller, since its embedding is quantised too");
}

/* Going through every choice takes long if none fits, so the deepest is asked first. */
static bool may_fit(tsr_scope *sc, const tsr_shrinker *s)
{
    uint64_t room = tsr_shrink_room(s);
    return tsr_search_estimate(sc, &s->search, no_cut, 0).bytes <= room ||
           tsr_search_estimate(sc, &s->search, tsr_cuts_deepest(&s->cuts), 0).bytes <= room;
}

static bool find_least_cut(tsr_scope *sc, tsr_shrinker *s, tsr_cut_choice *choice)
{
    do {
        if (!may_fit(sc, s))
            return refuse_size(sc, s);
        *choice = tsr_search_least_cut(sc, &s->search, tsr_shrink_room(s)).choice;
    } while (!tsr_shrink_admit(sc, s, *choice));
    return true;
}

static bool check_headers(tsr_scope *sc, const tsr_compress_job *c, tsr_model *model,
                          const void *options)
{
    tsr_shrinker trial = {.job = tsr_compress_job_for_headers(sc, c, model), .asked = *c->asked};
    trial.job.most_bytes = size_for(sc, model, options);
    tsr_scope *muted = tsr_scope_muted(sc);
    if (!tsr_model_is_runnable(sc, model))
        return false;
    if (c->layout == &tsr_gguf_layout && !tsr_gguf_keep_decoder(muted, trial.job.model))
        return true; /* the job will say why */
    return !tsr_shrink_open(muted, &trial) || may_fit(sc, &trial) || refuse_size(sc, &trial);
}

/* Of the weights of the blocks' matrices. */
static double share_cut(const tsr_shrinker *s, tsr_cut_choice choice)
{
    tsr_cut_shape cut = tsr_cuts_shape(&s->cuts, choice);
    double before = 0, after = 0;
    TSR_EACH(const tsr_matrix_group, group, &s->groups) {
        before += group->id.in_block * (double)tsr_matrix_group_weights(s->whole, group);
        after += group->id.in_block * (double)tsr_matrix_group_weights_after(s->whole, group, &cut);
    }
    return 1 - after / before;
}

/* Only once. */
static void warn_of_ruin(tsr_scope *sc, tsr_shrinker *s, const char *why)
{
    if (s->has_warned)
        return;
    s->has_warned = true;
    tsr_warn(sc, "ruinous", s->whole->path,
             "%s is likely to ruin this model: %s" TSR_FIX
             "raise --size, or start from a smaller model; uncut, this one takes at least %s",
             tsr_size_text(sc, s->job.most_bytes), why, uncut_size(sc, s));
}

static void check_divergence(tsr_scope *sc, tsr_shrinker *s, const char *tense, double divergence)
{
    if (divergence > RUINOUS_DIVERGENCE)
        warn_of_ruin(sc, s, tsr_format(sc, "its KL divergence %s %.1f", tense, divergence));
}

/* ---- Choosing ------------------------------------------------------------------------------- */

static bool has_choice(tsr_scope *sc, const tsr_shrinker *s)
{
    return tsr_search_estimate(sc, &s->search, no_cut, tsr_shrink_room(s)).divergence >
           tsr_search_estimate(sc, &s->search, no_cut, UINT64_MAX).divergence;
}

/* Without healing there are no validation windows, and trials never reach the last of the others.
 */
static tsr_sequences judged_windows(const tsr_compress_job *c)
{
    tsr_sequences all = c->setup.calibration.windows;
    size_t count = tsr_ceil_div(all.count, 2 * (size_t)TRIAL_PARTS);
    return c->setup.splits.validation.count ? c->setup.splits.validation
                                            : tsr_sequences_part(all, all.count - count, count);
}

static bool measure(tsr_scope *sc, tsr_shrinker *s)
{
    tsr_compress_job *c = &s->job;
    c->types = (tsr_type_plan){0};
    TSR_EACH(const tsr_matrix_group, group, &s->groups)
        TSR_EACH(const char *const, name, &group->names)
            tsr_type_plan_set(
                sc, &c->types,
                (tsr_planned_type){.name = *name,
                                   .importance =
                                       tsr_type_plan_get(&s->bits.plan, *name)->importance});
    s->harms = tsr_bits_measure(sc, c, &s->groups, NULL);
    s->is_measured =
        s->harms && tsr_cuts_measure(sc, &s->cuts, &c->setup.calibration, judged_windows(c));
    tsr_shape_trials_describe(sc, c->result, &s->cuts.cache);
    return s->is_measured;
}

static bool try_out(tsr_scope *sc, tsr_shrinker *s, tsr_cut_choice choice)
{
    tsr_scope *muted = tsr_scope_muted(sc);
    tsr_compress_job c = s->job;
    tsr_shrink_plan plan;
    c.result = tsr_json_object(muted);
    if (!tsr_shrink_plan_make(muted, s, &c, choice, &plan))
        return true; /* so it is not a candidate */
    tsr_compress_job_settle_types(muted, &c);
    tsr_cut_trial trial = {tsr_format(sc, "trying-candidate-%zu", s->tried.count + 1),
                           tsr_ceil_div(c.setup.calibration.windows.count, TRIAL_PARTS),
                           c.model,
                           c.setup.source,
                           &c.spec,
                           c.heals,
                           judged_windows(&c)};
    tsr_estimate tried = {choice, .bytes = plan.bytes};
    if (!tsr_cut_trial_run(sc, &c.setup.calibration, trial, &tried.divergence))
        return false;
    TSR_PUSH(sc, &s->tried, tried);
    tsr_scope_free(muted);
    return true;
}

/* The scores may have chosen smaller blocks than the last ones, so even now none may fit. */
static bool find_best(tsr_scope *sc, tsr_shrinker *s)
{
    if (!may_fit(sc, s))
        return refuse_size(sc, s);
    s->best = tsr_search_best(sc, &s->search, tsr_shrink_room(s));
    TSR_EACH(const tsr_estimate, each, &s->best)
        if (!tsr_shrink_admit(sc, s, each->choice))
            return find_best(sc, s);
    return true;
}

static bool choose(tsr_scope *sc, tsr_shrinker *s, tsr_cut_choice *choice)
{
    if (!measure(sc, s) || !find_best(sc, s))
        return false;
    *choice = s->best.at->choice;
    check_divergence(sc, s, "would be about", HEALING_LEAVES * s->best.at->divergence);
    if (s->best.count == 1)
        return true;
    tsr_note(sc, "forecast", NULL,
             "%zu candidates are too close to call, so each is first made on a third of the text",
             s->best.count);
    TSR_EACH(const tsr_estimate, each, &s->best)
        if (!try_out(sc, s, each->choice))
            return false;
    const tsr_estimate *least = s->tried.at;
    TSR_EACH(const tsr_estimate, tried, &s->tried)
        least = tried->divergence < least->divergence || isnan(least->divergence) ? tried : least;
    if (least) {
        *choice = least->choice;
        check_divergence(sc, s, "would be about", least->divergence);
    }
    return true;
}

/* ---- The job -------------------------------------------------------------------------------- */

static bool preflight(tsr_scope *sc, tsr_shrinker *s, tsr_cut_choice choice, tsr_shrink_plan *plan,
                      tsr_json *report)
{
    tsr_compress_job *c = &s->job;
    tsr_shape_describe(sc, c->result, "shape", tsr_cuts_shape(&s->cuts, choice).dims);
    return tsr_shrink_plan_make(sc, s, c, choice, plan) &&
           tsr_compress_job_preflight(sc, c, plan->outline, report);
}

/* The least cut that fits stands in for the one that will be chosen. A model that must be cut is
 * likely to have candidates that are close. */
static bool begin(tsr_scope *sc, tsr_shrinker *s, tsr_cut_choice least, tsr_json *report)
{
    tsr_compress_job *c = &s->job;
    tsr_shrink_plan plan;
    if (!preflight(sc, s, least, &plan, report))
        return false;
    c->setup.model = c->model;
    c->model = tsr_model_copy(sc, s->whole);

    tsr_workload workload = {0};
    tsr_cut_choice narrowest = {.of[TSR_CUT_FFN] = s->cuts.options[TSR_CUT_FFN].count > 1};
    tsr_compress_spec tried = tsr_cuts_spec(sc, &s->cuts, narrowest);
    tried.quantizer = c->quantizer;
    if (has_choice(sc, s)) {
        tsr_splits splits = tsr_splits_plan(c->model, &c->setup.engine, TSR_SPLITS_TO_CUT);
        workload = (tsr_workload){tsr_cuts_measuring_passes(c->model, splits.calibration),
                                  .probed = &s->groups, .tried = &tried};
        *(c->heals ? &workload.healings : &workload.cuts) = share_cut(s, least) > 0 ? 2 : 0;
    }
    if (!tsr_compress_job_begin(sc, c, workload, report))
        return false;
    tsr_shrink_describe_steps(sc, s, &plan, report);
    return true;
}

static bool make(tsr_scope *sc, tsr_shrinker *s, tsr_cut_choice choice, tsr_json *report)
{
    tsr_compress_job *c = &s->job;
    tsr_shrink_plan plan;
    if (!preflight(sc, s, choice, &plan, report))
        return false;
    if (c->bits > 0)
        tsr_bits_describe(sc, c, &plan.budget, &plan.allocation, plan.harms);
    else if (tsr_is_one_of(c->write.dtype, "w2a16 w3a16"))
        tsr_note(sc, "assumed", NULL,
                 "the best type that fits is %s, which transformers loads and older versions of "
                 "vLLM may not",
                 c->write.dtype);
    tsr_model *model = tsr_compress_job_make(sc, c);
    if (!model)
        return false;
    tsr_experts_describe(sc, c);
    if (!tsr_remove_blocks(sc, model, c->spec.dropped, c->result))
        return false;
    if (c->bits > 0)
        tsr_bits_round_dropped(sc, c, model);
    if (!tsr_compress_job_save(sc, c, model, NULL, report))
        return false;
    check_divergence(sc, s, "is", tsr_json_get_real(report, "kl_divergence", 0));
    tsr_shrink_describe_steps(sc, s, &plan, report);
    tsr_shrink_describe_candidates(sc, s, choice, report);
    return true;
}

static bool shrink_model(tsr_scope *sc, tsr_shrinker *s, tsr_json *report)
{
    tsr_compress_job *c = &s->job;
    if (fits_in_floats(sc, s))
        return only_convert(sc, s, report);
    if (!tsr_compress_job_open(sc, c, true))
        return false;
    note_options(sc, c);
    tsr_cut_choice choice;
    if (!tsr_shrink_open(sc, s) || !tsr_shrink_weigh_files(sc, s) ||
        !find_least_cut(sc, s, &choice))
        return false;
    double must_go = share_cut(s, choice);
    if (must_go > RUINOUS_CUT)
        warn_of_ruin(sc, s,
                     tsr_format(sc,
                                "even in the smallest types, %.0f%% of its blocks' weights must go",
                                100 * must_go));
    if (!begin(sc, s, choice, report))
        return false;
    if (!has_choice(sc, s))
        tsr_note(sc, "assumed", NULL, "%s is enough for the largest types, so nothing is measured",
                 tsr_size_text(sc, c->most_bytes));
    else if (c->write.dry_run)
        tsr_note(sc, "forecast", NULL,
                 "the shape and the types are only of the right size; a real run measures first");
    else if (!choose(sc, s, &choice))
        return false;
    return c->write.dry_run || make(sc, s, choice, report);
}

static tsr_status shrink(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_shrink_options o;
    tsr_shrinker s = {.job = {.name = "shrink",
                              .source = a->source,
                              .destination = a->destination,
                              .asked = &s.asked,
                              .heals = true,
                              .may_guard_cheaply = true,
                              .quantizer = &tsr_quantizer_gptq_search}};
    tsr_compress_job *c = &s.job;
    if (!TSR_TAKE(sc, &o, a->options) || !TSR_TAKE(sc, &s.asked, a->write) || !check_size(sc, &o))
        return TSR_FAILED;
    tsr_write_options write = s.asked;
    if (!take_types(sc, a->destination, &write) ||
        !tsr_compress_job_take(sc, c, a->read, &write, o.calibration) ||
        !take_time(sc, c, o.time) ||
        !tsr_resources_open(sc, &c->setup.engine, &c->setup.calibration.resources))
        return TSR_FAILED;
    c->setup.engine.shuffle = !c->setup.engine.no_shuffle;

    tsr_engine_options whole_items = {.seed = c->setup.engine.seed}; /* whatever --seq-len is */
    tsr_eval_options scoring = {
        .tasks = o.tasks, .shot_files = o.shot_files, .shots = o.shots, .limit = o.limit};
    tsr_task_job tasks = {&whole_items, &scoring,
                          .memory.resources = c->setup.calibration.resources};
    c->tasks = &tasks;
    if (!tsr_task_job_read(sc, &tasks) || !tsr_compress_job_fetch(sc, c, check_headers, &o))
        return TSR_FAILED;
    c->most_bytes = size_for(sc, c->model, &o);
    return tsr_compress_job_end(sc, c, shrink_model(sc, &s, report));
}

tsr_status tsr_shrink(tsr_context *context, const char *source, const char *destination,
                      const tsr_read_options *read, const tsr_write_options *write,
                      const tsr_shrink_options *options)
{
    return tsr_job_run(context, shrink, &(arguments){source, destination, read, write, options});
}
