/* Random recipes against an oracle that holds every value and moves one at a time.
 *
 * Values are small integers and scales are powers of two, so every dtype holds them exactly. */
#include "unit.h"

#include <math.h>

#include "base/checked.h"
#include "kernel/kernel.h"
#include "quant/blocks.h"
#include "quant/retype.h"
#include "tensor/assemble.h"
#include "tensor/compare.h"
#include "tensor/recipe.h"
#include "tensor/table.h"

enum { SMALL = 600, LARGE = 3 * TSR_READ_ELEMENTS, STORED = 2 * LARGE, GUARD = 0xA5 };

static const tsr_dtype dtypes[] = {TSR_F64, TSR_F32, TSR_F16, TSR_BF16, TSR_I8, TSR_I32, TSR_I64};
enum { FLOATS = 4 };

typedef struct {
    const tsr_tensor *tensor;
    double *values; /* [tensor->count] */
} known;

typedef struct {
    tsr_scope *sc;
    uint64_t seed, state;
    double *stored;                         /* [STORED] */
    const tsr_file *files[TSR_DTYPE_COUNT]; /* each has one stray byte, then `stored` */
} world;

static uint64_t below(world *w, uint64_t limit)
{
    w->state++;
    return tsr_hash(w->seed, &w->state, sizeof w->state) % limit;
}

/* The value is in the low bytes. */
static uint64_t encode(tsr_dtype dtype, double value)
{
    float single = (float)value;
    uint32_t word;
    memcpy(&word, &single, sizeof word);
    uint64_t bits = (uint64_t)(int64_t)value;
    if (dtype == TSR_F64)
        memcpy(&bits, &value, sizeof bits);
    else if (dtype == TSR_F32 || dtype == TSR_BF16)
        bits = dtype == TSR_F32 ? word : word >> 16;
    else if (dtype == TSR_F16)
        bits = (word >> 16 & 0x8000) | (value != 0 ? ((word & 0x7FFFFFFF) >> 13) - (112 << 10) : 0);
    return bits;
}

/* With one stray byte in front, so that nothing is aligned. */
static tsr_bytes encode_all(tsr_scope *sc, tsr_dtype dtype, const double *values, size_t count)
{
    size_t bytes = tsr_dtypes[dtype].bytes;
    uint8_t *data = tsr_alloc(sc, 1 + count * bytes + sizeof(uint64_t), 1);
    for (size_t i = 0; i < count; i++)
        memcpy(data + 1 + i * bytes, &(uint64_t){encode(dtype, values[i])}, sizeof(uint64_t));
    return (tsr_bytes){data, 1 + count * bytes};
}

static world new_world(tsr_scope *sc)
{
    world w = {.sc = tsr_scope_child(sc), .stored = TSR_ARRAY(sc, double, STORED)};
    for (size_t i = 0; i < STORED; i++)
        w.stored[i] = (double)below(&w, 201) - 100;
    const char *folder = temporary_folder(sc);
    for (size_t i = 0; i < TSR_COUNT(dtypes); i++) {
        tsr_bytes content = encode_all(w.sc, dtypes[i], w.stored, STORED);
        w.files[dtypes[i]] =
            tsr_file_open(sc, write_file(sc, folder, tsr_dtypes[dtypes[i]].name, content));
    }
    return w;
}

static void reseed(world *w, uint64_t seed)
{
    tsr_scope_free(w->sc);
    w->seed = seed;
    w->state = 0;
}

static known blank(world *w, const tsr_tensor *t)
{
    return (known){t, TSR_ARRAY(w->sc, double, t->count)};
}

/* A memcpy or memcmp for each element would take most of the test's time. */
static uint64_t load(const uint8_t *at, size_t bytes)
{
    uint64_t bits = 0;
    while (bytes--)
        bits = bits << 8 | at[bytes];
    return bits;
}

static void check_range(world *w, known k, uint64_t first, size_t count)
{
    tsr_dtype dtype = k.tensor->dtype;
    size_t bytes = tsr_element_bytes(k.tensor);
    uint8_t *found = tsr_scratch(w->sc, count * bytes + 1);
    memset(found, GUARD, count * bytes + 1);
    assert_true(tsr_tensor_read(w->sc, k.tensor, first, count, found));
    assert_int_equal(found[count * bytes], GUARD);
    for (size_t i = 0; i < count; i++) {
        uint64_t difference = load(found + i * bytes, bytes) ^ encode(dtype, k.values[first + i]);
        if (difference << (64 - 8 * bytes))
            fail_msg("seed %" PRIu64 ": element %" PRIu64 " of %s is wrong", w->seed, first + i,
                     tsr_shape_text(w->sc, k.tensor->shape));
    }
    tsr_scratch_release(w->sc, found);
}

static void check(world *w, known k)
{
    uint64_t count = k.tensor->count;
    check_range(w, k, 0, count);
    for (int i = 0; i < 4; i++) {
        uint64_t first = below(w, count + 1), most = i % 2 ? count : 700;
        check_range(w, k, first, below(w, tsr_min(count - first, most) + 1));
    }
}

/* ---- Sources -------------------------------------------------------------------------------- */

/* Long and short axes in any order, with up to `most` elements in all. */
static tsr_shape random_shape(world *w, uint64_t most)
{
    tsr_shape shape = {.rank = 1 + below(w, 4)};
    size_t start = below(w, shape.rank);
    for (size_t i = 0; i < shape.rank; i++) {
        uint64_t limit = below(w, 2) ? 4 : (uint64_t)sqrt((double)most);
        uint64_t length = i + 1 == shape.rank ? most - below(w, most / 2 + 1)
                                              : 1 + below(w, tsr_min(limit, most));
        shape.dims[(start + i) % shape.rank] = length;
        most /= length;
    }
    return shape;
}

/* The axes nest in a random order; some leave gaps, and some repeat one value. */
static uint64_t random_strides(world *w, tsr_shape shape, uint64_t *strides)
{
    size_t order[TSR_MAX_RANK] = {0};
    for (size_t i = 0; i < shape.rank; i++) {
        size_t other = below(w, 2) ? i : below(w, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    uint64_t step = 1, spare = STORED / tsr_max(tsr_shape_count(shape), 1);
    for (size_t i = shape.rank; i--;) {
        uint64_t gap = below(w, 3) ? 1 : 1 + below(w, spare);
        spare /= gap;
        strides[order[i]] = below(w, 8) ? step * gap : 0;
        step *= gap * tsr_max(shape.dims[order[i]], 1);
    }
    return step;
}

static known random_view(world *w, tsr_dtype dtype, tsr_shape shape)
{
    uint64_t strides[TSR_MAX_RANK];
    uint64_t start = below(w, STORED - tsr_min(random_strides(w, shape, strides), STORED) + 1);
    known k = blank(w, tsr_tensor_view(w->sc, dtype, shape, w->files[dtype],
                                       1 + start * tsr_dtypes[dtype].bytes, strides));
    for (uint64_t i = 0; i < k.tensor->count; i++) {
        uint64_t place = start, rest = i;
        for (size_t axis = shape.rank; axis--; rest /= shape.dims[axis])
            place += rest % shape.dims[axis] * strides[axis];
        k.values[i] = w->stored[place];
    }
    return k;
}

static const tsr_tensor *in_memory(tsr_scope *sc, tsr_dtype dtype, tsr_shape shape,
                                   const double *values)
{
    return tsr_tensor_memory(sc, dtype, shape,
                             encode_all(sc, dtype, values, tsr_shape_count(shape)).at + 1);
}

static known random_source(world *w, tsr_dtype dtype, tsr_shape shape)
{
    switch (below(w, 12)) {
    case 0: return blank(w, tsr_tensor_zeros(w->sc, dtype, shape));
    case 1: return (known){in_memory(w->sc, dtype, shape, w->stored), w->stored};
    default: return random_view(w, dtype, shape);
    }
}

/* ---- Steps ---------------------------------------------------------------------------------- */

/* Copies position `from` along the axis of one tensor to position `to` of another. */
static void copy_position(known out, uint64_t to, known in, uint64_t from, size_t axis)
{
    tsr_shape shape = in.tensor->shape;
    uint64_t outer = 1, inner = 1;
    for (size_t i = 0; i < shape.rank; i++)
        *(i < axis ? &outer : &inner) *= i == axis ? 1 : shape.dims[i];
    for (uint64_t o = 0; o < outer; o++)
        for (uint64_t i = 0; i < inner; i++)
            out.values[(o * out.tensor->shape.dims[axis] + to) * inner + i] =
                in.values[(o * shape.dims[axis] + from) * inner + i];
}

static known sliced(world *w, known in, size_t axis, uint64_t start, uint64_t length)
{
    known out = blank(w, tsr_tensor_slice(w->sc, in.tensor, axis, start, length));
    assert_int_equal(out.tensor->shape.dims[axis], length);
    for (uint64_t i = 0; i < length; i++)
        copy_position(out, i, in, start + i, axis);
    return out;
}

static known slice(world *w, known in, size_t axis)
{
    uint64_t size = in.tensor->shape.dims[axis], start = below(w, size / 2 + 1);
    return sliced(w, in, axis, start, size - start - below(w, (size - start) / 2 + 1));
}

static known gathered(world *w, known in, size_t axis, const uint64_t *indices, size_t count)
{
    known out = blank(w, tsr_tensor_gather(w->sc, in.tensor, axis, indices, count));
    assert_int_equal(out.tensor->shape.dims[axis], count);
    for (size_t i = 0; i < count; i++)
        copy_position(out, i, in, indices[i], axis);
    return out;
}

/* Runs of neighbours, of any typical length, with jumps between them. */
static known gather(world *w, known in, size_t axis)
{
    uint64_t size = in.tensor->shape.dims[axis], count = size - below(w, size / 2 + 1);
    uint64_t *indices = TSR_ARRAY(w->sc, uint64_t, count), run = (uint64_t)1 << below(w, 11);
    for (size_t i = 0; i < count; i++)
        indices[i] = i && below(w, run) ? (indices[i - 1] + 1) % size : below(w, size);
    return gathered(w, in, axis, indices, count);
}

static known concat(world *w, known in, size_t axis)
{
    known parts[5];
    const tsr_tensor *tensors[TSR_COUNT(parts)];
    size_t count = 1 + below(w, TSR_COUNT(parts)), own = below(w, count);
    for (size_t i = 0; i < count; i++) {
        tsr_shape shape = in.tensor->shape;
        shape.dims[axis] = below(w, shape.dims[axis] / count + 2);
        parts[i] = i == own ? in : random_source(w, in.tensor->dtype, shape);
        tensors[i] = parts[i].tensor;
    }
    known out = blank(w, tsr_tensor_concat(w->sc, tensors, count, axis));
    for (uint64_t i = 0, to = 0; i < count; i++)
        for (uint64_t from = 0; from < tensors[i]->shape.dims[axis]; from++)
            copy_position(out, to++, parts[i], from, axis);
    return out;
}

static known reshape(world *w, known in, size_t axis)
{
    uint64_t rows = in.tensor->shape.dims[axis], count = in.tensor->count;
    tsr_shape shape = rows && below(w, 3) ? TSR_MATRIX(count / rows, rows) : TSR_VECTOR(count);
    return (known){tsr_tensor_reshape(w->sc, in.tensor, shape), in.values};
}

static known cast(world *w, known in, size_t axis)
{
    (void)axis;
    return (known){tsr_tensor_cast(w->sc, in.tensor, dtypes[below(w, FLOATS)], "x"), in.values};
}

static known scale(world *w, known in, size_t axis)
{
    (void)axis;
    uint64_t columns = in.tensor->shape.dims[in.tensor->shape.rank - 1];
    if (!in.tensor->count)
        return in;
    uint64_t rows = in.tensor->count / columns, high = 1 + below(w, below(w, 2) ? 2 : rows + 1),
             wide = 1 + below(w, below(w, 2) ? 2 : columns + 1);
    tsr_shape shape = TSR_MATRIX(tsr_ceil_div(rows, high), tsr_ceil_div(columns, wide));
    double *grid = TSR_ARRAY(w->sc, double, tsr_shape_count(shape));
    for (size_t i = 0; i < tsr_shape_count(shape); i++)
        grid[i] = (double[]){-2, -1, -0.5, 0.5, 1, 2}[below(w, 6)];
    const tsr_tensor *factors = in_memory(w->sc, dtypes[below(w, FLOATS)], shape, grid);
    known out = blank(w, tsr_tensor_scale(w->sc, in.tensor, factors, high, wide));
    for (uint64_t i = 0; i < in.tensor->count; i++)
        out.values[i] =
            in.values[i] * grid[i / columns / high * shape.dims[1] + i % columns / wide];
    return out;
}

static void run_chains(tsr_scope *sc, uint64_t seeds, uint64_t elements)
{
    static known (*const steps[])(world *, known, size_t) = {
        slice, slice, gather, gather, concat, concat, reshape, cast, scale};
    world w = new_world(sc);
    for (uint64_t seed = 1; seed <= seeds; seed++) {
        reseed(&w, seed);
        tsr_dtype dtype = dtypes[below(&w, TSR_COUNT(dtypes))];
        known k = random_source(&w, dtype, random_shape(&w, elements));
        check(&w, k);
        for (uint64_t left = 1 + below(&w, 6); left && k.tensor->count <= STORED; left--) {
            size_t axis = below(&w, k.tensor->shape.rank);
            k = steps[below(&w, TSR_COUNT(steps))](&w, k, axis);
            check(&w, k);
        }
    }
}

static void small_chains_match_the_oracle(tsr_scope *sc)
{
    run_chains(sc, 3000, SMALL);
}

static void chains_larger_than_any_window_match_the_oracle(tsr_scope *sc)
{
    run_chains(sc, 40, LARGE);
}

static void undoing_gives_back_the_original(tsr_scope *sc)
{
    static const uint64_t there[] = {2, 0, 3, 1}, back[] = {1, 3, 0, 2};
    world w = new_world(sc);
    for (size_t axis = 0; axis < 2; axis++) {
        known k = random_view(&w, TSR_F16, TSR_MATRIX(4, 4));
        known undone = gathered(&w, gathered(&w, k, axis, there, 4), axis, back, 4);
        assert_ptr_equal(undone.tensor, k.tensor);
        const tsr_tensor *parts[] = {tsr_tensor_zeros(sc, TSR_F16, k.tensor->shape), k.tensor};
        assert_ptr_equal(tsr_tensor_slice(sc, tsr_tensor_concat(sc, parts, 2, axis), axis, 4, 4),
                         k.tensor);
    }
}

/* ---- Assembling ----------------------------------------------------------------------------- */

typedef TSR_VEC(tsr_tile) tiles;

static void cut_up(world *w, tsr_tile whole, tiles *out)
{
    size_t axis = below(w, whole.corner.rank);
    uint64_t size = whole.tensor->shape.dims[axis];
    if (size < 2 || !below(w, 5)) {
        TSR_PUSH(w->sc, out, whole);
        size_t other = below(w, out->count);
        out->at[out->count - 1] = out->at[other];
        out->at[other] = whole;
        return;
    }
    uint64_t seam = 1 + below(w, size - 1);
    tsr_tile rest = {whole.corner, tsr_tensor_slice(w->sc, whole.tensor, axis, seam, size - seam)};
    rest.corner.dims[axis] += seam;
    cut_up(w, (tsr_tile){whole.corner, tsr_tensor_slice(w->sc, whole.tensor, axis, 0, seam)}, out);
    cut_up(w, rest, out);
}

static void tiles_make_the_whole_and_nothing_else_does(tsr_scope *sc)
{
    world w = new_world(sc);
    for (uint64_t seed = 1; seed <= 500; seed++) {
        reseed(&w, seed);
        tsr_shape shape = random_shape(&w, SMALL);
        known k = random_view(&w, TSR_I32, shape);
        tiles all = {0};
        cut_up(&w, (tsr_tile){{.rank = shape.rank}, k.tensor}, &all);
        k.tensor = tsr_tensor_assemble(w.sc, shape, all.at, all.count);
        assert_true(k.tensor && tsr_shape_equal(k.tensor->shape, shape));
        check(&w, k);

        size_t count = all.count, chosen = below(&w, count);
        tsr_tile *fewer = tsr_clone(w.sc, all.at, count, sizeof *fewer), twice = all.at[chosen];
        fewer[chosen] = fewer[count - 1];
        assert_null(tsr_tensor_assemble(w.sc, shape, fewer, count - 1));
        TSR_PUSH(w.sc, &all, twice);
        assert_null(tsr_tensor_assemble(w.sc, shape, all.at, all.count));
    }
}

/* ---- Arithmetic that is not exact ----------------------------------------------------------- */

static void quantizing_scales_each_row_to_the_largest_code(tsr_scope *sc)
{
    const tsr_shape shapes[] = {TSR_MATRIX(7, 5), TSR_MATRIX(LARGE / 300, 300),
                                TSR_MATRIX(2, LARGE / 2)};
    world w = new_world(sc);
    for (size_t s = 0; s < TSR_COUNT(shapes); s++) {
        known k = scale(&w, random_view(&w, TSR_BF16, shapes[s]), 0);
        uint64_t rows = shapes[s].dims[0], columns = shapes[s].dims[1];
        const tsr_part *parts =
            tsr_tensor_packing(tsr_tensor_retype(sc, k.tensor, TSR_F8_E4M3, "x"))->parts;
        const tsr_tensor *codes = parts[0].tensor, *scales = parts[1].tensor;
        float *factors = TSR_ARRAY(sc, float, rows);
        tsr_bytes found;
        assert_true(tsr_tensor_read(sc, scales, 0, rows, factors) &&
                    tsr_tensor_load(sc, codes, &found));
        for (uint64_t row = 0; row < rows; row++) {
            float largest = 1e-12F;
            for (uint64_t i = row * columns; i < (row + 1) * columns; i++) {
                float quotient = (float)k.values[i] / factors[row];
                uint8_t code;
                assert_true(tsr_to_f8_e4m3(&code, &quotient, 1) && code == found.at[i]);
                largest = fmaxf(largest, fabsf((float)k.values[i]));
            }
            assert_true(factors[row] == largest / 448);
        }
    }
}

/* A range may begin and end within rows. A row of zeros stays one. */
static void unit_rows_are_right_in_any_range(tsr_scope *sc)
{
    static const double values[] = {2, -3, 6, 0, 0, 0, -8, 1, 4};
    static const float wanted[] = {2.0F / 7, -3.0F / 7, 6.0F / 7, 0,       0,
                                   0,        -8.0F / 9, 1.0F / 9, 4.0F / 9};
    const tsr_tensor *t =
        tsr_tensor_unit_rows(sc, in_memory(sc, TSR_BF16, TSR_MATRIX(3, 3), values));
    for (size_t first = 0; first < t->count; first++) {
        for (size_t count = 1; first + count <= t->count; count++) {
            float found[TSR_COUNT(values)];
            assert_true(tsr_tensor_read(sc, t, first, count, found));
            assert_memory_equal(found, wanted + first, count * sizeof *found);
        }
    }
}

static void values_that_do_not_fit_fail_the_read(tsr_scope *sc)
{
    const tsr_tensor *t = in_memory(sc, TSR_F32, TSR_MATRIX(1, 2), (double[]){1, 65520});
    tsr_bytes out;
    assert_false(tsr_tensor_load(sc, tsr_tensor_cast(sc, t, TSR_F16, "wq"), &out));
    expect_error(sc, "overflow", "tensor wq");
    t = tsr_tensor_memory(sc, TSR_F64, TSR_VECTOR(1), (double[]){1e39});
    assert_false(tsr_tensor_load(sc, tsr_tensor_cast(sc, t, TSR_F32, "wk"), &out));
    expect_error(sc, "overflow", "tensor wk");
    t = tsr_tensor_memory(sc, TSR_F32, TSR_MATRIX(2, 1), (float[]){1, NAN});
    assert_false(tsr_tensor_load(sc, tsr_tensor_retype(sc, t, TSR_F8_E4M3, "wv"), &out));
    expect_error(sc, "not-finite", "row 1");
}

static void swapping_reverses_each_number(tsr_scope *sc)
{
    const struct {
        tsr_dtype dtype;
        const char *swapped;
    } cases[] = {{TSR_F16, "badcfehg"}, {TSR_F64, "hgfedcba"}, {TSR_C64, "dcbahgfe"}};
    for (size_t i = 0; i < TSR_COUNT(cases); i++) {
        tsr_shape shape = TSR_VECTOR(8 / tsr_dtypes[cases[i].dtype].bytes);
        const tsr_tensor *t = tsr_tensor_memory(sc, cases[i].dtype, shape, "abcdefgh");
        tsr_bytes found;
        assert_true(tsr_tensor_load(sc, tsr_tensor_byteswap(sc, t), &found));
        assert_string_equal((const char *)found.at, cases[i].swapped);
    }
}

/* ---- Comparing ------------------------------------------------------------------------------ */

static tsr_mismatch compare(tsr_scope *sc, const tsr_tensor *a, const tsr_tensor *b, double atol,
                            double rtol)
{
    const tsr_mismatch *found =
        tsr_tensors_compare(sc, &(tsr_tensors){&a, 1, 1}, &(tsr_tensors){&b, 1, 1}, atol, rtol);
    assert_non_null(found);
    return *found;
}

static bool identical(tsr_scope *sc, const tsr_tensor *a, const tsr_tensor *b)
{
    bool same;
    assert_true(tsr_tensor_identical(sc, a, b, false, &same));
    return same;
}

static void comparing_finds_each_changed_value(tsr_scope *sc)
{
    world w = new_world(sc);
    for (uint64_t seed = 1; seed <= 24; seed++) {
        reseed(&w, seed);
        tsr_shape shape = random_shape(&w, seed % 2 ? SMALL : LARGE);
        known a = random_view(&w, dtypes[below(&w, TSR_COUNT(dtypes))], shape);
        tsr_dtype dtype = below(&w, 2) ? a.tensor->dtype : dtypes[below(&w, TSR_COUNT(dtypes))];
        double *changed = tsr_clone(w.sc, a.values, a.tensor->count, sizeof *changed);
        for (uint64_t left = below(&w, 5); left; left--)
            changed[below(&w, a.tensor->count)] += (double)(1 + below(&w, 4));
        const tsr_tensor *b = in_memory(w.sc, dtype, shape, changed);

        double atol = (double)below(&w, 3), rtol = (double)below(&w, 2) / 32;
        tsr_mismatch wanted = {0}, found = compare(w.sc, a.tensor, b, atol, rtol);
        bool same = dtype == a.tensor->dtype,
             by_bits = same && dtype == TSR_I64 && atol + rtol == 0;
        for (uint64_t i = b->count; i--;) {
            double gap = changed[i] - a.values[i];
            same &= gap == 0;
            if (gap > atol + rtol * fabs(changed[i]))
                wanted = (tsr_mismatch){wanted.count + 1, i, fmax(wanted.largest_gap, gap)};
        }
        assert_true(found.count == wanted.count && found.first == wanted.first);
        assert_true(by_bits || found.largest_gap == wanted.largest_gap);
        assert_true(identical(w.sc, a.tensor, b) == same);
    }
}

static void comparing_knows_the_odd_values(tsr_scope *sc)
{
    const tsr_tensor *a = tsr_tensor_memory(sc, TSR_F32, TSR_VECTOR(4),
                                            (float[]){NAN, 0.0F, INFINITY, NAN}),
                     *b = tsr_tensor_memory(sc, TSR_F32, TSR_VECTOR(4),
                                            (float[]){-NAN, -0.0F, INFINITY, 1});
    tsr_mismatch found = compare(sc, a, b, 1e30, 1);
    assert_true(found.count == 1 && found.first == 3 && isinf(found.largest_gap));
    assert_false(identical(sc, tsr_tensor_slice(sc, a, 0, 1, 1), tsr_tensor_slice(sc, b, 0, 1, 1)));
    assert_false(identical(sc, a, tsr_tensor_reshape(sc, a, TSR_MATRIX(2, 2))));

    a = tsr_tensor_memory(sc, TSR_I64, TSR_VECTOR(1), (int64_t[]){INT64_MAX});
    b = tsr_tensor_memory(sc, TSR_I64, TSR_VECTOR(1), (int64_t[]){INT64_MAX - 1});
    assert_int_equal(compare(sc, a, b, 0, 0).count, 1);
}

static void only_the_same_stored_bytes_are_tied(tsr_scope *sc)
{
    world w = new_world(sc);
    const tsr_file *file = w.files[TSR_F32];
    const tsr_tensor *tensors[] = {
        tsr_tensor_view(sc, TSR_F32, TSR_MATRIX(3, 3), file, 1, NULL),
        tsr_tensor_view(sc, TSR_F32, TSR_MATRIX(3, 3), file, 1, (uint64_t[]){1, 3}),
        tsr_tensor_view(sc, TSR_F32, TSR_MATRIX(3, 3), file, 5, NULL),
        tsr_tensor_view(sc, TSR_F32, TSR_MATRIX(3, 3), file, 1, (uint64_t[]){3, 1}),
        tsr_tensor_zeros(sc, TSR_F32, TSR_VECTOR(2)),
        tsr_tensor_zeros(sc, TSR_F32, TSR_VECTOR(2)),
    };
    tsr_table table = {0};
    for (size_t i = 0; i < TSR_COUNT(tensors); i++)
        assert_true(tsr_table_add(sc, &table, tsr_format(sc, "%zu", i), tensors[i]));
    const size_t wanted[] = {0, 1, 2, 0, 4, 5};
    assert_memory_equal(tsr_table_originals(sc, &table), wanted, sizeof wanted);
}

static void a_transposition_is_right_in_any_range(tsr_scope *sc)
{
    world w = new_world(sc);
    for (uint64_t seed = 0; seed < 40; seed++) {
        reseed(&w, seed);
        uint64_t rows = 1 + below(&w, 60), columns = 1 + below(&w, seed ? 60 : LARGE / 60);
        tsr_dtype dtype = dtypes[seed % TSR_COUNT(dtypes)];
        const tsr_tensor *t =
            tsr_tensor_view(w.sc, dtype, TSR_MATRIX(rows, columns), w.files[dtype], 1, NULL);
        known turned = blank(&w, tsr_tensor_transpose(w.sc, t));
        for (uint64_t i = 0; i < t->count; i++)
            turned.values[i % columns * rows + i / columns] = w.stored[i];
        check(&w, turned);
        assert_ptr_equal(tsr_tensor_transpose(w.sc, turned.tensor), t);
    }
}

/* Whole numbers, with 127 in each block, are exact in q8_0. */
static void blocks_stay_whole_while_their_rows_do(tsr_scope *sc)
{
    enum { ROWS = 5, COLUMNS = 96 };
    static const uint64_t order[] = {3, 0, 4};
    world w = new_world(sc);
    for (size_t i = 0; i < ROWS * COLUMNS; i += 32)
        w.stored[i + below(&w, 32)] = 127;
    const tsr_tensor *values = tsr_tensor_memory(sc, TSR_F64, TSR_MATRIX(ROWS, COLUMNS), w.stored),
                     *blocks = tsr_tensor_stored(tsr_tensor_retype(sc, values, TSR_Q8_0, "a")),
                     *decoded = tsr_blocks_decode(sc, blocks, "a");
    assert_ptr_equal(tsr_tensor_stored(tsr_tensor_retype(sc, decoded, TSR_Q8_0, "a")), blocks);

    const tsr_tensor *parts[] = {tsr_tensor_gather(sc, decoded, 0, order, TSR_COUNT(order)),
                                 tsr_tensor_slice(sc, decoded, 0, 1, 1)};
    known rows = blank(&w, tsr_tensor_reshape(sc, tsr_tensor_concat(sc, parts, 2, 0),
                                              (tsr_shape){3, {2, 2, COLUMNS}})),
          columns = blank(&w, tsr_tensor_slice(sc, decoded, 1, 30, 40));
    for (size_t i = 0; i < rows.tensor->count; i++)
        rows.values[i] =
            w.stored[(i < 3 * COLUMNS ? order[i / COLUMNS] : 1) * COLUMNS + i % COLUMNS];
    for (size_t i = 0; i < columns.tensor->count; i++)
        columns.values[i] = w.stored[i / 40 * COLUMNS + 30 + i % 40];
    assert_int_equal(tsr_tensor_stored(rows.tensor)->dtype, TSR_Q8_0);
    assert_int_equal(tsr_tensor_stored(columns.tensor)->dtype, TSR_F32);
    for (int i = 0; i < 20; i++) {
        check(&w, rows);
        check(&w, columns);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(small_chains_match_the_oracle),
        SCOPED(chains_larger_than_any_window_match_the_oracle),
        SCOPED(undoing_gives_back_the_original),
        SCOPED(tiles_make_the_whole_and_nothing_else_does),
        SCOPED(quantizing_scales_each_row_to_the_largest_code),
        SCOPED(unit_rows_are_right_in_any_range),
        SCOPED(values_that_do_not_fit_fail_the_read),
        SCOPED(swapping_reverses_each_number),
        SCOPED(comparing_finds_each_changed_value),
        SCOPED(comparing_knows_the_odd_values),
        SCOPED(only_the_same_stored_bytes_are_tied),
        SCOPED(a_transposition_is_right_in_any_range),
        SCOPED(blocks_stay_whole_while_their_rows_do),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
