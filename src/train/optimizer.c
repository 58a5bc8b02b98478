/* Each trainable goes in runs of rows, so that what is offloaded passes through little memory. */
#include "train/optimizer.h"

#include <math.h>

#include "base/team.h"
#include "engine/weight_io.h"
#include "solve/ranks.h"

double tsr_optimizer_schedule(const tsr_optimizer *o, uint64_t step, uint64_t steps)
{
    double warmup = fmax((double)o->warmup_steps, round(o->warmup_share * (double)steps));
    if ((double)step < warmup)
        return (double)(step + 1) / warmup;
    double progress = ((double)step - warmup) / ((double)steps - warmup),
           left = o->decay == TSR_DECAY_LINEAR ? 1 - progress : (1 + cos(M_PI * progress)) / 2;
    return o->final_share + (1 - o->final_share) * left;
}

/* Up to as many rows, from `first` on, as the work has room for four times. */
static tsr_stored run_of(const tsr_masters *m, tsr_stored s, size_t first)
{
    size_t most = m->work.bytes / 4 / tsr_matrix_bytes(1, s.place.columns);
    return tsr_stored_rows(s, first, tsr_min(most, s.place.rows - first));
}

bool tsr_optimizer_gather(tsr_scope *sc, tsr_masters *m, double *squares)
{
    tsr_masters_finish_gradients(m);
    *squares = 0;
    TSR_EACH(const tsr_trainable, t, &m->trainables)
        for (size_t row = 0; row < t->gradient.place.rows && tsr_backend_ok(m->backend);) {
            tsr_workspace work = m->work;
            tsr_stored run = run_of(m, t->gradient, row);
            tsr_matrix gradient = tsr_stored_get(run, &work);
            if (tsr_team_size(sc) > 1) {
                tsr_ranks_sum(m->backend, gradient);
                tsr_stored_put(run, gradient);
            }
            *squares += tsr_sum_of_squares(sc, m->backend, gradient);
            row += gradient.rows;
        }
    return tsr_backend_ok(m->backend);
}

tsr_adamw_step tsr_optimizer_step(const tsr_optimizer *o, uint64_t step, uint64_t steps,
                                  double squares)
{
    const double guard = 1e-6; /* as PyTorch's clip_grad_norm_ has */
    return (tsr_adamw_step){
        .rate = (float)(o->rate * tsr_optimizer_schedule(o, step, steps)),
        .beta1 = (float)o->beta1,
        .beta2 = (float)o->beta2,
        .epsilon = (float)o->epsilon,
        .weight_decay = (float)o->weight_decay,
        .step = step + 1,
        .gradient_scale = o->clip > 0 ? (float)fmin(1, o->clip / (sqrt(squares) + guard)) : 1};
}

static void update(const tsr_masters *m, const tsr_trainable *t, const tsr_adamw_step *step)
{
    for (size_t row = 0; row < t->values.place.rows && tsr_backend_ok(m->backend);) {
        tsr_workspace work = m->work;
        tsr_stored values = run_of(m, t->values, row), first = run_of(m, t->first, row),
                   second = run_of(m, t->second, row);
        tsr_adamw_state state;
        state.values = tsr_stored_get(values, &work);
        state.gradient = tsr_stored_get(run_of(m, t->gradient, row), &work);
        state.first = tsr_stored_get(first, &work);
        state.second = tsr_stored_get(second, &work);
        tsr_adamw(m->backend, &state, step);
        tsr_stored_put(values, state.values);
        tsr_stored_put(first, state.first);
        tsr_stored_put(second, state.second);
        row += state.values.rows;
    }
}

bool tsr_optimizer_update(const tsr_optimizer *o, const tsr_masters *m, tsr_adamw_step step)
{
    TSR_EACH(const tsr_trainable, t, &m->trainables) {
        tsr_adamw_step own = step;
        own.rate *= t->tuning.rate * (o->is_relative ? t->magnitude : 1);
        own.keeps_zeros = t->tuning.keeps_zeros;
        if (tsr_trainable_is_vector(t) || t->tuning.group)
            own.weight_decay = 0;
        update(m, t, &own);
    }
    return tsr_backend_ok(m->backend);
}
