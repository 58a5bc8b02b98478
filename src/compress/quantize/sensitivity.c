/* One walk, with a stream of hidden states for the original and one for each probe.
 *
 * Few tokens will do. A sensitivity that is off by a third moves a matrix by a fifth of a bit, and
 * near the best choice that costs only a few percent. */
#include "compress/quantize/sensitivity.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/team.h"
#include "eval/evaluate.h"
#include "model/config.h"

/* For each probe. */
enum { FEWEST_TOKENS = 256, MOST_TOKENS = 4096, SHORTEST_WINDOW = 64, MOST_WINDOWS = 8 };
#define PASSES                                                                                     \
    1.5 /* of the calibration windows through the blocks, of which healing takes three             \
         */

typedef struct {
    tsr_scope *sc;
    tsr_backend *backend;
    const tsr_model *original, *changed;
    const tsr_matrix_groups *groups;
    tsr_sequences all, windows; /* of one stream: every rank's, and this one's */
    size_t tokens;              /* of the latter */

    tsr_model *model; /* the original, but for the group whose probe is forking */
    const tsr_network *net;
    tsr_engine *engine;
    const tsr_network *outer_net; /* the changed model without its blocks */
    tsr_engine *outer_engine;

    tsr_hidden_states streams; /* the original's, and then each probe's */
    size_t forked;             /* how many probes have one yet */
    tsr_hidden_states fork;    /* of one stream, where an engine can route it */
    tsr_batches batches;       /* of one stream */

    tsr_matrix logits, base_logits, spare_logits; /* of one batch, and one part of the head */
    tsr_logit_stats *stats;                       /* [probes, tokens] */
} prober;

/* ---- The windows ---------------------------------------------------------------------------- */

/* On average, a probe goes through half the blocks, and then the head. */
tsr_sequences tsr_probe_windows(const tsr_model *model, const tsr_matrix_groups *groups,
                                tsr_sequences calibration)
{
    const tsr_dims *d = &model->dims;
    uint64_t top_k = tsr_config_count(model, "num_experts_per_tok", 1);
    double blocks = 1, routed = (double)top_k / (double)tsr_max(d->experts, 1);
    TSR_EACH(const tsr_matrix_group, group, groups)
        if (group->id.in_block)
            blocks += (double)tsr_matrix_group_weights(model, group) *
                      (tsr_group_is_routed(group->id.group) ? routed : 1);
    double passes = (double)groups->count * (0.5 + (double)(d->vocab * d->hidden) / blocks),
           affordable = PASSES * (double)tsr_sequences_tokens(calibration) / passes;
    size_t tokens = (size_t)fmin(fmax(affordable, FEWEST_TOKENS), MOST_TOKENS),
           length = tsr_min(calibration.length, tsr_max(SHORTEST_WINDOW, tokens / MOST_WINDOWS));
    return (tsr_sequences){.count = tsr_min(calibration.count, tokens / length), .length = length};
}

static void take_tokens(prober *p, tsr_sequences calibration)
{
    size_t length = p->all.length;
    uint32_t *tokens = TSR_ARRAY(p->sc, uint32_t, tsr_sequences_tokens(p->all));
    for (size_t i = 0; i < p->all.count; i++) {
        size_t window = i * calibration.count / p->all.count;
        memcpy(tokens + i * length, calibration.tokens + tsr_sequence_start(calibration, window),
               length * sizeof *tokens);
    }
    p->all.tokens = tokens;
    p->windows = tsr_sequences_share(p->sc, p->all);
}

/* Of so many streams, one after another. */
static tsr_batches batches_of_streams(tsr_scope *sc, const prober *p, size_t streams)
{
    tsr_sequences windows = {.count = streams * p->windows.count, .length = p->windows.length};
    return tsr_batches_of(sc, p->backend, windows);
}

/* ---- Memory --------------------------------------------------------------------------------- */

static bool describe(prober *p, const tsr_calibration *calibration)
{
    p->backend = calibration->resources.backend;
    p->all = tsr_probe_windows(p->original, p->groups, calibration->windows);
    p->windows = tsr_sequences_share(p->sc, p->all);
    p->tokens = tsr_sequences_tokens(p->windows);
    p->batches = batches_of_streams(p->sc, p, 1);

    size_t sublayers = p->original->dims.layers * TSR_SUBLAYERS_PER_BLOCK;
    bool *skipped = TSR_ARRAY(p->sc, bool, sublayers);
    memset(skipped, true, sublayers);
    p->model = tsr_model_copy(p->sc, p->original);
    p->net = tsr_network_new(p->sc, p->model, p->all.length, NULL);
    p->outer_net = p->net ? tsr_network_new(p->sc, p->changed, p->all.length, skipped) : NULL;
    return p->outer_net;
}

static tsr_engine *allocate_engine(tsr_allocator *a, const prober *p, const tsr_network *net,
                                   size_t streams)
{
    tsr_engine_plan plan = {.has_head = true};
    tsr_scope *tmp = tsr_scope_child(a->sc);
    tsr_engine_plan_for(&plan, net, p->backend, batches_of_streams(tmp, p, streams));
    tsr_scope_free(tmp);
    return tsr_engine_allocate(a, net, plan);
}

static void allocate(tsr_allocator *a, void *arg)
{
    prober *p = arg;
    size_t probes = p->groups->count, rows = tsr_min(p->tokens, p->backend->batch_rows),
           columns = tsr_min(p->backend->head_rows, p->net->arch->vocab);
    p->engine = allocate_engine(a, p, p->net, 1 + probes);
    p->outer_engine = allocate_engine(a, p, p->outer_net, 1);
    tsr_hidden_states_allocate(a, &p->fork, p->tokens, p->net->width);
    tsr_hidden_states_allocate(a, &p->streams, (1 + probes) * p->tokens, p->net->width);
    p->logits = tsr_allocate_matrix(a, rows, columns);
    p->base_logits = tsr_allocate_matrix(a, rows, columns);
    p->spare_logits = tsr_allocate_matrix(a, rows, columns);
    p->stats = tsr_allocate_host(a, probes * p->tokens, sizeof *p->stats);
}

/* The rounding of products in bf16 would drown a single matrix's. */
static tsr_resources in_f32(tsr_resources resources)
{
    resources.precision = TSR_PRECISION_F32;
    return resources;
}

bool tsr_sensitivities_footprint(tsr_scope *sc, const tsr_model *model,
                                 const tsr_matrix_groups *groups,
                                 const tsr_calibration *calibration, tsr_footprint *footprint)
{
    prober p = {tsr_scope_child(sc), .original = model, .changed = model, .groups = groups};
    bool ok = describe(&p, calibration);
    if (ok)
        *footprint = tsr_footprint_of(p.sc, in_f32(calibration->resources), allocate, &p);
    tsr_scope_free(p.sc);
    return ok;
}

/* ---- Forking -------------------------------------------------------------------------------- */

enum { ORIGINAL }; /* the stream before the probes' */

static tsr_batch in_stream(const prober *p, size_t stream, const tsr_batch *batch)
{
    return (tsr_batch){batch->rows, .first = stream * p->tokens + batch->first};
}

static void store_fork(const prober *p, size_t stream)
{
    TSR_EACH(const tsr_batch, batch, &p->batches) {
        tsr_batch there = in_stream(p, stream, batch);
        tsr_copy(p->backend, tsr_hidden_states_claim(&p->streams, &there),
                 tsr_hidden_states_get(&p->fork, batch));
        tsr_hidden_states_put(&p->streams, &there);
    }
}

static bool embed(const prober *p, tsr_engine *engine, size_t stream)
{
    bool ok = tsr_run_embedding((tsr_runner){engine, &p->fork, p->batches}, p->windows.tokens);
    store_fork(p, stream);
    return ok;
}

static void take_group(const prober *p, const tsr_matrix_group *group, const tsr_sublayer *s,
                       const tsr_model *from)
{
    TSR_EACH(const char *const, name, &group->names)
        tsr_table_set(p->sc, &p->model->tensors, *name, tsr_table_get(&from->tensors, *name));
    TSR_EACH(const tsr_branch, branch, &s->branches)
        tsr_engine_unload(p->engine, &branch->weights);
}

/* Starts a probe's stream as the original's, taken through the sublayer with its group changed. */
static bool fork_at(const prober *p, const tsr_sublayer *s, size_t probe)
{
    take_group(p, &p->groups->at[probe], s, p->changed);
    bool ok = tsr_hidden_states_copy(&p->fork, &p->streams, p->batches) &&
              tsr_run_sublayer((tsr_runner){p->engine, &p->fork, p->batches}, s);
    take_group(p, &p->groups->at[probe], s, p->original);
    store_fork(p, 1 + probe);
    return ok;
}

static bool next_forks_at(const prober *p, const tsr_sublayer *s)
{
    if (p->forked == p->groups->count)
        return false;
    tsr_tensor_id id = p->groups->at[p->forked].id;
    return id.in_block && s == tsr_network_sublayer_of(p->net, id);
}

/* Unless it `is_due`, an earlier run has done all but the counting. */
static bool pass_sublayer(prober *p, const tsr_sublayer *s, bool is_due)
{
    tsr_scope *tmp = tsr_scope_child(p->sc);
    tsr_runner earlier = {p->engine, &p->streams, batches_of_streams(tmp, p, 1 + p->forked)};
    bool ok = true;
    for (; ok && next_forks_at(p, s); p->forked++)
        ok = !is_due || fork_at(p, s, p->forked);
    ok = ok && (!is_due || tsr_run_sublayer(earlier, s));
    tsr_scope_free(tmp);
    return ok;
}

/* ---- The head ------------------------------------------------------------------------------- */

static tsr_engine *head_of(const prober *p, size_t probe)
{
    tsr_tensor_id id = p->groups->at[probe].id;
    bool is_head = !id.in_block && (id.spec->role == TSR_HEAD || tsr_model_is_tied(p->model));
    return is_head ? p->outer_engine : p->engine;
}

static tsr_matrix logits_of(const prober *p, tsr_engine *engine, size_t stream, size_t part,
                            const tsr_batch *batch, tsr_matrix buffer)
{
    tsr_batch there = in_stream(p, stream, batch);
    return tsr_engine_logits(engine, part, buffer, tsr_hidden_states_get(&p->streams, &there));
}

/* The probe of a head that is not tied has no stream of its own. No loss is wanted, so any tokens
 * will do for the targets. */
static bool compare_logits(const prober *p, size_t part, const tsr_batch *batch)
{
    tsr_matrix base = logits_of(p, p->engine, ORIGINAL, part, batch, p->base_logits);
    for (size_t probe = 0; probe < p->groups->count; probe++) {
        size_t stream = probe < p->forked ? 1 + probe : ORIGINAL;
        tsr_logit_part logits = {logits_of(p, head_of(p, probe), stream, part, batch, p->logits),
                                 tsr_matrix_part(p->spare_logits, 0, base.rows, 0, base.columns),
                                 part * p->backend->head_rows, p->windows.tokens + batch->first};
        tsr_copy(p->backend, logits.base_logits, base);
        if (!tsr_logit_stats_add(p->backend, p->stats + probe * p->tokens + batch->first, &logits))
            return false;
    }
    return true;
}

static bool pass_head(const prober *p, double *divergences)
{
    tsr_batches all = batches_of_streams(p->sc, p, 1 + p->forked);
    TSR_EACH(const tsr_batch, batch, &all) {
        tsr_engine_final_norm(p->engine, tsr_hidden_states_get(&p->streams, batch));
        tsr_hidden_states_put(&p->streams, batch);
    }
    for (size_t part = 0; part < tsr_engine_head_parts(p->engine); part++)
        TSR_EACH(const tsr_batch, batch, &p->batches)
            if (!compare_logits(p, part, batch))
                return false;
    for (size_t i = 0; i < p->groups->count * p->tokens; i++)
        divergences[i / p->tokens] +=
            tsr_logit_stats_divergence(&p->stats[i]) / (double)tsr_sequences_tokens(p->all);
    return tsr_team_sum(p->sc, divergences, p->groups->count);
}

/* ---- From start to end ---------------------------------------------------------------------- */

static bool check_finite(const prober *p, const double *divergences)
{
    for (size_t i = 0; i < p->groups->count; i++)
        if (!isfinite(divergences[i]))
            return tsr_fail(p->sc, "not-finite", p->model->path,
                            "the logits are NaN or infinite, so the harm of rounding %s cannot be "
                            "measured" TSR_FIX "look for the cause with `tonsor doctor --deep`",
                            p->groups->at[i].names.at[0]);
    return true;
}

/* The units are the blocks and the head. Each has more streams to take than the last. */
static bool walk(prober *p, tsr_step *step, double *divergences)
{
    size_t layers = p->net->arch->layer_count;
    const size_t *starts = p->net->block_starts;
    tsr_sequences counted = {.count = p->groups->count, .length = p->tokens};
    tsr_progress_start(p->sc, TSR_TASK_RUNNING " to choose types", tsr_sequences_tokens(counted));
    p->forked = 1; /* the embedding's */
    if (!step->done && !(embed(p, p->engine, ORIGINAL) && embed(p, p->outer_engine, p->forked)))
        return false;
    for (size_t unit = 0; unit <= layers; unit++) {
        bool is_due = unit >= step->done, ok = true;
        for (size_t i = starts[unit]; ok && unit < layers && i < starts[unit + 1]; i++)
            ok = pass_sublayer(p, &p->net->sublayers.at[i], is_due);
        if (is_due && unit == layers)
            ok = pass_head(p, divergences) && check_finite(p, divergences);
        if (!ok || (is_due && !tsr_step_save(step, unit + 1)) ||
            !tsr_progress_of_steps(p->sc, counted, unit * unit, (unit + 1) * (unit + 1),
                                   step->total * step->total))
            return false;
    }
    return true;
}

static bool measure(prober *p, const tsr_calibration *calibration, double *divergences)
{
    if (!describe(p, calibration) ||
        !tsr_allocate_all(p->sc, in_f32(calibration->resources), allocate, p))
        return false;
    take_tokens(p, calibration->windows);
    tsr_step *step =
        tsr_step_new(p->sc, calibration->work, "probing", p->model->dims.layers + 1, "stages");
    memset(divergences, 0, p->groups->count * sizeof *divergences);
    tsr_step_add_result(step, divergences, p->groups->count * sizeof *divergences);
    tsr_hidden_states_keep(&p->streams, step);
    return tsr_engine_start(p->engine, p->all.length) &&
           tsr_engine_start(p->outer_engine, p->all.length) && tsr_step_resume(step) &&
           walk(p, step, divergences);
}

bool tsr_sensitivities_measure(tsr_scope *sc, const tsr_model *model, const tsr_model *changed,
                               const tsr_matrix_groups *groups, const tsr_calibration *calibration,
                               double *divergences)
{
    prober p = {tsr_scope_child(sc), .original = model, .changed = changed, .groups = groups};
    bool ok = measure(&p, calibration, divergences);
    tsr_scope_free(p.sc);
    return ok;
}
