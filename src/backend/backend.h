/* The back end: all arithmetic on activations and weights, a whole batch at a time. A job opens
 * one and passes it down. It belongs to the job's thread.
 *
 * A tsr_matrix is the back end's memory. A pointer is the host's, and is read or written before the
 * call returns. Operations take effect in order, though perhaps later. They write nothing outside
 * their output, and give the same bits whatever the thread count. Unless a comment allows it, an
 * output does not overlap an input. An operation on no rows or no columns does nothing.
 *
 * Failure is sticky. Once the caller has cancelled, memory has run out or the device has failed,
 * the reason is reported and every later operation does nothing. So operations return nothing,
 * unless they bring values to the host, and a loop asks tsr_backend_ok once in each turn. */
#ifndef TSR_BACKEND_BACKEND_H
#define TSR_BACKEND_BACKEND_H

#include "backend/matrix.h"
#include "base/parallel.h"
#include "model/specs.h"

typedef struct tsr_tensor tsr_tensor;

/* Of the factors of a matrix product. In bf16 they are rounded to nearest even on the way in. Sums,
 * and all else, are always f32. */
typedef enum { TSR_PRECISION_F32, TSR_PRECISION_BF16 } tsr_precision;

const char *tsr_precision_name(tsr_precision precision);

typedef struct {
    const struct tsr_backend_ops *ops;
    tsr_scope *sc;  /* where failures are reported */
    tsr_pool *pool; /* the host's workers */
    bool failed;

    const char *device;    /* as --device names it */
    const char *kernels;   /* two back ends give the same bits if they agree in this and `device` */
    uint64_t memory_bytes; /* that it may allocate; 0 if its memory is the host's */
    size_t batch_rows;     /* tokens that it is best given at once */
    size_t head_rows;      /* logits of each that it is best asked for at once */
    size_t part_bytes;  /* operations go in parts that fit buffers of this size; 0 if they do not */
    bool has_fast_bf16; /* so that products in bf16 are the faster */
} tsr_backend;

/* It lasts as long as the scope. NULL on failure. */
tsr_backend *tsr_backend_open(tsr_scope *sc, const tsr_engine_options *options);

static inline bool tsr_backend_ok(const tsr_backend *be)
{
    return !be->failed;
}

/* Waits until all operations have taken effect. */
bool tsr_backend_sync(tsr_backend *be);

/* ---- Memory --------------------------------------------------------------------------------- */

/* Zeroed, and freed with `sc`, which must not outlast the back end. See also allocator.h. */
tsr_address tsr_backend_alloc(tsr_scope *sc, tsr_backend *be, uint64_t bytes);

/* What operations take for themselves, at most, on matrices of up to `longest` rows or columns. */
typedef struct {
    uint64_t backend_bytes, host_bytes;
} tsr_overhead;

tsr_overhead tsr_backend_overhead(const tsr_backend *be, size_t longest);

/* The host's rows have no gaps between them. */
void tsr_upload(tsr_backend *be, tsr_matrix to, const float *from);
bool tsr_download(tsr_backend *be, float *to, tsr_matrix from);

void tsr_clear(tsr_backend *be, tsr_matrix m);
void tsr_copy(tsr_backend *be, tsr_matrix to, tsr_matrix from);

/* to[i] = from[rows[i]], and to[rows[i]] = from[i] for rows that are all different. */
void tsr_gather(tsr_backend *be, tsr_matrix to, tsr_matrix from, const uint32_t *rows);
void tsr_scatter(tsr_backend *be, tsr_matrix to, tsr_matrix from, const uint32_t *rows);

void tsr_transpose(tsr_backend *be, tsr_matrix to, tsr_matrix from);

/* Copies a square matrix's upper triangle to its lower. */
void tsr_mirror(tsr_backend *be, tsr_matrix m);

/* ---- Weights -------------------------------------------------------------------------------- */

/* A linear layer's matrix or a norm's gain, with its bias. */
typedef struct {
    const tsr_tensor *values; /* f32, or for a matrix also f16 or bf16 */
    const tsr_tensor *bias;   /* f32, [outputs]; or NULL */
    size_t inputs, outputs;   /* a gain has no inputs */
    bool transposed;          /* the values are [inputs, outputs], and not [outputs, inputs] */
    tsr_precision precision;  /* of its products */
    tsr_address address;      /* once it is loaded; the form there is the back end's own */
} tsr_weight;

/* A multiple of TSR_ALIGNMENT. */
uint64_t tsr_weight_bytes(const tsr_backend *be, const tsr_weight *w);

/* Every back end loads a gain, or any other vector, as one row of f32. */
static inline tsr_matrix tsr_weight_row(const tsr_weight *vector)
{
    return tsr_matrix_at(vector->address, 1, vector->outputs);
}

/* Reads their tensors into the buffer, one after another, and sets their addresses. */
void tsr_weights_load(tsr_backend *be, tsr_weight *weights, size_t count, tsr_address buffer);

/* ---- Layers. Each row is a token's. --------------------------------------------------------- */

/* Consecutive tokens of one sequence, as rows of a batch. */
typedef struct {
    size_t first_row, rows;
    size_t position;   /* of the first; the cache has all before it, and forgets any more */
    tsr_address cache; /* the sequence's keys and values in this layer */
    size_t capacity;   /* the positions that the cache was sized for */
} tsr_segment;

/* They follow each other from row 0 to the batch's end, and no two share a cache. */
typedef struct {
    const tsr_segment *at;
    size_t count;
} tsr_segments;

/* A multiple of TSR_ALIGNMENT. The bytes may be anything at first, and their form is the back
 * end's own. A cache is used in one precision all its life. */
uint64_t tsr_kv_cache_bytes(const tsr_backend *be, const tsr_attention_spec *spec, size_t capacity);

/* out = x W' + bias */
void tsr_linear_forward(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_weight *w);

/* Norms each run of gain->outputs columns by itself: the whole row, or each head. The gain has the
 * spec's offset in it already. `out` may be `x`. */
void tsr_norm(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_norm_spec *spec,
              const tsr_weight *gain);

/* In each head of `head_dim` columns, rotates the pairs (x[i], x[half + i]) for i below `half`. The
 * table has a row for each position: `half` cosines, then `half` sines. */
void tsr_apply_rope(tsr_backend *be, tsr_matrix x, size_t head_dim, tsr_matrix table,
                    tsr_segments segments);

typedef struct {
    tsr_matrix queries, keys, values; /* each row has one head after another */
    const tsr_attention_spec *spec;   /* its RoPE and norms have been applied */
    tsr_segments segments;
    tsr_precision precision;
    tsr_matrix sinks; /* [1, heads], or no address: one more score for each head, with no value */
} tsr_attention_args;

/* Adds the keys and values to the caches, then attends causally. Its memory does not grow with the
 * square of the length. */
void tsr_attend(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args);

/* x = f(x) * up, or f(x) if `up` has no address; TSR_CLAMPED_SWIGLU needs one. In this and the
 * next, a NaN stays one. */
void tsr_activate(tsr_backend *be, tsr_matrix x, tsr_matrix up, tsr_activation f);

/* x = cap * tanh(x / cap) */
void tsr_soft_cap(tsr_backend *be, tsr_matrix x, float cap);

/* ---- Logits --------------------------------------------------------------------------------- */

/* How far some values are from their reference. A NaN counts as infinite. */
typedef struct {
    float max_abs_diff, max_abs; /* the second is of the reference */
} tsr_error;

/* An online softmax over one token's logits, of a model and perhaps of a base. It is gathered a
 * part of the vocabulary at a time, so that no row of logits is ever whole. A zeroed one is empty.
 */
typedef struct {
    struct {
        float max, target; /* the highest logit so far, and the target token's */
        uint32_t argmax;   /* the first of equals */
        double sum;        /* of exp(logit - max) */
    } of[2];               /* the model, then the base */
    double divergence;     /* the sum of exp(base - its max) * (base - model) */
    tsr_error error;       /* of the model's logits against the base's */
} tsr_logit_stats;

typedef struct {
    tsr_matrix logits, base_logits; /* the second may have no address */
    size_t first_token;             /* of the vocabulary; 0 for the first part */
    const uint32_t *targets;        /* [rows] */
} tsr_logit_part;

/* Adds the part to each row's stats, and uses the logits up. */
bool tsr_logit_stats_add(tsr_backend *be, tsr_logit_stats *stats, const tsr_logit_part *part);

/* For each row, the sum over the part of the lower of the two models' probabilities. The stats are
 * of the whole vocabulary, and finite. The part's targets are not read. Uses the logits up. */
bool tsr_softmax_overlaps(tsr_backend *be, float *overlaps, const tsr_logit_stats *stats,
                          const tsr_logit_part *part);

/* For each row, draws the token at which the softmax's running sum passes draws[row], which is in
 * [0, 1). A temperature of 0 takes the first of the likeliest. A row whose softmax is not finite
 * gets UINT32_MAX. Uses the logits up. */
bool tsr_sample_tokens(tsr_backend *be, uint32_t *tokens, tsr_matrix logits, double temperature,
                       const double *draws);

/* ---- Element by element --------------------------------------------------------------------- */

/* x[r, c] * (scale * row_scales[r]) * column_scales[c]. Scales that are NULL are all 1. */
typedef struct {
    tsr_matrix x;
    float scale;
    const float *row_scales, *column_scales;
    bool absolute; /* of |x| */
} tsr_term;

/* y = a * y + term. Where `a` is 0, y is not read. The term's x may be y. */
void tsr_combine(tsr_backend *be, tsr_matrix y, float a, tsr_term term);

/* y = a * y + b * x */
static inline void tsr_axpby(tsr_backend *be, tsr_matrix y, float a, tsr_matrix x, float b)
{
    tsr_combine(be, y, a, (tsr_term){.x = x, .scale = b});
}

/* A mask is a matrix, and this value marks an entry of it. Scores, which are never negative, can
 * become their own mask. */
#define TSR_MASKED (-1.0F)

/* scale * x + offset; or just the offset, whatever x is, if the scale is 0. */
typedef struct {
    float scale, offset;
} tsr_affine;

/* `out` may be `mask` or `x`. */
void tsr_where(tsr_backend *be, tsr_matrix out, tsr_matrix mask, tsr_matrix x, tsr_affine masked,
               tsr_affine unmasked);

static inline void tsr_set_all(tsr_backend *be, tsr_matrix m, float value)
{
    tsr_where(be, m, m, m, (tsr_affine){0, value}, (tsr_affine){0, value});
}

/* ---- Reductions ----------------------------------------------------------------------------- */

bool tsr_row_dots(tsr_backend *be, float *dots, tsr_matrix a, tsr_matrix b);
bool tsr_row_errors(tsr_backend *be, tsr_error *errors, tsr_matrix x, tsr_matrix reference);

/* In f64, the sums over r of a[r, c] * b[r, c] * row_weights[r]. NULL weights are all 1. */
bool tsr_column_dots(tsr_backend *be, double *dots, tsr_matrix a, tsr_matrix b,
                     const float *row_weights);

typedef struct {
    tsr_matrix x;
    const float *weights;    /* [rows]; NULL: all 1 */
    tsr_precision precision; /* rounds `out` as a product will, so that the sums agree with it */
    tsr_matrix sums;         /* one row: += weights[r] * out[r, c] */
    tsr_matrix squares;      /* one row: += out[r, c]^2; or it has no address */
} tsr_weighting;

/* out[r, c] = weights[r] * x[r, c], whose columns are also summed. */
void tsr_weight_rows(tsr_backend *be, tsr_matrix out, const tsr_weighting *args);

/* ---- Linear algebra ------------------------------------------------------------------------- */

enum {
    TSR_A_T = 1,   /* take the transpose of a */
    TSR_B_T = 2,   /* of b */
    TSR_ADD = 4,   /* add to `out`, which is otherwise not read */
    TSR_UPPER = 8, /* `out` is square, and what ends up below its diagonal does not matter */
};

/* out = scale * a b, or as the flags say. The depth is not 0. */
void tsr_gemm(tsr_backend *be, tsr_matrix out, float scale, tsr_matrix a, tsr_matrix b,
              unsigned flags, tsr_precision precision);

/* Turns the upper triangle of a symmetric H into the upper triangular U, with a positive diagonal
 * and zeros below it, for which the inverse of H is U'U. Clears *definite, and leaves rubbish, if H
 * is not positive definite as far as f32 can tell. */
bool tsr_inverse_cholesky(tsr_backend *be, tsr_matrix h, bool *definite);

/* Turns a symmetric positive definite matrix, whole, into its eigenvectors: rows of length 1, from
 * the largest eigenvalue down. */
bool tsr_eigenvectors(tsr_backend *be, tsr_matrix m, bool *converged);

/* ---- Pruning and rounding. Weights are [inputs, outputs]. ----------------------------------- */

enum { TSR_LONGEST_GROUP = 64 };

typedef struct {
    enum {
        TSR_LOWEST_OVERALL,    /* all that are no higher than the one of rank `count`, from 0 */
        TSR_LOWEST_PER_COLUMN, /* `count` of each column, fewer than all; of equals, the first */
        TSR_LOWEST_PER_GROUP,  /* all but `count` of each `group` rows of a column; likewise */
    } kind;
    uint64_t count;
    size_t group; /* up to TSR_LONGEST_GROUP. A short last one keeps as many. */
} tsr_selection;

/* Puts TSR_MASKED in the place of the lowest scores. None is negative; they may be infinite. */
void tsr_select(tsr_backend *be, tsr_matrix scores, tsr_selection selection);

enum { TSR_OBS_INPUTS = 128 };

/* The values that a weight may take: its scale times a level, plus its offset. */
typedef struct {
    tsr_matrix scales, offsets; /* one for each weight; a scale may be negative, or 0 */
    tsr_matrix levels;          /* one row, rising; if it has no address, they are the integers */
    float lowest, highest;      /* from this one to that, both within 2^16 of 0 */
} tsr_rounding_grid;

/* The sequential part of Optimal Brain Surgeon, for up to TSR_OBS_INPUTS inputs. */
typedef struct {
    tsr_matrix w;
    tsr_matrix u;       /* their square of the factor from tsr_inverse_cholesky */
    tsr_matrix errors;  /* as w: a mask at first, unless there are groups or a grid */
    tsr_matrix zeros;   /* as w: a mask of weights that go in any case; or it has no address */
    size_t group, keep; /* N:M. On reaching a group, keeps its best by |w[j]| / u[j, j], with those
                           in `zeros` scored 0. */
    tsr_rounding_grid grid; /* in place of a mask or groups, if its scales have an address */
} tsr_obs_block;

/* For each input j in order: a weight that goes becomes 0, and one that stays becomes the grid's
 * nearest value, if there is a grid. errors[j] is what w[j] lost, over u[j, j]. Then w[k] -=
 * u[j, k] * errors[j] for every later k. With a grid, a `u` of no address is the identity. */
void tsr_obs_update(tsr_backend *be, const tsr_obs_block *block);

#endif
