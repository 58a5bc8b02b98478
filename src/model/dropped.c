/* Recognising dropped sublayers, and putting zeros in their place. */
#include "model/dropped.h"

#include "base/context.h"
#include "model/config.h"
#include "model/quantized.h"
#include "model/stock.h"

const char *tsr_drop_key(tsr_group group)
{
    return group == TSR_GROUP_ATTN ? "drop_attn_list" : "drop_mlp_list";
}

const char *tsr_drop_noun(tsr_group group)
{
    return group == TSR_GROUP_BLOCK  ? "block"
           : group == TSR_GROUP_ATTN ? "the attention of block"
                                     : "the MLP of block";
}

bool tsr_lists_layer(const tsr_json *list, uint64_t layer)
{
    if (json_object_is_type(tsr_json_at(list, 0), json_type_boolean))
        return json_object_get_boolean(tsr_json_at(list, layer));
    uint64_t listed;
    for (size_t i = 0; i < tsr_json_count(list) && i < TSR_MAX_LAYERS; i++)
        if (tsr_json_as_count(tsr_json_at(list, i), &listed) && listed == layer)
            return true;
    return false;
}

bool tsr_model_is_dropped(const tsr_model *model, tsr_group group, uint64_t layer)
{
    if (group == TSR_GROUP_BLOCK)
        return tsr_model_is_dropped(model, TSR_GROUP_ATTN, layer) &&
               tsr_model_is_dropped(model, TSR_GROUP_DENSE, layer);
    return group != TSR_GROUP_OUTER &&
           tsr_lists_layer(tsr_json_get(tsr_decoder_config(model), tsr_drop_key(group)), layer);
}

bool tsr_model_has_dropped(const tsr_model *model)
{
    for (uint64_t layer = 0; layer < model->dims.layers; layer++)
        if (tsr_model_is_dropped(model, TSR_GROUP_ATTN, layer) ||
            tsr_model_is_dropped(model, TSR_GROUP_DENSE, layer))
            return true;
    return false;
}

uint64_t tsr_deepstack_blocks(const tsr_model *model)
{
    enum { USUAL = 3 };
    if (!model->wrapper || !model->wrapper->has_deepstack)
        return tsr_config_count(model, TSR_DEEPSTACK_KEY, 0);
    const tsr_json *listed =
        tsr_json_get(tsr_json_get(model->config, "vision_config"), "deepstack_visual_indexes");
    return listed ? tsr_json_count(listed) : USUAL;
}

const char *tsr_why_needed(const tsr_model *model, tsr_group group, uint64_t layer,
                           const bool *gone)
{
    if (!gone && group == TSR_GROUP_BLOCK && layer < tsr_deepstack_blocks(model))
        return "is followed by features of an image, on which no text can judge it";
    return model->family && model->family->why_needed
               ? model->family->why_needed(model, group, layer, gone)
               : NULL;
}

const char *tsr_numbering_key(const tsr_model *model)
{
    static const char by_depth[] = "scale_attn_by_inverse_layer_idx", step[] = "moe_layer_freq";
    return tsr_config_flag(model, by_depth)       ? by_depth
           : tsr_config_count(model, step, 1) > 1 ? step
                                                  : NULL;
}

const char *tsr_dropped_loader(const tsr_model *model)
{
    const char *entry =
        tsr_json_get_text(tsr_json_get(model->config, "auto_map"), "AutoModelForCausalLM");
    return entry && strstr(entry, "modeling_dropped") ? entry : NULL;
}

void tsr_dropped_loader_remove(tsr_scope *sc, tsr_model *model)
{
    if (!tsr_dropped_loader(model) || model->family->only_own_code) /* as nothing else runs it */
        return;
    tsr_json_remove(model->config, "auto_map");
    tsr_config_name_family(sc, model);
    tsr_table kept = {0};
    TSR_EACH(const tsr_entry, file, &model->files)
        if (!tsr_match_any(file->name, "modeling_dropped*.py configuration_dropped*.py"))
            tsr_table_add(sc, &kept, file->name, file->tensor);
    model->files = kept;
}

void tsr_dropped_keep_absent(tsr_scope *sc, tsr_model *model)
{
    static const tsr_group sublayers[] = {TSR_GROUP_ATTN, TSR_GROUP_DENSE};
    size_t absent = 0, present = 0;
    for (size_t i = 0; i < TSR_COUNT(sublayers); i++) {
        const char *key = tsr_drop_key(sublayers[i]);
        const tsr_json *from_like = tsr_json_get(tsr_decoder_config(model), key);
        if (!tsr_json_count(from_like))
            continue;
        bool *has = TSR_ARRAY(sc, bool, TSR_MAX_LAYERS);
        TSR_EACH(const tsr_entry, entry, &model->tensors) {
            tsr_tensor_id id = tsr_model_identify(model, entry->name);
            if (id.spec && id.in_block && id.layer < TSR_MAX_LAYERS)
                has[id.layer] |=
                    id.group != TSR_GROUP_BLOCK && tsr_equal(tsr_drop_key(id.group), key);
        }
        tsr_json *list = tsr_json_array(sc);
        for (uint64_t layer = 0; layer < TSR_MAX_LAYERS; layer++) {
            bool listed = tsr_lists_layer(from_like, layer);
            present += listed && has[layer];
            if (listed && !has[layer])
                tsr_json_push(sc, list, tsr_json_int(sc, (int64_t)layer));
        }
        absent += tsr_json_count(list);
        tsr_json_set(sc, tsr_decoder_config(model), key, list);
    }
    if (!absent)
        tsr_dropped_loader_remove(sc, model);
    if (present)
        tsr_warn(sc, "revived", model->path,
                 "the config of --like lists %zu sublayers as dropped that have tensors here, so "
                 "they are kept" TSR_FIX
                 "if they should go, use `tonsor drop --attn LIST --mlp LIST`",
                 present);
}

/* A block that is to change nothing scales the hidden states by 1. */
static const tsr_tensor *neutral(tsr_scope *sc, tsr_tensor_id id, const tsr_tensor *zeros)
{
    return id.spec->role == TSR_BLOCK_SCALE
               ? tsr_tensor_cast(sc, tsr_tensor_offset(sc, zeros, 1), zeros->dtype, id.spec->name)
               : zeros;
}

static void add_zeros(tsr_scope *sc, tsr_model *model, tsr_tensor_id id, tsr_dtype dtype)
{
    tsr_shape shape = tsr_tensor_id_shape(model, &model->dims, id, &(tsr_tensor){.dtype = dtype});
    tsr_table_add(sc, &model->tensors, tsr_model_name(sc, model, id),
                  neutral(sc, id, tsr_tensor_zeros(sc, dtype, shape)));
}

static void restore_group(tsr_scope *sc, tsr_model *model, tsr_group group, uint64_t layer,
                          tsr_dtype dtype)
{
    uint64_t copies = group == TSR_GROUP_EXPERTS ? model->dims.experts : 1;
    for (uint64_t expert = 0; expert < copies && model->tensors.count <= TSR_MAX_TENSORS;
         expert++) {
        for (const tsr_module_spec *spec = model->family->modules[group]; spec->role; spec++) {
            if (!tsr_module_is_in(model, spec, layer))
                continue;
            tsr_tensor_id id = {spec, group, true, layer, expert, .suffix = "weight"};
            add_zeros(sc, model, id, dtype);
            id.suffix = "bias";
            if (tsr_module_has_bias(model, spec))
                add_zeros(sc, model, id, dtype);
        }
    }
}

static bool comes_from_zeros(const tsr_tensor *t)
{
    bool does = t->input_count || tsr_tensor_is_zeros(t);
    for (size_t i = 0; does && i < t->input_count; i++)
        does = comes_from_zeros(t->inputs[i]);
    return does;
}

/* A matrix of zeros that has been put into blocks keeps their type. */
static const tsr_tensor *zeroed(tsr_scope *sc, const tsr_tensor *t)
{
    bool is_zeroed = t->shape.rank >= 2 && !tsr_tensor_has_parts(t) && comes_from_zeros(t);
    return is_zeroed ? t : tsr_tensor_zeros_like(sc, t);
}

bool tsr_model_zero_dropped(tsr_scope *sc, tsr_model *model)
{
    if (!tsr_model_has_dropped(model))
        return true;
    if (!tsr_model_require_values(sc, model, "put zeros in place of the dropped sublayers"))
        return false;
    TSR_EACH(tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (tsr_is_one_of(id.suffix, "weight bias") &&
            tsr_model_is_dropped(model, id.group, id.layer))
            entry->tensor = neutral(sc, id, zeroed(sc, entry->tensor));
    }

    size_t present = model->tensors.count;
    tsr_dtype dtype = tsr_model_dtype(model);
    for (uint64_t layer = 0; dtype && layer < model->dims.layers; layer++) {
        tsr_group groups[TSR_GROUP_COUNT];
        for (size_t i = 0, count = tsr_model_block_groups(sc, model, layer, groups); i < count; i++)
            if (tsr_model_is_dropped(model, groups[i], layer))
                restore_group(sc, model, groups[i], layer, dtype);
    }
    if (model->tensors.count > TSR_MAX_TENSORS)
        return tsr_fail(sc, "limit", model->path, "the model would have more than %d tensors",
                        TSR_MAX_TENSORS);
    if (model->tensors.count > present && tsr_model_has_codes(model))
        return tsr_fail(
            sc, "quantized", model->path,
            "the dropped sublayers have no tensors, and a quantised model's loader would "
            "expect codes and scales there" TSR_FIX "convert with --dtype bf16 first");
    tsr_dropped_loader_remove(sc, model);
    return true;
}

bool tsr_model_make_whole(tsr_scope *sc, tsr_model *model, const char *title)
{
    if (!tsr_model_require_stock_code(sc, model, tsr_format(sc, "write %s layout", title)))
        return false;
    if (tsr_model_is_tied(model) || tsr_model_outer(sc, model, TSR_HEAD))
        return tsr_model_zero_dropped(sc, model);
    return tsr_fail(sc, "cannot-express", model->path,
                    "the model has no language-model head, and %s loader would fill one with "
                    "random values" TSR_FIX "keep Hugging Face's layout",
                    title);
}
