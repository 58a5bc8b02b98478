/* Pruning heads and MLP channels. */
#ifndef TSR_COMPRESS_WIDTH_PRUNE_WIDTH_H
#define TSR_COMPRESS_WIDTH_PRUNE_WIDTH_H

#include "compress/compress.h"

/* How many of its inputs a sublayer's output projection is to keep. False if it keeps all. */
bool tsr_keep_spec_for(const tsr_model *model, const tsr_compress_spec *spec,
                       tsr_tensor_id out_proj, tsr_keep_spec *keep);

tsr_kept tsr_kept_new(tsr_scope *sc, const tsr_model *model);

/* Where the flags are that apply to a tensor. */
size_t tsr_kept_index(const tsr_model *model, tsr_tensor_id id);

/* Takes the outputs that go out of an array that has a row for each output of a matrix. `kept` are
 * that matrix's flags. */
const tsr_tensor *tsr_keep_outputs(tsr_scope *sc, const tsr_model *model,
                                   const tsr_compress_spec *spec, tsr_tensor_id id,
                                   const tsr_tensor *rows, const bool *kept);

/* Takes the inputs that went out of all the tensors that have them, and out of the config. */
bool tsr_model_prune_width(tsr_scope *sc, tsr_model *model, const tsr_compress_spec *spec,
                           tsr_kept kept);

#endif
