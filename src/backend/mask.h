/* Which keys a query sees, and what their distance costs. Every back end goes by these, so the CUDA
 * plug-in reads this as C++. */
#ifndef TSR_BACKEND_MASK_H
#define TSR_BACKEND_MASK_H

#include <math.h>

#include "model/specs.h"

#ifdef __CUDACC__
#define TSR_ANYWHERE __host__ __device__
#else
#define TSR_ANYWHERE
#endif

/* The position of the earliest key that a query sees. */
TSR_ANYWHERE static inline size_t tsr_first_visible(const tsr_attention_spec *spec, size_t query)
{
    if (!spec->window || query < spec->window)
        return 0;
    return spec->chunked ? query - query % spec->window : query + 1 - spec->window;
}

/* The position of the earliest query that is too late to see a key. There must be a window. */
TSR_ANYWHERE static inline size_t tsr_first_blind(const tsr_attention_spec *spec, size_t key)
{
    return (spec->chunked ? key - key % spec->window : key) + spec->window;
}

/* ALiBi's slopes fall geometrically over the largest power of two heads. Any others take the slopes
 * in between. It is 0 without ALiBi, which no spec has together with a cap. */
TSR_ANYWHERE static inline float tsr_alibi_slope(const tsr_attention_spec *spec, size_t head)
{
    if (!spec->alibi)
        return 0;
    size_t power = 1;
    while (2 * power <= spec->heads)
        power *= 2;
    float steps = head < power ? (float)(head + 1) : (float)(head - power) + 0.5F;
    return exp2f(-8 * steps / (float)power);
}

#endif
