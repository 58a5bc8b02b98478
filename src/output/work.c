/* Keeping steps in a folder:
 *
 *     facts.json       what the work depends on, with the version of this format
 *     NAME.log         a step's log
 *     NAME.0, NAME.1   its last two saves: a header, the regions, and the CRC-32 of both
 *
 * A save overwrites the older of the two, so one that is torn leaves the other. Ranks meet after
 * each save, so the older is also as far back as any of them can be. */
#include "output/work.h"

#include <assert.h>
#include <fcntl.h>
#include <libdeflate.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "base/team.h"

enum { WORK_VERSION = 1, SLOTS = 2, CHUNK_BYTES = 256 << 10, TRANSFER_BYTES = 1 << 20 };

typedef struct {
    uint64_t key; /* of the facts and the step */
    uint64_t done;
    uint64_t log_bytes, log_crc;
} header;

/* Until the scope ends. */
static tsr_file *open_to_write(tsr_scope *sc, const tsr_work *work, const char *path)
{
    if (!tsr_folder_make(sc, work->folder))
        return NULL;
    struct stat status;
    int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd >= 0)
        tsr_defer_close(sc, fd);
    if (fd < 0 || fstat(fd, &status) != 0) {
        tsr_fail_errno(sc, work->folder, "make a scratch file");
        return NULL;
    }
    const char *name = tsr_path_name(path);
    tsr_file file = {.path = work->folder,
                     .size = (uint64_t)status.st_size,
                     .identity = tsr_hash(work->identity, name, strlen(name)),
                     .fd = fd,
                     .is_scratch = true};
    return tsr_clone(sc, &file, 1, sizeof file);
}

/* A file of that size already is left untouched, so that outputs made from it can be resumed. */
static bool shorten(tsr_scope *sc, tsr_file *file, uint64_t size)
{
    if (file->size > size && ftruncate(file->fd, (off_t)size) != 0)
        return tsr_fail_errno(sc, file->path, "write the scratch file");
    file->size = size;
    return true;
}

/* ---- The work ------------------------------------------------------------------------------- */

static void explain_fresh_start(tsr_scope *sc, const char *folder, const tsr_json *ours,
                                const tsr_json *theirs)
{
    tsr_strings changed = {0};
    TSR_EACH_MEMBER(fact, ours)
        if (!tsr_json_equal(fact.value, tsr_json_get(theirs, fact.key)))
            TSR_PUSH(sc, &changed, fact.key);
    tsr_note(sc, "not-resumed", folder, "starting afresh: the work that an earlier run kept %s%s",
             theirs ? "differs in its " : "is damaged", theirs ? tsr_join(sc, &changed, ", ") : "");
}

tsr_work *tsr_work_open(tsr_scope *sc, const char *folder, const tsr_json *facts)
{
    tsr_json *ours = tsr_json_copy(sc, facts);
    tsr_json_set_count(sc, ours, "work_version", WORK_VERSION);
    const char *path = tsr_path_join(sc, folder, "facts.json"), *text = tsr_json_dump(sc, ours, 2);
    tsr_work *work = TSR_NEW(sc, tsr_work);
    *work = (tsr_work){folder, tsr_hash(0, text, strlen(text)), .whole = work};
    if (tsr_path_exists(folder)) {
        const tsr_json *theirs = tsr_json_load(tsr_scope_muted(sc), path, json_type_object);
        work->has_steps = tsr_json_equal(ours, theirs);
        if (work->has_steps)
            return work;
        explain_fresh_start(sc, folder, ours, theirs);
    }
    if (!tsr_path_remove(folder)) {
        tsr_fail_errno(sc, folder, "clear what an earlier run left");
        return NULL;
    }
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_file *file = open_to_write(tmp, work, path);
    bool ok = file && tsr_scratch_write(tmp, file, 0, text, strlen(text));
    tsr_scope_free(tmp);
    return ok ? work : NULL;
}

tsr_work *tsr_work_part(tsr_scope *sc, tsr_work *work, const char *name)
{
    tsr_work part = {tsr_path_join(sc, work->folder, name),
                     tsr_hash(work->identity, name, strlen(name)), .whole = work->whole};
    return tsr_clone(sc, &part, 1, sizeof part);
}

void tsr_work_discard(const tsr_work *part)
{
    tsr_path_remove(part->folder); /* or else it goes with the whole */
}

uint64_t tsr_kept_bytes(tsr_scope *sc, const char *path)
{
    struct stat status;
    if (lstat(path, &status) != 0)
        return 0;
    if (!S_ISDIR(status.st_mode))
        return (uint64_t)status.st_size;
    uint64_t bytes = 0;
    tsr_strings names = {0};
    tsr_folder_list(tsr_scope_muted(sc), path, &names);
    TSR_EACH(const char *, name, &names)
        bytes = tsr_add(bytes, tsr_kept_bytes(sc, tsr_path_join(sc, path, *name)));
    return bytes;
}

/* ---- Describing a step ---------------------------------------------------------------------- */

tsr_step *tsr_step_new(tsr_scope *sc, tsr_work *work, const char *name, uint64_t total,
                       const char *units)
{
    tsr_step step = {.total = total, .sc = sc, .work = work, .name = name, .units = units};
    return tsr_clone(sc, &step, 1, sizeof step);
}

void tsr_step_add_state(tsr_step *step, tsr_region region)
{
    TSR_PUSH(step->sc, &step->regions, region);
}

void tsr_step_add_result(tsr_step *step, void *at, size_t bytes)
{
    assert(step->regions.count == step->result_count);
    tsr_step_add_state(step, (tsr_region){.at = at, .bytes = bytes});
    step->result_count++;
}

bool tsr_step_add_log(tsr_step *step, tsr_scope *keeper)
{
    const char *path = tsr_format(step->sc, "%s/%s.log", step->work->folder, step->name);
    step->log = open_to_write(keeper, step->work, path);
    return step->log;
}

static const char *slot_path(tsr_scope *sc, const tsr_step *step, unsigned slot)
{
    return tsr_format(sc, "%s/%s.%u", step->work->folder, step->name, slot);
}

static size_t regions_saved(const tsr_step *step, uint64_t done)
{
    return done == step->total ? step->result_count : step->regions.count;
}

/* Up to the CRC. */
static uint64_t saved_bytes(const tsr_step *step, uint64_t done)
{
    uint64_t bytes = sizeof(header);
    for (size_t i = 0; i < regions_saved(step, done); i++)
        bytes += step->regions.at[i].bytes;
    return bytes;
}

static uint64_t key_of(const tsr_step *step)
{
    return tsr_hash(step->work->identity + step->total, step->name, strlen(step->name));
}

/* ---- Moving bytes --------------------------------------------------------------------------- */

/* A place in a file, and the CRC of all before it. */
typedef struct {
    uint64_t offset, crc;
} mark;

/* Moves the mark through a file up to `end`. */
static bool pass(tsr_scope *sc, const tsr_file *file, mark *m, uint64_t end)
{
    void *chunk = tsr_scratch(sc, CHUNK_BYTES);
    bool ok = true;
    for (size_t size; ok && m->offset < end; m->offset += size) {
        size = tsr_min(CHUNK_BYTES, end - m->offset);
        ok = tsr_file_read(sc, file, m->offset, size, chunk);
        if (ok)
            m->crc = libdeflate_crc32((uint32_t)m->crc, chunk, size);
    }
    tsr_scratch_release(sc, chunk);
    return ok;
}

static bool put_bytes(tsr_scope *sc, tsr_file *file, mark *m, const void *bytes, size_t size)
{
    m->crc = libdeflate_crc32((uint32_t)m->crc, bytes, size);
    m->offset += size;
    return tsr_scratch_write(sc, file, m->offset - size, bytes, size);
}

/* The rows from `first` on that fill a buffer. */
static tsr_row_range next_rows(tsr_region region, size_t first)
{
    return (tsr_row_range){first, tsr_min(tsr_ceil_div(TRANSFER_BYTES, region.row_bytes),
                                          region.bytes / region.row_bytes - first)};
}

static bool put_region(tsr_scope *sc, tsr_file *file, mark *m, tsr_region region)
{
    if (!region.transfer)
        return put_bytes(sc, file, m, region.at, region.bytes);
    tsr_row_range rows = next_rows(region, 0);
    void *buffer = tsr_scratch(sc, rows.count * region.row_bytes);
    bool ok = true;
    for (; ok && rows.count; rows = next_rows(region, rows.first + rows.count))
        ok = region.transfer(sc, region.at, rows, buffer, true) &&
             put_bytes(sc, file, m, buffer, rows.count * region.row_bytes);
    tsr_scratch_release(sc, buffer);
    return ok;
}

static bool get_region(tsr_scope *sc, const tsr_file *file, uint64_t offset, tsr_region region)
{
    if (!region.transfer)
        return tsr_file_read(sc, file, offset, region.bytes, region.at);
    tsr_row_range rows = next_rows(region, 0);
    void *buffer = tsr_scratch(sc, rows.count * region.row_bytes);
    bool ok = true;
    for (; ok && rows.count; rows = next_rows(region, rows.first + rows.count))
        ok = tsr_file_read(sc, file, offset + rows.first * region.row_bytes,
                           rows.count * region.row_bytes, buffer) &&
             region.transfer(sc, region.at, rows, buffer, false);
    tsr_scratch_release(sc, buffer);
    return ok;
}

/* ---- Saving --------------------------------------------------------------------------------- */

static bool write_slot(tsr_scope *sc, tsr_step *step)
{
    uint64_t needed = SLOTS * saved_bytes(step, step->done);
    if (regions_saved(step, step->done) > step->result_count &&
        needed > step->work->whole->spare_bytes)
        return tsr_fail(sc, "no-space", step->work->whole->folder,
                        "that would take another %s here" TSR_FIX
                        "free some space, or pass --scratch DIR",
                        tsr_size_text(sc, needed));
    mark log = {step->log_bytes, step->log_crc}, m = {0};
    if (step->log && !pass(sc, step->log, &log, step->log->size))
        return false;
    step->log_bytes = log.offset;
    step->log_crc = log.crc;

    header h = {key_of(step), step->done, log.offset, log.crc};
    tsr_file *file = open_to_write(sc, step->work, slot_path(sc, step, step->slot));
    bool ok = file && put_region(sc, file, &m, (tsr_region){.at = &h, .bytes = sizeof h});
    for (size_t i = 0; ok && i < regions_saved(step, step->done); i++)
        ok = put_region(sc, file, &m, step->regions.at[i]);
    return ok && tsr_scratch_write(sc, file, m.offset, &m.crc, sizeof m.crc) &&
           shorten(sc, file, m.offset + sizeof m.crc);
}

bool tsr_step_save(tsr_step *step, uint64_t done)
{
    step->done = done;
    if (!step->work)
        return true;
    tsr_work *whole = step->work->whole;
    for (size_t i = 0; i < whole->inputs.count; i++)
        if (!tsr_file_unchanged(step->sc, whole->inputs.at[i]))
            return false;

    tsr_scope *tmp = tsr_scope_child(step->sc), *quiet = tsr_scope_muted(tmp);
    bool saved = write_slot(quiet, step);
    tsr_relay_as_warnings(tmp, quiet, "a step cannot be kept for a later run to resume");
    whole->has_steps |= saved;
    step->slot ^= saved;
    bool ok = step->is_own || tsr_team_agree(tmp, true);
    if (!saved || (ok && done == step->total)) /* what is torn, or no longer needed */
        unlink(slot_path(tmp, step, step->slot));
    tsr_scope_free(tmp);
    return ok;
}

/* ---- Resuming ------------------------------------------------------------------------------- */

typedef struct {
    const tsr_file *file;
    header header; /* with nothing done, unless the save is sound */
} save;

static save read_slot(tsr_scope *quiet, const tsr_step *step, unsigned slot)
{
    const tsr_file *file = tsr_file_open(quiet, slot_path(quiet, step, slot));
    const save unsound = {file, {0}};
    header h;
    if (!file || !tsr_file_read(quiet, file, 0, sizeof h, &h))
        return unsound;
    if (h.key != key_of(step) || h.done > step->total)
        return unsound;
    mark m = {0};
    uint64_t crc;
    if (!pass(quiet, file, &m, saved_bytes(step, h.done)) ||
        !tsr_file_read(quiet, file, m.offset, sizeof crc, &crc))
        return unsound;
    return crc == m.crc ? (save){file, h} : unsound;
}

/* The older save first, so that the log is read once. */
static void check_log(tsr_scope *quiet, const tsr_file *log, save saves[SLOTS])
{
    mark m = {0};
    unsigned older = saves[1].header.done < saves[0].header.done;
    for (unsigned i = 0; i < SLOTS; i++) {
        header *h = &saves[older ^ i].header;
        if (!pass(quiet, log, &m, h->log_bytes) || m.crc != h->log_crc)
            h->done = 0;
    }
}

/* The latest save that every rank has, or NULL. */
static bool agree_on_save(tsr_scope *sc, const tsr_step *step, const save saves[SLOTS],
                          const save **latest)
{
    size_t ranks = step->is_own ? 1 : tsr_team_size(sc);
    uint64_t(*done)[SLOTS] = tsr_alloc(sc, ranks, sizeof *done);
    for (unsigned slot = 0; slot < SLOTS; slot++)
        done[step->is_own ? 0 : tsr_team_rank(sc)][slot] = saves[slot].header.done;
    if (!step->is_own && !tsr_team_xor(sc, done, ranks * sizeof *done))
        return false;
    *latest = NULL;
    for (const save *s = saves; s < saves + SLOTS; s++) {
        bool wanted = s->header.done > (*latest ? (*latest)->header.done : 0);
        for (size_t rank = 0; rank < ranks; rank++)
            wanted &= done[rank][0] == s->header.done || done[rank][1] == s->header.done;
        if (wanted)
            *latest = s;
    }
    return true;
}

static bool restore(tsr_scope *sc, tsr_step *step, const save *s)
{
    step->done = s->header.done;
    step->log_bytes = s->header.log_bytes;
    step->log_crc = s->header.log_crc;
    uint64_t offset = sizeof s->header;
    for (size_t i = 0; i < regions_saved(step, step->done); i++) {
        if (!get_region(sc, s->file, offset, step->regions.at[i]))
            return false;
        offset += step->regions.at[i].bytes;
    }
    return true;
}

/* From the latest save that has less than `end` done. Sets *found if there was any, sound or not.
 */
static bool bring_back(tsr_step *step, uint64_t end, bool *found)
{
    step->done = 0;
    if (!step->work)
        return true;
    tsr_scope *tmp = tsr_scope_child(step->sc), *quiet = tsr_scope_muted(tmp);
    save saves[SLOTS] = {read_slot(quiet, step, 0), read_slot(quiet, step, 1)};
    for (save *s = saves; s < saves + SLOTS; s++) {
        *found |= s->file != NULL;
        s->header.done = s->header.done < end ? s->header.done : 0;
    }
    if (step->log)
        check_log(quiet, step->log, saves);
    const save *latest;
    bool ok = agree_on_save(tmp, step, saves, &latest);
    if (ok && latest) {
        step->slot = latest == &saves[0];
        ok = restore(tmp, step, latest);
    }
    tsr_scope_free(tmp);
    return ok && (!step->log || shorten(step->sc, step->log, step->log_bytes));
}

bool tsr_step_resume(tsr_step *step)
{
    bool found = false;
    if (!bring_back(step, UINT64_MAX, &found))
        return false;
    if (step->done)
        tsr_note(step->sc, "resumed", step->work->whole->folder,
                 "resuming from the work that an earlier run kept here");
    else if (found)
        tsr_note(step->sc, "not-resumed", step->work->folder,
                 "what an earlier run kept of %s is damaged or incomplete, and is done again",
                 step->name);
    if (step->done && step->done < step->total)
        tsr_note(step->sc, "resumed", NULL, "resuming %s after %" PRIu64 " of %" PRIu64 " %s",
                 step->name, step->done, step->total, step->units);
    return true;
}

bool tsr_step_revert(tsr_step *step, uint64_t done)
{
    bool found = false;
    return bring_back(step, done, &found);
}
