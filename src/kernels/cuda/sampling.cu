/* A row of logits is cut into segments. The whole GPU first surveys them, which is all that a plain draw needs. Then a
 * block draws one token. It keeps each segment's largest logit and kept weight in shared memory, and the probes of
 * top-k and top-p read only the segments in reach. */
#include <cfloat>

#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/table.cuh"
#include "kernels/operands/sampling.h"
#include "kernels/reach.h"

namespace {

constexpr int MOST_THREADS = 1024, MOST_SEGMENTS = 2048, SURVEY_WARPS = 8;
constexpr int IN_FLIGHT = 16; /* loads of a lane */
constexpr int STRETCH = IN_FLIGHT * WARP;

struct Logits {
    const float *values;
    int words, segment_length, segments;
    float *maxima, *weights; /* [segments] */
    float largest;

    /* Calls `visit` with this lane's logits of a segment. */
    template <typename Visit>
    __device__ __forceinline__ void walk(int segment, Visit visit) const {
        const int end = min(words, (segment + 1) * segment_length);
        for (int first = segment * segment_length + threadIdx.x % WARP; first < end; first += STRETCH) {
            float logits[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) logits[i] = values[min(first + i * WARP, end - 1)];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                if (first + i * WARP < end) visit(logits[i]);
            }
        }
    }

    /* A NaN is kept, so that it reaches the sum. */
    __device__ __forceinline__ bool keeps(float logit, float reach) const {
        return !(largest - logit > reach);
    }

    __device__ __forceinline__ float weight(float logit, float reach, float scale) const {
        return keeps(logit, reach) ? __expf((logit - largest) * scale) : 0.0F;
    }
};

/* A segment's largest logit, and its weight at a draw's two scales if that logit weighs 1. */
struct Survey {
    float largest, for_logprob, for_draw;
};

/* Grid: (draws, groups of segments). A warp takes a segment. */
__global__ void __launch_bounds__(SURVEY_WARPS *WARP)
    survey_kernel(DrawTokens op, int segment_length, int segments, Survey *surveys) {
    const Draw draw = op.draws[blockIdx.x];
    const int segment = blockIdx.y * SURVEY_WARPS + threadIdx.x / WARP;
    if (draw.row < 0 || segment >= segments) return;
    const Logits row = {(const float *)matrix_row(op.logits, draw.row), (int)op.logits.cols, segment_length};
    float largest = -INFINITY, for_logprob = 0.0F, for_draw = 0.0F;
    row.walk(segment, [&](float logit) { largest = fmaxf(largest, logit); });
    largest = warp_max(largest);
    row.walk(segment, [&](float logit) {
        const float below = logit - fmaxf(largest, -FLT_MAX); /* not a NaN where all are -infinity */
        for_logprob += __expf(below * draw.logprob_scale);
        for_draw += __expf(below * draw.scale);
    });
    const Survey survey = {largest, warp_sum(for_logprob), warp_sum(for_draw)};
    if (threadIdx.x % WARP == 0) surveys[(int64_t)blockIdx.x * segments + segment] = survey;
}

__device__ __forceinline__ void find_maxima(Logits &row, const Survey *surveys) {
    float largest = -INFINITY;
    for (int segment = threadIdx.x; segment < row.segments; segment += blockDim.x) {
        row.maxima[segment] = surveys[segment].largest;
        largest = fmaxf(largest, surveys[segment].largest);
    }
    row.largest = block_max(largest);
}

/* What weigh(row, INFINITY, scale) would give, from that scale's member of the surveys. */
__device__ __forceinline__ Kept weigh_all(const Logits &row, const Survey *surveys, float Survey::*member,
                                          float scale) {
    double total = 0;
    for (int segment = threadIdx.x; segment < row.segments; segment += blockDim.x) {
        row.weights[segment] = surveys[segment].*member * row.weight(row.maxima[segment], INFINITY, scale);
        total += row.weights[segment];
    }
    return {INFINITY, row.words, block_sum(total)};
}

__device__ __noinline__ Kept weigh(Logits row, float reach, float scale) {
    int count = 0;
    double total = 0;
    for (int segment = threadIdx.x / WARP; segment < row.segments; segment += blockDim.x / WARP) {
        float weight = 0.0F;
        if (row.keeps(row.maxima[segment], reach)) {
            row.walk(segment, [&](float logit) {
                weight += row.weight(logit, reach, scale);
                count += row.keeps(logit, reach);
            });
            weight = warp_sum(weight);
        }
        if (threadIdx.x % WARP == 0) {
            row.weights[segment] = weight;
            total += weight;
        }
    }
    count = block_sum(count);
    return {reach, count, block_sum(total)};
}

__device__ __forceinline__ Kept narrowed(const Logits &row, float scale, Kept kept, int least_count,
                                         double least_weight) {
    ReachSearch search = reach_search(kept);
    for (float probe; (probe = reach_probe(&search)) >= 0;)
        reach_narrow(&search, weigh(row, probe, scale), least_count, least_weight);
    return weigh(row, search.enough.reach, scale);
}

/* For one warp. The item on which `place` falls, which is left counting from that item's start. Rounding may carry it
 * past the end; then the last item that has any weight. */
template <typename WeightOf>
__device__ __forceinline__ int item_at(int count, WeightOf weight_of, double &place) {
    const int lane = threadIdx.x % WARP;
    int item = 0;
    double left = place;
    for (int first = 0; first < count && left >= 0; first += WARP) {
        const double weight = first + lane < count ? weight_of(first + lane) : 0.0F;
        double through = weight;
        for (int distance = 1; distance < WARP; distance *= 2) {
            const double below = __shfl_up_sync(ALL_LANES, through, distance);
            if (lane >= distance) through += below;
        }
        const double previous = __shfl_up_sync(ALL_LANES, through, 1), before = lane > 0 ? previous : 0.0;
        const unsigned reached = __ballot_sync(ALL_LANES, weight > 0 && before <= left);
        if (reached != 0) {
            const int last = WARP - 1 - __clz(reached);
            item = first + last;
            place = left - __shfl_sync(ALL_LANES, before, last);
        }
        left -= __shfl_sync(ALL_LANES, through, WARP - 1);
    }
    return item;
}

__global__ void __launch_bounds__(MOST_THREADS)
    draw_kernel(DrawTokens op, int segment_length, int segments, const Survey *surveys) {
    __shared__ float maxima[MOST_SEGMENTS], weights[MOST_SEGMENTS];
    const Draw draw = op.draws[blockIdx.x];
    if (draw.row < 0) {
        op.tokens[blockIdx.x] = 0;
        op.logprobs[blockIdx.x] = 0.0F;
        return;
    }
    Logits row = {
        (const float *)matrix_row(op.logits, draw.row), (int)op.logits.cols, segment_length, segments, maxima, weights};
    surveys += (int64_t)blockIdx.x * segments;
    find_maxima(row, surveys);
    const Kept all = weigh_all(row, surveys, &Survey::for_logprob, draw.logprob_scale);
    const bool greedy = draw.scale == 0.0F || !(all.weight < INFINITY);
    const float scale = greedy ? 1.0F : draw.scale;
    Kept kept = greedy ? weigh(row, 0.0F, scale) : weigh_all(row, surveys, &Survey::for_draw, scale);
    if (!greedy && draw.top_k > 0 && draw.top_k < kept.count) kept = narrowed(row, scale, kept, draw.top_k, 0);
    if (!greedy && draw.top_p < 1.0F) kept = narrowed(row, scale, kept, 1, draw.top_p * kept.weight);
    if (threadIdx.x >= WARP) return;

    double place = greedy ? 0.0 : draw.uniform * kept.weight;
    const auto segment_weight = [&](int segment) { return row.weights[segment]; };
    const int first = segment_length * item_at(segments, segment_weight, place);
    const auto token_weight = [&](int i) { return row.weight(row.values[first + i], kept.reach, scale); };
    const int token = first + item_at(min(segment_length, row.words - first), token_weight, place);
    if (threadIdx.x > 0) return;
    op.tokens[blockIdx.x] = token;
    op.logprobs[blockIdx.x] = (row.values[token] - row.largest) * draw.logprob_scale - logf((float)all.weight);
}

constexpr int COPY_THREADS = 256, COPY_BLOCKS = 32; /* for each slot */

template <typename Unit>
__global__ void __launch_bounds__(COPY_THREADS) copy_slots_kernel(CopySlots op) {
    const int64_t source = op.sources[blockIdx.x], units = op.slot_bytes / sizeof(Unit);
    if (source < 0) return;
    const Unit *__restrict__ from = static_cast<const Unit *>(op.cache) + source * units;
    Unit *__restrict__ to = static_cast<Unit *>(op.cache) + blockIdx.x * units;
    for (int64_t i = blockIdx.y * COPY_THREADS + threadIdx.x; i < units; i += gridDim.y * COPY_THREADS) to[i] = from[i];
}

} // namespace

void cuda_draw_tokens(Launch *launch, const DrawTokens *op) {
    REQUIRE(op->logits.dtype == DTYPE_F32 && op->logits.cols < INT32_MAX / 2);
    const int segment_length = round_up(ceil_div(op->logits.cols, MOST_SEGMENTS), STRETCH);
    const int segments = ceil_div(op->logits.cols, segment_length);
    Survey *surveys = scratch_array<Survey>(launch, op->count * segments);
    launch_kernel(launch, survey_kernel, dim3(op->count, ceil_div(segments, SURVEY_WARPS)), SURVEY_WARPS * WARP, 0, *op,
                  segment_length, segments, surveys);
    launch_kernel(launch, draw_kernel, op->count, min_i64(segments * WARP, MOST_THREADS), 0, *op, segment_length,
                  segments, surveys);
}

void cuda_copy_slots(Launch *launch, const CopySlots *op) {
    const bool aligned = (uintptr_t)op->cache % sizeof(uint4) == 0 && op->slot_bytes % sizeof(uint4) == 0;
    const dim3 grid(op->slots, min_i64(COPY_BLOCKS, ceil_div(op->slot_bytes, COPY_THREADS * sizeof(uint4))));
    launch_kernel(launch, aligned ? copy_slots_kernel<uint4> : copy_slots_kernel<char>, grid, COPY_THREADS, 0, *op);
}
