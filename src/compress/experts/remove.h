/* Taking routed experts out of a model. */
#ifndef TSR_COMPRESS_EXPERTS_REMOVE_H
#define TSR_COMPRESS_EXPERTS_REMOVE_H

#include "model/arch.h"

/* The experts that stay, by the numbers that they have before. */
typedef struct {
    uint64_t count; /* in each layer; 0 for all */
    const uint64_t
        *numbers; /* [layers, count], rising; NULL for the first, until they are chosen */
} tsr_kept_experts;

static inline uint64_t tsr_kept_expert(tsr_kept_experts kept, uint64_t layer, uint64_t expert)
{
    return kept.numbers ? kept.numbers[layer * kept.count + expert] : expert;
}

/* The one that all its mixtures have; NULL if there are none, or if `arch` is. */
const tsr_router_spec *tsr_arch_router(const tsr_arch *arch);

/* Whether a router can work with so many experts. The second says why not, and names the nearest
 * counts that it can. */
bool tsr_experts_fit(const tsr_router_spec *router, uint64_t count);
bool tsr_experts_check(tsr_scope *sc, const tsr_model *model, uint64_t count);

/* Whether all that is quantised can lose experts and keep the codes of the others. */
bool tsr_experts_keep_codes(tsr_scope *sc, const tsr_model *model);

/* A copy with only those that stay, numbered anew, and with their rows of the routers. No value
 * changes. NULL on failure. */
tsr_model *tsr_model_keep_experts(tsr_scope *sc, const tsr_model *model, tsr_kept_experts kept);

#endif
