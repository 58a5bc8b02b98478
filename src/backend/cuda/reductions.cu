/* Sums along rows, with a block for each row, and down columns. */
#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/ops.cuh"

namespace tsr
{

/* A norm takes a run of values to (x - mean) * scale. */
struct run_spread {
    float mean, scale;

    __device__ float normed(float x) const
    {
        return (x - mean) * scale;
    }
};

static __device__ run_spread block_spread(const float *x, unsigned length, tsr_norm_spec spec)
{
    float mean = 0;
    if (spec.kind == tsr_norm_spec::TSR_LAYER_NORM) {
        double sum = 0;
        for (unsigned i = threadIdx.x; i < length; i += blockDim.x)
            sum += x[i];
        mean = float(block_reduce(sum, sum_of()) / length);
    }
    float squares = 0;
#pragma unroll 8
    for (unsigned i = threadIdx.x; i < length; i += blockDim.x)
        squares = fmaf(x[i] - mean, x[i] - mean, squares);
    return {mean, 1 / sqrtf(block_reduce(squares, sum_of()) / float(length) + spec.epsilon)};
}

/* The norms' kernels have a block for each run, and a thread writes only what it has itself read.
 */
static __device__ float *own_run(matrix m, unsigned length)
{
    unsigned runs = unsigned(m.columns) / length;
    return &m(blockIdx.x / runs, size_t(blockIdx.x % runs) * length);
}

static __global__ void norm_kernel(matrix out, matrix x, tsr_norm_spec spec, matrix gain,
                                   const float *bias)
{
    unsigned length = unsigned(gain.columns);
    const float *from = own_run(x, length);
    float *to = own_run(out, length);
    run_spread spread = block_spread(from, length, spec);
    for (unsigned i = threadIdx.x; i < length; i += blockDim.x) {
        float value = spread.normed(from[i]) * gain(0, i);
        to[i] = bias ? value + bias[i] : value;
    }
}

void norm(gpu &g, tsr_matrix out, tsr_matrix x, const tsr_norm_spec *spec, const tsr_weight *gain)
{
    loaded_weight w = use(g, gain);
    matrix gains = {static_cast<float *>(w.values), 1, w.columns, w.stride};
    launch(g, norm_kernel, blocks_for(x.rows * x.columns, w.columns), row_threads(w.columns),
           use(g, out), use(g, x), *spec, gains, w.bias);
}

static __global__ void row_dots_kernel(float *dots, matrix a, matrix b)
{
    double sum = 0;
    for (size_t c = threadIdx.x; c < a.columns; c += blockDim.x)
        sum += double(a(blockIdx.x, c)) * b(blockIdx.x, c);
    sum = block_reduce(sum, sum_of());
    if (threadIdx.x == 0)
        dots[blockIdx.x] = float(sum);
}

void row_dots(gpu &g, float *dots, tsr_matrix a, tsr_matrix b)
{
    float *results = take<float>(g, a.rows);
    launch(g, row_dots_kernel, unsigned(a.rows), row_threads(a.columns), results, use(g, a),
           use(g, b));
    fetch(g, dots, results, a.rows);
}

static __global__ void row_errors_kernel(tsr_error *errors, matrix x, matrix reference)
{
    tsr_error error = block_error(&x(blockIdx.x, 0), &reference(blockIdx.x, 0), x.columns);
    if (threadIdx.x == 0)
        errors[blockIdx.x] = error;
}

void row_errors(gpu &g, tsr_error *errors, tsr_matrix x, tsr_matrix reference)
{
    tsr_error *results = take<tsr_error>(g, x.rows);
    launch(g, row_errors_kernel, unsigned(x.rows), row_threads(x.columns), results, use(g, x),
           use(g, reference));
    fetch(g, errors, results, x.rows);
}

static double *take_totals(gpu &g, size_t count)
{
    double *totals = take<double>(g, count);
    CALL(g, cudaMemsetAsync, totals, 0, count * sizeof *totals, g.compute_stream);
    return totals;
}

void column_dots(gpu &g, double *dots, tsr_matrix a, tsr_matrix b, const float *row_weights)
{
    matrix left = use(g, a), right = use(g, b);
    const float *weights = send(g, row_weights, a.rows);
    double *totals = take_totals(g, a.columns);
    add_columns(g, totals, a.rows, a.columns, [=] __device__(size_t r, size_t c) {
        return double(left(r, c)) * right(r, c) * (weights ? weights[r] : 1);
    });
    fetch(g, dots, totals, a.columns);
}

void weight_rows(gpu &g, tsr_matrix out, const tsr_weighting *args)
{
    matrix y = use(g, out), x = use(g, args->x);
    const float *weights = send(g, args->weights, x.rows);
    bool to_bf16 = args->precision == TSR_PRECISION_BF16;
    fill(g, y, [=] __device__(size_t r, size_t c) {
        return rounded(weights ? weights[r] * x(r, c) : x(r, c), to_bf16);
    });
    add_columns(g, use(g, args->sums).at, y.rows, y.columns, [=] __device__(size_t r, size_t c) {
        return double(y(r, c)) * (weights ? weights[r] : 1);
    });
    if (args->squares.address)
        add_columns(g, use(g, args->squares).at, y.rows, y.columns,
                    [=] __device__(size_t r, size_t c) { return double(y(r, c)) * y(r, c); });
}

/* ---- A norm's backward pass ----------------------------------------------------------------- */

static __global__ void spreads_kernel(run_spread *spreads, matrix x, tsr_norm_spec spec,
                                      unsigned length)
{
    run_spread spread = block_spread(own_run(x, length), length, spec);
    if (threadIdx.x == 0)
        spreads[blockIdx.x] = spread;
}

static __global__ void norm_backward_kernel(matrix d_x, matrix x, matrix d_out, matrix gain,
                                            const run_spread *spreads, bool is_centered)
{
    unsigned length = unsigned(gain.columns);
    const float *from = own_run(x, length), *d = own_run(d_out, length);
    float *to = own_run(d_x, length), shift = 0, slope = 0;
    run_spread spread = spreads[blockIdx.x];
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < length; i += blockDim.x) {
        shift += d[i] * gain(0, i);
        slope = fmaf(d[i] * gain(0, i), spread.normed(from[i]), slope);
    }
    shift = is_centered ? block_reduce(shift, sum_of()) / float(length) : 0;
    slope = block_reduce(slope, sum_of()) / float(length);
    for (unsigned i = threadIdx.x; i < length; i += blockDim.x)
        to[i] = (d[i] * gain(0, i) - shift - spread.normed(from[i]) * slope) * spread.scale;
}

/* Down every column first, since one head's would leave most of the card idle. */
template <typename Term> static void add_runs(gpu &g, tsr_matrix row, matrix x, Term term)
{
    if (!row.address)
        return;
    size_t length = row.columns;
    double *totals = take_totals(g, x.columns);
    add_columns(g, totals, x.rows, x.columns, term);
    add_columns(g, use(g, row).at, x.columns / length, length,
                [=] __device__(size_t run, size_t c) { return totals[run * length + c]; });
}

/* The rows go in parts whose spreads fit the scratch memory. d_x comes last, since it may be d_out.
 */
void norm_backward(gpu &g, tsr_matrix d_x, const tsr_norm_gradients *args)
{
    loaded_weight w = use(g, args->gain);
    matrix gain = {static_cast<float *>(w.values), 1, w.columns, w.stride};
    unsigned length = unsigned(w.columns), runs = unsigned(d_x.columns / length);
    size_t most_rows = ceil_div(g.part_bytes / 2, runs * sizeof(run_spread));
    for (size_t first = 0; first < d_x.rows; first += most_rows) {
        size_t rows = lesser(most_rows, d_x.rows - first);
        matrix x = use(g, tsr_matrix_rows(args->x, first, rows)),
               d_out = use(g, tsr_matrix_rows(args->d_out, first, rows));
        run_spread *spreads = take<run_spread>(g, rows * runs);
        launch(g, spreads_kernel, unsigned(rows) * runs, row_threads(length), spreads, x,
               *args->spec, length);
        add_runs(g, args->d_gain, x, [=] __device__(size_t r, size_t c) {
            return double(d_out(r, c) * spreads[r * runs + unsigned(c) / length].normed(x(r, c)));
        });
        add_runs(g, args->d_bias, x,
                 [=] __device__(size_t r, size_t c) { return double(d_out(r, c)); });
        launch(g, norm_backward_kernel, unsigned(rows) * runs, row_threads(length),
               use(g, tsr_matrix_rows(d_x, first, rows)), x, d_out, gain, spreads,
               args->spec->kind == tsr_norm_spec::TSR_LAYER_NORM);
        return_scratch(g);
    }
}

} // namespace tsr
