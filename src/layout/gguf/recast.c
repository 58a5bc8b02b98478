/* llama.cpp's architectures fix much that a config can vary, and a cut model varies it. Where the
 * difference can be moved into the weights or into another architecture, it is. */
#include "layout/gguf/gguf.h"

#include <math.h>

#include "base/context.h"

enum { MAX_LAYERS = 512, MAX_EXPERTS = 512 }; /* llama.cpp's */

bool tsr_gguf_cannot_have(tsr_scope *sc, const tsr_model *model, const char *what)
{
    return tsr_fail(sc, "cannot-express", model->path,
                    "llama.cpp's %s cannot have %s" TSR_FIX "keep Hugging Face's layout",
                    tsr_architecture_of(model->family)->name, what);
}

bool tsr_gguf_cannot_have_setting(tsr_scope *sc, const tsr_model *model, const char *key)
{
    return tsr_gguf_cannot_have(
        sc, model, tsr_format(sc, "%s %s", key, tsr_json_dump(sc, tsr_config_get(model, key), 0)));
}

/* ---- What cannot be helped ------------------------------------------------------------------ */

/* llama.cpp has only the tanh form of GELU, which stands in for the exact one too. */
static bool check_activation(tsr_scope *sc, const tsr_model *model, tsr_activation *activation)
{
    tsr_activation theirs = tsr_architecture_of(model->family)->activation;
    *activation = theirs;
    if (tsr_is_one_of(tsr_config_activation_key(model),
                      model->family->ignored ? model->family->ignored : ""))
        return true;
    if (tsr_activation_of(model, activation) &&
        (*activation == theirs || (*activation == TSR_GELU && theirs == TSR_GELU_TANH)))
        return true;
    return tsr_gguf_cannot_have_setting(sc, model, tsr_config_activation_key(model));
}

static bool check_attention(tsr_scope *sc, const tsr_model *model,
                            const tsr_attention_spec *attention)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    if (architecture->always_caps && attention->cap == 0)
        return tsr_gguf_cannot_have_setting(sc, model, "attn_logit_softcapping");
    if (architecture->scale == TSR_SCALE_USUAL &&
        attention->scale != tsr_usual_attention_scale(attention->qk_dim))
        return tsr_gguf_cannot_have(sc, model,
                                    "attention that is unscaled, or scaled by depth "
                                    "(scale_attn_weights, scale_attn_by_inverse_layer_idx)");
    return true;
}

static bool check_rope_layers(tsr_scope *sc, const tsr_model *model, const tsr_arch *arch)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    uint64_t period = architecture->no_rope_period;
    for (size_t i = 0; period && i < arch->layer_count; i++) {
        bool has_rope = arch->layers[i].attention.rope != NULL;
        if (has_rope != ((i + 1) % period != 0))
            return tsr_fail(sc, "cannot-express", model->path,
                            "llama.cpp's %s leaves RoPE out of just one block in %" PRIu64
                            ", the last; by this model's no_rope_layers, block %zu has %s" TSR_FIX
                            "drop only the last blocks or %" PRIu64 " in a row, or keep the "
                            "numbering with --attn and --mlp",
                            architecture->name, period, i, has_rope ? "it" : "none", period);
    }
    return true;
}

static bool check_arithmetic(tsr_scope *sc, const tsr_model *model, const tsr_arch *arch)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    for (size_t i = 0; i < arch->layer_count; i++)
        if (!check_attention(sc, model, &arch->layers[i].attention))
            return false;
    if (arch->unsupported)
        return tsr_gguf_cannot_have(sc, model, arch->unsupported);
    if (architecture->always_caps && arch->logit_cap == 0)
        return tsr_gguf_cannot_have_setting(sc, model, "final_logit_softcapping");
    if (model->dims.layers > MAX_LAYERS || model->dims.experts > MAX_EXPERTS)
        return tsr_gguf_cannot_have(
            sc, model, tsr_format(sc, "over %d blocks or %d experts", MAX_LAYERS, MAX_EXPERTS));
    return !architecture->ties_head || tsr_model_is_tied(model) ||
           tsr_gguf_cannot_have(sc, model, "a head that is not tied to the embedding");
}

/* A window in llama.cpp ends only behind a token. Gemma's own flag also halves the window in
 * Gemma 3, and holds for only some of transformers' kinds of attention in Gemma 2. */
static bool check_direction(tsr_scope *sc, const tsr_model *model)
{
    const char *bidirectional = model->family->bidirectional_key;
    if (bidirectional && tsr_config_flag(model, bidirectional) && !tsr_config_is_causal(model))
        return tsr_gguf_cannot_have(sc, model, bidirectional);
    uint64_t window = tsr_config_window(model);
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    if (!tsr_config_is_causal(model) &&
        (architecture->window_period || architecture->lists_layers) && window &&
        window < model->dims.positions)
        return tsr_gguf_cannot_have(sc, model, "a sliding window with is_causal off");
    return true;
}

/* llama.cpp's one classifier, Qwen 3's, gives the softmax of the scores and not the scores. */
static bool check_class(tsr_scope *sc, const tsr_model *model)
{
    const char *class = tsr_json_as_text(tsr_model_class(model));
    return !class || !tsr_match_any(class, "*Classification *QuestionAnswering *RewardModel") ||
           tsr_gguf_cannot_have(sc, model, tsr_format(sc, "the head of a %s", class));
}

static void warn_of_window(tsr_scope *sc, const tsr_model *model)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    uint64_t window = tsr_config_window_in_use(model);
    if (window && window < model->dims.positions && !architecture->window_period &&
        !architecture->lists_layers)
        tsr_warn(sc, "cannot-express", model->path,
                 "llama.cpp's %s has no sliding window, so it computes this model only for the "
                 "first %" PRIu64 " tokens of a text" TSR_FIX "run it with --ctx-size %" PRIu64,
                 architecture->name, window, window);
}

/* ---- Llamas by another name ----------------------------------------------------------------- */

static bool is_square(const tsr_model *model)
{
    return tsr_dims_width(&model->dims, TSR_AXIS_Q) == model->dims.hidden;
}

bool tsr_gguf_may_become_llama(const tsr_model *model)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    return architecture && architecture->is_like_llama && tsr_config_layer_rotates(model, 0) &&
           tsr_config_rope_channels(model) == model->dims.head_dim;
}

/* llama.cpp's baichuan has RoPE only with just 32 blocks. */
bool tsr_gguf_becomes_llama(const tsr_model *model)
{
    return tsr_gguf_may_become_llama(model) &&
           (!is_square(model) || tsr_architecture_of(model->family)->splits_qkv);
}

/* Puts consecutive rows of a fused matrix into the places of consecutive roles. */
static void unfuse(tsr_scope *sc, tsr_model *llama, const tsr_tensor *fused, uint64_t layer,
                   tsr_role first, tsr_role last)
{
    uint64_t start = 0;
    for (tsr_role role = first; role <= last; role++) {
        tsr_tensor_id id = tsr_model_role(llama, role, layer);
        uint64_t rows = tsr_dims_width(&llama->dims, id.spec->axes[0]);
        tsr_model_put(sc, llama, id, tsr_tensor_slice(sc, fused, 0, start, rows));
        start += rows;
    }
}

/* Qwen 2 is a Llama with biases, and Phi-3 and Baichuan are Llamas with fused matrices. */
static void make_llama(tsr_scope *sc, tsr_model *model)
{
    tsr_note(sc, "recast", model->path,
             "in llama.cpp's %s %s, so this is written as the Llama that computes the same",
             tsr_architecture_of(model->family)->name,
             is_square(model)
                 ? "RoPE depends on the number of blocks"
                 : "the heads are together as wide as the model, and here they are not");
    const tsr_model old = *model;
    model->config = tsr_json_object(sc);
    model->tensors = (tsr_table){0};
    tsr_model_set_family(sc, model, tsr_family_named("llama"));
    tsr_config_name_family(sc, model);
    TSR_EACH_MEMBER(member, old.config)
        if (tsr_match_any(member.key,
                          "*_size num_*_heads *_layers head_dim tie_* *_token_id *dtype "
                          "drop_*_list is_causal") &&
            !tsr_equal(member.key, "max_window_layers"))
            tsr_config_set(sc, model, member.key, member.value);
    TSR_EACH_MEMBER(member, model->defaults)
        tsr_json_set(sc, model->config, member.key, tsr_config_get(&old, member.key));
    tsr_json_set(sc, model->config, "rope_scaling", tsr_config_rope_scaling(sc, &old));
    tsr_config_set_count(sc, model, "num_key_value_heads", old.dims.kv_heads);

    TSR_EACH(const tsr_entry, entry, &old.tensors) {
        tsr_tensor_id id = tsr_model_identify(&old, entry->name);
        tsr_role role = tsr_equal(id.suffix, "weight") ? id.spec->role : TSR_NO_ROLE;
        if (role == TSR_QKV)
            unfuse(sc, model, entry->tensor, id.layer, TSR_Q, TSR_V);
        else if (role == TSR_GATE_UP)
            unfuse(sc, model, entry->tensor, id.layer, TSR_GATE, TSR_UP);
        else
            tsr_table_add(sc, &model->tensors,
                          id.spec ? tsr_model_name(sc, model, id) : entry->name, entry->tensor);
    }
    const tsr_module_spec *queries = tsr_family_module(old.family, TSR_Q, NULL);
    if (queries && tsr_module_has_bias(&old, queries))
        tsr_config_set(sc, model, "attention_bias", tsr_json_bool(sc, true));
}

/* ---- Scales that go into the weights -------------------------------------------------------- */

static const tsr_tensor *times(tsr_scope *sc, const tsr_tensor *t, const tsr_tensor *factor)
{
    return tsr_tensor_scale(sc, t, factor, t->count, t->count);
}

/* llama.cpp derives the scale of attention from the sizes, and one of them is the block count. */
static bool fit_query_scale(tsr_scope *sc, tsr_model *model, const tsr_dims *written)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    if (!architecture || architecture->scale != TSR_SCALE_DERIVED)
        return true;
    uint64_t theirs = tsr_architecture_query_scalar(architecture, written);
    double ours = tsr_config_real(model, "query_pre_attn_scalar", 0);
    if (ours == (double)theirs)
        return true;
    if (!(ours > 0) || !theirs)
        return tsr_gguf_cannot_have(sc, model, "this query_pre_attn_scalar");
    float ratio = (float)sqrt((double)theirs / ours);
    const tsr_tensor *factor =
        tsr_tensor_memory(sc, TSR_F32, TSR_MATRIX(1, 1), tsr_clone(sc, &ratio, 1, sizeof ratio));
    bool has_norm = tsr_family_module(model->family, TSR_Q_NORM, NULL);
    TSR_EACH(tsr_entry, entry, &model->tensors) {
        const tsr_module_spec *spec = tsr_model_identify(model, entry->name).spec;
        if (!spec || spec->role != (has_norm ? TSR_Q_NORM : TSR_Q))
            continue;
        entry->tensor =
            has_norm ? tsr_tensor_offset(
                           sc, times(sc, tsr_tensor_offset(sc, entry->tensor, 1), factor), -1)
                     : times(sc, entry->tensor, factor);
    }
    tsr_config_set_count(sc, model, "query_pre_attn_scalar", theirs);
    tsr_note(sc, "recast", model->path,
             "llama.cpp will take query_pre_attn_scalar to be %" PRIu64 ", not %g, so the %s are "
             "multiplied by %g, in f32, to compute the same",
             theirs, ours, has_norm ? "query norms" : "query matrices", ratio);
    return true;
}

/* In the head's own type, as Baichuan 2's code has it. */
static void normalize_head(tsr_scope *sc, tsr_model *model)
{
    if (!tsr_config_has_default(model, "norm_head") || !tsr_config_flag(model, "norm_head"))
        return;
    tsr_model_materialize_head(sc, model);
    tsr_tensor_id id = tsr_model_role(model, TSR_HEAD, 0);
    const tsr_tensor *head = tsr_model_get(sc, model, id);
    if (!head)
        return;
    tsr_model_put(sc, model, id,
                  tsr_tensor_cast(sc, tsr_tensor_unit_rows(sc, head), head->dtype, "of the head"));
    tsr_config_set(sc, model, "tie_word_embeddings", tsr_json_bool(sc, false));
    tsr_config_set(sc, model, "norm_head", tsr_json_bool(sc, false));
    tsr_note(sc, "recast", model->path,
             "llama.cpp takes the head as it is, so each of its rows is scaled to length 1 now");
}

bool tsr_gguf_fold_scales(tsr_scope *sc, tsr_model *model, const tsr_dims *written)
{
    normalize_head(sc, model);
    return fit_query_scale(sc, model, written);
}

/* ---- The whole ------------------------------------------------------------------------------ */

static void fill_with_ones(tsr_scope *sc, tsr_model *model, tsr_role role, uint64_t layer)
{
    tsr_tensor_id id = tsr_model_role(model, role, layer);
    const tsr_tensor *t = tsr_model_get(sc, model, id);
    tsr_model_put(sc, model, id, tsr_tensor_offset(sc, tsr_tensor_zeros(sc, TSR_F32, t->shape), 1));
}

/* llama.cpp's qwen2moe has the sigmoid of the shared expert's logit x as silu(x) / x. In an MLP
 * that has become zeros, x must not be 0 as well. */
static void avoid_zero_logits(tsr_scope *sc, tsr_model *model)
{
    if (!tsr_equal(tsr_architecture_of(model->family)->name, "qwen2moe"))
        return;
    for (uint64_t layer = 0; layer < model->dims.layers; layer++) {
        const tsr_tensor *router =
            tsr_model_get(sc, model, tsr_model_role(model, TSR_SHARED_ROUTER, layer));
        if (!router || !tsr_tensor_is_zeros(router))
            continue;
        fill_with_ones(sc, model, TSR_SHARED_ROUTER, layer);
        fill_with_ones(sc, model, TSR_MLP_NORM, layer);
    }
}

static bool fit_heads(tsr_scope *sc, tsr_model *model)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    if (tsr_gguf_becomes_llama(model))
        make_llama(sc, model);
    else if (architecture->square_attention && !is_square(model))
        return tsr_gguf_cannot_have(sc, model,
                                    "heads that together are wider or narrower than the model");
    if (architecture->is_ungrouped && model->dims.kv_heads != model->dims.heads) {
        tsr_note(sc, "recast", model->path,
                 "llama.cpp's %s has a KV head for each head, so they are repeated",
                 architecture->name);
        tsr_model_set_kv_heads(sc, model, model->dims.heads);
    }
    return true;
}

bool tsr_gguf_recast(tsr_scope *sc, tsr_model *model)
{
    tsr_activation activation;
    if (!check_class(sc, model) || !check_activation(sc, model, &activation))
        return false;
    const tsr_arch *arch = tsr_arch_outline(sc, model, activation);
    if (!check_arithmetic(sc, model, arch) || !check_rope_layers(sc, model, arch) ||
        !check_direction(sc, model))
        return false;
    warn_of_window(sc, model);
    if (!tsr_gguf_fold_scales(sc, model, &model->dims) || !fit_heads(sc, model))
        return false;
    avoid_zero_logits(sc, model);
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    if (tsr_is_one_of(architecture->name, "gptneox gpt-oss")) /* which insist on their biases */
        tsr_config_set(sc, model, "attention_bias", tsr_json_bool(sc, true));
    tsr_gguf_add_biases(sc, model);
    if (architecture->needs_head)
        tsr_model_materialize_head(sc, model);
    else
        tsr_model_omit_tied_head(sc, model);
    return true;
}
