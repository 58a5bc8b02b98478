/* Solvers: from the moments of a linear layer's inputs to its new weights.
 *
 * Weights are [inputs, outputs] here, so that whatever is done to an input is done to a row.
 * Matrices that share their inputs share the costly part too: a solver is prepared once, then run
 * for each. A result of false has been explained.
 *
 * Among several ranks, a solver is given only this rank's outputs, which may be none. Whatever
 * looks across outputs must go through the collective steps below, and whether it takes them must
 * not depend on its outputs. */
#ifndef TSR_SOLVE_SOLVER_H
#define TSR_SOLVE_SOLVER_H

#include "solve/moments.h"

/* What all the solves of a model share. */
typedef struct {
    tsr_backend *backend;
    tsr_precision precision;   /* of the products that can bear bf16 */
    tsr_scope *numeric_errors; /* is told when the numbers break down */
    size_t redamped;           /* how often a Gram matrix needed more damping than was asked for */
} tsr_solve_context;

typedef struct {
    double share;        /* of zeros */
    size_t zeros, group; /* N:M, in each group of an output's inputs; or 0 */
} tsr_sparsity;

/* For pruning a width. Inputs come in units (a head's channels, or one), and units in equal groups
 * (those that share a KV head, or all). Every group that stays keeps as many units. */
typedef struct {
    size_t unit, groups;
    size_t kept_groups, kept_units;
    const bool *chosen; /* [inputs]: those that stay, or NULL for the solver to choose */
} tsr_keep_spec;

typedef struct {
    tsr_scope *sc; /* lasts as long as the problem */
    tsr_solve_context *context;
    const tsr_moments *moments;
    struct tsr_refit *refit; /* prepared, if the weights come from it; else NULL */

    /* What is asked for. */
    tsr_sparsity sparsity;
    tsr_keep_spec keep;
    bool *kept; /* [inputs]: for a solver that prunes a width to say which stay */

    /* For the solver to leave in `prepare`. */
    float *scales;     /* [inputs] */
    tsr_matrix square; /* [inputs, inputs] */
} tsr_problem;

typedef struct {
    const char *name;
    enum { TSR_NEEDS_NOTHING, TSR_NEEDS_GRAM_DIAG, TSR_NEEDS_GRAM } needs;

    /* May be NULL. With a Gram matrix it may take two of that size, and keep one. */
    bool (*prepare)(tsr_problem *p, tsr_workspace *work);

    /* Changes `w`. `zeros` masks weights that are zero and must stay so, or has no address. It may
     * take one matrix of w's size or, with a Gram matrix, three. */
    bool (*solve)(const tsr_problem *p, tsr_matrix w, tsr_matrix zeros, tsr_workspace work);

    double products; /* of the weights with a square matrix, for forecasts */
} tsr_solver;

/* For the solvers' work, `w` and `zeros`. */
uint64_t tsr_solver_bytes(size_t inputs, size_t outputs, bool has_gram);

extern const tsr_solver tsr_magnitude, tsr_wanda, tsr_sparsegpt, tsr_admm, tsr_admm_by_output,
    tsr_prune_width;

/* Of those that make weights sparse; NULL if there is none. */
const tsr_solver *tsr_sparse_solver_named(const char *name);

/* ---- For solvers (solver.c) ----------------------------------------------------------------- */

/* Sets `u` to the factor of the inverse of X'X + diag(damping), as tsr_inverse_cholesky gives it.
 * The damping is raised until that works. Inputs whose entry in `used` is 0, and not 1, are cut off
 * from the rest; NULL uses all. */
bool tsr_gram_factor(tsr_solve_context *context, tsr_matrix u, const tsr_moments *m, float *damping,
                     const float *used);

/* The same for some of the inputs, in the given order; there are as many as `u` has rows. It takes
 * matrices of TSR_OBS_INPUTS rows and of as many columns, by all the inputs. */
bool tsr_gram_factor_in_order(tsr_solve_context *context, tsr_matrix u, const tsr_moments *m,
                              float *damping, const uint32_t *order, tsr_workspace work);

/* As GPTQ and SparseGPT damp: by a hundredth of the mean of the diagonal. */
void tsr_damp_by_mean(const tsr_moments *m, float *damping);

/* scores = |w| times each row's scale; NULL scales are all 1. */
void tsr_score_magnitudes(tsr_backend *be, tsr_matrix scores, tsr_matrix w, const float *scales);

/* Collective. The sum of each row's squares, over all outputs. NULL on failure. */
const double *tsr_squared_rows(tsr_scope *sc, tsr_backend *be, tsr_matrix w);

/* Mask a share of the scores, of all or of each output's, or else those that an N:M pattern takes.
 * The first is collective. */
void tsr_mask_overall(tsr_backend *be, tsr_matrix scores, tsr_sparsity sparsity);
void tsr_mask_by_output(tsr_backend *be, tsr_matrix scores, tsr_sparsity sparsity);

/* Does nothing if the mask has no address. Zeros that are there already get a score of 0 before
 * masking, to count first toward the sparsity, and TSR_MASKED after it, to keep the rest. */
void tsr_masked_fill(tsr_backend *be, tsr_matrix m, tsr_matrix mask, float value);

#endif
