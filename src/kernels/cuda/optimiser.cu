/* The kernels that pass over flat arrays of parameters. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/operands/optimiser.h"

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

__global__ void __launch_bounds__(THREADS) draw_kernel(DrawWeights op) {
    const int64_t index = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (index >= op.weights.count) return;
    const float value = drawn_weight(&op, index);
    if (op.weights.master) op.weights.master[index] = value;
    if (op.weights.working.data) store_working(op.weights.working, index, value);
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

/* What unscales and clips the gradient; NaN in a skipped step. Every thread of the block calls it, but only one does
 * the arithmetic in double, which most GPUs do slowly. */
__device__ __forceinline__ float gradient_factor(const Update &update) {
    __shared__ float factor;
    if (threadIdx.x == 0) factor = update_is_skipped(&update) ? NAN : (float)update_gradient_factor(&update);
    __syncthreads();
    return factor;
}

struct Rates {
    float rate, shrink;
};

__device__ __forceinline__ Rates rates_of(const Update &update) {
    const float rate = update.scalars->learning_rates[update.rate_group];
    return {rate, update.decays ? rate * update.scalars->weight_decay : 0.0F};
}

__device__ __forceinline__ void store_weight(const Update &update, int64_t index, float master) {
    update.master[index] = master;
    if (update.working.data) store_working(update.working, index, master);
}

__global__ void __launch_bounds__(THREADS) adamw_kernel(AdamW op) {
    const Update update = op.update;
    const Rates rates = rates_of(update);
    const float rate = rates.rate / update.scalars->first_correction;
    const float root_correction = 1.0F / sqrtf(update.scalars->second_correction);
    struct {
        float gradient, master, m, v;
    } before[ELEMENTS] = {};
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
        const int64_t index = element_index(i);
        if (index < op.count) before[i] = {update.gradient[index], update.master[index], op.m[index], op.v[index]};
    }
    const float factor = gradient_factor(update);
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
        const int64_t index = element_index(i);
        if (index >= op.count) return;
        if (!op.leaves_gradient) update.gradient[index] = 0.0F;
        if (isnan(factor)) continue;
        const float g = before[i].gradient * factor;
        const float m = op.beta1 * before[i].m + op.beta1_complement * g;
        const float v = op.beta2 * before[i].v + op.beta2_complement * g * g;
        const float direction = m / (sqrtf(v) * root_correction + op.eps);
        op.m[index] = m;
        op.v[index] = v;
        store_weight(update, index, before[i].master - (rates.shrink * before[i].master + rate * direction));
    }
}

/* Calls visit(index, count) for this thread's packs of a Muon's matrices. Grid: (blocks of a matrix, matrices). */
template <typename Visit>
__device__ __forceinline__ void each_pack(const Muon &op, Visit visit) {
    const int64_t first = ((int64_t)blockIdx.x * THREADS + threadIdx.x) * PACK;
    for (int64_t at = first; at < op.matrix_elements; at += gridDim.x * THREADS * PACK) {
        visit(blockIdx.y * op.matrix_elements + at, pack_count(at, op.matrix_elements));
    }
}

/* Leaves u in the gradient, and each block's sum of its squares in `partials`. */
__global__ void __launch_bounds__(THREADS) momentum_kernel(Muon op, double *partials) {
    const float factor = gradient_factor(op.update);
    double squares = 0.0;
    each_pack(op, [&](int64_t index, int count) {
        Floats u = {};
        if (!isnan(factor)) {
            const Floats share = load_floats(op.update.gradient + index, count) * factor * op.momentum_complement;
            const Floats m = load_floats(op.m + index, count) * op.momentum + share;
            store_floats(op.m + index, m, count);
            u = op.nesterov ? m * op.momentum + share : m;
        }
        store_floats(op.update.gradient + index, u, count);
        squares += total(u * u);
    });
    squares = block_sum(squares);
    if (threadIdx.x == 0) partials[blockIdx.y * gridDim.x + blockIdx.x] = squares;
}

template <typename T>
__global__ void __launch_bounds__(THREADS) normalise_kernel(Muon op, const double *partials) {
    double squares = 0.0;
    for (unsigned i = threadIdx.x; i < gridDim.x; i += THREADS) squares += partials[blockIdx.y * gridDim.x + i];
    const float factor = (float)(1 / fmax(sqrt(block_sum(squares)), MUON_LEAST_NORM));
    each_pack(op, [&](int64_t index, int count) {
        store_floats(static_cast<T *>(op.x) + index, load_floats(op.update.gradient + index, count) * factor, count);
        store_floats(op.update.gradient + index, Floats{}, count);
    });
}

template <typename T>
__global__ void __launch_bounds__(THREADS) muon_finish_kernel(Muon op, int64_t count) {
    const Update update = op.update;
    if (update_is_skipped(&update)) return;
    const Rates rates = rates_of(update);
    float master[ELEMENTS], x[ELEMENTS];
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
        const int64_t index = min_i64(element_index(i), count - 1);
        master[i] = update.master[index];
        x[i] = to_float(static_cast<const T *>(op.x)[index]);
    }
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
        const float change = rates.shrink * master[i] + rates.rate * op.scale * x[i];
        if (element_index(i) < count) store_weight(update, element_index(i), master[i] - change);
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

void cuda_draw_weights(Launch *launch, const DrawWeights *op) {
    launch_kernel(launch, draw_kernel, blocks_for(op->weights.count, 1), THREADS, 0, *op);
}

void cuda_adamw(Launch *launch, const AdamW *op) {
    launch_kernel(launch, adamw_kernel, blocks_for(op->count), THREADS, 0, *op);
}

void cuda_muon_start(Launch *launch, const Muon *op) {
    const int64_t wave = cuda_device(launch)->multiprocessors * RESIDENT_BLOCKS;
    const dim3 grid(min_i64(blocks_for(op->matrix_elements, PACK), ceil_div(wave, op->matrices)), op->matrices);
    double *partials = scratch_array<double>(launch, (int64_t)grid.x * grid.y);
    launch_kernel(launch, momentum_kernel, grid, THREADS, 0, *op, partials);
    dispatch_dtype(op->x_dtype, [&](auto element) {
        launch_kernel(launch, normalise_kernel<decltype(element)>, grid, THREADS, 0, *op, partials);
    });
}

void cuda_muon_finish(Launch *launch, const Muon *op) {
    const int64_t count = op->matrices * op->matrix_elements;
    dispatch_dtype(op->x_dtype, [&](auto element) {
        launch_kernel(launch, muon_finish_kernel<decltype(element)>, blocks_for(count), THREADS, 0, *op, count);
    });
}
