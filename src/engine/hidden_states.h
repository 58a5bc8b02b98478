/* A row of activations for each of many tokens: in the back end's memory, in the host's, or in a
 * file that has no name. A failure of that file is the back end's, and sticks. */
#ifndef TSR_ENGINE_HIDDEN_STATES_H
#define TSR_ENGINE_HIDDEN_STATES_H

#include "backend/allocator.h"
#include "engine/batch.h"
#include "output/work.h"

typedef struct {
    tsr_backend *backend;
    tsr_tier tier;
    tsr_matrix all;     /* has an address only on the back end */
    tsr_matrix staging; /* a batch's rows, unless they can be used where they lie */

    /* Where they are spilled. */
    float *host;
    tsr_file *file;
    float *buffer; /* a batch's rows, on their way from or to there */
} tsr_hidden_states;

void tsr_hidden_states_allocate(tsr_allocator *a, tsr_hidden_states *h, size_t tokens,
                                size_t width);

/* For tokens that are one batch, however many. They are never spilled. */
void tsr_hidden_states_allocate_batch(tsr_allocator *a, tsr_hidden_states *h, size_t tokens,
                                      size_t width);

/* A batch's rows are got, worked on, and put back if they were changed; one batch at a time. To
 * `claim` them is to get them when what they hold is not wanted. */
tsr_matrix tsr_hidden_states_get(const tsr_hidden_states *h, const tsr_batch *batch);
tsr_matrix tsr_hidden_states_claim(const tsr_hidden_states *h, const tsr_batch *batch);
void tsr_hidden_states_put(const tsr_hidden_states *h, const tsr_batch *batch);

bool tsr_hidden_states_copy(const tsr_hidden_states *to, const tsr_hidden_states *from,
                            tsr_batches batches);

/* Makes them part of a step's state. What is saved is the same wherever they lie. */
void tsr_hidden_states_keep(tsr_hidden_states *h, tsr_step *step);

#endif
