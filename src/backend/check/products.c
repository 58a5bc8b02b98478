/* Cases for matrix products, and for the weights that linear layers multiply by.
 *
 * In bf16 the reference rounds its factors too, so the tolerance is that of f32's sums in both
 * precisions. It is far below what rounding the wrong way, or not at all, would change. */
#include "backend/check/case.h"

/* Rows and columns of the output, and the depth. */
static const tsr_case_size sizes[] = {
    {7, 19, 13},   {1, 1, 1},    {1, 130, 65}, {63, 65, 5},     {65, 1, 63}, {64, 64, 64},
    {130, 70, 33}, {5, 9, 1100}, {270, 17, 7}, {150, 270, 140}, {0},
};

static const tsr_dtype dtypes[] = {TSR_F32, TSR_F16, TSR_BF16};

/* [rows, depth], as a product sees it. */
static const double *factor_of(tsr_case *t, tsr_matrix m, bool transposed, tsr_precision precision)
{
    double *factor = TSR_ARRAY(t->sc, double, m.rows *m.columns);
    TSR_EACH_ENTRY(r, c, m)
        factor[transposed ? c * m.rows + r : r * m.columns + c] =
            tsr_as_factor(tsr_case_get(t, m, r, c), precision);
    return factor;
}

/* out[row, column] = addend + scale * (a's row) . (b's row `column`) */
typedef struct {
    tsr_matrix out;
    const double *a, *b;
    size_t depth;
    double scale;
} product;

static void expect_entry(tsr_case *t, const product *p, size_t row, size_t column, double addend)
{
    double sum = addend, magnitude = fabs(addend);
    for (size_t k = 0; k < p->depth; k++) {
        double term = p->scale * p->a[row * p->depth + k] * p->b[column * p->depth + k];
        sum += term;
        magnitude += fabs(term);
    }
    tsr_case_expect(t, p->out, row, column, sum, tsr_sum_tolerance(p->depth) * magnitude);
}

/* ---- GEMM ----------------------------------------------------------------------------------- */

static tsr_matrix gemm_factor(tsr_case *t, const char *name, size_t length, bool is_by_depth)
{
    size_t depth = t->size.depth;
    tsr_matrix m =
        tsr_case_input(t, name, is_by_depth ? depth : length, is_by_depth ? length : depth);
    tsr_case_plant(t, m, 0, 1 + 0x1p-8F); /* halfway between two values of bf16 */
    return m;
}

/* The variant is the flags, then the precision. */
static void check_gemm(tsr_case *t)
{
    unsigned flags = t->variant % 16;
    tsr_precision precision = t->variant / 16 % 2 ? TSR_PRECISION_BF16 : TSR_PRECISION_F32;
    bool a_t = flags & TSR_A_T, b_t = flags & TSR_B_T;
    size_t rows = t->size.rows, columns = flags & TSR_UPPER ? rows : t->size.columns;
    bool is_gram = rows == columns && a_t != b_t && tsr_case_index(t, 2);
    float scale = tsr_case_index(t, 2) ? 1 : -0.7F;
    t->options = tsr_format(t->sc, "%s, flags %u, scale %g%s", tsr_precision_name(precision), flags,
                            scale, is_gram ? ", b is a" : "");

    tsr_matrix out = tsr_case_output(t, "out", rows, columns);
    if (flags & TSR_ADD)
        tsr_case_fill(t, out, -1, 1);
    tsr_matrix a = gemm_factor(t, "a", rows, a_t);
    tsr_matrix b = is_gram ? a : gemm_factor(t, "b", columns, !b_t);
    tsr_case_upload(t);
    tsr_gemm(t->be, out, scale, a, b, flags, precision);

    product p = {out, factor_of(t, a, a_t, precision), factor_of(t, b, !b_t, precision),
                 t->size.depth, scale};
    tsr_case_expect_anything(t, out);
    TSR_EACH_ENTRY(r, c, out)
        if (c >= r || !(flags & TSR_UPPER))
            expect_entry(t, &p, r, c, flags & TSR_ADD ? tsr_case_get(t, out, r, c) : 0);
}

/* ---- Linear layers -------------------------------------------------------------------------- */

enum { WEIGHT_VARIANTS = 2 * 2 * 2 * TSR_COUNT(dtypes) };

/* The variant is whether it is transposed, then whether it has a bias, the precision and the type.
 */
static tsr_weight_values make_matrix(tsr_case *t, tsr_weight *w, size_t variant)
{
    *w = (tsr_weight){.inputs = t->size.depth,
                      .outputs = t->size.columns,
                      .transposed = variant & 1,
                      .precision = variant & 4 ? TSR_PRECISION_BF16 : TSR_PRECISION_F32};
    return tsr_case_weight(t, w, dtypes[variant / 8], variant & 2);
}

static const char *matrix_text(tsr_case *t, const tsr_weight *w)
{
    return tsr_format(t->sc, "%s from %s%s%s", tsr_precision_name(w->precision),
                      tsr_dtypes[w->values->dtype].name, w->transposed ? ", transposed" : "",
                      w->bias ? ", with a bias" : "");
}

static void forward(tsr_case *t, tsr_matrix out, tsr_matrix x, const tsr_weight *w,
                    tsr_weight_values stored)
{
    tsr_linear_forward(t->be, out, x, w);
    double *values = TSR_ARRAY(t->sc, double, w->outputs * w->inputs);
    for (size_t i = 0; i < w->outputs * w->inputs; i++)
        values[i] = tsr_as_factor(stored.values[i], w->precision);
    product p = {out, factor_of(t, x, false, w->precision), values, w->inputs, 1};
    TSR_EACH_ENTRY(r, c, out)
        expect_entry(t, &p, r, c, stored.bias[c]);
}

static void check_linear(tsr_case *t)
{
    tsr_weight w;
    tsr_weight_values stored = make_matrix(t, &w, t->variant);
    t->options = matrix_text(t, &w);
    tsr_matrix out = tsr_case_output(t, "out", t->size.rows, w.outputs);
    tsr_matrix x = tsr_case_input(t, "x", t->size.rows, w.inputs);
    tsr_address buffer = tsr_case_buffer(t, "weight", tsr_weight_bytes(t->be, &w));
    tsr_case_upload(t);
    tsr_weights_load(t->be, &w, 1, buffer);
    forward(t, out, x, &w, stored);
}

/* The canaries tell if the size is too small. */
static void check_weight_bytes(tsr_case *t)
{
    tsr_weight w;
    make_matrix(t, &w, t->variant);
    t->options = matrix_text(t, &w);
    uint64_t bytes = tsr_weight_bytes(t->be, &w);
    tsr_case_require(t, bytes % TSR_ALIGNMENT == 0, "the size is aligned");
    tsr_address buffer = tsr_case_buffer(t, "weight", bytes);
    tsr_case_upload(t);
    tsr_weights_load(t->be, &w, 1, buffer);
}

/* Two matrices with a gain between them, in one call. */
static void check_load(tsr_case *t)
{
    tsr_weight weights[3] = {[1] = {.outputs = t->size.depth}};
    tsr_weight_values first = make_matrix(t, &weights[0], tsr_case_index(t, WEIGHT_VARIANTS));
    tsr_case_weight(t, &weights[1], TSR_F32, true);
    tsr_weight_values last = make_matrix(t, &weights[2], tsr_case_index(t, WEIGHT_VARIANTS));
    t->options = tsr_format(t->sc, "%s, a gain, and %s", matrix_text(t, &weights[0]),
                            matrix_text(t, &weights[2]));
    uint64_t bytes = 0;
    for (size_t i = 0; i < TSR_COUNT(weights); i++)
        bytes += tsr_weight_bytes(t->be, &weights[i]);

    tsr_matrix out = tsr_case_output(t, "out", 2 * t->size.rows, t->size.columns);
    tsr_matrix x = tsr_case_input(t, "x", t->size.rows, t->size.depth);
    tsr_address buffer = tsr_case_buffer(t, "weights", bytes);
    tsr_case_upload(t);
    tsr_weights_load(t->be, weights, TSR_COUNT(weights), buffer);
    forward(t, tsr_matrix_rows(out, 0, x.rows), x, &weights[0], first);
    forward(t, tsr_matrix_rows(out, x.rows, x.rows), x, &weights[2], last);
}

/* The values come from a second weight, so that they are exact in its type. */
static void check_weight_set(tsr_case *t)
{
    tsr_weight w, other;
    make_matrix(t, &w, t->variant);
    tsr_weight_values stored = make_matrix(t, &other, t->variant);
    t->options = matrix_text(t, &w);
    tsr_matrix values = tsr_case_matrix_of(t, "values", stored.values, w.outputs, w.inputs);
    tsr_matrix bias =
        w.bias ? tsr_case_matrix_of(t, "bias", stored.bias, 1, w.outputs) : (tsr_matrix){0};
    tsr_matrix out = tsr_case_output(t, "out", tsr_min(t->size.rows, 3), w.outputs);
    tsr_matrix x = tsr_case_input(t, "x", out.rows, w.inputs);
    w.address = tsr_case_buffer(t, "weight", tsr_weight_bytes(t->be, &w));
    tsr_case_upload(t);
    tsr_weight_set(t->be, &w, values, bias);
    forward(t, out, x, &w, stored);
}

const tsr_check tsr_product_checks[] = {
    {"gemm", check_gemm, 32, sizes},
    {"linear", check_linear, WEIGHT_VARIANTS, sizes},
    {"weight_bytes", check_weight_bytes, WEIGHT_VARIANTS, sizes},
    {"load", check_load, 1, sizes},
    {"weight_set", check_weight_set, WEIGHT_VARIANTS, sizes},
    {0},
};
