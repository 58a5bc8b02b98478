/* What a layer does to each token by itself: norms, RoPE and activations. */
#include "backend/cpu/cpu.h"

#include <math.h>

typedef struct {
    tsr_matrix out, x;
    const tsr_norm_spec *spec;
    const tsr_weight *gain;
} norm_args;

float tsr_cpu_norm_scale(const tsr_math *math, const tsr_norm_spec *spec, const float *x,
                         size_t count, float *mean)
{
    double center = 0, width = (double)count;
    if (spec->kind == TSR_LAYER_NORM) {
        for (size_t i = 0; i < count; i++)
            center += x[i];
        center /= width;
    }
    double variance = math->dot(x, x, count) / width - center * center;
    if (variance < center * center) { /* the short way has cancelled */
        variance = 0;
        for (size_t i = 0; i < count; i++)
            variance += (x[i] - center) * (x[i] - center) / width;
    }
    *mean = (float)center;
    return (float)(1 / sqrt(variance + spec->epsilon));
}

static void normalize(const tsr_math *math, const norm_args *args, float *out, const float *x)
{
    size_t count = args->gain->outputs;
    float mean, scale = tsr_cpu_norm_scale(math, args->spec, x, count, &mean);
    math->normalize(out, x, mean, scale, tsr_cpu_floats(args->gain->address), count);
    if (args->gain->bias)
        math->axpby(out, 1, tsr_cpu_bias(args->gain), 1, count);
}

static void norm_row(const tsr_math *math, const void *arg, size_t row)
{
    const norm_args *args = arg;
    for (size_t first = 0; first < args->x.columns; first += args->gain->outputs)
        normalize(math, args, tsr_cpu_row(args->out, row) + first,
                  tsr_cpu_row(args->x, row) + first);
}

bool tsr_cpu_norm(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_norm_spec *spec,
                  const tsr_weight *gain)
{
    return tsr_cpu_for_rows(be, x, norm_row, &(norm_args){out, x, spec, gain});
}

typedef struct {
    tsr_matrix x, table;
    size_t head_dim;
    tsr_segments segments;
} rope_args;

static void rope_row(const tsr_math *math, const void *arg, size_t row)
{
    const rope_args *args = arg;
    const tsr_segment *segment = tsr_segment_of(args->segments, row);
    const float *cosines = tsr_cpu_row(args->table, segment->position + row - segment->first_row);
    size_t half = args->table.columns / 2;
    for (size_t first = 0; first < args->x.columns; first += args->head_dim)
        math->rope(tsr_cpu_row(args->x, row) + first, cosines, cosines + half, half);
}

bool tsr_cpu_rope(tsr_backend *be, tsr_matrix x, size_t head_dim, tsr_matrix table,
                  tsr_segments segments)
{
    return tsr_cpu_for_rows(be, x, rope_row, &(rope_args){x, table, head_dim, segments});
}

typedef struct {
    tsr_matrix x, up;
    tsr_activation f;
} activation_args;

static void activate_row(const tsr_math *math, const void *arg, size_t row)
{
    const activation_args *args = arg;
    math->activate(tsr_cpu_row(args->x, row), args->up.address ? tsr_cpu_row(args->up, row) : NULL,
                   args->f, args->x.columns);
}

bool tsr_cpu_activate(tsr_backend *be, tsr_matrix x, tsr_matrix up, tsr_activation f)
{
    return tsr_cpu_for_rows(be, x, activate_row, &(activation_args){x, up, f});
}

typedef struct {
    tsr_matrix x;
    float cap;
} cap_args;

static void cap_row(const tsr_math *math, const void *arg, size_t row)
{
    const cap_args *args = arg;
    math->soft_cap(tsr_cpu_row(args->x, row), args->cap, args->x.columns);
}

bool tsr_cpu_soft_cap(tsr_backend *be, tsr_matrix x, float cap)
{
    return tsr_cpu_for_rows(be, x, cap_row, &(cap_args){x, cap});
}
