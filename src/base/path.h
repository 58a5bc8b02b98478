/* Paths and folders. Names are taken as written: a link's siblings are those beside the link. */
#ifndef TSR_BASE_PATH_H
#define TSR_BASE_PATH_H

#include <sys/stat.h>

#include "base/str.h"

const char *tsr_path_join(tsr_scope *sc, const char *folder, const char *name);

/* The folder that holds `path`; also right for "." and "..". */
const char *tsr_path_parent(tsr_scope *sc, const char *path);

/* The last component of a path that has no trailing slash. */
const char *tsr_path_name(const char *path);

/* `path` without trailing slashes. */
const char *tsr_path_trim(tsr_scope *sc, const char *path);

/* The absolute path with links resolved, or NULL where there is nothing. */
const char *tsr_path_real(tsr_scope *sc, const char *path);

/* What a link says, or NULL if `path` is no link. */
const char *tsr_path_link(tsr_scope *sc, const char *path);

/* Whether a relative name from a file stays inside the folder that it is joined to. */
bool tsr_path_is_inside(const char *name);

/* A dangling link exists, but is neither a file nor a folder. */
bool tsr_path_exists(const char *path);
bool tsr_path_is_file(const char *path);
bool tsr_path_is_folder(const char *path);

static inline bool tsr_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* Seconds since the epoch, or 0. */
int64_t tsr_path_modified(const char *path);

/* The room left on a folder's volume. UINT64_MAX where the mount does not say; a failed write will.
 */
uint64_t tsr_folder_free_bytes(const char *folder);

/* The names in a folder, hidden ones included, sorted by tsr_sort. */
bool tsr_folder_list(tsr_scope *sc, const char *folder, tsr_strings *names);

/* $TMPDIR, or else /var/tmp, because /tmp is often memory. */
const char *tsr_temporary_folder(void);

/* Like `mkdir -p`. */
bool tsr_folder_make(tsr_scope *sc, const char *folder);

/* Flushes a folder's entries to disk, or sets errno. */
bool tsr_folder_sync(const char *folder);

/* Like `rm -rf`, but it follows no link and crosses no mount. Needs neither a scope nor memory,
 * so that it can be deferred; sets errno. */
bool tsr_path_remove(const char *path);

#endif
