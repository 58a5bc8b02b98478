/* How much of the machine this process may use. */
#ifndef TSR_BASE_CORES_H
#define TSR_BASE_CORES_H

/* The smaller of the affinity mask and the container's CPU quota; at least 1. */
int tsr_usable_cores(void);

#endif
