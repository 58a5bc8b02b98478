/* From GGUF's keys to a tokenizer.json. */
#include "tokenizer/formats/gguf_tokenizer.h"

#include <math.h>

#include "base/context.h"
#include "tokenizer/formats/files.h"
#include "tokenizer/pipeline.h"

typedef struct {
    tsr_scope *sc; /* for what the results do not keep */
    const char *path;
    const tsr_gguf *keys;
    const tsr_pre_tokenizer *pre; /* NULL for SentencePiece's kind */
    bool lists_merges;            /* or else the scores give them */
    tsr_vocabulary vocabulary;    /* spelt as in tokenizer.json, which is as in GGUF */
} reader;

const char *tsr_phi_3_in(const char *name)
{
    const char *hyphened = strcasestr(name, "phi-3");
    return hyphened ? hyphened : strcasestr(name, "phi3");
}

static bool malformed(const reader *r, const char *key)
{
    return tsr_fail(r->sc, "bad-tokenizer", r->path, "%s is missing or malformed", key);
}

/* A special token's id, or TSR_ABSENT. SentencePiece's kind has usual ones. */
static size_t id_for(const reader *r, const char *key, size_t usual)
{
    uint64_t id = tsr_gguf_get_count(r->keys, key, r->pre ? TSR_ABSENT : usual);
    return id < r->vocabulary.pieces.count ? id : TSR_ABSENT;
}

static tsr_piece_kind kind_of(const reader *r, uint64_t type)
{
    switch (type) {
    case TSR_PIECE_UNKNOWN:
    case TSR_PIECE_CONTROL: return TSR_PIECE_CONTROL;
    case TSR_PIECE_USER_DEFINED: return TSR_PIECE_ADDED;
    case TSR_PIECE_BYTE: return r->pre ? TSR_PIECE_NORMAL : TSR_PIECE_BYTE;
    default: return TSR_PIECE_NORMAL; /* llama.cpp merges into unused tokens too */
    }
}

/* The items of an array with one for each token; none, which read as zeros, if it is absent. */
static bool per_token(const reader *r, const char *key, tsr_gguf_type type, uint64_t count,
                      tsr_cursor *items)
{
    const tsr_gguf_value *array = tsr_gguf_get_array(r->keys, key, type);
    *items = (tsr_cursor){.rest = array ? array->items : tsr_bytes_of("")};
    return !tsr_gguf_get(r->keys, key) || (array && array->count >= count) || malformed(r, key);
}

static bool read_pieces(reader *r)
{
    tsr_vocabulary *vocabulary = &r->vocabulary;
    const tsr_gguf_value *tokens = tsr_gguf_get_array(r->keys, TSR_GGML("tokens"), TSR_GGUF_TEXT);
    if (!tokens || !tokens->count)
        return malformed(r, TSR_GGML("tokens"));
    tsr_cursor texts = {.rest = tokens->items}, scores, types;
    if (!per_token(r, TSR_GGML("scores"), TSR_GGUF_F32, tokens->count, &scores) ||
        !per_token(r, TSR_GGML("token_type"), TSR_GGUF_I32, tokens->count, &types))
        return false;
    vocabulary->spelt = r->pre != NULL;
    tsr_vocabulary_reserve(r->sc, vocabulary, tokens->count);
    size_t real_count = 0;
    for (uint64_t id = 0; id < tokens->count; id++) {
        uint64_t type = tsr_take_uint(&types, 4), score = tsr_take_uint(&scores, 4);
        tsr_piece piece = {.text = tsr_gguf_take_text(&texts), .kind = kind_of(r, type)};
        memcpy(&piece.score, &score, sizeof piece.score);
        if (!isfinite(piece.score))
            return malformed(r, TSR_GGML("scores"));
        if (!tsr_vocabulary_set(r->sc, r->path, vocabulary, id, piece))
            return false;
        if (type == TSR_PIECE_NORMAL || type == TSR_PIECE_CONTROL ||
            !tsr_match(tsr_piece_name(r->sc, vocabulary, id), TSR_FILLER_TOKEN, NULL))
            real_count = id + 1;
    }
    vocabulary->pieces.count = real_count;
    return tsr_vocabulary_hash(r->sc, r->path, vocabulary);
}

static bool read_merges(reader *r)
{
    tsr_vocabulary *vocabulary = &r->vocabulary;
    const tsr_gguf_value *lines = tsr_gguf_get_array(r->keys, TSR_GGML("merges"), TSR_GGUF_TEXT);
    if (!lines)
        return malformed(r, TSR_GGML("merges"));
    tsr_buffer text = {0};
    for (tsr_cursor in = {.rest = lines->items}; in.rest.size; text.count = 0) {
        tsr_bytes left, right;
        if (!tsr_merge_line_halves(tsr_gguf_take_text(&in), &left, &right))
            return malformed(r, "an entry of " TSR_GGML("merges"));
        tsr_put(r->sc, &text, left.at, left.size);
        tsr_put(r->sc, &text, right.at, right.size);
        size_t ids[] = {tsr_vocabulary_find(vocabulary, left),
                        tsr_vocabulary_find(vocabulary, right),
                        tsr_vocabulary_find(vocabulary, tsr_buffer_bytes(&text))};
        if (ids[0] == TSR_ABSENT || ids[1] == TSR_ABSENT || ids[2] == TSR_ABSENT)
            return tsr_fail(r->sc, "bad-tokenizer", r->path,
                            "the merge that makes '%s' names a token that is not in the vocabulary",
                            tsr_buffer_text(&text));
        TSR_PUSH(r->sc, &vocabulary->merges,
                 (tsr_merge){(uint32_t)ids[0], (uint32_t)ids[1], (uint32_t)ids[2]});
    }
    return true;
}

static bool read_sentencepiece(reader *r)
{
    tsr_vocabulary *vocabulary = &r->vocabulary;
    size_t unknown = id_for(r, TSR_GGML("unknown_token_id"), 0);
    if (unknown != TSR_ABSENT && vocabulary->pieces.at[unknown].kind == TSR_PIECE_CONTROL)
        vocabulary->pieces.at[unknown].kind = TSR_PIECE_UNKNOWN;
    vocabulary->byte_fallback = tsr_vocabulary_first(vocabulary, TSR_PIECE_BYTE) != TSR_ABSENT;
    if (r->lists_merges)
        return read_merges(r);
    vocabulary->add_dummy_prefix = tsr_gguf_get_flag(r->keys, TSR_GGML("add_space_prefix"), true);
    return tsr_vocabulary_find_merges(r->sc, r->path, vocabulary);
}

static bool choose_kind(reader *r)
{
    const char *kind = tsr_gguf_get_text(r->sc, r->keys, TSR_GGML("model")),
               *pre = tsr_gguf_get_text(r->sc, r->keys, TSR_GGML("pre"));
    if (!tsr_is_one_of(kind, "llama gpt2 gemma4"))
        return tsr_fail(r->sc, "unsupported-tokenizer", r->path,
                        "it is of the kind %s, and Tonsor knows llama, gpt2 and gemma4" TSR_FIX
                        "pass the model's own with --tokenizer",
                        kind ? kind : "none");
    r->lists_merges = !tsr_equal(kind, "llama");
    if (!tsr_equal(kind, "gpt2"))
        return true;
    if (!pre || !*pre) {
        pre = "default";
        tsr_note(
            r->sc, "tokenizer-differs", r->path,
            "the file names no pre-tokenizer, so text is cut into words by llama.cpp's default "
            "rule, which the model may not have been trained with" TSR_FIX
            "pass the model's own with --tokenizer");
    }
    r->pre = tsr_pre_tokenizer_named(pre);
    return r->pre || tsr_fail(r->sc, "unsupported-tokenizer", r->path,
                              "its pre-tokenizer is %s, so Tonsor cannot tell how it cuts text "
                              "into words" TSR_FIX "pass the model's own with --tokenizer",
                              pre);
}

/* The token that llama.cpp adds to every text if `adds`, or TSR_ABSENT. */
static size_t added_id(const reader *r, bool adds, const char *key, size_t usual)
{
    uint64_t id = tsr_gguf_get_count(r->keys, key, r->pre ? TSR_BYTE_LEVEL_USUAL_ID : usual);
    return adds && id < r->vocabulary.pieces.count ? id : TSR_ABSENT;
}

static tsr_json *make_config(tsr_scope *sc, const reader *r, bool adds_bos, bool adds_eos)
{
    const struct {
        const char *key;
        size_t id;
    } named[] = {{"bos_token", id_for(r, TSR_GGML("bos_token_id"), 1)},
                 {"eos_token", id_for(r, TSR_GGML("eos_token_id"), 2)},
                 {"pad_token", id_for(r, TSR_GGML("padding_token_id"), TSR_ABSENT)},
                 {"unk_token", tsr_vocabulary_first(&r->vocabulary, TSR_PIECE_UNKNOWN)}};
    tsr_json *config = tsr_tokenizer_config_new(sc, adds_bos);
    if (adds_eos)
        tsr_json_set_bool(sc, config, "add_eos_token", true);
    for (size_t i = 0; i < TSR_COUNT(named); i++)
        /* To name an ordinary token here would have it cut out of texts, as llama.cpp does not. */
        if (named[i].id != TSR_ABSENT &&
            r->vocabulary.pieces.at[named[i].id].kind != TSR_PIECE_NORMAL)
            tsr_json_set(sc, config, named[i].key,
                         tsr_json_bytes(sc, r->vocabulary.pieces.at[named[i].id].text));
    return config;
}

bool tsr_tokenizer_of_gguf(tsr_scope *sc, const char *path, const tsr_gguf *keys,
                           tsr_bytes *tokenizer_json, tsr_json **tokenizer_config)
{
    reader r = {.sc = tsr_scope_child(sc), .path = path, .keys = keys};
    bool ok = choose_kind(&r) && read_pieces(&r);
    if (ok)
        ok = r.pre ? read_merges(&r) : read_sentencepiece(&r);
    if (ok) {
        /* Those that take words whole are also the ones that add a BOS unless told otherwise. */
        bool is_gemma4 = !r.pre && r.lists_merges, /* which is not asked */
            adds_bos = is_gemma4 || tsr_gguf_get_flag(keys, TSR_GGML("add_bos_token"),
                                                      !r.pre || r.pre->whole_words),
             adds_eos = tsr_gguf_get_flag(keys, TSR_GGML("add_eos_token"), false);
        size_t bos = added_id(&r, adds_bos, TSR_GGML("bos_token_id"), 1),
               eos = added_id(&r, adds_eos, TSR_GGML("eos_token_id"), 2);
        const char *name = tsr_gguf_get_text(r.sc, keys, "general.name");
        tsr_json_style style = {tsr_json_object(r.sc), r.pre && r.pre->whole_words, NULL};
        if (name && tsr_phi_3_in(name))
            style.unstripped = TSR_PHI_3_UNSTRIPPED;
        tsr_pipeline_write(r.sc, &r.vocabulary, TSR_ABSENT, style.pipeline);
        tsr_pipeline_write_template(r.sc, &r.vocabulary, bos, eos, style.pipeline);
        if (r.pre)
            tsr_pre_tokenizer_write(r.sc, r.pre, style.pipeline);
        *tokenizer_json = tsr_tokenizer_json_write_as(sc, &r.vocabulary, style);
        *tokenizer_config = make_config(sc, &r, bos != TSR_ABSENT, eos != TSR_ABSENT);
    }
    tsr_scope_free(r.sc);
    return ok;
}
