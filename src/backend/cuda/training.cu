/* Sums of rows, groups of columns, and the optimiser. */
#include <algorithm>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/ops.cuh"

namespace tsr
{

struct row_pair {
    uint32_t to, from;
};

/* The host sorts the sums by their rows, a part at a time. Then the threads of a row's first sum
 * take all of them, in their order. */
void add_rows(gpu &g, const tsr_row_sums *sums)
{
    constexpr size_t PART = 4096;
    matrix to = use(g, sums->to), from = use(g, sums->from);
    for (size_t first = 0; first < sums->count; first += PART) {
        size_t count = lesser(PART, sums->count - first);
        row_pair sorted[PART];
        for (size_t i = 0; i < count; i++)
            sorted[i] = {sums->to_rows[first + i], sums->from_rows[first + i]};
        std::stable_sort(sorted, sorted + count,
                         [](row_pair a, row_pair b) { return a.to < b.to; });
        const row_pair *pairs = send(g, sorted, count);
        each(g, count, to.columns, [=] __device__(size_t i, size_t c) {
            uint32_t row = pairs[i].to;
            if (i > 0 && pairs[i - 1].to == row)
                return;
            float sum = to(row, c);
            for (; i < count && pairs[i].to == row; i++)
                sum += from(pairs[i].from, c);
            to(row, c) = sum;
        });
        return_scratch(g);
    }
}

/* Every `step`th term of a group's sum, from the `first`th. */
static __device__ float group_terms(matrix a, matrix b, size_t group, size_t row, size_t index,
                                    unsigned first, unsigned step)
{
    float sum = 0;
    size_t end = lesser((index + 1) * group, a.columns);
    for (size_t c = index * group + first; c < end; c += step)
        sum = fmaf(a(row, c), b(row, c), sum);
    return sum;
}

static __global__ void group_dots_kernel(matrix dots, matrix a, matrix b, size_t group)
{
    size_t row = blockIdx.x / unsigned(dots.columns), index = blockIdx.x % unsigned(dots.columns);
    float sum =
        block_reduce(group_terms(a, b, group, row, index, threadIdx.x, blockDim.x), sum_of());
    if (threadIdx.x == 0)
        dots(row, index) = sum;
}

/* A short group gets a thread, and a long one a block. */
void group_dots(gpu &g, const tsr_group_args *args)
{
    matrix dots = use(g, args->out), a = use(g, args->a), b = use(g, args->b);
    size_t group = args->group;
    if (group < WARP)
        fill(g, dots,
             [=] __device__(size_t r, size_t i) { return group_terms(a, b, group, r, i, 0, 1); });
    else
        launch(g, group_dots_kernel, unsigned(dots.rows * dots.columns), row_threads(group), dots,
               a, b, group);
}

void scale_groups(gpu &g, const tsr_group_args *args)
{
    matrix x = use(g, args->a), scales = use(g, args->b);
    unsigned group = unsigned(lesser(args->group, x.columns));
    fill(g, use(g, args->out),
         [=] __device__(size_t r, size_t c) { return x(r, c) * scales(r, unsigned(c) / group); });
}

void adamw(gpu &g, const tsr_adamw_state *state, const tsr_adamw_factors *factors)
{
    matrix values = use(g, state->values), gradient = use(g, state->gradient),
           first = use(g, state->first), second = use(g, state->second);
    tsr_adamw_factors f = *factors;
    each(g, values.rows, values.columns, [=] __device__(size_t r, size_t c) {
        tsr_adamw_update(&f, gradient(r, c), &values(r, c), &first(r, c), &second(r, c));
    });
}

} // namespace tsr
