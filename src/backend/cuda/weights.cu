/* Brings weights to the card. They travel in their stored type: the host's pool reads them into one
 * pinned slot while the copy stream empties another. On the card each is
 *
 *     values [rows, stride], in the type of their products | bias [outputs], in f32
 *
 * with rows padded so that tensor cores can read them whatever width a cut has left. */
#include <cuda_fp16.h>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/ops.cuh"
#include "backend/cuda/transpose.cuh"

namespace tsr
{

constexpr size_t ROW_ELEMENTS = 16;

static loaded_weight shape_of(const tsr_weight *w)
{
    loaded_weight shape = {};
    shape.rows = w->transposed ? w->inputs : w->outputs;
    shape.columns = w->transposed ? w->outputs : w->inputs;
    shape.is_bf16 = w->precision == TSR_PRECISION_BF16;
    if (!w->inputs) /* a gain */
        shape = {nullptr, 1, w->outputs, 0, false, nullptr};
    shape.stride = round_up(shape.columns, ROW_ELEMENTS);
    return shape;
}

static size_t values_bytes(const loaded_weight &w)
{
    return round_up(w.rows * w.stride * (w.is_bf16 ? sizeof(bf16) : sizeof(float)), TSR_ALIGNMENT);
}

uint64_t weight_bytes(const tsr_backend *, const tsr_weight *w)
{
    size_t bias_bytes = w->bias ? round_up(w->outputs * sizeof(float), TSR_ALIGNMENT) : 0;
    return values_bytes(shape_of(w)) + bias_bytes;
}

static matrix bias_of(const tsr_weight *w)
{
    auto *at = reinterpret_cast<float *>(w->address + values_bytes(shape_of(w)));
    return {at, 1, w->outputs, w->outputs};
}

loaded_weight use(gpu &g, const tsr_weight *w)
{
    loaded_weight loaded = shape_of(w);
    loaded.values = use(g, w->address, weight_bytes(&g, w));
    if (w->bias)
        loaded.bias = bias_of(w).at;
    return loaded;
}

static __device__ float element(const void *from, tsr_cuda_type type, size_t i)
{
    switch (type) {
    case TSR_CUDA_F16: return __half2float(static_cast<const __half *>(from)[i]);
    case TSR_CUDA_BF16: return __bfloat162float(static_cast<const bf16 *>(from)[i]);
    default: return static_cast<const float *>(from)[i];
    }
}

/* Puts `count` elements in their places, which run in row-major order from `first` on. */
template <typename T>
static __global__ void place_kernel(view<T> to, size_t first, size_t count, const void *from,
                                    tsr_cuda_type type)
{
    size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < count)
        store(to((first + i) / to.columns, (first + i) % to.columns), element(from, type, i));
}

template <typename T> static void load_tensor(gpu &g, view<T> to, const tsr_tensor *t)
{
    tsr_cuda_type type = g.host->type_of(t);
    size_t element_bytes = type == TSR_CUDA_F32 ? 4 : 2;
    bool is_same_type = type != TSR_CUDA_F16 && element_bytes == sizeof(T);
    bool is_ready = is_same_type && (to.stride == to.columns || to.rows == 1);

    size_t total = to.rows * to.columns;
    size_t step = lesser(g.weights.slot_bytes, g.part_bytes) / element_bytes;
    for (size_t first = 0; first < total; first += step) {
        size_t count = lesser(step, total - first);
        void *slot = next_slot(g, g.weights);
        if (!slot || !g.host->read(&g, t, first, count, slot)) {
            g.failed = true;
            return;
        }
        void *target = is_ready ? to.at + first : g.landing.at;
        send_slot(g, g.weights, target, count * element_bytes, g.copy_stream);
        if (!is_ready)
            launch_on(g, g.copy_stream, place_kernel<T>, blocks_for(count, BLOCK_THREADS),
                      BLOCK_THREADS, to, first, count, g.landing.at, type);
    }
}

template <typename T> static view<T> view_at(tsr_address address, const loaded_weight &shape)
{
    return {reinterpret_cast<T *>(address), shape.rows, shape.columns, shape.stride};
}

static void load_weight(gpu &g, const tsr_weight *w)
{
    loaded_weight shape = shape_of(w);
    if (shape.is_bf16)
        load_tensor(g, view_at<bf16>(w->address, shape), w->values);
    else
        load_tensor(g, view_at<float>(w->address, shape), w->values);
    if (w->bias)
        load_tensor(g, bias_of(w), w->bias);
}

void load(gpu &g, const tsr_weight *weights, size_t count)
{
    extent target = {UINT64_MAX, 0};
    for (const tsr_weight *w = weights; w < weights + count; w++)
        target = {lesser(target.begin, w->address),
                  greater(target.end, w->address + weight_bytes(&g, w))};
    begin_load(g, target);
    for (size_t i = 0; i < count; i++)
        load_weight(g, &weights[i]);
    end_load(g, target);
}

template <typename T> static void set_values(gpu &g, view<T> to, matrix from, bool transposes)
{
    if (transposes)
        launch_transpose(g, to, from, false);
    else
        fill(g, to, [=] __device__(size_t r, size_t c) { return from(r, c); });
}

/* This is on the stream of the operations, as its values are. */
void weight_set(gpu &g, const tsr_weight *w, tsr_matrix values, tsr_matrix bias)
{
    loaded_weight shape = use(g, w);
    bool transposes = w->inputs && w->transposed;
    if (shape.is_bf16)
        set_values(g, view_at<bf16>(w->address, shape), use(g, values), transposes);
    else
        set_values(g, view_at<float>(w->address, shape), use(g, values), transposes);
    if (w->bias)
        set_values(g, bias_of(w), use(g, bias), false);
}

} // namespace tsr
