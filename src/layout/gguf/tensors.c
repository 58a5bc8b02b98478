/* All of a model's tensors, from GGUF's and to them. */
#include "layout/gguf/tensors.h"

#include "base/context.h"
#include "layout/composer/composer.h"
#include "layout/naming.h"
#include "model/in_memory.h"
#include "quant/blocks.h"

/* ---- Biases --------------------------------------------------------------------------------- */

static bool applies_bias(const tsr_model *model, const tsr_module_spec *spec)
{
    return tsr_is_one_of(tsr_gguf_module(model, spec, 0),
                         tsr_architecture_of(model->family)->biases);
}

/* Few families' heads have a bias, but a GGUF file can give one where llama.cpp applies it. */
static bool may_have_bias(const tsr_model *model, const tsr_module_spec *spec)
{
    return spec->bias || (spec->role == TSR_HEAD && applies_bias(model, spec));
}

/* Where a config can switch it off, and in Qwen 2's attention. */
static bool may_lack_bias(const tsr_module_spec *spec)
{
    return *spec->bias || spec->role == TSR_Q || spec->role == TSR_K || spec->role == TSR_V;
}

void tsr_gguf_add_biases(tsr_scope *sc, tsr_model *model)
{
    for (size_t i = 0, count = model->tensors.count; i < count; i++) {
        tsr_entry weight = model->tensors.at[i];
        tsr_tensor_id id = tsr_model_identify(model, weight.name);
        if (!tsr_equal(id.suffix, "weight") || !tsr_module_has_bias(model, id.spec) ||
            !may_lack_bias(id.spec) || weight.tensor->shape.rank != 2)
            continue;
        id.suffix = "bias";
        tsr_table_add(
            sc, &model->tensors, tsr_model_name(sc, model, id),
            tsr_tensor_zeros(sc, weight.tensor->dtype, TSR_VECTOR(weight.tensor->shape.dims[0])));
    }
}

/* ---- Either way ----------------------------------------------------------------------------- */

static void reorder_for_rope(tsr_scope *sc, const tsr_model *model, tsr_table *canonical,
                             bool to_gguf)
{
    const tsr_dims *d = &model->dims;
    if (tsr_architecture_of(model->family)->interleaved && d->head_dim % 2 == 0 &&
        d->kv_heads <= d->heads &&
        tsr_model_observed_dims(model).widths[TSR_AXIS_Q] == tsr_dims_width(d, TSR_AXIS_Q))
        tsr_rope_reorder(sc, model, canonical, to_gguf);
}

/* A checkpoint may hold more than its config uses, such as an MLP beside the experts. */
static bool is_in_use(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    if (id.group < TSR_GROUP_DENSE || id.group == TSR_GROUP_BLOCK)
        return true;
    tsr_group mlp = tsr_model_mlp_group(sc, model, id.layer);
    if (id.group == TSR_GROUP_DENSE)
        return mlp == TSR_GROUP_DENSE || model->family->keeps_dense;
    bool is_expert = tsr_group_is_routed(id.group) && id.spec->role != TSR_ROUTER;
    return is_expert ? id.group == mlp : mlp != TSR_GROUP_DENSE;
}

/* ---- From GGUF ------------------------------------------------------------------------------ */

static bool has_place(const tsr_model *model, tsr_tensor_id id, const tsr_tensor *t)
{
    if (!id.spec || (id.group == TSR_GROUP_EXPERTS && t->shape.rank != 3))
        return false;
    bool is_bias = tsr_equal(id.suffix, "bias");
    if (!tsr_architecture_of(model->family)->is_tentative)
        return !is_bias || may_have_bias(model, id.spec);
    return id.layer < model->dims.layers &&
           (!is_bias || (id.spec->bias && applies_bias(model, id.spec)));
}

const char *tsr_gguf_first_unmapped(const tsr_model *model, const tsr_table *stored)
{
    TSR_EACH(const tsr_entry, entry, stored) {
        const tsr_tensor *t = entry->tensor;
        bool has_values =
            t->count && (tsr_dtype_is_wide_float(t->dtype) || tsr_dtype_is_blocks(t->dtype));
        if (!has_values || !(has_place(model, tsr_gguf_identify(model, entry->name), t) ||
                             tsr_is_one_of(entry->name, TSR_ROPE_TENSORS)))
            return entry->name;
    }
    return NULL;
}

static bool add_experts(tsr_scope *sc, tsr_model *model, tsr_tensor_id id, const tsr_tensor *stack)
{
    const uint64_t *dims = stack->shape.dims;
    if (dims[0] > TSR_MAX_EXPERTS || model->tensors.count + dims[0] > TSR_MAX_TENSORS)
        return tsr_fail(sc, "limit", model->path,
                        "the model has more than %d experts or %d tensors", TSR_MAX_EXPERTS,
                        TSR_MAX_TENSORS);
    for (id.expert = 0; id.expert < dims[0]; id.expert++)
        tsr_model_put(sc, model, id, tsr_stack_matrix(sc, stack, id.expert));
    return true;
}

/* Whether the pieces hold as many values as the tensor should. Nothing larger than the file is then
 * made on the word of its keys. */
static bool fill(const tsr_gguf_pieces *pieces, tsr_shape shape)
{
    uint64_t count = 0;
    for (size_t i = 0; i < pieces->count; i++)
        count += pieces->at[i] ? pieces->at[i]->count : 0;
    return count == tsr_shape_count(shape);
}

/* ggml takes no notice of leading axes of length 1. */
static bool are_alike(tsr_shape found, tsr_shape wanted)
{
    return tsr_shape_equal(found, wanted) ||
           (wanted.rank == 1 && tsr_shape_equal(found, TSR_MATRIX(1, wanted.dims[0])));
}

/* Of the tensor that the pieces make; NULL if one is absent, or has another shape than it should.
 */
static const tsr_tensor *joined(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id,
                                tsr_gguf_pieces pieces)
{
    tsr_shape shape = tsr_tensor_id_shape(model, &model->dims, id, pieces.at[0]);
    if (!shape.rank || !fill(&pieces, shape))
        return NULL;
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_gguf_pieces wanted = tsr_gguf_split(tmp, model, id, tsr_tensor_zeros(tmp, TSR_F32, shape));
    bool fit = true;
    for (size_t i = 0; fit && i < pieces.count; i++) {
        fit = pieces.at[i] && are_alike(pieces.at[i]->shape, wanted.at[i]->shape);
        if (fit)
            pieces.at[i] = tsr_tensor_reshape(sc, pieces.at[i], wanted.at[i]->shape);
    }
    tsr_scope_free(tmp);
    return fit ? tsr_gguf_join(sc, model, id, pieces) : NULL;
}

/* A tensor of one piece that does not fit is left for the model's check to speak of. */
static bool import_one(tsr_scope *sc, tsr_model *model, tsr_tensor_id id, const tsr_table *stored)
{
    tsr_strings names = tsr_gguf_names(sc, model, id);
    tsr_gguf_pieces pieces = {.count = names.count};
    for (size_t i = 0; i < names.count; i++) {
        const tsr_tensor *t = tsr_table_get(stored, names.at[i]);
        pieces.at[i] = t ? tsr_blocks_decode(sc, t, names.at[i]) : NULL;
    }
    const tsr_tensor *first = pieces.at[0];
    if (!first)
        return tsr_fail(sc, "duplicate-tensor", model->path,
                        "tensor %s is there under another spelling of its name", names.at[0]);
    if (id.group == TSR_GROUP_EXPERTS)
        return add_experts(sc, model, id, first);
    if (tsr_equal(names.at[0], "output.bias") &&
        !tsr_shape_equal(first->shape, TSR_VECTOR(model->dims.vocab)))
        return tsr_fail(sc, "shape-mismatch", model->path,
                        "tensor output.bias should have shape [%" PRIu64 "], and has %s",
                        model->dims.vocab, tsr_shape_text(sc, first->shape));
    const tsr_tensor *t = joined(sc, model, id, pieces);
    bool is_tentative = tsr_architecture_of(model->family)->is_tentative;
    if (!t && is_tentative)
        return tsr_fail(sc, "shape-mismatch", model->path, "the keys do not fit the shape of %s",
                        tsr_join(sc, &names, " or "));
    for (size_t i = 0; is_tentative && i < pieces.count; i++)
        if (!tsr_tensor_is_opaque(t) &&
            !tsr_tensor_require_values(sc, pieces.at[i], "rearrange it"))
            return false;
    if (!t)
        t = tsr_is_transposed(id) && first->shape.rank == 2 ? tsr_tensor_transpose(sc, first)
                                                            : first;
    tsr_model_put(sc, model, id, t);
    return true;
}

bool tsr_gguf_import(tsr_scope *sc, tsr_model *model, const tsr_table *stored)
{
    TSR_EACH(const tsr_entry, entry, stored) {
        size_t piece;
        tsr_tensor_id id = tsr_gguf_identify_piece(model, entry->name, &piece);
        if (!id.spec || piece)
            continue; /* RoPE's factors are in the config by now, and a piece comes with the first
                       */
        if (tsr_model_get(sc, model, id))
            return tsr_fail(sc, "duplicate-tensor", model->path,
                            "tensor %s is there under two names", entry->name);
        if (!import_one(sc, model, id, stored))
            return false;
        if (tsr_equal(id.suffix, "bias") && id.spec->bias && *id.spec->bias)
            tsr_config_set(sc, model, id.spec->bias, tsr_json_bool(sc, true));
    }
    tsr_gguf_add_biases(sc, model); /* llama.cpp lets each module have one or not */
    reorder_for_rope(sc, model, &model->tensors, false);
    return true;
}

/* ---- To GGUF -------------------------------------------------------------------------------- */

static const tsr_tensor *stack_experts(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    tsr_tensors experts = {0};
    bool alike = true;
    for (id.expert = 0; id.expert < model->dims.experts; id.expert++) {
        const tsr_tensor *t = tsr_model_get(sc, model, id);
        TSR_PUSH(
            sc, &experts,
            tsr_tensor_reshape(sc, t, (tsr_shape){3, {1, t->shape.dims[0], t->shape.dims[1]}}));
        alike &= t->dtype == experts.at[0]->dtype;
    }
    for (size_t i = 0; !alike && i < experts.count; i++)
        experts.at[i] = tsr_tensor_cast(sc, experts.at[i], TSR_F32, "of an expert");
    return tsr_tensor_concat(sc, experts.at, experts.count, 0);
}

static void export_one(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id, const tsr_tensor *t,
                       tsr_table *stored)
{
    if (id.expert > 0)
        return;
    tsr_strings names = tsr_gguf_names(sc, model, id);
    tsr_gguf_pieces pieces = tsr_gguf_split(
        sc, model, id, id.group == TSR_GROUP_EXPERTS ? stack_experts(sc, model, id) : t);
    for (size_t i = 0; i < pieces.count; i++)
        tsr_table_add(sc, stored, names.at[i], pieces.at[i]);
}

/* Such as the keys' matrix in a layer that borrows its keys. */
static bool is_spare(const tsr_model *model, tsr_tensor_id id)
{
    return model->family->spare && id.in_block && tsr_match_any(id.rest, model->family->spare) &&
           !(id.spec && tsr_module_is_in(model, id.spec, id.layer));
}

void tsr_gguf_omit_unwritten(tsr_scope *sc, tsr_model *model)
{
    tsr_table kept = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (!is_spare(model, tsr_model_identify(model, entry->name)))
            tsr_table_add(sc, &kept, entry->name, entry->tensor);
    model->tensors = kept;
    tsr_model_omit_buffers(sc, model);
}

bool tsr_gguf_export(tsr_scope *sc, const tsr_model *model, tsr_table *stored)
{
    tsr_table tensors = model->tensors;
    tensors.at = tsr_clone(sc, tensors.at, tensors.count, sizeof *tensors.at);
    reorder_for_rope(sc, model, &tensors, true);
    tsr_strings placeless = {0};
    TSR_EACH(const tsr_entry, entry, &tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        bool is_bias = tsr_equal(id.suffix, "bias") &&
                       (tsr_gguf_origin(model) ? may_have_bias(model, id.spec) : !!id.spec->bias);
        if (id.spec && tsr_module_is_in(model, id.spec, id.layer) && is_in_use(sc, model, id) &&
            (is_bias ? applies_bias(model, id.spec) : tsr_equal(id.suffix, "weight")))
            export_one(sc, model, id, entry->tensor, stored);
        else if (!tsr_is_derived_buffer(entry->name) && !is_spare(model, id) &&
                 !(is_bias && tsr_tensor_is_zeros(entry->tensor)))
            TSR_PUSH(sc, &placeless, entry->name);
    }
    if (tsr_has_masks(model))
        return tsr_fail(sc, "cannot-express", model->path,
                        "GGUF has no place for %s" TSR_FIX TSR_MASKS_FIX,
                        tsr_join_some(sc, &placeless));
    return !placeless.count || tsr_gguf_cannot_have(sc, model, tsr_join_some(sc, &placeless));
}
