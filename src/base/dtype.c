#include "base/dtype.h"

#include <math.h>

const char *dtype_name(DType dtype) {
    static const char *const names[] = {"float32", "bfloat16", "float16", "int32", "uint8", "int64"};
    return names[dtype];
}

float f16_to_float(uint16_t bits) {
    const int exponent = (bits >> 10) & 0x1f, fraction = bits & 0x3ff;
    float magnitude;
    if (exponent == 0x1f) {
        magnitude = fraction ? NAN : INFINITY;
    } else if (exponent == 0) {
        magnitude = (float)fraction * 0x1p-24F;
    } else {
        magnitude = (float)(fraction | 0x400) * (float)(1 << exponent) * 0x1p-25F;
    }
    return bits & 0x8000 ? -magnitude : magnitude;
}

uint16_t float_to_f16(float value) {
    const uint16_t sign = signbit(value) ? 0x8000 : 0;
    const float magnitude = fabsf(value);
    if (isnan(value)) return 0x7e00;
    if (magnitude >= 65520.0F) return sign | 0x7c00;
    if (magnitude < 0x1p-14F) return sign | (uint16_t)lrintf(magnitude * 0x1p24F);
    uint32_t bits;
    memcpy(&bits, &magnitude, sizeof bits);
    bits += 0xfffU + ((bits >> 13) & 1U); /* to nearest, ties to even */
    return sign | (uint16_t)((bits >> 13) - ((127 - 15) << 10));
}

static float integer_at(const char *stored, DType dtype) {
    int32_t narrow;
    int64_t wide;
    if (dtype == DTYPE_I32) return (float)*(int32_t *)memcpy(&narrow, stored, sizeof narrow);
    return (float)*(int64_t *)memcpy(&wide, stored, sizeof wide);
}

static void store_integer(char *stored, DType dtype, float value) {
    const int32_t narrow = (int32_t)value;
    const int64_t wide = narrow;
    memcpy(stored, dtype == DTYPE_I32 ? (const void *)&narrow : &wide, dtype_size(dtype));
}

void floats_from(float *values, const void *stored, DType dtype, int64_t count) {
    if (dtype == DTYPE_F32) {
        memcpy(values, stored, (size_t)count * sizeof(float));
        return;
    }
    if (dtype == DTYPE_I32 || dtype == DTYPE_I64) {
        for (int64_t i = 0; i < count; i++) values[i] = integer_at((const char *)stored + i * dtype_size(dtype), dtype);
        return;
    }
    REQUIRE(dtype == DTYPE_BF16 || dtype == DTYPE_F16);
    for (int64_t i = 0; i < count; i++) {
        uint16_t bits;
        memcpy(&bits, (const char *)stored + 2 * i, sizeof bits);
        values[i] = dtype == DTYPE_BF16 ? bf16_to_float(bits) : f16_to_float(bits);
    }
}

void floats_to(void *stored, DType dtype, const float *values, int64_t count) {
    if (dtype == DTYPE_F32) {
        memcpy(stored, values, (size_t)count * sizeof(float));
        return;
    }
    if (dtype == DTYPE_I32 || dtype == DTYPE_I64) {
        for (int64_t i = 0; i < count; i++) store_integer((char *)stored + i * dtype_size(dtype), dtype, values[i]);
        return;
    }
    REQUIRE(dtype == DTYPE_BF16 || dtype == DTYPE_F16);
    for (int64_t i = 0; i < count; i++) {
        const uint16_t bits = dtype == DTYPE_BF16 ? float_to_bf16(values[i]) : float_to_f16(values[i]);
        memcpy((char *)stored + 2 * i, &bits, sizeof bits);
    }
}
