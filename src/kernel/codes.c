/* Loops of a fixed length over restricted pointers are left to the compiler's vectoriser. Decoding,
 * which writes four bytes for each code, also has a form for AVX2. */
#include "kernel/codes.h"

#include <string.h>

#include "base/float_bits.h"
#include "kernel/sets.h"

/* ---- Streams -------------------------------------------------------------------------------- */

static inline void split_bytes(uint8_t *restrict codes, const uint8_t *restrict stream, size_t runs,
                               unsigned first_shift)
{
    for (; runs--; codes += TSR_CODE_RUN, stream += TSR_CODE_RUN / 2) {
        for (size_t i = 0; i < TSR_CODE_RUN / 2; i++) {
            codes[2 * i] = stream[i] >> first_shift & 15;
            codes[2 * i + 1] = stream[i] >> (4 - first_shift) & 15;
        }
    }
}

/* Eight codes fill `bits` bytes. Halving three times moves each to a byte of its own. */
static inline void spread(uint8_t *restrict codes, const uint8_t *restrict stream, unsigned bits,
                          size_t runs)
{
    const uint64_t fours = (1ULL << 4 * bits) - 1,
                   twos = ((1ULL << 2 * bits) - 1) * 0x0000000100000001,
                   ones = ((1ULL << bits) - 1) * 0x0001000100010001;
    for (size_t i = 0; i < runs * (TSR_CODE_RUN / 8); i++, stream += bits) {
        uint64_t x = 0;
#pragma GCC unroll 8
        for (unsigned k = 0; k < bits; k++)
            x |= (uint64_t)stream[k] << 8 * k;
        x = (x & fours) | (x >> 4 * bits) << 32;
        x = (x & twos) | (x >> 2 * bits & twos) << 16;
        x = (x & ones) | (x >> bits & ones) << 8;
        memcpy(codes + 8 * i, &x, sizeof x);
    }
}

void tsr_unpack_runs(uint8_t *codes, const uint8_t *stream, unsigned bits, size_t runs)
{
    switch (bits) {
    case 2: spread(codes, stream, 2, runs); break;
    case 3: spread(codes, stream, 3, runs); break;
    case 4: split_bytes(codes, stream, runs, 0); break;
    case 8: memcpy(codes, stream, runs * TSR_CODE_RUN); break;
    case 1: spread(codes, stream, 1, runs); break;
    case 5: spread(codes, stream, 5, runs); break;
    case 6: spread(codes, stream, 6, runs); break;
    default: spread(codes, stream, 7, runs);
    }
}

void tsr_unpack_runs_high_first(uint8_t *codes, const uint8_t *stream, size_t runs)
{
    split_bytes(codes, stream, runs, 4);
}

void tsr_pack_runs(uint8_t *stream, const uint8_t *codes, unsigned bits, size_t runs)
{
    for (size_t i = 0; i < runs * (TSR_CODE_RUN / 8); i++) {
        uint64_t x;
        memcpy(&x, codes + 8 * i, sizeof x);
        x = (x & 0x00FF00FF00FF00FF) | (x >> 8 & 0x00FF00FF00FF00FF) << bits;
        x = (x & 0x0000FFFF0000FFFF) | (x >> 16 & 0x0000FFFF0000FFFF) << 2 * bits;
        x = (x & 0x00000000FFFFFFFF) | (x >> 32) << 4 * bits;
        for (unsigned k = 0; k < bits; k++)
            *stream++ = (uint8_t)(x >> 8 * k);
    }
}

void tsr_unpack_field(uint8_t *restrict codes, const uint32_t *restrict words, unsigned shift,
                      unsigned bits, size_t count)
{
    uint32_t mask = (1U << bits) - 1;
    for (; count >= TSR_CODE_RUN;
         count -= TSR_CODE_RUN, codes += TSR_CODE_RUN, words += TSR_CODE_RUN)
        for (size_t i = 0; i < TSR_CODE_RUN; i++)
            codes[i] = (uint8_t)(words[i] >> shift & mask);
    for (size_t i = 0; i < count; i++)
        codes[i] = (uint8_t)(words[i] >> shift & mask);
}

void tsr_pack_field(uint32_t *restrict words, const uint8_t *restrict codes, unsigned shift,
                    size_t count)
{
    for (; count >= TSR_CODE_RUN;
         count -= TSR_CODE_RUN, codes += TSR_CODE_RUN, words += TSR_CODE_RUN)
        for (size_t i = 0; i < TSR_CODE_RUN; i++)
            words[i] |= (uint32_t)codes[i] << shift;
    for (size_t i = 0; i < count; i++)
        words[i] |= (uint32_t)codes[i] << shift;
}

/* ---- Rounding ------------------------------------------------------------------------------- */

/* As signed integers, the bits of positive floats order as they do; as unsigned ones, the bits of
 * negative floats order by magnitude, above all others. NaN and infinity come out on top. */
static inline void widen_range(const float *values, size_t count, int32_t *high, uint32_t *low)
{
    int32_t most = *high;
    uint32_t least = *low;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = tsr_bits_of_float(values[i]);
        most = (int32_t)bits > most ? (int32_t)bits : most;
        least = bits > least ? bits : least;
    }
    *high = most;
    *low = least;
}

bool tsr_find_range(const float *values, size_t count, float *low, float *high)
{
    int32_t most = 0;
    uint32_t least = ~(uint32_t)TSR_F32_MAGNITUDE;
    for (; count >= TSR_CODE_RUN; count -= TSR_CODE_RUN, values += TSR_CODE_RUN)
        widen_range(values, TSR_CODE_RUN, &most, &least);
    widen_range(values, count, &most, &least);
    *high = tsr_float_of_bits((uint32_t)most);
    *low = tsr_float_of_bits(least);
    return most < TSR_F32_INFINITY && (least & TSR_F32_MAGNITUDE) < TSR_F32_INFINITY;
}

/* Adding 1.5 * 2^23 rounds to a whole number, which is then the low bits of the sum. */
static inline void round_some(uint8_t *restrict codes, const float *restrict values, size_t count,
                              float scale, int32_t zero, int32_t top)
{
    for (size_t i = 0; i < count; i++) {
        int32_t code = (int32_t)tsr_bits_of_float(values[i] / scale + 0x1.8p23F);
        code += zero - 0x4B400000;
        code = code < 0 ? 0 : code;
        codes[i] = (uint8_t)(code > top ? top : code);
    }
}

void tsr_round_codes(uint8_t *codes, const float *values, size_t count, float scale, float zero,
                     unsigned bits)
{
    int32_t top = (1 << bits) - 1;
    for (; count >= TSR_CODE_RUN;
         count -= TSR_CODE_RUN, codes += TSR_CODE_RUN, values += TSR_CODE_RUN)
        round_some(codes, values, TSR_CODE_RUN, scale, (int32_t)zero, top);
    round_some(codes, values, count, scale, (int32_t)zero, top);
}

/* ---- Values --------------------------------------------------------------------------------- */

static inline float value_of(uint8_t code, const tsr_code_groups *g, size_t group)
{
    float value = g->scales[group] * (g->table ? g->table[code] : (float)code - g->zeros[group]);
    return g->offsets ? value + g->offsets[group] : value;
}

static void in_order(float *out, const uint8_t *codes, size_t count, const tsr_code_groups *g)
{
    for (size_t i = 0, group = 0; i < count; group++)
        for (size_t end = count - i < g->size ? count : i + g->size; i < end; i++)
            out[i] = value_of(codes[i], g, group);
}

static void by_g_idx(float *out, const uint8_t *codes, size_t count,
                     const tsr_scale_and_zero *groups, const int32_t *g_idx)
{
    for (size_t i = 0; i < count; i++)
        out[i] = groups[g_idx[i]].scale * ((float)codes[i] - groups[g_idx[i]].zero);
}

static void field(float *out, const uint32_t *words, unsigned shift, size_t count,
                  const float *scales, const float table[16])
{
    for (size_t i = 0; i < count; i++)
        out[i] = scales[i] * table[words[i] >> shift & 15];
}

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

enum { LANES = 8 };

AVX2 static inline __m256i widened(const uint8_t *codes)
{
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)codes));
}

/* Only the low four bits of each lane count. */
AVX2 static inline __m256 look_up(__m256i codes, __m256 low, __m256 high)
{
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, codes),
                            _mm256_permutevar8x32_ps(high, codes),
                            _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28)));
}

/* Each of these two does whole vectors, and returns how many codes that was. */

AVX2 static inline size_t looked_up(float *out, const uint8_t *codes, size_t count, __m256 low,
                                    __m256 high)
{
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        _mm256_storeu_ps(out + i, look_up(widened(codes + i), low, high));
    return i;
}

/* An offset of -0 changes nothing, not even the sign of a zero. */
AVX2 static inline size_t scaled(float *out, const uint8_t *codes, size_t count, __m256 scale,
                                 __m256 zero, __m256 offset)
{
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        _mm256_storeu_ps(out + i, scale * (_mm256_cvtepi32_ps(widened(codes + i)) - zero) + offset);
    return i;
}

AVX2 static void in_order_avx2(float *out, const uint8_t *codes, size_t count,
                               const tsr_code_groups *groups)
{
    const tsr_code_groups g = *groups;
    for (size_t i = 0, group = 0; i < count; group++) {
        size_t end = count - i < g.size ? count : i + g.size;
        __m256 scale = _mm256_set1_ps(g.scales[group]);
        if (!g.table)
            i += scaled(out + i, codes + i, end - i, scale, _mm256_set1_ps(g.zeros[group]),
                        _mm256_set1_ps(g.offsets ? g.offsets[group] : -0.0F));
        else if (!g.offsets)
            i += looked_up(out + i, codes + i, end - i, scale * _mm256_loadu_ps(g.table),
                           scale * _mm256_loadu_ps(g.table + LANES));
        for (; i < end; i++)
            out[i] = value_of(codes[i], &g, group);
    }
}

AVX2 static inline __m256d repeated(const tsr_scale_and_zero *group)
{
    double both;
    memcpy(&both, group, sizeof both);
    return _mm256_set1_pd(both);
}

/* The groups of codes 0, 1, 4 and 5. Gathering instructions are no faster than these loads, and on
 * some CPUs much slower. */
AVX2 static inline __m256 gathered(const tsr_scale_and_zero *groups, const int32_t *at)
{
    __m256d low = _mm256_blend_pd(repeated(groups + at[0]), repeated(groups + at[1]), 0x2),
            high = _mm256_blend_pd(repeated(groups + at[4]), repeated(groups + at[5]), 0x8);
    return _mm256_castpd_ps(_mm256_blend_pd(low, high, 0xC));
}

AVX2 static void by_g_idx_avx2(float *out, const uint8_t *codes, size_t count,
                               const tsr_scale_and_zero *groups, const int32_t *g_idx)
{
    for (; count >= LANES; count -= LANES, out += LANES, codes += LANES, g_idx += LANES) {
        __m256 a = gathered(groups, g_idx), b = gathered(groups, g_idx + 2),
               scales = _mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0)),
               zeros = _mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1));
        _mm256_storeu_ps(out, scales * (_mm256_cvtepi32_ps(widened(codes)) - zeros));
    }
    by_g_idx(out, codes, count, groups, g_idx);
}

AVX2 static void field_avx2(float *out, const uint32_t *words, unsigned shift, size_t count,
                            const float *scales, const float table[16])
{
    const __m256 low = _mm256_loadu_ps(table), high = _mm256_loadu_ps(table + LANES);
    const __m256i shifts = _mm256_set1_epi32((int)shift);
    for (; count >= LANES; count -= LANES, out += LANES, words += LANES, scales += LANES) {
        __m256i codes = _mm256_srlv_epi32(_mm256_loadu_si256((const void *)words), shifts);
        _mm256_storeu_ps(out, _mm256_loadu_ps(scales) * look_up(codes, low, high));
    }
    field(out, words, shift, count, scales, table);
}
#endif

const tsr_decoders *tsr_decoders_best(void)
{
    static const tsr_decoders plain = {in_order, by_g_idx, field};
#if defined(__x86_64__)
    static const tsr_decoders avx2 = {in_order_avx2, by_g_idx_avx2, field_avx2};
    if (tsr_kernels_best()->has_avx2)
        return &avx2;
#endif
    return &plain;
}
