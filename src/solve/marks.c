/* Choosing the weights that become zeros, by their scores. */
#include "solve/solve.h"

#include <math.h>
#include <string.h>

#include "base/checked.h"

enum { TASK_ROWS = 32, TASK_COLUMNS = 16 };

typedef struct {
    tsr_matrix scores, w;
    const float *factors;
    float threshold;
    size_t goners;
    tsr_sparsity sparsity;
} marking;

static void score_rows(tsr_scope *sc, const void *arg, size_t first, size_t end)
{
    (void)sc;
    const marking *m = arg;
    for (size_t row = first; row < end; row++) {
        const float *w = tsr_matrix_row(m->w, row), factor = m->factors ? m->factors[row] : 1;
        float *scores = tsr_matrix_row(m->scores, row);
        for (size_t i = 0; i < m->w.columns; i++)
            scores[i] = fabsf(w[i]) * factor;
    }
}

bool tsr_score_magnitudes(const tsr_solver *s, tsr_matrix scores, tsr_matrix w,
                          const float *factors)
{
    return tsr_each_range(&s->al, w.rows, TASK_ROWS, score_rows,
                          &(marking){scores, w, .factors = factors});
}

static void zero_rows(tsr_scope *sc, const void *arg, size_t first, size_t end)
{
    (void)sc;
    const marking *m = arg;
    for (size_t row = first; row < end; row++) {
        const float *scores = tsr_matrix_row(m->scores, row);
        float *w = tsr_matrix_row(m->w, row);
        for (size_t i = 0; i < m->w.columns; i++)
            w[i] = scores[i] == TSR_MARK ? 0 : w[i];
    }
}

bool tsr_zero_marked(const tsr_solver *s, tsr_matrix w, tsr_matrix scores)
{
    return tsr_each_range(&s->al, w.rows, TASK_ROWS, zero_rows, &(marking){scores, .w = w});
}

/* 0.3 of 10 is 3, though the product falls short of it. */
static uint64_t share_of(uint64_t count, double share)
{
    return tsr_min((uint64_t)((double)count * share * (1 + 1e-12)), count - 1);
}

static void mark_rows(tsr_scope *sc, const void *arg, size_t first, size_t end)
{
    (void)sc;
    const marking m = *(const marking *)arg;
    for (size_t row = first; row < end; row++) {
        float *scores = tsr_matrix_row(m.scores, row);
        for (size_t i = 0; i < m.scores.columns; i++)
            scores[i] = scores[i] <= m.threshold ? TSR_MARK : scores[i];
    }
}

bool tsr_mark_overall(const tsr_solver *s, tsr_matrix scores, double share)
{
    marking m = {.scores = scores};
    return tsr_matrix_quantile(s->sc, &s->al, scores, share_of(scores.rows * scores.columns, share),
                               &m.threshold) &&
           tsr_each_range(&s->al, scores.rows, TASK_ROWS, mark_rows, &m);
}

static void mark_lowest(float *scores, size_t count, size_t goners, float *room)
{
    float lowest_kept = tsr_quantile(scores, count, goners, room);
    for (size_t i = 0; i < count; i++) {
        goners -= scores[i] < lowest_kept;
        scores[i] = scores[i] < lowest_kept ? TSR_MARK : scores[i];
    }
    for (size_t i = 0; goners && i < count; i++) {
        goners -= scores[i] == lowest_kept;
        scores[i] = scores[i] == lowest_kept ? TSR_MARK : scores[i];
    }
}

static void mark_columns(tsr_scope *sc, const void *arg, size_t first, size_t end)
{
    const marking *m = arg;
    size_t count = m->scores.rows;
    tsr_matrix part = tsr_matrix_part(m->scores, 0, count, first, end - first),
               lines = tsr_matrix_in(tsr_scratch(sc, tsr_rows_bytes(count, TASK_COLUMNS + 1)),
                                     part.columns, count);
    tsr_transpose(lines, part);
    for (size_t i = 0; i < lines.rows; i++)
        mark_lowest(tsr_matrix_row(lines, i), count, m->goners,
                    tsr_matrix_row(lines, TASK_COLUMNS));
    tsr_transpose(part, lines);
    tsr_scratch_release(sc, lines.at);
}

bool tsr_mark_by_output(const tsr_solver *s, tsr_matrix scores, double share)
{
    return tsr_each_range(&s->al, scores.columns, TASK_COLUMNS, mark_columns,
                          &(marking){scores, .goners = share_of(scores.rows, share)});
}

void tsr_mark_run(tsr_matrix scores, size_t keep)
{
    for (size_t first = 0; first < scores.columns; first += TSR_PANEL) {
        size_t width = tsr_min(TSR_PANEL, scores.columns - first);
        uint32_t betters[TSR_LONGEST_RUN][TSR_PANEL];
        memset(betters, 0, scores.rows * sizeof *betters);
        for (size_t a = 0; a < scores.rows; a++) {
            float *earlier = tsr_matrix_row(scores, a) + first;
            for (size_t b = a + 1; b < scores.rows; b++) {
                const float *later = tsr_matrix_row(scores, b) + first;
                for (size_t i = 0; i < width; i++) {
                    betters[a][i] += later[i] >= earlier[i];
                    betters[b][i] += later[i] >= earlier[i] ? 0U : 1U;
                }
            }
            for (size_t i = 0; i < width; i++)
                earlier[i] = betters[a][i] >= (uint32_t)keep ? TSR_MARK : earlier[i];
        }
    }
}

static void mark_run(tsr_scope *sc, const void *arg, size_t first, size_t end)
{
    (void)sc;
    const marking *m = arg;
    tsr_mark_run(tsr_matrix_part(m->scores, first, end - first, 0, m->scores.columns),
                 m->sparsity.run - m->sparsity.zeros);
}

bool tsr_mark_runs(const tsr_solver *s, tsr_matrix scores, tsr_sparsity sparsity)
{
    return tsr_each_range(&s->al, scores.rows, sparsity.run, mark_run,
                          &(marking){scores, .sparsity = sparsity});
}
