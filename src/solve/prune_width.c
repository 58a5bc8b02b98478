/* Structured pruning: choosing the inputs of a matrix that are to stay, and leaving zeros in the
 * others' rows. */
#include "solve/refit.h"

#include <string.h>

#include "base/rank.h"

enum { ROUNDS = 4 }; /* for single channels; heads are few, and go at once */

/* Keeps the best units of the groups whose best add up to the most. */
static void keep_best(tsr_scope *sc, const double *scores, size_t inputs, tsr_keep_spec q,
                      bool *kept)
{
    if (q.chosen) {
        memcpy(kept, q.chosen, inputs * sizeof *kept);
        return;
    }
    size_t units = inputs / q.unit / q.groups; /* in a group */
    double *worth = TSR_ARRAY(sc, double, inputs / q.unit),
           *totals = TSR_ARRAY(sc, double, q.groups);
    size_t **orders = TSR_ARRAY(sc, size_t *, q.groups);
    for (size_t i = 0; i < inputs; i++)
        worth[i / q.unit] += scores[i];
    for (size_t group = 0; group < q.groups; group++) {
        orders[group] = tsr_ranking(sc, worth + group * units, units);
        for (size_t i = 0; i < q.kept_units; i++)
            totals[group] += worth[group * units + orders[group][i]];
    }
    const size_t *best = tsr_ranking(sc, totals, q.groups);
    memset(kept, 0, inputs * sizeof *kept);
    for (const size_t *group = best; group < best + q.kept_groups; group++)
        for (size_t i = 0; i < q.kept_units * q.unit; i++)
            kept[(*group * units + orders[*group][i / q.unit]) * q.unit + i % q.unit] = true;
}

/* By the norm of an input times that of its row. */
static bool by_norms(const tsr_problem *p, tsr_matrix w)
{
    const double *squares = tsr_squared_rows(p->sc, p->context->backend, w);
    if (!squares)
        return false;
    double *scores = TSR_ARRAY(p->sc, double, w.rows);
    for (size_t i = 0; i < w.rows; i++)
        scores[i] = (double)p->moments->gram_diag[i] * squares[i];
    keep_best(p->sc, scores, w.rows, p->keep, p->kept);

    float *used = TSR_ARRAY(p->sc, float, w.rows);
    for (size_t i = 0; i < w.rows; i++)
        used[i] = p->kept[i];
    tsr_combine(p->context->backend, w, 0, (tsr_term){w, 1, .row_scales = used});
    return tsr_backend_ok(p->context->backend);
}

/* Taking input i away and refitting the rest adds |w_i|^2 / inverse(H)_ii to the squared error.
 * NULL on failure. */
static const double *saliencies(const tsr_problem *p, tsr_matrix w)
{
    const tsr_refit *refit = p->refit;
    const double *squares = tsr_squared_rows(p->sc, p->context->backend, w);
    double *scores = TSR_ARRAY(p->sc, double, w.rows);
    if (!squares ||
        !tsr_column_dots(p->context->backend, scores, refit->factor, refit->factor, NULL))
        return NULL;
    for (size_t i = 0; i < w.rows; i++)
        scores[i] = refit->used && refit->used[i] == 0 ? -1 : squares[i] / scores[i];
    return scores;
}

/* Takes away, a few at a time, the inputs that the rest can best make up for. */
static bool by_refits(const tsr_problem *p, tsr_matrix w, tsr_matrix zeros, tsr_workspace work)
{
    tsr_keep_spec keep = p->keep;
    size_t rounds = keep.unit == 1 && keep.groups == 1 && !keep.chosen ? ROUNDS : 1,
           surplus = w.rows / keep.unit / keep.groups - keep.kept_units;
    tsr_matrix rhs = tsr_workspace_take(&work, w.rows, w.columns);
    tsr_refit_rhs_of_own_outputs(p->refit, rhs, w);
    if (!tsr_refit_prepare(p->refit, NULL))
        return false;
    for (size_t left = rounds; left--;) {
        const double *scores = saliencies(p, w);
        if (!scores)
            return false;
        keep.kept_units = p->keep.kept_units + surplus * left / rounds;
        keep_best(p->sc, scores, w.rows, keep, p->kept);
        if (!tsr_refit_prepare(p->refit, p->kept))
            return false;
        tsr_refit_solve(p->refit, w, rhs, work);
    }
    return tsr_refit_keep_zeros(p->refit, w, rhs, zeros, work);
}

static bool solve(const tsr_problem *p, tsr_matrix w, tsr_matrix zeros, tsr_workspace work)
{
    return p->refit ? by_refits(p, w, zeros, work) : by_norms(p, w);
}

const tsr_solver tsr_prune_width = {"width", TSR_NEEDS_GRAM_DIAG, NULL, solve, 0};
