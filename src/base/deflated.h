/* Between file.c and deflated.c. */
#ifndef TSR_BASE_DEFLATED_H
#define TSR_BASE_DEFLATED_H

#include "base/file.h"

/* A descriptor for the inflated bytes, or -1. The first caller does the work; others wait. */
int tsr_deflated_fd(tsr_scope *sc, const tsr_file *file);

/* The file that holds the stream. */
const tsr_file *tsr_deflated_source(const tsr_file *file);

#endif
