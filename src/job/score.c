/* score: the similarities, as a report that `drop --scores` can read. */
#include "job/score.h"

#include <math.h>

#include "base/checked.h"
#include "base/clock.h"
#include "base/context.h"
#include "compress/setup.h"
#include "job/engine_options.h"
#include "job/job.h"
#include "layout/open.h"
#include "model/unchanged.h"

enum { SCORES_VERSION = 1, SAMPLED_WEIGHTS = 4096 };

static const char *const kinds[] = {"block", "attn", "mlp"};

/* FNV-1a over the signs of the first weights of each output projection, which no layout or dtype
 * changes. */
static const char *fingerprint(tsr_scope *sc, const tsr_model *model)
{
    const tsr_network *net = tsr_network_new(sc, model, 1, NULL);
    if (!net)
        return NULL;
    uint64_t hash = 0xCBF29CE484222325;
    TSR_EACH(const tsr_sublayer, s, &net->sublayers) {
        if (!s->branches.count)
            continue;
        const tsr_param *param =
            tsr_linear_param(s->branches.at, tsr_branch_out_proj(s->branches.at));
        const tsr_tensor *t = tsr_tensor_cast(sc, tsr_weight_ref_get(sc, model, param->parts[0]),
                                              TSR_F32, "of weights");
        float values[SAMPLED_WEIGHTS];
        size_t count = tsr_min(SAMPLED_WEIGHTS, t->count);
        if (!tsr_tensor_read(sc, t, 0, count, values))
            return NULL;
        for (size_t i = 0; i < count; i++)
            hash = (hash ^ (signbit(values[i]) != 0)) * 0x100000001B3;
    }
    return tsr_format(sc, "%016" PRIx64, hash);
}

static double *read_list(tsr_scope *sc, const char *path, const tsr_json *similarity,
                         const char *kind, size_t layers)
{
    const tsr_json *list = tsr_json_get(similarity, kind);
    double *values = TSR_ARRAY(sc, double, layers);
    bool ok = tsr_json_count(list) == layers;
    for (size_t i = 0; ok && i < layers; i++) {
        const tsr_json *value = tsr_json_at(list, i);
        values[i] = value ? json_object_get_double(value) : NAN;
        ok = !value || (tsr_json_is_number(value) && isfinite(values[i]));
    }
    if (!ok)
        tsr_fail(sc, "bad-scores", path,
                 "similarity.%s should list a number for each of the model's %zu blocks" TSR_FIX
                 "make the file with `tonsor score --json`",
                 kind, layers);
    return ok ? values : NULL;
}

const tsr_scores *tsr_scores_read(tsr_scope *sc, const char *path, const char *text,
                                  const tsr_model *model)
{
    const tsr_json *file = path ? tsr_json_load(sc, path, json_type_object)
                                : tsr_json_parse(sc, NULL, tsr_bytes_of(text), json_type_object),
                   *of = tsr_json_get(file, "model");
    const char *ours = file ? fingerprint(sc, model) : NULL,
               *theirs = tsr_json_get_text(of, "fingerprint"),
               *source = tsr_json_get_text(of, "source");
    if (!ours)
        return NULL;
    if (tsr_json_get_count(file, "scores_version", SCORES_VERSION) > SCORES_VERSION) {
        tsr_fail(sc, "bad-scores", path,
                 "these scores were written by a later Tonsor" TSR_FIX
                 "upgrade, or run `tonsor score` again");
        return NULL;
    }
    if (theirs && !tsr_equal(ours, theirs)) {
        tsr_fail(sc, "bad-scores", path,
                 "these scores were measured on another model, %s" TSR_FIX
                 "run `tonsor score` on this one, or leave out --scores",
                 source ? source : theirs);
        return NULL;
    }
    tsr_scores *scores = TSR_NEW(sc, tsr_scores);
    double **lists[] = {&scores->block, &scores->attn, &scores->mlp};
    for (size_t i = 0; i < TSR_COUNT(kinds); i++) {
        *lists[i] =
            read_list(sc, path, tsr_json_get(file, "similarity"), kinds[i], model->dims.layers);
        if (!*lists[i])
            return NULL;
    }
    if (!theirs)
        tsr_warn(sc, "bad-scores", path, "the scores do not say which model they were measured on");
    return scores;
}

/* A layer without experts, or whose mixture is dropped, has empty lists. */
static void describe_experts(tsr_scope *sc, const tsr_model *model, const tsr_scores *scores,
                             tsr_json *report)
{
    static const char *const keys[] = {"share", "contribution", "saliency", "router_weight"};
    tsr_json *experts = tsr_json_set(sc, report, "experts", tsr_json_object(sc));
    for (size_t key = 0; key < TSR_COUNT(keys); key++) {
        tsr_json *layers = tsr_json_set(sc, experts, keys[key], tsr_json_array(sc));
        for (size_t layer = 0; layer < model->dims.layers; layer++) {
            bool has_any = tsr_layer_has_experts(model, layer) && !isnan(scores->mlp[layer]);
            tsr_json *list = tsr_json_push(sc, layers, tsr_json_array(sc));
            for (size_t i = 0; has_any && i < model->dims.experts; i++) {
                tsr_expert_use use = scores->experts[layer * model->dims.experts + i];
                double figures[] = {use.share, use.contribution, use.saliency, use.router_weight};
                tsr_json_push(sc, list, tsr_json_finite(sc, figures[key]));
            }
        }
    }
}

typedef struct {
    const char *source;
    const tsr_read_options *read;
    const tsr_engine_options *engine;
} arguments;

static tsr_status score(tsr_scope *sc, void *arg, tsr_json *report)
{
    const arguments *a = arg;
    tsr_read_options read;
    tsr_calibration_setup setup = {0};
    if (!TSR_TAKE(sc, &read, a->read) || !tsr_engine_options_take(sc, &setup.engine, a->engine))
        return TSR_FAILED;
    if (!tsr_resources_open(sc, &setup.engine, &setup.calibration.resources))
        return TSR_FAILED;
    setup.model = tsr_model_open(sc, a->source, &read);
    const char *identity = setup.model ? fingerprint(sc, setup.model) : NULL;
    if (!identity)
        return TSR_FAILED;
    tsr_json_set_count(sc, report, "scores_version", SCORES_VERSION);
    tsr_json *model = tsr_json_set(sc, report, "model", tsr_json_object(sc));
    tsr_json_set_text(sc, model, "source", a->source);
    tsr_json_set_text(sc, model, "fingerprint", identity);

    tsr_scores scores;
    setup.splits = tsr_splits_plan(setup.model, &setup.engine, TSR_SPLITS_TO_SCORE);
    if (!tsr_setup_forecast(sc, &setup, &(tsr_workload){.passes = 1}, report) ||
        !tsr_setup_get_windows(sc, &setup, false, report))
        return TSR_FAILED;
    if (!tsr_scores_measure_with_experts(sc, setup.model, &setup.calibration, true, &scores) ||
        !tsr_model_unchanged(sc, setup.model))
        return TSR_FAILED;
    tsr_json *similarity = tsr_json_set(sc, report, "similarity", tsr_json_object(sc));
    const double *lists[] = {scores.block, scores.attn, scores.mlp};
    for (size_t i = 0; i < TSR_COUNT(kinds); i++) {
        tsr_json *list = tsr_json_set(sc, similarity, kinds[i], tsr_json_array(sc));
        for (const double *value = lists[i]; value < lists[i] + setup.model->dims.layers; value++)
            tsr_json_push(sc, list, tsr_json_finite(sc, *value));
    }
    if (scores.experts)
        describe_experts(sc, setup.model, &scores, report);
    tsr_json_set_real(sc, report, "seconds", tsr_seconds() - setup.started);
    tsr_resources_describe(sc, setup.calibration.resources, report);
    return TSR_OK;
}

tsr_status tsr_score(tsr_context *context, const char *source, const tsr_read_options *read,
                     const tsr_engine_options *engine)
{
    return tsr_job_run(context, score, &(arguments){source, read, engine});
}
