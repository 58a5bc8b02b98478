/* The operations of backend/ops.h, which plugin.cu puts in its table. They fail through the gpu. */
#ifndef TSR_BACKEND_CUDA_OPS_CUH
#define TSR_BACKEND_CUDA_OPS_CUH

#include "backend/cuda/gpu.cuh"

namespace tsr
{

/* memory.cu, transfers.cu */
tsr_address alloc(tsr_scope *sc, tsr_backend *be, uint64_t bytes);
void upload(gpu &g, tsr_matrix to, const float *from);
void download(gpu &g, float *to, tsr_matrix from);

/* weights.cu */
uint64_t weight_bytes(const tsr_backend *be, const tsr_weight *w);
void load(gpu &g, const tsr_weight *weights, size_t count);
void weight_set(gpu &g, const tsr_weight *w, tsr_matrix values, tsr_matrix bias);

/* A weight on the card. Its values have their stored shape and the type of their products. */
struct loaded_weight {
    void *values;
    size_t rows, columns, stride;
    bool is_bf16;
    const float *bias; /* or NULL */
};

loaded_weight use(gpu &g, const tsr_weight *w);

/* elementwise.cu */
void clear(gpu &g, tsr_matrix m);
void copy_rows(gpu &g, const tsr_row_copy *copy);
void transpose(gpu &g, tsr_matrix to, tsr_matrix from);
void mirror(gpu &g, tsr_matrix m);
void activate(gpu &g, tsr_matrix x, tsr_matrix up, tsr_activation f);
void activate_backward(gpu &g, const tsr_activation_gradients *args);
void soft_cap(gpu &g, tsr_matrix x, float cap);
void combine(gpu &g, tsr_matrix y, float a, const tsr_term *term);
void where(gpu &g, const tsr_where_args *args);

/* reductions.cu */
void norm(gpu &g, tsr_matrix out, tsr_matrix x, const tsr_norm_spec *spec, const tsr_weight *gain);
void norm_backward(gpu &g, tsr_matrix d_x, const tsr_norm_gradients *args);
void row_dots(gpu &g, float *dots, tsr_matrix a, tsr_matrix b);
void row_errors(gpu &g, tsr_error *errors, tsr_matrix x, tsr_matrix reference);
void column_dots(gpu &g, double *dots, tsr_matrix a, tsr_matrix b, const float *row_weights);
void weight_rows(gpu &g, tsr_matrix out, const tsr_weighting *args);

/* attention.cu */
uint64_t kv_cache_bytes(const tsr_backend *be, const tsr_attention_spec *spec, size_t capacity);
void rope(gpu &g, tsr_matrix x, size_t head_dim, tsr_matrix table, tsr_segments segments);
void attend(gpu &g, tsr_matrix out, const tsr_attention_args *args);

/* attention_backward.cu */
void attend_backward(gpu &g, const tsr_attention_gradients *gradients,
                     const tsr_attention_args *args);

/* convolution.cu */
void convolve(gpu &g, tsr_matrix out, const tsr_convolution_args *args);
void convolve_backward(gpu &g, const tsr_convolution_gradients *gradients,
                       const tsr_convolution_args *args);

/* delta_rule.cu */
void delta_rule(gpu &g, tsr_matrix out, const tsr_delta_args *args);
void delta_rule_backward(gpu &g, const tsr_delta_gradients *gradients, const tsr_delta_args *args);

/* logits.cu */
void logit_stats(gpu &g, tsr_logit_stats *stats, const tsr_logit_part *part);
void overlaps(gpu &g, float *sums, const tsr_logit_stats *stats, const tsr_logit_part *part);
void logits_backward(gpu &g, const tsr_logit_part *part, const tsr_logit_loss *loss);
void sample(gpu &g, uint32_t *tokens, tsr_matrix logits, double temperature, const double *draws);

/* products.cu */
void linear(gpu &g, tsr_matrix out, tsr_matrix x, const tsr_weight *w);
void gemm(gpu &g, const tsr_gemm_args *args);

/* factorizations.cu */
void inverse_cholesky(gpu &g, tsr_matrix h, bool *definite);
void eigenvectors(gpu &g, tsr_matrix symmetric, bool *converged);

/* pruning.cu */
void select_lowest(gpu &g, tsr_matrix scores, tsr_selection selection);
void obs_update(gpu &g, const tsr_obs_block *block);

/* training.cu */
void add_rows(gpu &g, const tsr_row_sums *sums);
void group_dots(gpu &g, const tsr_group_args *args);
void scale_groups(gpu &g, const tsr_group_args *args);
void adamw(gpu &g, const tsr_adamw_state *state, const tsr_adamw_factors *factors);

} // namespace tsr

#endif
