/* Hugging Face's layout: config.json, side files, and weights in safetensors or torch files.
 *
 *     model.safetensors                 or  model-00001-of-0000N.safetensors with
 *     model.VARIANT.safetensors             model.safetensors.index[.VARIANT].json */
#include "layout/layout.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "container/safetensors.h"
#include "container/torch/torch.h"
#include "layout/naming.h"
#include "layout/shards.h"
#include "layout/side_files/side_files.h"
#include "layout/tokens/tokenizer.h"
#include "quant/packed/mlx_experts.h"

#define DEFAULT_SHARD_BYTES 5000000000

typedef struct {
    const tsr_layout *layout;
    const char *stem, *extension;
} format;

static const format safetensors = {&tsr_hf, "model", "safetensors"};
static const format torch = {&tsr_hf_bin, "pytorch_model", "bin"};

/* ---- Finding -------------------------------------------------------------------------------- */

static void bid(tsr_scope *sc, const tsr_listing *folder, const format *f, const char *name,
                bool fallback, tsr_sources *found)
{
    const char *path = tsr_path_join(sc, folder->path, name);
    if (tsr_path_is_folder(path) && !tsr_torch_is_unzipped(sc, path))
        return; /* a download into a folder of the file's name */
    TSR_EACH(const tsr_source, earlier, found)
        if (tsr_equal(earlier->path, path))
            return;
    TSR_PUSH(sc, found,
             (tsr_source){.layout = f->layout,
                          .folder = folder->path,
                          .path = path,
                          .members = tsr_shards_pattern(sc, name),
                          .is_index = tsr_ends_with(name, ".json"),
                          .fallback = fallback});
}

static void bid_on_each(tsr_scope *sc, const tsr_listing *folder, const format *f,
                        const char *patterns, bool fallback, tsr_sources *found)
{
    tsr_strings names = tsr_listing_match(sc, folder, patterns);
    TSR_EACH(const char *, name, &names)
        if (!tsr_shards_pattern(sc, *name))
            bid(sc, folder, f, *name, fallback, found);
}

/* One bid for each set of numbered shards that no index has claimed. */
static void bid_on_orphans(tsr_scope *sc, const tsr_listing *folder, const format *f,
                           tsr_sources *found)
{
    tsr_strings names = tsr_listing_match(sc, folder, tsr_format(sc, "*-#-of-#.%s", f->extension));
    tsr_map sets = {0};
    for (size_t i = 0; i < names.count; i++) {
        const char *set = tsr_shards_pattern(sc, names.at[i]);
        if (!set || tsr_after(names.at[i], "consolidated-") ||
            !tsr_map_enter(sc, &sets, tsr_bytes_of(set)))
            continue;
        bool claimed = false;
        TSR_EACH(const tsr_source, source, found)
            claimed = claimed || tsr_source_owns(sc, source, names.at[i]);
        if (!claimed)
            bid(sc, folder, f, names.at[i], true, found);
    }
}

/* A save that the first would hide from transformers: whole, and either indexed or newer. */
static const char *conflicting_save(tsr_scope *sc, const tsr_source *first,
                                    const tsr_sources *found)
{
    TSR_EACH(const tsr_source, other, found) {
        bool hidden = other > first &&
                      (!other->fallback || (other->members && tsr_path_modified(other->path) >
                                                                  tsr_path_modified(first->path)));
        if (hidden && tsr_shards_are_complete(sc, other->path) &&
            tsr_shards_are_complete(sc, first->path))
            return other->path;
    }
    return NULL;
}

static void find(tsr_scope *sc, const tsr_listing *folder, const format *f, tsr_sources *found)
{
    const char *stem = f->stem, *ext = f->extension;
    tsr_sources own = {0};
    bid_on_each(sc, folder, f, tsr_format(sc, "%s.%s %s.%s.index.json", stem, ext, stem, ext),
                false, &own);
    if (own.count == 2 && tsr_shards_are_only(sc, own.at[1].path, own.at[0].path))
        own.count = 1;
    bid_on_each(sc, folder, f, tsr_format(sc, "%s.*.%s %s.%s.index.*.json", stem, ext, stem, ext),
                true, &own);
    bid_on_orphans(sc, folder, f, &own);
    if (own.count && !own.at[0].fallback)
        own.at[0].conflicting = conflicting_save(sc, &own.at[0], &own);
    TSR_EACH(const tsr_source, source, &own)
        if (found->count == 0 || !tsr_equal(found->at[0].path, source->path))
            TSR_PUSH(sc, found, *source);
}

static void find_safetensors(tsr_scope *sc, const tsr_listing *folder, tsr_sources *found)
{
    /* A config can name its weights, and that comes before all else. */
    if (tsr_listing_has(folder, "config.json")) {
        const tsr_json *config = tsr_json_load(
            tsr_scope_muted(sc), tsr_path_join(sc, folder->path, "config.json"), json_type_object);
        const char *named = tsr_json_get_text(config, "transformers_weights");
        if (named && tsr_listing_has(folder, named))
            bid(sc, folder, &safetensors, named, false, found);
    }
    find(sc, folder, &safetensors, found);
}

static void find_torch(tsr_scope *sc, const tsr_listing *folder, tsr_sources *found)
{
    find(sc, folder, &torch, found);
}

/* ---- Reading -------------------------------------------------------------------------------- */

static void warn_of_names(tsr_scope *sc, const tsr_source *source)
{
    const char *index = tsr_format(sc, "%s.index.json", source->path);
    if (source->members)
        tsr_warn(sc, "no-index", source->path,
                 "no index lists these shards, so transformers cannot load them" TSR_FIX
                 "write them with one: tonsor convert %s OUT",
                 tsr_shell_word(sc, source->path));
    else if (!tsr_path_exists(index) || tsr_shards_are_complete(sc, index))
        return;
    else if (tsr_path_modified(index) > tsr_path_modified(source->path))
        tsr_warn(
            sc, "stale-files", source->path,
            "other loaders take this file, and so does Tonsor, but the index beside it is newer "
            "and looks current, though not all of its shards are there" TSR_FIX
            "finish that save or download and delete this file, or else delete the index");
    else
        tsr_warn(
            sc, "stale-files", index,
            "this index is left from an earlier save, whose shards are gone; transformers takes "
            "%s, which looks current, but other loaders may follow the index" TSR_FIX "rm %s",
            tsr_path_name(source->path), tsr_shell_word(sc, index));
}

static bool read_model(tsr_scope *sc, const tsr_source *source, const tsr_hints *hints,
                       tsr_model *model)
{
    tsr_table tensors = {0};
    tsr_json *config;
    tsr_hints own = *hints;
    bool ok = tsr_side_files_read(sc, model, source->folder, &config);
    ok &= tsr_shards_read(sc, model, source->path, &tensors);
    warn_of_names(sc, source);
    if (!ok && config) { /* what did open can still be checked against the config */
        model->tensors = tensors;
        model->incomplete = true;
        tsr_config_adopt(sc, model, config, hints);
        tsr_model_check(sc, model);
    }
    if (ok && !config) {
        model->files = (tsr_table){0}; /* the folder may be anything, such as ~/Downloads */
        ok = tsr_side_files_add(sc, &model->files, source->folder,
                                TSR_TOKENIZER_FILES " generation_config.json") &&
             tsr_hints_from_embedded(sc, model, &model->containers.at[0]->embedded, &own);
    }
    return ok && tsr_state_dict_read(sc, model, &tensors, config, &own);
}

/* ---- Writing -------------------------------------------------------------------------------- */

static bool accept(tsr_scope *sc, tsr_model *model, const tsr_write_options *options)
{
    (void)options;
    if (!json_object_object_length(model->config))
        tsr_warn(sc, "no-config", model->path,
                 "the source has no config, so the output has no config.json, which transformers "
                 "needs" TSR_FIX "pass --like MODEL");
    return tsr_naming_accept(sc, NULL, model);
}

/* Scales from Hugging Face's own forms stay as they are. Meta's fit only with one for each row. */
static tsr_choice choose(const tsr_model *model, const tsr_request *request, const tsr_entry *entry)
{
    tsr_choice choice = tsr_choose_linear(model, request, entry);
    bool is_own_form =
        !model->family || model->own_config || (!model->naming && tsr_model_quantization(model));
    choice.shares = is_own_form ? 0 : 1;
    return choice;
}

/* safetensors has a tied head only as the embedding. Torch files have both names, as a state dict
 * does, except that transformers rejects a head beside the names of a bare base model. */
static void store_ties(tsr_scope *sc, tsr_model *model, const format *f)
{
    const tsr_tensor *embedding = tsr_model_outer(sc, model, TSR_EMBEDDING);
    bool is_packed = embedding && tsr_dtypes[embedding->dtype].class != TSR_FLOAT;
    if (f == &torch && *model->prefix && tsr_model_wants_head(model) && !is_packed)
        tsr_model_materialize_head(sc, model);
    else if (model->family)
        tsr_model_omit_tied_head(sc, model);
    else if (f == &safetensors)
        tsr_model_omit_second_names(sc, model);
}

/* Fills shards in order. A second name for a tensor goes where the first went, at no cost in a
 * torch file. */
static tsr_table *split(tsr_scope *sc, const tsr_table *tensors, const format *f, uint64_t most,
                        size_t *count)
{
    const size_t *originals = tsr_table_originals(sc, tensors);
    size_t *shard_of = TSR_ARRAY(sc, size_t, tensors->count);
    uint64_t bytes = 0;
    *count = 1;
    for (size_t i = 0; i < tensors->count; i++) {
        uint64_t size = tsr_tensor_bytes(tensors->at[i].tensor);
        if (f == &torch && originals[i] != i) {
            shard_of[i] = shard_of[originals[i]];
            continue;
        }
        if (bytes && tsr_add(bytes, size) > most) {
            ++*count;
            bytes = 0;
        }
        bytes = tsr_add(bytes, size);
        shard_of[i] = *count - 1;
    }
    tsr_table *shards = TSR_ARRAY(sc, tsr_table, *count);
    for (size_t i = 0; i < tensors->count; i++)
        tsr_table_add(sc, &shards[shard_of[i]], tensors->at[i].name, tensors->at[i].tensor);
    return shards;
}

static const tsr_tensor *index_of(tsr_scope *sc, const tsr_model *model, const tsr_table *shards,
                                  const tsr_plan *plan)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_json *index = tsr_json_object(tmp);
    tsr_json *metadata = tsr_json_set(tmp, index, "metadata", tsr_json_object(tmp));
    tsr_json *weight_map = tsr_json_set(tmp, index, "weight_map", tsr_json_object(tmp));
    uint64_t bytes = 0;
    for (size_t i = 0; i < plan->outputs.count; i++) {
        tsr_json *name = tsr_json_text(tmp, plan->outputs.at[i]->name);
        const size_t *originals = tsr_table_originals(tmp, &shards[i]);
        for (size_t k = 0; k < shards[i].count; k++) {
            tsr_json_set(tmp, weight_map, shards[i].at[k].name, name);
            if (originals[k] == k ||
                tsr_ends_with(plan->outputs.at[i]->name, safetensors.extension))
                bytes = tsr_add(bytes, tsr_tensor_bytes(shards[i].at[k].tensor));
        }
    }
    tsr_json_set_count(
        tmp, metadata, "total_parameters",
        tsr_model_parameters(tmp, tsr_weights_collapsed(tsr_scope_muted(tmp), model)));
    tsr_json_set_count(tmp, metadata, "total_size", bytes);
    const char *text = tsr_format(sc, "%s", tsr_json_dump(tmp, index, 2));
    tsr_scope_free(tmp);
    return tsr_tensor_of_text(sc, text);
}

static bool plan_model(tsr_scope *sc, tsr_model *model, const tsr_write_options *options,
                       const format *f, tsr_plan *plan)
{
    store_ties(sc, model, f);
    if (!tsr_config_make_loadable(sc, model))
        return false;
    tsr_json_remove(model->config, "transformers_weights");
    if (!tsr_tokenizer_for_hf(sc, model, options) || !tsr_side_files_store_config(sc, model))
        return false;

    /* mlx-lm stacks floats as it loads them, but not every family's codes. */
    bool is_mlx = tsr_equal(tsr_model_quantization(model), "mlx");
    tsr_table tensors = is_mlx ? tsr_mlx_stacked(sc, model) : model->tensors;
    size_t count;
    const tsr_table *shards =
        split(sc, &tensors, f,
              options->max_shard_bytes ? options->max_shard_bytes : DEFAULT_SHARD_BYTES, &count);
    const char *whole = tsr_format(sc, "%s.%s", f->stem, f->extension);
    for (size_t i = 0; i < count; i++) {
        tsr_output *out = tsr_plan_add(sc, plan,
                                       count == 1 ? whole
                                                  : tsr_format(sc, "%s-%05zu-of-%05zu.%s", f->stem,
                                                               i + 1, count, f->extension));
        if (!(f == &torch ? tsr_torch_plan(sc, out, &shards[i], NULL)
                          : tsr_safetensors_plan(sc, out, &shards[i], tsr_model_metadata(model))))
            return false;
    }
    if (count > 1)
        tsr_plan_add_file(sc, plan, tsr_format(sc, "%s.index.json", whole),
                          index_of(sc, model, shards, plan));
    TSR_EACH(const tsr_entry, file, &model->files)
        if (!tsr_equal(file->name, "config.json") && tsr_may_be_carried(file->name))
            tsr_plan_add_file(sc, plan, file->name, file->tensor);
    if (tsr_table_get(&model->files, "config.json"))
        tsr_plan_add_file(sc, plan, "config.json", tsr_table_get(&model->files, "config.json"));
    return true;
}

static bool plan_safetensors(tsr_scope *sc, tsr_model *model, const tsr_write_options *options,
                             tsr_plan *plan)
{
    return plan_model(sc, model, options, &safetensors, plan);
}

static bool plan_torch(tsr_scope *sc, tsr_model *model, const tsr_write_options *options,
                       tsr_plan *plan)
{
    return plan_model(sc, model, options, &torch, plan);
}

const tsr_layout tsr_hf = {
    .name = "hf",
    .find = find_safetensors,
    .read = read_model,
    .accept = accept,
    .choose = choose,
    .plan = plan_safetensors,
    .is_folder = true,
};

const tsr_layout tsr_hf_bin = {
    .name = "hf-bin",
    .find = find_torch,
    .read = read_model,
    .accept = accept,
    .choose = choose,
    .plan = plan_torch,
    .is_folder = true,
};
