/* The last kernel of the chunked scan under a channel gate: dq, dk, d_beta and d_log_decay (scan_gradients.cuh).
 *
 * Channels do not mix, so once dP and dA are in shared memory a warp works alone, in its registers. It writes
 * y = n + f with a whole n, and rounds q 2^f, k 2^f and w 2^-f (with a low part) once. What is left of E is a power of
 * two, 2^(n_t - n_s), which is split at a token between s and t as in scan_prepare.cu and multiplies those operands
 * exactly. So every product sees the same roundings, and the terms of dy cancel as they should. A token's reading of
 * its own write has no decay, and is added last. Value heads that share a key head add to dq and dk in memory, in
 * order. The element-wise arithmetic limits the speed. */
#include "kernels/cuda/scan_gradients.cuh"

namespace {

template <int KEYS>
struct alignas(16) Parts {
    float own[CHUNK], along_r[CHUNK]; /* the diagonal of dP, and R . dV */
    float k_dw[KEYS / SIDE][CHUNK];   /* by warp */
};

/* A warp's channels of one head's chunk. They start as S dO, S dV and dS R, and until the end of
 * finish_block become gradients of the rounded operands. */
struct Channels {
    Sums dq[BLOCKS], d_read[BLOCKS], d_write[BLOCKS];
    Fragment written[BLOCKS], low_written[BLOCKS]; /* w 2^-f */
    float d_log_decay[2]; /* of this lane's two channels: the sum of dy after the blocks that remain */
};

template <typename T>
__device__ __forceinline__ Sums whole_written(const Channels &own, int block) {
    return to_sums<T>(own.written[block]) + to_sums<T>(own.low_written[block]);
}

/* Adding this rounds to a whole number, and differences of such sums are exact. */
constexpr float ROUNDER = 12582912.0F;

__device__ __forceinline__ Sums shifted_whole(const Sums &y) {
    return make_sums([&](int i) { return y[i] + ROUNDER; });
}

__device__ __forceinline__ Sums fraction(const Sums &y) {
    return make_sums([&](int i) { return y[i] - (y[i] + ROUNDER - ROUNDER); });
}

__device__ __forceinline__ Sums power_of_two(const Sums &x) {
    return make_sums([&](int i) { return exp2_approx(x[i]); });
}

/* Value `value` of the lane at place `place` among the four that share this one's rows. */
__device__ __forceinline__ float from_place(float value, int place) {
    return __shfl_sync(ALL_LANES, value, place, 4);
}

/* Sums whose every column is the last of `x`. */
__device__ __forceinline__ Sums last_column(const Sums &x) {
    const float low = from_place(x[5], 3), high = from_place(x[7], 3);
    return {{{low, low, high, high}, {low, low, high, high}}};
}

/* Calls visit(value's index in a block, its element of `m`) for the warp's part of a block that is not padding. */
template <typename Visit>
__device__ __forceinline__ void each_gate(const Scan &op, const Matrix &m, const Chunk &chunk, int head, int block,
                                          Visit visit) {
    const ChunkRows<float> rows = head_rows<float>(m, chunk, head, op.key_dim);
    const int column = SIDE * warp_index() + sum_row(0);
#pragma unroll
    for (int i = 0; i < Sums::VALUES; i++) {
        const int t = SIDE * block + sum_column(i), further = i / 2 % 2 * 8;
        if (rows.has(t, column + further)) visit(i, rows.at(t, column)[further]);
    }
}

/* y waits in shared memory, since the registers are full. */
template <typename T, int KEYS>
__device__ __forceinline__ Sums load_y(const SliceStage<T, KEYS> &stage, int block) {
    const float4 low = stage.room.y[2 * block][threadIdx.x], high = stage.room.y[2 * block + 1][threadIdx.x];
    return {{{low.x, low.y, low.z, low.w}, {high.x, high.y, high.z, high.w}}};
}

template <typename T, int KEYS>
__device__ __forceinline__ void store_y(SliceStage<T, KEYS> &stage, int block, const Sums &y) {
    stage.room.y[2 * block][threadIdx.x] = make_float4(y[0], y[1], y[2], y[3]);
    stage.room.y[2 * block + 1][threadIdx.x] = make_float4(y[4], y[5], y[6], y[7]);
}

/* Replaces each row of `x` by its running sums, forward or backward, starting from and updating `carry`. */
template <bool BACKWARD>
__device__ __forceinline__ void run_sums(Sums &x, float (&carry)[2]) {
    const int place = BACKWARD ? 3 - lane_index() % 4 : lane_index() % 4;
#pragma unroll
    for (int step = 0; step < Sums::VALUES; step += 2) {
        const int first = BACKWARD ? Sums::VALUES - 1 - step : step, second = first ^ 1, row = first / 2 % 2;
        float sum = x[first] + x[second];
#pragma unroll
        for (int distance = 1; distance < 4; distance *= 2) {
            const float other =
                BACKWARD ? __shfl_down_sync(ALL_LANES, sum, distance) : __shfl_up_sync(ALL_LANES, sum, distance);
            if (place >= distance) sum += other;
        }
        sum += carry[row];
        x[first] = sum - x[second];
        x[second] = sum;
        carry[row] = from_place(sum, BACKWARD ? 0 : 3);
    }
}

/* Rounds w, and turns dS R into a gradient. `last` is y_last, and the diagonal of `across` has the row sums of S dS. */
template <typename T, int KEYS>
__device__ __forceinline__ void scale_state_terms(Channels &own, const Sums &across, const float (&last)[2],
                                                  SliceStage<T, KEYS> &stage, KeyStage<T, KEYS> &key) {
    const Factors &factors = stage.factors;
    Sums dy_last =
        make_sums([&](int j) { return sum_row(j) == sum_column(j) ? across[j] * exp2_approx(last[j / 2 % 2]) : 0.0F; });
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        if (SIDE * i >= stage.chunk.length) break;
        const Sums y = load_y(stage, i), f = fraction(y), n = y - f;
        const Sums to_end = make_sums([&](int j) { return exp2_approx(last[j / 2 % 2] - n[j]); });
        const Sums weights = by_column(factors.k_norm, i) * by_column(factors.beta, i);
        const Sums written = to_sums<T>(own_channels(key.k, i)) * weights * power_of_two(-1.0F * f);
        own.written[i] = to_fragment<T>(written);
        own.low_written[i] = low_part<T>(written);
        own.d_write[i] = own.d_write[i] * to_end;
        dy_last = dy_last + whole_written<T>(own, i) * own.d_write[i];
    }
    own.d_log_decay[0] = warp_sum(dy_last[0] + dy_last[1] + dy_last[4] + dy_last[5], 4);
    own.d_log_decay[1] = warp_sum(dy_last[2] + dy_last[3] + dy_last[6] + dy_last[7], 4);
}

/* A block of dP, of its low part and of dA. */
struct Pairs {
    Fragment dp, low_dp, da;
};

/* Those as operands for sums over s and over t. */
struct PairOperands {
    Pairs over_s, over_t;
};

template <typename T, int KEYS>
__device__ __forceinline__ PairOperands load_pairs(SliceStage<T, KEYS> &stage, int t, int s) {
    const Tile<T, CHUNK> dp = stage.room.dp.tile(), da = stage.room.da.tile();
    const Corner low = low_corner(t, s);
    return {{load_b(dp, SIDE * t, SIDE * s), load_b(dp, low.row, low.column), load_b(da, SIDE * t, SIDE * s)},
            {load_b_transposed(dp, SIDE * s, SIDE * t), load_b_transposed(dp, low.column, low.row),
             load_b_transposed(da, SIDE * s, SIDE * t)}};
}

template <typename Keep>
__device__ __forceinline__ Pairs masked_pairs(const Pairs &pairs, Keep keep) {
    return {masked(pairs.dp, keep), masked(pairs.low_dp, keep), masked(pairs.da, keep)};
}

/* q 2^f and k 2^f of one block. */
struct Readers {
    Fragment q, k;
};

/* Adds the terms of the pairs in blocks t and s, whose power of two is after * before. */
template <typename T>
__device__ __forceinline__ void exchange(Channels &own, const Readers &readers, const PairOperands &pairs, int t,
                                         const Sums &after, int s, const Sums &before) {
    const Fragment of_t = to_fragment<T>(after), of_s = to_fragment<T>(before), q = times<T>(readers.q, of_t);
    const Fragment written = times<T>(own.written[s], of_s), low_written = times<T>(own.low_written[s], of_s);
    Sums dq = {}, d_read = {}, d_write = {};
    multiply_add<T>(d_write, q, pairs.over_t.dp);
    multiply_add<T>(dq, written, pairs.over_s.dp);
    multiply_add<T>(d_read, written, pairs.over_s.da);
    multiply_add<T>(d_write, q, pairs.over_t.low_dp);
    multiply_add<T>(dq, written, pairs.over_s.low_dp);
    multiply_add<T>(d_read, low_written, pairs.over_s.da);
    multiply_add<T>(d_write, times<T>(readers.k, of_t), pairs.over_t.da);
    multiply_add<T>(dq, low_written, pairs.over_s.dp);
    own.dq[t] = own.dq[t] + dq * after;
    own.d_read[t] = own.d_read[t] + d_read * after;
    own.d_write[s] = own.d_write[s] + d_write * before;
}

/* Adds the terms of a block's pairs that lie in opposite halves of an aligned run of 2 * HALF tokens. */
template <typename T, int HALF>
__device__ __forceinline__ void exchange_halves(Channels &own, const Readers &readers, const PairOperands &pairs,
                                                int block, const Sums &n) {
    float splits[4]; /* for each pair of values, n at the end of the first half */
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int place = HALF == 2 ? lane_index() & 2 : HALF / 2 - 1;
        splits[i] = HALF == 1 ? n[2 * i] : HALF == 8 && i >= 2 ? splits[i - 2] : from_place(n[2 * i + 1], place);
    }
    const Sums powers = make_sums([&](int i) {
        if (HALF == 1 && i % 2 == 0) return 1.0F;
        return exp2_approx((sum_column(i) & HALF ? 1.0F : -1.0F) * (n[i] - splits[i / 2]));
    });
    const auto over_s = [](unsigned t, unsigned s) { return (t ^ s) / HALF == 1 && (t & HALF); };
    const auto over_t = [&](unsigned s, unsigned t) { return over_s(t, s); };
    const PairOperands kept = {masked_pairs(pairs.over_s, over_s), masked_pairs(pairs.over_t, over_t)};
    exchange<T>(own, readers, kept, block, powers, block, powers);
}

/* Adds the pairs whose t is in `block`, which completes it if the later blocks are done. Writes its d_log_decay and
 * the warp's k . dw, and leaves the gradients of the raw q and k in dq and d_read. */
template <typename T, int KEYS>
__device__ __forceinline__ void finish_block(const Scan &op, Stages<T, KEYS, Parts<KEYS>> &taken,
                                             KeyStage<T, KEYS> &key, int head, int block, Channels &own) {
    const Factors &factors = taken.slice.factors;
    const auto q_factor = [&] { return op.scale * by_column(factors.q_norm, block); };
    const auto q = [&] { return to_sums<T>(own_channels(key.q, block)) * q_factor(); };
    const auto k = [&] { return to_sums<T>(own_channels(key.k, block)) * by_column(factors.k_norm, block); };
    const Sums y = load_y(taken.slice, block), n = shifted_whole(y), raised = power_of_two(fraction(y));
    const Readers readers = {to_fragment<T>(q() * raised), to_fragment<T>(k() * raised)};

    const Sums from_start = power_of_two(y - fraction(y));
    own.dq[block] = own.dq[block] * from_start;
    own.d_read[block] = -1.0F * own.d_read[block] * from_start;

    const PairOperands within = load_pairs(taken.slice, block, block);
    exchange_halves<T, 1>(own, readers, within, block, n);
    exchange_halves<T, 2>(own, readers, within, block, n);
    exchange_halves<T, 4>(own, readers, within, block, n);
    exchange_halves<T, 8>(own, readers, within, block, n);
    if (block > 0) {
        const Sums split = last_column(shifted_whole(load_y(taken.slice, block - 1)));
        const Sums after = power_of_two(n - split);
#pragma unroll
        for (int s = 0; s < BLOCKS - 1; s++) {
            if (s >= block) continue;
            const Sums before = power_of_two(split - shifted_whole(load_y(taken.slice, s)));
            exchange<T>(own, readers, load_pairs(taken.slice, block, s), block, after, s, before);
        }
    }

    Sums dy = to_sums<T>(readers.q) * own.dq[block] + to_sums<T>(readers.k) * own.d_read[block] -
              whole_written<T>(own, block) * own.d_write[block];
    run_sums<true>(dy, own.d_log_decay);
    each_gate(op, op.d_log_decay, taken.slice.chunk, head, block, [&](int i, float &element) { element = dy[i]; });

    const Sums diagonal = by_column(taken.extra.own, block), beta = by_column(factors.beta, block), keys = k();
    const Sums f = fraction(load_y(taken.slice, block)), up = power_of_two(f);
    const Sums d_write = own.d_write[block] * power_of_two(-1.0F * f) + diagonal * q();
    store_column_sums(taken.extra.k_dw[warp_index()] + SIDE * block, add_rows(keys * d_write));
    own.dq[block] = (own.dq[block] * up + diagonal * beta * keys) * q_factor();
    own.d_read[block] = (own.d_read[block] * up + beta * d_write) * by_column(factors.k_norm, block);
}

/* Adds a slice's S dO, S dV, dS R and S dS^T. */
template <typename T, int KEYS>
__device__ __forceinline__ void add_state_products(Channels &own, Sums &across, SliceStage<T, KEYS> &stage) {
#pragma unroll
    for (int j = 0; j < SLICE / SIDE; j++) {
        const Fragment s = load_state_block<KEYS>(stage.in.states[0], j),
                       ds = load_state_block<KEYS>(stage.in.states[1], j);
        multiply_add<T>(across, s, as_b(ds));
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            multiply_add<T>(own.dq[i], s, load_b(stage.in.d_o.tile(), SIDE * i, SIDE * j));
            multiply_add<T>(own.d_read[i], s, load_b(stage.in.dv.tile(), SIDE * i, SIDE * j));
            multiply_add<T>(own.d_write[i], ds, load_b(stage.in.r.tile(), SIDE * i, SIDE * j));
        }
    }
}

/* Adds what the low part of R has of dS R. */
template <typename T, int KEYS>
__device__ __forceinline__ void add_low_products(Channels &own, SliceStage<T, KEYS> &stage, Tile<T, SLICE> low_r) {
#pragma unroll
    for (int j = 0; j < SLICE / SIDE; j++) {
        const Fragment ds = load_state_block<KEYS>(stage.in.states[1], j);
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) multiply_add<T>(own.d_write[i], ds, load_b(low_r, SIDE * i, SIDE * j));
    }
}

template <typename T, int KEYS>
__device__ __forceinline__ void share_pairs(Stages<T, KEYS, Parts<KEYS>> &taken, const PairBlock &block,
                                            const Sums &pairs) {
    store_pairs<CHANNEL_DELTA>(taken.slice, block, (block.of_a ? -1.0F : 1.0F) * pairs);
    if (block.t != block.s) return;
    float *diagonal = block.of_a ? taken.extra.along_r : taken.extra.own;
#pragma unroll
    for (int i : {0, 1, 6, 7}) {
        if (sum_row(i) == sum_column(i)) diagonal[SIDE * block.t + sum_row(i)] = pairs[i];
    }
}

template <typename T, int KEYS>
__device__ __forceinline__ void head_gradients(const Scan &op, Feed<T, KEYS, CHANNEL_DELTA, Parts<KEYS>> &feed,
                                               const ItemWalk &item, int member) {
    constexpr int TURNS = PAIR_BLOCKS<KEYS, CHANNEL_DELTA>;
    const int head = item.key_head * feed.scan.members + member;
    Channels own = {};
    Sums log_decay[BLOCKS] = {}, pairs[TURNS] = {}, across = {};
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        each_gate(op, op.log_decay, feed.upcoming(), head, i, [&](int j, float element) { log_decay[i][j] = element; });
    }
#pragma unroll 1
    for (int slice = 0; slice < feed.scan.slices; slice++) {
        SliceStage<T, KEYS> &stage = feed.take().slice;
        add_state_products(own, across, stage);
        const Tile<T, SLICE> low_r = feed.take_low_residuals(head, slice);
        add_low_products(own, stage, low_r);
        add_value_pairs<CHANNEL_DELTA>(pairs, stage, low_r);
    }
    auto &taken = feed.stages(feed.slices_taken - 1);
    KeyStage<T, KEYS> &key = feed.stages(item.count).key;
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        const PairBlock block = pair_block<KEYS, CHANNEL_DELTA>(turn);
        if (block.exists) share_pairs(taken, block, pairs[turn]);
    }
    float last[2] = {};
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        Sums y = make_sums([&](int j) { return base_two(log_decay[i][j]); });
        run_sums<false>(y, last);
        store_y(taken.slice, i, y);
    }
    __syncthreads();
    scale_state_terms(own, across, last, taken.slice, key);
#pragma unroll
    for (int block = BLOCKS - 1; block >= 0; block--) {
        if (SIDE * block < taken.slice.chunk.length) finish_block(op, taken, key, head, block, own);
    }
    store_key_gradients(op, taken.slice, key, item.key_head, own.dq, own.d_read, member > 0);

    const int t = (int)threadIdx.x;
    if (t >= taken.slice.chunk.length) return;
    float k_dw = 0;
#pragma unroll
    for (int w = 0; w < KEYS / SIDE; w++) k_dw += taken.extra.k_dw[w][t];
    *element_at<float>(op.d_beta, taken.slice.chunk.start + t, head) =
        beta_gradient(taken.slice.factors.beta[t], k_dw, taken.extra.along_r[t]);
}

template <typename T, int KEYS>
__global__ void __launch_bounds__(2 * KEYS, 1) gradients(const Chunked scan, int ahead) {
    Feed<T, KEYS, CHANNEL_DELTA, Parts<KEYS>> feed(scan, ahead);
    for (ItemWalk item(scan.op); item.exists(); item.advance(scan.op)) {
        for (int member = 0; member < scan.members; member++) head_gradients(scan.op, feed, item, member);
    }
}

} // namespace

void channel_gradients(Launch *launch, const Chunked &scan) {
    dispatch_keys(scan.op, [&](auto element, auto keys) {
        using T = decltype(element);
        constexpr int KEYS = decltype(keys)::value;
        launch_gradients<T, KEYS, Parts<KEYS>>(launch, gradients<T, KEYS>, scan);
    });
}
