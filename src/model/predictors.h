/* Layers that predict further tokens. No logit of the model depends on them. */
#ifndef TSR_MODEL_PREDICTORS_H
#define TSR_MODEL_PREDICTORS_H

#include "model/model.h"

/* Whether the tensor is of one: after the blocks, as DeepSeek's and GLM's are, or apart, as Qwen's.
 */
bool tsr_is_of_predictor(const tsr_model *model, const char *name);

/* Takes them out of the tensors and the config. Returns whether there were any. */
bool tsr_model_forget_predictors(tsr_scope *sc, tsr_model *model);

/* They are built to the widths that the config gives the blocks, and no cut reaches into them. So
 * they go when those change. */
void tsr_model_remove_predictors(tsr_scope *sc, tsr_model *model);

#endif
