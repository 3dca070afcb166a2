/* StreamWeights for one token. Its matrices are too small for vectors or warps, so the CPU and a GPU's thread share it.
 * The backward pass keeps only the divisors, and undoes the divisions as it goes. */
#pragma once

#include <math.h>

#include "kernels/operands/streams.h"

enum { STREAM_SCALES = 3 };

PORTABLE_INLINE bool has_stream_matrix(const StreamWeights *op) {
    return op->logits.cols > op->streams;
}

PORTABLE_INLINE int stream_scales(const StreamWeights *op) {
    return has_stream_matrix(op) ? STREAM_SCALES : 1;
}

/* Which entry of `scale` a column takes. */
PORTABLE_INLINE int stream_part(const StreamWeights *op, int64_t column) {
    return (int)min_i64(column / op->streams, STREAM_SCALES - 1);
}

/* The floats that a token's `divisors` take. */
PORTABLE_INLINE int64_t sinkhorn_divisors(const StreamWeights *op) {
    return (2 * (int64_t)op->iterations - 1) * op->streams;
}

/* The elements of a c x c matrix that one division covers. Even steps take columns, and odd steps rows. */
typedef struct SinkhornLine {
    int64_t first, step;
} SinkhornLine;

PORTABLE_INLINE SinkhornLine sinkhorn_line(int64_t division, int64_t c) {
    const bool is_row = division / c % 2 == 1;
    const SinkhornLine line = {division % c * (is_row ? c : 1), is_row ? 1 : c};
    return line;
}

PORTABLE_INLINE void softmax_in_place(float *x, int64_t count) {
    float largest = x[0], sum = 0;
    for (int64_t j = 1; j < count; j++) largest = fmaxf(largest, x[j]);
    for (int64_t j = 0; j < count; j++) x[j] = expf(x[j] - largest);
    for (int64_t j = 0; j < count; j++) sum += x[j];
    for (int64_t j = 0; j < count; j++) x[j] /= sum;
}

/* The weights before eps and the divisions: sigmoid(p), sigmoid(q) and the softmax of R's rows. */
PORTABLE_INLINE void squash_stream_logits(const StreamWeights *op, int64_t token, float *y) {
    const float *logits = (const float *)matrix_row(op->logits, token);
    const int64_t c = op->streams;
    for (int64_t j = 0; j < op->logits.cols; j++) {
        const float z = logits[j] * op->scale[stream_part(op, j)] + op->base[j];
        y[j] = j < 2 * c ? 1 / (1 + expf(-z)) : z;
    }
    for (int64_t j = 2 * c; j < op->logits.cols; j += c) softmax_in_place(y + j, c);
}

/* `divisors` is optional. */
PORTABLE_INLINE void token_stream_weights(const StreamWeights *op, int64_t token, float *y, float *divisors) {
    const int64_t c = op->streams;
    squash_stream_logits(op, token, y);
    for (int64_t j = 0; j < op->logits.cols; j++) y[j] = stream_part(op, j) == 1 ? 2 * y[j] : y[j] + op->eps;
    if (!has_stream_matrix(op)) return;
    for (int64_t division = 0; division < sinkhorn_divisors(op); division++) {
        const SinkhornLine line = sinkhorn_line(division, c);
        float *m = y + 2 * c + line.first, sum = 0;
        for (int64_t i = 0; i < c; i++) sum += m[i * line.step];
        sum += op->eps;
        for (int64_t i = 0; i < c; i++) m[i * line.step] /= sum;
        if (divisors) divisors[division] = sum;
    }
}

/* Takes a matrix and its gradient back to what they were before the first division. */
PORTABLE_INLINE void sinkhorn_backward(const StreamWeights *op, const float *divisors, float *matrix, float *gradient) {
    const int64_t c = op->streams;
    for (int64_t division = sinkhorn_divisors(op) - 1; division >= 0; division--) {
        const SinkhornLine line = sinkhorn_line(division, c);
        float *m = matrix + line.first, *d = gradient + line.first, along = 0;
        for (int64_t i = 0; i < c; i++) along += d[i * line.step] * m[i * line.step];
        for (int64_t i = 0; i < c; i++) {
            d[i * line.step] = (d[i * line.step] - along) / divisors[division];
            m[i * line.step] *= divisors[division];
        }
    }
}

PORTABLE_INLINE int64_t stream_weights_workspace(const StreamWeights *op) {
    return op->logits.cols + sinkhorn_divisors(op);
}

/* Writes the token's row of d_logits, and its terms of the gradients of `base` and of `scale`. */
PORTABLE_INLINE void token_stream_weights_backward(const StreamWeights *op, int64_t token, float *workspace,
                                                   float *d_base, float *d_scale) {
    const int64_t c = op->streams, count = op->logits.cols;
    const float *logits = (const float *)matrix_row(op->logits, token);
    const float *upstream = (const float *)matrix_row(op->d_weights, token);
    float *d_logits = (float *)matrix_row(op->d_logits, token), *y = workspace, *d = d_base;
    for (int64_t j = 0; j < count; j++) d[j] = upstream[j];
    if (has_stream_matrix(op)) {
        token_stream_weights(op, token, y, workspace + count);
        sinkhorn_backward(op, workspace + count, y + 2 * c, d + 2 * c);
    }
    squash_stream_logits(op, token, y);
    for (int64_t j = 0; j < min_i64(count, 2 * c); j++) d[j] *= (j < c ? 1.0F : 2.0F) * y[j] * (1 - y[j]);
    for (int64_t row = 2 * c; row < count; row += c) {
        float along = 0;
        for (int64_t j = row; j < row + c; j++) along += d[j] * y[j];
        for (int64_t j = row; j < row + c; j++) d[j] = y[j] * (d[j] - along);
    }
    for (int part = 0; part < stream_scales(op); part++) d_scale[part] = 0;
    for (int64_t j = 0; j < count; j++) {
        d_scale[stream_part(op, j)] += d[j] * logits[j];
        d_logits[j] = d[j] * op->scale[stream_part(op, j)];
    }
}
