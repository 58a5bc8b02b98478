/* How much of the machine this process may use. */
#ifndef TSR_BASE_CORES_H
#define TSR_BASE_CORES_H

#include <stdint.h>

/* The smaller of the affinity mask and the container's CPU quota; at least 1. */
int tsr_usable_cores(void);

/* The least of the machine's memory, the container's limit and the limit on address space. */
uint64_t tsr_usable_bytes(void);

#endif
