/* The hidden folder in which an output is built, and from which one rename publishes it.
 *
 *     .NAME.tonsor-partial/journal   locked while a run lives; lists the finished files
 *                          new       the output, a file or a folder
 *                          old       what was at the destination, on its way out */
#ifndef TSR_CONTAINER_STAGE_H
#define TSR_CONTAINER_STAGE_H

#include "base/str.h"

#define TSR_STAGE_SUFFIX ".tonsor-partial"

typedef struct {
    const char *destination, *folder, *fresh, *old;
    bool inside; /* the destination is a folder that cannot be renamed, so it holds the stage */
    bool keep;   /* leave the stage behind when the scope ends */
    int journal;
} tsr_stage;

/* Where the stage for a destination lies. Touches nothing. */
tsr_stage *tsr_stage_locate(tsr_scope *sc, const char *destination);

/* Creates the stage or takes over a dead run's, putting back any destination that it had moved
 * aside. Fails if another run holds it. */
bool tsr_stage_claim(tsr_scope *sc, tsr_stage *stage);

/* Moves stage->fresh to the destination. For a stage inside it, `names` is the order in which the
 * top-level entries appear. */
bool tsr_stage_publish(tsr_scope *sc, tsr_stage *stage, const tsr_strings *names, bool replace,
                       bool sync);

/* Whether a folder has nothing in it but stages and what file systems put there. */
bool tsr_folder_is_empty(tsr_scope *sc, const char *folder);

/* Flushes a folder's entries to disk. */
bool tsr_folder_sync(tsr_scope *sc, const char *folder);

#endif
