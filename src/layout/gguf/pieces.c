/* The form that GGUF gives a canonical tensor. Its matrices are turned to [out, in], its rows put
 * into llama.cpp's order, its values into those that llama.cpp computes with, and then it is cut
 * into pieces. Reading takes the same steps backwards. */
#include "layout/gguf/tensors.h"

#include <math.h>

#include "model/in_memory.h"
#include "quant/blocks.h"
#include "tensor/recipe.h"

/* ---- Orders --------------------------------------------------------------------------------- */

/* For each place in GGUF, the canonical one. A zeroed order moves nothing. */
typedef TSR_VEC(uint64_t) order;

/* The canonical rows are `groups` runs of `stride`. Appends `length` of each, from `start` on. */
static void take_from_each(tsr_scope *sc, order *o, uint64_t groups, uint64_t stride,
                           uint64_t start, uint64_t length)
{
    for (uint64_t group = 0; group < groups; group++)
        for (uint64_t i = 0; i < length; i++)
            TSR_PUSH(sc, o, group * stride + start + i);
}

/* From groups that each have a run of every one of these widths, to all the first runs, then all
 * the second, and so on. A 0 ends the widths. */
static order by_kind(tsr_scope *sc, uint64_t groups, const uint64_t *widths)
{
    uint64_t stride = 0;
    for (const uint64_t *width = widths; *width; width++)
        stride += *width;
    order o = {0};
    for (uint64_t start = 0; *widths; start += *widths++)
        take_from_each(sc, &o, groups, stride, start, *widths);
    return o;
}

static bool tiles_heads(const tsr_model *model)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    uint64_t keys = model->dims.delta.key_heads;
    return architecture && architecture->tiles_heads && keys > 1 &&
           keys < model->dims.delta.value_heads;
}

/* llama.cpp's Qwen3.5 has every key head's first value head, then every key head's second. */
static order tiled(tsr_scope *sc, const tsr_model *model, tsr_axis axis)
{
    const tsr_dims *d = &model->dims;
    order o = {0};
    if (!tiles_heads(model) ||
        (axis != TSR_AXIS_DELTA_HEADS && axis != TSR_AXIS_DELTA_V && axis != TSR_AXIS_DELTA_QKV))
        return o;
    uint64_t head = axis == TSR_AXIS_DELTA_HEADS ? 1 : d->delta.value_dim,
             group = d->delta.value_heads / d->delta.key_heads * head,
             before = tsr_dims_width(d, axis) - d->delta.value_heads * head;
    take_from_each(sc, &o, 1, 0, 0, before);
    for (uint64_t start = 0; start < group; start += head)
        take_from_each(sc, &o, d->delta.key_heads, group, before + start, head);
    return o;
}

static order row_order(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    const tsr_dims *d = &model->dims;
    tsr_role role = id.spec->role;
    if (role == TSR_QKV && model->family->qkv_by_head)
        return by_kind(sc, d->heads, (uint64_t[]){d->head_dim, d->head_dim, d->head_dim, 0});
    if (role == TSR_STACKED_GATE_UP && model->family->interleaves_gate)
        return by_kind(sc, tsr_dims_width(d, tsr_module_outputs(id.spec)) / 2,
                       (uint64_t[]){1, 1, 0});
    if (role == TSR_KV_UP)
        return by_kind(sc, d->heads, (uint64_t[]){d->mla.plain_dim, d->mla.v_dim, 0});
    if (role != TSR_DELTA_QKVZ)
        return tiled(sc, model, id.spec->axes[0]);
    uint64_t keys = d->delta.key_dim,
             values = d->delta.value_heads / d->delta.key_heads * d->delta.value_dim;
    return by_kind(sc, d->delta.key_heads, (uint64_t[]){keys, keys, values, values, 0});
}

static const tsr_tensor *reordered(tsr_scope *sc, const tsr_tensor *t, size_t axis, order o,
                                   bool to_gguf)
{
    uint64_t *places = to_gguf ? o.at : TSR_ARRAY(sc, uint64_t, o.count);
    for (size_t i = 0; !to_gguf && i < o.count; i++)
        places[o.at[i]] = i;
    return o.count ? tsr_tensor_gather(sc, t, axis, places, o.count) : t;
}

static bool moves_inputs(const tsr_model *model, tsr_tensor_id id)
{
    return id.spec->role == TSR_ATTN_OUT && tsr_module_inputs(id.spec) == TSR_AXIS_DELTA_V &&
           tiles_heads(model);
}

uint64_t tsr_gguf_row_length(const tsr_model *model, tsr_tensor_id id)
{
    tsr_dims d = tsr_dims_for(model, &model->dims, id);
    return tsr_dims_width(&d, id.spec->axes[tsr_module_rank(id.spec) - 1 - tsr_is_transposed(id)]);
}

uint64_t tsr_gguf_block_run(const tsr_model *model, tsr_tensor_id id)
{
    return id.spec->role == TSR_KV_UP ? 1
           : moves_inputs(model, id)  ? model->dims.delta.value_dim
                                      : tsr_gguf_row_length(model, id);
}

/* Blocks that lie within a head move as they are. */
const tsr_tensor *tsr_gguf_order_inputs(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id,
                                        const tsr_tensor *t, bool to_gguf)
{
    if (!moves_inputs(model, id))
        return t;
    order o = tiled(sc, model, TSR_AXIS_DELTA_V);
    const tsr_tensor *blocks = tsr_tensor_stored(t);
    uint64_t values = tsr_dtypes[blocks->dtype].values;
    if (!tsr_dtype_is_blocks(blocks->dtype) || model->dims.delta.value_dim % values)
        return reordered(sc, t, 1, o, to_gguf);
    o.count /= values;
    for (size_t i = 0; i < o.count; i++)
        o.at[i] = o.at[i * values] / values;
    return tsr_blocks_decode(sc, reordered(sc, blocks, 1, o, to_gguf), tsr_tensor_packing(t)->name);
}

/* ---- Values --------------------------------------------------------------------------------- */

static bool read_rates(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    bool ok = tsr_tensor_read(sc, t->inputs[0], first, count, out);
    for (float *x = out; ok && count--; x++)
        *x = -expf(*x);
    return ok;
}

static bool read_logs(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    bool ok = tsr_tensor_read(sc, t->inputs[0], first, count, out);
    for (float *x = out; ok && count--; x++)
        *x = logf(-*x);
    return ok;
}

/* GGUF has whole gains, and -exp(A_log). */
static const tsr_tensor *revalued(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id,
                                  const tsr_tensor *t, bool to_gguf)
{
    float offset = tsr_gain_offset(model, id);
    if (id.spec->role != TSR_DELTA_A_LOG)
        return offset != 0 ? tsr_tensor_offset(sc, t, to_gguf ? offset : -offset) : t;
    t = tsr_tensor_cast(sc, t, TSR_F32, "A_log");
    return tsr_recipe_new(sc, sizeof *t, to_gguf ? "rates" : "logs",
                          to_gguf ? read_rates : read_logs, TSR_F32, t->shape, &t, 1);
}

/* ---- Shapes --------------------------------------------------------------------------------- */

static const tsr_tensor *turned(tsr_scope *sc, tsr_tensor_id id, const tsr_tensor *t)
{
    return tsr_equal(id.suffix, "weight") ? tsr_weight_flip(sc, id, t) : t;
}

/* Takes out an axis that is always 1, or puts it back. */
static const tsr_tensor *squeezed(tsr_scope *sc, tsr_role role, const tsr_tensor *t, bool to_gguf)
{
    uint64_t first = t->shape.dims[0], last = t->shape.dims[t->shape.rank - 1];
    if (role == TSR_DELTA_CONV)
        return tsr_tensor_reshape(
            sc, t, to_gguf ? TSR_MATRIX(first, last) : (tsr_shape){3, {first, 1, last}});
    if (role == TSR_SHARED_ROUTER)
        return tsr_tensor_reshape(sc, t, to_gguf ? TSR_VECTOR(last) : TSR_MATRIX(1, last));
    return t;
}

static size_t row_axis(tsr_tensor_id id)
{
    return id.group == TSR_GROUP_STACKED && id.spec->role != TSR_ROUTER;
}

/* Of a piece that is not the last, which has the rest. */
static uint64_t piece_rows(const tsr_dims *d, tsr_role role, size_t piece, uint64_t rows)
{
    switch (role) {
    case TSR_QKV: return tsr_dims_width(d, piece ? TSR_AXIS_KV : TSR_AXIS_Q);
    case TSR_KV_UP: return d->heads * d->mla.plain_dim;
    case TSR_DELTA_QKVZ: return tsr_dims_width(d, TSR_AXIS_DELTA_QKV);
    default: return rows / 2;
    }
}

/* Latent attention's keys and values are stacks with a matrix for each head. That of the keys is
 * transposed, since llama.cpp takes the queries to the latent with it. */
static void stack_heads(tsr_scope *sc, uint64_t heads, tsr_gguf_pieces *pieces)
{
    for (size_t i = 0; i < pieces->count; i++) {
        const uint64_t *dims = pieces->at[i]->shape.dims;
        pieces->at[i] = tsr_tensor_reshape(sc, pieces->at[i],
                                           (tsr_shape){3, {heads, dims[0] / heads, dims[1]}});
    }
    pieces->at[0] = tsr_stack_transpose(sc, pieces->at[0]);
}

static void unstack_heads(tsr_scope *sc, tsr_gguf_pieces *pieces)
{
    pieces->at[0] = tsr_stack_transpose(sc, pieces->at[0]);
    for (size_t i = 0; i < pieces->count; i++) {
        const uint64_t *dims = pieces->at[i]->shape.dims;
        pieces->at[i] =
            tsr_tensor_reshape(sc, pieces->at[i], TSR_MATRIX(dims[0] * dims[1], dims[2]));
    }
}

/* ---- Both ways ------------------------------------------------------------------------------ */

/* The values of a joined tensor whose pieces could not be had from those again. Its inputs are the
 * values, then the pieces. */
static bool read_joined(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    return tsr_tensor_read(sc, t->inputs[0], first, count, out);
}

static const tsr_tensor *remembering(tsr_scope *sc, const tsr_tensor *t, tsr_gguf_pieces pieces)
{
    const tsr_tensor *inputs[] = {t, pieces.at[0], pieces.at[1], pieces.at[2]};
    return tsr_recipe_new(sc, sizeof *t, "joined", read_joined, t->dtype, t->shape, inputs,
                          1 + pieces.count);
}

tsr_gguf_pieces tsr_gguf_split(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id,
                               const tsr_tensor *t)
{
    tsr_gguf_pieces pieces = {0};
    if (t->read == read_joined) {
        for (; 1 + pieces.count < t->input_count; pieces.count++)
            pieces.at[pieces.count] = t->inputs[1 + pieces.count];
        return pieces;
    }
    size_t axis = row_axis(id);
    t = reordered(sc, turned(sc, id, t), axis, row_order(sc, model, id), true);
    t = revalued(sc, model, id, tsr_gguf_order_inputs(sc, model, id, t, true), true);
    t = squeezed(sc, id.spec->role, t, true);
    for (uint64_t start = 0, rows = t->shape.dims[axis], length; start < rows; start += length) {
        length = tsr_gguf_module(model, id.spec, pieces.count + 1)
                     ? piece_rows(&model->dims, id.spec->role, pieces.count, rows)
                     : rows - start;
        pieces.at[pieces.count++] = tsr_tensor_slice(sc, t, axis, start, length);
    }
    if (id.spec->role == TSR_KV_UP)
        stack_heads(sc, model->dims.heads, &pieces);
    return pieces;
}

const tsr_tensor *tsr_gguf_join(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id,
                                tsr_gguf_pieces pieces)
{
    tsr_role role = id.spec->role;
    tsr_gguf_pieces parts = pieces;
    if (role == TSR_KV_UP)
        unstack_heads(sc, &parts);
    bool alike = true;
    for (size_t i = 1; i < parts.count; i++)
        alike &= tsr_tensor_stored(pieces.at[i])->dtype == tsr_tensor_stored(pieces.at[0])->dtype;
    for (size_t i = 0; !alike && i < parts.count; i++)
        parts.at[i] = tsr_tensor_cast(sc, parts.at[i], TSR_F32, "in pieces");

    size_t axis = row_axis(id);
    const tsr_tensor *t = tsr_tensor_concat(sc, parts.at, parts.count, axis);
    t = revalued(sc, model, id, squeezed(sc, role, t, false), false);
    t = tsr_gguf_order_inputs(sc, model, id, t, false);
    t = reordered(sc, t, axis, row_order(sc, model, id), false);
    bool is_decoded = tsr_tensor_packing(pieces.at[0]) && !tsr_tensor_packing(t);
    t = turned(sc, id, t);
    return !alike || is_decoded || role == TSR_DELTA_A_LOG ? remembering(sc, t, pieces) : t;
}
