/* What a branch calls on its way forward and back. */
#include "engine/internal.h"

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

tsr_matrix tsr_pass_take(tsr_pass *pass, size_t columns)
{
    return tsr_workspace_take(&pass->work, pass->batch->rows, columns);
}

float *tsr_pass_row_floats(const tsr_pass *pass)
{
    return pass->engine->row_floats;
}

tsr_address tsr_pass_delta_work(const tsr_pass *pass)
{
    return pass->engine->delta_work;
}

/* ---- Weights -------------------------------------------------------------------------------- */

const tsr_weight *tsr_pass_weight(const tsr_pass *pass, tsr_role role)
{
    const tsr_param_group *group = &pass->branch->weights;
    size_t param = tsr_param_group_find(group, role);
    return param == TSR_NO_PARAM ? NULL : tsr_params_get(pass->engine->params, group, param);
}

tsr_matrix tsr_pass_vector(const tsr_pass *pass, tsr_role role)
{
    const tsr_weight *w = tsr_pass_weight(pass, role);
    return w ? tsr_weight_row(w) : (tsr_matrix){0};
}

static tsr_master master_of(const tsr_pass *pass, tsr_role role)
{
    const tsr_param_group *group = &pass->branch->weights;
    size_t param = tsr_param_group_find(group, role);
    return param == TSR_NO_PARAM ? (tsr_master){0}
                                 : tsr_params_masters(pass->engine->params, group)[param];
}

tsr_matrix tsr_pass_gradient(const tsr_pass *pass, tsr_role role)
{
    return master_of(pass, role).d_values;
}

void tsr_pass_add_rows_to_gradient(const tsr_pass *pass, tsr_role role, tsr_matrix rows)
{
    tsr_add_row_sum(pass->engine, tsr_pass_gradient(pass, role), rows);
}

/* ---- Linear layers -------------------------------------------------------------------------- */

const tsr_param *tsr_pass_param(const tsr_pass *pass, size_t index)
{
    return tsr_linear_param(pass->branch, &pass->branch->linears.at[index]);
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
    tsr_linear_forward(pass->backend, out, x,
                       tsr_params_get(pass->engine->params, &pass->branch->weights, linear->param));
    if (index == 0 && tape->projected.address)
        tsr_copy(pass->backend, tape->projected, out);
    return true;
}

tsr_matrix tsr_pass_project(tsr_pass *pass, tsr_matrix x)
{
    if (pass->engine->tape.projected.address)
        return pass->engine->tape.projected;
    tsr_matrix projected = tsr_pass_take(pass, tsr_pass_param(pass, 0)->outputs);
    tsr_pass_linear(pass, 0, projected, x);
    return projected;
}

tsr_matrix tsr_pass_attended(const tsr_pass *pass)
{
    return pass->engine->tape.attended;
}

void tsr_pass_note_weight_gradient(const tsr_pass *pass, tsr_matrix a, tsr_matrix b)
{
    const tsr_engine *e = pass->engine;
    size_t experts = pass->sublayer->router->experts;
    if (tsr_row_dots(e->backend, e->row_floats, a, b))
        for (size_t row = 0; row < a.rows; row++)
            e->d_logits[pass->batch->tokens[row] * experts + pass->branch->expert] +=
                e->row_floats[row];
}

void tsr_pass_linear_backward(tsr_pass *pass, size_t index, tsr_matrix d_x, tsr_matrix d_out,
                              tsr_matrix x)
{
    const tsr_engine *e = pass->engine;
    const tsr_linear *linear = &pass->branch->linears.at[index];
    const tsr_master *w = &tsr_params_masters(e->params, &pass->branch->weights)[linear->param];
    tsr_input_gradient(e->backend, d_x, d_out, w, 0, e->precision);
    if (linear->is_out_proj && pass->branch->is_routed && !pass->sublayer->router->weights_inputs) {
        tsr_pass_note_weight_gradient(pass, d_x, x); /* so the output need not be made */
        if (w->bias.address)
            tsr_pass_note_weight_gradient(pass, d_out, tsr_matrix_repeat(w->bias, d_out.rows));
    }
    if (linear->is_out_proj && e->tape.gates.channels) {
        tsr_matrix gated = tsr_pass_take(pass, x.columns);
        tsr_gate_backward(e->backend, d_x, x, e->tape.gates.channels, e->tape.gates.d_channels);
        tsr_gate(e->backend, gated, x, e->tape.gates.channels);
        x = gated;
    }
    tsr_weight_gradient(e, w, d_out, x, e->precision);
}

void tsr_pass_product_backward(const tsr_pass *pass, tsr_role role, tsr_matrix d_x,
                               tsr_matrix d_out, tsr_matrix x)
{
    tsr_master w = master_of(pass, role);
    tsr_precision precision = tsr_pass_weight(pass, role)->precision;
    tsr_input_gradient(pass->backend, d_x, d_out, &w, TSR_ADD, precision);
    tsr_weight_gradient(pass->engine, &w, d_out, x, precision);
}

/* ---- Norms ---------------------------------------------------------------------------------- */

typedef struct {
    tsr_norm_spec spec;
    tsr_weight gain;
} resolved_norm;

static resolved_norm resolve(const tsr_pass *pass, tsr_inner_norm norm)
{
    const tsr_weight *gain = tsr_pass_weight(pass, norm.gain),
                     ones = {.outputs = norm.width, .address = pass->engine->ones.address};
    resolved_norm resolved = {pass->arch->norm, gain ? *gain : ones};
    resolved.spec.epsilon = norm.epsilon != 0 ? norm.epsilon : resolved.spec.epsilon;
    return resolved;
}

void tsr_pass_norm(const tsr_pass *pass, tsr_inner_norm norm, tsr_matrix out, tsr_matrix x)
{
    resolved_norm n = resolve(pass, norm);
    tsr_norm(pass->backend, out, x, &n.spec, &n.gain);
}

void tsr_pass_norm_backward(const tsr_pass *pass, tsr_inner_norm norm, tsr_matrix d_x, tsr_matrix x)
{
    resolved_norm n = resolve(pass, norm);
    tsr_master w = master_of(pass, norm.gain);
    tsr_norm_backward(pass->backend, d_x,
                      &(tsr_norm_gradients){x, d_x, &n.spec, &n.gain, w.d_values, w.d_bias});
}

/* ---- Attention ------------------------------------------------------------------------------ */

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

void tsr_pass_rotate(const tsr_pass *pass, tsr_matrix x, size_t head_dim, bool inverse)
{
    TSR_EACH(const tsr_rope, rope, &pass->engine->ropes)
        if (rope->spec == pass->sublayer->spec->attention.rope)
            tsr_apply_rope(pass->backend, x, head_dim, inverse ? rope->inverse : rope->table,
                           pass->batch->segments);
}

tsr_attention_args tsr_pass_attention_args(const tsr_pass *pass, tsr_matrix queries,
                                           tsr_matrix keys, tsr_matrix values)
{
    return (tsr_attention_args){queries,
                                keys,
                                values,
                                &pass->sublayer->spec->attention,
                                tsr_pass_segments(pass),
                                pass->precision,
                                tsr_pass_vector(pass, TSR_SINKS)};
}

/* A segment overwrites keys and values that the one before it needs, so that one must be done. */
static void attend_in_turn(tsr_backend *be, tsr_matrix out, const tsr_attention_args *all)
{
    TSR_EACH(const tsr_segment, segment, &all->segments) {
        size_t first = segment->first_row, rows = segment->rows;
        tsr_segment alone = *segment;
        alone.first_row = 0;
        tsr_attend(be, tsr_matrix_rows(out, first, rows),
                   &(tsr_attention_args){.queries = tsr_matrix_rows(all->queries, first, rows),
                                         .keys = tsr_matrix_rows(all->keys, first, rows),
                                         .values = tsr_matrix_rows(all->values, first, rows),
                                         .spec = all->spec,
                                         .segments = {&alone, 1},
                                         .precision = all->precision,
                                         .sinks = all->sinks});
    }
}

tsr_matrix tsr_pass_attend(tsr_pass *pass, const tsr_attention_args *args)
{
    tsr_matrix attended = tsr_pass_take(pass, args->spec->heads * args->spec->v_dim);
    if (pass->batch->shares_cache)
        attend_in_turn(pass->backend, attended, args);
    else
        tsr_attend(pass->backend, attended, args);
    return attended;
}

/* ---- Per-layer embeddings ------------------------------------------------------------------- */

tsr_matrix tsr_pass_embedded(const tsr_pass *pass, tsr_matrix hidden)
{
    return tsr_columns_at(pass->engine, hidden, pass->engine->net->embedded);
}

static bool read_slice(tsr_scope *sc, void *arg, size_t row)
{
    const tsr_pass *pass = arg;
    const tsr_engine *e = pass->engine;
    const tsr_dims *d = &e->net->model->dims;
    uint64_t slice = (uint64_t)e->row_floats[row] * d->layers + pass->sublayer->layer;
    return tsr_tensor_read(sc, e->layer_embedding, slice * d->ple, d->ple,
                           e->embedded + row * d->ple);
}

void tsr_pass_look_up(const tsr_pass *pass, tsr_matrix out)
{
    const tsr_engine *e = pass->engine;
    tsr_backend *be = e->backend;
    tsr_pass own = *pass;
    tsr_matrix ids = tsr_matrix_columns(pass->hidden, e->net->embedded + pass->arch->hidden, 1);
    if (tsr_download(be, e->row_floats, ids) && !tsr_pool_run(be->pool, out.rows, read_slice, &own))
        be->failed = true;
    tsr_upload(be, out, e->embedded);
}
