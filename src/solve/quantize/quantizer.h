/* Quantisers: from a matrix and the moments of its inputs to codes and scales.
 *
 * They come after any solver, and work as those do: weights are [inputs, outputs], the matrices
 * that share their inputs share one tsr_rounding, and each rank is given its own outputs. All of
 * them are the one sweep of sweep.c, with different settings. */
#ifndef TSR_SOLVE_QUANTIZE_QUANTIZER_H
#define TSR_SOLVE_QUANTIZE_QUANTIZER_H

#include "solve/quantize/codec.h"
#include "solve/solver.h"

typedef struct tsr_rounding tsr_rounding;

/* A matrix that is to be rounded. */
typedef struct {
    tsr_matrix w;
    tsr_matrix zeros; /* masks weights that are zero and must stay so, or has no address */
    const tsr_codec *codec;
    bool feeds_softmax; /* it makes queries or keys */
} tsr_unrounded;

/* Any of the functions may be NULL. Those with a workspace may take two matrices of w's size. */
typedef struct {
    const char *name;
    bool needs_gram, needs_magnitudes;
    bool by_range;      /* as in tsr_fit, unless the inputs' importances are given */
    bool is_sequential; /* it wants a matrix's inputs as those before it in the block leave them */

    /* For one that feeds each rounding error back into the inputs that are still to come: sets
     * what is added to the Gram matrix's diagonal. */
    void (*damp)(const tsr_moments *m, float *damping);

    /* Unless this is set, the inputs of a block are then taken together, and its scales are fitted
     * only on reaching it: to the weights as they have become, and by what an error in each costs.
     */
    bool fits_first;

    /* Collective. For one that multiplies each input's weights by a factor, where the input can be
     * divided by it. `survey` is shown every matrix, and then `rescale` sets the factors, unless
     * nothing is in r->surveyed. */
    bool (*survey)(tsr_rounding *r, const tsr_unrounded *matrix, tsr_workspace work);
    void (*rescale)(const tsr_rounding *r, float *factors);

    /* Sets the share of each group's largest magnitude that its scale is to be fitted to, as
     * [groups, outputs]. */
    bool (*clip)(tsr_rounding *r, const tsr_unrounded *matrix, float *shares, tsr_workspace work);

    double products; /* of the weights with a square matrix, for forecasts */
} tsr_quantizer;

extern const tsr_quantizer tsr_quantizer_rtn, tsr_quantizer_imatrix, tsr_quantizer_gptq,
    tsr_quantizer_gptq_search, tsr_quantizer_awq;

/* NULL if there is none. */
const tsr_quantizer *tsr_quantizer_named(const char *name);

struct tsr_rounding {
    tsr_scope *sc; /* lasts as long as this */
    tsr_solve_context *context;
    const tsr_quantizer *method;
    const tsr_moments *moments;
    tsr_matrix square; /* [inputs, inputs], if the method feeds errors back */
    const char *name;  /* of the matrix at hand, for messages */

    /* Each has an entry for every input, or is NULL. */
    const float *factors;    /* the codes are to be for the weights times these */
    const bool *kept;        /* the others have zeros, and get no codes */
    const float *importance; /* of those kept: what an error costs, for a method without feedback */

    double *surveyed;              /* the method's */
    struct tsr_sequence *sequence; /* sweep.c's */
};

/* The workspace that they take beside tsr_solver_bytes; `solver` goes before them, or is NULL. And
 * the host's memory, for any type whose groups have 16 inputs or more. */
uint64_t tsr_rounding_bytes(size_t inputs, size_t outputs, const tsr_solver *solver);
uint64_t tsr_rounding_host_bytes(size_t inputs, size_t outputs);

/* Collective, but for `w` being this rank's share of so many outputs. Rounds the weights in place,
 * and sets the zeroed `stored` to the codes of all the outputs. It takes two matrices of w's
 * size. */
bool tsr_quantize_matrix(tsr_rounding *r, const tsr_unrounded *matrix, size_t outputs,
                         uint8_t *stored, tsr_workspace work);

/* ---- For quantisers (sweep.c) --------------------------------------------------------------- */

/* Collective. Sets `errors` to the weights as they would be rounded, less the weights. `shares` are
 * as from `clip`, or NULL. It takes one matrix of w's size. */
bool tsr_rounding_errors(tsr_rounding *r, const tsr_unrounded *matrix, const float *shares,
                         tsr_matrix errors, tsr_workspace work);

#endif
