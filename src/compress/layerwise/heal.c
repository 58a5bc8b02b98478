/* Healing. Each linear layer is refitted so that, fed by the cut model, it gives what the original
 * has there:
 *
 *     an output projection   the original's hidden states before the next sublayer that stays, less
 *                            the cut model's
 *     any other              the original layer's output
 *
 * So an output projection also makes up for what went wrong before it, and for what is dropped
 * after it. Where a norm comes between it and the residual, it can only follow the original's.
 *
 * The branches of a mixture are refitted in turn, each to what their sum still lacks, and a token
 * counts for an expert as much as the router weights it there. */
#include "compress/layerwise/layerwise.h"

#include <float.h>
#include <math.h>

#include "base/checked.h"

/* ---- Setting up ----------------------------------------------------------------------------- */

void tsr_heal_allocate(tsr_allocator *a, tsr_layerwise *w)
{
    size_t tokens = tsr_sequences_tokens(w->windows),
           rows = tsr_min(tokens, a->backend->batch_rows);
    w->token_weights = tsr_allocate_host(a, tokens, sizeof *w->token_weights);
    w->row_weights = tsr_allocate_host(a, rows, sizeof *w->row_weights);
    w->row_squares = tsr_allocate_host(a, rows, sizeof *w->row_squares);
    w->targets = tsr_allocate_matrix(a, rows, w->net->arch->hidden);
    w->basis = tsr_allocate_matrix(a, w->spec->hidden, w->original->arch->hidden);
    tsr_allocator_count_host(a, tokens * sizeof *w->windows.tokens); /* augmented */
}

/* Every token attends to its window's first, so a fit that neglects those few can spoil all. */
void tsr_heal_start(tsr_layerwise *w)
{
    enum { TOKENS_PER_FIRST = 10 };
    float *weight = w->token_weights;
    for (size_t i = 0; i < w->windows.count; i++) {
        size_t length = tsr_sequence_length(w->windows, i);
        for (size_t position = 0; position < length; position++)
            *weight++ = position ? 1 : sqrtf(fmaxf(1, (float)length / TOKENS_PER_FIRST));
    }
    tsr_upload(w->backend, w->basis, w->spec->rotation.basis);
}

/* ---- Targets -------------------------------------------------------------------------------- */

/* A linear layer of the cut model, whose moments are being gathered. */
typedef struct {
    tsr_layerwise *w;
    const tsr_sublayer *sublayer;
    const tsr_branch *branch;
    const tsr_linear *linear;
    tsr_moments moments;
    tsr_workspace work;
    tsr_matrix saved_inputs; /* or no address */
} observer;

static const tsr_sublayer *original_of(const tsr_layerwise *w, const tsr_sublayer *s)
{
    return &w->original->sublayers.at[s->index];
}

static const tsr_branch *original_branch(const observer *o)
{
    const tsr_sublayer *s = o->sublayer, *original = original_of(o->w, s);
    if (o->branch->is_routed)
        return &original->branches
                    .at[tsr_kept_expert(o->w->spec->experts, s->layer, o->branch->expert)];
    return &original->branches.at[original->branches.count - 1];
}

static const tsr_linear *original_linear(const observer *o)
{
    return original_branch(o)->linears.at + (o->linear - o->branch->linears.at);
}

/* The original's hidden states, in the cut model's basis, less the cut model's.
 *
 * All that reads them norms them first, so an error counts relative to its token's length.
 * Unweighted, the few tokens that are a hundred times longer would decide the fit. */
static void set_residual_targets(const tsr_layerwise *w, tsr_matrix targets,
                                 const tsr_hook_call *call)
{
    tsr_backend *be = w->backend;
    const tsr_arch *arch = w->net->arch;
    tsr_matrix goal = tsr_matrix_columns(tsr_hidden_states_get(&w->reference_hidden, call->batch),
                                         0, w->original->arch->hidden);
    if (w->spec->hidden)
        tsr_gemm(be, targets, 1, goal, w->basis, TSR_B_T, TSR_PRECISION_F32);
    else
        tsr_copy(be, targets, goal);
    if (!tsr_row_dots(be, w->row_squares, targets, targets))
        return;
    for (size_t row = 0; row < targets.rows; row++)
        w->row_weights[row] /= sqrtf(w->row_squares[row] / (float)arch->hidden +
                                     fmaxf(arch->norm.epsilon, FLT_EPSILON));
    float scale = arch->residual_scale != 0 ? 1 / arch->residual_scale : 1;
    tsr_axpby(be, targets, scale, tsr_matrix_columns(call->hidden, 0, arch->hidden), -scale);
}

static tsr_matrix targets_for(const observer *o, const tsr_hook_call *call)
{
    const tsr_layerwise *w = o->w;
    if (!o->linear->is_out_proj)
        return tsr_run_to_input(w->reference, original_of(w, o->sublayer), original_branch(o),
                                original_linear(o), call->batch);

    tsr_matrix targets = tsr_matrix_rows(w->targets, 0, call->batch->rows);
    if (tsr_arch_norms_outputs(w->net->arch))
        tsr_copy(w->backend, targets,
                 tsr_hidden_states_get(tsr_engine_outputs(w->reference.engine), call->batch));
    else
        set_residual_targets(w, targets, call);
    if (!tsr_sublayer_is_dense(o->sublayer)) /* each branch is fitted to what all of them lack */
        tsr_axpby(w->backend, targets, 1,
                  tsr_hidden_states_get(tsr_engine_outputs(w->cut.engine), call->batch), -1);
    return targets;
}

static void set_row_weights(const tsr_layerwise *w, const tsr_batch *batch)
{
    for (size_t row = 0; row < batch->rows; row++)
        w->row_weights[row] = w->token_weights[tsr_batch_token(batch, row)];
}

/* An output projection's targets are a part of the sum, so they have the weights in them. */
static void weight_by_routing(const observer *o, const tsr_batch *batch, tsr_observation *seen,
                              tsr_workspace *work)
{
    const float *weights = tsr_output_weights(o->sublayer, batch);
    if (weights && o->linear->is_out_proj) {
        tsr_term weighted = {seen->inputs, 1, .row_scales = weights};
        seen->inputs = tsr_workspace_take(work, batch->rows, seen->inputs.columns);
        tsr_combine(o->w->backend, seen->inputs, 0, weighted);
        return;
    }
    for (size_t row = 0; weights && row < batch->rows; row++)
        o->w->row_weights[row] *= weights[row];
}

static void observe(void *arg, const tsr_hook_call *call)
{
    observer *o = arg;
    const tsr_layerwise *w = o->w;
    if (call->linear != o->linear)
        return;
    set_row_weights(w, call->batch);
    tsr_observation seen = {call->input, targets_for(o, call), w->row_weights,
                            w->solving.precision};
    tsr_workspace work = o->work;
    weight_by_routing(o, call->batch, &seen, &work);
    tsr_moments_add(w->backend, &o->moments, &seen, work);
    if (o->saved_inputs.address)
        tsr_copy(w->backend,
                 tsr_matrix_rows(o->saved_inputs, call->batch->first, call->batch->rows),
                 call->input);
}

/* ---- A sublayer ----------------------------------------------------------------------------- */

/* A mixture's output projection has its part of the sum taken out, and the new one put in. */
static bool refit_linear(observer *o, const tsr_linear_job *job)
{
    tsr_layerwise *w = o->w;
    size_t inputs = tsr_linear_param(o->branch, o->linear)->inputs,
           targets = o->linear->is_out_proj
                         ? w->net->arch->hidden
                         : tsr_linear_param(original_branch(o), original_linear(o))->inputs;
    o->work = w->work;
    o->moments = tsr_moments_take(w->backend, &o->work, tsr_layerwise_moments(w, inputs, targets));
    bool is_in_sum = job->targets == TSR_MISSING_OUTPUTS;
    tsr_hook hook = {observe, o, is_in_sum ? NULL : o->linear, .subtracts = is_in_sum};
    return tsr_run_branch(w->cut, o->sublayer, o->branch, &hook) &&
           tsr_solve_linear(w, job, &o->moments, o->work) &&
           (!is_in_sum || tsr_run_branch(w->cut, o->sublayer, o->branch, NULL));
}

/* So that the experts that stay get the tokens that the original would have given them. */
static bool refit_router(tsr_layerwise *w, const tsr_sublayer *s)
{
    tsr_linear_job job = tsr_router_job(w, s);
    if (!job.part_count)
        return true;
    tsr_workspace work = w->work;
    tsr_moments m =
        tsr_moments_take(w->backend, &work,
                         tsr_layerwise_moments(w, w->net->arch->hidden, w->original->arch->hidden));
    TSR_EACH(const tsr_batch, batch, &w->cut.batches) {
        set_row_weights(w, batch);
        tsr_observation seen = {tsr_run_to_router(w->cut, s, batch),
                                tsr_run_to_router(w->reference, original_of(w, s), batch),
                                w->row_weights, w->solving.precision};
        tsr_moments_add(w->backend, &m, &seen, work);
    }
    return tsr_solve_linear(w, &job, &m, work);
}

static bool refit_all_but_out_projs(tsr_layerwise *w, const tsr_sublayer *s, bool diverged)
{
    TSR_EACH(const tsr_branch, branch, &s->branches) {
        for (const tsr_linear *linear = branch->linears.at; !linear->is_out_proj; linear++) {
            tsr_linear_job job = tsr_linear_job_for(w, s, branch, linear);
            bool is_due = tsr_linear_job_cuts(&job) || (job.part_count && diverged);
            if (is_due && !refit_linear(&(observer){w, s, branch, .linear = linear}, &job))
                return false;
        }
    }
    return true;
}

/* Sets *saved_inputs if it has kept them. */
static bool refit_out_projs(tsr_layerwise *w, const tsr_sublayer *s, tsr_matrix *saved_inputs)
{
    if (!tsr_sublayer_is_dense(s) &&
        !tsr_run_branches(w->cut, s)) /* for the sum of their outputs */
        return false;
    TSR_EACH(const tsr_branch, branch, &s->branches) {
        observer o = {w, s, branch, .linear = tsr_branch_out_proj(branch)};
        tsr_linear_job job = tsr_linear_job_for(w, s, branch, o.linear);
        if (!job.part_count)
            continue;
        o.saved_inputs = *saved_inputs = tsr_layerwise_saved_inputs(w, s);
        if (!refit_linear(&o, &job))
            return false;
    }
    return true;
}

bool tsr_heal_sublayer(tsr_layerwise *w, const tsr_sublayer *s, size_t next, bool diverged)
{
    if (diverged && !refit_router(w, s))
        return false;
    if (!tsr_run_begin(w->cut, s) || !refit_all_but_out_projs(w, s, diverged))
        return false;

    /* The original goes as far as the targets: to this sublayer's outputs, or else to `next`. */
    size_t reached = tsr_arch_norms_outputs(w->net->arch) ? s->index + 1 : next;
    tsr_matrix saved_inputs = {0};
    if (!tsr_run_sublayers(w->reference, s->index, reached) ||
        !refit_out_projs(w, s, &saved_inputs) || !tsr_run_sublayers(w->reference, reached, next))
        return false;
    if (tsr_sublayer_is_dense(s))
        return tsr_layerwise_advance(w, s, next, saved_inputs);
    return tsr_run_end(w->cut, s) && tsr_run_sublayers(w->cut, s->index + 1, next);
}

bool tsr_heal_head(tsr_layerwise *w)
{
    tsr_linear_job job = tsr_head_job(w);
    if (!job.part_count)
        return true;
    tsr_workspace work = w->work;
    size_t targets = job.only_rounds ? 0 : w->original->arch->embedding_width;
    tsr_moments m = tsr_moments_take(
        w->backend, &work, tsr_layerwise_moments(w, w->net->arch->embedding_width, targets));
    TSR_EACH(const tsr_batch, batch, &w->cut.batches) {
        tsr_observation seen = {.weights = w->row_weights, .precision = w->solving.precision};
        seen.inputs =
            tsr_engine_final_norm(w->cut.engine, tsr_hidden_states_get(&w->cut_hidden, batch));
        seen.targets = tsr_engine_final_norm(w->reference.engine,
                                             tsr_hidden_states_get(&w->reference_hidden, batch));
        set_row_weights(w, batch);
        tsr_moments_add(w->backend, &m, &seen, work);
    }
    return tsr_solve_linear(w, &job, &m, work);
}
