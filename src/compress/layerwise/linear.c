/* Giving a linear layer new weights: each part is read, refitted if the cut is healed, passed to
 * the solver, quantised, and stored. This works on the model's own tensors, so it does not matter
 * how a family fuses or orders their outputs.
 *
 * Every rank factors the same moments and reads the whole part, but solves only for its own share
 * of the outputs. Those are gathered before they are stored. So whatever can break down or overflow
 * is done by all ranks on the same bits, and they give up together. */
#include "compress/layerwise/layerwise.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "engine/weight_io.h"
#include "solve/ranks.h"
#include "solve/refit.h"

/* An output projection's targets hold all the error so far, of which its inputs explain little. */
enum { RIDGE_SCALE = 4, OUT_PROJ_RIDGE_SCALE = 10 };

/* ---- Reading and storing -------------------------------------------------------------------- */

typedef struct {
    tsr_layerwise *w;
    const tsr_linear_job *job;
    tsr_problem problem;
    tsr_refit refit;
    tsr_rounding rounding;
} solving;

/* As [inputs, outputs], into a matrix that it takes from the workspace. `zeros` may be NULL. */
static bool read_weights(const solving *s, const tsr_model *model, tsr_weight_ref part,
                         tsr_workspace *work, tsr_matrix *weights, uint64_t *zeros)
{
    tsr_scope *sc = s->problem.sc;
    tsr_backend *be = s->w->backend;
    const tsr_tensor *t = tsr_weight_ref_get(sc, model, part);
    size_t rows = t->shape.dims[0], columns = t->shape.dims[1];
    if (tsr_is_transposed(part.id)) {
        *weights = tsr_workspace_take(work, rows, columns);
        return tsr_matrix_read(sc, be, *weights, t, 0, zeros);
    }
    *weights = tsr_workspace_take(work, columns, rows);
    tsr_workspace rest = *work;
    tsr_matrix stored = tsr_workspace_take(&rest, rows, columns);
    if (!tsr_matrix_read(sc, be, stored, t, 0, zeros))
        return false;
    tsr_transpose(be, *weights, stored);
    return true;
}

static bool store_weights(const solving *s, tsr_weight_ref part, tsr_matrix weights,
                          tsr_workspace work)
{
    tsr_matrix stored = weights;
    if (s->rounding.factors)
        tsr_combine(s->w->backend, weights, 0,
                    (tsr_term){weights, 1, .row_scales = s->rounding.factors});
    if (!tsr_is_transposed(part.id)) {
        stored = tsr_workspace_take(&work, weights.columns, weights.rows);
        tsr_transpose(s->w->backend, stored, weights);
    }
    return tsr_layerwise_store(s->problem.sc, s->w, part, stored);
}

/* A branch that is fitted to what its sublayer lacks keeps its bias, which is in that sum. */
static bool fits_bias(const solving *s, tsr_weight_ref part)
{
    return s->job->targets != TSR_MISSING_OUTPUTS &&
           tsr_weight_ref_get(s->problem.sc, s->w->model, tsr_weight_ref_bias(part));
}

/* This rank's columns of the mask of the zeros that are to stay. It has no address if there are
 * none. */
static tsr_matrix mask_zeros(const solving *s, tsr_weight_ref part, tsr_matrix weights,
                             uint64_t zeros, tsr_workspace *work)
{
    const tsr_tensor *t = tsr_model_get(s->problem.sc, s->w->model, part.id);
    if (!tsr_was_pruned(part.id, t, zeros, weights.rows * weights.columns))
        return (tsr_matrix){0};
    tsr_matrix mask = tsr_workspace_take(work, weights.rows, weights.columns);
    tsr_score_magnitudes(s->w->backend, mask, weights, NULL);
    tsr_select(s->w->backend, mask, (tsr_selection){TSR_LOWEST_OVERALL, .count = zeros - 1});
    return tsr_own_columns(s->w->backend, mask);
}

/* Of the zeros that a solver has just made. Any other weight comes out above TSR_MASKED. */
static tsr_matrix mask_new_zeros(tsr_backend *be, tsr_matrix weights, tsr_workspace *work)
{
    const tsr_affine lift = {0x1p100F, TSR_MASKED};
    tsr_matrix mask = tsr_workspace_take(work, weights.rows, weights.columns);
    tsr_score_magnitudes(be, mask, weights, NULL);
    tsr_where(be, mask, mask, mask, lift, lift);
    return mask;
}

/* ---- Quantising ----------------------------------------------------------------------------- */

/* Names the part to the rounding, and returns its plan if that has codes. */
static const tsr_planned_type *turn_to(solving *s, tsr_weight_ref part)
{
    s->rounding.name = tsr_model_name(s->problem.sc, s->w->model, part.id);
    const tsr_planned_type *planned = tsr_type_plan_get(&s->w->spec->types, s->rounding.name);
    return s->job->quantizer && tsr_quant_type_has_codes(&planned->type) ? planned : NULL;
}

static bool survey_part(solving *s, tsr_weight_ref part, tsr_workspace work)
{
    const tsr_planned_type *planned = turn_to(s, part);
    tsr_matrix weights;
    if (!planned)
        return true;
    if (!read_weights(s, s->w->model, part, &work, &weights, NULL))
        return false;
    tsr_codec codec = tsr_codec_of(s->problem.sc, &planned->type, weights.rows);
    tsr_unrounded matrix = {tsr_own_columns(s->w->backend, weights), .codec = &codec};
    return s->job->quantizer->survey(&s->rounding, &matrix, work);
}

static bool rescale_inputs(solving *s, tsr_workspace work)
{
    const tsr_linear_job *job = s->job;
    if (!job->quantizer || !job->quantizer->survey || !tsr_can_fold(job))
        return true;
    for (size_t i = 0; i < job->part_count; i++)
        if (!survey_part(s, job->parts[i], work))
            return false;
    if (!s->rounding.surveyed)
        return true;
    float *factors = TSR_ARRAY(s->problem.sc, float, s->problem.moments->inputs);
    job->quantizer->rescale(&s->rounding, factors);
    s->rounding.factors = factors;
    return tsr_fold(s->problem.sc, s->w, job, factors, work);
}

static bool read_importance(solving *s, tsr_weight_ref part, const tsr_tensor *sums, size_t inputs)
{
    float *importance = sums ? TSR_ARRAY(s->problem.sc, float, inputs) : NULL;
    s->rounding.importance = NULL;
    if (sums && !tsr_tensor_read(s->problem.sc, sums, part.id.in_block ? part.first * inputs : 0,
                                 inputs, importance))
        return false;
    for (size_t i = 0; sums && i < inputs; i++)
        if (importance[i] > 0) /* or else it is an expert that saw no token */
            s->rounding.importance = importance;
    return true;
}

/* Rounds this rank's columns of the weights, and stores the codes of all. */
static bool quantize(solving *s, tsr_weight_ref part, const tsr_planned_type *planned,
                     tsr_matrix weights, tsr_matrix zeros, tsr_workspace work)
{
    const bool *kept = s->rounding.kept = s->problem.kept;
    size_t inputs = 0;
    for (size_t i = 0; i < weights.rows; i++)
        inputs += !kept || kept[i];
    if (!read_importance(s, part, planned->importance, inputs))
        return false;

    tsr_scope *tmp = tsr_scope_child(s->problem.sc);
    tsr_codec codec = tsr_codec_of(tmp, &planned->type, inputs);
    tsr_role role = part.id.spec->role;
    tsr_unrounded matrix = {tsr_own_columns(s->w->backend, weights), zeros, &codec,
                            .feeds_softmax = role == TSR_Q || role == TSR_K || role == TSR_QKV ||
                                             role == TSR_Q_UP};
    size_t size = tsr_codes_bytes(&codec, weights.columns);
    uint8_t *stored = TSR_ARRAY(tmp, uint8_t, size);
    bool ok = tsr_quantize_matrix(&s->rounding, &matrix, weights.columns, stored, work) &&
              tsr_layerwise_store_codes(tmp, s->w, part, &codec, (tsr_bytes){stored, size});
    tsr_scope_free(tmp);
    return ok;
}

/* ---- One part ------------------------------------------------------------------------------- */

/* For Y the outputs of the original's part, sets this rank's columns of X'Y, and the whole mean of
 * Y if that has a row. */
static bool project_targets(const solving *s, tsr_weight_ref part, tsr_matrix cross,
                            tsr_matrix mean, tsr_workspace work)
{
    tsr_scope *sc = s->problem.sc;
    tsr_backend *be = s->w->backend;
    const tsr_model *model = s->w->followed;
    const tsr_moments *m = s->problem.moments;
    tsr_matrix original;
    if (!read_weights(s, model, part, &work, &original, NULL))
        return false;
    tsr_gemm(be, cross, 1, m->cross, tsr_own_columns(be, original), 0, TSR_PRECISION_F32);
    if (!mean.rows)
        return true;
    const tsr_tensor *bias = tsr_weight_ref_get(sc, model, tsr_weight_ref_bias(part));
    if (!tsr_matrix_read(sc, be, mean, bias, 0, NULL))
        return false;
    tsr_gemm(be, mean, 1, m->target_sums, original, TSR_ADD, TSR_PRECISION_F32);
    return true;
}

/* Of this rank's outputs. Also sets the mean of all the targets, if that has a row. */
static bool refit(const solving *s, tsr_weight_ref part, tsr_matrix weights, tsr_matrix zeros,
                  tsr_matrix mean, tsr_workspace work)
{
    tsr_backend *be = s->w->backend;
    const tsr_moments *m = s->problem.moments;
    tsr_matrix rhs = tsr_workspace_take(&work, weights.rows, weights.columns);
    if (s->job->targets == TSR_ORIGINAL_INPUTS) {
        if (!project_targets(s, part, rhs, mean, work))
            return false;
    } else {
        tsr_copy(be, rhs, tsr_own_columns(be, m->cross));
        tsr_copy(be, mean, tsr_matrix_rows(m->target_sums, 0, mean.rows));
    }
    if (s->job->targets == TSR_MISSING_OUTPUTS) {
        tsr_mirror(be, m->gram);
        tsr_gemm(be, rhs, 1, m->gram, weights, TSR_ADD, TSR_PRECISION_F32);
    }
    tsr_refit_rhs(&s->refit, rhs, weights);
    tsr_refit_solve(&s->refit, weights, rhs, work);
    return tsr_refit_keep_zeros(&s->refit, weights, rhs, zeros, work);
}

/* `bias` has the mean of the targets, if it has a row. The moments are centred, so the bias is what
 * the mean input leaves of that. */
static bool store_part(solving *s, tsr_weight_ref part, tsr_matrix weights, tsr_matrix zeros,
                       tsr_matrix bias, tsr_workspace work)
{
    tsr_scope *sc = s->problem.sc;
    tsr_backend *be = s->w->backend;
    const tsr_planned_type *planned = turn_to(s, part);
    if (s->problem.kept && !tsr_layerwise_store_kept(sc, s->w, s->job->kept_index, weights.rows))
        return false;
    if (planned && !quantize(s, part, planned, weights, zeros, work))
        return false;
    if (!planned || bias.rows)
        tsr_ranks_gather_columns(be, weights);
    tsr_gemm(be, bias, -1, tsr_matrix_rows(s->problem.moments->sums, 0, bias.rows), weights,
             TSR_ADD, TSR_PRECISION_F32);
    return (planned || store_weights(s, part, weights, work)) &&
           (!bias.rows || tsr_layerwise_store(sc, s->w, tsr_weight_ref_bias(part), bias));
}

/* `solver` may be NULL. */
static bool solve_part(solving *s, tsr_weight_ref part, const tsr_solver *solver,
                       tsr_workspace work)
{
    tsr_backend *be = s->w->backend;
    const tsr_problem *problem = &s->problem;
    tsr_matrix weights;
    uint64_t zero_count = 0;
    if (!read_weights(s, s->w->model, part, &work, &weights, &zero_count))
        return false;
    tsr_matrix own = tsr_own_columns(be, weights),
               zeros = mask_zeros(s, part, weights, zero_count, &work),
               bias =
                   tsr_workspace_take(&work, problem->refit && fits_bias(s, part), weights.columns);
    if (problem->refit && !refit(s, part, own, zeros, bias, work))
        return false;
    if (solver && !solver->solve(problem, own, zeros, work))
        return false;
    if (solver && !problem->kept && s->job->quantizer)
        zeros = mask_new_zeros(be, own, &work);
    return tsr_fold_into_outputs(problem->sc, s->w, s->job, part, weights, work) &&
           store_part(s, part, weights, zeros, bias, work);
}

/* The head is too tall to be solved for at once. */
static bool solve_head(solving *s, tsr_weight_ref part, tsr_workspace work)
{
    for (size_t vocab = s->w->net->arch->vocab; part.first < vocab; part.first += part.count) {
        part.count = tsr_min(TSR_HEAD_ROWS_PER_SOLVE, vocab - part.first);
        if (!solve_part(s, part, NULL, work))
            return false;
    }
    return true;
}

/* ---- All its parts -------------------------------------------------------------------------- */

/* Each of the experts that a token goes to takes in a share of its noise. */
static double ridge_scale(const tsr_linear_job *job)
{
    if (job->targets == TSR_ORIGINAL_INPUTS)
        return RIDGE_SCALE;
    return OUT_PROJ_RIDGE_SCALE *
           (job->branch->is_routed ? sqrt((double)job->sublayer->router->top_k) : 1);
}

static bool prepare(solving *s, tsr_moments *m, tsr_workspace *work)
{
    tsr_layerwise *w = s->w;
    const tsr_linear_job *job = s->job;
    tsr_scope *sc = s->problem.sc;
    bool are_finite;
    if (!tsr_moments_finish(sc, w->backend, m, &are_finite))
        return false;
    if (!are_finite)
        return tsr_fail(w->solving.numeric_errors, "not-finite", w->model->path,
                        "the inputs of %s are NaN or infinite" TSR_FIX
                        "look for the cause with `tonsor doctor --deep`",
                        tsr_model_name(sc, w->model, job->parts->id));
    bool refits = w->heals && m->tokens >= m->inputs && !job->only_rounds;
    tsr_coverage_count(w, job, m);
    if (!m->tokens)
        tsr_moments_assume_white(w->backend, m);
    if (refits && fits_bias(s, job->parts[0]) && !tsr_moments_center(sc, w->backend, m))
        return false;
    if (job->solver && job->solver->prepare && !job->solver->prepare(&s->problem, work))
        return false;
    if (job->quantizer && job->quantizer->damp)
        s->rounding.square = tsr_workspace_take(work, m->inputs, m->inputs);
    if (!refits)
        return true;
    s->refit = tsr_refit_new(sc, &w->solving, m, ridge_scale(job), work);
    s->problem.refit = &s->refit;
    return tsr_refit_prepare(&s->refit, NULL);
}

static bool solve_parts(solving *s, tsr_moments *m, tsr_workspace work)
{
    tsr_layerwise *w = s->w;
    const tsr_linear_job *job = s->job;
    if (job->keep.kept_units) {
        s->problem.kept = TSR_ARRAY(w->sc, bool, m->inputs);
        w->kept.flags[job->kept_index] = s->problem.kept;
    }
    if (!prepare(s, m, &work))
        return false;
    if (!tsr_linear_job_cuts(job) && !s->problem.refit)
        return true;
    if (!job->sublayer)
        return solve_head(s, job->parts[0], work);
    if (!rescale_inputs(s, work))
        return false;
    for (size_t i = 0; i < job->part_count; i++)
        if (!solve_part(s, job->parts[i], job->is_spared[i] ? NULL : job->solver, work))
            return false;
    if (w->cut.engine)
        tsr_engine_unload(w->cut.engine,
                          job->branch ? &job->branch->weights : &job->sublayer->shared);
    return true;
}

bool tsr_solve_linear(tsr_layerwise *w, const tsr_linear_job *job, tsr_moments *m,
                      tsr_workspace work)
{
    tsr_scope *sc = tsr_scope_child(w->tmp);
    solving s = {w, job,
                 .problem = {sc, &w->solving, m, .sparsity = w->spec->sparsity, .keep = job->keep},
                 .rounding = {sc, &w->solving, job->quantizer, .moments = m}};
    bool ok = solve_parts(&s, m, work);
    tsr_scope_free(sc);
    return ok;
}
