/* Transposing, into f32 or bf16. */
#ifndef TSR_BACKEND_CUDA_TRANSPOSE_CUH
#define TSR_BACKEND_CUDA_TRANSPOSE_CUH

#include "backend/cuda/launch.cuh"

namespace tsr
{

/* A block turns one square over in shared memory, so that it both reads and writes along rows. */
template <typename T>
__global__ void transpose_kernel(view<T> to, matrix from, bool below_diagonal_only)
{
    __shared__ float square[WARP][WARP + 1]; /* the extra column spreads each over the banks */
    unsigned across = unsigned(ceil_div(from.columns, WARP)), x = threadIdx.x;
    size_t top = size_t(blockIdx.x / across) * WARP, left = size_t(blockIdx.x % across) * WARP;
    auto is_copied = [&](size_t r, size_t c) {
        return r < from.rows && c < from.columns && (!below_diagonal_only || r < c);
    };

    for (unsigned y = threadIdx.y; y < WARP; y += blockDim.y)
        if (is_copied(top + y, left + x))
            square[y][x] = from(top + y, left + x);
    __syncthreads();
    for (unsigned y = threadIdx.y; y < WARP; y += blockDim.y)
        if (is_copied(top + x, left + y))
            store(to(left + y, top + x), square[x][y]);
}

template <typename T>
void launch_transpose(gpu &g, view<T> to, matrix from, bool below_diagonal_only)
{
    unsigned squares = blocks_for(from.rows, WARP) * blocks_for(from.columns, WARP);
    launch(g, transpose_kernel<T>, squares, dim3(WARP, 4), to, from, below_diagonal_only);
}

} // namespace tsr

#endif
