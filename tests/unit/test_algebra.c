/* The matrix routines against sums in double, on sizes with ragged edges. */
#include "unit.h"

#include <math.h>

#include "algebra/matrix.h"

enum { LONGEST = 600 };

static tsr_algebra algebra_for(tsr_scope *sc, size_t workers)
{
    tsr_context_set_threads(tsr_scope_context(sc), (int)workers);
    return tsr_algebra_new(sc, tsr_pool_new(sc, workers), LONGEST);
}

static tsr_matrix random_matrix(tsr_scope *sc, size_t rows, size_t columns)
{
    tsr_matrix m = tsr_matrix_new(sc, rows, columns);
    for (size_t i = 0; i < rows * columns; i++)
        tsr_matrix_row(m, i / columns)[i % columns] =
            (float)(tsr_hash(rows, &i, sizeof i) % 2001) / 1000 - 1;
    return m;
}

static double entry(tsr_matrix m, bool transposed, size_t row, size_t column)
{
    return transposed ? tsr_matrix_row(m, column)[row] : tsr_matrix_row(m, row)[column];
}

static void products_are_right_in_every_form(tsr_scope *sc)
{
    enum { ROWS = 263, DEPTH = 515, COLUMNS = 131 };
    tsr_algebra one = algebra_for(sc, 1), three = algebra_for(sc, 3);
    for (unsigned how = 0; how < 2 * TSR_UPPER; how++) {
        bool a_t = how & TSR_A_T, b_t = how & TSR_B_T;
        tsr_matrix a = a_t ? random_matrix(sc, DEPTH, ROWS) : random_matrix(sc, ROWS, DEPTH),
                   b = b_t ? random_matrix(sc, COLUMNS, DEPTH) : random_matrix(sc, DEPTH, COLUMNS),
                   before = random_matrix(sc, ROWS, COLUMNS),
                   out = random_matrix(sc, ROWS, COLUMNS), again = random_matrix(sc, ROWS, COLUMNS);
        assert_true(tsr_matrix_multiply(&one, out, -0.5F, a, b, how) &&
                    tsr_matrix_multiply(&three, again, -0.5F, a, b, how));
        assert_memory_equal(out.at, again.at, tsr_matrix_floats(ROWS, COLUMNS) * sizeof(float));
        for (size_t i = 0; i < (size_t)ROWS * COLUMNS; i += 13) {
            size_t row = i / COLUMNS, column = i % COLUMNS;
            double wanted = how & TSR_ADD ? entry(before, false, row, column) : 0;
            for (size_t k = 0; k < DEPTH; k++)
                wanted -= entry(a, a_t, row, k) * entry(b, b_t, k, column) / 2;
            assert_true((how & TSR_UPPER && column < row) ||
                        fabs(entry(out, false, row, column) - wanted) < 1e-4);
        }
    }
}

static tsr_matrix gram_of(tsr_scope *sc, const tsr_algebra *al, size_t samples, size_t side)
{
    tsr_matrix x = random_matrix(sc, samples, side), gram = tsr_matrix_new(sc, side, side);
    assert_true(tsr_matrix_multiply(al, gram, 1, x, x, TSR_A_T | TSR_UPPER) &&
                tsr_matrix_mirror(al, gram));
    return gram;
}

/* Checks that m h m' is diagonal, and returns it. */
static tsr_matrix diagonalised(tsr_scope *sc, const tsr_algebra *al, tsr_matrix m, tsr_matrix h)
{
    tsr_matrix half = tsr_matrix_new(sc, h.rows, h.rows), d = tsr_matrix_new(sc, h.rows, h.rows);
    assert_true(tsr_matrix_multiply(al, half, 1, m, h, 0) &&
                tsr_matrix_multiply(al, d, 1, half, m, TSR_B_T));
    for (size_t i = 0; i < h.rows; i++)
        for (size_t j = 0; j < h.rows; j++)
            assert_true(i == j || fabs(entry(d, false, i, j)) < 1e-4 * entry(d, false, 0, 0));
    return d;
}

static void the_inverse_factor_whitens(tsr_scope *sc)
{
    tsr_algebra al = algebra_for(sc, 2);
    for (const size_t *side = (size_t[]){1, 64, 65, 203, 0}; *side; side++) {
        tsr_matrix h = gram_of(sc, &al, 2 * *side, *side), u = gram_of(sc, &al, 2 * *side, *side);
        bool definite;
        assert_true(tsr_matrix_inverse_factor(&al, u, &definite) && definite);
        tsr_matrix d = diagonalised(sc, &al, u, h);
        for (size_t i = 0; i < *side; i++) {
            assert_true(fabs(entry(d, false, i, i) - 1) < 1e-4);
            for (size_t j = 0; j < i; j++)
                assert_true(entry(u, false, i, j) == 0);
        }
    }
    bool definite;
    assert_true(tsr_matrix_inverse_factor(&al, gram_of(sc, &al, 70, 150), &definite) && !definite);
}

static void eigenvectors_come_in_order(tsr_scope *sc)
{
    tsr_algebra al = algebra_for(sc, 2);
    for (const size_t *side = (size_t[]){1, 2, 67, 0}; *side; side++) {
        tsr_matrix h = gram_of(sc, &al, 2 * *side, *side), v = gram_of(sc, &al, 2 * *side, *side);
        assert_true(tsr_matrix_eigenvectors(sc, &al, v));
        tsr_matrix d = diagonalised(sc, &al, v, h);
        for (size_t i = 0; i < *side; i++) {
            assert_true(fabsf(al.math->dot(tsr_matrix_row(v, i), tsr_matrix_row(v, i), *side) - 1) <
                        1e-5F);
            assert_true(i == 0 || entry(d, false, i, i) <= entry(d, false, i - 1, i - 1));
        }
    }
}

static void quantiles_are_exact(tsr_scope *sc)
{
    enum { ROWS = 7, COLUMNS = 33, COUNT = ROWS * COLUMNS };
    tsr_algebra al = algebra_for(sc, 3);
    float values[COUNT], room[COUNT], found;
    double negated[COUNT];
    for (size_t i = 0; i < COUNT; i++) { /* ties, neighbours, zeros and infinities */
        size_t n = tsr_hash(0, &i, sizeof i) % 97;
        values[i] = n < 5    ? 0
                    : n < 9  ? INFINITY
                    : n < 50 ? 1 + (float)n * 0x1p-21F
                             : ldexpf((float)n, (int)n - 80);
        negated[i] = -values[i];
    }
    const size_t *order = tsr_ranking(sc, negated, COUNT);
    for (size_t i = 0; i < COUNT; i++) {
        assert_true(i == 0 || values[order[i - 1]] < values[order[i]] ||
                    (values[order[i - 1]] == values[order[i]] && order[i - 1] < order[i]));
        assert_true(
            tsr_matrix_quantile(sc, &al, (tsr_matrix){values, COLUMNS, ROWS, COLUMNS}, i, &found));
        assert_true(found == values[order[i]] && tsr_quantile(values, COUNT, i, room) == found);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(products_are_right_in_every_form), SCOPED(the_inverse_factor_whitens),
        SCOPED(eigenvectors_come_in_order), SCOPED(quantiles_are_exact)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
