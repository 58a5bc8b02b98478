/* What the report and the record say of how a cut came out. */
#ifndef TSR_JOB_OUTCOME_H
#define TSR_JOB_OUTCOME_H

#include "compress/candidates.h"

/* For a figure that only rounding can take below zero. One that is not finite is null. */
void tsr_figure_set(tsr_scope *sc, tsr_json *json, const char *key, double value);

/* Fails if the chosen model's loss is not finite. */
bool tsr_outcome_describe(tsr_scope *sc, const tsr_candidates *candidates,
                          const tsr_outcome *outcome, tsr_json *json);

#endif
