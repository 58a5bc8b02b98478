/* Kinds of block that llama.cpp tells by their numbers: every Nth has full attention, and the
 * others a window or linear attention; or every Nth has no RoPE. */
#include "layout/gguf/keys.h"

#include "base/checked.h"
#include "base/context.h"

static bool is_full(uint64_t layer, uint64_t period)
{
    return period && (layer + 1) % period == 0;
}

static bool has_full_attention(const tsr_model *model, uint64_t layer)
{
    return !tsr_config_layer_slides(model, layer) &&
           !tsr_model_role(model, TSR_DELTA_CONV, layer).spec;
}

uint64_t tsr_gguf_period(const tsr_model *model)
{
    uint64_t period = 0;
    for (uint64_t layer = 0; layer < model->dims.layers; layer++) {
        bool has = has_full_attention(model, layer);
        period = !period && has ? layer + 1 : period;
        if (has != is_full(layer, period))
            return 0;
    }
    return period;
}

/* ---- Cuts ----------------------------------------------------------------------------------- */

bool tsr_gguf_is_periodic(const tsr_model *model)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    return (architecture->window_period && model->family->window.used) ||
           architecture->no_rope_period || model->dims.delta.taps;
}

/* A window as long as the context stands for none, but not where that would also bring RoPE; and a
 * hybrid needs blocks of both kinds. */
tsr_gguf_periods tsr_gguf_periods_of(tsr_scope *sc, const tsr_model *model)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    bool is_fixed = architecture->no_rope_period;
    uint8_t *kinds = TSR_ARRAY(sc, uint8_t, model->dims.layers);
    for (uint64_t layer = 0; layer < model->dims.layers; layer++)
        kinds[layer] = is_fixed ? (uint8_t)(tsr_config_layer_rotates(model, layer) +
                                            2 * tsr_layer_has_experts(model, layer))
                                : has_full_attention(model, layer);
    return (tsr_gguf_periods){kinds, is_fixed,
                              is_fixed ? tsr_max(architecture->window_period, 1)
                              : model->family->rope.rotates ? 2
                                                            : 1};
}

/* ---- Windows -------------------------------------------------------------------------------- */

void tsr_gguf_set_layer_types(tsr_gguf_reading *r, const char *others, uint64_t period)
{
    tsr_json *types = tsr_json_array(r->sc);
    for (uint64_t layer = 0, layers = tsr_gguf_reading_layers(r); layer < layers; layer++)
        tsr_json_push(r->sc, types,
                      tsr_json_text(r->sc, is_full(layer, period) ? "full_attention" : others));
    tsr_config_set(r->sc, r->model, "layer_types", types);
}

/* llama.cpp passes over a list of the blocks with a window, which is harmless if it says the same.
 */
static void forget_list(tsr_gguf_reading *r, const char *name, uint64_t period)
{
    const tsr_json *list = tsr_json_get(r->plain, name);
    bool agrees = tsr_json_count(list) > 0;
    for (size_t i = 0; i < tsr_json_count(list); i++)
        agrees &= json_object_get_boolean(tsr_json_at(list, i)) != is_full(i, period);
    if (agrees)
        tsr_json_remove(r->plain, name);
}

void tsr_gguf_windows_read(tsr_gguf_reading *r)
{
    tsr_scope *sc = r->sc;
    tsr_model *model = r->model;
    uint64_t window = tsr_gguf_reading_count(r, "attention_sliding_window", 0);
    if (!r->architecture->window_period || !model->family->window.used) {
        if (tsr_equal(r->architecture->name, "phi3") && window && window < model->dims.positions &&
            !r->has_config)
            tsr_note(sc, "skipped", model->path,
                     "llama.cpp's %s ignores the sliding window that this file gives, and so does "
                     "Tonsor" TSR_FIX "to apply it, pass --set sliding_window=%" PRIu64,
                     r->architecture->name, window);
        return;
    }
    if (window)
        tsr_config_set_count(sc, model, "sliding_window", window);
    uint64_t period = tsr_json_get_count(r->plain, "attention_sliding_window_pattern",
                                         r->architecture->window_period);
    if (!window && r->architecture->optional_window)
        period = 1;
    forget_list(r, "attention_sliding_window_pattern", period);
    tsr_gguf_set_layer_types(r, tsr_config_window_type(model), period);
}

/* llama.cpp fails on a model whose blocks have a period, and all have a window or all have none. */
bool tsr_gguf_windows_write(const tsr_gguf_writing *w)
{
    const tsr_model *model = w->model;
    uint64_t window = tsr_config_window(model), usual = w->architecture->window_period,
             period = usual ? tsr_gguf_period(model) : 1;
    if (usual && period == 1 && w->architecture->optional_window)
        return true;
    if (usual && period == 1 && model->family->rope.rotates)
        return tsr_gguf_cannot_have(w->sc, model, "only blocks without a window");
    if (usual && period == 1) { /* a window as long as the context is none */
        window = 0;
        period = usual;
    }
    if (usual || (window && tsr_equal(w->architecture->name, "phi3")))
        tsr_gguf_set_count(w->sc, w->keys, "attention.sliding_window",
                           window ? window : model->dims.positions);
    if (usual && period != usual)
        tsr_gguf_set_count(w->sc, w->keys, "attention.sliding_window_pattern", period);
    return (period && period <= model->dims.layers) || tsr_gguf_lacks_period(w->sc, model, usual);
}

bool tsr_gguf_lacks_period(tsr_scope *sc, const tsr_model *model, uint64_t usual)
{
    return tsr_fail(sc, "cannot-express", model->path,
                    "llama.cpp's %s gives full attention to every Nth block, and to at least one; "
                    "this model's layer_types follow no such period" TSR_FIX
                    "drop only the last blocks or %" PRIu64 " in a row, or keep the numbering "
                    "with --attn and --mlp",
                    tsr_architecture_of(model->family)->name, usual);
}
