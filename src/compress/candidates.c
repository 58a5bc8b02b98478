/* The unhealed cut, the healed one, those in between, and the best of them recovered. */
#include "compress/candidates.h"

#include <math.h>

#include "base/checked.h"
#include "base/clock.h"
#include "base/context.h"
#include "compress/splits.h"
#include "compress/trial.h"

enum { GUARD_TOKENS = 2048, SAFE_TOKENS_PER_INPUT = 8 };
#define LITTLE_WORK 2e10 /* parameters times tokens: a few seconds' worth */
#define ROUNDING 1e-7    /* nats: a gain that small is no reason to change weights */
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
    job.skipped = c->of->spec->dropped;
    job.resources = c->of->calibration->resources;
    job.resources.precision = TSR_PRECISION_F32;
    double start = tsr_seconds();
    bool ok = tsr_evaluate_as_step(c->sc, &job, c->work, name, result);
    c->outcome->evaluation_seconds += tsr_seconds() - start;
    return ok;
}

static bool measure_divergence(const chooser *c, const char *name, const tsr_model *model,
                               double *divergence)
{
    tsr_eval_result result;
    tsr_evaluation job = {model, c->of->source, .sequences = c->of->validation};
    bool ok = evaluate(c, name, job, &result);
    *divergence = result.divergence;
    return ok;
}

static bool measure_loss(const chooser *c, const char *name, const tsr_model *model, double *loss)
{
    tsr_eval_result result;
    bool ok = evaluate(c, name, (tsr_evaluation){model, .sequences = c->of->held_out}, &result);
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
                           .windows = c->of->calibration->windows.count};
}

/* ---- Unhealed ------------------------------------------------------------------------------- */

static bool try_unhealed(const chooser *c, bool has_rival)
{
    tsr_candidate cut = whole_cut(c);
    tsr_calibration calibration = *c->of->calibration;
    calibration.experts = &cut.experts;
    cut.model = tsr_compress(c->sc, c->of->original, c->of->spec, &calibration);
    if (!cut.model ||
        (has_rival && !measure_divergence(c, "validating-unhealed", cut.model, &cut.divergence)))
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
    const tsr_model *model = tsr_compress(sc, c.of->original, &spec, few);
    return model && measure_divergence(&c, "validating", model, &figures[DIVERGENCE]) &&
           measure_loss(&c, "judging", model, &figures[LOSS]);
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
    for (size_t i = 0; i < TSR_COUNT(shares); i++) {
        tsr_candidate milder = whole;
        milder.model =
            tsr_model_interpolate(c->sc, c->of->original, whole.model, c->of->spec, shares[i]);
        milder.healing_share = shares[i];
        const char *name = tsr_format(c->sc, "validating-interpolated-%zu", i + 1);
        if (!measure_divergence(c, name, milder.model, &milder.divergence))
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
    cut.healing_share = 1;
    *best = NONE;
    if (!tsr_compress_healed(c->sc, c->of->original, c->of->spec, &calibration, &cut.model))
        return false;
    if (!cut.model)
        return true;
    if (!measure_divergence(c, "validating-healed", cut.model, &cut.divergence))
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

static bool try_recovered(const chooser *c)
{
    tsr_outcome *outcome = c->outcome;
    const tsr_candidate before = outcome->tried.at[outcome->chosen];
    tsr_candidate after = before;
    after.is_recovered = true;
    tsr_recovery_start start = {before.model, c->of->source, c->of->spec, before.divergence};
    after.model = tsr_recover(c->sc, c->of->recovery, start, c->of->calibration, &outcome->history);
    if (!after.model ||
        !measure_divergence(c, "validating-recovered", after.model, &after.divergence) ||
        !measure_loss(c, "judging-unrecovered", before.model, &outcome->unrecovered_loss))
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
    const tsr_model *chosen = outcome->tried.at[outcome->chosen].model,
                    *unhealed = outcome->tried.at[outcome->unhealed].model;
    tsr_evaluation job = {chosen, c->of->source, .sequences = c->of->held_out};
    if (!evaluate(c, "judging", job, &outcome->result))
        return false;
    if (unhealed == chosen)
        outcome->unhealed_loss = outcome->result.loss;
    return !unhealed || unhealed == chosen ||
           measure_loss(c, "judging-unhealed", unhealed, &outcome->unhealed_loss);
}

bool tsr_choose_candidate(tsr_scope *sc, const tsr_candidates *candidates, tsr_outcome *outcome)
{
    chooser c = {sc, candidates, outcome, candidates->calibration->work};
    *outcome = (tsr_outcome){0};
    if (!candidates->held_out.count)
        return try_unhealed(&c, false);
    bool recovers = tsr_recovers(candidates->recovery);
    return (candidates->heals ? compare(&c) : try_unhealed(&c, recovers)) &&
           (!recovers || try_recovered(&c)) && judge(&c);
}
