/* eval --task: from its options to tasks, a report, and the file of --save-items. */
#include "job/eval_tasks.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/file.h"
#include "base/path.h"
#include "base/team.h"
#include "data/sources.h"
#include "layout/destination.h"

/* ---- Options -------------------------------------------------------------------------------- */

static const char *needless_option(const tsr_eval_options *o)
{
    return o->shots                            ? "--shots"
           : o->shot_files && o->shot_files[0] ? "--shots-from"
           : o->limit                          ? "--limit"
           : o->save_items                     ? "--save-items"
                                               : NULL;
}

static bool check_options(tsr_scope *sc, const tsr_eval_options *o)
{
    if (o->shots < 0 || o->limit < 0)
        return tsr_fail(sc, "usage", NULL, "--shots and --limit cannot be negative");
    if (!(o->tasks && o->tasks[0]) && needless_option(o))
        return tsr_fail(sc, "usage", NULL, "%s is for tasks" TSR_FIX "pass --task NAME=FILE",
                        needless_option(o));
    if (o->shot_files && o->shot_files[0] && !o->shots)
        return tsr_fail(sc, "usage", NULL,
                        "--shots-from gives examples, and none are asked for" TSR_FIX
                        "pass --shots N");
    return !o->force || o->save_items ||
           tsr_fail(sc, "usage", NULL, "--force is for the file of --save-items");
}

static bool split(tsr_scope *sc, const char *option, const char *text, const char **name,
                  const char **path)
{
    const char *equals = strchr(text, '=');
    if (!equals || equals == text || !equals[1])
        return tsr_fail(sc, "usage", NULL,
                        "%s takes NAME=FILE, not '%s'" TSR_FIX
                        "name the file's benchmark, as in piqa=valid.jsonl, or any other for your "
                        "own items",
                        option, text);
    *name = tsr_substring(sc, text, (size_t)(equals - text));
    *path = equals + 1;
    return true;
}

static tsr_task *task_named(const tsr_task_job *job, const char *name)
{
    TSR_EACH(tsr_task, task, &job->tasks)
        if (tsr_equal(task->name, name))
            return task;
    return NULL;
}

/* ---- Reading -------------------------------------------------------------------------------- */

static bool read_items(tsr_scope *sc, tsr_task_job *job, const tsr_task *task, const char *path,
                       tsr_items *items)
{
    if (!tsr_items_read(job->items, task->benchmark, path, &job->memory, items))
        return false;
    for (const tsr_item *item = items->at; item < items->at + items->count; item++)
        if (item == items->at || item->place.path != item[-1].place.path)
            TSR_PUSH(sc, &job->inputs, tsr_format(sc, "%s", item->place.path));
    return true;
}

static bool add_task(tsr_scope *sc, tsr_task_job *job, const char *text)
{
    tsr_task task = {.shots = (size_t)job->options->shots, .seed = job->engine->seed};
    if (!split(sc, "--task", text, &task.name, &task.path))
        return false;
    if (task_named(job, task.name))
        return tsr_fail(sc, "usage", NULL,
                        "there are two tasks named '%s'" TSR_FIX
                        "put their files in one folder, and pass that",
                        task.name);
    task.benchmark = tsr_benchmark_named(sc, task.name);
    if (!read_items(sc, job, &task, task.path, &task.items))
        return false;
    TSR_PUSH(sc, &job->tasks, task);
    return true;
}

static bool add_examples(tsr_scope *sc, tsr_task_job *job, const char *text)
{
    const char *name, *path;
    if (!split(sc, "--shots-from", text, &name, &path))
        return false;
    tsr_task *task = task_named(job, name);
    if (!task || task->examples.count)
        return tsr_fail(sc, "usage", NULL, "--shots-from names '%s'%s", name,
                        task ? " twice" : ", and no --task does");
    return read_items(sc, job, task, path, &task->examples);
}

bool tsr_task_job_read(tsr_scope *sc, tsr_task_job *job)
{
    const tsr_eval_options *o = job->options;
    if (!check_options(sc, o))
        return false;
    job->items = tsr_scope_child(sc);
    for (const char *const *text = o->tasks; text && *text; text++)
        if (!add_task(sc, job, *text))
            return false;
    for (const char *const *text = o->shot_files; text && *text; text++)
        if (!add_examples(sc, job, *text))
            return false;
    TSR_EACH(tsr_task, task, &job->tasks) {
        if (!task->examples.count)
            task->examples = task->items;
        if (o->limit)
            task->items.count = tsr_min(task->items.count, (uint64_t)o->limit);
    }
    return true;
}

/* ---- Running -------------------------------------------------------------------------------- */

static tsr_task_run run_of(const tsr_task_job *job)
{
    return (tsr_task_run){job->tasks.at, job->tasks.count, (size_t)job->engine->window_tokens,
                          job->memory};
}

bool tsr_task_job_run_base(tsr_task_job *job, const tsr_model *base)
{
    if (job->tasks.count)
        job->base = tsr_tasks_run(job->items, run_of(job), base, &(uint64_t){0});
    return !job->tasks.count || job->base;
}

bool tsr_task_job_run(tsr_scope *sc, tsr_task_job *job, const tsr_evaluation *models,
                      uint64_t *tokens, tsr_json *report)
{
    if (!job->tasks.count)
        return true;
    tsr_task_run run = run_of(job);
    if (!models->sequences.file)
        run.memory.bytes += tsr_sequences_tokens(models->sequences) * sizeof(uint32_t);
    tsr_task_results results = {.model = tsr_tasks_run(job->items, run, models->model, tokens)};
    if (results.model && models->base)
        results.base =
            job->base ? job->base : tsr_tasks_run(job->items, run, models->base, &(uint64_t){0});
    if (!results.model || (models->base && !results.base))
        return false;

    tsr_json *by_name = tsr_json_set(sc, report, "tasks", tsr_json_object(sc));
    TSR_EACH(const tsr_task, task, &job->tasks) {
        tsr_json_set(sc, by_name, task->name, tsr_task_describe(sc, task, results));
        if (job->stage)
            tsr_task_put_items(sc, &job->saved, task, results);
        results.model += tsr_task_choices(task);
        if (results.base)
            results.base += tsr_task_choices(task);
    }
    tsr_scope_free(job->items);
    return true;
}

/* ---- Saving --------------------------------------------------------------------------------- */

static bool check_place(tsr_scope *sc, const tsr_task_job *job)
{
    const char *path = job->stage->destination;
    if (tsr_path_is_folder(path) || tsr_ends_with(job->options->save_items, "/"))
        return tsr_fail(sc, "bad-destination", path,
                        "--save-items writes a file, and this is a folder" TSR_FIX
                        "name a file in it");
    return tsr_destination_check_existing(sc, job->stage, NULL, NULL, job->options->force,
                                          &(bool){false});
}

bool tsr_task_job_claim(tsr_scope *sc, tsr_task_job *job, const tsr_evaluation *models)
{
    if (!job->options->save_items || !tsr_team_leads(sc))
        return true;
    job->stage = tsr_stage_locate(sc, job->options->save_items);
    if (!job->stage || !tsr_destination_is_allowed(sc, job->stage))
        return false;
    tsr_data_list_inputs(sc, job->engine, &job->inputs);
    return tsr_destination_spares(sc, job->stage, models->model, job->inputs) &&
           (!models->base ||
            tsr_destination_spares(sc, job->stage, models->base, (tsr_strings){0})) &&
           check_place(sc, job) && tsr_stage_claim(sc, job->stage);
}

static bool write_staged(tsr_scope *sc, const tsr_stage *stage, tsr_bytes content)
{
    int fd = tsr_path_remove(stage->fresh) /* which a dead run may have left */
                 ? open(stage->fresh, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)
                 : -1;
    if (fd >= 0)
        tsr_defer_close(sc, fd);
    return (fd >= 0 && tsr_write_at(fd, 0, content.at, content.size) && fsync(fd) == 0) ||
           tsr_fail_errno(sc, stage->destination, "write");
}

bool tsr_task_job_publish(tsr_scope *sc, const tsr_task_job *job)
{
    tsr_stage *stage = job->stage;
    return !stage ||
           (write_staged(sc, stage, tsr_buffer_bytes(&job->saved)) && check_place(sc, job) &&
            tsr_stage_publish(sc, stage, tsr_path_exists(stage->destination), true));
}
