/* Between the search for a block's scales and its forms for each instruction set. */
#ifndef TSR_KERNEL_BLOCK_SETS_H
#define TSR_KERNEL_BLOCK_SETS_H

#include <string.h>

#include "base/float_bits.h"
#include "kernel/block_types.h"

/* The grids that are tried. Each puts a sub-block's extreme value some way past the end of the
 * levels, or short of it. With offsets, both extremes take every such step. */
typedef struct {
    float from, stride; /* in levels */
    int steps;
    int flipped;   /* without offsets, so many steps are also taken at the other, shorter end */
    int again;     /* times that the best grid is tried anew, after its refit */
    int multiples; /* the values of s that a block of 256 then tries */
} tsr_block_search;

typedef struct {
    bool (*fit)(const tsr_block_type *type, const tsr_block_search *search,
                tsr_block_scales *scales, const float *values, size_t count,
                tsr_importance importance);
    void (*round)(const tsr_block_type *type, uint8_t *codes, const tsr_block_scales *scales,
                  const float *values, size_t count);
} tsr_block_kernels;

extern const tsr_block_kernels tsr_block_kernels_avx2; /* on its own architecture */

/* Rounds to f16's eleven bits, or fewer where it is subnormal there, by adding a number next to
 * which a float has no room for more. One that is too large for f16 stays so, or becomes NaN. */
static inline float tsr_as_f16(float x)
{
    float power = tsr_float_of_bits(tsr_bits_of_float(x) & 0x7F800000);
    float large = (power > 0x1p-14F ? power : 0x1p-14F) * 0x1.8p13F;
    return x + large - large;
}

#endif
