/* The hard-concrete distribution (Louizos et al., 2018) with LLM-Shearing's constants. A unit has a
 * logit, from which its factor is drawn: exactly 0, exactly 1, or between. The arithmetic is f32.
 */
#ifndef TSR_EDIT_MASKS_HARD_CONCRETE_H
#define TSR_EDIT_MASKS_HARD_CONCRETE_H

#include "base/scope.h"

#define TSR_LOGIT_LIMIT 4.605170186F /* ln 100 */

float tsr_concrete_clamp(float logit);

/* That the factor is 0. */
float tsr_concrete_zero_probability(float logit);

/* The factor for some noise, which is uniform between 0 and 1. Sets its derivative by the logit. */
float tsr_concrete_sample(float logit, double noise, float *slope);

/* Turns a row of logits, in place, into the factors that a run is evaluated and exported with: a
 * sigmoid of each, and 0 for all but the `target` largest. For a target of 0, as many go as would
 * be drawn as 0 on average. Returns whether the cut fell among equals. */
bool tsr_concrete_settle(tsr_scope *sc, float *row, uint64_t width, uint64_t target);

#endif
