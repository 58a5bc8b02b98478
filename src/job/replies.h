/* A few of a chat model's replies before and after a cut, which can show what no figure does. */
#ifndef TSR_JOB_REPLIES_H
#define TSR_JOB_REPLIES_H

#include "engine/engine.h"

/* How many times they take a token through the original or its cut, at most. */
size_t tsr_replies_steps(tsr_scope *sc, const tsr_model *original);

/* Adds `replies` to the report, if the original has a chat template. Whatever stands in their way
 * is only a note, so this fails only if the job is cancelled. */
bool tsr_replies_describe(tsr_scope *sc, const tsr_model *original, const tsr_model *cut,
                          tsr_resources resources, tsr_json *report);

#endif
