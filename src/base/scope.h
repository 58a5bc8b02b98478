/* Scopes: who owns memory and descriptors, and where findings go.
 *
 * Nearly every function takes a scope. What it returns lives until that scope is freed, so there
 * are no destructors to call and no cleanup labels. Allocation never returns NULL: when memory runs
 * out, control jumps back to tsr_scope_run, which reports it. Two rules keep that safe: hand every
 * other resource to tsr_defer as soon as it exists, and allocate neither under a lock nor in a
 * callback from another library.
 *
 * A scope belongs to one thread. tsr_parallel gives each worker its own. */
#ifndef TSR_BASE_SCOPE_H
#define TSR_BASE_SCOPE_H

#include "tonsor/tonsor.h"

#define TSR_PRINTF(string, first) __attribute__((format(printf, string, first)))
#define TSR_RETURNS_NONNULL __attribute__((returns_nonnull))
#define TSR_COUNT(array) (sizeof(array) / sizeof((array)[0]))

typedef struct tsr_scope tsr_scope;
typedef bool tsr_scope_fn(tsr_scope *sc, void *arg);

/* Reports the failure and returns NULL when memory is short. */
tsr_scope *tsr_scope_new(tsr_context *context);

/* A scope for short-lived data. It goes with its parent; freeing it sooner leaves it empty and
 * ready for more. */
tsr_scope *tsr_scope_child(tsr_scope *parent) TSR_RETURNS_NONNULL;

/* A child whose findings go to another context. */
tsr_scope *tsr_scope_child_of(tsr_scope *parent, tsr_context *context) TSR_RETURNS_NONNULL;

/* Runs the deferred calls, newest first, then releases the memory. */
void tsr_scope_free(tsr_scope *sc);

/* Returns body(sc, arg), or false if memory ran out. Allocation is legal only under this call. */
bool tsr_scope_run(tsr_scope *sc, tsr_scope_fn *body, void *arg);

tsr_context *tsr_scope_context(const tsr_scope *sc);

/* Zeroed memory for `count` items. */
void *tsr_alloc(tsr_scope *sc, size_t count, size_t item_bytes) TSR_RETURNS_NONNULL;
void *tsr_clone(tsr_scope *sc, const void *items, size_t count,
                size_t item_bytes) TSR_RETURNS_NONNULL;
#define TSR_NEW(sc, type) ((type *)tsr_alloc(sc, 1, sizeof(type)))
#define TSR_ARRAY(sc, type, count) ((type *)tsr_alloc(sc, count, sizeof(type)))

/* Has release(resource) called when the scope is freed, and returns the resource. NULL is taken for
 * another library's failure to allocate. */
void *tsr_defer(tsr_scope *sc, void (*release)(void *), void *resource) TSR_RETURNS_NONNULL;

_Noreturn void tsr_out_of_memory(tsr_scope *sc);

/* Work buffers for bulk data: uninitialised, aligned to 64 bytes and reused, so that a loop costs
 * no more than its first turn. They nest: releasing one releases all that were taken after it. */
void *tsr_scratch(tsr_scope *sc, size_t bytes) TSR_RETURNS_NONNULL;
void tsr_scratch_release(tsr_scope *sc, void *buffer);

/* Growing arrays. A zeroed one is empty; TSR_PUSH appends an item, and may move the others.
 *
 *     TSR_VEC(int) primes = {0};
 *     TSR_PUSH(sc, &primes, 2);
 *     TSR_EACH(int, prime, &primes)
 *         sum += *prime; */
#define TSR_VEC(type)                                                                              \
    struct {                                                                                       \
        type *at;                                                                                  \
        size_t count, capacity;                                                                    \
    }
#define TSR_PUSH(sc, vec, ...)                                                                     \
    do {                                                                                           \
        (vec)->at = tsr_reserve(sc, (vec)->at, (vec)->count, &(vec)->capacity, 1,                  \
                                sizeof *(vec)->at); /* NOLINT(bugprone-sizeof-expression) */       \
        (vec)->at[(vec)->count] = __VA_ARGS__;                                                     \
        (vec)->count++;                                                                            \
    } while (0)
/* NOLINTBEGIN(bugprone-macro-parentheses): a type and a declared name take none */
#define TSR_EACH(type, item, vec)                                                                  \
    for (type *item = (vec)->at; item && item < (vec)->at + (vec)->count; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Returns `items`, or a copy of them, with room for `more` after the first `count`. */
void *tsr_reserve(tsr_scope *sc, void *items, size_t count, size_t *capacity, size_t more,
                  size_t item_bytes) TSR_RETURNS_NONNULL;

#endif
