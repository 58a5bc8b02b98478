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

void tsr_builder_add_norms(const tsr_builder *b, tsr_role norm, tsr_role post_norm)
{
    tsr_sublayer *s = b->sublayer;
    s->norm_param = tsr_builder_add_weight(b, &s->shared, tsr_builder_module(b, norm));
    if (b->arch->post_norms)
        s->post_norm_param =
            tsr_builder_add_weight(b, &s->shared, tsr_builder_module(b, post_norm));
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
    if (!model->family)
        return tsr_fail(sc, "unsupported", model->path,
                        "Tonsor has no forward pass for a model that is %s", tsr_model_type(model));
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

static void add_sublayer(tsr_scope *sc, tsr_network *net, size_t layer, tsr_sublayer_kind kind,
                         const bool *skipped)
{
    static const tsr_sublayer_type *const types[] = {
        [TSR_ATTENTION] = &tsr_attention, [TSR_MLP] = &tsr_mlp};
    tsr_sublayer s = {.index = tsr_sublayer_index(layer, kind),
                      .layer = layer,
                      .kind = kind,
                      .type = types[kind],
                      .spec = &net->arch->layers[layer],
                      .shared.is_small = true};
    tsr_group group = kind == TSR_MLP ? tsr_model_mlp_group(sc, net->model, layer) : TSR_GROUP_ATTN;
    if (!(skipped && skipped[s.index]) && !tsr_model_is_dropped(net->model, group, layer))
        s.type->describe(&(tsr_builder){sc, net->model, net->arch, &s});
    TSR_PUSH(sc, &net->sublayers, s);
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
                         .width = arch->parallel_residual ? 2 * arch->hidden : arch->hidden,
                         .widest_attention = widest_attention(arch),
                         .final_norm.is_small = true};
    for (size_t layer = 0; layer < arch->layer_count; layer++) {
        add_sublayer(sc, net, layer, TSR_ATTENTION, skipped);
        add_sublayer(sc, net, layer, TSR_MLP, skipped);
    }
    tsr_weight_ref final_norm = {.id = tsr_model_role(model, TSR_FINAL_NORM, 0)};
    tsr_param_group_add(sc, model, &net->final_norm, &final_norm, 1);

    number_group(sc, net, &net->final_norm);
    TSR_EACH(tsr_sublayer, s, &net->sublayers) {
        number_group(sc, net, &s->shared);
        TSR_EACH(tsr_branch, branch, &s->branches)
            number_group(sc, net, &branch->weights);
    }
    return net;
}
