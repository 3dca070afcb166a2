/* Between tokens and places: the lists that the grouped products read, and the sum of each token's terms. */
#include "kernels/cuda/experts.cuh"

namespace {

constexpr int THREADS = 256, TERMS_IN_FLIGHT = 4;

/* By a block, with a thread for each expert. */
__device__ __forceinline__ void cut_runs(const Groups &groups) {
    int used = 0;
    for (int first_expert = 0; first_expert < groups.experts; first_expert += THREADS) {
        const int expert = first_expert + threadIdx.x;
        const int first = groups.starts[min(expert, groups.experts)],
                  end = groups.starts[min(expert + 1, groups.experts)];
        const int own = (end - first + TILE_ROWS - 1) / TILE_ROWS, within_warp = warp_running_sum(own);
        const int of_warp = gather_warps(__shfl_sync(ALL_LANES, within_warp, WARP - 1), 0);
        const int in_earlier_warps = warp_sum(threadIdx.x % WARP < threadIdx.x / WARP ? of_warp : 0);
        Run *runs = groups.runs + used + in_earlier_warps + within_warp - own;
        for (int i = 0; i < own; i++)
            runs[i] = {expert, first + i * TILE_ROWS, min(TILE_ROWS, end - first - i * TILE_ROWS)};
        used += warp_sum(of_warp);
    }
    for (int64_t i = used + threadIdx.x; i < groups.most_runs; i += THREADS) groups.runs[i] = {};
}

__global__ void __launch_bounds__(THREADS) places_kernel(Experts op, Places places) {
    if (blockIdx.x == 0) cut_runs(places.groups);
    const int64_t place = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (place >= op.starts[op.experts]) return;
    const int32_t pair = op.pair_at[place];
    places.token_at[place] = pair / op.top_k;
    places.weight_at[place] = op.weights[pair];
}

template <typename T>
__global__ void __launch_bounds__(WALK_THREADS)
    sum_terms_kernel(const int32_t *place_of, int top_k, Matrix terms, Matrix base, Matrix y) {
    for (Place at = first_place(y.cols); at.row < y.rows; at.row += row_step()) {
        Floats sum = unpack(load_pack<T>(base, at));
        for (int first = 0; first < top_k; first += TERMS_IN_FLIGHT) {
            Pack<T> packs[TERMS_IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < TERMS_IN_FLIGHT; i++) {
                const int32_t place = first + i < top_k ? place_of[at.row * top_k + first + i] : -1;
                const bool exists = place >= 0 && at.count > 0;
                packs[i] = exists ? load_aligned_pack(element_at<T>(terms, place, at.column)) : Pack<T>{};
            }
#pragma unroll
            for (int i = 0; i < TERMS_IN_FLIGHT; i++) sum = sum + unpack(packs[i]);
        }
        store_floats<T>(y, at, sum);
    }
}

} // namespace

Places find_places(Launch *launch, const Experts &op) {
    const int64_t pairs = op.x.rows * op.top_k, runs = most_runs(pairs, op.experts);
    const Groups groups = {op.experts, op.starts, scratch_array<Run>(launch, runs), runs};
    const Places places = {groups, scratch_array<int32_t>(launch, pairs), scratch_array<float>(launch, pairs)};
    launch_kernel(launch, places_kernel, ceil_div(pairs, THREADS), THREADS, 0, op, places);
    return places;
}

Matrix place_rows(Launch *launch, const Experts &op, int64_t columns, DType dtype) {
    return scratch_matrix(launch, op.x.rows * op.top_k, columns, dtype, PACK);
}

Middle middle_of(Launch *launch, const Experts &op, const Places &places, bool wanted) {
    Middle middle = {op.function, clamp_or_infinity(op.clamp), op.gated, places.weight_at, op.hidden, {}};
    middle.hidden.cols = op.w1.rows / op.experts;
    middle.weighted.cols = op.w2.cols;
    if (wanted) middle.weighted = place_rows(launch, op, op.w2.cols, op.x.dtype);
    return middle;
}

void sum_terms(Launch *launch, const Experts &op, Matrix terms, Matrix base, Matrix y) {
    const Walk walk = walk_once(y.rows, y.cols);
    dispatch_dtype(y.dtype, [&](auto element) {
        launch_kernel(launch, sum_terms_kernel<decltype(element)>, walk.grid, walk.block, 0, op.place_of, op.top_k,
                      terms, base, y);
    });
}
