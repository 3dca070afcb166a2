/* Sums of columns in two steps: each block leaves a row of partial sums, and a second kernel adds those. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/operands/dense.h"

namespace {

constexpr int SECTOR_FLOATS = 8, MOST_ADDERS = 128, ROWS_IN_FLIGHT = 4, RESIDENT_BLOCKS = 4;

__global__ void add_partials_kernel(const float *partials, int64_t rows, int64_t columns, float *sums) {
    __shared__ float of_adder[MOST_ADDERS][SECTOR_FLOATS];
    const int64_t column = (int64_t)blockIdx.x * SECTOR_FLOATS + threadIdx.x;
    float sum = 0.0F;
    if (column < columns) {
#pragma unroll 8
        for (int64_t row = threadIdx.y; row < rows; row += blockDim.y) sum += partials[row * columns + column];
    }
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
        if (threadIdx.y / half == 1) of_adder[threadIdx.y][threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.y < half) sum += of_adder[threadIdx.y + half][threadIdx.x];
    }
    if (threadIdx.y == 0 && column < columns) sums[column] += sum;
}

template <typename T>
__global__ void __launch_bounds__(WALK_THREADS, RESIDENT_BLOCKS) partial_sums_kernel(Matrix x, Matrix partials) {
    Place at = first_place(x.cols);
    Floats sum = {};
    while (at.row < x.rows) {
        Pack<T> packs[ROWS_IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < ROWS_IN_FLIGHT; i++, at.row += row_step()) {
            packs[i] = load_pack<T>(x, {at.row, at.column, at.row < x.rows ? at.count : 0});
        }
#pragma unroll
        for (int i = 0; i < ROWS_IN_FLIGHT; i++) sum = sum + unpack(packs[i]);
    }
    sum = sum_down_block(sum);
    if (threadIdx.y == 0) store_floats<float>(partials, {blockIdx.y, at.column, at.count}, sum);
}

} // namespace

void add_partials(Launch *launch, const float *partials, int64_t rows, int64_t columns, float *sums) {
    if (!sums) return;
    int adders = WARP / SECTOR_FLOATS;
    while (adders < MOST_ADDERS && adders * 8 < rows) adders *= 2;
    launch_kernel(launch, add_partials_kernel, ceil_div(columns, SECTOR_FLOATS), dim3(SECTOR_FLOATS, adders), 0,
                  partials, rows, columns, sums);
}

void cuda_column_sum(Launch *launch, const ColumnSum *op) {
    if (!op->sums) return;
    const int64_t columns = op->x.cols;
    const Walk walk = walk_resident(launch, op->x.rows, columns, RESIDENT_BLOCKS);
    float *partials = scratch_array<float>(launch, walk.grid.y * columns);
    dispatch_dtype(op->x.dtype, [&](auto element) {
        launch_kernel(launch, partial_sums_kernel<decltype(element)>, walk.grid, walk.block, 0, op->x,
                      matrix_dense(partials, walk.grid.y, columns, DTYPE_F32));
    });
    add_partials(launch, partials, walk.grid.y, columns, op->sums);
}
