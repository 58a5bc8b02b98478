/* Casts with AVX2 and F16C, eight values at a time. */
#include "kernel/blocks.h"
#include "kernel/sets.h"

#if defined(__x86_64__)
#include <float.h>
#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,f16c")))

enum { LANES = 8 };

AVX2 static void from_f16(float *out, const void *in, size_t count)
{
    const uint16_t *codes = in;
    for (; count >= LANES; count -= LANES, codes += LANES, out += LANES)
        _mm256_storeu_ps(out, _mm256_cvtph_ps(_mm_loadu_si128((const void *)codes)));
    tsr_scalar.from_f16(out, codes, count);
}

AVX2 static void from_bf16(float *out, const void *in, size_t count)
{
    const uint16_t *codes = in;
    for (; count >= LANES; count -= LANES, codes += LANES, out += LANES) {
        __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)codes));
        _mm256_storeu_si256((void *)out, _mm256_slli_epi32(wide, 16));
    }
    tsr_scalar.from_bf16(out, codes, count);
}

AVX2 static void from_f8_e4m3(float *out, const void *in, size_t count)
{
    const uint8_t *codes = in;
    const __m128i nan = _mm_set1_epi16(TSR_E4M3_AS_F16_NAN),
                  top = _mm_set1_epi16(TSR_F16_TOP_EXPONENT_BIT);
    const __m256 scale = _mm256_set1_ps(TSR_E4M3_AS_F16_SCALE);
    for (; count >= LANES; count -= LANES, codes += LANES, out += LANES) {
        __m128i half = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)codes)), 7);
        __m128i is_nan = _mm_cmpeq_epi16(_mm_and_si128(half, nan), nan);
        half = _mm_or_si128(_mm_andnot_si128(top, half), _mm_and_si128(top, is_nan));
        _mm256_storeu_ps(out, _mm256_mul_ps(_mm256_cvtph_ps(half), scale));
    }
    tsr_scalar.from_f8_e4m3(out, codes, count);
}

AVX2 static __m256i magnitude_of(__m256i bits)
{
    return _mm256_and_si256(bits, _mm256_set1_epi32(TSR_F32_MAGNITUDE));
}

AVX2 static __m256i watch(__m256i least_excess, __m256i bits, int too_large)
{
    __m256i excess = _mm256_sub_epi32(magnitude_of(bits), _mm256_set1_epi32(too_large));
    return _mm256_min_epu32(least_excess, excess);
}

AVX2 static bool all_fit(__m256i least_excess, uint32_t too_large)
{
    uint32_t lanes[LANES];
    _mm256_storeu_si256((void *)lanes, least_excess);
    for (size_t i = 0; i < LANES; i++)
        if (!tsr_all_fit(lanes[i], too_large))
            return false;
    return true;
}

AVX2 static bool to_f16(void *out, const float *in, size_t count)
{
    uint16_t *codes = out;
    __m256i least_excess = _mm256_set1_epi32(-1);
    for (; count >= LANES; count -= LANES, codes += LANES, in += LANES) {
        __m256 values = _mm256_loadu_ps(in);
        least_excess = watch(least_excess, _mm256_castps_si256(values), TSR_F16_TOO_LARGE);
        _mm_storeu_si128((void *)codes, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
    return all_fit(least_excess, TSR_F16_TOO_LARGE) && tsr_scalar.to_f16(codes, in, count);
}

AVX2 static __m256i round_to_bf16(__m256i bits)
{
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    return _mm256_srli_epi32(
        _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF))), 16);
}

/* A NaN, an infinity or an overflow is rare, so any of them sends the whole to the scalar set. */
AVX2 static bool to_bf16(void *out, const float *in, size_t count)
{
    uint16_t *codes = out;
    __m256i largest = _mm256_setzero_si256();
    size_t done = 0;
    for (; count - done >= 2 * LANES; done += 2 * LANES) {
        __m256i a = _mm256_loadu_si256((const void *)(in + done)),
                b = _mm256_loadu_si256((const void *)(in + done + LANES)),
                both = _mm256_packus_epi32(round_to_bf16(a), round_to_bf16(b));
        largest = _mm256_max_epi32(largest, _mm256_max_epi32(magnitude_of(a), magnitude_of(b)));
        _mm256_storeu_si256((void *)(codes + done),
                            _mm256_permute4x64_epi64(both, _MM_SHUFFLE(3, 1, 2, 0)));
    }
    if (_mm256_movemask_epi8(
            _mm256_cmpgt_epi32(largest, _mm256_set1_epi32(TSR_BF16_TOO_LARGE - 1))))
        done = 0;
    return tsr_scalar.to_bf16(codes + done, in + done, count - done);
}

/* ---- Q8_0, eight blocks at a time, so that their scales make one vector ---------------------- */

/* As integers, magnitudes keep their order and NaN comes out on top. */
AVX2 static __m256i largest_by_lane(const float *block)
{
    __m256i largest = _mm256_setzero_si256();
    for (size_t i = 0; i < TSR_Q8_0_VALUES; i += LANES)
        largest =
            _mm256_max_epi32(largest, magnitude_of(_mm256_loadu_si256((const void *)(block + i))));
    return largest;
}

/* Lane i has the largest magnitude in block i. Each step halves the lanes that a block takes. */
AVX2 static __m256i largest_by_block(const float *in)
{
    __m256i twos[4], fours[2];
    for (size_t i = 0; i < 4; i++, in += 2 * TSR_Q8_0_VALUES) {
        __m256i a = largest_by_lane(in), b = largest_by_lane(in + TSR_Q8_0_VALUES);
        twos[i] = _mm256_max_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    }
    for (size_t i = 0; i < 2; i++)
        fours[i] = _mm256_max_epi32(_mm256_unpacklo_epi64(twos[2 * i], twos[2 * i + 1]),
                                    _mm256_unpackhi_epi64(twos[2 * i], twos[2 * i + 1]));
    return _mm256_max_epi32(_mm256_permute2x128_si256(fours[0], fours[1], 0x20),
                            _mm256_permute2x128_si256(fours[0], fours[1], 0x31));
}

AVX2 static __m256i rounded_codes(const float *in, __m256 inverse)
{
    __m256 codes = _mm256_mul_ps(_mm256_loadu_ps(in), inverse);
    __m256 signs = _mm256_and_ps(codes, _mm256_set1_ps(-0.0F));
    return _mm256_cvttps_epi32(
        _mm256_add_ps(codes, _mm256_or_ps(signs, _mm256_set1_ps(TSR_ALMOST_HALF))));
}

/* Packing works within each half of a register, so a last shuffle restores the order. */
AVX2 static __m256i block_codes(const float *in, __m256 inverse)
{
    __m256i bytes = _mm256_packs_epi16(
        _mm256_packs_epi32(rounded_codes(in, inverse), rounded_codes(in + LANES, inverse)),
        _mm256_packs_epi32(rounded_codes(in + 2 * LANES, inverse),
                           rounded_codes(in + 3 * LANES, inverse)));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

AVX2 bool tsr_to_q8_0_avx2(uint8_t *out, const float *in, size_t count)
{
    for (; count >= LANES; count -= LANES) {
        __m256 scales = _mm256_div_ps(_mm256_castsi256_ps(largest_by_block(in)),
                                      _mm256_set1_ps(TSR_Q8_0_LARGEST_CODE));
        __m256 too_large = _mm256_castsi256_ps(_mm256_set1_epi32(TSR_F16_TOO_LARGE));
        if (_mm256_movemask_ps(_mm256_cmp_ps(scales, too_large, _CMP_NLT_UQ)))
            return false;
        __m256 normal = _mm256_cmp_ps(scales, _mm256_set1_ps(FLT_MIN), _CMP_GE_OQ);
        float inverses[LANES];
        uint16_t halves[LANES];
        _mm256_storeu_ps(inverses, _mm256_and_ps(normal, _mm256_div_ps(_mm256_set1_ps(1), scales)));
        _mm_storeu_si128((void *)halves, _mm256_cvtps_ph(scales, _MM_FROUND_TO_NEAREST_INT));
        for (size_t i = 0; i < LANES; i++, in += TSR_Q8_0_VALUES, out += TSR_Q8_0_BYTES) {
            memcpy(out, &halves[i], sizeof *halves);
            _mm256_storeu_si256((void *)(out + sizeof *halves),
                                block_codes(in, _mm256_set1_ps(inverses[i])));
        }
    }
    return tsr_to_q8_0(out, in, count);
}

const tsr_kernels tsr_avx2 = {"avx2", from_f16, from_bf16, from_f8_e4m3, to_f16, to_bf16, true};
#endif
