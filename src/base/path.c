/* Paths and folders. */
#include "base/path.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/context.h"

const char *tsr_path_join(tsr_scope *sc, const char *folder, const char *name)
{
    if (!*folder || tsr_equal(folder, "."))
        return name;
    return tsr_format(sc, "%s%s%s", folder, tsr_ends_with(folder, "/") ? "" : "/", name);
}

const char *tsr_path_trim(tsr_scope *sc, const char *path)
{
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    return tsr_substring(sc, path, length);
}

const char *tsr_path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *tsr_path_parent(tsr_scope *sc, const char *path)
{
    path = tsr_path_trim(sc, path);
    const char *name = tsr_path_name(path);
    if (tsr_is_one_of(name, ". .."))
        return tsr_path_join(sc, path, "..");
    return name == path ? "." : tsr_path_trim(sc, tsr_substring(sc, path, (size_t)(name - path)));
}

const char *tsr_path_real(tsr_scope *sc, const char *path)
{
    char real[PATH_MAX];
    return realpath(path, real) ? tsr_format(sc, "%s", real) : NULL;
}

bool tsr_path_is_inside(const char *name)
{
    for (size_t length;; name += length + 1) {
        length = strcspn(name, "/");
        if (length == 0 || (length == 2 && tsr_after(name, "..")))
            return false;
        if (!name[length])
            return true;
    }
}

bool tsr_path_exists(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0;
}

bool tsr_path_is_file(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

bool tsr_path_is_folder(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

int64_t tsr_path_modified(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 ? status.st_mtime : 0;
}

static void close_folder(void *stream)
{
    closedir(stream);
}

bool tsr_folder_list(tsr_scope *sc, const char *folder, tsr_strings *names)
{
    *names = (tsr_strings){0};
    tsr_scope *brief = tsr_scope_child(sc);
    DIR *stream = opendir(folder);
    if (!stream)
        return tsr_fail_errno(sc, folder, "list the folder");
    tsr_defer(brief, close_folder, stream);
    for (const struct dirent *entry; errno = 0, (entry = readdir(stream));)
        if (!tsr_is_one_of(entry->d_name, ". .."))
            TSR_PUSH(sc, names, tsr_format(sc, "%s", entry->d_name));
    bool ok = errno == 0 || tsr_fail_errno(sc, folder, "list the folder");
    tsr_scope_free(brief);
    tsr_sort(names);
    return ok;
}

bool tsr_folder_make(tsr_scope *sc, const char *folder)
{
    if (tsr_path_is_folder(folder))
        return true;
    const char *parent = tsr_path_parent(sc, folder);
    if (strlen(parent) < strlen(folder) && !tsr_path_exists(parent) && !tsr_folder_make(sc, parent))
        return false;
    return mkdir(folder, 0777) == 0 || (errno == EEXIST && tsr_path_is_folder(folder)) ||
           tsr_fail_errno(sc, folder, "make the folder");
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

bool tsr_path_remove(const char *path)
{
    enum { OPEN_FOLDERS = 16 };
    return !tsr_path_exists(path) ||
           nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) == 0;
}
