/* The methods that change no weight they keep: magnitude, and Wanda (Sun et al., 2023). */
#include "solve/solve.h"

#include <math.h>

#include "base/str.h"

static bool by_magnitude(tsr_solver *s, const tsr_sparsifier *job, tsr_matrix w)
{
    tsr_matrix scores = tsr_solver_room(s, 1, w);
    return tsr_score_magnitudes(s, scores, w, NULL) &&
           (job->sparsity.run ? tsr_mark_runs(s, scores, job->sparsity)
                              : tsr_mark_overall(s, scores, job->sparsity.share)) &&
           tsr_zero_marked(s, w, scores);
}

static bool take_norms(tsr_solver *s, tsr_sparsifier *job)
{
    (void)s;
    for (size_t i = 0; i < job->moments->inputs; i++)
        job->vector[i] = sqrtf(job->moments->squares[i]);
    return true;
}

static bool by_wanda(tsr_solver *s, const tsr_sparsifier *job, tsr_matrix w)
{
    tsr_matrix scores = tsr_solver_room(s, 1, w);
    return tsr_score_magnitudes(s, scores, w, job->vector) &&
           (job->sparsity.run ? tsr_mark_runs(s, scores, job->sparsity)
                              : tsr_mark_by_output(s, scores, job->sparsity.share)) &&
           tsr_zero_marked(s, w, scores);
}

const tsr_sparse_method tsr_magnitude = {"magnitude", TSR_NEEDS_NOTHING, NULL, by_magnitude, 0},
                        tsr_wanda = {"wanda", TSR_NEEDS_SQUARES, take_norms, by_wanda, 0};

const tsr_sparse_method *tsr_sparse_method_named(const char *name)
{
    static const tsr_sparse_method *const methods[] = {&tsr_magnitude, &tsr_wanda, &tsr_sparsegpt,
                                                       &tsr_admm, &tsr_admm_by_output};
    for (size_t i = 0; i < TSR_COUNT(methods); i++)
        if (tsr_equal(name, methods[i]->name))
            return methods[i];
    return NULL;
}
