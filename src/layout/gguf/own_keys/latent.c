/* deepseek2. To llama.cpp, latent attention has one KV head, whose key is the latent with the
 * rotated channels, and whose value is the latent. */
#include "layout/gguf/keys.h"

#include <math.h>

#include "base/context.h"

#define LOG_MULTIPLIER "rope.scaling.yarn_log_multiplier"

static const double latent_epsilon = 1e-6; /* whatever the config says of the other norms */

/* llama.cpp takes these for the published models that have no q_lora_rank, and reads no key. */
static bool is_taken_for_lite(uint64_t layers, uint64_t vocab)
{
    return layers == 26 || layers == 27 || (layers == 48 && vocab == 128256);
}

/* With g = 0.1 ln(factor), the attention factor A and the multiplier 0.1 L, llama.cpp's amplitude
 * is a = A, or A (1 + g) if L is 0. It multiplies the scores by the square of a (1 + g L), where
 * transformers has that of 1 + g mscale_all_dim. */
static bool write_yarn(const tsr_gguf_writing *w, const tsr_rope_spec *rope)
{
    if (rope->scaling == TSR_ROPE_UNSCALED)
        return true;
    if (rope->scaling != TSR_ROPE_YARN || rope->factor < 1)
        return tsr_gguf_cannot_have(w->sc, w->model, "any RoPE scaling but YaRN");
    double g = 0.1 * log(rope->factor),
           all = tsr_json_get_real(tsr_config_rope_scaling(w->sc, w->model), "mscale_all_dim", 0),
           multiplier = g > 0 ? ((1 + g * all) / rope->amplitude - 1) / g : 0;
    if (g == 0 && rope->amplitude != 1)
        return tsr_gguf_cannot_have(w->sc, w->model, "an attention_factor with a factor of 1");
    if ((float)(0.1 * multiplier) == 0)
        return true; /* the usual keys say it all */
    tsr_gguf_set_real(w->sc, w->keys, LOG_MULTIPLIER, 0.1 * multiplier);
    tsr_gguf_set_real(w->sc, w->keys, "rope.scaling.attn_factor", rope->amplitude);
    return true;
}

static void read_yarn(tsr_gguf_reading *r)
{
    tsr_scope *sc = r->sc;
    double g = tsr_gguf_yarn_growth(r),
           multiplier = tsr_json_get_real(r->plain, "rope_scaling_yarn_log_multiplier", 0) / 0.1,
           amplitude = tsr_json_get_real(r->plain, "rope_scaling_attn_factor", 1);
    if (g == 0) {
        if (amplitude != 1 || tsr_json_get_real(r->plain, "rope_scaling_factor", 1) != 1)
            r->obstacle = "RoPE scaling of a kind that transformers lacks";
        return;
    }
    amplitude *= multiplier == 0 ? 1 + g : 1;
    double all = amplitude == 1 ? multiplier : (amplitude * (1 + g * multiplier) - 1) / g;
    r->scaling = tsr_json_object(sc);
    tsr_json_set_real(sc, r->scaling, "mscale_all_dim", all);
    if (amplitude == 1)
        tsr_json_set_real(sc, r->scaling, "mscale", all);
    else
        tsr_json_set_real(sc, r->scaling, "attention_factor", amplitude);
    tsr_json_remove(r->plain, "rope_scaling_attn_factor");
}

static bool write_keys(const tsr_gguf_writing *w)
{
    tsr_scope *sc = w->sc;
    const tsr_dims *d = &w->model->dims;
    if (d->mla.q_rank && is_taken_for_lite(d->layers, d->vocab))
        return tsr_fail(sc, "cannot-express", w->model->path,
                        "llama.cpp takes a deepseek2 of %" PRIu64 " blocks to have no q_lora_rank, "
                        "and this one has" TSR_FIX "keep another number of blocks",
                        d->layers);
    if (!w->arch->layers[0].heads.adjacent_rope)
        return tsr_gguf_cannot_have_setting(sc, w->model, "rope_interleave");
    if (w->arch->norm.epsilon != (float)latent_epsilon)
        tsr_warn(sc, "cannot-express", w->model->path,
                 "llama.cpp norms the latents with the rms_norm_eps, %g, and transformers with %g, "
                 "so the two differ where a latent is nearly zero",
                 w->arch->norm.epsilon, latent_epsilon);
    tsr_gguf_set_count(sc, w->keys, "attention.q_lora_rank", d->mla.q_rank);
    tsr_gguf_set_count(sc, w->keys, "attention.kv_lora_rank", d->mla.kv_rank);
    tsr_gguf_set_count(sc, w->keys, "attention.head_count_kv", 1);
    tsr_gguf_set_count(sc, w->keys, "attention.key_length", d->mla.kv_rank + d->head_dim);
    tsr_gguf_set_count(sc, w->keys, "attention.value_length", d->mla.kv_rank);
    tsr_gguf_set_count(sc, w->keys, "attention.key_length_mla", d->mla.plain_dim + d->head_dim);
    tsr_gguf_set_count(sc, w->keys, "attention.value_length_mla", d->mla.v_dim);
    return write_yarn(w, w->arch->layers[0].attention.rope);
}

static void read_keys(tsr_gguf_reading *r)
{
    tsr_scope *sc = r->sc;
    uint64_t rotated = tsr_gguf_reading_count(r, "rope_dimension_count", 0),
             key = tsr_gguf_reading_count(r, "attention_key_length_mla", 0),
             q_rank = tsr_gguf_reading_count(r, "attention_q_lora_rank", 0);
    if (key <= rotated)
        r->obstacle = "its keys and values in one matrix, as older files do";
    if (tsr_json_get_real(r->plain, "attention_temperature_scale", 0) != 0)
        r->obstacle = "an attention.temperature_scale";
    if (is_taken_for_lite(tsr_gguf_reading_layers(r), tsr_gguf_reading_count(r, "vocab_size", 0)))
        q_rank = 0;
    tsr_config_set(sc, r->model, "q_lora_rank", q_rank ? tsr_json_int(sc, (int64_t)q_rank) : NULL);
    tsr_config_set_count(sc, r->model, "kv_lora_rank",
                         tsr_gguf_reading_count(r, "attention_kv_lora_rank", 0));
    tsr_config_set_count(sc, r->model, "qk_nope_head_dim", key > rotated ? key - rotated : 0);
    tsr_config_set_count(sc, r->model, "v_head_dim",
                         tsr_gguf_reading_count(r, "attention_value_length_mla", 0));
    tsr_json_remove(r->plain, "attention_head_count_kv");
    tsr_json_set_count(sc, r->plain, "attention_key_length", rotated);
    tsr_json_set_count(sc, r->plain, "attention_value_length", rotated);
    read_yarn(r);
}

const tsr_gguf_own_keys tsr_gguf_latent_keys = {
    "attention.q_lora_rank attention.kv_lora_rank attention.key_length_mla "
    "attention.value_length_mla " LOG_MULTIPLIER,
    write_keys, read_keys};
