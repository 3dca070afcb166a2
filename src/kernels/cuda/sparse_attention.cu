/* Attention over a window and entries, without tensor cores; it is not tuned.
 *
 * A team of lanes, as many as a head has packs and at most a warp, takes one head of one query, and walks its keys with
 * an online softmax. It sums one slice of the channels; a head with several slices has its products computed for each.
 * The backward pass does the same for dq. Then a block takes one key, and its teams share out the heads of the queries
 * that read it, so that each sum has one owner. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/series.h"

namespace {

constexpr int SLICE_PACKS = 2; /* for each lane */

/* A team is a row of the block. Teams past the last head repeat it, to keep their warp together, and store nothing. */
__device__ int clamped_head(const SparseAttention &op, int head) {
    return min(head, op.heads - 1);
}

template <typename T>
__device__ T *head_at(const SparseAttention &op, const Matrix &m, int64_t t, int head) {
    return element_at<T>(m, t, (int64_t)head * op.head_dim);
}

template <typename T>
__device__ float team_dot(const T *a, const void *b, int size) {
    float sum = 0;
    for (int column = threadIdx.x * PACK; column < size; column += blockDim.x * PACK) {
        sum += total(load_floats(a + column, size - column) *
                     load_floats(static_cast<const T *>(b) + column, size - column));
    }
    return warp_sum(sum, blockDim.x);
}

/* A lane's part of slice blockIdx.z of a vector. */
template <typename T>
struct Slice {
    int size;
    Floats packs[SLICE_PACKS];

    __device__ int column(int pack) const {
        return ((blockIdx.z * SLICE_PACKS + pack) * blockDim.x + threadIdx.x) * PACK;
    }

    /* this = kept * this + factor * vector */
    __device__ void add(const void *vector, float factor, float kept = 1) {
#pragma unroll
        for (int i = 0; i < SLICE_PACKS; i++) {
            packs[i] =
                packs[i] * kept + load_floats(static_cast<const T *>(vector) + column(i), size - column(i)) * factor;
        }
    }

    __device__ void store(T *vector, float factor = 1) const {
#pragma unroll
        for (int i = 0; i < SLICE_PACKS; i++) store_floats(vector + column(i), packs[i] * factor, size - column(i));
    }
};

template <typename T>
__global__ void __launch_bounds__(WALK_THREADS) forward_kernel(SparseAttention op) {
    const int64_t t = blockIdx.x;
    const int team = blockIdx.y * blockDim.y + threadIdx.y, head = clamped_head(op, team);
    const QueryKeys keys = query_keys(&op, t);
    Slice<T> o = {op.head_dim};
    float largest = op.sinks[head], sum = 1;
    for (int i = 0; i < keys.count; i++) {
        const SparseKey key = query_key(&op, &keys, i);
        const float logit = op.scale * team_dot(head_at<T>(op, op.q, t, head), key.vector, op.head_dim);
        const float top = fmaxf(largest, logit), kept = expf(largest - top), weight = expf(logit - top);
        o.add(key.vector, weight * sparse_dropout(&op, t, head, key), kept);
        sum = sum * kept + weight;
        largest = top;
    }
    if (team != head) return;
    o.store(head_at<T>(op, op.o, t, head), 1 / sum);
    if (threadIdx.x == 0 && blockIdx.z == 0) op.log_sum[t * op.heads + head] = largest + logf(sum);
}

/* Of one head of one query and one key: the weight after dropout, and the gradient of q . key. */
struct Pair {
    float weight, d_product;
};

/* `along` is d_o . o */
template <typename T>
__device__ Pair pair_gradients(const SparseAttention &op, int64_t t, int head, SparseKey key, float along) {
    const float logit = op.scale * team_dot(head_at<T>(op, op.q, t, head), key.vector, op.head_dim);
    const float d_weight = team_dot(head_at<T>(op, op.d_o, t, head), key.vector, op.head_dim);
    const float weight = expf(logit - op.log_sum[t * op.heads + head]), dropout = sparse_dropout(&op, t, head, key);
    return {weight * dropout, op.scale * weight * (dropout * d_weight - along)};
}

/* `alongs` and `d_sinks` are [tokens, heads]. */
template <typename T>
__global__ void __launch_bounds__(WALK_THREADS) queries_kernel(SparseAttention op, float *alongs, float *d_sinks) {
    const int64_t t = blockIdx.x;
    const int team = blockIdx.y * blockDim.y + threadIdx.y, head = clamped_head(op, team);
    const QueryKeys keys = query_keys(&op, t);
    const float along = team_dot(head_at<T>(op, op.d_o, t, head), head_at<T>(op, op.o, t, head), op.head_dim);
    Slice<T> dq = {op.head_dim};
    for (int i = 0; i < keys.count; i++) {
        const SparseKey key = query_key(&op, &keys, i);
        dq.add(key.vector, pair_gradients<T>(op, t, head, key, along).d_product);
    }
    if (team != head) return;
    dq.store(head_at<T>(op, op.dq, t, head));
    if (threadIdx.x > 0 || blockIdx.z > 0) return;
    const int64_t index = t * op.heads + head;
    alongs[index] = along;
    d_sinks[index] = -expf(op.sinks[head] - op.log_sum[index]) * along;
}

template <typename T>
__global__ void __launch_bounds__(WALK_THREADS) keys_kernel(SparseAttention op, const float *alongs, bool of_entries) {
    const SeriesRow row = series_row(of_entries ? &op.entries : &op.tokens, &op.borders, blockIdx.x);
    Slice<T> d_key = {op.head_dim};
    for (int64_t t = row.token; t < readers_end(&op, &row, of_entries); t++) {
        if (!query_reads(&op, t, of_entries, row.item)) continue;
        const SparseKey key = sparse_key(&op, &row.document, of_entries, row.item);
        for (int first = 0; first < op.heads; first += blockDim.y) {
            const int team = first + threadIdx.y, head = clamped_head(op, team);
            const Pair pair = pair_gradients<T>(op, t, head, key, alongs[t * op.heads + head]);
            if (team != head) continue;
            d_key.add(head_at<T>(op, op.q, t, head), pair.d_product);
            d_key.add(head_at<T>(op, op.d_o, t, head), pair.weight);
        }
    }
#pragma unroll
    for (int i = 0; i < SLICE_PACKS; i++) d_key.packs[i] = sum_down_block(d_key.packs[i]);
    if (threadIdx.y == 0) d_key.store(element_at<T>(of_entries ? op.d_entries : op.d_tokens, blockIdx.x));
}

/* Whole warps, with a power of two of teams. */
Walk walk_queries(const SparseAttention &op) {
    const int lanes = lanes_for(op.head_dim);
    int teams = WARP / lanes;
    while (teams < op.heads && teams * lanes < WALK_THREADS) teams *= 2;
    const int64_t slices = ceil_div(op.head_dim, lanes * PACK * SLICE_PACKS);
    return {dim3(op.borders.tokens, ceil_div(op.heads, teams), slices), dim3(lanes, teams)};
}

} // namespace

void cuda_sparse_attention(Launch *launch, const SparseAttention *op) {
    const Walk walk = walk_queries(*op);
    dispatch_dtype(op->q.dtype, [&](auto element) {
        launch_kernel(launch, forward_kernel<decltype(element)>, walk.grid, walk.block, 0, *op);
    });
}

void cuda_sparse_attention_backward(Launch *launch, const SparseAttention *op) {
    const Walk walk = walk_queries(*op);
    const int64_t tokens = op->borders.tokens;
    float *alongs = scratch_array<float>(launch, tokens * op->heads);
    float *d_sinks = scratch_array<float>(launch, tokens * op->heads);
    dispatch_dtype(op->q.dtype, [&](auto element) {
        using T = decltype(element);
        launch_kernel(launch, queries_kernel<T>, walk.grid, walk.block, 0, *op, alongs, d_sinks);
        launch_kernel(launch, keys_kernel<T>, dim3(tokens, 1, walk.grid.z), walk.block, 0, *op, alongs, false);
        launch_kernel(launch, keys_kernel<T>, dim3(op->d_entries.rows, 1, walk.grid.z), walk.block, 0, *op, alongs,
                      true);
    });
    add_partials(launch, d_sinks, tokens, op->heads, op->d_sinks);
}
