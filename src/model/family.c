/* Looking things up in the family tables. */
#include "model/family.h"

const tsr_family *tsr_family_named(const char *model_type)
{
    const tsr_family *family;
    for (size_t i = 0; (family = tsr_family_at(i)) && !tsr_equal(family->model_type, model_type);
         i++)
        continue;
    return family;
}

static void find_row(const tsr_family *family, tsr_place *place)
{
    for (tsr_group group = 0; group < TSR_GROUP_COUNT; group++) {
        if (place->in_block == (group == TSR_GROUP_OUTER))
            continue;
        for (const tsr_row *row = family->rows[group]; row && row->role; row++) {
            /* Stacked experts are parameters of their own, with no ".weight". */
            const char *end = tsr_match_start(place->rest, row->module, &place->expert);
            if (end && (*end == '.' || (!*end && tsr_row_rank(row) == 3))) {
                place->row = row;
                place->group = group;
                place->suffix = *end ? end + 1 : "weight";
                return;
            }
        }
    }
    place->expert = 0;
}

tsr_place tsr_family_place(const tsr_family *family, const char *name)
{
    tsr_place place = {.rest = tsr_after(name, family->prefix) ? tsr_after(name, family->prefix)
                                                               : name};
    const char *inside = tsr_match_start(place.rest, family->block, &place.layer);
    place.in_block = inside != NULL;
    place.rest = inside ? inside : place.rest;
    find_row(family, &place);
    return place;
}

const tsr_row *tsr_family_row(const tsr_family *family, tsr_role role, tsr_group *group)
{
    for (tsr_group g = 0; g < TSR_GROUP_COUNT; g++) {
        for (const tsr_row *row = family->rows[g]; row && row->role; row++) {
            if (row->role == role) {
                if (group)
                    *group = g;
                return row;
            }
        }
    }
    return NULL;
}

size_t tsr_row_rank(const tsr_row *row)
{
    return row->axes[2] ? 3 : row->axes[1] ? 2 : 1;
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
