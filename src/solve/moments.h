/* What is kept of a matrix's inputs X, one row for each token, and of the targets Y that its
 * outputs should come near. None of it grows with the tokens. */
#ifndef TSR_SOLVE_MOMENTS_H
#define TSR_SOLVE_MOMENTS_H

#include "algebra/matrix.h"

typedef struct {
    size_t inputs, targets; /* widths; there may be no targets */
    size_t tokens;
    double mass;               /* the sum of the tokens' squared weights */
    float *squares;            /* [inputs]: the diagonal of X'X */
    float *sums, *target_sums; /* of the rows, weighted */
    tsr_matrix gram;           /* X'X, its upper triangle; `at` is NULL if the diagonal will do */
    tsr_matrix cross;          /* X'Y */
} tsr_moments;

uint64_t tsr_moments_floats(size_t inputs, size_t targets, bool gram);

/* Empty moments, laid over the room, which is moved past them. */
tsr_moments tsr_moments_in(float **room, size_t inputs, size_t targets, bool gram);

typedef struct {
    tsr_rows inputs, targets;
    size_t count;
    const size_t
        *rows; /* which rows of `targets` and `weights` go with the inputs; NULL: the first */
    const float *weights; /* what each token's rows are multiplied by; NULL: 1 */
} tsr_observation;

/* `rooms` are two, each for as many rows as are seen, of either width. */
bool tsr_moments_add(const tsr_algebra *al, tsr_moments *m, const tsr_observation *seen,
                     float *const *rooms);

/* Collective: once all are added, makes them those of every rank's tokens. */
bool tsr_moments_pool(tsr_scope *sc, tsr_moments *m);

/* Takes the means out, which is what fitting a bias comes to. The sums become those means. */
void tsr_moments_center(const tsr_algebra *al, tsr_moments *m);

/* Stands in for tokens that never came: inputs that are independent, and all of one size. */
void tsr_moments_assume_white(tsr_moments *m);

bool tsr_moments_are_finite(const tsr_moments *m);

#endif
