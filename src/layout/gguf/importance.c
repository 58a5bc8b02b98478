/* Matching an imatrix to a model, guessing at one, and making one. */
#include "layout/gguf/importance.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "layout/gguf/tensors.h"
#include "tensor/recipe.h"

#define ANOTHERS "the imatrix is another model's: "
#define ANOTHERS_FIX "make one for this model, as it is after any cut, or leave out --imatrix"

/* Whether it multiplies inputs, as an embedding does only if it is the head too. */
static bool has_inputs(const tsr_model *model, tsr_tensor_id id)
{
    return tsr_equal(id.suffix, "weight") && tsr_module_rank(id.spec) >= 2 &&
           id.spec->role != TSR_POSITIONS && id.spec->role != TSR_PLE_EMBEDDING &&
           id.spec->role != TSR_DELTA_CONV &&
           (id.spec->role != TSR_EMBEDDING || tsr_model_is_tied(model));
}

/* Of the sums for a piece of a weight, or for the stack that it is in. llama.cpp gives latent
 * attention's keys and values other inputs than transformers does, and each head its own. */
static tsr_shape sums_shape(const tsr_model *model, tsr_tensor_id id, size_t piece)
{
    const tsr_dims *d = &model->dims;
    if (id.spec->role == TSR_KV_UP)
        return TSR_MATRIX(d->heads, piece ? d->mla.kv_rank : d->mla.plain_dim);
    bool is_expert = tsr_group_is_routed(id.group) && id.spec->role != TSR_ROUTER;
    return TSR_MATRIX(is_expert ? d->experts : 1, tsr_gguf_row_length(model, id));
}

/* llama-imatrix leaves out the head unless it is asked, and its old format has no router. Tonsor's
 * own has nothing for latent attention's keys and values. */
static bool is_expected(tsr_tensor_id id)
{
    tsr_role role = id.spec->role;
    return id.in_block && role != TSR_ROUTER && role != TSR_SHARED_ROUTER && role != TSR_KV_UP;
}

/* The names under which a weight's sums may be. A tied head has both of its own. */
static tsr_strings names_of(tsr_scope *sc, const tsr_model *model, tsr_tensor_id id)
{
    if ((id.spec->role != TSR_EMBEDDING && id.spec->role != TSR_HEAD) || !tsr_model_is_tied(model))
        return tsr_gguf_names(sc, model, id);
    tsr_strings names = {0};
    TSR_PUSH(sc, &names, "token_embd.weight");
    TSR_PUSH(sc, &names, "output.weight");
    return names;
}

/* ---- Reading -------------------------------------------------------------------------------- */

typedef struct {
    tsr_scope *sc;
    const char *path;
    const tsr_model *model;
    const tsr_imatrix *file;
    tsr_table matched;
    tsr_strings lacking;
    uint64_t blocks; /* up to the last of which the file has something */
} matching;

static bool match(matching *m, tsr_tensor_id id, size_t piece, const char *name)
{
    const tsr_tensor *sums = tsr_table_get(&m->file->sums, name);
    tsr_shape shape = sums_shape(m->model, id, piece);
    bool is_flat = sums->shape.rank != 2 || id.spec->role == TSR_KV_UP;
    if (is_flat ? sums->count != tsr_shape_count(shape) : !tsr_shape_equal(sums->shape, shape))
        return tsr_fail(m->sc, "shape-mismatch", m->path,
                        ANOTHERS "its sums for %s have shape %s, and this model's experts and "
                                 "inputs are %s" TSR_FIX ANOTHERS_FIX,
                        name, tsr_shape_text(m->sc, sums->shape), tsr_shape_text(m->sc, shape));
    tsr_table_add(m->sc, &m->matched, name, tsr_tensor_reshape(m->sc, sums, shape));
    m->blocks = tsr_max(m->blocks, id.in_block ? id.layer + 1 : 0);
    return true;
}

static bool match_weight(matching *m, const tsr_entry *entry)
{
    tsr_tensor_id id = tsr_model_identify(m->model, entry->name);
    if (!has_inputs(m->model, id) || id.expert > 0)
        return true;
    tsr_strings names = names_of(m->sc, m->model, id);
    for (size_t i = 0; i < names.count; i++) {
        if (tsr_table_get(&m->file->sums, names.at[i])) {
            if (!match(m, id, i, names.at[i]))
                return false;
        } else if (id.in_block && tsr_tensor_is_zeros(entry->tensor)) {
            m->blocks = tsr_max(m->blocks, id.layer + 1);
        } else if (is_expected(id)) {
            TSR_PUSH(m->sc, &m->lacking, names.at[i]);
        }
    }
    return true;
}

const tsr_imatrix *tsr_imatrix_open(tsr_scope *sc, const char *path, const tsr_model *model)
{
    const tsr_file *file = tsr_file_open(sc, path);
    matching m = {sc, path, model, .file = file ? tsr_imatrix_read(sc, file) : NULL};
    if (!m.file)
        return NULL;
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (!match_weight(&m, entry))
            return NULL;
    tsr_strings foreign = {0};
    TSR_EACH(const tsr_entry, entry, &m.file->sums)
        if (!tsr_table_get(&m.matched, entry->name))
            TSR_PUSH(sc, &foreign, entry->name);
    const char *cause =
        foreign.count
            ? tsr_format(sc, "it has %s, which this model lacks", tsr_join_some(sc, &foreign))
        : m.blocks < model->dims.layers
            ? tsr_format(sc, "it covers %" PRIu64 " blocks, and this model has %" PRIu64, m.blocks,
                         model->dims.layers)
            : NULL;
    if (cause) {
        tsr_fail(sc, "shape-mismatch", path, ANOTHERS "%s" TSR_FIX ANOTHERS_FIX, cause);
        return NULL;
    }
    if (m.lacking.count)
        tsr_warn(sc, "missing-tensor", path,
                 "the imatrix has nothing for %s, so all their inputs count alike",
                 tsr_join_some(sc, &m.lacking));
    tsr_imatrix *imatrix = tsr_clone(sc, m.file, 1, sizeof *m.file);
    imatrix->sums = m.matched;
    return imatrix;
}

const tsr_tensor *tsr_imatrix_get(tsr_scope *sc, const tsr_imatrix *imatrix, const tsr_model *model,
                                  const char *name)
{
    tsr_tensor_id id = tsr_model_identify(model, name);
    if (!has_inputs(model, id) || id.spec->role == TSR_KV_UP)
        return NULL;
    tsr_strings names = names_of(sc, model, id);
    const tsr_tensor *sums = NULL;
    for (size_t i = 0; !sums && i < names.count; i++)
        sums = tsr_table_get(&imatrix->sums, names.at[i]);
    if (!sums)
        return NULL;
    return id.group == TSR_GROUP_EXPERTS ? tsr_tensor_slice(sc, sums, 0, id.expert, 1)
                                         : tsr_gguf_order_inputs(sc, model, id, sums, false);
}

/* ---- Guessing ------------------------------------------------------------------------------- */

/* An input's square goes with its gain's. The mean is added because an input may still be large
 * where the gain is small, and because an embedding that is tied to the head needs every column. */
static bool read_guess(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    float *gains = tsr_scratch(sc, t->count * sizeof *gains), *sums = out, squares = 0;
    bool ok = tsr_tensor_read(sc, t->inputs[0], 0, t->count, gains);
    for (size_t i = 0; ok && i < t->count; i++)
        squares += gains[i] * gains[i];
    for (size_t i = 0; ok && i < count; i++) {
        float sum = gains[first + i] * gains[first + i] + squares / (float)t->count;
        sums[i] = isfinite(sum) ? sum : 0;
    }
    tsr_scratch_release(sc, gains);
    return ok;
}

const tsr_tensor *tsr_imatrix_guess(tsr_scope *sc, const tsr_tensor *gains)
{
    gains = tsr_tensor_cast(sc, gains, TSR_F32, "of the last norm");
    return tsr_recipe_new(sc, sizeof *gains, "guess", read_guess, TSR_F32,
                          TSR_MATRIX(1, gains->count), &gains, 1);
}

/* ---- Making one ----------------------------------------------------------------------------- */

/* One of the file's pairs of tensors, by expert. */
typedef struct {
    const char *name;
    tsr_shape shape;
    const tsr_tensor **sums;
    float *counts;
} pair;

static pair empty_pair(tsr_scope *sc, const char *name, tsr_shape shape)
{
    uint64_t experts = shape.dims[0];
    pair p = {name, shape, tsr_alloc(sc, experts, sizeof(void *)), TSR_ARRAY(sc, float, experts)};
    const tsr_tensor *nothing = tsr_tensor_zeros(sc, TSR_F32, TSR_MATRIX(1, shape.dims[1]));
    for (size_t i = 0; i < experts; i++)
        p.sums[i] = nothing;
    return p;
}

tsr_imatrix *tsr_imatrix_make(tsr_scope *sc, const tsr_model *model, const tsr_input_sums *seen,
                              size_t count)
{
    TSR_VEC(pair) pairs = {0};
    pairs.at = tsr_reserve(sc, NULL, 0, &pairs.capacity, count, sizeof *pairs.at);
    tsr_map places = {0};
    for (const tsr_input_sums *s = seen; s < seen + count; s++) {
        tsr_tensor_id id = tsr_model_identify(model, s->name);
        tsr_strings names = id.spec->role == TSR_KV_UP ? (tsr_strings){0} : names_of(sc, model, id);
        uint64_t expert = id.group == TSR_GROUP_STACKED ? s->expert : id.expert;
        for (size_t i = 0; i < names.count; i++) {
            size_t place = tsr_map_add(sc, &places, tsr_bytes_of(names.at[i]), pairs.count);
            if (place >= pairs.count)
                TSR_PUSH(sc, &pairs, empty_pair(sc, names.at[i], sums_shape(model, id, i)));
            pair *p = &pairs.at[place];
            p->sums[expert] = tsr_gguf_order_inputs(
                sc, model, id, tsr_tensor_reshape(sc, s->sums, p->sums[expert]->shape), true);
            p->counts[expert] = (float)s->tokens;
        }
    }
    tsr_imatrix *imatrix = TSR_NEW(sc, tsr_imatrix);
    TSR_EACH(const pair, p, &pairs) {
        uint64_t experts = p->shape.dims[0];
        tsr_table_add(sc, &imatrix->sums, p->name, tsr_tensor_concat(sc, p->sums, experts, 0));
        tsr_table_add(sc, &imatrix->counts, p->name,
                      tsr_tensor_memory(sc, TSR_F32, TSR_MATRIX(experts, 1), p->counts));
    }
    return imatrix;
}
