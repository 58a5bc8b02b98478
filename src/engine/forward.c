/* The forward pass from top to bottom: the embedding, sublayers, the final norm and the head. */
#include "engine/internal.h"

#include <assert.h>

/* ---- The embedding -------------------------------------------------------------------------- */

typedef struct {
    const tsr_engine *e;
    const uint32_t *tokens; /* the batch's */
} lookup;

static bool read_embedding(tsr_scope *sc, void *arg, size_t row)
{
    const lookup *l = arg;
    const tsr_arch *arch = l->e->net->arch;
    return tsr_network_has_token(sc, l->e->net, l->tokens[row]) &&
           tsr_tensor_read(sc, l->e->embedding, l->tokens[row] * arch->hidden, arch->hidden,
                           l->e->embedded + row * arch->hidden);
}

static bool read_positions(const tsr_engine *e, const tsr_batch *batch)
{
    size_t hidden = e->net->arch->hidden;
    TSR_EACH(const tsr_segment, segment, &batch->segments)
        if (!tsr_tensor_read(e->backend->sc, e->position_embedding, segment->position * hidden,
                             segment->rows * hidden, e->embedded + segment->first_row * hidden))
            return false;
    return true;
}

static bool embed(const tsr_engine *e, tsr_matrix x, const tsr_batch *batch, const uint32_t *tokens)
{
    tsr_backend *be = e->backend;
    float scale = e->net->arch->embedding_scale;
    if (!tsr_pool_run(be->pool, batch->rows, read_embedding, &(lookup){e, tokens}))
        return false;
    tsr_upload(be, x, e->embedded);
    if (scale != 1)
        tsr_axpby(be, x, 0, x, scale);
    if (e->position_embedding) {
        tsr_matrix positions = tsr_matrix_rows(e->output, 0, batch->rows);
        if (!read_positions(e, batch))
            return false;
        tsr_upload(be, positions, e->embedded);
        tsr_axpby(be, x, 1, positions, 1);
    }
    return tsr_backend_ok(be);
}

bool tsr_run_embedding(tsr_runner r, const uint32_t *tokens)
{
    TSR_EACH(const tsr_batch, batch, &r.batches) {
        tsr_matrix x = tsr_residual_of(r.engine, tsr_hidden_states_claim(r.hidden, batch));
        if (!embed(r.engine, x, batch, tokens + batch->first))
            return false;
        tsr_hidden_states_put(r.hidden, batch);
    }
    return tsr_backend_ok(r.engine->backend);
}

/* ---- What a branch calls -------------------------------------------------------------------- */

tsr_matrix tsr_pass_take(tsr_pass *pass, size_t columns)
{
    return tsr_workspace_take(&pass->work, pass->batch->rows, columns);
}

const tsr_weight *tsr_pass_weight(const tsr_pass *pass, size_t param)
{
    return tsr_params_get(pass->engine->params, &pass->branch->weights, param);
}

bool tsr_pass_linear(tsr_pass *pass, size_t index, tsr_matrix out, tsr_matrix x)
{
    const tsr_linear *linear = &pass->branch->linears.at[index];
    const tsr_hook *hook = pass->hook;
    if (hook && hook->on_input)
        hook->on_input(hook->arg, &(tsr_hook_call){linear, x, pass->batch, pass->hidden});
    pass->has_stopped = hook && hook->stop_at == linear;
    if (pass->has_stopped)
        return false;
    const tsr_tape *tape = &pass->engine->tape;
    if (linear->is_out_proj && tape->attended.address)
        tsr_copy(pass->backend, tape->attended, x);
    if (linear->is_out_proj)
        tsr_gate(pass->backend, x, x, tape->gates.channels);
    tsr_linear_forward(pass->backend, out, x, tsr_pass_weight(pass, linear->param));
    if (index == 0 && tape->projected.address)
        tsr_copy(pass->backend, tape->projected, out);
    return true;
}

tsr_segments tsr_pass_segments(const tsr_pass *pass)
{
    const tsr_engine *e = pass->engine;
    const tsr_batch *batch = pass->batch;
    tsr_address next = e->caches;
    for (size_t i = 0; i < batch->segments.count; i++) {
        tsr_segment *segment = &e->segments[i];
        *segment = batch->segments.at[i];
        uint64_t bytes = tsr_network_cache_bytes(e->net, e->backend, segment->capacity);
        segment->cache = batch->caches ? batch->caches[i] + pass->sublayer->layer * bytes : next;
        next += batch->shares_cache ? 0 : bytes;
    }
    return (tsr_segments){e->segments, batch->segments.count};
}

tsr_matrix tsr_pass_rope_table(const tsr_pass *pass, const tsr_rope_spec *spec, bool inverse)
{
    const tsr_rope *rope = pass->engine->ropes.at;
    while (rope->spec != spec)
        rope++;
    return inverse ? rope->inverse : rope->table;
}

/* ---- One batch ------------------------------------------------------------------------------ */

static const tsr_weight *shared_weight(const tsr_engine *e, const tsr_sublayer *s, size_t param)
{
    return tsr_params_get(e->params, &s->shared, param);
}

tsr_matrix tsr_norm_input(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden)
{
    tsr_matrix normed = tsr_matrix_rows(e->normed, 0, hidden.rows);
    tsr_hidden_norm(e, normed, tsr_input_of(e, s, hidden), shared_weight(e, s, s->norm_param));
    tsr_gate(e->backend, normed, normed, e->tape.gates.hidden);
    return normed;
}

tsr_pass tsr_pass_through(tsr_engine *e, const tsr_sublayer *s, const tsr_branch *branch,
                          const tsr_batch *batch)
{
    return (tsr_pass){.engine = e,
                      .backend = e->backend,
                      .precision = e->precision,
                      .arch = e->net->arch,
                      .sublayer = s,
                      .branch = branch,
                      .batch = batch,
                      .work = e->work};
}

/* Leaves the output in e->output. Returns whether it got that far. */
static bool forward_branch(tsr_engine *e, const tsr_sublayer *s, const tsr_branch *branch,
                           const tsr_batch *batch, tsr_matrix hidden, const tsr_hook *hook)
{
    tsr_pass pass = tsr_pass_through(e, s, branch, batch);
    pass.hidden = hidden;
    pass.hook = hook;
    s->type->forward(&pass, tsr_matrix_rows(e->output, 0, batch->rows),
                     tsr_norm_input(e, s, hidden));
    return !pass.has_stopped;
}

static void keep_block_input(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden)
{
    if (e->net->arch->parallel_residual && s->kind == TSR_ATTENTION)
        tsr_copy(e->backend, tsr_block_input_of(e, hidden), tsr_residual_of(e, hidden));
}

static void add_to_residual(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden,
                            tsr_matrix output)
{
    const tsr_arch *arch = e->net->arch;
    keep_block_input(e, s, hidden);
    if (arch->post_norms) {
        tsr_matrix normed = tsr_matrix_rows(e->normed, 0, hidden.rows);
        tsr_hidden_norm(e, normed, output, shared_weight(e, s, s->post_norm_param));
        output = normed;
    }
    tsr_combine(e->backend, tsr_residual_of(e, hidden), 1,
                (tsr_term){output, arch->residual_scale, .column_scales = e->tape.gates.output});
}

/* ---- A sublayer, for all batches ------------------------------------------------------------ */

static bool sums_outputs(const tsr_engine *e, const tsr_sublayer *s)
{
    return s->branches.count && (e->plan.keeps_outputs || !tsr_sublayer_is_dense(s));
}

bool tsr_run_router(tsr_runner r, const tsr_sublayer *s)
{
    tsr_engine *e = r.engine;
    size_t tokens = 0;
    TSR_EACH(const tsr_batch, batch, &r.batches) {
        tsr_workspace work = e->work;
        tsr_matrix logits = tsr_workspace_take(&work, batch->rows, s->router->experts),
                   normed = tsr_norm_input(e, s, tsr_hidden_states_get(r.hidden, batch));
        tsr_linear_forward(e->backend, logits, normed, shared_weight(e, s, s->router_param));
        if (!tsr_route_tokens(e->backend, e->routing.routes + tokens * s->router->top_k, logits,
                              s->router))
            return false;
        tokens += batch->rows;
    }
    tsr_routing_sort(&e->routing, s->router, tokens, e->batch_rows);
    return true;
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
        if (!forward_branch(e, s, branch, batch, hidden, hook))
            continue;
        if (sums_outputs(e, s)) {
            tsr_combine(e->backend, tsr_hidden_states_get(&e->outputs, batch), 1,
                        (tsr_term){output, 1, .row_scales = batch->weights});
            tsr_hidden_states_put(&e->outputs, batch);
        } else {
            add_to_residual(e, s, hidden, output);
            tsr_hidden_states_put(r.hidden, batch);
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
    if (is_dropped ? !e->net->arch->parallel_residual : !sums_outputs(e, s))
        return tsr_backend_ok(e->backend);
    TSR_EACH(const tsr_batch, batch, &r.batches) {
        tsr_matrix hidden = tsr_hidden_states_get(r.hidden, batch);
        if (is_dropped)
            keep_block_input(e, s, hidden);
        else
            add_to_residual(e, s, hidden, tsr_hidden_states_get(&e->outputs, batch));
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
                   &(tsr_hook){remember_input, &input, linear});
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
        add_to_residual(e, s, tsr_hidden_states_get(r.hidden, batch), output);
        tsr_hidden_states_put(r.hidden, batch);
    }
    return tsr_backend_ok(e->backend);
}

/* ---- Logits --------------------------------------------------------------------------------- */

tsr_matrix tsr_engine_final_norm(tsr_engine *e, tsr_matrix hidden)
{
    tsr_matrix x = tsr_residual_of(e, hidden);
    tsr_hidden_norm(e, x, x, tsr_params_get(e->params, &e->net->final_norm, 0));
    tsr_gate(e->backend, x, x, e->tape.gates.hidden);
    return x;
}

tsr_matrix tsr_engine_logits(tsr_engine *e, size_t part, tsr_matrix buffer, tsr_matrix normed)
{
    const tsr_arch *arch = e->net->arch;
    const tsr_weight *head = tsr_params_get(e->params, &e->head.at[part], 0);
    tsr_matrix logits = tsr_matrix_part(buffer, 0, normed.rows, 0, head->outputs);
    tsr_linear_forward(e->backend, logits, tsr_residual_of(e, normed), head);
    if (arch->logit_scale != 1)
        tsr_axpby(e->backend, logits, 0, logits, arch->logit_scale);
    if (arch->logit_cap != 0)
        tsr_soft_cap(e->backend, logits, arch->logit_cap);
    return logits;
}
