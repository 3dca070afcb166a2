/* The loss over a share of the vocabulary. A block takes a row; the second walk of a summary finds it in the cache. */
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/operands/shard_loss.h"

namespace {

constexpr int THREADS = 512;

/* The floor keeps z exp(z) at 0 for a logit of minus infinity. fmaxf would hide a NaN. */
__device__ __forceinline__ float shifted(float logit, float largest, float scale) {
    const float z = scale * (logit - largest);
    return z < LOWEST_SHIFTED_LOGIT ? LOWEST_SHIFTED_LOGIT : z;
}

/* Calls `visit` with each of this thread's packs of the block's row, as floats, and its first column and count. */
template <typename T, typename Visit>
__device__ __forceinline__ void walk_row(Matrix logits, Visit visit) {
    for (int64_t column = (int64_t)threadIdx.x * PACK; column < logits.cols; column += THREADS * PACK) {
        const int count = (int)min_i64(PACK, logits.cols - column);
        visit(unpack(load_pack(element_at<T>(logits, blockIdx.x, column), count)), column, count);
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS) summary_kernel(ShardLoss op) {
    const Matrix logits = op.loss.logits;
    float largest = -INFINITY, sum = 0, weighted_sum = 0;
    walk_row<T>(logits, [&](Floats x, int64_t, int count) {
        for (int i = 0; i < PACK; i++) largest = i < count ? fmaxf(largest, x[i]) : largest;
    });
    largest = block_max(largest);
    walk_row<T>(logits, [&](Floats x, int64_t, int count) {
        for (int i = 0; i < PACK; i++) {
            const float z = shifted(x[i], largest, op.loss.scale), e = i < count ? expf(z) : 0;
            sum += e;
            weighted_sum += e * z;
        }
    });
    sum = block_sum(sum);
    weighted_sum = block_sum(weighted_sum);
    if (threadIdx.x > 0) return;
    const int64_t label = label_column(&op, blockIdx.x);
    const float at_label = label < 0 ? 0 : to_float(*element_at<T>(logits, blockIdx.x, label));
    op.summaries[op.shard * logits.rows + blockIdx.x] = {largest, sum, weighted_sum, at_label};
}

template <typename T>
__global__ void __launch_bounds__(THREADS) loss_kernel(ShardLoss op) {
    const TokenLoss &loss = op.loss;
    const int64_t t = blockIdx.x, label = label_column(&op, t);
    const LogitSummary all = merge_summaries(&op, t);
    if (threadIdx.x == 0) write_scores(&loss, t, all);
    if (!loss.d_logprob) return;
    const float d_logprob = loss.scale * loss.d_logprob[t],
                d_entropy = loss.d_entropy ? loss.scale * loss.d_entropy[t] : 0;
    const float mean = all.weighted_sum / all.sum, share = 1 / all.sum;
    walk_row<T>(loss.logits, [&](Floats x, int64_t column, int count) {
        for (int i = 0; i < PACK; i++) {
            const float z = shifted(x[i], all.largest, loss.scale), p = expf(z) * share;
            x[i] = (column + i == label ? d_logprob : 0) - p * (d_logprob + d_entropy * (z - mean));
        }
        store_floats(element_at<T>(loss.logits, t, column), x, count);
    });
}

} // namespace

void cuda_shard_summary(Launch *launch, const ShardLoss *op) {
    dispatch_dtype(op->loss.logits.dtype, [&](auto element) {
        launch_kernel(launch, summary_kernel<decltype(element)>, op->loss.logits.rows, THREADS, 0, *op);
    });
}

void cuda_shard_loss(Launch *launch, const ShardLoss *op) {
    dispatch_dtype(op->loss.logits.dtype, [&](auto element) {
        launch_kernel(launch, loss_kernel<decltype(element)>, op->loss.logits.rows, THREADS, 0, *op);
    });
}
