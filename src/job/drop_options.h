/* Reading drop's options. */
#ifndef TSR_JOB_DROP_OPTIONS_H
#define TSR_JOB_DROP_OPTIONS_H

#include "compress/depth/score.h"
#include "edit/drop/drop.h"
#include "job/compress_job.h"

/* All that can be checked before the model is fetched. */
bool tsr_drop_options_check(tsr_scope *sc, const tsr_drop_options *o, const tsr_compress_job *job);

/* Adds them to the job's command, but for those that tsr_drop_choice_take adds. */
void tsr_drop_options_note(tsr_scope *sc, tsr_compress_job *job, const tsr_drop_options *o);

/* Flags for each layer, or NULL where that kind of cut was not asked for. */
typedef struct {
    const bool *blocks, *attn, *mlp;
} tsr_drop_lists;

/* Finds the model's blocks too. Fails if that would leave nothing, or if nothing is asked for. */
bool tsr_drop_lists_read(tsr_scope *sc, const tsr_model *model, const tsr_drop_options *o,
                         tsr_stack *stack, tsr_drop_lists *c);

/* For --count. The model's headers are enough. */
bool tsr_drop_choice_read(tsr_scope *sc, const tsr_compress_job *job, const tsr_model *model,
                          const tsr_drop_options *o, tsr_drop_choice *choice);

/* The same for the job's model, with the scores that were given. It notes the count and method. */
bool tsr_drop_choice_take(tsr_scope *sc, tsr_compress_job *job, const tsr_drop_options *o,
                          tsr_drop_choice *choice);

#endif
