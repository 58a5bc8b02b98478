/* The list of quantisers, and those that are little more than settings of the sweep. */
#include "solve/quantize/quantizer.h"

#include <math.h>

#include "base/checked.h"
#include "base/team.h"
#include "solve/refit.h"

const tsr_quantizer *tsr_quantizer_named(const char *name)
{
    static const tsr_quantizer *const all[] = {&tsr_quantizer_rtn, &tsr_quantizer_imatrix,
                                               &tsr_quantizer_gptq, &tsr_quantizer_awq,
                                               &tsr_quantizer_gptq_search};
    for (size_t i = 0; i < TSR_COUNT(all); i++)
        if (tsr_equal(name, all[i]->name))
            return all[i];
    return NULL;
}

/* ---- Published ------------------------------------------------------------------------------ */

/* The second is given the inputs' importances. */
const tsr_quantizer tsr_quantizer_rtn = {.name = "rtn", .by_range = true},
                    tsr_quantizer_imatrix = {.name = "imatrix", .by_range = true};

/* With act-order and static groups, so that the file needs no index of the groups. */
const tsr_quantizer tsr_quantizer_gptq = {.name = "gptq",
                                          .needs_gram = true,
                                          .by_range = true,
                                          .is_sequential = true,
                                          .damp = tsr_damp_by_mean,
                                          .fits_first = true,
                                          .products = 0.5};

/* ---- Tonsor's own --------------------------------------------------------------------------- */

#define RIDGE_SCALE 4
#define LEAST_DAMPING 0.01

/* An input's weights grow with its square to the first power, and shrink with their own to the
 * second. */
#define INPUT_POWER 0.1
#define WEIGHT_POWER 0.25
#define LARGEST_FACTOR 8.0

/* Feedback leans on the inputs' correlations as a refit does, and overfits as one does. */
static void damp_as_a_refit(const tsr_moments *m, float *damping)
{
    double share = RIDGE_SCALE * (double)m->inputs / (double)tsr_max(m->tokens, 1);
    tsr_ridge_damping(m, fmax(share, LEAST_DAMPING), damping);
}

static bool add_squared_rows(tsr_rounding *r, const tsr_unrounded *matrix, tsr_workspace work)
{
    (void)work;
    if (tsr_quant_type_is_fine(matrix->codec->type))
        return true;
    const double *squares = tsr_squared_rows(r->sc, r->context->backend, matrix->w);
    if (!r->surveyed)
        r->surveyed = TSR_ARRAY(r->sc, double, matrix->w.rows);
    for (size_t i = 0; squares && i < matrix->w.rows; i++)
        r->surveyed[i] += squares[i];
    return squares;
}

/* A block's largest weight sets the step for all, so small weights are better off larger, and so
 * are those of loud inputs. The factors' geometric mean is 1. */
static void equalize(const tsr_rounding *r, float *factors)
{
    const tsr_moments *m = r->moments;
    double total = 0, count = 0;
    damp_as_a_refit(m, factors);
    for (size_t i = 0; i < m->inputs; i++) {
        factors[i] = (float)(INPUT_POWER * log((double)m->gram_diag[i] + factors[i]) -
                             WEIGHT_POWER * log(r->surveyed[i]));
        total += isfinite(factors[i]) ? factors[i] : 0;
        count += isfinite(factors[i]) ? 1 : 0;
    }
    for (size_t i = 0; i < m->inputs; i++) {
        double factor = isfinite(factors[i]) ? exp(factors[i] - total / count) : 1;
        factors[i] = (float)fmin(fmax(factor, 1 / LARGEST_FACTOR), LARGEST_FACTOR);
    }
}

const tsr_quantizer tsr_quantizer_gptq_search = {.name = "gptq-search",
                                                 .needs_gram = true,
                                                 .damp = damp_as_a_refit,
                                                 .survey = add_squared_rows,
                                                 .rescale = equalize,
                                                 .products = 0.5};
