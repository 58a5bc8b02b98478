/* What can be said of a cut, and of the matrices that it applies to, without making it. */
#include "compress/compress.h"

#include "base/context.h"

bool tsr_progress_of_steps(tsr_scope *sc, tsr_sequences windows, size_t first, size_t end,
                           size_t steps)
{
    uint64_t tokens = tsr_sequences_tokens(windows);
    return tsr_progress_advance(sc, tokens * end / steps - tokens * first / steps);
}

void tsr_branch_moments_add(void *arg, const tsr_hook_call *call)
{
    const tsr_branch_moments *b = arg;
    tsr_moments *m = &b->moments[call->linear - b->branch->linears.at];
    if (m->inputs)
        tsr_moments_add(b->backend, m, &(tsr_observation){call->input, .precision = b->precision},
                        b->work);
}

bool tsr_compress_needs_data(const tsr_compress_spec *spec)
{
    return (spec->solver && spec->solver->needs != TSR_NEEDS_NOTHING) || spec->heads || spec->ffn ||
           tsr_compress_needs_gram(spec);
}

bool tsr_compress_needs_gram(const tsr_compress_spec *spec)
{
    return (spec->solver && spec->solver->needs == TSR_NEEDS_GRAM) ||
           (spec->quantizer && spec->quantizer->needs_gram);
}

bool tsr_compress_is_sequential(const tsr_compress_spec *spec)
{
    return spec->quantizer && spec->quantizer->is_sequential && !spec->solver && !spec->heads &&
           !spec->ffn;
}

bool tsr_compress_only_drops(const tsr_compress_spec *spec)
{
    bool is_fine = spec->dropped || !spec->quantizer;
    TSR_EACH(const tsr_planned_type, planned, &spec->types.all)
        is_fine &= tsr_quant_type_is_fine(&planned->type);
    return is_fine && !spec->solver && !spec->heads && !spec->ffn && !spec->hidden;
}

bool tsr_is_block_matrix(tsr_tensor_id id)
{
    return tsr_is_block_linear(id) && tsr_equal(id.suffix, "weight");
}

static bool has_few_bits(const tsr_tensor *t)
{
    if (tsr_tensor_packing(t))
        return tsr_tensor_stored_bytes(t) < t->count;
    return t->input_count && has_few_bits(t->inputs[0]);
}

/* Four bits round a tenth of the weights to zero, and three a quarter. A head may be padded. */
bool tsr_was_pruned(tsr_tensor_id id, const tsr_tensor *matrix, uint64_t zeros, uint64_t elements)
{
    double least = id.in_block && !has_few_bits(matrix) ? 0.04 : 0.45;
    return (double)zeros >= least * (double)elements;
}

/* A fit gives the mean of what its target might be, which is blander than the target. After a gap
 * every fit does so in turn, and the stream loses more of its detail than of its error. */
tsr_model *tsr_model_interpolate(tsr_scope *sc, const tsr_model *original, const tsr_model *healed,
                                 const tsr_compress_spec *spec, float share)
{
    tsr_model *model = tsr_model_copy(sc, healed);
    TSR_EACH(tsr_entry, entry, &model->tensors) {
        const tsr_tensor *from = tsr_table_get(&original->tensors, entry->name),
                         *to = entry->tensor;
        if (from->identity == to->identity)
            continue;
        entry->tensor =
            tsr_tensor_cast(sc, tsr_tensor_blend(sc, from, to, share), to->dtype, entry->name);
        const tsr_quant_type *type = &tsr_type_plan_get(&spec->types, entry->name)->type;
        if (tsr_quant_type_has_codes(type))
            entry->tensor = tsr_weight_rounded(sc, type, model, entry);
    }
    return model;
}
