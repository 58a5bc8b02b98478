/* cuBLAS. Scalars are read from the host during the call, and matrices when the work runs. */
#include "matrix.h"

using namespace standin;

struct cublasContext : library_handle {
    unsigned char *workspace = nullptr;
    size_t workspace_bytes = 0;
};

namespace
{

cublasStatus_t status_of(const api_call &call)
{
    return call.error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

float scalar(const char *name, const void *pointer)
{
    require_on_host(name, pointer);
    return *static_cast<const float *>(pointer);
}

/* Any call may write anywhere in the workspace. Its two ends stand for the whole. */
void enqueue_using_workspace(const cublasContext &handle, const std::function<void()> &work)
{
    enqueue(handle.stream, [handle, work] {
        const size_t spoiled = std::min<size_t>(handle.workspace_bytes, 1024);
        std::fill_n(handle.workspace, spoiled, POISON);
        std::fill_n(handle.workspace + handle.workspace_bytes - spoiled, spoiled, POISON);
        work();
    });
}

/* A matrix, perhaps transposed, of this shape once it has been. */
struct operand : matrix {
    bool transposed;

    operand(matrix shape, cublasOperation_t operation)
        : matrix(shape), transposed(operation != CUBLAS_OP_N)
    {
        if (transposed)
            std::swap(rows, columns);
        check();
    }

    float at(int64_t i, int64_t j) const
    {
        return transposed ? value(j, i) : value(i, j);
    }
};

/* cuBLAS chooses a kernel by the shape, so the order of a sum may differ between two shapes. */
void multiply(const matrix &c, float alpha, const operand &a, const operand &b, int64_t depth,
              float beta)
{
    const auto rows = size_t(c.rows);
    std::vector<float> dense(rows * size_t(depth)), sums(rows);
    for (int64_t k = 0; k < depth; k++)
        for (int64_t i = 0; i < c.rows; i++)
            dense[size_t(k * c.rows + i)] = a.at(i, k);

    const bool backwards = __builtin_parityll(uint64_t(c.rows ^ c.columns));
    for (int64_t j = 0; j < c.columns; j++) {
        std::fill(sums.begin(), sums.end(), 0.0F);
        for (int64_t step = 0; step < depth; step++) {
            const int64_t k = backwards ? depth - 1 - step : step;
            const float factor = b.at(k, j), *column = &dense[size_t(k) * rows];
            for (size_t i = 0; i < rows; i++)
                sums[i] += column[i] * factor;
        }
        for (int64_t i = 0; i < c.rows; i++)
            c(i, j) = alpha * sums[size_t(i)] + (beta == 0 ? 0 : beta * c(i, j));
    }
}

void enqueue_product(cublasHandle_t handle, const void *alpha, const operand &a, const operand &b,
                     const void *beta, const matrix &c)
{
    require_usable(handle);
    REQUIRE(a.type == b.type, "A and B must be of one type");
    REQUIRE(c.type == CUDA_R_32F, "the stand-in has only products in f32");
    c.check();
    c.require_apart_from(a);
    c.require_apart_from(b);
    const float scale = scalar("alpha", alpha), kept = scalar("beta", beta);
    const int64_t depth = a.transposed ? a.rows : a.columns;
    if (c.rows > 0 && c.columns > 0)
        enqueue_using_workspace(*handle, [=] { multiply(c, scale, a, b, depth, kept); });
}

matrix moved(matrix m, long long elements)
{
    m.data = m.column(0) + elements * int64_t(m.element_bytes());
    return m;
}

struct triangular_system {
    operand a;
    matrix b;
    bool on_the_left, stored_lower, unit_diagonal;
    float alpha;

    /* X op(A) = B is op(A)' X' = B', so both sides come to T x = b for each of several x. */
    void solve() const
    {
        const int64_t n = a.rows, count = on_the_left ? b.columns : b.rows;
        const bool lower = (stored_lower != a.transposed) == on_the_left;
        const auto t = [&](int64_t i, int64_t k) { return on_the_left ? a.at(i, k) : a.at(k, i); };
        for (int64_t j = 0; j < count; j++) {
            const auto x = [&](int64_t i) -> float & { return on_the_left ? b(i, j) : b(j, i); };
            for (int64_t step = 0; step < n; step++) {
                const int64_t i = lower ? step : n - 1 - step;
                float sum = alpha * x(i);
                for (int64_t k = lower ? 0 : i + 1; k < (lower ? i : n); k++)
                    sum -= t(i, k) * x(k);
                x(i) = unit_diagonal ? sum : sum / t(i, i);
            }
        }
    }
};

} // namespace

cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    const api_call call(__func__);
    if (call.error)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new cublasContext;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle)
{
    const api_call call(__func__);
    REQUIRE(handle, "the handle was never created");
    if (!call.error)
        finish_all_streams();
    delete handle;
    return status_of(call);
}

cublasStatus_t cublasGetVersion(cublasHandle_t /* handle */, int *version)
{
    *version = 0; /* which no release has, so that no record can pass for a real card's */
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_SUCCESS ? "success" : "an injected fault";
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream)
{
    const api_call call(__func__);
    REQUIRE(handle, "the handle was never created");
    REQUIRE(!handle->workspace, "it would discard the workspace, which must be set after it");
    handle->stream = stream;
    return status_of(call);
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes)
{
    const api_call call(__func__);
    if (call.error)
        return status_of(call);
    require_usable(handle);
    require_on_device("the workspace", workspace, bytes, 256, handle->device);
    handle->workspace = static_cast<unsigned char *>(workspace);
    handle->workspace_bytes = bytes;
    return CUBLAS_STATUS_SUCCESS;
}

/* The modes that the header declares all keep f32's full precision. */
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t /* mode */)
{
    const api_call call(__func__);
    REQUIRE(handle, "the handle was never created");
    return status_of(call);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation,
                            cublasOperation_t b_operation, int m, int n, int k, const void *alpha,
                            const void *a_data, cudaDataType a_type, int lda, const void *b_data,
                            cudaDataType b_type, int ldb, const void *beta, void *c_data,
                            cudaDataType c_type, int ldc, cublasComputeType_t /* compute_type */,
                            cublasGemmAlgo_t /* algorithm */)
{
    const api_call call(__func__);
    if (call.error)
        return status_of(call);
    enqueue_product(handle, alpha, operand({"A", a_data, a_type, m, k, lda}, a_operation),
                    operand({"B", b_data, b_type, k, n, ldb}, b_operation), beta,
                    {"C", c_data, c_type, m, n, ldc});
    return CUBLAS_STATUS_SUCCESS;
}

/* The steps from one matrix to the next count elements. */
cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
    int n, int k, const void *alpha, const void *a_data, cudaDataType a_type, int lda,
    long long a_step, const void *b_data, cudaDataType b_type, int ldb, long long b_step,
    const void *beta, void *c_data, cudaDataType c_type, int ldc, long long c_step, int count,
    cublasComputeType_t /* compute_type */, cublasGemmAlgo_t /* algorithm */)
{
    const api_call call(__func__);
    if (call.error)
        return status_of(call);
    const matrix a = {"A", a_data, a_type, m, k, lda}, b = {"B", b_data, b_type, k, n, ldb},
                 c = {"C", c_data, c_type, m, n, ldc};
    for (int i = 0; i < count; i++) {
        if (i > 0)
            moved(c, i * c_step).require_apart_from(c);
        enqueue_product(handle, alpha, operand(moved(a, i * a_step), a_operation),
                        operand(moved(b, i * b_step), b_operation), beta, moved(c, i * c_step));
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasStrsm(cublasHandle_t handle, cublasSideMode_t side, cublasFillMode_t fill,
                           cublasOperation_t operation, cublasDiagType_t diagonal, int m, int n,
                           const float *alpha, const float *a, int lda, float *b, int ldb)
{
    const api_call call(__func__);
    if (call.error)
        return status_of(call);
    require_usable(handle);
    const int order = side == CUBLAS_SIDE_LEFT ? m : n;
    const triangular_system system = {operand({"A", a, CUDA_R_32F, order, order, lda}, operation),
                                      matrix{"B", b, CUDA_R_32F, m, n, ldb},
                                      side == CUBLAS_SIDE_LEFT,
                                      fill == CUBLAS_FILL_MODE_LOWER,
                                      diagonal == CUBLAS_DIAG_UNIT,
                                      scalar("alpha", alpha)};
    system.b.check();
    system.b.require_apart_from(system.a);
    enqueue_using_workspace(*handle, [system] { system.solve(); });
    return CUBLAS_STATUS_SUCCESS;
}
