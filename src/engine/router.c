/* A mixture's router, for all the tokens, forward and backward. */
#include "engine/internal.h"

#include <string.h>

#include "base/checked.h"

enum { TASK_ROWS = 64 };

static const tsr_weight *weight_of(const tsr_engine *e, const tsr_sublayer *s, tsr_role role)
{
    size_t param = tsr_param_group_find(&s->shared, role);
    return param == TSR_NO_PARAM ? NULL : tsr_params_get(e->params, &s->shared, param);
}

static const float *download(const tsr_engine *e, const tsr_sublayer *s, tsr_role role, float *to)
{
    const tsr_weight *w = weight_of(e, s, role);
    return w && tsr_download(e->backend, to, tsr_weight_row(w)) ? to : NULL;
}

static tsr_router router_of(const tsr_engine *e, const tsr_sublayer *s)
{
    return (tsr_router){s->router, download(e, s, TSR_ROUTER_BIAS, e->router_vectors),
                        download(e, s, TSR_EXPERT_SCALES, e->router_vectors + s->router->experts)};
}

/* What the experts read, unless the router has a norm of its own. */
static tsr_matrix input_of(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix hidden,
                           tsr_matrix normed, tsr_workspace *work)
{
    const tsr_weight *gain = weight_of(e, s, TSR_ROUTER_NORM);
    if (!gain)
        return normed;
    tsr_matrix own = tsr_workspace_take(work, normed.rows, normed.columns);
    tsr_norm(e->backend, own, tsr_input_of(e, s, hidden), &e->net->arch->norm, gain);
    return own;
}

typedef struct {
    tsr_router router;
    tsr_route *routes;
    float *scores;
    size_t rows;
} choosing;

static bool choose_for_rows(tsr_scope *sc, void *arg, size_t task)
{
    const choosing *c = arg;
    const tsr_router_spec *spec = c->router.spec;
    float *work = tsr_scratch(sc, 2 * spec->experts * sizeof *work);
    for (size_t row = task * TASK_ROWS; row < tsr_min(c->rows, (task + 1) * TASK_ROWS); row++)
        tsr_choose_experts(&c->router, c->routes + row * spec->top_k,
                           c->scores + row * spec->experts, work);
    tsr_scratch_release(sc, work);
    return true;
}

static tsr_matrix batch_input(tsr_runner r, const tsr_sublayer *s, const tsr_batch *batch,
                              tsr_workspace *work)
{
    tsr_matrix hidden = tsr_hidden_states_get(r.hidden, batch);
    return input_of(r.engine, s, hidden, tsr_norm_input(r.engine, s, hidden), work);
}

tsr_matrix tsr_run_to_router(tsr_runner r, const tsr_sublayer *s, const tsr_batch *batch)
{
    tsr_workspace work = r.engine->work;
    return batch_input(r, s, batch, &work);
}

bool tsr_run_routing(tsr_runner r, const tsr_sublayer *s, const tsr_router *router,
                     double *score_sums)
{
    tsr_engine *e = r.engine;
    tsr_backend *be = e->backend;
    choosing c = {*router, e->routing.routes, e->scores, 0};
    size_t tokens = 0;
    TSR_EACH(const tsr_batch, batch, &r.batches) {
        tsr_workspace work = e->work;
        tsr_matrix x = batch_input(r, s, batch, &work),
                   logits = tsr_workspace_take(&work, batch->rows, s->router->experts);
        tsr_linear_forward(be, logits, x, weight_of(e, s, TSR_ROUTER));
        c.rows = batch->rows;
        if (!tsr_download(be, c.scores, logits) ||
            !tsr_pool_run(be->pool, tsr_ceil_div(c.rows, TASK_ROWS), choose_for_rows, &c))
            return false;
        for (size_t i = 0; score_sums && i < c.rows * s->router->experts; i++)
            score_sums[i % s->router->experts] += c.scores[i];
        c.routes += batch->rows * s->router->top_k;
        tokens += batch->rows;
    }
    tsr_routing_sort(&e->routing, s->router, tokens, e->batch_rows);
    return true;
}

bool tsr_run_router(tsr_runner r, const tsr_sublayer *s)
{
    tsr_router router = router_of(r.engine, s);
    return tsr_run_routing(r, s, &router, NULL);
}

static const tsr_master *master_of(const tsr_engine *e, const tsr_sublayer *s, tsr_role role)
{
    return &tsr_params_masters(e->params, &s->shared)[tsr_param_group_find(&s->shared, role)];
}

static void add_to_gradient(const tsr_engine *e, const tsr_master *w, const float *values,
                            tsr_workspace work)
{
    if (!w->d_values.address)
        return;
    tsr_matrix row = tsr_workspace_take(&work, 1, w->d_values.columns);
    tsr_upload(e->backend, row, values);
    tsr_axpby(e->backend, w->d_values, 1, row, 1);
}

void tsr_router_backward(const tsr_engine *e, const tsr_sublayer *s, tsr_matrix d_hidden,
                         tsr_matrix hidden)
{
    tsr_backend *be = e->backend;
    size_t experts = s->router->experts, rows = hidden.rows;
    tsr_router router = router_of(e, s);
    float *d_scales = memset(e->router_vectors + 2 * experts, 0, experts * sizeof *d_scales);
    for (size_t row = 0; tsr_backend_ok(be) && row < rows; row++)
        tsr_choose_experts_backward(&router, e->d_logits + row * experts, d_scales,
                                    e->scores + row * experts,
                                    e->routing.routes + row * s->router->top_k);
    if (router.expert_scales)
        add_to_gradient(e, master_of(e, s, TSR_EXPERT_SCALES), d_scales, e->work);

    tsr_workspace work = e->work;
    tsr_matrix normed = tsr_matrix_rows(e->normed, 0, rows),
               x = input_of(e, s, hidden, normed, &work),
               d_logits = tsr_workspace_take(&work, rows, experts);
    const tsr_master *w = master_of(e, s, TSR_ROUTER);
    tsr_upload(be, d_logits, e->d_logits);
    tsr_weight_gradient(e, w, d_logits, x, TSR_PRECISION_F32);
    if (x.address == normed.address) {
        tsr_input_gradient(be, tsr_matrix_rows(e->d_normed, 0, rows), d_logits, w, TSR_ADD,
                           TSR_PRECISION_F32);
        return;
    }
    tsr_matrix d_x = x;
    tsr_input_gradient(be, d_x, d_logits, w, 0, TSR_PRECISION_F32);
    tsr_norm_gradients norm =
        tsr_norm_of(e, &s->shared, tsr_param_group_find(&s->shared, TSR_ROUTER_NORM), d_x,
                    tsr_input_of(e, s, hidden));
    tsr_norm_backward(be, d_x, &norm);
    tsr_axpby(be, tsr_input_of(e, s, d_hidden), 1, d_x, 1);
}
