/* A scan's decoding step, in fp32, by scan_general.cu's formulas. A block takes one token, one head and 64 columns of
 * the state, which wait in shared memory between their two uses. Moving the state limits the speed. */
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
#pragma unroll 4
        for (int warp = 0; warp < WARPS; warp++) dots[i] = dots[i] + of_warp[i][warp][threadIdx.x % ACROSS];
    }
}

/* What a thread needs of its token. All is asked for before any of it is used, and ahead of the state. */
template <typename T>
struct Inputs {
    Pack<T> q, k;
    T v[VECTOR];
    float log_decay, beta, skip;

    __device__ __forceinline__ Inputs(const Scan &op, int token, int head, int row, int column)
        : log_decay(*element_at<float>(op.log_decay, token, head)), beta(*element_at<float>(op.beta, token, head)),
          skip(op.skip ? op.skip[head] : 0.0F) {
        const int first_value = head * op.value_dim + min(column, op.value_dim - VECTOR);
#pragma unroll
        for (int i = 0; i < VECTOR; i++) v[i] = *element_at<T>(op.v, token, first_value + i);
        const Place keys = {token, head / heads_per_key(op) * op.key_dim + row, pack_count(row, op.key_dim)};
        q = load_pack<T>(op.q, keys);
        k = load_pack<T>(op.k, keys);
    }
};

__device__ __forceinline__ Floats channel_decays(const Scan &op, int token, int head, int row) {
    const Floats logs = load_floats(element_at<float>(op.log_decay, token, head * op.key_dim + row), op.key_dim - row);
    return make_floats([&](int i) { return expf(logs[i]); });
}

/* Grid.x counts tokens, then heads, then groups of columns, which is the order of the states in memory. */
template <typename T>
__global__ void __launch_bounds__(THREADS, 4) step_kernel(const Scan op) {
    __shared__ float4 states[PACK][THREADS]; /* a thread touches only its own */
    const unsigned groups = (op.value_dim + COLUMNS - 1) / COLUMNS;
    const int token = blockIdx.x / groups / op.value_heads, head = blockIdx.x / groups % op.value_heads;
    const int column = blockIdx.x % groups * COLUMNS + threadIdx.x % ACROSS * VECTOR, row = threadIdx.x / ACROSS * PACK;
    const int rows = column < op.value_dim ? pack_count(row, op.key_dim) : 0, own = row * op.value_dim + column;
    const Document document = op.borders.documents[token]; /* each token is one */
    const Inputs<T> in(op, token, head, row, column);

    const float *before = first_state(op, document, head, false);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        cp_async_16(&states[i][threadIdx.x], before + own + i * op.value_dim, before && i < rows);
    }
    cp_async_commit();
    const float head_decay = expf(in.log_decay);
    const Floats decay = scan_has_channel_gate(&op) ? channel_decays(op, token, head, row)
                                                    : make_floats([&](int) { return head_decay; });
    const Floats q = unpack(in.q), k = unpack(in.k);
    float4 dots[DOTS] = {{}, {}, make_float4(total(q * k), total(q * q), total(k * k), 0.0F)};
    cp_async_wait<0>();
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const float4 decayed = states[i][threadIdx.x] = decay[i] * states[i][threadIdx.x];
        dots[WITH_Q] = dots[WITH_Q] + q[i] * decayed;
        dots[WITH_K] = dots[WITH_K] + k[i] * decayed;
    }
    sum_down_rows(dots);

    const float4 v = make_float4(to_float(in.v[0]), to_float(in.v[1]), to_float(in.v[2]), to_float(in.v[3]));
    const float q_factor = op.scale * inverse_norm(op, dots[NORMS].y), k_factor = inverse_norm(op, dots[NORMS].z);
    const float4 along_k = k_factor * in.beta * (op.rule == SCAN_DELTA ? v + -k_factor * dots[WITH_K] : v);
    const float4 o = q_factor * (dots[WITH_Q] + dots[NORMS].x * along_k) + in.skip * v;
    float *after = last_state(op, document, head, false);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        if (!after || i >= rows) continue;
        __stcs(reinterpret_cast<float4 *>(after + own + i * op.value_dim), states[i][threadIdx.x] + k[i] * along_k);
    }
    if (row > 0 || rows == 0) return;
    store_floats(element_at<T>(op.o, token, head * op.value_dim + column), {{o.x, o.y, o.z, o.w}}, VECTOR);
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
