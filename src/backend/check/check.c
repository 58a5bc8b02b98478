/* Running the cases, and reporting those that fail. */
#include "backend/check/check.h"

#include "backend/check/case.h"
#include "base/context.h"

enum { SHORT_ARENA_FLOATS = 1 << 16, FULL_ARENA_FLOATS = 1 << 20 };
enum { SMALL_PART_BYTES = 64 << 10 };

static const tsr_check *const lists[] = {
    tsr_memory_checks,        tsr_product_checks,  tsr_layer_checks,
    tsr_attention_checks,     tsr_logit_checks,    tsr_element_checks,
    tsr_factor_checks,        tsr_pruning_checks,  tsr_attention_backward_checks,
    tsr_norm_backward_checks, tsr_training_checks, tsr_delta_checks,
};

typedef struct {
    tsr_backend *be;
    tsr_check_form form;
    tsr_scope *case_scope;
    tsr_arena arena;
    tsr_check_result *result;
} suite;

static void report(const tsr_case *t, const char *operation)
{
    static const char *const layouts[] = {[TSR_ALIGNED_ROWS] = "aligned rows",
                                          [TSR_ODD_STRIDES] = "odd strides",
                                          [TSR_PACKED_ROWS] = "packed rows",
                                          [TSR_REPEATED_ROWS] = "inputs of stride 0"};
    const char *words = tsr_format(t->sc, "%zu x %zu", t->size.rows, t->size.columns);
    if (t->size.depth)
        words = tsr_format(t->sc, "%s x %zu", words, t->size.depth);
    if (t->options)
        words = tsr_format(t->sc, "%s, %s", words, t->options);
    tsr_say(t->be->sc, TSR_ERROR, "device-check", NULL,
            "%s computes %s wrongly (%s, %s): %s" TSR_FIX
            "use another --device, and report this with the output of `tonsor devices --check`",
            t->be->device, operation, words, layouts[t->layout], t->failure);
}

/* Where there are many variants the layouts take turns, so that each variant meets all of them in
 * the course of four sizes. */
static size_t layouts_per_variant(const tsr_check *check)
{
    return check->variants < TSR_CASE_LAYOUTS ? TSR_CASE_LAYOUTS : 1;
}

/* A case depends on nothing but its place in its operation's list. */
static void run_case(const suite *s, const tsr_check *check, size_t size, size_t turn, bool reports)
{
    tsr_case t = {.sc = s->case_scope,
                  .be = s->be,
                  .size = check->sizes[size],
                  .variant = turn / layouts_per_variant(check),
                  .layout = (tsr_case_layout)((turn + size) % TSR_CASE_LAYOUTS),
                  .seed = tsr_hash(size << 16 | turn, check->operation, strlen(check->operation)),
                  .arena = s->arena,
                  .digest = s->result->digest};
    check->run(&t);
    tsr_case_finish(&t);
    if (tsr_backend_ok(s->be)) {
        s->result->cases++;
        s->result->failures += t.failure != NULL;
        s->result->worst_error = fmax(s->result->worst_error, t.worst_error);
        s->result->digest = t.digest;
        if (t.failure && reports)
            report(&t, check->operation);
    }
    tsr_scope_free(t.sc);
}

static void run_check(const suite *s, const tsr_check *check)
{
    size_t earlier_failures = s->result->failures;
    size_t turns = check->variants * layouts_per_variant(check);
    for (size_t size = 0; check->sizes[size].rows; size++) {
        for (size_t turn = 0; turn < turns && tsr_backend_ok(s->be); turn++)
            run_case(s, check, size, turn, s->result->failures == earlier_failures);
        if (s->form == TSR_SHORT_CHECK)
            break;
    }
}

static void run_list(const suite *s, const tsr_check *list)
{
    for (const tsr_check *check = list; check->operation; check++)
        run_check(s, check);
}

/* A card's buffers hold any case whole, though not a large model's matrices. So the operations that
 * go in parts are run again, with parts that are smaller than the cases. */
static void run_in_small_parts(const suite *s)
{
    size_t part_bytes = s->be->part_bytes;
    s->be->part_bytes = SMALL_PART_BYTES;
    run_list(s, tsr_memory_checks);
    run_list(s, tsr_product_checks);
    run_list(s, tsr_factor_checks);
    run_list(s, tsr_attention_backward_checks);
    run_list(s, tsr_norm_backward_checks);
    s->be->part_bytes = part_bytes;
}

bool tsr_backend_check(tsr_backend *be, tsr_check_form form, tsr_check_result *result)
{
    tsr_scope *sc = tsr_scope_child(be->sc);
    size_t floats = form == TSR_SHORT_CHECK ? SHORT_ARENA_FLOATS : FULL_ARENA_FLOATS;
    suite s = {.be = be, .form = form, .case_scope = tsr_scope_child(sc), .result = result};
    s.arena = (tsr_arena){.address = tsr_backend_alloc(sc, be, floats * sizeof(float)),
                          .floats = floats,
                          .image = TSR_ARRAY(sc, float, floats),
                          .found = TSR_ARRAY(sc, float, floats),
                          .expected = TSR_ARRAY(sc, double, floats),
                          .tolerances = TSR_ARRAY(sc, float, floats)};
    *result = (tsr_check_result){0};
    for (size_t i = 0; i < TSR_COUNT(lists); i++)
        run_list(&s, lists[i]);
    if (form == TSR_FULL_CHECK && be->part_bytes > SMALL_PART_BYTES && !result->failures)
        run_in_small_parts(&s);
    tsr_scope_free(sc);
    return tsr_backend_ok(be) && !result->failures;
}

tsr_backend *tsr_backend_open_checked(tsr_scope *sc, const tsr_engine_options *options)
{
    tsr_backend *be = tsr_backend_open(sc, options);
    if (!be || tsr_equal(be->device, "cpu"))
        return be;
    tsr_check_result result;
    return tsr_backend_check(be, TSR_SHORT_CHECK, &result) ? be : NULL;
}
