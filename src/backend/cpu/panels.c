/* Packing a GEMM's right-hand factor into panels. */
#include "backend/cpu/cpu.h"

enum { ROWS_AHEAD = 16 }; /* whose lines are on their way */

void tsr_panel_pack(float *panel, tsr_matrix from, bool transposed)
{
    size_t depth = transposed ? from.columns : from.rows,
           columns = transposed ? from.rows : from.columns;
    tsr_matrix to = tsr_cpu_matrix(panel, depth, columns, TSR_PANEL);
    if (columns < TSR_PANEL)
        memset(panel, 0, depth * TSR_PANEL * sizeof *panel);
    if (transposed) {
        tsr_cpu_transpose_thin(to, from);
        return;
    }
    for (size_t k = 0; k < depth; k++) {
        for (size_t i = 0; i < columns; i += TSR_LINE_FLOATS)
            tsr_cpu_prefetch(from, k + ROWS_AHEAD, i);
        memcpy(tsr_cpu_row(to, k), tsr_cpu_row(from, k), columns * sizeof *panel);
    }
}

void tsr_panel_round_to_bf16(float *pairs, const float *panel, size_t depth)
{
    static const float zeros[TSR_PANEL];
    for (size_t k = 0; k < depth; k += 2) {
        const float *first = panel + k * TSR_PANEL,
                    *second = k + 1 < depth ? first + TSR_PANEL : zeros;
        uint32_t row[TSR_PANEL];
        for (size_t i = 0; i < TSR_PANEL; i++)
            row[i] = tsr_bf16_bits(first[i]) >> 16 | tsr_bf16_bits(second[i]);
        memcpy(pairs + k / 2 * TSR_PANEL, row, sizeof row);
    }
}
