/* The cuts that may go with quantising, and what each costs a model in KL divergence.
 *
 * Heads and the hidden size are not among them. They cost several times as much for each byte, and
 * a new hidden size unties the head. */
#ifndef TSR_COMPRESS_SHRINK_CUTS_H
#define TSR_COMPRESS_SHRINK_CUTS_H

#include "compress/quantize/matrix_groups.h"
#include "compress/width/shape.h"

typedef enum { TSR_CUT_LAYERS, TSR_CUT_FFN, TSR_CUT_EXPERTS, TSR_CUT_KINDS } tsr_cut_kind;

typedef struct {
    uint64_t size;
    double divergence;   /* of this cut alone, unhealed; in no unit until they are measured */
    const bool *dropped; /* for a number of layers: as in tsr_cut_shape */
} tsr_cut_option;

typedef struct {
    uint64_t block;   /* the width that the output's best types need an MLP to be a multiple of */
    bool periodic;    /* as in tsr_drop_choice */
    bool keeps_width; /* of the MLPs */
} tsr_cut_rules;

typedef struct {
    const tsr_model *model;
    TSR_VEC(tsr_cut_option)
    options[TSR_CUT_KINDS]; /* from the model's own size down to a quarter */
    tsr_importance_cache cache;
} tsr_cuts;

/* An index into each kind's options. A zeroed one cuts nothing. */
typedef struct {
    size_t of[TSR_CUT_KINDS];
} tsr_cut_choice;

static inline size_t tsr_cut_count(tsr_cut_choice choice)
{
    size_t count = 0;
    for (tsr_cut_kind kind = 0; kind < TSR_CUT_KINDS; kind++)
        count += choice.of[kind] > 0;
    return count;
}

/* From the headers alone. Until they are measured, it is the last blocks that would go. */
tsr_cuts tsr_cuts_of(tsr_scope *sc, const tsr_model *model, tsr_cut_rules rules);

/* Collective, and steps of the work. A small and a large cut of each kind are made, and judged on
 * those windows. The divergences of the others follow from theirs. */
bool tsr_cuts_measure(tsr_scope *sc, tsr_cuts *cuts, const tsr_calibration *calibration,
                      tsr_sequences judged);

/* What that takes, in passes of the calibration windows through the blocks. */
double tsr_cuts_measuring_passes(const tsr_model *model, tsr_sequences calibration);

tsr_cut_shape tsr_cuts_shape(const tsr_cuts *cuts, tsr_cut_choice choice);
tsr_compress_spec tsr_cuts_spec(tsr_scope *sc, const tsr_cuts *cuts, tsr_cut_choice choice);

/* Takes out one option, which moves those after it up. */
void tsr_cuts_rule_out(tsr_cuts *cuts, tsr_cut_kind kind, size_t index);

/* The smallest model that they allow. */
tsr_cut_choice tsr_cuts_deepest(const tsr_cuts *cuts);

#endif
