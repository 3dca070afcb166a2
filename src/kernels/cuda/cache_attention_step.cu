/* Attention of decoded tokens on tensor cores. A block takes one part of one token's keys, with up to 16 query heads of
 * one KV head as its rows. Reading the cache limits the speed, so each warp walks over its own keys, 16 at a time, and
 * waits for no other: its values arrive while it multiplies with keys, and its next keys while it multiplies with
 * values. At the end the block merges its warps' softmaxes, as cache_attention.cu then does the parts'. */
#include "kernels/cuda/attention_softmax.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP, ROWS = 16, STEP = 16;

template <typename F>
struct alignas(128) Shared {
    char queries[ROWS * F::KeyTile::ROW_BYTES];
    union {
        char operands[STEP * F::ROW_BYTES];
        float outputs[ROWS][F::VALUE];
    } of_warp[WARPS];
    RowSoftmax softmaxes[WARPS][ROWS]; /* references in powers of 2 */
};

/* Leaves this warp's outputs, not yet divided by their sums, and its softmax in shared memory. */
template <typename F>
__device__ __forceinline__ void walk_own_keys(const Attention &op, const Job &job, Shared<F> &shared) {
    using T = typename F::T;
    const int warp = uniform(warp_index());
    const typename F::KeyTile queries = {shared.queries}, keys = {shared.of_warp[warp].operands};
    const typename F::ValueTile values = {keys.from(STEP).data};
    const auto load = [&](auto tile, const Matrix &m, int width, int place) {
        if (place < job.end) load_tile(tile, STEP, walked_rows<T>(job, m, job.kv_head, width, place), this_warp());
        cp_async_commit();
    };
    int place = job.begin + warp * STEP;
    load_tile(queries, ROWS, forward_queries<T>(op, job), Team{(int)threadIdx.x, THREADS});
    load(keys, op.k, op.key_dim, place);
    load(values, op.v, op.value_dim, place);
    cp_async_wait<1>();
    __syncthreads();

    const OwnRows<T, F::KEY, 1, 0> own(queries);
    const float scale = op.scale * LOG2_E;
    Sums o[1][F::VALUE / 16] = {};
    Softmax<1> softmax;
    for (; place < job.end; place += WARPS * STEP) {
        Sums s[1][1];
        own.dot(s, keys);
        __syncwarp();
        load(keys, op.k, op.key_dim, place + WARPS * STEP);
        hide_unseen(s, job, {0, ROWS, place, STEP});
        softmax.make_room(s, scale, [&](const auto &shrink) { scale_rows(o, shrink); });
        softmax.exponentiate(s, scale);
        cp_async_wait<1>();
        __syncwarp();
        weigh_rows(o, s, values);
        __syncwarp();
        load(values, op.v, op.value_dim, place + WARPS * STEP);
        cp_async_wait<1>();
        __syncwarp();
    }
    store_rows(Region<float>{shared.of_warp[warp].outputs[0], F::VALUE, job.rows, F::VALUE}, o);
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const float sum = warp_sum(softmax.rows[r].sum, 4);
        if (threadIdx.x % 4 == 0) shared.softmaxes[warp][lane_row(r)] = {softmax.rows[r].reference, sum};
    }
}

/* A warp takes a row. */
template <typename F>
__device__ __forceinline__ void merge_warps(const Attention &op, const DecodedParts &parts, const Job &job,
                                            const Shared<F> &shared) {
    for (int row = threadIdx.x / WARP; row < job.rows; row += WARPS) {
        float reference = LOWEST_REFERENCE, sum = 0, shrink[WARPS];
#pragma unroll
        for (int w = 0; w < WARPS; w++) reference = fmaxf(reference, shared.softmaxes[w][row].reference);
#pragma unroll
        for (int w = 0; w < WARPS; w++) {
            shrink[w] = exp2_approx(shared.softmaxes[w][row].reference - reference);
            sum += shrink[w] * shared.softmaxes[w][row].sum;
        }
        const float factor = finish_row(op, parts, job, row, {reference * LN_2, sum}, threadIdx.x % WARP == 0);
        float *output = part_outputs(op, parts, job).from(row).data;
        for (int column = threadIdx.x % WARP; column < op.value_dim; column += WARP) {
            float weighted = 0;
#pragma unroll
            for (int w = 0; w < WARPS; w++) weighted += shrink[w] * shared.of_warp[w].outputs[row][column];
            output[column] = factor * weighted;
        }
    }
}

/* Grid: (documents, runs of query heads, parts). The short last parts then start last. */
template <typename F>
__global__ void __launch_bounds__(THREADS, 2) decode_kernel(Attention op, Schedule schedule, DecodedParts parts) {
    const Strip strip = {(int)blockIdx.x, (int)blockIdx.z};
    const Document document = op.borders.documents[strip.document];
    if (strip.document >= op.borders.counts->documents || document.slot < 0 || document.length > 1) return;
    if (strip.index >= decoded_cut(op, document).parts) return;
    const Job job = decoding_job(op, schedule, strip, (int)blockIdx.y);
    Shared<F> &shared = *dynamic_shared<Shared<F>>();
    walk_own_keys(op, job, shared);
    __syncthreads();
    merge_warps(op, parts, job, shared);
}

} // namespace

void flash_decode(Launch *launch, const Attention &op, const DecodedParts &parts) {
    const Schedule schedule = {Owner::DECODED_HEADS, ROWS, op.kv_heads * (int)ceil_div(op.heads / op.kv_heads, ROWS)};
    dispatch_head(op, [&](auto head) {
        using F = decltype(head);
        launch_kernel(launch, decode_kernel<F>, dim3(op.borders.tokens, schedule.heads, parts.capacity), THREADS,
                      sizeof(Shared<F>), op, schedule, parts);
    });
}
