/* The GEMM kernel for any width of vector. Beside what vector.h needs, an instruction set defines:
 *
 *     COLUMNS   vectors across a tile; TSR_TILE_HEIGHT times as many sums must fit the registers
 *
 * It may define DEPTH_LOOP as a pragma for the innermost loop and, if it multiplies pairs of bf16
 * natively, DOT_PAIRS(sums, a, b). */
#include "backend/cpu/vector.h"

#ifndef DEPTH_LOOP
#define DEPTH_LOOP
#endif

typedef enum { F32_BY_F32, TRANSPOSED_BY_F32, F32_BY_BF16, BF16_BY_BF16 } operand_types;
typedef vec tile_sums[TSR_TILE_HEIGHT][COLUMNS];

INLINE bool has_f32_panel(operand_types types)
{
    return types == F32_BY_F32 || types == TRANSPOSED_BY_F32;
}

INLINE uvec load_bits(const char *at)
{
    uvec v;
    memcpy(&v, at, sizeof v);
    return v;
}

INLINE uvec splat_bits(const char *at)
{
    uint32_t bits;
    memcpy(&bits, at, sizeof bits);
    return bits + (uvec){0};
}

INLINE vec first_of_pairs(uvec pairs)
{
    return (vec)(pairs << 16);
}

INLINE vec second_of_pairs(uvec pairs)
{
    return (vec)(pairs & 0xFFFF0000);
}

#ifndef DOT_PAIRS
/* In the order that the x86 instruction takes. */
INLINE vec DOT_PAIRS(vec sums, uvec a, uvec b)
{
    sums = FMA(second_of_pairs(a), second_of_pairs(b), sums);
    return FMA(first_of_pairs(a), first_of_pairs(b), sums);
}
#endif

typedef enum { WHOLE, FIRST_OF_PAIRS, SECOND_OF_PAIRS, BOTH_OF_PAIRS } panel_part;

/* sums += a column of x times a row of the panel. */
INLINE void add_outer_product(tile_sums sums, size_t rows, const char *x, size_t x_bytes,
                              const char *panel, panel_part part)
{
    vec weights[COLUMNS];
    TSR_UNROLLED
    for (size_t c = 0; c < COLUMNS; c++) {
        uvec bits = load_bits(panel + c * sizeof bits);
        weights[c] = part == FIRST_OF_PAIRS    ? first_of_pairs(bits)
                     : part == SECOND_OF_PAIRS ? second_of_pairs(bits)
                                               : (vec)bits;
    }
    TSR_UNROLLED
    for (size_t r = 0; r < rows; r++) {
        uvec input = splat_bits(x + r * x_bytes);
        TSR_UNROLLED
        for (size_t c = 0; c < COLUMNS; c++)
            if (part == BOTH_OF_PAIRS)
                sums[r][c] = DOT_PAIRS(sums[r][c], input, (uvec)weights[c]);
            else
                sums[r][c] = FMA((vec)input, weights[c], sums[r][c]);
    }
}

/* Inlined for each count of rows, so that the sums live in registers. */
INLINE void gemm_tile(const tsr_tile_args *args, operand_types types, size_t rows, size_t first_row,
                      size_t column, const char *ahead, size_t ahead_step)
{
    enum { WORD = sizeof(float), PANEL_ROW = TSR_PANEL * WORD };
    tile_sums sums = {0};
    size_t x_bytes = types == TRANSPOSED_BY_F32 ? WORD : args->x_stride * WORD,
           x_step = types == TRANSPOSED_BY_F32 ? args->x_stride * WORD : WORD;
    size_t out_stride = args->out_stride, depth = args->depth;
    const char *x = (const char *)args->x + first_row * x_bytes,
               *panel = (const char *)args->panel + column * WORD;
    float *out = args->out + first_row * out_stride + column;
    bool accumulate = args->accumulate;
    TSR_UNROLLED
    for (size_t r = 0; r < rows; r++) {
        TSR_UNROLLED
        for (size_t c = 0; c < COLUMNS; c++)
            __builtin_prefetch(out + r * out_stride + c * LANES, 1);
    }
    size_t steps = has_f32_panel(types) ? depth : (depth + (types == BF16_BY_BF16)) / 2;
    DEPTH_LOOP
    for (const char *end = panel + steps * PANEL_ROW; panel < end; panel += PANEL_ROW) {
        __builtin_prefetch(ahead, 0, 2);
        ahead += ahead_step;
        if (types == F32_BY_BF16) {
            add_outer_product(sums, rows, x, x_bytes, panel, FIRST_OF_PAIRS);
            __asm__("" : "+r"(panel)); /* load the pairs again, since no register is free */
            add_outer_product(sums, rows, x + WORD, x_bytes, panel, SECOND_OF_PAIRS);
            x += 2 * WORD;
        } else {
            add_outer_product(sums, rows, x, x_bytes, panel,
                              has_f32_panel(types) ? WHOLE : BOTH_OF_PAIRS);
            x += x_step;
        }
    }
    if (types == F32_BY_BF16 && depth % 2)
        add_outer_product(sums, rows, x, x_bytes, panel, FIRST_OF_PAIRS);
    TSR_UNROLLED
    for (size_t r = 0; r < rows; r++) {
        TSR_UNROLLED
        for (size_t c = 0; c < COLUMNS; c++) {
            float *at = out + r * out_stride + c * LANES;
            store(at, LANES, accumulate ? load(at, LANES, 0) + sums[r][c] : sums[r][c]);
        }
    }
}

INLINE void gemm_panel(const tsr_tile_args *args, operand_types types)
{
    /* Every tile fetches its share of the next panel, a little at each step. */
    enum { WIDTH = COLUMNS * LANES, LINE_BYTES = 64 };
    size_t tiles = (args->rows + TSR_TILE_HEIGHT - 1) / TSR_TILE_HEIGHT * (TSR_PANEL / WIDTH);
    size_t step = args->next && tiles ? TSR_PANEL * sizeof(float) / tiles : 0;
    step = step < LINE_BYTES ? step : LINE_BYTES;
    size_t share = step * (has_f32_panel(types) ? args->depth : args->depth / 2);
    const char *ahead = args->next ? args->next : args->panel;
    for (size_t row = 0; row < args->rows; row += TSR_TILE_HEIGHT) {
        for (size_t column = 0; column < TSR_PANEL; column += WIDTH, ahead += share) {
            switch (args->rows - row) {
            case 1: gemm_tile(args, types, 1, row, column, ahead, step); break;
            case 2: gemm_tile(args, types, 2, row, column, ahead, step); break;
            case 3: gemm_tile(args, types, 3, row, column, ahead, step); break;
            case 4: gemm_tile(args, types, 4, row, column, ahead, step); break;
            case 5: gemm_tile(args, types, 5, row, column, ahead, step); break;
            default: gemm_tile(args, types, TSR_TILE_HEIGHT, row, column, ahead, step);
            }
        }
    }
}
