/* What all tensors share, and those that need no file. */
#include "tensor/recipe.h"

#include <assert.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/str.h"

uint64_t tsr_shape_count(tsr_shape shape)
{
    uint64_t count = 1;
    for (size_t axis = 0; axis < shape.rank; axis++)
        count = tsr_mul(count, shape.dims[axis]);
    return count;
}

bool tsr_shape_equal(tsr_shape a, tsr_shape b)
{
    return a.rank == b.rank && memcmp(a.dims, b.dims, a.rank * sizeof *a.dims) == 0;
}

const char *tsr_shape_text(tsr_scope *sc, tsr_shape shape)
{
    tsr_buffer text = {0};
    for (size_t axis = 0; axis < shape.rank; axis++)
        tsr_put_format(sc, &text, "%s%" PRIu64, axis ? ", " : "", shape.dims[axis]);
    return tsr_format(sc, "[%s]", tsr_buffer_text(&text));
}

tsr_shape tsr_tensor_value_shape(const tsr_tensor *t)
{
    tsr_shape shape = t->shape;
    if (shape.rank)
        shape.dims[shape.rank - 1] *= tsr_dtypes[t->dtype].values;
    return shape;
}

void *tsr_recipe_new(tsr_scope *sc, size_t size, const char *kind, tsr_read_fn *read,
                     tsr_dtype dtype, tsr_shape shape, const tsr_tensor *const *inputs,
                     size_t input_count)
{
    tsr_tensor *t = tsr_alloc(sc, 1, size);
    *t = (tsr_tensor){.dtype = dtype,
                      .shape = shape,
                      .count = tsr_shape_count(shape),
                      .identity = tsr_hash(dtype, kind, strlen(kind)),
                      .read = read,
                      .inputs =
                          input_count ? tsr_clone(sc, inputs, input_count, sizeof(void *)) : NULL,
                      .input_count = input_count};
    tsr_recipe_mix(t, shape.dims, shape.rank * sizeof *shape.dims);
    for (size_t i = 0; i < input_count; i++)
        tsr_recipe_mix(t, &inputs[i]->identity, sizeof inputs[i]->identity);
    return t;
}

bool tsr_tensor_read(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    assert(tsr_fits(first, count, t->count));
    uint64_t offset;
    size_t step = tsr_tensor_extent(t, &offset) ? count : TSR_READ_ELEMENTS;
    for (size_t done = 0; done < count; done += step)
        if (!t->read(sc, t, first + done, tsr_min(step, count - done),
                     (char *)out + done * tsr_element_bytes(t)))
            return false;
    return true;
}

bool tsr_tensor_load(tsr_scope *sc, const tsr_tensor *t, tsr_bytes *out)
{
    if (tsr_tensor_bytes(t) > TSR_MAX_HEADER_BYTES)
        return tsr_fail(sc, "limit", t->file ? t->file->path : NULL,
                        "%" PRIu64 " bytes would have to be held in memory; the limit is %d",
                        tsr_tensor_bytes(t), TSR_MAX_HEADER_BYTES);
    uint8_t *bytes = tsr_alloc(sc, tsr_tensor_bytes(t) + 1, 1);
    *out = (tsr_bytes){bytes, tsr_tensor_bytes(t)};
    return tsr_tensor_read(sc, t, 0, t->count, bytes);
}

/* Inlined with a constant size, the memcpy becomes one load and one store. */
static inline void copy_each(char *out, size_t out_stride, const char *in, size_t in_stride,
                             size_t count, size_t bytes)
{
    for (size_t i = 0; i < count; i++)
        memcpy(out + i * out_stride * bytes, in + i * in_stride * bytes, bytes);
}

void tsr_copy_strided(void *out, size_t out_stride, const void *in, size_t in_stride, size_t count,
                      size_t element_bytes)
{
    if (out_stride == 1 && in_stride == 1)
        memcpy(out, in, count * element_bytes);
    else if (element_bytes == 1)
        copy_each(out, out_stride, in, in_stride, count, 1);
    else if (element_bytes == 2)
        copy_each(out, out_stride, in, in_stride, count, 2);
    else if (element_bytes == 4)
        copy_each(out, out_stride, in, in_stride, count, 4);
    else
        copy_each(out, out_stride, in, in_stride, count, element_bytes);
}

typedef struct {
    tsr_tensor tensor;
    const char *data;
} memory;

static bool read_memory(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    (void)sc;
    memcpy(out, ((const memory *)t)->data + first * tsr_element_bytes(t),
           count * tsr_element_bytes(t));
    return true;
}

const tsr_tensor *tsr_tensor_memory(tsr_scope *sc, tsr_dtype dtype, tsr_shape shape,
                                    const void *data)
{
    memory *m = tsr_recipe_new(sc, sizeof *m, "memory", read_memory, dtype, shape, NULL, 0);
    m->data = data;
    tsr_recipe_mix(&m->tensor, data, tsr_tensor_bytes(&m->tensor));
    return &m->tensor;
}

const tsr_tensor *tsr_tensor_of_bytes(tsr_scope *sc, tsr_bytes bytes)
{
    return tsr_tensor_memory(sc, TSR_U8, TSR_VECTOR(bytes.size), bytes.at);
}

const tsr_tensor *tsr_tensor_of_text(tsr_scope *sc, const char *text)
{
    return tsr_tensor_of_bytes(sc, tsr_bytes_of(text));
}

static bool read_zeros(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    (void)sc, (void)first;
    memset(out, 0, count * tsr_element_bytes(t));
    return true;
}

const tsr_tensor *tsr_tensor_zeros(tsr_scope *sc, tsr_dtype dtype, tsr_shape shape)
{
    return tsr_recipe_new(sc, sizeof(tsr_tensor), "zeros", read_zeros, dtype, shape, NULL, 0);
}

bool tsr_tensor_is_zeros(const tsr_tensor *t)
{
    return t->read == read_zeros;
}

typedef struct {
    tsr_tensor tensor;
    uint8_t byte;
} filling;

static bool read_filled(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    (void)sc, (void)first;
    memset(out, ((const filling *)t)->byte, count * tsr_element_bytes(t));
    return true;
}

const tsr_tensor *tsr_tensor_filled(tsr_scope *sc, tsr_dtype dtype, tsr_shape shape, uint8_t byte)
{
    if (!byte)
        return tsr_tensor_zeros(sc, dtype, shape);
    filling *f = tsr_recipe_new(sc, sizeof *f, "filled", read_filled, dtype, shape, NULL, 0);
    f->byte = byte;
    tsr_recipe_mix(&f->tensor, &byte, sizeof byte);
    return &f->tensor;
}
