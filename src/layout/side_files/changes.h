/* When the weights change, so must the side files that describe them. */
#ifndef TSR_LAYOUT_SIDE_FILES_CHANGES_H
#define TSR_LAYOUT_SIDE_FILES_CHANGES_H

#include "model/model.h"

/* For a model that `command` (a cut, "train" or "patch") has changed, as its report or
 * record says. Revises the card, and removes the old results, the old cut's record and the
 * settings that counted blocks. A cut gets a card even if it had none. */
bool tsr_model_note_change(tsr_scope *sc, tsr_model *model, const char *command,
                           const tsr_json *record);

/* The same for what saving itself does, once the dtypes are final. */
bool tsr_side_files_follow(tsr_scope *sc, tsr_model *model);

#endif
