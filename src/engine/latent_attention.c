/* DeepSeek's multi-head latent attention. Keys and values, and perhaps queries, come from a narrow
 * latent. Only a part of each head is rotated, and that part of the key is one for all heads. The
 * engine has that part first, and attends with whole keys and values. */
#include "engine/sublayer.h"

/* The branch's linear layers, of which it may lack the third. The first gives the queries or their
 * latent, then the latent of the keys and values, then the key's rotated part. */
enum { DOWN, KV_UP, Q_UP };

static const tsr_inner_norm q_norm = {TSR_Q_LATENT_NORM, .epsilon = 1e-6F},
                            kv_norm = {TSR_KV_LATENT_NORM, .epsilon = 1e-6F};

/* For periods of `plain` outputs and then rotated ones: those in RoPE's order, first or last. */
static const tsr_row_order *rope_order(const tsr_builder *b, size_t plain, bool plain_is_first)
{
    const tsr_layer_spec *layer = b->sublayer->spec;
    size_t half = layer->attention.rope->half, step = layer->heads.adjacent_rope ? 2 : 1;
    tsr_row_run runs[] = {{0, plain_is_first ? plain : 0, 1},
                          {plain, half, step},
                          {plain + (step == 2 ? 1 : half), half, step},
                          {0, plain_is_first ? 0 : plain, 1}};
    return tsr_row_order_new(b->sc, runs, TSR_COUNT(runs), false);
}

static void describe(const tsr_builder *b)
{
    const tsr_dims *d = &b->model->dims;
    const tsr_row_order *of_queries = rope_order(b, d->mla.plain_dim, false),
                        *of_kv = tsr_row_order_by_parts(
                            b->sc, (size_t[]){d->mla.plain_dim, d->mla.v_dim}, 2);
    tsr_branch *branch = tsr_builder_add_branch(b);
    tsr_builder_add_modules(
        b, branch, (tsr_role[]){TSR_Q, TSR_Q_DOWN, TSR_KV_DOWN, TSR_NO_ROLE},
        (const tsr_row_order *[]){of_queries, NULL, rope_order(b, d->mla.kv_rank, true)});
    tsr_builder_add_modules(b, branch, (tsr_role[]){TSR_KV_UP, TSR_NO_ROLE}, &of_kv);
    if (d->mla.q_rank)
        tsr_builder_add_modules(b, branch, (tsr_role[]){TSR_Q_UP, TSR_NO_ROLE}, &of_queries);
    tsr_builder_add_out_proj(b, branch, tsr_builder_module(b, TSR_ATTN_OUT));
    tsr_builder_add_module(b, &branch->weights, TSR_Q_LATENT_NORM);
    tsr_builder_add_module(b, &branch->weights, TSR_KV_LATENT_NORM);

    TSR_EACH(const tsr_linear, linear, &branch->linears) {
        const tsr_param *param = tsr_linear_param(branch, linear);
        if (linear != branch->linears.at)
            tsr_builder_add_work(b, branch, param->inputs);
        if (!linear->is_out_proj)
            tsr_builder_add_work(b, branch, param->outputs);
    }
    tsr_builder_add_work(b, branch, d->heads * b->sublayer->spec->attention.qk_dim); /* the keys */
}

/* ---- The heads ------------------------------------------------------------------------------ */

static size_t out_proj_of(const tsr_pass *pass)
{
    return pass->branch->linears.count - 1;
}

/* The activations, or their gradients. */
typedef struct {
    tsr_matrix q_down, kv_down, rotated; /* the first linear layer's outputs */
    tsr_matrix q_latent, kv_latent;      /* those, normed; the first may have no address */
    tsr_matrix kv, plain, values;        /* the second's outputs, and their two parts */
    tsr_matrix queries, keys;
} heads;

static heads take_heads(tsr_pass *pass, tsr_matrix down)
{
    const tsr_attention_spec *spec = &pass->sublayer->spec->attention;
    size_t q = tsr_pass_param(pass, DOWN)->part_outputs[0],
           rank = tsr_pass_param(pass, KV_UP)->inputs, values = spec->heads * spec->v_dim;
    heads h = {.q_down = tsr_matrix_columns(down, 0, q),
               .kv_down = tsr_matrix_columns(down, q, rank),
               .rotated = tsr_matrix_columns(down, q + rank, down.columns - q - rank)};
    h.kv_latent = tsr_pass_take(pass, rank);
    h.kv = tsr_pass_take(pass, tsr_pass_param(pass, KV_UP)->outputs);
    h.plain = tsr_matrix_columns(h.kv, 0, h.kv.columns - values);
    h.values = tsr_matrix_columns(h.kv, h.plain.columns, values);
    h.keys = tsr_pass_take(pass, spec->heads * spec->qk_dim);
    h.queries = h.q_down;
    if (out_proj_of(pass) != Q_UP) {
        h.q_latent = tsr_pass_take(pass, q);
        h.queries = tsr_pass_take(pass, h.keys.columns);
    }
    return h;
}

static void rotate(const tsr_pass *pass, const heads *h, bool inverse)
{
    tsr_pass_rotate(pass, h->queries, pass->sublayer->spec->attention.qk_dim, inverse);
    tsr_pass_rotate(pass, h->rotated, h->rotated.columns, inverse);
}

/* Puts each head's key together or, backward, takes its gradient apart. */
static void join_keys(const tsr_pass *pass, const heads *h, bool is_backward)
{
    const tsr_attention_spec *spec = &pass->sublayer->spec->attention;
    size_t turned = h->rotated.columns, width = spec->qk_dim - turned;
    for (size_t head = 0; head < spec->heads; head++) {
        tsr_matrix start = tsr_matrix_columns(h->keys, head * spec->qk_dim, turned),
                   rest = tsr_matrix_columns(start, turned, width),
                   plain = tsr_matrix_columns(h->plain, head * width, width);
        if (is_backward) {
            tsr_axpby(pass->backend, h->rotated, head ? 1 : 0, start, 1);
            tsr_copy(pass->backend, plain, rest);
        } else {
            tsr_copy(pass->backend, start, h->rotated);
            tsr_copy(pass->backend, rest, plain);
        }
    }
}

/* From the first linear layer's outputs to the queries, keys and values. False if the pass stops.
 */
static bool expand(tsr_pass *pass, const heads *h)
{
    tsr_pass_norm(pass, kv_norm, h->kv_latent, h->kv_down);
    if (!tsr_pass_linear(pass, KV_UP, h->kv, h->kv_latent))
        return false;
    if (h->q_latent.address) {
        tsr_pass_norm(pass, q_norm, h->q_latent, h->q_down);
        if (!tsr_pass_linear(pass, Q_UP, h->queries, h->q_latent))
            return false;
    }
    rotate(pass, h, false);
    join_keys(pass, h, false);
    return true;
}

static void expand_backward(tsr_pass *pass, const heads *d, const heads *h)
{
    join_keys(pass, d, true);
    rotate(pass, d, true);
    if (h->q_latent.address) {
        tsr_pass_linear_backward(pass, Q_UP, d->q_down, d->queries, h->q_latent);
        tsr_pass_norm_backward(pass, q_norm, d->q_down, h->q_down);
    }
    tsr_pass_linear_backward(pass, KV_UP, d->kv_down, d->kv, h->kv_latent);
    tsr_pass_norm_backward(pass, kv_norm, d->kv_down, h->kv_down);
}

/* ---- The branch ----------------------------------------------------------------------------- */

static void forward(tsr_pass *pass, tsr_matrix out, tsr_matrix x)
{
    tsr_matrix down = tsr_pass_take(pass, tsr_pass_param(pass, DOWN)->outputs);
    heads h = take_heads(pass, down);
    if (!tsr_pass_linear(pass, DOWN, down, x) || !expand(pass, &h))
        return;
    tsr_attention_args args = tsr_pass_attention_args(pass, h.queries, h.keys, h.values);
    tsr_pass_linear(pass, out_proj_of(pass), out, tsr_pass_attend(pass, &args));
}

static void backward(tsr_pass *pass, tsr_matrix d_x, tsr_matrix d_out, tsr_matrix x)
{
    tsr_matrix down = tsr_pass_project(pass, x), d_down = tsr_pass_take(pass, down.columns);
    heads h = take_heads(pass, down), d = take_heads(pass, d_down);
    expand(pass, &h);
    tsr_attention_args args = tsr_pass_attention_args(pass, h.queries, h.keys, h.values);
    tsr_matrix attended = tsr_pass_attended(pass),
               d_attended = tsr_pass_take(pass, h.values.columns);
    if (!attended.address)
        attended = tsr_pass_attend(pass, &args);

    tsr_pass_linear_backward(pass, out_proj_of(pass), d_attended, d_out, attended);
    tsr_attend_backward(
        pass->backend,
        &(tsr_attention_gradients){attended, d_attended, d.queries, d.keys, .d_values = d.values},
        &args);
    expand_backward(pass, &d, &h);
    tsr_pass_linear_backward(pass, DOWN, d_x, d_down, x);
}

const tsr_sublayer_type tsr_latent_attention = {describe, forward, backward};
