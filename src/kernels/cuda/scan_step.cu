/* A scan's decoding step, in fp32, by scan_general.cu's formulas. A block takes one token, one head and 64 columns of
 * the state, which pass through registers once. Moving the state limits the speed. */
#include "kernels/cuda/scan_step.cuh"
#include "kernels/cuda/walk.cuh"

namespace {

/* A thread has VECTOR columns of PACK consecutive rows. */
constexpr int VECTOR = 4, ACROSS = 16, COLUMNS = ACROSS * VECTOR, WARPS = 8, THREADS = WARPS * WARP;
constexpr int MOST_ROWS = THREADS / ACROSS * PACK;

__device__ __forceinline__ float4 operator*(float factor, float4 x) {
    return make_float4(factor * x.x, factor * x.y, factor * x.z, factor * x.w);
}

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
    return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

/* Sums over the rows, with the raw q and k: of the decayed state with each, and (q . k, q . q, k . k, 0). */
enum { WITH_Q, WITH_K, NORMS, DOTS };

__device__ __forceinline__ void sum_down_rows(float4 (&dots)[DOTS]) {
    static_assert(WARP == 2 * ACROSS);
    __shared__ float4 of_warp[DOTS][WARPS][ACROSS];
    const auto other = [](float x) { return __shfl_xor_sync(ALL_LANES, x, ACROSS); };
#pragma unroll
    for (int i = 0; i < DOTS; i++) {
        const float4 x = dots[i], both = x + make_float4(other(x.x), other(x.y), other(x.z), other(x.w));
        if (threadIdx.x % WARP < ACROSS) of_warp[i][threadIdx.x / WARP][threadIdx.x % ACROSS] = both;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < DOTS; i++) {
        dots[i] = {};
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) dots[i] = dots[i] + of_warp[i][warp][threadIdx.x % ACROSS];
    }
}

__device__ __forceinline__ Floats decays_of(const Scan &op, int token, int head, int row, int rows) {
    if (!has_channel_gate(op)) {
        const float decay = expf(*element_at<float>(op.log_decay, token, head));
        return make_floats([&](int) { return decay; });
    }
    const Floats logs = load_floats(element_at<float>(op.log_decay, token, head * op.key_dim + row), rows);
    return make_floats([&](int i) { return expf(logs[i]); });
}

/* Grid.x counts tokens, then heads, then groups of columns, which is the order of the states in memory. */
template <typename T>
__global__ void __launch_bounds__(THREADS, 3) step_kernel(const Scan op) {
    const unsigned groups = (op.value_dim + COLUMNS - 1) / COLUMNS;
    const int token = blockIdx.x / groups / op.value_heads, head = blockIdx.x / groups % op.value_heads;
    const int column = blockIdx.x % groups * COLUMNS + threadIdx.x % ACROSS * VECTOR, row = threadIdx.x / ACROSS * PACK;
    const int rows = pack_count(row, op.key_dim), own = row * op.value_dim + column;
    const bool inside = column < op.value_dim;
    const Document document = op.borders.documents[token]; /* each token is one */

    const float *before = first_state(op, document, head, false);
    float4 state[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const bool exists = before && inside && i < rows;
        state[i] = exists ? __ldcs(reinterpret_cast<const float4 *>(before + own + i * op.value_dim)) : float4{};
    }
    const int key_column = head / heads_per_key(op) * op.key_dim + row, value_column = head * op.value_dim + column;
    const Floats q = load_floats(element_at<T>(op.q, token, key_column), rows);
    const Floats k = load_floats(element_at<T>(op.k, token, key_column), rows);
    const auto value = [&](int i) { return inside ? to_float(*element_at<T>(op.v, token, value_column + i)) : 0.0F; };
    const float4 v = make_float4(value(0), value(1), value(2), value(3));
    const float beta = *element_at<float>(op.beta, token, head), skip = op.skip ? op.skip[head] : 0.0F;
    const Floats decay = decays_of(op, token, head, row, rows);

    float4 dots[DOTS] = {{}, {}, make_float4(total(q * k), total(q * q), total(k * k), 0.0F)};
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        state[i] = decay[i] * state[i];
        dots[WITH_Q] = dots[WITH_Q] + q[i] * state[i];
        dots[WITH_K] = dots[WITH_K] + k[i] * state[i];
    }
    sum_down_rows(dots);
    if (!inside) return;

    const float q_factor = op.scale * inverse_norm(op, dots[NORMS].y), k_factor = inverse_norm(op, dots[NORMS].z);
    const float4 along_k = k_factor * beta * (op.rule == SCAN_DELTA ? v + -k_factor * dots[WITH_K] : v);
    float *after = last_state(op, document, head, false);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        if (after && i < rows)
            __stcs(reinterpret_cast<float4 *>(after + own + i * op.value_dim), state[i] + k[i] * along_k);
    }
    const float4 o = q_factor * (dots[WITH_Q] + dots[NORMS].x * along_k) + skip * v;
    if (row == 0) store_floats(element_at<T>(op.o, token, value_column), {{o.x, o.y, o.z, o.w}}, VECTOR);
}

} // namespace

bool scan_step(Launch *launch, const Scan &op) {
    const int64_t blocks = op.borders.tokens * op.value_heads * ceil_div(op.value_dim, COLUMNS);
    const bool aligned = ((uintptr_t)op.initial_state | (uintptr_t)op.final_state) % sizeof(float4) == 0;
    const bool fits = op.key_dim <= MOST_ROWS && op.value_dim % VECTOR == 0 && blocks <= INT32_MAX;
    if (op.borders.longest > 1 || op.kept || !aligned || !fits) return false;
    dispatch_dtype(op.v.dtype, [&](auto element) {
        launch_kernel(launch, step_kernel<decltype(element)>, (unsigned)blocks, THREADS, 0, op);
    });
    return true;
}
