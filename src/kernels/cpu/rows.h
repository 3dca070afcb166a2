/* Arithmetic on runs of floats of any length and alignment. */
#pragma once

#include "kernels/cpu/vector.h"
#include "kernels/matrix.h"

/* Row `row` of an fp32 matrix, or NULL if the matrix is absent. */
static inline float *float_row(Matrix m, int64_t row) {
    return m.data ? (float *)m.data + row * m.stride : NULL;
}

/* One of `count` matrices that lie one below another, such as an expert's weights. */
static inline Matrix matrix_in_stack(Matrix stack, int64_t count, int64_t index) {
    const int64_t rows = stack.rows / count;
    return matrix_rows(stack, index * rows, rows);
}

static inline void row_clear(float *y, int64_t count) {
    memset(y, 0, (size_t)count * sizeof(float));
}

static inline void row_copy(float *y, const float *x, int64_t count) {
    memcpy(y, x, (size_t)count * sizeof(float));
}

/* y = factor * x. They may be the same. */
static inline void row_scale(float *y, const float *x, float factor, int64_t count) {
    for (int64_t j = 0; j < count; j += LANES) {
        vec_store_part(y + j, factor * vec_load_part(x + j, count - j), count - j);
    }
}

/* y += factor * x */
static inline void row_add(float *y, const float *x, float factor, int64_t count) {
    for (int64_t j = 0; j < count; j += LANES) {
        vec_add_to_part(y + j, factor * vec_load_part(x + j, count - j), count - j);
    }
}

static inline float row_dot(const float *a, const float *b, int64_t count) {
    Vec sum = {0};
    for (int64_t j = 0; j < count; j += LANES) sum += vec_load_part(a + j, count - j) * vec_load_part(b + j, count - j);
    return vec_sum(sum);
}

static inline float row_sum(const float *x, int64_t count) {
    Vec sum = {0};
    for (int64_t j = 0; j < count; j += LANES) sum += vec_load_part(x + j, count - j);
    return vec_sum(sum);
}

static inline float row_largest(const float *x, int64_t count) {
    const Vec lowest = vec_splat(-INFINITY);
    Vec largest = lowest;
    int64_t j = 0;
    for (; j + LANES <= count; j += LANES) largest = vec_max(vec_load(x + j), largest);
    if (j < count)
        largest = vec_max(vec_select(vec_first_lanes(count - j), vec_load_part(x + j, count - j), lowest), largest);
    return vec_largest(largest);
}
