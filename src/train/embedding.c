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

static void look_up_positions(tsr_scope *sc, tsr_masters *m, tsr_matrix hidden, size_t length,
                              bool is_backward)
{
    uint32_t *positions = tsr_scratch(sc, hidden.rows * sizeof *positions);
    for (size_t row = 0; row < hidden.rows; row++)
        positions[row] = (uint32_t)(m->net->model->dims.first_position + row % length);
    look_up(sc, m, &m->positions, tsr_matrix_columns(hidden, 0, m->net->arch->hidden), positions,
            is_backward);
    tsr_scratch_release(sc, positions);
}

static tsr_matrix embedding_of(const tsr_masters *m, tsr_matrix hidden)
{
    return tsr_matrix_columns(hidden, 0, m->net->arch->embedding_width);
}

static void embed(tsr_scope *sc, tsr_masters *m, tsr_matrix hidden, tsr_sequences windows)
{
    tsr_clear(m->backend, embedding_of(m, hidden));
    look_up(sc, m, &m->embedding, embedding_of(m, hidden), windows.tokens, false);
}

bool tsr_embedding_forward(tsr_scope *sc, tsr_masters *m, tsr_engine *e, tsr_matrix hidden,
                           tsr_sequences windows)
{
    for (size_t row = 0; row < hidden.rows; row++)
        if (!tsr_network_has_token(sc, m->net, windows.tokens[row]))
            return false;
    embed(sc, m, hidden, windows);
    tsr_engine_supply(e, &m->net->entry, tsr_masters_open(m, &m->net->entry, false));
    tsr_engine_enter(e, hidden, windows.tokens);
    look_up_positions(sc, m, hidden, windows.length, false);
    return tsr_backend_ok(m->backend);
}

void tsr_embedding_backward(tsr_scope *sc, tsr_masters *m, tsr_engine *e, tsr_matrix d_hidden,
                            tsr_matrix spare, tsr_sequences windows)
{
    const tsr_param_group *entry = &m->net->entry;
    look_up_positions(sc, m, d_hidden, windows.length, true);
    if (entry->params.count)
        embed(sc, m, spare, windows);
    tsr_engine_supply(e, entry, tsr_masters_open(m, entry, true));
    tsr_backward_enter(e, d_hidden, embedding_of(m, spare));
    tsr_masters_close(m, entry);
    look_up(sc, m, &m->embedding, embedding_of(m, d_hidden), windows.tokens, true);
}
