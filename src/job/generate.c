/* generate: continue a prompt or reply to it, handing over the text as it comes. */
#include "base/checked.h"
#include "base/clock.h"
#include "base/context.h"
#include "base/utf8.h"
#include "engine/engine.h"
#include "eval/reply.h"
#include "eval/sample.h"
#include "job/engine_options.h"
#include "job/job.h"
#include "layout/open.h"
#include "layout/tokens/chat_template.h"
#include "layout/tokens/model_tokenizer.h"
#include "model/config.h"
#include "model/unchanged.h"

enum { DEFAULT_TOKENS = 128, MAX_TOKENS = 1 << 24 };

typedef struct {
    const char *source;
    const tsr_read_options *read;
    const tsr_engine_options *engine;
    const tsr_generate_options *options;
} arguments;

typedef struct {
    tsr_scope *sc;
    const tsr_generate_options *options;
    tsr_transcript transcript;
    size_t handed_over; /* of its text */
    double first_token_time;
} writer;

static void hand_over(writer *w)
{
    const tsr_buffer *text = &w->transcript.text;
    if (text->count > w->handed_over && w->options->on_text)
        w->options->on_text(w->options->user, text->at + w->handed_over);
    w->handed_over = text->count;
}

static bool on_token(void *arg, size_t sequence, uint32_t token)
{
    (void)sequence;
    writer *w = arg;
    w->first_token_time = w->first_token_time > 0 ? w->first_token_time : tsr_seconds();
    tsr_transcript_add(w->sc, &w->transcript, token);
    hand_over(w);
    return !w->transcript.stopped;
}

static bool encode_chat(tsr_scope *sc, const tsr_model *model, writer *w, tsr_tokens *ids)
{
    const tsr_chat_template *template = tsr_model_chat_template(sc, model);
    tsr_question question = {w->options->system, w->options->prompt, .is_today = true};
    return template && tsr_reply_start(sc, template, question, &w->transcript, ids);
}

static bool encode_prompt(tsr_scope *sc, const tsr_model *model, writer *w, tsr_tokens *ids)
{
    const tsr_tokenizer *tokenizer = w->transcript.tokenizer;
    w->transcript.starts_text = !*w->options->prompt;
    TSR_EACH(const uint32_t, id, tsr_tokenizer_prefix(tokenizer))
        TSR_PUSH(sc, ids, *id);
    if (!tsr_tokenizer_encode(sc, tokenizer, tsr_bytes_of(w->options->prompt), ids))
        return false;
    uint64_t bos = tsr_config_count(model, "bos_token_id", tsr_tokenizer_eos(tokenizer));
    if (!ids->count && bos < TSR_NO_TOKEN)
        TSR_PUSH(sc, ids, (uint32_t)bos);
    return ids->count ||
           tsr_fail(sc, "usage", model->path,
                    "the model has no token to start from" TSR_FIX "pass --prompt TEXT");
}

static tsr_json *id_list(tsr_scope *sc, const uint32_t *ids, size_t count)
{
    tsr_json *list = tsr_json_array(sc);
    for (size_t i = 0; i < count; i++)
        tsr_json_push(sc, list, tsr_json_int(sc, ids[i]));
    return list;
}

static bool take_options(tsr_scope *sc, tsr_generate_options *ours,
                         const tsr_generate_options *theirs)
{
    if (!TSR_TAKE(sc, ours, theirs))
        return false;
    if (!ours->prompt)
        ours->prompt = "";
    ours->chat |= ours->system != NULL;
    if (!tsr_is_utf8(tsr_bytes_of(ours->prompt)) ||
        (ours->system && !tsr_is_utf8(tsr_bytes_of(ours->system))))
        return tsr_fail(sc, "usage", NULL, "the prompt is not UTF-8");
    if (ours->chat && !*ours->prompt)
        return tsr_fail(sc, "usage", NULL,
                        "a chat needs something to reply to" TSR_FIX "pass --prompt TEXT");
    return (ours->max_tokens >= 0 && ours->max_tokens <= MAX_TOKENS && ours->temperature >= 0) ||
           tsr_fail(sc, "usage", NULL,
                    "--max-tokens must be from 1 to %d, and --temperature 0 or more", MAX_TOKENS);
}

static tsr_status generate(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_read_options read;
    tsr_engine_options engine;
    tsr_generate_options options;
    tsr_resources resources;
    if (!TSR_TAKE(sc, &read, a->read) || !take_options(sc, &options, a->options))
        return TSR_FAILED;
    if (!tsr_engine_options_take(sc, &engine, a->engine) ||
        !tsr_resources_open(sc, &engine, &resources))
        return TSR_FAILED;
    const tsr_model *model = tsr_model_open(sc, a->source, &read);
    if (!model || !tsr_model_is_runnable(sc, model))
        return TSR_FAILED;
    const tsr_tokenizer *tokenizer = tsr_model_tokenizer(sc, model);
    if (!tokenizer)
        return TSR_FAILED;
    writer w = {sc, &options, .transcript = tsr_transcript_new(sc, model, tokenizer)};
    tsr_tokens ids = {0};
    if (!(options.chat ? encode_chat : encode_prompt)(sc, model, &w, &ids))
        return TSR_FAILED;

    size_t prompt_length = ids.count, room = model->dims.positions > ids.count
                                                 ? model->dims.positions - ids.count
                                                 : DEFAULT_TOKENS;
    tsr_sampling job = {.model = model,
                        .sequences = &ids,
                        .count = 1,
                        .new_tokens = options.max_tokens ? (size_t)options.max_tokens
                                                         : tsr_min(DEFAULT_TOKENS, room),
                        .temperature = options.temperature,
                        .seed = engine.seed,
                        .resources = resources,
                        .on_token = on_token,
                        .arg = &w};
    if (!tsr_sample(sc, &job) || !tsr_model_unchanged(sc, model))
        return TSR_FAILED;
    tsr_transcript_finish(sc, &w.transcript);
    hand_over(&w);

    size_t made = ids.count - prompt_length;
    tsr_json_set_text(sc, report, "prompt", options.prompt);
    tsr_json_set_bool(sc, report, "chat", options.chat);
    tsr_json_set_text(sc, report, "text", tsr_buffer_text(&w.transcript.text));
    tsr_json_set(sc, report, "prompt_tokens", id_list(sc, ids.at, prompt_length));
    tsr_json_set(sc, report, "tokens", id_list(sc, ids.at + prompt_length, made));
    tsr_json_set_bool(sc, report, "stopped", w.transcript.stopped);
    tsr_json_set(sc, report, "tokens_per_second",
                 made > 1
                     ? tsr_json_real(sc, (double)(made - 1) / (tsr_seconds() - w.first_token_time))
                     : NULL);
    tsr_resources_describe(sc, resources, report);
    return TSR_OK;
}

tsr_status tsr_generate(tsr_context *context, const char *source, const tsr_read_options *read,
                        const tsr_engine_options *engine, const tsr_generate_options *options)
{
    return tsr_job_run(context, generate, &(arguments){source, read, engine, options});
}
