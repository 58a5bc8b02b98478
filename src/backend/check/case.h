/* What the cases of the conformance suite are written with.
 *
 * All of a case's operands lie in one arena in the back end's memory, between canaries, and the
 * host has an image of it. A case fills in the image, uploads it, calls its operation and says what
 * it expects. Then the whole arena comes back, and whatever else has changed is a failure. */
#ifndef TSR_BACKEND_CHECK_CASE_H
#define TSR_BACKEND_CHECK_CASE_H

#include <float.h>
#include <math.h>

#include "backend/training.h"
#include "base/checked.h"
#include "base/str.h"
#include "tensor/tensor.h"

typedef struct {
    size_t rows, columns;
    size_t depth; /* a third size, for operations that have one */
} tsr_case_size;

/* How a case's matrices are laid out. */
typedef enum {
    TSR_ALIGNED_ROWS,  /* as tsr_matrix_at does it */
    TSR_ODD_STRIDES,   /* at odd offsets, and with odd strides that differ */
    TSR_PACKED_ROWS,   /* with no gaps between rows */
    TSR_REPEATED_ROWS, /* as TSR_ODD_STRIDES, but inputs have a stride of 0 */
    TSR_CASE_LAYOUTS,
} tsr_case_layout;

typedef struct {
    tsr_address address;
    size_t floats;
    float *image;      /* what is uploaded */
    float *found;      /* what came back */
    double *expected;  /* where there is a tolerance */
    float *tolerances; /* negative: the image must stay as it is; infinite: anything goes */
} tsr_arena;

typedef struct {
    const char *name;
    tsr_matrix m;
} tsr_operand;

typedef struct {
    void *at;
    size_t bytes;
} tsr_host_array;

typedef struct {
    tsr_scope *sc; /* ends with the case */
    tsr_backend *be;
    tsr_case_size size;
    size_t variant;
    tsr_case_layout layout;
    uint64_t seed;
    const char *options; /* the variant in words, which the case sets; or NULL */

    tsr_arena arena;
    size_t used; /* floats of the arena */
    TSR_VEC(tsr_operand) operands;
    TSR_VEC(tsr_host_array) lent;

    double worst_error;  /* as a multiple of its tolerance */
    const char *failure; /* the first; or NULL */
    uint64_t digest;
} tsr_case;

/* One operation's cases: each variant at each size. A list of these ends in zeros. */
typedef struct {
    const char *operation; /* its name in tsr_backend_ops */
    void (*run)(tsr_case *t);
    size_t variants;
    const tsr_case_size *sizes; /* the first is the short form's; the list ends in zeros */
} tsr_check;

extern const tsr_check tsr_memory_checks[], tsr_product_checks[], tsr_layer_checks[],
    tsr_norm_backward_checks[], tsr_attention_checks[], tsr_attention_backward_checks[],
    tsr_logit_checks[], tsr_element_checks[], tsr_factor_checks[], tsr_pruning_checks[],
    tsr_training_checks[], tsr_delta_checks[];

/* Ragged sizes for operations on one matrix. */
extern const tsr_case_size tsr_matrix_sizes[];

/* NOLINTBEGIN(bugprone-macro-parentheses): declared names take none */
#define TSR_EACH_ENTRY(row, column, m)                                                             \
    for (size_t row = 0; row < (m).rows; row++)                                                    \
        for (size_t column = 0; column < (m).columns; column++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- Setting up ----------------------------------------------------------------------------- */

/* Uniform, from 0 up to `limit`, and from `low` up to `high`. */
size_t tsr_case_index(tsr_case *t, size_t limit);
float tsr_case_random(tsr_case *t, float low, float high);

/* An output is full of NaN. An input, and a matrix that is changed in place, has random values from
 * -1 to 1. Only an input may be a repeated row. */
tsr_matrix tsr_case_output(tsr_case *t, const char *name, size_t rows, size_t columns);
tsr_matrix tsr_case_input(tsr_case *t, const char *name, size_t rows, size_t columns);
tsr_matrix tsr_case_in_place(tsr_case *t, const char *name, size_t rows, size_t columns);

/* An input with these values, whose rows have no gaps between them. */
tsr_matrix tsr_case_matrix_of(tsr_case *t, const char *name, const float *values, size_t rows,
                              size_t columns);

/* Aligned, and full of what is NaN in any float type. The back end may do as it likes with it. */
tsr_address tsr_case_buffer(tsr_case *t, const char *name, uint64_t bytes);

/* Zeroed host memory that is wiped again when the case returns, before the back end is waited for.
 */
void *tsr_case_lend(tsr_case *t, size_t count, size_t item_bytes);
float *tsr_case_lend_random(tsr_case *t, size_t count, float low, float high);

static inline size_t tsr_case_offset(const tsr_case *t, tsr_matrix m, size_t row, size_t column)
{
    return (m.address - t->arena.address) / sizeof(float) + row * m.stride + column;
}

/* An entry of any view in the image, which no operation changes. */
static inline float *tsr_case_at(const tsr_case *t, tsr_matrix m, size_t row, size_t column)
{
    return &t->arena.image[tsr_case_offset(t, m, row, column)];
}

static inline double tsr_case_get(const tsr_case *t, tsr_matrix m, size_t row, size_t column)
{
    return *tsr_case_at(t, m, row, column);
}

void tsr_case_fill(tsr_case *t, tsr_matrix m, float low, float high);

/* Fills it with a few multiples of `step`, from `low` on, so that many are equal. */
void tsr_case_fill_ties(tsr_case *t, tsr_matrix m, float low, float step, size_t levels);

/* Puts `value` in a random place of the row. */
void tsr_case_plant(tsr_case *t, tsr_matrix m, size_t row, float value);

/* Random values that the type holds exactly. `shape` has only its sizes and flags set, and gets its
 * tensors. The values come back as [outputs, inputs], or [outputs] for a gain. */
typedef struct {
    const float *values, *bias; /* the bias is zeros if there is none */
} tsr_weight_values;

tsr_weight_values tsr_case_weight(tsr_case *t, tsr_weight *w, tsr_dtype dtype, bool has_bias);

/* Divides the rows among `count` sequences, or as many as there are rows. Sets only the rows. */
tsr_segment *tsr_case_segments(tsr_case *t, size_t rows, size_t *count);

void tsr_case_upload(tsr_case *t);

/* ---- Judging -------------------------------------------------------------------------------- */

/* A factor as a product of this precision sees it. */
double tsr_as_factor(double x, tsr_precision precision);

/* What f32 may get wrong in a sum of so many terms, as a share of the sum of their magnitudes. In
 * any order, roundings add up like a random walk, and this is several times its spread. The
 * constant is for the few operations around the sum, and for an exp or a tanh that is a few ulps
 * off. */
static inline double tsr_sum_tolerance(size_t terms)
{
    return (8 + 2 * sqrt((double)terms)) * FLT_EPSILON;
}

/* Of an entry. NaN matches only NaN, and infinity only itself. */
void tsr_case_expect(tsr_case *t, tsr_matrix m, size_t row, size_t column, double value,
                     double tolerance);

/* Adds a term, and its own tolerance, to what is expected of an entry. */
void tsr_case_expect_more(tsr_case *t, tsr_matrix m, size_t row, size_t column, double term,
                          double tolerance);

void tsr_case_expect_anything(tsr_case *t, tsr_matrix m);

/* Likewise of name[index], which has come to the host. */
void tsr_case_compare(tsr_case *t, const char *name, size_t index, double found, double expected,
                      double tolerance);

/* `claim` completes "it is not true that". */
void tsr_case_require(tsr_case *t, bool holds, const char *claim);

/* Compares the arena with what was expected. */
void tsr_case_finish(tsr_case *t);

#endif
