/* What the three passes of flash attention on Hopper share. A block has three warpgroups. One warp of the first takes
 * jobs and drives the copy engine, running ahead into the next job. Each of the other two multiplies 64 own rows with
 * the walked side, and works on its weights while the tensor cores serve the other.
 * Rows beyond a document's end arrive as zeros, so nothing of another document is ever read. */
#pragma once

#include "kernels/cuda/attention_flash.cuh"
#include "kernels/cuda/hopper.cuh"

constexpr int HOPPER_THREADS = 3 * WARPGROUP, MULTIPLYING_WARPS = 2 * GROUP_WARPS;
constexpr int LOADING_REGISTERS = 24, MULTIPLYING_REGISTERS = 240;

/* Calls `body` with a value of the FlashHead that fits exactly. Returns whether there is one. */
template <typename Body>
bool dispatch_hopper_head(const Attention &op, Body body) {
    bool found = false;
    const auto offer = [&](auto head) {
        if (op.key_dim != head.KEY || op.value_dim != head.VALUE) return;
        found = true;
        body(head);
    };
    dispatch_half_dtype(op.q.dtype, [&](auto element) {
        using T = decltype(element);
        offer(FlashHead<T, 64, 64>());
        offer(FlashHead<T, 128, 128>());
        offer(FlashHead<T, 192, 128>());
        offer(FlashHead<T, 256, 256>());
    });
    return found;
}

struct HeadMaps {
    CUtensorMap q, k, v, d_o;
};

inline HeadMaps head_maps(Launch *launch, const Attention &op, int query_rows, int key_rows) {
    return {panels_map(launch, op.q, query_rows, op.key_dim), panels_map(launch, op.k, key_rows, op.key_dim),
            panels_map(launch, op.v, key_rows, op.value_dim),
            op.d_o.data ? panels_map(launch, op.d_o, query_rows, op.value_dim) : CUtensorMap()};
}

/* Of this warp's 16 rows among its warpgroup's. */
__device__ __forceinline__ int warp_row() {
    return (int)(threadIdx.x % WARPGROUP / WARP) * WARP_ROWS;
}

/* Hands jobs from the loading warp to the others, each with the tiles of its own rows. */
struct JobQueue {
    static constexpr int SLOTS = 4; /* a job is taken while the one before the last may still be written out */
    Job jobs[SLOTS];
    Ring<1, ReadBy::LANES> own;

    /* For the loading warp. Its first lane calls prefetch(job) and load(job, barrier), and all call walk(job). */
    template <typename Prefetch, typename Load, typename Walk>
    __device__ __forceinline__ void supply(const Attention &op, const Schedule &schedule, int step, Prefetch prefetch,
                                           Load load, Walk walk) {
        for (unsigned number = 0;; number++) {
            Job &job = jobs[number % SLOTS];
            if (is_first_lane()) {
                job = take_job(op, schedule, step);
                if (job.rows > 0) prefetch(job);
                Mbarrier &filled = own.claim(number);
                if (job.rows > 0) {
                    load(job, filled);
                } else {
                    filled.arrive();
                }
            }
            __syncwarp();
            if (job.rows == 0) return;
            walk(job);
        }
    }

    /* For the others. Calls work(job, release), which calls release() once, when it has done with the own tiles. */
    template <typename Work>
    __device__ __forceinline__ void serve(Work work) {
        for (unsigned number = 0;; number++) {
            own.await(number);
            const Job &job = jobs[number % SLOTS];
            if (uniform(job.rows) == 0) return;
            work(job, [&] { own.release(number); });
        }
    }
};

/* The buffers of one operand of the walked side. */
template <typename T, int ROWS, int COLUMNS, int STAGES>
struct Stages {
    Panels<T, ROWS, COLUMNS> tiles[STAGES];

    /* By one lane. */
    __device__ __forceinline__ void load(Mbarrier &filled, unsigned turn, const CUtensorMap &map, const Job &job,
                                         int head, int place) {
        filled.arrive_expecting(sizeof tiles[0]);
        load_panels(tiles[turn % STAGES], map, (int)job.origin + place, job.end - place, head * COLUMNS, filled);
    }
    template <bool TRANSPOSED = false>
    __device__ __forceinline__ Descriptor<T, TRANSPOSED> at(unsigned turn) const {
        Descriptor<T, TRANSPOSED> descriptor = describe<TRANSPOSED>(tiles[0]);
        descriptor.start += turn % STAGES * (unsigned)(sizeof tiles[0] / 16);
        return descriptor;
    }
};

template <typename T, int ROWS, int COLUMNS>
__device__ __forceinline__ void load_own(Panels<T, ROWS, COLUMNS> &tile, const CUtensorMap &map, const Job &job,
                                         int head, Mbarrier &filled) {
    load_panels(tile, map, (int)job.token, job.rows, head * COLUMNS, filled);
}

template <typename T, int ROWS, int COLUMNS>
__device__ __forceinline__ void prefetch_own(Panels<T, ROWS, COLUMNS> &tile, const CUtensorMap &map, const Job &job,
                                             int head) {
    prefetch_panels(tile, map, (int)job.token, job.rows, head * COLUMNS);
}

/* Starts the barriers, then calls load() in the loading warp and multiply(0 or 1) in the other warpgroups. Each pass
 * has a `key_ring` for the walked operand that is as wide as a key, and a `value_ring` for the other. What lanes read
 * of the first, the loading warp's lanes write. */
template <typename Shared, typename Load, typename Multiply>
__device__ __forceinline__ void divide_block(Shared &shared, Load load, Multiply multiply) {
    if (threadIdx.x == 0) {
        shared.queue.own.start(1, MULTIPLYING_WARPS);
        shared.key_ring.start(shared.key_ring.EACH_LANE ? WARP : 1, MULTIPLYING_WARPS);
        shared.value_ring.start(1, MULTIPLYING_WARPS);
        fence_async_proxy();
    }
    __syncthreads();
    const int group = warpgroup_index();
    if (group == 0) {
        lower_registers<LOADING_REGISTERS>();
        if (uniform(warp_index()) == 0) load();
    } else {
        raise_registers<MULTIPLYING_REGISTERS>();
        multiply(group - 1);
    }
}

/* A warpgroup's view of a job's walk. */
template <int STEP>
struct GroupWalk {
    const Job &job;
    int first_row, begin, end;
    int first_plain, last_plain; /* the places from which a step needs no mask */

    __device__ __forceinline__ GroupWalk(const Job &walked, int row)
        : job(walked), first_row(row), begin(uniform(job.begin)), end(uniform(job.end)),
          first_plain(uniform(job.low + row + GROUP_ROWS - 1)),
          last_plain(uniform(row < job.rows ? min(job.high + row + 1, job.end) - STEP : -1)) {}

    __device__ __forceinline__ bool is_plain(int place) const {
        return place >= first_plain && place <= last_plain;
    }
    __device__ __forceinline__ bool sees_nothing(int place) const {
        return !is_plain(place) && !uniform(sees_any(job, {first_row, GROUP_ROWS, place, STEP}));
    }
    __device__ __forceinline__ void mask(Sums (&s)[1][STEP / 16], int place) const {
        if (!is_plain(place)) hide_unseen(s, job, {first_row + warp_row(), WARP_ROWS, place, STEP});
    }
};

/* Starts c = own walked^T for the 64 own rows from `first_row`, as one group of products. */
template <typename T, int N, int ROWS, int DEPTH>
__device__ __forceinline__ void start_dot(Sums (&c)[1][N], const Panels<T, ROWS, DEPTH> &own, int first_row,
                                          Descriptor<T, false> walked) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) wgmma(c[0], describe(own).from(first_row), walked, k, k > 0);
    wgmma_commit();
}

/* Starts output += weights walked, as one group of products. */
template <typename T, int WIDTH, int N>
__device__ __forceinline__ void start_weighing(Sums (&output)[1][WIDTH], Fragment (&weights)[N],
                                               Descriptor<T, true> walked) {
    settle(weights);
    settle(output[0]);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < N; k++) wgmma(output[0], weights[k], walked, 16 * k);
    wgmma_commit();
}

/* Waits for the product that writes `c`, after which PENDING more were started. */
template <int PENDING, int N>
__device__ __forceinline__ void await_product(Sums (&c)[1][N]) {
    wgmma_wait<PENDING>();
    settle(c[0]);
}

template <typename T, int N>
__device__ __forceinline__ void round_weights(Fragment (&weights)[N], const Sums (&s)[1][N]) {
#pragma unroll
    for (int n = 0; n < N; n++) weights[n] = to_fragment<T>(s[0][n]);
}

/* The lane with this bit clear gives its `high` for the `low` of the lane with it set. */
__device__ __forceinline__ void trade(uint32_t &low, uint32_t &high, int bit) {
    const bool set = threadIdx.x & bit;
    const uint32_t taken = __shfl_xor_sync(ALL_LANES, set ? low : high, bit);
    low = set ? taken : low;
    high = set ? high : taken;
}

/* Writes a warp's rows. The four lanes of a row first trade their pairs for whole packs, so no tile is needed. */
template <typename T, int N>
__device__ __forceinline__ void store_packs(const Region<T> &destination, const Sums (&x)[1][N]) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const Region<T> own = destination.from(lane_row(r), (int)(threadIdx.x % 4) * PACK);
#pragma unroll
        for (int n = 0; n < N; n += 2) {
            const Fragment left = to_fragment<T>(x[0][n]), right = to_fragment<T>(x[0][n + 1]);
            uint4 pack = {left.words[r], left.words[r + 2], right.words[r], right.words[r + 2]};
            trade(pack.x, pack.y, 1);
            trade(pack.z, pack.w, 1);
            trade(pack.x, pack.z, 2);
            trade(pack.y, pack.w, 2);
            if (own.rows > 0) *reinterpret_cast<uint4 *>(own.data + 16 * n) = pack;
        }
    }
}

/* For a warpgroup that sees nothing in this turn. */
template <typename Shared>
__device__ __forceinline__ void pass_turn(Shared &shared, unsigned turn) {
    shared.key_ring.await(turn);
    shared.key_ring.release(turn);
    shared.value_ring.await(turn);
    shared.value_ring.release(turn);
}

/* For the loading warp: the keys and values of a job that owns queries. */
template <typename Shared>
__device__ __forceinline__ void load_keys(Shared &shared, const HeadMaps &maps, const Job &job, unsigned &turn) {
    if (!is_first_lane()) return;
    for (int place = job.begin; place < job.end; place += Shared::STEP, turn++) {
        shared.keys.load(shared.key_ring.claim(turn), turn, maps.k, job, job.kv_head, place);
        shared.values.load(shared.value_ring.claim(turn), turn, maps.v, job, job.kv_head, place);
    }
}
