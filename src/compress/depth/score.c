/* LLM-Drop's similarities (He et al., 2024), all kinds in one pass. */
#include "compress/depth/score.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/team.h"

typedef struct {
    tsr_scope *sc;
    tsr_backend *backend;
    const tsr_network *net;
    tsr_sequences windows; /* this rank's */
    size_t tokens;         /* of all ranks */
    size_t run_length;

    tsr_runner runner;
    tsr_hidden_states hidden, mlp_input;
    tsr_hidden_states *block_inputs; /* of the last blocks, in turn */
    size_t block_input_count;
    float *dots; /* [3, batch rows] */

    tsr_expert_use *experts; /* or NULL */
    bool wants_saliency;
} scorer;

static void allocate(tsr_allocator *a, void *arg)
{
    scorer *s = arg;
    size_t tokens = tsr_sequences_tokens(s->windows), width = s->net->width;
    tsr_engine_plan plan = {0};
    s->runner = (tsr_runner){NULL, &s->hidden, tsr_batches_of(a->sc, s->backend, s->windows)};
    tsr_engine_plan_for(&plan, s->net, s->backend, s->runner.batches);
    s->runner.engine = tsr_engine_allocate(a, s->net, plan);
    tsr_hidden_states_allocate(a, &s->hidden, tokens, width);
    tsr_hidden_states_allocate(a, &s->mlp_input, tokens, width);
    s->block_input_count = tsr_max(1, s->run_length);
    s->block_inputs = TSR_ARRAY(a->sc, tsr_hidden_states, s->block_input_count);
    for (size_t i = 0; i < s->block_input_count; i++)
        tsr_hidden_states_allocate(a, &s->block_inputs[i], tokens, width);
    s->dots = tsr_allocate_host(a, 3 * s->backend->batch_rows, sizeof *s->dots);
    tsr_allocator_count_host(a, s->tokens * sizeof *s->windows.tokens);
}

static scorer scorer_for(tsr_scope *sc, const tsr_network *net, const tsr_calibration *calibration,
                         size_t run_length)
{
    return (scorer){sc,
                    calibration->resources.backend,
                    net,
                    tsr_sequences_share(sc, calibration->windows),
                    tsr_sequences_tokens(calibration->windows),
                    .run_length = run_length};
}

tsr_footprint tsr_scores_footprint(tsr_scope *sc, const tsr_network *net,
                                   const tsr_calibration *calibration, size_t run_length)
{
    scorer s = scorer_for(sc, net, calibration, run_length);
    return tsr_footprint_of(sc, calibration->resources, allocate, &s);
}

/* Collective: the mean cosine between earlier hidden states and the present ones. */
static bool compare(const scorer *s, const tsr_hidden_states *earlier, double *mean)
{
    tsr_backend *be = s->backend;
    size_t hidden = s->net->arch->hidden;
    float *aa = s->dots, *bb = aa + be->batch_rows, *ab = bb + be->batch_rows;
    *mean = 0;
    TSR_EACH(const tsr_batch, batch, &s->runner.batches) {
        tsr_matrix a = tsr_matrix_columns(tsr_hidden_states_get(earlier, batch), 0, hidden),
                   b = tsr_matrix_columns(tsr_hidden_states_get(&s->hidden, batch), 0, hidden);
        tsr_row_dots(be, aa, a, a);
        tsr_row_dots(be, bb, b, b);
        if (!tsr_row_dots(be, ab, a, b))
            return false;
        for (size_t row = 0; row < batch->rows; row++) {
            double lengths = sqrt((double)aa[row] * bb[row]);
            *mean += (lengths == 0 ? 0 : ab[row] / lengths) / (double)s->tokens;
        }
    }
    return tsr_team_sum(s->sc, mean, 1);
}

static bool run_sublayer(const scorer *s, const tsr_sublayer *sublayer)
{
    if (!s->experts || !sublayer->router)
        return tsr_run_sublayer(s->runner, sublayer);
    tsr_use_meter meter = {s->runner, s->backend, s->net->model,
                           s->tokens, s->dots,    s->wants_saliency};
    return tsr_expert_use_measure(s->sc, &meter, sublayer,
                                  s->experts + sublayer->layer * sublayer->router->experts);
}

/* Keeps the sublayer's input in `input`. Those up to `end` count as a part of it. */
static bool score_sublayer(const scorer *s, const tsr_sublayer *sublayer, size_t end,
                           const tsr_hidden_states *input, double *score)
{
    if (!tsr_hidden_states_copy(input, &s->hidden, s->runner.batches))
        return false;
    for (size_t index = sublayer->index; index < end; index++)
        if (!run_sublayer(s, &s->net->sublayers.at[index]))
            return false;
    *score = NAN;
    return !sublayer->branches.count || compare(s, input, score);
}

static bool score_block(const scorer *s, size_t layer, const tsr_scores *scores)
{
    const tsr_sublayer *attention = &s->net->sublayers.at[s->net->block_starts[layer]],
                       *mlp = attention + 1;
    const tsr_hidden_states *input = &s->block_inputs[layer % s->block_input_count];
    if (layer == 0 && !tsr_run_embedding(s->runner, s->windows.tokens))
        return false;
    if (!score_sublayer(s, attention, mlp->index, input, &scores->attn[layer]) ||
        !score_sublayer(s, mlp, s->net->block_starts[layer + 1], &s->mlp_input,
                        &scores->mlp[layer]))
        return false;
    if (!compare(s, input, &scores->block[layer]))
        return false;
    if (!isfinite(scores->block[layer]))
        return tsr_fail(s->sc, "not-finite", s->net->model->path,
                        "the output of block %zu is NaN or infinite" TSR_FIX
                        "look for the cause with `tonsor doctor --deep`",
                        layer);
    if (!attention->branches.count && !mlp->branches.count)
        scores->block[layer] = NAN;

    scores->run[layer] = NAN;
    if (!s->run_length || layer + 1 < s->run_length)
        return true;
    size_t start = layer + 1 - s->run_length;
    return compare(s, &s->block_inputs[start % s->run_length], &scores->run[start]);
}

static bool score_blocks(scorer *s, tsr_step *step, const tsr_scores *scores)
{
    for (size_t i = 0; i < s->run_length; i++)
        tsr_hidden_states_keep(&s->block_inputs[i], step);
    tsr_hidden_states_keep(&s->hidden, step);
    if (!tsr_engine_start(s->runner.engine, s->windows.length) || !tsr_step_resume(step))
        return false;
    tsr_progress_start(s->sc, TSR_TASK_RUNNING " to score", tsr_sequences_tokens(s->windows));
    for (size_t layer = 0; layer < step->total; layer++) {
        bool is_due = layer >= step->done;
        if (is_due && (!score_block(s, layer, scores) || !tsr_step_save(step, layer + 1)))
            return false;
        if (!tsr_progress_of_steps(s->sc, s->windows, layer, layer + 1, step->total))
            return false;
    }
    return true;
}

/* Each pass of a job skips more than the last. */
static const char *pass_name(tsr_scope *sc, const bool *skipped, size_t sublayers)
{
    size_t count = 0;
    for (size_t i = 0; skipped && i < sublayers; i++)
        count += skipped[i];
    return count ? tsr_format(sc, "scoring-%zu", count) : "scoring";
}

typedef struct {
    const bool *skipped;
    size_t run_length;
    bool of_experts, wants_saliency;
} request;

static bool measure(tsr_scope *sc, const tsr_model *model, const tsr_calibration *calibration,
                    request r, tsr_scores *scores)
{
    size_t layers = model->dims.layers, experts = r.of_experts ? layers * model->dims.experts : 0;
    double *all = TSR_ARRAY(sc, double, 4 * layers);
    *scores = (tsr_scores){all, all + layers, all + 2 * layers, all + 3 * layers,
                           experts ? TSR_ARRAY(sc, tsr_expert_use, experts) : NULL};

    tsr_scope *tmp = tsr_scope_child(sc);
    const tsr_network *net = tsr_network_new(tmp, model, calibration->windows.length, r.skipped);
    scorer s = scorer_for(tmp, net, calibration, r.run_length);
    s.experts = scores->experts;
    s.wants_saliency = r.wants_saliency;
    tsr_step *step =
        tsr_step_new(tmp, calibration->work,
                     pass_name(tmp, r.skipped, layers * TSR_SUBLAYERS_PER_BLOCK), layers, "blocks");
    tsr_step_add_result(step, all, 4 * layers * sizeof *all);
    if (experts)
        tsr_step_add_result(step, s.experts, experts * sizeof *s.experts);
    bool ok = net && tsr_allocate_all(tmp, calibration->resources, allocate, &s);
    ok = ok && score_blocks(&s, step, scores);
    tsr_scope_free(tmp);
    return ok;
}

bool tsr_scores_measure(tsr_scope *sc, const tsr_model *model, const tsr_calibration *calibration,
                        const bool *skipped, size_t run_length, tsr_scores *scores)
{
    return measure(sc, model, calibration, (request){skipped, .run_length = run_length}, scores);
}

bool tsr_scores_measure_with_experts(tsr_scope *sc, const tsr_model *model,
                                     const tsr_calibration *calibration, bool wants_saliency,
                                     tsr_scores *scores)
{
    return measure(sc, model, calibration,
                   (request){.of_experts = true, .wants_saliency = wants_saliency}, scores);
}
