/* Element types, with their spellings in each format. */
#ifndef TSR_TENSOR_DTYPE_H
#define TSR_TENSOR_DTYPE_H

#include "base/scope.h"

typedef enum {
    TSR_NO_DTYPE,
    TSR_F64,
    TSR_F32,
    TSR_F16,
    TSR_BF16,
    TSR_F8_E4M3,
    TSR_F8_E5M2,
    TSR_F8_E4M3FNUZ,
    TSR_F8_E5M2FNUZ,
    TSR_F8_E8M0,
    TSR_F6_E2M3_X4,
    TSR_F6_E3M2_X4,
    TSR_F4_X2,
    TSR_C128,
    TSR_C64,
    TSR_C32,
    TSR_I64,
    TSR_I32,
    TSR_I16,
    TSR_I8,
    TSR_U64,
    TSR_U32,
    TSR_U16,
    TSR_U8,
    TSR_BOOL,
    TSR_Q4_0, /* From here on, GGUF's quantised blocks. */
    TSR_Q4_1,
    TSR_Q5_0,
    TSR_Q5_1,
    TSR_Q8_0,
    TSR_Q2_K,
    TSR_Q3_K,
    TSR_Q4_K,
    TSR_Q5_K,
    TSR_Q6_K,
    TSR_Q8_K,
    TSR_IQ1_S,
    TSR_IQ1_M,
    TSR_IQ2_XXS,
    TSR_IQ2_XS,
    TSR_IQ2_S,
    TSR_IQ3_XXS,
    TSR_IQ3_S,
    TSR_IQ4_NL,
    TSR_IQ4_XS,
    TSR_TQ1_0,
    TSR_TQ2_0,
    TSR_Q1_0,
    TSR_MXFP4,
    TSR_NVFP4,
    TSR_DTYPE_COUNT,
} tsr_dtype;

typedef enum { TSR_FLOAT, TSR_PACKED, TSR_COMPLEX, TSR_SIGNED, TSR_UNSIGNED } tsr_dtype_class;

/* An element is always whole bytes: types narrower than a byte are packed along the last axis, as
 * PyTorch packs them, and a quantised block is one element too. A spelling is NULL where that
 * format lacks the type. */
typedef struct {
    const char *name;
    tsr_dtype_class class;
    uint16_t bytes;
    uint16_t values; /* in one element */
    const char *safetensors, *torch, *torch_storage;
    const char *aliases; /* what else users type */
} tsr_dtype_info;

extern const tsr_dtype_info tsr_dtypes[TSR_DTYPE_COUNT];

/* These give TSR_NO_DTYPE for an unknown name. The first takes any spelling that a user might. */
tsr_dtype tsr_dtype_parse(const char *name);
tsr_dtype tsr_dtype_of_safetensors(const char *name);
tsr_dtype tsr_dtype_of_torch(const char *name); /* "bfloat16" or "BFloat16Storage" */

/* f64, f32, f16 or bf16: floats that stand for themselves, without a scale. */
bool tsr_dtype_is_wide_float(tsr_dtype dtype);
bool tsr_dtype_is_fp8(tsr_dtype dtype);
bool tsr_dtype_is_blocks(tsr_dtype dtype);

#endif
