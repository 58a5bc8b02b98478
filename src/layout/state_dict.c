/* From named tensors, wherever they were found, to a model. */
#include "layout/layout.h"

#include "base/context.h"
#include "base/path.h"
#include "container/sharded/slices.h"
#include "layout/composer/composer.h"
#include "layout/meta/meta.h"
#include "layout/side_files/side_files.h"
#include "layout/trainers/foreign.h"
#include "layout/trainers/training.h"
#include "quant/packed/mlx_experts.h"

const tsr_container *tsr_model_open_file(tsr_scope *sc, tsr_model *model, const char *path)
{
    if (!tsr_keep_going(sc))
        return NULL;
    const tsr_tensor *stub = tsr_table_get(&model->stubs, path);
    const tsr_container *container =
        stub ? tsr_container_read(sc, stub->file) : tsr_container_open(sc, path);
    if (!container || !tsr_slices_check_absent(sc, container))
        return NULL;
    TSR_PUSH(sc, &model->containers, container);
    return container;
}

bool tsr_parts_join(tsr_scope *sc, tsr_table *whole, const tsr_container *part)
{
    if (whole->count + part->tensors.count > TSR_MAX_TENSORS)
        return tsr_fail(sc, "limit", part->path, "the model has more than %d tensors",
                        TSR_MAX_TENSORS);
    TSR_EACH(const tsr_entry, entry, &part->tensors) {
        const tsr_tensor *earlier = tsr_table_get(whole, entry->name);
        if (earlier)
            return tsr_fail(sc, "duplicate-tensor", part->path,
                            "tensor %s is both here and in %s" TSR_FIX
                            "the files come from different saves: get one whole set",
                            entry->name, earlier->file ? earlier->file->path : "another part");
        tsr_table_add(sc, whole, entry->name, entry->tensor);
    }
    return true;
}

/* ---- Wrappers ------------------------------------------------------------------------------- */

/* torch.compile, FSDP and activation checkpointing put these wherever they wrap a module. */
const char *tsr_without_wrappers(tsr_scope *sc, const char *name)
{
    if (*name != '_' && !strstr(name, "._"))
        return name;
    tsr_buffer plain = {0};
    for (const char *end; *name; name = end) {
        end = strchrnul(name, '.');
        end += *end == '.';
        if (!tsr_is_one_of(
                tsr_substring(sc, name, (size_t)(end - name)),
                "_orig_mod. _checkpoint_wrapped_module. _fsdp_wrapped_module. _forward_module."))
            tsr_put(sc, &plain, name, (size_t)(end - name));
    }
    return tsr_buffer_text(&plain);
}

/* DDP adds "module."; llm-foundry and Lightning hold a whole Hugging Face model as "model.". */
static const char *common_wrapper(const char **names, size_t count, bool wrapped, bool may_be)
{
    bool module = count, model = count && may_be;
    for (size_t i = 0; i < count; i++) {
        module &= tsr_after(names[i], "module.") != NULL;
        model &= tsr_after(names[i], "model.") != NULL;
        wrapped |= tsr_match_any(
            names[i],
            "model.model.* model.module.* model.lm_head.* model.transformer.h.* model.gpt_neox.*");
    }
    return module ? "module." : model && wrapped ? "model." : NULL;
}

static bool unwrap(tsr_scope *sc, const tsr_model *model, const tsr_table *tensors,
                   const tsr_json *config, bool wrapped, tsr_table *plain)
{
    /* Some classes of transformers hold a whole model as "model." themselves. */
    const char *type = tsr_json_get_text(config, "model_type");
    bool may_be = !type || tsr_family_named(type) || !tsr_is_one_of(model->layout, "hf hf-bin");
    const char **names = TSR_ARRAY(sc, const char *, tensors->count), *prefix;
    for (size_t i = 0; i < tensors->count; i++)
        names[i] = tsr_without_wrappers(sc, tensors->at[i].name);
    while ((prefix = common_wrapper(names, tensors->count, wrapped, may_be))) {
        wrapped &= !tsr_equal(prefix, "model.");
        for (size_t i = 0; i < tensors->count; i++)
            names[i] += strlen(prefix);
    }
    size_t changed = 0;
    while (changed < tensors->count && tsr_equal(names[changed], tensors->at[changed].name))
        changed++;
    *plain = *tensors;
    if (changed == tensors->count)
        return true;

    tsr_say(sc, model->own_config ? TSR_WARNING : TSR_NOTE, "wrapped-names", model->path,
            "the names carry a wrapper's prefix, which other loaders do not expect: %s is read as "
            "%s" TSR_FIX "write them without it: tonsor convert %s OUT",
            tensors->at[changed].name, names[changed], tsr_shell_word(sc, model->path));
    *plain = (tsr_table){0};
    for (size_t i = 0; i < tensors->count; i++)
        if (!tsr_table_add(sc, plain, names[i], tensors->at[i].tensor))
            return tsr_fail(sc, "duplicate-tensor", model->path,
                            "tensor %s is there both with and without a wrapper's prefix",
                            names[i]);
    return true;
}

/* transformers 5 calls Pythia's head lm_head in memory, and embed_out only in what it saves. */
static void rename_neox_head(tsr_scope *sc, tsr_table *tensors)
{
    if (!tsr_table_get(tensors, "gpt_neox.embed_in.weight") ||
        tsr_table_get(tensors, "embed_out.weight"))
        return;
    tsr_table renamed = {0};
    TSR_EACH(const tsr_entry, entry, tensors)
        tsr_table_add(sc, &renamed,
                      tsr_equal(entry->name, "lm_head.weight") ? "embed_out.weight" : entry->name,
                      entry->tensor);
    *tensors = renamed;
}

/* ---- The config ----------------------------------------------------------------------------- */

bool tsr_hints_from_embedded(tsr_scope *sc, tsr_model *model, const tsr_table *embedded,
                             tsr_hints *hints)
{
    tsr_json *config;
    if (!tsr_side_json(sc, embedded, "config.json", &config))
        return false;
    TSR_EACH(const tsr_entry, file, embedded)
        tsr_table_add(sc, &model->files, file->name, file->tensor);
    if (!config)
        return true;
    tsr_model *like = tsr_model_new(sc, model->path);
    tsr_config_adopt(sc, like, config, &(tsr_hints){0});
    hints->like = like;
    hints->like_is_source = true;
    return !like->family || tsr_dims_read(sc, like);
}

/* Qwen3 has all of Llama's tensors and more, which a Llama's config would have loaders ignore. */
static bool check_family(tsr_scope *sc, const tsr_model *model, const tsr_family *guess)
{
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (tsr_family_identify(guess, entry->name).spec &&
            !tsr_model_identify(model, entry->name).spec)
            return tsr_fail(sc, "config-mismatch", model->path,
                            "--like or model_type names a %s model, which has no tensor %s; these "
                            "look like a %s model's" TSR_FIX
                            "give --like the model that this one came from",
                            model->family->model_type, entry->name, guess->model_type);
    return true;
}

/* A reward model's head, say, under the config of the language model that it was trained from. */
static void warn_of_strays(tsr_scope *sc, const tsr_model *model, const char *patterns)
{
    tsr_strings strays = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (!tsr_model_identify(model, entry->name).spec && !tsr_is_derived_buffer(entry->name) &&
            tsr_match_any(entry->name, patterns))
            TSR_PUSH(sc, &strays, entry->name);
    if (strays.count && !model->config_missing && tsr_model_wants_head(model))
        tsr_warn(sc, "assumed", model->path,
                 "this is taken to be a %s, so loaders will ignore %s" TSR_FIX
                 "if it is of another class, give --like a model of that class",
                 model->wrapper ? tsr_model_type(model) : model->family->architecture,
                 tsr_join_some(sc, &strays));
}

/* Hugging Face's names with no config: many families share Llama's, so a guess is only a guess. */
bool tsr_state_dict_infer(tsr_scope *sc, tsr_model *model, const tsr_hints *hints)
{
    const char *type = tsr_json_get_text(hints->settings, "model_type");
    const tsr_family *guess = tsr_family_guess(&model->tensors);
    const tsr_family *family = type          ? tsr_family_named(type)
                               : hints->like ? hints->like->family
                                             : guess;
    const tsr_model named = {.family = family,
                             .wrapper = !type && hints->like ? hints->like->wrapper : NULL};
    if (!family || (hints->like && !tsr_config_is_inferable(&named))) {
        tsr_config_borrow(sc, model, hints);
        if (model->family && model->like_config)
            warn_of_strays(sc, model, "score.* classifier.* v_head.*"); /* and not its towers */
        return true;
    }
    if (!guess && hints->like && hints->like_is_source) {
        model->config = tsr_json_copy(sc, hints->like->config);
        tsr_config_apply(sc, model, hints->settings);
        return true;
    }
    tsr_model_set_family(sc, model, family);
    if (!tsr_mlx_unstack(sc, model))
        return false;
    bool is_confirmed =
        hints->like_is_source || (hints->like && tsr_json_has(hints->like->config, "auto_map"));
    if (guess && !is_confirmed && !check_family(sc, model, guess))
        return false;
    tsr_json *facts = tsr_json_object(sc), *assumed = tsr_json_object(sc);
    TSR_EACH_MEMBER(member, model->defaults)
        if (member.value &&
            tsr_match_any(
                member.key,
                "*_eps* rope_* *_factor sliding_window *_scalar *_per_tok max_position_embeddings "
                "*_multiplier logits_scaling no_rope_layer_interval"))
            tsr_json_set(sc, assumed, member.key, member.value);
    if (!tsr_facts_from_rotary(sc, model, hints, facts) ||
        !tsr_config_infer(sc, model, assumed, facts, hints))
        return false;
    if (!is_confirmed)
        warn_of_strays(sc, model, "*");
    return true;
}

/* ---- Other names ---------------------------------------------------------------------------- */

/* torchtune saves Meta's names as shards of its own, and copies params.json beside them. */
static bool import_meta(tsr_scope *sc, tsr_model *model, const tsr_table *tensors,
                        const tsr_hints *hints)
{
    const char *params = tsr_path_join(sc, model->path, "params.json");
    if (tsr_path_exists(params) && !tsr_params_read(sc, model, params))
        return false;
    return tsr_meta_import(sc, model, tensors, 1, hints);
}

/* NULL for Hugging Face's names, and where the model's own code may expect these. */
static tsr_import_fn *importer_of(const tsr_model *model, const tsr_table *tensors,
                                  const tsr_json *config)
{
    bool may_be_own = config && !tsr_family_named(tsr_json_get_text(config, "model_type"));
    if (tsr_composer_recognise(tensors))
        return may_be_own ? NULL : tsr_composer_import;
    if (tsr_meta_recognise(tensors))
        return may_be_own ? NULL : import_meta;
    if (may_be_own && tsr_json_has(config, "auto_map") &&
        !tsr_equal(model->layout, tsr_litgpt.name))
        return NULL;
    if (tsr_litgpt_recognise(tensors))
        return tsr_litgpt_import;
    return tsr_torchtune_recognise(tensors) ? tsr_torchtune_import : NULL;
}

/* Under other names, a config.json can only serve as --like does. Composer's comes with the very
 * model; the others' are copied from the model that a run started from, so --like overrides them.
 */
static bool import(tsr_scope *sc, tsr_model *model, const tsr_table *tensors,
                   tsr_import_fn *importer, const tsr_hints *hints)
{
    tsr_hints own = *hints;
    bool is_copied = importer != tsr_composer_import;
    if (model->own_config && !(is_copied && hints->like)) {
        if (!tsr_hints_from_embedded(sc, model, &model->files, &own))
            return false;
        own.like_is_source = !is_copied;
    }
    model->own_config = false;
    return importer(sc, model, tensors, &own);
}

bool tsr_state_dict_read(tsr_scope *sc, tsr_model *model, const tsr_table *tensors,
                         tsr_json *config, const tsr_hints *hints)
{
    tsr_json *carried = NULL;
    tsr_table plain;
    model->own_config = config != NULL;
    if (!tensors->count)
        return tsr_fail(sc, "no-model", model->path, "there are no tensors in this file");
    if (!tsr_adapter_check_absent(sc, model, tensors))
        return false;
    if (!config && !tsr_foundry_read(sc, model, &carried))
        return false;
    if (!unwrap(sc, model, tensors, config, carried != NULL, &plain))
        return false;

    tsr_import_fn *importer = importer_of(model, &plain, config);
    if (importer)
        return import(sc, model, &plain, importer, hints);

    rename_neox_head(sc, &plain);
    model->tensors = plain;
    if (!config && !carried)
        return tsr_state_dict_infer(sc, model, hints) && tsr_sliced_check_whole(sc, model);
    tsr_config_adopt(sc, model, config ? config : carried, hints);
    return true;
}
