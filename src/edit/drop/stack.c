/* Finding the blocks of a model. Without a family table there are only names to go by, so anything
 * that could be read two ways is refused. */
#include "edit/drop/drop.h"

#include "base/checked.h"
#include "base/context.h"
#include "model/config.h"

typedef TSR_VEC(tsr_stack) stacks;

/* Every series of names that is numbered as blocks usually are. */
static stacks numbered_series(tsr_scope *sc, const tsr_table *tensors)
{
    stacks found = {0};
    tsr_map by_stem = {0};
    TSR_EACH(const tsr_entry, entry, tensors) {
        uint64_t layer = 0;
        tsr_bytes stem = {(const uint8_t *)entry->name, tsr_stack_name_length(entry->name, &layer)};
        if (!stem.size || strcspn(entry->name, "#*") < stem.size)
            continue;
        size_t index = tsr_map_add(sc, &by_stem, stem, found.count);
        if (index >= found.count)
            TSR_PUSH(sc, &found,
                     (tsr_stack){.pattern = tsr_format(sc, "%.*s#.", (int)stem.size, entry->name)});
        found.at[index].count = tsr_max(found.at[index].count, layer + 1);
    }
    return found;
}

static void find_count_key(const tsr_model *model, tsr_stack *stack)
{
    tsr_json *text_config = tsr_json_get(model->config, "text_config");
    tsr_json *config =
        json_object_is_type(text_config, json_type_object) ? text_config : model->config;
    const char *key = tsr_layer_count_key(config);
    if (key)
        *stack = (tsr_stack){.config = config,
                             .count_key = key,
                             .count = tsr_json_get_count(config, key, 0),
                             .predictors = tsr_prediction_layer_count(config)};
    stack->counts_predictors = tsr_equal(key, "block_count") && stack->predictors < stack->count;
    if (stack->counts_predictors)
        stack->count -= stack->predictors;
}

static bool unsure(tsr_scope *sc, const tsr_model *model, const char *why)
{
    return tsr_fail(sc, "unsure", model->path,
                    "cannot be sure which tensors are the blocks of a model that is %s: %s" TSR_FIX
                    "drop them with the model's own code",
                    tsr_model_type(model), why);
}

bool tsr_stack_find(tsr_scope *sc, const tsr_model *model, tsr_stack *stack)
{
    if (model->family) {
        *stack = (tsr_stack){.pattern = tsr_format(sc, "%s%s", model->prefix, model->family->block),
                             .count = model->dims.layers,
                             .config = tsr_decoder_config(model),
                             .predictors = model->predictors,
                             .count_key = tsr_config_key(model, "num_hidden_layers")};
        return true;
    }
    *stack = (tsr_stack){0};
    find_count_key(model, stack);
    if (tsr_json_get_bool(model->config, "is_encoder_decoder", false))
        return unsure(sc, model, "it has an encoder and a decoder");
    if (!stack->config && json_object_object_length(model->config))
        return unsure(sc, model, "its config has no layer count under a usual key");

    stacks series = numbered_series(sc, &model->tensors);
    tsr_strings seen = {0};
    size_t fitting = 0;
    uint64_t stated = stack->count;
    TSR_EACH(const tsr_stack, candidate, &series) {
        TSR_PUSH(sc, &seen,
                 tsr_format(sc, "%" PRIu64 " of %s", candidate->count, candidate->pattern));
        bool is_tower =
            stack->config != model->config && tsr_match_any(candidate->pattern, TSR_SIDE_STACKS);
        bool fits = !stated || candidate->count == stated ||
                    tsr_are_prediction_layers(model, stack->config, stated, candidate->count);
        if (fits && !(stated && is_tower)) {
            stack->pattern = candidate->pattern;
            stack->count = stated ? stated : candidate->count;
            stack->predictors = tsr_max(stack->predictors, candidate->count - stack->count);
            fitting++;
        }
    }
    if (fitting != 1 || stack->count > TSR_MAX_LAYERS)
        return unsure(sc, model,
                      tsr_format(sc, "expected one series of %s numbered names, found %s",
                                 stated ? tsr_format(sc, "%" PRIu64, stated) : "consecutively",
                                 seen.count ? tsr_join_some(sc, &seen) : "none"));
    return true;
}

const uint64_t *tsr_stack_renumbering(tsr_scope *sc, const tsr_stack *stack, const bool *dropped)
{
    uint64_t *new_numbers = TSR_ARRAY(sc, uint64_t, stack->count + stack->predictors), next = 0;
    for (uint64_t layer = 0; layer < stack->count + stack->predictors; layer++)
        new_numbers[layer] = layer < stack->count && dropped[layer] ? TSR_DROPPED : next++;
    return new_numbers;
}

bool tsr_stack_changes_kinds(tsr_scope *sc, const tsr_model *model, const tsr_stack *stack,
                             const bool *dropped)
{
    /* A block's kind is the set of its names and shapes. */
    uint64_t *kinds = TSR_ARRAY(sc, uint64_t, stack->count), layer, kept = 0;
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        const char *rest = tsr_match_start(entry->name, stack->pattern, &layer);
        const tsr_shape *shape = &entry->tensor->shape;
        if (rest && layer < stack->count)
            kinds[layer] += tsr_hash(tsr_hash(0, rest, strlen(rest)), shape->dims,
                                     shape->rank * sizeof *shape->dims);
    }
    for (layer = 0; layer < stack->count; layer++)
        if (!dropped[layer] && kinds[layer] != kinds[kept++])
            return true;
    return false;
}
