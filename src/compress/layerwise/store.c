/* The walk's log, which holds the new weights and lets a later run resume. It is a list of records,
 * each a header and then one of these:
 *
 *     new values    of a tensor, in its dtype
 *     kept inputs   a byte for each of an output projection's inputs, 1 if it stays
 *     codes         the number of a matrix's inputs that stay, then its codes and scales
 *
 * The engine reads the weights back from it, so later blocks see their rounding. */
#include "compress/layerwise/store.h"

#include "base/checked.h"
#include "base/context.h"
#include "engine/weight_io.h"

bool tsr_log_append(tsr_scope *sc, const tsr_layerwise *w, const void *bytes, size_t size)
{
    return tsr_scratch_write(sc, w->step->log, w->step->log->size, bytes, size);
}

tsr_record tsr_record_for(tsr_scope *sc, const tsr_layerwise *w, uint64_t kind, tsr_weight_ref ref)
{
    const char *name = tsr_model_name(sc, w->model, ref.id);
    return (tsr_record){kind, tsr_map_get(&w->model->tensors.by_name, tsr_bytes_of(name)),
                        ref.first, ref.count};
}

tsr_shape tsr_record_shape(const tsr_layerwise *w, tsr_record r)
{
    tsr_shape shape = w->model->tensors.at[r.index].tensor->shape;
    shape.dims[0] = r.count ? r.count : shape.dims[0];
    return shape;
}

void tsr_record_splice(tsr_layerwise *w, tsr_record r, const tsr_tensor *fresh)
{
    tsr_entry *entry = &w->model->tensors.at[r.index];
    const tsr_tensor *old = entry->tensor, *parts[3];
    uint64_t end = r.first + fresh->shape.dims[0];
    size_t count = 0;
    if (r.first)
        parts[count++] = tsr_tensor_slice(w->sc, old, 0, 0, r.first);
    parts[count++] = fresh;
    if (end < old->shape.dims[0])
        parts[count++] = tsr_tensor_slice(w->sc, old, 0, end, old->shape.dims[0] - end);
    entry->tensor = tsr_tensor_concat(w->sc, parts, count, 0);
}

/* Has the model read the record's values from `offset`, and returns their size. */
static uint64_t take_values(tsr_layerwise *w, tsr_record r, uint64_t offset)
{
    const tsr_tensor *fresh = tsr_tensor_view(w->sc, w->model->tensors.at[r.index].tensor->dtype,
                                              tsr_record_shape(w, r), w->step->log, offset, NULL);
    tsr_record_splice(w, r, fresh);
    return tsr_tensor_bytes(fresh);
}

bool tsr_layerwise_store(tsr_scope *sc, tsr_layerwise *w, tsr_weight_ref ref, tsr_matrix values)
{
    tsr_file *log = w->step->log;
    tsr_record r = tsr_record_for(sc, w, TSR_NEW_VALUES, ref);
    uint64_t offset = log->size + sizeof r;
    if (!tsr_log_append(sc, w, &r, sizeof r) ||
        !tsr_matrix_append(sc, w->solving.numeric_errors, w->backend, log, values,
                           &w->model->tensors.at[r.index]))
        return false;
    take_values(w, r, offset);
    return true;
}

bool tsr_layerwise_store_kept(tsr_scope *sc, const tsr_layerwise *w, size_t index, size_t inputs)
{
    tsr_record r = {TSR_KEPT_INPUTS, index, 0, inputs};
    return tsr_log_append(sc, w, &r, sizeof r) &&
           tsr_log_append(sc, w, w->kept.flags[index], inputs);
}

/* ---- Replaying ------------------------------------------------------------------------------ */

static bool fits(const tsr_layerwise *w, tsr_record r)
{
    const tsr_table *tensors = &w->model->tensors;
    if (r.kind == TSR_KEPT_INPUTS)
        return r.index < w->kept.count;
    return (r.kind == TSR_NEW_VALUES || r.kind == TSR_NEW_CODES) && r.index < tensors->count &&
           (r.count || !r.first) &&
           tsr_fits(r.first, r.count, tensors->at[r.index].tensor->shape.dims[0]);
}

bool tsr_log_refuse(const tsr_layerwise *w)
{
    return tsr_fail(w->sc, "io", w->step->log->path,
                    "the weights that an earlier run kept do not fit this model" TSR_FIX
                    "delete this folder");
}

static bool replay(tsr_layerwise *w, tsr_record r, uint64_t *offset)
{
    if (r.kind == TSR_NEW_CODES)
        return tsr_record_take_codes(w, r, offset);
    if (r.kind == TSR_NEW_VALUES) {
        *offset += take_values(w, r, *offset);
        return true;
    }
    tsr_bytes flags;
    if (!tsr_file_load(w->sc, w->step->log, *offset, r.count, &flags))
        return false;
    w->kept.flags[r.index] = (const bool *)flags.at;
    *offset += r.count;
    return true;
}

bool tsr_layerwise_replay(tsr_layerwise *w)
{
    const tsr_file *log = w->step->log;
    for (uint64_t offset = 0; offset < log->size;) {
        tsr_record r;
        if (!tsr_file_read(w->sc, log, offset, sizeof r, &r))
            return false;
        offset += sizeof r;
        if (!(fits(w, r) ? replay(w, r, &offset) : tsr_log_refuse(w)))
            return false;
    }
    return true;
}
