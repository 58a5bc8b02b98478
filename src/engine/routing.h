/* Which tokens go to each expert. All tokens are routed first, so that an expert is loaded once and
 * gets its tokens in full batches. */
#ifndef TSR_ENGINE_ROUTING_H
#define TSR_ENGINE_ROUTING_H

#include "backend/allocator.h"
#include "engine/batch.h"
#include "model/arch.h"

/* ---- One token, on the host (choose_experts.c) ---------------------------------------------- */

typedef struct {
    uint32_t expert;
    float weight;
} tsr_route;

typedef struct {
    const tsr_router_spec *spec;
    const float *bias, *expert_scales; /* [experts]; either may be NULL */
} tsr_router;

/* Turns the logits into scores, and sets top_k routes: the best first, and the lower of equals. A
 * NaN among the logits gives a weight of NaN. `work` has room for twice the experts. */
void tsr_choose_experts(const tsr_router *router, tsr_route *routes, float *scores, float *work);

/* Turns `d` from each chosen expert's weight times that weight's gradient, and zeros for the rest,
 * into the gradient of the logits. Adds to `d_expert_scales` if the router has such. */
void tsr_choose_experts_backward(const tsr_router *router, float *d, float *d_expert_scales,
                                 const float *scores, const tsr_route *routes);

/* ---- All the tokens (routing.c) ------------------------------------------------------------- */

typedef struct {
    tsr_route *routes; /* [tokens, top_k], for the caller to fill in */

    /* The same, sorted by expert. */
    uint32_t *tokens;
    float *weights;
    size_t *ends; /* [experts]: of each one's among those */
    tsr_batch *batches;
    tsr_batches *of_expert; /* [experts] */
} tsr_routing;

void tsr_routing_allocate(tsr_allocator *a, tsr_routing *r, const tsr_router_spec *largest,
                          size_t tokens);

/* Sets of_expert from the routes. Each expert's tokens stay in order. */
void tsr_routing_sort(const tsr_routing *r, const tsr_router_spec *spec, size_t tokens,
                      size_t batch_rows);

#endif
