/* LLM-Shearing's L0 masks (Xia et al., 2023), which are learned beside the weights. Every unit that
 * may go has a hard-concrete factor, and Lagrangian constraints bring the number of zeros that each
 * row of a mask is expected to have to that of the target shape.
 *
 * A query head's factor is its own times its KV head's. The queries of one KV head are a row, so
 * all that stay keep equally many. Without grouped queries, the KV heads' is LLM-Shearing's mask of
 * heads. */
#ifndef TSR_TRAIN_L0_H
#define TSR_TRAIN_L0_H

#include "engine/backward.h"

typedef enum {
    TSR_L0_LAYERS,   /* [1, layers] */
    TSR_L0_HIDDEN,   /* [1, hidden] */
    TSR_L0_KV_HEADS, /* [layers, KV heads] */
    TSR_L0_QUERIES,  /* [layers * KV heads, the heads of each] */
    TSR_L0_FFN,      /* [layers, ffn] */
    TSR_L0_KINDS,
} tsr_l0_kind;

enum { TSR_L0_MULTIPLIERS = 2 }; /* of a row's surplus of sparsity, and of its square */

typedef struct {
    tsr_l0_kind kind;
    const char *name;
    size_t rows, width, target; /* the last is how many of each row stay */
    double first_sparsity;      /* that the warm-up starts from */
    float *logits, *multipliers;
    double *d_logits, *d_multipliers;
    float *factors, *slopes; /* of the moment, and their derivatives by the logits */
} tsr_l0_mask;

typedef struct {
    tsr_dims dims;
    TSR_VEC(tsr_l0_mask) masks;         /* for the sizes that are cut */
    tsr_l0_mask *of_kind[TSR_L0_KINDS]; /* or NULL */
    tsr_gates *gates;                   /* the factors, as tsr_trainer_forward takes them */
    uint64_t bytes;                     /* of memory, in all */

    /* These start as LLM-Shearing has them, as do the logits. */
    double rate;         /* at the peak: the logits descend, and the multipliers ascend */
    double warmup_share; /* of the steps, over which the sparsity that is asked for rises */
    bool is_exact;       /* see tsr_l0_make_exact */
    uint64_t seed;

    /* All the logits and multipliers, and then AdamW's two moments of each. */
    size_t count;
    float *state;      /* [3, count] */
    double *gradients; /* [count] */
    double warmth;     /* how far the step in hand is through the warm-up */
} tsr_l0;

/* For a dense MLP, if its width is cut, and for RMS norms, if the hidden size is. */
tsr_l0 *tsr_l0_new(tsr_scope *sc, const tsr_dims *dims, const tsr_dims *target, uint64_t seed);

/* Has each row's multiplier solved for in every step, rather than learned, so that the row has just
 * the sparsity that is asked for. Learned ones overshoot, and take hundreds of steps to settle. The
 * warm-up then starts from the logits as they are now. */
void tsr_l0_make_exact(tsr_l0 *l0);

/* The share of the mask's factors that are expected to be 0, and that are to be in the end. */
double tsr_l0_sparsity(const tsr_l0_mask *mask);
double tsr_l0_target_sparsity(const tsr_l0_mask *mask);

/* Makes what a run changes a step's result. */
void tsr_l0_keep(tsr_l0 *l0, tsr_step *step);

/* ---- A micro-batch -------------------------------------------------------------------------- */

/* Between 0 and 1, for one of the logits by its place in the state. */
double tsr_l0_noise(const tsr_l0 *l0, uint64_t micro_batch, uint64_t index);

/* Draws the factors, and sets the gates. Each micro-batch of a run needs a number of its own. */
void tsr_l0_sample(tsr_l0 *l0, uint64_t micro_batch);

/* The same without noise. As many units go as are expected to, or as the target shape needs. */
void tsr_l0_settle(tsr_scope *sc, tsr_l0 *l0, bool at_target);

/* After a backward pass through gates that were drawn: adds to the logits' gradients. */
void tsr_l0_backward(tsr_l0 *l0);

/* ---- A step, counting from 0 ---------------------------------------------------------------- */

/* Collective: sums the ranks' gradients, adds the constraints', and adds all their squares. */
bool tsr_l0_gather(tsr_scope *sc, tsr_l0 *l0, uint64_t step, uint64_t steps, double *squares);

/* `step` is the weights', and `share` the schedule's of the peak rate. Clears the gradients. */
void tsr_l0_update(tsr_l0 *l0, tsr_adamw_step step, double share);

/* ---- For l0.c (l0_gates.c) ------------------------------------------------------------------ */

/* Zeroed, and counted in l0->bytes. */
void *tsr_l0_alloc(tsr_scope *sc, tsr_l0 *l0, size_t count, size_t item_bytes);

void tsr_l0_gates_new(tsr_scope *sc, tsr_l0 *l0);
void tsr_l0_gates_set(tsr_l0 *l0);

#endif
