/* The part of eval that scores tasks. Its steps come in this order, and do nothing without any. */
#ifndef TSR_JOB_EVAL_TASKS_H
#define TSR_JOB_EVAL_TASKS_H

#include "eval/evaluate.h"
#include "eval/tasks/task.h"
#include "output/stage.h"

typedef struct {
    const tsr_engine_options *engine;
    const tsr_eval_options *options;
    TSR_VEC(tsr_task) tasks;
    tsr_scope *items; /* holds theirs until they have been run */
    tsr_task_memory memory;
    const tsr_likelihood *base; /* once it has been run */
    tsr_strings inputs;
    tsr_stage *stage; /* of --save-items, on the leader */
    tsr_buffer saved; /* its lines */
} tsr_task_job;

/* Checks the options and reads the items, which needs no model. */
bool tsr_task_job_read(tsr_scope *sc, tsr_task_job *job);

/* Claims the place of --save-items, unless something is in the way. */
bool tsr_task_job_claim(tsr_scope *sc, tsr_task_job *job, const tsr_evaluation *models);

/* Collective, and optional: for a job that has the base long before the model, and so can learn
 * early of an item that cannot be scored. */
bool tsr_task_job_run_base(tsr_task_job *job, const tsr_model *base);

/* Collective. Adds to *tokens those that the model ran. */
bool tsr_task_job_run(tsr_scope *sc, tsr_task_job *job, const tsr_evaluation *models,
                      uint64_t *tokens, tsr_json *report);

bool tsr_task_job_publish(tsr_scope *sc, const tsr_task_job *job);

#endif
