/* From an open tokenizer, whatever files it came from, to GGUF's keys. */
#include "tokenizer/formats/gguf_tokenizer.h"

#include "base/checked.h"
#include "base/context.h"
#include "base/utf8.h"
#include "tokenizer/parts.h"

#define NO_MERGE_SCORE (-1e9F)

enum { LAST_UTF8_BYTE = 0xF4 };

typedef struct {
    tsr_scope *sc; /* for what the keys do not borrow */
    const char *path;
    const tsr_tokenizer *tokenizer;
    tsr_gguf_preprocessing preprocessing;
    tsr_ranked_merges merges;
    tsr_vocabulary vocabulary; /* a piece for each row, spelt as in tokenizer.json */
} writer;

static void warn_that(const writer *w, bool it_is_so, const char *difference)
{
    if (it_is_so)
        tsr_warn(w->sc, "tokenizer-differs", w->path, "%s", difference);
}

/* These concern rare texts, and are as in every GGUF file of such a tokenizer. */
static void note_that(const writer *w, bool it_is_so, const char *difference)
{
    if (it_is_so)
        tsr_note(w->sc, "tokenizer-differs", w->path, "%s", difference);
}

/* ---- Tokens --------------------------------------------------------------------------------- */

static bool is_added(const tsr_tokenizer *t, tsr_bytes text)
{
    return tsr_map_get(&t->added_by_text, text) != TSR_ABSENT;
}

static bool has_space_mark(tsr_bytes text)
{
    return memmem(text.at, text.size, TSR_SPACE_MARK, strlen(TSR_SPACE_MARK)) != NULL;
}

static tsr_piece_kind kind_of(const writer *w, const tsr_token *token, bool is_merged)
{
    const tsr_bpe *bpe = &w->tokenizer->bpe;
    tsr_bytes text = token->text;
    if (w->preprocessing.pre)
        return token->special                 ? TSR_PIECE_CONTROL
               : is_added(w->tokenizer, text) ? TSR_PIECE_USER_DEFINED
                                              : TSR_PIECE_NORMAL;
    if (tsr_bytes_equal(text, bpe->unknown))
        return TSR_PIECE_UNKNOWN;
    if (token->special)
        return TSR_PIECE_CONTROL;
    if (bpe->byte_fallback && tsr_is_byte_name(text))
        return TSR_PIECE_BYTE;
    /* Gemma lists its runs of marked spaces as added, but it is the merges that make them. */
    if (is_added(w->tokenizer, text))
        return is_merged && has_space_mark(text) ? TSR_PIECE_NORMAL : TSR_PIECE_USER_DEFINED;
    return TSR_PIECE_NORMAL;
}

/* SentencePiece's user-defined pieces are those that a step cuts out, to be looked up whole. */
static bool mark_user_defined(writer *w)
{
    TSR_EACH(const tsr_step, step, &w->tokenizer->steps) {
        if (step->kind != TSR_STEP_SPLIT || w->preprocessing.pre)
            continue;
        tsr_search search = tsr_search_new(w->sc, step->pattern);
        TSR_EACH(tsr_piece, piece, &w->vocabulary.pieces) {
            size_t id = (size_t)(piece - w->vocabulary.pieces.at);
            if (piece->kind != TSR_PIECE_NORMAL || !w->tokenizer->bpe.tokens.at[id].whole)
                continue;
            tsr_search_start(&search, piece->text);
            if (tsr_search_next(&search) && search.end - search.start == piece->text.size)
                piece->kind = TSR_PIECE_USER_DEFINED;
            if (search.failed)
                return false;
        }
    }
    return true;
}

/* Only added tokens can be done without: no merge needs them. */
static bool check_rows(const writer *w, uint64_t rows)
{
    const tsr_bpe *bpe = &w->tokenizer->bpe;
    bool only_added = true;
    for (uint64_t id = rows; id < bpe->tokens.count; id++)
        only_added &= is_added(w->tokenizer, bpe->tokens.at[id].text);
    if (rows < bpe->tokens.count)
        tsr_say(w->sc, only_added ? TSR_WARNING : TSR_ERROR, "token-out-of-range", w->path,
                "the tokenizer has %zu tokens, but the embedding only %" PRIu64 " rows%s" TSR_FIX
                "pass the model's own tokenizer with --tokenizer",
                bpe->tokens.count, rows, only_added ? "; the last added tokens are left out" : "");
    return only_added;
}

static bool list_pieces(writer *w, uint64_t rows)
{
    const tsr_bpe *bpe = &w->tokenizer->bpe;
    w->vocabulary.spelt = w->preprocessing.pre != NULL;
    tsr_vocabulary_reserve(w->sc, &w->vocabulary, rows);
    bool *is_merged = TSR_ARRAY(w->sc, bool, bpe->tokens.count);
    TSR_EACH(const tsr_ranked_merge, ranked, &w->merges)
        is_merged[ranked->merge.joined] = true;
    for (uint64_t id = 0; id < rows; id++) {
        const tsr_token *token = id < bpe->tokens.count ? &bpe->tokens.at[id] : NULL;
        tsr_piece piece = {.score = NO_MERGE_SCORE, .kind = TSR_PIECE_UNUSED};
        if (token && token->text.size)
            piece = (tsr_piece){token->text, piece.score, kind_of(w, token, is_merged[id])};
        else
            piece.text = tsr_bytes_of(tsr_fill(w->sc, TSR_FILLER_TOKEN, &id));
        if (!tsr_vocabulary_set(w->sc, w->path, &w->vocabulary, id, piece))
            return false;
    }
    /* From the worst to the best, so that a piece ends with the rank of its first merge. */
    for (size_t i = w->merges.count; i--;)
        if (w->merges.at[i].merge.joined < rows)
            w->vocabulary.pieces.at[w->merges.at[i].merge.joined].score =
                -(float)w->merges.at[i].rank;
    return mark_user_defined(w);
}

/* llama.cpp reads a token up to its first NUL, and aborts if two are then alike. */
static bool check_distinct(const writer *w, const tsr_buffer *texts)
{
    tsr_map ids = {0};
    tsr_map_reserve(w->sc, &ids, w->vocabulary.pieces.count);
    tsr_cursor in = {.rest = tsr_buffer_bytes(texts)};
    for (size_t id = 0; id < w->vocabulary.pieces.count; id++) {
        tsr_bytes text = tsr_gguf_take_text(&in);
        text.size = strnlen((const char *)text.at, text.size);
        size_t first = text.size ? tsr_map_add(w->sc, &ids, text, id) : id;
        if (first != id)
            return tsr_fail(w->sc, "unsupported-tokenizer", w->path,
                            "llama.cpp would read both token %zu and token %zu as '%s', and "
                            "abort" TSR_FIX "rename one of them",
                            first, id, tsr_substring(w->sc, text.at, text.size));
    }
    return true;
}

static bool set_tokens(tsr_scope *sc, const writer *w, tsr_gguf *keys)
{
    tsr_buffer texts = {0}, kinds = {0}, scores = {0};
    TSR_EACH(const tsr_piece, piece, &w->vocabulary.pieces) {
        tsr_bytes text = piece->text;
        /* llama.cpp looks for a user-defined token before it marks the spaces. */
        if (!w->preprocessing.pre && piece->kind == TSR_PIECE_USER_DEFINED) {
            tsr_buffer plain = {0};
            tsr_put_unmarked(w->sc, &plain, text, TSR_SPACE_MARK);
            if (tsr_vocabulary_find(&w->vocabulary, tsr_buffer_bytes(&plain)) == TSR_ABSENT)
                text = tsr_buffer_bytes(&plain);
        }
        tsr_gguf_put_text(sc, &texts, text);
        tsr_put_uint(sc, &kinds, piece->kind, 4);
        if (!w->preprocessing.pre)
            tsr_put(sc, &scores, &piece->score, sizeof piece->score);
    }
    size_t count = w->vocabulary.pieces.count;
    tsr_gguf_set_array(sc, keys, TSR_GGML("tokens"), TSR_GGUF_TEXT, count, &texts);
    tsr_gguf_set_array(sc, keys, TSR_GGML("token_type"), TSR_GGUF_I32, count, &kinds);
    if (!w->preprocessing.pre)
        tsr_gguf_set_array(sc, keys, TSR_GGML("scores"), TSR_GGUF_F32, count, &scores);
    return check_distinct(w, &texts);
}

/* ---- The two kinds -------------------------------------------------------------------------- */

static bool takes_words_whole(const tsr_tokenizer *t)
{
    return t->bpe.longest_whole > 0;
}

static bool is_digit(uint8_t byte)
{
    return byte >= '0' && byte <= '9';
}

static void set_byte_level(tsr_scope *sc, const writer *w, tsr_gguf *keys)
{
    const tsr_pre_tokenizer *pre = w->preprocessing.pre;
    const tsr_token *tokens = w->tokenizer->bpe.tokens.at;
    tsr_gguf_set_text(sc, keys, TSR_GGML("model"), "gpt2");
    tsr_gguf_set_text(sc, keys, TSR_GGML("pre"),
                      tsr_substring(sc, pre->names, strcspn(pre->names, " ")));
    tsr_buffer lines = {0};
    bool merges_digits = false;
    TSR_EACH(const tsr_ranked_merge, ranked, &w->merges) {
        tsr_bytes left = tokens[ranked->merge.left].text, right = tokens[ranked->merge.right].text;
        tsr_put_uint(sc, &lines, left.size + 1 + right.size, tsr_gguf_item_bytes(TSR_GGUF_TEXT));
        tsr_put(sc, &lines, left.at, left.size);
        tsr_put_text(sc, &lines, " ");
        tsr_put(sc, &lines, right.at, right.size);
        merges_digits |= is_digit(left.at[left.size - 1]) && is_digit(right.at[0]);
    }
    tsr_gguf_set_array(sc, keys, TSR_GGML("merges"), TSR_GGUF_TEXT, w->merges.count, &lines);
    warn_that(w, pre->joins_digits && merges_digits,
              "this tokenizer cuts numbers into digits, and llama.cpp will merge those");
    note_that(w, pre->whole_words != takes_words_whole(w->tokenizer),
              "llama.cpp ties \"ignore_merges\" to the pre-tokenizer, and has it otherwise than "
              "here; that shows only in tokens that the merges do not make of their own text");
}

/* Scores join any two tokens that spell a third, and a list of merges need not. */
static bool scores_follow_merges(writer *w)
{
    tsr_scope *quiet = tsr_scope_muted(w->sc);
    if (!tsr_vocabulary_list_merges(quiet, w->path, &w->vocabulary))
        return false;
    TSR_EACH(const tsr_merge, merge, &w->vocabulary.merges)
        if (!tsr_bpe_has_merge(&w->tokenizer->bpe, *merge))
            return false;
    return true;
}

/* llama.cpp has no use for the unknown token: it spells a character that is no token in bytes, and
 * throws an exception if it lacks one of those. */
static bool check_bytes(const writer *w)
{
    for (unsigned byte = 1; byte <= LAST_UTF8_BYTE; byte++) {
        const char *name = tsr_format(w->sc, "<0x%02X>", byte);
        bool is_in_utf8 = byte != 0xC0 && byte != 0xC1;
        if (is_in_utf8 && tsr_vocabulary_id(&w->vocabulary, name) == TSR_ABSENT &&
            tsr_vocabulary_id(&w->vocabulary, (char[]){(char)byte, 0}) == TSR_ABSENT)
            return tsr_fail(w->sc, "unsupported-tokenizer", w->path,
                            "this tokenizer lacks byte tokens such as %s, so llama.cpp would abort "
                            "at the first character that is not among its tokens" TSR_FIX
                            "pass another with --tokenizer",
                            name);
    }
    return true;
}

static bool set_sentencepiece(tsr_scope *sc, writer *w, tsr_gguf *keys)
{
    tsr_gguf_set_text(sc, keys, TSR_GGML("model"), "llama");
    tsr_gguf_set_text(sc, keys, TSR_GGML("pre"), "default");
    tsr_gguf_set_flag(sc, keys, TSR_GGML("add_space_prefix"), w->preprocessing.add_dummy_prefix);
    if (!tsr_vocabulary_hash(w->sc, w->path, &w->vocabulary) || !check_bytes(w))
        return false;
    bool has_user_defined =
             tsr_vocabulary_first(&w->vocabulary, TSR_PIECE_USER_DEFINED) != TSR_ABSENT,
         prefix_varies = has_user_defined;
    TSR_EACH(const tsr_step, step, &w->tokenizer->steps)
        prefix_varies |= step->unless_there;
    note_that(w, w->preprocessing.add_dummy_prefix && prefix_varies,
              "llama.cpp adds a space before every text and after every added token, and this "
              "tokenizer may not");
    warn_that(w, w->preprocessing.squeeze_spaces,
              "this tokenizer drops repeated spaces, and llama.cpp will keep them");
    warn_that(w,
              w->preprocessing.cuts_words && !(has_user_defined && takes_words_whole(w->tokenizer)),
              "this tokenizer cuts text into words, and llama.cpp will merge across the cuts");
    warn_that(w, !w->tokenizer->bpe.byte_fallback,
              "this tokenizer has no byte fallback, and llama.cpp will spell in bytes a character "
              "that is not among its tokens");
    warn_that(w, !scores_follow_merges(w),
              "llama.cpp joins any two tokens that spell a third, and this tokenizer's merges "
              "leave some such pairs out");
    return tsr_keep_going(sc);
}

/* ---- Special tokens ------------------------------------------------------------------------- */

static void set_id(tsr_scope *sc, const writer *w, tsr_gguf *keys, const char *key, size_t id)
{
    if (id < w->vocabulary.pieces.count)
        tsr_gguf_set_count(sc, keys, key, id);
}

static bool strips_as_phi_3(const tsr_tokenizer *t, size_t rows, bool *strips)
{
    size_t named = 0;
    bool alike = true;
    *strips = false;
    TSR_EACH(const tsr_added_token, token, &t->added) {
        bool exempt = tsr_bytes_are(token->text, "<unk>") || tsr_bytes_are(token->text, "<s>") ||
                      tsr_bytes_are(token->text, "<|endoftext|>");
        named += token->id < rows && (exempt || tsr_bytes_are(token->text, "</s>"));
        alike &= token->rstrip != exempt && !token->lstrip && !token->single_word;
        *strips |= token->rstrip || token->lstrip || token->single_word;
    }
    return alike && named == 4;
}

/* llama.cpp strips as Phi-3 does if, and only if, the model's name mentions it. */
static void fit_name(tsr_scope *sc, tsr_gguf *keys, bool is_phi_3)
{
    const char *name = tsr_gguf_get_text(sc, keys, "general.name");
    if (is_phi_3 && !(name && tsr_phi_3_in(name)))
        name = name ? tsr_format(sc, "%s (Phi-3)", name) : "Phi-3";
    while (!is_phi_3 && name && tsr_phi_3_in(name)) {
        const char *phi = tsr_phi_3_in(name);
        name = tsr_format(sc, "%.*s %s", (int)(phi + strlen("phi") - name), name, strchr(phi, '3'));
    }
    if (name)
        tsr_gguf_set_text(sc, keys, "general.name", name);
}

static bool check_template(tsr_scope *sc, const tsr_tokenizer *t, const tsr_tokens *tokens,
                           uint64_t rows, const char *where)
{
    return !tokens->count || (tokens->count == 1 && tokens->at[0] < rows) ||
           tsr_fail(sc, "unsupported-tokenizer", t->bpe.path,
                    "llama.cpp can put one of the model's tokens %s a text, and this tokenizer "
                    "puts more, or another",
                    where);
}

static bool set_special_tokens(tsr_scope *sc, const writer *w, tsr_gguf *keys)
{
    const tsr_tokenizer *t = w->tokenizer;
    size_t rows = w->vocabulary.pieces.count;
    if (!check_template(sc, t, &t->prefix, rows, "before"))
        return false;
    tsr_gguf_set_flag(sc, keys, TSR_GGML("add_bos_token"), t->prefix.count);
    set_id(sc, w, keys, TSR_GGML("bos_token_id"), t->prefix.count ? t->prefix.at[0] : t->bos);
    set_id(sc, w, keys, TSR_GGML("eos_token_id"), t->eos);
    set_id(sc, w, keys, TSR_GGML("padding_token_id"), t->pad);
    set_id(sc, w, keys, TSR_GGML("unknown_token_id"),
           tsr_vocabulary_first(&w->vocabulary, TSR_PIECE_UNKNOWN));
    bool strips, is_phi_3 = strips_as_phi_3(t, rows, &strips);
    fit_name(sc, keys, is_phi_3);
    note_that(w, strips && !is_phi_3,
              "llama.cpp will ignore lstrip, rstrip and single_word in the added tokens");
    return true;
}

bool tsr_tokenizer_to_gguf(tsr_scope *sc, const tsr_tokenizer *tokenizer, uint64_t rows,
                           tsr_gguf *keys)
{
    writer w = {.sc = tsr_scope_child(sc), .path = tokenizer->bpe.path, .tokenizer = tokenizer};
    w.merges = tsr_bpe_merges(w.sc, &tokenizer->bpe);
    if (!tsr_steps_recognise(w.sc, w.path, &tokenizer->steps, takes_words_whole(tokenizer),
                             &w.preprocessing) ||
        !tsr_tokenizer_check_spaces(w.sc, tokenizer) || !check_rows(&w, rows) ||
        !list_pieces(&w, rows))
        return false;
    if (w.preprocessing.pre)
        set_byte_level(sc, &w, keys);
    else if (!set_sentencepiece(sc, &w, keys))
        return false;
    note_that(&w, w.preprocessing.composes,
              "llama.cpp does not compose accents (NFC), so text that has them apart gets other "
              "tokens there");
    bool ok = set_tokens(sc, &w, keys) && set_special_tokens(sc, &w, keys);
    tsr_scope_free(w.sc);
    return ok;
}

/* What llama.cpp puts after a text is its EOS, so the tokenizer's own may have to move over. */
bool tsr_suffix_to_gguf(tsr_scope *sc, const tsr_tokenizer *tokenizer, uint64_t rows,
                        tsr_gguf *keys)
{
    if (!check_template(sc, tokenizer, &tokenizer->suffix, rows, "after"))
        return false;
    TSR_EACH(const uint32_t, id, &tokenizer->suffix) {
        tsr_gguf_set_flag(sc, keys, TSR_GGML("add_eos_token"), true);
        tsr_gguf_set_count(sc, keys, TSR_GGML("eos_token_id"), *id);
        if (tokenizer->eos != *id && tokenizer->eos < rows)
            tsr_gguf_set_count(sc, keys, TSR_GGML("eot_token_id"), tokenizer->eos);
    }
    return true;
}
