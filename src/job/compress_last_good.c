/* What is left of a run of training whose loss stopped being finite. */
#include "job/compress_job.h"

#include "base/context.h"
#include "base/path.h"
#include "base/team.h"

/* A free name beside the destination: "out.step-120", or "out.step-120.gguf" for a file. */
static const char *path_for_step(tsr_scope *sc, const tsr_compress_job *c, uint64_t step)
{
    const char *path = tsr_path_trim(sc, c->destination), *dot = strrchr(tsr_path_name(path), '.'),
               *ending = dot && !c->layout->is_folder ? dot : "",
               *stem = tsr_format(sc, "%.*s.step-%" PRIu64, (int)(strlen(path) - strlen(ending)),
                                  path, step);
    path = tsr_format(sc, "%s%s", stem, ending);
    for (unsigned copy = 2; tsr_path_exists(path); copy++)
        path = tsr_format(sc, "%s-%u%s", stem, copy, ending);
    return tsr_team_broadcast(sc, path);
}

/* The destination is left as it was, so that nothing takes these weights for the whole run's. */
bool tsr_compress_job_keep_last_good(tsr_scope *sc, tsr_compress_job *c, tsr_model *model,
                                     const tsr_history *h, double rate, tsr_json *report)
{
    const char *path = h->steps ? path_for_step(sc, c, h->steps) : NULL;
    c->output = (tsr_saving){path, c->write, .stage = NULL};
    c->output.options.layout = c->layout->name;
    bool is_kept =
        path && tsr_compress_job_save(sc, c, model, NULL, report) && tsr_team_agree(sc, true);
    return tsr_fail(
        sc, "not-finite", NULL,
        "the loss or its gradients stopped being finite at step %" PRIu64 "; %s" TSR_FIX
        "train again with a lower --lr than %g",
        h->failed_step,
        is_kept    ? tsr_format(sc, "the last good weights, after step %" PRIu64 ", are in %s",
                                h->steps, path)
        : h->steps ? "the last good weights could not be written"
                   : "no checkpoint came before that, so the last good weights are the source's",
        rate);
}
