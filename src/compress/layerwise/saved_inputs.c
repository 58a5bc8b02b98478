/* With its output projection's inputs at hand, a sublayer need not be run again to get past that
 * projection's new weights. */
#include "compress/layerwise/layerwise.h"

#include "base/checked.h"

static size_t saved_columns(const tsr_sublayer *s)
{
    const tsr_branch *branch = s->branches.at;
    return tsr_sublayer_is_dense(s) ? tsr_linear_param(branch, tsr_branch_out_proj(branch))->inputs
                                    : 0;
}

void tsr_layerwise_allocate_saved_inputs(tsr_allocator *a, tsr_layerwise *w)
{
    size_t widest = 0;
    TSR_EACH(const tsr_sublayer, s, &w->net->sublayers)
        widest = tsr_max(widest, saved_columns(s));
    w->saved_inputs =
        tsr_allocate_optional(a, tsr_matrix_bytes(tsr_sequences_tokens(w->windows), widest));
}

tsr_matrix tsr_layerwise_saved_inputs(const tsr_layerwise *w, const tsr_sublayer *s)
{
    return tsr_matrix_at(saved_columns(s) ? w->saved_inputs : 0, tsr_sequences_tokens(w->windows),
                         saved_columns(s));
}

bool tsr_layerwise_advance(const tsr_layerwise *w, const tsr_sublayer *s, size_t next,
                           tsr_matrix saved_inputs)
{
    bool ok = saved_inputs.address ? tsr_run_from_input(w->cut, s, saved_inputs)
                                   : tsr_run_sublayer(w->cut, s);
    return ok && tsr_run_sublayers(w->cut, s->index + 1, next);
}
