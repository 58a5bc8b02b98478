/* How little each part of a model changes the residual stream, and choosing what to drop by that.
 */
#ifndef TSR_COMPRESS_DEPTH_SCORE_H
#define TSR_COMPRESS_DEPTH_SCORE_H

#include "compress/experts/use.h"

/* The cosine of a token's stream before and after, averaged over all tokens. Each list has an entry
 * for each block, which is NaN for what is dropped already. */
typedef struct {
    double *block, *attn, *mlp;
    double *run; /* of the run of blocks that begins at each; NaN where it would pass the end */
    tsr_expert_use *experts; /* [layers, experts], zeros where there are none; or NULL */
} tsr_scores;

/* One pass. `skipped` has a flag for each sublayer, or is NULL. `run_length` is the length of the
 * runs, or 0. */
bool tsr_scores_measure(tsr_scope *sc, const tsr_model *model, const tsr_calibration *calibration,
                        const bool *skipped, size_t run_length, tsr_scores *scores);

/* Of a whole model, with the use of any experts. Their saliency is NaN unless it is wanted. */
bool tsr_scores_measure_with_experts(tsr_scope *sc, const tsr_model *model,
                                     const tsr_calibration *calibration, bool wants_saliency,
                                     tsr_scores *scores);

tsr_footprint tsr_scores_footprint(tsr_scope *sc, const tsr_network *net,
                                   const tsr_calibration *calibration, size_t run_length);

/* ---- Choosing (choose.c) -------------------------------------------------------------------- */

typedef enum { TSR_DROP_BLOCKS, TSR_DROP_ATTN, TSR_DROP_MLP, TSR_DROP_ALL } tsr_drop_target;
typedef enum { TSR_BY_SIMILARITY, TSR_CONSECUTIVE, TSR_ITERATIVE, TSR_BY_LOSS } tsr_drop_method;

typedef struct {
    tsr_drop_target target;
    tsr_drop_method method;
    size_t count;
    const tsr_scores *scores; /* measured earlier, or NULL */

    /* The blocks that stay must be of the kinds that llama.cpp gives their numbers. */
    bool periodic;
} tsr_drop_choice;

/* How many of the target's kind the model has left. */
size_t tsr_drop_candidates(const tsr_model *model, tsr_drop_target target);

/* Whether any choice of that many leaves what the model needs, and a period if one is asked for.
 * The second says why not. */
bool tsr_drop_is_possible(tsr_scope *sc, const tsr_model *model, const tsr_drop_choice *choice);
bool tsr_drop_check(tsr_scope *sc, const tsr_model *model, const tsr_drop_choice *choice);

/* The blocks in the order in which they would go; without scores, from the last. */
const size_t *tsr_drop_order(tsr_scope *sc, const tsr_model *model, const tsr_scores *scores);

/* The flags of a possible choice that takes the last, which is as large as any other. */
bool *tsr_drop_last(tsr_scope *sc, const tsr_model *model, const tsr_drop_choice *choice);

/* A flag for each sublayer; NULL on failure. */
bool *tsr_drop_choose(tsr_scope *sc, const tsr_model *model, const tsr_calibration *calibration,
                      const tsr_drop_choice *choice);

#endif
