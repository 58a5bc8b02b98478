/* GGUF's quantised blocks. Their dtype says all about them, so they need no recognising. */
#ifndef TSR_QUANT_BLOCKS_H
#define TSR_QUANT_BLOCKS_H

#include "kernel/block_types.h"
#include "tensor/encoded.h"

/* Blocks as an encoded tensor; any other tensor as it is. `name` is for messages. */
const tsr_tensor *tsr_blocks_decode(tsr_scope *sc, const tsr_tensor *t, const char *name);

/* NULL unless the dtype is blocks that can be decoded. */
tsr_unpack_fn *tsr_blocks_unpacker(tsr_dtype dtype);

/* NULL unless it is blocks that can be made. */
const tsr_block_type *tsr_block_type_of(tsr_dtype dtype);

/* The values as an encoded tensor of such blocks, which their rows must fill. `importance` is NULL,
 * or f32 with a row for each matrix in `values` (see tsr_importance). Without one, Q8_0 has the
 * same bytes as llama.cpp's. */
const tsr_tensor *tsr_blocks_encode(tsr_scope *sc, const tsr_tensor *values, tsr_dtype codes,
                                    const tsr_tensor *importance, const char *name);

/* Stored blocks of such a type, each with its f16 scales multiplied by one of the f32 factors. */
const tsr_tensor *tsr_blocks_rescale(tsr_scope *sc, const tsr_tensor *blocks,
                                     const tsr_tensor *factors, const char *name);

#endif
