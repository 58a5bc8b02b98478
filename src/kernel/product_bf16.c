/* A product whose factors are rounded to bf16 on the way in. One instruction then takes two steps
 * of the depth, and sums in f32. */
#include "kernel/sets.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512bf16")))
#define INLINE TARGET static inline __attribute__((always_inline))

enum { LANES = 16, COLUMNS = TSR_PANEL / LANES, MOST_PAIRS = 128 };

/* Each 32 bits hold two neighbours along the depth. An odd one out is paired with zero. */
typedef struct {
    __m512i panel[MOST_PAIRS][COLUMNS];
    _Alignas(64) int32_t x[TSR_PASS_ROWS][MOST_PAIRS];
    size_t first, depth;
} slab;

INLINE __m512i round_both(__m512 low, __m512 high)
{
    return (__m512i)_mm512_cvtne2ps_pbh(high, low);
}

INLINE void pair_panel(slab *s, const float *panel)
{
    __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0),
            zip = _mm512_or_si512(
                lanes, _mm512_slli_epi32(_mm512_add_epi32(lanes, _mm512_set1_epi32(LANES)), 16));
    for (size_t k = 0; k < s->depth; k += 2) {
        for (size_t c = 0; c < COLUMNS; c++) {
            const float *at = panel + (s->first + k) * TSR_PANEL + c * LANES;
            __m512 odd = k + 1 < s->depth ? _mm512_loadu_ps(at + TSR_PANEL) : _mm512_setzero_ps();
            s->panel[k / 2][c] =
                _mm512_permutexvar_epi16(zip, round_both(_mm512_loadu_ps(at), odd));
        }
    }
}

INLINE void pair_row(int32_t *pairs, const float *x, size_t depth)
{
    enum { STEP = 2 * LANES };
    for (; depth >= STEP; depth -= STEP, x += STEP, pairs += LANES)
        _mm512_store_si512(pairs, round_both(_mm512_loadu_ps(x), _mm512_loadu_ps(x + LANES)));
    uint32_t rest = (1U << depth) - 1;
    if (rest)
        _mm512_store_si512(
            pairs, round_both(_mm512_maskz_loadu_ps((__mmask16)rest, x),
                              _mm512_maskz_loadu_ps((__mmask16)(rest >> LANES), x + LANES)));
}

/* A whole pass is always computed, and `rows` of it kept. */
INLINE void multiply_pass(const tsr_product *p, const slab *s, size_t first_row, size_t rows,
                          const char *ahead, size_t ahead_step)
{
    __m512 sums[TSR_PASS_ROWS][COLUMNS];
    float *out = p->out + first_row * p->out_stride;
    TSR_UNROLLED
    for (size_t r = 0; r < TSR_PASS_ROWS; r++) {
        TSR_UNROLLED
        for (size_t c = 0; c < COLUMNS; c++) {
            sums[r][c] = _mm512_setzero_ps();
            __builtin_prefetch(out + (r < rows ? r : 0) * p->out_stride + c * LANES, 1);
        }
    }
    for (size_t k = 0; 2 * k < s->depth; k++, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        TSR_UNROLLED
        for (size_t r = 0; r < TSR_PASS_ROWS; r++) {
            __m512bh input = (__m512bh)_mm512_set1_epi32(s->x[r][k]);
            TSR_UNROLLED
            for (size_t c = 0; c < COLUMNS; c++)
                sums[r][c] = _mm512_dpbf16_ps(sums[r][c], input, (__m512bh)s->panel[k][c]);
        }
    }
    __mmask16 kept = p->accumulate || s->first ? 0xFFFF : 0;
    TSR_UNROLLED
    for (size_t r = 0; r < TSR_PASS_ROWS; r++) {
        TSR_UNROLLED
        for (size_t c = 0; c < COLUMNS; c++) {
            float *at = out + r * p->out_stride + c * LANES;
            if (r < rows)
                _mm512_storeu_ps(at, _mm512_maskz_loadu_ps(kept, at) + sums[r][c]);
        }
    }
}

TARGET void tsr_multiply_bf16(const tsr_product *p)
{
    /* Every pass fetches its share of the next panel, a little at each step. */
    enum {
        MOST_DEPTH = 2 * MOST_PAIRS,
        LINE_BYTES = 64,
        PAIR_BYTES = 2 * sizeof(float[TSR_PANEL])
    };
    size_t step = p->next ? PAIR_BYTES / (p->rows / TSR_PASS_ROWS + 1) : 0;
    step = step < LINE_BYTES ? step : LINE_BYTES;
    const char *ahead = (const char *)(p->next ? p->next : p->panel);
    slab s;
    for (s.first = 0; s.first < p->depth; s.first += s.depth) {
        s.depth = p->depth - s.first < MOST_DEPTH ? p->depth - s.first : MOST_DEPTH;
        pair_panel(&s, p->panel);
        for (size_t row = 0; row < p->rows; row += TSR_PASS_ROWS, ahead += step * (s.depth / 2)) {
            size_t rows = p->rows - row < TSR_PASS_ROWS ? p->rows - row : TSR_PASS_ROWS;
            for (size_t r = 0; r < TSR_PASS_ROWS; r++)
                pair_row(s.x[r], p->x + (row + (r < rows ? r : 0)) * p->x_stride + s.first,
                         s.depth);
            multiply_pass(p, &s, row, rows, ahead, step);
        }
    }
}
#endif
