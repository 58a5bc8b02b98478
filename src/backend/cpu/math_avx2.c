/* The arithmetic with AVX2 and FMA: 12 sums in 16 registers. */
#include "backend/cpu/math.h"

#if defined(__x86_64__)
#include <immintrin.h>

enum { LANES = 8, COLUMNS = 2 };
#define TARGET __attribute__((target("avx2,fma")))
#define FMA(a, b, c) _mm256_fmadd_ps(a, b, c)
#define LARGER(a, b) _mm256_max_ps(a, b)
#define SQRT(v) _mm256_sqrt_ps(v)
#define HALVES(op, v) op(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1))
#define PAIRS(op, v) op(v, _mm_movehl_ps(v, v))
#define LAST(op, v) _mm_cvtss_f32(op(v, _mm_movehdup_ps(v)))
#define SUM_OF(v) LAST(_mm_add_ps, PAIRS(_mm_add_ps, HALVES(_mm_add_ps, v)))
#define MAX_OF(v) LAST(_mm_max_ps, PAIRS(_mm_max_ps, HALVES(_mm_max_ps, v)))
#define FIRST(count)                                                                               \
    _mm256_cmpgt_epi32(_mm256_set1_epi32((int)(count)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
#define LOAD_PART(at, count, padding)                                                              \
    _mm256_blendv_ps(padding, _mm256_maskload_ps(at, FIRST(count)),                                \
                     _mm256_castsi256_ps(FIRST(count)))
#define STORE_PART(at, count, v) _mm256_maskstore_ps(at, FIRST(count), v)
#define DEPTH_LOOP _Pragma("GCC unroll 4") /* a step is only 12 FMAs */
#define MATH tsr_math_avx2
#include "backend/cpu/math_vector.h"
#endif
