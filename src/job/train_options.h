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

/* From --tokens and --time, of which one must be NULL. `what` needs them, as in "train". */
bool tsr_budget_take(tsr_scope *sc, const char *what, const char *tokens, const char *time,
                     tsr_budget *budget);

/* A number from 0 up, such as "0.1" or "1e-5", in any locale. It says nothing. */
bool tsr_parse_number(tsr_scope *sc, const char *text, double *number);

/* The windows of that length that come nearest to --batch-tokens. */
bool tsr_batch_parse(tsr_scope *sc, const char *text, size_t length, size_t *windows);

/* From --reference-loss NAME=X, which may be NULL: a loss for each of the options' sources, or NaN.
 * Only with a teacher may some have one and others none. NULL on failure. */
const double *tsr_references_parse(tsr_scope *sc, const char *const *given,
                                   const tsr_engine_options *options, bool has_teacher);

/* Gives the domains those references, and fails if one has no text to measure its loss on. */
bool tsr_domains_set_references(tsr_scope *sc, const tsr_domains *domains, const double *losses);

typedef struct {
    uint64_t steps, batch_tokens;
    size_t domains;
} tsr_run_size;

/* Measuring a loss against a reference takes more text than watching it fall. This is how much for
 * each domain, or 0 if the run can afford no more than the usual. */
uint64_t tsr_ample_evaluation_tokens(tsr_run_size run);

/* The steps between so many evaluations on `tokens` of each domain. There are fewer, down to four,
 * if they would take over a tenth of the time. */
uint64_t tsr_evaluation_interval(tsr_run_size run, uint64_t evaluations, uint64_t tokens);

/* Refuses a quantised output, which would undo the work. `what` is as for tsr_budget_take. */
bool tsr_check_writes_floats(tsr_scope *sc, const char *what, const tsr_write_options *write);

/* In one spelling, for a record's command. */
const char *tsr_real_text(tsr_scope *sc, double value);
const char *tsr_budget_text(tsr_scope *sc, tsr_budget budget);

/* The tokens of a budget or, for a time, those of an ordinary machine. */
uint64_t tsr_budget_likely_tokens(tsr_scope *sc, tsr_budget budget, const tsr_model *model,
                                  const tsr_backend *be);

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
