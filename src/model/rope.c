/* RoPE tables. Frequencies and angles are rounded to f32 where transformers rounds them, since at
 * distant positions that rounding is larger than any other. */
#include "model/rope.h"

#include <math.h>

#include "base/checked.h"
#include "base/context.h"
#include "model/config.h"

/* ---- Frequencies ---------------------------------------------------------------------------- */

/* Gives frequency i for a sequence of `length` tokens. */
typedef double frequency_fn(const tsr_rope_spec *s, size_t i, double length);

static double with_base(const tsr_rope_spec *s, double base, size_t i)
{
    return 1 / powf((float)base, (float)(2 * i) / (float)s->channels);
}

static double unscaled(const tsr_rope_spec *s, size_t i, double length)
{
    (void)length;
    return with_base(s, s->base, i);
}

static double linear(const tsr_rope_spec *s, size_t i, double length)
{
    return unscaled(s, i, length) / s->factor;
}

static double dynamic(const tsr_rope_spec *s, size_t i, double length)
{
    double channels = (double)s->channels;
    double stretch = s->factor * fmax(length, s->longest) / s->longest - (s->factor - 1);
    return with_base(s, s->base * pow(stretch, channels / (channels - 2)), i);
}

/* From the frequency as it is, at a share of 0, to slowed by the whole factor, at 1. */
static double slowed(const tsr_rope_spec *s, size_t i, double share)
{
    share = fmin(fmax(share, 0), 1);
    return unscaled(s, i, 0) * (1 - share + share / s->factor);
}

static double llama3(const tsr_rope_spec *s, size_t i, double length)
{
    double turns = s->original * unscaled(s, i, length) / (2 * M_PI);
    return slowed(s, i, (s->high_freq_factor - turns) / (s->high_freq_factor - s->low_freq_factor));
}

/* Which frequency makes that many turns over the original context. */
static double index_for_turns(const tsr_rope_spec *s, double turns)
{
    return (double)s->channels / 2 * log(s->original / (2 * M_PI * turns)) / log(s->base);
}

static double yarn(const tsr_rope_spec *s, size_t i, double length)
{
    (void)length;
    double low = index_for_turns(s, s->beta_fast), high = index_for_turns(s, s->beta_slow);
    low = fmax(s->truncate ? floor(low) : low, 0);
    high = fmin(s->truncate ? ceil(high) : high, (double)s->channels - 1);
    return slowed(s, i, ((double)i - low) / (high == low ? 0.001 : high - low));
}

static double longrope(const tsr_rope_spec *s, size_t i, double length)
{
    return unscaled(s, i, length) / (length > s->original ? s->long_factors : s->short_factors)[i];
}

static double proportional(const tsr_rope_spec *s, size_t i, double length)
{
    return i < s->turning ? linear(s, i, length) : 0;
}

static const struct {
    const char *type;
    frequency_fn *frequency;
} scalings[] = {
    [TSR_ROPE_UNSCALED] = {NULL, unscaled},
    [TSR_ROPE_LINEAR] = {"linear", linear},
    [TSR_ROPE_DYNAMIC] = {"dynamic", dynamic},
    [TSR_ROPE_LLAMA3] = {"llama3", llama3},
    [TSR_ROPE_YARN] = {"yarn", yarn},
    [TSR_ROPE_LONGROPE] = {"longrope", longrope},
    [TSR_ROPE_PROPORTIONAL] = {"proportional", proportional},
};

bool tsr_rope_table(tsr_scope *sc, const char *path, const tsr_rope_spec *spec, size_t positions,
                    size_t first_length, float *table)
{
    frequency_fn *frequency = scalings[spec->scaling].frequency;
    float amplitude = (float)spec->amplitude;
    for (size_t i = 0; i < spec->half; i++) {
        float turn = 0;
        for (size_t position = 0; position < positions; position++) {
            if (position == 0 || position >= first_length)
                turn = (float)frequency(spec, i, (double)tsr_max(first_length, position + 1));
            if (!isfinite(turn * amplitude))
                return tsr_fail(
                    sc, "bad-config", path,
                    "the config's RoPE settings give no finite frequency for channel %zu", i);
            float angle = (float)position * turn, *row = table + position * 2 * spec->half;
            row[i] = amplitude * cosf(angle);
            row[spec->half + i] = amplitude * sinf(angle);
        }
    }
    return true;
}

bool tsr_rope_is_long(const tsr_rope_spec *spec, size_t length)
{
    return (spec->scaling == TSR_ROPE_LONGROPE && (double)length > spec->original) ||
           (spec->scaling == TSR_ROPE_DYNAMIC && (double)length > spec->longest);
}

size_t tsr_rope_limit(const tsr_rope_spec *spec, size_t positions, size_t first_length)
{
    bool outgrown = (double)first_length <= spec->original && spec->original < (double)positions;
    return spec->scaling == TSR_ROPE_LONGROPE && outgrown ? (size_t)spec->original : SIZE_MAX;
}

/* ---- Reading the config --------------------------------------------------------------------- */

static double field(const tsr_json *scaling, const char *key, double fallback)
{
    double value = tsr_json_get_real(scaling, key, 0);
    return value != 0 ? value : fallback;
}

/* NULL unless the list has that many. */
static const double *factors(tsr_scope *sc, const tsr_json *list, size_t count)
{
    if (tsr_json_count(list) != count)
        return NULL;
    double *values = TSR_ARRAY(sc, double, count);
    for (size_t i = 0; i < count; i++)
        values[i] = json_object_get_double(tsr_json_at(list, i));
    return values;
}

static double amplitude_of(const tsr_rope_spec *s, const tsr_json *scaling)
{
    if (s->scaling != TSR_ROPE_YARN && s->scaling != TSR_ROPE_LONGROPE)
        return 1;
    double mscale = field(scaling, "mscale", 0), all_dim = field(scaling, "mscale_all_dim", 0);
    double usual = 1, growth = 0.1 * log(s->factor);
    if (s->factor > 1 && s->scaling == TSR_ROPE_LONGROPE)
        usual = sqrt(1 + log(s->factor) / log(s->original));
    else if (s->factor > 1 && mscale != 0 && all_dim != 0)
        usual = (1 + growth * mscale) / (1 + growth * all_dim);
    else if (s->factor > 1)
        usual = 1 + growth;
    return field(scaling, "attention_factor", usual);
}

static const tsr_rope_spec *read_spec(tsr_scope *sc, const tsr_model *model, const char *base_key,
                                      const tsr_json *scaling)
{
    tsr_rope_spec *s = TSR_NEW(sc, tsr_rope_spec);
    s->base = tsr_config_real(model, base_key, 0);
    s->longest = (double)model->dims.positions;
    s->scaling_name = tsr_json_get_text(scaling, "rope_type");
    s->scaling = TSR_ROPE_UNKNOWN;
    for (size_t i = 0; i < TSR_COUNT(scalings); i++)
        if (tsr_equal(scalings[i].type, s->scaling_name))
            s->scaling = (tsr_rope_scaling)i;
    bool is_proportional = s->scaling == TSR_ROPE_PROPORTIONAL;
    s->channels = is_proportional ? model->dims.head_dim : tsr_config_rope_channels(model);
    s->half = tsr_min(tsr_ceil_div(s->channels, 2), model->dims.head_dim / 2);
    s->turning = (size_t)(tsr_config_rope_share(model) * (double)s->channels / 2);
    s->factor = field(scaling, "factor", is_proportional);
    s->original = tsr_json_get_real(scaling, "original_max_position_embeddings", s->longest);
    s->low_freq_factor = field(scaling, "low_freq_factor", 1);
    s->high_freq_factor = field(scaling, "high_freq_factor", 4);
    s->beta_fast = field(scaling, "beta_fast", 32);
    s->beta_slow = field(scaling, "beta_slow", 1);
    s->truncate = tsr_json_get_bool(scaling, "truncate", true);
    s->short_factors = factors(sc, tsr_json_get(scaling, "short_factor"), s->half);
    s->long_factors = factors(sc, tsr_json_get(scaling, "long_factor"), s->half);
    s->amplitude = amplitude_of(s, scaling);
    return s->half ? s : NULL;
}

const tsr_rope_spec *tsr_rope_of(tsr_scope *sc, const tsr_model *model)
{
    return read_spec(sc, model, "rope_theta", tsr_config_rope_scaling(sc, model));
}

const tsr_rope_spec *tsr_rope_for_heads(tsr_scope *sc, const tsr_model *model, uint64_t head_dim)
{
    tsr_model wider = *model;
    wider.dims.head_dim = head_dim;
    return tsr_rope_of(sc, &wider);
}

const tsr_rope_spec *tsr_local_rope_of(tsr_scope *sc, const tsr_model *model)
{
    return read_spec(sc, model, "rope_local_base_freq", tsr_config_local_rope_scaling(sc, model));
}

/* A setting that the scaling cannot do without, and lacks; or NULL. */
static const char *lacking(const tsr_rope_spec *s)
{
    if (s->scaling == TSR_ROPE_UNSCALED)
        return NULL;
    if (s->scaling != TSR_ROPE_LINEAR && s->scaling != TSR_ROPE_PROPORTIONAL && !(s->original > 0))
        return "max_position_embeddings";
    if (s->scaling == TSR_ROPE_LONGROPE)
        return s->short_factors && s->long_factors
                   ? NULL
                   : "a short_factor and a long_factor for each pair of channels";
    return s->factor > 0 ? NULL : "a positive factor";
}

bool tsr_rope_check(tsr_scope *sc, const char *path, const tsr_rope_spec *spec)
{
    if (spec->scaling == TSR_ROPE_UNKNOWN)
        return tsr_fail(sc, "unsupported", path, "Tonsor cannot run %s RoPE scaling",
                        spec->scaling_name);
    if (lacking(spec))
        return tsr_fail(sc, "bad-config", path,
                        "%s RoPE scaling needs %s" TSR_FIX "correct the config, or use --set",
                        spec->scaling_name, lacking(spec));
    return true;
}
