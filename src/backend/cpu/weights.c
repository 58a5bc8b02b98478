/* Loaded weights: a matrix's panels, or a gain's floats, and then the bias. A matrix that is stored
 * or multiplied in bf16 is packed in bf16, and takes half the memory and half the bandwidth. */
#include "backend/cpu/cpu.h"

static bool is_packed_in_bf16(const tsr_weight *w)
{
    return w->inputs && (w->values->dtype == TSR_BF16 || w->precision == TSR_PRECISION_BF16);
}

static size_t column_words(const tsr_weight *w)
{
    return w->inputs ? tsr_panel_words(w->inputs, is_packed_in_bf16(w)) : 1;
}

static size_t padded_outputs(const tsr_weight *w)
{
    return tsr_panels(w->outputs) * TSR_PANEL;
}

uint64_t tsr_cpu_weight_bytes(const tsr_backend *be, const tsr_weight *w)
{
    (void)be;
    return tsr_mul(padded_outputs(w) * sizeof(float), column_words(w) + (w->bias != NULL));
}

static float *bias_of(const tsr_weight *w)
{
    return w->bias ? tsr_cpu_floats(w->address) + padded_outputs(w) * column_words(w) : NULL;
}

const float *tsr_cpu_bias(const tsr_weight *w)
{
    return bias_of(w);
}

/* ---- Loading -------------------------------------------------------------------------------- */

/* These read TSR_PANEL rows of a matrix. `values` are in the type of the panels. */
static bool load_outputs(tsr_scope *sc, const tsr_weight *w, const tsr_tensor *values, size_t first)
{
    size_t rows = tsr_min(TSR_PANEL, w->outputs - first), words = column_words(w),
           row_bytes = w->inputs * tsr_element_bytes(values), padded = words * sizeof(float);
    char *in = tsr_scratch(sc, rows * padded);
    bool ok = tsr_tensor_read(sc, values, first * w->inputs, rows * w->inputs, in);
    for (size_t row = rows; ok && row_bytes < padded && row--;) { /* an odd count of bf16 */
        memmove(in + row * padded, in + row * row_bytes, row_bytes);
        memset(in + row * padded + row_bytes, 0, padded - row_bytes);
    }
    if (ok)
        tsr_panel_pack(tsr_cpu_floats(w->address) + first * words,
                       tsr_cpu_matrix(in, rows, words, words), true);
    tsr_scratch_release(sc, in);
    return ok;
}

/* `values` are in f32. */
static bool load_inputs(tsr_scope *sc, const tsr_weight *w, const tsr_tensor *values, size_t first)
{
    size_t rows = tsr_min(TSR_PANEL, w->inputs - first);
    bool in_bf16 = is_packed_in_bf16(w);
    float *in = tsr_scratch(sc, rows * w->outputs * sizeof *in), square[TSR_PANEL * TSR_PANEL];
    bool ok = tsr_tensor_read(sc, values, first * w->outputs, rows * w->outputs, in);
    for (size_t column = 0; ok && column < w->outputs; column += TSR_PANEL) {
        float *out = tsr_cpu_floats(w->address) + column * column_words(w) +
                     tsr_panel_words(first, in_bf16) * TSR_PANEL;
        size_t columns = tsr_min(TSR_PANEL, w->outputs - column);
        tsr_panel_pack(in_bf16 ? square : out,
                       tsr_cpu_matrix(in + column, rows, columns, w->outputs), false);
        if (in_bf16)
            tsr_panel_round_to_bf16(out, square, rows);
    }
    tsr_scratch_release(sc, in);
    return ok;
}

typedef struct {
    const tsr_weight *weight;
    const tsr_tensor *values;
    size_t tasks;
} source;

static bool load_part(tsr_scope *sc, void *arg, size_t index)
{
    const source *s = arg;
    for (; index >= s->tasks; s++)
        index -= s->tasks;
    const tsr_weight *w = s->weight;
    if (index == 0 && w->bias && !tsr_tensor_read(sc, w->bias, 0, w->outputs, bias_of(w)))
        return false;
    if (!w->inputs)
        return tsr_tensor_read(sc, s->values, 0, w->outputs, tsr_cpu_floats(w->address));
    if (w->transposed)
        return load_inputs(sc, w, s->values, index * TSR_PANEL);
    return load_outputs(sc, w, s->values, index * TSR_PANEL);
}

bool tsr_cpu_load(tsr_backend *be, const tsr_weight *weights, size_t count)
{
    tsr_scope *tmp = tsr_scope_child(be->sc);
    source *sources = TSR_ARRAY(tmp, source, count);
    size_t tasks = 0;
    for (size_t i = 0; i < count; i++) {
        const tsr_weight *w = &weights[i];
        tsr_dtype dtype = is_packed_in_bf16(w) && !w->transposed ? TSR_BF16 : TSR_F32;
        sources[i] = (source){w, tsr_tensor_cast(tmp, w->values, dtype, "a weight"),
                              w->inputs ? tsr_panels(w->transposed ? w->inputs : w->outputs) : 1};
        tasks += sources[i].tasks;
    }
    bool ok = tsr_pool_run(be->pool, tasks, load_part, sources);
    tsr_scope_free(tmp);
    return ok;
}

/* ---- Setting -------------------------------------------------------------------------------- */

typedef struct {
    const tsr_weight *weight;
    tsr_matrix values;
} setting;

static void set_panel(tsr_scope *sc, const tsr_math *math, const void *arg, size_t first,
                      size_t end)
{
    (void)math;
    const setting *s = arg;
    const tsr_weight *w = s->weight;
    float *packed = tsr_cpu_floats(w->address) + first * column_words(w);
    bool rounds = is_packed_in_bf16(w);
    float *panel = rounds ? tsr_scratch(sc, w->inputs * sizeof(float[TSR_PANEL])) : packed;
    tsr_panel_pack(panel, tsr_matrix_rows(s->values, first, end - first), true);
    if (rounds) {
        tsr_panel_round_to_bf16(packed, panel, w->inputs);
        tsr_scratch_release(sc, panel);
    }
}

bool tsr_cpu_weight_set(tsr_backend *be, const tsr_weight *w, tsr_matrix values, tsr_matrix bias)
{
    if (w->bias)
        tsr_cpu_download(be, bias_of(w), bias);
    if (!w->inputs)
        return tsr_cpu_download(be, tsr_cpu_floats(w->address), values);
    return tsr_cpu_for(be, w->outputs, TSR_PANEL, set_panel, &(setting){w, values});
}

bool tsr_cpu_linear(tsr_backend *be, tsr_matrix out, tsr_matrix x, const tsr_weight *w)
{
    return tsr_cpu_gemm_packed(be, &(tsr_packed_gemm){.out = out,
                                                      .x = x,
                                                      .panels = tsr_cpu_floats(w->address),
                                                      .bias = bias_of(w),
                                                      .panels_are_bf16 = is_packed_in_bf16(w),
                                                      .precision = w->precision});
}
