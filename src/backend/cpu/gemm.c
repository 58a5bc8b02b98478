/* GEMM. The right-hand factor is packed in panels, and the other's rows are used where they lie.
 *
 * A task is a band of rows times a few panels. It goes down the depth in steps, so that the band's
 * part, the panel's part and the next panel's all stay in L2. Each output's sum is taken in the
 * same order whichever task it falls in, so the thread count changes no bit. */
#include "backend/cpu/cpu.h"

#include <math.h>

enum {
    BAND_ROWS = 43 * TSR_TILE_HEIGHT,
    DEPTH_STEP = 256,
    MOST_PANELS = 8,
    TASKS_PER_WORKER = 12, /* but the first: small tasks end together, and large ones reuse x */

    /* Widening bf16 in the kernel takes a tenth of its time. With more rows than this it is cheaper
     * to widen each part of a panel once. */
    MOST_ROWS_TO_WIDEN_IN_KERNEL = 4 * TSR_TILE_HEIGHT,
};

typedef struct {
    const tsr_cpu *cpu;
    const tsr_packed_gemm *args;
    tsr_gemm_fn *kernel;
    bool widens_panels;
    size_t band_rows, bands, task_panels, depth_step;
} schedule;

static const float *panel_at(const tsr_packed_gemm *args, size_t panel, size_t k)
{
    size_t words = tsr_panel_words(args->x.columns, args->panels_are_bf16);
    return args->panels + (panel * words + tsr_panel_words(k, args->panels_are_bf16)) * TSR_PANEL;
}

/* Returns it as a matrix of pairs, in `buffer`. */
static tsr_matrix round_to_bf16(const tsr_cpu *cpu, tsr_matrix buffer, tsr_matrix x)
{
    for (size_t row = 0; row < x.rows; row++) {
        const float *from = tsr_cpu_row(x, row);
        char *to = (char *)tsr_cpu_row(buffer, row);
        memset(to + x.columns * sizeof(uint16_t), 0, sizeof(uint16_t));
        if (cpu->casts->to_bf16(to, from, x.columns))
            continue;
        for (size_t i = 0; i < x.columns; i++) { /* some round to infinity */
            uint16_t half = (uint16_t)(tsr_bf16_bits(from[i]) >> 16);
            memcpy(to + i * sizeof half, &half, sizeof half);
        }
    }
    return buffer;
}

static bool multiply_band(tsr_scope *sc, void *arg, size_t index)
{
    const schedule *s = arg;
    const tsr_packed_gemm *args = s->args;
    size_t row = index % s->bands * s->band_rows, depth = args->x.columns;
    tsr_matrix out = tsr_matrix_rows(args->out, row, tsr_min(s->band_rows, args->out.rows - row));
    size_t first = index / s->bands * s->task_panels,
           end = tsr_min(first + s->task_panels, tsr_panels(out.columns));
    if (args->upper)
        first = tsr_max(first, row / TSR_PANEL);
    if (first >= end)
        return true;

    /* The kernel writes whole panels, so a ragged last one goes by way of a buffer. */
    size_t last = out.columns / TSR_PANEL;
    tsr_matrix edge = tsr_matrix_columns(out, last * TSR_PANEL, out.columns % TSR_PANEL),
               edge_buffer = tsr_cpu_scratch(sc, out.rows, TSR_PANEL),
               x_buffer = tsr_cpu_scratch(sc, out.rows, DEPTH_STEP / 2 + 1);
    float *widened = tsr_scratch(sc, sizeof(float[DEPTH_STEP][TSR_PANEL]));
    if (last < end && args->accumulate) {
        memset(tsr_cpu_row(edge_buffer, 0), 0, tsr_matrix_bytes(out.rows, TSR_PANEL));
        tsr_cpu_copy_here(tsr_matrix_columns(edge_buffer, 0, edge.columns), edge);
    }
    for (size_t k = 0; k < depth; k += s->depth_step) {
        size_t step = tsr_min(s->depth_step, depth - k);
        tsr_matrix x = tsr_matrix_part(args->x, row, out.rows, k, step);
        if (args->precision == TSR_PRECISION_BF16)
            x = round_to_bf16(s->cpu, x_buffer, x);
        for (size_t panel = first; panel < end; panel++) {
            tsr_matrix tile =
                panel == last ? edge_buffer : tsr_matrix_columns(out, panel * TSR_PANEL, TSR_PANEL);
            if (s->widens_panels)
                s->cpu->math.widen_panel(widened, panel_at(args, panel, k), step);
            s->kernel(&(tsr_tile_args){
                .out = tsr_cpu_row(tile, 0),
                .out_stride = tile.stride,
                .x = tsr_cpu_row(x, 0),
                .x_stride = x.stride,
                .panel = s->widens_panels ? widened : panel_at(args, panel, k),
                .rows = args->upper ? tsr_min(out.rows, (panel + 1) * TSR_PANEL - row) : out.rows,
                .depth = step,
                .accumulate = args->accumulate || k > 0,
                .next = panel + 1 < end    ? panel_at(args, panel + 1, k)
                        : k + step < depth ? panel_at(args, first, k + step)
                                           : NULL,
            });
        }
    }
    if (last < end)
        tsr_cpu_copy_here(edge, edge_buffer);
    tsr_scratch_release(sc, tsr_cpu_row(edge_buffer, 0));

    size_t column = first * TSR_PANEL, columns = tsr_min(end * TSR_PANEL, out.columns) - column;
    for (size_t i = 0; args->bias && i < out.rows; i++)
        s->cpu->math.axpby(tsr_cpu_row(out, i) + column, 1, args->bias + column, 1, columns);
    return true;
}

/* The size of the fewest equal parts, each a multiple of `unit` and at most `most`. */
static size_t even_share(size_t total, size_t most, size_t unit)
{
    return tsr_ceil_div(tsr_ceil_div(total, tsr_ceil_div(total, most)), unit) * unit;
}

bool tsr_cpu_gemm_packed(tsr_backend *be, const tsr_packed_gemm *args)
{
    const tsr_cpu *cpu = tsr_cpu_of(be);
    schedule s = {.cpu = cpu, .args = args};
    if (args->precision == TSR_PRECISION_BF16)
        s.kernel = cpu->math.gemm_bf16;
    else if (args->panels_are_bf16 && args->out.rows <= MOST_ROWS_TO_WIDEN_IN_KERNEL)
        s.kernel = cpu->math.gemm_widening;
    else
        s.kernel = cpu->math.gemm_f32;
    s.widens_panels = args->panels_are_bf16 && s.kernel == cpu->math.gemm_f32;
    s.band_rows = even_share(args->out.rows, BAND_ROWS, TSR_TILE_HEIGHT);
    s.bands = tsr_ceil_div(args->out.rows, s.band_rows);
    s.depth_step = even_share(args->x.columns, DEPTH_STEP, 16);
    size_t panels = tsr_panels(args->out.columns),
           tasks = 1 + TASKS_PER_WORKER * (tsr_pool_size(be->pool) - 1);
    s.task_panels =
        even_share(panels, tsr_max(1, tsr_min(MOST_PANELS, s.bands * panels / tasks)), 1);
    return tsr_pool_run(be->pool, s.bands * tsr_ceil_div(panels, s.task_panels), multiply_band, &s);
}

/* ---- Of two matrices, which are packed a slab of the depth at a time ------------------------- */

typedef struct {
    const tsr_gemm_args *args;
    tsr_matrix slab; /* of b */
    size_t depth;
    float *panels;
} packing;

static void pack_panel(tsr_scope *sc, const tsr_math *math, const void *arg, size_t first,
                       size_t end)
{
    const packing *p = arg;
    bool transposed = p->args->flags & TSR_B_T, rounds = p->args->precision == TSR_PRECISION_BF16;
    size_t floats = p->depth * TSR_PANEL;
    float *packed = p->panels + first * tsr_panel_words(p->depth, rounds),
          *panel = rounds ? tsr_scratch(sc, floats * sizeof *panel) : packed;
    tsr_panel_pack(panel,
                   transposed ? tsr_matrix_rows(p->slab, first, end - first)
                              : tsr_matrix_columns(p->slab, first, end - first),
                   transposed);
    if (p->args->scale != 1)
        math->axpby(panel, p->args->scale, panel, 0, floats);
    if (rounds) {
        tsr_panel_round_to_bf16(packed, panel, p->depth);
        tsr_scratch_release(sc, panel);
    }
}

static tsr_matrix slab_of(tsr_matrix m, bool of_rows, size_t first, size_t depth)
{
    return of_rows ? tsr_matrix_rows(m, first, depth) : tsr_matrix_columns(m, first, depth);
}

/* The scale goes into b as it is packed. */
static bool multiply(tsr_backend *be, const tsr_gemm_args *args)
{
    tsr_cpu *cpu = tsr_cpu_of(be);
    tsr_matrix out = args->out;
    bool a_t = args->flags & TSR_A_T, b_t = args->flags & TSR_B_T;
    size_t whole = a_t ? args->a.rows : args->a.columns,
           step = even_share(whole, TSR_SLAB_DEPTH, 1);
    float *panels = tsr_cpu_reserve(&cpu->panels, tsr_matrix_bytes(step, out.columns));
    for (size_t k = 0; k < whole; k += step) {
        size_t depth = tsr_min(step, whole - k);
        tsr_matrix x = slab_of(args->a, a_t, k, depth);
        if (a_t) {
            void *buffer = tsr_cpu_reserve(&cpu->transposed, tsr_matrix_bytes(out.rows, depth));
            tsr_matrix transposed = tsr_matrix_at((uintptr_t)buffer, out.rows, depth);
            if (!tsr_cpu_transpose(be, transposed, x))
                return false;
            x = transposed;
        }
        packing p = {args, slab_of(args->b, !b_t, k, depth), depth, panels};
        tsr_packed_gemm gemm = {.out = out,
                                .x = x,
                                .panels = panels,
                                .panels_are_bf16 = args->precision == TSR_PRECISION_BF16,
                                .precision = args->precision,
                                .accumulate = k > 0 || args->flags & TSR_ADD,
                                .upper = args->flags & TSR_UPPER};
        if (!tsr_cpu_for(be, out.columns, TSR_PANEL, pack_panel, &p) ||
            !tsr_cpu_gemm_packed(be, &gemm))
            return false;
    }
    return true;
}

/* Only a power of two can scale b without changing how it rounds to bf16. What is left of the scale
 * is from 1 to 2, and is applied to the output. */
bool tsr_cpu_gemm(tsr_backend *be, const tsr_gemm_args *args)
{
    int exponent;
    float rest = 2 * fabsf(frexpf(args->scale, &exponent));
    if (args->precision == TSR_PRECISION_F32 || rest <= 1)
        return multiply(be, args);

    tsr_gemm_args exact = *args;
    exact.scale /= rest;
    if (args->flags & TSR_ADD)
        tsr_axpby(be, args->out, 0, args->out, 1 / rest);
    if (!multiply(be, &exact))
        return false;
    tsr_axpby(be, args->out, 0, args->out, rest);
    return tsr_backend_ok(be);
}
