/* What a back end implements. backend.h, training.h and delta_rule.h say what each means, and
 * backend.c checks the shapes and passes over empty work before it calls one. A function that
 * returns false has reported why. A back end's own struct begins with a tsr_backend. */
#ifndef TSR_BACKEND_OPS_H
#define TSR_BACKEND_OPS_H

#include "backend/adamw.h"
#include "backend/delta_rule.h"
#include "backend/training.h"

/* to[to_rows[i]] = from[from_rows[i]] for i below `count`. Rows that are NULL count up from 0. */
typedef struct {
    tsr_matrix to, from;
    const uint32_t *to_rows, *from_rows;
    size_t count;
} tsr_row_copy;

typedef struct {
    tsr_matrix out, a, b;
    float scale;
    unsigned flags;
    tsr_precision precision;
} tsr_gemm_args;

typedef struct {
    tsr_matrix out, mask, x;
    tsr_affine masked, unmasked;
} tsr_where_args;

typedef struct {
    tsr_matrix x, up, d_out;
    tsr_activation f;
} tsr_activation_gradients;

/* For tsr_scale_groups, `a` is x and `b` has the scales. */
typedef struct {
    tsr_matrix out, a, b;
    size_t group;
} tsr_group_args;

typedef struct tsr_backend_ops {
    tsr_overhead (*overhead)(const tsr_backend *be, size_t longest);
    uint64_t (*weight_bytes)(const tsr_backend *be, const tsr_weight *w);
    uint64_t (*kv_cache_bytes)(const tsr_backend *be, const tsr_attention_spec *spec,
                               size_t capacity);
    bool (*sync)(tsr_backend *be);

    tsr_address (*alloc)(tsr_scope *sc, tsr_backend *be, uint64_t bytes); /* 0 on failure */
    bool (*upload)(tsr_backend *be, tsr_matrix to, const float *from);
    bool (*download)(tsr_backend *be, float *to, tsr_matrix from);
    bool (*load)(tsr_backend *be, const tsr_weight *weights, size_t count); /* to their addresses */
    bool (*clear)(tsr_backend *be, tsr_matrix m);
    bool (*copy_rows)(tsr_backend *be, const tsr_row_copy *copy);
    bool (*transpose)(tsr_backend *be, tsr_matrix to, tsr_matrix from);
    bool (*mirror)(tsr_backend *be, tsr_matrix m);

    bool (*linear)(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_weight *w);
    bool (*norm)(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_norm_spec *spec,
                 const tsr_weight *gain);
    bool (*rope)(tsr_backend *be, tsr_matrix x, size_t head_dim, tsr_matrix table,
                 tsr_segments segments);
    bool (*attend)(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args);
    bool (*activate)(tsr_backend *be, tsr_matrix x, tsr_matrix up, tsr_activation f);
    bool (*soft_cap)(tsr_backend *be, tsr_matrix x, float cap);
    bool (*logit_stats)(tsr_backend *be, tsr_logit_stats *stats, const tsr_logit_part *part);
    bool (*overlaps)(tsr_backend *be, float *overlaps, const tsr_logit_stats *stats,
                     const tsr_logit_part *part);
    bool (*sample)(tsr_backend *be, uint32_t *tokens, tsr_matrix logits, double temperature,
                   const double *draws);

    bool (*combine)(tsr_backend *be, tsr_matrix y, float a, const tsr_term *term);
    bool (*where)(tsr_backend *be, const tsr_where_args *args);
    bool (*row_dots)(tsr_backend *be, float *dots, tsr_matrix a, tsr_matrix b);
    bool (*row_errors)(tsr_backend *be, tsr_error *errors, tsr_matrix x, tsr_matrix reference);
    bool (*column_dots)(tsr_backend *be, double *dots, tsr_matrix a, tsr_matrix b,
                        const float *row_weights);
    bool (*weight_rows)(tsr_backend *be, tsr_matrix out, const tsr_weighting *args);

    bool (*gemm)(tsr_backend *be, const tsr_gemm_args *args);
    bool (*inverse_cholesky)(tsr_backend *be, tsr_matrix h, bool *definite);
    bool (*eigenvectors)(tsr_backend *be, tsr_matrix m, bool *converged);
    bool (*select)(tsr_backend *be, tsr_matrix scores, tsr_selection selection);
    bool (*obs_update)(tsr_backend *be, const tsr_obs_block *block);

    bool (*weight_set)(tsr_backend *be, const tsr_weight *w, tsr_matrix values, tsr_matrix bias);
    bool (*norm_backward)(tsr_backend *be, tsr_matrix d_x, const tsr_norm_gradients *args);
    bool (*activate_backward)(tsr_backend *be, const tsr_activation_gradients *args);
    bool (*attend_backward)(tsr_backend *be, const tsr_attention_gradients *gradients,
                            const tsr_attention_args *args);
    bool (*logits_backward)(tsr_backend *be, const tsr_logit_part *part,
                            const tsr_logit_loss *loss);
    bool (*add_rows)(tsr_backend *be, const tsr_row_sums *sums);
    bool (*group_dots)(tsr_backend *be, const tsr_group_args *args);
    bool (*scale_groups)(tsr_backend *be, const tsr_group_args *args);
    bool (*adamw)(tsr_backend *be, const tsr_adamw_state *state, const tsr_adamw_factors *factors);

    bool (*convolve)(tsr_backend *be, tsr_matrix out, const tsr_convolution_args *args);
    bool (*convolve_backward)(tsr_backend *be, const tsr_convolution_gradients *gradients,
                              const tsr_convolution_args *args);
    bool (*delta_rule)(tsr_backend *be, tsr_matrix out, const tsr_delta_args *args);
    bool (*delta_rule_backward)(tsr_backend *be, const tsr_delta_gradients *gradients,
                                const tsr_delta_args *args);
} tsr_backend_ops;

#endif
