/* Reading the table of mounts, since statfs does not give their options. */
#include "base/mounts.h"

#include <limits.h>
#include <mntent.h>
#include <stdio.h>

#include "base/path.h"

/* BeeGFS can be set to ask, but not by a mount option. NFS shows `nolock` as local_lock=all. */
static bool locks_locally(const struct mntent *mount)
{
    return tsr_is_one_of(mount->mnt_type, "gpfs beegfs") ||
           hasmntopt(mount, "localflock") ||  /* Lustre */
           hasmntopt(mount, "localflocks") || /* GFS2, OCFS2 */
           hasmntopt(mount, "local_lock=flock") || hasmntopt(mount, "local_lock=all");
}

/* A mount that is not on the way is not touched: its server may be down, and stat would hang. */
static bool holds(const struct mntent *mount, const char *real_path, dev_t device)
{
    const char *rest = tsr_after(real_path, tsr_equal(mount->mnt_dir, "/") ? "" : mount->mnt_dir);
    struct stat root;
    return rest && (!*rest || *rest == '/') && stat(mount->mnt_dir, &root) == 0 &&
           root.st_dev == device;
}

bool tsr_folder_has_local_locks(tsr_scope *sc, const char *folder)
{
    const char *real_path = tsr_path_real(sc, folder);
    struct stat own;
    FILE *table =
        real_path && stat(real_path, &own) == 0 ? setmntent("/proc/self/mounts", "re") : NULL;
    if (!table)
        return false;
    char line[3 * PATH_MAX];
    bool local = false;
    for (struct mntent mount; !local && getmntent_r(table, &mount, line, sizeof line);)
        local = locks_locally(&mount) && holds(&mount, real_path, own.st_dev);
    endmntent(table);
    return local;
}
