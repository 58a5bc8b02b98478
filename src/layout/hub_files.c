/* Choosing a repository's files by their names. Many hold the same weights several times over. */
#include "layout/hub_files.h"

#include "base/context.h"
#include "base/json.h"
#include "base/limits.h"
#include "base/map.h"
#include "base/path.h"
#include "hub/hub.h"

/* Below, a list of patterns is separated by spaces, and each is read by tsr_match. */
static const char side_files[] = "*.json *.txt *.model *.model.v# *.spm *.jinja *.tiktoken *.py "
                                 "*.codes README* LICENSE* LICENCE* NOTICE* USE_POLICY*";
static const char indexes[] = "*.index.json *.index.*.json";
static const char meta_side_files[] = "params.json tokenizer.model* tekken.json";
static const char not_a_model[] = "*optim* *scheduler* *scaler* rng_state* training_args* "
                                  "*openvino* *ggml* *onnx* tf_model* flax_model* *-#-of-#*";

/* Sets of weights, best first. The order of the first ones is transformers' own. */
typedef struct {
    const char *layouts; /* the values of --from that it answers to */
    const char *folder;
    const char *patterns;
    bool ranks; /* all that match belong together; otherwise just one may match */
} weight_set;

#define HF_SAFETENSORS "hf safetensors"
#define META_RANKS "consolidated*.pth consolidated.#/*.pth"
static const weight_set weight_sets[] = {
    {HF_SAFETENSORS, "", "model.safetensors", false},
    {HF_SAFETENSORS, "", "model.safetensors.index.json", false},
    {"hf hf-bin torch", "", "pytorch_model.bin", false},
    {"hf hf-bin torch", "", "pytorch_model.bin.index.json", false},
    {HF_SAFETENSORS, "",
     "model.*.safetensors model.safetensors.index.*.json model.safetensors.*.index.json", false},
    {"hf hf-bin torch", "",
     "pytorch_model.*.bin pytorch_model.bin.index.*.json pytorch_model.bin.*.index.json", false},
    {"adapter", "", "adapter_model.safetensors", false},
    {"adapter", "", "adapter_model.bin", false},
    {"mistral", "", "consolidated.safetensors", false},
    {"mistral", "", "consolidated.safetensors.index.json", false},
    {"meta mistral", "", META_RANKS, true},
    {"meta mistral", "original/", META_RANKS, true},
    {"meta", "original/mp8/", META_RANKS, true},
    {"meta", "original/mp16/", META_RANKS, true},
    {"composer", "", "latest-rank0.pt", false},
    {"safetensors", "", "*.safetensors", false},
    {"composer torch", "", "*.pt *.pth *.bin *.ckpt", false},
    {"gguf", "", "*.gguf", false},
};

typedef struct {
    const char *name, *layout;
    bool weights, skim;
    const char *folder;
    const tsr_hub_files *files;
    tsr_hub_wishes *wanted;
    tsr_scope *lasting;
    const char *chosen; /* in `lasting`: the file of weights that is skimmed, or their index */
} choice;

/* A '*' never stands for a slash here. */
static bool matches(tsr_scope *sc, const char *path, const char *patterns)
{
    for (size_t length; *patterns; patterns += length + (patterns[length] == ' ')) {
        length = strcspn(patterns, " ");
        const char *pattern = tsr_substring(sc, patterns, length), *slash = strchr(path, '/');
        bool as_deep = strchr(pattern, '/') ? slash && !strchr(slash + 1, '/') : !slash;
        if (as_deep && tsr_match(path, pattern, NULL))
            return true;
    }
    return false;
}

/* The files in `folder`, which is "" or ends in a slash, that match `patterns` but not `except`. */
static tsr_hub_files find(tsr_scope *sc, const choice *c, const char *folder, const char *patterns,
                          const char *except)
{
    tsr_hub_files found = {0};
    tsr_scope *brief = tsr_scope_child(sc);
    TSR_EACH(const tsr_hub_file, file, c->files) {
        const char *name = tsr_after(file->path, folder);
        if (name && matches(brief, name, patterns) && !matches(brief, name, except))
            TSR_PUSH(sc, &found, *file);
        tsr_scope_free(brief);
    }
    return found;
}

static tsr_strings paths_of(tsr_scope *sc, const tsr_hub_files *files)
{
    tsr_strings paths = {0};
    TSR_EACH(const tsr_hub_file, file, files)
        TSR_PUSH(sc, &paths, file->path);
    return paths;
}

static void want_all(tsr_scope *sc, choice *c, tsr_hub_files files)
{
    TSR_EACH(const tsr_hub_file, file, &files)
        TSR_PUSH(sc, c->wanted, (tsr_hub_wish){.path = file->path});
}

static void want_side_files(tsr_scope *sc, choice *c, const char *folder, const char *patterns)
{
    tsr_hub_files files = find(sc, c, folder, patterns, indexes);
    TSR_EACH(const tsr_hub_file, file, &files) {
        if (file->size <= TSR_MAX_HEADER_BYTES)
            TSR_PUSH(sc, c->wanted, (tsr_hub_wish){.path = file->path});
        else
            tsr_note(sc, "hub-skipped", c->name,
                     "%s (%s) is too large for a side file; not fetched", file->path,
                     tsr_size_text(sc, file->size));
    }
}

/* sentence-transformers keeps the layers after the model in folders such as 1_Pooling and 2_Dense.
 */
static void want_modules(tsr_scope *sc, choice *c)
{
    tsr_hub_files members = find(sc, c, "", "#_*/*", "");
    tsr_map seen = {0};
    TSR_EACH(const tsr_hub_file, file, &members) {
        const char *folder = tsr_substring(sc, file->path, strcspn(file->path, "/") + 1);
        if (!tsr_map_enter(sc, &seen, tsr_bytes_of(folder)))
            continue;
        want_side_files(sc, c, folder, side_files);
        tsr_hub_files safe = find(sc, c, folder, "model.safetensors", "");
        if (c->weights)
            want_all(sc, c, safe.count ? safe : find(sc, c, folder, "pytorch_model.bin", ""));
    }
}

/* A file of weights, or an index and, once that has arrived, the shards that it names. */
static bool want_weights(tsr_scope *sc, choice *c, const char *name, bool is_hf_safetensors)
{
    /* Without a config, opening goes by the values of some tensors. */
    bool skim = c->skim && is_hf_safetensors && tsr_hub_find(c->files, "config.json"),
         is_index = tsr_ends_with(name, ".json");
    c->chosen = skim ? tsr_format(c->lasting, "%s", name) : NULL;
    TSR_PUSH(sc, c->wanted, (tsr_hub_wish){name, skim && !is_index});
    const char *path = tsr_path_join(sc, c->folder, name);
    if (!is_index || !tsr_hub_find(c->files, name) || !tsr_path_is_file(path))
        return true;
    const tsr_json *index = tsr_json_load(sc, path, json_type_object);
    const char *beside = tsr_substring(sc, name, (size_t)(tsr_path_name(name) - name));
    tsr_map seen = {0};
    TSR_EACH_MEMBER(tensor, tsr_json_get(index, "weight_map")) {
        const char *shard = tsr_json_as_text(tensor.value); /* Opening reports any other value. */
        if (shard && tsr_map_enter(sc, &seen, tsr_bytes_of(shard)))
            TSR_PUSH(sc, c->wanted, (tsr_hub_wish){tsr_format(sc, "%s%s", beside, shard), skim});
    }
    return index != NULL;
}

static const weight_set *best_set(tsr_scope *sc, const choice *c, tsr_hub_files *found)
{
    for (const weight_set *set = weight_sets; set < weight_sets + TSR_COUNT(weight_sets); set++) {
        if (c->layout && !tsr_is_one_of(c->layout, set->layouts))
            continue;
        *found = find(sc, c, set->folder, set->patterns, set->ranks ? "" : not_a_model);
        if (found->count)
            return set;
    }
    return NULL;
}

static bool cannot_choose(tsr_scope *sc, const choice *c, const tsr_hub_files *rivals)
{
    const char *at = strchr(c->name, '@');
    const char *repository = at ? tsr_format(sc, "%.*s --revision %s", (int)(at - c->name), c->name,
                                             tsr_shell_word(sc, at + 1))
                                : c->name;
    tsr_strings paths = paths_of(sc, rivals ? rivals : c->files);
    if (rivals)
        return tsr_fail(sc, "ambiguous", c->name,
                        "expected one set of weights, found %s" TSR_FIX
                        "fetch one with `hf download %s FILE`, and give its path",
                        tsr_join_some(sc, &paths), repository);
    return tsr_fail(sc, "no-model", c->name,
                    "expected %s weights, found %s" TSR_FIX
                    "%sfetch the files with `hf download %s`, and give their path",
                    c->layout ? c->layout : "safetensors or PyTorch",
                    paths.count ? tsr_join_some(sc, &paths) : "no files",
                    c->layout ? "leave out --from, or " : "", repository);
}

/* The file that the config names in place of the usual ones. A broken config is left to opening. */
static const char *named_weights(tsr_scope *sc, const choice *c)
{
    if (c->layout && !tsr_is_one_of(c->layout, HF_SAFETENSORS))
        return NULL;
    const char *path = tsr_path_join(sc, c->folder, "config.json");
    return tsr_json_get_text(tsr_json_load(tsr_scope_muted(sc), path, json_type_object),
                             "transformers_weights");
}

static bool choose(tsr_scope *sc, void *arg, const char *folder, const tsr_hub_files *files,
                   tsr_hub_wishes *wanted)
{
    choice *c = arg;
    c->folder = folder;
    c->files = files;
    c->wanted = wanted;
    want_side_files(sc, c, "", side_files);
    want_side_files(sc, c, "additional_chat_templates/", "*.jinja");
    if (tsr_hub_find(files, "modules.json"))
        want_modules(sc, c);
    const tsr_hub_file *config = tsr_hub_find(files, "config.json");
    if (config && config->size <= TSR_MAX_HEADER_BYTES &&
        !tsr_path_is_file(tsr_path_join(sc, folder, config->path)))
        return true; /* It has a say in what follows. */

    const char *named = named_weights(sc, c);
    if (named)
        return !c->weights || want_weights(sc, c, named, true);
    tsr_hub_files found;
    const weight_set *set = best_set(sc, c, &found);
    if (set && *set->folder) {
        want_side_files(sc, c, "original/", meta_side_files);
        want_side_files(sc, c, set->folder, meta_side_files);
    }
    if (!c->weights)
        return true;
    if (!set || (!set->ranks && found.count > 1))
        return cannot_choose(sc, c, set ? &found : NULL);
    if (!set->ranks)
        return want_weights(sc, c, found.at[0].path, tsr_equal(set->layouts, HF_SAFETENSORS));
    want_all(sc, c, find(sc, c, set->folder, "checklist.chk fp8_scales_#.pt", ""));
    want_all(sc, c, found);
    return true;
}

const char *tsr_hub_model(tsr_scope *sc, const char *name, const char *layout, bool weights)
{
    choice c = {.name = name, .layout = layout, .weights = weights};
    return tsr_hub_fetch(sc, name, choose, &c, &(tsr_table){0});
}

const char *tsr_hub_skim(tsr_scope *sc, const char *name, const char *layout, tsr_source *source)
{
    choice c = {.name = name, .layout = layout, .weights = true, .skim = true, .lasting = sc};
    *source = (tsr_source){0};
    source->folder = tsr_hub_fetch(sc, name, choose, &c, &source->stubs);
    if (source->folder && source->stubs.count) {
        source->layout = &tsr_hf;
        source->path = tsr_path_join(sc, source->folder, c.chosen);
        source->is_index = tsr_ends_with(c.chosen, ".json");
        tsr_note(sc, "hub-skipped", name, "only the headers of the weights were fetched");
    }
    return source->folder;
}
