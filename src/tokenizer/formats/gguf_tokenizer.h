/* Tokenizers as GGUF holds them: a list of tokens, and one of llama.cpp's two kinds of BPE.
 *
 * "llama" is SentencePiece's, with a score for each token. "gpt2" is byte-level, with a list of
 * merges; how it cuts text into words is not stored, only named. "gemma4", which is only read, is
 * the first with a list of merges. */
#ifndef TSR_TOKENIZER_FORMATS_GGUF_TOKENIZER_H
#define TSR_TOKENIZER_FORMATS_GGUF_TOKENIZER_H

#include "container/gguf/gguf.h"
#include "tokenizer/steps.h"

#define TSR_GGML(key) "tokenizer.ggml." key

/* llama.cpp wants a token for every row of the embedding. */
#define TSR_FILLER_TOKEN "[PAD#]"

/* In a model whose name has "phi-3" in it, llama.cpp lets added tokens swallow the white space
 * after them, but for these. It insists that they and "</s>" are there. */
#define TSR_PHI_3_UNSTRIPPED "<unk> <s> <|endoftext|>"

/* Where llama.cpp finds that in a name, or NULL. */
const char *tsr_phi_3_in(const char *name);

/* What llama.cpp takes for the BOS and the EOS of a byte-level tokenizer whose keys give none. */
enum { TSR_BYTE_LEVEL_USUAL_ID = 11 };

/* Sets the tokenizer's keys, for an embedding of that many rows, and changes general.name if
 * llama.cpp would draw the wrong conclusion from it. Fails if llama.cpp has nothing like the
 * tokenizer, and says so where it will differ in small ways (gguf_tokenizer_write.c). */
bool tsr_tokenizer_to_gguf(tsr_scope *sc, const tsr_tokenizer *tokenizer, uint64_t rows,
                           tsr_gguf *keys);

/* After that, has llama.cpp end each text as the tokenizer does; or fails. */
bool tsr_suffix_to_gguf(tsr_scope *sc, const tsr_tokenizer *tokenizer, uint64_t rows,
                        tsr_gguf *keys);

/* A tokenizer.json that does what llama.cpp does with these keys, and its config
 * (gguf_tokenizer_read.c). In all of these, `path` is for messages. */
bool tsr_tokenizer_of_gguf(tsr_scope *sc, const char *path, const tsr_gguf *keys,
                           tsr_bytes *tokenizer_json, tsr_json **tokenizer_config);

/* ---- Pre-tokenizers (gguf_pretokenizers.c) --------------------------------------------------- */

typedef struct {
    const char *names;       /* llama.cpp's; the first is the one to write */
    const char *patterns[7]; /* each cuts the words that the one before it left; NULL ends them */
    bool whole_words;        /* a word that is a token is taken whole, whatever the merges say */
    bool composes;           /* the original tokenizers apply NFC first, which llama.cpp omits */
    bool joins_digits;       /* llama.cpp does not cut between digits, which the originals do */
} tsr_pre_tokenizer;

/* NULL for an unknown name. */
const tsr_pre_tokenizer *tsr_pre_tokenizer_named(const char *name);

/* Sets "normalizer", "pre_tokenizer" and "decoder" in a tokenizer.json. */
void tsr_pre_tokenizer_write(tsr_scope *sc, const tsr_pre_tokenizer *pre, tsr_json *document);

/* What a tokenizer's steps do to text, in llama.cpp's terms. */
typedef struct {
    const tsr_pre_tokenizer *pre; /* NULL for SentencePiece's kind */
    bool composes;
    bool add_dummy_prefix, squeeze_spaces, cuts_words; /* of SentencePiece's kind */
} tsr_gguf_preprocessing;

/* Finds that out by trying the steps on a text, so it does not matter how they are spelt. */
bool tsr_steps_recognise(tsr_scope *sc, const char *path, const tsr_steps *steps, bool whole_words,
                         tsr_gguf_preprocessing *preprocessing);

#endif
