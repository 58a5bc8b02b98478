/* Building and matching text. */
#include "base/str.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_DIGITS = 18, LISTED = 4 };

char *tsr_format(tsr_scope *sc, const char *format, ...)
{
    char small[256];
    va_list args;
    va_start(args, format);
    size_t size = (size_t)vsnprintf(small, sizeof small, format, args) + 1;
    va_end(args);
    if (size <= sizeof small)
        return tsr_substring(sc, small, size - 1);
    char *text = tsr_alloc(sc, size, 1);
    va_start(args, format);
    vsnprintf(text, size, format, args);
    va_end(args);
    return text;
}

char *tsr_substring(tsr_scope *sc, const void *text, size_t length)
{
    char *copy = tsr_alloc(sc, length + 1, 1);
    return length ? memcpy(copy, text, length) : copy;
}

const char *tsr_join(tsr_scope *sc, const tsr_strings *items, const char *separator)
{
    tsr_buffer text = {0};
    for (size_t i = 0; i < items->count; i++)
        tsr_put_format(sc, &text, "%s%s", i ? separator : "", items->at[i]);
    return tsr_buffer_text(&text);
}

const char *tsr_join_some(tsr_scope *sc, const tsr_strings *items)
{
    if (items->count <= LISTED + 1)
        return tsr_join(sc, items, ", ");
    tsr_strings first = {.at = items->at, .count = LISTED};
    return tsr_format(sc, "%s and %zu more", tsr_join(sc, &first, ", "), items->count - LISTED);
}

const char *tsr_size_text(tsr_scope *sc, uint64_t bytes)
{
    if (bytes < 1000)
        return tsr_format(sc, "%" PRIu64 " bytes", bytes);
    const char *unit = "kMGTPE";
    double size = (double)bytes / 1000;
    for (; size >= 999.5; unit++)
        size /= 1000;
    return tsr_format(sc, "%.*f %cB", size < 9.995 ? 2 : size < 99.95 ? 1 : 0, size, *unit);
}

const char *tsr_shell_word(tsr_scope *sc, const char *text)
{
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%";
    if (*text && !text[strspn(text, plain)])
        return text;
    tsr_buffer word = {0};
    for (const char *c = text; *c; c++)
        tsr_put(sc, &word, *c == '\'' ? "'\\''" : c, *c == '\'' ? 4 : 1);
    return tsr_format(sc, "'%s'", tsr_buffer_text(&word));
}

bool tsr_equal(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

const char *tsr_after(const char *text, const char *prefix)
{
    size_t length = strlen(prefix);
    return strncmp(text, prefix, length) == 0 ? text + length : NULL;
}

bool tsr_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && memcmp(text + length - tail, suffix, tail) == 0;
}

bool tsr_is_one_of(const char *word, const char *words)
{
    for (size_t length; word && *words; words += length + (words[length] == ' ')) {
        length = strcspn(words, " ");
        if (strncmp(word, words, length) == 0 && !word[length])
            return true;
    }
    return false;
}

static const char *match(const char *text, const char *pattern, const char *end, uint64_t *numbers,
                         bool whole);

/* What follows a '*'. A name of a large model meets dozens of these, so few places are tried. */
static const char *match_anywhere(const char *text, const char *pattern, const char *end,
                                  uint64_t *numbers, bool whole)
{
    size_t literal = 0, length = strlen(text);
    while (pattern + literal < end && pattern[literal] != '*' && pattern[literal] != '#')
        literal++;
    if (whole && pattern + literal == end)
        return literal <= length && !memcmp(text + length - literal, pattern, literal)
                   ? text + length
                   : NULL;
    for (; !literal || (text = strchr(text, *pattern)); text++) {
        const char *rest = match(text, pattern, end, numbers, whole);
        if (rest || !*text)
            return rest;
    }
    return NULL;
}

/* Matches the pattern up to `end`; `whole` demands that no text is left. Returns what is. */
static const char *match(const char *text, const char *pattern, const char *end, uint64_t *numbers,
                         bool whole)
{
    for (; pattern < end; pattern++) {
        if (*pattern == '*')
            return match_anywhere(text, pattern + 1, end, numbers, whole);
        if (*pattern == '#') {
            size_t digits = strspn(text, "0123456789");
            if (digits == 0 || digits > MAX_DIGITS)
                return NULL;
            if (numbers)
                *numbers++ = strtoull(text, NULL, 10);
            text += digits;
        } else if (*text++ != *pattern) {
            return NULL;
        }
    }
    return whole && *text ? NULL : text;
}

bool tsr_match(const char *text, const char *pattern, uint64_t *numbers)
{
    return match(text, pattern, strchr(pattern, '\0'), numbers, true) != NULL;
}

bool tsr_match_any(const char *text, const char *patterns)
{
    for (const char *end; *patterns; patterns = end + (*end == ' '))
        if (match(text, patterns, end = strchrnul(patterns, ' '), NULL, true))
            return true;
    return false;
}

const char *tsr_match_start(const char *text, const char *pattern, uint64_t *numbers)
{
    return match(text, pattern, strchr(pattern, '\0'), numbers, false);
}

void tsr_put_filled(tsr_scope *sc, tsr_buffer *text, const char *pattern, const uint64_t *numbers)
{
    for (const char *mark; (mark = strchr(pattern, '#')); pattern = mark + 1) {
        tsr_put(sc, text, pattern, (size_t)(mark - pattern));
        tsr_put_decimal(sc, text, *numbers++);
    }
    tsr_put_text(sc, text, pattern);
}

const char *tsr_fill(tsr_scope *sc, const char *pattern, const uint64_t *numbers)
{
    if (!strchr(pattern, '#'))
        return pattern;
    tsr_buffer text = {0};
    tsr_put_filled(sc, &text, pattern, numbers);
    return text.at;
}

static int compare_naturally(const void *a, const void *b)
{
    return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

void tsr_sort(tsr_strings *items)
{
    if (items->count > 1)
        qsort(items->at, items->count, sizeof *items->at, compare_naturally);
}

bool tsr_parse_share(const char *text, double *share)
{
    double scale = 1;
    size_t digits = 0;
    bool past_point = false;
    for (*share = 0; (*text >= '0' && *text <= '9') || (*text == '.' && !past_point); text++) {
        past_point |= *text == '.';
        if (*text != '.') { /* strtod would go by the locale */
            *share = 10 * *share + (*text - '0');
            scale *= past_point ? 10 : 1;
            digits++;
        }
    }
    *share /= *text == '%' ? 100 * scale : scale;
    return digits && !text[*text == '%'];
}

char *tsr_lowercase(tsr_scope *sc, const char *text)
{
    char *lower = tsr_format(sc, "%s", text);
    for (char *c = lower; *c; c++)
        *c = (char)(*c >= 'A' && *c <= 'Z' ? *c - 'A' + 'a' : *c);
    return lower;
}
