/* Between callers and a back end: the checks of shapes that all share, and sticky failure. */
#include "backend/ops.h"

#include <assert.h>
#include <math.h>

#include "base/checked.h"
#include "tensor/verify.h"

/* Calls an operation, unless one has failed or the matrix that it works on is empty. */
#define RUN(be, m, operation, ...)                                                                 \
    do {                                                                                           \
        if (!(be)->failed && (m).rows && (m).columns && !(be)->ops->operation(be, __VA_ARGS__))    \
            (be)->failed = true;                                                                   \
    } while (0)

static bool same_shape(tsr_matrix a, tsr_matrix b)
{
    return a.rows == b.rows && a.columns == b.columns;
}

const char *tsr_precision_name(tsr_precision precision)
{
    return precision == TSR_PRECISION_BF16 ? "bf16" : "f32";
}

bool tsr_backend_sync(tsr_backend *be)
{
    if (!be->failed && !be->ops->sync(be))
        be->failed = true;
    return !be->failed;
}

/* ---- Memory --------------------------------------------------------------------------------- */

uint64_t tsr_matrix_bytes(size_t rows, size_t columns)
{
    uint64_t bytes = tsr_mul(rows, tsr_mul(tsr_row_stride(columns), sizeof(float)));
    return tsr_mul(tsr_ceil_div(bytes, TSR_ALIGNMENT), TSR_ALIGNMENT);
}

tsr_address tsr_backend_alloc(tsr_scope *sc, tsr_backend *be, uint64_t bytes)
{
    if (be->failed || !bytes)
        return 0;
    tsr_address address = be->ops->alloc(sc, be, bytes);
    be->failed = !address;
    return address;
}

tsr_overhead tsr_backend_overhead(const tsr_backend *be, size_t longest)
{
    return be->ops->overhead(be, longest);
}

void tsr_upload(tsr_backend *be, tsr_matrix to, const float *from)
{
    RUN(be, to, upload, to, from);
}

bool tsr_download(tsr_backend *be, float *to, tsr_matrix from)
{
    RUN(be, from, download, to, from);
    return !be->failed;
}

void tsr_clear(tsr_backend *be, tsr_matrix m)
{
    RUN(be, m, clear, m);
}

void tsr_copy(tsr_backend *be, tsr_matrix to, tsr_matrix from)
{
    assert(same_shape(to, from));
    RUN(be, to, copy_rows, &(tsr_row_copy){to, from, NULL, NULL, to.rows});
}

void tsr_gather(tsr_backend *be, tsr_matrix to, tsr_matrix from, const uint32_t *rows)
{
    assert(to.columns == from.columns);
    RUN(be, to, copy_rows, &(tsr_row_copy){to, from, NULL, rows, to.rows});
}

void tsr_scatter(tsr_backend *be, tsr_matrix to, tsr_matrix from, const uint32_t *rows)
{
    assert(to.columns == from.columns);
    RUN(be, from, copy_rows, &(tsr_row_copy){to, from, rows, NULL, from.rows});
}

void tsr_transpose(tsr_backend *be, tsr_matrix to, tsr_matrix from)
{
    assert(to.rows == from.columns && to.columns == from.rows);
    RUN(be, to, transpose, to, from);
}

void tsr_mirror(tsr_backend *be, tsr_matrix m)
{
    assert(m.rows == m.columns);
    RUN(be, m, mirror, m);
}

/* ---- Weights -------------------------------------------------------------------------------- */

uint64_t tsr_weight_bytes(const tsr_backend *be, const tsr_weight *w)
{
    return be->ops->weight_bytes(be, w);
}

static bool verify(tsr_scope *sc, void *arg, size_t index)
{
    const tsr_weight *w = (const tsr_weight *)arg + index;
    return tsr_tensor_verify(sc, w->values) && tsr_tensor_verify(sc, w->bias);
}

void tsr_weights_load(tsr_backend *be, tsr_weight *weights, size_t count, tsr_address buffer)
{
    for (tsr_weight *w = weights; w < weights + count; w++) {
        w->address = buffer;
        buffer += tsr_weight_bytes(be, w);
    }
    if (be->failed || !count)
        return;
    if (!be->ops->load(be, weights, count) || !tsr_pool_run(be->pool, count, verify, weights))
        be->failed = true;
}

/* ---- Layers --------------------------------------------------------------------------------- */

uint64_t tsr_kv_cache_bytes(const tsr_backend *be, const tsr_attention_spec *spec, size_t capacity)
{
    return be->ops->kv_cache_bytes(be, spec, capacity);
}

void tsr_linear_forward(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_weight *w)
{
    assert(out.rows == x.rows && x.columns == w->inputs && out.columns == w->outputs);
    RUN(be, out, linear, out, x, w);
}

void tsr_norm(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_norm_spec *spec,
              const tsr_weight *gain)
{
    assert(same_shape(out, x) && x.columns % gain->outputs == 0);
    RUN(be, out, norm, out, x, spec, gain);
}

static bool segments_cover(tsr_segments segments, size_t rows)
{
    size_t end = 0;
    TSR_EACH(const tsr_segment, segment, &segments) {
        if (segment->first_row != end)
            return false;
        end += segment->rows;
    }
    return end == rows;
}

void tsr_apply_rope(tsr_backend *be, tsr_matrix x, size_t head_dim, tsr_matrix table,
                    tsr_segments segments)
{
    assert(x.columns % head_dim == 0 && table.columns <= head_dim);
    assert(segments_cover(segments, x.rows));
    TSR_EACH(const tsr_segment, segment, &segments)
        assert(segment->position + segment->rows <= table.rows);
    RUN(be, x, rope, x, head_dim, table, segments);
}

static bool fits_attention(tsr_matrix out, const tsr_attention_args *args)
{
    const tsr_attention_spec *spec = args->spec;
    return args->queries.columns == spec->heads * spec->qk_dim &&
           args->keys.columns == spec->kv_heads * spec->qk_dim &&
           args->values.columns == spec->kv_heads * spec->v_dim &&
           (!args->sinks.address || args->sinks.columns == spec->heads) &&
           out.columns == spec->heads * spec->v_dim && segments_cover(args->segments, out.rows);
}

void tsr_attend(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args)
{
    assert(fits_attention(out, args));
    TSR_EACH(const tsr_segment, segment, &args->segments)
        assert(segment->position + segment->rows <= segment->capacity);
    RUN(be, out, attend, out, args);
}

void tsr_activate(tsr_backend *be, tsr_matrix x, tsr_matrix up, tsr_activation f)
{
    assert(!up.address || same_shape(x, up));
    RUN(be, x, activate, x, up, f);
}

void tsr_soft_cap(tsr_backend *be, tsr_matrix x, float cap)
{
    RUN(be, x, soft_cap, x, cap);
}

/* ---- Logits --------------------------------------------------------------------------------- */

bool tsr_logit_stats_add(tsr_backend *be, tsr_logit_stats *stats, const tsr_logit_part *part)
{
    assert(!part->base_logits.address || same_shape(part->logits, part->base_logits));
    RUN(be, part->logits, logit_stats, stats, part);
    return !be->failed;
}

bool tsr_softmax_overlaps(tsr_backend *be, float *overlaps, const tsr_logit_stats *stats,
                          const tsr_logit_part *part)
{
    assert(same_shape(part->logits, part->base_logits));
    RUN(be, part->logits, overlaps, overlaps, stats, part);
    return !be->failed;
}

bool tsr_sample_tokens(tsr_backend *be, uint32_t *tokens, tsr_matrix logits, double temperature,
                       const double *draws)
{
    RUN(be, logits, sample, tokens, logits, temperature, draws);
    return !be->failed;
}

/* ---- Element by element, and reductions ----------------------------------------------------- */

void tsr_combine(tsr_backend *be, tsr_matrix y, float a, tsr_term term)
{
    assert(same_shape(y, term.x));
    RUN(be, y, combine, y, a, &term);
}

void tsr_where(tsr_backend *be, tsr_matrix out, tsr_matrix mask, tsr_matrix x, tsr_affine masked,
               tsr_affine unmasked)
{
    assert(same_shape(out, mask) && same_shape(out, x));
    RUN(be, out, where, &(tsr_where_args){out, mask, x, masked, unmasked});
}

bool tsr_row_dots(tsr_backend *be, float *dots, tsr_matrix a, tsr_matrix b)
{
    assert(same_shape(a, b));
    RUN(be, a, row_dots, dots, a, b);
    return !be->failed;
}

bool tsr_row_errors(tsr_backend *be, tsr_error *errors, tsr_matrix x, tsr_matrix reference)
{
    assert(same_shape(x, reference));
    RUN(be, x, row_errors, errors, x, reference);
    return !be->failed;
}

bool tsr_column_dots(tsr_backend *be, double *dots, tsr_matrix a, tsr_matrix b,
                     const float *row_weights)
{
    assert(same_shape(a, b));
    RUN(be, a, column_dots, dots, a, b, row_weights);
    return !be->failed;
}

void tsr_weight_rows(tsr_backend *be, tsr_matrix out, const tsr_weighting *args)
{
    assert(same_shape(out, args->x) && args->sums.columns == out.columns);
    RUN(be, out, weight_rows, out, args);
}

/* ---- Linear algebra and pruning ------------------------------------------------------------- */

void tsr_gemm(tsr_backend *be, tsr_matrix out, float scale, tsr_matrix a, tsr_matrix b,
              unsigned flags, tsr_precision precision)
{
    bool a_t = flags & TSR_A_T, b_t = flags & TSR_B_T;
    size_t depth = a_t ? a.rows : a.columns;
    assert(out.rows == (a_t ? a.columns : a.rows) && out.columns == (b_t ? b.rows : b.columns));
    assert(depth == (b_t ? b.columns : b.rows) && depth > 0);
    RUN(be, out, gemm, &(tsr_gemm_args){out, a, b, scale, flags, precision});
}

bool tsr_inverse_cholesky(tsr_backend *be, tsr_matrix h, bool *definite)
{
    assert(h.rows == h.columns);
    *definite = true;
    RUN(be, h, inverse_cholesky, h, definite);
    return !be->failed;
}

bool tsr_eigenvectors(tsr_backend *be, tsr_matrix m, bool *converged)
{
    assert(m.rows == m.columns);
    *converged = true;
    RUN(be, m, eigenvectors, m, converged);
    return !be->failed;
}

void tsr_select(tsr_backend *be, tsr_matrix scores, tsr_selection selection)
{
    assert(selection.group <= TSR_LONGEST_GROUP);
    RUN(be, scores, select, scores, selection);
}

void tsr_obs_update(tsr_backend *be, const tsr_obs_block *block)
{
    assert(block->w.rows <= TSR_OBS_INPUTS && same_shape(block->w, block->errors));
    const tsr_rounding_grid *grid = &block->grid;
    assert(block->u.address ? block->u.rows == block->w.rows && block->u.columns == block->w.rows
                            : grid->scales.address || !tsr_backend_ok(be));
    assert(!grid->scales.address || (!block->group && same_shape(block->w, grid->scales) &&
                                     same_shape(block->w, grid->offsets)));
    RUN(be, block->w, obs_update, block);
}

/* ---- Training ------------------------------------------------------------------------------- */

static bool is_row_of(tsr_matrix m, size_t columns)
{
    return m.rows == 1 && m.columns == columns;
}

static bool are_whole(tsr_segments segments)
{
    TSR_EACH(const tsr_segment, segment, &segments)
        if (segment->position)
            return false;
    return true;
}

void tsr_weight_set(tsr_backend *be, const tsr_weight *w, tsr_matrix values, tsr_matrix bias)
{
    assert(w->inputs ? values.rows == w->outputs && values.columns == w->inputs
                     : is_row_of(values, w->outputs));
    assert(!w->bias || is_row_of(bias, w->outputs));
    RUN(be, values, weight_set, w, values, bias);
}

void tsr_norm_backward(tsr_backend *be, tsr_matrix d_x, const tsr_norm_gradients *args)
{
    size_t width = args->gain->outputs;
    assert(same_shape(d_x, args->x) && same_shape(d_x, args->d_out) && d_x.columns % width == 0);
    assert(!args->d_gain.address || is_row_of(args->d_gain, width));
    assert(!args->d_bias.address || is_row_of(args->d_bias, width));
    RUN(be, d_x, norm_backward, d_x, args);
}

void tsr_activate_backward(tsr_backend *be, tsr_matrix x, tsr_matrix up, tsr_matrix d_out,
                           tsr_activation f)
{
    assert(same_shape(x, d_out) && (!up.address || same_shape(x, up)));
    RUN(be, x, activate_backward, &(tsr_activation_gradients){x, up, d_out, f});
}

void tsr_attend_backward(tsr_backend *be, const tsr_attention_gradients *gradients,
                         const tsr_attention_args *args)
{
    assert(fits_attention(gradients->out, args) && same_shape(gradients->d_out, gradients->out));
    assert(same_shape(gradients->d_queries, args->queries) &&
           same_shape(gradients->d_keys, args->keys) &&
           same_shape(gradients->d_values, args->values));
    assert(are_whole(args->segments));
    RUN(be, gradients->out, attend_backward, gradients, args);
}

void tsr_logits_backward(tsr_backend *be, const tsr_logit_part *part, const tsr_logit_loss *loss)
{
    assert(!part->base_logits.address || same_shape(part->logits, part->base_logits));
    RUN(be, part->logits, logits_backward, part, loss);
}

void tsr_add_rows(tsr_backend *be, const tsr_row_sums *sums)
{
    assert(sums->to.columns == sums->from.columns);
    for (size_t i = 0; i < sums->count; i++)
        assert(sums->to_rows[i] < sums->to.rows && sums->from_rows[i] < sums->from.rows);
    RUN(be, tsr_matrix_rows(sums->to, 0, sums->count), add_rows, sums);
}

static bool has_one_for_each_group(tsr_matrix m, tsr_matrix x, size_t group)
{
    return group && m.rows == x.rows && m.columns == tsr_ceil_div(x.columns, group);
}

void tsr_group_dots(tsr_backend *be, tsr_matrix dots, tsr_matrix a, tsr_matrix b, size_t group)
{
    assert(same_shape(a, b) && has_one_for_each_group(dots, a, group));
    RUN(be, a, group_dots, &(tsr_group_args){dots, a, b, group});
}

void tsr_scale_groups(tsr_backend *be, tsr_matrix out, tsr_matrix x, tsr_matrix scales,
                      size_t group)
{
    assert(same_shape(out, x) && has_one_for_each_group(scales, x, group));
    RUN(be, x, scale_groups, &(tsr_group_args){out, x, scales, group});
}

void tsr_adamw(tsr_backend *be, const tsr_adamw_state *state, const tsr_adamw_step *step)
{
    assert(same_shape(state->values, state->gradient) && same_shape(state->values, state->first) &&
           same_shape(state->values, state->second) && step->step > 0);
    double steps = (double)step->step, rate = step->rate;
    tsr_adamw_factors factors = {.gradient_scale = step->gradient_scale,
                                 .beta1 = step->beta1,
                                 .beta2 = step->beta2,
                                 .decay = (float)(1 - rate * step->weight_decay),
                                 .rate = (float)(rate / (1 - pow(step->beta1, steps))),
                                 .root_scale = (float)(1 / sqrt(1 - pow(step->beta2, steps))),
                                 .epsilon = step->epsilon,
                                 .keeps_zeros = step->keeps_zeros};
    RUN(be, state->values, adamw, state, &factors);
}

/* ---- The delta rule ------------------------------------------------------------------------- */

uint64_t tsr_delta_cache_bytes(const tsr_delta_spec *spec)
{
    return tsr_add(tsr_matrix_bytes(spec->taps - 1, tsr_delta_channels(spec)),
                   tsr_matrix_bytes(tsr_mul(spec->value_heads, spec->key_dim), spec->value_dim));
}

uint64_t tsr_delta_backward_bytes(const tsr_delta_spec *spec, size_t rows, size_t longest)
{
    size_t states = tsr_mul(spec->key_heads, tsr_delta_backward_states(longest));
    return tsr_max(tsr_matrix_bytes(tsr_mul(states, spec->key_dim), spec->value_dim),
                   tsr_matrix_bytes(rows, tsr_mul(spec->value_heads, spec->value_dim)));
}

static bool fits_convolution(tsr_matrix out, const tsr_convolution_args *args)
{
    return same_shape(out, args->x) && out.columns == tsr_delta_channels(args->spec) &&
           args->taps.rows == args->spec->taps && args->taps.columns == out.columns &&
           args->spec->taps <= TSR_MAX_TAPS && segments_cover(args->segments, out.rows);
}

void tsr_convolve(tsr_backend *be, tsr_matrix out, const tsr_convolution_args *args)
{
    assert(fits_convolution(out, args));
    RUN(be, out, convolve, out, args);
}

void tsr_convolve_backward(tsr_backend *be, const tsr_convolution_gradients *gradients,
                           const tsr_convolution_args *args)
{
    assert(fits_convolution(gradients->d_out, args) && same_shape(gradients->d_x, args->x));
    assert(!gradients->d_taps.address || same_shape(gradients->d_taps, args->taps));
    assert(are_whole(args->segments));
    RUN(be, args->x, convolve_backward, gradients, args);
}

static bool fits_delta_rule(tsr_matrix out, const tsr_delta_inputs *in, const tsr_delta_args *args)
{
    const tsr_delta_spec *spec = args->spec;
    return same_shape(in->queries, in->keys) && same_shape(in->values, out) &&
           same_shape(in->a, in->b) && in->keys.columns == spec->key_heads * spec->key_dim &&
           out.columns == spec->value_heads * spec->value_dim &&
           in->a.columns == spec->value_heads && is_row_of(args->a_log, spec->value_heads) &&
           segments_cover(args->segments, out.rows);
}

void tsr_delta_rule(tsr_backend *be, tsr_matrix out, const tsr_delta_args *args)
{
    assert(fits_delta_rule(out, &args->in, args));
    RUN(be, out, delta_rule, out, args);
}

void tsr_delta_rule_backward(tsr_backend *be, const tsr_delta_gradients *gradients,
                             const tsr_delta_args *args)
{
    assert(fits_delta_rule(gradients->d_out, &args->in, args) &&
           fits_delta_rule(gradients->d_out, &gradients->d_in, args));
    assert(same_shape(gradients->d_a_log, args->in.a) && are_whole(args->segments));
    RUN(be, gradients->d_out, delta_rule_backward, gradients, args);
}
