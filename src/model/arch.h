/* A model's architecture: the arithmetic of each layer, as plain typed values. The family fills it
 * in from the config. Whatever runs, heals or exports a model reads this, and never infers the
 * arithmetic from tensor names, config defaults or the model type. */
#ifndef TSR_MODEL_ARCH_H
#define TSR_MODEL_ARCH_H

#include "model/rope.h"
#include "model/specs.h"

/* Each token takes the few experts with the best scores, and weights them by those. */
typedef struct {
    size_t experts; /* 0: the MLP is dense */
    size_t top_k;
    bool normalizes; /* the chosen experts' weights are scaled to add up to 1 */
    float scale;     /* and then by this */
    float logit_scale;
    bool sigmoid;        /* gives the scores, in place of a softmax */
    bool weights_inputs; /* of the experts, and not their outputs */

    /* Unless `groups` is 0, the experts form so many equal runs. Each is ranked by the sum of its
     * `ranked_by` best scores, one or two, and a token chooses within the best `top_groups`. */
    size_t groups, top_groups, ranked_by;
} tsr_router_spec;

typedef struct {
    size_t width; /* of the MLP, or of each expert */
    tsr_activation activation;
    bool gated; /* activation(gate) * up, in place of activation(up) */
    tsr_router_spec router;
} tsr_mlp_spec;

/* What is done to the heads on their way to attention and from it. */
typedef struct {
    bool adjacent_rope; /* pairs channel 2i with 2i + 1, and not i with half + i */
    bool gated;         /* each head's output is multiplied by the sigmoid of its gate */
    bool v_norm;        /* each head's value is normed, with no gain */
    bool k_is_v;        /* the values come from the keys' matrix */

    /* A layer that borrows has no keys and values of its own, but those of the `lender`. */
    enum { TSR_OWN_KV, TSR_LENDS_KV, TSR_BORROWS_KV } kv;
    size_t lender;

    /* Unless beta is 0, queries are scaled by 1 + beta ln(1 + floor((position + lead) / period)).
     */
    struct {
        double beta;
        size_t period, lead;
    } temperature;
} tsr_head_spec;

typedef enum { TSR_MULTI_HEAD, TSR_LATENT, TSR_GATED_DELTA } tsr_attention_kind;

typedef struct {
    tsr_attention_kind kind;
    tsr_attention_spec attention; /* for the first two kinds, as is the next */
    tsr_head_spec heads;
    tsr_delta_spec delta;
    tsr_mlp_spec mlp;
} tsr_layer_spec;

/* Which norms a block has, and whether it has sinks, shared experts or a bias on its routing, is
 * for the family's modules to say. */
typedef struct tsr_arch {
    size_t hidden, vocab, layer_count;
    size_t embedding_width; /* and the head's; the hidden size, unless both are projected */
    tsr_layer_spec *layers; /* [layer_count] */
    tsr_norm_spec norm;     /* of every norm */
    bool post_norms;        /* a sublayer's output is normed before it is added */
    bool norms_sums;        /* its norm comes after that addition, and not before its input */
    bool parallel_residual; /* the MLP reads the block's input, as attention does */
    bool shares_norm;       /* and through the same norm */
    bool learned_positions; /* a position embedding is added to the token embedding */
    bool unit_head;         /* each row of the head is scaled to length 1 */
    float embedding_scale;  /* of the token embedding */
    float residual_scale;   /* of each sublayer's output, as it is added to the hidden states */
    float logit_scale;
    float logit_cap;         /* as attention's, after the scale */
    const char *unsupported; /* what the config asks for that these cannot say, or NULL */
} tsr_arch;

/* Whether a norm stands between what a sublayer gives and the hidden states. */
static inline bool tsr_arch_norms_outputs(const tsr_arch *arch)
{
    return arch->post_norms || arch->norms_sums;
}

/* For a model with a family and a whole config. NULL, with the reason, if the config asks for
 * arithmetic that these types cannot describe. */
const tsr_arch *tsr_arch_of(tsr_scope *sc, const tsr_model *model);

/* Its two steps without its refusals, for a format that has its own: GGUF holds models that attend
 * both ways, say. The first is false if the config's activation is none of those above. */
bool tsr_activation_of(const tsr_model *model, tsr_activation *activation);
const tsr_arch *tsr_arch_outline(tsr_scope *sc, const tsr_model *model, tsr_activation activation);

/* 1 / sqrt(qk_dim) */
float tsr_usual_attention_scale(size_t qk_dim);

#endif
