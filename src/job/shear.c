/* shear: cut a model to a smaller shape, chosen from data or by the masks of a pruning run. */
#include "base/context.h"
#include "compress/drop.h"
#include "compress/masks.h"
#include "compress/shape.h"
#include "job/cutting.h"
#include "job/job.h"
#include "layout/composer.h"
#include "layout/open.h"
#include "layout/save.h"
#include "model/dropped.h"

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_shear_options *options;
} arguments;

static bool check_options(tsr_scope *sc, const tsr_shear_options *o, const tsr_cutting *job)
{
    if (o->layers < 0 || o->heads < 0 || o->kv_heads < 0 || o->ffn < 0 || o->hidden < 0)
        return tsr_fail(sc, "usage", NULL, "a target size cannot be negative");
    bool sized = o->layers || o->heads || o->kv_heads || o->ffn || o->hidden;
    if ((sized || o->masks) + !!o->keep + !!o->parameters != 1)
        return tsr_fail(sc, "usage", NULL,
                        "shear needs one target" TSR_FIX
                        "pass --keep 75%%, or --parameters 1.3B, or sizes such as --layers and "
                        "--ffn, or --masks");
    if (o->upstream_export && !o->masks)
        return tsr_fail(sc, "usage", NULL,
                        "--upstream-export is a way to fold masks" TSR_FIX "pass --masks");
    const char *idle = o->kv_heads              ? "--kv-heads"
                       : job->options.heal      ? "--heal"
                       : job->study.engine.data ? "--data"
                                                : NULL;
    return !o->masks || !idle ||
           tsr_fail(
               sc, "usage", NULL,
               "%s does not go with --masks, which give exactly the model that was trained" TSR_FIX
               "leave it out",
               idle);
}

static void describe(tsr_scope *sc, tsr_json *report, const char *key, tsr_dims d)
{
    tsr_json *shape = tsr_json_set(sc, report, key, tsr_json_object(sc));
    tsr_json_set_count(sc, shape, "layers", d.layers);
    tsr_json_set_count(sc, shape, "hidden", d.hidden);
    tsr_json_set_count(sc, shape, "heads", d.heads);
    tsr_json_set_count(sc, shape, "kv_heads", d.kv_heads);
    tsr_json_set_count(sc, shape, "ffn", *tsr_ffn_of(&d));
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
    return tsr_model_explain_lack(sc, model, TSR_ERROR);
}

static bool shear_by_masks(tsr_scope *sc, tsr_cutting *job, const tsr_dims *wanted,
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
    describe(sc, report, "shape_before", before);
    describe(sc, report, "shape", model->dims);
    return tsr_model_save(sc, model, job->destination, &job->write, report);
}

/* ---- From data ------------------------------------------------------------------------------ */

/* Sets *budget to 0 where sizes are given instead. */
static bool read_budget(tsr_scope *sc, const tsr_model *model, const tsr_shear_options *o,
                        uint64_t *budget)
{
    static const char units[] = "KkMmBbTt";
    double whole = (double)tsr_model_parameters(sc, model), amount = 0;
    const char *text = o->keep ? o->keep : o->parameters;
    *budget = 0;
    if (!text)
        return true;
    size_t digits = strcspn(text, o->keep ? "" : units);
    const char *unit = text[digits] && !text[digits + 1] ? strchr(units, text[digits]) : NULL;
    if (!tsr_parse_share(unit ? tsr_substring(sc, text, digits) : text, &amount) ||
        (!o->keep && strchr(text, '%')))
        amount = 0;
    amount *= o->keep ? whole : 1;
    for (const char *step = units; unit && step <= unit; step += 2)
        amount *= 1000;
    if (!(amount >= 1 && amount < whole))
        return tsr_fail(sc, "usage", model->path,
                        "%s %s does not come to fewer than the model's %.0f parameters" TSR_FIX
                        "pass %s",
                        o->keep ? "--keep" : "--parameters", text, whole,
                        o->keep ? "a share, such as 0.75, or 75% with its sign"
                                : "a number such as 350M or 1.3B");
    *budget = (uint64_t)(amount + 0.5);
    return true;
}

static void note_options(tsr_scope *sc, tsr_cutting *job, const tsr_shear_options *o)
{
    tsr_cutting_note_count(sc, job, "--layers", (uint64_t)o->layers);
    tsr_cutting_note_count(sc, job, "--heads", (uint64_t)o->heads);
    tsr_cutting_note_count(sc, job, "--kv-heads", (uint64_t)o->kv_heads);
    tsr_cutting_note_count(sc, job, "--ffn", (uint64_t)o->ffn);
    tsr_cutting_note_count(sc, job, "--hidden", (uint64_t)o->hidden);
    tsr_cutting_note(sc, job, "--keep", o->keep);
    tsr_cutting_note(sc, job, "--parameters", o->parameters);
}

/* `sublayers` flags whole blocks, or is NULL. */
static bool remove_blocks(tsr_scope *sc, tsr_model *model, const bool *sublayers, tsr_json *report)
{
    uint64_t layers = model->dims.layers;
    bool *blocks = TSR_ARRAY(sc, bool, layers);
    for (uint64_t i = 0; sublayers && i < layers; i++)
        blocks[i] = sublayers[2 * i];
    tsr_json_set(sc, tsr_json_set(sc, report, "dropped", tsr_json_object(sc)), "blocks",
                 tsr_layer_list_json(sc, blocks, layers, true));
    tsr_stack stack;
    if (sublayers &&
        !(tsr_stack_find(sc, model, &stack) && tsr_drop_blocks(sc, model, &stack, blocks)))
        return false;
    if (!tsr_model_has_dropped(model))
        tsr_dropped_loader_remove(sc, model);
    return true;
}

static bool rehearse(tsr_scope *sc, tsr_cutting *job, const tsr_dims *target, tsr_json *report)
{
    tsr_model *sketch = tsr_shape_sketch(sc, job->model, target);
    return sketch && remove_blocks(sc, sketch, job->cut.dropped, tsr_json_object(sc)) &&
           tsr_cutting_rehearse(sc, job, sketch, report);
}

/* Until the cut is chosen, one of the right kinds stands in for it. */
static bool prepare(tsr_scope *sc, tsr_cutting *job, const tsr_dims *target, size_t trials,
                    tsr_json *report)
{
    const tsr_dims *d = &job->model->dims;
    tsr_drop_choice last = {.count = d->layers - target->layers};
    bool turns = target->hidden < d->hidden || trials == TSR_KINDS_OF_CUT;
    job->cut = tsr_cut_of_widths(job->model, target);
    job->cut.rotation.model = turns ? job->model : NULL;
    job->cut.dropped = last.count ? tsr_drop_last(sc, job->model, &last) : NULL;
    tsr_effort effort = {.passes = (last.count || trials) + turns};
    *(job->heals ? &effort.healings : &effort.cuts) = (double)trials / 2;
    return rehearse(sc, job, target, report) && tsr_cutting_begin(sc, job, effort, report);
}

static bool shear_from_data(tsr_scope *sc, tsr_cutting *job, const tsr_shear_options *o,
                            const tsr_dims *wanted, tsr_json *report)
{
    const tsr_model *original = job->model;
    bool for_meta = job->write.ranks || tsr_equal(job->write.layout, "meta");
    tsr_budget budget = {.heads_fill_hidden = for_meta ||
                                              tsr_equal(job->write.layout, "composer") ||
                                              tsr_heads_must_fill(sc, original),
                         .ranks = job->write.ranks              ? (uint64_t)job->write.ranks
                                  : for_meta && original->ranks ? original->ranks
                                                                : 1};
    size_t trials = 0;
    tsr_dims target;
    job->heals = true;
    if (!tsr_cutting_open(sc, job, "shear", true) ||
        !read_budget(sc, original, o, &budget.parameters) ||
        !(budget.parameters ? tsr_shape_choose(sc, original, budget, NULL, false, &target, &trials)
                            : tsr_shape_resolve(sc, original, wanted, &target)))
        return false;
    note_options(sc, job, o);
    describe(sc, job->result, "shape_before", original->dims);
    describe(sc, job->result, "shape", target);
    if (!prepare(sc, job, &target, trials, report))
        return false;
    if (job->write.dry_run && budget.parameters)
        tsr_note(sc, "forecast", NULL,
                 "the shape is only one of the right size; a real run chooses by trials");
    if (job->write.dry_run)
        return true;

    tsr_evidence evidence = {.calibration = &job->study.calibration};
    tsr_model *model;
    if ((budget.parameters &&
         !tsr_shape_choose(sc, original, budget, &evidence, job->heals, &target, &trials)) ||
        !tsr_cut_for_shape(sc, sc, original, &target, &evidence, &job->cut) ||
        !rehearse(sc, job, &target, report) || !(model = tsr_cutting_make(sc, job)))
        return false;
    describe(sc, job->result, "shape", target);
    return remove_blocks(sc, model, job->cut.dropped, job->result) &&
           tsr_cutting_save(sc, job, model, report);
}

static tsr_status shear(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_shear_options o;
    tsr_cutting job = {.source = a->source, .destination = a->destination};
    if (!TSR_TAKE(sc, &o, a->options) ||
        !tsr_cutting_take(sc, &job, a->read, a->write, o.calibration) ||
        !check_options(sc, &o, &job) || !(job.model = tsr_model_open(sc, a->source, &job.read)))
        return TSR_FAILED;
    tsr_dims wanted = {.layers = (uint64_t)o.layers,
                       .heads = (uint64_t)o.heads,
                       .kv_heads = (uint64_t)o.kv_heads,
                       .ffn = (uint64_t)o.ffn,
                       .hidden = (uint64_t)o.hidden};
    return (o.masks ? shear_by_masks(sc, &job, &wanted, o.upstream_export, report)
                    : shear_from_data(sc, &job, &o, &wanted, report))
               ? TSR_OK
               : TSR_FAILED;
}

tsr_status tsr_shear(tsr_context *context, const char *source, const char *destination,
                     const tsr_read_options *read, const tsr_write_options *write,
                     const tsr_shear_options *options)
{
    return tsr_job_run(context, shear, &(arguments){source, destination, read, write, options});
}
