/* convert: open, then save. */
#include "base/context.h"
#include "job/job.h"
#include "layout/open.h"
#include "layout/preview.h"
#include "layout/save.h"
#include "layout/text_only.h"

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
} arguments;

typedef struct {
    tsr_saving saving;
    bool text_only;
} conversion;

static bool edit(tsr_scope *sc, const conversion *c, tsr_model *model)
{
    return !c->text_only || tsr_model_extract_decoder(sc, model);
}

static bool preflight(tsr_scope *sc, void *arg, tsr_model *model)
{
    conversion *c = arg;
    return edit(sc, c, model) && tsr_save_preflight(sc, &c->saving, model, tsr_json_object(sc));
}

static tsr_status convert(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_read_options read;
    tsr_write_options write;
    if (!TSR_TAKE(sc, &read, a->read) || !TSR_TAKE(sc, &write, a->write))
        return TSR_FAILED;
    conversion c = {.text_only = write.text_only};
    write.text_only = false;
    if (!tsr_save_precheck(sc, a->source, a->destination, &write))
        return TSR_FAILED;
    c.saving = (tsr_saving){.destination = a->destination, .options = write};
    const char *source = tsr_source_preview(sc, a->source, &read, preflight, &c);
    tsr_model *model = source ? tsr_model_open_to_convert(sc, source, &read) : NULL;
    if (!model || !edit(sc, &c, model) ||
        !tsr_model_save(sc, model, a->destination, &write, report))
        return TSR_FAILED;
    if (read.settings && *read.settings && model->own_config &&
        tsr_equal(tsr_json_get_text(report, "layout"), "safetensors"))
        tsr_warn(sc, "no-change", a->destination,
                 "a lone safetensors file holds no config, so it keeps nothing of --set" TSR_FIX
                 "write a folder");
    return TSR_OK;
}

tsr_status tsr_convert(tsr_context *context, const char *source, const char *destination,
                       const tsr_read_options *read, const tsr_write_options *write)
{
    return tsr_job_run(context, convert, &(arguments){source, destination, read, write});
}
