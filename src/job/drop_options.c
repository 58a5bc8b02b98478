/* What drop's options ask for: lists of layers, or a number of them to choose. */
#include "job/drop_options.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "edit/drop/layer_list.h"
#include "job/score.h"
#include "layout/locate.h"
#include "model/dropped.h"

#define CHOICES                                                                                    \
    "pass --count N, or --blocks LIST, or --attn LIST and --mlp LIST, or --reserved FILE"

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
    return tsr_parse_count(o->count, 0, &(uint64_t){0}) ||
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

bool tsr_drop_options_check(tsr_scope *sc, const tsr_drop_options *o, const tsr_compress_job *job)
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

void tsr_drop_options_note(tsr_scope *sc, tsr_compress_job *job, const tsr_drop_options *o)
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

/* ---- Lists ----------------------------------------------------------------------------------- */

static bool parse_list(tsr_scope *sc, const char *option, const char *text, uint64_t count,
                       const bool **flags)
{
    if (!text)
        return true;
    *flags = tsr_layer_list_parse(sc, option, text, count);
    return *flags;
}

static bool read_lists(tsr_scope *sc, const tsr_drop_options *o, uint64_t layers, tsr_drop_lists *c)
{
    bool all = tsr_equal(o->target, "all");
    *c = (tsr_drop_lists){0};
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
        *c = (tsr_drop_lists){.attn = flags, .mlp = flags + layers};
    else if (tsr_equal(o->target, "block"))
        c->blocks = flags;
    else if (tsr_equal(o->target, "attn"))
        c->attn = flags;
    else
        c->mlp = flags;
    return true;
}

static bool leaves_something(tsr_scope *sc, const tsr_model *model, tsr_drop_lists c,
                             uint64_t layers)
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

bool tsr_drop_lists_read(tsr_scope *sc, const tsr_model *model, const tsr_drop_options *o,
                         tsr_stack *stack, tsr_drop_lists *c)
{
    if (!tsr_model_require_config(sc, model, TSR_ERROR) || !tsr_stack_find(sc, model, stack) ||
        !read_lists(sc, o, stack->count, c))
        return false;
    if (!c->blocks && !c->attn && !c->mlp && !o->count && !tsr_model_has_dropped(model))
        return tsr_fail(sc, "usage", model->path, "there is nothing to drop" TSR_FIX CHOICES);
    return leaves_something(sc, model, *c, stack->count);
}

/* ---- A number to choose ---------------------------------------------------------------------- */

bool tsr_drop_choice_read(tsr_scope *sc, const tsr_compress_job *job, const tsr_model *model,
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
    if (!tsr_parse_count(o->count, present, &count) || !count || count > most)
        return tsr_fail(sc, "usage", model->path,
                        "--count %s does not come to between 1 and %zu of the %zu that --target %s "
                        "leaves to choose from" TSR_FIX
                        "pass a number in that range, or a percentage such as 25%%",
                        o->count, most, present, targets[choice->target]);
    choice->count = count;
    return tsr_drop_check(sc, model, choice);
}

bool tsr_drop_choice_take(tsr_scope *sc, tsr_compress_job *job, const tsr_drop_options *o,
                          tsr_drop_choice *choice)
{
    if (!tsr_drop_choice_read(sc, job, job->model, o, choice))
        return false;
    tsr_compress_job_note(sc, job, "--count", o->count);
    tsr_compress_job_note(sc, job, "--method", methods[choice->method]);
    tsr_json_set_text(sc, job->result, "method", methods[choice->method]);
    if (has_scores(o))
        choice->scores = tsr_scores_read(sc, o->scores, o->scores_report, job->model);
    return !has_scores(o) || choice->scores;
}
