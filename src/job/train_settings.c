/* The defaults follow LLM-Shearing's recipe, but for those that must grow with the model or the
 * run. None depends on the machine's speed, so a run that resumes has the same. */
#include "job/train_settings.h"

#include <math.h>
#include <strings.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/team.h"

static const char *or_else(const char *given, const char *fallback)
{
    return given ? given : fallback;
}

static bool refuse(tsr_scope *sc, const char *option, const char *text, const char *wanted)
{
    return tsr_fail(sc, "usage", NULL, "%s is '%s', and must be %s", option, text, wanted);
}

/* ---- The optimiser -------------------------------------------------------------------------- */

static const char default_betas[] = "0.9,0.95", default_clip[] = "1", default_final_lr[] = "10%";

static bool parse_percentage(const char *text, double *share)
{
    return tsr_ends_with(text, "%") && tsr_parse_share(text, share) && *share <= 1;
}

static bool take_betas(tsr_scope *sc, const char *text, tsr_optimizer *o)
{
    size_t first = strcspn(text, ",");
    return (text[first] && tsr_parse_number(sc, tsr_substring(sc, text, first), &o->beta1) &&
            tsr_parse_number(sc, text + first + 1, &o->beta2) && (float)o->beta1 < 1 &&
            (float)o->beta2 < 1) ||
           refuse(sc, "--betas", text, "two numbers below 1, such as 0.9,0.95");
}

static bool take_clip(tsr_scope *sc, const char *text, tsr_optimizer *o)
{
    return strcasecmp(text, "none") == 0 || tsr_parse_number(sc, text, &o->clip) ||
           refuse(sc, "--clip", text, "a norm such as 1, or 0 for no clipping");
}

static bool take_warmup(tsr_scope *sc, const char *text, tsr_optimizer *o)
{
    return tsr_match(text, "#", &o->warmup_steps) || parse_percentage(text, &o->warmup_share) ||
           refuse(sc, "--warmup", text, "a number of steps, or a share of them such as 5%");
}

static bool is_constant(const tsr_train_options *given)
{
    return given->schedule && strcasecmp(given->schedule, "constant") == 0;
}

static bool take_schedule(tsr_scope *sc, const tsr_train_options *given, tsr_optimizer *o)
{
    const char *name = tsr_lowercase(sc, or_else(given->schedule, "cosine"));
    o->decay = tsr_equal(name, "linear") ? TSR_DECAY_LINEAR : TSR_DECAY_COSINE;
    if (!tsr_is_one_of(name, "cosine linear constant"))
        return refuse(sc, "--schedule", given->schedule, "cosine, linear or constant");
    return !(is_constant(given) && given->final_lr) ||
           tsr_fail(sc, "usage", NULL, "a constant --schedule has no --final-lr");
}

/* With the peak rate set. */
static bool take_final_rate(tsr_scope *sc, const char *text, tsr_optimizer *o)
{
    double rate;
    if (parse_percentage(text, &o->final_share))
        return true;
    if (!tsr_parse_number(sc, text, &rate))
        return refuse(sc, "--final-lr", text, "a rate, or a share of the peak such as 10%");
    o->final_share = rate / o->rate;
    return rate <= o->rate || tsr_fail(sc, "usage", NULL,
                                       "--final-lr %s is above the peak rate of %g" TSR_FIX
                                       "for a share of the peak, write a percentage such as 10%%",
                                       text, o->rate);
}

static bool take_optimizer(tsr_scope *sc, const tsr_train_options *given, tsr_optimizer *o)
{
    *o = (tsr_optimizer){given->learning_rate > 0 ? given->learning_rate : INFINITY,
                         .epsilon = 1e-8, .weight_decay = given->weight_decay};
    if (!(given->learning_rate >= 0 && given->weight_decay >= 0) ||
        !isfinite((float)(given->learning_rate + given->weight_decay)))
        return tsr_fail(sc, "usage", NULL,
                        "--lr and --weight-decay must be finite, and not negative");
    return take_betas(sc, or_else(given->betas, default_betas), o) &&
           take_clip(sc, or_else(given->clip, default_clip), o) &&
           (!given->warmup || take_warmup(sc, given->warmup, o)) && take_schedule(sc, given, o) &&
           take_final_rate(sc, or_else(given->final_lr, default_final_lr), o);
}

/* ---- Without the model ---------------------------------------------------------------------- */

static bool check_data(tsr_scope *sc, const tsr_train_options *given, tsr_engine_options *engine)
{
    if (!tsr_has_data(engine) && !given->teacher)
        return tsr_fail(sc, "usage", NULL,
                        "train needs text, or a teacher to write some" TSR_FIX
                        "pass --data FILE, or --teacher MODEL");
    if (engine->samples)
        return tsr_fail(sc, "usage", NULL,
                        "--samples counts windows to calibrate on, and train has none" TSR_FIX
                        "say how much to train with --tokens, and to judge on with --eval-tokens");
    if (given->fixed_mix && given->reference_losses && given->reference_losses[0])
        return tsr_fail(sc, "usage", NULL, "--fixed-mix and --reference-loss exclude each other");
    if (given->eval_interval < 0 || given->save_interval < 0)
        return tsr_fail(sc, "usage", NULL, "--eval-interval and --save-interval must be positive");
    return tsr_domains_list_sources(sc, engine);
}

bool tsr_train_settings_check(tsr_scope *sc, tsr_compress_job *c, tsr_train_settings *s)
{
    const tsr_train_options *given = &s->options;
    tsr_budget unused;
    if (!tsr_budget_take(sc, "train", given->tokens, given->time, &s->budget) ||
        !tsr_check_writes_floats(sc, "train", &c->write) ||
        !take_optimizer(sc, given, &s->run.optimizer) || !check_data(sc, given, &c->setup.engine))
        return false;
    if ((given->batch_tokens &&
         !tsr_budget_parse(sc, "--batch-tokens", given->batch_tokens, TSR_IN_TOKENS, &unused)) ||
        (given->eval_tokens &&
         !tsr_budget_parse(sc, "--eval-tokens", given->eval_tokens, TSR_IN_TOKENS, &unused)))
        return false;
    s->references =
        tsr_references_parse(sc, given->reference_losses, &c->setup.engine, given->teacher);
    return s->references;
}

/* ---- With it -------------------------------------------------------------------------------- */

/* A batch grows with the square root of the run: 1,024 tokens for a million, 32,768 for a billion.
 * Each rank has a window at least. */
static size_t default_batch(const tsr_scope *sc, uint64_t tokens, size_t length)
{
    double windows = fmin(sqrt((double)tokens), 1 << 20) / (double)length;
    return tsr_max((size_t)exp2(fmax(0, round(log2(windows)))), tsr_team_size(sc));
}

/* Adam's best rate falls with the width, and rises with the square root of the batch until that is
 * large. For LLM-Shearing's 7B model and batch this is about its 1e-4. It has two digits. */
static double default_rate(const tsr_model *model, uint64_t batch_tokens)
{
    double rate = sqrt(fmin(1, (double)batch_tokens / (1 << 18))) / 2 / (double)model->dims.hidden,
           scale = pow(10, 1 - floor(log10(rate)));
    return round(rate * scale) / scale;
}

/* A run that is set by time knows its steps only as it goes, and not at all in the first few. */
static bool plan_rates(tsr_scope *sc, const tsr_compress_job *c, tsr_train_settings *s,
                       uint64_t steps)
{
    enum { FIRST_STEPS = 10 };
    const tsr_train_options *given = &s->options;
    tsr_optimizer *o = &s->run.optimizer;
    if (given->learning_rate == 0)
        o->rate = default_rate(c->model, s->run.batch_windows * s->run.trainer.length);
    if (!given->warmup)
        o->warmup_share = 0.05;
    if (o->warmup_share > 0 && (!given->warmup || !s->run.steps))
        o->warmup_steps = tsr_min(FIRST_STEPS, tsr_ceil_div(steps, 4));
    if (s->run.steps && o->warmup_steps > steps)
        return tsr_fail(sc, "usage", NULL,
                        "--warmup is %" PRIu64 " steps, and the whole run has %" PRIu64 TSR_FIX
                        "give a share, such as --warmup 5%%",
                        o->warmup_steps, steps);
    return take_final_rate(
        sc, is_constant(given) ? "100%" : or_else(given->final_lr, default_final_lr), o);
}

static bool plan_evaluations(tsr_scope *sc, tsr_compress_job *c, tsr_train_settings *s,
                             uint64_t steps)
{
    enum { EVALUATIONS = 100, MOST_TOKENS = 1 << 22 };
    const tsr_train_options *given = &s->options;
    tsr_domains *domains = &s->run.domains;
    size_t count = tsr_max(1, tsr_data_sources_of(sc, &c->setup.engine).count);
    tsr_run_size size = {steps, s->run.batch_windows * s->run.trainer.length, count};
    domains->is_fixed =
        given->fixed_mix || count == 1 || !(given->teacher || !isnan(*s->references));
    c->training.is_dynamic = !domains->is_fixed;

    tsr_budget each = {0};
    if (given->eval_tokens)
        tsr_budget_parse(sc, "--eval-tokens", given->eval_tokens, TSR_IN_TOKENS, &each);
    else if (!domains->is_fixed)
        each.tokens = tsr_ample_evaluation_tokens(size);
    if (each.tokens > MOST_TOKENS)
        return tsr_fail(sc, "limit", NULL, "--eval-tokens is '%s', and the most is %d",
                        given->eval_tokens, MOST_TOKENS);
    c->training.evaluation_tokens = each.tokens;

    domains->interval = (uint64_t)given->eval_interval;
    if (s->run.steps && domains->interval > steps)
        return tsr_fail(sc, "usage", NULL,
                        "--eval-interval is %" PRIu64 " steps, and the whole run has %" PRIu64,
                        domains->interval, steps);
    if (!domains->interval && !domains->is_fixed)
        domains->interval = tsr_evaluation_interval(size, EVALUATIONS, each.tokens);
    return true;
}

/* --shuffle has all of the text read, since that takes less memory than drawing from it. */
static void ask_for_text(tsr_scope *sc, tsr_compress_job *c, const tsr_train_settings *s)
{
    tsr_engine_options *engine = &c->setup.engine;
    tsr_budget used = {s->run.steps * s->run.batch_windows * s->run.trainer.length, s->run.seconds};
    c->training =
        tsr_text_request_for(sc, used, c->model, engine, c->setup.calibration.resources.backend);
    tsr_compress_job_note(sc, c, "--shuffle", engine->shuffle ? "" : NULL);
    if (engine->shuffle)
        c->training = (tsr_text_request){INT64_MAX / sizeof(uint32_t), .is_bound = true};
    engine->shuffle = false;
}

static void note_optimizer(tsr_scope *sc, tsr_compress_job *c, const tsr_train_options *given,
                           const tsr_optimizer *o)
{
    tsr_compress_job_note(sc, c, "--lr", tsr_real_text(sc, o->rate));
    tsr_compress_job_note(sc, c, "--warmup", given->warmup);
    tsr_compress_job_note(sc, c, "--schedule", or_else(given->schedule, "cosine"));
    if (!is_constant(given))
        tsr_compress_job_note(sc, c, "--final-lr", or_else(given->final_lr, default_final_lr));
    tsr_compress_job_note(sc, c, "--betas", or_else(given->betas, default_betas));
    tsr_compress_job_note(sc, c, "--clip", or_else(given->clip, default_clip));
    if (o->weight_decay > 0)
        tsr_compress_job_note(sc, c, "--weight-decay", tsr_real_text(sc, o->weight_decay));
    tsr_json_set_real(sc, c->result, "learning_rate", o->rate);
}

static void note_run(tsr_scope *sc, tsr_compress_job *c, const tsr_train_settings *s)
{
    const tsr_train_options *given = &s->options;
    uint64_t batch = s->run.batch_windows * s->run.trainer.length;
    tsr_compress_job_note(sc, c, given->tokens ? "--tokens" : "--time",
                          tsr_budget_text(sc, s->budget));
    tsr_compress_job_note(sc, c, "--teacher", given->teacher);
    tsr_compress_job_note_count(sc, c, "--batch-tokens", batch);
    note_optimizer(sc, c, given, &s->run.optimizer);
    for (const char *const *each = given->reference_losses; each && *each; each++)
        tsr_compress_job_note(sc, c, "--reference-loss", *each);
    tsr_compress_job_note(sc, c, "--fixed-mix", given->fixed_mix ? "" : NULL);
    tsr_compress_job_note_count(sc, c, "--eval-interval", s->run.domains.interval);
    tsr_compress_job_note_count(sc, c, "--eval-tokens", c->training.evaluation_tokens);

    tsr_json_set_text(sc, c->result, "teacher", given->teacher);
    tsr_json_set_count(sc, c->result, "batch_tokens", batch);
    if (s->run.steps) {
        tsr_json_set_count(sc, c->result, "steps", s->run.steps);
        tsr_json_set_count(sc, c->result, "tokens", s->run.steps * batch);
    }
}

bool tsr_train_settings_plan(tsr_scope *sc, tsr_compress_job *c, tsr_train_settings *s)
{
    const tsr_train_options *given = &s->options;
    tsr_training *run = &s->run;
    size_t length = run->trainer.length = tsr_window_length(c->model, &c->setup.engine);
    uint64_t tokens =
        tsr_budget_likely_tokens(sc, s->budget, c->model, c->setup.calibration.resources.backend);
    run->batch_windows = default_batch(sc, tokens, length);
    if (given->batch_tokens &&
        !tsr_batch_parse(sc, given->batch_tokens, length, &run->batch_windows))
        return false;
    uint64_t steps = tsr_ceil_div(tokens, run->batch_windows * length);
    run->steps = s->budget.tokens ? steps : 0;
    run->seconds = s->budget.seconds;
    run->checkpoint_steps = (uint64_t)given->save_interval;
    ask_for_text(sc, c, s);
    if (!plan_rates(sc, c, s, steps) || !plan_evaluations(sc, c, s, steps))
        return false;
    note_run(sc, c, s);
    return true;
}
