/* Each mistake calls the sound operation, with something left out or changed. */
#include "broken.h"

#include <string.h>

#include "base/context.h"
#include "tensor/tensor.h"

static const tsr_backend_ops *sound;

/* ---- Memory and weights --------------------------------------------------------------------- */

static tsr_overhead shrinks(const tsr_backend *be, size_t longest)
{
    return sound->overhead(be, 100000 / longest);
}

static uint64_t forgets_the_bias(const tsr_backend *be, const tsr_weight *w)
{
    tsr_weight bare = *w;
    bare.bias = NULL;
    return sound->weight_bytes(be, w->inputs ? &bare : w);
}

static uint64_t is_for_one_head(const tsr_backend *be, const tsr_attention_spec *spec,
                                size_t capacity)
{
    tsr_attention_spec one = *spec;
    one.kv_heads = 1;
    return sound->kv_cache_bytes(be, &one, capacity);
}

static bool fails(tsr_backend *be)
{
    return tsr_fail(be->sc, "io", NULL, "sync fails");
}

static tsr_address leaves_rubbish(tsr_scope *sc, tsr_backend *be, uint64_t bytes)
{
    tsr_address address = sound->alloc(sc, be, bytes);
    sound->upload(be, (tsr_matrix){address + bytes - sizeof(float), 1, 1, 1}, &(float){1});
    return address;
}

static bool writes_packed_rows(tsr_backend *be, tsr_matrix to, const float *from)
{
    to.stride = to.columns;
    return sound->upload(be, to, from);
}

static bool misses_stride_0(tsr_backend *be, float *to, tsr_matrix from)
{
    from.rows = from.stride ? from.rows : 1;
    return sound->download(be, to, from);
}

static bool loads_only_the_first(tsr_backend *be, const tsr_weight *weights, size_t count)
{
    (void)count;
    return sound->load(be, weights, 1);
}

static bool clears_a_column_more(tsr_backend *be, tsr_matrix m)
{
    m.columns++;
    return sound->clear(be, m);
}

static bool does_not_scatter(tsr_backend *be, const tsr_row_copy *args)
{
    tsr_row_copy copy = *args;
    copy.to_rows = NULL;
    return sound->copy_rows(be, &copy);
}

static bool drops_a_ragged_edge(tsr_backend *be, tsr_matrix to, tsr_matrix from)
{
    to.rows = from.columns = from.columns > 64 ? from.columns / 64 * 64 : from.columns;
    return sound->transpose(be, to, from);
}

static bool misses_the_last_row(tsr_backend *be, tsr_matrix m)
{
    m.rows = m.columns = m.rows - (m.rows > 1);
    return sound->mirror(be, m);
}

/* ---- Layers --------------------------------------------------------------------------------- */

static bool does_not_round_x(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_weight *w)
{
    tsr_weight exact = *w;
    exact.precision = TSR_PRECISION_F32;
    return sound->linear(be, out, x, w->values->dtype == TSR_BF16 ? &exact : w);
}

static bool has_another_epsilon(tsr_backend *be, tsr_matrix out, tsr_matrix x,
                                const tsr_norm_spec *spec, const tsr_weight *gain)
{
    return sound->norm(be, out, x, &(tsr_norm_spec){.kind = spec->kind, .epsilon = 1e-6F}, gain);
}

static bool starts_at_position_0(tsr_backend *be, tsr_matrix x, size_t head_dim, tsr_matrix table,
                                 tsr_segments segments)
{
    tsr_segment *copies = tsr_clone(be->sc, segments.at, segments.count, sizeof *copies);
    copies[segments.count - 1].position = 0;
    return sound->rope(be, x, head_dim, table, (tsr_segments){copies, segments.count});
}

static bool attend_as(tsr_backend *be, tsr_matrix out, tsr_attention_args args,
                      tsr_attention_spec spec)
{
    args.spec = &spec;
    return sound->attend(be, out, &args);
}

static bool sees_a_position_more(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args)
{
    tsr_attention_spec spec = *args->spec;
    spec.window += spec.window > 0;
    return attend_as(be, out, *args, spec);
}

static bool does_not_cap(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args)
{
    tsr_attention_spec spec = *args->spec;
    spec.cap = 0;
    return attend_as(be, out, *args, spec);
}

static bool slides_its_chunks(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args)
{
    tsr_attention_spec spec = *args->spec;
    spec.chunked = false;
    return attend_as(be, out, *args, spec);
}

static bool has_no_alibi(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args)
{
    tsr_attention_spec spec = *args->spec;
    spec.alibi = false;
    return attend_as(be, out, *args, spec);
}

static bool has_no_sinks(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args)
{
    tsr_attention_args changed = *args;
    changed.sinks = (tsr_matrix){0};
    return sound->attend(be, out, &changed);
}

static bool takes_the_other_gelu(tsr_backend *be, tsr_matrix x, tsr_matrix up, tsr_activation f)
{
    return sound->activate(be, x, up, f == TSR_GELU ? TSR_GELU_TANH : f);
}

static bool caps_a_canary(tsr_backend *be, tsr_matrix x, float cap)
{
    x.rows++;
    return sound->soft_cap(be, x, cap);
}

static bool forgets_earlier_parts(tsr_backend *be, tsr_logit_stats *stats,
                                  const tsr_logit_part *part)
{
    for (size_t r = 0; r < part->logits.rows; r++)
        stats[r].divergence = 0;
    return sound->logit_stats(be, stats, part);
}

static bool drops_the_last_token(tsr_backend *be, float *sums, const tsr_logit_stats *stats,
                                 const tsr_logit_part *part)
{
    tsr_logit_part shorter = *part;
    shorter.logits.columns -= part->logits.columns > 1;
    shorter.base_logits.columns = shorter.logits.columns;
    return sound->overlaps(be, sums, stats, &shorter);
}

static bool is_always_warm(tsr_backend *be, uint32_t *tokens, tsr_matrix logits, double temperature,
                           const double *draws)
{
    return sound->sample(be, tokens, logits, temperature == 0.6 ? 1 : temperature, draws);
}

/* ---- Element by element, and reductions ----------------------------------------------------- */

static bool reads_y(tsr_backend *be, tsr_matrix y, float a, const tsr_term *term)
{
    return sound->combine(be, y, a == 0 ? 1e-30F : a, term);
}

static bool reads_x(tsr_backend *be, const tsr_where_args *args)
{
    tsr_where_args changed = *args;
    changed.unmasked.scale += 1e-30F;
    return sound->where(be, &changed);
}

static bool misses_the_last_column(tsr_backend *be, float *dots, tsr_matrix a, tsr_matrix b)
{
    a.columns = b.columns = a.columns - (a.columns > 1);
    return sound->row_dots(be, dots, a, b);
}

static bool measures_x(tsr_backend *be, tsr_error *errors, tsr_matrix x, tsr_matrix reference)
{
    return sound->row_errors(be, errors, reference, x); /* NOLINT(*-suspicious-call-argument) */
}

static bool sums_in_f32(tsr_backend *be, double *dots, tsr_matrix a, tsr_matrix b,
                        const float *row_weights)
{
    bool ok = sound->column_dots(be, dots, a, b, row_weights);
    for (size_t c = 0; c < a.columns; c++)
        dots[c] = (float)dots[c];
    return ok;
}

static bool does_not_round(tsr_backend *be, tsr_matrix out, const tsr_weighting *args)
{
    tsr_weighting changed = *args;
    changed.precision = TSR_PRECISION_F32;
    return sound->weight_rows(be, out, &changed);
}

/* ---- Linear algebra and pruning ------------------------------------------------------------- */

static bool is_always_f32(tsr_backend *be, const tsr_gemm_args *args)
{
    tsr_gemm_args changed = *args;
    changed.precision = TSR_PRECISION_F32;
    return sound->gemm(be, &changed);
}

static bool is_always_bf16(tsr_backend *be, const tsr_gemm_args *args)
{
    tsr_gemm_args changed = *args;
    changed.precision = TSR_PRECISION_BF16;
    return sound->gemm(be, &changed);
}

static bool reads_out(tsr_backend *be, const tsr_gemm_args *args)
{
    tsr_gemm_args changed = *args;
    changed.flags |= TSR_ADD;
    return sound->gemm(be, &changed);
}

static bool is_always_definite(tsr_backend *be, tsr_matrix h, bool *definite)
{
    bool ok = sound->inverse_cholesky(be, h, definite);
    *definite = true;
    return ok;
}

static bool fills_the_lower_triangle(tsr_backend *be, tsr_matrix h, bool *definite)
{
    return sound->inverse_cholesky(be, h, definite) && sound->mirror(be, h);
}

static bool swaps_two_vectors(tsr_backend *be, tsr_matrix m, bool *converged)
{
    float *rows = TSR_ARRAY(be->sc, float, 2 * m.columns);
    if (!sound->eigenvectors(be, m, converged) || m.rows < 2)
        return true;
    return sound->download(be, rows, tsr_matrix_rows(m, 0, 2)) &&
           sound->upload(be, tsr_matrix_rows(m, 0, 1), rows + m.columns) &&
           sound->upload(be, tsr_matrix_rows(m, 1, 1), rows);
}

static bool counts_from_1(tsr_backend *be, tsr_matrix scores, tsr_selection selection)
{
    selection.count -= selection.kind == TSR_LOWEST_OVERALL && selection.count;
    return sound->select(be, scores, selection);
}

static bool ignores_zeros_in_groups(tsr_backend *be, const tsr_obs_block *block)
{
    tsr_obs_block changed = *block;
    if (block->group)
        changed.zeros = (tsr_matrix){0};
    return sound->obs_update(be, &changed);
}

static bool misses_the_lowest_level(tsr_backend *be, const tsr_obs_block *block)
{
    tsr_obs_block changed = *block;
    changed.grid.lowest++;
    return sound->obs_update(be, &changed);
}

/* ---- Training ------------------------------------------------------------------------------- */

static bool repeats_the_first_row(tsr_backend *be, const tsr_weight *w, tsr_matrix values,
                                  tsr_matrix bias)
{
    values.stride = 0;
    return sound->weight_set(be, w, values, bias);
}

static bool takes_no_mean(tsr_backend *be, tsr_matrix d_x, const tsr_norm_gradients *args)
{
    tsr_norm_gradients changed = *args;
    changed.spec = &(tsr_norm_spec){.kind = TSR_RMS_NORM, .epsilon = args->spec->epsilon};
    return sound->norm_backward(be, d_x, &changed);
}

static bool sets_d_gain(tsr_backend *be, tsr_matrix d_x, const tsr_norm_gradients *args)
{
    return (!args->d_gain.address || sound->clear(be, args->d_gain)) &&
           sound->norm_backward(be, d_x, args);
}

static bool derives_the_other_gelu(tsr_backend *be, const tsr_activation_gradients *args)
{
    tsr_activation_gradients changed = *args;
    changed.f = args->f == TSR_GELU && !args->up.address ? TSR_GELU_TANH : args->f;
    return sound->activate_backward(be, &changed);
}

static bool attend_backward_as(tsr_backend *be, const tsr_attention_gradients *gradients,
                               tsr_attention_args args, size_t window, float cap)
{
    tsr_attention_spec spec = *args.spec;
    spec.window = window;
    spec.cap = cap;
    args.spec = &spec;
    return sound->attend_backward(be, gradients, &args);
}

static bool has_no_window(tsr_backend *be, const tsr_attention_gradients *gradients,
                          const tsr_attention_args *args)
{
    return attend_backward_as(be, gradients, *args, 0, args->spec->cap);
}

static bool caps_a_little_higher(tsr_backend *be, const tsr_attention_gradients *gradients,
                                 const tsr_attention_args *args)
{
    return attend_backward_as(be, gradients, *args, args->spec->window, 1.01F * args->spec->cap);
}

static bool forgets_the_cap(tsr_backend *be, const tsr_logit_part *part, const tsr_logit_loss *loss)
{
    return sound->logits_backward(be, part, &(tsr_logit_loss){loss->stats, loss->weights, 0});
}

static bool starts_at_token_0(tsr_backend *be, const tsr_logit_part *part,
                              const tsr_logit_loss *loss)
{
    tsr_logit_part changed = *part;
    changed.first_token = 0;
    return sound->logits_backward(be, &changed, loss);
}

static bool misses_the_last_sum(tsr_backend *be, const tsr_row_sums *sums)
{
    tsr_row_sums fewer = *sums;
    fewer.count--;
    return sound->add_rows(be, &fewer);
}

static tsr_group_args whole_groups(tsr_group_args args)
{
    args.a.columns -= args.a.columns > args.group ? args.a.columns % args.group : 0;
    return args;
}

static bool skips_a_short_group(tsr_backend *be, const tsr_group_args *args)
{
    return sound->group_dots(be, (tsr_group_args[]){whole_groups(*args)});
}

static bool leaves_a_short_group(tsr_backend *be, const tsr_group_args *args)
{
    return sound->scale_groups(be, (tsr_group_args[]){whole_groups(*args)});
}

static bool moves_zeros(tsr_backend *be, const tsr_adamw_state *state,
                        const tsr_adamw_factors *factors)
{
    tsr_adamw_factors changed = *factors;
    changed.keeps_zeros = false;
    return sound->adamw(be, state, &changed);
}

/* ---- The delta rule ------------------------------------------------------------------------- */

static tsr_segments with_positions_times(tsr_backend *be, tsr_segments segments, size_t factor)
{
    tsr_segment *copies = tsr_clone(be->sc, segments.at, segments.count, sizeof *copies);
    for (size_t i = 0; i < segments.count; i++)
        copies[i].position *= factor;
    return (tsr_segments){copies, segments.count};
}

static bool reads_a_stale_history(tsr_backend *be, tsr_matrix out, const tsr_convolution_args *args)
{
    tsr_convolution_args changed = *args;
    changed.segments = with_positions_times(be, args->segments, TSR_MAX_TAPS);
    return sound->convolve(be, out, &changed);
}

static bool joins_the_sequences(tsr_backend *be, const tsr_convolution_gradients *gradients,
                                const tsr_convolution_args *args)
{
    tsr_convolution_args changed = *args;
    changed.segments = (tsr_segments){&(tsr_segment){.rows = args->x.rows}, 1};
    return sound->convolve_backward(be, gradients, &changed);
}

static bool forgets_the_state(tsr_backend *be, tsr_matrix out, const tsr_delta_args *args)
{
    tsr_delta_args changed = *args;
    changed.segments = with_positions_times(be, args->segments, 0);
    return sound->delta_rule(be, out, &changed);
}

static bool is_off_in_d_a(tsr_backend *be, const tsr_delta_gradients *gradients,
                          const tsr_delta_args *args)
{
    tsr_matrix d_a = gradients->d_in.a;
    return sound->delta_rule_backward(be, gradients, args) &&
           sound->combine(be, d_a, 0, &(tsr_term){.x = d_a, .scale = 1.01F});
}

/* The conditional has the compiler check the function's type. */
/* clang-format off */
#define MISTAKE(operation, function)                               \
    {#operation, #function, offsetof(tsr_backend_ops, operation),  \
     (void (*)(void))(1 ? (function) : ((tsr_backend_ops *)0)->operation)}
/* clang-format on */

const mistake mistakes[] = {
    MISTAKE(overhead, shrinks),
    MISTAKE(weight_bytes, forgets_the_bias),
    MISTAKE(kv_cache_bytes, is_for_one_head),
    MISTAKE(sync, fails),
    MISTAKE(alloc, leaves_rubbish),
    MISTAKE(upload, writes_packed_rows),
    MISTAKE(download, misses_stride_0),
    MISTAKE(load, loads_only_the_first),
    MISTAKE(clear, clears_a_column_more),
    MISTAKE(copy_rows, does_not_scatter),
    MISTAKE(transpose, drops_a_ragged_edge),
    MISTAKE(mirror, misses_the_last_row),
    MISTAKE(linear, does_not_round_x),
    MISTAKE(norm, has_another_epsilon),
    MISTAKE(rope, starts_at_position_0),
    MISTAKE(attend, sees_a_position_more),
    MISTAKE(attend, does_not_cap),
    MISTAKE(attend, slides_its_chunks),
    MISTAKE(attend, has_no_alibi),
    MISTAKE(attend, has_no_sinks),
    MISTAKE(activate, takes_the_other_gelu),
    MISTAKE(soft_cap, caps_a_canary),
    MISTAKE(logit_stats, forgets_earlier_parts),
    MISTAKE(overlaps, drops_the_last_token),
    MISTAKE(sample, is_always_warm),
    MISTAKE(combine, reads_y),
    MISTAKE(where, reads_x),
    MISTAKE(row_dots, misses_the_last_column),
    MISTAKE(row_errors, measures_x),
    MISTAKE(column_dots, sums_in_f32),
    MISTAKE(weight_rows, does_not_round),
    MISTAKE(gemm, is_always_f32),
    MISTAKE(gemm, is_always_bf16),
    MISTAKE(gemm, reads_out),
    MISTAKE(inverse_cholesky, is_always_definite),
    MISTAKE(inverse_cholesky, fills_the_lower_triangle),
    MISTAKE(eigenvectors, swaps_two_vectors),
    MISTAKE(select, counts_from_1),
    MISTAKE(obs_update, ignores_zeros_in_groups),
    MISTAKE(obs_update, misses_the_lowest_level),
    MISTAKE(weight_set, repeats_the_first_row),
    MISTAKE(norm_backward, takes_no_mean),
    MISTAKE(norm_backward, sets_d_gain),
    MISTAKE(activate_backward, derives_the_other_gelu),
    MISTAKE(attend_backward, has_no_window),
    MISTAKE(attend_backward, caps_a_little_higher),
    MISTAKE(logits_backward, forgets_the_cap),
    MISTAKE(logits_backward, starts_at_token_0),
    MISTAKE(add_rows, misses_the_last_sum),
    MISTAKE(group_dots, skips_a_short_group),
    MISTAKE(scale_groups, leaves_a_short_group),
    MISTAKE(adamw, moves_zeros),
    MISTAKE(convolve, reads_a_stale_history),
    MISTAKE(convolve_backward, joins_the_sequences),
    MISTAKE(delta_rule, forgets_the_state),
    MISTAKE(delta_rule_backward, is_off_in_d_a),
    {0},
};

const mistake *mistake_in(const char *operation)
{
    const mistake *m = mistakes;
    while (strcmp(m->operation, operation) != 0)
        m++;
    return m;
}

void break_backend(tsr_backend *be, const mistake *m)
{
    static tsr_backend_ops broken;
    sound = be->ops;
    broken = *sound;
    memcpy((char *)&broken + m->offset, &m->function, sizeof m->function);
    be->ops = &broken;
}
