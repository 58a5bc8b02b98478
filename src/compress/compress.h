/* Cuts that are chosen or healed by running the model on calibration windows. */
#ifndef TSR_COMPRESS_COMPRESS_H
#define TSR_COMPRESS_COMPRESS_H

#include "compress/experts/remove.h"
#include "compress/quantize/type_plan.h"
#include "engine/engine.h"
#include "model/model.h"
#include "solve/quantize/quantizer.h"

/* Counts over all layers. */
typedef struct {
    size_t calibrated, undersampled;
} tsr_expert_coverage;

/* Which of its inputs each output projection keeps: NULL where none were chosen. */
typedef struct {
    const bool **flags; /* by tsr_kept_index */
    size_t count;
} tsr_kept;

typedef struct {
    tsr_sequences windows;
    tsr_resources resources;
    tsr_work *work; /* keeps finished steps and new weights; may be NULL for scoring alone */
    bool is_trial;  /* so its shortcomings are no news */
    tsr_expert_coverage *experts; /* is told how far the text went, unless NULL or in a trial */
    tsr_kept *kept;               /* is told what a cut has chosen, unless NULL */
} tsr_calibration;

/* The original model in the basis of its residual stream's leading principal components. */
typedef struct {
    const float *basis; /* [hidden after, hidden before], orthonormal */
    const tsr_model *model;
} tsr_rotation;

/* Any combination of cuts. A zeroed one changes nothing. */
typedef struct {
    const bool *dropped; /* a flag for each sublayer, or NULL */

    const tsr_solver *solver; /* for the blocks' matrices, or NULL */
    tsr_sparsity sparsity;
    tsr_table
        only; /* if it has any, no other matrix is solved for or, without a quantiser, healed */

    uint64_t heads, kv_heads, ffn, hidden; /* to keep, or 0 for all */
    tsr_rotation rotation;                 /* for `hidden`; a forecast does without */
    tsr_kept kept;                         /* the heads and channels, if they are chosen already */
    tsr_kept_experts experts;

    const tsr_quantizer *quantizer; /* for the matrices whose planned types have codes, or NULL */
    tsr_type_plan types;            /* by the original's names, for the shapes after the cut */
} tsr_compress_spec;

/* Counts the windows' tokens as progress: the shares of the steps from `first` up to `end`, of so
 * many in all. */
bool tsr_progress_of_steps(tsr_scope *sc, tsr_sequences windows, size_t first, size_t end,
                           size_t steps);

/* The argument of a hook that adds up the moments of a branch's inputs. */
typedef struct {
    tsr_backend *backend;
    const tsr_branch *branch;
    tsr_moments *moments; /* for each linear layer; of no inputs where they are not wanted */
    tsr_workspace work;
    tsr_precision precision;
} tsr_branch_moments;

void tsr_branch_moments_add(void *arg, const tsr_hook_call *call);

/* Whether the cut, unhealed, needs any tokens. */
bool tsr_compress_needs_data(const tsr_compress_spec *spec);

/* Whether it needs their Gram matrices. */
bool tsr_compress_needs_gram(const tsr_compress_spec *spec);

/* Whether, unhealed, it rounds each linear layer on what those before it give once rounded. */
bool tsr_compress_is_sequential(const tsr_compress_spec *spec);

/* Whether it takes whole sublayers or experts and nothing else, so that all other tensors keep
 * their form, but for being rounded finely. */
bool tsr_compress_only_drops(const tsr_compress_spec *spec);

/* Whether a tensor is a matrix inside a block, other than a router. */
bool tsr_is_block_matrix(tsr_tensor_id id);

/* Whether that many zeros, among some of a matrix's elements, are more than chance or rounding
 * would leave. A cut keeps those that are. */
bool tsr_was_pruned(tsr_tensor_id id, const tsr_tensor *matrix, uint64_t zeros, uint64_t elements);

/* For a cut that only drops: the model whose weights go only a share of the way from the original's
 * to the healed ones. The original has only the experts that stay. */
tsr_model *tsr_model_interpolate(tsr_scope *sc, const tsr_model *original, const tsr_model *healed,
                                 const tsr_compress_spec *spec, float share);

/* ---- Making one (layerwise/walk.c) ---------------------------------------------------------- */

/* The model with the cut made, but for dropped sublayers, which are left for the caller to skip or
 * remove. Each block is cut by what it sees while whole, as the published methods have it. The new
 * weights lie in the work's files, which stay open until the scope ends. */
tsr_model *tsr_compress(tsr_scope *sc, const tsr_model *original, const tsr_compress_spec *spec,
                        const tsr_calibration *calibration);

/* The same, with every matrix after the first change refitted to follow the original. If the
 * numbers break down on the way, that is a warning and no failure, and *healed is NULL. The ranks
 * factor the same sums and store the same weights, so it happens to all of them or to none. */
bool tsr_compress_healed(tsr_scope *sc, const tsr_model *original, const tsr_compress_spec *spec,
                         const tsr_calibration *calibration, tsr_model **healed);

/* Of either. The windows need have no tokens yet. `cut` is the network of the model that
 * tsr_type_plan_outline gives. */
tsr_footprint tsr_compress_footprint(tsr_scope *sc, const tsr_network *original,
                                     const tsr_network *cut, const tsr_compress_spec *spec,
                                     const tsr_calibration *calibration, bool heals);

#endif
