/* The state of an evaluation, which evaluate.c takes through the blocks and head.c on from there.
 */
#ifndef TSR_EVAL_EVALUATOR_H
#define TSR_EVAL_EVALUATOR_H

#include "eval/evaluate.h"

/* The model or its base. */
typedef struct {
    const tsr_network *net;
    tsr_engine *engine;
    tsr_hidden_states hidden;
    tsr_matrix logits;        /* of one batch, and one part of the head */
    tsr_logit_stats *padding; /* [most_tokens], of the logits that the other side lacks; or NULL */
} tsr_eval_side;

typedef struct {
    tsr_scope *sc;
    const tsr_evaluation *job;
    bool is_full; /* as for tsr_evaluate_in_full */
    tsr_backend *backend;
    tsr_eval_result *result;
    tsr_sequences own; /* this rank's */
    tsr_eval_side sides[2];
    size_t side_count;
    size_t layers; /* of the deeper model */
    size_t vocab;  /* that both have */

    tsr_sequences group;
    tsr_batches batches;
    size_t most_tokens;     /* of any group */
    tsr_logit_stats *stats; /* [most_tokens] */
    uint32_t *targets;      /* [most_tokens] */
    tsr_error *errors;      /* [batch rows] */
    float *overlaps;        /* [batch rows] */

    /* Each group is units of work: the embedding, the blocks, and the parts of the head. */
    tsr_step *step;  /* this rank's own */
    uint64_t unit;   /* the next, counting those of earlier groups */
    uint64_t passes; /* of a token through a block or the head, not yet counted as progress */
} tsr_evaluator;

/* Of the tokens that both sides have. */
size_t tsr_evaluator_head_parts(const tsr_evaluator *ev);

/* Adds a part's logits to the group's stats. The parts come in order, after the final norm. */
bool tsr_evaluator_run_head_part(const tsr_evaluator *ev, size_t part);

/* After the last part: adds the group's predictions to the result's sums. */
bool tsr_evaluator_add_group(const tsr_evaluator *ev);

#endif
