/* Scalar functions. T is the type in which the result will be stored: fp32 gets the accurate forms, and 16-bit types
 * get the hardware's approximations, whose error of some 1e-6 is far below their rounding. */
#pragma once

#include "kernels/cuda/elements.cuh"
#include "kernels/operands/dense.h"

constexpr float LOG2_E = 1.4426950408889634F;
constexpr float LN_2 = 0.6931471805599453F;

template <typename T>
__device__ __forceinline__ float exponential(float x) {
    return IS_FLOAT<T> ? expf(x) : exp2_approx(x * LOG2_E);
}

template <typename T>
__device__ __forceinline__ float sigmoid(float x) {
    const float denominator = 1.0F + exponential<T>(-x);
    return IS_FLOAT<T> ? 1.0F / denominator : reciprocal_approx(denominator);
}

/* Always accurate: it feeds decays, which are fp32. */
__device__ __forceinline__ float softplus(float x) {
    return x > 20.0F ? x : log1pf(expf(x));
}

/* f(x) and f'(x). The compiler drops the slope where it is not read. */
struct Activated {
    float value, slope;
};

template <typename T>
__device__ __forceinline__ Activated silu(float x) {
    const float s = sigmoid<T>(x), value = x * s;
    return {value, s + value * (1.0F - s)};
}

template <typename T>
__device__ __forceinline__ Activated activation(Activation function, float x) {
    if (function == ACT_SILU) return silu<T>(x);
    if (function == ACT_SIGMOID) {
        const float s = sigmoid<T>(x);
        return {s, s * (1.0F - s)};
    }
    if (function == ACT_GELU) {
        constexpr float ROOT_HALF = 0.7071067811865476F, PEAK_DENSITY = 0.3989422804014327F;
        const float below = 0.5F + 0.5F * erff(x * ROOT_HALF);
        return {x * below, below + x * PEAK_DENSITY * exponential<T>(-0.5F * x * x)};
    }
    if (function == ACT_GELU_TANH) {
        /* (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3) */
        constexpr float LINEAR = 1.5957691216057308F, CUBIC = 0.044715F * LINEAR;
        const float s = sigmoid<T>(x * (LINEAR + CUBIC * x * x));
        return {x * s, s + x * s * (1.0F - s) * (LINEAR + 3.0F * CUBIC * x * x)};
    }
    const float positive = x < 0.0F ? 0.0F : x; /* fmaxf would hide a NaN */
    return {positive * positive, 2.0F * positive};
}
