/* Attention on the tensor cores. Each of a block's four warps keeps 16 queries, their scores and
 * their outputs in registers, laid out as ptx.cuh shows. The block shares one tile of keys and one
 * of values, and fetches each while it works on the other. */
#include <cuda_pipeline_primitives.h>
#include <string.h>

#include "backend/cuda/attention.cuh"
#include "backend/cuda/ptx.cuh"

namespace tsr
{

constexpr int WARPS = 4, WARP_QUERIES = 16, TILE_QUERIES = WARPS * WARP_QUERIES;
constexpr unsigned MMA_THREADS = WARPS * WARP;
constexpr float LOG2_E = 1.44269504F;

/* The padding puts the eight rows that ldmatrix reads at once on different banks. */
template <int KEYS, int DIM> struct alignas(16) cache_tile {
    bf16 at[KEYS][DIM + CACHE_GRAIN];
};

/* Starts to copy the rows from `first` on. Past `end`, where the cache may hold anything, and past
 * the width of a row, the tile gets zeros. */
template <int KEYS, int DIM>
static __device__ __forceinline__ void start_fetch(cache_tile<KEYS, DIM> &tile, const bf16 *rows,
                                                   unsigned stride, int first, int end)
{
    constexpr unsigned ACROSS = DIM / CACHE_GRAIN, DOWN = MMA_THREADS / ACROSS;
    unsigned channel = threadIdx.x % ACROSS * CACHE_GRAIN;
#pragma unroll
    for (unsigned pass = 0; pass < KEYS / DOWN; pass++) {
        int r = int(pass * DOWN + threadIdx.x / ACROSS);
        bf16 *to = &tile.at[r][channel];
        if (first + r < end && channel < stride)
            __pipeline_memcpy_async(to, rows + size_t(first + r) * stride + channel, 16);
        else
            *reinterpret_cast<uint4 *>(to) = uint4{0, 0, 0, 0};
    }
    __pipeline_commit();
}

/* After this the fetched tile is whole, and no warp is still reading the other. */
static __device__ __forceinline__ void finish_fetch()
{
    __pipeline_wait_prior(0);
    __syncthreads();
}

static __device__ __forceinline__ uint32_t pack_pair(float low, float high)
{
    __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
}

/* A lane's share of a warp's work. It has a part of two queries: element i of an accumulator is of
 * query `row + 8 * (i / 2)` and of column `column + i % 2`, out of eight. */
template <int KEYS, int DIM> struct lane_state {
    int lane, row, column;
    uint32_t queries[DIM / 16][4];
    float scores[KEYS / 8][4], out[DIM / 8][4];
    float highest[2], sum[2]; /* of each query's scores; the sum is of this lane's alone */

    __device__ __forceinline__ void start(const attention &a, const query_tile<bf16> &tile)
    {
        lane = int(threadIdx.x % WARP);
        row = int(threadIdx.x / WARP) * WARP_QUERIES + lane / 4;
        column = lane % 4 * 2;
        highest[0] = highest[1] = -INFINITY;
#pragma unroll
        for (int k = 0; k < DIM / 16; k++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int query = row + i % 2 * 8;
                unsigned channel = unsigned(k * 16 + i / 2 * 8 + column);
                queries[k][i] =
                    pack_pair(tile.query(a, query, channel), tile.query(a, query, channel + 1));
            }
    }

    /* Calls f(score, which of the two queries, its key within the tile). */
    template <typename F> __device__ __forceinline__ void each_score(F f)
    {
#pragma unroll
        for (int n = 0; n < KEYS / 8; n++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                f(scores[n][i], i / 2, n * 8 + column + i % 2);
    }

    __device__ __forceinline__ void score(const cache_tile<KEYS, DIM> &keys)
    {
        each_score([](float &s, int, int) { s = 0; });
#pragma unroll
        for (int k = 0; k < DIM / 16; k++)
#pragma unroll
            for (int n = 0; n < KEYS / 16; n++) {
                uint32_t b[4];
                ldmatrix_x4(b,
                            &keys.at[n * 16 + lane / 16 * 8 + lane % 8][k * 16 + lane / 8 % 2 * 8]);
                mma_m16n8k16(scores[2 * n], queries[k], b[0], b[1]);
                mma_m16n8k16(scores[2 * n + 1], queries[k], b[2], b[3]);
            }
    }

    /* Also takes the scores to base 2, for exp2f. Most tiles are seen whole, and need no mask. */
    __device__ __forceinline__ void scale_and_mask(const attention &a, const query_tile<bf16> &tile,
                                                   int first_key)
    {
        float scale = a.spec.scale, cap = a.spec.cap;
        if (cap == 0)
            each_score([&](float &s, int, int) { s *= scale * LOG2_E; });
        else
            each_score([&](float &s, int, int) { s = cap * LOG2_E * tanhf(s * (scale / cap)); });

        if (tile.slope == 0 && first_key + KEYS - 1 <= tile.position &&
            tile.seen_by(a, tile.count - 1).has(first_key))
            return;
        key_range seen[2] = {tile.seen_by(a, row), tile.seen_by(a, row + 8)};
        each_score([&](float &s, int query, int key) {
            s = fmaf(tile.slope * LOG2_E, float(first_key + key - seen[query].position), s);
            if (!seen[query].has(first_key + key))
                s = -INFINITY;
        });
    }

    /* Turns scores into weights, and shrinks what was gathered under a lower maximum. */
    __device__ __forceinline__ void weigh()
    {
        float top[2] = {highest[0], highest[1]}, base[2];
        each_score([&](float &s, int query, int) { top[query] = fmaxf(top[query], s); });
#pragma unroll
        for (int query = 0; query < 2; query++) {
            top[query] = warp_reduce<4>(top[query], max_of());
            base[query] = softmax_base(top[query]);
            float shrink = exp2f(highest[query] - base[query]);
            highest[query] = top[query];
            sum[query] *= shrink;
#pragma unroll
            for (int n = 0; n < DIM / 8; n++) {
                out[n][2 * query] *= shrink;
                out[n][2 * query + 1] *= shrink;
            }
        }
        each_score([&](float &s, int query, int) {
            s = exp2f(s - base[query]);
            sum[query] += s;
        });
    }

    /* Two accumulators of weights, side by side, are laid out just as a left factor is. */
    __device__ __forceinline__ void gather(const cache_tile<KEYS, DIM> &values)
    {
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            const float(&left)[4] = scores[2 * k], (&right)[4] = scores[2 * k + 1];
            uint32_t weights[4] = {pack_pair(left[0], left[1]), pack_pair(left[2], left[3]),
                                   pack_pair(right[0], right[1]), pack_pair(right[2], right[3])};
#pragma unroll
            for (int n = 0; n < DIM / 16; n++) {
                uint32_t b[4];
                ldmatrix_x4_trans(b, &values.at[k * 16 + lane % 16][n * 16 + lane / 16 * 8]);
                mma_m16n8k16(out[2 * n], weights, b[0], b[1]);
                mma_m16n8k16(out[2 * n + 1], weights, b[2], b[3]);
            }
        }
    }

    __device__ __forceinline__ void finish(const attention &a, const query_tile<bf16> &tile)
    {
        float scales[2];
#pragma unroll
        for (int query = 0; query < 2; query++)
            scales[query] = 1 / (warp_reduce<4>(sum[query], sum_of()) +
                                 exp2f(a.sink() * LOG2_E - highest[query]));
#pragma unroll
        for (int n = 0; n < DIM / 8; n++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int query = row + i / 2 * 8;
                unsigned channel = unsigned(n * 8 + column + i % 2);
                if (query < tile.count && channel < a.v_dim)
                    tile.out(size_t(query), channel) = out[n][i] * scales[i / 2];
            }
    }
};

/* For heads of up to DIM channels. */
template <int KEYS, int DIM>
static __global__ void __launch_bounds__(MMA_THREADS) tensor_core_attention_kernel(attention a)
{
    __shared__ cache_tile<KEYS, DIM> keys, values;
    query_tile<bf16> tile(a, TILE_QUERIES, KEYS);
    if (tile.count <= 0)
        return;

    start_fetch(keys, tile.keys, a.key_stride, tile.begin, tile.end);
    lane_state<KEYS, DIM> own = {};
    own.start(a, tile);
    for (int first = tile.begin; first < tile.end; first += KEYS) {
        finish_fetch();
        start_fetch(values, tile.values, a.value_stride, first, tile.end);
        own.score(keys);
        own.scale_and_mask(a, tile, first);

        finish_fetch();
        if (first + KEYS < tile.end)
            start_fetch(keys, tile.keys, a.key_stride, first + KEYS, tile.end);
        own.weigh();
        own.gather(values);
    }
    own.finish(a, tile);
}

void attend_on_tensor_cores(gpu &g, const attention &a)
{
    unsigned dim = greater(a.qk_dim, a.v_dim);
    auto kernel = tensor_core_attention_kernel<16, WIDEST_TENSOR_CORE_HEAD>; /* for registers */
    if (dim <= 64)
        kernel = tensor_core_attention_kernel<64, 64>;
    else if (dim <= 128)
        kernel = tensor_core_attention_kernel<64, 128>;
    launch(g, kernel, attention_grid(a, TILE_QUERIES, 1), MMA_THREADS, a);
}

} // namespace tsr
