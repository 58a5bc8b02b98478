/* From a config to the arithmetic that it asks for. What all families state alike is read here, and
 * the rest by the family's `describe`. */
#include "model/arch.h"

#include <math.h>

#include "base/context.h"
#include "model/config.h"

bool tsr_activation_of(const tsr_model *model, tsr_activation *activation)
{
    static const char *const names[] = {[TSR_SILU] = "silu swish",
                                        [TSR_GELU] = "gelu gelu_python",
                                        [TSR_GELU_TANH] =
                                            "gelu_new gelu_pytorch_tanh gelu_fast gelu_accurate",
                                        [TSR_RELU] = "relu"};
    const char *name = tsr_json_as_text(tsr_config_get(model, tsr_config_activation_key(model)));
    for (size_t i = 0; i < TSR_COUNT(names); i++) {
        *activation = (tsr_activation)i;
        if (tsr_is_one_of(name, names[i]))
            return true;
    }
    return false;
}

static tsr_layer_spec usual_layer(const tsr_model *model, size_t layer, const tsr_rope_spec *rope)
{
    const tsr_family *family = model->family;
    tsr_dims d =
        tsr_dims_for(model, &model->dims, (tsr_tensor_id){.in_block = true, .layer = layer});
    tsr_layer_spec spec = {
        .attention = {.heads = d.heads,
                      .kv_heads = d.kv_heads,
                      .qk_dim = d.head_dim,
                      .v_dim = d.head_dim,
                      .window = tsr_config_layer_window(model, layer),
                      .scale = tsr_usual_attention_scale(d.head_dim),
                      .rope = tsr_config_layer_rotates(model, layer) ? rope : NULL,
                      .qk_norm = tsr_model_role(model, TSR_Q_NORM, layer).spec != NULL},
        .heads.adjacent_rope = family->rope.adjacent,
        .mlp.width = d.dense_ffn ? d.dense_ffn : d.ffn};
    spec.attention.chunked = spec.attention.window && family->window.chunked;
    if (!tsr_layer_has_experts(model, layer))
        return spec;
    spec.mlp.width = d.expert_ffn ? d.expert_ffn : d.ffn;
    spec.mlp.router =
        (tsr_router_spec){.experts = d.experts,
                          .top_k = tsr_config_count(model, "num_experts_per_tok", 0),
                          .normalizes = !tsr_config_has_default(model, "norm_topk_prob") ||
                                        tsr_config_flag(model, "norm_topk_prob"),
                          .scale = 1,
                          .logit_scale = 1};
    return spec;
}

const tsr_arch *tsr_arch_outline(tsr_scope *sc, const tsr_model *model, tsr_activation activation)
{
    const tsr_dims *d = &model->dims;
    tsr_arch *arch = TSR_NEW(sc, tsr_arch);
    *arch = (tsr_arch){.hidden = d->hidden,
                       .vocab = d->vocab,
                       .layer_count = d->layers,
                       .embedding_width = d->embedding ? d->embedding : d->hidden,
                       .layers = TSR_ARRAY(sc, tsr_layer_spec, d->layers),
                       .norm = {.gain_offset = model->family->gain_offset},
                       .post_norms = tsr_model_role(model, TSR_ATTN_OUT_NORM, 0).spec != NULL,
                       .embedding_scale = 1,
                       .residual_scale = 1,
                       .logit_scale = 1};
    const tsr_rope_spec *rope = tsr_rope_of(sc, model);
    for (size_t i = 0; i < arch->layer_count; i++) {
        arch->layers[i] = usual_layer(model, i, rope);
        arch->layers[i].mlp.activation = activation;
    }
    model->family->describe(sc, model, arch);
    return arch;
}

float tsr_usual_attention_scale(size_t qk_dim)
{
    return (float)(1 / sqrt((double)qk_dim));
}

static bool check_router(tsr_scope *sc, const char *path, const tsr_router_spec *r)
{
    if (!r->top_k || r->top_k > r->experts)
        return tsr_fail(sc, "bad-config", path,
                        "num_experts_per_tok is %zu, and there are %zu experts", r->top_k,
                        r->experts);
    if (!r->groups)
        return true;
    size_t size = r->experts / r->groups;
    if (r->experts % r->groups || size < r->ranked_by)
        return tsr_fail(sc, "bad-config", path,
                        "n_group is %zu, and %zu experts do not make so many equal groups of at "
                        "least %zu",
                        r->groups, r->experts, r->ranked_by);
    return (r->top_groups <= r->groups && r->top_groups * size >= r->top_k) ||
           tsr_fail(sc, "bad-config", path,
                    "topk_group is %zu of %zu groups, which cannot give each token %zu experts",
                    r->top_groups, r->groups, r->top_k);
}

static bool check_layer(tsr_scope *sc, const char *path, const tsr_layer_spec *layer)
{
    return (!layer->mlp.router.experts || check_router(sc, path, &layer->mlp.router)) &&
           (!layer->attention.rope || tsr_rope_check(sc, path, layer->attention.rope));
}

static bool check_config(tsr_scope *sc, const tsr_model *model, tsr_activation *activation)
{
    if (!tsr_activation_of(model, activation))
        return tsr_fail(
            sc, "unsupported", model->path, "Tonsor cannot run the activation %s",
            tsr_json_dump(sc, tsr_config_get(model, tsr_config_activation_key(model)), 0));
    if (!tsr_config_is_causal(model))
        return tsr_fail(sc, "unsupported", model->path,
                        "the model attends both ways, so it is no causal language model");
    if (!model->family->resize_layer &&
        tsr_json_first(tsr_json_get(tsr_decoder_config(model), "per_layer_config")).key)
        return tsr_fail(
            sc, "unsupported", model->path,
            "Tonsor cannot run layers that have settings of their own (per_layer_config)");
    return true;
}

const tsr_arch *tsr_arch_of(tsr_scope *sc, const tsr_model *model)
{
    tsr_activation activation;
    if (!check_config(sc, model, &activation))
        return NULL;
    const tsr_arch *arch = tsr_arch_outline(sc, model, activation);
    if (arch->unsupported) {
        tsr_fail(sc, "unsupported", model->path, "Tonsor cannot run this %s model with %s",
                 tsr_model_type(model), arch->unsupported);
        return NULL;
    }
    if (!isfinite(arch->logit_scale)) {
        tsr_fail(sc, "bad-config", model->path,
                 "the config divides the logits by zero" TSR_FIX
                 "correct the config, or use --set");
        return NULL;
    }
    for (size_t i = 0; i < arch->layer_count; i++)
        if (!check_layer(sc, model->path, &arch->layers[i]))
            return NULL;
    return arch;
}
