/* A warp routes a token. It leaves the orders of the experts and groups in a row of scratch, which stays in the cache,
 * and finds each choice as the best that ranks below the one before, so that nothing bounds E or k. */
#include "kernels/cuda/router.cuh"
#include "kernels/cuda/table.cuh"

namespace {

constexpr int RESIDENT_BLOCKS = 4;

/* Lowers the experts outside the best groups below every value. */
__device__ __forceinline__ void keep_best_groups(const Route &op, uint32_t *orders, uint32_t *group_orders) {
    const int lane = threadIdx.x % WARP, experts = (int)op.logits.cols, size = experts / op.groups;
    __syncwarp();
    for (int group = lane; group < op.groups; group += WARP) {
        Rank best = ABOVE_ALL;
        float worth = 0.0F;
        for (int j = 0; j < min(op.group_experts, size); j++) {
            best = best_below(best, group * size, (group + 1) * size, 1, [&](int e) { return orders[e]; });
            worth += value_of((uint32_t)(best >> 32));
        }
        group_orders[group] = order_of(worth);
    }
    __syncwarp();
    const Rank last = take_largest(
        op.groups_kept, op.groups, [&](int g) { return group_orders[g]; }, [](int, int) {});
    for (int e = lane; e < experts; e += WARP) {
        if (make_rank(group_orders[e / size], e / size) < last) orders[e] = BELOW_EVERY_VALUE;
    }
}

__device__ __forceinline__ void choose_freely(const Route &op, const float *z, uint32_t *orders, int32_t *chosen) {
    const int lane = threadIdx.x % WARP, experts = (int)op.logits.cols;
    const bool softmax = op.score == SCORE_SOFTMAX;
    const Normaliser n = softmax && !op.normalise ? over_all_experts(op.score, z, experts) : Normaliser{0.0F, 1.0F};
    for (int e = lane; e < experts; e += WARP) {
        const float value = softmax && op.normalise ? z[e] : share_of(op.score, z[e], n);
        orders[e] = order_of(op.bias ? value + op.bias[e] : value);
    }
    if (op.groups > 0) keep_best_groups(op, orders, orders + experts);
    const auto note = [&](int j, int expert) {
        if (lane == j % WARP) chosen[j] = expert;
    };
    take_largest(
        op.top_k, experts, [&](int e) { return orders[e]; }, note);
}

/* The row of the table or the replay that the token must follow; NULL if it is free. */
__device__ __forceinline__ const int32_t *given_choice(const Route &op, int64_t token) {
    if (op.table.data) return element_at<int32_t>(op.table, op.ids[token]);
    if (!op.replayed.data) return nullptr;
    const int32_t *row = element_at<int32_t>(op.replayed, token);
    return row[0] == NO_EXPERT ? nullptr : row;
}

/* A weight is scale * share_of(logit) under this. */
__device__ __forceinline__ Normaliser weights_normaliser(const Route &op, const float *z, const int32_t *chosen) {
    if (op.normalise) return normaliser_of(op.score, op.top_k, [&](int j) { return z[chosen[j]]; });
    return op.score == SCORE_SOFTMAX ? over_all_experts(op.score, z, (int)op.logits.cols) : Normaliser{0.0F, 1.0F};
}

/* Lane j % 32 alone writes and reads choice j. */
__global__ void __launch_bounds__(ROUTER_THREADS, RESIDENT_BLOCKS) route_kernel(Route op, uint32_t *scratch) {
    const int lane = threadIdx.x % WARP;
    const int64_t warp = blockIdx.x * ROUTER_WARPS + threadIdx.x / WARP;
    for (int64_t token = warp; token < op.logits.rows; token += gridDim.x * ROUTER_WARPS) {
        int32_t *chosen = op.chosen + token * op.top_k;
        float *weights = op.weights + token * op.top_k;
        if (!op.is_real[token]) {
            for (int j = lane; j < op.top_k; j += WARP) {
                chosen[j] = NO_EXPERT;
                weights[j] = 0.0F;
            }
            continue;
        }
        const float *z = element_at<float>(op.logits, token);
        if (const int32_t *given = given_choice(op, token)) {
            for (int j = lane; j < op.top_k; j += WARP) chosen[j] = given[j];
        } else {
            choose_freely(op, z, scratch + warp * (op.logits.cols + op.groups), chosen);
        }
        const Normaliser n = weights_normaliser(op, z, chosen);
        for (int j = lane; j < op.top_k; j += WARP) weights[j] = op.scale * share_of(op.score, z[chosen[j]], n);
    }
}

/* Writes the gradient of  sum_e pull[e] p[e] + pull[E] (log sum_e exp z[e])^2. */
__device__ __forceinline__ void write_pull(ScoreFunction score, const float *z, int experts, const float *pull,
                                           float *dz) {
    const int lane = threadIdx.x % WARP;
    const Normaliser softmax = over_all_experts(SCORE_SOFTMAX, z, experts);
    const Normaliser all = score == SCORE_SOFTMAX ? softmax : over_all_experts(score, z, experts);
    float mean = 0.0F;
    for (int e = lane; e < experts; e += WARP) mean += pull[e] * share_of(score, z[e], all);
    mean = warp_sum(mean);
    const float d_log_partition = 2.0F * pull[experts] * log_partition(softmax);
    for (int e = lane; e < experts; e += WARP) {
        dz[e] = score_of(score, z[e], all.top).slope / all.total * (pull[e] - mean) +
                d_log_partition * share_of(SCORE_SOFTMAX, z[e], softmax);
    }
}

/* Adds the gradient of  sum_j d_weights[j] weights[j]. Lane e % 32 alone touches dz[e], since a table may repeat e. */
__device__ __forceinline__ void add_weights_gradient(const Route &op, int64_t token, const float *z, float *dz) {
    const int lane = threadIdx.x % WARP;
    const int32_t *chosen = op.chosen + token * op.top_k;
    const float *d_weights = op.d_weights + token * op.top_k;
    const Normaliser n = weights_normaliser(op, z, chosen);
    float mean = 0.0F;
    for (int j = lane; j < op.top_k; j += WARP) mean += d_weights[j] * share_of(op.score, z[chosen[j]], n);
    mean = warp_sum(mean);
    if (op.score == SCORE_SOFTMAX && !op.normalise) {
        for (int e = lane; e < op.logits.cols; e += WARP) dz[e] -= op.scale * mean * share_of(op.score, z[e], n);
    }
    for (int j = 0; j < op.top_k; j++) {
        const int e = chosen[j];
        if (e % WARP != lane) continue;
        const float d_share = op.normalise ? d_weights[j] - mean : d_weights[j];
        dz[e] += op.scale * score_of(op.score, z[e], n.top).slope / n.total * d_share;
    }
}

__global__ void __launch_bounds__(ROUTER_THREADS) route_backward_kernel(Route op) {
    const int64_t token = (int64_t)blockIdx.x * ROUTER_WARPS + threadIdx.x / WARP;
    if (token >= op.logits.rows) return;
    const int experts = (int)op.logits.cols;
    const float *z = element_at<float>(op.logits, token);
    float *dz = element_at<float>(op.d_logits, token);
    const bool real = op.is_real[token] != 0;
    if (real && op.pull.data) {
        write_pull(op.score, z, experts, element_at<float>(op.pull, token / op.row_tokens), dz);
    } else {
        for (int e = threadIdx.x % WARP; e < experts; e += WARP) dz[e] = 0.0F;
    }
    if (real) add_weights_gradient(op, token, z, dz);
}

} // namespace

void cuda_route(Launch *launch, const Route *op) {
    const int64_t blocks =
        min_i64(ceil_div(op->logits.rows, ROUTER_WARPS), cuda_device(launch)->multiprocessors * RESIDENT_BLOCKS);
    uint32_t *scratch = scratch_array<uint32_t>(launch, blocks * ROUTER_WARPS * (op->logits.cols + op->groups));
    launch_kernel(launch, route_kernel, blocks, ROUTER_THREADS, 0, *op, scratch);
}

void cuda_route_backward(Launch *launch, const Route *op) {
    launch_kernel(launch, route_backward_kernel, ceil_div(op->logits.rows, ROUTER_WARPS), ROUTER_THREADS, 0, *op);
}
