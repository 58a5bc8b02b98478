/* The numbered layers of a model of no known family: counting them, and comparing them with each
 * other and with the config. Hybrids do have unequal layers, so a difference is an error only for
 * the types that are known to have none; in any other, a single odd layer draws a warning. */
#include "model/config.h"

#include "base/checked.h"
#include "base/context.h"
#include "model/quantized.h"

enum { MAX_STACKS = 16, MAX_MISSING = 1000 };

/* Those that have tables come here when their tensors do not fit them (other_forms.c). */
#define UNIFORM_TYPES                                                                              \
    "bert roberta xlm-roberta camembert distilbert electra mpnet deberta deberta-v2 t5 mt5 bart "  \
    "mbart marian pegasus m2m_100 whisper vit deit dinov2 opt bloom gptj gpt_neo gpt_bigcode "     \
    "codegen falcon mpt phi olmo olmo2 stablelm starcoder2 cohere"

/* What comes before a layer's number. The second kind may follow a name, such as "bert.". */
#define PLAIN_STACKS "layers. h. model.layers. transformer.h. transformer.blocks."
#define NAMED_STACKS                                                                               \
    "encoder.layer. encoder.layers. encoder.block. decoder.layers. "                               \
    "decoder.block. transformer.layer."

typedef struct {
    const tsr_entry *first;
    const char *rest; /* of the name, after the layer's number */
    TSR_VEC(uint64_t) layers;
    const tsr_entry *other_shape;
} member;

typedef struct {
    const char *prefix;
    uint64_t layers; /* the highest number, plus one */
    TSR_VEC(member) members;
    tsr_map indices;
} stack;

typedef TSR_VEC(stack) stacks;

static bool is_uniform(const tsr_model *model)
{
    return tsr_is_one_of(tsr_model_type(model), UNIFORM_TYPES) &&
           !tsr_json_has(model->config, "auto_map"); /* which brings code of its own */
}

/* ---- Counting ------------------------------------------------------------------------------- */

static const char *first_count_key(const tsr_json *config, const char *const *keys)
{
    while (*keys && !tsr_json_get_count(config, *keys, 0))
        keys++;
    return *keys;
}

const char *tsr_layer_count_key(const tsr_json *config)
{
    static const char *const keys[] = {"num_hidden_layers", "n_layer",     "n_layers",
                                       "num_layers",        "block_count", NULL};
    return first_count_key(config, keys);
}

uint64_t tsr_prediction_layer_count(const tsr_json *config)
{
    static const char *const keys[] = {"num_nextn_predict_layers", "nextn_predict_layers",
                                       "num_mtp_layers",           "mtp_num_hidden_layers",
                                       "num_mtp_modules",          NULL};
    const char *key = first_count_key(config, keys);
    return key ? tsr_min(tsr_json_get_count(config, key, 0), TSR_MAX_LAYERS) : 0;
}

bool tsr_are_prediction_layers(const tsr_model *model, const tsr_json *config, uint64_t counted,
                               uint64_t stored)
{
    if (stored <= counted)
        return false;
    /* Each joins an embedding to a hidden state with this matrix, whatever the config says. */
    uint64_t joined = 0, layer;
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (tsr_ends_with(entry->name, ".eh_proj.weight") &&
            tsr_block_name_length(entry->name, &layer))
            joined += layer >= counted;
    return stored - counted <= (joined ? joined : tsr_prediction_layer_count(config));
}

uint64_t tsr_model_layer_count(tsr_scope *sc, const tsr_model *model)
{
    static const char *const parts[] = {"text_config", "llm_config", "language_config", "decoder"};
    static const char *const others[] = {"decoder_layers", "num_blocks", "depth", NULL};
    const tsr_model *text = tsr_config_text_part(sc, model);
    if (text && text->family)
        return tsr_config_count(text, "num_hidden_layers", 0);
    for (size_t i = 0; i <= TSR_COUNT(parts); i++) {
        const tsr_json *config =
            i < TSR_COUNT(parts) ? tsr_json_get(model->config, parts[i]) : model->config;
        const char *key = tsr_layer_count_key(config);
        key = key ? key : first_count_key(config, others);
        if (key)
            return tsr_json_get_count(config, key, 0);
    }
    uint64_t counts[2] = {0}, layer; /* of the language model, and of anything beside it */
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        uint64_t *count = &counts[tsr_match_any(entry->name, TSR_SIDE_STACKS)];
        if (tsr_block_name_length(entry->name, &layer) && layer < TSR_MAX_LAYERS)
            *count = tsr_max(*count, layer + 1);
    }
    return counts[0] ? counts[0] : counts[1];
}

/* ---- Gathering ------------------------------------------------------------------------------ */

static stack *stack_named(tsr_scope *sc, stacks *all, const char *name, size_t length)
{
    TSR_EACH(stack, s, all)
        if (strlen(s->prefix) == length && tsr_after(name, s->prefix))
            return s;
    char prefix[TSR_MAX_NAME_BYTES + 1] = "";
    memcpy(prefix, name, tsr_min(length, TSR_MAX_NAME_BYTES));
    if (all->count == MAX_STACKS || !(tsr_is_one_of(prefix, PLAIN_STACKS " " NAMED_STACKS) ||
                                      tsr_is_one_of(strchr(prefix, '.') + 1, NAMED_STACKS)))
        return NULL;
    TSR_PUSH(sc, all, (stack){.prefix = tsr_substring(sc, name, length)});
    return &all->at[all->count - 1];
}

static void add(tsr_scope *sc, stacks *all, const tsr_entry *entry)
{
    uint64_t layer = 0;
    size_t length = tsr_stack_name_length(entry->name, &layer);
    stack *s = length && length <= TSR_MAX_NAME_BYTES && layer < TSR_MAX_LAYERS
                   ? stack_named(sc, all, entry->name, length)
                   : NULL;
    if (!s)
        return;
    const char *rest = strchr(entry->name + length, '.') + 1;
    s->layers = tsr_max(s->layers, layer + 1);
    size_t index = tsr_map_add(sc, &s->indices, tsr_bytes_of(rest), s->members.count);
    if (index == s->members.count)
        TSR_PUSH(sc, &s->members, (member){.first = entry, .rest = rest});
    member *m = &s->members.at[index];
    TSR_PUSH(sc, &m->layers, layer);
    if (!tsr_shape_equal(entry->tensor->shape, m->first->tensor->shape))
        m->other_shape = entry;
}

/* ---- Checking ------------------------------------------------------------------------------- */

/* A model made of others gives each a config of its own, and the outer one counts only its own. */
static bool is_anothers(const tsr_model *model, const stack *s)
{
    bool has_parts = false;
    TSR_EACH_MEMBER(part, model->config)
        has_parts |= tsr_json_has(part.value, "num_hidden_layers");
    return has_parts && !tsr_is_one_of(s->prefix, PLAIN_STACKS);
}

static const char *count_key(const tsr_model *model, const stack *s)
{
    static const struct {
        const char *part, *key;
    } keys[] = {{"decoder.", "decoder_layers"},
                {"decoder.", "num_decoder_layers"},
                {"encoder.", "encoder_layers"},
                {"encoder.", "num_encoder_layers"},
                {"", "num_hidden_layers"},
                {"", "num_layers"},
                {"", "n_layers"},
                {"", "n_layer"}};
    for (size_t i = 0; i < TSR_COUNT(keys); i++)
        if (strstr(s->prefix, keys[i].part) && tsr_json_get_count(model->config, keys[i].key, 0))
            return keys[i].key;
    return NULL;
}

static bool check_count(tsr_scope *sc, const tsr_model *model, const stack *s, const char *key)
{
    uint64_t said = tsr_json_get_count(model->config, key, 0);
    if (said == s->layers)
        return true;
    bool counts_twice = tsr_json_get_count(model->config, "num_layers", 0) == s->layers;
    if (!is_uniform(model) &&
        (counts_twice || tsr_are_prediction_layers(model, model->config, said, s->layers)))
        return true;
    tsr_say(sc, is_uniform(model) ? TSR_ERROR : TSR_WARNING, "config-mismatch", model->path,
            "the config's %s is %" PRIu64 ", but the tensors under %s have %" PRIu64
            " layers; other loaders would %s" TSR_FIX
            "get the files that belong together or, if the tensors are right, pass --set "
            "%s=%" PRIu64,
            key, said, s->prefix, s->layers,
            said > s->layers ? "fill the rest with random values" : "drop the rest in silence", key,
            s->layers);
    return !is_uniform(model);
}

/* Whether the layers that lack a member should have it. Elsewhere than in a uniform model, first
 * and last layers often go without a norm or a resampler, and a layer with tensors of its own is of
 * another kind. */
static bool is_wanted(const tsr_model *model, const stack *s, const member *m, uint64_t layer,
                      const bool *has_own)
{
    if (is_uniform(model))
        return !strstr(m->rest, "relative_attention_bias"); /* T5 keeps it in the first */
    bool inside = layer > 0 && layer + 1 < s->layers;
    return s->layers > 2 && m->layers.count + 1 == s->layers && !has_own[layer] &&
           (inside || tsr_match_any(m->rest, "*q_proj.* *o_proj.* *down_proj.* *.dense.*"));
}

static bool check_members(tsr_scope *sc, const tsr_model *model, const stack *s)
{
    bool *has_own = TSR_ARRAY(sc, bool, s->layers), *has = TSR_ARRAY(sc, bool, s->layers);
    TSR_EACH(const member, m, &s->members)
        if (m->layers.count == 1)
            has_own[m->layers.at[0]] = true;
    tsr_strings missing = {0};
    TSR_EACH(const member, m, &s->members) {
        if (m->layers.count == s->layers || missing.count >= MAX_MISSING ||
            2 * m->layers.count < s->layers)
            continue;
        memset(has, 0, s->layers * sizeof *has);
        TSR_EACH(const uint64_t, layer, &m->layers)
            has[*layer] = true;
        for (uint64_t layer = 0; layer < s->layers; layer++)
            if (!has[layer] && is_wanted(model, s, m, layer, has_own))
                TSR_PUSH(sc, &missing,
                         tsr_format(sc, "%s%" PRIu64 ".%s", s->prefix, layer, m->rest));
    }
    if (missing.count)
        tsr_say(sc, is_uniform(model) ? TSR_ERROR : TSR_WARNING, "missing-tensor", model->path,
                "%s %s missing, going by the other layers; other loaders would fill %s with random "
                "values" TSR_FIX "download or save the model again",
                tsr_join_some(sc, &missing), missing.count == 1 ? "is" : "are",
                missing.count == 1 ? "it" : "them");
    return !missing.count || !is_uniform(model);
}

static bool check_widths(tsr_scope *sc, const tsr_model *model, const stack *s)
{
    if (!is_uniform(model) || tsr_json_first(tsr_json_get(model->config, "pruned_heads")).key)
        return true;
    TSR_EACH(const member, m, &s->members)
        if (m->other_shape)
            return tsr_fail(
                sc, "shape-mismatch", model->path,
                "the widths differ between layers: tensor %s has shape %s, but %s has "
                "%s" TSR_FIX "no config can describe this; check that all the files come from one "
                "save, or pad every layer to one width",
                m->first->name, tsr_shape_text(sc, m->first->tensor->shape), m->other_shape->name,
                tsr_shape_text(sc, m->other_shape->tensor->shape));
    return true;
}

static bool check_size(tsr_scope *sc, const tsr_model *model, const char *key,
                       const tsr_entry *entry, size_t axis)
{
    uint64_t found = entry->tensor->shape.dims[axis],
             said = tsr_json_get_count(model->config, key, found);
    return said == found ||
           tsr_fail(sc, "config-mismatch", model->path,
                    "the config's %s is %" PRIu64 ", but the tensors say %" PRIu64
                    ": tensor %s has shape %s" TSR_FIX
                    "use the config that belongs to these weights, or pass --set %s=%" PRIu64,
                    key, said, found, entry->name, tsr_shape_text(sc, entry->tensor->shape), key,
                    found);
}

/* The tensors whose first axis a config key gives, in the uniform types that have that key. */
static bool check_sizes(tsr_scope *sc, const tsr_model *model)
{
    static const struct {
        const char *key, *names;
    } sizes[] = {
        {"hidden_size", "*.0.output.dense.weight *.0.mlp.down_proj.weight *layers.0.fc2.weight"},
        {"d_model", "*.0.layer.0.layer_norm.weight *layers.0.fc2.weight"},
        {"dim", "*.0.ffn.lin2.weight"},
        {"intermediate_size", "*.0.intermediate.dense.weight *.0.mlp.up_proj.weight"},
        {"d_ff", "*encoder.block.0.layer.1.DenseReluDense.wi*.weight"},
        {"encoder_ffn_dim", "*encoder.layers.0.fc1.weight"},
        {"decoder_ffn_dim", "*decoder.layers.0.fc1.weight"},
        {"hidden_dim", "*.0.ffn.lin1.weight"},
    };
    const tsr_entry *embedding = tsr_model_embedding(model);
    bool ok = !embedding || tsr_json_has(model->config, "decoder_vocab_size") ||
              check_size(sc, model, "vocab_size", embedding, 0);
    for (size_t i = 0; i < TSR_COUNT(sizes); i++) {
        const tsr_entry *example = NULL;
        for (size_t k = 0;
             tsr_json_has(model->config, sizes[i].key) && !example && k < model->tensors.count; k++)
            if (model->tensors.at[k].tensor->shape.rank &&
                tsr_match_any(model->tensors.at[k].name, sizes[i].names))
                example = &model->tensors.at[k];
        ok &= !example || check_size(sc, model, sizes[i].key, example, 0);
    }
    return ok;
}

/* Whatever the head is called, it is a second matrix with an axis as long as the vocabulary. */
static bool check_head(tsr_scope *sc, const tsr_model *model)
{
    const tsr_entry *embedding = tsr_model_embedding(model);
    if (!embedding || tsr_json_get_bool(model->config, "tie_word_embeddings", true) ||
        !tsr_json_has(model->config, "architectures") || !tsr_model_wants_head(model))
        return true;
    uint64_t rows = embedding->tensor->shape.dims[0];
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        const tsr_shape *shape = &entry->tensor->shape;
        if (entry != embedding &&
            (tsr_match_any(entry->name, "*lm_head* *embed_out* *output_layer*") ||
             (shape->rank >= 2 && (shape->dims[0] == rows || shape->dims[1] == rows))))
            return true;
    }
    tsr_say(sc, is_uniform(model) ? TSR_ERROR : TSR_WARNING, "missing-tensor", model->path,
            "the head (lm_head.weight) is missing and tie_word_embeddings is false; other loaders "
            "would fill it with random values" TSR_FIX
            "if the model was trained with its head tied to the embedding, pass --set "
            "tie_word_embeddings=true; otherwise get the whole checkpoint");
    return !is_uniform(model);
}

bool tsr_model_check_stacks(tsr_scope *parent, const tsr_model *model)
{
    /* Quantisers treat layers unequally, and so does dropping. */
    if (!(model->own_config || model->like_config) || tsr_model_is_packed(model) ||
        tsr_model_has_codes(model) ||
        tsr_json_count(tsr_json_get(model->config, "drop_attn_list")) ||
        tsr_json_count(tsr_json_get(model->config, "drop_mlp_list")))
        return true;
    tsr_scope *sc = tsr_scope_child(parent);
    stacks all = {0};
    TSR_EACH(const tsr_entry, entry, &model->tensors)
        if (!tsr_is_derived_buffer(entry->name))
            add(sc, &all, entry);
    bool ok = !is_uniform(model) || check_sizes(sc, model);
    TSR_EACH(const stack, s, &all) {
        const char *key = is_anothers(model, s) ? NULL : count_key(model, s);
        ok &= !key || check_widths(sc, model, s);
        if (key && !model->incomplete) {
            ok &= check_count(sc, model, s, key);
            ok &= check_members(sc, model, s);
        }
    }
    ok &= model->incomplete || check_head(sc, model);
    tsr_scope_free(sc);
    return ok;
}
