/* The kernels that pass over flat arrays of parameters, a pack to a thread. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"

namespace {

constexpr int THREADS = 256, RESIDENT_BLOCKS = 8;

int64_t blocks_for(int64_t count) {
    return ceil_div(count, THREADS * PACK);
}

__device__ __forceinline__ int64_t first_index() {
    return ((int64_t)blockIdx.x * THREADS + threadIdx.x) * PACK;
}

/* In double, where the square of no finite gradient overflows. */
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) partial_squares_kernel(SumSquares op, double *partials) {
    double sum = 0.0;
    for (int64_t index = first_index(); index < op.count; index += gridDim.x * THREADS * PACK) {
        const Floats x = load_floats(op.x + index, pack_count(index, op.count));
#pragma unroll
        for (int i = 0; i < PACK; i++) sum += (double)x[i] * x[i];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

__global__ void add_squares_kernel(const double *partials, int count, double *total) {
    double sum = 0.0;
    for (int i = threadIdx.x; i < count; i += THREADS) sum += partials[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *total += sum;
}

__device__ __forceinline__ void store_working(const WorkingCopy &working, int64_t index, int count, Floats x) {
    if (working.precision == DTYPE_BF16) x = unpack(to_pack<__nv_bfloat16>(x));
    if (working.precision == DTYPE_F16) x = unpack(to_pack<__half>(x));
    store_any(matrix_dense(working.data, 1, 0, working.dtype), {0, index, count}, x);
}

__global__ void __launch_bounds__(THREADS) cast_kernel(CastWeights op) {
    const int64_t index = first_index();
    const int count = pack_count(index, op.count);
    store_working(op.working, index, count, load_floats(op.master + index, count));
}

/* What unscales and clips the gradient; NaN if its norm is not finite. */
__device__ __forceinline__ float gradient_factor(const UpdateScalars &scalars) {
    const double norm = scalars.gradient_scale * sqrt(scalars.gradient_squares);
    if (!isfinite(norm)) return NAN;
    const double clip = scalars.max_norm > 0.0F ? fmin(1.0, scalars.max_norm / (norm + 1e-6)) : 1.0;
    return (float)(scalars.gradient_scale * clip);
}

__global__ void __launch_bounds__(THREADS) adamw_kernel(AdamW op) {
    const int64_t index = first_index();
    const int count = pack_count(index, op.count);
    const Floats gradient = load_floats(op.gradient + index, count);
    Floats master = load_floats(op.master + index, count);
    Floats m = load_floats(op.m + index, count), v = load_floats(op.v + index, count);

    /* One thread does the arithmetic in double, which most GPUs do slowly. */
    __shared__ float factor;
    const UpdateScalars scalars = *op.scalars;
    if (threadIdx.x == 0) factor = gradient_factor(scalars);
    __syncthreads();
    store_floats(op.gradient + index, Floats{}, count);
    if (isnan(factor)) return;

    const float shrink = op.decays ? scalars.learning_rate * scalars.weight_decay : 0.0F;
    const float rate = scalars.learning_rate / scalars.first_correction;
    const float root_correction = 1.0F / sqrtf(scalars.second_correction);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const float g = gradient[i] * factor;
        m[i] = op.beta1 * m[i] + op.beta1_complement * g;
        v[i] = op.beta2 * v[i] + op.beta2_complement * g * g;
        master[i] -= shrink * master[i] + rate * (m[i] / (sqrtf(v[i]) * root_correction + op.eps));
    }
    store_floats(op.m + index, m, count);
    store_floats(op.v + index, v, count);
    store_floats(op.master + index, master, count);
    if (op.working.data) store_working(op.working, index, count, master);
}

} // namespace

void cuda_sum_squares(Launch *launch, const SumSquares *op) {
    const int blocks = min_i64(blocks_for(op->count), cuda_device(launch)->multiprocessors * RESIDENT_BLOCKS);
    double *partials = scratch_array<double>(launch, blocks);
    launch_kernel(launch, partial_squares_kernel, blocks, THREADS, 0, *op, partials);
    launch_kernel(launch, add_squares_kernel, 1, THREADS, 0, partials, blocks, op->total);
}

void cuda_cast_weights(Launch *launch, const CastWeights *op) {
    if (op->working.data) launch_kernel(launch, cast_kernel, blocks_for(op->count), THREADS, 0, *op);
}

void cuda_adamw(Launch *launch, const AdamW *op) {
    launch_kernel(launch, adamw_kernel, blocks_for(op->count), THREADS, 0, *op);
}
