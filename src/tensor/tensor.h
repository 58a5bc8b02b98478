/* Lazy tensors: a dtype, a shape and a recipe for the bytes.
 *
 * Making one reads nothing and cannot fail; callers check shapes first, and assertions enforce
 * that. Tensors never change, so any thread may read them. Making one from others may return one of
 * those others, or a simpler recipe: a slice of a file range is again a file range. */
#ifndef TSR_TENSOR_TENSOR_H
#define TSR_TENSOR_TENSOR_H

#include "base/file.h"
#include "base/limits.h"
#include "tensor/dtype.h"

typedef struct {
    size_t rank;
    uint64_t dims[TSR_MAX_RANK];
} tsr_shape;

#define TSR_VECTOR(length) ((tsr_shape){1, {length}})
#define TSR_MATRIX(rows, columns) ((tsr_shape){2, {rows, columns}})

uint64_t tsr_shape_count(tsr_shape shape); /* sticks at UINT64_MAX */
bool tsr_shape_equal(tsr_shape a, tsr_shape b);
const char *tsr_shape_text(tsr_scope *sc, tsr_shape shape); /* "[512, 64]" */

typedef struct tsr_tensor tsr_tensor;
typedef bool tsr_read_fn(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                         void *out);

struct tsr_tensor {
    tsr_dtype dtype;
    tsr_shape shape;
    uint64_t count;    /* of elements */
    uint64_t identity; /* a hash of the recipe, down to the files; tied tensors share it */
    tsr_read_fn *read;
    const tsr_file *file; /* for a view */
    const tsr_tensor *const *inputs;
    size_t input_count;
};

typedef TSR_VEC(const tsr_tensor *) tsr_tensors;

static inline size_t tsr_element_bytes(const tsr_tensor *t)
{
    return tsr_dtypes[t->dtype].bytes;
}

static inline uint64_t tsr_tensor_bytes(const tsr_tensor *t)
{
    return t->count * tsr_element_bytes(t);
}

/* The identity, as a key for a map. */
static inline tsr_bytes tsr_tensor_key(const tsr_tensor *t)
{
    return (tsr_bytes){(const uint8_t *)&t->identity, sizeof t->identity};
}

/* The shape in values, of which a packed element holds several. */
tsr_shape tsr_tensor_value_shape(const tsr_tensor *t);

/* The one operation: `count` elements from `first` on, in row-major order. It is by element rather
 * than by row because a row can be larger than memory allows. The scratch memory that it takes
 * does not depend on `count`. */
bool tsr_tensor_read(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out);

/* All of a small tensor, followed by a NUL. */
bool tsr_tensor_load(tsr_scope *sc, const tsr_tensor *t, tsr_bytes *out);

/* ---- Sources (view.c, tensor.c) ------------------------------------------------------------- */

/* Element (i0, i1, ...) is at `offset` plus the sum of ik * strides[k] elements. NULL strides mean
 * row-major. */
const tsr_tensor *tsr_tensor_view(tsr_scope *sc, tsr_dtype dtype, tsr_shape shape,
                                  const tsr_file *file, uint64_t offset, const uint64_t *strides);

/* Whether the tensor is just the bytes of t->file from *offset on, so the kernel can copy it. */
bool tsr_tensor_extent(const tsr_tensor *t, uint64_t *offset);

/* The same view made anew, so that it outlives the scope in which it and the checksum of its file
 * were made. NULL unless it is a view of bytes that lie in a file as they are. */
const tsr_tensor *tsr_view_keep(tsr_scope *sc, const tsr_tensor *t);

/* `data` is borrowed. */
const tsr_tensor *tsr_tensor_memory(tsr_scope *sc, tsr_dtype dtype, tsr_shape shape,
                                    const void *data);
const tsr_tensor *tsr_tensor_zeros(tsr_scope *sc, tsr_dtype dtype, tsr_shape shape);
bool tsr_tensor_is_zeros(const tsr_tensor *t); /* made so, rather than found to be */
const tsr_tensor *tsr_tensor_filled(tsr_scope *sc, tsr_dtype dtype, tsr_shape shape, uint8_t byte);

/* Files that are not weights travel as vectors of bytes. */
const tsr_tensor *tsr_tensor_of_file(tsr_scope *sc, const tsr_file *file);
const tsr_tensor *tsr_tensor_of_bytes(tsr_scope *sc, tsr_bytes bytes);
const tsr_tensor *tsr_tensor_of_text(tsr_scope *sc, const char *text);

/* ---- Rearranging (arrange.c, transpose.c) --------------------------------------------------- */

const tsr_tensor *tsr_tensor_reshape(tsr_scope *sc, const tsr_tensor *t, tsr_shape shape);
const tsr_tensor *tsr_tensor_slice(tsr_scope *sc, const tsr_tensor *t, size_t axis, uint64_t start,
                                   uint64_t length);

/* Position i along `axis` is t's position indices[i]. The indices are borrowed. */
const tsr_tensor *tsr_tensor_gather(tsr_scope *sc, const tsr_tensor *t, size_t axis,
                                    const uint64_t *indices, size_t count);

/* The parts agree in dtype, and in shape but for `axis`. */
const tsr_tensor *tsr_tensor_concat(tsr_scope *sc, const tsr_tensor *const *parts, size_t count,
                                    size_t axis);

/* Of a matrix. A thread that reads it keeps up to 8 MiB of it, so read it in order. */
const tsr_tensor *tsr_tensor_transpose(tsr_scope *sc, const tsr_tensor *t);

/* ---- Arithmetic (cast.c, scale.c) ----------------------------------------------------------- */

/* From any float, integer or bool to f64, f32, f16 or bf16. A finite value that is too large fails
 * the read, with a message that has `name` in it. */
const tsr_tensor *tsr_tensor_cast(tsr_scope *sc, const tsr_tensor *t, tsr_dtype dtype,
                                  const char *name);
bool tsr_tensor_can_cast(const tsr_tensor *t);

/* The same bytes, taken for another dtype of the same size. */
const tsr_tensor *tsr_tensor_reinterpret(tsr_scope *sc, const tsr_tensor *t, tsr_dtype dtype);

/* For data from a big-endian machine. */
const tsr_tensor *tsr_tensor_byteswap(tsr_scope *sc, const tsr_tensor *t);

/* In f32, t[r, c] * grid[r / block_rows, c / block_columns], where c runs over t's last axis and r
 * over all the others. `grid` is a matrix that covers t. */
const tsr_tensor *tsr_tensor_scale(tsr_scope *sc, const tsr_tensor *t, const tsr_tensor *grid,
                                   uint64_t block_rows, uint64_t block_columns);

/* In f32, t / divisors, of which there is one for all, or one for each place on the last axis. */
const tsr_tensor *tsr_tensor_divide(tsr_scope *sc, const tsr_tensor *t, const tsr_tensor *divisors);

/* In f32, t + addend. Taking away what was added gives back the very tensor. */
const tsr_tensor *tsr_tensor_offset(tsr_scope *sc, const tsr_tensor *t, float addend);

/* In f32, a matrix with each row divided by its length. */
const tsr_tensor *tsr_tensor_unit_rows(tsr_scope *sc, const tsr_tensor *t);

/* In f32, from + share * (to - from). */
const tsr_tensor *tsr_tensor_blend(tsr_scope *sc, const tsr_tensor *from, const tsr_tensor *to,
                                   float share);

#endif
