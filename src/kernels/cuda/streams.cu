/* Hyper-connections. A thread finds one token's weights, and a block mixes one token's streams. Not tuned. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/sinkhorn.h"

namespace {

constexpr int MOST_MIX_WARPS = 4;

__global__ void weights_kernel(StreamWeights op) {
    const int64_t t = (int64_t)blockIdx.x * WARP + threadIdx.x;
    if (t < op.logits.rows) token_stream_weights(&op, t, element_at<float>(op.weights, t), nullptr);
}

__global__ void weights_backward_kernel(StreamWeights op, float *workspaces, float *d_bases, float *d_scales) {
    const int64_t t = (int64_t)blockIdx.x * WARP + threadIdx.x;
    if (t >= op.logits.rows) return;
    token_stream_weights_backward(&op, t, workspaces + t * stream_weights_workspace(&op), d_bases + t * op.logits.cols,
                                  d_scales + t * stream_scales(&op));
}

/* The pack at `column` of one of the block's token's streams. */
__device__ Place stream_place(const MixStreams &op, int stream, int64_t column) {
    return {blockIdx.x, stream * op.width + column, pack_count(column, op.width)};
}

/* An absent matrix holds ones. */
__device__ float coefficient(const Matrix &m, int index) {
    return m.data ? *element_at<float>(m, blockIdx.x, index) : 1.0F;
}

__global__ void mix_kernel(MixStreams op) {
    for (int64_t column = threadIdx.x * PACK; column < op.width; column += blockDim.x * PACK) {
        for (int j = 0; j < op.outputs; j++) {
            Floats y = {};
            if (op.delta.data) y = load_any(op.delta, stream_place(op, 0, column)) * coefficient(op.spread, j);
            for (int i = 0; i < op.inputs; i++) {
                y = y + load_any(op.x, stream_place(op, i, column)) * coefficient(op.mix, i * op.outputs + j);
            }
            store_any(op.y, stream_place(op, j, column), y);
        }
    }
}

/* The gradients of one stream of `x`, and of its coefficients, if it has any. */
__device__ void input_backward(const MixStreams &op, int stream, const Matrix &x, const Matrix &coefficients,
                               const Matrix &dx, const Matrix &d_coefficients) {
    for (int64_t column = threadIdx.x * PACK; column < op.width; column += blockDim.x * PACK) {
        Floats sum = {};
        for (int j = 0; j < op.outputs; j++) {
            sum =
                sum + load_any(op.dy, stream_place(op, j, column)) * coefficient(coefficients, stream * op.outputs + j);
        }
        store_any(dx, stream_place(op, stream, column), sum);
    }
    for (int j = 0; coefficients.data && j < op.outputs; j++) {
        float sum = 0;
        for (int64_t column = threadIdx.x * PACK; column < op.width; column += blockDim.x * PACK) {
            sum += total(load_any(x, stream_place(op, stream, column)) * load_any(op.dy, stream_place(op, j, column)));
        }
        sum = block_sum(sum);
        if (threadIdx.x == 0) *element_at<float>(d_coefficients, blockIdx.x, stream * op.outputs + j) = sum;
    }
}

__global__ void mix_backward_kernel(MixStreams op) {
    for (int i = 0; i < op.inputs; i++) input_backward(op, i, op.x, op.mix, op.dx, op.d_mix);
    if (op.d_delta.data) input_backward(op, 0, op.delta, op.spread, op.d_delta, op.d_spread);
}

unsigned mix_threads(const MixStreams &op) {
    return WARP * min_i64(MOST_MIX_WARPS, ceil_div(op.width, WARP * PACK));
}

} // namespace

void cuda_stream_weights(Launch *launch, const StreamWeights *op) {
    launch_kernel(launch, weights_kernel, ceil_div(op->logits.rows, WARP), WARP, 0, *op);
}

void cuda_stream_weights_backward(Launch *launch, const StreamWeights *op) {
    const int64_t tokens = op->logits.rows;
    float *workspaces = scratch_array<float>(launch, tokens * stream_weights_workspace(op));
    float *d_bases = scratch_array<float>(launch, tokens * op->logits.cols);
    float *d_scales = scratch_array<float>(launch, tokens * stream_scales(op));
    launch_kernel(launch, weights_backward_kernel, ceil_div(tokens, WARP), WARP, 0, *op, workspaces, d_bases, d_scales);
    add_partials(launch, d_bases, tokens, op->logits.cols, op->d_base);
    add_partials(launch, d_scales, tokens, stream_scales(op), op->d_scale);
}

void cuda_mix_streams(Launch *launch, const MixStreams *op) {
    launch_kernel(launch, mix_kernel, op->y.rows, mix_threads(*op), 0, *op);
}

void cuda_mix_streams_backward(Launch *launch, const MixStreams *op) {
    launch_kernel(launch, mix_backward_kernel, op->dy.rows, mix_threads(*op), 0, *op);
}
