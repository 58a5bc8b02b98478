/* RoPE settings, as transformers 5 reads them.
 *
 * Version 4 has rope_theta, partial_rotary_factor and an object, rope_scaling. Version 5 gathers
 * them into rope_parameters, and still reads the older keys:
 *
 *   - a rope_scaling that is not empty takes the place of all of rope_parameters;
 *   - a base or a partial factor inside that object outranks the one beside it;
 *   - an original_max_position_embeddings beside it outranks the one inside.
 *
 * Gemma 3 has an object for each type of layer under rope_parameters. There rope_scaling is merged
 * into that of full attention, and rope_local_base_freq is the older name of the other's base. */
#include "model/config_rope.h"

#include <math.h>

#define ORIGINAL "original_max_position_embeddings"
#define NUMBER_FIELDS "rope_theta partial_rotary_factor"

/* The older keys that hold one number, and where version 5 has each. */
static const struct number {
    const char *key, *field;
    bool local;
} numbers[] = {{"rope_theta", "rope_theta", false},
               {"partial_rotary_factor", "partial_rotary_factor", false},
               {"rope_local_base_freq", "rope_theta", true}};

static const struct kind {
    const char *type, *needs, *takes;
} kinds[] = {
    {"linear", "factor", ""},
    {"dynamic", "factor", ""},
    {"llama3", "factor low_freq_factor high_freq_factor", ORIGINAL},
    {"yarn", "factor",
     ORIGINAL " attention_factor beta_fast beta_slow mscale mscale_all_dim truncate"},
    {"longrope", "short_factor long_factor", ORIGINAL " factor attention_factor"},
    {"proportional", "", "factor"},
};

static const struct number *number_named(const char *key)
{
    for (size_t i = 0; i < TSR_COUNT(numbers); i++)
        if (tsr_equal(numbers[i].key, key))
            return &numbers[i];
    return NULL;
}

static const struct kind *kind_named(const char *type)
{
    for (size_t i = 0; i < TSR_COUNT(kinds); i++)
        if (tsr_equal(kinds[i].type, type))
            return &kinds[i];
    return NULL;
}

static bool is_filled(const tsr_json *object)
{
    return tsr_json_first(object).key != NULL;
}

static bool only_longrope(const tsr_model *model)
{
    return model->family && model->family->rope.only_longrope;
}

static bool has_two_ropes(const tsr_model *model)
{
    return model->family ? model->family->rope.local
                         : tsr_json_has(tsr_json_get(tsr_decoder_config(model), "rope_parameters"),
                                        "full_attention");
}

/* ---- Reading -------------------------------------------------------------------------------- */

/* Some families start from rope_parameters of their own, unless the config has a scaling. */
static tsr_json *default_parameters(const tsr_model *model)
{
    const tsr_json *config = tsr_decoder_config(model);
    return tsr_json_get(config, "rope_parameters") ||
                   is_filled(tsr_json_get(config, "rope_scaling"))
               ? NULL
               : tsr_json_get(model->defaults, "rope_parameters");
}

static tsr_json *newer_object(const tsr_model *model, bool local)
{
    tsr_json *parameters = default_parameters(model);
    if (!parameters)
        parameters = tsr_json_get(tsr_decoder_config(model), "rope_parameters");
    if (has_two_ropes(model))
        return tsr_json_get(parameters, local ? "sliding_attention" : "full_attention");
    return local ? NULL : parameters;
}

static tsr_json *older_object(const tsr_model *model, bool local)
{
    return local ? NULL : tsr_json_get(tsr_decoder_config(model), "rope_scaling");
}

/* The one of the two that decides a field. */
static tsr_json *deciding_object(const tsr_model *model, bool local, const char *field)
{
    tsr_json *older = older_object(model, local);
    bool decides = has_two_ropes(model) ? tsr_json_has(older, field) : is_filled(older);
    return decides ? older : newer_object(model, local);
}

static const char *type_in(const tsr_json *object)
{
    const char *type = tsr_json_get_text(object, "rope_type");
    return type ? type : tsr_json_get_text(object, "type");
}

/* NULL if none is stated. Gemma 3 starts from a rope_type of "default", which `type` cannot
 * displace. */
static const char *stated_type(const tsr_model *model, bool local)
{
    const char *type = tsr_json_get_text(deciding_object(model, local, "rope_type"), "rope_type");
    if (type || (has_two_ropes(model) && !newer_object(model, local)))
        return type;
    return tsr_json_get_text(deciding_object(model, local, "type"), "type");
}

static void copy_scaling_fields(tsr_scope *sc, tsr_json *to, const tsr_json *from)
{
    TSR_EACH_MEMBER(member, from)
        if (!tsr_is_one_of(member.key, "rope_type type " NUMBER_FIELDS))
            tsr_json_set(sc, to, member.key, member.value);
}

/* The type, under its present name, and the fields that are stated for it. */
static tsr_json *stated_scaling(tsr_scope *sc, const tsr_model *model, bool local)
{
    const char *type = stated_type(model, local);
    tsr_json *scaling = tsr_json_object(sc);
    if (type)
        tsr_json_set_text(sc, scaling, "rope_type", type);
    if (has_two_ropes(model) || !is_filled(older_object(model, local)))
        copy_scaling_fields(sc, scaling, newer_object(model, local));
    copy_scaling_fields(sc, scaling, older_object(model, local));

    bool was_called_yarn = only_longrope(model) && tsr_json_has(scaling, "long_factor");
    if (tsr_equal(type, "su") || (tsr_equal(type, "yarn") && was_called_yarn))
        tsr_json_set_text(sc, scaling, "rope_type", "longrope");
    return scaling;
}

static bool scales(const char *type)
{
    return type && !tsr_is_one_of(type, "default mrope"); /* on text, its three axes are one */
}

static tsr_json *resolved_scaling(tsr_scope *sc, const tsr_model *model, bool local)
{
    tsr_json *scaling = stated_scaling(sc, model, local);
    const char *type = type_in(scaling);
    if (!scales(type))
        return NULL;
    if (!tsr_is_one_of(type, "llama3 yarn longrope"))
        return scaling;
    uint64_t longest = tsr_config_count(model, "max_position_embeddings", 0),
             original = tsr_json_get_count(scaling, ORIGINAL, longest);
    if (has_two_ropes(model))
        tsr_json_remove(scaling, "truncate"); /* which is looked for a level too high */
    else
        original = tsr_config_count(model, ORIGINAL, original);
    tsr_json_set_count(sc, scaling, ORIGINAL, original);
    bool derives_factor = tsr_equal(type, "longrope") || tsr_json_has(scaling, "factor");
    if (derives_factor && original && !tsr_json_get(scaling, "factor"))
        tsr_json_set_real(sc, scaling, "factor", (double)longest / (double)original);
    return scaling;
}

tsr_json *tsr_config_rope_scaling(tsr_scope *sc, const tsr_model *model)
{
    return resolved_scaling(sc, model, false);
}

tsr_json *tsr_config_local_rope_scaling(tsr_scope *sc, const tsr_model *model)
{
    return resolved_scaling(sc, model, true);
}

bool tsr_rope_lookup(const tsr_model *model, const char *key, tsr_json **value)
{
    if (tsr_equal(key, "rope_scaling")) {
        bool scaled = scales(stated_type(model, false));
        *value = scaled ? deciding_object(model, false, "rope_type") : NULL;
        return scaled || tsr_json_has(tsr_decoder_config(model), key);
    }
    const struct number *n = number_named(key);
    const tsr_json *object = n ? deciding_object(model, n->local, n->field) : NULL;
    *value = n ? tsr_json_get(object, n->field) : NULL;
    return n && tsr_json_has(object, n->field);
}

/* ---- Changing ------------------------------------------------------------------------------- */

tsr_json *tsr_rope_older_scaling(tsr_scope *sc, const tsr_model *model)
{
    tsr_json *scaling = stated_scaling(sc, model, false);
    if (!only_longrope(model) || !tsr_equal(type_in(scaling), "longrope") ||
        tsr_json_has(scaling, "factor") || tsr_json_has(scaling, "attention_factor"))
        return scaling;
    tsr_json *strict = tsr_json_object(sc); /* version 4 insists on just these keys */
    tsr_json_set_text(sc, strict, "type", "longrope");
    tsr_json_set(sc, strict, "short_factor", tsr_json_get(scaling, "short_factor"));
    tsr_json_set(sc, strict, "long_factor", tsr_json_get(scaling, "long_factor"));
    return strict;
}

static void replace(tsr_scope *sc, tsr_json *object, const char *key, tsr_json *value)
{
    if (tsr_json_has(object, key))
        tsr_json_set(sc, object, key, value);
}

static void set_number(tsr_scope *sc, tsr_model *model, const struct number *n, tsr_json *value)
{
    replace(sc, older_object(model, n->local), n->field, value);
    replace(sc, newer_object(model, n->local), n->field, value);
    replace(sc, tsr_decoder_config(model), n->key, value);
    tsr_json_set(sc, tsr_decoder_config(model), tsr_config_key(model, n->key), value);
}

/* Before an object gives way to `successor`, the numbers in force get keys of their own. */
static void keep_numbers(tsr_scope *sc, tsr_model *model, const tsr_json *successor)
{
    for (const struct number *n = numbers; n < numbers + TSR_COUNT(numbers); n++) {
        tsr_json *value = n->local ? NULL : tsr_json_get(successor, n->field);
        if (value || tsr_rope_lookup(model, n->key, &value))
            set_number(sc, model, n, value);
    }
}

static void set_scaling(tsr_scope *sc, tsr_model *model, const tsr_json *value)
{
    keep_numbers(sc, model, value);
    const char *type = type_in(value);
    tsr_json *older = type ? tsr_json_copy(sc, value) : NULL, *newer = newer_object(model, false);
    if (older) {
        tsr_json_remove(older, "rope_theta");
        tsr_json_remove(older, "partial_rotary_factor");
    }
    if (older && has_two_ropes(model))
        tsr_json_set_text(sc, older, "rope_type", type);
    tsr_json_set(sc, tsr_decoder_config(model), "rope_scaling", older);
    if (!is_filled(newer))
        return;
    TSR_EACH_MEMBER(member, tsr_json_copy(sc, newer))
        if (!tsr_is_one_of(member.key, "rope_type " NUMBER_FIELDS))
            tsr_json_remove(newer, member.key);
    tsr_json_set_text(sc, newer, "rope_type", type ? type : "default");
    copy_scaling_fields(sc, newer, older);
}

static void set_parameters(tsr_scope *sc, tsr_model *model, tsr_json *value)
{
    keep_numbers(sc, model, NULL);
    tsr_json_remove(tsr_decoder_config(model), "rope_scaling");
    tsr_json_set(sc, tsr_decoder_config(model), "rope_parameters", tsr_json_copy(sc, value));
    keep_numbers(sc, model, NULL);
}

static bool set(tsr_scope *sc, tsr_model *model, const char *key, tsr_json *value)
{
    if (default_parameters(model))
        tsr_json_set(sc, tsr_decoder_config(model), "rope_parameters",
                     tsr_json_copy(sc, default_parameters(model)));
    if (number_named(key))
        set_number(sc, model, number_named(key), value);
    else if (value && !json_object_is_type(value, json_type_object))
        return false;
    else if (tsr_equal(key, "rope_scaling"))
        set_scaling(sc, model, value);
    else
        set_parameters(sc, model, value);
    return true;
}

/* Other families may have fields that count without a type of scaling. */
static bool read_alike(tsr_scope *sc, const tsr_model *a, const tsr_model *b)
{
    for (const struct number *n = numbers; n < numbers + TSR_COUNT(numbers); n++)
        if (!tsr_json_equal(tsr_config_get(a, n->key), tsr_config_get(b, n->key)))
            return false;
    if (!a->family)
        return tsr_json_equal(stated_scaling(sc, a, false), stated_scaling(sc, b, false));
    return tsr_json_equal(resolved_scaling(sc, a, false), resolved_scaling(sc, b, false));
}

bool tsr_rope_set(tsr_scope *sc, tsr_model *model, const char *key, tsr_json *value)
{
    if (!number_named(key) && !tsr_is_one_of(key, "rope_scaling rope_parameters"))
        return false;
    tsr_model changed = *model;
    changed.config = tsr_json_copy(sc, model->config);
    if (!set(sc, &changed, key, value))
        return false;
    bool is_stated =
        tsr_equal(key, "rope_scaling") || (number_named(key) && tsr_config_has(model, key));
    if (is_stated && read_alike(sc, model, &changed) && !tsr_rope_conflict(sc, model))
        return true;
    return set(sc, model, key, value);
}

void tsr_rope_add_older_keys(tsr_scope *sc, tsr_model *model)
{
    if (tsr_rope_conflict(sc, model) || default_parameters(model) || model->family->rope.only_newer)
        return;
    for (const struct number *n = numbers; n < numbers + TSR_COUNT(numbers); n++) {
        tsr_json *value;
        if (tsr_rope_lookup(model, n->key, &value) &&
            !tsr_json_equal(value, tsr_json_get(model->defaults, n->key)))
            tsr_json_set(sc, tsr_decoder_config(model), tsr_config_key(model, n->key), value);
    }
    if (is_filled(older_object(model, false)) || !scales(stated_type(model, false)))
        return;
    tsr_json *scaling = tsr_rope_older_scaling(sc, model);
    if (tsr_equal(type_in(scaling), "llama3")) /* version 4 has no default for its length */
        scaling = tsr_config_rope_scaling(sc, model);
    tsr_json_set(sc, tsr_decoder_config(model), "rope_scaling", scaling);
}

/* ---- Checking ------------------------------------------------------------------------------- */

static const char *overruled(tsr_scope *sc, const char *place, const char *key,
                             const tsr_json *said, const tsr_json *taken)
{
    if (!said || tsr_json_equal(said, taken))
        return NULL;
    return tsr_format(sc, "%s%s is %.200s, but transformers 5 takes %.200s", place, key,
                      tsr_json_dump(sc, said, 0),
                      taken ? tsr_json_dump(sc, taken, 0) : "the family's default");
}

static const char *number_conflict(tsr_scope *sc, const tsr_model *model, const struct number *n)
{
    const struct {
        const tsr_json *object;
        const char *place, *key;
    } statements[] = {{tsr_decoder_config(model), "", tsr_config_key(model, n->key)},
                      {tsr_decoder_config(model), "", n->key},
                      {newer_object(model, n->local), "rope_parameters' ", n->field}};
    const char *conflict = NULL;
    for (size_t i = 0; !conflict && i < TSR_COUNT(statements); i++)
        conflict = overruled(sc, statements[i].place, statements[i].key,
                             tsr_json_get(statements[i].object, statements[i].key),
                             tsr_config_get(model, n->key));
    return conflict;
}

static const char *scaling_conflict(tsr_scope *sc, const tsr_model *model)
{
    const tsr_json *older = older_object(model, false), *taken = resolved_scaling(sc, model, false);
    if (!taken && (scales(tsr_json_get_text(older, "type")) ||
                   (tsr_json_has(older, "factor") && !type_in(older))))
        return tsr_format(sc,
                          "rope_scaling is %.200s, but transformers 5 finds no rope_type in "
                          "it that scales",
                          tsr_json_dump(sc, older, 0));
    if (is_filled(older) && type_in(newer_object(model, false))) {
        tsr_model without = *model;
        without.config = tsr_json_copy(sc, model->config);
        tsr_json_remove(tsr_decoder_config(&without), "rope_scaling");
        if (!tsr_json_equal(taken, resolved_scaling(sc, &without, false)))
            return tsr_format(sc,
                              "rope_parameters has %.200s, but transformers 5 takes "
                              "rope_scaling, %.200s",
                              tsr_json_dump(sc, stated_scaling(sc, &without, false), 0),
                              tsr_json_dump(sc, older, 0));
    }
    const tsr_json *inner = tsr_json_get(stated_scaling(sc, model, false), ORIGINAL);
    return taken ? overruled(sc, "the scaling's ", ORIGINAL, inner, tsr_json_get(taken, ORIGINAL))
                 : NULL;
}

const char *tsr_rope_conflict(tsr_scope *sc, const tsr_model *model)
{
    if (!model->family) /* whose class may have types of scaling of its own */
        return number_conflict(sc, model, number_named("rope_theta"));
    if (!model->family->rope.used)
        return NULL;
    const char *conflict = scaling_conflict(sc, model);
    for (const struct number *n = numbers; !conflict && n < numbers + TSR_COUNT(numbers); n++)
        if (tsr_config_has_default(model, n->key))
            conflict = number_conflict(sc, model, n);
    return conflict;
}

const char *tsr_rope_why_unread(tsr_scope *sc, const tsr_model *model, const char *field)
{
    const char *type = type_in(stated_scaling(sc, model, false));
    const struct kind *kind = kind_named(type);
    if (tsr_is_one_of(field, "rope_type type " NUMBER_FIELDS))
        return NULL;
    if (!scales(type) && (model->family || !type || tsr_equal(field, "factor")))
        return "RoPE is not scaled without a rope_scaling.rope_type, such as linear or yarn";
    if (!kind || !model->family)
        return NULL;
    if (!tsr_is_one_of(field, kind->needs) && !tsr_is_one_of(field, kind->takes))
        return tsr_format(sc, "%s scaling has no such field", type);
    return tsr_equal(field, ORIGINAL) && !has_two_ropes(model) && tsr_config_get(model, ORIGINAL)
               ? "the " ORIGINAL " outside rope_scaling outranks it"
               : NULL;
}

static const char *scaling_objection(tsr_scope *sc, const tsr_model *model, const tsr_json *scaling)
{
    static const char *const fields[] = {"factor", "low_freq_factor", "high_freq_factor",
                                         "short_factor", "long_factor"};
    const char *type = type_in(scaling);
    const struct kind *kind = kind_named(type);
    if (!kind || (only_longrope(model) && !tsr_equal(type, "longrope")))
        return tsr_format(sc, "it has no %s RoPE scaling for this family", type);
    double share = tsr_config_real(model, "partial_rotary_factor", 1);
    if (share != 1 && !model->family->rope.partial && !tsr_equal(type, "proportional"))
        return "this family's scaled RoPE breaks on a partial_rotary_factor";

    const tsr_dims *d = &model->dims;
    uint64_t head_dim = only_longrope(model) && d->heads ? d->hidden / d->heads : d->head_dim;
    double pairs = floor((double)head_dim * share / 2);
    for (size_t i = 0; i < TSR_COUNT(fields); i++) {
        const tsr_json *value = tsr_json_get(scaling, fields[i]);
        bool is_list = tsr_is_one_of(fields[i], "short_factor long_factor");
        if (!tsr_is_one_of(fields[i], kind->needs))
            continue;
        if (is_list && head_dim && (double)tsr_json_count(value) != pairs)
            return tsr_format(sc, "%s RoPE scaling needs %.0f numbers as its %s", type, pairs,
                              fields[i]);
        if (!is_list && !tsr_json_is_number(value))
            return tsr_format(sc, "%s RoPE scaling needs a number as its %s", type, fields[i]);
    }
    return NULL;
}

const char *tsr_rope_objection(tsr_scope *sc, const tsr_model *model)
{
    if (!model->family->rope.used)
        return NULL;
    TSR_EACH_MEMBER(member, tsr_json_get(tsr_decoder_config(model), "rope_parameters"))
        if (has_two_ropes(model) && member.value &&
            !json_object_is_type(member.value, json_type_object))
            return "this family's rope_parameters needs an object for each type of layer";
    const tsr_json *scaling = resolved_scaling(sc, model, false),
                   *local = resolved_scaling(sc, model, true);
    const char *objection = scaling ? scaling_objection(sc, model, scaling) : NULL;
    return !objection && local ? scaling_objection(sc, model, local) : objection;
}
