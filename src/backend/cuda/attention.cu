/* RoPE, the KV cache, and the choice of an attention kernel. */
#include "backend/cuda/attention.cuh"
#include "backend/cuda/ops.cuh"

namespace tsr
{

void rope(gpu &g, tsr_matrix x, size_t head_dim, tsr_matrix table, tsr_segments segments)
{
    matrix m = use(g, x), angles = use(g, table);
    segment_list sent = send(g, segments);
    unsigned half = unsigned(table.columns / 2);
    each(g, m.rows, m.columns / head_dim * half, [=] __device__(size_t r, size_t pair) {
        const tsr_segment &s = sent.of_row(r);
        size_t position = s.position + r - s.first_row;
        unsigned i = unsigned(pair) % half;
        float *head = &m(r, unsigned(pair) / half * head_dim);
        float cosine = angles(position, i), sine = angles(position, half + i);
        float first = head[i], second = head[half + i];
        head[i] = first * cosine - second * sine;
        head[half + i] = second * cosine + first * sine;
    });
}

/* There is room for f32, since the precision is not known yet. */
uint64_t kv_cache_bytes(const tsr_backend *, const tsr_attention_spec *spec, size_t capacity)
{
    uint64_t channels = round_up(spec->qk_dim, CACHE_GRAIN) + round_up(spec->v_dim, CACHE_GRAIN);
    uint64_t position_bytes = spec->kv_heads * channels * sizeof(float);
    if (position_bytes && capacity > UINT64_MAX / 2 / position_bytes)
        return UINT64_MAX;
    return round_up(capacity * position_bytes, TSR_ALIGNMENT);
}

/* Copies the batch's keys, or else its values, to the caches. */
template <typename T>
static void append(gpu &g, attention a, matrix from, bool are_keys, bool rounds)
{
    unsigned dim = are_keys ? a.qk_dim : a.v_dim, stride = are_keys ? a.key_stride : a.value_stride;
    each(g, from.rows, size_t(a.kv_heads) * stride, [=] __device__(size_t r, size_t c) {
        unsigned head = unsigned(c) / stride, i = unsigned(c) % stride;
        float value = i < dim ? from(r, head * dim + i) : 0;
        const tsr_segment &s = a.segments.of_row(r);
        T *rows = are_keys ? a.keys<T>(s, head) : a.values<T>(s, head);
        store(rows[(s.position + r - s.first_row) * stride + i], rounded(value, rounds));
    });
}

static attention describe(gpu &g, tsr_matrix out, const tsr_attention_args *args)
{
    const tsr_attention_spec *spec = args->spec;
    attention a = {};
    a.out = use(g, out);
    a.queries = use(g, args->queries);
    a.sinks = use(g, args->sinks).at;
    a.segments = send(g, args->segments);
    for (size_t i = 0; i < a.segments.count; i++) {
        const tsr_segment &s = args->segments.at[i];
        use(g, s.cache, kv_cache_bytes(&g, spec, s.capacity));
        a.longest_segment = greater(a.longest_segment, s.rows);
    }
    a.heads = unsigned(spec->heads);
    a.kv_heads = unsigned(spec->kv_heads);
    a.qk_dim = unsigned(spec->qk_dim);
    a.v_dim = unsigned(spec->v_dim);
    a.key_stride = unsigned(round_up(spec->qk_dim, CACHE_GRAIN));
    a.value_stride = unsigned(round_up(spec->v_dim, CACHE_GRAIN));
    a.spec = for_kernels(*spec);
    return a;
}

void attend(gpu &g, tsr_matrix out, const tsr_attention_args *args)
{
    attention a = describe(g, out, args);
    matrix keys = use(g, args->keys), values = use(g, args->values);
    bool in_bf16 = args->precision == TSR_PRECISION_BF16;
    if (in_bf16 && greater(a.qk_dim, a.v_dim) <= WIDEST_TENSOR_CORE_HEAD) {
        append<bf16>(g, a, keys, true, false);
        append<bf16>(g, a, values, false, false);
        attend_on_tensor_cores(g, a);
    } else {
        append<float>(g, a, keys, true, in_bf16);
        append<float>(g, a, values, false, in_bf16);
        attend_in_f32(g, a, in_bf16);
    }
}

} // namespace tsr
