/* The operand of every kernel: a row-major matrix in the device's memory, perhaps some columns of a wider one. */
#pragma once

#include "base/dtype.h"

typedef struct Matrix {
    void *data; /* NULL: an optional operand is absent. Aligned to one element only. */
    int64_t rows, cols;
    int64_t stride; /* elements from one row to the next */
    DType dtype;
} Matrix;

PORTABLE_INLINE Matrix matrix_dense(void *data, int64_t rows, int64_t cols, DType dtype) {
    const Matrix m = {data, rows, cols, cols, dtype};
    return m;
}

PORTABLE_INLINE void *matrix_row(Matrix m, int64_t row) {
    return (char *)m.data + (size_t)(row * m.stride) * dtype_size(m.dtype);
}

PORTABLE_INLINE Matrix matrix_rows(Matrix m, int64_t first, int64_t count) {
    if (m.data) m.data = matrix_row(m, first);
    m.rows = count;
    return m;
}

PORTABLE_INLINE Matrix matrix_columns(Matrix m, int64_t first, int64_t count) {
    if (m.data) m.data = (char *)m.data + (size_t)first * dtype_size(m.dtype);
    m.cols = count;
    return m;
}
