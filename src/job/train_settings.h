/* From the options of `train` to a run: their checks, and the defaults. */
#ifndef TSR_JOB_TRAIN_SETTINGS_H
#define TSR_JOB_TRAIN_SETTINGS_H

#include "job/compress_job.h"
#include "job/train_options.h"

typedef struct {
    tsr_train_options options;
    tsr_budget budget;
    const double *references; /* for each domain */
    tsr_training run;
} tsr_train_settings;

/* Of s->options, all that can be checked without a model. The job has been taken. */
bool tsr_train_settings_check(tsr_scope *sc, tsr_compress_job *c, tsr_train_settings *s);

/* Once the job is open: fills in all of the run but its models, text and resources, asks for that
 * text, and notes the settings in the job's command and result. */
bool tsr_train_settings_plan(tsr_scope *sc, tsr_compress_job *c, tsr_train_settings *s);

#endif
