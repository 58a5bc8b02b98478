/* What every public call does around its work. */
#ifndef TSR_JOB_JOB_H
#define TSR_JOB_JOB_H

#include "base/json.h"

/* Adds its results to `report`. After TSR_FAILED only the findings are kept. */
typedef tsr_status tsr_job_fn(tsr_scope *sc, void *arg, tsr_json *report);

/* Clears the context, runs the job in a scope of its own, and leaves the report in the context. */
tsr_status tsr_job_run(tsr_context *context, tsr_job_fn *job, void *arg);

/* Copies a caller's option struct, which may be NULL or come from another release, into ours. */
bool tsr_options_take(tsr_scope *sc, void *ours, size_t our_size, const void *theirs);
#define TSR_TAKE(sc, ours, theirs) tsr_options_take(sc, ours, sizeof *(ours), theirs)

#endif
