/* Workers that take task numbers from one counter. */
#include "base/parallel.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/checked.h"
#include "base/context.h"

/* The work is bound by storage long before this, and each worker holds buffers. */
enum { MAX_WORKERS = 12, STACK_BYTES = 1 << 20 };

typedef struct {
    tsr_context *context;
    tsr_task_fn *task;
    void *arg;
    size_t count;
    atomic_size_t next;
    atomic_bool failed;
} run;

static bool take_tasks(tsr_scope *sc, void *arg)
{
    run *r = arg;
    for (size_t i; !atomic_load(&r->failed) && (i = atomic_fetch_add(&r->next, 1)) < r->count;)
        if (!tsr_keep_going(sc) || !r->task(sc, r->arg, i))
            return false;
    return true;
}

static void *work(void *arg)
{
    run *r = arg;
    tsr_scope *sc = tsr_scope_new(r->context);
    if (!sc || !tsr_scope_run(sc, take_tasks, r))
        atomic_store(&r->failed, true);
    tsr_scope_free(sc);
    return NULL;
}

bool tsr_parallel(tsr_scope *sc, size_t count, tsr_task_fn *task, void *arg)
{
    run r = {.context = tsr_scope_context(sc), .task = task, .arg = arg, .count = count};
    size_t workers = tsr_min(tsr_min((size_t)tsr_thread_count(sc), MAX_WORKERS), count);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_t helpers[MAX_WORKERS];
    size_t started = 0;
    while (started + 1 < workers && pthread_create(&helpers[started], &attributes, work, &r) == 0)
        started++;
    pthread_attr_destroy(&attributes);

    work(&r);
    while (started)
        pthread_join(helpers[--started], NULL);
    return !atomic_load(&r.failed);
}
