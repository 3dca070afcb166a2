/* The last kernel of the chunked scan under the delta rule's scalar gate, on wgmma. Its terms and roundings are those
 * of scan_scalar_gradients.cu.
 *
 * One block stays on each multiprocessor. Its first warpgroup feeds it (scan_hopper_feed.cuh), the second finds dP and
 * dq, and the third dA and dk. Their sums are [token, channel], so a token's sums stay within four lanes. Memory
 * traffic would take 70% of an H200's time; the rest is the chain from R to dk, of which only one runs at a time. */
#include "kernels/cuda/scan_hopper_feed.cuh"

namespace {

constexpr int FEED_REGISTERS = 144, QUERY_REGISTERS = 176, KEY_REGISTERS = 184;

using Channels = Sums[KEY_BLOCKS];

/* Starts c = (the sum of rows) S^T, or the same with dS. */
template <typename T, typename... More>
__device__ __forceinline__ void start_state_product(Channels &c, const uint32_t *state, const KeyPanels<T> &rows,
                                                    const More &...more) {
#pragma unroll
    for (int block = 0; block < HEAD_SLICES * SLICE / SIDE; block++) {
        const uint64_t b = describe_state(state, block);
        Wgmma<HOPPER_KEYS>::from_shared<T, false, true>(c, describe(rows).bits(SIDE * block), b, block > 0);
        (Wgmma<HOPPER_KEYS>::from_shared<T, false, true>(c, describe(more).bits(SIDE * block), b, true), ...);
    }
}

/* pairs = values R^T, and products = readers k^T. It is a warpgroup's last use of the values. */
template <typename T>
__device__ __forceinline__ void find_pairs(GradientShared<T> &shared, const KeyPanels<T> &values,
                                           const KeyPanels<T> &readers, const KeyPanels<T> &k, Sums (&pairs)[BLOCKS],
                                           Sums (&products)[BLOCKS]) {
    wgmma_fence();
    start_pairs(pairs, values, shared.r, shared.low_r);
    wgmma_commit();
    start_product<HOPPER_KEYS>(products, describe(readers), describe(k), false);
    wgmma_commit();
    wgmma_wait<1>();
    barrier_arrive(VALUES_READ, GRADIENT_THREADS);
    wgmma_wait<0>();
    settle(pairs);
    settle(products);
}

/* The warp's tokens of a block of channels. */
template <typename T>
__device__ __forceinline__ Sums own_tokens(KeyPanels<T> &rows, int block) {
    return to_sums<T>(load_a(rows.panel(block / BLOCKS), SIDE * own_block(), SIDE * (block % BLOCKS)));
}

/* Sums whose every column has the sums of x's rows. */
__device__ __forceinline__ Sums row_sums(const Sums &x) {
    const float low = warp_sum(x[0] + x[1] + x[4] + x[5], 4), high = warp_sum(x[2] + x[3] + x[6] + x[7], 4);
    return {{{low, low, high, high}, {low, low, high, high}}};
}

/* Writes a column of `x`, by token. */
__device__ __forceinline__ void store_by_row(float *values, const Sums &x) {
    if (threadIdx.x % 2 == 0) values[SIDE * own_block() + sum_row(threadIdx.x & 2)] = threadIdx.x & 2 ? x[2] : x[0];
}

/* Adds x y to `partial`, in a column of its own for each lane. */
__device__ __forceinline__ void add_products(Sums &partial, const Sums &x, const Sums &y) {
#pragma unroll
    for (int i = 0; i < Sums::VALUES; i++) partial[i % 4] += x[i] * y[i];
}

/* Turns dP or -dA into the weights of the raw q and k, and writes its GateParts. `products` is that of the raw q k^T or
 * k k^T. */
template <bool OF_A>
__device__ __forceinline__ void weigh_pairs(Sums (&pairs)[BLOCKS], const Sums (&products)[BLOCKS],
                                            const Factors &factors, float scale, GateParts &parts) {
    const int t = own_block();
    const Sums readers = (OF_A ? -1.0F : scale) * by_row(OF_A ? factors.k_norm : factors.q_norm, t);
    const Sums own_y = by_row(factors.y, t);
    Sums reads = {};
#pragma unroll
    for (int s = 0; s < BLOCKS; s++) {
        Sums weighted =
            pairs[s] * readers * by_column(factors.k_norm, s) * decay_between(own_y, by_column(factors.y, s));
        Sums writes = weighted * products[s];
#pragma unroll
        for (int i = 0; i < Sums::VALUES; i++) {
            const int later = SIDE * (t - s) + sum_row(i) - sum_column(i);
            const bool may_be_diagonal = i / 2 % 2 == i / 4;
            if (may_be_diagonal && later == 0)
                parts.diagonals[OF_A][SIDE * t + sum_row(i)] = OF_A ? pairs[s][i] : writes[i];
            if (later <= 0) writes[i] = 0;
            if (later < (OF_A ? 1 : 0)) weighted[i] = 0;
        }
        const Sums beta = by_column(factors.beta, s);
        add_products(reads, writes, beta);
        pairs[s] = weighted * beta;
        store_column_sums(parts.pair_writes[OF_A][t] + SIDE * s, add_rows(writes));
    }
    store_by_row(parts.pair_reads[OF_A], row_sums(reads));
}

template <typename T>
__device__ __forceinline__ void share_weights(Square<T> &tile, const Fragment (&weights)[BLOCKS]) {
#pragma unroll
    for (int s = 0; s < BLOCKS; s++) store_a(tile.panel(0), SIDE * own_block(), SIDE * s, weights[s]);
    fence_async_proxy();
}

/* Writes the warp's rows of op.dq or op.dk. `gradient` is that of `raw` with its norm held fixed; what passes through
 * the norm takes away its part along `raw`, whose tile is then the way out. */
template <typename T>
__device__ __forceinline__ void store_gradient(const Scan &op, const Matrix &m, const Item &item,
                                               const Channels &gradient, KeyPanels<T> &raw, const float *norms) {
    Sums partial = {};
#pragma unroll
    for (int j = 0; j < KEY_BLOCKS; j++) add_products(partial, gradient[j], own_tokens(raw, j));
    const Sums norm = by_row(norms, own_block());
    const Sums along = (op.normalise_qk ? 1.0F : 0.0F) * norm * norm * row_sums(partial);
    Fragment rounded[KEY_BLOCKS];
#pragma unroll
    for (int j = 0; j < KEY_BLOCKS; j++) rounded[j] = to_fragment<T>(gradient[j] - along * own_tokens(raw, j));

    barrier_sync(KEYS_READ, 2 * WARPGROUP);
#pragma unroll
    for (int j = 0; j < KEY_BLOCKS; j++)
        store_a(raw.panel(j / BLOCKS), SIDE * own_block(), SIDE * (j % BLOCKS), rounded[j]);
    __syncwarp();
    constexpr int ACROSS = HOPPER_KEYS / PACK;
    const ChunkRows<T> destination = head_rows<T>(m, item.chunk, item.key_head, HOPPER_KEYS);
    const int first = SIDE * own_block() + lane_index() / ACROSS, column = lane_index() % ACROSS * PACK;
#pragma unroll
    for (int row = 0; row < SIDE; row += WARP / ACROSS) {
        const int t = first + row;
        const Pack<T> pack = load_aligned_pack(raw.panel(column / PANEL_COLUMNS).at(t, column % PANEL_COLUMNS));
        if (t < item.chunk.length) store_aligned_pack(destination.at(t, column), pack);
    }
}

/* Where a warpgroup's sums over the earlier value heads of a key head wait. */
struct Totals {
    float4 halves[2 * KEY_BLOCKS][WARPGROUP];
};

/* A block has them for dq and for dk, and for each chunk of a job. */
constexpr int BLOCK_TOTALS = 2 * PairWalk::MOST_CHUNKS;

__device__ __forceinline__ unsigned first_total(int of_k) {
    return BLOCK_TOTALS * blockIdx.x + PairWalk::MOST_CHUNKS * of_k;
}

/* Adds the item to its key head's sums. True if they are now whole, and in `gradient`. */
__device__ __forceinline__ bool add_member(const Chunked &scan, const Item &item, Totals *totals, Channels &gradient) {
    const auto own = [&](int half) { return &totals[item.place].halves[half][threadIdx.x % WARPGROUP]; };
    if (__any_sync(ALL_LANES, item.member > 0)) {
#pragma unroll
        for (int j = 0; j < KEY_BLOCKS; j++) {
            const float4 low = *own(2 * j), high = *own(2 * j + 1);
            gradient[j] = gradient[j] + Sums{{{low.x, low.y, low.z, low.w}, {high.x, high.y, high.z, high.w}}};
        }
    }
    if (__any_sync(ALL_LANES, item.member + 1 == scan.members)) return true;
#pragma unroll
    for (int half = 0; half < 2 * KEY_BLOCKS; half++) {
        const float *values = gradient[half / 2].halves[half % 2];
        *own(half) = make_float4(values[0], values[1], values[2], values[3]);
    }
    return false;
}

template <typename T>
__device__ __forceinline__ void query_gradients(const Chunked &scan, GradientShared<T> &shared, Totals *totals,
                                                unsigned turn) {
    const Scan &op = scan.op;
    KeyPanels<T> &q = shared.q[turn % 2], &k = shared.k[turn % 2];
    const Factors &factors = shared.scaling[turn % 2].factors;
    Channels dq;
    Sums pairs[BLOCKS], products[BLOCKS];
    shared.await(turn);
    wgmma_fence();
    start_state_product(dq, shared.states[0], shared.d_o);
    wgmma_commit();
    wgmma_wait<0>();
    settle(dq);
    const Sums as_query = by_row(factors.query, own_block());
    Sums reads = {};
#pragma unroll
    for (int j = 0; j < KEY_BLOCKS; j++) {
        dq[j] = dq[j] * as_query;
        add_products(reads, dq[j], own_tokens(q, j));
    }
    settle(dq);
    reads = row_sums(reads);

    barrier_sync(RESIDUALS_FOUND, GRADIENT_THREADS);
    store_by_row(shared.parts.state_reads[0], reads);
    find_pairs(shared, shared.d_o, q, k, pairs, products);
    weigh_pairs<false>(pairs, products, factors, op.scale, shared.parts);
    Fragment weights[BLOCKS], low[BLOCKS];
#pragma unroll
    for (int s = 0; s < BLOCKS; s++) low[s] = low_part<T>(pairs[s]);
    settle(low);
    round_operand<T>(weights, [&](int s) { return pairs[s]; });
    share_weights(shared.weights[0], weights);
    wgmma_fence();
    start_product(dq, weights, describe<true>(k), true);
    start_product(dq, low, describe<true>(k), true);
    wgmma_commit();
    barrier_sync(WEIGHTS_SHARED, GRADIENT_THREADS);
    wgmma_wait<0>();
    settle(dq);
    const Item &item = shared.items[turn % 2];
    if (add_member(scan, item, totals, dq)) store_gradient(op, op.dq, item, dq, q, factors.q_norm);
}

/* Finds dk through S and dS. */
template <typename T>
__device__ __forceinline__ void find_key_state_terms(GradientShared<T> &shared, unsigned turn, Channels &dk) {
    KeyPanels<T> &k = shared.k[turn % 2];
    const Factors &factors = shared.scaling[turn % 2].factors;
    Channels d_read;
    shared.await(turn);
    wgmma_fence();
    start_state_product(d_read, shared.states[0], shared.dv);
    wgmma_commit();
    barrier_sync(RESIDUALS_FOUND, GRADIENT_THREADS);
    start_state_product(dk, shared.states[1], shared.r, shared.low_r);
    wgmma_commit();
    wgmma_wait<0>();
    settle(d_read);
    settle(dk);
    const Sums as_read = -1.0F * by_row(factors.read, own_block()), as_written = by_row(factors.written, own_block());
    Sums reads = {}, writes = {};
#pragma unroll
    for (int j = 0; j < KEY_BLOCKS; j++) {
        const Sums keys = own_tokens(k, j);
        add_products(reads, d_read[j], keys);
        add_products(writes, dk[j], keys);
        dk[j] = dk[j] * as_written + d_read[j] * as_read;
    }
    settle(dk);
    store_by_row(shared.parts.state_writes, row_sums(writes) * by_row(factors.write, own_block()));
    store_by_row(shared.parts.state_reads[1], row_sums(reads) * as_read);
}

template <typename T>
__device__ __forceinline__ void key_gradients(const Chunked &scan, GradientShared<T> &shared, Totals *totals,
                                              unsigned turn) {
    const Scan &op = scan.op;
    KeyPanels<T> &q = shared.q[turn % 2], &k = shared.k[turn % 2];
    const Factors &factors = shared.scaling[turn % 2].factors;
    Channels dk;
    Sums pairs[BLOCKS], products[BLOCKS];
    find_key_state_terms(shared, turn, dk);
    /* Adding zeros keeps the compiler from putting off dk's terms, whose registers are needed now. */
    wgmma_fence();
    wgmma(dk, Fragment{}, describe<true>(k), 0);
    find_pairs(shared, shared.dv, k, k, pairs, products);
    settle(dk);
    weigh_pairs<true>(pairs, products, factors, op.scale, shared.parts);
    Fragment weights[BLOCKS];
    round_operand<T>(weights, [&](int s) { return pairs[s]; });
    share_weights(shared.weights[1], weights);
    barrier_sync(WEIGHTS_SHARED, GRADIENT_THREADS);
    wgmma_fence();
    start_product(dk, weights, describe<true>(k), true);
    start_product<CHUNK>(dk, describe<true>(shared.weights[0]), describe<true>(q), true);
    start_product<CHUNK>(dk, describe<true>(shared.weights[1]), describe<true>(k), true);
    wgmma_commit();
    wgmma_wait<0>();
    settle(dk);
    const Item &item = shared.items[turn % 2];
    if (add_member(scan, item, totals, dk)) store_gradient(op, op.dk, item, dk, k, factors.k_norm);
}

template <typename T, typename Work>
__device__ __forceinline__ void each_item(GradientShared<T> &shared, Work work) {
    barrier_sync(WEIGHTS_SHARED, GRADIENT_THREADS);
    for (unsigned turn = 0; __any_sync(ALL_LANES, shared.items[turn % 2].chunk.length > 0); turn++) work(turn);
}

template <typename T>
__global__ void __launch_bounds__(GRADIENT_THREADS, 1)
    hopper_gradients_kernel(const Chunked scan, const __grid_constant__ GradientMaps maps, Totals *totals) {
    if constexpr (HOPPER_CODE) {
        auto &shared = swizzled_shared<GradientShared<T>>();
        if (threadIdx.x == 0) {
            for (Mbarrier &landed : shared.keys_landed) landed.start(1);
            shared.values_landed.start(2);
        }
        fence_async_proxy();
        __syncthreads();
        const int group = warpgroup_index();
        if (group == 0) {
            lower_registers<FEED_REGISTERS>();
            feed_items(scan, shared, maps);
        } else if (group == 1) {
            raise_registers<QUERY_REGISTERS>();
            each_item(shared, [&](unsigned turn) { query_gradients(scan, shared, totals + first_total(0), turn); });
        } else {
            raise_registers<KEY_REGISTERS>();
            each_item(shared, [&](unsigned turn) { key_gradients(scan, shared, totals + first_total(1), turn); });
        }
    }
}

} // namespace

void hopper_gradients(Launch *launch, const Chunked &scan) {
    const Scan &op = scan.op;
    if (scan_has_channel_gate(&op)) return hopper_channel_gradients(launch, scan);
    const auto map = [&](const Matrix &m) { return panels_map(launch, m, CHUNK, HOPPER_KEYS); };
    const GradientMaps maps = {map(op.q), map(op.k), map(op.v), map(op.d_o), map(op.dv)};
    const int blocks = cuda_device(launch)->multiprocessors;
    Totals *totals = scratch_array<Totals>(launch, scan.members > 1 ? blocks * BLOCK_TOTALS : 0);
    dispatch_half_dtype(op.v.dtype, [&](auto element) {
        using T = decltype(element);
        static_assert(sizeof(GradientShared<T>) <= HOPPER_SHARED_LIMIT);
        launch_kernel(launch, hopper_gradients_kernel<T>, blocks, GRADIENT_THREADS, sizeof(GradientShared<T>), scan,
                      maps, totals);
    });
}
