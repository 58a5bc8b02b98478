/* The backward pass through what all sublayers have around their branches. Each part undoes its
 * namesake in forward.c. */
#include "engine/internal.h"

#include <string.h>

bool tsr_backward_needs_outputs(const tsr_network *net, bool has_gates)
{
    return tsr_arch_norms_outputs(net->arch) || has_gates;
}

void tsr_engine_set_tape(tsr_engine *e, tsr_tape tape)
{
    e->tape = tape;
}

void tsr_engine_supply(tsr_engine *e, const tsr_param_group *group, const tsr_master *masters)
{
    tsr_params_supply(e->params, group, masters);
}

const tsr_param_group *tsr_engine_head(const tsr_engine *e, size_t part)
{
    return &e->head.at[part];
}

/* ---- Weights -------------------------------------------------------------------------------- */

void tsr_input_gradient(tsr_backend *be, tsr_matrix d_x, tsr_matrix d_out, const tsr_master *w,
                        unsigned flags, tsr_precision precision)
{
    tsr_gemm(be, d_x, 1, d_out, tsr_matrix_rows(w->values, 0, d_out.columns), flags, precision);
}

void tsr_add_row_sum(const tsr_engine *e, tsr_matrix sum, tsr_matrix rows)
{
    if (sum.address)
        tsr_gemm(e->backend, tsr_matrix_columns(sum, 0, rows.columns), 1,
                 tsr_matrix_columns(e->ones, 0, rows.rows), rows, TSR_ADD, TSR_PRECISION_F32);
}

void tsr_weight_gradient(const tsr_engine *e, const tsr_master *w, tsr_matrix d_out, tsr_matrix x,
                         tsr_precision precision)
{
    if (w->d_values.address)
        tsr_gemm(e->backend, tsr_matrix_rows(w->d_values, 0, d_out.columns), 1, d_out, x,
                 TSR_A_T | TSR_ADD, precision);
    tsr_add_row_sum(e, w->d_bias, d_out);
}

tsr_norm_gradients tsr_norm_of(const tsr_engine *e, const tsr_param_group *group, size_t param,
                               tsr_matrix d_out, tsr_matrix x)
{
    const tsr_master *w = &tsr_params_masters(e->params, group)[param];
    return (tsr_norm_gradients){
        x,           d_out,    &e->net->arch->norm, tsr_params_get(e->params, group, param),
        w->d_values, w->d_bias};
}

void tsr_input_norm_backward(const tsr_engine *e, tsr_norm_gradients norm)
{
    const tsr_gates *gates = &e->tape.gates;
    if (gates->hidden) {
        tsr_workspace work = e->work;
        tsr_matrix ungated = tsr_workspace_take(&work, norm.x.rows, norm.x.columns);
        tsr_hidden_norm(e, ungated, norm.x, norm.gain);
        tsr_gate_backward(e->backend, norm.d_out, ungated, gates->hidden, gates->d_hidden);
    }
    tsr_hidden_norm_backward(e, norm.d_out, norm);
}

/* ---- After the branches --------------------------------------------------------------------- */

static tsr_matrix rows_of(tsr_runner r, tsr_matrix m)
{
    return tsr_matrix_rows(m, 0, r.batches.at->rows);
}

static tsr_matrix hidden_of(tsr_runner r)
{
    return tsr_hidden_states_get(r.hidden, r.batches.at);
}

/* Sets the gradient of the sum from that of the residual. */
static void sum_norm_backward(tsr_runner r, const tsr_sublayer *s, tsr_matrix d_hidden,
                              tsr_matrix added)
{
    const tsr_engine *e = r.engine;
    tsr_matrix sum = rows_of(r, e->output), d_sum = tsr_columns_at(e, d_hidden, s->adds_to);
    tsr_copy(e->backend, sum, tsr_columns_at(e, hidden_of(r), s->adds_to));
    tsr_axpby(e->backend, sum, 1, added, e->net->arch->residual_scale);
    tsr_hidden_norm_backward(
        e, d_sum, tsr_norm_of(e, &s->shared, s->sum_norm_param, tsr_residual_of(e, d_hidden), sum));
}

/* Sets e->output to the gradient of the sum of the branches. */
static void add_output_backward(tsr_runner r, const tsr_sublayer *s, tsr_matrix d_hidden)
{
    const tsr_engine *e = r.engine;
    const tsr_gates *gates = &e->tape.gates;
    tsr_matrix d_output = rows_of(r, e->output), output = rows_of(r, e->outputs.all),
               added = output;
    if (gates->output || s->sum_norm_param != TSR_NO_PARAM)
        added = tsr_norm_output(e, s, rows_of(r, e->normed), output);
    if (s->sum_norm_param != TSR_NO_PARAM)
        sum_norm_backward(r, s, d_hidden, added);
    tsr_axpby(e->backend, d_output, 0, tsr_columns_at(e, d_hidden, s->adds_to),
              e->net->arch->residual_scale);
    tsr_gate_backward(e->backend, d_output, added, gates->output, gates->d_output);
    if (s->post_norm_param != TSR_NO_PARAM)
        tsr_hidden_norm_backward(e, d_output,
                                 tsr_norm_of(e, &s->shared, s->post_norm_param, d_output, output));
}

bool tsr_backward_begin(tsr_runner r, const tsr_sublayer *s, tsr_matrix d_hidden)
{
    tsr_engine *e = r.engine;
    tsr_scale_residual(e, s, d_hidden);
    if (!s->branches.count)
        return tsr_backend_ok(e->backend);
    add_output_backward(r, s, d_hidden);
    if (!s->router) {
        tsr_norm_input(e, s, hidden_of(r));
        return tsr_backend_ok(e->backend);
    }
    tsr_clear(e->backend, rows_of(r, e->d_normed));
    memset(e->d_logits, 0, r.batches.at->rows * s->router->experts * sizeof *e->d_logits);
    return tsr_run_router(r, s);
}

/* ---- The branches --------------------------------------------------------------------------- */

static void scale_rows(const tsr_pass *pass, tsr_matrix m)
{
    tsr_combine(pass->backend, m, 0, (tsr_term){m, 1, .row_scales = pass->batch->weights});
}

static void expert_backward(tsr_runner r, const tsr_sublayer *s, const tsr_branch *branch,
                            const tsr_batch *batch)
{
    tsr_engine *e = r.engine;
    tsr_pass pass = tsr_pass_through(e, s, branch, batch);
    size_t hidden = e->net->arch->hidden;
    tsr_matrix x = tsr_pass_take(&pass, hidden), d_x = tsr_pass_take(&pass, hidden),
               d_out = tsr_pass_take(&pass, hidden);
    tsr_gather(e->backend, x, rows_of(r, e->normed), batch->tokens);
    tsr_gather(e->backend, d_out, rows_of(r, e->output), batch->tokens);
    scale_rows(&pass, s->router->weights_inputs ? x : d_out);
    s->type->backward(&pass, d_x, d_out, x);
    if (s->router->weights_inputs) {
        tsr_pass_note_weight_gradient(&pass, d_x, x);
        scale_rows(&pass, d_x);
    }
    tsr_gather(e->backend, x, rows_of(r, e->d_normed), batch->tokens);
    tsr_axpby(e->backend, d_x, 1, x, 1);
    tsr_scatter(e->backend, rows_of(r, e->d_normed), d_x, batch->tokens);
}

bool tsr_backward_branch(tsr_runner r, const tsr_sublayer *s, const tsr_branch *branch,
                         tsr_matrix d_hidden)
{
    tsr_engine *e = r.engine;
    if (branch->is_routed) {
        TSR_EACH(const tsr_batch, batch, &e->routing.of_expert[branch->expert])
            expert_backward(r, s, branch, batch);
        return tsr_backend_ok(e->backend);
    }
    tsr_pass pass = tsr_pass_through(e, s, branch, r.batches.at);
    pass.hidden = hidden_of(r);
    pass.d_hidden = d_hidden;
    tsr_matrix d_normed = rows_of(r, e->d_normed),
               d_x = s->router ? tsr_pass_take(&pass, d_normed.columns) : d_normed;
    s->type->backward(&pass, d_x, rows_of(r, e->output), rows_of(r, e->normed));
    if (s->router)
        tsr_axpby(e->backend, d_normed, 1, d_x, 1);
    return tsr_backend_ok(e->backend);
}

/* ---- Before the branches -------------------------------------------------------------------- */

bool tsr_backward_end(tsr_runner r, const tsr_sublayer *s, tsr_matrix d_hidden)
{
    tsr_engine *e = r.engine;
    tsr_backend *be = e->backend;
    tsr_matrix d_normed = rows_of(r, e->d_normed),
               d_aside = tsr_columns_at(e, d_hidden, e->net->aside);
    bool sets_aside = tsr_sets_input_aside(e, s),
         shares_norm = sets_aside && e->net->arch->shares_norm;
    if (s->router)
        tsr_router_backward(e, s, d_hidden, hidden_of(r));
    if (shares_norm)
        tsr_axpby(be, d_normed, s->branches.count ? 1 : 0, d_aside, 1);
    if (s->norm_param != TSR_NO_PARAM)
        tsr_input_norm_backward(e, tsr_norm_of(e, &s->shared, s->norm_param, d_normed,
                                               tsr_input_of(e, s, hidden_of(r))));
    if (s->branches.count || shares_norm)
        tsr_axpby(be, tsr_input_of(e, s, d_hidden), 1, d_normed, 1);
    if (sets_aside && !shares_norm)
        tsr_axpby(be, tsr_residual_of(e, d_hidden), 1, d_aside, 1);
    if (sets_aside)
        tsr_clear(be, d_aside);
    return tsr_backend_ok(be);
}
