/* A container or a cluster's job sees all of the host's cores and memory, and is held to the limits
 * of its control group and of every group above that. Each line of the membership file is
 *
 *     0::/path/of/group              version 2, under ROOT
 *     4:cpu,cpuacct:/path/of/group   version 1, under ROOT/cpu */
#include "base/cores.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/str.h"

#define MEMBERSHIP "/proc/self/cgroup"
#define ROOT "/sys/fs/cgroup"

/* The `nth` number in one of a group's files; UINT64_MAX for "max" or -1, or if there is none. */
static uint64_t number_in(const char *group, const char *name, int nth)
{
    char path[PATH_MAX], line[64] = "", *rest = line;
    bool fits = snprintf(path, sizeof path, "%s/%s", group, name) < (int)sizeof path;
    FILE *file = fits ? fopen(path, "re") : NULL;
    if (!file)
        return UINT64_MAX;
    long number = 0;
    for (bool read = fgets(line, sizeof line, file); read && nth >= 0; nth--)
        number = strtol(rest, &rest, 10);
    fclose(file);
    return number > 0 ? (uint64_t)number : UINT64_MAX;
}

static uint64_t cores_of(const char *group, bool version_2)
{
    uint64_t quota = number_in(group, version_2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    if (quota == UINT64_MAX)
        return quota;
    uint64_t period =
        version_2 ? number_in(group, "cpu.max", 1) : number_in(group, "cpu.cfs_period_us", 0);
    return period == UINT64_MAX ? period : tsr_ceil_div(quota, period);
}

static uint64_t bytes_of(const char *group, bool version_2)
{
    return number_in(group, version_2 ? "memory.max" : "memory.limit_in_bytes", 0);
}

static bool lists(char *controllers, const char *wanted)
{
    while (controllers)
        if (tsr_equal(strsep(&controllers, ","), wanted))
            return true;
    return false;
}

/* A container may have its own group mounted as the root, and the rest of the path not at all. */
uint64_t tsr_cgroup_limit(const char *membership, const char *root, tsr_resource resource)
{
    const char *controller = resource == TSR_CORES ? "cpu" : "memory";
    uint64_t least = UINT64_MAX;
    FILE *file = fopen(membership, "re");
    for (char line[PATH_MAX], group[PATH_MAX]; file && fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        bool version_2 = path && !*controllers;
        if (!path || !(version_2 || lists(controllers, controller)))
            continue;
        for (char *end = strchr(path, '\0'); end; end = strrchr(path, '/')) {
            *end = '\0';
            if (snprintf(group, sizeof group, "%s/%s%s", root, version_2 ? "" : controller, path) <
                (int)sizeof group)
                least =
                    tsr_min(least, (resource == TSR_CORES ? cores_of : bytes_of)(group, version_2));
        }
    }
    if (file)
        fclose(file);
    return least;
}

int tsr_usable_cores(void)
{
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)tsr_min(cores > 1 ? (uint64_t)cores : 1,
                        tsr_cgroup_limit(MEMBERSHIP, ROOT, TSR_CORES));
}

uint64_t tsr_usable_bytes(void)
{
    uint64_t bytes = tsr_mul((uint64_t)sysconf(_SC_PHYS_PAGES), (uint64_t)sysconf(_SC_PAGESIZE));
    bytes = tsr_min(bytes, tsr_cgroup_limit(MEMBERSHIP, ROOT, TSR_MEMORY_BYTES));
    struct rlimit space;
    return getrlimit(RLIMIT_AS, &space) == 0 ? tsr_min(bytes, space.rlim_cur) : bytes;
}
