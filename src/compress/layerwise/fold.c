/* A quantiser may multiply an input's weights by a factor. The model computes the same if what
 * makes that input is divided by it: the gain and bias of the sublayer's norm or, for an output
 * projection, the outputs that its branch passes on. */
#include "compress/layerwise/layerwise.h"

#include <math.h>
#include <string.h>

bool tsr_can_fold(const tsr_linear_job *job)
{
    if (job->linear->is_out_proj)
        return job->branch->passes_last_outputs && job->passed_factors && !job->keep.kept_units;
    const tsr_sublayer *s = job->sublayer;
    return tsr_sublayer_is_dense(s) && job->linear == job->branch->linears.at &&
           s->norm_param != TSR_NO_PARAM &&
           s->shared.params.at[s->norm_param].parts->id.group != TSR_GROUP_BLOCK;
}

static float *read_vector(tsr_scope *sc, const tsr_layerwise *w, tsr_weight_ref ref)
{
    const tsr_tensor *t = tsr_weight_ref_get(sc, w->model, ref);
    float *values = TSR_ARRAY(sc, float, t->count);
    return tsr_tensor_read(sc, tsr_tensor_cast(sc, t, TSR_F32, "of a norm"), 0, t->count, values)
               ? values
               : NULL;
}

/* Stores (v + offset) / factors - offset in the place of a vector v, if the model has it. */
static bool divide_vector(tsr_scope *sc, tsr_layerwise *w, tsr_weight_ref ref, float offset,
                          const float *factors, tsr_workspace work)
{
    const tsr_tensor *t = tsr_weight_ref_get(sc, w->model, ref);
    if (!t)
        return true;
    float *values = read_vector(sc, w, ref);
    if (!values)
        return false;
    for (size_t i = 0; i < t->count; i++)
        values[i] = (values[i] + offset) / factors[i] - offset;
    tsr_matrix row = tsr_workspace_take(&work, 1, t->count);
    tsr_upload(w->backend, row, values);
    return tsr_layerwise_store(sc, w, ref, row);
}

static bool fold_into_norm(tsr_scope *sc, tsr_layerwise *w, const tsr_sublayer *s, float *factors,
                           tsr_workspace work)
{
    const tsr_param *norm = &s->shared.params.at[s->norm_param];
    float offset = w->net->arch->norm.gain_offset;
    const float *before = read_vector(sc, w, norm->parts[0]);
    if (!before || !divide_vector(sc, w, norm->parts[0], offset, factors, work))
        return false;
    const float *after = read_vector(sc, w, norm->parts[0]);
    if (!after)
        return false;
    for (size_t i = 0; i < norm->outputs; i++) {
        float achieved = (before[i] + offset) / (after[i] + offset);
        factors[i] = isnormal(achieved) ? achieved : factors[i];
    }
    tsr_engine_unload(w->cut.engine, &s->shared);
    return divide_vector(sc, w, tsr_weight_ref_bias(norm->parts[0]), 0, factors, work);
}

bool tsr_fold(tsr_scope *sc, tsr_layerwise *w, const tsr_linear_job *job, float *factors,
              tsr_workspace work)
{
    if (!job->linear->is_out_proj)
        return fold_into_norm(sc, w, job->sublayer, factors, work);
    size_t inputs = tsr_linear_param(job->branch, job->linear)->inputs;
    memcpy(job->passed_factors, factors, inputs * sizeof *factors);
    return true;
}

bool tsr_fold_into_outputs(tsr_scope *sc, tsr_layerwise *w, const tsr_linear_job *job,
                           tsr_weight_ref part, tsr_matrix weights, tsr_workspace work)
{
    if (!job->passed_factors || job->passed_factors[0] == 0 || job->linear->is_out_proj ||
        part.id.spec != job->parts[job->part_count - 1].id.spec)
        return true;
    size_t count = tsr_linear_param(job->branch, tsr_branch_out_proj(job->branch))->inputs,
           first = weights.columns - count;
    float *factors = TSR_ARRAY(sc, float, weights.columns),
          *inverses = TSR_ARRAY(sc, float, weights.columns);
    for (size_t i = 0; i < weights.columns; i++) {
        factors[i] = i < first ? 1 : job->passed_factors[i - first];
        inverses[i] = 1 / factors[i];
    }
    tsr_combine(w->backend, weights, 0, (tsr_term){weights, 1, .column_scales = inverses});
    return divide_vector(sc, w, tsr_weight_ref_bias(part), 0, factors, work);
}
