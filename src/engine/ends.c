/* What comes before the blocks and after them, forward and backward: the embedding, the final norm
 * and the head. */
#include "engine/internal.h"

static tsr_matrix embedding_of(const tsr_engine *e, tsr_matrix hidden)
{
    return tsr_matrix_columns(hidden, 0, e->net->arch->embedding_width);
}

/* The same columns of a buffer that is free between sublayers. */
static tsr_matrix spare_like(const tsr_engine *e, tsr_matrix m)
{
    return tsr_matrix_part(e->output, 0, m.rows, 0, m.columns);
}

/* ---- The embedding -------------------------------------------------------------------------- */

typedef struct {
    const tsr_engine *e;
    const uint32_t *tokens; /* the batch's */
} lookup;

static bool read_embedding(tsr_scope *sc, void *arg, size_t row)
{
    const lookup *l = arg;
    size_t width = l->e->net->arch->embedding_width;
    return tsr_network_has_token(sc, l->e->net, l->tokens[row]) &&
           tsr_tensor_read(sc, l->e->embedding, l->tokens[row] * width, width,
                           l->e->embedded + row * width);
}

static bool add_positions(const tsr_engine *e, tsr_matrix x, const tsr_batch *batch)
{
    TSR_EACH(const tsr_segment, segment, &batch->segments) {
        size_t first = e->net->model->dims.first_position + segment->position;
        if (!tsr_tensor_read(e->backend->sc, e->position_embedding, first * x.columns,
                             segment->rows * x.columns,
                             e->embedded + segment->first_row * x.columns))
            return false;
    }
    tsr_upload(e->backend, spare_like(e, x), e->embedded);
    tsr_axpby(e->backend, x, 1, spare_like(e, x), 1);
    return true;
}

void tsr_engine_enter(tsr_engine *e, tsr_matrix hidden, const uint32_t *tokens)
{
    const tsr_network *net = e->net;
    tsr_backend *be = e->backend;
    tsr_matrix x = embedding_of(e, hidden), residual = tsr_residual_of(e, hidden);
    if (net->arch->embedding_scale != 1)
        tsr_axpby(be, x, 0, x, net->arch->embedding_scale);
    if (net->entry.params.count) {
        tsr_copy(be, spare_like(e, x), x);
        tsr_linear_forward(be, residual, spare_like(e, x),
                           tsr_params_get(e->params, &net->entry, 0));
    }
    tsr_clear(be, tsr_matrix_columns(hidden, residual.columns, net->width - residual.columns));
    if (!net->embedded)
        return;
    for (size_t row = 0; row < hidden.rows; row++)
        e->row_floats[row] = (float)tokens[row];
    tsr_copy(be, tsr_columns_at(e, hidden, net->embedded), residual);
    tsr_upload(be, tsr_matrix_columns(hidden, net->embedded + residual.columns, 1), e->row_floats);
}

void tsr_backward_enter(tsr_engine *e, tsr_matrix d_hidden, tsr_matrix embedding)
{
    const tsr_network *net = e->net;
    tsr_backend *be = e->backend;
    tsr_matrix d_x = embedding_of(e, d_hidden), d_residual = tsr_residual_of(e, d_hidden);
    if (net->embedded)
        tsr_axpby(be, d_residual, 1, tsr_columns_at(e, d_hidden, net->embedded), 1);
    tsr_axpby(be, d_residual, 0, d_residual, net->arch->embedding_scale);
    if (!net->entry.params.count)
        return;
    const tsr_master *w = tsr_params_masters(e->params, &net->entry);
    tsr_weight_gradient(e, w, d_residual, embedding, e->precision);
    tsr_input_gradient(be, spare_like(e, d_x), d_residual, w, 0, e->precision);
    tsr_copy(be, d_x, spare_like(e, d_x));
}

bool tsr_run_embedding(tsr_runner r, const uint32_t *tokens)
{
    tsr_engine *e = r.engine;
    TSR_EACH(const tsr_batch, batch, &r.batches) {
        tsr_matrix hidden = tsr_hidden_states_claim(r.hidden, batch);
        if (!tsr_backend_ok(e->backend) ||
            !tsr_pool_run(e->backend->pool, batch->rows, read_embedding,
                          &(lookup){e, tokens + batch->first}))
            return false;
        tsr_upload(e->backend, embedding_of(e, hidden), e->embedded);
        tsr_engine_enter(e, hidden, tokens + batch->first);
        if (e->position_embedding && !add_positions(e, tsr_residual_of(e, hidden), batch))
            return false;
        tsr_hidden_states_put(r.hidden, batch);
    }
    return tsr_backend_ok(e->backend);
}

/* ---- The final norm ------------------------------------------------------------------------- */

static size_t exit_param(const tsr_engine *e, tsr_role role)
{
    return tsr_param_group_find(&e->net->exit, role);
}

/* `out` may be `x`. */
static void final_norm(const tsr_engine *e, tsr_matrix out, tsr_matrix x)
{
    size_t norm = exit_param(e, TSR_FINAL_NORM);
    if (norm != TSR_NO_PARAM) {
        tsr_hidden_norm(e, out, x, tsr_params_get(e->params, &e->net->exit, norm));
        x = out;
    }
    tsr_gate(e->backend, out, x, e->tape.gates.hidden);
}

tsr_matrix tsr_engine_final_norm(tsr_engine *e, tsr_matrix hidden)
{
    size_t projection = exit_param(e, TSR_PROJECT_OUT);
    tsr_matrix x = tsr_residual_of(e, hidden);
    final_norm(e, projection == TSR_NO_PARAM ? x : spare_like(e, x), x);
    if (projection != TSR_NO_PARAM)
        tsr_linear_forward(e->backend, embedding_of(e, hidden), spare_like(e, x),
                           tsr_params_get(e->params, &e->net->exit, projection));
    return embedding_of(e, hidden);
}

void tsr_backward_final_norm(tsr_engine *e, tsr_matrix d_hidden, tsr_matrix hidden)
{
    size_t norm = exit_param(e, TSR_FINAL_NORM), projection = exit_param(e, TSR_PROJECT_OUT);
    tsr_matrix x = tsr_residual_of(e, hidden), d_x = tsr_residual_of(e, d_hidden);
    if (projection != TSR_NO_PARAM) {
        const tsr_master *w = &tsr_params_masters(e->params, &e->net->exit)[projection];
        tsr_matrix spare = spare_like(e, x);
        final_norm(e, spare, x);
        tsr_weight_gradient(e, w, embedding_of(e, d_hidden), spare, e->precision);
        tsr_input_gradient(e->backend, spare, embedding_of(e, d_hidden), w, 0, e->precision);
        tsr_copy(e->backend, d_x, spare);
    }
    if (norm != TSR_NO_PARAM)
        tsr_input_norm_backward(e, tsr_norm_of(e, &e->net->exit, norm, d_x, x));
}

/* ---- The head ------------------------------------------------------------------------------- */

tsr_matrix tsr_engine_logits(tsr_engine *e, size_t part, tsr_matrix buffer, tsr_matrix normed)
{
    const tsr_arch *arch = e->net->arch;
    const tsr_weight *head = tsr_params_get(e->params, &e->head.at[part], 0);
    tsr_matrix logits = tsr_matrix_part(buffer, 0, normed.rows, 0, head->outputs);
    tsr_linear_forward(e->backend, logits, embedding_of(e, normed), head);
    if (arch->logit_scale != 1)
        tsr_axpby(e->backend, logits, 0, logits, arch->logit_scale);
    if (arch->logit_cap != 0)
        tsr_soft_cap(e->backend, logits, arch->logit_cap);
    return logits;
}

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
    tsr_input_gradient(e->backend, embedding_of(e, d_normed), d_logits, w, TSR_ADD, e->precision);
    tsr_weight_gradient(e, w, d_logits, embedding_of(e, normed), e->precision);
}
