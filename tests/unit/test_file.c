/* Paths, folders, files and their digests, and the files that limit a control group. */
#include <sys/stat.h>
#include <zlib.h>

#include "base/cores.h"
#include "base/digest.h"
#include "base/parallel.h"
#include "unit.h"

static void paths_are_taken_as_written(tsr_scope *sc)
{
    static const char *const parents[][2] = {{"a/b", "a"},       {"a//b/", "a"}, {"a", "."},
                                             {"/a", "/"},        {"/", "/"},     {".", ".."},
                                             {"a/..", "a/../.."}};
    for (size_t i = 0; i < TSR_COUNT(parents); i++)
        assert_string_equal(tsr_path_parent(sc, parents[i][0]), parents[i][1]);
    assert_string_equal(tsr_path_join(sc, ".", "a"), "a");
    assert_string_equal(tsr_path_join(sc, "/", "a"), "/a");
    assert_string_equal(tsr_path_join(sc, "a", "b"), "a/b");
    assert_string_equal(tsr_path_name("a/b.pt"), "b.pt");
    assert_string_equal(tsr_path_trim(sc, "///"), "/");
}

static void names_from_files_stay_inside(tsr_scope *sc)
{
    (void)sc;
    static const char *const inside[] = {"a", "a/b", "..a", "a/b.."};
    static const char *const outside[] = {"", "/a", "..", "../a", "a/../../b", "a/.."};
    for (size_t i = 0; i < TSR_COUNT(inside); i++)
        assert_true(tsr_path_is_inside(inside[i]));
    for (size_t i = 0; i < TSR_COUNT(outside); i++)
        assert_false(tsr_path_is_inside(outside[i]));
}

static void folders_are_made_listed_and_removed(tsr_scope *sc)
{
    const char *top = temporary_folder(sc), *other = temporary_folder(sc);
    const char *kept = write_file(sc, other, "kept", tsr_bytes_of(""));
    const char *deep = tsr_path_join(sc, top, "a/b/");
    assert_true(tsr_folder_make(sc, deep) && tsr_folder_make(sc, deep));
    assert_false(tsr_folder_make(sc, kept));
    expect_error(sc, "io", "cannot make the folder");

    write_file(sc, deep, "part10", tsr_bytes_of(""));
    write_file(sc, deep, ".hidden", tsr_bytes_of(""));
    assert_int_equal(symlink(other, tsr_path_join(sc, deep, "part9")), 0);
    tsr_strings names;
    assert_true(tsr_folder_list(sc, deep, &names));
    assert_string_equal(tsr_join(sc, &names, " "), ".hidden part9 part10");

    assert_true(tsr_path_remove(top) && tsr_path_remove(top));
    assert_false(tsr_folder_list(sc, top, &names));
    expect_error(sc, "not-found", "cannot list");
    assert_true(tsr_path_is_file(kept));
}

static void only_regular_files_open(tsr_scope *sc)
{
    const char *folder = temporary_folder(sc), *path = tsr_path_join(sc, folder, "weights");
    assert_null(tsr_file_open(sc, folder));
    expect_error(sc, "not-a-file", "folder");
    assert_null(tsr_file_open(sc, path));
    expect_error(sc, "not-found", "cannot open");

    assert_int_equal(symlink("blob", path), 0);
    assert_true(tsr_path_exists(path) && !tsr_path_is_file(path) && !tsr_path_real(sc, path));
    assert_null(tsr_file_open(sc, path));
    expect_error(sc, "not-downloaded", "link to blob");

    assert_int_equal(mkfifo(tsr_path_join(sc, folder, "blob"), 0600), 0);
    assert_null(tsr_file_open(sc, path));
    expect_error(sc, "not-a-file", "pipe");
}

static const tsr_file *file_of(tsr_scope *sc, tsr_bytes content)
{
    return tsr_file_open(sc, write_file(sc, temporary_folder(sc), "file", content));
}

static void reads_are_exact_or_fail(tsr_scope *sc)
{
    const tsr_file *file = file_of(sc, tsr_bytes_of("0123456789"));
    tsr_bytes bytes;
    assert_true(tsr_file_load(sc, file, 7, 3, &bytes) && tsr_file_unchanged(sc, file));
    assert_string_equal((const char *)bytes.at, "789");
    assert_false(tsr_file_load(sc, file, 7, UINT64_MAX, &bytes));
    expect_error(sc, "truncated", "ends at 10");

    assert_int_equal(truncate(file->path, 8), 0);
    assert_false(tsr_file_load(sc, file, 7, 3, &bytes));
    expect_error(sc, "input-changed", "cut short");
    assert_false(tsr_file_unchanged(sc, file));
    expect_error(sc, "input-changed", "changed");
}

static void digests_match_the_usual_tools(tsr_scope *sc)
{
    static const char *const wanted[] = {
        [TSR_MD5] = "7707d6ae4e027c70eea2a935c2296f21",
        [TSR_SHA256] = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0",
        [TSR_GIT_SHA1] = "de1fbf0c2f34f67f01f355f31ed0cf7319643c5e",
    };
    tsr_buffer content = {0};
    tsr_put_fill(sc, &content, 'a', 1000 * 1000);
    const tsr_file *file = file_of(sc, tsr_buffer_bytes(&content));
    for (size_t kind = 0; kind < TSR_COUNT(wanted); kind++) {
        char hex[TSR_DIGEST_HEX_BYTES];
        assert_true(tsr_file_digest(sc, file, (tsr_digest_kind)kind, hex));
        assert_string_equal(hex, wanted[kind]);
    }
}

enum { WORDS = 200 * 1000, PLAIN_BYTES = 4 * WORDS, PIECES = 8, LEAD_BYTES = 5 };

/* The words 0, 1, 2... times `step` as a raw deflate stream, between other bytes. */
static const tsr_file *packed_file(tsr_scope *sc, uint32_t step, uint64_t *packed_size)
{
    uint32_t *words = TSR_ARRAY(sc, uint32_t, WORDS);
    for (uint32_t i = 0; i < WORDS; i++)
        words[i] = i * step;
    uLongf size = compressBound(PLAIN_BYTES);
    uint8_t *bytes = tsr_alloc(sc, size + LEAD_BYTES, 1);
    /* zlib puts two bytes before the stream and four after it. */
    assert_int_equal(compress(bytes + LEAD_BYTES - 2, &size, (Bytef *)words, PLAIN_BYTES), Z_OK);
    *packed_size = size - 6;
    return file_of(sc, (tsr_bytes){bytes, size + LEAD_BYTES - 2});
}

typedef struct {
    const tsr_file *file;
    uint32_t *words; /* [WORDS] */
} reading;

static bool read_piece(tsr_scope *sc, void *arg, size_t index)
{
    const reading *r = arg;
    size_t first = WORDS - (index + 1) * (WORDS / PIECES);
    return tsr_file_read(sc, r->file, 4 * first, PLAIN_BYTES / PIECES, r->words + first);
}

static void a_deflated_file_reads_in_any_order(tsr_scope *sc)
{
    static const uint32_t steps[] = {0, 0x9E3779B9}; /* packs very well, and hardly at all */
    tsr_context_set_threads(tsr_scope_context(sc), 4);
    for (size_t turn = 0; turn < TSR_COUNT(steps); turn++) {
        uint64_t size;
        const tsr_file *packed = packed_file(sc, steps[turn], &size);
        reading r = {tsr_file_deflated(sc, packed, LEAD_BYTES, size, PLAIN_BYTES),
                     memset(tsr_alloc(sc, WORDS, 4), 0xFF, PLAIN_BYTES)};
        assert_true(tsr_parallel(sc, PIECES, read_piece, &r));
        for (uint32_t i = 0; i < WORDS; i++)
            assert_int_equal(r.words[i], i * steps[turn]);
    }
}

static void a_deflated_file_must_have_its_stated_size(tsr_scope *sc)
{
    uint64_t size;
    const tsr_file *packed = packed_file(sc, 1, &size);
    const tsr_file *wrong[] = {
        tsr_file_deflated(sc, packed, LEAD_BYTES, size, PLAIN_BYTES - 1),
        tsr_file_deflated(sc, packed, LEAD_BYTES, size, PLAIN_BYTES + 1),
        tsr_file_deflated(sc, packed, LEAD_BYTES, size / 2, PLAIN_BYTES),
        tsr_file_deflated(sc, packed, 0, size, PLAIN_BYTES),
    };
    for (size_t i = 0; i < TSR_COUNT(wrong); i++) {
        char byte;
        assert_false(tsr_file_read(sc, wrong[i], 0, 1, &byte));
        expect_error(sc, "corrupt", "does not inflate");
    }
}

static void set_limit(tsr_scope *sc, const char *root, const char *path, const char *text)
{
    assert_true(tsr_folder_make(sc, tsr_path_parent(sc, tsr_path_join(sc, root, path))));
    write_file(sc, root, path, tsr_bytes_of(text));
}

static uint64_t limit_for(tsr_scope *sc, const char *root, const char *membership,
                          tsr_resource resource)
{
    return tsr_cgroup_limit(write_file(sc, root, "membership", tsr_bytes_of(membership)), root,
                            resource);
}

static void a_job_is_held_to_the_groups_above_it(tsr_scope *sc)
{
    const char *root = temporary_folder(sc), *task = "0::/slurm/job_7/task_0\n";
    assert_int_equal(limit_for(sc, root, task, TSR_MEMORY_BYTES), UINT64_MAX);
    set_limit(sc, root, "slurm/memory.max", "9000\n");
    set_limit(sc, root, "slurm/job_7/memory.max", "3000\n");
    set_limit(sc, root, "slurm/job_7/task_0/memory.max", "max\n");
    set_limit(sc, root, "slurm/job_8/memory.max", "1000\n");
    set_limit(sc, root, "slurm/job_7/task_0/cpu.max", "max 100000\n");
    assert_int_equal(limit_for(sc, root, task, TSR_MEMORY_BYTES), 3000);
    assert_int_equal(limit_for(sc, root, task, TSR_CORES), UINT64_MAX);
    set_limit(sc, root, "cpu.max", "250000 100000\n");
    assert_int_equal(limit_for(sc, root, task, TSR_CORES), 3);
    assert_int_equal(limit_for(sc, root, "0::/\n", TSR_CORES), 3);
    assert_int_equal(limit_for(sc, root, "nonsense\n\n", TSR_CORES), UINT64_MAX);
}

static void version_1_has_a_tree_for_each_controller(tsr_scope *sc)
{
    const char *root = temporary_folder(sc),
               *groups = "5:cpuset:/other\n4:memory:/not/mounted\n3:cpuacct,cpu:/job\n0::/\n";
    set_limit(sc, root, "memory/memory.limit_in_bytes", "5000\n");
    set_limit(sc, root, "cpu/cpu.cfs_quota_us", "-1\n");
    set_limit(sc, root, "cpu/job/cpu.cfs_quota_us", "400\n");
    set_limit(sc, root, "cpu/job/cpu.cfs_period_us", "100\n");
    set_limit(sc, root, "cpu/other/cpu.cfs_quota_us", "100\n");
    set_limit(sc, root, "cpu/other/cpu.cfs_period_us", "100\n");
    assert_int_equal(limit_for(sc, root, groups, TSR_MEMORY_BYTES), 5000);
    assert_int_equal(limit_for(sc, root, groups, TSR_CORES), 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(paths_are_taken_as_written),
        SCOPED(names_from_files_stay_inside),
        SCOPED(folders_are_made_listed_and_removed),
        SCOPED(only_regular_files_open),
        SCOPED(reads_are_exact_or_fail),
        SCOPED(digests_match_the_usual_tools),
        SCOPED(a_deflated_file_reads_in_any_order),
        SCOPED(a_deflated_file_must_have_its_stated_size),
        SCOPED(a_job_is_held_to_the_groups_above_it),
        SCOPED(version_1_has_a_tree_for_each_controller),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
