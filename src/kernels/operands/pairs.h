/* The steps of Experts one by one, for experts with adapters. Matrices "by place" have a row for each place of
 * SortPairs. Their rows from starts[E] on hold anything, and no other row depends on those. */
#pragma once

#include "kernels/matrix.h"

/* y[i] = weight[e] x[i] + bias[e], for each place i of expert e.
 * Backward: dx[i] = weight[e]^T dy[i];  d_weight[e] += dy[i] x[i]^T. The bias is frozen. */
typedef struct GroupedLinear {
    int experts;
    const int32_t *starts;
    Matrix x;          /* by place; backward, it may be absent if d_weight is */
    Matrix weight;     /* [E * y.cols, x.cols], expert after expert */
    const float *bias; /* [weight.rows], optional */
    Matrix y;

    Matrix dy;
    Matrix dx, d_weight; /* each optional; d_weight is fp32 */
} GroupedLinear;

/* y[t] = base[t] + the sum over the token's pairs, in their order, of weights[pair] * terms[place_of[pair]].
 * Backward: d_terms[place] = weights[pair] * dy[t];  d_weights[pair] = dy[t] . terms[place], or 0 if it was left out.
 * Without weights, the backward kernel spreads tokens to their places, and the forward one is its adjoint. */
typedef struct SumPairs {
    int top_k;
    const int32_t *place_of;
    const float *weights; /* [tokens, k]; optional: all 1 */
    Matrix terms;         /* by place; backward, it may be absent if d_weights is */
    Matrix base;          /* optional */
    Matrix y;

    Matrix dy, d_terms;
    float *d_weights; /* optional */
} SumPairs;
