/* Rules for which layers have a window, or RoPE, that several families share. */
#include "model/families/families.h"

#include "base/context.h"

/* ---- Windows -------------------------------------------------------------------------------- */

bool tsr_is_even_layer(const tsr_model *model, uint64_t layer)
{
    (void)model;
    return layer % 2 == 0;
}

bool tsr_slides_by_pattern(const tsr_model *model, uint64_t layer)
{
    uint64_t period = tsr_config_count(model, "sliding_window_pattern", 0);
    return period ? (layer + 1) % period != 0 : tsr_config_window(model) != 0;
}

void tsr_list_layer_types(tsr_scope *sc, tsr_model *model)
{
    tsr_config_set(sc, model, "layer_types", tsr_config_layer_types(sc, model));
}

bool tsr_needs_window(tsr_scope *sc, const tsr_model *model, const char *key)
{
    (void)sc, (void)model;
    return tsr_equal(key, "sliding_window");
}

/* ---- RoPE ----------------------------------------------------------------------------------- */

void tsr_use_local_rope(tsr_scope *sc, const tsr_model *model, tsr_arch *arch)
{
    const tsr_rope_spec *local_rope = tsr_local_rope_of(sc, model);
    for (size_t i = 0; i < arch->layer_count; i++)
        if (tsr_config_layer_slides(model, i))
            arch->layers[i].attention.rope = local_rope;
}

#define LIST "no_rope_layers" /* which, for all its name, has 1 where a layer has RoPE */
#define INTERVAL "no_rope_layer_interval"

/* Llama 4 is published with an empty one. */
static const tsr_json *rotating_list(const tsr_model *model)
{
    const tsr_json *list = tsr_config_get(model, LIST);
    return tsr_json_count(list) || !model->family->window.chunked ? list : NULL;
}

bool tsr_rotates_as_listed(const tsr_model *model, uint64_t layer)
{
    if (rotating_list(model))
        return json_object_get_boolean(tsr_json_at(rotating_list(model), layer));
    uint64_t interval = tsr_config_count(model, INTERVAL, 0);
    return !interval || (layer + 1) % interval != 0;
}

void tsr_list_rotating_layers(tsr_scope *sc, tsr_model *model)
{
    if (!rotating_list(model))
        tsr_config_set(sc, model, LIST, tsr_config_rotating_layers(sc, model));
}

/* transformers takes the start of a list that is too long. If that list is another model's, nothing
 * says that it was the last layers that went. */
bool tsr_check_rotating_layers(tsr_scope *sc, const tsr_model *model)
{
    const tsr_json *list = rotating_list(model);
    size_t listed = tsr_json_count(list);
    if (!list && !tsr_config_count(model, INTERVAL, 0))
        return tsr_fail(sc, "bad-config", model->path,
                        "the config needs " LIST
                        ", or a positive whole number for " INTERVAL TSR_FIX
                        "correct the config, or pass --set " INTERVAL "=N");
    if (list &&
        (listed < model->dims.layers || (listed > model->dims.layers && model->like_config)))
        return tsr_fail(sc, "config-mismatch", model->path,
                        "the config's " LIST
                        " has %zu entries, but num_hidden_layers is %" PRIu64 TSR_FIX
                        "give each layer an entry, in the config or with --set " LIST "=[...]",
                        listed, model->dims.layers);
    return true;
}
