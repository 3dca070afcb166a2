/* The last kernel of the chunked scan under a scalar gate: dq, dk, d_beta and d_log_decay (scan_gradients.cuh).
 *
 * E, beta and the norms are numbers for each pair of tokens, so dP and dA are weighted with them, summed over all the
 * slices of a key head, and multiplied by the raw q and k only once. A pair's part in dy is its weight times q . k or
 * k . k: the same fp32 number is added at t and taken away at s. Sums over channels cross the warps through shared
 * memory, and the last warp finishes them while the others start on the next slice.
 * The sums fill the registers, so few warps are resident, and their latency limits the speed. Memory traffic, most of
 * it S and dS, would take two thirds of the time. */
#include "kernels/cuda/scan_feed.cuh"

namespace {

/* One slice's parts of d_beta and dy, by token. Those through dP and dA come with a head's last slice. */
template <int KEYS>
struct alignas(16) Parts {
    float reads[KEYS / SIDE][CHUNK];  /* through S: q dq + k dr */
    float writes[KEYS / SIDE][CHUNK]; /* through dS: k . dw */
    /* Through dP and dA, off the diagonal. For a token of block b, entries 0 to b are its q dq or k dr by block of s,
     * and the others its k . dw by block of t. */
    float pairs[2][BLOCKS + 1][CHUNK];
    float own[CHUNK];     /* k . dw through the diagonal of dP */
    float along_r[CHUNK]; /* R . dV; under the additive rule, v . dO for the skip */
    float beta[CHUNK];
    float across[KEYS / SIDE]; /* D S . dS */
    Chunk chunk;
    int head, slice;
};

/* The last warp has the fewest blocks of dP and dA. */
template <int KEYS>
__device__ __forceinline__ bool is_finisher() {
    return warp_index() == KEYS / SIDE - 1;
}

/* The finisher's sums of Parts over a head's slices. */
struct GateTotals {
    float reads[CHUNK], writes[CHUNK], across[WARP];
};

template <int KEYS, int FORM>
__device__ __forceinline__ void finish_slice(const Chunked &scan, const Parts<KEYS> &parts, GateTotals &total) {
    const int lane = lane_index();
    const bool first = parts.slice == 0, last = parts.slice + 1 == scan.slices;
    float dy[2], d_beta[2],
        dy_last = (first ? 0.0F : total.across[lane]) + (lane < KEYS / SIDE ? parts.across[lane] : 0.0F);
    total.across[lane] = dy_last;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int t = WARP * i + lane;
        float reads = first ? 0.0F : total.reads[t], writes = first ? 0.0F : total.writes[t];
#pragma unroll
        for (int w = 0; w < KEYS / SIDE; w++) {
            reads += parts.reads[w][t];
            writes += parts.writes[w][t];
        }
        total.reads[t] = reads;
        total.writes[t] = writes;
        if (!last) continue;
        dy_last += parts.beta[t] * writes;
#pragma unroll
        for (int entry = 0; entry <= BLOCKS; entry++) {
            const float part = parts.pairs[0][entry][t] + (FORM == ADDITIVE ? 0.0F : parts.pairs[1][entry][t]);
            reads += entry <= t / SIDE ? part : 0.0F;
            writes += entry <= t / SIDE ? 0.0F : part;
        }
        dy[i] = reads - parts.beta[t] * writes;
        d_beta[i] = writes + parts.own[t];
        if (FORM != ADDITIVE) d_beta[i] = beta_gradient(scan, parts.beta[t], d_beta[i], parts.along_r[t]);
        if (scan.skip_products && t < parts.chunk.length) {
            scan.skip_products[(int64_t)(parts.chunk.start + t) * scan.op.value_heads + parts.head] = parts.along_r[t];
        }
    }
    if (last) store_gate_gradients(scan, parts.chunk, parts.head, dy, dy_last, d_beta);
}

/* The warp's channels of a slice's S and dS. */
struct StateBlocks {
    Fragment s[SLICE / SIDE], ds[SLICE / SIDE];
};

/* Also leaves their part of dy_last in `parts`. */
template <typename T, int KEYS>
__device__ __forceinline__ StateBlocks load_states(SliceStage<T, KEYS> &stage, Parts<KEYS> &parts) {
    StateBlocks states;
    Sums across = {};
#pragma unroll
    for (int j = 0; j < SLICE / SIDE; j++) {
        states.s[j] = load_state_block<KEYS>(stage.in.states[0], j);
        states.ds[j] = load_state_block<KEYS>(stage.in.states[1], j);
        multiply_add<T>(across, states.s[j], as_b(states.ds[j]));
    }
    const float trace = trace_of(across);
    if (lane_index() == 0) parts.across[warp_index()] = stage.factors.decay * trace;
    return states;
}

/* Adds a slice's terms through S and dS. */
template <typename T, int KEYS, int FORM>
__device__ __forceinline__ void add_state_terms(SliceStage<T, KEYS> &stage, KeyStage<T, KEYS> &key, Parts<KEYS> &parts,
                                                const StateBlocks &states, Tile<T, SLICE> low_r, Sums (&dq)[BLOCKS],
                                                Sums (&dk)[BLOCKS]) {
    const Factors &factors = stage.factors;
    const int warp = warp_index();
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        Sums query = {}, read = {}, write = {};
#pragma unroll
        for (int j = 0; j < SLICE / SIDE; j++) {
            multiply_add<T>(query, states.s[j], load_b(stage.in.d_o.tile(), SIDE * i, SIDE * j));
            if (FORM != ADDITIVE) multiply_add<T>(read, states.s[j], load_b(stage.in.dv.tile(), SIDE * i, SIDE * j));
            multiply_add<T>(write, states.ds[j], load_b(stage.in.r.tile(), SIDE * i, SIDE * j));
            if (FORM != ADDITIVE) multiply_add<T>(write, states.ds[j], load_b(low_r, SIDE * i, SIDE * j));
        }
        const Sums q = to_sums<T>(own_channels(key.q, i)), k = to_sums<T>(own_channels(key.k, i));
        const Sums as_query = by_column(factors.query, i), as_read = by_column(factors.read, i);
        dq[i] = dq[i] + query * as_query;
        dk[i] = dk[i] + write * by_column(factors.written, i);
        Sums reads = add_rows(query * q) * as_query;
        if (FORM != ADDITIVE) {
            dk[i] = dk[i] - read * as_read;
            reads = reads - add_rows(read * k) * as_read;
        }
        store_column_sums(parts.reads[warp] + SIDE * i, reads, parts.writes[warp] + SIDE * i,
                          add_rows(write * k) * by_column(factors.write, i));
    }
}

/* Weights a head's block of dP or -dA, and adds it to `weights`. `products` is that of the raw q k^T or k k^T. */
template <int FORM, typename T, int KEYS>
__device__ __forceinline__ void add_pair_terms(SliceStage<T, KEYS> &stage, Parts<KEYS> &parts, const PairBlock &block,
                                               float scale, const Sums &gradient, const Sums &products, Sums &weights) {
    const Factors &factors = stage.factors;
    const Sums readers = (block.of_a ? -1.0F : scale) * by_row(block.of_a ? factors.k_norm : factors.q_norm, block.t);
    Sums weighted = gradient * readers * by_column(factors.k_norm, block.s) *
                    decay_between(by_row(factors.y, block.t), by_column(factors.y, block.s));
    Sums writes = weighted * products;
    if (block.t == block.s) {
#pragma unroll
        for (int i = 0; i < Sums::VALUES; i++) {
            const bool diagonal = sum_row(i) == sum_column(i), below = sum_column(i) < sum_row(i);
            const bool own = diagonal && !block.of_a;
            if (own) parts.own[SIDE * block.t + sum_row(i)] = writes[i];
            if (diagonal && block.of_a == (FORM != ADDITIVE)) parts.along_r[SIDE * block.t + sum_row(i)] = gradient[i];
            if (!below) writes[i] = 0;
            if (!below && !own) weighted[i] = 0;
        }
    }
    const Sums beta = by_column(factors.beta, block.s), reads = writes * beta;
    weights = weights + weighted * beta;
    float(*entries)[CHUNK] = parts.pairs[block.of_a];
    store_column_sums(entries[block.t + 1] + SIDE * block.s, add_rows(writes));
    float row_sum = fold(reads[0] + reads[1] + reads[4] + reads[5], reads[2] + reads[3] + reads[6] + reads[7], 2);
    row_sum += __shfl_xor_sync(ALL_LANES, row_sum, 1);
    if (threadIdx.x % 2 == 0) entries[block.s][SIDE * block.t + sum_row(threadIdx.x & 2)] = row_sum;
}

/* Adds the products of the weights, which are in stage.room, with the raw q and k. */
template <typename T, int KEYS, int FORM>
__device__ __forceinline__ void apply_weights(SliceStage<T, KEYS> &stage, KeyStage<T, KEYS> &key, Sums (&dq)[BLOCKS],
                                              Sums (&dk)[BLOCKS]) {
    const Tile<T, CHUNK> dp = stage.room.dp.tile(), da = stage.room.da.tile();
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
            const Corner low = low_corner(t, s);
            multiply_add<T>(dq[t], k[s], load_b(dp, low.row, low.column));
            multiply_add<T>(dk[t], k[s], load_b(da, SIDE * t, SIDE * s));
            multiply_add<T>(dk[s], k[t], load_b_transposed(da, SIDE * s, SIDE * t));
        }
    }
}

/* A warp's sums for one item. */
template <int KEYS, int FORM>
struct ItemSums {
    static constexpr int TURNS = PAIR_BLOCKS<KEYS, FORM>;
    Sums dq[BLOCKS], dk[BLOCKS], weights[TURNS];
    Sums products[TURNS]; /* kept from head to head only by the additive rule, which has the registers */
};

template <typename T, int KEYS, int FORM>
__device__ __forceinline__ void add_head(Feed<T, KEYS, FORM, Parts<KEYS>> &feed, const ItemWalk &item, int member,
                                         GateTotals &total, ItemSums<KEYS, FORM> &sums) {
    constexpr int TURNS = PAIR_BLOCKS<KEYS, FORM>;
    const Chunked &scan = feed.scan;
    KeyStage<T, KEYS> &key = feed.stages(item.count).key;
    const int head = item.key_head * scan.members + member;
    Sums pairs[TURNS] = {};
#pragma unroll 1
    for (int slice = 0; slice < scan.slices; slice++) {
        auto &taken = feed.take();
        Parts<KEYS> &parts = taken.extra;
        if (is_finisher<KEYS>() && feed.slices_taken > 1) {
            finish_slice<KEYS, FORM>(scan, feed.stages(feed.slices_taken).extra, total);
        }
        if (!feed.ahead) __syncthreads(); /* those parts lie where these will */
        if (threadIdx.x < CHUNK) parts.beta[threadIdx.x] = taken.slice.factors.beta[threadIdx.x];
        if (threadIdx.x == 0) {
            parts.chunk = taken.slice.chunk;
            parts.head = head;
            parts.slice = slice;
        }
        const StateBlocks states = load_states(taken.slice, parts);
        const Tile<T, SLICE> low_r = feed.take_low_residuals(head, slice);
        add_state_terms<T, KEYS, FORM>(taken.slice, key, parts, states, low_r, sums.dq, sums.dk);
        add_value_pairs<FORM>(pairs, taken.slice, low_r);
    }
    auto &taken = feed.stages(feed.slices_taken - 1);
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        const PairBlock block = pair_block<KEYS, FORM>(turn);
        if (!block.exists) continue;
        Sums products = {};
        if (FORM != ADDITIVE || member == 0) {
            add_pairs(products, block, block.of_a ? key.k.tile() : key.q.tile(), key.k.tile());
            if (FORM == ADDITIVE) sums.products[turn] = products;
        }
        add_pair_terms<FORM>(taken.slice, taken.extra, block, scan.op.scale, pairs[turn],
                             FORM == ADDITIVE ? sums.products[turn] : products, sums.weights[turn]);
    }
}

template <typename T, int KEYS, int FORM>
__global__ void __launch_bounds__(2 * KEYS, 1) gradients(const Chunked scan, int ahead) {
    __shared__ GateTotals total;
    const Scan &op = scan.op;
    Feed<T, KEYS, FORM, Parts<KEYS>> feed(scan, ahead);
    for (ItemWalk item(op); item.exists(); item.advance(op)) {
        ItemSums<KEYS, FORM> sums = {};
#pragma unroll 1
        for (int member = 0; member < scan.members; member++) add_head(feed, item, member, total, sums);
        SliceStage<T, KEYS> &stage = feed.stages(feed.slices_taken - 1).slice;
        KeyStage<T, KEYS> &key = feed.stages(item.count).key;
        __syncthreads();
#pragma unroll
        for (int turn = 0; turn < PAIR_BLOCKS<KEYS, FORM>; turn++) {
            const PairBlock block = pair_block<KEYS, FORM>(turn);
            if (block.exists) store_pairs<FORM>(stage, block, sums.weights[turn]);
        }
        __syncthreads();
        apply_weights<T, KEYS, FORM>(stage, key, sums.dq, sums.dk);
        store_key_gradients(scan, stage, key, item.key_head, sums.dq, sums.dk, false);
    }
    if (is_finisher<KEYS>() && feed.slices_taken > 0) {
        finish_slice<KEYS, FORM>(scan, feed.stages(feed.slices_taken - 1).extra, total);
    }
}

} // namespace

void scalar_gradients(Launch *launch, const Chunked &scan) {
    dispatch_keys(scan.op, [&](auto element, auto keys) {
        using T = decltype(element);
        constexpr int KEYS = PANEL_OF<decltype(keys)::value>;
        const auto kernel =
            form_of(scan.op) == ADDITIVE ? gradients<T, KEYS, ADDITIVE> : gradients<T, KEYS, SCALAR_DELTA>;
        launch_gradients<T, KEYS, Parts<KEYS>>(launch, kernel, scan);
    });
}
