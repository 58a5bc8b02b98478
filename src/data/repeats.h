/* How much of a text repeats itself or another, by runs of tokens that are too long to recur by
 * chance. A share is NaN where the windows are too short to tell. */
#ifndef TSR_DATA_REPEATS_H
#define TSR_DATA_REPEATS_H

#include "data/sequences.h"
#include "tokenizer/tokenizer.h"

/* The windows without whatever they have of `boilerplate`, which makes them of unequal lengths. */
tsr_sequences tsr_without_boilerplate(tsr_scope *sc, tsr_sequences windows,
                                      const tsr_tokens *boilerplate);

/* The share of the runs in `text` that are also in the windows of `other`, once those have lost
 * their boilerplate. They may be very many, and in a file. */
bool tsr_share_repeated_from(tsr_scope *sc, tsr_sequences text, tsr_sequences other,
                             const tsr_tokens *boilerplate, double *share);

/* The share of its runs that have come before in it; in a long text, an estimate. */
double tsr_share_repeated(tsr_scope *sc, tsr_sequences text);

#endif
