/* Before the work: how long it will take, in how much memory, and on which windows. */
#include "compress/setup.h"

#include <math.h>

#include "base/checked.h"
#include "base/clock.h"
#include "base/context.h"
#include "base/team.h"
#include "compress/candidates.h"
#include "compress/depth/score.h"
#include "compress/quantize/harm.h"
#include "compress/quantize/imatrix.h"
#include "compress/quantize/sensitivity.h"
#include "compress/width/rotate.h"
#include "quant/retype.h"

/* ---- Time ----------------------------------------------------------------------------------- */

/* Floating-point operations: the first four for each token, the rest for the whole model. */
typedef struct {
    double blocks, head, grams, crosses;
    double factors, products, weights;
} costs;

static void add_branch(costs *c, const tsr_sublayer *s, const tsr_branch *branch)
{
    double share = branch->is_routed ? (double)s->router->top_k / (double)s->router->experts : 1;
    TSR_EACH(const tsr_linear, linear, &branch->linears) {
        const tsr_param *param = tsr_linear_param(branch, linear);
        double in = (double)param->inputs, out = (double)param->outputs;
        c->blocks += share * 2 * in * out;
        c->grams += share * in * in;
        c->crosses += share * 2 * in * (linear->is_out_proj ? out : in);
        c->factors += 2 * in * in * in;
        c->products += 2 * in * in * out;
        c->weights += in * out;
    }
}

static costs costs_of(const tsr_network *net)
{
    costs c = {.head = 2 * (double)(net->arch->vocab * net->arch->hidden)};
    TSR_EACH(const tsr_sublayer, s, &net->sublayers) {
        const tsr_attention_spec *attention = &s->spec->attention;
        if (s->kind == TSR_ATTENTION && s->branches.count)
            c.blocks += 2 * (double)(attention->heads * (attention->qk_dim + attention->v_dim)) *
                        (double)net->positions;
        TSR_EACH(const tsr_branch, branch, &s->branches)
            add_branch(&c, s, branch);
    }
    return c;
}

static double own_tokens(const tsr_scope *sc, tsr_sequences windows)
{
    return (double)tsr_sequences_tokens(tsr_sequences_share(sc, windows));
}

/* Through the whole model: to choose, to judge, and to write text. Each candidate runs beside the
 * original. */
static double evaluated_tokens(const tsr_scope *sc, const tsr_calibration_setup *setup,
                               const tsr_workload *workload)
{
    double tokens = own_tokens(sc, setup->splits.calibration),
           validation = own_tokens(sc, setup->splits.validation),
           held_out = own_tokens(sc, setup->splits.held_out);
    tsr_sequences written = {.count = tsr_splits_own_windows(&setup->splits),
                             .length = setup->splits.calibration.length};
    bool heals = workload->healings > 0;
    double candidates = heals && tsr_compress_only_drops(workload->spec) ? 4 : 2;
    return workload->evaluations * tokens + 2 * candidates * validation +
           (heals ? 3 : 2) * held_out +
           (tsr_has_data(&setup->engine) ? 0 : 2 * own_tokens(sc, written));
}

/* A step of sampling has too few tokens to be paced by arithmetic. It takes as long as a product
 * with so many, if its weights are held and if they must be read. */
enum { HELD_STEP = 5, READ_STEP = 20 };

static double sampled_tokens(tsr_scope *sc, const tsr_calibration_setup *setup,
                             const tsr_workload *workload)
{
    uint64_t room =
        tsr_max(setup->memory_bytes, setup->calibration.resources.backend->memory_bytes);
    bool is_held = room / sizeof(float) > tsr_model_parameters(sc, setup->model);
    return (double)workload->sampling_steps * (is_held ? HELD_STEP : READ_STEP);
}

enum { FITTING = 2000 }; /* one weight's scales take as long as so many of a product's */

/* On average, a probe goes through half the blocks. */
static double probing_operations(const tsr_scope *sc, const tsr_calibration_setup *setup,
                                 const tsr_matrix_groups *groups, costs c)
{
    tsr_sequences windows = setup->splits.calibration;
    return own_tokens(sc, tsr_harm_imatrix_windows(windows)) * c.blocks + FITTING * c.weights +
           own_tokens(sc, tsr_probe_windows(setup->model, groups, windows)) *
               (double)groups->count * (c.blocks / 2 + c.head);
}

static double solving_operations(const tsr_compress_spec *spec, costs c)
{
    const tsr_solver *solver = spec->solver;
    const tsr_quantizer *quantizer = spec->quantizer;
    double total = solver && solver->needs == TSR_NEEDS_GRAM
                       ? c.factors + 1.5 * solver->products * c.products
                       : 0;
    if (!quantizer)
        return total;
    return total + (quantizer->damp ? c.factors : 0) + 1.5 * quantizer->products * c.products +
           FITTING * fmax(quantizer->products, 1) * c.weights;
}

/* Of one rank. The windows and the products with weights are shared out; the factoring is not. */
static double operations(tsr_scope *sc, const tsr_network *net, const tsr_calibration_setup *setup,
                         const tsr_workload *workload)
{
    costs c = costs_of(net);
    const tsr_compress_spec *spec = workload->spec;
    double tokens = own_tokens(sc, setup->splits.calibration),
           total = (workload->passes + workload->gathers_imatrix) * tokens * c.blocks +
                   (evaluated_tokens(sc, setup, workload) + sampled_tokens(sc, setup, workload)) *
                       (c.blocks + c.head);
    if (workload->probed)
        total += probing_operations(sc, setup, workload->probed, c);
    if (!spec)
        return total;

    c.products /= (double)tsr_team_size(sc);
    c.weights /= (double)tsr_team_size(sc);
    bool has_gram = tsr_compress_needs_gram(spec);
    double solving = solving_operations(spec, c),
           passes = tsr_compress_is_sequential(spec) ? 1 : 1.75,
           watching = tsr_compress_needs_data(spec) ? passes * c.blocks : 0, cuts = workload->cuts,
           cutting = tokens * (watching + (has_gram ? c.grams : 0)) + solving,
           healing = tokens * (2 * c.blocks + c.grams + c.crosses) + solving +
                     (spec->ffn ? 4 : 1) * (c.factors + 3 * c.products);
    tsr_sequences windows = setup->splits.calibration;
    if (workload->healings > 0 && workload->may_guard_cheaply &&
        tsr_guard_can_be_cheap(sc, setup->model, spec, windows)) {
        total +=
            watching * own_tokens(sc, tsr_sequences_part(windows, 0, tsr_guard_windows(windows)));
        cuts--;
    }
    return total + cuts * cutting + workload->healings * healing;
}

/* By the best of a few products: of about the size that the work is made of, unless there is
 * little. */
static double seconds_for(tsr_scope *sc, tsr_resources resources, double work)
{
    enum { TRIES = 8, SMALL = 64, LARGEST = 2048 };
    tsr_backend *be = resources.backend;
    size_t side = work > 1e10 ? tsr_min(be->batch_rows, LARGEST) : SMALL;
    uint64_t bytes = 2 * tsr_matrix_bytes(side, side);
    tsr_scope *tmp = tsr_scope_child(sc);
    tsr_workspace buffer = {tsr_backend_alloc(tmp, be, bytes), bytes};
    tsr_matrix in = tsr_workspace_take(&buffer, side, side),
               out = tsr_workspace_take(&buffer, side, side);
    double least = INFINITY;
    for (size_t i = 0; i < TRIES; i++) {
        double start = tsr_seconds();
        tsr_gemm(be, out, 1, in, in, 0, resources.precision);
        tsr_backend_sync(be);
        least = fmin(least, tsr_seconds() - start);
    }
    tsr_scope_free(tmp);
    return least * work / (2 * pow((double)side, 3));
}

static const char *duration_text(tsr_scope *sc, double seconds)
{
    return seconds < 1      ? "under a second"
           : seconds < 90   ? tsr_format(sc, "about %.0f s", seconds)
           : seconds < 5400 ? tsr_format(sc, "about %.0f min", seconds / 60)
                            : tsr_format(sc, "about %.1f h", seconds / 3600);
}

/* ---- Memory --------------------------------------------------------------------------------- */

typedef TSR_VEC(tsr_footprint) footprints;

static bool add_evaluation(tsr_scope *sc, footprints *stages, tsr_evaluation job)
{
    tsr_footprint footprint;
    if (!tsr_evaluation_footprint(sc, &job, &footprint))
        return false;
    TSR_PUSH(sc, stages, footprint);
    return true;
}

/* The values of quantised weights are f32. */
static const tsr_network *network_of_cut(tsr_scope *sc, const tsr_network *net,
                                         const tsr_compress_spec *spec)
{
    if (!spec || !spec->quantizer)
        return net;
    tsr_model *wide = tsr_model_copy(sc, net->model);
    return tsr_model_cast(sc, wide, TSR_F32) ? tsr_network_new(sc, wide, net->positions, NULL)
                                             : NULL;
}

static bool add_probing(tsr_scope *sc, footprints *stages, const tsr_network *net,
                        const tsr_matrix_groups *groups, tsr_calibration calibration)
{
    tsr_footprint footprint;
    if (!tsr_sensitivities_footprint(sc, net->model, groups, &calibration, &footprint))
        return false;
    calibration.windows = tsr_harm_imatrix_windows(calibration.windows);
    TSR_PUSH(sc, stages, footprint);
    TSR_PUSH(sc, stages, tsr_imatrix_footprint(sc, net, &calibration));
    return true;
}

static bool list_stages(tsr_scope *sc, const tsr_network *net, const tsr_calibration_setup *setup,
                        const tsr_workload *workload, footprints *stages)
{
    const tsr_model *model = setup->model;
    const tsr_calibration *calibration = &setup->calibration;
    const tsr_compress_spec *spec = workload->spec;
    tsr_resources resources = calibration->resources;
    const tsr_network *cut = network_of_cut(sc, net, spec);
    if (!cut || (workload->probed && !add_probing(sc, stages, net, workload->probed, *calibration)))
        return false;
    if (workload->gathers_imatrix)
        TSR_PUSH(sc, stages, tsr_imatrix_footprint(sc, net, calibration));
    if (workload->passes > 0)
        TSR_PUSH(sc, stages, tsr_scores_footprint(sc, net, calibration, workload->run_length));
    if (spec && spec->hidden) {
        TSR_PUSH(sc, stages, tsr_pca_footprint(sc, net, calibration));
        TSR_PUSH(sc, stages, tsr_rotation_footprint(sc, model, spec->hidden, resources));
    }
    const tsr_compress_spec *specs[] = {spec, workload->tried};
    for (size_t i = 0; i < TSR_COUNT(specs) && specs[i]; i++)
        for (int heals = 0; heals <= (workload->healings > 0); heals++)
            TSR_PUSH(sc, stages,
                     tsr_compress_footprint(sc, net, cut, specs[i], calibration, heals));
    if (workload->evaluations > 0 &&
        !add_evaluation(sc, stages,
                        (tsr_evaluation){model, NULL, NULL, calibration->windows, resources}))
        return false;
    resources.precision = TSR_PRECISION_F32;
    const tsr_splits *splits = &setup->splits;
    tsr_sequences judged =
        splits->validation.count > splits->held_out.count ? splits->validation : splits->held_out;
    if (setup->teacher &&
        !add_evaluation(sc, stages,
                        (tsr_evaluation){model, setup->teacher, NULL, judged, resources}))
        return false;
    const tsr_model *result = workload->judged ? workload->judged : cut->model;
    return !judged.count ||
           add_evaluation(sc, stages,
                          (tsr_evaluation){result, setup->source, NULL, judged, resources});
}

/* Raises the setup's to the host's memory at the peak. */
static bool forecast_memory(tsr_scope *sc, const tsr_network *net, tsr_calibration_setup *setup,
                            const tsr_workload *workload)
{
    footprints stages = {0};
    if (!list_stages(sc, net, setup, workload, &stages))
        return false;
    tsr_footprint most = {0};
    TSR_EACH(const tsr_footprint, stage, &stages)
        most = tsr_footprint_max(most, *stage);
    tsr_placement placement;
    if (!tsr_footprint_place(sc, setup->calibration.resources, most, &placement))
        return false;
    TSR_EACH(const tsr_footprint, stage, &stages) {
        tsr_footprint_place(sc, setup->calibration.resources, *stage, &placement);
        setup->memory_bytes = tsr_max(setup->memory_bytes, placement.host_bytes);
    }
    return true;
}

/* ---- Training ------------------------------------------------------------------------------- */

/* Forward, backward for twice that, and the head again. */
static bool training_operations(tsr_scope *sc, const tsr_training *job, double *total)
{
    const tsr_trainer_plan *plan = &job->trainer;
    const tsr_network *net = tsr_network_new(sc, plan->model, plan->length, plan->skipped),
                      *teacher = plan->teacher
                                     ? tsr_network_new(sc, plan->teacher, plan->length, NULL)
                                     : NULL;
    if (!net || (plan->teacher && !teacher))
        return false;
    costs c = costs_of(net), t = teacher ? costs_of(teacher) : (costs){0};
    tsr_sequences batch = {.count = job->batch_windows, .length = plan->length};
    *total = (double)job->steps * own_tokens(sc, batch) *
             (3 * c.blocks + 4 * c.head + t.blocks + 2 * t.head);
    return true;
}

/* Adds its time, and raises the setup's memory and disk to its own. */
static bool forecast_training(tsr_scope *sc, tsr_calibration_setup *setup, tsr_training job,
                              double *seconds)
{
    tsr_footprint footprint;
    tsr_placement placement;
    double work;
    job.resources = setup->calibration.resources;
    if (!tsr_training_footprint(sc, &job, &footprint) ||
        !tsr_footprint_place(sc, job.resources, footprint, &placement) ||
        !training_operations(sc, &job, &work))
        return false;
    *seconds += job.steps ? seconds_for(sc, job.resources, work) : job.seconds;
    setup->memory_bytes = tsr_max(setup->memory_bytes, placement.host_bytes);
    setup->training_bytes += tsr_training_scratch_bytes(sc, &job, placement.spare_bytes);
    return true;
}

/* ---- Beginning ------------------------------------------------------------------------------ */

static const tsr_model *writer_of(const tsr_calibration_setup *setup)
{
    return setup->teacher ? setup->teacher : setup->model;
}

/* Sets how many windows the model will write at once. */
static bool plan_writing(tsr_scope *sc, tsr_calibration_setup *setup)
{
    const tsr_network *net =
        tsr_network_new(sc, writer_of(setup), setup->splits.calibration.length, NULL);
    if (!net)
        return false;
    bool is_needed = setup->splits.calibration.count || setup->splits.training.tokens;
    uint64_t *bytes = &setup->memory_bytes;
    setup->batch = tsr_splits_batch(sc, net, setup->calibration.resources, &setup->splits, bytes);
    if (setup->batch)
        return true;
    tsr_say(sc, is_needed ? TSR_ERROR : TSR_WARNING, "too-little-memory", net->model->path,
            "to write its own text the model and that text must fit in memory, and that takes "
            "%s%s" TSR_FIX "pass --data FILE, or --memory %" PRIu64 "MB or more",
            tsr_size_text(sc, *bytes), is_needed ? "" : "; so the cut is not measured",
            tsr_ceil_div(*bytes, 1000000));
    *bytes = setup->splits.validation.count = setup->splits.held_out.count = 0;
    return !is_needed;
}

static bool ranks_agree(tsr_scope *sc, const tsr_calibration_setup *setup)
{
    const char *path = tsr_data_path(sc, &setup->engine);
    return tsr_ranks_agree_on_model(sc, setup->model) &&
           (!setup->teacher || tsr_ranks_agree_on_model(sc, setup->teacher)) &&
           tsr_ranks_agree_on_tokens(sc, setup->splits.calibration, path) &&
           tsr_ranks_agree_on_tokens(sc, setup->splits.validation, path) &&
           tsr_ranks_agree_on_tokens(sc, setup->splits.held_out, path) &&
           tsr_team_same(sc, setup->splits.domains.hash, path, "text to train on");
}

static bool forecast(tsr_scope *sc, tsr_scope *tmp, tsr_calibration_setup *setup,
                     const tsr_workload *workload, double *seconds)
{
    const tsr_network *net =
        tsr_network_new(tmp, setup->model, setup->splits.calibration.length, NULL);
    if (!net)
        return false;
    bool ok = tsr_has_data(&setup->engine)
                  ? tsr_splits_read(sc, setup->model, &setup->engine, &setup->splits)
                  : plan_writing(tmp, setup);
    setup->calibration.windows = setup->splits.calibration;
    if (!ok || !forecast_memory(tmp, net, setup, workload))
        return false;
    *seconds =
        seconds_for(tmp, setup->calibration.resources, operations(tmp, net, setup, workload));
    double untrained = *seconds;
    for (size_t i = 0; i < TSR_COUNT(workload->trainings); i++)
        if (workload->trainings[i] &&
            !forecast_training(tmp, setup, *workload->trainings[i], seconds))
            return false;
    if (workload->allowed_seconds > 0)
        *seconds = fmax(untrained, workload->allowed_seconds);
    if (workload->allowed_seconds > 0 && untrained > workload->allowed_seconds)
        tsr_warn(
            sc, "not-recovered", NULL,
            "even without distilling, the work should take %s, which is more than --time" TSR_FIX
            "allow more, or lower --samples",
            duration_text(sc, untrained));
    return tsr_backend_ok(setup->calibration.resources.backend);
}

/* For training: with its checkpoints, and the text that has been read. */
static uint64_t scratch_bytes(tsr_scope *sc, const tsr_calibration_setup *setup,
                              const tsr_workload *workload)
{
    const tsr_domains *domains = &setup->splits.domains;
    uint64_t checkpoints = 0;
    for (size_t i = 0; i < TSR_COUNT(workload->trainings); i++)
        if (workload->trainings[i])
            checkpoints =
                tsr_max(checkpoints, tsr_training_checkpoint_bytes(sc, workload->trainings[i]));
    return setup->training_bytes + checkpoints +
           (domains->count ? domains->at->windows.file->size : 0);
}

bool tsr_setup_forecast(tsr_scope *sc, tsr_calibration_setup *setup, const tsr_workload *workload,
                        tsr_json *report)
{
    setup->started = tsr_seconds();
    tsr_scope *tmp = tsr_scope_child(sc);
    double seconds = 0;
    bool ok = forecast(sc, tmp, setup, workload, &seconds);
    tsr_scope_free(tmp);
    if (!ok)
        return false;
    uint64_t scratch = scratch_bytes(sc, setup, workload);
    tsr_note(sc, "forecast", NULL, "this should take %s, and up to %s of memory%s",
             duration_text(sc, seconds), tsr_size_text(sc, setup->memory_bytes),
             scratch
                 ? tsr_format(sc, "; training takes up to %s on disk", tsr_size_text(sc, scratch))
                 : "");
    tsr_json *json = tsr_json_set(sc, report, "forecast", tsr_json_object(sc));
    tsr_json_set_real(sc, json, "seconds", seconds);
    tsr_json_set_count(sc, json, "memory_bytes", setup->memory_bytes);
    if (scratch)
        tsr_json_set_count(sc, json, "scratch_bytes", scratch);
    return true;
}

bool tsr_setup_get_windows(tsr_scope *sc, tsr_calibration_setup *setup, bool dry_run,
                           tsr_json *report)
{
    tsr_calibration *calibration = &setup->calibration;
    if (!dry_run && !ranks_agree(sc, setup))
        return false;
    if (!dry_run && setup->batch &&
        !tsr_splits_generate(sc, writer_of(setup), &setup->engine, setup->batch, calibration,
                             &setup->splits))
        return false;
    calibration->windows = setup->splits.calibration;
    tsr_json_set(sc, report, "calibration",
                 tsr_splits_describe(sc, &setup->engine, &setup->splits));
    return true;
}
