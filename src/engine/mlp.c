/* The MLP, dense or a mixture of experts. */
#include "engine/engine.h"

/* The first matrix is twice as wide as the second takes if it holds both gate and up. */
static void activate_row(const tsr_engine *e, const void *arg, size_t row)
{
    const tsr_weight *w = arg;
    size_t width = w[1].inputs;
    float *x = tsr_row_at(e->wide, row);
    e->math->activate(x, w[0].outputs > width ? x + width : NULL, e->activation, width);
}

/* `out` may be `x`. */
static bool run_mlp(const tsr_engine *e, const tsr_block *block, size_t place, tsr_rows out,
                    tsr_rows x, size_t count, const size_t *rows, const tsr_probe *probe)
{
    const tsr_weight *w = &block->weights.at[place];
    if (!tsr_probe_see(probe, place, x, count, rows))
        return false;
    if (probe->reach == TSR_AT_READERS)
        return true;
    return tsr_multiply(e->pool, e->math, e->wide, x, count, &w[0]) &&
           tsr_each_row(e, count, activate_row, w) &&
           tsr_probe_see(probe, place + 1, e->wide, count, rows) &&
           (probe->reach == TSR_AT_WRITERS ||
            tsr_multiply(e->pool, e->math, out, e->wide, count, &w[1]));
}

/* Turns a row's router logits into each expert's share of it, 0 for all but the best few. */
static void route_row(const tsr_engine *e, const void *arg, size_t row)
{
    (void)arg;
    size_t experts = e->dims.experts;
    float *shares = tsr_row_at(e->routes, row), chosen = 0;
    float total = e->math->exponentiate(shares, shares, e->math->largest(shares, experts), experts);
    for (size_t k = 0; k < e->experts_per_token; k++) { /* the chosen are marked by their sign */
        size_t best = 0;
        for (size_t i = 1; i < experts; i++)
            best = shares[i] > shares[best] ? i : best;
        if (shares[best] > 0) {
            chosen += shares[best];
            shares[best] = -shares[best];
        }
    }
    for (size_t i = 0; i < experts; i++) /* and NaN is passed on */
        shares[i] = shares[i] >= 0 ? 0 : -shares[i] / (e->normalizes_routing ? chosen : total);
    memset(tsr_row_at(e->update, row), 0, e->dims.hidden * sizeof(float));
}

/* The rows that chose one expert. */
typedef struct {
    size_t expert, count;
    size_t rows[TSR_BATCH_ROWS];
} clients;

static void gather_row(const tsr_engine *e, const void *arg, size_t index)
{
    const clients *c = arg;
    memcpy(tsr_row_at(e->routed, index), tsr_row_at(e->normed, c->rows[index]),
           e->dims.hidden * sizeof(float));
}

static void scatter_row(const tsr_engine *e, const void *arg, size_t index)
{
    const clients *c = arg;
    size_t row = c->rows[index];
    e->math->mix(tsr_row_at(e->update, row), 1, tsr_row_at(e->routed, index),
                 tsr_row_at(e->routes, row)[c->expert], e->dims.hidden);
}

bool tsr_feed_forward(const tsr_engine *e, const tsr_block *block, size_t count,
                      const tsr_probe *probe)
{
    const tsr_weight *w = block->weights.at;
    if (!w[TSR_W_ROUTER].source)
        return run_mlp(e, block, TSR_W_MLP_IN, e->update, e->normed, count, NULL, probe);

    bool ok = tsr_multiply(e->pool, e->math, e->routes, e->normed, count, &w[TSR_W_ROUTER]) &&
              tsr_each_row(e, count, route_row, NULL);
    clients c;
    for (c.expert = 0; ok && c.expert < e->dims.experts; c.expert++) {
        c.count = 0;
        for (size_t row = 0; row < count; row++)
            if (tsr_row_at(e->routes, row)[c.expert] != 0)
                c.rows[c.count++] = row;
        ok = !c.count || (tsr_each_row(e, c.count, gather_row, &c) &&
                          run_mlp(e, block, TSR_W_MLP_IN + 2 * c.expert, e->routed, e->routed,
                                  c.count, c.rows, probe) &&
                          tsr_each_row(e, c.count, scatter_row, &c));
    }
    return ok;
}
