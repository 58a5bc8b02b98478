/* Sharing out what a model must lose between cuts and quantising. The KL divergences of each are
 * taken to add up. All are of the model before it is healed. */
#ifndef TSR_COMPRESS_SHRINK_SEARCH_H
#define TSR_COMPRESS_SHRINK_SEARCH_H

#include "compress/quantize/distortion.h"
#include "compress/shrink/cuts.h"

/* What quantising to that many bytes would come to after the cut. */
typedef tsr_quantizing_cost tsr_quantizing_cost_fn(tsr_scope *sc, const void *arg,
                                                   const tsr_cut_shape *cut, uint64_t bytes);

typedef struct {
    const tsr_cuts *cuts;
    tsr_quantizing_cost_fn *round;
    const void *arg;
} tsr_search;

/* A cut, quantised. Its divergence is infinite if it does not fit. */
typedef struct {
    tsr_cut_choice choice;
    uint64_t bytes; /* of its weights */
    double divergence;
} tsr_estimate;

typedef TSR_VEC(tsr_estimate) tsr_estimates;

tsr_estimate tsr_search_estimate(tsr_scope *sc, const tsr_search *s, tsr_cut_choice choice,
                                 uint64_t bytes);

/* The least that must be cut for the model to fit, whatever quantising then costs. */
tsr_estimate tsr_search_least_cut(tsr_scope *sc, const tsr_search *s, uint64_t bytes);

/* The best of those that make this kind of cut and no other. */
tsr_estimate tsr_search_kind(tsr_scope *sc, const tsr_search *s, tsr_cut_kind kind, uint64_t bytes);

/* The best that fits, and after it up to two that could turn out better once they are healed. */
tsr_estimates tsr_search_best(tsr_scope *sc, const tsr_search *s, uint64_t bytes);

#endif
