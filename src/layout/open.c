/* Opening: the user's hints, then the layout's reader, then the checks. */
#include "layout/open.h"

#include "base/context.h"
#include "base/path.h"
#include "layout/find.h"
#include "layout/side_files/inventory.h"
#include "layout/side_files/side_files.h"
#include "layout/tokens/token_ids.h"
#include "layout/tokens/tokenizer.h"
#include "model/all_zero.h"
#include "model/dropped.h"
#include "model/other_forms.h"
#include "quant/packed/mlx_experts.h"

/* ---- Hints ---------------------------------------------------------------------------------- */

/* JSON, Python's spelling of its constants, or else a string. */
static tsr_json *parse_value(tsr_scope *sc, const char *text)
{
    tsr_json *value;
    if (tsr_is_one_of(text, "True False"))
        return tsr_json_bool(sc, *text == 'T');
    if (tsr_equal(text, "None"))
        return NULL;
    return tsr_json_try(sc, text, &value) ? value : tsr_json_text(sc, text);
}

/* LLM-Shearing's script names the class where a config has model_type and architectures. */
static bool set_model_class(tsr_scope *sc, tsr_json *settings, const char *name)
{
    const tsr_family *family = NULL;
    for (size_t i = 0; !family && tsr_family_at(i); i++)
        if (tsr_equal(tsr_family_at(i)->architecture, name))
            family = tsr_family_at(i);
    if (!family)
        return tsr_fail(sc, "usage", NULL,
                        "model_class is %s, which is not a class that Tonsor knows" TSR_FIX
                        "leave it out, or pass model_class=LlamaForCausalLM",
                        name);
    tsr_json_set_text(sc, settings, "model_type", family->model_type);
    tsr_config_name_class(sc, settings, name);
    return true;
}

static tsr_json *parse_settings(tsr_scope *sc, const char *const *pairs)
{
    tsr_json *settings = tsr_json_object(sc);
    for (; pairs && *pairs; pairs++) {
        const char *equals = strchr(*pairs, '=');
        if (!equals || equals == *pairs) {
            tsr_fail(sc, "usage", NULL, "expected a setting as KEY=VALUE, found %s", *pairs);
            return NULL;
        }
        const char *key = tsr_substring(sc, *pairs, (size_t)(equals - *pairs));
        tsr_json *value = parse_value(sc, equals + 1);
        const char *text = tsr_json_as_text(value);
        if (!tsr_equal(key, "model_class"))
            tsr_json_set(sc, settings, key, value);
        else if (!set_model_class(sc, settings, text ? text : equals + 1))
            return NULL;
    }
    return settings;
}

/* The --like model needs no weights where it has a config.json. */
static const tsr_model *open_like(tsr_scope *sc, const char *source)
{
    const char *path = tsr_source_locate(sc, source, NULL, false);
    if (!path)
        return NULL;
    bool is_config = tsr_ends_with(path, ".json") &&
                     !tsr_match_any(tsr_path_name(path), "params.json *.index.json");
    const char *config_path = is_config ? path : tsr_path_join(sc, path, "config.json");
    if (!is_config && !tsr_path_exists(config_path)) {
        const tsr_source *found = tsr_source_find(sc, source, NULL, true);
        tsr_model *whole = found ? tsr_source_open(sc, found, &(tsr_read_options){0}) : NULL;
        return whole && tsr_model_require_config(sc, whole, TSR_ERROR) ? whole : NULL;
    }
    tsr_model *like = tsr_model_new(sc, path);
    tsr_json *config = tsr_json_load(sc, config_path, json_type_object);
    if (!config ||
        !tsr_side_files_add(sc, &like->files, tsr_path_parent(sc, config_path), TSR_LIKE_FILES))
        return NULL;
    tsr_config_adopt(sc, like, config, &(tsr_hints){0});
    return !like->family || tsr_dims_read(sc, like) ? like : NULL;
}

static bool embeds_config(const tsr_model *model)
{
    return model->containers.count &&
           tsr_table_get(&model->containers.at[0]->embedded, "config.json");
}

static void borrow_files(tsr_scope *sc, tsr_model *model, const tsr_model *like)
{
    bool has_tokenizer = tsr_has_tokenizer(&model->files);
    TSR_EACH(const tsr_entry, file, &like->files)
        if (tsr_match_any(file->name, TSR_TOKENIZER_FILES)
                ? !has_tokenizer
                : !model->own_config && tsr_match_any(file->name, TSR_LIKE_FILES))
            tsr_table_add(sc, &model->files, file->name, file->tensor);
}

/* ---- Opening -------------------------------------------------------------------------------- */

/* The user gave the count of KV heads that the model had before a layout repeated them. Should the
 * bytes not bear that out, the check that follows says so. */
static bool honour_kv_setting(tsr_scope *sc, tsr_model *model, const tsr_hints *hints)
{
    uint64_t wanted = tsr_json_get_count(hints->settings, "num_key_value_heads", 0);
    if (!wanted || !model->least_kv_heads || model->config_missing)
        return true;
    if (!tsr_dims_read(sc, model))
        return false;
    uint64_t stored = tsr_model_observed_dims(model).widths[TSR_AXIS_KV] / model->dims.head_dim;
    model->least_kv_heads = 0;
    if (stored <= wanted || stored % wanted)
        return true;
    model->least_kv_heads = wanted;
    model->dims.kv_heads = stored;
    bool ok = tsr_model_dedup_weights(sc, model, false);
    tsr_config_set_count(sc, model, "num_key_value_heads", wanted);
    return ok;
}

static void describe_files(tsr_scope *sc, const tsr_model *model, const tsr_hints *hints)
{
    const tsr_container *first = model->containers.count ? model->containers.at[0] : NULL;
    if (first && first->skipped.count)
        tsr_note(sc, "skipped", first->path, "only the weights%s%s are read, not %s",
                 *first->nesting ? " under " : "", first->nesting,
                 tsr_join_some(sc, &first->skipped));
    if (first && !model->ranks && tsr_equal(first->format, "torch-unzipped"))
        tsr_warn(sc, "unzipped", first->path,
                 "this is a torch file that was unzipped, which torch.load cannot read; Tonsor "
                 "can" TSR_FIX "%s",
                 hints->converting
                     ? ""
                     : tsr_format(sc, "write it as a file again: tonsor convert %s %s",
                                  tsr_shell_word(sc, first->path),
                                  model->own_config ? "OUT" : "OUT.pt --to torch"));
}

bool tsr_read_options_check(tsr_scope *sc, const tsr_read_options *options)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    bool ok = parse_settings(tmp, options->settings) != NULL;
    if (ok && options->like)
        ok = open_like(tmp, options->like) != NULL;
    if (ok && options->tokenizer)
        ok = tsr_tokenizer_replace(tmp, tsr_model_new(tmp, ""), options->tokenizer);
    tsr_scope_free(tmp);
    return ok;
}

bool tsr_read_options_set_ids(tsr_scope *sc, const tsr_read_options *options, tsr_model *model)
{
    const tsr_json *settings = parse_settings(sc, options->settings);
    return settings && tsr_token_ids_set(sc, model, settings);
}

static bool check(tsr_scope *sc, tsr_model *model)
{
    bool ok = tsr_model_check(sc, model);
    if (!model->config_missing && !model->incomplete)
        ok &= tsr_weights_check(sc, model);
    return ok;
}

/* Older quantisers say how they packed the weights only in a file of their own. */
static bool adopt_quantizer(tsr_scope *sc, tsr_model *model)
{
    const tsr_entry *file = tsr_side_file_find(&model->files, TSR_QUANTIZER_FILES);
    tsr_json *own = NULL;
    if (file && !tsr_model_quantization(model) && tsr_has_quantized_tensors(model) &&
        !tsr_side_json(sc, &model->files, file->name, &own))
        return false;
    tsr_quantizer_adopt(sc, model, own);
    return true;
}

static bool read_model(tsr_scope *sc, const tsr_source *source, const tsr_read_options *options,
                       tsr_hints hints, tsr_model *model)
{
    hints.settings = parse_settings(sc, options->settings);
    hints.tokenizer = options->tokenizer;
    if (!hints.settings)
        return false;
    if (options->like) {
        hints.like = open_like(sc, options->like);
        if (!hints.like)
            return false;
    }
    if (!source->layout->read(sc, source, &hints, model))
        return false;
    describe_files(sc, model, &hints);
    if (hints.like && (model->own_config || embeds_config(model)))
        tsr_note(sc, "skipped", hints.like->path,
                 "this config is not used for %s, which has its own" TSR_FIX
                 "to change that one, pass --set KEY=VALUE",
                 model->path);
    if (hints.like) {
        borrow_files(sc, model, hints.like);
        TSR_PUSH(sc, &model->inputs, hints.like->path);
    }
    TSR_PUSH(sc, &model->inputs, source->path);
    TSR_EACH(const tsr_entry, file, &model->files)
        if (file->tensor->file)
            TSR_PUSH(sc, &model->inputs, file->tensor->file->path);
    if (options->tokenizer && !tsr_tokenizer_replace(sc, model, options->tokenizer))
        return false;
    if (!tsr_token_ids_set(sc, model, hints.settings) || !honour_kv_setting(sc, model, &hints))
        return false;
    tsr_table stored = model->tensors;
    if (!adopt_quantizer(sc, model) || !tsr_mlx_unstack(sc, model))
        return false;
    tsr_model_disown_if_other_form(sc, model, &stored);
    bool ok = check(sc, model);
    if (ok && tsr_model_has_dropped(model) && tsr_dropped_loader(model) &&
        !tsr_table_get(&model->files, TSR_LOADER_FILE) && !model->family->only_own_code)
        tsr_warn(sc, "custom-code", model->path,
                 "only LLM-Drop's own code skips this model's dropped sublayers; stock loaders run "
                 "them, or fill them with random values, without an error" TSR_FIX
                 "write a model that any loader runs: tonsor drop %s OUT",
                 tsr_shell_word(sc, model->path));
    return ok;
}

static tsr_model *blank_model(tsr_scope *sc, const tsr_source *source)
{
    tsr_model *model = tsr_model_new(sc, source->folder);
    model->layout = source->layout->name;
    model->stubs = source->stubs;
    return model;
}

bool tsr_source_read(tsr_scope *sc, const tsr_source *source, const tsr_read_options *options,
                     tsr_model **model)
{
    *model = blank_model(sc, source);
    return read_model(sc, source, options, (tsr_hints){0}, *model);
}

tsr_model *tsr_source_open(tsr_scope *sc, const tsr_source *source, const tsr_read_options *options)
{
    tsr_model *model;
    if (!tsr_source_read(sc, source, options, &model))
        return NULL;
    tsr_weights_collapse(sc, model);
    return model;
}

typedef struct {
    tsr_hints hints;
    bool values;
    tsr_strings also_read;
} purpose;

static tsr_model *find_and_read(tsr_scope *sc, const char *source, const tsr_read_options *options,
                                purpose p)
{
    if (tsr_source_is_on_hub(sc, source, &(tsr_hub_name){0}) &&
        !tsr_read_options_check(sc, options)) /* before the download */
        return NULL;
    const tsr_source *found = tsr_source_find(sc, source, options->layout, p.values);
    if (!found)
        return NULL;
    tsr_model *model = blank_model(sc, found);
    if (!read_model(sc, found, options, p.hints, model))
        return NULL;
    TSR_EACH(const char *, path, &p.also_read)
        TSR_PUSH(sc, &model->inputs, *path);
    tsr_inventory_take(sc, model, found, source)->is_chosen |= options->layout != NULL;
    tsr_report_unused_weights(sc, model, false);
    if (p.hints.inspect_only)
        return model;
    if (!tsr_model_warn_of_zeros(sc, model))
        return NULL;
    tsr_weights_collapse(sc, model);
    return model;
}

tsr_model *tsr_model_open(tsr_scope *sc, const char *source, const tsr_read_options *options)
{
    return find_and_read(sc, source, options, (purpose){.values = true});
}

tsr_model *tsr_model_open_with(tsr_scope *sc, const char *source, const tsr_read_options *options,
                               const tsr_strings *also_read)
{
    return find_and_read(sc, source, options, (purpose){.values = true, .also_read = *also_read});
}

tsr_model *tsr_model_open_to_convert(tsr_scope *sc, const char *source,
                                     const tsr_read_options *options)
{
    return find_and_read(sc, source, options, (purpose){.hints.converting = true, .values = true});
}

tsr_model *tsr_model_open_to_inspect(tsr_scope *sc, const char *source,
                                     const tsr_read_options *options, bool values)
{
    return find_and_read(sc, source, options,
                         (purpose){.hints.inspect_only = true, .values = values});
}
