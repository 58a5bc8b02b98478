/* diff --logits. */
#ifndef TSR_JOB_DIFF_LOGITS_H
#define TSR_JOB_DIFF_LOGITS_H

#include "model/model.h"

tsr_status tsr_diff_logits(tsr_scope *sc, const tsr_model *a, const tsr_model *b,
                           const tsr_diff_options *options, tsr_json *report);

#endif
