/* Quantised weights in the walk's log. Their blocks are made of the inputs that stay, so the codes
 * are as narrow as the result will be, and the model sees their values with zeros in between. */
#include "compress/layerwise/store.h"

static const tsr_quant_type *type_of(const tsr_layerwise *w, const tsr_entry *entry)
{
    return &tsr_type_plan_get(&w->spec->types, entry->name)->type;
}

/* The flags that apply to a matrix: the whole tensor, or one expert of a stack. */
static const bool *kept_for(const tsr_layerwise *w, const tsr_entry *entry, size_t piece)
{
    tsr_tensor_id id = tsr_model_identify(w->model, entry->name);
    id.expert = id.group == TSR_GROUP_STACKED ? piece : id.expert;
    return id.in_block ? w->kept.flags[tsr_kept_index(w->model, id)] : NULL;
}

/* ---- During the walk ------------------------------------------------------------------------ */

static const tsr_tensor *widen(tsr_scope *sc, const tsr_tensor *values, size_t axis,
                               const bool *kept, size_t width)
{
    tsr_shape line = values->shape;
    line.dims[axis] = 1;
    uint64_t *places = TSR_ARRAY(sc, uint64_t, width), next = 0;
    for (size_t i = 0; i < width; i++)
        places[i] = kept[i] ? next++ : values->shape.dims[axis];
    const tsr_tensor *parts[] = {values, tsr_tensor_zeros(sc, TSR_F32, line)};
    return tsr_tensor_gather(sc, tsr_tensor_concat(sc, parts, TSR_COUNT(parts), axis), axis, places,
                             width);
}

static size_t count_kept(const bool *kept, size_t width)
{
    size_t count = 0;
    for (size_t i = 0; kept && i < width; i++)
        count += kept[i];
    return count;
}

bool tsr_record_take_codes(tsr_layerwise *w, tsr_record r, uint64_t *offset)
{
    tsr_scope *sc = w->sc;
    const tsr_entry *entry = &w->model->tensors.at[r.index];
    const tsr_quant_type *type = type_of(w, entry);
    uint64_t inputs;
    if (!tsr_file_read(sc, w->step->log, *offset, sizeof inputs, &inputs))
        return false;
    if (!tsr_quant_type_has_codes(type))
        return tsr_log_refuse(w);

    tsr_shape shape = tsr_record_shape(w, r);
    size_t axis = !tsr_is_transposed(tsr_model_identify(w->model, entry->name)), /* of the inputs */
        width = shape.dims[shape.rank - 2 + axis], outputs = shape.dims[shape.rank - 1 - axis];
    const bool *kept = inputs != width ? kept_for(w, entry, r.first) : NULL;
    if (inputs != (kept ? count_kept(kept, width) : width))
        return tsr_log_refuse(w);

    tsr_codec codec = tsr_codec_of(w->tmp, type, inputs);
    *offset += sizeof inputs;
    tsr_codes codes = tsr_codes_view(sc, &codec, outputs, w->step->log, *offset);
    *offset += tsr_codes_bytes(&codec, outputs);
    TSR_PUSH(w->tmp, &w->codes[r.index], codes);
    const tsr_tensor *values = tsr_tensor_dequantize(
        sc, tsr_codes_weight(sc, type, w->model, entry->name, codes), TSR_F32, entry->name);
    values = kept ? widen(sc, values, axis, kept, width) : values;
    tsr_record_splice(w, r, tsr_tensor_reshape(sc, values, shape));
    return true;
}

bool tsr_layerwise_store_codes(tsr_scope *sc, tsr_layerwise *w, tsr_weight_ref ref,
                               const tsr_codec *codec, tsr_bytes stored)
{
    tsr_record r = tsr_record_for(sc, w, TSR_NEW_CODES, ref);
    uint64_t inputs = codec->inputs, offset = w->step->log->size + sizeof r;
    return tsr_log_append(sc, w, &r, sizeof r) && tsr_log_append(sc, w, &inputs, sizeof inputs) &&
           tsr_log_append(sc, w, stored.at, stored.size) && tsr_record_take_codes(w, r, &offset);
}

/* ---- At its end ----------------------------------------------------------------------------- */

/* One of the arrays of all the pieces, without the outputs that go. */
static const tsr_tensor *join_array(const tsr_layerwise *w, size_t index, size_t array)
{
    tsr_scope *sc = w->sc;
    const tsr_entry *entry = &w->model->tensors.at[index];
    const tsr_code_pieces *pieces = &w->codes[index];
    tsr_tensor_id id = tsr_model_identify(w->model, entry->name);
    tsr_tensors parts = {0};
    for (size_t i = 0; i < pieces->count; i++) {
        const tsr_tensor *t = tsr_keep_outputs(sc, w->model, w->spec, id,
                                               pieces->at[i].arrays[array], kept_for(w, entry, i));
        if (id.group == TSR_GROUP_STACKED)
            t = tsr_tensor_reshape(sc, t, (tsr_shape){3, {1, t->shape.dims[0], t->shape.dims[1]}});
        TSR_PUSH(sc, &parts, t);
    }
    return tsr_tensor_concat(sc, parts.at, parts.count, 0);
}

/* Whether it is to have codes and has none, as in a sublayer that is dropped. */
static bool is_left_over(const tsr_layerwise *w, size_t index)
{
    const tsr_entry *entry = &w->model->tensors.at[index];
    return !w->codes[index].count && tsr_quant_type_has_codes(type_of(w, entry)) &&
           tsr_model_identify(w->model, entry->name).in_block;
}

bool tsr_layerwise_finish(tsr_layerwise *w, const tsr_model *source)
{
    tsr_table *tensors = &w->model->tensors;
    tsr_codes *whole = TSR_ARRAY(w->tmp, tsr_codes, tensors->count);
    for (size_t i = 0; i < tensors->count; i++) {
        tsr_entry *entry = &tensors->at[i];
        if (is_left_over(w, i))
            entry->tensor = tsr_table_get(&source->tensors, entry->name);
        for (; w->codes[i].count && whole[i].count < w->codes[i].at->count; whole[i].count++)
            whole[i].arrays[whole[i].count] = join_array(w, i, whole[i].count);
    }
    if (!tsr_model_prune_width(w->sc, w->model, w->spec, w->kept))
        return false;
    for (size_t i = 0; i < tensors->count; i++) {
        tsr_entry *entry = &tensors->at[i];
        if (whole[i].count)
            entry->tensor =
                tsr_codes_weight(w->sc, type_of(w, entry), w->model, entry->name, whole[i]);
        else if (is_left_over(w, i))
            entry->tensor = tsr_weight_rounded(w->sc, type_of(w, entry), w->model, entry);
    }
    return true;
}
