/* The backward pass, for an engine whose plan `trains`. All its tokens are one batch of whole
 * sequences. Its weights are the caller's, who supplies each group before it is needed.
 *
 * A sublayer's backward pass starts from the hidden states as they were before it, and computes
 * again whatever its tape does not hold. A name that begins with d_ is a gradient. */
#ifndef TSR_ENGINE_BACKWARD_H
#define TSR_ENGINE_BACKWARD_H

#include "backend/training.h"
#include "engine/engine.h"

/* Factors on a dense sublayer's activations, as LLM-Shearing learns them. Any may be NULL. The
 * backward pass sets their gradients. */
typedef struct {
    float *hidden;   /* of the normed input; a channel that has 0 takes no part in any norm */
    float *channels; /* of the output projection's inputs */
    float *output;   /* of what is added to the hidden states */
    double *d_hidden, *d_channels, *d_output;
} tsr_gates;

/* What the forward pass through a dense sublayer leaves for the backward. A matrix may have no
 * address, to save memory. */
typedef struct {
    tsr_matrix projected; /* the first linear layer's output */
    tsr_matrix attended;  /* in attention, the output projection's input */
    tsr_gates gates;
} tsr_tape;

/* Whether its backward pass needs tsr_engine_outputs to be as the forward pass left them. */
bool tsr_backward_needs_outputs(const tsr_network *net, bool has_gates);

/* For all that runs until the next is set. */
void tsr_engine_set_tape(tsr_engine *e, tsr_tape tape);

/* One for each of the group's weights, borrowed until another group of its size is supplied. */
void tsr_engine_supply(tsr_engine *e, const tsr_param_group *group, const tsr_master *masters);

/* The weights of one of tsr_engine_head_parts. */
const tsr_param_group *tsr_engine_head(const tsr_engine *e, size_t part);

/* From the token embedding, unscaled and in the first columns of the hidden states, to what the
 * first block reads, but for learned positions. */
void tsr_engine_enter(tsr_engine *e, tsr_matrix hidden, const uint32_t *tokens);

/* Leaves that embedding's gradient in the first columns. Its values are needed only if the network
 * has an entry. */
void tsr_backward_enter(tsr_engine *e, tsr_matrix d_hidden, tsr_matrix embedding);

/* Uses up the part's logits, which tsr_engine_logits made of `normed`, and adds to `d_normed`. They
 * may lack its last tokens. The engine sets the loss's cap. */
void tsr_backward_head(tsr_engine *e, tsr_matrix d_normed, const tsr_logit_part *logits,
                       tsr_logit_loss loss, tsr_matrix normed);

/* These turn `d_hidden` from the gradient of the hidden states after a step into that of those
 * before it. A sublayer is begun, has each branch run, and is ended. */
void tsr_backward_final_norm(tsr_engine *e, tsr_matrix d_hidden, tsr_matrix hidden);
bool tsr_backward_begin(tsr_runner r, const tsr_sublayer *s, tsr_matrix d_hidden);
bool tsr_backward_branch(tsr_runner r, const tsr_sublayer *s, const tsr_branch *branch,
                         tsr_matrix d_hidden);
bool tsr_backward_end(tsr_runner r, const tsr_sublayer *s, tsr_matrix d_hidden);

#endif
