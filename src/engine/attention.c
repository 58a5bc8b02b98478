/* Multi-head self-attention, perhaps with fewer heads of keys and values. */
#include "engine/sublayer.h"

#include <math.h>

/* The branch's linear layers. The first gives any gates, then the queries, keys and values, as far
 * as the layer has matrices for them. */
enum { QKV, OUT };

/* Puts the first channel of each of RoPE's pairs before the second ones. Scores do not change if
 * queries and keys are sorted alike. */
static const tsr_row_order *rope_order(const tsr_builder *b)
{
    const tsr_layer_spec *layer = b->sublayer->spec;
    if (!layer->heads.adjacent_rope || !layer->attention.rope)
        return NULL;
    size_t half = layer->attention.rope->half;
    tsr_row_run runs[] = {
        {0, half, 2}, {1, half, 2}, {2 * half, layer->attention.qk_dim - 2 * half, 1}};
    return tsr_row_order_new(b->sc, runs, TSR_COUNT(runs), false);
}

static void describe(const tsr_builder *b)
{
    const tsr_attention_spec *spec = &b->sublayer->spec->attention;
    const tsr_head_spec *heads = &b->sublayer->spec->heads;
    size_t d = spec->qk_dim;
    const tsr_row_order *of_keys = rope_order(b), *of_queries = of_keys, *of_all = NULL;
    if (heads->gated)
        of_queries = tsr_row_order_new(b->sc, (tsr_row_run[]){{d, d, 1}, {0, d, 1}}, 2, true);
    if (b->model->family->qkv_by_head)
        of_all = tsr_row_order_by_parts(b->sc, (size_t[]){d, d, d}, 3);

    tsr_branch *branch = tsr_builder_add_branch(b);
    tsr_builder_add_modules(b, branch, (tsr_role[]){TSR_QKV, TSR_Q, TSR_K, TSR_V, TSR_NO_ROLE},
                            (const tsr_row_order *[]){of_all, of_queries, of_keys, NULL});
    tsr_builder_add_out_proj(b, branch, tsr_builder_module(b, TSR_ATTN_OUT));
    tsr_builder_add_module(b, &branch->weights, TSR_Q_NORM);
    tsr_builder_add_module(b, &branch->weights, TSR_K_NORM);
    tsr_builder_add_module(b, &branch->weights, TSR_SINKS);
    branch->passes_last_outputs = spec->heads == spec->kv_heads && !of_all && !heads->v_norm;
    tsr_builder_add_work(b, branch,
                         ((heads->gated ? 2 : 1) * spec->heads + 2 * spec->kv_heads) * d);
    tsr_builder_add_work(b, branch, spec->heads * d);
}

/* ---- The heads ------------------------------------------------------------------------------ */

typedef struct {
    tsr_matrix gates, queries, keys, values; /* the first has no columns if there are none */
    tsr_matrix kv;                           /* the last two together */
} parts;

static parts split(const tsr_pass *pass, tsr_matrix all)
{
    const tsr_layer_spec *layer = pass->sublayer->spec;
    size_t q = layer->attention.heads * layer->attention.qk_dim,
           k = layer->attention.kv_heads * layer->attention.qk_dim,
           gates = layer->heads.gated ? q : 0;
    return (parts){tsr_matrix_columns(all, 0, gates), tsr_matrix_columns(all, gates, q),
                   tsr_matrix_columns(all, gates + q, k), tsr_matrix_columns(all, gates + q + k, k),
                   tsr_matrix_columns(all, gates + q, 2 * k)};
}

/* With room for all the parts. */
static tsr_matrix take_all(tsr_pass *pass)
{
    return tsr_pass_take(pass, pass->branch->work_widths.at[0]);
}

static tsr_matrix projected_part(const tsr_pass *pass, tsr_matrix all)
{
    return tsr_matrix_columns(all, 0, tsr_pass_param(pass, QKV)->outputs);
}

static tsr_inner_norm norm_of(const tsr_pass *pass, tsr_role gain)
{
    return (tsr_inner_norm){gain, .width = pass->sublayer->spec->attention.qk_dim};
}

static tsr_matrix lent_in(const tsr_pass *pass, tsr_matrix hidden, parts p)
{
    return tsr_matrix_columns(hidden, pass->sublayer->kv, p.kv.columns);
}

/* RoPE, and the queries' temperature. A gradient goes back through the same. */
static void place(const tsr_pass *pass, parts p, bool inverse)
{
    const tsr_head_spec *heads = &pass->sublayer->spec->heads;
    size_t width = p.queries.columns + (heads->kv == TSR_BORROWS_KV ? 0 : p.keys.columns);
    tsr_pass_rotate(pass, tsr_matrix_columns(p.queries, 0, width),
                    pass->sublayer->spec->attention.qk_dim, inverse);
    if (heads->temperature.beta == 0 || !heads->temperature.period)
        return;
    float *scales = tsr_pass_row_floats(pass);
    TSR_EACH(const tsr_segment, segment, &pass->batch->segments) {
        for (size_t i = 0; i < segment->rows; i++) {
            size_t periods =
                (segment->position + i + heads->temperature.lead) / heads->temperature.period;
            scales[segment->first_row + i] =
                (float)(1 + heads->temperature.beta * log1p((double)periods));
        }
    }
    tsr_combine(pass->backend, p.queries, 0, (tsr_term){p.queries, 1, .row_scales = scales});
}

/* From what the first linear layer gave to what attention reads, in place. */
static tsr_attention_args prepare(const tsr_pass *pass, parts p)
{
    const tsr_layer_spec *layer = pass->sublayer->spec;
    bool borrows = layer->heads.kv == TSR_BORROWS_KV;
    if (layer->heads.v_norm && !borrows)
        tsr_pass_norm(pass, norm_of(pass, TSR_NO_ROLE), p.values,
                      layer->heads.k_is_v ? p.keys : p.values);
    if (layer->attention.qk_norm)
        tsr_pass_norm(pass, norm_of(pass, TSR_Q_NORM), p.queries, p.queries);
    if (layer->attention.qk_norm && !borrows)
        tsr_pass_norm(pass, norm_of(pass, TSR_K_NORM), p.keys, p.keys);
    place(pass, p, false);
    if (borrows)
        tsr_copy(pass->backend, p.kv, lent_in(pass, pass->hidden, p));
    return tsr_pass_attention_args(pass, p.queries, p.keys, p.values);
}

static void prepare_backward(const tsr_pass *pass, parts d, parts projected)
{
    tsr_backend *be = pass->backend;
    const tsr_layer_spec *layer = pass->sublayer->spec;
    if (layer->heads.kv == TSR_BORROWS_KV)
        tsr_axpby(be, lent_in(pass, pass->d_hidden, d), 1, d.kv, 1);
    if (layer->heads.kv == TSR_LENDS_KV)
        tsr_axpby(be, d.kv, 1, lent_in(pass, pass->d_hidden, d), 1);
    place(pass, d, true);
    if (layer->attention.qk_norm)
        tsr_pass_norm_backward(pass, norm_of(pass, TSR_Q_NORM), d.queries, projected.queries);
    if (layer->heads.kv == TSR_BORROWS_KV)
        return;
    if (layer->attention.qk_norm)
        tsr_pass_norm_backward(pass, norm_of(pass, TSR_K_NORM), d.keys, projected.keys);
    if (layer->heads.v_norm)
        tsr_pass_norm_backward(pass, norm_of(pass, TSR_NO_ROLE), d.values,
                               layer->heads.k_is_v ? projected.keys : projected.values);
    if (layer->heads.k_is_v)
        tsr_axpby(be, d.keys, 1, d.values, 1);
}

/* ---- The branch ----------------------------------------------------------------------------- */

static void forward(tsr_pass *pass, tsr_matrix out, tsr_matrix x)
{
    tsr_matrix all = take_all(pass);
    if (!tsr_pass_linear(pass, QKV, projected_part(pass, all), x))
        return;
    parts p = split(pass, all);
    tsr_attention_args args = prepare(pass, p);
    if (pass->sublayer->spec->heads.kv == TSR_LENDS_KV)
        tsr_copy(pass->backend, lent_in(pass, pass->hidden, p), p.kv);
    tsr_matrix attended = tsr_pass_attend(pass, &args);
    if (p.gates.columns)
        tsr_activate(pass->backend, p.gates, attended, TSR_SIGMOID);
    tsr_pass_linear(pass, OUT, out, p.gates.columns ? p.gates : attended);
}

/* Sets the gradient of the gates, and returns that of attention's output. */
static tsr_matrix gate_backward(tsr_pass *pass, tsr_matrix d_gates, tsr_matrix gates,
                                tsr_matrix attended, tsr_matrix d_out)
{
    tsr_backend *be = pass->backend;
    tsr_matrix d_gated = tsr_pass_take(pass, attended.columns),
               gated = tsr_pass_take(pass, attended.columns);
    tsr_copy(be, gated, gates);
    tsr_activate(be, gated, attended, TSR_SIGMOID);
    tsr_pass_linear_backward(pass, OUT, d_gated, d_out, gated);

    tsr_matrix d_attended = gated;
    tsr_copy(be, d_gates, gates);
    tsr_copy(be, d_attended, attended);
    tsr_activate_backward(be, d_gates, d_attended, d_gated, TSR_SIGMOID);
    return d_attended;
}

static void backward(tsr_pass *pass, tsr_matrix d_x, tsr_matrix d_out, tsr_matrix x)
{
    const tsr_layer_spec *layer = pass->sublayer->spec;
    tsr_matrix projected = tsr_pass_project(pass, x), all = projected, d_all = take_all(pass);
    if (layer->attention.qk_norm || layer->heads.v_norm) {
        all = take_all(pass);
        tsr_copy(pass->backend, projected_part(pass, all), projected);
    }
    parts p = split(pass, all), d = split(pass, d_all);
    tsr_attention_args args = prepare(pass, p);
    tsr_attention_gradients g = {tsr_pass_attended(pass), .d_queries = d.queries, .d_keys = d.keys,
                                 .d_values = d.values};
    if (!g.out.address || layer->heads.gated)
        g.out = tsr_pass_attend(pass, &args);
    if (layer->heads.gated) {
        g.d_out = gate_backward(pass, d.gates, p.gates, g.out, d_out);
    } else {
        g.d_out = tsr_pass_take(pass, g.out.columns);
        tsr_pass_linear_backward(pass, OUT, g.d_out, d_out, g.out);
    }
    if (args.sinks.address)
        g.d_sinks = tsr_pass_take(pass, args.sinks.columns);
    tsr_attend_backward(pass->backend, &g, &args);
    tsr_pass_add_rows_to_gradient(pass, TSR_SINKS, g.d_sinks);
    prepare_backward(pass, d, split(pass, projected));
    tsr_pass_linear_backward(pass, QKV, d_x, projected_part(pass, d_all), x);
}

const tsr_sublayer_type tsr_attention = {describe, forward, backward};
