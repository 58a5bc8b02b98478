/* What the jobs that calibrate share: the windows, and the forecast that comes before the work. */
#ifndef TSR_COMPRESS_SETUP_H
#define TSR_COMPRESS_SETUP_H

#include "compress/compress.h"
#include "compress/quantize/matrix_groups.h"
#include "compress/splits.h"
#include "train/train.h"

enum { TSR_OF_WEIGHTS, TSR_OF_MASKS, TSR_TRAININGS }; /* that one job may do */

/* The work ahead, in runs over the calibration windows. */
typedef struct {
    double passes;      /* through the blocks, to score them */
    double evaluations; /* through the head as well */
    double cuts, healings;
    size_t sampling_steps;         /* of a token at a time, in the memory that the rest takes */
    size_t run_length;             /* of the runs of blocks that are scored, or 0 */
    const tsr_compress_spec *spec; /* NULL if the model is only scored */
    bool may_guard_cheaply;        /* as in tsr_candidates; it then spares one of the cuts */
    bool gathers_imatrix;
    const tsr_model *judged;         /* in the cut's place, or NULL */
    const tsr_matrix_groups *probed; /* whose harms are measured, or NULL */
    const tsr_compress_spec *tried;  /* another cut that may be made, for its memory; or NULL */
    double allowed_seconds;          /* if training takes only what the rest leaves of them; or 0 */
    const tsr_training
        *trainings[TSR_TRAININGS]; /* or NULL; their resources and domains are not read */
} tsr_workload;

typedef struct {
    const tsr_model *model;
    const tsr_model *source;  /* that a cut is judged against: the model as `eval` would read it */
    const tsr_model *teacher; /* another model, which then writes any text; or NULL */
    tsr_engine_options engine;
    tsr_splits splits;
    tsr_calibration calibration; /* its resources must be open */
    size_t batch;                /* of the windows that the model is to write at once, or 0 */
    double started;
    uint64_t memory_bytes;   /* of the host's, at the peak, by the forecast */
    uint64_t training_bytes; /* of this rank's scratch folder, but for checkpoints */
} tsr_calibration_setup;

/* With its model, options and planned splits set: says what time and memory to expect, and fails if
 * the memory is not to be had. The windows then have their tokens only if they come from a file. */
bool tsr_setup_forecast(tsr_scope *sc, tsr_calibration_setup *setup, const tsr_workload *workload,
                        tsr_json *report);

/* Gets the rest, unless this is a dry run. It takes calibration.work as it finds it. */
bool tsr_setup_get_windows(tsr_scope *sc, tsr_calibration_setup *setup, bool dry_run,
                           tsr_json *report);

#endif
