/* Quantised blocks, one at a time. In every type, a value is
 *
 *     scale * (code - zero) + offset
 *
 * with one scale and offset for each group of 16 or 32 values. The K types hold 256 values, and
 * quantise the groups' scales and offsets in turn, against the f16 numbers d and m.
 *
 *     type  the block, with sizes in bytes                              zero
 *     q4_0  d | codes 16                                                8
 *     q4_1  d | m | codes 16
 *     q5_0  d | top bits 4 | codes 16                                   16
 *     q5_1  d | m | top bits 4 | codes 16
 *     q8_0  d | signed codes 32
 *     q2_k  scales and offsets 16 | codes 64 | d | m
 *     q3_k  top bits 32 | codes 64 | scales 12 | d                      4
 *     q4_k  d | m | scales and offsets 12 | codes 128
 *     q5_k  d | m | scales and offsets 12 | top bits 32 | codes 128
 *     q6_k  codes 128 | top bits 64 | signed scales 16 | d              32 */
#include "kernel/blocks.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "kernel/sets.h"

#define INLINE static inline __attribute__((always_inline))
#define NO_OFFSET (-0.0F) /* the one number whose addition changes no bits */

enum { SMALL = 32, LARGE = 256 }; /* values in a block */

static float half_at(const uint8_t *bytes)
{
    uint16_t code;
    float value;
    memcpy(&code, bytes, sizeof code);
    tsr_scalar.from_f16(&value, &code, 1);
    return value;
}

/* Adds a field of `width` bits to each of `count` codes, from bit `shift` up. Fields are packed for
 * vector registers: a `run` of bytes has that many codes' in its lowest bits, those of as many more
 * above them, and so on. Inlined with constants, this becomes vector code. */
INLINE void add_bits(uint8_t *restrict codes, size_t count, const uint8_t *restrict packed,
                     size_t run, unsigned width, unsigned shift)
{
    for (uint8_t *end = codes + count; codes < end; packed += run)
        for (unsigned low = 0; low < 8; low += width, codes += run)
            for (size_t i = 0; i < run; i++)
                codes[i] |= (uint8_t)((packed[i] >> low & ((1U << width) - 1)) << shift);
}

INLINE void spread(float *restrict out, const uint8_t *restrict codes, size_t count, int zero,
                   float scale, float offset)
{
    for (size_t i = 0; i < count; i++)
        out[i] = scale * (float)(codes[i] - zero) + offset;
}

/* ---- Blocks of 32 --------------------------------------------------------------------------- */

/* `top` is NULL for codes of four bits. */
INLINE void from_small(float *out, const uint8_t *top, const uint8_t *low, int zero, float scale,
                       float offset)
{
    uint8_t codes[SMALL] = {0};
    add_bits(codes, SMALL, low, 16, 4, 0);
    if (top)
        add_bits(codes, SMALL, top, 1, 1, 4);
    spread(out, codes, SMALL, zero, scale, offset);
}

void tsr_from_q4_0(float *out, const uint8_t *block)
{
    from_small(out, NULL, block + 2, 8, half_at(block), NO_OFFSET);
}

void tsr_from_q4_1(float *out, const uint8_t *block)
{
    from_small(out, NULL, block + 4, 0, half_at(block), half_at(block + 2));
}

void tsr_from_q5_0(float *out, const uint8_t *block)
{
    from_small(out, block + 2, block + 6, 16, half_at(block), NO_OFFSET);
}

void tsr_from_q5_1(float *out, const uint8_t *block)
{
    from_small(out, block + 4, block + 8, 0, half_at(block), half_at(block + 2));
}

void tsr_from_q8_0(float *out, const uint8_t *block)
{
    int8_t codes[SMALL];
    float scale = half_at(block);
    memcpy(codes, block + 2, sizeof codes);
    for (size_t i = 0; i < SMALL; i++)
        out[i] = scale * (float)codes[i];
}

bool tsr_to_q8_0(uint8_t *out, const float *in, size_t count)
{
    for (; count--; out += TSR_Q8_0_BYTES, in += SMALL) {
        float largest = 0;
        for (size_t i = 0; i < SMALL; i++) {
            if (!isfinite(in[i]))
                return false;
            largest = fabsf(in[i]) > largest ? fabsf(in[i]) : largest;
        }
        /* A subnormal scale may have no inverse, and is zero in f16 anyway. */
        float scale = largest / TSR_Q8_0_LARGEST_CODE, inverse = scale < FLT_MIN ? 0 : 1 / scale;
        uint16_t half;
        if (!tsr_scalar.to_f16(&half, &scale, 1))
            return false;
        memcpy(out, &half, sizeof half);
        for (size_t i = 0; i < SMALL; i++) {
            float code = in[i] * inverse;
            out[2 + i] = (uint8_t)(int)(code + copysignf(TSR_ALMOST_HALF, code));
        }
    }
    return true;
}

/* ---- Blocks of 256 -------------------------------------------------------------------------- */

void tsr_from_q2_k(float *out, const uint8_t *block)
{
    uint8_t codes[LARGE] = {0};
    float d = half_at(block + 80), m = half_at(block + 82);
    add_bits(codes, LARGE, block + 16, 32, 2, 0);
    for (size_t group = 0; group < 16; group++)
        spread(out + 16 * group, codes + 16 * group, 16, 0, d * (float)(block[group] & 15),
               -m * (float)(block[group] >> 4));
}

void tsr_from_q3_k(float *out, const uint8_t *block)
{
    uint8_t codes[LARGE] = {0}, scales[16] = {0};
    float d = half_at(block + 108);
    add_bits(codes, LARGE, block + 32, 32, 2, 0);
    add_bits(codes, LARGE, block, 32, 1, 2);
    add_bits(scales, 16, block + 96, 8, 4, 0);
    add_bits(scales, 16, block + 104, 4, 2, 4);
    for (size_t group = 0; group < 16; group++)
        spread(out + 16 * group, codes + 16 * group, 16, 4, d * (float)(scales[group] - 32),
               NO_OFFSET);
}

/* Scales and offsets have six bits. The first four of each have a byte apiece, whose two spare bits
 * top up the nibbles of the other four. */
INLINE void spread_by_six_bits(float *out, const uint8_t *codes, const uint8_t *block)
{
    const uint8_t *scales = block + 4, *offsets = block + 8, *nibbles = block + 12;
    float d = half_at(block), m = half_at(block + 2);
    for (size_t group = 0; group < 8; group++) {
        size_t i = group % 4;
        int scale = group < 4 ? scales[i] & 63 : scales[i] >> 6 << 4 | (nibbles[i] & 15);
        int offset = group < 4 ? offsets[i] & 63 : offsets[i] >> 6 << 4 | nibbles[i] >> 4;
        spread(out + 32 * group, codes + 32 * group, 32, 0, d * (float)scale, -m * (float)offset);
    }
}

void tsr_from_q4_k(float *out, const uint8_t *block)
{
    uint8_t codes[LARGE] = {0};
    add_bits(codes, LARGE, block + 16, 32, 4, 0);
    spread_by_six_bits(out, codes, block);
}

void tsr_from_q5_k(float *out, const uint8_t *block)
{
    uint8_t codes[LARGE] = {0};
    add_bits(codes, LARGE, block + 48, 32, 4, 0);
    add_bits(codes, LARGE, block + 16, 32, 1, 4);
    spread_by_six_bits(out, codes, block);
}

void tsr_from_q6_k(float *out, const uint8_t *block)
{
    uint8_t codes[LARGE] = {0};
    float d = half_at(block + 208);
    add_bits(codes, LARGE, block, 64, 4, 0);
    add_bits(codes, LARGE, block + 128, 32, 2, 4);
    for (size_t group = 0; group < 16; group++)
        spread(out + 16 * group, codes + 16 * group, 16, 32, d * (float)(int8_t)block[192 + group],
               NO_OFFSET);
}
