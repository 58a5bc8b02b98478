/* Which files of a hub repository make up its model. */
#ifndef TSR_LAYOUT_HUB_FILES_H
#define TSR_LAYOUT_HUB_FILES_H

#include "layout/layout.h"

/* Fetches the config, the tokenizer and the other small files and, if `weights`, one set of
 * weights: the best that the repository has in `layout` (a value of --from, or NULL for any).
 * Returns the snapshot's folder, which may hold more from earlier downloads. */
const char *tsr_hub_model(tsr_scope *sc, const char *name, const char *layout, bool weights);

/* The same with weights, but of Hugging Face's safetensors that are not cached only the headers. If
 * that leaves any file out of the folder, *source is the model; otherwise its layout is NULL. */
const char *tsr_hub_skim(tsr_scope *sc, const char *name, const char *layout, tsr_source *source);

#endif
