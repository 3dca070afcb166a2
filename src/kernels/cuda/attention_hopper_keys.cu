/* The gradients of keys and values on wgmma, with every matrix of weights transposed:
 *     p = exp(scale * k q^T - log_sum);    dv = p d_o;    ds = p (v d_o^T - delta);    dk = scale * ds q
 *
 * A block owns a strip of keys and walks over the queries of all the heads that read them, from the document's end, so
 * that the blocks of one document read the same queries at the same time. Each warpgroup has 64 keys. Where its
 * registers cannot hold both gradients, the two share 64 keys: one weighs, which gives p and dv, and hands p through
 * shared memory to the other, which differentiates. The tensor cores limit the speed. */
#include "kernels/cuda/attention_hopper.cuh"

namespace {

constexpr int FIRST_HANDING_BARRIER = 1;

template <typename Head>
struct KeyPass {
    using T = typename Head::T;
    static constexpr int KEY = Head::KEY, VALUE = Head::VALUE;
    static constexpr bool SHARES = KEY == 256;
    static constexpr int HEIGHT = SHARES ? GROUP_ROWS : 2 * GROUP_ROWS;
    static constexpr int STEP = KEY == 64 ? 128 : 64, N = STEP / 16, STAGES = SHARES ? 2 : 3;

    Panels<T, HEIGHT, KEY> keys;
    Panels<T, HEIGHT, VALUE> values;
    Stages<T, STEP, KEY, STAGES> queries;
    Stages<T, STEP, VALUE, STAGES> d_outputs;
    uint4 handed[SHARES ? STAGES : 1][SHARES ? N : 1][WARPGROUP];
    float log2_sums[STAGES][STEP], deltas[STAGES][STEP]; /* come and go with the queries */
    Ring<STAGES, ReadBy::LANES> key_ring;                /* of the queries */
    Ring<STAGES, ReadBy::WGMMA> value_ring;              /* of d_o */
    JobQueue queue;
};

/* Calls visit(place, head) for each turn of a job. */
template <int STEP, typename Visit>
__device__ __forceinline__ void for_turns(int begin, int end, int run, unsigned &turn, Visit visit) {
    for (int place = (end - 1) / STEP * STEP; place >= begin; place -= STEP) {
#pragma unroll 1
        for (int head = 0; head < run; head++, turn++) visit(place, head);
    }
}

template <typename K>
__device__ __forceinline__ void load_turn(K &shared, const Attention &op, const HeadMaps &maps, const float *deltas,
                                          const Job &job, int head, int place, unsigned turn) {
    constexpr int EACH = K::STEP / WARP;
    const int lane = (int)threadIdx.x;
    const int64_t first = head * op.borders.tokens + job.origin + place + lane;
    float log_sum[EACH], delta[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const bool exists = place + lane + i * WARP < job.end;
        log_sum[i] = exists ? op.log_sum[first + i * WARP] : 0;
        delta[i] = exists ? deltas[first + i * WARP] : 0;
    }
    if (is_first_lane()) shared.d_outputs.load(shared.value_ring.claim(turn), turn, maps.d_o, job, head, place);
    __syncwarp();
    Mbarrier &filled = shared.key_ring.claim(turn);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        shared.log2_sums[turn % K::STAGES][lane + i * WARP] = log_sum[i] * LOG2_E;
        shared.deltas[turn % K::STAGES][lane + i * WARP] = delta[i];
    }
    if (is_first_lane()) {
        shared.queries.load(filled, turn, maps.q, job, head, place);
    } else {
        filled.arrive();
    }
}

template <typename K>
__device__ __forceinline__ void load(K &shared, const Attention &op, const Schedule &schedule, const HeadMaps &maps,
                                     const float *deltas, int run) {
    unsigned turn = 0;
    shared.queue.supply(
        op, schedule, K::STEP,
        [&](const Job &job) {
            prefetch_own(shared.keys, maps.k, job, job.kv_head);
            prefetch_own(shared.values, maps.v, job, job.kv_head);
        },
        [&](const Job &job, Mbarrier &filled) {
            filled.arrive_expecting(sizeof shared.keys + sizeof shared.values);
            load_own(shared.keys, maps.k, job, job.kv_head, filled);
            load_own(shared.values, maps.v, job, job.kv_head, filled);
        },
        [&](const Job &job) {
            for_turns<K::STEP>(job.begin, job.end, run, turn, [&](int place, int head) {
                load_turn(shared, op, maps, deltas, job, job.head * run + head, place, turn);
            });
        });
}

/* A stage's place for p is free again when its queries are. */
template <typename K>
__device__ __forceinline__ void hand_over(K &shared, const Fragment (&p)[K::N], unsigned stage) {
#pragma unroll
    for (int n = 0; n < K::N; n++) {
        shared.handed[stage][n][threadIdx.x % WARPGROUP] = {p[n].words[0], p[n].words[1], p[n].words[2], p[n].words[3]};
    }
    barrier_arrive(FIRST_HANDING_BARRIER + stage, 2 * WARPGROUP);
}

template <typename K>
__device__ __forceinline__ void take_over(K &shared, Fragment (&p)[K::N], unsigned stage) {
    barrier_sync(FIRST_HANDING_BARRIER + stage, 2 * WARPGROUP);
#pragma unroll
    for (int n = 0; n < K::N; n++) {
        const uint4 block = shared.handed[stage][n][threadIdx.x % WARPGROUP];
        p[n] = {{block.x, block.y, block.z, block.w}};
    }
}

/* One warpgroup's part of a job. */
template <typename K, bool WEIGHS, bool DIFFERENTIATES>
struct KeyWork {
    using T = typename K::T;
    static constexpr int N = K::N;
    K &shared;
    const GroupWalk<K::STEP> walk;
    Sums dk[1][K::KEY / 16] = {}, dv[1][K::VALUE / 16] = {};

    __device__ __forceinline__ KeyWork(K &memory, const Job &job, int first_row)
        : shared(memory), walk(job, first_row) {}

    __device__ __forceinline__ void find_weights(Fragment (&p)[N], float scale, int place, unsigned turn) {
        Sums s[1][N];
        shared.key_ring.await(turn);
        start_dot(s, shared.keys, walk.first_row, shared.queries.at(turn));
        await_product<0>(s);
        walk.mask(s, place);
        for_sums<1, N>([&](int, int n, int i) {
            s[0][n][i] = exp2_approx(fmaf(s[0][n][i], scale, -of_column(shared.log2_sums[turn % K::STAGES], n, i)));
        });
        round_weights<T>(p, s);
    }

    __device__ __forceinline__ void add_to_dk(const Fragment (&p)[N], Sums (&dp)[1][N], unsigned turn) {
        for_sums<1, N>([&](int, int n, int i) {
            const float2 pair = unpack_pair<T>(p[n].words[i / 2]);
            dp[0][n][i] = (i % 2 ? pair.y : pair.x) * (dp[0][n][i] - of_column(shared.deltas[turn % K::STAGES], n, i));
        });
        Fragment ds[N];
        round_weights<T>(ds, dp);
        start_weighing(dk, ds, shared.queries.template at<true>(turn));
    }

    __device__ __forceinline__ void step(float scale, int place, unsigned turn) {
        Fragment p[N];
        Sums dp[1][N];
        if constexpr (WEIGHS) find_weights(p, scale, place, turn);
        if constexpr (!DIFFERENTIATES) {
            hand_over(shared, p, turn % K::STAGES);
            shared.key_ring.release(turn);
        }
        shared.value_ring.await(turn);
        if constexpr (DIFFERENTIATES) start_dot(dp, shared.values, walk.first_row, shared.d_outputs.at(turn));
        if constexpr (WEIGHS) start_weighing(dv, p, shared.d_outputs.template at<true>(turn));
        if constexpr (DIFFERENTIATES) await_product<WEIGHS ? 1 : 0>(dp);
        if constexpr (!WEIGHS) {
            shared.value_ring.release(turn);
            shared.key_ring.await(turn);
            take_over(shared, p, turn % K::STAGES);
        }
        if constexpr (DIFFERENTIATES) add_to_dk(p, dp, turn);
        if constexpr (WEIGHS) {
            await_product<DIFFERENTIATES ? 1 : 0>(dv);
            shared.value_ring.release(turn);
        }
        if constexpr (DIFFERENTIATES) {
            await_product<0>(dk);
            shared.key_ring.release(turn);
        }
    }

    template <int WIDTH>
    __device__ __forceinline__ void store(const Matrix &gradient, const Sums (&sums)[1][WIDTH]) const {
        const Job &job = walk.job;
        const int first_row = walk.first_row + warp_row();
        if (gradient.dtype == DTYPE_F32) {
            store_rows(owned_rows<float>(job, gradient, job.head, 16 * WIDTH).from(first_row), sums);
        } else {
            store_packs(owned_rows<T>(job, gradient, job.head, 16 * WIDTH).from(first_row), sums);
        }
    }
};

template <bool WEIGHS, bool DIFFERENTIATES, typename K>
__device__ __forceinline__ void serve(K &shared, const Attention &op, int run, int first_row) {
    unsigned turn = 0;
    shared.queue.serve([&](const Job &job, auto release_own) {
        KeyWork<K, WEIGHS, DIFFERENTIATES> work(shared, job, first_row);
        for_turns<K::STEP>(work.walk.begin, work.walk.end, run, turn, [&](int place, int) {
            if (!K::SHARES && work.walk.sees_nothing(place)) {
                pass_turn(shared, turn);
            } else {
                work.step(op.scale * LOG2_E, place, turn);
            }
        });
        release_own();
        if constexpr (WEIGHS) work.store(op.dv, work.dv);
        if constexpr (DIFFERENTIATES) {
            for_sums<1, K::KEY / 16>([&](int, int n, int i) { work.dk[0][n][i] *= op.scale; });
            work.store(op.dk, work.dk);
        }
    });
}

/* `run` is the number of query heads a job. */
template <typename K>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    hopper_keys_kernel(Attention op, Schedule schedule, const __grid_constant__ HeadMaps maps, const float *deltas,
                       int run) {
    if constexpr (HOPPER_CODE) {
        K &shared = swizzled_shared<K>();
        const auto multiply = [&](int group) {
            if constexpr (K::SHARES) {
                group == 0 ? serve<true, false>(shared, op, run, 0) : serve<false, true>(shared, op, run, 0);
            } else {
                serve<true, true>(shared, op, run, group * GROUP_ROWS);
            }
        };
        divide_block(
            shared, [&] { load(shared, op, schedule, maps, deltas, run); }, multiply);
    }
}

} // namespace

int hopper_key_strip_height(const Launch *, const Attention &op) {
    int height = 0;
    dispatch_hopper_head(op, [&](auto head) { height = KeyPass<decltype(head)>::HEIGHT; });
    return height;
}

void hopper_key_gradients(Launch *launch, const Attention &op, const float *deltas) {
    dispatch_hopper_head(op, [&](auto head) {
        using K = KeyPass<decltype(head)>;
        const Schedule schedule = schedule_jobs(launch, op, Owner::KEYS, K::HEIGHT);
        launch_kernel(launch, hopper_keys_kernel<K>, cuda_device(launch)->multiprocessors, HOPPER_THREADS, sizeof(K),
                      op, schedule, head_maps(launch, op, K::STEP, K::HEIGHT), deltas, op.heads / schedule.heads);
    });
}
