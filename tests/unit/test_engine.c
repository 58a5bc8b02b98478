/* The engine's batches, routes and memory. */
#include "tiny_model.h"

#include <math.h>

#include "../backends/sealed.h"
#include "base/checked.h"
#include "engine/routing.h"
#include "engine/row_order.h"
#include "engine/sublayer.h"
#include "eval/evaluate.h"
#include "layout/open.h"

/* ---- Random models -------------------------------------------------------------------------- */

enum { LAYERS = 2, VOCAB = 50, HIDDEN = 24, HEADS = 4, KV_HEADS = 2, HEAD_DIM = 8 };
enum { FFN = 14, EXPERTS = 5, EXPERT_FFN = 10, BATCH_ROWS = 96 };

typedef enum { DENSE, MIXTURE } form;

static uint32_t draw(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 40);
}

/* They depend only on the name. A vector is a gain. */
static float *random_values(tsr_scope *sc, const char *name, size_t rows, size_t columns)
{
    uint64_t state = 0;
    for (const char *c = name; *c; c++)
        state = state * 131 + (unsigned char)*c;
    size_t count = rows * tsr_max(columns, 1);
    float *values = TSR_ARRAY(sc, float, count);
    for (size_t i = 0; i < count; i++)
        values[i] = ((float)draw(&state) * 0x1p-23F - 1) * 0.35F + (columns ? 0.0F : 1.0F);
    return values;
}

static void add_random(tsr_scope *sc, weights_file *f, const char *prefix, const char *module,
                       size_t rows, size_t columns)
{
    const char *name = tsr_format(sc, "%s%s.weight", prefix, module);
    add_tensor(sc, f, name, rows, columns, random_values(sc, name, rows, columns));
}

static void add_mlp(tsr_scope *sc, weights_file *f, const char *mlp, size_t width)
{
    add_random(sc, f, mlp, "gate_proj", width, HIDDEN);
    add_random(sc, f, mlp, "up_proj", width, HIDDEN);
    add_random(sc, f, mlp, "down_proj", HIDDEN, width);
}

static void add_block(tsr_scope *sc, weights_file *f, size_t layer, form kind)
{
    const char *block = tsr_format(sc, "model.layers.%zu.", layer),
               *mlp = tsr_format(sc, "%smlp.", block);
    add_random(sc, f, block, "input_layernorm", HIDDEN, 0);
    add_random(sc, f, block, "self_attn.q_proj", HEADS * HEAD_DIM, HIDDEN);
    add_random(sc, f, block, "self_attn.k_proj", KV_HEADS * HEAD_DIM, HIDDEN);
    add_random(sc, f, block, "self_attn.v_proj", KV_HEADS * HEAD_DIM, HIDDEN);
    add_random(sc, f, block, "self_attn.o_proj", HIDDEN, HEADS * HEAD_DIM);
    add_random(sc, f, block, "self_attn.q_norm", HEAD_DIM, 0);
    add_random(sc, f, block, "self_attn.k_norm", HEAD_DIM, 0);
    add_random(sc, f, block, "post_attention_layernorm", HIDDEN, 0);
    if (kind == DENSE) {
        add_mlp(sc, f, mlp, FFN);
        return;
    }
    add_random(sc, f, mlp, "gate", EXPERTS, HIDDEN);
    for (size_t expert = 0; expert < EXPERTS; expert++)
        add_mlp(sc, f, tsr_format(sc, "%sexperts.%zu.", mlp, expert), EXPERT_FFN);
}

/* A Qwen3, or a Qwen3 MoE. */
static const tsr_model *random_model(tsr_scope *sc, form kind)
{
    const char *folder = temporary_folder(sc), *experts = "";
    if (kind != DENSE)
        experts = tsr_format(sc,
                             "\"num_experts\": %d, \"num_experts_per_tok\": 2, "
                             "\"norm_topk_prob\": true, \"moe_intermediate_size\": %d, ",
                             EXPERTS, EXPERT_FFN);
    const char *config =
        tsr_format(sc,
                   "{\"model_type\": \"%s\", %s\"num_hidden_layers\": %d, \"vocab_size\": %d, "
                   "\"hidden_size\": %d, \"intermediate_size\": %d, \"num_attention_heads\": %d, "
                   "\"num_key_value_heads\": %d, \"head_dim\": %d, \"tie_word_embeddings\": false}",
                   kind == DENSE ? "qwen3" : "qwen3_moe", experts, LAYERS, VOCAB, HIDDEN, FFN,
                   HEADS, KV_HEADS, HEAD_DIM);
    write_file(sc, folder, "config.json", tsr_bytes_of(config));

    weights_file f = {0};
    add_random(sc, &f, "model.", "embed_tokens", VOCAB, HIDDEN);
    for (size_t layer = 0; layer < LAYERS; layer++)
        add_block(sc, &f, layer, kind);
    add_random(sc, &f, "model.", "norm", HIDDEN, 0);
    add_random(sc, &f, "", "lm_head", VOCAB, HIDDEN);
    write_weights(sc, folder, &f);
    const tsr_model *model = tsr_model_open(sc, folder, &(tsr_read_options){0});
    assert_non_null(model);
    return model;
}

static tsr_sequences with_tokens(tsr_scope *sc, tsr_sequences s, uint64_t seed)
{
    uint32_t *tokens = TSR_ARRAY(sc, uint32_t, tsr_sequences_tokens(s));
    for (size_t i = 0; i < tsr_sequences_tokens(s); i++)
        tokens[i] = draw(&seed) % VOCAB;
    s.tokens = tokens;
    return s;
}

static tsr_sequences ragged_sequences(tsr_scope *sc)
{
    /* clang-format off */
    static const size_t lengths[] = {
        1, 2, BATCH_ROWS, 1, BATCH_ROWS + 1, 3, 1, 4, 1, 5, 2, 6, 5, 3, 5, 2 * BATCH_ROWS,
        BATCH_ROWS - 7, 7, 2 * BATCH_ROWS + 9, BATCH_ROWS - 1, 2, 1};
    /* clang-format on */
    size_t *offsets = TSR_ARRAY(sc, size_t, TSR_COUNT(lengths) + 1);
    tsr_sequences s = {.count = TSR_COUNT(lengths), .offsets = offsets};
    for (size_t i = 0; i < s.count; i++) {
        offsets[i + 1] = offsets[i] + lengths[i];
        s.length = tsr_max(s.length, lengths[i]);
    }
    return with_tokens(sc, s, 1);
}

/* It aborts if the engine reaches outside what it has allocated. */
static tsr_resources small_batches(tsr_scope *sc)
{
    tsr_backend *be = sealed_open(sc, 1 << 30);
    be->batch_rows = BATCH_ROWS;
    be->head_rows = 32;
    return (tsr_resources){.backend = be};
}

static tsr_eval_result evaluate(tsr_scope *sc, tsr_evaluation job)
{
    tsr_eval_result result;
    if (!tsr_evaluate(sc, &job, &result))
        fail_msg("%s", tsr_context_error(tsr_scope_context(sc))->message);
    return result;
}

/* ---- Batches and routes --------------------------------------------------------------------- */

static void batches_hold_every_token_once_and_in_order(tsr_scope *sc)
{
    tsr_sequences s = ragged_sequences(sc);
    tsr_batches batches = tsr_batches_of(sc, small_batches(sc).backend, s);
    size_t token = 0, sequence = 0;
    TSR_EACH(const tsr_batch, batch, &batches) {
        assert_int_equal(batch->first, token);
        assert_in_range(batch->rows, 1, BATCH_ROWS);
        TSR_EACH(const tsr_segment, segment, &batch->segments) {
            size_t length = tsr_sequence_length(s, sequence);
            assert_int_equal(batch->first + segment->first_row, token);
            assert_int_equal(tsr_sequence_start(s, sequence) + segment->position, token);
            assert_in_range(segment->position + segment->rows, 1, length);
            assert_int_equal(segment->capacity, length);
            /* A part of a sequence has the batch to itself, so its cache stays where it is. */
            assert_true(segment->rows == length || batch->segments.count == 1);
            token += segment->rows;
            sequence += segment->position + segment->rows == length;
        }
        assert_int_equal(batch->first + batch->rows, token);
    }
    assert_int_equal(sequence, s.count);
    assert_true(batches.count < s.count); /* short ones are packed */
}

/* Expert 0 is every token's, 1 is nobody's, and some routes to the others have no weight. */
static void each_expert_gets_its_tokens_in_order_and_in_even_batches(tsr_scope *sc)
{
    enum { TOKENS = 3 * BATCH_ROWS + 1, TOP_K = 2, ROUTES = TOKENS * TOP_K };
    tsr_router_spec spec = {.experts = EXPERTS, .top_k = TOP_K};
    tsr_routing r;
    tsr_routing_allocate(&(tsr_allocator){sc, .backend = small_batches(sc).backend}, &r, &spec,
                         TOKENS);
    uint64_t seed = 0;
    for (size_t i = 0; i < ROUTES; i++)
        r.routes[i] =
            (tsr_route){i % TOP_K ? 2 + draw(&seed) % 3 : 0, i % 6 == 1 ? 0 : 1.0F + (float)i};
    tsr_routing_sort(&r, &spec, TOKENS, BATCH_ROWS);

    for (uint32_t expert = 0; expert < EXPERTS; expert++) {
        const tsr_batch *batch = r.of_expert[expert].at;
        size_t count = r.of_expert[expert].count, row = 0, total = 0;
        for (size_t i = 0; i < ROUTES; i++) {
            if (r.routes[i].expert != expert || r.routes[i].weight == 0)
                continue;
            assert_int_equal(tsr_batch_token(batch, row), i / TOP_K);
            assert_true(batch->weights[row] == r.routes[i].weight);
            total++;
            row = (row + 1) % batch->rows;
            batch += row == 0;
        }
        assert_ptr_equal(batch, r.of_expert[expert].at + count);
        assert_int_equal(count, tsr_ceil_div(total, BATCH_ROWS));
        TSR_EACH(const tsr_batch, each, &r.of_expert[expert])
            assert_in_range(each->rows, total / count, tsr_ceil_div(total, count));
    }
}

enum { CHOICES = 8, CHOSEN = 3 };

static void expect_routes(tsr_router router, const float *logits, const tsr_route *wanted)
{
    float scores[CHOICES], work[2 * CHOICES];
    tsr_route routes[CHOSEN];
    tsr_choose_experts(&router, routes, memcpy(scores, logits, sizeof scores), work);
    for (size_t i = 0; i < CHOSEN; i++) {
        assert_int_equal(routes[i].expert, wanted[i].expert);
        assert_true(isnan(wanted[i].weight) ? isnan(routes[i].weight)
                                            : fabsf(routes[i].weight - wanted[i].weight) < 1e-6F);
    }
}

static void a_token_takes_the_best_experts_and_the_lower_of_equals(tsr_scope *sc)
{
    (void)sc;
    tsr_router_spec spec = {CHOICES, CHOSEN, .scale = 2, .logit_scale = 1};
    tsr_router router = {.spec = &spec};
    float logits[CHOICES] = {0, logf(3), 0, logf(3), 0, logf(7), logf(3), 0};
    expect_routes(router, logits, (tsr_route[]){{5, 0.7F}, {1, 0.3F}, {3, 0.3F}});
    spec.normalizes = true;
    expect_routes(router, logits, (tsr_route[]){{5, 14.0F / 13}, {1, 6.0F / 13}, {3, 6.0F / 13}});
    logits[2] = 200; /* which rounds every other score to 0 */
    expect_routes(router, logits, (tsr_route[]){{2, 2}, {5, 0}, {1, 0}});

    logits[7] = NAN;
    expect_routes(router, logits, (tsr_route[]){{7, NAN}, {2, NAN}, {5, NAN}});
}

/* The bias counts in the choice and not in the weights. */
static void a_token_chooses_within_the_best_groups(tsr_scope *sc)
{
    (void)sc;
    static const float scores[CHOICES] = {0.9F, 0.1F, 0.6F, 0.7F, 0.8F, 0.3F, 0.5F, 0.4F};
    float logits[CHOICES], bias[CHOICES] = {0};
    for (size_t i = 0; i < CHOICES; i++)
        logits[i] = logf(scores[i] / (1 - scores[i]));
    tsr_router_spec spec = {CHOICES,         CHOSEN,      .scale = 1,      .logit_scale = 1,
                            .sigmoid = true, .groups = 4, .top_groups = 2, .ranked_by = 1};
    tsr_router router = {&spec, .bias = bias};
    expect_routes(router, logits, (tsr_route[]){{0, 0.9F}, {4, 0.8F}, {5, 0.3F}});
    spec.ranked_by = 2;
    expect_routes(router, logits, (tsr_route[]){{4, 0.8F}, {3, 0.7F}, {2, 0.6F}});
    bias[7] = 0.6F;
    expect_routes(router, logits, (tsr_route[]){{7, 0.4F}, {3, 0.7F}, {2, 0.6F}});

    logits[1] = NAN; /* which may not hide in a group that is passed over */
    expect_routes(router, logits, (tsr_route[]){{1, NAN}, {7, 0.4F}, {0, 0.9F}});
}

/* ---- The order of a weight's outputs -------------------------------------------------------- */

static void outputs_are_sorted_within_periods_or_across_them(tsr_scope *sc)
{
    static const float stored[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
    static const float sorted[][TSR_COUNT(stored)] = {{1, 3, 2, 4, 0, 6, 8, 7, 9, 5},
                                                      {1, 3, 6, 8, 2, 4, 7, 9, 0, 5}};
    static const tsr_row_run runs[] = {{1, 2, 2}, {2, 2, 2}, {0, 1, 1}};
    for (size_t i = 0; i < 4; i++) {
        size_t axis = i / 2, count = TSR_COUNT(stored);
        const tsr_row_order *order = tsr_row_order_new(sc, runs, TSR_COUNT(runs), i % 2);
        const tsr_tensor *t = tsr_tensor_memory(
            sc, TSR_F32, axis ? TSR_MATRIX(1, count) : TSR_MATRIX(count, 1), stored);
        float found[TSR_COUNT(stored)];
        t = tsr_row_order_apply(sc, order, t, axis, false);
        assert_true(tsr_tensor_read(sc, t, 0, count, found));
        assert_memory_equal(found, sorted[i % 2], sizeof found);
        assert_true(
            tsr_tensor_read(sc, tsr_row_order_apply(sc, order, t, axis, true), 0, count, found));
        assert_memory_equal(found, stored, sizeof found);
    }
}

/* ---- The forward pass ----------------------------------------------------------------------- */

typedef struct {
    const tsr_network *net;
    tsr_residency residency;
    tsr_runner runner;
    tsr_hidden_states hidden;
    tsr_footprint dry, real;
} run;

static void allocate_run(tsr_allocator *a, void *arg)
{
    run *r = arg;
    tsr_engine_plan plan = {.residency = r->residency, .has_head = true};
    tsr_engine_plan_for(&plan, r->net, a->backend, r->runner.batches);
    r->runner.engine = tsr_engine_allocate(a, r->net, plan);
    r->runner.hidden = &r->hidden;
    tsr_hidden_states_allocate(a, &r->hidden, plan.tokens, r->net->width);
    *(a->is_dry ? &r->dry : &r->real) = a->footprint;
}

/* After the last block, as [tokens, HIDDEN]. */
static const float *hidden_states_of(tsr_scope *sc, tsr_resources resources, const tsr_model *model,
                                     tsr_sequences s)
{
    run r = {tsr_network_new(sc, model, s.length, NULL),
             .runner.batches = tsr_batches_of(sc, resources.backend, s)};
    assert_true(tsr_allocate_all(sc, resources, allocate_run, &r));
    assert_true(tsr_engine_start(r.runner.engine, s.length));
    assert_true(tsr_run_embedding(r.runner, s.tokens));
    assert_true(tsr_run_sublayers(r.runner, 0, r.net->sublayers.count));
    float *values = TSR_ARRAY(sc, float, tsr_sequences_tokens(s) * HIDDEN);
    TSR_EACH(const tsr_batch, batch, &r.runner.batches)
        assert_true(tsr_download(resources.backend, values + batch->first * HIDDEN,
                                 tsr_hidden_states_get(&r.hidden, batch)));
    return values;
}

/* Alone, each sequence is one batch of the CPU's. */
static void check_ragged(tsr_scope *sc, const tsr_model *model)
{
    tsr_sequences all = ragged_sequences(sc);
    tsr_resources packed = small_batches(sc),
                  whole = {.backend = tsr_backend_open(sc, &(tsr_engine_options){0})};
    const float *together = hidden_states_of(sc, packed, model, all);
    double total = 0;
    for (size_t i = 0; i < all.count; i++) {
        size_t start = tsr_sequence_start(all, i), length = tsr_sequence_length(all, i);
        tsr_sequences one = {all.tokens + start, 1, .length = length};
        const float *alone = hidden_states_of(sc, whole, model, one);
        for (size_t j = 0; j < length * HIDDEN; j++)
            assert_true(fabsf(together[start * HIDDEN + j] - alone[j]) < 1e-4F);
        if (length > 1)
            total += evaluate(sc, (tsr_evaluation){model, .sequences = one, whole}).loss *
                     (double)(length - 1);
    }
    double loss = evaluate(sc, (tsr_evaluation){model, .sequences = all, packed}).loss;
    assert_true(fabs(loss - total / (double)(tsr_sequences_tokens(all) - all.count)) < 1e-6);
}

static void a_sequence_does_not_depend_on_its_neighbours(tsr_scope *sc)
{
    check_ragged(sc, random_model(sc, DENSE));
    check_ragged(sc, random_model(sc, MIXTURE));
}

/* On a device with no byte more than the dry run asks for, which then has none to spare. */
static void the_dry_run_counts_what_is_allocated(tsr_scope *sc)
{
    tsr_sequences s = ragged_sequences(sc);
    const tsr_network *net = tsr_network_new(sc, random_model(sc, MIXTURE), s.length, NULL);
    for (tsr_residency residency = TSR_KEEP_NONE; residency <= TSR_KEEP_ALL; residency++) {
        tsr_resources resources = small_batches(sc);
        tsr_backend *be = resources.backend;
        run r = {net, residency, .runner.batches = tsr_batches_of(sc, be, s)};
        tsr_footprint f = tsr_footprint_of(sc, resources, allocate_run, &r);
        be->memory_bytes = f.backend_bytes + tsr_backend_overhead(be, f.longest).backend_bytes - 1;
        assert_false(tsr_allocate_all(sc, resources, allocate_run, &r));
        expect_error(sc, "too-little-memory", "at least");

        be->memory_bytes++;
        assert_true(tsr_allocate_all(sc, resources, allocate_run, &r));
        assert_memory_equal(&r.real, &r.dry, sizeof r.dry);
        assert_int_equal(r.hidden.tier, TSR_ON_HOST);
        assert_int_equal(tsr_engine_keeps_all_weights(r.runner.engine), residency == TSR_KEEP_ALL);
    }
}

static void weights_that_fail_to_load_fail_the_run(tsr_scope *sc)
{
    const char *folder = write_tiny_model(sc, 0);
    const tsr_model *model = tsr_model_open(sc, folder, &(tsr_read_options){0});
    assert_non_null(model);
    tsr_backend *be = tsr_backend_open(sc, &(tsr_engine_options){0});
    tsr_evaluation job = {model, .sequences = {(uint32_t[]){1, 2, 3}, 1, .length = 3},
                          .resources.backend = be};
    tsr_eval_result result;
    assert_true(tsr_evaluate(sc, &job, &result));

    assert_int_equal(truncate(tsr_path_join(sc, folder, "model.safetensors"), 0), 0);
    assert_false(tsr_evaluate(sc, &job, &result));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCOPED(batches_hold_every_token_once_and_in_order),
        SCOPED(each_expert_gets_its_tokens_in_order_and_in_even_batches),
        SCOPED(a_token_takes_the_best_experts_and_the_lower_of_equals),
        SCOPED(a_token_chooses_within_the_best_groups),
        SCOPED(outputs_are_sorted_within_periods_or_across_them),
        SCOPED(a_sequence_does_not_depend_on_its_neighbours),
        SCOPED(the_dry_run_counts_what_is_allocated),
        SCOPED(weights_that_fail_to_load_fail_the_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
