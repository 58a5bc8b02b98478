/* Looking things up in the family tables. */
#include "model/family.h"

const tsr_family *tsr_family_named(const char *model_type)
{
    for (size_t i = 0; tsr_family_at(i); i++)
        if (model_type && (tsr_equal(tsr_family_at(i)->model_type, model_type) ||
                           tsr_equal(tsr_family_at(i)->other_type, model_type)))
            return tsr_family_at(i);
    return NULL;
}

/* What follows the module's name in a tensor's; NULL if the tensor is not that module's. */
static const char *suffix_after(const tsr_module_spec *spec, tsr_tensor_id *id)
{
    const char *end = tsr_match_start(id->rest, spec->name, &id->expert);
    if (!end || !(*end == '.' || (spec->is_bare && (!*end || *end == '_'))))
        return NULL;
    return *end ? end + 1 : "weight";
}

static void find_module(const tsr_family *family, tsr_tensor_id *id)
{
    for (tsr_group group = 0; group < TSR_GROUP_COUNT; group++) {
        if (id->in_block == (group == TSR_GROUP_OUTER))
            continue;
        for (const tsr_module_spec *spec = family->modules[group]; spec && spec->role; spec++) {
            id->suffix = suffix_after(spec, id);
            if (id->suffix) {
                id->spec = spec;
                id->group = group;
                return;
            }
        }
    }
    id->expert = 0;
}

tsr_tensor_id tsr_family_identify_rest(const tsr_family *family, const char *rest)
{
    tsr_tensor_id id = {0};
    const char *inside = tsr_match_start(rest, family->block, &id.layer);
    id.in_block = inside != NULL;
    id.rest = inside ? inside : rest;
    find_module(family, &id);
    return id;
}

tsr_tensor_id tsr_family_identify(const tsr_family *family, const char *name)
{
    const char *rest = tsr_after(name, family->prefix);
    return tsr_family_identify_rest(family, rest ? rest : name);
}

const tsr_module_spec *tsr_family_module(const tsr_family *family, tsr_role role, tsr_group *group)
{
    for (tsr_group g = 0; g < TSR_GROUP_COUNT; g++) {
        for (const tsr_module_spec *spec = family->modules[g]; spec && spec->role; spec++) {
            if (spec->role == role) {
                if (group)
                    *group = g;
                return spec;
            }
        }
    }
    return NULL;
}

size_t tsr_module_rank(const tsr_module_spec *spec)
{
    return spec->axes[2] ? 3 : spec->axes[1] ? 2 : 1;
}

tsr_axis tsr_module_outputs(const tsr_module_spec *spec)
{
    size_t rank = tsr_module_rank(spec);
    return spec->axes[rank == 1 || spec->transposed ? rank - 1 : rank - 2];
}

tsr_axis tsr_module_inputs(const tsr_module_spec *spec)
{
    size_t rank = tsr_module_rank(spec);
    return rank == 1 ? TSR_NO_AXIS : spec->axes[spec->transposed ? rank - 2 : rank - 1];
}

bool tsr_is_block_linear(tsr_tensor_id id)
{
    return id.spec && id.in_block && tsr_module_rank(id.spec) >= 2 && id.spec->role != TSR_ROUTER &&
           id.spec->role != TSR_SHARED_ROUTER && id.spec->role != TSR_DELTA_CONV;
}

size_t tsr_block_name_length(const char *name, uint64_t *layer)
{
    static const char *const stacks[] = {"layers.#.",    "layer.#.", "blocks.#.", "block.#.",
                                         "resblocks.#.", "h.#.",     "blk.#."};
    for (const char *at = name; *at; at++) {
        for (size_t i = 0; (at == name || strchr("._", at[-1])) && i < TSR_COUNT(stacks); i++) {
            const char *end = tsr_match_start(at, stacks[i], layer);
            if (end)
                return (size_t)(end - name);
        }
    }
    return 0;
}

size_t tsr_stack_name_length(const char *name, uint64_t *layer)
{
    size_t length = tsr_block_name_length(name, layer);
    if (!length)
        return 0;
    for (length--; name[length - 1] != '.';)
        length--;
    return length;
}

bool tsr_is_derived_buffer(const char *name)
{
    return tsr_match_any(name, "*rotary_emb.* *rope.freqs *.attn.bias *.attention.bias "
                               "*.masked_bias *embeddings.position_ids");
}
