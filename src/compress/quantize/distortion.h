/* How much of a matrix is lost by rounding it to each of GGUF's block types.
 *
 * Rows that are not whole blocks are taken as if they were padded with zeros. So every type has a
 * figure for every matrix, whether or not a file could hold it. */
#ifndef TSR_COMPRESS_QUANTIZE_DISTORTION_H
#define TSR_COMPRESS_QUANTIZE_DISTORTION_H

#include "compress/quantize/matrix_groups.h"
#include "compress/quantize/type_plan.h"

/* A figure for each of GGUF's block types that Tonsor makes, and 0 for any other dtype. */
typedef struct {
    double of[TSR_DTYPE_COUNT];
} tsr_by_type;

/* The best way to store a model in some number of bytes. If there is none, the harm is infinite,
 * and the bytes are the fewest that would do. */
typedef struct {
    uint64_t bytes;
    double harm;
} tsr_quantizing_cost;

/* The squared error over the squared weights, both weighted by the importances that the plan has,
 * on a sample of the group's rows. Weights that were once of a type lose little by it, unless they
 * are refitted or rescaled first: `moved`, if it is given, gets the figures for that. Any thread
 * may call. */
bool tsr_distortions_sample(tsr_scope *sc, const tsr_model *model, const tsr_type_plan *plan,
                            const tsr_matrix_group *group, tsr_by_type *distortions,
                            tsr_by_type *moved);

/* What they are for weights of which nothing is known: each bit halves the error. */
tsr_by_type tsr_nominal_distortions(void);

/* The matrix as it would be after that rounding, in the shape and the dtype that it has. */
const tsr_tensor *tsr_matrix_distorted(tsr_scope *sc, const tsr_model *model,
                                       const tsr_type_plan *plan, const char *name,
                                       tsr_dtype dtype);

#endif
