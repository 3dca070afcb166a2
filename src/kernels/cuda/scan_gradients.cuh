/* What the two last kernels of the chunked scan share (scan_chunks.cuh). With S entering a chunk, dS leaving it,
 * dP = dO R^T for s <= t, and dA = -dV R^T for s < t, the gradients of q, of k as it reads, and of w are
 *     dq_t = exp(y_t) S dO_t + sum over s of dP_ts E_ts w_s
 *     dr_t = -exp(y_t) S dV_t + sum over s of dA_ts E_ts w_s
 *     dw_s = exp(y_last - y_s) dS R_s + sum over t of (dP_ts q_t + dA_ts k_t) E_ts
 *     dk = dr + beta dw      d_beta = k . dw      dy = q dq + k dr - w dw      dy_last += row sums of (the next S) dS
 * and d_log_decay_t is the sum of dy from t on. Most of dy cancels in that sum, so both kernels see to it that the
 * terms which cancel are rounded alike. Under the delta rule, R and dP have low parts.
 *
 * A warp holds 16 key channels of all the chunk's tokens, as sums of [channel, token]. Wide heads take a launch for
 * each panel: only d_beta, a scalar gate's dy and the norms (scan_norms.cu) join channels. */
#pragma once

#include "kernels/cuda/scan_chunks.cuh"

/* What a block reads for one slice, and after a barrier, room to finish a head or an item. */
template <typename T, int KEYS>
struct SliceStage {
    struct Inputs {
        ChunkTile<T, SLICE> d_o, dv, r;
        uint32_t states[2][KEYS * SLICE / 2]; /* S and dS */
    };
    struct Room {
        ChunkTile<T, CHUNK> dp, da; /* dP's low part fills blocks above their diagonals: see low_corner */
        union {
            float4 y[2 * BLOCKS][2 * KEYS]; /* of a channel gate: each thread's own values */
            ChunkTile<T, KEYS> staging[2];
        };
        float warp_along[2][KEYS / SIDE][CHUNK], along[2][CHUNK]; /* q . dq and k . dk */
    };
    union {
        Inputs in;
        Room room;
    };
    Factors factors;
    Chunk chunk;
};

template <typename T, int KEYS>
struct KeyStage {
    ChunkTile<T, KEYS> q, k;
};

/* `Extra` is what the kernel itself keeps for each slice. */
template <typename T, int KEYS, typename Extra>
struct Stages {
    SliceStage<T, KEYS> slice;
    KeyStage<T, KEYS> key;
    Extra extra;
};

/* A chunk's rows of a head's key channels, from the panel on. */
template <typename T>
__device__ __forceinline__ ChunkRows<T> panel_rows(const Chunked &scan, const Matrix &m, const Chunk &chunk, int head) {
    return head_rows<T>(m, chunk, head, scan.op.key_dim, PANEL_KEYS * scan.panel);
}

/* Calls visit(value's index in a block, its element of the fp32 `m`) for the warp's part of a block that is not
 * padding. */
template <typename Visit>
__device__ __forceinline__ void each_channel(const Chunked &scan, const Matrix &m, const Chunk &chunk, int head,
                                             int block, Visit visit) {
    const ChunkRows<float> rows = panel_rows<float>(scan, m, chunk, head);
    const int column = SIDE * warp_index() + sum_row(0);
#pragma unroll
    for (int i = 0; i < Sums::VALUES; i++) {
        const int t = SIDE * block + sum_column(i), further = i / 2 % 2 * 8;
        if (rows.has(t, column + further)) visit(i, rows.at(t, column)[further]);
    }
}

/* That part, with zeros for the padding. */
__device__ __forceinline__ Sums load_channels(const Chunked &scan, const Matrix &m, const Chunk &chunk, int head,
                                              int block) {
    Sums x = {};
    each_channel(scan, m, chunk, head, block, [&](int i, float element) { x[i] = element; });
    return x;
}

__device__ __forceinline__ void store_channels(const Chunked &scan, const Matrix &m, const Chunk &chunk, int head,
                                               int block, const Sums &x) {
    each_channel(scan, m, chunk, head, block, [&](int i, float &element) { element = x[i]; });
}

/* Writes the first panel's part of a token's sum over the channels, and adds a later one's. */
__device__ __forceinline__ void store_head_sum(const Chunked &scan, const Matrix &m, int token, int head, float part) {
    float &sum = *element_at<float>(m, token, head);
    sum = scan.panel > 0 ? sum + part : part;
}

/* The warp's channels of S or dS, as the a of a product over one block of a slice's columns. */
template <int KEYS>
__device__ __forceinline__ Fragment load_state_block(const uint32_t *words, int block) {
    const int lane = lane_index(), row = lane % 8 + (lane & 8) * 2 + (lane & 16) / 2; /* swaps the middle matrices */
    Fragment a;
    ldmatrix_x4_trans(a.words, words + (block * (KEYS / SIDE) + warp_index()) * FRAGMENT_WORDS + 4 * row);
    return a;
}

/* The blocks on and below the diagonals of dP and dA are dealt out to the warps: PAIR_BLOCKS to each. */
constexpr int TRIANGLE = BLOCKS * (BLOCKS + 1) / 2;

template <int KEYS, int FORM>
constexpr int PAIR_BLOCKS = ((FORM == ADDITIVE ? 1 : 2) * TRIANGLE + KEYS / SIDE - 1) / (KEYS / SIDE);

struct PairBlock {
    bool exists, of_a;
    int t, s;
};

template <int KEYS, int FORM>
__device__ __forceinline__ PairBlock pair_block(int turn) {
    constexpr unsigned COUNT = (FORM == ADDITIVE ? 1 : 2) * TRIANGLE, WARPS = KEYS / SIDE;
    constexpr unsigned T_OF = 0xffa94, S_OF = 0xe4910; /* two bits for each block of a triangle, row after row */
    /* The shuffle keeps the compiler from holding all that follows from this in registers, across the loops. */
    const unsigned index = turn * WARPS + uniform(warp_index()) % WARPS;
    const bool of_a = FORM != ADDITIVE && index >= TRIANGLE;
    const unsigned shift = 2 * (of_a ? index - TRIANGLE : index);
    return {index < COUNT, of_a, (int)(T_OF >> shift & 3), (int)(S_OF >> shift & 3)};
}

/* sums += a block of left (the sum of rights)^T. */
template <typename T, int COLUMNS, typename... Tiles>
__device__ __forceinline__ void add_pairs(Sums &sums, const PairBlock &block, Tile<T, COLUMNS> left, Tiles... rights) {
#pragma unroll
    for (int c = 0; c < COLUMNS; c += SIDE) {
        const Fragment a = load_a(left, SIDE * block.t, c);
        (multiply_add<T>(sums, a, load_b(rights, SIDE * block.s, c)), ...);
    }
}

/* Adds a slice's share to the warp's blocks of dP and -dA. */
template <int FORM, typename T, int KEYS, int TURNS>
__device__ __forceinline__ void add_value_pairs(Sums (&pairs)[TURNS], SliceStage<T, KEYS> &stage,
                                                Tile<T, SLICE> low_r) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        const PairBlock block = pair_block<KEYS, FORM>(turn);
        const Tile<T, SLICE> left = stage.in.d_o.tile().from(block.of_a ? CHUNK : 0); /* dv follows d_o */
        if (!block.exists) continue;
        if (FORM == ADDITIVE) {
            add_pairs(pairs[turn], block, left, stage.in.r.tile());
        } else {
            add_pairs(pairs[turn], block, left, stage.in.r.tile(), low_r);
        }
    }
}

struct Corner {
    int row, column;
};

/* Where block (t, s) of dP's low part lies in room.dp, which runs on into room.da. */
__device__ __forceinline__ Corner low_corner(int t, int s) {
    return t == s ? Corner{CHUNK + SIDE * (t / 2), SIDE * (2 + t % 2)} : Corner{SIDE * s, SIDE * t};
}

template <int FORM, typename T, int KEYS>
__device__ __forceinline__ void store_pairs(SliceStage<T, KEYS> &stage, const PairBlock &block, const Sums &sums) {
    const Tile<T, CHUNK> dp = stage.room.dp.tile();
    store_a(dp.from(block.of_a ? CHUNK : 0), SIDE * block.t, SIDE * block.s, to_fragment<T>(sums));
    if (FORM == ADDITIVE || block.of_a) return;
    const Corner low = low_corner(block.t, block.s);
    store_a(dp, low.row, low.column, low_part<T>(sums));
}

/* The delta rule's d_beta, from a token's k . dw and R . dV, which is beta times that. The first is a sum over later
 * tokens that cancels where keys repeat. The second is not, but a tiny beta can make dV underflow. */
__device__ __forceinline__ float beta_gradient(const Chunked &scan, float beta, float k_dw, float r_dv) {
    constexpr float LEAST_DIVISOR = 1.0F / 16;
    if (beta < LEAST_DIVISOR) return k_dw;
    return scan.panel == 0 ? r_dv * reciprocal_approx(beta) : 0.0F;
}

/* Writes a scalar gate's gradients, by a warp whose lanes hold tokens `lane` and WARP + lane, and parts of dy_last. */
__device__ __forceinline__ void store_gate_gradients(const Chunked &scan, const Chunk &chunk, int head, float (&dy)[2],
                                                     float dy_last, const float (&d_beta)[2]) {
    const int lane = lane_index();
    dy_last = warp_sum(dy_last);
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
#pragma unroll
        for (float &sum : dy) {
            const float later = __shfl_down_sync(ALL_LANES, sum, distance);
            if (lane + distance < WARP) sum += later;
        }
    }
    dy[0] += __shfl_sync(ALL_LANES, dy[1], 0);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int t = WARP * i + lane;
        if (t >= chunk.length) continue;
        store_head_sum(scan, scan.op.d_log_decay, chunk.start + t, head, dy[i] + dy_last);
        store_head_sum(scan, scan.op.d_beta, chunk.start + t, head, d_beta[i]);
    }
}

/* The sum of a block's diagonal. */
__device__ __forceinline__ float trace_of(const Sums &x) {
    float trace = 0;
#pragma unroll
    for (int i : {0, 1, 6, 7}) trace += sum_row(i) == sum_column(i) ? x[i] : 0.0F;
    return warp_sum(trace);
}

/* Of two values, this lane keeps the one that its bit `distance` names, and adds its partner's to it. */
__device__ __forceinline__ float fold(float low, float high, int distance) {
    const bool upper = threadIdx.x & distance;
    return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, distance);
}

/* Adds a lane's two rows, into values 0, 1, 4 and 5. */
__device__ __forceinline__ Sums add_rows(const Sums &x) {
    return make_sums([&](int i) { return x[i & ~2] + x[i | 2]; });
}

/* From add_rows, half of the sum of column folded_column(). The other half is in the lane 4 away. */
__device__ __forceinline__ float fold_columns(const Sums &x) {
    return fold(fold(x[0], x[4], 16), fold(x[1], x[5], 16), 8);
}

__device__ __forceinline__ int folded_column() {
    return lane_index() % 4 * 2 + lane_index() / 16 * 8 + lane_index() / 8 % 2;
}

/* Writes the SIDE column sums of `x`, and those of `y`. Both come from add_rows. */
__device__ __forceinline__ void store_column_sums(float *of_x, const Sums &x, float *of_y, const Sums &y) {
    (threadIdx.x & 4 ? of_y : of_x)[folded_column()] = fold(fold_columns(x), fold_columns(y), 4);
}

__device__ __forceinline__ void store_column_sums(float *of_x, const Sums &x, bool add = false) {
    const float half = fold_columns(x), sum = half + __shfl_xor_sync(ALL_LANES, half, 4);
    if (!(threadIdx.x & 4)) of_x[folded_column()] = add ? of_x[folded_column()] + sum : sum;
}

/* The warp's channels of one block of tokens. */
template <typename T, int KEYS>
__device__ __forceinline__ Fragment own_channels(ChunkTile<T, KEYS> &rows, int block) {
    return load_a_transposed(rows.tile(), SIDE * warp_index(), SIDE * block);
}

__device__ __forceinline__ void store_wide(const Chunked &scan, const Matrix &m, const Chunk &chunk, int key_head,
                                           const Sums (&gradient)[BLOCKS], bool add) {
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
        const Sums earlier = add ? load_channels(scan, m, chunk, key_head, block) : Sums{};
        store_channels(scan, m, chunk, key_head, block, earlier + gradient[block]);
    }
}

/* Writes, or adds to, op.dq and op.dk. `dq` and `dk` are gradients of the raw q and k with their norms held fixed;
 * what passes through the norms takes away their parts along q and k. Has at least one barrier. */
template <typename T, int KEYS>
__device__ __forceinline__ void store_key_gradients(const Chunked &scan, SliceStage<T, KEYS> &stage,
                                                    KeyStage<T, KEYS> &key, int key_head, Sums (&dq)[BLOCKS],
                                                    Sums (&dk)[BLOCKS], bool add) {
    const Scan &op = scan.op;
    const int warp = warp_index();
    if (KEYS == PANEL_KEYS && scan.panels > 1) {
        store_wide(scan, scan.wide_dq, stage.chunk, key_head, dq, add);
        store_wide(scan, scan.wide_dk, stage.chunk, key_head, dk, add);
        __syncthreads();
        return;
    }
    if (op.normalise_qk) {
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            store_column_sums(
                stage.room.warp_along[0][warp] + SIDE * i, add_rows(dq[i] * to_sums<T>(own_channels(key.q, i))),
                stage.room.warp_along[1][warp] + SIDE * i, add_rows(dk[i] * to_sums<T>(own_channels(key.k, i))));
        }
        __syncthreads();
        if (threadIdx.x < 2 * CHUNK) {
            const int of_k = threadIdx.x / CHUNK, t = threadIdx.x % CHUNK;
            const float norm = of_k ? stage.factors.k_norm[t] : stage.factors.q_norm[t];
            float along = 0;
#pragma unroll
            for (int w = 0; w < KEYS / SIDE; w++) along += stage.room.warp_along[of_k][w][t];
            stage.room.along[of_k][t] = along * norm * norm;
        }
    }
    __syncthreads();
    Fragment rounded_dq[BLOCKS], rounded_dk[BLOCKS];
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        if (op.normalise_qk) {
            dq[i] = dq[i] - by_column(stage.room.along[0], i) * to_sums<T>(own_channels(key.q, i));
            dk[i] = dk[i] - by_column(stage.room.along[1], i) * to_sums<T>(own_channels(key.k, i));
        }
        rounded_dq[i] = to_fragment<T>(dq[i]);
        rounded_dk[i] = to_fragment<T>(dk[i]);
    }
    const Chunk chunk = stage.chunk;
    store_columns(head_rows<T>(op.dq, chunk, key_head, op.key_dim), stage.room.staging[0].tile(), rounded_dq, add);
    store_columns(head_rows<T>(op.dk, chunk, key_head, op.key_dim), stage.room.staging[1].tile(), rounded_dk, add);
}
