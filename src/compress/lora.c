/* Merging a PEFT LoRA adapter. After "base_model.model.", its file holds, for a module M:
 *
 *     M.lora_A.weight  M.lora_B.weight  [M.lora_B.bias]    a linear layer's factors
 *     M.lora_embedding_A  M.lora_embedding_B               an embedding's, transposed
 *     M.lora_magnitude_vector                              DoRA: each output's length
 *     M.base_layer.weight  M.bias  M.weight                whole tensors
 *
 * A whole tensor is loaded into the base, and so into whatever is tied to it, unless M is among the
 * modules_to_save, which are copies. Factors too belong to one module, tied or not. */
#include "compress/patch.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/parallel.h"
#include "base/path.h"
#include "compress/lora_config.h"
#include "compress/names.h"
#include "compress/ties.h"
#include "layout/layout.h"
#include "layout/side_files.h"
#include "layout/tokenizer.h"
#include "model/config.h"
#include "model/quantized.h"
#include "tensor/low_rank.h"

enum { NORM_STEP = 128 << 10 };

typedef enum { PART_A, PART_B, PART_BIAS, PART_MAGNITUDE, PART_COUNT } part;

typedef struct {
    const char *name; /* as the adapter's config knows it */
    const tsr_tensor *parts[PART_COUNT];
    bool is_embedding;

    const char *weight; /* the model's name for it */
    bool transposed;
    const tsr_tensor *sum; /* W + scale * B A, in f32 */
    float *factors;        /* DoRA: [outputs], each magnitude over the sum's length */
} module;

typedef struct {
    tsr_model *model;
    const char *path;
    const tsr_lora_config *config;
    tsr_names *names;
    tsr_factor_cache *cache;
    TSR_VEC(module) modules;
    tsr_map places;
    tsr_table loaded, copies, merged; /* the changes, in the order they are made */
    tsr_strings retyped;
} merge;

bool tsr_is_adapter(const tsr_model *update)
{
    TSR_EACH(const tsr_entry, entry, &update->tensors)
        if (tsr_match_any(entry->name, "*.lora_A.* *.lora_embedding_A*"))
            return true;
    return tsr_match_any(tsr_path_name(update->path), "adapter_model.*");
}

/* ---- Sorting the adapter's tensors ---------------------------------------------------------- */

/* `name` without the component `word`, which is given with both its dots. */
static const char *without(tsr_scope *sc, const char *name, const char *word)
{
    const char *at = strstr(name, word);
    return at ? tsr_format(sc, "%.*s.%s", (int)(at - name), name, at + strlen(word)) : name;
}

static bool take_part(tsr_scope *sc, merge *m, const char *name, const tsr_tensor *t)
{
    static const struct {
        const char *patterns;
        part part;
    } kinds[] = {
        {"A.weight embedding_A", PART_A},
        {"B.weight embedding_B", PART_B},
        {"B.bias", PART_BIAS},
        {"magnitude_vector magnitude_vector.weight", PART_MAGNITUDE},
    };
    const char *end = strstr(name, ".lora_"), *kind = end + strlen(".lora_");
    kind = tsr_substring(sc, kind,
                         strlen(kind) - tsr_ends_with(kind, ".default") * strlen(".default"));
    size_t i = 0;
    while (i < TSR_COUNT(kinds) && !tsr_is_one_of(kind, kinds[i].patterns))
        i++;
    if (i == TSR_COUNT(kinds) || !tsr_dtype_is_wide_float(t->dtype))
        return tsr_fail(sc, "unsupported", m->path, "tensor %s (%s) is no part of a plain LoRA",
                        name, tsr_dtypes[t->dtype].name);
    const char *owner = tsr_substring(sc, name, (size_t)(end - name));
    size_t place = tsr_map_add(sc, &m->places, tsr_bytes_of(owner), m->modules.count);
    if (place == m->modules.count)
        TSR_PUSH(sc, &m->modules, (module){.name = owner});
    module *mod = &m->modules.at[place];
    if (mod->parts[kinds[i].part])
        return tsr_fail(sc, "duplicate-tensor", m->path, "tensor %s is there twice", name);
    mod->parts[kinds[i].part] = t;
    mod->is_embedding |= tsr_after(kind, "embedding_") != NULL;
    return true;
}

static bool follows_vocabulary(const tsr_model *model, const char *name)
{
    const tsr_row *row = tsr_model_place(model, name).row;
    return row && row->axes[0] == TSR_AXIS_VOCAB && !model->lack;
}

static bool take_whole(tsr_scope *sc, merge *m, const char *name, const tsr_tensor *t)
{
    bool is_copy = !strstr(name, ".original_module.") && tsr_lora_is_own_copy(sc, m->config, name);
    name = without(sc, without(sc, without(sc, name, ".base_layer."), ".original_module."),
                   ".modules_to_save.");
    const tsr_alias *alias = tsr_names_find(sc, m->names, name);
    if (!alias || alias->interleaved)
        return tsr_is_derived_buffer(name) || tsr_names_refuse(sc, m->names, name, m->path);
    const tsr_tensor *old = tsr_tied_get(sc, m->model, alias->name);
    tsr_shape wanted = old->shape;
    if (follows_vocabulary(m->model, alias->name) && t->shape.rank && t->count)
        wanted.dims[0] = t->shape.dims[0];
    if (!tsr_shape_equal(t->shape, wanted))
        return tsr_fail(sc, "shape-mismatch", m->path, "tensor %s is %s here and %s in the model",
                        name, tsr_shape_text(sc, t->shape), tsr_shape_text(sc, old->shape));
    t = tsr_patch_retype(sc, m->path, name, t, old, &m->retyped);
    if (t)
        tsr_table_set(sc, is_copy ? &m->copies : &m->loaded, alias->name, t);
    return t != NULL;
}

static bool sort_tensors(tsr_scope *sc, merge *m, const tsr_table *tensors)
{
    bool ok = true;
    TSR_EACH(const tsr_entry, entry, tensors) {
        const char *name = without(sc, tsr_without_wrappers(sc, entry->name), ".default.");
        const char *rest = strstr(name, "base_model.model.");
        name = rest ? rest + strlen("base_model.model.") : name;
        ok &= (strstr(name, ".lora_") ? take_part : take_whole)(sc, m, name, entry->tensor);
    }
    if (ok && !m->modules.count)
        return tsr_fail(sc, "placeholder", m->path,
                        "the adapter holds no LoRA factors, so merging it would change "
                        "nothing" TSR_FIX
                        "under DeepSpeed ZeRO-3 or FSDP, gather the weights before saving it");
    return ok;
}

/* ---- A resized vocabulary ------------------------------------------------------------------- */

static bool adopt_vocabulary(tsr_scope *sc, const merge *m)
{
    tsr_model *model = m->model;
    const tsr_entry *first = NULL;
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        if (!follows_vocabulary(model, entry->name) || tsr_is_scale(entry->name))
            continue;
        first = first ? first : entry;
        if (entry->tensor->shape.dims[0] != first->tensor->shape.dims[0])
            return tsr_fail(sc, "shape-mismatch", m->path,
                            "the adapter resizes the vocabulary in only one of %s, %s, and %s, "
                            "%s" TSR_FIX "save it again with save_embedding_layers=True",
                            first->name, tsr_shape_text(sc, first->tensor->shape), entry->name,
                            tsr_shape_text(sc, entry->tensor->shape));
    }
    const char *folder = tsr_path_parent(sc, m->path);
    tsr_table files = {0};
    if (!tsr_side_files_add(sc, &files, folder, TSR_TOKENIZER_FILES))
        return false;
    bool offered = tsr_has_tokenizer(&files) && !model->new_tokenizer;
    uint64_t tokens = first ? first->tensor->shape.dims[0] : model->dims.vocab;
    if (tokens == model->dims.vocab) {
        if (offered)
            tsr_note(sc, "skipped", folder,
                     "the base's tokenizer and chat template are kept, not the adapter's" TSR_FIX
                     "if training changed them, pass --tokenizer %s",
                     tsr_shell_word(sc, folder));
        return true;
    }
    tsr_say(sc, offered || model->new_tokenizer ? TSR_NOTE : TSR_WARNING, "resized", m->path,
            "the adapter changes vocab_size from %" PRIu64 " to %" PRIu64 "%s", model->dims.vocab,
            tokens,
            offered                ? ", so its tokenizer is taken too"
            : model->new_tokenizer ? ""
                                   : " but has no tokenizer; give the new one with --tokenizer");
    model->dims.vocab = tokens;
    tsr_config_set_count(sc, model, "vocab_size", tokens);
    return !offered || tsr_tokenizer_replace(sc, model, folder);
}

/* ---- Factors -------------------------------------------------------------------------------- */

static bool check_part(tsr_scope *sc, const merge *m, const module *mod, part p, tsr_shape wanted)
{
    static const char *const titles[] = {[PART_A] = "lora_A",
                                         [PART_B] = "lora_B",
                                         [PART_BIAS] = "lora_B.bias",
                                         [PART_MAGNITUDE] = "lora_magnitude_vector"};
    const tsr_tensor *t = mod->parts[p];
    if (!t)
        return tsr_fail(sc, "missing-tensor", m->path, "%s has no %s", mod->name, titles[p]);
    if (!t->count)
        return tsr_fail(sc, "placeholder", m->path,
                        "%s of %s is empty" TSR_FIX
                        "under DeepSpeed ZeRO-3, gather the weights before saving the adapter",
                        titles[p], mod->name);
    if (t->count > TSR_MAX_FACTOR_ELEMENTS)
        return tsr_fail(sc, "limit", m->path, "%s of %s has %" PRIu64 " elements; the limit is %d",
                        titles[p], mod->name, t->count, TSR_MAX_FACTOR_ELEMENTS);
    return tsr_shape_equal(t->shape, wanted) ||
           tsr_fail(sc, "shape-mismatch", m->path,
                    "%s of %s is %s, but the model and the config's rank of %" PRIu64 " make it %s",
                    titles[p], mod->name, tsr_shape_text(sc, t->shape),
                    tsr_lora_rank(m->config, mod->name), tsr_shape_text(sc, wanted));
}

static bool check_module(tsr_scope *sc, const merge *m, const module *mod, const tsr_tensor *weight)
{
    const char *key = tsr_lora_excluding_key(sc, m->config, mod->name);
    if (!key && mod->parts[PART_MAGNITUDE] && !m->config->dora)
        key = "use_dora";
    if (!key && mod->parts[PART_BIAS] && !tsr_json_get_bool(m->config->json, "lora_bias", false))
        key = "lora_bias";
    if (key)
        return tsr_fail(sc, "config-mismatch", m->config->path,
                        "the adapter has weights for %s that PEFT would ignore, given this %s",
                        mod->name, key);
    if (!tsr_dtype_is_wide_float(weight->dtype) || weight->dtype == TSR_F64)
        return tsr_fail(sc, weight->dtype == TSR_F64 ? "unsupported" : "quantized", m->model->path,
                        "cannot merge into tensor %s, which is %s" TSR_FIX
                        "pass --dtype bf16 or f32, and the model is converted first",
                        mod->weight, tsr_dtypes[weight->dtype].name);
    if (weight->shape.rank != 2)
        return tsr_fail(sc, "unsupported", m->path, "cannot merge into %s, %s: it is no matrix",
                        mod->weight, tsr_shape_text(sc, weight->shape));
    uint64_t rank = tsr_lora_rank(m->config, mod->name), out = weight->shape.dims[mod->transposed],
             in = weight->shape.dims[!mod->transposed];
    return check_part(sc, m, mod, PART_A, TSR_MATRIX(rank, in)) &&
           check_part(sc, m, mod, PART_B, TSR_MATRIX(out, rank)) &&
           (!mod->parts[PART_BIAS] || check_part(sc, m, mod, PART_BIAS, TSR_VECTOR(out))) &&
           (!m->config->dora || check_part(sc, m, mod, PART_MAGNITUDE, TSR_VECTOR(out)));
}

/* bias + scale * b is a product of rank 1. */
static bool merge_bias(tsr_scope *sc, merge *m, const module *mod, tsr_low_rank change)
{
    static const float one = 1;
    const tsr_alias *alias = tsr_names_find(sc, m->names, tsr_format(sc, "%s.bias", mod->name));
    const tsr_tensor *b = mod->parts[PART_BIAS],
                     *bias = alias ? tsr_tied_get(sc, m->model, alias->name) : NULL;
    if (!bias || !tsr_shape_equal(bias->shape, b->shape) || !tsr_dtype_is_wide_float(bias->dtype))
        return tsr_fail(sc, "cannot-express", m->config->path,
                        "lora_bias is set, but %s has no bias to merge it into", mod->name);
    tsr_shape column = TSR_MATRIX(b->count, 1);
    change.a = tsr_tensor_memory(sc, TSR_F32, TSR_MATRIX(1, 1), &one);
    change.b = tsr_tensor_reshape(sc, b, column);
    change.transposed = false;
    const tsr_tensor *sum =
        tsr_tensor_add_low_rank(sc, tsr_tensor_reshape(sc, bias, column), change, m->cache);
    sum = tsr_tensor_reshape(sc, sum, bias->shape);
    tsr_table_add(sc, &m->merged, alias->name, tsr_tensor_cast(sc, sum, bias->dtype, alias->name));
    return true;
}

/* PEFT goes by the module's class, whatever fan_in_fan_out says; a family's table knows it too. */
static bool is_transposed(const merge *m, const module *mod)
{
    const tsr_family *family = m->model->family;
    return mod->is_embedding || (tsr_block_name_length(mod->weight, NULL) &&
                                 (family ? family->transposed : m->config->transposed));
}

static bool plan_module(tsr_scope *sc, merge *m, module *mod)
{
    const char *name = tsr_format(sc, "%s.weight", mod->name);
    const tsr_alias *alias = tsr_names_find(sc, m->names, name);
    if (!alias || alias->interleaved)
        return tsr_names_refuse(sc, m->names, name, m->path);
    mod->weight = alias->name;
    mod->transposed = is_transposed(m, mod);
    const tsr_tensor *weight = tsr_tied_get(sc, m->model, mod->weight);
    if (!check_module(sc, m, mod, weight))
        return false;
    tsr_low_rank change = {mod->parts[PART_A], mod->parts[PART_B],
                           tsr_lora_scale(m->config, mod->name), mod->transposed, mod->weight};
    mod->sum = tsr_tensor_add_low_rank(sc, weight, change, m->cache);
    if (!tsr_table_add(sc, &m->merged, mod->weight,
                       tsr_tensor_cast(sc, mod->sum, weight->dtype, mod->weight)))
        return tsr_fail(sc, "duplicate-tensor", m->path, "there are two sets of factors for %s",
                        mod->weight);
    return !mod->parts[PART_BIAS] || merge_bias(sc, m, mod, change);
}

/* ---- DoRA ----------------------------------------------------------------------------------- */

/* `squares` is [outputs]. */
static bool sum_squares(tsr_scope *sc, const module *mod, double *squares)
{
    const tsr_tensor *t = mod->sum;
    uint64_t columns = t->shape.dims[1], row = 0, column = 0;
    float *values = tsr_scratch(sc, NORM_STEP * sizeof *values);
    bool ok = true;
    for (uint64_t first = 0; ok && first < t->count; first += NORM_STEP) {
        size_t count = tsr_min(NORM_STEP, t->count - first);
        ok = tsr_tensor_read(sc, t, first, count, values) &&
             tsr_progress_advance(sc, count * sizeof *values);
        for (size_t i = 0; ok && i < count; i++) {
            squares[mod->transposed ? column : row] += (double)values[i] * values[i];
            column = column + 1 < columns ? column + 1 : 0;
            row += column == 0;
        }
    }
    tsr_scratch_release(sc, values);
    return ok;
}

static bool measure_module(tsr_scope *sc, void *arg, size_t index)
{
    const merge *m = arg;
    const module *mod = &m->modules.at[index];
    const tsr_tensor *magnitudes = mod->parts[PART_MAGNITUDE];
    size_t outputs = magnitudes->count;
    double *squares =
        memset(tsr_scratch(sc, outputs * sizeof *squares), 0, outputs * sizeof *squares);
    bool ok = tsr_tensor_read(sc, tsr_tensor_cast(sc, magnitudes, TSR_F32, mod->weight), 0, outputs,
                              mod->factors) &&
              sum_squares(sc, mod, squares);
    for (size_t i = 0; ok && i < outputs; i++) {
        mod->factors[i] /= (float)sqrt(squares[i]);
        ok = isfinite(mod->factors[i]) ||
             tsr_fail(sc, "not-finite", m->path,
                      "DoRA's magnitude over the length of output %zu of %s is NaN or infinite", i,
                      mod->weight);
    }
    tsr_scratch_release(sc, squares);
    return ok;
}

/* A transposed matrix's lengths need all its rows, so they are found in a pass beforehand. */
static bool rescale(tsr_scope *sc, merge *m)
{
    uint64_t bytes = 0;
    TSR_EACH(module, mod, &m->modules) {
        mod->factors = TSR_ARRAY(sc, float, mod->parts[PART_MAGNITUDE]->count);
        bytes += tsr_tensor_bytes(mod->sum);
    }
    tsr_progress_start(sc, "measuring", bytes);
    if (!tsr_parallel(sc, m->modules.count, measure_module, m))
        return false;
    TSR_EACH(const module, mod, &m->modules) {
        uint64_t rows = mod->sum->shape.dims[0], columns = mod->sum->shape.dims[1];
        tsr_shape grid = mod->transposed ? TSR_MATRIX(1, columns) : TSR_MATRIX(rows, 1);
        const tsr_tensor *scaled =
            tsr_tensor_scale(sc, mod->sum, tsr_tensor_memory(sc, TSR_F32, grid, mod->factors),
                             rows / grid.dims[0], columns / grid.dims[1]);
        tsr_dtype dtype = tsr_table_get(&m->merged, mod->weight)->dtype;
        tsr_table_set(sc, &m->merged, mod->weight, tsr_tensor_cast(sc, scaled, dtype, mod->weight));
    }
    return true;
}

/* ---- Merging -------------------------------------------------------------------------------- */

static const tsr_lora_config *config_beside(tsr_scope *sc, const char *weights)
{
    const char *path = tsr_path_join(sc, tsr_path_parent(sc, weights), "adapter_config.json");
    if (tsr_path_exists(path))
        return tsr_lora_config_read(sc, path);
    tsr_fail(sc, "missing-file", path,
             "this file is missing, and the adapter's weights do not say how strongly to apply "
             "them" TSR_FIX "get the adapter_config.json that was saved with them");
    return NULL;
}

bool tsr_lora_merge(tsr_scope *sc, tsr_model *model, const tsr_model *adapter, bool glance,
                    tsr_json *report)
{
    merge m = {.model = model, .path = adapter->path, .config = config_beside(sc, adapter->path)};
    tsr_ties ties;
    if (!m.config || !tsr_model_require_values(sc, model, "merge an adapter") ||
        !tsr_patch_require_order(sc, model) || !tsr_model_settle(sc, model, glance) ||
        !tsr_ties_find(sc, model, glance, &ties))
        return false;
    TSR_PUSH(sc, &model->inputs, m.config->path);
    m.names = tsr_names_of(sc, model);
    m.cache = tsr_factor_cache_new(sc);
    if (!sort_tensors(sc, &m, &adapter->tensors) ||
        !tsr_ties_replace(sc, model, &ties, &m.loaded, true, glance) ||
        !tsr_ties_replace(sc, model, &ties, &m.copies, m.config->keep_tied, glance) ||
        !adopt_vocabulary(sc, &m))
        return false;
    bool ok = true;
    TSR_EACH(module, mod, &m.modules)
        ok &= plan_module(sc, &m, mod);
    if (!ok || (m.config->dora && !glance && !rescale(sc, &m)))
        return false;
    tsr_patch_explain_casts(sc, m.path, &m.retyped);
    tsr_patch_explain_dropped(sc, model, &m.merged);
    tsr_json_set_count(sc, report, "merged", m.modules.count);
    tsr_json_set_count(sc, report, "replaced", m.loaded.count + m.copies.count);
    tsr_json_set_text(sc, report, "adapter_base",
                      tsr_json_get_text(m.config->json, "base_model_name_or_path"));
    return tsr_ties_replace(sc, model, &ties, &m.merged, false, glance);
}
