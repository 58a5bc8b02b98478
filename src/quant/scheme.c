/* Choosing a scheme within what loaders take, and packing weights by it. */
#include "quant/scheme.h"

#include <strings.h>

#include "base/checked.h"
#include "base/context.h"
#include "model/config.h"
#include "quant/packed/formats.h"

enum { MOST_CPU_GROUP_SIZE = 256 };

static const struct {
    const char *option;
    const tsr_encoding *encoding;
    tsr_store_fn *store;
    tsr_describe_fn *describe;
    uint64_t most_group_size; /* their kernels take powers of two from 16 to this; 0: any size */
} formats[] = {
    [TSR_COMPRESSED_TENSORS] = {"compressed-tensors", &tsr_compressed_tensors,
                                tsr_compressed_tensors_store, tsr_compressed_tensors_describe, 0},
    [TSR_GPTQ] = {"gptq", &tsr_gptq, tsr_gptq_store, tsr_gptq_describe, 1024},
    [TSR_AWQ] = {"awq", &tsr_awq, tsr_awq_store, tsr_awq_describe, 128},
};

const tsr_encoding *tsr_scheme_encoding(const tsr_scheme *scheme)
{
    return formats[scheme->format].encoding;
}

/* ---- The options ---------------------------------------------------------------------------- */

bool tsr_is_scheme(const char *type)
{
    return type && (*type == 'w' || *type == 'W') && type[1] && strchr("2348", type[1]) &&
           (!strcasecmp(type + 2, "a16") || !strcasecmp(type + 2, "a16_asym"));
}

/* TSR_COUNT(formats) if it is none of them. */
static size_t format_named(const char *name)
{
    size_t format = 0;
    while (name && format < TSR_COUNT(formats) && strcasecmp(name, formats[format].option) != 0)
        format++;
    return format;
}

bool tsr_scheme_is_asked_for(const tsr_write_options *options)
{
    return options->dtype ? tsr_is_scheme(options->dtype)
                          : options->format && format_named(options->format) < TSR_COUNT(formats);
}

tsr_scheme tsr_scheme_of(const tsr_write_options *options)
{
    tsr_scheme_format format = (tsr_scheme_format)format_named(options->format);
    const char *type = options->dtype;
    return (tsr_scheme){.format = format,
                        .bits = type ? (unsigned)(type[1] - '0') : 0,
                        .group_size = options->group_size > 0 ? (uint64_t)options->group_size : 0,
                        .symmetric = format != TSR_AWQ && !(type && strchr(type, '_')),
                        .least_zero = format == TSR_GPTQ,
                        .outer = options->pure};
}

static bool takes_group_size(const tsr_scheme *scheme)
{
    uint64_t size = scheme->group_size, most = formats[scheme->format].most_group_size;
    return !size || !most || (size >= 16 && size <= most && !(size & (size - 1)));
}

static bool check_format(tsr_scope *sc, const tsr_scheme *scheme, const char *code)
{
    const char *name = tsr_scheme_encoding(scheme)->name;
    if (scheme->format == TSR_AWQ && scheme->bits && scheme->bits != 4)
        return tsr_fail(sc, code, NULL,
                        "AWQ's loaders read only 4 bits, not %u" TSR_FIX
                        "choose w4a16, or --format gptq or compressed-tensors",
                        scheme->bits);
    if (!takes_group_size(scheme))
        return tsr_fail(sc, code, NULL,
                        "%s's loaders take groups of a power of two from 16 to %" PRIu64
                        ", not of %" PRIu64 TSR_FIX
                        "choose another --group-size, or --format compressed-tensors",
                        name, formats[scheme->format].most_group_size, scheme->group_size);
    return !scheme->outer || scheme->format == TSR_COMPRESSED_TENSORS ||
           tsr_fail(sc, code, NULL,
                    "--pure would quantise the head, which transformers does not "
                    "read in %s" TSR_FIX "leave it out, or choose --format compressed-tensors",
                    name);
}

bool tsr_scheme_options_check(tsr_scope *sc, const tsr_write_options *options)
{
    const char *format = options->format, *type = options->dtype;
    bool is_ours = format && format_named(format) < TSR_COUNT(formats);
    if (format && !is_ours && strcasecmp(format, "gguf") != 0)
        return tsr_fail(sc, "usage", NULL,
                        "%s is not a format that Tonsor writes" TSR_FIX
                        "choose gguf, compressed-tensors, gptq or awq",
                        format);
    bool is_fp8 = type && tsr_dtype_parse(type) == TSR_F8_E4M3;
    bool fits =
        is_fp8 ? format_named(format) == TSR_COMPRESSED_TENSORS : is_ours == tsr_is_scheme(type);
    if (format && type && !fits)
        return tsr_fail(sc, "usage", NULL,
                        "%s is not a type of the %s format" TSR_FIX
                        "w2a16, w3a16, w4a16 and w8a16 go with compressed-tensors, gptq and awq, "
                        "fp8 with the first, and llama.cpp's types with gguf",
                        type, format);
    if (options->group_size < -1)
        return tsr_fail(sc, "usage", NULL, "the group size must be positive, or -1 for whole rows");
    if (!tsr_scheme_is_asked_for(options))
        return !options->group_size ||
               tsr_fail(sc, "usage", NULL,
                        "--group-size applies only to w2a16, w3a16, w4a16 and w8a16");
    if (options->imatrix)
        return tsr_fail(sc, "usage", NULL,
                        "--imatrix applies only to GGUF's types" TSR_FIX
                        "to use data in this format, run `tonsor quantize`");
    tsr_scheme scheme = tsr_scheme_of(options);
    return check_format(sc, &scheme, "usage");
}

/* ---- Which tensors -------------------------------------------------------------------------- */

/* Whether loaders can take the tensor in integers, if its sizes allow. transformers 5
 * takes only floats for an embedding, and so for a tied head. */
static bool is_wanted(const tsr_scheme *scheme, const tsr_model *model, const tsr_entry *entry)
{
    tsr_tensor_id id = tsr_model_identify(model, entry->name);
    if (!tsr_equal(id.suffix, "weight") || entry->tensor->shape.rank != 2 ||
        !entry->tensor->count || tsr_module_rank(id.spec) != 2)
        return false;
    if (model->family->transposed && (id.spec->role == TSR_ATTN_OUT || id.spec->role == TSR_DOWN))
        return false;
    if (id.in_block)
        return tsr_is_block_linear(id);
    return scheme->outer && id.spec->role == TSR_HEAD && !tsr_model_is_tied(model);
}

static bool is_transposed(const tsr_model *model, const char *name)
{
    return tsr_is_transposed(tsr_model_identify(model, name));
}

/* GPTQ's and AWQ's loaders want whole words along both axes. */
bool tsr_scheme_takes(const tsr_scheme *scheme, const tsr_model *model, const tsr_entry *entry)
{
    if (!is_wanted(scheme, model, entry))
        return false;
    const uint64_t *dims = entry->tensor->shape.dims;
    uint64_t inputs = dims[!is_transposed(model, entry->name)];
    bool fills_words = dims[0] * scheme->bits % 32 == 0 && dims[1] * scheme->bits % 32 == 0;
    return (!scheme->group_size || inputs % scheme->group_size == 0) &&
           (fills_words || scheme->format == TSR_COMPRESSED_TENSORS);
}

typedef struct {
    uint64_t taken_weights;
    tsr_strings left;       /* that are wanted and not taken */
    const tsr_entry *first; /* of those */
    bool has_experts, leaves_experts;
} coverage;

static coverage coverage_of(tsr_scope *sc, const tsr_scheme *scheme, const tsr_model *model)
{
    coverage c = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        bool is_expert = tsr_model_identify(model, entry->name).group == TSR_GROUP_EXPERTS;
        c.has_experts |= is_expert;
        if (tsr_scheme_takes(scheme, model, entry)) {
            c.taken_weights += entry->tensor->count;
        } else if (is_wanted(scheme, model, entry)) {
            TSR_PUSH(sc, &c.left, entry->name);
            c.first = c.first ? c.first : entry;
            c.leaves_experts |= is_expert;
        }
    }
    return c;
}

/* The largest of the usual sizes that takes as much as any does. */
static uint64_t default_group_size(tsr_scope *sc, tsr_scheme scheme, const tsr_model *model)
{
    scheme.group_size = TSR_LEAST_USUAL_GROUP_SIZE;
    uint64_t most = coverage_of(sc, &scheme, model).taken_weights;
    scheme.group_size = TSR_USUAL_GROUP_SIZE;
    while (coverage_of(sc, &scheme, model).taken_weights < most)
        scheme.group_size /= 2;
    return scheme.group_size;
}

/* ---- What loaders take ---------------------------------------------------------------------- */

static bool refuse(tsr_scope *sc, const tsr_model *model, const tsr_scheme *scheme, const char *why,
                   const char *fix)
{
    return tsr_fail(sc, "cannot-express", model->path,
                    "cannot write this model as %s: %s" TSR_FIX "%s",
                    tsr_scheme_encoding(scheme)->name, why, fix);
}

static bool check_modules(tsr_scope *sc, const tsr_model *model, const tsr_scheme *scheme)
{
    if (!model->family)
        return refuse(sc, model, scheme,
                      tsr_format(sc,
                                 "it is %s, so Tonsor cannot tell which of its matrices loaders "
                                 "take for linear layers",
                                 tsr_model_type(model)),
                      "use a quantiser that runs the model's own code");
    if (model->family->transposed && scheme->format != TSR_GPTQ)
        return refuse(sc, model, scheme,
                      "its layers are Conv1D, which that format's loaders pass over",
                      "choose --format gptq");
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (tsr_model_identify(model, entry->name).group == TSR_GROUP_STACKED &&
            entry->tensor->shape.rank == 3)
            return refuse(
                sc, model, scheme,
                tsr_format(sc,
                           "%s stacks its experts, and transformers cannot load such a stack "
                           "in integers",
                           entry->name),
                "write GGUF, whose types hold stacks");
    return true;
}

static bool check_coverage(tsr_scope *sc, const tsr_model *model, const tsr_scheme *scheme,
                           bool is_size_given)
{
    coverage c = coverage_of(sc, scheme, model);
    if (c.has_experts && (scheme->format != TSR_COMPRESSED_TENSORS || !scheme->symmetric))
        return refuse(sc, model, scheme,
                      "transformers stacks experts as it loads them, and can do so only from "
                      "compressed-tensors without zero points",
                      "choose that format, and a type that does not end in _asym");
    if (!c.first)
        return c.taken_weights ||
               refuse(sc, model, scheme, "it has no linear layer", "choose another --dtype");

    const char *sizes = tsr_format(
        sc, "%s has shape %s, which does not divide into %s%s", c.first->name,
        tsr_shape_text(sc, c.first->tensor->shape),
        scheme->group_size ? tsr_format(sc, "groups of %" PRIu64 " inputs", scheme->group_size)
                           : "rows",
        scheme->format == TSR_COMPRESSED_TENSORS ? "" : " and words of 32 bits");
    const char *fix =
        "--group-size -1 --format compressed-tensors fits any shape, with a scale for each row";
    tsr_scheme usual = *scheme;
    usual.group_size = default_group_size(sc, usual, model);
    if (is_size_given && coverage_of(sc, &usual, model).taken_weights > c.taken_weights)
        return refuse(sc, model, scheme, sizes,
                      tsr_format(sc, "choose --group-size %" PRIu64, usual.group_size));
    if (!c.taken_weights || c.leaves_experts)
        return refuse(sc, model, scheme, sizes, fix);
    tsr_warn(sc, "no-smaller", model->path, "%zu matrices stay in floats: %s" TSR_FIX "%s",
             c.left.count, sizes, fix);
    return true;
}

bool tsr_scheme_fit(tsr_scope *sc, const tsr_model *model, const tsr_write_options *options,
                    tsr_scheme *scheme)
{
    if (!check_format(sc, scheme, "cannot-express") || !check_modules(sc, model, scheme))
        return false;
    tsr_dtype dtype = tsr_model_dtype(model);
    scheme->scale_dtype = scheme->format != TSR_COMPRESSED_TENSORS ? TSR_F16
                          : dtype == TSR_F16 || dtype == TSR_BF16  ? dtype
                                                                   : TSR_F32;
    if (!options->group_size)
        scheme->group_size = default_group_size(sc, *scheme, model);
    if (!check_coverage(sc, model, scheme, options->group_size != 0))
        return false;
    if (!options->group_size && scheme->group_size != TSR_USUAL_GROUP_SIZE)
        tsr_note(sc, "assumed", model->path,
                 "the usual groups of %d inputs do not divide this model's widths, so they have "
                 "%" PRIu64,
                 TSR_USUAL_GROUP_SIZE, scheme->group_size);
    if (scheme->format != TSR_COMPRESSED_TENSORS && scheme->bits == 4 &&
        (scheme->group_size < TSR_LEAST_USUAL_GROUP_SIZE ||
         scheme->group_size > MOST_CPU_GROUP_SIZE))
        tsr_warn(sc, "cannot-express", NULL,
                 "on a CPU, transformers' default 4-bit kernel takes only groups of %d to %d "
                 "inputs" TSR_FIX
                 "load the result there with backend=\"%s\" in its quantization_config",
                 TSR_LEAST_USUAL_GROUP_SIZE, MOST_CPU_GROUP_SIZE,
                 scheme->format == TSR_AWQ ? "torch_awq" : "torch");
    if (model->family->transposed)
        tsr_warn(sc, "no-smaller", model->path,
                 "both c_proj of each block stay in floats, since transformers 5 cannot load this "
                 "family otherwise" TSR_FIX "GGUF takes them too");
    if (options->pure && tsr_model_is_tied(model))
        tsr_warn(sc, "no-smaller", model->path,
                 "the head is tied to the embedding, which transformers loads only in floats, so "
                 "--pure changes nothing");
    return true;
}

bool tsr_scheme_choose(tsr_scope *sc, const tsr_model *model, const tsr_write_options *options,
                       tsr_scheme *scheme)
{
    if (!tsr_scheme_options_check(sc, options))
        return false;
    *scheme = tsr_scheme_of(options);
    return tsr_scheme_fit(sc, model, options, scheme);
}

/* ---- Packing -------------------------------------------------------------------------------- */

const tsr_tensor *tsr_scheme_store(tsr_scope *sc, const tsr_scheme *scheme, const tsr_model *model,
                                   const char *name, tsr_grouped integers)
{
    tsr_parts parts = tsr_parts_new(sc, model, tsr_scheme_encoding(scheme), name);
    formats[scheme->format].store(&parts, scheme, &integers);
    return tsr_parts_linear(&parts, tsr_parts_decode(&parts, integers));
}

const tsr_tensor *tsr_scheme_pack(tsr_scope *sc, const tsr_scheme *scheme, const tsr_model *model,
                                  const char *name, tsr_integers integers)
{
    return tsr_scheme_store(
        sc, scheme, model, name,
        (tsr_grouped){.codes = integers.codes,
                      .bits = scheme->bits,
                      .group_size =
                          scheme->group_size ? scheme->group_size : integers.codes->shape.dims[1],
                      .scales = tsr_tensor_cast(sc, integers.scales, scheme->scale_dtype, name),
                      .zeros = integers.zeros});
}

const tsr_tensor *tsr_scheme_round(tsr_scope *sc, const tsr_scheme *scheme, const tsr_model *model,
                                   const tsr_entry *entry)
{
    const tsr_tensor *values = entry->tensor;
    values = is_transposed(model, entry->name) ? tsr_tensor_transpose(sc, values) : values;
    values = tsr_tensor_cast(sc, values, TSR_F32, entry->name);
    return tsr_scheme_pack(sc, scheme, model, entry->name,
                           tsr_round_groups(sc, scheme, values, entry->name));
}

void tsr_scheme_write_config(tsr_scope *sc, tsr_model *model, const tsr_scheme *scheme)
{
    tsr_json *config = tsr_json_object(sc);
    formats[scheme->format].describe(sc, model, scheme, config);
    tsr_model_forget_quantizer(model);
    tsr_config_set(sc, model, "quantization_config", config);
}
