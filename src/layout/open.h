/* Opening a model, from whatever the user typed. */
#ifndef TSR_LAYOUT_OPEN_H
#define TSR_LAYOUT_OPEN_H

#include "layout/layout.h"

/* Finds, reads and checks a model. Its config may be incomplete: see model->lack. */
tsr_model *tsr_model_open(tsr_scope *sc, const char *source, const tsr_read_options *options);

/* The same for one that has been found already. */
tsr_model *tsr_source_open(tsr_scope *sc, const tsr_source *source,
                           const tsr_read_options *options);

#endif
