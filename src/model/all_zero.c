/* Telling the zeros that belong from those that do not. */
#include "model/all_zero.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/parallel.h"
#include "model/dropped.h"

#define MASKS "*mask* *l0_module* *_min *_max *min_val *max_val"

/* What training has yet to move from zero. */
#define ZERO_AT_INIT                                                                               \
    "*bias* *lora_B* *lora_E* *lora_embedding_A* *token_type_embeddings* *zero_point*"

/* These store a norm's weight less one. */
#define ZERO_CENTRED_NORMS "*gemma* nemotron* qwen3_next* qwen3_5*"

enum { SAMPLES = 8, SAMPLE_BYTES = 512, CHUNK_BYTES = 256 << 10 };
enum { MOST_MATRICES = 8192 }; /* since each costs a seek */

bool tsr_is_mask(const char *name)
{
    return tsr_is_derived_buffer(name) || tsr_match_any(name, MASKS);
}

bool tsr_may_be_zero(const tsr_model *model, const char *name, tsr_tensor_id id, tsr_shape shape)
{
    bool is_weight = tsr_match_any(name, "*weight *weight_scale* *.gamma #_feed_forward.*");
    if (tsr_is_mask(name) || tsr_match_any(name, ZERO_AT_INIT) ||
        (id.spec && tsr_model_is_dropped(model, id.group, id.layer)))
        return true;
    if (shape.rank < 2)
        return !is_weight || tsr_match_any(tsr_model_type(model), ZERO_CENTRED_NORMS);
    return !is_weight && shape.dims[0] == 1; /* a learnt token or position table */
}

/* ---- Looking -------------------------------------------------------------------------------- */

/* Reads `bytes` at every `step` elements, until one of them is not zero. */
static bool look_for_zeros(tsr_scope *sc, const tsr_tensor *t, uint64_t step, size_t bytes,
                           bool *all_zero)
{
    size_t width = tsr_element_bytes(t);
    uint8_t *seen = tsr_scratch(sc, bytes);
    bool ok = true;
    *all_zero = true;
    for (uint64_t first = 0; ok && *all_zero && first < t->count; first += step) {
        size_t count = tsr_min(bytes / width, t->count - first);
        ok = tsr_keep_going(sc) && tsr_tensor_read(sc, t, first, count, seen);
        *all_zero = ok && !seen[0] && memcmp(seen, seen + 1, count * width - 1) == 0;
    }
    tsr_scratch_release(sc, seen);
    return ok;
}

typedef struct {
    const char *name;
    const tsr_tensor *stored;
    bool is_part, seems_zero;
} matrix;

typedef TSR_VEC(matrix) matrices;

static bool sample(tsr_scope *sc, void *arg, size_t index)
{
    matrix *m = &((matrices *)arg)->at[index];
    return look_for_zeros(sc, m->stored, tsr_ceil_div(m->stored->count, SAMPLES), SAMPLE_BYTES,
                          &m->seems_zero);
}

/* Whether it is its inputs side by side, as when ranks' slices were joined. */
static bool is_joined(const tsr_tensor *t)
{
    uint64_t count = 0;
    for (size_t i = 0; i < t->input_count; i++)
        count += t->inputs[i]->count;
    return t->input_count > 1 && count == t->count;
}

static const tsr_file *first_file(const tsr_tensor *t)
{
    return is_joined(t) ? first_file(t->inputs[0]) : t->file;
}

/* One rank's file may be lost and the others sound, and without a CRC nothing else would tell.
 * A record that is deflated would be inflated whole, and shows its damage when it is. */
static void add_matrix(tsr_scope *sc, matrices *all, matrix m)
{
    const tsr_tensor *t = m.stored;
    const tsr_file *file = first_file(t);
    if (is_joined(t) && file && !file->checksum) {
        for (size_t i = 0; i < t->input_count; i++)
            add_matrix(sc, all, (matrix){m.name, t->inputs[i], .is_part = true});
    } else if (t->count && !tsr_tensor_is_zeros(t) && !(file && file->deflated)) {
        TSR_PUSH(sc, all, m);
    }
}

/* Evenly spread, so that a lost stretch of a file still shows. */
static matrices thinned(matrices all)
{
    size_t step = tsr_ceil_div(all.count, MOST_MATRICES), kept = 0;
    for (size_t i = 0; i < all.count; i += step)
        all.at[kept++] = all.at[i];
    all.count = kept;
    return all;
}

static matrices matrices_of(tsr_scope *sc, const tsr_model *model)
{
    matrices all = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        const tsr_tensor *t = tsr_tensor_stored(entry->tensor);
        if (t->shape.rank >= 2)
            add_matrix(sc, &all, (matrix){.name = entry->name, .stored = t});
    }
    return thinned(all);
}

static matrix *smallest_suspect(const matrices *all, size_t *count)
{
    matrix *smallest = NULL;
    *count = 0;
    TSR_EACH(matrix, m, all) {
        *count += m->seems_zero;
        if (m->seems_zero && (!smallest || m->stored->count < smallest->stored->count))
            smallest = m;
    }
    return smallest;
}

/* One matrix that is read whole makes sure; the rest may be most of a very large model. */
static bool warn_of_suspects(tsr_scope *sc, const tsr_model *model, const matrices *all)
{
    TSR_EACH(matrix, m, all)
        m->seems_zero =
            m->seems_zero &&
            !tsr_may_be_zero(model, m->name, tsr_model_identify(model, m->name), m->stored->shape);
    size_t count;
    for (matrix *m; (m = smallest_suspect(all, &count));) {
        const tsr_tensor *t = m->stored;
        if (!look_for_zeros(sc, t, CHUNK_BYTES / tsr_element_bytes(t), CHUNK_BYTES, &m->seems_zero))
            return false;
        if (!m->seems_zero)
            continue;
        tsr_warn(sc, "all-zero", t->file ? t->file->path : model->path,
                 "every value is zero in %s%s%s, " TSR_ALL_ZERO_CAUSES,
                 m->is_part ? "this file's part of " : "", m->name,
                 count > 1 ? tsr_format(sc, ", and in the samples of %zu more matrices", count - 1)
                           : "");
        break;
    }
    return true;
}

bool tsr_model_warn_of_zeros(tsr_scope *sc, const tsr_model *model)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    matrices all = model->stubs.count ? (matrices){0} : matrices_of(tmp, model);
    bool ok = tsr_parallel(tmp, all.count, sample, &all) && warn_of_suspects(tmp, model, &all);
    tsr_scope_free(tmp);
    return ok;
}
