/* The keys of a mixture: which blocks have experts, and how a token's are chosen and weighted. */
#include "layout/gguf/keys.h"

#include "base/context.h"

enum { SOFTMAX = 1, SIGMOID = 2 }; /* llama.cpp's numbers for them */

/* ---- Reading -------------------------------------------------------------------------------- */

bool tsr_gguf_routes_by_sigmoid(tsr_gguf_reading *r)
{
    uint64_t function = tsr_gguf_reading_count(r, "expert_gating_func", 0);
    if (function > SIGMOID)
        r->obstacle = tsr_format(r->sc, "expert_gating_func %" PRIu64, function);
    return function ? function == SIGMOID : tsr_equal(r->architecture->name, "glm4moe");
}

/* Only the families that score by a sigmoid rank their groups as llama.cpp does. */
static void read_stated(tsr_gguf_reading *r, uint64_t groups)
{
    tsr_scope *sc = r->sc;
    bool normalizes = tsr_json_get_bool(r->plain, "expert_weights_norm", false);
    if (!tsr_family_module(r->model->family, TSR_ROUTER_BIAS, NULL)) {
        if (normalizes)
            r->obstacle = "expert_weights_norm with a softmax";
        return;
    }
    if (!tsr_gguf_routes_by_sigmoid(r))
        r->obstacle = "a softmax over its experts";
    tsr_config_set(sc, r->model, "norm_topk_prob", tsr_json_bool(sc, normalizes));
    tsr_config_set_count(sc, r->model, "n_group", groups > 1 ? groups : 1);
    tsr_config_set_count(sc, r->model, "topk_group",
                         groups > 1 ? tsr_gguf_reading_count(r, "expert_group_used_count", 0) : 1);
    tsr_json_remove(r->plain, "expert_group_count");
}

static void read_leading(tsr_gguf_reading *r)
{
    tsr_scope *sc = r->sc;
    tsr_config_set_count(sc, r->model, "first_k_dense_replace",
                         tsr_gguf_reading_count(r, "leading_dense_block_count", 0));
    tsr_config_set_count(sc, r->model, "n_shared_experts",
                         tsr_gguf_reading_count(r, "expert_shared_count", 0));
    double scale = tsr_json_get_real(r->plain, "expert_weights_scale", 0);
    scale = scale != 0 ? scale : 1;
    if (tsr_config_has_default(r->model, "routed_scaling_factor"))
        tsr_config_set(sc, r->model, "routed_scaling_factor", tsr_json_real(sc, scale));
    else if (scale != 1)
        r->obstacle = "an expert_weights_scale";
}

void tsr_gguf_routing_read(tsr_gguf_reading *r)
{
    tsr_gguf_routing routing = r->architecture->routing;
    if (r->architecture->has_leading_dense)
        read_leading(r);
    if (routing == TSR_ROUTING_STATED)
        read_stated(r, tsr_gguf_reading_count(r, "expert_group_count", 0));
    else if (tsr_config_has_default(r->model, "norm_topk_prob"))
        tsr_config_set(r->sc, r->model, "norm_topk_prob",
                       tsr_json_bool(r->sc, routing == TSR_ROUTING_NORMALIZED));
}

/* ---- Writing -------------------------------------------------------------------------------- */

/* Groups that are ranked by their best expert keep none of the best k out, if k of them stay. */
static bool limits_choice(const tsr_router_spec *router)
{
    return router->groups > 1 && router->top_groups < router->groups &&
           (router->ranked_by > 1 || router->top_groups < router->top_k);
}

static bool write_stated(const tsr_gguf_writing *w, const tsr_router_spec *router)
{
    tsr_gguf_set_flag(w->sc, w->keys, "expert_weights_norm", router->normalizes);
    tsr_gguf_set_count(w->sc, w->keys, "expert_gating_func", router->sigmoid ? SIGMOID : SOFTMAX);
    if (!limits_choice(router))
        return true;
    tsr_gguf_set_count(w->sc, w->keys, "expert_group_count", router->groups);
    tsr_gguf_set_count(w->sc, w->keys, "expert_group_used_count", router->top_groups);
    return router->ranked_by == 2 ||
           tsr_fail(w->sc, "cannot-express", w->model->path,
                    "llama.cpp ranks groups of experts by their best two, and this model by their "
                    "best one (topk_method)" TSR_FIX
                    "keep Hugging Face's layout, or let tokens choose among all the experts, which "
                    "changes the model: --set topk_method=greedy");
}

static bool write_leading(const tsr_gguf_writing *w, const tsr_router_spec *router, size_t dense)
{
    uint64_t shared = w->model->dims.shared_experts;
    tsr_gguf_set_count(w->sc, w->keys, "leading_dense_block_count", dense);
    tsr_gguf_set_count(w->sc, w->keys, "expert_shared_count", shared);
    tsr_gguf_set_real(w->sc, w->keys, "expert_weights_scale", router->scale);
    if (router->scale == 0) /* which is no scale to llama.cpp */
        return tsr_gguf_cannot_have_setting(w->sc, w->model, "routed_scaling_factor");
    return shared || tsr_gguf_cannot_have(w->sc, w->model, "a mixture without shared experts");
}

/* Llama 4 has keys of its own for its dense blocks. */
static bool check_dense_blocks(const tsr_gguf_writing *w, size_t leading)
{
    const tsr_arch *arch = w->arch;
    bool may_lead = w->architecture->has_leading_dense;
    if (tsr_config_has_default(w->model, "interleave_moe_layer_step"))
        return true;
    for (size_t i = may_lead ? leading : 0; i < arch->layer_count; i++)
        if (!arch->layers[i].mlp.router.experts)
            return tsr_gguf_cannot_have(w->sc, w->model,
                                        may_lead ? "blocks without experts after one with them"
                                                 : "blocks without experts");
    return true;
}

bool tsr_gguf_routing_write(const tsr_gguf_writing *w)
{
    const tsr_family *family = w->model->family;
    size_t dense = 0;
    while (dense < w->arch->layer_count && !w->arch->layers[dense].mlp.router.experts)
        dense++;
    if (dense == w->arch->layer_count)
        return !family->modules[TSR_GROUP_ROUTER] || family->keeps_dense ||
               tsr_gguf_cannot_have(w->sc, w->model, "only blocks without experts");

    const tsr_router_spec *router = &w->arch->layers[dense].mlp.router;
    tsr_gguf_routing routing = w->architecture->routing;
    if (routing != TSR_ROUTING_STATED && router->normalizes != (routing == TSR_ROUTING_NORMALIZED))
        return tsr_gguf_cannot_have_setting(w->sc, w->model, "norm_topk_prob");
    if (router->top_k > router->experts)
        return tsr_gguf_cannot_have(w->sc, w->model, "more experts for each token than there are");
    return check_dense_blocks(w, dense) &&
           (!w->architecture->has_leading_dense || write_leading(w, router, dense)) &&
           (routing != TSR_ROUTING_STATED || write_stated(w, router));
}
