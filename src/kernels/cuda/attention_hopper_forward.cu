/* Flash attention's forward pass on wgmma (Shah et al., 2024): o = softmax(scale * q k^T) v.
 *
 * A block owns 128 queries. A warpgroup starts the scores of one step together with the weighing of the step before,
 * so that the exponentials overlap a product of its own. The tensor cores limit the speed. */
#include "kernels/cuda/attention_hopper.cuh"
#include "kernels/cuda/attention_softmax.cuh"

namespace {

constexpr int HEIGHT = 2 * GROUP_ROWS, STAGES = 2;

template <typename Head>
struct Forward {
    using T = typename Head::T;
    static constexpr int KEY = Head::KEY, VALUE = Head::VALUE;
    static constexpr int STEP = KEY == 256 ? 80 : 128;

    Panels<T, HEIGHT, KEY> queries;
    Stages<T, STEP, KEY, STAGES> keys;
    Stages<T, STEP, VALUE, STAGES> values;
    Ring<STAGES, ReadBy::WGMMA> key_ring, value_ring;
    JobQueue queue;
};

template <typename F>
__device__ __forceinline__ void load(F &shared, const Attention &op, const Schedule &schedule, const HeadMaps &maps) {
    unsigned turn = 0;
    shared.queue.supply(
        op, schedule, F::STEP, [&](const Job &job) { prefetch_own(shared.queries, maps.q, job, job.head); },
        [&](const Job &job, Mbarrier &filled) {
            filled.arrive_expecting(sizeof shared.queries);
            load_own(shared.queries, maps.q, job, job.head, filled);
        },
        [&](const Job &job) { load_keys(shared, maps, job, turn); });
}

template <typename F, typename Release>
__device__ __forceinline__ void attend(F &shared, const Attention &op, const Job &job, int group, unsigned &turn,
                                       Release release_queries) {
    using T = typename F::T;
    const GroupWalk<F::STEP> walk(job, group * GROUP_ROWS);
    const float scale = op.scale * LOG2_E;
    Sums o[1][F::VALUE / 16] = {}, s[1][F::STEP / 16];
    Fragment p[F::STEP / 16];
    Softmax<1> softmax;

    const auto weigh_scores = [&](int place, auto rescale) {
        shared.key_ring.release(turn);
        if (place + F::STEP >= walk.end) release_queries();
        walk.mask(s, place);
        softmax.make_room(s, scale, rescale);
        softmax.exponentiate(s, scale);
    };
    const auto start_output = [&] {
        shared.value_ring.await(turn - 1);
        start_weighing(o, p, shared.values.template at<true>(turn - 1));
    };

    shared.key_ring.await(turn);
    start_dot(s, shared.queries, walk.first_row, shared.keys.at(turn));
    await_product<0>(s);
    weigh_scores(walk.begin, [](const auto &) {});
    round_weights<T>(p, s);
    turn++;
    for (int place = walk.begin + F::STEP; place < walk.end; place += F::STEP, turn++) {
        shared.key_ring.await(turn);
        start_dot(s, shared.queries, walk.first_row, shared.keys.at(turn));
        start_output();
        await_product<1>(s);
        float shrink[2] = {1, 1};
        weigh_scores(place, [&](const float(&factors)[2]) {
            shrink[0] = factors[0];
            shrink[1] = factors[1];
        });
        settle(s[0]);
        /* With a wait on either side of the branch, neither can be scheduled before the exponentials. */
        if (__any_sync(ALL_LANES, shrink[0] < 1 || shrink[1] < 1)) {
            await_product<0>(o);
            scale_rows(o, shrink);
        }
        await_product<0>(o);
        shared.value_ring.release(turn - 1);
        round_weights<T>(p, s);
    }
    start_output();
    await_product<0>(o);
    shared.value_ring.release(turn - 1);

    const int first_row = walk.first_row + warp_row();
    softmax.finish(o, op, {}, job, first_row);
    store_packs(owned_rows<T>(job, op.o, job.head, F::VALUE).from(first_row), o);
}

template <typename F>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    hopper_forward_kernel(Attention op, Schedule schedule, const __grid_constant__ HeadMaps maps) {
    if constexpr (HOPPER_CODE) {
        F &shared = swizzled_shared<F>();
        const auto multiply = [&](int group) {
            unsigned turn = 0;
            shared.queue.serve([&](const Job &job, auto release) { attend(shared, op, job, group, turn, release); });
        };
        divide_block(
            shared, [&] { load(shared, op, schedule, maps); }, multiply);
    }
}

} // namespace

bool hopper_takes(const Attention &op) {
    for (const Matrix &m : {op.q, op.k, op.v, op.o, op.d_o, op.dq, op.dk, op.dv}) {
        if (!rows_aligned(m) || m.rows >= INT32_MAX) return false;
    }
    return op.dropout.rate == 0 && dispatch_hopper_head(op, [](auto) {});
}

void hopper_forward(Launch *launch, const Attention &op, Owner owner, const DecodedParts &parts) {
    /* Decoding has few rows, and is limited by reading the cache. */
    if (owner == Owner::DECODED_HEADS) return flash_decode(launch, op, parts);
    const Schedule schedule = schedule_jobs(launch, op, owner, HEIGHT);
    dispatch_hopper_head(op, [&](auto head) {
        using F = Forward<decltype(head)>;
        launch_kernel(launch, hopper_forward_kernel<F>, cuda_device(launch)->multiprocessors, HOPPER_THREADS, sizeof(F),
                      op, schedule, head_maps(launch, op, HEIGHT, F::STEP));
    });
}
