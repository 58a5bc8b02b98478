/* Which type each tensor gets in a GGUF file, and giving it that type. */
#include "layout/gguf/tensors.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/path.h"
#include "base/utf8.h"
#include "layout/gguf/importance.h"
#include "layout/gguf/mix.h"
#include "quant/blocks.h"

#define HEAD "output.weight"

/* ---- Choosing ------------------------------------------------------------------------------- */

/* What a tensor would get, and what it gets instead if its rows are not whole blocks of that. */
typedef struct {
    tsr_dtype wanted, given;
} choice;

/* llama.cpp computes with vectors and convolutions only in f32. The others are small, and
 * sensitive. */
static bool stays_f32(tsr_tensor_id id, const tsr_tensor *t)
{
    tsr_role role = id.spec ? id.spec->role : TSR_NO_ROLE;
    return t->shape.rank < 2 || tsr_equal(id.suffix, "bias") || role == TSR_DELTA_CONV ||
           role == TSR_ROUTER || role == TSR_SHARED_ROUTER || role == TSR_POSITIONS;
}

static tsr_dtype wanted_by_mix(const tsr_model *model, const tsr_write_options *options,
                               tsr_tensor_id id, size_t piece, bool embedding_is_head)
{
    const tsr_architecture *architecture = tsr_architecture_of(model->family);
    const char *module = tsr_gguf_module(model, id.spec, piece);
    tsr_mix_matrix matrix = {&model->dims,
                             architecture ? architecture->name : NULL,
                             options->imatrix != NULL,
                             embedding_is_head && tsr_ends_with(module, "token_embd") ? "output"
                                                                                      : module,
                             id.layer,
                             model->dims.layers};
    /* Values are counted as they come, and some of Gemma 4's blocks have none. */
    for (uint64_t layer = 0; id.spec->role == TSR_V && layer < model->dims.layers; layer++) {
        bool lacks = !tsr_module_is_in(model, id.spec, layer) && !model->dims.delta.taps;
        matrix.layers -= lacks;
        matrix.layer -= lacks && layer < id.layer;
    }
    return tsr_mix_choose(tsr_mix_named(options->dtype), &matrix);
}

/* For one of a tensor's pieces, with rows of that length. */
static choice choose(const tsr_model *model, const tsr_write_options *options, tsr_tensor_id id,
                     size_t piece, const tsr_tensor *t, uint64_t columns, bool embedding_is_head)
{
    if (stays_f32(id, t))
        return (choice){TSR_F32, TSR_F32};
    const tsr_mix *mix = tsr_mix_named(options->dtype);
    if (!mix || !id.spec || !tsr_gguf_module(model, id.spec, 0) ||
        id.spec->role == TSR_PLE_PROJECTION) {
        tsr_dtype dtype = options->dtype && !mix ? tsr_dtype_parse(options->dtype) : TSR_NO_DTYPE;
        return (choice){dtype, dtype};
    }
    tsr_dtype wanted =
        options->pure ? mix->dtype : wanted_by_mix(model, options, id, piece, embedding_is_head);
    tsr_dtype given = tsr_mix_fall_back(wanted, columns);
    /* Q8_0 is asked for to lose next to nothing, and f16 would lose the range of bf16. */
    bool stays_bf16 = given == TSR_F16 && t->dtype == TSR_BF16 && mix->dtype == TSR_Q8_0;
    return (choice){wanted, stays_bf16 ? TSR_BF16 : given};
}

tsr_dtype *tsr_gguf_types(tsr_scope *sc, const tsr_model *model, const tsr_write_options *options)
{
    tsr_dtype *types = TSR_ARRAY(sc, tsr_dtype, model->tensors.count);
    bool is_head = tsr_model_is_tied(model) || !tsr_model_outer(sc, model, TSR_HEAD);
    for (size_t i = 0; i < model->tensors.count; i++) {
        const tsr_entry *entry = &model->tensors.at[i];
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (id.spec && id.spec->role == TSR_KV_UP)
            continue; /* whose keys are transposed, so that no blocks of its rows would do */
        size_t piece =
            id.spec && id.spec->role == TSR_QKV && tsr_gguf_module(model, id.spec, 2) ? 2 : 0;
        types[i] = choose(model, options, id, piece, entry->tensor,
                          id.spec ? tsr_gguf_block_run(model, id) : 0, is_head)
                       .given;
    }
    return types;
}

tsr_choice tsr_gguf_choose(const tsr_model *model, const tsr_request *request,
                           const tsr_entry *entry)
{
    (void)model;
    (void)request;
    return (tsr_choice){.may_keep = !tsr_is_codes(entry)};
}

/* ---- Applying ------------------------------------------------------------------------------- */

typedef struct {
    tsr_scope *sc;
    const tsr_model *model;
    const tsr_write_options *options;
    const tsr_imatrix *imatrix;   /* or NULL */
    tsr_table before;             /* the source's tensors, if it is GGUF */
    const tsr_tensor *last_gains; /* of the norm before the head */
    bool embedding_is_head;
    bool is_judged; /* its blocks were made before saving, and what has none must stay as it is */

    /* What there is to tell. */
    bool decoded;                         /* some that were in blocks have been changed */
    bool requantised;                     /* some that were in blocks are put into blocks anew */
    tsr_strings kept;                     /* matrices that have the wanted type already */
    tsr_strings stood_in;                 /* those that get blocks of 32 for those of 256 */
    tsr_strings unquantised;              /* and those that get none */
    uint64_t new_values[TSR_DTYPE_COUNT]; /* in blocks that were made before saving */
} typing;

static bool is_in_source(const tsr_model *model, const tsr_tensor *t)
{
    for (size_t i = 0; t->file && i < model->containers.count; i++)
        if (tsr_equal(t->file->path, model->containers.at[i]->path))
            return true;
    return false;
}

/* Whether it is blocks, and not the source's own in another order. */
static bool is_new_blocks(const tsr_model *model, const tsr_tensor *t)
{
    if (!tsr_dtype_is_blocks(t->dtype))
        return false;
    while (t->input_count && t->inputs[0]->dtype == t->dtype)
        t = t->inputs[0];
    return !is_in_source(model, t);
}

static bool comes_from_blocks(const tsr_tensor *t)
{
    bool does = tsr_dtype_is_blocks(t->dtype);
    for (size_t i = 0; !does && i < t->input_count; i++)
        does = comes_from_blocks(t->inputs[i]);
    return does;
}

/* Bytes of zeros are values of zero in every type that Tonsor decodes. */
static const tsr_tensor *as_it_is(typing *y, const tsr_entry *entry)
{
    const tsr_tensor *t = tsr_tensor_stored(entry->tensor),
                     *old = tsr_table_get(&y->before, entry->name);
    if (!old || !tsr_dtype_is_blocks(old->dtype) || tsr_dtype_is_blocks(t->dtype))
        return t;
    if (tsr_tensor_is_zeros(t) && tsr_shape_equal(t->shape, tsr_tensor_value_shape(old)))
        return tsr_tensor_zeros(y->sc, old->dtype, old->shape);
    /* Or else it is another block's, renumbered. */
    y->decoded |= !tsr_tensor_extent(t, &(uint64_t){0}) || !is_in_source(y->model, t);
    return t;
}

/* An imatrix seldom has the head. The guess takes GPT-2's Q5_K_M to a third of its divergence. */
static const tsr_tensor *importance_of(const typing *y, const char *name, tsr_dtype dtype)
{
    const tsr_table *sums = y->imatrix ? &y->imatrix->sums : &(tsr_table){0};
    const tsr_tensor *own = tsr_table_get(sums, name), *heads = tsr_table_get(sums, HEAD);
    if (own || !tsr_equal(name, y->embedding_is_head ? "token_embd.weight" : HEAD))
        return own;
    return heads || dtype == TSR_Q8_0 ? heads : tsr_imatrix_guess(y->sc, y->last_gains);
}

static const tsr_tensor *typed(typing *y, const tsr_entry *entry)
{
    const tsr_model *model = y->model;
    const tsr_tensor *t = entry->tensor, *stored = tsr_tensor_stored(t);
    if (!model->family)
        return as_it_is(y, entry);
    size_t piece = 0;
    tsr_tensor_id id = tsr_gguf_identify_piece(model, entry->name, &piece);
    choice c = choose(model, y->options, id, piece, t, t->shape.dims[t->shape.rank - 1],
                      y->embedding_is_head);
    if (!tsr_dtype_is_wide_float(c.wanted) && is_new_blocks(model, stored)) {
        y->new_values[stored->dtype] += t->count;
        return stored;
    }
    if ((tsr_gguf_origin(model) && !y->options->dtype && t->shape.rank >= 2) ||
        (y->is_judged && id.spec && id.spec->role == TSR_KV_UP && tsr_mix_named(y->options->dtype)))
        return as_it_is(y, entry);
    if (c.given != c.wanted)
        TSR_PUSH(y->sc, tsr_dtype_is_blocks(c.given) ? &y->stood_in : &y->unquantised, entry->name);
    if (!c.given) {
        y->decoded |= comes_from_blocks(t);
        return t;
    }
    if (!tsr_dtype_is_blocks(c.given))
        return tsr_tensor_dequantize(y->sc, t, c.given, entry->name);
    if (stored->dtype == c.given) {
        TSR_PUSH(y->sc, &y->kept, entry->name);
        return stored;
    }
    /* A cut may have decoded it already. */
    const tsr_tensor *old = tsr_table_get(&y->before, entry->name);
    y->requantised |=
        comes_from_blocks(t) || (old && tsr_dtype_is_blocks(old->dtype) && !tsr_tensor_is_zeros(t));
    return tsr_tensor_stored(
        tsr_blocks_encode(y->sc, t, c.given, importance_of(y, entry->name, c.given), entry->name));
}

static void tell(const typing *y)
{
    tsr_scope *sc = y->sc;
    if (y->stood_in.count)
        tsr_note(sc, "no-smaller", NULL,
                 "the K types and iq4_xs need rows that are a multiple of 256 long, so these get "
                 "the larger types that llama-quantize falls back on: %s",
                 tsr_join_some(sc, &y->stood_in));
    if (y->unquantised.count)
        tsr_warn(sc, "no-smaller", NULL,
                 "blocks need rows that are a multiple of 32 long, so these stay in 16 bits: %s",
                 tsr_join_some(sc, &y->unquantised));
    if (y->kept.count && y->imatrix)
        tsr_warn(sc, "no-change", NULL,
                 "these have the wanted type already, and are copied without regard to the "
                 "imatrix: %s" TSR_FIX "start from the model in 16 bits",
                 tsr_join_some(sc, &y->kept));
    if (y->requantised)
        tsr_warn_of_requantising(sc, y->model);
    if (y->decoded)
        tsr_warn(
            sc, "dequantized", NULL,
            "the quantised matrices that have changed are written in f32" TSR_FIX
            "quantise the result with `tonsor quantize`, or a cut with a --dtype such as q8_0");
}

/* The one that was asked for, or else that of most values; NULL if the source's stands. */
static const char *file_type(const typing *y)
{
    tsr_dtype most = TSR_NO_DTYPE;
    for (tsr_dtype dtype = most; dtype < TSR_DTYPE_COUNT; dtype++)
        most = y->new_values[dtype] > y->new_values[most] ? dtype : most;
    if (y->options->dtype || most)
        return y->options->dtype ? y->options->dtype : tsr_dtypes[most].name;
    return tsr_gguf_origin(y->model) ? NULL : tsr_dtypes[tsr_model_dtype(y->model)].name;
}

/* As llama-quantize does, but without the folders of this machine. */
static void describe_imatrix(const typing *y, tsr_gguf *keys)
{
    const char *name = tsr_path_name(y->options->imatrix), *dataset = y->imatrix->dataset;
    tsr_gguf_set_text(y->sc, keys, "quantize.imatrix.file",
                      tsr_is_utf8(tsr_bytes_of(name)) ? name : "");
    tsr_gguf_set_text(y->sc, keys, "quantize.imatrix.dataset", dataset ? dataset : "");
    tsr_gguf_set_count(y->sc, keys, "quantize.imatrix.entries_count", y->imatrix->sums.count);
    tsr_gguf_set_count(y->sc, keys, "quantize.imatrix.chunks_count",
                       tsr_min(y->imatrix->chunks, UINT32_MAX));
}

bool tsr_gguf_apply_types(tsr_scope *sc, const tsr_model *model, const tsr_write_options *options,
                          tsr_table *stored, tsr_gguf *keys)
{
    typing y = {sc,
                model,
                options,
                .before = tsr_gguf_stored(sc, model),
                .last_gains = tsr_table_get(stored, "output_norm.weight"),
                .embedding_is_head = !tsr_table_get(stored, HEAD)};
    if (options->imatrix && !(y.imatrix = tsr_imatrix_open(sc, options->imatrix, model)))
        return false;
    TSR_EACH(const tsr_entry, entry, stored)
        y.is_judged |= is_new_blocks(model, tsr_tensor_stored(entry->tensor));
    TSR_EACH(tsr_entry, entry, stored)
        entry->tensor = typed(&y, entry);
    tell(&y);
    if (file_type(&y))
        tsr_gguf_set_file_type(sc, keys, file_type(&y));
    if (y.imatrix)
        describe_imatrix(&y, keys);
    return true;
}
