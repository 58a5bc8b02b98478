/* One pass through the blocks, with a hook that sums the squares of each linear layer's inputs. */
#include "compress/quantize/imatrix.h"

#include "base/checked.h"
#include "base/context.h"

/* What a linear layer saw is a count of tokens and then a sum for each input, all as floats. They
 * follow each other in the network's order. */
typedef struct {
    tsr_scope *sc;
    tsr_backend *backend;
    const tsr_network *net;
    tsr_sequences windows; /* this rank's */
    tsr_runner runner;
    tsr_hidden_states hidden;
    tsr_workspace work;
    size_t float_count;
    float *floats, *next;
} gatherer;

static size_t inputs_of(const tsr_branch *branch, const tsr_linear *linear)
{
    return tsr_linear_param(branch, linear)->inputs;
}

static void allocate(tsr_allocator *a, void *arg)
{
    gatherer *g = arg;
    size_t tokens = tsr_sequences_tokens(g->windows),
           rows = tsr_min(tokens, a->backend->batch_rows);
    uint64_t most = 0;
    g->float_count = 0;
    TSR_EACH(const tsr_sublayer, s, &g->net->sublayers) {
        TSR_EACH(const tsr_branch, branch, &s->branches) {
            uint64_t bytes = 0;
            TSR_EACH(const tsr_linear, linear, &branch->linears) {
                tsr_moments_shape shape = {.inputs = inputs_of(branch, linear)};
                bytes += tsr_moments_bytes(shape) + tsr_moments_add_bytes(shape, rows);
                g->float_count += 1 + shape.inputs;
            }
            most = tsr_max(most, bytes);
        }
    }
    g->work = tsr_allocate_workspace(a, most);
    tsr_allocator_count_host(a,
                             g->float_count * sizeof(float) + tokens * sizeof *g->windows.tokens);

    tsr_engine_plan plan = {0};
    tsr_batches batches = tsr_batches_of(a->sc, a->backend, g->windows);
    tsr_engine_plan_for(&plan, g->net, a->backend, batches);
    tsr_hidden_states_allocate(a, &g->hidden, tokens, g->net->width);
    g->runner = (tsr_runner){tsr_engine_allocate(a, g->net, plan), &g->hidden, batches};
}

tsr_footprint tsr_imatrix_footprint(tsr_scope *sc, const tsr_network *net,
                                    const tsr_calibration *calibration)
{
    gatherer g = {.net = net, .windows = tsr_sequences_share(sc, calibration->windows)};
    return tsr_footprint_of(sc, calibration->resources, allocate, &g);
}

/* ---- The pass ------------------------------------------------------------------------------- */

static bool keep_sums(tsr_scope *sc, gatherer *g, const tsr_sublayer *s, tsr_moments *m)
{
    bool are_finite;
    if (!tsr_moments_finish(sc, g->backend, m, &are_finite))
        return false;
    if (!are_finite)
        return tsr_fail(g->sc, "not-finite", g->net->model->path,
                        "the inputs of a matrix in block %zu are NaN or infinite" TSR_FIX
                        "look for the cause with `tonsor doctor --deep`",
                        s->layer);
    *g->next++ = (float)m->tokens;
    memcpy(g->next, m->gram_diag, m->inputs * sizeof *g->next);
    g->next += m->inputs;
    return true;
}

static bool gather_branch(tsr_scope *sc, gatherer *g, const tsr_sublayer *s,
                          const tsr_branch *branch)
{
    size_t count = branch->linears.count;
    tsr_branch_moments seen = {g->backend, branch, TSR_ARRAY(sc, tsr_moments, count), g->work,
                               TSR_PRECISION_F32};
    for (size_t i = 0; i < count; i++) {
        tsr_moments_shape shape = {.inputs = inputs_of(branch, &branch->linears.at[i])};
        seen.moments[i] = tsr_moments_take(g->backend, &seen.work, shape);
    }
    bool ok = tsr_run_branch(g->runner, s, branch,
                             &(tsr_hook){tsr_branch_moments_add, &seen, .stop_at = NULL});
    for (size_t i = 0; ok && i < count; i++)
        ok = keep_sums(sc, g, s, &seen.moments[i]);
    return ok;
}

static bool gather_sublayer(gatherer *g, const tsr_sublayer *s)
{
    tsr_scope *tmp = tsr_scope_child(g->sc);
    bool ok = tsr_run_begin(g->runner, s);
    for (size_t i = 0; ok && i < s->branches.count; i++) {
        ok = gather_branch(tmp, g, s, &s->branches.at[i]);
        tsr_scope_free(tmp);
    }
    return ok && tsr_run_end(g->runner, s);
}

static void pass_over(gatherer *g, const tsr_sublayer *s)
{
    TSR_EACH(const tsr_branch, branch, &s->branches)
        TSR_EACH(const tsr_linear, linear, &branch->linears)
            g->next += 1 + inputs_of(branch, linear);
}

static bool gather(gatherer *g, tsr_work *work)
{
    const tsr_network *net = g->net;
    tsr_step *step = tsr_step_new(g->sc, work, "gathering", net->arch->layer_count, "blocks");
    tsr_step_add_result(step, g->floats, g->float_count * sizeof *g->floats);
    tsr_hidden_states_keep(&g->hidden, step);
    if (!tsr_engine_start(g->runner.engine, g->windows.length) || !tsr_step_resume(step))
        return false;
    tsr_progress_start(g->sc, TSR_TASK_RUNNING " for an imatrix", tsr_sequences_tokens(g->windows));
    if (!step->done && !tsr_run_embedding(g->runner, g->windows.tokens))
        return false;
    g->next = g->floats;
    TSR_EACH(const tsr_sublayer, s, &net->sublayers) {
        bool ends_block = s->index + 1 == net->block_starts[s->layer + 1];
        if (s->layer < step->done)
            pass_over(g, s);
        else if (!gather_sublayer(g, s) || (ends_block && !tsr_step_save(step, s->layer + 1)))
            return false;
        if (!tsr_progress_of_steps(g->sc, g->windows, s->index, s->index + 1, net->sublayers.count))
            return false;
    }
    return true;
}

/* ---- By weight ------------------------------------------------------------------------------ */

typedef TSR_VEC(tsr_input_sums) sums_list;

/* Returns the floats of the next linear layer. */
static const float *list_parts(tsr_scope *sc, const tsr_model *model, const tsr_param *param,
                               const float *floats, sums_list *list)
{
    const tsr_tensor *sums = tsr_tensor_memory(sc, TSR_F32, TSR_VECTOR(param->inputs), floats + 1);
    for (const tsr_weight_ref *part = param->parts; part < param->parts + param->part_count; part++)
        TSR_PUSH(sc, list,
                 (tsr_input_sums){tsr_model_name(sc, model, part->id), part->first, sums,
                                  (uint64_t)floats[0]});
    return floats + 1 + param->inputs;
}

static tsr_imatrix *by_weight(tsr_scope *sc, const tsr_network *net, const float *floats)
{
    sums_list list = {0};
    TSR_EACH(const tsr_sublayer, s, &net->sublayers)
        TSR_EACH(const tsr_branch, branch, &s->branches)
            TSR_EACH(const tsr_linear, linear, &branch->linears)
                floats =
                    list_parts(sc, net->model, tsr_linear_param(branch, linear), floats, &list);
    return tsr_imatrix_make(sc, net->model, list.at, list.count);
}

tsr_imatrix *tsr_imatrix_gather(tsr_scope *sc, const tsr_model *model,
                                const tsr_calibration *calibration)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_sequences windows = calibration->windows;
    gatherer g = {tmp, calibration->resources.backend,
                  tsr_network_new(tmp, model, windows.length, NULL),
                  .windows = tsr_sequences_share(tmp, windows)};
    tsr_imatrix *imatrix = NULL;
    if (g.net && tsr_allocate_all(tmp, calibration->resources, allocate, &g)) {
        g.floats = TSR_ARRAY(sc, float, g.float_count);
        imatrix = gather(&g, calibration->work) ? by_weight(sc, g.net, g.floats) : NULL;
    }
    tsr_scope_free(tmp);
    if (imatrix) {
        imatrix->chunks = windows.count;
        imatrix->chunk_tokens = windows.length;
    }
    return imatrix;
}
