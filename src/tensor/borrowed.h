/* Tensors that lie in a caller's memory. */
#ifndef TSR_TENSOR_BORROWED_H
#define TSR_TENSOR_BORROWED_H

#include "tensor/table.h"

/* Element (i0, i1, ...) is at `data` plus the sum of ik * stride_bytes[k]. NULL strides mean
 * row-major. */
const tsr_tensor *tsr_tensor_borrow(tsr_scope *sc, tsr_dtype dtype, tsr_shape shape,
                                    const void *data, const int64_t *stride_bytes);

bool tsr_tensor_is_borrowed(const tsr_tensor *t);

/* A borrowed tensor's identity is its address, which tells tied weights from equal ones but says
 * nothing to a later run. This reads a table of them once, and replaces each by one whose identity
 * is its first name and its values, so that a write is resumed only if those are unchanged. */
bool tsr_borrowed_identify(tsr_scope *sc, tsr_table *table);

#endif
