/* From options to a cut model that has been evaluated, and its record. */
#include "job/compress_job.h"

#include <math.h>

#include "base/checked.h"
#include "base/clock.h"
#include "base/context.h"
#include "base/path.h"
#include "compress/candidates.h"
#include "edit/patch/update.h"
#include "edit/sparsity.h"
#include "job/engine_options.h"
#include "job/job.h"
#include "job/outcome.h"
#include "job/replies.h"
#include "job/train_options.h"
#include "layout/gguf/gguf.h"
#include "layout/gguf/mix.h"
#include "layout/open.h"
#include "layout/preview.h"
#include "layout/side_files/changes.h"
#include "layout/side_files/side_files.h"
#include "model/in_memory.h"
#include "quant/retype.h"

enum { RECORD_VERSION = 1 };
enum { DRY_RUN_TOKENS = 1 << 22 }; /* of the data to train on: enough to find what is wrong */

/* ---- Before --------------------------------------------------------------------------------- */

bool tsr_compress_job_take(tsr_scope *sc, tsr_compress_job *c, const tsr_read_options *read,
                           const tsr_write_options *write, const tsr_calibration_options *options)
{
    c->result = tsr_json_object(sc);
    if (!TSR_TAKE(sc, &c->read, read) || !TSR_TAKE(sc, &c->write, write) ||
        !TSR_TAKE(sc, &c->options, options) ||
        !tsr_engine_options_take(sc, &c->setup.engine, c->options.engine))
        return false;
    if (c->options.heal && c->options.no_heal)
        return tsr_fail(sc, "usage", NULL, "--heal and --no-heal exclude each other");
    tsr_budget length = {0};
    if (c->options.recover &&
        !tsr_budget_parse(sc, "--recover", c->options.recover, TSR_IN_EITHER, &length))
        return false;
    if (c->options.recover) /* in one spelling, for the record */
        c->options.recover = tsr_budget_text(sc, length);
    c->recovery = (tsr_recovery){length.tokens, .seconds = length.seconds};
    c->imatrix_path = c->write.imatrix;
    if (c->takes_any_imatrix && !tsr_mix_named(c->write.dtype))
        c->write.imatrix = NULL;
    if (!tsr_save_precheck(sc, c->source, c->destination, &c->write))
        return false;
    c->layout = tsr_save_layout(sc, c->destination, &c->write);
    c->output = (tsr_saving){c->destination, c->write, .stage = NULL};
    return true;
}

typedef struct {
    const tsr_compress_job *c;
    tsr_header_check_fn *check;
    const void *options;
} preview;

/* Headers do not settle the shape of a model that may hold repeats. */
static bool check_headers(tsr_scope *sc, void *arg, tsr_model *model)
{
    const preview *p = arg;
    return model->least_kv_heads || model->maybe_tied || p->check(sc, p->c, model, p->options);
}

tsr_compress_job tsr_compress_job_for_headers(tsr_scope *sc, const tsr_compress_job *c,
                                              const tsr_model *model)
{
    tsr_compress_job trial = *c;
    trial.model = tsr_model_copy(sc, model);
    trial.result = tsr_json_object(sc);
    trial.imatrix_path = NULL;
    trial.write.dry_run = true;
    return trial;
}

bool tsr_compress_job_fetch(tsr_scope *sc, tsr_compress_job *c, tsr_header_check_fn *check,
                            const void *options)
{
    const char *source =
        tsr_source_preview(sc, c->source, &c->read, check_headers, &(preview){c, check, options});
    c->model = source ? tsr_model_open(sc, source, &c->read) : NULL;
    return c->model;
}

bool tsr_parse_count(const char *text, size_t present, uint64_t *count)
{
    double share;
    if (tsr_match(text, "#", count))
        return true;
    if (!tsr_parse_share(text, &share) || (share >= 1 && !tsr_ends_with(text, "%")))
        return false;
    *count = (uint64_t)(fmin(share, 2) * (double)present + 0.5);
    return true;
}

void tsr_compress_job_note(tsr_scope *sc, tsr_compress_job *c, const char *option,
                           const char *value)
{
    if (value)
        TSR_PUSH(sc, &c->command,
                 *value ? tsr_format(sc, "%s %s", option, tsr_shell_word(sc, value)) : option);
}

/* Quantised blocks count as decoded, as weights that replace them will be. */
static uint64_t working_bytes(tsr_scope *sc, const tsr_model *model)
{
    return tsr_type_plan_bytes(sc, &(tsr_type_plan){0}, model);
}

static bool cast_as_asked(tsr_scope *sc, tsr_compress_job *c)
{
    return tsr_model_cast(sc, c->model, tsr_dtype_parse(c->write.dtype));
}

/* Casting comes first, so that the model that is evaluated is the one that is written. */
static bool make_replaceable(tsr_scope *sc, tsr_compress_job *c)
{
    tsr_model *model = c->model;
    if (c->quantizer) {
        if (tsr_source_quantization(model) || tsr_model_has_codes(model))
            tsr_warn_of_requantising(sc, model);
        return tsr_model_dequantize(
            sc, model, c->layout == &tsr_gguf_layout ? TSR_F32 : tsr_model_float_dtype(model));
    }
    if (c->write.dtype)
        return cast_as_asked(sc, c);
    bool quantized = false;
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        quantized |= tsr_equal(tsr_model_identify(model, entry->name).suffix, "weight") &&
                     (tsr_is_codes(entry) || !tsr_dtype_is_wide_float(entry->tensor->dtype));
    if (quantized)
        tsr_warn(sc, "dequantized", model->path,
                 "quantised weights cannot be changed in place, so the result is in bf16, and "
                 "larger" TSR_FIX "%s",
                 c->only_trains || c->learning
                     ? "quantise the result with `tonsor quantize`"
                     : "quantise it again with --dtype; `drop --no-heal` changes no weight");
    return !quantized || tsr_model_cast(sc, model, TSR_BF16);
}

bool tsr_compress_job_open(tsr_scope *sc, tsr_compress_job *c, bool changes_weights)
{
    c->heals = (c->heals || c->options.heal) && !c->options.no_heal;
    c->setup.model = c->model;
    tsr_resources *resources = &c->setup.calibration.resources;
    if (!resources->backend && !tsr_resources_open(sc, &c->setup.engine, resources))
        return false;
    if (!tsr_model_is_runnable(sc, c->model) ||
        !tsr_model_dedup_weights(sc, c->model, c->write.dry_run))
        return false;
    /* What the file will not have counts toward no size. */
    if (c->layout == &tsr_gguf_layout && !tsr_gguf_keep_decoder(sc, c->model))
        return false;
    if (tsr_scheme_is_asked_for(&c->write)) {
        tsr_model_omit_buffers(sc, c->model);
        tsr_model_unstack_experts(sc, c->model);
    }
    c->setup.source = tsr_model_copy(sc, c->model);
    tsr_data_list_inputs(sc, &c->setup.engine, &c->model->inputs);
    TSR_PUSH(sc, &c->command,
             tsr_format(sc, "tonsor %s %s OUT", c->name, tsr_shell_word(sc, c->source)));
    tsr_json_set_count(sc, c->result, "parameters_before", tsr_model_parameters(sc, c->model));
    tsr_json_set_count(sc, c->result, "weight_bytes_before", tsr_model_weight_bytes(sc, c->model));
    if (c->imatrix_path)
        TSR_PUSH(sc, &c->model->inputs, c->imatrix_path);
    changes_weights |= c->heals || tsr_recovers(&c->recovery);
    if (!tsr_compress_job_choose_quantizer(sc, c, changes_weights))
        return false;
    c->replaces_weights = changes_weights || c->quantizer;
    return !c->replaces_weights || make_replaceable(sc, c);
}

bool tsr_compress_job_find_zeros(tsr_scope *sc, tsr_compress_job *c)
{
    if (c->write.dry_run)
        return true;
    const tsr_model *model = c->model;
    const tsr_zeros *counts = tsr_zeros_count(sc, model, false);
    if (!counts)
        return false;
    for (size_t i = 0; i < model->tensors.count; i++) {
        const tsr_entry *entry = &model->tensors.at[i];
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (tsr_is_block_matrix(id) && counts[i].zeros < counts[i].elements &&
            tsr_was_pruned(id, entry->tensor, counts[i].zeros, counts[i].elements))
            tsr_table_add(sc, &c->sparse, entry->name, entry->tensor);
    }
    if (c->sparse.count)
        c->zeros_pattern = tsr_zeros_pattern(sc, tsr_zeros_in_blocks(model, counts, &c->sparse));
    return true;
}

static void warn_of_lost_zeros(tsr_scope *sc, const tsr_compress_job *c)
{
    bool only_folds = c->learning && c->learning->is_published && !c->heals;
    if (c->sparse.count && c->spec.hidden && !only_folds)
        tsr_warn(sc, "densified", c->model->path,
                 "%s is sparse, and a new hidden size fills in the zeros of every matrix" TSR_FIX
                 "leave out --hidden, or prune after this cut",
                 c->sparse.at->name);
    else if (c->zeros_pattern && (c->spec.ffn || c->spec.hidden))
        tsr_warn(sc, "densified", c->model->path,
                 "the zeros stay, but taking channels out breaks their %s pattern in the matrices "
                 "that read them" TSR_FIX "prune again after this cut",
                 c->zeros_pattern);
}

bool tsr_compress_job_preflight_update(tsr_scope *sc, tsr_compress_job *c, tsr_model *shape_only,
                                       const char *path)
{
    tsr_json *plan = tsr_json_object(sc);
    tsr_write_options write = {.force = c->write.force, .dry_run = true};
    if (!tsr_update_save(sc, shape_only, path, &write, plan))
        return false;
    c->update = (tsr_saving){tsr_json_get_text(plan, "destination"),
                             {.layout = tsr_json_get_text(plan, "layout"),
                              .force = c->write.force,
                              .no_sync = c->write.no_sync},
                             .bytes = tsr_json_get_count(plan, "bytes", 0)};
    c->update.stage = tsr_stage_locate(sc, c->update.destination);
    return c->update.stage;
}

bool tsr_compress_job_preflight(tsr_scope *sc, tsr_compress_job *c, tsr_model *shape_only,
                                tsr_json *report)
{
    c->output_dims = shape_only->dims;
    if (!c->replaces_weights && !tsr_save_foresee(sc, &c->output, shape_only, &c->foreseen))
        return false;
    const tsr_model *unsaved = c->quantizer && c->bits == 0 ? tsr_model_copy(sc, shape_only) : NULL;
    if (unsaved && !tsr_compress_job_blank_integers(sc, c, shape_only))
        return false;
    if (!tsr_save_preflight(sc, &c->output, shape_only,
                            c->write.dry_run ? report : tsr_json_object(sc)))
        return false;
    if (unsaved && !tsr_compress_job_plan_types(sc, c, unsaved))
        return false;
    if (!c->work_folder && !tsr_compress_job_claim(sc, c))
        return false;
    return c->write.dry_run || tsr_compress_job_check_space(sc, c, working_bytes(sc, c->model));
}

void tsr_compress_job_note_count(tsr_scope *sc, tsr_compress_job *c, const char *option,
                                 uint64_t value)
{
    tsr_compress_job_note(sc, c, option, value ? tsr_format(sc, "%" PRIu64, value) : NULL);
}

static void note_settings(tsr_scope *sc, tsr_compress_job *c)
{
    const tsr_engine_options *engine = &c->setup.engine;
    const tsr_write_options *write = c->asked ? c->asked : &c->write;
    tsr_compress_job_note(sc, c, c->heals ? "--heal" : "--no-heal", c->only_trains ? NULL : "");
    tsr_compress_job_note(sc, c, "--recover", c->options.recover);
    tsr_resources resources = c->setup.calibration.resources;
    tsr_resources_describe(sc, resources, c->result);
    tsr_compress_job_note(sc, c, "--precision", tsr_precision_name(resources.precision));
    if (resources.backend->memory_bytes)
        tsr_compress_job_note(sc, c, "--device", tsr_device_kind(sc, resources.backend));
    tsr_data_list_options(sc, engine, &c->command);
    if (c->training.tokens && tsr_has_data(engine) && !engine->shuffle) /* it orders the windows */
        tsr_compress_job_note_count(sc, c, "--seed", engine->seed);
    tsr_compress_job_note_count(sc, c, "--seq-len", c->setup.splits.calibration.length);
    tsr_compress_job_note_count(sc, c, "--samples", (uint64_t)engine->samples);
    tsr_compress_job_note(sc, c, "--from", c->read.layout);
    tsr_compress_job_note(sc, c, "--like", c->read.like);
    tsr_compress_job_note(sc, c, "--tokenizer", c->read.tokenizer);
    for (const char *const *setting = c->read.settings; setting && *setting; setting++)
        tsr_compress_job_note(sc, c, "--set", *setting);
    tsr_compress_job_note(sc, c, "--to", c->layout->name);
    tsr_compress_job_note(sc, c, c->type_option ? c->type_option : "--dtype", write->dtype);
    tsr_compress_job_note(sc, c, "--format", write->format);
    if (write->group_size)
        tsr_compress_job_note(sc, c, "--group-size", tsr_format(sc, "%" PRId64, write->group_size));
    tsr_compress_job_note(sc, c, "--pure", write->pure ? "" : NULL);
    tsr_compress_job_note(sc, c, "--imatrix", c->imatrix_path);
    tsr_compress_job_note_count(sc, c, "--max-shard-size", write->max_shard_bytes);
    tsr_compress_job_note_count(sc, c, "--mp", (uint64_t)write->ranks);
    tsr_compress_job_note(sc, c, "--checklist", write->checklist ? "" : NULL);
    tsr_compress_job_note(sc, c, "--instruct", write->instruct ? "" : NULL);
    tsr_compress_job_note(sc, c, "--chat-template", write->chat_template);
    tsr_json_set_text(sc, c->result, "command", tsr_join(sc, &c->command, " "));
}

static void merge(tsr_scope *sc, tsr_json *into, const tsr_json *from)
{
    TSR_EACH_MEMBER(member, from)
        tsr_json_set(sc, into, member.key, member.value);
}

/* Unless the user chooses, Tonsor's own methods work in bf16 where that is native. The
 * published methods stay in f32, and so does a model too narrow for the speed to matter. */
static void choose_precision(tsr_scope *sc, tsr_compress_job *c)
{
    enum { NARROWEST = 256 };
    tsr_resources *resources = &c->setup.calibration.resources;
    bool is_ours = c->heals || tsr_recovers(&c->recovery) ||
                   c->spec.solver == &tsr_admm_by_output ||
                   c->quantizer == &tsr_quantizer_gptq_search;
    if (c->setup.engine.precision || !(is_ours || c->only_trains || c->learning) ||
        !resources->backend->has_fast_bf16 || c->model->dims.hidden < NARROWEST)
        return;
    resources->precision = TSR_PRECISION_BF16;
    tsr_note(sc, "precision", NULL,
             "%s with products in bf16, which this %s multiplies natively" TSR_FIX
             "pass --precision f32 for the other way",
             c->only_trains ? "training" : "calibrating",
             resources->backend->memory_bytes ? "device" : "CPU");
}

/* It shares the text of any other training that the job does. Until the cut is made, the original
 * stands in for it. */
static const tsr_training *plan_recovery(tsr_scope *sc, tsr_compress_job *c)
{
    tsr_calibration calibration = c->setup.calibration;
    const tsr_backend *be = calibration.resources.backend;
    tsr_budget length = {c->recovery.tokens, c->recovery.seconds};
    tsr_text_request text = tsr_text_request_for(sc, length, c->model, &c->setup.engine, be);
    c->training.tokens = tsr_add(c->training.tokens, text.tokens);
    c->training.is_bound |= text.is_bound;
    c->recovery.likely_tokens = tsr_budget_likely_tokens(sc, length, c->model, be);

    calibration.windows.length = tsr_window_length(c->model, &c->setup.engine);
    tsr_recovery_start start = {c->model, c->setup.source, .spec = &c->spec};
    tsr_training training = tsr_recovery_training(sc, &c->recovery, start, &calibration);
    return tsr_clone(sc, &training, 1, sizeof training);
}

bool tsr_compress_job_begin(tsr_scope *sc, tsr_compress_job *c, tsr_workload workload,
                            tsr_json *report)
{
    bool calibrates = c->heals || tsr_compress_needs_data(&c->spec) ||
                      workload.passes + workload.evaluations > 0 || workload.gathers_imatrix ||
                      workload.probed;
    if (tsr_recovers(&c->recovery))
        workload.trainings[TSR_OF_WEIGHTS] = plan_recovery(sc, c);
    c->setup.splits =
        tsr_splits_plan(c->model, &c->setup.engine,
                        c->heals || c->training.tokens ? TSR_SPLITS_TO_CHOOSE : TSR_SPLITS_TO_CUT);
    if (c->write.dry_run && c->training.tokens > DRY_RUN_TOKENS && tsr_has_data(&c->setup.engine)) {
        c->training.tokens = DRY_RUN_TOKENS;
        c->training.is_bound = true;
    }
    tsr_splits_ask_to_train(&c->setup.splits, c->training);
    if (!calibrates)
        tsr_splits_pass_over(&c->setup.splits);
    choose_precision(sc, c);
    workload.spec = c->only_trains ? NULL : &c->spec;
    workload.may_guard_cheaply = c->may_guard_cheaply;
    workload.judged = c->foreseen.model;
    workload.allowed_seconds = c->recovery.deadline > 0 ? c->recovery.seconds : 0;
    workload.cuts += 1;
    workload.healings += c->heals;
    workload.sampling_steps = tsr_replies_steps(sc, c->model);
    if (!tsr_setup_forecast(sc, &c->setup, &workload, report))
        return false;
    note_settings(sc, c);
    if (!c->write.dry_run && c->setup.training_bytes &&
        !tsr_compress_job_check_space(sc, c, working_bytes(sc, c->model)))
        return false;
    if (!c->write.dry_run && !tsr_compress_job_open_work(sc, c))
        return false;
    if (!tsr_setup_get_windows(sc, &c->setup, c->write.dry_run, report))
        return false;
    tsr_json_set(sc, c->result, "calibration", tsr_json_get(report, "calibration"));
    merge(sc, report, c->result);
    if (!c->tasks || c->write.dry_run)
        return true;
    c->tasks->memory.resources.scratch = c->setup.calibration.resources.scratch;
    return tsr_task_job_run_base(c->tasks, c->setup.source);
}

/* ---- The cut -------------------------------------------------------------------------------- */

/* Saving would otherwise multiply weights that have been rounded and judged. */
static bool fold_scales(tsr_scope *sc, tsr_compress_job *c)
{
    if (c->layout != &tsr_gguf_layout || !c->replaces_weights)
        return true;
    return tsr_gguf_fold_scales(sc, c->model, &c->output_dims) &&
           (c->quantizer || !c->write.dtype || cast_as_asked(sc, c));
}

tsr_model *tsr_compress_job_make(tsr_scope *sc, tsr_compress_job *c)
{
    warn_of_lost_zeros(sc, c);
    if (!fold_scales(sc, c))
        return NULL;
    if (c->quantizer)
        tsr_compress_job_settle_types(sc, c);
    const tsr_compress_spec no_cut = {0};
    tsr_candidates candidates = {c->replaces_weights ? c->model : c->foreseen.model,
                                 c->replaces_weights ? &c->spec : &no_cut,
                                 &c->setup.calibration,
                                 c->setup.splits.held_out,
                                 c->heals,
                                 c->may_guard_cheaply,
                                 c->setup.splits.validation,
                                 c->setup.source,
                                 &c->recovery,
                                 c->learning};
    c->recovery.text = c->setup.splits.domains;
    tsr_outcome outcome;
    if (!tsr_choose_candidate(sc, &candidates, &outcome))
        return NULL;
    c->judging_seconds = outcome.evaluation_seconds;
    c->has_diverged = outcome.has_diverged;
    c->history = c->has_diverged ? outcome.learned.history : outcome.history;
    c->history.tokens = outcome.history.tokens + outcome.learned.history.tokens;
    c->history.seconds = outcome.history.seconds + outcome.learned.history.seconds;
    if (!outcome.tried.count) {
        tsr_compress_job_keep_last_good(sc, c, NULL, &c->history, c->learning->rate, NULL);
        return NULL;
    }
    tsr_model *model = c->replaces_weights ? outcome.tried.at[outcome.chosen].model
                                           : tsr_model_keep_experts(sc, c->model, c->spec.experts);
    if (!model || !tsr_outcome_describe(sc, &candidates, &outcome, c->result))
        return NULL;
    if (outcome.tried.at[outcome.chosen].has_learned_masks)
        c->spec = outcome.learned.spec;
    return model;
}

/* ---- After ---------------------------------------------------------------------------------- */

/* In no more memory than the cut was to take, even if the weights must be read for every token. */
static bool add_replies(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model,
                        tsr_json *report)
{
    tsr_resources resources = c->setup.calibration.resources;
    resources.memory_bytes = c->setup.memory_bytes;
    double start = tsr_seconds();
    bool ok = tsr_replies_describe(sc, c->setup.source, model, resources, report);
    c->judging_seconds += tsr_seconds() - start;
    return ok;
}

static bool add_tasks(tsr_scope *sc, tsr_compress_job *c, const tsr_model *model, tsr_json *report)
{
    tsr_evaluation models = {model, .base = c->setup.source};
    double start = tsr_seconds();
    bool ok = !c->tasks || tsr_task_job_run(sc, c->tasks, &models, &(uint64_t){0}, report);
    c->judging_seconds += tsr_seconds() - start;
    return ok;
}

static bool write_outputs(tsr_scope *sc, tsr_compress_job *c, tsr_model *model, tsr_model *update,
                          tsr_json *report)
{
    if (!tsr_save_stage(sc, &c->output, model, report))
        return false;
    if (c->most_bytes && c->output.bytes > c->most_bytes)
        return tsr_fail(sc, "impossible", c->destination,
                        "the result has %" PRIu64 " bytes, and was to have at most %" PRIu64 TSR_FIX
                        "ask for a little less",
                        c->output.bytes, c->most_bytes);
    if (update) {
        tsr_json *plan = tsr_json_set(sc, report, "update", tsr_json_object(sc));
        tsr_json_set_count(sc, plan, "tensors", update->tensors.count);
        if (!tsr_save_stage(sc, &c->update, update, plan) || !tsr_save_publish(sc, &c->update))
            return false;
    }
    if (tsr_save_publish(sc, &c->output))
        return true;
    if (update && !c->update.replaces) /* or else the same command would find it in its way */
        tsr_path_remove(c->update.destination);
    return false;
}

bool tsr_compress_job_save(tsr_scope *sc, tsr_compress_job *c, tsr_model *model, tsr_model *update,
                           tsr_json *report)
{
    tsr_compress_job_write_config(sc, c, model);
    tsr_saved saved;
    if (!tsr_save_foresee(sc, &c->output, model, &saved))
        return false;
    tsr_json_set_count(sc, c->result, "parameters", tsr_model_parameters(sc, model));
    if (c->quantizer)
        tsr_compress_job_describe_types(sc, c, model);
    tsr_compress_job_describe_size(sc, c, model, saved.weight_bytes);
    merge(sc, report, c->result);
    if (!add_replies(sc, c, saved.model, report) || !add_tasks(sc, c, saved.model, report))
        return false;

    /* The record has no times, so that the same command gives the same bytes. */
    tsr_json *record = tsr_json_object(sc), *earlier = NULL;
    tsr_json_set_count(sc, record, "cut_version", RECORD_VERSION);
    tsr_json_set_text(sc, record, "tonsor", tsr_version());
    merge(sc, record, c->result);
    if (tsr_side_json(tsr_scope_muted(sc), &c->model->files, TSR_CUT_RECORD, &earlier) && earlier)
        tsr_json_set(sc, record, "earlier_cut", tsr_json_copy(sc, earlier));
    bool ok = tsr_model_note_change(sc, model, c->name, c->result) &&
              tsr_side_json_set(sc, &model->files, TSR_CUT_RECORD, record) &&
              tsr_model_check(sc, model) && write_outputs(sc, c, model, update, report);
    if (c->history.tokens)
        tsr_history_describe_speed(sc, &c->history, report);
    tsr_json_set_real(sc, report, "seconds", tsr_seconds() - c->setup.started);
    tsr_json_set_real(sc, report, "judging_seconds", c->judging_seconds);
    return ok;
}
