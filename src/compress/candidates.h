/* Making a cut, healed or not and perhaps recovered, and choosing between the models that come of
 * it.
 *
 * The one with the least KL divergence from the original wins. Perplexity would not do: a cut can
 * lower it on text that the original was not made for, and be the worse model. The choice is made
 * on the validation windows, so that the held-out ones have no part in what they measure. */
#ifndef TSR_COMPRESS_CANDIDATES_H
#define TSR_COMPRESS_CANDIDATES_H

#include "compress/width/learn_masks.h"
#include "eval/evaluate.h"

typedef struct {
    const tsr_model *original;
    const tsr_compress_spec *spec;
    const tsr_calibration *calibration;
    tsr_sequences held_out; /* if there are none, the cut is neither healed nor evaluated */
    bool heals;
    bool may_guard_cheaply; /* if tsr_guard_can_be_cheap */
    tsr_sequences validation;
    const tsr_model *source;      /* to judge against: the original before it was cast to be cut */
    const tsr_recovery *recovery; /* or NULL */
    const tsr_mask_learning *learning; /* likewise */
} tsr_candidates;

typedef struct {
    tsr_model *model;               /* NULL for the quick cut, which is never chosen */
    const tsr_solver *solver;       /* or NULL */
    const tsr_quantizer *quantizer; /* likewise */
    size_t windows;                 /* that it was calibrated on */
    float healing_share;            /* 0 if it is not healed */
    bool is_recovered;
    double divergence; /* on the validation windows, if there was a choice */
    tsr_expert_coverage experts;

    /* The job's, unless masks have chosen otherwise. A healed one has only their choice. */
    const tsr_compress_spec *spec;
    tsr_kept kept;
    bool has_learned_masks;
} tsr_candidate;

/* Evaluations are always in f32. */
typedef struct {
    TSR_VEC(tsr_candidate) tried; /* in order */
    size_t chosen;
    tsr_eval_result result; /* of that one against the original, on the held-out windows */

    /* The last unhealed one, and its loss on those. */
    size_t unhealed;
    double unhealed_loss;

    /* Of a recovery, whether or not it was chosen; and the loss of the model that it started from.
     */
    bool has_distilled;
    tsr_history history;
    double unrecovered_loss;

    tsr_learned_masks learned;
    bool has_diverged; /* in the published recipe; its last checkpoint, if any, is all that is tried
                        */
    double evaluation_seconds;
} tsr_outcome;

/* A healed model must do better than an unhealed one, or it is not used. Making the whole cut a
 * second time for that would add half to the work. So where there is much work, and text enough for
 * healing to be safe, it need only beat a quick cut: by the inputs' norms on a few windows, and
 * rounded to the nearest. If it fails that, the whole unhealed cut is made after all. */
bool tsr_guard_can_be_cheap(tsr_scope *sc, const tsr_model *original, const tsr_compress_spec *spec,
                            tsr_sequences calibration);

/* How many windows the quick cut is calibrated on. */
size_t tsr_guard_windows(tsr_sequences calibration);

bool tsr_choose_candidate(tsr_scope *sc, const tsr_candidates *candidates, tsr_outcome *outcome);

#endif
