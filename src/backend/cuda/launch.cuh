/* Launching kernels, and the pieces that they share.
 *
 * These sources also compile for the host, against stand-ins for CUDA, so they keep to a small
 * dialect: no <<<>>>, no dynamic shared memory, and PTX only in ptx.cuh. No float is added
 * atomically, so every sum has one order and every run gives the same bits. */
#ifndef TSR_BACKEND_CUDA_LAUNCH_CUH
#define TSR_BACKEND_CUDA_LAUNCH_CUH

#include <cuda_bf16.h>

#include "backend/cuda/gpu.cuh"

namespace tsr
{

using bf16 = __nv_bfloat16;

constexpr unsigned WARP = 32, ALL_LANES = 0xFFFFFFFF, BLOCK_THREADS = 256;

template <typename... Params, typename... Args>
void launch_on(gpu &g, cudaStream_t stream, void (*kernel)(Params...), dim3 grid, dim3 block,
               Args... args)
{
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = block;
    config.stream = stream;
    CALL(g, cudaLaunchKernelEx, &config, kernel, args...);
}

template <typename Kernel, typename... Args>
void launch(gpu &g, Kernel kernel, dim3 grid, dim3 block, Args... args)
{
    launch_on(g, g.compute_stream, kernel, grid, block, args...);
}

/* For a grid's x, which goes up to 2^31 - 1. Its y and z stop at 65,535. */
static inline unsigned blocks_for(size_t count, size_t each)
{
    return unsigned(ceil_div(count, each));
}

/* ---- Values --------------------------------------------------------------------------------- */

__device__ inline void store(float &to, float x)
{
    to = x;
}

__device__ inline void store(bf16 &to, float x)
{
    to = __float2bfloat16_rn(x);
}

__device__ inline float rounded(float x, bool to_bf16)
{
    return to_bf16 ? __bfloat162float(__float2bfloat16_rn(x)) : x;
}

__device__ inline float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

/* As tsr_error counts it. */
__device__ inline float magnitude(float x)
{
    return isnan(x) ? INFINITY : fabsf(x);
}

/* ---- Element by element --------------------------------------------------------------------- */

constexpr unsigned THREAD_ELEMENTS = 4;

/* A block takes blockDim.y rows. A thread's elements are in one of them, blockDim.x apart. */
struct tiling {
    size_t rows, columns;
    size_t across; /* blocks side by side */

    __device__ size_t row() const
    {
        return size_t(blockIdx.x / unsigned(across)) * blockDim.y + threadIdx.y;
    }

    __device__ size_t column(unsigned i) const
    {
        size_t first = size_t(blockIdx.x % unsigned(across)) * THREAD_ELEMENTS;
        return (first + i) * blockDim.x + threadIdx.x;
    }
};

template <typename Kernel, typename... Args>
void launch_tiled(gpu &g, Kernel kernel, size_t rows, size_t columns, Args... args)
{
    if (!rows || !columns)
        return;
    unsigned width = 1;
    while (width < BLOCK_THREADS && (width < WARP ? width : width * THREAD_ELEMENTS) < columns)
        width *= 2;
    dim3 block(width, unsigned(lesser<size_t>(BLOCK_THREADS / width, rows)));
    unsigned across = blocks_for(columns, width * THREAD_ELEMENTS);
    launch(g, kernel, across * blocks_for(rows, block.y), block, tiling{rows, columns, across},
           args...);
}

template <typename Action> __global__ void each_kernel(tiling t, Action action)
{
    size_t r = t.row();
#pragma unroll 1
    for (unsigned i = 0; i < THREAD_ELEMENTS; i++)
        if (r < t.rows && t.column(i) < t.columns)
            action(r, t.column(i));
}

/* Calls action(r, c) for every row and column, in no order. */
template <typename Action> void each(gpu &g, size_t rows, size_t columns, Action action)
{
    launch_tiled(g, each_kernel<Action>, rows, columns, action);
}

/* Every load comes before the first store, so that they are all in flight together. */
template <typename T, typename Value>
__global__ void fill_kernel(tiling t, view<T> out, Value value)
{
    size_t r = t.row();
    if (r >= t.rows || t.column(0) >= t.columns)
        return;
    float values[THREAD_ELEMENTS];
#pragma unroll
    for (unsigned i = 0; i < THREAD_ELEMENTS; i++)
        values[i] = value(r, t.column(i) < t.columns ? t.column(i) : t.column(0));
#pragma unroll
    for (unsigned i = 0; i < THREAD_ELEMENTS; i++)
        if (t.column(i) < t.columns)
            store(out(r, t.column(i)), values[i]);
}

/* out(r, c) = value(r, c), which may read that element of `out` but no other. */
template <typename T, typename Value> void fill(gpu &g, view<T> out, Value value)
{
    launch_tiled(g, fill_kernel<T, Value>, out.rows, out.columns, out, value);
}

/* ---- Reductions. Every thread takes part, and all get the result. --------------------------- */

struct sum_of {
    template <typename T> __device__ T operator()(T a, T b) const
    {
        return a + b;
    }
};

struct max_of { /* passes over a NaN */
    __device__ float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }
};

struct min_of {
    __device__ unsigned operator()(unsigned a, unsigned b) const
    {
        return lesser(a, b);
    }
};

/* Over each run of LANES lanes. */
template <unsigned LANES = WARP, typename T, typename Op> __device__ T warp_reduce(T value, Op op)
{
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* For a block of one dimension and whole warps. */
template <typename T, typename Op> __device__ T block_reduce(T value, Op op)
{
    __shared__ T of_warp[BLOCK_THREADS / WARP];
    value = warp_reduce(value, op);
    if (threadIdx.x % WARP == 0)
        of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
        value = op(value, of_warp[warp]);
    __syncthreads();
    return value;
}

/* The size of such a block, for a row of this length. */
static inline unsigned row_threads(size_t columns)
{
    return unsigned(lesser<size_t>(round_up(ceil_div(columns, 8), WARP), BLOCK_THREADS));
}

/* Of one row of x against its reference. */
__device__ inline tsr_error block_error(const float *x, const float *reference, size_t count)
{
    float difference = 0, size = 0;
    for (size_t c = threadIdx.x; c < count; c += blockDim.x) {
        difference = fmaxf(difference, magnitude(x[c] - reference[c]));
        size = fmaxf(size, magnitude(reference[c]));
    }
    difference = block_reduce(difference, max_of());
    size = block_reduce(size, max_of());
    return {difference, size};
}

} // namespace tsr

#endif
