/* Looking into the values of a pickle. */
#include "container/pickle.h"

#include "base/context.h"
#include "base/str.h"

bool tsr_py_is(const tsr_py *value, tsr_py_kind kind)
{
    return value && value->kind == kind;
}

const char *tsr_py_text(const tsr_py *value)
{
    return tsr_py_is(value, TSR_PY_STR) ? (const char *)value->text.at : NULL;
}

const char *tsr_py_name(const tsr_py *value)
{
    return tsr_py_is(value, TSR_PY_GLOBAL) || tsr_py_is(value, TSR_PY_OBJECT) ? value->name : "";
}

bool tsr_py_as_count(const tsr_py *value, uint64_t *count)
{
    if (!tsr_py_is(value, TSR_PY_INT) || value->integer < 0)
        return false;
    *count = (uint64_t)value->integer;
    return true;
}

bool tsr_py_as_shape(const tsr_py *value, tsr_shape *shape)
{
    *shape = (tsr_shape){.rank = tsr_py_count(value)};
    bool ok = tsr_py_is(value, TSR_PY_LIST) && shape->rank <= TSR_MAX_RANK;
    for (size_t axis = 0; ok && axis < shape->rank; axis++)
        ok = tsr_py_as_count(tsr_py_at(value, axis), &shape->dims[axis]);
    return ok;
}

size_t tsr_py_count(const tsr_py *value)
{
    return value ? value->items.count / (value->kind == TSR_PY_DICT ? 2 : 1) : 0;
}

const tsr_py *tsr_py_at(const tsr_py *value, size_t index)
{
    if (index >= tsr_py_count(value))
        return NULL;
    return value->items.at[value->kind == TSR_PY_DICT ? 2 * index + 1 : index];
}

const tsr_py *tsr_py_key(const tsr_py *dict, size_t index)
{
    return tsr_py_is(dict, TSR_PY_DICT) && index < tsr_py_count(dict) ? dict->items.at[2 * index]
                                                                      : NULL;
}

static const tsr_py *get(const tsr_py *value, const char *key, size_t length)
{
    if (tsr_py_is(value, TSR_PY_OBJECT))
        value = value->state;
    for (size_t i = tsr_py_count(value); i--;) { /* as in Python, the last of equal keys wins */
        const tsr_py *candidate = tsr_py_key(value, i);
        if (tsr_py_is(candidate, TSR_PY_STR) && candidate->text.size == length &&
            memcmp(candidate->text.at, key, length) == 0)
            return tsr_py_at(value, i);
    }
    return NULL;
}

const tsr_py *tsr_py_get(const tsr_py *value, const char *key)
{
    return get(value, key, strlen(key));
}

const tsr_py *tsr_py_find(const tsr_py *value, const char *dotted_keys)
{
    size_t length = strcspn(dotted_keys, ".");
    value = get(value, dotted_keys, length);
    return dotted_keys[length] ? tsr_py_find(value, dotted_keys + length + 1) : value;
}

typedef struct {
    tsr_scope *sc;
    size_t cost; /* in JSON values, so that sharing cannot blow a small pickle up */
} conversion;

static tsr_json *convert(conversion *c, const tsr_py *value, size_t depth);

static tsr_json *convert_items(conversion *c, const tsr_py *value, size_t depth)
{
    bool is_dict = value->kind == TSR_PY_DICT;
    tsr_json *json = is_dict ? tsr_json_object(c->sc) : tsr_json_array(c->sc);
    c->cost += is_dict ? 8 : 0;
    for (size_t i = 0; i < tsr_py_count(value) && c->cost <= TSR_MAX_JSON_VALUES; i++) {
        tsr_json *key = convert(c, tsr_py_key(value, i), depth + 1);
        tsr_json *item = convert(c, tsr_py_at(value, i), depth + 1);
        if (!is_dict)
            tsr_json_push(c->sc, json, item);
        else /* json.dumps makes strings of the numbers in id2label, too */
            tsr_json_set(
                c->sc, json,
                tsr_json_as_text(key) ? tsr_json_as_text(key) : tsr_json_dump(c->sc, key, 0), item);
    }
    return json;
}

static tsr_json *convert(conversion *c, const tsr_py *value, size_t depth)
{
    if (!value)
        return NULL;
    c->cost += depth > TSR_MAX_NESTING ? TSR_MAX_JSON_VALUES : 1;
    switch (value->kind) {
    case TSR_PY_BOOL: return tsr_json_bool(c->sc, value->integer);
    case TSR_PY_INT: return tsr_json_int(c->sc, value->integer);
    case TSR_PY_FLOAT: return tsr_json_real(c->sc, value->real);
    case TSR_PY_STR: c->cost += value->text.size / 64; return tsr_json_bytes(c->sc, value->text);
    case TSR_PY_LIST:
    case TSR_PY_DICT: return convert_items(c, value, depth);
    default: return NULL;
    }
}

bool tsr_py_to_json(tsr_scope *sc, const char *path, const tsr_py *value, tsr_json **json)
{
    conversion c = {sc, 0};
    *json = convert(&c, value, 0);
    return c.cost <= TSR_MAX_JSON_VALUES ||
           tsr_fail(sc, "limit", path,
                    "a saved config nests more than %d deep or holds more than %d values",
                    TSR_MAX_NESTING, TSR_MAX_JSON_VALUES);
}
