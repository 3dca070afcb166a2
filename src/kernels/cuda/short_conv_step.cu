/* The convolution's decoding step. A thread takes one channel of a few tokens, and starts all its loads before it uses
 * any, since their latency limits the speed. It adds in short_conv.cu's order, and so gives the same bits. */
#include "kernels/cuda/scan_step.cuh"

namespace {

constexpr int THREADS = 256, TAPS = 4, HALO = TAPS - 1, TOKENS = 4;

/* Grid: (groups of tokens, groups of channels). A narrower filter has zeros for its first taps. */
template <typename T>
__global__ void __launch_bounds__(THREADS) step_kernel(const ShortConv op) {
    const int64_t channel = (int64_t)blockIdx.y * THREADS + threadIdx.x;
    if (channel >= op.x.cols) return;
    const int first = blockIdx.x * TOKENS, unused = TAPS - op.width;
    const auto history = [&](const Document &document, int tap) {
        return op.history + ((int64_t)document.slot * (op.width - 1) + tap - unused) * op.x.cols + channel;
    };
    Document documents[TOKENS];
    float taps[TAPS], windows[TOKENS][TAPS];
    const float bias = op.bias ? op.bias[channel] : 0.0F;
#pragma unroll
    for (int j = 0; j < TAPS; j++) taps[j] = j >= unused ? op.weight[channel * op.width + j - unused] : 0.0F;
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        const int64_t token = min_i64(first + t, op.x.rows - 1);
        documents[t] = op.borders.documents[token]; /* each token is one */
        windows[t][HALO] = to_float(*element_at<T>(op.x, token, channel));
    }
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        const bool has_history = documents[t].past > 0 && documents[t].slot >= 0;
#pragma unroll
        for (int j = 0; j < HALO; j++) windows[t][j] = has_history && j >= unused ? *history(documents[t], j) : 0.0F;
    }
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        if (first + t >= op.x.rows) return;
        float sum = bias;
#pragma unroll
        for (int j = 0; j < TAPS; j++) {
            sum += taps[j] * windows[t][j];
            if (j > unused && documents[t].slot >= 0) *history(documents[t], j - 1) = windows[t][j];
        }
        *element_at<T>(op.y, first + t, channel) = from_float<T>(silu<T>(sum).value);
    }
}

} // namespace

bool short_conv_step(Launch *launch, const ShortConv &op) {
    const dim3 grid(ceil_div(op.x.rows, TOKENS), ceil_div(op.x.cols, THREADS));
    if (op.borders.longest > 1 || !op.history || op.width > TAPS || grid.y > MOST_GRID_ROWS) return false;
    dispatch_dtype(op.x.dtype,
                   [&](auto element) { launch_kernel(launch, step_kernel<decltype(element)>, grid, THREADS, 0, op); });
    return true;
}
