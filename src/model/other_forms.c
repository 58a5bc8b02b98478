/* Telling a form that the tables lack from a damaged model, which has no tensor that is new. */
#include "model/other_forms.h"

#include "base/context.h"
#include "model/config.h"
#include "model/quantized.h"

static bool is_strange(const tsr_entry *entry, tsr_tensor_id id)
{
    if (!id.in_block || tsr_is_derived_buffer(entry->name) || tsr_is_scale(entry->name))
        return false;
    if (!id.spec)
        return true;
    const tsr_shape *shape = &entry->tensor->shape;
    if (id.spec->role == TSR_DELTA_CONV) /* MLX has the taps second, and adds 1 to the gains */
        return shape->rank == 3 && shape->dims[1] > 1 && shape->dims[2] == 1;
    return id.spec->is_bare && tsr_ends_with(entry->name, ".weight");
}

/* One in a block that the table has no place for; or any, if none is in a block. */
static const tsr_entry *strange_tensor(const tsr_model *model)
{
    bool has_blocks = false;
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (is_strange(entry, id))
            return entry;
        has_blocks |= id.in_block;
    }
    return has_blocks || !model->tensors.count ? NULL : &model->tensors.at[0];
}

void tsr_model_disown_if_other_form(tsr_scope *sc, tsr_model *model, const tsr_table *stored)
{
    if (!model->family || tsr_config_is_inferable(model) || model->incomplete ||
        model->config_missing)
        return;
    tsr_scope *muted = tsr_scope_muted(sc);
    tsr_dims_read(muted, model); /* to know its prediction layers */
    const tsr_entry *strange = strange_tensor(model);
    if (!strange || tsr_model_check(muted, tsr_model_copy(muted, model)))
        return;
    bool has_own_loader = tsr_model_is_packed(model) || tsr_json_get(model->config, "auto_map") ||
                          tsr_equal(tsr_json_get_text(tsr_model_metadata(model), "format"), "mlx");
    tsr_say(sc, has_own_loader ? TSR_NOTE : TSR_WARNING, "other-form", model->path,
            "the tensors, such as %s, are not stored as transformers stores a %s model's, so it is "
            "taken as of no known family, and cannot be run",
            strange->name, tsr_model_type(model));
    model->tensors = *stored;
    model->dims = (tsr_dims){0};
    model->predictors = 0;
    tsr_model_set_family(sc, model, NULL);
}
