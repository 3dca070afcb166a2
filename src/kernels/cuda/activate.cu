/* y = f(x) * up. Where a column of x gates a whole head, a few lanes share the head and sum its gradient. */
#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"

namespace {

template <typename T, bool BACKWARD>
__global__ void __launch_bounds__(WALK_THREADS) columns_kernel(Activate op) {
    for (Place at = first_place(op.x.cols); at.row < op.x.rows; at.row += row_step()) {
        const Pack<T> x_pack = load_pack<T>(op.x, at), up_pack = load_pack<T>(op.up, at);
        const Pack<T> dy_pack = BACKWARD ? load_pack<T>(op.dy, at) : Pack<T>{};
        const GatedPack f =
            gated_pack<T>(op.function, op.clamp, unpack(x_pack), op.up.data, unpack(up_pack), unpack(dy_pack));
        if constexpr (BACKWARD) {
            store_floats<T>(op.dx, at, f.dx);
            if (op.up.data) store_floats<T>(op.d_up, at, f.d_up);
            if (op.y_again.data) store_floats<T>(op.y_again, at, f.y);
        } else {
            store_floats<T>(op.y, at, f.y);
        }
    }
}

/* The blockDim.x lanes of each threadIdx.y take one head of one row. */
template <typename T, bool BACKWARD>
__global__ void __launch_bounds__(WALK_THREADS) heads_kernel(Activate op, int64_t head_width) {
    const int64_t item = (int64_t)blockIdx.x * blockDim.y + threadIdx.y;
    const int64_t row = item / op.x.cols, head = item % op.x.cols;
    const bool exists = row < op.x.rows;
    const float x = exists ? to_float(*element_at<T>(op.x, row, head)) : 0.0F;
    float d_gate = 0.0F;
    for (int64_t offset = threadIdx.x * PACK; exists && offset < head_width; offset += blockDim.x * PACK) {
        const Place at = {row, head * head_width + offset, pack_count(offset, head_width)};
        const Pack<T> up_pack = load_pack<T>(op.up, at), dy_pack = BACKWARD ? load_pack<T>(op.dy, at) : Pack<T>{};
        const float gate = activation<T>(op.function, clamp_gate(op.clamp, x)).value;
        const Floats up = unpack(up_pack), dy = unpack(dy_pack), clamped = clamp_up(op.clamp, up);
        if constexpr (BACKWARD) {
            store_floats<T>(op.d_up, at, up_gradient(op.clamp, up, dy * gate));
            if (op.y_again.data) store_floats<T>(op.y_again, at, clamped * gate);
            d_gate += total(dy * clamped);
        } else {
            store_floats<T>(op.y, at, clamped * gate);
        }
    }
    if constexpr (BACKWARD) {
        const float dx = warp_sum(d_gate, blockDim.x) * activation<T>(op.function, x).slope;
        if (exists && threadIdx.x == 0) *element_at<T>(op.dx, row, head) = from_float<T>(x > op.clamp ? 0.0F : dx);
    }
}

template <bool BACKWARD>
void activate(Launch *launch, Activate op) {
    op.clamp = clamp_or_infinity(op.clamp);
    dispatch_dtype(op.x.dtype, [&](auto element) {
        using T = decltype(element);
        if (op.up.data && op.up.cols != op.x.cols) {
            const int64_t head_width = op.up.cols / op.x.cols;
            const dim3 block = walk_once(1, head_width).block;
            launch_kernel(launch, heads_kernel<T, BACKWARD>, ceil_div(op.x.rows * op.x.cols, block.y), block, 0, op,
                          head_width);
        } else {
            const Walk walk = walk_once(op.x.rows, op.x.cols);
            launch_kernel(launch, columns_kernel<T, BACKWARD>, walk.grid, walk.block, 0, op);
        }
    });
}

} // namespace

void cuda_activate(Launch *launch, const Activate *op) {
    activate<false>(launch, *op);
}

void cuda_activate_backward(Launch *launch, const Activate *op) {
    activate<true>(launch, *op);
}
