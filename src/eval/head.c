/* From a group's last hidden states to its losses and divergences. The head goes through in parts,
 * so no token's logits are ever held whole. */
#include "eval/evaluator.h"

#include <math.h>

#include "base/checked.h"

/* Returns a part's logits for the tokens that both sides have. */
static tsr_matrix logits_of(const tsr_evaluator *ev, const tsr_eval_side *s, size_t part,
                            const tsr_batch *batch)
{
    tsr_matrix all =
        tsr_engine_logits(s->engine, part, s->logits, tsr_hidden_states_get(&s->hidden, batch));
    return tsr_matrix_columns(all, 0,
                              tsr_min(all.columns, ev->vocab - part * ev->backend->head_rows));
}

static tsr_batch batch_from(const tsr_evaluator *ev, size_t first)
{
    return (tsr_batch){tsr_min(ev->backend->batch_rows, tsr_sequences_tokens(ev->group) - first),
                       .first = first};
}

static tsr_logit_part part_of(const tsr_evaluator *ev, size_t part, const tsr_batch *batch)
{
    tsr_logit_part logits = {logits_of(ev, &ev->sides[0], part, batch),
                             .first_token = part * ev->backend->head_rows,
                             .targets = ev->targets + batch->first};
    if (ev->side_count == 2)
        logits.base_logits = logits_of(ev, &ev->sides[1], part, batch);
    return logits;
}

size_t tsr_evaluator_head_parts(const tsr_evaluator *ev)
{
    return tsr_ceil_div(ev->vocab, ev->backend->head_rows);
}

bool tsr_evaluator_run_head_part(const tsr_evaluator *ev, size_t part)
{
    if (part == 0)
        memset(ev->stats, 0, tsr_sequences_tokens(ev->group) * sizeof *ev->stats);
    for (tsr_batch b = batch_from(ev, 0); b.rows; b = batch_from(ev, b.first + b.rows)) {
        tsr_logit_part logits = part_of(ev, part, &b);
        if (!tsr_logit_stats_add(ev->backend, ev->stats + b.first, &logits))
            return false;
    }
    return true;
}

static bool run_padding(const tsr_evaluator *ev, const tsr_eval_side *s)
{
    size_t head_rows = ev->backend->head_rows;
    memset(s->padding, 0, tsr_sequences_tokens(ev->group) * sizeof *s->padding);
    for (size_t token = ev->vocab; token < s->net->arch->vocab;) {
        size_t part = token / head_rows, skipped = token % head_rows;
        for (tsr_batch b = batch_from(ev, 0); b.rows; b = batch_from(ev, b.first + b.rows)) {
            tsr_matrix all = tsr_engine_logits(s->engine, part, s->logits,
                                               tsr_hidden_states_get(&s->hidden, &b));
            tsr_logit_part logits = {tsr_matrix_columns(all, skipped, all.columns - skipped),
                                     .first_token = token - ev->vocab,
                                     .targets = ev->targets + b.first};
            if (!tsr_logit_stats_add(ev->backend, s->padding + b.first, &logits))
                return false;
        }
        token = (part + 1) * head_rows;
    }
    return true;
}

/* Probabilities are known only once the whole head has been through, so it goes through again. */
static bool add_acceptance(const tsr_evaluator *ev)
{
    for (size_t part = 0; part < tsr_evaluator_head_parts(ev); part++) {
        size_t sequence = 0;
        for (tsr_batch b = batch_from(ev, 0); b.rows; b = batch_from(ev, b.first + b.rows)) {
            tsr_logit_part logits = part_of(ev, part, &b);
            if (!tsr_softmax_overlaps(ev->backend, ev->overlaps, ev->stats + b.first, &logits))
                return false;
            for (size_t row = 0; row < b.rows; row++) {
                bool is_last = b.first + row + 1 == tsr_sequence_start(ev->group, sequence + 1);
                ev->result->acceptance += is_last ? 0 : ev->overlaps[row];
                sequence += is_last;
            }
        }
    }
    return true;
}

static double log_partition(const tsr_logit_stats *stats, size_t model)
{
    return stats->of[model].max + log(stats->of[model].sum);
}

double tsr_logit_stats_divergence(const tsr_logit_stats *stats)
{
    return stats->divergence / stats->of[1].sum - log_partition(stats, 1) + log_partition(stats, 0);
}

static double loss_of(const tsr_evaluator *ev, size_t model, size_t token)
{
    const tsr_logit_stats *stats = &ev->stats[token], *padding = ev->sides[model].padding;
    double total = log_partition(stats, model);
    if (padding) {
        double rest = log_partition(&padding[token], 0);
        total = fmax(total, rest) + log1p(exp(-fabs(total - rest)));
    }
    return total - stats->of[model].target;
}

static void add_prediction(const tsr_evaluator *ev, size_t token)
{
    tsr_eval_result *result = ev->result;
    const tsr_logit_stats *stats = &ev->stats[token];
    result->loss += loss_of(ev, 0, token);
    if (ev->side_count == 1)
        return;
    result->base_loss += loss_of(ev, 1, token);
    result->divergence += tsr_logit_stats_divergence(stats);
    result->agreement += stats->of[0].argmax == stats->of[1].argmax;
}

bool tsr_evaluator_add_group(const tsr_evaluator *ev)
{
    for (const tsr_eval_side *s = ev->sides; s < ev->sides + ev->side_count; s++)
        if (s->padding && !run_padding(ev, s))
            return false;
    tsr_error *worst = &ev->result->logits;
    for (size_t i = 0, token = 0; i < ev->group.count; i++) {
        for (size_t left = tsr_sequence_length(ev->group, i); left--; token++) {
            worst->max_abs_diff = fmaxf(worst->max_abs_diff, ev->stats[token].error.max_abs_diff);
            worst->max_abs = fmaxf(worst->max_abs, ev->stats[token].error.max_abs);
            if (left)
                add_prediction(ev, token);
        }
    }
    return !ev->is_full || ev->side_count == 1 || add_acceptance(ev);
}
