/* A batch's segments, on the card. */
#ifndef TSR_BACKEND_CUDA_SEGMENTS_CUH
#define TSR_BACKEND_CUDA_SEGMENTS_CUH

#include "backend/cuda/launch.cuh"

namespace tsr
{

struct segment_list {
    const tsr_segment *at;
    size_t count;

    __device__ const tsr_segment &of_row(size_t row) const
    {
        const tsr_segment *first = at;
        for (size_t left = count; left > 1; left -= left / 2)
            if (first[left / 2].first_row <= row)
                first += left / 2;
        return *first;
    }
};

static inline segment_list send(gpu &g, tsr_segments segments)
{
    return {send(g, segments.at, segments.count), segments.count};
}

} // namespace tsr

#endif
