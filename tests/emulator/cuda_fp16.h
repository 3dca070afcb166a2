/* Stands in for CUDA's header. Kernels compute in fp32, so there are only conversions. */
#pragma once

#include "base/dtype.h"

struct __half {
    uint16_t bits;
};

inline float __half2float(__half x) {
    return f16_to_float(x.bits);
}
inline __half __float2half_rn(float x) {
    return {float_to_f16(x)};
}
inline __half __ushort_as_half(uint16_t bits) {
    return {bits};
}
