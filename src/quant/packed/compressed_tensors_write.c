/* Writing compressed-tensors, whose tensors compressed_tensors.c describes. */
#include "quant/packed/formats.h"

#include "base/context.h"
#include "model/config.h"
#include "model/in_memory.h"

void tsr_compressed_tensors_store(tsr_parts *p, const tsr_scheme *scheme, const tsr_grouped *g)
{
    (void)scheme;
    tsr_scope *sc = p->sc;
    const uint64_t *shape = tsr_clone(sc, g->codes->shape.dims, 2, sizeof *shape);
    tsr_parts_add(p, "weight_packed",
                  tsr_bits_pack(sc, g->codes, (tsr_bit_layout){.bits = g->bits}));
    p->zeroing_part = p->count;
    tsr_parts_add(p, "weight_scale", g->scales);
    tsr_parts_add(p, "weight_shape", tsr_tensor_memory(sc, TSR_I64, TSR_VECTOR(2), shape));
    if (g->zeros)
        tsr_parts_add(p, "weight_zero_point",
                      tsr_bits_pack(sc, g->zeros, (tsr_bit_layout){g->bits, .down = true}));
}

static tsr_json *weights_of(tsr_scope *sc, const tsr_scheme *scheme, const tsr_grouped *g)
{
    bool by_row = g->group_size == g->codes->shape.dims[1] && g->group_size != scheme->group_size;
    tsr_json *weights = tsr_json_object(sc);
    tsr_json_set_text(sc, weights, "type", "int");
    tsr_json_set_count(sc, weights, "num_bits", g->bits);
    tsr_json_set_bool(sc, weights, "symmetric", !g->zeros);
    tsr_json_set_text(sc, weights, "strategy", by_row ? "channel" : "group");
    if (!by_row)
        tsr_json_set_count(sc, weights, "group_size", g->group_size);
    return weights;
}

/* Returns the groups. Each must repeat the format. */
static tsr_json *start_config(tsr_scope *sc, const tsr_model *model, tsr_json *config,
                              const char *format)
{
    tsr_json_set_text(sc, config, "quant_method", "compressed-tensors");
    tsr_json_set_text(sc, config, "format", format);
    tsr_json_set_text(sc, config, "quantization_status", "compressed");
    tsr_json_set(sc, config, "ignore", tsr_unconverted_modules(sc, model));
    return tsr_json_set(sc, config, "config_groups", tsr_json_object(sc));
}

/* The list of targets of the group with these weights, which is added if there is none. */
static tsr_json *targets_for(tsr_scope *sc, tsr_json *groups, const char *format, tsr_json *weights)
{
    TSR_EACH_MEMBER(group, groups)
        if (tsr_json_equal(tsr_json_get(group.value, "weights"), weights))
            return tsr_json_get(group.value, "targets");
    const char *key = tsr_format(sc, "group_%d", json_object_object_length(groups));
    tsr_json *group = tsr_json_set(sc, groups, key, tsr_json_object(sc));
    tsr_json_set_text(sc, group, "format", format);
    tsr_json_set(sc, group, "weights", weights);
    return tsr_json_set(sc, group, "targets", tsr_json_array(sc));
}

/* A target is a class or a module's name, and a name comes first. So the group of the blocks'
 * first weight is that of all linear layers, and the others are named. So is the head, which is no
 * linear layer to vLLM. */
void tsr_compressed_tensors_describe(tsr_scope *sc, const tsr_model *model,
                                     const tsr_scheme *scheme, tsr_json *config)
{
    tsr_json *groups = start_config(sc, model, config, "pack-quantized"), *usual = NULL;
    for (int in_blocks = 1; in_blocks >= 0; in_blocks--) {
        TSR_EACH(const tsr_entry, entry, &model->tensors) {
            const tsr_grouped *g = tsr_grouped_of(entry->tensor);
            if (!g || tsr_model_identify(model, entry->name).in_block != in_blocks)
                continue;
            tsr_json *targets =
                targets_for(sc, groups, "pack-quantized", weights_of(sc, scheme, g));
            if (!usual) {
                usual = targets;
                tsr_json_push(sc, targets, tsr_json_text(sc, "Linear"));
            }
            if (targets != usual || !in_blocks)
                tsr_list_module(sc, model, targets, entry->name);
        }
    }
}

bool tsr_fp8_as_compressed_tensors(tsr_scope *sc, tsr_model *model, bool kept)
{
    if (kept && tsr_model_is_quantized_by(model, "compressed-tensors"))
        return true;
    if (kept && !tsr_model_is_quantized_by(model, "fbgemm_fp8"))
        return tsr_fail(sc, "cannot-express", model->path,
                        "Tonsor writes FP8 as compressed-tensors only with a scale for each row, "
                        "and this model is FP8 already, with others" TSR_FIX
                        "leave out --format, or convert it to bf16 first");
    if (model->family && model->family->stacks_floats) /* transformers then takes no stack at all */
        tsr_model_unstack_experts(sc, model);
    tsr_json *config = tsr_json_object(sc), *weights = tsr_json_object(sc);
    tsr_json_set_text(sc, weights, "type", "float");
    tsr_json_set_count(sc, weights, "num_bits", 8);
    tsr_json_set_bool(sc, weights, "symmetric", true);
    tsr_json_set_text(sc, weights, "strategy", "channel");
    tsr_json *groups = start_config(sc, model, config, "float-quantized");
    tsr_json_push(sc, targets_for(sc, groups, "float-quantized", weights),
                  tsr_json_text(sc, "Linear"));
    tsr_config_set(sc, model, "quantization_config", config);
    return true;
}
