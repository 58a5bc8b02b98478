/* Putting a change into words, and clearing away what it makes untrue. The words have no date and
 * no folder in them, so they are the same on every run and safe to publish. */
#include "layout/side_files/changes.h"

#include "base/context.h"
#include "base/path.h"
#include "base/utf8.h"
#include "hub/hub.h"
#include "layout/side_files/card.h"
#include "layout/side_files/inventory.h"
#include "layout/side_files/side_files.h"
#include "layout/tokens/token_ids.h"
#include "quant/encoding.h"

/* ---- The words ------------------------------------------------------------------------------ */

/* "org/name" for a path in the hub's cache, or else NULL. */
static const char *hub_name(tsr_scope *sc, const char *path)
{
    const char *entry = strstr(path, "models--");
    if (!entry || !tsr_match(entry, "models--*/snapshots/*", NULL))
        return NULL;
    entry += strlen("models--");
    const char *name = tsr_substring(sc, entry, strcspn(entry, "/")), *dashes = strstr(name, "--");
    if (dashes)
        name = tsr_format(sc, "%.*s/%s", (int)(dashes - name), name, dashes + 2);
    return tsr_hub_is_name(name) ? name : NULL;
}

static const char *short_name(tsr_scope *sc, const char *path)
{
    const char *on_hub = hub_name(sc, path), *name = tsr_path_name(tsr_path_trim(sc, path));
    if (!on_hub && tsr_file_kind_of(name) == TSR_FILE_ADAPTER) { /* they are all called alike */
        const char *folder = tsr_path_real(sc, tsr_path_parent(sc, path));
        name = folder ? tsr_path_name(folder) : name;
    }
    return tsr_card_quote(sc, on_hub ? on_hub : name);
}

/* printf's decimal point goes by the locale. */
static const char *decimal(tsr_scope *sc, double value, int places)
{
    char *text = tsr_format(sc, "%.*f", places, value), *comma = strchr(text, ',');
    if (comma)
        *comma = '.';
    return text;
}

static void add_dropped(tsr_scope *sc, tsr_strings *phrases, const tsr_json *record)
{
    static const struct {
        const char *key, *what;
    } parts[] = {{"blocks", ""}, {"attn", "the attention of "}, {"mlp", "the MLP of "}};
    for (size_t i = 0; i < TSR_COUNT(parts); i++) {
        const tsr_json *list = tsr_json_get(tsr_json_get(record, "dropped"), parts[i].key);
        tsr_strings numbers = {0};
        for (size_t k = 0; k < tsr_json_count(list); k++)
            TSR_PUSH(sc, &numbers, tsr_json_dump(sc, tsr_json_at(list, k), 0));
        if (numbers.count)
            TSR_PUSH(sc, phrases,
                     tsr_format(sc, "removed %sblock%s %s (counting from 0)", parts[i].what,
                                numbers.count == 1 ? "" : "s", tsr_join(sc, &numbers, ", ")));
    }
}

static void add_sizes(tsr_scope *sc, tsr_strings *phrases, const tsr_json *record)
{
    static const struct {
        const char *key, *what;
    } sizes[] = {{"layers", "blocks"},     {"hidden", "hidden size"}, {"heads", "heads"},
                 {"kv_heads", "KV heads"}, {"ffn", "MLP's width"},    {"experts", "experts"}};
    for (size_t i = 0; i < TSR_COUNT(sizes); i++) {
        uint64_t before = tsr_json_get_count(tsr_json_get(record, "shape_before"), sizes[i].key, 0),
                 after = tsr_json_get_count(tsr_json_get(record, "shape"), sizes[i].key, 0);
        if (before != after)
            TSR_PUSH(sc, phrases,
                     tsr_format(sc, "cut the %s from %" PRIu64 " to %" PRIu64, sizes[i].what,
                                before, after));
    }
}

static void add_zeros(tsr_scope *sc, tsr_strings *phrases, const tsr_json *record)
{
    double share = tsr_json_get_real(record, "sparsity", 0);
    const char *pattern = tsr_json_get_text(record, "sparsity_pattern");
    if (share >= 0.01)
        TSR_PUSH(sc, phrases,
                 tsr_format(sc, "left %s%% of the blocks' weights at zero%s",
                            decimal(sc, 100 * share, 1),
                            pattern ? tsr_format(sc, " (%s)", tsr_card_quote(sc, pattern)) : ""));
}

static void add_types(tsr_scope *sc, tsr_strings *phrases, const tsr_json *record)
{
    const char *type = tsr_json_get_text(record, "type");
    if (type)
        TSR_PUSH(sc, phrases,
                 tsr_format(sc, "quantised the weights to %s (%s bits each)",
                            tsr_card_quote(sc, type),
                            decimal(sc, tsr_json_get_real(record, "bits_per_weight", 0), 2)));
}

static void add_update(tsr_scope *sc, tsr_strings *phrases, const tsr_json *update)
{
    const char *path = tsr_json_get_text(update, "update");
    const char *name = path && *path ? short_name(sc, path) : "tensors from a program";
    uint64_t merged = tsr_json_get_count(update, "merged", 0),
             replaced = tsr_json_get_count(update, "replaced", 0);
    if (merged)
        TSR_PUSH(sc, phrases,
                 tsr_format(sc, "merged the adapter %s into %" PRIu64 " module%s", name, merged,
                            merged == 1 ? "" : "s"));
    if (replaced)
        TSR_PUSH(sc, phrases,
                 tsr_format(sc, "replaced %" PRIu64 " tensor%s by those of %s", replaced,
                            replaced == 1 ? "" : "s", name));
}

static void add_means(tsr_scope *sc, tsr_strings *phrases, const tsr_json *record)
{
    const tsr_json *calibration = tsr_json_get(record, "calibration");
    const char *method = tsr_json_get_text(record, "method"),
               *data = tsr_json_get_text(calibration, "data");
    if (method)
        TSR_PUSH(sc, phrases, tsr_format(sc, "chose by the method %s", tsr_card_quote(sc, method)));
    if (tsr_json_get_count(calibration, "windows", 0))
        TSR_PUSH(sc, phrases,
                 tsr_format(sc, "calibrated on %s",
                            data ? short_name(sc, data) : "text that the model wrote"));
    if (tsr_json_get_bool(record, "healed", false))
        TSR_PUSH(sc, phrases, "healed the weights that remain");
}

static void add_training(tsr_scope *sc, tsr_strings *phrases, const tsr_json *record)
{
    const tsr_json *text = tsr_json_get(record, "text"), *sources = tsr_json_get(text, "sources");
    const char *teacher = tsr_json_get_text(record, "teacher");
    tsr_strings names = {0};
    for (size_t i = 0; i < tsr_json_count(sources); i++)
        TSR_PUSH(sc, &names, short_name(sc, tsr_json_get_text(tsr_json_at(sources, i), "path")));
    if (text)
        TSR_PUSH(sc, phrases,
                 tsr_format(sc, "%s on %" PRIu64 " tokens %s%s",
                            teacher ? tsr_format(sc, "distilled from %s", short_name(sc, teacher))
                                    : "trained",
                            tsr_json_get_count(record, "tokens", 0),
                            names.count ? "of " : "that it wrote", tsr_join(sc, &names, ", ")));
}

static const char *step_of(tsr_scope *sc, const char *command, const tsr_json *record)
{
    tsr_strings phrases = {0};
    const tsr_json *updates = tsr_json_get(record, "updates");
    add_dropped(sc, &phrases, record);
    add_sizes(sc, &phrases, record);
    for (size_t i = 0; i < tsr_json_count(updates); i++)
        add_update(sc, &phrases, tsr_json_at(updates, i));
    if (!tsr_json_count(updates))
        add_update(sc, &phrases, record);
    add_zeros(sc, &phrases, record);
    add_types(sc, &phrases, record);
    add_means(sc, &phrases, record);
    add_training(sc, &phrases, record);
    return tsr_format(sc, "`tonsor %s` %s.", command,
                      phrases.count ? tsr_join(sc, &phrases, "; ") : "changed the weights");
}

static const char *figures_of(tsr_scope *sc, const tsr_model *model, const tsr_json *record)
{
    if (!tsr_json_has(record, "parameters_before"))
        return "";
    tsr_buffer table = {0};
    tsr_put_format(sc, &table,
                   "| | Before the last step | After it |\n|---|---|---|\n"
                   "| Parameters | %" PRIu64 " | %" PRIu64 " |\n",
                   tsr_json_get_count(record, "parameters_before", 0),
                   tsr_model_parameters(sc, model));
    double before = tsr_json_get_real(record, "perplexity_before", 0),
           after = tsr_json_get_real(record, "perplexity_after", 0);
    if (before > 0 && after > 0)
        tsr_put_format(sc, &table, "| Perplexity on held-out text | %s | %s |\n",
                       decimal(sc, before, 3), decimal(sc, after, 3));
    return tsr_buffer_text(&table);
}

/* ---- The files ------------------------------------------------------------------------------ */

/* Other cards, such as translations, would go on describing the old weights. */
static void remove_kind(tsr_scope *sc, tsr_model *model, tsr_file_kind kind)
{
    tsr_table kept = {0};
    TSR_EACH(const tsr_entry, file, &model->files)
        if (tsr_equal(file->name, TSR_CARD) || strchr(file->name, '/') ||
            tsr_file_kind_of(file->name) != kind)
            tsr_table_add(sc, &kept, file->name, file->tensor);
    model->files = kept;
}

static bool revise_card(tsr_scope *sc, tsr_model *model, tsr_card_change change, bool even_if_none)
{
    const tsr_tensor *card = tsr_table_get(&model->files, TSR_CARD);
    TSR_EACH(const tsr_entry, file, &model->files)
        if (!card && tsr_match_any(file->name, "MODEL_CARD.md readme.md Readme.md README.MD"))
            card = file->tensor;
    tsr_bytes old = tsr_bytes_of("");
    if (card && !tsr_tensor_load(sc, card, &old))
        return false;
    remove_kind(sc, model, TSR_FILE_RESULTS);
    remove_kind(sc, model, TSR_FILE_CARD);
    change.original = hub_name(sc, model->path);
    if (card || even_if_none)
        tsr_table_set(
            sc, &model->files, TSR_CARD,
            tsr_tensor_of_text(sc, tsr_card_revise(sc, tsr_decode_text(sc, old), &change)));
    return true;
}

/* Early exit and DoLa read the stream at blocks that were chosen for the old model. */
static bool forget_block_numbers(tsr_scope *sc, tsr_model *model)
{
    tsr_json *generation;
    if (!tsr_side_json(tsr_scope_muted(sc), &model->files, "generation_config.json", &generation))
        return true; /* no loader reads it either */
    bool lists_blocks = tsr_json_count(tsr_json_get(generation, "dola_layers")),
         exits_early = tsr_json_get(generation, "assistant_early_exit");
    if (!lists_blocks && !exits_early)
        return true;
    if (lists_blocks)
        tsr_json_remove(generation, "dola_layers");
    tsr_json_remove(generation, "assistant_early_exit");
    tsr_note(sc, "left-out", model->path,
             "the settings in generation_config.json that name blocks by number are left out");
    return tsr_side_json_set(sc, &model->files, "generation_config.json", generation);
}

static bool loses_blocks(const tsr_json *record)
{
    return tsr_json_count(tsr_json_get(tsr_json_get(record, "dropped"), "blocks")) ||
           tsr_json_get_count(tsr_json_get(record, "shape"), "layers", 0) <
               tsr_json_get_count(tsr_json_get(record, "shape_before"), "layers", 0);
}

bool tsr_model_note_change(tsr_scope *sc, tsr_model *model, const char *command,
                           const tsr_json *record)
{
    tsr_card_change change = {.step = step_of(sc, command, record),
                              .figures = figures_of(sc, model, record)};
    remove_kind(sc, model, TSR_FILE_RECORD);
    if (loses_blocks(record) && !forget_block_numbers(sc, model))
        return false;
    return revise_card(sc, model, change, !tsr_equal(command, "patch"));
}

/* ---- On saving ------------------------------------------------------------------------------ */

/* An adapter may add rows after the tokenizer is taken, so this waits for the end. */
static bool keep_padding_in_range(tsr_scope *sc, tsr_model *model)
{
    const tsr_entry *embedding = tsr_model_embedding(model);
    uint64_t pad = tsr_json_get_count(model->config, "pad_token_id", 0);
    if (!model->new_tokenizer || !embedding || pad < embedding->tensor->shape.dims[0])
        return true;
    tsr_warn(sc, "token-out-of-range", model->path,
             "the tokenizer pads with token %" PRIu64 ", but the embedding has only %" PRIu64
             " rows, so pad_token_id is left unset" TSR_FIX "use the model's own tokenizer",
             pad, embedding->tensor->shape.dims[0]);
    tsr_json *unset = tsr_json_object(sc);
    tsr_json_set(sc, unset, "pad_token_id", NULL);
    return tsr_token_ids_set(sc, model, unset);
}

bool tsr_side_files_follow(tsr_scope *sc, tsr_model *model)
{
    if (!keep_padding_in_range(sc, model))
        return false;
    bool is_quantized = tsr_has_quantized_tensors(model);
    if (!model->inventory ||
        (model->inventory->is_quantized == is_quantized && !(is_quantized && model->requantized)))
        return true;
    remove_kind(sc, model, TSR_FILE_QUANTIZATION);
    const tsr_encoding *encoding = tsr_model_encoding(model);
    const char *step =
        tsr_format(sc, "The weights were %s to %s.", is_quantized ? "quantised" : "dequantised",
                   encoding ? encoding->name : tsr_dtypes[tsr_model_dtype(model)].name);
    return revise_card(sc, model, (tsr_card_change){.step = step, .figures = ""}, false);
}
