/* A block takes a row. It reads the row once for the softmax's statistics, keeping its beginning in shared memory.
 * The gradient pass then goes backwards, so that the rest, which was read last, is still in L2. */
#include "kernels/cuda/functions.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/cuda/walk.cuh"

namespace {

constexpr int MOST_THREADS = 1024;
constexpr size_t LEFT_FOR_L1 = 35 << 10; /* loads in flight need room there */
constexpr float LOWEST = -3.4e38F;
constexpr float VANISHING = -1e4F; /* its exponential is 0, and unlike -infinity it may be multiplied by 0 */

/* A thread has 64 bytes in flight. */
template <typename T>
constexpr int BATCH = 64 / sizeof(Pack<T>);

/* With d = (logit - largest) * scale: the sums of exp(d) and of d exp(d). */
struct Statistics {
    float largest, sum, weighted;

    template <typename T>
    __device__ __forceinline__ void raise_to(float larger, float scale) {
        const float shift = fmaxf((largest - larger) * scale, VANISHING), factor = exponential<T>(shift);
        weighted = factor * (weighted + shift * sum);
        sum *= factor;
        largest = larger;
    }

    template <typename T>
    __device__ __forceinline__ void add(Floats x, int count, float scale) {
        if (count < PACK) x = make_floats([&](int i) { return i < count ? x[i] : -INFINITY; });
        float larger = largest;
#pragma unroll
        for (int i = 0; i < PACK; i++) larger = fmaxf(larger, x[i]);
        if (larger > largest) raise_to<T>(larger, scale);
        const Floats d = make_floats([&](int i) { return (x[i] - largest) * scale; });
        const Floats e = make_floats([&](int i) { return exponential<T>(d[i]); });
        sum += total(e);
        weighted += total(e * make_floats([&](int i) { return fmaxf(d[i], VANISHING); }));
    }
};

/* A row as packs that are aligned whatever the vocabulary's size. The columns before the first 16-byte border come
 * last, as a pack of their own. */
template <typename T>
struct Row {
    T *logits;
    int columns, lead, packs;

    __device__ __forceinline__ Row(const Matrix &m, int64_t row) : logits(element_at<T>(m, row)), columns(m.cols) {
        lead = min(columns, (int)(-(uintptr_t)logits % 16 / sizeof(T)));
        packs = (columns - lead + PACK - 1) / PACK + 1;
    }
    __device__ __forceinline__ int column(int pack) const {
        return pack == packs - 1 ? 0 : lead + pack * PACK;
    }
    __device__ __forceinline__ int count(int pack) const {
        return pack == packs - 1 ? lead : columns - lead - pack * PACK;
    }
    __device__ __forceinline__ Pack<T> load(int pack) const {
        return load_pack(logits + column(pack), count(pack));
    }
};

template <typename T>
__device__ __forceinline__ Statistics read_row(const Row<T> &row, float scale, T *kept, int kept_packs) {
    Statistics own = {LOWEST, 0.0F, 0.0F};
    for (int first = threadIdx.x; first < row.packs; first += BATCH<T> * blockDim.x) {
        Pack<T> packs[BATCH<T>];
#pragma unroll
        for (int i = 0; i < BATCH<T>; i++) packs[i] = row.load(first + i * blockDim.x);
#pragma unroll
        for (int i = 0; i < BATCH<T>; i++) {
            const int pack = first + i * blockDim.x;
            if (pack < kept_packs) store_aligned_pack(kept + pack * PACK, packs[i]);
            own.add<T>(unpack(packs[i]), row.count(pack), scale);
        }
    }
    own.raise_to<float>(block_max(own.largest), scale);
    return {own.largest, block_sum(own.sum), block_sum(own.weighted)};
}

/* The gradient of a logit is p (constant + slope * log p), plus `at_label` in the label's column. */
struct Gradient {
    float largest, scale, log_sum, constant, slope, at_label;
    int label;

    template <typename T>
    __device__ __forceinline__ Floats of(const Floats &x, int column) const {
        const Floats g = make_floats([&](int i) {
            const float log_p = (x[i] - largest) * scale - log_sum;
            return exponential<T>(log_p) * (constant + slope * fmaxf(log_p, VANISHING));
        });
        if ((unsigned)(label - column) >= PACK) return g;
        return make_floats([&](int i) { return column + i == label ? g[i] + at_label : g[i]; });
    }
};

/* A thread meets only the packs that it read itself. */
template <typename T>
__device__ __forceinline__ void write_row(const Row<T> &row, const Gradient &gradient, const T *kept, int kept_packs) {
    const int step = BATCH<T> * blockDim.x;
    for (int first = (row.packs - 1) / step * step + threadIdx.x; first >= 0; first -= step) {
        Pack<T> packs[BATCH<T>];
#pragma unroll
        for (int i = 0; i < BATCH<T>; i++) {
            const int pack = first + i * blockDim.x;
            packs[i] = pack < kept_packs ? load_aligned_pack(kept + pack * PACK) : row.load(pack);
        }
#pragma unroll
        for (int i = 0; i < BATCH<T>; i++) {
            const int pack = first + i * blockDim.x, column = row.column(pack);
            store_floats(row.logits + column, gradient.of<T>(unpack(packs[i]), column), row.count(pack));
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(MOST_THREADS) token_loss_kernel(TokenLoss op, int kept_packs) {
    const int64_t token = blockIdx.x;
    const Row<T> row(op.logits, token);
    const int label = op.labels[token];
    const float d_logprob = op.d_logprob ? op.d_logprob[token] * op.scale : 0.0F;
    const float d_entropy = op.d_entropy ? op.d_entropy[token] * op.scale : 0.0F;
    const T label_logit = row.logits[label];
    const Statistics all = read_row(row, op.scale, dynamic_shared<T>(), kept_packs);
    const float log_sum = logf(all.sum), entropy = log_sum - all.weighted / all.sum;
    if (threadIdx.x == 0) {
        op.logprob[token] = (to_float(label_logit) - all.largest) * op.scale - log_sum;
        if (op.entropy) op.entropy[token] = entropy;
    }
    if (!op.d_logprob) return;
    const Gradient gradient = {all.largest, op.scale,  log_sum, -d_logprob - d_entropy * entropy,
                               -d_entropy,  d_logprob, label};
    write_row(row, gradient, dynamic_shared<T>(), kept_packs);
}

} // namespace

void cuda_token_loss(Launch *launch, const TokenLoss *op) {
    REQUIRE(op->logits.cols < INT32_MAX / 2 && op->scale > 0.0F);
    dispatch_dtype(op->logits.dtype, [&](auto element) {
        using T = decltype(element);
        const int64_t packs = op->logits.cols / PACK;
        const int threads = min_i64(round_up(packs / (2 * BATCH<T>)+1, WARP), MOST_THREADS);
        const int64_t room = (cuda_device(launch)->shared_limit - LEFT_FOR_L1) / sizeof(Pack<T>);
        const int kept_packs = op->d_logprob ? min_i64(packs, room) : 0;
        launch_kernel(launch, token_loss_kernel<T>, op->logits.rows, threads, kept_packs * sizeof(Pack<T>), *op,
                      kept_packs);
    });
}
