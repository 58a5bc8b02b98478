/* A table is held in parts, so each part is opened once, for all the rows that look it up. */
#include "train/embedding.h"

/* x[i] += table[ids[i]] or, backward, d_table[ids[i]] += x[i]. */
static void look_up(tsr_scope *sc, tsr_masters *m, const tsr_param_groups *table, tsr_matrix x,
                    const uint32_t *ids, bool is_backward)
{
    size_t part_rows = m->backend->head_rows;
    uint32_t *rows = tsr_scratch(sc, 2 * x.rows * sizeof *rows), *entries = rows + x.rows;
    for (size_t part = 0; part < table->count; part++) {
        size_t count = 0;
        for (uint32_t row = 0; row < x.rows; row++) {
            rows[count] = row;
            entries[count] = (uint32_t)(ids[row] % part_rows);
            count += ids[row] / part_rows == part;
        }
        if (!count)
            continue;
        const tsr_master *w = tsr_masters_open(m, table->at[part], is_backward);
        if (!is_backward)
            tsr_add_rows(m->backend, &(tsr_row_sums){x, w->values, rows, entries, count});
        else if (w->d_values.address)
            tsr_add_rows(m->backend, &(tsr_row_sums){w->d_values, x, entries, rows, count});
        if (is_backward)
            tsr_masters_close(m, table->at[part]);
    }
    tsr_scratch_release(sc, rows);
}

static void look_up_positions(tsr_scope *sc, tsr_masters *m, tsr_matrix x, size_t length,
                              bool is_backward)
{
    uint32_t *positions = tsr_scratch(sc, x.rows * sizeof *positions);
    for (size_t row = 0; row < x.rows; row++)
        positions[row] = (uint32_t)(row % length);
    look_up(sc, m, &m->positions, x, positions, is_backward);
    tsr_scratch_release(sc, positions);
}

bool tsr_embedding_forward(tsr_scope *sc, tsr_masters *m, tsr_matrix x, tsr_sequences windows)
{
    for (size_t row = 0; row < x.rows; row++)
        if (!tsr_network_has_token(sc, m->net, windows.tokens[row]))
            return false;
    tsr_clear(m->backend, x);
    look_up(sc, m, &m->embedding, x, windows.tokens, false);
    tsr_axpby(m->backend, x, 0, x, m->net->arch->embedding_scale);
    look_up_positions(sc, m, x, windows.length, false);
    return tsr_backend_ok(m->backend);
}

void tsr_embedding_backward(tsr_scope *sc, tsr_masters *m, tsr_matrix d_x, tsr_sequences windows)
{
    look_up_positions(sc, m, d_x, windows.length, true);
    tsr_axpby(m->backend, d_x, 0, d_x, m->net->arch->embedding_scale);
    look_up(sc, m, &m->embedding, d_x, windows.tokens, true);
}
