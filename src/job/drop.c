/* drop: open, choose what goes, cut, save. */
#include "edit/drop/drop.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "edit/drop/layer_list.h"
#include "job/compress_job.h"
#include "job/job.h"
#include "job/score.h"
#include "layout/locate.h"
#include "layout/side_files/changes.h"
#include "model/dropped.h"

#define CHOICES                                                                                    \
    "pass --count N, or --blocks LIST, or --attn LIST and --mlp LIST, or --reserved FILE"

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_drop_options *options;
} arguments;

/* Flags for each layer, or NULL where that kind of cut was not asked for. */
typedef struct {
    const bool *blocks, *attn, *mlp;
} cut;

static const char *const targets[] = {"block", "attn", "mlp", "all"}, *const methods[] = {
                                                                          "similarity",
                                                                          "consecutive",
                                                                          "iterative", "loss"};

/* The place of a word in a list of them, or their number. */
static size_t index_of(const char *word, const char *const *words, size_t count)
{
    size_t index = 0;
    while (word && index < count && !tsr_equal(word, words[index]))
        index++;
    return index;
}

/* What a whole number, a percentage or a fraction below 1 comes to. False if it is none of them. */
static bool parse_count(const char *text, size_t present, uint64_t *count)
{
    double share;
    if (tsr_match(text, "#", count))
        return true;
    if (!tsr_parse_share(text, &share) || (share >= 1 && !tsr_ends_with(text, "%")))
        return false;
    *count = (uint64_t)(fmin(share, 2) * (double)present + 0.5);
    return true;
}

static bool has_scores(const tsr_drop_options *o)
{
    return o->scores || o->scores_report;
}

static bool check_choice(tsr_scope *sc, const tsr_drop_options *o)
{
    size_t method = index_of(o->method, methods, TSR_COUNT(methods));
    if (method == TSR_COUNT(methods))
        return tsr_fail(sc, "usage", NULL,
                        "drop has no method '%s'" TSR_FIX
                        "choose similarity, consecutive, iterative or loss",
                        o->method);
    if (o->scores && o->scores_report)
        return tsr_fail(sc, "usage", o->scores, "give the scores as a file or as text, not both");
    if (has_scores(o) && method != TSR_BY_SIMILARITY)
        return tsr_fail(sc, "usage", o->scores,
                        "--method %s measures for itself, and has no use for --scores" TSR_FIX
                        "leave out one of them",
                        o->method);
    return parse_count(o->count, 0, &(uint64_t){0}) ||
           tsr_fail(sc, "usage", NULL,
                    "--count needs a whole number, a share or a percentage, not '%s'" TSR_FIX
                    "pass 4, 0.25 or 25%%, say",
                    o->count);
}

/* With no choice, a drop only changes the form of an earlier one, which the config lists. */
static bool may_have_dropped(tsr_scope *sc, const tsr_compress_job *job)
{
    if (!tsr_source_is_on_hub(sc, job->source, &(tsr_hub_name){0}))
        return true;
    tsr_scope *quiet = tsr_scope_muted(sc);
    const char *folder = tsr_source_locate(quiet, job->source, job->read.layout, false);
    const tsr_json *config =
        folder ? tsr_json_load(quiet, tsr_path_join(sc, folder, "config.json"), json_type_object)
               : NULL;
    return tsr_json_get(config, tsr_drop_key(TSR_GROUP_ATTN)) ||
           tsr_json_get(config, tsr_drop_key(TSR_GROUP_DENSE));
}

static bool check_options(tsr_scope *sc, const tsr_drop_options *o, const tsr_compress_job *job)
{
    int choices = !!o->blocks + (o->attn || o->mlp) + !!o->reserved + !!o->count;
    if (choices > 1)
        return tsr_fail(sc, "usage", NULL, "say what to drop in one way only" TSR_FIX CHOICES);
    if (!o->count && (o->method || has_scores(o)))
        return tsr_fail(sc, "usage", NULL,
                        "--method and --scores are for choosing what to drop" TSR_FIX
                        "pass --count N, or leave them out");
    if (o->target ? !tsr_is_one_of(o->target, "block attn mlp all") : o->reserved != NULL)
        return tsr_fail(
            sc, "usage", o->reserved, "%s" TSR_FIX "pass --target block, attn, mlp or all",
            o->target ? "there is no such --target"
                      : "reserved_layers.json does not say what kind of layer it counts");
    const char *implied = o->blocks  ? "block"
                          : !choices ? ""
                          : !o->mlp  ? "attn all"
                          : !o->attn ? "mlp all"
                                     : "all";
    if (o->target && !o->reserved && !o->count && !tsr_is_one_of(o->target, implied))
        return tsr_fail(sc, "usage", NULL,
                        "--target %s does not go with these lists" TSR_FIX "leave it out",
                        o->target);
    if (o->compact && !job->layout->is_plain && !tsr_layout_is_hf(job->layout))
        return tsr_fail(sc, "usage", NULL,
                        "only transformers can run a compact model" TSR_FIX
                        "leave out --compact, or write --to hf");
    if (!tsr_layer_list_check(sc, "--blocks", o->blocks) ||
        !tsr_layer_list_check(sc, "--attn", o->attn) || !tsr_layer_list_check(sc, "--mlp", o->mlp))
        return false;
    if (!choices && !o->compact && !may_have_dropped(sc, job))
        return tsr_fail(sc, "usage", job->source, "there is nothing to drop" TSR_FIX CHOICES);
    return (!o->count || check_choice(sc, o)) &&
           (!job->choices_path || tsr_file_open(sc, job->choices_path));
}

static bool parse_list(tsr_scope *sc, const char *option, const char *text, uint64_t count,
                       const bool **flags)
{
    if (!text)
        return true;
    *flags = tsr_layer_list_parse(sc, option, text, count);
    return *flags;
}

static bool read_lists(tsr_scope *sc, const tsr_drop_options *o, uint64_t layers, cut *c)
{
    bool all = tsr_equal(o->target, "all");
    *c = (cut){0};
    if (all)
        c->attn = c->mlp = TSR_ARRAY(sc, bool, layers);
    if (!o->reserved)
        return parse_list(sc, "--blocks", o->blocks, layers, &c->blocks) &&
               parse_list(sc, "--attn", o->attn, layers, &c->attn) &&
               parse_list(sc, "--mlp", o->mlp, layers, &c->mlp);

    /* Jointly, the first half is attention and the second MLPs. */
    const bool *flags = tsr_reserved_read(sc, o->reserved, all ? 2 * layers : layers);
    if (!flags)
        return false;
    if (all)
        *c = (cut){.attn = flags, .mlp = flags + layers};
    else if (tsr_equal(o->target, "block"))
        c->blocks = flags;
    else if (tsr_equal(o->target, "attn"))
        c->attn = flags;
    else
        c->mlp = flags;
    return true;
}

static bool leaves_something(tsr_scope *sc, const tsr_model *model, cut c, uint64_t layers)
{
    for (uint64_t i = 0; i < layers; i++) {
        bool attn = (c.attn && c.attn[i]) || tsr_model_is_dropped(model, TSR_GROUP_ATTN, i);
        bool mlp = (c.mlp && c.mlp[i]) || tsr_model_is_dropped(model, TSR_GROUP_DENSE, i);
        if (!(c.blocks && c.blocks[i]) && !(attn && mlp))
            return true;
    }
    return tsr_fail(sc, "impossible", model->path,
                    "that would drop everything: nothing of the %" PRIu64
                    " blocks would be left" TSR_FIX "keep at least one of 0 to %" PRIu64,
                    layers, layers - 1);
}

static bool plan_cut(tsr_scope *sc, const tsr_model *model, const tsr_drop_options *o,
                     tsr_stack *stack, cut *c)
{
    if (!tsr_model_require_config(sc, model, TSR_ERROR) || !tsr_stack_find(sc, model, stack) ||
        !read_lists(sc, o, stack->count, c))
        return false;
    if (!c->blocks && !c->attn && !c->mlp && !o->count && !tsr_model_has_dropped(model))
        return tsr_fail(sc, "usage", model->path, "there is nothing to drop" TSR_FIX CHOICES);
    return leaves_something(sc, model, *c, stack->count);
}

static bool apply(tsr_scope *sc, tsr_model *model, cut c, bool compact)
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
    if (c.blocks && !(theirs && tsr_json_has(model->config, "layer_types")))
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

static void describe(tsr_scope *sc, cut c, uint64_t layers, tsr_json *report)
{
    tsr_json *dropped = tsr_json_set(sc, report, "dropped", tsr_json_object(sc));
    tsr_json_set(sc, dropped, "blocks", tsr_layer_list_json(sc, c.blocks, layers, true));
    tsr_json_set(sc, dropped, "attn", tsr_layer_list_json(sc, c.attn, layers, true));
    tsr_json_set(sc, dropped, "mlp", tsr_layer_list_json(sc, c.mlp, layers, true));
}

static bool drop_blindly(tsr_scope *sc, tsr_compress_job *job, const tsr_drop_options *o,
                         const tsr_stack *stack, cut c, tsr_json *report)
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

static bool read_choice(tsr_scope *sc, const tsr_compress_job *job, const tsr_model *model,
                        const tsr_drop_options *o, tsr_drop_choice *choice)
{
    *choice =
        (tsr_drop_choice){(tsr_drop_target)index_of(o->target, targets, TSR_COUNT(targets)),
                          (tsr_drop_method)index_of(o->method, methods, TSR_COUNT(methods)),
                          .periodic = tsr_save_limits(job->layout, model, &job->write).periodic};
    size_t present = tsr_drop_candidates(model, choice->target),
           most = present - (present && (choice->target == TSR_DROP_BLOCKS ||
                                         present == tsr_drop_candidates(model, TSR_DROP_ALL)));
    if (!most)
        return tsr_fail(sc, "impossible", model->path,
                        "the model has no %s that it could do without",
                        choice->target == TSR_DROP_BLOCKS ? "block" : "such sublayer");
    uint64_t count;
    if (!parse_count(o->count, present, &count) || !count || count > most)
        return tsr_fail(sc, "usage", model->path,
                        "--count %s does not come to between 1 and %zu of the %zu that --target %s "
                        "leaves to choose from" TSR_FIX
                        "pass a number in that range, or a percentage such as 25%%",
                        o->count, most, present, targets[choice->target]);
    choice->count = count;
    return tsr_drop_check(sc, model, choice);
}

static bool take_choice(tsr_scope *sc, tsr_compress_job *job, const tsr_drop_options *o,
                        tsr_drop_choice *choice)
{
    if (!read_choice(sc, job, job->model, o, choice))
        return false;
    tsr_compress_job_note(sc, job, "--count", o->count);
    tsr_compress_job_note(sc, job, "--method", methods[choice->method]);
    tsr_json_set_text(sc, job->result, "method", methods[choice->method]);
    if (has_scores(o))
        choice->scores = tsr_scores_read(sc, o->scores, o->scores_report, job->model);
    return !has_scores(o) || choice->scores;
}

static cut cut_of(tsr_scope *sc, tsr_drop_target target, const bool *sublayers, uint64_t layers)
{
    bool *attn = TSR_ARRAY(sc, bool, layers), *mlp = TSR_ARRAY(sc, bool, layers);
    for (uint64_t i = 0; i < layers; i++) {
        attn[i] = sublayers[tsr_sublayer_index(i, TSR_ATTENTION)];
        mlp[i] = sublayers[tsr_sublayer_index(i, TSR_MLP)];
    }
    return target == TSR_DROP_BLOCKS ? (cut){.blocks = attn}
                                     : (cut){NULL, target == TSR_DROP_MLP ? NULL : attn,
                                             target == TSR_DROP_ATTN ? NULL : mlp};
}

static const bool *sublayers_of(tsr_scope *sc, cut c, uint64_t layers)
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

static void note_options(tsr_scope *sc, tsr_compress_job *job, const tsr_drop_options *o)
{
    tsr_compress_job_note(sc, job, "--blocks", o->blocks);
    tsr_compress_job_note(sc, job, "--attn", o->attn);
    tsr_compress_job_note(sc, job, "--mlp", o->mlp);
    tsr_compress_job_note(sc, job, "--reserved", o->reserved);
    tsr_compress_job_note(sc, job, "--target", o->target);
    const char *report = o->scores_report; /* whose hash keeps other scores' work apart */
    tsr_compress_job_note(
        sc, job, "--scores",
        report ? tsr_format(sc, "SCORES-%016" PRIx64, tsr_hash(0, report, strlen(report)))
               : o->scores);
    tsr_compress_job_note(sc, job, "--compact", o->compact ? "" : NULL);
}

static bool preflight(tsr_scope *sc, tsr_compress_job *job, cut c, bool compact, tsr_json *report)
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

static bool drop_and_measure(tsr_scope *sc, tsr_compress_job *job, const tsr_drop_options *o, cut c,
                             tsr_json *report)
{
    tsr_drop_choice choice = {0};
    job->heals = o->count && !o->method;
    if (!tsr_compress_job_open(sc, job, false) || (o->count && !take_choice(sc, job, o, &choice)))
        return false;
    note_options(sc, job, o);
    uint64_t layers = job->model->dims.layers;
    if (o->count)
        c = cut_of(sc, choice.target, tsr_drop_last(sc, job->model, &choice), layers);
    if (!preflight(sc, job, c, o->compact, report) ||
        !tsr_compress_job_begin(sc, job, workload_of(job, &choice), report))
        return false;
    if (job->write.dry_run) {
        describe(sc, o->count ? (cut){0} : c, layers, report);
        return true;
    }

    tsr_calibration choosing = job->setup.calibration;
    choosing.windows = tsr_sequences_part(choosing.windows, 0, windows_to_choose_on(job, &choice));
    job->spec.dropped = o->count ? tsr_drop_choose(sc, job->model, &choosing, &choice)
                                 : sublayers_of(sc, c, layers);
    if (!job->spec.dropped)
        return false;
    if (o->count)
        c = cut_of(sc, choice.target, job->spec.dropped, layers);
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
    return o->count || job->options.heal || tsr_has_data(&job->setup.engine);
}

static bool check_headers(tsr_scope *sc, const tsr_compress_job *job, tsr_model *model,
                          const void *options)
{
    const tsr_drop_options *o = options;
    return plan_cut(sc, model, o, &(tsr_stack){0}, &(cut){0}) &&
           (!runs_model(job, o) || tsr_model_is_runnable(sc, model)) &&
           (!o->count || read_choice(sc, job, model, o, &(tsr_drop_choice){0}));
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
        !check_options(sc, &o, &job) || !tsr_compress_job_fetch(sc, &job, check_headers, &o))
        return TSR_FAILED;
    tsr_stack stack;
    cut c;
    if (!plan_cut(sc, job.model, &o, &stack, &c))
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
