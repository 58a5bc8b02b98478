/* Holding every token id, wherever it is written down, to the rows of the embedding. Rows without
 * a token are only padding. Tokenizers of any algorithm are read, but only for their ids. */
#include "layout/doctor.h"

#include "base/context.h"
#include "base/utf8.h"
#include "layout/side_files.h"
#include "layout/tokenizer.h"
#include "text/json_walk.h"
#include "text/token_list.h"
#include "text/tokenizer.h"

#define ID_KEYS                                                                                    \
    "bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id "     \
    "forced_bos_token_id forced_eos_token_id"

/* Gemma 3's text-only models share the tokenizer of the ones that see images. */
#define UNUSED_TOKEN "<image_soft_token>"

typedef struct {
    tsr_scope *sc;
    const tsr_model *model;
    uint64_t rows;
    tsr_map tokens;   /* the texts in every file so far */
    uint64_t next_id; /* past the highest */
    bool understood;  /* some file gave a whole vocabulary as text */
    tsr_strings rowless;
} census;

static const char *path_of(const census *c, const char *name)
{
    const tsr_tensor *content = tsr_table_get(&c->model->files, name);
    return content && content->file ? content->file->path : c->model->path;
}

static bool load(const census *c, const char *name, tsr_bytes *bytes)
{
    const tsr_tensor *content = tsr_table_get(&c->model->files, name);
    return content && tsr_tensor_load(c->sc, content, bytes);
}

/* Whoever checks the files themselves says what is wrong with this one. */
static const tsr_json *json_of(const census *c, const char *name)
{
    tsr_json *json;
    return tsr_side_json(tsr_scope_muted(c->sc), &c->model->files, name, &json) ? json : NULL;
}

/* A token that several files list is reported for the first. */
static void count(census *c, tsr_bytes text, uint64_t id)
{
    size_t known = c->tokens.count;
    if (known >= TSR_MAX_TOKENS)
        return;
    bool is_news = tsr_map_add(c->sc, &c->tokens, text, id) != id || c->tokens.count > known;
    c->next_id = id < c->next_id ? c->next_id : id + 1;
    if (c->rows && id >= c->rows && is_news && !tsr_bytes_are(text, UNUSED_TOKEN))
        TSR_PUSH(c->sc, &c->rowless,
                 tsr_format(c->sc, "\"%.*s\" (id %" PRIu64 ")",
                            (int)(text.size < 80 ? text.size : 80), (const char *)text.at, id));
}

static void report(census *c, const char *name)
{
    if (c->rowless.count)
        tsr_fail(c->sc, "token-out-of-range", path_of(c, name),
                 "the embedding has %" PRIu64 " rows, so there is none for the token%s %s, and "
                 "using one ends in an index error or a CUDA assertion" TSR_FIX
                 "use the model's own tokenizer; if tokens were added on purpose, call "
                 "model.resize_token_embeddings(len(tokenizer)) and save the model again",
                 c->rows, c->rowless.count == 1 ? "" : "s", tsr_join_some(c->sc, &c->rowless));
    c->rowless.count = 0;
}

/* ---- Vocabularies --------------------------------------------------------------------------- */

/* {"token": id, ...} */
static bool count_map(census *c, tsr_bytes json)
{
    tsr_walk walk = tsr_walk_object(json);
    tsr_bytes text;
    for (uint64_t id; tsr_walk_next(&walk);)
        if (tsr_walk_count(walk.value, &id) && tsr_walk_text(c->sc, walk.key, &text))
            count(c, text, id);
    return !walk.broken;
}

/* A unigram model's: [["token", score], ...] */
static bool count_list(census *c, tsr_bytes json)
{
    tsr_walk walk = tsr_walk_array(json);
    tsr_bytes text;
    for (uint64_t id = 0; tsr_walk_next(&walk); id++) {
        tsr_walk pair = tsr_walk_array(walk.value);
        if (tsr_walk_next(&pair) && tsr_walk_text(c->sc, pair.value, &text))
            count(c, text, id);
    }
    return !walk.broken;
}

static bool count_tokenizer_json(census *c, tsr_bytes json)
{
    tsr_bytes model, added, vocab, digits, text;
    if (!tsr_walk_pick(json, (tsr_wanted[]){{"model", &model}, {"added_tokens", &added}, {0}}) ||
        !tsr_walk_pick(model, (tsr_wanted[]){{"vocab", &vocab}, {0}}))
        return false;
    uint64_t id;
    for (tsr_walk walk = tsr_walk_array(added); tsr_walk_next(&walk);)
        if (tsr_walk_pick(walk.value, (tsr_wanted[]){{"id", &digits}, {"content", &text}, {0}}) &&
            tsr_walk_count(digits, &id) && tsr_walk_text(c->sc, text, &text))
            count(c, text, id);
    return tsr_bytes_start_with(vocab, "[", 1) ? count_list(c, vocab) : count_map(c, vocab);
}

/* WordPiece's: a token on each line. */
static bool count_lines(census *c, tsr_bytes text)
{
    uint64_t id = 0;
    for (const char *line = (const char *)text.at; *line; line += *line == '\n') {
        count(c, (tsr_bytes){(const uint8_t *)line, strcspn(line, "\r\n")}, id++);
        line += strcspn(line, "\n");
    }
    return id > 0;
}

static void count_text_file(census *c, const char *name, bool (*read)(census *, tsr_bytes))
{
    tsr_bytes saved;
    if (!load(c, name, &saved))
        return;
    if (read(c, tsr_decode_text(c->sc, saved)))
        c->understood = true;
    else
        tsr_fail(c->sc, "bad-tokenizer", path_of(c, name),
                 "expected a whole vocabulary, but the file is empty, cut short or something "
                 "else" TSR_FIX "download or copy it again");
    report(c, name);
}

static void count_binary_file(census *c, const char *name)
{
    tsr_bytes file;
    tsr_token_list tokens;
    if (!load(c, name, &file) || !tsr_token_list_read(c->sc, path_of(c, name), file, &tokens))
        return;
    for (size_t id = 0; id < tokens.count; id++)
        if (tokens.at[id].size)
            count(c, tokens.at[id], id);
    c->understood |= tsr_bytes_start_with(file, "\n", 1); /* tiktoken's has no special tokens */
    report(c, name);
}

/* ---- Tokens and ids in configs -------------------------------------------------------------- */

static void count_added(census *c)
{
    uint64_t id;
    TSR_EACH_MEMBER(token, json_of(c, "added_tokens.json"))
        if (tsr_json_as_count(token.value, &id))
            count(c, tsr_bytes_of(token.key), id);
    report(c, "added_tokens.json");
    const tsr_json *config = json_of(c, "tokenizer_config.json");
    TSR_EACH_MEMBER(token, tsr_json_get(config, "added_tokens_decoder"))
        if (tsr_match(token.key, "#", &id) && tsr_token_content(token.value).size)
            count(c, tsr_token_content(token.value), id);
    report(c, "tokenizer_config.json");
}

/* transformers appends a special token that the vocabulary lacks. A class that has no
 * tokenizer.json may make its own, as XLM-RoBERTa's does. */
static void count_special(census *c, const char *name)
{
    if (!c->understood || !(tsr_table_get(&c->model->files, "tokenizer.json") || c->model->family))
        return;
    TSR_EACH_MEMBER(token, json_of(c, name)) {
        tsr_bytes text = tsr_token_content(token.value);
        if (tsr_ends_with(token.key, "_token") && text.size &&
            tsr_map_get(&c->tokens, text) == TSR_ABSENT)
            count(c, text, c->next_id);
    }
    report(c, name);
}

/* Such a model loads and runs, but for the padding's row, which most embeddings insist on. */
static void check_ids(const census *c, const tsr_json *config, const char *name)
{
    TSR_EACH_MEMBER(member, config) {
        size_t listed = tsr_json_count(member.value);
        bool fatal = config == c->model->config && tsr_equal(member.key, "pad_token_id") &&
                     !tsr_is_one_of(tsr_model_type(c->model), "gpt2 gpt_neox");
        for (size_t i = 0; tsr_is_one_of(member.key, ID_KEYS) && i < (listed ? listed : 1); i++) {
            uint64_t id;
            if (tsr_json_as_count(listed ? tsr_json_at(member.value, i) : member.value, &id) &&
                id >= c->rows)
                tsr_say(c->sc, fatal ? TSR_ERROR : TSR_WARNING, "token-out-of-range",
                        path_of(c, name),
                        "%s is token %" PRIu64 ", but the embedding has only %" PRIu64
                        " rows" TSR_FIX "set it to the id that the tokenizer gives that token",
                        member.key, id, c->rows);
        }
    }
}

/* Many a model is saved without its tokenizer on purpose, but none with only a part of it. */
static void check_presence(const census *c)
{
    const tsr_model *model = c->model;
    const char *class = tsr_json_get_text(json_of(c, "tokenizer_config.json"), "tokenizer_class");
    bool expected = class && model->family;
    if (!tsr_has_tokenizer(&model->files) && (c->rows || model->ranks || model->params))
        tsr_say(c->sc, expected ? TSR_WARNING : TSR_NOTE, "no-tokenizer", model->path,
                "there is %sno tokenizer.json or tokenizer.model, so the model cannot read "
                "text" TSR_FIX "copy them from the model that this one was made from, or pass "
                "--tokenizer PATH to convert",
                expected ? "a tokenizer_config.json but " : "");
}

void tsr_doctor_tokens(tsr_scope *sc, const tsr_model *model)
{
    census c = {.sc = tsr_scope_child(sc), .model = model};
    const tsr_entry *embedding = tsr_model_embedding(model);
    if (embedding)
        c.rows = embedding->tensor->shape.dims[0];
    else if (model->incomplete)
        c.rows = tsr_json_get_count(model->config, "vocab_size", 0);

    check_presence(&c);
    count_text_file(&c, "tokenizer.json", count_tokenizer_json);
    count_text_file(&c, "vocab.json", count_map);
    count_text_file(&c, "vocab.txt", count_lines);
    TSR_EACH(const tsr_entry, file, &model->files)
        if (tsr_match_any(file->name, "tokenizer.model tokenizer.model.v# spiece.model"))
            count_binary_file(&c, file->name);
    count_added(&c);
    count_special(&c, "tokenizer_config.json");
    count_special(&c, "special_tokens_map.json");
    if (c.rows) {
        check_ids(&c, model->config, "config.json");
        check_ids(&c, json_of(&c, "generation_config.json"), "generation_config.json");
    }
    tsr_scope_free(c.sc);
}
