/* The MLP: one, or a mixture of experts that are each one. */
#include "engine/sublayer.h"

/* A branch's linear layers. If the MLP is gated, the first has the gate's outputs, then up's. */
enum { IN, OUT };

static tsr_branch *add_mlp(const tsr_builder *b, const tsr_weight_ref *in, size_t in_count,
                           tsr_weight_ref out)
{
    tsr_branch *branch = tsr_builder_add_branch(b);
    tsr_builder_add_linear(b, branch, in, in_count);
    tsr_builder_add_out_proj(b, branch, out);
    branch->passes_last_outputs = b->sublayer->spec->mlp.gated;
    TSR_PUSH(b->sc, &branch->work_widths, branch->weights.params.at[IN].outputs);
    return branch;
}

static void describe_dense(const tsr_builder *b)
{
    static const tsr_role roles[] = {TSR_GATE, TSR_UP, TSR_GATE_UP};
    tsr_weight_ref in[TSR_COUNT(roles)];
    size_t count = 0;
    for (size_t i = 0; i < TSR_COUNT(roles); i++) {
        in[count] = tsr_builder_module(b, roles[i]);
        count += in[count].id.spec != NULL;
    }
    add_mlp(b, in, count, tsr_builder_module(b, TSR_DOWN));
}

static tsr_weight_ref of_expert(const tsr_builder *b, tsr_role role, size_t expert)
{
    tsr_weight_ref ref = tsr_builder_module(b, role);
    ref.id.expert = expert;
    if (ref.id.group == TSR_GROUP_STACKED)
        return (tsr_weight_ref){ref.id, expert, 1};
    return ref;
}

static tsr_branch *add_expert(const tsr_builder *b, size_t expert, bool is_stacked)
{
    if (is_stacked) {
        tsr_weight_ref in = of_expert(b, TSR_STACKED_GATE_UP, expert);
        return add_mlp(b, &in, 1, of_expert(b, TSR_STACKED_DOWN, expert));
    }
    tsr_weight_ref in[] = {of_expert(b, TSR_EXPERT_GATE, expert),
                           of_expert(b, TSR_EXPERT_UP, expert)};
    return add_mlp(b, in, TSR_COUNT(in), of_expert(b, TSR_EXPERT_DOWN, expert));
}

static void describe_experts(const tsr_builder *b)
{
    tsr_sublayer *s = b->sublayer;
    bool is_stacked = tsr_model_mlp_group(b->sc, b->model, s->layer) == TSR_GROUP_STACKED;
    tsr_weight_ref router = tsr_builder_module(b, TSR_ROUTER);
    if (is_stacked)
        router.id.spec = b->model->family->modules[TSR_GROUP_STACKED];
    s->router = &s->spec->mlp.router;
    s->router_param = tsr_builder_add_weight(b, &s->shared, router);
    for (size_t expert = 0; expert < s->router->experts; expert++) {
        tsr_branch *branch = add_expert(b, expert, is_stacked);
        branch->is_routed = true;
        branch->expert = expert;
    }
}

static void describe(const tsr_builder *b)
{
    tsr_builder_add_norms(b, TSR_MLP_NORM, TSR_MLP_OUT_NORM);
    if (b->sublayer->spec->mlp.router.experts)
        describe_experts(b);
    else
        describe_dense(b);
}

/* The first linear layer's outputs. */
typedef struct {
    tsr_matrix gate, up; /* the second has no address unless the MLP is gated */
} halves;

static halves split(const tsr_pass *pass, tsr_matrix in)
{
    size_t width = pass->branch->weights.params.at[OUT].inputs;
    halves h = {.gate = tsr_matrix_columns(in, 0, width)};
    if (pass->sublayer->spec->mlp.gated)
        h.up = tsr_matrix_columns(in, width, width);
    return h;
}

static void forward(tsr_pass *pass, tsr_matrix out, tsr_matrix x)
{
    tsr_matrix in = tsr_pass_take(pass, pass->branch->weights.params.at[IN].outputs);
    halves h = split(pass, in);
    if (!tsr_pass_linear(pass, IN, in, x))
        return;
    tsr_activate(pass->backend, h.gate, h.up, pass->sublayer->spec->mlp.activation);
    tsr_pass_linear(pass, OUT, out, h.gate);
}

static void backward(tsr_pass *pass, tsr_matrix d_x, tsr_matrix d_out, tsr_matrix x)
{
    tsr_activation f = pass->sublayer->spec->mlp.activation;
    tsr_matrix in = tsr_pass_project(pass, x);
    halves h = split(pass, in);
    tsr_matrix activated = tsr_pass_take(pass, h.gate.columns),
               d_activated = tsr_pass_take(pass, h.gate.columns);
    tsr_copy(pass->backend, activated, h.gate);
    tsr_activate(pass->backend, activated, h.up, f);

    tsr_pass_linear_backward(pass, OUT, d_activated, d_out, activated);
    tsr_activate_backward(pass->backend, h.gate, h.up, d_activated, f);
    tsr_pass_linear_backward(pass, IN, d_x, in, x);
}

const tsr_sublayer_type tsr_mlp = {describe, forward, backward};
