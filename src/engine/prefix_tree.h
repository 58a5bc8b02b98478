/* Batches for sequences that begin alike, in which a shared beginning has its rows only once.
 *
 * The rows are the nodes of a prefix tree, depth first. A sequence adds one segment: its tokens
 * from where it parts from the sequence before it. So one KV cache serves all, as a stack that each
 * segment cuts back to its own position. Most is shared if the sequences come sorted. */
#ifndef TSR_ENGINE_PREFIX_TREE_H
#define TSR_ENGINE_PREFIX_TREE_H

#include "engine/batch.h"

typedef struct {
    TSR_VEC(uint32_t) tokens; /* of each row */
    TSR_VEC(uint32_t) path;   /* the row of each token of the latest sequence */
    TSR_VEC(tsr_segment) segments;
    size_t longest;
    bool cannot_go_back; /* as linear attention cannot: a sequence that parts is begun anew */
} tsr_prefix_tree;

/* A zeroed tree is empty. */
void tsr_prefix_tree_add(tsr_scope *sc, tsr_prefix_tree *tree, const uint32_t *tokens,
                         size_t length);

/* All its rows, in order. They must go through each sublayer in that order. */
tsr_batches tsr_prefix_tree_batches(tsr_scope *sc, const tsr_backend *be,
                                    const tsr_prefix_tree *tree);

#endif
