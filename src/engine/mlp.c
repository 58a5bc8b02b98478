/* The MLP: one, or a mixture of experts that are each one. */
#include "engine/sublayer.h"

/* A branch's linear layers. If the MLP is gated, the first has the gate's outputs, then up's. */
enum { IN, OUT };

static tsr_branch *finish_branch(const tsr_builder *b, tsr_branch *branch, tsr_weight_ref out)
{
    const tsr_mlp_spec *spec = &b->sublayer->spec->mlp;
    tsr_builder_add_out_proj(b, branch, out);
    branch->passes_last_outputs = spec->gated && spec->activation != TSR_CLAMPED_SWIGLU;
    tsr_builder_add_work(b, branch, branch->weights.params.at[IN].outputs);
    return branch;
}

static tsr_branch *add_mlp(const tsr_builder *b, const tsr_role *in, tsr_role out)
{
    tsr_branch *branch = tsr_builder_add_branch(b);
    tsr_builder_add_modules(b, branch, in, NULL);
    return finish_branch(b, branch, tsr_builder_module(b, out));
}

static void describe_dense(const tsr_builder *b)
{
    add_mlp(b, (tsr_role[]){TSR_GATE, TSR_UP, TSR_GATE_UP, TSR_NO_ROLE}, TSR_DOWN);
}

static tsr_weight_ref of_expert(tsr_weight_ref ref, size_t expert)
{
    ref.id.expert = expert;
    if (ref.id.group == TSR_GROUP_STACKED) {
        ref.first = expert;
        ref.count = 1;
    }
    return ref;
}

static void add_experts(const tsr_builder *b)
{
    const tsr_mlp_spec *spec = &b->sublayer->spec->mlp;
    bool is_stacked = tsr_model_mlp_group(b->sc, b->model, b->sublayer->layer) == TSR_GROUP_STACKED;
    tsr_weight_ref gate = tsr_builder_module(b, is_stacked ? TSR_STACKED_GATE_UP : TSR_EXPERT_GATE),
                   up = tsr_builder_module(b, TSR_EXPERT_UP),
                   down = tsr_builder_module(b, is_stacked ? TSR_STACKED_DOWN : TSR_EXPERT_DOWN);
    if (b->model->family->interleaves_gate)
        gate.order = tsr_row_order_by_parts(b->sc, (size_t[]){1, 1}, 2);
    for (size_t expert = 0; expert < spec->router.experts; expert++) {
        tsr_branch *branch = tsr_builder_add_branch(b);
        branch->is_routed = true;
        branch->expert = expert;
        tsr_builder_add_linear(b, branch,
                               (tsr_weight_ref[]){of_expert(gate, expert), of_expert(up, expert)},
                               is_stacked ? 1 : 2);
        finish_branch(b, branch, of_expert(down, expert));
    }
}

/* An expert's branch has its own number, and a shared expert's comes last. */
static void describe_mixture(const tsr_builder *b)
{
    tsr_sublayer *s = b->sublayer;
    s->router = &s->spec->mlp.router;
    tsr_builder_add_weight(b, &s->shared,
                           (tsr_weight_ref){.id = tsr_model_router(b->sc, b->model, s->layer)});
    tsr_builder_add_module(b, &s->shared, TSR_ROUTER_NORM);
    tsr_builder_add_module(b, &s->shared, TSR_ROUTER_BIAS);
    tsr_builder_add_module(b, &s->shared, TSR_EXPERT_SCALES);
    add_experts(b);
    if (!tsr_builder_module(b, TSR_SHARED_DOWN).id.spec)
        return;
    tsr_branch *shared =
        add_mlp(b, (tsr_role[]){TSR_SHARED_GATE, TSR_SHARED_UP, TSR_NO_ROLE}, TSR_SHARED_DOWN);
    if (tsr_builder_add_module(b, &shared->weights, TSR_SHARED_ROUTER) != TSR_NO_PARAM)
        tsr_builder_add_work(b, shared, 1);
}

/* ---- A branch ------------------------------------------------------------------------------- */

/* The first linear layer's outputs. */
typedef struct {
    tsr_matrix gate, up; /* the second has no address unless the MLP is gated */
} halves;

static halves split(const tsr_pass *pass, tsr_matrix in)
{
    size_t width = tsr_pass_param(pass, OUT)->inputs;
    halves h = {.gate = tsr_matrix_columns(in, 0, width)};
    if (pass->sublayer->spec->mlp.gated)
        h.up = tsr_matrix_columns(in, width, width);
    return h;
}

/* A shared expert may have a weight for each token. Its output projection has no bias, so that
 * weight can scale the inputs. Returns the weights, which have no address if there are none. */
static tsr_matrix weight_rows(tsr_pass *pass, tsr_matrix activated, tsr_matrix x)
{
    const tsr_weight *router = tsr_pass_weight(pass, TSR_SHARED_ROUTER);
    if (!router)
        return (tsr_matrix){0};
    tsr_matrix weights = tsr_pass_take(pass, 1);
    tsr_linear_forward(pass->backend, weights, x, router);
    tsr_activate(pass->backend, weights, (tsr_matrix){0}, TSR_SIGMOID);
    tsr_scale_groups(pass->backend, activated, activated, weights, activated.columns);
    return weights;
}

static void forward(tsr_pass *pass, tsr_matrix out, tsr_matrix x)
{
    tsr_matrix in = tsr_pass_take(pass, tsr_pass_param(pass, IN)->outputs);
    halves h = split(pass, in);
    if (!tsr_pass_linear(pass, IN, in, x))
        return;
    tsr_activate(pass->backend, h.gate, h.up, pass->sublayer->spec->mlp.activation);
    weight_rows(pass, h.gate, x);
    tsr_pass_linear(pass, OUT, out, h.gate);
}

/* Returns the gradient of the logits. The sigmoid's logarithm has the slope 1 - weight. */
static tsr_matrix weight_rows_backward(tsr_pass *pass, tsr_matrix d_activated, tsr_matrix weighted,
                                       tsr_matrix weights)
{
    tsr_backend *be = pass->backend;
    tsr_matrix d_logits = tsr_pass_take(pass, 1);
    tsr_group_dots(be, d_logits, d_activated, weighted, weighted.columns);
    tsr_scale_groups(be, d_activated, d_activated, weights, weighted.columns);
    tsr_where(be, weights, weights, weights, (tsr_affine){-1, 1}, (tsr_affine){-1, 1});
    tsr_scale_groups(be, d_logits, d_logits, weights, 1);
    return d_logits;
}

static void backward(tsr_pass *pass, tsr_matrix d_x, tsr_matrix d_out, tsr_matrix x)
{
    tsr_activation f = pass->sublayer->spec->mlp.activation;
    tsr_matrix in = tsr_pass_project(pass, x), d_logits = {0};
    halves h = split(pass, in);
    tsr_matrix activated = tsr_pass_take(pass, h.gate.columns),
               d_activated = tsr_pass_take(pass, h.gate.columns);
    tsr_copy(pass->backend, activated, h.gate);
    tsr_activate(pass->backend, activated, h.up, f);
    tsr_matrix weights = weight_rows(pass, activated, x);

    tsr_pass_linear_backward(pass, OUT, d_activated, d_out, activated);
    if (weights.address)
        d_logits = weight_rows_backward(pass, d_activated, activated, weights);
    tsr_activate_backward(pass->backend, h.gate, h.up, d_activated, f);
    tsr_pass_linear_backward(pass, IN, d_x, in, x);
    if (weights.address)
        tsr_pass_product_backward(pass, TSR_SHARED_ROUTER, d_x, d_logits, x);
}

const tsr_sublayer_type tsr_mlp = {describe_dense, forward, backward},
                        tsr_mixture = {describe_mixture, forward, backward};
