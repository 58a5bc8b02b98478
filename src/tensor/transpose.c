/* Transposition.
 *
 * A few rows of the result take a few bytes from every row of the input, and a read for each costs
 * many times what the bytes do. So a thread transposes a band of rows at once, and keeps it for the
 * reads that follow. */
#include "tensor/recipe.h"

#include <assert.h>

#include "base/cache.h"
#include "base/checked.h"
#include "base/context.h"

enum {
    ALL_BANDS_BYTES = 16 << 20, /* shared among the threads, within the next two */
    LEAST_BAND_BYTES = 1280 << 10,
    MOST_BAND_BYTES = 8 << 20,
    MOST_BAND_ROWS = 1024, /* past which reads gain nothing */
    STRIP_ROWS = 32,       /* of the input, that are turned together */
    GAP_BYTES = 2048,      /* of a file, that cost less to read than to skip */
};

/* Counting the cores takes system calls, so this is not for every read. */
static uint64_t band_bytes(const tsr_scope *sc)
{
    uint64_t share = ALL_BANDS_BYTES / (uint64_t)tsr_thread_count(sc);
    return tsr_min(MOST_BAND_BYTES, tsr_max(LEAST_BAND_BYTES, share));
}

typedef uint32_t four_words __attribute__((vector_size(16)));

/* Four rows of four words; the strides are in bytes. */
static inline void turn_words(char *out, size_t out_stride, const char *in, size_t in_stride)
{
    four_words a, b, c, d;
    memcpy(&a, in, sizeof a);
    memcpy(&b, in + in_stride, sizeof b);
    memcpy(&c, in + 2 * in_stride, sizeof c);
    memcpy(&d, in + 3 * in_stride, sizeof d);
    four_words ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]},
               cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    a = (four_words){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
    b = (four_words){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
    c = (four_words){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
    d = (four_words){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
    memcpy(out, &a, sizeof a);
    memcpy(out + out_stride, &b, sizeof b);
    memcpy(out + 2 * out_stride, &c, sizeof c);
    memcpy(out + 3 * out_stride, &d, sizeof d);
}

/* From [height, width] to [width, height]; the strides are in elements. */
static void turn_strip(char *out, size_t out_stride, const char *in, size_t in_stride,
                       size_t height, size_t width, size_t bytes)
{
    size_t x = 0;
    for (; bytes == sizeof(uint32_t) && height % 4 == 0 && x + 4 <= width; x += 4)
        for (size_t y = 0; y < height; y += 4)
            turn_words(out + (x * out_stride + y) * bytes, out_stride * bytes,
                       in + (y * in_stride + x) * bytes, in_stride * bytes);
    for (; x < width; x++)
        tsr_copy_strided(out + x * out_stride * bytes, 1, in + x * bytes, in_stride, height, bytes);
}

/* Rows [first, first + count) of the result, which are those columns of the input. */
static bool read_band(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, char *out)
{
    const tsr_tensor *input = t->inputs[0];
    uint64_t rows = t->shape.dims[0], columns = t->shape.dims[1], offset;
    size_t bytes = tsr_element_bytes(t), gap = (rows - count) * bytes;
    bool reads_through = !gap || (gap <= GAP_BYTES && tsr_tensor_extent(input, &offset));
    size_t stride = reads_through ? rows : count;
    char *strip = tsr_scratch(sc, STRIP_ROWS * stride * bytes);
    bool ok = true;
    for (uint64_t column = 0; ok && column < columns; column += STRIP_ROWS) {
        size_t height = tsr_min(STRIP_ROWS, columns - column);
        if (reads_through)
            ok = tsr_tensor_read(sc, input, column * rows + first, (height - 1) * rows + count,
                                 strip);
        for (size_t i = 0; ok && !reads_through && i < height; i++)
            ok = tsr_tensor_read(sc, input, (column + i) * rows + first, count,
                                 strip + i * stride * bytes);
        if (ok)
            turn_strip(out + column * bytes, columns, strip, stride, height, count, bytes);
    }
    tsr_scratch_release(sc, strip);
    return ok;
}

/* For rows too long to keep. A range's share of any one column is consecutive in the input. */
static bool read_by_columns(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                            char *out)
{
    uint64_t rows = t->shape.dims[0], columns = t->shape.dims[1];
    size_t bytes = tsr_element_bytes(t);
    char *in = tsr_scratch(sc, tsr_ceil_div(count, columns) * bytes);
    bool ok = true;
    for (size_t at = 0; ok && at < tsr_min(count, columns); at++) {
        uint64_t row = (first + at) / columns, column = (first + at) % columns;
        size_t run = tsr_ceil_div(count - at, columns);
        ok = tsr_tensor_read(sc, t->inputs[0], column * rows + row, run, in);
        tsr_copy_strided(out + at * bytes, columns, in, 1, run, bytes);
    }
    tsr_scratch_release(sc, in);
    return ok;
}

static bool read_transposed(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                            void *out)
{
    uint64_t rows = t->shape.dims[0], columns = t->shape.dims[1];
    size_t bytes = tsr_element_bytes(t);
    bool rows_fit = columns * bytes <= LEAST_BAND_BYTES;
    tsr_cache_slot *band = rows_fit ? tsr_cache_find(sc, t->identity ^ (uintptr_t)t) : NULL;
    if (!band)
        return read_by_columns(sc, t, first, count, out);
    for (size_t done = 0, run; done < count; done += run) {
        uint64_t at = first + done, row = at / columns;
        if (at - band->first >= band->count) {
            size_t most = tsr_min(band_bytes(sc) / bytes / columns, MOST_BAND_ROWS),
                   height = tsr_min(rows - row, most + 2); /* a run may start and end within rows */
            tsr_cache_start_filling(sc, band, height * columns * bytes);
            bool ok = read_band(sc, t, row, height, band->bytes);
            tsr_cache_filled(sc, band, row * columns, ok ? height * columns : 0);
            if (!ok)
                return false;
        }
        run = tsr_min(count - done, band->first + band->count - at);
        memcpy((char *)out + done * bytes, band->bytes + (at - band->first) * bytes, run * bytes);
    }
    if (first + count == t->count)
        tsr_cache_offer(band);
    return true;
}

const tsr_tensor *tsr_tensor_untransposed(const tsr_tensor *t)
{
    return t->read == read_transposed ? t->inputs[0] : NULL;
}

const tsr_tensor *tsr_tensor_transpose(tsr_scope *sc, const tsr_tensor *t)
{
    assert(t->shape.rank == 2);
    tsr_shape shape = TSR_MATRIX(t->shape.dims[1], t->shape.dims[0]);
    if (tsr_tensor_is_zeros(t))
        return tsr_tensor_zeros(sc, t->dtype, shape);
    if (t->read == read_transposed)
        return t->inputs[0];
    return tsr_recipe_new(sc, sizeof *t, "transpose", read_transposed, t->dtype, shape, &t, 1);
}

static bool has_bands(const tsr_tensor *t)
{
    const tsr_packing *packing = tsr_tensor_packing(t);
    if (packing && packing->values)
        return has_bands(packing->values);
    /* The inputs of a concatenation are alike, and the others are small beside the first. */
    return t->read == read_transposed || (t->input_count && has_bands(t->inputs[0]));
}

/* As many as a band holds of 4-bit codes. */
uint64_t tsr_tensor_run_elements(const tsr_scope *sc, const tsr_tensor *t)
{
    return has_bands(t) ? 2 * band_bytes(sc) : 0;
}
