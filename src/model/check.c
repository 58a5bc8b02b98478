/* Checking a model's tensors against its config. Opening and `doctor` both run this, and it goes on
 * after a failure so that one run says everything. */
#include "model/config.h"

#include "base/context.h"
#include "model/dropped.h"
#include "model/quantized.h"

enum { MAX_MISSING = 1000 };

/* No loader can compute with a null for these. */
#define NEVER_NULL                                                                                 \
    "*_eps *_epsilon rope_* partial_rotary_factor *_scalar *_per_tok max_position_embeddings "     \
    "*_multiplier logits_scaling"

/* ---- Shapes --------------------------------------------------------------------------------- */

/* For one axis, a tensor that has the config's width and one that does not. */
typedef struct {
    const tsr_entry *agrees, *disagrees;
    uint64_t width; /* of the latter */
    bool varies;    /* those that disagree also disagree among themselves */
} axis_evidence;

/* Without a head_dim, a wrong head count shows only in the width of the keys and values, and other
 * KV heads would make the shapes fit a different model. The head count that fits, or 0. */
static uint64_t heads_that_fit(const tsr_model *model, tsr_axis axis, uint64_t width)
{
    const tsr_dims *d = &model->dims;
    uint64_t size = width % d->kv_heads ? 0 : width / d->kv_heads;
    bool fits = axis == TSR_AXIS_KV && !tsr_config_get(model, "head_dim") && size &&
                tsr_config_get(model, "num_key_value_heads") && d->hidden % size == 0 &&
                tsr_model_observed_dims(model).widths[TSR_AXIS_HIDDEN] == d->hidden;
    return fits ? d->hidden / size : 0;
}

static void explain_axis(tsr_scope *sc, const tsr_model *model, tsr_axis axis, axis_evidence t)
{
    const tsr_dims *d = &model->dims;
    uint64_t unit, expected = tsr_dims_width(d, axis);
    const char *key = tsr_axis_key(model, axis, &unit);
    key = key ? tsr_config_key(model, key) : NULL;
    const char *said =
        key ? tsr_format(sc, "%s is %" PRIu64, key, expected / unit)
        : axis == TSR_AXIS_QKV
            ? tsr_format(sc, "%s is %" PRIu64 " and num_key_value_heads %" PRIu64,
                         tsr_config_key(model, "num_attention_heads"), d->heads, d->kv_heads)
            : tsr_format(sc, "sizes come to a width of %" PRIu64, expected);
    if (axis == TSR_AXIS_Q || axis == TSR_AXIS_KV || axis == TSR_AXIS_QKV)
        said = tsr_format(sc, "%s with head_dim %" PRIu64 ", which makes %" PRIu64 " channels",
                          said, d->head_dim, expected);
    const char *found = tsr_format(sc, "tensor %s has shape %s", t.disagrees->name,
                                   tsr_shape_text(sc, t.disagrees->tensor->shape));

    uint64_t heads = heads_that_fit(model, axis, t.width);
    const char *or_heads =
        heads ? tsr_format(sc,
                           "; or, if it is num_attention_heads (%" PRIu64 ") that is wrong, "
                           "pass --set num_attention_heads=%" PRIu64,
                           d->heads, heads)
              : "";

    if (t.agrees || t.varies)
        tsr_fail(sc, "shape-mismatch", model->path,
                 "the widths differ between tensors: the config's %s, but %s, and not all others "
                 "do likewise" TSR_FIX
                 "no config can describe this; check that all the files come from one save, or pad "
                 "every layer to one width",
                 said, found);
    else if (key && t.width % unit == 0)
        tsr_fail(sc, "config-mismatch", model->path,
                 "the config's %s, but the tensors say %" PRIu64 ": %s" TSR_FIX
                 "use the config that belongs to these weights, or pass --set %s=%" PRIu64 "%s",
                 said, t.width / unit, found, key, t.width / unit, or_heads);
    else
        tsr_fail(sc, "config-mismatch", model->path,
                 "the config's %s, but %s" TSR_FIX
                 "use the config that belongs to these weights, or correct it with --set%s",
                 said, found, or_heads);
}

bool tsr_model_check_shapes(tsr_scope *sc, const tsr_model *model)
{
    axis_evidence axes_seen[TSR_AXIS_COUNT] = {0};
    bool ok = true, quantized = tsr_model_is_packed(model);
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        tsr_axis axes[TSR_COUNT(id.spec->axes)];
        tsr_shape shape = entry->tensor->shape;
        size_t rank = tsr_tensor_id_axes(model, id, entry->tensor, axes);
        tsr_dims dims = tsr_dims_for(model, &model->dims, id);
        if (rank && rank != shape.rank)
            ok = tsr_fail(sc, "shape-mismatch", model->path,
                          "tensor %s should have %zu axes, and has shape %s", entry->name, rank,
                          tsr_shape_text(sc, shape));
        else if (!rank && tsr_equal(id.suffix, "weight") && !quantized)
            ok = tsr_fail(sc, "shape-mismatch", model->path,
                          "tensor %s holds %s, not floats, and the config names no quantisation",
                          entry->name, tsr_dtypes[entry->tensor->dtype].name);
        for (size_t i = 0; rank == shape.rank && i < rank; i++) {
            axis_evidence *t = &axes_seen[axes[i]];
            if (shape.dims[i] == tsr_dims_width(&dims, axes[i]))
                t->agrees = entry;
            else if (!t->disagrees)
                *t = (axis_evidence){t->agrees, entry, shape.dims[i], false};
            else
                t->varies |= shape.dims[i] != t->width;
        }
    }
    for (tsr_axis axis = 0; axis < TSR_AXIS_COUNT; axis++) {
        if (axes_seen[axis].disagrees) {
            explain_axis(sc, model, axis, axes_seen[axis]);
            ok = false;
        }
    }
    return ok;
}

/* ---- Presence ------------------------------------------------------------------------------- */

typedef struct {
    tsr_scope *sc;
    const tsr_model *model;
    tsr_strings missing;
    const tsr_module_spec *stray_bias;
    bool quantized;
} presence_check;

static bool has(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id, const char *suffix)
{
    id.suffix = suffix;
    return tsr_model_get(sc, model, id) != NULL;
}

/* Under a name other than the weight's. */
static bool has_codes(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    static const char *const suffixes[] = {"qweight", "weight_packed", "compressed", "W_q", "codes",
                                           "B",       "blocks"};
    for (size_t i = 0; i < TSR_COUNT(suffixes); i++)
        if (has(sc, model, id, suffixes[i]))
            return true;
    return false;
}

static void check_module(presence_check *r, tsr_scope *tmp, tsr_tensor_id id)
{
    const tsr_model *model = r->model;
    const tsr_module_spec *spec = id.spec;
    bool packed = r->quantized && has_codes(tmp, model, id);
    bool wants_bias = tsr_module_has_bias(model, spec);
    if (!packed && spec->role != TSR_HEAD && !has(tmp, model, id, "weight")) /* see check_head */
        TSR_PUSH(r->sc, &r->missing, tsr_model_name(r->sc, model, id));
    id.suffix = "bias";
    if (wants_bias && !has(tmp, model, id, "bias"))
        TSR_PUSH(r->sc, &r->missing, tsr_model_name(r->sc, model, id));
    else if (spec->bias && !wants_bias && !packed && has(tmp, model, id, "bias"))
        r->stray_bias = spec;
}

static void check_group(presence_check *r, tsr_group group, uint64_t layer)
{
    const tsr_model *model = r->model;
    uint64_t copies = group == TSR_GROUP_EXPERTS ? model->dims.experts : 1;
    tsr_scope *tmp = tsr_scope_child(r->sc);
    for (uint64_t expert = 0; expert < copies && r->missing.count < MAX_MISSING; expert++) {
        for (const tsr_module_spec *spec = model->family->modules[group]; spec->role; spec++)
            if (tsr_module_is_in(model, spec, layer) &&
                (spec->role != TSR_HEAD || tsr_model_wants_head(model)))
                check_module(r, tmp,
                             (tsr_tensor_id){.spec = spec,
                                             .group = group,
                                             .layer = layer,
                                             .expert = expert,
                                             .suffix = "weight"});
        tsr_scope_free(tmp);
    }
}

static bool check_presence(tsr_scope *sc, const tsr_model *model, uint64_t layers)
{
    presence_check r = {.sc = sc, .model = model, .quantized = tsr_model_is_packed(model)};
    check_group(&r, TSR_GROUP_OUTER, 0);
    for (uint64_t layer = 0; layer < layers; layer++) {
        tsr_group groups[TSR_GROUP_COUNT];
        for (size_t i = 0, count = tsr_model_block_groups(sc, model, layer, groups); i < count; i++)
            if (!tsr_model_is_dropped(model, groups[i], layer))
                check_group(&r, groups[i], layer);
    }
    if (r.missing.count)
        tsr_fail(sc, "missing-tensor", model->path,
                 "%s %s missing; other loaders would fill %s with random values" TSR_FIX
                 "download or save the model again; if it was cut, use the config that was saved "
                 "with it",
                 tsr_join_some(sc, &r.missing), r.missing.count == 1 ? "is" : "are",
                 r.missing.count == 1 ? "it" : "them");
    if (r.stray_bias)
        tsr_fail(sc, "config-mismatch", model->path,
                 "the config's %s is false, but %s has a bias, which other loaders would leave "
                 "out" TSR_FIX "pass --set %s=true",
                 r.stray_bias->bias, r.stray_bias->name, r.stray_bias->bias);
    return !r.missing.count && !r.stray_bias;
}

/* With tied weights, either name will do for the one matrix. */
static bool check_head(tsr_scope *sc, tsr_model *model)
{
    tsr_tensor_id head = tsr_model_role(model, TSR_HEAD, 0),
                  embedding = tsr_model_role(model, TSR_EMBEDDING, 0);
    const tsr_tensor *stored = tsr_model_get(sc, model, head);
    if (stored && tsr_model_is_tied(model) && !tsr_model_get(sc, model, embedding))
        tsr_model_put(sc, model, embedding, stored);
    return stored || has_codes(sc, model, head) || tsr_model_is_tied(model) ||
           !tsr_model_wants_head(model) ||
           tsr_fail(
               sc, "missing-tensor", model->path,
               "%s is missing and tie_word_embeddings is false; other loaders would fill it with "
               "random values" TSR_FIX
               "if the model was trained with its head tied to the embedding, pass --set "
               "tie_word_embeddings=true; otherwise get the whole checkpoint",
               tsr_model_name(sc, model, head));
}

/* ---- Counts --------------------------------------------------------------------------------- */

static bool check_count(tsr_scope *sc, const tsr_model *model, const char *key, uint64_t said,
                        uint64_t found)
{
    key = tsr_config_key(model, key);
    return said == found ||
           tsr_fail(sc, "config-mismatch", model->path,
                    "the config's %s is %" PRIu64 ", but the tensors have %" PRIu64
                    "; other loaders would %s" TSR_FIX
                    "get the files that belong together or, if the tensors are right, pass --set "
                    "%s=%" PRIu64,
                    key, said, found,
                    said > found ? "fill the rest with random values" : "drop the rest in silence",
                    key, found);
}

static bool check_config(tsr_scope *sc, const tsr_model *model)
{
    const tsr_dims *d = &model->dims;
    bool ok = d->heads % d->kv_heads == 0 ||
              tsr_fail(sc, "config-mismatch", model->path,
                       "num_attention_heads is %" PRIu64
                       ", which is not a multiple of num_key_value_heads, %" PRIu64,
                       d->heads, d->kv_heads);
    if (!tsr_config_get(model, "head_dim") && d->hidden % d->heads)
        ok = tsr_fail(sc, "config-mismatch", model->path,
                      "%s is %" PRIu64 ", which does not divide %s, %" PRIu64
                      ", and there is no head_dim",
                      tsr_config_key(model, "num_attention_heads"), d->heads,
                      tsr_config_key(model, "hidden_size"), d->hidden);
    if (d->head_dim % 2 && model->family->rope.used && !model->family->rope.partial)
        ok = tsr_fail(sc, "config-mismatch", model->path,
                      "the head size is %" PRIu64 ", but RoPE needs an even one", d->head_dim);
    if (model->family->check && !model->family->check(sc, model))
        ok = false;
    TSR_EACH_MEMBER(member, tsr_decoder_config(model)) /* to Python, any such text is true */
        if (tsr_json_as_text(member.value) &&
            (tsr_is_one_of(tsr_json_as_text(member.value), "false False") ||
             tsr_match_any(member.key, "tie_word_embeddings attention_bias mlp_bias") ||
             json_object_is_type(tsr_json_get(model->defaults, member.key), json_type_boolean)))
            ok = tsr_fail(
                sc, "bad-config", model->path,
                "the config has the text %s for %s, which other loaders take as true" TSR_FIX
                "write true or false, in lower case and without quotes",
                tsr_json_dump(sc, member.value, 0), member.key);
    TSR_EACH_MEMBER(member, model->defaults) {
        const tsr_json *value = tsr_config_get(model, member.key);
        bool is_needed = value || tsr_match_any(member.key, NEVER_NULL);
        const char *key = tsr_config_key(model, member.key);
        if (tsr_json_is_number(member.value) && is_needed && !tsr_json_is_number(value))
            ok =
                tsr_fail(sc, "bad-config", model->path,
                         "the config needs a number for %s, and has %s" TSR_FIX
                         "correct the config, or pass --set %s=N (transformers' default is %s)",
                         key, tsr_json_dump(sc, value, 0), key, tsr_json_dump(sc, member.value, 0));
    }
    return ok;
}

/* ---- Any model ------------------------------------------------------------------------------ */

static bool check_layer_lists(tsr_scope *sc, const tsr_model *model, const tsr_json *config,
                              uint64_t layers)
{
    bool ok = true;
    TSR_EACH_MEMBER(member, config)
        if (layers && member.value && tsr_is_one_of(member.key, "layer_types mlp_layer_types") &&
            tsr_json_count(member.value) != layers &&
            ((model->family && !model->family->has_predictors) ||
             tsr_json_count(member.value) != layers + tsr_prediction_layer_count(config)))
            ok = tsr_fail(
                sc, "config-mismatch", model->path,
                "the config's %s has %zu entries, but num_hidden_layers is %" PRIu64 TSR_FIX
                "keep the entries of the layers that remain, in the config or with --set "
                "%s%s=[...]",
                member.key, tsr_json_count(member.value), layers,
                config == model->config ? "" : "text_config.", member.key);
    return ok;
}

static bool check_not_placeholders(tsr_scope *sc, const tsr_model *model)
{
    tsr_strings empty = {0};
    bool claimed = false;
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        if (tsr_shape_equal(entry->tensor->shape, TSR_VECTOR(0)) &&
            tsr_ends_with(entry->name, ".weight")) {
            TSR_PUSH(sc, &empty, entry->name);
            claimed |= tsr_model_identify(model, entry->name).spec != NULL;
        }
    }
    return !(claimed || 4 * empty.count > model->tensors.count) ||
           tsr_fail(
               sc, "placeholder", model->path,
               "%s: shape [0]. These are the placeholders that DeepSpeed ZeRO-3 leaves; the real "
               "weights are in the run's global_stepN/*_optim_states.pt" TSR_FIX
               "give that global_stepN folder as the source (or --from zero if it is beside this)",
               tsr_join_some(sc, &empty));
}

bool tsr_model_check(tsr_scope *sc, tsr_model *model)
{
    if (!check_not_placeholders(sc, model))
        return false;
    const tsr_json *text = tsr_json_get(model->config, "text_config");
    tsr_model outer = tsr_config_outer_part(model);
    bool ok = check_layer_lists(sc, model, model->config,
                                tsr_config_count(&outer, "num_hidden_layers", 0));
    ok &= check_layer_lists(sc, model, text, tsr_json_get_count(text, "num_hidden_layers", 0));
    if (model->config_missing)
        return ok;
    const tsr_model *part = tsr_config_text_part(sc, model);
    if (part)
        tsr_config_warn_of_conflicts(sc, part);
    tsr_config_warn_of_conflicts(sc, &outer);
    if (!model->family)
        return tsr_model_check_stacks(sc, model) && ok;
    if (!tsr_dims_read(sc, model))
        return false;
    ok &= check_config(sc, model);
    ok &= tsr_model_check_shapes(sc, model);
    if (model->incomplete)
        return ok;

    /* The last layers may have been dropped whole, leaving no tensor to count. */
    tsr_observed_dims observed = tsr_model_observed_dims(model);
    while (observed.layers < model->dims.layers &&
           tsr_model_is_dropped(model, TSR_GROUP_ATTN, observed.layers) &&
           tsr_model_is_dropped(model, TSR_GROUP_DENSE, observed.layers))
        observed.layers++;
    ok &= check_count(sc, model, "num_hidden_layers", model->dims.layers, observed.layers);
    ok &= !observed.experts ||
          check_count(sc, model, "num_local_experts", model->dims.experts, observed.experts);
    ok &= check_head(sc, model);
    ok &= check_presence(
        sc, model, observed.layers < model->dims.layers ? observed.layers : model->dims.layers);
    return ok;
}
