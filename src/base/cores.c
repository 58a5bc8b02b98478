/* Counting cores. A container usually sees all of the host's, and is throttled by its quota. */
#include "base/cores.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* cpu.max holds "<quota> <period>", or "max <period>" where there is no limit. */
static long quota_cores(void)
{
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file)
        return 0;
    char line[64], *rest;
    long quota = 0, period = 0;
    if (fgets(line, sizeof line, file)) {
        quota = strtol(line, &rest, 10);
        period = strtol(rest, NULL, 10);
    }
    fclose(file);
    return quota > 0 && period > 0 ? (quota + period - 1) / period : 0;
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
