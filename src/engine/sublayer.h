/* What a type of sublayer is made of. Each type is one file, with three functions: one lists its
 * branches and their weights, one takes a batch through a branch, and one takes its gradient back.
 * The norms, the routing and the residual sum around that are the same for all, and are in
 * forward.c and backward.c. */
#ifndef TSR_ENGINE_SUBLAYER_H
#define TSR_ENGINE_SUBLAYER_H

#include "backend/training.h"
#include "engine/engine.h"

/* ---- Describing (network.c) ----------------------------------------------------------------- */

typedef struct {
    tsr_scope *sc;
    const tsr_model *model;
    const tsr_arch *arch;
    tsr_sublayer *sublayer;
} tsr_builder;

/* A module of the sublayer's block. Its spec is NULL if the family has no such role. */
tsr_weight_ref tsr_builder_module(const tsr_builder *b, tsr_role role);

/* These return a new weight's index in its group. */
size_t tsr_builder_add_weight(const tsr_builder *b, tsr_param_group *group, tsr_weight_ref ref);
size_t tsr_builder_add_linear(const tsr_builder *b, tsr_branch *branch, const tsr_weight_ref *parts,
                              size_t part_count);
size_t tsr_builder_add_out_proj(const tsr_builder *b, tsr_branch *branch, tsr_weight_ref ref);

/* `post_norm` is used if the architecture has such. */
void tsr_builder_add_norms(const tsr_builder *b, tsr_role norm, tsr_role post_norm);

/* It stays where it is until the next is added. */
tsr_branch *tsr_builder_add_branch(const tsr_builder *b);

/* ---- Running (forward.c) -------------------------------------------------------------------- */

/* One batch's way through one branch. */
typedef struct {
    tsr_engine *engine;
    tsr_backend *backend;
    tsr_precision precision;
    const tsr_arch *arch;
    const tsr_sublayer *sublayer;
    const tsr_branch *branch;
    const tsr_batch *batch;
    tsr_matrix hidden; /* the batch's hidden states */
    const tsr_hook *hook;
    tsr_workspace work;
    bool has_stopped;
} tsr_pass;

/* A work matrix for the batch, of one of the branch's work_widths. */
tsr_matrix tsr_pass_take(tsr_pass *pass, size_t columns);

const tsr_weight *tsr_pass_weight(const tsr_pass *pass, size_t param);

/* Shows the input to the hook, then multiplies. False if the hook stops the pass here. */
bool tsr_pass_linear(tsr_pass *pass, size_t index, tsr_matrix out, tsr_matrix x);

/* The batch's segments, with their KV caches for this layer. */
tsr_segments tsr_pass_segments(const tsr_pass *pass);

/* Only an engine that trains has the table of the `inverse` rotation. */
tsr_matrix tsr_pass_rope_table(const tsr_pass *pass, const tsr_rope_spec *spec, bool inverse);

/* ---- Running backward (backward.c) ---------------------------------------------------------- */

/* A backward pass may take so many work matrices for each that the forward pass takes. */
enum { TSR_BACKWARD_WORK = 4 };

/* The first linear layer's output, from the tape or computed again. It may be used up. */
tsr_matrix tsr_pass_project(tsr_pass *pass, tsr_matrix x);

/* Attention's output, if the tape has it. */
tsr_matrix tsr_pass_attended(const tsr_pass *pass);

/* Sets d_x, and adds to the gradients of the layer's weights. */
void tsr_pass_linear_backward(tsr_pass *pass, size_t index, tsr_matrix d_x, tsr_matrix d_out,
                              tsr_matrix x);

/* The same for a norm, whose `d_x` is its output's gradient at first. */
void tsr_pass_norm_backward(tsr_pass *pass, size_t param, tsr_matrix d_x, tsr_matrix x);

typedef struct tsr_sublayer_type {
    void (*describe)(const tsr_builder *b);

    /* From the normed hidden states to the branch's output. */
    void (*forward)(tsr_pass *pass, tsr_matrix out, tsr_matrix x);

    /* From the gradient of that output to that of those hidden states. */
    void (*backward)(tsr_pass *pass, tsr_matrix d_x, tsr_matrix d_out, tsr_matrix x);
} tsr_sublayer_type;

extern const tsr_sublayer_type tsr_attention, tsr_mlp;

#endif
