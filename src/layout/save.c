/* From a model and the user's options to a published output. */
#include "layout/save.h"

#include <strings.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "base/team.h"
#include "layout/composer/composer.h"
#include "layout/destination.h"
#include "layout/gguf/gguf.h"
#include "layout/gguf/mix.h"
#include "layout/side_files/changes.h"
#include "layout/side_files/inventory.h"
#include "model/in_memory.h"
#include "output/publish.h"
#include "quant/scheme.h"

/* ---- Options -------------------------------------------------------------------------------- */

static tsr_dtype wanted_dtype(const tsr_write_options *options)
{
    const tsr_mix *mix = tsr_mix_named(options->dtype);
    return mix ? mix->dtype : options->dtype ? tsr_dtype_parse(options->dtype) : TSR_NO_DTYPE;
}

/* Also its mixes, such as IQ3_M, which are no one dtype. */
static bool is_llama_cpps(const char *dtype)
{
    return tsr_match_any(dtype, "q#_* Q#_* iq#_* IQ#_*");
}

static bool refuse_dtype(tsr_scope *sc, const char *dtype)
{
    tsr_strings all = tsr_encoding_options(sc), others = {0}, mixes = {0};
    for (size_t i = 0; i < all.count; i++)
        if (!tsr_mix_named(all.at[i]))
            TSR_PUSH(sc, &others, all.at[i]);
    for (size_t i = 0; tsr_mix_at(i); i++)
        TSR_PUSH(sc, &mixes, tsr_lowercase(sc, tsr_mix_at(i)->name));
    bool is_blocks = tsr_dtype_is_blocks(tsr_dtype_parse(dtype)) || is_llama_cpps(dtype);
    return tsr_fail(sc, "usage", NULL,
                    "%s is not a dtype that Tonsor converts to" TSR_FIX
                    "choose f32, f16, bf16, f64, %s, w2a16, w3a16, w4a16, w8a16, %s%s",
                    dtype, tsr_join(sc, &others, ", "), tsr_join(sc, &mixes, ", "),
                    is_blocks ? ", and leave the rest to llama-quantize" : "");
}

bool tsr_write_options_check(tsr_scope *sc, const tsr_write_options *options)
{
    tsr_dtype dtype = wanted_dtype(options);
    if (options->dtype && !tsr_dtype_is_wide_float(dtype) && !tsr_encoding_for(dtype) &&
        !tsr_is_scheme(options->dtype))
        return refuse_dtype(sc, options->dtype);
    if (!tsr_scheme_options_check(sc, options))
        return false;
    if ((options->pure || options->imatrix) && !tsr_mix_named(options->dtype) &&
        !tsr_is_scheme(options->dtype))
        return tsr_fail(sc, "usage", NULL,
                        "%s applies only to quantised types" TSR_FIX
                        "choose one, as with --dtype q4_k_m",
                        options->pure ? "--pure" : "--imatrix");
    if (options->text_only) /* convert has taken it by now */
        return tsr_fail(sc, "usage", NULL,
                        "only convert takes --text-only" TSR_FIX "extract the decoder first");
    if (options->ranks < 0)
        return tsr_fail(sc, "usage", NULL, "the number of ranks must be positive");
    return !options->layout || tsr_layout_named(sc, options->layout, true);
}

static bool asks_for_gguf(const tsr_write_options *options)
{
    return options->format && strcasecmp(options->format, "gguf") == 0;
}

static const tsr_layout *choose_layout(tsr_scope *sc, const char *destination,
                                       const tsr_write_options *options)
{
    if (options->layout || tsr_ends_with(destination, ".gguf") || asks_for_gguf(options))
        return tsr_layout_named(sc, options->layout ? options->layout : "gguf", true);
    if (tsr_match_any(destination, "*.pt *.pth *.bin"))
        return &tsr_plain_torch;
    return tsr_ends_with(destination, ".safetensors") ? &tsr_plain_safetensors
           : options->ranks                           ? &tsr_meta
                                                      : &tsr_hf;
}

static bool type_applies(tsr_scope *sc, const tsr_layout *layout, const tsr_write_options *options)
{
    const tsr_encoding *encoding = tsr_encoding_for(wanted_dtype(options));
    if (tsr_is_scheme(options->dtype) ? tsr_layout_is_hf(layout)
                                      : !encoding || tsr_is_one_of(layout->name, encoding->layouts))
        return true;
    return tsr_fail(sc, "usage", NULL, "--dtype %s does not apply to the %s layout" TSR_FIX "%s",
                    options->dtype, layout->name,
                    tsr_mix_named(options->dtype)
                        ? "end the output's name in .gguf, or pass --format gguf"
                    : layout == &tsr_gguf_layout
                        ? "choose one of llama.cpp's, such as q4_k_m, or write a folder"
                        : "write a folder for transformers");
}

static bool options_apply(tsr_scope *sc, const tsr_layout *layout, const tsr_write_options *options)
{
    bool is_hf = tsr_layout_is_hf(layout);
    bool is_gguf = layout == &tsr_gguf_layout;
    tsr_dtype dtype = wanted_dtype(options);
    const char *idle = options->ranks && layout != &tsr_meta          ? "--mp"
                       : options->checklist && layout != &tsr_meta    ? "--checklist"
                       : options->max_shard_bytes && !is_hf           ? "--max-shard-size"
                       : options->chat_template && !is_hf && !is_gguf ? "--chat-template"
                       : options->instruct && !is_hf && !is_gguf      ? "--instruct"
                       : dtype == TSR_F64 && is_gguf                  ? "--dtype f64"
                                                                      : NULL;
    if (!idle && (asks_for_gguf(options) ? !is_gguf : options->format && !is_hf))
        idle = tsr_format(sc, "--format %s", options->format);
    if (idle)
        return tsr_fail(sc, "usage", NULL, "%s does not apply to the %s layout", idle,
                        layout->name);
    return type_applies(sc, layout, options);
}

const tsr_layout *tsr_save_layout(tsr_scope *sc, const char *destination,
                                  const tsr_write_options *options)
{
    if (!*destination) {
        tsr_fail(sc, "usage", NULL, "the destination is an empty string");
        return NULL;
    }
    const tsr_layout *layout = choose_layout(sc, destination, options);
    return layout && options_apply(sc, layout, options) ? layout : NULL;
}

static bool name_implies_layout(tsr_scope *sc, const tsr_model *model, const char *destination)
{
    return !tsr_match_any(destination, "*.pt *.pth") || !tsr_composer_can_hold(model) ||
           tsr_fail(sc, "usage", destination,
                    "this model has three forms as a torch file, and Composer's and Meta's loaders "
                    "ignore wrong names and start from random weights" TSR_FIX
                    "say which: --to composer, --to meta (a folder), or --to torch for the names "
                    "unchanged");
}

/* Whole rows of integers must still fill their words. */
static uint64_t group_size_of(const tsr_write_options *options)
{
    if (!tsr_is_scheme(options->dtype))
        return tsr_mix_named(options->dtype) ? tsr_dtypes[wanted_dtype(options)].values : 1;
    return options->group_size > 0 ? (uint64_t)options->group_size
           : options->group_size   ? TSR_LEAST_USUAL_GROUP_SIZE
                                   : TSR_USUAL_GROUP_SIZE;
}

tsr_shape_limits tsr_save_limits(const tsr_layout *layout, const tsr_model *model,
                                 const tsr_write_options *options)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    bool is_gguf = layout == &tsr_gguf_layout && architecture;
    bool must_be_square =
        is_gguf && architecture->square_attention && !tsr_gguf_may_become_llama(model);
    uint64_t ranks = options->ranks ? (uint64_t)options->ranks : model->ranks;
    return (tsr_shape_limits){.heads_fill_hidden =
                                  layout == &tsr_meta || layout == &tsr_composer || must_be_square,
                              .ranks = layout == &tsr_meta && ranks ? ranks : 1,
                              .group_size = group_size_of(options),
                              .periodic = is_gguf && tsr_gguf_is_periodic(model)};
}

/* ---- Before there is a model ---------------------------------------------------------------- */

static bool names_folder(const char *destination)
{
    return tsr_path_is_folder(destination) || tsr_ends_with(destination, "/");
}

bool tsr_save_precheck(tsr_scope *sc, const char *source, const char *destination,
                       const tsr_write_options *options)
{
    if (!tsr_write_options_check(sc, options))
        return false;
    const tsr_layout *layout = tsr_save_layout(sc, destination, options);
    if (!layout || (options->chat_template && !tsr_file_open(sc, options->chat_template)))
        return false;
    if (options->imatrix && !tsr_file_open(sc, options->imatrix))
        return false;
    if (tsr_path_exists(source) || (!layout->is_folder && names_folder(destination)))
        return true; /* the plan will tell more, and as soon */

    const tsr_stage *stage = tsr_stage_locate(sc, destination);
    if (!stage || !tsr_destination_is_allowed(sc, stage))
        return false;
    if (!options->dry_run && access(stage->home, W_OK) != 0)
        return tsr_fail_errno(sc, stage->home, "write there");
    /* An earlier run's stage may hold a part of the destination. */
    return options->force || tsr_path_exists(stage->folder) ||
           tsr_destination_check_existing(sc, stage, NULL, NULL, false, &(bool){false});
}

/* ---- The weights ---------------------------------------------------------------------------- */

/* Makes the model one that the layout holds, in the types that are asked for. */
static bool conform(tsr_scope *sc, tsr_model *model, const tsr_layout *layout,
                    const tsr_write_options *options, bool sample_only)
{
    if (tsr_gguf_origin(model) && layout != &tsr_gguf_layout &&
        !tsr_gguf_prepare_for_layout(sc, model, layout, options->dtype != NULL))
        return false;
    if (!layout->is_plain) {
        if (!tsr_model_require_config(sc, model, TSR_ERROR) || !layout->accept(sc, model, options))
            return false;
        if (!tsr_model_dedup_weights(sc, model, sample_only))
            return false;
    }
    /* GGUF's tensors are made from the model's, and only then is --dtype applied to them. */
    tsr_dtype dtype = layout == &tsr_gguf_layout ? TSR_NO_DTYPE : wanted_dtype(options);
    if (!tsr_model_retype(sc, model, &(tsr_request){dtype, options, layout->name, layout->choose}))
        return false;
    if (model->family && model->family->stacks_floats && !tsr_model_encoding(model))
        tsr_model_stack_experts(sc, model);
    return true;
}

/* `stored` has the model's tensors as a GGUF file has them. With none, any blocks are decoded. */
static uint64_t weight_bytes(tsr_scope *sc, const tsr_model *model, const tsr_table *stored)
{
    const tsr_table *tensors = stored->count ? stored : &model->tensors;
    const char *head = stored->count
                           ? "output.weight"
                           : tsr_model_name(sc, model, tsr_model_role(model, TSR_HEAD, 0));
    uint64_t bytes = 0;
    TSR_EACH(const tsr_entry, entry, tensors) {
        const tsr_tensor *t = entry->tensor;
        bool is_copy = tsr_equal(entry->name, head) && tsr_model_is_tied(model);
        if (!is_copy && !tsr_is_one_of(entry->name, TSR_ROPE_TENSORS))
            bytes = tsr_add(bytes, tsr_tensor_has_parts(t) ? tsr_tensor_stored_bytes(t)
                                                           : tsr_tensor_bytes(t));
    }
    return bytes;
}

uint64_t tsr_model_weight_bytes(tsr_scope *sc, const tsr_model *model)
{
    tsr_table stored = tsr_gguf_stored(sc, model);
    return weight_bytes(sc, model, &stored);
}

bool tsr_save_foresee(tsr_scope *sc, const tsr_saving *saving, const tsr_model *model,
                      tsr_saved *saved)
{
    const tsr_write_options *options = &saving->options;
    const tsr_layout *layout = tsr_save_layout(sc, saving->destination, options);
    tsr_model *copy = tsr_model_copy(sc, model);
    if (!layout || !conform(sc, copy, layout, options, options->dry_run))
        return false;
    tsr_table stored = {0};
    bool is_gguf = layout == &tsr_gguf_layout;
    if (is_gguf && !tsr_gguf_translate(sc, copy, options, &(tsr_gguf){0}, &stored))
        return false;
    *saved = (tsr_saved){copy, weight_bytes(sc, copy, &stored)};
    if (!is_gguf)
        return true;
    copy->tensors = (tsr_table){0};
    return tsr_gguf_import(sc, copy, &stored);
}

/* ---- Saving --------------------------------------------------------------------------------- */

static void describe(tsr_scope *sc, const tsr_plan *plan, const char *destination, tsr_json *report)
{
    tsr_json_set_text(sc, report, "destination", destination);
    tsr_json_set_count(sc, report, "bytes", tsr_plan_bytes(plan, 0));
    tsr_json *files = tsr_json_set(sc, report, "files", tsr_json_array(sc));
    for (size_t i = 0; i < plan->outputs.count; i++) {
        const tsr_output *out = plan->outputs.at[i];
        tsr_json *file = tsr_json_push(sc, files, tsr_json_object(sc));
        tsr_json_set_text(sc, file, "name",
                          plan->is_folder ? out->name : tsr_path_name(destination));
        tsr_json_set_count(sc, file, "bytes", out->size);
        tsr_json_set_count(sc, file, "tensors", out->tensor_count);
    }
}

static bool plan_output(tsr_scope *sc, tsr_saving *saving, tsr_model *model, bool sample_only,
                        tsr_plan *plan, tsr_json *report)
{
    const char *destination = saving->destination;
    const tsr_write_options *options = &saving->options;
    if (!options->layout && !name_implies_layout(sc, model, destination))
        return false;
    const tsr_layout *layout = tsr_save_layout(sc, destination, options);
    if (!layout || !conform(sc, model, layout, options, sample_only) ||
        !tsr_side_files_follow(sc, model))
        return false;

    tsr_json_set_text(sc, report, "source_layout", model->layout);
    tsr_json_set_text(sc, report, "layout", layout->name);
    tsr_json_set_count(sc, report, "parameters", tsr_model_parameters(sc, model));
    tsr_json_set_bool(sc, report, "dry_run", options->dry_run);
    model->tensors = tsr_weights_expand(sc, model);
    *plan = (tsr_plan){.is_folder = layout->is_folder};
    if (!layout->plan(sc, model, options, plan))
        return false;
    if (!plan->is_folder && names_folder(destination))
        destination = tsr_path_join(sc, destination, plan->outputs.at[0]->name);
    if (options->chat_template)
        TSR_PUSH(sc, &model->inputs, options->chat_template);
    if (options->imatrix)
        TSR_PUSH(sc, &model->inputs, options->imatrix);
    describe(sc, plan, destination, report);
    tsr_account_for_files(sc, model, plan, report);
    saving->bytes = tsr_plan_bytes(plan, 0);
    if (!saving->stage)
        saving->stage = tsr_stage_locate(sc, destination);
    return saving->stage;
}

/* A claim recovers what a dead run left, so it comes before the look at what is there. */
static bool check_destination(tsr_scope *sc, tsr_saving *saving, const tsr_model *model,
                              const tsr_plan *plan, bool claim)
{
    tsr_stage *stage = saving->stage;
    if (!tsr_destination_is_allowed(sc, stage) ||
        !tsr_destination_check_inputs(sc, stage, model, plan))
        return false;
    if (claim && stage->journal < 0 && !tsr_stage_claim(sc, stage))
        return false;
    return tsr_destination_check_existing(sc, stage, model, plan, saving->options.force,
                                          &saving->replaces);
}

bool tsr_save_preflight(tsr_scope *sc, tsr_saving *saving, tsr_model *shape_only, tsr_json *report)
{
    tsr_plan plan;
    if (!plan_output(sc, saving, shape_only, true, &plan, report))
        return false;
    if (!tsr_team_leads(sc))
        return true;
    if (!check_destination(sc, saving, shape_only, &plan, false))
        return false;
    if (saving->options.dry_run)
        tsr_plan_warn_of_space(sc, &plan, saving->stage);
    return true;
}

uint64_t tsr_save_bytes(tsr_scope *sc, const tsr_saving *saving, tsr_model *shape_only)
{
    tsr_scope *muted = tsr_scope_muted(sc);
    tsr_saving trial = {saving->destination, saving->options, .stage = saving->stage};
    plan_output(muted, &trial, shape_only, true, &(tsr_plan){0}, tsr_json_object(muted));
    tsr_scope_free(muted);
    return trial.bytes;
}

static bool fill_stage(tsr_scope *sc, tsr_saving *saving, const tsr_model *model,
                       const tsr_plan *plan)
{
    if (!tsr_team_leads(sc))
        return tsr_plan_assist(sc, plan);
    return check_destination(sc, saving, model, plan, true) &&
           tsr_plan_stage(sc, plan, saving->stage, !saving->options.no_sync);
}

bool tsr_save_stage(tsr_scope *sc, tsr_saving *saving, tsr_model *model, tsr_json *report)
{
    tsr_plan plan;
    return plan_output(sc, saving, model, false, &plan, report) &&
           fill_stage(sc, saving, model, &plan);
}

bool tsr_save_publish(tsr_scope *sc, const tsr_saving *saving)
{
    return !tsr_team_leads(sc) ||
           tsr_stage_publish(sc, saving->stage, saving->replaces, !saving->options.no_sync);
}

bool tsr_model_save(tsr_scope *sc, tsr_model *model, const char *destination,
                    const tsr_write_options *options, tsr_json *report)
{
    tsr_saving saving = {destination, *options, .stage = NULL};
    if (options->dry_run)
        return tsr_save_preflight(sc, &saving, model, report);
    tsr_plan plan;
    if (!plan_output(sc, &saving, model, false, &plan, report))
        return false;
    tsr_scope *claim = tsr_scope_child(sc);
    bool ok = fill_stage(claim, &saving, model, &plan) && tsr_save_publish(claim, &saving);
    tsr_scope_free(claim);
    return ok;
}
