/* The gradients of keys and values on mma.sync, with every matrix of weights transposed:
 *     p = exp(scale * k q^T - log_sum);    dv = p d_o;    ds = p (v d_o^T - delta);    dk = scale * ds q
 *
 * A block owns a strip of keys and walks over the queries of all the heads that read them, through two stages.
 * One warp's registers cannot hold both gradients, so each 16 or 32 keys have a pair of warps. The weighing warp
 * computes p and dv, and hands p through shared memory to the differentiating warp, which computes ds and dk. The
 * latter also loads the next stage, which puts it behind by about the time that p takes.
 * The walk runs from the document's end, so that the blocks of one document read the same queries at the same time.
 * Shared memory's bandwidth limits the speed, and for wide heads, whose strips are short, that of the L2 cache. */
#include "kernels/cuda/attention_flash.cuh"

namespace {

/* The sizes that give way to a small shared memory. */
struct KeyBlock {
    int pairs;  /* of warps */
    int slices; /* of queries in a stage; a warp multiplies with one at a time */
};

constexpr int MOST_PAIRS = 4, MOST_SLICES = 2;
constexpr int STAGE_BARRIER = 1, FIRST_PAIR_BARRIER = 2;

template <typename Head>
struct KeyPass : Head {
    static constexpr int M = Head::KEY <= 128 ? 2 : 1, N = Head::KEY == 256 ? 2 : 4, SLICE = 16 * N;
    static constexpr int HELD = Head::KEY == 128 ? 0 : 16;

    static constexpr size_t shared_bytes(KeyBlock block) {
        const int step = block.slices * SLICE, height = block.pairs * 16 * M;
        return (2 * step + height) * Head::ROW_BYTES + step * height * 2 + 4 * step * sizeof(float);
    }
    static KeyBlock block_for(const Launch *launch) {
        KeyBlock block = {MOST_PAIRS, MOST_SLICES};
        if (!tiles_fit(launch, shared_bytes(block))) block.slices = 1;
        while (block.pairs > 1 && !tiles_fit(launch, shared_bytes(block))) block.pairs /= 2;
        return block;
    }
};

/* One warp's view of its block's work. */
template <typename K>
struct KeyWalk {
    using T = typename K::T;
    static constexpr int M = K::M, N = K::N, SLICE = K::SLICE;
    const Attention &op;
    const Job &job;
    const float *deltas;
    int run, step; /* query heads a job, and queries a stage */
    int pair, pairs;
    typename K::KeyTile queries, keys;
    typename K::ValueTile d_outputs, values;
    float *staged_log_sums, *staged_deltas;
    uint4 *handed; /* [slices, pairs, M, N, lanes] */

    __device__ __forceinline__ KeyWalk(const Attention &attention, const Job &shared_job, const Schedule &schedule,
                                       KeyBlock block, const float *all_deltas)
        : op(attention), job(shared_job), deltas(all_deltas), run(op.heads / schedule.heads),
          step(block.slices * SLICE), pair(uniform(warp_index()) & (block.pairs - 1)), pairs(block.pairs) {
        queries = {dynamic_shared()};
        d_outputs = {queries.from(2 * step).data};
        keys = {d_outputs.from(2 * step).data};
        values = {keys.from(schedule.height).data};
        staged_log_sums = reinterpret_cast<float *>(values.from(schedule.height).data);
        staged_deltas = staged_log_sums + 2 * step;
        handed = reinterpret_cast<uint4 *>(staged_deltas + 2 * step);
    }

    /* A turn is the queries from `place` of one head, which lie from row `stage` of the staged tiles. */
    struct Turn {
        int place, head, stage;
        int heads_left; /* at this place */
    };
    __device__ __forceinline__ Turn first_turn() const {
        return {(job.end - 1) & -step, job.head * run, 0, run - 1};
    }
    __device__ __forceinline__ Turn after(Turn turn) const {
        if (turn.heads_left > 0) return {turn.place, turn.head + 1, step - turn.stage, turn.heads_left - 1};
        return {turn.place - step, turn.head + 1 - run, step - turn.stage, run - 1};
    }

    /* Calls visit(kind, turn) for each turn. A plain turn is never the last, and the one after it is whole. */
    template <typename Visit>
    __device__ __forceinline__ void for_turns(Visit visit) const {
        const bool loads_plainly = pairs * WARP == PLAIN_LOADERS &&
                                   walked_rows<T>(job, op.q, 0, op.key_dim, 0).has_whole_packs() &&
                                   walked_rows<T>(job, op.d_o, 0, op.value_dim, 0).has_whole_packs();
        const PlainPlaces plain(job, pairs * 16 * M, step, 0, loads_plainly && op.dropout.rate == 0);
        for (Turn turn = first_turn(); turn.place >= job.begin; turn = after(turn)) {
            for (; plain.have(turn.place); turn = after(turn)) visit(Plain(), turn);
            visit(Edge(), turn);
        }
    }

    /* For the differentiating warps. */
    template <typename Kind>
    __device__ __forceinline__ void load_queries(Kind kind, Turn turn) const {
        const int size = Kind::value ? PLAIN_LOADERS : pairs * WARP;
        const Team team = {(int)threadIdx.x - size, size};
        Region<T> q = walked_rows<T>(job, op.q, turn.head, op.key_dim, turn.place);
        Region<T> d_o = walked_rows<T>(job, op.d_o, turn.head, op.value_dim, turn.place);
#pragma unroll 1
        for (int row = turn.stage; row < turn.stage + step; row += SLICE, q = q.from(SLICE), d_o = d_o.from(SLICE)) {
            load_step<SLICE>(kind, queries.from(row), q, team);
            load_step<SLICE>(kind, d_outputs.from(row), d_o, team);
        }
    }

    /* For the weighing warps. */
    __device__ __forceinline__ void load_statistics(Turn turn) const {
        const int64_t first = turn.head * op.borders.tokens + job.origin + turn.place;
#pragma unroll 1
        for (int i = (int)threadIdx.x; i < step; i += pairs * WARP) {
            cp_async_4(staged_log_sums + turn.stage + i, op.log_sum + first + i, turn.place + i < job.end);
            cp_async_4(staged_deltas + turn.stage + i, deltas + first + i, turn.place + i < job.end);
        }
    }

    __device__ __forceinline__ int channel(int first) const {
        return first / SLICE * pairs + pair;
    }
    __device__ __forceinline__ uint4 &handed_block(int first, int index) const {
        return handed[(channel(first) * M * N + index) * WARP + threadIdx.x % WARP];
    }

    template <bool EDGE, typename Own>
    __device__ __forceinline__ void weigh(Sums (&dv)[M][K::VALUE / 16], const Own &own_keys, Turn turn, int first,
                                          const Patch &patch) const {
        const int row = turn.stage + first;
        const float scale = op.scale * LOG2_E;
        Sums p[M][N];
        own_keys.dot(p, queries.from(row));
        if (EDGE) hide_unseen(p, job, patch);
        for_sums<M, N>([&](int m, int n, int i) {
            p[m][n][i] = exp2_approx(fmaf(p[m][n][i], scale, -LOG2_E * of_column(staged_log_sums + row, n, i)));
        });
#pragma unroll
        for (int index = 0; index < M * N; index++) {
            const Fragment block = to_fragment<T>(p[index / N][index % N]);
            handed_block(first, index) = make_uint4(block.words[0], block.words[1], block.words[2], block.words[3]);
        }
        barrier_arrive(FIRST_PAIR_BARRIER + channel(first), 2 * WARP);
        if (EDGE) drop_out<true>(p, op.dropout, job, patch, turn.head);
        weigh_rows(dv, p, d_outputs.from(row));
    }

    template <bool EDGE, typename Own>
    __device__ __forceinline__ void differentiate(Sums (&dk)[M][K::KEY / 16], const Own &own_values, Turn turn,
                                                  int first, const Patch &patch) const {
        const int row = turn.stage + first;
        Sums ds[M][N];
        own_values.dot(ds, d_outputs.from(row));
        if (EDGE) drop_out<true>(ds, op.dropout, job, patch, turn.head);
        barrier_sync(FIRST_PAIR_BARRIER + channel(first), 2 * WARP);
        for_sums<M, N>([&](int m, int n, int i) {
            const uint4 block = handed_block(first, m * N + n);
            const uint32_t words[4] = {block.x, block.y, block.z, block.w};
            const float2 p = unpack_pair<T>(words[i / 2]);
            ds[m][n][i] = (i % 2 ? p.y : p.x) * (ds[m][n][i] - of_column(staged_deltas + row, n, i));
        });
        weigh_rows(dk, ds, queries.from(row));
    }

    /* Calls visit(first, patch) for each slice of the turn in which the pair sees anything. */
    template <bool EDGE, typename Visit>
    __device__ __forceinline__ void for_slices(Turn turn, Visit visit) const {
#pragma unroll 1
        for (int first = 0; first < step; first += SLICE) {
            const Patch patch = {pair * 16 * M, 16 * M, turn.place + first, SLICE};
            if (!EDGE || sees_any(job, patch)) visit(first, patch);
        }
    }
    __device__ __forceinline__ void end_turn() const {
        await_loads();
        barrier_sync(STAGE_BARRIER, 2 * pairs * WARP);
    }

    template <int WIDTH>
    __device__ __forceinline__ void store(const Matrix &gradient, int width, const Sums (&sums)[M][WIDTH / 16],
                                          Tile<T, WIDTH> staging) const {
        const int first_row = pair * 16 * M;
        if (gradient.dtype == DTYPE_F32) {
            store_rows(owned_rows<float>(job, gradient, job.head, width).from(first_row), sums);
        } else {
            store_rows(owned_rows<T>(job, gradient, job.head, width).from(first_row), sums, staging.from(first_row));
        }
    }

    __device__ __forceinline__ void walk_weighing() const {
        load_statistics(first_turn());
        end_turn();
        const OwnRows<T, K::KEY, M, K::HELD> own(keys.from(pair * 16 * M));
        Sums dv[M][K::VALUE / 16] = {};
        for_turns([&](auto kind, Turn turn) {
            constexpr bool EDGE = !decltype(kind)::value;
            if (!EDGE || after(turn).place >= job.begin) load_statistics(after(turn));
            for_slices<EDGE>(turn, [&](int first, Patch patch) { weigh<EDGE>(dv, own, turn, first, patch); });
            end_turn();
        });
        store(op.dv, op.value_dim, dv, values);
    }

    __device__ __forceinline__ void walk_differentiating() const {
        load_queries(Edge(), first_turn());
        end_turn();
        const OwnRows<T, K::VALUE, M, K::HELD> own(values.from(pair * 16 * M));
        Sums dk[M][K::KEY / 16] = {};
        for_turns([&](auto kind, Turn turn) {
            constexpr bool EDGE = !decltype(kind)::value;
            if (!EDGE || after(turn).place >= job.begin) load_queries(kind, after(turn));
            for_slices<EDGE>(turn, [&](int first, Patch patch) { differentiate<EDGE>(dk, own, turn, first, patch); });
            end_turn();
        });
        for_sums<M, K::KEY / 16>([&](int m, int n, int i) { dk[m][n][i] *= op.scale; });
        store(op.dk, op.key_dim, dk, keys);
    }
};

template <typename K>
__global__ void __launch_bounds__(2 * MOST_PAIRS * WARP, 1)
    key_gradients_kernel(Attention op, Schedule schedule, KeyBlock block, const float *deltas) {
    using T = typename K::T;
    __shared__ Job job;
    const KeyWalk<K> walk(op, job, schedule, block, deltas);
    while (next_job(job, op, schedule, walk.step)) {
        load_tile(walk.keys, schedule.height, owned_rows<T>(job, op.k, job.kv_head, op.key_dim));
        load_tile(walk.values, schedule.height, owned_rows<T>(job, op.v, job.kv_head, op.value_dim));
        if (uniform(warp_index()) < block.pairs) {
            walk.walk_weighing();
        } else {
            walk.walk_differentiating();
        }
    }
}

} // namespace

int flash_key_strip_height(const Launch *launch, const Attention &op) {
    int height = 0;
    dispatch_head(op, [&](auto head) {
        using K = KeyPass<decltype(head)>;
        height = K::block_for(launch).pairs * 16 * K::M;
    });
    return height;
}

void flash_key_gradients(Launch *launch, const Attention &op, const float *deltas) {
    const Schedule schedule = schedule_jobs(launch, op, Owner::KEYS, flash_key_strip_height(launch, op));
    dispatch_head(op, [&](auto head) {
        using K = KeyPass<decltype(head)>;
        const KeyBlock block = K::block_for(launch);
        launch_kernel(launch, key_gradients_kernel<K>, cuda_device(launch)->multiprocessors, 2 * block.pairs * WARP,
                      K::shared_bytes(block), op, schedule, block, deltas);
    });
}
