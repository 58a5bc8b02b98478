/* Looking tokens and positions up in master weights, and the reverse for their gradients. */
#ifndef TSR_TRAIN_EMBEDDING_H
#define TSR_TRAIN_EMBEDDING_H

#include "train/masters.h"

/* `x` is [tokens, hidden]. Fails on a token that the model lacks. */
bool tsr_embedding_forward(tsr_scope *sc, tsr_masters *m, tsr_matrix x, tsr_sequences windows);

/* Uses `d_x` up. */
void tsr_embedding_backward(tsr_scope *sc, tsr_masters *m, tsr_matrix d_x, tsr_sequences windows);

#endif
