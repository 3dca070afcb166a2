/* The indexer's choice. One wave of blocks walks the tokens, so scores exist for only as many tokens as there are
 * blocks. A thread scores an entry; the block finds the lowest chosen score bit by bit; a warp lists. Not tuned. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/series.h"

namespace {

constexpr int MOST_THREADS = 256, RESIDENT_BLOCKS = 4, HEADS_AT_ONCE = 8;

template <typename T>
__device__ float entry_score(const SelectEntries &op, int64_t t, const T *key) {
    const int size = (int)op.keys.rows.cols, heads = (int)op.weights.cols;
    float score = 0;
    for (int first = 0; first < heads; first += HEADS_AT_ONCE) {
        float products[HEADS_AT_ONCE] = {};
        for (int column = 0; column < size; column += PACK) {
            const Floats part = load_floats(key + column, size - column);
#pragma unroll
            for (int i = 0; i < HEADS_AT_ONCE; i++) {
                if (first + i >= heads) continue;
                products[i] +=
                    total(part * load_floats(element_at<T>(op.q, t, (first + i) * size + column), size - column));
            }
        }
#pragma unroll
        for (int i = 0; i < HEADS_AT_ONCE; i++) {
            if (first + i < heads) score += to_float(*element_at<T>(op.weights, t, first + i)) * fmaxf(products[i], 0);
        }
    }
    return score;
}

__device__ int count_above(const uint32_t *ranks, int count, uint32_t bound) {
    int above = 0;
    for (int w = threadIdx.x; w < count; w += blockDim.x) above += ranks[w] > bound;
    return block_sum(above);
}

/* Lists the entries above `lowest`, and the first `ties` of those equal to it. For one warp. */
__device__ void list_chosen(const uint32_t *ranks, int count, uint32_t lowest, int ties, int32_t *chosen) {
    const unsigned earlier_lanes = (1U << threadIdx.x) - 1;
    for (int first = 0; first < count; first += WARP) {
        const int w = first + threadIdx.x;
        const bool tied = w < count && ranks[w] == lowest;
        const unsigned tied_lanes = __ballot_sync(ALL_LANES, tied);
        const bool taken = tied ? __popc(tied_lanes & earlier_lanes) < ties : w < count && ranks[w] > lowest;
        const unsigned taken_lanes = __ballot_sync(ALL_LANES, taken);
        if (taken) chosen[__popc(taken_lanes & earlier_lanes)] = w;
        ties -= __popc(tied_lanes);
        chosen += __popc(taken_lanes);
    }
}

template <typename T>
__global__ void __launch_bounds__(MOST_THREADS) select_kernel(SelectEntries op, uint32_t *all_ranks, int64_t capacity) {
    uint32_t *ranks = all_ranks + blockIdx.x * capacity;
    for (int64_t t = blockIdx.x; t < op.borders.tokens; t += gridDim.x) {
        const Document document = document_at(&op.borders, t);
        const int visible = (place_of(&document, t) + 1) / op.keys.ratio;
        int32_t *chosen = op.chosen + t * op.count;
        if (visible <= op.count) {
            for (int i = threadIdx.x; i < op.count; i += blockDim.x) chosen[i] = i < visible ? i : 0;
            continue;
        }
        __syncthreads(); /* the previous token's list */
        for (int w = threadIdx.x; w < visible; w += blockDim.x) {
            const T *key = static_cast<const T *>(series_item(&op.keys, &document, w));
            ranks[w] = ordered_bits(__float_as_uint(entry_score(op, t, key)));
        }
        uint32_t lowest = 0;
        for (uint32_t bit = 1U << 31; bit > 0; bit >>= 1) {
            if (count_above(ranks, visible, lowest + bit - 1) >= op.count) lowest += bit;
        }
        const int ties = op.count - count_above(ranks, visible, lowest);
        if (threadIdx.x < WARP) list_chosen(ranks, visible, lowest, ties, chosen);
    }
}

} // namespace

void cuda_select_entries(Launch *launch, const SelectEntries *op) {
    const int64_t capacity = max_i64(1, series_most_items(&op->keys, &op->borders));
    const int64_t blocks = min_i64(op->borders.tokens, cuda_device(launch)->multiprocessors * RESIDENT_BLOCKS);
    const int64_t threads = min_i64(MOST_THREADS, round_up(capacity, WARP));
    uint32_t *ranks = scratch_array<uint32_t>(launch, blocks * capacity);
    dispatch_dtype(op->q.dtype, [&](auto element) {
        launch_kernel(launch, select_kernel<decltype(element)>, blocks, threads, 0, *op, ranks, capacity);
    });
}
