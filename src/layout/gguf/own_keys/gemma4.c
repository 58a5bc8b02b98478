/* gemma4, which lists its blocks' types, MLP widths and KV heads. Its plain keys are those of the
 * blocks without a window, whose RoPE stands still in the channels that have a huge divisor. */
#include "layout/gguf/keys.h"

#include "base/context.h"

#define PATTERN "attention.sliding_window_pattern"

static const float still = 1e30F, usual_cap = 30;

/* ---- Writing -------------------------------------------------------------------------------- */

/* As one number if all the blocks have the same. */
static void set_for_layers(const tsr_gguf_writing *w, const char *key, const uint64_t *values)
{
    size_t layers = w->arch->layer_count, same = 1;
    while (same < layers && values[same] == values[0])
        same++;
    if (same == layers)
        tsr_gguf_set_count(w->sc, w->keys, key, values[0]);
    else
        tsr_gguf_set_list(w, key, TSR_GGUF_I32, values, layers);
}

static bool write_layers(const tsr_gguf_writing *w)
{
    const tsr_model *model = w->model;
    size_t layers = w->arch->layer_count, borrowers = 0, with_window = 0;
    uint64_t *slides = TSR_ARRAY(w->sc, uint64_t, 3 * layers), *widths = slides + layers,
             *kv_heads = widths + layers;
    for (size_t i = 0; i < layers; i++) {
        tsr_dims d =
            tsr_dims_for(model, &model->dims, (tsr_tensor_id){.in_block = true, .layer = i});
        with_window += slides[i] = tsr_config_layer_slides(model, i);
        widths[i] = d.ffn;
        kv_heads[i] = d.kv_heads;
        borrowers += w->arch->layers[i].heads.kv == TSR_BORROWS_KV;
    }
    if (!with_window)
        return tsr_gguf_cannot_have(w->sc, model, "only blocks without a window");
    for (size_t first = layers - borrowers, i = first; i < layers; i++)
        if (w->arch->layers[i].heads.lender + 1 + slides[i] != first)
            return tsr_gguf_cannot_have(w->sc, model,
                                        "shared keys from other blocks than the two before the "
                                        "num_kv_shared_layers, one with a window and one without");
    tsr_gguf_set_list(w, PATTERN, TSR_GGUF_BOOL, slides, layers);
    set_for_layers(w, "feed_forward_length", widths);
    set_for_layers(w, "attention.head_count_kv", kv_heads);
    tsr_gguf_set_count(w->sc, w->keys, "attention.shared_kv_layers", borrowers);
    return true;
}

static bool write_rope(const tsr_gguf_writing *w, const tsr_rope_spec *rope)
{
    bool is_proportional = rope->scaling == TSR_ROPE_PROPORTIONAL;
    if (!is_proportional && rope->scaling != TSR_ROPE_UNSCALED)
        return tsr_gguf_cannot_have(w->sc, w->model,
                                    tsr_format(w->sc, "%s RoPE scaling", rope->scaling_name));
    if (tsr_config_local_rope_scaling(w->sc, w->model))
        return tsr_gguf_cannot_have(w->sc, w->model, "RoPE scaling for the layers with a window");
    float *divisors = TSR_ARRAY(w->sc, float, rope->half);
    for (size_t i = 0; i < rope->half; i++)
        divisors[i] = !is_proportional ? 1 : i < rope->turning ? (float)rope->factor : still;
    tsr_table_add(w->sc, w->stored, "rope_freqs.weight",
                  tsr_tensor_memory(w->sc, TSR_F32, TSR_VECTOR(rope->half), divisors));
    return true;
}

static bool write_keys(const tsr_gguf_writing *w)
{
    static const char *const sizes[] = {"attention.key_length", "attention.value_length",
                                        "rope.dimension_count"};
    tsr_scope *sc = w->sc;
    const tsr_dims *d = &w->model->dims;
    const tsr_attention_spec *full = &w->arch->layers[d->layers - 1].attention;
    if (d->ple && d->ple_vocab != d->vocab)
        return tsr_gguf_cannot_have(sc, w->model,
                                    "a vocab_size_per_layer_input that is not its vocab_size");
    for (size_t i = 0; i < TSR_COUNT(sizes); i++) {
        tsr_gguf_set_count(sc, w->keys, sizes[i], full->qk_dim);
        tsr_gguf_set_count(sc, w->keys, tsr_format(sc, "%s_swa", sizes[i]), d->head_dim);
    }
    tsr_gguf_set_count(sc, w->keys, "attention.sliding_window", tsr_config_window(w->model));
    tsr_gguf_set_count(sc, w->keys, "embedding_length_per_layer_input", d->ple);
    tsr_gguf_set_real(sc, w->keys, "final_logit_softcapping", w->arch->logit_cap); /* even if 0 */
    return write_layers(w) && write_rope(w, full->rope);
}

/* ---- Reading -------------------------------------------------------------------------------- */

static uint64_t count_for_layer(const tsr_gguf_reading *r, const char *name, uint64_t layer)
{
    const tsr_json *value = tsr_json_get(r->plain, name);
    uint64_t count = 0;
    tsr_json_as_count(tsr_json_count(value) ? tsr_json_at(value, layer) : value, &count);
    return count;
}

/* The config says these by rules, and the tensors' shapes will show whether the rules hold. */
static void read_layers(tsr_gguf_reading *r, uint64_t layers)
{
    tsr_scope *sc = r->sc;
    tsr_model *model = r->model;
    const tsr_json *pattern = tsr_json_get(r->plain, "attention_sliding_window_pattern");
    tsr_json *types = tsr_json_array(sc);
    uint64_t sliding = 0, first_full = layers;
    for (uint64_t layer = layers; layer--;)
        *(json_object_get_boolean(tsr_json_at(pattern, layer)) ? &sliding : &first_full) = layer;
    for (uint64_t layer = 0; layer < layers; layer++)
        tsr_json_push(sc, types,
                      tsr_json_text(sc, json_object_get_boolean(tsr_json_at(pattern, layer))
                                            ? "sliding_attention"
                                            : "full_attention"));
    tsr_config_set(sc, model, "layer_types", types);

    uint64_t width = count_for_layer(r, "feed_forward_length", 0);
    tsr_config_set(
        sc, model, "use_double_wide_mlp",
        tsr_json_bool(sc, count_for_layer(r, "feed_forward_length", layers - 1) != width));
    if (!tsr_table_get(r->stored, tsr_format(sc, "blk.%" PRIu64 ".attn_v.weight", first_full))) {
        tsr_config_set(sc, model, "attention_k_eq_v", tsr_json_bool(sc, true));
        tsr_config_set_count(sc, model, "num_global_key_value_heads",
                             count_for_layer(r, "attention_head_count_kv", first_full));
    }
    tsr_json_set_count(sc, r->plain, "feed_forward_length", width);
    tsr_json_set_count(sc, r->plain, "attention_head_count_kv",
                       count_for_layer(r, "attention_head_count_kv", sliding));
    tsr_json_remove(r->plain, "attention_sliding_window_pattern");
}

static void read_rope(tsr_gguf_reading *r, uint64_t channels)
{
    tsr_scope *sc = r->sc;
    const tsr_tensor *t = tsr_table_get(r->stored, "rope_freqs.weight");
    tsr_bytes bytes;
    if (!t || t->dtype != TSR_F32 || !t->count || t->count != channels / 2 ||
        !tsr_tensor_load(sc, t, &bytes)) {
        r->obstacle = "no rope_freqs.weight for the layers without a window";
        return;
    }
    const float *divisors = (const void *)bytes.at;
    size_t turning = 0, end;
    while (turning < t->count && divisors[turning] == 1)
        turning++;
    for (end = turning; end < t->count && divisors[end] == still;)
        end++;
    if (end < t->count || tsr_json_get_real(r->plain, "rope_scaling_factor", 1) != 1 ||
        tsr_json_get_real(r->plain, "rope_scaling_attn_factor", 1) != 1)
        r->obstacle = "RoPE scaling of a kind that transformers lacks";
    tsr_json *parameters = tsr_json_copy(sc, tsr_json_get(r->model->defaults, "rope_parameters"));
    tsr_json_set_real(sc, tsr_json_get(parameters, "full_attention"), "partial_rotary_factor",
                      (double)turning / (double)t->count);
    tsr_json_set(sc, r->model->config, "rope_parameters", parameters);
}

static void read_keys(tsr_gguf_reading *r)
{
    tsr_scope *sc = r->sc;
    tsr_model *model = r->model;
    uint64_t full = tsr_gguf_reading_count(r, "attention_key_length", 0),
             local = tsr_gguf_reading_count(r, "attention_key_length_swa", 0),
             rotated = tsr_gguf_reading_count(r, "rope_dimension_count", full);
    if (rotated != full || tsr_gguf_reading_count(r, "rope_dimension_count_swa", rotated) != local)
        r->obstacle = "RoPE on a part of a head";
    tsr_config_set_count(sc, model, "global_head_dim", full);
    tsr_json_set_count(sc, r->plain, "attention_key_length", local);
    tsr_json_set_count(sc, r->plain, "attention_value_length", local);

    const tsr_tensor *embedding = tsr_table_get(r->stored, "per_layer_token_embd.weight");
    if (embedding && embedding->shape.rank)
        tsr_config_set_count(sc, model, "vocab_size_per_layer_input", embedding->shape.dims[0]);
    tsr_config_set_count(sc, model, "hidden_size_per_layer_input",
                         tsr_gguf_reading_count(r, "embedding_length_per_layer_input", 0));
    tsr_config_set_count(sc, model, "num_kv_shared_layers",
                         tsr_gguf_reading_count(r, "attention_shared_kv_layers", 0));
    tsr_config_set_count(sc, model, "sliding_window",
                         tsr_gguf_reading_count(r, "attention_sliding_window", 0));
    tsr_config_set(sc, model, "enable_moe_block",
                   tsr_json_bool(sc, tsr_gguf_reading_count(r, "expert_count", 0) > 0));
    if (!tsr_json_has(r->plain, "final_logit_softcapping"))
        tsr_json_set_real(sc, r->plain, "final_logit_softcapping", usual_cap);
    read_layers(r, tsr_gguf_reading_layers(r));
    read_rope(r, full);
}

const tsr_gguf_own_keys tsr_gguf_gemma4_keys = {
    "attention.sliding_window attention.key_length_swa attention.value_length_swa "
    "rope.dimension_count_swa attention.shared_kv_layers embedding_length_per_layer_input",
    write_keys, read_keys};
