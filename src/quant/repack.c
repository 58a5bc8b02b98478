/* Bringing a whole model into a scheme. Weights that are integers already keep them wherever the
 * format can hold the same values; the others are rounded. */
#include "quant/repack.h"

#include "base/checked.h"
#include "base/context.h"
#include "kernel/kernel.h"
#include "model/in_memory.h"
#include "quant/packed/formats.h"
#include "quant/retype.h"
#include "quant/scheme.h"
#include "tensor/recipe.h"

/* ---- What the source has -------------------------------------------------------------------- */

/* A config can say less than is so, or more, so these come from the bytes. */
static bool find_zeros(tsr_scope *sc, tsr_survey *s)
{
    const tsr_tensor *zeros = s->integers.zeros;
    uint8_t *bytes = tsr_scratch(sc, TSR_READ_ELEMENTS), low = UINT8_MAX, high = 0;
    bool ok = true;
    for (uint64_t at = 0; ok && at < zeros->count; at += TSR_READ_ELEMENTS) {
        size_t count = tsr_min(TSR_READ_ELEMENTS, zeros->count - at);
        ok = tsr_tensor_read(sc, zeros, at, count, bytes);
        for (size_t i = 0; ok && i < count; i++) {
            low = bytes[i] < low ? bytes[i] : low;
            high = bytes[i] > high ? bytes[i] : high;
        }
    }
    tsr_scratch_release(sc, bytes);
    s->has_zero_of_zero = low == 0;
    if (low == high && low == 1U << (s->integers.bits - 1))
        s->integers.zeros = NULL;
    return ok;
}

static bool find_if_scales_fit_f16(tsr_scope *sc, tsr_survey *s)
{
    const tsr_tensor *scales = s->integers.scales;
    float *values = tsr_scratch(sc, 2 * sizeof *values * TSR_READ_ELEMENTS),
          *rounded = values + TSR_READ_ELEMENTS;
    void *narrow = tsr_scratch(sc, sizeof(uint16_t) * TSR_READ_ELEMENTS);
    bool ok = true;
    for (uint64_t at = 0; ok && s->scales_fit_f16 && at < scales->count; at += TSR_READ_ELEMENTS) {
        size_t count = tsr_min(TSR_READ_ELEMENTS, scales->count - at);
        ok = tsr_read_floats(sc, scales, scales->dtype, at, count, values);
        s->scales_fit_f16 = ok && tsr_kernels_best()->to_f16(narrow, values, count);
        if (s->scales_fit_f16)
            tsr_kernels_best()->from_f16(rounded, narrow, count);
        s->scales_fit_f16 = s->scales_fit_f16 && !memcmp(values, rounded, count * sizeof *values);
    }
    tsr_scratch_release(sc, values);
    return ok;
}

bool tsr_survey_integers(tsr_scope *sc, const tsr_model *model, const tsr_tensor *weight,
                         tsr_survey *s)
{
    const tsr_grouped *g = tsr_grouped_of(weight);
    *s = (tsr_survey){.scales_fit_f16 = true};
    if (!g || g->table || g->offsets)
        return true;
    s->integers = *g;
    bool in_order = true;
    if (model->stubs.count) { /* so the plan is only a check, and had better pass */
        s->integers.zeros = NULL;
    } else if (!tsr_grouped_check_order(sc, g, &in_order) || (g->zeros && !find_zeros(sc, s)) ||
               (g->scales->dtype != TSR_F16 && !find_if_scales_fit_f16(sc, s))) {
        return false;
    }
    s->integers.g_idx = in_order ? NULL : g->g_idx;
    return true;
}

tsr_grouped tsr_regroup(tsr_scope *sc, tsr_grouped g, uint64_t group_size)
{
    uint64_t count = g.codes->shape.dims[1] / group_size, *old = TSR_ARRAY(sc, uint64_t, count);
    for (uint64_t i = 0; i < count; i++)
        old[i] = i * group_size / g.group_size;
    g.scales = tsr_tensor_gather(sc, g.scales, 1, old, count);
    g.zeros = g.zeros ? tsr_tensor_gather(sc, g.zeros, 1, old, count) : NULL;
    g.group_size = group_size;
    return g;
}

/* ---- Settling the scheme -------------------------------------------------------------------- */

static bool has_whole_rows(const tsr_grouped *g)
{
    return g->group_size == g->codes->shape.dims[1];
}

/* What the options leave open is taken from the weights that have the bits asked for. */
static void inherit(const tsr_model *model, const tsr_survey *surveys, tsr_write_options *options,
                    tsr_scheme *scheme)
{
    bool is_size_given = options->group_size != 0;
    for (size_t i = 0; i < model->tensors.count; i++) {
        const tsr_grouped *g = &surveys[i].integers;
        scheme->bits = scheme->bits ? scheme->bits : g->bits;
        if (!g->codes || g->bits != scheme->bits)
            continue;
        scheme->symmetric &= !g->zeros;
        scheme->least_zero &= !surveys[i].has_zero_of_zero;
        const tsr_module_spec *spec = tsr_model_identify(model, model->tensors.at[i].name).spec;
        scheme->outer |= scheme->format == TSR_COMPRESSED_TENSORS && spec && spec->role == TSR_HEAD;
        if (is_size_given || g->codes->shape.dims[1] % g->group_size)
            continue;
        if (!has_whole_rows(g))
            scheme->group_size =
                tsr_min(scheme->group_size ? scheme->group_size : UINT64_MAX, g->group_size);
        options->group_size = scheme->group_size ? (int64_t)scheme->group_size : -1;
    }
}

/* Why the scheme cannot hold the weight's values, or NULL if it can. */
static const char *obstacle(tsr_scope *sc, const tsr_scheme *scheme, const tsr_survey *s,
                            const tsr_tensor *weight)
{
    const tsr_grouped *g = &s->integers;
    if (!g->codes)
        return tsr_format(sc, "its %s codes are not evenly spaced about 0",
                          tsr_tensor_packing(weight)->encoding);
    uint64_t size = scheme->group_size ? scheme->group_size : g->codes->shape.dims[1];
    if (g->bits != scheme->bits)
        return tsr_format(sc, "it has %u bits", g->bits);
    if (g->g_idx && (scheme->format != TSR_GPTQ || g->group_size != size))
        return "its groups are not in order (desc_act)";
    if (g->group_size % size)
        return tsr_format(sc, "its groups have %" PRIu64 " inputs", g->group_size);
    return scheme->scale_dtype == TSR_F16 && scheme->format != TSR_COMPRESSED_TENSORS &&
                   !s->scales_fit_f16
               ? "its scales have no exact form in f16"
               : NULL;
}

/* compressed-tensors holds scales of any type. */
static const tsr_tensor *repacked(tsr_scope *sc, const tsr_scheme *scheme, const tsr_model *model,
                                  const char *name, tsr_grouped g)
{
    g = tsr_regroup(sc, g, scheme->group_size ? scheme->group_size : g.codes->shape.dims[1]);
    if (scheme->format != TSR_COMPRESSED_TENSORS)
        g.scales = tsr_tensor_cast(sc, g.scales, scheme->scale_dtype, name);
    if (!scheme->symmetric)
        g.zeros = tsr_grouped_zeros(sc, &g);
    return tsr_scheme_store(sc, scheme, model, name, g);
}

/* ---- The model ------------------------------------------------------------------------------ */

typedef struct {
    size_t repacked, rounded, requantized;
    const char *first, *why; /* of the last */
    tsr_strings unpacked;    /* those that the format does not take, */
    tsr_dtype floats;        /* and the type that they get */
} tally;

static bool is_zeroed(const tsr_tensor *weight)
{
    const tsr_tensor *values = tsr_tensor_packing(weight)->values;
    return values && tsr_tensor_is_zeros(values);
}

static const tsr_tensor *convert(tsr_scope *sc, const tsr_scheme *scheme, const tsr_model *model,
                                 const tsr_entry *entry, const tsr_survey *survey,
                                 bool rounds_floats, tally *t)
{
    const tsr_tensor *weight = entry->tensor;
    bool is_taken = tsr_scheme_takes(scheme, model, entry),
         is_packed = tsr_tensor_has_parts(weight);
    if (!is_packed && !(is_taken && rounds_floats))
        return weight;
    if (!is_taken) {
        TSR_PUSH(sc, &t->unpacked, entry->name);
        return tsr_tensor_dequantize(sc, weight, t->floats, entry->name);
    }
    if (is_packed && is_zeroed(weight))
        return tsr_scheme_round(sc, scheme, model, entry);
    const char *why = is_packed ? obstacle(sc, scheme, survey, weight) : NULL;
    if (is_packed && survey->integers.codes && !why) {
        t->repacked += tsr_tensor_packing(weight)->parts[0].place != 0;
        return repacked(sc, scheme, model, entry->name, survey->integers);
    }
    if (why && !t->requantized++) {
        t->first = entry->name;
        t->why = why;
    }
    t->rounded += !why && !tsr_tensor_is_zeros(weight);
    return tsr_scheme_round(sc, scheme, model, entry);
}

static void explain(tsr_scope *sc, const tsr_model *model, const tsr_scheme *scheme, tally t)
{
    const char *name = tsr_scheme_encoding(scheme)->name;
    if (t.repacked)
        tsr_note(sc, "repacked", model->path, "%zu matrices are repacked as %s without loss%s%s",
                 t.repacked, name, scheme->symmetric ? "" : ", with zero points",
                 scheme->format == TSR_GPTQ && !scheme->least_zero
                     ? "; some of those are 0, which takes the format's second version"
                     : "");
    if (t.requantized)
        tsr_warn(sc, "lossy", model->path,
                 "%zu matrices are quantised a second time, which adds to their error: %s has no "
                 "exact form in this %s, since %s" TSR_FIX
                 "start from the unquantised model if you have it",
                 t.requantized, t.first, name, t.why);
    if (t.unpacked.count)
        tsr_warn(sc, "dequantized", model->path, "loaders of %s take only floats for %s", name,
                 tsr_join_some(sc, &t.unpacked));
    if (t.rounded)
        tsr_warn(
            sc, "lossy", NULL,
            "quantising to %u bits is lossy: each weight is rounded to the nearest code" TSR_FIX
            "`tonsor quantize` uses data, and loses less",
            scheme->bits);
}

static bool apply(tsr_scope *sc, tsr_model *model, const tsr_write_options *given, tally *t)
{
    tsr_write_options options = *given;
    tsr_scheme scheme = tsr_scheme_of(&options);
    if (!tsr_weights_require_values(sc, model,
                                    tsr_format(sc, "write %s", tsr_scheme_encoding(&scheme)->name)))
        return false;
    if (model->stubs.count && tsr_model_has_codes(model))
        return true; /* a check before a download, and the scheme depends on the data */
    tsr_model_unstack_experts(sc, model);
    tsr_survey *surveys = TSR_ARRAY(sc, tsr_survey, model->tensors.count);
    for (size_t i = 0; i < model->tensors.count; i++)
        if (!tsr_survey_integers(sc, model, model->tensors.at[i].tensor, &surveys[i]))
            return false;
    inherit(model, surveys, &options, &scheme);
    if (!options.dtype && !(scheme.bits && strchr("2348", '0' + (int)scheme.bits)))
        return tsr_fail(sc, "usage", model->path,
                        "--format alone repacks integers of 2, 3, 4 or 8 bits, and this model has "
                        "none" TSR_FIX "add --dtype w4a16, or another type");
    if (!tsr_scheme_fit(sc, model, &options, &scheme))
        return false;

    /* GPTQ's config cannot leave out a module of one block alone. */
    bool rounds_floats = options.dtype || scheme.format == TSR_GPTQ;
    bool may_differ =
        !rounds_floats && !given->group_size && scheme.format == TSR_COMPRESSED_TENSORS;
    t->floats = tsr_model_float_dtype(model);
    for (size_t i = 0; i < model->tensors.count; i++) {
        tsr_entry *entry = &model->tensors.at[i];
        const tsr_grouped *g = &surveys[i].integers;
        tsr_scheme own = scheme;
        if (may_differ && g->codes) {
            own.bits = g->bits;
            own.group_size = has_whole_rows(g) ? 0 : g->group_size;
            own.symmetric = !g->zeros;
        }
        entry->tensor = convert(sc, &own, model, entry, &surveys[i], rounds_floats, t);
    }
    tsr_model_remove_scales(sc, model);
    tsr_scheme_write_config(sc, model, &scheme);
    explain(sc, model, &scheme, *t);
    return true;
}

bool tsr_scheme_apply(tsr_scope *sc, tsr_model *model, const tsr_write_options *options)
{
    return apply(sc, model, options, &(tally){0});
}

bool tsr_scheme_would_round(tsr_scope *sc, const tsr_model *model, const tsr_write_options *options)
{
    tsr_scope *muted = tsr_scope_muted(sc);
    tally t = {0};
    bool rounds =
        apply(muted, tsr_model_copy(muted, model), options, &t) && (t.rounded || t.requantized);
    tsr_scope_free(muted);
    return rounds;
}
