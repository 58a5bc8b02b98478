/* Counting a model's parameters once, in a form that holds for any shape that it is cut to. */
#include "compress/width/shape.h"

#include "base/checked.h"
#include "model/config.h"
#include "model/predictors.h"
#include "model/quantized.h"

static void add_term(tsr_scope *sc, tsr_param_count *params, tsr_param_term term)
{
    TSR_EACH(tsr_param_term, known, &params->terms) {
        if (known->when == term.when && memcmp(known->axes, term.axes, sizeof term.axes) == 0) {
            known->times += term.times;
            return;
        }
    }
    TSR_PUSH(sc, &params->terms, term);
}

/* The head is counted apart, since it may be tied. */
static void add_tensor(tsr_scope *sc, tsr_param_count *params, const tsr_model *model,
                       const tsr_entry *entry, tsr_tensor_id id)
{
    if (tsr_is_derived_buffer(entry->name) || tsr_is_scale(entry->name) ||
        (id.spec && id.spec->role == TSR_HEAD && !tsr_equal(id.suffix, "bias")))
        return;
    tsr_param_term term = {.when = id.in_block ? TSR_PER_BLOCK : TSR_ONCE, .times = 1};
    if (!id.spec && tsr_is_of_predictor(model, entry->name))
        term.when = TSR_IF_SAME_WIDTHS;
    size_t rank = tsr_tensor_id_axes(model, id, entry->tensor, term.axes);
    for (size_t i = 0; i < rank; i++) /* a layer may be some times wider than the model's dims */
        term.times *= (double)entry->tensor->shape.dims[i] /
                      (double)tsr_max(1, tsr_dims_width(&model->dims, term.axes[i]));
    if (!rank)
        term.times = (double)entry->tensor->count;
    if (rank && id.group == TSR_GROUP_EXPERTS) { /* one of as many as there are experts */
        term.axes[rank] = TSR_AXIS_EXPERTS;
        term.times /= (double)model->dims.experts;
    }
    add_term(sc, params, term);
}

tsr_param_count tsr_param_count_of(tsr_scope *sc, const tsr_model *model, const bool *dropped)
{
    tsr_param_count params = {.dims = model->dims};
    for (uint64_t layer = 0; dropped && layer < model->dims.layers; layer++)
        params.dims.layers -= dropped[tsr_sublayer_index(layer, TSR_ATTENTION)];
    add_term(sc, &params,
             (tsr_param_term){
                 {TSR_AXIS_VOCAB, tsr_module_inputs(tsr_model_role(model, TSR_HEAD, 0).spec)},
                 tsr_model_is_tied(model) ? TSR_IF_UNTIED : TSR_ONCE,
                 1});
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (!(dropped && id.in_block && dropped[tsr_sublayer_index(id.layer, TSR_ATTENTION)]))
            add_tensor(sc, &params, model, entry, id);
    }
    return params;
}

const tsr_param_count *tsr_param_count_by_block(tsr_scope *sc, const tsr_model *model)
{
    tsr_param_count *blocks = TSR_ARRAY(sc, tsr_param_count, model->dims.layers);
    TSR_EACH(const tsr_entry, entry, &model->tensors) {
        tsr_tensor_id id = tsr_model_identify(model, entry->name);
        if (id.in_block && id.layer < model->dims.layers)
            add_tensor(sc, &blocks[id.layer], model, entry, id);
    }
    return blocks;
}

void tsr_param_count_remove(tsr_scope *sc, tsr_param_count *params, const tsr_param_count *block)
{
    TSR_EACH(const tsr_param_term, term, &block->terms) {
        tsr_param_term less = *term;
        less.times = -less.times;
        add_term(sc, params, less);
    }
    params->dims.layers--;
}

double tsr_param_count_for(const tsr_param_count *params, const tsr_dims *d)
{
    double total = 0;
    TSR_EACH(const tsr_param_term, term, &params->terms) {
        double count = term->times;
        for (size_t i = 0; i < TSR_COUNT(term->axes) && term->axes[i]; i++)
            count *= (double)tsr_dims_width(d, term->axes[i]);
        if (term->when == TSR_PER_BLOCK)
            count = count * (double)d->layers / (double)params->dims.layers;
        bool is_absent = term->when == TSR_IF_UNTIED ? d->hidden == params->dims.hidden
                                                     : term->when == TSR_IF_SAME_WIDTHS &&
                                                           !tsr_same_widths(d, &params->dims);
        total += is_absent ? 0 : count;
    }
    return total;
}
