/* Takes the states of linear attention through each segment's tokens, one token after another.
 *
 * A state is cut into vectors that do not depend on each other: its columns, or else its rows.
 * Eight lanes share each, in registers if it is short enough. A block takes up to sixteen of one
 * head's, and brings in their operands for sixteen tokens at a time. */
#ifndef TSR_BACKEND_CUDA_SCAN_CUH
#define TSR_BACKEND_CUDA_SCAN_CUH

#include <assert.h>

#include "backend/cuda/segments.cuh"

namespace tsr
{

constexpr unsigned SCAN_LANES = 8, SCAN_WIDTH = 16, SCAN_THREADS = SCAN_LANES * SCAN_WIDTH;
constexpr unsigned SCAN_TOKENS = 16, LONGEST_IN_REGISTERS = 128;
constexpr unsigned SCAN_BLOCKS = 4; /* on a multiprocessor; to fit more, nvcc spills registers */
constexpr unsigned SCAN_VECTORS = 3, SCAN_SCALARS = 2; /* the most that a step takes */

/* Each row has one head after another, and each of those serves `group` value heads. */
struct by_head {
    matrix m;
    unsigned dim, group;

    __device__ float *operator()(size_t row, unsigned value_head) const
    {
        return &m(row, size_t(value_head / group) * dim);
    }
};

struct gates {
    matrix b, a;
    const float *a_log;

    __device__ float beta(size_t row, unsigned head) const
    {
        return sigmoid(b(row, head));
    }

    __device__ float log_decay(size_t row, unsigned head) const
    {
        float x = a(row, head);
        return -expf(a_log[head]) * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
    }
};

/* Operands that a step does not use have no address. */
struct scan {
    by_head vectors[SCAN_VECTORS];                        /* as long as a vector of the state */
    by_head scalars[SCAN_SCALARS], results[SCAN_SCALARS]; /* an element for each of those */
    gates gate;
    segment_list segments;
    unsigned heads;

    /* Where each segment's cache has its states, whose columns are the vectors. If the stride is 0,
     * the states start at 0 and are not kept. */
    size_t cache_offset, cache_stride;
};

/* What a step gets of one token, and gives back. */
struct scan_token {
    const float *vectors[SCAN_VECTORS];
    float scalars[SCAN_SCALARS], decay, beta;
    float results[SCAN_SCALARS];
};

/* ---- A lane's share of a vector of the state ------------------------------------------------ */

/* Its operands are in shared memory, padded with zeros. */
struct in_registers {
    static constexpr bool STAGES_VECTORS = true;
    float at[LONGEST_IN_REGISTERS / SCAN_LANES];

    __device__ in_registers(float *, unsigned) : at{}
    {
    }

    /* Calls f(element, its index). */
    template <typename F> __device__ __forceinline__ void each(F f)
    {
#pragma unroll
        for (unsigned i = 0; i < LONGEST_IN_REGISTERS / SCAN_LANES; i++)
            f(at[i], (i / 4 * SCAN_LANES + threadIdx.x % SCAN_LANES) * 4 + i % 4);
    }

    /* Calls f(element, that of `y`). */
    template <typename F> __device__ __forceinline__ void each_with(const float *y, F f)
    {
#pragma unroll
        for (unsigned i = 0; i < LONGEST_IN_REGISTERS / SCAN_LANES; i += 4) {
            float4 four =
                reinterpret_cast<const float4 *>(y + i * SCAN_LANES)[threadIdx.x % SCAN_LANES];
            f(at[i], four.x);
            f(at[i + 1], four.y);
            f(at[i + 2], four.z);
            f(at[i + 3], four.w);
        }
    }
};

/* For any length, and slower. */
struct in_memory {
    static constexpr bool STAGES_VECTORS = false;
    float *at;
    unsigned length;

    __device__ in_memory(float *all, unsigned count)
        : at(all + (size_t(blockIdx.x) * SCAN_WIDTH + threadIdx.x / SCAN_LANES) * count),
          length(count)
    {
    }

    template <typename F> __device__ void each(F f)
    {
        for (unsigned i = threadIdx.x % SCAN_LANES; i < length; i += SCAN_LANES)
            f(at[i], i);
    }

    template <typename F> __device__ void each_with(const float *y, F f)
    {
        each([&](float &x, unsigned i) { f(x, y[i]); });
    }
};

template <typename Share> struct state_vector : Share {
    using Share::Share;

    __device__ __forceinline__ void scale(float factor)
    {
        this->each([&](float &x, unsigned) { x *= factor; });
    }

    __device__ __forceinline__ void add(const float *y, float factor)
    {
        this->each_with(y, [&](float &x, float element) { x = fmaf(element, factor, x); });
    }

    __device__ __forceinline__ float dot(const float *y)
    {
        float sum = 0;
        this->each_with(y, [&](float x, float element) { sum = fmaf(x, element, sum); });
        return warp_reduce<SCAN_LANES>(sum, sum_of());
    }
};

/* ---- A block's work ------------------------------------------------------------------------- */

struct alignas(16) staged_tokens {
    float vectors[SCAN_VECTORS][SCAN_TOKENS][LONGEST_IN_REGISTERS];
    float scalars[SCAN_SCALARS][SCAN_TOKENS][SCAN_WIDTH],
        results[SCAN_SCALARS][SCAN_TOKENS][SCAN_WIDTH];
    float decay[SCAN_TOKENS], beta[SCAN_TOKENS];
};

__device__ inline staged_tokens &staged()
{
    __shared__ staged_tokens tokens;
    return tokens;
}

/* Some consecutive tokens, for the block's vectors of one head. */
struct scan_tile {
    size_t row;
    unsigned tokens, head;
    unsigned first, width; /* of the vectors */

    /* Calls f(token, column) for so many columns, shared among the threads. */
    template <unsigned COLUMNS, typename F> __device__ __forceinline__ void each(F f) const
    {
#pragma unroll 4
        for (unsigned i = threadIdx.x; i < tokens * COLUMNS; i += blockDim.x)
            f(i / COLUMNS, i % COLUMNS);
    }

    template <unsigned COLUMNS>
    __device__ __forceinline__ void stage(float (&to)[SCAN_TOKENS][COLUMNS], const by_head &from,
                                          unsigned start) const
    {
        if (!from.m.at)
            return;
        const float *corner = from(row, head) + start;
        each<COLUMNS>([&](unsigned t, unsigned c) {
            to[t][c] = start + c < from.dim ? corner[t * from.m.stride + c] : 0;
        });
    }

    __device__ __forceinline__ void read(const scan &s, bool with_vectors) const
    {
#pragma unroll
        for (unsigned i = 0; i < SCAN_VECTORS; i++)
            if (with_vectors)
                stage(staged().vectors[i], s.vectors[i], 0);
#pragma unroll
        for (unsigned i = 0; i < SCAN_SCALARS; i++)
            stage(staged().scalars[i], s.scalars[i], first);
        if (threadIdx.x < tokens) {
            staged().decay[threadIdx.x] = expf(s.gate.log_decay(row + threadIdx.x, head));
            staged().beta[threadIdx.x] = s.gate.beta(row + threadIdx.x, head);
        }
    }

    __device__ __forceinline__ void write(const scan &s, bool adds) const
    {
#pragma unroll
        for (unsigned i = 0; i < SCAN_SCALARS; i++)
            each<SCAN_WIDTH>([&](unsigned t, unsigned c) {
                if (!s.results[i].m.at || c >= width)
                    return;
                float &result = s.results[i](row + t, head)[first + c];
                result = (adds ? result : 0) + staged().results[i][t][c];
            });
    }
};

template <typename Step, typename Share>
__device__ __forceinline__ void scan_tokens(state_vector<Share> &x, const scan &s,
                                            const scan_tile &tile)
{
    tile.read(s, Share::STAGES_VECTORS);
    __syncthreads();
    unsigned own = threadIdx.x / SCAN_LANES;
    for (unsigned done = 0; done < tile.tokens; done++) {
        unsigned t = Step::IS_BACKWARD ? tile.tokens - 1 - done : done;
        scan_token token = {{},
                            {staged().scalars[0][t][own], staged().scalars[1][t][own]},
                            staged().decay[t],
                            staged().beta[t],
                            {}};
#pragma unroll
        for (unsigned i = 0; i < SCAN_VECTORS; i++)
            token.vectors[i] = Share::STAGES_VECTORS ? staged().vectors[i][t]
                               : s.vectors[i].m.at   ? s.vectors[i](tile.row + t, tile.head)
                                                     : nullptr;
        Step::take(x, token);
        if (threadIdx.x % SCAN_LANES == 0) {
            staged().results[0][t][own] = token.results[0];
            staged().results[1][t][own] = token.results[1];
        }
    }
    __syncthreads();
    tile.write(s, Step::ADDS);
}

/* A block takes in turn the value heads that share its results. */
template <typename Step, typename Share>
static __global__ void __launch_bounds__(SCAN_THREADS, SCAN_BLOCKS)
    scan_kernel(scan s, float *memory) /* NOLINT(readability-non-const-parameter): `x` writes it */
{
    unsigned length = s.vectors[0].dim, count = s.results[0].dim, group = s.results[0].group,
             across = unsigned(ceil_div(count, SCAN_WIDTH)), groups = s.heads / group,
             first = blockIdx.x % across * SCAN_WIDTH, own = first + threadIdx.x / SCAN_LANES,
             first_head = blockIdx.x / across % groups * group;
    tsr_segment segment = s.segments.at[blockIdx.x / across / groups];
    unsigned kept = s.cache_stride && own < count ? length : 0;
    state_vector<Share> x(memory, length);
    for (unsigned head = first_head; head < first_head + group; head++) {
        auto cached = [&](unsigned i) -> float & {
            auto *states = reinterpret_cast<float *>(segment.cache + s.cache_offset);
            return states[(size_t(head) * length + i) * s.cache_stride + own];
        };
        x.each([&](float &element, unsigned i) {
            element = segment.position && i < kept ? cached(i) : 0;
        });
        for (size_t done = 0; done < segment.rows; done += SCAN_TOKENS) {
            size_t tokens = lesser<size_t>(SCAN_TOKENS, segment.rows - done),
                   row = segment.first_row +
                         (Step::IS_BACKWARD ? segment.rows - done - tokens : done);
            scan_tokens<Step>(x, s, {row, unsigned(tokens), head, first, count - first});
        }
        x.each([&](float element, unsigned i) {
            if (i < kept)
                cached(i) = element;
        });
    }
}

/* Step::take(x, token) changes a vector of the state by one token, and sets that token's results.
 * Step::IS_BACKWARD starts at the last token, and Step::ADDS adds the results to what is there. */
template <typename Step> void run_scan(gpu &g, scan s)
{
    assert(s.results[0].group && s.heads % s.results[0].group == 0);
    unsigned length = s.vectors[0].dim, count = s.results[0].dim,
             threads = unsigned(round_up(lesser(count, SCAN_WIDTH) * size_t(SCAN_LANES), WARP)),
             blocks = blocks_for(count, SCAN_WIDTH) * (s.heads / s.results[0].group);
    segment_list all = s.segments;
    if (length <= LONGEST_IN_REGISTERS)
        return launch(g, scan_kernel<Step, in_registers>, blocks * unsigned(all.count), threads, s,
                      nullptr);
    float *memory = take<float>(g, size_t(blocks) * SCAN_WIDTH * length);
    for (size_t i = 0; i < all.count; i++) {
        s.segments = {all.at + i, 1};
        launch(g, scan_kernel<Step, in_memory>, blocks, threads, s, memory);
    }
}

} // namespace tsr

#endif
