/* shear --experts: its options, and what the report says of it. */
#ifndef TSR_JOB_SHEAR_EXPERTS_H
#define TSR_JOB_SHEAR_EXPERTS_H

#include "job/compress_job.h"

/* All that can be checked before the model is fetched. */
bool tsr_experts_options_check(tsr_scope *sc, const tsr_shear_options *o);

/* The count that is asked for, or 0. The model's headers are enough. */
bool tsr_experts_options_read(tsr_scope *sc, const tsr_model *model, const tsr_shear_options *o,
                              uint64_t *count);

/* Adds them to the job's command. */
void tsr_experts_options_note(tsr_scope *sc, tsr_compress_job *job, const tsr_shear_options *o,
                              uint64_t count);

/* Puts the experts that stay in the job's result, if any go. */
void tsr_experts_describe(tsr_scope *sc, tsr_compress_job *job);

#endif
