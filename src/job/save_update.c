/* Writing a caller's tensors by themselves. */
#include "base/context.h"
#include "edit/patch/update.h"
#include "job/job.h"
#include "job/memory_tensors.h"

typedef struct {
    const char *destination;
    const tsr_write_options *write;
    const tsr_memory_tensor *const *tensors;
} arguments;

static bool options_apply(tsr_scope *sc, const tsr_write_options *w)
{
    return !(w->layout || w->dtype || w->max_shard_bytes || w->checklist || w->instruct ||
             w->chat_template || w->ranks || w->text_only) ||
           tsr_fail(sc, "usage", NULL, "only force, dry_run and no_sync apply to an update file");
}

static bool removes_nothing(tsr_scope *sc, const tsr_strings *removed)
{
    return !removed->count || tsr_fail(sc, "cannot-express", NULL,
                                       "an update file only replaces tensors, and cannot remove %s",
                                       tsr_join_some(sc, removed));
}

static tsr_status save_update(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_write_options write;
    tsr_strings removed = {0};
    if (!TSR_TAKE(sc, &write, a->write) || !options_apply(sc, &write))
        return TSR_FAILED;
    tsr_model *update = tsr_update_from_memory(sc, a->tensors, &removed);
    bool ok = update && removes_nothing(sc, &removed) &&
              tsr_update_save(sc, update, a->destination, &write, report);
    return ok ? TSR_OK : TSR_FAILED;
}

tsr_status tsr_save_update(tsr_context *context, const char *destination,
                           const tsr_write_options *write, const tsr_memory_tensor *const *tensors)
{
    return tsr_job_run(context, save_update, &(arguments){destination, write, tensors});
}
