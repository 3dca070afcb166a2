/* The gradient of the queries on wgmma: ds = p (d_o v^T - delta) and dq = scale * ds k, where
 * p = exp(scale * q k^T - log_sum).
 *
 * A block owns 128 rows of q and d_o, and walks over the keys. Heads of 256 leave room for only one stage of values,
 * so their product goes first, and the next values load during the other two. The tensor cores limit the speed. */
#include "kernels/cuda/attention_hopper.cuh"

namespace {

constexpr int HEIGHT = 2 * GROUP_ROWS;
constexpr int FIRST_GROUP_BARRIER = 1;

template <typename Head>
struct QueryPass {
    using T = typename Head::T;
    static constexpr int KEY = Head::KEY, VALUE = Head::VALUE;
    static constexpr int STEP = KEY <= 128 ? 128 : KEY == 192 ? 96 : 64, N = STEP / 16;
    static constexpr int KEY_STAGES = 2, VALUE_STAGES = KEY == 256 ? 1 : 2;
    static constexpr bool ALTERNATES = VALUE_STAGES > 1; /* the warpgroups start their products in strict turns */

    Panels<T, HEIGHT, KEY> queries;
    Panels<T, HEIGHT, VALUE> d_outputs;
    Stages<T, STEP, KEY, KEY_STAGES> keys;
    Stages<T, STEP, VALUE, VALUE_STAGES> values;
    Ring<KEY_STAGES, ReadBy::WGMMA> key_ring;
    Ring<VALUE_STAGES, ReadBy::WGMMA> value_ring;
    JobQueue queue;
};

template <typename Q>
__device__ __forceinline__ void load(Q &shared, const Attention &op, const Schedule &schedule, const HeadMaps &maps) {
    unsigned turn = 0;
    shared.queue.supply(
        op, schedule, Q::STEP,
        [&](const Job &job) {
            prefetch_own(shared.queries, maps.q, job, job.head);
            prefetch_own(shared.d_outputs, maps.d_o, job, job.head);
        },
        [&](const Job &job, Mbarrier &filled) {
            filled.arrive_expecting(sizeof shared.queries + sizeof shared.d_outputs);
            load_own(shared.queries, maps.q, job, job.head, filled);
            load_own(shared.d_outputs, maps.d_o, job, job.head, filled);
        },
        [&](const Job &job) { load_keys(shared, maps, job, turn); });
}

template <typename Q>
__device__ __forceinline__ void give_way(int group) {
    if (Q::ALTERNATES) barrier_arrive(FIRST_GROUP_BARRIER + 1 - group, 2 * WARPGROUP);
}

/* One warpgroup's part of a job. */
template <typename Q>
struct QueryWork {
    using T = typename Q::T;
    static constexpr int N = Q::N;
    Q &shared;
    const int group;
    const GroupWalk<Q::STEP> walk;
    RowStatistics rows[2];

    __device__ __forceinline__ QueryWork(Q &memory, const Job &job, int index)
        : shared(memory), group(index), walk(job, group * GROUP_ROWS) {}

    __device__ __forceinline__ void exponentiate(Sums (&s)[1][N], float scale, int place) const {
        walk.mask(s, place);
        for_sums<1, N>([&](int, int n, int i) {
            s[0][n][i] = exp2_approx(fmaf(s[0][n][i], scale, -rows[row_index(0, i)].log2_sum));
        });
    }

    __device__ __forceinline__ void find_ds(Fragment (&ds)[N], float scale, int place, unsigned turn) const {
        Sums s[1][N], dp[1][N];
        if constexpr (Q::VALUE_STAGES == 1) {
            shared.value_ring.await(turn);
            start_dot(dp, shared.d_outputs, walk.first_row, shared.values.at(turn));
            shared.key_ring.await(turn);
            start_dot(s, shared.queries, walk.first_row, shared.keys.at(turn));
            await_product<1>(dp);
            shared.value_ring.release(turn);
            await_product<0>(s);
            exponentiate(s, scale, place);
        } else {
            shared.key_ring.await(turn);
            start_dot(s, shared.queries, walk.first_row, shared.keys.at(turn));
            shared.value_ring.await(turn);
            start_dot(dp, shared.d_outputs, walk.first_row, shared.values.at(turn));
            give_way<Q>(group);
            await_product<1>(s);
            exponentiate(s, scale, place);
            settle(s[0]);
            await_product<0>(dp);
            shared.value_ring.release(turn);
        }
        for_sums<1, N>([&](int, int n, int i) { s[0][n][i] *= dp[0][n][i] - rows[row_index(0, i)].delta; });
        round_weights<T>(ds, s);
    }
};

template <typename Q, typename Release>
__device__ __forceinline__ void differentiate(Q &shared, const Attention &op, const float *deltas, const Job &job,
                                              int group, unsigned &turn, Release release_own) {
    QueryWork<Q> work(shared, job, group);
    const int first_row = work.walk.first_row + warp_row();
    load_statistics(work.rows, op, deltas, job, first_row);
    Sums dq[1][Q::KEY / 16] = {};

    for (int place = work.walk.begin; place < work.walk.end; place += Q::STEP, turn++) {
        const bool is_last = place + Q::STEP >= work.walk.end;
        if (Q::ALTERNATES) barrier_sync(FIRST_GROUP_BARRIER + group, 2 * WARPGROUP);
        if (work.walk.sees_nothing(place)) {
            give_way<Q>(group);
            if (is_last) release_own();
            pass_turn(shared, turn);
            continue;
        }
        Fragment ds[Q::N];
        work.find_ds(ds, op.scale * LOG2_E, place, turn);
        start_weighing(dq, ds, shared.keys.template at<true>(turn));
        if (is_last) release_own();
        await_product<0>(dq);
        shared.key_ring.release(turn);
    }
    for_sums<1, Q::KEY / 16>([&](int, int n, int i) { dq[0][n][i] *= op.scale; });
    store_packs(owned_rows<typename Q::T>(job, op.dq, job.head, Q::KEY).from(first_row), dq);
}

template <typename Q>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    hopper_queries_kernel(Attention op, Schedule schedule, const __grid_constant__ HeadMaps maps, const float *deltas) {
    if constexpr (HOPPER_CODE) {
        Q &shared = swizzled_shared<Q>();
        const auto multiply = [&](int group) {
            unsigned turn = 0;
            if (group == 1) give_way<Q>(group);
            shared.queue.serve(
                [&](const Job &job, auto release) { differentiate(shared, op, deltas, job, group, turn, release); });
        };
        divide_block(
            shared, [&] { load(shared, op, schedule, maps); }, multiply);
    }
}

} // namespace

void hopper_query_gradients(Launch *launch, const Attention &op, const float *deltas) {
    const Schedule schedule = schedule_jobs(launch, op, Owner::QUERIES, HEIGHT);
    dispatch_hopper_head(op, [&](auto head) {
        using Q = QueryPass<decltype(head)>;
        launch_kernel(launch, hopper_queries_kernel<Q>, cuda_device(launch)->multiprocessors, HOPPER_THREADS, sizeof(Q),
                      op, schedule, head_maps(launch, op, HEIGHT, Q::STEP), deltas);
    });
}
