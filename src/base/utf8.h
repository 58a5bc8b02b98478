/* Unicode text. */
#ifndef TSR_BASE_UTF8_H
#define TSR_BASE_UTF8_H

#include "base/bytes.h"

/* The length of the well-formed UTF-8 character that `bytes` starts with, or 0. */
size_t tsr_utf8_decode(tsr_bytes bytes, uint32_t *code_point);
void tsr_put_utf8(tsr_scope *sc, tsr_buffer *buffer, uint32_t code_point);
bool tsr_is_utf8(tsr_bytes bytes);

/* Takes one character of UTF-16. False if it is cut short, or half of a surrogate pair. */
bool tsr_take_utf16(tsr_cursor *in, bool big_endian, uint32_t *code_point);

/* Characters that can drive a terminal or reorder the text around them. */
bool tsr_is_control(uint32_t code_point);

/* Copies text, spelling control characters and stray bytes as \xNN. Returns the new length. */
size_t tsr_printable(char *out, const char *text, size_t length);
#define TSR_PRINTABLE_BYTES(length) (4 * (length) + 1)

/* Text as an editor saved it (perhaps with a byte-order mark, perhaps UTF-16), as plain UTF-8. */
tsr_bytes tsr_decode_text(tsr_scope *sc, tsr_bytes saved);

#endif
