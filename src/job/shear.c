/* shear: open a pruning run, fold its masks, save. */
#include "base/context.h"
#include "compress/masks.h"
#include "job/job.h"
#include "layout/composer.h"
#include "layout/open.h"
#include "layout/save.h"

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_shear_options *options;
} arguments;

static bool check_options(tsr_scope *sc, const tsr_shear_options *o)
{
    if (o->layers < 0 || o->heads < 0 || o->ffn < 0 || o->hidden < 0)
        return tsr_fail(sc, "usage", NULL, "a target size cannot be negative");
    return o->masks ||
           tsr_fail(sc, "usage", NULL,
                    "shear chooses what to cut by the masks of an LLM-Shearing run" TSR_FIX
                    "pass --masks");
}

static bool check_source(tsr_scope *sc, const tsr_model *model)
{
    bool has_masks = false;
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        has_masks |= tsr_after(entry->name, TSR_MASK_PREFIX "masks.") != NULL;
    if (!has_masks)
        return tsr_fail(sc, "missing-tensor", model->path,
                        "there are no L0 masks (" TSR_MASK_PREFIX
                        "masks.*) in this checkpoint" TSR_FIX
                        "give a checkpoint of a pruning run; one that was exported already needs "
                        "only `tonsor convert`");
    if (!model->family || !model->family->plain_llama)
        return tsr_fail(sc, "unsupported", model->path,
                        "masks are folded into Llama models only, and this one is %s",
                        tsr_model_type(model));
    return tsr_model_explain_lack(sc, model, TSR_ERROR);
}

/* transformers' Llama wants the hidden size to be a multiple of the head count, whatever head_dim
 * says. */
static bool check_shape(tsr_scope *sc, const tsr_model *model, const tsr_dims *before)
{
    uint64_t hidden = model->dims.hidden, heads = model->dims.heads, fewer = heads, more = heads;
    if (hidden % heads == 0 || !tsr_equal(model->family->model_type, "llama"))
        return true;
    while (hidden % fewer)
        fewer--;
    while (more <= before->heads && hidden % more)
        more++;
    uint64_t narrower = hidden - hidden % heads;
    tsr_strings choices = {0};
    TSR_PUSH(sc, &choices, tsr_format(sc, "--heads %" PRIu64, fewer));
    if (more <= before->heads)
        TSR_PUSH(sc, &choices, tsr_format(sc, "--heads %" PRIu64, more));
    if (narrower)
        TSR_PUSH(sc, &choices, tsr_format(sc, "--hidden %" PRIu64, narrower));
    if (narrower + heads <= before->hidden)
        TSR_PUSH(sc, &choices, tsr_format(sc, "--hidden %" PRIu64, narrower + heads));
    return tsr_fail(sc, "impossible", model->path,
                    "transformers rejects a Llama whose hidden size, %" PRIu64
                    ", is not a multiple of its %" PRIu64 " heads" TSR_FIX
                    "the nearest shapes are %s",
                    hidden, heads, tsr_join(sc, &choices, " or "));
}

static tsr_json *shape_of(tsr_scope *sc, const tsr_dims *d)
{
    tsr_json *shape = tsr_json_object(sc);
    tsr_json_set_count(sc, shape, "layers", d->layers);
    tsr_json_set_count(sc, shape, "hidden", d->hidden);
    tsr_json_set_count(sc, shape, "heads", d->heads);
    tsr_json_set_count(sc, shape, "ffn", d->ffn);
    return shape;
}

static tsr_status shear(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_read_options read;
    tsr_write_options write;
    tsr_shear_options options;
    if (!TSR_TAKE(sc, &read, a->read) || !TSR_TAKE(sc, &write, a->write) ||
        !TSR_TAKE(sc, &options, a->options) || !tsr_write_options_check(sc, &write) ||
        !check_options(sc, &options))
        return TSR_FAILED;
    tsr_model *model = tsr_model_open(sc, a->source, &read);
    tsr_dims target = {.layers = (uint64_t)options.layers,
                       .heads = (uint64_t)options.heads,
                       .ffn = (uint64_t)options.ffn,
                       .hidden = (uint64_t)options.hidden};
    tsr_mask masks[TSR_MASK_COUNT];
    if (!model || !check_source(sc, model) || !tsr_masks_read(sc, model, &target, masks))
        return TSR_FAILED;

    tsr_dims before = model->dims;
    tsr_json_set_count(sc, report, "parameters_before", tsr_model_parameters(sc, model));
    if (!tsr_masks_fold(sc, model, masks, options.upstream_export) ||
        !check_shape(sc, model, &before) || !tsr_model_check(sc, model))
        return TSR_FAILED;
    if (options.upstream_export && masks[TSR_MASK_HIDDEN].trained)
        tsr_warn(sc, "lossy", NULL,
                 "like LLM-Shearing's export, this scales the embedding and the head by the hidden "
                 "mask, "
                 "so it does not compute what the trained model did");
    tsr_json_set(sc, report, "shape_before", shape_of(sc, &before));
    tsr_json_set(sc, report, "shape", shape_of(sc, &model->dims));
    return tsr_model_save(sc, model, a->destination, &write, report) ? TSR_OK : TSR_FAILED;
}

tsr_status tsr_shear(tsr_context *context, const char *source, const char *destination,
                     const tsr_read_options *read, const tsr_write_options *write,
                     const tsr_shear_options *options)
{
    return tsr_job_run(context, shear, &(arguments){source, destination, read, write, options});
}
