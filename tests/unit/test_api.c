/* The public interface, as another program uses it. `make races` runs this under ThreadSanitizer.
 */
#include <pthread.h>

#include "tiny_model.h"

enum { THREADS = 4 };

static void free_context(void *context)
{
    tsr_context_free(context);
}

static tsr_context *new_context(tsr_scope *sc)
{
    tsr_context *context = tsr_defer(sc, free_context, tsr_context_new());
    tsr_context_set_threads(context, THREADS);
    return context;
}

static const char *new_path(tsr_scope *sc)
{
    return tsr_path_join(sc, temporary_folder(sc), "out");
}

static void assert_failed(tsr_status status, const tsr_context *context, const char *code)
{
    assert_int_equal(status, TSR_FAILED);
    assert_non_null(tsr_context_error(context));
    assert_string_equal(tsr_context_error(context)->code, code);
    assert_non_null(strstr(tsr_context_report(context), code));
}

static void a_context_holds_only_the_last_call(tsr_scope *sc)
{
    tsr_context *context = new_context(sc);
    assert_null(tsr_context_finding(context, 0));
    assert_non_null(strstr(tsr_context_report(context), "report_version"));

    const char *missing = new_path(sc), *a = write_tiny_model(sc, 0), *b = write_tiny_model(sc, 1);
    assert_failed(tsr_inspect(context, missing, NULL, NULL), context, "not-found");
    assert_string_equal(tsr_context_error(context)->path, missing);
    assert_int_equal(tsr_inspect(context, a, NULL, NULL), TSR_OK);
    assert_null(tsr_context_error(context));
    assert_non_null(strstr(tsr_context_report(context), "\"layout\": \"hf\""));
    assert_int_equal(tsr_diff(context, a, b, NULL, NULL), TSR_NO);
    assert_null(tsr_context_error(context));
    tsr_diff_options loose = {.size = sizeof loose, .atol = 1};
    assert_int_equal(tsr_diff(context, a, b, NULL, &loose), TSR_OK);

    tsr_context_free(NULL);
    tsr_checkpoint_close(NULL);
}

static void option_structs_may_be_older_or_newer(tsr_scope *sc)
{
    tsr_context *context = new_context(sc);
    const char *model = write_tiny_model(sc, 0), *out = new_path(sc);

    tsr_write_options older = {.size = offsetof(tsr_write_options, dtype),
                               .layout = "meta",
                               .dtype = "lies past the end",
                               .dry_run = true};
    assert_int_equal(tsr_convert(context, model, out, NULL, tsr_clone(sc, &older, 1, older.size)),
                     TSR_OK);
    assert_true(tsr_path_is_file(tsr_path_join(sc, out, "params.json")));
    assert_failed(tsr_convert(context, model, out, NULL, &older), context, "exists");

    struct {
        tsr_write_options known;
        uint64_t future;
    } newer = {0};
    newer.known.size = sizeof newer;
    newer.known.force = true;
    assert_int_equal(tsr_convert(context, model, out, NULL, &newer.known), TSR_OK);
    newer.future = 1;
    assert_failed(tsr_convert(context, model, out, NULL, &newer.known), context, "usage");
    assert_failed(tsr_inspect(context, model, &(tsr_read_options){0}, NULL), context, "usage");
}

/* Its fields are plain on purpose: callbacks never run two at once. */
typedef struct {
    tsr_context *context;
    uint64_t done_bytes, total_bytes, cancel_at_bytes;
    size_t findings;
    bool went_backwards;
    const tsr_finding *last;
} listener;

static void on_progress(void *user, const char *task, uint64_t done_bytes, uint64_t total_bytes)
{
    listener *l = user;
    if (!tsr_equal(task, "writing"))
        return;
    l->went_backwards |= done_bytes < l->done_bytes;
    l->done_bytes = done_bytes;
    l->total_bytes = total_bytes;
    if (l->cancel_at_bytes && done_bytes >= l->cancel_at_bytes)
        tsr_context_cancel(l->context);
}

static void on_finding(void *user, const tsr_finding *finding)
{
    listener *l = user;
    l->findings++;
    l->last = finding;
}

static void callbacks_hear_everything(tsr_scope *sc)
{
    listener l = {.context = new_context(sc)};
    tsr_context_on_progress(l.context, on_progress, &l);
    tsr_context_on_finding(l.context, on_finding, &l);
    const char *model = write_tiny_model(sc, 0), *out = new_path(sc);
    tsr_write_options write = {.size = sizeof write, .layout = "torch"};
    assert_int_equal(tsr_convert(l.context, model, out, NULL, &write), TSR_OK);
    assert_false(l.went_backwards);
    assert_int_equal(l.done_bytes, l.total_bytes);
    assert_int_equal(l.total_bytes, tsr_file_open(sc, out)->size);

    l.findings = 0;
    assert_failed(tsr_convert(l.context, model, out, NULL, &write), l.context, "exists");
    assert_ptr_equal(l.last, tsr_context_finding(l.context, l.findings - 1));
    assert_null(tsr_context_finding(l.context, l.findings));
}

static void cancelling_stops_one_call(tsr_scope *sc)
{
    listener l = {.context = new_context(sc), .cancel_at_bytes = 6000};
    const char *model = write_tiny_model(sc, 0), *out = new_path(sc);
    tsr_write_options write = {.size = sizeof write, .max_shard_bytes = 4000};

    tsr_context_cancel(l.context);
    assert_failed(tsr_inspect(l.context, model, NULL, NULL), l.context, "interrupted");
    tsr_checkpoint *checkpoint;
    tsr_context_cancel(l.context);
    assert_int_equal(tsr_checkpoint_open(&checkpoint, l.context, model, NULL), TSR_FAILED);

    tsr_context_on_progress(l.context, on_progress, &l);
    assert_failed(tsr_convert(l.context, model, out, NULL, &write), l.context, "interrupted");
    assert_false(tsr_path_exists(out));
    uint64_t whole_bytes = l.total_bytes;
    assert_true(l.done_bytes >= l.cancel_at_bytes && l.done_bytes < whole_bytes);

    l.cancel_at_bytes = 0;
    assert_int_equal(tsr_convert(l.context, model, out, NULL, &write), TSR_OK);
    assert_true(l.total_bytes < whole_bytes); /* it resumed */
    assert_int_equal(tsr_diff(l.context, model, out, NULL, NULL), TSR_OK);
}

static void close_checkpoint(void *checkpoint)
{
    tsr_checkpoint_close(checkpoint);
}

/* In Meta's layout with two ranks, so that reading has to join and reorder. The context that opened
 * it is gone. */
static tsr_checkpoint *open_tiny_checkpoint(tsr_scope *sc)
{
    const char *model = write_tiny_model(sc, 0), *out = new_path(sc);
    tsr_context *context = tsr_context_new();
    tsr_write_options write = {.size = sizeof write, .ranks = 2};
    assert_int_equal(tsr_convert(context, model, out, NULL, &write), TSR_OK);
    tsr_checkpoint *checkpoint;
    assert_int_equal(tsr_checkpoint_open(&checkpoint, context, out, NULL), TSR_OK);
    tsr_context_free(context);
    return tsr_defer(sc, close_checkpoint, checkpoint);
}

static bool reads_right(const tsr_checkpoint *checkpoint, tsr_context *context, size_t first)
{
    bool right = true;
    for (size_t t = 0; t < TINY_TENSORS; t++) {
        float stored[24 * 24];
        double wide[24 * 24];
        const char *name = tiny_tensors[t].name;
        size_t count = tiny_count(t) - first;
        if (tsr_checkpoint_read(checkpoint, context, name, NULL, first, count, stored) != TSR_OK ||
            tsr_checkpoint_read(checkpoint, context, name, "f64", first, count, wide) != TSR_OK)
            return false;
        for (size_t i = 0; i < count; i++)
            right &= stored[i] == tiny_value(t, first + i, 0) && wide[i] == stored[i];
    }
    return right;
}

static void a_checkpoint_lists_and_reads_tensors(tsr_scope *sc)
{
    const tsr_checkpoint *checkpoint = open_tiny_checkpoint(sc);
    assert_non_null(strstr(tsr_checkpoint_config(checkpoint), "\"num_key_value_heads\": 2"));
    assert_null(tsr_checkpoint_tensor(checkpoint, TINY_TENSORS));
    for (size_t t = 0; t < TINY_TENSORS; t++) {
        const tsr_tensor_info *info;
        for (size_t i = 0; (info = tsr_checkpoint_tensor(checkpoint, i)); i++)
            if (tsr_equal(info->name, tiny_tensors[t].name))
                break;
        assert_non_null(info);
        assert_string_equal(info->dtype, "f32");
        assert_int_equal(info->rank, tiny_tensors[t].columns ? 2 : 1);
        assert_int_equal(info->shape[0], tiny_tensors[t].rows);
        assert_int_equal(info->elements, tiny_count(t));
        assert_int_equal(info->bytes, 4 * tiny_count(t));
    }

    tsr_context *context = new_context(sc);
    assert_true(reads_right(checkpoint, context, 0));
    const char *norm = "model.norm.weight";
    float value;
    assert_int_equal(tsr_checkpoint_read(checkpoint, context, norm, NULL, 24, 0, &value), TSR_OK);
    assert_failed(tsr_checkpoint_read(checkpoint, context, norm, NULL, 24, 1, &value), context,
                  "usage");
    assert_failed(tsr_checkpoint_read(checkpoint, context, norm, NULL, UINT64_MAX, 2, &value),
                  context, "usage");
    assert_failed(tsr_checkpoint_read(checkpoint, context, norm, "i8", 0, 1, &value), context,
                  "usage");
    assert_failed(tsr_checkpoint_read(checkpoint, context, norm, "what", 0, 1, &value), context,
                  "usage");
    assert_failed(tsr_checkpoint_read(checkpoint, context, "none", NULL, 0, 1, &value), context,
                  "missing-tensor");

    tsr_checkpoint *none = (tsr_checkpoint *)checkpoint;
    assert_failed(tsr_checkpoint_open(&none, context, new_path(sc), NULL), context, "not-found");
    assert_null(none);
}

#define LIST(...) ((const tsr_memory_tensor *const[]){__VA_ARGS__, NULL})
#define UP "model.layers.0.mlp.up_proj.weight"

static tsr_memory_tensor matrix(const char *name, const uint64_t *shape, const void *data,
                                const int64_t *stride_bytes)
{
    return (tsr_memory_tensor){
        sizeof(tsr_memory_tensor), name, "f32", 2, shape, stride_bytes, data};
}

static const float *counting(tsr_scope *sc)
{
    enum { COUNT = 1024 };
    float *values = TSR_ARRAY(sc, float, COUNT);
    for (size_t i = 0; i < COUNT; i++)
        values[i] = (float)i;
    return values;
}

static const float *read_back(tsr_scope *sc, const char *path, const char *name, size_t count)
{
    tsr_context *context = new_context(sc);
    tsr_checkpoint *checkpoint;
    float *values = TSR_ARRAY(sc, float, count);
    assert_int_equal(tsr_checkpoint_open(&checkpoint, context, path, NULL), TSR_OK);
    tsr_defer(sc, close_checkpoint, checkpoint);
    assert_int_equal(tsr_checkpoint_read(checkpoint, context, name, NULL, 0, count, values),
                     TSR_OK);
    return values;
}

static tsr_status patch_with(tsr_context *context, const char *model, const char *out,
                             const tsr_memory_tensor *const *tensors, const char *config)
{
    tsr_patch_options options = {.size = sizeof options, .tensors = tensors, .config = config};
    return tsr_patch(context, model, out, NULL, NULL, &options);
}

static void tensors_in_memory_may_have_any_strides(tsr_scope *sc)
{
    static const int64_t strides[][2] = {{24, 1}, {1, 14}, {30, 1}, {0, 1}, {-24, -1}, {3, -2}};
    const uint64_t shape[] = {14, 24};
    const float *middle = counting(sc) + 512;
    const char *model = write_tiny_model(sc, 0);
    tsr_context *context = new_context(sc);
    for (size_t i = 0; i < TSR_COUNT(strides); i++) {
        const int64_t *s = strides[i], bytes[] = {4 * s[0], 4 * s[1]};
        tsr_memory_tensor up = matrix(UP, shape, middle, i ? bytes : NULL);
        const char *out = new_path(sc), *update = new_path(sc), *again = new_path(sc);
        assert_int_equal(patch_with(context, model, out, LIST(&up), NULL), TSR_OK);
        const float *saved = read_back(sc, out, UP, shape[0] * shape[1]);
        for (int64_t row = 0; row < 14; row++)
            for (int64_t column = 0; column < 24; column++)
                assert_true(saved[row * 24 + column] == middle[row * s[0] + column * s[1]]);

        tsr_patch_options from_file = {.size = sizeof from_file, .update = update};
        assert_int_equal(tsr_save_update(context, update, NULL, LIST(&up)), TSR_OK);
        assert_int_equal(tsr_patch(context, model, again, NULL, NULL, &from_file), TSR_OK);
        assert_int_equal(tsr_diff(context, out, again, NULL, NULL), TSR_OK);
    }
}

static void new_shapes_need_a_config_that_agrees(tsr_scope *sc)
{
    const uint64_t tall[] = {6, 24}, wide[] = {24, 6};
    const float *values = counting(sc);
    tsr_memory_tensor up = matrix(UP, tall, values, NULL),
                      gate = matrix("model.layers.0.mlp.gate_proj.weight", tall, values + 1, NULL),
                      down = matrix("model.layers.0.mlp.down_proj.weight", wide, values + 2, NULL);
    const char *model = write_tiny_model(sc, 0), *out = new_path(sc),
               *six = "{\"intermediate_size\": 6}";
    tsr_context *context = new_context(sc);
    assert_failed(patch_with(context, model, out, LIST(&up, &gate, &down), NULL), context,
                  "shape-mismatch");
    assert_failed(patch_with(context, model, out, LIST(&up, &gate), six), context,
                  "shape-mismatch");
    assert_failed(patch_with(context, model, out, NULL, six), context, "config-mismatch");
    assert_false(tsr_path_exists(out));
    assert_int_equal(patch_with(context, model, out, LIST(&up, &gate, &down), six), TSR_OK);
    assert_memory_equal(read_back(sc, out, down.name, 144), down.data, 144 * sizeof(float));
}

static void bad_descriptions_of_memory_are_refused(tsr_scope *sc)
{
    const uint64_t shape[] = {14, 24}, huge[] = {UINT64_MAX / 2, 3};
    const tsr_memory_tensor good = matrix(UP, shape, counting(sc), NULL);
    tsr_memory_tensor bad[] = {good, good, good, good, good, good, good, good, good};
    bad[0].size = 0;
    bad[1].name = NULL;
    bad[2].name = "\xff";
    bad[3].dtype = "q8_0";
    bad[4].dtype = "what";
    bad[5].dtype = NULL;
    bad[6].shape = NULL;
    bad[7].shape = huge;
    bad[8].data = NULL;
    const char *model = write_tiny_model(sc, 0), *out = new_path(sc);
    tsr_context *context = new_context(sc);
    for (size_t i = 0; i < TSR_COUNT(bad); i++)
        assert_failed(patch_with(context, model, out, LIST(&bad[i]), NULL), context, "usage");

    tsr_memory_tensor deep = good, gone = {.size = sizeof gone, .name = UP};
    deep.rank = 99;
    assert_failed(patch_with(context, model, out, LIST(&deep), NULL), context, "limit");
    assert_failed(patch_with(context, model, out, LIST(&good, &gone), NULL), context,
                  "duplicate-tensor");
    assert_failed(patch_with(context, model, out, LIST(&gone), NULL), context, "missing-tensor");
    assert_int_equal(patch_with(context, model, out, NULL, "[]"), TSR_FAILED);
    assert_failed(tsr_save_update(context, out, NULL, LIST(&gone)), context, "cannot-express");
    tsr_write_options cast = {.size = sizeof cast, .dtype = "f16"};
    assert_failed(tsr_save_update(context, out, &cast, LIST(&good)), context, "usage");
    tsr_patch_options both = {.size = sizeof both, .update = model, .tensors = LIST(&good)};
    assert_failed(tsr_patch(context, model, out, NULL, NULL, &both), context, "usage");
    assert_false(tsr_path_exists(out));
}

static uint64_t bytes_of_update(tsr_scope *sc, const tsr_memory_tensor *const *tensors)
{
    const char *path = new_path(sc);
    assert_int_equal(tsr_save_update(new_context(sc), path, NULL, tensors), TSR_OK);
    return tsr_file_open(sc, path)->size;
}

/* The model is of no known family, so only the memory shows that "head" needs no place in it. */
static void two_names_for_the_same_memory_are_tied(tsr_scope *sc)
{
    const uint64_t shape[] = {32, 32};
    tsr_memory_tensor first = matrix("table", shape, counting(sc), NULL),
                      tied = matrix("head", shape, first.data, NULL),
                      equal = matrix("head", shape, counting(sc), NULL);
    assert_true(bytes_of_update(sc, LIST(&first, &tied)) + 1024 * sizeof(float) <=
                bytes_of_update(sc, LIST(&first, &equal)));

    const char *model = new_path(sc);
    tsr_context *context = new_context(sc);
    assert_int_equal(tsr_save_update(context, model, NULL, LIST(&first)), TSR_OK);
    assert_int_equal(patch_with(context, model, new_path(sc), LIST(&first, &tied), NULL), TSR_OK);
    assert_failed(patch_with(context, model, new_path(sc), LIST(&first, &equal), NULL), context,
                  "unknown-tensor");
}

/* The second run has either the same values at another address, or others at the same one. */
static void a_write_from_memory_resumes_only_with_the_same_values(tsr_scope *sc)
{
    const uint64_t shape[] = {10, 24};
    const char *model = write_tiny_model(sc, 0);
    for (int changed = 0; changed <= 1; changed++) {
        listener l = {.context = new_context(sc), .cancel_at_bytes = 9000};
        float *values = tsr_clone(sc, counting(sc), 240, sizeof(float));
        tsr_memory_tensor embedding = matrix(tiny_tensors[0].name, shape, values, NULL);
        tsr_write_options write = {.size = sizeof write, .max_shard_bytes = 2000};
        tsr_patch_options options = {.size = sizeof options, .tensors = LIST(&embedding)};
        const char *out = new_path(sc);
        tsr_context_on_progress(l.context, on_progress, &l);
        assert_failed(tsr_patch(l.context, model, out, NULL, &write, &options), l.context,
                      "interrupted");

        uint64_t whole_bytes = l.total_bytes;
        l.cancel_at_bytes = 0;
        if (changed)
            values[7] = -1;
        else
            embedding.data = counting(sc);
        assert_int_equal(tsr_patch(l.context, model, out, NULL, &write, &options), TSR_OK);
        assert_int_equal(l.total_bytes == whole_bytes, changed);
        assert_memory_equal(read_back(sc, out, embedding.name, 240), values, 240 * sizeof(float));
    }
}

typedef struct {
    pthread_t thread;
    tsr_context *context;
    const tsr_checkpoint *checkpoint;
    const char *model, *own, *contested;
    size_t first;
    bool right;
    tsr_status contest;
} worker;

static void *work(void *arg)
{
    worker *w = arg;
    tsr_write_options write = {.size = sizeof write, .ranks = 2, .checklist = true};
    w->contest = tsr_convert(w->context, w->model, w->contested, NULL, NULL);
    w->right = reads_right(w->checkpoint, w->context, w->first) &&
               tsr_convert(w->context, w->model, w->own, NULL, &write) == TSR_OK &&
               tsr_diff(w->context, w->model, w->own, NULL, NULL) == TSR_OK;
    return NULL;
}

static void threads_share_a_checkpoint_but_not_a_destination(tsr_scope *sc)
{
    const tsr_checkpoint *checkpoint = open_tiny_checkpoint(sc);
    const char *contested = new_path(sc);
    worker workers[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        workers[i] = (worker){.context = new_context(sc),
                              .checkpoint = checkpoint,
                              .model = write_tiny_model(sc, (int)i),
                              .own = new_path(sc),
                              .contested = contested,
                              .first = 3 * i};
    for (worker *w = workers; w < workers + THREADS; w++)
        assert_int_equal(pthread_create(&w->thread, NULL, work, w), 0);
    for (worker *w = workers; w < workers + THREADS; w++)
        pthread_join(w->thread, NULL);

    size_t winners = 0;
    for (worker *w = workers; w < workers + THREADS; w++) {
        assert_true(w->right);
        winners += w->contest == TSR_OK;
        assert_int_equal(tsr_diff(w->context, w->model, contested, NULL, NULL),
                         w->contest == TSR_OK ? TSR_OK : TSR_NO);
    }
    assert_int_equal(winners, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(a_context_holds_only_the_last_call),
        SCOPED(option_structs_may_be_older_or_newer),
        SCOPED(callbacks_hear_everything),
        SCOPED(cancelling_stops_one_call),
        SCOPED(a_checkpoint_lists_and_reads_tensors),
        SCOPED(tensors_in_memory_may_have_any_strides),
        SCOPED(new_shapes_need_a_config_that_agrees),
        SCOPED(bad_descriptions_of_memory_are_refused),
        SCOPED(two_names_for_the_same_memory_are_tied),
        SCOPED(a_write_from_memory_resumes_only_with_the_same_values),
        SCOPED(threads_share_a_checkpoint_but_not_a_destination),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
