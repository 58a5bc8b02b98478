/* A file's keys as they are, for the config of a model of no family. */
#include "layout/gguf/keys.h"

#include "base/context.h"

const char *tsr_gguf_plain_name(tsr_scope *sc, const char *key)
{
    char *name = tsr_format(sc, "%s", key);
    for (char *dot = name; (dot = strchr(dot, '.'));)
        *dot = '_';
    return name;
}

const char *tsr_gguf_key_under(const char *architecture, const char *key)
{
    const char *rest = tsr_after(key, architecture);
    return rest ? tsr_after(rest, ".") : NULL;
}

/* The key's name in a plain config, or NULL if it is not about the model itself. */
static const char *name_of(tsr_scope *sc, const char *architecture, const char *key)
{
    if (tsr_match_any(key, "general.* tokenizer.* split.* quantize.* tonsor.*"))
        return NULL;
    const char *own = tsr_gguf_key_under(architecture, key);
    return tsr_gguf_plain_name(sc, own ? own : key);
}

tsr_json *tsr_gguf_plain_config(tsr_scope *sc, const char *path, const tsr_gguf *keys)
{
    const char *architecture = tsr_gguf_get_text(sc, keys, "general.architecture");
    tsr_json *config = tsr_json_object(sc);
    if (!architecture)
        return config;
    tsr_json_set_text(sc, config, "model_type", tsr_format(sc, "gguf/%s", architecture));
    uint64_t values = 0;
    TSR_EACH(const tsr_gguf_value, value, keys) {
        const char *name = name_of(sc, architecture, value->key);
        if (!name || tsr_json_has(config, name))
            continue;
        values += value->count;
        if (values > TSR_MAX_JSON_VALUES) {
            tsr_fail(sc, "limit", path, "the model's keys have more than %d values",
                     TSR_MAX_JSON_VALUES);
            return NULL;
        }
        tsr_json_set(sc, config, name, tsr_gguf_to_json(sc, value));
    }
    return config;
}

bool tsr_gguf_plain_keys(tsr_scope *sc, const tsr_model *model, tsr_gguf *keys)
{
    const tsr_gguf *origin = tsr_gguf_origin(model);
    const tsr_json *before = tsr_gguf_plain_config(sc, model->path, origin);
    const char *architecture = tsr_gguf_get_text(sc, origin, "general.architecture");
    TSR_EACH_MEMBER(member, model->config)
        if (!tsr_json_has(before, member.key))
            return tsr_fail(sc, "cannot-express", model->path,
                            "the file has no key %s, so Tonsor knows neither its place nor its "
                            "type" TSR_FIX "set only the keys that `tonsor inspect --json` shows",
                            member.key);
    for (size_t i = 0; architecture && i < origin->count; i++) {
        tsr_gguf_value value = origin->at[i];
        const char *name = name_of(sc, architecture, value.key);
        const tsr_json *now = name ? tsr_json_get(model->config, name) : NULL;
        if (!now)
            continue;
        if (!tsr_json_equal(now, tsr_json_get(before, name)) &&
            !tsr_gguf_from_json(sc, now, &value))
            return tsr_fail(sc, "bad-config", model->path, "%.200s does not fit the type of %s",
                            tsr_json_dump(sc, now, 0), value.key);
        tsr_gguf_set(sc, keys, value);
    }
    return true;
}
