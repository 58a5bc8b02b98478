/* What a type of sublayer is made of. Each type is one file, with three functions: one lists its
 * branches and their weights, one takes a batch through a branch, and one takes its gradient back.
 * The norms, the routing and the residual sum around that are the same for all, and are in
 * forward.c, backward.c and router.c. */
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

/* Adds the block's module to the group, if it has one. Returns its index there, or TSR_NO_PARAM. */
size_t tsr_builder_add_module(const tsr_builder *b, tsr_param_group *group, tsr_role role);

/* A linear layer whose parts are those of these roles that the block has. TSR_NO_ROLE ends them.
 * `orders` has one for each role, or is NULL. */
size_t tsr_builder_add_modules(const tsr_builder *b, tsr_branch *branch, const tsr_role *roles,
                               const tsr_row_order *const *orders);

/* Counts a work matrix that a forward pass through the branch takes. */
void tsr_builder_add_work(const tsr_builder *b, tsr_branch *branch, size_t columns);

/* It stays where it is until the next is added. */
tsr_branch *tsr_builder_add_branch(const tsr_builder *b);

/* ---- Running (pass.c) ----------------------------------------------------------------------- */

/* One batch's way through one branch. */
typedef struct {
    tsr_engine *engine;
    tsr_backend *backend;
    tsr_precision precision;
    const tsr_arch *arch;
    const tsr_sublayer *sublayer;
    const tsr_branch *branch;
    const tsr_batch *batch;
    tsr_matrix hidden;   /* the batch's hidden states; no address in an expert's backward pass */
    tsr_matrix d_hidden; /* their gradient, in any other backward pass */
    const tsr_hook *hook;
    tsr_workspace work;
    bool has_stopped;
} tsr_pass;

/* A work matrix for the batch, of one of the branch's work_widths. */
tsr_matrix tsr_pass_take(tsr_pass *pass, size_t columns);

/* The branch's weight of that role, or NULL. */
const tsr_weight *tsr_pass_weight(const tsr_pass *pass, tsr_role role);

/* The same for a vector, as a row; it has no address if the branch lacks it. */
tsr_matrix tsr_pass_vector(const tsr_pass *pass, tsr_role role);

/* The widths of a linear layer, by its index in the branch. */
const tsr_param *tsr_pass_param(const tsr_pass *pass, size_t index);

/* Shows the input to the hook, then multiplies. False if the hook stops the pass here. */
bool tsr_pass_linear(tsr_pass *pass, size_t index, tsr_matrix out, tsr_matrix x);

/* A norm inside a branch. */
typedef struct {
    tsr_role gain; /* if the branch has no such weight, each run of `width` is normed with none */
    size_t width;
    float epsilon; /* 0: the architecture's */
} tsr_inner_norm;

/* `out` may be `x`. */
void tsr_pass_norm(const tsr_pass *pass, tsr_inner_norm norm, tsr_matrix out, tsr_matrix x);

/* The batch's segments, with their caches for this layer. */
tsr_segments tsr_pass_segments(const tsr_pass *pass);

/* Rotates the start of each head by the layer's RoPE, if it has any. Only an engine that trains can
 * turn them back, as a gradient needs. */
void tsr_pass_rotate(const tsr_pass *pass, tsr_matrix x, size_t head_dim, bool inverse);

/* Attention over the batch's segments, into a new work matrix. */
tsr_attention_args tsr_pass_attention_args(const tsr_pass *pass, tsr_matrix queries,
                                           tsr_matrix keys, tsr_matrix values);
tsr_matrix tsr_pass_attend(tsr_pass *pass, const tsr_attention_args *args);

/* A float of the host's for each row of the batch. */
float *tsr_pass_row_floats(const tsr_pass *pass);

/* The columns of the hidden states that have the embedding; and the layer's slice of the per-layer
 * embedding, for each token. */
tsr_matrix tsr_pass_embedded(const tsr_pass *pass, tsr_matrix hidden);
void tsr_pass_look_up(const tsr_pass *pass, tsr_matrix out);

/* ---- Running backward (pass.c) -------------------------------------------------------------- */

/* A backward pass may take so many work matrices for each that the forward pass takes. */
enum { TSR_BACKWARD_WORK = 4 };

/* The first linear layer's output, from the tape or computed again. It may be used up. */
tsr_matrix tsr_pass_project(tsr_pass *pass, tsr_matrix x);

/* The output projection's input, if the tape has it. */
tsr_matrix tsr_pass_attended(const tsr_pass *pass);

/* Sets d_x, and adds to the gradients of the layer's weights. */
void tsr_pass_linear_backward(tsr_pass *pass, size_t index, tsr_matrix d_x, tsr_matrix d_out,
                              tsr_matrix x);

/* The same for a matrix that is none of the linear layers, but that this adds to d_x. */
void tsr_pass_product_backward(const tsr_pass *pass, tsr_role role, tsr_matrix d_x,
                               tsr_matrix d_out, tsr_matrix x);

/* And for a norm, whose `d_x` is its output's gradient at first. */
void tsr_pass_norm_backward(const tsr_pass *pass, tsr_inner_norm norm, tsr_matrix d_x,
                            tsr_matrix x);

/* A vector's gradient, to be added to. It has no address unless the vector is trained. */
tsr_matrix tsr_pass_gradient(const tsr_pass *pass, tsr_role role);

/* Adds the sum of the rows to that. */
void tsr_pass_add_rows_to_gradient(const tsr_pass *pass, tsr_role role, tsr_matrix rows);

/* Memory of tsr_delta_backward_bytes. */
tsr_address tsr_pass_delta_work(const tsr_pass *pass);

typedef struct tsr_sublayer_type {
    void (*describe)(const tsr_builder *b);

    /* From the normed hidden states to the branch's output. */
    void (*forward)(tsr_pass *pass, tsr_matrix out, tsr_matrix x);

    /* From the gradient of that output to that of those hidden states. */
    void (*backward)(tsr_pass *pass, tsr_matrix d_x, tsr_matrix d_out, tsr_matrix x);
} tsr_sublayer_type;

extern const tsr_sublayer_type tsr_attention, tsr_latent_attention, tsr_linear_attention, tsr_mlp,
    tsr_mixture, tsr_per_layer_embedding;

#endif
