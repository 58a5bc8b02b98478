/* llama.cpp's named mixes of block types, such as Q4_K_M: most matrices get one type, and those
 * that suffer most from it get a larger one. */
#ifndef TSR_LAYOUT_GGUF_MIX_H
#define TSR_LAYOUT_GGUF_MIX_H

#include "model/model.h"

typedef struct {
    const char *name; /* as llama-quantize has it */
    tsr_dtype dtype;  /* of most matrices */
} tsr_mix;

/* In any letter case. The name of a type that has several stands for the medium one. NULL if there
 * is none, and for NULL. */
const tsr_mix *tsr_mix_named(const char *name);

/* NULL past the last. */
const tsr_mix *tsr_mix_at(size_t index);

/* What a mix goes by. */
typedef struct {
    const tsr_dims *dims;
    const char *architecture; /* llama.cpp's name for it */
    bool has_imatrix;
    const char *module;     /* as GGUF names it; "output" also for an embedding that is the head */
    uint64_t layer, layers; /* among the blocks that have such a matrix */
} tsr_mix_matrix;

tsr_dtype tsr_mix_choose(const tsr_mix *mix, const tsr_mix_matrix *matrix);

/* The type itself if rows of that length are whole blocks of it. Otherwise it is the type with
 * blocks of 32 that stands in for it, or else f16. */
tsr_dtype tsr_mix_fall_back(tsr_dtype dtype, uint64_t columns);

#endif
