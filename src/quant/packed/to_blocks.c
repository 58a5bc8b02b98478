/* Repacking integers as GGUF's Q4_0, Q5_0 or Q8_0, whose values are an f16 scale for 32 inputs
 * times a signed code. Zero points are taken from the codes, which may then need one more bit. */
#include "quant/packed/to_blocks.h"

#include "base/checked.h"
#include "base/context.h"
#include "model/in_memory.h"
#include "quant/blocks.h"
#include "quant/packed/formats.h"
#include "tensor/recipe.h"

enum { BLOCK_VALUES = 32, BLOCKS_AT_ONCE = 1024 };
enum { CODES, SCALES, ZEROS }; /* the recipe's inputs */

static bool read_blocks(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    const tsr_block_type *type = tsr_block_type_of(t->dtype);
    float scales[BLOCKS_AT_ONCE];
    uint8_t zeros[BLOCKS_AT_ONCE], *codes = tsr_scratch(sc, (size_t)BLOCKS_AT_ONCE * BLOCK_VALUES);
    bool ok = true;
    for (size_t done = 0, run; ok && done < count; done += run) {
        uint64_t at = first + done;
        run = tsr_min(BLOCKS_AT_ONCE, count - done);
        ok = tsr_tensor_read(sc, t->inputs[CODES], at * BLOCK_VALUES, run * BLOCK_VALUES, codes) &&
             tsr_tensor_read(sc, t->inputs[SCALES], at, run, scales) &&
             tsr_tensor_read(sc, t->inputs[ZEROS], at, run, zeros);
        for (size_t block = 0; ok && block < run; block++) {
            uint8_t *own = codes + block * BLOCK_VALUES,
                    shift = (uint8_t)(type->zero - zeros[block]);
            for (size_t i = 0; i < BLOCK_VALUES; i++)
                own[i] += shift;
            type->pack((uint8_t *)out + (done + block) * type->bytes,
                       &(tsr_block_scales){.d = scales[block], .s = {1}}, own);
        }
    }
    tsr_scratch_release(sc, codes);
    return ok;
}

/* The smallest type that holds the weight's values, or TSR_NO_DTYPE. */
static tsr_dtype smallest_type(const tsr_survey *s)
{
    const tsr_grouped *g = &s->integers;
    if (!g->codes || g->g_idx || !s->scales_fit_f16 || g->group_size % BLOCK_VALUES ||
        g->codes->shape.dims[1] % BLOCK_VALUES)
        return TSR_NO_DTYPE;
    unsigned bits = g->bits + (g->zeros != NULL);
    return bits <= 4 ? TSR_Q4_0 : bits == 5 ? TSR_Q5_0 : bits <= 8 ? TSR_Q8_0 : TSR_NO_DTYPE;
}

static const tsr_tensor *as_blocks(tsr_scope *sc, const tsr_entry *weight, tsr_grouped g,
                                   tsr_dtype dtype)
{
    g.scales = tsr_tensor_cast(sc, g.scales, TSR_F32, weight->name);
    g = tsr_regroup(sc, g, BLOCK_VALUES);
    const tsr_tensor *inputs[] = {g.codes, g.scales, tsr_grouped_zeros(sc, &g)};
    const tsr_tensor *blocks = tsr_recipe_new(sc, sizeof *blocks, "repack", read_blocks, dtype,
                                              g.scales->shape, inputs, TSR_COUNT(inputs));
    const tsr_tensor *values = tsr_blocks_decode(sc, blocks, weight->name);
    bool is_transposed = tsr_tensor_untransposed(tsr_tensor_packing(weight->tensor)->values);
    return is_transposed ? tsr_tensor_transpose(sc, values) : values;
}

static void finish(tsr_scope *sc, tsr_model *model, size_t count, tsr_dtype dtype)
{
    if (!count)
        return;
    tsr_note(sc, "repacked", model->path, "%zu matrices are repacked as %s without loss", count,
             tsr_dtypes[dtype].name);
    if (tsr_model_has_codes(model))
        return;
    tsr_model_forget_quantizer(model);
    tsr_model_remove_scales(sc, model);
}

bool tsr_model_repack_as_blocks(tsr_scope *sc, tsr_model *model, tsr_dtype wanted)
{
    if (wanted && wanted != TSR_Q4_0 && wanted != TSR_Q5_0 && wanted != TSR_Q8_0)
        return true;
    size_t count = 0;
    tsr_dtype largest = TSR_NO_DTYPE;
    TSR_EACH(tsr_entry, entry, &model->tensors) {
        tsr_survey survey;
        if (!tsr_survey_integers(sc, model, entry->tensor, &survey))
            return false;
        tsr_dtype least = smallest_type(&survey), dtype = wanted ? wanted : least;
        if (!least || tsr_dtypes[least].bytes > tsr_dtypes[dtype].bytes)
            continue;
        entry->tensor = as_blocks(sc, entry, survey.integers, dtype);
        largest = dtype > largest ? dtype : largest;
        count++;
    }
    finish(sc, model, count, largest);
    return true;
}

/* ---- MXFP4 ---------------------------------------------------------------------------------- */

/* A block in GGUF has its scale, and then code i in one byte with code 16 + i. */
static bool read_mxfp4(tsr_scope *sc, const tsr_tensor *t, uint64_t first, size_t count, void *out)
{
    enum { HALF = BLOCK_VALUES / 2 };
    uint8_t scales[BLOCKS_AT_ONCE], pairs[BLOCKS_AT_ONCE][HALF], *to = out;
    for (size_t done = 0, run; done < count; done += run) {
        run = tsr_min(BLOCKS_AT_ONCE, count - done);
        if (!tsr_tensor_read(sc, t->inputs[CODES], (first + done) * HALF, run * HALF, pairs) ||
            !tsr_tensor_read(sc, t->inputs[SCALES], first + done, run, scales))
            return false;
        for (size_t block = 0; block < run; block++) {
            *to++ = scales[block];
            for (size_t i = 0; i < HALF / 2; i++) {
                uint8_t low = pairs[block][i], high = pairs[block][HALF / 2 + i];
                *to++ = (uint8_t)((low & 15) | high << 4);
                *to++ = (uint8_t)(low >> 4 | (high & 0xf0));
            }
        }
    }
    return true;
}

void tsr_model_repack_mxfp4(tsr_scope *sc, tsr_model *model)
{
    size_t count = 0;
    TSR_EACH(tsr_entry, entry, &model->tensors) {
        const tsr_packing *packing = tsr_tensor_packing(entry->tensor);
        if (!packing || !tsr_tensor_has_parts(entry->tensor) ||
            !tsr_equal(packing->encoding, tsr_mxfp4.name))
            continue;
        const tsr_tensor *parts[] = {packing->parts[CODES].tensor, packing->parts[SCALES].tensor};
        const tsr_tensor *blocks =
            tsr_recipe_new(sc, sizeof *blocks, "repack", read_mxfp4, TSR_MXFP4,
                           parts[SCALES]->shape, parts, TSR_COUNT(parts));
        entry->tensor = tsr_stack_transpose(sc, tsr_blocks_decode(sc, blocks, entry->name));
        count += blocks->shape.dims[0];
    }
    finish(sc, model, count, TSR_MXFP4);
}
