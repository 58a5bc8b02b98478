/* Parsing, building and hashing bytes. */
#include "base/bytes.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/checked.h"

tsr_bytes tsr_take_line(tsr_cursor *cursor)
{
    const uint8_t *end = memchr(cursor->rest.at, '\n', cursor->rest.size);
    tsr_bytes line =
        tsr_take(cursor, end ? (size_t)(end - cursor->rest.at) + 1 : cursor->rest.size);
    while (line.size && (line.at[line.size - 1] == '\n' || line.at[line.size - 1] == '\r'))
        line.size--;
    return line;
}

static char *extend(tsr_scope *sc, tsr_buffer *buffer, size_t size)
{
    buffer->at = tsr_reserve(sc, buffer->at, buffer->count, &buffer->capacity, size + 1, 1);
    buffer->count += size;
    buffer->at[buffer->count] = '\0';
    return buffer->at + buffer->count - size;
}

void tsr_put(tsr_scope *sc, tsr_buffer *buffer, const void *bytes, size_t size)
{
    char *room = extend(sc, buffer, size);
    if (size)
        memcpy(room, bytes, size);
}

void tsr_put_uint(tsr_scope *sc, tsr_buffer *buffer, uint64_t value, size_t width)
{
    tsr_put(sc, buffer, &value, width);
}

void tsr_put_fill(tsr_scope *sc, tsr_buffer *buffer, char byte, size_t count)
{
    memset(extend(sc, buffer, count), byte, count);
}

void tsr_put_text(tsr_scope *sc, tsr_buffer *buffer, const char *text)
{
    tsr_put(sc, buffer, text, strlen(text));
}

void tsr_put_decimal(tsr_scope *sc, tsr_buffer *buffer, uint64_t value)
{
    char digits[20], *first = digits + sizeof digits;
    do
        *--first = (char)('0' + value % 10);
    while (value /= 10);
    tsr_put(sc, buffer, first, (size_t)(digits + sizeof digits - first));
}

void tsr_put_format(tsr_scope *sc, tsr_buffer *buffer, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *room = extend(sc, buffer, size);
    va_start(args, format);
    vsnprintf(room, size + 1, format, args);
    va_end(args);
}

/* Two rounds of multiply and fold, so that every bit of `x` reaches every bit of the result. */
static uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 32) * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 29) * 0xD6E8FEB86659FD93;
    return x ^ x >> 32;
}

uint64_t tsr_hash(uint64_t seed, const void *bytes, size_t size)
{
    uint64_t hash = mix(mix(seed + 1) ^ size);
    tsr_cursor in = {.rest = {bytes, size}};
    while (in.rest.size >= 8) /* a constant width is one load */
        hash = mix(hash ^ tsr_take_uint(&in, 8));
    return in.rest.size ? mix(hash ^ tsr_take_uint(&in, in.rest.size)) : hash;
}
