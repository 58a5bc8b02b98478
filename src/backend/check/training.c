/* Cases for sums of rows, for groups of columns, and for the optimiser. A layer's backward pass has
 * its cases beside those of its forward pass. */
#include "backend/check/case.h"

/* Rows, columns, and the count of sums or the length of a group. */
static const tsr_case_size sum_sizes[] = {
    {5, 65, 12}, {1, 1, 1}, {63, 5, 7}, {3, 700, 9}, {130, 3, 5000}, {0},
};
static const tsr_case_size group_sizes[] = {
    {5, 65, 21},  {1, 1, 1},   {63, 37, 1},     {65, 130, 3},
    {9, 256, 64}, {3, 20, 50}, {2, 4099, 2500}, {0},
};

/* The sums are taken in turn, so they are known to the bit. */
static void check_add_rows(tsr_case *t)
{
    size_t count = t->size.depth;
    uint32_t *to_rows = tsr_case_lend(t, count, sizeof *to_rows),
             *from_rows = tsr_case_lend(t, count, sizeof *from_rows);
    tsr_matrix to = tsr_case_in_place(t, "to", t->size.rows, t->size.columns);
    tsr_matrix from = tsr_case_input(t, "from", t->size.rows + 2, t->size.columns);
    for (size_t i = 0; i < count; i++) {
        to_rows[i] = (uint32_t)tsr_case_index(t, to.rows);
        from_rows[i] = (uint32_t)tsr_case_index(t, from.rows);
    }
    tsr_case_upload(t);
    tsr_add_rows(t->be, &(tsr_row_sums){to, from, to_rows, from_rows, count});
    TSR_EACH_ENTRY(r, c, to) {
        float sum = *tsr_case_at(t, to, r, c);
        for (size_t i = 0; i < count; i++)
            if (to_rows[i] == r)
                sum += *tsr_case_at(t, from, from_rows[i], c);
        tsr_case_expect(t, to, r, c, sum, 0);
    }
}

static void check_group_dots(tsr_case *t)
{
    size_t rows = t->size.rows, columns = t->size.columns, group = t->size.depth;
    tsr_matrix dots = tsr_case_output(t, "dots", rows, tsr_ceil_div(columns, group));
    tsr_matrix a = tsr_case_input(t, "a", rows, columns), b = tsr_case_input(t, "b", rows, columns);
    tsr_case_upload(t);
    tsr_group_dots(t->be, dots, a, b, group);
    TSR_EACH_ENTRY(r, g, dots) {
        double sum = 0, magnitude = 0;
        for (size_t c = g * group; c < tsr_min((g + 1) * group, columns); c++) {
            double term = tsr_case_get(t, a, r, c) * tsr_case_get(t, b, r, c);
            sum += term;
            magnitude += fabs(term);
        }
        tsr_case_expect(t, dots, r, g, sum, tsr_sum_tolerance(group) * magnitude);
    }
}

static void check_scale_groups(tsr_case *t)
{
    size_t rows = t->size.rows, columns = t->size.columns, group = t->size.depth;
    bool is_in_place = t->variant;
    t->options = is_in_place ? "in place" : NULL;
    tsr_matrix x = (is_in_place ? tsr_case_in_place : tsr_case_input)(t, "x", rows, columns);
    tsr_matrix out = is_in_place ? x : tsr_case_output(t, "out", rows, columns);
    tsr_matrix scales = tsr_case_input(t, "scales", rows, tsr_ceil_div(columns, group));
    tsr_case_upload(t);
    tsr_scale_groups(t->be, out, x, scales, group);
    TSR_EACH_ENTRY(r, c, out)
        tsr_case_expect(t, out, r, c,
                        *tsr_case_at(t, x, r, c) * *tsr_case_at(t, scales, r, c / group), 0);
}

static void expect_step(tsr_case *t, const tsr_adamw_state *s, const tsr_adamw_step *step, size_t r,
                        size_t c)
{
    double value = tsr_case_get(t, s->values, r, c), old = tsr_case_get(t, s->first, r, c),
           g = step->gradient_scale * tsr_case_get(t, s->gradient, r, c), beta1 = step->beta1,
           beta2 = step->beta2, steps = (double)step->step, tolerance = tsr_sum_tolerance(2);
    if (value == 0 && step->keeps_zeros)
        return;
    double first = beta1 * old + (1 - beta1) * g, magnitude = fabs(old) + fabs(g),
           second = beta2 * tsr_case_get(t, s->second, r, c) + (1 - beta2) * g * g;
    double rate = step->rate / (1 - pow(beta1, steps)) /
                  (sqrt(second / (1 - pow(beta2, steps))) + step->epsilon);
    tsr_case_expect(t, s->first, r, c, first, tolerance * magnitude);
    tsr_case_expect(t, s->second, r, c, second, tolerance * second);
    tsr_case_expect(t, s->values, r, c,
                    value * (1 - (double)step->rate * step->weight_decay) - rate * first,
                    tolerance * (fabs(value) + rate * magnitude));
}

static void check_adamw(tsr_case *t)
{
    tsr_adamw_step step = {.rate = 0.03F,
                           .beta1 = 0.9F,
                           .beta2 = 0.999F,
                           .epsilon = 0.01F,
                           .weight_decay = 0.1F,
                           .step = t->variant & 1 ? 700 : 1,
                           .gradient_scale = 0.6F,
                           .keeps_zeros = t->variant & 2};
    t->options =
        tsr_format(t->sc, "step %" PRIu64 "%s", step.step, step.keeps_zeros ? ", zeros stay" : "");
    size_t rows = t->size.rows, columns = t->size.columns;
    tsr_adamw_state s = {.values = tsr_case_in_place(t, "values", rows, columns)};
    s.gradient = tsr_case_input(t, "gradient", rows, columns);
    s.first = tsr_case_in_place(t, "first", rows, columns);
    s.second = tsr_case_output(t, "second", rows, columns);
    tsr_case_fill(t, s.second, 0, step.step > 1 ? 1 : 0);
    for (size_t r = 0; r < rows; r += 2)
        tsr_case_plant(t, s.values, r, 0);
    tsr_case_upload(t);
    tsr_adamw(t->be, &s, &step);
    TSR_EACH_ENTRY(r, c, s.values)
        expect_step(t, &s, &step, r, c);
}

const tsr_check tsr_training_checks[] = {
    {"add_rows", check_add_rows, 1, sum_sizes},
    {"group_dots", check_group_dots, 1, group_sizes},
    {"scale_groups", check_scale_groups, 2, group_sizes},
    {"adamw", check_adamw, 4, tsr_matrix_sizes},
    {0},
};
