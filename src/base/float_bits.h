/* A float's bits as an integer, and back. */
#ifndef TSR_BASE_FLOAT_BITS_H
#define TSR_BASE_FLOAT_BITS_H

#include <stdint.h>
#include <string.h>

static inline uint32_t tsr_bits_of_float(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

static inline float tsr_float_of_bits(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Without the sign. These order as the magnitudes do, with infinity and then NaN on top. */
static inline uint32_t tsr_bits_of_magnitude(float x)
{
    return tsr_bits_of_float(x) & INT32_MAX;
}

#endif
