/* Writing a model, in any layout. Every command that writes ends here. */
#ifndef TSR_LAYOUT_SAVE_H
#define TSR_LAYOUT_SAVE_H

#include "layout/layout.h"

/* Checks what can be checked of the options before a model is opened or fetched. */
bool tsr_write_options_check(tsr_scope *sc, const tsr_write_options *options);

/* Plans the output, carries the plan out unless this is a dry run, and describes it in `report`.
 * The model is used up. */
bool tsr_model_save(tsr_scope *sc, tsr_model *model, const char *destination,
                    const tsr_write_options *options, tsr_json *report);

#endif
