/* Between tensors and a back end's matrices. */
#ifndef TSR_ENGINE_WEIGHT_IO_H
#define TSR_ENGINE_WEIGHT_IO_H

#include "backend/backend.h"
#include "model/model.h"

enum { TSR_WEIGHT_IO_BYTES = 4 << 20 }; /* of the host's memory, that these take */

/* Fills the matrix with a tensor's values from `first` on. Adds those that are zero to *zeros,
 * unless that is NULL. */
bool tsr_matrix_read(tsr_scope *sc, tsr_backend *be, tsr_matrix to, const tsr_tensor *t,
                     uint64_t first, uint64_t *zeros);

/* Appends the values to a scratch file, in the dtype of the tensor that they are for. One that is
 * too large for that is reported to `overflows`. */
bool tsr_matrix_append(tsr_scope *sc, tsr_scope *overflows, tsr_backend *be, tsr_file *file,
                       tsr_matrix values, const tsr_entry *entry);

/* NaN if the back end has failed. */
double tsr_sum_of_squares(tsr_scope *sc, tsr_backend *be, tsr_matrix m);

#endif
