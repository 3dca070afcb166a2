/* Operands of hyper-connections, where the residual is several streams, side by side in the columns of one matrix. */
#pragma once

#include "kernels/matrix.h"

/* With c streams, a row of `logits` is [p: c, q: c, R: c x c], or p alone. Each part is multiplied by its entry of
 * `scale`, and `base` is added. Then weights = [sigmoid(p) + eps, 2 sigmoid(q), M], where M starts as the softmax of
 * each row of R, plus eps. M's columns are divided by their sums plus eps; and then, iterations - 1 times, its rows
 * and its columns likewise (Sinkhorn and Knopp). Every matrix is fp32. */
typedef struct StreamWeights {
    int streams, iterations;
    float eps;
    const float *scale; /* [3], or [1] for p alone */
    const float *base;  /* [logits.cols] */
    Matrix logits, weights;
    Matrix d_weights, d_logits;
    float *d_scale, *d_base;
} StreamWeights;

/* x has `inputs` streams of `width` columns, and y has `outputs`:
 *     y_j = spread[j] delta + sum over i of mix[i * outputs + j] x_i
 * `x` and `mix` may be absent together, and so may `delta` and `spread`; with `delta` alone, spread is 1.
 * `mix` and `spread` are fp32; each of the others is fp32 or the one 16-bit type. */
typedef struct MixStreams {
    int inputs, outputs;
    int64_t width;
    Matrix x, mix, delta, spread, y;
    Matrix dy, dx, d_mix, d_delta, d_spread;
} MixStreams;
