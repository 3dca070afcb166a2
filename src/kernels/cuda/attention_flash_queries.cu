/* The gradient of the queries on mma.sync: ds = p (d_o v^T - delta) and dq = scale * ds k, where
 * p = exp(scale * q k^T - log_sum).
 *
 * A block owns a strip of q and d_o, and each warp 16 or 32 of their rows, whose dq stays in its registers while the
 * block walks over the keys. Two stages of keys and values need one barrier a step. Wide heads have room for only one:
 * keys then load during the product with values, and the next values during the products with keys.
 * Shared memory's bandwidth limits the speed. */
#include "kernels/cuda/attention_flash.cuh"

namespace {

template <typename Head>
struct QueryPass : Head {
    static constexpr int M = Head::KEY <= 128 ? 2 : 1, N = Head::KEY == 128 ? 2 : 4, STEP = 16 * N;
    static constexpr int STAGES = Head::KEY <= 128 ? 2 : 1;
    static constexpr int HELD_QUERIES = Head::KEY == 192 ? 12 : Head::KEY == 256 ? 4 : 0;
    static constexpr int WARPS = Head::KEY <= 128 ? 4 : 8, BLOCKS = 8 / WARPS;

    static size_t shared_bytes(int warps) {
        return (STAGES * STEP + warps * 16 * M) * Head::ROW_BYTES;
    }
};

/* Turns the products q . k into ds. */
template <int M, int N>
__device__ __forceinline__ void differentiate(Sums (&s)[M][N], const Sums (&dp)[M][N],
                                              const RowStatistics (&rows)[2 * M], float scale) {
    for_sums<M, N>([&](int m, int n, int i) {
        const RowStatistics &row = rows[row_index(m, i)];
        s[m][n][i] = exp2_approx(fmaf(s[m][n][i], scale, -row.log2_sum)) * (dp[m][n][i] - row.delta);
    });
}

template <typename Q>
__global__ void __launch_bounds__(Q::WARPS *WARP, Q::BLOCKS)
    query_gradients_kernel(Attention op, Schedule schedule, const float *deltas) {
    using T = typename Q::T;
    constexpr int M = Q::M, STEP = Q::STEP, STAGES = Q::STAGES, THREADS = Q::WARPS * WARP;
    __shared__ Job job;
    const typename Q::KeyTile keys = {dynamic_shared()};
    const typename Q::ValueTile values = {keys.from(STAGES * STEP).data};
    const typename Q::KeyTile queries = {values.from(STAGES * STEP).data};
    const typename Q::ValueTile d_outputs = {queries.from(schedule.height).data};
    const int first_row = uniform(warp_index()) * 16 * M;

    while (next_job(job, op, schedule, STAGES * STEP)) {
        load_tile(queries, schedule.height, owned_rows<T>(job, op.q, job.head, op.key_dim));
        load_tile(d_outputs, schedule.height, owned_rows<T>(job, op.d_o, job.head, op.value_dim));
        const Region<T> first_keys = walked_rows<T>(job, op.k, job.kv_head, op.key_dim, job.begin);
        const Region<T> first_values = walked_rows<T>(job, op.v, job.kv_head, op.value_dim, job.begin);
        if (STAGES == 2) load_tile(keys, STEP, first_keys);
        load_tile(values, STEP, first_values);
        RowStatistics rows[2 * M];
        load_statistics(rows, op, deltas, job, first_row);
        await_loads();
        __syncthreads();
        const OwnRows<T, Q::KEY, M, Q::HELD_QUERIES> own_queries(queries.from(first_row));
        const OwnRows<T, Q::VALUE, M, 0> own_d_outputs(d_outputs.from(first_row));
        Sums dq[M][Q::KEY / 16] = {};

        const auto step = [&](auto kind, int stage, int place, Region<T> k, Region<T> v) {
            constexpr bool EDGE = !decltype(kind)::value;
            const Patch patch = {first_row, 16 * M, place, STEP};
            const bool seen = !EDGE || sees_any(job, patch);
            const auto load = [&](auto tile, const Region<T> &source) {
                if (EDGE && source.rows <= 0) return;
                load_step<STEP>(kind, tile.from((STAGES - 1) * STEP - stage), source, loading_team<THREADS>(kind));
            };
            Sums s[M][Q::N], dp[M][Q::N];
            load(keys, k.from((STAGES - 1) * STEP));
            if (STAGES == 2) load(values, v.from(STEP));
            if (seen) own_d_outputs.dot(dp, values.from(stage));
            if (STAGES == 1) {
                await_loads();
                __syncthreads();
                load(values, v.from(STEP));
            }
            if (seen) {
                if (EDGE) drop_out<false>(dp, op.dropout, job, patch, job.head);
                own_queries.dot(s, keys.from(stage));
                if (EDGE) hide_unseen(s, job, patch);
                differentiate(s, dp, rows, op.scale * LOG2_E);
                weigh_rows(dq, s, keys.from(stage));
            }
            await_loads();
            __syncthreads();
        };
        /* Through all stages at once, so that a plain step's addresses are constants. */
        walk_keys<T, STAGES * STEP>(op, job, schedule.height, [&](auto kind, int place, Region<T> k, Region<T> v) {
#pragma unroll(decltype(kind)::value ? STAGES : 1)
            for (int row = 0; row < STAGES * STEP; row += STEP) step(kind, row, place + row, k.from(row), v.from(row));
        });

        for_sums<M, Q::KEY / 16>([&](int m, int n, int i) { dq[m][n][i] *= op.scale; });
        store_rows(owned_rows<T>(job, op.dq, job.head, op.key_dim).from(first_row), dq, own_queries.tile);
    }
}

} // namespace

void flash_query_gradients(Launch *launch, const Attention &op, const float *deltas) {
    dispatch_head(op, [&](auto head) {
        using Q = QueryPass<decltype(head)>;
        int warps = Q::WARPS;
        while (warps > 1 && !tiles_fit(launch, Q::shared_bytes(warps))) warps /= 2;
        const Schedule schedule = schedule_jobs(launch, op, Owner::QUERIES, warps * 16 * Q::M);
        launch_kernel(launch, query_gradients_kernel<Q>, cuda_device(launch)->multiprocessors * Q::BLOCKS, warps * WARP,
                      Q::shared_bytes(warps), op, schedule, deltas);
    });
}
