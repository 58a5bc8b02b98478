/* Rotary position embeddings, with transformers' scalings. */
#ifndef TSR_MODEL_ROPE_H
#define TSR_MODEL_ROPE_H

#include "model/model.h"

typedef enum {
    TSR_ROPE_UNSCALED,
    TSR_ROPE_LINEAR,
    TSR_ROPE_DYNAMIC,
    TSR_ROPE_LLAMA3,
    TSR_ROPE_YARN,
    TSR_ROPE_LONGROPE,
    TSR_ROPE_PROPORTIONAL,
    TSR_ROPE_UNKNOWN,
} tsr_rope_scaling;

typedef struct tsr_rope_spec {
    size_t half;     /* of the channels of a head that are rotated; not 0 */
    size_t channels; /* that the frequencies are spread over: twice `half`, or one off */
    double base;
    double amplitude; /* of the cosines and sines, to keep attention sharp over a longer context */

    tsr_rope_scaling scaling;
    const char *scaling_name; /* the config's rope_type; NULL if it is unscaled */
    double factor;
    double longest, original;                   /* the context now, and in training */
    double low_freq_factor, high_freq_factor;   /* Llama 3's */
    size_t turning;                             /* proportional: the pairs that turn at all */
    double beta_fast, beta_slow;                /* YaRN's */
    bool truncate;                              /* YaRN's */
    const double *short_factors, *long_factors; /* LongRoPE's: [half] */
} tsr_rope_spec;

/* The config's RoPE, and the one of the layers with a window in a family that has two. NULL if no
 * channel is rotated. */
const tsr_rope_spec *tsr_rope_of(tsr_scope *sc, const tsr_model *model);
const tsr_rope_spec *tsr_local_rope_of(tsr_scope *sc, const tsr_model *model);

/* The first, for heads of another size than the model's usual. */
const tsr_rope_spec *tsr_rope_for_heads(tsr_scope *sc, const tsr_model *model, uint64_t head_dim);

/* Fails if the scaling is unknown or lacks a setting. Those below take only specs that pass. */
bool tsr_rope_check(tsr_scope *sc, const char *path, const tsr_rope_spec *spec);

/* Fills [positions, 2 * half]: for each position its cosines, then its sines. Two scalings depend
 * on the length of the sequence, which is `first_length` at first. Dynamic scaling follows it as it
 * grows with each later position; LongRoPE sets a limit. `path` is for messages. */
bool tsr_rope_table(tsr_scope *sc, const char *path, const tsr_rope_spec *spec, size_t positions,
                    size_t first_length, float *table);

/* Whether a sequence of this length is turned otherwise than the shortest are. */
bool tsr_rope_is_long(const tsr_rope_spec *spec, size_t length);

/* A sequence of more tokens than this needs another table, from its start on; or SIZE_MAX. */
size_t tsr_rope_limit(const tsr_rope_spec *spec, size_t positions, size_t first_length);

#endif
