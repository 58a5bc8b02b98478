/* Each operation unseals its addresses and calls the CPU's. */
#include "sealed.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "backend/cpu/cpu.h"
#include "base/context.h"
#include "base/str.h"

/* Nothing is mapped this high, and no CPU ignores this bit of an address. */
#define SEAL ((tsr_address)1 << 54)

typedef struct allocation {
    LIST_ENTRY(allocation) link;
    struct sealed *owner;
    tsr_address address;
    uint64_t bytes;
} allocation;

typedef struct sealed {
    tsr_backend backend;
    tsr_backend *cpu;
    pthread_t thread;
    LIST_HEAD(, allocation) allocations;
    uint64_t used_bytes;
    tsr_scope *copies; /* of one call's arrays */
} sealed;

static void require(bool holds, const char *rule)
{
    if (!holds) {
        fprintf(stderr, "sealed back end: %s\n", rule);
        abort();
    }
}

static tsr_backend *cpu_of(const tsr_backend *be)
{
    const sealed *s = (const sealed *)be;
    require(pthread_equal(s->thread, pthread_self()), "a call came from another thread");
    return s->cpu;
}

#define CALL(be, operation, ...) cpu_of(be)->ops->operation(cpu_of(be), __VA_ARGS__)

/* ---- Addresses ------------------------------------------------------------------------------ */

static void release(void *resource)
{
    allocation *a = resource;
    a->owner->used_bytes -= a->bytes;
    LIST_REMOVE(a, link);
}

static tsr_address alloc(tsr_scope *sc, tsr_backend *be, uint64_t bytes)
{
    sealed *s = (sealed *)be;
    if (!tsr_fits(s->used_bytes, bytes, be->memory_bytes)) {
        tsr_fail(be->sc, "out-of-memory", NULL, "%s has %" PRIu64 " bytes left, and not %" PRIu64,
                 be->device, be->memory_bytes - s->used_bytes, bytes);
        return 0;
    }
    allocation *a = TSR_NEW(sc, allocation);
    *a = (allocation){.owner = s, .bytes = bytes};
    a->address = cpu_of(be)->ops->alloc(sc, s->cpu, bytes) + SEAL;
    s->used_bytes += bytes;
    LIST_INSERT_HEAD(&s->allocations, a, link);
    tsr_defer(sc, release, a);
    return a->address;
}

static tsr_address unseal(const tsr_backend *be, tsr_address address, uint64_t bytes)
{
    const allocation *a = LIST_FIRST(&((const sealed *)be)->allocations);
    while (a && !tsr_fits(address - a->address, bytes, a->bytes))
        a = LIST_NEXT(a, link);
    require(a, "an operand is not within one live allocation");
    return address - SEAL;
}

static tsr_matrix view(const tsr_backend *be, tsr_matrix m)
{
    if (m.address)
        m.address = unseal(be, m.address, ((m.rows - 1) * m.stride + m.columns) * sizeof(float));
    return m;
}

static tsr_weight weight(const tsr_backend *be, const tsr_weight *w)
{
    tsr_weight copy = *w;
    copy.address = unseal(be, w->address, tsr_weight_bytes(be, w));
    return copy;
}

static tsr_attention_args attention_view(const tsr_backend *be, const tsr_attention_args *args)
{
    tsr_attention_args copy = *args;
    copy.queries = view(be, args->queries);
    copy.keys = view(be, args->keys);
    copy.values = view(be, args->values);
    copy.sinks = view(be, args->sinks);
    return copy;
}

static tsr_logit_part part_view(const tsr_backend *be, const tsr_logit_part *part)
{
    tsr_logit_part copy = *part;
    copy.logits = view(be, part->logits);
    copy.base_logits = view(be, part->base_logits);
    return copy;
}

/* Lasts until the next is made. */
static void *copy_of(tsr_backend *be, const void *items, size_t count, size_t item_bytes)
{
    tsr_scope *copies = ((sealed *)be)->copies;
    tsr_scope_free(copies);
    return tsr_clone(copies, items, count, item_bytes);
}

/* ---- Operations ----------------------------------------------------------------------------- */

/* What the CPU's operations take comes from the host. */
static tsr_overhead overhead(const tsr_backend *be, size_t longest)
{
    tsr_overhead cpu = CALL(be, overhead, longest);
    return (tsr_overhead){.host_bytes = tsr_add(cpu.host_bytes, cpu.backend_bytes)};
}

static uint64_t weight_bytes(const tsr_backend *be, const tsr_weight *w)
{
    return CALL(be, weight_bytes, w);
}

static uint64_t kv_cache_bytes(const tsr_backend *be, const tsr_attention_spec *spec,
                               size_t capacity)
{
    return CALL(be, kv_cache_bytes, spec, capacity);
}

static bool sync_cpu(tsr_backend *be)
{
    return tsr_backend_sync(cpu_of(be));
}

static bool upload(tsr_backend *be, tsr_matrix to, const float *from)
{
    return CALL(be, upload, view(be, to), from);
}

static bool download(tsr_backend *be, float *to, tsr_matrix from)
{
    return CALL(be, download, to, view(be, from));
}

static bool load(tsr_backend *be, const tsr_weight *weights, size_t count)
{
    tsr_weight *copies = copy_of(be, weights, count, sizeof *weights);
    for (size_t i = 0; i < count; i++)
        copies[i] = weight(be, &weights[i]);
    return CALL(be, load, copies, count);
}

static bool clear(tsr_backend *be, tsr_matrix m)
{
    return CALL(be, clear, view(be, m));
}

static bool copy_rows(tsr_backend *be, const tsr_row_copy *args)
{
    for (size_t i = 0; i < args->count; i++) {
        require(!args->to_rows || args->to_rows[i] < args->to.rows, "no such row to write");
        require(!args->from_rows || args->from_rows[i] < args->from.rows, "no such row to read");
    }
    tsr_row_copy copy = *args;
    copy.to = view(be, args->to);
    copy.from = view(be, args->from);
    return CALL(be, copy_rows, &copy);
}

static bool transpose(tsr_backend *be, tsr_matrix to, tsr_matrix from)
{
    return CALL(be, transpose, view(be, to), view(be, from));
}

static bool mirror(tsr_backend *be, tsr_matrix m)
{
    return CALL(be, mirror, view(be, m));
}

static bool linear(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_weight *w)
{
    tsr_weight copy = weight(be, w);
    return CALL(be, linear, view(be, out), view(be, x), &copy);
}

static bool norm(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_norm_spec *spec,
                 const tsr_weight *gain)
{
    tsr_weight copy = weight(be, gain);
    return CALL(be, norm, view(be, out), view(be, x), spec, &copy);
}

static bool rope(tsr_backend *be, tsr_matrix x, size_t head_dim, tsr_matrix table,
                 tsr_segments segments)
{
    return CALL(be, rope, view(be, x), head_dim, view(be, table), segments);
}

static bool attend(tsr_backend *be, tsr_matrix out, const tsr_attention_args *args)
{
    tsr_segment *segments = copy_of(be, args->segments.at, args->segments.count, sizeof *segments);
    for (tsr_segment *s = segments; s < segments + args->segments.count; s++)
        s->cache = unseal(be, s->cache, kv_cache_bytes(be, args->spec, s->capacity));
    tsr_attention_args copy = attention_view(be, args);
    copy.segments.at = segments;
    return CALL(be, attend, view(be, out), &copy);
}

static bool activate(tsr_backend *be, tsr_matrix x, tsr_matrix up, tsr_activation f)
{
    return CALL(be, activate, view(be, x), view(be, up), f);
}

static bool soft_cap(tsr_backend *be, tsr_matrix x, float cap)
{
    return CALL(be, soft_cap, view(be, x), cap);
}

static bool logit_stats(tsr_backend *be, tsr_logit_stats *stats, const tsr_logit_part *part)
{
    tsr_logit_part copy = part_view(be, part);
    return CALL(be, logit_stats, stats, &copy);
}

static bool overlaps(tsr_backend *be, float *sums, const tsr_logit_stats *stats,
                     const tsr_logit_part *part)
{
    tsr_logit_part copy = part_view(be, part);
    return CALL(be, overlaps, sums, stats, &copy);
}

static bool sample(tsr_backend *be, uint32_t *tokens, tsr_matrix logits, double temperature,
                   const double *draws)
{
    return CALL(be, sample, tokens, view(be, logits), temperature, draws);
}

static bool combine(tsr_backend *be, tsr_matrix y, float a, const tsr_term *term)
{
    tsr_term copy = *term;
    copy.x = view(be, term->x);
    return CALL(be, combine, view(be, y), a, &copy);
}

static bool where(tsr_backend *be, const tsr_where_args *args)
{
    tsr_where_args copy = *args;
    copy.out = view(be, args->out);
    copy.mask = view(be, args->mask);
    copy.x = view(be, args->x);
    return CALL(be, where, &copy);
}

static bool row_dots(tsr_backend *be, float *dots, tsr_matrix a, tsr_matrix b)
{
    return CALL(be, row_dots, dots, view(be, a), view(be, b));
}

static bool row_errors(tsr_backend *be, tsr_error *errors, tsr_matrix x, tsr_matrix reference)
{
    return CALL(be, row_errors, errors, view(be, x), view(be, reference));
}

static bool column_dots(tsr_backend *be, double *dots, tsr_matrix a, tsr_matrix b,
                        const float *row_weights)
{
    return CALL(be, column_dots, dots, view(be, a), view(be, b), row_weights);
}

static bool weight_rows(tsr_backend *be, tsr_matrix out, const tsr_weighting *args)
{
    tsr_weighting copy = *args;
    copy.x = view(be, args->x);
    copy.sums = view(be, args->sums);
    copy.squares = view(be, args->squares);
    return CALL(be, weight_rows, view(be, out), &copy);
}

static bool gemm(tsr_backend *be, const tsr_gemm_args *args)
{
    tsr_gemm_args copy = *args;
    copy.out = view(be, args->out);
    copy.a = view(be, args->a);
    copy.b = view(be, args->b);
    return CALL(be, gemm, &copy);
}

static bool inverse_cholesky(tsr_backend *be, tsr_matrix h, bool *definite)
{
    return CALL(be, inverse_cholesky, view(be, h), definite);
}

static bool eigenvectors(tsr_backend *be, tsr_matrix m, bool *converged)
{
    return CALL(be, eigenvectors, view(be, m), converged);
}

static bool select_lowest(tsr_backend *be, tsr_matrix scores, tsr_selection selection)
{
    return CALL(be, select, view(be, scores), selection);
}

static bool obs_update(tsr_backend *be, const tsr_obs_block *block)
{
    tsr_obs_block copy = *block;
    copy.w = view(be, block->w);
    copy.u = view(be, block->u);
    copy.errors = view(be, block->errors);
    copy.zeros = view(be, block->zeros);
    copy.grid.scales = view(be, block->grid.scales);
    copy.grid.offsets = view(be, block->grid.offsets);
    copy.grid.levels = view(be, block->grid.levels);
    return CALL(be, obs_update, &copy);
}

static bool weight_set(tsr_backend *be, const tsr_weight *w, tsr_matrix values, tsr_matrix bias)
{
    tsr_weight copy = weight(be, w);
    return CALL(be, weight_set, &copy, view(be, values), view(be, bias));
}

static bool norm_backward(tsr_backend *be, tsr_matrix d_x, const tsr_norm_gradients *args)
{
    tsr_weight gain = weight(be, args->gain);
    tsr_norm_gradients copy = {view(be, args->x),      view(be, args->d_out), args->spec, &gain,
                               view(be, args->d_gain), view(be, args->d_bias)};
    return CALL(be, norm_backward, view(be, d_x), &copy);
}

static bool activate_backward(tsr_backend *be, const tsr_activation_gradients *args)
{
    tsr_activation_gradients copy = {view(be, args->x), view(be, args->up), view(be, args->d_out),
                                     args->f};
    return CALL(be, activate_backward, &copy);
}

static bool attend_backward(tsr_backend *be, const tsr_attention_gradients *g,
                            const tsr_attention_args *args)
{
    tsr_attention_gradients gradients = {view(be, g->out),       view(be, g->d_out),
                                         view(be, g->d_queries), view(be, g->d_keys),
                                         view(be, g->d_values),  view(be, g->d_sinks)};
    tsr_attention_args copy = attention_view(be, args);
    return CALL(be, attend_backward, &gradients, &copy);
}

static bool logits_backward(tsr_backend *be, const tsr_logit_part *part, const tsr_logit_loss *loss)
{
    tsr_logit_part copy = part_view(be, part);
    return CALL(be, logits_backward, &copy, loss);
}

static bool add_rows(tsr_backend *be, const tsr_row_sums *sums)
{
    tsr_row_sums copy = *sums;
    copy.to = view(be, sums->to);
    copy.from = view(be, sums->from);
    return CALL(be, add_rows, &copy);
}

static tsr_group_args groups_view(const tsr_backend *be, const tsr_group_args *args)
{
    return (tsr_group_args){view(be, args->out), view(be, args->a), view(be, args->b), args->group};
}

static bool group_dots(tsr_backend *be, const tsr_group_args *args)
{
    tsr_group_args copy = groups_view(be, args);
    return CALL(be, group_dots, &copy);
}

static bool scale_groups(tsr_backend *be, const tsr_group_args *args)
{
    tsr_group_args copy = groups_view(be, args);
    return CALL(be, scale_groups, &copy);
}

static bool adamw(tsr_backend *be, const tsr_adamw_state *state, const tsr_adamw_factors *factors)
{
    tsr_adamw_state copy = {view(be, state->values), view(be, state->gradient),
                            view(be, state->first), view(be, state->second)};
    return CALL(be, adamw, &copy, factors);
}

static tsr_segments delta_segments(tsr_backend *be, tsr_segments segments,
                                   const tsr_delta_spec *spec)
{
    tsr_segment *copies = copy_of(be, segments.at, segments.count, sizeof *copies);
    for (tsr_segment *s = copies; s < copies + segments.count; s++)
        s->cache = unseal(be, s->cache, tsr_delta_cache_bytes(spec));
    return (tsr_segments){copies, segments.count};
}

static tsr_convolution_args convolution_view(const tsr_backend *be,
                                             const tsr_convolution_args *args)
{
    return (tsr_convolution_args){view(be, args->x), view(be, args->taps), args->spec,
                                  args->segments};
}

static bool convolve(tsr_backend *be, tsr_matrix out, const tsr_convolution_args *args)
{
    tsr_convolution_args copy = convolution_view(be, args);
    copy.segments = delta_segments(be, args->segments, args->spec);
    return CALL(be, convolve, view(be, out), &copy);
}

static bool convolve_backward(tsr_backend *be, const tsr_convolution_gradients *g,
                              const tsr_convolution_args *args)
{
    tsr_convolution_gradients gradients = {view(be, g->d_out), view(be, g->d_x),
                                           view(be, g->d_taps)};
    tsr_convolution_args copy = convolution_view(be, args);
    return CALL(be, convolve_backward, &gradients, &copy);
}

static tsr_delta_inputs inputs_view(const tsr_backend *be, const tsr_delta_inputs *in)
{
    return (tsr_delta_inputs){view(be, in->queries), view(be, in->keys), view(be, in->values),
                              view(be, in->b), view(be, in->a)};
}

static tsr_delta_args delta_view(const tsr_backend *be, const tsr_delta_args *args)
{
    return (tsr_delta_args){inputs_view(be, &args->in), view(be, args->a_log), args->spec,
                            args->segments};
}

static bool delta_rule(tsr_backend *be, tsr_matrix out, const tsr_delta_args *args)
{
    tsr_delta_args copy = delta_view(be, args);
    copy.segments = delta_segments(be, args->segments, args->spec);
    return CALL(be, delta_rule, view(be, out), &copy);
}

static bool delta_rule_backward(tsr_backend *be, const tsr_delta_gradients *g,
                                const tsr_delta_args *args)
{
    size_t longest = 0;
    TSR_EACH(const tsr_segment, segment, &args->segments)
        longest = tsr_max(longest, segment->rows);
    tsr_delta_gradients gradients = {
        view(be, g->d_out), inputs_view(be, &g->d_in), view(be, g->d_a_log),
        unseal(be, g->work, tsr_delta_backward_bytes(args->spec, g->d_out.rows, longest))};
    tsr_delta_args copy = delta_view(be, args);
    return CALL(be, delta_rule_backward, &gradients, &copy);
}

/* Without designators, so that the compiler misses an operation that is added. */
static const tsr_backend_ops ops = {
    overhead,
    weight_bytes,
    kv_cache_bytes,
    sync_cpu,
    alloc,
    upload,
    download,
    load,
    clear,
    copy_rows,
    transpose,
    mirror,
    linear,
    norm,
    rope,
    attend,
    activate,
    soft_cap,
    logit_stats,
    overlaps,
    sample,
    combine,
    where,
    row_dots,
    row_errors,
    column_dots,
    weight_rows,
    gemm,
    inverse_cholesky,
    eigenvectors,
    select_lowest,
    obs_update,
    weight_set,
    norm_backward,
    activate_backward,
    attend_backward,
    logits_backward,
    add_rows,
    group_dots,
    scale_groups,
    adamw,
    convolve,
    convolve_backward,
    delta_rule,
    delta_rule_backward,
};

tsr_backend *sealed_open(tsr_scope *sc, uint64_t memory_bytes)
{
    sealed *s = TSR_NEW(sc, sealed);
    s->cpu = tsr_cpu_open(sc);
    s->thread = pthread_self();
    s->copies = tsr_scope_child(sc);
    s->backend = *s->cpu;
    s->backend.ops = &ops;
    s->backend.device = "sealed";
    s->backend.memory_bytes = memory_bytes;
    return &s->backend;
}
