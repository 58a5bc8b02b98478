/* Multi-head self-attention, perhaps with fewer heads of keys and values. */
#include "engine/sublayer.h"

/* The branch's weights, in order. The first two are its linear layers. */
enum { QKV, OUT, Q_NORM, K_NORM };

static void describe(const tsr_builder *b)
{
    tsr_builder_add_norms(b, TSR_ATTN_NORM, TSR_ATTN_OUT_NORM);
    tsr_branch *branch = tsr_builder_add_branch(b);
    tsr_weight_ref fused = tsr_builder_module(b, TSR_QKV),
                   separate[] = {tsr_builder_module(b, TSR_Q), tsr_builder_module(b, TSR_K),
                                 tsr_builder_module(b, TSR_V)};
    if (fused.id.spec)
        tsr_builder_add_linear(b, branch, &fused, 1);
    else
        tsr_builder_add_linear(b, branch, separate, TSR_COUNT(separate));
    tsr_builder_add_out_proj(b, branch, tsr_builder_module(b, TSR_ATTN_OUT));
    const tsr_attention_spec *spec = &b->sublayer->spec->attention;
    branch->passes_last_outputs = spec->heads == spec->kv_heads && !b->model->family->qkv_by_head;
    if (spec->qk_norm) {
        tsr_builder_add_weight(b, &branch->weights, tsr_builder_module(b, TSR_Q_NORM));
        tsr_builder_add_weight(b, &branch->weights, tsr_builder_module(b, TSR_K_NORM));
    }
    TSR_PUSH(b->sc, &branch->work_widths, branch->weights.params.at[QKV].outputs);
    TSR_PUSH(b->sc, &branch->work_widths, branch->weights.params.at[OUT].inputs);
}

/* A segment overwrites keys and values that the one before it needs, so that one must be done. */
static void attend_in_turn(tsr_backend *be, tsr_matrix out, const tsr_attention_args *all)
{
    TSR_EACH(const tsr_segment, segment, &all->segments) {
        size_t first = segment->first_row, rows = segment->rows;
        tsr_segment alone = *segment;
        alone.first_row = 0;
        tsr_attend(be, tsr_matrix_rows(out, first, rows),
                   &(tsr_attention_args){.queries = tsr_matrix_rows(all->queries, first, rows),
                                         .keys = tsr_matrix_rows(all->keys, first, rows),
                                         .values = tsr_matrix_rows(all->values, first, rows),
                                         .spec = all->spec,
                                         .segments = {&alone, 1},
                                         .precision = all->precision});
    }
}

static tsr_attention_args split(const tsr_pass *pass, tsr_matrix qkv)
{
    const tsr_attention_spec *spec = &pass->sublayer->spec->attention;
    size_t q_width = spec->heads * spec->qk_dim, k_width = spec->kv_heads * spec->qk_dim;
    return (tsr_attention_args){
        .queries = tsr_matrix_columns(qkv, 0, q_width),
        .keys = tsr_matrix_columns(qkv, q_width, k_width),
        .values = tsr_matrix_columns(qkv, q_width + k_width, spec->kv_heads * spec->v_dim),
        .spec = spec,
        .segments = tsr_pass_segments(pass),
        .precision = pass->precision};
}

/* The keys follow the queries, so one call rotates both. */
static void rotate(const tsr_pass *pass, const tsr_attention_args *args, bool inverse)
{
    size_t width = args->queries.columns + args->keys.columns;
    if (args->spec->rope)
        tsr_apply_rope(pass->backend, tsr_matrix_columns(args->queries, 0, width),
                       args->spec->qk_dim, tsr_pass_rope_table(pass, args->spec->rope, inverse),
                       args->segments);
}

static void norm_and_rotate(const tsr_pass *pass, const tsr_attention_args *args)
{
    tsr_backend *be = pass->backend;
    if (args->spec->qk_norm) {
        tsr_norm(be, args->queries, args->queries, &pass->arch->norm,
                 tsr_pass_weight(pass, Q_NORM));
        tsr_norm(be, args->keys, args->keys, &pass->arch->norm, tsr_pass_weight(pass, K_NORM));
    }
    rotate(pass, args, false);
}

/* Returns the output projection's input. */
static tsr_matrix attend(tsr_pass *pass, const tsr_attention_args *args)
{
    tsr_matrix attended = tsr_pass_take(pass, args->spec->heads * args->spec->v_dim);
    if (pass->batch->shares_cache)
        attend_in_turn(pass->backend, attended, args);
    else
        tsr_attend(pass->backend, attended, args);
    return attended;
}

static void forward(tsr_pass *pass, tsr_matrix out, tsr_matrix x)
{
    tsr_matrix qkv = tsr_pass_take(pass, pass->branch->weights.params.at[QKV].outputs);
    if (!tsr_pass_linear(pass, QKV, qkv, x))
        return;
    tsr_attention_args args = split(pass, qkv);
    norm_and_rotate(pass, &args);
    tsr_pass_linear(pass, OUT, out, attend(pass, &args));
}

static void backward(tsr_pass *pass, tsr_matrix d_x, tsr_matrix d_out, tsr_matrix x)
{
    tsr_matrix projected = tsr_pass_project(pass, x), qkv = projected,
               d_qkv = tsr_pass_take(pass, qkv.columns);
    tsr_attention_args unnormed = split(pass, projected), d = split(pass, d_qkv);
    if (d.spec->qk_norm) {
        qkv = tsr_pass_take(pass, qkv.columns);
        tsr_copy(pass->backend, qkv, projected);
    }
    tsr_attention_args args = split(pass, qkv);
    norm_and_rotate(pass, &args);
    tsr_matrix attended = tsr_pass_attended(pass);
    if (!attended.address)
        attended = attend(pass, &args);
    tsr_matrix d_attended = tsr_pass_take(pass, attended.columns);

    tsr_pass_linear_backward(pass, OUT, d_attended, d_out, attended);
    tsr_attend_backward(
        pass->backend,
        &(tsr_attention_gradients){attended, d_attended, d.queries, d.keys, d.values}, &args);
    rotate(pass, &d, true);
    if (d.spec->qk_norm) {
        tsr_pass_norm_backward(pass, Q_NORM, d.queries, unnormed.queries);
        tsr_pass_norm_backward(pass, K_NORM, d.keys, unnormed.keys);
    }
    tsr_pass_linear_backward(pass, QKV, d_x, d_qkv, x);
}

const tsr_sublayer_type tsr_attention = {describe, forward, backward};
