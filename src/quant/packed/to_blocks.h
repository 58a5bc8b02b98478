/* From packed integers to GGUF's blocks, without loss. */
#ifndef TSR_QUANT_PACKED_TO_BLOCKS_H
#define TSR_QUANT_PACKED_TO_BLOCKS_H

#include "model/model.h"

/* Repacks each weight whose values that type holds exactly, and says so. With TSR_NO_DTYPE, each
 * gets the smallest type that does. The others stay as they are. */
bool tsr_model_repack_as_blocks(tsr_scope *sc, tsr_model *model, tsr_dtype wanted);

/* The same for gpt-oss's experts, whose MXFP4 is GGUF's with the bytes in another order. */
void tsr_model_repack_mxfp4(tsr_scope *sc, tsr_model *model);

#endif
