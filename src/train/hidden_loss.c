/* Only the gradient is found. What a run reports is the divergence of the logits. */
#include "train/hidden_loss.h"

static bool is_compared(const tsr_network *net, size_t index)
{
    return index == net->sublayers.count || (net->sublayers.at[index].kind == TSR_ATTENTION &&
                                             net->sublayers.at[index].branches.count);
}

tsr_hidden_loss tsr_hidden_loss_allocate(tsr_allocator *a, const tsr_network *net, float weight,
                                         tsr_offload *activations, size_t rows)
{
    if (weight == 0)
        return (tsr_hidden_loss){0};
    tsr_stored *targets = TSR_ARRAY(a->sc, tsr_stored, net->sublayers.count + 1);
    float compared = 0;
    for (size_t index = 1; index <= net->sublayers.count; index++) {
        if (!is_compared(net, index))
            continue;
        targets[index] = tsr_offload_add(a, activations, rows, net->width);
        compared++;
    }
    tsr_hidden_loss loss = {a->backend, net->arch->hidden, weight / compared, .targets = targets};
    loss.work = tsr_allocate_matrix(a, rows, net->width);
    loss.row_scales = tsr_allocate_host(a, rows, sizeof *loss.row_scales);
    return loss;
}

static bool has_target(const tsr_hidden_loss *loss, size_t index)
{
    return loss->targets && loss->targets[index].offload;
}

void tsr_hidden_loss_keep(const tsr_hidden_loss *loss, size_t index, tsr_matrix target)
{
    if (has_target(loss, index))
        tsr_stored_put(tsr_stored_rows(loss->targets[index], 0, target.rows), target);
}

void tsr_hidden_loss_backward(const tsr_hidden_loss *loss, size_t index, tsr_matrix d_hidden,
                              tsr_matrix hidden, const float *row_weights)
{
    if (!has_target(loss, index))
        return;
    tsr_matrix whole = tsr_matrix_rows(loss->work, 0, hidden.rows),
               target = tsr_matrix_columns(whole, 0, loss->hidden);
    float *scales = loss->row_scales;
    tsr_stored_read(tsr_stored_rows(loss->targets[index], 0, hidden.rows), whole);
    if (!tsr_row_dots(loss->backend, scales, target, target))
        return;
    for (size_t row = 0; row < hidden.rows; row++)
        scales[row] = scales[row] > 0 ? row_weights[row] / scales[row] : 0;
    tsr_axpby(loss->backend, target, -1, tsr_matrix_columns(hidden, 0, loss->hidden), 1);
    tsr_combine(loss->backend, tsr_matrix_columns(d_hidden, 0, loss->hidden), 1,
                (tsr_term){target, 2 * loss->weight, .row_scales = scales});
}
