/* Rotary position embeddings, with transformers' scalings. */
#ifndef TSR_ENGINE_ROPE_H
#define TSR_ENGINE_ROPE_H

#include "model/model.h"

typedef struct {
    size_t half;  /* of the channels of a head that are turned; 0 if the family has no RoPE */
    float *table; /* [positions, 2, half]: cosines, then sines */
    size_t limit; /* a sequence of more tokens than this needs another table, from its start on */
} tsr_rope;

/* `local` asks for Gemma 3's second RoPE, of its sliding layers. Two scalings depend on the length
 * of the sequence, which is `first_length` at first. Dynamic scaling follows it as it grows with
 * each later position; LongRoPE sets a limit. */
bool tsr_rope_make(tsr_scope *sc, const tsr_model *model, bool local, size_t positions,
                   size_t first_length, tsr_rope *rope);

#endif
