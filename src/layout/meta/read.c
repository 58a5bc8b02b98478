/* Joining Meta's ranks into a model. */
#include "layout/meta/meta.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "layout/shards.h"
#include "layout/side_files/side_files.h"

const tsr_naming tsr_meta_naming = {
    .title = "Meta's",
    .prefix = "",
    .block = "layers.#.",
    .interleaved = true,
    .modules =
        {
            [TSR_EMBEDDING] = "tok_embeddings",
            [TSR_FINAL_NORM] = "norm",
            [TSR_HEAD] = "output",
            [TSR_ATTN_NORM] = "attention_norm",
            [TSR_Q] = "attention.wq",
            [TSR_K] = "attention.wk",
            [TSR_V] = "attention.wv",
            [TSR_ATTN_OUT] = "attention.wo",
            [TSR_MLP_NORM] = "ffn_norm",
            [TSR_GATE] = "feed_forward.w1",
            [TSR_DOWN] = "feed_forward.w2",
            [TSR_UP] = "feed_forward.w3",
            [TSR_ROUTER] = "feed_forward.gate",
            [TSR_EXPERT_GATE] = "feed_forward.experts.#.w1",
            [TSR_EXPERT_DOWN] = "feed_forward.experts.#.w2",
            [TSR_EXPERT_UP] = "feed_forward.experts.#.w3",
        },
};

int tsr_meta_split_axis(const tsr_model *model, tsr_tensor_id id)
{
    if (!id.spec || tsr_module_rank(id.spec) == 1 || id.spec->role == TSR_ROUTER)
        return -1;
    if (id.spec->role == TSR_EMBEDDING)
        return model->embedding_split_by_columns;
    return id.spec->axes[0] == TSR_AXIS_HIDDEN;
}

bool tsr_meta_recognise(const tsr_table *tensors)
{
    return tsr_table_get(tensors, "tok_embeddings.weight") &&
           tsr_table_get(tensors, "layers.0.attention.wq.weight");
}

/* ---- Joining -------------------------------------------------------------------------------- */

/* `parts` has room for a tensor from each rank. */
static bool join_tensor(tsr_scope *sc, tsr_model *model, const tsr_table *ranks,
                        const tsr_entry *first, const tsr_tensor **parts)
{
    tsr_tensor_id id = tsr_model_identify(model, first->name);
    int axis = tsr_meta_split_axis(model, id);
    if (model->ranks > 1 && !tsr_is_derived_buffer(first->name) &&
        (!id.spec || (axis >= 0 && first->tensor->shape.rank != 2)))
        return tsr_fail(
            sc, "unsupported", model->path,
            "tensor %s %s is not one of Llama's, so there is no telling how the ranks split it",
            tsr_stored_name(sc, model, first->name), tsr_shape_text(sc, first->tensor->shape));
    for (size_t rank = 0; rank < model->ranks; rank++) {
        const tsr_tensor *part = parts[rank] = tsr_table_get(&ranks[rank], first->name);
        if (!part)
            return tsr_fail(
                sc, "missing-tensor", model->path,
                "rank %zu lacks %s; Meta's loader would leave that part of it random" TSR_FIX
                "download consolidated.%02zu again",
                rank, tsr_stored_name(sc, model, first->name), rank);
        if (part->dtype != first->tensor->dtype ||
            !tsr_shape_equal(part->shape, first->tensor->shape))
            return tsr_fail(sc, "shape-mismatch", part->file ? part->file->path : model->path,
                            "tensor %s is %s %s in rank %zu, but %s %s in rank 0" TSR_FIX
                            "the ranks come from different models or splits: get one whole set",
                            tsr_stored_name(sc, model, first->name), tsr_dtypes[part->dtype].name,
                            tsr_shape_text(sc, part->shape), rank,
                            tsr_dtypes[first->tensor->dtype].name,
                            tsr_shape_text(sc, first->tensor->shape));
    }
    tsr_table_add(sc, &model->tensors, first->name,
                  axis < 0 ? first->tensor
                           : tsr_tensor_concat(sc, parts, model->ranks, (size_t)axis));
    return true;
}

static bool join(tsr_scope *sc, tsr_model *model, const tsr_table *stored)
{
    tsr_table *ranks = TSR_ARRAY(sc, tsr_table, model->ranks);
    for (size_t rank = 0; rank < model->ranks; rank++) {
        if (!tsr_naming_import(sc, &tsr_meta_naming, model, &stored[rank], &ranks[rank]))
            return false;
        TSR_EACH(const tsr_entry, entry, &stored[rank])
            if (!tsr_table_get(&stored[0], entry->name))
                return tsr_fail(sc, "missing-tensor", model->path,
                                "rank 0 lacks %s, which rank %zu has" TSR_FIX
                                "download consolidated.00 again",
                                entry->name, rank);
    }
    /* Llama 1 and 2 split the embedding by columns, Llama 3 by rows. */
    const tsr_tensor *embedding = tsr_table_get(&stored[0], "tok_embeddings.weight"),
                     *norm = tsr_table_get(&stored[0], "norm.weight");
    model->embedding_split_by_columns =
        embedding && norm && embedding->shape.rank == 2 && embedding->shape.dims[1] != norm->count;

    const tsr_tensor **parts = tsr_alloc(sc, model->ranks, sizeof(void *));
    TSR_EACH(const tsr_entry, entry, &ranks[0])
        if (!join_tensor(sc, model, ranks, entry, parts))
            return false;
    return true;
}

/* Ranks of two models of one size, such as a base and a chat model, fit together in every shape.
 * Only a tensor that each has whole can tell them apart, and a few of its values will do. */
static bool check_one_model(tsr_scope *sc, const tsr_model *model, const tsr_table *ranks)
{
    char first[256], other[sizeof first];
    for (size_t rank = 0; model->ranks > 1 && rank < model->ranks; rank++) {
        const tsr_tensor *norm = tsr_table_get(&ranks[rank], "norm.weight");
        if (!norm)
            return true;
        size_t count = tsr_min(norm->count, sizeof first / tsr_element_bytes(norm));
        if (!tsr_tensor_read(sc, norm, 0, count, rank ? other : first))
            return false;
        if (rank && memcmp(first, other, count * tsr_element_bytes(norm)) != 0) {
            tsr_warn(sc, "ranks-differ", norm->file ? norm->file->path : model->path,
                     "norm.weight differs between ranks 0 and %zu, which should have copies of it, "
                     "so they may come from different models; rank 0's norms are used" TSR_FIX
                     "check the files with `tonsor doctor --deep`, or get one whole set",
                     rank);
            break;
        }
    }
    return true;
}

static const tsr_family *family_of(const tsr_model *model, const tsr_table *tensors,
                                   const tsr_hints *hints)
{
    const tsr_family *from_like = hints->like && !hints->like->wrapper ? hints->like->family : NULL;
    if (tsr_table_get(tensors, "layers.0.feed_forward.gate.weight"))
        return tsr_family_named("mixtral");
    if (tsr_json_has(model->params, "hidden_dim") &&
        (tsr_equal(model->layout, "mistral") || tsr_json_has(model->params, "head_dim")))
        return tsr_family_named("mistral");
    return from_like && from_like->plain_llama && from_like->modules[TSR_GROUP_DENSE]
               ? from_like
               : tsr_family_named(tsr_equal(model->layout, "mistral") ? "mistral" : "llama");
}

bool tsr_meta_import(tsr_scope *sc, tsr_model *model, const tsr_table *ranks, size_t count,
                     const tsr_hints *hints)
{
    TSR_EACH(const tsr_entry, entry, &ranks[0])
        if (tsr_match_any(entry->name, "vision_* text_model.* *.wqkv.* *.moe_w_*"))
            return tsr_fail(sc, "unsupported", model->path,
                            "tensor %s belongs to Llama 4 or to a vision model, whose Meta layout "
                            "Tonsor does not read" TSR_FIX
                            "start from the model's Hugging Face files",
                            entry->name);
    model->ranks = count;
    model->naming = &tsr_meta_naming;
    tsr_model_set_family(sc, model, family_of(model, &ranks[0], hints));
    if (!join(sc, model, ranks) || !check_one_model(sc, model, ranks) ||
        !tsr_params_to_config(sc, model, hints))
        return false;

    /* The rows cannot be put in order without the head size, so nothing is renamed either. */
    if (model->config_missing) {
        tsr_table stored = {0};
        TSR_EACH(const tsr_entry, entry, &model->tensors)
            tsr_table_add(sc, &stored, tsr_stored_name(sc, model, entry->name), entry->tensor);
        model->tensors = stored;
        model->naming = NULL;
        tsr_model_set_family(sc, model, NULL);
        return true;
    }
    if (tsr_model_has_codes(model)) /* whatever form the --like model's scales have */
        tsr_fp8.write_config(sc, model);
    if (!tsr_model_check(sc, model))
        return false;
    tsr_rope_reorder(sc, model, &model->tensors, false);
    return true;
}

/* ---- The folder ----------------------------------------------------------------------------- */

void tsr_mistral_find(tsr_scope *sc, const tsr_listing *folder, tsr_sources *found)
{
    static const char *const patterns[] = {"consolidated.safetensors",
                                           "consolidated.safetensors.index.json",
                                           "consolidated-#-of-#.safetensors"};
    for (size_t i = 0; i < TSR_COUNT(patterns); i++) {
        tsr_strings names = tsr_listing_match(sc, folder, patterns[i]);
        if (names.count) {
            TSR_PUSH(sc, found,
                     (tsr_source){.layout = &tsr_mistral,
                                  .folder = folder->path,
                                  .path = tsr_path_join(sc, folder->path, names.at[0]),
                                  .members = "consolidated-#-of-#.safetensors"});
            return;
        }
    }
}

static bool read_side_files(tsr_scope *sc, tsr_model *model, const char *folder)
{
    if (!tsr_side_files_add(sc, &model->files, folder, "*"))
        return false;
    tsr_table_remove(sc, &model->files, "config.json"); /* of the other layout in the same folder */
    if (tsr_side_file_find(&model->files, TSR_META_TOKENIZERS))
        return true;
    const char *parent = tsr_path_parent(sc, folder); /* where Llama 1 and 2 have it */
    return !tsr_path_exists(tsr_path_join(sc, parent, "tokenizer.model")) ||
           tsr_side_files_add(sc, &model->files, parent, "tokenizer.model");
}

bool tsr_meta_read(tsr_scope *sc, const tsr_source *source, const tsr_hints *hints,
                   tsr_model *model)
{
    const char *params = tsr_path_join(sc, source->folder, "params.json");
    bool ok = !tsr_path_exists(params) || tsr_params_read(sc, model, params);
    size_t count = 1;
    tsr_table whole = {0};
    const tsr_table *ranks = NULL;
    if (source->layout == &tsr_meta)
        ranks = tsr_meta_open_ranks(sc, model, source->folder, hints, &count);
    else if (tsr_shards_read(sc, model, source->path, &whole))
        ranks = &whole;
    if (!read_side_files(sc, model, source->folder) || !ok || !ranks)
        return false;
    tsr_hints own = *hints;
    if (!tsr_hints_from_embedded(sc, model, &model->containers.at[0]->embedded, &own))
        return false;
    return tsr_meta_import(sc, model, ranks, count, &own);
}
