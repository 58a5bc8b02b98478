/* Each solver against its equations, worked out plainly in f64.
 *
 * The solvers get exactly the workspace that they ask for, full of NaN, on a back end that aborts
 * if they reach outside it. */

/* More inputs than one block of SparseGPT, and nothing that a tile or a group of four divides. */
enum { INPUTS = 150, OUTPUTS = 21, TOKENS = 333, WEIGHTS = INPUTS * OUTPUTS };
#include "linear_layer.h"

#include "solve/refit.h"

/* As a healed cut does it, so that the workspace is at its fullest: with a refit's factor too. */
static matrix solve(layer *l, const tsr_solver *solver, tsr_problem p, bool has_gram)
{
    observe(l, has_gram, NULL);
    p.sc = l->sc;
    p.context = &l->context;
    p.moments = &l->moments;
    assert_true(!solver->prepare || solver->prepare(&p, &l->work));
    tsr_refit refit;
    if (has_gram) {
        refit = tsr_refit_new(l->sc, &l->context, &l->moments, 1, &l->work);
        p.refit = &refit;
    }
    assert_true(solver->solve(&p, l->weights, l->zeros, l->work));
    assert_int_equal(l->context.redamped, 0);
    return download(l, l->weights);
}

/* ---- Moments -------------------------------------------------------------------------------- */

static matrix scale_rows(tsr_scope *sc, matrix m, const float *scales)
{
    m = copy_of(sc, m);
    EACH_CELL(m, r, c)
        AT(m, r, c) *= scales[r];
    return m;
}

static void expect_products(const layer *l, const float *weights)
{
    matrix x = scale_rows(l->sc, l->x, weights), y = scale_rows(l->sc, l->y, weights),
           gram = inner(l->sc, x, x);
    tsr_mirror(l->be, l->moments.gram);
    expect_near(download(l, l->moments.gram), gram, 1e-5);
    expect_near(download(l, l->moments.cross), inner(l->sc, x, y), 1e-5);
    for (size_t i = 0; i < INPUTS; i++)
        assert_true(fabs(l->moments.gram_diag[i] / AT(gram, i, i) - 1) < 1e-5);
}

/* Returns the means, by the squared weights. */
static matrix center(tsr_scope *sc, matrix m, const float *weights)
{
    matrix means = zeros_of(sc, 1, m.columns);
    double mass = 0;
    for (size_t t = 0; t < m.rows; t++)
        mass += weights[t] * weights[t];
    EACH_CELL(m, t, c)
        means.at[c] += weights[t] * weights[t] * AT(m, t, c) / mass;
    EACH_CELL(m, t, c)
        AT(m, t, c) -= means.at[c];
    return means;
}

static void moments_are_weighted_and_centred(tsr_scope *sc)
{
    layer *l = new_layer(sc);
    float weights[TOKENS];
    for (size_t t = 0; t < TOKENS; t++)
        weights[t] = 0.25F * (float)(1 + t % 9);
    observe(l, true, weights);
    assert_int_equal(l->moments.tokens, TOKENS);
    expect_products(l, weights);

    assert_true(tsr_moments_center(sc, l->be, &l->moments));
    expect_near(download(l, l->moments.sums), center(sc, l->x, weights), 1e-5);
    expect_near(download(l, l->moments.target_sums), center(sc, l->y, weights), 1e-5);
    expect_products(l, weights);
}

/* ---- Refits --------------------------------------------------------------------------------- */

/* Of |X w - Y|^2 + |w - W|^2 in the damping's norm, halved, given X'Y. */
static matrix gradient_at(const layer *l, matrix w, matrix cross, const float *damping)
{
    matrix gradient = inner(l->sc, l->gram, w);
    EACH_CELL(gradient, i, o)
        AT(gradient, i, o) += damping[i] * (AT(w, i, o) - AT(l->w, i, o)) - AT(cross, i, o);
    return gradient;
}

/* The weights that are held are zero, and the gradient vanishes for all the others. */
static void check_refit(layer *l, const bool *kept, double tolerance)
{
    observe(l, true, NULL);
    tsr_refit refit = tsr_refit_new(l->sc, &l->context, &l->moments, 4, &l->work);
    assert_true(tsr_refit_prepare(&refit, kept));
    tsr_matrix rhs = tsr_workspace_take(&l->work, INPUTS, OUTPUTS);
    tsr_copy(l->be, rhs, l->moments.cross);
    tsr_refit_rhs(&refit, rhs, l->weights);
    tsr_refit_solve(&refit, l->weights, rhs, l->work);
    assert_true(tsr_refit_keep_zeros(&refit, l->weights, rhs, l->zeros, l->work));

    matrix w = download(l, l->weights), cross = inner(l->sc, l->x, l->y),
           gradient = gradient_at(l, w, cross, refit.damping);
    tolerance *= largest_of(gradient_at(l, l->w, cross, refit.damping));
    EACH_CELL(w, i, o) {
        bool is_held = AT(l->w, i, o) == 0 || (kept && !kept[i]);
        assert_true(is_held ? AT(w, i, o) == 0 : fabs(AT(gradient, i, o)) < tolerance);
    }
}

static void a_refit_is_the_best_one(tsr_scope *sc)
{
    bool kept[INPUTS];
    for (size_t i = 0; i < INPUTS; i++)
        kept[i] = i % 5 != 2;
    check_refit(new_layer(sc), NULL, 1e-5);
    check_refit(new_layer(sc), kept, 1e-5);
    check_refit(with_zeros(new_layer(sc)), NULL, 1e-5);
    check_refit(with_zeros(new_layer(sc)), kept, 1e-5);
}

static void a_singular_gram_matrix_gets_more_damping(tsr_scope *sc)
{
    layer *l = new_layer(sc);
    EACH_CELL(l->x, t, i)
        AT(l->x, t, i) = AT(l->x, t, i % 10);
    observe(l, true, NULL);
    float damping[INPUTS];
    for (size_t i = 0; i < INPUTS; i++)
        damping[i] = 1e-7F;
    tsr_matrix u = tsr_workspace_take(&l->work, INPUTS, INPUTS);
    assert_true(tsr_gram_factor(&l->context, u, &l->moments, damping, NULL));
    assert_int_equal(l->context.redamped, 1);
    assert_true(damping[0] > 1e-6 && damping[0] < 1e-3 * AT(l->gram, 0, 0));

    /* Where the inputs do vary, U'U still undoes the Gram matrix: H U'U H = H. */
    matrix factor = download(l, u), inverse = inner(sc, factor, factor);
    expect_near(inner(sc, inner(sc, inverse, l->gram), l->gram), l->gram, 1e-2);

    memset(damping, 0, sizeof damping);
    assert_false(tsr_gram_factor(&l->context, u, &l->moments, damping, NULL));
    expect_error(sc, "not-finite", "no damping");
}

/* ---- Choosing zeros ------------------------------------------------------------------------- */

static int by_value(const void *a, const void *b)
{
    double x = **(double *const *)a, y = **(double *const *)b;
    return (x > y) - (x < y);
}

/* Puts -1 in the place of the lowest few of `count` scores, which are `stride` apart. */
static void mark_lowest(double *scores, size_t count, size_t stride, size_t lowest)
{
    double *order[WEIGHTS];
    for (size_t i = 0; i < count; i++)
        order[i] = scores + i * stride;
    qsort(order, count, sizeof *order, by_value);
    if (lowest && *order[lowest] > 0 && *order[lowest - 1] > *order[lowest] * (1 - 1e-5))
        fail_msg("the test's own data has a near tie, which f32 might settle the other way");
    for (size_t i = 0; i < lowest; i++)
        *order[i] = -1;
}

typedef enum { OVERALL, BY_OUTPUT } rivals;

/* The published code takes all up to and with the score at the share's rank, if it ranks overall.
 */
static void mark(matrix scores, tsr_sparsity s, rivals among)
{
    size_t count = scores.rows * scores.columns, keep = s.group - s.zeros;
    if (s.group) {
        EACH_CELL(scores, i, o) {
            size_t size = tsr_min(s.group, scores.rows - i);
            if (i % s.group == 0 && size > keep)
                mark_lowest(&AT(scores, i, o), size, scores.columns, size - keep);
        }
    } else if (among == BY_OUTPUT) {
        for (size_t o = 0; o < scores.columns; o++)
            mark_lowest(scores.at + o, scores.rows, scores.columns,
                        (size_t)(s.share * (double)scores.rows + 1e-9));
    } else {
        mark_lowest(scores.at, count, 1, (size_t)(s.share * (double)count + 1e-9) + 1);
    }
}

static matrix where_unmarked(tsr_scope *sc, matrix w, matrix marks)
{
    w = copy_of(sc, w);
    EACH_CELL(w, i, o)
        if (AT(marks, i, o) < 0)
            AT(w, i, o) = 0;
    return w;
}

static const tsr_sparsity sparsities[] = {{0.6, 0, 0}, {0.5, 2, 4}, {3.0 / 7, 3, 7}};

typedef matrix reference_fn(const layer *l, tsr_sparsity sparsity);

static void check_solver(tsr_scope *sc, const tsr_solver *solver, reference_fn *reference,
                         double tolerance)
{
    bool has_gram = solver->needs == TSR_NEEDS_GRAM;
    for (size_t i = 0; i < TSR_COUNT(sparsities); i++) {
        layer *l = new_layer(sc);
        matrix found = solve(l, solver, (tsr_problem){.sparsity = sparsities[i]}, has_gram);
        expect_near(found, reference(l, sparsities[i]), tolerance);

        /* Zeros that were there stay, and count toward the sparsity. */
        l = with_zeros(new_layer(sc));
        found = solve(l, solver, (tsr_problem){.sparsity = sparsities[i]}, has_gram);
        double share = 0;
        EACH_CELL(found, input, o) {
            assert_true(AT(l->w, input, o) != 0 || AT(found, input, o) == 0);
            share += (double)(AT(found, input, o) == 0) / WEIGHTS;
        }
        assert_true(fabs(share - sparsities[i].share) < (sparsities[i].group ? 0.05 : 0.002));
    }
}

/* ---- Magnitude and Wanda -------------------------------------------------------------------- */

static matrix magnitude(const layer *l, tsr_sparsity sparsity)
{
    matrix scores = copy_of(l->sc, l->w);
    EACH_CELL(scores, i, o)
        AT(scores, i, o) = fabs(AT(l->w, i, o));
    mark(scores, sparsity, OVERALL);
    return where_unmarked(l->sc, l->w, scores);
}

static matrix wanda(const layer *l, tsr_sparsity sparsity)
{
    matrix scores = copy_of(l->sc, l->w);
    EACH_CELL(scores, i, o)
        AT(scores, i, o) = fabs(AT(l->w, i, o)) * sqrt(AT(l->gram, i, i));
    mark(scores, sparsity, BY_OUTPUT);
    return where_unmarked(l->sc, l->w, scores);
}

static void magnitude_and_wanda_keep_the_highest_scores(tsr_scope *sc)
{
    check_solver(sc, &tsr_magnitude, magnitude, 0);
    check_solver(sc, &tsr_wanda, wanda, 0);
}

/* ---- SparseGPT ------------------------------------------------------------------------------ */

/* Row j becomes the first row of the inverse for the inputs from j on, with no Cholesky factor. */
static matrix shrinking_inverses(const layer *l)
{
    matrix h = copy_of(l->sc, l->gram);
    double mean = 0;
    for (size_t i = 0; i < INPUTS; i++)
        mean += AT(h, i, i) / INPUTS;
    for (size_t i = 0; i < INPUTS; i++)
        AT(h, i, i) += 0.01 * mean;
    h = inverse_of(l->sc, h);
    for (size_t j = 0; j < INPUTS; j++)
        for (size_t r = j + 1; r < INPUTS; r++)
            for (size_t c = j + 1; c < INPUTS; c++)
                AT(h, r, c) -= AT(h, r, j) * AT(h, j, c) / AT(h, j, j);
    return h;
}

/* Optimal Brain Surgeon's update, made at once for each weight that goes. */
static matrix sparsegpt(const layer *l, tsr_sparsity sparsity)
{
    matrix w = copy_of(l->sc, l->w), marks = copy_of(l->sc, w), inverse = shrinking_inverses(l);
    size_t chosen_at_once = sparsity.group ? sparsity.group : 128;
    for (size_t j = 0; j < INPUTS; j++) {
        if (j % chosen_at_once == 0) {
            matrix scores = {&AT(marks, j, 0), tsr_min(chosen_at_once, INPUTS - j), OUTPUTS};
            EACH_CELL(scores, i, o)
                AT(scores, i, o) = pow(AT(w, j + i, o), 2) / AT(inverse, j + i, j + i);
            mark(scores, sparsity, OVERALL);
        }
        for (size_t o = 0; o < OUTPUTS; o++)
            for (size_t k = j + 1; AT(marks, j, o) < 0 && k < INPUTS; k++)
                AT(w, k, o) -= AT(w, j, o) / AT(inverse, j, j) * AT(inverse, j, k);
    }
    return where_unmarked(l->sc, w, marks);
}

static void sparsegpt_is_optimal_brain_surgeon_in_order(tsr_scope *sc)
{
    check_solver(sc, &tsr_sparsegpt, sparsegpt, 1e-4);
}

/* ---- ADMM ----------------------------------------------------------------------------------- */

typedef struct {
    size_t rounds, choosing_rounds;
    double damping;
    rivals among;
} schedule;

/* A pattern's zeros come in on a cubic ramp, the smallest first. Others are all there from the
 * first round, as in the published code; the paper has a ramp for those too. */
static matrix admm_marks(tsr_scope *sc, matrix sum, tsr_sparsity sparsity, schedule plan,
                         size_t round)
{
    matrix marks = copy_of(sc, sum);
    EACH_CELL(marks, i, o)
        AT(marks, i, o) = fabs(AT(sum, i, o));
    mark(marks, sparsity, plan.among);
    if (!sparsity.group || round == plan.choosing_rounds)
        return marks;
    double marked = 0, ramp = 1 - pow(1 - (double)round / (double)plan.choosing_rounds, 3);
    EACH_CELL(marks, i, o) {
        marked += AT(marks, i, o) < 0;
        AT(marks, i, o) = AT(marks, i, o) < 0 ? fabs(AT(sum, i, o)) : INFINITY;
    }
    mark(marks, (tsr_sparsity){.share = ramp * marked / WEIGHTS}, OVERALL);
    return marks;
}

/* With all three of V, Z and U, and the product H W. */
static matrix admm(const layer *l, tsr_sparsity sparsity, schedule plan)
{
    tsr_scope *sc = l->sc;
    matrix h = copy_of(sc, l->gram), v = copy_of(sc, l->w), u = zeros_of(sc, INPUTS, OUTPUTS),
           sum = copy_of(sc, u), marks = u;
    EACH_CELL(h, i, j)
        AT(h, i, j) =
            AT(h, i, j) / sqrt(AT(l->gram, i, i) * AT(l->gram, j, j)) + (i == j ? plan.damping : 0);
    EACH_CELL(v, i, o)
        AT(sum, i, o) = AT(v, i, o) *= sqrt(AT(l->gram, i, i));
    matrix hw = inner(sc, h, v);
    for (size_t i = 0; i < INPUTS; i++)
        AT(h, i, i) += 1;
    matrix inverse = inverse_of(sc, h), rhs = copy_of(sc, hw);

    for (size_t round = 1; round <= plan.rounds; round++) {
        if (round <= plan.choosing_rounds)
            marks = admm_marks(sc, sum, sparsity, plan, round);
        matrix z = where_unmarked(sc, sum, marks);
        EACH_CELL(u, i, o) {
            AT(u, i, o) += AT(v, i, o) - AT(z, i, o);
            AT(rhs, i, o) = AT(hw, i, o) + AT(z, i, o) - AT(u, i, o);
        }
        v = inner(sc, inverse, rhs);
        EACH_CELL(sum, i, o)
            AT(sum, i, o) = AT(v, i, o) + AT(u, i, o);
    }
    EACH_CELL(sum, i, o)
        AT(sum, i, o) /= sqrt(AT(l->gram, i, i));
    return where_unmarked(sc, sum, marks);
}

static matrix admm_as_published(const layer *l, tsr_sparsity sparsity)
{
    return admm(l, sparsity, (schedule){20, 15, 0.1, OVERALL});
}

static matrix admm_by_output(const layer *l, tsr_sparsity sparsity)
{
    return admm(l, sparsity, (schedule){10, 8, 0.01, BY_OUTPUT});
}

static void admm_follows_its_three_steps(tsr_scope *sc)
{
    check_solver(sc, &tsr_admm, admm_as_published, 1e-4);
    check_solver(sc, &tsr_admm_by_output, admm_by_output, 1e-4);
}

/* ---- Widths --------------------------------------------------------------------------------- */

/* Channels; heads that share one KV head; heads in groups; and with a group fewer. */
static const tsr_keep_spec widths[] = {
    {1, 1, 1, 97, NULL}, {10, 1, 1, 8, NULL}, {10, 3, 3, 2, NULL}, {5, 5, 3, 4, NULL}};

static void keep_best(const double *scores, tsr_keep_spec keep, bool *kept)
{
    size_t units = INPUTS / keep.unit, per_group = units / keep.groups;
    double worth[INPUTS] = {0}, totals[INPUTS] = {0};
    for (size_t i = 0; i < INPUTS; i++)
        worth[i / keep.unit] += scores[i];
    for (size_t group = 0; group < keep.groups; group++)
        mark_lowest(worth + group * per_group, per_group, 1, per_group - keep.kept_units);
    for (size_t unit = 0; unit < units; unit++)
        totals[unit / per_group] += fmax(worth[unit], 0);
    mark_lowest(totals, keep.groups, 1, keep.groups - keep.kept_groups);
    for (size_t i = 0; i < INPUTS; i++)
        kept[i] = worth[i / keep.unit] >= 0 && totals[i / keep.unit / per_group] >= 0;
}

static matrix width_by_norms(const layer *l, tsr_keep_spec keep, bool *kept)
{
    double scores[INPUTS] = {0};
    matrix w = copy_of(l->sc, l->w);
    EACH_CELL(w, i, o)
        scores[i] += AT(l->gram, i, i) * pow(AT(w, i, o), 2);
    keep_best(scores, keep, kept);
    EACH_CELL(w, i, o)
        AT(w, i, o) *= kept[i];
    return w;
}

/* Of the kept inputs' part of H, with zeros for the others. */
static matrix inverse_among(tsr_scope *sc, matrix h, const bool *kept)
{
    h = copy_of(sc, h);
    EACH_CELL(h, i, j)
        if (!kept[i] || !kept[j])
            AT(h, i, j) = i == j;
    h = inverse_of(sc, h);
    for (size_t i = 0; i < INPUTS; i++)
        AT(h, i, i) *= kept[i];
    return h;
}

/* Optimal Brain Surgeon on whole rows: channels go in four rounds, and heads in one. */
static matrix width_by_refits(const layer *l, tsr_keep_spec keep, bool *kept)
{
    matrix h = copy_of(l->sc, l->gram), w = l->w;
    double *diagonal[INPUTS];
    for (size_t i = 0; i < INPUTS; i++) {
        diagonal[i] = &AT(h, i, i);
        kept[i] = true;
    }
    qsort(diagonal, INPUTS, sizeof *diagonal, by_value);
    double median = *diagonal[INPUTS / 2];
    for (size_t i = 0; i < INPUTS; i++)
        AT(h, i, i) += 0.05 * (0.99 * AT(h, i, i) + 0.01 * median);

    matrix hw = inner(l->sc, h, w), inverse = inverse_of(l->sc, h);
    for (size_t left = keep.unit == 1 ? 4 : 1; left--;) {
        double scores[INPUTS] = {0};
        EACH_CELL(w, i, o)
            scores[i] += kept[i] ? pow(AT(w, i, o), 2) / AT(inverse, i, i) : 0;
        tsr_keep_spec for_now = keep;
        for_now.kept_units += (INPUTS - keep.kept_units) * left / 4;
        keep_best(scores, for_now, kept);
        inverse = inverse_among(l->sc, h, kept);
        w = inner(l->sc, inverse, hw);
    }
    return w;
}

static void check_width(tsr_scope *sc, tsr_keep_spec keep, bool refits)
{
    bool found[INPUTS], wanted[INPUTS];
    layer *l = new_layer(sc);
    matrix w = solve(l, &tsr_prune_width, (tsr_problem){.keep = keep, .kept = found}, refits);
    expect_near(w, (refits ? width_by_refits : width_by_norms)(l, keep, wanted), refits ? 1e-4 : 0);
    assert_memory_equal(found, wanted, sizeof found);

    l = with_zeros(new_layer(sc));
    w = solve(l, &tsr_prune_width, (tsr_problem){.keep = keep, .kept = found}, refits);
    EACH_CELL(w, i, o)
        assert_int_equal(AT(w, i, o) != 0, found[i] && AT(l->w, i, o) != 0);
}

static void a_width_is_pruned_by_norms_or_by_refits(tsr_scope *sc)
{
    for (size_t i = 0; i < TSR_COUNT(widths); i++) {
        check_width(sc, widths[i], false);
        check_width(sc, widths[i], true);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(moments_are_weighted_and_centred),
        SCOPED(a_refit_is_the_best_one),
        SCOPED(a_singular_gram_matrix_gets_more_damping),
        SCOPED(magnitude_and_wanda_keep_the_highest_scores),
        SCOPED(sparsegpt_is_optimal_brain_surgeon_in_order),
        SCOPED(admm_follows_its_three_steps),
        SCOPED(a_width_is_pruned_by_norms_or_by_refits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
