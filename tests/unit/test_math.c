/* The forward pass's kernels: each vector set against the scalar one, at every ragged size.
 *
 * This needs neither cmocka nor the rest of the library, so `make test-neon` can build it with a
 * bare cross compiler. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "kernel/kernel.h"
#include "kernel/math.h"

enum { RAGGED = 70, ROOM = RAGGED + 20 }; /* four of the widest vectors, and some */

static const tsr_math *scalar;
static const tsr_kernels *set;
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
            printf("%s %s [%zu]: %.9g, and scalar has %.9g\n", set->name, kernel, i, a, b);
    }
}

/* Buffers are compared past `count`, where nothing may be written. */
typedef struct {
    float x[ROOM], y[ROOM], z[ROOM];
    size_t count;
    float scale;
} inputs;

/* Runs a kernel on two copies of x, which it knows as `out`, and compares them. */
#define COMPARE(atol, rtol, kernel, ...)                                                           \
    do {                                                                                           \
        float copies[2][ROOM], *out = memcpy(copies[0], in->x, sizeof in->x);                      \
        set->math->kernel(__VA_ARGS__);                                                            \
        out = memcpy(copies[1], in->x, sizeof in->x);                                              \
        scalar->kernel(__VA_ARGS__);                                                               \
        expect(#kernel, copies[0], out, ROOM, atol, rtol);                                         \
    } while (0)

static void check_elementwise(const inputs *in)
{
    COMPARE(0, 0, mix, out, 0.3F, in->y, -1.7F, in->count);
    COMPARE(0, 0, mix, out, 0.3F, out, 2, in->count);
    COMPARE(0, 0, normalize, out, in->y, 0.1F, 1.3F, in->z, in->count);
    COMPARE(0, 0, normalize, out, out, 0.1F, 1.3F, in->z, in->count);
    COMPARE(0, 0, rotate, out, in->y, in->z, in->count / 2);
    COMPARE(0, 2e-6F, soft_cap, out, 30, in->count);
    COMPARE(0, 2e-6F, soft_cap, out, 0.5F, in->count);
    for (tsr_activation f = TSR_SILU; f <= TSR_RELU; f++) {
        float atol = 4e-7F * fminf(in->scale, 2);
        COMPARE(atol, 1e-6F, activate, out, NULL, f, in->count);
        COMPARE(atol, 1e-6F, activate, out, in->y, f, in->count);
    }
}

static void check_reductions(const inputs *in)
{
    const tsr_math *math = set->math;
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

static void check_vectors(size_t count, float scale, float oddity)
{
    inputs in = {.count = count, .scale = scale};
    fill(in.x, ROOM, scale);
    fill(in.y, ROOM, 1);
    fill(in.z, ROOM, 1);
    if (count)
        in.x[count % 2 ? count - 1 : count / 3] = oddity;
    in.x[count] = NAN; /* which nothing may read */
    check_elementwise(&in);
    check_reductions(&in);
}

enum {
    MOST_ROWS = 3 * TSR_PASS_ROWS + 1,
    DEEP = 301,
    X_STRIDE = DEEP + 3,
    OUT_STRIDE = TSR_PANEL + 5
};

static void round_all(float *x, size_t count)
{
    for (size_t i = 0; i < count; i++)
        x[i] = tsr_roughly(x[i]);
}

static void check_product(size_t rows, size_t depth, bool accumulate, float oddity)
{
    static float x[MOST_ROWS * X_STRIDE], panel[DEEP * TSR_PANEL], next[DEEP * TSR_PANEL];
    enum { OUTPUTS = (MOST_ROWS + 1) * OUT_STRIDE };
    float found[OUTPUTS], wanted[OUTPUTS], alone[OUTPUTS];
    fill(x, rows * X_STRIDE, 1);
    fill(panel, depth * TSR_PANEL, 1);
    fill(found, OUTPUTS, 1);
    x[rows / 2 * X_STRIDE + depth / 2] = oddity;
    tsr_product p = {.out = memcpy(wanted, found, sizeof found),
                     .x = x,
                     .panel = panel,
                     .out_stride = OUT_STRIDE,
                     .x_stride = X_STRIDE,
                     .rows = rows,
                     .depth = depth,
                     .accumulate = accumulate,
                     .next = rows % 2 ? next : NULL};
    memcpy(alone, found, sizeof found);
    p.out = found;
    set->math->multiply(&p);
    if (set->math->is_rough) {
        round_all(x, rows * X_STRIDE);
        round_all(panel, depth * TSR_PANEL);
    }
    p.out = wanted;
    scalar->multiply(&p);
    expect("multiply", found, wanted, OUTPUTS, 2e-7F * (float)depth, 1e-6F);

    /* A row's bits do not depend on which rows go with it. */
    p.rows = 1;
    for (p.out = alone; rows--; p.out += OUT_STRIDE, p.x += X_STRIDE)
        set->math->multiply(&p);
    expect("multiply, row by row", alone, found, OUTPUTS, 0, 0);
}

static void check_packing(size_t outputs, size_t depth)
{
    enum { DEEPEST = 3 * RAGGED };
    static float rows[TSR_PANEL * DEEPEST], found[DEEPEST * TSR_PANEL], wanted[DEEPEST * TSR_PANEL];
    fill(rows, outputs * depth, 1);
    fill(found, (depth + 1) * TSR_PANEL, 1);
    memcpy(wanted, found, sizeof found);
    for (size_t k = 0; k < depth; k++)
        for (size_t i = 0; i < TSR_PANEL; i++)
            wanted[k * TSR_PANEL + i] = i < outputs ? rows[i * depth + k] : 0;
    tsr_panel_pack(found, rows, outputs, depth);
    expect("tsr_panel_pack", found, wanted, (depth + 1) * TSR_PANEL, 0, 0);
}

static void check_set(void)
{
    static const float oddities[] = {0, NAN, INFINITY, -INFINITY},
                       scales[] = {1e-3F, 1, 8, 100, 1e6F};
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
    for (size_t depth = 1; depth < 2 * (size_t)RAGGED; depth++) {
        check_packing(TSR_PANEL, depth);
        check_packing(depth % TSR_PANEL, depth);
    }
}

int main(void)
{
    scalar = tsr_kernels_at(0)->math;
    for (size_t i = 0; (set = tsr_kernels_at(i)); i++, checks = 0) {
        check_set();
        printf("%s: %zu values checked\n", set->name, checks);
    }
    tsr_kernels rough = {"bf16", .math = tsr_math_rough()};
    set = &rough;
    if (rough.math->is_rough) {
        check_set();
        printf("%s: %zu values checked\n", set->name, checks);
    }
    printf("%zu wrong\n", failures);
    return failures > 0;
}
