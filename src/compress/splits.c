/* Calibration, validation and held-out windows: from data, or written by the model itself. */
#include "compress/splits.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/team.h"
#include "data/repeats.h"
#include "data/split.h"
#include "eval/sample.h"
#include "model/config.h"

/* A refit overfits unless it sees several times as many tokens as it has inputs. */
enum { TOKENS_PER_INPUT = 16, TOKENS_PER_EXPERTS_INPUT = 4, FEWEST_TOKENS = 16 << 10 };
enum { VALIDATION_TOKENS = 2048, HELD_OUT_TOKENS = 4096 };
enum { MOST_AT_ONCE = 64, LATEST_START = 32 };
enum {
    MOST_TOKENS_TO_DRAW = 1 << 22,
    MOST_TOKENS_TO_WRITE = 1 << 22
}; /* both are held in memory */

static uint64_t widest_input(const tsr_dims *d)
{
    return tsr_max(tsr_max(d->hidden, d->heads * d->head_dim),
                   d->expert_ffn ? d->expert_ffn : d->ffn);
}

double tsr_tokens_for_one_per_input(const tsr_model *model)
{
    const tsr_dims *d = &model->dims;
    uint64_t top_k = tsr_config_count(model, "num_experts_per_tok", 0);
    if (!d->experts || !top_k)
        return (double)widest_input(d);
    uint64_t inputs = tsr_max(d->hidden, d->expert_ffn ? d->expert_ffn : d->ffn);
    return (double)tsr_max(widest_input(d), tsr_mul(inputs, d->experts) / top_k);
}

static tsr_sequences windows_of(uint64_t tokens, size_t length)
{
    return (tsr_sequences){.count = tsr_ceil_div(tokens, length), .length = length};
}

tsr_splits tsr_splits_plan(const tsr_model *model, const tsr_engine_options *options,
                           tsr_splits_use use)
{
    uint64_t enough = tsr_max(FEWEST_TOKENS, TOKENS_PER_INPUT * widest_input(&model->dims));
    if (use >= TSR_SPLITS_TO_CUT)
        enough = tsr_max(
            enough, (uint64_t)(TOKENS_PER_EXPERTS_INPUT * tsr_tokens_for_one_per_input(model)));
    size_t length = tsr_window_length(model, options);
    tsr_splits splits = {
        .calibration = windows_of(enough, length),
        .validation = windows_of(use == TSR_SPLITS_TO_CHOOSE ? VALIDATION_TOKENS : 0, length),
        .held_out = windows_of(use >= TSR_SPLITS_TO_CUT ? HELD_OUT_TOKENS : 0, length)};
    if (options->samples)
        splits.calibration.count = (size_t)options->samples;
    return splits;
}

void tsr_splits_pass_over(tsr_splits *splits)
{
    splits->passed_over = splits->calibration.count;
    splits->calibration.count = 0;
}

void tsr_splits_ask_to_train(tsr_splits *splits, tsr_text_request request)
{
    splits->training = request;
    if (request.evaluation_tokens)
        splits->validation = splits->held_out =
            windows_of(request.evaluation_tokens, splits->calibration.length);
}

/* ---- From data ------------------------------------------------------------------------------ */

static bool check_counts(tsr_scope *sc, const tsr_engine_options *options,
                         const tsr_splits *planned, tsr_splits *splits)
{
    const char *path = tsr_data_path(sc, options);
    size_t wanted = planned->calibration.count, found = splits->calibration.count;
    if (wanted && !found)
        return tsr_fail(sc, "too-little-data", path,
                        "the text makes one window of %zu tokens, and a second is needed to judge "
                        "the cut on" TSR_FIX "give more text, or a smaller --seq-len",
                        splits->calibration.length);
    const char *fix = options->samples ? "give more text, or lower --samples" : "give more text";
    if (found < wanted)
        tsr_warn(sc, "too-little-data", path,
                 "the text leaves %zu windows to calibrate on%s, and %zu %s" TSR_FIX
                 "give more text",
                 found, planned->held_out.count ? " once some are held out" : "", wanted,
                 options->samples ? "were asked for" : "would suit this model");
    /* The held-out windows may shrink with the calibration's, which are warned of if they are used.
     */
    size_t fewest = planned->passed_over && !options->samples
                        ? planned->held_out.count
                        : (found + splits->held_out.count) / 16;
    if (splits->held_out.count < tsr_min(planned->held_out.count, fewest))
        tsr_warn(sc, "too-little-data", path,
                 "the text leaves only %zu tokens to judge the result on" TSR_FIX "%s",
                 tsr_sequences_tokens(splits->held_out), fix);
    if (found && planned->validation.count && !splits->validation.count) {
        tsr_warn(sc, "too-little-data", path,
                 "the text leaves no windows to choose on, so the candidates are compared on those "
                 "that they are fitted to, which flatters healing" TSR_FIX "%s",
                 fix);
        splits->validation = tsr_sequences_part(splits->calibration, 0, planned->validation.count);
    }
    return true;
}

static bool tokenise_boilerplate(tsr_scope *sc, const tsr_mix *mix, tsr_tokens *ids)
{
    TSR_EACH(const tsr_mix_part, part, &mix->parts) {
        tsr_bytes text = tsr_documents_extras_of(part->corpus->source).boilerplate;
        if (text.size && !tsr_tokenizer_encode(sc, mix->reading->tokenizer, text, ids))
            return false;
    }
    return true;
}

/* Other text of the same kind repeats a few parts in a hundred, as licences and headings do. */
static void warn_of_repeats(tsr_scope *sc, const char *path, const double *shares, bool trains)
{
    static const char fix[] = "give text that does not repeat itself";
    const char *seen = trains ? "training" : "calibration";
    if (shares[TSR_CALIBRATION] > 0.5)
        tsr_warn(sc, "repeated-text", path,
                 "%.0f%% of the calibration text is repeats, so the cut is fitted to little" TSR_FIX
                 "%s",
                 100 * shares[TSR_CALIBRATION], fix);
    if (shares[TSR_HELD_OUT] > 0.2)
        tsr_warn(sc, "repeated-text", path,
                 "%.0f%% of the held-out text repeats the %s text, so the figures will flatter the "
                 "result" TSR_FIX "%s, or judge the result on other text with `tonsor eval`",
                 100 * shares[TSR_HELD_OUT], seen, fix);
    else if (shares[TSR_VALIDATION] > 0.2)
        tsr_warn(sc, "repeated-text", path,
                 "%.0f%% of the validation text repeats the %s text, which flatters %s" TSR_FIX
                 "%s",
                 100 * shares[TSR_VALIDATION], seen, trains ? "training" : "healing", fix);
}

static bool find_repeats(tsr_scope *sc, const tsr_mix *mix, tsr_splits *splits)
{
    tsr_scope *tmp = mix->sc;
    tsr_tokens boilerplate = {0};
    if (!tokenise_boilerplate(tmp, mix, &boilerplate))
        return false;
    const char *names[] = {"calibration", "validation", "held_out"};
    tsr_sequences texts[] = {splits->calibration, splits->validation, splits->held_out};
    tsr_sequences seen =
        splits->domains.count ? tsr_domains_text(&splits->domains) : splits->calibration;
    double shares[TSR_SPLIT_COUNT];
    splits->repeats = tsr_json_object(sc);
    for (size_t i = 0; i < TSR_SPLIT_COUNT; i++) {
        texts[i] = tsr_without_boilerplate(tmp, texts[i], &boilerplate);
        if (i == TSR_CALIBRATION)
            shares[i] = tsr_share_repeated(tmp, texts[i]);
        else if (!tsr_share_repeated_from(tmp, texts[i], seen, &boilerplate, &shares[i]))
            return false;
        tsr_json_set(sc, splits->repeats, names[i], tsr_json_finite(sc, shares[i]));
    }
    warn_of_repeats(sc, tsr_data_path(sc, mix->reading->options), shares, splits->domains.count);
    return true;
}

bool tsr_splits_read(tsr_scope *sc, const tsr_model *model, const tsr_engine_options *options,
                     tsr_splits *splits)
{
    /* Room is left for the windows that this cut does without, so that all cuts hold out the same.
     */
    const tsr_splits planned = *splits;
    size_t length = planned.calibration.length,
           validation = planned.validation.count ? planned.validation.count
                                                 : tsr_ceil_div(VALIDATION_TOKENS, length);
    tsr_split_plan plan = {{planned.calibration.count + planned.passed_over,
                            planned.held_out.count ? validation : 0, planned.held_out.count},
                           .is_exact = options->samples > 0,
                           .reads_on = planned.training.tokens > 0,
                           .is_for_each = planned.training.tokens && planned.passed_over};
    uint64_t drawn = tsr_add(tsr_split_tokens(&plan, length),
                             tsr_min(planned.training.tokens, MOST_TOKENS_TO_DRAW));
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_mix mix;
    if (!tsr_windows_open(tmp, model, options, drawn, &mix) || !tsr_split_mix(&mix, &plan))
        return false;
    splits->calibration = tsr_split_take(sc, &mix, TSR_CALIBRATION, planned.calibration.count);
    splits->validation = tsr_split_take(sc, &mix, TSR_VALIDATION, planned.validation.count);
    splits->held_out = tsr_split_take(sc, &mix, TSR_HELD_OUT, planned.held_out.count);
    if (plan.reads_on && !tsr_domains_read(sc, &mix, planned.training, &splits->domains))
        return false;
    splits->sources = tsr_mix_report(sc, &mix);
    bool ok = find_repeats(sc, &mix, splits) && check_counts(sc, options, &planned, splits);
    tsr_scope_free(tmp);
    return ok;
}

/* ---- The model's own ------------------------------------------------------------------------ */

size_t tsr_splits_own_windows(const tsr_splits *splits)
{
    return splits->calibration.count + splits->validation.count + splits->held_out.count +
           tsr_ceil_div(tsr_min(splits->training.tokens, MOST_TOKENS_TO_WRITE),
                        splits->calibration.length);
}

/* Those for validation and for training are written last, so that the others are the same without
 * them. */
static void divide(tsr_scope *sc, tsr_splits *splits, tsr_sequences all, uint64_t seed)
{
    size_t calibration = splits->calibration.count, held_out = splits->held_out.count;
    splits->calibration = tsr_sequences_part(all, 0, calibration);
    splits->held_out = tsr_sequences_part(all, calibration, held_out);
    splits->validation = tsr_sequences_part(all, calibration + held_out, splits->validation.count);
    tsr_sequences rest =
        tsr_sequences_part(all, calibration + held_out + splits->validation.count, SIZE_MAX);
    if (rest.count)
        splits->domains = tsr_domains_of_own_text(sc, rest, splits->validation, seed);
}

size_t tsr_splits_batch(tsr_scope *sc, const tsr_network *net, tsr_resources resources,
                        const tsr_splits *splits, uint64_t *bytes)
{
    size_t windows = tsr_splits_own_windows(splits),
           total = tsr_ceil_div(windows, tsr_team_size(sc));
    uint64_t text_bytes = tsr_mul(windows, splits->calibration.length * sizeof(uint32_t));
    tsr_scope *quiet = tsr_scope_muted(sc);
    tsr_placement placement;
    for (size_t rounds = tsr_ceil_div(total, MOST_AT_ONCE);; rounds += tsr_ceil_div(rounds, 4)) {
        size_t batch = tsr_ceil_div(total, rounds);
        tsr_footprint footprint = tsr_sampling_footprint(sc, net, resources, batch);
        footprint.host_bytes = tsr_add(footprint.host_bytes, text_bytes);

        /* Several at once are only quicker, so they keep to what can be spared. */
        bool fits = tsr_footprint_place(quiet, resources, footprint, &placement) &&
                    (batch == 1 || placement.spare_bytes > 0);
        *bytes = placement.host_bytes;
        if (fits || batch == 1)
            return fits ? batch : 0;
    }
}

static uint32_t first_token(tsr_scope *sc, const tsr_model *model, uint64_t seed, size_t index)
{
    uint64_t token = tsr_config_count(model, "bos_token_id", UINT64_MAX);
    if (token >= model->dims.vocab)
        tsr_json_as_count(tsr_json_at(tsr_stop_tokens(sc, model), 0), &token);
    return (uint32_t)(token < model->dims.vocab
                          ? token
                          : tsr_hash(seed, &index, sizeof index) % model->dims.vocab);
}

static bool count_token(void *arg, size_t sequence, uint32_t token)
{
    (void)sequence;
    (void)token;
    return tsr_progress_advance(arg, 1);
}

/* Real windows begin anywhere in a text, and a model treats its first token unlike all others. So
 * most of these begin a little way in, and end with the start that they skipped. */
static void cut_in(uint32_t *window, const tsr_tokens *text, size_t index)
{
    size_t start = index % 4 ? index * 11 % tsr_min(LATEST_START, text->count) : 0;
    for (size_t i = 0; i < text->count; i++)
        window[i] = text->at[(start + i) % text->count];
}

bool tsr_splits_generate(tsr_scope *sc, const tsr_model *model, const tsr_engine_options *options,
                         size_t batch, const tsr_calibration *calibration, tsr_splits *splits)
{
    size_t length = splits->calibration.length, total = tsr_splits_own_windows(splits);
    uint32_t *tokens = tsr_alloc(sc, total, length * sizeof *tokens);
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_sampling job = {.model = model,
                        .new_tokens = length - 1,
                        .temperature = 1,
                        .seed = options->seed,
                        .resources = calibration->resources,
                        .on_token = count_token,
                        .arg = sc};
    tsr_note(
        sc, "own-text", NULL,
        "with no --data, the model writes its own %zu windows of %zu tokens, from seed %" PRIu64,
        total, length, options->seed);
    tsr_share own = tsr_team_share(sc, total);
    tsr_step *step =
        tsr_step_new(sc, calibration->work, "sampling", own.end - own.first, "windows");
    step->is_own = true;
    tsr_step_add_result(step, tokens + own.first * length, step->total * length * sizeof *tokens);
    if (!tsr_step_resume(step))
        return false;
    tsr_progress_start(sc, TSR_TASK_RUNNING " to write text",
                       (step->total - step->done) * job.new_tokens);
    for (size_t done = own.first + step->done; done < own.end; done += job.count) {
        job.first_index = splits->passed_over + done;
        job.count = tsr_min(batch, own.end - done);
        job.sequences = TSR_ARRAY(tmp, tsr_tokens, job.count);
        for (size_t i = 0; i < job.count; i++)
            TSR_PUSH(tmp, &job.sequences[i],
                     first_token(tmp, model, options->seed, job.first_index + i));
        if (!tsr_sample(tmp, &job) || !tsr_keep_going(sc))
            return false;
        for (size_t i = 0; i < job.count; i++)
            cut_in(tokens + (done + i) * length, &job.sequences[i], job.first_index + i);
        tsr_scope_free(tmp);
        if (!tsr_step_save(step, step->done + job.count))
            return false;
    }
    divide(sc, splits, (tsr_sequences){tokens, total, .length = length}, options->seed);
    return tsr_team_xor(sc, tokens, total * length * sizeof *tokens);
}

tsr_json *tsr_splits_describe(tsr_scope *sc, const tsr_engine_options *options,
                              const tsr_splits *splits)
{
    tsr_json *json = tsr_json_object(sc);
    tsr_json_set(sc, json, "data", tsr_json_get(tsr_json_at(splits->sources, 0), "path"));
    if (splits->sources) {
        tsr_json_set(sc, json, "sources", splits->sources);
        tsr_json_set_bool(sc, json, "shuffled", options->shuffle);
        tsr_json_set(sc, json, "repeats", splits->repeats);
    }
    tsr_json_set_count(sc, json, "seed", options->seed);
    tsr_json_set_count(sc, json, "seq_len", splits->calibration.length);
    tsr_json_set_count(sc, json, "windows", splits->calibration.count);
    tsr_json_set_count(sc, json, "validation_windows", splits->validation.count);
    tsr_json_set_count(sc, json, "held_out_windows", splits->held_out.count);
    if (tsr_team_size(sc) > 1)
        tsr_json_set_count(sc, json, "processes", tsr_team_size(sc));
    if (splits->calibration.tokens)
        tsr_json_set_text(
            sc, json, "tokens_hash",
            tsr_format(sc, "%016" PRIx64,
                       tsr_hash(0, splits->calibration.tokens,
                                tsr_sequences_tokens(splits->calibration) * sizeof(uint32_t))));
    return json;
}
