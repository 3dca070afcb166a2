/* A warp's tools in scan_channel_gradients.cuh, and the pairs of tokens within a block whose decay is steep.
 *
 * For those, y = n + f with a whole n, and q 2^f, k 2^f and w 2^-f are rounded once. What is left of E is a power of
 * two, 2^(n_t - n_s), which is split at a token between s and t as in scan_prepare.cu and multiplies those operands
 * exactly. That takes four times the products of a gentle block. */
#pragma once

#include "kernels/cuda/scan_gradients.cuh"

template <int KEYS>
struct alignas(16) ChannelParts {
    float own[CHUNK], along_r[CHUNK]; /* the diagonal of dP, and R . dV */
    float k_dw[KEYS / SIDE][CHUNK];   /* by warp */
};

template <typename T, int KEYS>
using ChannelStages = Stages<T, KEYS, ChannelParts<KEYS>>;

__device__ __forceinline__ Sums power_of_two(const Sums &x) {
    return make_sums([&](int i) { return exp2_approx(x[i]); });
}

/* Value `value` of the lane at place `place` among the four that share this one's rows. */
__device__ __forceinline__ float from_place(float value, int place) {
    return __shfl_sync(ALL_LANES, value, place, 4);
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

/* The warp's channels of one block's q and k, normalised, and what made them so. */
template <typename T, int KEYS>
struct BlockKeys {
    KeyStage<T, KEYS> &key;
    const Factors &factors;
    float scale;
    int block;

    __device__ __forceinline__ Sums q_factor() const {
        return scale * by_column(factors.q_norm, block);
    }
    __device__ __forceinline__ Sums k_factor() const {
        return by_column(factors.k_norm, block);
    }
    __device__ __forceinline__ Sums beta() const {
        return by_column(factors.beta, block);
    }
    __device__ __forceinline__ Sums q() const {
        return to_sums<T>(own_channels(key.q, block)) * q_factor();
    }
    __device__ __forceinline__ Sums k() const {
        return to_sums<T>(own_channels(key.k, block)) * k_factor();
    }
};

/* q and k of one block, times a decay. */
template <typename T>
struct Readers {
    Fragment q, k;

    __device__ __forceinline__ Readers times(const Fragment &powers) const {
        return {::times<T>(q, powers), ::times<T>(k, powers)};
    }
};

/* w of one block, likewise. */
template <typename T>
struct Written {
    Fragment high, low;

    static __device__ __forceinline__ Written of(const Sums &w) {
        return {to_fragment<T>(w), low_part<T>(w)};
    }
    __device__ __forceinline__ Written times(const Fragment &powers) const {
        return {::times<T>(high, powers), ::times<T>(low, powers)};
    }
    __device__ __forceinline__ Sums whole() const {
        return to_sums<T>(high) + to_sums<T>(low);
    }
};

/* A block of dP, of its low part and of dA, below their diagonals. */
struct Pairs {
    Fragment dp, low_dp, da;
};

template <typename T, int KEYS>
__device__ __forceinline__ Pairs pairs_over_s(SliceStage<T, KEYS> &stage, int t, int s) {
    const Tile<T, CHUNK> dp = stage.room.dp.tile(), da = stage.room.da.tile();
    const Corner low = low_corner(t, s);
    return {load_b(dp, SIDE * t, SIDE * s), load_b(dp, low.row, low.column), load_b(da, SIDE * t, SIDE * s)};
}

template <typename T, int KEYS>
__device__ __forceinline__ Pairs pairs_over_t(SliceStage<T, KEYS> &stage, int t, int s) {
    const Tile<T, CHUNK> dp = stage.room.dp.tile(), da = stage.room.da.tile();
    const Corner low = low_corner(t, s);
    return {load_b_transposed(dp, SIDE * s, SIDE * t), load_b_transposed(dp, low.column, low.row),
            load_b_transposed(da, SIDE * s, SIDE * t)};
}

template <typename T>
__device__ __forceinline__ void add_reads(Sums &dq, Sums &d_read, const Written<T> &w, const Pairs &over_s) {
    multiply_add<T>(dq, w.high, over_s.dp);
    multiply_add<T>(d_read, w.high, over_s.da);
    multiply_add<T>(dq, w.high, over_s.low_dp);
    multiply_add<T>(d_read, w.low, over_s.da);
    multiply_add<T>(dq, w.low, over_s.dp);
}

template <typename T>
__device__ __forceinline__ void add_writes(Sums &d_write, const Readers<T> &readers, const Pairs &over_t) {
    multiply_add<T>(d_write, readers.q, over_t.dp);
    multiply_add<T>(d_write, readers.q, over_t.low_dp);
    multiply_add<T>(d_write, readers.k, over_t.da);
}

/* Gradients of one block's rounded Readers and Written. */
struct BlockGradients {
    Sums dq, d_read, d_write;

    template <typename T>
    __device__ __forceinline__ Sums dy(const Readers<T> &readers, const Written<T> &w) const {
        return to_sums<T>(readers.q) * dq + to_sums<T>(readers.k) * d_read - w.whole() * d_write;
    }
};

/* Adding this rounds to a whole number, and differences of such sums are exact. */
constexpr float ROUNDER = 12582912.0F;

__device__ __forceinline__ Sums shifted_whole(const Sums &y) {
    return make_sums([&](int i) { return y[i] + ROUNDER; });
}

__device__ __forceinline__ Sums fraction(const Sums &y) {
    return make_sums([&](int i) { return y[i] - (y[i] + ROUNDER - ROUNDER); });
}

template <typename Keep>
__device__ __forceinline__ Pairs masked_pairs(const Pairs &pairs, Keep keep) {
    return {masked(pairs.dp, keep), masked(pairs.low_dp, keep), masked(pairs.da, keep)};
}

template <typename T>
struct SteepBlock {
    Sums n;
    Readers<T> readers;
    Written<T> written;
    Pairs over_s, over_t;

    /* Adds the terms of the pairs that lie in opposite halves of an aligned run of 2 * HALF tokens. */
    template <int HALF>
    __device__ __forceinline__ void add_halves(BlockGradients &total) const {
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
        const Fragment rounded = to_fragment<T>(powers);
        const auto opposite = [](unsigned one, unsigned other) { return (one ^ other) / HALF == 1; };
        BlockGradients own = {};
        add_reads(own.dq, own.d_read, written.times(rounded), masked_pairs(over_s, opposite));
        add_writes(own.d_write, readers.times(rounded), masked_pairs(over_t, opposite));
        total = {total.dq + own.dq * powers, total.d_read + own.d_read * powers, total.d_write + own.d_write * powers};
    }
};

/* Adds the pairs within each block to the gradients of the raw q and k, to the warp's k . dw, and to d_log_decay. Their
 * terms of dy sum to zero over a block. */
template <typename T, int KEYS>
__device__ __forceinline__ void add_steep_pairs(const Chunked &scan, ChannelStages<T, KEYS> &taken,
                                                KeyStage<T, KEYS> &key, int head, Sums (&dq)[BLOCKS],
                                                Sums (&dk)[BLOCKS]) {
    SliceStage<T, KEYS> &stage = taken.slice;
#pragma unroll 1
    for (int block = 0; SIDE * block < stage.chunk.length; block++) {
        const BlockKeys<T, KEYS> keys = {key, stage.factors, scan.op.scale, block};
        const Sums y = load_y(stage, block), up = power_of_two(fraction(y)), down = power_of_two(-1.0F * fraction(y));
        const SteepBlock<T> steep = {shifted_whole(y),
                                     {to_fragment<T>(keys.q() * up), to_fragment<T>(keys.k() * up)},
                                     Written<T>::of(keys.k() * keys.beta() * down),
                                     pairs_over_s(stage, block, block),
                                     pairs_over_t(stage, block, block)};
        const Sums earlier = load_channels(scan, scan.op.d_log_decay, stage.chunk, head, block);
        BlockGradients own = {};
        steep.template add_halves<1>(own);
        steep.template add_halves<2>(own);
        steep.template add_halves<4>(own);
        steep.template add_halves<8>(own);

        Sums dy = own.dy(steep.readers, steep.written);
        float later[2] = {};
        run_sums<true>(dy, later);
        store_channels(scan, scan.op.d_log_decay, stage.chunk, head, block, earlier + dy);
        const Sums d_write = own.d_write * down;
        store_column_sums(taken.extra.k_dw[warp_index()] + SIDE * block, add_rows(keys.k() * d_write), true);
        const Sums own_dq = own.dq * up * keys.q_factor();
        const Sums own_dk = (own.d_read * up + keys.beta() * d_write) * keys.k_factor();
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            if (i != block) continue;
            dq[i] = dq[i] + own_dq;
            dk[i] = dk[i] + own_dk;
        }
    }
}
