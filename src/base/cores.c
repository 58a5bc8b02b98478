/* A container usually sees all of the host's cores and memory, and is held to its cgroup's share.
 */
#include "base/cores.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/checked.h"

/* The two numbers that a cgroup file starts with; 0 for "max", and where there is none. */
static void read_limit(const char *path, long numbers[2])
{
    FILE *file = fopen(path, "re");
    char line[64] = "", *rest;
    if (file && !fgets(line, sizeof line, file))
        *line = '\0';
    if (file)
        fclose(file);
    numbers[0] = strtol(line, &rest, 10);
    numbers[1] = strtol(rest, NULL, 10);
}

static long quota_cores(void)
{
    long quota[2]; /* and its period */
    read_limit("/sys/fs/cgroup/cpu.max", quota);
    return quota[0] > 0 && quota[1] > 0 ? (quota[0] + quota[1] - 1) / quota[1] : 0;
}

int tsr_usable_cores(void)
{
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    long quota = quota_cores();
    if (quota > 0 && quota < cores)
        cores = quota;
    return cores > 1 ? (int)cores : 1;
}

uint64_t tsr_usable_bytes(void)
{
    static const char *const limits[] = {"/sys/fs/cgroup/memory.max",
                                         "/sys/fs/cgroup/memory/memory.limit_in_bytes"};
    uint64_t bytes = tsr_mul((uint64_t)sysconf(_SC_PHYS_PAGES), (uint64_t)sysconf(_SC_PAGESIZE));
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
        long limit[2];
        read_limit(limits[i], limit);
        bytes = limit[0] > 0 ? tsr_min(bytes, (uint64_t)limit[0]) : bytes;
    }
    struct rlimit space;
    return getrlimit(RLIMIT_AS, &space) == 0 ? tsr_min(bytes, space.rlim_cur) : bytes;
}
