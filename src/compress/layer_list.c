/* Lists of layers, as users type them and as LLM-Drop saves them. */
#include "compress/drop.h"

#include "base/context.h"

static bool flag(tsr_scope *sc, const char *path, const char *what, uint64_t layer, uint64_t count,
                 bool *flags)
{
    if (layer >= count)
        return tsr_fail(sc, "impossible", path,
                        "%s has %" PRIu64 ", but there are only %" PRIu64
                        ", counted from zero" TSR_FIX "choose from 0 to %" PRIu64,
                        what, layer, count, count - 1);
    if (flags[layer])
        return tsr_fail(sc, "impossible", path,
                        "%s has %" PRIu64 " twice" TSR_FIX
                        "name each layer once, from 0 to %" PRIu64,
                        what, layer, count - 1);
    return flags[layer] = true;
}

const bool *tsr_layer_list_parse(tsr_scope *sc, const char *option, const char *text,
                                 uint64_t count)
{
    bool *flags = TSR_ARRAY(sc, bool, count);
    const char *rest = text;
    do {
        uint64_t range[2] = {0};
        const char *start = rest + strspn(rest, " ");
        rest = tsr_match_start(start, "#-#", range);
        if (!rest && (rest = tsr_match_start(start, "#", range)))
            range[1] = range[0];
        rest = rest ? rest + strspn(rest, " ") : NULL;
        if (!rest || (*rest && *rest != ',') || range[1] < range[0]) {
            tsr_fail(sc, "usage", NULL,
                     "%s needs a list such as 3,5,20-23, not '%s'" TSR_FIX
                     "choose from 0 to %" PRIu64,
                     option, text, count - 1);
            return NULL;
        }
        for (uint64_t layer = range[1] < count ? range[0] : range[1]; layer <= range[1]; layer++)
            if (!flag(sc, NULL, option, layer, count, flags))
                return NULL;
    } while (*rest++ == ',');
    return flags;
}

const bool *tsr_reserved_read(tsr_scope *sc, const char *path, uint64_t count)
{
    const tsr_json *list = tsr_json_load(sc, path, json_type_array);
    if (!list)
        return NULL;
    bool *flags = TSR_ARRAY(sc, bool, count);
    for (size_t i = 0; i < tsr_json_count(list); i++) {
        uint64_t layer;
        if (!tsr_json_as_count(tsr_json_at(list, i), &layer)) {
            tsr_fail(sc, "bad-json", path, "expected the number of a layer to keep, found %s",
                     tsr_json_dump(sc, tsr_json_at(list, i), 0));
            return NULL;
        }
        if (!flag(sc, path, "for this --target, the list", layer, count, flags))
            return NULL;
    }
    for (uint64_t layer = 0; layer < count; layer++)
        flags[layer] = !flags[layer];
    return flags;
}

tsr_json *tsr_layer_list_json(tsr_scope *sc, const bool *flags, uint64_t count, bool wanted)
{
    tsr_json *list = tsr_json_array(sc);
    for (uint64_t layer = 0; flags && layer < count; layer++)
        if (flags[layer] == wanted)
            tsr_json_push(sc, list, tsr_json_int(sc, (int64_t)layer));
    return list;
}
