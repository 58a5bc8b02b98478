/* The inside of an engine, for the files that are not one type of sublayer's. */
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
    const tsr_tensor *embedding, *position_embedding,
        *layer_embedding; /* f32; the last two or NULL */
    TSR_VEC(tsr_rope) ropes;
    size_t length_limit;
    tsr_matrix ones; /* a row, as long as a head or, in training, as the batch */

    /* For one batch. */
    size_t batch_rows;
    tsr_matrix normed, output; /* [batch rows, hidden] */
    tsr_workspace work;
    tsr_address caches;
    tsr_segment *segments;
    float *embedded;       /* the host's: a row of any embedding for each of the batch's */
    float *row_floats;     /* likewise, [batch rows] */
    float *scores;         /* likewise, the router's: [batch rows, experts] */
    float *router_vectors; /* likewise, [3, experts] */

    /* For all the tokens. */
    tsr_routing routing;
    tsr_hidden_states outputs;

    /* For training. A backward pass has the gradient of the branches' sum in `output`. */
    tsr_tape tape;
    tsr_matrix d_normed; /* [batch rows, hidden] */
    tsr_address delta_work;
    float *open_channels; /* the host's, [hidden] */
    float *d_logits;      /* likewise, the router's: [batch rows, experts] */
};

/* As many columns as the residual has. */
static inline tsr_matrix tsr_columns_at(const tsr_engine *e, tsr_matrix hidden, size_t first)
{
    return tsr_matrix_columns(hidden, first, e->net->arch->hidden);
}

static inline tsr_matrix tsr_residual_of(const tsr_engine *e, tsr_matrix hidden)
{
    return tsr_columns_at(e, hidden, 0);
}

static inline tsr_matrix tsr_input_of(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden)
{
    return tsr_columns_at(e, hidden, s->reads);
}

static inline const tsr_weight *tsr_shared_weight(const tsr_engine *e, const tsr_sublayer *s,
                                                  size_t param)
{
    return tsr_params_get(e->params, &s->shared, param);
}

/* With a parallel residual, attention sets the block's input aside for the MLP. */
static inline bool tsr_sets_input_aside(const tsr_engine *e, const tsr_sublayer *s)
{
    return e->net->arch->parallel_residual && s->kind == TSR_ATTENTION;
}

/* ---- forward.c ------------------------------------------------------------------------------ */

/* Into e->normed. */
tsr_matrix tsr_norm_input(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden);

/* What the sum of the branches adds to the hidden states, but for its scale: itself, or `buffer`.
 */
tsr_matrix tsr_norm_output(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix buffer,
                           tsr_matrix output);

/* Multiplies the residual by the sublayer's scale, if it has one. */
void tsr_scale_residual(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden);

/* ---- backward.c ----------------------------------------------------------------------------- */

/* `flags` may have TSR_ADD, for d_x. */
void tsr_input_gradient(tsr_backend *be, tsr_matrix d_x, tsr_matrix d_out, const tsr_master *w,
                        unsigned flags, tsr_precision precision);
void tsr_weight_gradient(const tsr_engine *e, const tsr_master *w, tsr_matrix d_out, tsr_matrix x,
                         tsr_precision precision);

/* Adds the sum of the rows to `sum`, if that has an address. */
void tsr_add_row_sum(const tsr_engine *e, tsr_matrix sum, tsr_matrix rows);

tsr_norm_gradients tsr_norm_of(const tsr_engine *e, const tsr_param_group *group, size_t param,
                               tsr_matrix d_out, tsr_matrix x);

/* Turns the gradient of a norm's gated output into that of its input. */
void tsr_input_norm_backward(const tsr_engine *e, tsr_norm_gradients norm);

/* ---- router.c ------------------------------------------------------------------------------- */

/* Sets e->routing, and leaves the last batch's input in e->normed and its scores in e->scores. */
bool tsr_run_router(tsr_runner r, const tsr_sublayer *s);

/* From e->d_logits, as the experts have left it. Adds to e->d_normed, or to `d_hidden`. */
void tsr_router_backward(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix d_hidden,
                         tsr_matrix hidden);

/* ---- pass.c --------------------------------------------------------------------------------- */

tsr_pass tsr_pass_through(tsr_engine *e, const tsr_sublayer *s, const tsr_branch *branch,
                          const tsr_batch *batch);

/* An expert's weight for a token, times that weight's gradient, is the dot product of whatever the
 * weight scales and that thing's gradient. Adds such products to e->d_logits. */
void tsr_pass_note_weight_gradient(const tsr_pass *pass, tsr_matrix a, tsr_matrix b);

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
