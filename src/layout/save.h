/* Writing a model, in any layout. Every command that writes ends here. */
#ifndef TSR_LAYOUT_SAVE_H
#define TSR_LAYOUT_SAVE_H

#include "layout/layout.h"
#include "output/stage.h"

/* Checks what can be checked of the options before a model is opened or fetched. */
bool tsr_write_options_check(tsr_scope *sc, const tsr_write_options *options);

/* The layout that the options or the destination's name ask for. Fails if the other options do not
 * go with it. */
const tsr_layout *tsr_save_layout(tsr_scope *sc, const char *destination,
                                  const tsr_write_options *options);

/* Both of those and, if the source may have to be fetched, whether the destination is free and can
 * be written. Touches nothing. */
bool tsr_save_precheck(tsr_scope *sc, const char *source, const char *destination,
                       const tsr_write_options *options);

/* What a layout asks of a model whose shape is still to be chosen. */
typedef struct {
    bool heads_fill_hidden;
    uint64_t ranks;      /* that must be able to share the heads and widths */
    uint64_t group_size; /* values of a row that are quantised together, or 1 */
    bool periodic;       /* llama.cpp tells the kinds of block by their numbers */
} tsr_shape_limits;

tsr_shape_limits tsr_save_limits(const tsr_layout *layout, const tsr_model *model,
                                 const tsr_write_options *options);

/* Plans the output, carries the plan out unless this is a dry run, and describes it in `report`.
 * The model is used up. */
bool tsr_model_save(tsr_scope *sc, tsr_model *model, const char *destination,
                    const tsr_write_options *options, tsr_json *report);

/* ---- The same in steps, for a job that holds its destination while it works ----------------- */

typedef struct {
    const char *destination;
    tsr_write_options options;
    tsr_stage *stage; /* from the first plan on; only the leader may claim it */
    uint64_t bytes;   /* of the last plan */
    bool replaces;
} tsr_saving;

/* Plans the output for a model of the right shape, which is used up, and checks the destination.
 * Writes nothing. */
bool tsr_save_preflight(tsr_scope *sc, tsr_saving *saving, tsr_model *shape_only, tsr_json *report);

/* The bytes of all the files that the model would be, or 0 if it cannot be saved so. It is used up,
 * and nothing is reported. */
uint64_t tsr_save_bytes(tsr_scope *sc, const tsr_saving *saving, tsr_model *shape_only);

/* What one who opened the output would find, which may have been cast, rounded or repacked. */
typedef struct {
    const tsr_model *model;
    uint64_t weight_bytes;
} tsr_saved;

/* For a model of a known family, which stays as it is. Writes nothing, and reports what a save
 * would. */
bool tsr_save_foresee(tsr_scope *sc, const tsr_saving *saving, const tsr_model *model,
                      tsr_saved *saved);

/* Of such a model as it was opened, in the types that its files have. A tied head counts once. */
uint64_t tsr_model_weight_bytes(tsr_scope *sc, const tsr_model *model);

/* Writes the output into its stage, which is claimed until the scope ends unless it was before.
 * Neither this nor the next is for a dry run. */
bool tsr_save_stage(tsr_scope *sc, tsr_saving *saving, tsr_model *model, tsr_json *report);
bool tsr_save_publish(tsr_scope *sc, const tsr_saving *saving);

#endif
