/* The arithmetic with AVX-512: 24 sums in 32 registers. */
#include "backend/cpu/math.h"

#if defined(__x86_64__)
#include <immintrin.h>

enum { LANES = 16, COLUMNS = 4 };
#define TARGET __attribute__((target("avx512f")))
#define FMA(a, b, c) _mm512_fmadd_ps(a, b, c)
#define LARGER(a, b) _mm512_max_ps(a, b)
#define SQRT(v) _mm512_sqrt_ps(v)
#define SUM_OF(v) _mm512_reduce_add_ps(v)
#define MAX_OF(v) _mm512_reduce_max_ps(v)
#define FIRST(count) ((__mmask16)((1U << (count)) - 1))
#define LOAD_PART(at, count, padding) _mm512_mask_loadu_ps(padding, FIRST(count), at)
#define STORE_PART(at, count, v) _mm512_mask_storeu_ps(at, FIRST(count), v)
#define MATH tsr_math_avx512
#include "backend/cpu/math_vector.h"
#endif
