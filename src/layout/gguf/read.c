/* Finding and reading GGUF models. */
#include "layout/gguf/gguf.h"

#include "base/context.h"
#include "base/path.h"
#include "layout/shards.h"
#include "quant/blocks.h"

/* A split set counts once. A vision model's projector lies beside it, and is no second model. */
void tsr_gguf_find(tsr_scope *sc, const tsr_listing *folder, tsr_sources *found)
{
    tsr_strings names = tsr_listing_match(sc, folder, "*.gguf");
    tsr_map sets = {0};
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.at[i], *path = tsr_path_join(sc, folder->path, name);
        tsr_bytes set = tsr_bytes_of(name);
        if (tsr_match(name, "*-#-of-#.gguf", NULL))
            while (!tsr_match(name + --set.size, "-#-of-#.gguf", NULL))
                continue;
        if (!tsr_path_is_folder(path) && !(strstr(name, "mmproj") && names.count > 1) &&
            tsr_map_enter(sc, &sets, set))
            TSR_PUSH(
                sc, found,
                (tsr_source){.layout = &tsr_gguf_layout, .folder = folder->path, .path = path});
    }
}

const tsr_gguf *tsr_gguf_origin(const tsr_model *model)
{
    return tsr_equal(model->layout, tsr_gguf_layout.name) && model->containers.count
               ? model->containers.at[0]->gguf
               : NULL;
}

tsr_table tsr_gguf_stored(tsr_scope *sc, const tsr_model *model)
{
    tsr_table stored = {0};
    for (size_t i = 0; tsr_gguf_origin(model) && i < model->containers.count; i++)
        TSR_EACH(const tsr_entry, entry, &model->containers.at[i]->tensors)
            tsr_table_add(sc, &stored, entry->name, entry->tensor);
    return stored;
}

const char *tsr_source_quantization(const tsr_model *model)
{
    uint64_t values[TSR_DTYPE_COUNT] = {0};
    tsr_dtype most = TSR_NO_DTYPE;
    for (size_t i = 0; tsr_gguf_origin(model) && i < model->containers.count; i++) {
        TSR_EACH(const tsr_entry, entry, &model->containers.at[i]->tensors) {
            tsr_dtype dtype = entry->tensor->dtype;
            values[dtype] += entry->tensor->count * tsr_dtypes[dtype].values;
            most = tsr_dtype_is_blocks(dtype) && values[dtype] > values[most] ? dtype : most;
        }
    }
    return most ? tsr_dtypes[most].name : tsr_model_quantization(model);
}

/* ---- Split files ---------------------------------------------------------------------------- */

static bool check_parts(tsr_scope *sc, const tsr_model *model, uint64_t parts, size_t tensors)
{
    for (size_t i = 0; i < model->containers.count; i++) {
        const tsr_container *part = model->containers.at[i];
        if (!part->gguf || model->containers.count != parts ||
            tsr_gguf_get_count(part->gguf, "split.no", parts) != i ||
            tsr_gguf_get_count(part->gguf, "split.count", 0) != parts ||
            tsr_gguf_get_count(part->gguf, "split.tensors.count", tensors) != tensors)
            return tsr_fail(sc, "stale-files", part->path,
                            "going by its keys, this is not part %zu of %" PRIu64
                            " files with %zu tensors in all" TSR_FIX
                            "the files come from different splits: get one whole set",
                            i + 1, parts, tensors);
    }
    return true;
}

/* Only the names lead from one part to the others. */
static bool join_parts(tsr_scope *sc, tsr_model *model, tsr_table *stored)
{
    const tsr_container *given = model->containers.at[0];
    uint64_t parts = tsr_gguf_get_count(given->gguf, "split.count", 0);
    *stored = given->tensors;
    if (parts <= 1)
        return true;
    if (!tsr_shards_pattern(sc, tsr_path_name(given->path)))
        return tsr_fail(sc, "missing-file", given->path,
                        "this is one of %" PRIu64 " files, and its name does not lead to the "
                        "others" TSR_FIX "name them NAME-00001-of-%05" PRIu64 ".gguf and so on",
                        parts, parts);
    *stored = (tsr_table){0};
    model->containers.count = 0;
    return tsr_shards_read(sc, model, given->path, stored) &&
           check_parts(sc, model, parts, stored->count);
}

/* ---- The config ----------------------------------------------------------------------------- */

/* The keys say less than a config does: Mistral is Llama to them. But other programs change the
 * keys and carry ours along, so the embedded config counts only while it gives the very same keys.
 */
static tsr_json *embedded_config(tsr_scope *sc, const tsr_gguf_reading *r, const tsr_gguf *keys)
{
    const char *text = tsr_gguf_get_text(sc, keys, TSR_GGUF_CONFIG);
    if (!text)
        return NULL;
    tsr_scope *quiet = tsr_scope_muted(sc);
    tsr_model *said = tsr_model_new(sc, r->model->path);
    tsr_json *config = tsr_json_parse(quiet, said->path, tsr_bytes_of(text), json_type_object);
    tsr_gguf implied = {0};
    tsr_table factors = {0};
    if (config)
        tsr_config_adopt(quiet, said, config, &(tsr_hints){0});
    bool agrees = tsr_architecture_of(said->family) == r->architecture &&
                  tsr_dims_read(quiet, said) &&
                  (!said->family->check || said->family->check(quiet, said)) &&
                  tsr_gguf_config_write(quiet, said, &implied, &factors);
    TSR_EACH(const tsr_gguf_value, value, &implied)
        agrees &= tsr_gguf_equal(value, tsr_gguf_get(keys, value->key));
    TSR_EACH(const tsr_gguf_value, value, keys)
        agrees &= !tsr_gguf_config_owns(r->architecture, value->key) ||
                  tsr_gguf_get(&implied, value->key);
    TSR_EACH(const tsr_entry, entry, r->stored)
        agrees &=
            tsr_is_one_of(entry->name, TSR_ROPE_TENSORS) == !!tsr_table_get(&factors, entry->name);
    if (!agrees)
        tsr_relay_as_warnings(sc, quiet, "the embedded config is passed over");
    return agrees ? config : NULL;
}

static bool read_family(tsr_scope *sc, const tsr_gguf_reading *r, const tsr_hints *hints,
                        tsr_model *model)
{
    tsr_json *config = embedded_config(sc, r, tsr_gguf_origin(model));
    config = config ? config : r->model->config;
    bool has_head = tsr_table_get(r->stored, "output.weight");
    model->maybe_tied = has_head && tsr_json_get_bool(config, "tie_word_embeddings", false);
    tsr_json_set_bool(sc, config, "tie_word_embeddings", !has_head);
    tsr_config_adopt(sc, model, config, hints);
    bool is_same = tsr_architecture_of(model->family) == r->architecture;
    if (is_same && !tsr_dims_read(sc, model))
        return false;
    if (!is_same || tsr_gguf_first_unmapped(model, r->stored))
        return tsr_fail(sc, "config-mismatch", model->path,
                        "the model_type is %s, and these are the tensors of %s",
                        tsr_model_type(model), tsr_model_type(r->model));
    if (!tsr_gguf_import(sc, model, r->stored))
        return false;
    tsr_config_set_dtype(sc, model, tsr_model_dtype(model));
    tsr_gguf_tokens_read(sc, model, hints);
    return !r->pooling || hints->inspect_only || tsr_gguf_modules_add(sc, model, r->pooling);
}

/* Whether the keys and the tensors make a whole model, which Tonsor could also write. */
static bool makes_model(tsr_gguf_reading *r)
{
    if (!tsr_gguf_config_read(r))
        return false;
    if (r->obstacle)
        return true;
    tsr_scope *sc = r->sc;
    tsr_model *trial = tsr_model_copy(sc, r->model);
    tsr_json_set_bool(sc, trial->config, "tie_word_embeddings",
                      !tsr_table_get(r->stored, "output.weight"));
    return (!trial->family->check || trial->family->check(sc, trial)) &&
           tsr_gguf_import(sc, trial, r->stored) && tsr_model_check(sc, trial) &&
           tsr_gguf_recast(sc, trial) &&
           tsr_gguf_config_write(sc, trial, &(tsr_gguf){0}, &(tsr_table){0});
}

/* Of a plain config, and of no family's. */
static const char *plain_key_among(const tsr_json *settings, const tsr_json *plain)
{
    TSR_EACH_MEMBER(member, settings)
        if (tsr_json_has(plain, member.key) &&
            !tsr_is_one_of(member.key, "model_type vocab_size final_logit_softcapping"))
            return member.key;
    return NULL;
}

static bool read_keys(tsr_gguf_reading *r, const tsr_hints *hints)
{
    tsr_scope *sc = r->sc;
    if (!r->architecture->is_tentative)
        return tsr_gguf_config_read(r);
    const char *key = plain_key_among(hints->settings, r->plain);
    r->sc = tsr_scope_muted(sc);
    if (key)
        r->obstacle = tsr_format(sc, "its key %s set by hand", key);
    else if (!makes_model(r))
        r->obstacle = tsr_format(sc, "keys or tensors that do not fit (%s)",
                                 tsr_context_error(tsr_scope_context(r->sc))->message);
    r->sc = sc;
    return tsr_keep_going(sc);
}

bool tsr_gguf_model_read(tsr_scope *sc, tsr_model *model, const tsr_hints *hints)
{
    model->layout = tsr_gguf_layout.name;
    tsr_table stored;
    if (!join_parts(sc, model, &stored))
        return false;
    if (!stored.count)
        return tsr_fail(sc, "no-model", model->path, "there are no tensors in this file");
    const tsr_gguf *keys = tsr_gguf_origin(model);
    tsr_json *plain = tsr_gguf_plain_config(sc, model->path, keys);
    tsr_gguf_reading r = {
        .sc = sc,
        .architecture = tsr_architecture_named(tsr_gguf_get_text(sc, keys, "general.architecture")),
        .plain = tsr_json_copy(sc, plain),
        .stored = &stored,
        .model = tsr_model_new(sc, model->path),
        .has_config = tsr_gguf_get(keys, TSR_GGUF_CONFIG),
    };
    if (!plain || (r.architecture && !read_keys(&r, hints)))
        return false;
    if (r.architecture && !r.obstacle)
        return read_family(sc, &r, hints, model);

    if (r.architecture)
        tsr_note(sc, "unsupported", model->path,
                 "unlike the %s models that Tonsor knows, this one has %s, so it is read by its "
                 "names and shapes alone",
                 r.architecture->name, r.obstacle);
    TSR_EACH(const tsr_entry, entry, &stored)
        tsr_table_add(sc, &model->tensors, entry->name,
                      tsr_blocks_decode(sc, entry->tensor, entry->name));
    model->config = plain;
    model->own_config = true;
    tsr_config_apply(sc, model, hints->settings);
    return true;
}
