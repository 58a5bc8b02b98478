/* Choosing the blocks or sublayers to drop. A candidate is known by its first sublayer. */
#include "compress/depth/score.h"

#include <math.h>

#include "base/context.h"
#include "base/rank.h"
#include "eval/evaluate.h"
#include "layout/gguf/gguf.h"
#include "model/config.h"
#include "model/dropped.h"

typedef struct {
    tsr_scope *sc;
    const tsr_model *model;
    const tsr_calibration *calibration;
    tsr_drop_target target;
    size_t sublayers;
    bool *dropped;
    const char **needs; /* for each candidate, why it must stay, or NULL */
    const char *spared; /* says so of the first that was passed over for that */

    /* Where the blocks that stay must have a period. */
    tsr_gguf_periods periods; /* with no kinds elsewhere */
    size_t staying;
    bool *reached;    /* [staying + 1], for holds_period */
    bool passed_over; /* a candidate, for that reason */
} chooser;

/* A block whose halves were both dropped earlier is still there, and the best one to remove. */
static bool is_candidate(const tsr_model *model, tsr_drop_target target, size_t sublayer)
{
    bool mlp = tsr_sublayer_kind_of(sublayer) == TSR_MLP;
    if (target == TSR_DROP_BLOCKS)
        return !mlp;
    return (target == TSR_DROP_ALL || mlp == (target == TSR_DROP_MLP)) &&
           !tsr_model_is_dropped(model, mlp ? TSR_GROUP_DENSE : TSR_GROUP_ATTN,
                                 tsr_sublayer_layer(sublayer));
}

size_t tsr_drop_candidates(const tsr_model *model, tsr_drop_target target)
{
    size_t count = 0;
    for (size_t i = 0; i < TSR_SUBLAYERS_PER_BLOCK * model->dims.layers; i++)
        count += is_candidate(model, target, i);
    return count;
}

static bool is_open(const chooser *c, size_t sublayer)
{
    return is_candidate(c->model, c->target, sublayer) && !c->dropped[sublayer];
}

static tsr_group group_of(const chooser *c, size_t sublayer)
{
    return c->target == TSR_DROP_BLOCKS                ? TSR_GROUP_BLOCK
           : tsr_sublayer_kind_of(sublayer) == TSR_MLP ? TSR_GROUP_DENSE
                                                       : TSR_GROUP_ATTN;
}

static void flag(const chooser *c, size_t sublayer, bool dropped)
{
    c->dropped[sublayer] = c->dropped[sublayer + (c->target == TSR_DROP_BLOCKS)] = dropped;
}

/* ---- What the model needs ------------------------------------------------------------------- */

static const char *need_of(const chooser *c, size_t sublayer, const char *why)
{
    return why ? tsr_format(c->sc, "%s %zu %s", tsr_drop_noun(group_of(c, sublayer)),
                            tsr_sublayer_layer(sublayer), why)
               : NULL;
}

static void find_needs(chooser *c, size_t count)
{
    const char *key = c->target == TSR_DROP_BLOCKS ? tsr_numbering_key(c->model) : NULL;
    c->needs = TSR_ARRAY(c->sc, const char *, c->sublayers);
    for (size_t i = 0; i < c->sublayers; i++) {
        size_t layer = tsr_sublayer_layer(i);
        if (!is_open(c, i))
            continue;
        c->needs[i] = need_of(
            c, i,
            key && layer + count < c->model->dims.layers
                ? tsr_format(c->sc, "is not among the last, and the config's %s goes by number",
                             key)
                : tsr_why_needed(c->model, group_of(c, i), layer, NULL));
    }
}

/* Why the flagged candidates cannot all go, or NULL. */
static const char *unmet_need(const chooser *c)
{
    tsr_scope *tmp = tsr_scope_child(c->sc);
    bool *gone = TSR_ARRAY(tmp, bool, c->model->dims.layers);
    for (size_t layer = 0; layer < c->model->dims.layers; layer++)
        gone[layer] = c->dropped[tsr_sublayer_index(layer, TSR_ATTENTION)];
    const char *need = NULL;
    for (size_t i = 0; !need && i < c->sublayers; i++) {
        if (!c->dropped[i] || !is_candidate(c->model, c->target, i))
            continue;
        need = c->needs[i];
        if (!need && c->target == TSR_DROP_BLOCKS)
            need = need_of(c, i,
                           tsr_why_needed(c->model, TSR_GROUP_BLOCK, tsr_sublayer_layer(i), gone));
    }
    tsr_scope_free(tmp);
    return need;
}

/* ---- Periods -------------------------------------------------------------------------------- */

/* Whether the blocks that are left hold as many as must stay, in that period, and with all that
 * are needed among them. */
static bool holds_period(const chooser *c, size_t period)
{
    bool *reached = c->reached;
    memset(reached, 0, c->staying + 1);
    reached[0] = true;
    for (size_t layer = 0; layer < c->model->dims.layers; layer++) {
        size_t first = tsr_sublayer_index(layer, TSR_ATTENTION);
        for (size_t kept = c->staying + 1; !c->dropped[first] && kept--;)
            reached[kept] = (reached[kept] && !c->needs[first]) ||
                            (kept && reached[kept - 1] &&
                             tsr_gguf_block_fits(&c->periods, layer, kept - 1, period));
    }
    return reached[c->staying];
}

static bool can_finish(const chooser *c)
{
    for (size_t period = c->periods.least_period; c->periods.kinds && period <= c->staying;
         period++)
        if (holds_period(c, period))
            return true;
    return !c->periods.kinds;
}

/* Drops these open candidates, unless the choice could then not be finished. */
static bool try_dropping(chooser *c, const size_t *sublayers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        flag(c, sublayers[i], true);
    const char *need = unmet_need(c);
    if (!need && can_finish(c))
        return true;
    for (size_t i = 0; i < count; i++)
        flag(c, sublayers[i], false);
    c->spared = c->spared ? c->spared : need;
    c->passed_over |= !need;
    return false;
}

/* ---- Methods -------------------------------------------------------------------------------- */

static double similarity(const chooser *c, const tsr_scores *s, size_t sublayer)
{
    double value =
        (c->target == TSR_DROP_BLOCKS                ? s->block
         : tsr_sublayer_kind_of(sublayer) == TSR_MLP ? s->mlp
                                                     : s->attn)[tsr_sublayer_layer(sublayer)];
    return isnan(value) ? 1 : value;
}

/* `worth` is NaN for all that are not open. */
static void drop_best(chooser *c, const double *worth, size_t count)
{
    const size_t *order = tsr_ranking(c->sc, worth, c->sublayers);
    for (size_t i = 0; count && i < c->sublayers; i++)
        if (is_open(c, order[i]) && try_dropping(c, &order[i], 1))
            count--;
}

static void drop_most_similar(chooser *c, const tsr_scores *scores, size_t count)
{
    double *worth = TSR_ARRAY(c->sc, double, c->sublayers);
    for (size_t i = 0; i < c->sublayers; i++)
        worth[i] = is_open(c, i) ? similarity(c, scores, i) : NAN;
    drop_best(c, worth, count);
}

/* A run of blocks is judged by its two ends. Sublayers of one kind have others between them, so a
 * run of sublayers is judged by the sum of their similarities. Without scores, the last is best. */
static bool drop_run(chooser *c, const tsr_scores *scores, size_t count)
{
    size_t *open = TSR_ARRAY(c->sc, size_t, c->sublayers), total = 0;
    for (size_t i = 0; i < c->sublayers; i++)
        if (is_open(c, i))
            open[total++] = i;
    double *worth = TSR_ARRAY(c->sc, double, total);
    for (size_t first = 0; first + count <= total; first++)
        for (size_t i = first; i < first + count; i++)
            worth[first] = !scores ? (double)first
                           : c->target == TSR_DROP_BLOCKS
                               ? scores->run[first]
                               : worth[first] + similarity(c, scores, open[i]);
    const size_t *order = tsr_ranking(c->sc, worth, total - count + 1);
    for (size_t i = 0; i + count <= total; i++)
        if (try_dropping(c, open + order[i], count))
            return true;
    return false;
}

/* Whether there are so many to take. */
static bool drop_last(chooser *c, const tsr_drop_choice *choice)
{
    size_t left = choice->count;
    if (choice->method == TSR_CONSECUTIVE)
        return drop_run(c, NULL, left);
    for (size_t i = c->sublayers; left && i--;)
        if (is_open(c, i) && try_dropping(c, &i, 1))
            left--;
    return !left && can_finish(c);
}

static bool drop_least_missed(chooser *c, size_t round)
{
    tsr_evaluation job = {c->model, NULL, c->dropped, c->calibration->windows,
                          c->calibration->resources};
    double *worth = TSR_ARRAY(c->sc, double, c->sublayers);
    tsr_step *step =
        tsr_step_new(c->sc, c->calibration->work, tsr_format(c->sc, "choosing-%zu", round + 1),
                     c->sublayers, "sublayers");
    tsr_step_add_result(step, worth, c->sublayers * sizeof *worth);
    if (!tsr_step_resume(step))
        return false;
    for (size_t i = 0; i < c->sublayers; i++) {
        if (!is_open(c, i) || !try_dropping(c, &i, 1)) {
            worth[i] = NAN;
            continue;
        }
        if (i >= step->done) {
            tsr_eval_result result;
            if (!tsr_evaluate(c->sc, &job, &result))
                return false;
            worth[i] = -fmin(result.loss, 1e30);
            if (!tsr_step_save(step, i + 1))
                return false;
        }
        flag(c, i, false);
    }
    drop_best(c, worth, 1);
    return step->done == step->total || tsr_step_save(step, step->total);
}

/* ---- Choosing ------------------------------------------------------------------------------- */

static chooser chooser_for(tsr_scope *sc, const tsr_model *model,
                           const tsr_calibration *calibration, const tsr_drop_choice *choice)
{
    size_t layers = model->dims.layers;
    chooser c = {sc,
                 model,
                 calibration,
                 choice->target,
                 TSR_SUBLAYERS_PER_BLOCK * layers,
                 .dropped = TSR_ARRAY(sc, bool, TSR_SUBLAYERS_PER_BLOCK *layers)};
    find_needs(&c, choice->count);
    if (!choice->periodic || choice->target != TSR_DROP_BLOCKS)
        return c;
    c.periods = tsr_gguf_periods_of(sc, model);
    c.staying = layers - choice->count;
    c.reached = TSR_ARRAY(sc, bool, c.staying + 1);
    return c;
}

bool tsr_drop_is_possible(tsr_scope *sc, const tsr_model *model, const tsr_drop_choice *choice)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    chooser c = chooser_for(tmp, model, NULL, choice);
    bool is_possible = drop_last(&c, choice);
    tsr_scope_free(tmp);
    return is_possible;
}

bool tsr_drop_check(tsr_scope *sc, const tsr_model *model, const tsr_drop_choice *choice)
{
    const char *in_a_row = choice->method == TSR_CONSECUTIVE ? " in a row" : "";
    tsr_drop_choice freely = *choice;
    freely.periodic = false;
    chooser c = chooser_for(sc, model, NULL, &freely);
    if (!drop_last(&c, &freely))
        return tsr_fail(sc, "impossible", model->path,
                        "the model has no %zu%s that it could do without: %s" TSR_FIX
                        "drop fewer, or others",
                        choice->count, in_a_row, c.spared);
    return tsr_drop_is_possible(sc, model, choice) ||
           tsr_fail(sc, "cannot-express", model->path,
                    "llama.cpp makes every Nth block of another kind, and no %zu blocks%s can be "
                    "dropped so that the layer_types of the rest follow such a period" TSR_FIX
                    "drop another number, or keep Hugging Face's layout",
                    choice->count, in_a_row);
}

const size_t *tsr_drop_order(tsr_scope *sc, const tsr_model *model, const tsr_scores *scores)
{
    chooser c = chooser_for(sc, model, NULL, &(tsr_drop_choice){.count = model->dims.layers});
    double *worth = TSR_ARRAY(sc, double, model->dims.layers);
    for (size_t layer = 0; layer < model->dims.layers; layer++) {
        size_t first = tsr_sublayer_index(layer, TSR_ATTENTION);
        worth[layer] = c.needs[first]                        ? -INFINITY
                       : scores && !tsr_numbering_key(model) ? similarity(&c, scores, first)
                                                             : (double)layer;
    }
    return tsr_ranking(sc, worth, model->dims.layers);
}

bool *tsr_drop_last(tsr_scope *sc, const tsr_model *model, const tsr_drop_choice *choice)
{
    chooser c = chooser_for(sc, model, NULL, choice);
    drop_last(&c, choice);
    return c.dropped;
}

bool *tsr_drop_choose(tsr_scope *sc, const tsr_model *model, const tsr_calibration *calibration,
                      const tsr_drop_choice *choice)
{
    chooser c = chooser_for(sc, model, calibration, choice);
    bool at_once = choice->method == TSR_BY_SIMILARITY || choice->method == TSR_CONSECUTIVE,
         spans = choice->method == TSR_CONSECUTIVE && choice->target == TSR_DROP_BLOCKS;
    for (size_t round = 0; round < (at_once ? 1 : choice->count); round++) {
        tsr_scores scores;
        if (choice->method == TSR_BY_LOSS) {
            if (!drop_least_missed(&c, round))
                return NULL;
            continue;
        }
        if (choice->scores)
            scores = *choice->scores;
        else if (!tsr_scores_measure(sc, model, calibration, c.dropped, spans ? choice->count : 0,
                                     &scores))
            return NULL;
        if (choice->method == TSR_CONSECUTIVE)
            drop_run(&c, &scores, choice->count);
        else
            drop_most_similar(&c, &scores, at_once ? choice->count : 1);
    }
    if (c.spared && !calibration->is_trial)
        tsr_note(sc, "cannot-express", model->path, "not all were free to go: %s", c.spared);
    if (c.passed_over)
        tsr_warn(sc, "cannot-express", model->path,
                 "llama.cpp makes every Nth block of another kind, so blocks whose going would "
                 "break such a period were passed over, and the cut may be the worse for it" TSR_FIX
                 "Hugging Face's layout leaves the choice free");
    return c.dropped;
}
