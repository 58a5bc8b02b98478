/* Weights in the form that the kernels want, and products with them. */
#ifndef TSR_ENGINE_WEIGHTS_H
#define TSR_ENGINE_WEIGHTS_H

#include "algebra/rows.h"
#include "tensor/tensor.h"

/* A matrix or a norm's gain, with its bias. It is described once, and loaded when it is needed. */
typedef struct {
    const tsr_tensor *source, *bias_source; /* f32; NULL where there is none */
    bool transposed;                        /* the source is [inputs, outputs] */
    bool plus_one;                          /* a gain that is stored less one */
    size_t inputs, outputs;                 /* a gain has no inputs */
    float *values;                          /* [panels, inputs, TSR_PANEL], or [outputs] */
    float *bias;                            /* [outputs], or NULL */
} tsr_weight;

/* Weights that are loaded together: a block, or a run of the head's rows. */
typedef struct {
    tsr_weight *at;
    size_t count;
    float *own_room; /* or NULL: it takes turns in a shared one */
    bool loaded;
} tsr_weights;

size_t tsr_weights_floats(const tsr_weights *weights);
bool tsr_weights_load(tsr_pool *pool, tsr_weights *weights, float *room);

/* out[count, w->outputs] = x[count, w->inputs] times the matrix, plus its bias. */
bool tsr_multiply(tsr_pool *pool, const tsr_math *math, tsr_rows out, tsr_rows x, size_t count,
                  const tsr_weight *w);

#endif
