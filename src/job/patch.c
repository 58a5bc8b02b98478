/* patch: open a model and an update, put them together, and save. */
#include "compress/patch.h"

#include "base/context.h"
#include "compress/remodel.h"
#include "compress/sparsity.h"
#include "compress/update.h"
#include "job/given.h"
#include "job/job.h"
#include "layout/open.h"
#include "layout/save.h"

#define SPARSE 0.1 /* a share of zeros that no dense model has */

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_patch_options *options;
} arguments;

static bool replace(tsr_scope *sc, tsr_model *model, tsr_model *update,
                    const tsr_remodelling *remodelling, bool dry_run, tsr_json *report)
{
    tsr_table changes;
    bool remodels = remodelling->config || remodelling->removed.count;
    if ((remodels && !tsr_remodel(sc, model, update, remodelling, dry_run)) ||
        !tsr_patch_apply(sc, model, update, dry_run, &changes))
        return false;
    if (!changes.count && !remodels)
        tsr_warn(sc, "no-change", update->path, "the update is empty, so nothing changes");
    tsr_json_set_count(sc, report, "replaced", changes.count);
    if (!tsr_model_require_values(tsr_scope_muted(sc), model, "count zeros"))
        return true;
    /* As inspect would count them; the model itself keeps its repeats for a plain file. */
    tsr_model *counted = tsr_model_copy(sc, model);
    if (counted->least_kv_heads)
        tsr_model_settle(tsr_scope_muted(sc), counted, dry_run);
    const tsr_zeros *counts = tsr_zeros_count(sc, counted, false);
    if (!counts)
        return false;
    tsr_zeros result = tsr_zeros_in_blocks(counted, counts, NULL),
              updated = tsr_zeros_in_blocks(counted, counts, &changes);
    const char *pattern = tsr_zeros_pattern(sc, result);
    tsr_json_set(sc, report, "update_sparsity", tsr_zeros_share(sc, updated));
    tsr_json_set(sc, report, "sparsity", tsr_zeros_share(sc, result));
    tsr_json_set_text(sc, report, "sparsity_pattern", pattern);
    double sparsity = tsr_json_get_real(report, "sparsity", 0);
    if (sparsity >= SPARSE || tsr_json_get_real(report, "update_sparsity", 0) >= SPARSE)
        tsr_explain_zeros(sc, model, sparsity, pattern);
    return true;
}

static tsr_model *open_update(tsr_scope *sc, const tsr_patch_options *o, tsr_remodelling *r)
{
    bool in_memory = o->tensors || o->config;
    if (in_memory && o->update)
        tsr_fail(sc, "usage", o->update,
                 "an update file cannot go with tensors in memory or with changes to the config");
    else if (!in_memory && (!o->update || !*o->update))
        tsr_fail(sc, "usage", NULL,
                 "patch needs an update" TSR_FIX
                 "pass --update with an update_state_dict.pt, a checkpoint or a LoRA adapter");
    else if (!in_memory)
        return tsr_update_open(sc, o->update);
    else if (!o->config ||
             (r->config = tsr_json_parse(sc, NULL, tsr_bytes_of(o->config), json_type_object)))
        return tsr_update_given(sc, o->tensors, &r->removed);
    return NULL;
}

static tsr_status patch(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_read_options read;
    tsr_write_options write;
    tsr_patch_options options;
    if (!TSR_TAKE(sc, &read, a->read) || !TSR_TAKE(sc, &write, a->write) ||
        !TSR_TAKE(sc, &options, a->options) || !tsr_write_options_check(sc, &write))
        return TSR_FAILED;
    /* The update comes first, being the smaller download. */
    tsr_remodelling remodelling = {0};
    tsr_model *update = open_update(sc, &options, &remodelling);
    tsr_model *model = update ? tsr_model_open(sc, a->source, &read) : NULL;
    if (!model)
        return TSR_FAILED;
    tsr_model_add_inputs(sc, model, update);
    tsr_json_set_text(sc, report, "update", update->path);

    /* Casting first keeps what a wider dtype can hold, and frees FP8 weights of their scales. */
    tsr_dtype dtype = write.dtype ? tsr_dtype_parse(write.dtype) : TSR_NO_DTYPE;
    bool ok = (!tsr_dtype_is_wide_float(dtype) || tsr_model_cast(sc, model, dtype)) &&
              (options.update && tsr_is_adapter(update)
                   ? tsr_lora_merge(sc, model, update, write.dry_run, report)
                   : replace(sc, model, update, &remodelling, write.dry_run, report)) &&
              tsr_model_save(sc, model, a->destination, &write, report);
    return ok ? TSR_OK : TSR_FAILED;
}

tsr_status tsr_patch(tsr_context *context, const char *source, const char *destination,
                     const tsr_read_options *read, const tsr_write_options *write,
                     const tsr_patch_options *options)
{
    return tsr_job_run(context, patch, &(arguments){source, destination, read, write, options});
}
