/* Looking tokens and positions up in master weights, and the reverse for their gradients. */
#ifndef TSR_TRAIN_EMBEDDING_H
#define TSR_TRAIN_EMBEDDING_H

#include "train/masters.h"

/* Sets the hidden states that the first block reads. */
bool tsr_embedding_forward(tsr_scope *sc, tsr_masters *m, tsr_engine *e, tsr_matrix hidden,
                           tsr_sequences windows);

/* Uses their gradient up, and `spare`, which has its shape. */
void tsr_embedding_backward(tsr_scope *sc, tsr_masters *m, tsr_engine *e, tsr_matrix d_hidden,
                            tsr_matrix spare, tsr_sequences windows);

#endif
