/* Running independent tasks on several threads. */
#ifndef TSR_BASE_PARALLEL_H
#define TSR_BASE_PARALLEL_H

#include "base/scope.h"

/* `sc` is the worker's own, and lasts as long as its pool. */
typedef bool tsr_task_fn(tsr_scope *sc, void *arg, size_t index);

typedef struct tsr_pool tsr_pool;

/* As many workers as the caller allows, up to `most`, until the scope ends. The calling thread is
 * one of them, so work gets done even where no thread can be started. */
tsr_pool *tsr_pool_new(tsr_scope *sc, size_t most);
size_t tsr_pool_size(const tsr_pool *pool);

/* Starts tasks 0 to count - 1 in order, and no more once one has failed. */
bool tsr_pool_run(tsr_pool *pool, size_t count, tsr_task_fn *task, void *arg);

/* One run on a pool of its own, of a size that suits work on files. */
bool tsr_parallel(tsr_scope *sc, size_t count, tsr_task_fn *task, void *arg);

#endif
