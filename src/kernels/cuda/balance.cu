/* The auxiliary losses of a router. A tally is small, so one block takes it, with a thread for each expert. */
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/operands/experts.h"

namespace {

constexpr int THREADS = 512;

__device__ __forceinline__ float over_count(float x, float count) {
    return count > 0.0F ? x / count : 0.0F;
}

__device__ __forceinline__ float column_total(const Matrix &tally, int column) {
    float sum = 0.0F;
    for (int64_t r = threadIdx.x; r < tally.rows; r += THREADS) sum += *element_at<float>(tally, r, column);
    return block_sum(sum);
}

/* Updates one expert's history, writes its column of `pull`, and adds its part of the three balance terms. */
__device__ __forceinline__ void balance_expert(const Balance &op, int e, float tokens, float batches,
                                               float (&gains)[ROUTER_TERMS]) {
    const int experts = (int)op.pull.cols - 1;
    const float factor = (float)experts / (float)op.top_k;
    float count = 0.0F, probability = 0.0F;
    for (int64_t r = 0; r < op.tally.rows; r++) {
        const float *row = element_at<float>(op.tally, r);
        count += row[e];
        probability += row[experts + e];
        gains[TERM_ROW_BALANCE] += factor * over_count(row[e], row[2 * experts + TALLY_TOKENS]) * row[experts + e];
    }
    op.history[e] += count;
    const float mean_count = over_count(op.history[e], batches);
    gains[TERM_BALANCE] += factor * over_count(count, tokens) * probability;
    gains[TERM_GLOBAL_BALANCE] += factor * over_count(mean_count, tokens) * probability;

    const float *a = op.coefficients;
    const float common = over_count(a[TERM_BALANCE] * count + a[TERM_GLOBAL_BALANCE] * mean_count, tokens);
    for (int64_t r = 0; r < op.tally.rows; r++) {
        const float *row = element_at<float>(op.tally, r);
        const float own = a[TERM_ROW_BALANCE] * over_count(row[e], row[2 * experts + TALLY_TOKENS]);
        *element_at<float>(op.pull, r, e) = over_count(*op.scale * factor, tokens) * (common + own);
    }
}

__global__ void __launch_bounds__(THREADS) balance_kernel(Balance op) {
    const int experts = (int)op.pull.cols - 1;
    const float tokens = column_total(op.tally, 2 * experts + TALLY_TOKENS);
    const float batches = op.history[experts] + (tokens > 0.0F ? 1.0F : 0.0F);
    float gains[ROUTER_TERMS] = {};
    for (int e = threadIdx.x; e < experts; e += THREADS) balance_expert(op, e, tokens, batches, gains);
    for (int64_t r = threadIdx.x; r < op.tally.rows; r += THREADS) {
        const float *extras = element_at<float>(op.tally, r, 2 * experts);
        gains[TERM_Z_LOSS] += extras[TALLY_Z_LOSS];
        gains[TERM_ENTROPY] += extras[TALLY_ENTROPY];
        gains[TERM_TOKENS] += extras[TALLY_TOKENS];
        *element_at<float>(op.pull, r, experts) = over_count(*op.scale * op.coefficients[TERM_Z_LOSS], tokens);
    }
#pragma unroll
    for (int term = 0; term < ROUTER_TERMS; term++) {
        const float gain = block_sum(gains[term]);
        if (threadIdx.x == 0) op.terms[term] += gain;
    }
    if (threadIdx.x == 0) op.history[experts] = batches;
}

} // namespace

void cuda_balance(Launch *launch, const Balance *op) {
    launch_kernel(launch, balance_kernel, 1, THREADS, 0, *op);
}
