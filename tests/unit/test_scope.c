/* Scopes, findings and workers. */
#include <errno.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "base/limits.h"
#include "base/parallel.h"
#include "unit.h"

static void memory_is_zeroed_aligned_and_apart(tsr_scope *sc)
{
    enum { BLOCKS = 200, STEP = 37 }; /* from nothing to larger than the arena shares */
    uint8_t *blocks[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        blocks[i] = tsr_alloc(sc, i, STEP);
        assert_int_equal((uintptr_t)blocks[i] % alignof(max_align_t), 0);
        for (size_t j = 0; j < i * STEP; j++)
            blocks[i][j] += (uint8_t)i;
    }
    for (size_t i = 0; i < BLOCKS; i++)
        for (size_t j = 0; j < i * STEP; j++)
            assert_int_equal(blocks[i][j], i);
}

static void vectors_keep_their_items_as_they_grow(tsr_scope *sc)
{
    TSR_VEC(size_t) squares = {0};
    TSR_EACH(size_t, square, &squares)
        fail();
    for (size_t i = 0; i < 5000; i++)
        TSR_PUSH(sc, &squares, i * i);
    size_t seen = 0;
    TSR_EACH(size_t, square, &squares) {
        assert_int_equal(*square, seen * seen);
        seen++;
    }
    assert_int_equal(seen, 5000);
}

typedef struct {
    char *log;
    char letter;
} mark;

static void leave_mark(void *resource)
{
    const mark *m = resource;
    m->log[strlen(m->log)] = m->letter;
}

static void defer_mark(tsr_scope *sc, char *log, char letter)
{
    mark *m = TSR_NEW(sc, mark);
    m->log = log;
    m->letter = letter;
    tsr_defer(sc, leave_mark, m);
}

static void deferred_calls_run_once_and_newest_first(tsr_scope *sc)
{
    char *log = tsr_alloc(sc, 8, 1);
    tsr_scope *parent = tsr_scope_child(sc);
    defer_mark(parent, log, 'a');
    tsr_scope *child = tsr_scope_child(parent);
    defer_mark(child, log, 'b');
    defer_mark(child, log, 'c');
    tsr_scope_free(child);
    assert_string_equal(log, "cb");

    defer_mark(child, log, 'd');
    defer_mark(parent, log, 'e');
    tsr_scope_free(parent);
    assert_string_equal(log, "cbeda");
}

static void scratch_is_aligned_nested_and_reused(tsr_scope *sc)
{
    char *outer = tsr_scratch(sc, 100), *inner = tsr_scratch(sc, 1000);
    assert_ptr_not_equal(outer, inner);
    assert_int_equal(((uintptr_t)outer | (uintptr_t)inner) % 64, 0);
    tsr_scratch_release(sc, outer);
    assert_ptr_equal(tsr_scratch(sc, 50), outer);
    assert_ptr_equal(tsr_scratch(sc, 1000), inner);
    tsr_scratch_release(sc, inner);
    memset(tsr_scratch(sc, 1 << 20), 1, 1 << 20);
}

static bool ask_too_much(tsr_scope *sc, void *log)
{
    tsr_scope *child = tsr_scope_child(sc);
    defer_mark(child, log, 'x');
    tsr_alloc(child, SIZE_MAX / 2 + 2, 2); /* The product wraps round to 2. */
    defer_mark(child, log, '!');
    return true;
}

static bool survive_then_adopt_null(tsr_scope *sc, void *log)
{
    assert_false(tsr_scope_run(sc, ask_too_much, log));
    defer_mark(sc, log, 'y');
    tsr_defer(sc, free, NULL);
    return true;
}

static void lack_of_memory_jumps_to_the_innermost_run(tsr_scope *sc)
{
    char *log = tsr_alloc(sc, 8, 1);
    tsr_scope *child = tsr_scope_child(sc);
    assert_false(tsr_scope_run(child, survive_then_adopt_null, log));
    expect_error(sc, "out-of-memory", "out of memory");
    tsr_scope_free(child);
    assert_string_equal(log, "yx");
}

static void findings_are_split_escaped_and_said_once(tsr_scope *sc)
{
    for (int turn = 0; turn < 2; turn++)
        tsr_warn(sc, "code", "a\tb", "found %s" TSR_FIX "try %d", "x\n\x1b[2J", 7);
    const tsr_context *context = tsr_scope_context(sc);
    const tsr_finding *finding = tsr_context_finding(context, 0);
    assert_string_equal(finding->path, "a\\x09b");
    assert_string_equal(finding->message, "found x\\x0a\\x1b[2J");
    assert_string_equal(finding->fix, "try 7");
    assert_null(tsr_context_finding(context, 1));
    assert_null(tsr_context_error(context));
}

static void a_long_message_shows_that_it_was_cut(tsr_scope *sc)
{
    tsr_fail(sc, "code", NULL, "%9000d" TSR_FIX "fix", 1);
    assert_true(tsr_ends_with(tsr_context_error(tsr_scope_context(sc))->message, "..."));
}

static void a_flood_of_notes_cannot_hide_an_error(tsr_scope *sc)
{
    for (int i = 0; i < TSR_MAX_FINDINGS + 10; i++)
        tsr_note(sc, "code", NULL, "note %d", i);
    assert_null(tsr_context_error(tsr_scope_context(sc)));
    tsr_fail(sc, "code", NULL, "the error");
    expect_error(sc, "limit", "more errors");
}

static void errno_picks_the_code(tsr_scope *sc)
{
    errno = ENOSPC;
    tsr_fail_errno(sc, "file", "write");
    expect_error(sc, "no-space", "cannot write: ");
    errno = EACCES;
    tsr_fail_errno(sc, "file", "read");
    expect_error(sc, "permission", "cannot read: ");
}

static void a_muted_scope_keeps_its_findings(tsr_scope *sc)
{
    tsr_scope *muted = tsr_scope_muted(sc);
    tsr_fail(muted, "code", NULL, "no news");
    assert_null(tsr_context_finding(tsr_scope_context(sc), 0));
    expect_error(muted, "code", "no news");
}

enum { TASKS = 1000 };

typedef struct {
    atomic_int runs[TASKS];
    size_t failing, greedy, cancelling; /* the task that does so, counted from 1 */
} tally;

static bool count_task(tsr_scope *sc, void *arg, size_t index)
{
    tally *t = arg;
    t->runs[index]++;
    tsr_alloc(sc, index + 1 == t->greedy ? SIZE_MAX : 16, 1);
    if (index + 1 == t->cancelling)
        tsr_context_cancel(tsr_scope_context(sc));
    return index + 1 == t->failing ? tsr_fail(sc, "code", NULL, "task %zu", index)
                                   : tsr_progress_advance(sc, 3);
}

static void keep_progress(void *last, const char *task, uint64_t done_bytes, uint64_t total_bytes)
{
    (void)task, (void)total_bytes;
    *(uint64_t *)last = done_bytes;
}

static void workers_run_each_task_once(tsr_scope *sc)
{
    static const int threads[] = {1, 4, 1000};
    for (size_t turn = 0; turn < TSR_COUNT(threads); turn++) {
        tally *t = TSR_NEW(sc, tally);
        uint64_t *done_bytes = TSR_NEW(sc, uint64_t);
        tsr_context_set_threads(tsr_scope_context(sc), threads[turn]);
        tsr_context_on_progress(tsr_scope_context(sc), keep_progress, done_bytes);
        tsr_progress_start(sc, "counting", 3 * TASKS);
        assert_true(tsr_parallel(sc, 0, count_task, t));
        assert_true(tsr_parallel(sc, TASKS, count_task, t));
        for (size_t i = 0; i < TASKS; i++)
            assert_int_equal(t->runs[i], 1);
        assert_int_equal(*done_bytes, 3 * TASKS);
    }
}

static void any_worker_can_end_the_run(tsr_scope *sc)
{
    for (int threads = 1; threads <= 4; threads += 3) {
        tsr_context_set_threads(tsr_scope_context(sc), threads);
        tally failing = {.failing = 10}, greedy = {.greedy = 10}, cancelling = {.cancelling = 10};
        assert_false(tsr_parallel(sc, TASKS, count_task, &failing));
        expect_error(sc, "code", "task 9");
        assert_false(tsr_parallel(sc, TASKS, count_task, &greedy));
        expect_error(sc, "out-of-memory", "");
        assert_false(tsr_parallel(sc, TASKS, count_task, &cancelling));
        expect_error(sc, "interrupted", "");
        assert_true(tsr_keep_going(sc)); /* A cancellation ends one call only. */
        if (threads == 1)
            assert_int_equal(failing.runs[10] + greedy.runs[10] + cancelling.runs[10], 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(memory_is_zeroed_aligned_and_apart),
        SCOPED(vectors_keep_their_items_as_they_grow),
        SCOPED(deferred_calls_run_once_and_newest_first),
        SCOPED(scratch_is_aligned_nested_and_reused),
        SCOPED(lack_of_memory_jumps_to_the_innermost_run),
        SCOPED(findings_are_split_escaped_and_said_once),
        SCOPED(a_long_message_shows_that_it_was_cut),
        SCOPED(a_flood_of_notes_cannot_hide_an_error),
        SCOPED(errno_picks_the_code),
        SCOPED(a_muted_scope_keeps_its_findings),
        SCOPED(workers_run_each_task_once),
        SCOPED(any_worker_can_end_the_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
