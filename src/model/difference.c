/* Matching two models' tensors and comparing their values. */
#include "model/difference.h"

#include "base/context.h"
#include "model/config.h"
#include "model/dropped.h"
#include "model/in_memory.h"
#include "model/quantized.h"
#include "tensor/compare.h"

tsr_json *tsr_difference_add(tsr_scope *sc, tsr_json *differences, const char *kind,
                             const char *name, const char *message)
{
    tsr_json *difference = tsr_json_push(sc, differences, tsr_json_object(sc));
    tsr_json_set_text(sc, difference, "kind", kind);
    tsr_json_set_text(sc, difference, "name", name);
    tsr_json_set_text(sc, difference, "message", message);
    return difference;
}

/* ---- Bringing the two into one form --------------------------------------------------------- */

/* A sublayer that custom code skips is the same as one of zeros. Without such code, loaders run
 * whatever the tensors hold. */
static bool match_dropped(tsr_scope *sc, tsr_model *model)
{
    return !tsr_dropped_loader(model) || tsr_has_quantized_tensors(model) ||
           tsr_model_zero_dropped(sc, model);
}

/* The dtype by which a tensor is listed: a weight with parts goes by its codes. */
static tsr_dtype listed_dtype(const tsr_tensor *t)
{
    return tsr_tensor_has_parts(t) ? tsr_tensor_stored(t)->dtype : t->dtype;
}

/* Such a weight is compared as it would be dequantised to the other side's dtype. */
static const tsr_tensor *comparable(tsr_scope *sc, const tsr_entry *entry, const tsr_tensor *other)
{
    tsr_dtype dtype = listed_dtype(other);
    return tsr_tensor_has_parts(entry->tensor) && tsr_dtype_is_wide_float(dtype)
               ? tsr_tensor_cast(sc, entry->tensor, dtype, entry->name)
               : entry->tensor;
}

static bool has_values(tsr_scope *sc, const tsr_model *model)
{
    tsr_scope *muted = tsr_scope_muted(sc);
    bool has = !tsr_has_quantized_tensors(model) || tsr_model_require_values(muted, model, "");
    tsr_scope_free(muted);
    return has;
}

/* Repeating a weight's rows may leave it without its parts, so it is made comparable first. */
static void match_kv_heads(tsr_scope *sc, tsr_model *fewer, const tsr_model *more)
{
    const tsr_dims *f = &fewer->dims, *m = &more->dims;
    if (!f->kv_heads || f->kv_heads >= m->kv_heads || m->kv_heads % f->kv_heads ||
        f->heads != m->heads || !has_values(sc, fewer))
        return;
    tsr_note(sc, "kv-heads", fewer->path,
             "its %" PRIu64 " KV heads are repeated to be compared with the other's %" PRIu64,
             f->kv_heads, m->kv_heads);
    TSR_EACH(tsr_entry, entry, &fewer->tensors) {
        tsr_tensor_id id = tsr_model_identify(fewer, entry->name);
        const tsr_tensor *other =
            id.spec && id.spec->axes[0] == TSR_AXIS_KV ? tsr_model_get(sc, more, id) : NULL;
        if (other)
            entry->tensor = comparable(sc, entry, other);
    }
    tsr_model_set_kv_heads(sc, fewer, m->kv_heads);
}

/* Llama 4's stacks are transposed, which only its family's table shows. */
static void match_experts(tsr_scope *sc, tsr_model *model, const tsr_model *other)
{
    if (model->family && model->family->stacks_floats && other->family == model->family &&
        tsr_has_single_experts(&other->tensors))
        tsr_model_unstack_experts(sc, model);
    tsr_experts_conform(sc, &model->tensors, other);
}

static bool stores_head(tsr_scope *sc, const tsr_model *model)
{
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (tsr_ends_with(entry->name, "lm_head.weight"))
            return true;
    return tsr_model_outer(sc, model, TSR_HEAD) != NULL;
}

static void match_head(tsr_scope *sc, tsr_model *model, const tsr_model *other)
{
    tsr_tensor_id head = tsr_model_role(model, TSR_HEAD, 0);
    const tsr_tensor *embedding = tsr_model_outer(sc, model, TSR_EMBEDDING);
    if (embedding && !tsr_model_get(sc, model, head) && stores_head(sc, other) &&
        (tsr_model_is_tied(model) || model->config_missing)) {
        tsr_note(sc, "not-a-difference", model->path,
                 "the head is tied here, and is compared as the embedding");
        tsr_model_put(sc, model, head, embedding);
    }
}

/* The same where there is no family to say what the head is. */
static void match_unknown_head(tsr_scope *sc, tsr_model *model, const tsr_model *other)
{
    const char *head = tsr_unstored_head(model);
    if (head && stores_head(sc, other))
        tsr_table_add(sc, &model->tensors, head, tsr_model_embedding(model)->tensor);
}

typedef struct {
    const tsr_model *model;
    const size_t *originals;
    const tsr_entry **counterparts; /* [tensors], among the other's; NULL where there is none */
} side;

static side side_of(tsr_scope *sc, const tsr_model *model)
{
    return (side){model, tsr_table_originals(sc, &model->tensors),
                  TSR_ARRAY(sc, const tsr_entry *, model->tensors.count)};
}

static const tsr_entry *counterpart(const side *from, const tsr_entry *entry)
{
    return from->counterparts[entry - from->model->tensors.at];
}

static const tsr_renames *renames_for(tsr_scope *sc, const tsr_model *a, const tsr_model *b)
{
    bool is_guess = !a->own_config && b->own_config;
    return tsr_renames_of(sc, is_guess || !tsr_json_has(a->config, "model_type") ? b->config
                                                                                 : a->config);
}

/* Pairs tensors that have no counterpart yet, by name or, given the renames, by key. */
static void pair_names(tsr_scope *sc, side *a, side *b, const tsr_renames *renames)
{
    const tsr_table *ours = &a->model->tensors, *theirs = &b->model->tensors;
    tsr_map indices = {0};
    for (size_t k = 0; k < theirs->count; k++) {
        const char *name = theirs->at[k].name;
        if (!b->counterparts[k])
            tsr_map_add(sc, &indices,
                        tsr_bytes_of(renames ? tsr_name_key(sc, renames, name) : name), k);
    }
    for (size_t i = 0; i < ours->count; i++) {
        const char *name = ours->at[i].name;
        if (a->counterparts[i])
            continue;
        size_t k =
            tsr_map_get(&indices, tsr_bytes_of(renames ? tsr_name_key(sc, renames, name) : name));
        if (k != TSR_ABSENT && !b->counterparts[k]) {
            a->counterparts[i] = &theirs->at[k];
            b->counterparts[k] = &ours->at[i];
        }
    }
}

/* A second name for a tensor that the other model does have, under any of its names. */
static const bool *shared_with_other(tsr_scope *sc, const side *from)
{
    const tsr_table *tensors = &from->model->tensors;
    bool *shared = TSR_ARRAY(sc, bool, tensors->count);
    for (size_t i = 0; !from->model->family && i < tensors->count; i++)
        shared[from->originals[i]] |= from->counterparts[i] != NULL;
    return shared;
}

static void list_unmatched(tsr_scope *sc, const side *from, const side *to, const char *label,
                           tsr_json *differences)
{
    const tsr_table *tensors = &from->model->tensors;
    const bool *shared = shared_with_other(sc, from);
    tsr_strings harmless = {0};
    for (size_t i = 0; i < tensors->count; i++) {
        const tsr_entry *entry = &tensors->at[i];
        tsr_tensor_id id = tsr_model_identify(from->model, entry->name);
        if (counterpart(from, entry))
            continue;
        if (tsr_is_derived_buffer(entry->name) || tsr_is_scale(entry->name) ||
            shared[from->originals[i]] ||
            (id.spec && tsr_model_is_dropped(from->model, id.group, id.layer) &&
             tsr_model_is_dropped(to->model, id.group, id.layer)))
            TSR_PUSH(sc, &harmless, entry->name);
        else
            tsr_difference_add(sc, differences, "missing", entry->name,
                               tsr_format(sc, "only in %s", label));
    }
    if (harmless.count)
        tsr_note(sc, "not-a-difference", from->model->path,
                 "only here, but tied, skipped or computed by loaders: %s",
                 tsr_join_some(sc, &harmless));
}

/* ---- Values --------------------------------------------------------------------------------- */

typedef struct {
    tsr_tensors a, b;
    TSR_VEC(const tsr_entry *) entries; /* of b */
    tsr_strings retyped;
} pairs;

static void pair_up(tsr_scope *sc, const side *a, pairs *p, tsr_comparison *result)
{
    TSR_EACH(const tsr_entry, entry, &a->model->tensors) {
        const tsr_entry *other = counterpart(a, entry);
        if (!other)
            continue;
        result->compared++;
        const tsr_tensor *x = comparable(sc, entry, other->tensor),
                         *y = comparable(sc, other, entry->tensor);
        if (tsr_tensor_is_opaque(x) && tsr_tensor_stored(x)->dtype == tsr_tensor_stored(y)->dtype) {
            x = tsr_tensor_stored(x); /* equal blocks are equal values, whatever those are */
            y = tsr_tensor_stored(y);
        }
        const char *dtypes = tsr_format(sc, "%s in A, %s in B",
                                        tsr_dtypes[tsr_tensor_stored(entry->tensor)->dtype].name,
                                        tsr_dtypes[tsr_tensor_stored(other->tensor)->dtype].name);
        if (!tsr_shape_equal(x->shape, y->shape)) {
            tsr_difference_add(sc, result->differences, "shape", entry->name,
                               tsr_format(sc, "%s in A, %s in B", tsr_shape_text(sc, x->shape),
                                          tsr_shape_text(sc, y->shape)));
        } else if (x->dtype != y->dtype && !(tsr_tensor_can_cast(x) && tsr_tensor_can_cast(y))) {
            tsr_difference_add(sc, result->differences, "dtype", entry->name, dtypes);
        } else {
            if (listed_dtype(entry->tensor) != listed_dtype(other->tensor))
                TSR_PUSH(sc, &p->retyped, tsr_format(sc, "%s (%s)", entry->name, dtypes));
            TSR_PUSH(sc, &p->a, x);
            TSR_PUSH(sc, &p->b, y);
            TSR_PUSH(sc, &p->entries, other);
        }
    }
}

static void add_mismatch(tsr_scope *sc, const tsr_entry *entry, const tsr_tensor *compared,
                         tsr_mismatch m, tsr_comparison *result)
{
    tsr_shape index = compared->shape;
    uint64_t rest = m.first;
    for (size_t axis = index.rank; axis--; rest /= compared->shape.dims[axis])
        index.dims[axis] = rest % compared->shape.dims[axis];
    tsr_json *difference = tsr_difference_add(
        sc, result->differences, "values", entry->name,
        tsr_format(sc, "%" PRIu64 " of %" PRIu64 " %s differ, by up to %.3g, the first at %s",
                   m.count, compared->count,
                   tsr_dtype_is_blocks(compared->dtype) ? "blocks" : "values", m.largest_gap,
                   tsr_shape_text(sc, index)));
    tsr_json_set_count(sc, difference, "count", m.count);
    tsr_json_set(sc, difference, "max_abs_difference", tsr_json_finite(sc, m.largest_gap));
    tsr_table_add(sc, &result->changed, entry->name, entry->tensor);
}

bool tsr_models_compare(tsr_scope *sc, tsr_model *a, tsr_model *b, double atol, double rtol,
                        tsr_comparison *result)
{
    *result = (tsr_comparison){.differences = tsr_json_array(sc)};
    tsr_configs_compare(sc, a, b, result->differences);
    if (!match_dropped(sc, a) || !match_dropped(sc, b))
        return false;
    match_kv_heads(sc, a, b);
    match_kv_heads(sc, b, a);
    match_head(sc, a, b);
    match_head(sc, b, a);
    match_unknown_head(sc, a, b);
    match_unknown_head(sc, b, a);
    match_experts(sc, b, a);
    match_experts(sc, a, b);

    side first = side_of(sc, a), second = side_of(sc, b);
    pair_names(sc, &first, &second, NULL);
    pair_names(sc, &first, &second, renames_for(sc, a, b));
    list_unmatched(sc, &first, &second, "A", result->differences);
    list_unmatched(sc, &second, &first, "B", result->differences);
    pairs p = {0};
    pair_up(sc, &first, &p, result);
    const tsr_mismatch *mismatches = tsr_tensors_compare(sc, &p.a, &p.b, atol, rtol);
    if (!mismatches)
        return false;
    for (size_t i = 0; i < p.entries.count; i++)
        if (mismatches[i].count)
            add_mismatch(sc, p.entries.at[i], p.b.at[i], mismatches[i], result);
    if (p.retyped.count)
        tsr_note(sc, "not-a-difference", NULL,
                 "%zu tensors differ in dtype and are compared by value, such as %s",
                 p.retyped.count, p.retyped.at[0]);
    return true;
}
