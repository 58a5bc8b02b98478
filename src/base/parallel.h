/* Running independent tasks on several threads. */
#ifndef TSR_BASE_PARALLEL_H
#define TSR_BASE_PARALLEL_H

#include "base/scope.h"

/* `sc` is the worker's own, and ends with the run. */
typedef bool tsr_task_fn(tsr_scope *sc, void *arg, size_t index);

/* Starts tasks 0 to count - 1 in order, and no more once one has failed. The calling thread works
 * too, so the run completes even where no thread can be started. */
bool tsr_parallel(tsr_scope *sc, size_t count, tsr_task_fn *task, void *arg);

#endif
