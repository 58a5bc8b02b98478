/* What the two attention kernels share. In both, a block takes a tile of one segment's queries in
 * one head, and passes over the keys a tile at a time with an online softmax, so no score reaches
 * the card's memory (FlashAttention-2: Dao, 2023).
 *
 * A cache is keys [kv_heads, capacity, key_stride], then values [kv_heads, capacity, value_stride].
 * Rows are padded with zeros. They are bf16 for the tensor cores' kernel, and f32 for the other. */
#ifndef TSR_BACKEND_CUDA_ATTENTION_CUH
#define TSR_BACKEND_CUDA_ATTENTION_CUH

#include "backend/cuda/segments.cuh"
#include "backend/mask.h"

namespace tsr
{

constexpr unsigned CACHE_GRAIN = 8; /* elements, so that rows can be read 16 bytes at a time */

/* A kernel may be given no pointer to the host's memory. */
static inline tsr_attention_spec for_kernels(tsr_attention_spec spec)
{
    spec.rope = nullptr;
    return spec;
}

/* The keys that a query sees. */
struct key_range {
    int first, position; /* the second is the query's own */

    __device__ static key_range of(const tsr_attention_spec &spec, int position)
    {
        return {int(tsr_first_visible(&spec, size_t(position))), position};
    }

    __device__ bool has(int key) const
    {
        return first <= key && key <= position;
    }
};

struct attention {
    matrix out, queries;
    const float *sinks; /* or NULL */
    segment_list segments;
    size_t longest_segment;
    unsigned heads, kv_heads, qk_dim, v_dim, key_stride, value_stride;
    tsr_attention_spec spec;

    template <typename T> __device__ T *keys(const tsr_segment &s, unsigned kv_head) const
    {
        return reinterpret_cast<T *>(s.cache) + kv_head * s.capacity * key_stride;
    }

    template <typename T> __device__ T *values(const tsr_segment &s, unsigned kv_head) const
    {
        return keys<T>(s, kv_heads) + kv_head * s.capacity * value_stride;
    }

    /* Of the block's head. */
    __device__ float sink() const
    {
        return sinks ? sinks[blockIdx.y] : -INFINITY;
    }
};

/* One block's work. Its queries are counted from 0; one past `count` stands for the last. */
template <typename T> struct query_tile {
    int count;           /* not positive if the segment is too short to have this tile */
    int position;        /* of the first query */
    int begin, end;      /* the keys that any of them sees, from the start of a tile of keys */
    float slope;         /* ALiBi's */
    matrix queries, out; /* of this head */
    const T *keys, *values;

    __device__ query_tile(const attention &a, int tile_queries, int tile_keys)
    {
        /* The late tiles of a segment have the most keys, so they start first. */
        unsigned tiles = gridDim.x / unsigned(a.segments.count), head = blockIdx.y;
        const tsr_segment &s = a.segments.at[blockIdx.x / tiles];
        int first = int(tiles - 1 - blockIdx.x % tiles) * tile_queries;
        count = lesser(int(s.rows) - first, tile_queries);
        position = int(s.position) + first;
        begin = key_range::of(a.spec, position).first / tile_keys * tile_keys;
        end = position + count;
        slope = tsr_alibi_slope(&a.spec, head);

        size_t row = s.first_row + size_t(first);
        queries = a.queries;
        queries.at = &a.queries(row, size_t(head) * a.qk_dim);
        out = a.out;
        out.at = &a.out(row, size_t(head) * a.v_dim);
        keys = a.keys<T>(s, head / (a.heads / a.kv_heads));
        values = a.values<T>(s, head / (a.heads / a.kv_heads));
    }

    __device__ key_range seen_by(const attention &a, int query) const
    {
        return key_range::of(a.spec, position + lesser(query, count - 1));
    }

    __device__ float query(const attention &a, int index, unsigned channel) const
    {
        return channel < a.qk_dim ? queries(size_t(lesser(index, count - 1)), channel) : 0;
    }
};

static inline dim3 attention_grid(const attention &a, size_t tile_queries, unsigned depth)
{
    return dim3(blocks_for(a.longest_segment, tile_queries) * unsigned(a.segments.count), a.heads,
                depth);
}

/* What to take off scores before their exponentials. While a query has seen no key, its highest
 * score is -infinity, and taking that off would make NaNs. */
__device__ inline float softmax_base(float highest)
{
    return highest == -INFINITY ? 0 : highest;
}

/* attention_bf16.cu */
constexpr size_t WIDEST_TENSOR_CORE_HEAD = 256;
void attend_on_tensor_cores(gpu &g, const attention &a);

/* attention_f32.cu. If `rounds`, it rounds its factors to bf16 as the tensor cores' kernel does. */
void attend_in_f32(gpu &g, const attention &a, bool rounds);

} // namespace tsr

#endif
