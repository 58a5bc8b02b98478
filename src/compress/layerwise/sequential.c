/* GPTQ's "true sequential" order: each linear layer is rounded on what it sees once those before it
 * are. With no need of the whole block, the model is gone through only once. */
#include "compress/layerwise/layerwise.h"

typedef struct {
    tsr_branch_moments moments;
    tsr_matrix saved_inputs; /* of the output projection, or no address */
} observer;

static void observe(void *arg, const tsr_hook_call *call)
{
    observer *o = arg;
    tsr_branch_moments_add(&o->moments, call);
    if (call->linear->is_out_proj && o->saved_inputs.address)
        tsr_copy(o->moments.backend,
                 tsr_matrix_rows(o->saved_inputs, call->batch->first, call->batch->rows),
                 call->input);
}

static bool round_linear(tsr_layerwise *w, const tsr_linear_job *job, tsr_matrix saved_inputs)
{
    const tsr_branch *branch = job->branch;
    tsr_scope *tmp = tsr_scope_child(w->tmp);
    observer o = {{w->backend, branch, TSR_ARRAY(tmp, tsr_moments, branch->linears.count), w->work,
                   w->solving.precision},
                  saved_inputs};
    tsr_moments *m = &o.moments.moments[job->linear - branch->linears.at];
    *m = tsr_moments_take(
        w->backend, &o.moments.work,
        tsr_layerwise_moments(w, tsr_linear_param(branch, job->linear)->inputs, 0));
    bool ok = tsr_run_branch(w->cut, job->sublayer, branch,
                             &(tsr_hook){observe, &o, .stop_at = job->linear}) &&
              tsr_solve_linear(w, job, m, o.moments.work);
    tsr_scope_free(tmp);
    return ok;
}

bool tsr_round_sublayer_in_turn(tsr_layerwise *w, const tsr_sublayer *s, size_t next)
{
    tsr_matrix saved_inputs = {0};
    if (!tsr_run_begin(w->cut, s))
        return false;
    TSR_EACH(const tsr_branch, branch, &s->branches) {
        TSR_EACH(const tsr_linear, linear, &branch->linears) {
            tsr_linear_job job = tsr_linear_job_for(w, s, branch, linear);
            if (!tsr_linear_job_cuts(&job))
                continue;
            if (linear->is_out_proj)
                saved_inputs = tsr_layerwise_saved_inputs(w, s);
            if (!round_linear(w, &job, saved_inputs))
                return false;
        }
    }
    return next == w->net->sublayers.count || tsr_layerwise_advance(w, s, next, saved_inputs);
}
