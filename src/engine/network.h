/* A model as the engine runs it: an embedding, a list of sublayers, a final norm and a head.
 *
 * A sublayer norms the hidden states, passes them through its branches, and adds what those give.
 * Attention and a dense MLP have one branch, and a mixture has one for each expert, shared or
 * routed. A branch is the unit of loading, and lists its linear layers. Whatever compresses a model
 * goes through those lists, and need not know what else a branch does. */
#ifndef TSR_ENGINE_NETWORK_H
#define TSR_ENGINE_NETWORK_H

#include "engine/batch.h"
#include "engine/params.h"
#include "model/arch.h"

typedef struct {
    size_t param;     /* in its branch's group */
    bool is_out_proj; /* its output is the branch's; it is the last */
} tsr_linear;

typedef struct {
    tsr_param_group weights;
    TSR_VEC(tsr_linear) linears; /* in the order in which they run */
    TSR_VEC(size_t) work_widths; /* of the work matrices that a pass through it takes */
    bool is_routed;              /* it sees only the tokens that the router sends to `expert` */
    size_t expert;

    /* Each input of the output projection is linear in one of the first layer's last outputs, in
     * their order, and those outputs have no other effect. */
    bool passes_last_outputs;
} tsr_branch;

static inline const tsr_param *tsr_linear_param(const tsr_branch *branch, const tsr_linear *linear)
{
    return &branch->weights.params.at[linear->param];
}

static inline const tsr_linear *tsr_branch_out_proj(const tsr_branch *branch)
{
    return &branch->linears.at[branch->linears.count - 1];
}

/* The two parts of a block, which are what can be dropped. A list of flags has one for each. */
typedef enum { TSR_ATTENTION, TSR_MLP, TSR_SUBLAYERS_PER_BLOCK } tsr_sublayer_kind;

static inline size_t tsr_sublayer_index(size_t layer, tsr_sublayer_kind kind)
{
    return layer * TSR_SUBLAYERS_PER_BLOCK + kind;
}

static inline size_t tsr_sublayer_layer(size_t index)
{
    return index / TSR_SUBLAYERS_PER_BLOCK;
}

static inline tsr_sublayer_kind tsr_sublayer_kind_of(size_t index)
{
    return (tsr_sublayer_kind)(index % TSR_SUBLAYERS_PER_BLOCK);
}

/* The hidden states begin with the residual stream. Whatever else passes from one sublayer to a
 * later one lies in further columns, so that it is stored, spilled and resumed along with that. A
 * size_t below that names columns gives the first of them.
 *
 * Around its branches a sublayer does these in turn, of which it may lack any norm and the scale:
 *
 *     x = norm(hidden[reads])
 *     hidden[adds_to] += post_norm(the sum of the branches)
 *     the residual += sum_norm(hidden[adds_to]), which is cleared first
 *     the residual *= scale */
typedef struct {
    size_t index, layer;                  /* the first is among the network's sublayers */
    tsr_sublayer_kind kind;               /* TSR_MLP for all that follow attention */
    tsr_group group;                      /* which says when it is dropped */
    const struct tsr_sublayer_type *type; /* see sublayer.h */
    const tsr_layer_spec *spec;
    const tsr_router_spec *router; /* or NULL */
    TSR_VEC(tsr_branch) branches;  /* none if it is dropped */
    size_t reads, adds_to;
    size_t kv; /* where the keys and values lie that it lends or borrows */

    /* What all its branches need, and where each is among them, or TSR_NO_PARAM. */
    tsr_param_group shared;
    size_t norm_param, post_norm_param, sum_norm_param, scale_param;
} tsr_sublayer;

typedef struct {
    const tsr_model *model;
    const tsr_arch *arch;
    size_t positions; /* that a sequence may have */

    size_t width;    /* of the hidden states */
    size_t aside;    /* columns for a parallel residual's block input, or for a sum; or 0 */
    size_t embedded; /* for per-layer embeddings: columns with the embedding, then the token's id */

    const tsr_attention_spec *widest_attention; /* by its KV cache */
    const tsr_delta_spec *delta;                /* NULL unless a layer has linear attention */
    TSR_VEC(tsr_sublayer) sublayers;
    size_t *block_starts;    /* [layers + 1], among those */
    tsr_param_group entry;   /* what comes between the embedding and the blocks, if anything */
    tsr_param_group exit;    /* and between those and the head: the final norm, mostly */
    tsr_param_groups groups; /* all of the above */
} tsr_network;

/* Which of a list of flags is the sublayer's. */
static inline size_t tsr_sublayer_flag(const tsr_sublayer *s)
{
    return tsr_sublayer_index(s->layer, s->kind);
}

/* Fails, saying why, unless the model has a family, a whole config and weights that we can decode.
 */
bool tsr_model_is_runnable(tsr_scope *sc, const tsr_model *model);

/* Works out how to run the model on sequences of up to `positions` tokens, or says why it cannot.
 * It reads no weights. `skipped` flags sublayers to pass over as if they were dropped, or is NULL.
 */
const tsr_network *tsr_network_new(tsr_scope *sc, const tsr_model *model, size_t positions,
                                   const bool *skipped);

/* The sublayer that a block's linear layer is in. */
const tsr_sublayer *tsr_network_sublayer_of(const tsr_network *net, tsr_tensor_id id);

/* Fails unless the embedding has a row for it. */
bool tsr_network_has_token(tsr_scope *sc, const tsr_network *net, uint32_t token);

/* Whether one branch, which sees every token, is all that the sublayer has. */
static inline bool tsr_sublayer_is_dense(const tsr_sublayer *sublayer)
{
    return sublayer->branches.count == 1 && !sublayer->router;
}

/* What the routing multiplies the outputs of a branch by, for each of a batch's rows; or NULL. */
static inline const float *tsr_output_weights(const tsr_sublayer *s, const tsr_batch *batch)
{
    return batch->weights && !s->router->weights_inputs ? batch->weights : NULL;
}

#endif
