/* A trial is one step of the work, with a part of its own for the steps inside it. */
#include "compress/trial.h"

#include "eval/evaluate.h"

bool tsr_trial_run(tsr_scope *sc, const tsr_calibration *calibration, tsr_trial trial,
                   double *figures, size_t count)
{
    tsr_calibration own = *calibration;
    own.windows.count = trial.windows;
    own.work = tsr_work_part(sc, calibration->work, trial.name);
    own.is_trial = true;

    tsr_step *step = tsr_step_new(sc, calibration->work, trial.name, 1, NULL);
    tsr_step_add_result(step, figures, count * sizeof *figures);
    bool ok = tsr_step_resume(step);
    if (ok && !step->done) {
        tsr_scope *tmp = tsr_scope_child(sc);
        ok = trial.run(tmp, trial.arg, &own, figures);
        tsr_scope_free(tmp);
        ok = ok && tsr_step_save(step, 1);
    }
    if (ok)
        tsr_work_discard(own.work);
    return ok;
}

bool tsr_cut_trial_measure(tsr_scope *sc, const tsr_cut_trial *trial,
                           const tsr_calibration *calibration, double *divergence)
{
    tsr_model *cut = NULL;
    if (trial->heals && !tsr_compress_healed(sc, trial->model, trial->spec, calibration, &cut))
        return false;
    cut = cut ? cut : tsr_compress(sc, trial->model, trial->spec, calibration);
    tsr_evaluation job = {cut, trial->base, trial->spec->dropped, trial->judged,
                          calibration->resources};
    tsr_eval_result result = {0};
    bool ok = cut && tsr_evaluate_as_step(sc, &job, calibration->work, "judging", &result);
    *divergence = result.divergence;
    return ok;
}

static bool run_cut(tsr_scope *sc, void *trial, const tsr_calibration *calibration, double *figures)
{
    return tsr_cut_trial_measure(sc, trial, calibration, figures);
}

bool tsr_cut_trial_run(tsr_scope *sc, const tsr_calibration *calibration, tsr_cut_trial trial,
                       double *divergence)
{
    return tsr_trial_run(sc, calibration, (tsr_trial){trial.name, trial.windows, run_cut, &trial},
                         divergence, 1);
}
