/* Dividing each source of a mix into calibration, validation and held-out windows. */
#ifndef TSR_DATA_SPLIT_H
#define TSR_DATA_SPLIT_H

#include "data/mix.h"

/* How many windows of each split are wanted. */
typedef struct {
    size_t counts[TSR_SPLIT_COUNT];
    bool is_exact;    /* the calibration's was asked for by number */
    bool reads_on;    /* to train on the rest, so no long document may be passed over */
    bool is_for_each; /* source has that many calibration windows, whatever its weight */
} tsr_split_plan;

/* The tokens that are left out between two splits in one document, unless text is short. */
size_t tsr_split_gap(size_t length);

/* How many tokens that takes, with the gaps that may be needed. */
uint64_t tsr_split_tokens(const tsr_split_plan *plan, size_t length);

/* Sets the parts' supplies. Where text is short they have fewer windows, or none. */
bool tsr_split_mix(tsr_mix *mix, const tsr_split_plan *plan);

/* Takes up to `count` windows of a split, into `sc`. */
tsr_sequences tsr_split_take(tsr_scope *sc, tsr_mix *mix, tsr_split split, size_t count);

#endif
