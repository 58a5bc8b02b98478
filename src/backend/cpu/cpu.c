/* The CPU back end's table, its memory, and its loops over the pool. */
#include "backend/cpu/cpu.h"

#include <sys/mman.h>

#include "base/context.h"

enum {
    BATCH_ROWS = 512,
    HEAD_ROWS = 4096,
    WORKER_BYTES = 3 << 20, /* a worker's stack and tiles */
    HUGE_PAGE_BYTES = 2 << 20,
    TASK_FLOATS = 16 << 10,
};

/* ---- Memory --------------------------------------------------------------------------------- */

static void *allocate(tsr_scope *sc, uint64_t bytes)
{
    char *memory = tsr_alloc(sc, tsr_add(bytes, TSR_ALIGNMENT), 1);
    memory += -(uintptr_t)memory % TSR_ALIGNMENT;

    /* Panels stream past faster than small pages can be looked up. */
    size_t skip = -(uintptr_t)memory % HUGE_PAGE_BYTES;
    if (bytes >= skip + HUGE_PAGE_BYTES)
        madvise(memory + skip, (bytes - skip) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    return memory;
}

static tsr_address alloc(tsr_scope *sc, tsr_backend *be, uint64_t bytes)
{
    (void)be;
    return (uintptr_t)allocate(sc, bytes);
}

void *tsr_cpu_reserve(tsr_cpu_buffer *buffer, uint64_t bytes)
{
    if (bytes > buffer->bytes) {
        tsr_scope_free(buffer->sc);
        buffer->at = allocate(buffer->sc, bytes);
        buffer->bytes = bytes;
    }
    return buffer->at;
}

tsr_matrix tsr_cpu_scratch(tsr_scope *sc, size_t rows, size_t columns)
{
    return tsr_matrix_at((uintptr_t)tsr_scratch(sc, tsr_matrix_bytes(rows, columns)), rows,
                         columns);
}

/* A GEMM's two slabs, and for each worker a panel: of a weight on its way in, or of scores. */
static tsr_overhead overhead(const tsr_backend *be, size_t longest)
{
    uint64_t slabs = tsr_add(tsr_matrix_bytes(TSR_SLAB_DEPTH, longest),
                             tsr_matrix_bytes(longest, TSR_SLAB_DEPTH)),
             worker = tsr_add(WORKER_BYTES, tsr_matrix_bytes(TSR_PANEL, longest));
    return (tsr_overhead){slabs, tsr_mul(tsr_pool_size(be->pool), worker)};
}

/* ---- Loops ---------------------------------------------------------------------------------- */

typedef struct {
    const tsr_math *math;
    size_t count, grain;
    tsr_range_fn *visit;
    const void *arg;
} range_loop;

static bool visit_range(tsr_scope *sc, void *arg, size_t index)
{
    const range_loop *loop = arg;
    loop->visit(sc, loop->math, loop->arg, index * loop->grain,
                tsr_min((index + 1) * loop->grain, loop->count));
    return true;
}

bool tsr_cpu_for(tsr_backend *be, size_t count, size_t grain, tsr_range_fn *visit, const void *arg)
{
    return tsr_pool_run(be->pool, tsr_ceil_div(count, grain), visit_range,
                        &(range_loop){&tsr_cpu_of(be)->math, count, grain, visit, arg});
}

typedef struct {
    tsr_row_fn *visit;
    const void *arg;
} row_loop;

static void visit_rows(tsr_scope *sc, const tsr_math *math, const void *arg, size_t first,
                       size_t end)
{
    (void)sc;
    const row_loop *loop = arg;
    for (size_t row = first; row < end; row++)
        loop->visit(math, loop->arg, row);
}

bool tsr_cpu_for_rows(tsr_backend *be, tsr_matrix m, tsr_row_fn *visit, const void *arg)
{
    return tsr_cpu_for(be, m.rows, tsr_ceil_div(TASK_FLOATS, m.columns), visit_rows,
                       &(row_loop){visit, arg});
}

const tsr_segment *tsr_segment_of(tsr_segments segments, size_t row)
{
    const tsr_segment *segment = segments.at;
    while (row >= segment->first_row + segment->rows)
        segment++;
    return segment;
}

/* ---- Opening -------------------------------------------------------------------------------- */

static bool sync_nothing(tsr_backend *be)
{
    (void)be;
    return true;
}

static const tsr_backend_ops ops = {
    .overhead = overhead,
    .weight_bytes = tsr_cpu_weight_bytes,
    .kv_cache_bytes = tsr_cpu_kv_cache_bytes,
    .sync = sync_nothing,
    .alloc = alloc,
    .upload = tsr_cpu_upload,
    .download = tsr_cpu_download,
    .load = tsr_cpu_load,
    .clear = tsr_cpu_clear,
    .copy_rows = tsr_cpu_copy_rows,
    .transpose = tsr_cpu_transpose,
    .mirror = tsr_cpu_mirror,
    .linear = tsr_cpu_linear,
    .norm = tsr_cpu_norm,
    .rope = tsr_cpu_rope,
    .attend = tsr_cpu_attend,
    .activate = tsr_cpu_activate,
    .soft_cap = tsr_cpu_soft_cap,
    .logit_stats = tsr_cpu_logit_stats,
    .overlaps = tsr_cpu_overlaps,
    .sample = tsr_cpu_sample,
    .combine = tsr_cpu_combine,
    .where = tsr_cpu_where,
    .row_dots = tsr_cpu_row_dots,
    .row_errors = tsr_cpu_row_errors,
    .column_dots = tsr_cpu_column_dots,
    .weight_rows = tsr_cpu_weight_rows,
    .gemm = tsr_cpu_gemm,
    .inverse_cholesky = tsr_cpu_inverse_cholesky,
    .eigenvectors = tsr_cpu_eigenvectors,
    .select = tsr_cpu_select,
    .obs_update = tsr_cpu_obs_update,
    .weight_set = tsr_cpu_weight_set,
    .norm_backward = tsr_cpu_norm_backward,
    .activate_backward = tsr_cpu_activate_backward,
    .attend_backward = tsr_cpu_attend_backward,
    .logits_backward = tsr_cpu_logits_backward,
    .add_rows = tsr_cpu_add_rows,
    .group_dots = tsr_cpu_group_dots,
    .scale_groups = tsr_cpu_scale_groups,
    .adamw = tsr_cpu_adamw,
    .convolve = tsr_cpu_convolve,
    .convolve_backward = tsr_cpu_convolve_backward,
    .delta_rule = tsr_cpu_delta_rule,
    .delta_rule_backward = tsr_cpu_delta_rule_backward,
};

tsr_backend *tsr_cpu_open(tsr_scope *sc)
{
    tsr_cpu *cpu = TSR_NEW(sc, tsr_cpu);
    cpu->casts = tsr_kernels_best();
    cpu->math = tsr_math_named(cpu->casts->name);
    cpu->panels.sc = tsr_scope_child(sc);
    cpu->transposed.sc = tsr_scope_child(sc);
    bool native = tsr_math_has_native_bf16(&cpu->math);
    cpu->backend = (tsr_backend){.ops = &ops,
                                 .sc = sc,
                                 .pool = tsr_pool_new(sc, SIZE_MAX),
                                 .device = "cpu",
                                 .kernels = native ? "avx512-bf16" : cpu->casts->name,
                                 .batch_rows = BATCH_ROWS,
                                 .head_rows = HEAD_ROWS,
                                 .has_fast_bf16 = native};
    if (cpu->casts == tsr_kernels_at(0))
        tsr_warn(sc, "slow-kernels", NULL,
                 "no vector kernels are in use, so this will be many times slower than it could "
                 "be" TSR_FIX "use a CPU with AVX2 or NEON, and leave TONSOR_KERNELS unset");
    return &cpu->backend;
}
