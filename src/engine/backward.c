/* The backward pass from bottom to top: the head, the final norm, and what all sublayers have
 * around their branches. Each part undoes its namesake in forward.c. */
#include "engine/internal.h"

#include <math.h>
#include <string.h>

bool tsr_backward_needs_outputs(const tsr_network *net, bool has_gates)
{
    return net->arch->post_norms || has_gates;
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

/* `flags` may have TSR_ADD, for d_x. */
static void input_gradient(tsr_backend *be, tsr_matrix d_x, tsr_matrix d_out, const tsr_master *w,
                           unsigned flags, tsr_precision precision)
{
    tsr_gemm(be, d_x, 1, d_out, tsr_matrix_rows(w->values, 0, d_out.columns), flags, precision);
}

static void weight_gradient(const tsr_engine *e, const tsr_master *w, tsr_matrix d_out,
                            tsr_matrix x, tsr_precision precision)
{
    if (w->d_values.address)
        tsr_gemm(e->backend, tsr_matrix_rows(w->d_values, 0, d_out.columns), 1, d_out, x,
                 TSR_A_T | TSR_ADD, precision);
    if (w->d_bias.address)
        tsr_gemm(e->backend, tsr_matrix_columns(w->d_bias, 0, d_out.columns), 1,
                 tsr_matrix_columns(e->ones, 0, d_out.rows), d_out, TSR_ADD, TSR_PRECISION_F32);
}

static tsr_norm_gradients norm_of(const tsr_engine *e, const tsr_param_group *group, size_t param,
                                  tsr_matrix d_out, tsr_matrix x)
{
    const tsr_master *w = &tsr_params_masters(e->params, group)[param];
    return (tsr_norm_gradients){
        x,           d_out,    &e->net->arch->norm, tsr_params_get(e->params, group, param),
        w->d_values, w->d_bias};
}

/* ---- The head ------------------------------------------------------------------------------- */

void tsr_backward_head(tsr_engine *e, tsr_matrix d_normed, const tsr_logit_part *logits,
                       tsr_logit_loss loss, tsr_matrix normed)
{
    const tsr_arch *arch = e->net->arch;
    const tsr_param_group *part = tsr_engine_head(e, logits->first_token / e->backend->head_rows);
    const tsr_master *w = tsr_params_masters(e->params, part);
    tsr_matrix d_logits = logits->logits;
    loss.cap = arch->logit_cap;
    tsr_logits_backward(e->backend, logits, &loss);
    if (arch->logit_scale != 1)
        tsr_axpby(e->backend, d_logits, 0, d_logits, arch->logit_scale);
    input_gradient(e->backend, tsr_residual_of(e, d_normed), d_logits, w, TSR_ADD, e->precision);
    weight_gradient(e, w, d_logits, tsr_residual_of(e, normed), e->precision);
}

/* Turns the gradient of a norm's gated output into that of its input. */
static void input_norm_backward(const tsr_engine *e, tsr_norm_gradients norm)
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

void tsr_backward_final_norm(tsr_engine *e, tsr_matrix d_hidden, tsr_matrix hidden)
{
    input_norm_backward(e, norm_of(e, &e->net->final_norm, 0, tsr_residual_of(e, d_hidden),
                                   tsr_residual_of(e, hidden)));
}

/* ---- What a branch calls -------------------------------------------------------------------- */

tsr_matrix tsr_pass_project(tsr_pass *pass, tsr_matrix x)
{
    if (pass->engine->tape.projected.address)
        return pass->engine->tape.projected;
    const tsr_param *first = tsr_linear_param(pass->branch, pass->branch->linears.at);
    tsr_matrix projected = tsr_pass_take(pass, first->outputs);
    tsr_pass_linear(pass, 0, projected, x);
    return projected;
}

tsr_matrix tsr_pass_attended(const tsr_pass *pass)
{
    return pass->engine->tape.attended;
}

/* An expert's weight for a token times that weight's gradient is the dot product of the expert's
 * output and the gradient that it was given. The output need not be made for that. */
static void note_expert_gradient(const tsr_pass *pass, const tsr_master *w, tsr_matrix d_x,
                                 tsr_matrix d_out, tsr_matrix x)
{
    const tsr_engine *e = pass->engine;
    size_t experts = pass->sublayer->router->experts;
    float *sums = e->d_logits + pass->branch->expert;
    tsr_matrix pairs[][2] = {{d_x, x}, {d_out, tsr_matrix_repeat(w->bias, d_out.rows)}};
    for (size_t i = 0; i < (w->bias.address ? 2 : 1); i++)
        if (tsr_row_dots(e->backend, e->dots, pairs[i][0], pairs[i][1]))
            for (size_t row = 0; row < x.rows; row++)
                sums[pass->batch->tokens[row] * experts] += e->dots[row];
}

void tsr_pass_linear_backward(tsr_pass *pass, size_t index, tsr_matrix d_x, tsr_matrix d_out,
                              tsr_matrix x)
{
    const tsr_engine *e = pass->engine;
    const tsr_linear *linear = &pass->branch->linears.at[index];
    const tsr_master *w = &tsr_params_masters(e->params, &pass->branch->weights)[linear->param];
    input_gradient(e->backend, d_x, d_out, w, 0, e->precision);
    if (linear->is_out_proj && pass->branch->is_routed)
        note_expert_gradient(pass, w, d_x, d_out, x);
    if (linear->is_out_proj && e->tape.gates.channels) {
        tsr_matrix gated = tsr_pass_take(pass, x.columns);
        tsr_gate_backward(e->backend, d_x, x, e->tape.gates.channels, e->tape.gates.d_channels);
        tsr_gate(e->backend, gated, x, e->tape.gates.channels);
        x = gated;
    }
    weight_gradient(e, w, d_out, x, e->precision);
}

void tsr_pass_norm_backward(tsr_pass *pass, size_t param, tsr_matrix d_x, tsr_matrix x)
{
    tsr_norm_gradients norm = norm_of(pass->engine, &pass->branch->weights, param, d_x, x);
    tsr_norm_backward(pass->backend, d_x, &norm);
}

/* ---- A sublayer ----------------------------------------------------------------------------- */

static tsr_matrix rows_of(tsr_runner r, tsr_matrix m)
{
    return tsr_matrix_rows(m, 0, r.batches.at->rows);
}

/* Sets e->output to the gradient of the sum of the branches. */
static void residual_backward(tsr_runner r, const tsr_sublayer *s, tsr_matrix d_hidden)
{
    const tsr_engine *e = r.engine;
    const tsr_arch *arch = e->net->arch;
    const tsr_gates *gates = &e->tape.gates;
    tsr_matrix d_output = rows_of(r, e->output), output = rows_of(r, e->outputs.all),
               added = output;
    tsr_axpby(e->backend, d_output, 0, tsr_residual_of(e, d_hidden), arch->residual_scale);
    if (arch->post_norms && gates->output) {
        added = rows_of(r, e->normed);
        tsr_hidden_norm(e, added, output,
                        tsr_params_get(e->params, &s->shared, s->post_norm_param));
    }
    tsr_gate_backward(e->backend, d_output, added, gates->output, gates->d_output);
    if (arch->post_norms)
        tsr_hidden_norm_backward(e, d_output,
                                 norm_of(e, &s->shared, s->post_norm_param, d_output, output));
}

bool tsr_backward_begin(tsr_runner r, const tsr_sublayer *s, tsr_matrix d_hidden)
{
    tsr_engine *e = r.engine;
    if (!s->branches.count)
        return tsr_backend_ok(e->backend);
    residual_backward(r, s, d_hidden);
    if (!s->router) {
        tsr_norm_input(e, s, tsr_hidden_states_get(r.hidden, r.batches.at));
        return tsr_backend_ok(e->backend);
    }
    tsr_clear(e->backend, rows_of(r, e->d_normed));
    memset(e->d_logits, 0, r.batches.at->rows * s->router->experts * sizeof *e->d_logits);
    return tsr_run_router(r, s);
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
    tsr_combine(e->backend, d_out, 0, (tsr_term){d_out, 1, .row_scales = batch->weights});
    s->type->backward(&pass, d_x, d_out, x);
    tsr_gather(e->backend, x, rows_of(r, e->d_normed), batch->tokens);
    tsr_axpby(e->backend, d_x, 1, x, 1);
    tsr_scatter(e->backend, rows_of(r, e->d_normed), d_x, batch->tokens);
}

bool tsr_backward_branch(tsr_runner r, const tsr_sublayer *s, const tsr_branch *branch)
{
    tsr_engine *e = r.engine;
    if (branch->is_routed) {
        TSR_EACH(const tsr_batch, batch, &e->routing.of_expert[branch->expert])
            expert_backward(r, s, branch, batch);
    } else {
        tsr_pass pass = tsr_pass_through(e, s, branch, r.batches.at);
        s->type->backward(&pass, rows_of(r, e->d_normed), rows_of(r, e->output),
                          rows_of(r, e->normed));
    }
    return tsr_backend_ok(e->backend);
}

/* From each chosen expert's weight times its gradient to the gradients of one token's logits. The
 * weights are a softmax of the chosen logits if they are normalised, and otherwise of all. */
static void softmax_backward(const tsr_router_spec *spec, float *d_logits, const float *logits,
                             const tsr_route *routes)
{
    float sum = 0;
    for (size_t k = 0; k < spec->top_k; k++)
        sum += d_logits[routes[k].expert];
    for (size_t k = 0; spec->normalizes && k < spec->top_k; k++)
        d_logits[routes[k].expert] -= sum * routes[k].weight;
    for (size_t i = 0; !spec->normalizes && i < spec->experts; i++)
        d_logits[i] -= sum * routes->weight * expf(logits[i] - logits[routes->expert]);
}

static void router_backward(tsr_runner r, const tsr_sublayer *s)
{
    tsr_engine *e = r.engine;
    tsr_backend *be = e->backend;
    size_t experts = s->router->experts;
    tsr_workspace work = e->work;
    tsr_matrix normed = rows_of(r, e->normed),
               logits = tsr_workspace_take(&work, normed.rows, experts);
    tsr_linear_forward(be, logits, normed, tsr_params_get(e->params, &s->shared, s->router_param));
    if (!tsr_download(be, e->logits, logits))
        return;
    for (size_t row = 0; row < normed.rows; row++)
        softmax_backward(s->router, e->d_logits + row * experts, e->logits + row * experts,
                         e->routing.routes + row * s->router->top_k);
    tsr_upload(be, logits, e->d_logits);
    const tsr_master *w = &tsr_params_masters(e->params, &s->shared)[s->router_param];
    input_gradient(be, rows_of(r, e->d_normed), logits, w, TSR_ADD, TSR_PRECISION_F32);
    weight_gradient(e, w, logits, normed, TSR_PRECISION_F32);
}

bool tsr_backward_end(tsr_runner r, const tsr_sublayer *s, tsr_matrix d_hidden)
{
    tsr_engine *e = r.engine;
    tsr_backend *be = e->backend;
    if (s->router)
        router_backward(r, s);
    if (s->branches.count) {
        tsr_matrix d_normed = rows_of(r, e->d_normed),
                   x = tsr_input_of(e, s, tsr_hidden_states_get(r.hidden, r.batches.at));
        input_norm_backward(e, norm_of(e, &s->shared, s->norm_param, d_normed, x));
        tsr_axpby(be, tsr_input_of(e, s, d_hidden), 1, d_normed, 1);
    }
    if (e->net->arch->parallel_residual && s->kind == TSR_ATTENTION) {
        tsr_axpby(be, tsr_residual_of(e, d_hidden), 1, tsr_block_input_of(e, d_hidden), 1);
        tsr_clear(be, tsr_block_input_of(e, d_hidden));
    }
    return tsr_backend_ok(be);
}
