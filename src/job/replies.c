/* The questions, and both models' answers as JSON. */
#include "job/replies.h"

#include "base/context.h"
#include "eval/reply.h"
#include "layout/tokens/chat_template.h"

enum { REPLY_TOKENS = 32 };

/* A fact, an explanation and some code. */
static const char *const prompts[] = {"What is the capital of France?",
                                      "Explain in one sentence why ice floats.",
                                      "Write a Python function that adds two numbers."};

size_t tsr_replies_steps(tsr_scope *sc, const tsr_model *original)
{
    return tsr_has_chat_template(sc, original) ? 2 * REPLY_TOKENS : 0;
}

static const char *const *ask(tsr_scope *sc, const tsr_model *model, tsr_resources resources)
{
    return tsr_replies(sc, &(tsr_questions){.model = model,
                                            .prompts = prompts,
                                            .count = TSR_COUNT(prompts),
                                            .new_tokens = REPLY_TOKENS,
                                            .resources = resources});
}

static void describe(tsr_scope *sc, const char *const *before, const char *const *after,
                     tsr_json *report)
{
    tsr_json *list = tsr_json_set(sc, report, "replies", tsr_json_array(sc));
    for (size_t i = 0; i < TSR_COUNT(prompts); i++) {
        tsr_json *entry = tsr_json_push(sc, list, tsr_json_object(sc));
        tsr_json_set_text(sc, entry, "prompt", prompts[i]);
        tsr_json_set_text(sc, entry, "before", before[i]);
        tsr_json_set_text(sc, entry, "after", after[i]);
    }
}

bool tsr_replies_describe(tsr_scope *sc, const tsr_model *original, const tsr_model *cut,
                          tsr_resources resources, tsr_json *report)
{
    if (!tsr_has_chat_template(sc, original))
        return true;
    resources.precision = TSR_PRECISION_F32;
    tsr_scope *quiet = tsr_scope_muted(sc);
    const char *const *before = ask(quiet, original, resources);
    const char *const *after = before ? ask(quiet, cut, resources) : NULL;
    const tsr_finding *cause = tsr_context_error(tsr_scope_context(quiet));
    bool goes_on = tsr_keep_going(sc);
    if (after)
        describe(sc, before, after, report);
    else if (goes_on && cause)
        tsr_note(sc, "no-replies", cause->path, "the model's replies cannot be shown: %s",
                 cause->message);
    tsr_scope_free(quiet);
    return goes_on;
}
