/* llama4, of which llama.cpp has the published models' settings built in. */
#include "layout/gguf/keys.h"

#include "base/checked.h"
#include "base/context.h"

#define STEP "interleave_moe_layer_step"

enum { CHUNK = 8192, EXPERTS_WITHOUT_QK_NORM = 128 };
static const double temperature = 0.1;

/* 0 unless the blocks with experts are every Nth. */
static uint64_t step_of(const tsr_model *model)
{
    uint64_t step = 0;
    for (uint64_t layer = 0; layer < model->dims.layers; layer++) {
        bool has_experts = tsr_layer_has_experts(model, layer);
        step = !step && has_experts ? layer + 1 : step;
        if (has_experts != (step && (layer + 1) % step == 0))
            return 0;
    }
    return step;
}

/* Up to the end of the first chunk, and until the temperature first rises, neither has an effect.
 */
static void warn_of_lengths(const tsr_gguf_writing *w)
{
    const tsr_model *model = w->model;
    uint64_t chunk = tsr_config_window(model), floor = tsr_config_count(model, "floor_scale", 0),
             same = chunk == CHUNK ? UINT64_MAX : tsr_min(chunk ? chunk : CHUNK, CHUNK);
    if (!tsr_config_flag(model, "attn_temperature_tuning"))
        same = tsr_min(same, CHUNK - 1);
    else if (floor != CHUNK || tsr_config_real(model, "attn_scale", 0) != temperature)
        same = tsr_min(same, tsr_min(tsr_max(floor, 1), CHUNK) - 1);
    if (same < model->dims.positions)
        tsr_warn(w->sc, "cannot-express", model->path,
                 "llama.cpp's llama4 has an attention_chunk_size and a floor_scale of %d and an "
                 "attn_scale of %g, so it computes this model only for the first %" PRIu64
                 " tokens of a text" TSR_FIX "run it with --ctx-size %" PRIu64,
                 CHUNK, temperature, same, same);
}

static bool write_keys(const tsr_gguf_writing *w)
{
    tsr_scope *sc = w->sc;
    const tsr_model *model = w->model;
    uint64_t experts = model->dims.experts, step = step_of(model);
    if (!step)
        return tsr_gguf_cannot_have(sc, model, "experts in other blocks than every Nth");
    if (tsr_config_flag(model, "use_qk_norm") == (experts == EXPERTS_WITHOUT_QK_NORM))
        return tsr_fail(sc, "cannot-express", model->path,
                        "llama.cpp's llama4 norms queries and keys unless there are just %d "
                        "experts; this model has %" PRIu64 ", and use_qk_norm is %s" TSR_FIX
                        "keep Hugging Face's layout",
                        EXPERTS_WITHOUT_QK_NORM, experts,
                        experts == EXPERTS_WITHOUT_QK_NORM ? "on" : "off");
    warn_of_lengths(w);
    tsr_gguf_set_count(sc, w->keys, STEP, step);
    tsr_gguf_set_count(sc, w->keys, "feed_forward_length",
                       tsr_config_count(model, "intermediate_size_mlp", model->dims.ffn));
    return true;
}

static void read_keys(tsr_gguf_reading *r)
{
    tsr_scope *sc = r->sc;
    if (!tsr_gguf_reading_count(r, "attention_sliding_window", CHUNK))
        r->obstacle = "attention that is not chunked";
    tsr_json_set_count(sc, r->plain, "attention_sliding_window", CHUNK);
    tsr_config_set_count(sc, r->model, STEP, tsr_gguf_reading_count(r, STEP, 0));
    tsr_config_set(
        sc, r->model, "use_qk_norm",
        tsr_json_bool(sc, tsr_gguf_reading_count(r, "expert_count", 0) != EXPERTS_WITHOUT_QK_NORM));
    tsr_config_set_count(sc, r->model, "intermediate_size_mlp",
                         tsr_gguf_reading_count(r, "feed_forward_length", 0));
    tsr_json_set_count(sc, r->plain, "feed_forward_length",
                       tsr_gguf_reading_count(r, "expert_feed_forward_length", 0));
}

const tsr_gguf_own_keys tsr_gguf_llama4_keys = {STEP, write_keys, read_keys};
