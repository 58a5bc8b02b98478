/* A factor is a sigmoid of the noisy logit, stretched a little past 0 and 1 and then clipped. */
#include "edit/masks/hard_concrete.h"

#include <math.h>
#include <stdlib.h>

#define TEMPERATURE (2.0F / 3)
#define SHARPNESS 0.8F
#define NOISE_MARGIN 1e-6

/* The stretched interval, and the part of it below 0 over the part above. */
#define LOWEST (-0.1F)
#define HIGHEST 1.1F
#define LEFT_STRETCH (1.0F / 11)

static float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

float tsr_concrete_clamp(float logit)
{
    return fminf(fmaxf(logit, -TSR_LOGIT_LIMIT), TSR_LOGIT_LIMIT);
}

float tsr_concrete_zero_probability(float logit)
{
    return sigmoid(TEMPERATURE * logf(LEFT_STRETCH) - logit);
}

float tsr_concrete_sample(float logit, double noise, float *slope)
{
    double u = NOISE_MARGIN + noise * (1 - 2 * NOISE_MARGIN);
    float s = sigmoid(((float)log(u / (1 - u)) + logit) / TEMPERATURE),
          stretched = s * (HIGHEST - LOWEST) + LOWEST;
    *slope = stretched > 0 && stretched < 1 ? (HIGHEST - LOWEST) * s * (1 - s) / TEMPERATURE : 0;
    return fminf(fmaxf(stretched, 0), 1);
}

/* How many of the row's units a training mask would zero, on average. */
static uint64_t expected_zeros(const float *logits, uint64_t width)
{
    double sum = 0;
    for (uint64_t i = 0; i < width; i++)
        sum += tsr_concrete_zero_probability(logits[i]);
    return (uint64_t)nearbyint(sum);
}

/* Trained logits gather at the limits, so ties are common: the later unit goes first. */
static int by_factor(const void *left, const void *right)
{
    const float *a = *(float *const *)left, *b = *(float *const *)right;
    return *a != *b ? (*a > *b) - (*a < *b) : (a < b) - (a > b);
}

bool tsr_concrete_settle(tsr_scope *sc, float *row, uint64_t width, uint64_t target)
{
    float **order = tsr_scratch(sc, width * sizeof *order);
    for (uint64_t i = 0; i < width; i++)
        row[i] = tsr_concrete_clamp(row[i]);
    uint64_t zeros = target ? width - target : expected_zeros(row, width);
    for (uint64_t i = 0; i < width; i++) {
        row[i] = sigmoid(row[i] / TEMPERATURE * SHARPNESS);
        order[i] = &row[i];
    }
    qsort(order, width, sizeof *order, by_factor);
    bool tied = zeros && zeros < width && *order[zeros - 1] == *order[zeros];
    for (uint64_t i = 0; i < zeros; i++)
        *order[i] = 0;
    tsr_scratch_release(sc, order);
    return tied;
}
