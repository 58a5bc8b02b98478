/* What a cut does to each linear layer. */
#include "compress/layerwise/layerwise.h"

static bool has_codes(const tsr_compress_spec *spec, const char *name)
{
    return spec->quantizer &&
           tsr_quant_type_has_codes(&tsr_type_plan_get(&spec->types, name)->type);
}

static void add_part(tsr_scope *sc, const tsr_layerwise *w, tsr_linear_job *job,
                     tsr_weight_ref part)
{
    const tsr_compress_spec *spec = w->spec;
    const char *name = tsr_model_name(sc, w->model, part.id);
    bool is_spared = spec->only.count && !tsr_table_get(&spec->only, name);
    if (is_spared && !spec->quantizer)
        return;
    job->is_spared[job->part_count] = is_spared;
    job->parts[job->part_count++] = part;
    job->solver = is_spared ? job->solver : spec->solver;
    job->quantizer = has_codes(spec, name) ? spec->quantizer : job->quantizer;
}

tsr_linear_job tsr_linear_job_for(const tsr_layerwise *w, const tsr_sublayer *s,
                                  const tsr_branch *branch, const tsr_linear *linear)
{
    const tsr_param *param = tsr_linear_param(branch, linear);
    tsr_linear_job job = {.sublayer = s, .branch = branch, .linear = linear};
    tsr_scope *tmp = tsr_scope_child(w->tmp);
    for (size_t i = 0; i < param->part_count; i++)
        add_part(tmp, w, &job, param->parts[i]);
    tsr_scope_free(tmp);
    if (!job.part_count || !linear->is_out_proj)
        return job;

    job.targets = tsr_sublayer_is_dense(s) ? TSR_WANTED_OUTPUTS : TSR_MISSING_OUTPUTS;
    if (tsr_keep_spec_for(w->model, w->spec, job.parts->id, &job.keep)) {
        job.solver = &tsr_prune_width;
        job.kept_index = tsr_kept_index(w->model, job.parts->id);
        job.keep.chosen = w->spec->kept.count ? w->spec->kept.flags[job.kept_index] : NULL;
    }
    return job;
}

tsr_linear_job tsr_head_job(const tsr_layerwise *w)
{
    bool is_tied = tsr_model_is_tied(w->model);
    tsr_linear_job job = {.only_rounds = is_tied || w->net->arch->unit_head};
    tsr_role role = is_tied ? TSR_EMBEDDING : TSR_HEAD;
    add_part(w->tmp, w, &job, (tsr_weight_ref){.id = tsr_model_role(w->model, role, 0)});
    job.solver = NULL;
    if (job.only_rounds && !job.quantizer)
        job.part_count = 0;
    return job;
}

/* It is refitted only where experts go. */
tsr_linear_job tsr_router_job(const tsr_layerwise *w, const tsr_sublayer *s)
{
    tsr_linear_job job = {.sublayer = s};
    if (s->router && w->spec->experts.count)
        job.parts[job.part_count++] =
            s->shared.params.at[tsr_param_group_find(&s->shared, TSR_ROUTER)].parts[0];
    return job;
}

bool tsr_layerwise_cuts(const tsr_layerwise *w, const tsr_sublayer *s)
{
    TSR_EACH(const tsr_branch, branch, &s->branches) {
        TSR_EACH(const tsr_linear, linear, &branch->linears) {
            tsr_linear_job job = tsr_linear_job_for(w, s, branch, linear);
            if (tsr_linear_job_cuts(&job))
                return true;
        }
    }
    return false;
}

tsr_moments_shape tsr_layerwise_moments(const tsr_layerwise *w, size_t inputs, size_t targets)
{
    const tsr_quantizer *quantizer = w->spec->quantizer;
    return (tsr_moments_shape){inputs, w->heals ? targets : 0,
                               w->heals || tsr_compress_needs_gram(w->spec),
                               quantizer && quantizer->needs_magnitudes};
}
