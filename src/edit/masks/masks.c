/* From a checkpoint's logits to the deterministic masks that LLM-Shearing exports with. */
#include "edit/masks/masks.h"

#include <math.h>

#include "base/context.h"
#include "edit/masks/hard_concrete.h"
#include "layout/composer/composer.h"

typedef struct {
    const char *name, *target_key, *option;
    uint64_t rows, width, target;
} description;

static bool read_mask(tsr_scope *sc, const tsr_model *model, description d, tsr_mask *mask)
{
    const char *name = tsr_format(sc, TSR_MASK_PREFIX "masks.%s.z_loga", d.name);
    const tsr_tensor *logits = tsr_table_get(&model->tensors, name);
    uint64_t count = d.rows * d.width;
    *mask = (tsr_mask){d.rows, d.width, TSR_ARRAY(sc, float, count), logits != NULL};
    if (!logits) {
        for (uint64_t i = 0; i < count; i++)
            mask->factors[i] = 1;
        return true;
    }
    if (logits->count != count || !tsr_dtype_is_wide_float(logits->dtype))
        return tsr_fail(sc, "shape-mismatch", model->path,
                        "expected %s to hold %" PRIu64 " by %" PRIu64 " floats, found %s %s", name,
                        d.rows, d.width, tsr_dtypes[logits->dtype].name,
                        tsr_shape_text(sc, logits->shape));
    if (d.target > d.width)
        return tsr_fail(sc, "impossible", model->path,
                        "the target's %s is %" PRIu64 ", but the model has only %" PRIu64 TSR_FIX
                        "choose %s from 1 to %" PRIu64,
                        d.target_key, d.target, d.width, d.option, d.width);
    if (!tsr_tensor_read(sc, tsr_tensor_cast(sc, logits, TSR_F32, name), 0, count, mask->factors))
        return false;
    for (uint64_t i = 0; i < count; i++)
        if (isnan(mask->factors[i]))
            return tsr_fail(sc, "not-finite", model->path,
                            "%s has NaN: the run diverged" TSR_FIX "use an earlier checkpoint",
                            name);

    uint64_t tied = 0;
    for (uint64_t row = 0; row < d.rows; row++)
        tied += tsr_concrete_settle(sc, mask->factors + row * d.width, d.width, d.target);
    if (tied)
        tsr_note(sc, "mask-ties", model->path,
                 "in %" PRIu64
                 " rows of the %s mask the cut falls among equal logits; the earlier units "
                 "are kept, and LLM-Shearing may keep others",
                 tied, d.name);
    return true;
}

/* Takes the masks and their multipliers out, and refuses any mask that was not read. */
static bool remove_masks(tsr_scope *sc, tsr_model *model, const tsr_mask *masks)
{
    tsr_table kept = {0};
    tsr_strings found = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        if (!tsr_after(entry->name, TSR_MASK_PREFIX))
            tsr_table_add(sc, &kept, entry->name, entry->tensor);
        else if (tsr_ends_with(entry->name, ".z_loga"))
            TSR_PUSH(sc, &found, entry->name);
    }
    model->tensors = kept;
    size_t read = 0;
    for (tsr_mask_kind kind = 0; kind < TSR_MASK_COUNT; kind++)
        read += masks[kind].trained;
    return read == found.count ||
           tsr_fail(sc, "unsupported", model->path,
                    "Tonsor folds the masks hidden, head, intermediate, layer, head_layer and mlp, "
                    "and there are others among %s",
                    tsr_join(sc, &found, ", "));
}

bool tsr_masks_read(tsr_scope *sc, tsr_model *model, const tsr_dims *target,
                    tsr_mask masks[TSR_MASK_COUNT])
{
    const tsr_dims *d = &model->dims;
    const description all[TSR_MASK_COUNT] = {
        [TSR_MASK_HIDDEN] = {"hidden", "d_model", "--hidden", 1, d->hidden, target->hidden},
        [TSR_MASK_HEAD] = {"head", "n_heads", "--heads", d->layers, d->heads, target->heads},
        [TSR_MASK_FFN] = {"intermediate", "intermediate_size", "--ffn", d->layers, d->ffn,
                          target->ffn},
        [TSR_MASK_LAYER] = {"layer", "n_layers", "--layers", 1, d->layers, target->layers},
        [TSR_MASK_ATTN] = {"head_layer", "n_layers", "--layers", 1, d->layers, target->layers},
        [TSR_MASK_MLP] = {"mlp", "n_layers", "--layers", 1, d->layers, target->layers},
    };
    const tsr_py *run = tsr_run_config(sc, model);
    tsr_strings untargeted = {0};
    for (tsr_mask_kind kind = 0; kind < TSR_MASK_COUNT; kind++) {
        description own = all[kind];
        if (!own.target)
            tsr_py_as_count(
                tsr_run_config_get(
                    sc, run, tsr_format(sc, "model.l0_module.target_model.%s", own.target_key)),
                &own.target);
        if (!read_mask(sc, model, own, &masks[kind]))
            return false;
        if (masks[kind].trained && !own.target)
            TSR_PUSH(sc, &untargeted, own.option);
    }

    bool layers_trained = masks[TSR_MASK_LAYER].trained || masks[TSR_MASK_ATTN].trained ||
                          masks[TSR_MASK_MLP].trained;
    for (tsr_mask_kind kind = 0; kind <= TSR_MASK_LAYER; kind++)
        if (all[kind].target && all[kind].target != all[kind].width &&
            !(kind == TSR_MASK_LAYER ? layers_trained : masks[kind].trained))
            return tsr_fail(sc, "impossible", model->path,
                            "the run trained no %s mask, so that size stays %" PRIu64 TSR_FIX
                            "leave out %s",
                            all[kind].name, all[kind].width, all[kind].option);
    if (untargeted.count && !run)
        return tsr_fail(
            sc, "no-config", model->path,
            "there is no config.pt beside the checkpoint to give the target shape" TSR_FIX
            "put the run's config.pt there, or pass %s",
            tsr_join(sc, &untargeted, ", "));
    if (untargeted.count)
        tsr_note(
            sc, "assumed", model->path,
            "the run has no target shape, so each mask drops as many units as its logits imply");
    return remove_masks(sc, model, masks);
}
