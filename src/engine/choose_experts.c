/* From one token's router logits to its experts and their weights, and back. This is little work
 * beside an expert's, and the host needs the result, so no back end does it. */
#include "engine/routing.h"

#include <math.h>

#define TAKEN NAN /* in the place of a key that is no longer to be had */

static void score(const tsr_router_spec *spec, float *x)
{
    float max = -INFINITY, sum = 0;
    for (size_t i = 0; i < spec->experts; i++)
        max = x[i] > max ? x[i] : max;
    for (size_t i = 0; i < spec->experts; i++)
        sum += x[i] = spec->sigmoid ? 1 / (1 + expf(-x[i])) : expf(x[i] - max);
    for (size_t i = 0; !spec->sigmoid && i < spec->experts; i++)
        x[i] /= sum;
}

/* Returns the index of the highest key, which it takes. */
static size_t take_best(float *keys, size_t count)
{
    size_t best = 0;
    while (isnan(keys[best]))
        best++;
    for (size_t i = best + 1; i < count; i++)
        if (keys[i] > keys[best])
            best = i;
    keys[best] = TAKEN;
    return best;
}

static float rank_group(const float *keys, size_t count, size_t ranked_by)
{
    float best = -INFINITY, second = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        second = keys[i] > best ? best : keys[i] > second ? keys[i] : second;
        best = keys[i] > best ? keys[i] : best;
    }
    float sum = ranked_by == 2 ? best + second : best;
    return isnan(sum) ? INFINITY : sum;
}

static void keep_best_groups(const tsr_router_spec *spec, float *keys, float *ranks)
{
    size_t size = spec->experts / spec->groups;
    for (size_t group = 0; group < spec->groups; group++)
        ranks[group] = rank_group(keys + group * size, size, spec->ranked_by);
    for (size_t i = 0; i < spec->top_groups; i++)
        take_best(ranks, spec->groups);
    for (size_t group = 0; group < spec->groups; group++)
        for (size_t i = 0; !isnan(ranks[group]) && i < size; i++)
            keys[group * size + i] = TAKEN;
}

void tsr_choose_experts(const tsr_router *router, tsr_route *routes, float *scores, float *work)
{
    const tsr_router_spec *spec = router->spec;
    float *keys = work, sum = 0;
    for (size_t i = 0; i < spec->experts; i++)
        keys[i] = scores[i] *=
            spec->logit_scale; /* logits still differ where scores have rounded */
    score(spec, scores);
    for (size_t i = 0; i < spec->experts; i++) {
        float key = router->bias ? scores[i] + router->bias[i] : keys[i];
        keys[i] = isnan(key) ? INFINITY : key;
    }
    if (spec->groups)
        keep_best_groups(spec, keys, work + spec->experts);
    for (tsr_route *route = routes; route < routes + spec->top_k; route++) {
        route->expert = (uint32_t)take_best(keys, spec->experts);
        sum += route->weight = scores[route->expert];
    }
    for (tsr_route *route = routes; route < routes + spec->top_k; route++) {
        route->weight *= spec->normalizes ? spec->scale / (sum + 1e-20F) : spec->scale;
        route->weight *= router->expert_scales ? router->expert_scales[route->expert] : 1;
    }
}

/* What `d` has at first is also the gradient of the logarithm of each factor of a weight. */
void tsr_choose_experts_backward(const tsr_router *router, float *d, float *d_expert_scales,
                                 const float *scores, const tsr_route *routes)
{
    const tsr_router_spec *spec = router->spec;
    const tsr_route *end = routes + spec->top_k;
    float d_sum = 0, sum = 1e-20F;
    for (const tsr_route *route = routes; route < end; route++) {
        size_t e = route->expert;
        d_sum += d[e];
        sum += scores[e];
        if (router->expert_scales && route->weight != 0)
            d_expert_scales[e] += d[e] / router->expert_scales[e];
    }
    for (const tsr_route *route = routes; spec->normalizes && route < end; route++)
        d[route->expert] -= d_sum * scores[route->expert] / sum;
    for (size_t i = 0; i < spec->experts; i++) {
        if (spec->sigmoid)
            d[i] *= 1 - scores[i];
        else if (!spec->normalizes) /* or else the softmax's sum cancels */
            d[i] -= d_sum * scores[i];
        d[i] *= spec->logit_scale;
    }
}
