/* The unhealed cut, the healed one, those in between, and the best of them recovered. */
#include "compress/candidates.h"

#include <math.h>

#include "base/checked.h"
#include "base/clock.h"
#include "base/context.h"
#include "base/team.h"
#include "compress/splits.h"
#include "compress/trial.h"
#include "compress/width/rotate.h"

enum { GUARD_TOKENS = 2048, SAFE_TOKENS_PER_INPUT = 8 };
#define LITTLE_WORK 2e10   /* parameters times tokens: a few seconds' worth */
#define ROUNDING 1e-7      /* nats: a gain that small is no reason to change weights */
#define JUDGING_AHEAD 1.25 /* of a recovered model, over that of the healed one */
#define NONE SIZE_MAX

typedef struct {
    tsr_scope *sc;
    const tsr_candidates *of;
    tsr_outcome *outcome;
    tsr_work *work;
} chooser;

/* ---- Measuring ------------------------------------------------------------------------------ */

static bool evaluate(const chooser *c, const char *name, tsr_evaluation job,
                     tsr_eval_result *result)
{
    job.resources = c->of->calibration->resources;
    job.resources.precision = TSR_PRECISION_F32;
    double start = tsr_seconds();
    bool ok = tsr_evaluate_as_step(c->sc, &job, c->work, name, result);
    c->outcome->evaluation_seconds += tsr_seconds() - start;
    return ok;
}

static bool measure_divergence(const chooser *c, const char *name, tsr_candidate *cut)
{
    tsr_eval_result result;
    tsr_evaluation job = {cut->model, c->of->source, cut->spec->dropped,
                          .sequences = c->of->validation};
    bool ok = evaluate(c, name, job, &result);
    cut->divergence = result.divergence;
    return ok;
}

static bool measure_loss(const chooser *c, const char *name, const tsr_candidate *cut, double *loss)
{
    tsr_eval_result result;
    tsr_evaluation job = {cut->model, NULL, cut->spec->dropped, .sequences = c->of->held_out};
    bool ok = evaluate(c, name, job, &result);
    *loss = result.loss;
    return ok;
}

/* Returns its index. */
static size_t enter(const chooser *c, tsr_candidate candidate)
{
    TSR_PUSH(c->sc, &c->outcome->tried, candidate);
    return c->outcome->tried.count - 1;
}

static bool beats(const chooser *c, size_t challenger, size_t holder)
{
    if (challenger == NONE)
        return false;
    double a = c->outcome->tried.at[challenger].divergence,
           b = c->outcome->tried.at[holder].divergence;
    return a < b - ROUNDING || (isfinite(a) && isnan(b));
}

static tsr_candidate whole_cut(const chooser *c)
{
    return (tsr_candidate){.solver = c->of->spec->solver,
                           .quantizer = c->of->spec->quantizer,
                           .windows = c->of->calibration->windows.count,
                           .spec = c->of->spec,
                           .has_learned_masks = c->of->spec == &c->outcome->learned.spec};
}

/* ---- Unhealed ------------------------------------------------------------------------------- */

static bool try_unhealed(const chooser *c, bool has_rival)
{
    tsr_candidate cut = whole_cut(c);
    tsr_calibration calibration = *c->of->calibration;
    calibration.experts = &cut.experts;
    calibration.kept = &cut.kept;
    cut.model = tsr_compress(c->sc, c->of->original, c->of->spec, &calibration);
    if (!cut.model || (has_rival && !measure_divergence(c, "validating-unhealed", &cut)))
        return false;
    c->outcome->chosen = c->outcome->unhealed = enter(c, cut);
    return true;
}

size_t tsr_guard_windows(tsr_sequences calibration)
{
    return tsr_min(calibration.count, tsr_ceil_div(GUARD_TOKENS, calibration.length));
}

bool tsr_guard_can_be_cheap(tsr_scope *sc, const tsr_model *original, const tsr_compress_spec *spec,
                            tsr_sequences calibration)
{
    double tokens = (double)tsr_sequences_tokens(calibration);
    return tsr_compress_needs_data(spec) &&
           tokens * (double)tsr_model_parameters(sc, original) > LITTLE_WORK &&
           tokens >= SAFE_TOKENS_PER_INPUT * tsr_tokens_for_one_per_input(original);
}

enum { DIVERGENCE, LOSS, FIGURES };

static const tsr_solver *quick_solver(const chooser *c)
{
    return c->of->spec->solver ? &tsr_wanda : NULL;
}

static const tsr_quantizer *quick_quantizer(const chooser *c)
{
    return c->of->spec->quantizer ? &tsr_quantizer_rtn : NULL;
}

static bool measure_quick_cut(tsr_scope *sc, void *arg, const tsr_calibration *few, double *figures)
{
    chooser c = *(const chooser *)arg;
    tsr_compress_spec spec = *c.of->spec;
    spec.solver = quick_solver(&c);
    spec.quantizer = quick_quantizer(&c);
    c.work = few->work;
    tsr_candidate cut = {tsr_compress(sc, c.of->original, &spec, few), .spec = &spec};
    if (!cut.model || !measure_divergence(&c, "validating", &cut))
        return false;
    figures[DIVERGENCE] = cut.divergence;
    return measure_loss(&c, "judging", &cut, &figures[LOSS]);
}

static bool try_quick_cut(chooser *c)
{
    const tsr_calibration *calibration = c->of->calibration;
    tsr_trial trial = {"guarding", tsr_guard_windows(calibration->windows), measure_quick_cut, c};
    double figures[FIGURES] = {0};
    if (!tsr_trial_run(c->sc, calibration, trial, figures, FIGURES))
        return false;
    c->outcome->unhealed_loss = figures[LOSS];
    c->outcome->unhealed = enter(c, (tsr_candidate){.solver = quick_solver(c),
                                                    .quantizer = quick_quantizer(c),
                                                    .windows = trial.windows,
                                                    .divergence = figures[DIVERGENCE]});
    return true;
}

/* ---- Healed --------------------------------------------------------------------------------- */

/* Takes less and less of the healing, for as long as that brings the model nearer the original. */
static bool interpolate(const chooser *c, size_t *best)
{
    static const float shares[] = {0.75F, 0.5F};
    const tsr_candidate whole = c->outcome->tried.at[*best];
    const tsr_model *start = tsr_model_keep_experts(c->sc, c->of->original, c->of->spec->experts);
    if (!start)
        return false;
    for (size_t i = 0; i < TSR_COUNT(shares); i++) {
        tsr_candidate milder = whole;
        milder.model = tsr_model_interpolate(c->sc, start, whole.model, c->of->spec, shares[i]);
        milder.healing_share = shares[i];
        const char *name = tsr_format(c->sc, "validating-interpolated-%zu", i + 1);
        if (!measure_divergence(c, name, &milder))
            return false;
        size_t index = enter(c, milder);
        if (!beats(c, index, *best))
            break;
        *best = index;
    }
    return true;
}

/* *best is NONE if healing broke down. */
static bool try_healed(const chooser *c, size_t *best)
{
    tsr_candidate cut = whole_cut(c);
    tsr_calibration calibration = *c->of->calibration;
    calibration.experts = &cut.experts;
    calibration.kept = &cut.kept;
    cut.healing_share = 1;
    *best = NONE;
    if (!tsr_compress_healed(c->sc, c->of->original, c->of->spec, &calibration, &cut.model))
        return false;
    if (!cut.model)
        return true;
    if (!measure_divergence(c, "validating-healed", &cut))
        return false;
    *best = enter(c, cut);
    return !tsr_compress_only_drops(c->of->spec) || interpolate(c, best);
}

/* ---- Choosing ------------------------------------------------------------------------------- */

static bool compare(chooser *c)
{
    tsr_outcome *outcome = c->outcome;
    const tsr_candidates *of = c->of;
    size_t healed;
    bool is_cheap = of->may_guard_cheaply &&
                    tsr_guard_can_be_cheap(c->sc, of->original, of->spec, of->calibration->windows);
    if (!(is_cheap ? try_quick_cut(c) : try_unhealed(c, true)) || !try_healed(c, &healed))
        return false;
    if (is_cheap && !beats(c, healed, outcome->unhealed) && !try_unhealed(c, true))
        return false;

    if (beats(c, healed, outcome->unhealed))
        outcome->chosen = healed;
    else if (healed != NONE)
        tsr_warn(c->sc, "not-healed", NULL,
                 "healing did not bring the model nearer the original (KL divergence %.3g, against "
                 "%.3g without), so the cut is left unhealed" TSR_FIX
                 "more text may help: raise --samples",
                 outcome->tried.at[healed].divergence,
                 outcome->tried.at[outcome->unhealed].divergence);
    return true;
}

/* The original, cut as the masks have chosen. */
static bool try_healed_by_masks(const chooser *c)
{
    tsr_outcome *outcome = c->outcome;
    tsr_compress_spec *spec = &outcome->learned.spec;
    tsr_calibration calibration = *c->of->calibration;
    tsr_candidates of = *c->of;
    size_t healed;
    calibration.work = tsr_work_part(c->sc, c->work, "by-masks");
    of.calibration = &calibration;
    of.spec = spec;
    if (spec->hidden && !tsr_rotation_make(c->sc, of.original, spec->rotation.basis, spec->hidden,
                                           &calibration, &spec->rotation))
        return false;
    if (!try_healed(&(chooser){c->sc, &of, outcome, calibration.work}, &healed))
        return false;
    if (beats(c, healed, outcome->chosen))
        outcome->chosen = healed;
    return true;
}

/* Masks that are learned as published have no earlier cut to start from, or to fall back on. */
static bool try_learned(const chooser *c)
{
    const tsr_candidates *of = c->of;
    tsr_outcome *outcome = c->outcome;
    tsr_learned_masks *learned = &outcome->learned;
    bool is_first = !outcome->tried.count;
    tsr_candidate cut = is_first ? whole_cut(c) : outcome->tried.at[outcome->chosen];
    tsr_mask_start start = {of->original, of->source, of->spec, cut.kept, cut.divergence};
    if (!tsr_learn_masks(c->sc, of->learning, &start, of->calibration, learned))
        return false;
    outcome->has_diverged = is_first && learned->history.failed_step;
    if (learned->history.failed_step && !is_first)
        tsr_warn(c->sc, "not-finite", NULL,
                 "the loss stopped being finite at step %" PRIu64
                 ", so learning the masks ends at step %" PRIu64,
                 learned->history.failed_step, learned->history.steps);
    if (!learned->model)
        return true;
    cut = (tsr_candidate){learned->model, .spec = &learned->spec, .has_learned_masks = true};
    if (!measure_divergence(c, "validating-learned", &cut))
        return false;
    size_t index = enter(c, cut);
    if (beats(c, index, outcome->chosen))
        outcome->chosen = index;
    if (of->heals && !outcome->has_diverged && !try_healed_by_masks(c))
        return false;
    if (!outcome->tried.at[outcome->chosen].has_learned_masks)
        tsr_note(c->sc, "masks-unused", NULL,
                 "the masks did not bring the model nearer the original than the cut that they "
                 "started from, which is taken instead" TSR_FIX "more tokens may help");
    return true;
}

/* What is left until the deadline, less about what the judging that follows will take. It is a
 * step, so that a run that resumes trains for as long. */
static bool fit_to_deadline(const chooser *c, tsr_recovery *r)
{
    double left = 0;
    if (tsr_team_leads(c->sc))
        left = r->deadline - tsr_seconds() - JUDGING_AHEAD * c->outcome->evaluation_seconds;
    tsr_step *step = tsr_step_new(c->sc, c->work, "timing", 1, NULL);
    tsr_step_add_result(step, &left, sizeof left);
    if (!tsr_team_sum(c->sc, &left, 1) || !tsr_step_resume(step) ||
        (!step->done && !tsr_step_save(step, 1)))
        return false;
    left = fmax(left, 0);
    r->likely_tokens = (uint64_t)ceil((double)r->likely_tokens * left / r->seconds);
    r->seconds = left;
    if (!tsr_recovers(r))
        tsr_warn(c->sc, "not-recovered", NULL,
                 "no time was left for distilling" TSR_FIX "raise --time");
    return true;
}

static bool try_recovered(const chooser *c)
{
    tsr_outcome *outcome = c->outcome;
    tsr_recovery recovery = *c->of->recovery;
    if (recovery.deadline > 0 && !fit_to_deadline(c, &recovery))
        return false;
    outcome->has_distilled = tsr_recovers(&recovery);
    if (!outcome->has_distilled)
        return true;
    const tsr_candidate before = outcome->tried.at[outcome->chosen];
    tsr_candidate after = before;
    after.is_recovered = true;
    tsr_recovery_start start = {before.model, c->of->source, before.spec, before.divergence};
    after.model = tsr_recover(c->sc, &recovery, start, c->of->calibration, &outcome->history);
    if (!after.model || !measure_divergence(c, "validating-recovered", &after) ||
        !measure_loss(c, "judging-unrecovered", &before, &outcome->unrecovered_loss))
        return false;
    if (outcome->history.failed_step)
        tsr_warn(c->sc, "not-finite", NULL,
                 "the loss stopped being finite at step %" PRIu64
                 ", so recovery ends at step %" PRIu64,
                 outcome->history.failed_step, outcome->history.steps);
    size_t index = enter(c, after);
    if (beats(c, index, outcome->chosen))
        outcome->chosen = index;
    else
        tsr_warn(
            c->sc, "not-recovered", NULL,
            "distilling did not bring the model nearer the original (KL divergence %.3g, against "
            "%.3g without), so it is left as it was" TSR_FIX "more tokens, or more text, may help",
            after.divergence, before.divergence);
    return true;
}

static bool judge(const chooser *c)
{
    tsr_outcome *outcome = c->outcome;
    const tsr_candidate *chosen = &outcome->tried.at[outcome->chosen],
                        *unhealed = &outcome->tried.at[outcome->unhealed];
    tsr_evaluation job = {chosen->model, c->of->source, chosen->spec->dropped,
                          .sequences = c->of->held_out};
    if (!evaluate(c, "judging", job, &outcome->result))
        return false;
    if (unhealed == chosen)
        outcome->unhealed_loss = outcome->result.loss;
    return !unhealed->model || unhealed == chosen ||
           measure_loss(c, "judging-unhealed", unhealed, &outcome->unhealed_loss);
}

bool tsr_choose_candidate(tsr_scope *sc, const tsr_candidates *candidates, tsr_outcome *outcome)
{
    chooser c = {sc, candidates, outcome, candidates->calibration->work};
    *outcome = (tsr_outcome){0};
    if (!candidates->held_out.count)
        return try_unhealed(&c, false);
    bool recovers = tsr_recovers(candidates->recovery);
    const tsr_mask_learning *learning = candidates->learning;
    if (!(learning && learning->is_published) &&
        !(candidates->heals ? compare(&c) : try_unhealed(&c, recovers || learning)))
        return false;
    if (learning && !try_learned(&c))
        return false;
    return outcome->has_diverged || ((!recovers || try_recovered(&c)) && judge(&c));
}
