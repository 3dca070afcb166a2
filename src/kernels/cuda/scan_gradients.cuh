/* What the two last kernels of the chunked scan share (scan_chunks.cuh). With S entering a chunk, dS leaving it,
 * dP = dO R^T for s <= t, and dA = -dV R^T for s < t, the gradients of q, of k as it reads, and of w are
 *     dq_t = exp(y_t) S dO_t + sum over s of dP_ts E_ts w_s
 *     dr_t = -exp(y_t) S dV_t + sum over s of dA_ts E_ts w_s
 *     dw_s = exp(y_last - y_s) dS R_s + sum over t of (dP_ts q_t + dA_ts k_t) E_ts
 *     dk = dr + beta dw      d_beta = k . dw      dy = q dq + k dr - w dw      dy_last += row sums of (the next S) dS
 * and d_log_decay_t is the sum of dy from t on. Most of dy cancels in that sum, so both kernels see to it that the
 * terms which cancel are rounded alike. Under the delta rule, R and dP have low parts.
 *
 * One block stays on each multiprocessor, and takes a chunk of a key head at a time: its value heads in order, and
 * their slices in order, each fetched while the one before is worked on. A warp holds 16 key channels of all the
 * chunk's tokens, as sums of [channel, token]. */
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

/* Feeds a block its slices. `ahead` is 1 if there are two Stages, and 0 if there is room for only one. Under the delta
 * rule, two Stages are followed by a tile for each, with the low part of R. */
template <typename T, int KEYS, int FORM, typename Extra>
struct Feed {
    const Chunked &scan;
    const int ahead;
    int slices_taken = 0; /* its parity chooses a SliceStage */
    /* The slice to fetch next. Its chunk was read an item earlier, so that nobody waits for it. */
    ItemWalk item;
    int member = 0, slice = 0;
    /* To spare registers, a lane holds one word of that Chunk and the one after it, and the same of the next item's. */
    int32_t word, next_word;
    PendingGate gate;

    __device__ __forceinline__ Feed(const Chunked &work, int stages_ahead)
        : scan(work), ahead(stages_ahead), item(work.op) {
        look_up(item.index);
        enter_item();
        if (ahead) fetch(0);
        __syncthreads();
    }

    __device__ __forceinline__ Stages<T, KEYS, Extra> &stages(int count) const {
        return dynamic_shared<Stages<T, KEYS, Extra>>()[count & ahead];
    }

    /* The chunk of the slice that `take` will give. */
    __device__ __forceinline__ Chunk upcoming() const {
        return ahead ? stages(slices_taken).slice.chunk : described(0);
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

    /* The low part of the taken slice's R. With one stage it comes only now, and takes the place of S. */
    __device__ __forceinline__ Tile<T, SLICE> take_low_residuals(int head, int taken_slice) const {
        if (FORM == ADDITIVE) return {};
        if (ahead) return low_residuals(slices_taken - 1);
        SliceStage<T, KEYS> &stage = stages(0).slice;
        const Tile<T, SLICE> tile = {reinterpret_cast<char *>(stage.in.states[0])};
        __syncthreads();
        load_chunk<2 * KEYS>(tile, slice_rows<T>(scan.op, scan.low_residuals, stage.chunk, head, taken_slice));
        cp_async_commit();
        cp_async_wait<0>();
        __syncthreads();
        return tile;
    }

  private:
    static constexpr int CHUNK_WORDS = sizeof(Chunk) / sizeof(int32_t);

    __device__ __forceinline__ Tile<T, SLICE> low_residuals(int count) const {
        return reinterpret_cast<ChunkTile<T, SLICE> *>(&stages(0) + 2)[count & 1].tile();
    }

    __device__ __forceinline__ void look_up(int index) {
        const int place = lane_index() % (2 * CHUNK_WORDS);
        const int32_t *words = reinterpret_cast<const int32_t *>(scan.op.borders.chunks + index);
        next_word = index + place / CHUNK_WORDS < item.chunks ? words[place] : 0;
    }

    __device__ __forceinline__ Chunk described(int which) const {
        const auto field = [&](int i) { return __shfl_sync(ALL_LANES, word, CHUNK_WORDS * which + i); };
        return {field(0), field(1), field(2), field(3)};
    }

    __device__ __forceinline__ void enter_item() {
        word = next_word;
        look_up(item.next_index(scan.op));
    }

    __device__ __forceinline__ void arrive(SliceStage<T, KEYS> &stage) const {
        gate.publish(stage.factors, scan.op.scale);
        cp_async_wait<0>();
    }

    __device__ __forceinline__ void fetch_state(uint32_t *words, const Chunk &chunk, int head, bool gradient) const {
        const Scan &op = scan.op;
        const uint32_t *saved = nullptr;
        const float *given = nullptr;
        if ((gradient ? described(1) : chunk).offset > 0) {
            saved = slice_state<KEYS>(scan, gradient ? scan.d_states : scan.states,
                                      chunk.start + (gradient ? CHUNK : 0), head, slice);
        } else if (gradient ? op.d_final_state : op.initial_state) {
            given = first_state(op, op.borders.documents[chunk.document], head, gradient);
        }
        load_state<T, KEYS>(op, words, saved, given, slice);
    }

    __device__ __forceinline__ void fetch(int count) {
        if (!item.exists()) return;
        const Scan &op = scan.op;
        const int head = item.key_head * scan.members + member;
        SliceStage<T, KEYS> &stage = stages(count).slice;
        const Chunk chunk = described(0);
        gate.fetch(scan, chunk, head);
        if (threadIdx.x == 0) stage.chunk = chunk;
        if (member == 0 && slice == 0) {
            KeyStage<T, KEYS> &key = stages(item.count).key;
            load_chunk<2 * KEYS>(key.q.tile(), head_rows<T>(op.q, chunk, item.key_head, op.key_dim));
            load_chunk<2 * KEYS>(key.k.tile(), head_rows<T>(op.k, chunk, item.key_head, op.key_dim));
        }
        load_chunk<2 * KEYS>(stage.in.d_o.tile(), slice_rows<T>(op, op.d_o, chunk, head, slice));
        load_chunk<2 * KEYS>(stage.in.r.tile(), slice_rows<T>(op, scan.residuals, chunk, head, slice));
        if (FORM != ADDITIVE) {
            load_chunk<2 * KEYS>(stage.in.dv.tile(), slice_rows<T>(op, op.dv, chunk, head, slice));
        }
        if (FORM != ADDITIVE && ahead) {
            load_chunk<2 * KEYS>(low_residuals(count), slice_rows<T>(op, scan.low_residuals, chunk, head, slice));
        }
        fetch_state(stage.in.states[0], chunk, head, false);
        fetch_state(stage.in.states[1], chunk, head, true);
        cp_async_commit();

        if (++slice < scan.slices) return;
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
    const unsigned index = turn * WARPS + __shfl_sync(ALL_LANES, warp_index(), 0) % WARPS;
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
__device__ __forceinline__ float beta_gradient(float beta, float k_dw, float r_dv) {
    constexpr float LEAST_DIVISOR = 1.0F / 16;
    return beta >= LEAST_DIVISOR ? r_dv * reciprocal_approx(beta) : k_dw;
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

/* `kernel` takes (Chunked, ahead). */
template <typename T, int KEYS, typename Extra, typename Kernel>
void launch_gradients(Launch *launch, Kernel kernel, const Chunked &scan) {
    constexpr size_t BYTES = sizeof(Stages<T, KEYS, Extra>), STATIC_BYTES = 640;
    static_assert(BYTES + STATIC_BYTES <= 99 << 10, "the least that a GPU from sm_80 on lets a block have");
    const CudaDevice *device = cuda_device(launch);
    const size_t two_stages = 2 * (BYTES + (form_of(scan.op) == ADDITIVE ? 0 : sizeof(ChunkTile<T, SLICE>)));
    const int ahead = two_stages + STATIC_BYTES <= device->shared_limit ? 1 : 0;
    const size_t bytes = ahead ? two_stages : BYTES;
    const int resident = KEYS < MOST_KEYS && 2 * bytes < device->shared_limit ? 2 : 1;
    launch_kernel(launch, kernel, device->multiprocessors * resident, 2 * KEYS, bytes, scan, ahead);
}
