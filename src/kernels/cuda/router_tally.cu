/* A block tallies a span of one row's tokens: its warps sum up each token, then its threads walk down the experts.
 * A second kernel adds the spans of each row. */
#include "kernels/cuda/router.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"

namespace {

constexpr int SPAN = 32;

struct TokenSummary {
    Rank last_counted;
    Normaliser normaliser;
    float extras[TALLY_EXTRAS]; /* zeros for padding */
};

__device__ __forceinline__ TokenSummary summarise(const RouterTally &op, const float *z) {
    const int experts = (int)op.logits.cols;
    const Normaliser softmax = over_all_experts(SCORE_SOFTMAX, z, experts);
    TokenSummary summary;
    summary.normaliser = op.score == SCORE_SOFTMAX ? softmax : over_all_experts(op.score, z, experts);
    summary.last_counted = take_largest(
        op.top_k, experts, [&](int e) { return order_of(z[e]); }, [](int, int) {});
    float entropy = 0.0F;
    for (int e = threadIdx.x % WARP; e < experts; e += WARP) {
        const float p = share_of(op.score, z[e], summary.normaliser);
        if (p != 0.0F) entropy -= p * logf(p);
    }
    summary.extras[TALLY_TOKENS] = 1.0F;
    summary.extras[TALLY_Z_LOSS] = log_partition(softmax) * log_partition(softmax);
    summary.extras[TALLY_ENTROPY] = warp_sum(entropy);
    return summary;
}

__global__ void __launch_bounds__(ROUTER_THREADS) spans_kernel(RouterTally op, int64_t spans, Matrix partials) {
    __shared__ TokenSummary summaries[SPAN];
    const int64_t offset = blockIdx.x % spans * SPAN, first = blockIdx.x / spans * op.row_tokens + offset;
    const int tokens = (int)min_i64(SPAN, op.row_tokens - offset), experts = (int)op.logits.cols;
    for (int i = threadIdx.x / WARP; i < tokens; i += ROUTER_WARPS) {
        const TokenSummary summary =
            op.is_real[first + i] ? summarise(op, element_at<float>(op.logits, first + i)) : TokenSummary{};
        if (threadIdx.x % WARP == 0) summaries[i] = summary;
    }
    __syncthreads();

    float *sums = element_at<float>(partials, blockIdx.x);
    for (int e = threadIdx.x; e < experts; e += ROUTER_THREADS) {
        float count = 0.0F, probability = 0.0F;
        for (int i = 0; i < tokens; i++) {
            if (summaries[i].extras[TALLY_TOKENS] == 0.0F) continue;
            const float z = *element_at<float>(op.logits, first + i, e);
            count += make_rank(order_of(z), e) >= summaries[i].last_counted ? 1.0F : 0.0F;
            probability += share_of(op.score, z, summaries[i].normaliser);
        }
        sums[e] = count;
        sums[experts + e] = probability;
    }
    if (threadIdx.x < TALLY_EXTRAS) {
        float sum = 0.0F;
        for (int i = 0; i < tokens; i++) sum += summaries[i].extras[threadIdx.x];
        sums[2 * experts + threadIdx.x] = sum;
    }
}

__global__ void __launch_bounds__(WALK_THREADS) rows_kernel(Matrix partials, int64_t spans, Matrix tally) {
    const Place at = first_place(tally.cols);
    for (int64_t row = blockIdx.y; row < tally.rows; row += gridDim.y) {
        Floats sum = {};
        for (int64_t span = threadIdx.y; span < spans; span += blockDim.y) {
            sum = sum + unpack(load_pack<float>(partials, {row * spans + span, at.column, at.count}));
        }
        sum = sum_down_block(sum);
        if (threadIdx.y == 0) store_floats<float>(tally, {row, at.column, at.count}, sum);
    }
}

} // namespace

void cuda_router_tally(Launch *launch, const RouterTally *op) {
    const int64_t spans = ceil_div(op->row_tokens, SPAN), rows = op->tally.rows, columns = op->tally.cols;
    const Matrix partials = scratch_matrix(launch, rows * spans, columns, DTYPE_F32, PACK);
    launch_kernel(launch, spans_kernel, partials.rows, ROUTER_THREADS, 0, *op, spans, partials);

    constexpr int ACROSS = 4;
    const dim3 grid(ceil_div(columns, ACROSS * PACK), min_i64(rows, MOST_GRID_ROWS));
    launch_kernel(launch, rows_kernel, grid, dim3(ACROSS, WALK_THREADS / ACROSS), 0, partials, spans, op->tally);
}
