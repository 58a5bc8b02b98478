/* A cut's candidates and figures, as JSON. */
#include "job/outcome.h"

#include <math.h>

#include "base/context.h"
#include "job/train_options.h"

void tsr_figure_set(tsr_scope *sc, tsr_json *json, const char *key, double value)
{
    tsr_json_set(sc, json, key, tsr_json_finite(sc, value < 0 ? 0 : value));
}

static tsr_json *describe_method(tsr_scope *sc, const tsr_candidate *candidate)
{
    tsr_json *json = tsr_json_object(sc);
    if (candidate->solver)
        tsr_json_set_text(sc, json, "method", candidate->solver->name);
    if (candidate->quantizer)
        tsr_json_set_text(sc, json, "quantizer", candidate->quantizer->name);
    tsr_json_set_count(sc, json, "windows", candidate->windows);
    if (candidate->has_learned_masks)
        tsr_json_set_bool(sc, json, "learned_masks", true);
    return json;
}

static void describe_choice(tsr_scope *sc, const tsr_outcome *outcome, tsr_json *json)
{
    const tsr_candidate *chosen = &outcome->tried.at[outcome->chosen];
    tsr_figure_set(sc, json, "perplexity_unhealed", exp(outcome->unhealed_loss));
    tsr_json_set(sc, json, "unhealed", describe_method(sc, &outcome->tried.at[outcome->unhealed]));
    if (chosen->healing_share > 0)
        tsr_figure_set(sc, json, "healing_share", chosen->healing_share);

    tsr_json *list = tsr_json_set(sc, json, "candidates", tsr_json_array(sc));
    TSR_EACH(const tsr_candidate, candidate, &outcome->tried) {
        tsr_json *entry = tsr_json_push(sc, list, describe_method(sc, candidate));
        tsr_figure_set(sc, entry, "healing_share", candidate->healing_share);
        tsr_json_set_bool(sc, entry, "recovered", candidate->is_recovered);
        tsr_figure_set(sc, entry, "kl_divergence", candidate->divergence);
        tsr_json_set_bool(sc, entry, "chosen", candidate == chosen);
    }
}

static void describe_experts(tsr_scope *sc, tsr_expert_coverage experts, tsr_json *json)
{
    tsr_json *entry = tsr_json_set(sc, json, "experts", tsr_json_object(sc));
    tsr_json_set_count(sc, entry, "calibrated", experts.calibrated);
    tsr_json_set_count(sc, entry, "undersampled", experts.undersampled);
}

static void describe_masks(tsr_scope *sc, const tsr_candidates *candidates,
                           const tsr_outcome *outcome, tsr_json *json)
{
    const tsr_learned_masks *learned = &outcome->learned;
    tsr_json_set_bool(sc, json, "learned_masks",
                      outcome->tried.at[outcome->chosen].has_learned_masks);
    tsr_json_set_count(sc, json, "tokens", learned->history.tokens + outcome->history.tokens);
    if (candidates->learning->is_published)
        tsr_json_set(sc, json, "domains", tsr_domains_describe(sc, &learned->text));
    tsr_json *run = tsr_json_set(sc, json, "learning", tsr_json_object(sc));
    tsr_history_describe(sc, &learned->history, run);
    tsr_json *masks = tsr_json_set(sc, run, "masks", tsr_json_object(sc));
    TSR_EACH(const tsr_l0_mask, mask, &learned->masks->masks) {
        tsr_json *entry = tsr_json_set(sc, masks, mask->name, tsr_json_object(sc));
        tsr_figure_set(sc, entry, "expected_sparsity", tsr_l0_sparsity(mask));
        tsr_figure_set(sc, entry, "target_sparsity", tsr_l0_target_sparsity(mask));
    }
}

static bool describe_result(tsr_scope *sc, const char *path, const tsr_eval_result *result,
                            tsr_json *json)
{
    bool comparable = isfinite(result->base_loss); /* the original may break in what was dropped */
    if (!isfinite(result->loss))
        return tsr_fail(sc, "not-finite", path,
                        "the loss of the %s model is NaN or infinite" TSR_FIX "%s",
                        comparable ? "cut" : "original",
                        comparable ? "cut less" : "look for the cause with `tonsor doctor --deep`");
    tsr_figure_set(sc, json, "perplexity_before", exp(result->base_loss));
    tsr_figure_set(sc, json, "perplexity_after", exp(result->loss));
    tsr_figure_set(sc, json, "kl_divergence", comparable ? result->divergence : NAN);
    tsr_figure_set(sc, json, "top1_agreement", comparable ? result->agreement : NAN);
    return true;
}

bool tsr_outcome_describe(tsr_scope *sc, const tsr_candidates *candidates,
                          const tsr_outcome *outcome, tsr_json *json)
{
    const tsr_candidate *chosen = &outcome->tried.at[outcome->chosen];
    tsr_json_set_bool(sc, json, "healed", chosen->healing_share > 0);
    if (chosen->experts.calibrated)
        describe_experts(sc, chosen->experts, json);
    if (!candidates->held_out.count || outcome->has_diverged)
        return true;
    if (tsr_recovers(candidates->recovery))
        tsr_json_set_bool(sc, json, "recovered", chosen->is_recovered);
    if (outcome->has_distilled) {
        tsr_figure_set(sc, json, "perplexity_unrecovered", exp(outcome->unrecovered_loss));
        tsr_history_describe(sc, &outcome->history,
                             tsr_json_set(sc, json, "recovery", tsr_json_object(sc)));
    }
    if (candidates->learning)
        describe_masks(sc, candidates, outcome, json);
    if (candidates->heals || tsr_recovers(candidates->recovery))
        describe_choice(sc, outcome, json);
    return describe_result(sc, candidates->original->path, &outcome->result, json);
}
