/* The one decoder of packed weights: a matrix of codes, in which groups of a row share a scale.
 * The formats differ only in where they keep these tensors, and how those are packed. */
#ifndef TSR_QUANT_PACKED_GROUPED_H
#define TSR_QUANT_PACKED_GROUPED_H

#include "tensor/encoded.h"

/* A value is scale * (code - zero) + offset, or scale * table[code]. With a g_idx there is
 * neither a table nor an offset. */
typedef struct {
    const tsr_tensor *codes; /* u8 [rows, columns] */
    unsigned bits;
    uint64_t group_size;       /* the last of a row may be short */
    const tsr_tensor *scales;  /* floats [rows, groups] */
    const tsr_tensor *zeros;   /* u8 [rows, groups]. NULL: 2^(bits - 1), or 0 with offsets */
    const tsr_tensor *offsets; /* floats [rows, groups], or NULL */
    const tsr_tensor *table;   /* f32 [16], or NULL */
    const tsr_tensor *g_idx;   /* i32 [columns], the group of each; NULL if they are in order */
    const char *name, *path;   /* for messages */
} tsr_grouped;

/* The f32 values. A g_idx that names no group fails the read. */
const tsr_tensor *tsr_grouped_values(tsr_scope *sc, const tsr_grouped *grouped);

/* What an encoded weight, or its transpose, is decoded from; NULL for any other tensor. */
const tsr_grouped *tsr_grouped_of(const tsr_tensor *weight);

/* Its zeros, even where it needs none. It must have no table and no offsets. */
const tsr_tensor *tsr_grouped_zeros(tsr_scope *sc, const tsr_grouped *grouped);

/* Reads g_idx, fails if it names no group, and says whether it changes nothing. */
bool tsr_grouped_check_order(tsr_scope *sc, const tsr_grouped *grouped, bool *in_order);

/* The g_idx of groups that are in order. */
const tsr_tensor *tsr_groups_in_order(tsr_scope *sc, uint64_t columns, uint64_t group_size);

#endif
