/* Element types, and conversions between the floating-point ones on the host. */
#pragma once

#include <string.h>

#include "base/common.h"

C_LINKAGE_BEGIN

typedef enum DType { DTYPE_F32, DTYPE_BF16, DTYPE_F16, DTYPE_I32, DTYPE_U8, DTYPE_I64 } DType;

PORTABLE_INLINE size_t dtype_size(DType dtype) {
    if (dtype == DTYPE_U8) return 1;
    if (dtype == DTYPE_I64) return 8;
    return dtype == DTYPE_BF16 || dtype == DTYPE_F16 ? 2 : 4;
}

/* "float32", "bfloat16", "float16", "int32", "uint8", "int64". */
const char *dtype_name(DType dtype);

static inline float bf16_to_float(uint16_t bits) {
    const uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
}

/* Rounds to nearest, ties to even. */
static inline uint16_t float_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fc0; /* rounding could turn a NaN into infinity */
    return (uint16_t)((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

float f16_to_float(uint16_t bits);
uint16_t float_to_f16(float value);

/* The nearest value that the floating-point type `dtype` can hold. */
static inline float round_to_dtype(float value, DType dtype) {
    if (dtype == DTYPE_BF16) return bf16_to_float(float_to_bf16(value));
    return dtype == DTYPE_F16 ? f16_to_float(float_to_f16(value)) : value;
}

/* `dtype` is not DTYPE_U8. Integers are exact up to 2^24. The stored side need not be aligned. */
void floats_from(float *values, const void *stored, DType dtype, int64_t count);
void floats_to(void *stored, DType dtype, const float *values, int64_t count);

C_LINKAGE_END
