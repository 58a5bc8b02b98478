/* Finding and removing the layers that predict further tokens. */
#include "model/predictors.h"

#include "base/context.h"
#include "model/config.h"

bool tsr_is_of_predictor(const tsr_model *model, const char *name)
{
    uint64_t layer;
    const char *rest = model->predictors ? tsr_after(name, model->prefix) : NULL;
    return (rest && tsr_match_start(rest, model->family->block, &layer) &&
            layer >= model->dims.layers) ||
           tsr_match_any(name, "mtp.* model.mtp.* language_model.mtp.* model.language_model.mtp.*");
}

static void forget_in_config(tsr_scope *sc, tsr_model *model)
{
    const tsr_json *config = tsr_decoder_config(model);
    bool was_stated = false;
    TSR_EACH_MEMBER(member, tsr_json_copy(sc, config)) {
        if (tsr_is_one_of(member.key,
                          "num_nextn_predict_layers num_mtp_layers mtp_num_hidden_layers")) {
            tsr_config_set_count(sc, model, member.key, 0);
            was_stated = true;
        } else if (tsr_is_one_of(member.key, "layer_types mlp_layer_types") && member.value) {
            tsr_json *own = tsr_json_array(sc);
            for (uint64_t layer = 0; layer < model->dims.layers; layer++)
                tsr_json_push(sc, own, tsr_json_at(member.value, layer));
            tsr_config_set(sc, model, member.key, own);
        }
    }
    if (!was_stated && model->family->has_predictors) /* whose default is one */
        tsr_config_set_count(sc, model, "num_nextn_predict_layers", 0);
}

bool tsr_model_forget_predictors(tsr_scope *sc, tsr_model *model)
{
    tsr_table kept = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (!tsr_is_of_predictor(model, entry->name))
            tsr_table_add(sc, &kept, entry->name, entry->tensor);
    if (kept.count == model->tensors.count)
        return false;
    model->tensors = kept;
    model->predictors = 0;
    forget_in_config(sc, model);
    return true;
}

void tsr_model_remove_predictors(tsr_scope *sc, tsr_model *model)
{
    if (tsr_model_forget_predictors(sc, model))
        tsr_warn(
            sc, "left-out", model->path,
            "the layers that predict further tokens do not fit the new widths, and are left out; "
            "no logit depends on them, but speculative decoding cannot use them any more");
}
