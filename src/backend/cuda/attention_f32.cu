/* Attention in f32, for heads of any width. A block takes eight queries and up to 128 of their
 * output channels. For each tile of keys, a thread scores one key, then a warp weighs a query's
 * scores, and then a thread gathers one channel. */
#include "backend/cuda/attention.cuh"

namespace tsr
{

constexpr int QUERIES = 8, THREADS = 128;

namespace
{
struct alignas(16) shared_state {
    float queries[QUERIES][THREADS]; /* some of their channels */
    float scores[QUERIES][THREADS];  /* of a tile of keys, and then their weights */
    float highest[QUERIES], sum[QUERIES], shrink[QUERIES];
};
} // namespace

static __device__ void score(shared_state &s, const attention &a, const query_tile<float> &tile,
                             int key, bool rounds)
{
    float dots[QUERIES] = {};
    const float *row = tile.keys + size_t(lesser(key, tile.end - 1)) * a.key_stride;
    for (unsigned first = 0; first < a.key_stride; first += THREADS) {
        __syncthreads();
        for (int q = 0; q < QUERIES; q++)
            s.queries[q][threadIdx.x] = rounded(tile.query(a, q, first + threadIdx.x), rounds);
        __syncthreads();
        unsigned count = lesser<unsigned>(THREADS, a.key_stride - first);
#pragma unroll 2
        for (unsigned i = 0; i < count; i += 4) {
            float4 k = *reinterpret_cast<const float4 *>(row + first + i);
#pragma unroll
            for (int q = 0; q < QUERIES; q++) {
                float4 x = *reinterpret_cast<const float4 *>(&s.queries[q][i]);
                dots[q] = fmaf(x.w, k.w, fmaf(x.z, k.z, fmaf(x.y, k.y, fmaf(x.x, k.x, dots[q]))));
            }
        }
    }
#pragma unroll
    for (int q = 0; q < QUERIES; q++) {
        key_range seen = tile.seen_by(a, q);
        float scaled = fmaf(tile.slope, float(key - seen.position), dots[q] * a.spec.scale);
        float capped = a.spec.cap == 0 ? scaled : a.spec.cap * tanhf(scaled / a.spec.cap);
        s.scores[q][threadIdx.x] = seen.has(key) ? capped : -INFINITY;
    }
}

static __device__ void weigh(shared_state &s, bool rounds)
{
    unsigned lane = threadIdx.x % WARP;
    for (unsigned q = threadIdx.x / WARP; q < QUERIES; q += THREADS / WARP) {
        float before = lane == 0 ? s.highest[q] : -INFINITY, top = before, sum = 0;
        for (unsigned k = lane; k < THREADS; k += WARP)
            top = fmaxf(top, s.scores[q][k]);
        top = warp_reduce(top, max_of());
        for (unsigned k = lane; k < THREADS; k += WARP) {
            float weight = expf(s.scores[q][k] - softmax_base(top));
            s.scores[q][k] = rounded(weight, rounds);
            sum += weight;
        }
        sum = warp_reduce(sum, sum_of());
        if (lane == 0) {
            s.shrink[q] = expf(before - softmax_base(top));
            s.sum[q] = s.sum[q] * s.shrink[q] + sum;
            s.highest[q] = top;
        }
    }
}

static __global__ void __launch_bounds__(THREADS) f32_attention_kernel(attention a, bool rounds)
{
    __shared__ shared_state s;
    query_tile<float> tile(a, QUERIES, THREADS);
    if (tile.count <= 0)
        return;
    if (threadIdx.x < QUERIES) {
        s.highest[threadIdx.x] = -INFINITY;
        s.sum[threadIdx.x] = 0;
    }

    unsigned channel = blockIdx.z * THREADS + threadIdx.x;
    float out[QUERIES] = {};
    for (int first = tile.begin; first < tile.end; first += THREADS) {
        score(s, a, tile, first + int(threadIdx.x), rounds);
        __syncthreads();
        weigh(s, rounds);
        __syncthreads();

        float gathered[QUERIES] = {};
        int count = channel < a.v_dim ? lesser(THREADS, tile.end - first) : 0;
#pragma unroll 4
        for (int k = 0; k < count; k++) {
            float value = tile.values[size_t(first + k) * a.value_stride + channel];
#pragma unroll
            for (int q = 0; q < QUERIES; q++)
                gathered[q] = fmaf(s.scores[q][k], value, gathered[q]);
        }
#pragma unroll
        for (int q = 0; q < QUERIES; q++)
            out[q] = out[q] * s.shrink[q] + gathered[q];
    }
#pragma unroll
    for (int q = 0; q < QUERIES; q++)
        if (q < tile.count && channel < a.v_dim)
            tile.out(size_t(q), channel) = out[q] / (s.sum[q] + expf(a.sink() - s.highest[q]));
}

void attend_in_f32(gpu &g, const attention &a, bool rounds)
{
    dim3 grid = attention_grid(a, QUERIES, blocks_for(a.v_dim, THREADS));
    launch(g, f32_attention_kernel, grid, THREADS, a, rounds);
}

} // namespace tsr
