/* From the engine's options to windows of tokens. */
#include "eval/windows.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/cores.h"
#include "base/team.h"
#include "data/mix.h"
#include "layout/side_files/side_files.h"
#include "layout/tokens/chat_template.h"
#include "layout/tokens/model_tokenizer.h"
#include "model/config.h"
#include "output/ranks_agree.h"
#include "quant/encoding.h"

enum { DEFAULT_LENGTH = 512 };

tsr_json *tsr_stop_tokens(tsr_scope *sc, const tsr_model *model)
{
    tsr_json *generation = NULL, *stops = tsr_json_array(sc);
    tsr_side_json(tsr_scope_muted(sc), &model->files, "generation_config.json", &generation);
    tsr_json *ids = tsr_json_get(
        tsr_json_get(generation, "eos_token_id") ? generation : model->config, "eos_token_id");
    if (!ids)
        ids = tsr_json_get(tsr_decoder_config(model), "eos_token_id");
    if (tsr_json_is_number(ids))
        tsr_json_push(sc, stops, ids);
    return tsr_json_count(ids) ? ids : stops;
}

size_t tsr_window_length(const tsr_model *model, const tsr_engine_options *options)
{
    return options->window_tokens      ? (size_t)options->window_tokens
           : model->dims.positions > 1 ? tsr_min(DEFAULT_LENGTH, model->dims.positions)
                                       : DEFAULT_LENGTH;
}

typedef struct {
    tsr_reading reading; /* first, so that its address is this one's */
    tsr_scope *sc;
    const tsr_model *model;
} model_reading;

static bool open_tokenizer(tsr_reading *reading)
{
    const model_reading *m = (const model_reading *)reading;
    reading->tokenizer = tsr_model_tokenizer(m->sc, m->model);
    if (!reading->tokenizer)
        return false;
    uint64_t eos = tsr_tokenizer_eos(reading->tokenizer);
    if (eos == TSR_NO_TOKEN)
        tsr_json_as_count(tsr_json_at(tsr_stop_tokens(m->sc, m->model), 0), &eos);
    reading->eos = (uint32_t)eos;
    return true;
}

static bool open_template(tsr_reading *reading, bool required)
{
    const model_reading *m = (const model_reading *)reading;
    if (!required && !tsr_has_chat_template(m->sc, m->model))
        return true;
    reading->template = tsr_model_chat_template(m->sc, m->model);
    return reading->template;
}

bool tsr_windows_open(tsr_scope *sc, const tsr_model *model, const tsr_engine_options *options,
                      uint64_t tokens, tsr_mix *mix)
{
    /* A budget that nothing fits in is left for the engine to refuse, since it knows what would do.
     */
    uint64_t budget = options->memory_bytes ? options->memory_bytes : tsr_usable_bytes() / 2;
    model_reading *m = TSR_NEW(sc, model_reading);
    *m = (model_reading){{options, tsr_window_length(model, options),
                          tsr_max(budget, TSR_PROGRAM_BYTES), model->dims.vocab, open_tokenizer,
                          .open_template = open_template},
                         sc,
                         model};
    return tsr_mix_open(sc, &m->reading, options->shuffle ? tokens : 0, mix);
}

static bool read_windows(tsr_scope *sc, const tsr_engine_options *options, tsr_evaluation *job,
                         tsr_json *report)
{
    tsr_sequences *w = &job->sequences;
    size_t samples = (size_t)options->samples;
    if (options->shuffle && !samples)
        tsr_warn(sc, "assumed", NULL,
                 "all the windows are taken, so --shuffle has none to draw" TSR_FIX
                 "pass --samples N");
    w->count = samples ? samples : SIZE_MAX;
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_mix mix;
    if (!tsr_windows_open(tmp, job->model, options, tsr_mul(samples, w->length), &mix) ||
        !tsr_mix_stream(sc, &mix, w))
        return false;
    tsr_json_set(sc, report, "sources", tsr_mix_report(sc, &mix));
    tsr_scope_free(tmp);
    if (w->count < samples)
        tsr_warn(sc, "too-little-data", tsr_data_path(sc, options),
                 "the text makes only %zu of the %zu windows that were asked for", w->count,
                 samples);
    return true;
}

bool tsr_windows_choose(tsr_scope *sc, const tsr_engine_options *options, tsr_evaluation *job,
                        tsr_json *report)
{
    tsr_sequences *w = &job->sequences;
    w->length = tsr_window_length(job->model, options);
    if (tsr_has_data(options))
        return read_windows(sc, options, job, report);

    w->count = options->samples ? (size_t)options->samples : 1;
    uint32_t *tokens = tsr_alloc(sc, w->count, w->length * sizeof *tokens);
    for (size_t i = 0; i < tsr_sequences_tokens(*w); i++)
        tokens[i] = (uint32_t)(tsr_hash(options->seed, &i, sizeof i) % job->model->dims.vocab);
    w->tokens = tokens;
    return true;
}

bool tsr_ranks_agree_on_model(tsr_scope *sc, const tsr_model *model)
{
    if (tsr_team_size(sc) == 1)
        return true;
    tsr_plan plan = {0};
    tsr_output *all = tsr_plan_add(sc, &plan, "");
    tsr_output_append(sc, all, tsr_tensor_of_text(sc, tsr_json_dump(sc, model->config, 0)));
    tsr_table stored = tsr_weights_expand(sc, model);
    TSR_EACH(const tsr_entry, entry, &stored)
        tsr_output_append(sc, all, tsr_tensor_stored(entry->tensor));
    return tsr_ranks_agree_on_plan(sc, &plan);
}

bool tsr_ranks_agree_on_tokens(tsr_scope *sc, tsr_sequences windows, const char *path)
{
    enum { TOKENS_AT_ONCE = 1 << 18 };
    if (tsr_team_size(sc) == 1)
        return true;
    uint64_t hash = 0;
    size_t step = tsr_ceil_div(TOKENS_AT_ONCE, windows.length);
    tsr_scope *tmp = tsr_scope_child(sc);
    for (size_t first = 0; first < windows.count; first += step) {
        tsr_sequences part = tsr_sequences_part(windows, first, step);
        if (!tsr_sequences_load(tmp, &part))
            return false;
        hash = tsr_sequences_hash(hash, part);
        tsr_scope_free(tmp);
    }
    return tsr_team_same(sc, hash, path, "windows of tokens");
}
