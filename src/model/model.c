/* Finding and naming a model's tensors. */
#include "model/model.h"

#include "base/checked.h"
#include "base/context.h"
#include "model/config.h"
#include "model/dropped.h"
#include "model/quantized.h"

tsr_model *tsr_model_new(tsr_scope *sc, const char *path)
{
    tsr_model *model = TSR_NEW(sc, tsr_model);
    *model = (tsr_model){.config = tsr_json_object(sc), .prefix = "", .path = path};
    return model;
}

static tsr_table copy_table(tsr_scope *sc, const tsr_table *table)
{
    tsr_table copy = {0};
    TSR_EACH(const tsr_entry, entry, table)
        tsr_table_add(sc, &copy, entry->name, entry->tensor);
    return copy;
}

tsr_model *tsr_model_copy(tsr_scope *sc, const tsr_model *model)
{
    tsr_model *copy = tsr_clone(sc, model, 1, sizeof *model);
    copy->config = tsr_json_copy(sc, model->config);
    copy->params = tsr_json_copy(sc, model->params);
    copy->tensors = copy_table(sc, &model->tensors);
    copy->files = copy_table(sc, &model->files);
    copy->inputs.capacity = copy->inputs.count; /* so that pushing copies */
    copy->containers.capacity = copy->containers.count;
    return copy;
}

void tsr_model_add_inputs(tsr_scope *sc, tsr_model *model, const tsr_model *other)
{
    TSR_EACH(const char *, input, &other->inputs)
        TSR_PUSH(sc, &model->inputs, *input);
    for (size_t i = 0; i < other->containers.count; i++)
        TSR_PUSH(sc, &model->inputs, other->containers.at[i]->path);
}

/* ---- Families and names --------------------------------------------------------------------- */

/* A wrapper that has a whole language model inside, head and all. */
#define WHOLE_INSIDE "language_model."

static bool has_prefix(const tsr_model *model, const char *prefix)
{
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (tsr_after(entry->name, prefix))
            return true;
    return false;
}

/* As transformers 5 holds it; as most wrappers are stored; without the head; as Qwen's older ones
 * are stored. NULL if the decoder's blocks are under none of these. */
static const char *wrapped_prefix(tsr_scope *sc, const tsr_model *model, const tsr_family *family)
{
    static const char *const prefixes[] = {"model." WHOLE_INSIDE, WHOLE_INSIDE "model.",
                                           WHOLE_INSIDE, "model."};
    for (size_t i = 0; tsr_equal(family->prefix, "model.") && i < TSR_COUNT(prefixes); i++)
        if (!model->tensors.count || has_prefix(model, tsr_format(sc, "%slayers.", prefixes[i])))
            return prefixes[i];
    return NULL;
}

static const tsr_family *decoder_of(const tsr_wrapper *wrapper, const tsr_json *config)
{
    const tsr_json *text = tsr_json_get(config, "text_config");
    const char *type = tsr_json_get_text(text, "model_type");
    if (!json_object_is_type(text, json_type_object) && !wrapper->may_be_flat)
        return NULL;
    return type && wrapper->takes_any_decoder ? tsr_family_named(type) : wrapper->decoder;
}

void tsr_model_set_family(tsr_scope *sc, tsr_model *model, const tsr_family *family)
{
    const tsr_wrapper *wrapper = tsr_wrapper_named(tsr_json_get_text(model->config, "model_type"));
    bool is_wrapped = family && wrapper && decoder_of(wrapper, model->config) == family;
    const char *prefix = is_wrapped ? wrapped_prefix(sc, model, family) : NULL;
    if (is_wrapped && !prefix)
        family = NULL;
    if (family && !prefix && family->may_be_nested && has_prefix(model, "model." WHOLE_INSIDE))
        prefix = "model." WHOLE_INSIDE;
    if (family && !prefix && (!model->tensors.count || has_prefix(model, family->prefix)))
        prefix = family->prefix;
    model->family = family;
    model->wrapper = family && is_wrapped ? wrapper : NULL;
    model->prefix = prefix ? prefix : "";
    model->defaults =
        family ? tsr_json_parse(sc, NULL, tsr_bytes_of(family->defaults), json_type_object) : NULL;
    if (family && !model->defaults)
        tsr_out_of_memory(sc);
    if (model->wrapper)
        tsr_json_set_bool(sc, model->defaults, "tie_word_embeddings", wrapper->is_tied);
}

void tsr_model_set_type(tsr_scope *sc, tsr_model *model, const char *model_type)
{
    const tsr_wrapper *wrapper = tsr_wrapper_named(model_type);
    tsr_model_set_family(
        sc, model, wrapper ? decoder_of(wrapper, model->config) : tsr_family_named(model_type));
}

static const char *head_prefix(const tsr_model *model)
{
    return tsr_after(model->prefix, WHOLE_INSIDE) ? WHOLE_INSIDE : "";
}

static tsr_tensor_id identify_wrapped(const tsr_model *model, const char *name)
{
    const char *inside = tsr_after(name, model->prefix),
               *beside = tsr_after(name, head_prefix(model));
    tsr_tensor_id id = tsr_family_identify_rest(model->family, inside   ? inside
                                                               : beside ? beside
                                                                        : "");
    return inside || (id.spec && id.spec->role == TSR_HEAD) ? id : (tsr_tensor_id){.rest = name};
}

tsr_tensor_id tsr_model_identify(const tsr_model *model, const char *name)
{
    if (!model->family)
        return (tsr_tensor_id){.rest = name};
    bool is_wrapped =
        model->wrapper || (*model->prefix && !tsr_equal(model->prefix, model->family->prefix));
    tsr_tensor_id id =
        is_wrapped ? identify_wrapped(model, name) : tsr_family_identify(model->family, name);
    bool is_predictor = id.in_block && id.layer - model->dims.layers < model->predictors;
    return is_predictor ? (tsr_tensor_id){.rest = name} : id;
}

const char *tsr_model_name(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    enum { USUAL_BYTES = 64 };
    tsr_buffer name = {0};
    name.at = tsr_reserve(sc, NULL, 0, &name.capacity, USUAL_BYTES, 1);
    tsr_put_text(sc, &name, id.spec->role == TSR_HEAD ? head_prefix(model) : model->prefix);
    if (id.group != TSR_GROUP_OUTER)
        tsr_put_filled(sc, &name, model->family->block, &id.layer);
    tsr_put_filled(sc, &name, id.spec->name, &id.expert);
    if (!id.spec->is_bare || !tsr_equal(id.suffix, "weight")) {
        tsr_put_text(sc, &name, id.spec->is_bare ? "_" : ".");
        tsr_put_text(sc, &name, id.suffix);
    }
    return name.at;
}

tsr_tensor_id tsr_model_role(const tsr_model *model, tsr_role role, uint64_t layer)
{
    for (tsr_group group = 0; model->family && group < TSR_GROUP_COUNT; group++)
        for (const tsr_module_spec *spec = model->family->modules[group]; spec && spec->role;
             spec++)
            if (spec->role == role && tsr_module_is_in(model, spec, layer))
                return (tsr_tensor_id){spec, group, group != TSR_GROUP_OUTER, layer,
                                       .suffix = "weight"};
    return (tsr_tensor_id){.layer = layer, .suffix = "weight"};
}

/* As Mixtral's do, whose router has another name then. */
static bool has_own_router(const tsr_model *model, tsr_group experts)
{
    return model->family->modules[experts]->role == TSR_ROUTER;
}

tsr_tensor_id tsr_model_router(tsr_scope *sc, const tsr_model *model, uint64_t layer)
{
    tsr_tensor_id id = tsr_model_role(model, TSR_ROUTER, layer);
    tsr_group experts = tsr_model_mlp_group(sc, model, layer);
    if (has_own_router(model, experts)) {
        id.spec = model->family->modules[experts];
        id.group = experts;
    }
    return id;
}

const tsr_tensor *tsr_model_get(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    return id.spec ? tsr_table_get(&model->tensors, tsr_model_name(sc, model, id)) : NULL;
}

void tsr_model_put(tsr_scope *sc, tsr_model *model, tsr_tensor_id id, const tsr_tensor *tensor)
{
    tsr_table_set(sc, &model->tensors, tsr_model_name(sc, model, id), tensor);
}

const tsr_tensor *tsr_model_outer(tsr_scope *sc, const tsr_model *model, tsr_role role)
{
    return tsr_model_get(sc, model, tsr_model_role(model, role, 0));
}

/* ---- What a block is made of ---------------------------------------------------------------- */

bool tsr_layer_has_experts(const tsr_model *model, uint64_t layer)
{
    const tsr_family *family = model->family;
    return family->modules[TSR_GROUP_ROUTER] &&
           !(family->is_dense && family->is_dense(model, layer));
}

tsr_group tsr_model_mlp_group(tsr_scope *sc, const tsr_model *model, uint64_t layer)
{
    if (!tsr_layer_has_experts(model, layer))
        return TSR_GROUP_DENSE;
    /* transformers does not join experts into stacks of [in, out], so zeros must come as stacks. */
    tsr_tensor_id stack = tsr_model_role(model, TSR_STACKED_DOWN, layer);
    bool is_stacked =
        !model->family->modules[TSR_GROUP_EXPERTS] || tsr_model_get(sc, model, stack) ||
        (tsr_is_transposed(stack) && tsr_model_is_dropped(model, TSR_GROUP_DENSE, layer) &&
         !tsr_model_get(sc, model, tsr_model_role(model, TSR_EXPERT_DOWN, layer)));
    return is_stacked ? TSR_GROUP_STACKED : TSR_GROUP_EXPERTS;
}

size_t tsr_model_block_groups(tsr_scope *sc, const tsr_model *model, uint64_t layer,
                              tsr_group groups[TSR_GROUP_COUNT])
{
    tsr_group mlp = tsr_model_mlp_group(sc, model, layer);
    bool has[TSR_GROUP_COUNT] = {
        [TSR_GROUP_ATTN] = true,
        [TSR_GROUP_MLP_NORMS] = true,
        [TSR_GROUP_DENSE] = model->family->keeps_dense,
        [TSR_GROUP_ROUTER] = tsr_group_is_routed(mlp) && !has_own_router(model, mlp),
        [TSR_GROUP_SHARED] = tsr_group_is_routed(mlp),
        [TSR_GROUP_BLOCK] = true,
    };
    has[mlp] = true;
    size_t count = 0;
    for (tsr_group group = 0; group < TSR_GROUP_COUNT; group++)
        if (has[group] && model->family->modules[group])
            groups[count++] = group;
    return count;
}

bool tsr_module_is_in(const tsr_model *model, const tsr_module_spec *spec, uint64_t layer)
{
    return !spec->is_in || spec->is_in(model, layer);
}

bool tsr_module_has_bias(const tsr_model *model, const tsr_module_spec *spec)
{
    return spec->bias && (!*spec->bias || tsr_config_flag(model, spec->bias));
}

float tsr_gain_offset(const tsr_model *model, tsr_tensor_id id)
{
    bool is_gain = id.spec && tsr_module_rank(id.spec) == 1 && !id.spec->is_bare &&
                   tsr_equal(id.suffix, "weight");
    return is_gain && id.spec->role != TSR_DELTA_NORM ? model->family->gain_offset : 0;
}

/* ---- The whole ------------------------------------------------------------------------------ */

const tsr_entry *tsr_model_embedding(const tsr_model *model)
{
    const tsr_entry *found = NULL;
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        if (entry->tensor->shape.rank != 2 || !tsr_ends_with(entry->name, ".weight") ||
            (found && found->tensor->shape.dims[0] >= entry->tensor->shape.dims[0]))
            continue;
        const tsr_module_spec *spec = tsr_model_identify(model, entry->name).spec;
        if (model->family
                ? spec && spec->role == TSR_EMBEDDING
                : tsr_match_any(entry->name,
                                "*word_embeddings.weight *embed_tokens.weight *wte.weight "
                                "*shared.weight *token_embedding.weight *embed_in.weight "
                                "*tok_embeddings.weight backbone.embeddings.weight"))
            found = entry;
    }
    return found;
}

bool tsr_model_is_tied(const tsr_model *model)
{
    return tsr_config_flag(model, "tie_word_embeddings");
}

tsr_json *tsr_model_class(const tsr_model *model)
{
    return tsr_json_at(tsr_json_get(model->config, "architectures"), 0);
}

bool tsr_model_wants_head(const tsr_model *model)
{
    const char *architecture = tsr_json_as_text(tsr_model_class(model));
    return !architecture || tsr_match_any(architecture, "*ForCausalLM *LMHeadModel") ||
           (model->wrapper && tsr_ends_with(architecture, "ForConditionalGeneration"));
}

void tsr_model_omit_buffers(tsr_scope *sc, tsr_model *model)
{
    tsr_table_remove_if(sc, &model->tensors, tsr_is_derived_buffer);
}

uint64_t tsr_model_parameters(tsr_scope *sc, const tsr_model *model)
{
    const size_t *originals = tsr_table_originals(sc, &model->tensors);
    uint64_t count = 0;
    for (size_t i = 0; i < model->tensors.count; i++) {
        const tsr_entry *entry = &model->tensors.at[i];
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        bool is_head = id.spec && id.spec->role == TSR_HEAD && !tsr_equal(id.suffix, "bias"),
             counts = is_head ? !tsr_model_is_tied(model) : id.spec || originals[i] == i;
        if (counts && !tsr_is_derived_buffer(entry->name) && !tsr_is_scale(entry->name))
            count = tsr_add(count, entry->tensor->count * tsr_dtypes[entry->tensor->dtype].values);
    }
    return count;
}

tsr_dtype tsr_model_dtype(const tsr_model *model)
{
    uint64_t bytes[TSR_DTYPE_COUNT] = {0};
    tsr_dtype most = TSR_NO_DTYPE;
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_dtype dtype = entry->tensor->dtype;
        if (!tsr_dtype_is_wide_float(dtype) || tsr_is_scale(entry->name) || tsr_is_codes(entry))
            continue;
        bytes[dtype] += tsr_tensor_bytes(entry->tensor);
        if (bytes[dtype] > bytes[most])
            most = dtype;
    }
    return most;
}

const char *tsr_model_type(const tsr_model *model)
{
    const char *type = tsr_json_get_text(model->config, "model_type");
    return type ? type : "of an unknown family";
}

const tsr_json *tsr_model_metadata(const tsr_model *model)
{
    return model->containers.count ? model->containers.at[0]->metadata : NULL;
}

bool tsr_model_require_config(tsr_scope *sc, const tsr_model *model, tsr_severity severity)
{
    if (model->config_missing)
        tsr_say(sc, severity, "no-config", model->path, "%s" TSR_FIX "%s", model->config_missing,
                model->config_missing_fix);
    return !model->config_missing;
}
