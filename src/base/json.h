/* JSON, on json-c, which keeps key order and the text of numbers.
 *
 * Every value belongs to the scope that made it, and a container holds a reference of its own, so
 * nothing here is ever released by hand. NULL is JSON's null. Getters accept NULL and values of the
 * wrong type, so look-ups can be chained. */
#ifndef TSR_BASE_JSON_H
#define TSR_BASE_JSON_H

#include <json-c/json.h>

#include "base/bytes.h"

typedef struct json_object tsr_json;

/* ---- Reading (json_read.c) ------------------------------------------------------------------ */

/* Parses a document as an editor may have saved it. Its top level must have the given type.
 * `path` is for messages. */
tsr_json *tsr_json_parse(tsr_scope *sc, const char *path, tsr_bytes text, json_type type);
tsr_json *tsr_json_load(tsr_scope *sc, const char *path, json_type type);

/* Parses any one value, without a message if `text` is something else. */
bool tsr_json_try(tsr_scope *sc, const char *text, tsr_json **value);

/* Calls `visit` for each member of an object, repeated keys included, holding only that member in
 * memory. The key and value are gone when it returns. */
typedef bool tsr_json_visit_fn(void *arg, tsr_bytes key, tsr_json *value);
bool tsr_json_stream(tsr_scope *sc, const char *path, tsr_bytes text, tsr_json_visit_fn *visit,
                     void *arg);

/* ---- Looking -------------------------------------------------------------------------------- */

tsr_json *tsr_json_get(const tsr_json *object, const char *key);
bool tsr_json_has(const tsr_json *object, const char *key); /* true for a null member too */
size_t tsr_json_count(const tsr_json *array);
tsr_json *tsr_json_at(const tsr_json *array, size_t index);

/* Whether the value is a whole number from 0 up; 64.0 counts. */
bool tsr_json_as_count(const tsr_json *value, uint64_t *count);
bool tsr_json_is_number(const tsr_json *value);

/* A member's value, or `fallback` (NULL for text) if it is absent or of another type. */
uint64_t tsr_json_get_count(const tsr_json *object, const char *key, uint64_t fallback);
double tsr_json_get_real(const tsr_json *object, const char *key, double fallback);
bool tsr_json_get_bool(const tsr_json *object, const char *key, bool fallback);
const char *tsr_json_get_text(const tsr_json *object, const char *key);
const char *tsr_json_as_text(const tsr_json *value);

/* Deep equality, in which 1 equals 1.0 and the order of keys does not count. */
bool tsr_json_equal(const tsr_json *a, const tsr_json *b);

/* Loops over an object's members, in order. The current one must not be removed. */
typedef struct {
    const char *key;
    tsr_json *value;
    const struct lh_entry *next;
} tsr_json_member;
tsr_json_member tsr_json_first(const tsr_json *object);
tsr_json_member tsr_json_next(tsr_json_member member);
/* NOLINTBEGIN(bugprone-macro-parentheses): a declared name takes none */
#define TSR_EACH_MEMBER(member, object)                                                            \
    for (tsr_json_member member = tsr_json_first(object); member.key;                              \
         member = tsr_json_next(member))
/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- Building ------------------------------------------------------------------------------- */

tsr_json *tsr_json_object(tsr_scope *sc);
tsr_json *tsr_json_array(tsr_scope *sc);
tsr_json *tsr_json_int(tsr_scope *sc, int64_t value);
tsr_json *tsr_json_real(tsr_scope *sc, double value);   /* in the fewest digits that keep it */
tsr_json *tsr_json_finite(tsr_scope *sc, double value); /* null for NaN and infinity */
tsr_json *tsr_json_bool(tsr_scope *sc, bool value);
tsr_json *tsr_json_text(tsr_scope *sc, const char *text); /* null for NULL */
tsr_json *tsr_json_bytes(tsr_scope *sc, tsr_bytes text);
tsr_json *tsr_json_counts(tsr_scope *sc, const uint64_t *values, size_t count);
tsr_json *tsr_json_copy(tsr_scope *sc, const tsr_json *value);

/* Both return `value`. A key that is already there keeps its place. */
tsr_json *tsr_json_set(tsr_scope *sc, tsr_json *object, const char *key, tsr_json *value);
tsr_json *tsr_json_push(tsr_scope *sc, tsr_json *array, tsr_json *value);

void tsr_json_set_count(tsr_scope *sc, tsr_json *object, const char *key, uint64_t value);
void tsr_json_set_real(tsr_scope *sc, tsr_json *object, const char *key, double value);
void tsr_json_set_bool(tsr_scope *sc, tsr_json *object, const char *key, bool value);
void tsr_json_set_text(tsr_scope *sc, tsr_json *object, const char *key, const char *text);
void tsr_json_remove(tsr_json *object, const char *key);

/* Makes the scope hold one reference that the caller has. */
tsr_json *tsr_json_adopt(tsr_scope *sc, tsr_json *value);

/* ---- Writing (json_write.c) ----------------------------------------------------------------- */

/* As Python's json.dumps(indent=indent, ensure_ascii=False) and a newline; with an indent of 0, on
 * one line without the newline. The result is always UTF-8 that is safe to show on a terminal. */
const char *tsr_json_dump(tsr_scope *sc, const tsr_json *value, int indent);
void tsr_put_json_string(tsr_scope *sc, tsr_buffer *out, tsr_bytes text);

#endif
