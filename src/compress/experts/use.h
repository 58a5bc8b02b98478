/* How much a mixture uses each of its experts, and choosing by that which of them stay. */
#ifndef TSR_COMPRESS_EXPERTS_USE_H
#define TSR_COMPRESS_EXPERTS_USE_H

#include "compress/compress.h"

typedef struct {
    double share; /* of the tokens, that are routed to it */

    /* Over its own tokens, the mean square of what it adds, relative to the stream's. How many
     * those are says more of the text than of the expert. */
    double contribution;

    /* REAP's (Lasby et al., 2025): over its own tokens, the mean of its weight times the length of
     * its output. Whatever the router does, those tokens are chosen by the logits alone, and the
     * weights are a softmax of the chosen ones. */
    double saliency;

    /* Expert Drop's (He et al., 2024): over all tokens, the mean of its softmax score or, in
     * DeepSeek's families and where there is no softmax, of its weight. */
    double router_weight;
} tsr_expert_use;

/* ---- Measuring (use.c) ---------------------------------------------------------------------- */

typedef struct {
    tsr_runner runner;
    tsr_backend *backend;
    const tsr_model *model;
    size_t tokens;       /* of all ranks */
    float *dots;         /* [2, batch rows] */
    bool wants_saliency; /* which for some routers takes a second pass through the experts */
} tsr_use_meter;

/* Collective. Runs a mixture, and sets the use of each of its experts. */
bool tsr_expert_use_measure(tsr_scope *sc, const tsr_use_meter *meter, const tsr_sublayer *s,
                            tsr_expert_use *use);

/* ---- Choosing (choose.c) -------------------------------------------------------------------- */

typedef enum { TSR_BY_CONTRIBUTION, TSR_REAP, TSR_EXPERT_DROP } tsr_expert_method;

/* A published method by its name; for any other, or NULL, the default. */
tsr_expert_method tsr_expert_method_named(const char *name);
const char *tsr_expert_method_name(tsr_expert_method method); /* NULL for the default */

/* `use` is [layers, experts]. The default takes as many from each routing group. The published
 * methods know of no groups, so the experts that they leave may fall into others. */
tsr_kept_experts tsr_experts_choose(tsr_scope *sc, const tsr_model *model,
                                    const tsr_expert_use *use, tsr_expert_method method,
                                    uint64_t count);

#endif
