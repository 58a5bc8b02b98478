/* Requests are sorted by their tokens and laid out as a prefix tree, so that whatever they share is
 * computed once: a context among its choices, and examples among a subject's items. As in
 * evaluate.c, a group of them goes through one block before the next is loaded.
 *
 * Nothing after the last attention mixes tokens. So from there on, only the rows that predict a
 * token of a continuation go further. */
#include "eval/likelihood.h"

#include <math.h>
#include <stdlib.h>

#include "base/checked.h"
#include "base/context.h"
#include "base/team.h"
#include "engine/engine.h"
#include "engine/prefix_tree.h"
#include "model/rope.h"

enum {
    GROUP_BATCHES = 32,
    GROUP_BYTES_PER_ROW = 256, /* of the lists in a group, while they grow */
};

/* ---- Requests ------------------------------------------------------------------------------- */

typedef struct {
    const tsr_likelihood_request **at;
    size_t count;
} request_list;

static size_t length_of(const tsr_likelihood_request *r)
{
    return r->context_length + r->continuation_length;
}

static uint32_t token_at(const tsr_likelihood_request *r, size_t position)
{
    return position < r->context_length ? r->context[position]
                                        : r->continuation[position - r->context_length];
}

static size_t shared_length(const tsr_likelihood_request *a, const tsr_likelihood_request *b)
{
    size_t length = a->context == b->context ? tsr_min(a->context_length, b->context_length) : 0,
           most = tsr_min(length_of(a), length_of(b));
    while (length < most && token_at(a, length) == token_at(b, length))
        length++;
    return length;
}

static int by_tokens(const void *left, const void *right)
{
    const tsr_likelihood_request *a = *(const tsr_likelihood_request *const *)left,
                                 *b = *(const tsr_likelihood_request *const *)right;
    size_t shared = shared_length(a, b);
    if (shared < length_of(a) && shared < length_of(b))
        return token_at(a, shared) < token_at(b, shared) ? -1 : 1;
    if (length_of(a) != length_of(b))
        return length_of(a) < length_of(b) ? -1 : 1;
    return (a > b) - (a < b);
}

/* The last token is only predicted, and takes no position. */
static size_t most_positions(request_list requests)
{
    size_t most = 0;
    for (size_t i = 0; i < requests.count; i++)
        most = tsr_max(most, length_of(requests.at[i]) - 1);
    return most;
}

/* ---- Groups --------------------------------------------------------------------------------- */

/* One token of a continuation. */
typedef struct {
    uint32_t token;
    uint32_t prediction; /* which one is to give it */
    float logit;         /* unless it is that prediction's target */
} term;

typedef struct {
    request_list requests;
    tsr_prefix_tree tree;
    tsr_batches batches;
    TSR_VEC(term) terms;

    /* For each prediction, its row of the tree, and the token of its first term. */
    TSR_VEC(uint32_t) rows, targets;
} group;

/* Along the previous request, `tokens` has its tokens, and `predictions` the prediction that each
 * makes, or UINT32_MAX. */
static void add_request(tsr_scope *sc, group *g, uint32_t *tokens, uint32_t *predictions)
{
    const tsr_likelihood_request *r = g->requests.at[g->requests.count];
    size_t shared = g->requests.count ? shared_length(g->requests.at[g->requests.count - 1], r) : 0;
    g->requests.count++;
    for (size_t position = shared; position < length_of(r); position++) {
        tokens[position] = token_at(r, position);
        predictions[position] = UINT32_MAX;
    }
    tsr_prefix_tree_add(sc, &g->tree, tokens, length_of(r) - 1);
    for (size_t position = r->context_length - 1; position + 1 < length_of(r); position++) {
        if (predictions[position] == UINT32_MAX) {
            predictions[position] = (uint32_t)g->rows.count;
            TSR_PUSH(sc, &g->rows, g->tree.path.at[position]);
            TSR_PUSH(sc, &g->targets, tokens[position + 1]);
        }
        TSR_PUSH(sc, &g->terms, (term){tokens[position + 1], .prediction = predictions[position]});
    }
}

typedef struct {
    tsr_scope *sc;
    const tsr_likelihood_job *job;
    const tsr_network *net;
    tsr_backend *backend;
    request_list own; /* this rank's, sorted */
    double *sums;     /* [job->count, 2]: the log-likelihood, and the tokens that are not greedy */

    size_t groups;
    uint64_t rows; /* of all groups */
    tsr_engine *engine;
    tsr_hidden_states hidden, predicting;
    tsr_matrix logits;      /* of one batch, and one part of the head */
    tsr_logit_stats *stats; /* for each prediction of a group */
} scorer;

/* Takes the first of the requests that are left; none once they are all taken. */
static group take_group(tsr_scope *sc, const scorer *s, request_list *left)
{
    group g = {.requests.at = left->at, .tree.cannot_go_back = s->net->delta};
    uint32_t *tokens = TSR_ARRAY(sc, uint32_t, s->net->positions + 1),
             *predictions = TSR_ARRAY(sc, uint32_t, s->net->positions + 1);
    size_t enough = GROUP_BATCHES * s->backend->batch_rows;
    while (g.requests.count < left->count && tsr_max(g.tree.tokens.count, g.terms.count) < enough)
        add_request(sc, &g, tokens, predictions);
    g.batches = tsr_prefix_tree_batches(sc, s->backend, &g.tree);
    *left = (request_list){left->at + g.requests.count, left->count - g.requests.count};
    return g;
}

/* ---- Running a group ------------------------------------------------------------------------ */

/* Progress counts whole tokens' worth of work, which is done in so many stages. */
static bool count_stage(const scorer *s, const group *g, size_t stage)
{
    uint64_t stages = s->net->sublayers.count, rows = g->tree.tokens.count;
    return tsr_progress_advance(s->sc, rows * (stage + 1) / stages - rows * stage / stages);
}

static bool run_to_last_sublayer(const scorer *s, const group *g)
{
    tsr_runner all = {s->engine, &s->hidden, g->batches};
    if (!tsr_run_embedding(all, g->tree.tokens.at))
        return false;
    for (size_t index = 0; index + 1 < s->net->sublayers.count; index++)
        if (!tsr_run_sublayers(all, index, index + 1) || !count_stage(s, g, index))
            return false;
    return true;
}

static tsr_batches gather_predicting(tsr_scope *sc, const scorer *s, const group *g)
{
    tsr_batches batches =
        tsr_batches_of(sc, s->backend, (tsr_sequences){.count = 1, .length = g->rows.count});
    TSR_EACH(const tsr_batch, batch, &batches) {
        tsr_batch chosen = {batch->rows, .tokens = g->rows.at + batch->first};
        tsr_copy(s->backend, tsr_hidden_states_claim(&s->predicting, batch),
                 tsr_hidden_states_get(&s->hidden, &chosen));
        tsr_hidden_states_put(&s->predicting, batch);
    }
    return batches;
}

/* Where choices part, one prediction serves several tokens, and its stats keep only one's logit. */
static bool fetch_other_logits(const scorer *s, const group *g, const tsr_batch *batch,
                               const tsr_logit_part *part)
{
    TSR_EACH(term, t, &g->terms) {
        size_t row = t->prediction - batch->first, column = t->token - part->first_token;
        if (row < batch->rows && column < part->logits.columns && t->token != part->targets[row] &&
            !tsr_download(s->backend, &t->logit, tsr_matrix_part(part->logits, row, 1, column, 1)))
            return false;
    }
    return true;
}

static bool run_head(const scorer *s, const group *g, tsr_batches batches)
{
    TSR_EACH(const tsr_batch, batch, &batches) {
        tsr_engine_final_norm(s->engine, tsr_hidden_states_get(&s->predicting, batch));
        tsr_hidden_states_put(&s->predicting, batch);
    }
    memset(s->stats, 0, g->rows.count * sizeof *s->stats);
    for (size_t part = 0; part < tsr_engine_head_parts(s->engine); part++) {
        TSR_EACH(const tsr_batch, batch, &batches) {
            tsr_matrix normed = tsr_hidden_states_get(&s->predicting, batch);
            tsr_logit_part logits = {tsr_engine_logits(s->engine, part, s->logits, normed),
                                     .first_token = part * s->backend->head_rows,
                                     .targets = g->targets.at + batch->first};
            if (!fetch_other_logits(s, g, batch, &logits) ||
                !tsr_logit_stats_add(s->backend, s->stats + batch->first, &logits))
                return false;
        }
    }
    return true;
}

static void add_up(const scorer *s, const group *g)
{
    const term *t = g->terms.at;
    for (size_t i = 0; i < g->requests.count; i++) {
        const tsr_likelihood_request *r = g->requests.at[i];
        double *sums = s->sums + 2 * (r - s->job->requests);
        for (size_t k = 0; k < r->continuation_length; k++, t++) {
            const tsr_logit_stats *stats = &s->stats[t->prediction];
            double logit =
                t->token == g->targets.at[t->prediction] ? stats->of[0].target : t->logit;
            sums[0] += logit - stats->of[0].max - log(stats->of[0].sum);
            sums[1] += stats->of[0].argmax != t->token;
        }
    }
}

static bool run_group(tsr_scope *sc, const scorer *s, const group *g)
{
    if (!run_to_last_sublayer(s, g))
        return false;
    size_t last = s->net->sublayers.count - 1;
    tsr_runner predicting = {s->engine, &s->predicting, gather_predicting(sc, s, g)};
    if (!tsr_run_sublayers(predicting, last, last + 1) || !run_head(s, g, predicting.batches))
        return false;
    add_up(s, g);
    return count_stage(s, g, last);
}

/* Ranks meet after each group, so that none works on for long after another has failed. */
static bool run_groups(const scorer *s)
{
    tsr_scope *tmp = tsr_scope_child(s->sc);
    request_list left = s->own;
    for (uint64_t left_in_team = 1; left_in_team; tsr_scope_free(tmp)) {
        group g = take_group(tmp, s, &left);
        if (g.requests.count && !run_group(tmp, s, &g))
            return false;
        left_in_team = left.count;
        if (!tsr_team_sum_counts(s->sc, &left_in_team, 1))
            return false;
    }
    return true;
}

/* ---- Setting up ----------------------------------------------------------------------------- */

static void allocate(tsr_allocator *a, void *arg)
{
    scorer *s = arg;
    tsr_engine_plan plan = {.has_head = true};
    size_t predictions = 0, terms = 0;
    s->groups = s->rows = 0;
    tsr_scope *tmp = tsr_scope_child(a->sc);
    for (request_list left = s->own; left.count; s->groups++, tsr_scope_free(tmp)) {
        group g = take_group(tmp, s, &left);
        tsr_engine_plan_for(&plan, s->net, s->backend, g.batches);
        predictions = tsr_max(predictions, g.rows.count);
        terms = tsr_max(terms, g.terms.count);
        s->rows += g.tree.tokens.count;
    }
    /* The host's memory is not spent to save a reading of the weights, but a device's is. */
    plan.residency = s->backend->memory_bytes && s->groups > 1 ? TSR_KEEP_WHAT_FITS : TSR_KEEP_NONE;

    tsr_hidden_states_allocate(a, &s->hidden, plan.tokens, s->net->width);
    tsr_hidden_states_allocate(a, &s->predicting, predictions, s->net->width);
    s->logits = tsr_allocate_matrix(a, tsr_min(predictions, s->backend->batch_rows),
                                    tsr_min(s->backend->head_rows, s->net->arch->vocab));
    s->engine = tsr_engine_allocate(a, s->net, plan);
    s->stats = tsr_allocate_host(a, predictions, sizeof *s->stats);
    tsr_allocator_count_host(a, tsr_max(plan.tokens, terms) * GROUP_BYTES_PER_ROW);
    tsr_allocator_count_host(a, s->job->held_bytes +
                                    s->job->count * (sizeof(void *) + 2 * sizeof *s->sums));
}

/* `s` has only what is common to all the job's requests. */
static bool score(scorer s, request_list requests, uint64_t *rows)
{
    if (!requests.count)
        return true;
    qsort(requests.at, requests.count, sizeof(void *), by_tokens);
    tsr_share share = tsr_team_share(s.sc, requests.count);
    s.own = (request_list){requests.at + share.first, share.end - share.first};
    s.sc = tsr_scope_child(s.sc);
    bool ok = tsr_allocate_all(s.sc, s.job->resources, allocate, &s) &&
              tsr_engine_start(s.engine, most_positions(requests));
    if (ok)
        tsr_progress_start(s.sc, TSR_TASK_RUNNING, s.rows);
    ok = ok && run_groups(&s) && tsr_team_sum_counts(s.sc, &s.rows, 1);
    *rows += s.rows;
    tsr_scope_free(s.sc);
    return ok;
}

/* LongRoPE and dynamic scaling turn every token of a long sequence otherwise. */
static bool is_short(const tsr_network *net, const tsr_likelihood_request *r)
{
    TSR_EACH(const tsr_sublayer, s, &net->sublayers)
        if (s->spec->attention.rope && tsr_rope_is_long(s->spec->attention.rope, length_of(r) - 1))
            return false;
    return true;
}

/* They can share nothing with the long ones. Returns how many they are. */
static size_t put_short_first(const tsr_network *net, request_list requests)
{
    size_t count = 0;
    for (size_t i = 0; i < requests.count; i++) {
        const tsr_likelihood_request *r = requests.at[i];
        if (is_short(net, r)) {
            requests.at[i] = requests.at[count];
            requests.at[count++] = r;
        }
    }
    return count;
}

/* The embedding checks all the others. */
static bool check_last_token(tsr_scope *sc, const tsr_network *net, const tsr_likelihood_request *r)
{
    uint32_t token = r->continuation[r->continuation_length - 1];
    return token < net->arch->vocab ||
           tsr_fail(sc, "token-out-of-range", net->model->path,
                    "a choice has token %" PRIu32 ", and the head only %zu rows" TSR_FIX
                    "pass the model's own tokenizer with --tokenizer",
                    token, net->arch->vocab);
}

bool tsr_likelihoods(tsr_scope *sc, const tsr_likelihood_job *job, tsr_likelihood *results,
                     uint64_t *rows)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    request_list all = {tsr_alloc(tmp, job->count, sizeof(void *)), job->count};
    for (size_t i = 0; i < all.count; i++)
        all.at[i] = &job->requests[i];
    scorer s = {tmp, job, tsr_network_new(tmp, job->model, most_positions(all), NULL),
                job->resources.backend, .sums = TSR_ARRAY(tmp, double, 2 * all.count)};
    if (!s.net)
        return false;
    for (size_t i = 0; i < all.count; i++)
        if (!check_last_token(sc, s.net, all.at[i]))
            return false;
    size_t brief = put_short_first(s.net, all);
    if (!score(s, (request_list){all.at, brief}, rows) ||
        !score(s, (request_list){all.at + brief, all.count - brief}, rows) ||
        !tsr_team_sum(tmp, s.sums, 2 * all.count))
        return false;
    for (size_t i = 0; i < all.count; i++)
        results[i] = (tsr_likelihood){s.sums[2 * i], s.sums[2 * i + 1] == 0};
    tsr_scope_free(tmp);
    return true;
}
