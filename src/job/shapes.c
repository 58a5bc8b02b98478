/* Taking blocks out of a cut model, and reporting shapes. */
#include "job/shapes.h"

#include "edit/drop/drop.h"
#include "model/dropped.h"

bool tsr_remove_blocks(tsr_scope *sc, tsr_model *model, const bool *sublayers, tsr_json *report)
{
    uint64_t layers = model->dims.layers;
    bool *blocks = TSR_ARRAY(sc, bool, layers);
    for (uint64_t i = 0; sublayers && i < layers; i++)
        blocks[i] = sublayers[tsr_sublayer_index(i, TSR_ATTENTION)];
    tsr_json_set(sc, tsr_json_set(sc, report, "dropped", tsr_json_object(sc)), "blocks",
                 tsr_layer_list_json(sc, blocks, layers, true));
    tsr_stack stack;
    if (sublayers &&
        !(tsr_stack_find(sc, model, &stack) && tsr_drop_blocks(sc, model, &stack, blocks)))
        return false;
    if (!tsr_model_has_dropped(model))
        tsr_dropped_loader_remove(sc, model);
    return true;
}

tsr_model *tsr_shape_after_cut(tsr_scope *sc, const tsr_model *model, const tsr_compress_spec *spec,
                               const tsr_dims *target)
{
    const tsr_model *fewer = tsr_model_keep_experts(sc, model, spec->experts);
    tsr_model *shape_only = fewer ? tsr_shape_only_model(sc, fewer, target) : NULL;
    return shape_only && tsr_remove_blocks(sc, shape_only, spec->dropped, tsr_json_object(sc))
               ? shape_only
               : NULL;
}

void tsr_shape_describe(tsr_scope *sc, tsr_json *report, const char *key, tsr_dims d)
{
    tsr_json *shape = tsr_json_set(sc, report, key, tsr_json_object(sc));
    tsr_json_set_count(sc, shape, "layers", d.layers);
    tsr_json_set_count(sc, shape, "hidden", d.hidden);
    tsr_json_set_count(sc, shape, "heads", d.heads);
    tsr_json_set_count(sc, shape, "kv_heads", d.kv_heads);
    tsr_json_set_count(sc, shape, "ffn", *tsr_ffn_of(&d));
    if (d.experts)
        tsr_json_set_count(sc, shape, "experts", d.experts);
}

void tsr_shape_trials_describe(tsr_scope *sc, tsr_json *report, const tsr_importance_cache *cache)
{
    tsr_json *list = tsr_json_set(sc, report, "trials", tsr_json_array(sc));
    TSR_EACH(const tsr_shape_trial, trial, &cache->trials) {
        tsr_json *entry = tsr_json_push(sc, list, tsr_json_object(sc));
        tsr_shape_describe(sc, entry, "shape", trial->shape);
        tsr_json_set(sc, entry, "kl_divergence", tsr_json_finite(sc, trial->divergence));
    }
}
