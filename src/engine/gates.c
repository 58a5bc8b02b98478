/* Norms and products under gates, forward and backward. */
#include "engine/internal.h"

#include <math.h>

void tsr_gate(tsr_backend *be, tsr_matrix out, tsr_matrix x, const float *gates)
{
    if (gates || out.address != x.address)
        tsr_combine(be, out, 0, (tsr_term){x, 1, .column_scales = gates});
}

void tsr_gate_backward(tsr_backend *be, tsr_matrix d_x, tsr_matrix x, const float *gates,
                       double *d_gates)
{
    if (gates && tsr_column_dots(be, d_gates, d_x, x, NULL))
        tsr_gate(be, d_x, d_x, gates);
}

/* An RMS norm of some channels is that of all, if the others are 0 and these are stretched so as to
 * have the same mean square over all. Returns by how much; the output is as much too large. */
static float find_open_channels(const tsr_engine *e)
{
    size_t hidden = e->net->arch->hidden, open = 0;
    for (size_t i = 0; i < hidden; i++) {
        e->open_channels[i] = e->tape.gates.hidden[i] != 0 ? 1.0F : 0.0F;
        open += e->tape.gates.hidden[i] != 0;
    }
    return open ? sqrtf((float)hidden / (float)open) : 1;
}

void tsr_hidden_norm(const tsr_engine *e, tsr_matrix out, tsr_matrix x, const tsr_weight *gain)
{
    tsr_backend *be = e->backend;
    const tsr_norm_spec *spec = &e->net->arch->norm;
    if (!e->tape.gates.hidden) {
        tsr_norm(be, out, x, spec, gain);
        return;
    }
    float stretch = find_open_channels(e);
    tsr_combine(be, out, 0, (tsr_term){x, stretch, .column_scales = e->open_channels});
    tsr_norm(be, out, out, spec, gain);
    tsr_axpby(be, out, 0, out, 1 / stretch);
}

void tsr_hidden_norm_backward(const tsr_engine *e, tsr_matrix d_x, tsr_norm_gradients norm)
{
    tsr_backend *be = e->backend;
    if (!e->tape.gates.hidden) {
        tsr_norm_backward(be, d_x, &norm);
        return;
    }
    float stretch = find_open_channels(e);
    tsr_workspace work = e->work;
    tsr_matrix stretched = tsr_workspace_take(&work, d_x.rows, d_x.columns);
    tsr_combine(be, stretched, 0, (tsr_term){norm.x, stretch, .column_scales = e->open_channels});
    tsr_axpby(be, d_x, 0, norm.d_out, 1 / stretch);
    norm.x = stretched;
    norm.d_out = d_x;
    tsr_norm_backward(be, d_x, &norm);
    tsr_combine(be, d_x, 0, (tsr_term){d_x, stretch, .column_scales = e->open_channels});
}
