/* What the router's kernels share: a token's scores, and the ranking of its experts. */
#pragma once

#include <float.h>

#include "kernels/cpu/cpu.h"

/* Out of the running: below every value that `rankable` gives. */
#define TAKEN (-INFINITY)

/* Fills p with softmax(z), and returns log sum exp z. */
static inline float softmax(float *p, const float *z, int64_t count) {
    const float largest = row_largest(z, count);
    for (int64_t e = 0; e < count; e += LANES) {
        vec_store_part(p + e, vec_exp(vec_load_part(z + e, count - e) - largest), count - e);
    }
    const float sum = row_sum(p, count);
    row_scale(p, p, 1 / sum, count);
    return largest + logf(sum);
}

static inline Vec vec_sqrt_softplus(Vec z) {
    return vec_sqrt(vec_max(z, (Vec){0}) + vec_log1p(vec_exp(vec_select(z > 0, -z, z))));
}

static inline void score_row(ScoreFunction function, float *s, const float *z, int64_t count) {
    if (function == SCORE_SOFTMAX) {
        softmax(s, z, count);
        return;
    }
    for (int64_t e = 0; e < count; e += LANES) {
        const Vec logits = vec_load_part(z + e, count - e);
        vec_store_part(s + e, function == SCORE_SIGMOID ? vec_sigmoid(logits) : vec_sqrt_softplus(logits), count - e);
    }
}

/* values = x + bias, with NaN and minus infinity raised to the lowest number. They may be the same. */
static inline void rankable(float *values, const float *x, const float *bias, int64_t count) {
    for (int64_t e = 0; e < count; e += LANES) {
        Vec value = vec_load_part(x + e, count - e);
        if (bias) value += vec_load_part(bias + e, count - e);
        vec_store_part(values + e, vec_select(value > -FLT_MAX, value, vec_splat(-FLT_MAX)), count - e);
    }
}

/* Marks the first of the largest values as TAKEN, and returns its index. */
static inline int32_t take_best(float *values, int64_t count) {
    const float largest = row_largest(values, count);
    int32_t best = 0;
    while (values[best] != largest) best++;
    values[best] = TAKEN;
    return best;
}
