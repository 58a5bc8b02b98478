/* An engine's memory, and the tables that it needs before it runs. */
#include "engine/internal.h"

#include "backend/delta_rule.h"
#include "base/checked.h"
#include "tensor/verify.h"

enum { DESCRIPTION_BYTES_PER_TENSOR = 2048 };

uint64_t tsr_network_cache_bytes(const tsr_network *net, const tsr_backend *be, size_t capacity)
{
    return tsr_max(tsr_kv_cache_bytes(be, net->widest_attention, capacity),
                   net->delta ? tsr_delta_cache_bytes(net->delta) : 0);
}

void tsr_engine_plan_for(tsr_engine_plan *plan, const tsr_network *net, const tsr_backend *be,
                         tsr_batches batches)
{
    TSR_EACH(const tsr_batch, batch, &batches) {
        uint64_t bytes = 0;
        TSR_EACH(const tsr_segment, segment, &batch->segments)
            bytes = tsr_add(batch->shares_cache ? 0 : bytes,
                            tsr_network_cache_bytes(net, be, segment->capacity));
        plan->tokens = tsr_max(plan->tokens, batch->first + batch->rows);
        plan->segments = tsr_max(plan->segments, batch->segments.count);
        plan->cache_bytes = tsr_max(plan->cache_bytes, bytes);
    }
}

static void describe_head(tsr_scope *sc, tsr_engine *e, tsr_param_groups *groups)
{
    const tsr_model *model = e->net->model;
    tsr_weight_ref part = {.id = tsr_model_role(model, TSR_HEAD, 0)};
    for (; part.first < e->net->arch->vocab; part.first += part.count) {
        part.count = tsr_min(e->backend->head_rows, e->net->arch->vocab - part.first);
        tsr_param_group group = {.number = groups->count + e->head.count};
        tsr_param_group_add(sc, model, &group, &part, 1);
        TSR_PUSH(sc, &e->head, group);
    }
    TSR_EACH(const tsr_param_group, group, &e->head)
        TSR_PUSH(sc, groups, group);
}

static void allocate_weights(tsr_allocator *a, tsr_engine *e)
{
    const tsr_network *net = e->net;
    tsr_param_groups groups = {0};
    for (size_t i = 0; i < net->groups.count; i++)
        TSR_PUSH(a->sc, &groups, net->groups.at[i]);
    if (e->plan.has_head)
        describe_head(a->sc, e, &groups);
    e->params =
        tsr_params_allocate(a, net->model, net->arch, &groups, e->plan.residency, e->plan.trains);
    tsr_allocator_count_host(a, net->model->tensors.count * DESCRIPTION_BYTES_PER_TENSOR);
}

static const tsr_tensor *embedding_table(tsr_scope *sc, const tsr_model *model, tsr_role role)
{
    tsr_weight_ref ref = {.id = tsr_model_role(model, role, 0)};
    if (!ref.id.spec)
        return NULL;
    return tsr_tensor_cast(sc, tsr_weight_ref_get(sc, model, ref), TSR_F32,
                           tsr_model_name(sc, model, ref.id));
}

static void allocate_rope(tsr_allocator *a, tsr_engine *e, const tsr_rope_spec *spec)
{
    TSR_EACH(const tsr_rope, rope, &e->ropes)
        if (rope->spec == spec)
            return;
    size_t positions = e->net->positions, columns = 2 * spec->half;
    tsr_rope rope = {spec, .table = tsr_allocate_matrix(a, positions, columns)};
    if (e->plan.trains)
        rope.inverse = tsr_allocate_matrix(a, positions, columns);
    TSR_PUSH(a->sc, &e->ropes, rope);
    tsr_allocator_count_host(a, tsr_mul(positions, columns * sizeof(float)));
}

static uint64_t work_bytes(const tsr_sublayer *s, size_t rows, size_t hidden)
{
    uint64_t most = s->router ? tsr_matrix_bytes(rows, s->router->experts) : 0;
    if (tsr_param_group_find(&s->shared, TSR_ROUTER_NORM) != TSR_NO_PARAM)
        most += tsr_matrix_bytes(rows, hidden);
    TSR_EACH(const tsr_branch, branch, &s->branches) {
        uint64_t bytes = 0;
        TSR_EACH(const size_t, width, &branch->work_widths)
            bytes = tsr_add(bytes, tsr_matrix_bytes(rows, *width));
        most = tsr_max(most, bytes);
    }
    return most;
}

/* Returns the bytes of work matrices that a backward pass takes, from the forward pass's. */
static uint64_t allocate_for_training(tsr_allocator *a, tsr_engine *e, size_t experts,
                                      uint64_t work)
{
    enum { OF_AN_EXPERT = 3 }; /* its input, and the gradients of that and of its output */
    size_t rows = e->plan.tokens, hidden = e->net->arch->hidden;
    e->d_normed = tsr_allocate_matrix(a, rows, hidden);
    e->open_channels = tsr_allocate_host(a, hidden, sizeof *e->open_channels);
    if (e->net->delta)
        e->delta_work =
            tsr_allocate(a, tsr_delta_backward_bytes(e->net->delta, rows, e->net->positions));
    e->d_logits = tsr_allocate_host(a, rows, experts * sizeof *e->d_logits);
    tsr_allocator_count_side(a, rows);
    return tsr_add(tsr_mul(work, TSR_BACKWARD_WORK), OF_AN_EXPERT * tsr_matrix_bytes(rows, hidden));
}

static void allocate_activations(tsr_allocator *a, tsr_engine *e)
{
    e->batch_rows = e->plan.trains ? e->plan.tokens : e->backend->batch_rows;
    size_t rows = tsr_min(e->plan.tokens, e->batch_rows), hidden = e->net->arch->hidden;
    size_t ones = e->plan.trains ? rows : 0, embedded = tsr_max(hidden, e->net->model->dims.ple);
    uint64_t work = 0;
    tsr_router_spec router = {0}; /* the most that any has */
    bool sums_outputs = e->plan.keeps_outputs;
    TSR_EACH(const tsr_sublayer, s, &e->net->sublayers) {
        work = tsr_max(work, work_bytes(s, rows, hidden));
        ones = tsr_max(ones, tsr_max(s->spec->attention.qk_dim, s->spec->delta.key_dim));
        sums_outputs |= s->branches.count && !tsr_sublayer_is_dense(s);
        if (s->router) {
            router.experts = tsr_max(router.experts, s->router->experts);
            router.top_k = tsr_max(router.top_k, s->router->top_k);
        }
        if (s->spec->attention.rope)
            allocate_rope(a, e, s->spec->attention.rope);
    }
    if (e->plan.trains)
        work = allocate_for_training(a, e, router.experts, work);
    e->normed = tsr_allocate_matrix(a, rows, hidden);
    e->output = tsr_allocate_matrix(a, rows, hidden);
    e->work = tsr_allocate_workspace(a, work);
    e->caches = tsr_allocate(a, e->plan.cache_bytes);
    e->segments = tsr_allocate_host(a, e->plan.segments, sizeof *e->segments);
    e->ones = tsr_allocate_matrix(a, 1, ones);
    e->embedded = tsr_allocate_host(a, rows, embedded * sizeof *e->embedded);
    e->row_floats = tsr_allocate_host(a, rows, sizeof *e->row_floats);
    e->scores = tsr_allocate_host(a, rows, router.experts * sizeof *e->scores);
    e->router_vectors = tsr_allocate_host(a, 3, router.experts * sizeof *e->router_vectors);
    tsr_routing_allocate(a, &e->routing, &router, e->plan.tokens);
    if (sums_outputs && e->plan.trains)
        tsr_hidden_states_allocate_batch(a, &e->outputs, rows, hidden);
    else if (sums_outputs)
        tsr_hidden_states_allocate(a, &e->outputs, e->plan.tokens, hidden);
}

tsr_engine *tsr_engine_allocate(tsr_allocator *a, const tsr_network *net, tsr_engine_plan plan)
{
    tsr_engine *e = TSR_NEW(a->sc, tsr_engine);
    *e = (tsr_engine){net,
                      a->backend,
                      a->precision,
                      plan,
                      .embedding = embedding_table(a->sc, net->model, TSR_EMBEDDING),
                      .position_embedding = embedding_table(a->sc, net->model, TSR_POSITIONS),
                      .layer_embedding = embedding_table(a->sc, net->model, TSR_PLE_EMBEDDING)};
    allocate_activations(a, e);
    allocate_weights(a, e);
    return e;
}

static bool make_rope(tsr_scope *sc, tsr_engine *e, const tsr_rope *rope, size_t first_length)
{
    size_t positions = rope->table.rows;
    float *table = tsr_alloc(sc, positions, rope->table.columns * sizeof *table);
    if (!tsr_rope_table(sc, e->net->model->path, rope->spec, positions, first_length, table))
        return false;
    tsr_upload(e->backend, rope->table, table);
    if (e->plan.trains) {
        tsr_matrix sines = tsr_matrix_columns(rope->inverse, rope->spec->half, rope->spec->half);
        tsr_copy(e->backend, rope->inverse, rope->table);
        tsr_axpby(e->backend, sines, 0, sines, -1);
    }
    e->length_limit = tsr_min(e->length_limit, tsr_rope_limit(rope->spec, positions, first_length));
    return tsr_backend_ok(e->backend);
}

bool tsr_engine_start(tsr_engine *e, size_t first_length)
{
    /* Only some of the embeddings' rows will be read, which would leave their CRCs unchecked. */
    tsr_scope *tmp = tsr_scope_child(e->backend->sc);
    bool ok = tsr_tensor_verify(tmp, e->embedding) &&
              tsr_tensor_verify(tmp, e->position_embedding) &&
              tsr_tensor_verify(tmp, e->layer_embedding);
    e->length_limit = SIZE_MAX;
    tsr_set_all(e->backend, e->ones, 1);
    for (size_t i = 0; ok && i < e->ropes.count; i++)
        ok = make_rope(tmp, e, &e->ropes.at[i], first_length);
    tsr_scope_free(tmp);
    return ok;
}

size_t tsr_engine_length_limit(const tsr_engine *e)
{
    return e->length_limit;
}

bool tsr_engine_keeps_all_weights(const tsr_engine *e)
{
    return tsr_params_keep_all(e->params);
}

void tsr_engine_unload(tsr_engine *e, const tsr_param_group *group)
{
    tsr_params_unload(e->params, group);
}

size_t tsr_engine_head_parts(const tsr_engine *e)
{
    return e->head.count;
}

const tsr_hidden_states *tsr_engine_outputs(const tsr_engine *e)
{
    return &e->outputs;
}
