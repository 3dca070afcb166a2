/* y = gain * rms(x) over one run of columns, and its gradient: the core of every norm. */
#pragma once

#include "kernels/cpu/rows.h"
#include "kernels/operands/norm.h"

static inline Vec gain_load(Gain gain, int64_t j, int64_t left) {
    if (!gain.weight) return vec_splat(1);
    return vec_load_part(gain.weight + j, left) + (gain.zero_centred ? 1.0F : 0.0F);
}

static inline float inverse_rms(const float *x, int64_t count, float eps) {
    return 1 / sqrtf(row_dot(x, x, count) / (float)count + eps);
}

/* `y` may be `x`. */
static inline void rms_forward(Gain gain, const float *x, float *y, int64_t count) {
    const float inverse = inverse_rms(x, count, gain.eps);
    for (int64_t j = 0; j < count; j += LANES) {
        const int64_t left = count - j;
        vec_store_part(y + j, vec_load_part(x + j, left) * inverse * gain_load(gain, j, left), left);
    }
}

/* Adds the gain's gradient to `d_gain`. `dx` may be `dy`. */
static inline void rms_backward(Gain gain, const float *x, const float *dy, float *dx, float *d_gain, int64_t count) {
    Vec squares = {0}, along = {0};
    for (int64_t j = 0; j < count; j += LANES) {
        const int64_t left = count - j;
        const Vec input = vec_load_part(x + j, left);
        squares += input * input;
        along += input * vec_load_part(dy + j, left) * gain_load(gain, j, left);
    }
    const float inverse = 1 / sqrtf(vec_sum(squares) / (float)count + gain.eps);
    const float projection = vec_sum(along) * inverse / (float)count;
    for (int64_t j = 0; j < count; j += LANES) {
        const int64_t left = count - j;
        const Vec unit = vec_load_part(x + j, left) * inverse, gradient = vec_load_part(dy + j, left);
        vec_add_to_part(d_gain + j, gradient * unit, left);
        vec_store_part(dx + j, (gradient * gain_load(gain, j, left) - unit * projection) * inverse, left);
    }
}
