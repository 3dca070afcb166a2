/* The kernels that pass over flat arrays of parameters. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"

namespace {

constexpr int THREADS = 256, RESIDENT_BLOCKS = 8;
constexpr int ELEMENTS = 4; /* of a thread that updates or casts */

int64_t blocks_for(int64_t count, int per_thread = ELEMENTS) {
    return ceil_div(count, THREADS * per_thread);
}

/* In double, where the square of no finite gradient overflows. */
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) partial_squares_kernel(SumSquares op, double *partials) {
    double sum = 0.0;
    const int64_t first = ((int64_t)blockIdx.x * THREADS + threadIdx.x) * PACK;
    for (int64_t index = first; index < op.count; index += gridDim.x * THREADS * PACK) {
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

__device__ __forceinline__ void store_working(const WorkingCopy &working, int64_t index, float x) {
    const bool is_bf16 = working.precision == DTYPE_BF16;
    const uint32_t bits = is_bf16 ? pack_pair<__nv_bfloat16>(x, 0.0F) : pack_pair<__half>(x, 0.0F);
    if (working.dtype != DTYPE_F32) {
        static_cast<uint16_t *>(working.data)[index] = (uint16_t)bits;
        return;
    }
    const float rounded = is_bf16 ? unpack_pair<__nv_bfloat16>(bits).x : unpack_pair<__half>(bits).x;
    static_cast<float *>(working.data)[index] = working.precision == DTYPE_F32 ? x : rounded;
}

/* A thread's elements lie a block apart, so that each store of a warp fills whole sectors. */
__device__ __forceinline__ int64_t element_index(int i) {
    return ((int64_t)blockIdx.x * ELEMENTS + i) * THREADS + threadIdx.x;
}

__global__ void __launch_bounds__(THREADS) cast_kernel(CastWeights op) {
    float master[ELEMENTS];
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) master[i] = op.master[min_i64(element_index(i), op.count - 1)];
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
        if (element_index(i) < op.count) store_working(op.working, element_index(i), master[i]);
    }
}

/* What unscales and clips the gradient; NaN if its norm is not finite. */
__device__ __forceinline__ float gradient_factor(const UpdateScalars &scalars) {
    const double norm = scalars.gradient_scale * sqrt(scalars.gradient_squares);
    if (!isfinite(norm)) return NAN;
    const double clip = scalars.max_norm > 0.0F ? fmin(1.0, scalars.max_norm / (norm + 1e-6)) : 1.0;
    return (float)(scalars.gradient_scale * clip);
}

__global__ void __launch_bounds__(THREADS) adamw_kernel(AdamW op) {
    const UpdateScalars scalars = *op.scalars;
    struct {
        float gradient, master, m, v;
    } before[ELEMENTS] = {};
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
        const int64_t index = element_index(i);
        if (index < op.count) before[i] = {op.gradient[index], op.master[index], op.m[index], op.v[index]};
    }
    /* One thread does the arithmetic in double, which most GPUs do slowly. */
    __shared__ float shared_factor;
    if (threadIdx.x == 0) shared_factor = gradient_factor(scalars);
    __syncthreads();

    const float factor = shared_factor, shrink = op.decays ? scalars.learning_rate * scalars.weight_decay : 0.0F;
    const float rate = scalars.learning_rate / scalars.first_correction;
    const float root_correction = 1.0F / sqrtf(scalars.second_correction);
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
        const int64_t index = element_index(i);
        if (index >= op.count) return;
        op.gradient[index] = 0.0F;
        if (isnan(factor)) continue;
        const float g = before[i].gradient * factor;
        const float m = op.beta1 * before[i].m + op.beta1_complement * g;
        const float v = op.beta2 * before[i].v + op.beta2_complement * g * g;
        const float direction = m / (sqrtf(v) * root_correction + op.eps);
        const float master = before[i].master - (shrink * before[i].master + rate * direction);
        op.m[index] = m;
        op.v[index] = v;
        op.master[index] = master;
        if (op.working.data) store_working(op.working, index, master);
    }
}

} // namespace

void cuda_sum_squares(Launch *launch, const SumSquares *op) {
    const int blocks = min_i64(blocks_for(op->count, PACK), cuda_device(launch)->multiprocessors * RESIDENT_BLOCKS);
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
