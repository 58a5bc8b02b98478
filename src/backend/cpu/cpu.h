/* The CPU back end. Its addresses are the host's own, and its operations run on the pool and have
 * ended when they return. */
#ifndef TSR_BACKEND_CPU_CPU_H
#define TSR_BACKEND_CPU_CPU_H

#include "backend/cpu/math.h"
#include "backend/mask.h"
#include "backend/ops.h"
#include "base/checked.h"
#include "kernel/kernel.h"

tsr_backend *tsr_cpu_open(tsr_scope *sc);

/* ---- Between its own files ------------------------------------------------------------------ */

/* Grows to the most that was ever asked of it. */
typedef struct {
    tsr_scope *sc;
    void *at;
    uint64_t bytes;
} tsr_cpu_buffer;

void *tsr_cpu_reserve(tsr_cpu_buffer *buffer, uint64_t bytes);

typedef struct {
    tsr_backend backend;
    tsr_math math;
    const tsr_kernels *casts;
    tsr_cpu_buffer panels, transposed; /* a slab of each factor of a GEMM */
} tsr_cpu;

static inline tsr_cpu *tsr_cpu_of(tsr_backend *be)
{
    return (tsr_cpu *)be;
}

static inline float *tsr_cpu_floats(tsr_address address)
{
    return (float *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

static inline float *tsr_cpu_row(tsr_matrix m, size_t row)
{
    return tsr_cpu_floats(m.address) + row * m.stride;
}

enum { TSR_LINE_FLOATS = 16 };

/* Asks for an entry's cache line. It may lie outside the matrix. */
static inline void tsr_cpu_prefetch(tsr_matrix m, size_t row, size_t column)
{
    __builtin_prefetch(tsr_cpu_floats(tsr_matrix_part(m, row, 1, column, 1).address));
}

static inline tsr_matrix tsr_cpu_matrix(const void *at, size_t rows, size_t columns, size_t stride)
{
    return (tsr_matrix){(uintptr_t)at, rows, columns, stride};
}

/* Uninitialised, from a worker's scratch buffers; tsr_scratch_release takes its first row. */
tsr_matrix tsr_cpu_scratch(tsr_scope *sc, size_t rows, size_t columns);

static inline size_t tsr_panels(size_t columns)
{
    return tsr_ceil_div(columns, TSR_PANEL);
}

/* Calls `visit` on all workers, for runs of `grain` of the numbers below `count`. */
typedef void tsr_range_fn(tsr_scope *sc, const tsr_math *math, const void *arg, size_t first,
                          size_t end);
bool tsr_cpu_for(tsr_backend *be, size_t count, size_t grain, tsr_range_fn *visit, const void *arg);

/* The same for each row of a matrix. */
typedef void tsr_row_fn(const tsr_math *math, const void *arg, size_t row);
bool tsr_cpu_for_rows(tsr_backend *be, tsr_matrix m, tsr_row_fn *visit, const void *arg);

/* The segment that has the row. */
const tsr_segment *tsr_segment_of(tsr_segments segments, size_t row);

/* What a norm multiplies the values by, once it has taken *mean from them. */
float tsr_cpu_norm_scale(const tsr_math *math, const tsr_norm_spec *spec, const float *x,
                         size_t count, float *mean);

/* On this thread. */
void tsr_cpu_copy_here(tsr_matrix to, tsr_matrix from);

/* On this thread, for a matrix so thin that the cache holds a few lines of each row or column. */
void tsr_cpu_transpose_thin(tsr_matrix to, tsr_matrix from);

/* On this thread: masks all but the `keep` highest of each column. */
void tsr_cpu_select_in_group(tsr_matrix scores, size_t keep);

/* ---- Panels (panels.c) ---------------------------------------------------------------------- */

/* The 32-bit words that a column of a panel has. */
static inline size_t tsr_panel_words(size_t depth, bool is_bf16)
{
    return is_bf16 ? tsr_ceil_div(depth, 2) : depth;
}

/* From up to TSR_PANEL columns, [depth, columns], or from their transpose. The panel's other
 * columns are zeros. The words are only moved, so those of a transpose may be pairs of bf16. */
void tsr_panel_pack(float *panel, tsr_matrix from, bool transposed);

/* `pairs` may be `panel`. */
void tsr_panel_round_to_bf16(float *pairs, const float *panel, size_t depth);

/* out (+)= x times the panels, plus the bias (gemm.c). */
typedef struct {
    tsr_matrix out, x;
    const float *panels; /* one after another */
    const float *bias;   /* or NULL */
    bool panels_are_bf16;
    tsr_precision precision; /* of x; bf16 needs panels in bf16 */
    bool accumulate;
    bool upper; /* what lies below the diagonal is not wanted */
} tsr_packed_gemm;

bool tsr_cpu_gemm_packed(tsr_backend *be, const tsr_packed_gemm *args);

enum { TSR_SLAB_DEPTH = 512 }; /* of the factors that tsr_cpu_gemm packs at once */

/* ---- The operations, as in ops.h ------------------------------------------------------------ */

/* weights.c */
uint64_t tsr_cpu_weight_bytes(const tsr_backend *be, const tsr_weight *w);
bool tsr_cpu_load(tsr_backend *be, const tsr_weight *weights, size_t count);
bool tsr_cpu_weight_set(tsr_backend *be, const tsr_weight *w, tsr_matrix values, tsr_matrix bias);
bool tsr_cpu_linear(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_weight *w);

/* Of a loaded weight; NULL if it has none. */
const float *tsr_cpu_bias(const tsr_weight *w);

/* copy.c */
bool tsr_cpu_upload(tsr_backend *be, tsr_matrix to, const float *from);
bool tsr_cpu_download(tsr_backend *be, float *to, tsr_matrix from);
bool tsr_cpu_clear(tsr_backend *be, tsr_matrix m);
bool tsr_cpu_copy_rows(tsr_backend *be, const tsr_row_copy *copy);
bool tsr_cpu_transpose(tsr_backend *be, tsr_matrix to, tsr_matrix from);
bool tsr_cpu_mirror(tsr_backend *be, tsr_matrix m);

/* layers.c */
bool tsr_cpu_norm(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_norm_spec *spec,
                  const tsr_weight *gain);
bool tsr_cpu_rope(tsr_backend *be, tsr_matrix x, size_t head_dim, tsr_matrix table,
                  tsr_segments segments);
bool tsr_cpu_activate(tsr_backend *be, tsr_matrix x, tsr_matrix up, tsr_activation f);
bool tsr_cpu_soft_cap(tsr_backend *be, tsr_matrix x, float cap);

/* attention.c */
uint64_t tsr_cpu_kv_cache_bytes(const tsr_backend *be, const tsr_attention_spec *spec,
                                size_t capacity);
bool tsr_cpu_attend(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args);

/* logits.c */
bool tsr_cpu_row_errors(tsr_backend *be, tsr_error *errors, tsr_matrix x, tsr_matrix reference);
bool tsr_cpu_logit_stats(tsr_backend *be, tsr_logit_stats *stats, const tsr_logit_part *part);
bool tsr_cpu_overlaps(tsr_backend *be, float *overlaps, const tsr_logit_stats *stats,
                      const tsr_logit_part *part);
bool tsr_cpu_sample(tsr_backend *be, uint32_t *tokens, tsr_matrix logits, double temperature,
                    const double *draws);

/* elementwise.c */
bool tsr_cpu_combine(tsr_backend *be, tsr_matrix y, float a, const tsr_term *term);
bool tsr_cpu_where(tsr_backend *be, const tsr_where_args *args);
bool tsr_cpu_row_dots(tsr_backend *be, float *dots, tsr_matrix a, tsr_matrix b);
bool tsr_cpu_column_dots(tsr_backend *be, double *dots, tsr_matrix a, tsr_matrix b,
                         const float *row_weights);
bool tsr_cpu_weight_rows(tsr_backend *be, tsr_matrix out, const tsr_weighting *args);

/* training.c */
bool tsr_cpu_norm_backward(tsr_backend *be, tsr_matrix d_x, const tsr_norm_gradients *args);
bool tsr_cpu_activate_backward(tsr_backend *be, const tsr_activation_gradients *args);
bool tsr_cpu_logits_backward(tsr_backend *be, const tsr_logit_part *part,
                             const tsr_logit_loss *loss);
bool tsr_cpu_add_rows(tsr_backend *be, const tsr_row_sums *sums);
bool tsr_cpu_group_dots(tsr_backend *be, const tsr_group_args *args);
bool tsr_cpu_scale_groups(tsr_backend *be, const tsr_group_args *args);
bool tsr_cpu_adamw(tsr_backend *be, const tsr_adamw_state *state, const tsr_adamw_factors *factors);

/* attention_backward.c */
bool tsr_cpu_attend_backward(tsr_backend *be, const tsr_attention_gradients *gradients,
                             const tsr_attention_args *args);

/* convolution.c */
bool tsr_cpu_convolve(tsr_backend *be, tsr_matrix out, const tsr_convolution_args *args);
bool tsr_cpu_convolve_backward(tsr_backend *be, const tsr_convolution_gradients *gradients,
                               const tsr_convolution_args *args);

/* delta_rule.c */
bool tsr_cpu_delta_rule(tsr_backend *be, tsr_matrix out, const tsr_delta_args *args);
bool tsr_cpu_delta_rule_backward(tsr_backend *be, const tsr_delta_gradients *gradients,
                                 const tsr_delta_args *args);

/* One in each of gemm.c, cholesky.c, eigen.c, select.c and obs.c */
bool tsr_cpu_gemm(tsr_backend *be, const tsr_gemm_args *args);
bool tsr_cpu_inverse_cholesky(tsr_backend *be, tsr_matrix h, bool *definite);
bool tsr_cpu_eigenvectors(tsr_backend *be, tsr_matrix m, bool *converged);
bool tsr_cpu_select(tsr_backend *be, tsr_matrix scores, tsr_selection selection);
bool tsr_cpu_obs_update(tsr_backend *be, const tsr_obs_block *block);

#endif
