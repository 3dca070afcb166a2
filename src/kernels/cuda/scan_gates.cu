/* The gates of a scan. They are fp32 and feed exponentials, so every type gets the accurate functions. */
#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"
#include "kernels/operands/scan.h"

namespace {

constexpr int FORWARD_BLOCKS = 4, BACKWARD_BLOCKS = 3; /* on a multiprocessor */
constexpr int FEW_ROWS = 128;

/* Within 2 units in the last place of sigmoid<float>, without its division. */
__device__ __forceinline__ float logistic(float x) {
    return reciprocal_approx(1.0F + expf(-x));
}

/* One element's gates, and their slopes with respect to x = raw_decay + dt_bias and to a_log. */
struct Gate {
    float step, step_by_x;
    float log_decay, decay_by_x, decay_by_a_log;
};

__device__ __forceinline__ Gate gate_of(const ScanGates &op, float x, float a) {
    Gate gate = {};
    if (op.lower_bound >= 0.0F || !op.raw_beta.data) {
        gate = {softplus(x), logistic(x)};
        if (gate.step < op.step_min) gate = {op.step_min};
        if (gate.step > op.step_max) gate = {op.step_max};
    }
    if (op.lower_bound < 0.0F) {
        gate.log_decay = op.lower_bound * logistic(a * x);
        gate.decay_by_x = gate.log_decay * logistic(-a * x) * a;
        gate.decay_by_a_log = gate.decay_by_x * x;
    } else {
        gate.log_decay = -a * gate.step;
        gate.decay_by_x = -a * gate.step_by_x;
        gate.decay_by_a_log = gate.log_decay;
    }
    return gate;
}

/* What a thread's columns keep down the rows. The threads of the first `heads` columns also take beta. */
struct Columns {
    Floats a, bias;
    int channels, beta_count;

    __device__ __forceinline__ Columns(const ScanGates &op, const Place &at)
        : bias(load_floats(op.dt_bias + at.column, at.count)), channels((int)op.raw_decay.cols / op.heads),
          beta_count(pack_count(at.column, op.heads)) {
        a = make_floats([&](int i) { return i < at.count ? expf(op.a_log[((int)at.column + i) / channels]) : 0.0F; });
    }
};

/* A thread for each element. With few rows, as in decoding, a pack's functions one after another take twice as long. */
__global__ void __launch_bounds__(WALK_THREADS) few_rows_kernel(ScanGates op) {
    const unsigned index = blockIdx.x * WALK_THREADS + threadIdx.x, columns = (unsigned)op.raw_decay.cols;
    const Place at = {index / columns, index % columns, 1};
    if (at.row >= op.raw_decay.rows) return;
    const bool takes_beta = at.column < op.heads;
    const float a_log = op.a_log[index % columns / (columns / op.heads)], bias = op.dt_bias[at.column];
    const float raw_beta = takes_beta && op.raw_beta.data ? load_any(op.raw_beta, at)[0] : 0.0F;
    const Gate gate = gate_of(op, load_any(op.raw_decay, at)[0] + bias, expf(a_log));
    *element_at<float>(op.log_decay, at.row, at.column) = gate.log_decay;
    if (takes_beta)
        *element_at<float>(op.beta, at.row, at.column) = op.raw_beta.data ? sigmoid<float>(raw_beta) : gate.step;
}

__global__ void __launch_bounds__(WALK_THREADS, FORWARD_BLOCKS) forward_kernel(ScanGates op) {
    Place at = first_place(op.raw_decay.cols);
    const Columns own(op, at);
    for (; at.row < op.raw_decay.rows; at.row += row_step()) {
        const Floats x = load_any(op.raw_decay, at) + own.bias;
        Floats log_decay, beta;
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const Gate gate = gate_of(op, x[i], own.a[i]);
            log_decay[i] = gate.log_decay;
            beta[i] = gate.step;
        }
        store_floats<float>(op.log_decay, at, log_decay);
        if (own.beta_count == 0) continue;
        const Place head = {at.row, at.column, own.beta_count};
        if (op.raw_beta.data) beta = activate_each<float>(ACT_SIGMOID, load_any(op.raw_beta, head)).value;
        store_floats<float>(op.beta, head, beta);
    }
}

/* The partial sums of dt_bias are [grid.y, columns], and those of a_log are [grid.y * channels, heads]. */
__global__ void __launch_bounds__(WALK_THREADS, BACKWARD_BLOCKS)
    backward_kernel(ScanGates op, float *bias_partials, float *a_partials) {
    Place at = first_place(op.raw_decay.cols);
    const Columns own(op, at);
    Floats d_bias = {}, d_a_log = {};
    for (; at.row < op.raw_decay.rows; at.row += row_step()) {
        const Place head = {at.row, at.column, own.beta_count};
        const Floats d_decay = unpack(load_pack<float>(op.d_log_decay, at)),
                     d_beta = unpack(load_pack<float>(op.d_beta, head));
        const Floats x = load_any(op.raw_decay, at) + own.bias;
        Floats dx;
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const Gate gate = gate_of(op, x[i], own.a[i]);
            dx[i] = d_decay[i] * gate.decay_by_x + (op.raw_beta.data ? 0.0F : d_beta[i] * gate.step_by_x);
            d_a_log[i] += d_decay[i] * gate.decay_by_a_log;
        }
        d_bias = d_bias + dx;
        store_any(op.d_raw_decay, at, dx);
        if (op.raw_beta.data && head.count > 0) {
            store_any(op.d_raw_beta, head,
                      d_beta * activate_each<float>(ACT_SIGMOID, load_any(op.raw_beta, head)).slope);
        }
    }
    d_bias = sum_down_block(d_bias);
    d_a_log = sum_down_block(d_a_log);
    if (threadIdx.y > 0) return;
    const int64_t first = blockIdx.y * op.raw_decay.cols;
    store_floats(bias_partials + first + at.column, d_bias, at.count);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const int column = (int)at.column + i;
        if (i < at.count) a_partials[first + column % own.channels * op.heads + column / own.channels] = d_a_log[i];
    }
}

} // namespace

void cuda_scan_gates(Launch *launch, const ScanGates *op) {
    const int64_t blocks = ceil_div(op->raw_decay.rows * op->raw_decay.cols, WALK_THREADS);
    if (op->raw_decay.rows <= FEW_ROWS) return launch_kernel(launch, few_rows_kernel, blocks, WALK_THREADS, 0, *op);
    const Walk walk = walk_resident(launch, op->raw_decay.rows, op->raw_decay.cols, FORWARD_BLOCKS);
    launch_kernel(launch, forward_kernel, walk.grid, walk.block, 0, *op);
}

void cuda_scan_gates_backward(Launch *launch, const ScanGates *op) {
    const int64_t columns = op->raw_decay.cols;
    const Walk walk = walk_resident(launch, op->raw_decay.rows, columns, BACKWARD_BLOCKS);
    float *bias_partials = scratch_array<float>(launch, walk.grid.y * columns);
    float *a_partials = scratch_array<float>(launch, walk.grid.y * columns);
    launch_kernel(launch, backward_kernel, walk.grid, walk.block, 0, *op, bias_partials, a_partials);
    add_partials(launch, bias_partials, walk.grid.y, columns, op->d_dt_bias);
    add_partials(launch, a_partials, walk.grid.y * columns / op->heads, op->heads, op->d_a_log);
}
