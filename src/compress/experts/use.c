/* Watching a mixture's experts as it runs. */
#include "compress/experts/use.h"

#include <float.h>
#include <math.h>

#include "base/checked.h"
#include "base/team.h"

/* Of one expert, over its tokens. */
typedef struct {
    double tokens, weights;
    double lengths; /* of its weighted outputs */
    double squares; /* of those, relative to the stream's */
} sums;

typedef struct {
    const tsr_use_meter *meter;
    const tsr_sublayer *sublayer;
    sums *of_expert;
} observer;

static void observe(void *arg, const tsr_batch *batch, tsr_matrix hidden, tsr_matrix output)
{
    const observer *o = arg;
    tsr_backend *be = o->meter->backend;
    float *squares = o->meter->dots, *streams = squares + batch->rows;
    const float *weights = tsr_output_weights(o->sublayer, batch);
    tsr_matrix stream = tsr_matrix_columns(hidden, 0, output.columns);
    tsr_row_dots(be, squares, output, output);
    if (!tsr_row_dots(be, streams, stream, stream))
        return;
    o->of_expert->tokens += (double)batch->rows;
    for (size_t row = 0; row < batch->rows; row++) {
        double length = sqrt((double)squares[row]) * (weights ? fabsf(weights[row]) : 1);
        o->of_expert->weights += batch->weights[row];
        o->of_expert->lengths += length;
        o->of_expert->squares += length * length / fmaxf(streams[row], FLT_EPSILON);
    }
}

/* Collective. NULL on failure. */
static const sums *run_experts(tsr_scope *sc, const tsr_use_meter *meter, const tsr_sublayer *s)
{
    size_t experts = s->router->experts;
    sums *all = TSR_ARRAY(sc, sums, experts);
    for (size_t i = 0; i < experts; i++) {
        tsr_hook hook = {.on_output = observe, .arg = &(observer){meter, s, &all[i]}};
        if (!tsr_run_branch(meter->runner, s, &s->branches.at[i], &hook))
            return NULL;
    }
    return tsr_team_sum(sc, (double *)all, experts * sizeof *all / sizeof(double)) ? all : NULL;
}

/* Whether it routes as REAP takes every mixture to. */
static bool is_plain(const tsr_sublayer *s)
{
    const tsr_router_spec *r = s->router;
    return r->normalizes && r->scale == 1 && !r->sigmoid && !r->weights_inputs && !r->groups &&
           tsr_param_group_find(&s->shared, TSR_ROUTER_BIAS) == TSR_NO_PARAM &&
           tsr_param_group_find(&s->shared, TSR_EXPERT_SCALES) == TSR_NO_PARAM;
}

/* Sets the sums of the softmax's scores, and *plain if the experts have to be run for that too. */
static bool route_plainly(tsr_scope *sc, const tsr_use_meter *meter, const tsr_sublayer *s,
                          double *scores, const sums **plain)
{
    tsr_router_spec spec = {s->router->experts, s->router->top_k, .normalizes = true, .scale = 1,
                            .logit_scale = s->router->logit_scale};
    tsr_sublayer rerouted = *s;
    rerouted.router = &spec;
    if (!tsr_run_routing(meter->runner, &rerouted, &(tsr_router){.spec = &spec}, scores) ||
        !tsr_team_sum(sc, scores, spec.experts))
        return false;
    if (!meter->wants_saliency || is_plain(s))
        return true;
    *plain = run_experts(sc, meter, &rerouted);
    return *plain;
}

static bool measure(tsr_scope *sc, const tsr_use_meter *meter, const tsr_sublayer *s,
                    tsr_expert_use *use)
{
    size_t experts = s->router->experts;
    double *scores = TSR_ARRAY(sc, double, experts), tokens = (double)meter->tokens;
    const sums *plain = NULL, *own = NULL;
    if (route_plainly(sc, meter, s, scores, &plain) && tsr_run_begin(meter->runner, s))
        own = run_experts(sc, meter, s);
    if (!own)
        return false;
    plain = plain ? plain : own;
    bool by_weights = s->router->sigmoid || tsr_after(tsr_model_type(meter->model), "deepseek");
    for (size_t i = 0; i < experts; i++)
        use[i] = (tsr_expert_use){
            own[i].tokens / tokens, own[i].squares / fmax(own[i].tokens, 1),
            meter->wants_saliency ? plain[i].lengths / fmax(plain[i].tokens, 1) : NAN,
            (by_weights ? own[i].weights : scores[i]) / tokens};
    for (size_t i = experts; i < s->branches.count; i++) /* the shared one */
        if (!tsr_run_branch(meter->runner, s, &s->branches.at[i], NULL))
            return false;
    return tsr_run_end(meter->runner, s);
}

bool tsr_expert_use_measure(tsr_scope *sc, const tsr_use_meter *meter, const tsr_sublayer *s,
                            tsr_expert_use *use)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    bool ok = measure(tmp, meter, s, use);
    tsr_scope_free(tmp);
    return ok;
}
