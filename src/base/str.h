/* NUL-terminated text. */
#ifndef TSR_BASE_STR_H
#define TSR_BASE_STR_H

#include <inttypes.h>

#include "base/bytes.h"

typedef TSR_VEC(const char *) tsr_strings;

char *tsr_format(tsr_scope *sc, const char *format, ...) TSR_PRINTF(2, 3) TSR_RETURNS_NONNULL;
char *tsr_substring(tsr_scope *sc, const void *text, size_t length) TSR_RETURNS_NONNULL;
const char *tsr_join(tsr_scope *sc, const tsr_strings *items, const char *separator);

/* For messages: "a, b, c and 7 more". */
const char *tsr_join_some(tsr_scope *sc, const tsr_strings *items);

/* For messages: "2.20 GB". */
const char *tsr_size_text(tsr_scope *sc, uint64_t bytes);

/* For a fix that can be pasted: `text` as one word of a shell command. */
const char *tsr_shell_word(tsr_scope *sc, const char *text);

/* NULL equals only NULL. */
bool tsr_equal(const char *a, const char *b);

/* What follows `prefix` in `text`, or NULL if it does not start so. */
const char *tsr_after(const char *text, const char *prefix);
bool tsr_ends_with(const char *text, const char *suffix);

/* Whether `word` is among the space-separated `words`. */
bool tsr_is_one_of(const char *word, const char *words);

/* Matches all of `text` against a pattern in which '*' is any run of characters and '#' a decimal
 * number of up to 18 digits. The numbers go to `numbers` in order, if it is not NULL. */
bool tsr_match(const char *text, const char *pattern, uint64_t *numbers);

/* The same for any of several space-separated patterns. */
bool tsr_match_any(const char *text, const char *patterns);

/* What follows the start of `text` that matches a pattern without '*', or NULL. */
const char *tsr_match_start(const char *text, const char *pattern, uint64_t *numbers);

/* The pattern with each '#' replaced by the next of `numbers`. */
const char *tsr_fill(tsr_scope *sc, const char *pattern, const uint64_t *numbers);
void tsr_put_filled(tsr_scope *sc, tsr_buffer *text, const char *pattern, const uint64_t *numbers);

/* Sorts as people would: "rank2" comes before "rank10". */
void tsr_sort(tsr_strings *items);

/* A number with nothing after it, or a percentage, which is divided by 100. */
bool tsr_parse_share(const char *text, double *share);

/* A copy with ASCII's capitals in lower case, in any locale. */
char *tsr_lowercase(tsr_scope *sc, const char *text);

#endif
