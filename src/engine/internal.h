/* The inside of an engine, for engine.c, forward.c, backward.c and gates.c. */
#ifndef TSR_ENGINE_INTERNAL_H
#define TSR_ENGINE_INTERNAL_H

#include "engine/backward.h"
#include "engine/routing.h"
#include "engine/sublayer.h"

typedef struct {
    const tsr_rope_spec *spec;
    tsr_matrix table;
    tsr_matrix inverse; /* for training: the same with its sines negated */
} tsr_rope;

struct tsr_engine {
    const tsr_network *net;
    tsr_backend *backend;
    tsr_precision precision;
    tsr_engine_plan plan;

    tsr_params *params;
    TSR_VEC(tsr_param_group) head;
    const tsr_tensor *embedding, *position_embedding; /* f32; the second may be NULL */
    TSR_VEC(tsr_rope) ropes;
    size_t length_limit;

    /* For one batch. */
    size_t batch_rows;
    tsr_matrix normed, output; /* [batch rows, hidden] */
    tsr_workspace work;
    tsr_address caches;
    tsr_segment *segments;
    float *embedded; /* the host's, [batch rows, hidden] */

    /* For all the tokens. */
    tsr_routing routing;
    tsr_hidden_states outputs;

    /* For training. A backward pass has the gradient of the branches' sum in `output`. */
    tsr_tape tape;
    tsr_matrix d_normed;      /* [batch rows, hidden] */
    tsr_matrix ones;          /* [1, batch rows] */
    float *open_channels;     /* the host's, [hidden] */
    float *dots;              /* likewise, [batch rows] */
    float *logits, *d_logits; /* likewise, the router's: [batch rows, experts] */
};

static inline tsr_matrix tsr_residual_of(const tsr_engine *e, tsr_matrix hidden)
{
    return tsr_matrix_columns(hidden, 0, e->net->arch->hidden);
}

/* With a parallel residual, the block's input is kept beside the residual, for the MLP. */
static inline tsr_matrix tsr_block_input_of(const tsr_engine *e, tsr_matrix hidden)
{
    return tsr_matrix_columns(hidden, e->net->arch->hidden, e->net->arch->hidden);
}

/* Whichever of those the sublayer reads. */
static inline tsr_matrix tsr_input_of(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden)
{
    bool reads_block_input = e->net->arch->parallel_residual && s->kind == TSR_MLP;
    return reads_block_input ? tsr_block_input_of(e, hidden) : tsr_residual_of(e, hidden);
}

/* ---- forward.c ------------------------------------------------------------------------------ */

/* Into e->normed. */
tsr_matrix tsr_norm_input(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden);

/* Sets e->routing, and leaves the last batch's input in e->normed. */
bool tsr_run_router(tsr_runner r, const tsr_sublayer *s);

tsr_pass tsr_pass_through(tsr_engine *e, const tsr_sublayer *s, const tsr_branch *branch,
                          const tsr_batch *batch);

/* ---- gates.c -------------------------------------------------------------------------------- */

/* Multiplies each column by its gate, if there are any. `out` may be `x`. */
void tsr_gate(tsr_backend *be, tsr_matrix out, tsr_matrix x, const float *gates);

/* `d_x` is the gated matrix's gradient at first. */
void tsr_gate_backward(tsr_backend *be, tsr_matrix d_x, tsr_matrix x, const float *gates,
                       double *d_gates);

/* A norm of the hidden states, over the channels that the tape's gates leave open. */
void tsr_hidden_norm(const tsr_engine *e, tsr_matrix out, tsr_matrix x, const tsr_weight *gain);
void tsr_hidden_norm_backward(const tsr_engine *e, tsr_matrix d_x, tsr_norm_gradients norm);

#endif
