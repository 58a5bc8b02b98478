/* The parts of an architecture that a back end computes with. The CUDA plug-in reads this as C++,
 * so it includes nothing of the model. */
#ifndef TSR_MODEL_SPECS_H
#define TSR_MODEL_SPECS_H

#include <stdbool.h>
#include <stddef.h>

typedef enum {
    TSR_SILU,
    TSR_GELU,
    TSR_GELU_TANH,
    TSR_RELU,
    TSR_SIGMOID,
    TSR_CLAMPED_SWIGLU, /* gpt-oss's: g sigmoid(slope g) (u + 1), for g and |u| up to the limit */
} tsr_activation;

#define TSR_SWIGLU_SLOPE 1.702F
#define TSR_SWIGLU_LIMIT 7.0F

typedef struct {
    enum { TSR_RMS_NORM, TSR_LAYER_NORM } kind;
    float epsilon;
    float gain_offset; /* is added to the stored gains */
} tsr_norm_spec;

typedef struct {
    size_t heads, kv_heads;
    size_t qk_dim, v_dim;             /* the channels of a head's query and key, and of its value */
    size_t window;                    /* how many positions a token sees, itself included; 0: all */
    float scale;                      /* of the scores */
    float cap;                        /* scores become cap * tanh(score / cap); 0: none */
    const struct tsr_rope_spec *rope; /* or NULL. Layers with equal ones share the pointer. */
    bool qk_norm;                     /* queries and keys are normed before RoPE */
    bool chunked; /* a token sees back to the last multiple of `window`, and no further */
    bool alibi;   /* each score gains its head's slope times (key position - query position) */
} tsr_attention_spec;

enum { TSR_MAX_TAPS = 16 };

/* Linear attention by the gated delta rule. Each key head serves a run of value heads. */
typedef struct {
    size_t key_heads, value_heads, key_dim, value_dim;
    size_t taps; /* of the causal convolution that comes first */
} tsr_delta_spec;

#endif
