/* Casts, one value at a time: the definition that the vector sets must match.
 *
 * Each type is a sign, an exponent and a fraction. They differ in the widths and in which codes are
 * special:
 *
 *     type      exponent  fraction  bias  infinity  NaN
 *     bf16      8         7         127   yes       top exponent
 *     f16       5         10        15    yes       top exponent
 *     e5m2      5         2         15    yes       top exponent
 *     e4m3      4         3         7     no        0x7F, 0xFF
 *     e5m2fnuz  5         2         16    no        0x80
 *     e4m3fnuz  4         3         8     no        0x80
 *     e8m0      8         0         127   no        0xFF; it has no sign and no zero
 *
 * Rounding is done on integers, so the floating-point environment cannot change a result. */
#include "base/float_bits.h"
#include "kernel/sets.h"

enum { F32_FRACTION_BITS = 23, F32_BIAS = 127, F32_NAN = TSR_F32_INFINITY | TSR_F32_QUIET };
enum { F16_INFINITY = 0x7C00, E4M3_NAN = 0x7F, FNUZ_NAN = 0x80 };

typedef struct {
    uint32_t fraction_bits, bias;
} format;

static const format f16 = {10, 15}, e4m3 = {3, 7}, e5m2fnuz = {2, 16}, e4m3fnuz = {3, 8};

/* ---- Widening ------------------------------------------------------------------------------- */

/* The float's bits for a finite magnitude. */
static inline uint32_t widen(uint32_t magnitude, format type)
{
    uint32_t rebias = (F32_BIAS - type.bias) << F32_FRACTION_BITS;
    if (magnitude >> type.fraction_bits)
        return (magnitude << (F32_FRACTION_BITS - type.fraction_bits)) + rebias;
    /* A subnormal counts in units of the least one. The product is exact. */
    float unit =
        tsr_float_of_bits((F32_BIAS + 1 - type.bias - type.fraction_bits) << F32_FRACTION_BITS);
    return tsr_bits_of_float((float)magnitude * unit);
}

/* A NaN keeps its payload and becomes quiet, as in hardware. */
static float widen_f16(uint32_t code)
{
    uint32_t sign = code >> 15 << 31, magnitude = code & 0x7FFF;
    if (magnitude < F16_INFINITY)
        return tsr_float_of_bits(sign | widen(magnitude, f16));
    uint32_t special = magnitude == F16_INFINITY ? TSR_F32_INFINITY : F32_NAN;
    return tsr_float_of_bits(sign | special | magnitude << 13);
}

static float widen_f8(uint32_t code, format type)
{
    return tsr_float_of_bits(code >> 7 << 31 | widen(code & 0x7F, type));
}

static void from_f16(float *out, const void *in, size_t count)
{
    const uint16_t *codes = in;
    for (size_t i = 0; i < count; i++)
        out[i] = widen_f16(codes[i]);
}

static void from_bf16(float *out, const void *in, size_t count)
{
    const uint16_t *codes = in;
    for (size_t i = 0; i < count; i++)
        out[i] = tsr_float_of_bits((uint32_t)codes[i] << 16);
}

static void from_f8_e4m3(float *out, const void *in, size_t count)
{
    const uint8_t *codes = in;
    for (size_t i = 0; i < count; i++)
        out[i] = (codes[i] & 0x7F) == E4M3_NAN ? widen_f16((uint32_t)codes[i] << 8 | 0x80)
                                               : widen_f8(codes[i], e4m3);
}

void tsr_from_f8_e5m2(float *out, const void *in, size_t count)
{
    const uint8_t *codes = in;
    for (size_t i = 0; i < count; i++)
        out[i] = widen_f16((uint32_t)codes[i] << 8);
}

static void from_fnuz(float *out, const uint8_t *codes, size_t count, format type)
{
    for (size_t i = 0; i < count; i++)
        out[i] = codes[i] == FNUZ_NAN ? tsr_float_of_bits(F32_NAN) : widen_f8(codes[i], type);
}

void tsr_from_f8_e4m3fnuz(float *out, const void *in, size_t count)
{
    from_fnuz(out, in, count, e4m3fnuz);
}

void tsr_from_f8_e5m2fnuz(float *out, const void *in, size_t count)
{
    from_fnuz(out, in, count, e5m2fnuz);
}

/* 2^-127 is subnormal. Its one bit is also the one that turns infinity into NaN. */
static inline float widen_e8m0(uint8_t code)
{
    bool is_end = (uint8_t)(code + 1) <= 1;
    return tsr_float_of_bits((uint32_t)code << F32_FRACTION_BITS | (is_end ? TSR_F32_QUIET : 0));
}

/* MXFP4 has one for every 32 values, so these go in runs that the compiler vectorises. */
void tsr_from_f8_e8m0(float *restrict out, const void *restrict in, size_t count)
{
    enum { RUN = 16 };
    const uint8_t *codes = in;
    for (; count >= RUN; count -= RUN, out += RUN, codes += RUN)
        for (size_t i = 0; i < RUN; i++)
            out[i] = widen_e8m0(codes[i]);
    for (size_t i = 0; i < count; i++)
        out[i] = widen_e8m0(codes[i]);
}

/* ---- Narrowing ------------------------------------------------------------------------------ */

/* value / 2^shift, to nearest, ties to even. A carry out of the fraction raises the exponent. */
static uint32_t round_off(uint32_t value, uint32_t shift)
{
    return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

/* The nearest code to a float's magnitude, as if the type's exponent had no upper end. */
static inline uint32_t narrow(uint32_t magnitude, format type)
{
    const uint32_t one = 1U << F32_FRACTION_BITS, rebias = F32_BIAS - type.bias;
    uint32_t exponent = magnitude >> F32_FRACTION_BITS;
    uint32_t shift = F32_FRACTION_BITS - type.fraction_bits;
    if (exponent > rebias)
        return round_off(magnitude - rebias * one, shift);
    /* A subnormal: spell out the leading one, and shift further. */
    shift += rebias + 1 - exponent;
    return shift < 32 ? round_off(one | magnitude % one, shift) : 0;
}

static bool to_f16(void *out, const float *in, size_t count)
{
    uint16_t *codes = out;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = tsr_bits_of_float(in[i]), magnitude = bits & TSR_F32_MAGNITUDE, code;
        if (magnitude < TSR_F16_TOO_LARGE)
            code = narrow(magnitude, f16);
        else if (magnitude > TSR_F32_INFINITY)
            code = (magnitude | TSR_F32_QUIET) >> 13 & 0x7FFF;
        else if (magnitude == TSR_F32_INFINITY)
            code = F16_INFINITY;
        else
            return false;
        codes[i] = (uint16_t)(bits >> 31 << 15 | code);
    }
    return true;
}

static bool to_bf16(void *out, const float *in, size_t count)
{
    uint16_t *codes = out;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = tsr_bits_of_float(in[i]), magnitude = bits & TSR_F32_MAGNITUDE;
        if (magnitude >= TSR_BF16_TOO_LARGE && magnitude < TSR_F32_INFINITY)
            return false;
        codes[i] = (uint16_t)(magnitude > TSR_F32_INFINITY ? (bits | TSR_F32_QUIET) >> 16
                                                           : round_off(bits, 16));
    }
    return true;
}

bool tsr_to_f8_e4m3(void *out, const float *in, size_t count)
{
    uint8_t *codes = out;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = tsr_bits_of_float(in[i]), magnitude = bits & TSR_F32_MAGNITUDE;
        bool is_nan = magnitude > TSR_F32_INFINITY;
        uint32_t code = is_nan ? E4M3_NAN : narrow(magnitude, e4m3);
        if (code >= E4M3_NAN && !is_nan)
            return false;
        codes[i] = (uint8_t)(bits >> 31 << 7 | code);
    }
    return true;
}

const tsr_kernels tsr_scalar = {"scalar", from_f16, from_bf16, from_f8_e4m3,
                                to_f16,   to_bf16,  false};
