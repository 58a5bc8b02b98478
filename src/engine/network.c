/* Checking that a model can be run, and listing its sublayers. */
#include "engine/sublayer.h"

#include "base/context.h"
#include "layout/composer/composer.h"
#include "model/dropped.h"
#include "model/quantized.h"
#include "model/stock.h"

/* ---- For the types of sublayer -------------------------------------------------------------- */

tsr_weight_ref tsr_builder_module(const tsr_builder *b, tsr_role role)
{
    return (tsr_weight_ref){.id = tsr_model_role(b->model, role, b->sublayer->layer)};
}

size_t tsr_builder_add_weight(const tsr_builder *b, tsr_param_group *group, tsr_weight_ref ref)
{
    return tsr_param_group_add(b->sc, b->model, group, &ref, 1);
}

size_t tsr_builder_add_linear(const tsr_builder *b, tsr_branch *branch, const tsr_weight_ref *parts,
                              size_t part_count)
{
    size_t param = tsr_param_group_add(b->sc, b->model, &branch->weights, parts, part_count);
    TSR_PUSH(b->sc, &branch->linears, (tsr_linear){.param = param});
    return param;
}

size_t tsr_builder_add_out_proj(const tsr_builder *b, tsr_branch *branch, tsr_weight_ref ref)
{
    size_t param = tsr_builder_add_weight(b, &branch->weights, ref);
    TSR_PUSH(b->sc, &branch->linears, (tsr_linear){param, .is_out_proj = true});
    return param;
}

size_t tsr_builder_add_module(const tsr_builder *b, tsr_param_group *group, tsr_role role)
{
    tsr_weight_ref ref = tsr_builder_module(b, role);
    return ref.id.spec ? tsr_builder_add_weight(b, group, ref) : TSR_NO_PARAM;
}

size_t tsr_builder_add_modules(const tsr_builder *b, tsr_branch *branch, const tsr_role *roles,
                               const tsr_row_order *const *orders)
{
    tsr_weight_ref parts[TSR_MOST_PARTS];
    size_t count = 0;
    for (size_t i = 0; roles[i]; i++) {
        tsr_weight_ref ref = tsr_builder_module(b, roles[i]);
        ref.order = orders ? orders[i] : NULL;
        if (ref.id.spec)
            parts[count++] = ref;
    }
    return tsr_builder_add_linear(b, branch, parts, count);
}

void tsr_builder_add_work(const tsr_builder *b, tsr_branch *branch, size_t columns)
{
    TSR_PUSH(b->sc, &branch->work_widths, columns);
}

tsr_branch *tsr_builder_add_branch(const tsr_builder *b)
{
    TSR_PUSH(b->sc, &b->sublayer->branches, (tsr_branch){0});
    return &b->sublayer->branches.at[b->sublayer->branches.count - 1];
}

/* ---- Checks --------------------------------------------------------------------------------- */

bool tsr_model_is_runnable(tsr_scope *sc, const tsr_model *model)
{
    if (!tsr_model_require_config(sc, model, TSR_ERROR))
        return false;
    const char *type = tsr_model_type(model);
    if (!model->family)
        return tsr_fail(sc, "unsupported", model->path,
                        tsr_wrapper_named(type)
                            ? "Tonsor has no forward pass for this %s model, whose decoder is of "
                              "no known family, or is stored in another form"
                            : "Tonsor has no forward pass for a model that is %s",
                        type);
    return tsr_model_require_values(sc, model, "run the model");
}

static bool check_stock(tsr_scope *sc, const tsr_model *model)
{
    tsr_strings masks = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (tsr_after(entry->name, TSR_MASK_PREFIX))
            TSR_PUSH(sc, &masks, entry->name);
    if (masks.count)
        tsr_warn(sc, "skipped", model->path,
                 "it is run as a stock %s model, without %s" TSR_FIX TSR_MASKS_FIX,
                 tsr_model_type(model), tsr_join_some(sc, &masks));
    return tsr_model_require_stock_code(sc, model, "run the model") &&
           tsr_model_require_stock_tensors(sc, model);
}

static bool check_positions(tsr_scope *sc, const tsr_model *model, const tsr_arch *arch,
                            size_t positions)
{
    uint64_t most = model->dims.positions;
    if (most && positions > most)
        tsr_say(sc, arch->learned_positions ? TSR_ERROR : TSR_WARNING, "too-many-positions",
                model->path,
                "sequences of %zu tokens are asked for, and the model was made for %" PRIu64 TSR_FIX
                "ask for at most %" PRIu64,
                positions, most, most);
    return !arch->learned_positions || positions <= most;
}

static bool check_head(tsr_scope *sc, const tsr_model *model)
{
    return tsr_model_outer(sc, model, TSR_HEAD) || tsr_model_is_tied(model) ||
           tsr_fail(sc, "unsupported", model->path,
                    "the model has no language-model head, so it gives no logits");
}

bool tsr_network_has_token(tsr_scope *sc, const tsr_network *net, uint32_t token)
{
    return token < net->arch->vocab ||
           tsr_fail(sc, "token-out-of-range", net->model->path,
                    "the text has token %" PRIu32 ", and the embedding only %zu rows" TSR_FIX
                    "pass the model's own tokenizer with --tokenizer",
                    token, net->arch->vocab);
}

/* ---- The network ---------------------------------------------------------------------------- */

/* A sublayer before it has weights. */
typedef struct {
    const tsr_sublayer_type *type;
    tsr_group group;
    tsr_role norm, post_norm, sum_norm;
    size_t reads, adds_to;
} outline;

typedef struct {
    tsr_scope *sc;
    tsr_network *net;
    const bool *skipped;
    size_t layer;
} block;

static bool is_dropped(const block *k, tsr_group group)
{
    if (group == TSR_GROUP_BLOCK)
        return is_dropped(k, TSR_GROUP_ATTN) && is_dropped(k, TSR_GROUP_DENSE);
    size_t flag = tsr_sublayer_index(k->layer, group == TSR_GROUP_ATTN ? TSR_ATTENTION : TSR_MLP);
    return (k->skipped && k->skipped[flag]) || tsr_model_is_dropped(k->net->model, group, k->layer);
}

/* A module goes with its own group, which may outlast the sublayer's. */
static size_t add_shared(const block *k, tsr_sublayer *s, tsr_role role)
{
    tsr_builder b = {k->sc, k->net->model, k->net->arch, s};
    return role && !is_dropped(k, tsr_builder_module(&b, role).id.group)
               ? tsr_builder_add_module(&b, &s->shared, role)
               : TSR_NO_PARAM;
}

static tsr_sublayer *add_sublayer(const block *k, outline o)
{
    tsr_network *net = k->net;
    if (net->arch->norms_sums)
        o = (outline){o.type, o.group, .sum_norm = o.norm};
    tsr_sublayer s = {.index = net->sublayers.count,
                      .layer = k->layer,
                      .kind = o.group == TSR_GROUP_ATTN ? TSR_ATTENTION : TSR_MLP,
                      .group = o.group,
                      .type = o.type,
                      .spec = &net->arch->layers[k->layer],
                      .reads = o.reads,
                      .adds_to = o.adds_to,
                      .shared.is_small = true,
                      .scale_param = TSR_NO_PARAM};
    s.norm_param = add_shared(k, &s, o.norm);
    s.post_norm_param = add_shared(k, &s, o.post_norm);
    s.sum_norm_param = add_shared(k, &s, o.sum_norm);
    if (!is_dropped(k, o.group))
        s.type->describe(&(tsr_builder){k->sc, net->model, net->arch, &s});
    TSR_PUSH(k->sc, &net->sublayers, s);
    return &net->sublayers.at[s.index];
}

static size_t add_columns(tsr_network *net, size_t count)
{
    net->width += count;
    return net->width - count;
}

static void add_attention(const block *k)
{
    static const tsr_sublayer_type *const types[] = {[TSR_MULTI_HEAD] = &tsr_attention,
                                                     [TSR_LATENT] = &tsr_latent_attention,
                                                     [TSR_GATED_DELTA] = &tsr_linear_attention};
    tsr_network *net = k->net;
    const tsr_layer_spec *spec = &net->arch->layers[k->layer];
    tsr_sublayer *s = add_sublayer(k, (outline){types[spec->kind], TSR_GROUP_ATTN, TSR_ATTN_NORM,
                                                .post_norm = TSR_ATTN_OUT_NORM});
    if (spec->heads.kv == TSR_LENDS_KV)
        s->kv = add_columns(net, spec->attention.kv_heads * 2 * spec->attention.qk_dim);
    if (spec->heads.kv == TSR_BORROWS_KV)
        s->kv = net->sublayers.at[net->block_starts[spec->heads.lender]].kv;
    if (spec->kind == TSR_GATED_DELTA)
        net->delta = &spec->delta;
}

static void add_mlp(const block *k)
{
    tsr_network *net = k->net;
    bool has_experts = net->arch->layers[k->layer].mlp.router.experts;
    if (has_experts && net->model->family->keeps_dense) {
        add_sublayer(k, (outline){&tsr_mlp, TSR_GROUP_DENSE, TSR_MLP_NORM, TSR_DENSE_OUT_NORM,
                                  .adds_to = net->aside});
        add_sublayer(k, (outline){&tsr_mixture, TSR_GROUP_DENSE, TSR_EXPERTS_NORM,
                                  TSR_EXPERTS_OUT_NORM, TSR_MLP_OUT_NORM, .adds_to = net->aside});
        return;
    }
    add_sublayer(k, (outline){has_experts ? &tsr_mixture : &tsr_mlp, TSR_GROUP_DENSE, TSR_MLP_NORM,
                              TSR_MLP_OUT_NORM,
                              .reads = net->arch->parallel_residual ? net->aside : 0});
}

static void add_block(const block *k)
{
    tsr_network *net = k->net;
    add_attention(k);
    add_mlp(k);
    if (net->embedded)
        add_sublayer(
            k, (outline){&tsr_per_layer_embedding, TSR_GROUP_BLOCK, .post_norm = TSR_PLE_OUT_NORM});
    tsr_sublayer *last = &net->sublayers.at[net->sublayers.count - 1];
    last->scale_param = add_shared(k, last, TSR_BLOCK_SCALE);
    net->block_starts[k->layer + 1] = net->sublayers.count;
}

static void add_outer(tsr_scope *sc, const tsr_model *model, tsr_param_group *group, tsr_role role)
{
    tsr_weight_ref ref = {.id = tsr_model_role(model, role, 0)};
    if (ref.id.spec)
        tsr_param_group_add(sc, model, group, &ref, 1);
}

static const tsr_attention_spec *widest_attention(const tsr_arch *arch)
{
    const tsr_attention_spec *widest = &arch->layers[0].attention;
    for (size_t layer = 1; layer < arch->layer_count; layer++) {
        const tsr_attention_spec *spec = &arch->layers[layer].attention;
        if (spec->kv_heads * (spec->qk_dim + spec->v_dim) >
            widest->kv_heads * (widest->qk_dim + widest->v_dim))
            widest = spec;
    }
    return widest;
}

static void number_group(tsr_scope *sc, tsr_network *net, tsr_param_group *group)
{
    group->number = net->groups.count;
    TSR_PUSH(sc, &net->groups, group);
}

const tsr_network *tsr_network_new(tsr_scope *sc, const tsr_model *model, size_t positions,
                                   const bool *skipped)
{
    if (!tsr_model_is_runnable(sc, model) || !check_stock(sc, model))
        return NULL;
    const tsr_arch *arch = tsr_arch_of(sc, model);
    if (!arch || !check_positions(sc, model, arch, positions) || !check_head(sc, model))
        return NULL;

    tsr_network *net = TSR_NEW(sc, tsr_network);
    *net = (tsr_network){model,
                         arch,
                         positions,
                         .width = arch->hidden,
                         .widest_attention = widest_attention(arch),
                         .block_starts = TSR_ARRAY(sc, size_t, arch->layer_count + 1),
                         .entry.is_small = true,
                         .exit.is_small = true};
    if (arch->parallel_residual || (model->family->keeps_dense && model->dims.experts))
        net->aside = add_columns(net, arch->hidden);
    if (model->dims.ple)
        net->embedded = add_columns(net, arch->hidden + 1);
    for (size_t layer = 0; layer < arch->layer_count; layer++)
        add_block(&(block){sc, net, skipped, layer});
    add_outer(sc, model, &net->entry, TSR_PROJECT_IN);
    add_outer(sc, model, &net->exit, TSR_FINAL_NORM);
    add_outer(sc, model, &net->exit, TSR_PROJECT_OUT);

    number_group(sc, net, &net->entry);
    number_group(sc, net, &net->exit);
    TSR_EACH(tsr_sublayer, s, &net->sublayers) {
        number_group(sc, net, &s->shared);
        TSR_EACH(tsr_branch, branch, &s->branches)
            number_group(sc, net, &branch->weights);
    }
    return net;
}

const tsr_sublayer *tsr_network_sublayer_of(const tsr_network *net, tsr_tensor_id id)
{
    const tsr_sublayer *s = &net->sublayers.at[net->block_starts[id.layer]];
    bool is_of_mixture = id.group >= TSR_GROUP_ROUTER && id.group <= TSR_GROUP_SHARED;
    while (is_of_mixture ? s->type != &tsr_mixture : s->group != id.group)
        s++;
    return s;
}
