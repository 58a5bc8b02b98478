/* Cases for what is made of a softmax: statistics, gradients and sampled tokens. */
#include "backend/check/case.h"

/* Rows, the vocabulary, and the length of its parts. */
static const tsr_case_size vocabulary_sizes[] = {
    {6, 67, 29}, {1, 1, 1}, {63, 5, 1}, {65, 130, 130}, {130, 63, 32}, {6, 20011, 8192}, {0},
};

/* Of one row. */
typedef struct {
    double max, sum; /* of exp((logit - max) / temperature) */
    size_t argmax;
    double tolerance; /* of each term and of their sum, relative */
} softmax;

static softmax softmax_of(const float *logits, size_t count, double temperature)
{
    softmax s = {.max = -INFINITY};
    for (size_t i = 0; i < count; i++) {
        if (logits[i] > s.max) {
            s.max = logits[i];
            s.argmax = i;
        }
    }
    for (size_t i = 0; i < count; i++)
        s.sum += exp((logits[i] - s.max) / temperature);

    /* Rounding an exponent of up to 16 costs its term 8 epsilons, and may be done twice. */
    s.tolerance = tsr_sum_tolerance(count) + 16 * FLT_EPSILON;
    return s;
}

/* ---- Statistics ----------------------------------------------------------------------------- */

static softmax compare_softmax(tsr_case *t, const tsr_logit_stats *stats, size_t which, size_t row,
                               const float *logits, uint32_t target)
{
    softmax s = softmax_of(logits, t->size.columns, 1);
    tsr_case_compare(t, "sum", row, stats->of[which].sum, s.sum, s.tolerance * s.sum);
    tsr_case_compare(t, "target", row, stats->of[which].target, logits[target], 0);
    if (!isnan(s.sum)) {
        tsr_case_compare(t, "max", row, stats->of[which].max, s.max, 0);
        tsr_case_compare(t, "argmax", row, stats->of[which].argmax, (double)s.argmax, 0);
    }
    return s;
}

static void compare_divergence(tsr_case *t, const tsr_logit_stats *stats, size_t row,
                               const float *logits, const float *base, softmax of_base)
{
    double sum = 0, magnitude = 0, max_abs_diff = 0, max_abs = 0;
    for (size_t i = 0; i < t->size.columns; i++) {
        double difference = (double)base[i] - logits[i];
        double term = exp(base[i] - of_base.max) * difference;
        sum += term;
        magnitude += fabs(term);
        max_abs_diff = fmax(max_abs_diff, isnan(difference) ? INFINITY : fabs(difference));
        max_abs = fmaxf((float)max_abs, fabsf(base[i]));
    }
    tsr_case_compare(t, "divergence", row, stats->divergence, sum, of_base.tolerance * magnitude);
    tsr_case_compare(t, "max_abs_diff", row, stats->error.max_abs_diff, max_abs_diff,
                     FLT_EPSILON * max_abs_diff);
    tsr_case_compare(t, "max_abs", row, stats->error.max_abs, max_abs, 0);
}

static tsr_logit_part part_of(const tsr_case *t, tsr_logit_part whole, size_t first)
{
    size_t count = tsr_min(t->size.depth, whole.logits.columns - first);
    whole.logits = tsr_matrix_columns(whole.logits, first, count);
    if (whole.base_logits.address)
        whole.base_logits = tsr_matrix_columns(whole.base_logits, first, count);
    whole.first_token = first;
    return whole;
}

/* Logits far below 0 show whether empty stats are taken for a maximum of 0. */
static void check_logit_stats(tsr_case *t)
{
    size_t rows = t->size.rows, vocab = t->size.columns;
    bool has_base = t->variant & 1;
    float low = (const float[]){-6, -300, 300}[t->variant / 2];
    t->options = tsr_format(t->sc, "logits from %g%s", low, has_base ? ", with a base" : "");
    tsr_matrix logits = tsr_case_output(t, "logits", rows, vocab);
    tsr_matrix base = tsr_case_output(t, "base_logits", rows, vocab);
    tsr_case_fill_ties(t, logits, low, 0.37F, 32);
    tsr_case_fill_ties(t, base, low, 0.23F, 50);
    if (rows > 1)
        tsr_case_plant(t, logits, 1, NAN);
    uint32_t *targets = tsr_case_lend(t, rows, sizeof *targets);
    for (size_t r = 1; r < rows; r++)
        targets[r] = (uint32_t)(r == 2 ? vocab - 1 : tsr_case_index(t, vocab));

    tsr_logit_stats *stats = TSR_ARRAY(t->sc, tsr_logit_stats, rows);
    tsr_case_upload(t);
    for (size_t first = 0; first < vocab; first += t->size.depth) {
        tsr_logit_part part = part_of(
            t, (tsr_logit_part){logits, has_base ? base : (tsr_matrix){0}, 0, targets}, first);
        tsr_logit_stats_add(t->be, stats, &part);
        tsr_case_expect_anything(t, part.logits);
        tsr_case_expect_anything(t, part.base_logits);
    }
    for (size_t r = 0; r < rows; r++) {
        const float *ours = tsr_case_at(t, logits, r, 0), *theirs = tsr_case_at(t, base, r, 0);
        compare_softmax(t, &stats[r], 0, r, ours, targets[r]);
        if (has_base) {
            softmax of_base = compare_softmax(t, &stats[r], 1, r, theirs, targets[r]);
            compare_divergence(t, &stats[r], r, ours, theirs, of_base);
        }
    }
}

static tsr_logit_stats stats_of(const softmax s[2])
{
    return (tsr_logit_stats){.of = {{.max = (float)s[0].max, .sum = s[0].sum},
                                    {.max = (float)s[1].max, .sum = s[1].sum}}};
}

/* On the last part of the vocabulary. */
static void check_overlaps(tsr_case *t)
{
    size_t rows = t->size.rows, vocab = t->size.columns, first = vocab - t->size.depth;
    float low = (const float[]){-6, -300, 300}[t->variant];
    t->options = tsr_format(t->sc, "logits from %g", low);
    tsr_matrix both[] = {tsr_case_output(t, "logits", rows, vocab),
                         tsr_case_output(t, "base_logits", rows, vocab)};
    tsr_case_fill_ties(t, both[0], low, 0.37F, 32);
    tsr_case_fill_ties(t, both[1], -low, 0.23F, 50);
    tsr_logit_stats *stats = tsr_case_lend(t, rows, sizeof *stats);
    double *expected = TSR_ARRAY(t->sc, double, rows), tolerance = 0;
    for (size_t r = 0; r < rows; r++) {
        const float *x[] = {tsr_case_at(t, both[0], r, 0), tsr_case_at(t, both[1], r, 0)};
        softmax s[] = {softmax_of(x[0], vocab, 1), softmax_of(x[1], vocab, 1)};
        stats[r] = stats_of(s);
        for (size_t c = first; c < vocab; c++)
            expected[r] +=
                fmin(exp(x[0][c] - s[0].max) / s[0].sum, exp(x[1][c] - s[1].max) / s[1].sum);
        tolerance = 2 * s[0].tolerance; /* the exponent has the sum's logarithm in it too */
    }
    tsr_logit_part part = {tsr_matrix_columns(both[0], first, t->size.depth),
                           tsr_matrix_columns(both[1], first, t->size.depth), .first_token = first};
    float *overlaps = TSR_ARRAY(t->sc, float, rows);
    tsr_case_upload(t);
    tsr_softmax_overlaps(t->be, overlaps, stats, &part);
    tsr_case_expect_anything(t, part.logits);
    tsr_case_expect_anything(t, part.base_logits);
    for (size_t r = 0; r < rows; r++)
        tsr_case_compare(t, "overlap", r, overlaps[r], expected[r], tolerance * expected[r]);
}

/* ---- The loss's gradient -------------------------------------------------------------------- */

/* Of a row of the whole vocabulary, whose stats it returns. */
static tsr_logit_stats expect_gradient(tsr_case *t, const tsr_logit_part *whole,
                                       const tsr_logit_loss *loss, size_t r)
{
    size_t vocab = whole->logits.columns;
    const float *x = tsr_case_at(t, whole->logits, r, 0),
                *base =
                    whole->base_logits.address ? tsr_case_at(t, whole->base_logits, r, 0) : NULL;
    softmax s[] = {softmax_of(x, vocab, 1), base ? softmax_of(base, vocab, 1) : (softmax){0}};
    for (size_t c = 0; c < vocab; c++) {
        double p = exp(x[c] - s[0].max) / s[0].sum, weight = loss->weights[r],
               wanted = base ? exp(base[c] - s[1].max) / s[1].sum : c == whole->targets[r],
               slope = loss->cap > 0 ? 1 - pow((double)x[c] / loss->cap, 2) : 1;
        tsr_case_expect(t, whole->logits, r, c, weight * (p - wanted) * slope,
                        3 * tsr_sum_tolerance(0) * weight * (p + wanted));
    }
    return stats_of(s);
}

static void check_logits_backward(tsr_case *t)
{
    size_t rows = t->size.rows, vocab = t->size.columns;
    bool has_base = t->variant & 1;
    float low = (const float[]){-6, -300, 300}[t->variant / 2], cap = t->variant < 2 ? 7 : 0;
    t->options =
        tsr_format(t->sc, "logits from %g, cap %g%s", low, cap, has_base ? ", with a base" : "");
    uint32_t *targets = tsr_case_lend(t, rows, sizeof *targets);
    tsr_logit_stats *stats = tsr_case_lend(t, rows, sizeof *stats);
    tsr_logit_loss loss = {stats, tsr_case_lend_random(t, rows, 0, 2), cap};
    tsr_logit_part whole = {tsr_case_output(t, "logits", rows, vocab), .targets = targets};
    if (has_base)
        whole.base_logits = tsr_case_output(t, "base_logits", rows, vocab);
    tsr_case_fill(t, whole.logits, low, low + 12);
    tsr_case_fill(t, whole.base_logits, -low, 12 - low);
    tsr_case_expect_anything(t, whole.base_logits);
    for (size_t r = 0; r < rows; r++) {
        targets[r] = (uint32_t)(r < 2 ? r * (vocab - 1) : tsr_case_index(t, vocab));
        stats[r] = expect_gradient(t, &whole, &loss, r);
    }
    tsr_case_upload(t);
    for (size_t first = 0; first < vocab; first += t->size.depth) {
        tsr_logit_part part = part_of(t, whole, first);
        tsr_logits_backward(t->be, &part, &loss);
    }
}

/* ---- Sampling ------------------------------------------------------------------------------- */

/* Rounding may tip a draw into a neighbour, so it is the draw that is compared: with the nearest
 * one that would give this token. */
static void compare_token(tsr_case *t, size_t row, uint32_t token, const float *logits,
                          double temperature, double draw)
{
    softmax s = softmax_of(logits, t->size.columns, temperature > 0 ? temperature : 1);
    if (!isfinite(s.sum) || temperature == 0) {
        tsr_case_compare(t, "token", row, token, isfinite(s.sum) ? (double)s.argmax : UINT32_MAX,
                         0);
        return;
    }
    bool is_possible = token < t->size.columns && logits[token] > -INFINITY;
    tsr_case_require(t, is_possible, "each token that is drawn has a probability");
    if (!is_possible)
        return;
    double from = 0, to = 0;
    for (size_t i = 0; i <= token; i++) {
        from = to;
        to += exp((logits[i] - s.max) / temperature) / s.sum;
    }
    tsr_case_compare(t, "the draw that gives token", row, fmin(fmax(draw, from), to), draw,
                     s.tolerance);
}

static void check_sample(tsr_case *t)
{
    double temperature = (const double[]){0, 1, 0.6, 1e-60}[t->variant];
    t->options = tsr_format(t->sc, "temperature %g", temperature);
    size_t rows = t->size.rows, vocab = t->size.columns;
    tsr_matrix logits = tsr_case_output(t, "logits", rows, vocab);
    tsr_case_fill_ties(t, logits, -200, 0.25F, 24);
    double *draws = tsr_case_lend(t, rows, sizeof *draws);
    for (size_t r = 0; r < rows; r++)
        draws[r] = tsr_case_random(t, 0, 0.999F);
    if (rows > 3) {
        /* The extreme draws must pass over tokens that have no probability. */
        draws[0] = 0;
        *tsr_case_at(t, logits, 0, 0) = -INFINITY;
        draws[1] = nextafter(1, 0);
        *tsr_case_at(t, logits, 1, vocab - 1) = -INFINITY;
        tsr_case_plant(t, logits, 2, NAN);
        tsr_case_plant(t, logits, 3, INFINITY);
    }
    uint32_t *tokens = TSR_ARRAY(t->sc, uint32_t, rows);
    tsr_case_upload(t);
    tsr_sample_tokens(t->be, tokens, logits, temperature, draws);
    tsr_case_expect_anything(t, logits);
    for (size_t r = 0; r < rows; r++)
        compare_token(t, r, tokens[r], tsr_case_at(t, logits, r, 0), temperature, draws[r]);
}

const tsr_check tsr_logit_checks[] = {
    {"logit_stats", check_logit_stats, 6, vocabulary_sizes},
    {"overlaps", check_overlaps, 3, vocabulary_sizes},
    {"logits_backward", check_logits_backward, 6, vocabulary_sizes},
    {"sample", check_sample, 4, vocabulary_sizes},
    {0},
};
