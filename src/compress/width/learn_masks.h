/* Choosing what a shear keeps by learning masks, while the weights are trained to suit them. */
#ifndef TSR_COMPRESS_WIDTH_LEARN_MASKS_H
#define TSR_COMPRESS_WIDTH_LEARN_MASKS_H

#include "compress/recover.h"

typedef struct {
    tsr_dims target;
    uint64_t tokens; /* these three are as in tsr_recovery */
    double seconds;
    uint64_t likely_tokens;
    tsr_domains text;

    /* LLM-Shearing's recipe. Otherwise the masks start from the choice of an earlier cut, and the
     * original is the teacher. */
    bool is_published;

    /* For that recipe only. */
    double rate;
    size_t batch_windows;         /* or 0 for its own */
    uint64_t evaluation_interval; /* 0 unless the domains have reference losses */
    tsr_table sparse;             /* the matrices that keep their zeros */
} tsr_mask_learning;

typedef struct {
    const tsr_model *original, *teacher;

    /* Of the earlier cut, if there is one. */
    const tsr_compress_spec *spec;
    tsr_kept kept;
    double divergence;
} tsr_mask_start;

typedef struct {
    tsr_history history;
    const tsr_l0 *masks;
    tsr_domains text; /* as the run left it */

    /* The trained weights with the masks folded in, in the original's dtypes; and the same choice
     * as a cut of the original, whose rotation has only its basis. After a step that failed they
     * are of the last checkpoint, or not set if there was none. */
    tsr_model *model;
    tsr_compress_spec spec;
} tsr_learned_masks;

/* The share of a job's tokens or time that the masks get. Recovery gets the rest. */
double tsr_mask_learning_share(bool is_published);

/* The run, for a forecast. The start needs no more than its models. */
tsr_training tsr_mask_training(tsr_scope *sc, const tsr_mask_learning *learning,
                               const tsr_mask_start *start, const tsr_calibration *calibration);

/* Collective. */
bool tsr_learn_masks(tsr_scope *sc, const tsr_mask_learning *learning, const tsr_mask_start *start,
                     const tsr_calibration *calibration, tsr_learned_masks *learned);

#endif
