/* The arithmetic with AVX2 and FMA: 12 sums in 16 registers. */
#include "kernel/sets.h"

#if defined(__x86_64__)
#include <immintrin.h>

enum { LANES = 8, COLUMNS = 2 };
#define TARGET __attribute__((target("avx2,fma")))
#define FMA(a, b, c) _mm256_fmadd_ps(a, b, c)
#define MATH tsr_math_avx2
#include "kernel/math_vector.h"
#endif
