/* The options of shear --learn-masks, and what they cannot go with. */
#include "job/shear_learn.h"

#include <math.h>
#include <strings.h>

#include "base/checked.h"
#include "base/context.h"
#include "compress/width/fold_gates.h"
#include "compress/width/shape.h"
#include "job/train_options.h"

/* ---- Without the model ---------------------------------------------------------------------- */

static bool has_references(const tsr_shear_options *o)
{
    return o->reference_losses && o->reference_losses[0];
}

/* One that only the published recipe has, or NULL. */
static const char *recipe_option(const tsr_shear_options *o)
{
    return o->learning_rate != 0 ? "--lr"
           : o->batch_tokens     ? "--batch-tokens"
           : has_references(o)   ? "--reference-loss"
                                 : NULL;
}

static bool check_none_is_idle(tsr_scope *sc, const tsr_shear_options *o)
{
    bool is_for_masks = o->method && !o->experts;
    const char *idle = is_for_masks ? "--method"
                       : o->tokens  ? "--tokens"
                       : o->time    ? "--time"
                                    : recipe_option(o);
    return !idle ||
           tsr_fail(sc, "usage", NULL, "%s is for learning masks" TSR_FIX "pass --learn-masks%s",
                    idle,
                    o->masks       ? " in place of --masks"
                    : is_for_masks ? ""
                                   : ", or --recover to train a cut that is made without them");
}

static bool check_recipe(tsr_scope *sc, const tsr_compress_job *c, const tsr_shear_options *o)
{
    if (o->masks)
        return tsr_fail(sc, "usage", NULL,
                        "--masks folds those of a finished run, and --learn-masks learns new "
                        "ones" TSR_FIX "pass only one of them");
    if (o->method && strcasecmp(o->method, "shearing") != 0)
        return tsr_fail(sc, "usage", NULL,
                        "there is no method '%s'" TSR_FIX
                        "choose shearing, or leave --method out for Tonsor's own",
                        o->method);
    if (!o->method && recipe_option(o))
        return tsr_fail(sc, "usage", NULL,
                        "%s is a setting of LLM-Shearing's recipe, and Tonsor's own has "
                        "none" TSR_FIX "pass --method shearing, or leave it out",
                        recipe_option(o));
    if (!(o->learning_rate >= 0 && isfinite((float)o->learning_rate)))
        return tsr_fail(sc, "usage", NULL, "--lr must be finite, and not negative");
    return tsr_check_writes_floats(sc, "--learn-masks", &c->write);
}

static bool take_length(tsr_scope *sc, const tsr_shear_options *o, tsr_budget *length)
{
    return tsr_budget_take(sc, "--learn-masks", o->tokens, o->time, length);
}

/* What the masks leave is added to any --recover. */
static bool share_out(tsr_scope *sc, tsr_compress_job *c, tsr_budget whole)
{
    tsr_mask_learning *l = c->learning;
    tsr_recovery *r = &c->recovery;
    double share = tsr_mask_learning_share(l->is_published);
    if (share < 1 && (whole.tokens ? r->seconds > 0 : r->tokens > 0))
        return tsr_fail(sc, "usage", NULL,
                        "--recover prolongs the distillation that ends --learn-masks, and one is "
                        "in tokens and the other in time" TSR_FIX "give both in the same way");
    l->tokens = (uint64_t)ceil(share * (double)whole.tokens);
    l->seconds = share * whole.seconds;
    r->tokens += whole.tokens - l->tokens;
    r->seconds += whole.seconds - l->seconds;
    return true;
}

bool tsr_learning_take(tsr_scope *sc, tsr_compress_job *c, const tsr_shear_options *o)
{
    tsr_budget length;
    if (!o->learn_masks)
        return check_none_is_idle(sc, o);
    if (!check_recipe(sc, c, o) || !take_length(sc, o, &length))
        return false;
    c->learning = TSR_NEW(sc, tsr_mask_learning);
    *c->learning = (tsr_mask_learning){.is_published = o->method,
                                       .rate = o->learning_rate > 0 ? o->learning_rate : 1e-4};
    return share_out(sc, c, length) &&
           (!tsr_has_data(&c->setup.engine) || tsr_domains_list_sources(sc, &c->setup.engine)) &&
           tsr_references_parse(sc, o->reference_losses, &c->setup.engine, false);
}

/* ---- With it -------------------------------------------------------------------------------- */

static bool cuts(int64_t wanted, uint64_t size)
{
    return wanted && (uint64_t)wanted < size;
}

bool tsr_learning_check(tsr_scope *sc, const tsr_compress_job *c, const tsr_model *model,
                        const tsr_shear_options *o)
{
    tsr_dims d = model->dims;
    bool is_open = o->keep || o->parameters;
    if (!c->learning)
        return true;
    if (tsr_gates_obstacle(sc, model))
        return tsr_fail(sc, "unsupported", model->path,
                        "masks are not learned for this %s model, since it has %s" TSR_FIX
                        "pass --recover in place of --learn-masks",
                        tsr_model_type(model), tsr_gates_obstacle(sc, model));
    if (cuts(o->hidden, d.hidden) && tsr_rotation_obstacle(sc, model))
        return tsr_fail(sc, "cannot-express", model->path,
                        "a mask of the hidden size needs a language-model head, and plain RMS "
                        "norms on the sublayers' inputs only, which this %s model does not "
                        "have" TSR_FIX "leave out --hidden",
                        tsr_model_type(model));
    if (d.experts && (is_open || cuts(o->ffn, *tsr_ffn_of(&d))))
        return tsr_fail(sc, "unsupported", model->path,
                        "masks are not learned for the channels of a mixture's experts" TSR_FIX
                        "give only --layers, --heads or --hidden, or pass --recover in place of "
                        "--learn-masks");
    return !((is_open || cuts(o->layers, d.layers)) &&
             tsr_save_limits(c->layout, model, &c->write).periodic) ||
           tsr_fail(sc, "cannot-express", model->path,
                    "GGUF holds a %s model only if every Nth block has full attention, and masks "
                    "may choose blocks that break that" TSR_FIX
                    "write a Hugging Face folder, or give sizes without --layers",
                    tsr_model_type(model));
}

static void note_options(tsr_scope *sc, tsr_compress_job *c, const tsr_shear_options *o,
                         tsr_budget length, const tsr_training *run)
{
    tsr_compress_job_note(sc, c, "--learn-masks", "");
    tsr_compress_job_note(sc, c, o->tokens ? "--tokens" : "--time", tsr_budget_text(sc, length));
    if (!o->method)
        return;
    tsr_compress_job_note(sc, c, "--method", "shearing");
    tsr_json_set_text(sc, c->result, "method", "shearing");
    tsr_compress_job_note(sc, c, "--lr", tsr_real_text(sc, run->optimizer.rate));
    tsr_compress_job_note_count(sc, c, "--batch-tokens", run->batch_windows * run->trainer.length);
    for (const char *const *each = o->reference_losses; each && *each; each++)
        tsr_compress_job_note(sc, c, "--reference-loss", *each);
}

static void plan_reweighting(tsr_scope *sc, tsr_compress_job *c, uint64_t batch_tokens)
{
    enum { PUBLISHED_EVALUATIONS = 3200 / 50 };
    tsr_run_size size = {tsr_ceil_div(c->learning->likely_tokens, batch_tokens), batch_tokens,
                         tsr_data_sources_of(sc, &c->setup.engine).count};
    c->training.is_dynamic = true;
    c->training.evaluation_tokens = tsr_ample_evaluation_tokens(size);
    c->learning->evaluation_interval =
        tsr_evaluation_interval(size, PUBLISHED_EVALUATIONS, c->training.evaluation_tokens);
}

bool tsr_learning_plan(tsr_scope *sc, tsr_compress_job *c, const tsr_shear_options *o,
                       const tsr_dims *target, tsr_workload *workload)
{
    tsr_mask_learning *l = c->learning;
    if (!l)
        return true;
    tsr_calibration calibration = c->setup.calibration;
    const tsr_backend *be = calibration.resources.backend;
    size_t length = calibration.windows.length = tsr_window_length(c->model, &c->setup.engine);
    tsr_budget whole, own = {l->tokens, l->seconds};
    if (!take_length(sc, o, &whole) ||
        (o->batch_tokens && !tsr_batch_parse(sc, o->batch_tokens, length, &l->batch_windows)))
        return false;
    l->target = *target;
    l->likely_tokens = tsr_budget_likely_tokens(sc, own, c->model, be);
    l->sparse = c->sparse;

    tsr_mask_start start = {c->model, .teacher = c->setup.source};
    tsr_training run = tsr_mask_training(sc, l, &start, &calibration);
    workload->trainings[TSR_OF_MASKS] = tsr_clone(sc, &run, 1, sizeof run);
    workload->healings += c->heals && !l->is_published;
    own.tokens = run.steps * run.batch_windows * length;
    c->training = tsr_text_request_for(sc, own, c->model, &c->setup.engine, be);
    if (has_references(o))
        plan_reweighting(sc, c, run.batch_windows * length);
    note_options(sc, c, o, whole, &run);
    return true;
}

bool tsr_learning_take_text(tsr_scope *sc, const tsr_compress_job *c, const tsr_shear_options *o)
{
    if (!c->learning)
        return true;
    c->learning->text = c->setup.splits.domains;
    return !has_references(o) ||
           tsr_domains_set_references(
               sc, &c->learning->text,
               tsr_references_parse(sc, o->reference_losses, &c->setup.engine, false));
}
