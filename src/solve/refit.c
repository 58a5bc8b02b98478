/* The solvers' memory, and damped least squares. */
#include "solve/solve.h"

#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/context.h"

enum { MOST_ATTEMPTS = 12 };
#define LIGHT_DAMPING 0.05

/* How much of an input's damping goes by the typical input's size, and not by its own. One that is
 * quiet in this text may be loud in another, so a fit must not lean on it. */
#define EVENNESS 0.75
#define LIGHT_EVENNESS 0.01

static size_t oblongs_for(tsr_solver_size size)
{
    return size.inputs ? TSR_OBLONGS : 2;
}

uint64_t tsr_solver_bytes(tsr_solver_size size)
{
    uint64_t floats = tsr_add(tsr_mul(2, tsr_matrix_floats(size.inputs, size.inputs)),
                              tsr_mul(oblongs_for(size), size.oblong_floats));
    return tsr_add(tsr_mul(floats, sizeof(float)), tsr_algebra_bytes(size.longest));
}

tsr_solver tsr_solver_new(tsr_scope *sc, tsr_pool *pool, tsr_solver_size size,
                          const tsr_math *rough)
{
    tsr_solver s = {.sc = sc, .breakdowns = sc, .al = tsr_algebra_new(sc, pool, size.longest)};
    s.rough = s.al;
    s.rough.math = rough;
    for (size_t i = 0; i < TSR_COUNT(s.squares); i++)
        s.squares[i] = tsr_floats(sc, tsr_matrix_floats(size.inputs, size.inputs));
    for (size_t i = 0; i < oblongs_for(size); i++)
        s.oblongs[i] = tsr_floats(sc, size.oblong_floats);
    return s;
}

static void copy_damped(tsr_matrix to, tsr_matrix gram, const float *damping, const bool *kept)
{
    for (size_t i = 0; i < to.rows; i++) {
        float *row = tsr_matrix_row(to, i);
        memcpy(row + i, tsr_matrix_row(gram, i) + i, (to.rows - i) * sizeof *row);
        for (size_t j = i + 1; kept && j < to.rows; j++)
            row[j] = kept[i] && kept[j] ? row[j] : 0;
        row[i] += damping[i];
    }
}

bool tsr_gram_factor(tsr_solver *s, tsr_matrix u, const tsr_moments *m, float *damping,
                     const bool *kept)
{
    for (size_t attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        bool definite;
        copy_damped(u, m->gram, damping, kept);
        if (!tsr_matrix_inverse_factor(&s->al, u, &definite))
            return false;
        s->redamped += !definite && attempt == 0;
        if (definite)
            return true;
        s->al.math->mix(damping, 10, damping, 0, m->inputs);
    }
    return tsr_fail(s->breakdowns, "not-finite", NULL,
                    "no damping makes the statistics of a matrix's inputs solvable" TSR_FIX
                    "look for broken weights with `tonsor doctor --deep`");
}

static void set_damping(const tsr_refit *refit, double share, double evenness)
{
    const tsr_moments *m = refit->moments;
    float typical = tsr_quantile(m->squares, m->inputs, m->inputs / 2, refit->damping);
    typical = typical > 0 ? typical : 1;
    for (size_t i = 0; i < m->inputs; i++)
        refit->damping[i] = (float)(share * ((1 - evenness) * m->squares[i] + evenness * typical));
}

tsr_refit tsr_refit_new(tsr_scope *sc, const tsr_solver *s, const tsr_moments *m, double caution)
{
    tsr_refit refit = {m, TSR_ARRAY(sc, float, m->inputs), NULL,
                       tsr_matrix_in(s->squares[0], m->inputs, m->inputs)};
    set_damping(&refit, caution * (double)m->inputs / (double)m->tokens, EVENNESS);
    return refit;
}

bool tsr_refit_hold(const tsr_solver *s, const tsr_refit *refit, tsr_matrix w)
{
    set_damping(refit, LIGHT_DAMPING, LIGHT_EVENNESS);
    if (!tsr_matrix_mirror(&s->al, refit->moments->gram) ||
        !tsr_matrix_multiply(&s->al, tsr_solver_room(s, 1, w), 1, refit->moments->gram, w, 0))
        return false;
    tsr_refit_aim(s, refit, w);
    return true;
}

bool tsr_refit_prepare(tsr_solver *s, tsr_refit *refit, const bool *kept)
{
    refit->kept = kept;
    return tsr_gram_factor(s, refit->factor, refit->moments, refit->damping, kept);
}

void tsr_refit_aim(const tsr_solver *s, const tsr_refit *refit, tsr_matrix w)
{
    tsr_matrix aim = tsr_solver_room(s, 1, w);
    for (size_t i = 0; i < w.rows; i++)
        s->al.math->mix(tsr_matrix_row(aim, i), 1, tsr_matrix_row(w, i), refit->damping[i],
                        w.columns);
}

bool tsr_refit_solve(const tsr_solver *s, const tsr_refit *refit, tsr_matrix w)
{
    tsr_matrix aim = tsr_solver_room(s, 1, w), half = tsr_solver_room(s, 2, w);
    for (size_t i = 0; refit->kept && i < w.rows; i++)
        if (!refit->kept[i])
            tsr_matrix_clear(tsr_matrix_part(aim, i, 1, 0, w.columns));
    return tsr_matrix_multiply(&s->al, half, 1, refit->factor, aim, 0) &&
           tsr_matrix_multiply(&s->al, w, 1, refit->factor, half, TSR_A_T);
}
