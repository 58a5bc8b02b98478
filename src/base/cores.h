/* How much of the machine this process may use. */
#ifndef TSR_BASE_CORES_H
#define TSR_BASE_CORES_H

#include <stdint.h>

/* The smaller of the affinity mask and the control group's CPU quota; at least 1. */
int tsr_usable_cores(void);

/* The least of the machine's memory, the control group's limit and the limit on address space. */
uint64_t tsr_usable_bytes(void);

/* The tightest limit on the groups that a file like /proc/self/cgroup names, and on those above
 * them, in a tree like /sys/fs/cgroup. UINT64_MAX if there is none. */
typedef enum { TSR_CORES, TSR_MEMORY_BYTES } tsr_resource;
uint64_t tsr_cgroup_limit(const char *membership, const char *root, tsr_resource resource);

#endif
