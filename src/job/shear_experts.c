/* The options of shear --experts, and what they cannot go with. */
#include "job/shear_experts.h"

#include "base/context.h"
#include "compress/experts/use.h"
#include "model/dropped.h"

bool tsr_experts_options_check(tsr_scope *sc, const tsr_shear_options *o)
{
    if (!o->experts)
        return !tsr_expert_method_named(o->method) ||
               tsr_fail(sc, "usage", NULL,
                        "--method %s chooses experts" TSR_FIX
                        "pass --experts, such as --experts 50%%",
                        o->method);
    if (o->masks || o->learn_masks)
        return tsr_fail(sc, "usage", NULL,
                        "there are no masks for experts, so --experts does not go with %s" TSR_FIX
                        "%s",
                        o->masks ? "--masks" : "--learn-masks",
                        o->masks ? "leave one out" : "pass --recover to train the cut instead");
    if (o->method && !tsr_expert_method_named(o->method))
        return tsr_fail(sc, "usage", NULL,
                        "there is no method '%s' for experts" TSR_FIX
                        "choose reap or expert-drop, or leave --method out for Tonsor's own",
                        o->method);
    return tsr_parse_count(o->experts, 0, &(uint64_t){0}) ||
           tsr_fail(sc, "usage", NULL,
                    "--experts needs a whole number, a share or a percentage, not '%s'" TSR_FIX
                    "pass 64, 0.5 or 50%%, say",
                    o->experts);
}

bool tsr_experts_options_read(tsr_scope *sc, const tsr_model *model, const tsr_shear_options *o,
                              uint64_t *count)
{
    *count = 0;
    if (!o->experts)
        return true;
    tsr_parse_count(o->experts, model->dims.experts, count);
    return tsr_experts_check(sc, model, *count);
}

void tsr_experts_options_note(tsr_scope *sc, tsr_compress_job *job, const tsr_shear_options *o,
                              uint64_t count)
{
    const char *method = tsr_expert_method_name(tsr_expert_method_named(o->method));
    tsr_compress_job_note_count(sc, job, "--experts", o->experts ? count : 0);
    tsr_compress_job_note(sc, job, "--method", method);
    if (method)
        tsr_json_set_text(sc, job->result, "method", method);
}

void tsr_experts_describe(tsr_scope *sc, tsr_compress_job *job)
{
    const tsr_compress_spec *spec = &job->spec;
    if (!spec->experts.count)
        return;
    tsr_json *layers = tsr_json_set(sc, job->result, "kept_experts", tsr_json_array(sc));
    for (uint64_t layer = 0; layer < job->model->dims.layers; layer++) {
        bool has_any = tsr_layer_has_experts(job->model, layer) &&
                       !tsr_model_is_dropped(job->model, TSR_GROUP_DENSE, layer) &&
                       !(spec->dropped && spec->dropped[tsr_sublayer_index(layer, TSR_MLP)]);
        tsr_json_push(sc, layers,
                      tsr_json_counts(sc, spec->experts.numbers + layer * spec->experts.count,
                                      has_any ? spec->experts.count : 0));
    }
}
