/* Between places and tokens. Both kernels are bound by memory. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/operands/pairs.h"

namespace {

__device__ __forceinline__ float weight_of(const SumPairs &op, int64_t pair) {
    return op.weights ? op.weights[pair] : 1.0F;
}

__global__ void __launch_bounds__(WALK_THREADS) sum_pairs_kernel(SumPairs op) {
    for (Place at = first_place(op.y.cols); at.row < op.y.rows; at.row += row_step()) {
        Floats sum = op.base.data ? load_any(op.base, at) : Floats{};
        for (int64_t pair = at.row * op.top_k; pair < (at.row + 1) * op.top_k; pair++) {
            const int32_t place = op.place_of[pair];
            if (place >= 0) sum = sum + load_any(op.terms, {place, at.column, at.count}) * weight_of(op, pair);
        }
        store_any(op.y, at, sum);
    }
}

/* A warp takes a pair. */
__global__ void __launch_bounds__(WALK_THREADS) spread_pairs_kernel(SumPairs op) {
    const int64_t pair = ((int64_t)blockIdx.x * WALK_THREADS + threadIdx.x) / WARP;
    if (pair >= op.dy.rows * op.top_k) return;
    const int32_t place = op.place_of[pair];
    const float weight = weight_of(op, pair);
    float dot = 0.0F;
    for (int64_t column = threadIdx.x % WARP * PACK; column < op.dy.cols && place >= 0; column += WARP * PACK) {
        const Place at = {place, column, pack_count(column, op.dy.cols)};
        const Floats dy = load_any(op.dy, {pair / op.top_k, column, at.count});
        store_any(op.d_terms, at, dy * weight);
        if (op.d_weights) dot += total(dy * load_any(op.terms, at));
    }
    dot = warp_sum(dot);
    if (op.d_weights && threadIdx.x % WARP == 0) op.d_weights[pair] = dot;
}

} // namespace

void cuda_sum_pairs(Launch *launch, const SumPairs *op) {
    const Walk walk = walk_once(op->y.rows, op->y.cols);
    launch_kernel(launch, sum_pairs_kernel, walk.grid, walk.block, 0, *op);
}

void cuda_sum_pairs_backward(Launch *launch, const SumPairs *op) {
    const int64_t blocks = ceil_div(op->dy.rows * op->top_k, WALK_THREADS / WARP);
    launch_kernel(launch, spread_pairs_kernel, blocks, WALK_THREADS, 0, *op);
}
