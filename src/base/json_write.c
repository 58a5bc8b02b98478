/* Writing JSON the way Python does, so that rewritten configs differ only where we changed them. */
#include "base/json.h"

#include "base/utf8.h"

/* Takes the characters that need no escape. */
static tsr_bytes take_plain(tsr_cursor *in)
{
    tsr_cursor ahead = *in;
    uint32_t code_point;
    for (size_t size; (size = tsr_utf8_decode(ahead.rest, &code_point)); tsr_take(&ahead, size))
        if (code_point == '"' || code_point == '\\' || tsr_is_control(code_point))
            break;
    return tsr_take(in, in->rest.size - ahead.rest.size);
}

static void put_escape(tsr_scope *sc, tsr_buffer *out, tsr_cursor *in)
{
    static const char special[] = "\"\\\b\f\n\r\t", escaped[] = "\"\\bfnrt";
    uint32_t code_point;
    size_t size = tsr_utf8_decode(in->rest, &code_point);
    const char *found = memchr(special, *tsr_take(in, size ? size : 1).at, sizeof special - 1);
    if (found)
        tsr_put_format(sc, out, "\\%c", escaped[found - special]);
    else
        tsr_put_format(sc, out, "\\u%04x", size ? code_point : 0xFFFD);
}

void tsr_put_json_string(tsr_scope *sc, tsr_buffer *out, tsr_bytes text)
{
    tsr_put_text(sc, out, "\"");
    for (tsr_cursor in = {.rest = text}; in.rest.size;) {
        tsr_bytes plain = take_plain(&in);
        tsr_put(sc, out, plain.at, plain.size);
        if (in.rest.size)
            put_escape(sc, out, &in);
    }
    tsr_put_text(sc, out, "\"");
}

static void new_line(tsr_scope *sc, tsr_buffer *out, size_t indent, size_t depth)
{
    if (indent) {
        tsr_put_text(sc, out, "\n");
        tsr_put_fill(sc, out, ' ', indent * depth);
    }
}

static void start_item(tsr_scope *sc, tsr_buffer *out, size_t index, size_t indent, size_t depth)
{
    if (index)
        tsr_put_text(sc, out, indent ? "," : ", ");
    new_line(sc, out, indent, depth);
}

static void put_value(tsr_scope *sc, tsr_buffer *out, const tsr_json *value, size_t indent,
                      size_t depth)
{
    json_type type = json_object_get_type(value);
    if (type == json_type_string) {
        tsr_put_json_string(sc, out,
                            (tsr_bytes){(const uint8_t *)tsr_json_as_text(value),
                                        (size_t)json_object_get_string_len(value)});
    } else if (type == json_type_object || type == json_type_array) {
        size_t items = 0;
        tsr_put_text(sc, out, type == json_type_object ? "{" : "[");
        for (; items < tsr_json_count(value); items++) {
            start_item(sc, out, items, indent, depth + 1);
            put_value(sc, out, tsr_json_at(value, items), indent, depth + 1);
        }
        TSR_EACH_MEMBER(member, value) {
            start_item(sc, out, items++, indent, depth + 1);
            tsr_put_json_string(sc, out, tsr_bytes_of(member.key));
            tsr_put_text(sc, out, ": ");
            put_value(sc, out, member.value, indent, depth + 1);
        }
        if (items)
            new_line(sc, out, indent, depth);
        tsr_put_text(sc, out, type == json_type_object ? "}" : "]");
    } else if (type == json_type_int && json_object_get_int64(value) < INT64_MAX) {
        tsr_put_format(sc, out, "%lld", (long long)json_object_get_int64(value));
    } else {
        const char *text = json_object_to_json_string((tsr_json *)value);
        if (!text || !*text)
            tsr_out_of_memory(sc);
        tsr_put_text(sc, out, text);
    }
}

const char *tsr_json_dump(tsr_scope *sc, const tsr_json *value, int indent)
{
    tsr_buffer out = {0};
    put_value(sc, &out, value, (size_t)indent, 0);
    new_line(sc, &out, (size_t)indent, 0);
    return tsr_buffer_text(&out);
}
