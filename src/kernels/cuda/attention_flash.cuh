/* What the three passes of flash attention share. In each, a warp owns M x 16 rows, takes their products with N x 16
 * rows of the other side, turns those into weights in its registers, and multiplies them with the other side again. */
#pragma once

#include "kernels/cuda/attention_forms.cuh"
#include "kernels/cuda/functions.cuh"

/* The compiled widths of a head. Narrower heads are padded with zeros in shared memory. */
template <typename Element, int KEY_WIDTH, int VALUE_WIDTH>
struct FlashHead {
    using T = Element;
    static constexpr int KEY = KEY_WIDTH, VALUE = VALUE_WIDTH;
    static constexpr int ROW_BYTES = (KEY + VALUE) * sizeof(T); /* of a key and its value */
    using KeyTile = Tile<T, KEY>;
    using ValueTile = Tile<T, VALUE>;
};

/* Calls `body` with a value of the narrowest FlashHead that holds the operands. */
template <typename Body>
void dispatch_head(const Attention &op, Body body) {
    dispatch_half_dtype(op.q.dtype, [&](auto element) {
        using T = decltype(element);
        if (op.key_dim <= 64 && op.value_dim <= 64) return body(FlashHead<T, 64, 64>());
        if (op.key_dim <= 128 && op.value_dim <= 128) return body(FlashHead<T, 128, 128>());
        if (op.key_dim <= 192 && op.value_dim <= 128) return body(FlashHead<T, 192, 128>());
        body(FlashHead<T, WIDEST_FLASH_HEAD, WIDEST_FLASH_HEAD>());
    });
}

constexpr size_t JOB_BYTES = 128; /* what a Job takes before the aligned tiles */
static_assert(sizeof(Job) <= JOB_BYTES);

/* Whether a block may have `bytes` of tiles beside its Job. Where not, a pass makes do with fewer warps. */
inline bool tiles_fit(const Launch *launch, size_t bytes) {
    return bytes + JOB_BYTES <= cuda_device(launch)->shared_limit;
}

/* Each pass compiles its step twice. An edge step takes anything. A plain step has no mask, no dropout, no idle warp
 * and only whole, aligned loads, so it has almost no branches or arithmetic on addresses, which cost an edge step a
 * quarter of its time. Both give the same bits. */
using Plain = std::true_type;
using Edge = std::false_type;

constexpr int PLAIN_LOADERS = 4 * WARP; /* threads */

/* The places from which a step is plain, if the `ahead` places after it are loaded meanwhile. */
struct PlainPlaces {
    int first, last;

    __device__ __forceinline__ PlainPlaces(const Job &job, int height, int step, int ahead, bool allowed)
        : first(job.low + height - 1),
          last(allowed && 2 * job.rows > height ? min(job.high + 1, job.end - ahead) - step : -1) {}
    __device__ __forceinline__ bool have(int place) const {
        return place >= first && place <= last;
    }
};

template <int ROWS, typename T, int COLUMNS>
__device__ __forceinline__ void load_step(Edge, Tile<T, COLUMNS> tile, const Region<T> &source, Team team) {
    load_tile(tile, ROWS, source, team);
}

template <int ROWS, typename T, int COLUMNS>
__device__ __forceinline__ void load_step(Plain, Tile<T, COLUMNS> tile, const Region<T> &source, Team team) {
    if (team.size > PLAIN_LOADERS && team.rank >= PLAIN_LOADERS) return;
    constexpr int PANEL = Tile<T, COLUMNS>::PANEL, ACROSS = PANEL / PACK, PASS = PLAIN_LOADERS / ACROSS;
    const int row = (unsigned)team.rank / ACROSS, column = (unsigned)team.rank % ACROSS * PACK;
    const Region<T> own = source.from(row, column);
    T *destination = tile.at(row, column);
#pragma unroll
    for (int first = 0; first < ROWS; first += PASS) {
#pragma unroll
        for (int panel = 0; panel < COLUMNS; panel += PANEL) {
            cp_async_16(destination + (first * COLUMNS + 8 * panel), own.from(first, panel).data, panel < own.columns);
        }
    }
}

/* The block, of at most MOST threads. A plain step asks only whether it may have more than PLAIN_LOADERS. */
template <int MOST, typename Kind>
__device__ __forceinline__ Team loading_team(Kind) {
    return Kind::value ? Team{(int)threadIdx.x, MOST} : whole_block();
}

/* Calls step(kind, place, k, v) for each step of a walk over keys, with the keys and values from that place on. */
template <typename T, int STEP, typename Step>
__device__ __forceinline__ void walk_keys(const Attention &op, const Job &job, int height, Step step) {
    Region<T> k = walked_rows<T>(job, op.k, job.kv_head, op.key_dim, job.begin);
    Region<T> v = walked_rows<T>(job, op.v, job.kv_head, op.value_dim, job.begin);
    const bool loads_plainly = k.has_whole_packs() && v.has_whole_packs() && blockDim.x >= PLAIN_LOADERS;
    const PlainPlaces plain(job, height, STEP, STEP, loads_plainly && op.dropout.rate == 0);
    for (int place = job.begin; place < job.end; place += STEP, k = k.from(STEP), v = v.from(STEP)) {
        for (; plain.have(place); place += STEP, k = k.from(STEP), v = v.from(STEP)) step(Plain(), place, k, v);
        k.rows = v.rows = job.end - place; /* the same, but plain steps need not count them */
        step(Edge(), place, k, v);
    }
}

__device__ __forceinline__ void await_loads() {
    cp_async_commit();
    cp_async_wait<0>();
}

/* Calls visit(m, n, i) for value i of each of M x N Sums. */
template <int M, int N, typename Visit>
__device__ __forceinline__ void for_sums(Visit visit) {
#pragma unroll
    for (int index = 0; index < M * N * Sums::VALUES; index++) {
        visit(index / (N * Sums::VALUES), index / Sums::VALUES % N, index % Sums::VALUES);
    }
}

/* A lane has values of 2M rows. This numbers them, and `lane_row` gives their place among the warp's rows. */
__device__ __forceinline__ int row_index(int m, int i) {
    return 2 * m + i / 2 % 2;
}

__device__ __forceinline__ int lane_row(int index) {
    return sum_row(0) + 8 * index;
}

/* Of numbers that are staged by column, that of value i of Sums n. */
__device__ __forceinline__ float of_column(const float *staged, int n, int i) {
    const float2 two = *reinterpret_cast<const float2 *>(staged + 16 * n + sum_column(i / 2 * 2));
    return i % 2 ? two.y : two.x;
}

/* What a lane knows of one of its rows. */
struct RowStatistics {
    float log2_sum, delta;
};

template <int ROWS>
__device__ __forceinline__ void load_statistics(RowStatistics (&rows)[ROWS], const Attention &op, const float *deltas,
                                                const Job &job, int first_row) {
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        const int64_t index = job.head * op.borders.tokens + job.token + min(first_row + lane_row(r), job.rows - 1);
        rows[r] = {op.log_sum[index] * LOG2_E, deltas[index]};
    }
}

/* c = a walked^T, where fragment_of(m, k) is block (m, k) of a. */
template <typename T, int DEPTH, int M, int N, typename FragmentOf>
__device__ __forceinline__ void dot_fragments(Sums (&c)[M][N], FragmentOf fragment_of, Tile<T, DEPTH> walked) {
    for_sums<M, N>([&](int m, int n, int i) { c[m][n][i] = 0; });
#pragma unroll
    for (int k = 0; k < DEPTH / 16; k++) {
        Fragment a[M];
#pragma unroll
        for (int m = 0; m < M; m++) a[m] = fragment_of(m, k);
#pragma unroll
        for (int n = 0; n < N; n++) {
            const Fragment b = load_b(walked, 16 * n, 16 * k);
#pragma unroll
            for (int m = 0; m < M; m++) multiply_add<T>(c[m][n], a[m], b);
        }
    }
}

/* A warp's own rows. They are read from their tile for each product, but for the first HELD of each row's blocks of
 * 16 columns, which stay in registers. */
template <typename T, int DEPTH, int M, int MOST_HELD>
struct OwnRows {
    static constexpr int HELD = MOST_HELD < DEPTH / 16 ? MOST_HELD : DEPTH / 16;
    Tile<T, DEPTH> tile;
    Fragment held[M][HELD > 0 ? HELD : 1];

    __device__ __forceinline__ explicit OwnRows(Tile<T, DEPTH> loaded) : tile(loaded) {
#pragma unroll
        for (int index = 0; index < M * HELD; index++) {
            held[index % M][index / M] = load_a(tile, index % M * 16, index / M * 16);
        }
    }
    template <int N>
    __device__ __forceinline__ void dot(Sums (&c)[M][N], Tile<T, DEPTH> walked) const {
        dot_fragments(
            c, [&](int m, int k) { return k < HELD ? held[m][k] : load_a(tile, 16 * m, 16 * k); }, walked);
    }
};

/* output += weights walked */
template <typename T, int WIDTH, int M, int N>
__device__ __forceinline__ void weigh_rows(Sums (&output)[M][WIDTH / 16], const Sums (&weights)[M][N],
                                           Tile<T, WIDTH> walked) {
#pragma unroll
    for (int k = 0; k < N; k++) {
        Fragment a[M];
#pragma unroll
        for (int m = 0; m < M; m++) a[m] = to_fragment<T>(weights[m][k]);
#pragma unroll
        for (int n = 0; n < WIDTH / 16; n++) {
            const Fragment b = load_b_transposed(walked, 16 * n, 16 * k);
#pragma unroll
            for (int m = 0; m < M; m++) multiply_add<T>(output[m][n], a[m], b);
        }
    }
}

/* Sets the scores that may not be seen to minus infinity. */
template <int M, int N>
__device__ __forceinline__ void hide_unseen(Sums (&s)[M][N], const Job &job, const Patch &patch) {
    if (sees_all(job, patch)) return;
    const int row = patch.row + sum_row(0), place = patch.place + sum_column(0);
    const int low = job.low + row - place, high = job.high + row - place, last = job.end - 1 - place;
    for_sums<M, N>([&](int m, int n, int i) {
        const int down = 8 * row_index(m, i), across = 16 * n + i / 4 * 8 + i % 2;
        if (across < low + down || across > min(high + down, last)) s[m][n][i] = -INFINITY;
    });
}

/* Dropout's choice among a lane's values, a bit each. The loops stay rolled, so that they take few registers. */
template <bool OWNS_KEYS, int M, int N>
__device__ __forceinline__ uint64_t draw_kept(const DropoutSite &site, const Job &job, const Patch &patch, int head) {
    static_assert(M * N * Sums::VALUES <= 64);
    constexpr int ROWS = 2 * M, COLUMNS = 4 * N; /* of this lane */
    const auto row_of = [&](int r) { return patch.row + lane_row(r); };
    const auto place_of = [&](int c) { return patch.place + sum_column(0) + c / 2 * 8 + c % 2; };
    uint64_t kept = 0;
#pragma unroll 1
    for (int query = 0; query < (OWNS_KEYS ? COLUMNS : ROWS); query++) {
        const int64_t token = OWNS_KEYS ? job.origin + place_of(query) : job.token + row_of(query);
        const uint64_t row_key = dropout_row_key(&site, token, head);
#pragma unroll 1
        for (int key = 0; key < (OWNS_KEYS ? ROWS : COLUMNS); key++) {
            const bool keep = random_keep(row_key, OWNS_KEYS ? job.place + row_of(key) : place_of(key), site.rate);
            kept |= (uint64_t)keep << (OWNS_KEYS ? key * COLUMNS + query : query * COLUMNS + key);
        }
    }
    return kept;
}

template <int M, int N>
__device__ __forceinline__ void keep_only(Sums (&x)[M][N], uint64_t kept, float rate) {
    const float factor = reciprocal_approx(1.0F - rate);
    for_sums<M, N>([&](int m, int n, int i) {
        const int bit = 4 * (row_index(m, i) * N + n) + i / 4 * 2 + i % 2;
        x[m][n][i] = kept >> bit & 1 ? x[m][n][i] * factor : 0.0F;
    });
}

template <bool OWNS_KEYS, int M, int N>
__device__ __forceinline__ void drop_out(Sums (&x)[M][N], const DropoutSite &site, const Job &job, const Patch &patch,
                                         int head) {
    if (site.rate > 0) keep_only(x, draw_kept<OWNS_KEYS, M, N>(site, job, patch, head), site.rate);
}

/* Writes a warp's rows, through rows of a tile that no other warp uses any longer. */
template <typename T, int COLUMNS, int M, int N>
__device__ __forceinline__ void store_rows(const Region<T> &destination, const Sums (&x)[M][N],
                                           Tile<T, COLUMNS> staging) {
    static_assert(16 * N <= COLUMNS);
    __syncwarp();
#pragma unroll
    for (int index = 0; index < M * N; index++) {
        store_a(staging, index / N * 16, index % N * 16, to_fragment<T>(x[index / N][index % N]));
    }
    __syncwarp();
    store_tile(destination, staging, 16 * M, this_warp());
}

/* The same for partial results, which stay fp32. */
template <int M, int N>
__device__ __forceinline__ void store_rows(const Region<float> &destination, const Sums (&x)[M][N]) {
    const Region<float> own = destination.from(sum_row(0), sum_column(0));
    for_sums<M, N>([&](int m, int n, int i) {
        const int down = 8 * row_index(m, i), across = 16 * n + i / 4 * 8 + i % 2;
        if (down < own.rows && across < own.columns) own.data[down * own.stride + across] = x[m][n][i];
    });
}
