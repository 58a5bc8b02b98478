/* Recipes that move elements without changing them.
 *
 * Each sees its tensor as [outer, axis, inner]. A "line" is one outer position: axis * inner
 * elements that are consecutive in row-major order. */
#include "tensor/recipe.h"

#include <assert.h>

#include "base/checked.h"
#include "base/str.h"

/* Runs shorter than this are picked out of whole lines rather than read one by one, unless
 * they lie this far apart. */
enum { LONG_RUN_BYTES = 512, FAR_BYTES = 4096 };

static uint64_t inner_count(const tsr_tensor *t, size_t axis)
{
    uint64_t count = 1;
    while (++axis < t->shape.rank)
        count *= t->shape.dims[axis];
    return count;
}

static tsr_shape with_length(tsr_shape shape, size_t axis, uint64_t length)
{
    shape.dims[axis] = length;
    return shape;
}

/* Whether `t` is encoded, and work along this axis can be done to its parts instead. */
static bool parts_follow(const tsr_tensor *t, size_t axis)
{
    const tsr_packing *packing = tsr_tensor_packing(t);
    if (!packing || axis + 1 >= t->shape.rank)
        return false;
    for (size_t i = 0; i < packing->part_count; i++)
        if (!packing->parts[i].by_row)
            return false;
    return true;
}

static uint64_t row_length(const tsr_tensor *t)
{
    return t->shape.dims[t->shape.rank - 1];
}

/* ---- Reshape -------------------------------------------------------------------------------- */

static bool read_same(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    return tsr_tensor_read(sc, t->inputs[0], first, count, out);
}

const tsr_tensor *tsr_tensor_reshape(tsr_scope *sc, const tsr_tensor *t, tsr_shape shape)
{
    assert(tsr_shape_count(shape) == t->count);
    uint64_t offset;
    if (t->read == read_same)
        t = t->inputs[0];
    if (tsr_shape_equal(shape, t->shape))
        return t;
    if (tsr_tensor_is_zeros(t))
        return tsr_tensor_zeros(sc, t->dtype, shape);
    if (parts_follow(t, 0) && shape.rank && shape.dims[shape.rank - 1] == row_length(t)) {
        const tsr_tensor *parts[TSR_MAX_PARTS];
        for (size_t i = 0; i < t->input_count; i++)
            parts[i] = tsr_tensor_reshape(
                sc, t->inputs[i], with_length(shape, shape.rank - 1, row_length(t->inputs[i])));
        return tsr_encoded_with(sc, shape, tsr_tensor_packing(t), parts);
    }
    if (tsr_tensor_extent(t, &offset))
        return tsr_tensor_view(sc, t->dtype, shape, t->file, offset, NULL);
    return tsr_recipe_new(sc, sizeof *t, "reshape", read_same, t->dtype, shape, &t, 1);
}

/* ---- Concatenation -------------------------------------------------------------------------- */

typedef struct {
    tsr_tensor tensor;
    size_t axis;
    uint64_t starts[]; /* [parts + 1], along the axis */
} concatenation;

/* The part that has this position along the axis. */
static size_t part_at(const concatenation *c, uint64_t position)
{
    return tsr_run_at(c->starts, c->tensor.input_count, position);
}

/* Where one part lies in each line of the whole. */
typedef struct {
    uint64_t line, start, width;
} band;

/* How many of the band's elements come before element `at` of the whole. */
static uint64_t band_before(band b, uint64_t at)
{
    uint64_t within = at % b.line;
    return at / b.line * b.width + (within > b.start ? tsr_min(within - b.start, b.width) : 0);
}

static uint64_t band_position(band b, uint64_t element)
{
    return element / b.width * b.line + b.start + element % b.width;
}

/* The part's share of any range is consecutive in the part, so one read fetches it. */
static bool read_band(tsr_scope *sc, const tsr_tensor *part, band b, uint64_t first, size_t count,
                      char *out)
{
    size_t bytes = tsr_element_bytes(part);
    uint64_t from = band_before(b, first), to = band_before(b, first + count);
    if (from == to)
        return true;
    if (from / b.width == (to - 1) / b.width)
        return tsr_tensor_read(sc, part, from, to - from,
                               out + (band_position(b, from) - first) * bytes);

    char *in = tsr_scratch(sc, (to - from) * bytes);
    bool ok = tsr_tensor_read(sc, part, from, to - from, in);
    for (uint64_t at = from, run; ok && at < to; at += run) {
        run = tsr_min(to - at, b.width - at % b.width);
        memcpy(out + (band_position(b, at) - first) * bytes, in + (at - from) * bytes, run * bytes);
    }
    tsr_scratch_release(sc, in);
    return ok;
}

static bool read_concat(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    const concatenation *c = (const concatenation *)t;
    uint64_t inner = inner_count(t, c->axis), line = t->shape.dims[c->axis] * inner;
    size_t from = 0, to = t->input_count;
    if (first % line + count <= line) {
        from = part_at(c, first % line / inner);
        to = part_at(c, (first % line + count - 1) / inner) + 1;
    }
    for (size_t i = from; i < to; i++) {
        band b = {line, c->starts[i] * inner, (c->starts[i + 1] - c->starts[i]) * inner};
        if (b.width && !read_band(sc, t->inputs[i], b, first, count, out))
            return false;
    }
    return true;
}

static bool are_packed_alike(const tsr_tensor *a, const tsr_tensor *b)
{
    const tsr_packing *x = tsr_tensor_packing(a), *y = tsr_tensor_packing(b);
    if (!tsr_equal(x->encoding, y->encoding) || x->part_count != y->part_count ||
        x->block_columns != y->block_columns)
        return false;
    for (size_t i = 0; i < x->part_count; i++)
        if (a->inputs[i]->dtype != b->inputs[i]->dtype ||
            row_length(a->inputs[i]) != row_length(b->inputs[i]) ||
            !tsr_equal(x->parts[i].ending, y->parts[i].ending))
            return false;
    return true;
}

/* NULL unless all the tensors are encoded in one way. */
static const tsr_tensor *concat_encoded(tsr_scope *sc, const tsr_tensor *const *tensors,
                                        size_t count, size_t axis)
{
    const tsr_tensor *first = tensors[0], *parts[TSR_MAX_PARTS];
    uint64_t length = 0;
    for (size_t k = 0; k < count; k++) {
        if (!parts_follow(tensors[k], axis) || !are_packed_alike(first, tensors[k]))
            return NULL;
        length += tensors[k]->shape.dims[axis];
    }
    const tsr_tensor **pieces = tsr_alloc(sc, count, sizeof(void *));
    for (size_t i = 0; i < first->input_count; i++) {
        for (size_t k = 0; k < count; k++)
            pieces[k] = tensors[k]->inputs[i];
        parts[i] = tsr_tensor_concat(sc, pieces, count, axis);
    }
    return tsr_encoded_with(sc, with_length(first->shape, axis, length), tsr_tensor_packing(first),
                            parts);
}

const tsr_tensor *tsr_tensor_concat(tsr_scope *sc, const tsr_tensor *const *parts, size_t count,
                                    size_t axis)
{
    assert(count > 0);
    if (count == 1)
        return parts[0];
    const tsr_tensor *encoded = concat_encoded(sc, parts, count, axis);
    if (encoded)
        return encoded;
    tsr_shape shape = with_length(parts[0]->shape, axis, 0);
    bool all_zeros = true;
    for (size_t i = 0; i < count; i++) {
        assert(parts[i]->dtype == parts[0]->dtype && axis < shape.rank &&
               tsr_shape_equal(with_length(parts[i]->shape, axis, shape.dims[axis]), shape));
        shape.dims[axis] += parts[i]->shape.dims[axis];
        all_zeros &= tsr_tensor_is_zeros(parts[i]);
    }
    if (all_zeros)
        return tsr_tensor_zeros(sc, parts[0]->dtype, shape);
    concatenation *c = tsr_recipe_new(sc, sizeof *c + (count + 1) * sizeof *c->starts, "concat",
                                      read_concat, parts[0]->dtype, shape, parts, count);
    c->axis = axis;
    for (size_t i = 0; i < count; i++)
        c->starts[i + 1] = c->starts[i] + parts[i]->shape.dims[axis];
    tsr_recipe_mix(&c->tensor, &axis, sizeof axis);
    return &c->tensor;
}

/* Slices the parts, so that cutting along an old seam gives back what was joined there. */
static const tsr_tensor *slice_parts(tsr_scope *sc, const concatenation *c, size_t axis,
                                     uint64_t start, uint64_t length)
{
    tsr_tensors kept = {0};
    bool across = axis == c->axis;
    size_t last = across ? part_at(c, start + length - 1) : c->tensor.input_count - 1;
    for (size_t i = across ? part_at(c, start) : 0; i <= last; i++) {
        const tsr_tensor *part = c->tensor.inputs[i];
        uint64_t at = across ? c->starts[i] : 0;
        uint64_t from = tsr_max(start, at),
                 to = tsr_min(start + length, at + part->shape.dims[axis]);
        if (from < to)
            TSR_PUSH(sc, &kept, tsr_tensor_slice(sc, part, axis, from - at, to - from));
    }
    return tsr_tensor_concat(sc, kept.at, kept.count, c->axis);
}

/* Where `t` is a concatenation of rows in another shape, such as a stack of matrices: how many of
 * those make one place along its first axis. Otherwise 0. */
static uint64_t joined_rows(const tsr_tensor *t)
{
    if (t->read != read_same || t->inputs[0]->read != read_concat)
        return 0;
    const concatenation *c = (const concatenation *)t->inputs[0];
    uint64_t rows = c->tensor.shape.dims[0];
    return c->axis == 0 && rows % t->shape.dims[0] == 0 ? rows / t->shape.dims[0] : 0;
}

/* ---- Slices and gathers --------------------------------------------------------------------- */

typedef struct {
    tsr_tensor tensor;
    size_t axis;
    const uint64_t *indices; /* or NULL: the positions from `start` on */
    uint64_t start;
} selection;

static uint64_t position(const selection *s, uint64_t i)
{
    return s->indices ? s->indices[i] : s->start + i;
}

/* The length, up to `most`, of the run of consecutive input elements that starts at output element
 * `at`; *source is where it starts in the input. */
static uint64_t next_run(const selection *s, uint64_t at, uint64_t most, uint64_t *source)
{
    uint64_t inner = inner_count(&s->tensor, s->axis), length = s->tensor.shape.dims[s->axis];
    uint64_t line = at / inner / length, i = at / inner % length;
    *source =
        (line * s->tensor.inputs[0]->shape.dims[s->axis] + position(s, i)) * inner + at % inner;
    uint64_t run = inner - at % inner;
    if (!s->indices)
        run += (length - i - 1) * inner;
    else
        for (; run < most && i + 1 < length && s->indices[i + 1] == s->indices[i] + 1; i++)
            run += inner;
    return tsr_min(run, most);
}

/* Whether output element `at` comes from the `count` input elements from `start` on. */
static bool comes_from(const selection *s, uint64_t at, uint64_t start, uint64_t count)
{
    uint64_t source;
    next_run(s, at, 1, &source);
    return source - start < count;
}

static bool read_selection(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                           void *out)
{
    const selection *s = (const selection *)t;
    const tsr_tensor *input = t->inputs[0];
    size_t bytes = tsr_element_bytes(t);
    uint64_t line = input->shape.dims[s->axis] * inner_count(t, s->axis);

    /* A window of whole input lines, or an aligned part of one, serves the short runs. */
    uint64_t capacity = line <= TSR_READ_ELEMENTS ? TSR_READ_ELEMENTS / line * line : 1024;
    char *window = tsr_scratch(sc, capacity * bytes);
    uint64_t window_start = 0, window_count = 0;
    bool far_apart = line * bytes / (s->indices ? t->shape.dims[s->axis] : 1) >= FAR_BYTES;
    bool ok = true;
    for (uint64_t done = 0, run, source; ok && done < count; done += run) {
        run = next_run(s, first + done, count - done, &source);
        char *to = (char *)out + done * bytes;
        if (source - window_start >= window_count) {
            uint64_t start = source - source % tsr_min(line, capacity);
            bool serves_next =
                done + run < count && comes_from(s, first + done + run, start, capacity);
            if (far_apart || run * bytes >= LONG_RUN_BYTES || !serves_next) {
                ok = tsr_tensor_read(sc, input, source, run, to);
                continue;
            }
            window_start = start;
            window_count = tsr_min(capacity, input->count - window_start);
            ok = tsr_tensor_read(sc, input, window_start, window_count, window);
        }
        run = tsr_min(run, window_start + window_count - source);
        memcpy(to, window + (source - window_start) * bytes, run * bytes);
    }
    tsr_scratch_release(sc, window);
    return ok;
}

static const tsr_tensor *select_from(tsr_scope *sc, const tsr_tensor *t, size_t axis,
                                     const uint64_t *indices, uint64_t start, uint64_t length)
{
    selection *s = tsr_recipe_new(sc, sizeof *s, "select", read_selection, t->dtype,
                                  with_length(t->shape, axis, length), &t, 1);
    s->axis = axis;
    s->indices = indices;
    s->start = start;
    tsr_recipe_mix(&s->tensor, (uint64_t[]){axis, start}, 2 * sizeof start);
    tsr_recipe_mix(&s->tensor, indices, indices ? length * sizeof *indices : 0);
    return &s->tensor;
}

const tsr_tensor *tsr_tensor_slice(tsr_scope *sc, const tsr_tensor *t, size_t axis, uint64_t start,
                                   uint64_t length)
{
    assert(axis < t->shape.rank && tsr_fits(start, length, t->shape.dims[axis]));
    if (length == t->shape.dims[axis])
        return t;
    if (length == 0 || t->count == 0 || tsr_tensor_is_zeros(t))
        return tsr_tensor_zeros(sc, t->dtype, with_length(t->shape, axis, length));
    if (parts_follow(t, axis)) {
        const tsr_tensor *parts[TSR_MAX_PARTS];
        for (size_t i = 0; i < t->input_count; i++)
            parts[i] = tsr_tensor_slice(sc, t->inputs[i], axis, start, length);
        return tsr_encoded_with(sc, with_length(t->shape, axis, length), tsr_tensor_packing(t),
                                parts);
    }
    if (t->read == read_concat)
        return slice_parts(sc, (const concatenation *)t, axis, start, length);
    uint64_t rows = axis == 0 ? joined_rows(t) : 0;
    if (rows)
        return tsr_tensor_reshape(
            sc, tsr_tensor_slice(sc, t->inputs[0], 0, start * rows, length * rows),
            with_length(t->shape, 0, length));
    const tsr_tensor *view = tsr_view_slice(sc, t, axis, start, length);
    return view ? view : select_from(sc, t, axis, NULL, start, length);
}

const tsr_tensor *tsr_tensor_gather(tsr_scope *sc, const tsr_tensor *t, size_t axis,
                                    const uint64_t *indices, size_t count)
{
    if (parts_follow(t, axis)) {
        const tsr_tensor *parts[TSR_MAX_PARTS];
        for (size_t i = 0; i < t->input_count; i++)
            parts[i] = tsr_tensor_gather(sc, t->inputs[i], axis, indices, count);
        return tsr_encoded_with(sc, with_length(t->shape, axis, count), tsr_tensor_packing(t),
                                parts);
    }

    /* A gather that undoes an earlier one leaves a slice of the original, or all of it. */
    const selection *earlier = t->read == read_selection ? (const selection *)t : NULL;
    bool consecutive = true, undoes = count && earlier && earlier->axis == axis;
    for (size_t i = 0; i < count; i++) {
        assert(axis < t->shape.rank && indices[i] < t->shape.dims[axis]);
        consecutive = consecutive && indices[i] == indices[0] + i;
        undoes = undoes && position(earlier, indices[i]) == position(earlier, indices[0]) + i;
    }
    if (undoes)
        return tsr_tensor_slice(sc, t->inputs[0], axis, position(earlier, indices[0]), count);
    if (tsr_tensor_is_zeros(t))
        return tsr_tensor_zeros(sc, t->dtype, with_length(t->shape, axis, count));
    if (consecutive)
        return tsr_tensor_slice(sc, t, axis, count ? indices[0] : 0, count);
    return select_from(sc, t, axis, indices, 0, count);
}
