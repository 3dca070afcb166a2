/* The first kernel of the chunked scan (scan_chunks.cuh): each chunk's gates, T and P.
 *
 * A block takes one chunk. Warp w makes 16 rows of the mixing matrix from 16 keys: against the earlier keys they give
 * A, and against the later queries P^T, so the warps have equal work. Norms and beta multiply the fp32 sums.
 * With a scalar gate so does E, and the products serve all the value heads of a key head.
 * With a channel gate E has to enter the operands. It is split at a token p between s and t, as
 * exp(y_t - y_p) exp(y_p - y_s): neither factor is above 1, and no later token rounds a result. Between blocks of 16,
 * p is a block's border. Within one, it is the middle of the smallest aligned run of 2, 4, 8 or 16 that holds s and t.
 * T is found in fp32: its diagonal blocks by substitution, and the others by products of tf32 halves.
 * Reading q and k limits the speed; with a channel gate, reading it and writing Q+, K+ and W-. */
#include "kernels/cuda/scan_chunks.cuh"

namespace {

constexpr int THREADS = BLOCKS * WARP;
constexpr int LOWER_STRIDE = CHUNK + 4; /* paddings that spread a fragment over all banks */
constexpr int Y_PADDING = 8;

template <typename T, int KEYS, int FORM>
struct Shared {
    struct Inputs {
        ChunkTile<T, KEYS> q, k;
        float y[FORM == CHANNEL_DELTA ? CHUNK : 1][KEYS + Y_PADDING];
    };
    struct Outputs {
        ChunkTile<T, CHUNK> mixing;
        float lower[CHUNK][LOWER_STRIDE]; /* A, with its diagonal blocks replaced by those of T */
    };
    union {
        Inputs in;
        Outputs out;
    };
    float q_norm[CHUNK], k_norm[CHUNK];
    float y[BLOCKS][CHUNK], beta[BLOCKS][CHUNK]; /* a copy for each warp */
};

/* The warp's rows of the mixing matrix. */
struct Rows {
    Sums blocks[BLOCKS];
};

__device__ __forceinline__ bool below_diagonal(int block, int i) {
    return SIDE * block + sum_column(i) < SIDE * warp_index() + sum_row(i);
}

/* Returns the products of the warp's rows with each other, and leaves their inverse norms in `norms`. */
template <typename T, int KEYS>
__device__ __forceinline__ Sums find_norms(const Scan &op, Tile<T, KEYS> tile, float *norms) {
    Sums products = {};
#pragma unroll
    for (int c = 0; c < KEYS; c += SIDE) {
        const Fragment rows = load_a(tile, SIDE * warp_index(), c);
        multiply_add<T>(products, rows, as_b(rows));
    }
#pragma unroll
    for (int i : {0, 1, 6, 7}) {
        if (sum_row(i) == sum_column(i)) norms[SIDE * warp_index() + sum_row(i)] = inverse_norm(op, products[i]);
    }
    return products;
}

template <typename T, int KEYS, int FORM>
__device__ __forceinline__ Rows scalar_products(Tile<T, KEYS> q, Tile<T, KEYS> k, const Sums &own_keys) {
    const int warp = warp_index();
    Rows rows = {};
#pragma unroll
    for (int c = 0; c < KEYS; c += SIDE) {
        const Fragment keys = load_a(k, SIDE * warp, c);
#pragma unroll
        for (int j = 0; j < BLOCKS; j++) {
            if (FORM == ADDITIVE && j < warp) continue;
            multiply_add<T>(rows.blocks[j], keys, load_b(j < warp ? k : q, SIDE * j, c));
        }
    }
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) {
        if (j != warp) continue;
        rows.blocks[j] = make_sums([&](int i) { return below_diagonal(j, i) ? own_keys[i] : rows.blocks[j][i]; });
    }
    return rows;
}

/* A block of columns of `y`, in the layout of sums, whose row r is row token(r). */
template <int STRIDE, typename Token>
__device__ __forceinline__ Sums gather_rows(const float (*y)[STRIDE], int block, Token token) {
    const Sums low = by_column(y[token(sum_row(0))], block), high = by_column(y[token(sum_row(2))], block);
    return make_sums([&](int i) { return i / 2 % 2 ? high[i] : low[i]; });
}

template <typename T, int KEYS>
__device__ __forceinline__ Rows channel_products(Tile<T, KEYS> q, Tile<T, KEYS> k, const float (*y)[KEYS + Y_PADDING]) {
    constexpr int LEVELS = 4; /* level n has the pairs in opposite halves of a run of 2 << n */
    const int warp = warp_index(), first = SIDE * warp;
    Rows rows = {};
    Sums levels[LEVELS] = {}, diagonal = {};
#pragma unroll 2
    for (int c = 0; c < KEYS / SIDE; c++) {
        const Fragment keys = load_a(k, first, SIDE * c), queries = load_a(q, first, SIDE * c);
        const Sums own_y = gather_rows(y, c, [&](int r) { return first + r; });
        multiply_add<T>(diagonal, keys, as_b(queries));
#pragma unroll
        for (int level = 0; level < LEVELS; level++) {
            const int half = 1 << level;
            const Sums split = gather_rows(y, c, [&](int r) { return first + (r & -2 * half) + half - 1; });
            const Fragment decay = to_fragment<T>(decay_between(own_y, split));
            Fragment others; /* keys in first halves and queries in second, so that one product gives A and P^T */
#pragma unroll
            for (int i = 0; i < 4; i++) others.words[i] = sum_row(2 * i) & half ? queries.words[i] : keys.words[i];
            multiply_add<T>(levels[level], times<T>(keys, decay), as_b(times<T>(others, decay)));
        }
        Sums split;
        Fragment decayed;
#pragma unroll
        for (int j = 0; j < BLOCKS; j++) {
            if (j == warp) continue;
            if (j == 0 || j == warp + 1) {
                split = by_column(y[j < warp ? first - 1 : first + SIDE - 1], c);
                decayed = times<T>(keys, to_fragment<T>(decay_between(own_y, split)));
            }
            const Sums decay = decay_between(gather_rows(y, c, [&](int r) { return SIDE * j + r; }), split);
            const Fragment others = load_a(j < warp ? k : q, SIDE * j, SIDE * c);
            multiply_add<T>(rows.blocks[j], decayed, as_b(times<T>(others, to_fragment<T>(decay))));
        }
    }
#pragma unroll
    for (int level = 0; level < LEVELS; level++) {
        diagonal = make_sums(
            [&](int i) { return (sum_row(i) ^ sum_column(i)) >> level == 1 ? levels[level][i] : diagonal[i]; });
    }
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) {
        if (j == warp) rows.blocks[j] = diagonal;
    }
    return rows;
}

__device__ __forceinline__ void normalise(Rows &rows, const float *q_norm, const float *k_norm, float scale) {
    const Sums own = by_row(k_norm, warp_index());
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) {
        const Sums keys = by_column(k_norm, j), queries = scale * by_column(q_norm, j);
        const Sums others = make_sums([&](int i) { return below_diagonal(j, i) ? keys[i] : queries[i]; });
        rows.blocks[j] = rows.blocks[j] * own * others;
    }
}

struct Halves {
    uint32_t high, low;
};

__device__ __forceinline__ Halves split_tf32(float x) {
    const uint32_t high = __float_as_uint(x) & 0xffffe000U;
    return {high, __float_as_uint(x - __uint_as_float(high))};
}

/* c += a b to some 20 bits, where `b` is a block's corner in `lower`. Sums are taken as an operand as they lie, which
 * permutes k; the rows of b are read in the same order. */
__device__ __forceinline__ void multiply_add_precisely(Sums &c, const Sums &a, const float *b) {
#pragma unroll
    for (int k = 0; k < 2; k++) {
        const Halves own[4] = {split_tf32(a.halves[k][0]), split_tf32(a.halves[k][2]), split_tf32(a.halves[k][1]),
                               split_tf32(a.halves[k][3])};
        const uint32_t high[4] = {own[0].high, own[1].high, own[2].high, own[3].high};
        const uint32_t low[4] = {own[0].low, own[1].low, own[2].low, own[3].low};
#pragma unroll
        for (int n = 0; n < 2; n++) {
            const float *column = b + sum_column(4 * k) * LOWER_STRIDE + sum_row(2 * n);
            const Halves b0 = split_tf32(column[0]), b1 = split_tf32(column[LOWER_STRIDE]);
            mma_m16n8k8_tf32(c.halves[n], low, b0.high, b1.high);
            mma_m16n8k8_tf32(c.halves[n], high, b0.low, b1.low);
            mma_m16n8k8_tf32(c.halves[n], high, b0.high, b1.high);
        }
    }
}

/* Replaces the block at `corner`, of which it reads what is below the diagonal, by (I + that)^-1: a column to a lane.
 */
__device__ __forceinline__ void invert_diagonal_block(float *corner) {
    const int column = lane_index() % SIDE;
    float x[SIDE];
#pragma unroll
    for (int t = 0; t < SIDE; t++) {
        x[t] = t == column ? 1.0F : 0.0F;
#pragma unroll
        for (int s = 0; s < t; s += 4) {
            const float4 loaded = *reinterpret_cast<const float4 *>(corner + t * LOWER_STRIDE + s);
            const float a[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (s + i < t) x[t] -= a[i] * x[s + i];
            }
        }
    }
    __syncwarp();
    if (lane_index() >= SIDE) return;
#pragma unroll
    for (int t = 0; t < SIDE; t++) corner[t * LOWER_STRIDE + column] = x[t];
}

/* Replaces A by T. From T (I + A) = I, block (w, j) of T is -(the sum over m > j of T_wm A_mj) T_jj. */
__device__ __forceinline__ void invert(Rows &rows, float (*lower)[LOWER_STRIDE]) {
    const int warp = warp_index(), first = SIDE * warp;
    __syncthreads(); /* the previous head's readers */
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) {
#pragma unroll
        for (int i = 0; i < Sums::VALUES && j <= warp; i += 2) {
            *reinterpret_cast<float2 *>(&lower[first + sum_row(i)][SIDE * j + sum_column(i)]) =
                make_float2(rows.blocks[j][i], rows.blocks[j][i + 1]);
        }
    }
    __syncwarp();
    invert_diagonal_block(&lower[first][first]);
    __syncthreads();
    Sums pending[BLOCKS] = {};
#pragma unroll
    for (int m = BLOCKS - 1; m >= 0; m--) {
        if (m > warp) continue;
        Sums inverse = {};
        if (m == warp) {
            inverse = gather_rows(lower, m, [&](int r) { return first + r; });
        } else {
            multiply_add_precisely(inverse, -1.0F * pending[m], &lower[SIDE * m][SIDE * m]);
        }
#pragma unroll
        for (int j = m - 1; j >= 0; j--) multiply_add_precisely(pending[j], inverse, &lower[SIDE * m][SIDE * j]);
        rows.blocks[m] = make_sums([&](int i) { return below_diagonal(m, i) ? inverse[i] : rows.blocks[m][i]; });
    }
}

/* Each warp holds a head's gates, two tokens to a lane. */
struct LaneGates {
    float log_decay[2], beta[2];
};

template <int FORM>
__device__ __forceinline__ LaneGates load_gates(const Scan &op, const Chunk &chunk, int head) {
    LaneGates gates = {};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int t = 2 * lane_index() + i;
        if (t >= chunk.length) continue;
        if (FORM != CHANNEL_DELTA) gates.log_decay[i] = *element_at<float>(op.log_decay, chunk.start + t, head);
        gates.beta[i] = *element_at<float>(op.beta, chunk.start + t, head);
    }
    return gates;
}

/* Fills the warp's copy of y and beta. */
__device__ __forceinline__ void spread_gates(const LaneGates &gates, float *y, float *beta) {
    const int lane = lane_index();
    const float first = base_two(gates.log_decay[0]), second = base_two(gates.log_decay[1]);
    float sum = first + second;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const float earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane >= distance) sum += earlier;
    }
    const float before = __shfl_up_sync(ALL_LANES, sum, 1);
    __syncwarp();
    reinterpret_cast<float2 *>(y)[lane] = make_float2(lane > 0 ? before + first : first, sum);
    reinterpret_cast<float2 *>(beta)[lane] = make_float2(gates.beta[0], gates.beta[1]);
    __syncwarp();
}

/* From the normalised products, which have E already if the gate is by channel, to one head's results. */
template <typename T, int KEYS, int FORM>
__device__ __forceinline__ void finish_head(const Chunked &scan, Shared<T, KEYS, FORM> &shared, const Chunk &chunk,
                                            int head, Rows rows) {
    const int warp = warp_index(), first = SIDE * warp, t = first + lane_index();
    const float *y = shared.y[warp], *beta = shared.beta[warp];
    if (lane_index() < SIDE && t < chunk.length) {
        scan.gates[head * scan.op.borders.tokens + chunk.start + t] = {y[t], beta[t], shared.q_norm[t],
                                                                       shared.k_norm[t]};
    }
    const Sums own_y = by_row(y, warp), own_beta = by_row(beta, warp);
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) {
        if (FORM == ADDITIVE && j < warp) continue;
        const Sums other_beta = by_column(beta, j);
        Sums weights =
            make_sums([&](int i) { return FORM != ADDITIVE && below_diagonal(j, i) ? other_beta[i] : own_beta[i]; });
        if (FORM != CHANNEL_DELTA) weights = weights * decay_between(own_y, by_column(y, j));
        rows.blocks[j] = rows.blocks[j] * weights;
    }
    if (FORM != ADDITIVE) invert(rows, shared.out.lower);

    const Tile<T, CHUNK> staging = shared.out.mixing.tile().from(first);
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) store_a(staging, 0, SIDE * j, to_fragment<T>(rows.blocks[j]));
    __syncwarp();
    const Region<T> mixing = head_region<T>(scan.mixing, chunk, head, CHUNK).from(first);
#pragma unroll
    for (int i = 0; i < SIDE * CHUNK / PACK; i += WARP) {
        const int row = (i + lane_index()) / (CHUNK / PACK), column = lane_index() % (CHUNK / PACK) * PACK;
        if (row >= mixing.rows) continue;
        store_aligned_pack(mixing.from(row, column).data, load_aligned_pack(staging.at(row, column)));
    }
}

/* Sums a channel gate into `y`, a channel to a thread, and writes D. */
template <int KEYS>
__device__ __forceinline__ void sum_channels(const Chunked &scan, const Chunk &chunk, int head,
                                             float (*y)[KEYS + Y_PADDING]) {
    const Scan &op = scan.op;
    const int channel = (int)threadIdx.x, length = channel < op.key_dim ? chunk.length : 0;
    if (channel >= KEYS) return;
    const float *source = element_at<float>(op.log_decay, chunk.start, head * op.key_dim + channel);
    float log_decay[CHUNK], sum = 0;
#pragma unroll
    for (int t = 0; t < CHUNK; t++, source += op.log_decay.stride) log_decay[t] = t < length ? *source : 0.0F;
#pragma unroll
    for (int t = 0; t < CHUNK; t++) y[t][channel] = sum += base_two(log_decay[t]);
    if (chunk.offset == 0 || length == 0) return;
    scan.decays[((int64_t)border_place(chunk.start) * op.value_heads + head) * op.key_dim + channel] = exp2_approx(sum);
}

/* Writes Q+, K+ and W-. */
template <typename T, int KEYS>
__device__ __forceinline__ void write_operands(const Chunked &scan, Shared<T, KEYS, CHANNEL_DELTA> &shared,
                                               const Chunk &chunk, int head) {
    constexpr int ACROSS = KEYS / PACK;
    const Scan &op = scan.op;
    const int column = threadIdx.x % ACROSS * PACK, count = op.key_dim - column;
    const Floats last_y = unpack(load_aligned_pack(&shared.in.y[CHUNK - 1][column]));
#pragma unroll 2
    for (int t = threadIdx.x / ACROSS; t < chunk.length; t += THREADS / ACROSS) {
        const Floats y = unpack(load_aligned_pack(&shared.in.y[t][column]));
        const Floats q = unpack(load_aligned_pack(shared.in.q.tile().at(t, column)));
        const Floats k = unpack(load_aligned_pack(shared.in.k.tile().at(t, column)));
        const float q_factor = op.scale * shared.q_norm[t], k_factor = shared.k_norm[t];
        const float w_factor = k_factor * shared.beta[warp_index()][t];
        Floats query, read, write;
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float from_start = exp2_approx(y[i]);
            query[i] = q[i] * q_factor * from_start;
            read[i] = k[i] * k_factor * from_start;
            write[i] = k[i] * w_factor * exp2_approx(last_y[i] - y[i]);
        }
        const int64_t offset = (chunk.start + t) * scan.queries.stride + head * op.key_dim + column;
        store_floats(static_cast<T *>(scan.queries.data) + offset, query, count);
        store_floats(static_cast<T *>(scan.read_keys.data) + offset, read, count);
        store_floats(static_cast<T *>(scan.write_keys.data) + offset, write, count);
    }
}

/* Grid: (groups of value heads that share their products, chunks). */
template <typename T, int KEYS, int FORM>
__global__ void __launch_bounds__(THREADS, FORM == CHANNEL_DELTA ? 3 : 4) prepare(const Chunked scan, bool mix) {
    auto &shared = *dynamic_shared<Shared<T, KEYS, FORM>>();
    const Scan &op = scan.op;
    const int members = FORM == CHANNEL_DELTA ? 1 : heads_per_key(op), first_head = blockIdx.x * members;
    const int key_head = first_head / heads_per_key(op), warp = warp_index();
    const Tile<T, KEYS> q = shared.in.q.tile(), k = shared.in.k.tile();
    const Team team = {(int)threadIdx.x, THREADS};

    for (int index = blockIdx.y; index < op.borders.counts->chunks; index += gridDim.y) {
        const Chunk chunk = op.borders.chunks[index];
        load_tile(q, CHUNK, head_region<T>(op.q, chunk, key_head, op.key_dim), team);
        load_tile(k, CHUNK, head_region<T>(op.k, chunk, key_head, op.key_dim), team);
        cp_async_commit();
        LaneGates gates = load_gates<FORM>(op, chunk, first_head);
        if constexpr (FORM == CHANNEL_DELTA) sum_channels<KEYS>(scan, chunk, first_head, shared.in.y);
        spread_gates(gates, shared.y[warp], shared.beta[warp]);
        cp_async_wait<0>();
        __syncthreads();

        find_norms(op, q, shared.q_norm);
        const Sums own_keys = find_norms(op, k, shared.k_norm);
        Rows products = {};
        if constexpr (FORM == CHANNEL_DELTA) {
            __syncthreads();
            write_operands(scan, shared, chunk, first_head);
            if (mix) products = channel_products(q, k, shared.in.y);
        } else {
            products = scalar_products<T, KEYS, FORM>(q, k, own_keys);
        }
        __syncthreads();
        if (!mix) continue;

        normalise(products, shared.q_norm, shared.k_norm, op.scale);
        for (int member = 0; member < members; member++) {
            if (member > 0) spread_gates(gates, shared.y[warp], shared.beta[warp]);
            if (member + 1 < members) gates = load_gates<FORM>(op, chunk, first_head + member + 1);
            finish_head(scan, shared, chunk, first_head + member, products);
        }
        __syncthreads();
    }
}

} // namespace

void prepare_chunks(Launch *launch, const Chunked &scan, bool mix) {
    /* Some spare rows for the short chunks that end documents. */
    const int64_t rows = min_i64(border_places(scan.op) * 9 / 8 + 1, 65535);
    dispatch_form(scan.op, [&](auto element, auto keys, auto form) {
        using T = decltype(element);
        constexpr int KEYS = decltype(keys)::value, FORM = decltype(form)::value;
        const dim3 grid(FORM == CHANNEL_DELTA ? scan.op.value_heads : scan.op.key_heads, (unsigned)rows);
        launch_kernel(launch, prepare<T, KEYS, FORM>, grid, THREADS, sizeof(Shared<T, KEYS, FORM>), scan, mix);
    });
}
