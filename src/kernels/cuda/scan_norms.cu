/* Finishes dq and dk of heads whose gradients were found a panel at a time (scan_gradients.cuh). What passes through a
 * head's norm takes away the gradient's part along the head, which needs all its channels. A warp takes a head of a
 * token, and memory traffic limits the speed. */
#include "kernels/cuda/scan_chunks.cuh"

namespace {

constexpr int THREADS = 8 * WARP;
static_assert(MOST_KEYS <= WARP * PACK);

template <typename T>
__global__ void __launch_bounds__(THREADS) pass_norm(const Scan op, Matrix raw, Matrix sums, Matrix gradient) {
    const int64_t index = (int64_t)blockIdx.x * (THREADS / WARP) + warp_index(), token = index / op.key_heads;
    const int channel = PACK * lane_index(), column = (int)(index % op.key_heads) * op.key_dim + channel;
    const bool exists = token < op.borders.tokens && channel < op.key_dim;
    const Floats x = exists ? unpack(load_aligned_pack(element_at<T>(raw, token, column))) : Floats{};
    Floats own = exists ? unpack(load_aligned_pack(element_at<float>(sums, token, column))) : Floats{};
    float squares = 0, along = 0;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        squares += x[i] * x[i];
        along += x[i] * own[i];
    }
    along = op.normalise_qk ? warp_sum(along) / (warp_sum(squares) + SCAN_NORM_EPSILON) : 0.0F;
#pragma unroll
    for (int i = 0; i < PACK; i++) own[i] -= along * x[i];
    if (exists) store_aligned_pack(element_at<T>(gradient, token, column), to_pack<T>(own));
}

} // namespace

void pass_norms(Launch *launch, const Chunked &scan) {
    const Scan &op = scan.op;
    const unsigned blocks = (unsigned)ceil_div(op.borders.tokens * op.key_heads, THREADS / WARP);
    dispatch_half_dtype(op.v.dtype, [&](auto element) {
        launch_kernel(launch, pass_norm<decltype(element)>, blocks, THREADS, 0, op, op.q, scan.wide_dq, op.dq);
        launch_kernel(launch, pass_norm<decltype(element)>, blocks, THREADS, 0, op, op.k, scan.wide_dk, op.dk);
    });
}
