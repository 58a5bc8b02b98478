/* Choosing the blocks or sublayers to drop. A candidate is known by its first sublayer. */
#include "compress/score.h"

#include <math.h>

#include "base/context.h"
#include "engine/evaluate.h"
#include "model/dropped.h"

typedef struct {
    tsr_scope *sc;
    const tsr_model *model;
    const tsr_calibration *calibration;
    tsr_drop_target target;
    size_t sublayers;
    bool *dropped;
} chooser;

/* A block whose halves were both dropped earlier is still there, and the best one to remove. */
static bool is_candidate(const tsr_model *model, tsr_drop_target target, size_t sublayer)
{
    bool mlp = sublayer % 2;
    if (target == TSR_DROP_BLOCKS)
        return !mlp;
    return (target == TSR_DROP_ALL || mlp == (target == TSR_DROP_MLP)) &&
           !tsr_model_is_dropped(model, mlp ? TSR_GROUP_DENSE : TSR_GROUP_ATTN, sublayer / 2);
}

size_t tsr_drop_candidates(const tsr_model *model, tsr_drop_target target)
{
    size_t count = 0;
    for (size_t i = 0; i < 2 * model->dims.layers; i++)
        count += is_candidate(model, target, i);
    return count;
}

static bool is_open(const chooser *c, size_t sublayer)
{
    return is_candidate(c->model, c->target, sublayer) && !c->dropped[sublayer];
}

static void flag(const chooser *c, size_t sublayer, bool dropped)
{
    c->dropped[sublayer] = c->dropped[sublayer + (c->target == TSR_DROP_BLOCKS)] = dropped;
}

static double similarity(const chooser *c, const tsr_scores *s, size_t sublayer)
{
    double value = (c->target == TSR_DROP_BLOCKS ? s->block
                    : sublayer % 2               ? s->mlp
                                                 : s->attn)[sublayer / 2];
    return isnan(value) ? 1 : value;
}

/* `worth` is NaN for all that are not open. */
static void drop_best(const chooser *c, const double *worth, size_t count)
{
    const size_t *order = tsr_ranking(c->sc, worth, c->sublayers);
    for (size_t i = 0; i < count; i++)
        flag(c, order[i], true);
}

static void drop_most_similar(const chooser *c, const tsr_scores *scores, size_t count)
{
    double *worth = TSR_ARRAY(c->sc, double, c->sublayers);
    for (size_t i = 0; i < c->sublayers; i++)
        worth[i] = is_open(c, i) ? similarity(c, scores, i) : NAN;
    drop_best(c, worth, count);
}

/* A run of blocks is judged by its two ends. Sublayers of one kind have others between them, so a
 * run of sublayers is judged by the sum of their similarities. */
static void drop_run(const chooser *c, const tsr_scores *scores, size_t count)
{
    size_t *open = TSR_ARRAY(c->sc, size_t, c->sublayers), total = 0;
    for (size_t i = 0; i < c->sublayers; i++)
        if (is_open(c, i))
            open[total++] = i;
    double *worth = TSR_ARRAY(c->sc, double, total);
    for (size_t first = 0; first + count <= total; first++)
        for (size_t i = first; i < first + count; i++)
            worth[first] = c->target == TSR_DROP_BLOCKS
                               ? scores->span[first]
                               : worth[first] + similarity(c, scores, open[i]);
    size_t best = *tsr_ranking(c->sc, worth, total - count + 1);
    for (size_t i = best; i < best + count; i++)
        flag(c, open[i], true);
}

static bool drop_least_missed(const chooser *c)
{
    tsr_evaluation job = {c->model, NULL, c->dropped, c->calibration->windows,
                          c->calibration->resources};
    double *worth = TSR_ARRAY(c->sc, double, c->sublayers);
    for (size_t i = 0; i < c->sublayers; i++) {
        tsr_verdict verdict;
        worth[i] = NAN;
        if (!is_open(c, i))
            continue;
        flag(c, i, true);
        if (!tsr_evaluate(c->sc, &job, &verdict))
            return false;
        flag(c, i, false);
        worth[i] = -fmin(verdict.loss, 1e30);
    }
    drop_best(c, worth, 1);
    return true;
}

static chooser chooser_for(tsr_scope *sc, const tsr_model *model,
                           const tsr_calibration *calibration, tsr_drop_target target)
{
    return (chooser){sc,
                     model,
                     calibration,
                     target,
                     2 * model->dims.layers,
                     TSR_ARRAY(sc, bool, 2 * model->dims.layers)};
}

bool *tsr_drop_last(tsr_scope *sc, const tsr_model *model, const tsr_drop_choice *choice)
{
    chooser c = chooser_for(sc, model, NULL, choice->target);
    for (size_t i = c.sublayers, left = choice->count; left && i--;) {
        if (is_open(&c, i)) {
            flag(&c, i, true);
            left--;
        }
    }
    return c.dropped;
}

bool *tsr_drop_choose(tsr_scope *sc, const tsr_model *model, const tsr_calibration *calibration,
                      const tsr_drop_choice *choice)
{
    chooser c = chooser_for(sc, model, calibration, choice->target);
    bool at_once = choice->method == TSR_BY_SIMILARITY || choice->method == TSR_CONSECUTIVE,
         spans = choice->method == TSR_CONSECUTIVE && choice->target == TSR_DROP_BLOCKS;
    for (size_t round = 0; round < (at_once ? 1 : choice->count); round++) {
        tsr_scores scores;
        if (choice->method == TSR_BY_LOSS) {
            if (!drop_least_missed(&c))
                return NULL;
            continue;
        }
        if (choice->scores)
            scores = *choice->scores;
        else if (!tsr_scores_measure(sc, model, calibration, c.dropped, spans ? choice->count : 0,
                                     &scores))
            return NULL;
        (choice->method == TSR_CONSECUTIVE ? drop_run : drop_most_similar)(
            &c, &scores, at_once ? choice->count : 1);
    }
    return c.dropped;
}
