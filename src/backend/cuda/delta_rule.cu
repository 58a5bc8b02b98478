/* The gated delta rule, forward and backward. With S a head's state and D its gradient:
 *
 *     S *= decay      error = v - S'k      S += beta k error'      out = S'q
 *     D += q d_out'   dv = beta D'k        D -= k dv'              D *= decay
 *
 * The backward pass keeps no states. It finds the errors and then dv, by columns. Once those are
 * known the rows do not depend on each other either, so two more scans give dq and dk by rows. */
#include "backend/cuda/ops.cuh"
#include "backend/cuda/scan.cuh"

namespace tsr
{

/* ---- Steps ---------------------------------------------------------------------------------- */

struct column_of_state {
    static constexpr bool IS_BACKWARD = false, ADDS = false;

    template <typename Vector> __device__ __forceinline__ static void take(Vector &s, scan_token &t)
    {
        const float *query = t.vectors[0], *key = t.vectors[1];
        float value = t.scalars[0], &out = t.results[0], &error = t.results[1];
        s.scale(t.decay);
        error = value - s.dot(key);
        s.add(key, t.beta * error);
        out = s.dot(query);
    }
};

struct column_of_gradient {
    static constexpr bool IS_BACKWARD = true, ADDS = false;

    template <typename Vector> __device__ __forceinline__ static void take(Vector &d, scan_token &t)
    {
        const float *query = t.vectors[0], *key = t.vectors[1];
        float d_out = t.scalars[0], &d_value = t.results[0];
        d.add(query, d_out);
        d_value = t.beta * d.dot(key);
        d.add(key, -d_value);
        d.scale(t.decay);
    }
};

struct row_of_state {
    static constexpr bool IS_BACKWARD = false, ADDS = true;

    template <typename Vector> __device__ __forceinline__ static void take(Vector &s, scan_token &t)
    {
        const float *error = t.vectors[0], *d_value = t.vectors[1], *d_out = t.vectors[2];
        float key = t.scalars[0], &d_key = t.results[0], &d_query = t.results[1];
        s.scale(t.decay);
        d_key = -s.dot(d_value);
        s.add(error, t.beta * key);
        d_query = s.dot(d_out);
    }
};

struct row_of_gradient {
    static constexpr bool IS_BACKWARD = true, ADDS = true;

    template <typename Vector> __device__ __forceinline__ static void take(Vector &d, scan_token &t)
    {
        const float *error = t.vectors[0], *d_value = t.vectors[1], *d_out = t.vectors[2];
        float key = t.scalars[0], query = t.scalars[1], &d_key = t.results[0];
        d.add(d_out, query);
        d_key = t.beta * d.dot(error);
        d.add(d_value, -key);
        d.scale(t.decay);
    }
};

/* ---- Operands ------------------------------------------------------------------------------- */

static by_head key_heads(gpu &g, const tsr_delta_spec *spec, tsr_matrix m)
{
    return {use(g, m), unsigned(spec->key_dim), unsigned(spec->value_heads / spec->key_heads)};
}

static by_head value_heads(gpu &g, const tsr_delta_spec *spec, tsr_matrix m)
{
    return {use(g, m), unsigned(spec->value_dim), 1};
}

static scan forward_scan(gpu &g, tsr_matrix out, const tsr_delta_args *args)
{
    const tsr_delta_spec *spec = args->spec;
    return {{key_heads(g, spec, args->in.queries), key_heads(g, spec, args->in.keys)},
            {value_heads(g, spec, args->in.values)},
            {value_heads(g, spec, out)},
            {use(g, args->in.b), use(g, args->in.a), use(g, args->a_log).at},
            send(g, args->segments),
            unsigned(spec->value_heads)};
}

void delta_rule(gpu &g, tsr_matrix out, const tsr_delta_args *args)
{
    for (size_t i = 0; i < args->segments.count; i++)
        use(g, tsr_delta_states(args->spec, args->segments.at[i].cache));
    scan s = forward_scan(g, out, args);
    tsr_matrix states = tsr_delta_states(args->spec, 0);
    s.cache_offset = states.address;
    s.cache_stride = states.stride;
    run_scan<column_of_state>(g, s);
}

/* ---- The gates' gradients ------------------------------------------------------------------- */

/* A warp for each head of each row. */
static __global__ void head_dots_kernel(matrix dots, by_head a, by_head b)
{
    unsigned row = blockIdx.x / unsigned(dots.columns), head = blockIdx.x % unsigned(dots.columns);
    float sum = 0;
    for (unsigned i = threadIdx.x; i < a.dim; i += WARP)
        sum = fmaf(a(row, head)[i], b(row, head)[i], sum);
    sum = warp_reduce(sum, sum_of());
    if (threadIdx.x == 0)
        dots(row, head) = sum;
}

static void head_dots(gpu &g, matrix dots, by_head a, by_head b)
{
    launch(g, head_dots_kernel, unsigned(dots.rows * dots.columns), WARP, dots, a, b);
}

/* At first they have error . dv, v . dv and out . d_out. */
struct gate_gradients {
    matrix d_b, d_a, d_a_log;
};

/* To scale the state before a token is to scale all earlier values, and then to undo that in the
 * earlier outputs. So the gradient of a decay's logarithm is the sum of v . dv - out . d_out over
 * the earlier tokens. A warp takes a head of a segment, and each lane a run of its tokens. */
static __global__ void gate_gradients_kernel(gate_gradients d, gates gate, segment_list segments)
{
    __shared__ double sums[WARP];
    unsigned heads = unsigned(d.d_b.columns), head = blockIdx.x % heads;
    tsr_segment s = segments.at[blockIdx.x / heads];
    size_t run = ceil_div(s.rows, WARP), first = s.first_row + threadIdx.x * run,
           end = lesser(first + run, s.first_row + s.rows);
    auto term = [&](size_t r) { return double(d.d_a(r, head)) - d.d_a_log(r, head); };
    double sum = 0;
    for (size_t r = first; r < end; r++)
        sum += term(r);
    sums[threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
    for (unsigned lane = 0; lane < threadIdx.x; lane++)
        sum += sums[lane];
    for (size_t r = first; r < end; r++) {
        float d_log_decay = float(sum);
        sum += term(r);
        d.d_b(r, head) *= sigmoid(-gate.b(r, head));
        d.d_a(r, head) = -d_log_decay * expf(gate.a_log[head]) * sigmoid(gate.a(r, head));
        d.d_a_log(r, head) = d_log_decay * gate.log_decay(r, head);
    }
}

/* ---- Backward ------------------------------------------------------------------------------- */

void delta_rule_backward(gpu &g, const tsr_delta_gradients *gradients, const tsr_delta_args *args)
{
    const tsr_delta_spec *spec = args->spec;
    const tsr_delta_inputs &d_in = gradients->d_in;
    gate_gradients d = {use(g, d_in.b), use(g, d_in.a), use(g, gradients->d_a_log)};
    scan s = forward_scan(g, d_in.values, args); /* which holds the outputs until it is found */
    by_head queries = s.vectors[0], keys = s.vectors[1], values = s.scalars[0],
            d_values = s.results[0], d_queries = key_heads(g, spec, d_in.queries),
            d_keys = key_heads(g, spec, d_in.keys), d_out = value_heads(g, spec, gradients->d_out),
            errors =
                value_heads(g, spec, tsr_matrix_at(gradients->work, d_out.m.rows, d_out.m.columns));
    s.results[1] = errors;
    run_scan<column_of_state>(g, s);
    head_dots(g, d.d_a_log, d_values, d_out);
    run_scan<column_of_gradient>(
        g, {{queries, keys}, {d_out}, {d_values}, s.gate, s.segments, s.heads});

    head_dots(g, d.d_a, values, d_values);
    head_dots(g, d.d_b, errors, d_values);
    launch(g, gate_gradients_kernel, unsigned(s.segments.count) * s.heads, WARP, d, s.gate,
           s.segments);

    clear(g, d_in.queries);
    clear(g, d_in.keys);
    run_scan<row_of_state>(
        g, {{errors, d_values, d_out}, {keys}, {d_keys, d_queries}, s.gate, s.segments, s.heads});
    run_scan<row_of_gradient>(
        g, {{errors, d_values, d_out}, {keys, queries}, {d_keys}, s.gate, s.segments, s.heads});
}

} // namespace tsr
