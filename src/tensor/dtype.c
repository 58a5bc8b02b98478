/* The table of element types. */
#include "tensor/dtype.h"

#include <strings.h>

#include "base/str.h"

const tsr_dtype_info tsr_dtypes[TSR_DTYPE_COUNT] = {
    [TSR_NO_DTYPE] = {"none", TSR_UNSIGNED, 1, 1, NULL, NULL, NULL, NULL},
    [TSR_F64] = {"f64", TSR_FLOAT, 8, 1, "F64", "float64", "DoubleStorage", "fp64 double"},
    [TSR_F32] = {"f32", TSR_FLOAT, 4, 1, "F32", "float32", "FloatStorage", "fp32 float"},
    [TSR_F16] = {"f16", TSR_FLOAT, 2, 1, "F16", "float16", "HalfStorage", "fp16 half"},
    [TSR_BF16] = {"bf16", TSR_FLOAT, 2, 1, "BF16", "bfloat16", "BFloat16Storage", NULL},
    [TSR_F8_E4M3] = {"f8_e4m3", TSR_FLOAT, 1, 1, "F8_E4M3", "float8_e4m3fn", NULL, "fp8 f8 float8"},
    [TSR_F8_E5M2] = {"f8_e5m2", TSR_FLOAT, 1, 1, "F8_E5M2", "float8_e5m2", NULL, NULL},
    [TSR_F8_E4M3FNUZ] = {"f8_e4m3fnuz", TSR_FLOAT, 1, 1, "F8_E4M3FNUZ", "float8_e4m3fnuz", NULL,
                         NULL},
    [TSR_F8_E5M2FNUZ] = {"f8_e5m2fnuz", TSR_FLOAT, 1, 1, "F8_E5M2FNUZ", "float8_e5m2fnuz", NULL,
                         NULL},
    [TSR_F8_E8M0] = {"f8_e8m0", TSR_FLOAT, 1, 1, "F8_E8M0", "float8_e8m0fnu", NULL, NULL},
    [TSR_F6_E2M3_X4] = {"f6_e2m3_x4", TSR_PACKED, 3, 4, "F6_E2M3", NULL, NULL, NULL},
    [TSR_F6_E3M2_X4] = {"f6_e3m2_x4", TSR_PACKED, 3, 4, "F6_E3M2", NULL, NULL, NULL},
    [TSR_F4_X2] = {"f4_e2m1_x2", TSR_PACKED, 1, 2, "F4", "float4_e2m1fn_x2", NULL, NULL},
    [TSR_C128] = {"c128", TSR_COMPLEX, 16, 1, NULL, "complex128", "ComplexDoubleStorage", NULL},
    [TSR_C64] = {"c64", TSR_COMPLEX, 8, 1, "C64", "complex64", "ComplexFloatStorage", NULL},
    [TSR_C32] = {"c32", TSR_COMPLEX, 4, 1, NULL, "complex32", NULL, NULL},
    [TSR_I64] = {"i64", TSR_SIGNED, 8, 1, "I64", "int64", "LongStorage", NULL},
    [TSR_I32] = {"i32", TSR_SIGNED, 4, 1, "I32", "int32", "IntStorage", NULL},
    [TSR_I16] = {"i16", TSR_SIGNED, 2, 1, "I16", "int16", "ShortStorage", NULL},
    [TSR_I8] = {"i8", TSR_SIGNED, 1, 1, "I8", "int8", "CharStorage", NULL},
    [TSR_U64] = {"u64", TSR_UNSIGNED, 8, 1, "U64", "uint64", NULL, NULL},
    [TSR_U32] = {"u32", TSR_UNSIGNED, 4, 1, "U32", "uint32", NULL, NULL},
    [TSR_U16] = {"u16", TSR_UNSIGNED, 2, 1, "U16", "uint16", NULL, NULL},
    [TSR_U8] = {"u8", TSR_UNSIGNED, 1, 1, "U8", "uint8", "ByteStorage", NULL},
    [TSR_BOOL] = {"bool", TSR_UNSIGNED, 1, 1, "BOOL", "bool", "BoolStorage", NULL},
    [TSR_Q4_0] = {"q4_0", TSR_PACKED, 18, .values = 32},
    [TSR_Q4_1] = {"q4_1", TSR_PACKED, 20, .values = 32},
    [TSR_Q5_0] = {"q5_0", TSR_PACKED, 22, .values = 32},
    [TSR_Q5_1] = {"q5_1", TSR_PACKED, 24, .values = 32},
    [TSR_Q8_0] = {"q8_0", TSR_PACKED, 34, .values = 32},
    [TSR_Q2_K] = {"q2_k", TSR_PACKED, 84, .values = 256},
    [TSR_Q3_K] = {"q3_k", TSR_PACKED, 110, .values = 256},
    [TSR_Q4_K] = {"q4_k", TSR_PACKED, 144, .values = 256},
    [TSR_Q5_K] = {"q5_k", TSR_PACKED, 176, .values = 256},
    [TSR_Q6_K] = {"q6_k", TSR_PACKED, 210, .values = 256},
    [TSR_Q8_K] = {"q8_k", TSR_PACKED, 292, .values = 256},
    [TSR_IQ1_S] = {"iq1_s", TSR_PACKED, 50, .values = 256},
    [TSR_IQ1_M] = {"iq1_m", TSR_PACKED, 56, .values = 256},
    [TSR_IQ2_XXS] = {"iq2_xxs", TSR_PACKED, 66, .values = 256},
    [TSR_IQ2_XS] = {"iq2_xs", TSR_PACKED, 74, .values = 256},
    [TSR_IQ2_S] = {"iq2_s", TSR_PACKED, 82, .values = 256},
    [TSR_IQ3_XXS] = {"iq3_xxs", TSR_PACKED, 98, .values = 256},
    [TSR_IQ3_S] = {"iq3_s", TSR_PACKED, 110, .values = 256},
    [TSR_IQ4_NL] = {"iq4_nl", TSR_PACKED, 18, .values = 32},
    [TSR_IQ4_XS] = {"iq4_xs", TSR_PACKED, 136, .values = 256},
    [TSR_TQ1_0] = {"tq1_0", TSR_PACKED, 54, .values = 256},
    [TSR_TQ2_0] = {"tq2_0", TSR_PACKED, 66, .values = 256},
    [TSR_Q1_0] = {"q1_0", TSR_PACKED, 18, .values = 128},
    [TSR_MXFP4] = {"mxfp4", TSR_PACKED, 17, .values = 32},
    [TSR_NVFP4] = {"nvfp4", TSR_PACKED, 36, .values = 64},
};

tsr_dtype tsr_dtype_parse(const char *name)
{
    if (tsr_after(name, "torch."))
        name = tsr_after(name, "torch.");
    for (tsr_dtype d = TSR_F64; d < TSR_DTYPE_COUNT; d++)
        if (strcasecmp(name, tsr_dtypes[d].name) == 0 || tsr_equal(name, tsr_dtypes[d].torch) ||
            (tsr_dtypes[d].aliases && tsr_is_one_of(name, tsr_dtypes[d].aliases)))
            return d;
    return TSR_NO_DTYPE;
}

tsr_dtype tsr_dtype_of_safetensors(const char *name)
{
    for (tsr_dtype d = TSR_F64; name && d < TSR_DTYPE_COUNT; d++)
        if (tsr_equal(name, tsr_dtypes[d].safetensors))
            return d;
    return TSR_NO_DTYPE;
}

tsr_dtype tsr_dtype_of_torch(const char *name)
{
    for (tsr_dtype d = TSR_F64; name && d < TSR_DTYPE_COUNT; d++)
        if (tsr_equal(name, tsr_dtypes[d].torch) || tsr_equal(name, tsr_dtypes[d].torch_storage))
            return d;
    return TSR_NO_DTYPE;
}

bool tsr_dtype_is_wide_float(tsr_dtype dtype)
{
    return tsr_dtypes[dtype].class == TSR_FLOAT && tsr_dtypes[dtype].bytes > 1;
}

bool tsr_dtype_is_fp8(tsr_dtype dtype)
{
    return tsr_dtypes[dtype].class == TSR_FLOAT && tsr_dtypes[dtype].bytes == 1;
}

bool tsr_dtype_is_blocks(tsr_dtype dtype)
{
    return dtype >= TSR_Q4_0;
}
