/* Where each type of block keeps its scales and codes. The table at the end says it once, and
 * packing, unpacking and decoding are all compiled from that. */
#include "kernel/blocks.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/float_bits.h"
#include "kernel/block_types.h"
#include "kernel/sets.h"

#define INLINE TSR_INLINE
#define NO_OFFSET (-0.0F) /* the one number whose addition changes no bits */

enum { SMALL = 32, LARGE = TSR_MOST_BLOCK_VALUES }; /* values in a block */

/* ---- Fields --------------------------------------------------------------------------------- */

static float half_at(const uint8_t *bytes)
{
    uint16_t code;
    float value;
    memcpy(&code, bytes, sizeof code);
    tsr_scalar.from_f16(&value, &code, 1);
    return value;
}

/* The value is an f16 number already, so its bits need only be moved. */
INLINE void put_half(uint8_t *bytes, float value)
{
    uint32_t bits = tsr_bits_of_float(value);
    uint32_t magnitude = fabsf(value) < 0x1p-14F
                             ? (uint32_t)(fabsf(value) * 0x1p24F)
                             : ((bits & TSR_F32_MAGNITUDE) >> 13) - ((127 - 15) << 10);
    uint16_t code = (uint16_t)(bits >> 31 << 15 | magnitude);
    memcpy(bytes, &code, sizeof code);
}

/* `width` bits of each of a list of numbers, from byte `at` on. They are packed for vector
 * registers: a `run` of bytes has that many numbers' in its lowest bits, those of as many more
 * above them, and so on. */
typedef struct {
    size_t at;
    unsigned width; /* 0: there is no such field */
    size_t run;
} field;

/* Up to 16 bytes of a run, in words that shift them all at once. */
typedef uint64_t piece __attribute__((vector_size(16)));

#define EACH_BYTE UINT64_C(0x0101010101010101)

INLINE piece piece_at(const uint8_t *bytes, size_t size)
{
    piece p = {0};
    memcpy(&p, bytes, size);
    return p;
}

/* Adds the field to the numbers, from bit `shift` up. */
INLINE void get_field(uint8_t *numbers, size_t count, const uint8_t *block, field f, unsigned shift)
{
    size_t size = f.run < sizeof(piece) ? f.run : sizeof(piece);
    for (size_t at = 0; at < count * f.width / 8; at += size) {
        piece packed = piece_at(block + f.at + at, size);
        uint8_t *to = numbers + at / f.run * f.run * 8 / f.width + at % f.run;
        for (unsigned low = 0; low < 8; low += f.width, to += f.run) {
            piece sum = piece_at(to, size) | (packed >> low & EACH_BYTE * ((1U << f.width) - 1))
                                                 << shift;
            memcpy(to, &sum, size);
        }
    }
}

INLINE void put_field(uint8_t *block, const uint8_t *numbers, size_t count, field f, unsigned shift)
{
    size_t size = f.run < sizeof(piece) ? f.run : sizeof(piece);
    for (size_t at = 0; at < count * f.width / 8; at += size) {
        const uint8_t *from = numbers + at / f.run * f.run * 8 / f.width + at % f.run;
        piece packed = {0};
        for (unsigned low = 0; low < 8; low += f.width, from += f.run)
            packed |= (piece_at(from, size) >> shift & EACH_BYTE * ((1U << f.width) - 1)) << low;
        memcpy(block + f.at + at, &packed, size);
    }
}

/* A field of single bits in runs of one byte is worth a way of its own: a product gathers a bit
 * of each of eight bytes in its top byte. */
INLINE void put_bits(uint8_t *packed, const uint8_t *numbers, size_t count, unsigned shift)
{
    for (size_t i = 0; i < count / 8; i++) {
        uint64_t eight;
        memcpy(&eight, numbers + 8 * i, sizeof eight);
        packed[i] = (uint8_t)((eight >> shift & EACH_BYTE) * 0x0102040810204080 >> 56);
    }
}

/* And another copies a byte eight times, for each copy to keep one bit, which the sum carries to
 * its top. */
INLINE void get_bits(uint8_t *numbers, size_t count, const uint8_t *packed, unsigned shift)
{
    for (size_t i = 0; i < count / 8; i++) {
        uint64_t eight, bits = packed[i] * EACH_BYTE & 0x8040201008040201;
        memcpy(&eight, numbers + 8 * i, sizeof eight);
        eight |= ((bits + 0x7F7F7F7F7F7F7F7F) >> 7 & EACH_BYTE) << shift;
        memcpy(numbers + 8 * i, &eight, sizeof eight);
    }
}

/* Eight s and eight t of six bits. The first four of each have a byte apiece, whose two spare bits
 * top up the nibbles of the other four. */
INLINE void get_six_bits(uint8_t *s, uint8_t *t, const uint8_t *packed)
{
    for (size_t i = 0; i < 4; i++) {
        s[i] = packed[i] & 63;
        t[i] = packed[4 + i] & 63;
        s[4 + i] = (uint8_t)(packed[i] >> 6 << 4 | (packed[8 + i] & 15));
        t[4 + i] = (uint8_t)(packed[4 + i] >> 6 << 4 | packed[8 + i] >> 4);
    }
}

INLINE void put_six_bits(uint8_t *packed, const uint8_t *s, const uint8_t *t)
{
    for (size_t i = 0; i < 4; i++) {
        packed[i] = (uint8_t)(s[4 + i] >> 4 << 6 | s[i]);
        packed[4 + i] = (uint8_t)(t[4 + i] >> 4 << 6 | t[i]);
        packed[8 + i] = (uint8_t)(t[4 + i] << 4 | (s[4 + i] & 15));
    }
}

/* ---- Blocks --------------------------------------------------------------------------------- */

typedef struct {
    size_t d, m;    /* where they are; a block of 256 stores -m */
    field codes[2]; /* the low bits, and the high */
    field small[2]; /* likewise, of every s and then of every t */
    int s_zero;     /* what is stored for an s of 0 */
} layout;

INLINE size_t small_count(const tsr_block_type *type)
{
    return type->values / type->sub_values * (type->most_t ? 2 : 1);
}

INLINE void unpack(const tsr_block_type *type, layout l, tsr_block_scales *restrict scales,
                   uint8_t *restrict codes, const uint8_t *restrict block)
{
    size_t subs = type->values / type->sub_values;
    uint8_t small[2 * TSR_MOST_SUB_BLOCKS] = {0};
    memset(codes, 0, type->values);
    get_field(codes, type->values, block, l.codes[0], 0);
    if (l.codes[1].run == 1)
        get_bits(codes, type->values, block + l.codes[1].at, l.codes[0].width);
    else
        get_field(codes, type->values, block, l.codes[1], l.codes[0].width);
    for (size_t i = 0; l.codes[0].width == 8 && i < type->values; i++)
        codes[i] = (uint8_t)(codes[i] + type->zero); /* a whole byte holds the level itself */
    if (l.small[0].width == 6) {
        get_six_bits(small, small + subs, block + l.small[0].at);
    } else {
        get_field(small, small_count(type), block, l.small[0], 0);
        get_field(small, small_count(type), block, l.small[1], l.small[0].width);
    }
    float m = type->most_t ? half_at(block + l.m) : 0;
    *scales = (tsr_block_scales){half_at(block + l.d), subs > 1 ? -m : m, {1}, {1}};
    for (size_t k = 0; subs > 1 && k < subs; k++) {
        scales->s[k] = (int8_t)(small[k] - l.s_zero);
        scales->t[k] = (int8_t)small[subs + k];
    }
}

INLINE void pack(const tsr_block_type *type, layout l, uint8_t *restrict block,
                 const tsr_block_scales *restrict scales, const uint8_t *restrict codes)
{
    size_t subs = type->values / type->sub_values;
    uint8_t small[2 * TSR_MOST_SUB_BLOCKS];
    put_field(block, codes, type->values, l.codes[0], 0);
    if (l.codes[1].run == 1)
        put_bits(block + l.codes[1].at, codes, type->values, l.codes[0].width);
    else
        put_field(block, codes, type->values, l.codes[1], l.codes[0].width);
    for (size_t i = 0; l.codes[0].width == 8 && i < type->values; i++)
        block[l.codes[0].at + i] = (uint8_t)(codes[i] - type->zero);
    for (size_t k = 0; k < subs; k++) {
        small[k] = (uint8_t)(scales->s[k] + l.s_zero);
        small[subs + k] = (uint8_t)scales->t[k];
    }
    if (l.small[0].width == 6) {
        put_six_bits(block + l.small[0].at, small, small + subs);
    } else {
        put_field(block, small, small_count(type), l.small[0], 0);
        put_field(block, small, small_count(type), l.small[1], l.small[0].width);
    }
    put_half(block + l.d, scales->d);
    if (type->most_t)
        put_half(block + l.m, subs > 1 ? -scales->m : scales->m);
}

INLINE void decode(const tsr_block_type *type, layout l, float *restrict out,
                   const uint8_t *restrict block)
{
    tsr_block_scales scales;
    uint8_t codes[LARGE];
    unpack(type, l, &scales, codes, block);
    for (size_t k = 0; k < type->values / type->sub_values; k++) {
        float scale = tsr_block_scale(&scales, k),
              offset = type->most_t ? tsr_block_offset(&scales, k) : NO_OFFSET;
        for (size_t i = k * type->sub_values; i < (k + 1) * type->sub_values; i++)
            out[i] = scale * (l.codes[0].width == 8 ? (float)(int8_t)(codes[i] - type->zero)
                                                    : tsr_block_level(type, codes[i])) +
                     offset;
    }
}

void tsr_blocks_pack(const tsr_block_type *type, uint8_t *blocks, const tsr_block_scales *scales,
                     const uint8_t *codes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        type->pack(blocks + i * type->bytes, &scales[i], codes + i * type->values);
}

/* ---- The types ------------------------------------------------------------------------------ */

#define TYPE(name, ...)                                                                            \
    static void pack_##name(uint8_t *block, const tsr_block_scales *scales, const uint8_t *codes)  \
    {                                                                                              \
        pack(&tsr_##name, name, block, scales, codes);                                             \
    }                                                                                              \
    static void unpack_##name(tsr_block_scales *scales, uint8_t *codes, const uint8_t *block)      \
    {                                                                                              \
        unpack(&tsr_##name, name, scales, codes, block);                                           \
    }                                                                                              \
    static void decode_##name(float *out, const uint8_t *block)                                    \
    {                                                                                              \
        decode(&tsr_##name, name, out, block);                                                     \
    }                                                                                              \
    const tsr_block_type tsr_##name = {__VA_ARGS__, pack_##name, unpack_##name, decode_##name}

static const int8_t iq4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                             1,    13,   25,  38,  53,  69,  89,  113};

/* clang-format off */
static const layout
    /*        d    m   codes {at, width, run}         s and t                    s_zero */
    q4_0   = {0,   0,  {{2,  4, 16}},                 {{0}},                     0},
    q4_1   = {0,   2,  {{4,  4, 16}},                 {{0}},                     0},
    q5_0   = {0,   0,  {{6,  4, 16}, {2,   1, 1}},    {{0}},                     0},
    q5_1   = {0,   2,  {{8,  4, 16}, {4,   1, 1}},    {{0}},                     0},
    q8_0   = {0,   0,  {{2,  8, 32}},                 {{0}},                     0},
    iq4_nl = {0,   0,  {{2,  4, 16}},                 {{0}},                     0},
    q2_k   = {80,  82, {{16, 2, 32}},                 {{0,   4, 16}},            0},
    q3_k   = {108, 0,  {{32, 2, 32}, {0,   1, 32}},   {{96,  4, 8}, {104, 2, 4}}, 32},
    q4_k   = {0,   2,  {{16, 4, 32}},                 {{4,   6, 0}},             0},
    q5_k   = {0,   2,  {{48, 4, 32}, {16,  1, 32}},   {{4,   6, 0}},             0},
    q6_k   = {208, 0,  {{0,  4, 64}, {128, 2, 32}},   {{192, 8, 16}},            0},
    iq4_xs = {0,   0,  {{8,  4, 16}},                 {{4,   4, 1}, {2,   2, 1}}, 32};

/*           values sub bytes codes zero levels  s from, to   t to */
TYPE(q4_0,   SMALL, 32, 18,   16,   8,   NULL,   1,      1,   0);
TYPE(q4_1,   SMALL, 32, 20,   16,   0,   NULL,   1,      1,   1);
TYPE(q5_0,   SMALL, 32, 22,   32,   16,  NULL,   1,      1,   0);
TYPE(q5_1,   SMALL, 32, 24,   32,   0,   NULL,   1,      1,   1);
TYPE(q8_0,   SMALL, 32, 34,   255,  127, NULL,   1,      1,   0);
TYPE(iq4_nl, SMALL, 32, 18,   16,   0,   iq4,    1,      1,   0);
TYPE(q2_k,   LARGE, 16, 84,   4,    0,   NULL,   0,      15,  15);
TYPE(q3_k,   LARGE, 16, 110,  8,    4,   NULL,   -32,    31,  0);
TYPE(q4_k,   LARGE, 32, 144,  16,   0,   NULL,   0,      63,  63);
TYPE(q5_k,   LARGE, 32, 176,  32,   0,   NULL,   0,      63,  63);
TYPE(q6_k,   LARGE, 16, 210,  64,   32,  NULL,   -128,   127, 0);
TYPE(iq4_xs, LARGE, 32, 136,  16,   0,   iq4,    -32,    31,  0);
/* clang-format on */

/* ---- Two that go their own way -------------------------------------------------------------- */

/* A power of two, and codes in E2M1. Both zeros are positive, as llama.cpp has them. */
void tsr_from_mxfp4(float *out, const uint8_t *block)
{
    static const int8_t doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    uint8_t codes[SMALL] = {0};
    float half_scale = ldexpf(1, block[0] - 128);
    get_field(codes, SMALL, block, (field){1, 4, 16}, 0);
    for (size_t i = 0; i < SMALL; i++)
        out[i] = half_scale * (float)doubled[codes[i]];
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
