/* Products are cuBLASLt's. What it cannot do is done here: empty shapes, and a bias that its kernels do not take. */
#include "kernels/cuda/cublas_lt.cuh"
#include "kernels/cuda/table.cuh"

/* cuBLASLt takes a bias only in the result's type. Rounding it errs no more than adding it to a rounded product would,
 * and saves a pass over the result. */
static const void *stage_bias(Launch *launch, const Matrix &bias, DType dtype) {
    const Matrix staged = scratch_matrix(launch, 1, bias.cols, dtype);
    const Combine cast = {bias, {}, staged, 1.0F};
    cuda_combine(launch, &cast);
    return staged.data;
}

void cuda_matmul(Launch *launch, const Matmul *op) {
    if (op->c.rows == 0 || op->c.cols == 0) return;
    const bool has_terms = (op->transpose_a ? op->a.rows : op->a.cols) > 0;
    const Matrix bias = matrix_dense(const_cast<float *>(op->bias), 1, op->c.cols, DTYPE_F32);
    const bool bias_added =
        has_terms && library_matmul(launch, *op, op->bias ? stage_bias(launch, bias, op->c.dtype) : nullptr);
    if (has_terms ? bias_added || !op->bias : op->accumulate) return;

    const Matrix bias_in_every_row = {bias.data, op->c.rows, op->c.cols, 0, DTYPE_F32};
    const Combine finish = {has_terms ? op->c : Matrix{}, bias_in_every_row, op->c, 1.0F};
    cuda_combine(launch, &finish);
}
