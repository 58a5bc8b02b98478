/* Rotary position embeddings, with transformers' scalings. */
#ifndef TSR_ENGINE_ROPE_H
#define TSR_ENGINE_ROPE_H

#include "model/model.h"

typedef struct {
    size_t half;  /* of the channels of a head that are turned; 0 if the family has no RoPE */
    float *table; /* [positions, 2, half]: cosines, then sines */
} tsr_rope;

/* `local` asks for Gemma 3's second RoPE, of its sliding layers. Two scalings depend on the length
 * of the sequence: that is `first_length` at first, and then grows with each position. */
bool tsr_rope_make(tsr_scope *sc, const tsr_model *model, bool local, size_t positions,
                   size_t first_length, tsr_rope *rope);

#endif
