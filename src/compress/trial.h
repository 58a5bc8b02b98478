/* A cut that is made only to be measured. */
#ifndef TSR_COMPRESS_TRIAL_H
#define TSR_COMPRESS_TRIAL_H

#include "compress/compress.h"

/* Makes the cut in `sc`, which does not last, and sets the figures. */
typedef bool tsr_trial_fn(tsr_scope *sc, void *arg, const tsr_calibration *calibration,
                          double *figures);

typedef struct {
    const char *name; /* of its step */
    size_t windows;   /* it is calibrated on the first so many */
    tsr_trial_fn *run;
    void *arg;
} tsr_trial;

/* The work keeps the figures, and gives up the trial's weights as soon as it has them. */
bool tsr_trial_run(tsr_scope *sc, const tsr_calibration *calibration, tsr_trial trial,
                   double *figures, size_t count);

/* The usual kind, whose one figure is a KL divergence. */
typedef struct {
    const char *name;
    size_t windows;
    const tsr_model *model, *base; /* to cut, and to judge against */
    const tsr_compress_spec *spec;
    bool heals; /* unless that breaks down */
    tsr_sequences judged;
} tsr_cut_trial;

bool tsr_cut_trial_run(tsr_scope *sc, const tsr_calibration *calibration, tsr_cut_trial trial,
                       double *divergence);

/* Its inside, for a trial that must first choose its cut. The name and windows are not read. */
bool tsr_cut_trial_measure(tsr_scope *sc, const tsr_cut_trial *trial,
                           const tsr_calibration *calibration, double *divergence);

#endif
