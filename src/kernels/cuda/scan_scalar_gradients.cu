/* The last kernel of the chunked scan under a scalar gate: dq, dk, d_beta and d_log_decay (scan_gradients.cuh).
 *
 * E, beta and the norms are numbers for each pair of tokens, so dP and dA are weighted with them, summed over all the
 * slices of a key head, and multiplied by the raw q and k only once. A pair's part in dy is its weight times q . k or
 * k . k: the same fp32 number is added at t and taken away at s. Sums over channels cross the warps through shared
 * memory, and the last warp finishes them while the others start on the next slice.
 * Memory traffic limits the speed, and most of it is S and dS. */
#include "kernels/cuda/scan_gradients.cuh"

namespace {

/* One slice's parts of d_beta and dy, by token. */
template <int KEYS>
struct alignas(16) Parts {
    float reads[KEYS / SIDE][CHUNK];  /* through S: q dq + k dr */
    float writes[KEYS / SIDE][CHUNK]; /* through dS: k . dw */
    /* Through dP and dA, off the diagonal. For a token of block b, entries 0 to b are its q dq or k dr by block of s,
     * and the others its k . dw by block of t. */
    float pairs[2][BLOCKS + 1][CHUNK];
    float own[CHUNK], skip[CHUNK]; /* through the diagonal of dP: k . dw, and the diagonal itself */
    float beta[CHUNK];
    float across[KEYS / SIDE]; /* D S . dS */
    Chunk chunk;
    int head, slice;
};

/* The last warp's sums over a head's slices, two tokens to a lane. */
struct GateGradients {
    float log_decay[2], beta[2], skip[2];
};

template <int KEYS, int FORM>
__device__ __forceinline__ void finish_slice(const Chunked &scan, const Parts<KEYS> &parts, GateGradients &total) {
    const int lane = lane_index();
    if (parts.slice == 0) total = {};
    float dy[2], dy_last = lane < KEYS / SIDE ? parts.across[lane] : 0.0F;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int t = WARP * i + lane;
        float reads = 0, state_writes = 0, pair_writes = 0;
#pragma unroll
        for (int w = 0; w < KEYS / SIDE; w++) {
            reads += parts.reads[w][t];
            state_writes += parts.writes[w][t];
        }
#pragma unroll
        for (int entry = 0; entry <= BLOCKS; entry++) {
            const float part = parts.pairs[0][entry][t] + (FORM == ADDITIVE ? 0.0F : parts.pairs[1][entry][t]);
            reads += entry <= t / SIDE ? part : 0.0F;
            pair_writes += entry <= t / SIDE ? 0.0F : part;
        }
        dy[i] = reads - parts.beta[t] * (state_writes + pair_writes);
        dy_last += parts.beta[t] * state_writes;
        total.beta[i] += state_writes + pair_writes + parts.own[t];
        total.skip[i] += parts.skip[t];
    }
    dy_last = warp_sum(dy_last);
#pragma unroll
    for (int i = 1; i >= 0; i--) {
#pragma unroll
        for (int distance = 1; distance < WARP; distance *= 2) {
            const float later = __shfl_down_sync(ALL_LANES, dy[i], distance);
            if (lane + distance < WARP) dy[i] += later;
        }
        total.log_decay[i] += dy[i] + dy_last;
        dy_last += __shfl_sync(ALL_LANES, dy[i], 0);

        const Scan &op = scan.op;
        const int64_t token = parts.chunk.start + WARP * i + lane;
        if (parts.slice + 1 < slice_count(op) || WARP * i + lane >= parts.chunk.length) continue;
        *element_at<float>(op.d_log_decay, token, parts.head) = total.log_decay[i];
        *element_at<float>(op.d_beta, token, parts.head) = total.beta[i];
        if (scan.skip_products) scan.skip_products[token * op.value_heads + parts.head] = total.skip[i];
    }
}

/* Adds a slice's terms through S and dS. */
template <typename T, int KEYS, int FORM>
__device__ __forceinline__ void add_state_terms(SliceStage<T, KEYS> &stage, KeyStage<T, KEYS> &key, Parts<KEYS> &parts,
                                                Sums (&dq)[BLOCKS], Sums (&dk)[BLOCKS]) {
    const Factors &factors = stage.factors;
    const int warp = warp_index();
    Fragment s[SLICE / SIDE], ds[SLICE / SIDE];
    Sums across = {};
#pragma unroll
    for (int j = 0; j < SLICE / SIDE; j++) {
        s[j] = load_state_block<KEYS>(stage.states[0], j);
        ds[j] = load_state_block<KEYS>(stage.states[1], j);
        multiply_add<T>(across, s[j], as_b(ds[j]));
    }
    float trace = 0;
#pragma unroll
    for (int i : {0, 1, 6, 7}) trace += sum_row(i) == sum_column(i) ? across[i] : 0.0F;
    trace = warp_sum(trace);
    if (lane_index() == 0) parts.across[warp] = factors.decay[0] * trace;

#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        Sums query = {}, read = {}, write = {};
#pragma unroll
        for (int j = 0; j < SLICE / SIDE; j++) {
            multiply_add<T>(query, s[j], load_b(stage.values.d_o.tile(), SIDE * i, SIDE * j));
            if (FORM != ADDITIVE) multiply_add<T>(read, s[j], load_b(stage.values.dv.tile(), SIDE * i, SIDE * j));
            multiply_add<T>(write, ds[j], load_b(stage.values.r.tile(), SIDE * i, SIDE * j));
        }
        const Sums k = to_sums<T>(own_channels(key.k, i));
        query = query * by_column(factors.query, i);
        write = write * by_column(factors.write, i);
        dq[i] = dq[i] + query;
        dk[i] = dk[i] + write * by_column(factors.beta, i);
        Sums reads = query * to_sums<T>(own_channels(key.q, i));
        if (FORM != ADDITIVE) {
            read = read * by_column(factors.read, i);
            dk[i] = dk[i] - read;
            reads = reads - read * k;
        }
        store_column_sums(parts.reads[warp] + SIDE * i, reads, parts.writes[warp] + SIDE * i, write * k);
    }
}

/* Adds a slice's weighted block of dP or dA to `weights`. `products` is that block of the raw q k^T or k k^T. */
template <typename T, int KEYS>
__device__ __forceinline__ void add_pair_terms(SliceStage<T, KEYS> &stage, Parts<KEYS> &parts, const PairBlock &block,
                                               float scale, const Sums &products, Sums &weights) {
    const Factors &factors = stage.factors;
    Sums gradient = {};
    add_value_pairs(gradient, block, stage);
    const Sums readers = (block.of_a ? -1.0F : scale) * by_row(block.of_a ? factors.k_norm : factors.q_norm, block.t);
    Sums weighted = gradient * readers * by_column(factors.k_norm, block.s) *
                    decay_between(by_row(factors.y, block.t), by_column(factors.y, block.s));
    Sums writes = weighted * products;
    if (block.t == block.s) {
#pragma unroll
        for (int i = 0; i < Sums::VALUES; i++) {
            const bool own = !block.of_a && sum_row(i) == sum_column(i), below = sum_column(i) < sum_row(i);
            if (own) parts.own[SIDE * block.t + sum_row(i)] = writes[i];
            if (own) parts.skip[SIDE * block.t + sum_row(i)] = gradient[i];
            if (!below) writes[i] = 0;
            if (!below && !own) weighted[i] = 0;
        }
    }
    const Sums beta = by_column(factors.beta, block.s), reads = writes * beta;
    weights = weights + weighted * beta;
    float(*entries)[CHUNK] = parts.pairs[block.of_a];
    store_column_sums(entries[block.t + 1] + SIDE * block.s, writes);
    float row_sum = fold(reads[0] + reads[1] + reads[4] + reads[5], reads[2] + reads[3] + reads[6] + reads[7], 2);
    row_sum += __shfl_xor_sync(ALL_LANES, row_sum, 1);
    if (threadIdx.x % 2 == 0) entries[block.s][SIDE * block.t + sum_row(threadIdx.x & 2)] = row_sum;
}

/* Adds the products of the weights, which are in stage.pairs, with the raw q and k. */
template <typename T, int KEYS, int FORM>
__device__ __forceinline__ void apply_weights(SliceStage<T, KEYS> &stage, KeyStage<T, KEYS> &key, Sums (&dq)[BLOCKS],
                                              Sums (&dk)[BLOCKS]) {
    const Tile<T, CHUNK> dp = stage.pairs.dp.tile(), da = stage.pairs.da.tile();
    Fragment k[BLOCKS];
#pragma unroll
    for (int t = 0; t < BLOCKS; t++) {
        const Fragment q = own_channels(key.q, t);
        k[t] = own_channels(key.k, t);
#pragma unroll
        for (int s = 0; s <= t; s++) {
            multiply_add<T>(dq[t], k[s], load_b(dp, SIDE * t, SIDE * s));
            multiply_add<T>(dk[s], q, load_b_transposed(dp, SIDE * s, SIDE * t));
            if (FORM == ADDITIVE) continue;
            multiply_add<T>(dk[t], k[s], load_b(da, SIDE * t, SIDE * s));
            multiply_add<T>(dk[s], k[t], load_b_transposed(da, SIDE * s, SIDE * t));
        }
    }
}

template <typename T, int KEYS, int FORM>
__global__ void __launch_bounds__(2 * KEYS, 1) gradients(const Chunked scan, int ahead) {
    constexpr int TURNS = PAIR_BLOCKS<KEYS, FORM>;
    const Scan &op = scan.op;
    const bool finisher = warp_index() == KEYS / SIDE - 1;
    Feed<T, KEYS, FORM, Parts<KEYS>> feed(scan, ahead);
    GateGradients total = {};

    for (ItemWalk item(op); item.exists(); item.advance(op)) {
        KeyStage<T, KEYS> &key = feed.stages(item.count).key;
        Sums dq[BLOCKS] = {}, dk[BLOCKS] = {}, products[TURNS] = {}, weights[TURNS] = {};
        for (int member = 0; member < scan.members; member++) {
            for (int slice = 0; slice < slice_count(op); slice++) {
                auto &taken = feed.take();
                Parts<KEYS> &parts = taken.extra;
                if (finisher && feed.slices_taken > 1) {
                    finish_slice<KEYS, FORM>(scan, feed.stages(feed.slices_taken).extra, total);
                }
                if (!ahead) __syncthreads(); /* those parts lie where these will */
                if (threadIdx.x < CHUNK) parts.beta[threadIdx.x] = taken.slice.factors.beta[threadIdx.x];
                if (threadIdx.x == 0) {
                    parts.chunk = taken.slice.chunk;
                    parts.head = item.key_head * scan.members + member;
                    parts.slice = slice;
                }
                add_state_terms<T, KEYS, FORM>(taken.slice, key, parts, dq, dk);
#pragma unroll
                for (int turn = 0; turn < TURNS; turn++) {
                    const PairBlock block = pair_block<KEYS, FORM>(turn);
                    if (!block.exists) continue;
                    if (member == 0 && slice == 0) {
                        add_pairs(products[turn], block, block.of_a ? key.k.tile() : key.q.tile(), key.k.tile());
                    }
                    add_pair_terms(taken.slice, parts, block, op.scale, products[turn], weights[turn]);
                }
            }
        }
        SliceStage<T, KEYS> &stage = feed.stages(feed.slices_taken - 1).slice;
        __syncthreads();
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const PairBlock block = pair_block<KEYS, FORM>(turn);
            if (block.exists) store_pairs(stage, block, weights[turn]);
        }
        __syncthreads();
        apply_weights<T, KEYS, FORM>(stage, key, dq, dk);
        store_key_gradients(op, stage, key, item.key_head, dq, dk, false);
    }
    if (finisher && feed.slices_taken > 0) {
        finish_slice<KEYS, FORM>(scan, feed.stages(feed.slices_taken - 1).extra, total);
    }
}

} // namespace

void scalar_gradients(Launch *launch, const Chunked &scan) {
    dispatch_keys(scan.op, [&](auto element, auto keys) {
        using T = decltype(element);
        constexpr int KEYS = decltype(keys)::value;
        const auto kernel =
            form_of(scan.op) == ADDITIVE ? gradients<T, KEYS, ADDITIVE> : gradients<T, KEYS, SCALAR_DELTA>;
        launch_gradients<T, KEYS, Parts<KEYS>>(launch, kernel, scan);
    });
}
