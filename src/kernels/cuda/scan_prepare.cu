/* The first kernel of the chunked scan (scan_chunks.cuh): each chunk's gates, T and M.
 *
 * A block takes one chunk. Warp w makes 16 rows of products from 16 keys: against the earlier keys they give
 * A, and against the later queries P^T, so the warps have equal work. Norms and beta multiply the fp32 sums.
 * With a scalar gate so does E, and the products serve all the value heads of a key head.
 * With a channel gate E has to enter the operands. It is split at a token p between s and t, as
 * exp(y_t - y_p) exp(y_p - y_s): neither factor is above 1, and no later token rounds a result. Between blocks of 16,
 * p is a block's border. Within one, it is the middle of the smallest aligned run of 2, 4, 8 or 16 that holds s and t.
 * scan_solve.cuh then finds T and M. Its latency limits the speed; with a channel gate, so do reading that and writing
 * Q+, K+ and W-. */
#include "kernels/cuda/scan_solve.cuh"

namespace {

constexpr int THREADS = BLOCKS * WARP;
constexpr int Y_PADDING = 8; /* spreads a fragment over all banks */

template <typename T, int KEYS, int FORM>
struct Shared {
    struct Inputs {
        ChunkTile<T, KEYS> q, k;
        float y[FORM == CHANNEL_DELTA ? CHUNK : 1][KEYS + Y_PADDING];
    };
    struct Outputs {
        ChunkTile<T, CHUNK> mixing;
        System system;
    };
    union {
        Inputs in;
        Outputs out;
    };
    float q_norm[CHUNK], k_norm[CHUNK];
    float y[BLOCKS][CHUNK], beta[BLOCKS][CHUNK]; /* a copy for each warp */
};

/* A diagonal block, from one source below the diagonal and another on and above it. */
__device__ __forceinline__ Sums join(const Sums &below, const Sums &above) {
    return make_sums([&](int i) { return sum_column(i) < sum_row(i) ? below[i] : above[i]; });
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

template <typename T, int KEYS>
__device__ __forceinline__ Rows scalar_products(Tile<T, KEYS> q, Tile<T, KEYS> k, const Sums &own_keys) {
    const int warp = warp_index();
    Rows rows = {};
#pragma unroll
    for (int c = 0; c < KEYS; c += SIDE) {
        const Fragment keys = load_a(k, SIDE * warp, c);
#pragma unroll
        for (int turn = 0; turn < BLOCKS; turn++) {
            multiply_add<T>(rows.blocks[turn], keys, load_b(is_earlier(turn) ? k : q, SIDE * column_block(turn), c));
        }
    }
    rows.blocks[0] = join(own_keys, rows.blocks[0]);
    return rows;
}

template <typename T, int KEYS>
__device__ __forceinline__ Rows channel_products(Tile<T, KEYS> q, Tile<T, KEYS> k, const float (*y)[KEYS + Y_PADDING]) {
    constexpr int LEVELS = 4; /* level n has the pairs in opposite halves of a run of 2 << n */
    const int warp = warp_index(), first = SIDE * warp;
    Rows rows = {};
    Sums levels[LEVELS] = {}, &diagonal = rows.blocks[0];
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
        for (int turn = 1; turn < BLOCKS; turn++) {
            const int j = column_block(turn);
            if (turn == 1 || j == 0) {
                split = by_column(y[j < warp ? first - 1 : first + SIDE - 1], c);
                decayed = times<T>(keys, to_fragment<T>(decay_between(own_y, split)));
            }
            const Sums decay = decay_between(gather_rows(y, c, [&](int r) { return SIDE * j + r; }), split);
            const Fragment others = load_a(j < warp ? k : q, SIDE * j, SIDE * c);
            multiply_add<T>(rows.blocks[turn], decayed, as_b(times<T>(others, to_fragment<T>(decay))));
        }
    }
#pragma unroll
    for (int level = 0; level < LEVELS; level++) {
        diagonal = make_sums(
            [&](int i) { return (sum_row(i) ^ sum_column(i)) >> level == 1 ? levels[level][i] : diagonal[i]; });
    }
    return rows;
}

__device__ __forceinline__ void normalise(Rows &rows, const float *q_norm, const float *k_norm, float scale) {
    const Sums own = by_row(k_norm, warp_index());
    rows.blocks[0] =
        rows.blocks[0] * own * join(by_column(k_norm, warp_index()), scale * by_column(q_norm, warp_index()));
#pragma unroll
    for (int turn = 1; turn < BLOCKS; turn++) {
        const Sums others = by_column(is_earlier(turn) ? k_norm : q_norm, column_block(turn));
        rows.blocks[turn] = rows.blocks[turn] * ((is_earlier(turn) ? 1.0F : scale) * own) * others;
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

/* Writes the gates of token `t`, from the warp's copy. */
template <typename T, int KEYS, int FORM>
__device__ __forceinline__ void write_gate(const Chunked &scan, const Shared<T, KEYS, FORM> &shared, const Chunk &chunk,
                                           int head, int t) {
    if (t >= chunk.length) return;
    const int warp = warp_index();
    head_gates(scan, chunk, head)[t] = {shared.y[warp][t], shared.beta[warp][t], shared.q_norm[t], shared.k_norm[t]};
}

/* The additive rule has nothing to solve. */
template <typename T>
__device__ __forceinline__ void stage_products(Tile<T, CHUNK> staging, const Rows &rows) {
#pragma unroll
    for (int turn = 0; turn < BLOCKS; turn++) {
        store_a(staging, SIDE * warp_index(), SIDE * column_block(turn), to_fragment<T>(rows.blocks[turn]));
    }
    __syncwarp();
}

/* Writes the warp's rows. */
template <typename T>
__device__ __forceinline__ void write_mixing(const ChunkRows<T> &mixing, Tile<T, CHUNK> staging) {
    const int first = SIDE * warp_index(), column = lane_index() % (CHUNK / PACK) * PACK;
#pragma unroll
    for (int i = 0; i < SIDE * CHUNK / PACK; i += WARP) {
        const int row = (i + lane_index()) / (CHUNK / PACK);
        const Pack<T> pack = load_aligned_pack(staging.from(first).at(row, column));
        if (mixing.has(first + row, column)) store_aligned_pack(mixing.at(first + row, column), pack);
    }
}

/* From the normalised products, which have E already if the gate is by channel, to one head's T and M. */
template <typename T, int KEYS, int FORM>
__device__ __forceinline__ void finish_delta_head(const Chunked &scan, Shared<T, KEYS, FORM> &shared,
                                                  const Chunk &chunk, int head, Rows rows) {
    const int warp = warp_index();
    const float *y = shared.y[warp], *beta = shared.beta[warp];
    if (lane_index() < SIDE) write_gate(scan, shared, chunk, head, SIDE * warp + lane_index());
    const Sums own_y = by_row(y, warp), own_beta = by_row(beta, warp);
#pragma unroll
    for (int turn = 0; turn < BLOCKS; turn++) {
        Sums weights = turn == 0 ? join(by_column(beta, warp), own_beta) : own_beta;
        if (is_earlier(turn)) weights = by_column(beta, column_block(turn));
        if (FORM != CHANNEL_DELTA) weights = weights * decay_between(own_y, by_column(y, column_block(turn)));
        rows.blocks[turn] = rows.blocks[turn] * weights;
    }
    solve_chunk(rows, shared.out.system, shared.out.mixing.tile());
    write_mixing(head_rows<T>(scan.mixing, chunk, head, CHUNK), shared.out.mixing.tile());
}

/* Starts to bring a channel gate into `y`. */
template <int KEYS>
__device__ __forceinline__ void load_channels(const ChunkRows<float> &source, float (*y)[KEYS + Y_PADDING]) {
    constexpr int ACROSS = KEYS / 4;
    const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * 4;
#pragma unroll
    for (int first = 0; first < CHUNK; first += THREADS / ACROSS) {
        cp_async_16(&y[first + row][column], source.at(first + row, column), source.has(first + row, column));
    }
}

/* Sums it there, a channel to a thread, and writes D. */
template <int KEYS>
__device__ __forceinline__ void sum_channels(const Chunked &scan, const Chunk &chunk, int head,
                                             float (*y)[KEYS + Y_PADDING]) {
    const Scan &op = scan.op;
    const int64_t first = ((int64_t)border_place(chunk.start) * op.value_heads + head) * op.key_dim;
#pragma unroll 1
    for (int channel = (int)threadIdx.x; channel < op.key_dim; channel += THREADS) {
        float sum = 0;
#pragma unroll
        for (int t = 0; t < CHUNK; t++) y[t][channel] = sum += base_two(y[t][channel]);
        if (chunk.offset > 0) scan.decays[first + channel] = exp2_approx(sum);
    }
}

/* Writes Q+, K+ and W-. */
template <typename T, int KEYS>
__device__ __forceinline__ void write_operands(const Chunked &scan, Shared<T, KEYS, CHANNEL_DELTA> &shared,
                                               const Chunk &chunk, int head) {
    constexpr int ACROSS = KEYS / PACK;
    const Scan &op = scan.op;
    const int column = threadIdx.x % ACROSS * PACK;
    if (column >= op.key_dim) return;
    const Floats last_y = unpack(load_aligned_pack(&shared.in.y[CHUNK - 1][column]));
#pragma unroll 2
    for (int t = threadIdx.x / ACROSS; t < chunk.length; t += THREADS / ACROSS) {
        const Floats y = unpack(load_aligned_pack(&shared.in.y[t][column]));
        const Floats q = unpack(load_aligned_pack(shared.in.q.tile().at(t, column)));
        const Floats k = unpack(load_aligned_pack(shared.in.k.tile().at(t, column)));
        const float q_factor = op.scale * shared.q_norm[t], k_factor = shared.k_norm[t];
        Floats query, read, write;
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float from_start = exp2_approx(y[i]);
            query[i] = q[i] * q_factor * from_start;
            read[i] = k[i] * k_factor * from_start;
            write[i] = k[i] * exp2_approx(last_y[i] - y[i]);
        }
        store_aligned_pack(head_rows<T>(scan.queries, chunk, head, op.key_dim).at(t, column), to_pack<T>(query));
        store_aligned_pack(head_rows<T>(scan.read_keys, chunk, head, op.key_dim).at(t, column), to_pack<T>(read));
        store_aligned_pack(head_rows<T>(scan.write_keys, chunk, head, op.key_dim).at(t, column), to_pack<T>(write));
    }
}

/* Grid: (groups of value heads that share their products, chunks). */
template <typename T, int KEYS, int FORM>
__global__ void __launch_bounds__(THREADS, FORM == CHANNEL_DELTA || KEYS > PANEL_KEYS ? 3 : 4)
    prepare(const Chunked scan) {
    auto &shared = *dynamic_shared<Shared<T, KEYS, FORM>>();
    const Scan &op = scan.op;
    const int members = FORM == CHANNEL_DELTA ? 1 : scan.members, first_head = blockIdx.x * members;
    const int key_head = FORM == CHANNEL_DELTA ? first_head / scan.members : blockIdx.x, warp = warp_index();
    const Tile<T, KEYS> q = shared.in.q.tile(), k = shared.in.k.tile();

    /* A head of the additive rule has only its gates to write, which takes one warp. */
    constexpr int STEP = FORM == ADDITIVE ? BLOCKS : 1;
    const int first_member = warp % STEP;
    const unsigned chunks = op.borders.counts->chunks;
    for (unsigned index = blockIdx.y; index < chunks; index += gridDim.y) {
        const Chunk chunk = op.borders.chunks[index];
        load_chunk<THREADS>(q, head_rows<T>(op.q, chunk, key_head, op.key_dim));
        load_chunk<THREADS>(k, head_rows<T>(op.k, chunk, key_head, op.key_dim));
        if constexpr (FORM == CHANNEL_DELTA) {
            load_channels<KEYS>(head_rows<float>(op.log_decay, chunk, first_head, op.key_dim), shared.in.y);
        }
        cp_async_commit();
        LaneGates gates = load_gates<FORM>(op, chunk, first_head + min(first_member, members - 1));
        spread_gates(gates, shared.y[warp], shared.beta[warp]);
        cp_async_wait<0>();
        __syncthreads();

        find_norms(op, q, shared.q_norm);
        const Sums own_keys = find_norms(op, k, shared.k_norm);
        Rows products = {};
        if constexpr (FORM == CHANNEL_DELTA) {
            sum_channels<KEYS>(scan, chunk, first_head, shared.in.y);
            __syncthreads();
            write_operands(scan, shared, chunk, first_head);
            products = channel_products(q, k, shared.in.y);
        } else {
            products = scalar_products(q, k, own_keys);
        }
        __syncthreads();

        normalise(products, shared.q_norm, shared.k_norm, op.scale);
        if (FORM == ADDITIVE) {
            stage_products(shared.out.mixing.tile(), products);
            write_mixing(head_rows<T>(scan.mixing, chunk, key_head, CHUNK), shared.out.mixing.tile());
        }
        for (int member = first_member; member < members; member += STEP) {
            const int head = first_head + member;
            if (member > first_member) spread_gates(gates, shared.y[warp], shared.beta[warp]);
            if (member + STEP < members) gates = load_gates<FORM>(op, chunk, head + STEP);
            if constexpr (FORM == ADDITIVE) {
                for (int t = lane_index(); t < CHUNK; t += WARP) write_gate(scan, shared, chunk, head, t);
            } else {
                finish_delta_head(scan, shared, chunk, head, products);
            }
        }
        if (index + gridDim.y < chunks) __syncthreads();
    }
}

} // namespace

void prepare_chunks(Launch *launch, const Chunked &scan) {
    /* Some spare rows for the short chunks that end documents. */
    const int64_t rows = min_i64(border_places(scan.op) * 9 / 8 + 1, MOST_GRID_ROWS);
    dispatch_form(scan.op, [&](auto element, auto keys, auto form) {
        using T = decltype(element);
        constexpr int KEYS = decltype(keys)::value, FORM = decltype(form)::value;
        static_assert(sizeof(Shared<T, KEYS, FORM>) <= shared_bytes_needed(KEYS, FORM));
        const dim3 grid(FORM == CHANNEL_DELTA ? scan.op.value_heads : scan.op.key_heads, (unsigned)rows);
        launch_kernel(launch, prepare<T, KEYS, FORM>, grid, THREADS, sizeof(Shared<T, KEYS, FORM>), scan);
    });
}
