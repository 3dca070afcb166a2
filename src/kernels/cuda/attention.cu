/* Attention and its backward pass: the choice of a form, and the small kernels that all forms share, each of which
 * is limited by memory. attention_forms.cuh has the mathematics. Reference: ../reference/attention.c. */
#include "kernels/cuda/attention_forms.cuh"
#include "kernels/cuda/table.cuh"

constexpr int THREADS = 256;
constexpr int DELTA_LANES = 8; /* share one head of one token */

const AttentionForm &attention_form(const Launch *launch, const Attention &op) {
    static const AttentionForm general = {general_forward, general_query_gradients, general_key_gradients,
                                          general_key_strip_height};
    static const AttentionForm flash = {flash_forward, flash_query_gradients, flash_key_gradients,
                                        flash_key_strip_height};
    const bool narrow = op.key_dim <= WIDEST_FLASH_HEAD && op.value_dim <= WIDEST_FLASH_HEAD;
    if (op.q.dtype == DTYPE_F32 || !narrow || !(op.scale > 0)) return general;
#ifdef __NVCC__
    static const AttentionForm hopper = {hopper_forward, hopper_query_gradients, hopper_key_gradients,
                                         hopper_key_strip_height};
    if (cuda_device(launch)->hopper && hopper_takes(op)) return hopper;
#endif
    return flash;
}

void cuda_attention(Launch *launch, const Attention *op) {
    attention_form(launch, *op).forward(launch, *op, Owner::QUERIES, {});
}

template <typename T>
static __global__ void deltas_kernel(Attention op, float *deltas) {
    const int64_t index = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / DELTA_LANES;
    const int64_t token = index / op.heads, head = index % op.heads;
    const int lane = (int)(threadIdx.x % DELTA_LANES), width = token < op.borders.tokens ? op.value_dim : 0;
    float sum = 0;
    for (int column = lane * PACK; column < width; column += DELTA_LANES * PACK) {
        const Pack<T> o = load_pack(element_at<T>(op.o, token, head * width + column), width - column);
        const Pack<T> d_o = load_pack(element_at<T>(op.d_o, token, head * width + column), width - column);
        const Floats left = unpack(o), right = unpack(d_o);
#pragma unroll
        for (int i = 0; i < PACK; i++) sum += left[i] * right[i];
    }
    sum = warp_sum(sum, DELTA_LANES);
    if (lane == 0 && width > 0) deltas[head * op.borders.tokens + token] = sum;
}

/* A sink is a key whose value is 0, so its ds is -p delta. A block takes a head. */
static __global__ void sink_gradients_kernel(Attention op, const float *deltas) {
    const int64_t first = blockIdx.x * op.borders.tokens;
    float sum = 0;
    for (int64_t i = first + threadIdx.x; i < first + op.borders.tokens; i += THREADS) {
        sum -= expf(op.sinks[blockIdx.x] - op.log_sum[i]) * deltas[i];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) op.d_sinks[blockIdx.x] += sum;
}

/* Each head of `total` is the sum of `runs` consecutive heads of `partial`. A block takes a token. */
template <typename T>
static __global__ void add_runs_kernel(Matrix total, Matrix partial, int width, int runs) {
    for (int column = (int)threadIdx.x; column < total.cols; column += THREADS) {
        const float *first = element_at<float>(partial, blockIdx.x, column / width * runs * width + column % width);
        float sum = 0;
        for (int run = 0; run < runs; run++) sum += first[run * width];
        *element_at<T>(total, blockIdx.x, column) = from_float<T>(sum);
    }
}

/* Into how many runs the query heads of a KV head are cut. A document's first strip of keys has twice the mean work,
 * so it takes about two jobs a multiprocessor to keep them all busy. */
static int head_runs(const Launch *launch, const Attention &op, int height) {
    const int64_t jobs = ceil_div(op.borders.tokens, height) * op.kv_heads;
    const int wanted = cuda_device(launch)->multiprocessors * 15 / 8, group = op.heads / op.kv_heads;
    int runs = 1;
    while (runs < group && (group % runs != 0 || jobs * runs < wanted)) runs++;
    return runs;
}

static void key_gradients(Launch *launch, const Attention &op, const AttentionForm &form, const float *deltas) {
    const int runs = head_runs(launch, op, form.key_strip_height(launch, op));
    if (runs == 1) return form.key_gradients(launch, op, deltas);
    Attention cut = op;
    cut.dk = scratch_matrix(launch, op.dk.rows, op.dk.cols * runs, DTYPE_F32);
    cut.dv = scratch_matrix(launch, op.dv.rows, op.dv.cols * runs, DTYPE_F32);
    form.key_gradients(launch, cut, deltas);
    dispatch_dtype(op.q.dtype, [&](auto element) {
        const auto kernel = add_runs_kernel<decltype(element)>;
        launch_kernel(launch, kernel, (unsigned)op.borders.tokens, THREADS, 0, op.dk, cut.dk, op.key_dim, runs);
        launch_kernel(launch, kernel, (unsigned)op.borders.tokens, THREADS, 0, op.dv, cut.dv, op.value_dim, runs);
    });
}

void cuda_attention_backward(Launch *launch, const Attention *op) {
    const int64_t rows = op->heads * op->borders.tokens;
    float *deltas = scratch_array<float>(launch, rows);
    dispatch_dtype(op->q.dtype, [&](auto element) {
        const auto blocks = (unsigned)ceil_div(rows, THREADS / DELTA_LANES);
        launch_kernel(launch, deltas_kernel<decltype(element)>, blocks, THREADS, 0, *op, deltas);
    });
    if (op->sinks && op->d_sinks) launch_kernel(launch, sink_gradients_kernel, op->heads, THREADS, 0, *op, deltas);
    const AttentionForm &form = attention_form(launch, *op);
    form.query_gradients(launch, *op, deltas);
    key_gradients(launch, *op, form, deltas);
}
