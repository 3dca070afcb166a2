/* Each head of y is its own channels and then the shared ones. A thread takes one pack of a head's own or shared
 * channels through all the heads of a token, so the shared gradient's sum stays in its registers. Bound by memory. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/operands/attention.h"

namespace {

constexpr int HEADS_IN_FLIGHT = 4;

/* The walk's columns are the own channels, rounded up to whole packs, and then the shared ones. */
__host__ __device__ int own_columns(const JoinHeads &op) {
    return (op.own_dim + PACK - 1) / PACK * PACK;
}

template <typename T, bool BACKWARD>
__global__ void __launch_bounds__(WALK_THREADS) join_heads_kernel(JoinHeads op) {
    const Matrix &joined = BACKWARD ? op.dy : op.y;
    const Place first = first_place(own_columns(op) + op.shared_dim);
    const bool is_own = first.column < own_columns(op);
    const int64_t channel = is_own ? first.column : first.column - own_columns(op);
    const int count = pack_count(channel, is_own ? op.own_dim : op.shared_dim);
    const Matrix &part = BACKWARD ? (is_own ? op.d_own : op.d_shared) : (is_own ? op.own : op.shared);

    for (int64_t row = first.row; row < joined.rows; row += row_step()) {
        const auto in_part = [&](int head) {
            return element_at<T>(part, row, channel + (is_own ? head * op.own_dim : 0));
        };
        const auto in_joined = [&](int head) {
            return element_at<T>(joined, row,
                                 head * (op.own_dim + op.shared_dim) + (is_own ? 0 : op.own_dim) + channel);
        };
        Floats sum = {};
        for (int start = 0; start < op.heads; start += HEADS_IN_FLIGHT) {
            Pack<T> packs[HEADS_IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < HEADS_IN_FLIGHT; i++) {
                const int head = start + i;
                packs[i] = load_pack<T>(BACKWARD ? in_joined(head) : in_part(head), head < op.heads ? count : 0);
            }
#pragma unroll
            for (int i = 0; i < HEADS_IN_FLIGHT; i++) {
                const int head = start + i;
                if (BACKWARD && !is_own) {
                    sum = sum + unpack(packs[i]);
                } else {
                    store_pack(BACKWARD ? in_part(head) : in_joined(head), packs[i], head < op.heads ? count : 0);
                }
            }
        }
        if (BACKWARD && !is_own) store_floats(in_part(0), sum, count);
    }
}

template <bool BACKWARD>
void join_heads(Launch *launch, const JoinHeads &op) {
    const Matrix &joined = BACKWARD ? op.dy : op.y;
    const Walk walk = walk_once(joined.rows, own_columns(op) + op.shared_dim);
    dispatch_dtype(joined.dtype, [&](auto element) {
        launch_kernel(launch, join_heads_kernel<decltype(element), BACKWARD>, walk.grid, walk.block, 0, op);
    });
}

} // namespace

void cuda_join_heads(Launch *launch, const JoinHeads *op) {
    join_heads<false>(launch, *op);
}

void cuda_join_heads_backward(Launch *launch, const JoinHeads *op) {
    join_heads<true>(launch, *op);
}
