/* The causal convolution of each channel, and its SiLU.
 *
 * Up to TAPS wide, which real models are, a thread takes a pack of channels through a span of tokens, with the window,
 * the weights and their gradients in registers. That leaves room for few threads, so each has its next rows on their
 * way into shared memory. Wider filters, and the few tokens that see a history, go one element at a time. */
#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/scan_step.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/operands/scan.h"

namespace {

constexpr int TAPS = 4, HALO = TAPS - 1, STAGES = 8, SHORTEST_SPAN = 16;
constexpr int FORWARD_WARPS = 16, BACKWARD_WARPS = 8; /* on a multiprocessor; a block is one warp */
constexpr int PLAIN_THREADS = 128;

/* One thread's pack in the rows of a matrix, in order. Rows outside [first_valid, end_valid) read as zeros. */
template <typename T>
struct RowQueue {
    using Stages = uint4[STAGES][Pack<T>::VECTORS][WARP];
    Stages &stages;
    const T *source; /* of the next row to request */
    int64_t stride;
    int count, first_valid, end_valid;

    __device__ __forceinline__ void request(int row) {
        const int wanted = row >= first_valid && row < end_valid ? count : 0;
        auto &stage = stages[(unsigned)row % STAGES];
        if (wanted == PACK && (uintptr_t)source % 16 == 0) {
#pragma unroll
            for (int i = 0; i < Pack<T>::VECTORS; i++) cp_async_16(&stage[i][threadIdx.x], source + i * 16 / sizeof(T));
        } else {
            const Pack<T> pack = load_pack(source, wanted);
#pragma unroll
            for (int i = 0; i < Pack<T>::VECTORS; i++) stage[i][threadIdx.x] = vector_of(pack, i);
        }
        source += stride;
    }

    __device__ __forceinline__ Floats take(int row) const {
        Pack<T> pack;
#pragma unroll
        for (int i = 0; i < Pack<T>::VECTORS; i++) set_vector(pack, i, stages[(unsigned)row % STAGES][i][threadIdx.x]);
        return unpack(pack);
    }
};

/* Calls step(row) for rows [first, end), each when it has arrived in all the queues. */
template <typename Step, typename... Queues>
__device__ __forceinline__ void stream_rows(int first, int end, Step step, Queues &...queues) {
#pragma unroll 1
    for (int row = first; row < first + STAGES - 1; row++) {
        (queues.request(row), ...);
        cp_async_commit();
    }
#pragma unroll HALO /* so that the windows shift by renaming registers */
    for (int row = first; row < end; row++) {
        (queues.request(row + STAGES - 1), ...);
        cp_async_commit();
        cp_async_wait<STAGES - 1>();
        step(row);
    }
}

/* A thread's channels. A narrower filter has zeros for its first taps. */
struct Filter {
    int64_t column;
    int count;
    Floats taps[TAPS], bias;

    __device__ __forceinline__ explicit Filter(const ShortConv &op)
        : column(((int64_t)blockIdx.x * WARP + threadIdx.x) * PACK), count(pack_count(column, op.x.cols)),
          bias(load_floats(op.bias + column, op.bias ? count : 0)) {
#pragma unroll
        for (int j = 0; j < TAPS; j++) {
            const int tap = j - (TAPS - op.width);
            taps[j] = make_floats(
                [&](int i) { return i < count && tap >= 0 ? op.weight[(column + i) * op.width + tap] : 0.0F; });
        }
    }

    /* Moves the window on to `x`, and returns the sum before the SiLU. */
    __device__ __forceinline__ Floats advance(Floats (&window)[TAPS], const Floats &x) const {
        Floats sum = bias;
#pragma unroll
        for (int j = 0; j < TAPS; j++) {
            window[j] = j < HALO ? window[min(j + 1, HALO)] : x;
            sum = sum + taps[j] * window[j];
        }
        return sum;
    }

    template <typename T>
    __device__ __forceinline__ RowQueue<T> queue(typename RowQueue<T>::Stages &stages, const Matrix &m, int first,
                                                 int first_valid, int end_valid) const {
        return {stages, element_at<T>(m, first, column), m.stride, count, first_valid, end_valid};
    }
};

/* Calls visit(first, end, document) for each document's part of this block's span. */
template <typename Visit>
__device__ __forceinline__ void for_each_piece(const ShortConv &op, int span, Visit visit) {
    const int span_end = min_i64((int64_t)(blockIdx.y + 1) * span, op.x.rows);
    for (int first = blockIdx.y * span; first < span_end;) {
        const Document document = op.borders.documents[op.borders.document_of[first]];
        const int end = min(span_end, document.start + document.length);
        visit(first, end, document);
        first = end;
    }
}

template <typename T>
__global__ void __launch_bounds__(WARP, FORWARD_WARPS) forward_kernel(ShortConv op, int span) {
    __shared__ typename RowQueue<T>::Stages stages;
    const Filter filter(op);
    for_each_piece(op, span, [&](int first, int end, const Document &document) {
        const int start = max(first - HALO, document.start);
        RowQueue<T> x = filter.queue<T>(stages, op.x, start, start, end);
        Floats window[TAPS] = {};
        const auto step = [&](int row) {
            const Floats y = activate_each<T>(ACT_SILU, filter.advance(window, x.take(row))).value;
            if (row >= first) store_floats<T>(op.y, {row, filter.column, filter.count}, y);
        };
        stream_rows(start, end, step, x);
    });
}

/* The partial sums of the weights are [spans, channels, width], and those of the bias are [spans, channels]. */
template <typename T>
__global__ void __launch_bounds__(WARP, BACKWARD_WARPS)
    backward_kernel(ShortConv op, int span, float *weight_partials, float *bias_partials) {
    __shared__ typename RowQueue<T>::Stages x_stages, dy_stages;
    const Filter filter(op);
    Floats d_taps[TAPS] = {}, d_bias = {};
    for_each_piece(op, span, [&](int first, int end, const Document &document) {
        const int start = max(first - HALO, document.start), stop = min(end + HALO, document.start + document.length);
        RowQueue<T> x = filter.queue<T>(x_stages, op.x, start, start, stop);
        RowQueue<T> dy = filter.queue<T>(dy_stages, op.dy, start, first, stop);
        Floats window[TAPS] = {}, dx[TAPS] = {}; /* both of rows [row - HALO, row] */
        const auto step = [&](int row) {
            const Floats d_sum = dy.take(row) * activate_each<T>(ACT_SILU, filter.advance(window, x.take(row))).slope;
#pragma unroll
            for (int j = 0; j < HALO; j++) dx[j] = dx[j + 1] + filter.taps[j] * d_sum;
            dx[HALO] = filter.taps[HALO] * d_sum;
            if (row - HALO >= first) store_floats<T>(op.dx, {row - HALO, filter.column, filter.count}, dx[0]);
            if (row >= end) return;
#pragma unroll
            for (int j = 0; j < TAPS; j++) d_taps[j] = d_taps[j] + d_sum * window[j];
            d_bias = d_bias + d_sum;
        };
        stream_rows(start, end + HALO, step, x, dy);
    });
    const int64_t first_channel = blockIdx.y * op.x.cols + filter.column;
    store_floats(bias_partials + first_channel, d_bias, filter.count);
#pragma unroll
    for (int j = 0; j < TAPS; j++) {
        const int tap = j - (TAPS - op.width);
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            if (i < filter.count && tap >= 0) weight_partials[(first_channel + i) * op.width + tap] = d_taps[j][i];
        }
    }
}

/* One channel of one document. A place counts from its first token in this batch, and is negative before it. */
template <typename T>
struct Channel {
    const ShortConv &op;
    Document document;
    int64_t channel;

    __device__ bool has_history() const {
        return op.history && document.past > 0 && document.slot >= 0;
    }

    __device__ float &history(int row) const {
        return op.history[((int64_t)document.slot * (op.width - 1) + row) * op.x.cols + channel];
    }

    __device__ T &element(const Matrix &m, int place) const {
        return *element_at<T>(m, document.start + place, channel);
    }

    __device__ float input(int place) const {
        if (place >= 0) return to_float(element(op.x, place));
        return has_history() ? history(op.width - 1 + place) : 0.0F;
    }

    __device__ float tap(int j) const {
        return op.weight[channel * op.width + j];
    }

    __device__ Activated output(int place) const {
        float sum = op.bias ? op.bias[channel] : 0.0F;
#pragma unroll 1
        for (int j = 0; j < op.width; j++) sum += tap(j) * input(place - (op.width - 1) + j);
        return silu<T>(sum);
    }

    __device__ float sum_gradient(int place) const {
        return to_float(element(op.dy, place)) * output(place).slope;
    }
};

__device__ __forceinline__ int64_t plain_channel() {
    return (int64_t)blockIdx.x * PLAIN_THREADS + threadIdx.x;
}

/* Writes again the outputs that see a history, then moves the history on. */
template <typename T>
__global__ void history_kernel(ShortConv op) {
    if (plain_channel() >= op.x.cols) return;
    for (int index = blockIdx.y; index < op.borders.counts->documents; index += gridDim.y) {
        const Channel<T> own = {op, op.borders.documents[index], plain_channel()};
        const int kept = op.width - 1, length = own.document.length;
        for (int place = 0; own.has_history() && place < min(kept, length); place++) {
            own.element(op.y, place) = from_float<T>(own.output(place).value);
        }
        /* Oldest first, since a short document moves later rows of the history to earlier ones. */
        for (int row = 0; own.document.slot >= 0 && row < kept; row++)
            own.history(row) = own.input(length - kept + row);
    }
}

template <typename T>
__global__ void plain_forward_kernel(ShortConv op, int span) {
    if (plain_channel() >= op.x.cols) return;
    for_each_piece(op, span, [&](int first, int end, const Document &document) {
        const Channel<T> own = {op, document, plain_channel()};
        for (int place = first - document.start; place < end - document.start; place++) {
            own.element(op.y, place) = from_float<T>(own.output(place).value);
        }
    });
}

template <typename T>
__global__ void plain_backward_kernel(ShortConv op, int span, float *weight_partials, float *bias_partials) {
    if (plain_channel() >= op.x.cols) return;
    const int64_t partial = blockIdx.y * op.x.cols + plain_channel();
    float *d_taps = weight_partials + partial * op.width, d_bias = 0.0F;
    for (int j = 0; j < op.width; j++) d_taps[j] = 0.0F;
    for_each_piece(op, span, [&](int first, int end, const Document &document) {
        const Channel<T> own = {op, document, plain_channel()};
        for (int place = first - document.start; place < end - document.start; place++) {
            const float d_sum = own.sum_gradient(place);
            float dx = 0.0F;
#pragma unroll 1
            for (int j = 0; j < op.width; j++) {
                const int distance = op.width - 1 - j;
                d_taps[j] += d_sum * own.input(place - distance);
                if (place + distance < document.length) dx += own.tap(j) * own.sum_gradient(place + distance);
            }
            d_bias += d_sum;
            own.element(op.dx, place) = from_float<T>(dx);
        }
    });
    bias_partials[partial] = d_bias;
}

/* Spans of equal length, as many as make one wave of blocks. */
struct Spans {
    dim3 grid;
    int threads, length;
};

Spans spans_for(const Launch *launch, const ShortConv &op, int warps_per_multiprocessor) {
    const bool is_plain = op.width > TAPS;
    const int64_t across = max_i64(1, ceil_div(op.x.cols, is_plain ? PLAIN_THREADS : WARP * PACK));
    const int64_t down = max_i64(1, cuda_device(launch)->multiprocessors * warps_per_multiprocessor / across);
    const int length = max_i64(ceil_div(op.x.rows, down), min_i64(op.borders.longest, SHORTEST_SPAN));
    return {dim3(across, ceil_div(op.x.rows, max_i64(length, 1))), is_plain ? PLAIN_THREADS : WARP, length};
}

} // namespace

void cuda_short_conv(Launch *launch, const ShortConv *op) {
    if (short_conv_step(launch, *op)) return;
    const Spans spans = spans_for(launch, *op, FORWARD_WARPS);
    dispatch_dtype(op->x.dtype, [&](auto element) {
        using T = decltype(element);
        launch_kernel(launch, op->width > TAPS ? plain_forward_kernel<T> : forward_kernel<T>, spans.grid, spans.threads,
                      0, *op, spans.length);
        const dim3 grid(ceil_div(op->x.cols, PLAIN_THREADS), spans.grid.y);
        if (op->history) launch_kernel(launch, history_kernel<T>, grid, PLAIN_THREADS, 0, *op);
    });
}

void cuda_short_conv_backward(Launch *launch, const ShortConv *op) {
    const Spans spans = spans_for(launch, *op, BACKWARD_WARPS);
    const int64_t channels = op->x.cols;
    float *weight_partials = scratch_array<float>(launch, spans.grid.y * channels * op->width);
    float *bias_partials = scratch_array<float>(launch, spans.grid.y * channels);
    ShortConv without_history = *op;
    without_history.history = nullptr;
    dispatch_dtype(op->x.dtype, [&](auto element) {
        using T = decltype(element);
        launch_kernel(launch, op->width > TAPS ? plain_backward_kernel<T> : backward_kernel<T>, spans.grid,
                      spans.threads, 0, without_history, spans.length, weight_partials, bias_partials);
    });
    add_partials(launch, weight_partials, spans.grid.y, channels * op->width, op->d_weight);
    add_partials(launch, bias_partials, spans.grid.y, channels, op->d_bias);
}
