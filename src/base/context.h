/* Telling the caller: findings, progress and the report. All of it is safe in any thread.
 *
 * A function that fails calls tsr_fail and returns false or NULL. One that can go on after a
 * failure does so, and `doctor` is simply the list of what opening said. */
#ifndef TSR_BASE_CONTEXT_H
#define TSR_BASE_CONTEXT_H

#include "base/scope.h"

/* In a finding's format, parts the message from the step that mends it:
 *
 *     return tsr_fail(sc, "truncated", path, "%zu bytes are missing" TSR_FIX "fetch it again", n);
 */
#define TSR_FIX "\n"

/* `code` is a string literal that docs/messages.md lists; `path` may be NULL. Control characters in
 * the arguments are escaped, so names from a file can be passed as they are. */
void tsr_say(tsr_scope *sc, tsr_severity severity, const char *code, const char *path,
             const char *format, ...) TSR_PRINTF(5, 6);

static inline bool tsr_false(void)
{
    return false;
}

#define tsr_note(sc, ...) tsr_say(sc, TSR_NOTE, __VA_ARGS__)
#define tsr_warn(sc, ...) tsr_say(sc, TSR_WARNING, __VA_ARGS__)
#define tsr_fail(sc, ...) (tsr_say(sc, TSR_ERROR, __VA_ARGS__), tsr_false())

/* Reports errno as "cannot <action>: <reason>", under the code that fits it. */
void tsr_say_errno(tsr_scope *sc, const char *path, const char *action);
#define tsr_fail_errno(sc, path, action) (tsr_say_errno(sc, path, action), tsr_false())

/* A scope that reports to a context of its own, for attempts whose failure need not be reported.
 * Like a child, it goes with its parent. */
tsr_scope *tsr_scope_muted(tsr_scope *parent);

/* Says again, as warnings, the errors that a muted scope met, each after `preface`. */
void tsr_relay_as_warnings(tsr_scope *sc, const tsr_scope *muted, const char *preface);

/* False, with an error, once the caller has cancelled. */
bool tsr_keep_going(tsr_scope *sc);

/* `task` is a verb such as "writing", and must outlive the work. Advancing returns what
 * tsr_keep_going does. */
void tsr_progress_start(tsr_scope *sc, const char *task, uint64_t total_bytes);
bool tsr_progress_advance(tsr_scope *sc, uint64_t bytes);

/* For a task that does not start from nothing, or whose words or total change as it goes. */
void tsr_progress_set(tsr_scope *sc, const char *task, uint64_t done, uint64_t total);

/* The most threads that the caller allows, or else this rank's share of its cores; at least 1. */
int tsr_thread_count(const tsr_scope *sc);

/* For the code that starts and ends a public call. */
void tsr_context_begin(tsr_context *context);
bool tsr_context_set_report(tsr_context *context, const char *json);
void tsr_context_out_of_memory(tsr_context *context);

/* For a call that failed: gives it a reason, if all that went wrong was muted. */
void tsr_context_ensure_error(tsr_context *context);

/* Copies a finding, but for its code. */
void tsr_context_add(tsr_context *context, const tsr_finding *finding);

/* The context's membership of a team: NULL, or one block that it frees. */
typedef struct tsr_member tsr_member;
tsr_member **tsr_context_member(tsr_context *context);

#endif
