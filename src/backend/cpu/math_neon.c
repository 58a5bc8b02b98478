/* The arithmetic with NEON: 24 sums in 32 registers. */
#include "backend/cpu/math.h"

#if defined(__aarch64__)
#include <arm_neon.h>

enum { LANES = 4, COLUMNS = 4 };
#define TARGET
#define FMA(a, b, c) ((vec)vfmaq_f32((float32x4_t)(c), (float32x4_t)(a), (float32x4_t)(b)))
#define LARGER(a, b) ((vec)vmaxnmq_f32((float32x4_t)(a), (float32x4_t)(b)))
#define SQRT(v) ((vec)vsqrtq_f32((float32x4_t)(v)))
#define SUM_OF(v) vaddvq_f32((float32x4_t)(v))
#define MAX_OF(v) vmaxvq_f32((float32x4_t)(v))
#define MATH tsr_math_neon
#include "backend/cpu/math_vector.h"
#endif
