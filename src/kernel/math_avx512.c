/* The arithmetic with AVX-512: 24 sums in 32 registers. */
#include "kernel/sets.h"

#if defined(__x86_64__)
#include <immintrin.h>

enum { LANES = 16, COLUMNS = 4 };
#define TARGET __attribute__((target("avx512f")))
#define FMA(a, b, c) _mm512_fmadd_ps(a, b, c)
#define MATH tsr_math_avx512
#include "kernel/math_vector.h"
#endif
