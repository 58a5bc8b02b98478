/* What the ranks settle before and after the library's job. */
#include "ranks.h"

#include <libgen.h>
#include <limits.h>
#include <mntent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct {
    size_t processes;
    bool on_one_machine;
} launch;

/* By Open MPI, by MPICH and its kin, and by srun; sbatch's own script has no step. */
static launch read_launch(void)
{
    static const char *const names[][2] = {{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
                                           {"PMI_SIZE", "MPI_LOCALNRANKS"},
                                           {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"}};
    launch found = {0};
    for (size_t i = 0; i < COUNT(names); i++) {
        const char *all = getenv(names[i][0]), *local = getenv(names[i][1]);
        if (all && !found.processes)
            found.processes = strtoul(all, NULL, 10);
        found.on_one_machine |= all && local && strtoul(local, NULL, 10) == found.processes;
    }
    return found;
}

/* These grant a flock without asking the other machines. Without any locks, a run is safe. */
static bool locks_locally(const struct mntent *mount)
{
    return strcmp(mount->mnt_type, "gpfs") == 0 || strcmp(mount->mnt_type, "beegfs") == 0 ||
           hasmntopt(mount, "localflock") || hasmntopt(mount, "local_lock=flock") ||
           hasmntopt(mount, "local_lock=all");
}

static bool has_local_locks(const char *destination)
{
    char copy[PATH_MAX], *nearest = copy;
    snprintf(copy, sizeof copy, "%s", destination);
    struct stat own, root;
    for (; stat(nearest, &own) != 0; nearest = dirname(nearest))
        if (strcmp(nearest, ".") == 0 || strcmp(nearest, "/") == 0)
            return false;
    FILE *mounts = setmntent("/proc/self/mounts", "re");
    if (!mounts)
        return false;
    bool local = false;
    for (const struct mntent *mount; !local && (mount = getmntent(mounts));)
        local =
            locks_locally(mount) && stat(mount->mnt_dir, &root) == 0 && root.st_dev == own.st_dev;
    endmntent(mounts);
    return local;
}

bool check_launcher(const tsr_team *team, const command *c, const request *r)
{
    launch launched = read_launch();
    const char *alone = getenv("TONSOR_ALONE");
    if (launched.processes < 2 || (team && team->count > 1) || (alone && *alone))
        return true;
    char message[128];
    snprintf(message, sizeof message, "this is one of %zu processes that do not share their work",
             launched.processes);
    const char *fix = team ? "start tonsor-mpi with its own MPI's mpirun, or with srun --mpi=pmix"
                           : "to share one job out, run tonsor-mpi; if this process has a job of "
                             "its own, set TONSOR_ALONE=1";
    bool writes = (c->groups & FOR_WRITERS) && !r->write.dry_run;
    if (writes && !launched.on_one_machine && has_local_locks(r->operands[1]))
        return complain(r, fix, "%s, and a lock on %s would not keep other machines out", message,
                        r->operands[1]);
    print_finding(stderr, &(tsr_finding){TSR_WARNING, "not-shared", "", message, fix});
    return true;
}

/* Gives every rank this word. Returns rank 0's, and sets *odd to a rank that has another, or 0. */
static uint64_t compare(const tsr_team *team, uint64_t word, size_t *odd)
{
    *odd = 0;
    if (!team)
        return word;
    uint64_t *out = calloc(2 * team->count, sizeof word), *in = out ? out + team->count : NULL;
    for (size_t rank = 0; out && rank < team->count; rank++)
        out[rank] = word;
    if (out && team->exchange(team->user, out, in, sizeof word)) {
        word = in[0];
        for (size_t rank = 1; !*odd && rank < team->count; rank++)
            *odd = in[rank] != word ? rank : 0;
    } else {
        mpi_abort();
    }
    free(out);
    return word;
}

/* FNV-1a, with each word's NUL. */
static uint64_t hash_words(char *const *words)
{
    uint64_t hash = 0xCBF29CE484222325;
    for (; *words; words++) {
        const char *c = *words;
        do
            hash = (hash ^ (unsigned char)*c) * 0x100000001B3;
        while (*c++);
    }
    return hash;
}

size_t rank_with_other_arguments(const tsr_team *team, char *const *argv)
{
    size_t odd;
    compare(team, hash_words(argv + 1), &odd);
    return odd;
}

int leaders_word(const tsr_team *team, int word)
{
    return (int)compare(team, (uint64_t)word, &(size_t){0});
}
