/* Looking into and building JSON values. */
#include "base/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/str.h"

tsr_json *tsr_json_get(const tsr_json *object, const char *key)
{
    tsr_json *value = NULL;
    json_object_object_get_ex(object, key, &value);
    return value;
}

bool tsr_json_has(const tsr_json *object, const char *key)
{
    return json_object_object_get_ex(object, key, NULL);
}

size_t tsr_json_count(const tsr_json *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

tsr_json *tsr_json_at(const tsr_json *array, size_t index)
{
    return index < tsr_json_count(array) ? json_object_array_get_idx(array, index) : NULL;
}

bool tsr_json_is_number(const tsr_json *value)
{
    return json_object_is_type(value, json_type_int) ||
           json_object_is_type(value, json_type_double);
}

bool tsr_json_as_count(const tsr_json *value, uint64_t *count)
{
    if (!tsr_json_is_number(value))
        return false;
    double real = json_object_get_double(value);
    if (!(real >= 0 && real < 0x1p63 && real == floor(real)))
        return false;
    *count = (uint64_t)json_object_get_int64(value);
    return true;
}

uint64_t tsr_json_get_count(const tsr_json *object, const char *key, uint64_t fallback)
{
    tsr_json_as_count(tsr_json_get(object, key), &fallback);
    return fallback;
}

double tsr_json_get_real(const tsr_json *object, const char *key, double fallback)
{
    const tsr_json *value = tsr_json_get(object, key);
    return tsr_json_is_number(value) ? json_object_get_double(value) : fallback;
}

bool tsr_json_get_bool(const tsr_json *object, const char *key, bool fallback)
{
    const tsr_json *value = tsr_json_get(object, key);
    return json_object_is_type(value, json_type_boolean) ? json_object_get_boolean(value)
                                                         : fallback;
}

const char *tsr_json_as_text(const tsr_json *value)
{
    return json_object_is_type(value, json_type_string) ? json_object_get_string((tsr_json *)value)
                                                        : NULL;
}

const char *tsr_json_get_text(const tsr_json *object, const char *key)
{
    return tsr_json_as_text(tsr_json_get(object, key));
}

bool tsr_json_equal(const tsr_json *a, const tsr_json *b)
{
    if (json_object_get_type(a) != json_object_get_type(b))
        return tsr_json_is_number(a) && tsr_json_is_number(b) &&
               json_object_get_double(a) == json_object_get_double(b);
    if (json_object_is_type(a, json_type_array)) {
        for (size_t i = 0; i < tsr_json_count(a); i++)
            if (!tsr_json_equal(tsr_json_at(a, i), tsr_json_at(b, i)))
                return false;
        return tsr_json_count(a) == tsr_json_count(b);
    }
    if (json_object_is_type(a, json_type_object)) {
        TSR_EACH_MEMBER(member, a)
            if (!tsr_json_has(b, member.key) ||
                !tsr_json_equal(member.value, tsr_json_get(b, member.key)))
                return false;
        return json_object_object_length(a) == json_object_object_length(b);
    }
    return json_object_equal((tsr_json *)a, (tsr_json *)b);
}

tsr_json_member tsr_json_next(tsr_json_member member)
{
    const struct lh_entry *entry = member.next;
    if (!entry)
        return (tsr_json_member){0};
    return (tsr_json_member){entry->k, (tsr_json *)entry->v, entry->next};
}

tsr_json_member tsr_json_first(const tsr_json *object)
{
    const struct lh_table *table = json_object_get_object(object);
    return tsr_json_next((tsr_json_member){.next = table ? table->head : NULL});
}

static void release(void *value)
{
    json_object_put(value);
}

tsr_json *tsr_json_adopt(tsr_scope *sc, tsr_json *value)
{
    return tsr_defer(sc, release, value);
}

tsr_json *tsr_json_object(tsr_scope *sc)
{
    return tsr_json_adopt(sc, json_object_new_object());
}

tsr_json *tsr_json_array(tsr_scope *sc)
{
    return tsr_json_adopt(sc, json_object_new_array_ext(2));
}

tsr_json *tsr_json_int(tsr_scope *sc, int64_t value)
{
    return tsr_json_adopt(sc, json_object_new_int64(value));
}

tsr_json *tsr_json_real(tsr_scope *sc, double value)
{
    if (!isfinite(value))
        return tsr_json_adopt(sc, json_object_new_double(value));
    char text[32];
    if (value == floor(value) && fabs(value) < 1e16)
        snprintf(text, sizeof text, "%.1f", value);
    else
        for (int digits = 1; digits <= 17; digits++)
            if (snprintf(text, sizeof text, "%.*g", digits, value) && strtod(text, NULL) == value)
                break;
    char *comma = strchr(text, ','); /* the host program's locale */
    if (comma)
        *comma = '.';
    return tsr_json_adopt(sc, json_object_new_double_s(value, text));
}

tsr_json *tsr_json_finite(tsr_scope *sc, double value)
{
    return isfinite(value) ? tsr_json_real(sc, value) : NULL;
}

tsr_json *tsr_json_bool(tsr_scope *sc, bool value)
{
    return tsr_json_adopt(sc, json_object_new_boolean(value));
}

tsr_json *tsr_json_bytes(tsr_scope *sc, tsr_bytes text)
{
    return tsr_json_adopt(sc, json_object_new_string_len((const char *)text.at, (int)text.size));
}

tsr_json *tsr_json_text(tsr_scope *sc, const char *text)
{
    return text ? tsr_json_bytes(sc, tsr_bytes_of(text)) : NULL;
}

tsr_json *tsr_json_counts(tsr_scope *sc, const uint64_t *values, size_t count)
{
    tsr_json *array = tsr_json_array(sc);
    for (size_t i = 0; i < count; i++)
        tsr_json_push(sc, array, tsr_json_int(sc, (int64_t)values[i]));
    return array;
}

/* Scalars are never changed in place, so copies share them. */
tsr_json *tsr_json_copy(tsr_scope *sc, const tsr_json *value)
{
    if (json_object_is_type(value, json_type_object)) {
        tsr_json *object = tsr_json_object(sc);
        TSR_EACH_MEMBER(member, value)
            tsr_json_set(sc, object, member.key, tsr_json_copy(sc, member.value));
        return object;
    }
    if (json_object_is_type(value, json_type_array)) {
        tsr_json *array = tsr_json_array(sc);
        for (size_t i = 0; i < tsr_json_count(value); i++)
            tsr_json_push(sc, array, tsr_json_copy(sc, tsr_json_at(value, i)));
        return array;
    }
    return value ? tsr_json_adopt(sc, json_object_get((tsr_json *)value)) : NULL;
}

tsr_json *tsr_json_set(tsr_scope *sc, tsr_json *object, const char *key, tsr_json *value)
{
    if (json_object_object_add(object, key, json_object_get(value)) != 0) {
        json_object_put(value);
        tsr_out_of_memory(sc);
    }
    return value;
}

tsr_json *tsr_json_push(tsr_scope *sc, tsr_json *array, tsr_json *value)
{
    if (json_object_array_add(array, json_object_get(value)) != 0) {
        json_object_put(value);
        tsr_out_of_memory(sc);
    }
    return value;
}

void tsr_json_set_count(tsr_scope *sc, tsr_json *object, const char *key, uint64_t value)
{
    tsr_json_set(sc, object, key, tsr_json_adopt(sc, json_object_new_uint64(value)));
}

void tsr_json_set_real(tsr_scope *sc, tsr_json *object, const char *key, double value)
{
    tsr_json_set(sc, object, key, tsr_json_real(sc, value));
}

void tsr_json_set_bool(tsr_scope *sc, tsr_json *object, const char *key, bool value)
{
    tsr_json_set(sc, object, key, tsr_json_bool(sc, value));
}

void tsr_json_set_text(tsr_scope *sc, tsr_json *object, const char *key, const char *text)
{
    tsr_json_set(sc, object, key, tsr_json_text(sc, text));
}

void tsr_json_remove(tsr_json *object, const char *key)
{
    if (tsr_json_has(object, key))
        json_object_object_del(object, key);
}
