/* The forward pass keeps each sublayer's input, from which the backward pass can compute all else
 * again. Where there is memory to spare it also keeps the first linear layer's output and
 * attention's, which are nearly all of that work. The head is gone through a part at a time, once
 * for the softmax's sums and again for the gradients. Only its first parts' logits are kept. */
#include "train/trainer.h"

#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/context.h"
#include "eval/evaluate.h"
#include "train/embedding.h"
#include "train/hidden_loss.h"

enum { MOST_KEPT_LOGITS = 1 << 24 }; /* of each side, whatever the vocabulary and the batch */

/* The model or its teacher. */
typedef struct {
    const tsr_network *net;
    tsr_engine *engine;
    tsr_hidden_states hidden;
    tsr_matrix logits;               /* of one part of the head */
    TSR_VEC(tsr_matrix) kept_logits; /* of its first parts */
} side;

/* What is kept of a sublayer. */
typedef struct {
    tsr_stored input, output;
    tsr_matrix projected, attended;
} kept;

struct tsr_trainer {
    tsr_scope *sc, *batch_scope;
    tsr_trainer_plan plan;
    tsr_backend *backend;
    side student, teacher;
    size_t vocab; /* that both have */
    tsr_masters *masters;
    tsr_offload activations;
    kept *kept; /* for each sublayer, and then the final norm */
    tsr_hidden_loss hidden_loss;
    tsr_matrix d_hidden;

    /* Of the micro-batch. */
    tsr_sequences windows;
    const tsr_gates *gates;
    tsr_batch batch;
    tsr_logit_stats *stats;
    uint32_t *targets;
    float *weights;
};

/* ---- Setting up ----------------------------------------------------------------------------- */

tsr_trainer *tsr_trainer_new(tsr_scope *sc, const tsr_trainer_plan *plan)
{
    tsr_trainer *t = TSR_NEW(sc, tsr_trainer);
    *t = (tsr_trainer){sc, tsr_scope_child(sc), *plan, .vocab = plan->model->dims.vocab};
    t->student.net = tsr_network_new(sc, plan->model, plan->length, plan->skipped);
    if (!t->student.net || !plan->teacher)
        return t->student.net ? t : NULL;
    t->vocab = tsr_min(t->vocab, plan->teacher->dims.vocab);
    t->teacher.net = tsr_network_new(sc, plan->teacher, plan->length, NULL);
    return t->teacher.net ? t : NULL;
}

static tsr_batch whole_batch(tsr_scope *sc, tsr_sequences windows)
{
    tsr_segment *segments = TSR_ARRAY(sc, tsr_segment, windows.count);
    for (size_t i = 0; i < windows.count; i++)
        segments[i] = (tsr_segment){i * windows.length, windows.length, .capacity = windows.length};
    return (tsr_batch){tsr_sequences_tokens(windows), .segments = {segments, windows.count}};
}

static void allocate_side(tsr_allocator *a, side *s, tsr_engine_plan plan, tsr_batches batches)
{
    tsr_engine_plan_for(&plan, s->net, a->backend, batches);
    tsr_hidden_states_allocate_batch(a, &s->hidden, plan.tokens, s->net->width);
    s->logits =
        tsr_allocate_matrix(a, plan.tokens, tsr_min(a->backend->head_rows, s->net->arch->vocab));
    s->engine = tsr_engine_allocate(a, s->net, plan);
}

static bool keeps_outputs(const tsr_trainer *t)
{
    return tsr_backward_needs_outputs(t->student.net, t->plan.gate_bytes > 0);
}

static void allocate_kept(tsr_allocator *a, tsr_trainer *t, size_t rows)
{
    const tsr_network *net = t->student.net;
    t->activations = (tsr_offload){0};
    t->kept = TSR_ARRAY(a->sc, kept, net->sublayers.count + 1);
    TSR_EACH(const tsr_sublayer, s, &net->sublayers) {
        if (s->branches.count || s->norm_param != TSR_NO_PARAM)
            t->kept[s->index].input = tsr_offload_add(a, &t->activations, rows, net->width);
        if (s->branches.count && keeps_outputs(t))
            t->kept[s->index].output = tsr_offload_add(a, &t->activations, rows, net->arch->hidden);
    }
    t->kept[net->sublayers.count].input = tsr_offload_add(a, &t->activations, rows, net->width);
    t->hidden_loss = tsr_hidden_loss_allocate(a, net, t->plan.hidden_weight, &t->activations, rows);
    tsr_offload_place(a, &t->activations);
}

static size_t head_parts(const tsr_trainer *t)
{
    return tsr_ceil_div(t->vocab, t->backend->head_rows);
}

static tsr_matrix optional_matrix(tsr_allocator *a, size_t rows, size_t columns)
{
    return tsr_matrix_at(tsr_allocate_optional(a, tsr_matrix_bytes(rows, columns)), rows, columns);
}

static void allocate_tapes(tsr_allocator *a, const tsr_trainer *t, size_t rows)
{
    TSR_EACH(const tsr_sublayer, s, &t->student.net->sublayers) {
        if (!tsr_sublayer_is_dense(s))
            continue;
        const tsr_branch *branch = s->branches.at;
        const tsr_linear *first = branch->linears.at, *last = first + branch->linears.count - 1;
        kept *k = &t->kept[s->index];
        k->projected = optional_matrix(a, rows, tsr_linear_param(branch, first)->outputs);
        if (s->kind == TSR_ATTENTION)
            k->attended = optional_matrix(a, rows, tsr_linear_param(branch, last)->inputs);
    }
}

static void allocate_kept_logits(tsr_allocator *a, const tsr_trainer *t, side *s)
{
    size_t rows = s->logits.rows, columns = s->logits.columns,
           parts = tsr_min(head_parts(t) - 1, MOST_KEPT_LOGITS / (rows * columns));
    memset(&s->kept_logits, 0, sizeof s->kept_logits);
    for (size_t i = 0; i < parts; i++)
        TSR_PUSH(a->sc, &s->kept_logits, optional_matrix(a, rows, columns));
}

/* Spare memory goes first to what would otherwise be written to disk the most often. */
void tsr_trainer_allocate(tsr_allocator *a, void *arg)
{
    tsr_trainer *t = arg;
    tsr_sequences most = {.count = t->plan.windows, .length = t->plan.length};
    tsr_batch batch = whole_batch(a->sc, most);
    t->backend = a->backend;
    tsr_engine_plan plan = {.has_head = true, .keeps_outputs = keeps_outputs(t), .trains = true};
    allocate_side(a, &t->student, plan, (tsr_batches){&batch, 1});
    t->d_hidden = tsr_allocate_matrix(a, batch.rows, t->student.net->width);
    t->stats = tsr_allocate_host(a, batch.rows, sizeof *t->stats);
    t->targets = tsr_allocate_host(a, batch.rows, sizeof *t->targets);
    t->weights = tsr_allocate_host(a, batch.rows, sizeof *t->weights);
    tsr_allocator_count_host(a, t->plan.gate_bytes);

    t->masters = tsr_masters_allocate(a, t->student.net, t->student.engine, t->plan.tunings);
    allocate_kept(a, t, batch.rows);
    tsr_masters_place_moments(a, t->masters);
    allocate_tapes(a, t, batch.rows);
    if (t->teacher.net) {
        allocate_side(a, &t->teacher,
                      (tsr_engine_plan){.residency = TSR_KEEP_WHAT_FITS, .has_head = true},
                      tsr_batches_of(a->sc, a->backend, most));
        allocate_kept_logits(a, t, &t->teacher);
    }
    allocate_kept_logits(a, t, &t->student);

    uint64_t offloaded =
        tsr_masters_offloaded_bytes(t->masters) + tsr_offloaded_bytes(&t->activations);
    if (offloaded && !a->is_dry)
        tsr_note(
            a->sc, "spilling", a->folder,
            "%s of weights, gradients, optimiser state and activations do not fit in memory, and "
            "are streamed from here",
            tsr_size_text(a->sc, offloaded));
}

bool tsr_trainer_start(tsr_trainer *t)
{
    return tsr_engine_start(t->student.engine, t->plan.length) &&
           (!t->teacher.net || tsr_engine_start(t->teacher.engine, t->plan.length)) &&
           tsr_masters_read(t->sc, t->masters);
}

tsr_masters *tsr_trainer_masters(const tsr_trainer *t)
{
    return t->masters;
}

/* ---- Both passes ---------------------------------------------------------------------------- */

static tsr_runner runner_of(const tsr_trainer *t)
{
    return (tsr_runner){t->student.engine, &t->student.hidden, {&t->batch, 1}};
}

static tsr_matrix rows_of(const tsr_trainer *t, tsr_matrix m)
{
    return tsr_matrix_rows(m, 0, t->batch.rows);
}

static tsr_stored stored_rows(const tsr_trainer *t, tsr_stored s)
{
    return tsr_stored_rows(s, 0, t->batch.rows);
}

static tsr_matrix outputs_of(const tsr_trainer *t)
{
    return rows_of(t, tsr_engine_outputs(t->student.engine)->all);
}

static void supply(const tsr_trainer *t, const tsr_param_group *group, bool with_gradients)
{
    tsr_engine_supply(t->student.engine, group,
                      tsr_masters_open(t->masters, group, with_gradients));
}

/* `index` is a sublayer's, or one more for the final norm. */
static const kept *set_tape(const tsr_trainer *t, size_t index)
{
    const kept *k = &t->kept[index];
    tsr_tape tape = {.projected = rows_of(t, k->projected), .attended = rows_of(t, k->attended)};
    const tsr_network *net = t->student.net;
    if (t->gates)
        tape.gates =
            t->gates[index < net->sublayers.count ? tsr_sublayer_flag(&net->sublayers.at[index])
                                                  : tsr_sublayer_index(net->arch->layer_count, 0)];
    tsr_engine_set_tape(t->student.engine, tape);
    return k;
}

/* They may be used up. */
static tsr_matrix logits_of(const tsr_trainer *t, const side *s, size_t part, bool is_backward)
{
    tsr_matrix copy =
        part < s->kept_logits.count ? rows_of(t, s->kept_logits.at[part]) : (tsr_matrix){0};
    if (copy.address && is_backward)
        return copy;
    tsr_matrix all = tsr_engine_logits(s->engine, part, s->logits, rows_of(t, s->hidden.all));
    if (copy.address)
        tsr_copy(t->backend, copy, all);
    return tsr_matrix_columns(all, 0,
                              tsr_min(all.columns, t->vocab - part * t->backend->head_rows));
}

static tsr_logit_part run_head_part(const tsr_trainer *t, size_t part, bool is_backward)
{
    supply(t, t->masters->head.at[part], is_backward);
    return (tsr_logit_part){logits_of(t, &t->student, part, is_backward),
                            t->teacher.net ? logits_of(t, &t->teacher, part, is_backward)
                                           : (tsr_matrix){0},
                            part * t->backend->head_rows, t->targets};
}

static bool is_predicted(const tsr_trainer *t, size_t row)
{
    return (row + 1) % t->windows.length != 0;
}

/* ---- Forward -------------------------------------------------------------------------------- */

static bool run_teacher(const tsr_trainer *t)
{
    const side *s = &t->teacher;
    tsr_runner r = {s->engine, &s->hidden, tsr_batches_of(t->batch_scope, t->backend, t->windows)};
    if (!tsr_run_embedding(r, t->windows.tokens))
        return false;
    for (size_t index = 0; index < s->net->sublayers.count; index++) {
        if (!tsr_run_sublayers(r, index, index + 1))
            return false;
        tsr_hidden_loss_keep(&t->hidden_loss, index + 1, rows_of(t, s->hidden.all));
    }
    tsr_engine_final_norm(s->engine, rows_of(t, s->hidden.all));
    return true;
}

static bool forward_sublayer(const tsr_trainer *t, const tsr_sublayer *s)
{
    tsr_runner r = runner_of(t);
    const kept *k = set_tape(t, s->index);
    tsr_stored_put(stored_rows(t, k->input), rows_of(t, r.hidden->all));
    supply(t, &s->shared, false);
    if (!tsr_run_begin(r, s))
        return false;
    TSR_EACH(const tsr_branch, branch, &s->branches) {
        supply(t, &branch->weights, false);
        if (!tsr_run_branch(r, s, branch, NULL))
            return false;
    }
    tsr_stored_put(stored_rows(t, k->output), outputs_of(t));
    return tsr_run_end(r, s);
}

static bool forward_head(const tsr_trainer *t)
{
    const tsr_network *net = t->student.net;
    tsr_matrix hidden = rows_of(t, t->student.hidden.all);
    tsr_stored_put(stored_rows(t, set_tape(t, net->sublayers.count)->input), hidden);
    supply(t, &net->exit, false);
    tsr_engine_final_norm(t->student.engine, hidden);
    for (size_t row = 0; row < t->batch.rows; row++) {
        t->stats[row] = (tsr_logit_stats){0};
        t->targets[row] = is_predicted(t, row) ? t->windows.tokens[row + 1] : 0;
    }
    for (size_t part = 0; part < head_parts(t); part++) {
        tsr_logit_part logits = run_head_part(t, part, false);
        if (!tsr_logit_stats_add(t->backend, t->stats, &logits))
            return false;
    }
    return true;
}

static void add_losses(const tsr_trainer *t, tsr_losses *losses)
{
    for (size_t row = 0; row < t->batch.rows; row++) {
        const tsr_logit_stats *stats = &t->stats[row];
        if (!is_predicted(t, row))
            continue;
        losses->loss += stats->of[0].max + log(stats->of[0].sum) - stats->of[0].target;
        if (!t->teacher.net)
            continue;
        losses->teacher_loss += stats->of[1].max + log(stats->of[1].sum) - stats->of[1].target;
        losses->divergence += tsr_logit_stats_divergence(stats);
    }
}

bool tsr_trainer_forward(tsr_trainer *t, tsr_sequences windows, const tsr_gates *gates,
                         tsr_losses *losses)
{
    tsr_scope_free(t->batch_scope);
    if (!tsr_sequences_load(t->batch_scope, &windows))
        return false;
    t->windows = windows;
    t->gates = gates;
    t->batch = whole_batch(t->batch_scope, windows);
    if (t->teacher.net && !run_teacher(t))
        return false;
    if (!tsr_embedding_forward(t->sc, t->masters, t->student.engine,
                               rows_of(t, t->student.hidden.all), windows))
        return false;
    TSR_EACH(const tsr_sublayer, s, &t->student.net->sublayers)
        if (!forward_sublayer(t, s))
            return false;
    if (!forward_head(t))
        return false;
    add_losses(t, losses);
    return true;
}

/* ---- Backward ------------------------------------------------------------------------------- */

static void backward_head(const tsr_trainer *t, tsr_matrix d_hidden)
{
    const tsr_network *net = t->student.net;
    tsr_matrix hidden = rows_of(t, t->student.hidden.all);
    tsr_clear(t->backend, d_hidden);
    for (size_t part = 0; part < head_parts(t); part++) {
        tsr_logit_part logits = run_head_part(t, part, true);
        tsr_backward_head(t->student.engine, d_hidden, &logits,
                          (tsr_logit_loss){t->stats, .weights = t->weights}, hidden);
        tsr_masters_close(t->masters, t->masters->head.at[part]);
    }
    tsr_stored_read(stored_rows(t, set_tape(t, net->sublayers.count)->input), hidden);
    supply(t, &net->exit, true);
    tsr_backward_final_norm(t->student.engine, d_hidden, hidden);
    tsr_masters_close(t->masters, &net->exit);
}

static bool backward_sublayer(const tsr_trainer *t, const tsr_sublayer *s, tsr_matrix d_hidden)
{
    tsr_runner r = runner_of(t);
    const kept *k = set_tape(t, s->index);
    tsr_stored_read(stored_rows(t, k->input), rows_of(t, r.hidden->all));
    tsr_stored_read(stored_rows(t, k->output), outputs_of(t));
    supply(t, &s->shared, true);
    if (!tsr_backward_begin(r, s, d_hidden))
        return false;
    TSR_EACH(const tsr_branch, branch, &s->branches) {
        supply(t, &branch->weights, true);
        if (!tsr_backward_branch(r, s, branch, d_hidden))
            return false;
        tsr_masters_close(t->masters, &branch->weights);
    }
    if (!tsr_backward_end(r, s, d_hidden))
        return false;
    tsr_masters_close(t->masters, &s->shared);
    return true;
}

bool tsr_trainer_backward(tsr_trainer *t, float weight)
{
    const tsr_network *net = t->student.net;
    tsr_matrix d_hidden = rows_of(t, t->d_hidden);
    for (size_t row = 0; row < t->batch.rows; row++)
        t->weights[row] = is_predicted(t, row) ? weight : 0;
    backward_head(t, d_hidden);
    for (size_t index = net->sublayers.count; index--;) {
        tsr_hidden_loss_backward(&t->hidden_loss, index + 1, d_hidden,
                                 rows_of(t, t->student.hidden.all), t->weights);
        if (!backward_sublayer(t, &net->sublayers.at[index], d_hidden))
            return false;
    }
    tsr_embedding_backward(t->sc, t->masters, t->student.engine, d_hidden,
                           rows_of(t, t->student.hidden.all), t->windows);
    return tsr_backend_ok(t->backend);
}
