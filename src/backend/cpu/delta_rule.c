/* The gated delta rule, one token after another, forward and backward. A head's state stays in the
 * cache nearest its core all the while. */
#include "backend/cpu/cpu.h"

#include <math.h>

typedef struct {
    const tsr_delta_args *args;
    tsr_matrix out;
    const tsr_delta_gradients *gradients;
    size_t states; /* that each worker of the backward pass has */
} rule;

static float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

static float softplus(float x)
{
    return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

/* One token's inputs to one value head, or their gradients. */
typedef struct {
    float *query, *key, *value, *b, *a;
} token;

static token token_at(const tsr_delta_spec *spec, const tsr_delta_inputs *in, size_t row,
                      size_t head)
{
    size_t key = head / (spec->value_heads / spec->key_heads) * spec->key_dim;
    return (token){tsr_cpu_row(in->queries, row) + key, tsr_cpu_row(in->keys, row) + key,
                   tsr_cpu_row(in->values, row) + head * spec->value_dim,
                   tsr_cpu_row(in->b, row) + head, tsr_cpu_row(in->a, row) + head};
}

static float rate_of(const tsr_delta_args *args, size_t head)
{
    return expf(tsr_cpu_row(args->a_log, 0)[head]);
}

/* From the state before a token to the one after it, which may be the same. */
static void advance(const tsr_math *math, const tsr_delta_args *args, size_t row, size_t head,
                    tsr_matrix after, tsr_matrix before, float *out)
{
    token t = token_at(args->spec, &args->in, row, head);
    math->delta_step(&(tsr_delta_step){.before = tsr_cpu_row(before, 0),
                                       .after = tsr_cpu_row(after, 0),
                                       .stride = after.stride,
                                       .key_dim = after.rows,
                                       .value_dim = after.columns,
                                       .query = t.query,
                                       .key = t.key,
                                       .value = t.value,
                                       .decay = expf(-rate_of(args, head) * softplus(*t.a)),
                                       .beta = sigmoid(*t.b),
                                       .out = out});
}

static void clear(tsr_matrix m)
{
    for (size_t row = 0; row < m.rows; row++)
        memset(tsr_cpu_row(m, row), 0, m.columns * sizeof(float));
}

static void run_head(tsr_scope *sc, const tsr_math *math, const void *arg, size_t index,
                     size_t next)
{
    (void)sc, (void)next;
    const rule *r = arg;
    const tsr_delta_spec *spec = r->args->spec;
    const tsr_segment *segment = &r->args->segments.at[index / spec->value_heads];
    size_t head = index % spec->value_heads;
    tsr_matrix state = tsr_matrix_rows(tsr_delta_states(spec, segment->cache), head * spec->key_dim,
                                       spec->key_dim);
    if (!segment->position)
        clear(state);
    for (size_t row = segment->first_row; row < segment->first_row + segment->rows; row++)
        advance(math, r->args, row, head, state, state,
                tsr_cpu_row(r->out, row) + head * spec->value_dim);
}

bool tsr_cpu_delta_rule(tsr_backend *be, tsr_matrix out, const tsr_delta_args *args)
{
    return tsr_cpu_for(be, args->segments.count * args->spec->value_heads, 1, run_head,
                       &(rule){args, .out = out});
}

/* ---- Backward ------------------------------------------------------------------------------- */

typedef struct {
    const tsr_math *math;
    const rule *of;
    size_t head;
    tsr_matrix states;             /* one under another */
    tsr_matrix d_state;            /* of the state after the token at hand */
    float *error, *d_change, *out; /* [value_dim] each */
} worker;

static tsr_matrix state_at(const worker *w, size_t index)
{
    size_t rows = w->of->args->spec->key_dim;
    return tsr_matrix_rows(w->states, index * rows, rows);
}

/* With S the state before the token, the state after it is decay S + k (beta error)', where the
 * error is v - decay S'k. Adds to the gradients of the query and the key, which heads share. */
static void step_back(const worker *w, size_t row, tsr_matrix before)
{
    const tsr_math *math = w->math;
    const tsr_delta_args *args = w->of->args;
    const tsr_delta_gradients *g = w->of->gradients;
    token t = token_at(args->spec, &args->in, row, w->head),
          d = token_at(args->spec, &g->d_in, row, w->head);
    size_t width = before.columns;
    const float *d_out = tsr_cpu_row(g->d_out, row) + w->head * width;
    float rate = rate_of(args, w->head), log_decay = -rate * softplus(*t.a),
          decay = expf(log_decay), beta = sigmoid(*t.b), d_decay = 0;

    memcpy(w->error, t.value, width * sizeof *w->error);
    memset(w->d_change, 0, width * sizeof *w->d_change);
    for (size_t i = 0; i < before.rows; i++) {
        math->axpby(w->error, 1, tsr_cpu_row(before, i), -decay * t.key[i], width);
        math->axpby(tsr_cpu_row(w->d_state, i), 1, d_out, t.query[i], width);
        math->axpby(w->d_change, 1, tsr_cpu_row(w->d_state, i), t.key[i], width);
    }
    for (size_t i = 0; i < width; i++)
        d.value[i] = beta * w->d_change[i];
    float change_out = beta * math->dot(w->error, d_out, width);
    for (size_t i = 0; i < before.rows; i++) {
        const float *s = tsr_cpu_row(before, i);
        float *d_s = tsr_cpu_row(w->d_state, i);
        d.query[i] += decay * math->dot(s, d_out, width) + t.key[i] * change_out;
        d.key[i] += beta * math->dot(d_s, w->error, width) - decay * math->dot(s, d.value, width);
        math->axpby(d_s, decay, d.value, -decay * t.key[i], width);
        d_decay += math->dot(d_s, s, width); /* times the decay, so of its logarithm */
    }
    *d.b = math->dot(w->d_change, w->error, width) * beta * (1 - beta);
    *d.a = -d_decay * rate * sigmoid(*t.a);
    tsr_cpu_row(g->d_a_log, row)[w->head] = d_decay * log_decay;
}

/* The states are the one before each run, and then those within the run at hand. */
static void differentiate_head(const worker *w, const tsr_segment *segment)
{
    const tsr_delta_args *args = w->of->args;
    size_t runs = tsr_ceil_div(segment->rows, TSR_DELTA_RUN);
    clear(state_at(w, 0));
    for (size_t i = 0; i + TSR_DELTA_RUN < runs * TSR_DELTA_RUN; i++)
        advance(w->math, args, segment->first_row + i, w->head, state_at(w, i / TSR_DELTA_RUN + 1),
                state_at(w, i / TSR_DELTA_RUN + (i % TSR_DELTA_RUN != 0)), w->out);
    clear(w->d_state);
    for (size_t run = runs; run--;) {
        size_t first = segment->first_row + run * TSR_DELTA_RUN,
               count = tsr_min(TSR_DELTA_RUN, segment->rows - run * TSR_DELTA_RUN);
        tsr_cpu_copy_here(state_at(w, runs), state_at(w, run));
        for (size_t i = 0; i + 1 < count; i++)
            advance(w->math, args, first + i, w->head, state_at(w, runs + i + 1),
                    state_at(w, runs + i), w->out);
        while (count--)
            step_back(w, first + count, state_at(w, runs + count));
    }
}

/* Each key head has its own states. */
static void run_key_head(tsr_scope *sc, const tsr_math *math, const void *arg, size_t key_head,
                         size_t next)
{
    (void)next;
    const rule *r = arg;
    const tsr_delta_spec *spec = r->args->spec;
    size_t rows = r->states * spec->key_dim, group = spec->value_heads / spec->key_heads;
    tsr_matrix vectors = tsr_cpu_scratch(sc, 3, spec->value_dim),
               all = tsr_matrix_at(r->gradients->work, spec->key_heads * rows, spec->value_dim);
    worker w = {math,
                r,
                .states = tsr_matrix_rows(all, key_head * rows, rows),
                .error = tsr_cpu_row(vectors, 0),
                .d_change = tsr_cpu_row(vectors, 1),
                .out = tsr_cpu_row(vectors, 2)};
    w.d_state = state_at(&w, r->states - 1);
    TSR_EACH(const tsr_segment, segment, &r->args->segments)
        for (w.head = key_head * group; w.head < (key_head + 1) * group; w.head++)
            differentiate_head(&w, segment);
    tsr_scratch_release(sc, tsr_cpu_row(vectors, 0));
}

bool tsr_cpu_delta_rule_backward(tsr_backend *be, const tsr_delta_gradients *gradients,
                                 const tsr_delta_args *args)
{
    size_t longest = 0;
    TSR_EACH(const tsr_segment, segment, &args->segments)
        longest = tsr_max(longest, segment->rows);
    return tsr_cpu_clear(be, gradients->d_in.queries) && tsr_cpu_clear(be, gradients->d_in.keys) &&
           tsr_cpu_for(
               be, args->spec->key_heads, 1, run_key_head,
               &(rule){args, .gradients = gradients, .states = tsr_delta_backward_states(longest)});
}
