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

/* All logarithms have base 2, for the hardware's exponential. With d = (logit - largest) * scale: the sums of 2^d and,
 * for the entropy, of d 2^d. */
struct Statistics {
    float scale;
    bool has_entropy;
    float largest, sum, weighted;

    __device__ __forceinline__ void raise_to(float larger) {
        const float shift = fmaxf((largest - larger) * scale, VANISHING), factor = exp2_approx(shift);
        weighted = factor * (weighted + shift * sum);
        sum *= factor;
        largest = larger;
    }

    __device__ __forceinline__ void add(Floats x, int count) {
        if (count < PACK) x = make_floats([&](int i) { return i < count ? x[i] : -INFINITY; });
        float larger = largest;
#pragma unroll
        for (int i = 0; i < PACK; i++) larger = fmaxf(larger, x[i]);
        if (larger > largest) raise_to(larger);
        const Floats d = make_floats([&](int i) { return (x[i] - largest) * scale; });
        const Floats e = make_floats([&](int i) { return exp2_approx(d[i]); });
        sum += total(e);
        if (has_entropy) weighted += total(e * make_floats([&](int i) { return fmaxf(d[i], VANISHING); }));
    }
};

/* A row as packs that are aligned whatever the vocabulary's size. The few columns before the first pack and after the
 * last go to one thread each. */
template <typename T>
struct Row {
    T *logits, *kept;
    int columns, lead, packs, kept_packs;

    __device__ __forceinline__ Row(const Matrix &m, int64_t row, int room)
        : logits(element_at<T>(m, row)), kept(dynamic_shared<T>()), columns(m.cols) {
        lead = min(columns, (int)(-(uintptr_t)logits % 16 / sizeof(T)));
        packs = (columns - lead) / PACK;
        kept_packs = min(room, packs);
    }

    __device__ __forceinline__ int column(int pack) const {
        return lead + pack * PACK;
    }

    /* This thread's, or `columns` and above if it has none. */
    __device__ __forceinline__ int loose_column() const {
        return (int)threadIdx.x < lead ? threadIdx.x : threadIdx.x + packs * PACK;
    }
};

template <typename T>
__device__ __forceinline__ void read_row(const Row<T> &row, Statistics &own) {
    if (row.loose_column() < row.columns) own.add({{to_float(row.logits[row.loose_column()])}}, 1);
    for (int first = threadIdx.x; first < row.packs; first += BATCH<T> * blockDim.x) {
        Pack<T> packs[BATCH<T>];
#pragma unroll
        for (int i = 0; i < BATCH<T>; i++) {
            packs[i] = load_aligned_pack(row.logits + row.column(min((int)(first + i * blockDim.x), row.packs - 1)));
        }
#pragma unroll
        for (int i = 0; i < BATCH<T>; i++) {
            const int pack = first + i * blockDim.x;
            if (pack < row.kept_packs) store_aligned_pack(row.kept + pack * PACK, packs[i]);
            if (pack < row.packs) own.add(unpack(packs[i]), PACK);
        }
    }
    own.raise_to(block_max(own.largest));
    own.sum = block_sum(own.sum);
    if (own.has_entropy) own.weighted = block_sum(own.weighted);
}

/* The gradient of a logit is p (constant + slope * log p), plus `at_label` in the label's column. */
struct Gradient {
    float largest, scale, log_sum, constant, slope, at_label;
    int label;

    __device__ __forceinline__ Floats of(const Floats &x, int column) const {
        const Floats log_p = make_floats([&](int i) { return (x[i] - largest) * scale - log_sum; });
        const Floats p = make_floats([&](int i) { return exp2_approx(log_p[i]); });
        if (slope == 0.0F && (unsigned)(label - column) >= PACK) return p * constant;
        return make_floats([&](int i) {
            return p[i] * (constant + slope * fmaxf(log_p[i], VANISHING)) + (column + i == label ? at_label : 0.0F);
        });
    }
};

/* A thread meets only the packs that it read itself. */
template <typename T>
__device__ __forceinline__ void write_row(const Row<T> &row, const Gradient &gradient) {
    const int step = BATCH<T> * blockDim.x, loose = row.loose_column();
    for (int first = row.packs / step * step + threadIdx.x; first >= 0; first -= step) {
        Pack<T> packs[BATCH<T>] = {};
#pragma unroll
        for (int i = 0; i < BATCH<T>; i++) {
            const int pack = first + i * blockDim.x;
            const T *source = pack < row.kept_packs ? row.kept + pack * PACK : row.logits + row.column(pack);
            if (pack < row.packs) packs[i] = load_aligned_pack(source);
        }
#pragma unroll
        for (int i = 0; i < BATCH<T>; i++) {
            const int pack = first + i * blockDim.x, column = row.column(pack);
            if (pack < row.packs)
                store_aligned_pack(row.logits + column, to_pack<T>(gradient.of(unpack(packs[i]), column)));
        }
    }
    if (loose < row.columns) row.logits[loose] = from_float<T>(gradient.of({{to_float(row.logits[loose])}}, loose)[0]);
}

template <typename T>
__global__ void __launch_bounds__(MOST_THREADS) token_loss_kernel(TokenLoss op, int kept_packs) {
    const int64_t token = blockIdx.x;
    const Row<T> row(op.logits, token, kept_packs);
    const int label = op.labels[token];
    const float d_logprob = op.d_logprob ? op.d_logprob[token] * op.scale : 0.0F;
    const float d_entropy = op.d_entropy ? op.d_entropy[token] * op.scale : 0.0F;
    const T label_logit = row.logits[label];
    Statistics all = {op.scale * LOG2_E, op.entropy || op.d_entropy, LOWEST, 0.0F, 0.0F};
    read_row(row, all);
    const float log_sum = log2f(all.sum), entropy = (log_sum - all.weighted / all.sum) * LN_2;
    if (threadIdx.x == 0) {
        op.logprob[token] = (to_float(label_logit) - all.largest) * op.scale - logf(all.sum);
        if (op.entropy) op.entropy[token] = entropy;
    }
    if (!op.d_logprob) return;
    write_row(row,
              {all.largest, all.scale, log_sum, -d_logprob - d_entropy * entropy, -d_entropy * LN_2, d_logprob, label});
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
