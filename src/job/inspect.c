/* inspect: what a checkpoint is, from its headers. */
#include "base/checked.h"
#include "edit/sparsity.h"
#include "job/job.h"
#include "layout/composer/composer.h"
#include "layout/gguf/gguf.h"
#include "layout/naming.h"
#include "layout/open.h"
#include "layout/tokens/chat_template.h"
#include "quant/packed/mlx_experts.h"
#include "tokenizer/characters.h"

typedef struct {
    const char *source;
    const tsr_read_options *read;
    const tsr_inspect_options *options;
} arguments;

static void describe_architecture(tsr_scope *sc, const tsr_model *model, tsr_json *report)
{
    tsr_json_set(sc, report, "architecture", tsr_model_class(model));
    tsr_json_set(sc, report, "model_type", tsr_json_get(model->config, "model_type"));
    tsr_json_set_text(sc, report, "family", model->family ? model->family->model_type : NULL);
    uint64_t layers = tsr_gguf_origin(model) && !model->family
                          ? tsr_json_get_count(model->config, "block_count", 0)
                          : tsr_model_layer_count(sc, model);
    tsr_json_set(sc, report, "layers", layers ? tsr_json_int(sc, (int64_t)layers) : NULL);
    if (!model->family || model->config_missing)
        return;
    const tsr_dims *d = &model->dims;
    tsr_json *sizes = tsr_json_set(sc, report, "sizes", tsr_json_object(sc));
    tsr_json_set_count(sc, sizes, "layers", d->layers);
    tsr_json_set_count(sc, sizes, "hidden", d->hidden);
    tsr_json_set_count(sc, sizes, "heads", d->heads);
    tsr_json_set_count(sc, sizes, "kv_heads", d->kv_heads);
    tsr_json_set_count(sc, sizes, "head_dim", d->head_dim + d->mla.plain_dim);
    tsr_json_set_count(sc, sizes, "ffn", d->expert_ffn ? d->expert_ffn : d->ffn);
    tsr_json_set_count(sc, sizes, "experts", d->experts);
    tsr_json_set_count(sc, sizes, "vocabulary", d->vocab);
    tsr_json_set_bool(sc, report, "tied", tsr_model_is_tied(model));
}

/* A GGUF file goes by the name of its mix, which need not be that of its commonest type. */
static void describe_quantization(tsr_scope *sc, const tsr_model *model, tsr_json *report)
{
    const char *scheme = tsr_source_quantization(model), *mix = tsr_gguf_file_type(model);
    tsr_buffer lowered = {0};
    if (scheme && mix)
        tsr_put_lowercase(sc, &lowered, tsr_bytes_of(mix));
    tsr_json_set_text(sc, report, "quantization", lowered.count ? lowered.at : scheme);
    tsr_json_set_text(sc, report, "file_type", mix);
}

static tsr_table stored_tensors(tsr_scope *sc, const tsr_model *model)
{
    if (tsr_gguf_origin(model))
        return tsr_gguf_stored(sc, model);
    return tsr_mlx_was_stacked(model) ? tsr_mlx_stacked(sc, model) : model->tensors;
}

static void describe_storage(tsr_scope *sc, const tsr_model *model, tsr_json *report)
{
    tsr_table tensors = stored_tensors(sc, model);
    const size_t *originals = tsr_table_originals(sc, &tensors);
    uint64_t bytes[TSR_DTYPE_COUNT] = {0}, total = 0;
    for (size_t i = 0; i < tensors.count; i++) {
        const tsr_tensor *t = tensors.at[i].tensor;
        uint64_t size = originals[i] == i ? tsr_tensor_bytes(t) : 0;
        bytes[t->dtype] = tsr_add(bytes[t->dtype], size);
        total = tsr_add(total, size);
    }
    tsr_json_set_count(sc, report, "parameters",
                       tsr_model_parameters(sc, tsr_weights_collapsed(sc, model)));
    tsr_json_set_count(sc, report, "bytes", total);
    tsr_json_set_count(sc, report, "tensor_count", tensors.count);
    tsr_json *dtypes = tsr_json_set(sc, report, "dtypes", tsr_json_object(sc));
    for (tsr_dtype dtype = 0; dtype < TSR_DTYPE_COUNT; dtype++)
        if (bytes[dtype])
            tsr_json_set_count(sc, dtypes, tsr_dtypes[dtype].name, bytes[dtype]);
    describe_quantization(sc, model, report);
    if (model->ranks)
        tsr_json_set_count(sc, report, "ranks", model->ranks);

    tsr_json *files = tsr_json_set(sc, report, "files", tsr_json_array(sc));
    for (size_t i = 0; i < model->containers.count; i++) {
        tsr_json *file = tsr_json_push(sc, files, tsr_json_object(sc));
        tsr_json_set_text(sc, file, "path", model->containers.at[i]->path);
        tsr_json_set_text(sc, file, "format", model->containers.at[i]->format);
    }
    tsr_json *side_files = tsr_json_set(sc, report, "side_files", tsr_json_array(sc));
    TSR_EACH(const tsr_entry, file, &model->files)
        tsr_json_push(sc, side_files, tsr_json_text(sc, file->name));
}

static tsr_json *list_tensors(tsr_scope *sc, const tsr_model *model)
{
    tsr_table stored = model->naming ? tsr_model_as_stored(sc, model) : stored_tensors(sc, model);
    tsr_json *list = tsr_json_array(sc);
    TSR_EACH(const tsr_entry, entry, &stored) {
        tsr_json *json = tsr_json_push(sc, list, tsr_json_object(sc));
        tsr_json_set_text(sc, json, "name", entry->name);
        tsr_json_set_text(sc, json, "dtype", tsr_dtypes[entry->tensor->dtype].name);
        tsr_shape shape = tsr_dtype_is_blocks(entry->tensor->dtype)
                              ? tsr_tensor_value_shape(entry->tensor)
                              : entry->tensor->shape;
        tsr_json_set(sc, json, "shape", tsr_json_counts(sc, shape.dims, shape.rank));
    }
    return list;
}

static tsr_status inspect(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_read_options read;
    tsr_inspect_options options;
    if (!TSR_TAKE(sc, &read, a->read) || !TSR_TAKE(sc, &options, a->options))
        return TSR_FAILED;
    tsr_model *model = tsr_model_open_to_inspect(sc, a->source, &read, options.sparsity);
    if (!model)
        return TSR_FAILED;
    tsr_model_require_config(sc, model, TSR_WARNING);
    tsr_mention_masks(sc, model);
    tsr_json_set_text(sc, report, "path", model->path);
    tsr_json_set_text(sc, report, "layout", model->layout);
    describe_architecture(sc, model, report);
    describe_storage(sc, model, report);
    tsr_json_set_bool(sc, report, "chat_template", tsr_has_chat_template(sc, model));
    tsr_json_set(sc, report, "config", tsr_json_copy(sc, model->config));
    if (options.tensors)
        tsr_json_set(sc, report, "tensors", list_tensors(sc, model));
    if (options.sparsity)
        tsr_weights_collapse(sc, model);
    return !options.sparsity || tsr_sparsity_describe(sc, model, report) ? TSR_OK : TSR_FAILED;
}

tsr_status tsr_inspect(tsr_context *context, const char *source, const tsr_read_options *read,
                       const tsr_inspect_options *options)
{
    return tsr_job_run(context, inspect, &(arguments){source, read, options});
}
