/* Guarding what is at the destination. */
#include "layout/destination.h"

#include <sys/stat.h>

#include "base/context.h"
#include "base/path.h"

/* The absolute path of the entry itself, even if it is a link. */
static const char *own_path(tsr_scope *sc, const char *path)
{
    const char *folder = tsr_path_real(sc, tsr_path_parent(sc, path));
    return folder ? tsr_path_join(sc, folder, tsr_path_name(path)) : NULL;
}

/* By identity rather than by name, so that a bind mount cannot hide it. */
static bool lies_within(tsr_scope *sc, const char *path, const struct stat *target)
{
    for (; path && !tsr_equal(path, "/"); path = tsr_path_parent(sc, path)) {
        struct stat status;
        if (lstat(path, &status) == 0 && status.st_dev == target->st_dev &&
            status.st_ino == target->st_ino)
            return true;
    }
    return false;
}

bool tsr_destination_spares_inputs(tsr_scope *sc, const tsr_stage *stage, const tsr_model *model,
                                   const tsr_plan *plan)
{
    struct stat target;
    if (lstat(stage->destination, &target) != 0)
        return true;
    tsr_strings inputs = model->inputs;
    inputs.capacity = inputs.count; /* so that pushing copies */
    tsr_files read = tsr_plan_inputs(sc, plan);
    for (size_t i = 0; i < model->containers.count; i++)
        TSR_PUSH(sc, &inputs, model->containers.at[i]->path);
    for (size_t i = 0; i < read.count; i++)
        TSR_PUSH(sc, &inputs, read.at[i]->path);

    tsr_scope *brief = tsr_scope_child(sc);
    TSR_EACH(const char *, input, &inputs) {
        if (lies_within(brief, own_path(brief, *input), &target) ||
            lies_within(brief, tsr_path_real(brief, *input), &target))
            return tsr_fail(
                sc, "overwrites-input", stage->destination,
                "writing here would replace the input %s, which even --force never does" TSR_FIX
                "choose another destination",
                *input);
        tsr_scope_free(brief);
    }
    return true;
}

static bool plan_has_folder(const tsr_plan *plan, const char *name)
{
    for (size_t i = 0; i < plan->outputs.count; i++) {
        const char *rest = tsr_after(plan->outputs.at[i]->name, name);
        if (rest && *rest == '/')
            return true;
    }
    return false;
}

/* A checkpoint has weights under some layout's own names, and no folders but a checkpoint's. */
static bool is_checkpoint(tsr_scope *sc, const char *path, const tsr_plan *plan)
{
    tsr_listing folder = {.path = path};
    tsr_sources bids = {0};
    if (!tsr_folder_list(sc, path, &folder.names))
        return false;
    for (size_t i = 0; tsr_layout_at(i); i++)
        if (tsr_layout_at(i)->is_folder)
            tsr_layout_at(i)->find(sc, &folder, &bids);
    const char *stranger = NULL;
    TSR_EACH(const char *, name, &folder.names)
        if (tsr_path_is_folder(tsr_path_join(sc, path, *name)) && !plan_has_folder(plan, *name) &&
            !tsr_match_any(
                *name,
                "original consolidated.#* #_* additional_chat_templates onnx __pycache__ .cache "
                "lost+found .*" TSR_STAGE_SUFFIX "*"))
            stranger = *name;
    return (bids.count && !stranger) ||
           tsr_fail(sc, "not-a-checkpoint", path,
                    "--force replaces only a checkpoint, and this folder %s%s" TSR_FIX
                    "choose another destination, or delete this one yourself",
                    bids.count ? "also holds the folder " : "holds none",
                    bids.count ? stranger : "");
}

bool tsr_destination_is_free(tsr_scope *sc, const tsr_stage *stage, const tsr_plan *plan,
                             bool force, bool *replace)
{
    const char *path = stage->destination;
    bool is_folder = tsr_path_is_folder(path);
    *replace = tsr_path_exists(path) && !(is_folder && tsr_folder_is_empty(sc, path));
    if (!*replace)
        return true;
    if (!force)
        return tsr_fail(sc, "exists", path,
                        "the destination already exists" TSR_FIX
                        "pass --force to replace it, or choose another");
    if (is_folder)
        return is_checkpoint(sc, path, plan);
    return tsr_path_is_file(path) || !tsr_path_real(sc, path) ||
           tsr_fail(sc, "not-a-checkpoint", path,
                    "the destination is a device, a pipe or a socket");
}
