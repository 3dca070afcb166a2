/* The compressor, and the rings of a series. A block takes a row, and a thread a channel at a time. Not tuned. */
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/series.h"

namespace {

constexpr int MOST_THREADS = 512;

unsigned threads_for(int64_t channels) {
    return min_i64(MOST_THREADS, round_up(channels, WARP));
}

template <typename T>
__global__ void store_kernel(SeriesStore op) {
    const SeriesRow row = series_row(&op.series, &op.borders, blockIdx.x);
    if (!series_row_stays(&op.series, &row)) return;
    T *destination = static_cast<T *>(series_cache_row(&op.series, &row.document, row.item));
    for (int64_t j = threadIdx.x; j < op.series.rows.cols; j += blockDim.x) {
        destination[j] = *element_at<T>(op.series.rows, blockIdx.x, j);
    }
}

struct Term {
    float value, logit;
};

template <typename T>
__device__ Term load_term(const Compress &op, const SeriesRow &row, int place, int64_t channel) {
    const T *x = static_cast<const T *>(series_item(&op.x, &row.document, place));
    const T *value = x + pooled_column(&op, row.item, place) + channel;
    const float bias = op.bias[pooled_bias_index(&op, row.item, place) + channel];
    return {to_float(*value), to_float(value[op.x.rows.cols / 2]) + bias};
}

struct Pool {
    float largest, total, entry; /* of the softmax; and the result */
};

template <typename T>
__device__ Pool pool(const Compress &op, const SeriesRow &row, int64_t channel) {
    const int first = pooled_first(&op, row.item), end = (row.item + 1) * op.entries.ratio;
    Pool p = {-INFINITY, 0, 0};
    for (int place = first; place < end; place++)
        p.largest = fmaxf(p.largest, load_term<T>(op, row, place, channel).logit);
    for (int place = first; place < end; place++) {
        const Term term = load_term<T>(op, row, place, channel);
        const float weight = expf(term.logit - p.largest);
        p.total += weight;
        p.entry += weight * term.value;
    }
    p.entry /= p.total;
    return p;
}

template <typename T>
__global__ void __launch_bounds__(MOST_THREADS) compress_kernel(Compress op) {
    const SeriesRow row = series_row(&op.entries, &op.borders, blockIdx.x);
    if (threadIdx.x == 0) op.entry_positions[blockIdx.x] = entry_position(&op, &row);
    for (int64_t j = threadIdx.x; j < op.size; j += blockDim.x) {
        *element_at<T>(op.entries.rows, blockIdx.x, j) = from_float<T>(row.filled ? pool<T>(op, row, j).entry : 0.0F);
    }
}

/* An element of x belongs to at most one entry. Each row leaves its part of the bias's gradient in `partials`. */
template <typename T>
__global__ void __launch_bounds__(MOST_THREADS) compress_backward_kernel(Compress op, Matrix partials) {
    const SeriesRow row = series_row(&op.entries, &op.borders, blockIdx.x);
    for (int64_t j = threadIdx.x; row.filled && j < op.size; j += blockDim.x) {
        const Pool p = pool<T>(op, row, j);
        const float share = to_float(*element_at<T>(op.d_entries, blockIdx.x, j)) / p.total;
        for (int place = pooled_first(&op, row.item); place < (row.item + 1) * op.entries.ratio; place++) {
            const Term term = load_term<T>(op, row, place, j);
            const float d_value = share * expf(term.logit - p.largest), d_gate = d_value * (term.value - p.entry);
            T *dx = element_at<T>(op.dx, row.document.start + place, pooled_column(&op, row.item, place) + j);
            dx[0] = from_float<T>(d_value);
            dx[op.dx.cols / 2] = from_float<T>(d_gate);
            *element_at<float>(partials, blockIdx.x, pooled_bias_index(&op, row.item, place) + j) = d_gate;
        }
    }
}

void clear_matrix(Launch *launch, const Matrix &m) {
    const Combine nothing = {{}, {}, m, 1.0F};
    cuda_combine(launch, &nothing);
}

} // namespace

void cuda_series_store(Launch *launch, const SeriesStore *op) {
    const Matrix &rows = op->series.rows;
    dispatch_dtype(rows.dtype, [&](auto element) {
        launch_kernel(launch, store_kernel<decltype(element)>, rows.rows, threads_for(rows.cols), 0, *op);
    });
}

void cuda_compress(Launch *launch, const Compress *op) {
    dispatch_dtype(op->x.rows.dtype, [&](auto element) {
        launch_kernel(launch, compress_kernel<decltype(element)>, op->entries.rows.rows, threads_for(op->size), 0, *op);
    });
}

void cuda_compress_backward(Launch *launch, const Compress *op) {
    const int64_t rows = op->d_entries.rows, biases = op->entries.ratio * op->dx.cols / 2;
    float *partials = scratch_array<float>(launch, rows * biases);
    const Matrix by_row = matrix_dense(partials, rows, biases, DTYPE_F32);
    clear_matrix(launch, op->dx);
    clear_matrix(launch, by_row);
    dispatch_dtype(op->dx.dtype, [&](auto element) {
        launch_kernel(launch, compress_backward_kernel<decltype(element)>, rows, threads_for(op->size), 0, *op, by_row);
    });
    add_partials(launch, partials, rows, biases, op->d_bias);
}
