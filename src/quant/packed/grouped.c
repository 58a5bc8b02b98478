/* Reading values from codes and their groups' numbers. */
#include "quant/packed/grouped.h"

#include <assert.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/str.h"
#include "kernel/codes.h"
#include "tensor/recipe.h"

typedef struct {
    tsr_tensor tensor;
    tsr_grouped of;
    const tsr_decoders *decode;
} decoding;

static uint64_t group_count(const tsr_grouped *g)
{
    return g->scales->shape.dims[1];
}

/* ---- g_idx ---------------------------------------------------------------------------------- */

/* Every read asks this, so it is written for the compiler's vectoriser. */
static bool all_within(const int32_t *groups, size_t count, uint64_t least, uint64_t range)
{
    uint32_t from = (uint32_t)least, most = (uint32_t)tsr_min(range - 1, INT32_MAX), outside = 0;
    for (; count >= TSR_CODE_RUN; count -= TSR_CODE_RUN, groups += TSR_CODE_RUN)
        for (size_t i = 0; i < TSR_CODE_RUN; i++)
            outside |= (uint32_t)groups[i] - from > most;
    for (size_t i = 0; i < count; i++)
        outside |= (uint32_t)groups[i] - from > most;
    return !outside;
}

static bool read_g_idx(tsr_scope *sc, const tsr_grouped *g, uint64_t first, size_t count,
                       int32_t *out, bool *in_order)
{
    if (!tsr_tensor_read(sc, g->g_idx, first, count, out))
        return false;
    *in_order = true;
    for (size_t i = 0, run; *in_order && i < count; i += run) {
        uint64_t group = (first + i) / g->group_size;
        run = tsr_min(count - i, g->group_size - (first + i) % g->group_size);
        *in_order = all_within(out + i, run, group, 1);
    }
    if (*in_order || all_within(out, count, 0, group_count(g)))
        return true;
    for (size_t i = 0; i < count; i++)
        if ((uint32_t)out[i] >= group_count(g))
            return tsr_fail(sc, "corrupt", g->path,
                            "the g_idx of %s puts input %" PRIu64 " in group %" PRId32
                            ", but there are scales for only %" PRIu64 " groups" TSR_FIX
                            "download or quantise the model again",
                            g->name, first + i, out[i], group_count(g));
    return true;
}

bool tsr_grouped_check_order(tsr_scope *sc, const tsr_grouped *g, bool *in_order)
{
    *in_order = true;
    if (!g->g_idx)
        return true;
    int32_t *groups = tsr_scratch(sc, tsr_min(g->g_idx->count, TSR_READ_ELEMENTS) * sizeof *groups);
    bool ok = true, is_part_in_order = true;
    for (uint64_t at = 0; ok && at < g->g_idx->count; at += TSR_READ_ELEMENTS) {
        ok = read_g_idx(sc, g, at, tsr_min(TSR_READ_ELEMENTS, g->g_idx->count - at), groups,
                        &is_part_in_order);
        *in_order &= is_part_in_order;
    }
    tsr_scratch_release(sc, groups);
    return ok;
}

typedef struct {
    tsr_tensor tensor;
    uint64_t group_size;
} ordering;

static bool read_ordered(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                         void *out)
{
    (void)sc;
    for (size_t i = 0; i < count; i++)
        ((int32_t *)out)[i] = (int32_t)((first + i) / ((const ordering *)t)->group_size);
    return true;
}

const tsr_tensor *tsr_groups_in_order(tsr_scope *sc, uint64_t columns, uint64_t group_size)
{
    ordering *o = tsr_recipe_new(sc, sizeof *o, "groups", read_ordered, TSR_I32,
                                 TSR_VECTOR(columns), NULL, 0);
    o->group_size = group_size;
    tsr_recipe_mix(&o->tensor, &group_size, sizeof group_size);
    return &o->tensor;
}

/* ---- Values --------------------------------------------------------------------------------- */

static const float *read_floats(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count,
                                bool *ok)
{
    if (!t)
        return NULL;
    float *values = tsr_scratch(sc, count * sizeof *values);
    *ok = *ok && tsr_read_floats(sc, t, t->dtype, first, count, values);
    return values;
}

static const float *read_zeros(tsr_scope *sc, const tsr_grouped *g, uint64_t first, size_t count,
                               bool *ok)
{
    if (g->table)
        return NULL;
    float *zeros = tsr_scratch(sc, count * sizeof *zeros);
    uint8_t *stored = tsr_scratch(sc, count);
    if (g->zeros)
        *ok = *ok && tsr_tensor_read(sc, g->zeros, first, count, stored);
    else
        memset(stored, g->offsets ? 0 : 1 << (g->bits - 1), count);
    for (size_t i = 0; *ok && i < count; i++)
        zeros[i] = stored[i];
    return zeros;
}

static tsr_code_groups from_group(tsr_code_groups all, size_t group)
{
    all.scales += group;
    all.zeros = all.zeros ? all.zeros + group : NULL;
    all.offsets = all.offsets ? all.offsets + group : NULL;
    return all;
}

static const tsr_scale_and_zero *side_by_side(tsr_scope *sc, tsr_code_groups all, size_t count)
{
    tsr_scale_and_zero *pairs = tsr_scratch(sc, count * sizeof *pairs);
    for (size_t i = 0; i < count; i++)
        pairs[i] = (tsr_scale_and_zero){all.scales[i], all.zeros[i]};
    return pairs;
}

static bool read_values(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    const decoding *d = (const decoding *)t;
    const tsr_grouped *g = &d->of;
    uint64_t columns = t->shape.dims[1], groups = group_count(g), last = first + count - 1;
    uint8_t *codes = tsr_scratch(sc, count);
    bool ok = tsr_tensor_read(sc, g->codes, first, count, codes), in_order = true;

    bool is_one_row = first / columns == last / columns;
    uint64_t left = is_one_row ? first % columns : 0, width = is_one_row ? count : columns;
    int32_t *g_idx = g->g_idx ? tsr_scratch(sc, width * sizeof *g_idx) : NULL;
    ok = ok && (!g_idx || read_g_idx(sc, g, left, width, g_idx, &in_order));

    uint64_t start = first / columns * groups + (in_order ? first % columns / g->group_size : 0),
             end =
                 last / columns * groups + (in_order ? last % columns / g->group_size + 1 : groups);
    tsr_code_groups all = {.size = g->group_size};
    all.scales = read_floats(sc, g->scales, start, end - start, &ok);
    all.zeros = read_zeros(sc, g, start, end - start, &ok);
    all.offsets = read_floats(sc, g->offsets, start, end - start, &ok);
    all.table = read_floats(sc, g->table, 0, 16, &ok);
    const tsr_scale_and_zero *pairs = ok && !in_order ? side_by_side(sc, all, end - start) : NULL;

    for (size_t done = 0, run; ok && done < count; done += run) {
        uint64_t row = (first + done) / columns, column = (first + done) % columns,
                 within = in_order ? column % g->group_size : 0;
        run = tsr_min(tsr_min(count - done, columns - column),
                      within ? g->group_size - within : columns);
        if (in_order) {
            tsr_code_groups own = from_group(all, row * groups + column / g->group_size - start);
            d->decode->in_order((float *)out + done, codes + done, run, &own);
        } else {
            d->decode->by_g_idx((float *)out + done, codes + done, run,
                                pairs + (row * groups - start), g_idx + (column - left));
        }
    }
    tsr_scratch_release(sc, codes);
    return ok;
}

const tsr_tensor *tsr_grouped_values(tsr_scope *sc, const tsr_grouped *g)
{
    tsr_shape shape = g->codes->shape;
    assert(tsr_shape_equal(g->scales->shape,
                           TSR_MATRIX(shape.dims[0], tsr_ceil_div(shape.dims[1], g->group_size))));
    assert(!g->table || (g->bits <= 4 && g->table->count == 16));
    assert(!g->g_idx || (!g->table && !g->offsets));
    const tsr_tensor *all[] = {g->codes, g->scales, g->zeros, g->offsets, g->table, g->g_idx},
                     *inputs[TSR_COUNT(all)];
    uint64_t present = 0;
    size_t count = 0;
    for (size_t i = 0; i < TSR_COUNT(all); i++) {
        present = present << 1 | (all[i] != NULL);
        if (all[i])
            inputs[count++] = all[i];
    }
    decoding *d =
        tsr_recipe_new(sc, sizeof *d, "grouped", read_values, TSR_F32, shape, inputs, count);
    d->of = *g;
    d->decode = tsr_decoders_best();
    tsr_recipe_mix(&d->tensor, (uint64_t[]){g->bits, g->group_size, present}, 3 * sizeof present);
    return &d->tensor;
}

const tsr_grouped *tsr_grouped_of(const tsr_tensor *weight)
{
    const tsr_tensor *values =
        tsr_tensor_packing(weight) ? tsr_tensor_packing(weight)->values : NULL;
    if (values && tsr_tensor_untransposed(values))
        values = tsr_tensor_untransposed(values);
    return values && values->read == read_values ? &((const decoding *)values)->of : NULL;
}

const tsr_tensor *tsr_grouped_zeros(tsr_scope *sc, const tsr_grouped *g)
{
    return g->zeros
               ? g->zeros
               : tsr_tensor_filled(sc, TSR_U8, g->scales->shape, (uint8_t)(1U << (g->bits - 1)));
}
