/* What --learn-masks adds to the course of a shear (compress_job.h). All do nothing without it. */
#ifndef TSR_JOB_SHEAR_LEARN_H
#define TSR_JOB_SHEAR_LEARN_H

#include "job/compress_job.h"

/* Sets c->learning, and gives c->recovery its share of the tokens or the time. */
bool tsr_learning_take(tsr_scope *sc, tsr_compress_job *c, const tsr_shear_options *o);

/* Fails unless masks can give the model any shape that the options may lead to. */
bool tsr_learning_check(tsr_scope *sc, const tsr_compress_job *c, const tsr_model *model,
                        const tsr_shear_options *o);

/* Before the job begins: notes the options, asks for the text, and adds to the workload. */
bool tsr_learning_plan(tsr_scope *sc, tsr_compress_job *c, const tsr_shear_options *o,
                       const tsr_dims *target, tsr_workload *workload);

/* After that: gives the domains their reference losses. */
bool tsr_learning_take_text(tsr_scope *sc, const tsr_compress_job *c, const tsr_shear_options *o);

#endif
