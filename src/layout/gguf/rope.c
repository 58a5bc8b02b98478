/* RoPE settings in GGUF. Linear scaling and YaRN have keys. Llama 3's and LongRoPE are tensors, of
 * what each frequency is divided by. */
#include "layout/gguf/keys.h"

#include <math.h>

#include "base/context.h"

#define FREQUENCIES "rope_freqs.weight"
#define ORIGINAL "original_max_position_embeddings"

enum { MAX_CHANNELS = 1 << 16 };

static const struct {
    const char *tensor, *key;
} longrope_lists[] = {{"rope_factors_short.weight", "short_factor"},
                      {"rope_factors_long.weight", "long_factor"}};

/* The same number, worked out with other roundings. */
static bool is_close(double a, double b)
{
    return fabs(a - b) <= 1e-5 * fabs(b);
}

static bool are_close(const float *a, const float *b, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!is_close(a[i], b[i]))
            return false;
    return true;
}

static double field(const tsr_json *scaling, const char *key, double fallback)
{
    double value = tsr_json_get_real(scaling, key, 0);
    return value != 0 ? value : fallback;
}

/* Frequencies that turn often within the original context stay, rare ones are slowed by the whole
 * factor, and those between by a share of it. */
static const float *llama3_divisors(tsr_scope *sc, const tsr_rope_spec *rope)
{
    double low = rope->low_freq_factor, high = rope->high_freq_factor;
    float *divisors = TSR_ARRAY(sc, float, rope->half);
    for (size_t i = 0; i < rope->half; i++) {
        double turns =
            rope->original / pow(rope->base, (double)i / (double)rope->half) / (2 * M_PI);
        double share = fmin(fmax((high - turns) / (high - low), 0), 1);
        divisors[i] = (float)(1 / (1 - share + share / rope->factor));
    }
    return divisors;
}

/* YaRN likewise, but its share grows evenly from the channel that turns 32 times in the original
 * context to the one that turns once. Without an original length, this is linear scaling. */
static const float *yarn_divisors(tsr_scope *sc, const tsr_model *model, size_t count,
                                  double factor, uint64_t original)
{
    double per_log = (double)count / log(tsr_config_real(model, "rope_theta", 0)),
           turns = (double)original / (2 * M_PI), low = fmax(floor(per_log * log(turns / 32)), 0),
           high = fmin(ceil(per_log * log(turns)), 2 * (double)count - 1);
    float *divisors = TSR_ARRAY(sc, float, count);
    for (size_t i = 0; i < count; i++) {
        double share = original ? fmin(fmax(((double)i - low) / fmax(high - low, 1e-3), 0), 1) : 1;
        divisors[i] = (float)(1 / (1 - share + share / factor));
    }
    return divisors;
}

/* What cosines and sines are multiplied by, where the config does not say. */
static double yarn_amplitude(double factor)
{
    return factor > 1 ? 1 + 0.1 * log(factor) : 1;
}

static double longrope_amplitude(double factor, double original)
{
    return factor > 1 ? sqrt(1 + log(factor) / log(original)) : 1;
}

static bool has_one_base(const tsr_architecture *architecture)
{
    return tsr_equal(architecture->name, "olmo2");
}

/* *values stays NULL unless the tensor is `count` floats. */
static bool load_floats(tsr_scope *sc, const tsr_tensor *t, size_t count, const float **values)
{
    tsr_bytes bytes = {0};
    bool ok = !t || t->dtype != TSR_F32 || t->count != count || tsr_tensor_load(sc, t, &bytes);
    *values = (const void *)bytes.at;
    return ok;
}

/* ---- Reading -------------------------------------------------------------------------------- */

static tsr_json *new_scaling(const tsr_gguf_reading *r, const char *type, double factor)
{
    tsr_json *scaling = tsr_json_object(r->sc);
    tsr_json_set_text(r->sc, scaling, "rope_type", type);
    tsr_json_set_real(r->sc, scaling, "factor", factor);
    return scaling;
}

static tsr_json *list_of(tsr_scope *sc, const float *values, size_t count)
{
    tsr_bytes items = {(const uint8_t *)values, count * sizeof *values};
    return tsr_gguf_to_json(sc, &(tsr_gguf_value){"", TSR_GGUF_F32, true, count, items});
}

/* The settings of every published Llama but for the factor, which the last divisor gives away. Any
 * other divisors are LongRoPE's, with the same list for short texts and long. */
static tsr_json *scaling_of_divisors(const tsr_gguf_reading *r, const float *divisors, size_t count)
{
    tsr_scope *sc = r->sc;
    tsr_rope_spec published = {.half = count,
                               .base = tsr_config_real(r->model, "rope_theta", 0),
                               .factor = divisors[count - 1],
                               .low_freq_factor = 1,
                               .high_freq_factor = 4,
                               .original = 8192};
    tsr_json *scaling = new_scaling(r, "llama3", published.factor);
    tsr_json_set_real(sc, scaling, "low_freq_factor", published.low_freq_factor);
    tsr_json_set_real(sc, scaling, "high_freq_factor", published.high_freq_factor);
    tsr_json_set_count(sc, scaling, ORIGINAL, (uint64_t)published.original);
    if (are_close(divisors, llama3_divisors(sc, &published), count))
        return scaling;
    scaling = new_scaling(r, "longrope", 1);
    for (size_t i = 0; i < TSR_COUNT(longrope_lists); i++)
        tsr_json_set(sc, scaling, longrope_lists[i].key, list_of(sc, divisors, count));
    tsr_json_set_count(sc, scaling, ORIGINAL, r->model->dims.positions);
    return scaling;
}

/* Phi-3's config insists on its own three keys, and has the original length beside them. */
static tsr_json *scaling_of_lists(const tsr_gguf_reading *r, const float *const lists[2],
                                  size_t count, uint64_t original, double amplitude)
{
    tsr_scope *sc = r->sc;
    double factor = (double)r->model->dims.positions / (double)original;
    bool is_phi = r->model->family->rope.only_longrope;
    tsr_json *scaling = is_phi ? tsr_json_object(sc) : new_scaling(r, "longrope", factor);
    if (is_phi)
        tsr_json_set_text(sc, scaling, "type", "longrope");
    tsr_json_set_count(sc, is_phi ? r->model->config : scaling, ORIGINAL, original);
    for (size_t i = 0; i < TSR_COUNT(longrope_lists); i++)
        tsr_json_set(sc, scaling, longrope_lists[i].key, list_of(sc, lists[i], count));
    if (!is_close(amplitude, longrope_amplitude(factor, (double)original)))
        tsr_json_set_real(sc, scaling, "attention_factor", amplitude);
    return scaling;
}

/* Linear scaling or YaRN. Phi-3's config takes neither, but its lists can say the same. */
static tsr_json *scaling_of_keys(const tsr_gguf_reading *r, bool is_yarn, double factor,
                                 size_t count, uint64_t original, double amplitude)
{
    double whole_amplitude = is_yarn ? amplitude * yarn_amplitude(factor) : amplitude;
    if (factor == 1 && amplitude == 1)
        return NULL;
    if (r->model->family->rope.only_longrope) {
        const float *list = yarn_divisors(r->sc, r->model, count, factor, is_yarn ? original : 0);
        return scaling_of_lists(r, (const float *[]){list, list}, count, original, whole_amplitude);
    }
    tsr_json *scaling = new_scaling(r, is_yarn ? "yarn" : "linear", factor);
    if (is_yarn)
        tsr_json_set_count(r->sc, scaling, ORIGINAL, original);
    if (amplitude != 1)
        tsr_json_set_real(r->sc, scaling, "attention_factor", whole_amplitude);
    return scaling;
}

/* Gemma 2's config has one RoPE for all layers. Gemma 3's has a plain one for those with a window,
 * to which llama.cpp would still apply the amplitude. OLMo 3's is plain there too, but for the
 * base of the others. */
static void compare_windowed_layers(tsr_gguf_reading *r, bool ignores_factor, double amplitude)
{
    double base = tsr_config_real(r->model, "rope_theta", 0);
    if (r->model->family->rope.local && has_one_base(r->architecture)) {
        tsr_config_set(r->sc, r->model, "rope_local_base_freq", tsr_json_real(r->sc, base));
    } else if (r->model->family->rope.local) {
        if (amplitude != 1)
            r->obstacle = "an attention factor in the RoPE of the layers with a window";
    } else if (ignores_factor || field(r->plain, "rope_freq_base_swa", base) != base) {
        r->obstacle = "another RoPE for the layers with a window (rope.freq_base_swa)";
    }
}

/* Returns how many of a head's channels are turned. */
static uint64_t read_channels(tsr_gguf_reading *r)
{
    double head_dim = (double)r->model->dims.head_dim;
    uint64_t channels = tsr_json_get_count(r->plain, "rope_dimension_count", (uint64_t)head_dim);
    double share = (double)channels / head_dim;
    if (share * head_dim < (double)channels) /* transformers rounds the product down */
        share = nextafter(share, 1);
    bool may_be_partial = r->model->family->rope.partial;
    if (channels > MAX_CHANNELS || (may_be_partial ? share > 1 : share != 1))
        r->obstacle = tsr_format(r->sc, "RoPE on %" PRIu64 " channels of a head", channels);
    else if (may_be_partial)
        tsr_config_set(r->sc, r->model, "partial_rotary_factor", tsr_json_real(r->sc, share));
    return channels;
}

double tsr_gguf_yarn_growth(const tsr_gguf_reading *r)
{
    bool is_yarn = tsr_equal(tsr_json_get_text(r->plain, "rope_scaling_type"), "yarn");
    return is_yarn ? yarn_amplitude(field(r->plain, "rope_scaling_factor", 1)) - 1 : 0;
}

/* On text, the three axes of an image's positions are one, and a fourth stays at 0. */
static void read_sections(tsr_gguf_reading *r, size_t count)
{
    const tsr_json *sections = tsr_json_get(r->plain, "rope_dimension_sections");
    uint64_t widths[4] = {0};
    for (size_t i = 0; i < TSR_COUNT(widths); i++)
        tsr_json_as_count(tsr_json_at(sections, i), &widths[i]);
    uint64_t sum = widths[0] + widths[1] + widths[2];
    if (r->architecture->mrope ? widths[3] || sum < count : sum && r->architecture->is_tentative)
        r->obstacle = "RoPE in sections that its family lacks (rope.dimension_sections)";
}

/* Some families are scaled unless their config says otherwise. */
static void set_config_scaling(tsr_gguf_reading *r, tsr_json *scaling)
{
    if (scaling)
        TSR_EACH_MEMBER(member, r->scaling)
            tsr_json_set(r->sc, scaling, member.key, member.value);
    if (tsr_config_has_default(r->model, "rope_parameters") || has_one_base(r->architecture))
        tsr_config_set(r->sc, r->model, "rope_scaling", scaling);
    else if (scaling)
        tsr_json_set(r->sc, r->model->config, "rope_scaling", scaling);
}

bool tsr_gguf_rope_read(tsr_gguf_reading *r)
{
    tsr_scope *sc = r->sc;
    size_t tensors = 0;
    TSR_EACH(const tsr_entry, entry, r->stored)
        tensors += tsr_is_one_of(entry->name, TSR_ROPE_TENSORS);
    if (!tensors && !r->model->family->rope.used)
        return true;
    size_t count = read_channels(r) / 2;
    read_sections(r, count);
    if (r->obstacle)
        return true;
    const float *divisors, *lists[2];
    if (!load_floats(sc, tsr_table_get(r->stored, FREQUENCIES), count, &divisors) ||
        !load_floats(sc, tsr_table_get(r->stored, longrope_lists[0].tensor), count, &lists[0]) ||
        !load_floats(sc, tsr_table_get(r->stored, longrope_lists[1].tensor), count, &lists[1]))
        return false;

    const char *type = tsr_json_get_text(r->plain, "rope_scaling_type"),
               *kinds = r->architecture->rope_tensors;
    double given = field(r->plain, "rope_scaling_factor", field(r->plain, "rope_scale_linear", 1)),
           factor = tsr_equal(type, "none") ? 1 : given,
           amplitude = field(r->plain, "rope_scaling_attn_factor", 1);
    uint64_t original = tsr_json_get_count(r->plain, "rope_scaling_original_context_length", 0);
    original = original ? original : r->model->dims.positions;
    if (r->architecture->window_period)
        compare_windowed_layers(r, factor != given, amplitude);
    tsr_json *scaling = NULL;
    if (type && !tsr_is_one_of(type, "none linear yarn longrope")) {
        r->obstacle = tsr_format(sc, "RoPE scaling of the type %s", type);
    } else if (!tensors && (tsr_equal(type, "yarn") || amplitude == 1)) {
        scaling = scaling_of_keys(r, tsr_equal(type, "yarn"), factor, count, original, amplitude);
    } else if (tensors == 1 && divisors && factor == 1 && amplitude == 1 &&
               tsr_is_one_of("llama3", kinds)) {
        scaling = scaling_of_divisors(r, divisors, count);
    } else if (tensors == 2 && lists[0] && lists[1] && factor == 1 &&
               tsr_is_one_of("longrope", kinds)) {
        scaling = scaling_of_lists(r, lists, count, original, amplitude);
    } else {
        r->obstacle = "RoPE scaling of a kind that transformers lacks";
    }
    set_config_scaling(r, scaling);
    return true;
}

/* ---- Writing -------------------------------------------------------------------------------- */

typedef struct {
    tsr_scope *sc;
    const tsr_model *model;
    const tsr_rope_spec *rope;
    tsr_gguf *keys;
    tsr_table *stored;
} writer;

static bool cannot(const writer *w, const char *what)
{
    return tsr_gguf_cannot_have(w->sc, w->model, what);
}

/* The source's own tensor is kept if it says the same. */
static bool add_divisors(const writer *w, const char *name, const float *divisors)
{
    tsr_table before = tsr_gguf_stored(w->sc, w->model);
    const float *old;
    if (!load_floats(w->sc, tsr_table_get(&before, name), w->rope->half, &old))
        return false;
    for (size_t i = 0; i < w->rope->half; i++)
        if (!(isfinite(divisors[i]) && divisors[i] > 0))
            return tsr_fail(w->sc, "bad-config", w->model->path,
                            "the config's RoPE scaling gives no positive factor for frequency %zu",
                            i);
    tsr_table_add(
        w->sc, w->stored, name,
        tsr_tensor_memory(w->sc, TSR_F32, TSR_VECTOR(w->rope->half),
                          old && are_close(old, divisors, w->rope->half) ? old : divisors));
    return true;
}

static void set_scaling(const writer *w, double amplitude)
{
    const tsr_rope_spec *rope = w->rope;
    tsr_gguf_set_text(w->sc, w->keys, "rope.scaling.type", rope->scaling_name);
    if (rope->scaling != TSR_ROPE_LONGROPE)
        tsr_gguf_set_real(w->sc, w->keys, "rope.scaling.factor", rope->factor);
    if (rope->scaling != TSR_ROPE_LINEAR)
        tsr_gguf_set_count(w->sc, w->keys, "rope.scaling.original_context_length",
                           (uint64_t)rope->original);
    if (!is_close(amplitude, 1))
        tsr_gguf_set_real(w->sc, w->keys, "rope.scaling.attn_factor", amplitude);
}

/* llama.cpp applies the usual amplitude by itself, and the key is a factor on top. */
static bool write_yarn(const writer *w)
{
    const tsr_rope_spec *rope = w->rope;
    const tsr_architecture *architecture = tsr_architecture_of(w->model->family);
    bool is_published_so = tsr_equal(architecture->name, "gpt-oss");
    if (rope->beta_fast != 32 || rope->beta_slow != 1 || !(rope->truncate || is_published_so))
        return cannot(w, "YaRN with a beta_fast, beta_slow or truncate of its own");
    if (!rope->truncate)
        tsr_warn(w->sc, "cannot-express", w->model->path,
                 "llama.cpp rounds the ends of YaRN's ramp, as in every gpt-oss that it runs, so a "
                 "few slow channels turn at a slightly other rate than with truncate off");
    double usual = yarn_amplitude(rope->factor);
    if (!is_close(rope->amplitude, usual) && w->model->family->rope.local &&
        !has_one_base(architecture))
        return cannot(w, "an attention_factor for only the layers without a window");
    set_scaling(w, rope->amplitude / usual);
    return true;
}

static bool write_longrope(const writer *w)
{
    const double *lists[] = {w->rope->short_factors, w->rope->long_factors};
    set_scaling(w, w->rope->amplitude);
    for (size_t i = 0; i < TSR_COUNT(lists); i++) {
        float *divisors = TSR_ARRAY(w->sc, float, w->rope->half);
        for (size_t k = 0; lists[i] && k < w->rope->half; k++)
            divisors[k] = (float)lists[i][k];
        if (!add_divisors(w, longrope_lists[i].tensor, divisors))
            return false;
    }
    return true;
}

static bool write_scaling(const writer *w)
{
    const tsr_rope_spec *rope = w->rope;
    switch (rope->scaling) {
    case TSR_ROPE_UNSCALED:
    case TSR_ROPE_DYNAMIC: return true; /* which sets in only past the context length */
    case TSR_ROPE_LINEAR: set_scaling(w, 1); return true;
    case TSR_ROPE_YARN: return write_yarn(w);
    default: break;
    }
    if (!tsr_is_one_of(rope->scaling_name, tsr_architecture_of(w->model->family)->rope_tensors))
        return cannot(w, tsr_format(w->sc, "%s RoPE scaling", rope->scaling_name));
    if (rope->scaling == TSR_ROPE_LONGROPE)
        return write_longrope(w);
    return add_divisors(w, FREQUENCIES, llama3_divisors(w->sc, rope));
}

/* The config's where they lie in runs. Interleaved ones must be even, or llama.cpp leaves the last
 * frequencies of a text to its fourth axis. A GGUF source keeps its own. */
static void write_sections(const tsr_gguf_writing *w, uint64_t count)
{
    uint64_t even[4] = {(count + 2) / 3, (count + 1) / 3, count / 3}, stated[4] = {0};
    const tsr_json *config = tsr_decoder_config(w->model),
                   *list = tsr_json_get(tsr_json_get(config, "rope_scaling"), "mrope_section");
    list = list ? list : tsr_json_get(tsr_json_get(config, "rope_parameters"), "mrope_section");
    for (size_t i = 0; i < 3; i++)
        tsr_json_as_count(tsr_json_at(list, i), &stated[i]);
    bool holds =
        w->architecture->mrope == TSR_MROPE_IN_RUNS && stated[0] + stated[1] + stated[2] == count;
    if (!tsr_gguf_origin(w->model))
        tsr_gguf_set_list(w, "rope.dimension_sections", TSR_GGUF_I32, holds ? stated : even, 4);
}

bool tsr_gguf_rope_write(const tsr_gguf_writing *w)
{
    tsr_scope *sc = w->sc;
    const tsr_model *model = w->model;
    if (!model->family->rope.used)
        return true;
    uint64_t channels = tsr_config_rope_channels(model);
    if (channels % 2 || !channels || channels > MAX_CHANNELS)
        return tsr_gguf_cannot_have(sc, model,
                                    tsr_format(sc, "RoPE on %" PRIu64 " channels", channels));
    tsr_gguf_set_count(sc, w->keys, "rope.dimension_count", channels);
    if (w->architecture->mrope)
        write_sections(w, channels / 2);
    if (tsr_config_local_rope_scaling(sc, model))
        return tsr_gguf_cannot_have(sc, model, "RoPE scaling for the layers with a window");
    tsr_rope_spec rope = *tsr_rope_of(sc, model);
    if (has_one_base(w->architecture) && tsr_config_window_in_use(model) &&
        tsr_config_real(model, "rope_local_base_freq", 0) != rope.base)
        return tsr_gguf_cannot_have(sc, model, "another rope_theta for the layers with a window");
    rope.factor = rope.factor != 0 ? rope.factor : 1;
    return write_scaling(&(writer){sc, model, &rope, w->keys, w->stored});
}
