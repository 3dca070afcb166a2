/* An activation over a pack. */
#pragma once

#include "kernels/cuda/functions.cuh"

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
