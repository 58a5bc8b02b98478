/* What torch.distributed.checkpoint writes: a folder in which each rank has its own files. */
#ifndef TSR_CONTAINER_DCP_H
#define TSR_CONTAINER_DCP_H

#include "container/container.h"

/* The weights, each joined from its chunks. Files that hold only other state are never opened. */
const tsr_container *tsr_dcp_open(tsr_scope *sc, const char *folder);

#endif
