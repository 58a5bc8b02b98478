/* What a cut quantises to, and by which method. The types are those that saving would choose, so
 * that the walk can make the very weights that are written. */
#include "job/compress_job.h"

#include <limits.h>

#include "base/checked.h"
#include "base/context.h"
#include "layout/gguf/gguf.h"
#include "layout/gguf/importance.h"
#include "layout/gguf/mix.h"
#include "quant/packed/to_blocks.h"
#include "quant/repack.h"

static tsr_dtype codes_of(const char *type)
{
    const tsr_mix *mix = tsr_mix_named(type);
    tsr_dtype dtype = mix ? mix->dtype : type ? tsr_dtype_parse(type) : TSR_NO_DTYPE;
    return tsr_is_scheme(type) ? TSR_U8 : tsr_encoding_for(dtype) ? dtype : TSR_NO_DTYPE;
}

bool tsr_is_quantized_type(const char *type)
{
    return codes_of(type) != TSR_NO_DTYPE;
}

/* ---- The method ----------------------------------------------------------------------------- */

static bool has_codes_already(const tsr_model *model, tsr_dtype codes)
{
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_dtype stored = tsr_tensor_stored(entry->tensor)->dtype;
        if (stored == codes ||
            (codes == TSR_U8 && tsr_tensor_has_parts(entry->tensor) && !tsr_dtype_is_fp8(stored)))
            return true;
    }
    return false;
}

static bool repacks_as_blocks(tsr_scope *sc, const tsr_model *model, tsr_dtype codes)
{
    tsr_scope *muted = tsr_scope_muted(sc);
    tsr_model *copy = tsr_model_copy(muted, model);
    bool does = tsr_model_repack_as_blocks(muted, copy, codes) && !tsr_model_has_codes(copy);
    tsr_scope_free(muted);
    return does;
}

/* A cut that changes no weight leaves codes of the right kind as they are, or repacks them. */
static bool keeps_codes(tsr_scope *sc, const tsr_compress_job *c, tsr_dtype codes)
{
    const tsr_mix *mix = tsr_mix_named(c->write.dtype);
    if (mix && mix == tsr_mix_named(tsr_gguf_file_type(c->model)))
        return true; /* though every row may be too short for the mix's own type */
    if (mix && tsr_model_has_codes(c->model))
        return repacks_as_blocks(sc, c->model, codes);
    return has_codes_already(c->model, codes) &&
           (codes != TSR_U8 || !tsr_scheme_would_round(sc, c->model, &c->write));
}

bool tsr_compress_job_choose_quantizer(tsr_scope *sc, tsr_compress_job *c, bool changes_weights)
{
    if (!c->write.dtype && tsr_scheme_is_asked_for(&c->write) &&
        (changes_weights || tsr_scheme_would_round(sc, c->model, &c->write)))
        return tsr_fail(sc, "usage", c->model->path,
                        "--format alone repacks integers as they are, and %s" TSR_FIX
                        "add --dtype w4a16, or another type",
                        changes_weights ? "this cut changes the weights"
                                        : "this model's have no exact form in that format");
    tsr_dtype codes = codes_of(c->write.dtype);
    if (c->quantizer || !codes || (!changes_weights && keeps_codes(sc, c, codes)))
        return true;
    c->quantizer = c->imatrix_path                     ? &tsr_quantizer_imatrix
                   : c->heals                          ? &tsr_quantizer_gptq_search
                   : tsr_compress_needs_gram(&c->spec) ? &tsr_quantizer_gptq
                                                       : &tsr_quantizer_rtn;
    c->may_guard_cheaply |= !c->spec.solver;
    return true;
}

/* ---- The types ------------------------------------------------------------------------------ */

static void plan_type(tsr_scope *sc, tsr_type_plan *plan, const char *name, tsr_quant_type type)
{
    if (type.dtype)
        tsr_type_plan_set(sc, plan, (tsr_planned_type){.name = name, .type = type});
}

/* Only healing sees the head's inputs. A rotation leaves no gains to guess them by. */
static void guess_head_importance(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model)
{
    tsr_tensor_id head =
        tsr_model_role(model, tsr_model_is_tied(model) ? TSR_EMBEDDING : TSR_HEAD, 0);
    tsr_planned_type planned = *tsr_type_plan_get(&c->types, tsr_model_name(sc, model, head));
    const tsr_tensor *gains = tsr_model_outer(sc, model, TSR_FINAL_NORM);
    if (c->spec.hidden || tsr_quant_type_is_fine(&planned.type) || !gains ||
        tsr_model_outer(sc, model, TSR_PROJECT_OUT))
        return;
    planned.importance =
        tsr_imatrix_guess(sc, tsr_tensor_offset(sc, gains, model->family->gain_offset));
    tsr_type_plan_set(sc, &c->types, planned);
}

/* llama.cpp's mixes differ a little once there is data to round by. */
static void plan_blocks(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model)
{
    tsr_write_options options = c->write;
    options.imatrix = c->quantizer == &tsr_quantizer_rtn ? NULL : "";
    const tsr_dtype *dtypes = tsr_gguf_types(sc, model, &options);
    for (size_t i = 0; i < model->tensors.count; i++)
        plan_type(sc, &c->types, model->tensors.at[i].name, (tsr_quant_type){.dtype = dtypes[i]});
    guess_head_importance(sc, c, model);
}

static bool plan_integers(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model)
{
    tsr_scheme scheme;
    if (!tsr_scheme_choose(sc, model, &c->write, &scheme))
        return false;
    tsr_type_plan_integers(sc, &c->types, model, &scheme);
    return true;
}

bool tsr_compress_job_blank_integers(tsr_scope *sc, const tsr_compress_job *c,
                                     tsr_model *shape_only)
{
    tsr_scheme scheme;
    if (!tsr_is_scheme(c->write.dtype))
        return true;
    if (!tsr_scheme_choose(sc, shape_only, &c->write, &scheme))
        return false;
    TSR_EACH(tsr_entry, entry, &shape_only->tensors)
        if (tsr_scheme_takes(&scheme, shape_only, entry))
            entry->tensor = tsr_tensor_zeros(sc, entry->tensor->dtype, entry->tensor->shape);
    return true;
}

static void plan_by_layout(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model)
{
    tsr_request request = {codes_of(c->write.dtype), &c->write, c->layout->name, c->layout->choose};
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        plan_type(sc, &c->types, entry->name,
                  (tsr_quant_type){.dtype = request.choose(model, &request, entry).dtype});
}

void tsr_compress_job_use_imatrix(tsr_scope *sc, tsr_compress_job *c, const tsr_imatrix *imatrix,
                                  const tsr_model *model)
{
    TSR_EACH(tsr_planned_type, planned, &c->types.all) {
        const tsr_tensor *sums = tsr_imatrix_get(sc, imatrix, model, planned->name);
        planned->importance = sums ? sums : planned->importance;
    }
}

static bool check_zeros(tsr_scope *sc, tsr_compress_job *c)
{
    const tsr_planned_type *lacking = NULL;
    TSR_EACH(const tsr_planned_type, planned, &c->types.all)
        lacking = tsr_quant_type_holds_zero(&planned->type) ? lacking : planned;
    if (!lacking || c->spec.hidden)
        return true;
    if (!c->spec.solver && !tsr_compress_job_find_zeros(sc, c))
        return false;
    return (!c->spec.solver && !c->sparse.count) ||
           tsr_fail(sc, "cannot-express", c->model->path,
                    "0 is not among the values of %s, so %s would lose its zeros" TSR_FIX
                    "choose q4_0 or q4_k_s, which are as small",
                    tsr_dtypes[lacking->type.dtype].name,
                    c->sparse.count ? c->sparse.at->name : "the pruned model");
}

bool tsr_compress_job_plan_types(tsr_scope *sc, tsr_compress_job *c, const tsr_model *shape_only)
{
    c->types = (tsr_type_plan){0};
    if (c->layout == &tsr_gguf_layout)
        plan_blocks(sc, c, shape_only);
    else if (!tsr_is_scheme(c->write.dtype))
        plan_by_layout(sc, c, shape_only);
    else if (!plan_integers(sc, c, shape_only))
        return false;
    if (c->imatrix_path) {
        const tsr_imatrix *imatrix = tsr_imatrix_open(sc, c->imatrix_path, shape_only);
        if (!imatrix)
            return false;
        tsr_compress_job_use_imatrix(sc, c, imatrix, shape_only);
    }
    c->spec.quantizer = c->quantizer;
    tsr_compress_job_describe_types(sc, c, shape_only);
    return check_zeros(sc, c);
}

/* Left to itself, the save would take groups that are as long as their rows for whole rows, and
 * round the wider matrices that were to stay in floats. */
static void settle_group_size(tsr_compress_job *c)
{
    TSR_EACH(const tsr_planned_type, planned, &c->types.all)
        if (planned->type.dtype == TSR_U8 && planned->type.scheme.group_size)
            c->output.options.group_size = (int64_t)planned->type.scheme.group_size;
}

void tsr_compress_job_settle_types(tsr_scope *sc, tsr_compress_job *c)
{
    settle_group_size(c);
    c->spec.types = c->output_dims.layers < c->model->dims.layers
                        ? tsr_type_plan_renumber(sc, &c->types, c->model, c->spec.dropped)
                        : c->types;
}

void tsr_compress_job_write_config(tsr_scope *sc, const tsr_compress_job *c, tsr_model *model)
{
    const tsr_encoding *encoding = tsr_encoding_for(codes_of(c->write.dtype));
    if (c->quantizer && encoding && encoding->write_config)
        encoding->write_config(sc, model);
}

/* ---- For the report ------------------------------------------------------------------------- */

static const char *name_of(tsr_scope *sc, const tsr_quant_type *type)
{
    if (type->dtype != TSR_U8)
        return tsr_dtypes[type->dtype].name;
    return tsr_format(sc, "w%ua16%s", type->scheme.bits, type->scheme.symmetric ? "" : "_asym");
}

void tsr_compress_job_describe_types(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model)
{
    tsr_json *result = c->result, *counts = tsr_json_object(sc);
    tsr_json_set_text(sc, result, "type", c->write.dtype);
    tsr_json_set_text(sc, result, "quantizer", c->quantizer->name);
    TSR_EACH(const tsr_planned_type, planned, &c->types.all) {
        const tsr_quant_type *type = &planned->type;
        if (!tsr_quant_type_has_codes(type))
            continue;
        const char *name = name_of(sc, type);
        tsr_json_set_count(sc, counts, name, tsr_json_get_count(counts, name, 0) + 1);
        if (type->dtype == TSR_U8 && type->scheme.group_size)
            tsr_json_set_count(sc, result, "group_size", type->scheme.group_size);
    }
    tsr_json_set(sc, result, "quantized", counts);
    tsr_compress_job_describe_size(sc, c, model, tsr_type_plan_bytes(sc, &c->types, model));
}

void tsr_compress_job_describe_size(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model,
                                    uint64_t bytes)
{
    tsr_json *result = c->result;
    tsr_json_set_count(sc, result, "weight_bytes", bytes);
    if (!c->quantizer)
        return;
    /* Padding takes room, and is no weight. */
    uint64_t weights = tsr_model_parameters(sc, model);
    if (c->bits > 0)
        weights = tsr_min(weights, tsr_json_get_count(result, "parameters_before", 0));
    tsr_json_set_real(sc, result, "bits_per_weight", CHAR_BIT * (double)bytes / (double)weights);
}
