/* Each layer keeps the experts that score highest. */
#include "compress/experts/use.h"

#include <strings.h>

#include "base/checked.h"
#include "base/rank.h"

static const char *const names[] = {[TSR_REAP] = "reap", [TSR_EXPERT_DROP] = "expert-drop"};

tsr_expert_method tsr_expert_method_named(const char *name)
{
    for (tsr_expert_method method = TSR_REAP; name && method < TSR_COUNT(names); method++)
        if (strcasecmp(name, names[method]) == 0)
            return method;
    return TSR_BY_CONTRIBUTION;
}

const char *tsr_expert_method_name(tsr_expert_method method)
{
    return names[method];
}

static double score_of(const tsr_expert_use *use, tsr_expert_method method)
{
    return method == TSR_REAP          ? use->saliency
           : method == TSR_EXPERT_DROP ? use->router_weight
                                       : use->contribution;
}

tsr_kept_experts tsr_experts_choose(tsr_scope *sc, const tsr_model *model,
                                    const tsr_expert_use *use, tsr_expert_method method,
                                    uint64_t count)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    size_t experts = model->dims.experts, all = model->dims.layers * experts, groups = 1;
    if (method == TSR_BY_CONTRIBUTION)
        groups = tsr_max(1, tsr_arch_router(tsr_arch_of(tmp, model))->groups);
    double *scores = TSR_ARRAY(tmp, double, all);
    for (size_t i = 0; i < all; i++)
        scores[i] = score_of(&use[i], method);

    bool *stays = TSR_ARRAY(tmp, bool, all);
    for (size_t first = 0, size = experts / groups; first < all; first += size) {
        const size_t *ranking = tsr_ranking(tmp, scores + first, size);
        for (size_t i = 0; i < count / groups; i++)
            stays[first + ranking[i]] = true;
    }
    uint64_t *numbers = TSR_ARRAY(sc, uint64_t, model->dims.layers * count), *next = numbers;
    for (size_t layer = 0; layer < model->dims.layers; layer++)
        for (size_t expert = 0; expert < experts; expert++)
            if (stays[layer * experts + expert])
                *next++ = expert;
    tsr_scope_free(tmp);
    return (tsr_kept_experts){count, numbers};
}
