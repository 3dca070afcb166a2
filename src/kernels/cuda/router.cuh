/* What the router's kernels share: a token's scores, and the ranking of its experts. A warp takes a token. */
#pragma once

#include "kernels/cuda/functions.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/operands/experts.h"

constexpr int ROUTER_WARPS = 8, ROUTER_THREADS = ROUTER_WARPS * WARP;

/* A value's order above its inverted index: no two are equal, and of equal values the lower index is the larger. */
using Rank = uint64_t;
constexpr Rank ABOVE_ALL = ~Rank(0);
constexpr uint32_t BELOW_EVERY_VALUE = 0;

/* An integer that compares as the value does. A NaN counts as minus infinity. */
__device__ __forceinline__ uint32_t order_of(float value) {
    const uint32_t bits = __float_as_uint(value == 0.0F ? 0.0F : fmaxf(value, -INFINITY));
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float value_of(uint32_t order) {
    return __uint_as_float(order >> 31 ? order & 0x7fffffffU : ~order);
}

__device__ __forceinline__ Rank make_rank(uint32_t order, int index) {
    return (Rank)order << 32 | ~(uint32_t)index;
}

__device__ __forceinline__ int index_of(Rank rank) {
    return (int)~(uint32_t)rank;
}

/* The largest rank below `ceiling` among order(first), order(first + step), ... before `end`; 0 if there is none. */
template <typename Order>
__device__ __forceinline__ Rank best_below(Rank ceiling, int first, int end, int step, Order order) {
    Rank best = 0;
#pragma unroll 4
    for (int i = first; i < end; i += step) {
        const Rank rank = make_rank(order(i), i);
        if (rank < ceiling && rank > best) best = rank;
    }
    return best;
}

/* Calls found(j, index) on every lane for the `wanted` largest of `count` orders, best first, and returns the rank of
 * the last. Lane i reads only the orders i, i + 32, ... */
template <typename Order, typename Found>
__device__ __forceinline__ Rank take_largest(int wanted, int count, Order order, Found found) {
    Rank best = ABOVE_ALL;
    for (int j = 0; j < wanted; j++) {
        best = best_below(best, threadIdx.x % WARP, count, WARP, order);
#pragma unroll
        for (int distance = WARP / 2; distance > 0; distance /= 2) {
            const Rank other = __shfl_xor_sync(ALL_LANES, best, distance);
            if (other > best) best = other;
        }
        found(j, index_of(best));
    }
    return best;
}

/* A score and its slope. That of a softmax is exp(z - top), which is still to be divided by its sum. */
__device__ __forceinline__ Activated score_of(ScoreFunction function, float z, float top) {
    if (function == SCORE_SOFTMAX) {
        const float s = expf(z - top);
        return {s, s};
    }
    const float gate = sigmoid<float>(z);
    if (function == SCORE_SIGMOID) return {gate, gate * sigmoid<float>(-z)};
    const float s = sqrtf(softplus(z));
    return {s, s == 0.0F ? 0.0F : 0.5F * gate / s};
}

/* What turns scores into shares of 1: share = score_of(function, z, top).value / total. */
struct Normaliser {
    float top, total;
};

/* Over logit(0), ..., logit(count - 1). */
template <typename Logit>
__device__ __forceinline__ Normaliser normaliser_of(ScoreFunction function, int count, Logit logit) {
    const int lane = threadIdx.x % WARP;
    float top = -INFINITY, total = 0.0F;
    if (function == SCORE_SOFTMAX) {
        for (int i = lane; i < count; i += WARP) top = fmaxf(top, logit(i));
        top = warp_max(top);
    }
    for (int i = lane; i < count; i += WARP) total += score_of(function, logit(i), top).value;
    return {top, warp_sum(total) + SCORE_EPSILON};
}

__device__ __forceinline__ Normaliser over_all_experts(ScoreFunction function, const float *z, int experts) {
    return normaliser_of(function, experts, [&](int e) { return z[e]; });
}

__device__ __forceinline__ float share_of(ScoreFunction function, float z, const Normaliser &n) {
    return score_of(function, z, n.top).value / n.total;
}

/* log sum exp z, from the normaliser of a softmax. */
__device__ __forceinline__ float log_partition(const Normaliser &softmax) {
    return softmax.top + logf(softmax.total);
}
