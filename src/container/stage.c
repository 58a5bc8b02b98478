/* Staging and publishing, on file systems with and without atomic exchange. */
#include "container/stage.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/context.h"
#include "base/path.h"

enum { NAME_ROOM = 200 }; /* of the 255 bytes in a file name */

static bool is_furniture(const char *name)
{
    return tsr_equal(name, "lost+found") || tsr_match(name, ".*" TSR_STAGE_SUFFIX "*", NULL);
}

bool tsr_folder_is_empty(tsr_scope *sc, const char *folder)
{
    tsr_strings names;
    if (!tsr_folder_list(tsr_scope_muted(sc), folder, &names))
        return false;
    TSR_EACH(const char *, name, &names)
        if (!is_furniture(*name))
            return false;
    return true;
}

bool tsr_folder_sync(tsr_scope *sc, const char *folder)
{
    /* Some file systems cannot sync a folder, and one that we may not read cannot be opened. */
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool ok = fd < 0 || fsync(fd) == 0 || errno == EINVAL || errno == ENOTSUP ||
              tsr_fail_errno(sc, folder, "flush to disk");
    if (fd >= 0)
        close(fd);
    return ok;
}

static bool same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A mount point cannot be renamed; nor a folder in a read-only parent; nor, without stranding the
 * user's shell, the current folder. */
static bool is_pinned(const char *folder, const char *parent)
{
    struct stat own, above, current;
    if (stat(folder, &own) != 0 || !S_ISDIR(own.st_mode) || stat(parent, &above) != 0)
        return false;
#ifdef STATX_ATTR_MOUNT_ROOT /* sees a bind mount, which has its parent's device */
    struct statx details;
    if (statx(AT_FDCWD, folder, 0, 0, &details) == 0 &&
        details.stx_attributes & STATX_ATTR_MOUNT_ROOT)
        return true;
#endif
    return own.st_dev != above.st_dev || access(parent, W_OK) != 0 ||
           (stat(".", &current) == 0 && same_file(&own, &current));
}

static void name_parts(tsr_scope *sc, tsr_stage *stage, const char *folder)
{
    stage->folder = folder;
    stage->fresh = tsr_path_join(sc, folder, "new");
    stage->old = tsr_path_join(sc, folder, "old");
}

tsr_stage *tsr_stage_locate(tsr_scope *sc, const char *destination)
{
    /* A link to a folder is how people point at another volume, so it is followed. */
    const char *real = tsr_path_is_folder(destination) ? tsr_path_real(sc, destination) : NULL;
    tsr_stage *stage = TSR_NEW(sc, tsr_stage);
    stage->destination = real ? real : tsr_path_trim(sc, destination);
    stage->journal = -1;

    /* Missing parents are made only when there is something to put in them. */
    const char *name = tsr_path_name(stage->destination);
    const char *home = tsr_path_parent(sc, stage->destination);
    stage->inside = is_pinned(stage->destination, home);
    for (const char *up;
         !tsr_path_exists(home) && strlen(up = tsr_path_parent(sc, home)) <= strlen(home) &&
         !tsr_equal(up, home);
         home = up)
        name = tsr_format(sc, "%s-%s", tsr_path_name(home), name);
    name_parts(sc, stage,
               tsr_path_join(sc, stage->inside ? stage->destination : home,
                             tsr_format(sc, ".%.*s" TSR_STAGE_SUFFIX, NAME_ROOM, name)));
    return stage;
}

static void release(void *resource)
{
    const tsr_stage *stage = resource;
    if (!stage->keep) {
        /* The journal goes last, so that no other run starts in a stage that is being cleared. */
        tsr_path_remove(stage->fresh);
        tsr_path_remove(stage->old);
        tsr_path_remove(stage->folder);
    }
    close(stage->journal);
    if (!stage->keep) /* NFS keeps an open file's name alive, and with it the folder */
        rmdir(stage->folder);
}

/* ---- Moving --------------------------------------------------------------------------------- */

static bool is_unsupported(int error)
{
    return error == EINVAL || error == ENOSYS || error == ENOTSUP;
}

/* Moves the entries `names` between folders, in order or in reverse. */
static bool move_each(tsr_scope *sc, const tsr_strings *names, bool reverse, const char *from,
                      const char *to)
{
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->at[reverse ? names->count - 1 - i : i];
        const char *source = tsr_path_join(sc, from, name);
        if (!is_furniture(name) && tsr_path_exists(source) &&
            rename(source, tsr_path_join(sc, to, name)) != 0)
            return false;
    }
    return true;
}

/* A stage inside the destination marks each step with a rename, so that it can be undone:
 *     old/ and new/          entries are leaving; the destination has only old ones
 *     old/ and incoming/     entries are arriving; the destination has only new ones
 *     neither                done */
static bool put_back_inside(tsr_scope *sc, const tsr_stage *stage)
{
    const char *incoming = tsr_path_join(sc, stage->folder, "incoming");
    tsr_strings names;
    if (tsr_path_exists(incoming) && !(tsr_folder_list(sc, stage->destination, &names) &&
                                       move_each(sc, &names, false, stage->destination, incoming) &&
                                       rename(incoming, stage->fresh) == 0))
        return false;
    return tsr_folder_list(sc, stage->old, &names) &&
           move_each(sc, &names, true, stage->old, stage->destination) && rmdir(stage->old) == 0;
}

/* Undoes a replacement that did not finish. If that fails too, the old model must not be cleared
 * away with the stage. */
static bool put_back(tsr_scope *sc, tsr_stage *stage)
{
    if (!tsr_path_exists(stage->old) || (!stage->inside && tsr_path_exists(stage->destination)))
        return true;
    stage->keep = true;
    if (stage->inside ? !put_back_inside(sc, stage) : rename(stage->old, stage->destination) != 0)
        return tsr_fail(sc, "io", stage->destination,
                        "cannot put back what was here before; it is safe in %s" TSR_FIX
                        "move it back, or run the command again",
                        stage->old);
    stage->keep = false;
    return true;
}

static bool publish_inside(tsr_scope *sc, const tsr_stage *stage, const tsr_strings *names)
{
    const char *incoming = tsr_path_join(sc, stage->folder, "incoming");
    tsr_strings present;
    /* What loaders look for is the first to leave and the last to arrive. */
    return tsr_folder_list(sc, stage->destination, &present) && mkdir(stage->old, 0700) == 0 &&
           move_each(sc, names, true, stage->destination, stage->old) &&
           move_each(sc, &present, false, stage->destination, stage->old) &&
           rename(stage->fresh, incoming) == 0 &&
           move_each(sc, names, false, incoming, stage->destination) &&
           rename(stage->old, tsr_path_join(sc, stage->folder, "replaced")) == 0;
}

static bool publish_beside(tsr_scope *sc, const tsr_stage *stage, bool replace)
{
    const char *from = stage->fresh, *to = stage->destination;
    if (tsr_path_is_folder(to) && !replace) /* an empty one; rename refuses any other */
        return rename(from, to) == 0;
    bool exchange = replace && tsr_path_exists(to);
    if (!tsr_folder_make(sc, tsr_path_parent(sc, to)))
        return false;
    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, exchange ? RENAME_EXCHANGE : RENAME_NOREPLACE) == 0)
        return true;
    if (!is_unsupported(errno))
        return false;
    if (!exchange && tsr_path_exists(to)) {
        errno = EEXIST;
        return false;
    }
    bool step_aside = exchange && (tsr_path_is_folder(from) || tsr_path_is_folder(to));
    return (!step_aside || rename(to, stage->old) == 0) && rename(from, to) == 0;
}

bool tsr_stage_publish(tsr_scope *sc, tsr_stage *stage, const tsr_strings *names, bool replace,
                       bool sync)
{
    const char *home = stage->inside ? stage->destination : tsr_path_parent(sc, stage->destination);
    stage->keep = true; /* should memory run out half way, the next run will put things back */
    bool ok = stage->inside ? publish_inside(sc, stage, names) : publish_beside(sc, stage, replace);
    if (!ok)
        tsr_fail_errno(sc, stage->destination, "move the finished output into place");
    stage->keep = false;
    if (!ok)
        put_back(sc, stage);
    else if (sync && !tsr_folder_sync(tsr_scope_muted(sc), home))
        tsr_warn(
            sc, "not-synced", stage->destination,
            "the output is whole and in place, but its folder could not be flushed to disk" TSR_FIX
            "run `sync` before the machine is switched off");
    return ok;
}

/* ---- Claiming ------------------------------------------------------------------------------- */

typedef enum { LOCKED, BUSY, NO_LOCKS, BROKEN } lock_result;

static lock_result lock(tsr_scope *sc, tsr_stage *stage)
{
    const char *path = tsr_path_join(sc, stage->folder, "journal");
    struct stat folder, held, named;
    if (mkdir(stage->folder, 0700) != 0 && errno != EEXIST)
        return BROKEN;
    if (lstat(stage->folder, &folder) != 0 || !S_ISDIR(folder.st_mode))
        return BUSY;
    int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0)
        return errno == ENOENT ? BUSY : BROKEN;

    /* A run that ended just now may have taken the file away between the open and the lock. */
    lock_result result = LOCKED;
    if (flock(fd, LOCK_EX | LOCK_NB) != 0)
        result = errno == EWOULDBLOCK ? BUSY : NO_LOCKS;
    else if (fstat(fd, &held) != 0 || stat(path, &named) != 0 || !same_file(&held, &named) ||
             held.st_uid != folder.st_uid)
        result = BUSY;
    if (result == LOCKED)
        stage->journal = fd;
    else
        close(fd);
    if (result == NO_LOCKS && unlink(path) == 0)
        rmdir(stage->folder);
    return result;
}

/* Without locks a shared stage is unsafe, so the run gets one of its own, and cannot resume. */
static lock_result claim_private(tsr_scope *sc, tsr_stage *stage)
{
    char *folder = tsr_format(sc, "%s-XXXXXX", stage->folder);
    if (!mkdtemp(folder))
        return BROKEN;
    name_parts(sc, stage, folder);
    stage->journal = open(tsr_path_join(sc, folder, "journal"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    return stage->journal < 0 ? BROKEN : LOCKED;
}

bool tsr_stage_claim(tsr_scope *sc, tsr_stage *stage)
{
    lock_result result = lock(sc, stage);
    if (result == NO_LOCKS)
        result = claim_private(sc, stage);
    if (result == BROKEN) {
        tsr_fail_errno(sc, stage->destination, "write beside the destination");
        rmdir(stage->folder);
        return false;
    }
    if (result == BUSY)
        return tsr_fail(sc, "busy", stage->destination,
                        "another run is writing this destination, in %s" TSR_FIX
                        "wait for it to end, or choose another destination",
                        stage->folder);
    stage->keep = tsr_path_exists(stage->old);
    tsr_defer(sc, release, stage);
    if (!put_back(sc, stage))
        return false;
    stage->keep = false;
    return (tsr_path_remove(stage->old) &&
            tsr_path_remove(tsr_path_join(sc, stage->folder, "incoming")) &&
            tsr_path_remove(tsr_path_join(sc, stage->folder, "replaced"))) ||
           tsr_fail_errno(sc, stage->folder, "clear what an earlier run left");
}
