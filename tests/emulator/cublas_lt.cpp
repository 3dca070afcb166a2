/* A plain loop in place of src/kernels/cuda/cublas_lt.cu. */
#include "kernels/cuda/cublas_lt.cuh"

#include <vector>

/* op(m), dense and in fp32. */
static std::vector<float> operand_values(const Matrix &m, bool transposed) {
    std::vector<float> values(m.rows * m.cols), row(m.cols);
    for (int64_t i = 0; i < m.rows; i++) {
        floats_from(row.data(), matrix_row(m, i), m.dtype, m.cols);
        for (int64_t j = 0; j < m.cols; j++) values[transposed ? j * m.rows + i : i * m.cols + j] = row[j];
    }
    return values;
}

static void multiply(const void *closure) {
    const Matmul &op = *static_cast<const Matmul *>(closure);
    const std::vector<float> a = operand_values(op.a, op.transpose_a), b = operand_values(op.b, op.transpose_b);
    const int64_t inner = op.transpose_a ? op.a.rows : op.a.cols, columns = op.c.cols;
    for (int64_t i = 0; i < op.c.rows; i++) {
        std::vector<float> row(columns), before(columns);
        for (int64_t k = 0; k < inner; k++) {
            for (int64_t j = 0; j < columns; j++) row[j] += a[i * inner + k] * b[k * columns + j];
        }
        if (op.accumulate) floats_from(before.data(), matrix_row(op.c, i), op.c.dtype, columns);
        if (op.addend.data) floats_from(before.data(), matrix_row(op.addend, i), op.c.dtype, columns);
        for (int64_t j = 0; j < columns; j++) {
            row[j] = op.addend.data ? op.product_factor * row[j] + op.addend_factor * before[j] : row[j] + before[j];
        }
        floats_to(matrix_row(op.c, i), op.c.dtype, row.data(), columns);
    }
}

bool library_matmul(Launch *launch, const Matmul &op, const void *) {
    for (int i = 0; i <= op.further && !launch->measuring; i++) {
        const Matmul one = matmul_in_stack(op, i);
        emulator::queue_call(cuda_device(launch)->stream, multiply, &one, sizeof one);
    }
    return false;
}

void matmul_library_close(MatmulLibrary *) {}
