/* Bytes in memory: a span, a cursor that parses one, and a buffer that builds one. */
#ifndef TSR_BASE_BYTES_H
#define TSR_BASE_BYTES_H

#include <string.h>

#include "base/scope.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
               "Tonsor needs a 64-bit little-endian machine");

typedef struct {
    const uint8_t *at;
    size_t size;
} tsr_bytes;

static inline tsr_bytes tsr_bytes_of(const char *text)
{
    return (tsr_bytes){(const uint8_t *)text, strlen(text)};
}

static inline bool tsr_bytes_start_with(tsr_bytes bytes, const void *prefix, size_t size)
{
    return bytes.size >= size && memcmp(bytes.at, prefix, size) == 0;
}

static inline bool tsr_bytes_equal(tsr_bytes a, tsr_bytes b)
{
    return a.size == b.size && (!a.size || memcmp(a.at, b.at, a.size) == 0);
}

static inline bool tsr_bytes_are(tsr_bytes bytes, const char *text)
{
    return tsr_bytes_equal(bytes, tsr_bytes_of(text));
}

/* Reading past the end yields zeros and sets `overrun`, which stays set: parse a whole record,
 * then check once. */
typedef struct {
    tsr_bytes rest;
    bool overrun;
} tsr_cursor;

/* The next `size` bytes, or an empty span. */
static inline tsr_bytes tsr_take(tsr_cursor *cursor, uint64_t size)
{
    if (size > cursor->rest.size) {
        cursor->overrun = true;
        cursor->rest.size = size = 0;
    }
    tsr_bytes taken = {cursor->rest.at, size};
    if (size)
        cursor->rest = (tsr_bytes){taken.at + size, cursor->rest.size - size};
    return taken;
}

/* A little-endian unsigned integer of up to 8 bytes. */
static inline uint64_t tsr_take_uint(tsr_cursor *cursor, size_t width)
{
    uint64_t value = 0;
    tsr_bytes bytes = tsr_take(cursor, width);
    if (bytes.size)
        memcpy(&value, bytes.at, bytes.size);
    return value;
}

/* The next line, without its line break. There must be bytes left. */
tsr_bytes tsr_take_line(tsr_cursor *cursor);

/* A zeroed buffer is empty. A NUL always follows its bytes, so text can be used as it stands. */
typedef TSR_VEC(char) tsr_buffer;

void tsr_put(tsr_scope *sc, tsr_buffer *buffer, const void *bytes, size_t size);
void tsr_put_uint(tsr_scope *sc, tsr_buffer *buffer, uint64_t value, size_t width);
void tsr_put_fill(tsr_scope *sc, tsr_buffer *buffer, char byte, size_t count);
void tsr_put_text(tsr_scope *sc, tsr_buffer *buffer, const char *text);
void tsr_put_decimal(tsr_scope *sc, tsr_buffer *buffer, uint64_t value); /* faster than a format */
void tsr_put_format(tsr_scope *sc, tsr_buffer *buffer, const char *format, ...) TSR_PRINTF(3, 4);

static inline tsr_bytes tsr_buffer_bytes(const tsr_buffer *buffer)
{
    return (tsr_bytes){(const uint8_t *)(buffer->at ? buffer->at : ""), buffer->count};
}

static inline const char *tsr_buffer_text(const tsr_buffer *buffer)
{
    return buffer->at ? buffer->at : "";
}

/* A fast hash for tables and for noticing change. It is no defence against forgery. */
uint64_t tsr_hash(uint64_t seed, const void *bytes, size_t size);

#endif
