/* quantize: store the matrices in few bits, calibrated on text. */
#include <strings.h>

#include "base/context.h"
#include "base/path.h"
#include "base/team.h"
#include "compress/quantize/imatrix.h"
#include "job/compress_job.h"
#include "job/job.h"
#include "job/quantize_bits.h"
#include "layout/destination.h"
#include "model/dropped.h"
#include "output/publish.h"

typedef struct {
    const char *source, *destination;
    const tsr_read_options *read;
    const tsr_write_options *write;
    const tsr_quantize_options *options;
} arguments;

/* ---- Options -------------------------------------------------------------------------------- */

static bool take_type(tsr_scope *sc, const tsr_quantize_options *o, tsr_compress_job *c,
                      tsr_write_options *write)
{
    if (o->bits != 0 && (o->type || write->dtype))
        return tsr_fail(sc, "usage", NULL,
                        "--bits chooses the types, and %s names one" TSR_FIX
                        "leave out one of them",
                        o->type ? "--type" : "--dtype");
    if (o->bits != 0)
        return tsr_bits_take(sc, c, o->bits, write);
    if (o->type && write->dtype && strcasecmp(o->type, write->dtype) != 0)
        return tsr_fail(sc, "usage", NULL,
                        "--type %s and --dtype %s both say how the weights are stored" TSR_FIX
                        "leave out --dtype",
                        o->type, write->dtype);
    write->dtype = o->type ? o->type : write->dtype;
    return tsr_is_quantized_type(write->dtype) ||
           tsr_fail(sc, "usage", NULL,
                    "quantize needs a quantised type%s" TSR_FIX
                    "pass --type w4a16, w8a16, w3a16, w2a16 or fp8 or, for a .gguf file, one of "
                    "llama.cpp's, such as q4_k_m; or a size, such as --bits 4.5; `tonsor convert` "
                    "casts to floats",
                    write->dtype ? tsr_format(sc, " that Tonsor writes, not '%s'", write->dtype)
                                 : "");
}

static bool take_method(tsr_scope *sc, const tsr_quantize_options *o, tsr_compress_job *c)
{
    c->quantizer = o->method         ? tsr_quantizer_named(o->method)
                   : c->imatrix_path ? &tsr_quantizer_imatrix
                                     : &tsr_quantizer_gptq_search;
    c->heals = !o->method && !c->imatrix_path;
    c->may_guard_cheaply = c->quantizer == &tsr_quantizer_gptq_search;
    if (!c->quantizer)
        return tsr_fail(sc, "usage", NULL,
                        "quantize has no method '%s'" TSR_FIX
                        "choose rtn, imatrix, gptq, awq or gptq-search",
                        o->method);
    if (c->imatrix_path && c->quantizer != &tsr_quantizer_imatrix)
        return tsr_fail(sc, "usage", NULL,
                        "--method %s has no use for --imatrix" TSR_FIX "leave out one of them",
                        o->method);
    return true;
}

/* ---- The imatrix that is saved -------------------------------------------------------------- */

typedef struct {
    const char *path; /* NULL if none is wanted */
    tsr_stage *stage; /* the leader's */
    bool replaces;
} imatrix_file;

static bool claim_imatrix(tsr_scope *sc, const tsr_compress_job *c, imatrix_file *file)
{
    if (!file->path || !tsr_team_leads(sc))
        return true;
    tsr_stage *stage = file->stage = tsr_stage_locate(sc, file->path);
    const tsr_stage *output = tsr_stage_locate(sc, c->destination);
    if (!stage || !output || !tsr_destination_is_allowed(sc, stage))
        return false;
    if (tsr_path_is_folder(file->path) || tsr_ends_with(file->path, "/") ||
        tsr_stage_holds(sc, output, stage) || tsr_stage_holds(sc, stage, output))
        return tsr_fail(sc, "bad-destination", file->path,
                        "--save-imatrix needs a file of its own, outside the destination");
    return tsr_destination_check_inputs(sc, stage, c->model, &(tsr_plan){0}) &&
           tsr_destination_check_existing(sc, stage, NULL, NULL, c->write.force, &file->replaces) &&
           (c->write.dry_run || tsr_stage_claim(sc, stage));
}

static bool stage_imatrix(tsr_scope *sc, const tsr_compress_job *c, const imatrix_file *file,
                          tsr_imatrix *imatrix)
{
    const char *data = tsr_json_get_text(tsr_json_get(c->result, "calibration"), "data");
    imatrix->dataset = data ? tsr_path_name(data) : "text that the model wrote";
    tsr_plan plan = {0};
    if (!tsr_imatrix_plan(sc, tsr_plan_add(sc, &plan, "imatrix.gguf"), imatrix))
        return false;
    return file->stage ? tsr_plan_stage(sc, &plan, file->stage, !c->write.no_sync)
                       : tsr_plan_assist(sc, &plan);
}

/* ---- The job -------------------------------------------------------------------------------- */

static const tsr_imatrix *gather_imatrix(tsr_scope *sc, tsr_compress_job *c,
                                         const imatrix_file *file, bool rounds_by_it)
{
    tsr_imatrix *imatrix = tsr_imatrix_gather(sc, c->model, &c->setup.calibration);
    if (imatrix && rounds_by_it)
        tsr_compress_job_use_imatrix(sc, c, imatrix, c->model);
    return imatrix && (!file->path || stage_imatrix(sc, c, file, imatrix)) ? imatrix : NULL;
}

static bool preflight(tsr_scope *sc, tsr_compress_job *c, tsr_bits *bits, tsr_workload *workload,
                      tsr_json *report)
{
    bool is_gguf = c->layout == &tsr_gguf_layout;
    if (c->bits > 0 && is_gguf)
        return tsr_bits_preflight(sc, c, bits, workload, report);
    if (is_gguf && !tsr_model_zero_dropped(sc, c->model)) /* as the file has them */
        return false;
    return (c->bits == 0 || tsr_bits_choose_scheme(sc, c)) &&
           tsr_compress_job_preflight(sc, c, tsr_model_copy(sc, c->model), report);
}

static bool quantize_model(tsr_scope *sc, tsr_compress_job *c, const tsr_quantize_options *o,
                           tsr_json *report)
{
    imatrix_file file = {.path = o->save_imatrix};
    bool lacks_imatrix = c->quantizer == &tsr_quantizer_imatrix && !c->imatrix_path;
    tsr_workload workload = {.gathers_imatrix = lacks_imatrix || file.path};
    if (!tsr_compress_job_open(sc, c, true) || !claim_imatrix(sc, c, &file))
        return false;
    tsr_compress_job_note(sc, c, "--method", c->quantizer->name);
    tsr_json_set_text(sc, c->result, "method", c->quantizer->name);
    tsr_bits bits;
    if (!preflight(sc, c, &bits, &workload, report) ||
        !tsr_compress_job_begin(sc, c, workload, report))
        return false;
    if (c->write.dry_run)
        return true;

    const tsr_imatrix *imatrix = NULL;
    if (workload.gathers_imatrix && !(imatrix = gather_imatrix(sc, c, &file, lacks_imatrix)))
        return false;
    if (c->bits > 0 && !tsr_bits_choose_types(sc, c, &bits, imatrix))
        return false;
    tsr_model *model = tsr_compress_job_make(sc, c);
    if (model && c->bits > 0)
        tsr_bits_round_dropped(sc, c, model);
    if (!model || !tsr_compress_job_save(sc, c, model, NULL, report))
        return false;
    if (file.stage)
        tsr_json_set_text(sc, report, "imatrix", file.path);
    return !file.stage || tsr_stage_publish(sc, file.stage, file.replaces, !c->write.no_sync);
}

static bool check_headers(tsr_scope *sc, const tsr_compress_job *c, tsr_model *model,
                          const void *options)
{
    (void)options;
    return tsr_model_is_runnable(sc, model) &&
           (c->bits == 0 || tsr_bits_check_headers(sc, c, model));
}

static tsr_status quantize(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_quantize_options o;
    tsr_write_options write;
    tsr_compress_job c = {.name = "quantize",
                          .type_option = "--type",
                          .takes_any_imatrix = true,
                          .source = a->source,
                          .destination = a->destination};
    if (!TSR_TAKE(sc, &o, a->options) || !TSR_TAKE(sc, &write, a->write) ||
        !take_type(sc, &o, &c, &write))
        return TSR_FAILED;
    write.size = sizeof write;
    if (!tsr_compress_job_take(sc, &c, a->read, &write, o.calibration) ||
        !take_method(sc, &o, &c) || !tsr_compress_job_fetch(sc, &c, check_headers, &o))
        return TSR_FAILED;
    c.setup.engine.shuffle = !c.setup.engine.no_shuffle;
    return tsr_compress_job_end(sc, &c, quantize_model(sc, &c, &o, report));
}

tsr_status tsr_quantize(tsr_context *context, const char *source, const char *destination,
                        const tsr_read_options *read, const tsr_write_options *write,
                        const tsr_quantize_options *options)
{
    return tsr_job_run(context, quantize, &(arguments){source, destination, read, write, options});
}
