/* Flash attention's forward pass on mma.sync (Dao, 2023): o = softmax(scale * q k^T) v, with no matrix of scores.
 *
 * A block owns a strip of queries, and each warp 16 or 32 of them, whose output stays in its registers. The block
 * walks over the keys, loading values while it multiplies with keys, and the next keys while it multiplies with values.
 * The output fills half of the registers, which leaves a fragment of keys one or two uses. Shared memory's bandwidth
 * therefore limits the speed, with the exponentials, during which a warp multiplies nothing. */
#include "kernels/cuda/attention_softmax.cuh"

namespace {

template <typename Head>
struct Forward : Head {
    static constexpr int M = Head::VALUE <= 128 ? 2 : 1, N = 4, STEP = 16 * N;
    static constexpr int HELD = Head::KEY == 256 ? 8 : 0;
    static constexpr int WARPS = 4, BLOCKS = 2;
    static constexpr int HEIGHT = WARPS * 16 * M;
    static constexpr size_t SHARED_BYTES = STEP * Head::ROW_BYTES + HEIGHT * Head::KeyTile::ROW_BYTES;
    static_assert(SHARED_BYTES + JOB_BYTES <= LEAST_SHARED_LIMIT);
};

template <typename F>
__global__ void __launch_bounds__(F::WARPS *WARP, F::BLOCKS)
    forward_kernel(Attention op, Schedule schedule, DecodedParts parts) {
    using T = typename F::T;
    constexpr int M = F::M, STEP = F::STEP, THREADS = F::WARPS * WARP;
    __shared__ Job job;
    const typename F::KeyTile keys = {dynamic_shared()};
    const typename F::ValueTile values = {keys.from(STEP).data};
    const typename F::KeyTile queries = {values.from(STEP).data};
    const int first_row = uniform(warp_index()) * 16 * M;
    const float scale = op.scale * LOG2_E;

    while (next_job(job, op, schedule, STEP)) {
        load_tile(queries, F::HEIGHT, forward_queries<T>(op, job));
        load_tile(keys, STEP, walked_rows<T>(job, op.k, job.kv_head, op.key_dim, job.begin));
        await_loads();
        __syncthreads();
        const OwnRows<T, F::KEY, M, F::HELD> own(queries.from(first_row));
        Sums o[M][F::VALUE / 16] = {};
        Softmax<M> softmax;

        walk_keys<T, STEP>(op, job, F::HEIGHT, [&](auto kind, int place, Region<T> k, Region<T> v) {
            constexpr bool EDGE = !decltype(kind)::value;
            const Patch patch = {first_row, 16 * M, place, STEP};
            const bool seen = !EDGE || sees_any(job, patch);
            Sums s[M][F::N];
            load_step<STEP>(kind, values, v, loading_team<THREADS>(kind));
            if (seen) own.dot(s, keys);
            await_loads();
            __syncthreads();

            if (!EDGE || k.rows > STEP) load_step<STEP>(kind, keys, k.from(STEP), loading_team<THREADS>(kind));
            if (seen) {
                if (EDGE) hide_unseen(s, job, patch);
                softmax.make_room(s, scale, [&](const auto &shrink) { scale_rows(o, shrink); });
                /* A branch between the exponentials and the product would part them, and spill registers. */
                if (EDGE && op.dropout.rate > 0) {
                    const uint64_t kept = draw_kept<false, M, F::N>(op.dropout, job, patch, job.head);
                    softmax.exponentiate(s, scale);
                    keep_only(s, kept, op.dropout.rate);
                    weigh_rows(o, s, values);
                } else {
                    softmax.exponentiate(s, scale);
                    weigh_rows(o, s, values);
                }
            }
            await_loads();
            __syncthreads();
        });

        softmax.finish(o, op, parts, job, first_row);
        store_rows(owned_rows<T>(job, op.o, job.head, op.value_dim).from(first_row), o, own.tile);
    }
}

} // namespace

void flash_forward(Launch *launch, const Attention &op, Owner owner, const DecodedParts &parts) {
    if (owner == Owner::DECODED_HEADS) return flash_decode(launch, op, parts);
    dispatch_head(op, [&](auto head) {
        using F = Forward<decltype(head)>;
        const Schedule schedule = schedule_jobs(launch, op, owner, F::HEIGHT);
        launch_kernel(launch, forward_kernel<F>, cuda_device(launch)->multiprocessors * F::BLOCKS, F::WARPS * WARP,
                      F::SHARED_BYTES, op, schedule, parts);
    });
}
