/* A counting sort, which keeps the order of each expert's pairs. A warp walks a chunk of the pairs in order and counts
 * them by expert. A pair's place is then its expert's start, plus that expert's pairs in earlier chunks, plus those
 * before it in its own. */
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/operands/experts.h"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP, SHORTEST_CHUNK = 512;

struct Chunks {
    int64_t count, length;
    int32_t *pairs_of; /* [count, E]: an expert's pairs in the chunk, and later, in the chunks before it */
};

/* Leaves in place_of how many pairs of the same chunk and expert come earlier. */
__global__ void __launch_bounds__(THREADS) count_kernel(SortPairs op, Chunks chunks) {
    const int lane = threadIdx.x % WARP;
    const int64_t chunk = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (chunk >= chunks.count) return;
    int32_t *counts = chunks.pairs_of + chunk * op.experts;
    for (int e = lane; e < op.experts; e += WARP) counts[e] = 0;
    const int64_t end = min_i64(op.pairs, (chunk + 1) * chunks.length);
    for (int64_t first = chunk * chunks.length; first < end; first += WARP) {
        const int expert = first + lane < end ? op.chosen[first + lane] : NO_EXPERT;
        __syncwarp();
        const int earlier = expert == NO_EXPERT ? 0 : counts[expert];
        const unsigned alike = __match_any_sync(ALL_LANES, expert);
        __syncwarp();
        if (expert == NO_EXPERT) continue;
        op.place_of[first + lane] = earlier + __popc(alike & ((1U << lane) - 1));
        if (alike >> lane == 1) counts[expert] = earlier + __popc(alike);
    }
}

/* By a warp: replaces each of `count` values, `stride` apart, by the sum of those before it. Returns the sum of all. */
__device__ __forceinline__ int sum_earlier(int32_t *values, int64_t count, int64_t stride) {
    int total = 0;
    for (int64_t first = 0; first < count; first += WARP) {
        const int64_t i = first + threadIdx.x % WARP;
        const int own = i < count ? values[i * stride] : 0, through = total + warp_running_sum(own);
        if (i < count) values[i * stride] = through - own;
        total = __shfl_sync(ALL_LANES, through, WARP - 1);
    }
    return total;
}

/* Leaves in `starts` each expert's count. */
__global__ void __launch_bounds__(THREADS) chunks_kernel(SortPairs op, Chunks chunks) {
    const int expert = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (expert >= op.experts) return;
    const int pairs = sum_earlier(chunks.pairs_of + expert, chunks.count, op.experts);
    if (threadIdx.x % WARP != 0) return;
    op.starts[expert] = pairs;
    if (op.load) op.load[expert] += pairs;
}

__global__ void starts_kernel(SortPairs op) {
    const int pairs = sum_earlier(op.starts, op.experts, 1);
    if (threadIdx.x == 0) op.starts[op.experts] = pairs;
}

__global__ void __launch_bounds__(THREADS) place_kernel(SortPairs op, Chunks chunks) {
    const int64_t pair = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (pair >= op.pairs) return;
    if (pair >= op.starts[op.experts]) op.pair_at[pair] = -1;
    const int expert = op.chosen[pair];
    if (expert == NO_EXPERT) {
        op.place_of[pair] = -1;
        return;
    }
    const int32_t in_earlier_chunks = chunks.pairs_of[pair / chunks.length * op.experts + expert];
    const int32_t place = op.starts[expert] + in_earlier_chunks + op.place_of[pair];
    op.place_of[pair] = place;
    op.pair_at[place] = (int32_t)pair;
}

} // namespace

void cuda_sort_pairs(Launch *launch, const SortPairs *op) {
    Chunks chunks = {};
    chunks.length = max_i64(SHORTEST_CHUNK, round_up(op->experts, WARP)); /* so the counts do not outgrow the pairs */
    chunks.count = ceil_div(op->pairs, chunks.length);
    chunks.pairs_of = scratch_array<int32_t>(launch, chunks.count * op->experts);
    launch_kernel(launch, count_kernel, ceil_div(chunks.count, WARPS), THREADS, 0, *op, chunks);
    launch_kernel(launch, chunks_kernel, ceil_div(op->experts, WARPS), THREADS, 0, *op, chunks);
    launch_kernel(launch, starts_kernel, 1, WARP, 0, *op);
    launch_kernel(launch, place_kernel, ceil_div(op->pairs, THREADS), THREADS, 0, *op, chunks);
}
