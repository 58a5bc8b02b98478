/* From the engine's options to windows of tokens. */
#include "job/windows.h"

#include <time.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "job/job.h"
#include "layout/model_tokenizer.h"
#include "layout/side_files.h"
#include "text/data.h"

enum { DEFAULT_LENGTH = 512, MAX_LENGTH = 1 << 24 };

bool tsr_engine_options_take(tsr_scope *sc, tsr_engine_options *ours,
                             const tsr_engine_options *theirs)
{
    if (!TSR_TAKE(sc, ours, theirs))
        return false;
    if (ours->samples < 0 || ours->window_tokens < 0 || ours->window_tokens == 1 ||
        ours->window_tokens > MAX_LENGTH)
        return tsr_fail(sc, "usage", NULL, "--seq-len must be from 2 to %d, and --samples positive",
                        MAX_LENGTH);
    return !ours->scratch || tsr_path_is_folder(ours->scratch) ||
           tsr_fail(sc, "not-found", ours->scratch, "--scratch needs a folder that exists");
}

tsr_json *tsr_stop_tokens(tsr_scope *sc, const tsr_model *model)
{
    tsr_json *generation = NULL, *stops = tsr_json_array(sc);
    tsr_side_json(tsr_scope_muted(sc), &model->files, "generation_config.json", &generation);
    tsr_json *ids = tsr_json_get(
        tsr_json_get(generation, "eos_token_id") ? generation : model->config, "eos_token_id");
    if (tsr_json_is_number(ids))
        tsr_json_push(sc, stops, ids);
    return tsr_json_count(ids) ? ids : stops;
}

static bool read_windows(tsr_scope *sc, const tsr_engine_options *options, tsr_evaluation *job)
{
    /* The tokenizer is gone before the engine takes its memory. */
    tsr_scope *brief = tsr_scope_child(sc);
    const tsr_tokenizer *tokenizer = tsr_model_tokenizer(brief, job->model);
    if (!tokenizer)
        return false;
    uint64_t eos = tsr_tokenizer_eos(tokenizer),
             wanted = options->samples ? (uint64_t)options->samples : UINT64_MAX;
    if (eos == TSR_NO_TOKEN)
        tsr_json_as_count(tsr_json_at(tsr_stop_tokens(brief, job->model), 0), &eos);
    tsr_tokens ids = {0};
    if (!tsr_data_read(brief, options->data, tokenizer, (uint32_t)eos, tsr_mul(wanted, job->length),
                       &ids))
        return false;
    job->windows = tsr_min(wanted, ids.count / job->length);
    if (!job->windows)
        return tsr_fail(sc, "too-little-data", options->data,
                        "the text has %zu tokens, and one window takes %zu" TSR_FIX
                        "give more text, or a smaller --seq-len",
                        ids.count, job->length);
    if (options->samples && job->windows < wanted)
        tsr_warn(sc, "too-little-data", options->data,
                 "the text makes only %zu of the %" PRIu64 " windows that were asked for",
                 job->windows, wanted);
    job->tokens = tsr_clone(sc, ids.at, job->windows * job->length, sizeof *ids.at);
    tsr_scope_free(brief);
    return true;
}

bool tsr_windows_choose(tsr_scope *sc, const tsr_engine_options *options, tsr_evaluation *job)
{
    const tsr_dims *d = &job->model->dims;
    job->length = options->window_tokens ? (size_t)options->window_tokens
                  : d->positions > 1     ? tsr_min(DEFAULT_LENGTH, d->positions)
                                         : DEFAULT_LENGTH;
    job->memory_bytes = options->memory_bytes;
    job->scratch = options->scratch;
    if (options->data)
        return read_windows(sc, options, job);

    job->windows = options->samples ? (size_t)options->samples : 1;
    uint32_t *tokens = tsr_alloc(sc, job->windows, job->length * sizeof *tokens);
    for (size_t i = 0; i < job->windows * job->length; i++)
        tokens[i] = (uint32_t)(tsr_hash(options->seed, &i, sizeof i) % d->vocab);
    job->tokens = tokens;
    return true;
}

double tsr_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}
