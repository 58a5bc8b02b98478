/* The forward pass through sublayers: what all of them have around their branches. */
#include "engine/internal.h"

#include <assert.h>

/* ---- One batch ------------------------------------------------------------------------------ */

static void norm_input(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix out,
                       tsr_matrix hidden)
{
    tsr_matrix x = tsr_input_of(e, s, hidden);
    if (s->norm_param != TSR_NO_PARAM) {
        tsr_hidden_norm(e, out, x, tsr_shared_weight(e, s, s->norm_param));
        x = out;
    }
    tsr_gate(e->backend, out, x, e->tape.gates.hidden);
}

tsr_matrix tsr_norm_input(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden)
{
    tsr_matrix normed = tsr_matrix_rows(e->normed, 0, hidden.rows);
    norm_input(e, s, normed, hidden);
    return normed;
}

static bool weights_inputs(const tsr_sublayer *s, const tsr_batch *batch)
{
    return batch->weights && s->router->weights_inputs;
}

/* Leaves the output in e->output. Returns whether it got that far. */
static bool forward_branch(tsr_engine *e, const tsr_sublayer *s, const tsr_branch *branch,
                           const tsr_batch *batch, tsr_matrix hidden, const tsr_hook *hook)
{
    tsr_pass pass = tsr_pass_through(e, s, branch, batch);
    pass.hidden = hidden;
    pass.hook = hook;
    tsr_matrix x = tsr_norm_input(e, s, hidden);
    if (weights_inputs(s, batch))
        tsr_combine(e->backend, x, 0, (tsr_term){x, 1, .row_scales = batch->weights});
    s->type->forward(&pass, tsr_matrix_rows(e->output, 0, batch->rows), x);
    return !pass.has_stopped;
}

static void set_input_aside(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden)
{
    tsr_matrix aside = tsr_columns_at(e, hidden, e->net->aside);
    if (e->net->arch->shares_norm)
        norm_input(e, s, aside, hidden);
    else
        tsr_copy(e->backend, aside, tsr_residual_of(e, hidden));
}

tsr_matrix tsr_norm_output(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix buffer,
                           tsr_matrix output)
{
    if (s->post_norm_param == TSR_NO_PARAM)
        return output;
    tsr_hidden_norm(e, buffer, output, tsr_shared_weight(e, s, s->post_norm_param));
    return buffer;
}

static void add_output(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden,
                       tsr_matrix output)
{
    tsr_backend *be = e->backend;
    tsr_matrix sum = tsr_columns_at(e, hidden, s->adds_to),
               normed = tsr_matrix_rows(e->normed, 0, hidden.rows);
    tsr_combine(be, sum, 1,
                (tsr_term){tsr_norm_output(e, s, normed, output), e->net->arch->residual_scale,
                           .column_scales = e->tape.gates.output});
    if (s->sum_norm_param == TSR_NO_PARAM)
        return;
    tsr_hidden_norm(e, normed, sum, tsr_shared_weight(e, s, s->sum_norm_param));
    tsr_clear(be, sum);
    tsr_axpby(be, tsr_residual_of(e, hidden), 1, normed, 1);
}

void tsr_scale_residual(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden)
{
    if (s->scale_param == TSR_NO_PARAM)
        return;
    tsr_matrix x = tsr_residual_of(e, hidden),
               scale = tsr_weight_row(tsr_shared_weight(e, s, s->scale_param));
    tsr_scale_groups(e->backend, x, x, tsr_matrix_repeat(scale, x.rows), x.columns);
}

/* All that follows the branches. `output` has no address if there are none. */
static void finish(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden, tsr_matrix output)
{
    if (tsr_sets_input_aside(e, s))
        set_input_aside(e, s, hidden);
    if (output.address)
        add_output(e, s, hidden, output);
    tsr_scale_residual(e, s, hidden);
}

/* ---- A sublayer, for all batches ------------------------------------------------------------ */

static bool sums_outputs(const tsr_engine *e, const tsr_sublayer *s)
{
    return s->branches.count && (e->plan.keeps_outputs || !tsr_sublayer_is_dense(s));
}

bool tsr_run_begin(tsr_runner r, const tsr_sublayer *s)
{
    tsr_engine *e = r.engine;
    if (!sums_outputs(e, s))
        return tsr_backend_ok(e->backend);
    TSR_EACH(const tsr_batch, batch, &r.batches) {
        tsr_clear(e->backend, tsr_hidden_states_claim(&e->outputs, batch));
        tsr_hidden_states_put(&e->outputs, batch);
    }
    return s->router ? tsr_run_router(r, s) : tsr_backend_ok(e->backend);
}

bool tsr_run_branch(tsr_runner r, const tsr_sublayer *s, const tsr_branch *branch,
                    const tsr_hook *hook)
{
    tsr_engine *e = r.engine;
    tsr_batches batches = branch->is_routed ? e->routing.of_expert[branch->expert] : r.batches;
    TSR_EACH(const tsr_batch, batch, &batches) {
        if (!tsr_backend_ok(e->backend))
            return false;
        tsr_matrix hidden = tsr_hidden_states_get(r.hidden, batch),
                   output = tsr_matrix_rows(e->output, 0, batch->rows);
        bool is_done = forward_branch(e, s, branch, batch, hidden, hook),
             finishes = is_done && !sums_outputs(e, s);
        if (is_done && hook && hook->on_output)
            hook->on_output(hook->arg, batch, hidden, output);
        if (finishes)
            finish(e, s, hidden, output);
        if (finishes || (s->kv && s->spec->heads.kv == TSR_LENDS_KV))
            tsr_hidden_states_put(r.hidden, batch);
        if (is_done && !finishes) {
            tsr_combine(e->backend, tsr_hidden_states_get(&e->outputs, batch), 1,
                        (tsr_term){output, hook && hook->subtracts ? -1 : 1,
                                   .row_scales = tsr_output_weights(s, batch)});
            tsr_hidden_states_put(&e->outputs, batch);
        }
    }
    return tsr_backend_ok(e->backend);
}

bool tsr_run_branches(tsr_runner r, const tsr_sublayer *s)
{
    TSR_EACH(const tsr_branch, branch, &s->branches)
        if (!tsr_run_branch(r, s, branch, NULL))
            return false;
    return true;
}

bool tsr_run_end(tsr_runner r, const tsr_sublayer *s)
{
    tsr_engine *e = r.engine;
    bool is_dropped = !s->branches.count;
    if (is_dropped ? !tsr_sets_input_aside(e, s) && s->scale_param == TSR_NO_PARAM
                   : !sums_outputs(e, s))
        return tsr_backend_ok(e->backend);
    TSR_EACH(const tsr_batch, batch, &r.batches) {
        finish(e, s, tsr_hidden_states_get(r.hidden, batch),
               is_dropped ? (tsr_matrix){0} : tsr_hidden_states_get(&e->outputs, batch));
        tsr_hidden_states_put(r.hidden, batch);
    }
    return tsr_backend_ok(e->backend);
}

bool tsr_run_sublayer(tsr_runner r, const tsr_sublayer *s)
{
    if (!tsr_run_begin(r, s) || !tsr_run_branches(r, s))
        return false;
    return tsr_run_end(r, s);
}

bool tsr_run_sublayers(tsr_runner r, size_t first, size_t end)
{
    for (size_t index = first; index < end; index++)
        if (!tsr_run_sublayer(r, &r.engine->net->sublayers.at[index]))
            return false;
    return true;
}

/* ---- Parts of a sublayer -------------------------------------------------------------------- */

static void remember_input(void *arg, const tsr_hook_call *call)
{
    *(tsr_matrix *)arg = call->input;
}

tsr_matrix tsr_run_to_input(tsr_runner r, const tsr_sublayer *s, const tsr_branch *branch,
                            const tsr_linear *linear, const tsr_batch *batch)
{
    tsr_matrix input = {0};
    forward_branch(r.engine, s, branch, batch, tsr_hidden_states_get(r.hidden, batch),
                   &(tsr_hook){remember_input, &input, .stop_at = linear});
    return input;
}

bool tsr_run_from_input(tsr_runner r, const tsr_sublayer *s, tsr_matrix inputs)
{
    assert(tsr_sublayer_is_dense(s));
    tsr_engine *e = r.engine;
    const tsr_branch *branch = s->branches.at;
    const tsr_weight *out_proj =
        tsr_params_get(e->params, &branch->weights, tsr_branch_out_proj(branch)->param);
    TSR_EACH(const tsr_batch, batch, &r.batches) {
        tsr_matrix output = tsr_matrix_rows(e->output, 0, batch->rows);
        tsr_linear_forward(e->backend, output, tsr_matrix_rows(inputs, batch->first, batch->rows),
                           out_proj);
        finish(e, s, tsr_hidden_states_get(r.hidden, batch), output);
        tsr_hidden_states_put(r.hidden, batch);
    }
    return tsr_backend_ok(e->backend);
}
