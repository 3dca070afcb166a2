/* The key and value caches, and attention over them.
 *
 * A document with several tokens in the batch runs as in training. One with a single token is decoded: the query
 * heads of a KV head become the rows of a job, so that the cache is read once, and its keys are cut into parts that
 * run side by side. With l_i and o_i the log-sum and output of part i,
 *     o = (sum of exp(l_i) o_i) / (sum of exp(l_i) + exp(sink))
 * Both the path and the cut depend on the document alone, so its bits do not depend on the rest of the batch.
 * Reading the cache limits a large batch, and the latency of three launches a small one. */
#include "kernels/cuda/attention_forms.cuh"
#include "kernels/cuda/table.cuh"

constexpr int THREADS = 128;

template <typename T>
static __device__ void copy_row(const Matrix &cache, int64_t row, const Matrix &source, int64_t token) {
    for (int column = (int)threadIdx.x * PACK; column < source.cols; column += THREADS * PACK) {
        const int count = (int)source.cols - column;
        store_pack(element_at<T>(cache, row, column), load_pack(element_at<T>(source, token, column), count), count);
    }
}

/* A block takes a token. */
template <typename T>
static __global__ void cache_store_kernel(Attention op) {
    const int64_t token = blockIdx.x;
    const Document document = op.borders.documents[op.borders.document_of[token]];
    if (document.slot < 0) return;
    const int64_t row = document.slot * op.cache_capacity + document.past + (token - document.start);
    copy_row<T>(op.key_cache, row, op.k, token);
    copy_row<T>(op.value_cache, row, op.v, token);
}

void cuda_cache_store(Launch *launch, const Attention *op) {
    dispatch_dtype(op->k.dtype, [&](auto element) {
        launch_kernel(launch, cache_store_kernel<decltype(element)>, (unsigned)op->borders.tokens, THREADS, 0, *op);
    });
}

/* A block takes one head of one token. It also writes the zeros of documents with no slot, which have no parts. */
template <typename T>
static __global__ void merge_parts_kernel(Attention op, DecodedParts parts) {
    static_assert(MOST_DECODED_PARTS <= THREADS);
    __shared__ float weights[THREADS];
    const int64_t token = blockIdx.x;
    const int head = (int)blockIdx.y, own = (int)threadIdx.x;
    const Document document = op.borders.documents[op.borders.document_of[token]];
    if (document.slot >= 0 && document.length > 1) return;
    const int count = document.slot < 0 ? 0 : decoded_cut(op, document).parts, seat = seat_of(op, document);

    const float log_sum = own < count ? parts.log_sums[part_index(op, parts, seat, own, head)] : -INFINITY;
    const float sink = op.sinks ? op.sinks[head] : -INFINITY;
    const float largest = fmaxf(block_max(log_sum), sink), weight = expf(log_sum - largest);
    weights[own] = weight / (block_sum(weight) + expf(sink - largest));
    __syncthreads();

    for (int column = own; column < op.value_dim; column += THREADS) {
        float sum = 0;
#pragma unroll 8
        for (int part = 0; part < count; part++) {
            sum += weights[part] * parts.outputs[part_index(op, parts, seat, part, head) * op.value_dim + column];
        }
        *element_at<T>(op.o, token, (int64_t)head * op.value_dim + column) = from_float<T>(sum);
    }
}

void cuda_cache_attention(Launch *launch, const Attention *op) {
    Attention cached = *op;
    cached.k = op->key_cache;
    cached.v = op->value_cache;
    cached.log_sum = cached.max_logit = nullptr;
    cached.dropout = {};

    DecodedParts parts = {decoded_parts_capacity(cached)};
    const int64_t rows = decoded_seats(cached) * parts.capacity * op->heads;
    parts.outputs = scratch_array<float>(launch, rows * op->value_dim);
    parts.log_sums = scratch_array<float>(launch, rows);

    const AttentionForm &form = attention_form(launch, cached);
    if (op->borders.longest > 1) form.forward(launch, cached, Owner::CACHED_QUERIES, parts);
    form.forward(launch, cached, Owner::DECODED_HEADS, parts);
    dispatch_dtype(op->q.dtype, [&](auto element) {
        const dim3 grid((unsigned)op->borders.tokens, op->heads);
        launch_kernel(launch, merge_parts_kernel<decltype(element)>, grid, THREADS, 0, cached, parts);
    });
}
