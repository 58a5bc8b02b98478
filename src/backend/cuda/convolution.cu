/* The causal convolution of each channel by itself, forward and backward. */
#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/ops.cuh"
#include "backend/cuda/segments.cuh"

namespace tsr
{

struct convolution_input {
    matrix x;
    size_t history_rows, history_stride;

    __device__ float &history(const tsr_segment &s, size_t row, size_t channel) const
    {
        return reinterpret_cast<float *>(s.cache)[row * history_stride + channel];
    }

    /* Of the history followed by the segment. */
    __device__ float operator()(const tsr_segment &s, size_t row, size_t channel) const
    {
        if (row >= history_rows)
            return x(s.first_row + row - history_rows, channel);
        return s.position + row < history_rows ? 0 : history(s, row, channel);
    }
};

void convolve(gpu &g, tsr_matrix out, const tsr_convolution_args *args)
{
    matrix history = {};
    for (size_t i = 0; i < args->segments.count; i++)
        history = use(g, tsr_delta_history(args->spec, args->segments.at[i].cache));
    convolution_input input = {use(g, args->x), history.rows, history.stride};
    matrix taps = use(g, args->taps);
    segment_list segments = send(g, args->segments);
    fill(g, use(g, out), [=] __device__(size_t r, size_t c) {
        tsr_segment s = segments.of_row(r);
        float sum = 0;
        for (size_t tap = 0; tap < taps.rows; tap++)
            sum = fmaf(taps(tap, c), input(s, r - s.first_row + tap, c), sum);
        return sum;
    });

    /* One thread moves all of a channel's history, since a short segment keeps some of it. */
    each(g, segments.count, out.columns, [=] __device__(size_t i, size_t c) {
        tsr_segment s = segments.at[i];
        for (size_t row = 0; row < input.history_rows; row++)
            input.history(s, row, c) = input(s, s.rows + row, c);
    });
}

void convolve_backward(gpu &g, const tsr_convolution_gradients *gradients,
                       const tsr_convolution_args *args)
{
    matrix x = use(g, args->x), taps = use(g, args->taps), d_out = use(g, gradients->d_out),
           d_taps = use(g, gradients->d_taps);
    segment_list segments = send(g, args->segments);
    fill(g, use(g, gradients->d_x), [=] __device__(size_t r, size_t c) {
        const tsr_segment &s = segments.of_row(r);
        float sum = 0;
        for (size_t delay = 0; delay < lesser(taps.rows, s.first_row + s.rows - r); delay++)
            sum = fmaf(taps(taps.rows - 1 - delay, c), d_out(r + delay, c), sum);
        return sum;
    });
    for (size_t delay = 0; d_taps.at && delay < taps.rows; delay++)
        add_columns(g, &d_taps(taps.rows - 1 - delay, 0), x.rows, x.columns,
                    [=] __device__(size_t r, size_t c) {
                        bool is_inside = r >= segments.of_row(r).first_row + delay;
                        return is_inside ? d_out(r, c) * x(r - delay, c) : 0;
                    });
}

} // namespace tsr
