/* Trained weights as tensors: views of the file that they were written to, in the model's form. */
#include "train/masters.h"

bool tsr_masters_write(tsr_scope *sc, const tsr_masters *m, tsr_file *file, bool gradients)
{
    TSR_EACH(const tsr_trainable, t, &m->trainables)
        if (!tsr_stored_append(sc, gradients ? t->gradient : t->values, file))
            return false;
    return true;
}

static const tsr_tensor *piece_at(tsr_scope *sc, const tsr_trainable *t, const tsr_file *file,
                                  uint64_t offset)
{
    size_t rows = t->values.place.rows, columns = t->values.place.columns;
    tsr_shape shape = tsr_trainable_is_vector(t) ? TSR_VECTOR(columns) : TSR_MATRIX(rows, columns);
    tsr_weight_ref ref = t->param->parts[t->part];
    const tsr_tensor *piece = tsr_row_order_apply(
        sc, ref.order, tsr_tensor_view(sc, TSR_F32, shape, file, offset, NULL), 0, true);
    bool is_transposed = shape.rank == 2 && !t->tuning.group && tsr_is_transposed(ref.id);
    return is_transposed ? tsr_tensor_transpose(sc, piece) : piece;
}

static bool has_factors(const tsr_masters *m, size_t tensor)
{
    return m->tunings && m->tunings[tensor].group;
}

tsr_table tsr_masters_view(tsr_scope *sc, const tsr_masters *m, const tsr_file *file)
{
    const tsr_model *model = m->net->model;
    tsr_tensors *pieces = TSR_ARRAY(sc, tsr_tensors, model->tensors.count);
    uint64_t offset = 0;
    TSR_EACH(const tsr_trainable, t, &m->trainables) {
        const tsr_tensor *piece = piece_at(sc, t, file, offset);
        TSR_PUSH(sc, &pieces[t->tensor], piece);
        offset += tsr_tensor_bytes(piece);
    }
    tsr_table trained = {0};
    for (size_t i = 0; i < model->tensors.count; i++) {
        if (!pieces[i].count)
            continue;
        const tsr_entry *entry = &model->tensors.at[i];
        const tsr_tensor *whole = tsr_tensor_concat(sc, pieces[i].at, pieces[i].count, 0);
        tsr_table_add(sc, &trained, entry->name,
                      has_factors(m, i) ? whole
                                        : tsr_tensor_reshape(sc, whole, entry->tensor->shape));
    }
    return trained;
}

tsr_model *tsr_masters_model(tsr_scope *sc, const tsr_masters *m, const tsr_table *trained)
{
    tsr_model *model = tsr_model_copy(sc, m->net->model);
    for (size_t i = 0; i < model->tensors.count; i++) {
        tsr_entry *entry = &model->tensors.at[i];
        const tsr_tensor *t = tsr_table_get(trained, entry->name);
        if (!t || has_factors(m, i))
            continue;
        float gain_offset = tsr_gain_offset(model, tsr_model_identify(model, entry->name));
        if (gain_offset != 0)
            t = tsr_tensor_offset(sc, t, -gain_offset);
        entry->tensor = tsr_tensor_cast(sc, t, entry->tensor->dtype, entry->name);
    }
    if (tsr_model_is_tied(model) && tsr_model_outer(sc, model, TSR_HEAD))
        tsr_model_put(sc, model, tsr_model_role(model, TSR_HEAD, 0),
                      tsr_model_outer(sc, model, TSR_EMBEDDING));
    return model;
}
