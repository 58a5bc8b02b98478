/* What rounding each group of a model's matrices to each of GGUF's types would cost in KL
 * divergence. Small errors add up and go with their squares, so one type is tried for each group,
 * and the others are taken in proportion to their distortions. */
#ifndef TSR_COMPRESS_QUANTIZE_HARM_H
#define TSR_COMPRESS_QUANTIZE_HARM_H

#include "compress/compress.h"
#include "compress/quantize/distortion.h"

/* Collective, and a step of the work. One for each group, or NULL on failure. Of the plan, only the
 * importances count. `moves_weights` if they will be refitted or rescaled before they are rounded.
 */
const tsr_by_type *tsr_harms_measure(tsr_scope *sc, const tsr_model *model,
                                     const tsr_type_plan *plan, const tsr_matrix_groups *groups,
                                     const tsr_calibration *calibration, bool moves_weights);

/* Without data, as if every weight mattered alike. They are in no unit. */
const tsr_by_type *tsr_harms_guess(tsr_scope *sc, const tsr_model *model,
                                   const tsr_matrix_groups *groups);

/* The few calibration windows that give good enough importances for this. */
tsr_sequences tsr_harm_imatrix_windows(tsr_sequences calibration);

#endif
