/* The signs of arithmetic that Tonsor does not know: code that comes with a model, and tensors that
 * its family has no use for. */
#include "model/stock.h"

#include "base/context.h"
#include "model/dropped.h"
#include "model/quantized.h"

/* Other heads on the last hidden state, towers for other inputs, and libraries' bookkeeping. */
#define BESIDE_THE_LOGITS                                                                          \
    "score.* classifier.* qa_outputs.* v_head.* value_head.* multiple_choice_head.* "              \
    "medusa_head.* mtp.* mtp_layers.* vision_tower.* vision_model.* visual.* mm_projector.* "      \
    "multi_modal_projector.* image_newline *_extra_state"

const char *tsr_model_own_code(const tsr_model *model)
{
    static const char *const classes[] = {"AutoModelForCausalLM", "AutoModel", "AutoConfig"};
    const tsr_json *map = tsr_json_get(model->config, "auto_map");
    const char *entry = NULL;
    for (size_t i = 0; !entry && i < TSR_COUNT(classes); i++)
        entry = tsr_json_get_text(map, classes[i]);
    if (!entry || tsr_dropped_loader(model))
        return NULL;
    const char *known = model->family ? model->family->own_code : NULL;
    return known && tsr_match_any(entry, known) ? NULL : entry;
}

bool tsr_model_require_stock_code(tsr_scope *sc, const tsr_model *model, const char *purpose)
{
    const char *type = tsr_model_type(model), *code = tsr_model_own_code(model);
    if (code)
        return tsr_fail(sc, "custom-code", model->path,
                        "cannot %s: the config's auto_map names code of its own, %s, which may "
                        "compute something other than a stock %s" TSR_FIX
                        "if it computes the same, pass --set auto_map=null",
                        purpose, code, type);
    if (model->family && model->family->only_own_code)
        return true;
    TSR_EACH_MEMBER(entry, tsr_json_get(model->config, "auto_map")) {
        if (tsr_after(entry.key, "AutoModel") && !tsr_dropped_loader(model)) {
            tsr_warn(sc, "custom-code", model->path,
                     "the code that the config's auto_map names is passed over, and the model is "
                     "taken as transformers' own %s",
                     model->family && !model->wrapper ? model->family->model_type : type);
            break;
        }
    }
    return true;
}

static bool is_in_its_block(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    tsr_group groups[TSR_GROUP_COUNT];
    for (size_t i = tsr_model_block_groups(sc, model, id.layer, groups); i--;)
        if (groups[i] == id.group)
            return true;
    return false;
}

bool tsr_module_takes_bias(const tsr_model *model, const tsr_module_spec *spec)
{
    return spec->bias || (spec->role == TSR_HEAD && tsr_equal(model->layout, "gguf"));
}

static bool is_used(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    if (!id.spec || (id.in_block && !is_in_its_block(sc, model, id)) ||
        !tsr_module_is_in(model, id.spec, id.layer))
        return false;
    return tsr_equal(id.suffix, "weight") ||
           (tsr_equal(id.suffix, "bias") && tsr_module_takes_bias(model, id.spec));
}

/* Opening has made the scales that a weight uses a part of it. */
static bool is_for_activations(const char *name)
{
    return tsr_is_scale(name) && !strstr(name, "weight_scale");
}

/* What the family is known to store and the decoder not to use, which is no news. */
static bool is_carried(const tsr_model *model, const tsr_entry *entry, tsr_tensor_id id)
{
    const char *spare = model->family->spare, *rest = tsr_after(entry->name, model->prefix);
    if (id.spec)
        return !entry->tensor->count || (spare && tsr_match_any(id.rest, spare));
    if (model->wrapper && (!rest || tsr_after(rest, "visual.")))
        return true;
    return rest && !id.in_block && tsr_match_start(rest, model->family->block, &id.layer);
}

bool tsr_model_require_stock_tensors(tsr_scope *sc, const tsr_model *model)
{
    tsr_strings unknown = {0}, harmless = {0};
    tsr_scope *tmp = tsr_scope_child(sc);
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        bool used = is_used(tmp, model, id);
        tsr_scope_free(tmp);
        if (used && tsr_is_codes(entry) && !tsr_tensor_has_parts(entry->tensor))
            return tsr_fail(sc, "no-scales", model->path,
                            "tensor %s holds %s codes, and has no scales that fit them" TSR_FIX
                            "get the scales that were published with it",
                            entry->name, tsr_dtypes[entry->tensor->dtype].name);
        bool known = used || is_for_activations(entry->name) || tsr_is_derived_buffer(entry->name);
        if (known || is_carried(model, entry, id) || tsr_after(id.rest, "l0_module."))
            continue;
        bool is_aside = tsr_match_any(id.in_block ? entry->name : id.rest, BESIDE_THE_LOGITS);
        tsr_strings *list = is_aside ? &harmless : &unknown;
        TSR_PUSH(sc, list, entry->name);
    }
    if (unknown.count)
        return tsr_fail(sc, "unknown-tensor", model->path,
                        "a stock %s has no use for %s, so running it as one may compute another "
                        "model" TSR_FIX
                        "check the config's model_type, or run the model with its own code",
                        tsr_model_type(model), tsr_join_some(sc, &unknown));
    if (harmless.count)
        tsr_warn(sc, "skipped", model->path,
                 "it is run as a stock %s model, without %s, on which no logit of a text depends",
                 tsr_model_type(model), tsr_join_some(sc, &harmless));
    return true;
}
