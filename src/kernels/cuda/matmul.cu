/* Products are cuBLASLt's. What it cannot do is done here: empty shapes, and a bias that its kernels do not take. */
#include "kernels/cuda/cublas_lt.cuh"
#include "kernels/cuda/table.cuh"

void cuda_matmul(Launch *launch, const Matmul *op) {
    if (op->c.rows == 0 || op->c.cols == 0) return;
    const bool has_terms = (op->transpose_a ? op->a.rows : op->a.cols) > 0;
    const bool bias_added = has_terms && library_matmul(launch, *op);
    if (has_terms ? bias_added || !op->bias : op->accumulate) return;

    const Matrix bias_in_every_row = {const_cast<float *>(op->bias), op->c.rows, op->c.cols, 0, DTYPE_F32};
    const Combine finish = {has_terms ? op->c : Matrix{}, bias_in_every_row, op->c, 1.0F};
    cuda_combine(launch, &finish);
}
