/* The activation functions, each with its derivative. */
#pragma once

#include "kernels/cpu/vector.h"
#include "kernels/operands/dense.h"

typedef struct Activated {
    Vec value, slope;
} Activated;

SPECIALISED Activated vec_silu(Vec x) {
    const Vec s = vec_sigmoid(x);
    return (Activated){x * s, s * (1.0F + x * (1.0F - s))};
}

SPECIALISED Activated vec_logistic(Vec x) {
    const Vec s = vec_sigmoid(x);
    return (Activated){s, s * (1.0F - s)};
}

SPECIALISED Activated vec_gelu(Vec x) {
    const float density_at_zero = 0.3989422804F;
    const Vec below = 0.5F + 0.5F * vec_erf(x * (float)M_SQRT1_2);
    return (Activated){x * below, below + x * density_at_zero * vec_exp(-0.5F * x * x)};
}

/* (1 + tanh(u)) / 2 = sigmoid(2 u) */
SPECIALISED Activated vec_gelu_tanh(Vec x) {
    const float linear = 2 * 0.7978845608F, cubic = linear * 0.044715F;
    const Vec s = vec_sigmoid(x * (linear + cubic * x * x));
    return (Activated){x * s, s + x * s * (1.0F - s) * (linear + 3 * cubic * x * x)};
}

SPECIALISED Activated vec_activate(Activation function, Vec x) {
    switch (function) {
    case ACT_SILU: return vec_silu(x);
    case ACT_SIGMOID: return vec_logistic(x);
    case ACT_GELU: return vec_gelu(x);
    case ACT_GELU_TANH: return vec_gelu_tanh(x);
    case ACT_SQUARED_RELU: break;
    }
    const Vec positive = vec_max(x, (Vec){0});
    return (Activated){positive * positive, 2.0F * positive};
}
