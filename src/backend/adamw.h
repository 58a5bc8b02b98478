/* A step of AdamW as the kernels take it. */
#ifndef TSR_BACKEND_ADAMW_H
#define TSR_BACKEND_ADAMW_H

#include <math.h>
#include <stdbool.h>

/* `rate` and `root_scale` have the corrections of the moments' bias in them. */
typedef struct {
    float gradient_scale, beta1, beta2, decay, rate, root_scale, epsilon;
    bool keeps_zeros;
} tsr_adamw_factors;

/* A smaller moment is stored as 0. That of a token which is never seen would otherwise decay to a
 * subnormal number, and slow every later step. */
#define TSR_LEAST_MOMENT 1e-35F

#ifdef __CUDACC__
__device__
#endif
    static inline void
    tsr_adamw_update(const tsr_adamw_factors *f, float gradient, float *value, float *first,
                     float *second)
{
    if (f->keeps_zeros && *value == 0)
        return;
    float g = gradient * f->gradient_scale, m = f->beta1 * *first + (1 - f->beta1) * g,
          v = f->beta2 * *second + (1 - f->beta2) * g * g;
    *value = *value * f->decay - f->rate * m / (sqrtf(v) * f->root_scale + f->epsilon);
    *first = fabsf(m) < TSR_LEAST_MOMENT ? 0 : m;
    *second = v < TSR_LEAST_MOMENT ? 0 : v;
}

#endif
