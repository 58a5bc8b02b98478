/* The forward pass of a network on a back end.
 *
 * An engine holds one branch's weights at a time, unless it is told to keep more. So it takes all
 * the tokens that it is given through one branch before the next: evaluation gives it thousands,
 * and generation one batch. The caller owns the hidden states, which have the network's width. A
 * result of false has been explained. */
#ifndef TSR_ENGINE_ENGINE_H
#define TSR_ENGINE_ENGINE_H

#include "engine/hidden_states.h"
#include "engine/network.h"
#include "engine/routing.h"

typedef struct tsr_engine tsr_engine;

/* ---- Setting up (engine.c) ------------------------------------------------------------------ */

typedef struct {
    size_t tokens;        /* that it is given at once, at most */
    size_t segments;      /* in a batch, at most */
    uint64_t cache_bytes; /* for the sequences of a batch that brings no caches */
    tsr_residency residency;
    bool has_head;
    bool keeps_outputs; /* of every sublayer, as of a mixture's: see tsr_engine_outputs */
    bool trains;        /* see backward.h */
} tsr_engine_plan;

/* Widens a plan, so that it serves these batches too. */
void tsr_engine_plan_for(tsr_engine_plan *plan, const tsr_network *net, const tsr_backend *be,
                         tsr_batches batches);

/* A sequence's cache in one layer. One that is to last has as much for every layer. */
uint64_t tsr_network_cache_bytes(const tsr_network *net, const tsr_backend *be, size_t capacity);

tsr_engine *tsr_engine_allocate(tsr_allocator *a, const tsr_network *net, tsr_engine_plan plan);

/* Comes before it runs. `first_length` is as for tsr_rope_table. */
bool tsr_engine_start(tsr_engine *e, size_t first_length);

/* A longer sequence needs the engine started again, and its caches made anew; or SIZE_MAX. */
size_t tsr_engine_length_limit(const tsr_engine *e);

bool tsr_engine_keeps_all_weights(const tsr_engine *e);

/* After some of the group's tensors were replaced by others of the same shape and dtype. */
void tsr_engine_unload(tsr_engine *e, const tsr_param_group *group);

/* ---- The forward pass (forward.c, ends.c) --------------------------------------------------- */

/* Some tokens on their way through the network. */
typedef struct {
    tsr_engine *engine;
    const tsr_hidden_states *hidden;
    tsr_batches batches;
} tsr_runner;

bool tsr_run_embedding(tsr_runner r, const uint32_t *tokens);
bool tsr_run_sublayer(tsr_runner r, const tsr_sublayer *s);

/* From the first up to `end`, by their indices. */
bool tsr_run_sublayers(tsr_runner r, size_t first, size_t end);

/* In place, on a batch's hidden states. Returns the columns that the head reads. */
tsr_matrix tsr_engine_final_norm(tsr_engine *e, tsr_matrix hidden);

/* The head is loaded a part at a time, each for the back end's head_rows tokens of the vocabulary.
 * This sets the logits of one, from `normed`, in the buffer's first columns, and returns those. */
size_t tsr_engine_head_parts(const tsr_engine *e);
tsr_matrix tsr_engine_logits(tsr_engine *e, size_t part, tsr_matrix buffer, tsr_matrix normed);

/* ---- A sublayer in steps, with a hook on the inputs of its linear layers (forward.c) -------- */

typedef struct {
    const tsr_linear *linear;
    tsr_matrix input;
    const tsr_batch *batch;
    tsr_matrix hidden; /* the batch's, as they are before the sublayer */
} tsr_hook_call;

typedef struct {
    void (*on_input)(void *arg, const tsr_hook_call *call); /* may be NULL */
    void *arg;
    const tsr_linear *stop_at; /* once it has been shown; the branch then adds nothing. Or NULL. */
    bool subtracts;            /* takes the output of a mixture's branch back out of their sum */

    /* Is shown what the branch gives, before the routing weights it; may be NULL. */
    void (*on_output)(void *arg, const tsr_batch *batch, tsr_matrix hidden, tsr_matrix output);
} tsr_hook;

/* To run a sublayer is to begin it, which routes the tokens and clears the outputs, run each
 * branch, and end it. Branches that stop may be run as often as is wanted. `hook` may be NULL. */
bool tsr_run_begin(tsr_runner r, const tsr_sublayer *s);
bool tsr_run_branch(tsr_runner r, const tsr_sublayer *s, const tsr_branch *branch,
                    const tsr_hook *hook);
bool tsr_run_branches(tsr_runner r, const tsr_sublayer *s);
bool tsr_run_end(tsr_runner r, const tsr_sublayer *s);

/* The sum of what the branches have given so far, before any norm. A dense sublayer's goes straight
 * to the hidden states, unless the plan keeps outputs. */
const tsr_hidden_states *tsr_engine_outputs(const tsr_engine *e);

/* A linear layer's input for one batch, which may be another engine's. It lasts until this engine
 * next runs. */
tsr_matrix tsr_run_to_input(tsr_runner r, const tsr_sublayer *s, const tsr_branch *branch,
                            const tsr_linear *linear, const tsr_batch *batch);

/* All of a dense sublayer, given its output projection's input for every token. */
bool tsr_run_from_input(tsr_runner r, const tsr_sublayer *s, tsr_matrix inputs);

/* ---- A mixture's router (router.c) ---------------------------------------------------------- */

/* As tsr_run_to_input. */
tsr_matrix tsr_run_to_router(tsr_runner r, const tsr_sublayer *s, const tsr_batch *batch);

/* Routes the tokens as `router` would by the sublayer's logits. Adds every token's scores to
 * `score_sums`, unless that is NULL. */
bool tsr_run_routing(tsr_runner r, const tsr_sublayer *s, const tsr_router *router,
                     double *score_sums);

#endif
