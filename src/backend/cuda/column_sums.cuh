/* Sums down columns, with a block for each 32. */
#ifndef TSR_BACKEND_CUDA_COLUMN_SUMS_CUH
#define TSR_BACKEND_CUDA_COLUMN_SUMS_CUH

#include "backend/cuda/launch.cuh"

namespace tsr
{

constexpr unsigned COLUMN_THREADS = 16, COLUMNS_BLOCK = WARP * COLUMN_THREADS;

template <typename T, typename Term>
static __global__ void __launch_bounds__(COLUMNS_BLOCK)
    add_columns_kernel(T *totals, size_t rows, size_t columns, Term term)
{
    __shared__ double partial[COLUMN_THREADS][WARP];
    size_t c = size_t(blockIdx.x) * WARP + threadIdx.x;
    double sum = 0;
    if (c < columns) {
#pragma unroll 8
        for (size_t r = threadIdx.y; r < rows; r += COLUMN_THREADS)
            sum += term(r, c);
    }
    partial[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (c < columns && threadIdx.y == 0) {
        for (unsigned y = 1; y < COLUMN_THREADS; y++)
            sum += partial[y][threadIdx.x];
        totals[c] = T(totals[c] + sum);
    }
}

/* totals[c] += the sum over r of term(r, c), in f64. */
template <typename T, typename Term>
static void add_columns(gpu &g, T *totals, size_t rows, size_t columns, Term term)
{
    launch(g, add_columns_kernel<T, Term>, blocks_for(columns, WARP), dim3(WARP, COLUMN_THREADS),
           totals, rows, columns, term);
}

} // namespace tsr

#endif
