/* The context: a call's settings, and what it leaves for the caller. */
#include "base/context.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/cores.h"
#include "base/limits.h"
#include "base/str.h"
#include "base/team.h"
#include "base/utf8.h"

enum { TEXT_BYTES = 4096 }; /* of a message and its fix; a longer one ends in "..." */

struct tsr_context {
    int threads;
    tsr_member *member;
    tsr_finding_fn *on_finding;
    tsr_progress_fn *on_progress;
    void *finding_user, *progress_user;
    atomic_bool cancelled; /* until a call notices */
    atomic_bool stopping;  /* from then until the next call */
    atomic_bool ran_out;   /* of memory, here or in a context muted for it */
    tsr_context *outer;    /* the one that this is muted for, or NULL */
    tsr_context *waiting;  /* holds the caller's warnings until the next call */

    pthread_mutex_t lock; /* over the callbacks and all that follows */
    const tsr_finding *findings[TSR_MAX_FINDINGS + 1];
    size_t finding_count;
    const char *task;
    uint64_t done_bytes, total_bytes;
    char *report;
};

/* Findings that must be possible without memory. */
static const tsr_finding out_of_memory = {TSR_ERROR, "out-of-memory", "", "out of memory", ""};
static const tsr_finding interrupted = {TSR_ERROR, "interrupted", "", "interrupted", ""};
static const tsr_finding too_many = {TSR_ERROR, "limit", "",
                                     "there are more errors than can be listed", ""};
static const char report_without_memory[] =
    "{\"report_version\": 1, \"findings\": [{\"severity\": \"error\", \"code\": \"out-of-memory\", "
    "\"path\": \"\", \"message\": \"out of memory\", \"fix\": \"\"}]}\n";

static bool is_constant(const tsr_finding *finding)
{
    return finding == &out_of_memory || finding == &interrupted || finding == &too_many;
}

tsr_context *tsr_context_new(void)
{
    tsr_context *context = calloc(1, sizeof *context);
    if (context)
        pthread_mutex_init(&context->lock, NULL);
    return context;
}

static void forget_last_call(tsr_context *context)
{
    for (size_t i = 0; i < context->finding_count; i++)
        if (!is_constant(context->findings[i]))
            free((void *)context->findings[i]);
    context->finding_count = 0;
    free(context->report);
    context->report = NULL;
}

void tsr_context_begin(tsr_context *context)
{
    atomic_store(&context->stopping, false);
    atomic_store(&context->ran_out, false);
    forget_last_call(context);
    for (size_t i = 0; context->waiting && i < context->waiting->finding_count; i++)
        tsr_context_add(context, context->waiting->findings[i]);
    tsr_context_free(context->waiting);
    context->waiting = NULL;
}

void tsr_context_warn(tsr_context *context, const char *code, const char *message, const char *fix)
{
    if (!context->waiting)
        context->waiting = tsr_context_new();
    if (context->waiting)
        tsr_context_add(context->waiting, &(tsr_finding){TSR_WARNING, code, "", message, fix});
}

void tsr_context_free(tsr_context *context)
{
    if (!context)
        return;
    forget_last_call(context);
    tsr_context_free(context->waiting);
    pthread_mutex_destroy(&context->lock);
    free(context->member);
    free(context);
}

void tsr_context_set_threads(tsr_context *context, int threads)
{
    context->threads = threads;
}

void tsr_context_on_finding(tsr_context *context, tsr_finding_fn *callback, void *user)
{
    context->on_finding = callback;
    context->finding_user = user;
}

void tsr_context_on_progress(tsr_context *context, tsr_progress_fn *callback, void *user)
{
    context->on_progress = callback;
    context->progress_user = user;
}

void tsr_context_cancel(tsr_context *context)
{
    atomic_store(&context->cancelled, true);
}

tsr_member **tsr_context_member(tsr_context *context)
{
    return &context->member;
}

const tsr_finding *tsr_context_finding(const tsr_context *context, size_t index)
{
    return index < context->finding_count ? context->findings[index] : NULL;
}

const tsr_finding *tsr_context_error(const tsr_context *context)
{
    for (size_t i = 0; i < context->finding_count; i++)
        if (context->findings[i]->severity == TSR_ERROR)
            return context->findings[i];
    return NULL;
}

const char *tsr_context_report(const tsr_context *context)
{
    if (context->report)
        return context->report;
    return tsr_context_error(context) ? report_without_memory : "{\"report_version\": 1}\n";
}

bool tsr_context_set_report(tsr_context *context, const char *json)
{
    free(context->report);
    context->report = strdup(json);
    if (!context->report)
        tsr_context_out_of_memory(context);
    return context->report != NULL;
}

/* Workers that trip over the same thing say it once. An error is not a repeat of a warning. */
static bool already_said(const tsr_context *context, const tsr_finding *finding)
{
    for (size_t i = 0; i < context->finding_count; i++) {
        const tsr_finding *said = context->findings[i];
        if (said->severity >= finding->severity && tsr_equal(said->code, finding->code) &&
            tsr_equal(said->message, finding->message) && tsr_equal(said->path, finding->path))
            return true;
    }
    return false;
}

/* Takes ownership. The last slot is kept for an error, so that a full list cannot hide one. */
static void record(tsr_context *context, const tsr_finding *finding)
{
    pthread_mutex_lock(&context->lock);
    const tsr_finding *kept = finding;
    if (context->finding_count > TSR_MAX_FINDINGS || already_said(context, finding))
        kept = NULL;
    else if (context->finding_count == TSR_MAX_FINDINGS)
        kept = finding->severity == TSR_ERROR ? &too_many : NULL;
    if (kept) {
        context->findings[context->finding_count++] = kept;
        if (context->on_finding)
            context->on_finding(context->finding_user, kept);
    }
    pthread_mutex_unlock(&context->lock);
    if (kept != finding && !is_constant(finding))
        free((void *)finding);
}

void tsr_context_out_of_memory(tsr_context *context)
{
    record(context, &out_of_memory);
    for (; context; context = context->outer)
        atomic_store(&context->ran_out, true);
}

void tsr_context_ensure_error(tsr_context *context)
{
    if (tsr_context_error(context))
        return;
    if (atomic_load(&context->ran_out))
        record(context, &out_of_memory);
    else
        tsr_context_add(
            context, &(tsr_finding){TSR_ERROR, "internal", "",
                                    "the work failed without a reason, which is a fault in Tonsor",
                                    "please report it, with the command"});
}

/* Appends the printable form of `text` at *end, and returns where it starts. */
static const char *append_printable(char **end, const char *text)
{
    char *start = *end;
    *end += tsr_printable(start, text, strlen(text)) + 1;
    return start;
}

void tsr_context_add(tsr_context *context, const tsr_finding *finding)
{
    size_t length = strlen(finding->path) + strlen(finding->message) + strlen(finding->fix);
    tsr_finding *copy = malloc(sizeof *copy + TSR_PRINTABLE_BYTES(length + 2));
    if (!copy) {
        tsr_context_out_of_memory(context);
        return;
    }
    char *end = (char *)(copy + 1);
    *copy = *finding;
    copy->path = append_printable(&end, finding->path);
    copy->message = append_printable(&end, finding->message);
    copy->fix = append_printable(&end, finding->fix);
    record(context, copy);
}

void tsr_say(tsr_scope *sc, tsr_severity severity, const char *code, const char *path,
             const char *format, ...)
{
    /* The message ends where the format's first part does, whatever the arguments hold. */
    char text[TEXT_BYTES], first_part[TEXT_BYTES];
    snprintf(first_part, sizeof first_part, "%.*s", (int)strcspn(format, TSR_FIX), format);
    va_list args, again;
    va_start(args, format);
    va_copy(again, args);
    if ((size_t)vsnprintf(text, sizeof text, format, args) >= sizeof text)
        memcpy(text + sizeof text - 4, "...", 4);
    size_t length = strlen(text);
    size_t message_length = strnlen(text, (size_t)vsnprintf(NULL, 0, first_part, again));
    size_t fix_start = message_length + (message_length < length);
    va_end(again);
    va_end(args);

    text[message_length] = '\0';
    tsr_context_add(tsr_scope_context(sc),
                    &(tsr_finding){severity, code, path ? path : "", text, text + fix_start});
}

void tsr_say_errno(tsr_scope *sc, const char *path, const char *action)
{
    int number = errno;
    char buffer[128];
    const char *reason = strerror_r(number, buffer, sizeof buffer);
    if (number == ENOSPC || number == EDQUOT)
        tsr_fail(sc, "no-space", path, "cannot %s: %s" TSR_FIX "free some space or write elsewhere",
                 action, reason);
    else if (number == EACCES || number == EPERM || number == EROFS)
        tsr_fail(sc, "permission", path, "cannot %s: %s", action, reason);
    else if (number == ENOENT)
        tsr_fail(sc, "not-found", path, "cannot %s: %s", action, reason);
    else if (number == EMFILE)
        tsr_fail(sc, "io", path, "cannot %s: %s" TSR_FIX "raise `ulimit -n`", action, reason);
    else
        tsr_fail(sc, "io", path, "cannot %s: %s", action, reason);
}

static void free_context(void *context)
{
    tsr_context_free(context);
}

tsr_scope *tsr_scope_muted(tsr_scope *parent)
{
    tsr_context *context = tsr_defer(parent, free_context, tsr_context_new());
    context->outer = tsr_scope_context(parent);
    context->threads = context->outer->threads;
    return tsr_scope_child_of(parent, context);
}

void tsr_relay_as_warnings(tsr_scope *sc, const tsr_scope *muted, const char *preface)
{
    const tsr_finding *f;
    for (size_t i = 0; (f = tsr_context_finding(tsr_scope_context(muted), i)); i++)
        if (f == &out_of_memory)
            tsr_out_of_memory(sc);
        else if (f->severity == TSR_ERROR)
            tsr_warn(sc, f->code, f->path, "%s: %s" TSR_FIX "%s", preface, f->message, f->fix);
}

bool tsr_keep_going(tsr_scope *sc)
{
    tsr_context *context = tsr_scope_context(sc);
    if (atomic_load(&context->cancelled)) {
        atomic_store(&context->stopping, true);
        atomic_store(&context->cancelled, false);
    }
    if (!atomic_load(&context->stopping))
        return true;
    record(context, &interrupted);
    return false;
}

void tsr_progress_start(tsr_scope *sc, const char *task, uint64_t total_bytes)
{
    tsr_progress_set(sc, task, 0, total_bytes);
}

void tsr_progress_set(tsr_scope *sc, const char *task, uint64_t done, uint64_t total)
{
    tsr_context *context = tsr_scope_context(sc);
    pthread_mutex_lock(&context->lock);
    context->task = task;
    context->done_bytes = done;
    context->total_bytes = total;
    if (context->on_progress)
        context->on_progress(context->progress_user, task, done, total);
    pthread_mutex_unlock(&context->lock);
}

bool tsr_progress_advance(tsr_scope *sc, uint64_t bytes)
{
    tsr_context *context = tsr_scope_context(sc);
    if (context->on_progress) {
        pthread_mutex_lock(&context->lock);
        context->done_bytes += bytes;
        context->on_progress(context->progress_user, context->task, context->done_bytes,
                             context->total_bytes);
        pthread_mutex_unlock(&context->lock);
    }
    return tsr_keep_going(sc);
}

int tsr_thread_count(const tsr_scope *sc)
{
    int threads = tsr_scope_context(sc)->threads;
    return threads > 0 ? threads
                       : (int)tsr_max(1, (size_t)tsr_usable_cores() / tsr_team_on_cores(sc));
}
