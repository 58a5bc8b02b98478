/* The schemes that a folder may have. All its matrices share one: compressed-tensors can name a
 * scheme for each module, but many versions of vLLM then take the usual one for any that they fuse.
 */
#ifndef TSR_COMPRESS_QUANTIZE_SCHEMES_H
#define TSR_COMPRESS_QUANTIZE_SCHEMES_H

#include "compress/quantize/distortion.h"

typedef struct {
    tsr_write_options options; /* that ask for it */
    tsr_scheme scheme;
    uint64_t bytes; /* of the model's weights */
} tsr_scheme_choice;

typedef struct {
    const tsr_model *model;
    tsr_matrix_groups groups;
    TSR_VEC(tsr_scheme_choice) all;
} tsr_scheme_choices;

/* Those that the model can have in the options' format and any group size that they name, from the
 * best down. Fails if there is none. */
bool tsr_scheme_choices_of(tsr_scope *sc, const tsr_model *model, const tsr_write_options *options,
                           tsr_scheme_choices *choices);

/* The best that takes no more than the bytes, or NULL. */
const tsr_scheme_choice *tsr_scheme_choice_within(const tsr_scheme_choices *choices,
                                                  uint64_t bytes);

/* What that would come to after a cut. `harms` has one for each group. */
tsr_quantizing_cost tsr_scheme_choices_estimate(tsr_scope *sc, const tsr_scheme_choices *choices,
                                                const tsr_by_type *harms, const tsr_cut_shape *cut,
                                                uint64_t bytes);

#endif
