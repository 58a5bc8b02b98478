/* llama.cpp's pre-tokenizers, and telling which of them a tokenizer has.
 *
 * The same rule is spelt in many ways, and a vocabulary can be changed while the rule stays. So
 * neither is looked at: both sides cut a text made to provoke differences, and must agree. */
#include "tokenizer/formats/gguf_tokenizer.h"

#include "base/context.h"
#include "tokenizer/pipeline.h"

#define SUFFIXES "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SIGNS(trail) "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n" trail "]*"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define BY_CASE(suffix) LEAD UPPER "*" LOWER "+" suffix "|" LEAD UPPER "+" LOWER "*" suffix
#define LIKE_GPT4(digits) SUFFIXES "|" LEAD "\\p{L}+|" digits SIGNS("") SPACES
#define CJK "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+"

/* clang-format off */
/* The letters that have a case, as DeepSeek's first tokenizer lists them. */
#define CASED \
    "A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293\u0295-\u02AF" \
    "\u0370-\u0373\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C\u038E-\u03A1" \
    "\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F\u0531-\u0556\u10A0-\u10C5\u13A0-\u13F5" \
    "\u13F8-\u13FD\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77\u1D79-\u1D9A" \
    "\u1E00-\u1F15\u1F18-\u1F1D\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59\u1F5B\u1F5D" \
    "\u1F5F-\u1F7D\u1F80-\u1FB4\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC\u1FD0-\u1FD3" \
    "\u1FD6-\u1FDB\u1FE0-\u1FEC\u1FF2-\u1FF4\u1FF6-\u1FFC\u2102\u2107\u210A-\u2113\u2115" \
    "\u2119-\u211D\u2124\u2126\u2128\u212A-\u212D\u212F-\u2134\u2139\u213C-\u213F\u2145-\u2149" \
    "\u214E\u2183\u2184\u2C00-\u2C7B\u2C7E-\u2CE4\u2CEB-\u2CEE\u2CF2\u2CF3\uA640-\uA66D" \
    "\uA680-\uA69B\uA722-\uA76F\uA771-\uA787\uA78B-\uA78E\uAB70-\uABBF\uFB00-\uFB06" \
    "\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A\U00010400-\U0001044F\U000104B0-\U000104D3" \
    "\U000104D8-\U000104FB\U00010C80-\U00010CB2\U00010CC0-\U00010CF2\U000118A0-\U000118DF" \
    "\U0001E900-\U0001E943"

static const tsr_pre_tokenizer pre_tokenizers[] = {
    {"llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2",
     {LIKE_GPT4("\\p{N}{1,3}")}, .whole_words = true},
    {"dbrx smaug-bpe glm4 chatglm-bpe",
     .patterns = {LIKE_GPT4("\\p{N}{1,3}")}},
    {"qwen2 deepseek-r1-qwen kormo f2llmv2",
     {LIKE_GPT4("\\p{N}")}, .composes = true},
    {"stablelm2 hunyuan megrez grok-2 solar-open",
     .patterns = {LIKE_GPT4("\\p{N}")}},
    {"qwen35",
     {SUFFIXES "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES},
     .composes = true},
    {"gpt-2 phi-2 jais gigachat a.x-4.0 mellum trillion granite-docling exaone4",
     .patterns = {TSR_GPT2_WORDS}},
    {"olmo mpt",
     {TSR_GPT2_WORDS}, .composes = true},
    {"smollm starcoder refact codeshell exaone minerva-7b",
     .patterns = {"\\p{N}", TSR_GPT2_WORDS}},
    {"command-r",
     {"\\p{N}", TSR_GPT2_WORDS}, .composes = true},
    {"tekken",
     {BY_CASE("") "|\\p{N}" SIGNS("/") SPACES}, .whole_words = true},
    {"gpt-4o llama4 kanana2 minimax-m2",
     .patterns = {BY_CASE(SUFFIXES "?") "|\\p{N}{1,3}" SIGNS("/") SPACES}},
    {"deepseek-coder",
     .patterns = {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", CJK, "\\p{N}"}},
    {"deepseek-llm",
     {"[\\r\\n]", "\\s?[" CASED "]+",
      "\\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+", "\\s+$", CJK, "\\p{N}"},
     .joins_digits = true},
    {"deepseek-v3 hunyuan-dense joyai-llm",
     .patterns = {"\\p{N}{1,3}", "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+",
                  "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
                  "| ?[\\p{P}\\p{S}]+[\\r\\n]*" SPACES}},
    {"falcon",
     .patterns = {"[\\p{P}$+<=>^~|`]+", TSR_GPT2_WORDS, "[0-9][0-9][0-9]"}},
    {"default",
     .patterns = {"[\\p{P}$+<=>^~|]+", TSR_GPT2_WORDS, "\\p{N}+", "[0-9][0-9][0-9]"}},
};
/* clang-format on */

const tsr_pre_tokenizer *tsr_pre_tokenizer_named(const char *name)
{
    for (size_t i = 0; i < TSR_COUNT(pre_tokenizers); i++)
        if (tsr_is_one_of(name, pre_tokenizers[i].names))
            return &pre_tokenizers[i];
    return NULL;
}

void tsr_pre_tokenizer_write(tsr_scope *sc, const tsr_pre_tokenizer *pre, tsr_json *document)
{
    tsr_pipeline_write_byte_level(sc, pre->patterns, document);
    if (pre->composes)
        tsr_json_set_text(sc, tsr_json_set(sc, document, "normalizer", tsr_json_object(sc)), "type",
                          "NFC");
}

/* ---- Trying them ---------------------------------------------------------------------------- */

typedef struct {
    tsr_scope *sc;
    const char *path;
    tsr_bytes text;
    tsr_bytes words; /* that the tokenizer makes of it */
} trial;

static bool agrees(const trial *t, const tsr_json *pipeline)
{
    tsr_steps steps = {0};
    tsr_bytes words = t->text;
    if (!tsr_steps_add_normalizer(t->sc, t->path, tsr_json_get(pipeline, "normalizer"), &steps))
        return false;
    if (!tsr_steps_add_pre_tokenizer(t->sc, t->path, tsr_json_get(pipeline, "pre_tokenizer"),
                                     &steps))
        return false;
    if (!tsr_steps_cut(t->sc, t->path, &steps, &words))
        return false;
    return tsr_bytes_equal(words, t->words);
}

/* Of those that agree, the one that is most alike in what the text cannot show. */
static bool try_byte_level(const trial *t, bool whole_words, tsr_gguf_preprocessing *preprocessing)
{
    int best = 0;
    for (size_t i = 0; i < TSR_COUNT(pre_tokenizers); i++) {
        const tsr_pre_tokenizer *pre = &pre_tokenizers[i];
        int likeness =
            1 + 2 * (pre->whole_words == whole_words) + (pre->composes == preprocessing->composes);
        tsr_json *pipeline = tsr_json_object(t->sc);
        tsr_pre_tokenizer_write(t->sc, pre, pipeline);
        if (likeness > best && agrees(t, pipeline)) {
            best = likeness;
            preprocessing->pre = pre;
        }
    }
    return best > 0;
}

/* To SentencePiece the whole text is one word, so the tokenizer's are joined again. */
static bool try_sentencepiece(trial *t, tsr_gguf_preprocessing *preprocessing)
{
    tsr_buffer joined = {0};
    for (size_t i = 0; i < t->words.size; i++)
        if (t->words.at[i] != TSR_WORD_END || i + 1 == t->words.size)
            tsr_put(t->sc, &joined, &t->words.at[i], 1);
    preprocessing->cuts_words = joined.count < t->words.size;
    t->words = tsr_buffer_bytes(&joined);
    for (unsigned choice = 0; choice < 4; choice++) {
        tsr_vocabulary kind = {.add_dummy_prefix = choice & 1, .squeeze_spaces = choice & 2};
        tsr_json *pipeline = tsr_json_object(t->sc);
        tsr_pipeline_write(t->sc, &kind, TSR_ABSENT, pipeline);
        preprocessing->add_dummy_prefix = kind.add_dummy_prefix;
        preprocessing->squeeze_spaces = kind.squeeze_spaces;
        if (agrees(t, pipeline))
            return true;
    }
    return false;
}

bool tsr_steps_recognise(tsr_scope *sc, const char *path, const tsr_steps *steps, bool whole_words,
                         tsr_gguf_preprocessing *preprocessing)
{
    trial t = {.sc = tsr_scope_child(sc), .path = path};
    tsr_steps own = tsr_steps_without_added(t.sc, steps);
    bool byte_level = false;
    *preprocessing = (tsr_gguf_preprocessing){0};
    TSR_EACH(const tsr_step, step, steps) {
        byte_level |= step->kind == TSR_STEP_BYTE_LEVEL;
        preprocessing->composes |= step->kind == TSR_STEP_NORMAL_FORM;
    }
    t.words = t.text = tsr_probe_text(t.sc);
    if (!tsr_steps_cut(t.sc, path, &own, &t.words))
        return false;
    bool known = byte_level ? try_byte_level(&t, whole_words, preprocessing)
                            : try_sentencepiece(&t, preprocessing);
    tsr_scope_free(t.sc);
    return known || tsr_fail(sc, "unsupported-tokenizer", path,
                             "it prepares text for BPE unlike any of the tokenizers that Tonsor "
                             "knows llama.cpp to have, so the model would be given other "
                             "tokens" TSR_FIX "pass another with --tokenizer");
}
