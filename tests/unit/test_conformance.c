/* The CPU back end passes the conformance suite, and a back end with a mistake does not. */
#include "unit.h"

#include "../backends/broken.h"
#include "../backends/sealed.h"
#include "backend/check/case.h"
#include "backend/check/check.h"
#include "backend/cpu/cpu.h"

enum { MANY_THREADS = 13 }; /* so that attention's backward pass shares its work out differently */

static tsr_check_result expect_to_pass(tsr_backend *be, tsr_check_form form)
{
    tsr_check_result result;
    bool passed = tsr_backend_check(be, form, &result);
    const tsr_finding *finding;
    for (size_t i = 0; (finding = tsr_context_finding(tsr_scope_context(be->sc), i)); i++)
        if (finding->severity == TSR_ERROR)
            print_error("%s: %s\n", be->kernels, finding->message);
    assert_true(passed);
    return result;
}

static uint64_t digest_on(tsr_scope *parent, int threads)
{
    tsr_scope *sc = tsr_scope_child(parent);
    tsr_context_set_threads(tsr_scope_context(sc), threads);
    tsr_backend *be = tsr_cpu_open(sc);
    assert_int_equal(tsr_pool_size(be->pool), threads);
    uint64_t digest = expect_to_pass(be, TSR_FULL_CHECK).digest;
    tsr_scope_free(sc);
    return digest;
}

static void every_kernel_set_passes_with_the_same_bits_on_any_threads(tsr_scope *sc)
{
    uint64_t scalar_digest = 0;
    const char *last_name = NULL;
    const tsr_kernels *set;
    for (size_t i = 0; (set = tsr_kernels_at(i)); i++) {
        assert_int_equal(setenv("TONSOR_KERNELS", set->name, 1), 0);
        uint64_t digest = digest_on(sc, 1);
        assert_int_equal(digest_on(sc, MANY_THREADS), digest);

        /* Vectors add up in another order, which shows that the digest is of the results. */
        assert_int_not_equal(digest, scalar_digest);
        if (i == 0)
            scalar_digest = digest;
        last_name = set->name;
    }

    /* The default is the last set, unless it has instructions for bf16 too. */
    assert_int_equal(unsetenv("TONSOR_KERNELS"), 0);
    if (!tsr_equal(tsr_cpu_open(sc)->kernels, last_name))
        assert_int_equal(digest_on(sc, 3), digest_on(sc, 1));
}

static void the_suite_needs_no_access_to_the_memory(tsr_scope *sc)
{
    tsr_check_result sealed = expect_to_pass(sealed_open(sc, 1 << 20), TSR_SHORT_CHECK);
    assert_int_equal(sealed.digest, expect_to_pass(tsr_cpu_open(sc), TSR_SHORT_CHECK).digest);
}

/* With the next test, this is what makes a new operation need a case. */
static void every_operation_has_a_mistake(tsr_scope *sc)
{
    (void)sc;
    for (size_t offset = 0; offset < sizeof(tsr_backend_ops); offset += sizeof mistakes->function) {
        const mistake *m = mistakes;
        while (m->operation && m->offset != offset)
            m++;
        if (!m->operation)
            fail_msg("operation %zu needs a case in src/backend/check and a mistake in broken.c",
                     offset / sizeof m->function);
    }
}

static bool is_reported(tsr_scope *sc, const mistake *m)
{
    const char *words = tsr_format(sc, "cpu computes %s wrongly", m->operation);
    const tsr_finding *finding;
    for (size_t i = 0; (finding = tsr_context_finding(tsr_scope_context(sc), i)); i++)
        if (tsr_equal(finding->code, "device-check") && tsr_after(finding->message, words))
            return true;
    return false;
}

static void the_short_form_finds_every_mistake(tsr_scope *parent)
{
    for (const mistake *m = mistakes; m->operation; m++) {
        tsr_scope *sc = tsr_scope_muted(parent);
        tsr_backend *be = tsr_cpu_open(sc);
        break_backend(be, m);
        tsr_check_result result;
        bool passed = tsr_backend_check(be, TSR_SHORT_CHECK, &result);

        /* All that waiting can do wrong by itself is to fail. */
        bool is_found = tsr_equal(m->operation, "sync") ? !tsr_backend_ok(be) : is_reported(sc, m);
        if (passed || !is_found)
            fail_msg("it went unnoticed that %s %s", m->operation, m->name);
    }
}

static void a_failure_names_the_case_and_the_error(tsr_scope *sc)
{
    tsr_backend *be = tsr_cpu_open(sc);
    break_backend(be, mistake_in("clear"));
    tsr_check_result result;
    assert_false(tsr_backend_check(be, TSR_SHORT_CHECK, &result));
    assert_int_equal(result.failures, TSR_CASE_LAYOUTS);
    expect_error(sc, "device-check",
                 "computes clear wrongly (5 x 65, aligned rows): m[0, 65] is no output");
}

static void too_little_memory_is_no_wrong_result(tsr_scope *sc)
{
    tsr_check_result result;
    assert_false(tsr_backend_check(sealed_open(sc, 1000), TSR_SHORT_CHECK, &result));
    assert_int_equal(result.cases, 0);
    expect_error(sc, "out-of-memory", "sealed");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(every_kernel_set_passes_with_the_same_bits_on_any_threads),
        SCOPED(the_suite_needs_no_access_to_the_memory),
        SCOPED(every_operation_has_a_mistake),
        SCOPED(the_short_form_finds_every_mistake),
        SCOPED(a_failure_names_the_case_and_the_error),
        SCOPED(too_little_memory_is_no_wrong_result),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
