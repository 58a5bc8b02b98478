/* Removing blocks, and marking or leaving out sublayers. */
#include "edit/drop/drop.h"

#include "base/context.h"
#include "model/config.h"
#include "model/dropped.h"
#include "quant/blocks.h"

enum { LLM_DROP_INDENT = 4 };

/* modeling_dropped.py, which is written for Llama. */
static const char loader_source[] = {
#include "modeling_dropped.inc"
    '\0'};

static void store_json(tsr_scope *sc, tsr_model *model, const char *name, const tsr_json *json)
{
    tsr_table_set(sc, &model->files, name,
                  tsr_tensor_of_text(sc, tsr_json_dump(sc, json, LLM_DROP_INDENT)));
}

static bool renumber_tensors(tsr_scope *sc, tsr_model *model, const tsr_stack *stack,
                             const uint64_t *new_numbers)
{
    tsr_table kept = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        uint64_t layer;
        const char *rest = tsr_match_start(entry->name, stack->pattern, &layer);
        bool foreign = !rest && model->naming && !tsr_model_identify(model, entry->name).spec;
        if (foreign && !tsr_is_derived_buffer(entry->name))
            return tsr_fail(sc, "unsure", model->path,
                            "cannot tell how tensor %s should follow the blocks%s", entry->name,
                            strstr(entry->name, "l0_module.")
                                ? "; apply the run's masks first, with `tonsor shear --masks`"
                                : "");
        if (!rest && !foreign)
            tsr_table_add(sc, &kept, entry->name, entry->tensor);
        else if (rest && layer < stack->count + stack->predictors &&
                 new_numbers[layer] != TSR_DROPPED)
            tsr_table_add(
                sc, &kept,
                tsr_format(sc, "%s%s", tsr_fill(sc, stack->pattern, &new_numbers[layer]), rest),
                entry->tensor);
    }
    model->tensors = kept;
    return true;
}

/* Per-layer embeddings lie outside the blocks, and have a slice for each. */
static bool remove_slices(tsr_scope *sc, tsr_model *model, const bool *dropped)
{
    static const tsr_role roles[] = {TSR_PLE_EMBEDDING, TSR_PLE_PROJECTION};
    const tsr_dims *d = &model->dims;
    for (size_t i = 0; d->ple && i < TSR_COUNT(roles); i++) {
        tsr_tensor_id id = tsr_model_role(model, roles[i], 0);
        const tsr_tensor *t = tsr_model_get(sc, model, id);
        if (!t || !tsr_dtype_is_wide_float(t->dtype) || tsr_tensor_has_parts(t) ||
            !tsr_tensor_id_shape(model, d, id, t).rank || tsr_tensor_is_opaque(t))
            return tsr_fail(
                sc, "quantized", model->path,
                "%s is quantised, and must lose the slices of the blocks that go" TSR_FIX
                "convert with --dtype bf16 first",
                tsr_model_name(sc, model, id));
        size_t axis = id.spec->axes[1] == TSR_AXIS_PLE_LAYERS;
        const tsr_tensor *blocks = tsr_tensor_stored(t);
        uint64_t values = tsr_dtypes[blocks->dtype].values;
        bool keeps_blocks = axis && tsr_dtype_is_blocks(blocks->dtype) && d->ple % values == 0;
        uint64_t width = keeps_blocks ? d->ple / values : d->ple;
        tsr_tensors kept = {0};
        for (uint64_t first = 0, end = 0; end < d->layers; first = ++end) {
            while (end < d->layers && !dropped[end])
                end++;
            if (end > first)
                TSR_PUSH(sc, &kept,
                         tsr_tensor_slice(sc, keeps_blocks ? blocks : t, axis, first * width,
                                          (end - first) * width));
        }
        t = tsr_tensor_concat(sc, kept.at, kept.count, axis);
        tsr_model_put(sc, model, id, tsr_blocks_decode(sc, t, tsr_model_name(sc, model, id)));
    }
    return true;
}

bool tsr_drop_is_allowed(tsr_scope *sc, const tsr_model *model, tsr_group group,
                         const bool *dropped)
{
    for (uint64_t layer = 0; dropped && layer < model->dims.layers; layer++) {
        const char *why = dropped[layer] ? tsr_why_needed(model, group, layer, dropped) : NULL;
        if (why)
            return tsr_fail(
                sc, "impossible", model->path, "%s %" PRIu64 " cannot go: it %s" TSR_FIX "%s",
                tsr_drop_noun(group), layer, why,
                group == TSR_GROUP_BLOCK ? "keep it, or have Tonsor choose with --count N"
                                         : "keep it, or drop other blocks whole");
        if (dropped[layer] && group == TSR_GROUP_BLOCK && layer < tsr_deepstack_blocks(model))
            tsr_warn(sc, "cannot-express", model->path,
                     "features of an image are added after each of the first %" PRIu64
                     " blocks, by position, so other blocks will now get them; no text shows what "
                     "that costs" TSR_FIX "keep those blocks if the model is to see",
                     tsr_deepstack_blocks(model));
    }
    return true;
}

bool tsr_drop_blocks(tsr_scope *sc, tsr_model *model, const tsr_stack *stack, const bool *dropped)
{
    bool described;
    if (!tsr_drop_is_allowed(sc, model, TSR_GROUP_BLOCK, dropped) ||
        !remove_slices(sc, model, dropped) ||
        !tsr_config_drop_blocks(sc, model, stack, dropped, &described))
        return false;
    if (!model->family && !described && tsr_stack_changes_kinds(sc, model, stack, dropped))
        return tsr_fail(
            sc, "unsure", model->path,
            "the blocks are not all alike, and nothing in the config says which is which, so "
            "renumbering would put one where the model's code expects another kind" TSR_FIX
            "drop only the last blocks, or whole repeats of their pattern");

    const uint64_t *new_numbers = tsr_stack_renumbering(sc, stack, dropped);
    tsr_json *mapping = tsr_json_object(sc);
    for (uint64_t layer = 0; layer < stack->count; layer++)
        if (!dropped[layer])
            tsr_json_set_count(sc, mapping, tsr_format(sc, "%" PRIu64, layer), new_numbers[layer]);
    store_json(sc, model, "reserved_layers.json",
               tsr_layer_list_json(sc, dropped, stack->count, false));
    store_json(sc, model, "layer_mapping.json", mapping);
    if (!renumber_tensors(sc, model, stack, new_numbers))
        return false;
    if (!model->family)
        return true;
    return tsr_dims_read(sc, model);
}

/* As in LLM-Drop, earlier drops come first. Sets `gone` to all that the list then names. */
static void extend_list(tsr_scope *sc, tsr_model *model, tsr_group group, const bool *dropped,
                        bool *gone)
{
    uint64_t layers = model->dims.layers;
    for (uint64_t layer = 0; layer < layers; layer++)
        gone[layer] = tsr_model_is_dropped(model, group, layer);
    tsr_json *list = tsr_layer_list_json(sc, gone, layers, true);
    for (uint64_t layer = 0; dropped && layer < layers; layer++) {
        if (dropped[layer] && !gone[layer])
            tsr_json_push(sc, list, tsr_json_int(sc, (int64_t)layer));
        gone[layer] |= dropped[layer];
    }
    tsr_config_set(sc, model, tsr_drop_key(group), list);
}

void tsr_drop_sublayers(tsr_scope *sc, tsr_model *model, const bool *attn, const bool *mlp)
{
    uint64_t layers = model->dims.layers;
    bool *gone = TSR_ARRAY(sc, bool, 2 * layers);
    extend_list(sc, model, TSR_GROUP_ATTN, attn, gone);
    extend_list(sc, model, TSR_GROUP_DENSE, mlp, gone + layers);
    store_json(sc, model, "reserved_layers.json",
               tsr_layer_list_json(sc, attn ? gone : gone + layers,
                                   attn && mlp ? 2 * layers : layers, false));
    tsr_table_remove(sc, &model->files, "layer_mapping.json"); /* of an earlier cut */
}

static void add_loader(tsr_scope *sc, tsr_model *model)
{
    static const char stand_in[] = "LlamaForCausalLM";
    const char *at = strstr(loader_source, stand_in);
    const char *source = tsr_format(sc, "%.*s%s%s", (int)(at - loader_source), loader_source,
                                    model->family->architecture, at + strlen(stand_in));
    tsr_table_set(sc, &model->files, TSR_LOADER_FILE, tsr_tensor_of_text(sc, source));

    /* Under its own class name, servers that know only the stock one refuse it. */
    tsr_config_name_class(sc, model->config, "DroppedForCausalLM");
    tsr_json_set_text(sc, tsr_json_set(sc, model->config, "auto_map", tsr_json_object(sc)),
                      "AutoModelForCausalLM", "modeling_dropped.DroppedForCausalLM");
}

/* The loader replaces one module for each sublayer, in one of transformers' causal models. */
static const char *loader_obstacle(const tsr_model *model)
{
    const tsr_family *family = model->family;
    const tsr_module_spec *mlp = family->modules[TSR_GROUP_DENSE];
    if (family->only_own_code)
        return "transformers has no class for it to build on";
    if (family->keeps_dense || (mlp && !strchr(mlp->name, '.')))
        return "its MLP is not one module that could be left out";
    return model->wrapper || strstr(model->prefix, "language_model.")
               ? "its decoder lies in a multimodal model, from which `tonsor convert --text-only` "
                 "extracts it"
               : NULL;
}

bool tsr_model_compact(tsr_scope *sc, tsr_model *model)
{
    if (loader_obstacle(model))
        return tsr_fail(sc, "cannot-express", model->path,
                        "there is no loader for a compact %s model: %s" TSR_FIX
                        "leave out --compact, or drop whole blocks",
                        tsr_model_type(model), loader_obstacle(model));
    if (!tsr_model_wants_head(model))
        return tsr_fail(
            sc, "cannot-express", model->path,
            "the loader of a compact model is for causal language models, and this is %s" TSR_FIX
            "leave out --compact",
            tsr_json_dump(sc, tsr_model_class(model), 0));
    tsr_dropped_loader_remove(sc, model);
    if (tsr_json_get(model->config, "auto_map"))
        tsr_warn(
            sc, "custom-code", model->path,
            "the model's own code (auto_map) gives way to a loader that builds on transformers' %s",
            model->family->architecture);
    tsr_table kept = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        tsr_group group =
            id.in_block && tsr_is_derived_buffer(entry->name) ? TSR_GROUP_ATTN : id.group;
        if (!tsr_model_is_dropped(model, group, id.layer))
            tsr_table_add(sc, &kept, entry->name, entry->tensor);
    }
    model->tensors = kept;
    add_loader(sc, model);
    return true;
}
