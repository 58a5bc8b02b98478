/* Decoding, encoding and cleaning Unicode text. */
#include "base/utf8.h"

#include <stdio.h>

static bool is_surrogate(uint32_t unit)
{
    return unit >= 0xD800 && unit <= 0xDFFF;
}

size_t tsr_utf8_decode(tsr_bytes bytes, uint32_t *code_point)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000}; /* by length */
    if (!bytes.size)
        return 0;
    uint32_t lead = *code_point = bytes.at[0];
    if (lead < 0x80)
        return 1;
    size_t length = lead >= 0xF8 ? 0 : lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : lead >= 0xC0 ? 2 : 0;
    if (!length || length > bytes.size)
        return 0;
    uint32_t value = lead & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes.at[i] & 0xC0) != 0x80)
            return 0;
        value = value << 6 | (bytes.at[i] & 0x3FU);
    }
    *code_point = value;
    return value >= least[length] && value <= 0x10FFFF && !is_surrogate(value) ? length : 0;
}

void tsr_put_utf8(tsr_scope *sc, tsr_buffer *buffer, uint32_t code_point)
{
    static const uint8_t lead[] = {0x00, 0xC0, 0xE0, 0xF0}; /* by the bytes that follow */
    unsigned more =
        (unsigned)((code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000));
    tsr_put_uint(sc, buffer, lead[more] | code_point >> 6 * more, 1);
    while (more--)
        tsr_put_uint(sc, buffer, 0x80 | (code_point >> 6 * more & 0x3F), 1);
}

bool tsr_is_utf8(tsr_bytes bytes)
{
    uint32_t code_point;
    for (tsr_cursor in = {.rest = bytes}; in.rest.size;)
        if (!tsr_take(&in, tsr_utf8_decode(in.rest, &code_point)).size)
            return false;
    return true;
}

bool tsr_is_control(uint32_t code_point)
{
    return code_point < 0x20 || (code_point >= 0x7F && code_point <= 0x9F) ||
           (code_point >= 0x2028 && code_point <= 0x202E) ||
           (code_point >= 0x2066 && code_point <= 0x2069);
}

size_t tsr_printable(char *out, const char *text, size_t length)
{
    size_t written = 0;
    for (tsr_cursor in = {.rest = {(const uint8_t *)text, length}}; in.rest.size;) {
        uint32_t code_point;
        size_t size = tsr_utf8_decode(in.rest, &code_point);
        if (size && !tsr_is_control(code_point)) {
            memcpy(out + written, tsr_take(&in, size).at, size);
            written += size;
        } else {
            written +=
                (size_t)snprintf(out + written, 5, "\\x%02x", (uint8_t)tsr_take_uint(&in, 1));
        }
    }
    out[written] = '\0';
    return written;
}

static uint32_t take_unit(tsr_cursor *in, bool big_endian)
{
    uint16_t unit = (uint16_t)tsr_take_uint(in, 2);
    return big_endian ? __builtin_bswap16(unit) : unit;
}

bool tsr_take_utf16(tsr_cursor *in, bool big_endian, uint32_t *code_point)
{
    uint32_t high = *code_point = take_unit(in, big_endian);
    if (high >> 10 != 0xD800 >> 10)
        return !in->overrun && !is_surrogate(high);
    uint32_t low = take_unit(in, big_endian);
    *code_point = 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
    return low >> 10 == 0xDC00 >> 10;
}

tsr_bytes tsr_decode_text(tsr_scope *sc, tsr_bytes saved)
{
    if (tsr_bytes_start_with(saved, "\xEF\xBB\xBF", 3))
        return (tsr_bytes){saved.at + 3, saved.size - 3};
    bool big_endian = tsr_bytes_start_with(saved, "\xFE\xFF", 2);
    if (!big_endian && !tsr_bytes_start_with(saved, "\xFF\xFE", 2))
        return saved;

    tsr_buffer text = {0};
    for (tsr_cursor in = {.rest = {saved.at + 2, saved.size - 2}}; in.rest.size;) {
        uint32_t code_point;
        tsr_take_utf16(&in, big_endian, &code_point);
        tsr_put_utf8(sc, &text, code_point);
    }
    return tsr_buffer_bytes(&text);
}
