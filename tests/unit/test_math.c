/* The back end's kernels: each vector set against the scalar one, at every ragged size.
 *
 * This needs neither cmocka nor the rest of the library, so `make test-neon` can build it with a
 * bare cross compiler. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "backend/cpu/math.h"
#include "kernel/kernel.h"

enum { RAGGED = 70, ROOM = RAGGED + 20 }; /* four of the widest vectors, and some */

static const tsr_math *const scalar = &tsr_math_scalar;
static tsr_math set;
static const char *set_name;
static size_t checks, failures;

/* Uniform in [-scale, scale). */
static void fill(float *x, size_t count, float scale)
{
    static uint64_t state;
    for (size_t i = 0; i < count; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        x[i] = ((float)(state >> 40) * 0x1p-23F - 1) * scale;
    }
}

/* NaN must meet NaN, and an infinity itself. But an activation of minus infinity is NaN in the
 * scalar set and may stay infinite in the others, which spoils the result just as surely. */
static void expect(const char *kernel, const float *found, const float *wanted, size_t count,
                   float atol, float rtol)
{
    bool is_activation = strcmp(kernel, "activate") == 0;
    for (size_t i = 0; i < count; i++, checks++) {
        float a = found[i], b = wanted[i];
        bool agree = isfinite(b)
                         ? fabsf(a - b) <= atol + rtol * fabsf(b)
                         : a == b || (isnan(b) && (isnan(a) || (isinf(a) && is_activation)));
        if (!agree && failures++ < 20)
            printf("%s %s [%zu]: %.9g, and scalar has %.9g\n", set_name, kernel, i, a, b);
    }
}

/* Buffers are compared past `count`, where nothing may be written. */
typedef struct {
    float x[ROOM], y[ROOM], z[ROOM];
    float wide[ROOM]; /* some pass the limit of TSR_CLAMPED_SWIGLU */
    size_t count;
    float scale;
} inputs;

/* Runs a kernel on two copies of x, which it knows as `out`, and compares them. */
#define COMPARE(atol, rtol, kernel, ...)                                                           \
    do {                                                                                           \
        float copies[2][ROOM], *out = memcpy(copies[0], in->x, sizeof in->x);                      \
        set.kernel(__VA_ARGS__);                                                                   \
        out = memcpy(copies[1], in->x, sizeof in->x);                                              \
        scalar->kernel(__VA_ARGS__);                                                               \
        expect(#kernel, copies[0], out, ROOM, atol, rtol);                                         \
    } while (0)

static void check_elementwise(const inputs *in)
{
    COMPARE(0, 0, axpby, out, 0.3F, in->y, -1.7F, in->count);
    COMPARE(0, 0, axpby, out, 0.3F, out, 2, in->count);
    COMPARE(0, 0, normalize, out, in->y, 0.1F, 1.3F, in->z, in->count);
    COMPARE(0, 0, normalize, out, out, 0.1F, 1.3F, in->z, in->count);
    COMPARE(0, 0, rope, out, in->y, in->z, in->count / 2);
    COMPARE(0, 2e-6F, soft_cap, out, 30, in->count);
    COMPARE(0, 2e-6F, soft_cap, out, 0.5F, in->count);
    for (tsr_activation f = TSR_SILU; f <= TSR_SIGMOID; f++) {
        float atol = 4e-7F * fminf(in->scale, 2);
        COMPARE(atol, 1e-6F, activate, out, NULL, f, in->count);
        COMPARE(atol, 1e-6F, activate, out, in->y, f, in->count);
    }
    COMPARE(1e-6F, 2e-6F, activate, out, in->wide, TSR_CLAMPED_SWIGLU, in->count);
}

static void check_reductions(const inputs *in)
{
    const tsr_math *math = &set;
    size_t count = in->count;
    float top = scalar->largest(in->x, count);
    expect("largest", &(float){math->largest(in->x, count)}, &top, 1, 0, 0);
    expect("dot", &(float){math->dot(in->x, in->y, count)},
           &(float){scalar->dot(in->x, in->y, count)}, 1, 2e-6F * in->scale, 1e-6F);

    /* Vector sets give zero below exp(-80). */
    float scratch[ROOM];
    COMPARE(2e-35F, 3e-7F, exponentiate, out, out, top, count);
    expect("exponentiate's sum", &(float){math->exponentiate(scratch, in->x, top, count)},
           &(float){scalar->exponentiate(scratch, in->x, top, count)}, 1, 0, 1e-6F);
}

/* Of finite values. The conformance suite holds each of their outputs to f64. */
static void check_training(const inputs *in)
{
    size_t count = in->count;
    float first[ROOM] = {0}, second[ROOM] = {0};
    for (tsr_activation f = TSR_SILU; f <= TSR_SIGMOID; f++)
        COMPARE(2e-6F, 0, activate_backward, out, NULL, in->y, f, count);
    COMPARE(2e-6F, 0, softmax_difference, out, (tsr_softmax){1, 0.7F}, in->y, (tsr_softmax){1, 2},
            3, count);
    COMPARE(4e-6F, 0, norm_backward,
            &(tsr_norm_run){out, first, second, in->y, out, in->z, 0.1F, 1.3F, true, count});
    tsr_adamw_factors step = {0.6F, 0.9F, 0.99F, 0.98F, 0.1F, 1.2F, 1e-3F, .keeps_zeros = true};
    COMPARE(0, 0, adamw, out, in->y, memcpy(first, in->z, sizeof first),
            memset(second, 0, sizeof second), &step, count);
}

static void check_clamped_backward(const inputs *in)
{
    float x[2][ROOM], up[2][ROOM];
    for (size_t i = 0; i < 2; i++)
        (i ? scalar : &set)
            ->activate_backward(memcpy(x[i], in->x, sizeof in->x),
                                memcpy(up[i], in->wide, sizeof in->wide), in->y, TSR_CLAMPED_SWIGLU,
                                in->count);
    expect("activate_backward's x", x[0], x[1], ROOM, 2e-5F, 0);
    expect("activate_backward's up", up[0], up[1], ROOM, 2e-6F, 1e-6F);
}

/* The vector set works in place for odd widths. */
static void check_delta_step(size_t value_dim, float oddity)
{
    enum { KEY_DIM = 5, STATE = KEY_DIM * ROOM };
    float before[STATE], after[2][STATE], out[2][ROOM] = {0}, query[KEY_DIM], key[KEY_DIM],
                                          value[ROOM];
    fill(before, STATE, 1);
    fill(query, KEY_DIM, 1);
    fill(key, KEY_DIM, 1);
    fill(value, ROOM, 1);
    value[value_dim / 2] = oddity;
    for (size_t i = 0; i < 2; i++) {
        memcpy(after[i], before, sizeof before);
        (i ? scalar : &set)
            ->delta_step(&(tsr_delta_step){value_dim % 2 && !i ? after[i] : before, after[i], ROOM,
                                           KEY_DIM, value_dim, query, key, value, 0.9F, 0.6F,
                                           out[i]});
    }
    expect("delta_step's state", after[0], after[1], STATE, 1e-6F, 0);
    expect("delta_step's output", out[0], out[1], ROOM, 3e-6F, 0);
}

static void check_column_softmax(float cap)
{
    enum { ROWS = 7, VALUES = ROWS * TSR_PANEL };
    float scores[2][VALUES], d[2][VALUES];
    tsr_column_softmax softmax;
    fill(scores[0], VALUES, 4);
    fill(d[0], VALUES, 1);
    fill(softmax.mean, TSR_PANEL, 1);
    scores[0][RAGGED] = -INFINITY;
    memcpy(scores[1], scores[0], sizeof *scores);
    memcpy(d[1], d[0], sizeof *d);
    for (size_t i = 0; i < 2; i++) {
        const tsr_math *math = i ? scalar : &set;
        math->softmax_of_columns(&softmax, scores[i], ROWS);
        math->softmax_backward(&softmax, scores[i], d[i], cap, ROWS);
    }
    expect("softmax_of_columns", scores[0], scores[1], VALUES, 0, 1e-6F);
    expect("softmax_backward", d[0], d[1], VALUES, 0, 2e-6F);
}

static void check_vectors(size_t count, float scale, float oddity)
{
    inputs in = {.count = count, .scale = scale};
    fill(in.x, ROOM, scale);
    fill(in.y, ROOM, 1);
    fill(in.z, ROOM, 1);
    fill(in.wide, ROOM, 9);
    if (count)
        in.x[count % 2 ? count - 1 : count / 3] = oddity;
    in.x[count] = NAN; /* which nothing may read */
    check_elementwise(&in);
    check_reductions(&in);
    if (scale <= 1 && oddity == 0)
        check_training(&in);
    if (oddity == 0)
        check_clamped_backward(&in);
    if (scale == 1)
        check_delta_step(count, oddity);
}

enum {
    MOST_ROWS = 3 * TSR_TILE_HEIGHT + 1,
    DEEP = 301,
    X_STRIDE = DEEP + 3,
    OUT_STRIDE = TSR_PANEL + 5
};

/* To bf16 in place, and again as a kernel takes it: neighbours along the depth in one word. */
static void pair_up(uint32_t *pairs, float *values, size_t depth, size_t depth_stride)
{
    for (size_t k = 0; k < depth; k++) {
        uint32_t bits = tsr_bf16_bits(values[k * depth_stride]),
                 *pair = &pairs[k / 2 * depth_stride];
        values[k * depth_stride] = tsr_float_of_bits(bits);
        *pair = k % 2 ? *pair | bits : bits >> 16;
    }
}

enum { OUTPUTS = (MOST_ROWS + 1) * OUT_STRIDE };

/* Leaves what it finds in `found`. A row's bits must not depend on which rows go with it. */
static void check_kernel(const char *name, tsr_gemm_fn *kernel, tsr_tile_args args,
                         const float *wanted, float *found)
{
    float alone[OUTPUTS];
    memcpy(alone, args.out, sizeof alone);
    args.out = memcpy(found, alone, sizeof alone);
    kernel(&args);
    expect(name, found, wanted, OUTPUTS, 2e-7F * (float)args.depth, 1e-6F);

    size_t rows = args.rows;
    args.rows = 1;
    for (args.out = alone; rows--; args.out += OUT_STRIDE) {
        kernel(&args);
        args.x = (const float *)args.x + X_STRIDE;
    }
    expect(name, alone, found, OUTPUTS, 0, 0);
}

static void check_transposed(tsr_tile_args args, const float *wanted)
{
    static float transposed[DEEP][MOST_ROWS];
    float found[OUTPUTS];
    for (size_t row = 0; row < args.rows; row++)
        for (size_t k = 0; k < args.depth; k++)
            transposed[k][row] = ((const float *)args.x)[row * X_STRIDE + k];
    args.out = memcpy(found, args.out, sizeof found);
    args.x = transposed;
    args.x_stride = MOST_ROWS;
    set.gemm_transposed(&args);
    expect("gemm_transposed, against gemm_f32", found, wanted, OUTPUTS, 0, 0);
}

static void check_product(size_t rows, size_t depth, bool accumulate, float oddity)
{
    static float x[MOST_ROWS * X_STRIDE], panel[DEEP * TSR_PANEL], next[(DEEP + 1) * TSR_PANEL];
    static uint32_t x_pairs[MOST_ROWS * X_STRIDE], panel_pairs[DEEP * TSR_PANEL];
    float before[OUTPUTS], wanted[OUTPUTS], found[OUTPUTS], widened[OUTPUTS];
    fill(x, rows * X_STRIDE, 1);
    fill(panel, depth * TSR_PANEL, 1);
    fill(before, OUTPUTS, 1);
    x[rows / 2 * X_STRIDE + depth / 2] = oddity;
    for (size_t i = 0; i < TSR_PANEL; i++)
        pair_up(panel_pairs + i, panel + i, depth, TSR_PANEL);
    tsr_tile_args args = {before,     x,          panel,
                          OUT_STRIDE, X_STRIDE,   rows,
                          depth,      accumulate, rows % 2 ? next : NULL},
                  reference = args;
    reference.out = memcpy(wanted, before, sizeof before);
    scalar->gemm_f32(&reference);
    check_kernel("gemm_f32", set.gemm_f32, args, wanted, found);
    check_transposed(args, found);
    set.widen_panel(next, panel_pairs, depth);
    expect("widen_panel", next, panel, depth * TSR_PANEL, 0, 0);
    args.panel = panel_pairs;
    check_kernel("gemm_widening", set.gemm_widening, args, wanted, widened);
    expect("gemm_widening, against gemm_f32", widened, found, OUTPUTS, 0, 0);

    for (size_t row = 0; row < rows; row++)
        pair_up(x_pairs + row * X_STRIDE, x + row * X_STRIDE, depth, 1);
    memcpy(wanted, before, sizeof before);
    scalar->gemm_f32(&reference);
    args.x = x_pairs;
    check_kernel("gemm_bf16", set.gemm_bf16, args, wanted, found);
}

static void check_set(void)
{
    static const float oddities[] = {0, NAN, INFINITY, -INFINITY},
                       scales[] = {1e-3F, 1, 8, 100, 1e6F};
    check_column_softmax(0);
    check_column_softmax(5);
    for (size_t odd = 0; odd < sizeof oddities / sizeof *oddities; odd++) {
        for (size_t count = 0; count <= RAGGED; count++)
            for (size_t i = 0; i < sizeof scales / sizeof *scales; i++)
                check_vectors(count, scales[i], oddities[odd]);
        for (size_t rows = 1; rows <= MOST_ROWS; rows++)
            for (size_t depth = 1; depth <= DEEP; depth += depth < 9        ? 1
                                                           : depth < RAGGED ? 61
                                                                            : DEEP - RAGGED)
                check_product(rows, depth, (rows + depth + odd) % 2, oddities[odd]);
    }
}

int main(void)
{
    bool has_native_bf16 = false;
    for (size_t i = 0; tsr_kernels_at(i); i++, checks = 0) {
        set_name = tsr_kernels_at(i)->name;
        set = tsr_math_named(set_name);
        check_set();
        has_native_bf16 |= tsr_math_has_native_bf16(&set);
        printf("%s%s: %zu values checked\n", set_name,
               tsr_math_has_native_bf16(&set) ? " with native bf16" : "", checks);
    }
#if defined(__x86_64__)
    if (!has_native_bf16)
        puts("SKIPPED: this CPU lacks AVX-512 BF16");
#else
    (void)has_native_bf16;
#endif
    printf("%zu wrong\n", failures);
    return failures > 0;
}
