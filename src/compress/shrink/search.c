/* Every combination of cuts, but for those whose cuts alone cost more than the best so far. */
#include "compress/shrink/search.h"

#include <math.h>

enum { MOST_CONTENDERS = 3 };

/* Healing leaves from 0.15 to 0.8 of a divergence, by the model and by what caused it. So one cause
 * may count for this much more or less than another. */
#define DOUBT 2.5

typedef struct {
    double weights[TSR_CUT_KINDS]; /* of each kind's divergence; infinite if it is not to be cut */
    double rounding_weight;
    tsr_cut_choice first;
} terms;

typedef struct {
    tsr_scope *sc;
    const tsr_search *s;
    terms terms;
    uint64_t bytes;
    tsr_estimate best;
    double least; /* its weighted divergence */
} searcher;

static double cut_divergence(const tsr_search *s, tsr_cut_choice choice)
{
    double sum = 0;
    for (tsr_cut_kind kind = 0; kind < TSR_CUT_KINDS; kind++)
        sum += s->cuts->options[kind].at[choice.of[kind]].divergence;
    return sum;
}

tsr_estimate tsr_search_estimate(tsr_scope *sc, const tsr_search *s, tsr_cut_choice choice,
                                 uint64_t bytes)
{
    tsr_cut_shape shape = tsr_cuts_shape(s->cuts, choice);
    tsr_quantizing_cost cost = s->round(sc, s->arg, &shape, bytes);
    return (tsr_estimate){choice, cost.bytes, cut_divergence(s, choice) + cost.harm};
}

static void consider(searcher *f, tsr_cut_choice choice, double spent)
{
    tsr_estimate estimate = tsr_search_estimate(f->sc, f->s, choice, f->bytes);
    double total =
        spent + f->terms.rounding_weight * (estimate.divergence - cut_divergence(f->s, choice));
    if (isfinite(estimate.divergence) && total < f->least) {
        f->least = total;
        f->best = estimate;
    }
}

/* The kinds before this one are chosen, and cost so much. */
static void go_through(searcher *f, tsr_cut_kind kind, tsr_cut_choice choice, double spent)
{
    if (kind == TSR_CUT_KINDS) {
        consider(f, choice, spent);
        return;
    }
    for (size_t i = f->terms.first.of[kind]; i < f->s->cuts->options[kind].count; i++) {
        double cost = i ? f->terms.weights[kind] * f->s->cuts->options[kind].at[i].divergence : 0;
        if (spent + cost >= f->least)
            break;
        choice.of[kind] = i;
        go_through(f, kind + 1, choice, spent + cost);
    }
}

static tsr_estimate search(tsr_scope *sc, const tsr_search *s, terms t, uint64_t bytes)
{
    searcher f = {sc, s, t, bytes, .best.divergence = INFINITY, .least = INFINITY};
    go_through(&f, 0, (tsr_cut_choice){0}, 0);
    return f.best;
}

tsr_estimate tsr_search_least_cut(tsr_scope *sc, const tsr_search *s, uint64_t bytes)
{
    return search(sc, s, (terms){{1, 1, 1}, .rounding_weight = 0}, bytes);
}

tsr_estimate tsr_search_kind(tsr_scope *sc, const tsr_search *s, tsr_cut_kind kind, uint64_t bytes)
{
    terms t = {{INFINITY, INFINITY, INFINITY}, .rounding_weight = 1};
    t.weights[kind] = 1;
    t.first.of[kind] = 1;
    return search(sc, s, t, bytes);
}

/* In the order of their divergences. */
static void enter(tsr_scope *sc, tsr_estimates *all, tsr_estimate estimate)
{
    TSR_EACH(const tsr_estimate, known, all)
        if (memcmp(&known->choice, &estimate.choice, sizeof estimate.choice) == 0)
            return;
    TSR_PUSH(sc, all, estimate);
    for (size_t i = all->count - 1; i && all->at[i - 1].divergence > estimate.divergence; i--) {
        all->at[i] = all->at[i - 1];
        all->at[i - 1] = estimate;
    }
}

tsr_estimates tsr_search_best(tsr_scope *sc, const tsr_search *s, uint64_t bytes)
{
    tsr_estimates all = {0};
    enter(sc, &all, search(sc, s, (terms){{1, 1, 1}, .rounding_weight = 1}, bytes));
    enter(sc, &all, search(sc, s, (terms){{1, 1, 1}, .rounding_weight = 1 / DOUBT}, bytes));
    for (tsr_cut_kind kind = 0; kind < TSR_CUT_KINDS; kind++) {
        terms t = {{1, 1, 1}, .rounding_weight = 1};
        t.weights[kind] = 1 / DOUBT;
        enter(sc, &all, search(sc, s, t, bytes));
    }
    all.count = all.count < MOST_CONTENDERS ? all.count : MOST_CONTENDERS;
    return all;
}
