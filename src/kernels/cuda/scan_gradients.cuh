/* What the two last kernels of the chunked scan share (scan_chunks.cuh). With S entering a chunk, dS leaving it,
 * dP = dO R^T for s <= t, and dA = -dV R^T for s < t, the gradients of q, of k as it reads, and of w are
 *     dq_t = exp(y_t) S dO_t + sum over s of dP_ts E_ts w_s
 *     dr_t = -exp(y_t) S dV_t + sum over s of dA_ts E_ts w_s
 *     dw_s = exp(y_last - y_s) dS R_s + sum over t of (dP_ts q_t + dA_ts k_t) E_ts
 *     dk = dr + beta dw      d_beta = k . dw      dy = q dq + k dr - w dw      dy_last += row sums of (the next S) dS
 * and d_log_decay_t is the sum of dy from t on. Most of dy cancels in that sum, so both kernels see to it that the
 * terms which cancel are rounded alike.
 *
 * One block stays on each multiprocessor, and takes a chunk of a key head at a time: its value heads in order, and
 * their slices in order, each fetched while the one before is worked on. A warp holds 16 key channels of all the
 * chunk's tokens, as sums of [channel, token]. */
#pragma once

#include "kernels/cuda/scan_chunks.cuh"

/* What a block reads for one slice. */
template <typename T, int KEYS>
struct SliceStage {
    static constexpr int WARPS = KEYS / SIDE;
    struct Values {
        ChunkTile<T, SLICE> d_o, dv, r;
    };
    struct NormSums {
        float of_warp[2][WARPS][CHUNK], along[2][CHUNK];
    };
    struct Pairs {
        ChunkTile<T, CHUNK> dp, da;
    };
    /* The later members of each union reuse the room, after a barrier. */
    union {
        Values values;
        NormSums norm;
    };
    union {
        uint32_t states[2][KEYS * SLICE / 2]; /* S and dS */
        Pairs pairs;
        ChunkTile<T, KEYS> staging[2];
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

/* A block's items in turn. Item i is key head i % key_heads of chunk i / key_heads, and they are dealt out in order. */
struct ItemWalk {
    int chunks, index, key_head;
    int count = 0; /* of the items before this one; its parity chooses a KeyStage */

    __device__ __forceinline__ explicit ItemWalk(const Scan &op)
        : chunks(op.borders.counts->chunks), index((int)blockIdx.x / op.key_heads),
          key_head((int)blockIdx.x % op.key_heads) {}
    __device__ __forceinline__ bool exists() const {
        return index < chunks;
    }
    __device__ __forceinline__ int next_index(const Scan &op) const {
        return index + (int)((key_head + gridDim.x) / op.key_heads);
    }
    __device__ __forceinline__ void advance(const Scan &op) {
        index = next_index(op);
        key_head = (int)((key_head + gridDim.x) % op.key_heads);
        count++;
    }
};

/* Fills a stage's state from the saved one, else from the caller's fp32 `given`, else with zeros. */
template <typename T, int KEYS>
__device__ __forceinline__ void load_state(const Scan &op, uint32_t *words, const uint32_t *saved, const float *given,
                                           int slice) {
    constexpr int WORDS = KEYS * SLICE / 2, THREADS = 2 * KEYS;
    if (!given) {
        const uint32_t *source = saved ? saved + 4 * threadIdx.x : static_cast<const uint32_t *>(op.kept);
#pragma unroll
        for (int i = 0; i < WORDS; i += 4 * THREADS) cp_async_16(words + i + 4 * threadIdx.x, source + i, saved);
        return;
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < WORDS; i += THREADS) {
        const int fragment = i / FRAGMENT_WORDS, value = i / WARP % 4 * 2;
        const int channel = fragment % (KEYS / SIDE) * SIDE + sum_column(value);
        const int column = SLICE * slice + fragment / (KEYS / SIDE) * SIDE + sum_row(value);
        const auto at = [&](int c) {
            return c < op.key_dim && column < op.value_dim ? given[c * op.value_dim + column] : 0.0F;
        };
        words[i] = pack_pair<T>(at(channel), at(channel + 1));
    }
}

/* Feeds a block its slices. `ahead` is 1 if there are two Stages, and 0 if there is room for only one. */
template <typename T, int KEYS, int FORM, typename Extra>
struct Feed {
    const Chunked &scan;
    const int ahead;
    int slices_taken = 0; /* its parity chooses a SliceStage */
    /* The slice to fetch next. Its chunk was read an item earlier, so that nobody waits for it. */
    ItemWalk item;
    int member = 0, slice = 0;
    Chunk chunk, next_chunk;
    int following, next_following; /* the offset of the chunk after: 0 if this one ends its document */
    Chunk fetched;
    PendingGate gate;

    __device__ __forceinline__ Feed(const Chunked &work, int stages_ahead)
        : scan(work), ahead(stages_ahead), item(work.op) {
        look_up(item.index);
        enter_item();
        if (ahead) fetch(0);
    }

    __device__ __forceinline__ Stages<T, KEYS, Extra> &stages(int count) const {
        return dynamic_shared<Stages<T, KEYS, Extra>>()[count & ahead];
    }

    /* Waits for the next slice. All threads have then left the one before. */
    __device__ __forceinline__ Stages<T, KEYS, Extra> &take() {
        Stages<T, KEYS, Extra> &taken = stages(slices_taken);
        if (ahead) arrive(taken.slice);
        __syncthreads();
        fetch(slices_taken + ahead);
        if (!ahead) {
            arrive(taken.slice);
            __syncthreads();
        }
        slices_taken++;
        return taken;
    }

  private:
    __device__ __forceinline__ void look_up(int at) {
        const Chunk *table = scan.op.borders.chunks;
        if (at < item.chunks) next_chunk = table[at];
        next_following = at + 1 < item.chunks ? table[at + 1].offset : 0;
    }

    __device__ __forceinline__ void enter_item() {
        chunk = next_chunk;
        following = next_following;
        look_up(item.next_index(scan.op));
    }

    __device__ __forceinline__ void arrive(SliceStage<T, KEYS> &stage) const {
        gate.publish(stage.factors, scan.op.scale);
        if (threadIdx.x == 0) stage.chunk = fetched;
        cp_async_wait<0>();
    }

    __device__ __forceinline__ void fetch_state(uint32_t *words, int head, bool gradient) const {
        const Scan &op = scan.op;
        const uint32_t *saved = nullptr;
        const float *given = nullptr;
        if ((gradient ? following : chunk.offset) > 0) {
            saved = slice_state<KEYS>(op, gradient ? scan.d_states : scan.states, chunk.start + (gradient ? CHUNK : 0),
                                      head, slice);
        } else if (gradient ? op.d_final_state : op.initial_state) {
            given = first_state(op, op.borders.documents[chunk.document], head, gradient);
        }
        load_state<T, KEYS>(op, words, saved, given, slice);
    }

    __device__ __forceinline__ void fetch(int count) {
        if (!item.exists()) return;
        const Scan &op = scan.op;
        const Team team = {(int)threadIdx.x, 2 * KEYS};
        const int head = item.key_head * scan.members + member;
        SliceStage<T, KEYS> &stage = stages(count).slice;
        gate.fetch(scan, chunk, head);
        fetched = chunk;
        if (member == 0 && slice == 0) {
            KeyStage<T, KEYS> &key = stages(item.count).key;
            load_tile(key.q.tile(), CHUNK, head_region<T>(op.q, chunk, item.key_head, op.key_dim), team);
            load_tile(key.k.tile(), CHUNK, head_region<T>(op.k, chunk, item.key_head, op.key_dim), team);
        }
        load_tile(stage.values.d_o.tile(), CHUNK, slice_region<T>(op, op.d_o, chunk, head, slice), team);
        load_tile(stage.values.r.tile(), CHUNK, slice_region<T>(op, scan.residuals, chunk, head, slice), team);
        if (FORM != ADDITIVE) {
            load_tile(stage.values.dv.tile(), CHUNK, slice_region<T>(op, op.dv, chunk, head, slice), team);
        }
        fetch_state(stage.states[0], head, false);
        fetch_state(stage.states[1], head, true);
        cp_async_commit();

        if (++slice < slice_count(op)) return;
        slice = 0;
        if (++member < scan.members) return;
        member = 0;
        item.advance(op);
        enter_item();
    }
};

/* The warp's channels of S or dS, as the a of a product over one block of a slice's columns. */
template <int KEYS>
__device__ __forceinline__ Fragment load_state_block(const uint32_t *words, int block) {
    Fragment flipped;
    ldmatrix_x4_trans(flipped.words,
                      words + (block * (KEYS / SIDE) + warp_index()) * FRAGMENT_WORDS + 4 * lane_index());
    return as_b(flipped);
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
    const int index = turn * (KEYS / SIDE) + warp_index(), within = index % TRIANGLE;
    const int t = (within >= 1) + (within >= 3) + (within >= 6);
    return {index < (FORM == ADDITIVE ? 1 : 2) * TRIANGLE, FORM != ADDITIVE && index >= TRIANGLE, t,
            within - t * (t + 1) / 2};
}

/* sums += a block of left right^T. */
template <typename T, int COLUMNS>
__device__ __forceinline__ void add_pairs(Sums &sums, const PairBlock &block, Tile<T, COLUMNS> left,
                                          Tile<T, COLUMNS> right) {
#pragma unroll
    for (int c = 0; c < COLUMNS; c += SIDE) {
        multiply_add<T>(sums, load_a(left, SIDE * block.t, c), load_b(right, SIDE * block.s, c));
    }
}

/* sums += a slice's share of a block of dP or -dA. */
template <typename T, int KEYS>
__device__ __forceinline__ void add_value_pairs(Sums &sums, const PairBlock &block, SliceStage<T, KEYS> &stage) {
    add_pairs(sums, block, block.of_a ? stage.values.dv.tile() : stage.values.d_o.tile(), stage.values.r.tile());
}

template <typename T, int KEYS>
__device__ __forceinline__ void store_pairs(SliceStage<T, KEYS> &stage, const PairBlock &block, const Sums &sums) {
    store_a(block.of_a ? stage.pairs.da.tile() : stage.pairs.dp.tile(), SIDE * block.t, SIDE * block.s,
            to_fragment<T>(sums));
}

/* Of two values, this lane keeps the one that its bit `distance` names, and adds its partner's to it. */
__device__ __forceinline__ float fold(float low, float high, int distance) {
    const bool upper = threadIdx.x & distance;
    return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, distance);
}

/* Half of the sum of column folded_column() of `x`. The other half is in the lane 4 away. */
__device__ __forceinline__ float fold_columns(const Sums &x) {
    return fold(fold(x[0] + x[2], x[4] + x[6], 16), fold(x[1] + x[3], x[5] + x[7], 16), 8);
}

__device__ __forceinline__ int folded_column() {
    return lane_index() % 4 * 2 + lane_index() / 16 * 8 + lane_index() / 8 % 2;
}

/* Writes the SIDE column sums of `x`, and those of `y`. */
__device__ __forceinline__ void store_column_sums(float *of_x, const Sums &x, float *of_y, const Sums &y) {
    (threadIdx.x & 4 ? of_y : of_x)[folded_column()] = fold(fold_columns(x), fold_columns(y), 4);
}

__device__ __forceinline__ void store_column_sums(float *of_x, const Sums &x) {
    const float half = fold_columns(x), sum = half + __shfl_xor_sync(ALL_LANES, half, 4);
    if (!(threadIdx.x & 4)) of_x[folded_column()] = sum;
}

/* The warp's channels of one block of tokens. */
template <typename T, int KEYS>
__device__ __forceinline__ Fragment own_channels(ChunkTile<T, KEYS> &rows, int block) {
    return load_a_transposed(rows.tile(), SIDE * warp_index(), SIDE * block);
}

/* Writes, or adds to, op.dq and op.dk. `dq` and `dk` are gradients of the raw q and k with their norms held fixed;
 * what passes through the norms takes away their parts along q and k. Has at least one barrier. */
template <typename T, int KEYS>
__device__ __forceinline__ void store_key_gradients(const Scan &op, SliceStage<T, KEYS> &stage, KeyStage<T, KEYS> &key,
                                                    int key_head, Sums (&dq)[BLOCKS], Sums (&dk)[BLOCKS], bool add) {
    const int warp = warp_index();
    if (op.normalise_qk) {
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            store_column_sums(stage.norm.of_warp[0][warp] + SIDE * i, dq[i] * to_sums<T>(own_channels(key.q, i)),
                              stage.norm.of_warp[1][warp] + SIDE * i, dk[i] * to_sums<T>(own_channels(key.k, i)));
        }
        __syncthreads();
        if (threadIdx.x < 2 * CHUNK) {
            const int of_k = threadIdx.x / CHUNK, t = threadIdx.x % CHUNK;
            const float norm = of_k ? stage.factors.k_norm[t] : stage.factors.q_norm[t];
            float along = 0;
#pragma unroll
            for (int w = 0; w < KEYS / SIDE; w++) along += stage.norm.of_warp[of_k][w][t];
            stage.norm.along[of_k][t] = along * norm * norm;
        }
    }
    __syncthreads();
    Fragment rounded_dq[BLOCKS], rounded_dk[BLOCKS];
#pragma unroll
    for (int i = 0; i < BLOCKS; i++) {
        if (op.normalise_qk) {
            dq[i] = dq[i] - by_column(stage.norm.along[0], i) * to_sums<T>(own_channels(key.q, i));
            dk[i] = dk[i] - by_column(stage.norm.along[1], i) * to_sums<T>(own_channels(key.k, i));
        }
        rounded_dq[i] = to_fragment<T>(dq[i]);
        rounded_dk[i] = to_fragment<T>(dk[i]);
    }
    const Chunk chunk = stage.chunk;
    store_columns(head_region<T>(op.dq, chunk, key_head, op.key_dim), stage.staging[0].tile(), rounded_dq, add);
    store_columns(head_region<T>(op.dk, chunk, key_head, op.key_dim), stage.staging[1].tile(), rounded_dk, add);
}

/* `kernel` takes (Chunked, ahead). */
template <typename T, int KEYS, typename Extra, typename Kernel>
void launch_gradients(Launch *launch, Kernel kernel, const Chunked &scan) {
    constexpr size_t BYTES = sizeof(Stages<T, KEYS, Extra>);
    static_assert(BYTES <= 99 << 10, "the least that a GPU from sm_80 on lets a block have");
    const CudaDevice *device = cuda_device(launch);
    const int ahead = 2 * BYTES <= device->shared_limit ? 1 : 0;
    const int resident = KEYS < MOST_KEYS && 2 * (1 + ahead) * BYTES < device->shared_limit ? 2 : 1;
    launch_kernel(launch, kernel, device->multiprocessors * resident, 2 * KEYS, (1 + ahead) * BYTES, scan, ahead);
}
