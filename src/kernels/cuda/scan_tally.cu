/* A scan's statistics. Blocks take tokens in turn and share every state; a second kernel adds up what they found. */
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/operands/scan.h"

namespace {

constexpr int THREADS = 256, RESIDENT_BLOCKS = 4;

/* partials: [SCAN_SUMS, blocks] */
__global__ void __launch_bounds__(THREADS) partial_tally_kernel(ScanTally op, double *partials) {
    double sums[SCAN_SUMS] = {};
    for (int64_t t = blockIdx.x; t < op.borders.tokens; t += gridDim.x) {
        if (!op.is_real[t]) continue;
        const float *log_decay = static_cast<const float *>(matrix_row(op.log_decay, t));
        float decays = 0.0F;
        for (int64_t j = threadIdx.x; j < op.log_decay.cols; j += THREADS) decays += expf(log_decay[j]);
        sums[SUM_DECAYS] += decays;
        if (threadIdx.x == 0) sums[SUM_TOKENS]++;
    }
    const int64_t thread = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    for (int d = 0; d < op.borders.counts->documents; d++) {
        const int slot = op.borders.documents[d].slot;
        if (slot < 0) continue;
        const float *state = op.states + slot * op.state_elements;
        for (int64_t i = thread; i < op.state_elements; i += gridDim.x * THREADS) {
            sums[SUM_STATE_SQUARES] += (double)state[i] * state[i];
        }
        if (thread == 0) sums[SUM_STATES]++;
    }
    sums[SUM_DECAYS] /= (double)op.log_decay.cols;
    sums[SUM_STATE_SQUARES] /= (double)op.state_elements;
#pragma unroll
    for (int i = 0; i < SCAN_SUMS; i++) {
        const double sum = block_sum(sums[i]);
        if (threadIdx.x == 0) partials[i * gridDim.x + blockIdx.x] = sum;
    }
}

/* A block for each sum. */
__global__ void __launch_bounds__(THREADS) add_tallies_kernel(const double *partials, int count, double *sums) {
    double sum = 0.0;
    for (int i = threadIdx.x; i < count; i += THREADS) sum += partials[blockIdx.x * count + i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums[blockIdx.x] += sum;
}

} // namespace

void cuda_scan_tally(Launch *launch, const ScanTally *op) {
    const int blocks = (int)min_i64(op->borders.tokens, cuda_device(launch)->multiprocessors * RESIDENT_BLOCKS);
    double *partials = scratch_array<double>(launch, (int64_t)SCAN_SUMS * blocks);
    launch_kernel(launch, partial_tally_kernel, blocks, THREADS, 0, *op, partials);
    launch_kernel(launch, add_tallies_kernel, (int)SCAN_SUMS, THREADS, 0, partials, blocks, op->sums);
}
