/* The walk's memory, its way through the model, and its step for the published methods. */
#include "compress/layerwise/layerwise.h"

#include "base/checked.h"
#include "base/context.h"
#include "engine/weight_io.h"
#include "solve/ranks.h"

static bool runs_model(const tsr_layerwise *w)
{
    return w->heals || tsr_compress_needs_data(w->spec);
}

/* ---- Memory --------------------------------------------------------------------------------- */

/* For one linear layer's moments; and the most that gathering or solving takes beside them. */
typedef struct {
    uint64_t moments, rest;
} work_size;

static work_size work_for(const tsr_layerwise *w, size_t inputs, size_t outputs, size_t targets)
{
    tsr_moments_shape shape = tsr_layerwise_moments(w, inputs, targets);
    size_t rows = tsr_min(tsr_sequences_tokens(w->windows), w->backend->batch_rows);
    uint64_t solving =
        tsr_add(tsr_solver_bytes(inputs, outputs, shape.has_gram), tsr_matrix_bytes(1, outputs));
    if (w->spec->quantizer)
        solving = tsr_add(solving, tsr_rounding_bytes(inputs, outputs, w->spec->solver));
    uint64_t gathering = tsr_moments_add_bytes(shape, rows);
    if (w->heals && w->net->model->dims.experts) /* whose inputs are weighted first */
        gathering = tsr_add(gathering, tsr_matrix_bytes(rows, inputs));
    return (work_size){tsr_moments_bytes(shape), tsr_max(solving, gathering)};
}

/* Healing holds one linear layer's moments at a time, and the published methods a branch's. */
static uint64_t branch_work_bytes(const tsr_layerwise *w, const tsr_branch *branch)
{
    uint64_t moments = 0, most = 0, rest = 0;
    TSR_EACH(const tsr_linear, linear, &branch->linears) {
        const tsr_param *p = tsr_linear_param(branch, linear);
        work_size size =
            work_for(w, p->inputs, p->widest_part, linear->is_out_proj ? p->outputs : p->inputs);
        moments = tsr_add(moments, size.moments);
        rest = tsr_max(rest, size.rest);
        most = tsr_max(most, tsr_add(size.moments, size.rest));
    }
    return w->heals ? most : tsr_add(moments, rest);
}

/* By the original, which is nowhere narrower. */
static uint64_t work_bytes(const tsr_layerwise *w)
{
    const tsr_arch *arch = w->original->arch;
    work_size head = work_for(w, arch->embedding_width,
                              tsr_min(arch->vocab, TSR_HEAD_ROWS_PER_SOLVE), arch->embedding_width);
    uint64_t most = w->heals || w->spec->quantizer ? tsr_add(head.moments, head.rest) : 0;
    size_t experts = w->original->model->dims.experts;
    if (w->heals && experts) {
        work_size router = work_for(w, arch->hidden, experts, arch->hidden);
        most = tsr_max(most, tsr_add(router.moments, router.rest));
    }
    TSR_EACH(const tsr_sublayer, s, &w->original->sublayers)
        TSR_EACH(const tsr_branch, branch, &s->branches)
            most = tsr_max(most, branch_work_bytes(w, branch));
    return most;
}

static uint64_t rounding_host_bytes(const tsr_layerwise *w)
{
    const tsr_arch *arch = w->original->arch;
    uint64_t most = tsr_rounding_host_bytes(arch->embedding_width,
                                            tsr_min(arch->vocab, TSR_HEAD_ROWS_PER_SOLVE));
    TSR_EACH(const tsr_param_group *const, group, &w->original->groups)
        TSR_EACH(const tsr_param, p, &(*group)->params)
            most = tsr_max(most, tsr_rounding_host_bytes(p->inputs, p->widest_part));
    return most;
}

static tsr_engine *allocate_engine(tsr_allocator *a, const tsr_layerwise *w, const tsr_network *net,
                                   bool keeps_outputs)
{
    tsr_engine_plan plan = {.keeps_outputs = keeps_outputs};
    tsr_engine_plan_for(&plan, net, w->backend, w->cut.batches);
    return tsr_engine_allocate(a, net, plan);
}

static void allocate(tsr_allocator *a, void *arg)
{
    tsr_layerwise *w = arg;
    size_t tokens = tsr_sequences_tokens(w->windows);
    w->work = tsr_allocate_workspace(a, work_bytes(w));
    tsr_allocator_count_host(a, tsr_max(TSR_WEIGHT_IO_BYTES, TSR_RANKS_BYTES) +
                                    tokens * sizeof *w->windows.tokens);
    if (w->spec->quantizer)
        tsr_allocator_count_host(a, rounding_host_bytes(w));
    if (w->spec->hidden) /* the whole basis, of which the rotation's is a part */
        tsr_allocator_count_host(
            a, tsr_matrix_bytes(w->original->arch->hidden, w->original->arch->hidden));
    if (!runs_model(w))
        return;

    const tsr_network *reference = w->heals ? w->original : w->net;
    tsr_batches batches = tsr_batches_of(a->sc, w->backend, w->windows);
    w->cut = (tsr_runner){NULL, &w->cut_hidden, batches};
    w->cut.engine = allocate_engine(a, w, w->net, false);
    w->reference = (tsr_runner){w->cut.engine, &w->reference_hidden, batches};
    tsr_hidden_states_allocate(a, &w->cut_hidden, tokens, w->net->width);
    bool is_sequential = !w->heals && tsr_compress_is_sequential(w->spec);
    if (!is_sequential)
        tsr_hidden_states_allocate(a, &w->reference_hidden, tokens, reference->width);
    if (w->heals) {
        w->reference.engine =
            allocate_engine(a, w, reference, tsr_arch_norms_outputs(reference->arch));
        tsr_heal_allocate(a, w);
    }
    if (w->heals || is_sequential)
        tsr_layerwise_allocate_saved_inputs(a, w);
}

tsr_footprint tsr_compress_footprint(tsr_scope *sc, const tsr_network *original,
                                     const tsr_network *cut, const tsr_compress_spec *spec,
                                     const tsr_calibration *calibration, bool heals)
{
    tsr_layerwise w = {.backend = calibration->resources.backend,
                       .spec = spec,
                       .heals = heals,
                       .net = cut,
                       .original = original,
                       .windows = tsr_sequences_share(sc, calibration->windows)};
    return tsr_footprint_of(sc, calibration->resources, allocate, &w);
}

/* ---- A sublayer, as the published methods cut it -------------------------------------------- */

/* One pass gives the moments of all its linear layers. `goes_on` if its output is needed. The last
 * is solved for first, since it may leave factors for the one before. */
static bool cut_branch(tsr_scope *sc, tsr_layerwise *w, const tsr_sublayer *s,
                       const tsr_branch *branch, bool goes_on)
{
    size_t count = branch->linears.count;
    tsr_linear_job *jobs = TSR_ARRAY(sc, tsr_linear_job, count);
    tsr_branch_moments o = {w->backend, branch, TSR_ARRAY(sc, tsr_moments, count), w->work,
                            w->solving.precision};
    const tsr_linear *last = NULL; /* that is cut */
    float *passed_factors =
        TSR_ARRAY(sc, float, tsr_linear_param(branch, tsr_branch_out_proj(branch))->inputs);
    for (size_t i = 0; i < count; i++) {
        const tsr_linear *linear = &branch->linears.at[i];
        jobs[i] = tsr_linear_job_for(w, s, branch, linear);
        if (!tsr_linear_job_cuts(&jobs[i]))
            continue;
        jobs[i].passed_factors = jobs[0].quantizer ? passed_factors : NULL;
        size_t inputs = tsr_linear_param(branch, linear)->inputs;
        o.moments[i] = tsr_moments_take(w->backend, &o.work, tsr_layerwise_moments(w, inputs, 0));
        last = linear;
    }
    tsr_hook hook = {tsr_branch_moments_add, &o, .stop_at = goes_on ? NULL : last};
    if (runs_model(w) && (goes_on || last) && !tsr_run_branch(w->reference, s, branch, &hook))
        return false;
    for (size_t i = count; i--;)
        if (tsr_linear_job_cuts(&jobs[i]) && !tsr_solve_linear(w, &jobs[i], &o.moments[i], o.work))
            return false;
    return true;
}

static bool cut_branches(tsr_layerwise *w, const tsr_sublayer *s, bool goes_on)
{
    tsr_scope *tmp = tsr_scope_child(w->tmp);
    bool ok = true;
    for (size_t i = 0; ok && i < s->branches.count; i++) {
        ok = cut_branch(tmp, w, s, &s->branches.at[i], goes_on);
        tsr_scope_free(tmp);
    }
    return ok;
}

/* As tsr_heal_sublayer. It `starts_block` if no earlier sublayer of its block was visited. */
static bool cut_sublayer(tsr_layerwise *w, const tsr_sublayer *s, size_t next, bool starts_block)
{
    if (!runs_model(w))
        return cut_branches(w, s, false);
    if (tsr_compress_is_sequential(w->spec))
        return tsr_round_sublayer_in_turn(w, s, next);
    const tsr_sublayer *following = w->net->sublayers.at + next;
    bool goes_on = next < w->net->sublayers.count && following->layer == s->layer &&
                   tsr_layerwise_cuts(w, following);
    if (goes_on || tsr_layerwise_cuts(w, s)) {
        if (starts_block &&
            !tsr_hidden_states_copy(&w->reference_hidden, &w->cut_hidden, w->cut.batches))
            return false;
        if (!tsr_run_begin(w->reference, s) || !cut_branches(w, s, goes_on))
            return false;
        if (goes_on && !tsr_run_end(w->reference, s))
            return false;
    }
    bool is_last_block = s->layer + 1 == w->net->arch->layer_count;
    return is_last_block || tsr_run_sublayers(w->cut, s->index, next);
}

/* The published methods gather nothing for the head, and leave it to plain rounding. */
static bool round_head(tsr_layerwise *w)
{
    tsr_linear_job job = tsr_head_job(w);
    if (!job.quantizer)
        return true;
    tsr_workspace work = w->work;
    tsr_moments m = tsr_moments_take(w->backend, &work,
                                     (tsr_moments_shape){.inputs = w->net->arch->embedding_width});
    job.quantizer = &tsr_quantizer_imatrix;
    return tsr_solve_linear(w, &job, &m, work);
}

/* ---- Through the model ---------------------------------------------------------------------- */

static size_t next_kept(const tsr_network *net, size_t index)
{
    while (index < net->sublayers.count && !net->sublayers.at[index].branches.count)
        index++;
    return index;
}

static bool may_change_embedding(const tsr_compress_spec *spec)
{
    return spec->hidden || spec->quantizer;
}

/* The first sublayer that is cut or dropped, or that comes just before one that is dropped. */
static size_t first_changed(const tsr_layerwise *w)
{
    const tsr_compress_spec *spec = w->spec;
    size_t last_kept = 0;
    TSR_EACH(const tsr_sublayer, s, &w->net->sublayers) {
        if (may_change_embedding(spec) || (spec->dropped && spec->dropped[tsr_sublayer_flag(s)]))
            break;
        if (s->branches.count)
            last_kept = s->index;
        if (tsr_layerwise_cuts(w, s) || (s->router && spec->experts.count))
            break;
    }
    return last_kept;
}

/* Up to there the two models compute the same. */
static bool run_up_to(const tsr_layerwise *w, size_t first)
{
    if (!tsr_run_embedding(w->cut, w->windows.tokens) || !tsr_run_sublayers(w->cut, 0, first))
        return false;
    if (!w->heals)
        return true;
    if (first == 0)
        return tsr_run_embedding(w->reference, w->windows.tokens);
    return tsr_hidden_states_copy(&w->reference_hidden, &w->cut_hidden, w->cut.batches);
}

/* The head counts as a part of the last block. */
static bool walk(tsr_layerwise *w)
{
    const tsr_sublayer *sublayers = w->net->sublayers.at;
    tsr_step *step = w->step;
    size_t first = first_changed(w), end = w->net->sublayers.count;
    if (!step->done && runs_model(w) && !run_up_to(w, first))
        return false;
    bool starts_block = true;
    for (size_t at = first, next; at < end; at = next) {
        const tsr_sublayer *s = &sublayers[at];
        next = next_kept(w->net, at + 1);
        bool is_due = s->layer >= step->done,
             ends_block = next < end && sublayers[next].layer > s->layer, ok = true;
        if (is_due && w->heals)
            ok = tsr_heal_sublayer(w, s, next, at > first || may_change_embedding(w->spec));
        else if (is_due)
            ok = cut_sublayer(w, s, next, starts_block);
        if (ok && is_due && ends_block)
            ok = tsr_step_save(step, sublayers[next].layer);
        if (!ok || !tsr_progress_of_steps(w->sc, w->windows, at - first, next - first, end - first))
            return false;
        starts_block = ends_block;
    }
    return (w->heals ? tsr_heal_head(w) : round_head(w)) && tsr_step_save(step, step->total);
}

/* ---- From start to end ---------------------------------------------------------------------- */

static bool start(tsr_layerwise *w, const tsr_model *original, tsr_resources resources)
{
    size_t length = w->windows.length;
    w->original = tsr_network_new(w->tmp, original, length, NULL);
    if (!w->original)
        return false;
    w->net = tsr_network_new(w->tmp, w->model, length, w->spec->dropped);
    if (!w->net || !tsr_allocate_all(w->tmp, resources, allocate, w))
        return false;
    w->kept = tsr_kept_new(w->sc, w->model);
    w->codes = TSR_ARRAY(w->tmp, tsr_code_pieces, w->model->tensors.count);
    if (runs_model(w) && !tsr_engine_start(w->cut.engine, length))
        return false;
    if (!w->heals)
        return true;
    tsr_heal_start(w);
    w->followed = tsr_model_keep_experts(w->tmp, original, w->spec->experts);
    return w->followed && tsr_engine_start(w->reference.engine, length);
}

/* Between two blocks, all that the walk has is its log, its counts and its hidden states. */
static bool resume(tsr_layerwise *w, tsr_work *work)
{
    tsr_step *step = tsr_step_new(w->tmp, work, w->heals ? "healing" : "cutting",
                                  w->model->dims.layers, "blocks");
    w->step = step;
    tsr_coverage_keep(w);
    tsr_step_add_result(step, &w->solving.redamped, sizeof w->solving.redamped);
    if (runs_model(w))
        tsr_hidden_states_keep(&w->cut_hidden, step);
    if (w->heals)
        tsr_hidden_states_keep(&w->reference_hidden, step);
    if (!tsr_step_add_log(step, w->sc) || !tsr_step_resume(step))
        return false;
    return tsr_layerwise_replay(w);
}

static void explain(const tsr_layerwise *w, const tsr_calibration *calibration)
{
    tsr_expert_coverage experts = tsr_coverage_explain(w);
    if (calibration->experts)
        *calibration->experts = experts;
    if (calibration->kept)
        *calibration->kept = w->kept;
    if (w->solving.redamped)
        tsr_note(w->sc, "singular", NULL, "%zu Hessians were singular, and were given more damping",
                 w->solving.redamped);
}

static bool run(tsr_layerwise *w, const tsr_model *original, const tsr_model *source,
                const tsr_calibration *calibration)
{
    w->windows = w->heals ? tsr_augment_tokens(w->tmp, calibration->windows, original->dims.vocab)
                          : tsr_sequences_share(w->sc, calibration->windows);
    if (!start(w, original, calibration->resources) || !resume(w, calibration->work))
        return false;
    tsr_progress_start(w->sc, w->heals ? TSR_TASK_RUNNING " to heal" : TSR_TASK_RUNNING " to cut",
                       tsr_sequences_tokens(w->windows));
    if (w->step->done < w->step->total && !walk(w))
        return false;
    if (!tsr_layerwise_finish(w, source))
        return false;
    if (!calibration->is_trial)
        explain(w, calibration);
    return true;
}

static tsr_model *compress(tsr_scope *sc, tsr_scope *numeric_errors, const tsr_model *original,
                           const tsr_compress_spec *spec, const tsr_calibration *calibration,
                           bool heals)
{
    const tsr_model *source =
        tsr_model_keep_experts(sc, spec->hidden ? spec->rotation.model : original, spec->experts);
    if (!source)
        return NULL;
    tsr_resources resources = calibration->resources;
    tsr_layerwise w = {.sc = sc,
                       .tmp = tsr_scope_child(sc),
                       .backend = resources.backend,
                       .spec = spec,
                       .heals = heals,
                       .model = tsr_type_plan_outline(sc, &spec->types, source),
                       .solving = {resources.backend, resources.precision, numeric_errors, 0}};
    bool ok = (!spec->solver && !spec->quantizer && !runs_model(&w)) ||
              run(&w, original, source, calibration);
    tsr_scope_free(w.tmp);
    return ok ? w.model : NULL;
}

tsr_model *tsr_compress(tsr_scope *sc, const tsr_model *original, const tsr_compress_spec *spec,
                        const tsr_calibration *calibration)
{
    return compress(sc, sc, original, spec, calibration, false);
}

bool tsr_compress_healed(tsr_scope *sc, const tsr_model *original, const tsr_compress_spec *spec,
                         const tsr_calibration *calibration, tsr_model **healed)
{
    tsr_scope *numeric_errors = tsr_scope_muted(sc);
    *healed = compress(sc, numeric_errors, original, spec, calibration, true);
    const tsr_finding *cause = tsr_context_error(tsr_scope_context(numeric_errors));
    if (cause && !calibration->is_trial)
        tsr_warn(sc, "not-healed", cause->path,
                 "healing broke down, so the cut is left unhealed: %s" TSR_FIX "%s", cause->message,
                 cause->fix);
    bool ok = *healed || cause;
    tsr_scope_free(numeric_errors);
    return ok;
}
