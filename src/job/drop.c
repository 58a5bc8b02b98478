/* drop: open, choose what goes, cut, save. */
#include "base/checked.h"
#include "base/context.h"
#include "edit/drop/layer_list.h"
#include "job/drop_options.h"
#include "job/job.h"
#include "layout/side_files/changes.h"
#include "model/config.h"
#include "model/dropped.h"

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_drop_options *options;
} arguments;

static bool apply(tsr_scope *sc, tsr_model *model, tsr_drop_lists c, bool compact)
{
    tsr_stack stack;
    if (!model->family && (c.attn || c.mlp || compact))
        return tsr_fail(sc, "unsure", model->path,
                        "Tonsor does not know the sublayers of a model that is %s" TSR_FIX
                        "drop whole blocks, with --blocks",
                        tsr_model_type(model));
    if (c.blocks &&
        !(tsr_stack_find(sc, model, &stack) && tsr_drop_blocks(sc, model, &stack, c.blocks)))
        return false;
    if (!tsr_drop_is_allowed(sc, model, TSR_GROUP_ATTN, c.attn) ||
        !tsr_drop_is_allowed(sc, model, TSR_GROUP_DENSE, c.mlp))
        return false;
    if (c.attn || c.mlp)
        tsr_drop_sublayers(sc, model, c.attn, c.mlp);

    if (!tsr_model_has_dropped(model)) {
        if (model->family)
            tsr_dropped_loader_remove(sc, model);
        return true;
    }
    if (compact) {
        tsr_note(sc, "custom-code", NULL,
                 "load the result with trust_remote_code=True; without it, transformers fills the "
                 "dropped sublayers with random values");
        return tsr_model_compact(sc, model);
    }
    /* An earlier cut stays in the form that it has, but LLM-Drop's code reads no layer_types. */
    bool theirs = tsr_dropped_loader(model) && !tsr_table_get(&model->files, TSR_LOADER_FILE);
    if (c.blocks && !(theirs && tsr_json_has(tsr_decoder_config(model), "layer_types")))
        return true;
    if ((c.attn || c.mlp) && !tsr_model_require_values(tsr_scope_muted(sc), model, ""))
        return tsr_fail(sc, "quantized", model->path,
                        "the weights are packed, so Tonsor cannot put zeros in their place" TSR_FIX
                        "pass --compact to leave them out, or drop whole blocks with --blocks");
    if (c.attn || c.mlp)
        tsr_warn(sc, "no-smaller", NULL,
                 "the dropped sublayers are zeroed, which any loader runs exactly, so the result "
                 "is no smaller and no faster" TSR_FIX
                 "--compact leaves them out, for transformers with trust_remote_code");
    return tsr_model_zero_dropped(sc, model);
}

static void describe(tsr_scope *sc, tsr_drop_lists c, uint64_t layers, tsr_json *report)
{
    tsr_json *dropped = tsr_json_set(sc, report, "dropped", tsr_json_object(sc));
    tsr_json_set(sc, dropped, "blocks", tsr_layer_list_json(sc, c.blocks, layers, true));
    tsr_json_set(sc, dropped, "attn", tsr_layer_list_json(sc, c.attn, layers, true));
    tsr_json_set(sc, dropped, "mlp", tsr_layer_list_json(sc, c.mlp, layers, true));
}

static bool drop_blindly(tsr_scope *sc, tsr_compress_job *job, const tsr_drop_options *o,
                         const tsr_stack *stack, tsr_drop_lists c, tsr_json *report)
{
    /* Zeroed KV heads would pass for repeats, so those are settled first. */
    tsr_model *model = job->model;
    if (!tsr_model_dedup_weights(sc, model, job->write.dry_run))
        return false;
    tsr_json_set_count(sc, report, "parameters_before", tsr_model_parameters(sc, model));
    describe(sc, c, stack->count, report);
    if (!apply(sc, model, c, o->compact))
        return false;
    if ((c.blocks || c.attn || c.mlp) && !tsr_model_note_change(sc, model, job->name, report))
        return false;
    return tsr_model_check(sc, model) &&
           tsr_model_save(sc, model, job->destination, &job->write, report);
}

/* ---- With the model running ----------------------------------------------------------------- */

static tsr_drop_lists lists_of(tsr_scope *sc, tsr_drop_target target, const bool *sublayers,
                               uint64_t layers)
{
    bool *attn = TSR_ARRAY(sc, bool, layers), *mlp = TSR_ARRAY(sc, bool, layers);
    for (uint64_t i = 0; i < layers; i++) {
        attn[i] = sublayers[tsr_sublayer_index(i, TSR_ATTENTION)];
        mlp[i] = sublayers[tsr_sublayer_index(i, TSR_MLP)];
    }
    return target == TSR_DROP_BLOCKS ? (tsr_drop_lists){.blocks = attn}
                                     : (tsr_drop_lists){NULL, target == TSR_DROP_MLP ? NULL : attn,
                                                        target == TSR_DROP_ATTN ? NULL : mlp};
}

static const bool *sublayers_of(tsr_scope *sc, tsr_drop_lists c, uint64_t layers)
{
    size_t sublayers = layers * TSR_SUBLAYERS_PER_BLOCK;
    bool *flags = TSR_ARRAY(sc, bool, sublayers);
    const bool *attn = c.blocks ? c.blocks : c.attn, *mlp = c.blocks ? c.blocks : c.mlp;
    for (uint64_t i = 0; i < layers; i++) {
        flags[tsr_sublayer_index(i, TSR_ATTENTION)] = attn && attn[i];
        flags[tsr_sublayer_index(i, TSR_MLP)] = mlp && mlp[i];
    }
    return flags;
}

/* Every candidate takes an evaluation in every round, so by default the loss is taken on few
 * windows. */
static size_t windows_to_choose_on(const tsr_compress_job *job, const tsr_drop_choice *choice)
{
    enum { LOSS_TOKENS = 2048 };
    tsr_sequences all =
        tsr_splits_plan(job->model, &job->setup.engine, TSR_SPLITS_TO_SCORE).calibration;
    return choice->method == TSR_BY_LOSS && !job->setup.engine.samples
               ? tsr_ceil_div(LOSS_TOKENS, all.length)
               : all.count;
}

static tsr_workload workload_of(const tsr_compress_job *job, const tsr_drop_choice *choice)
{
    double count = (double)choice->count,
           present = (double)tsr_drop_candidates(job->model, choice->target),
           all = (double)tsr_splits_plan(job->model, &job->setup.engine, TSR_SPLITS_TO_CUT)
                     .calibration.count;
    switch (choice->method) {
    case TSR_BY_LOSS:
        return (tsr_workload){.evaluations = count * (present - (count - 1) / 2) *
                                             (double)windows_to_choose_on(job, choice) / all};
    case TSR_ITERATIVE: return (tsr_workload){.passes = count};
    case TSR_CONSECUTIVE: return (tsr_workload){.passes = 1, .run_length = choice->count};
    default: return (tsr_workload){.passes = choice->count && !choice->scores};
    }
}

static bool preflight(tsr_scope *sc, tsr_compress_job *job, tsr_drop_lists c, bool compact,
                      tsr_json *report)
{
    tsr_model *shape_only = tsr_model_copy(sc, job->model);
    if (!apply(sc, shape_only, c, compact))
        return false;
    /* If an earlier drop's sublayers come back as zeros, they must do so before there are codes. */
    if (job->quantizer && !tsr_dropped_loader(shape_only) &&
        !tsr_model_zero_dropped(sc, job->model))
        return false;
    return tsr_compress_job_preflight(sc, job, shape_only, report);
}

static bool drop_and_measure(tsr_scope *sc, tsr_compress_job *job, const tsr_drop_options *o,
                             tsr_drop_lists c, tsr_json *report)
{
    tsr_drop_choice choice = {0};
    job->heals = (o->count || job->options.recover) && !o->method;
    if (!tsr_compress_job_open(sc, job, false) ||
        (o->count && !tsr_drop_choice_take(sc, job, o, &choice)))
        return false;
    tsr_drop_options_note(sc, job, o);
    uint64_t layers = job->model->dims.layers;
    if (o->count)
        c = lists_of(sc, choice.target, tsr_drop_last(sc, job->model, &choice), layers);
    if (!preflight(sc, job, c, o->compact, report) ||
        !tsr_compress_job_begin(sc, job, workload_of(job, &choice), report))
        return false;
    if (job->write.dry_run) {
        describe(sc, o->count ? (tsr_drop_lists){0} : c, layers, report);
        return true;
    }

    tsr_calibration choosing = job->setup.calibration;
    choosing.windows = tsr_sequences_part(choosing.windows, 0, windows_to_choose_on(job, &choice));
    job->spec.dropped = o->count ? tsr_drop_choose(sc, job->model, &choosing, &choice)
                                 : sublayers_of(sc, c, layers);
    if (!job->spec.dropped)
        return false;
    if (o->count)
        c = lists_of(sc, choice.target, job->spec.dropped, layers);
    describe(sc, c, layers, job->result);
    if (o->count && !preflight(sc, job, c, o->compact, report))
        return false;
    tsr_model *model = tsr_compress_job_make(sc, job);
    return model && apply(sc, model, c, o->compact) &&
           tsr_compress_job_save(sc, job, model, NULL, report);
}

/* ---- The job -------------------------------------------------------------------------------- */

static bool runs_model(const tsr_compress_job *job, const tsr_drop_options *o)
{
    return o->count || job->options.heal || job->options.recover ||
           tsr_has_data(&job->setup.engine);
}

static bool check_headers(tsr_scope *sc, const tsr_compress_job *job, tsr_model *model,
                          const void *options)
{
    const tsr_drop_options *o = options;
    return tsr_drop_lists_read(sc, model, o, &(tsr_stack){0}, &(tsr_drop_lists){0}) &&
           (!runs_model(job, o) || tsr_model_is_runnable(sc, model)) &&
           (!o->count || tsr_drop_choice_read(sc, job, model, o, &(tsr_drop_choice){0}));
}

static tsr_status drop(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_drop_options o;
    if (!TSR_TAKE(sc, &o, a->options))
        return TSR_FAILED;
    tsr_compress_job job = {.name = "drop",
                            .source = a->source,
                            .destination = a->destination,
                            .choices_path = o.reserved ? o.reserved : o.scores};
    if (!tsr_compress_job_take(sc, &job, a->read, a->write, o.calibration) ||
        !tsr_drop_options_check(sc, &o, &job) ||
        !tsr_compress_job_fetch(sc, &job, check_headers, &o))
        return TSR_FAILED;
    tsr_stack stack;
    tsr_drop_lists c;
    if (!tsr_drop_lists_read(sc, job.model, &o, &stack, &c))
        return TSR_FAILED;
    if (job.choices_path)
        TSR_PUSH(sc, &job.model->inputs, job.choices_path);
    bool ok = runs_model(&job, &o) ? drop_and_measure(sc, &job, &o, c, report)
                                   : drop_blindly(sc, &job, &o, &stack, c, report);
    return tsr_compress_job_end(sc, &job, ok);
}

tsr_status tsr_drop(tsr_context *context, const char *source, const char *destination,
                    const tsr_read_options *read, const tsr_write_options *write,
                    const tsr_drop_options *options)
{
    return tsr_job_run(context, drop, &(arguments){source, destination, read, write, options});
}
