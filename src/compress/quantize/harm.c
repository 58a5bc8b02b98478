/* Harm is sensitivity times distortion. */
#include "compress/quantize/harm.h"

#include <math.h>

#include "base/checked.h"
#include "compress/quantize/sensitivity.h"

enum { IMATRIX_TOKENS = 4096 };

#define PROBED_DISTORTION 0.005 /* about that of four bits */
#define LEAST_DIVERGENCE 1e-9   /* less is the noise of f32, and may be negative */

tsr_sequences tsr_harm_imatrix_windows(tsr_sequences calibration)
{
    return tsr_sequences_part(calibration, 0, tsr_ceil_div(IMATRIX_TOKENS, calibration.length));
}

static tsr_by_type times(tsr_by_type figures, double factor)
{
    for (tsr_dtype dtype = 0; dtype < TSR_DTYPE_COUNT; dtype++)
        figures.of[dtype] *= factor;
    return figures;
}

const tsr_by_type *tsr_harms_guess(tsr_scope *sc, const tsr_model *model,
                                   const tsr_matrix_groups *groups)
{
    tsr_by_type *harms = TSR_ARRAY(sc, tsr_by_type, groups->count);
    for (size_t i = 0; i < groups->count; i++)
        harms[i] = times(tsr_nominal_distortions(),
                         (double)tsr_matrix_group_weights(model, &groups->at[i]));
    return harms;
}

typedef struct {
    const tsr_model *model;
    const tsr_type_plan *plan;
    const tsr_matrix_groups *groups;
    tsr_by_type *distortions, *moved; /* the second may be NULL */
} sampling;

static bool sample_group(tsr_scope *sc, void *arg, size_t index)
{
    const sampling *s = arg;
    return tsr_distortions_sample(sc, s->model, s->plan, &s->groups->at[index],
                                  &s->distortions[index], s->moved ? &s->moved[index] : NULL);
}

/* By its distortion and not by its bits, since weights that were once of a type lose nothing by it.
 */
static tsr_dtype type_to_probe(const tsr_by_type *distortions)
{
    tsr_dtype best = TSR_Q4_0;
    for (tsr_dtype dtype = 0; dtype < TSR_DTYPE_COUNT; dtype++)
        if (fabs(log(distortions->of[dtype] / PROBED_DISTORTION)) <
            fabs(log(distortions->of[best] / PROBED_DISTORTION)))
            best = dtype;
    return best;
}

static const tsr_model *distorted_model(tsr_scope *sc, const sampling *s)
{
    tsr_model *distorted = tsr_model_copy(sc, s->model);
    tsr_model_omit_tied_head(sc, distorted);
    for (size_t i = 0; i < s->groups->count; i++) {
        tsr_dtype dtype = type_to_probe(&s->distortions[i]);
        TSR_EACH(const char *const, name, &s->groups->at[i].names)
            tsr_table_set(sc, &distorted->tensors, *name,
                          tsr_matrix_distorted(sc, s->model, s->plan, *name, dtype));
    }
    return distorted;
}

const tsr_by_type *tsr_harms_measure(tsr_scope *sc, const tsr_model *model,
                                     const tsr_type_plan *plan, const tsr_matrix_groups *groups,
                                     const tsr_calibration *calibration, bool moves_weights)
{
    tsr_by_type *harms = TSR_ARRAY(sc, tsr_by_type, groups->count);
    tsr_scope *tmp = tsr_scope_child(sc);
    sampling s = {model, plan, groups, TSR_ARRAY(tmp, tsr_by_type, groups->count),
                  moves_weights ? harms : NULL};
    double *divergences = TSR_ARRAY(tmp, double, groups->count);
    bool ok = tsr_parallel(tmp, groups->count, sample_group, &s) &&
              tsr_sensitivities_measure(tmp, model, distorted_model(tmp, &s), groups, calibration,
                                        divergences);
    for (size_t i = 0; ok && i < groups->count; i++) {
        double probed = s.distortions[i].of[type_to_probe(&s.distortions[i])];
        harms[i] = times(moves_weights ? s.moved[i] : s.distortions[i],
                         probed > 0 ? fmax(divergences[i], LEAST_DIVERGENCE) / probed : 0);
    }
    tsr_scope_free(tmp);
    return ok ? harms : NULL;
}
