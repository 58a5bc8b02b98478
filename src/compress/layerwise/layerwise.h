/* The layer-wise walk, which every cut that changes weights takes. For each sublayer in turn, it
 * gathers the moments of its linear layers' inputs, solves for their new weights, and takes the
 * calibration windows on through them.
 *
 * A second set of hidden states goes beside the cut model's, as a reference. For healing it is the
 * original model's, all the way. For the published methods it starts afresh from the cut model's at
 * each block, and goes through that block while it is whole. GPTQ does without.
 *
 * Experts go before the walk. Otherwise the model keeps its shape until the end: an input that goes
 * is first a row of zeros. Likewise a matrix that is quantised is first the values of its codes, in
 * f32. */
#ifndef TSR_COMPRESS_LAYERWISE_LAYERWISE_H
#define TSR_COMPRESS_LAYERWISE_LAYERWISE_H

#include "compress/width/prune_width.h"

/* The codes of a tensor so far: of all of it, or of each expert or part of the head in turn. */
typedef TSR_VEC(tsr_codes) tsr_code_pieces;

typedef struct {
    tsr_scope *sc;  /* the result's */
    tsr_scope *tmp; /* the walk's */
    tsr_backend *backend;
    const tsr_compress_spec *spec;
    bool heals;
    tsr_model *model;
    const tsr_model *followed;         /* the original, with only the experts that stay */
    const tsr_network *net, *original; /* the first is the model's, and skips what is dropped */
    tsr_sequences windows;             /* this rank's */

    tsr_runner cut, reference;
    tsr_hidden_states cut_hidden, reference_hidden;
    tsr_workspace work; /* for moments and solvers */
    tsr_solve_context solving;
    tsr_address saved_inputs; /* of an output projection, for every token; or 0 */

    /* For healing. */
    float *token_weights;             /* [tokens] */
    float *row_weights, *row_squares; /* [batch rows] */
    tsr_matrix targets;               /* [batch rows, hidden] */
    tsr_matrix basis;                 /* the rotation's */

    tsr_step *step; /* counts blocks; its log has the new weights */
    tsr_kept kept;
    tsr_code_pieces *codes; /* for each of the model's tensors */
    size_t undersampled;    /* linear layers, but for experts', that saw too few tokens */
    uint8_t *expert_states; /* [layers, experts]; coverage.c's */
} tsr_layerwise;

/* ---- One linear layer (job.c) --------------------------------------------------------------- */

typedef struct {
    const tsr_sublayer *sublayer; /* NULL for the head */
    const tsr_branch *branch;     /* this and the next are NULL for the head and for a router */
    const tsr_linear *linear;
    tsr_weight_ref parts[TSR_MOST_PARTS]; /* those that may change */
    size_t part_count;
    const tsr_solver *solver;       /* NULL if no part is pruned */
    bool is_spared[TSR_MOST_PARTS]; /* by that */
    const tsr_quantizer *quantizer; /* NULL if no part is quantised */
    bool only_rounds;               /* a head that cannot be refitted, being tied or normalised */
    tsr_keep_spec keep;
    size_t kept_index;

    /* Where the branch passes its first layer's last outputs on, the quantiser's factors for the
     * output projection's inputs: that one's job sets them, and the first layer's divides by them.
     * They are zeros until then, and NULL if the jobs do not come in that order. */
    float *passed_factors;

    /* What the targets in its moments are, if it is healed. */
    enum {
        TSR_ORIGINAL_INPUTS, /* which are narrower than the outputs, and shared by the parts */
        TSR_WANTED_OUTPUTS,
        TSR_MISSING_OUTPUTS, /* what its sublayer's branches, together, fall short by */
    } targets;
} tsr_linear_job;

tsr_linear_job tsr_linear_job_for(const tsr_layerwise *w, const tsr_sublayer *s,
                                  const tsr_branch *branch, const tsr_linear *linear);

tsr_linear_job tsr_head_job(const tsr_layerwise *w);
tsr_linear_job tsr_router_job(const tsr_layerwise *w, const tsr_sublayer *s);

static inline bool tsr_linear_job_cuts(const tsr_linear_job *job)
{
    return job->solver || job->quantizer;
}

/* Whether that holds for any linear layer of the sublayer. */
bool tsr_layerwise_cuts(const tsr_layerwise *w, const tsr_sublayer *s);

/* What the cut needs of a linear layer's inputs. */
tsr_moments_shape tsr_layerwise_moments(const tsr_layerwise *w, size_t inputs, size_t targets);

/* ---- Its new weights (linear.c) ------------------------------------------------------------- */

/* Collective. Gives the parts new weights: refitted if the cut is healed, then the solver's, and
 * then quantised. */
bool tsr_solve_linear(tsr_layerwise *w, const tsr_linear_job *job, tsr_moments *m,
                      tsr_workspace work);

enum { TSR_HEAD_ROWS_PER_SOLVE = 512 };

/* ---- Dividing a linear layer's inputs by factors (fold.c) ----------------------------------- */

/* Whether the job's inputs come from a norm that nothing else reads, or from outputs that are still
 * to be solved for. */
bool tsr_can_fold(const tsr_linear_job *job);

/* Divides them by the factors or, as a norm's dtype allows, by others near those, which it sets. */
bool tsr_fold(tsr_scope *sc, tsr_layerwise *w, const tsr_linear_job *job, float *factors,
              tsr_workspace work);

/* For a part of a first layer, as [inputs, outputs]: divides those of its outputs that are passed
 * on, and their bias, by the factors that were left for them. */
bool tsr_fold_into_outputs(tsr_scope *sc, tsr_layerwise *w, const tsr_linear_job *job,
                           tsr_weight_ref part, tsr_matrix weights, tsr_workspace work);

/* ---- Past a sublayer (saved_inputs.c) ------------------------------------------------------- */

void tsr_layerwise_allocate_saved_inputs(tsr_allocator *a, tsr_layerwise *w);

/* Room for its output projection's inputs. It has no address unless the sublayer is dense and the
 * memory could be spared. */
tsr_matrix tsr_layerwise_saved_inputs(const tsr_layerwise *w, const tsr_sublayer *s);

/* Takes the cut model's hidden states from the sublayer to `next`, the next that stays. */
bool tsr_layerwise_advance(const tsr_layerwise *w, const tsr_sublayer *s, size_t next,
                           tsr_matrix saved_inputs);

/* ---- GPTQ's order (sequential.c) ------------------------------------------------------------ */

/* For a cut that tsr_compress_is_sequential. It goes on to `next`, unless that is the end. */
bool tsr_round_sublayer_in_turn(tsr_layerwise *w, const tsr_sublayer *s, size_t next);

/* ---- Healing (heal.c, augment.c) ------------------------------------------------------------ */

void tsr_heal_allocate(tsr_allocator *a, tsr_layerwise *w);
void tsr_heal_start(tsr_layerwise *w);

/* Takes both sets of hidden states from the sublayer to `next`, the next that stays. They have
 * `diverged` unless they are still the same. */
bool tsr_heal_sublayer(tsr_layerwise *w, const tsr_sublayer *s, size_t next, bool diverged);

bool tsr_heal_head(tsr_layerwise *w);

/* This rank's share of the windows, with some of their tokens replaced by random ones. */
tsr_sequences tsr_augment_tokens(tsr_scope *sc, tsr_sequences all, uint64_t vocabulary);

/* ---- Whether the text was enough (coverage.c) ----------------------------------------------- */

/* Makes the counts results of w->step. */
void tsr_coverage_keep(tsr_layerwise *w);
void tsr_coverage_count(tsr_layerwise *w, const tsr_linear_job *job, const tsr_moments *m);

/* Warns of what went short. */
tsr_expert_coverage tsr_coverage_explain(const tsr_layerwise *w);

/* ---- The log (store.c, store_codes.c) ------------------------------------------------------- */

/* Puts new values, as the tensor has them, into the log and into the model. */
bool tsr_layerwise_store(tsr_scope *sc, tsr_layerwise *w, tsr_weight_ref ref, tsr_matrix values);
bool tsr_layerwise_store_kept(tsr_scope *sc, const tsr_layerwise *w, size_t index, size_t inputs);

/* Likewise the codes of a matrix, as tsr_quantize_matrix has stored them. */
bool tsr_layerwise_store_codes(tsr_scope *sc, tsr_layerwise *w, tsr_weight_ref ref,
                               const tsr_codec *codec, tsr_bytes stored);

/* Gives the model and w->kept all that the log of an earlier run has. */
bool tsr_layerwise_replay(tsr_layerwise *w);

/* Takes the inputs that went out of the model, and makes encoded weights of the codes. `source` is
 * the model that the walk started from. */
bool tsr_layerwise_finish(tsr_layerwise *w, const tsr_model *source);

#endif
