/* Where the master weights lie, and opening a group of them for a pass. */
#include "train/masters.h"

#include <math.h>

#include "base/checked.h"
#include "engine/weight_io.h"

/* The optimiser takes four matrices of so many rows, at least. */
enum { LEAST_ROWS_OF_WORK = 4 * 16 };

typedef struct {
    tsr_stored values, bias, d_values, d_bias;
    size_t first_factors, factors; /* among the trainables, if its parts have groups */
} held_param;

typedef struct tsr_held_group {
    const tsr_param_group *group;
    held_param *params;
    tsr_master *open;   /* as of the last opening */
    tsr_workspace work; /* that this left */
    bool has_gradients; /* of this step */
} held_group;

const tsr_tuning *tsr_tunings_keeping_zeros(tsr_scope *sc, const tsr_model *model,
                                            const tsr_table *sparse)
{
    tsr_tuning *tunings = TSR_ARRAY(sc, tsr_tuning, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++)
        tunings[i] =
            (tsr_tuning){1, .keeps_zeros = tsr_table_get(sparse, model->tensors.at[i].name)};
    return tunings;
}

/* ---- Allocating ----------------------------------------------------------------------------- */

static size_t index_of(tsr_scope *sc, const tsr_model *model, tsr_weight_ref ref)
{
    if (ref.id.spec->role == TSR_HEAD && tsr_equal(ref.id.suffix, "weight") &&
        tsr_model_is_tied(model))
        ref.id = tsr_model_role(model, TSR_EMBEDDING, 0);
    return tsr_map_get(&model->tensors.by_name, tsr_bytes_of(tsr_model_name(sc, model, ref.id)));
}

/* A part of a param, without its matrices. */
static tsr_trainable part_of(tsr_scope *sc, const tsr_masters *m, const tsr_param *param,
                             size_t part, bool is_bias)
{
    tsr_weight_ref ref = is_bias ? tsr_weight_ref_bias(param->parts[part]) : param->parts[part];
    tsr_trainable t = {index_of(sc, m->net->model, ref), .param = param, .part = part,
                       .is_bias = is_bias};
    t.tuning = m->tunings ? m->tunings[t.tensor] : (tsr_tuning){.rate = 1};
    if (tsr_weight_ref_is_fixed(m->net->arch, ref))
        t.tuning.rate = 0;
    for (size_t i = 0; i < part; i++)
        t.first_output += param->part_outputs[i];
    return t;
}

static void add_trainable(tsr_allocator *a, tsr_masters *m, tsr_trainable t)
{
    size_t rows = t.values.place.rows, columns = t.values.place.columns;
    t.first = tsr_offload_add(a, &m->moments, rows, columns);
    t.second = tsr_offload_add(a, &m->moments, rows, columns);
    TSR_PUSH(a->sc, &m->trainables, t);
}

static tsr_stored outputs_of(tsr_stored s, const tsr_trainable *t, size_t count)
{
    return tsr_trainable_is_vector(t) ? tsr_stored_columns(s, t->first_output, count)
                                      : tsr_stored_rows(s, t->first_output, count);
}

/* Returns their gradient, if any part is trained. */
static tsr_stored add_values(tsr_allocator *a, tsr_masters *m, const tsr_param *param,
                             tsr_stored values, bool is_bias)
{
    tsr_stored gradient = {0};
    for (size_t part = 0; part < param->part_count; part++) {
        tsr_trainable t = part_of(a->sc, m, param, part, is_bias);
        if (t.tuning.rate == 0)
            continue;
        if (!gradient.offload)
            gradient = tsr_offload_add(a, &m->gradients, values.place.rows, values.place.columns);
        t.values = outputs_of(values, &t, param->part_outputs[part]);
        t.gradient = outputs_of(gradient, &t, param->part_outputs[part]);
        add_trainable(a, m, t);
    }
    return gradient;
}

/* Returns how many parts have them. */
static size_t add_factors(tsr_allocator *a, tsr_masters *m, const tsr_param *param)
{
    size_t before = m->trainables.count;
    for (size_t part = 0; part < param->part_count; part++) {
        tsr_trainable t = part_of(a->sc, m, param, part, false);
        if (t.tuning.rate == 0 || !t.tuning.group)
            continue;
        size_t rows = param->part_outputs[part],
               groups = tsr_ceil_div(param->inputs, t.tuning.group);
        t.values = tsr_offload_add(a, &m->weights, rows, groups);
        t.gradient = tsr_offload_add(a, &m->gradients, rows, groups);
        add_trainable(a, m, t);
    }
    return m->trainables.count - before;
}

static uint64_t bytes_of(tsr_stored s)
{
    return tsr_matrix_bytes(s.place.rows, s.place.columns);
}

/* Returns the bytes of work matrices that opening it may take. */
static uint64_t add_param(tsr_allocator *a, tsr_masters *m, const tsr_param *param,
                          held_param *held)
{
    held->values = param->inputs ? tsr_offload_add(a, &m->weights, param->outputs, param->inputs)
                                 : tsr_offload_add(a, &m->weights, 1, param->outputs);
    held->first_factors = m->trainables.count;
    held->factors = add_factors(a, m, param);
    if (!held->factors)
        held->d_values = add_values(a, m, param, held->values, false);
    if (tsr_weight_ref_get(a->sc, m->net->model, tsr_weight_ref_bias(param->parts[0]))) {
        held->bias = tsr_offload_add(a, &m->weights, 1, param->outputs);
        held->d_bias = add_values(a, m, param, held->bias, true);
    }
    uint64_t bytes = 2 * (bytes_of(held->values) + bytes_of(held->bias));
    for (size_t i = 0; i < held->factors; i++)
        bytes += 2 * bytes_of(m->trainables.at[held->first_factors + i].values);
    return bytes;
}

/* In parts as large as the head's, which are numbered from `number` on. */
static tsr_param_groups describe_table(tsr_scope *sc, const tsr_masters *m, tsr_role role,
                                       size_t number)
{
    const tsr_model *model = m->net->model;
    tsr_param_groups parts = {0};
    tsr_weight_ref part = {.id = tsr_model_role(model, role, 0)};
    for (uint64_t rows = tsr_model_get(sc, model, part.id)->shape.dims[0]; part.first < rows;
         part.first += part.count) {
        tsr_param_group *group = TSR_NEW(sc, tsr_param_group);
        group->number = number + parts.count;
        part.count = tsr_min(m->backend->head_rows, rows - part.first);
        tsr_param_group_add(sc, model, group, &part, 1);
        TSR_PUSH(sc, &parts, group);
    }
    return parts;
}

static void list_groups(tsr_scope *sc, tsr_masters *m, const tsr_param_groups *groups)
{
    for (size_t i = 0; i < groups->count; i++) {
        size_t count = groups->at[i]->params.count;
        TSR_PUSH(sc, &m->groups,
                 (held_group){groups->at[i], TSR_ARRAY(sc, held_param, count),
                              .open = TSR_ARRAY(sc, tsr_master, count)});
    }
}

static void list_all_groups(tsr_scope *sc, tsr_masters *m, const tsr_engine *e)
{
    list_groups(sc, m, &m->net->groups);
    for (size_t part = 0; part < tsr_engine_head_parts(e); part++)
        TSR_PUSH(sc, &m->head, tsr_engine_head(e, part));
    list_groups(sc, m, &m->head);
    m->embedding = m->head;
    if (!tsr_model_is_tied(m->net->model)) {
        m->embedding = describe_table(sc, m, TSR_EMBEDDING, m->groups.count);
        list_groups(sc, m, &m->embedding);
    }
    if (m->net->arch->learned_positions)
        m->positions = describe_table(sc, m, TSR_POSITIONS, m->groups.count);
    list_groups(sc, m, &m->positions);
}

tsr_masters *tsr_masters_allocate(tsr_allocator *a, const tsr_network *net, const tsr_engine *e,
                                  const tsr_tuning *tunings)
{
    tsr_masters *m = TSR_NEW(a->sc, tsr_masters);
    *m = (tsr_masters){a->backend, net, .tunings = tunings};
    list_all_groups(a->sc, m, e);
    uint64_t largest[2] = {0}; /* of the large groups, and of the small */
    size_t widest = 0;
    TSR_EACH(held_group, held, &m->groups) {
        uint64_t bytes = 0;
        for (size_t i = 0; i < held->group->params.count; i++) {
            const tsr_param *param = &held->group->params.at[i];
            bytes = tsr_add(bytes, add_param(a, m, param, &held->params[i]));
            widest = tsr_max(widest, tsr_max(param->inputs, param->outputs));
        }
        largest[held->group->is_small] = tsr_max(largest[held->group->is_small], bytes);
    }
    m->work = tsr_allocate_workspace(
        a, tsr_max(largest[0], LEAST_ROWS_OF_WORK * tsr_matrix_bytes(1, widest)));
    m->small_work = tsr_allocate_workspace(a, largest[1]);
    tsr_allocator_count_host(a, TSR_WEIGHT_IO_BYTES + TSR_OFFLOAD_BYTES);
    tsr_offload_place(a, &m->weights);
    tsr_offload_place(a, &m->gradients);
    return m;
}

void tsr_masters_place_moments(tsr_allocator *a, tsr_masters *m)
{
    tsr_offload_place(a, &m->moments);
}

uint64_t tsr_masters_offloaded_bytes(const tsr_masters *m)
{
    return tsr_offloaded_bytes(&m->weights) + tsr_offloaded_bytes(&m->gradients) +
           tsr_offloaded_bytes(&m->moments);
}

/* ---- The start ------------------------------------------------------------------------------ */

static bool read_stored(tsr_scope *sc, const tsr_masters *m, tsr_stored s, const tsr_param *param,
                        bool of_bias)
{
    tsr_workspace work = m->work.bytes >= m->small_work.bytes ? m->work : m->small_work;
    tsr_matrix matrix = tsr_stored_claim(s, &work);
    const tsr_tensor *t = tsr_param_tensor(sc, m->net->model, m->net->arch, param, of_bias);
    if (t && !tsr_matrix_read(sc, m->backend, matrix, t, 0, NULL))
        return false;
    tsr_stored_put(s, matrix);
    return tsr_backend_ok(m->backend);
}

static bool start_trainable(tsr_scope *sc, const tsr_masters *m, tsr_trainable *t)
{
    tsr_workspace work = m->work.bytes >= m->small_work.bytes ? m->work : m->small_work;
    tsr_matrix values = tsr_stored_get(t->values, &work);
    if (t->tuning.group) {
        tsr_set_all(m->backend, values, 1);
        tsr_stored_put(t->values, values);
    }
    double squares = tsr_sum_of_squares(sc, m->backend, values);
    t->magnitude = (float)sqrt(squares / (double)(values.rows * values.columns));
    return tsr_backend_ok(m->backend);
}

bool tsr_masters_read(tsr_scope *sc, tsr_masters *m)
{
    tsr_scope *tmp = tsr_scope_child(sc);
    TSR_EACH(const held_group, held, &m->groups)
        for (size_t i = 0; i < held->group->params.count; i++) {
            const tsr_param *param = &held->group->params.at[i];
            if (!read_stored(tmp, m, held->params[i].values, param, false) ||
                !read_stored(tmp, m, held->params[i].bias, param, true))
                return false;
            tsr_scope_free(tmp);
        }
    TSR_EACH(tsr_trainable, t, &m->trainables)
        if (!start_trainable(sc, m, t))
            return false;
    return true;
}

void tsr_masters_keep(tsr_masters *m, tsr_step *step)
{
    TSR_EACH(tsr_trainable, t, &m->trainables) {
        tsr_stored_keep(&t->values, step);
        tsr_stored_keep(&t->first, step);
        tsr_stored_keep(&t->second, step);
    }
}

/* ---- Opening and closing -------------------------------------------------------------------- */

static tsr_matrix rows_under(tsr_matrix m, const tsr_trainable *factors)
{
    return tsr_matrix_rows(m, factors->first_output, factors->values.place.rows);
}

static tsr_matrix scaled_values(const tsr_masters *m, const held_param *held, tsr_workspace *work)
{
    tsr_matrix values =
        tsr_workspace_take(work, held->values.place.rows, held->values.place.columns);
    tsr_stored_read(held->values, values);
    for (size_t i = 0; i < held->factors; i++) {
        const tsr_trainable *t = &m->trainables.at[held->first_factors + i];
        tsr_workspace rest = *work;
        tsr_scale_groups(m->backend, rows_under(values, t), rows_under(values, t),
                         tsr_stored_get(t->values, &rest), t->tuning.group);
    }
    return values;
}

static tsr_matrix open_gradient(const tsr_masters *m, const held_group *held, tsr_stored gradient,
                                tsr_workspace *work)
{
    if (held->has_gradients)
        return tsr_stored_get(gradient, work);
    tsr_matrix zeros = tsr_stored_claim(gradient, work);
    tsr_clear(m->backend, zeros);
    return zeros;
}

const tsr_master *tsr_masters_open(tsr_masters *m, const tsr_param_group *group,
                                   bool with_gradients)
{
    held_group *held = &m->groups.at[group->number];
    tsr_workspace *work = &held->work;
    *work = group->is_small ? m->small_work : m->work;
    for (size_t i = 0; i < group->params.count; i++) {
        const held_param *p = &held->params[i];
        tsr_master *w = &held->open[i];
        *w = (tsr_master){.values = p->factors ? scaled_values(m, p, work)
                                               : tsr_stored_get(p->values, work)};
        w->bias = tsr_stored_get(p->bias, work);
        if (!with_gradients)
            continue;
        w->d_bias = open_gradient(m, held, p->d_bias, work);
        w->d_values = open_gradient(m, held, p->d_values, work);
        if (p->factors) {
            w->d_values = tsr_workspace_take(work, w->values.rows, w->values.columns);
            tsr_clear(m->backend, w->d_values);
        }
    }
    return held->open;
}

/* A factor's gradient is that of its weights, dotted with their values before it. */
static void add_factor_gradients(const tsr_masters *m, const held_group *held, size_t index)
{
    const held_param *p = &held->params[index];
    const tsr_master *w = &held->open[index];
    tsr_stored_read(p->values, w->values);
    for (size_t i = 0; i < p->factors; i++) {
        const tsr_trainable *t = &m->trainables.at[p->first_factors + i];
        tsr_workspace work = held->work;
        tsr_matrix sum = open_gradient(m, held, t->gradient, &work),
                   dots = tsr_workspace_take(&work, sum.rows, sum.columns);
        tsr_group_dots(m->backend, dots, rows_under(w->d_values, t), rows_under(w->values, t),
                       t->tuning.group);
        tsr_axpby(m->backend, sum, 1, dots, 1);
        tsr_stored_put(t->gradient, sum);
    }
}

void tsr_masters_close(tsr_masters *m, const tsr_param_group *group)
{
    held_group *held = &m->groups.at[group->number];
    for (size_t i = 0; i < group->params.count; i++) {
        tsr_stored_put(held->params[i].d_values, held->open[i].d_values);
        tsr_stored_put(held->params[i].d_bias, held->open[i].d_bias);
        if (held->params[i].factors)
            add_factor_gradients(m, held, i);
    }
    held->has_gradients = true;
}

void tsr_masters_finish_gradients(tsr_masters *m)
{
    TSR_EACH(held_group, held, &m->groups) {
        if (!held->has_gradients) { /* no token came its way, so they are zeros */
            tsr_masters_open(m, held->group, true);
            tsr_masters_close(m, held->group);
        }
        held->has_gradients = false;
    }
}
