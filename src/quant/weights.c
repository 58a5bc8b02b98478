/* Collapsing the stored parts of weights into encoded tensors, and expanding them again. */
#include "quant/encoding.h"

#include <stdlib.h>

#include "base/context.h"

static const char *with_ending(tsr_scope *sc, const char *name, const char *old, const char *new)
{
    if (tsr_equal(old, new))
        return name;
    return tsr_format(sc, "%.*s%s", (int)(strlen(name) - strlen(old)), name, new);
}

const char *tsr_part_name(tsr_scope *sc, const char *weight, const tsr_packing *packing,
                          size_t part)
{
    return with_ending(sc, weight, packing->ending, packing->parts[part].ending);
}

/* ---- Checking ------------------------------------------------------------------------------- */

/* *weight is NULL if no encoding knows the entry for codes. */
static bool recognise(tsr_scope *sc, const tsr_encoding *const *encodings, const tsr_model *model,
                      const tsr_entry *entry, const tsr_tensor **weight)
{
    *weight = NULL;
    for (; *encodings && !*weight && !tsr_tensor_packing(entry->tensor); encodings++)
        if ((*encodings)->recognise && !(*encodings)->recognise(sc, model, entry, weight))
            return false;
    return true;
}

bool tsr_codes_check(tsr_scope *sc, const tsr_model *model, const tsr_entry *entry)
{
    const tsr_tensor *weight;
    return recognise(sc, tsr_encodings, model, entry, &weight);
}

static bool check_each(tsr_scope *sc, const tsr_model *model, bool only_known)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    bool ok = true;
    for (size_t i = 0; ok && i < model->tensors.count; i++) {
        const tsr_entry *entry = &model->tensors.at[i];
        const char *suffix = tsr_model_identify(model, entry->name).suffix;
        if (!only_known ||
            (suffix && tsr_is_one_of(suffix, "weight qweight weight_packed compressed")))
            ok = tsr_codes_check(tmp, model, entry);
        tsr_scope_free(tmp);
    }
    return ok;
}

bool tsr_weights_check(tsr_scope *sc, const tsr_model *model)
{
    if (!check_each(sc, model, true))
        return false;
    if (!model->family || !model->dims.hidden || !tsr_model_is_packed(model))
        return true;
    tsr_scope *tmp = tsr_scope_child(sc);
    bool ok = tsr_model_check_shapes(tmp, tsr_weights_collapsed(tmp, model));
    tsr_scope_free(tmp);
    return ok;
}

bool tsr_weights_require_values(tsr_scope *sc, const tsr_model *model, const char *purpose)
{
    return check_each(sc, model, false) && tsr_model_require_values(sc, model, purpose);
}

/* ---- Collapsing ----------------------------------------------------------------------------- */

/* Makes the weight anew in `sc`, with each part's place in `stored`, and marks those as taken. */
static tsr_entry take_parts(tsr_scope *sc, tsr_scope *tmp, const tsr_table *stored,
                            const char *codes, const tsr_tensor *weight, bool *taken)
{
    tsr_packing packing = *tsr_tensor_packing(weight);
    const char *name = with_ending(sc, codes, packing.parts[0].ending, packing.ending);
    tsr_part parts[TSR_MAX_PARTS];
    for (size_t i = 0; i < packing.part_count; i++) {
        size_t index =
            tsr_map_get(&stored->by_name, tsr_bytes_of(tsr_part_name(tmp, name, &packing, i)));
        parts[i] = packing.parts[i];
        parts[i].place = index + 1;
        taken[index] = true;
    }
    packing.name = name;
    packing.parts = parts;
    return (tsr_entry){name, tsr_tensor_encoded(sc, weight->shape, &packing)};
}

void tsr_weights_collapse_by(tsr_scope *sc, tsr_model *model, const tsr_encoding *const *encodings)
{
    const tsr_table stored = model->tensors;
    tsr_scope *lists = tsr_scope_child(sc), *quiet = tsr_scope_muted(lists),
              *tmp = tsr_scope_child(quiet);
    tsr_entry *weights = TSR_ARRAY(lists, tsr_entry, stored.count); /* where their codes are */
    bool *taken = TSR_ARRAY(lists, bool, stored.count), any = false;
    for (size_t i = 0; i < stored.count; i++) {
        const tsr_tensor *weight;
        /* The first look leaves nothing behind for the many that are no codes. */
        if (!recognise(tmp, encodings, model, &stored.at[i], &weight))
            tsr_context_begin(tsr_scope_context(quiet));
        else if (weight && recognise(sc, encodings, model, &stored.at[i], &weight))
            weights[i] = take_parts(sc, tmp, &stored, stored.at[i].name, weight, taken);
        any |= taken[i];
        tsr_scope_free(tmp);
    }
    if (any) {
        model->opened = stored;
        model->tensors = (tsr_table){0};
    }
    for (size_t i = 0; any && i < stored.count; i++) {
        tsr_entry entry = taken[i] ? weights[i] : stored.at[i];
        if (entry.tensor)
            tsr_table_add(sc, &model->tensors, entry.name, entry.tensor);
    }
    tsr_scope_free(lists);
}

void tsr_weights_collapse(tsr_scope *sc, tsr_model *model)
{
    tsr_weights_collapse_by(sc, model, tsr_encodings);
}

const tsr_model *tsr_weights_collapsed(tsr_scope *sc, const tsr_model *model)
{
    tsr_model *copy = tsr_clone(sc, model, 1, sizeof *model);
    if (tsr_model_is_packed(model))
        tsr_weights_collapse(sc, copy);
    return copy;
}

/* ---- Expanding ------------------------------------------------------------------------------ */

/* A weight's other parts need not lie beside its codes: safetensors sorts by dtype. They go back to
 * their places, so that a copy has the source's order and its shards. */

typedef struct {
    tsr_entry entry;
    size_t place;
} placed_part;

typedef TSR_VEC(placed_part) placed_parts;

static int by_place(const void *a, const void *b)
{
    const placed_part *x = a, *y = b;
    if (x->place != y->place)
        return x->place < y->place ? -1 : 1;
    return strcmp(x->entry.name, y->entry.name);
}

static placed_parts parts_in_order(tsr_scope *sc, tsr_scope *tmp, const tsr_table *tensors)
{
    placed_parts all = {0};
    TSR_EACH(const tsr_entry, entry, tensors) {
        const tsr_packing *packing = tsr_tensor_packing(entry->tensor);
        for (size_t i = 1; packing && i < packing->part_count; i++) {
            const tsr_part *part = &packing->parts[i];
            if (part->place)
                TSR_PUSH(tmp, &all,
                         (placed_part){{tsr_part_name(sc, entry->name, packing, i), part->tensor},
                                       part->place});
        }
    }
    if (all.count)
        qsort(all.at, all.count, sizeof *all.at, by_place);
    return all;
}

static tsr_map indices_by_identity(tsr_scope *sc, const tsr_table *table)
{
    tsr_map indices = {0};
    for (size_t i = 0; i < table->count; i++)
        tsr_map_add(sc, &indices, tsr_tensor_key(table->at[i].tensor), i);
    return indices;
}

/* Where the entry stood when it was opened, which is past `last`. One that was renamed is known by
 * its identity, and one that was replaced by its name. A new one goes after all others. */
static size_t place_of(const tsr_table *opened, const tsr_map *by_identity, const tsr_entry *entry,
                       size_t last)
{
    if (tsr_tensor_has_parts(entry->tensor))
        return tsr_tensor_packing(entry->tensor)->parts[0].place;
    size_t index = tsr_map_get(by_identity, tsr_tensor_key(entry->tensor));
    if (index == TSR_ABSENT || index < last)
        index = tsr_map_get(&opened->by_name, tsr_bytes_of(entry->name));
    return index == TSR_ABSENT ? SIZE_MAX : index + 1;
}

/* Adds a tensor, or a weight's codes and those of its parts that have no place of their own. */
static void add_stored(tsr_scope *sc, tsr_table *stored, const tsr_entry *entry)
{
    if (!tsr_tensor_has_parts(entry->tensor)) {
        tsr_table_add(sc, stored, entry->name, entry->tensor);
        return;
    }
    const tsr_packing *packing = tsr_tensor_packing(entry->tensor);
    for (size_t i = 0; i < packing->part_count; i++)
        if (i == 0 || !packing->parts[i].place)
            tsr_table_add(sc, stored, tsr_part_name(sc, entry->name, packing, i),
                          packing->parts[i].tensor);
}

tsr_table tsr_weights_expand(tsr_scope *sc, const tsr_model *model)
{
    if (!tsr_model_has_parts(model))
        return model->tensors;
    tsr_scope *tmp = tsr_scope_child(sc);
    placed_parts parts = parts_in_order(sc, tmp, &model->tensors);
    tsr_map by_identity = indices_by_identity(tmp, &model->opened);
    tsr_table stored = {0};
    size_t next = 0, place = 0;
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        place = place_of(&model->opened, &by_identity, entry, place);
        for (; next < parts.count && parts.at[next].place < place; next++)
            add_stored(sc, &stored, &parts.at[next].entry);
        add_stored(sc, &stored, entry);
    }
    for (; next < parts.count; next++)
        add_stored(sc, &stored, &parts.at[next].entry);
    tsr_scope_free(tmp);
    return stored;
}

/* ---- For configs ---------------------------------------------------------------------------- */

static void list_once(tsr_scope *sc, tsr_json *modules, const char *name, const char *stored)
{
    if (!tsr_equal(name, stored))
        tsr_json_push(sc, modules, tsr_json_text(sc, name));
}

/* transformers 5 matches such lists with the names that modules have once they are loaded. Every
 * head is then an lm_head, and the other parts of a wrapper lie side by side under "model.". */
void tsr_list_module(tsr_scope *sc, const tsr_model *model, tsr_json *modules, const char *weight)
{
    const char *stored = with_ending(sc, weight, ".weight", "");
    tsr_json_push(sc, modules, tsr_json_text(sc, stored));
    const tsr_module_spec *spec = tsr_model_identify(model, weight).spec;
    if (spec && spec->role == TSR_HEAD) {
        list_once(sc, modules, "lm_head", stored);
    } else if (model->wrapper && spec) {
        const char *rest = tsr_after(stored, model->prefix);
        list_once(sc, modules, tsr_format(sc, "model.language_model.%s", rest), stored);
    } else if (model->wrapper && !tsr_after(stored, "model.")) {
        const char *rest = tsr_after(stored, "vision_tower.vision_model.");
        list_once(sc, modules, tsr_format(sc, "model.%s", stored), stored);
        if (rest)
            list_once(sc, modules, tsr_format(sc, "model.vision_tower.%s", rest), stored);
    }
}

/* Loaders take every linear module for quantised unless it is listed, even one unknown to the
 * family. */
tsr_json *tsr_unconverted_modules(tsr_scope *sc, const tsr_model *model)
{
    tsr_json *modules = tsr_json_array(sc);
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        const tsr_module_spec *row = tsr_model_identify(model, entry->name).spec;
        bool is_table = row && (row->role == TSR_EMBEDDING || row->role == TSR_POSITIONS);
        if (entry->tensor->shape.rank == 2 && tsr_ends_with(entry->name, ".weight") &&
            !tsr_is_codes(entry) && !is_table)
            tsr_list_module(sc, model, modules, entry->name);
    }
    tsr_tensor_id head = tsr_model_role(model, TSR_HEAD, 0);
    if (!tsr_model_get(sc, model, head)) /* a tied one */
        tsr_list_module(sc, model, modules, tsr_model_name(sc, model, head));
    return modules;
}
