/* Attention's backward pass, as batches of cuBLAS's products:
 *
 *     S  = Q K'          dV += P' dO
 *     dP = dO V'         dK += dS' Q         dQ += dS K
 *
 * An item of a batch is one KV head of one sequence, and neighbouring sequences of one length share
 * a batch. The item's query heads are further rows of its Q, so the products sum over them. Queries
 * go in blocks, each against just the keys that it sees. If even one item's scores do not fit the
 * scratch memory, the keys go in blocks too, and are scored twice. */
#include "backend/cuda/attention.cuh"
#include "backend/cuda/libraries.cuh"
#include "backend/cuda/ops.cuh"

namespace tsr
{

/* Half of a block's square on the diagonal is masked, but short blocks make thin products. */
constexpr size_t BLOCK_QUERIES = 256;

/* Items, and the queries and keys of each. */
struct block_size {
    size_t items, queries, keys;
};

/* Some positions of each of a batch's items, in some of a layer's heads. As a matrix it is [items,
 * positions, heads, channels]. */
struct head_block {
    matrix whole;                 /* from the first sequence's first row */
    unsigned length, kv_heads;    /* of each sequence */
    unsigned heads, channels;     /* that an item has, and that each of those has */
    unsigned first_item;          /* counted over the sequences, and within each over KV heads */
    unsigned position, positions; /* the first, and their count */

    __device__ unsigned position_of(size_t row) const
    {
        return position + unsigned(row) / heads % positions;
    }

    __device__ unsigned item_of(size_t row) const
    {
        return first_item + unsigned(row) / (positions * heads);
    }

    __device__ size_t head_of(size_t row) const
    {
        return item_of(row) % kv_heads * heads + unsigned(row) % heads;
    }

    __device__ float &operator()(size_t row, size_t channel) const
    {
        return whole(size_t(item_of(row) / kv_heads) * length + position_of(row),
                     head_of(row) * channels + channel);
    }
};

/* The operands that have a row for each query, or those that have one for each key. */
struct query_blocks {
    head_block queries, d_queries, out, d_out;
    head_block d_sinks;
    const float *sinks; /* or NULL */
};

struct key_blocks {
    head_block keys, d_keys, values, d_values;
};

/* Of one query in one head. */
struct query_softmax {
    key_range seen;
    float alibi_slope;
    float highest, sum; /* of its scores, and of their exponentials without the highest */
    float mean;         /* of dP, weighted by P */
};

struct score_rule {
    float scale, cap;

    __device__ float score(const query_softmax &query, int key, float dot) const
    {
        float scaled = fmaf(query.alibi_slope, float(key - query.seen.position), dot * scale);
        return cap == 0 ? scaled : cap * tanhf(scaled / cap);
    }

    __device__ float slope(float of_score) const
    {
        return cap == 0 ? scale : scale * (1 - of_score / cap * (of_score / cap));
    }
};

/* ---- Scratch memory ------------------------------------------------------------------------- */

/* Each has the rows of all items, one item after another. T is the type of the factors. */
template <typename T> struct backward_buffers {
    view<T> queries, d_out, keys, values, weights, d_scores;
    matrix dots, d_weights, d_queries, d_keys, d_values;
    view<query_softmax> softmax;
    size_t bytes;

    template <typename U> void place(view<U> &v, tsr_address base, size_t rows, size_t columns)
    {
        size_t stride = columns > 1 ? round_up(columns, CACHE_GRAIN) : 1;
        v = {reinterpret_cast<U *>(base + bytes), rows, columns, stride};
        bytes += round_up(rows * stride * sizeof(U), TSR_ALIGNMENT);
    }

    backward_buffers(tsr_address base, const tsr_attention_spec &spec, block_size size) : bytes(0)
    {
        size_t rows = size.items * size.queries * (spec.heads / spec.kv_heads),
               key_rows = size.items * size.keys;
        place(queries, base, rows, spec.qk_dim);
        place(d_queries, base, rows, spec.qk_dim);
        place(d_out, base, rows, spec.v_dim);
        place(keys, base, key_rows, spec.qk_dim);
        place(d_keys, base, key_rows, spec.qk_dim);
        place(values, base, key_rows, spec.v_dim);
        place(d_values, base, key_rows, spec.v_dim);
        place(dots, base, rows, size.keys);
        place(weights, base, rows, size.keys);
        place(d_weights, base, rows, size.keys);
        place(d_scores, base, rows, size.keys);
        place(softmax, base, rows, 1);
    }
};

template <typename T>
static block_size fitting_size(const gpu &g, const tsr_attention_spec &spec, block_size size)
{
    while (backward_buffers<T>(0, spec, size).bytes > g.part_bytes) {
        size_t &halved = size.items > 1             ? size.items
                         : size.keys > size.queries ? size.keys
                                                    : size.queries;
        if (halved == 1)
            break;
        halved = ceil_div(halved, 2);
    }
    return size;
}

/* ---- Steps ---------------------------------------------------------------------------------- */

/* For each item, out (+)= a b, or as TSR_A_T, TSR_B_T and TSR_ADD say. */
template <typename T>
static void multiply_items(gpu &g, size_t items, matrix out, view<T> a, view<T> b, unsigned flags)
{
    cudaDataType type = sizeof(T) == sizeof(bf16) ? CUDA_R_16BF : CUDA_R_32F;
    float alpha = 1, beta = flags & TSR_ADD ? 1.0F : 0.0F;
    auto step = [&](auto v) { return int64_t(v.rows / items) * int64_t(v.stride); };
    CALL(g, cublasGemmStridedBatchedEx, g.math->blas, flags & TSR_B_T ? CUBLAS_OP_T : CUBLAS_OP_N,
         flags & TSR_A_T ? CUBLAS_OP_T : CUBLAS_OP_N, int(out.columns), int(out.rows / items),
         int(flags & TSR_A_T ? a.rows / items : a.columns), &alpha, b.at, type, int(b.stride),
         step(b), a.at, type, int(a.stride), step(a), &beta, out.at, CUDA_R_32F, int(out.stride),
         step(out), int(items), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

template <typename T> static void pack_heads(gpu &g, view<T> to, head_block from)
{
    fill(g, to, [=] __device__(size_t r, size_t c) { return from(r, c); });
}

static void add_to_heads(gpu &g, head_block to, matrix from)
{
    each(g, from.rows, from.columns,
         [=] __device__(size_t r, size_t c) { to(r, c) += from(r, c); });
}

/* A warp for each query, whose first score is the sink. dO is rounded as it is for dP, from which
 * the mean is taken. */
static __global__ void start_softmax_kernel(query_softmax *all, query_blocks q,
                                            tsr_attention_spec spec, bool rounds)
{
    size_t r = blockIdx.x, head = q.out.head_of(r);
    const float *out = &q.out(r, 0), *d_out = &q.d_out(r, 0);
    float mean = 0;
    for (unsigned c = threadIdx.x; c < q.out.channels; c += WARP)
        mean = fmaf(out[c], rounded(d_out[c], rounds), mean);
    mean = warp_reduce(mean, sum_of());
    if (threadIdx.x == 0)
        all[r] = {key_range::of(spec, int(q.out.position_of(r))), tsr_alibi_slope(&spec, head),
                  q.sinks ? q.sinks[head] : -INFINITY, 1, mean};
}

/* A block for each query. */
static __global__ void add_to_softmax_kernel(query_softmax *all, matrix dots, size_t first_key,
                                             score_rule rule)
{
    query_softmax query = all[blockIdx.x];
    auto score = [&](size_t c) {
        int key = int(first_key + c);
        return query.seen.has(key) ? rule.score(query, key, dots(blockIdx.x, c)) : -INFINITY;
    };
    float top = query.highest, sum = 0;
#pragma unroll 4
    for (size_t c = threadIdx.x; c < dots.columns; c += blockDim.x)
        top = fmaxf(top, score(c));
    top = block_reduce(top, max_of());
#pragma unroll 4
    for (size_t c = threadIdx.x; c < dots.columns; c += blockDim.x)
        sum += expf(score(c) - softmax_base(top));
    sum = block_reduce(sum, sum_of()) + query.sum * expf(query.highest - softmax_base(top));
    if (threadIdx.x == 0)
        all[blockIdx.x] = {query.seen, query.alibi_slope, top, sum, query.mean};
}

/* P and dS. The second has the scale in it, so it is the gradient of the plain dot products. */
template <typename T>
static void weigh_keys(gpu &g, const backward_buffers<T> &b, size_t first_key, score_rule rule)
{
    view<T> weights = b.weights, d_scores = b.d_scores;
    matrix dots = b.dots, d_weights = b.d_weights;
    const query_softmax *all = b.softmax.at;
    each(g, dots.rows, dots.columns, [=] __device__(size_t r, size_t c) {
        query_softmax query = all[r];
        float weight = 0, d_score = 0;
        if (query.seen.has(int(first_key + c))) {
            float score = rule.score(query, int(first_key + c), dots(r, c));
            weight = expf(score - query.highest) / query.sum;
            d_score = weight * (d_weights(r, c) - query.mean) * rule.slope(score);
        }
        store(weights(r, c), weight);
        store(d_scores(r, c), d_score);
    });
}

/* A sink has no value, so its dP is 0. */
static void weigh_sinks(gpu &g, query_blocks q, view<query_softmax> all)
{
    each(g, 1, all.rows, [=] __device__(size_t, size_t r) {
        query_softmax query = all.at[r];
        float weight = expf(q.sinks[q.out.head_of(r)] - query.highest) / query.sum;
        q.d_sinks(r, 0) = -weight * query.mean;
    });
}

/* Narrows the buffers to a block of keys. */
template <typename T>
static backward_buffers<T> for_keys(backward_buffers<T> b, size_t items, size_t keys)
{
    b.keys.rows = b.d_keys.rows = b.values.rows = b.d_values.rows = items * keys;
    b.dots.columns = b.weights.columns = b.d_weights.columns = b.d_scores.columns = keys;
    return b;
}

static head_block at_positions(head_block block, size_t first, size_t count)
{
    block.position = unsigned(first);
    block.positions = unsigned(count);
    return block;
}

/* ---- The loops ------------------------------------------------------------------------------ */

/* A block of queries, against the keys from `begin` to their own. */
template <typename T>
static void add_queries(gpu &g, const tsr_attention_spec &spec, const query_blocks &q,
                        const key_blocks &k, block_size size, size_t begin)
{
    size_t end = q.out.position + size.queries, items = size.items;
    backward_buffers<T> all(
        reinterpret_cast<tsr_address>(take_bytes(g, backward_buffers<T>(0, spec, size).bytes)),
        spec, size);
    score_rule rule = {spec.scale, spec.cap};
    unsigned rows = unsigned(all.queries.rows);
    pack_heads(g, all.queries, q.queries);
    pack_heads(g, all.d_out, q.d_out);
    launch(g, start_softmax_kernel, rows, WARP, all.softmax.at, q, for_kernels(spec),
           sizeof(T) == sizeof(bf16));

    auto score = [&](const backward_buffers<T> &b, size_t first) {
        pack_heads(g, b.keys, at_positions(k.keys, first, b.dots.columns));
        multiply_items(g, items, b.dots, b.queries, b.keys, TSR_B_T);
    };
    for (size_t first = begin; first < end; first += size.keys) {
        auto b = for_keys(all, items, lesser(size.keys, end - first));
        score(b, first);
        launch(g, add_to_softmax_kernel, rows, row_threads(b.dots.columns), b.softmax.at, b.dots,
               first, rule);
    }
    for (size_t first = begin; first < end; first += size.keys) {
        size_t count = lesser(size.keys, end - first);
        auto b = for_keys(all, items, count);
        if (end - begin > size.keys)
            score(b, first);
        pack_heads(g, b.values, at_positions(k.values, first, count));
        multiply_items(g, items, b.d_weights, b.d_out, b.values, TSR_B_T);
        weigh_keys(g, b, first, rule);
        multiply_items(g, items, b.d_queries, b.d_scores, b.keys, first > begin ? TSR_ADD : 0);
        multiply_items(g, items, b.d_keys, b.d_scores, b.queries, TSR_A_T);
        multiply_items(g, items, b.d_values, b.weights, b.d_out, TSR_A_T);
        add_to_heads(g, at_positions(k.d_keys, first, count), b.d_keys);
        add_to_heads(g, at_positions(k.d_values, first, count), b.d_values);
    }
    add_to_heads(g, q.d_queries, all.d_queries);
    if (q.sinks)
        weigh_sinks(g, q, all.softmax);
    return_scratch(g);
}

/* `count` sequences of one length, from `s` on. */
template <typename T>
static void add_sequences(gpu &g, const tsr_attention_gradients &d, const tsr_attention_args &args,
                          const tsr_segment &s, size_t count)
{
    const tsr_attention_spec &spec = *args.spec;
    size_t items = count * spec.kv_heads,
           reach = lesser(spec.window ? spec.window - 1 : s.rows, s.rows),
           queries = lesser(s.rows, BLOCK_QUERIES);
    const float *sinks = use(g, args.sinks).at;
    block_size most = fitting_size<T>(g, spec, {items, queries, lesser(s.rows, reach + queries)});
    for (size_t item = 0; item < items; item += most.items) {
        for (size_t position = 0; position < s.rows; position += most.queries) {
            size_t begin = tsr_first_visible(&spec, position);
            queries = lesser(most.queries, s.rows - position);
            auto block = [&](tsr_matrix m, size_t heads) {
                return head_block{use(g, tsr_matrix_rows(m, s.first_row, count * s.rows)),
                                  unsigned(s.rows),
                                  unsigned(spec.kv_heads),
                                  unsigned(heads / spec.kv_heads),
                                  unsigned(m.columns / heads),
                                  unsigned(item),
                                  unsigned(position),
                                  unsigned(queries)};
            };
            add_queries<T>(g, spec,
                           {block(args.queries, spec.heads), block(d.d_queries, spec.heads),
                            block(d.out, spec.heads), block(d.d_out, spec.heads),
                            sinks ? block(d.d_sinks, spec.heads) : head_block{}, sinks},
                           {block(args.keys, spec.kv_heads), block(d.d_keys, spec.kv_heads),
                            block(args.values, spec.kv_heads), block(d.d_values, spec.kv_heads)},
                           {lesser(most.items, items - item), queries,
                            lesser(most.keys, position + queries - begin)},
                           begin);
        }
    }
}

void attend_backward(gpu &g, const tsr_attention_gradients *gradients,
                     const tsr_attention_args *args)
{
    clear(g, gradients->d_queries);
    clear(g, gradients->d_keys);
    clear(g, gradients->d_values);
    auto add = args->precision == TSR_PRECISION_BF16 ? add_sequences<bf16> : add_sequences<float>;
    const tsr_segment *end = args->segments.at + args->segments.count;
    for (const tsr_segment *first = args->segments.at, *next = first; first < end; first = next) {
        while (next < end && next->rows == first->rows)
            next++;
        add(g, *gradients, *args, *first, size_t(next - first));
    }
}

} // namespace tsr
