/* Choosing the kernels for this CPU. */
#include "backend/cpu/math.h"

#include "base/str.h"

tsr_math tsr_math_named(const char *name)
{
#if defined(__x86_64__)
    if (tsr_equal(name, "avx2"))
        return tsr_math_avx2;
    if (tsr_equal(name, "avx512")) {
        tsr_math math = tsr_math_avx512;
        if (__builtin_cpu_supports("avx512bf16"))
            math.gemm_bf16 = tsr_gemm_avx512_bf16;
        return math;
    }
#elif defined(__aarch64__)
    if (tsr_equal(name, "neon"))
        return tsr_math_neon;
#endif
    (void)name;
    return tsr_math_scalar;
}

bool tsr_math_has_native_bf16(const tsr_math *math)
{
#if defined(__x86_64__)
    return math->gemm_bf16 == tsr_gemm_avx512_bf16;
#else
    (void)math;
    return false;
#endif
}
