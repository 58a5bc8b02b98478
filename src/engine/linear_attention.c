/* Linear attention by the gated delta rule, as Qwen3-Next has it: a short causal convolution, the
 * rule on queries and keys of length 1, and a gated norm of what that gives. */
#include "engine/sublayer.h"

#include <math.h>

#include "backend/delta_rule.h"

/* The branch's linear layers. The first gives all the queries, keys and values, then the gates z,
 * then each value head's b, then its a. */
enum { IN, OUT };

static void describe(const tsr_builder *b)
{
    const tsr_delta_spec *spec = &b->sublayer->spec->delta;
    size_t group = spec->value_heads / spec->key_heads, values = group * spec->value_dim,
           taps[TSR_MAX_TAPS];
    for (size_t i = 0; i < spec->taps; i++)
        taps[i] = 1;
    const tsr_role roles[] = {TSR_DELTA_QKVZ, TSR_DELTA_BA, TSR_DELTA_QKV, TSR_DELTA_Z,
                              TSR_DELTA_B,    TSR_DELTA_A,  TSR_NO_ROLE};
    const tsr_row_order *orders[TSR_COUNT(roles)] = {
        tsr_row_order_by_parts(b->sc, (size_t[]){spec->key_dim, spec->key_dim, values, values}, 4),
        tsr_row_order_by_parts(b->sc, (size_t[]){group, group}, 2)};
    tsr_weight_ref convolution = tsr_builder_module(b, TSR_DELTA_CONV);
    convolution.order = tsr_row_order_by_parts(b->sc, taps, spec->taps);

    tsr_branch *branch = tsr_builder_add_branch(b);
    tsr_builder_add_modules(b, branch, roles, orders);
    tsr_builder_add_out_proj(b, branch, tsr_builder_module(b, TSR_ATTN_OUT));
    tsr_builder_add_weight(b, &branch->weights, convolution);
    tsr_builder_add_module(b, &branch->weights, TSR_DELTA_A_LOG);
    tsr_builder_add_module(b, &branch->weights, TSR_DELTA_DT_BIAS);
    tsr_builder_add_module(b, &branch->weights, TSR_DELTA_NORM);
    tsr_builder_add_work(b, branch, branch->weights.params.at[IN].outputs);
    tsr_builder_add_work(b, branch, tsr_delta_channels(spec));
    tsr_builder_add_work(b, branch, spec->value_heads * spec->value_dim);
}

/* ---- The steps ------------------------------------------------------------------------------ */

static const tsr_inner_norm out_norm = {.gain = TSR_DELTA_NORM};

static const tsr_delta_spec *spec_of(const tsr_pass *pass)
{
    return &pass->sublayer->spec->delta;
}

/* The first linear layer's outputs. */
typedef struct {
    tsr_matrix qkv, z, b, a;
} parts;

static parts split(const tsr_pass *pass, tsr_matrix in)
{
    const tsr_delta_spec *spec = spec_of(pass);
    size_t channels = tsr_delta_channels(spec), heads = spec->value_heads,
           values = heads * spec->value_dim;
    return (parts){tsr_matrix_columns(in, 0, channels), tsr_matrix_columns(in, channels, values),
                   tsr_matrix_columns(in, channels + values, heads),
                   tsr_matrix_columns(in, channels + values + heads, heads)};
}

static tsr_delta_inputs inputs_of(const tsr_pass *pass, tsr_matrix mixed, parts p)
{
    size_t keys = spec_of(pass)->key_heads * spec_of(pass)->key_dim;
    return (tsr_delta_inputs){tsr_matrix_columns(mixed, 0, keys),
                              tsr_matrix_columns(mixed, keys, keys),
                              tsr_matrix_columns(mixed, 2 * keys, p.z.columns), p.b, p.a};
}

/* A vector that has one tap after another, as a matrix. */
static tsr_matrix by_taps(const tsr_pass *pass, tsr_matrix vector)
{
    size_t channels = tsr_delta_channels(spec_of(pass));
    return (tsr_matrix){vector.address, spec_of(pass)->taps, channels, channels};
}

static tsr_convolution_args convolution_of(const tsr_pass *pass, tsr_matrix qkv,
                                           tsr_segments segments)
{
    return (tsr_convolution_args){qkv, by_taps(pass, tsr_pass_vector(pass, TSR_DELTA_CONV)),
                                  spec_of(pass), segments};
}

/* A head of length 1 is its RMS norm over the root of its size. Queries are divided by that twice.
 */
static tsr_inner_norm head_norm(const tsr_pass *pass)
{
    size_t width = spec_of(pass)->key_dim;
    return (tsr_inner_norm){TSR_NO_ROLE, width, 1e-6F / (float)width};
}

static tsr_matrix queries_and_keys(const tsr_delta_inputs *in)
{
    return tsr_matrix_columns(in->queries, 0, 2 * in->queries.columns);
}

static void shorten(const tsr_pass *pass, const tsr_delta_inputs *in)
{
    float width = (float)spec_of(pass)->key_dim;
    tsr_axpby(pass->backend, in->queries, 0, in->queries, 1 / width);
    tsr_axpby(pass->backend, in->keys, 0, in->keys, 1 / sqrtf(width));
}

/* From the activated convolution, which it changes as it does `a`, to the rule's arguments. */
static tsr_delta_args prepare(const tsr_pass *pass, tsr_matrix mixed, parts p,
                              tsr_segments segments)
{
    tsr_delta_args args = {inputs_of(pass, mixed, p), tsr_pass_vector(pass, TSR_DELTA_A_LOG),
                           spec_of(pass), segments};
    tsr_pass_norm(pass, head_norm(pass), queries_and_keys(&args.in), queries_and_keys(&args.in));
    shorten(pass, &args.in);
    tsr_axpby(pass->backend, p.a, 1,
              tsr_matrix_repeat(tsr_pass_vector(pass, TSR_DELTA_DT_BIAS), p.a.rows), 1);
    return args;
}

static void mix(const tsr_pass *pass, tsr_matrix out, tsr_matrix mixed, parts p,
                tsr_segments segments)
{
    tsr_convolution_args convolution = convolution_of(pass, p.qkv, segments);
    tsr_convolve(pass->backend, mixed, &convolution);
    tsr_activate(pass->backend, mixed, (tsr_matrix){0}, pass->sublayer->spec->mlp.activation);
    tsr_delta_args args = prepare(pass, mixed, p, segments);
    tsr_delta_rule(pass->backend, out, &args);
}

/* ---- The branch ----------------------------------------------------------------------------- */

static void forward(tsr_pass *pass, tsr_matrix out, tsr_matrix x)
{
    tsr_matrix in = tsr_pass_take(pass, tsr_pass_param(pass, IN)->outputs);
    if (!tsr_pass_linear(pass, IN, in, x))
        return;
    parts p = split(pass, in);
    tsr_matrix mixed = tsr_pass_take(pass, p.qkv.columns),
               recalled = tsr_pass_take(pass, p.z.columns);
    tsr_segments all = tsr_pass_segments(pass);
    if (!pass->batch->shares_cache)
        mix(pass, recalled, mixed, p, all);
    for (size_t i = 0; pass->batch->shares_cache && i < all.count; i++) { /* in turn */
        size_t first = all.at[i].first_row, rows = all.at[i].rows;
        tsr_segment alone = all.at[i];
        alone.first_row = 0;
        mix(pass, tsr_matrix_rows(recalled, first, rows), tsr_matrix_rows(mixed, first, rows),
            split(pass, tsr_matrix_rows(in, first, rows)), (tsr_segments){&alone, 1});
    }
    tsr_pass_norm(pass, out_norm, recalled, recalled);
    tsr_activate(pass->backend, p.z, recalled, TSR_SILU);
    tsr_pass_linear(pass, OUT, out, p.z);
}

/* Sets the gradient of z, and returns that of the rule's output. */
static tsr_matrix gated_norm_backward(tsr_pass *pass, tsr_matrix d_z, tsr_matrix z,
                                      tsr_matrix recalled, tsr_matrix d_out)
{
    tsr_backend *be = pass->backend;
    tsr_matrix normed = tsr_pass_take(pass, z.columns), d_gated = tsr_pass_take(pass, z.columns);
    tsr_pass_norm(pass, out_norm, normed, recalled);
    tsr_copy(be, d_z, z);
    tsr_activate(be, z, normed, TSR_SILU);
    tsr_pass_linear_backward(pass, OUT, d_gated, d_out, z);
    tsr_activate_backward(be, d_z, normed, d_gated, TSR_SILU);
    tsr_pass_norm_backward(pass, out_norm, normed, recalled);
    return normed;
}

static void backward(tsr_pass *pass, tsr_matrix d_x, tsr_matrix d_out, tsr_matrix x)
{
    tsr_backend *be = pass->backend;
    tsr_activation f = pass->sublayer->spec->mlp.activation;
    tsr_matrix in = tsr_pass_project(pass, x), d_in = tsr_pass_take(pass, in.columns);
    parts p = split(pass, in), d = split(pass, d_in);
    tsr_matrix convolved = tsr_pass_take(pass, p.qkv.columns),
               mixed = tsr_pass_take(pass, p.qkv.columns),
               d_mixed = tsr_pass_take(pass, p.qkv.columns),
               recalled = tsr_pass_take(pass, p.z.columns);
    tsr_convolution_args convolution = convolution_of(pass, p.qkv, tsr_pass_segments(pass));
    tsr_convolve(be, convolved, &convolution);
    tsr_copy(be, mixed, convolved);
    tsr_activate(be, mixed, (tsr_matrix){0}, f);
    tsr_matrix unnormed = d.qkv; /* until the convolution's gradient is found */
    tsr_copy(be, unnormed, mixed);
    tsr_delta_args args = prepare(pass, mixed, p, convolution.segments);
    tsr_delta_rule(be, recalled, &args);

    tsr_delta_gradients g = {gated_norm_backward(pass, d.z, p.z, recalled, d_out),
                             inputs_of(pass, d_mixed, d), .work = tsr_pass_delta_work(pass)};
    g.d_a_log = tsr_pass_take(pass, d.a.columns);
    tsr_delta_rule_backward(be, &g, &args);
    tsr_pass_add_rows_to_gradient(pass, TSR_DELTA_A_LOG, g.d_a_log);
    tsr_pass_add_rows_to_gradient(pass, TSR_DELTA_DT_BIAS, d.a);
    shorten(pass, &g.d_in);
    tsr_matrix d_normed = queries_and_keys(&g.d_in);
    tsr_pass_norm_backward(pass, head_norm(pass), d_normed,
                           tsr_matrix_columns(unnormed, 0, d_normed.columns));
    tsr_activate_backward(be, convolved, (tsr_matrix){0}, d_mixed, f);
    tsr_convolve_backward(
        be,
        &(tsr_convolution_gradients){convolved, d.qkv,
                                     by_taps(pass, tsr_pass_gradient(pass, TSR_DELTA_CONV))},
        &convolution);
    tsr_pass_linear_backward(pass, IN, d_x, d_in, x);
}

const tsr_sublayer_type tsr_linear_attention = {describe, forward, backward};
