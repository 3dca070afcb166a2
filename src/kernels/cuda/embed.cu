/* The backward pass sorts the tokens by id, then by position, and cuts that order into spans of equal length, so a
 * frequent id is shared by many threads and its sum still has one order. A span adds to the table the runs that begin
 * in it. What it holds of a run that began earlier is its carry, and a last kernel adds each run's carries. */
#include <utility>

#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/operands/dense.h"

namespace {

constexpr int SPAN = 32, MERGED_RUNS = 8, THREADS = 128;

using Key = uint64_t; /* the id above the token, so no two are equal */

__device__ __forceinline__ Key make_key(int64_t id, int64_t token) {
    return (Key)id << 32 | (Key)token;
}

__device__ __forceinline__ int64_t id_of(Key key) {
    return (int64_t)(key >> 32);
}

__global__ void __launch_bounds__(WALK_THREADS) gather_kernel(Embed op) {
    for (Place at = first_place(op.y.cols); at.row < op.y.rows; at.row += row_step()) {
        const int64_t row = embed_row(&op, at.row, op.table.rows);
        store_any(op.y, at, row < op.table.rows ? load_any(op.table, {row, at.column, at.count}) : Floats{});
    }
}

__global__ void keys_kernel(Embed op, Key *keys) {
    const int64_t token = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (token < op.dy.rows) keys[token] = make_key(embed_row(&op, token, op.d_table.rows), token);
}

/* Merges sorted runs of `run` keys, a power of two. A key's new place is the number of smaller keys in the runs that
 * merge with its own. The binary searches advance together, so that their loads overlap. */
__global__ void merge_kernel(const Key *keys, int64_t tokens, int64_t run, Key *merged) {
    const int64_t index = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (index >= tokens) return;
    const Key key = keys[index];
    const int64_t first = index & -(run * MERGED_RUNS);
    int64_t smaller[MERGED_RUNS] = {};
    for (int64_t step = run; step > 0; step /= 2) {
#pragma unroll
        for (int i = 0; i < MERGED_RUNS; i++) {
            const int64_t last = smaller[i] + step - 1, probe = first + i * run + last;
            const Key other = keys[min_i64(probe, tokens - 1)];
            smaller[i] += last < run && probe < tokens && other < key ? step : 0;
        }
    }
    int64_t place = first;
#pragma unroll
    for (int i = 0; i < MERGED_RUNS; i++) place += smaller[i];
    merged[place] = key;
}

const Key *sort_tokens(Launch *launch, const Embed &op) {
    const int64_t tokens = op.dy.rows;
    Key *keys = scratch_array<Key>(launch, tokens), *merged = scratch_array<Key>(launch, tokens);
    launch_kernel(launch, keys_kernel, ceil_div(tokens, THREADS), THREADS, 0, op, keys);
    for (int64_t run = 1; run < tokens; run *= MERGED_RUNS) {
        launch_kernel(launch, merge_kernel, ceil_div(tokens, THREADS), THREADS, 0, keys, tokens, run, merged);
        std::swap(keys, merged);
    }
    return keys;
}

/* Whether the span begins inside a run of `id`. */
__device__ __forceinline__ bool continues(const Key *keys, int64_t span, int64_t id) {
    return span > 0 && id_of(keys[span * SPAN - 1]) == id && id_of(keys[span * SPAN]) == id;
}

/* The walk's rows are the spans. */
template <typename T>
__global__ void __launch_bounds__(WALK_THREADS) sum_spans_kernel(Embed op, const Key *keys, Matrix carries) {
    for (Place span = first_place(op.dy.cols); span.row < carries.rows; span.row += row_step()) {
        const int64_t end = min_i64((span.row + 1) * SPAN, op.dy.rows);
        for (int64_t index = span.row * SPAN; index < end;) {
            const int64_t id = id_of(keys[index]);
            if (id == op.d_table.rows) break; /* those without a row come last */
            const bool is_carry = index == span.row * SPAN && continues(keys, span.row, id);
            float *target = is_carry ? element_at<float>(carries, span.row, span.column)
                                     : element_at<float>(op.d_table, id, span.column);
            const Pack<float> before = load_pack(target, is_carry ? 0 : span.count);
            Floats sum = {};
            for (; index < end && id_of(keys[index]) == id; index++) {
                sum = sum + unpack(load_pack<T>(op.dy, {(uint32_t)keys[index], span.column, span.count}));
            }
            store_floats(target, unpack(before) + sum, span.count);
        }
    }
}

/* A block for each span. Only the first carry of a run has work. */
__global__ void add_carries_kernel(Matrix d_table, const Key *keys, Matrix carries) {
    const int64_t first = blockIdx.x, id = id_of(keys[first * SPAN]);
    if (id == d_table.rows || !continues(keys, first, id) || continues(keys, first - 1, id)) return;
    int64_t last = first;
    for (int64_t beyond = carries.rows; beyond - last > 1;) {
        const int64_t middle = (last + beyond) / 2;
        (id_of(keys[middle * SPAN]) == id ? last : beyond) = middle;
    }
    for (int64_t column = blockIdx.y * THREADS + threadIdx.x; column < carries.cols; column += gridDim.y * THREADS) {
        float sum = 0.0F;
#pragma unroll 16
        for (int64_t span = first; span <= last; span++) sum += *element_at<float>(carries, span, column);
        *element_at<float>(d_table, id, column) += sum;
    }
}

} // namespace

void cuda_embed(Launch *launch, const Embed *op) {
    const Walk walk = walk_once(op->y.rows, op->y.cols);
    launch_kernel(launch, gather_kernel, walk.grid, walk.block, 0, *op);
}

void cuda_embed_backward(Launch *launch, const Embed *op) {
    if (!op->d_table.data) return;
    const int64_t spans = ceil_div(op->dy.rows, SPAN), columns = op->dy.cols;
    const Key *keys = sort_tokens(launch, *op);
    const Matrix carries = scratch_matrix(launch, spans, columns, DTYPE_F32);
    const Walk walk = walk_once(spans, columns);
    dispatch_dtype(op->dy.dtype, [&](auto element) {
        launch_kernel(launch, sum_spans_kernel<decltype(element)>, walk.grid, walk.block, 0, *op, keys, carries);
    });
    const dim3 grid(spans, min_i64(ceil_div(columns, THREADS), 8));
    launch_kernel(launch, add_carries_kernel, grid, THREADS, 0, op->d_table, keys, carries);
}
