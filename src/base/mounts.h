/* What the table of mounts says about a folder. */
#ifndef TSR_BASE_MOUNTS_H
#define TSR_BASE_MOUNTS_H

#include "base/scope.h"

/* Whether machines share this folder, and yet each grants a flock without asking the others. False
 * where that cannot be told. */
bool tsr_folder_has_local_locks(tsr_scope *sc, const char *folder);

#endif
