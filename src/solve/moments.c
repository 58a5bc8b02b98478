/* Gathering moments. */
#include "solve/moments.h"

#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/team.h"

enum { TASK_COLUMNS = 256 };

uint64_t tsr_moments_floats(size_t inputs, size_t targets, bool gram)
{
    return 2 * tsr_row_stride(inputs) + tsr_row_stride(targets) +
           (gram ? tsr_matrix_floats(inputs, inputs) : 0) +
           (targets ? tsr_matrix_floats(inputs, targets) : 0);
}

static tsr_matrix take(float **room, size_t rows, size_t columns)
{
    tsr_matrix m = tsr_matrix_in(*room, rows, columns);
    *room += tsr_matrix_floats(rows, columns);
    return m;
}

tsr_moments tsr_moments_in(float **room, size_t inputs, size_t targets, bool gram)
{
    memset(*room, 0, tsr_moments_floats(inputs, targets, gram) * sizeof **room);
    tsr_moments m = {.inputs = inputs, .targets = targets};
    m.squares = take(room, 1, inputs).at;
    m.sums = take(room, 1, inputs).at;
    m.target_sums = take(room, 1, targets).at;
    if (gram)
        m.gram = take(room, inputs, inputs);
    if (targets)
        m.cross = take(room, inputs, targets);
    return m;
}

/* Weights some rows, and sums their columns. */
typedef struct {
    const tsr_observation *seen;
    tsr_rows from;
    const size_t *rows;
    tsr_matrix to;
    float *sums, *squares; /* the second may be NULL */
    bool
        rounds; /* as the products will, or taking the means out would leave more than the spread */
} weighing;

static float weight_of(const tsr_observation *seen, size_t index)
{
    return seen->weights ? seen->weights[seen->rows ? seen->rows[index] : index] : 1;
}

static void weigh_columns(tsr_scope *sc, const void *arg, size_t first, size_t end)
{
    (void)sc;
    const weighing *w = arg;
    float sums[TASK_COLUMNS] = {0}, squares[TASK_COLUMNS] = {0};
    bool rounds = w->rounds;
    for (size_t row = 0; row < w->seen->count; row++) {
        const float *from = tsr_row_at(w->from, w->rows ? w->rows[row] : row) + first;
        float weight = weight_of(w->seen, row), *to = tsr_matrix_row(w->to, row) + first;
        for (size_t i = 0; i < end - first; i++) {
            float value = to[i] = rounds ? tsr_roughly(weight * from[i]) : weight * from[i];
            sums[i] += weight * value;
            squares[i] += value * value;
        }
    }
    for (size_t i = first; i < end; i++) {
        w->sums[i] += sums[i - first];
        if (w->squares)
            w->squares[i] += squares[i - first];
    }
}

bool tsr_moments_add(const tsr_algebra *al, tsr_moments *m, const tsr_observation *seen,
                     float *const *rooms)
{
    tsr_matrix x = tsr_matrix_in(rooms[0], seen->count, m->inputs),
               y = tsr_matrix_in(rooms[1], seen->count, m->targets);
    m->tokens += seen->count;
    for (size_t i = 0; i < seen->count; i++)
        m->mass += weight_of(seen, i) * weight_of(seen, i);
    return tsr_each_range(
               al, m->inputs, TASK_COLUMNS, weigh_columns,
               &(weighing){seen, seen->inputs, NULL, x, m->sums, m->squares, al->math->is_rough}) &&
           tsr_each_range(al, m->targets, TASK_COLUMNS, weigh_columns,
                          &(weighing){seen, seen->targets, seen->rows, y, m->target_sums, NULL,
                                      al->math->is_rough}) &&
           (!m->gram.at ||
            tsr_matrix_multiply(al, m->gram, 1, x, x, TSR_A_T | TSR_ADD | TSR_UPPER)) &&
           (!m->targets || tsr_matrix_multiply(al, m->cross, 1, x, y, TSR_A_T | TSR_ADD));
}

bool tsr_moments_pool(tsr_scope *sc, tsr_moments *m)
{
    double counts[] = {(double)m->tokens, m->mass};
    bool ok = tsr_team_sum(sc, counts, TSR_COUNT(counts));
    m->tokens = (size_t)counts[0];
    m->mass = counts[1];
    /* The squares come first in the room. */
    return ok && tsr_team_sum_floats(sc, m->squares,
                                     tsr_moments_floats(m->inputs, m->targets, m->gram.at));
}

void tsr_moments_center(const tsr_algebra *al, tsr_moments *m)
{
    float share = (float)(1 / m->mass);
    for (size_t i = 0; i < m->inputs; i++) {
        float mean = share * m->sums[i], *gram = tsr_matrix_row(m->gram, i) + i;
        al->math->mix(gram, 1, m->sums + i, -mean, m->inputs - i);
        al->math->mix(tsr_matrix_row(m->cross, i), 1, m->target_sums, -mean, m->targets);
        /* Of an input that hardly varies, what is left is mostly rounding. */
        m->squares[i] = *gram = fmaxf(*gram, 1e-4F * m->squares[i]);
    }
    al->math->mix(m->sums, share, m->sums, 0, m->inputs);
    al->math->mix(m->target_sums, share, m->target_sums, 0, m->targets);
}

void tsr_moments_assume_white(tsr_moments *m)
{
    tsr_matrix_clear(m->gram);
    for (size_t i = 0; i < m->inputs; i++) {
        m->squares[i] = 1;
        if (m->gram.at)
            tsr_matrix_row(m->gram, i)[i] = 1;
    }
}

bool tsr_moments_are_finite(const tsr_moments *m)
{
    double total = 0;
    for (size_t i = 0; i < m->inputs; i++)
        total += m->squares[i];
    for (size_t i = 0; i < m->targets; i++)
        total += m->target_sums[i];
    return isfinite(total);
}
