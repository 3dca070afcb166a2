/* How kernels that are bound by memory divide a matrix. A thread keeps to one pack of columns and walks down the rows,
 * so its parameters and their gradients stay in registers. A block is a few rows of up to 32 packs. */
#pragma once

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/reduce.cuh"

constexpr int WALK_THREADS = 256;

/* A pack of a matrix, of which `count` elements exist. */
struct Place {
    int64_t row, column;
    int count;
};

/* How many elements of the pack at `column` lie before `end`. */
__device__ __forceinline__ int pack_count(int64_t column, int64_t end) {
    return (int)max_i64(0, min_i64(end - column, PACK));
}

/* An absent matrix reads as zeros. */
template <typename T>
__device__ __forceinline__ Pack<T> load_pack(const Matrix &m, const Place &at) {
    return load_pack(element_at<T>(m, at.row, at.column), m.data ? at.count : 0);
}

template <typename T>
__device__ __forceinline__ void store_floats(const Matrix &m, const Place &at, const Floats &x) {
    store_floats(element_at<T>(m, at.row, at.column), x, at.count);
}

/* These two learn the type at run time, for kernels whose operands may each have their own. */
__device__ __forceinline__ Floats load_any(const Matrix &m, const Place &at) {
    if (m.dtype == DTYPE_F32) return unpack(load_pack<float>(m, at));
    return m.dtype == DTYPE_BF16 ? unpack(load_pack<__nv_bfloat16>(m, at)) : unpack(load_pack<__half>(m, at));
}

__device__ __forceinline__ void store_any(const Matrix &m, const Place &at, const Floats &x) {
    if (m.dtype == DTYPE_F32) return store_floats<float>(m, at, x);
    return m.dtype == DTYPE_BF16 ? store_floats<__nv_bfloat16>(m, at, x) : store_floats<__half>(m, at, x);
}

/* The pack whose element i is element(i). */
template <typename Element>
__device__ __forceinline__ Floats make_floats(Element element) {
    Floats x;
#pragma unroll
    for (int i = 0; i < PACK; i++) x[i] = element(i);
    return x;
}

__device__ __forceinline__ Floats operator+(const Floats &a, const Floats &b) {
    return make_floats([&](int i) { return a[i] + b[i]; });
}

__device__ __forceinline__ Floats operator*(const Floats &a, const Floats &b) {
    return make_floats([&](int i) { return a[i] * b[i]; });
}

__device__ __forceinline__ Floats operator*(const Floats &a, float factor) {
    return make_floats([&](int i) { return a[i] * factor; });
}

__device__ __forceinline__ float total(const Floats &x) {
    float sum = x[0];
#pragma unroll
    for (int i = 1; i < PACK; i++) sum += x[i];
    return sum;
}

/* The fewest lanes, a power of two up to a warp, that take `columns` in one step if any do. */
inline int lanes_for(int64_t columns) {
    int lanes = 1;
    while (lanes < WARP && lanes * PACK < columns) lanes *= 2;
    return lanes;
}

struct Walk {
    dim3 grid, block;
};

/* A thread for every pack, as far as a grid can have them. */
inline Walk walk_once(int64_t rows, int64_t columns) {
    const dim3 block(lanes_for(columns), WALK_THREADS / lanes_for(columns));
    return {dim3(ceil_div(columns, block.x * PACK), min_i64(ceil_div(rows, block.y), MOST_GRID_ROWS)), block};
}

/* One wave of blocks, for kernels that leave partial sums: one row of them for each of grid.y. */
inline Walk walk_resident(const Launch *launch, int64_t rows, int64_t columns, int blocks_per_multiprocessor) {
    Walk walk = walk_once(rows, columns);
    const int64_t blocks = cuda_device(launch)->multiprocessors * blocks_per_multiprocessor;
    walk.grid.y = min_i64(walk.grid.y, max_i64(1, blocks / max_i64(1, walk.grid.x)));
    return walk;
}

__device__ __forceinline__ Place first_place(int64_t columns) {
    const int64_t column = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) * PACK;
    return {blockIdx.y * blockDim.y + threadIdx.y, column, pack_count(column, columns)};
}

__device__ __forceinline__ int row_step() {
    return gridDim.y * blockDim.y;
}

/* Sums over the block's threads that share columns. Those with threadIdx.y == 0 receive the result. */
__device__ __forceinline__ Floats sum_down_block(Floats x) {
    __shared__ Floats sums[WALK_THREADS];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
        __syncthreads();
        sums[thread] = x;
        __syncthreads();
        if (threadIdx.y < half) x = x + sums[thread + half * blockDim.x];
    }
    return x;
}

/* sums[j] += the sum of column j of the dense `partials`, in a fixed order. Does nothing if `sums` is NULL. */
void add_partials(Launch *launch, const float *partials, int64_t rows, int64_t columns, float *sums);
