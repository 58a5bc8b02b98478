/* Lengths of training as people type them, and what training reports. */
#include "job/train_options.h"

#include <math.h>
#include <strings.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/team.h"
#include "data/sources.h"
#include "job/compress_job.h"

static const double most_tokens = 1e15, most_seconds = 1e9;

/* ---- Parsing -------------------------------------------------------------------------------- */

typedef struct {
    const char *names;
    double size;
} unit;

static const unit counts[] = {{"k thousand", 1e3},
                              {"m million", 1e6},
                              {"b g billion", 1e9},
                              {"t trillion", 1e12},
                              {NULL, 0}},
                  times[] = {{"s sec secs second seconds", 1},
                             {"m min mins minute minutes", 60},
                             {"h hr hrs hour hours", 3600},
                             {"d day days", 86400},
                             {NULL, 0}};

static const char *skip_blanks(const char *text)
{
    return text + strspn(text, " \t");
}

static size_t digits_at(const char *text)
{
    return strspn(text, "0123456789");
}

/* Commas and underscores may part thousands, so that "1,5" is not taken for 15. */
static bool take_number(tsr_scope *sc, const char **text, double *number)
{
    tsr_buffer digits = {0};
    const char *c = skip_blanks(*text);
    for (; digits_at(c) || *c == '.' ||
           (digits.count && (*c == ',' || *c == '_') && digits_at(c + 1) == 3);
         c++)
        if (*c != ',' && *c != '_')
            tsr_put(sc, &digits, c, 1);
    if (!digits.count || !tsr_parse_share(tsr_substring(sc, digits.at, digits.count), number))
        return false;
    uint64_t up = 0, down = 0;
    const char *rest = tsr_match_start(c, "e-#", &down);
    if (!rest)
        rest = tsr_match_start(c, tsr_after(c, "e+") ? "e+#" : "e#", &up);
    *number = *number * pow(10, (double)up) / pow(10, (double)down);
    *text = rest ? rest : c;
    return !isnan(*number);
}

bool tsr_parse_number(tsr_scope *sc, const char *text, double *number)
{
    text = tsr_lowercase(sc, text);
    return take_number(sc, &text, number) && !*skip_blanks(text) && isfinite(*number);
}

/* 0 unless the text goes on with one of them. */
static double take_unit(tsr_scope *sc, const char **text, const unit *units)
{
    const char *word = skip_blanks(*text);
    size_t length = strspn(word, "abcdefghijklmnopqrstuvwxyz");
    for (; length && units->names; units++)
        if (tsr_is_one_of(tsr_substring(sc, word, length), units->names)) {
            *text = word + length;
            return units->size;
        }
    return 0;
}

/* These give NaN for a text that is no such thing. */
static double as_tokens(tsr_scope *sc, const char *text)
{
    static const unit noun[] = {{"tokens token tok", 1}, {NULL, 0}};
    double number;
    if (!take_number(sc, &text, &number))
        return NAN;
    number *= fmax(1, take_unit(sc, &text, counts));
    take_unit(sc, &text, noun);
    return *skip_blanks(text) || fabs(number - round(number)) > 1e-9 * number ? NAN : round(number);
}

static double as_seconds(tsr_scope *sc, const char *text)
{
    double seconds = 0, number;
    do {
        double size = take_number(sc, &text, &number) ? take_unit(sc, &text, times) : 0;
        if (size == 0)
            return NAN;
        seconds += number * size;
    } while (*skip_blanks(text));
    return seconds;
}

static bool refuse(tsr_scope *sc, const char *option, const char *text, tsr_budget_units units)
{
    const char *wanted[] = {
        [TSR_IN_TOKENS] = "a number of tokens, such as 128k or 1.5M",
        [TSR_IN_TIME] = "a time with its unit, such as 90s, 30min or 2h",
        [TSR_IN_EITHER] = "a number of tokens, such as 128k or 2M, or a time, such as 30min or 2h"};
    return tsr_fail(sc, "usage", NULL, "%s is '%s', and must be %s", option, text, wanted[units]);
}

bool tsr_budget_parse(tsr_scope *sc, const char *option, const char *text, tsr_budget_units units,
                      tsr_budget *budget)
{
    const char *lower = tsr_lowercase(sc, text);
    double tokens = units & TSR_IN_TOKENS ? as_tokens(sc, lower) : NAN,
           seconds = units & TSR_IN_TIME ? as_seconds(sc, lower) : NAN;
    if (tokens > 0 && seconds > 0 && !strchr(text, 'M'))
        return tsr_fail(sc, "usage", NULL,
                        "%s %s could mean %g million tokens or %g minutes" TSR_FIX
                        "write %gM or %gmin",
                        option, text, seconds / 60, seconds / 60, seconds / 60, seconds / 60);
    if (!(tokens > 0) && !(seconds > 0))
        return refuse(sc, option, text, units);
    if (tokens > 0 ? tokens > most_tokens : seconds > most_seconds)
        return tsr_fail(sc, "limit", NULL, "%s is '%s', and the most is %g %s", option, text,
                        tokens > 0 ? most_tokens : most_seconds, tokens > 0 ? "tokens" : "seconds");
    *budget =
        tokens > 0 ? (tsr_budget){.tokens = (uint64_t)tokens} : (tsr_budget){.seconds = seconds};
    return true;
}

bool tsr_budget_take(tsr_scope *sc, const char *what, const char *tokens, const char *time,
                     tsr_budget *budget)
{
    if (tokens && time)
        return tsr_fail(sc, "usage", NULL, "--tokens and --time exclude each other");
    if (!tokens && !time)
        return tsr_fail(sc, "usage", NULL,
                        "%s needs to know how long to go on" TSR_FIX
                        "pass --tokens 10M, or --time 30min",
                        what);
    return tokens ? tsr_budget_parse(sc, "--tokens", tokens, TSR_IN_TOKENS, budget)
                  : tsr_budget_parse(sc, "--time", time, TSR_IN_TIME, budget);
}

bool tsr_batch_parse(tsr_scope *sc, const char *text, size_t length, size_t *windows)
{
    enum { MOST_TOKENS = 1 << 27 }; /* which are held in memory */
    tsr_budget batch;
    if (!tsr_budget_parse(sc, "--batch-tokens", text, TSR_IN_TOKENS, &batch))
        return false;
    if (batch.tokens > MOST_TOKENS)
        return tsr_fail(sc, "limit", NULL, "--batch-tokens is '%s', and the most is %d", text,
                        MOST_TOKENS);
    if (batch.tokens < length)
        return tsr_fail(sc, "usage", NULL,
                        "--batch-tokens counts tokens, and %" PRIu64 " are fewer than one window's "
                        "%zu" TSR_FIX "for so many windows, pass --batch-tokens %" PRIu64,
                        batch.tokens, length, batch.tokens * length);
    *windows = (batch.tokens + length / 2) / tsr_max(length, 1);
    if (*windows * length != batch.tokens)
        tsr_note(sc, "assumed", NULL, "a batch is whole windows, so it has %zu tokens",
                 *windows * length);
    return true;
}

bool tsr_check_writes_floats(tsr_scope *sc, const char *what, const tsr_write_options *write)
{
    bool has_type = tsr_is_quantized_type(write->dtype),
         has_format = write->format && strcasecmp(write->format, "gguf") != 0;
    return !(has_type || has_format) ||
           tsr_fail(sc, "usage", NULL,
                    "%s writes floats, since rounding them to %s would undo its work" TSR_FIX
                    "train first; then run `tonsor quantize TRAINED OUT --type %s`, with --recover "
                    "to train the quantised model too",
                    what, has_type ? write->dtype : write->format,
                    has_type ? write->dtype : "w4a16");
}

const char *tsr_real_text(tsr_scope *sc, double value)
{
    return tsr_json_dump(sc, tsr_json_real(sc, value), 0);
}

const char *tsr_budget_text(tsr_scope *sc, tsr_budget budget)
{
    if (budget.tokens)
        return tsr_format(sc, "%" PRIu64, budget.tokens);
    uint64_t whole = (uint64_t)budget.seconds;
    return (double)whole == budget.seconds
               ? tsr_format(sc, "%" PRIu64 "s", whole)
               : tsr_format(sc, "%ss", tsr_real_text(sc, budget.seconds));
}

/* ---- Text ----------------------------------------------------------------------------------- */

/* A mixture uses about the square root of its experts. */
uint64_t tsr_budget_likely_tokens(tsr_scope *sc, tsr_budget budget, const tsr_model *model,
                                  const tsr_backend *be)
{
    const double cpu = 1e11, gpu = 1e13; /* operations a second */
    if (budget.tokens)
        return budget.tokens;
    double speed = (be->memory_bytes ? gpu : cpu) * (double)tsr_team_size(sc),
           active =
               (double)tsr_model_parameters(sc, model) / fmax(1, sqrt((double)model->dims.experts));
    return (uint64_t)fmin(most_tokens, ceil(budget.seconds * speed / (6 * active)));
}

/* Data is cheap to read, so a run that is set by time gets what a very fast machine could use. The
 * model's own text is not, and it gets what a slow one would. */
tsr_text_request tsr_text_request_for(tsr_scope *sc, tsr_budget budget, const tsr_model *model,
                                      const tsr_engine_options *options, const tsr_backend *be)
{
    enum { FASTER = 200, SLOWER = 10 };
    uint64_t tokens = tsr_budget_likely_tokens(sc, budget, model, be);
    if (budget.tokens)
        return (tsr_text_request){.tokens = tokens};
    return (tsr_text_request){
        tsr_has_data(options) ? tokens * FASTER : tsr_ceil_div(tokens, SLOWER), .is_bound = true};
}

/* ---- Reference losses ----------------------------------------------------------------------- */

enum { USUAL_EVALUATION_TOKENS = 2048 };

uint64_t tsr_ample_evaluation_tokens(tsr_run_size run)
{
    enum { SHARE = 1000, FEWEST = 2 * USUAL_EVALUATION_TOKENS, MOST = 1 << 17 };
    uint64_t each = run.steps * run.batch_tokens / SHARE / run.domains;
    return each > FEWEST ? tsr_min(each, MOST) : 0;
}

/* Training a token costs about three times what evaluating it does. */
uint64_t tsr_evaluation_interval(tsr_run_size run, uint64_t evaluations, uint64_t tokens)
{
    uint64_t cheap =
        tsr_ceil_div(3 * run.domains * tsr_max(tokens, USUAL_EVALUATION_TOKENS), run.batch_tokens);
    return tsr_max(1, tsr_min(tsr_max(run.steps / evaluations, cheap), run.steps / 4));
}

static bool take_reference(tsr_scope *sc, const char *text, const tsr_strings *names,
                           const tsr_data_sources *sources, double *losses)
{
    const char *sign = strrchr(text, '=');
    double loss;
    if (!sign || !tsr_parse_number(sc, sign + 1, &loss))
        return tsr_fail(sc, "usage", NULL,
                        "--reference-loss is '%s', and must be a domain's name and its loss in "
                        "nats" TSR_FIX "write it like %s=2.1",
                        text, names->at[0]);
    const char *name = tsr_substring(sc, text, (size_t)(sign - text));
    for (size_t i = 0; i < names->count; i++) {
        if (!tsr_equal(name, names->at[i]) && !tsr_equal(name, sources->at[i].path))
            continue;
        if (!isnan(losses[i]))
            return tsr_fail(sc, "usage", NULL, "--reference-loss names '%s' twice", name);
        losses[i] = loss;
        return true;
    }
    return tsr_fail(sc, "usage", NULL, "--reference-loss names '%s', and the domains are %s", name,
                    tsr_join(sc, names, ", "));
}

static bool take_references(tsr_scope *sc, const char *const *given,
                            const tsr_engine_options *options, bool has_teacher, double *losses)
{
    tsr_data_sources sources = tsr_data_sources_of(sc, options);
    tsr_strings names = tsr_domain_names(sc, options), lacking = {0};
    if (names.count < 2)
        return tsr_fail(sc, "usage", NULL,
                        "--reference-loss shifts training between domains, and there is only "
                        "one" TSR_FIX "pass --data once for each");
    for (; *given; given++)
        if (!take_reference(sc, *given, &names, &sources, losses))
            return false;
    for (size_t i = 0; i < names.count; i++)
        if (isnan(losses[i]))
            TSR_PUSH(sc, &lacking, names.at[i]);
    return has_teacher || !lacking.count ||
           tsr_fail(sc, "usage", NULL,
                    "there is no reference loss for %s" TSR_FIX
                    "pass --reference-loss NAME=X for each domain",
                    tsr_join(sc, &lacking, ", "));
}

const double *tsr_references_parse(tsr_scope *sc, const char *const *given,
                                   const tsr_engine_options *options, bool has_teacher)
{
    size_t count = tsr_max(1, tsr_data_sources_of(sc, options).count);
    double *losses = TSR_ARRAY(sc, double, count);
    for (size_t i = 0; i < count; i++)
        losses[i] = NAN;
    return !given || !*given || take_references(sc, given, options, has_teacher, losses) ? losses
                                                                                         : NULL;
}

bool tsr_domains_set_references(tsr_scope *sc, const tsr_domains *domains, const double *losses)
{
    TSR_EACH(tsr_domain, domain, domains) {
        domain->state.reference_loss = losses[domain - domains->at];
        if (!domain->validation.count)
            return tsr_fail(sc, "too-little-data", NULL,
                            "the text of %s leaves no window to measure its loss on" TSR_FIX
                            "give more of it, or a smaller --seq-len",
                            domain->name);
    }
    return true;
}

/* ---- Reports -------------------------------------------------------------------------------- */

void tsr_history_describe(tsr_scope *sc, const tsr_history *h, tsr_json *json)
{
    tsr_json_set_count(sc, json, "tokens", h->tokens);
    tsr_json_set_count(sc, json, "steps", h->steps);
    tsr_json *curve = tsr_json_set(sc, json, "curve", tsr_json_object(sc));
    tsr_json_set_count(sc, curve, "steps_per_point", h->curve_steps);
    tsr_json *losses = tsr_json_set(sc, curve, "losses", tsr_json_array(sc));
    for (size_t i = 0; i < tsr_history_points(h); i++)
        tsr_json_push(sc, losses, tsr_json_real(sc, h->curve[i]));
    if (h->failed_step)
        tsr_json_set_count(sc, json, "failed_step", h->failed_step);
}

void tsr_history_describe_speed(tsr_scope *sc, const tsr_history *h, tsr_json *json)
{
    tsr_json_set_real(sc, json, "training_seconds", h->seconds);
    tsr_json_set(sc, json, "tokens_per_second",
                 tsr_json_finite(sc, (double)h->tokens / h->seconds));
}

static tsr_json *describe_evaluations(tsr_scope *sc, const tsr_domain_state *state)
{
    tsr_json *all = tsr_json_array(sc);
    for (size_t i = 0; i < state->evaluation_count; i++) {
        const tsr_domain_evaluation *e = &state->evaluations[i];
        tsr_json *json = tsr_json_push(sc, all, tsr_json_object(sc));
        tsr_json_set_count(sc, json, "step", e->step);
        tsr_json_set(sc, json, "loss", tsr_json_finite(sc, e->loss));
        tsr_json_set_real(sc, json, "proportion", e->proportion);
    }
    return all;
}

tsr_json *tsr_domains_describe(tsr_scope *sc, const tsr_domains *domains)
{
    tsr_json *all = tsr_json_array(sc);
    TSR_EACH(const tsr_domain, domain, domains) {
        const tsr_domain_state *state = &domain->state;
        tsr_json *json = tsr_json_push(sc, all, tsr_json_object(sc));
        tsr_json_set_text(sc, json, "name", domain->name);
        tsr_json_set_real(sc, json, "proportion", state->proportion);
        tsr_json_set(sc, json, "loss", tsr_json_finite(sc, state->loss));
        tsr_json_set(sc, json, "reference_loss", tsr_json_finite(sc, state->reference_loss));
        tsr_json_set_count(sc, json, "tokens", state->drawn * domain->windows.length);
        tsr_json_set_count(sc, json, "text_tokens", tsr_sequences_tokens(domain->windows));
        if (domains->interval)
            tsr_json_set(sc, json, "evaluations", describe_evaluations(sc, state));
    }
    return all;
}
