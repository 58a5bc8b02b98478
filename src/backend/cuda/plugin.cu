/* What the plug-in exports: finding cards, and opening a back end on one. */
#include <initializer_list>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/libraries.cuh"
#include "backend/cuda/ops.cuh"

namespace tsr
{

constexpr uint64_t KiB = 1 << 10, MiB = 1 << 20, GiB = 1 << 30;
constexpr size_t WEIGHT_SLOTS = 4, ARGUMENT_SLOTS = 128;

/* ---- The table ------------------------------------------------------------------------------ */

/* An operation as the table has it. */
template <auto operation, typename... Args> static bool run(tsr_backend *be, Args... args)
{
    gpu &g = *static_cast<gpu *>(be);
    if (!g.host->keep_going(g.sc))
        return false;
    card_guard guard(g);
    check(g, guard.status, "cudaSetDevice");
    operation(g, args...);
    return_scratch(g);
    return !g.failed;
}

static void synchronize(gpu &g)
{
    CALL(g, cudaStreamSynchronize, g.copy_stream);
    CALL(g, cudaStreamSynchronize, g.compute_stream);
}

static size_t ring_bytes(const pinned_ring &ring)
{
    return ring.slots * ring.slot_bytes;
}

/* Products, Cholesky factors and backward passes are cut to fit the scratch memory. Other
 * operations take a few values for each row or column, which overflow it only if there are
 * millions. The workspace for eigenvectors is the caller's to count. */
static tsr_overhead overhead(const tsr_backend *be, size_t longest)
{
    constexpr size_t MOST_BYTES_PER_ROW = 128;
    const gpu &g = *static_cast<const gpu *>(be);
    uint64_t taken = longest * MOST_BYTES_PER_ROW + scratch_space::MOST_OVERFLOWS * TSR_ALIGNMENT;
    uint64_t overflow = taken > g.scratch.kept.bytes ? taken : 0;
    return {g.runtime_bytes + g.own_bytes + overflow,
            g.runtime_bytes + ring_bytes(g.weights) + ring_bytes(g.arguments)};
}

static constexpr tsr_backend_ops make_ops()
{
    tsr_backend_ops ops = {};
    ops.overhead = overhead;
    ops.weight_bytes = weight_bytes;
    ops.kv_cache_bytes = kv_cache_bytes;
    ops.sync = run<synchronize>;
    ops.alloc = alloc;
    ops.upload = run<upload>;
    ops.download = run<download>;
    ops.load = run<load>;
    ops.clear = run<clear>;
    ops.copy_rows = run<copy_rows>;
    ops.transpose = run<transpose>;
    ops.mirror = run<mirror>;
    ops.linear = run<linear>;
    ops.norm = run<norm>;
    ops.rope = run<rope>;
    ops.attend = run<attend>;
    ops.activate = run<activate>;
    ops.soft_cap = run<soft_cap>;
    ops.logit_stats = run<logit_stats>;
    ops.overlaps = run<overlaps>;
    ops.sample = run<sample>;
    ops.combine = run<combine>;
    ops.where = run<where>;
    ops.row_dots = run<row_dots>;
    ops.row_errors = run<row_errors>;
    ops.column_dots = run<column_dots>;
    ops.weight_rows = run<weight_rows>;
    ops.gemm = run<gemm>;
    ops.inverse_cholesky = run<inverse_cholesky>;
    ops.eigenvectors = run<eigenvectors>;
    ops.select = run<select_lowest>;
    ops.obs_update = run<obs_update>;
    ops.weight_set = run<weight_set>;
    ops.norm_backward = run<norm_backward>;
    ops.activate_backward = run<activate_backward>;
    ops.attend_backward = run<attend_backward>;
    ops.logits_backward = run<logits_backward>;
    ops.add_rows = run<add_rows>;
    ops.group_dots = run<group_dots>;
    ops.scale_groups = run<scale_groups>;
    ops.adamw = run<adamw>;
    ops.convolve = run<convolve>;
    ops.convolve_backward = run<convolve_backward>;
    ops.delta_rule = run<delta_rule>;
    ops.delta_rule_backward = run<delta_rule_backward>;
    return ops;
}

static constexpr tsr_backend_ops OPS = make_ops();

/* ---- Cards ---------------------------------------------------------------------------------- */

static gpu unopened(tsr_scope *sc, const tsr_cuda_host *host)
{
    gpu g = {};
    g.sc = sc;
    g.host = host;
    return g;
}

static int count_cards(tsr_scope *sc, const tsr_cuda_host *host)
{
    gpu g = unopened(sc, host);
    int count = 0, driver = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    cudaDriverGetVersion(&driver); /* 0 if there is none */
    bool lacks_driver = status == cudaErrorInsufficientDriver;
    if (status == cudaErrorStubLibrary || (lacks_driver && !driver))
        fail(g, TSR_CUDA_NO_DRIVER, "%s", cudaGetErrorName(status));
    else if (lacks_driver)
        fail(g, TSR_CUDA_OLD_DRIVER, "it supports CUDA %d.%d, and the plug-in is for CUDA %d",
             driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    else if (status == cudaErrorNoDevice || (status == cudaSuccess && !count))
        fail(g, TSR_CUDA_NO_CARD, "%s", cudaGetErrorName(cudaErrorNoDevice));
    check(g, status, "cudaGetDeviceCount");
    return g.failed ? 0 : count;
}

static bool describe_card(tsr_scope *sc, const tsr_cuda_host *host, int index, tsr_cuda_card *card)
{
    gpu g = unopened(sc, host);
    cudaDeviceProp properties = {};
    CALL(g, cudaGetDeviceProperties, &properties, index);
    snprintf(card->name, sizeof card->name, "%s", properties.name);
    card->memory_bytes = properties.totalGlobalMem;
    card->major = properties.major;
    card->minor = properties.minor;
    return !g.failed;
}

/* ---- Opening and closing -------------------------------------------------------------------- */

/* The highest power of two up to `wanted`, but within the bounds, which are powers of two. */
static size_t power_of_two(uint64_t wanted, size_t least, size_t most)
{
    size_t power = least;
    while (power < most && 2 * power <= wanted)
        power *= 2;
    return power;
}

static void open_streams(gpu &g)
{
    CALL(g, cudaStreamCreateWithFlags, &g.compute_stream, cudaStreamNonBlocking);
    CALL(g, cudaStreamCreateWithFlags, &g.copy_stream, cudaStreamNonBlocking);
    for (epoch &e : g.order.epochs)
        CALL(g, cudaEventCreateWithFlags, &e.computed, cudaEventDisableTiming);
    CALL(g, cudaEventCreateWithFlags, &g.order.arrived, cudaEventDisableTiming);
}

/* Their sizes follow the card and not the job's limit, so that the least memory which a job is said
 * to need does not grow when it is given that much. NVIDIA advises 32 MiB for cuBLAS on Hopper. */
static void open_buffers(gpu &g, uint64_t card_bytes)
{
    size_t slot_bytes = power_of_two(card_bytes / 512, 16 * KiB, 32 * MiB);
    open_ring(g, g.weights, WEIGHT_SLOTS, slot_bytes);
    open_ring(g, g.arguments, ARGUMENT_SLOTS,
              greater<size_t>(slot_bytes / ARGUMENT_SLOTS, 4 * KiB));
    g.landing = allocate(g, slot_bytes);
    g.math->blas_workspace = allocate(g, slot_bytes);
    g.scratch.kept = allocate(g, power_of_two(card_bytes / 64, 64 * KiB, 256 * MiB));
    g.part_bytes = g.scratch.kept.bytes;
    g.own_bytes = g.held_bytes;
    g.runtime_bytes = lesser(card_bytes / 8, GiB);
}

static void open_libraries(gpu &g)
{
    libraries &math = *g.math;
    CALL(g, cublasCreate, &math.blas);
    CALL(g, cublasSetStream, math.blas,
         g.compute_stream); /* resets the workspace, so it is first */
    CALL(g, cublasSetWorkspace, math.blas, math.blas_workspace.at, math.blas_workspace.bytes);
    CALL(g, cusolverDnCreate, &math.solver);
    CALL(g, cusolverDnSetStream, math.solver, g.compute_stream);
    CALL(g, cusolverDnCreateParams, &math.solver_params);
}

/* A batch grows with the card, up to where a product is long enough to keep a large one busy. Like
 * the buffers, it does not follow the job's limit, which therefore cannot change a result. */
static void set_budget(gpu &g, const tsr_cuda_choice *choice, uint64_t free_bytes)
{
    uint64_t share = choice->card.memory_bytes / choice->ranks;
    g.memory_bytes =
        lesser<uint64_t>(choice->memory_bytes ? choice->memory_bytes : share, free_bytes);
    g.batch_rows = power_of_two(share / (4 * MiB), 256, 4096);
    g.head_rows = 4 * g.batch_rows;
    g.has_fast_bf16 = true;
}

/* cuBLAS promises the same bits for the same release on the same kind of card. */
static void name_kernels(gpu &g, const tsr_cuda_card &card)
{
    int version = 0;
    CALL(g, cublasGetVersion, g.math->blas, &version);
    snprintf(g.kernels_text, sizeof g.kernels_text, "%s, cuBLAS %d", card.name, version);
    g.kernels = g.kernels_text;
}

/* Takes apart as much as was put together. */
static void close_backend(void *resource)
{
    gpu &g = *static_cast<gpu *>(resource);
    libraries &math = *g.math;
    card_guard guard(g);
    release(g, g.scratch.kept); /* waits for the streams */
    if (math.solver_params)
        cusolverDnDestroyParams(math.solver_params);
    if (math.solver)
        cusolverDnDestroy(math.solver);
    if (math.blas)
        cublasDestroy(math.blas);
    release(g, math.blas_workspace);
    release(g, g.landing);
    close_ring(g.arguments);
    close_ring(g.weights);
    for (const epoch &e : g.order.epochs)
        if (e.computed)
            cudaEventDestroy(e.computed);
    if (g.order.arrived)
        cudaEventDestroy(g.order.arrived);
    for (cudaStream_t stream : {g.compute_stream, g.copy_stream})
        if (stream)
            cudaStreamDestroy(stream);
    free(resource);
}

namespace
{
struct gpu_with_libraries : gpu {
    libraries own_math;
};
} // namespace

static tsr_backend *open_backend(tsr_scope *sc, const tsr_cuda_host *host,
                                 const tsr_cuda_choice *choice)
{
    auto *whole = static_cast<gpu_with_libraries *>(calloc(1, sizeof(gpu_with_libraries)));
    if (!whole) {
        host->fail(sc, TSR_CUDA_HOST_FULL, "calloc failed");
        return nullptr;
    }
    gpu &g = *whole;
    g = unopened(sc, host);
    g.ops = &OPS;
    g.math = &whole->own_math;
    g.index = choice->index;
    snprintf(g.device_text, sizeof g.device_text, "cuda:%d", g.index);
    g.device = g.device_text;
    if (!host->defer(sc, close_backend, &g))
        return nullptr;

    size_t free_bytes = 0, total_bytes = 0;
    find_context_calls(g);
    card_guard guard(g);
    check(g, guard.status, "cudaSetDevice");
    CALL(g, cudaMemGetInfo, &free_bytes, &total_bytes);
    open_streams(g);
    open_buffers(g, choice->card.memory_bytes);
    open_libraries(g);
    set_budget(g, choice, free_bytes);
    name_kernels(g, choice->card);
    return g.failed ? nullptr : &g;
}

} // namespace tsr

extern "C" __attribute__((visibility("default"))) const tsr_cuda_plugin tsr_cuda_exports = {
    TSR_CUDA_INTERFACE, tsr::count_cards, tsr::describe_card, tsr::open_backend};
