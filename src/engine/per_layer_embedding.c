/* Gemma 4's per-layer embeddings. Each block ends with a small gated MLP, whose second factor comes
 * from the token: half from a table, and half from a projection of its ordinary embedding. */
#include "engine/sublayer.h"

#include <math.h>

enum { GATE, OUT }; /* the branch's linear layers */

static const tsr_inner_norm projection_norm = {.gain = TSR_PLE_NORM};

static void describe(const tsr_builder *b)
{
    size_t width = b->model->dims.ple;
    tsr_weight_ref projection = tsr_builder_module(b, TSR_PLE_PROJECTION);
    projection.first = b->sublayer->layer * width;
    projection.count = width;
    tsr_branch *branch = tsr_builder_add_branch(b);
    tsr_builder_add_modules(b, branch, (tsr_role[]){TSR_PLE_GATE, TSR_NO_ROLE}, NULL);
    tsr_builder_add_out_proj(b, branch, tsr_builder_module(b, TSR_PLE_OUT));
    tsr_builder_add_weight(b, &branch->weights, projection);
    tsr_builder_add_module(b, &branch->weights, TSR_PLE_NORM);
    for (size_t i = 0; i < 4; i++) /* the gate, and the three of token_factor */
        tsr_builder_add_work(b, branch, width);
}

static float projection_scale(const tsr_pass *pass)
{
    return 1 / sqrtf((float)pass->arch->hidden);
}

/* Also sets what the norm read. */
static tsr_matrix token_factor(tsr_pass *pass, tsr_matrix *projected)
{
    tsr_backend *be = pass->backend;
    size_t width = tsr_pass_param(pass, GATE)->outputs;
    tsr_matrix factor = tsr_pass_take(pass, width), looked_up = tsr_pass_take(pass, width);
    *projected = tsr_pass_take(pass, width);
    tsr_linear_forward(be, *projected, tsr_pass_embedded(pass, pass->hidden),
                       tsr_pass_weight(pass, TSR_PLE_PROJECTION));
    tsr_axpby(be, *projected, 0, *projected, projection_scale(pass));
    tsr_pass_norm(pass, projection_norm, factor, *projected);
    tsr_pass_look_up(pass, looked_up);
    tsr_axpby(be, factor, (float)M_SQRT1_2, looked_up, sqrtf((float)width / 2));
    return factor;
}

static void forward(tsr_pass *pass, tsr_matrix out, tsr_matrix x)
{
    tsr_matrix gate = tsr_pass_take(pass, tsr_pass_param(pass, GATE)->outputs), projected;
    if (!tsr_pass_linear(pass, GATE, gate, x))
        return;
    tsr_activate(pass->backend, gate, token_factor(pass, &projected),
                 pass->sublayer->spec->mlp.activation);
    tsr_pass_linear(pass, OUT, out, gate);
}

static void backward(tsr_pass *pass, tsr_matrix d_x, tsr_matrix d_out, tsr_matrix x)
{
    tsr_backend *be = pass->backend;
    tsr_activation f = pass->sublayer->spec->mlp.activation;
    tsr_matrix projected, gate = tsr_pass_project(pass, x), factor = token_factor(pass, &projected),
                          activated = tsr_pass_take(pass, gate.columns),
                          d_activated = tsr_pass_take(pass, gate.columns);
    tsr_copy(be, activated, gate);
    tsr_activate(be, activated, factor, f);

    tsr_pass_linear_backward(pass, OUT, d_activated, d_out, activated);
    tsr_activate_backward(be, gate, factor, d_activated, f);
    tsr_pass_linear_backward(pass, GATE, d_x, gate, x);
    tsr_pass_norm_backward(pass, projection_norm, factor, projected);
    tsr_axpby(be, factor, 0, factor, (float)M_SQRT1_2 * projection_scale(pass));
    tsr_pass_product_backward(pass, TSR_PLE_PROJECTION, tsr_pass_embedded(pass, pass->d_hidden),
                              factor, tsr_pass_embedded(pass, pass->hidden));
}

const tsr_sublayer_type tsr_per_layer_embedding = {describe, forward, backward};
