/* The text that a run trains on, in domains. Each window's domain is drawn by the proportions of
 * the moment, and a domain that runs out starts over. With reference losses this is LLM-Shearing's
 * dynamic batch loading (Xia et al., 2023), which turns to the domains that lag behind theirs. */
#ifndef TSR_TRAIN_DOMAINS_H
#define TSR_TRAIN_DOMAINS_H

#include "data/sequences.h"
#include "output/work.h"

enum { TSR_MOST_EVALUATIONS = 128 }; /* that are remembered */

/* A domain's loss after some step, and the proportion that it had from then on. */
typedef struct {
    uint64_t step;
    double loss, proportion;
} tsr_domain_evaluation;

/* What changes as a run goes on. */
typedef struct {
    double proportion;
    double reference_loss; /* NaN: the teacher's, once it is measured */
    double loss;           /* on the validation windows, when it was last measured */
    uint64_t drawn;        /* windows */

    /* Evenly spaced, so every other one is forgotten when there is no more room. */
    tsr_domain_evaluation evaluations[TSR_MOST_EVALUATIONS];
    size_t evaluation_count;
} tsr_domain_state;

typedef struct {
    tsr_sequences windows, validation; /* either may be in a file; the second may have none */
    tsr_domain_state state;
    const char *name;
} tsr_domain;

typedef struct {
    tsr_domain *at;
    size_t count;
    uint64_t seed;
    bool shuffles;     /* each pass through a domain is in an order of its own */
    uint64_t interval; /* the steps between two evaluations, or 0 */
    uint64_t hash;     /* of the text and the first proportions, if they were read from data */
    bool is_fixed;     /* so the proportions do not change after each evaluation */
    tsr_substitution substitution; /* in the windows that are drawn */
} tsr_domains;

/* Draws the next `count` windows, and reads those from `first` up to `end` of them into the scope.
 */
bool tsr_domains_draw(tsr_scope *sc, const tsr_domains *d, size_t count, size_t first, size_t end,
                      tsr_sequences *windows);

/* For when the losses have been measured after a step: changes the proportions, by how far each
 * loss is above its reference, and remembers both. */
void tsr_domains_update(const tsr_domains *d, uint64_t step);

/* Makes their states a step's results. */
void tsr_domains_keep(const tsr_domains *d, tsr_step *step);

#endif
