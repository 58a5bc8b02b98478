/* The causal convolution of each channel by itself, forward and backward. A task has some of the
 * channels of all the rows, so a tap's gradient is summed in one order. */
#include "backend/cpu/cpu.h"

enum { TASK_CHANNELS = 256 };

typedef struct {
    const tsr_convolution_args *args;
    tsr_matrix out;
    const tsr_convolution_gradients *gradients;
} convolution;

static void add_products(float *restrict sums, const float *a, const float *b, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] += a[i] * b[i];
}

/* Row `index` of the history followed by the segment; NULL where that is before position 0. */
static const float *input_at(const tsr_convolution_args *args, const tsr_segment *segment,
                             size_t index)
{
    tsr_matrix history = tsr_delta_history(args->spec, segment->cache);
    if (index >= history.rows)
        return tsr_cpu_row(args->x, segment->first_row + index - history.rows);
    return segment->position + index < history.rows ? NULL : tsr_cpu_row(history, index);
}

static void convolve_channels(tsr_scope *sc, const tsr_math *math, const void *arg, size_t first,
                              size_t end)
{
    (void)sc, (void)math;
    const convolution *c = arg;
    const tsr_convolution_args *args = c->args;
    size_t count = end - first;
    TSR_EACH(const tsr_segment, segment, &args->segments) {
        for (size_t row = 0; row < segment->rows; row++) {
            float *out = memset(tsr_cpu_row(c->out, segment->first_row + row) + first, 0,
                                count * sizeof *out);
            for (size_t tap = 0; tap < args->taps.rows; tap++) {
                const float *x = input_at(args, segment, row + tap);
                if (x)
                    add_products(out, tsr_cpu_row(args->taps, tap) + first, x + first, count);
            }
        }
        tsr_matrix history = tsr_delta_history(args->spec, segment->cache);
        for (size_t row = 0; row < history.rows; row++) {
            const float *x = input_at(args, segment, segment->rows + row);
            if (x)
                memmove(tsr_cpu_row(history, row) + first, x + first, count * sizeof *x);
        }
    }
}

bool tsr_cpu_convolve(tsr_backend *be, tsr_matrix out, const tsr_convolution_args *args)
{
    return tsr_cpu_for(be, out.columns, TASK_CHANNELS, convolve_channels,
                       &(convolution){args, .out = out});
}

static void differentiate_channels(tsr_scope *sc, const tsr_math *math, const void *arg,
                                   size_t first, size_t end)
{
    (void)sc, (void)math;
    const tsr_convolution_args *args = ((const convolution *)arg)->args;
    const tsr_convolution_gradients *g = ((const convolution *)arg)->gradients;
    size_t count = end - first, taps = args->taps.rows;
    TSR_EACH(const tsr_segment, segment, &args->segments) {
        size_t end_row = segment->first_row + segment->rows;
        for (size_t row = segment->first_row; row < end_row; row++) {
            float *d_x = memset(tsr_cpu_row(g->d_x, row) + first, 0, count * sizeof *d_x);
            for (size_t delay = 0; delay < tsr_min(taps, end_row - row); delay++) {
                const float *d_out = tsr_cpu_row(g->d_out, row + delay) + first;
                size_t tap = taps - 1 - delay;
                add_products(d_x, tsr_cpu_row(args->taps, tap) + first, d_out, count);
                if (g->d_taps.address)
                    add_products(tsr_cpu_row(g->d_taps, tap) + first,
                                 tsr_cpu_row(args->x, row) + first, d_out, count);
            }
        }
    }
}

bool tsr_cpu_convolve_backward(tsr_backend *be, const tsr_convolution_gradients *gradients,
                               const tsr_convolution_args *args)
{
    return tsr_cpu_for(be, args->x.columns, TASK_CHANNELS, differentiate_channels,
                       &(convolution){args, .gradients = gradients});
}
