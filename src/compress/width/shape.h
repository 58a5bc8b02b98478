/* The shapes that a model can be sheared to, and what they weigh. */
#ifndef TSR_COMPRESS_WIDTH_SHAPE_H
#define TSR_COMPRESS_WIDTH_SHAPE_H

#include "compress/depth/score.h"
#include "compress/width/rotate.h"
#include "model/model.h"

/* The width that --ffn speaks of: the experts', if they have one of their own. */
static inline uint64_t *tsr_ffn_of(tsr_dims *d)
{
    return d->expert_ffn ? &d->expert_ffn : &d->ffn;
}

static inline uint64_t tsr_ffn_width(tsr_dims d)
{
    return *tsr_ffn_of(&d);
}

static inline bool tsr_same_widths(const tsr_dims *a, const tsr_dims *b)
{
    tsr_dims level = *a;
    level.layers = b->layers;
    return memcmp(&level, b, sizeof level) == 0;
}

/* The model's dims with the sizes in `wanted` that are not 0, and with whichever of heads and KV
 * heads was left out made to fit the other. Fails, naming the nearest, unless stock transformers
 * can load that shape and it has fewer parameters. */
bool tsr_shape_resolve(tsr_scope *sc, const tsr_model *model, const tsr_dims *wanted,
                       tsr_dims *target);

/* What the hidden size and the MLP's must be multiples of: transformers multiplies experts'
 * matrices only if their rows are whole vectors of 16 bytes. */
uint64_t tsr_width_grain(const tsr_model *model);

/* transformers' Phi-3 checks its RoPE factors against the hidden size over the head count. */
bool tsr_heads_must_fill(tsr_scope *sc, const tsr_model *model);

/* Why the model cannot lose heads, to follow its type; or NULL. */
const char *tsr_heads_obstacle(const tsr_model *model);

/* transformers' Llama and Gemma want the hidden size to be a multiple of the head count, whatever
 * head_dim says. */
bool tsr_shape_is_loadable(const tsr_model *model, const tsr_dims *d);
bool tsr_shape_explain(tsr_scope *sc, const tsr_model *model, const tsr_dims *before,
                       const tsr_dims *after);

/* Brings the config's widths to the target's. A new hidden size unties the head, and any new width
 * costs the model its prediction layers. */
bool tsr_config_resize(tsr_scope *sc, tsr_model *model, const tsr_dims *target);

/* The model with the target's widths, all zeros where they differ. Its blocks are all still there.
 */
tsr_model *tsr_shape_only_model(tsr_scope *sc, const tsr_model *model, const tsr_dims *target);

/* The parameters of any shape, as a sum of products of its widths (param_count.c). */
typedef struct {
    tsr_axis axes[3];
    enum { TSR_ONCE, TSR_PER_BLOCK, TSR_IF_UNTIED, TSR_IF_SAME_WIDTHS } when;
    double times;
} tsr_param_term;

typedef struct {
    TSR_VEC(tsr_param_term) terms;
    tsr_dims dims; /* of the model, with the blocks that were counted */
} tsr_param_count;

/* Leaves out the blocks whose sublayers are flagged, unless `dropped` is NULL. Blocks may differ,
 * so a count for another number of them is an estimate. */
tsr_param_count tsr_param_count_of(tsr_scope *sc, const tsr_model *model, const bool *dropped);
double tsr_param_count_for(const tsr_param_count *params, const tsr_dims *d);

/* The count of each block by itself, and taking one of those out of the whole model's. */
const tsr_param_count *tsr_param_count_by_block(tsr_scope *sc, const tsr_model *model);
void tsr_param_count_remove(tsr_scope *sc, tsr_param_count *params, const tsr_param_count *block);

/* ---- Making and choosing shapes (shape_search.c) --------------------------------------------- */

typedef struct {
    tsr_dims shape;
    double divergence;
} tsr_shape_trial;

/* What is measured once, however many shapes are tried. A zeroed one knows nothing yet. */
typedef struct {
    const tsr_calibration *calibration;
    tsr_scores scores;
    const float *pca_basis;
    bool periodic; /* as in tsr_drop_choice */
    bool may_cut_experts;
    tsr_expert_method expert_method;
    TSR_VEC(tsr_shape_trial) trials;
} tsr_importance_cache;

/* Layers, heads, MLP and hidden size; and a mixture's experts. */
size_t tsr_kinds_of_cut(const tsr_model *model);

/* The part of a cut that needs no choosing beforehand. */
tsr_compress_spec tsr_spec_of_widths(const tsr_model *model, const tsr_dims *target);

/* The cut that leads to the target: it chooses the blocks and the experts, and rotates the model,
 * as far as needed. The rotated model lasts as long as `sc`, and what is cached as long as
 * `keeper`. */
bool tsr_spec_for_shape(tsr_scope *sc, tsr_scope *keeper, const tsr_model *model,
                        const tsr_dims *target, tsr_importance_cache *cache,
                        tsr_compress_spec *cut);

typedef struct {
    uint64_t parameters;    /* at most */
    bool heads_fill_hidden; /* as Meta's and Composer's code needs */
    uint64_t ranks;         /* that must be able to share the heads and widths */
    uint64_t group_size;    /* values of a row that are quantised together, or 1 */
    bool periodic;          /* as in tsr_drop_choice */
    bool keeps_zeros;       /* which a new hidden size would fill in */
} tsr_shape_budget;

/* The shape within the budget that should do the least damage. Each kind of cut is tried
 * alone to learn its sensitivity; without a cache, all are taken to be alike. `trials` says how
 * many there are, or would be. */
bool tsr_shape_choose(tsr_scope *sc, const tsr_model *model, tsr_shape_budget budget,
                      tsr_importance_cache *cache, bool heal, tsr_dims *target, size_t *trials);

#endif
