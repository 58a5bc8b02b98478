/* What the jobs that give a model a smaller shape share: shear and shrink. */
#ifndef TSR_JOB_SHAPES_H
#define TSR_JOB_SHAPES_H

#include "compress/width/shape.h"

/* `sublayers` flags whole blocks, or is NULL. The report's `dropped` lists them. */
bool tsr_remove_blocks(tsr_scope *sc, tsr_model *model, const bool *sublayers, tsr_json *report);

/* As tsr_shape_only_model, and without the blocks and experts that the cut takes. */
tsr_model *tsr_shape_after_cut(tsr_scope *sc, const tsr_model *model, const tsr_compress_spec *spec,
                               const tsr_dims *target);

void tsr_shape_describe(tsr_scope *sc, tsr_json *report, const char *key, tsr_dims d);

/* Sets `trials`. */
void tsr_shape_trials_describe(tsr_scope *sc, tsr_json *report, const tsr_importance_cache *cache);

#endif
