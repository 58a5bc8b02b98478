/* What shrink chose, as plain commands; and what it chose from. */
#include "job/shrink.h"

#include <math.h>

#include "base/path.h"
#include "engine/network.h"
#include "job/outcome.h"
#include "job/shapes.h"
#include "job/train_options.h"
#include "layout/gguf/gguf.h"

/* ---- Steps ---------------------------------------------------------------------------------- */

#define READING "--from* --like* --tokenizer* --set*"
#define RUNNING "--data* --text-field* --no-shuffle --samples* --device* --no-heal"
#define WRITING "--max-shard-size* --instruct --chat-template*"

typedef struct {
    tsr_scope *sc;
    const tsr_compress_job *job;
    tsr_json *steps;
    const char *source; /* of the next */
} chain;

/* The record's command spells these out even if the user did not. */
static bool was_given(const tsr_engine_options *engine, const char *word)
{
    return (engine->precision && tsr_after(word, "--precision")) ||
           (engine->window_tokens && tsr_after(word, "--seq-len")) ||
           (engine->seed && tsr_after(word, "--seed"));
}

/* With those of the job's own options that apply. All but the last write beside the destination. */
static void add_step(chain *c, const char *command, const char *options, bool is_last)
{
    bool runs = !tsr_equal(command, "convert");
    tsr_scope *sc = c->sc;
    size_t number = tsr_json_count(c->steps) + 1;
    const char *destination = c->job->destination;
    if (!is_last)
        destination = tsr_format(sc, "%s-step%zu", tsr_path_trim(sc, destination), number);
    tsr_strings words = {0};
    TSR_PUSH(sc, &words,
             tsr_format(sc, "tonsor %s %s %s%s", command, tsr_shell_word(sc, c->source),
                        tsr_shell_word(sc, destination), options));
    TSR_EACH(const char *const, word, &c->job->command)
        if ((runs && (tsr_match_any(*word, RUNNING) || was_given(&c->job->setup.engine, *word))) ||
            (number == 1 && tsr_match_any(*word, READING)) ||
            (is_last && tsr_match_any(*word, WRITING)))
            TSR_PUSH(sc, &words, *word);
    tsr_json_push(sc, c->steps, tsr_json_text(sc, tsr_join(sc, &words, " ")));
    c->source = destination;
}

static const char *option_text(tsr_scope *sc, const char *option, const char *value)
{
    return value ? tsr_format(sc, " %s %s", option, value) : "";
}

static const char *count_option(tsr_scope *sc, const char *option, uint64_t count)
{
    return count ? tsr_format(sc, " %s %" PRIu64, option, count) : "";
}

static void add_cuts(chain *c, const tsr_model *whole)
{
    tsr_scope *sc = c->sc;
    const tsr_compress_spec *spec = &c->job->spec;
    tsr_strings blocks = {0};
    for (size_t layer = 0; spec->dropped && layer < whole->dims.layers; layer++)
        if (spec->dropped[tsr_sublayer_index(layer, TSR_ATTENTION)])
            TSR_PUSH(sc, &blocks, tsr_format(sc, "%zu", layer));
    if (blocks.count)
        add_step(c, "drop",
                 tsr_format(sc, " --blocks %s%s", tsr_join(sc, &blocks, ","),
                            c->job->heals ? " --heal" : ""),
                 false);
    if (spec->ffn || spec->experts.count)
        add_step(c, "shear",
                 tsr_format(sc, "%s%s", count_option(sc, "--ffn", spec->ffn),
                            count_option(sc, "--experts", spec->experts.count)),
                 false);
}

/* Rounded down, unless the smallest types need the rest of the digits. */
static const char *bits_text(tsr_scope *sc, const tsr_shrink_plan *plan)
{
    double bits = floor(1000 * plan->bits) / 1000,
           spare = 1 - (double)plan->budget.budget.least_bytes / (double)plan->budget.bytes;
    return tsr_real_text(sc, 1 - bits / plan->bits < spare ? bits : plan->bits);
}

static const char *quantizing_options(tsr_scope *sc, const tsr_compress_job *c,
                                      const tsr_shrink_plan *plan)
{
    if (c->layout == &tsr_gguf_layout)
        return option_text(sc, "--bits", bits_text(sc, plan));
    return tsr_format(sc, " --type %s --group-size %" PRId64 "%s", c->write.dtype,
                      c->write.group_size, option_text(sc, "--format", c->write.format));
}

static const char *recovery_text(tsr_scope *sc, const tsr_compress_job *c)
{
    if (c->recovery.deadline > 0 && c->history.tokens)
        return tsr_budget_text(sc, (tsr_budget){.tokens = c->history.tokens});
    return c->options.recover;
}

void tsr_shrink_describe_steps(tsr_scope *sc, const tsr_shrinker *s, const tsr_shrink_plan *plan,
                               tsr_json *report)
{
    const tsr_compress_job *job = &s->job;
    chain c = {sc, job, tsr_json_set(sc, report, "steps", tsr_json_array(sc)), job->source};
    bool is_named = job->layout == tsr_save_layout(sc, job->destination, &(tsr_write_options){0});
    const char *layout = option_text(sc, "--to", is_named ? NULL : job->layout->name);
    if (!plan) {
        add_step(&c, "convert",
                 tsr_format(sc, "%s%s", layout, option_text(sc, "--dtype", job->write.dtype)),
                 true);
        return;
    }
    if (s->narrows_floats)
        add_step(&c, "convert", " --dtype bf16", false);
    add_cuts(&c, s->whole);
    add_step(&c, "quantize",
             tsr_format(sc, "%s%s%s", layout, quantizing_options(sc, job, plan),
                        option_text(sc, "--recover", recovery_text(sc, job))),
             true);
}

/* ---- Candidates ----------------------------------------------------------------------------- */

static void add_candidate(tsr_scope *sc, const tsr_shrinker *s, tsr_json *list, tsr_estimate e,
                          const char *basis)
{
    static const char *const kinds[] = {"layers", "ffn", "experts"};
    tsr_json *json = tsr_json_push(sc, list, tsr_json_object(sc)),
             *cuts = tsr_json_set(sc, json, "cuts", tsr_json_array(sc));
    for (tsr_cut_kind kind = 0; kind < TSR_CUT_KINDS; kind++)
        if (e.choice.of[kind])
            tsr_json_push(sc, cuts, tsr_json_text(sc, kinds[kind]));
    tsr_shape_describe(sc, json, "shape",
                       s->whole ? tsr_cuts_shape(&s->cuts, e.choice).dims : s->job.model->dims);
    tsr_json_set_count(sc, json, "bytes", e.bytes);
    tsr_figure_set(sc, json, "kl_divergence", e.divergence);
    tsr_json_set_text(sc, json, "basis", basis);
    tsr_json_set_bool(sc, json, "chosen", tsr_equal(basis, "result"));
}

/* For one kind of cut or, past the last kind, for none: that begins at its least size. */
static void add_curve(tsr_scope *sc, const tsr_shrinker *s, tsr_json *list, tsr_cut_kind kind)
{
    static const double shares[] = {0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5};
    const tsr_cut_choice none = {0};
    uint64_t least = tsr_search_estimate(sc, &s->search, none, 0).bytes, last = 0;
    for (size_t i = 0; i < TSR_COUNT(shares); i++) {
        uint64_t room = (uint64_t)(shares[i] * (double)tsr_shrink_room(s));
        tsr_estimate e = kind < TSR_CUT_KINDS ? tsr_search_kind(sc, &s->search, kind, room)
                                              : tsr_search_estimate(sc, &s->search, none,
                                                                    room < least ? least : room);
        e.bytes += s->overhead;
        if (!isfinite(e.divergence) || e.bytes == last)
            continue;
        add_candidate(sc, s, list, e, "estimate");
        last = e.bytes;
    }
}

void tsr_shrink_describe_candidates(tsr_scope *sc, const tsr_shrinker *s, tsr_cut_choice chosen,
                                    tsr_json *report)
{
    tsr_json *list = tsr_json_array(sc), *healing = tsr_json_get(report, "candidates");
    if (healing)
        tsr_json_set(sc, report, "healing_candidates", healing);
    tsr_json_set(sc, report, "candidates", list);
    if (s->is_measured)
        add_curve(sc, s, list, TSR_CUT_KINDS);
    for (tsr_cut_kind kind = 0; s->is_measured && kind < TSR_CUT_KINDS; kind++)
        add_curve(sc, s, list, kind);
    TSR_EACH(const tsr_estimate, mix, &s->best)
        if (tsr_cut_count(mix->choice) > 1)
            add_candidate(sc, s, list,
                          (tsr_estimate){mix->choice, mix->bytes + s->overhead, mix->divergence},
                          "estimate");
    TSR_EACH(const tsr_estimate, tried, &s->tried)
        add_candidate(sc, s, list, *tried, "trial");
    tsr_estimate result = {chosen, s->job.output.bytes,
                           tsr_json_get_real(report, "kl_divergence", NAN)};
    add_candidate(sc, s, list, result, "result");
}
