/* What the files about GGUF's tensors share. */
#ifndef TSR_LAYOUT_GGUF_TENSORS_H
#define TSR_LAYOUT_GGUF_TENSORS_H

#include "layout/gguf/gguf.h"

enum { TSR_GGUF_MAX_PIECES = 3 };

/* ---- Names (names.c) ------------------------------------------------------------------------- */

/* The name of a piece, without its block and its ending. NULL past the last. */
const char *tsr_gguf_module(const tsr_model *model, const tsr_module_spec *spec, size_t piece);

/* As tsr_gguf_identify, and which of that tensor's pieces it is. */
tsr_tensor_id tsr_gguf_identify_piece(const tsr_model *model, const char *name, size_t *piece);

/* ---- Forms (pieces.c) ------------------------------------------------------------------------ */

typedef struct {
    const tsr_tensor *at[TSR_GGUF_MAX_PIECES];
    size_t count;
} tsr_gguf_pieces;

/* A tensor of the right shape as GGUF holds it. */
tsr_gguf_pieces tsr_gguf_split(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id,
                               const tsr_tensor *t);

/* The reverse, for pieces of the right shapes. Splitting the result gives back their bytes. */
const tsr_tensor *tsr_gguf_join(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id,
                                tsr_gguf_pieces pieces);

/* Puts the last axis of `t`, which runs over a matrix's inputs, into GGUF's order or out of it. */
const tsr_tensor *tsr_gguf_order_inputs(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id,
                                        const tsr_tensor *t, bool to_gguf);

#endif
