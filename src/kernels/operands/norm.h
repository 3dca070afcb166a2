/* Operands of the norms. rms(x) = x / sqrt(mean(x^2) + eps). Statistics are computed again in the backward pass. */
#pragma once

#include "kernels/operands/dense.h"

/* The gain is weight[j], or 1 + weight[j] if zero-centred, or 1 if there is no weight. */
typedef struct Gain {
    const float *weight;
    float *d_weight;
    bool zero_centred;
    float eps;
} Gain;

/* y = gain * rms(s) + bias over each row, where s = x, or with `delta`, s = sum = x + delta, rounded to the type of
 * `sum` before the norm reads it. LayerNorm subtracts the mean from s first. `x`, `sum`, `d_sum` and `dx` are the
 * residual stream, which may be fp32 beside 16-bit activations.
 * Backward: `x` is s (the forward's `sum`, if it had one), and dx = d_sum + the norm's gradient. */
typedef struct Norm {
    Gain gain;
    bool subtract_mean;
    const float *bias; /* optional */
    Matrix x, y;
    Matrix delta, sum; /* optional, together */
    Matrix dy, dx;
    Matrix d_sum; /* optional */
    float *d_bias;
    Matrix y_again;
} Norm;

/* The forward call that would write a backward call's `y_again`. */
PORTABLE_INLINE Norm norm_again(Norm op) {
    op.y = op.y_again;
    op.delta.data = op.sum.data = NULL;
    return op;
}

/* Over each run of `group` columns: y = gain * rms(x) * f(z), or with `gate_first`, y = gain * rms(x * f(z)).
 * Column j has gain j % gain_count, where gain_count is `group` (shared by the heads) or the whole width. */
typedef struct GatedNorm {
    Gain gain;
    int64_t group, gain_count;
    Activation gate; /* ACT_SILU or ACT_SIGMOID */
    bool gate_first;
    Matrix x, z, y;
    Matrix dy, dx, dz, y_again;
} GatedNorm;
