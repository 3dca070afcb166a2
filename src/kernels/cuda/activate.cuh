/* An activation over a pack. */
#pragma once

#include "kernels/cuda/functions.cuh"
#include "kernels/cuda/walk.cuh"

struct ActivatedPack {
    Floats value, slope;
};

template <typename T>
__device__ __forceinline__ ActivatedPack activate_each(Activation function, const Floats &x) {
    ActivatedPack result;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const Activated f = activation<T>(function, x[i]);
        result.value[i] = f.value;
        result.slope[i] = f.slope;
    }
    return result;
}

/* ACT_SILU or ACT_SIGMOID. These two choose once for the pack, where activate_each would for each element. */
template <typename T>
__device__ __forceinline__ ActivatedPack gate_pack(Activation function, const Floats &x) {
    return function == ACT_SILU ? activate_each<T>(ACT_SILU, x) : activate_each<T>(ACT_SIGMOID, x);
}

template <typename T>
__device__ __forceinline__ ActivatedPack activate_pack(Activation function, const Floats &x) {
    switch (function) {
    case ACT_GELU: return activate_each<T>(ACT_GELU, x);
    case ACT_GELU_TANH: return activate_each<T>(ACT_GELU_TANH, x);
    case ACT_SQUARED_RELU: return activate_each<T>(ACT_SQUARED_RELU, x);
    default: return gate_pack<T>(function, x);
    }
}

/* The functions below take a clamp_or_infinity. They compare, because fminf would hide a NaN. */
__device__ __forceinline__ float clamp_gate(float clamp, float x) {
    return x > clamp ? clamp : x;
}

__device__ __forceinline__ Floats clamp_up(float clamp, const Floats &up) {
    return make_floats([&](int i) { return fabsf(up[i]) > clamp ? copysignf(clamp, up[i]) : up[i]; });
}

__device__ __forceinline__ Floats up_gradient(float clamp, const Floats &up, const Floats &unclamped) {
    return make_floats([&](int i) { return fabsf(up[i]) > clamp ? 0.0F : unclamped[i]; });
}

/* All of Activate for one pack. The compiler drops what is not read. */
struct GatedPack {
    Floats y, dx, d_up;
};

template <typename T>
__device__ __forceinline__ GatedPack gated_pack(Activation function, float clamp, const Floats &x, bool has_up,
                                                const Floats &up, const Floats &dy) {
    const bool clamped = clamp != INFINITY;
    Floats gate = x, factor = up;
    if (clamped) {
        gate = make_floats([&](int i) { return clamp_gate(clamp, x[i]); });
        factor = clamp_up(clamp, up);
    }
    const ActivatedPack f = activate_pack<T>(function, gate);
    GatedPack result = {f.value, dy * f.slope, {}};
    if (has_up) result = {f.value * factor, dy * factor * f.slope, dy * f.value};
    if (clamped) {
        result.dx = make_floats([&](int i) { return x[i] > clamp ? 0.0F : result.dx[i]; });
        result.d_up = up_gradient(clamp, up, result.d_up);
    }
    return result;
}
