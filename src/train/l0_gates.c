/* From the masks' factors to the engine's gates, and back for their gradients. Each gate is the
 * product of at most two factors:
 *
 *     hidden     the hidden channel's
 *     channels   in attention the KV head's and the query head's, and in an MLP the channel's
 *     output     the layer's and the hidden channel's */
#include "train/l0.h"

/* A place in a mask. */
typedef struct {
    const tsr_l0_mask *mask; /* NULL if that size is not cut */
    size_t index;
} unit;

typedef struct {
    unit a, b;
} product;

/* One of a sublayer's three runs of gates. */
typedef struct {
    float **gates;
    double **d_gates;
    size_t count;
    product (*product_at)(const tsr_l0 *l0, size_t sublayer, size_t channel);
} gate_run;

enum { RUNS = 3 };

static product hidden_at(const tsr_l0 *l0, size_t sublayer, size_t channel)
{
    (void)sublayer;
    return (product){.a = {l0->of_kind[TSR_L0_HIDDEN], channel}};
}

static product head_at(const tsr_l0 *l0, size_t sublayer, size_t channel)
{
    size_t head = tsr_sublayer_layer(sublayer) * l0->dims.heads + channel / l0->dims.head_dim,
           group = l0->dims.heads / l0->dims.kv_heads;
    return (product){{l0->of_kind[TSR_L0_KV_HEADS], head / group},
                     {l0->of_kind[TSR_L0_QUERIES], head}};
}

static product ffn_at(const tsr_l0 *l0, size_t sublayer, size_t channel)
{
    return (product){
        .a = {l0->of_kind[TSR_L0_FFN], tsr_sublayer_layer(sublayer) * l0->dims.ffn + channel}};
}

static product output_at(const tsr_l0 *l0, size_t sublayer, size_t channel)
{
    return (product){{l0->of_kind[TSR_L0_LAYERS], tsr_sublayer_layer(sublayer)},
                     {l0->of_kind[TSR_L0_HIDDEN], channel}};
}

/* The final norm counts as one more, and has only the first run. */
static size_t sublayers_of(const tsr_l0 *l0)
{
    return l0->dims.layers * TSR_SUBLAYERS_PER_BLOCK + 1;
}

static gate_run run_at(const tsr_l0 *l0, size_t number)
{
    const tsr_dims *d = &l0->dims;
    size_t sublayer = number / RUNS;
    tsr_gates *g = &l0->gates[sublayer];
    if (number % RUNS == 0)
        return (gate_run){&g->hidden, &g->d_hidden, d->hidden, hidden_at};
    if (number % RUNS == 1)
        return (gate_run){&g->output, &g->d_output, d->hidden, output_at};
    if (tsr_sublayer_kind_of(sublayer) == TSR_MLP)
        return (gate_run){&g->channels, &g->d_channels, d->ffn, ffn_at};
    return (gate_run){&g->channels, &g->d_channels, d->heads * d->head_dim, head_at};
}

static size_t runs_of(const tsr_l0 *l0)
{
    return (sublayers_of(l0) - 1) * RUNS + 1;
}

static float factor_of(unit u)
{
    return u.mask ? u.mask->factors[u.index] : 1;
}

void tsr_l0_gates_new(tsr_scope *sc, tsr_l0 *l0)
{
    l0->gates = tsr_l0_alloc(sc, l0, sublayers_of(l0), sizeof *l0->gates);
    for (size_t number = 0; number < runs_of(l0); number++) {
        gate_run run = run_at(l0, number);
        product first = run.product_at(l0, number / RUNS, 0);
        if (!first.a.mask && !first.b.mask)
            continue;
        *run.gates = tsr_l0_alloc(sc, l0, run.count, sizeof **run.gates);
        *run.d_gates = tsr_l0_alloc(sc, l0, run.count, sizeof **run.d_gates);
    }
}

void tsr_l0_gates_set(tsr_l0 *l0)
{
    for (size_t number = 0; number < runs_of(l0); number++) {
        gate_run run = run_at(l0, number);
        for (size_t i = 0; *run.gates && i < run.count; i++) {
            product p = run.product_at(l0, number / RUNS, i);
            (*run.gates)[i] = factor_of(p.a) * factor_of(p.b);
        }
    }
}

static void add_gradient(unit u, double d_factor)
{
    if (u.mask)
        u.mask->d_logits[u.index] += d_factor * u.mask->slopes[u.index];
}

void tsr_l0_backward(tsr_l0 *l0)
{
    for (size_t number = 0; number < runs_of(l0); number++) {
        gate_run run = run_at(l0, number);
        for (size_t i = 0; *run.gates && i < run.count; i++) {
            product p = run.product_at(l0, number / RUNS, i);
            add_gradient(p.a, (*run.d_gates)[i] * factor_of(p.b));
            add_gradient(p.b, (*run.d_gates)[i] * factor_of(p.a));
        }
    }
}
