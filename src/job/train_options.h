/* What the jobs that train share: how long they go on, the text for that, and their reports. */
#ifndef TSR_JOB_TRAIN_OPTIONS_H
#define TSR_JOB_TRAIN_OPTIONS_H

#include "base/json.h"
#include "train/domain_text.h"
#include "train/train.h"

/* One of the two is above 0. */
typedef struct {
    uint64_t tokens;
    double seconds;
} tsr_budget;

typedef enum { TSR_IN_TOKENS = 1, TSR_IN_TIME = 2, TSR_IN_EITHER = 3 } tsr_budget_units;

/* "1.5M", "128 K", "2e6", "30min", "1h 30m". A k is 1,000. `option` is for messages. */
bool tsr_budget_parse(tsr_scope *sc, const char *option, const char *text, tsr_budget_units units,
                      tsr_budget *budget);

/* In one spelling, for a record's command. */
const char *tsr_budget_text(tsr_scope *sc, tsr_budget budget);

/* What to ask of the splits (compress/splits.h) for training that model so long. It does not depend
 * on the machine's speed, so that a run that resumes has the same text. */
tsr_text_request tsr_text_request_for(tsr_scope *sc, tsr_budget budget, const tsr_model *model,
                                      const tsr_engine_options *options, const tsr_backend *be);

/* Sets `tokens`, `steps` and the `curve`, which has `steps_per_point` and `losses`. These may go
 * into a record. */
void tsr_history_describe(tsr_scope *sc, const tsr_history *h, tsr_json *json);

/* Sets `training_seconds` and `tokens_per_second`, which may not. */
void tsr_history_describe_speed(tsr_scope *sc, const tsr_history *h, tsr_json *json);

/* An array with each one's `name`, `proportion`, `loss`, `reference_loss`, the `tokens` that were
 * drawn from it, its `text_tokens`, and any `evaluations`. */
tsr_json *tsr_domains_describe(tsr_scope *sc, const tsr_domains *domains);

#endif
