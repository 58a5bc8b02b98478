/* Checkpoints whose config names a family, and whose tensors are stored in a way that its table
 * lacks: by MLX, by a quantiser, or for code of their own. */
#ifndef TSR_MODEL_OTHER_FORMS_H
#define TSR_MODEL_OTHER_FORMS_H

#include "model/model.h"

/* Makes such a model one of no known family, which can still be converted, compared and patched,
 * and lose blocks. `stored` are its tensors as the files have them. */
void tsr_model_disown_if_other_form(tsr_scope *sc, tsr_model *model, const tsr_table *stored);

#endif
