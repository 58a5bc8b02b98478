/* The principal components of a model's residual stream. */
#include "compress/width/rotate.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"

typedef struct {
    tsr_scope *sc;
    tsr_backend *backend;
    tsr_precision precision;
    const tsr_network *net;
    tsr_sequences windows; /* this rank's */
    tsr_runner runner;
    tsr_hidden_states hidden;
    tsr_workspace work;
    float *weights; /* [batch rows] */
    tsr_moments moments;

    float *saved; /* the host's copy of the Gram matrix, and in the end the basis */
} pca;

static tsr_moments_shape shape_of(const pca *p)
{
    return (tsr_moments_shape){p->net->arch->hidden, .has_gram = true};
}

static void allocate(tsr_allocator *a, void *arg)
{
    pca *p = arg;
    size_t tokens = tsr_sequences_tokens(p->windows),
           rows = tsr_min(tokens, p->backend->batch_rows), hidden = p->net->arch->hidden;
    tsr_engine_plan plan = {0};
    p->runner = (tsr_runner){NULL, &p->hidden, tsr_batches_of(a->sc, p->backend, p->windows)};
    tsr_engine_plan_for(&plan, p->net, p->backend, p->runner.batches);
    p->runner.engine = tsr_engine_allocate(a, p->net, plan);
    tsr_hidden_states_allocate(a, &p->hidden, tokens, p->net->width);
    p->work = tsr_allocate_workspace(
        a, tsr_add(tsr_moments_bytes(shape_of(p)), tsr_moments_add_bytes(shape_of(p), rows)));
    p->weights = tsr_allocate_host(a, rows, sizeof *p->weights);
    tsr_allocator_count_host(a, tsr_matrix_bytes(hidden, hidden));
    if (p->backend->memory_bytes) /* for a library's eigensolver */
        a->footprint.backend_bytes =
            tsr_add(a->footprint.backend_bytes, 3 * tsr_matrix_bytes(hidden, hidden));
}

static pca pca_of(tsr_scope *sc, const tsr_network *net, const tsr_calibration *calibration)
{
    return (pca){sc, calibration->resources.backend, calibration->resources.precision, net,
                 .windows = tsr_sequences_share(sc, calibration->windows)};
}

tsr_footprint tsr_pca_footprint(tsr_scope *sc, const tsr_network *net,
                                const tsr_calibration *calibration)
{
    pca p = pca_of(sc, net, calibration);
    return tsr_footprint_of(sc, calibration->resources, allocate, &p);
}

/* Every token counts the same, however long its hidden state. */
static bool add_directions(pca *p)
{
    TSR_EACH(const tsr_batch, batch, &p->runner.batches) {
        tsr_matrix x =
            tsr_matrix_columns(tsr_hidden_states_get(&p->hidden, batch), 0, p->moments.inputs);
        if (!tsr_row_dots(p->backend, p->weights, x, x))
            return false;
        for (size_t row = 0; row < x.rows; row++)
            p->weights[row] = p->weights[row] == 0 ? 0 : 1 / sqrtf(p->weights[row]);
        tsr_moments_add(p->backend, &p->moments,
                        &(tsr_observation){x, .weights = p->weights, .precision = p->precision},
                        p->work);
    }
    return tsr_backend_ok(p->backend);
}

static bool add_block(pca *p, size_t layer)
{
    if (layer == 0 && (!tsr_run_embedding(p->runner, p->windows.tokens) || !add_directions(p)))
        return false;
    for (size_t i = p->net->block_starts[layer]; i < p->net->block_starts[layer + 1]; i++)
        if (!tsr_run_sublayers(p->runner, i, i + 1) || !add_directions(p))
            return false;
    return true;
}

/* In the place of the Gram matrix. */
static bool decompose(pca *p)
{
    tsr_backend *be = p->backend;
    tsr_moments *m = &p->moments;
    bool are_finite, converged;
    if (!tsr_moments_finish(p->sc, be, m, &are_finite))
        return false;
    if (!are_finite)
        return tsr_fail(p->sc, "not-finite", p->net->model->path,
                        "the residual stream is NaN or infinite" TSR_FIX
                        "look for the cause with `tonsor doctor --deep`");
    tsr_mirror(be, m->gram);
    if (!tsr_download(be, m->gram_diag, tsr_matrix_diagonal(m->gram)))
        return false;
    for (size_t i = 0; i < m->inputs; i++) /* so that directions no token takes have a length too */
        m->gram_diag[i] += 1e-4F * (float)m->tokens / (float)m->inputs;
    tsr_upload(be, tsr_matrix_diagonal(m->gram), m->gram_diag);
    if (!tsr_eigenvectors(be, m->gram, &converged))
        return false;
    if (!converged)
        tsr_warn(p->sc, "not-converged", p->net->model->path,
                 "the principal components of the hidden states are only approximate, so a new "
                 "hidden size may do more damage than it need");
    return true;
}

static bool find_basis(pca *p, const tsr_calibration *calibration)
{
    size_t layers = p->net->arch->layer_count, hidden = p->net->arch->hidden;
    if (!tsr_allocate_all(p->sc, calibration->resources, allocate, p) ||
        !tsr_engine_start(p->runner.engine, p->windows.length))
        return false;
    p->moments = tsr_moments_take(p->backend, &p->work, shape_of(p));
    tsr_step *step = tsr_step_new(p->sc, calibration->work, "directions", layers, "blocks");
    tsr_step_add_result(step, p->saved, hidden * hidden * sizeof *p->saved);
    tsr_step_add_result(step, &p->moments.tokens, sizeof p->moments.tokens);
    tsr_hidden_states_keep(&p->hidden, step);
    if (!tsr_step_resume(step))
        return false;
    if (step->done == layers)
        return true;

    tsr_upload(p->backend, p->moments.gram, p->saved);
    tsr_progress_start(p->sc, TSR_TASK_RUNNING, tsr_sequences_tokens(p->windows));
    for (size_t layer = step->done, reported = 0; layer < layers; reported = ++layer) {
        if (!add_block(p, layer) || (layer + 1 == layers && !decompose(p)))
            return false;
        if (!tsr_download(p->backend, p->saved, p->moments.gram) || !tsr_step_save(step, layer + 1))
            return false;
        if (!tsr_progress_of_steps(p->sc, p->windows, reported, layer + 1, layers))
            return false;
    }
    return true;
}

const float *tsr_pca_basis(tsr_scope *sc, const tsr_model *model,
                           const tsr_calibration *calibration)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    pca p =
        pca_of(tmp, tsr_network_new(tmp, model, calibration->windows.length, NULL), calibration);
    p.saved = TSR_ARRAY(sc, float, model->dims.hidden * model->dims.hidden);
    bool ok = p.net && find_basis(&p, calibration);
    tsr_scope_free(tmp);
    return ok ? p.saved : NULL;
}
