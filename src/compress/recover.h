/* Recovery: distilling the original into a cut model. What the cut made stays: widths, zeros, and
 * the codes of a quantised matrix, whose scales are trained instead. */
#ifndef TSR_COMPRESS_RECOVER_H
#define TSR_COMPRESS_RECOVER_H

#include "compress/compress.h"
#include "train/train.h"

typedef struct {
    uint64_t tokens; /* or 0, and */
    double seconds;
    uint64_t likely_tokens; /* those, or as many as the time is expected to allow */
    bool only_cut_matrices; /* those in the spec's `only`; no other tensor may change */
    tsr_domains text;
    double deadline; /* by tsr_seconds, if those seconds are for the whole job; or 0 */
} tsr_recovery;

static inline bool tsr_recovers(const tsr_recovery *r)
{
    return r && (r->tokens || r->seconds > 0);
}

/* A cut that is to be recovered. */
typedef struct {
    const tsr_model *model, *teacher;
    const tsr_compress_spec *spec;
    double divergence; /* of the one from the other, which sets the rate */
} tsr_recovery_start;

/* The run that it would be. Of the calibration's windows only the length is read. */
tsr_training tsr_recovery_training(tsr_scope *sc, const tsr_recovery *r, tsr_recovery_start start,
                                   const tsr_calibration *calibration);

/* Collective. The model is not judged here, and may be worse than it was. */
tsr_model *tsr_recover(tsr_scope *sc, const tsr_recovery *r, tsr_recovery_start start,
                       const tsr_calibration *calibration, tsr_history *history);

#endif
